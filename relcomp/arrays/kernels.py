"""Gather, multiply and scatter kernels over rows whose cell indices are known.

The kernels use linear weights. Under `np.errstate(all="raise")`, a product that overflows or
underflows raises `FloatingPointError`, so a weight of 0 always means that the row is absent.
"""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.arrays.array_types import FloatArray, IntArray, Lookup
from relcomp.config import get_config
from relcomp.engine.thread_pool import map_partitions, split_rows_by_core
from relcomp.labels.domain import iter_blocks
from relcomp.sql.join_hints import MAX_INT32

# A smaller sum of weights may have lost terms to underflow.
UNDERFLOW_THRESHOLD = 1e-280
GATHER_BLOCK_ROWS = 16_384


def is_dense(sizes: Iterable[int], row_count: float) -> bool:
    """Return whether a table of `row_count` rows justifies a dense array of shape `sizes`."""
    config = get_config()
    max_cells = config.dense_cells_per_row * row_count + config.dense_base_cells
    return math.prod(sizes) <= min(max_cells, MAX_INT32)


def ravel_codes(columns: Sequence[IntArray], sizes: Sequence[int], row_count: int) -> IntArray:
    """Return each row's flat index in an array of shape `sizes`, which must be within int32."""
    if not columns:
        return np.zeros(row_count, np.int32)
    cells = columns[0]
    for column, size in zip(columns[1:], sizes[1:], strict=True):
        cells = cells * np.int32(size) + column
    return cells


def find_rows_by_cell(table_cells: IntArray, cells: IntArray, cell_count: int) -> IntArray:
    """Return the index of each of `cells` in `table_cells`, or -1 if it is absent."""
    row_by_cell = np.full(cell_count, -1, np.intp)
    row_by_cell[table_cells] = np.arange(len(table_cells))
    return row_by_cell.take(cells)


def gather_values[T: np.number[Any]](values: NDArray[T], cells: IntArray) -> NDArray[T]:
    """Return `values[cells]`, which may be read-only. All `cells` must be in range."""
    gathered: NDArray[T]
    if len(cells) < get_config().min_factored_rows:
        gathered = values.take(cells)
    else:
        # Arrow is twice as fast as NumPy, which first widens the cells.
        gathered = pc.take(pa.array(values), pa.array(cells), boundscheck=False).to_numpy()
    return gathered


def multiply_lookups(weights: FloatArray, lookups: Sequence[Lookup]) -> FloatArray:
    """Return each row's weight times its value in each of `lookups`."""
    config = get_config()
    if len(weights) < config.min_factored_rows or not lookups:
        return _multiply_serially(weights, lookups)
    if len(weights) < config.min_sparse_kernel_rows:
        return _multiply_in_blocks(weights, lookups)
    products = np.empty(len(weights))

    def multiply_partition(rows: slice) -> None:
        _multiply_in_blocks(weights[rows], _slice_lookups(lookups, rows), products[rows])

    map_partitions(multiply_partition, split_rows_by_core(len(weights)))
    return products


def sum_product(
    weights: FloatArray,
    lookups: Sequence[Lookup],
    cells: IntArray,
    cell_count: int,
    get_min_weight: Callable[[], FloatArray] | None = None,
) -> FloatArray:
    """Return the sums of `multiply_lookups(weights, lookups)` by `cells`.

    `get_min_weight` may return a cached `find_min_positive(weights)`, which saves a pass.
    """
    config = get_config()
    if len(weights) < config.min_factored_rows:
        return sum_by_cell(cells, _multiply_serially(weights, lookups), cell_count)
    densities = [_compute_density(values) for values, _ in lookups]
    lookups = [lookups[i] for i in sorted(range(len(lookups)), key=densities.__getitem__)]
    is_selective = min(densities, default=1) < config.max_selective_density
    if len(weights) < config.min_sparse_kernel_rows and not is_selective:
        return sum_by_cell(cells, _multiply_in_blocks(weights, lookups), cell_count)
    kernel = _sum_selected_rows if is_selective else _sum_with_scipy

    def sum_partition(rows: slice) -> FloatArray:
        return kernel(weights[rows], _slice_lookups(lookups, rows), cells[rows], cell_count)

    sums = add_in_place(map_partitions(sum_partition, partition_rows(len(weights))))
    if not is_selective:
        get_min_weight = get_min_weight or partial(find_min_positive, weights)
        check_sum_range(sums, get_min_weight, [values for values, _ in lookups])
    return sums


def partition_rows(row_count: int) -> list[slice]:
    """Return the rows of each thread of a sum."""
    is_parallel = row_count >= get_config().min_sparse_kernel_rows
    return split_rows_by_core(row_count) if is_parallel else [slice(0, row_count)]


def add_in_place(arrays: Sequence[FloatArray]) -> FloatArray:
    """Return the sum of `arrays`, which overwrites the first."""
    return reduce(operator.iadd, arrays)


def multiply_in_place(sums: FloatArray, multipliers: FloatArray | None) -> FloatArray:
    """Overwrite `sums` with their product with any `multipliers`, and return them."""
    return sums if multipliers is None else np.multiply(sums, multipliers, out=sums)


