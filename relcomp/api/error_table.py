"""`ErrorTable`, the result of `estimate_errors`."""

from collections.abc import Callable
from numbers import Real
from typing import TYPE_CHECKING

import pyarrow as pa

from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import check_valid
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import InputError
from relcomp.inference.replication import error_estimation
from relcomp.inference.replication.error_estimation import ErrorEstimates
from relcomp.inference.replication.replicate_models import list_surveys
from relcomp.inference.replication.single_clusters import mask_single_clusters
from relcomp.labels.canonical import check_variable_names
from relcomp.model.model import Model
from relcomp.model.recipes import assumes_independence
from relcomp.sql.output import Output, OutputField
from relcomp.uncertainty.variance import check_confidence_level

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from relcomp.api.database import Database

ERROR_COLUMNS = ("se", "ci_lower", "ci_upper")


class ErrorTable(Table):
    """Estimates with the further columns `se`, `ci_lower` and `ci_upper`.

    Attributes:
        level: The confidence level of the intervals.
        value_name: The name of the column of estimates.
        assumes_independence: Whether the model joins variables that no table has together. The
            errors do not cover that assumption.
    """

    def __init__(
        self,
        database: "Database",
        model: Model,
        estimates: ErrorEstimates,
        value_name: str,
        level: float,
        source: Table | None = None,
    ) -> None:
        self.database, self.level, self.value_name = database, level, value_name
        self.assumes_independence = assumes_independence(model)
        self._model, self._estimates, self._source = model, estimates, source
        self._grouped_by = source._get_statistic().by if source else ()

    def _build_output(self) -> Output:
        keys, *columns = self._estimates
        sql_names = ("x", *ERROR_COLUMNS)
        values = {
            name: pa.array(column, from_pandas=True)
            for name, column in zip(sql_names, columns, strict=True)
        }
        table = build_factor_from_arrays(self._engine, "errors", keys, values)
        fields = [
            *(OutputField(str(v), c.sql_name, c.domain) for v, c in table.scope.items()),
            *map(OutputField, (self.value_name, *ERROR_COLUMNS), sql_names, strict=True),
        ]
        return Output(
            table.step, tuple(fields), grouped_by=self._grouped_by, plotted_field=self.value_name
        )

    def plot(self, *, top: int = 25, ax: "Axes | None" = None) -> "Axes":
        """Draw the estimates with their intervals as error bars. `top` is as in `Table.plot`."""
        ax = super().plot(top=top, ax=ax)
        caveat = ", sampling error only" if self.assumes_independence else ""
        if legend := ax.get_legend():
            legend.get_texts()[-1].set_text(f"{100 * self.level:g}% interval{caveat}")
        return ax

    def _format_heading(self) -> list[str]:
        heading = f"Estimates with {100 * self.level:g}% confidence intervals"
        if not self.assumes_independence:
            return [heading]
        return [
            f"{heading}, sampling error only",
            "  They do not cover the composition's assumption that the tables are conditionally",
            "  independent. For that, see compute_bounds and rc.shrink_estimates.",
        ]


def estimate_table_errors(table: Table, level: float) -> ErrorTable:
    database, statistic = table.database, table._get_statistic()
    check_confidence_level(level)
    name, model, by, _ = statistic
    check_variable_names(model.variables if name in ("p", "count") else by, ERROR_COLUMNS)
    surveys = list_surveys(model)
    check_valid(database, model)
    estimates = error_estimation.estimate_table_errors(statistic, surveys, float(level))
    estimates = mask_single_clusters(statistic, estimates)
    return ErrorTable(database, model, estimates, name, float(level), table)


def estimate_function_errors[M](
    database: Database,
    model: Model,
    function: Callable[[M], float],
    wrap_model: Callable[[Model], M],
    level: float,
) -> ErrorTable:
    """Estimate the error of `function`, which gets each replicate through `wrap_model`."""
    check_confidence_level(level)
    if not callable(function):
        raise InputError(
            f"`function` must be a function from the model to a number, not {function!r}.",
            "Write f.estimate_errors(lambda m: m.mean('income')), and pass `level` by name.",
        )

    def evaluate_function(replicate: Model) -> float:
        value: object = function(wrap_model(replicate))
        if not isinstance(value, Real):
            raise InputError(
                f"`function` must return one number, not a {type(value).__name__}.",
                "For a table, call its own method: f.mean('income', by='area').estimate_errors().",
            )
        return float(value)

    surveys = list_surveys(model)
    check_valid(database, model)
    estimates = error_estimation.estimate_function_errors(
        evaluate_function, model, surveys, float(level)
    )
    return ErrorTable(database, model, estimates, "estimate", float(level))
