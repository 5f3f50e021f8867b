"""The expected complete table of incomplete records, from which any marginal can be counted.

One variable at a time, each row that lacks it is replaced by a row for each label, weighted by its
posterior. That is exact, but exponential in a record's missing values. So the rows that would weigh
less than `min_completion_weight` are replaced by a systematic sample, which preserves the weight of
each record (after Fearnhead and Clifford 2003, "On-line inference for hidden Markov models via
particle filters"). The seed is fixed.
"""

import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, IntArray, factorize_rows, sum_by_cell
from relcomp.arrays.kernels import replace_zeros
from relcomp.config import get_config
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.expected_counts import ParametricCircuit
from relcomp.learning.expectation_maximization import EMProblem


def complete_records(problem: EMProblem, parameters: FloatArray) -> FactorArrays:
    """Return distinct rows without missing values, coded as the records of `problem` are."""
    records, generator = problem.records, np.random.default_rng(0)
    codes, weights = dict(problem.incomplete_codes), records.weights
    # The record that each row completes.
    sources: IntArray = np.arange(len(weights))
    for variable in problem.incomplete_codes:
        is_observed = codes[variable] != UNOBSERVED
        observed, unobserved = np.flatnonzero(is_observed), np.flatnonzero(~is_observed)
        record_indices = sources[unobserved]
        circuit = ParametricCircuit(
            records.engine,
            [table._replace(offsets=table.offsets[record_indices]) for table in problem.tables],
            {v: column.take(unobserved) for v, column in codes.items()},
            records.sizes,
            variable,
        )
        parts = [(observed, codes[variable][observed], weights[observed])]
        for case_indices, posteriors in circuit.iter_posteriors(parameters):
            rows = unobserved[case_indices]
            label_weights = _resample_light_labels(posteriors * weights[rows, None], generator)
            indices, labels = label_weights.nonzero()
            parts.append((rows[indices], labels, label_weights[indices, labels]))
        rows, labels, weights = map(np.concatenate, zip(*parts, strict=True))
        codes, sources = {v: column.take(rows) for v, column in codes.items()}, sources[rows]
        codes[variable] = labels.astype(codes[variable].dtype)
    codes = {v: codes[v] if v in codes else c.take(sources) for v, c in records.codes.items()}
    groups = factorize_rows(codes.values(), len(weights))
    first_rows = groups.find_first_rows()
    return FactorArrays(
        {v: column.take(first_rows) for v, column in codes.items()},
        sum_by_cell(groups.group_ids, weights, groups.group_count),
    )


def _resample_light_labels(weights: FloatArray, generator: np.random.Generator) -> FloatArray:
    """Return a sparser matrix whose expectation is `weights`, and which has the same row sums."""
    min_weight = get_config().min_completion_weight
    is_light = weights < min_weight
    cumulative = (weights * is_light).cumsum(axis=1)
    totals = cumulative[:, -1:]
    draw_counts = np.maximum((totals / min_weight).round(), 1)
    positions = cumulative / replace_zeros(totals) * draw_counts
    draws = np.diff(np.floor(positions + generator.random(totals.shape)), axis=1, prepend=0)
    return np.where(is_light, draws * (totals / draw_counts), weights)
