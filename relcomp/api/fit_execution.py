"""Run a `FitProblem`, return its distribution or raise `NotConvergedError`, and read its report."""

from collections.abc import Callable, Sequence
from copy import replace
from functools import partial
from typing import TYPE_CHECKING

from relcomp.api.cell_table import CellTable, build_not_converged_error
from relcomp.bounding.origins import mark_fit
from relcomp.errors import NotConvergedError
from relcomp.fitting.diagnosis.fit_failures import diagnose_fit
from relcomp.fitting.fit_pipeline import solve_fit
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_report import FitReport
from relcomp.fitting.recorded_targets import compare_fitted_cells, get_fit_metadata, get_fit_report
from relcomp.fitting.replicate_fit import fit_replicate, serialize_problem
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.model.model import Model
from relcomp.model.recipes import attach_recipe
from relcomp.sql.output import Output, build_output

if TYPE_CHECKING:
    from relcomp.api.database import Database

DEFAULT_FIT_TOL = 1e-9
DEFAULT_MAX_SWEEPS = 1_000


def build_fit_report(database: Database, model: Model) -> FitReport | None:
    """Return the report of the fit that produced `model`, with a lazy table of its cells."""

    def build_cells() -> CellTable:
        return CellTable(database, compare_fitted_cells(model), ("target", "fitted"))

    report = get_fit_report(model)
    return report and replace(report, _cells=build_cells)


def build_fitted_output(model: Model) -> Output | None:
    """Return the joint that the solver has already computed for `model`, if there is one."""
    metadata = get_fit_metadata(model)
    if not (metadata and metadata.build_joint):
        return None
    return build_output(metadata.build_joint(), model.schema.get_output_domains())


def fit_with_defaults[M](
    database: Database, margins: Sequence[Model], wrap_model: Callable[[Model], M]
) -> M:
    """Return the value of a starred expression: the fit to `margins` with default settings."""
    settings = SolverSettings(DEFAULT_FIT_TOL, DEFAULT_MAX_SWEEPS)
    return run_fit(database, FitProblem(database._engine, margins, None, settings), wrap_model)


def run_fit[M](database: Database, problem: FitProblem, wrap_model: Callable[[Model], M]) -> M:
    """Return the fitted model passed through `wrap_model`, or raise `NotConvergedError`."""
    # The copy has none of the tables that `problem` caches, which the recipe would keep alive.
    copy = replace(problem)
    refit, serialize = partial(fit_replicate, copy), partial(serialize_problem, copy)
    inputs = [*problem.margins.values(), *([problem.start] if problem.start else [])]

    def wrap_fit(model: Model) -> M:
        model = mark_fit(model, problem.entries)
        return wrap_model(
            attach_recipe(model, "fit_margins", inputs, refit, get_arguments=serialize)
        )

    result = _try_fit(database, problem, wrap_fit)
    drop_unused_tables(database)
    if isinstance(result, NotConvergedError):
        raise result
    return result


def _try_fit[M](
    database: Database, problem: FitProblem, wrap_model: Callable[[Model], M]
) -> M | NotConvergedError:
    """Return the error instead of raising it, as a traceback would keep temporary tables alive."""
    result = solve_fit(problem)
    if result.is_converged:
        return wrap_model(result.model)
    diagnosis, residuals = diagnose_fit(result)
    return build_not_converged_error(database, diagnosis, residuals, wrap_model(result.model))


def drop_unused_tables(database: Database) -> None:
    """Drop unreferenced temporary tables, which the engine does whenever its lock is acquired."""
    with database._engine.lock_backend():
        pass
