"""Forward selection of the shared variables on which to match two surveys.

The criterion follows D'Orazio, Di Zio and Scanu 2017, "The use of uncertainty to choose matching
variables in statistical matching". Variables are added while they lower the mean width of the
Fréchet bounds plus a penalty for small groups. Any variable narrows the estimated bounds, because
proportions in small groups are more extreme than the true ones. So, unlike the paper's, the
penalty comes from a parametric bootstrap: both surveys are resampled with the same group sizes,
under the null hypothesis that the new variable is independent of the outcomes.

If every label of an outcome is rare, no matching narrows the bounds on its cells. A numeric outcome
with many values is therefore judged by its quantile bins.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.progress import show_progress
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import InputError, TooLargeError, format_list
from relcomp.fusion.quantile_bins import build_quantile_bins
from relcomp.fusion.table_pair import list_unshared_variables
from relcomp.labels.encoding import encode_column
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor
from relcomp.sql.output import Output, OutputField
from relcomp.sql.syntax import build_dense_rank_sql

REPLICATE_COUNT = 40
# The penalty is twice the mean gain under the null hypothesis, so that most of a selected
# variable's gain is real, plus three standard deviations.
PENALTY_MEAN_FACTOR, PENALTY_STD_FACTOR = 2, 3
SCORE_RESOLUTION = 1e-12
# A numeric outcome with more labels than the first limit is binned. One with fewer may have codes
# of categories, so the second limit applies only if the first gives no matching variable.
LABEL_COUNT_LIMITS = (100, 10)


class CandidateSet(NamedTuple):
    """A set of matching variables. `unmatched` is the mass of f in groups that g lacks."""

    variables: tuple[str, ...]
    width: float
    penalty: float
    unmatched: float

    @property
    def score(self) -> float:
        return self.width + self.penalty


class Selection(NamedTuple):
    """The best set, all evaluated sets, and the outcomes that were judged by quantile bins."""

    best: CandidateSet
    candidates: list[CandidateSet]
    binned_outcomes: tuple[str, ...]


class _Surveys(NamedTuple):
    """Both surveys, and the table of quantile bins for each binned outcome."""

    f: Model
    g: Model
    bins: Mapping[str, Factor]


def select_matching_variables(f: Model, g: Model, sample_sizes: Sequence[float]) -> Selection:
    """Select by forward search. `sample_sizes` has the sizes of f and g."""
    selections: list[Selection] = []
    for limit in LABEL_COUNT_LIMITS:
        bins = {
            outcome: table
            for model, other in ((f, g), (g, f))
            for outcome in list_unshared_variables(model, other)
            if (table := build_quantile_bins(model, outcome, limit))
        }
        if not selections or selections[0].binned_outcomes != tuple(bins):
            selections.append(_search_forward(_Surveys(f, g, bins), sample_sizes))
        if selections[-1].best.variables:
            return selections[-1]
    return selections[0]


def _search_forward(surveys: _Surveys, sample_sizes: Sequence[float]) -> Selection:
    f, g, bins = surveys
    remaining = [variable for variable in f.variables if variable in g.schema.domains]
    outcome_counts = [table.shape[1] for table in _fetch_group_tables(surveys, (), (0, 0))[1]]
    best = _evaluate_candidate(surveys, CandidateSet((), 0, 0, 0), (), sample_sizes, outcome_counts)
    candidates = [best]
    with show_progress("Trying variables", unit="sets") as progress_bar:
        while remaining:
            for variable in remaining:
                candidates.append(
                    _evaluate_candidate(surveys, best, (variable,), sample_sizes, outcome_counts)
                )
                progress_bar.update()
            round_best = min(
                candidates[-len(remaining) :],
                key=lambda candidate: round(candidate.score / SCORE_RESOLUTION),
            )
            if round_best.score > best.score:
                break
            best = round_best
            remaining.remove(best.variables[-1])
    return Selection(best, candidates, tuple(bins))


def _evaluate_candidate(
    surveys: _Surveys,
    base: CandidateSet,
    added: tuple[str, ...],
    sample_sizes: Sequence[float],
    outcome_counts: Sequence[int],
) -> CandidateSet:
    """Score the set `base` extended by `added`, which has zero variables or one."""
    variables = (*base.variables, *added)
    parents, tables = _fetch_group_tables(surveys, variables, outcome_counts)
    group_masses = [table.sum(axis=1) for table in tables]
    if added and not group_masses[0] @ group_masses[1] and not base.variables:
        raise InputError(
            f"The two tables have no label of {added[0]!r} in common.",
            "Use the same labels in both tables, or remove the variable with `marginal`.",
        )
    rng = np.random.default_rng(0)
    counts = [
        np.ceil(n * mass - 0.5).clip(1).astype(int)
        for n, mass in zip(sample_sizes, group_masses, strict=True)
    ]
    # Under the null hypothesis, each group has its parent's distribution of outcomes.
    null_distributions = [
        _normalize_rows(_sum_by_parent(table, parents))[parents] for table in tables
    ]
    gains = np.zeros(REPLICATE_COUNT)
    for i in range(REPLICATE_COUNT if added else 0):
        resampled = [
            rng.multinomial(count, probabilities) * (mass / count)[:, None]
            for count, probabilities, mass in zip(
                counts, null_distributions, group_masses, strict=True
            )
        ]
        pooled = [_sum_by_parent(table, parents) for table in resampled]
        gains[i] = _compute_mean_width(*pooled) - _compute_mean_width(*resampled)
    penalty = (
        base.penalty + PENALTY_MEAN_FACTOR * max(gains.mean(), 0) + PENALTY_STD_FACTOR * gains.std()
    )
    # All replicates may miss a rare gain, so a gain of one record's weight is never significant.
    penalty += len(added) / min(sample_sizes)
    return CandidateSet(
        variables,
        _compute_mean_width(*tables),
        float(penalty),
        float(group_masses[0] @ (group_masses[1] == 0)),
    )


def _fetch_group_tables(
    surveys: _Surveys, shared: Sequence[str], outcome_counts: Sequence[int]
) -> tuple[IntArray, list[FloatArray]]:
    """Return each group's parent, and each survey's probabilities by group and outcome.

    A group is a configuration of the `shared` variables, and its parent omits the last of them. The
    tables have at least `outcome_counts` columns.
    """
    f, g, bins = surveys
    selects, max_rows = [], 0.0
    keys = [f"x{i}" for i in range(len(shared))]
    for side, (model, other) in enumerate([(f, g), (g, f)]):
        outcome_variables = list_unshared_variables(model, other)
        domains = f.schema.get_output_domains(shared)
        domains |= model.schema.get_output_domains(outcome_variables)
        table = recode_factor(queries.build_marginal(model, [*shared, *outcome_variables]), domains)
        lookups = [bins[v] for v in outcome_variables if v in bins]
        outcomes = [bins[v].variables[1] if v in bins else v for v in outcome_variables]
        if lookups:
            table = join_factors([table, *lookups], [*shared, *outcomes])
        columns = [f"{table.scope[v].sql_name} AS {k}" for v, k in zip(shared, keys, strict=True)]
        outcome = build_dense_rank_sql([table.scope[v].sql_name for v in outcomes])
        p = get_weight_bounds(table).build_linear_sql()
        columns += f"{side} AS side", f"{outcome} AS outcome", f"{p} AS p"
        selects.append(t"SELECT {columns} FROM {table.step}")
        max_rows += table.step.max_rows
    select = t"""\
