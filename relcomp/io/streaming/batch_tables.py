"""Select, concatenate and scan the rows of batches, which are lazy tables with equal columns."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from copy import replace
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.engine.progress import show_progress
from relcomp.engine.thread_pool import map_ahead
from relcomp.io.readers.source_table import SourceTable, concatenate_tables
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.column_ops import Indices, Mask, combine_chunks, decode_dictionary

# Each thread holds a batch, so their number must not grow with the machine's.
MAX_THREADS = 4


class UnsupportedColumnError(Exception):
    """A column has an extension type, such as pandas' intervals, which Arrow cannot hash."""


def count_threads() -> int:
    return int(min(pa.cpu_count(), MAX_THREADS))


def map_batches[S, T](
    description: str, function: Callable[[S], T], batches: Sequence[S]
) -> Generator[T]:
    """Yield `function(batch)` in order, computed ahead in threads, and show the progress."""
    with (
        closing(map_ahead(function, batches, count_threads())) as results,
        show_progress(description, len(batches)) as progress_bar,
    ):
        for result in results:
            yield result
            progress_bar.update()


def split_dictionary(
    column: pa.ChunkedArray, *, keeps_unused: bool = False
) -> tuple[pa.Array, Indices | None]:
    """Return a column's values and each row's index among them, or None if there is one per row.

    Unused values are omitted, unless `keeps_unused` or the column is an ordered categorical.
    """
    array = combine_chunks(column)
    if not pa.types.is_dictionary(array.type):
        return array, None
    values, indices = array.dictionary, array.indices
    if indices.null_count:
        indices = indices.cast(pa.int32()).fill_null(len(values))
        values = pa.concat_arrays([values, pa.nulls(1, values.type)])
    indices = indices.to_numpy()
    if keeps_unused or array.type.ordered:
        return values, indices
    used_codes, indices = compact_codes(indices.astype(np.int32, copy=False))
    return values if len(used_codes) == len(values) else values.take(used_codes), indices


def match_cells(column: pa.ChunkedArray, predicate: Callable[[pa.Array], Mask]) -> Mask:
    """Apply `predicate` to the cells of `column`, once for each entry of a dictionary."""
    values, indices = split_dictionary(column, keeps_unused=True)
    if indices is None:
        return predicate(values)
    mask = predicate(values)
    return mask.take(indices) if mask.any() else np.zeros(len(indices), np.bool_)


def select_rows(table: SourceTable, row_count: int, get_rows: Callable[[], Any]) -> SourceTable:
    """Return a lazy table of the `row_count` rows whose indices `get_rows` returns."""
    if row_count == table.row_count:
        return table
    return replace(
        table,
        row_count=row_count,
        get_column=lambda index: table.get_column(index).take(get_rows()),
        format_location=lambda row: table.format_location(int(np.asarray(get_rows())[row])),
    )


def copy_rows(table: SourceTable, rows: Indices | list[Any], names: Sequence[str]) -> SourceTable:
    """Return `rows` of the columns `names`, in memory and without the batch's dictionaries."""
    columns = [decode_dictionary(table.get_cells(name).take(rows)) for name in names]
    return replace(
        table,
        names=names,
        row_count=len(rows),
        get_column=columns.__getitem__,
        format_location=lambda row: table.format_location(int(rows[row])),
    )


def concatenate_batches(tables: Sequence[SourceTable]) -> SourceTable:
    """Return a lazy table of the rows of `tables`, with the columns of the first."""

    def concatenate_cells(name: str) -> pa.ChunkedArray:
        parts = [table.get_cells(name) for table in tables]
        if tables[0].is_grid or len({part.type for part in parts}) > 1:
            parts = [*map(decode_dictionary, parts)]
        return pa.chunked_array([c for part in parts for c in part.chunks], parts[0].type)

    return concatenate_tables(tables, tables[0].names, concatenate_cells)


def select_head(tables: Sequence[SourceTable], row_count: int) -> list[SourceTable]:
    """Return the first `row_count` rows of `tables`, as at least one table."""
    starts = accumulate((table.row_count for table in tables), initial=0)
    counts = [min(t.row_count, max(row_count - s, 0)) for t, s in zip(tables, starts, strict=False)]
    return [
        select_rows(table, count, lambda count=count: np.arange(count))  # type: ignore[misc]
        for table, count in zip(tables, counts, strict=True)
        if count or table is tables[0]
    ]
