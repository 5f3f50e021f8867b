"""Read Parquet files in Spark with the labels that the readers give them."""

import os
import re
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st
from pyspark.sql.pandas.types import from_arrow_type

from relcomp.errors import InputError
from relcomp.io.readers.arrow_conversion import has_arrow_only_type
from relcomp.io.readers.file_sources import expand_paths
from relcomp.io.readers.parquet_reader import open_parquet_file
from relcomp.io.readers.partition_keys import parse_partition_labels
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import to_list
from relcomp.lazy_imports import is_series

_GLOB_CHARACTER_PATTERN = re.compile(r"[][{}*?]")
_MAX_INSPECTED_FILES = 30
_MAX_INSPECTED_FILE_BYTES = 2**28
_MAX_FOOTER_BYTES = 2**26


def read_parquet_frame(session: SparkSession, path: str) -> DataFrame:
    """Return the rows of `path`, which is a glob only if it does not exist."""
    if os.path.exists(path):
        path = _GLOB_CHARACTER_PATTERN.sub(r"\\\g<0>", path)
    frame = session.read.parquet(path)
    schema = frame.schema
    if not any("=" in file for file in frame.inputFiles()):
        return frame
    # This option turns partition discovery off, which would read the key 01234 as 1234.
    stored_names = session.read.option("recursiveFileLookup", True).parquet(path).columns
    keys = [name for name in schema.names if name not in stored_names]
    fields = [st.StructField(f.name, st.StringType()) if f.name in keys else f for f in schema]
    frame = session.read.schema(st.StructType(fields)).parquet(path)
    if not keys:
        return frame
    aliases = [f"c{index}" for index in range(len(schema))]
    key_aliases = [aliases[schema.names.index(key)] for key in keys]
    frame = frame.toDF(*aliases)
    partitions = frame.select(*key_aliases).distinct().toArrow()
    for alias in key_aliases:
        frame = _parse_partition_key(frame, alias, partitions[alias].unique().drop_null())
    return frame.toDF(*schema.names)


def _parse_partition_key(frame: DataFrame, column: str, cells: pa.Array) -> DataFrame:
    """Replace the text of `column`, whose distinct values are `cells`, by its labels."""
    labels = parse_partition_labels(texts := cells.to_pylist())
    if not texts or is_series(labels):
        return frame
    # Spark has no nanoseconds, and refuses times as labels. Their canonical strings match them.
    is_text = pa.types.is_time(labels.type) or labels.type == pa.timestamp("ns")
    dtype = st.StringType() if is_text else from_arrow_type(labels.type, prefer_timestamp_ntz=True)
    strings = sf.lit([*map(to_canonical_string, to_list(labels))])
    lookup = sf.map_from_arrays(sf.lit(texts), strings)
    return frame.withColumn(column, sf.try_element_at(lookup, sf.col(column)).cast(dtype))


def list_arrow_only_columns(session: SparkSession, frame: DataFrame, path: str) -> set[str]:
    """Return the columns of `frame`, read from `path`, whose labels or order Spark changes."""
    try:
        with open_parquet_file(expand_paths(path)[0]) as file:
            schema = file.schema_arrow
    except InputError:
        schema = _fetch_arrow_schema(session, frame)
    return {field.name for field in schema if has_arrow_only_type(field)}


def _fetch_arrow_schema(session: SparkSession, frame: DataFrame) -> pa.Schema:
    """Return the schema in the footer of a file that only Spark can open."""
    paths = [
        _GLOB_CHARACTER_PATTERN.sub(r"\\\g<0>", unquote(path))
        for path in sorted(frame.inputFiles())[:_MAX_INSPECTED_FILES]
    ]
    files = session.read.format("binaryFile").option("recursiveFileLookup", True).load(paths)
    # An executor reads the whole file, so take the smallest. Listing the lengths reads none.
    length = files.agg(sf.min("length")).collect()[0][0]
    if length is None or length > _MAX_INSPECTED_FILE_BYTES:
        return pa.schema([])
    tail = sf.substring("content", -min(length, _MAX_FOOTER_BYTES), length)
    footer = files.where(sf.col("length") == length).select(tail).head(1)[0][0]
    return pq.read_schema(pa.BufferReader(bytes(footer)))
