"""The linear constraints of balanced rounding, and the strata into which they partition cells."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask, factorize_rows, sum_product
from relcomp.arrays.kernels import gather_values
from relcomp.arrays.random_numbers import Hashes
from relcomp.sampling.rounding.integer_hashing import hash_integers
from relcomp.sql.random_numbers import derive_salt

# A value within this distance of 0 or 1 is rounded to it, and so is a coefficient near 0.
ZERO_TOLERANCE = 1e-9
# A non-integral constraint is met within this multiple of its group's `scale`.
AMOUNT_TOLERANCE = 0.05
# A prime, so that a sample of a sorted grid has all its labels.
LINK_SAMPLE_STRIDE = 13


class Priority(IntEnum):
    """Whether a constraint is a soft target, a hard target, or a total of `exact` variables."""

    SOFT = 0
    HARD = 1
    EXACT = 2


@dataclass(frozen=True, eq=False)
class ConstraintGroup:
    """Linear constraints in which cell c adds `coefficients[c, i]` to sum `indices[c, i]`.

    Without `coefficients`, each cell adds 1 to one sum. There are `size` constraints. Entries that
    belong to none have the padding index `size`.
    """

    indices: IntArray
    coefficients: FloatArray | None
    size: int
    priority: Priority

    def compute_sums(self, values: FloatArray | Mask) -> FloatArray:
        """Return each constraint's sum of the cells' `values`, and then the padding sum."""
        weights = np.asarray(values, np.float64)
        if self.coefficients is not None:
            weights = (self.coefficients * weights[:, None]).ravel()
        return sum_product(weights, [], self.indices.ravel(), self.size + 1)

    @cached_property
    def constraint_hashes(self) -> Hashes:
        return hash_integers(np.arange(1, self.size + 2))

    @cached_property
    def scale(self) -> float:
        """The mean absolute value of the nonzero coefficients."""
        if self.coefficients is None or not self.coefficients.any():
            return 1.0
        return float(np.abs(self.coefficients).sum() / np.count_nonzero(self.coefficients))

    @cached_property
    def is_integral(self) -> bool:
        """Whether the coefficients are small integers, so that an integer target is attainable."""
        return self.coefficients is None or (
            self.scale * AMOUNT_TOLERANCE < 0.5 and not (self.coefficients % 1).any()
        )


class SumBounds(NamedTuple):
    """The inclusive bounds on each sum of `group`, including the padding sum."""

    group: ConstraintGroup
    low: FloatArray
    high: FloatArray


def gather_coefficients(
    groups: Sequence[ConstraintGroup], cells: IntArray
) -> tuple[IntArray, FloatArray]:
    """Return the constraint indices of `cells` across all `groups`, and scaled coefficients."""
    index_parts, coefficient_parts, offset = [], [], 0
    for group in groups:
        indices = group.indices.take(cells, axis=0)
        index_parts.append(indices + np.int32(offset))
        coefficients = (
            indices < group.size if group.coefficients is None else group.coefficients[cells]
        )
        coefficient_parts.append(coefficients / group.scale)
        offset += group.size + 1
    return np.concatenate(index_parts, axis=-1), np.concatenate(coefficient_parts, axis=-1)


def number_block_constraints(constraint_indices: IntArray) -> tuple[IntArray, IntArray]:
    """Number the constraints of each block, along the first axis, from 0. Also count them."""
    block_count, entry_count = len(constraint_indices), constraint_indices.size
    entry_blocks = np.repeat(np.arange(block_count, dtype=np.int32), entry_count // block_count)
    ids, id_count = factorize_rows([entry_blocks, constraint_indices.ravel()], entry_count)
    # IDs follow first occurrence, so each block's constraints have consecutive ones.
    ids = ids.reshape(constraint_indices.shape)
    return ids - ids[:, :1, :1], np.diff(ids[:, 0, 0], append=id_count)


def select_fractional_cells(values: FloatArray, cells: IntArray) -> IntArray:
    cell_values = values.take(cells)
    return cells.take(np.flatnonzero((cell_values > 0) & (cell_values < 1)))


def list_block_cells(cells: IntArray, starts: IntArray, lengths: IntArray) -> tuple[IntArray, Mask]:
    """Return runs of `cells` as rows, which are padded with their last cell, and the padding."""
    offsets = np.arange(lengths.max())
    indices = starts[:, None] + np.minimum(offsets, lengths[:, None] - 1)
    return cells.take(indices), offsets >= lengths[:, None]


def mark_member_cells(groups: Sequence[ConstraintGroup], is_selected: Mask) -> Mask:
    """Mark the cells in any selected constraint. `is_selected` spans all `groups`, with padding."""
    is_member = np.zeros(len(groups[0].indices), bool)
    masks = np.split(is_selected, np.cumsum([group.size + 1 for group in groups[:-1]], dtype=int))
    for group, mask in zip(groups, masks, strict=True):
        if mask.any():
            for indices in group.indices.T:
                is_member |= gather_values(mask.view(np.uint8), indices).view(bool)
    return is_member


class Stratification(NamedTuple):
    """Each cell's stratum. No constraint of the first `group_count` groups spans two strata."""

    strata: IntArray
    stratum_count: int
    group_count: int


