"""The fitting strategy for controls and margins together: penalised maximum entropy.

The fit minimises start_size × KL(fit ‖ start) + ½ Σ (miss / sd)² over the soft targets, subject to
the hard ones. It equals the start times one small table of multipliers per margin or control.
"""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.errors import InputError, build_unknown_name_error, format_list
from relcomp.fitting.calibration import Calibration
from relcomp.fitting.constraints import (
    Constraint,
    estimate_total,
    find_total_constraint,
    is_share_total,
)
from relcomp.fitting.control_targets import Control, check_near_labels
from relcomp.fitting.emptied_share import compute_emptied_share
from relcomp.fitting.fit_metadata import FittedControl
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_result import FitResult
from relcomp.fitting.free_rows import count_free_rows, exclude_free_rows, find_free_cells
from relcomp.fitting.indexed_cells import Cells
from relcomp.fitting.missing_answers import check_no_gaps, find_gaps, unite_gaps
from relcomp.fitting.model_tables import build_support_factors
from relcomp.fitting.solver.fit_network import FitPlan
from relcomp.fitting.unlisted_labels import (
    check_free_cells_have_weight,
    check_total_not_inflated,
    check_weight_retained,
    find_unlisted_cells,
)
from relcomp.hints import Option
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.domain import Domain
from relcomp.model.factor_product import drop_weights, eliminate_variables
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors

# A single cluster allows exact Newton steps, which reduce the passes by about this factor.
EXACT_NEWTON_SPEEDUP = 30


def fit_to_controls(problem: FitProblem) -> FitResult:
    """Solve a `problem` that has at least one control."""
    check_variable_names([*problem.start_variables, *problem.new_variables], ["p"])
    base, names, entry_count = problem.extended_start, list(problem.names), len(problem.entries)
    build_support = partial(_build_support, problem)
    constraints = _build_constraints(problem)
    free_cells = list(map(find_free_cells, constraints))
    support_constraint = exclude_free_rows(
        problem.engine, constraints, free_cells, build_support, may_drop=problem.drop_unmatched
    )
    free_rows = list(map(partial(count_free_rows, base), constraints, free_cells, strict=True))
    if support_constraint:
        constraints.append(support_constraint)
        names.append("the rows that count towards a target")
    if total := _estimate_unbiased_total(constraints):
        constraints.append(Constraint.from_margin(Cells.create_grand_total(problem.engine), total))
        names.append("the total")

    plan, calibration, log_support_weight = _solve_constraints(problem, constraints, names)
    state, outcome = calibration.state, calibration.outcome
    fitted = calibration.compute_fitted_counts()[:entry_count]
    emptied_share = compute_emptied_share(problem, plan, log_support_weight)
    weights = [link for constraint in constraints for link in constraint.link_tables]
    weights += problem.build_multiplier_tables(
        state, {index: c.cells for index, c in enumerate(constraints) if c.cells.columns}
    )
    is_total_exact = (
        max(outcome.errors[:entry_count]) <= problem.settings.tol
        and find_total_constraint(constraints, state.network) is not None
    )
    return FitResult(
        problem,
        base,
        calibration.total,
        weights,
        outcome,
        retained_share=1.0 if is_total_exact else calibration.compute_mass(),
        emptied_share=emptied_share,
        calibration=calibration,
        fitted_controls={
            index: FittedControl.from_control(control, fitted[index])
            for index, control in problem.controls.items()
        },
        misses=list(map(_compute_rms_miss, constraints[:entry_count], fitted, strict=True)),
        free_rows=free_rows,
    )


def _build_support(problem: FitProblem, variables: Sequence[str]) -> list[Factor]:
    """Return the support on `variables` of the start, and of each margin that has two of them."""
    factors = build_support_factors(problem.extended_start, variables)
    for table in problem.margin_tables.values():
        if len(shared := [v for v in variables if v in table.scope]) > 1:
            factors.append(join_factors([drop_weights(table)], shared))
    return factors


def _build_constraints(problem: FitProblem) -> list[Constraint]:
    domains, margin_total = problem.schema.get_output_domains(), _get_margin_total(problem)
    build_support, constraints = partial(_build_support, problem), []
    for index, name in enumerate(problem.names):
        if control := problem.controls.get(index):
            _check_variables(name, control, domains, problem.start_variables)
            constraint = Constraint.from_control(
                problem.engine, name, control, build_support, domains
            )
            is_dropped = constraint.find_zeroed_cells()
            if not problem.are_gaps_free:
                is_dropped |= _find_dropped_gaps(problem, name, control, constraint)
            constraints.append(constraint.drop_cells(is_dropped))
        else:
            constraints.append(Constraint.from_margin(problem.margin_cells[index], margin_total))
    return constraints


def _find_dropped_gaps(
    problem: FitProblem, name: str, control: Control, constraint: Constraint
) -> Mask:
    """Return the cells in which the start has a gap. Raise unless they may be dropped."""
    start, cells = problem.start or problem.extended_start, constraint.cells
    columns = {v: column for v, column in cells.columns.items() if v in problem.start_variables}
    gaps = find_gaps(control, columns)
    counts = {
        variable: count_free_rows(start, constraint, cells.build_label_table(is_gap))
        for variable, is_gap in gaps.items()
        if not problem.drop_unmatched
    }
    advice = t"If these answers are unobserved, impute them first, or prorate them in rc.reweight."
    check_no_gaps(name, control, counts, "row", advice)
    return unite_gaps(gaps, cells.size)


