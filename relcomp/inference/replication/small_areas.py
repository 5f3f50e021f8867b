"""Composite estimates for small areas: the SQL that matches a direct and a synthetic table.

The arithmetic is in `uncertainty.fay_herriot`.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray, factorize_rows
from relcomp.engine.uploads import build_factor_from_arrays, build_index_column
from relcomp.errors import InputError, format_list
from relcomp.inference.replication.error_estimation import estimate_table_errors
from relcomp.inference.replication.replicate_models import list_surveys
from relcomp.inference.replication.statistic import Statistic
from relcomp.inference.statistics.group_sql import build_equijoin_sql
from relcomp.inference.statistics.grouped_statistics import exclude_missing
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.derived_terms import condition_model, marginalize_model, unwrap_derived
from relcomp.model.model import Model
from relcomp.model.recipes import list_survey_tables
from relcomp.model.terms import TableTerm
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.joins import aggregate_join, join_factors
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query, get_weight_bounds
from relcomp.sql.outer_join import JoinSide, build_outer_join, merge_domains, name_key_columns
from relcomp.sql.output import Output, OutputField, build_output
from relcomp.sql.printer import get_input_alias
from relcomp.sql.steps import LogBounds
from relcomp.uncertainty import fay_herriot
from relcomp.uncertainty.fay_herriot import AreaEstimates, ValueRange
from relcomp.uncertainty.replicate_weights import ResampledWeights
from relcomp.uncertainty.resampling import Jackknife

COMPOSITE_COLUMNS = ("direct", "synthetic", "estimate", "rmse", "ci_lower", "ci_upper")


class EstimateTable(NamedTuple):
    """A statistic, and its table: the keys, the value, and `se` unless the value is exact."""

    statistic: Statistic
    output: Output


def list_keys(statistic: Statistic) -> tuple[str, ...]:
    """Return the variables that identify a row of the statistic's table."""
    return statistic.model.variables if statistic.name in ("p", "count") else statistic.by


def is_total_statistic(statistic: Statistic) -> bool:
    """Return whether the statistic grows with an area's population, as a sum or a count does."""
    return statistic.name == "sum" or not statistic.by


def is_direct_estimate(statistic: Statistic) -> bool:
    """Return whether the table of the outcome determines the areas, as it does with a lookup."""
    model = statistic.model
    base = unwrap_derived(model)[0]
    outcome = next(term.domains for term in base.terms if model.variables[-1] in term.domains)
    row_counts = {
        queries.count_rows(model.engine, queries.factorize_marginal(base, variables)[0])
        for variables in (set(outcome), {*outcome, *model.variables})
    }
    return len(row_counts) == 1


def build_composite_table(
    direct: EstimateTable, synthetic: EstimateTable, value_range: ValueRange, level: float
) -> Output:
    """Return `COMPOSITE_COLUMNS` for each row of either table. Both have the same statistic."""
    statistic, engine = direct.statistic, direct.statistic.model.engine
    keys = list_keys(statistic)
    areas = statistic.by or keys
    domains = {
        v: merge_domains(synthetic.output.domains[v], direct.output.domains[v]) for v in keys
    }
    codes, values = _fetch_matched_rows(direct, synthetic, domains, areas)
    area_indices = factorize_rows([codes[v] for v in areas], len(values["direct"])).group_ids
    is_total, is_conditional = is_total_statistic(statistic), len(areas) < len(keys)
    # A table omits the rows of probability 0.
    if is_total or is_conditional:
        values["direct"][(values["cluster_count"] > 0) & np.isnan(values["direct"])] = 0
    if is_conditional:
        values["synthetic"][np.isnan(values["synthetic"]) & (values["population"] > 0)] = 0
    _check_areas(values, area_indices, {v: (domains[v], codes[v]) for v in areas})

    scale = values["population"] if is_total else np.ones(len(area_indices))
    variance, cluster_count = values["se"] ** 2, values["cluster_count"]
    # With k clusters in an area that is no stratum, its weight has this relative variance: 1 / k.
    size_variance = np.nan_to_num(values["size_se"] / values["size"]) ** 2
    if not is_total and _is_jackknife(statistic):
        # The jackknife then overstates the variance of a ratio by the factor k / (k − 1).
        variance *= np.maximum(1 - size_variance, 0.1)
    if not is_total:
        # Replicate columns do not identify their clusters, so `cluster_count` may count records.
        cluster_count = np.maximum(cluster_count / np.maximum(cluster_count * size_variance, 1), 1)
    inputs = AreaEstimates(
        values["direct"] / scale,
        variance / scale**2,
        values["synthetic"] / scale,
        np.nan_to_num(values["synthetic_se"] / scale) ** 2,
        cluster_count,
        # A total grows with its sample, so a weight that did so too would bias the estimate.
        np.ones(len(scale)) if is_total else cluster_count,
        values["population" if is_total else "size"],
    )
    # A row without a synthetic value has only missing values, and no estimate.
    estimate, mse = np.full((2, len(scale)), np.nan)
    rows = np.flatnonzero(~np.isnan(inputs.synthetic))
    outcomes = factorize_rows([codes[v][rows] for v in keys if v not in areas], len(rows)).group_ids
    for indices in np.split(rows[np.argsort(outcomes)], np.cumsum(np.bincount(outcomes))[:-1]):
        composite = fay_herriot.compute_composite(inputs.select_areas(indices), value_range)
        estimate[indices], mse[indices] = composite
    if is_conditional:
        shares = estimate / np.bincount(area_indices, estimate)[area_indices]
        estimate, mse = shares, mse + (shares - estimate) ** 2
    limits = fay_herriot.compute_intervals(estimate, mse, level, value_range)
    estimate = np.where(np.isnan(inputs.direct), values["synthetic"], estimate * scale)
    columns = values["direct"], values["synthetic"], estimate, *(scale * [np.sqrt(mse), *limits])
    arrays = {f"x{i}": pa.array(column, from_pandas=True) for i, column in enumerate(columns)}
    key_columns = {v: (domains[v], codes[v]) for v in keys}
    table = build_factor_from_arrays(engine, "areas", key_columns, arrays)
    fields = [OutputField(v, table.scope[v].sql_name, domains[v]) for v in keys]
    fields += map(OutputField, COMPOSITE_COLUMNS, arrays, strict=True)
    return Output(table.step, tuple(fields), grouped_by=areas, plotted_field="estimate")


