"""The dual variables of a fit, and the interface of the two solver strategies.

Each target has a log multiplier λ. A row's weight is a function of its linear predictor: the sum
of each λ times the row's coefficient in that target. The caller selects a strategy once, by
constructing a `MarginState` or a `ControlState`. The rest of the solver uses only `DualState`.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.fitting.solver.fit_network import RowWeights
from relcomp.fitting.solver.strata import Strata

# The relative rounding error of a sum of many products.
ROUNDING_ERROR = 1e-14
# The largest change of a log multiplier near 0 in one Newton step.
MAX_STEP_LENGTH = 5.0


@dataclass(frozen=True, eq=False)
class Equations:
    """The linear equations of one margin or control, as shares of the total.

    Attributes:
        target: The right-hand sides.
        matrix: The CSR coefficients, targets by cells. None is the identity, as for a margin.
        softness: The scaled variance of each target; 0 for a hard target.
        cell_indices: Each target's cell, if every target counts at most one cell, once.
    """

    target: FloatArray
    matrix: Any = None
    softness: FloatArray | float = 0.0
    cell_indices: IntArray | None = None

    @cached_property
    def _transpose(self) -> Any:
        return self.matrix.T

    def sum_by_target(self, cell_values: FloatArray) -> FloatArray:
        return cell_values if self.matrix is None else self.matrix @ cell_values

    def sum_by_cell(self, target_values: FloatArray) -> FloatArray:
        return target_values if self.matrix is None else self._transpose @ target_values

    def find_supported_targets(self, has_rows: Mask) -> Mask:
        """Return the targets that have a coefficient in one of the cells `has_rows`."""
        sums = (
            self.sum_by_target(has_rows * 1.0)
            if self.has_closed_form
            else abs(self.matrix) @ has_rows
        )
        return np.asarray(sums > 0)

    def compute_diagonal(self, cell_slopes: FloatArray) -> FloatArray:
        """Return the Hessian's diagonal entry for each target."""
        if self.has_closed_form:
            return self.sum_by_target(cell_slopes)
        return np.asarray(self.matrix.power(2) @ cell_slopes)

    @property
    def has_closed_form(self) -> bool:
        """Whether no cell counts in two targets, so that one rescaling meets all targets."""
        return self.matrix is None or self.cell_indices is not None


class Curvature(NamedTuple):
    """The inputs of the Newton equations.

    Attributes:
        slopes: For each constraint, the derivative of each cell's weight.
        diagonal: The diagonal of the Hessian.
        damping: The regularisation that is added to `diagonal`.
    """

    slopes: Sequence[FloatArray]
    diagonal: FloatArray
    damping: FloatArray


