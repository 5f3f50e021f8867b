"""The Fay–Herriot composite of direct and synthetic estimates for small areas.

An area's true value is its synthetic estimate s plus an area effect of variance A. Its direct
estimate y is the true value plus a sampling error of variance ψ. Given A and ψ, the best estimate
is s + w (y − s) with w = A / (A + ψ), and its mean squared error is (1 − w) A + (1 − w)² u, where
u is the sampling variance of s. Neither A nor ψ is known:

- ψ is estimated from few clusters, or not at all. It is smoothed towards a function of the area's
  sample size, by as much as the areas' variances are found to agree with that function.
- A point estimate of A is often 0, which would give the direct estimates no weight and the
  composite no error. So the formulas are averaged over the posterior of A, under the prior
  1 / (A + mean ψ), and over a common factor of all ψ.

For a proportion θ, A and ψ are multiples of θ (1 − θ), as in the beta-binomial model. For a
positive value, such as a mean income, they are multiples of a power of θ up to θ², which is fitted.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.engine.blas_threads import limit_blas_threads
from relcomp.lazy_imports import special

type ValueRange = Literal["real", "positive", "proportion"]

# For each range, the function of an area's value to which A and ψ are proportional.
VARIANCE_FUNCTIONS: dict[ValueRange, Callable[[FloatArray], FloatArray]] = {
    "real": np.ones_like,
    "positive": np.square,
    "proportion": lambda p: p * (1 - p),
}
MIN_RELATIVE_SCALE = 0.01
# With fewer sampled areas, the posterior of A has no finite mean.
MIN_SAMPLED_AREAS = 3
# The range of the variance function's weight, in degrees of freedom.
PRIOR_DEGREES_RANGE = 1.0, 200.0
GRID_SIZE = 49
# Grid points whose log posterior is this far below the maximum are negligible.
NEGLIGIBLE_LOG_RATIO = 25


class AreaEstimates(NamedTuple):
    """One value for each area. `direct` is NaN without a sample, and `variance` where unknown.

    `cluster_count` is the effective number of sampled clusters. The expected variance is a linear
    combination of the reciprocals of `sample_size` and `weight`, which may have any unit.
    """

    direct: FloatArray
    variance: FloatArray
    synthetic: FloatArray
    synthetic_variance: FloatArray
    cluster_count: FloatArray
    sample_size: FloatArray
    weight: FloatArray

    def select_areas(self, indices: IntArray) -> AreaEstimates:
        return AreaEstimates(*(values[indices] for values in self))


def compute_composite(
    areas: AreaEstimates, value_range: ValueRange
) -> tuple[FloatArray, FloatArray]:
    """Return each area's estimate and its mean squared error."""
    variance_function = VARIANCE_FUNCTIONS[value_range]
    direct, synthetic = areas.direct, areas.synthetic
    if np.isnan(direct).all():
        # An outcome that occurs only in areas without a sample has the largest possible error.
        return synthetic, np.maximum(variance_function(synthetic), MIN_RELATIVE_SCALE)
    smoothed, log_factor_sd, exponent = smooth_variances(areas, value_range)
    scales = np.fmax(variance_function(direct), variance_function(synthetic))
    typical_scale = np.median(scales[scales > 0]) if scales.any() else np.nanmin(smoothed)

    def compute_scale(values: FloatArray) -> FloatArray:
        # An estimate at the end of the range is not exact.
        return np.maximum(variance_function(values), MIN_RELATIVE_SCALE * typical_scale) ** exponent

    weight, relative_mse, synthetic_share = average_over_posterior(
        (direct - synthetic) / np.sqrt(compute_scale(synthetic)), smoothed, log_factor_sd
    )
    estimate = synthetic + weight * np.nan_to_num(direct - synthetic)
    if value_range == "proportion":
        relative_mse = np.minimum(relative_mse, 1)
    mse = relative_mse * compute_scale(estimate) + synthetic_share * areas.synthetic_variance
    return estimate, mse


def smooth_variances(
    areas: AreaEstimates, value_range: ValueRange
) -> tuple[FloatArray, float, float]:
    """Return each sampled area's ψ / V(y)^e, the standard deviation of their log factor, and e.

    V is the range's variance function. A direct variance is ψ χ² / d, with d degrees of freedom.
    ψ / V(y)^e has an inverse χ² prior whose mean is a / `sample_size` + b / `weight`. The prior's
    weight, a, b and e maximise the likelihood of the positive variances. A proportion has e = 1.
    """
    from scipy.optimize import minimize

    scales = VARIANCE_FUNCTIONS[value_range](areas.direct)
    is_sampled = ~np.isnan(areas.direct)
    is_usable = is_sampled & (areas.variance > 0) & (scales > 0) & (areas.cluster_count > 1)
    predictors = 1 / np.where(is_sampled, [areas.sample_size, areas.weight], np.nan)
    if not is_usable.any():
        # This is the upper bound for a proportion, whose clusters may be homogeneous.
        return 1 / areas.cluster_count, 1.0, 1.0
    scales, variances = scales[is_usable], areas.variance[is_usable]
    degrees = areas.cluster_count[is_usable] - 1
    if value_range == "proportion":
        # The variance of a rare outcome rests on its few occurrences, however large the sample is.
        degrees = np.minimum(degrees, 2 * scales**2 / variances)
    # These normalisations keep the parameters near 0 and 1, in any unit.
    reference_scale = np.exp(np.log(scales).mean())
    scales = scales / reference_scale
    predictors *= np.average(variances / scales / predictors[:, is_usable], 1, degrees)[:, None]
    usable_predictors = predictors[:, is_usable]

    def compute_loss(parameters: FloatArray) -> float:
        log_level, mixture, log_prior_degrees, exponent = parameters
        prior_degrees = np.exp(log_prior_degrees)
        means = np.exp(log_level) * ([mixture, 1 - mixture] @ usable_predictors) * scales**exponent
        ratios, shape = degrees * variances / (prior_degrees * means), prior_degrees / 2 + 1
        log_densities = degrees / 2 * np.log(ratios) - (degrees / 2 + shape) * np.log1p(ratios)
        return float(np.mean(special.betaln(degrees / 2, shape) - log_densities))

    min_exponent = 0 if value_range == "positive" else 1
    bounds = [(-30, 30), (0, 1), np.log(PRIOR_DEGREES_RANGE), (min_exponent, 1)]
    with limit_blas_threads():
        solution = minimize(compute_loss, [0, 0.5, 2, 1], bounds=bounds)
    log_level, mixture, log_prior_degrees, exponent = solution.x
    means = np.exp(log_level) * ([mixture, 1 - mixture] @ predictors)
    own_weights = degrees / (degrees + np.exp(log_prior_degrees))
    means[is_usable] += own_weights * (variances / scales**exponent - means[is_usable])
    # Replicate variances from k clusters also have a relative bias of up to about 1 / k.
    bias = np.average(1 / areas.cluster_count[is_usable], weights=degrees)
    log_factor_sd = float(np.hypot(np.sqrt(2 / (1 + degrees.sum())), bias))
    return means / reference_scale**exponent, log_factor_sd, float(exponent)