def _fetch_matched_rows(
    direct: EstimateTable,
    synthetic: EstimateTable,
    domains: Mapping[str, Domain],
    areas: Sequence[str],
) -> tuple[dict[str, IntArray], dict[str, FloatArray]]:
    """Return the keys and the values of each row of either table, with those of its area."""
    population = marginalize_model(synthetic.statistic.model, areas)
    shares = queries.build_model_output(population)
    sampled = direct.statistic
    if is_total_statistic(sampled):
        # A cluster in which no record matches the evidence is still an observed total of 0.
        base, evidence, weights = unwrap_derived(sampled.model)
        model = condition_model(base, {v: evidence[v] for v in areas if v in evidence}, weights)
        sampled = sampled._replace(model=marginalize_model(model, sampled.model.variables))
    area_sides = [
        count_clusters(sampled, areas),
        _estimate_area_sizes(direct.statistic.model, areas),
        JoinSide(shares, {"population": shares.fields[-1].sql}),
    ]
    cell_sides = [
        _select_estimates(direct, "direct", "se"),
        _select_estimates(synthetic, "synthetic", "synthetic_se"),
    ]
    keys, area_domains = name_key_columns(domains), {v: domains[v] for v in areas}
    condition = build_equijoin_sql(
        [f"c.{keys[v]}" for v in areas], [f"a.{k}" for k in name_key_columns(area_domains).values()]
    )
    names = [name for side in (*cell_sides, *area_sides) for name in side.values]
    select = (
        t"SELECT {[*(f'c.{key}' for key in keys.values()), *names]}\n"
        t"FROM {build_outer_join(cell_sides, domains)} AS c\n"
        t"LEFT JOIN {build_outer_join(area_sides, area_domains)} AS a ON {condition}\n"
        t"ORDER BY {[f'c.{key} ASC' for key in keys.values()]}"
    )
    rows = population.engine.fetch_rows(build_query("areas", select))
    codes = {variable: rows[key].to_numpy().astype(np.int32) for variable, key in keys.items()}
    return codes, {name: np.array(rows[name].to_numpy(), float) for name in names}


def _select_estimates(table: EstimateTable, value_name: str, se_name: str) -> JoinSide:
    value, *errors = table.output.fields[len(list_keys(table.statistic)) :]
    number = t"{value.sql}"
    if value.domain:
        # A quantile is the code of its label.
        labels = (
            t"(SELECT code AS label_code, label AS number FROM {build_label_table(value.domain)})"
        )
        number = t"(SELECT max(number) FROM {labels} AS labels WHERE label_code = {value.sql})"
    return JoinSide(table.output, {value_name: number, se_name: errors[0].sql if errors else "0"})


