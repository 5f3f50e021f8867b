"""A cluster's rows as a CSR matrix, in which a sparse message reads only the rows of its cells."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays.array_types import FloatArray, IntArray
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.kernels import add_in_place, check_sum_range, partition_rows, sum_by_cell
from relcomp.config import get_config
from relcomp.engine.thread_pool import map_partitions
from relcomp.labels.domain import iter_blocks


def is_sorted(cells: IntArray) -> bool:
    """Return whether `cells` ascend. Unsorted cells usually fail in their first block."""
    left, right = cells[:-1], cells[1:]
    return all((left[block] <= right[block]).all() for block in iter_blocks(len(left)))


def estimate_sorted_bytes(source: CellIndex) -> int:
    """Return the memory of a matrix: two offsets per cell, and the copies of unsorted rows."""
    return 8 * source.cell_count + (0 if is_sorted(source.cells) else 12 * len(source.cells))


class _Block(NamedTuple):
    """The source `cells` of one thread, with their SciPy matrix and its transpose."""

    cells: slice
    matrix: Any
    transpose: Any


class SortedMatrix:
    """The `weights` from the cells of `source` to those of `target`, sorted by source cell.

    Rows that are sorted already are not copied. `get_min_weight` is as in `sum_product`.
    """

    def __init__(
        self,
        weights: FloatArray,
        source: CellIndex,
        target: CellIndex,
        get_min_weight: Callable[[], FloatArray],
    ) -> None:
        self._target_count, self._get_min_weight = target.cell_count, get_min_weight
        if is_sorted(source.cells):
            run_stops = np.flatnonzero(source.cells[1:] != source.cells[:-1]) + 1
            run_cells = np.append(source.cells[0], source.cells.take(run_stops))
            cell_counts = np.diff(run_cells, prepend=-1, append=source.cell_count)
            offsets = np.repeat(np.r_[0, run_stops, len(weights)].astype(np.int32), cell_counts)
            arrays = weights, target.cells.astype(np.int32, copy=False), offsets
        else:
            from scipy.sparse import coo_array

            shape = source.cell_count, target.cell_count
            coordinates = coo_array((weights, (source.cells, target.cells)), shape=shape)
            # Products need neither sorted nor distinct columns, which would triple the time.
            coordinates.has_canonical_format = True
            matrix = coordinates.tocsr()
            arrays = matrix.data, matrix.indices, matrix.indptr
        self._weights, self._targets, self._offsets = arrays
        starts = np.array([rows.start for rows in partition_rows(len(weights))], np.int32)
        bounds = [*self._offsets.searchsorted(starts).tolist(), source.cell_count]
        self._blocks = [self._slice_block(start, stop) for start, stop in pairwise(bounds)]

    def sum_selected_rows(
        self, values: FloatArray, multipliers: FloatArray | None
    ) -> FloatArray | None:
        """Return `sum_by_target` times any `multipliers`, if few rows have nonzero `values`."""
        is_nonzero, max_density = values > 0, get_config().max_selective_density
        if np.count_nonzero(is_nonzero) >= max_density * len(values):
            return None
        cells = np.flatnonzero(is_nonzero)
        starts = self._offsets.take(cells)
        counts = self._offsets.take(cells + 1) - starts
        if counts.sum() >= max_density * len(self._weights):
            return None
        rows = np.repeat(starts - np.cumsum(counts) + counts, counts)
        rows += np.arange(len(rows))
        products = self._weights.take(rows) * np.repeat(values.take(cells), counts)
        targets = self._targets.take(rows)
        if multipliers is not None:
            products *= multipliers.take(targets)
        return sum_by_cell(targets, products, self._target_count)

    def sum_by_target(self, values: FloatArray) -> FloatArray:
        """Return the sums by target cell of the weights times the `values` of their sources."""
        parts = map_partitions(lambda block: block.transpose @ values[block.cells], self._blocks)
        sums = add_in_place(parts)
        check_sum_range(sums, self._get_min_weight, [values])
        return sums

    def sum_by_source(self, values: FloatArray, multipliers: FloatArray | None) -> FloatArray:
        """Return the transposed product of `sum_by_target`, times any `multipliers`."""
        sums = np.empty(len(self._offsets) - 1)

        def sum_block(block: _Block) -> None:
            block_sums = block.matrix @ values
            check_sum_range(block_sums, self._get_min_weight, [values])
            block_multipliers = 1.0 if multipliers is None else multipliers[block.cells]
            np.multiply(block_sums, block_multipliers, out=sums[block.cells])

        map_partitions(sum_block, self._blocks)
        return sums

    def _slice_block(self, start: int, stop: int) -> _Block:
        from scipy.sparse import csc_array, csr_array

        offsets = self._offsets[start : stop + 1]
        rows = slice(offsets[0], offsets[-1])
        arrays = self._weights[rows], self._targets[rows], offsets - offsets[0]
        shape = stop - start, self._target_count
        block = _Block(slice(start, stop), csr_array(shape), csc_array(shape[::-1]))
        # The constructors would copy a view of less than half of its array.
        for matrix in (block.matrix, block.transpose):
            matrix.data, matrix.indices, matrix.indptr = arrays
        return block
