"""Repeating a fit for a survey's replicate. Its inputs are its margins, and then its start."""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Any

from relcomp.errors import InputError
from relcomp.fitting.control_targets import deserialize_control, serialize_control
from relcomp.fitting.diagnosis.fit_failures import diagnose_fit
from relcomp.fitting.fit_pipeline import solve_fit
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.model.model import Model
from relcomp.model.term_metadata import strip_directory


def fit_replicate(problem: FitProblem, *inputs: Model) -> Model:
    """Solve `problem` with `inputs` in place of its own."""
    models = iter(inputs)
    entries = [next(models) if isinstance(entry, Model) else entry for entry in problem.entries]
    result = solve_fit(replace(problem, entries=entries, start=next(models, None)))
    if not result.is_converged:
        diagnosis, _ = diagnose_fit(result)
        raise InputError(diagnosis.reason, *diagnosis.hints)
    return result.model


def serialize_problem(problem: FitProblem) -> dict[str, Any]:
    """Return all of `problem` but its inputs as JSON values. An entry of None is a margin."""
    return {
        "entries": [
            None
            if isinstance(entry, Model)
            else (strip_directory(entry.name), serialize_control(entry))
            for entry in problem.entries
        ],
        "settings": list(problem.settings),
        "drop_unmatched": problem.drop_unmatched,
        "are_gaps_free": problem.are_gaps_free,
    }


def deserialize_problem(arguments: Mapping[str, Any], inputs: Sequence[Model]) -> FitProblem:
    """Invert `serialize_problem`."""
    models = iter(inputs)
    entries = [deserialize_control(*e) if e else next(models) for e in arguments["entries"]]
    return FitProblem(
        inputs[0].engine,
        entries,
        next(models, None),
        SolverSettings(*arguments["settings"]),
        arguments["drop_unmatched"],
        arguments["are_gaps_free"],
    )
