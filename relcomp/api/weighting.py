"""`rc.reweight`: argument validation, the loop over replicates, and the summary."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from copy import replace
from functools import partial
from typing import Any, Literal, Unpack, cast

import numpy as np
import pyarrow as pa

from relcomp.api.argument_checks import check_choice, to_list, to_local_source
from relcomp.api.cell_table import CellTable, build_not_converged_error
from relcomp.api.database import get_default_database
from relcomp.api.distribution import Distribution
from relcomp.api.fit_execution import DEFAULT_MAX_SWEEPS
from relcomp.api.margin_fitting import DEFAULT_START_SIZE, parse_margins, parse_solver_settings
from relcomp.api.survey_design import SurveyDesign, check_design
from relcomp.api.weight_bounds import (
    check_bounds_compatible,
    parse_ratio_bounds,
    parse_weight_bounds,
)
from relcomp.api.weighting_result import WeightedRecords, Weighting
from relcomp.arrays import FloatArray
from relcomp.config import get_config
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.engine.progress import show_progress
from relcomp.engine.table_loading import encode_columns
from relcomp.errors import InputError, TooLargeError, build_unknown_name_error
from relcomp.fitting.control_targets import Control
from relcomp.fitting.diagnosis.calibration_failures import describe_calibration_failure
from relcomp.fitting.fit_report import MAX_REPORTED_MARGINS, format_count, format_margin_name
from relcomp.fitting.recorded_targets import compare_targets
from relcomp.fitting.reweighting import Reweighting, WeightingOptions, get_widest_bounds
from relcomp.fitting.solver.distance_functions import CALIBRATION_METHODS
from relcomp.hints import Option
from relcomp.io.readers import ReadOptions, RecordTable, read_records
from relcomp.io.readers.dataframe_sources import build_lazy_table
from relcomp.io.readers.read_options import check_options_absent, validate_options
from relcomp.io.readers.weight_reader import WeightReader, build_no_rows_error
from relcomp.labels.domain import iter_blocks
from relcomp.lazy_imports import pd
from relcomp.loading.survey_reader import read_survey
from relcomp.model.model import Model

DEFAULT_REWEIGHT_TOL = 1e-11
# The memory per record: a base amount, and the amounts per control and per replicate.
RECORD_BYTES, CONTROL_BYTES, REPLICATE_BYTES = 150, 30, 8
NUMBER_FORMAT_OPTIONS = ("decimal", "marks", "flags", "negative_weights")


def reweight(
    records: object,
    controls: Iterable[Control | Distribution],
    *,
    weight: str | None = None,
    method: Literal["raking", "linear", "logit"] = "raking",
    bounds: tuple[float | None, float | None] | None = None,
    weight_bounds: tuple[float | None, float | None] | None = None,
    missing: Literal["prorate", "free"] | None = None,
    replicates: Iterable[str] = (),
    design: SurveyDesign | None = None,
    start_size: float = DEFAULT_START_SIZE,
    tol: float = DEFAULT_REWEIGHT_TOL,
    max_sweeps: int = DEFAULT_MAX_SWEEPS,
    **options: Unpack[ReadOptions],
) -> Weighting:
    """Return the weights nearest to the records' starting weights that meet the `controls`.

    Shares: a margin holds shares if its total is below 1.5. A control does if its targets are
    fractions that sum to within 0.02 of 1, or within 0.1 if it lists every label. Beside shares, a
    control's fractions for only some labels are shares too. Shares of members apply to the member
    count that the starting weights give.

    Prorating: each replicate keeps its own share. For members it is a share of the members, and for
    a sum a share of the sum, which is rejected if its positive and negative values largely cancel.
    A control that lists only some labels needs the population size from another control. In a group
    that has a free cell, the targets are scaled and the records with missing labels are free too.

    After prorating, hard controls that share variables are made consistent again. The one with
    fewer cells is adjusted, and the variable names break a tie. They can still conflict if very few
    labels are missing, if one lists only some labels, or if one's labels are nested in another's.
    That raises `NotConvergedError`; omit a control that another implies, or impute.

    Free records inflate the total if a control's shares sum to about 1. They also do if two
    controls have the same total within 2% and one omits records that the other counts, unless it
    omits over 40% of the weight; `control(n)` states a larger population. They lose nearly all
    their weight if the targets leave them less than a tenth of their starting share.

    Args:
        records: A table with one row for each record.
        controls: Controls and margins. A record with a label that a control does not list is free
            under it. Margins, and controls that sum to 1, are shares. Their total is that of
            the first margin of counts, of a control that counts every record, or of the weights.
        weight: The column of starting weights. With None they are equal, and sum to the total
            that the controls give, or else to the number of records. A weight of 0 stays 0.
        method: The distance, as in Deville and Särndal (1992). Linear weights may be negative.
        bounds: The minimum and maximum ratio of a new weight to its starting one. None leaves
            an end open. "logit" needs both, and stays strictly between them.
        weight_bounds: The minimum and maximum new weight, in every column. A starting weight that
            is 0 or negative is exempt. A design's replicates scale them as they scale the weights.
        missing: How to treat records or members that lack the label of a control's variable, if
            the control has no target for a missing label. None raises `InputError`. "prorate"
            keeps their share of the starting weight, and scales the targets to the rest. With
            "free", the control does not constrain them.
        replicates: Further columns of starting weights, calibrated likewise. They may be negative.
        design: In place of `replicates`, how the records were sampled. Its replicates are
            calibrated likewise, and `to_distribution` passes them on.
        start_size: The weight of the starting weights against soft controls, as a record count.
        tol: The largest miss that may remain in a hard target, as a share of the total. For a sum,
            it is multiplied by the variable's typical size.
        max_sweeps: The maximum number of solver steps for each column.
        options: How to read a file of records. `decimal`, `marks`, `flags` and `negative_weights`
            apply to its columns of weights.

    Raises:
        NotConvergedError: The hard targets cannot be met. `partial` is the best `Weighting`.
        InputError: A label is missing or nearly matches a listed one; a member belongs to no
            record; or free records would inflate the total or lose nearly all their weight.
    """
    control_list = parse_margins(controls, allowed_type=Control)
    check_design(design)
    check_choice("method", method, tuple(CALIBRATION_METHODS))
    settings = parse_solver_settings(tol, max_sweeps, start_size)
    ratio_bounds = parse_ratio_bounds(bounds, method)
    if missing is not None:
        check_choice("missing", missing, ("prorate", "free"))
    weighting_options = WeightingOptions(
        method,
        ratio_bounds,
        parse_weight_bounds(weight_bounds, method),
        missing,
        design is not None,
    )
    entries = [
        entry if isinstance(entry, Control) else entry._validate_model() for entry in control_list
    ]
    names = [format_margin_name(i, entry.name, "controls") for i, entry in enumerate(entries)]
    number_options = validate_options(
        {key: value for key, value in options.items() if key in NUMBER_FORMAT_OPTIONS}
    )
    options = validate_options(
        {key: value for key, value in options.items() if key not in NUMBER_FORMAT_OPTIONS}
    )
    frame = (
        records
        if isinstance(records, RecordTable)
        else read_records(to_local_source(records), **options)
    )
    if not isinstance(weight, str | None) or np.ndim(cast(Any, replicates)) > 1:
        raise InputError(
            "`weight` and `replicates` take the names of columns, and not their values.",
            t"Add the weights to the records, as in records.assign(w=...), and pass "
            t"{Option('weight', repr('w'))}.",
        )
    replicate_names = to_list(replicates)
    if design and replicate_names:
        raise InputError(
            "`replicates` and `design` both give replicate weights.",
            "List the columns in the design, as in rc.SurveyDesign(replicates=[...], method=...).",
        )
    weight_names = [*([] if weight is None else [weight]), *replicate_names]
    if not weight_names:
        check_options_absent(number_options, NUMBER_FORMAT_OPTIONS, "records that have no weights")
    required_variables = [
        v
        for e in entries
        for v in (e.required_variables if isinstance(e, Control) else e.variables)
    ]
    frame = frame.match_names([*required_variables, *weight_names])
    _check_records(frame, [*required_variables, *weight_names], replicate_names)
    reader = _WeightColumns(frame, weight, number_options)
    start = np.ones(frame.row_count) if weight is None else reader.read_weights(weight)
    survey = (
        read_survey(design, reader.table, None, weight, start, number_options) if design else None
    )
    if design and survey:
        numbers = range(1, survey.scheme.replicate_count + 1)
        replicate_names = list(design.replicates) or [f"replicate_{number}" for number in numbers]
    _check_memory(frame.row_count, len(entries), len(replicate_names))

    database = get_default_database()
    columns = encode_columns(
        frame.name, {variable: frame.columns[variable] for variable in required_variables}
    )
    reweighting = Reweighting(
        database._engine,
        columns,
        start,
        entries,
        names,
        weighting_options,
        settings,
        has_start_weights=weight is not None,
    )
    start = reweighting.start
    check_bounds_compatible(weight, start, weighting_options)
    weights, is_met = reweighting.calibrate_weights()
    fitted = reweighting.calibration.compute_fitted_counts()
    cells = CellTable(
        database,
        list(map(compare_targets, reweighting.targets.constraints, fitted, strict=True)),
        ("target", "fitted"),
    )
    index = (
        records.index
        if isinstance(records, pd.DataFrame | pd.Series)
        else pd.RangeIndex(len(start))
    )

    def read_replicate(replicate_index: int) -> FloatArray:
        if survey:
            column = survey.compute_replicate(replicate_index)
            return column * start[0] if weight is None else column
        column = reader.read_replicate(name := replicate_names[replicate_index])
        check_bounds_compatible(name, column, weighting_options)
        return column

    replicate_weights = np.empty((0, len(start)))
    if is_met:
        replicate_weights, is_met = _calibrate_replicates(
            reweighting, read_replicate, len(replicate_names)
        )
    solved_count = len(replicate_weights)

    def recalibrate(margins: Sequence[Model]) -> Weighting:
        remaining = iter(margins)
        return reweight(
            frame,
            [c if isinstance(c, Control) else c._wrap_model(next(remaining)) for c in control_list],
            weight=weight,
            method=method,
            bounds=bounds,
            weight_bounds=weight_bounds,
            missing=missing,
            start_size=start_size,
            tol=tol,
            max_sweeps=max_sweeps,
            **number_options,
        )

    weighted_records = WeightedRecords(
        frame,
        weights,
        survey and replace(survey, weights=weights, replicates=list(replicate_weights)),
        [entry for entry in entries if isinstance(entry, Model)],
        recalibrate,
        records.copy(deep=False) if isinstance(records, pd.DataFrame | pd.Series) else None,
    )
    ratios = weights / np.where(start > 0, start, np.nan)
    result = Weighting(
        pd.Series(weights, index, name="weight_new"),
        pd.Series(ratios, index, name="ratio", copy=False),
        pd.DataFrame(replicate_weights.T, index, replicate_names[:solved_count], copy=False),
        cells,
        _format_summary(reweighting, names, fitted, ratios[start > 0], method),
        set(ratio_bounds) - set(get_widest_bounds(method)),
        weighted_records if is_met else None,
        is_design_based=design is not None,
    )
    if is_met:
        return result
    subject = (
        f"the records of replicate {replicate_names[solved_count - 1]!r}"
        if solved_count
        else "the records"
    )
    hints = _list_total_hints(reweighting, float(start.sum()), ratio_bounds)
    if reweighting.targets.prorations:
        hints.append(
            "These targets are prorated for missing answers, which can make controls that share "
            "variables conflict. If so, omit a control that another implies, or impute the answers."
        )
    if limits := weighting_options.weight_bounds:
        mean = reweighting.calibration.total / np.count_nonzero(start)
        if not limits[0] <= mean <= limits[1]:
            hints.append(f"The targets require a mean weight of about {mean:,.6g}.")
    if ratio_bounds != get_widest_bounds(method) and solved_count < len(replicate_names):
        hints.append("The replicates that were not reached may need even wider bounds.")
    if design and solved_count:
        hints.append(
            "The full sample meets the targets, but a replicate omits some clusters. Merge any "
            "cell whose records lie in only a few clusters, or give its control an `sd`."
        )
    diagnosis = describe_calibration_failure(
        reweighting.calibration, subject, get_widest_bounds(method), hints
    )
    raise build_not_converged_error(
        database, diagnosis, reweighting.calibration.compute_residuals(), result
    )


def _calibrate_replicates(
    reweighting: Reweighting, read_replicate: Callable[[int], FloatArray], replicate_count: int
) -> tuple[FloatArray, bool]:
    """Return the replicates up to the first that misses the targets, and whether none does."""
    config, record_count = get_config(), len(reweighting.start)
    replicates = np.empty((replicate_count, record_count))
    batch_size = max(config.replicate_batch_values // record_count, config.min_batch_replicates)
    with show_progress("Calibrating", replicate_count, "replicates") as progress_bar:
        for batch in iter_blocks(replicate_count, batch_size * pa.cpu_count()):
            for index in range(replicate_count)[batch]:
                replicates[index] = read_replicate(index)
            if (failed_index := reweighting.calibrate_replicates(replicates[batch])) is not None:
                return replicates[: batch.start + failed_index + 1], False
            progress_bar.advance_to(index + 1)
    return replicates, True


def _list_total_hints(
    reweighting: Reweighting, start_total: float, bounds: tuple[float, float]
) -> list[str]:
    """Return the hints for a failure that the total of the targets can explain."""
    total, relative, hints = reweighting.calibration.total, reweighting.targets.relative, []
    if not bounds[0] * start_total <= total <= bounds[1] * start_total:
        hints.append(
            "The bounds limit each new weight divided by its starting one. The starting weights "
            f"sum to {start_total:,.6g}, and the targets require about {total:,.6g}."
        )
    if relative.total is None and 0 < len(relative.indices) < len(reweighting.targets.constraints):
        hints.append(
            "The shares keep the total of the starting weights. If the other controls count a "
            "population of another size n, add its total with rc.control(n)."
        )
    return hints


def _check_records(
    frame: RecordTable, required_columns: Sequence[object], replicates: Sequence[str]
) -> None:
    for name in required_columns:
        if not isinstance(name, str) or name not in frame.columns:
            raise build_unknown_name_error("column", name, list(frame.columns), frame.name)
    if not frame.row_count:
        raise build_no_rows_error(frame.name)
    if duplicates := [name for name, count in Counter(replicates).items() if count > 1]:
        raise InputError(
            f"`replicates` lists the column {duplicates[0]!r} twice.", "List each once."
        )


def _check_memory(record_count: int, control_count: int, replicate_count: int) -> None:
    record_bytes = RECORD_BYTES + CONTROL_BYTES * control_count + REPLICATE_BYTES * replicate_count
    if (byte_count := record_count * record_bytes) > get_machine_memory():
        raise TooLargeError(
            f"Weighting {record_count:,} records would take about {byte_count / 1e9:,.1f} GB, "
            f"but the machine has {get_machine_memory() / 1e9:,.1f} GB.",
            "Use fewer replicates, or weight each region separately.",
        )


class _WeightColumns:
    """Reads the records' columns as weights. `weight` is the main column."""

    def __init__(self, frame: RecordTable, weight: str | None, options: ReadOptions) -> None:
        names = list(frame.columns)
        # Number format options apply to the original text of the cells.
        has_format = options.keys() - {"negative_weights"}
        get_cells = frame.columns.__getitem__ if has_format else frame.get_parsed_column
        table = build_lazy_table(frame.name, names, frame.row_count, lambda i: get_cells(names[i]))
        getters = {n: partial(frame.weight_columns.__getitem__, n) for n in frame.weight_columns}
        self.table = replace(table, delimiter=frame.delimiter, weight_getters=getters)
        self._reader = WeightReader.from_options(options, are_targets=False)
        self._is_retained = None
        if weight is not None and self._reader.drops_negative:
            self._is_retained = self.read_weights(weight, may_be_negative=True) >= 0

    def read_weights(self, column: str, *, may_be_negative: bool = False) -> FloatArray:
        reader = replace(self._reader, are_targets=may_be_negative)
        weights = reader.read_weights(self.table, [column], copy=False)
        if not (weights[0] or weights.any()):
            raise InputError(f"Every weight in column {column!r} is 0, and a weight of 0 stays 0.")
        return weights

    def read_replicate(self, column: str) -> FloatArray:
        weights = self.read_weights(column, may_be_negative=True)
        return weights if self._is_retained is None else weights * self._is_retained


def _format_summary(
    reweighting: Reweighting,
    names: Sequence[str],
    fitted: Sequence[FloatArray],
    ratios: FloatArray,
    method: str,
) -> list[str]:
    lines: list[str] = []
    calibration, relative = reweighting.calibration, reweighting.targets.relative
    entries = zip(names, reweighting.targets.constraints, fitted, reweighting.notes, strict=True)
    for index, (name, constraint, values, notes) in enumerate(entries):
        max_error = np.abs(values - constraint.targets.target).max()
        is_met = max_error <= calibration.state.tol * calibration.total * constraint.unit * 2
        is_relative = index in relative.indices and relative.total is None
        parts = [
            format_count(constraint.targets.size, "cell")
            + (" relative to the starting total" if is_relative else ""),
            "met" if is_met else f"missed by up to {max_error:,.4g}",
        ]
        parts += notes
        if len(lines) < MAX_REPORTED_MARGINS or parts[1:] != ["met"]:
            lines.append(f"{name}: {', '.join(parts)}")
    if len(lines) < len(names):
        lines.append(f"and {len(names) - len(lines):,} more, all met")
    return [f"{method}, with ratios from {ratios.min():.4g} to {ratios.max():.4g}", *lines]
