"""Unpivot a crosstab, with column headings and row labels (stubs), into one row per cell."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace
from functools import cache
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError, format_list
from relcomp.hints import Option
from relcomp.io.formula_escaping import escape_formulas
from relcomp.io.readers.cell_parsing import is_blank
from relcomp.io.readers.column_selection import find_numeric_columns, resolve_column, select_columns
from relcomp.io.readers.read_options import Across, ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.labels.column_ops import (
    Column,
    decode_dictionary,
    is_dictionary,
    normalize_column,
    take_rows,
    to_chunked,
)
from relcomp.lazy_imports import pd

STUB_SAMPLE_ROWS = 1000  # rows that are checked for blank stubs
# A stub that gives each label only once leaves at least this share of its cells blank.
_MIN_BLANK_SHARE = 0.3


def split_crosstab(
    table: SourceTable,
    across: Across,
    requested: Sequence[str] | None,
    rename: Mapping[str, str],
    row_id: str | None,
) -> tuple[list[str], dict[str, str], dict[str, Column]]:
    """Return the weight columns, each variable's column, and the labels of the `across` variables.

    Label columns are never inferred where numbers, such as years, could be labels.
    """
    names, variables = [*table.names], [across] if isinstance(across, str) else [*across]
    weight_columns = (
        _resolve_weight_columns(table, *across.values()) if isinstance(across, Mapping) else []
    )
    # `rename` may name headings too.
    headings_and_names = [*dict.fromkeys(chain(names, *table.heading_rows))]
    rename = {resolve_column(table.name, headings_and_names, k): v for k, v in rename.items()}
    if requested is not None:
        stub_variables = [name for name in requested if name not in variables]
        _check_stub_names(table, stub_variables, rename)
        column_renames = {column: rename[column] for column in names if column in rename}
        stub_columns = select_columns(
            table.name, names, stub_variables, weight=None, rename=column_renames
        )
        stubs = [*stub_columns.values()]
        rename |= {column: variable for variable, column in stub_columns.items()}
    elif not (stubs := [*table.index_names]):
        numeric = {*find_numeric_columns(table), *weight_columns}
        stubs = [name for name in names if name not in numeric]
        if row_id is None and not (
            weight_columns and len(stubs) + len(weight_columns) == len(names)
        ):
            stubs[:0] = names[: names.index(stubs[0]) if stubs and not weight_columns else 0]
            raise InputError(
                f"The label columns of {table.name} cannot be distinguished from its weight"
                " columns.",
                t"List them, as in {Option('variables', repr(stubs or names[:1]))}.",
                t"If there are none, number the rows with {Option('row_id', '')}.",
            )
    weight_columns = weight_columns or [n for n in names if n not in [*stubs, *table.index_names]]
    if not weight_columns:
        raise InputError(
            f"No column of {table.name} is left for the weights.",
            "List only label columns in `variables`.",
        )
    for name in set(weight_columns).intersection(stubs):
        raise InputError(f"Column {name!r} is in both `variables` and `across`.")
    selected = {rename.get(name, name): name for name in stubs}
    if {*selected, *stubs}.intersection(variables) or len(selected) < len(stubs):
        raise InputError(
            f"Two variables of {table.name} would have the same name.",
            "Pass another name in `across` or `rename`, which no column has.",
        )
    if len(headings := _read_heading_labels(table, weight_columns, rename)) != len(variables):
        raise InputError(
            f"`across` needs one name for each row of headings, and {table.name} has"
            f" {len(headings)} whose headings differ."
        )
    return (
        weight_columns,
        selected | {v: v for v in variables},
        dict(zip(variables, headings, strict=True)),
    )


def _check_stub_names(
    table: SourceTable, variables: Sequence[str], rename: Mapping[str, str]
) -> None:
    """Raise if one of `variables` is a corner cell, below which the rows' variable is named."""
    names = [rename.get(name, name) for name in table.names]
    corners = {cell: names[i] for row in table.heading_rows[:-1] for i, cell in enumerate(row)}
    for variable in (v for v in variables if v in corners and v not in names):
        corrected = [v if v in names else corners.get(v, v) for v in variables]
        raise InputError(
            f"In {table.name}, {variable!r} names the headings beside it, and the line below it"
            f" names the rows' variable, {corners[variable]!r}.",
            t"Pass {Option('variables', repr(corrected))}.",
            t"If that line is a caption, skip it with {Option('first_line', '')}. If it is data,"
            t" pass {Option('marks', repr({'': 0}))} to count its empty cells as 0.",
        )


def _resolve_weight_columns(table: SourceTable, selector: str | Sequence[Any]) -> list[str]:
    """Return the columns that `selector` names, as a list or as a range `first:last`."""
    names = list(table.names)
    is_range = isinstance(selector, str) and selector not in names and ":" in selector
    if isinstance(selector, str):
        selector = selector.split(":", 1) if is_range else [selector]
    weight_columns = [resolve_column(table.name, names, str(name)) for name in selector]
    if is_range:
        first, last = sorted(map(names.index, weight_columns))
        return names[first : last + 1]
    if len(set(weight_columns)) < len(weight_columns):
        raise InputError(f"`across` lists a column twice: {format_list(weight_columns)}.")
    return weight_columns


