"""Potentials: the weights of one cluster, which message passing multiplies and sums.

`Potential` is the interface, and `RowPotential` the plain implementation, with a weight per row.
`factored_potentials` and `grid_potentials` have those for large clusters.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np

from relcomp.arrays.array_types import FloatArray, IntArray, Lookup
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.kernels import multiply_lookups, ravel_codes, replace_zeros, sum_by_cell
from relcomp.config import get_config
from relcomp.optimizer.cardinality import Variable

DENSITY_SAMPLE_SIZE = 8_192

# A numbering of cells. A tuple of variables numbers their configurations in row-major order. An
# integer identifies the numbering of one separator whose configurations are sparse.
type Axis = tuple[Variable, ...] | int
# A value for each cell of an axis, such as a message or a likelihood.
type AxisFactor = tuple[Axis, FloatArray]


class Potential(ABC):
    """A non-negative function of `variables`. Its values never change.

    `scan_cost` is the cost of one sum, in rows. The methods raise `FloatingPointError` on underflow
    if they run under `np.errstate(all="raise")`.
    """

    variables: Collection[Variable]
    row_count: int
    scan_cost: int

    @abstractmethod
    def multiply_factors(self, factors: Sequence[AxisFactor]) -> Potential:
        """Return the product of this potential and `factors`."""

    @abstractmethod
    def sum_by_axis(self, axis: Axis, factors: Sequence[AxisFactor] = ()) -> FloatArray:
        """Return the product with `factors`, summed by `axis`. The result must not be modified."""

    def compute_message(
        self, axis: Axis, factors: Sequence[AxisFactor], multipliers: FloatArray
    ) -> FloatArray:
        """Return `sum_by_axis` times `multipliers`, which have a value per cell of `axis`."""
        return self.sum_by_axis(axis, factors) * multipliers

    @abstractmethod
    def to_rows(self) -> RowPotential:
        """Return the same function with an explicit weight for each row."""

    @abstractmethod
    def list_arrays(self) -> list[FloatArray | IntArray]:
        """Return the arrays that this potential retains."""

    def drop_zero_rows(self) -> Potential:
        """Return the same function, without its rows of weight 0 if those are many."""
        return self


class RowIndex(dict[Axis, CellIndex]):
    """The cell of each row of a table along each stored axis. `sizes` has the label counts.

    An axis of variables that is not stored is computed on each lookup. Stored axes list their
    variables in the order of `sizes`.
    """

    def __init__(
        self, codes: Mapping[Variable, IntArray], sizes: Mapping[Variable, int], row_count: int
    ) -> None:
        super().__init__({(v,): CellIndex(column, sizes[v]) for v, column in codes.items()})
        self.codes, self.sizes, self.row_count = codes, sizes, row_count

    def __missing__(self, axis: Axis) -> CellIndex:
        assert isinstance(axis, tuple)
        shape = [self.sizes[variable] for variable in axis]
        cells = ravel_codes([self.codes[variable] for variable in axis], shape, self.row_count)
        return CellIndex(cells, math.prod(shape))

    def store_axis(self, axis: Axis) -> None:
        self[axis] = self[axis]

    def take_rows(self, rows: IntArray) -> RowIndex:
        """Return the index of only the rows at the indices `rows`."""
        result = RowIndex({v: c.take(rows) for v, c in self.codes.items()}, self.sizes, len(rows))
        for axis, (cells, cell_count) in self.items():
            if axis not in result:
                result[axis] = CellIndex(cells.take(rows), cell_count)
        return result

    def to_lookups(self, factors: Iterable[AxisFactor]) -> list[Lookup]:
        return [(values, self[axis].cells) for axis, values in factors]


class RowPotential(Potential):
    """A weight for each row of `index`, which the potentials of the same rows share."""

    def __init__(self, index: RowIndex, weights: FloatArray) -> None:
        self.index, self.weights = index, weights
        self.variables = index.codes.keys()
        self.row_count = self.scan_cost = len(weights)

    def multiply_factors(self, factors: Sequence[AxisFactor]) -> RowPotential:
        weights = multiply_lookups(self.weights, self.index.to_lookups(factors))
        return RowPotential(self.index, weights)

    def sum_by_axis(self, axis: Axis, factors: Sequence[AxisFactor] = ()) -> FloatArray:
        # On a few rows, the calls of `sum_product` would cost more than its arithmetic.
        index, weights = self.index, self.weights
        for factor_axis, values in factors:
            weights = weights * values.take(index[factor_axis].cells)
        cells, cell_count = index[axis]
        return sum_by_cell(cells, weights, cell_count)

    def normalize_within(self, axis: Axis) -> RowPotential:
        """Return the conditional potential, which sums to 1 in each non-empty cell of `axis`."""
        return self.multiply_factors([(axis, 1 / replace_zeros(self.sum_by_axis(axis)))])

    def to_rows(self) -> RowPotential:
        return self

    def list_arrays(self) -> list[FloatArray | IntArray]:
        return [self.weights, *(cells for cells, _ in self.index.values())]

    def retain_axes(self, axes: Collection[Axis]) -> None:
        """Free the cells of all axes but `axes` and those of single variables, before many sums."""
        for axis in self.index.keys() - axes:
            if isinstance(axis, int) or len(axis) != 1:
                del self.index[axis]
        if self.row_count < get_config().min_factored_rows:
            # NumPy would widen the cells in every call.
            for axis, (cells, cell_count) in self.index.items():
                self.index[axis] = CellIndex(cells.astype(np.intp), cell_count)

    def drop_zero_rows(self) -> RowPotential:
        if not is_mostly_zero(self.weights):
            return self
        rows = np.flatnonzero(self.weights > 0)
        return RowPotential(self.index.take_rows(rows), self.weights.take(rows))


def is_mostly_zero(values: FloatArray) -> bool:
    """Return whether the share of positive `values` is below `max_pruned_density`, in a sample."""
    sample = values[:: len(values) // DENSITY_SAMPLE_SIZE | 1]
    return int(np.count_nonzero(sample > 0)) < get_config().max_pruned_density * len(sample)


def merge_factors(factors: Iterable[AxisFactor]) -> dict[Axis, FloatArray]:
    """Return the product of the `factors` on each axis."""
    merged: dict[Axis, FloatArray] = {}
    for axis, values in factors:
        merged[axis] = merged[axis] * values if axis in merged else values
    return merged
