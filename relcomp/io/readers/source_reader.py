"""The entry points of the readers: read a source as records, or as a weighted table."""

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass, field
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from relcomp.errors import InputError, format_list
from relcomp.hints import Option
from relcomp.io.readers.cell_parsing import parse_decimals
from relcomp.io.readers.column_names import find_column, match_columns
from relcomp.io.readers.column_selection import (
    build_missing_weight_error,
    find_numeric_columns,
    resolve_column,
    select_columns,
    validate_column_arguments,
)
from relcomp.io.readers.crosstabs import resolve_blank_stubs, split_crosstab, unpivot_table
from relcomp.io.readers.dataframe_sources import open_frame
from relcomp.io.readers.file_sources import open_concatenated_table
from relcomp.io.readers.read_options import (
    FILE_OPTIONS,
    WEIGHT_OPTIONS,
    ReadOptions,
    check_options_absent,
    validate_options,
)
from relcomp.io.readers.source_table import SourceTable, tolerate_unused_columns
from relcomp.io.readers.table_detection import RowRole
from relcomp.io.readers.totals_policy import apply_totals_policy
from relcomp.io.readers.weight_reader import (
    WeightReader,
    build_no_rows_error,
    build_zero_weights_error,
)
from relcomp.labels.column_ops import Column, Indices, Weights, take_rows
from relcomp.lazy_imports import is_series, pd
from relcomp.totals.screening import MAX_UNSCREENED_ROWS


@dataclass(frozen=True)
class RecordTable:
    """All columns and rows of a source, in order. `name` identifies it in error messages."""

    name: str
    columns: dict[str, Column]
    row_count: int
    is_grid: bool = False  # a text file or a sheet
    delimiter: str = ","
    weight_columns: Mapping[str, Column] = field(default_factory=dict)  # without value labels

    def get_parsed_column(self, name: str) -> Column:
        """Return a column as data: decimal text from a grid is parsed, unlike in a label."""
        column = self.columns[name]
        return parse_decimals(column, self.delimiter) if self.is_grid else column

    def match_names(self, requested: Iterable[object]) -> RecordTable:
        """Rename each column that differs from one of the `requested` names only by case."""
        names = match_columns(self.columns, requested)
        return replace(
            self,
            columns={names.get(n, n): c for n, c in self.columns.items()},
            weight_columns={names.get(n, n): c for n, c in self.weight_columns.items()},
        )


@dataclass(frozen=True)
class WeightedTable:
    """Each variable's labels and each row's weight. `weights` is None for unweighted records.

    `encoded_variables` may be dictionary arrays although the source does not hold categoricals.
    """

    name: str
    columns: dict[str, Column]
    weights: Weights | None
    encoded_variables: Collection[str] = ()
    # The opened source, and its rows that remain without the totals (None for all).
    source: SourceTable | None = None
    retained_rows: Indices | None = None


def read_records(source: Any, **options: Unpack[ReadOptions]) -> RecordTable:
    """Read every column of a source, without weights. Records with no values are retained."""
    options = validate_options(options)
    check_options_absent(options, (*WEIGHT_OPTIONS, "totals"), "records")
    table = resolve_blank_stubs(_open_source(source, None, "case", options), (), options)
    table.prefetch_columns(table.names)
    columns = {name: table.get_labels(name) for name in table.names}
    codes = {name: table.get_weight_cells(name) for name in table.weight_getters}
    return RecordTable(table.name, columns, table.row_count, table.is_grid, table.delimiter, codes)


def read_weighted(
    source: Any,
    variables: Sequence[str] | None = None,
    *,
    weight: str | None = "p",
    rename: Mapping[str, str] | None = None,
    row_id: str | None = None,
    are_targets: bool = False,
    ignored_columns: Collection[str] = (),
    **options: Unpack[ReadOptions],
) -> WeightedTable:
    """Read the selected variables and the validated weights. Rows of weight 0 are retained.

    If `are_targets`, weights may be negative or all 0, and are NaN where `marks` maps a cell to
    None. Otherwise they may share memory with `source`. `ignored_columns` count as absent.
    """
    options = validate_options(options)
    variables = validate_column_arguments(variables, weight, rename, row_id)
    reader = WeightReader.from_options(options, are_targets=are_targets)
    across = options.get("across")
    opened = _open_source(source, *resolve_row_role(weight, options), options)
    wide = opened.drop_columns(ignored_columns) if ignored_columns else opened
    if weight and not across and is_series(source):
        weight = _resolve_series_weight(wide, options)
    weight_columns, selected, headings = select_weighted_columns(
        wide, variables, weight, rename, row_id, options
    )
    policy = options.get("totals", "error")
    required = {*weight_columns, *selected.values()}
    wide = tolerate_unused_columns(wide, required)
    searches_totals = weight_columns and policy != "keep"  # in the unselected columns too
    wide.prefetch_columns([name for name in wide.names if searches_totals or name in required])
    weights = (
        reader.read_weights(wide, weight_columns, copy=are_targets) if weight_columns else None
    )
    table = unpivot_table(
        resolve_blank_stubs(wide, weight_columns, options),
        weight_columns,
        headings,
        selected.values(),
    )
    check_selected_columns(table, selected, by_default=variables is None, row_id=row_id)

    siblings = (
        _read_sibling_weights(wide, weight_columns[0], reader) if weight and not across else {}
    )
    retained_rows = apply_totals_policy(table, weights, selected, options, siblings)
    columns = {
        variable: read_labels(table, column, retained_rows) for variable, column in selected.items()
    }
    if row_id is not None:
        rows = np.arange(table.row_count) if retained_rows is None else retained_rows
        columns[row_id] = pa.chunked_array([rows % wide.row_count])
    if weights is not None:
        weights = weights if retained_rows is None else weights[retained_rows]
        if not (are_targets or weights[0] or weights.any()):
            raise build_zero_weights_error(
                table.name if across else f"column {weight!r} of {table.name}"
            )
    return WeightedTable(
        table.name,
        {v: columns[v] for v in [*(variables or ()), *columns]},
        weights,
        [variable for variable, column in selected.items() if column in table.encoded_names],
        opened if ignored_columns else table,
        retained_rows,
    )


