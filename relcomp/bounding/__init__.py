"""Bounds: the range of a query over all distributions that agree with a model's source tables.

| Modules | Job |
|---|---|
| `sources`, `source_tracing` | State a model's tables as constraints, and prune them to a query. |
| `origins` | Record whether a computed table rests on an assumption. |
| `strategy`, `bounds_query` | Choose between a closed form, linear programs and outer bounds. |
| `margin_bounds` | Bound a query in SQL, from the margins alone. |
| `cluster_tree`, `cell_program`, `program_bounds` | Build and solve the linear programs. |
"""
