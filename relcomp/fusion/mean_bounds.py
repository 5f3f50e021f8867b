"""Sharp bounds on a conditional mean, given two tables, by sorted couplings.

`table_pair` defines the strata. Within one, let the condition's labels have the probability c in
the table of the averaged variable, and d in the other. A coupling then selects any part of the mass
c whose size is from m = max(0, c + d − 1) to M = min(c, d). The mean is greatest if it selects the
greatest values. So with the values in descending order, the mass up to m is required, and the mass
from m to M is optional. An optional value raises the mean exactly if it exceeds the mean. Hence the
optimum is the required mass and a prefix of all strata's optional mass, again in descending order.

The lower bound is the upper bound of the negated values.
"""

from collections.abc import Sequence
from copy import replace
from string.templatelib import Template

from relcomp.fusion.table_pair import (
    TablePair,
    build_bound_fields,
    build_min_overlap_sql,
    list_weight_sql,
)
from relcomp.inference.statistics.group_sql import (
    aggregate_groups,
    build_equijoin_sql,
    get_columns,
    list_keys,
)
from relcomp.inference.statistics.grouped_statistics import GroupedStatistics
from relcomp.labels.subsets import LabelSubset
from relcomp.model.derived_terms import condition_model, marginalize_model
from relcomp.model.factor_product import Evidence, intersect_evidence
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.joins import aggregate_join
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query, get_weight_bounds
from relcomp.sql.output import Output
from relcomp.sql.steps import Step
from relcomp.sql.syntax import build_window_sql


def build_mean_bounds(
    f: Model, g: Model, variable: str, given: Sequence[str], evidence: Evidence
) -> Output:
    """Return the bounds and the estimate of the mean of `variable`, which omits missing values."""
    model = marginalize_model(condition_model(f >> g, evidence), [*given, variable])
    estimate = GroupedStatistics(model).compute_mean()
    domain = model.schema.domains[variable][0]
    if domain.non_missing_count < domain.size:
        present = LabelSubset(domain, [0, domain.non_missing_count])
        evidence = intersect_evidence(evidence, {variable: present})
    # The joins below compare codes, so the shared variables need one domain too.
    shared = [v for v in f.variables if v in g.schema.domains]
    pair = TablePair(f, g, [*shared, *given, variable], evidence)
    side = 0 if variable in f.schema.domains else 1
    values = pair.build_conditionals([*given, variable])[side]
    selections = _build_selections(pair, given)
    low, high = (
        _maximize_mean(_select_values(values, variable, sign, selections, given))
        for sign in (-1, 1)
    )
    keys = [f"a.{field.sql}" for field in estimate.fields[:-1]]
    select = t"SELECT {[*keys, 'a.x', '-b.x AS low', 'c.x AS high']}\nFROM {estimate.step} AS a"
    for step, alias in ((low, "b"), (high, "c")):
        if given:
            condition = build_equijoin_sql(keys, list_keys(step.columns, alias))
            select += t"\nLEFT JOIN {step} AS {alias} ON {condition}"
        else:
            # Spark can be set to reject an outer join without a key. An aggregate always has a row.
            select += t"\nCROSS JOIN (SELECT max(x) AS x FROM {step}) AS {alias}"
    step = build_query("mean_bounds", select, columns=estimate.step.columns)
    return replace(estimate, step=step).replace_values(*build_bound_fields("mean", "x"))


def _build_selections(pair: TablePair, given: Sequence[str]) -> Factor:
    """Return f(x) as `stratum`, m as `min_mass` and M as `max_mass`, by stratum and condition."""
    factors = [pair.strata, *pair.build_conditionals(given)]
    stratum, c, d = list_weight_sql(factors)
    values: dict[str, str | Template] = {
        "stratum": stratum,
        "min_mass": build_min_overlap_sql(c, d),
        "max_mass": t"least({c}, {d})",
    }
    variables = tuple(dict.fromkeys([*given, *pair.shared]))
    step = aggregate_join("selections", factors, values, variables)
    return Factor(replace(step, is_grouped=False), variables, power=0)


