"""The potential of a large cluster, which avoids passes over its rows.

Most factors of a large table are on one or two axes: the divisor of its conditional, and the
messages of its neighbours. They stay vectors, called *scales*, so calibration writes no new weight
and each message is one sparse matrix-vector product. A factor on the axis of the sum is applied
after the sum, so a message that enters and leaves on the same axis reads no row.
"""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, partial
from itertools import starmap

import numpy as np

from relcomp.arrays.array_types import FloatArray, IntArray
from relcomp.arrays.factor_arrays import FactorArrays, fetch_factor_arrays
from relcomp.arrays.kernels import find_min_positive, is_dense, multiply_in_place, sum_product
from relcomp.arrays.potentials import (
    Axis,
    AxisFactor,
    RowIndex,
    RowPotential,
    is_mostly_zero,
    merge_factors,
)
from relcomp.arrays.sorted_matrix import SortedMatrix, estimate_sorted_bytes, is_sorted
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.thread_pool import map_partitions
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.steps import ConditionalStep

# The scans of a cluster that does not use SciPy yet must pay for importing it, which takes as long
# as sorting this many rows.
SCIPY_IMPORT_SORTED_ROWS = 3_000_000
# Broadcasting a factor to an axis costs less than gathering it only within these limits.
MAX_BROADCAST_VARIABLES, MIN_ROWS_PER_BROADCAST_CELL = 4, 2

# Requests further bytes from the memory budget, and returns whether they are granted.
type ReserveMemory = Callable[[int], bool]


