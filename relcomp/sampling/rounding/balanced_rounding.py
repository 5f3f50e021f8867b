"""The driver of balanced rounding, from expected counts to integers that meet constraints."""

from collections.abc import Mapping, Sequence

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.engine.progress import show_progress
from relcomp.labels.domain import iter_blocks
from relcomp.sampling.rounding import controlled_rounding
from relcomp.sampling.rounding.constraint_groups import (
    AMOUNT_TOLERANCE,
    ZERO_TOLERANCE,
    ConstraintGroup,
    Priority,
    SumBounds,
    build_stratifications,
)
from relcomp.sampling.rounding.cube_method import CELLS_PER_BLOCK, run_flight_phase
from relcomp.sampling.rounding.local_search import ExchangeSearch
from relcomp.sampling.rounding.milp_repair import MilpRepair
from relcomp.sampling.rounding.pair_exchanges import run_pair_exchanges

# A fit meets an integer total only within its tolerance. A sum is treated as an integer within
# RELATIVE_FIT_ERROR * n of it, up to MAX_INTEGER_TOLERANCE records.
RELATIVE_FIT_ERROR = 1e-8
MAX_INTEGER_TOLERANCE = 0.25
# A flight is cubic in its constraints, so each landing step drops one in this many groups.
LANDING_DIVISOR = 8


def compute_integer_tolerance(n: int) -> float:
    return min(n * RELATIVE_FIT_ERROR, MAX_INTEGER_TOLERANCE)


