"""Open text files, Parquet files or an Arrow stream as batches. There is always at least one."""

import os
from collections.abc import Callable, Generator, Iterable, Sequence
from copy import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.engine.progress import show_progress
from relcomp.errors import InputError
from relcomp.io.readers.arrow_conversion import convert_column
from relcomp.io.readers.dataframe_sources import build_lazy_table, open_arrow_table
from relcomp.io.readers.file_sources import (
    add_file_name_to_locations,
    concatenate_files,
    detect_file_format,
)
from relcomp.io.readers.parquet_reader import (
    cast_column,
    get_int96_unit,
    has_small_dictionaries,
    open_parquet_file,
    open_parquet_table,
    read_range_index,
    read_schema,
)
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.table_detection import RowRole
from relcomp.io.streaming.batch_tables import UnsupportedColumnError
from relcomp.io.streaming.grid_excerpt import find_table_batches
from relcomp.io.streaming.size_limits import compute_batch_rows
from relcomp.io.streaming.spool import ColumnLoader, Spool, SpooledColumn
from relcomp.io.streaming.spooled_grid import SpooledGrid
from relcomp.labels.column_ops import Column, decode_dictionary, is_dictionary, to_chunked
from relcomp.lazy_imports import is_series

_PARQUET_BUFFER_BYTES = 2**16
_HEAD_BYTES = 2**18


def open_file_batches(
    spool: Spool,
    source: str | os.PathLike[str],
    paths: list[str],
    weight: str | None,
    options: ReadOptions,
    role: RowRole,
    batch_bytes: int,
) -> list[SourceTable]:
    """Return the table of `open_concatenated_table`. Each of `paths` must be streamable."""
    files, samples = [], []
    for path in paths:
        if detect_file_format(path, options) == "parquet":
            sample, batches = _open_parquet_batches(spool, path, batch_bytes)
        else:
            grid = SpooledGrid(spool, path, options, batch_bytes)
            batches = find_table_batches(spool, grid, weight, options, role)
            sample = replace(
                batches[0], row_count=1, get_column=lambda _: _build_null_column(pa.string())
            )
        files.append(batches)
        samples.append(sample)
    # With a placeholder row for each file, this has the common dtypes and the partition keys.
    concatenated = concatenate_files(source, paths, samples)
    get_sample = cache(concatenated.get_column)

    def get_column(file_index: int, batch: SourceTable, index: int) -> Column:
        if index >= len(batch.names):
            if is_series(get_sample(index)):
                raise UnsupportedColumnError(concatenated.names[index])
            key = decode_dictionary(get_sample(index)[file_index : file_index + 1])
            return key.take(np.zeros(batch.row_count, np.int32))
        cells = batch.get_cells(concatenated.names[index])
        if concatenated.is_grid:
            return cells
        dtype = get_sample(index).type
        is_encoded = is_dictionary(cells) and cells.type.value_type == dtype
        return cells if is_encoded else cells.cast(dtype)

    if len(files) > 1 or len(concatenated.names) > len(samples[0].names):
        files = [[*map(add_file_name_to_locations, batches)] for batches in files]
    return [
        replace(
            concatenated,
            row_count=batch.row_count,
            get_column=partial(get_column, file_index, batch),
            format_location=batch.format_location,
        )
        for file_index, batches in enumerate(files)
        for batch in batches
    ]


def open_text_head(
    spool: Spool, path: str, weight: str | None, options: ReadOptions, role: RowRole
) -> SourceTable | None:
    """Return the first rows of a long text file, or None if they may not show all its columns."""
    if detect_file_format(path, options) != "text" or os.path.getsize(path) <= _HEAD_BYTES:
        return None
    grid = SpooledGrid(spool, path, options, _HEAD_BYTES, max_blocks=1)
    try:
        (head,) = find_table_batches(spool, grid, weight, options, role)
    except InputError:  # The rest of the file may resolve it.
        return None
    is_complete = head.row_count and not head.generated_names and len(head.names) == grid.width
    return head if is_complete else None


