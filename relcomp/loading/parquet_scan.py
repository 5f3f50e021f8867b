"""Determine whether DuckDB can scan a set of Parquet files with the same result as Arrow."""

import os
from collections import Counter
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from relcomp.io.readers.arrow_conversion import has_arrow_only_type
from relcomp.io.readers.file_formats import PARQUET_SUFFIXES
from relcomp.io.readers.file_sources import expand_paths, parse_partition_keys
from relcomp.io.readers.parquet_reader import open_parquet_file, read_range_index, read_schema
from relcomp.io.readers.partition_keys import parse_partition_labels
from relcomp.labels.column_ops import MAX_SQL_PRECISION, is_text, to_list
from relcomp.lazy_imports import is_series


class ParquetFiles(NamedTuple):
    """Sorted literal paths, each file's label for each partition key, and the columns' dtypes.

    `arrow_only_columns` differ in dtype between the files, or have one that DuckDB ignores.
    """

    paths: list[str]
    partition_keys: dict[str, list[Any]]
    dtypes: dict[str, pa.DataType]
    arrow_only_columns: set[str]


def inspect_parquet_files(source: object) -> ParquetFiles | None:
    """Return None unless `source` is Parquet files in which DuckDB and Arrow see equal columns."""
    if not isinstance(source, str | os.PathLike):
        return None
    paths = expand_paths(source)
    if not all(path.lower().endswith(PARQUET_SUFFIXES) for path in paths):
        return None
    schemas, unscannable = set(), set[str]()
    for path in paths:
        with open_parquet_file(path) as file:
            if read_range_index(schema := read_schema(file), file.metadata.num_rows):
                return None
            schemas.add(tuple((field.name, _get_storage_dtype(field.type)) for field in schema))
            unscannable.update(field.name for field in schema if not _is_scannable(field))
    if len({tuple(sorted(name for name, _ in fields)) for fields in schemas}) > 1:
        return None
    keys = {
        k: parse_partition_labels(cells)
        for k, cells in parse_partition_keys(source, paths).items()
        if k not in schema.names
    }
    names = [*schema.names, *keys]
    # DuckDB renames one of two names that differ by case, and numbers the files in `file_index`.
    if len({name.lower() for name in names} - {"file_index"}) < len(names):
        return None
    dtype_counts = Counter(name for name, _ in set(chain(*schemas)))
    key_dtypes = {key: labels.type for key, labels in keys.items() if not is_series(labels)}
    return ParquetFiles(
        paths,
        {key: to_list(labels) for key, labels in keys.items()},
        dict(chain(*schemas)) | key_dtypes,
        unscannable
        | {name for name, count in dtype_counts.items() if count > 1}
        | (keys.keys() - key_dtypes.keys()),
    )


def _is_scannable(field: pa.Field) -> bool:
    # DuckDB reads a longer decimal as a double, and INT96 without its zone or nanoseconds.
    dtype = field.type
    if pa.types.is_decimal(dtype):
        is_exact = dtype.precision <= MAX_SQL_PRECISION and dtype.bit_width <= 128
    elif pa.types.is_timestamp(dtype):
        is_exact = dtype.unit != "ns" and not dtype.tz
    else:
        is_exact = dtype != pa.date64()
    return bool(is_exact) and not has_arrow_only_type(field)


def _get_storage_dtype(dtype: pa.DataType) -> pa.DataType:
    """Return the dtype without the details of Arrow's in-memory layout."""
    if pa.types.is_dictionary(dtype) and not dtype.ordered:
        dtype = dtype.value_type
    return pa.string() if is_text(dtype) else dtype
