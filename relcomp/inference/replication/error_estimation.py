"""The statistics of a table, and their standard errors, from each replicate's sums by group."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, Grouping, IntArray, factorize_rows
from relcomp.errors import InputError
from relcomp.inference.replication.group_sums import GroupSums, SumQuery, Sums
from relcomp.inference.replication.replicate_models import (
    MAIN_WEIGHT_SHARE,
    Survey,
    map_replicate_models,
)
from relcomp.inference.replication.statistic import Statistic
from relcomp.inference.statistics.grouped_quantiles import CUMULATIVE_TOLERANCE
from relcomp.inference.statistics.grouped_statistics import is_numeric
from relcomp.labels.domain import Domain
from relcomp.model.model import Model
from relcomp.uncertainty.replicate_weights import build_cell_matrix
from relcomp.uncertainty.variance import SamplingErrors, VarianceAccumulator

# A replicate has emptied a domain if it retains less than this share of the domain's weight.
EMPTY_SHARE = 1e6 * MAIN_WEIGHT_SHARE
# A variance below this share of the second moment is a rounding error.
VARIANCE_TOLERANCE = 1e-14


class ErrorEstimates(NamedTuple):
    """The rows of a table with their errors. NaN is a missing value."""

    keys: Mapping[str, tuple[Domain, IntArray]]
    value: FloatArray
    se: FloatArray
    lower: FloatArray
    upper: FloatArray


def estimate_function_errors(
    function: Callable[[Model], float], model: Model, surveys: Sequence[Survey], level: float
) -> ErrorEstimates:
    estimates = np.array([function(model)])
    accumulator = VarianceAccumulator(estimates)
    for scheme, replicates, value in map_replicate_models(function, model, surveys):
        accumulator.add_batch(scheme, replicates, np.array([[value]]))
    errors = accumulator.compute_errors(level)
    # A constant may be exact, but may also be a quantile, a ratio within one cluster, or the result
    # of a function that ignores its argument.
    errors = SamplingErrors(*np.where(errors.se == 0, np.nan, errors))
    return _select_rows({}, estimates, errors, slice(None))


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def estimate_table_errors(
    statistic: Statistic, surveys: Sequence[Survey], level: float
) -> ErrorEstimates:
    """Return the errors of `statistic`, whose model must be valid."""
    if statistic.name in ("p", "count"):
        return _estimate_cell_errors(statistic, surveys, level)
    if statistic.name == "quantile":
        return _estimate_quantile_errors(statistic, surveys, level)
    return _estimate_moment_errors(statistic, surveys, level)


def _estimate_cell_errors(
    statistic: Statistic, surveys: Sequence[Survey], level: float
) -> ErrorEstimates:
    name, model, by, total = statistic
    domains, has_total = model.schema.get_output_domains(), name == "count" and total is None
    cells = _compute_group_sums(model, SumQuery(domains, has_total=has_total))
    ((main_weights,),) = cells.main.sums
    groups = factorize_rows([cells.codes[v] for v in by], len(main_weights))
    sum_groups = _build_group_summation(groups)
    main_masses = sum_groups(main_weights[None])

    def compute_values(batch: Sums) -> FloatArray:
        (weights,) = batch.sums
        masses = sum_groups(weights)
        if has_total:
            return weights * (batch.totals / masses)
        masses = _mask_empty(masses, main_masses)
        return weights / (masses[:, groups.group_ids] if by else masses)

    estimates, accumulator = _accumulate_variance(cells, surveys, compute_values)
    # Counts with a fixed total are scaled proportions.
    errors = accumulator.compute_errors(level, is_proportion=not has_total)
    if total is not None:
        estimates = estimates * total
        errors = SamplingErrors(*(total * column for column in errors))
    if name == "count":
        rounded = estimates.round()
        estimates = np.where(np.abs(estimates - rounded) < 1e-14 * estimates, rounded, estimates)
    keys = {v: (domain, cells.codes[v]) for v, domain in domains.items()}
    return _select_rows(keys, estimates, errors, main_weights > 0)


def _estimate_moment_errors(
    statistic: Statistic, surveys: Sequence[Survey], level: float
) -> ErrorEstimates:
    name, model, by, _ = statistic
    variable, domains = model.variables[-1], model.schema.get_output_domains(by)
    numbers = _get_numbers(model, variable)
    is_present = ~np.isnan(numbers)
    # Centring limits the cancellation in a variance.
    centre = np.median(numbers[is_present]) if name == "std" and is_present.any() else 0.0
    x = np.where(is_present, numbers - centre, 0.0)
    values = [np.ones(len(x)), x]
    if name == "std":
        values.append(x * x)
    count_index = 0
    if name != "sum" and not is_present.all():
        count_index = len(values)
        values.append(is_present.astype(float))
    groups = _compute_group_sums(model, SumQuery(domains, variable, values, name == "sum"))

    def compute_values(batch: Sums) -> FloatArray:
        sums = batch.sums
        if name == "sum":
            return sums[1] * (batch.totals / sums[0].sum(axis=1, keepdims=True))
        counts = _mask_empty(sums[count_index], groups.main.sums[count_index])
        means = sums[1] / counts
        if name == "mean":
            return means
        variances = (squares := sums[2] / counts) - means * means
        return np.sqrt(np.where(variances < VARIANCE_TOLERANCE * squares, 0, variances))

    estimates, accumulator = _accumulate_variance(groups, surveys, compute_values)
    is_proportion = name == "mean" and bool(((x == 0) | (x == 1)).all())
    errors = accumulator.compute_errors(level, is_proportion=is_proportion)
    if name == "std":
        errors = errors._replace(ci_lower=np.maximum(errors.ci_lower, 0))
    keys = {v: (domain, groups.codes[v]) for v, domain in domains.items()}
    return _select_rows(keys, estimates, errors, groups.main.sums[0][0] > 0)


def _estimate_quantile_errors(
    statistic: Statistic, surveys: Sequence[Survey], level: float
) -> ErrorEstimates:
    """Apply Woodruff's method, which inverts the interval of P(value ≤ quantile)."""
    _, model, by, q = statistic
    assert q is not None
    variable, domains = model.variables[-1], model.schema.get_output_domains()
    numbers = _get_numbers(model, variable)
    cells = _compute_group_sums(model, SumQuery(domains))
    ((main_weights,),) = cells.main.sums
    x = numbers[cells.codes[variable]]
    is_present = ~np.isnan(x)
    groups = factorize_rows([cells.codes[v] for v in by], len(x))
    find_quantiles = _build_quantile_function(groups, x, np.where(is_present, main_weights, 0))
    quantiles = find_quantiles(np.full(groups.group_count, q))
    sum_present = _build_group_summation(groups, is_present.astype(float))
    sum_below = _build_group_summation(groups, (x <= quantiles[groups.group_ids]).astype(float))
    main_counts = sum_present(main_weights[None])

    def compute_shares(batch: Sums) -> FloatArray:
        (weights,) = batch.sums
        return sum_below(weights) / _mask_empty(sum_present(weights), main_counts)

    _, accumulator = _accumulate_variance(cells, surveys, compute_shares)
    errors = accumulator.compute_quantile_errors(level, find_quantiles)
    rows = groups.find_representatives()
    keys = {v: (domains[v], cells.codes[v][rows]) for v in by}
    return _select_rows(keys, quantiles, errors, np.bincount(groups.group_ids, main_weights) > 0)


