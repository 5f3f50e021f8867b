"""The fitting strategy for margins alone: the I-projection (Csiszár 1975) of the start onto them.

Malvestuto (2016, section 8) defines it as the limit of composing the margins cyclically, which is
the value of a starred expression. It equals the start times one multiplier per cell of each margin,
and is stored in that form. Without a start it has maximum entropy. If the margins then have an
order with the running intersection property, one composition in that order gives it.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from copy import replace
from functools import cache, partial, reduce
from operator import rshift

import numpy as np
import pyarrow as pa

from relcomp.arrays import UNDERFLOW_THRESHOLD, Mask
from relcomp.engine.table_loading import DomainUsage, build_stored_table, defer_upload
from relcomp.expressions.running_intersection import find_acyclic_order
from relcomp.fitting.cell_comparison import DIFFERENCE_SQL, Comparison, iter_overlaps
from relcomp.fitting.emptied_share import compute_emptied_share
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_result import FitResult
from relcomp.fitting.indexed_cells import Cells, match_cells
from relcomp.fitting.model_tables import compute_model_table
from relcomp.fitting.solver.dual_state import ROUNDING_ERROR
from relcomp.fitting.solver.fit_network import FitPlan, ProductNetwork
from relcomp.fitting.solver.iteration import SolverOutcome, run_sweeps
from relcomp.fitting.solver.margin_state import MarginState
from relcomp.fitting.solver.newton import NewtonSolver
from relcomp.inference.marginal_planning import build_marginal_tables
from relcomp.inference.small_marginals import is_small_marginal
from relcomp.model.derived_terms import marginalize_model
from relcomp.model.model import Schema
from relcomp.model.model_builders import build_sequence
from relcomp.model.terms import TableTerm
from relcomp.model.validity_check import find_first_failure
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.steps import LogBounds


def fit_to_margins(problem: FitProblem) -> FitResult:
    """Solve a `problem` that has no controls."""
    return (
        _fit_by_composition(problem) or _fit_by_iteration(problem) or _fit_feasible_prefix(problem)
    )


def compare_margins(result: FitResult) -> list[Comparison]:
    """Return each margin's probabilities beside those of `result`."""
    problem, totals = result.problem, (1.0, result.retained_share)
    marginals = build_marginal_tables(result.model, problem.scopes)
    return [
        Comparison.from_tables(table, marginals[index], problem.scopes[index], totals)
        for index, table in problem.margin_tables.items()
    ]


def _measure_errors(result: FitResult) -> FitResult:
    """Return `result` with its errors computed in SQL."""
    engine = result.problem.engine
    errors = [comparison.summarize_differences(engine)[1] for comparison in compare_margins(result)]
    return replace(result, outcome=result.outcome._replace(errors=errors))


def _fit_by_composition(problem: FitProblem) -> FitResult | None:
    """Return the composition of the margins if that is the fit, and otherwise None."""
    order = None if problem.start else find_acyclic_order(problem.scopes)
    if order is None:
        return None
    base = reduce(rshift, (problem.margins[index] for index in order))
    if find_first_failure(base):
        return None
    result = FitResult(problem, base, problem.totals[0])
    if all(is_small_marginal(base, scope) for scope in problem.scopes):
        result = replace(
            result, outcome=SolverOutcome(_compute_errors(problem, base.schema, order))
        )
    else:
        result = _measure_errors(result)
    return result if result.is_converged else None


def _compute_errors(problem: FitProblem, schema: Schema, order: Sequence[int]) -> list[float]:
    """Return each small margin's largest difference from their valid composition in `order`."""
    terms = [
        TableTerm.from_factor(problem.margin_tables[i], domains=problem.margins[i].schema.domains)
        for i in order
    ]
    composition, errors = build_sequence(schema, terms, 1.0, valid=True), []
    for index, cells in problem.margin_cells.items():
        table = compute_model_table(marginalize_model(composition, problem.scopes[index]))
        fitted = Cells.from_table(problem.engine, table)
        cell_indices, fitted_indices = match_cells(cells, fitted)
        differences = cells.target.copy()
        differences[cell_indices] -= fitted.target[fitted_indices]
        errors.append(float(np.abs(differences).max()))
    return errors