def average_over_posterior(
    residuals: FloatArray, variances: FloatArray, log_factor_sd: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return the posterior means of w, of the squared error if s were exact, and of (1 − w)².

    `residuals` are y − s, and NaN for an area without a sample. `variances` are ψ, apart from a
    common factor whose logarithm is normal with the standard deviation `log_factor_sd`.
    """
    is_sampled = ~np.isnan(residuals)
    squares, sampled_variances = residuals[is_sampled] ** 2, variances[is_sampled]
    effect_variances, factors, probabilities = _compute_posterior(
        squares, sampled_variances, log_factor_sd
    )
    weight, squared_weight, conditional_mse = np.zeros((3, len(squares)))
    for effect_variance, factor, probability in zip(
        effect_variances, factors, probabilities, strict=True
    ):
        gamma = effect_variance / (effect_variance + factor * sampled_variances)
        weight += probability * gamma
        squared_weight += probability * gamma**2
        conditional_mse += probability * factor * gamma * sampled_variances
    unsampled_values = [[0.0], [probabilities @ effect_variances], [1.0]]
    results = np.repeat(unsampled_values, len(residuals), axis=1)
    results[:, is_sampled] = np.maximum(
        [
            weight,
            conditional_mse + np.maximum(squared_weight - weight**2, 0) * squares,
            1 - 2 * weight + squared_weight,
        ],
        0,
    )
    return results[0], results[1], results[2]


def _compute_posterior(
    squares: FloatArray, variances: FloatArray, log_factor_sd: float
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Return grid points of A and of the factor of ψ, and their posterior probabilities."""
    scores = np.linspace(-3, 3, 9)
    factors = np.exp(log_factor_sd * scores)[:, None]
    typical_variance = len(variances) / np.sum(1 / variances)

    def compute_log_posterior(effect_variance: float) -> FloatArray:
        totals = effect_variance + factors * variances
        deviance = np.sum(np.log(totals) + squares / totals, axis=1) + scores**2
        # The prior is multiplied by A, because the grid is logarithmic.
        return np.asarray(-deviance / 2 - np.log1p(typical_variance / effect_variance))

    low, high = np.log([variances.min(), max(squares.max(), variances.max())]) + np.array([-12, 16])
    # The posterior of many areas is narrow, so each pass zooms in on its support.
    while True:
        grid, step = np.linspace(low, high, GRID_SIZE, retstep=True)
        log_posterior = np.array([compute_log_posterior(value) for value in np.exp(grid)])
        log_posterior -= log_posterior.max()
        rows, columns = np.nonzero(log_posterior > -NEGLIGIBLE_LOG_RATIO)
        if 2 * (rows[-1] - rows[0]) >= GRID_SIZE - 1 or step < 1e-3:
            break
        low, high = grid[rows[0]] - step, grid[rows[-1]] + step
    probabilities = np.exp(log_posterior[rows, columns])
    return np.exp(grid[rows]), factors[columns, 0], probabilities / probabilities.sum()


def compute_intervals(
    estimate: FloatArray, mse: FloatArray, level: float, value_range: ValueRange
) -> tuple[FloatArray, FloatArray]:
    """Return normal intervals, or intervals within the range, which are not symmetric.

    Those are the exact intervals of a Poisson count or a binomial proportion, at the sample size
    that gives `mse` (Fay and Feuer's, and Korn and Graubard's).
    """
    tail, rmse = (1 - level) / 2, np.sqrt(mse)
    if value_range == "real":
        margin = special.ndtri(1 - tail) * rmse
        return estimate - margin, estimate + margin
    # The floor gives an estimate of 0 an interval of a few times `rmse`.
    size = np.maximum(estimate if value_range == "positive" else estimate * (1 - estimate), rmse)
    size /= mse
    count = size * estimate
    if value_range == "positive":
        lower = special.gammaincinv(count, tail) / size
        return np.where(count > 0, lower, 0), special.gammaincinv(count + 1, 1 - tail) / size
    lower = np.where(count > 0, special.betaincinv(count, size - count + 1, tail), 0)
    upper = np.where(count < size, special.betaincinv(count + 1, size - count, 1 - tail), 1)
    return lower, upper
