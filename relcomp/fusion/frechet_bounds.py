"""Sharp bounds on a probability or a conditional probability, given two tables.

`table_pair` defines the strata. If a cell's labels have the probabilities a in f and b in g within
a stratum, the cell's probability there ranges over Fréchet's interval

    [n, N] = [max(0, a + b − 1), min(a, b)].

A condition that contains the cell likewise has c and d, and the range [m, M]. A coupling that gives
the cell N can at the same time minimise the rest of the condition, and one that gives it n can
maximise the rest. With sums over the strata, weighted by f(x), P(cell | condition) therefore has

    lower = Σ n / Σ min(M, n + (c − a) + (d − b)),    upper = Σ N / Σ max(m, N).

The denominators differ from Σ M and Σ m only in the strata that have the cell, so all sums run over
joins of the supports.
"""

from collections.abc import Sequence
from functools import partial
from string.templatelib import Template

from relcomp.fusion.table_pair import (
    TablePair,
    build_bound_fields,
    build_min_overlap_sql,
    list_weight_sql,
)
from relcomp.inference.statistics.group_sql import build_equijoin_sql, list_keys
from relcomp.model import queries
from relcomp.model.derived_terms import condition_model
from relcomp.model.factor_product import Evidence, drop_weights, eliminate_variables
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.joins import aggregate_join
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import Step
from relcomp.sql.syntax import build_window_sql

BOUND_COLUMNS = ("lower", "p", "upper")


def build_frechet_bounds(
    f: Model, g: Model, variables: Sequence[str], given: Sequence[str], evidence: Evidence
) -> Output:
    """Return the bounds and the estimate of P(`variables` | `given`, `evidence`)."""
    keys = [*given, *variables]
    pair = TablePair(f, g, keys, evidence)
    factors = [pair.strata, *pair.build_conditionals(keys)]
    if given or evidence:
        step = _bound_conditional(factors, pair.build_conditionals(given), variables, given)
    else:
        step = _bound_cells(factors, keys)
    fields = [OutputField(v, c.sql_name, c.domain) for v, c in zip(keys, step.columns, strict=True)]
    supports = eliminate_variables([drop_weights(table) for table in factors[1:]], keys, f.costs)
    (conditioned,) = condition_model(f >> g, evidence).terms
    return Output(
        step,
        (*fields, *build_bound_fields("p", "p")),
        check_empty=partial(queries.check_evidence_possible, f.engine, conditioned),
        count_rows=partial(queries.count_rows, f.engine, supports),
        grouped_by=tuple(given),
    )


def _bound_cells(factors: Sequence[Factor], keys: Sequence[str], **summands: Template) -> Step:
    """Sum n as `low`, ab as `p`, N as `high`, and `summands`. `factors` start with f(x), a, b."""
    stratum, a, b, *_ = list_weight_sql(factors)
    summands |= {"low": build_min_overlap_sql(a, b), "p": t"{a} * {b}", "high": t"least({a}, {b})"}
    sums = {name: t"sum({stratum} * ({summand}))" for name, summand in summands.items()}
    return aggregate_join("bounds", factors, sums, by=keys)


def _bound_conditional(
    cell_factors: Sequence[Factor],
    condition_factors: Sequence[Factor],
    variables: Sequence[str],
    given: Sequence[str],
) -> Step:
    factors = [*cell_factors, *condition_factors]
    _, a, b, c, d = list_weight_sql(factors)
    max_condition = t"{build_min_overlap_sql(a, b)} + ({c} - {a}) + ({d} - {b})"
    cells = _bound_cells(
        factors,
        [*given, *variables],
        deficit=t"greatest(least({c}, {d}) - ({max_condition}), 0)",
        surplus=t"greatest(least({a}, {b}) - {build_min_overlap_sql(c, d)}, 0)",
    )
    conditions = _bound_cells([factors[0], *condition_factors], given)
    keys = list_keys(cells.columns, "a")
    given_keys = keys[: len(given)]
    window = build_window_sql(given_keys)
    # A condition's only cell has probability 1 whenever that is defined, even if Σ n is 0.
    select = t"""\
SELECT {[*keys, f"a.p / sum(a.p) {window} AS p"]},
  CASE WHEN count(*) {window} = 1 THEN 1e0 WHEN a.low = 0 THEN 0e0
    ELSE a.low / greatest(b.high - a.deficit, a.low) END AS low,
  a.high / greatest(b.low + a.surplus, a.high) AS high
FROM {cells} AS a
JOIN {conditions} AS b ON {build_equijoin_sql(given_keys, list_keys(conditions.columns, "b"))}"""
    return build_query("conditional_bounds", select, columns=cells.columns)
