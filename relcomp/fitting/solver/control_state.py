"""The solver strategy for general linear constraints, which may be soft.

A soft target is met when `sum + softness × λ = target`. That is the optimality condition for the
divergence plus the squared misses: penalised maximum entropy (Nagle, Buttenfield, Leyk and
Spielman 2014). Controls are often nearly collinear, so the Hessian is factorised if that is cheap.
"""

from collections.abc import Sequence
from typing import override

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.fitting.solver.dual_state import ROUNDING_ERROR, Curvature, DualState, Equations
from relcomp.fitting.solver.fit_network import ProductNetwork, RowWeights
from relcomp.fitting.solver.strata import Strata

# Larger log multipliers cause catastrophic cancellation in a row's linear predictor.
MAX_LOG_MULTIPLIER = 1e5
# The relative ridge that keeps the Hessian invertible.
MIN_RIDGE = 1e-12
# The limits on consecutive stalled sweeps. Diverging multipliers double with each Newton step, so
# the limit is low once any stratum is known to be infeasible.
MAX_STALLED_SWEEPS, MAX_INFEASIBLE_STALLED_SWEEPS = 150, 4


class ControlState(DualState):
    """The dual state for any mix of margins and controls.

    `offset` is added to every row's linear predictor, which scales the starting weights.
    """

    may_factorize = True
    line_search_steps = 12

    def __init__(
        self, network: RowWeights, equations: Sequence[Equations], order: Sequence[int], tol: float
    ) -> None:
        is_product = isinstance(network, ProductNetwork)
        has_closed_form = [is_product and system.has_closed_form for system in equations]
        super().__init__(network, equations, order, tol, has_closed_form)
        self.offset = 0.0
        # The strata of the first constraint's cells.
        self._cell_strata = self.strata

    @override
    def run_first_sweep(self) -> None:
        for index, system in enumerate(self.equations):
            target_slice, has_rows = self.slices[index], self.network.find_supported_cells(index)
            self.is_supported[target_slice] = is_supported = system.find_supported_targets(has_rows)
            # An unsupported soft target is missed entirely, which is not a failure.
            is_hard = self.softness[target_slice] == 0
            self.target[target_slice] = system.target * (is_supported | is_hard)
        self._adjust_targets()
        self._update_network(self.first_index)
        self.run_sweep(self.is_supported)

    @override
    def compute_fitted(self) -> FloatArray:
        return self.compute_sums() + self.softness * self.log_multipliers

    @override
    def compute_potential(self) -> FloatArray:
        logs = self.log_multipliers
        penalties = self.strata.compute_inner_products(self.softness, logs, logs) / 2
        cell_potentials = self.network.compute_potential(self.first_index)
        return self._cell_strata.compute_sums(cell_potentials) + penalties

    @override
    def compute_curvature(
        self, fitted: FloatArray, gradient: FloatArray, extra_damping: FloatArray | float
    ) -> Curvature:
        slopes = list(map(self.network.compute_slopes, range(len(self.slices))))
        diagonals = list(map(Equations.compute_diagonal, self.equations, slopes, strict=True))
        diagonal = np.abs(np.concatenate(diagonals))
        damping = extra_damping + (self.softness + MIN_RIDGE * diagonal)
        damping[damping < 1e-200] = 1
        return Curvature(slopes, diagonal, damping)

    @override
    def limit_step(self, step: FloatArray) -> FloatArray:
        # `extra_damping` has already bounded the step.
        return step

    @override
    def limit_multipliers(self) -> None:
        """Scale up the softness of each stratum that has a log multiplier above the limit.

        This changes the solution by about its largest miss divided by `MAX_LOG_MULTIPLIER`.
        """
        is_soft, strata = self.softness > 0, self.strata
        max_logs = strata.compute_maxima(np.abs(self.log_multipliers) * is_soft)
        if (is_too_large := max_logs > MAX_LOG_MULTIPLIER).any():
            misses = np.abs(self.adjusted_target - self.compute_sums())
            required_logs = misses / np.where(is_soft, self.softness, np.inf)
            excess = strata.compute_maxima(required_logs) / MAX_LOG_MULTIPLIER
            factors = np.where(is_too_large & (excess > 2), excess.clip(max=30), 1)
            self.softness *= strata.broadcast(factors)

    @override
    def get_stall_limit(self, *, is_infeasible: bool) -> float:
        return MAX_INFEASIBLE_STALLED_SWEEPS if is_infeasible else MAX_STALLED_SWEEPS

    @override
    def find_unbalanced_strata(self) -> Mask:
        return self.strata.compute_maxima(np.abs(self.target - self.adjusted_target)) > self.tol

    @override
    def _find_strata(self) -> Strata:
        has_rows = list(map(self.network.find_supported_cells, range(len(self.slices))))
        matrices = [system.matrix for system in self.equations]
        maxima = self.network.build_max_network()
        strata, cell_strata = Strata.from_targets(maxima, matrices, self.order, has_rows)
        self._cell_strata = cell_strata[self.first_index]
        return strata

    @override
    def _adjust_targets(self) -> None:
        self.adjusted_target = self.target * self.is_supported
        scales = np.abs(self.adjusted_target) + ROUNDING_ERROR * self.is_supported
        self.masses = self.strata.compute_maxima(scales)

    @override
    def _rescale_constraint(self, index: int, is_selected: Mask) -> None:
        if not (self.has_closed_form[index] and isinstance(self.network, ProductNetwork)):
            return
        system, target_slice = self.equations[index], self.slices[index]
        log_marginal = self.network.compute_unscaled_marginal(index)
        if system.cell_indices is not None:
            log_marginal = log_marginal.take(system.cell_indices)
        if index == self.first_index and self.offset:
            log_marginal = log_marginal + self.offset
        logs, is_rescaled = self.log_multipliers[target_slice], is_selected[target_slice]
        if system.matrix is not None:
            target, softness = self.adjusted_target[target_slice], self.softness[target_slice]
            if (is_soft := is_rescaled & (softness > 0)).any():
                logs[is_soft] = _solve_soft_multipliers(
                    log_marginal[is_soft], target[is_soft], softness[is_soft]
                )
            is_rescaled = is_rescaled & ~is_soft & (target > 0)
        log_target = self._log_adjusted_target[target_slice]
        np.subtract(log_target, log_marginal, out=logs, where=is_rescaled)
        self._update_network(index)

    @override
    def _update_network(self, index: int) -> None:
        values = self.equations[index].sum_by_cell(self.log_multipliers[self.slices[index]])
        self.network.set_values(index, values + self.offset * (index == self.first_index))


def _solve_soft_multipliers(
    log_marginal: FloatArray, target: FloatArray, softness: FloatArray
) -> FloatArray:
    """Solve exp(log_marginal + λ) + softness × λ = target for λ, by the Wright omega function."""
    # scipy.special is slow to import, and hard targets do not need it.
    from scipy.special import wrightomega

    log_scale, upper_bound = log_marginal - np.log(softness), target / softness
    omega: FloatArray = wrightomega(log_scale + upper_bound)
    return np.where(omega > 1, np.log(np.maximum(omega, 1)) - log_scale, upper_bound - omega)
