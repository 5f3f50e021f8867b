"""The relational operators other than the join, as functions that build steps."""

import math
from collections.abc import Collection, Mapping, Sequence
from copy import replace
from string.templatelib import Template
from typing import Any

from relcomp.config import get_config
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.label_tables import build_recoding_table
from relcomp.sql.steps import (
    INTEGER_WEIGHTS,
    AntiJoin,
    Column,
    ConditionalStep,
    Contraction,
    LogBounds,
    Normalization,
    Query,
    Reweighting,
    SqlStep,
    Step,
)
from relcomp.sql.syntax import generate_column_names
from relcomp.sql.templates import parse_template


def build_query(
    name: str,
    template: Template,
    *,
    columns: Sequence[Column] = (),
    weight: LogBounds | None = None,
    row_count: float | None = None,
    max_rows: float | None = None,
    processed_rows: float | None = None,
) -> SqlStep:
    """Build a step from a SELECT. The row counts default to those of its first input."""
    parts, inputs = parse_template(template)
    if processed_rows is None:
        processed_rows = sum(step.row_count for step in inputs)
    return SqlStep(
        name=name,
        parts=parts,
        inputs=inputs,
        columns=tuple(columns),
        weight=weight,
        row_count=inputs[0].row_count if row_count is None else row_count,
        max_rows=inputs[0].max_rows if max_rows is None else max_rows,
        processed_rows=processed_rows,
    )


def build_filter(name: str, step: Step, template: Template) -> SqlStep:
    """Build a step from a SELECT of some rows of `step`, with all its columns."""
    return build_query(
        name,
        template,
        columns=step.columns,
        weight=step.weight,
        row_count=step.row_count,
        max_rows=step.max_rows,
    )


def build_point_mass(variable: str, domain: Domain, code: int) -> Factor:
    """Return a factor with one row, in which `variable` has `code` and the weight is 1."""
    (name,) = generate_column_names([variable])
    step = SqlStep(
        name="point_mass",
        columns=(Column(variable, name, domain, 1, 1),),
        weight=LogBounds(0.0, 0.0),
        row_count=1,
        max_rows=1,
        parts=(f"SELECT {code} AS {name}, 1e0 AS p",),
        processed_rows=1,
    )
    return Factor(step, (variable,))


def _replace_weights[Q: Query](
    step_type: type[Q], name: str, factor: Factor, weight: LogBounds, **fields: Any
) -> Factor:
    """Return `factor` with a step of `step_type` that has the same rows and the bounds `weight`."""
    step = factor.step
    reweighted = step_type(
        name=name,
        columns=step.columns,
        weight=weight,
        row_count=step.row_count,
        max_rows=step.max_rows,
        is_full=step.is_full,
        inputs=(step,),
        processed_rows=step.row_count,
        **fields,
    )
    return factor._replace(step=reweighted)


def get_weight_bounds(factor: Factor) -> LogBounds:
    assert factor.step.weight is not None
    return factor.step.weight


def set_unit_weights(factor: Factor, *, exact: bool = False) -> Factor:
    """Return `factor` with weight 1 in each row, so that a sum of products counts rows.

    With `exact`, the weights are 128-bit integers.
    """
    weight = INTEGER_WEIGHTS if exact else LogBounds(0.0, 0.0)
    return _replace_weights(Reweighting, "unit_weights", factor, weight, multiplier=None)._replace(
        power=1
    )


def scale_weights(factor: Factor, multiplier: float, *, logarithmic: bool = False) -> Factor:
    """Return `factor` with its weights times the positive `multiplier`.

    The result stores logarithms if `logarithmic` is set or its weights could leave the range of a
    double.
    """
    weight, shift = get_weight_bounds(factor), math.log(multiplier)
    low, high = weight.low + shift, weight.high + shift
    logarithmic |= weight.logarithmic or max(-low, high) > get_config().max_log_weight
    weight = LogBounds(low, high, logarithmic)
    return _replace_weights(Reweighting, "scaled", factor, weight, multiplier=multiplier)


def normalize_factor(factor: Factor, given: Collection[Variable] = ()) -> Factor:
    """Return `factor` with weights that sum to 1 within each configuration of `given`."""
    weight = get_weight_bounds(factor)
    low = weight.low - weight.high - math.log(factor.step.max_rows)
    weight = LogBounds(low, 0.0, weight.logarithmic or low <= -get_config().max_log_weight)
    indices = tuple(i for i, variable in enumerate(factor.variables) if variable in given)
    return _replace_weights(Normalization, "normalised", factor, weight, given=indices)


def build_conditional(table: Factor, given: Sequence[Variable]) -> Factor:
    """Return the normalised `table` divided by its own marginal on `given`."""
    quotient = join_factors([table, join_factors([table], given)._replace(power=-1)], table.scope)
    step, joined, weight = table.step, quotient.step, get_weight_bounds(table)
    assert isinstance(joined, Contraction)
    return quotient._replace(
        step=ConditionalStep(
            name="conditional",
            columns=tuple(
                original._replace(
                    variable=renamed.variable, sql_name=renamed.sql_name, origin=renamed.origin
                )
                for original, renamed in zip(step.columns, joined.columns, strict=True)
            ),
            weight=get_weight_bounds(quotient)._replace(
                low=weight.low - max(weight.high, 0), high=0.0
            ),
            row_count=step.row_count,
            max_rows=step.max_rows,
            is_full=step.is_full,
            inputs=joined.inputs,
            processed_rows=joined.processed_rows,
            is_reusable=True,
            operands=joined.operands,
            sources=joined.sources,
            hints=joined.hints,
            max_joined_rows=joined.max_joined_rows,
            aggregate=None,
        )
    )


def mark_reusable(factor: Factor) -> Factor:
    """Return `factor` with its step marked as a candidate for the cache."""
    if not isinstance(factor.step, Query):
        return factor
    return factor._replace(step=replace(factor.step, is_reusable=True))


def recode_factor(factor: Factor, domains: Mapping[Any, Domain]) -> Factor:
    """Return `factor` recoded to `domains`, without the rows whose label is not in them."""
    for variable, column in factor.scope.items():
        target = domains.get(variable, column.domain)
        if target is not column.domain:
            source_variable = object()
            recoding = build_recoding_table(column.domain, target)
            target_column = recoding.columns[1]._replace(
                variable=column.variable, origin=column.origin
            )
            recoding = replace(recoding, columns=(recoding.columns[0], target_column))
            operands = [
                factor.rename({variable: source_variable}),
                Factor(recoding, (source_variable, variable)),
            ]
            factor = join_factors(operands, factor.scope, aggregate=None)
    return factor


def anti_join(left: Factor, right: Factor) -> Factor:
    """Return the rows of `left` that match no row of `right` on their shared variables."""
    left = join_factors([left])
    scope = left.scope
    shared = [variable for variable in right.scope if variable in scope]
    right = recode_factor(join_factors([right], shared), {v: scope[v].domain for v in shared})
    step = left.step
    anti_join_step = AntiJoin(
        name="unmatched",
        columns=step.columns,
        weight=step.weight,
        row_count=step.row_count,
        max_rows=step.max_rows,
        inputs=(step, right.step),
        processed_rows=step.row_count + right.step.row_count,
        links=tuple((left.variables.index(v), i) for i, v in enumerate(right.variables)),
    )
    return left._replace(step=anti_join_step)