def _get_margin_total(problem: FitProblem) -> float:
    """Return the first margin's total, to which all margins are scaled; 0 without a margin."""
    if not problem.margins:
        return 0.0
    first_index = min(problem.margins)
    total = problem.totals[first_index]
    for index, control in problem.controls.items() if is_share_total(total) else ():
        # Shares sum to at most 1, apart from their noise.
        if control.counts_records and control.target.sum() - np.linalg.norm(control.sd) > 2:
            raise InputError(
                f"{problem.names[first_index]} holds shares, so it sets the total to {total:.6g}, "
                f"but {problem.names[index]} counts {control.target.sum():,.10g}.",
                "Convert the shares to counts for the population size n, with "
                "rc.control(margin.expected(n)).",
            )
    return total


def _solve_constraints(
    problem: FitProblem, constraints: Sequence[Constraint], names: Sequence[str]
) -> tuple[FitPlan, Calibration, float]:
    """Return the plan, the solved calibration, and the log of the start's weight on the support."""
    if not all(constraint.cells.size for constraint in constraints):
        raise _build_empty_support_error(problem)
    variables = {v for constraint in constraints for v in constraint.variables}
    factors = problem.factorize_start(v for v in problem.start_variables if v in variables)
    factors += [link for constraint in constraints for link in constraint.link_tables]
    cells = [constraint.cells for constraint in constraints]
    if factors:
        cell_variables = {variable for table in cells for variable in table.columns}
        factors = eliminate_variables(factors, cell_variables, problem.engine.backend.costs)
    plan, network = problem.build_message_network(cells, factors, EXACT_NEWTON_SPEEDUP)
    log_marginals = [network.compute_unscaled_marginal(index) for index in range(len(constraints))]
    if (log_support_weight := float(np.logaddexp.reduce(log_marginals[0]))) == -math.inf:
        raise _build_empty_support_error(problem)
    start_shares = [np.exp(logs - log_support_weight) for logs in log_marginals]
    unlisted = find_unlisted_cells(constraints, network, are_gaps_free=problem.are_gaps_free)
    must_keep_rows = problem.start and not problem.drop_unmatched
    if (total_index := find_total_constraint(constraints, network)) is not None:
        total = float(constraints[total_index].targets.target.sum())
        if must_keep_rows:
            check_free_cells_have_weight(constraints, names, network, total)
    else:
        if problem.start:
            check_total_not_inflated(constraints, names, network, unlisted, start_shares)
        if not (total := estimate_total(constraints, start_shares)):
            raise InputError(
                "The controls do not determine the total, since no row counts towards a target "
                "above 0.",
                "Check their labels, or add a grand total, as in rc.control(1000).",
            )
    order = plan.get_sweep_order(total_index or 0)
    calibration = Calibration(network, constraints, names, order, total, problem.settings)
    calibration.state.offset = -log_support_weight
    solve = (
        calibration.solve_with_free_total if total_index is None else calibration.solve_multipliers
    )
    if solve() and must_keep_rows:
        check_weight_retained(constraints, names, network, unlisted, start_shares)
    return plan, calibration, log_support_weight


def _estimate_unbiased_total(constraints: Sequence[Constraint]) -> float:
    """Return the precision-weighted mean of the totals of complete controls with a constant `sd`.

    Return 0 unless all constraints are such controls. Without this total the fit would be biased
    upwards, since it follows positive noise in empty cells but cannot follow negative noise.
    """
    if not all(
        c.counts_rows and c.sd.min() == c.sd.max() > 0 and not c.is_free.any() for c in constraints
    ):
        return 0.0
    totals = [c.targets.target[np.diff(c.matrix.indptr) > 0] for c in constraints]
    precisions = [c.sd[0] ** -2 / len(t) for c, t in zip(constraints, totals, strict=True)]
    return max(float(np.average([t.sum() for t in totals], weights=precisions)), 0.0)


def _build_empty_support_error(problem: FitProblem) -> InputError:
    return InputError(
        "The margins and the hard targets of 0 leave no configuration"
        f"{' of `start`' if problem.start else ''}.",
        t"Check their labels, or make those targets soft with {Option('sd', '')}.",
    )


def _compute_rms_miss(constraint: Constraint, fitted: FloatArray) -> float | None:
    """Return the root mean square of the soft misses in units of `sd`; None for a margin."""
    if constraint.control is None:
        return None
    is_soft = constraint.sd > 0
    misses = (fitted - constraint.targets.target)[is_soft] / constraint.sd[is_soft]
    return float(np.sqrt(np.mean(misses**2))) if is_soft.any() else 0.0


def _check_variables(
    name: str, control: Control, domains: dict[str, Domain], start_variables: Sequence[str]
) -> None:
    if control.members and control.members.on not in start_variables:
        raise InputError(
            f"{name} counts members, so `start` must hold the records, with the variable "
            f"{control.members.on!r}. It has {format_list(start_variables)}."
        )
    for variable in control.record_amounts:
        if variable not in domains:
            raise build_unknown_name_error(
                "variable", variable, list(domains), f"the fit, for {name} to sum"
            )
    for variable in control.record_variables:
        listed_domain = control.columns[variable].domain
        check_near_labels(name, variable, listed_domain, domains[variable], "the fit also has")
