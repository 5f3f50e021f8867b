"""Statistical matching: joining surveys that share only some variables.

A composition is undefined if the left table has a row without a match in the right one.
`composition_repair` handles such rows by `backoff`, by `left_join`, or by dropping them.
`two_table_bounds` bounds a query on the true joint distribution, by `frechet_bounds` or
`mean_bounds`, and `variable_selection` selects the variables to match on.
"""
