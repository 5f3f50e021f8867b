"""The outer loops around the solver for general constraints, in `control_fit` and `reweighting`.

A continuation method approaches nearly hard targets through softer ones, and the secant method
finds a total that no hard target determines.
"""

import math
from collections.abc import Iterator, Sequence
from copy import replace

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.fitting.cell_comparison import Comparison
from relcomp.fitting.constraints import Constraint
from relcomp.fitting.recorded_targets import compare_targets
from relcomp.fitting.solver import quasi_newton
from relcomp.fitting.solver.control_state import ControlState
from relcomp.fitting.solver.dual_state import Equations
from relcomp.fitting.solver.fit_network import RowWeights
from relcomp.fitting.solver.hessian import LinearSolver
from relcomp.fitting.solver.infeasibility import Bounds, ConflictFinder
from relcomp.fitting.solver.iteration import SolverOutcome, SolverSettings, run_sweeps
from relcomp.fitting.solver.newton import NewtonSolver
from relcomp.fitting.solver.record_weights import RecordWeights

# The softness of each continuation stage, relative to the target.
CONTINUATION_SOFTNESS_LEVELS = 10.0 ** -np.arange(1, 9)


class Calibration:
    """The `constraints` on one `network`, whose weights times `total` are counts.

    `names` identifies the constraints in messages, and `order` is their sweep order.
    """

    outcome: SolverOutcome

    def __init__(
        self,
        network: RowWeights,
        constraints: Sequence[Constraint],
        names: Sequence[str],
        order: Sequence[int],
        total: float,
        settings: SolverSettings,
        bounds: Bounds = (0, math.inf),
    ) -> None:
        self.constraints, self.names, self.total = constraints, names, total
        equations = [
            constraint.to_equations(total, settings.start_size) for constraint in constraints
        ]
        self.state = ControlState(network, equations, order, settings.tol)
        self.conflict_finder = ConflictFinder(self.state, bounds)
        self._newton, self._settings = NewtonSolver(self.state), settings
        self._main_solution: tuple[FloatArray, LinearSolver | None] | None = None

    def set_targets(self, constraints: Sequence[Constraint]) -> None:
        """Replace the constraints by ones that differ only in their targets."""
        self.constraints = constraints
        self.state.equations = [
            replace(equations, target=self._scale_targets(constraint))
            for equations, constraint in zip(self.state.equations, constraints, strict=True)
        ]

    def _scale_targets(self, constraint: Constraint) -> FloatArray:
        return constraint.targets.target / (self.total * constraint.unit)

    def estimate_multipliers(self, network: RecordWeights) -> None:
        """Start from sweeps of proportional fitting, if they alone can meet the targets."""
        state, cell_targets = self.state, []
        if state.softness.any() or not all(e.has_closed_form for e in state.equations):
            return
        for system in state.equations:
            targets = system.sum_by_cell(system.target)
            cell_targets.append(np.where(targets > 0, targets, np.nan))
        if values := network.estimate_values(
            cell_targets, state.tol, self._settings.max_sweeps - 1
        ):
            logs = map(Equations.sum_by_target, state.equations, values, strict=True)
            state.set_log_multipliers(np.concatenate(list(logs)))

    def prepare_replicates(self) -> FloatArray:
        """Keep the first call's solution and Hessian for replicates. Return its log multipliers."""
        if self._main_solution is None:
            state, fitted = self.state, self.state.compute_fitted()
            # The damping bounds the steps along collinear targets that disagree within `tol`.
            curvature = state.compute_curvature(fitted, state.target - fitted, state.tol)
            solve_hessian = self._newton.factorize_hessian(curvature)
            self._main_solution = state.log_multipliers.copy(), solve_hessian
        return self._main_solution[0]

    def solve_replicates(
        self, network: RecordWeights, constraints: Sequence[Sequence[Constraint]]
    ) -> Mask:
        """Fit each column of `network` to its `constraints`. Return which have converged."""
        assert self._main_solution is not None
        logs, solve_hessian = self._main_solution
        if solve_hessian is None:
            return np.zeros(len(constraints), bool)
        targets = np.array([np.concatenate(list(map(self._scale_targets, c))) for c in constraints])
        return quasi_newton.solve_replicates(
            self.state, solve_hessian, network, logs, targets.T, self._settings.max_sweeps
        )

    def solve_multipliers(self) -> bool:
        """Solve from the current multipliers, and return whether all targets are met."""
        state, history = self.state, list[float]()
        softness, tol = state.softness, state.tol
        for stage in [*self._iter_continuation_stages(), (softness, tol)]:
            state.softness, state.tol = stage
            remaining_sweeps = max(self._settings.max_sweeps - len(history), 1)
            outcome = run_sweeps(
                self._newton, remaining_sweeps, self.conflict_finder.find_conflicts
            )
            history += outcome.history
            if outcome.is_infeasible:
                break
        state.softness, state.tol = softness, tol
        self.outcome = outcome._replace(history=history)
        return max(outcome.errors) <= tol and not outcome.is_infeasible

    def _iter_continuation_stages(self) -> Iterator[tuple[FloatArray, float]]:
        """Yield the softness and the tolerance of each stage before the actual problem.

        A nearly hard target that is infeasible has a log multiplier in the thousands. Almost all
        weights are then at a bound, and Newton's method converges only from a nearby point.
        """
        state, (low, high) = self.state, self.conflict_finder.bounds
        is_unbounded = low in (0, -math.inf) and high == math.inf
        if (is_unbounded and not state.network.weight_limits) or state.log_multipliers.any():
            return
        is_soft = state.softness > 0
        median_target = float(np.median(np.abs(state.target[is_soft]))) if is_soft.any() else 0
        for level in CONTINUATION_SOFTNESS_LEVELS:
            stage_softness = level * np.maximum(np.abs(state.target), median_target) * is_soft
            if (stage_softness > 3 * state.softness).any():
                yield (
                    np.maximum(stage_softness, state.softness),
                    max(level * median_target / 10, state.tol),
                )

    def solve_with_free_total(self) -> bool:
        """Solve for the total too, so that the start's total has no influence on the result.

        The divergence is minimal over totals when the mean linear predictor is 0. The secant method
        finds the `offset` at which that holds, with a loose tolerance in its first iterations.
        """
        state, tol, history = self.state, self._settings.tol, list[float]()
        softness, previous, shift = state.softness.copy(), None, math.inf
        for _ in range(self._settings.max_sweeps):
            state.tol = max(tol, min(abs(shift), 1) * 1e-4)
            is_met = self.solve_multipliers()
            history += self.outcome.history
            if not is_met:
                break
            mass = self.compute_mass()
            shift = float((state.log_multipliers * state.compute_sums()).sum()) / mass
            if state.tol == tol and abs(shift) < math.sqrt(tol) / 10:
                break
            slope = (
                (previous[1] - shift) / (state.offset - previous[0])
                if previous and state.offset != previous[0]
                else 1
            )
            previous = state.offset, shift
            state.offset += shift / min(max(slope, 0.01), 1)
            state.softness = softness / mass
        state.tol, self.outcome = tol, self.outcome._replace(history=history)
        return max(self.outcome.errors) <= tol

    def compute_mass(self) -> float:
        """Return the sum of the weights, as a share of `total`."""
        return float(self.state.network.compute_sums(self.state.first_index).sum())

    def compute_fitted_counts(self) -> list[FloatArray]:
        """Return the fitted value of each constraint's targets, in counts."""
        sum_weights = self.state.network.compute_sums
        return [
            constraint.sum_by_target(sum_weights(i)) * self.total
            for i, constraint in enumerate(self.constraints)
        ]

    def compute_residuals(self) -> list[Comparison]:
        """Return the targets that are missed by more than `tol`, with their fitted values."""
        state = self.state
        is_missed = np.abs(state.compute_fitted() - state.target) > state.tol
        return [
            compare_targets(constraint, values, is_missed[target_slice])
            for constraint, values, target_slice in zip(
                self.constraints, self.compute_fitted_counts(), state.slices, strict=True
            )
        ]