class FactoredPotential(RowPotential):
    """The weights of the rows times `scales`, which are on at most two axes.

    It caches its marginals on stored axes. If it is given `reserve_memory`, it also caches a sorted
    copy of its rows for each pair of axes that it often sums between.
    """

    def __init__(
        self,
        index: RowIndex,
        weights: FloatArray,
        scales: dict[Axis, FloatArray] | None = None,
        marginals: dict[Axis, FloatArray] | None = None,
    ) -> None:
        super().__init__(index, weights)
        self.scales = scales or {}
        self.reserve_memory: ReserveMemory = lambda _: False
        self._marginals = marginals or {}
        self._scan_counts = Counter[tuple[Axis, Axis]]()
        self._matrices: dict[tuple[Axis, Axis], SortedMatrix] = {}
        self._get_min_weight = cache(partial(find_min_positive, weights))
        self._scaled: FactoredPotential | None = None

    def multiply_factors(self, factors: Sequence[AxisFactor]) -> FactoredPotential:
        merged = {a: values for a, values in merge_factors(factors).items() if (values != 1).any()}
        if not merged:
            return self
        marginals = {
            axis: self._marginals[axis] * values
            for axis, values in merged.items()
            if len(merged) == 1 and axis in self._marginals
        }
        scales = merge_factors([*self.scales.items(), *merged.items()])
        product = FactoredPotential(self.index, self.weights, scales, marginals)
        return product if len(scales) <= 2 else product._apply_scales()

    def normalize_within(self, axis: Axis) -> RowPotential:
        conditional = super().normalize_within(axis)
        assert isinstance(conditional, FactoredPotential)
        # Without rounding errors, multiplying the neighbour by this marginal can be skipped.
        conditional._marginals[axis] = (self.sum_by_axis(axis) > 0).astype(float)
        return conditional

    def sum_by_axis(self, axis: Axis, factors: Sequence[AxisFactor] = ()) -> FloatArray:
        inputs = merge_factors(factors)
        if axis == () and (axes := [a for a in (*inputs, *self._marginals, *self.index) if a]):
            return self.sum_by_axis(axes[0], factors).sum(keepdims=True)
        if inputs.keys() - {axis} or axis not in self.index:
            return self._scan_rows(axis, inputs)
        if (marginal := self._marginals.get(axis)) is None:
            marginal = self._marginals[axis] = self._scan_rows(axis, {})
        return marginal * inputs[axis] if inputs else marginal

    def compute_message(
        self, axis: Axis, factors: Sequence[AxisFactor], multipliers: FloatArray
    ) -> FloatArray:
        return self.sum_by_axis(axis, [*factors, (axis, multipliers)])

    def sort_both_ways(self) -> None:
        """Cache both matrices of a potential of two variables, if the memory is granted."""
        if len(self.variables) == 2:
            first, second = ((variable,) for variable in self.variables)
            self._cache_scaled_rows()._sort_rows([(first, second), (second, first)])

    def to_rows(self) -> RowPotential:
        return self._scaled or (self._apply_scales() if self.scales else self)

    def list_arrays(self) -> list[FloatArray | IntArray]:
        return [*super().list_arrays(), *self.scales.values(), *self._marginals.values()]

    def retain_axes(self, axes: Collection[Axis]) -> None:
        super().retain_axes({*axes, *self.scales})
        self._marginals = {a: sums for a, sums in self._marginals.items() if a in self.index}

    def drop_zero_rows(self) -> RowPotential:
        if self.scales and any(map(is_mostly_zero, self.scales.values())):
            return self._apply_scales().drop_zero_rows()
        pruned = super().drop_zero_rows()
        if pruned is self:
            return self
        potential = _create_potential(pruned.index, pruned.weights)
        return potential.multiply_factors(list(self.scales.items()))

    def _apply_scales(self) -> FactoredPotential:
        weights = RowPotential.multiply_factors(self, list(self.scales.items())).weights
        return FactoredPotential(self.index, weights, {}, dict(self._marginals))

    def _cache_scaled_rows(self) -> FactoredPotential:
        """Return this potential without scales if the memory is granted, and otherwise itself."""
        if self._scaled is None and self.scales and self.reserve_memory(self.weights.nbytes):
            scaled = self._apply_scales()
            scaled.reserve_memory, self._scaled = self.reserve_memory, scaled
        return self._scaled or self

    def _scan_rows(self, axis: Axis, inputs: dict[Axis, FloatArray]) -> FloatArray:
        """Return the sums by `axis` under `inputs`, as a new array."""
        if self._scaled is not None:
            return self._scaled._scan_rows(axis, inputs)
        factors = self._merge_nested_factors([*inputs.items(), *self.scales.items()], axis)
        # A scale on an axis of its own would cost every such sum another gather.
        has_extra_gather = 0 < len(inputs.keys() - {axis}) < len(factors.keys() - {axis})
        if has_extra_gather and (scaled := self._cache_scaled_rows()) is not self:
            return scaled._scan_rows(axis, inputs)
        multipliers = factors.pop(axis, None)
        if len(factors) == 1 and axis in self.index:
            ((source, values),) = factors.items()
            if (sums := self._sum_sorted_rows(source, axis, values, multipliers)) is not None:
                return sums
        lookups = self.index.to_lookups(factors.items())
        sums = sum_product(self.weights, lookups, *self.index[axis], self._get_min_weight)
        return multiply_in_place(sums, multipliers)

    def _merge_nested_factors(
        self, factors: Sequence[AxisFactor], axis: Axis
    ) -> dict[Axis, FloatArray]:
        """Merge `factors` by axis, after broadcasting each to any of the axes that contains it."""
        outer_axes = [
            outer
            for outer in (axis, *(factor_axis for factor_axis, _ in factors))
            if isinstance(outer, tuple)
            and 1 < len(outer) <= MAX_BROADCAST_VARIABLES
            and outer in self.index
            and MIN_ROWS_PER_BROADCAST_CELL * self.index[outer].cell_count <= self.row_count
        ]

        def broadcast_factor(inner: Axis, values: FloatArray) -> AxisFactor:
            for outer in sorted(outer_axes, key=len, reverse=True):
                if isinstance(inner, tuple) and set(inner) < set(outer):
                    shape = [self.index.sizes[variable] for variable in outer]
                    inner_shape = [self.index.sizes[v] if v in inner else 1 for v in outer]
                    return outer, np.broadcast_to(values.reshape(inner_shape), shape).ravel()
            return inner, values

        return merge_factors(starmap(broadcast_factor, factors) if outer_axes else factors)

    def _sum_sorted_rows(
        self, source: Axis, target: Axis, values: FloatArray, multipliers: FloatArray | None
    ) -> FloatArray | None:
        """Return the sums from a sorted matrix, or None if a scan must compute them."""
        if (source, target) not in self._matrices:
            self._record_scan(source, target)
        by_source = self._matrices.get((source, target))
        by_target = self._matrices.get((target, source))
        if by_source and (sums := by_source.sum_selected_rows(values, multipliers)) is not None:
            return sums
        # Threads that sum by source write disjoint parts. A scan finds a single cell faster still.
        if by_target and (by_source or np.count_nonzero(values > 0) > 1):
            return by_target.sum_by_source(values, multipliers)
        return (
            multiply_in_place(by_source.sum_by_target(values), multipliers) if by_source else None
        )

    def _record_scan(self, source: Axis, target: Axis) -> None:
        """Cache the matrices that the scans from `source` to `target` have paid for by now."""
        config = get_config()
        self._scan_counts[source, target] += 1
        scan_count, max_scans = self._scan_counts[source, target], config.scans_per_sort
        if self.row_count < config.min_sparse_kernel_rows:
            max_scans *= SCIPY_IMPORT_SORTED_ROWS // self.row_count
        elif scan_count == 1:
            # A source such as a `groupby` result is sorted, so a matrix costs less than a scan.
            pairs = (source, target), (target, source)
            self._sort_rows([pair for pair in pairs if is_sorted(self.index[pair[0]].cells)])
        if scan_count % (max_scans + 1) == 0:
            self._sort_rows([(source, target)])

    def _sort_rows(self, pairs: Sequence[tuple[Axis, Axis]]) -> None:
        """Cache a matrix for each of the `pairs` of a source and a target that memory allows."""

        def build_matrix(pair: tuple[Axis, Axis]) -> SortedMatrix:
            source, target = (self.index[axis] for axis in pair)
            return SortedMatrix(self.weights, source, target, self._get_min_weight)

        if pairs := [
            pair
            for pair in pairs
            if pair not in self._matrices
            and self.reserve_memory(estimate_sorted_bytes(self.index[pair[0]]))
        ]:
            self._matrices.update(zip(pairs, map_partitions(build_matrix, pairs), strict=True))