SELECT side, {build_dense_rank_sql(keys)} AS group_index,
  {build_dense_rank_sql(keys[:-1])} AS parent, outcome, p
FROM (
  {selects[0]}
  UNION ALL
  {selects[1]}
) AS sides"""
    step = build_query("groups", select, max_rows=max_rows)
    side_indices, group_indices, parents, outcome_indices, p = (
        c.to_numpy() for c in f.engine.fetch_rows(step).columns
    )
    group_count = int(group_indices.max()) + 1
    lengths = [
        max(n, outcome_indices[side_indices == i].max(initial=0) + 1)
        for i, n in enumerate(outcome_counts)
    ]
    if group_count * sum(lengths) > get_config().max_matching_cells:
        raise TooLargeError(
            f"Matching on {format_list(shared) or 'nothing'} gives {group_count:,} groups of "
            f"{lengths[0]:,} and {lengths[1]:,} outcomes, too many to evaluate.",
            "Use `marginal` to remove record numbers and unneeded outcomes, or merge labels.",
        )
    tables = [np.zeros((group_count, length)) for length in lengths]
    for side, dense in enumerate(tables):
        is_side = side_indices == side
        dense[group_indices[is_side], outcome_indices[is_side]] = p[is_side]
    group_parents = np.zeros(group_count, int)
    group_parents[group_indices] = parents
    return group_parents, tables


def _sum_by_parent(table: FloatArray, parents: IntArray) -> FloatArray:
    return np.add.reduceat(table, np.flatnonzero(np.diff(parents, prepend=-1)))


def _normalize_rows(table: FloatArray) -> FloatArray:
    sums = table.sum(axis=1, keepdims=True)
    return np.asarray(table / np.where(sums > 0, sums, 1))


def _compute_mean_width(left: FloatArray, right: FloatArray) -> float:
    """Return the mean width of the bounds over all pairs of outcomes.

    Within a group, probabilities a and b give the width min(a, 1 − a, b, 1 − b). If `right` lacks
    the group, the width is a.
    """
    a, b = (np.minimum(p, 1 - p) for p in map(_normalize_rows, (left, right)))
    sums = (
        _sum_pairwise_minima(np.hstack([a, b])) - _sum_pairwise_minima(a) - _sum_pairwise_minima(b)
    )
    sums[~right.any(axis=1)] = right.shape[1]
    return float(left.sum(axis=1) @ sums / (left.shape[1] * right.shape[1]))


def _sum_pairwise_minima(rows: FloatArray) -> FloatArray:
    """Return for each row the sum of min(x, y) over all pairs of its entries."""
    return np.asarray(np.sort(rows) @ np.arange(rows.shape[1] - 1.0, -1, -1))


def build_candidates_output(engine: Engine, candidates: Sequence[CandidateSet]) -> Output:
    """Return a table of `candidates`, in the order of their evaluation."""
    names = [", ".join(candidate.variables) for candidate in candidates]
    sets = encode_column(pa.chunked_array([pa.array(names, pa.large_string())]))
    values = {
        name: [getattr(candidate, name) for candidate in candidates] for name in ("width", "score")
    }
    columns = {"sort_key": np.arange(len(names)), **values}
    step = build_factor_from_arrays(engine, "sets", {"variables": sets}, columns).step
    set_field = OutputField("variables", step.column_names[0], sets.domain)
    fields = set_field, *(OutputField(name, name) for name in values)
    return Output(step, fields, sort_field_count=0, order_column="sort_key")
