"""A local search that corrects the constraints which unbiased rounding has left violated.

The stratification levels are corrected from the finest to the coarsest, and none at the expense of
an earlier one. Most violations need one swap, which rounds one cell down instead of up and another
up instead of down. The pair is drawn in proportion to the probability of those two outcomes, which
keeps the bias small. `lattice_sieve` searches for longer exchanges where no swap helps.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.engine.interrupts import run_interruptibly
from relcomp.labels.domain import iter_blocks
from relcomp.sampling.rounding.constraint_groups import (
    Priority,
    Stratification,
    SumBounds,
    gather_coefficients,
    list_block_cells,
    list_marked_strata,
    mark_member_cells,
    number_block_constraints,
    split_into_runs,
)
from relcomp.sampling.rounding.lattice_sieve import generate_exchanges
from relcomp.sql.random_numbers import derive_salt

# A swap or a longer exchange selects among at most this many cells.
MAX_CANDIDATE_CELLS = 2_048
# A swap is first sought among this many cells of each direction, in this many blocks at once.
SAMPLED_CELLS, BLOCKS_PER_BATCH = 64, 64
MAX_SWAP_SWEEPS, MAX_SIEVE_SWEEPS = 200, 3
# A search stops after this many consecutive attempts without improvement.
SWAP_STALL_LIMIT, SIEVE_STALL_LIMIT = 500, 20
# The sieve's pool sizes, in the order in which a stratum tries them.
POOL_SIZES = 256, 256, 1_024, 1_024, 4_096, 4_096
# A sieve run costs pool size² × constraints, and corrects only a few violations. MAX_SIEVE_WORK
# limits that cost times the violation count. A large pool gains little on a few cells.
MAX_SIEVE_WORK, MAX_POOL_PER_CELL = 2**33, 16
# After the larger pools have failed on this many strata, only the first pool size is tried.
MAX_FAILED_STRATA = 2
PRIORITY_WEIGHTS = {Priority.SOFT: 1.0, Priority.HARD: 16.0, Priority.EXACT: 1e6}
RESIDUAL_TOLERANCE = 1e-6


class _Candidates(NamedTuple):
    """Cells to flip in one direction, with a row for each block, and their probability `masses`."""

    cells: IntArray
    masses: FloatArray

    def draw_sample(self, rng: np.random.Generator) -> _Candidates:
        """Return a systematic sample of each row, in which each cell has an equal share of mass."""
        cumulative = np.cumsum(self.masses).reshape(self.masses.shape)
        shares = self.masses.sum(axis=1, keepdims=True) / SAMPLED_CELLS
        steps = rng.random(shares.shape) + np.arange(SAMPLED_CELLS)[::-1]
        indices = cumulative.ravel().searchsorted(cumulative[:, -1:] - steps * shares)
        # Rounding errors could select a cell of another row, or one without mass.
        is_in_row = indices // self.masses.shape[1] == np.arange(len(indices))[:, None]
        is_valid = is_in_row & (self.masses.take(indices) > 0)
        return _Candidates(self.cells.take(indices), shares * is_valid)

    def select_block(self, index: int) -> _Candidates:
        columns = np.flatnonzero(self.masses[index])
        return _Candidates(self.cells[None, index, columns], self.masses[None, index, columns])


class ExchangeSearch:
    """Updates `is_rounded_up` in place among `cells`, so that the sums approach `bounds`.

    `cells` is sorted by the strata of `swap_level`, and a swap stays within one stratum.

    At each level, `objective_weights` is positive for the constraints being corrected, and
    `guard_weights` for those that must not get worse. `is_pending` marks the former if violated.
    """

    def __init__(
        self,
        is_rounded_up: Mask,
        fractions: FloatArray,
        cells: IntArray,
        swap_level: Stratification,
        bounds: Sequence[SumBounds],
        seed: int,
        report_progress: Callable[[float], None],
    ) -> None:
        self.is_rounded_up, self.fractions = is_rounded_up, fractions
        self.cells, self.swap_level = cells, swap_level
        self.report_progress = report_progress
        self.groups = [group for group, _, _ in bounds]
        self.rng = np.random.default_rng(derive_salt(seed, "mending"))
        # Each sum's distance from the midpoint of its bounds, and the limit on it, in `scale`s.
        self.residuals = np.concatenate(
            [
                (g.compute_sums(is_rounded_up) - (low + high) / 2) / g.scale
                for g, low, high in bounds
            ]
        )
        self.tolerances = np.concatenate([(high - low) / 2 / g.scale for g, low, high in bounds])
        sizes = [group.size + 1 for group in self.groups]
        self.group_indices = np.repeat(np.arange(len(bounds)), sizes)
        self.priorities = np.repeat([group.priority for group in self.groups], sizes)
        self.weights = np.repeat([PRIORITY_WEIGHTS[group.priority] for group in self.groups], sizes)
        # The padding sums are unconstrained.
        self.weights[np.cumsum(sizes) - 1] = 0
        self.objective_weights = self.guard_weights = np.zeros(len(self.weights))
        self.is_pending: Mask = np.zeros(len(self.weights), bool)
        self.group_offsets = np.cumsum(sizes) - sizes
        self.failed_stratum_count = 0

    def reduce_violations(self, levels: Sequence[Stratification]) -> None:
        """Correct every level. Repeat without the soft constraints if hard ones stay violated."""
        is_exact = self.priorities == Priority.EXACT
        for min_priority in sorted({*self.priorities.tolist()} - {Priority.EXACT}):
            weights, corrected_count = self.weights * (self.priorities >= min_priority), 0
            for level in levels:
                is_guarded = (self.group_indices < corrected_count) | is_exact
                is_objective = (self.group_indices < level.group_count) & ~is_guarded
                self.guard_weights = weights * is_guarded
                self.objective_weights = weights * is_objective
                self.is_pending = self._is_violated() & (self.objective_weights > 0)
                self._run_swap_sweeps(is_local=level.stratum_count >= self.swap_level.stratum_count)
                self._sieve_strata(level)
                corrected_count = level.group_count

    def _is_violated(self, constraints: IntArray | slice = slice(None)) -> Mask:
        limits = self.tolerances[constraints] + RESIDUAL_TOLERANCE
        return np.asarray(np.abs(self.residuals[constraints]) > limits)

    def _mark_violating_blocks(self, blocks: IntArray) -> Mask:
        """Return for each row of cells whether any of them is in a pending constraint."""
        is_violating = np.zeros(len(blocks), bool)
        for group, offset in zip(self.groups, self.group_offsets, strict=True):
            if (is_pending := self.is_pending[offset : offset + group.size + 1]).any():
                is_violating |= is_pending.take(group.indices.take(blocks, axis=0)).any(axis=(1, 2))
        return is_violating

    def _mark_violating_cells(self) -> Mask:
        """Return for each of `self.cells` whether it is in a pending constraint."""
        return mark_member_cells(self.groups, self.is_pending).take(self.cells)

    def _compute_flip_probabilities(self, cells: IntArray) -> FloatArray:
        """Return the probability that each cell would have been rounded in the other direction."""
        return np.abs(self.is_rounded_up.take(cells) - self.fractions.take(cells))

    def _gather_flip_changes(self, cells: IntArray) -> tuple[IntArray, FloatArray]:
        """Return the constraints of `cells`, and the change in each if its cell is flipped."""
        constraints, coefficients = gather_coefficients(self.groups, cells)
        return constraints, coefficients * (1 - 2 * self.is_rounded_up[cells, None])

    def _compute_flip_effects(self, blocks: IntArray) -> tuple[IntArray, FloatArray]:
        """Return each block's weighted constraints, padded, and each flip's effect on them."""
        constraints, changes = self._gather_flip_changes(blocks)
        weights = self.objective_weights.take(constraints) + self.guard_weights.take(constraints)
        is_weighted, padding_index = weights > 0, len(self.weights) - 1
        constraints[~is_weighted] = padding_index
        columns, widths = number_block_constraints(constraints)
        affected = np.full((len(blocks), widths.max()), padding_index)
        affected[np.arange(len(blocks))[:, None, None], columns] = constraints
        effects = np.zeros((*blocks.shape, widths.max()))
        np.put_along_axis(effects, columns, changes * is_weighted, axis=2)
        return affected, effects

    def _flip_cells(self, cells: IntArray, constraints: IntArray, changes: FloatArray) -> None:
        """Flip `cells`, given their `_gather_flip_changes`."""
        np.add.at(self.residuals, constraints, changes)
        self.is_rounded_up[cells] ^= True
        is_objective = self.objective_weights[constraints] > 0
        self.is_pending[constraints] = self._is_violated(constraints) & is_objective

    def _run_swap_sweeps(self, *, is_local: bool) -> None:
        """Sweep over blocks of cells, and swap within each while that reduces the violation.

        Unless `is_local`, the constraints span many blocks. A block then makes one swap per sweep,
        and initially only a probable one, which spreads the changes over the blocks.
        """
        if not self.is_pending.any():
            return
        strata = self.swap_level.strata.take(self.cells)
        starts, lengths = split_into_runs(strata, MAX_CANDIDATE_CELLS)
        has_split_stratum = (np.diff(strata[starts]) == 0).any()
        only_if_likely = not is_local
        for sweep in range(MAX_SWAP_SWEEPS):
            if not self.is_pending.any():
                return
            cells, is_violating = self.cells, self._mark_violating_cells()
            if has_split_stratum and sweep:
                # A random key order puts cells that differ in a single group into one block.
                keys = [group.indices[cells, 0] for group in self.groups]
                keys = [*(keys[i] for i in self.rng.permutation(len(keys))), strata]
                order = run_interruptibly(partial(np.lexsort, keys))
                cells, is_violating = cells[order], is_violating[order]
            queue = self.rng.permutation(np.logical_or.reduceat(is_violating, starts).nonzero()[0])
            swap_count = stall_count = 0
            for batch in map(queue.__getitem__, iter_blocks(len(queue), BLOCKS_PER_BATCH)):
                blocks, is_padding = list_block_cells(cells, starts[batch], lengths[batch])
                batch_swap_count, attempt_count = self._swap_in_blocks(
                    blocks, is_padding, is_local=is_local, only_if_likely=only_if_likely
                )
                swap_count += batch_swap_count
                stall_count = 0 if batch_swap_count else stall_count + attempt_count
                self.report_progress(len(batch))
                if stall_count > SWAP_STALL_LIMIT:
                    break
            # With few blocks, a few orders suffice to put every pair of cells into one block.
            has_next_order = has_split_stratum and sweep <= min(len(self.groups), len(starts))
            if not (swap_count or only_if_likely or has_next_order):
                return
            only_if_likely &= swap_count > 0

    def _swap_in_blocks(
        self, blocks: IntArray, is_padding: Mask, *, is_local: bool, only_if_likely: bool
    ) -> tuple[int, int]:
        """Swap within the violating `blocks`. Return the numbers of swaps and of attempts."""
        swap_count = attempt_count = 0
        is_active = np.ones(len(blocks), bool)
        while (is_active := is_active & self._mark_violating_blocks(blocks)).any():
            blocks, is_padding = blocks[is_active], is_padding[is_active]
            probabilities = self._compute_flip_probabilities(blocks) * ~is_padding
            is_up = self.is_rounded_up.take(blocks)
            sides = [_Candidates(blocks, probabilities * mask) for mask in (is_up, ~is_up)]
            up, down = (side.draw_sample(self.rng) for side in sides)
            is_active, new_swap_count = self._try_swaps(up, down, only_if_likely=only_if_likely)
            # A sample without an improving swap shows only that all of them are improbable.
            for index in () if only_if_likely else np.flatnonzero(~is_active).tolist():
                if self._mark_violating_blocks(blocks[None, index])[0]:
                    up, down = (side.select_block(index) for side in sides)
                    is_active[index] = self._try_swaps(up, down, only_if_likely=False)[1]
                    new_swap_count += int(is_active[index])
            swap_count += new_swap_count
            attempt_count += len(blocks)
            if not (is_local and new_swap_count):
                break
        return swap_count, attempt_count

    def _try_swaps(
        self, up: _Candidates, down: _Candidates, *, only_if_likely: bool
    ) -> tuple[Mask, int]:
        """Draw an improving swap for each block. Return which blocks drew one, and the swaps made.

        With `only_if_likely`, a swap is drawn only with the total probability of all of them.
        """
        constraints, effects = self._compute_flip_effects(np.hstack([up.cells, down.cells]))
        up_effects, down_effects = np.split(effects, [up.cells.shape[1]], axis=1)
        weights = np.stack([self.objective_weights[constraints], self.guard_weights[constraints]])
        objective_deltas, guard_deltas = (
            _compute_swap_deltas(up_effects, down_effects, self.residuals[constraints], side)
            for side in weights
        )
        is_improving = _is_improvement(objective_deltas, guard_deltas)
        block, first, second = np.unravel_index(np.flatnonzero(is_improving), is_improving.shape)
        masses = up.masses[block, first] * down.masses[block, second]
        totals = np.bincount(block, masses, len(effects))
        thresholds = self.rng.random(len(totals)) * (totals.clip(1) if only_if_likely else totals)
        drawing = np.flatnonzero(has_drawn := thresholds < totals)
        # Each block's masses are scaled to a sum of 1, so that a small total keeps its precision.
        cumulative = np.cumsum(masses / np.where(totals, totals, 1)[block])
        points = np.cumsum(totals > 0)[drawing] - 1 + thresholds[drawing] / totals[drawing]
        # A rounding error can select a neighbouring block's swap, so each is checked again below.
        drawn = cumulative.searchsorted(points).clip(max=len(block) - 1)
        block, first, second = (
            column[drawn[masses[drawn] > 0]] for column in (block, first, second)
        )
        pairs = np.c_[up.cells[block, first], down.cells[block, second]]
        pair_effects = up_effects[block, first] + down_effects[block, second]
        swap_count, previous_index = 0, -1
        for index, effect, *flip in zip(
            block.tolist(), pair_effects, pairs, *self._gather_flip_changes(pairs), strict=True
        ):
            # An earlier swap may have corrected a constraint that the blocks share.
            deltas = weights[:, index] @ (
                effect * (effect + 2 * self.residuals[constraints[index]])
            )
            if index != previous_index and _is_improvement(*deltas):
                self._flip_cells(*flip)
                swap_count, previous_index = swap_count + 1, index
        return has_drawn, swap_count

    def _sieve_strata(self, level: Stratification) -> None:
        """Sieve each violated stratum of `level`, or of `swap_level` if the former are large."""
        is_small = level.stratum_count * MAX_CANDIDATE_CELLS >= len(self.cells)
        stall_count = 0
        for _ in range(1 if is_small else MAX_SIEVE_SWEEPS):
            if not self.is_pending.any():
                return
            strata = (level if is_small else self.swap_level).strata[self.cells]
            violated_strata = list_marked_strata(strata, self._mark_violating_cells())
            for i in self.rng.permutation(len(violated_strata)):
                cells = self.cells[violated_strata[i]]
                if self._mark_violating_blocks(cells[None])[0]:
                    stall_count = 0 if self._sieve_stratum(cells) else stall_count + 1
                self.report_progress(1)
                if stall_count > SIEVE_STALL_LIMIT:
                    return

    def _sieve_stratum(self, cells: IntArray) -> bool:
        """Sieve with growing pools until nothing is violated. Return whether anything improved."""
        has_improved = has_escalated = False
        for pool_size in POOL_SIZES:
            costs = draw_flip_costs(self.rng, self._compute_flip_probabilities(cells))
            cheapest = np.argsort(costs, kind="stable")[:MAX_CANDIDATE_CELLS]
            (constraints,), (effects,) = self._compute_flip_effects(cells[None, cheapest])
            is_affected = effects.any(axis=0)
            constraints, effects = constraints[is_affected], effects[:, is_affected]
            if pool_size > POOL_SIZES[0]:
                violation_count = int(self._is_violated(constraints).sum())
                if (
                    self.failed_stratum_count >= MAX_FAILED_STRATA
                    or pool_size > MAX_POOL_PER_CELL * len(cells)
                    or pool_size**2 * len(constraints) * violation_count > MAX_SIEVE_WORK
                ):
                    break
                has_escalated = True
            exchange, cost = self._find_exchange(constraints, effects, costs[cheapest], pool_size)
            if exchange is not None:
                flipped = cells[cheapest][exchange]
                self._flip_cells(flipped, *self._gather_flip_changes(flipped))
                has_improved = True
            if cost < RESIDUAL_TOLERANCE:
                return has_improved
        self.failed_stratum_count += has_escalated
        return has_improved

    def _find_exchange(
        self, constraints: IntArray, effects: FloatArray, flip_costs: FloatArray, pool_size: int
    ) -> tuple[Mask | None, float]:
        """Return the best improving set of flips, or None, and the weighted violation after it."""
        residuals, tolerances = self.residuals[constraints].round(9), self.tolerances[constraints]
        weights = self.objective_weights[constraints]
        is_guarded = self.guard_weights[constraints] > 0
        excess = (np.abs(residuals) - tolerances).clip(0)
        best_exchange, best_cost = None, float(weights @ excess)
        for exchanges in generate_exchanges(effects, residuals, flip_costs, pool_size):
            new_excess = (np.abs(residuals + exchanges @ effects) - tolerances).clip(0)
            is_harmful = ((new_excess > excess + RESIDUAL_TOLERANCE) & is_guarded).any(axis=1)
            new_costs = np.where(is_harmful, np.inf, (new_excess @ weights).round(6))
            if new_costs.min() < best_cost - RESIDUAL_TOLERANCE:
                best_exchange, best_cost = exchanges[new_costs.argmin()], new_costs.min()
            if best_cost < RESIDUAL_TOLERANCE:
                break
        return best_exchange, best_cost


def draw_flip_costs(rng: np.random.Generator, probabilities: FloatArray) -> FloatArray:
    """Draw a cost for flipping each cell, which tends to be lower for a more probable flip."""
    return np.asarray(np.log1p(rng.exponential(size=len(probabilities)) / probabilities).round(2))


def _is_improvement(objective_deltas: FloatArray, guard_deltas: FloatArray) -> Mask:
    return (objective_deltas < -RESIDUAL_TOLERANCE) & (guard_deltas < RESIDUAL_TOLERANCE)


def _compute_swap_deltas(
    first: FloatArray, second: FloatArray, residuals: FloatArray, weights: FloatArray
) -> FloatArray:
    """Return the change in each block's weighted squared residuals for each pair of effect rows."""
    # The change is the inner product of (2wa, change(a), 1) and (b, 1, change(b)).
    weights, slopes = weights[:, :, None], (2 * weights * residuals)[:, :, None]
    first_deltas, second_deltas = (
        np.square(effects) @ weights + effects @ slopes for effects in (first, second)
    )
    left = np.dstack([first * (2 * weights.mT), first_deltas, np.ones_like(first_deltas)])
    right = np.dstack([second, np.ones_like(second_deltas), second_deltas])
    return np.asarray(left @ right.mT)
