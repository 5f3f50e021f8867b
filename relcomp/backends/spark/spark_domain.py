"""Encode labels in a Spark cluster, as remote domains whose label tables stay there."""

import weakref
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from relcomp.backends.spark.driver_frames import cast_to_utc
from relcomp.backends.spark.number_strings import build_decimal_string, build_float_string
from relcomp.backends.spark.spark_backend import SparkBackend
from relcomp.config import get_config
from relcomp.engine.bounded_cache import BoundedCache
from relcomp.engine.engine import Engine
from relcomp.engine.table_loading import DomainUsage
from relcomp.errors import InputError
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.domain import STRING_DTYPE, Codes, Domain, intern_domain
from relcomp.labels.remote_domain import RemoteDomain
from relcomp.loading.label_encoders import LabelCodes, build_label_counts_sql, check_label_count
from relcomp.sql.label_tables import build_label_table, build_recoding_table
from relcomp.sql.operators import build_query
from relcomp.sql.steps import StoredTable

# The limit on the labels that are fetched for an error message.
MAX_SUGGESTED_LABELS = 50
# `monotonically_increasing_id` has the row's index in these low bits, and the partition above.
_ROW_INDEX_BITS = 33
_MAX_CACHED_PROBES = 1_024
_STRING_TYPES = st.StringType | st.CharType | st.VarcharType | st.NullType
_TEMPORAL_TYPES = st.DateType | st.TimestampType | st.TimestampNTZType
LABEL_TYPES = _STRING_TYPES | _TEMPORAL_TYPES | st.NumericType | st.BooleanType


