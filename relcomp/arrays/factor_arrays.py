"""A factor's rows as NumPy arrays."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays.array_types import FloatArray, IntArray, Lookup, Mask
from relcomp.arrays.kernels import (
    gather_values,
    is_dense,
    multiply_lookups,
    ravel_codes,
    sum_product,
)
from relcomp.engine.engine import Engine
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.steps import ConditionalStep, Reweighting, Step, StoredTable


class FactorArrays(NamedTuple):
    """A table's rows, as an array of codes for each variable and an array of weights."""

    codes: dict[Variable, IntArray]
    weights: FloatArray

    def filter_rows(self, mask: Mask) -> FactorArrays:
        indices = np.flatnonzero(mask)
        return FactorArrays(
            {v: c.take(indices) for v, c in self.codes.items()}, self.weights.take(indices)
        )


def fetch_factor_arrays(
    engine: Engine, factor: Factor, domains: Mapping[Variable, Domain]
) -> FactorArrays:
    """Return the rows of `factor`, coded in `domains`.

    A row with a label that `domains` lack gets code 0 and weight 0.
    """
    factor = join_factors([factor]) if factor.filters else factor
    columns, weights, lookups = _evaluate_step(engine, factor.step)
    codes = dict(zip(factor.variables, columns, strict=True))
    if factor.power != 1:
        weights, lookups = multiply_lookups(weights, lookups) ** factor.power, []
    for variable, column in factor.scope.items():
        if column.domain is not domains[variable]:
            code_map = column.domain.map_codes_to(domains[variable])
            codes[variable] = gather_values(code_map, codes[variable])
            if code_map.min() < 0:
                weights = weights * (codes[variable] >= 0)
                codes[variable] = np.maximum(codes[variable], 0)
    return FactorArrays(codes, multiply_lookups(weights, lookups))


def _evaluate_step(engine: Engine, step: Step) -> tuple[list[IntArray], FloatArray, list[Lookup]]:
    """Return the columns of `step`, its weights, and lookups that must still multiply them.

    A step that only reweights an in-memory table runs no SQL.
    """
    if isinstance(step, Reweighting) and step.multiplier:
        columns, weights, lookups = _evaluate_step(engine, step.inputs[0])
        return columns, weights * step.multiplier, lookups
    if isinstance(step, ConditionalStep):
        sizes = [step.columns[index].domain.size for index in step.given]
        if is_dense(sizes, step.max_rows):
            columns, weights, lookups = _evaluate_step(engine, step.inputs[0])
            cells = ravel_codes([columns[i] for i in step.given], sizes, len(weights))
            sums = sum_product(weights, lookups, cells, math.prod(sizes))
            return columns, weights, [*lookups, (1 / np.where(sums, sums, 1), cells)]
    table: pa.Table | None = step.load_rows() if isinstance(step, StoredTable) else None
    if table is None:
        table = engine.fetch_rows(step, is_numeric=True)
    columns = [table[name].to_numpy() for name in step.column_names]
    if step.weight is None:
        return columns, np.ones(table.num_rows), []
    weights = table[step.weight.column].to_numpy()
    return columns, np.exp(weights) if step.weight.logarithmic else weights, []
