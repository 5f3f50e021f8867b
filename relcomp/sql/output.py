"""Query results: a step with named output columns, and the SELECT that decodes their labels."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa

from relcomp.config import get_config
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.domain import Domain
from relcomp.sql.factors import Factor
from relcomp.sql.label_tables import build_label_lists, build_label_table
from relcomp.sql.operators import build_filter, build_query, recode_factor
from relcomp.sql.steps import Query, Step
from relcomp.sql.templates import SqlFragment, join_sql

# Explicit, because a user's connection may have another default order.
ASCENDING = "ASC NULLS LAST"


class OutputField(NamedTuple):
    """A column of a result: SQL over the step's columns, and the domain if it holds codes.

    A NULL code is decoded as the missing label.
    """

    name: str
    sql: str
    domain: Domain | None = None


class _LabelJoin(NamedTuple):
    """A label table and its join condition. A result's SELECT aliases these as d1, d2, ..."""

    table: Step
    condition: str | None = None


@dataclass(frozen=True)
class Output:
    """A result whose `fields` are selected from `step`."""

    step: Step
    fields: tuple[OutputField, ...]
    # The number of leading fields to sort by. None sorts by all the coded fields.
    sort_field_count: int | None = None
    always_sorted: bool = False
    # Raises if the result is empty because of an error. It is skipped once a row has been seen.
    check_empty: Callable[[], object] = lambda: None
    # Counts the rows without computing them, if the plan allows that.
    count_rows: Callable[[], int] | None = None
    # Yields the unsorted rows of `select_codes` without SQL, in batches of up to so many rows.
    iter_code_batches: Callable[[int], Iterator[pa.RecordBatch]] | None = None
    # A hidden column that orders the rows when `sort` is false.
    order_column: str | None = None
    # The caller must fetch all rows, and divide the last field by its sum.
    is_unnormalized: bool = False
    # The last field is computed per group of these variables, and is not additive across groups.
    grouped_by: tuple[str, ...] = ()
    # The name of the field that `plot` draws, if the result has several values. The columns
    # `ci_lower` and `ci_upper` are then its error bars.
    plotted_field: str | None = None

    def __post_init__(self) -> None:
        values = [field.name for field in self.fields if field.domain is None]
        check_variable_names([field.name for field in self.fields if field.domain], values)

    def select_codes(
        self, *, sort: bool = False, limit: int | None = None, decode_keys: bool = False
    ) -> Query:
        """Return the SELECT of the fields as codes, except remote domains, which SQL decodes.

        With `decode_keys`, it also decodes the large keys whose labels are in the database.
        """
        selected = []
        lookups: list[_LabelJoin] = []
        for index, field in enumerate(self.fields):
            value = field.sql
            if field.domain and (
                not field.domain.has_local_labels or (decode_keys and field.domain.is_in_database)
            ):
                value = _build_label_sql(field, lookups)
            elif field.domain and field.domain.size < 2**15 - 1:
                # The narrow integer types of pandas' categorical codes save memory.
                value = f"CAST({value} AS {'TINYINT' if field.domain.size < 127 else 'SMALLINT'})"
            selected.append(f"{value} AS c{index}")
        return self._build_select(selected, lookups, sort=sort, limit=limit)

    def select_labels(self, *, sort: bool = False, has_lists: bool = False) -> Query:
        """Return the SELECT of the named fields as labels.

        If `has_lists` says that the backend supports list indexing, a wide result decodes all its
        labels with one join.
        """
        lookups: list[_LabelJoin] = []
        offsets: Mapping[Domain, tuple[str, int]] = {}
        domains = [field.domain for field in self.fields if field.domain]
        if has_lists and len(domains) > get_config().max_label_joins:
            table, offsets = build_label_lists(domains)
            lookups.append(_LabelJoin(table))
        selected: list[SqlFragment] = []
        for field in self.fields:
            if field.domain and offsets:
                column, start = offsets[field.domain]
                value = f"d1.{column}[CAST({field.sql} AS BIGINT) + {start}]"
            else:
                value = _build_label_sql(field, lookups)
            selected.append(t"{value} AS {field.name:identifier}")
        return self._build_select(selected, lookups, sort=sort)

    def _build_select(
        self,
        selected: Sequence[SqlFragment],
        lookups: Sequence[_LabelJoin],
        *,
        sort: bool,
        limit: int | None = None,
    ) -> Query:
        sort_fields = self._get_sort_fields() if sort or self.always_sorted else ()
        keys = [field.sql for field in sort_fields]
        if self.order_column and not keys:
            keys.append(self.order_column)
        lines = [t"SELECT {selected or '1 AS one'}\nFROM {self.step} AS r"]
        for number, (table, condition) in enumerate(lookups, start=1):
            join = t"JOIN {table} AS d{number}"
            lines.append(t"LEFT {join} ON {condition}" if condition else t"CROSS {join}")
        if keys:
            # An unqualified key could resolve to an output column with the same name.
            lines.append(t"ORDER BY {[f'r.{key} {ASCENDING}' for key in keys]}")
        if limit is not None:
            lines.append(t"LIMIT {limit}")
        return build_query("result", join_sql("\n", lines))

    def can_fetch_directly(self, max_rows: float) -> bool:
        """Return whether `step` has exactly the output columns, and is within `max_rows`."""
        step = self.step
        columns = {*step.column_names, *([step.weight.column] if step.weight else [])}
        return (
            isinstance(step, Query)
            and max(step.max_rows, step.processed_rows) <= max_rows
            and columns == {field.sql for field in self.fields}
            and all(field.domain.has_local_labels for field in self.fields if field.domain)
        )

    @property
    def domains(self) -> dict[str, Domain]:
        """The domain of each coded field."""
        return {field.name: field.domain for field in self.fields if field.domain}

    @property
    def is_ordered(self) -> bool:
        return self.always_sorted or self.order_column is not None

    def _get_sort_fields(self) -> Sequence[OutputField]:
        if self.sort_field_count is None:
            return [field for field in self.fields if field.domain]
        return self.fields[: self.sort_field_count]

    def select_top(self, value: str, row_count: int) -> Output:
        """Return the `row_count` rows with the largest `value`, which is SQL over `step`."""
        tie_breakers = (f"{field.sql} {ASCENDING}" for field in self.fields if field.domain)
        order = [f"{value} DESC NULLS LAST", *tie_breakers]
        select = t"SELECT * FROM {self.step} ORDER BY {order} LIMIT {row_count}"
        step = replace(build_filter("top_rows", self.step, select), max_rows=row_count)
        return replace(self, step=step, count_rows=None, iter_code_batches=None)

    def replace_values(self, *values: OutputField) -> Output:
        """Return the output with `values` instead of its fields that have no domain."""
        return replace(self, fields=(*(field for field in self.fields if field.domain), *values))


def _build_label_sql(field: OutputField, lookups: list[_LabelJoin]) -> str:
    """Return SQL for the field's label or value, and append its label table to `lookups`."""
    if field.domain is None:
        return field.sql
    alias = f"d{len(lookups) + 1}"
    lookups.append(_LabelJoin(build_label_table(field.domain), f"{alias}.code = {field.sql}"))
    return f"{alias}.label"


def build_output(factor: Factor, domains: Mapping[str, Domain]) -> Output:
    """Return `factor` as a result: its variables as in `domains`, then `p` if it has weights."""
    scope = factor.scope
    mismatched_domains = {
        v: d for v, d in domains.items() if not scope[v].domain.has_same_representation(d)
    }
    factor = recode_factor(factor, mismatched_domains)
    scope = factor.scope
    fields = [
        OutputField(variable, scope[variable].sql_name, scope[variable].domain)
        for variable in domains
    ]
    if factor.weight:
        fields.append(OutputField("p", factor.weight.build_linear_sql()))
    return Output(factor.step, tuple(fields))
