"""The flight phase of the cube method, vectorized over blocks of cells.

See Deville and Tillé 2004, "Efficient balanced sampling: the cube method". A cell is *fractional*
while its value lies strictly between 0 and 1. As in the simplex method, a block keeps a basis of
fractional cells with linearly independent columns. The next cell's column depends on them, so they
have one direction of movement that changes no sum. They move to one end of the feasible segment,
with the probabilities that preserve every expectation, and one cell becomes 0 or 1. In the end a
block has no more fractional cells than independent constraints.
"""

import itertools
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.engine.thread_pool import map_in_threads
from relcomp.sampling.rounding.constraint_groups import (
    ZERO_TOLERANCE,
    ConstraintGroup,
    draw_uniforms,
    gather_coefficients,
    list_block_cells,
    number_block_constraints,
    select_fractional_cells,
    split_into_runs,
)

CELLS_PER_BLOCK = 1_024
# A block with more constraints would round too few of its cells, and is skipped.
MAX_BLOCK_CONSTRAINTS = 640
# Updating selected columns costs this many times more for each entry than updating all of them.
GATHER_COST_FACTOR = 6
# The limits on a batch of blocks: its blocks, its cells, and the entries of its inverse bases.
MAX_BATCH_BLOCKS, MAX_BATCH_CELLS, MAX_BATCH_BASIS_ENTRIES = 2**10, 2**18, 2**22


