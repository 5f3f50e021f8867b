"""SQL fragments and steps that the grouped statistics share."""

from collections.abc import Collection, Mapping, Sequence
from copy import replace

from relcomp.config import get_config
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query, get_weight_bounds, normalize_factor
from relcomp.sql.steps import Column, Contraction, LogBounds, Step


def get_columns(table: Factor, variables: Collection[Variable]) -> list[Column]:
    scope = table.scope
    return [scope[variable] for variable in variables]


def list_keys(columns: Sequence[Column], alias: str = "") -> list[str]:
    return [f"{alias}.{column.sql_name}" if alias else column.sql_name for column in columns]


def build_equijoin_sql(left: Sequence[str], right: Sequence[str]) -> str:
    """Return the condition that equates the columns `left` and `right` pairwise."""
    return " AND ".join(f"{a} = {b}" for a, b in zip(left, right, strict=True)) or "true"


def aggregate_groups(
    name: str, source: Step, columns: Sequence[Column], values: Mapping[str, str], row_count: float
) -> Step:
    """Group `source` by `columns`, and select the aggregates `values` by alias.

    `row_count` estimates the groups. An empty `source` gives no row, even without `columns`.
    """
    keys = list_keys(columns)
    selected = [*keys, *(f"{value} AS {alias}" for alias, value in values.items())]
    grouping = f"GROUP BY {', '.join(keys)}" if keys else "HAVING count(*) > 0"
    select = t"SELECT {selected}\nFROM {source}\n{grouping}"
    return build_query(name, select, columns=columns, row_count=min(row_count, source.row_count))


def needs_rescaling(table: Factor, multipliers: LogBounds) -> bool:
    """Return whether a weight times a value bounded by `multipliers` may exceed a double."""
    weight = get_weight_bounds(table)
    log_bound = max(-weight.low - multipliers.low, weight.high + multipliers.high)
    return weight.logarithmic or log_bound > get_config().max_log_weight


def rescale_weights(table: Factor, by: Collection[Variable], multipliers: LogBounds) -> Factor:
    """Return rows whose weights are proportional to those of `table` within each group of `by`.

    Their products with values bounded by `multipliers` neither overflow nor underflow. The rows
    need not be distinct, so the caller must aggregate them.
    """
    if needs_rescaling(table, multipliers):
        return normalize_factor(table, by)
    step = table.step
    if not (
        isinstance(step, Contraction)
        and step.aggregate
        and step.processed_rows <= 2 * step.row_count
    ):
        return table
    # A GROUP BY that merges few rows costs more than it saves.
    rows = replace(
        step,
        name="rows",
        aggregate=None,
        row_count=step.processed_rows,
        max_rows=step.max_joined_rows,
        is_full=False,
    )
    return table._replace(step=rows)