def _fit_by_iteration(problem: FitProblem) -> FitResult | None:
    """Run the solver. Return None if the start and the margins have no common configuration."""
    cells, settings = list(problem.margin_cells.values()), problem.settings
    variables = dict.fromkeys(v for scope in problem.scopes for v in scope)
    plan, network = problem.build_message_network(cells, problem.factorize_start(variables))
    order = plan.get_sweep_order()
    log_marginal = network.compute_unscaled_marginal(order[-1])
    if (max_log := float(log_marginal.max())) == -math.inf:
        return None
    log_support_weight = max_log + math.log(np.exp(log_marginal - max_log).sum())
    state = MarginState(network, [margin.target for margin in cells], order, settings.tol)
    find_inconsistent = cache(partial(_find_inconsistent_cells, problem, plan))
    outcome = run_sweeps(NewtonSolver(state), settings.max_sweeps, lambda _: find_inconsistent())
    covers_all_variables = len(variables) == len(problem.schema.domains)
    return FitResult(
        problem,
        weights=problem.build_multiplier_tables(state, problem.margin_cells),
        base=problem.extended_start,
        total=problem.totals[0],
        outcome=outcome,
        retained_share=state.retained_share,
        build_joint=_create_joint_builder(plan, network) if covers_all_variables else None,
        emptied_share=compute_emptied_share(problem, plan, log_support_weight),
    )


def _create_joint_builder(plan: FitPlan, network: ProductNetwork) -> Callable[[], Factor] | None:
    """Return a builder of the solver's rows as a table, if no larger than one of `plan.tables`."""
    if plan.tree.clusters or not (clusters := network.compute_cluster_slopes()):
        return None
    (rows,) = clusters.values()
    if (
        len(rows.slopes) > max(t.step.max_rows for t in plan.tables)
        or rows.slopes.min() < UNDERFLOW_THRESHOLD
    ):
        return None
    engine, margins = plan.engine, [cells.columns for cells in plan.margins]
    margin_by_variable = {str(v): i for i, columns in enumerate(margins) for v in columns}
    cell_indices = {i: rows.edges[i].cells.astype(np.int32) for i in margin_by_variable.values()}
    weights = rows.slopes

    def build_joint() -> Factor:
        usage = {
            v: DomainUsage(d := margins[i][v][0], d.size, len(weights))
            for v, i in margin_by_variable.items()
        }
        table = build_stored_table(
            engine, "fit", usage, LogBounds(math.log(UNDERFLOW_THRESHOLD), 0), len(weights)
        )
        codes = [margins[i][v][1].take(cell_indices[i]) for v, i in margin_by_variable.items()]
        columns = pa.table([*codes, weights / weights.sum()], [*table.column_names, "p"])
        return Factor(defer_upload(table, columns), tuple(margin_by_variable))

    return build_joint


def _find_inconsistent_cells(problem: FitProblem, plan: FitPlan) -> Mask:
    """Return the cells in which two margins differ by more than `tol` per aggregated row."""
    masks = [np.zeros(cells.size, bool) for cells in plan.margins]
    tolerance = t"row_count * {problem.settings.tol} + left_value * {ROUNDING_ERROR}"
    for left, right, shared in iter_overlaps(problem.scopes):
        comparison = Comparison.from_tables(
            problem.margin_tables[left], problem.margin_tables[right], shared
        )
        factors = [
            comparison.filter_cells(t"{DIFFERENCE_SQL} > {tolerance}").cells,
            plan.tables[left],
        ]
        cell_indices = plan.engine.fetch_rows(join_factors(factors, [plan.margins[left]]).step)[0]
        masks[left][cell_indices.to_numpy()] = True
    return np.concatenate(masks)


def _fit_feasible_prefix(problem: FitProblem) -> FitResult:
    """Fit the longest prefix of the margins that has a common configuration with the start."""

    def fit_prefix(length: int, max_sweeps: int) -> FitResult | None:
        settings = problem.settings._replace(max_sweeps=max_sweeps)
        return _fit_by_iteration(
            replace(problem, entries=problem.entries[:length], settings=settings)
        )

    lengths = range(1, len(problem.entries))
    prefix_length = bisect_left(lengths, x=True, key=lambda length: fit_prefix(length, 1) is None)
    result = FitResult(
        problem,
        problem.extended_start,
        problem.totals[0],
        outcome=SolverOutcome(is_infeasible=True),
        feasible_prefix_length=prefix_length,
    )
    if prefix_length and (prefix_fit := fit_prefix(prefix_length, problem.settings.max_sweeps)):
        result = replace(
            result,
            weights=prefix_fit.weights,
            outcome=result.outcome._replace(history=prefix_fit.outcome.history),
            retained_share=prefix_fit.retained_share,
        )
    return _measure_errors(result)
