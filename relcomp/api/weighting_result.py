"""`Weighting`, the result of `rc.reweight`."""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np
import pyarrow as pa

from relcomp.api.argument_checks import to_list
from relcomp.api.cell_table import CellTable
from relcomp.api.database import get_default_database
from relcomp.api.distribution import Distribution
from relcomp.arrays import FloatArray
from relcomp.errors import InputError
from relcomp.fitting.fit_report import format_count
from relcomp.hints import Option
from relcomp.io.readers import RecordTable
from relcomp.io.readers.dataframe_sources import build_lazy_table
from relcomp.labels.canonical import fold_name
from relcomp.lazy_imports import pd
from relcomp.loading.source_loader import LoadRequest, load_via_arrow
from relcomp.model.model import Model
from relcomp.model.recipes import attach_recipe, has_design
from relcomp.model.renaming import allocate_name
from relcomp.model.terms import TableTerm
from relcomp.uncertainty.surveys import Survey

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class WeightedRecords(NamedTuple):
    """The records and their new weights. `recalibrate` repeats the call for other `margins`.

    `frame` may share memory with a DataFrame. While its shallow copy `pandas_view` exists, pandas
    copies a column before it modifies one.
    """

    frame: RecordTable
    weights: FloatArray
    survey: Survey | None
    margins: Sequence[Model]
    recalibrate: Callable[[Sequence[Model]], Weighting]
    pandas_view: object


class Weighting:
    """New weights for records. Use `reweight` to get one.

    Attributes:
        weights: A Series with one row for each record, in order and on its index.
        ratios: Each new weight divided by its starting one, likewise; NaN where that is 0.
        replicates: A DataFrame of the same rows, with a column for each replicate.
        cells: A table of all targets: `margin` (an index from 0), `cell`, `target`, `fitted`.
    """

    def __init__(
        self,
        weights: "pd.Series[float]",
        ratios: "pd.Series[float]",
        replicates: pd.DataFrame,
        cells: CellTable,
        summary: Sequence[str],
        bounds: Iterable[float],
        records: WeightedRecords | None,
        is_design_based: bool,
    ) -> None:
        self.weights, self.ratios, self.replicates, self.cells = weights, ratios, replicates, cells
        self._summary, self._bounds = summary, tuple(bounds)
        self._records, self._is_design_based = records, is_design_based

    def __getstate__(self) -> dict[str, Any]:
        """A pickle has neither the records nor a design's replicates, which reveal clusters."""
        replicates = (
            pd.DataFrame(index=self.weights.index) if self._is_design_based else self.replicates
        )
        return {**vars(self), "replicates": replicates, "_records": None}

    def to_distribution(self, variables: Sequence[str]) -> Distribution:
        """Return the distribution of the records' columns `variables`, with the new weights.

        With a `design`, it has the calibrated replicates, so its errors reflect the calibration.

        Raises:
            InputError: A weight is negative, or this is a partial or unpickled result.
        """
        if self._records is None:
            raise InputError(
                "This Weighting has no records, because it was unpickled or did not converge.",
                "Add its `weights` to the records, and load those with rc.distribution.",
            )
        frame, weights, survey, margins, recalibrate, _ = self._records
        if negative_count := np.count_nonzero(weights < 0):
            raise InputError(
                f"A distribution cannot hold the {negative_count:,} negative weights.",
                t"Pass {Option('bounds', '(0, None)')} to reweight, or use another method.",
            )
        weight = allocate_name("weight_new", set(map(fold_name, frame.columns)))
        columns = [*frame.columns.values(), pa.chunked_array([weights])]
        names = [*frame.columns, weight]
        table = build_lazy_table(frame.name, names, frame.row_count, columns.__getitem__)
        request = LoadRequest(to_list(variables), weight, options={"totals": "keep"})
        database = get_default_database()
        model = load_via_arrow(database._engine, None, table, request, survey=survey)
        if not has_design(*margins):
            return Distribution(database, model)

        def rebuild_model(calibrated: Model, *replicate_margins: Model) -> Model:
            if list(replicate_margins) == list(margins):
                return calibrated
            if calibrated is not model:
                raise InputError(
                    "The records and a margin of `reweight` come from one survey.",
                    "Load both as distributions, and pass them to rc.fit_margins.",
                )
            return recalibrate(replicate_margins).to_distribution(model.variables)._model

        term = replace(cast(TableTerm, model.terms[0]), replicates=None)
        result = Model.from_term(model.engine, term)
        return Distribution(
            database, attach_recipe(result, "reweight", [model, *margins], rebuild_model)
        )

    @property
    def effective_size(self) -> float:
        """Kish's effective sample size, (Σw)² / Σw². It ignores strata and clusters."""
        weights = self.weights.to_numpy()
        return float(weights.sum() ** 2 / (np.square(weights).sum() or 1))

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw a histogram of the `ratios`, with their bounds. Needs the extra `plot`."""
        from relcomp.display import fit_plots

        return fit_plots.draw_weight_ratios(
            np.asarray(self.ratios.dropna(), float), self._bounds, ax
        )

    def __repr__(self) -> str:
        replicate_count = self.replicates.shape[1]
        replicates_text = (
            f" and {format_count(replicate_count, 'replicate')}" if replicate_count else ""
        )
        heading = (
            f"Weights for {format_count(len(self.weights), 'record')}{replicates_text}: "
            f"total {self.weights.sum():,.10g}, effective size {self.effective_size:,.1f}"
        )
        return "\n  ".join([heading, *self._summary])
