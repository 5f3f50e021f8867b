"""Indexed cells of a table, so that a NumPy vector can represent a column in SQL."""

import math
from collections.abc import Mapping
from copy import replace
from functools import cached_property

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask, fetch_factor_arrays, is_dense, ravel_codes
from relcomp.arrays.kernels import find_rows_by_cell
from relcomp.arrays.strategy import can_use_arrays
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.materialization import materialize_step
from relcomp.engine.uploads import CodeColumns, build_factor_from_arrays, build_index_column
from relcomp.labels.domain import Domain
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import get_weight_bounds, recode_factor
from relcomp.sql.steps import LogBounds, Query


def materialize_named_factor(engine: Engine, factor: Factor, name_hint: str) -> Factor:
    """Store `factor` as a table whose SQL name contains `name_hint`."""
    factor = join_factors([factor])
    step = factor.step
    return factor._replace(
        step=materialize_step(
            engine, replace(step, name=name_hint) if isinstance(step, Query) else step
        )
    )


def upload_log_weights(
    engine: Engine, name_hint: str, columns: CodeColumns, log_weights: FloatArray
) -> Factor:
    """Return a table of the distinct rows `columns`, weighted by exp(`log_weights`)."""
    low, high = float(log_weights.min()), float(log_weights.max())
    weight = LogBounds(low, high, logarithmic=max(-low, high) > get_config().max_log_weight)
    values = {weight.column: log_weights.copy() if weight.logarithmic else np.exp(log_weights)}
    return build_factor_from_arrays(engine, name_hint, columns, values, weight)


class Cells:
    """Distinct configurations, indexed from 0, each with a `target`.

    In a factor, the object itself is the variable that holds the cell index.
    """

    def __init__(self, engine: Engine, columns: CodeColumns, target: FloatArray) -> None:
        self.engine, self.columns, self.target = engine, columns, target
        self.variables, self.size = [str(variable) for variable in columns], len(target)

    @cached_property
    def _index_column(self) -> tuple[Domain, IntArray]:
        return build_index_column(self.size)

    @classmethod
    def from_table(cls, engine: Engine, table: Factor) -> Cells:
        """Fetch the rows of `table`, with their weights as targets."""
        domains = {variable: column.domain for variable, column in table.scope.items()}
        codes, weights = fetch_factor_arrays(engine, table, domains)
        return cls(engine, {v: (domain, codes[v]) for v, domain in domains.items()}, weights)

    @classmethod
    def create_grand_total(cls, engine: Engine, target: float = 1) -> Cells:
        """Return the single cell over no variables."""
        return cls(engine, {}, np.full(1, target, float))

    def argsort_by_label(self) -> IntArray:
        """Return the cell indices in label order, independent of the database's row order."""
        keys = [codes for _, codes in self.columns.values()]
        return np.lexsort(keys[::-1]) if keys else np.arange(self.size)

    def with_target(self, target: FloatArray) -> Cells:
        return Cells(self.engine, self.columns, target)

    def build_multiplier_table(
        self, log_weights: FloatArray, domains: Mapping[str, Domain]
    ) -> Factor:
        """Store a table of exp(`log_weights`) by cell, coded in `domains`."""
        table = upload_log_weights(self.engine, "multipliers", self.columns, log_weights)
        return materialize_named_factor(self.engine, recode_factor(table, domains), "multipliers")

    def build_index_table(self) -> Factor:
        """Return the relation between the labels and the cell indices."""
        return build_factor_from_arrays(
            self.engine, "cells", {**self.columns, self: self._index_column}
        )

    def build_label_table(self, selection: Mask) -> Factor:
        """Return the labels of the cells in `selection`."""
        return build_factor_from_arrays(self.engine, "cells", self.select_cells(selection).columns)

    def select_cells(self, selection: Mask | IntArray) -> Cells:
        columns = {v: (domain, codes[selection]) for v, (domain, codes) in self.columns.items()}
        return Cells(self.engine, columns, self.target[selection])

    def fetch_log_weights(self, table: Factor) -> FloatArray:
        """Fetch the log weights of a `table` keyed by cell index, with -inf for missing cells."""
        rows, weight = self.engine.fetch_rows(table.step, is_numeric=True), get_weight_bounds(table)
        indices, weights = (
            rows[name].to_numpy() for name in (*table.step.column_names, weight.column)
        )
        log_weights = np.full(self.size, -np.inf)
        log_weights[indices] = weights if weight.logarithmic else np.log(weights)
        return log_weights

    def upload_multipliers(self, log_weights: FloatArray) -> Factor:
        """Return a table of exp(`log_weights`), keyed by cell index."""
        return upload_log_weights(
            self.engine, "multipliers", {self: self._index_column}, log_weights
        )


def match_cells(cells: Cells, *others: Cells) -> list[IntArray]:
    """Return the natural join of `cells` and `others`, as a column of indices for each."""
    tables = cells, *others
    if not all(table.size for table in tables):
        return [np.zeros(0, np.intp)] * len(tables)
    if len(others) == 1 and (indices := _read_dense_indices(cells, others[0])) is not None:
        return [matched := np.flatnonzero(indices >= 0), indices.take(matched)]
    step = join_factors([table.build_index_table() for table in tables], tables, None).step
    rows = cells.engine.fetch_rows(step, is_numeric=True)
    return [rows[column].to_numpy() for column in step.column_names]


def _read_dense_indices(cells: Cells, table: Cells) -> IntArray | None:
    """Return the index in `table` of each of `cells`, or -1; or None unless `table` is dense."""
    if not (can_use_arrays(cells.engine) and table.columns.keys() <= cells.columns.keys()):
        return None
    columns = [cells.columns[variable] for variable in table.columns]
    # The code -1, of a label that `cells` lacks, has an extra entry on each axis.
    sizes = [domain.size + 1 for domain, _ in columns]
    if not is_dense(sizes, cells.size + table.size):
        return None
    table_codes = [
        domain.map_codes_to(cells.columns[variable][0]).take(codes) % size
        for (variable, (domain, codes)), size in zip(table.columns.items(), sizes, strict=True)
    ]
    return find_rows_by_cell(
        ravel_codes(table_codes, sizes, table.size),
        ravel_codes([codes for _, codes in columns], sizes, cells.size),
        math.prod(sizes),
    )
