"""Distances between two tables of counts, by group, in SQL.

With counts a and b of the K cells of a group, and shares p = a / Σa and q = b / Σb:

    total variation       Σ|p − q| / 2
    Hellinger distance    √(Σ(√p − √q)² / 2)
    total absolute error  Σ|a − b|
    SRMSE                 √(Σ(a − b)² / K) / (Σb / K)

K counts every combination of the labels that occur in either table, so it is the same in all
groups, and includes the cells that are empty in both.
"""

import math
from collections.abc import Sequence
from copy import replace

from relcomp.inference.statistics.group_sql import aggregate_groups
from relcomp.sql.operators import build_query
from relcomp.sql.outer_join import JoinSide, build_outer_join, merge_domains, name_key_columns
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import Column
from relcomp.sql.templates import join_sql

_DISTANCE_SQL = {
    # Dividing by Σ(p + q) instead of 2 keeps rounding errors from giving a distance above 1.
    "total_variation": "sum(abs(p - q)) / sum(p + q)",
    "hellinger": "sqrt(sum(least(power(sqrt(p) - sqrt(q), 2), p + q)) / sum(p + q))",
    "total_absolute_error": "sum(abs(a - b))",
    "srmse": "sqrt(max(cell_count) * sum(power((a - b) / nullif(b_total, 0), 2)))",
}
DISTANCE_COLUMNS = tuple(_DISTANCE_SQL)


def build_distances(actual: Output, reference: Output, by: Sequence[str]) -> Output:
    """Return the distances for each group of `by` that either table has.

    Both have the same variables, and then their counts. A distance is NULL where it divides by an
    empty group's total.
    """
    domains = reference.domains
    domains |= {v: merge_domains(domains[v], actual.domains[v]) for v in by}
    keys = name_key_columns(domains)
    sides = [JoinSide(t, {name: t.fields[-1].sql}) for t, name in ((actual, "a"), (reference, "b"))]
    cells = build_query(
        "cells",
        t"SELECT {list(keys.values())}, coalesce(a, 0) AS a, coalesce(b, 0) AS b "
        t"FROM {build_outer_join(sides, domains)}",
    )
    group_keys = [keys[variable] for variable in by]
    window = t"OVER (PARTITION BY {group_keys})" if by else t"OVER ()"
    label_counts = [f"CAST(count(DISTINCT {keys[v]}) AS DOUBLE)" for v in domains if v not in by]
    shares = build_query(
        "shares",
        t"SELECT *, a / nullif(a_total, 0) AS p, b / nullif(b_total, 0) AS q\n"
        t"FROM (SELECT *, sum(a) {window} AS a_total, sum(b) {window} AS b_total"
        t" FROM {cells}) AS totals\n"
        t"CROSS JOIN (SELECT {join_sql(' * ', label_counts)} AS cell_count FROM {cells}) AS sizes",
    )
    columns = [Column(v, keys[v], domains[v], domains[v].size, cells.max_rows) for v in by]
    group_count = math.prod(float(column.domain.size) for column in columns)
    step = aggregate_groups("distances", shares, columns, _DISTANCE_SQL, group_count)
    step = replace(step, max_rows=min(step.max_rows, group_count))
    fields = [OutputField(v, keys[v], domains[v]) for v in by]
    fields += [OutputField(name, name) for name in DISTANCE_COLUMNS]
    return Output(step, tuple(fields), grouped_by=tuple(by), plotted_field=DISTANCE_COLUMNS[0])