class SparkDomain(RemoteDomain):
    """A remote domain whose label table is a Spark checkpoint."""

    def __init__(self, engine: Engine, dtype: pa.DataType, size: int) -> None:
        super().__init__(engine.generate_table_name("cluster"), dtype, size)
        self._engine = engine
        # The recent probes of `bisect_labels`, which the endpoints of several ranges share.
        self._probes = BoundedCache[range, Domain](_MAX_CACHED_PROBES)

    def to_local(self) -> Domain:
        return intern_domain(self._fetch_labels("true").cast(self.dtype).combine_chunks())

    def get_first_strings(self, limit: int) -> list[CanonicalString]:
        return list(map(to_canonical_string, self.get_labels(0, min(limit, MAX_SUGGESTED_LABELS))))

    def get_labels(self, start: int, stop: int) -> list[Any]:
        return list(self._fetch_labels(_build_code_range_sql(start, stop)).to_pylist())

    def bisect_labels(self, value: Any, side: str) -> int:
        """Run a k-ary search, with one query per level and k = `remote_search_fanout`."""
        start, stop = 0, self.non_missing_count
        while start < stop:
            stride = -((start - stop) // get_config().remote_search_fanout)
            preceding_count = self._probe_labels(range(start, stop, stride)).bisect_labels(
                value, side
            )
            if not preceding_count:
                break
            start, stop = (
                start + (preceding_count - 1) * stride + 1,
                min(start + preceding_count * stride, stop),
            )
        return start

    def _probe_labels(self, codes: range) -> Domain:
        """Return the local domain of the labels of `codes`."""
        with self._engine.lock_backend():
            if (probe := self._probes.get(codes)) is None:
                range_sql = _build_code_range_sql(codes.start, codes.stop)
                labels = self._fetch_labels(
                    f"{range_sql} AND (code - {codes.start}) % {codes.step} = 0"
                )
                probe = intern_domain(labels.cast(self.dtype).combine_chunks())
                self._probes[codes] = probe
        return probe

    def _append_missing(self) -> Domain:
        domain = SparkDomain(self._engine, self.dtype, self.size + 1)
        table, code = build_label_table(self), self.size
        select = t"SELECT code, label, spelling FROM {table} UNION ALL SELECT {code}, NULL, NULL"
        with self._engine.lock_backend():
            self._engine.create_table(domain._table_name, build_query("labels", select))
            _register_labels(self._engine, domain)
        return domain

    def _fetch_labels(self, condition: str) -> pa.ChunkedArray:
        with self._engine.lock_backend() as backend:
            select = f"SELECT label FROM {self._table_name} WHERE {condition} ORDER BY code ASC"
            return backend.fetch_arrow(select)[0]

    def _lookup_codes(self, other: Domain) -> Codes:
        codes = np.full(other.size, -1, np.int32)
        if other.has_local_labels:
            pairs = self._join_labels(*_cast_labels(other, self.dtype))
        else:
            pairs = self._engine.fetch_rows(build_recoding_table(other, self))
        codes[pairs[0].to_numpy()] = pairs[1].to_numpy()
        return codes

    def _join_labels(self, indices: pa.Array, labels: pa.Array) -> pa.Table:
        """Return (index, code) for each of `labels` that is in this domain."""
        with self._engine.lock_backend() as backend:
            backend.upload_table(
                "relcomp_lookup", pa.table({"label_index": indices, "label": labels})
            )
            try:
                return backend.fetch_arrow(
                    f"SELECT s.label_index, d.code FROM relcomp_lookup AS s "
                    f"JOIN {self._table_name} AS d ON d.label IS NOT DISTINCT FROM s.label"
                )
            finally:
                backend.drop_table("relcomp_lookup")

    @property
    def _table_name(self) -> str:
        return build_label_table(self).name


def _register_labels(engine: Engine, domain: Domain) -> None:
    table = build_label_table(domain)
    assert isinstance(table, StoredTable)
    engine.register_table(table)


def _build_code_range_sql(start: int, stop: int) -> str:
    return f"code >= {start} AND code < {stop}"


def _cast_labels(domain: Domain, dtype: pa.DataType) -> tuple[pa.Array, pa.Array]:
    """Return the codes and values of the labels whose canonical strings survive the cast."""
    if dtype in (domain.dtype, STRING_DTYPE):
        labels = domain.canonical_strings if dtype == STRING_DTYPE else domain.labels
        return pa.array(np.arange(domain.size)), labels
    value_by_code = {}
    for code, text in enumerate(domain.canonical_strings):
        with suppress(pa.ArrowException):
            value = text.cast(dtype).as_py()
            label = np.float32(value) if dtype == pa.float32() else value
            if to_canonical_string(label) == text.as_py():
                value_by_code[code] = value
    return pa.array(list(value_by_code), pa.int64()), pa.array(list(value_by_code.values()), dtype)


def normalize_label_column(column: Column, dtype: st.DataType, description: str) -> Column:
    """Give each label one representation, as `encode_column` does for Arrow columns."""
    if not isinstance(dtype, LABEL_TYPES):
        raise InputError(
            f"{description} holds values of type {dtype.simpleString()}, which cannot be labels.",
            "Omit it from `variables`, or convert it to strings.",
        )
    if isinstance(dtype, _STRING_TYPES):
        # The column's collation could treat "Aa" and "aa" as equal.
        return sf.collate(column.cast("string"), "UTF8_BINARY")
    if isinstance(dtype, st.IntegralType):
        return column.cast("bigint")
    if isinstance(dtype, st.FloatType | st.DoubleType):
        return sf.when(~sf.isnan(column), column + sf.lit(0).cast(dtype))
    return column


def _build_canonical_string_column(dtype: st.DataType) -> Column:
    """Compute `to_canonical_string` of the column `label`, for matching across dtypes."""
    label = sf.col("label")
    text = label.cast("string")
    if isinstance(dtype, st.BooleanType):
        return sf.initcap(text)
    if isinstance(dtype, st.TimestampNTZType):
        return sf.regexp_replace(_format_timestamp(label), " 00:00:00$", "")
    if isinstance(dtype, st.TimestampType):
        # A cast would format it in the session's time zone.
        utc = "TIMESTAMP_NTZ '1970-01-01' + unix_micros(label) * INTERVAL '0.000001' SECOND"
        return sf.concat(_format_timestamp(sf.expr(utc)), sf.lit("+00:00"))
    if isinstance(dtype, st.DecimalType):
        return build_decimal_string(label, dtype.scale)
    if isinstance(dtype, st.FractionalType):
        return build_float_string(label, dtype)
    return text


def _format_timestamp(timestamp: Column) -> Column:
    """Format `timestamp` as Python does, with six digits for a fraction of a second."""
    text = timestamp.cast("string")
    return sf.when(text.contains("."), sf.rpad(text, 26, "0")).otherwise(text)


def add_row_numbers(backend: SparkBackend, name: str, frame: DataFrame, column: str) -> DataFrame:
    """Store `frame` as `name`, and return it with consecutive row indices in `column`."""
    backend.checkpoint_frame(name, frame.withColumn(column, sf.monotonically_increasing_id()))
    stored = backend.build_frame(f"SELECT * FROM {name}")
    partition = sf.shiftright(column, _ROW_INDEX_BITS)
    sizes = dict(map(tuple, stored.groupBy(partition).count().collect()))
    starts = np.cumsum([0, *(sizes.get(i, 0) for i in range(max(sizes, default=0)))]).tolist()
    start = sf.lit(starts).cast("array<bigint>")[partition]
    return stored.withColumn(column, start + sf.col(column) % 2**_ROW_INDEX_BITS)


class SparkLabelEncoder:
    """Assigns codes to labels in sorted order. Columns with equal labels share a domain."""

    def __init__(self, backend: SparkBackend) -> None:
        self._backend = backend
        self._interned_domains: weakref.WeakValueDictionary[object, Domain] = (
            weakref.WeakValueDictionary()
        )

    def __call__(self, engine: Engine, rows_sql: str) -> LabelCodes:
        backend = self._backend
        try:
            backend.create_table("relcomp_label_counts", build_label_counts_sql(rows_sql))
            with backend.guard_statement("-- encode labels"):
                return self._encode_counts(
                    engine, backend.build_frame("SELECT * FROM relcomp_label_counts")
                )
        finally:
            backend.drop_table("relcomp_label_counts")
            backend.drop_table("relcomp_sorted")

    def _encode_counts(self, engine: Engine, label_counts: DataFrame) -> LabelCodes:
        dtype = label_counts.schema["label"].dataType
        digests = (sf.xxhash64(sf.lit(salt), "label").cast("decimal(38, 0)") for salt in (1, 2))
        aggregates = sf.count_if(sf.col("n") > 0), sf.max("n"), sf.count("*"), *map(sf.sum, digests)
        sample, *aggregate_columns = cast_to_utc(
            label_counts.agg(sf.first("label"), *aggregates).toArrow()
        ).columns
        used_count, fanout, size, *digest = (column[0].as_py() for column in aggregate_columns)
        check_label_count(size)
        key = (dtype.simpleString(), *digest)
        domain = self._interned_domains.get(key)
        if domain is None:
            arrow_dtype = STRING_DTYPE if isinstance(dtype, st.StringType) else sample.type
            domain = SparkDomain(engine, arrow_dtype, size)
            labels = label_counts.select("label").orderBy(sf.asc_nulls_last("label"))
            numbered_labels = add_row_numbers(self._backend, "relcomp_sorted", labels, "code")
            table = build_label_table(domain)
            columns = (
                sf.col("code").cast("int"),
                "label",
                _build_canonical_string_column(dtype).alias("spelling"),
            )
            self._backend.checkpoint_frame(table.name, numbered_labels.select(*columns))
            _register_labels(engine, domain)
            self._interned_domains[key] = domain
        return LabelCodes(DomainUsage(domain, used_count, fanout), build_label_table(domain))
