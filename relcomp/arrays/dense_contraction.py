"""Contraction of dense tables along a `ContractionTree`.

A table has one axis for each bit of its mask, in ascending order, and any memory layout. BLAS and
`np.einsum` ignore underflow, so each table carries a lower bound on its positive values. If a
product could underflow, `FloatingPointError` is raised. A value of 0 therefore always means that
the row is absent.
"""

import math
from collections.abc import Callable, Collection, Sequence
from functools import lru_cache, partial
from string import ascii_letters
from typing import NamedTuple

import numpy as np

from relcomp.arrays.array_types import FloatArray
from relcomp.arrays.kernels import find_min_positive
from relcomp.config import get_config
from relcomp.optimizer.contraction_tree import CellCounts, ContractionTree, iter_bit_indices

MIN_PRODUCT = 1e-300
# A contraction computes this many products in the time of one row of a sparse cluster.
PRODUCTS_PER_ROW = 16
# A batch of smaller matrix products costs more in calls of BLAS than in arithmetic.
MIN_MATRIX_PRODUCTS = 64

# The values, the mask, and a lower bound on the positive values that is at most 1.
type DenseTable = tuple[FloatArray, int, float]
# The mask, the shape and the strides of a table.
type _MemoryLayout = tuple[int, tuple[int, ...], tuple[int, ...]]
type _MatrixProduct = Callable[[FloatArray, FloatArray], FloatArray]


def build_dense_table(values: FloatArray, mask: int) -> DenseTable:
    """Return the table of `values`, with the exact bound."""
    return values, mask, min(find_min_positive(values.ravel("K")).item(), 1.0) or 1.0


def contract_tree(tree: ContractionTree, tables: Sequence[DenseTable]) -> FloatArray:
    """Return the product of `tables`, summed to the output variables of `tree`."""
    results, masks, cell_counts = dict(enumerate(tables)), tree.masks, tree.cell_counts
    for node, (left, right) in tree.children.items():
        results[node] = contract_pair(
            results.pop(left), results.pop(right), masks[node], cell_counts
        )
    (root,) = tree.roots
    values, mask, _ = results[root]
    return _check_finite(_sum_to_mask(values, mask, masks[root]))


def compute_tree_marginals(
    tree: ContractionTree, tables: Sequence[DenseTable], bits: Collection[int]
) -> dict[int, FloatArray]:
    """Return the marginal of the product of `tables` on each of `bits`. `tree` has no output.

    The reverse pass gives each node the sum of the product of all tables outside its subtree. That
    is the derivative of the total, and needs no division (Darwiche 2003, "A Differential Approach
    to Inference in Bayesian Networks").
    """
    results, masks, cell_counts = dict(enumerate(tables)), tree.masks, tree.cell_counts
    bits_by_table: dict[int, int] = {}
    remaining = sum(bits)
    for node in sorted(results, key=lambda node: cell_counts[tables[node][1]]):
        if table_bits := tables[node][1] & remaining:
            bits_by_table[node] = table_bits
            remaining ^= table_bits
    required = set(bits_by_table)
    for node, (left, right) in tree.children.items():
        results[node] = contract_pair(results[left], results[right], masks[node], cell_counts)
        if left in required or right in required:
            required.add(node)
    complements: dict[int, DenseTable] = {tree.roots[0]: (np.ones(()), 0, 1.0)}
    for node, (left, right) in reversed(tree.children.items()):
        if node in required:
            complement = complements.pop(node)
            for child, sibling in ((left, results.pop(right)), (right, results.pop(left))):
                if child in required:
                    complements[child] = contract_pair(
                        complement, sibling, masks[child], cell_counts
                    )
    marginals = {}
    for node, table_bits in bits_by_table.items():
        for index in iter_bit_indices(table_bits):
            values, *_ = contract_pair(tables[node], complements[node], 1 << index, cell_counts)
            marginals[1 << index] = _check_finite(values)
    return marginals


def contract_pair(
    left: DenseTable, right: DenseTable, output: int, cell_counts: CellCounts
) -> DenseTable:
    """Return the product of two tables, summed to the variables `output`, which they must have."""
    (left_values, left_mask, left_bound), (right_values, right_mask, right_bound) = left, right
    if (bound := left_bound * right_bound) < MIN_PRODUCT:
        bound = build_dense_table(left_values, 0)[2] * build_dense_table(right_values, 0)[2]
        if bound < MIN_PRODUCT:
            raise FloatingPointError("underflow")
    if cell_counts[left_mask | right_mask] <= get_config().max_einsum_cells:
        subscripts = _build_subscripts(left_mask, right_mask, output)
        return np.einsum(subscripts, left_values, right_values), output, bound
    if left_values.size < right_values.size:
        left, right = right, left
    return _multiply_as_matrices(left, right, output), output, bound