def _build_quantile_function(
    groups: Grouping, x: FloatArray, weights: FloatArray
) -> Callable[[FloatArray], FloatArray]:
    """Return a function from one probability per group to the least `x` that reaches it."""
    rows = np.flatnonzero(weights > 0)
    rows = rows[np.lexsort((x[rows], groups.group_ids[rows]))]
    group_ids, x = groups.group_ids[rows], x[rows]
    shares = weights[rows] / np.bincount(group_ids, weights[rows])[group_ids]
    starts = np.flatnonzero(np.diff(group_ids, prepend=-1))
    # Resetting the running sum at each group keeps its rounding error independent of their count.
    shares[starts[1:]] -= 1
    cumulative = shares.cumsum()
    cumulative[np.append(starts[1:], len(rows))[: len(starts)] - 1] = np.inf

    def find_quantiles(probabilities: FloatArray) -> FloatArray:
        is_reached = cumulative >= probabilities[group_ids] * (1 - CUMULATIVE_TOLERANCE)
        quantiles = np.full(groups.group_count, np.nan)
        np.fmin.at(quantiles, group_ids[is_reached], x[is_reached])
        return quantiles

    return find_quantiles


def _compute_group_sums(model: Model, query: SumQuery) -> GroupSums:
    sums = GroupSums(model, query)
    if not 0 < sums.main.sums[0].sum() < np.inf:
        raise InputError(
            "The weights of this result leave the range of double precision, in which its "
            "replicates are computed.",
            "Pass `estimate_errors` a function of the model instead, which works in logarithms.",
        )
    return sums


def _accumulate_variance(
    sums: GroupSums, surveys: Sequence[Survey], compute_values: Callable[[Sums], FloatArray]
) -> tuple[FloatArray, VarianceAccumulator]:
    (estimates,) = compute_values(sums.main)
    accumulator = VarianceAccumulator(estimates)
    for scheme, replicates, batch in sums.iter_batches(surveys):
        accumulator.add_batch(scheme, replicates, compute_values(batch))
    return estimates, accumulator


def _build_group_summation(
    groups: Grouping, values: FloatArray | None = None
) -> Callable[[FloatArray], FloatArray]:
    """Return a function that sums weights × `values` by group, for each replicate of a batch."""
    matrix = build_cell_matrix(*groups, values)
    return lambda weights: np.asarray(matrix @ weights.T).T


def _mask_empty(masses: FloatArray, main_masses: FloatArray) -> FloatArray:
    """Return `masses` with NaN for an emptied domain, which omits that replicate for the domain."""
    return np.where(np.abs(masses) > EMPTY_SHARE * main_masses, masses, np.nan)


def _get_numbers(model: Model, variable: str) -> FloatArray:
    """Return each label of `variable` as a number, with NaN for the missing label."""
    domain = model.schema.domains[variable][0]
    if not is_numeric(domain):
        raise InputError(
            f"A standard error needs numbers, and the labels of {variable!r} are not.",
            "Use `derive` to give each label a number, and ask about that.",
        )
    numbers = domain.to_local().labels.cast(pa.float64(), safe=False)
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def _select_rows(
    keys: Mapping[str, tuple[Domain, IntArray]],
    estimates: FloatArray,
    errors: SamplingErrors,
    rows: slice | np.ndarray[tuple[int, ...], np.dtype[np.bool_]],
) -> ErrorEstimates:
    """Select `rows`, which omit those that have weight only in a replicate."""
    columns = (column[rows] for column in (estimates, errors.se, errors.ci_lower, errors.ci_upper))
    return ErrorEstimates({v: (d, codes[rows]) for v, (d, codes) in keys.items()}, *columns)
