"""The `RowSampler` for tables that are loaded in SQL, on DuckDB and on Spark."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from string.templatelib import Template
from typing import Any

import pyarrow as pa

from relcomp.engine.engine import Engine
from relcomp.labels.column_ops import Column
from relcomp.loading.sql_scan import TableScan, WeightSummary
from relcomp.sql.templates import join_sql, render_sql
from relcomp.totals.repeated_codes import COPY_COUNTS, LabelClass
from relcomp.totals.row_sampler import (
    LabelShare,
    RowSample,
    compute_sample_size,
    find_label_quantile,
)
from relcomp.totals.screening import MAX_UNSCREENED_ROWS

_HEAVY_ROW_COUNT = 100


class SqlSampler:
    """Samples `scan`, whose label columns are the SQL expressions `columns`.

    Its prefix has `MAX_UNSCREENED_ROWS` rows, and no other result is much larger.
    """

    def __init__(
        self, engine: Engine, scan: TableScan, columns: Sequence[str], summary: WeightSummary
    ) -> None:
        self._engine = engine
        self._scan = scan
        self._columns = list(columns)
        self.row_count = summary.row_count
        self.total_weight = summary.total
        self.min_weight = summary.min_weight if summary.positive_count == self.row_count else 0.0

    def read_prefix(self) -> RowSample:
        return self._fetch_rows(t"LIMIT {MAX_UNSCREENED_ROWS}")

    def read_heavy_rows(self) -> RowSample:
        return self._heavy_rows

    def read_random_rows(self) -> Sequence[Column]:
        return self._random_columns

    def read_slice(self, label_shares: Mapping[int, float]) -> RowSample:
        conditions = [
            self._build_condition(i, "<=", find_label_quantile(self._random_columns[i], share))
            for i, share in label_shares.items()
        ]
        return self._fetch_sorted_rows(join_sql(" AND ", conditions or ["true"]))

    def measure_top_labels(self, column_indices: Sequence[int]) -> list[LabelShare]:
        aggregates = []
        for index in column_indices:
            is_top = self._build_condition(index, "=", self._heavy_rows.columns[index][0])
            top_weight = t"CASE WHEN {is_top} THEN {self._scan.weight} END"
            aggregates += [t"sum({top_weight})", t"count({top_weight})"]
        (row,) = self._execute_query(t"SELECT {aggregates} FROM {self._scan.source}")
        return [
            LabelShare((weight or 0) / self.total_weight, count / self.row_count)
            for weight, count in zip(row[::2], row[1::2], strict=True)
        ]

    def read_heaviest_labels(self, column_index: int, count: int) -> list[tuple[Any, float]]:
        return self._execute_query(
            t"SELECT {self._columns[column_index]}, sum({self._scan.weight}) "
            t"FROM {self._scan.source} GROUP BY 1 ORDER BY 2 DESC LIMIT {count}"
        )

    def count_label_classes(self, column_index: int, min_weight: float) -> list[LabelClass]:
        cells = (
            t"SELECT {self._columns[column_index]} AS label, {self._scan.weight} AS w, "
            t"count(*) AS n FROM {self._scan.source} GROUP BY 1, 2"
        )
        recurs = join_sql(" OR ", [t"max(n % {count} * w) = 0" for count in COPY_COUNTS])
        labels = (
            t"SELECT label, CAST(sum(n) AS BIGINT) AS row_count, ({recurs}) "
            t"AND sum(w) >= {min_weight} AS is_repeated FROM ({cells}) AS cells GROUP BY 1"
        )
        rows = self._execute_query(
            t"SELECT row_count, count(*), count(CASE WHEN is_repeated THEN 1 END), "
            t"min(CASE WHEN is_repeated THEN label END) FROM ({labels}) AS labels "
            t"GROUP BY 1 ORDER BY 1"
        )
        return [LabelClass(*row) for row in rows]

    @cached_property
    def _heavy_rows(self) -> RowSample:
        return self._fetch_rows(t"ORDER BY {self._scan.weight} DESC LIMIT {_HEAVY_ROW_COUNT}")

    @cached_property
    def _random_columns(self) -> Sequence[pa.ChunkedArray]:
        # Unlike a sampling clause, a hash of the labels selects the same rows in every run.
        modulus = -(-self.row_count // compute_sample_size(self.row_count))
        return self._fetch_sorted_rows(t"hash({self._columns}) % {modulus} = 0").columns

    def _build_condition(self, column_index: int, operator: str, label: pa.Scalar) -> Template:
        column, text = self._columns[column_index], str(label.as_py())
        if not label.is_valid:
            return t"{column} IS NULL"
        return t"false" if "\0" in text else t"{column} {operator} {text:literal}"

    def _fetch_sorted_rows(self, condition: Template) -> RowSample:
        limit = 3 * max(compute_sample_size(self.row_count), MAX_UNSCREENED_ROWS)
        return self._fetch_rows(t"WHERE {condition} ORDER BY {self._columns} LIMIT {limit}")

    def _fetch_rows(self, clauses: Template) -> RowSample:
        select_list = [*self._columns, self._scan.weight]
        sql = render_sql(t"SELECT {select_list} FROM {self._scan.source} {clauses}")
        with self._engine.lock_backend() as backend, backend.expect_long_queries():
            *columns, weights = backend.fetch_arrow(sql).columns
        return RowSample(columns, weights.to_numpy())

    def _execute_query(self, query: Template) -> list[tuple[Any, ...]]:
        with self._engine.lock_backend() as backend, backend.expect_long_queries():
            return backend.execute(render_sql(query))