@lru_cache(2**14)
def _build_subscripts(left: int, right: int, output: int) -> str:
    left_letters = right_letters = output_letters = ""
    remaining = left | right
    for letter in ascii_letters[: remaining.bit_count()]:
        bit = remaining & -remaining
        remaining ^= bit
        if bit & left:
            left_letters += letter
        if bit & right:
            right_letters += letter
        if bit & output:
            output_letters += letter
    return f"{left_letters},{right_letters}->{output_letters}"


class _MatrixLayout(NamedTuple):
    """How a table's axes are permuted, and then merged or split into `shape`."""

    axes: list[int]
    shape: list[int]


def _multiply_as_matrices(large: DenseTable, small: DenseTable, output: int) -> FloatArray:
    """Compute `contract_pair` on axes that are merged by role, as short axes make NumPy slow."""
    left_mask, right_mask = large[1] & (small[1] | output), small[1] & (large[1] | output)
    left = _sum_to_mask(large[0], large[1], left_mask)
    right = _sum_to_mask(small[0], small[1], right_mask)
    multiply, left_layout, right_layout, (axes, shape) = _plan_matrix_product(
        (left_mask, left.shape, left.strides), (right_mask, right.shape, right.strides), output
    )
    left = left.transpose(left_layout.axes).reshape(left_layout.shape)
    right = right.transpose(right_layout.axes).reshape(right_layout.shape)
    return multiply(left, right).reshape(shape).transpose(axes)


@lru_cache(2**12)
def _plan_matrix_product(
    left: _MemoryLayout, right: _MemoryLayout, output: int
) -> tuple[_MatrixProduct, _MatrixLayout, _MatrixLayout, _MatrixLayout]:
    """Return a kernel, and the layouts of its operands and of its result."""
    sizes: dict[int, int] = {}

    def order_axes(mask: int, shape: Sequence[int], strides: Sequence[int]) -> dict[int, int]:
        """Return the axis of each bit of `mask`, from the outermost in memory to the innermost."""
        bits = [1 << index for index in iter_bit_indices(mask)]
        sizes.update(zip(bits, shape, strict=True))
        axes = sorted(range(len(bits)), key=strides.__getitem__, reverse=True)
        return {bits[axis]: axis for axis in axes}

    def merge_axes(axes: dict[int, int], *groups: list[int]) -> _MatrixLayout:
        shape = [math.prod(map(sizes.__getitem__, group)) for group in groups]
        return _MatrixLayout([axes[bit] for group in groups for bit in group], shape)

    left_axes, right_axes = order_axes(*left), order_axes(*right)
    batch = [bit for bit in left_axes if bit & right[0] & output]
    summed = [bit for bit in left_axes if not bit & output]
    rows = [bit for bit in left_axes if not bit & right[0]]
    columns = [bit for bit in right_axes if not bit & left[0]]
    multiply: _MatrixProduct
    if math.prod(map(sizes.__getitem__, (*rows, *summed, *columns))) < MIN_MATRIX_PRODUCTS:
        multiply, order = partial(np.einsum, "kmb,knb->nmb"), [*columns, *rows, *batch]
        left_layout = merge_axes(left_axes, summed, rows, batch)
        right_layout = merge_axes(right_axes, summed, columns, batch)
    else:
        order = [*batch, *columns, *rows]
        right_layout = merge_axes(right_axes, batch, columns, summed)
        # The innermost axis stays innermost, so that a copy reads consecutive cells.
        if summed and summed[-1] == next(reversed(left_axes)):
            multiply = _multiply_by_transpose
            left_layout = merge_axes(left_axes, batch, rows, summed)
        else:
            multiply = _multiply_reversed if summed else np.multiply
            left_layout = merge_axes(left_axes, batch, summed, rows)
    result_axes = sorted(range(len(order)), key=order.__getitem__)
    result_layout = _MatrixLayout(result_axes, [sizes[bit] for bit in order])
    return multiply, left_layout, right_layout, result_layout


def _multiply_reversed(left: FloatArray, right: FloatArray) -> FloatArray:
    product: FloatArray = right @ left
    return product


def _multiply_by_transpose(left: FloatArray, right: FloatArray) -> FloatArray:
    return _multiply_reversed(left.mT, right)


def _sum_to_mask(values: FloatArray, mask: int, output: int) -> FloatArray:
    if mask == output:
        return values
    sums: FloatArray = np.einsum(_build_subscripts(mask, 0, output).replace(",", ""), values)
    return sums


def _check_finite(values: FloatArray) -> FloatArray:
    if not np.maximum.reduce(values, axis=None) < np.inf:
        raise FloatingPointError("overflow")
    return values
