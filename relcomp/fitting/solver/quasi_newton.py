"""Limited-memory BFGS steps for a batch of replicates, from the solution for the main weights.

Replicates are close to the main weights, whose Hessian therefore approximates theirs. Each is one
column of every array, and converges independently of the others. There is no line search: a
replicate that stalls is left to `iteration`, which also proves infeasibility.
"""

from collections import deque
from itertools import count
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.fitting.solver.cluster_products import Coefficients
from relcomp.fitting.solver.dual_state import MAX_STEP_LENGTH, DualState
from relcomp.fitting.solver.hessian import LinearSolver
from relcomp.fitting.solver.iteration import STALL_WINDOW
from relcomp.fitting.solver.record_weights import RecordWeights

# The number of earlier steps that correct the Hessian.
MAX_CORRECTIONS = 3


def solve_replicates(
    state: DualState,
    solve_hessian: LinearSolver,
    network: RecordWeights,
    start_logs: FloatArray,
    targets: FloatArray,
    max_sweeps: int,
) -> Mask:
    """Set the values of `network` so that it meets `targets`. Return the columns where it does.

    `state` provides the equations, and `start_logs` the main weights' log multipliers.
    """
    softness, is_variable = state.softness[:, None], np.ones(targets.shape, bool)
    if softness.any():
        # As for the main weights, a soft target without rows is missed entirely.
        supports = [
            system.find_supported_targets(network.find_supported_cells(index))
            for index, system in enumerate(state.equations)
        ]
        is_variable = np.concatenate(supports) | (softness == 0)
    by_cell = Coefficients.from_equations(state.equations).matrix
    by_target = by_cell.T
    solver = _SecantSolver(solve_hessian)
    min_errors = deque([np.full(targets.shape[1], np.inf)], STALL_WINDOW + 1)
    is_active = np.ones(targets.shape[1], bool)
    logs, targets = start_logs[:, None] * is_variable, targets * is_variable
    with np.errstate(all="ignore"):
        for sweep_count in count(1):
            fitted = by_target @ network.compute_all_sums(by_cell @ logs) + softness * logs
            errors = np.abs(gradient := targets - fitted).max(axis=0)
            min_errors.append(np.minimum(errors, min_errors[-1]))
            is_active &= (errors > state.tol) & (min_errors[-1] < min_errors[0] / 2)
            if sweep_count == max_sweeps or not is_active.any():
                break
            step = solver.compute_step(logs, fitted, np.where(is_active, gradient, 0))
            step /= np.maximum(np.abs(step / (MAX_STEP_LENGTH + np.abs(logs))).max(axis=0), 1)
            logs = logs + np.where(is_active & is_variable, step, 0)
    return np.asarray(errors <= state.tol)


class _Correction(NamedTuple):
    """A step, the change in the fitted values, and the reciprocal of their inner product."""

    step: FloatArray
    change: FloatArray
    inverse_curvature: FloatArray


class _SecantSolver:
    """Computes successive steps from `solve_hessian`, by the two-loop recursion (Nocedal 1980)."""

    def __init__(self, solve_hessian: LinearSolver) -> None:
        self._solve_hessian = solve_hessian
        self._corrections = deque[_Correction](maxlen=MAX_CORRECTIONS)
        self._previous: tuple[FloatArray, FloatArray] | None = None

    def compute_step(
        self, log_multipliers: FloatArray, fitted: FloatArray, gradient: FloatArray
    ) -> FloatArray:
        """Return the step for `gradient`, at `log_multipliers` that give the values `fitted`."""
        if self._previous:
            step, change = log_multipliers - self._previous[0], fitted - self._previous[1]
            curvature = _compute_inner_products(step, change)
            inverse_curvature = 1 / np.where(curvature > 1e-300, curvature, np.inf)
            self._corrections.append(_Correction(step, change, inverse_curvature))
        self._previous, coefficients = (log_multipliers, fitted), []
        for step, change, inverse_curvature in reversed(self._corrections):
            coefficients.append(inverse_curvature * _compute_inner_products(step, gradient))
            gradient = gradient - coefficients[-1] * change
        direction = self._solve_hessian(gradient)
        for step, change, inverse_curvature in self._corrections:
            overshoot = inverse_curvature * _compute_inner_products(change, direction)
            direction += (coefficients.pop() - overshoot) * step
        return direction


def _compute_inner_products(left: FloatArray, right: FloatArray) -> FloatArray:
    return np.asarray(np.einsum("ij,ij->j", left, right))
