"""`Bounds`, the result of `compute_bounds`."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import check_valid
from relcomp.bounding.bounds_query import BoundsQuery
from relcomp.bounding.strategy import BoundsStrategy, compute_bounds
from relcomp.errors import InputError, RelcompError, format_list
from relcomp.inference.statistics.grouped_statistics import check_statistic_domain
from relcomp.labels.canonical import check_variable_names
from relcomp.model.model import Model
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from relcomp.api.database import Database


class Bounds(Table):
    """The range of a query: its variables, then `lower`, `p` or `mean`, and `upper`.

    Attributes:
        estimated_tables: A description of each repaired, smoothed, learnt or adjusted table that
            the bounds take as given.
    """

    def __init__(
        self,
        database: "Database",
        model: Model,
        variables: Sequence[str],
        given: Sequence[str] = (),
        mean: str | None = None,
    ) -> None:
        means = model.schema.check_variables([] if mean is None else [mean])
        keys = [*model.schema.check_variables(given), *model.schema.check_variables(variables)]
        if repeated := [variable for variable in (*variables, *means) if variable in given]:
            raise InputError(
                f"{format_list(repeated)} is both asked about and in `given`.",
                "Remove it from one of them.",
            )
        check_variable_names(keys, ["lower", "mean" if means else "p", "upper"])
        for variable in means:
            check_statistic_domain(model.schema.domains[variable][0], variable, "mean")
        self.database = database
        self._query = BoundsQuery(model, variables, given, mean)
        self.estimated_tables = self._query.describe_estimates()

    @property
    def is_sharp(self) -> bool:
        """Whether every bound is attained. If not, the bounds are valid but may be too wide."""
        return self._solution[1] is not BoundsStrategy.OUTER

    @cached_property
    def _solution(self) -> tuple[Output, BoundsStrategy]:
        check_valid(self.database, self._query.model)
        return compute_bounds(self._query)

    def _build_output(self) -> Output:
        return self._solution[0]

    def _format_heading(self) -> list[str]:
        try:
            title = "Sharp bounds" if self.is_sharp else "Outer bounds, which may be too wide"
        except RelcompError:
            title = "Bounds"
        return [title, *(f"  Taken as given: {table}" for table in self.estimated_tables)]
