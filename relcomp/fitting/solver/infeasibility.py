"""Minimal infeasible subsets of the hard targets, found by linear programming.

The log multipliers of contradictory targets diverge, so the targets with the largest drift are the
candidates. An elastic linear program minimises the misses of the candidates alone, which keeps it
small. If its optimum is positive, the non-zero dual values identify an infeasible subset. A
deletion filter (Chinneck and Dravnieks 1991) then removes targets while it stays infeasible.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask, factorize_rows, sum_by_cell
from relcomp.config import get_config
from relcomp.engine.highs import Interval, ProgramSolution, solve_program
from relcomp.fitting.solver.cluster_products import Coefficients
from relcomp.fitting.solver.dual_state import DualState
from relcomp.lazy_imports import sparse

type Bounds = tuple[float, float]

# The numbers of candidate targets in successive searches.
CANDIDATE_COUNTS = 64, 1_024
MAX_INFEASIBLE_SUBSETS, MAX_DELETIONS = 5, 60
# Programs with more non-zero entries are not solved.
MAX_PROGRAM_ENTRIES = 20_000_000
# After the first infeasible subset, further programs only improve the error message. They may have
# this many non-zero entries in total.
REFINEMENT_ENTRIES = 1_000_000
# Dual values below this are 0, and so are misses below this fraction of the largest target.
FEASIBILITY_TOLERANCE = 1e-7


class _FeasibilityProgram(NamedTuple):
    """The equations `matrix @ weights = target`, and the starting weight of each column.

    `limits` has a row of the columns' lowest weights, and a row of their highest.
    """

    matrix: Any
    target: FloatArray
    start: FloatArray
    limits: FloatArray

    def select_targets(self, targets: IntArray) -> _FeasibilityProgram:
        """Return the program for the indices `targets`, with duplicate columns merged."""
        matrix = self.matrix[targets]
        signatures = matrix.T @ np.random.default_rng(0).uniform(1, 2, len(targets))
        keys = np.unique(signatures, return_inverse=True)[1], self.start > 0
        grouping = factorize_rows(keys, len(self.start))
        start, *limits = (
            sum_by_cell(grouping.group_ids, values, grouping.group_count)
            for values in (self.start, *self.limits)
        )
        return _FeasibilityProgram(
            matrix[:, grouping.find_first_rows()], self.target[targets], start, np.array(limits)
        )

    def find_infeasible_subset(self, tol: float) -> IntArray | None:
        """Return the indices of some targets that are jointly infeasible within `limits`.

        The result is empty if all targets are feasible, and None if the program was not solved.
        """
        target_count, scale = len(self.target), np.abs(self.target).max(initial=0) or 1
        if not target_count:
            return np.zeros(0, np.intp)
        lower, upper = self.limits / scale
        slack_columns, target = sparse.eye_array(target_count), self.target / scale
        solution = _solve_to_optimality(
            np.repeat([0.0, 1.0], [len(lower), 2 * target_count]),
            sparse.hstack([self.matrix, slack_columns, -slack_columns]),
            (target, target),
            (
                np.r_[lower, np.zeros(2 * target_count)],
                np.r_[upper, np.full(2 * target_count, np.inf)],
            ),
        )
        if solution is None:
            return None
        if solution.objective <= max(FEASIBILITY_TOLERANCE, tol / scale):
            return np.zeros(0, np.intp)
        return np.flatnonzero(np.abs(solution.row_duals) > FEASIBILITY_TOLERANCE)

    def find_narrowest_bounds(self, bounds: Bounds, widest_bounds: Bounds) -> Bounds | None:
        """Return the narrowest feasible bounds between `bounds` and `widest_bounds`, or None.

        Each ratio is expressed as an offset from a bound. The ratio bounds then become column
        bounds, and the program needs only one row per target.
        """
        scale, (low, high), count = np.abs(self.start).mean(), bounds, len(self.start)
        matrix, target = self.matrix * (self.start / scale), self.target / scale
        start_sums = matrix.sum(axis=1)[:, None]
        if math.isinf(high - low):
            # ratio = bound + sign × offset, where `bound` is the finite one and offset >= 0.
            sign, lower, upper = (
                (1, widest_bounds[0], low) if math.isinf(high) else (-1, high, widest_bounds[1])
            )
            solution = _solve_to_optimality(
                np.r_[np.zeros(count), -sign],
                sparse.hstack([sign * matrix, sparse.coo_array(start_sums)]),
                (target, target),
                (np.r_[np.zeros(count), lower], np.r_[np.full(count, np.inf), upper]),
            )
            if solution is None:
                return None
            bound = float(solution.values[-1])
            return (bound, high) if sign > 0 else (low, bound)
        # ratio = new_low + width × offset, with offset in [0, 1]. Dividing by the width makes the
        # equations linear in new_low / width and 1 / width (Charnes and Cooper 1962).
        nesting = sparse.coo_array([[-1, low], [1, -high]])
        zeros = np.zeros(len(target))
        solution = _solve_to_optimality(
            np.r_[np.zeros(count + 1), -count],
            sparse.block_array(
                [[matrix, sparse.coo_array(np.c_[start_sums, -target])], [None, nesting]]
            ),
            (np.r_[zeros, 0, -1], np.r_[zeros, np.inf, np.inf]),
            # The widest lower bound is 0 or -inf, which the division does not change.
            (np.r_[np.zeros(count), widest_bounds[0], 0], np.r_[np.ones(count), np.inf, np.inf]),
        )
        if solution is None or solution.values[-1] < FEASIBILITY_TOLERANCE:
            return None
        scaled_low, inverse_width = solution.values[-2:].tolist()
        return scaled_low / inverse_width, (scaled_low + 1) / inverse_width


def _solve_to_optimality(
    costs: FloatArray, matrix: Any, row_bounds: Interval, column_bounds: Interval
) -> ProgramSolution | None:
    """Return the optimum, or None if the program is infeasible or exceeds a limit."""
    if matrix.nnz > MAX_PROGRAM_ENTRIES:
        return None
    # With few rows and many columns, presolve and the simplex method take superlinear time.
    options = {
        "solver": "ipx",
        "presolve": "off",
        "ipm_iteration_limit": get_config().max_interior_point_iterations,
    }
    solution = solve_program(costs, matrix, row_bounds, column_bounds, options)  # type: ignore[arg-type]
    return solution if solution and solution.is_optimal else None


class ConflictFinder:
    """Collects the target indices of each conflict in `infeasible_subsets`.

    `bounds` limits the ratio of each weight to its starting weight.
    """

    def __init__(self, state: DualState, bounds: Bounds = (0, math.inf)) -> None:
        self._state, self.bounds = state, bounds
        self.infeasible_subsets: list[IntArray] = []
        self._refinement_budget = REFINEMENT_ENTRIES

    def _build_program(
        self, targets: IntArray, widest_bounds: Bounds | None = None
    ) -> _FeasibilityProgram | None:
        """Return the program for `targets`, or None unless the rows are one in-memory cluster.

        Any `widest_bounds` replace the limits on both the ratios and the weights.
        """
        state, clusters = self._state, self._state.network.compute_cluster_slopes()
        if len(clusters) != 1 or not len(targets):
            return None
        (rows,) = clusters.values()
        coefficients, matrices, masks = Coefficients.from_equations(state.equations), [], []
        for block in coefficients.iter_blocks(len(rows.start_weights)):
            matrix = coefficients.gather_rows(rows.edges, block)[:, targets]
            start = rows.start_weights[block]
            is_relevant = (np.diff(matrix.indptr) > 0) & (start != 0)
            matrices.append(matrix[is_relevant])
            masks.append(is_relevant)
        is_relevant = np.concatenate(masks)
        start = rows.start_weights[is_relevant]
        limits = np.sort(np.outer(widest_bounds or self.bounds, start), axis=0)
        if (weight_limits := state.network.weight_limits) and not widest_bounds:
            limits = limits.clip(*weight_limits.compute_ranges(rows.start_weights)[:, is_relevant])
        program = _FeasibilityProgram(
            sparse.vstack(matrices).T.tocsr(), state.target[targets], start, limits
        )
        return program.select_targets(np.arange(len(targets)))

    def find_conflicts(self, drift: FloatArray) -> Mask:
        """Search the targets with the largest `drift`. Return a mask of all known conflicts."""
        state, is_conflicting = self._state, np.zeros(len(drift), bool)
        if state.find_unbalanced_strata().any():
            # An unsupported target makes every total that includes it infeasible, which would
            # obscure the cause.
            return is_conflicting
        is_conflicting[np.concatenate([np.zeros(0, np.intp), *self.infeasible_subsets])] = True
        hard = np.flatnonzero(
            state.is_supported & (state.softness == 0) & (drift != 0) & ~is_conflicting
        )
        hard = hard[np.argsort(-np.abs(drift[hard]), kind="stable")]
        for count in CANDIDATE_COUNTS:
            candidates = np.sort(hard[:count])
            candidates = candidates[~is_conflicting[candidates]]
            program = (
                self._build_program(candidates)
                if len(self.infeasible_subsets) < MAX_INFEASIBLE_SUBSETS
                else None
            )
            while program and len(self.infeasible_subsets) < MAX_INFEASIBLE_SUBSETS:
                if self.infeasible_subsets and not self._reserve_budget(program):
                    return is_conflicting
                if not len(subset := self._minimize_infeasible_subset(program)):
                    break
                self.infeasible_subsets.append(candidates[subset])
                is_conflicting[candidates[subset]] = True
                remaining = np.flatnonzero(~is_conflicting[candidates])
                candidates, program = candidates[remaining], program.select_targets(remaining)
            if len(hard) <= count:
                break
        return is_conflicting

    def _reserve_budget(self, program: _FeasibilityProgram) -> bool:
        """Charge the program to the refinement budget, unless it exceeds what remains."""
        if program.matrix.nnz > self._refinement_budget:
            return False
        self._refinement_budget -= program.matrix.nnz
        return True

    def _minimize_infeasible_subset(self, program: _FeasibilityProgram) -> IntArray:
        """Run the deletion filter on runs of targets, halving the run length in each pass."""
        tol = self._state.tol
        if (subset := program.find_infeasible_subset(tol)) is None:
            return np.zeros(0, np.intp)
        width, offset = len(subset) // 2, 0
        for _ in range(MAX_DELETIONS):
            if not width:
                break
            remaining = np.delete(subset, slice(offset, offset + width))
            if not self._reserve_budget(subprogram := program.select_targets(remaining)):
                break
            smaller_subset = subprogram.find_infeasible_subset(tol)
            if smaller_subset is not None and len(smaller_subset):
                subset = remaining[smaller_subset]
                offset = int(np.searchsorted(smaller_subset, offset))
            else:
                offset += width
            if offset >= len(subset):
                width, offset = width // 2, 0
        return subset

    def is_due_to_bounds(self, targets: IntArray, widest_bounds: Bounds) -> bool | None:
        """Return whether `targets` are feasible within `widest_bounds`; None if undecided."""
        program = self._build_program(targets, widest_bounds)
        subset = program.find_infeasible_subset(self._state.tol) if program else None
        return None if subset is None else not len(subset)

    def find_narrowest_bounds(self, widest_bounds: Bounds) -> Bounds | None:
        """Return the smallest relaxation of `bounds` that makes all hard targets feasible."""
        program = self._build_program(np.flatnonzero(self._state.softness == 0))
        return program.find_narrowest_bounds(self.bounds, widest_bounds) if program else None