def resolve_row_role(weight: str | None, options: ReadOptions) -> tuple[str | None, RowRole]:
    """Return the name to expect in the header of a weighted table, and what its rows represent."""
    if options.get("across"):
        if weight not in ("p", None):
            raise InputError(
                "With `across`, the cells are the weights.",
                t"Drop {Option('weight', repr(weight))} for this source.",
            )
        return None, "cell"
    check_options_absent(options, () if weight else WEIGHT_OPTIONS, "records that have no weights")
    return weight, "cell" if weight else "record"


def select_weighted_columns(
    wide: SourceTable,
    variables: Sequence[str] | None,
    weight: str | None,
    rename: Mapping[str, str] | None,
    row_id: str | None,
    options: ReadOptions,
) -> tuple[list[str], dict[str, str], dict[str, Column]]:
    """Return the weight columns, each variable's column, and the labels of the `across` variables.

    A long-format table is treated as a crosstab with one weight column and no headings.
    """
    rename = {str(column): variable for column, variable in (rename or {}).items()}
    requested = None if variables is None else [v for v in variables if v != row_id]
    if across := options.get("across"):
        selection = split_crosstab(wide, across, requested, rename, row_id)
    elif weight and not find_column(wide.names, weight):
        raise build_missing_weight_error(wide.name, weight, wide.names, find_numeric_columns(wide))
    else:
        selected = select_columns(wide.name, wide.names, requested, weight=weight, rename=rename)
        selection = [resolve_column(wide.name, wide.names, weight)] if weight else [], selected, {}
    if not wide.row_count:
        raise build_no_rows_error(wide.name)
    return selection


def _open_source(
    source: Any, weight: str | None, role: RowRole, options: ReadOptions
) -> SourceTable:
    if isinstance(source, str | os.PathLike):
        return open_concatenated_table(source, weight, options, role)
    is_indexed = role == "cell" and (is_series(source) or "across" in options)
    table = open_frame(source, index_holds_labels=is_indexed)
    check_options_absent(options, FILE_OPTIONS, table.name)
    if (
        table.column_index is not None
        and table.column_index.nlevels > 1
        and "across" not in options
    ):
        raise InputError(
            f"The columns of {table.name} have {table.column_index.nlevels} levels.",
            t"If they hold weights, pass {Option('across', '')} a list with a name for each.",
            "Otherwise flatten them.",
        )
    return table


def _resolve_series_weight(table: SourceTable, options: ReadOptions) -> str:
    weight, is_bare = table.names[-1], table.generated_names == ["index"] and not options
    if is_bare and table.row_count and weight not in find_numeric_columns(table):
        raise InputError(
            "The values of a Series are its weights, and these are not numbers.",
            t"Pass {Option('weight', 'None')} to count each value as a label.",
        )
    return weight


def _read_sibling_weights(
    table: SourceTable, weight: str, reader: WeightReader
) -> dict[str, Weights]:
    """Read the columns whose names differ from `weight` only in digits, such as other years."""
    siblings, stem = {}, re.sub(r"\d+", "0", weight)
    sibling_names = [
        name for name in table.names if name != weight and re.sub(r"\d+", "0", name) == stem
    ]
    for name in sibling_names if len(sibling_names) * table.row_count < MAX_UNSCREENED_ROWS else ():
        with suppress(InputError):
            siblings[name] = np.fmax(reader.read_weights(table, [name]), 0)
    return siblings


def check_selected_columns(
    table: SourceTable, selected: Mapping[str, str], *, by_default: bool, row_id: str | None
) -> None:
    """Raise if `row_id` is taken, or if the default variables are absent or have no names."""
    if row_id in selected:
        raise InputError(
            f"{table.name} has a variable {row_id!r}.", t"Choose another {Option('row_id')}."
        )
    if not by_default:
        return
    for variable in selected:
        if variable in table.generated_names:
            raise InputError(
                f"A column of {table.name} has no name of its own.",
                t"Give it one with {Option('rename', f'{{{variable!r}: ...}}')}, or choose the"
                t" variables from {format_list(selected)}.",
            )
    if not selected and row_id is None and table.row_count > 1:
        raise InputError(
            f"There are no variables in {table.name}, only weights.",
            t"Add a column of labels, give the index a name, or number the rows with"
            t" {Option('row_id', '')}.",
        )


def read_labels(table: SourceTable, name: str, rows: Indices | None) -> Column:
    """Return the labels of column `name` in `rows`, or in all rows if that is None."""
    # Filter before parsing: 2020 and 2021 are integers only once "Total" is removed.
    cells = table.get_cells(name)
    labels = table.parse_cells(cells if rows is None else take_rows(cells, rows))
    if is_series(labels):
        is_hashable = labels.dtype != object or all(map(pd.api.types.is_hashable, labels))
    else:
        is_hashable = not pa.types.is_nested(labels.type)
    if not is_hashable:
        type_name = "" if is_series(labels) else f" of type {labels.type}"
        raise InputError(
            f"Column {name!r} of {table.name} holds lists or other collections{type_name}, which"
            " cannot be labels.",
            "Turn them into text, or leave the column out of `variables`.",
        )
    return labels
