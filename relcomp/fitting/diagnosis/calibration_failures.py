"""Diagnosis of a failed calibration: the conflicting targets, and how to make them feasible."""

import math
from collections.abc import Iterator, Sequence
from string.templatelib import Template

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.fitting.calibration import Calibration
from relcomp.fitting.cell_comparison import VALUE_COLUMNS, Comparison
from relcomp.fitting.diagnosis.cell_listing import Diagnosis
from relcomp.fitting.fit_report import format_count
from relcomp.fitting.solver.infeasibility import Bounds
from relcomp.hints import Option

MAX_LISTED_TARGETS = 8


def describe_calibration_failure(
    calibration: Calibration,
    subject: str,
    widest_bounds: Bounds = (0, math.inf),
    extra_hints: Sequence[Template | str] = (),
) -> Diagnosis:
    """Diagnose a `calibration` that did not converge.

    `subject` names the rows that are weighted, and `widest_bounds` are the limits of the method.
    """
    state, outcome = calibration.state, calibration.outcome
    conflict_finder = calibration.conflict_finder
    unsupported = np.flatnonzero(np.abs(state.target - state.adjusted_target) > state.tol)
    lines = ["The hard targets cannot all be met."]
    hints: list[Template | str] = []
    if len(unsupported):
        lines += [
            f"Nothing in {subject} counts towards these, or a target of 0 leaves it no weight:"
        ]
        lines += _format_targets(calibration, unsupported)
    has_weight_bounds = state.network.weight_limits is not None
    is_bounded = conflict_finder.bounds != widest_bounds or has_weight_bounds
    due_to_bounds = [
        is_bounded and conflict_finder.is_due_to_bounds(s, widest_bounds)
        for s in conflict_finder.infeasible_subsets
    ]
    for targets, is_due in zip(conflict_finder.infeasible_subsets, due_to_bounds, strict=True):
        # An undecided set is known to be infeasible only within the bounds.
        scope = "" if is_due is False else " within the bounds"
        lines += [f"No weights for {subject} meet these together{scope}:"]
        lines += _format_targets(calibration, targets)
    if not (len(unsupported) or conflict_finder.infeasible_subsets):
        if not outcome.is_infeasible:
            lines = [
                f"The fit is not within tol={state.tol:g} after "
                f"{format_count(len(outcome.history), 'sweep')}. "
                f"Its largest error is {max(outcome.errors):.2g}."
            ]
            hints = [
                t"Increase {Option('max_sweeps')} if it was reached, or else increase tol or the "
                t"smallest sd."
            ]
        errors = np.abs(state.compute_fitted() - state.target)
        worst = np.argsort(-errors, kind="stable")[:MAX_LISTED_TARGETS]
        worst = np.sort(worst[errors[worst] > state.tol])
        lines += [f"With the best weights found for {subject}, these have the largest errors:"]
        lines += _format_targets(calibration, worst, calibration.compute_fitted_counts())
    may_be_due_to_bounds = is_bounded and not len(unsupported) and False not in due_to_bounds
    if may_be_due_to_bounds and has_weight_bounds:
        hints.append(
            t"Widen {Option('weight_bounds')}, and any `bounds`. The weights of a run without "
            t"them show limits that are feasible."
        )
    elif may_be_due_to_bounds:
        feasible_bounds = conflict_finder.find_narrowest_bounds(widest_bounds)
        if feasible_bounds is None:
            hints.append(
                "No feasible bounds were found. Run again without `bounds`: the ratios of that "
                "result are feasible bounds, or its error names the targets that conflict."
            )
        elif not np.allclose(feasible_bounds, conflict_finder.bounds, rtol=1e-6):
            hints = [
                t"The narrowest feasible bounds that contain yours are "
                t"{Option('bounds', _format_bounds(feasible_bounds, widest_bounds))}."
            ]
    hints += _describe_unequal_totals(calibration)
    is_plain_linear = conflict_finder.bounds == (-math.inf, math.inf)
    if state.network.has_negative_start and not (is_plain_linear or len(unsupported)):
        hints.append(
            "Some starting weights are negative, so this method may have no solution. "
            "Try method='linear' without bounds."
        )
    general_hint = (
        t"Make the controls that need not hold exactly soft, as in "
        t"rc.control(..., {Option('sd', '1')}). Or merge labels, or correct the targets."
    )
    return Diagnosis("\n".join(lines), [*hints, *extra_hints, general_hint])


def _describe_unequal_totals(calibration: Calibration) -> list[str]:
    """Return a hint if two hard constraints that count every row have different totals."""
    totals = [
        (float(constraint.targets.target.sum()), calibration.names[index])
        for index, constraint in enumerate(calibration.constraints)
        if constraint.determines_total(calibration.state.network.find_supported_cells(index))
    ]
    if not totals or max(totals)[0] - min(totals)[0] <= calibration.state.tol * calibration.total:
        return []
    (low, smallest), (high, largest) = min(totals), max(totals)
    return [
        f"The totals differ: {largest} sums to {high:,.12g} and {smallest} to {low:,.12g}. "
        "Scale them to one total, unless one of them should count members."
    ]


def _format_targets(
    calibration: Calibration, target_indices: IntArray, fitted: Sequence[FloatArray] = ()
) -> Iterator[str]:
    """Yield a line for each of `target_indices`, which index the solver's vectors."""
    for index, target_slice in enumerate(calibration.state.slices):
        name, cells = calibration.names[index], calibration.constraints[index].targets
        indices = (
            target_indices[
                (target_indices >= target_slice.start) & (target_indices < target_slice.stop)
            ]
            - target_slice.start
        )
        listed_cells = cells.select_cells(indices[:MAX_LISTED_TARGETS])
        if not listed_cells.size:
            continue
        values = fitted[index][indices[:MAX_LISTED_TARGETS]] if fitted else listed_cells.target
        rows = Comparison.from_values(listed_cells, values).fetch_rows(listed_cells.engine)
        for cell, target, value in rows[["cell", *VALUE_COLUMNS]].itertuples(index=False):
            fitted_text = f", fitted {value:,.10g}" if fitted else ""
            yield f"  {name}, {cell}: target {target:,.10g}{fitted_text}"
        if (omitted_count := len(indices) - MAX_LISTED_TARGETS) > 0:
            total = cells.target[indices].sum()
            yield f"  and {omitted_count:,} more; these {len(indices):,} sum to {total:,.10g}"


def _format_bounds(bounds: Bounds, widest_bounds: Bounds) -> str:
    """Format `bounds` rounded strictly outwards, since logit weights never attain them."""
    low, high = np.floor(bounds[0] * 1e3 - 0.01) / 1e3, np.ceil(bounds[1] * 1e3 + 0.01) / 1e3
    ends = (
        f"{end:.10g}" if math.isfinite(end) else "None"
        for end in (max(low, widest_bounds[0]), high)
    )
    return f"({', '.join(ends)})"
