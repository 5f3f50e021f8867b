"""Distributions and survey weights that meet given margins and controls.

A *margin* is a complete distribution that the fit must have as a marginal. A *control* has targets
only for the cells that it lists. They may be sums, and may be *soft*: penalised by their standard
errors instead of met exactly.

| Modules | Job |
|---|---|
| `fit_problem`, `fit_pipeline`, `fit_result` | `solve_fit` maps a `FitProblem` to a `FitResult`. |
| `margin_fit`, `control_fit` | Its strategies: for margins alone, and with controls. |
| `replicate_fit` | Repeat a fit for a survey's replicate. |
| `reweighting`, `record_cells`, `record_rows` | Calibrate the weights of survey records. |
| `weight_targets`, `relative_targets` | Convert their targets to counts. |
| `missing_answers`, `proration`, `unlisted_labels` | Handle gaps, and check free records. |
| `harmonization`, `functional_dependencies` | Make margins pairwise consistent. |
| `control_targets`, `constraints`, `free_rows` | Convert controls to linear equations. |
| `calibration`, `solver` | Solve those equations. |
| `fit_report`, `fit_metadata`, `recorded_targets` | Store what a fit was made from, and read it. |
| `indexed_cells`, `model_tables`, `cell_comparison` | Convert between tables and arrays. |
| `emptied_share`, `diagnosis` | Measure the start's lost weight, and describe failures. |
"""
