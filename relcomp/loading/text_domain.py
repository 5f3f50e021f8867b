"""The domain of a large text key, whose labels stay in DuckDB."""

from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.labels.column_ops import combine_chunks
from relcomp.labels.domain import STRING_DTYPE, Domain
from relcomp.labels.remote_domain import RemoteDomain
from relcomp.loading.database_domain import DatabaseDomain
from relcomp.sql.operators import build_filter, build_query
from relcomp.sql.steps import Step


class TextDomain(DatabaseDomain):
    """Sorted strings in `label_table`, which has the columns (code, label)."""

    label_table: Step

    def __init__(self, engine: Engine, label_table: Step, size: int, *, has_missing: bool) -> None:
        super().__init__(engine, "strings", STRING_DTYPE, size, has_missing=has_missing)
        self.label_table = label_table

    def get_decoded_domain(self) -> Domain:
        return _DecodedDomain(
            self._engine, self.label_table, self.size, has_missing=self.has_missing
        )

    def bisect_labels(self, value: Any, side: str) -> int:
        bisect = bisect_left if side == "left" else bisect_right
        return bisect(range(self.non_missing_count), value, key=self.get_label)

    def _append_missing(self) -> Domain:
        select = t"SELECT code, label FROM {self.label_table} UNION ALL SELECT {self.size}, NULL"
        table = build_filter("labels", self.label_table, select)
        return TextDomain(self._engine, table, self.size + 1, has_missing=True)

    def _query_labels(self, codes: NDArray[np.integer[Any]]) -> pa.Array:
        if not len(codes):
            return pa.nulls(0, self.dtype)
        condition = t"code BETWEEN {codes[0]} AND {codes[-1]}"
        if codes[-1] - codes[0] + 1 > len(codes):
            table = build_table_from_arrow(self._engine, "codes", pa.table({"code": codes}))
            condition += t" AND code IN (SELECT code FROM {table})"
        select = t"SELECT label FROM {self.label_table} WHERE {condition} ORDER BY code ASC"
        step = build_query("labels", select, row_count=len(codes), max_rows=len(codes))
        return combine_chunks(self._engine.fetch_rows(step)[0].cast(self.dtype))


class _DecodedDomain(TextDomain):
    """The domain of a column that a query has decoded, as on Spark."""

    has_local_labels = False
    decode_column = RemoteDomain.decode_column