def run_flight_phase(
    values: FloatArray,
    cells: IntArray,
    strata: IntArray,
    groups: Sequence[ConstraintGroup],
    seed: int,
    report_progress: Callable[[float], None],
) -> IntArray:
    """Round the `values` of most `cells` in place, and return the cells that stay fractional.

    `cells` must be sorted by stratum. A stratum of several blocks is processed again with its
    remaining cells, while that rounds more than a fifth of them.
    """
    for iteration in itertools.count():
        starts, lengths = split_into_runs(strata[cells], CELLS_PER_BLOCK)
        has_split_stratum = (np.diff(strata[cells[starts]]) == 0).any()
        by_length, batches = np.argsort(-lengths, kind="stable"), []
        while len(by_length):
            block_count = min(MAX_BATCH_CELLS // lengths[by_length[0]], MAX_BATCH_BLOCKS)
            batch, by_length = np.split(by_length, [block_count])
            batches.append(list_block_cells(cells, starts[batch], lengths[batch]))
        stream_name = f"flight {len(groups)} {iteration}"
        run_batch = partial(_run_flight_batch, values, groups, seed, stream_name, report_progress)
        map_in_threads(run_batch, batches, len(cells))
        previous_count, cells = len(cells), select_fractional_cells(values, cells)
        if not has_split_stratum or not 0 < len(cells) < 0.8 * previous_count:
            break
    return cells


def _run_flight_batch(
    values: FloatArray,
    groups: Sequence[ConstraintGroup],
    seed: int,
    stream_name: str,
    report_progress: Callable[[float], None],
    batch: tuple[IntArray, Mask],
) -> None:
    """Run the flight phase on a `batch`: the cells of each block, and which of them are padding."""
    blocks, is_padding = batch
    constraint_indices, coefficients = gather_coefficients(groups, blocks)
    _drop_implied_constraints(groups, constraint_indices, coefficients)
    uniforms = draw_uniforms(seed, stream_name, blocks)
    cells, blocks[is_padding] = blocks[~is_padding], -1
    constraint_indices, widths = number_block_constraints(constraint_indices)
    if len(eligible_blocks := np.flatnonzero(widths <= MAX_BLOCK_CONSTRAINTS)):
        width = int(widths[eligible_blocks].max())
        batch_count = -(-len(eligible_blocks) * width**2 // MAX_BATCH_BASIS_ENTRIES)
        for part in np.array_split(eligible_blocks, batch_count):
            _run_random_walk(
                values,
                blocks[part],
                constraint_indices[part],
                coefficients[part],
                uniforms[part],
                width,
            )
    report_progress(len(cells) - len(select_fractional_cells(values, cells)))


def _drop_implied_constraints(
    groups: Sequence[ConstraintGroup], constraint_indices: IntArray, coefficients: FloatArray
) -> None:
    """Clear one constraint of each group that partitions a block, except in the first such group.

    All those groups have the block's total, so that constraint follows from the others.
    """
    is_count = np.repeat(
        [group.coefficients is None for group in groups], [g.indices.shape[1] for g in groups]
    )
    is_partition = is_count & coefficients.all(axis=1, keepdims=True)
    is_partition &= is_partition.cumsum(axis=2) > 1
    is_implied = is_partition & (constraint_indices == constraint_indices[:, :1])
    coefficients *= ~is_implied
    np.copyto(constraint_indices, constraint_indices[:, :1, :1].copy(), where=is_implied)


def _run_random_walk(
    values: FloatArray,
    blocks: IntArray,
    constraint_indices: IntArray,
    coefficients: FloatArray,
    uniforms: FloatArray,
    width: int,
) -> None:
    """Let the cells of every block enter its basis in turn. Each step rounds one cell."""
    block_count, block_indices = len(blocks), np.arange(len(blocks))
    # The transposed inverse of each basis. The initial basis has artificial variables, fixed at 0.
    inverse = np.tile(np.eye(width), (block_count, 1, 1))
    inverse_rows, update = inverse.reshape(-1, width), np.empty_like(inverse)
    # In the other arrays the blocks are the last axis, so that NumPy's inner loops are long.
    basis, basis_values = np.full((width, block_count), -1), np.zeros((width, block_count))
    blocks, uniforms = np.ascontiguousarray(blocks.T), np.ascontiguousarray(uniforms.T)
    entering = np.where(blocks < 0, 0, values[blocks])
    row_indices = constraint_indices + width * block_indices[:, None, None]
    for step, value in enumerate(entering):
        rows = inverse_rows.take(row_indices[:, step], axis=0)
        direction = (coefficients[:, step, None] @ rows)[:, 0].T.copy()
        direction *= np.abs(direction) >= ZERO_TOLERANCE
        _take_random_step(value, basis_values, direction, uniforms[step])
        # An entering cell that is still fractional replaces a rounded basis cell.
        is_pivoting = (value > 0) & (value < 1)
        direction *= is_pivoting
        leaving = (np.abs(direction) * ((basis_values == 0) | (basis_values == 1))).argmax(axis=0)
        pivoting = is_pivoting.nonzero()[0]
        pivots = leaving.take(pivoting) * block_count + pivoting
        # The leaving cell is swapped with the entering one, and so is stored from `entering`.
        for entered, members in (value, basis_values), (blocks[step], basis):
            entered[pivoting], members.ravel()[pivots] = members.take(pivots), entered[pivoting]
        pivot_values = np.ones(block_count)
        pivot_values[pivoting] = direction.take(pivots)
        direction.ravel()[pivots] -= 1
        direction /= pivot_values
        pivot_columns = inverse[block_indices, :, leaving]
        is_moving = direction != 0
        if np.count_nonzero(is_moving) * GATHER_COST_FACTOR < direction.size:
            column, block = is_moving.nonzero()
            inverse[block, :, column] -= pivot_columns[block] * direction[column, block][:, None]
        else:
            inverse -= np.einsum("bi,bj->bij", pivot_columns, direction.T.copy(), out=update)
    _store_values(values, blocks, entering)
    _store_values(values, basis, basis_values)


def _take_random_step(
    value: FloatArray, basis_values: FloatArray, direction: FloatArray, uniforms: FloatArray
) -> None:
    """Add a random t to each block's `value`, and subtract t × `direction` from its basis."""
    with np.errstate(divide="ignore", invalid="ignore"):
        # The reciprocals of the t at which a cell reaches 0 and 1. They have opposite signs. A
        # rounded cell that does not move gives 0 / 0, which fmin and fmax ignore.
        rates = np.concatenate([direction / basis_values, -direction / (1 - basis_values)])
        max_increase = np.fmin(1 / np.abs(np.fmax.reduce(rates)), 1 - value)
        max_decrease = np.fmin(1 / np.abs(np.fmin.reduce(rates)), value)
    shift = np.where(
        uniforms * (max_increase + max_decrease) < max_decrease, max_increase, -max_decrease
    )
    value += shift
    basis_values -= shift * direction
    for updated in (value, basis_values):
        # Arithmetic is faster than assigning through a mask. `abs` avoids a negative zero.
        np.abs(updated * (updated >= ZERO_TOLERANCE), out=updated)
        np.maximum(updated, updated > 1 - ZERO_TOLERANCE, out=updated).clip(max=1, out=updated)


def _store_values(values: FloatArray, cells: IntArray, new_values: FloatArray) -> None:
    values[cells[cells >= 0]] = new_values[cells >= 0]
