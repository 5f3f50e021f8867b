"""The product of two dense tensors, summed over some variables, for a batch of tensors at once.

A tensor has an axis for each of its variables, and then a batch axis. A batch axis of length 1 is
broadcast. The other axes are usually short, so NumPy is fastest with a long batch axis in its inner
loop and no transposition. Other shapes are left to `dense_contraction`.

Underflow is not reported: the caller must bound the values.
"""

import math
from collections.abc import Sequence

import numpy as np

from relcomp.arrays.array_types import FloatArray
from relcomp.arrays.dense_contraction import contract_pair
from relcomp.optimizer.contraction_tree import CellCounts

# With a shorter inner loop, the overhead of `np.einsum` exceeds that of transposing.
MIN_INNER_LOOP_LENGTH = 16
# An axis of this length is as good an inner loop as the batch is.
MIN_LONG_AXIS_LENGTH = 32

# The variables of a tensor, as ascending indices among those of both operands.
type Axes = Sequence[int]


def contract_batch(
    left: FloatArray, left_axes: Axes, right: FloatArray, right_axes: Axes, output: Axes
) -> FloatArray:
    """Return the product of `left` and `right`, summed to `output`, in any memory layout."""
    batch_axis = len({*left_axes, *right_axes})
    if left.shape[-1] > right.shape[-1]:
        left, left_axes, right, right_axes = right, right_axes, left, left_axes
    if right.shape[-1] < MIN_INNER_LOOP_LENGTH:
        return _contract_short_batch(left, left_axes, right, right_axes, output)
    result: FloatArray
    is_matrix = left.shape[-1] == 1 and {*left_axes} ^ {*right_axes} <= {*output}
    if is_matrix and len(output) < batch_axis:
        # BLAS needs the batch or the summed axis to be contiguous.
        if not {*right_axes}.isdisjoint(output):
            right = _make_batch_innermost(right)
        if not (has_long_axis(right) and right_axes[-1] in output):
            return _apply_matrices(left, left_axes, right, right_axes, output)
    if not len(left_axes) == len(right_axes) == len(output) == batch_axis:
        left, right = _make_batch_innermost(left), _make_batch_innermost(right)
    if len(output) == batch_axis:
        groups = [[axis] for axis in output]
        result = _merge_axes(left, left_axes, groups) * _merge_axes(right, right_axes, groups)
    else:
        subscripts = [[*axes, batch_axis] for axes in (left_axes, right_axes, output)]
        result = np.einsum(left, subscripts[0], right, subscripts[1], subscripts[2])
    return result


def has_long_axis(values: FloatArray) -> bool:
    """Return whether the last variable of `values` should be innermost, instead of the batch."""
    return values.ndim > 1 and values.shape[-2] >= MIN_LONG_AXIS_LENGTH


def _make_batch_innermost(values: FloatArray) -> FloatArray:
    """Return `values` with a contiguous batch axis, unless its last variable is as good."""
    is_ready = values.strides[-1] == values.itemsize or has_long_axis(values)
    return values if is_ready else np.ascontiguousarray(values)


def _contract_short_batch(
    left: FloatArray, left_axes: Axes, right: FloatArray, right_axes: Axes, output: Axes
) -> FloatArray:
    """Contract with the batch as one more variable, which `left` lacks if it is broadcast."""
    sizes = dict(zip([*left_axes, *right_axes], left.shape[:-1] + right.shape[:-1], strict=True))
    left_mask, right_mask, output_mask = (
        sum(1 << axis for axis in (*axes, len(sizes))) for axes in (left_axes, right_axes, output)
    )
    if left.shape[-1] == 1:
        left, left_mask = left[..., 0], left_mask ^ 1 << len(sizes)
    cell_counts = CellCounts([*map(sizes.__getitem__, sorted(sizes)), right.shape[-1]])
    tables = (left, left_mask, 1.0), (right, right_mask, 1.0)
    return contract_pair(*tables, output_mask, cell_counts)[0]


def _apply_matrices(
    constant: FloatArray, constant_axes: Axes, batch: FloatArray, batch_axes: Axes, output: Axes
) -> FloatArray:
    """Contract by a stack of matrix products, whose columns are the members of the batch."""
    stacked = [[axis] for axis in batch_axes if axis in output]
    summed = [axis for axis in batch_axes if axis not in output]
    rows = [axis for axis in constant_axes if axis not in batch_axes]
    matrices = _merge_axes(constant, constant_axes, [*stacked, rows, summed])[..., 0]
    product = matrices @ _merge_axes(batch, batch_axes, [*stacked, summed])
    row_shape = [constant.shape[constant_axes.index(axis)] for axis in rows]
    order = [*(axis for (axis,) in stacked), *rows]
    tensor: FloatArray = product.reshape(*product.shape[:-2], *row_shape, -1)
    return tensor.transpose(*map(order.index, output), len(order))


def _merge_axes(values: FloatArray, axes: Axes, groups: Sequence[Axes]) -> FloatArray:
    """Return `values` with one axis for each of `groups`, which may list axes that it lacks."""
    positions = [[axes.index(axis) for axis in group if axis in axes] for group in groups]
    shape = [math.prod([values.shape[i] for i in group]) for group in positions]
    order = [i for group in positions for i in group]
    return values.transpose(*order, len(axes)).reshape(*shape, -1)
