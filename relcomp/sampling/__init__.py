"""Random records from a model: samples, imputations and synthetic populations.

Samples are exact, by ancestral sampling. A record is drawn in *stages*, each of which adds
some variables conditional on earlier ones. The value of g ▷ h is g times h's conditional, so a
composition is sampled from left to right without marginalization. Only the terms that evidence
affects need variable elimination.

| Module | Job |
|---|---|
| `sampling_stages` | Plans the stages of a model. |
| `inverse_transform` | Compiles one stage to joins. |
| `ancestral_sampling` | Applies the stages to a table of records. |
| `array_sampling` | Draws the same records from dense tables, in arrays. |
| `bit_packing` | Limits the column count of that table. |
| `systematic_sampling` | Generates the random numbers of a balanced sample. |
| `imputation` | Draws variables conditional on a user's records. |
| `missing_labels` | Detects and excludes draws of the missing label. |
| `gap_filling` | Writes draws into a user's column, in the column's type. |
| `record_snapshot` | Holds a user's records. |
| `systematic_rounding` | Rounds expected counts to a population, in SQL. |
| `balanced_population` | Builds a population that also meets margins, through `rounding`. |
| `class_allocation` | Allocates the records of that population's classes to configurations. |
| `households` | Expands a population to records, and joins their members. |
"""