def to_potential(rows: FactorArrays, sizes: Mapping[Variable, int]) -> RowPotential:
    """Return `rows` as a potential. `sizes` has each variable's label count."""
    return _create_potential(RowIndex(rows.codes, sizes, len(rows.weights)), rows.weights)


def fetch_potential(
    engine: Engine,
    factor: Factor,
    domains: Mapping[Variable, Domain],
    sizes: Mapping[Variable, int],
) -> RowPotential:
    """Return `factor` as a potential, coded in `domains`, whose label counts are `sizes`.

    The divisor of a large conditional table becomes a scale.
    """
    step = factor.step
    if (
        isinstance(step, ConditionalStep)
        and step.max_rows >= get_config().min_factored_rows
        and factor.power == 1
        and not factor.filters
    ):
        given = {factor.variables[index] for index in step.given}
        axis = tuple(variable for variable in sizes if variable in given)
        # A row that `domains` lack must still count in the divisor of its given labels.
        if is_dense([sizes[variable] for variable in axis], step.max_rows) and all(
            v in given or column.domain.is_subset_of(domains[v])
            for v, column in factor.scope.items()
        ):
            table = Factor(step.inputs[0], factor.variables)
            potential = to_potential(fetch_factor_arrays(engine, table, domains), sizes)
            potential.index.store_axis(axis)
            return potential.normalize_within(axis)
    return to_potential(fetch_factor_arrays(engine, factor, domains), sizes)


def _create_potential(index: RowIndex, weights: FloatArray) -> RowPotential:
    is_large = len(weights) >= get_config().min_factored_rows
    return FactoredPotential(index, weights) if is_large else RowPotential(index, weights)