def check_sum_range(
    sums: FloatArray, get_min_weight: Callable[[], FloatArray], vectors: Sequence[FloatArray]
) -> None:
    """Raise `FloatingPointError` if SciPy's `sums` of weights times `vectors` may be inexact.

    SciPy ignores underflow, which matters only to a tiny sum. NumPy then raises for the smallest
    possible product.
    """
    if vectors and sums.min(initial=1) < UNDERFLOW_THRESHOLD:
        reduce(np.multiply, map(find_min_positive, reversed(vectors)), get_min_weight())
    if not sums.max(initial=0) < np.inf:
        raise FloatingPointError("overflow")


def find_min_positive(values: FloatArray) -> FloatArray:
    """Return the smallest positive element of `values`, or 0, as an array of one element."""
    if (minimum := values.min(keepdims=True)) > 0:
        return minimum
    # Positive doubles sort like their bit patterns, and subtracting 1 wraps 0 to the maximum.
    bits = values.view(np.uint64)
    block_minima = np.array([(bits[block] - 1).min() for block in iter_blocks(len(bits))])
    return np.asarray(block_minima.min(keepdims=True) + 1).view(np.float64)


def replace_zeros(values: FloatArray) -> FloatArray:
    """Return `values` with 1 for 0, as a divisor of sums that are 0 in the same cells."""
    return np.where(values, values, 1.0)


def sum_by_cell(cells: IntArray, weights: FloatArray, cell_count: int) -> FloatArray:
    """Return the sum of `weights` in each cell."""
    # For empty input, `bincount` returns integers.
    return np.bincount(cells, weights, cell_count).astype(np.float64, copy=False)


def scatter_add(cells: IntArray, values: FloatArray, cell_count: int) -> FloatArray:
    """Return the sum of `values` in each cell, for `cells` of dtype `intp`.

    Unlike `sum_by_cell`, it does not first scan `cells` for their range.
    """
    sums = np.zeros(cell_count)
    np.add.at(sums, cells, values)
    return sums


def scatter_max(cells: IntArray, values: FloatArray, cell_count: int) -> FloatArray:
    """Return the maximum of `values` in each cell, or -inf for a cell without rows."""
    maxima = np.full(cell_count, -np.inf)
    np.maximum.at(maxima, cells, values)
    return maxima


def _multiply_serially(weights: FloatArray, lookups: Iterable[Lookup]) -> FloatArray:
    for values, cells in lookups:
        weights = weights * values.take(cells)
    return weights


def _multiply_in_blocks(
    weights: FloatArray, lookups: Sequence[Lookup], products: FloatArray | None = None
) -> FloatArray:
    """Compute `multiply_lookups` into `products`, with temporary arrays that fit the CPU cache."""
    if not lookups:
        return weights
    products = np.empty(len(weights)) if products is None else products
    for block in iter_blocks(len(weights), GATHER_BLOCK_ROWS):
        block_products = weights[block]
        for values, cells in lookups:
            gathered = values.take(cells[block], mode="clip")
            block_products = np.multiply(block_products, gathered, out=products[block])
    return products


def _slice_lookups(lookups: Iterable[Lookup], rows: slice | IntArray) -> list[Lookup]:
    return [(values, cells[rows]) for values, cells in lookups]


def _sum_selected_rows(
    weights: FloatArray, lookups: Sequence[Lookup], cells: IntArray, cell_count: int
) -> FloatArray:
    """Compute `sum_product` from only the rows that the first of `lookups` does not zero."""
    rows = _find_nonzero_rows(*lookups[0])
    products = _multiply_serially(weights[rows], _slice_lookups(lookups, rows))
    return sum_by_cell(cells[rows], products, cell_count)


def _sum_with_scipy(
    weights: FloatArray, lookups: Sequence[Lookup], cells: IntArray, cell_count: int
) -> FloatArray:
    """Compute `sum_product` without a check for underflow."""
    # Unlike NumPy, SciPy does not first copy the cells into wider integers.
    from scipy.sparse import coo_array, csc_array

    if lookups:
        (values, columns), *other_lookups = lookups
        weights = _multiply_in_blocks(weights, other_lookups[::-1])
        matrix = coo_array((weights, (cells, columns)), shape=(cell_count, len(values)))
    else:
        values, offsets = np.ones(1), np.array([0, len(cells)], np.int32)
        matrix = csc_array((weights, cells, offsets), shape=(cell_count, 1))
    sums: FloatArray = np.reshape(matrix @ values, cell_count)
    return sums


def _compute_density(values: FloatArray) -> float:
    return int(np.count_nonzero(values > 0)) / len(values)


def _find_nonzero_rows(values: FloatArray, cells: IntArray) -> IntArray:
    (nonzero_cells,) = (is_nonzero := values > 0).nonzero()
    if len(nonzero_cells) == 1:
        return np.flatnonzero(cells == int(nonzero_cells[0]))
    return np.flatnonzero(gather_values(is_nonzero.view(np.uint8), cells).view(np.bool_))
