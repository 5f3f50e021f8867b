"""Load label columns and weights as a table of distinct code rows with positive probabilities."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import TABLE_OVERHEAD_BYTES
from relcomp.engine.progress import show_progress
from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError
from relcomp.labels.column_ops import count_codes
from relcomp.labels.domain import Domain, iter_blocks
from relcomp.labels.encoding import EncodedColumn, encode_column
from relcomp.lazy_imports import pd
from relcomp.sql.steps import Column, Lease, LogBounds, StoredTable
from relcomp.sql.syntax import generate_column_names
from relcomp.sql.templates import render_sql

type Weights = NDArray[np.float64]


class LoadedTable(NamedTuple):
    node: StoredTable
    total: float


class DomainUsage(NamedTuple):
    """The number of distinct labels in a column, and the maximum number of rows per label."""

    domain: Domain
    label_count: int
    fanout: int

    @classmethod
    def from_counts(cls, domain: Domain, counts: NDArray[np.integer[Any]]) -> DomainUsage:
        return cls(domain, int(np.count_nonzero(counts)), int(counts.max(initial=0)))


def encode_columns(
    name: str, columns: Mapping[str, pa.ChunkedArray | pd.Series[Any]]
) -> dict[str, EncodedColumn]:
    """Encode `columns`, in parallel if they are long. `name` is their table's, for messages."""
    with show_progress(f"Loading {name}", len(columns)) as progress_bar:

        def encode_variable(variable: str) -> EncodedColumn:
            encoded = encode_column(columns[variable], f"Column {variable!r} of {name}")
            progress_bar.update()
            return encoded

        row_count = max(map(len, columns.values()), default=0)
        encoded_columns = map_in_threads(encode_variable, list(columns), row_count)
        return dict(zip(columns, encoded_columns, strict=True))


def load_table(
    engine: Engine,
    name: str,
    name_hint: str,
    columns: Mapping[str, EncodedColumn],
    weights: Weights,
) -> LoadedTable:
    """Store a distribution. `weights` must be finite, non-negative and not all zero.

    Error messages use `name`, and the table's SQL name is derived from `name_hint`.
    """
    is_positive = weights > 0
    if not is_positive.all():
        columns = {
            v: EncodedColumn(domain, codes[is_positive]) for v, (domain, codes) in columns.items()
        }
        weights = weights[is_positive]
    with np.errstate(over="ignore"):
        total = float(weights.sum())
    weight_bounds = compute_weight_bounds(name, float(weights.min()), total)
    tasks: list[Callable[[], Any]] = [
        partial(_may_have_duplicates, list(columns.values()), len(weights)),
        partial(np.divide, weights, total),
        *(partial(count_codes, codes, domain.size) for domain, codes in columns.values()),
    ]
    may_have_duplicates, probabilities, *code_counts = map_in_threads(
        operator.call, tasks, len(weights)
    )
    counts = {
        v: (column.domain, n) for (v, column), n in zip(columns.items(), code_counts, strict=True)
    }
    node = build_table_from_counts(engine, name_hint, counts, weight_bounds, len(weights))
    code_columns = dict(
        zip(node.column_names, (codes for _, codes in columns.values()), strict=True)
    )
    if not may_have_duplicates:
        return LoadedTable(defer_upload(node, pa.table(code_columns | {"p": probabilities})), total)
    with engine.lock_backend() as backend:
        row_count = backend.upload_table(
            node.name,
            pa.table(code_columns | {"p": weights}),
            partial(build_deduplication_sql, node, total),
        )
        return LoadedTable(engine.register_table(set_row_count(node, row_count)), total)


def compute_weight_bounds(name: str, min_weight: float, total: float) -> LogBounds:
    """Return the bounds of the normalised weights. Raise if `min_weight / total` underflows."""
    if not min_weight / total >= np.finfo(float).tiny:
        raise InputError(
            f"The weights of {name} run from {min_weight:g} to a total of {total:g}, which "
            "exceeds the range of double precision.",
            "Rescale them, or drop the smallest.",
        )
    return LogBounds(math.log(min_weight / total), 0.0)


def build_table_from_counts(
    engine: Engine,
    name_hint: str,
    counts: Mapping[str, tuple[Domain, NDArray[np.integer[Any]]]],
    weight: LogBounds | None,
    row_count: int,
) -> StoredTable:
    """Build the step of a new table, from each variable's domain and row count per code."""
    usage = {
        variable: DomainUsage.from_counts(domain, code_counts)
        for variable, (domain, code_counts) in counts.items()
    }
    return build_stored_table(engine, name_hint, usage, weight, row_count)


def build_stored_table(
    engine: Engine,
    name_hint: str,
    usage: Mapping[str, DomainUsage],
    weight: LogBounds | None,
    row_count: int,
) -> StoredTable:
    columns = tuple(
        Column(variable, sql, *column_usage)
        for (variable, column_usage), sql in zip(
            usage.items(), generate_column_names(usage), strict=True
        )
    )
    name = engine.generate_table_name(name_hint)
    return StoredTable(
        name=name,
        columns=columns,
        weight=weight,
        row_count=row_count,
        max_rows=row_count,
        owners=(Lease(),),
        has_exact_cardinalities=True,
    )


def set_row_count(node: StoredTable, row_count: int, **changes: Any) -> StoredTable:
    """Return a copy of `node` with its exact number of distinct rows, and further `changes`."""
    is_full = row_count == math.prod(column.domain.size for column in node.columns)
    return replace(node, row_count=row_count, max_rows=row_count, is_full=is_full, **changes)


def defer_upload(node: StoredTable, rows: pa.Table) -> StoredTable:
    """Return a copy of `node` whose distinct `rows` are uploaded when a query first reads it."""
    buffer: list[pa.Table | None] = [rows]

    def release_buffer() -> None:
        # A buffer smaller than a table's overhead is retained, for the array strategies to read.
        if byte_count > TABLE_OVERHEAD_BYTES:
            buffer[0] = None

    byte_count = rows.get_total_buffer_size()
    return set_row_count(node, rows.num_rows, load_rows=lambda: buffer[0], on_upload=release_buffer)


def build_deduplication_sql(node: StoredTable, total: float, source: str) -> str:
    """Return a SELECT that sums the duplicate rows of `source` and divides `p` by `total`."""
    keys, total = node.column_names, float(total)
    if any(column.fanout == 1 for column in node.columns):
        return render_sql(t"SELECT {keys}, p / {total} AS p FROM {source}")
    select_list = [*keys, t"sum(p) / {total} AS p"]
    group_clause = t" GROUP BY {keys}" if keys else ""
    return render_sql(t"SELECT {select_list} FROM {source}{group_clause}")


def _may_have_duplicates(columns: Sequence[EncodedColumn], row_count: int) -> bool:
    """Return False only if all rows differ. Sorting a packed key is cheaper than grouping."""
    if row_count > math.prod(domain.size for domain, _ in columns):
        return True
    # An odd multiplier loses no column when the key overflows and acts as a hash.
    sizes = [domain.size | 1 for domain, _ in columns]
    dtype = np.uint32 if math.prod(sizes) < 2**32 else np.uint64
    packed_keys: NDArray[np.unsignedinteger[Any]] = np.zeros(row_count, dtype)
    for block in iter_blocks(row_count):
        key = packed_keys[block]
        for size, (_, codes) in zip(sizes, columns, strict=True):
            key *= size
            key += codes[block].view(np.uint32)
    packed_keys.sort()
    return bool((packed_keys[1:] == packed_keys[:-1]).any())
