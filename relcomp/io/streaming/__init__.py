"""Read a source that is too large for memory in batches, with the results of `readers`.

The source is parsed once, into a temporary file. A batch is a `SourceTable` that reads its columns
from that file. Many rules of the readers depend on a whole column, such as its decimal mark, but a
few of its rows, the *witnesses*, decide them. So one pass finds the witnesses, and the readers' own
functions then run on them together with each batch, or with the first and last rows of a file.

| Module | Job |
|---|---|
| `size_limits` | Size the batches by the memory limit |
| `spool` | Store columns in a temporary file |
| `batch_sources` | Open files or an Arrow stream as batches |
| `spooled_grid`, `grid_excerpt` | Store the cells of a text file, and locate its table |
| `batch_tables` | Select, concatenate and scan the rows of batches |
| `weight_witnesses` | Find the rows that decide how weights are parsed |
| `label_collector` | Parse and encode one column of labels |
| `weighted_stream` | Select and validate as `read_weighted` does, and yield codes and weights |
| `stream_totals` | Drop and check the totals of a stream, without the full search |
"""
