"""Calibration of survey weights (Deville and Särndal 1992).

Each record has a cell in each control. If many records have the same cells, they form one row for
the solver. Replicates start from the main column's multipliers, and are solved in batches.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, Mask
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.engine.engine import Engine
from relcomp.engine.thread_pool import map_in_threads, map_partitions
from relcomp.fitting.calibration import Calibration
from relcomp.fitting.constraints import Constraint
from relcomp.fitting.control_targets import Columns, Control
from relcomp.fitting.record_cells import (
    MissingRule,
    RecordConstraint,
    build_record_constraints,
    check_replicate_gaps,
)
from relcomp.fitting.record_rows import RecordRows
from relcomp.fitting.solver.distance_functions import CALIBRATION_METHODS
from relcomp.fitting.solver.fit_network import WeightLimits
from relcomp.fitting.solver.infeasibility import Bounds
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.fitting.solver.record_weights import RecordWeights
from relcomp.fitting.weight_targets import WeightTargets
from relcomp.labels.domain import iter_blocks
from relcomp.model import queries
from relcomp.model.model import Model


class WeightingOptions(NamedTuple):
    """The method, the limits on each ratio and on each new weight, and the rule for gaps.

    With `scales_weight_bounds`, a record's limits in a replicate are proportional to its starting
    weight there. Fixed limits would undo the resampling, and so bias the variance.
    """

    method: str
    bounds: Bounds
    weight_bounds: Bounds | None
    missing: MissingRule
    scales_weight_bounds: bool = False


class Reweighting:
    """The calibration of the records that have the labels `columns` and the weights `weights`.

    Call `calibrate_weights`, and then `calibrate_replicates`.

    Attributes:
        start: The starting weights. Without `has_start_weights`, they sum to the targets' total.
        notes: For each control, the summary's counts of free and prorated records.
    """

    def __init__(
        self,
        engine: Engine,
        columns: Columns,
        weights: FloatArray,
        entries: Sequence[Model | Control],
        names: Sequence[str],
        options: WeightingOptions,
        settings: SolverSettings,
        *,
        has_start_weights: bool,
    ) -> None:
        self._columns, self._names, self._options = columns, names, options
        margin_totals = {
            i: queries.compute_total(e) for i, e in enumerate(entries) if isinstance(e, Model)
        }
        bound = build_record_constraints(engine, names, entries, columns, weights, options.missing)
        self.notes = [entry.notes for entry in bound]
        self._rows = rows = RecordRows(
            [CellIndex(entry.cells, entry.constraint.cells.size) for entry in bound],
            _iter_zeroed_cells(bound, options),
            # A limit on the weights is a different limit on each record's ratio.
            may_merge=not options.weight_bounds,
        )
        curve = CALIBRATION_METHODS[options.method](*options.bounds)
        self._network = network = RecordWeights(rows.margins, curve)
        row_weights = rows.sum_weights(weights)
        self.targets = targets = WeightTargets(
            [entry.constraint for entry in bound],
            names,
            margin_totals,
            {i: entry.proration for i, entry in enumerate(bound) if entry.proration},
            rows,
            network,
            row_weights,
            has_start_weights=has_start_weights,
            are_gaps_free=options.missing == "free",
        )
        total = targets.total
        self.start = weights if has_start_weights else weights * (total / len(weights))
        self._main_shares = rows.compute_shares(
            row_weights, total if has_start_weights else len(weights)
        )
        self._weightless_records = np.flatnonzero(weights == 0)
        self._weight_limits = None
        if bounds := options.weight_bounds:
            reference = self.start if options.scales_weight_bounds else None
            self._weight_limits = WeightLimits(*bounds, reference)
            network.weight_limits = self._weight_limits.rescale(total)
        self.calibration = Calibration(
            network, targets.constraints, names, range(len(names)), total, settings, options.bounds
        )

    def calibrate_weights(self) -> tuple[FloatArray, bool]:
        """Return each record's new main weight, and whether the targets are met."""
        self._network.set_start(self._main_shares)
        self.calibration.estimate_multipliers(self._network)
        if is_met := self.calibration.solve_multipliers():
            self.targets.check_free_records()
        return self._apply_ratios(self.start, self._network.ratios), is_met

    def calibrate_replicates(self, replicates: FloatArray) -> int | None:
        """Calibrate each row of `replicates` in place, after the main weights.

        Return the index of the first that misses the targets, after which no other is valid.
        """
        if self._options.missing is None and replicates[:, self._weightless_records].any():
            weights = np.abs(replicates).max(axis=0)
            check_replicate_gaps(self._names, self.targets.unscaled, self._columns, weights)
        calibration = self.calibration
        main_log_multipliers = calibration.prepare_replicates()
        row_weights = map_in_threads(self._rows.sum_weights, list(replicates), len(self.start))
        constraints = list(map(self.targets.convert_constraints, row_weights))
        batch_size = -(-len(replicates) // pa.cpu_count())
        is_met = np.concatenate(
            map_partitions(
                lambda i: self._calibrate_batch(replicates[i], row_weights[i], constraints[i]),
                list(iter_blocks(len(replicates), batch_size)),
            )
        )
        for index in np.flatnonzero(~is_met).tolist():
            calibration.set_targets(constraints[index])
            self._network.set_start(
                self._rows.compute_shares(row_weights[index], calibration.total)
            )
            calibration.state.set_log_multipliers(main_log_multipliers)
            is_solved = calibration.solve_multipliers()
            replicates[index] = self._apply_ratios(replicates[index], self._network.ratios)
            if not is_solved:
                return int(index)
        return None

    def _calibrate_batch(
        self,
        replicates: FloatArray,
        row_weights: Sequence[FloatArray],
        constraints: Sequence[Sequence[Constraint]],
    ) -> Mask:
        """Overwrite the `replicates` that converge together, and return which those are."""
        shares = self._rows.compute_shares(np.stack(row_weights, axis=1), self.calibration.total)
        network = self._network.copy_with_start(shares)
        is_met = self.calibration.solve_replicates(network, constraints)
        for index in np.flatnonzero(is_met):
            replicates[index] = self._apply_ratios(replicates[index], network.ratios[:, index])
        return is_met

    def _apply_ratios(self, start: FloatArray, ratios: FloatArray) -> FloatArray:
        weights = self._rows.apply_ratios(start, ratios)
        # Clipping removes only rounding errors.
        limits = self._weight_limits
        return weights.clip(*limits.compute_ranges(start), out=weights) if limits else weights


def get_widest_bounds(method: str) -> Bounds:
    return -math.inf if method == "linear" else 0, math.inf


def _iter_zeroed_cells(
    entries: Sequence[RecordConstraint], options: WeightingOptions
) -> Iterator[tuple[int, Mask]]:
    """Yield the cells that a hard target of 0 leaves no weight, if the bounds allow that."""
    (low, _), (min_weight, _) = options.bounds, options.weight_bounds or (0, 0)
    for index, entry in enumerate(entries) if low == 0 >= min_weight else ():
        constraint = entry.constraint
        if proration := entry.proration:
            constraint = proration.prorate_targets(constraint, np.ones(constraint.cells.size), 1)
        yield index, constraint.find_zeroed_cells()