def _estimate_area_sizes(model: Model, areas: Sequence[str]) -> JoinSide:
    """Return each area's share of the survey, `size`, and its standard error `size_se`."""
    shares = Statistic("p", marginalize_model(model, areas))
    keys, size, se, *_ = estimate_table_errors(shares, list_surveys(model), 0.95)
    table = build_factor_from_arrays(model.engine, "sizes", keys, {"x0": size, "x1": se})
    output = build_output(table, shares.model.schema.get_output_domains())
    return JoinSide(output, {"size": "x0", "size_se": "x1"})


def _get_survey_table(statistic: Statistic) -> TableTerm:
    """Return the survey table that has the most of the statistic's variables."""
    variables = set(statistic.model.variables)
    return max(list_survey_tables(statistic.model), key=lambda t: len(variables & set(t.domains)))


def _is_jackknife(statistic: Statistic) -> bool:
    weights = _get_survey_table(statistic).replicates
    return isinstance(weights, ResampledWeights) and isinstance(weights.resampler, Jackknife)


def count_clusters(statistic: Statistic, areas: Sequence[str]) -> JoinSide:
    """Return each area's effective number of clusters, (Σw)² / Σw² of their weights in it.

    The areas may be derived from the survey's variables, or come from another table. So the model's
    weight for each area and row of the survey is divided among that row's clusters.
    """
    model, survey = statistic.model, _get_survey_table(statistic)
    assert survey.replicates is not None
    base, evidence, weights = unwrap_derived(model)
    shared = [variable for variable in survey.domains if variable in base.schema.domains]
    variables = list(dict.fromkeys([*shared, *areas, *model.variables]))
    cells = queries.build_marginal(condition_model(base, evidence, weights), variables)
    if statistic.name not in ("p", "count"):
        cells = exclude_missing(cells, model.variables[-1])
    units = survey.replicates.unit_weights.tocoo()
    is_positive = units.data > 0
    rows, p = units.row[is_positive], units.data[is_positive] / units.data[is_positive].sum()
    scope, cluster = survey.table.scope, object()
    columns: dict[Variable, tuple[Domain, IntArray]] = {
        variable: (scope[variable].domain, codes[rows])
        for variable, codes in zip(scope, survey.replicates.codes, strict=True)
    }
    columns[cluster] = build_index_column(units.shape[1])[0], units.col[is_positive]
    bounds = LogBounds(float(np.log(p.min())), 0.0)
    records = build_factor_from_arrays(model.engine, "clusters", columns, {"p": p}, bounds)
    divisor = join_factors([records], shared)._replace(power=-1)
    table = join_factors([cells, records, divisor], [*areas, cluster])
    weight = get_weight_bounds(table).build_linear_sql(get_input_alias(0))
    count = {"x0": t"power(sum({weight}), 2) / nullif(sum(power({weight}, 2)), 0)"}
    counts = aggregate_join("cluster_counts", [table], count, by=areas)
    pairs = zip(areas, counts.columns, strict=True)
    fields = tuple(OutputField(v, column.sql_name, column.domain) for v, column in pairs)
    return JoinSide(Output(counts, fields), {"cluster_count": "x0"})


def _check_areas(
    values: Mapping[str, FloatArray],
    area_indices: IntArray,
    areas: Mapping[str, tuple[Domain, IntArray]],
) -> None:
    is_sampled = ~np.isnan(values["direct"])
    if (is_unknown := is_sampled & np.isnan(values["synthetic"])).any():
        _, first_rows = np.unique(area_indices[is_unknown], return_index=True)
        labels = [
            tuple(domain.get_label(int(codes[row])) for domain, codes in areas.values())
            for row in np.flatnonzero(is_unknown)[first_rows[:5]]
        ]
        raise InputError(
            f"`synthetic` has no estimate for {len(first_rows):,} of the areas of `direct`, "
            f"such as {format_list([label if len(label) > 1 else label[0] for label in labels])}.",
            "Spell the areas alike in both, or exclude these from `direct` with `given`.",
        )
    if (count := len(np.unique(area_indices[is_sampled]))) < fay_herriot.MIN_SAMPLED_AREAS:
        raise InputError(
            f"The error of `synthetic` is estimated from at least {fay_herriot.MIN_SAMPLED_AREAS} "
            f"areas with a sample, and `direct` has {count}.",
            "Publish the direct estimates, or use smaller areas.",
        )
    if not ((values["se"] > 0) & (values["cluster_count"] > 1)).any():
        raise InputError(
            "No area of `direct` has a positive standard error from several clusters, so sampling "
            "error cannot be distinguished from differences between the areas.",
            "Use larger areas.",
        )