def _select_values(
    values: Factor, variable: str, sign: int, selections: Factor, given: Sequence[str]
) -> Step:
    """Return the mass `required` and the mass `optional` of each value `x`, by `given`.

    `x` is `sign` times the label. Rows are repeated across strata.
    """
    shared = [v for v in values.scope if v in selections.scope]
    columns, value_column = get_columns(values, shared), values.scope[variable]
    keys, selection_keys = list_keys(columns, "a"), list_keys(get_columns(selections, shared), "b")
    p, x = get_weight_bounds(values).build_linear_sql("a"), f"{sign} * CAST(b.label AS DOUBLE)"
    order = build_window_sql(keys, [f"-({x})"])
    # Subtracting a row's mass from a cumulative sum would lose a small preceding mass.
    preceding = f"{order.removesuffix(')')} ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING)"
    select = t"""\
SELECT {[*keys, f"{x} AS x"]}, {p} AS p, coalesce(sum({p}) {preceding}, 0e0) AS preceding_mass,
  greatest(floor(log2(row_number() {order}) / 2), 1) AS bucket
FROM {values.step} AS a
JOIN {build_label_table(value_column.domain)} AS b ON a.{value_column.sql_name} = b.code"""
    ranked = build_query("ranked_values", select, columns=columns)
    # A selection needs only a stratum's first values, but a hash join would pair it with them all.
    # So it first finds its buckets, whose sizes grow geometrically. It always needs the first.
    select = t"""\
SELECT b.*, 1 AS bucket FROM {selections.step} AS b
UNION ALL
SELECT b.*, a.bucket
FROM (
  SELECT {[*keys, "a.bucket"]}, min(preceding_mass) AS preceding_mass
  FROM {ranked} AS a WHERE a.bucket > 1 GROUP BY {[*keys, "a.bucket"]}
) AS a JOIN {selections.step} AS b
  ON {build_equijoin_sql(keys, selection_keys)} AND a.preceding_mass < b.max_mass"""
    max_rows = ranked.max_rows * selections.step.max_rows
    buckets = build_query("buckets", select, row_count=selections.step.row_count, max_rows=max_rows)
    required = "greatest(least(a.p, b.min_mass - a.preceding_mass), 0)"
    given_columns = get_columns(selections, given)
    select = t"""\
SELECT {[*list_keys(given_columns, "b"), "a.x"]}, b.stratum * {required} AS required,
  b.stratum * (least(a.p, b.max_mass - a.preceding_mass) - {required}) AS optional
FROM {ranked} AS a JOIN {buckets} AS b
  ON {build_equijoin_sql([*keys, "a.bucket"], [*selection_keys, "b.bucket"])}
  AND a.preceding_mass < b.max_mass"""
    row_count = ranked.row_count + buckets.row_count
    return build_query(
        "selected_values", select, columns=given_columns, row_count=row_count, max_rows=max_rows
    )


def _maximize_mean(selected: Step) -> Step:
    """Return each condition's greatest mean `x`, given the result of `_select_values`."""
    keys = list_keys(selected.columns)
    optional_value = "CASE WHEN optional > 0 THEN x END"
    select = t"""\
SELECT {[*keys, f"{optional_value} AS x"]}, sum(optional) AS optional, sum(required) AS required,
  sum(CASE WHEN required > 0 THEN required * x ELSE 0e0 END) AS required_sum
FROM {selected} GROUP BY {[*keys, optional_value]}"""
    merged = build_query("merged_values", select)
    total, prefix = build_window_sql(keys), build_window_sql(keys, ["-x"], cumulative=True)
    select = t"""\
SELECT {[*keys, f"sum(required_sum) {total} / nullif(sum(required) {total}, 0) AS required_mean"]},
  (sum(required_sum) {total} + sum(optional * x) {prefix})
    / nullif(sum(required) {total} + sum(optional) {prefix}, 0) AS prefix_mean
FROM {merged}"""
    means = build_query("prefix_means", select)
    maximum = {"x": "max(greatest(required_mean, prefix_mean))"}
    return aggregate_groups("greatest_means", means, selected.columns, maximum, means.row_count)
