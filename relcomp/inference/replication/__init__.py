"""Propagating replicate weights through a model, to the standard errors of its results.

A replicate's weights w are read as w + εW, where W are the main weights and ε is negligible. This
is the limit of Fay's method. Every replicate then has the support of the full sample, so its
compositions are defined, and its repairs apply to the same rows. Within a cell or a domain that a
replicate empties, the proportions are those of the full sample.

| Module | Job |
|---|---|
| `statistic` | Describe the table whose errors are estimated. |
| `replicate_models` | Build the model of one replicate, which answers any query. |
| `weight_graph` | Evaluate the arithmetic of a plan for batches of replicates. |
| `plan_translation` | Convert a plan to such a graph, by matching its rows in SQL. |
| `group_sums` | Compute each replicate's sums by group, by either strategy. |
| `error_estimation` | Convert those sums to statistics and their errors. |
| `single_clusters` | Replace the error of a domain within one cluster by a missing value. |
"""
