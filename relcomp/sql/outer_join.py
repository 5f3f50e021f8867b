"""The full outer join of results, as a UNION ALL that is grouped by their keys."""

from collections.abc import Mapping, Sequence
from string.templatelib import Template
from typing import NamedTuple

from relcomp.labels.column_ops import normalize_column
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import encode_column
from relcomp.lazy_imports import pd
from relcomp.sql.label_tables import build_recoding_table
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output
from relcomp.sql.steps import Step
from relcomp.sql.templates import SqlFragment, join_sql


class JoinSide(NamedTuple):
    """A result, and the numbers to take from it: SQL over its step, by new column name."""

    output: Output
    values: Mapping[str, SqlFragment]


def merge_domains(preferred: Domain, other: Domain) -> Domain:
    """Return a domain with the labels of both, which is one of the two if possible."""
    if other.is_subset_of(preferred):
        return preferred
    if preferred.is_subset_of(other):
        return other
    labels = [label for d in (preferred, other) for label in d.to_local().get_labels(0, d.size)]
    return encode_column(normalize_column(pd.Series(labels, dtype=object))).domain


def name_key_columns(variables: Mapping[str, Domain]) -> dict[str, str]:
    """Return the column of each key in the result of `build_outer_join`."""
    return {variable: f"k{index}" for index, variable in enumerate(variables)}


def build_outer_join(sides: Sequence[JoinSide], domains: Mapping[str, Domain]) -> Step:
    """Join `sides` on the variables of `domains`. A value is NULL where its side has no row.

    The keys are coded in `domains`. At most one side may have other labels, which get codes beyond
    their domain's size.
    """
    keys = name_key_columns(domains)
    value_names = [name for side in sides for name in side.values]

    def select_side(side: JoinSide) -> Template:
        fields = {field.name: field for field in side.output.fields}
        inner: list[SqlFragment] = [f"{fields[v].sql} AS {key}" for v, key in keys.items()]
        inner += [t"CAST({sql} AS DOUBLE) AS {name}" for name, sql in side.values.items()]
        outer: list[SqlFragment] = []
        joins = []
        for variable, key in keys.items():
            source, target = fields[variable].domain, domains[variable]
            if source is None or source is target:
                outer.append(key)
                continue
            recoding = build_recoding_table(source, target)
            joins.append(t" LEFT JOIN {recoding} AS r{key} ON r{key}.old = {key}")
            outer.append(t"coalesce(r{key}.new, CAST({key} AS BIGINT) + {target.size}) AS {key}")
        outer += [v if v in side.values else f"CAST(NULL AS DOUBLE) AS {v}" for v in value_names]
        rows = t"(SELECT {inner} FROM {side.output.step}) AS side"
        return t"SELECT {outer} FROM {rows}{join_sql('', joins)}"

    union = join_sql("\n  UNION ALL\n  ", map(select_side, sides))
    selected = [*keys.values(), *(f"max({name}) AS {name}" for name in value_names)]
    return build_query(
        "outer_join",
        t"SELECT {selected}\nFROM (\n  {union}\n) AS sides\nGROUP BY {list(keys.values())}",
        row_count=max(side.output.step.row_count for side in sides),
        max_rows=sum(side.output.step.max_rows for side in sides),
    )
