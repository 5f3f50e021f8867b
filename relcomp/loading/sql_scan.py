"""Validate, encode and store a table in SQL, without passing its rows through Python.

One pass summarizes the weights, one over each column finds its labels, and one stores the codes.
A staged table becomes the stored table if it can be encoded in place.
"""

import math
import sys
from collections.abc import Iterable, Mapping
from copy import replace
from string.templatelib import Template
from types import MappingProxyType
from typing import Any, NamedTuple

import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.progress import show_progress
from relcomp.engine.table_loading import (
    LoadedTable,
    build_deduplication_sql,
    build_stored_table,
    compute_weight_bounds,
    set_row_count,
)
from relcomp.errors import InputError
from relcomp.labels.domain import Domain
from relcomp.learning.sample_size import build_is_fractional_sql
from relcomp.loading.label_encoders import LabelCodes, LabelEncoder, encode_known_codes
from relcomp.loading.weight_profile import WeightProfile
from relcomp.optimizer.cardinality import SPARSE_CELLS_PER_ROW
from relcomp.sql.steps import StoredTable
from relcomp.sql.syntax import format_double
from relcomp.sql.templates import join_sql, render_sql

# The `weight` of a scan that has no weight column.
UNIT_WEIGHT = "1e0"
# Repeated rows are summed while loading if that would divide the row count by this ratio.
MIN_MERGE_RATIO = 2
# A key is clustered if it spans at most this many codes per row, in most of a few windows of rows.
_MAX_CLUSTERED_CODES_PER_ROW = 8
_WINDOW_COUNT = 7
_RANGE_SIZE_PER_WINDOW_ROW = 50


class TableScan(NamedTuple):
    """A FROM clause, with SQL expressions over it for each variable's label and for the weight.

    `name` identifies it in error messages, and the stored table is named after `name_hint`. For
    the variables in `coded`, the expression is a code of that domain instead of a label.

    `staged_columns` is set if `source` is a temporary table that `load_scan` may consume. It maps
    each variable to its column. Those are the table's first columns, and any weight is its last.
    """

    name: str
    name_hint: str
    source: str
    labels: Mapping[str, str]
    weight: str
    coded: Mapping[str, Domain] = MappingProxyType({})
    staged_columns: Mapping[str, str] | None = None


class WeightSummary(NamedTuple):
    """Aggregates of a weight column. An invalid weight is negative, missing or not finite."""

    row_count: int
    positive_count: int
    invalid_count: int
    min_weight: float  # among the positive ones
    total: float

    @property
    def is_valid(self) -> bool:
        # Parquet's statistics can hide a NaN from a comparison, but not from a sum.
        return bool(self.positive_count and not self.invalid_count and math.isfinite(self.total))


def summarize_weights(engine: Engine, scan: TableScan) -> WeightSummary:
    if scan.weight == UNIT_WEIGHT:
        with engine.lock_backend() as backend, backend.expect_long_queries():
            ((row_count,),) = backend.execute(f"SELECT count(*) FROM {scan.source}")
        return WeightSummary(row_count, row_count, 0, 1.0, float(row_count))
    is_positive = "w > 0 AND w < CAST('Infinity' AS DOUBLE)"
    with engine.lock_backend() as backend, backend.expect_long_queries():
        (row,) = backend.execute(
            f"SELECT count(*), count(CASE WHEN {is_positive} THEN 1 END), "
            f"count(*) - count(CASE WHEN w = 0 OR {is_positive} THEN 1 END), "
            "min(CASE WHEN w > 0 THEN w END), sum(w) "
            f"FROM (SELECT {scan.weight} AS w FROM {scan.source}) AS weights"
        )
    return WeightSummary(*row)


def query_weight_profile(engine: Engine, scan: TableScan, summary: WeightSummary) -> WeightProfile:
    def fetch_row(select: str) -> Any:
        with engine.lock_backend() as backend, backend.expect_long_queries():
            return backend.execute(select)[0]

    fraction_count, singleton_count, effective_weight = fetch_row(
        f"SELECT count(CASE WHEN {build_is_fractional_sql('w')} THEN 1 END), "
        f"count(CASE WHEN abs(w - 1) <= {format_double(sys.float_info.epsilon)} THEN 1 END), "
        f"sum(w / {format_double(summary.total)} * w) "
        f"FROM (SELECT {scan.weight} AS w FROM {scan.source}) AS weights"
    )
    frequencies = (
        fetch_row(
            "SELECT count(*), min(n), max(n) FROM (SELECT count(*) AS n "
            f"FROM (SELECT {label} AS label FROM {scan.source}) AS t GROUP BY label) AS frequencies"
        )
        for label in scan.labels.values()
    )
    return WeightProfile(not fraction_count, singleton_count, effective_weight, frequencies)


