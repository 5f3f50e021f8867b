"""The mean and the standard deviation of a variable by group, by message passing.

The junction tree is that of the groups' marginal. From the cluster that eliminates the variable up
to the root, each message has a second table: the variable's moments given each configuration of the
separator. A cluster merges them by the laws of total expectation and total variance, so no step is
larger than in the marginal's own plan.

A table of moments has the mean in the column `x`. For a standard deviation it also has `std`, and
`residual`, the rounding error of `x`. Without `residual`, a large offset would cause catastrophic
cancellation between means. Variances use the corrected two-pass algorithm: Chan, Golub and LeVeque
(1983), "Algorithms for computing the sample variance", The American Statistician 37(3).
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import pyarrow as pa

from relcomp.engine.engine import Engine
from relcomp.inference.statistics.group_sql import (
    aggregate_groups,
    build_equijoin_sql,
    get_columns,
    list_keys,
    needs_rescaling,
    rescale_weights,
)
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.elimination_order import build_junction_tree
from relcomp.optimizer.message_passing import collect_to_root
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor
from relcomp.sql.steps import Column, LogBounds, Step

# Rounding must not move a mean outside its values. A NaN is greater than any number in SQL.
_WEIGHTED_MEAN_SQL = "sum(p * x) / sum(p)"
_CLAMPED_MEAN_SQL = f"CASE WHEN isnan({_WEIGHTED_MEAN_SQL}) THEN {_WEIGHTED_MEAN_SQL} "
_CLAMPED_MEAN_SQL += f"ELSE least(greatest({_WEIGHTED_MEAN_SQL}, min(x)), max(x)) END"

_label_bounds: WeakKeyDictionary[Domain, LogBounds] = WeakKeyDictionary()


class Moments(NamedTuple):
    """A `table` of moments by group.

    `terms` has the rows that it aggregates, with the columns `p` and `x`. It is None if their
    weights are rescaled, so that `sum(p * x)` is not the group's weight times its mean.
    """

    table: Factor
    terms: Step | None = None


class _MomentMessage(NamedTuple):
    weights: Factor
    moments: Moments | None = None


def compute_moments(
    engine: Engine, factors: Sequence[Factor], domains: Mapping[str, Domain], *, with_std: bool
) -> Moments:
    """Return the moments of the last variable of `domains`, grouped by the others.

    `factors` must exclude that variable's missing label.
    """
    *by, variable = domains
    domain = domains[variable]
    bounds = _get_label_bounds(engine, domain)
    # A double does not hold every 64-bit integer.
    has_residual = (
        with_std
        and pa.types.is_integer(domain.dtype)
        and _fetch_label_bounds(engine, domain).high >= math.log(2**52)
    )
    labels = Factor(_build_label_moments(domain, with_std=has_residual), (variable,), power=0)

    def combine_messages(
        inputs: list[_MomentMessage], separator: Collection[Variable]
    ) -> _MomentMessage:
        tables = [message.weights for message in inputs]
        source = next((message.moments.table for message in inputs if message.moments), None)
        if variable not in separator and any(variable in table.scope for table in tables):
            source = labels
        moments = None
        if source:
            key_domains: dict[Any, Domain] = {v: c.domain for v, c in source.scope.items()}
            table = join_factors(tables, dict.fromkeys([*separator, *key_domains]))
            table = recode_factor(table, {**domains, **key_domains})
            moments = _merge_moments(
                rescale_weights(table, separator, bounds),
                source,
                separator,
                with_std=with_std,
                has_spread=has_residual if source is labels else with_std,
            )
            moments = Moments(moments.table) if needs_rescaling(table, bounds) else moments
        return _MomentMessage(join_factors(tables, separator), moments)

    value_messages = [_MomentMessage(factor) for factor in factors if variable in factor.scope]
    other_messages = [_MomentMessage(factor) for factor in factors if variable not in factor.scope]
    if len(value_messages) == 1:
        # This pass is linear. The planner might join first, which one frequent key makes quadratic.
        shared = {v for message in other_messages for v in message.weights.scope}.union(by)
        value_messages = [
            combine_messages(
                value_messages, [v for v in value_messages[0].weights.scope if v in shared]
            )
        ]
    leaves = [*value_messages, *other_messages]
    tree = build_junction_tree(
        [message.weights.size for message in leaves], set(by), engine.backend.costs
    )
    messages = collect_to_root(tree, leaves, combine_messages)
    root = messages[0] if len(messages) == 1 else combine_messages(messages, by)
    assert root.moments is not None
    return root.moments


def _build_label_moments(domain: Domain, *, with_std: bool) -> Step:
    """Return the moments given the variable itself: each label is its own mean.

    `with_std` requires integer labels.
    """
    selected = ["code", "CAST(label AS DOUBLE) AS x"]
    if with_std:
        error = "CAST(CAST(label AS HUGEINT) - CAST(CAST(label AS DOUBLE) AS HUGEINT) AS DOUBLE)"
        selected += [f"{error} AS residual", "0e0 AS std"]
    labels = build_label_table(domain)
    return build_query("numbers", t"SELECT {selected}\nFROM {labels}", columns=labels.columns)


def _get_label_bounds(engine: Engine, domain: Domain) -> LogBounds:
    """Return bounds on the log magnitudes of the nonzero labels and of 1."""
    if pa.types.is_integer(domain.dtype) or pa.types.is_boolean(domain.dtype):
        return LogBounds(0.0, math.log(2**64))
    return _fetch_label_bounds(engine, domain)


def _fetch_label_bounds(engine: Engine, domain: Domain) -> LogBounds:
    """Return the tightest such bounds, cached by domain."""
    if domain not in _label_bounds:
        numbers = _build_label_moments(domain, with_std=False)
        select = (
            t"SELECT least(min(abs(x)), 1e0) AS low, greatest(max(abs(x)), 1e0) AS high\n"
            t"FROM {numbers} WHERE x <> 0"
        )
        query = build_query("bounds", select, row_count=1, max_rows=1)
        (row,) = engine.fetch_rows(query).to_pylist()
        _label_bounds[domain] = LogBounds(math.log(row["low"]), math.log(row["high"]))
    return _label_bounds[domain]


def _merge_moments(
    table: Factor,
    moments: Factor,
    separator: Collection[Variable],
    *,
    with_std: bool,
    has_spread: bool,
) -> Moments:
    """Return the moments given `separator`, from `moments` given other variables of `table`.

    `has_spread` says whether `moments` has the columns `std` and `residual`, which are otherwise 0.
    """
    columns = get_columns(table, separator)
    group_count = table.size.estimate_distinct_rows(separator)
    selected = [
        *list_keys(columns, "a"),
        f"{get_weight_bounds(table).build_linear_sql('a')} AS p",
        "b.x",
    ]
    selected += ["b.residual", "b.std"] if has_spread else []
    condition = build_equijoin_sql(
        list_keys(get_columns(table, moments.scope), "a"), list_keys(moments.step.columns, "b")
    )
    select = t"SELECT {selected}\nFROM {table.step} AS a JOIN {moments.step} AS b ON {condition}"
    rows = build_query("terms", select)
    if with_std:
        merged = _aggregate_deviations(rows, columns, group_count, has_spread=has_spread)
    else:
        merged = aggregate_groups("means", rows, columns, {"x": _CLAMPED_MEAN_SQL}, group_count)
    return Moments(Factor(merged, tuple(separator), power=0), rows)


def _aggregate_deviations(
    rows: Step, columns: Sequence[Column], group_count: float, *, has_spread: bool
) -> Step:
    """Merge means and deviations by the corrected two-pass algorithm, scaled per group.

    The scale keeps squares within a double's range. Values are halved before subtraction, so that
    differences stay within it too.
    """
    largest = "max(x) / 2 - min(x) / 2"
    if has_spread:
        largest = f"greatest({largest}, max(std), max(abs(residual)))"
    values = {"x": _CLAMPED_MEAN_SQL, "scale": f"coalesce(nullif({largest}, 0), 1e0)"}
    means = aggregate_groups("means", rows, columns, values, group_count)
    difference = "a.x / 2 - b.x / 2 + a.residual / 2" if has_spread else "a.x / 2 - b.x / 2"
    selected = [
        *list_keys(columns, "a"),
        "a.p, b.x AS mean, b.scale",
        f"({difference}) / b.scale AS d",
        *(["a.std / 2 / b.scale AS s"] if has_spread else []),
    ]
    condition = build_equijoin_sql(list_keys(columns, "a"), list_keys(columns, "b"))
    select = t"SELECT {selected}\nFROM {rows} AS a JOIN {means} AS b ON {condition}"
    deviations = build_query("deviations", select)
    shift = "(sum(p * d) / sum(p))"
    variance = f"greatest(sum(p * d * d) / sum(p) - {shift} * {shift}, 0e0)"
    if has_spread:
        # Equal values have equal deviations, which only a residual can make nonzero.
        variance = (
            f"sum(p * s * s) / sum(p) + CASE WHEN min(d) < max(d) THEN {variance} ELSE 0e0 END"
        )
    values = {
        "x": "min(mean)",
        "residual": f"2 * {shift} * min(scale)",
        "std": f"2 * sqrt({variance}) * min(scale)",
    }
    return aggregate_groups("moments", deviations, columns, values, group_count)