def build_stratifications(
    groups: Sequence[ConstraintGroup], cell_count: int
) -> list[Stratification]:
    """Return ever coarser strata, as successive groups connect them: zones, then tracts, say."""
    levels = [Stratification(np.arange(cell_count, dtype=np.int32), cell_count, 0)]
    for group_count, group in enumerate(groups, start=1):
        strata, stratum_count, _ = levels[-1]
        columns = list(group.indices.T)
        if group_count == 1:
            strata, stratum_count = _number_strata(columns.pop(0), group.size)
        for indices in columns:
            # Most links repeat, so a sample of the cells leaves few for the second pass.
            for stride in (LINK_SAMPLE_STRIDE, 1):
                strata, stratum_count = _merge_strata(
                    strata, stratum_count, indices, group.size, stride
                )
        if stratum_count == levels[-1].stratum_count or group_count == 1:
            levels.pop()
        levels.append(Stratification(strata, stratum_count, group_count))
    return levels


def _number_strata(indices: IntArray, padding_index: int) -> tuple[IntArray, int]:
    """Return a stratum for each constraint in `indices`, and for each cell that is in none."""
    is_used = np.zeros(padding_index + 1, bool)
    is_used[indices] = True
    strata = gather_values(np.cumsum(is_used, dtype=np.int32) - 1, indices).copy()
    stratum_count = int(is_used[:-1].sum())
    unconstrained = np.flatnonzero(indices == padding_index)
    strata[unconstrained] = stratum_count + np.arange(len(unconstrained))
    return strata, stratum_count + len(unconstrained)


def _merge_strata(
    strata: IntArray, stratum_count: int, indices: IntArray, padding_index: int, stride: int
) -> tuple[IntArray, int]:
    """Merge the strata that share a constraint among every `stride`-th cell."""
    heads, indices = strata[::stride], np.ascontiguousarray(indices[::stride])
    # A constraint connects its cells' strata, through an arbitrary representative.
    representatives = np.zeros(padding_index + 1, np.int32)
    representatives[indices] = heads
    tails = gather_values(representatives, indices)
    if not len(linked := np.flatnonzero((tails != heads) & (indices < padding_index))):
        return strata, stratum_count
    stratum_count, merged = find_connected_components(heads[linked], tails[linked], stratum_count)
    return gather_values(merged, strata), stratum_count


def find_connected_components(
    heads: IntArray, tails: IntArray, node_count: int
) -> tuple[int, IntArray]:
    """Return the component count of an undirected graph, and each node's component."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(heads), bool), (heads, tails)), shape=(node_count, node_count))
    return csgraph.connected_components(graph, directed=False)  # type: ignore[no-any-return]


def split_into_runs(strata: IntArray, max_length: int) -> tuple[IntArray, IntArray]:
    """Return the starts and lengths of runs of equal `strata`, split evenly above `max_length`."""
    starts = np.flatnonzero(np.r_[len(strata) > 0, strata[1:] != strata[:-1]])
    lengths = np.diff(starts, append=len(strata))
    part_counts = -(-lengths // max_length)
    run_indices = np.repeat(np.arange(len(starts)), part_counts)
    part_indices = np.arange(len(run_indices)) - (np.cumsum(part_counts) - part_counts)[run_indices]
    starts = starts[run_indices] + part_indices * lengths[run_indices] // part_counts[run_indices]
    return starts, np.diff(starts, append=len(strata))


def list_marked_strata(strata: IntArray, is_marked: Mask) -> list[IntArray]:
    """Return the indices into `strata` of each stratum that has a marked entry."""
    indices = np.flatnonzero(np.isin(strata, strata[is_marked]))
    indices = indices[np.argsort(strata[indices], kind="stable")]
    return np.split(indices, np.flatnonzero(np.diff(strata[indices])) + 1) if len(indices) else []


def draw_uniforms(seed: int, stream_name: str, cells: IntArray) -> FloatArray:
    """Return a uniform number in (0, 1) for each cell, independent of the batch that it is in."""
    keys = hash_integers(cells.ravel()) + np.uint64(derive_salt(seed, stream_name))
    return ((hash_integers(keys) >> np.uint64(12)).reshape(cells.shape) + 0.5) / 2**52
