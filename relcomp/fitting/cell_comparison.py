"""Cell-by-cell comparison of two tables in SQL, for residuals, diagnoses and changed counts."""

from collections.abc import Iterator, Sequence
from itertools import combinations
from string.templatelib import Template
from typing import NamedTuple

import pyarrow as pa

from relcomp.arrays import FloatArray
from relcomp.engine import fetching
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.fitting.indexed_cells import Cells
from relcomp.labels.encoding import encode_column
from relcomp.lazy_imports import pd
from relcomp.model.failure_report import format_label
from relcomp.sql.factors import Factor
from relcomp.sql.joins import aggregate_join, join_factors
from relcomp.sql.operators import (
    build_filter,
    build_query,
    get_weight_bounds,
    recode_factor,
)
from relcomp.sql.output import Output, OutputField
from relcomp.sql.templates import SqlFragment

VALUE_COLUMNS = "left_value", "right_value"
DIFFERENCE_SQL = "abs(left_value - right_value)"


class Comparison(NamedTuple):
    """A table of cells with three value columns.

    `left_value` and `right_value` come from the two tables. `row_count`, which only `from_tables`
    provides, is the number of rows of both tables that were aggregated into the cell.
    """

    cells: Factor

    @classmethod
    def from_tables(
        cls,
        left: Factor,
        right: Factor,
        variables: Sequence[str],
        totals: tuple[float, float] = (1.0, 1.0),
    ) -> Comparison:
        """Compare the marginals on `variables`, times `totals`. Omit labels not in `left`."""
        left = join_factors([left])
        right = recode_factor(join_factors([right]), {v: left.scope[v].domain for v in variables})
        projection = join_factors([left], variables).step
        keys = projection.column_names

        def select_side(table: Factor, total: float, value_column: str) -> Template:
            value = t"{get_weight_bounds(table).build_linear_sql()} * {float(total)}"
            labels = zip(variables, keys, strict=True)
            columns: list[SqlFragment] = [f"{table.scope[v].sql_name} AS {k}" for v, k in labels]
            columns += [t"{value if c == value_column else 0.0} AS {c}" for c in VALUE_COLUMNS]
            return t"SELECT {columns} FROM {table.step}"

        left_rows, right_rows = map(select_side, (left, right), totals, VALUE_COLUMNS, strict=True)
        sums = [*(f"sum({name}) AS {name}" for name in VALUE_COLUMNS), "count(*) AS row_count"]
        group_by = t"\nGROUP BY {keys}" if variables else ""
        max_rows = projection.max_rows + right.step.max_rows
        step = build_query(
            "comparison",
            t"SELECT {[*keys, *sums]}\n"
            t"FROM (\n  {left_rows}\n  UNION ALL\n  {right_rows}\n) AS sides{group_by}",
            columns=tuple(column._replace(fanout=max_rows) for column in projection.columns),
            row_count=projection.row_count,
            max_rows=max_rows,
            processed_rows=left.step.row_count + right.step.row_count,
        )
        return cls(Factor(step, tuple(variables)))

    @classmethod
    def from_values(cls, cells: Cells, values: FloatArray) -> Comparison:
        """Compare the targets of `cells`, on the left, with `values`."""
        sides = {"left_value": cells.target, "right_value": values}
        return cls(build_factor_from_arrays(cells.engine, "cells", cells.columns, sides))

    @property
    def variables(self) -> list[str]:
        return [str(variable) for variable in self.cells.variables]

    def filter_cells(self, condition: SqlFragment) -> Comparison:
        step = self.cells.step
        filtered = build_filter("filtered", step, t"SELECT * FROM {step} WHERE {condition}")
        return Comparison(self.cells._replace(step=filtered))

    def filter_by_tolerance(self, tol: float) -> Comparison:
        return self.filter_cells(t"{DIFFERENCE_SQL} > {float(tol)}")

    def summarize_differences(self, engine: Engine) -> tuple[int, float]:
        """Return the number of cells, and the largest absolute difference."""
        values = {"cell_count": "count(*)", "max_difference": f"max({DIFFERENCE_SQL})"}
        row = engine.fetch_rows(aggregate_join("summary", [self.cells], values)).to_pylist()[0]
        return row["cell_count"], row["max_difference"] or 0.0

    def to_output(self, names: tuple[str, str]) -> Output:
        """Return the labels, and the two values in columns called `names`."""
        fields = [
            OutputField(str(v), column.sql_name, column.domain)
            for v, column in self.cells.scope.items()
        ]
        return Output(
            self.cells.step,
            (*fields, OutputField(names[0], "left_value"), OutputField(names[1], "right_value")),
        )

    def fetch_rows(self, engine: Engine, max_rows: int | None = None) -> pd.DataFrame:
        """Fetch all rows, or the `max_rows` with the largest differences, with a `cell` column."""
        output = build_positional_output(self.cells, *VALUE_COLUMNS)
        return fetch_cells_with_descriptions(
            engine,
            output.select_top(DIFFERENCE_SQL, max_rows) if max_rows else output,
            self.variables,
        )


def build_positional_output(cells: Factor, *values: str) -> Output:
    """Return the labels in columns named by index, to avoid name clashes, and then `values`."""
    labels = [OutputField(str(i), c.sql_name, c.domain) for i, c in enumerate(cells.step.columns)]
    return Output(cells.step, (*labels, *(OutputField(name, name) for name in values)))


def fetch_cells_with_descriptions(
    engine: Engine, output: Output, variables: Sequence[str]
) -> pd.DataFrame:
    """Fetch a result of `build_positional_output`, and add its labels as text in `cell`."""
    rows = fetching.fetch_dataframe(engine, output, sort=True)
    assignments = [
        [f"{variable} = {format_label(label)}" for label in rows[str(index)]]
        for index, variable in enumerate(variables)
    ]
    return rows.assign(
        cell=list(map(", ".join, zip(*assignments, strict=True))) if assignments else "total"
    )


def iter_overlaps(scopes: Sequence[Sequence[str]]) -> Iterator[tuple[int, int, list[str]]]:
    """Yield pairs of indices into `scopes`, each with variables that the two share.

    If these pairs of margins are consistent on those variables, all pairs are consistent.
    """
    scope_sets = [frozenset(scope) for scope in scopes]
    for shared in dict.fromkeys(a & b for a, b in combinations(scope_sets, 2) if a & b):
        first, *others = (i for i, scope in enumerate(scope_sets) if shared <= scope)
        for other in others:
            yield first, other, [variable for variable in scopes[first] if variable in shared]


def concatenate_comparisons(
    engine: Engine, comparisons: Sequence[Comparison], names: tuple[str, str]
) -> Output:
    """Return all rows as one table: `margin` (an index), `cell`, and the values as `names`."""
    frames = [
        comparison.fetch_rows(engine).assign(margin=i) for i, comparison in enumerate(comparisons)
    ]
    rows = pd.concat([frame[["margin", "cell", *VALUE_COLUMNS]] for frame in frames])
    cells = encode_column(pa.chunked_array([pa.array(rows["cell"].tolist(), pa.large_string())]))
    values = {name: rows[name].to_numpy() for name in ("margin", *VALUE_COLUMNS)}
    step = build_factor_from_arrays(engine, "cells", {"cell": cells}, values).step
    fields = (
        OutputField("margin", "margin"),
        OutputField("cell", step.column_names[0], cells.domain),
        OutputField(names[0], "left_value"),
        OutputField(names[1], "right_value"),
    )
    return Output(step, fields, sort_field_count=2)
