"""`Table`, the base class of every lazy tabular result."""

import os
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from relcomp.display.previews import Preview, build_preview
from relcomp.engine import compiler, fetching
from relcomp.engine.engine import Engine
from relcomp.errors import InputError
from relcomp.io.writers import export
from relcomp.lazy_imports import LazyModule, pd
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from pyspark.sql import DataFrame

    from relcomp.api import error_table
    from relcomp.api.database import Database
    from relcomp.inference.prepared.array_results import ArrayResult
    from relcomp.inference.replication.statistic import Statistic
else:
    # It subclasses `Table`.
    error_table = LazyModule("relcomp.api.error_table")


def check_sort_flag(sort: object) -> None:
    """Reject a column name, which is truthy and would silently sort by other columns."""
    if not isinstance(sort, int | np.bool_ | None):
        raise InputError(
            f"`sort` must be True or False, not {sort!r}: True sorts the rows by their labels. For "
            "another order, sort the DataFrame, as in "
            '.to_pandas().sort_values("p", ascending=False).'
        )


class Table:
    """A lazy result. Row order is unspecified unless `sort=True` sorts it by the labels."""

    def __init__(self, database: "Database", build_output: Callable[[], Output]) -> None:
        self.database = database
        self._output_builder = build_output

    def _build_output(self) -> Output:
        return self._output_builder()

    def _build_output_for_fetching(self) -> Output:
        """Return a plan for fetching all rows. Unlike `_output`, it may depend on past queries."""
        return self._output

    @cached_property
    def _output(self) -> Output:
        return self._build_output()

    @cached_property
    def _output_for_fetching(self) -> Output:
        return self._build_output_for_fetching()

    @property
    def _engine(self) -> Engine:
        return self.database._engine

    def _fetch_rows[T](
        self, convert_array_result: Callable[[ArrayResult], T], fetch_with_sql: Callable[[], T]
    ) -> T:
        """Return all rows, from a prepared model's arrays or else from `fetch_with_sql()`."""
        return fetch_with_sql()

    def to_pandas(self, *, sort: bool = False) -> pd.DataFrame:
        """Return the rows as a DataFrame. Text is a categorical of the labels that occur.

        An ordered categorical keeps all its levels, and a network's variable all its states. Arrow
        tables and files never carry a label that their rows lack.
        """
        check_sort_flag(sort)
        return self._fetch_rows(
            lambda result: result.to_pandas(),
            lambda: fetching.fetch_dataframe(self._engine, self._output_for_fetching, sort=sort),
        )

    def to_arrow(self, *, sort: bool = False) -> pa.Table:
        """Return the rows as an Arrow table."""
        check_sort_flag(sort)
        return self._fetch_rows(
            lambda result: result.to_arrow(),
            lambda: fetching.fetch_arrow_table(self._engine, self._output_for_fetching, sort=sort),
        )

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.to_arrow().__arrow_c_stream__(requested_schema)

    def to_parquet(self, path: str | os.PathLike[str], *, sort: bool = False) -> None:
        """Stream the rows to a Parquet file, which is written atomically."""
        check_sort_flag(sort)
        export.export_parquet(self._engine, self._output, path, sort=sort)

    def to_csv(self, path: str | os.PathLike[str], *, sort: bool = False) -> None:
        """Stream the rows to a CSV file, which is written atomically.

        The file is compressed if `path` ends in `.gz`, `.bz2`, `.xz` or `.zst`.

        To prevent formula injection, an apostrophe is prefixed to a label that starts with `=`,
        `@`, a tab or a line break, or with `+` or `-` followed by more than a number or digits and
        punctuation. The full-width forms of these signs count too. The same applies after a comma,
        semicolon, tab or line break within a label: `a;=1+1` becomes `a;'=1+1`. A label that
        already has the escaped form gets one more apostrophe, so every label is read back intact.
        """
        check_sort_flag(sort)
        export.export_csv(self._engine, self._output, path, sort=sort)

    def to_spark(self, *, sort: bool = False) -> "DataFrame":
        """Return the rows as a lazy Spark DataFrame, which is valid until the database closes."""
        check_sort_flag(sort)
        frame: DataFrame = fetching.build_spark_frame(self._engine, self._output, sort=sort)
        return frame

    def num_rows(self) -> int:
        """Return the number of rows. A joint is counted without being built."""
        return fetching.count_rows(self._engine, self._output)

    def sql(self, *, sort: bool = False) -> str:
        """Return SQL for this result on `database.connection`, valid until the database closes."""
        check_sort_flag(sort)
        self._output.check_empty()
        has_lists = self._engine.backend.supports_list_lookup
        return self._engine.build_standalone_sql(
            self._output.select_labels(sort=sort, has_lists=has_lists)
        )

    def explain(self) -> str:
        """Return the steps of the plan, with their estimated row counts."""
        return compiler.format_plan(self._output.step)

    def plot(self, *, top: int = 25, ax: "Axes | None" = None) -> "Axes":
        """Draw `p`, `count` or a statistic, bounds or errors as intervals, or targets and results.

        `top` is the maximum number of rows that are drawn as one bar each. Beyond it, an ordered
        variable is drawn as a histogram, and a statistic or targets as points; of other tables the
        largest rows are drawn. Values of different groups are never summed. Needs the extra `plot`.

        A heat map bins an ordered variable of more than 40 labels, and shows the 40 largest labels
        of an unordered one. It shows up to 400 ordered groups, or an evenly spaced selection of
        more, and the first 40 unordered groups. A note gives what is omitted, and the largest
        omitted share of any group. Two variables with over 10 million rows get bars. An axis names
        only the labels that have a row. A statistic that is a date or a level is drawn as points.

        Up to `top` targets get a line each, with the deviation in brackets. The title names the
        largest deviation, ignoring those below a millionth of their target.
        """
        from relcomp.display import table_plots

        return table_plots.plot_table(self._engine, self._output, top, ax)

    def estimate_errors(self, *, level: float = 0.95) -> "error_table.ErrorTable":
        """Return this table with the further columns `se`, `ci_lower` and `ci_upper`.

        It applies to a distribution, `expected()`, `conditional(...)`, and `mean`, `sum`, `std` or
        `quantile` with `by`. The errors come from the replicates of each table that was loaded
        with a `design`. The variances of independent surveys add up, and other tables are exact.
        They are sampling errors, and do not cover the assumption that a composition makes.

        If a replicate empties a cell on which tables are composed, it uses the full sample's
        proportions within that cell. If it empties the domain of a mean or a proportion, it is
        omitted for that domain. The error is missing if no variance is left then, as for a domain
        within one cluster. A quantile has Woodruff's interval, which is missing if it reaches
        beyond the observed values. A fit or a rewrite reads a cell's negative weight as 0.

        Raises:
            InputError: No table has a design, the replicates were lost by an operation such as
                `learn` or by saving, or a fit fails for a replicate.
            TooLargeError: The joined rows do not fit in memory.
        """
        return error_table.estimate_table_errors(self, level)

    def _get_statistic(self) -> "Statistic":
        raise InputError(
            "`estimate_errors` does not apply to this table. It applies to a distribution, "
            "`expected()`, `conditional(...)`, and `mean`, `sum`, `std` or `quantile` with `by`.",
            "For any other number, pass a function of the model: f.estimate_errors(function).",
        )

    def _format_heading(self) -> list[str]:
        """Return the lines above the preview. Overrides must not raise."""
        return [type(self).__name__]

    def _build_preview(self) -> Preview:
        return build_preview(self._engine, self._format_heading(), lambda: self._output)

    def __repr__(self) -> str:
        return self._build_preview().to_text()

    def _repr_html_(self) -> str:
        return self._build_preview().to_html()