def _read_heading_labels(
    wide: SourceTable, weight_columns: Sequence[str], rename: Mapping[str, str]
) -> list[Column]:
    """Return the labels of `weight_columns` in each heading row."""
    indices = [wide.names.index(name) - len(wide.index_names) for name in weight_columns]
    if len(wide.heading_rows) > 1:
        rows = [[level[i] or None for i in indices] for level in wide.heading_rows]
        rows = [row for row in rows if len(set(row) - {None}) > 1]  # The others are captions.
        # A heading that spans several columns is written over the first of them.
        filled_rows = [pc.fill_null_forward(pa.array(row)).to_pylist() for row in rows[:-1]]
        label_rows = [
            [rename.get(cell, cell) or "" for cell in row] for row in filled_rows + rows[-1:]
        ]
    elif wide.column_index is not None and wide.column_index.nlevels > 1:
        levels = map(wide.column_index.get_level_values, range(wide.column_index.nlevels))
        return [pd.Series(level[indices]) for level in levels]
    else:
        for name in set(weight_columns).intersection(wide.generated_names).difference(rename):
            raise InputError(
                f"A column of {wide.name} has no heading of its own.",
                t"Give it one with {Option('rename', f'{{{name!r}: ...}}')}, or list the columns,"
                t" as in {Option('across', "{'sex': [...]}")}.",
            )
        label_rows = [[rename.get(name, name) for name in weight_columns]]
        if wide.column_index is not None and label_rows == [weight_columns] and min(indices) >= 0:
            return [pd.Series(wide.column_index[indices])]
    # A grid's headings are parsed again as cells, so they must be escaped again.
    return [
        to_chunked(escape_formulas(row).dictionary_encode() if wide.is_grid else row)
        for row in map(pa.array, label_rows)
    ]


def unpivot_table(
    wide: SourceTable,
    weight_columns: Sequence[str],
    headings: Mapping[str, Column],
    cached_columns: Collection[str],
) -> SourceTable:
    """Repeat the other columns once for each weight column, and add its headings as columns."""
    consumed, height = {*weight_columns, *headings}, wide.row_count
    stub_indices = [index for index, name in enumerate(wide.names) if name not in consumed]
    names = [*(wide.names[index] for index in stub_indices), *headings]

    def get_column(index: int) -> Column:
        if index >= len(stub_indices):
            return take_rows(headings[names[index]], np.arange(len(weight_columns)).repeat(height))
        column = normalize_column(wide.get_column(stub_indices[index]))
        return (
            take_rows(column, np.tile(np.arange(height), len(weight_columns)))
            if len(weight_columns) > 1
            else column
        )

    get_cached_column = cache(get_column)  # Only the search for totals reads the others.
    return replace(
        wide,
        names=names,
        row_count=height * max(len(weight_columns), 1),
        crosstab_height=height,
        encoded_names=names if wide.is_grid else wide.encoded_names,
        get_column=lambda index: (
            get_cached_column if names[index] in cached_columns else get_column
        )(index),
        format_location=lambda row: wide.format_location(row % height),
    )


def _forward_fill(cells: pa.ChunkedArray) -> pa.ChunkedArray:
    text = decode_dictionary(cells)
    filled = pc.fill_null_forward(pc.if_else(is_blank(cells), None, text)).fill_null("")
    return filled.dictionary_encode() if is_dictionary(cells) else filled


def resolve_blank_stubs(
    table: SourceTable, weight_columns: Sequence[str], options: ReadOptions
) -> SourceTable:
    """Forward-fill blank labels under blanks="repeat". Without `blanks`, raise if they need it."""
    if options.get("blanks") == "repeat":
        return replace(table, get_column=lambda index: _forward_fill(table.get_column(index)))
    if not (weight_columns and table.is_grid) or "blanks" in options:
        return table

    def count_distinct(*columns: Any) -> int:
        return len({*zip(*(column.to_pylist() for column in columns), strict=True)})

    stubs = {
        name: decode_dictionary(table.get_column(i)[:STUB_SAMPLE_ROWS])
        for i, name in enumerate(table.names)
        if name not in weight_columns
    }
    for i, (name, cells) in enumerate(stubs.items()):
        if (blank := is_blank(cells))[0] or blank.mean() < _MIN_BLANK_SHARE:
            continue
        # A column that differs in every row is a measure or an id, and would hide the rest.
        other_columns = [
            c for c in stubs.values() if c is not cells and count_distinct(c) < len(cells)
        ]
        labelled_rows = [
            _forward_fill(column).filter(~blank) for column in [*stubs.values()][: i + 1]
        ]
        # The blanks make some rows equal, and forward-filling would make all rows distinct.
        filled_distinct_count = count_distinct(
            *map(_forward_fill, [cells, *other_columns[:-1]]), *other_columns[-1:]
        )
        are_labels_unique = count_distinct(*labelled_rows) == len(labelled_rows[0])
        distinct_count = count_distinct(cells, *other_columns)
        if are_labels_unique and distinct_count < filled_distinct_count == len(cells):
            location = table.format_location(int(blank.argmax()))
            raise InputError(
                f"Column {name!r} of {table.name} is blank on {location},"
                " and seems to give each label only once.",
                t"Pass {Option('blanks', repr('repeat'))} if a blank stands for the label above"
                t" it, or {Option('blanks', repr('missing'))} if it is a missing value.",
            )
    return table
