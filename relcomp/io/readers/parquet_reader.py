"""Open a Parquet file as a `SourceTable`, in which dictionary-encoded text stays encoded."""

import base64
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from copy import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError
from relcomp.io.readers.arrow_conversion import convert_column
from relcomp.io.readers.compression import get_compression_suffix, open_seekable
from relcomp.io.readers.dataframe_sources import build_lazy_table
from relcomp.io.readers.source_table import SourceTable
from relcomp.labels.column_ops import Column, combine_chunks, is_text, to_chunked

_INTERVAL_STORAGE = pa.binary(12)
_LENGTH_PREFIX_BYTES = 4  # of each string in the PLAIN encoding
# The dictionaries are hashed by Arrow and again by the encoder, whereas plain rows are hashed once.
_MAX_ENCODED_SIZE_RATIO = 0.5


@contextmanager
def open_parquet_file(path: str, **options: Any) -> Iterator[Any]:
    import pyarrow.parquet as pq

    try:
        with (open_seekable if get_compression_suffix(path) else pa.OSFile)(path) as handle:
            yield pq.ParquetFile(handle, **options)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def read_schema(file: Any) -> pa.Schema:
    """Return the types that the columns had before they were written. See `cast_column`.

    Parquet has no unit of seconds, and its INT96 timestamps have no unit at all. Arrow reads an
    SQL interval as bytes.
    """
    schema, original_types = file.schema_arrow, {}
    if not any(pa.types.is_temporal(t) or t == _INTERVAL_STORAGE for t in schema.types):
        return schema
    with suppress(KeyError, ValueError, OSError):
        serialized = base64.b64decode((file.metadata.metadata or {})[b"ARROW:schema"])
        original_types = {f.name: f.type for f in pa.ipc.read_schema(pa.py_buffer(serialized))}
    leaves = {leaf.path: leaf for leaf in file.schema}

    def get_type(field: pa.Field) -> pa.DataType:
        leaf, original = leaves.get(field.name), original_types.get(field.name, pa.null())
        if leaf is None:
            return field.type
        if leaf.converted_type == "INTERVAL":
            return pa.month_day_nano_interval()
        if leaf.physical_type == "INT96":
            return original if pa.types.is_timestamp(original) else pa.timestamp("us")
        has_seconds = getattr(original, "unit", None) == "s" or original == pa.date64()
        return original if has_seconds and pa.types.is_temporal(field.type) else field.type

    return pa.schema([field.with_type(get_type(field)) for field in schema], schema.metadata)


def get_int96_unit(dtype: pa.DataType) -> str:
    """Return the unit in which to read a column. Nanoseconds overflow after the year 2262."""
    return "ns" if pa.types.is_timestamp(dtype) and dtype.unit == "ns" else "us"


def cast_column(column: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    """Give a `column` that Arrow has read its `dtype` from `read_schema`."""
    if not pa.types.is_interval(dtype):
        return column.cast(dtype) if pa.types.is_temporal(dtype) else column
    stored = combine_chunks(column).fill_null(bytes(_INTERVAL_STORAGE.byte_width))
    parts = np.frombuffer(stored.buffers()[1] or b"", "<i4").reshape(-1, 3)[stored.offset :]
    months, days, milliseconds = parts[: len(stored)].T
    nanoseconds = milliseconds.astype(np.uint32).astype(np.int64) * 10**6
    data = pa.py_buffer(np.rec.fromarrays([months, days, nanoseconds]).tobytes())
    intervals = pa.Array.from_buffers(dtype, len(stored), [None, data])
    return to_chunked(pc.if_else(column.is_valid(), intervals, None))


def read_range_index(schema: pa.Schema, row_count: int) -> dict[str, range]:
    """Return any named pandas RangeIndex, which is stored only in the Parquet metadata."""
    return {
        str(index["name"]): labels
        for index in (schema.pandas_metadata or {}).get("index_columns", ())
        if isinstance(index, dict) and index["name"] not in (None, *schema.names)
        if len(labels := range(index["start"], index["stop"], index["step"])) == row_count
    }


def open_parquet_table(path: str, *, keeps_dictionaries: bool) -> SourceTable:
    """Open a file whose columns are each read at most once.

    If `keeps_dictionaries`, text with few distinct values is read as a dictionary array.
    """
    with open_parquet_file(path) as file:
        schema, metadata = read_schema(file), file.metadata
    index = read_range_index(schema, metadata.num_rows)
    # pandas stores an unnamed index under this name.
    names = [*index, *(n for n in schema.names if not n.startswith("__index_level_"))]
    fields = {field.name: field for field in schema}
    text_names = {field.name for field in schema if is_text(field.type)}
    leaf_indices = {metadata.schema.column(i).path: i for i in range(metadata.num_columns)}
    columns: dict[str, pa.ChunkedArray] = {}

    def prefetch_columns(requested: Sequence[str]) -> None:
        if not (
            unread := [n for n in dict.fromkeys(requested) if not (n in columns or n in index)]
        ):
            return
        text_indices = [leaf_indices[n] for n in unread if keeps_dictionaries and n in text_names]
        encoded = [i for i in text_indices if has_small_dictionaries(metadata, i)]
        units = {name: get_int96_unit(fields[name].type) for name in unread}
        for unit in set(units.values()):
            with open_parquet_file(
                path, metadata=metadata, read_dictionary=encoded, coerce_int96_timestamp_unit=unit
            ) as file:
                table = file.read([name for name in unread if units[name] == unit])
                for name, column in zip(table.column_names, table.columns, strict=True):
                    columns[name] = cast_column(column, fields[name].type)

    def read_column(column_index: int) -> Column:
        name = names[column_index]
        if (labels := index.get(name)) is not None:
            return to_chunked(pa.array(np.arange(labels.start, labels.stop, labels.step)))
        prefetch_columns([name])
        return convert_column(fields[name], columns[name])

    return replace(
        build_lazy_table(path, names, metadata.num_rows, read_column),
        prefetch_columns=prefetch_columns,
        encoded_names=text_names,
    )


def has_small_dictionaries(metadata: Any, leaf_index: int) -> bool:
    """Return whether dictionary pages make a text column much smaller than its plain encoding.

    Writers abandon a dictionary that grows too large, and Arrow would then hash the remaining rows.
    """
    stored_bytes = plain_bytes = 0.0
    for group_index in range(metadata.num_row_groups):
        chunk = metadata.row_group(group_index).column(leaf_index)
        if any(encoding.startswith("DELTA") for encoding in chunk.encodings):
            return False  # Arrow cannot read these pages into a dictionary.
        stored_bytes += chunk.total_uncompressed_size
        if not any(encoding.endswith("DICTIONARY") for encoding in chunk.encodings):
            plain_bytes += chunk.total_uncompressed_size
            continue
        statistics, mean_length = chunk.statistics, 0.0
        if statistics is not None and statistics.has_min_max:
            mean_length = (len(statistics.min_raw) + len(statistics.max_raw)) / 2
        plain_bytes += chunk.num_values * (_LENGTH_PREFIX_BYTES + mean_length)
    return stored_bytes < _MAX_ENCODED_SIZE_RATIO * plain_bytes
