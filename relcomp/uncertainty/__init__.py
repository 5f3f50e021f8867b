"""Sampling variance from replicate weights.

| Module | Job |
|---|---|
| `design_spec` | Describe a design. |
| `surveys` | Apply a design to records. |
| `resampling` | Make jackknife and bootstrap replicates from strata and clusters. |
| `schemes` | Hold a survey's variance coefficients, and decide which tables share them. |
| `replicate_weights` | Hold the replicate weights of one table. |
| `variance` | Convert replicate estimates to standard errors and confidence intervals. |
"""
