"""The replicate weights of one table, summed by its distinct rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.engine.thread_pool import map_in_threads
from relcomp.labels.domain import iter_blocks
from relcomp.lazy_imports import sparse
from relcomp.uncertainty.resampling import Resampler
from relcomp.uncertainty.schemes import ReplicateScheme

# The multipliers of several replicates are applied together, up to this many values.
MAX_MULTIPLIER_VALUES = 1 << 20

# Maps a slice of the replicates to an array with one row for each.
type BatchFunction = Callable[[slice], FloatArray]


class SampleRecords(NamedTuple):
    """Each record's row of its table, its main weight, and its cluster if that is known."""

    rows: IntArray
    weights: FloatArray
    clusters: IntArray | None


def build_cell_matrix(
    cells: IntArray, cell_count: int, values: FloatArray | None = None
) -> sparse.sparray:
    """Return the matrix whose column i has `values[i]`, or 1, in the row `cells[i]`."""
    values = np.ones(len(cells)) if values is None else values
    offsets = np.arange(len(cells) + 1, dtype=np.result_type(cells, np.int32))
    return sparse.csc_array((values, cells, offsets), (cell_count, len(cells)))


def sum_column_by_cell(cells: IntArray, weights: FloatArray, cell_count: int) -> FloatArray:
    """Return the sums of `weights` by `cells`, in one pass over both that releases the GIL."""
    offsets = np.array([0, len(cells)], np.result_type(cells, np.int32))
    column = sparse.csc_array((cell_count, 1))
    # The constructor would copy `weights` if it is a view of a larger array, as a replicate is.
    column.data, column.indices, column.indptr = weights, cells, offsets
    return np.reshape(column @ np.ones(1), cell_count)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReplicateWeights(ABC):
    """Each replicate's weight for each distinct row of a table. Weights may be negative.

    Attributes:
        codes: The rows, in no particular order. There is one array for each column of the table's
            step, in that column's domain.
        main_weights: The full-sample weights, which are not normalised. A row of weight 0 is
            absent from the stored table, but has a weight in some replicate.
        records: The records that the rows sum. With None, each row is one record.
    """

    scheme: ReplicateScheme
    codes: tuple[IntArray, ...]
    main_weights: FloatArray
    records: SampleRecords | None = None

    @property
    def row_count(self) -> int:
        return len(self.main_weights)

    @cached_property
    def unit_weights(self) -> sparse.sparray:
        """The main weights by row and by cluster, or by record if the clusters are unknown."""
        rows, weights, clusters = self.records or (
            np.arange(self.row_count),
            self.main_weights,
            None,
        )
        if clusters is None:
            return build_cell_matrix(rows, self.row_count, weights)
        return sparse.csr_array((weights, (rows, clusters)), (self.row_count, clusters.max() + 1))

    @abstractmethod
    def fetch_batch(self, replicates: slice) -> FloatArray:
        """Return the weights with the shape (replicates, rows). The caller must not modify them."""

    @abstractmethod
    def build_product(self, matrix: sparse.sparray) -> BatchFunction:
        """Return the function `fetch_batch(replicates) @ matrix.T`, which builds no batch."""

    def build_cell_sums(self, cells: IntArray, cell_count: int) -> BatchFunction:
        """Return the function that sums a batch's weights by each row's cell."""
        return self.build_product(build_cell_matrix(cells, cell_count))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DenseReplicateWeights(ReplicateWeights):
    """Stored replicate weights. `weights` has the shape (replicates, rows)."""

    weights: FloatArray

    def fetch_batch(self, replicates: slice) -> FloatArray:
        return self.weights[replicates]

    def build_product(self, matrix: sparse.sparray) -> BatchFunction:
        return partial(self._map_replicates, lambda weights: matrix @ weights)

    def build_cell_sums(self, cells: IntArray, cell_count: int) -> BatchFunction:
        return partial(self._map_replicates, lambda w: sum_column_by_cell(cells, w, cell_count))

    def _map_replicates(
        self, function: Callable[[FloatArray], FloatArray], replicates: slice
    ) -> FloatArray:
        return np.array(map_in_threads(function, list(self.weights[replicates]), self.row_count))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ResampledWeights(ReplicateWeights):
    """The main weights times the multipliers of `resampler`. `units` has each cluster's unit."""

    resampler: Resampler
    units: IntArray

    @cached_property
    def _unit_totals(self) -> sparse.sparray:
        """The main weights by row and by the resampler's unit."""
        assert self.records is not None
        rows, weights, clusters = self.records
        shape = self.row_count, int(self.units.max()) + 1
        return sparse.csr_array((weights, (rows, self.units[clusters])), shape)

    def fetch_batch(self, replicates: slice) -> FloatArray:
        return self._apply_multipliers(self._unit_totals, replicates)

    def build_product(self, matrix: sparse.sparray) -> BatchFunction:
        return partial(self._apply_multipliers, matrix.tocsr() @ self._unit_totals)

    def _apply_multipliers(self, totals: sparse.sparray, replicates: slice) -> FloatArray:
        indices = range(self.scheme.replicate_count)[replicates]
        sums = np.empty((len(indices), totals.shape[0]))
        for block in iter_blocks(len(indices), max(MAX_MULTIPLIER_VALUES // max(totals.shape), 1)):
            multipliers = np.array([self.resampler.compute_multipliers(i) for i in indices[block]])
            sums[block] = (totals @ multipliers.T).T
        return sums