def round_balanced(
    expected: FloatArray,
    n: int,
    groups: Sequence[ConstraintGroup],
    targets: Mapping[ConstraintGroup, FloatArray],
    seed: int,
    required: Mapping[ConstraintGroup, Mask] | None = None,
) -> IntArray:
    """Round each of `expected` up or down, so that the sum is `n` and `groups` are met.

    A constraint's sum may end at the floor or the ceiling of its expectation, unless one of those
    is its entry in `targets`. Groups of priority EXACT must be nested, and are always met. The
    targets that `required` marks are integers, and a count may move beyond its floor or ceiling to
    meet them.
    """
    floors, fractions = _split_fractions(expected)
    total = ConstraintGroup(np.zeros((len(expected), 1), np.int32), None, 1, Priority.EXACT)
    targets = {**targets, total: np.array([n], np.float64)}
    groups = [*sorted(groups, key=lambda group: (not group.is_integral, -group.size)), total]
    floor_sums = {group: group.compute_sums(floors) for group in groups}
    fraction_sums = {group: group.compute_sums(fractions) for group in groups}
    rounding_bounds = {g: _compute_rounding_bounds(g, fraction_sums[g]) for g in groups}
    target_bounds = {
        g: _tighten_bounds(rounding_bounds[g], floor_sums[g], fraction_sums[g], targets.get(g), n)
        for g in groups
    }
    rounding_bounds[total] = target_bounds[total]
    is_required = {group: np.zeros(group.size + 1, bool) for group in groups}
    for group, mask in (required or {}).items():
        is_required[group][:-1] = mask
        target_offsets = (np.append(targets[group], 0) - floor_sums[group]).round()
        low, high = (
            np.where(is_required[group], target_offsets, bound)
            for bound in target_bounds[group][1:]
        )
        target_bounds[group] = SumBounds(group, low, high)

    families = controlled_rounding.build_laminar_families(
        sorted(groups, key=lambda group: -group.priority)
    )
    non_nested = [group for group in groups if group not in families[0] + families[1]]
    levels = build_stratifications(groups[:-1], len(expected))
    # The finest level only reflects the constraints of the first group.
    strata = [
        level for level in levels[2:] if level.stratum_count * CELLS_PER_BLOCK >= len(expected)
    ]
    level = (strata or levels[:2])[-1]
    cells: IntArray = np.flatnonzero(fractions)
    cells = cells[np.argsort(level.strata[cells], kind="stable")]
    values = fractions.copy()
    with show_progress("Rounding", len(cells)) as progress_bar:
        fractional_cells = run_pair_exchanges(
            values, cells, level.strata, groups[:-1], seed, progress_bar.update
        )
        # The landing phase of the cube method drops groups successively, the coarsest first.
        group_count = len(non_nested)
        while group_count and len(fractional_cells):
            active_groups = [*families[0], *families[1], *non_nested[:group_count]]
            fractional_cells = run_flight_phase(
                values, fractional_cells, level.strata, active_groups, seed, progress_bar.update
            )
            group_count -= max(group_count // LANDING_DIVISOR, 1)
    # The number of exchanges is unknown in advance, so the progress bar has no total.
    with show_progress("Meeting the margins", unit="tries") as progress_bar:
        is_rounded_up = values == 1
        is_rounded_up[fractional_cells] = controlled_rounding.round_bitwise(
            values, fractional_cells, families, seed
        )
        # Try the hard targets, then only the exact ones, then only the rounding bounds.
        for min_priority in (Priority.HARD, Priority.EXACT, Priority.EXACT + 1):
            bounds = rounding_bounds | {
                g: target_bounds[g] for g in groups if g.priority >= min_priority
            }
            family_bounds = [[bounds[group] for group in family] for family in families]
            if controlled_rounding.correct_by_flow(is_rounded_up, fractional_cells, family_bounds):
                break
        else:
            # This happens only if `n` is so large that the fractions have lost their precision.
            controlled_rounding.correct_by_flow(is_rounded_up, cells, family_bounds)
        all_bounds = list(target_bounds.values())
        search = ExchangeSearch(
            is_rounded_up, fractions, cells, level, all_bounds, seed, progress_bar.update
        )
        search.reduce_violations(levels)
        offsets: IntArray = is_rounded_up.astype(np.int64)
        mask = np.concatenate([*is_required.values()])
        if search.residuals[mask].round(6).any():
            repair = MilpRepair(offsets, floors, fractions, all_bounds, mask, seed)
            offsets = repair.repair_offsets(levels, progress_bar.update)
    return np.add(offsets, floors, out=offsets, casting="unsafe")


def _split_fractions(expected: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the integer and fractional parts. A value near an integer has no fraction."""
    floors, fractions = np.empty_like(expected), np.empty_like(expected)
    for block in iter_blocks(len(expected)):
        tolerances = ZERO_TOLERANCE + expected[block] * 1e-15
        differences = expected[block] - np.floor(expected[block] + tolerances, out=floors[block])
        fractions[block] = np.where(differences < tolerances, 0, differences)
    return floors, fractions


def _compute_rounding_bounds(group: ConstraintGroup, sums: FloatArray) -> SumBounds:
    """Return the floor and ceiling of each sum, or a tolerance band if it is not integral."""
    if group.is_integral:
        return SumBounds(group, np.floor(sums + ZERO_TOLERANCE), np.ceil(sums - ZERO_TOLERANCE))
    tolerance = AMOUNT_TOLERANCE * group.scale
    return SumBounds(group, sums - tolerance, sums + tolerance)


def _tighten_bounds(
    bounds: SumBounds,
    floor_sums: FloatArray,
    fraction_sums: FloatArray,
    targets: FloatArray | None,
    n: int,
) -> SumBounds:
    """Fix each sum whose target is an integer within `bounds` at that target."""
    group = bounds.group
    if not group.is_integral:
        return bounds
    target_sums = floor_sums + fraction_sums
    if targets is not None:
        target_sums[:-1] = targets
    target_offsets = np.round(target_sums) - floor_sums
    tolerance = compute_integer_tolerance(n) + ZERO_TOLERANCE
    is_fixed = np.abs(target_sums - floor_sums - target_offsets) <= tolerance
    is_fixed &= np.abs(target_offsets - fraction_sums) < 1
    is_fixed &= (bounds.low <= target_offsets) & (target_offsets <= bounds.high)
    if targets is None:
        # A sum near 0 is not fixed, so that it keeps a positive probability of one record.
        is_fixed &= target_sums > 0.5
    return SumBounds(
        group,
        np.where(is_fixed, target_offsets, bounds.low),
        np.where(is_fixed, target_offsets, bounds.high),
    )
