"""Find the domain of a column in SQL, and the SQL that turns its labels into codes.

An encoder takes a SELECT of (label, is_used), where `is_used` marks the rows of positive weight.
"""

import re
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from string.templatelib import Template
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.table_loading import DomainUsage, build_stored_table, set_row_count
from relcomp.errors import RelcompError, TooLargeError
from relcomp.io.streaming.size_limits import compute_dictionary_bytes
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import encode_column
from relcomp.loading.bitmap_domain import BitmapDomain
from relcomp.loading.text_domain import TextDomain
from relcomp.sql.join_hints import MAX_INT32
from relcomp.sql.label_bitmaps import (
    BLOCK_SIZE,
    build_bit_sql,
    build_block_sql,
    build_lookup_sql,
    get_integer_type,
)
from relcomp.sql.steps import Step
from relcomp.sql.templates import render_sql

INTEGER_TYPES = r"U?(TINY|SMALL|BIG)INT|U?INTEGER"
_OFFSET_BYTES = 8  # of each string in an Arrow array
_USED_ROW_COUNT = "count(CASE WHEN is_used THEN 1 END)"
_bitmap_domains: weakref.WeakKeyDictionary[Engine, weakref.WeakSet[BitmapDomain]]
_bitmap_domains = weakref.WeakKeyDictionary()


def _build_table_lookup(label: str, alias: str) -> tuple[Template, Template]:
    return t"{alias}.code", t"{alias}.label IS NOT DISTINCT FROM {label}"


class LabelCodes(NamedTuple):
    """A variable's domain, and its encoding in SQL.

    `build_lookup` takes SQL for a label and the alias of `table`. It returns SQL for the code, and
    the condition that joins `table`, which by default has the columns (label, code). A label that
    is not in the domain matches no row, or has the code NULL.
    """

    usage: DomainUsage
    table: Step | None
    build_lookup: Callable[[str, str], tuple[Template, Template]] = _build_table_lookup


type LabelEncoder = Callable[[Engine, str], LabelCodes]


def build_label_counts_sql(rows_sql: str) -> str:
    """Return a SELECT of each `label` of `rows_sql`, and the number `n` of its used rows."""
    return render_sql(t"SELECT label, {_USED_ROW_COUNT} AS n FROM ({rows_sql}) AS t GROUP BY label")


def check_label_count(label_count: int) -> None:
    if label_count > MAX_INT32:
        raise TooLargeError(
            f"A variable has {label_count:,} labels, but a code must be below 2^31."
        )


def encode_known_codes(engine: Engine, rows_sql: str, domain: Domain) -> LabelCodes:
    """Encode a column whose labels are already codes of `domain`."""
    ((label_count, fanout),) = engine.backend.execute(
        f"SELECT count(*), max(n) FROM ({build_label_counts_sql(rows_sql)}) AS counts WHERE n > 0"
    )
    lookup = partial(_build_offset_lookup, domain, 0, domain.size - 1)
    return LabelCodes(DomainUsage(domain, label_count, fanout), None, lookup)


def encode_labels_locally(engine: Engine, rows_sql: str) -> LabelCodes:
    """Encode a column in DuckDB: integers through bitmaps, and few other labels through Python."""
    backend = engine.backend
    sql_type = backend.execute(f"DESCRIBE {rows_sql}")[0][1]
    if re.fullmatch(INTEGER_TYPES, sql_type) and (codes := _encode_integers(engine, rows_sql)):
        return codes
    if sql_type == "VARCHAR":
        return _encode_text(engine, rows_sql)
    return _fetch_and_encode(engine, build_label_counts_sql(rows_sql))


def _encode_text(engine: Engine, rows_sql: str) -> LabelCodes:
    """Encode strings in Python if their dictionary is small, and otherwise by sorting in SQL."""
    backend, counts = engine.backend, engine.generate_table_name("label_counts")
    size = backend.create_table(counts, build_label_counts_sql(rows_sql), large=True)
    try:
        ((byte_count, used_count, fanout, has_missing),) = backend.execute(
            "SELECT coalesce(sum(strlen(label)), 0), count(CASE WHEN n > 0 THEN 1 END), max(n), "
            f"count(label) < count(*) FROM {counts}"
        )
        if byte_count + _OFFSET_BYTES * size <= compute_dictionary_bytes(backend.memory_limit):
            return _fetch_and_encode(engine, f"SELECT label, n FROM {counts}")
        check_label_count(size)
        table = set_row_count(build_stored_table(engine, "labels", {}, None, size), size)
        backend.create_table(
            table.name,
            "SELECT CAST(row_number() OVER (ORDER BY label ASC NULLS LAST) - 1 AS INTEGER) "
            f"AS code, label FROM {counts}",
            large=True,
        )
        table = engine.register_table(table)
    finally:
        # After a failure inside a user's transaction, DuckDB rejects this statement too.
        with suppress(RelcompError):
            backend.drop_table(counts)
    domain = TextDomain(engine, table, size, has_missing=has_missing)
    return LabelCodes(DomainUsage(domain, used_count, fanout), table)


