"""Read any supported source into validated columns.

`dataframe_sources` and `file_sources` open a source as a `SourceTable`. A text file or a sheet is
first a grid of cells (`csv_reader`, `workbook_reader`), in which `header_detection` and
`table_detection` locate the table, and `subheading_detection` checks its first rows.
`source_reader` then selects the variables, parses the weights and applies the option `totals`, in
the same way for every source.
"""

from relcomp.io.readers.column_selection import select_columns
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_reader import RecordTable, WeightedTable, read_records, read_weighted
from relcomp.labels.column_ops import Column

__all__ = [
    "Column",
    "ReadOptions",
    "RecordTable",
    "WeightedTable",
    "read_records",
    "read_weighted",
    "select_columns",
]
