"""Sums over rows that each lie in one cell of several margins, in one pass per group of margins.

Margins with few cells are *packed*: a row gets one code for its combination of their cells. Values
are combined in the small table of those combinations, and sums are reduced from it.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import accumulate, combinations_with_replacement, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays.array_types import FloatArray
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.kernels import (
    add_in_place,
    partition_rows,
    ravel_codes,
    sum_by_cell,
)
from relcomp.config import get_config
from relcomp.engine.thread_pool import map_partitions, split_rows_by_core
from relcomp.labels.domain import invert_permutation, iter_blocks
from relcomp.lazy_imports import sparse

# Each block's sums cost a pass over the combinations.
MIN_BLOCK_ROWS_PER_COMBINATION = 3


class RowBlock(NamedTuple):
    """Consecutive `rows`, with their one-hot `matrix` over the combinations and its transpose."""

    rows: slice
    matrix: Any
    transpose: Any


class PackedCells:
    """The cells of the same rows in each of `margins`. A vector by cell concatenates the margins.

    A group of several margins has at most `max_size` combinations.

    Attributes:
        groups: The indices of each group's margins.
        slices: Each margin's slice of such a vector.
    """

    def __init__(self, margins: Sequence[CellIndex], max_size: float) -> None:
        self.row_count = len(margins[0].cells)
        counts = [margin.cell_count for margin in margins]
        self.slices = [slice(*ends) for ends in pairwise([0, *accumulate(counts)])]
        self.groups = _group_margins(counts, max_size)
        self._shapes = [[counts[i] for i in group] for group in self.groups]
        self._sizes = list(map(math.prod, self._shapes))
        self._offsets = [0, *accumulate(self._sizes)]
        self._codes = [
            ravel_codes([margins[i].cells for i in group], shape, self.row_count)
            for group, shape in zip(self.groups, self._shapes, strict=True)
        ]
        self._partitions: dict[int, list[list[RowBlock]]] = {}

    @cached_property
    def expansion(self) -> Any:
        """The matrix of all groups' combinations by their cells."""
        columns = [
            (np.indices(shape).reshape(len(group), -1).T + [self.slices[i].start for i in group])
            for group, shape in zip(self.groups, self._shapes, strict=True)
        ]
        indices = np.concatenate(columns, axis=None)
        row_ends = np.repeat(list(map(len, self.groups)), self._sizes).cumsum()
        shape = self._offsets[-1], self.slices[-1].stop
        return sparse.csr_array((np.ones(len(indices)), indices, np.append(0, row_ends)), shape)

    @cached_property
    def _reduction(self) -> Any:
        return self.expansion.T

    def build_blocks(self, rows: slice, block_size: int) -> list[RowBlock]:
        """Split `rows` into blocks of at most `block_size`."""
        start, stop, _ = rows.indices(self.row_count)
        width, block_size = len(self.groups), max(min(block_size, stop - start), 1)
        dtype = sparse.get_index_dtype(maxval=max(block_size * width, self._offsets[-1]))
        ones = np.ones(block_size * width)
        row_starts = np.arange(0, len(ones) + 1, width, dtype=dtype)
        blocks = []
        for low, high in pairwise([*range(start, stop, block_size), stop]):
            indices = np.empty((high - low, width), dtype)
            for index, codes in enumerate(self._codes):
                np.add(codes[low:high], self._offsets[index], out=indices[:, index])
            arrays = ones[: indices.size], indices.ravel(), row_starts[: high - low + 1]
            matrix = sparse.csr_array(arrays, (high - low, self._offsets[-1]))
            blocks.append(RowBlock(slice(low, high), matrix, matrix.T))
        return blocks

    def map_blocks[T](self, function: Callable[[RowBlock], T], column_count: int) -> list[T]:
        """Apply `function` to blocks of rows whose `column_count` values fit the CPU cache.

        One column is split among threads. Several run faster as one batch of columns per thread.
        """
        if column_count not in self._partitions:
            min_size = MIN_BLOCK_ROWS_PER_COMBINATION * self._offsets[-1]
            block_size = max(get_config().packed_block_values // column_count, min_size)
            self._partitions[column_count] = map_partitions(
                lambda rows: self.build_blocks(rows, block_size),
                split_rows_by_core(self.row_count) if column_count == 1 else [slice(None)],
            )
        results = map_partitions(
            lambda blocks: list(map(function, blocks)), self._partitions[column_count]
        )
        return [result for partition in results for result in partition]

    def sum_rows(self, get_weights: Callable[[RowBlock], FloatArray], column_count: int) -> Any:
        """Return the sum of the weights in each cell. A row may have `column_count` weights."""
        sums = self.map_blocks(lambda block: block.transpose @ get_weights(block), column_count)
        return self._reduction @ add_in_place(sums)

    def rescale_and_sum(
        self, weights: FloatArray, update: tuple[int, FloatArray] | None, group: int
    ) -> FloatArray:
        """Return the sums of `weights` in `group`, with an axis for each of its margins.

        First multiply `weights` in place by any `update`: a group, and its combinations' factors.
        """

        def sum_partition(rows: slice) -> FloatArray:
            partition, sums = weights[rows], []
            for block in iter_blocks(
                len(partition), max(get_config().packed_block_values, self._sizes[group])
            ):
                if update:
                    codes = self._codes[update[0]][rows][block]
                    partition[block] *= update[1].take(codes, mode="wrap")
                codes = self._codes[group][rows][block]
                sums.append(sum_by_cell(codes, partition[block], self._sizes[group]))
            return add_in_place(sums)

        sums = add_in_place(map_partitions(sum_partition, partition_rows(self.row_count)))
        return sums.reshape(self._shapes[group])

    def crosstabulate(self, weights: FloatArray) -> FloatArray:
        """Return the dense matrix of the sum of `weights` in each pair of cells."""
        pairs = list(combinations_with_replacement(range(len(self.groups)), 2))
        is_parallel = self.row_count >= get_config().min_threaded_rows
        thread_count = min(pa.cpu_count(), len(pairs)) if is_parallel else 1
        cells = np.arange(self.slices[-1].stop)
        order = np.concatenate([cells[self.slices[i]] for group in self.groups for i in group])
        ends = [slice(*pair) for pair in pairwise([0, *accumulate(map(sum, self._shapes))])]
        matrix = np.empty((len(order), len(order)))

        def crosstabulate_pairs(thread_index: int) -> None:
            for first, second in pairs[thread_index::thread_count]:
                table = self._crosstabulate_groups(first, second, weights)
                table = _marginalize_rows(table, self._shapes[first])
                table = _marginalize_rows(table.T, self._shapes[second])
                matrix[ends[second], ends[first]], matrix[ends[first], ends[second]] = (
                    table,
                    table.T,
                )

        map_partitions(crosstabulate_pairs, range(thread_count))
        inverse = invert_permutation(order)
        return matrix.take(inverse, axis=0).take(inverse, axis=1)

    def _crosstabulate_groups(self, first: int, second: int, weights: FloatArray) -> FloatArray:
        codes = self._codes[first], self._codes[second]
        shape = self._sizes[first], self._sizes[second]
        if self.row_count < get_config().min_threaded_rows:
            cells = ravel_codes(codes, shape, self.row_count)
            return sum_by_cell(cells, weights, math.prod(shape)).reshape(shape)
        # SciPy needs no combined code, and releases the GIL for the whole pass.
        return np.asarray(sparse.coo_array((weights, codes), shape).toarray())


def _marginalize_rows(table: FloatArray, shape: Sequence[int]) -> FloatArray:
    """Sum the rows of `table`, the combinations of `shape`, for each cell of each axis."""
    if len(shape) == 1:
        return table
    cube = table.reshape(shape[0], -1, table.shape[1])
    return np.vstack([cube.sum(axis=1), _marginalize_rows(cube.sum(axis=0), shape[1:])])


def _group_margins(cell_counts: Sequence[int], max_size: float) -> list[list[int]]:
    """Pack the margins, first fit decreasing, into groups of at most `max_size` combinations."""
    groups, sizes = list[list[int]](), list[int]()
    for margin in sorted(range(len(cell_counts)), key=lambda i: -cell_counts[i]):
        # A single cell counts as two, which bounds the number of axes.
        count = max(cell_counts[margin], 2)
        index = next((i for i, size in enumerate(sizes) if size * count <= max_size), len(sizes))
        if index == len(sizes):
            groups.append([])
            sizes.append(1)
        groups[index].append(margin)
        sizes[index] *= count
    return groups
