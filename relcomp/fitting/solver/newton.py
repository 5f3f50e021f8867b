"""Damped Newton's method on the dual of a fit, with a backtracking line search per stratum.

Let A have a row per target and a column per row of the support, whose weights are the starting
weights times F(Aᵀλ). The dual's gradient is adjusted_target − fitted, and its Hessian is −A W Aᵀ,
where the diagonal matrix W holds the weights' derivatives. For raking, F is exp and W holds the
weights. The Newton equations are solved by `hessian` or by `conjugate_gradients`.

With negative starting weights the solution can be a saddle point of the dual, which ascent cannot
reach. `find_root` then solves gradient = 0, with the gradient's norm as the merit function.
"""

from typing import TYPE_CHECKING

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.engine.progress import ProgressBar
from relcomp.fitting.solver.conjugate_gradients import solve_conjugate_gradients
from relcomp.fitting.solver.dual_state import MAX_STEP_LENGTH, ROUNDING_ERROR, Curvature, DualState

if TYPE_CHECKING:
    from relcomp.fitting.solver.hessian import Hessian, LinearSolver

# The line search multiplies the step length by this factor after each rejected trial.
BACKTRACKING_FACTOR = 0.25
# A factorisation is reused (the chord method) while each step divides the error by this factor.
MIN_CHORD_ERROR_REDUCTION = 8
MAX_ROOT_STEPS = 30


class NewtonSolver:
    """Newton steps on `state`, within a budget of conjugate gradient iterations."""

    def __init__(self, state: DualState) -> None:
        self.state = state
        self._step_lengths = BACKTRACKING_FACTOR ** np.arange(state.line_search_steps)
        self._may_factorize = state.may_factorize
        self._hessian: Hessian | None = None
        self._solve_factorized: LinearSolver | None = None
        self.reset_budget(0)

    def reset_budget(self, max_iterations: int) -> None:
        """Start a solve. The factorisation is kept, since successive problems are similar."""
        self._remaining_iterations, self._previous_error = max_iterations, np.inf

    def take_step(self, fitted: FloatArray, is_selected: Mask, progress_bar: ProgressBar) -> bool:
        """Move each selected stratum by the longest trial step that does not lower the objective.

        Return whether the step was exact and had full length, so that no sweep needs to follow.
        """
        state, strata = self.state, self.state.strata
        if not (self._remaining_iterations and is_selected.any()):
            return False
        target, dot = state.adjusted_target, strata.compute_inner_products
        gradient = (target - fitted) * strata.broadcast(is_selected) * state.is_supported
        start, start_potential = state.log_multipliers.copy(), state.compute_potential()
        # A soft target's log multiplier can reach thousands, so this lets each step double it.
        extra_damping = np.abs(gradient) / (MAX_STEP_LENGTH + np.abs(start))
        step = state.limit_step(self._compute_step(fitted, gradient, extra_damping, progress_bar))
        magnitude = dot(np.abs(target), 1 + np.abs(start)) + np.abs(start_potential)
        lengths = np.zeros(strata.count)
        for length in (*self._step_lengths, 0):
            lengths[is_selected] = length
            with np.errstate(over="ignore", invalid="ignore"):
                state.set_log_multipliers(start + step * strata.broadcast(lengths))
                linear_gain = dot(target, state.log_multipliers - start)
                gain = linear_gain + start_potential - state.compute_potential()
            is_selected = is_selected & ~(gain >= -ROUNDING_ERROR * magnitude)
            if not is_selected.any():
                break
        return self._solve_factorized is not None and length == 1

    def find_root(self, max_steps: int, progress_bar: ProgressBar) -> None:
        """Take undamped steps until all targets are met. On failure, restore the multipliers."""
        state = self.state

        def evaluate_gradient(log_multipliers: FloatArray) -> FloatArray:
            with np.errstate(over="ignore", invalid="ignore"):
                state.set_log_multipliers(log_multipliers)
                return (state.adjusted_target - state.compute_fitted()) * state.is_supported

        start = logs = state.log_multipliers.copy()
        gradient = evaluate_gradient(start)
        for _ in range(min(max_steps, MAX_ROOT_STEPS)):
            previous_solver = self._solve_factorized
            step = self._compute_step(state.adjusted_target - gradient, gradient, 0, progress_bar)
            for length in self._step_lengths:
                trial_gradient = evaluate_gradient(logs + length * step)
                if _compute_squared_norm(trial_gradient) < _compute_squared_norm(gradient):
                    logs, gradient = logs + length * step, trial_gradient
                    break
            else:
                # Retry only if the failed step used a stale factorisation.
                if self._solve_factorized is not previous_solver or not previous_solver:
                    break
                evaluate_gradient(logs)
            if np.abs(gradient).max() <= state.tol:
                return
        evaluate_gradient(start)
        self._solve_factorized = None

    def factorize_hessian(self, curvature: Curvature) -> LinearSolver | None:
        """Return the solver of the Newton equations, or None if factorising is too costly."""
        state = self.state
        if self._may_factorize and (clusters := state.network.compute_cluster_slopes()):
            from relcomp.fitting.solver.hessian import Hessian

            self._hessian = self._hessian or Hessian(state.equations, clusters)
            self._solve_factorized = self._hessian.factorize_damped(clusters, curvature.damping)
            if self._solve_factorized:
                return self._solve_factorized
        self._may_factorize, self._hessian = False, None
        return None

    def _compute_step(
        self,
        fitted: FloatArray,
        gradient: FloatArray,
        extra_damping: FloatArray | float,
        progress_bar: ProgressBar,
    ) -> FloatArray:
        """Solve the Newton equations for `gradient`."""
        state, error = self.state, float(np.abs(gradient).max())
        is_converging = error * MIN_CHORD_ERROR_REDUCTION < self._previous_error
        self._previous_error = error
        if self._solve_factorized and is_converging:
            return self._solve_factorized(gradient) * state.is_supported
        curvature = state.compute_curvature(fitted, gradient, extra_damping)
        if solve := self.factorize_hessian(curvature):
            return solve(gradient) * state.is_supported
        step, iteration_count = solve_conjugate_gradients(
            state, curvature, gradient, self._remaining_iterations, progress_bar
        )
        self._remaining_iterations -= iteration_count
        return step


def _compute_squared_norm(vector: FloatArray) -> float:
    with np.errstate(over="ignore"):
        return float(np.square(vector).sum())
