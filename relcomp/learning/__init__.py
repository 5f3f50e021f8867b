"""Structure and parameter learning from one table of records.

`structure_learning` selects the terms, from the marginal entropies in `entropy_cache`. `smoothing`
adds a prior to their tables. Both need the record count, which `sample_size` infers.

With missing values, `incomplete_learning` is the entry point. It reads `incomplete_records`, and
estimates the tables by `expectation_maximization`. `structural_em` selects the terms, by running
`structure_learning` on the result of `record_completion`.
"""