class DualState(ABC):
    """The log multipliers of a fit, and the operations that update them.

    Each vector concatenates the targets of all constraints.

    Attributes:
        order: The constraints' indices. A sweep visits them in reverse, and ends at `first_index`.
        slices: Each constraint's slice of the vectors.
        is_supported: The targets in which some row has a coefficient.
        adjusted_target: The values that the solver converges to. They differ from `target` only
            where the targets are infeasible.
        strata: One stratum until `split_strata` is called, since that costs several sweeps.
        masses: The scale of each stratum's targets.
        has_closed_form: For each constraint, whether a sweep can rescale to it.
    """

    # Whether Newton steps may factorise the Hessian instead of using conjugate gradients.
    may_factorize: ClassVar[bool]
    # The number of step lengths that the line search tries.
    line_search_steps: ClassVar[int]

    def __init__(
        self,
        network: RowWeights,
        equations: Sequence[Equations],
        order: Sequence[int],
        tol: float,
        has_closed_form: Sequence[bool],
    ) -> None:
        self.network, self.equations, self.order, self.tol = network, equations, order, tol
        self.first_index, self.has_closed_form = order[0], has_closed_form
        ends = accumulate(len(system.target) for system in equations)
        self.slices = [slice(*pair) for pair in pairwise([0, *ends])]
        self.target = self.adjusted_target = np.concatenate([e.target for e in equations])
        target_count = len(self.target)
        self.softness = np.zeros(target_count)
        for system, target_slice in zip(equations, self.slices, strict=True):
            self.softness[target_slice] = system.softness
        self.log_multipliers = np.zeros(target_count)
        self.is_supported = np.ones(target_count, bool)
        self.strata, self.masses = Strata(np.zeros(target_count, np.intp)), np.ones(1)
        self._is_split = False
        with np.errstate(divide="ignore", invalid="ignore"):
            self._log_adjusted_target = np.log(self.adjusted_target)

    def run_sweep(self, is_selected: Mask) -> None:
        """Rescale to the selected targets of each constraint that has a closed form."""
        for index in reversed(self.order):
            self._rescale_constraint(index, is_selected)

    def split_strata(self) -> None:
        """Partition the targets into strata. Later calls have no effect."""
        if not self._is_split:
            self.strata, self._is_split = self._find_strata(), True
            self._adjust_targets()

    def set_log_multipliers(self, log_multipliers: FloatArray) -> None:
        """Assign `log_multipliers`, and then rescale to the first constraint."""
        for index, target_slice in enumerate(self.slices):
            values = log_multipliers[target_slice]
            if not np.array_equal(values, self.log_multipliers[target_slice]):
                self.log_multipliers[target_slice] = values
                if not (index == self.first_index and self.has_closed_form[index]):
                    self._update_network(index)
        self._rescale_constraint(self.first_index, self.is_supported)

    def compute_sums(self) -> FloatArray:
        """Return the weighted sum of the rows for each target."""
        sums = np.empty(len(self.target))
        for index in self.order:
            cell_sums = self.network.compute_sums(index)
            sums[self.slices[index]] = self.equations[index].sum_by_target(cell_sums)
        return sums

    def verify_certificate(self, direction: FloatArray) -> Mask:
        """Return the strata for which `direction` is a Farkas certificate of infeasibility.

        The first constraint's entries are replaced so that no row has a positive linear predictor.
        Its mean is then at most 0 under any distribution on the support. The targets are therefore
        infeasible if they imply a mean above the tolerance.
        """
        first, strata = self.first_index, self.strata
        first_slice, first_system = self.slices[first], self.equations[first]
        is_covered = first_system.sum_by_cell(np.where(self.softness[first_slice], 0.0, 1.0)) > 0
        if not (
            self.has_closed_form[first]
            and is_covered[self.network.find_supported_cells(first)].all()
        ):
            return np.zeros(strata.count, bool)
        maxima, direction = self.network.build_max_network(), direction * (self.softness == 0)
        for index, target_slice in enumerate(self.slices):
            if index != first:
                maxima.set_values(index, self.equations[index].sum_by_cell(direction[target_slice]))
        offsets = np.nan_to_num(-maxima.compute_unscaled_marginal(first), posinf=0)
        direction[first_slice] = first_system.sum_by_target(offsets)
        tolerances = self.tol + ROUNDING_ERROR * np.abs(self.target)
        slack = strata.compute_sums(np.abs(direction) * tolerances)
        return strata.compute_sums(direction * self.target) > slack + ROUNDING_ERROR * self.masses

    @abstractmethod
    def run_first_sweep(self) -> None:
        """Run the first sweep, and set `is_supported`."""

    @abstractmethod
    def compute_fitted(self) -> FloatArray:
        """Return the left-hand sides of the optimality conditions `fitted = target`."""

    @abstractmethod
    def compute_potential(self) -> FloatArray:
        """Return each stratum's term P in the dual objective, Σ adjusted_target × λ − P."""

    @abstractmethod
    def compute_curvature(
        self, fitted: FloatArray, gradient: FloatArray, extra_damping: FloatArray | float
    ) -> Curvature:
        """Return the inputs of the Newton equations at the current multipliers."""

    @abstractmethod
    def limit_step(self, step: FloatArray) -> FloatArray:
        """Return the Newton step that the line search starts from."""

    @abstractmethod
    def limit_multipliers(self) -> None:
        """Keep the log multipliers small enough to sum without losing precision."""

    @abstractmethod
    def get_stall_limit(self, *, is_infeasible: bool) -> float:
        """Return the number of consecutive stalled sweeps after which a stratum is abandoned."""

    @abstractmethod
    def find_unbalanced_strata(self) -> Mask:
        """Return the strata whose constraints require different masses, beyond `tol`."""

    @abstractmethod
    def _find_strata(self) -> Strata:
        """Return the connected components of the targets."""

    @abstractmethod
    def _adjust_targets(self) -> None:
        """Set `adjusted_target` and `masses` for the current support and strata."""

    @abstractmethod
    def _rescale_constraint(self, index: int, is_selected: Mask) -> None:
        """Meet the selected targets of constraint `index`, if it has a closed form."""

    @abstractmethod
    def _update_network(self, index: int) -> None:
        """Send the log multipliers of constraint `index` to `network`."""


def divide_or_zero(numerator: FloatArray | Mask, denominator: FloatArray) -> FloatArray:
    """Return the quotient, or 0 where `denominator` is not above 1e-300."""
    quotient = np.zeros(len(numerator))
    return np.divide(numerator, denominator, out=quotient, where=denominator > 1e-300)
