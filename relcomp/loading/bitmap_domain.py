"""The domain of a large integer key, whose labels stay in DuckDB (see `sql.label_bitmaps`)."""

import math
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.labels.domain import Domain, iter_blocks
from relcomp.loading.database_domain import DatabaseDomain
from relcomp.sql.label_bitmaps import BLOCK_SHIFT, BLOCK_SIZE, build_expansion_sql, build_rank_sql
from relcomp.sql.operators import build_filter, build_query
from relcomp.sql.steps import Step

# The bitmaps that are unpacked at a time, so that their bits fit the CPU cache.
_EXPANDED_BITMAP_COUNT = 2_048


class BitmapDomain(DatabaseDomain):
    """Integer labels from `low` to `high`."""

    bitmaps: Step

    def __init__(
        self,
        engine: Engine,
        bitmaps: Step,
        size: int,
        bounds: tuple[int, int],
        *,
        has_missing: bool,
    ) -> None:
        self.low, self.high = bounds
        dtype = pa.int64() if self.high < 2**63 else pa.uint64()
        super().__init__(engine, "integers", dtype, size, has_missing=has_missing)
        self.bitmaps = bitmaps

    @property
    def is_dense(self) -> bool:
        """Whether every integer from `low` to `high` is a label."""
        return self.high - self.low + 1 == self.non_missing_count

    def bisect_labels(self, value: Any, side: str) -> int:
        if not self.low <= value <= self.high:
            return 0 if value < self.low else self.non_missing_count
        bound = math.ceil(value) if side == "left" else math.floor(value) + 1
        block, bit_index = divmod(bound, BLOCK_SIZE)
        rank = build_rank_sql(t"CAST({1 << bit_index} AS UBIGINT)", "b")
        return self._fetch_integer(
            t"SELECT max(CASE WHEN block = {block} THEN {rank} "
            t"ELSE first_code + bit_count(bits) END) FROM {self.bitmaps} AS b "
            t"WHERE block <= {block}"
        )

    def _count_shared_labels(self, other: Domain) -> int:
        if other.bitmaps is None:
            return super()._count_shared_labels(other)
        return self._fetch_integer(
            t"SELECT coalesce(sum(bit_count(a.bits & b.bits)), 0) FROM {self.bitmaps} AS a "
            t"JOIN {other.bitmaps} AS b ON a.block IS NOT DISTINCT FROM b.block"
        )

    def _append_missing(self) -> Domain:
        select = (
            t"SELECT block, bits, first_code FROM {self.bitmaps}\n"
            t"UNION ALL SELECT NULL, CAST(1 AS UBIGINT), {self.size}"
        )
        bitmaps = build_filter("bitmaps", self.bitmaps, select)
        return BitmapDomain(
            self._engine, bitmaps, self.size + 1, (self.low, self.high), has_missing=True
        )

    def _query_labels(self, codes: NDArray[np.integer[Any]]) -> pa.Array:
        has_missing = bool(len(codes)) and codes[-1] == self.non_missing_count
        codes = codes[:-1] if has_missing else codes
        dtype = np.dtype(str(self.dtype))
        if self.is_dense or not len(codes):
            values = codes.astype(dtype) + dtype.type(self.low)
        elif codes[-1] - codes[0] + 1 == len(codes):
            values = self._expand_bitmaps(int(codes[0]), len(codes), dtype)
        else:
            expansion = build_expansion_sql(self, range(codes[0], codes[-1] + 1))
            table = build_table_from_arrow(self._engine, "codes", pa.table({"code": codes}))
            select = t"SELECT label FROM ({expansion}) WHERE code IN (SELECT code FROM {table})"
            values = np.sort(self._engine.fetch_rows(build_query("labels", select))[0].to_numpy())
        labels = pa.array(values, self.dtype)
        return pa.concat_arrays([labels, pa.nulls(1, self.dtype)]) if has_missing else labels

    def _expand_bitmaps(self, start: int, count: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        """Return `count` labels from the code `start`. SQL would take five times as long."""
        select = (
            t"SELECT block, bits, first_code FROM {self.bitmaps} "
            t"WHERE first_code + bit_count(bits) > {start} AND first_code < {start + count} "
            t"ORDER BY first_code ASC"
        )
        rows = self._engine.fetch_rows(build_query("bitmaps", select))
        blocks, bits, first_codes = (column.to_numpy() for column in rows.columns)
        values = np.repeat(blocks.astype(dtype) << BLOCK_SHIFT, np.bitwise_count(bits))
        for part in iter_blocks(len(bits), _EXPANDED_BITMAP_COUNT):
            is_set = np.unpackbits(bits[part].astype("<u8").view(np.uint8), bitorder="little")
            bit_indices = (np.flatnonzero(is_set.view(bool)) & BLOCK_SIZE - 1).view(dtype)
            offset = first_codes[part.start] - first_codes[0]
            values[offset : offset + len(bit_indices)] |= bit_indices
        return values[start - first_codes[0] :][:count]