def load_scan(
    engine: Engine, scan: TableScan, summary: WeightSummary, encode_labels: LabelEncoder
) -> tuple[LoadedTable, TableScan]:
    """Store the rows of codes of `scan`, with normalized weights.

    Also return a scan with the same weights and label frequencies, since `scan` may be consumed.
    """
    weight = compute_weight_bounds(scan.name, summary.min_weight, summary.total)
    is_used = "true" if summary.positive_count == summary.row_count else f"{scan.weight} > 0"
    encodings: dict[str, LabelCodes] = {}
    with (
        engine.lock_backend() as backend,
        backend.expect_long_queries(),
        show_progress(f"Loading {scan.name}", 2 * len(scan.labels)) as progress_bar,
    ):
        for variable, label in scan.labels.items():
            rows_sql = f"SELECT {label} AS label, {is_used} AS is_used FROM {scan.source}"
            domain = scan.coded.get(variable)
            with progress_bar.track_step(1):
                encodings[variable] = (
                    encode_known_codes(engine, rows_sql, domain)
                    if domain
                    else encode_labels(engine, rows_sql)
                )
            # Arrow's pool would otherwise retain the memory of the fetched labels.
            pa.default_memory_pool().release_unused()
        usage = {variable: encoding.usage for variable, encoding in encodings.items()}
        node = build_stored_table(engine, scan.name_hint, usage, weight, summary.positive_count)
        with progress_bar.track_step(len(scan.labels)):
            node, scan = _store_table(engine, scan, summary, node, encodings)
    return LoadedTable(node, summary.total), scan


def _store_table(
    engine: Engine,
    scan: TableScan,
    summary: WeightSummary,
    node: StoredTable,
    encodings: Mapping[str, LabelCodes],
) -> tuple[StoredTable, TableScan]:
    """Store `scan` as `node`. Its repeated rows are summed now, later, or cannot exist."""
    encoded_sql = _build_encoding_sql(scan, encodings, node.column_names)
    has_key = any(column.fanout == 1 for column in node.columns)
    if not (has_key or _can_defer_merge(engine, scan, node)):
        select = build_deduplication_sql(node, summary.total, encoded_sql)
        row_count = engine.backend.create_table(node.name, select, large=True)
        merged = engine.register_table(set_row_count(node, row_count))
        _check_unchanged(engine, scan, node, "sum(p)", 1)
        return merged, scan
    node = set_row_count(node, summary.positive_count)
    if _can_encode_in_place(scan, summary, encodings):
        stored_scan = _encode_in_place(engine, scan, summary, node, encodings)
    else:
        _store_rows(engine, scan, summary, node, encoded_sql)
        stored_scan = scan
    node = replace(node, clustered_columns=_find_clustered_columns(engine, node))
    if has_key:
        return node, stored_scan
    # `_can_defer_merge` has counted the repeats of a staged table. A source is slower to read.
    is_counted = scan.staged_columns is not None or scan.weight == UNIT_WEIGHT
    if not is_counted and _has_many_repeats(engine, node, node.name, node.column_names):
        return set_row_count(node, _merge_repeats(engine, node)), stored_scan
    return _defer_merge(engine, node), stored_scan


def _can_encode_in_place(
    scan: TableScan, summary: WeightSummary, encodings: Mapping[str, LabelCodes]
) -> bool:
    """Return whether `scan` is staged, and storing it neither drops a row nor joins a table.

    Most columns must hold codes already, since DuckDB rewrites a column in one thread.
    """
    return (
        scan.staged_columns is not None
        and len({*scan.staged_columns.values()}) == len(encodings)
        and 2 * len(scan.coded) >= len(encodings)
        and summary.positive_count == summary.row_count
        and not any(encoding.table for encoding in encodings.values())
    )


