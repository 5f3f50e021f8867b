"""Load a user's table as a model of one term.

| Module | Job |
|---|---|
| `source_loader` | The `SourceLoader` protocol, and the two strategies: via Arrow and via SQL |
| `sql_scan` | Validate, encode and store a table in SQL |
| `label_encoders` | Find a column's domain in SQL, and the SQL for its codes |
| `database_domain`, `bitmap_domain`, `text_domain` | Keep the labels of a large key in DuckDB |
| `sql_sampler` | Sample a table in SQL, to screen it for totals |
| `parquet_scan` | Decide whether DuckDB can scan Parquet files directly |
| `weight_profile` | Classify weights as conditional probabilities, counts or survey weights |

Each backend's package has its `SourceLoader`.
"""
