"""Controlled rounding that preserves two laminar families of sums, such as rows and columns.

The values are rounded one bit at a time, from the least significant (Doerr, Friedrich, Klein and
Osbild 2006, "Unbiased matrix rounding"). Each family pairs the cells in which the bit is set,
within its finest sums first. The pairs form paths and even cycles, along which the cells are
alternately incremented and decremented, with a random sign. So every cell is unbiased, and every
sum ends at its floor or its ceiling.

The precision is limited, and a fit meets its margins only approximately. So a sum that should be an
integer is occasionally off by one. A network flow corrects that.
"""

from collections.abc import Sequence

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.labels.domain import iter_blocks
from relcomp.sampling.rounding.constraint_groups import (
    ConstraintGroup,
    SumBounds,
    draw_uniforms,
    find_connected_components,
)
from relcomp.sampling.rounding.feasible_flow import find_feasible_flow

# With more bits, the rounding error of a parallel sum would affect the result.
PRECISION_BITS = 16

# Groups that count cells, from fine to coarse: each sum lies within one sum of the next group.
type LaminarFamily = list[ConstraintGroup]


def build_laminar_families(
    groups: Sequence[ConstraintGroup],
) -> tuple[LaminarFamily, LaminarFamily]:
    """Add each counting group to the first family in which it nests, and skip it if none does."""
    families: tuple[LaminarFamily, LaminarFamily] = [], []
    for group in groups:
        for family in families if group.coefficients is None else ():
            index = next(
                (i for i, member in enumerate(family) if _is_nested_in(group, member)), len(family)
            )
            if not index or _is_nested_in(family[index - 1], group):
                family.insert(index, group)
                break
    return families


def _find_parents(fine: ConstraintGroup, coarse: ConstraintGroup) -> IntArray:
    """Return for each constraint of `fine` a constraint of `coarse` that shares a cell with it."""
    parents = np.zeros(fine.size + 1, np.int32)
    parents[fine.indices] = coarse.indices
    return parents


def _is_nested_in(fine: ConstraintGroup, coarse: ConstraintGroup) -> bool:
    if not coarse.indices.any():
        return True
    parents = np.zeros(fine.size + 1, np.int32)
    # Most pairs of groups fail in the first block. A parent is stored plus 1, and 0 is unknown.
    for block in iter_blocks(len(fine.indices)):
        children, actual = fine.indices[block, 0].astype(np.intp), coarse.indices[block, 0] + 1
        is_new = parents.take(children) == 0
        parents[children[is_new]] = actual[is_new]
        if not np.array_equal(parents.take(children), actual):
            return False
    return True


def round_bitwise(
    values: FloatArray, cells: IntArray, families: Sequence[LaminarFamily], seed: int
) -> Mask:
    """Return whether each of `cells` is rounded up."""
    dither = draw_uniforms(seed, "digits", cells)
    fixed_point = (values[cells] * 2**PRECISION_BITS + dither).astype(np.int32)
    for bit in range(PRECISION_BITS):
        odd = np.flatnonzero(fixed_point & (1 << bit))
        count = len(odd)
        first, second = np.concatenate(
            [_pair_cells(family, cells[odd]) for family in families], axis=1
        )
        # Node i represents incrementing cell i, and node i + count decrementing it.
        components = find_connected_components(
            np.r_[first, first + count], np.r_[second + count, second], 2 * count
        )[1]
        up, down = components[:count], components[count:]
        random_signs = draw_uniforms(seed, f"digit {bit}", np.minimum(up, down)) < 0.5
        fixed_point[odd] += np.where((up < down) == random_signs, 1 << bit, -1 << bit)
    return np.asarray(fixed_point, bool)


def _pair_cells(family: LaminarFamily, cells: IntArray) -> IntArray:
    """Return pairs of indices into `cells`, as two rows. At most one cell per sum is unpaired."""
    unpaired, pairs = np.arange(len(cells)), [np.empty((2, 0), int)]
    for group in family:
        indices = group.indices[cells[unpaired], 0]
        order = np.argsort(indices, kind="stable")
        unpaired, indices = unpaired[order], indices[order]
        is_even = (np.arange(len(indices)) - np.searchsorted(indices, indices)) % 2 == 0
        first = np.flatnonzero(is_even[:-1] & ~is_even[1:])
        pairs.append(unpaired[[first, first + 1]])
        unpaired = np.delete(unpaired, np.r_[first, first + 1])
    return np.concatenate(pairs, axis=1)


def correct_by_flow(
    is_rounded_up: Mask, cells: IntArray, families: Sequence[Sequence[SumBounds]]
) -> bool:
    """Flip some of `cells` so that both families meet their bounds. Return whether they do.

    Records flow from a root down the first family's sums, through the cells, and up the second
    family's. Each sum is an arc whose flow is clipped to its bounds, and a feasible flow then
    restores conservation.
    """
    arcs, cell_nodes, node_count, is_met = [], [], 1, True
    for side, family in enumerate(families):
        cell_nodes.append(np.zeros(len(cells), int))
        coarser: tuple[ConstraintGroup, IntArray] | None = None
        for group, low, high in reversed(family):
            nodes = node_count + np.arange(group.size + 1)
            node_count += len(nodes)
            parents = coarser[1][_find_parents(group, coarser[0])] if coarser else 0 * nodes
            sums = group.compute_sums(is_rounded_up)
            flow = sums.clip(low, high)
            endpoints = (nodes, parents) if side else (parents, nodes)
            arcs.append((*endpoints, high - flow, flow - low, flow - sums))
            is_met &= np.array_equal(flow, sums)
            cell_nodes[side] = nodes[group.indices[cells, 0]]
            coarser = group, nodes
    if is_met:
        return True
    is_up = is_rounded_up[cells]
    tails, heads, max_increase, max_decrease, forced_flow = map(
        np.concatenate, zip(*arcs, strict=True)
    )
    surplus = np.bincount(heads, forced_flow, node_count)
    surplus -= np.bincount(tails, forced_flow, node_count)
    changes = find_feasible_flow(
        np.r_[tails, cell_nodes[0]],
        np.r_[heads, cell_nodes[1]],
        -np.r_[max_decrease, is_up].astype(np.int64),
        np.r_[max_increase, ~is_up].astype(np.int64),
        surplus.astype(np.int64),
    )
    if changes is not None:
        is_rounded_up[cells] ^= changes[len(tails) :] != 0
    return changes is not None
