"""The solver's rows for survey records, whose weights follow a `CalibrationCurve`.

Starting weights may be 0 or negative, so weights are not stored as logarithms.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from functools import partial
from typing import Literal

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.packed_cells import PackedCells, RowBlock
from relcomp.fitting.solver.array_network import (
    build_record_max_network,
    build_record_mean_network_factory,
)
from relcomp.fitting.solver.distance_functions import CalibrationCurve
from relcomp.fitting.solver.fit_network import (
    ClusterSlopes,
    RowAggregator,
    RowWeights,
    WeightLimits,
)
from relcomp.fitting.solver.raking_start import compute_raking_start

# A group's table must fit in the CPU cache, and cost less than a pass over the rows.
MAX_COMBINATIONS, MIN_ROWS_PER_COMBINATION = 8_192, 8
# At this predictor, F is within rounding error of its limit.
SATURATED_PREDICTOR = 100.0

# The factor of each row's starting weight: 1, its sign, F, its derivative or its antiderivative.
type _Term = Literal["start", "magnitude", "ratio", "slope", "integral"]
_START_TERMS = frozenset({"start", "magnitude"})


class RecordWeights(RowWeights):
    """The weights of rows that have a cell in each of `margins`, one for each constraint.

    With several columns of starting weights, values and sums have as many columns.
    """

    def __init__(self, margins: Sequence[CellIndex], curve: CalibrationCurve) -> None:
        max_size = min(len(margins[0].cells) / MIN_ROWS_PER_COMBINATION, MAX_COMBINATIONS)
        self._margins, self._curve, self._cells = margins, curve, PackedCells(margins, max_size)
        self._assign_start(np.broadcast_to(1.0, self._cells.row_count))
        self._reset_values()

    def set_start(self, start: FloatArray) -> None:
        self._assign_start(start)
        self.has_negative_start = bool(start.min() < 0)

    def _assign_start(self, start: FloatArray) -> None:
        self._start, self._column_count = start, start.size // len(start)
        self._sums: dict[_Term, FloatArray] = {}
        self._predictor_limits: FloatArray | None = None
        self._is_evaluated = False

    @property
    def _is_exponential(self) -> bool:
        return self._curve.is_exponential and self.weight_limits is None

    def _compute_predictor_limits(self, limits: WeightLimits) -> FloatArray:
        """Return each row's lowest and highest predictor."""
        curve, ranges = self._curve, limits.compute_ranges(self._start)
        with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
            low, high = (
                curve.compute_predictors((bound / self._start).clip(curve.low, curve.high))
                for bound in ranges
            )
        # A weight that must equal a bound of the logit, or 0, has an infinite predictor.
        low[low == np.inf], high[high == -np.inf] = SATURATED_PREDICTOR, -SATURATED_PREDICTOR
        return np.where(np.isfinite(ranges).any(axis=0), [low, high], ranges)

    def _limit_predictors(self, predictors: FloatArray, block: RowBlock) -> FloatArray:
        limits = self._predictor_limits
        return predictors if limits is None else predictors.clip(*limits[:, block.rows])

    def _reset_values(self) -> None:
        self._values = np.zeros((self._cells.slices[-1].stop, *self._start.shape[1:]))
        self._predictors, self._ratios = (np.empty(self._start.shape) for _ in range(2))
        self._is_evaluated = False

    def copy_with_start(self, start: FloatArray) -> RecordWeights:
        """Return the same rows with values of 0, and with the columns of `start` as weights."""
        network = copy(self)
        network.set_start(start)
        network._reset_values()
        return network

    def estimate_values(
        self, targets: Sequence[FloatArray], tol: float, max_sweeps: int
    ) -> list[FloatArray] | None:
        """Return values that approach the cells' `targets`, or None unless this is plain raking."""
        if self.has_negative_start or not self._is_exponential:
            return None
        values = compute_raking_start(
            self._cells, self._start, np.concatenate(targets), tol, max_sweeps
        )
        return [values[cell_slice] for cell_slice in self._cells.slices]

    def set_values(self, margin: int, values: FloatArray) -> None:
        self._assign_values(self._cells.slices[margin], values)

    def _assign_values(self, cells: slice, values: FloatArray) -> None:
        self._values[cells] = values
        if self._is_evaluated:
            self._sums = {term: self._sums[term] for term in self._sums.keys() & _START_TERMS}
        self._is_evaluated = False

    def compute_all_sums(self, values: FloatArray) -> FloatArray:
        """Assign `values` to the concatenated cells of all margins, and return their weights."""
        self._assign_values(slice(None), values)
        self._evaluate_curve()
        return self._sums["ratio"]

    def _evaluate_curve(self) -> None:
        """Update each row's predictor and ratio, and sum the weights in the same pass."""
        if self._is_evaluated:
            return
        if self.weight_limits and self._predictor_limits is None:
            self._predictor_limits = self._compute_predictor_limits(self.weight_limits)
        combined_values = self._cells.expansion @ self._values

        def evaluate_block(block: RowBlock) -> FloatArray:
            predictors = block.matrix @ combined_values
            if not self._is_exponential:
                self._predictors[block.rows] = predictors
            with np.errstate(over="ignore"):
                self._curve.write_ratios(
                    self._limit_predictors(predictors, block), self._ratios[block.rows]
                )
            return self._compute_terms("ratio", block)

        self._sums["ratio"] = self._cells.sum_rows(evaluate_block, self._column_count)
        self._is_evaluated = True

    @property
    def ratios(self) -> FloatArray:
        """Each row's weight divided by its starting weight. `set_values` invalidates the array."""
        self._evaluate_curve()
        return self._ratios

    def _compute_terms(self, term: _Term, block: RowBlock) -> FloatArray:
        start, predictors, ratios = (
            array[block.rows] for array in (self._start, self._predictors, self._ratios)
        )
        match term:
            case "start":
                return start
            case "magnitude":
                return np.abs(start)
            case "slope" if not self._is_exponential:
                limited = self._limit_predictors(predictors, block)
                slopes = self._curve.compute_slopes(limited, ratios)
                return start * (
                    slopes if limited is predictors else slopes * (limited == predictors)
                )
            case "integral":
                limited = self._limit_predictors(predictors, block)
                integrals = self._curve.compute_integrals(limited, ratios)
                if limited is not predictors:
                    integrals += ratios * (predictors - limited)
                return start * integrals
        return start * ratios

    def _sum_terms(self, term: _Term, margin: int) -> FloatArray:
        if term in ("ratio", "slope", "integral"):
            self._evaluate_curve()
            term = "ratio" if self._is_exponential else term
        if term not in self._sums:
            get_terms = partial(self._compute_terms, term)
            self._sums[term] = self._cells.sum_rows(get_terms, self._column_count)
        return self._sums[term][self._cells.slices[margin]]

    def _compute_row_slopes(self) -> FloatArray:
        self._evaluate_curve()
        get_slopes = partial(self._compute_terms, "slope")
        return np.concatenate(self._cells.map_blocks(get_slopes, self._column_count))

    def find_supported_cells(self, margin: int) -> Mask:
        return self._sum_terms("magnitude" if self.has_negative_start else "start", margin) > 0

    def compute_sums(self, margin: int) -> FloatArray:
        return self._sum_terms("ratio", margin)

    def sum_start_weights(self, margin: int) -> FloatArray:
        return self._sum_terms("start", margin)

    def compute_slopes(self, margin: int) -> FloatArray:
        return self._sum_terms("slope", margin)

    def compute_potential(self, margin: int) -> FloatArray:
        return self._sum_terms("integral", margin)

    def compute_cluster_slopes(self) -> Mapping[int, ClusterSlopes]:
        # The constraints are the leaves of a tree with one cluster, its root.
        edges = dict(enumerate(self._margins))
        return {len(edges): ClusterSlopes(edges, self._compute_row_slopes(), self._start)}

    def build_max_network(self) -> RowAggregator:
        return build_record_max_network(self._margins)

    def build_mean_network_factory(self) -> Callable[[], RowAggregator]:
        cell_slopes = list(map(self.compute_slopes, range(len(self._margins))))
        return build_record_mean_network_factory(
            self._margins, self._compute_row_slopes(), cell_slopes
        )
