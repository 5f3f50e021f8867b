"""The entry point for diagnosing a `FitResult` that has not converged."""

from collections.abc import Iterator
from string.templatelib import Template

from relcomp.fitting.cell_comparison import Comparison
from relcomp.fitting.diagnosis.cell_listing import Diagnosis
from relcomp.fitting.diagnosis.margin_failures import describe_margin_failure
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_result import FitResult
from relcomp.fitting.margin_fit import compare_margins
from relcomp.hints import Option


def diagnose_fit(result: FitResult) -> tuple[Diagnosis, list[Comparison]]:
    """Return the error message for `result`, and each constraint's missed cells."""
    problem = result.problem
    if result.calibration is None:
        residuals = [c.filter_by_tolerance(problem.settings.tol) for c in compare_margins(result)]
        return describe_margin_failure(result, residuals), residuals
    # Margins alone do not need these modules, so they are not imported at startup.
    from relcomp.fitting.diagnosis.calibration_failures import describe_calibration_failure

    diagnosis = describe_calibration_failure(
        result.calibration,
        "`start`" if problem.start else "the joint",
        extra_hints=list(_iter_single_label_hints(problem)),
    )
    return diagnosis, result.calibration.compute_residuals()


def _iter_single_label_hints(problem: FitProblem) -> Iterator[Template]:
    domains = problem.schema.get_output_domains()
    margin_variables = {v for margin in problem.margins.values() for v in margin.variables}
    for variable in problem.new_variables:
        if domains[variable].size == 1 and variable not in margin_variables:
            yield (
                t"The controls list only one label of {variable!r}, so all records must have it. "
                t"List its other labels too, with empty targets and "
                t"{Option('marks', repr({'': None}))} to leave them free."
            )
