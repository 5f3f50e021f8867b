"""Converts models to and from the stored format, independently of the database.

| Module | Job |
|---|---|
| `redaction` | Removes the rows, labels and variables that a model's terms exclude. |
| `absorption`, `redaction_limits` | Redact a fitted model, and bound the cost of redaction. |
| `manifest` | Converts a model's structure to and from JSON. |
| `node_tables`, `domain_codec` | Convert the tables and the domains that a manifest refers to. |
| `replicate_codec`, `recipe_codec` | Store replicate weights, and repeat saved operations. |
| `serialization` | Combines these into picklable values. |
| `macro_script` | Reads the macros for SQL users. |

The catalogs in `relcomp.backends` write these parts to a database.
"""
