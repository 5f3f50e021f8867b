"""Prepared models: a model in arrays, as dense tables or as a calibrated junction tree.

| Module | Job |
|---|---|
| `preparation` | Decide when to prepare a model, and choose arrays or SQL for each query. |
| `propagation` | Calibrate the tree, and pass messages over it. |
| `calibrated_tree` | Compute marginals from the subtree between the evidence and the targets. |
| `dense_tables` | Compute marginals from the ancestors of the evidence and the targets. |
| `prepared_model` | Choose between those two for each query. |
| `array_results` | Convert those marginals to tables and probabilities. |

A query that arrays cannot compute exactly falls back to SQL.
"""
