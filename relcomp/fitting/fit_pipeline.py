"""The entry point for fitting a distribution, which selects the strategy."""

from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_result import FitResult
from relcomp.fitting.margin_fit import fit_to_margins


def solve_fit(problem: FitProblem) -> FitResult:
    """Return the fit, or the best partial fit if `is_converged` is false."""
    if not problem.controls:
        return fit_to_margins(problem)
    # Margins alone do not need these modules, so they are not imported at startup.
    from relcomp.fitting.control_fit import fit_to_controls

    return fit_to_controls(problem)