def _encode_in_place(
    engine: Engine,
    scan: TableScan,
    summary: WeightSummary,
    node: StoredTable,
    encodings: Mapping[str, LabelCodes],
) -> TableScan:
    """Turn the staged table of `scan` into `node`, and return a scan of that.

    Only the weights and the integer labels are rewritten. Columns of 32-bit codes are not read.
    """
    backend, columns, total = engine.backend, scan.staged_columns or {}, float(summary.total)
    retained = {*columns.values(), scan.weight}
    types = {row[0]: row[1] for row in backend.execute(f"DESCRIBE {scan.source}")}
    changes = [t"DROP COLUMN {name}" for name in types if name not in retained]
    for (variable, column), name in zip(columns.items(), node.column_names, strict=True):
        if variable not in scan.coded or types[column] != "INTEGER":
            code, _ = encodings[variable].build_lookup(column, "")
            changes.append(t"ALTER {column} TYPE INTEGER USING {code}")
        changes.append(t"RENAME {column} TO {name}")
    changes.append(
        t"ADD COLUMN p DOUBLE DEFAULT {1 / total}"
        if scan.weight == UNIT_WEIGHT
        else t"ALTER p TYPE DOUBLE USING p / {total}"
    )
    for change in [*changes, t"RENAME TO {node.name}"]:
        backend.execute(render_sql(t"ALTER TABLE temp.{scan.source} {change}"))
    engine.register_table(node)
    labels = dict(zip(columns, node.column_names, strict=True))
    return TableScan(scan.name, scan.name_hint, node.name, labels, render_sql(t"p * {total}"))


def _build_encoding_sql(
    scan: TableScan, encodings: Mapping[str, LabelCodes], names: list[str]
) -> str:
    """Return a subquery of the codes of the rows of `scan`, under `names`, and their weight `p`."""
    labels = [t"{label} AS l{i}" for i, label in enumerate(scan.labels.values())]
    tables = [t"(SELECT {[*labels, t'{scan.weight} AS p']} FROM {scan.source}) AS s"]
    codes: list[Template] = []
    for i, (encoding, name) in enumerate(zip(encodings.values(), names, strict=True)):
        code, condition = encoding.build_lookup(f"s.l{i}", f"d{i}")
        codes.append(t"{code} AS {name}")
        if encoding.table:
            tables.append(t"JOIN {encoding.table.name} AS d{i} ON {condition}")
    return render_sql(
        t"(SELECT {[*codes, 's.p']} FROM {join_sql(' ', tables)} WHERE s.p > 0) AS encoded"
    )


def _store_rows(
    engine: Engine, scan: TableScan, summary: WeightSummary, node: StoredTable, encoded_sql: str
) -> None:
    """Store each row of `encoded_sql` as a row of `node`."""
    backend, keys, total = engine.backend, node.column_names, float(summary.total)
    if scan.weight == UNIT_WEIGHT and keys:
        select = render_sql(t"SELECT {keys} FROM {encoded_sql}")
        backend.create_uniform_table(node.name, keys, select, 1 / total)
        # DuckDB answers this from the table's statistics.
        aggregate, expected = "count(*)", summary.positive_count
    else:
        select = render_sql(t"SELECT {keys}, p / {total} AS p FROM {encoded_sql}")
        backend.create_table(node.name, select, large=True)
        aggregate, expected = "sum(p)", 1
    engine.register_table(node)
    _check_unchanged(engine, scan, node, aggregate, expected)