def spool_tables(
    spool: Spool, name: str, tables: Iterable[pa.Table]
) -> tuple[list[SourceTable], Callable[[], SourceTable]]:
    """Store the consecutive parts of a source. Return its batches, and a reader of all its rows."""
    batches, start, parts = [], 0, []
    with show_progress(f"Reading {name}", unit="rows") as progress_bar:
        for table in tables:
            parts.append(loaders := [*map(spool.write_column, table.columns)])
            batches.append(_build_batch(name, table.schema, start, len(table), loaders))
            start += len(table)
            progress_bar.update(len(table))

    schema = table.schema

    def read_whole() -> SourceTable:
        tables = (pa.table([load() for load in part], schema=schema) for part in parts)
        return open_arrow_table(name, pa.concat_tables(tables))

    return batches, read_whole


def _build_batch(
    name: str,
    fields: Sequence[pa.Field],
    start: int,
    row_count: int,
    loaders: Sequence[ColumnLoader],
) -> SourceTable:

    def get_column(index: int) -> Column:
        column = convert_column(fields[index], loaders[index]())
        if is_series(column) or isinstance(column.type, pa.BaseExtensionType):
            raise UnsupportedColumnError(fields[index].name)
        return column

    table = build_lazy_table(name, [field.name for field in fields], row_count, get_column)
    return replace(table, format_location=lambda row: table.format_location(start + row))


def _open_parquet_batches(
    spool: Spool, path: str, batch_bytes: int
) -> tuple[SourceTable, list[SourceTable]]:
    """Return a placeholder row with the file's dtypes, and the batches."""
    table = open_parquet_table(path, keeps_dictionaries=False)
    with open_parquet_file(path) as file:
        schema, metadata = read_schema(file), file.metadata
    leaf_names = (metadata.schema.column(i).path for i in range(metadata.num_columns))
    encoded_names = {
        name
        for index, name in enumerate(leaf_names)
        if name in table.encoded_names and has_small_dictionaries(metadata, index)
    }
    index_ranges = read_range_index(schema, table.row_count)
    batch_rows = compute_batch_rows(batch_bytes, len(table.names))
    bounds = [*pairwise([*range(0, max(table.row_count, 1), batch_rows), table.row_count])]
    fields_by_name = {field.name: field for field in schema}
    fields = [fields_by_name.get(name, pa.field(name, pa.int64())) for name in table.names]
    columns = [
        SpooledColumn(
            spool,
            _iter_parquet_column(
                path,
                metadata,
                field,
                bounds,
                index_ranges.get(field.name),
                is_encoded=field.name in encoded_names,
            ),
            len(bounds),
        )
        for field in fields
    ]
    batches = [
        _build_batch(path, fields, start, stop - start, [partial(c.read_part, i) for c in columns])
        for i, (start, stop) in enumerate(bounds)
    ]
    placeholders = [partial(_build_null_column, field.type) for field in fields]
    return _build_batch(path, fields, 0, 1, placeholders), batches


def _build_null_column(dtype: pa.DataType) -> pa.ChunkedArray:
    return to_chunked(pa.nulls(1, dtype))


def _iter_parquet_column(
    path: str,
    metadata: Any,
    field: pa.Field,
    bounds: Sequence[tuple[int, int]],
    index_range: range | None,
    *,
    is_encoded: bool,
) -> Generator[pa.ChunkedArray]:
    """Yield the rows of each of `bounds`."""
    if index_range is not None:
        for labels in (index_range[start:stop] for start, stop in bounds):
            yield to_chunked(pa.array(np.arange(labels.start, labels.stop, labels.step)))
        return
    name = field.name
    with open_parquet_file(
        path,
        buffer_size=_PARQUET_BUFFER_BYTES,
        pre_buffer=False,
        metadata=metadata,
        read_dictionary=[name] if is_encoded else None,
        coerce_int96_timestamp_unit=get_int96_unit(field.type),
    ) as file:
        batches = file.iter_batches(max(bounds[0][1], 1), columns=[name], use_threads=False)
        rest = pa.chunked_array([], file.schema_arrow.field(name).type)
        for start, stop in bounds:
            while len(rest) < stop - start:
                rest = pa.chunked_array([*filter(len, rest.chunks), next(batches)[name]])
            yield cast_column(rest[: stop - start], field.type)
            rest = rest[stop - start :]