def _fetch_and_encode(engine: Engine, counts_sql: str) -> LabelCodes:
    backend = engine.backend
    label_counts = backend.fetch_arrow(counts_sql)
    domain, label_codes = encode_column(label_counts["label"])
    table = build_stored_table(engine, "encoding", {}, None, domain.size)
    backend.upload_table(
        table.name, pa.table({"label": label_counts["label"], "code": np.asarray(label_codes)})
    )
    usage = DomainUsage.from_counts(domain, label_counts["n"].to_numpy())
    return LabelCodes(usage, engine.register_table(table))


def _encode_integers(engine: Engine, rows_sql: str) -> LabelCodes | None:
    """Encode a column of integers, or return None if all its labels are missing."""
    backend, bit = engine.backend, build_bit_sql("label")
    table = build_stored_table(engine, "bitmaps", {}, None, 0)
    blocks = (
        t"SELECT {build_block_sql('label')} AS block, bit_or({bit}) AS bits, "
        t"bit_count(bit_or(CASE WHEN is_used THEN {bit} END)) AS used_count, "
        t"{_USED_ROW_COUNT} AS row_count FROM ({rows_sql}) AS t GROUP BY 1"
    )
    running_count = t"sum(bit_count(bits)) OVER (ORDER BY block ASC ROWS UNBOUNDED PRECEDING)"
    first_code = t"TRY_CAST({running_count} - bit_count(bits) AS INTEGER)"
    block_count = backend.create_table(
        table.name, render_sql(t"SELECT *, {first_code} AS first_code FROM ({blocks})")
    )
    table = engine.register_table(set_row_count(table, block_count))
    # No label of a block has more rows than it would if each of the others had one.
    ((size, used_count, fanout, has_missing, first_block, last_block),) = backend.execute(
        "SELECT sum(bit_count(bits)), sum(used_count), max(row_count - used_count + 1), "
        f"count(block) < count(*), min(block), max(block) FROM {table.name}"
    )
    if first_block is None:
        return None
    check_label_count(size)
    bits = dict(
        backend.execute(
            f"SELECT block, bits FROM {table.name} WHERE block IN ({first_block}, {last_block})"
        )
    )
    low = first_block * BLOCK_SIZE + (bits[first_block] & -bits[first_block]).bit_length() - 1
    high = last_block * BLOCK_SIZE + bits[last_block].bit_length() - 1
    keys = BitmapDomain(engine, table, size, (low, high), has_missing=has_missing)
    is_small = size <= get_config().max_fetched_integer_labels
    usage = DomainUsage(
        keys.to_local() if is_small else _intern_bitmap_domain(engine, keys), used_count, fanout
    )
    if keys.is_dense:
        return LabelCodes(usage, None, partial(_build_offset_lookup, usage.domain, low, high))
    return LabelCodes(usage, table, partial(build_lookup_sql, usage.domain))


def _intern_bitmap_domain(engine: Engine, domain: BitmapDomain) -> BitmapDomain:
    """Return the engine's domain with the same labels, so that their columns join on codes."""
    known_domains = _bitmap_domains.setdefault(engine, weakref.WeakSet())
    for known in list(known_domains):
        has_same_extent = (known.size, known.low, known.high) == (
            domain.size,
            domain.low,
            domain.high,
        )
        if has_same_extent and domain.is_subset_of(known):
            return known
    # A rollback would drop the bitmaps.
    if not engine.backend.is_in_transaction():
        known_domains.add(domain)
    return domain


def _build_offset_lookup(
    domain: Domain, low: int, high: int, label: str, _alias: str
) -> tuple[Template, Template]:
    """Encode the integers from `low` to `high`, and NULL as the last code of `domain`."""
    integer = get_integer_type(domain.dtype)
    offset = t"CAST({label} AS {integer}) - CAST({low} AS {integer})"
    missing = t" WHEN {label} IS NULL THEN {domain.size - 1}" if domain.has_missing else t""
    is_known = t"{label} BETWEEN {low} AND {high}"
    return t"CASE WHEN {is_known} THEN CAST({offset} AS INTEGER){missing} END", t"true"
