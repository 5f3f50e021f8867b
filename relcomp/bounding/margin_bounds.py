"""Bounds from a query's margins alone, in SQL.

Let m_i be the probability that margin i gives to a cell's labels, and s_i that of the labels which
it shares with its parent in a spanning tree. Then

    max(0, Σ m_i − Σ s_i)  ≤  P(cell)  ≤  min m_i.

This is applied within each configuration of the variables that all tables have, and summed. The
bounds are sharp if the margins are decomposable and the cell then fixes all their shared variables
(Dobra and Fienberg 2000). Otherwise they are outer bounds (Hunter 1976).
"""

from collections.abc import Sequence
from copy import replace

from relcomp.bounding.bounds_query import BoundsQuery
from relcomp.bounding.sources import Source, SourceIndex, build_join_tree, is_acyclic
from relcomp.fusion.table_pair import PROBABILITY_TOLERANCE, build_bound_fields, list_weight_sql
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.joins import aggregate_join, join_factors
from relcomp.sql.operators import build_query, normalize_factor, recode_factor
from relcomp.sql.output import Output, OutputField
from relcomp.sql.printer import get_input_alias
from relcomp.sql.steps import Step
from relcomp.sql.templates import SqlFragment, join_sql


def has_closed_form(query: BoundsQuery) -> bool:
    """Return whether `build_margin_bounds` is sharp."""
    if query.mean or query.sources != query.margins or not query.is_condition_determined:
        return False
    fixed = {*query.keys, *_list_strata_variables(query)}
    occurrences = SourceIndex(query.margins).sources_by_variable
    return all(v in fixed or len(sources) == 1 for v, sources in occurrences.items()) and (
        is_acyclic([margin.scope for margin in query.margins])
    )


def build_margin_bounds(query: BoundsQuery) -> Output:
    """Return valid bounds. Those of a mean are the extreme values that its group can have."""
    joint = recode_factor(queries.build_marginal(query.model, query.domains), query.domains)
    if query.mean:
        factors = [joint, query.build_numbers()]
        (p,), x = list_weight_sql([joint]), f"{get_input_alias(1)}.x"
        mean = f"sum({p} * {x}) / sum(CASE WHEN {x} IS NOT NULL THEN {p} END)"
        values = {"low": f"min({x})", "p": mean, "high": f"max({x})"}
    else:
        margin = query.find_margin(query.condition)
        groups = join_factors([drop_weights(joint)], query.given)
        factors = [
            normalize_factor(joint, query.given) if query.given else joint,
            _bound_event(query, query.margins, drop_weights(joint)),
            _bound_event(query, [margin] if margin else query.margins, groups)
            if query.condition
            else _bound_event(query, [], drop_weights(UNIT_FACTOR)),
        ]
        (p,), cell, group = list_weight_sql(factors[:1]), get_input_alias(1), get_input_alias(2)
        high = f"CASE WHEN {cell}.high < {group}.low THEN {cell}.high / {group}.low ELSE 1e0 END"
        low = f"CASE WHEN {cell}.low > 0 THEN {cell}.low / {group}.high ELSE 0e0 END"
        low, high = ("0e0", "1e0") if query.weights else (low, high)
        values = {"low": f"max({low})", "p": f"max({p})", "high": f"max({high})"}
    return build_bounds_output(query, aggregate_join("bounds", factors, values, by=query.keys))


def build_bounds_output(query: BoundsQuery, step: Step) -> Output:
    """Return the result from `step`, whose columns are the keys, `low`, `p` and `high`."""
    keys = zip(query.keys, step.columns, strict=True)
    fields = [OutputField(v, column.sql_name, column.domain) for v, column in keys]
    fields += build_bound_fields(query.value_name, "p")
    return Output(step, tuple(fields), grouped_by=tuple(query.given))


def build_zero_width_bounds(query: BoundsQuery) -> Output:
    estimate = query.build_estimate()
    value = estimate.fields[-1]
    values = [value._replace(name=name) for name in ("lower", query.value_name, "upper")]
    return replace(estimate.replace_values(*values), grouped_by=tuple(query.given))


def replace_estimate(query: BoundsQuery, bounds: Output) -> Output:
    """Return `bounds` around the estimate of the query's own model."""

    def select_values(output: Output, **values: OutputField) -> Factor:
        keys = [field.sql for field in output.fields[: len(query.keys)]]
        columns = {column.sql_name: column for column in output.step.columns}
        selected = [*keys, *(f"{field.sql} AS {name}" for name, field in values.items())]
        select = t"SELECT {selected} FROM {output.step}"
        step = build_query("values", select, columns=[columns[key] for key in keys])
        return Factor(step, tuple(query.keys), power=0)

    estimate = query.build_estimate()
    factors = [
        select_values(bounds, low=bounds.fields[-3], high=bounds.fields[-1]),
        select_values(estimate, estimate=estimate.fields[-1]),
    ]
    left, right = map(get_input_alias, range(2))
    values = {"low": f"max({left}.low)", "p": f"max({right}.estimate)", "high": f"max({left}.high)"}
    return build_bounds_output(query, aggregate_join("bounds", factors, values, by=query.keys))


def _list_strata_variables(query: BoundsQuery) -> list[str]:
    """Return the variables that all tables have, and those that the evidence fixes."""
    fixed = [str(variable) for variable, labels in query.evidence.items() if len(labels) == 1]
    return [*query.common_variables, *fixed]


def _bound_event(query: BoundsQuery, margins: Sequence[Source], cells: Factor) -> Factor:
    """Return `low` and `high` for the probability of each of `cells` and the evidence."""
    event = {*cells.scope, *query.evidence}
    retained = {*cells.scope, *_list_strata_variables(query)}
    margins = [margin for margin in margins if event.intersection(margin.scope)]
    scopes = [[v for v in margin.scope if v in retained] for margin in margins]
    tables = [
        join_factors([query.apply_evidence(query.tables[margin])], scope)
        for margin, scope in zip(margins, scopes, strict=True)
    ]
    separators = [
        join_factors(
            [query.tables[margins[node]]], [v for v in scopes[node] if v in scopes[parent]]
        )
        for node, parent in (build_join_tree(scopes) if scopes else {}).items()
        if parent is not None
    ]
    weights = list_weight_sql([*tables, *separators])
    low: SqlFragment = "0e0" if event else "1e0"
    high: SqlFragment = "1e0"
    if tables:
        high = t"least({weights[: len(tables)]})" if tables[1:] else weights[0]
    if tables and event <= {v for margin in margins for v in margin.scope}:
        total = join_sql(" + ", weights[: len(tables)])
        overlap = join_sql(" - ", [total, *weights[len(tables) :]])
        low = t"CASE WHEN {overlap} > ({total}) * {PROBABILITY_TOLERANCE} THEN {overlap} ELSE 0 END"
    sums = {"low": t"sum({low})", "high": t"sum({high})"}
    step = aggregate_join("event_bounds", [*tables, *separators, cells], sums, by=list(cells.scope))
    return Factor(step, tuple(cells.scope), power=0)
