"""Standard errors and confidence intervals from replicate estimates, as in R's survey package.

- Deviations are taken from the full-sample estimate (`mse=TRUE`).
- A replicate in which an estimate is undefined is omitted from its variance. If that leaves no
  variance, or the replicate is a jackknife's, the estimate rests on one cluster. The error is then
  NaN, where R reports 0, or only the variation of the calibration within that cluster.
- The variances of independent surveys add up, with Satterthwaite's degrees of freedom.
- Intervals use Student's t. Those of proportions are symmetric on the logit scale (`svyciprop`
  with `method="xlogit"`), and those of quantiles are Woodruff's (`svyquantile`).
"""

from collections.abc import Callable
from numbers import Real
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.errors import InputError
from relcomp.lazy_imports import special
from relcomp.uncertainty.schemes import ReplicateScheme

# A standard error below this share of its estimate is a rounding error.
ROUNDING_TOLERANCE = 1e-13


class SamplingErrors(NamedTuple):
    """One value for each estimate."""

    se: FloatArray
    ci_lower: FloatArray
    ci_upper: FloatArray
    degrees_of_freedom: FloatArray


def check_confidence_level(level: object) -> None:
    if not isinstance(level, Real) or not 0 < float(level) < 1:
        raise InputError(f"`level` must be a number between 0 and 1, such as 0.95, not {level!r}.")


class VarianceAccumulator:
    """Sums the squared deviations of batches of replicates from the vector `estimates`."""

    def __init__(self, estimates: FloatArray) -> None:
        self._estimates = estimates
        self._variances: dict[ReplicateScheme, FloatArray] = {}
        self._has_undefined = np.zeros(len(estimates), bool)
        self._is_single_cluster = np.zeros(len(estimates), bool)

    def add_batch(self, scheme: ReplicateScheme, replicates: slice, values: FloatArray) -> None:
        """Add `values`, of shape (replicates, estimates), which are not finite where undefined.

        Pass the same `scheme` for all batches of one survey.
        """
        with np.errstate(invalid="ignore"):
            deviations = values - self._estimates
        if (is_undefined := ~np.isfinite(deviations)).any():
            self._has_undefined |= is_undefined.any(axis=0)
            if scheme.is_jackknife:
                self._is_single_cluster |= is_undefined.any(axis=0)
            deviations[is_undefined] = 0
        variance = scheme.coefficients[replicates] @ np.square(deviations, out=deviations)
        self._variances[scheme] = self._variances.get(scheme, 0) + variance

    def compute_errors(self, level: float, *, is_proportion: bool = False) -> SamplingErrors:
        """Return the errors of the estimates. A proportion's interval stays within 0 and 1."""
        estimates = self._estimates
        se, degrees = self._combine_surveys()
        margin = se * _compute_critical_values(level, degrees)
        if not is_proportion:
            return SamplingErrors(se, estimates - margin, estimates + margin, degrees)
        is_interior = (estimates > 0) & (estimates < 1) & (se > 0)
        interior = np.where(is_interior, estimates, 0.5)
        logit, logit_margin = special.logit(interior), margin / (interior * (1 - interior))
        lower, upper = (
            np.where(
                is_interior,
                special.expit(logit + sign * logit_margin),
                np.clip(estimates + sign * margin, 0, 1),
            )
            for sign in (-1, 1)
        )
        return SamplingErrors(se, lower, upper, degrees)

    def compute_quantile_errors(
        self, level: float, find_quantiles: Callable[[FloatArray], FloatArray]
    ) -> SamplingErrors:
        """Return Woodruff's errors of quantiles, for which the jackknife is inconsistent.

        The accumulated estimates must be each group's P(value ≤ its full-sample quantile).
        `find_quantiles` maps one probability for each group to its full-sample quantile. A limit
        whose probability is outside 0 to 1 is NaN, and so is the standard error then.
        """
        _, *limits, degrees = self.compute_errors(level)
        lower, upper = (
            np.where(
                (limit >= 0) & (limit <= 1 + ROUNDING_TOLERANCE),
                find_quantiles(np.nan_to_num(limit).clip(0, 1)),
                np.nan,
            )
            for limit in limits
        )
        se = (upper - lower) / (2 * _compute_critical_values(level, degrees))
        return SamplingErrors(se, lower, upper, degrees)

    def _combine_surveys(self) -> tuple[FloatArray, FloatArray]:
        """Return the standard errors and their degrees of freedom."""
        variance = sum(self._variances.values(), np.zeros(len(self._estimates)))
        se = np.sqrt(variance)
        se[se <= ROUNDING_TOLERANCE * np.abs(self._estimates)] = 0
        min_degrees = min((scheme.degrees_of_freedom for scheme in self._variances), default=1)
        degrees = np.full(len(se), float(min_degrees))
        if len(self._variances) > 1:
            is_random = se > 0
            degrees[is_random] = 1 / sum(
                np.square(part[is_random] / variance[is_random]) / scheme.degrees_of_freedom
                for scheme, part in self._variances.items()
            )
        se[self._is_single_cluster | (self._has_undefined & (se == 0))] = np.nan
        return se, degrees


def _compute_critical_values(level: float, degrees: FloatArray) -> FloatArray:
    # The inverse of Student's distribution is slow, and most estimates have the same `degrees`.
    distinct, indices = np.unique(degrees, return_inverse=True)
    return np.asarray(special.stdtrit(distinct, (1 + level) / 2))[indices]
