"""The common form of every opened source: named columns that are converted on demand."""

from bisect import bisect_right
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from relcomp.errors import InputError
from relcomp.io.readers.column_names import find_column
from relcomp.labels.column_ops import Column, decode_dictionary
from relcomp.lazy_imports import pd

# An alias is evaluated lazily, so the dataclass below does not import pandas.
type ColumnIndex = pd.Index[Any]


class MixedTypesError(InputError):
    """A column has different types in the files of a source. `cells` has its values as text."""

    cells: Column


@dataclass(frozen=True)
class SourceTable:
    """An opened source. Columns are read, and parsed into labels, only on request."""

    name: str
    names: Sequence[str]
    row_count: int
    get_column: Callable[[int], Column]  # by index, in the source's representation
    parse_cells: Callable[[Column], Column]  # converts such a column to labels
    format_location: Callable[[int], str] = "row {} (from 0)".format  # for error messages
    column_index: ColumnIndex | None = None  # a DataFrame's column labels, of any type
    heading_rows: Sequence[Sequence[str]] = ()  # a grid's rows of headings
    index_names: Sequence[str] = ()  # the columns that were an index
    generated_names: Sequence[str] = ()  # the names of columns that had no unique heading
    delimiter: str = ","  # of a text file
    crosstab_height: int | None = None  # the row count before unpivoting
    is_grid: bool = False  # a text file or a sheet
    # The indices of its rows and columns in the grid, if it comes from a single one.
    grid_rows: Any = None
    grid_columns: Sequence[int] = ()
    # The columns that the reader may have dictionary-encoded, and that are not categoricals.
    encoded_names: Collection[str] = ()
    # Reads the named columns together, if that is faster than one at a time.
    prefetch_columns: Callable[[Sequence[str]], None] = lambda _: None
    # By name, the cells to parse as weights where they differ, as the codes of value labels do.
    weight_getters: Mapping[str, Callable[[], Column]] = field(default_factory=dict)

    def get_cells(self, name: str) -> Column:
        check_unique_columns(self.name, self.names, [name])
        return self.get_column(self.names.index(name))

    def drop_columns(self, names: Collection[str]) -> SourceTable:
        dropped = {find_column(self.names, name) for name in names}
        indices = [index for index, name in enumerate(self.names) if name not in dropped]
        return replace(
            self,
            names=[self.names[index] for index in indices],
            get_column=lambda index: self.get_column(indices[index]),
        )

    def get_weight_cells(self, name: str) -> Column:
        return self.weight_getters[name]() if name in self.weight_getters else self.get_cells(name)

    def get_labels(self, name: str) -> Column:
        """Return a column's labels, which are a dictionary array only if it is a categorical."""
        labels = self.parse_cells(self.get_cells(name))
        return decode_dictionary(labels) if name in self.encoded_names else labels


def tolerate_unused_columns(table: SourceTable, used_names: Collection[str]) -> SourceTable:
    """Return `table`, in which a column of mixed types is text unless it is in `used_names`."""

    def get_column(index: int) -> Column:
        try:
            return table.get_column(index)
        except MixedTypesError as error:
            if table.names[index] in used_names:
                raise
            return error.cells

    return replace(table, get_column=get_column)


def concatenate_tables(
    tables: Sequence[SourceTable], names: Sequence[str], get_cells: Callable[[str], Column]
) -> SourceTable:
    """Return a lazy table of the rows of `tables`. `get_cells` builds each column of `names`."""
    starts = [0, *accumulate(table.row_count for table in tables)]

    def format_location(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return tables[index].format_location(row - starts[index])

    return replace(
        tables[0],
        names=names,
        row_count=starts[-1],
        get_column=lambda index: get_cells(names[index]),
        format_location=format_location,
    )


def check_unique_columns(
    table_name: str, available: Sequence[str], required: Sequence[str]
) -> None:
    """Raise if a name in `required` occurs more than once in `available`."""
    for name in required:
        if available.count(name) > 1:
            raise InputError(
                f"There are {available.count(name)} columns named {name!r} in {table_name}.",
                "Give each its own name.",
            )