def _find_clustered_columns(engine: Engine, node: StoredTable) -> tuple[int, ...]:
    """Return the indices of the large keys whose row groups span at most a few key ranges."""
    range_size = get_config().key_range_size
    indices = [i for i, column in enumerate(node.columns) if column.domain.size > 2 * range_size]
    if not (indices and engine.backend.supports_join_hints):
        return ()
    keys = [node.column_names[index] for index in indices]
    spans = [t"max({key}) - min({key}) AS {key}" for key in keys]
    window_rows = range_size // _RANGE_SIZE_PER_WINDOW_ROW
    starts = (int(node.row_count) * i // _WINDOW_COUNT for i in range(_WINDOW_COUNT))
    windows = (
        t"SELECT {spans} FROM {node.name} WHERE rowid BETWEEN {start} AND {start + window_rows}"
        for start in starts
    )
    medians = [t"median({key})" for key in keys]
    (median_spans,) = engine.backend.execute(
        render_sql(t"SELECT {medians} FROM ({join_sql(' UNION ALL ', windows)})")
    )
    max_span = _MAX_CLUSTERED_CODES_PER_ROW * window_rows
    return tuple(i for i, span in zip(indices, median_spans, strict=True) if span <= max_span)


def _check_unchanged(
    engine: Engine, scan: TableScan, node: StoredTable, aggregate: str, expected: int
) -> None:
    """Raise unless `aggregate` has the `expected` value over the rows whose labels were known."""
    conditions = [t"{name} IS NOT NULL" for name in node.column_names]
    is_known = join_sql(" AND ", conditions or ["true"])
    ((actual,),) = engine.backend.execute(
        render_sql(t"SELECT {aggregate} FROM {node.name} WHERE {is_known}")
    )
    # The rounding errors of a billion equal summands add up.
    tolerance = 1e-8 + 2 * node.row_count * sys.float_info.epsilon
    if not abs((actual or 0) - expected) < tolerance:
        raise InputError(f"{scan.name} changed while it was being read.", "Load a copy of it.")


def is_dense_table(domains: Iterable[Domain], row_count: float, *, is_weighted: bool) -> bool:
    """Return whether a table has so few possible cells that its rows are merged while loading."""
    # The exact row count shows whether a table is full, or has weighted records in dense cells.
    max_cell_count = row_count * (SPARSE_CELLS_PER_ROW if is_weighted else 1)
    return math.prod(domain.size for domain in domains) <= max_cell_count


def _can_defer_merge(engine: Engine, scan: TableScan, node: StoredTable) -> bool:
    """Return whether `node` is sparse, and few rows of `scan` are estimated to repeat."""
    domains = [column.domain for column in node.columns]
    if not engine.backend.supports_table_replacement or is_dense_table(
        domains, node.row_count, is_weighted=scan.weight != UNIT_WEIGHT
    ):
        return False
    if scan.staged_columns is not None and scan.weight != UNIT_WEIGHT:
        return not _has_many_repeats(engine, node, scan.source, scan.labels.values())
    prefix = (
        t"SELECT hash({list(scan.labels.values())}) AS row_hash FROM {scan.source} "
        t"WHERE {scan.weight} > 0 LIMIT {get_config().repeat_sample_rows}"
    )
    ((sample_size, distinct_count),) = engine.backend.execute(
        render_sql(t"SELECT count(*), count(DISTINCT row_hash) FROM ({prefix})")
    )
    # If each row occurs r times, a random sample has about this many repeats times r - 1.
    pair_count = sample_size**2 / (2 * node.row_count)
    return bool(sample_size - distinct_count < pair_count * (MIN_MERGE_RATIO - 1))


def _has_many_repeats(engine: Engine, node: StoredTable, source: str, keys: Iterable[str]) -> bool:
    """Also count the repeats that are far apart, since they tell weighted records from cells."""
    ((distinct_count,),) = engine.backend.execute(
        render_sql(t"SELECT approx_count_distinct(hash({[*keys]})) FROM {source}")
    )
    return bool(distinct_count * MIN_MERGE_RATIO < node.row_count)


def _defer_merge(engine: Engine, node: StoredTable) -> StoredTable:
    """Return `node` so that its repeats are summed when a query first needs distinct rows."""
    is_merged = False

    def merge_rows() -> None:
        nonlocal is_merged
        if not is_merged:
            _merge_repeats(engine, node)
            # A rollback would restore the repeats.
            is_merged = not engine.backend.is_in_transaction()

    return replace(node, merge_rows=merge_rows)


def _merge_repeats(engine: Engine, node: StoredTable) -> int:
    """Sum the repeated rows of `node` in place, and return its new row count."""
    with engine.lock_backend() as backend, backend.expect_long_queries():
        select = build_deduplication_sql(node, 1, node.name)
        if node.clustered_columns:
            select += f" ORDER BY {node.column_names[node.clustered_columns[0]]} ASC"
        return backend.create_table(node.name, select, large=True)
