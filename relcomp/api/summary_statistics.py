"""Summaries of a distribution: the logic of `expected`, `top`, `mean` and the other statistics."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from relcomp.api.argument_checks import is_finite_nonnegative, is_integer, to_column_list
from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import check_composable, check_valid
from relcomp.errors import InputError
from relcomp.inference.max_product import find_top_configurations
from relcomp.inference.replication.statistic import Statistic, StatisticName
from relcomp.inference.statistics import grouped_statistics
from relcomp.inference.statistics.grouped_statistics import GroupedStatistics
from relcomp.labels.canonical import check_variable_names, widen_float32
from relcomp.labels.label_order import is_number
from relcomp.lazy_imports import pd
from relcomp.model import derived_terms, queries
from relcomp.model.model import Model
from relcomp.sampling.systematic_rounding import build_expected_counts
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from relcomp.api.database import Database

type GroupBy = str | Sequence[str]
type Aggregate = Callable[[GroupedStatistics], Output]


def build_expected_table(probabilities: Table, model: Model, total: float | None) -> Table:
    """Scale `probabilities`, the table of `model`, to `total` or else to the model's own total."""
    check_variable_names(model.variables, ["count"])
    if total is not None and not is_finite_nonnegative(total):
        raise InputError(f"total must be a finite number and not negative, not {total!r}.")
    return _ExpectedTable(probabilities, Statistic("count", model, parameter=total))


def build_top_table(database: Database, model: Model, k: int) -> Table:
    if not is_integer(k):
        raise InputError(f"k must be a non-negative integer, not {k!r}.")
    return Table(database, lambda: find_top_configurations(check_valid(database, model), int(k)))


def compute_mean(database: Database, model: Model, variable: str, by: GroupBy) -> Any:
    return _compute_statistic(database, model, "mean", GroupedStatistics.compute_mean, variable, by)


def compute_sum(database: Database, model: Model, variable: str, by: GroupBy) -> Any:
    return _compute_statistic(database, model, "sum", GroupedStatistics.compute_sum, variable, by)


def compute_std(database: Database, model: Model, variable: str, by: GroupBy) -> Any:
    return _compute_statistic(database, model, "std", GroupedStatistics.compute_std, variable, by)


def compute_quantile(database: Database, model: Model, variable: str, q: float, by: GroupBy) -> Any:
    if isinstance(q, bool) or not is_finite_nonnegative(q) or q > 1:
        raise InputError(f"q must be one number from 0 to 1, as 0.5 for the median; not {q!r}.")
    aggregate = partial(GroupedStatistics.compute_quantile, q=float(q))
    return _compute_statistic(database, model, "quantile", aggregate, variable, by, float(q))


def to_label_list(column: pd.Series[Any]) -> list[Any]:
    """Return the values of a sorted `column`, whose last row alone can be missing (None)."""
    has_missing = bool(column.iloc[-1:].isna().any())
    labels: list[Any] = column.iloc[: len(column) - has_missing].tolist()
    if column.dtype == "float32":
        labels = list(map(widen_float32, labels))
    if has_missing:
        labels.append(None)
    return labels


def _compute_statistic(
    database: Database,
    model: Model,
    name: StatisticName,
    aggregate: Aggregate,
    variable: str,
    by: GroupBy,
    q: float | None = None,
) -> Any:
    """Return a lazy table with the column `name` if `by` has variables, and else one value."""
    group_variables = to_column_list(() if by is None else by)
    if isinstance(variable, str) and variable in group_variables:
        raise InputError(f"{variable!r} is both the value and one of `by`.", "Remove it from `by`.")
    marginal = derived_terms.marginalize_model(model, [*group_variables, variable])
    check_variable_names(group_variables, [name])
    grouped_statistics.check_statistic_domain(model.schema.domains[variable][0], variable, name)
    table = _StatisticTable(
        database, Statistic(name, marginal, tuple(group_variables), q), aggregate
    )
    if group_variables:
        return table
    (value,) = to_label_list(table.to_pandas()[name])
    if value is None:
        return math.nan
    return float(value) if is_number(value) else value


class _SummaryTable(Table):
    """A table that can estimate the errors of its `statistic`."""

    def __init__(self, database: "Database", statistic: Statistic) -> None:
        self.database = database
        self._statistic = statistic

    def _get_statistic(self) -> Statistic:
        return self._statistic

    def _format_heading(self) -> list[str]:
        return ["Table"]


class _ExpectedTable(_SummaryTable):
    def __init__(self, probabilities: Table, statistic: Statistic) -> None:
        super().__init__(probabilities.database, statistic)
        self._probabilities = probabilities

    def _build_output(self) -> Output:
        _, model, _, total = self._statistic
        check_composable(self.database, model)
        scale = queries.compute_total(model) if total is None else total
        return build_expected_counts(scale, self._probabilities._output)


class _StatisticTable(_SummaryTable):
    """An aggregate of the model's last variable, grouped by its other variables."""

    def __init__(self, database: "Database", statistic: Statistic, aggregate: Aggregate) -> None:
        super().__init__(database, statistic)
        self._marginal = statistic.model
        self._aggregate = aggregate

    def _build_output(self) -> Output:
        return self._aggregate(GroupedStatistics(check_composable(self.database, self._marginal)))

    def _build_output_for_fetching(self) -> Output:
        model = check_composable(self.database, self._marginal)
        prepared_marginal = grouped_statistics.get_prepared_marginal(model)
        return self._aggregate(GroupedStatistics(model, prepared_marginal))
