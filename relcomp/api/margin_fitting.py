"""`rc.fit_margins` and `rc.harmonize`: argument validation and result objects."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Literal

from relcomp.api.argument_checks import check_choice, is_integer, parse_nonnegative
from relcomp.api.cell_table import CellTable
from relcomp.api.database import get_default_database
from relcomp.api.distribution import Distribution
from relcomp.api.fit_execution import (
    DEFAULT_FIT_TOL,
    DEFAULT_MAX_SWEEPS,
    drop_unused_tables,
    run_fit,
)
from relcomp.api.operands import check_comparable, check_distributions
from relcomp.bounding.origins import classify_model, mark_model
from relcomp.errors import InputError
from relcomp.fitting import harmonization
from relcomp.fitting.control_targets import Control
from relcomp.fitting.diagnosis.margin_failures import check_start_labels
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_report import format_count, format_margin_name
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.hints import Option
from relcomp.model.recipes import attach_recipe
from relcomp.model.term_metadata import Origin

DEFAULT_START_SIZE = 1


class Harmonized(list[Distribution]):
    """The list of margins that `harmonize` returns. Its repr summarises the changes, in counts.

    `moves` is a table of the cells that changed: `margin`, `cell`, and the counts `before` and
    `after`. `moves.of(index)` has one margin's rows, with a column for each variable.
    """

    def __init__(
        self, margins: Sequence[Distribution], adjusted: Sequence[harmonization.AdjustedMargin]
    ) -> None:
        pairs = list(zip(margins, adjusted, strict=True))
        super().__init__(
            f if result.model is f._model else f._wrap_model(result.model) for f, result in pairs
        )
        changes = [harmonization.compare_changed_cells(f._model, result) for f, result in pairs]
        self.moves = CellTable(margins[0].database, changes, ("before", "after"))
        self._adjusted = adjusted

    def __repr__(self) -> str:
        lines = [f"{format_count(len(self._adjusted), 'margin')} that agree in pairs"]
        for index, (model, before, after, changed_count, max_change) in enumerate(self._adjusted):
            description = f"unchanged, total {after:,.10g}"
            if changed_count:
                description = (
                    f"{format_count(changed_count, 'shared cell')} moved by up to "
                    f"{max_change:,.4g}, total from {before:,.10g} to {after:,.10g}"
                )
            lines.append(f"  {format_margin_name(index, model.name)}: {description}")
        return "\n".join(lines)


def fit_margins(
    margins: Iterable[Distribution | Control],
    *,
    start: Distribution | None = None,
    start_size: float = DEFAULT_START_SIZE,
    unmatched: Literal["error", "drop"] = "error",
    missing: Literal["free"] | None = None,
    tol: float = DEFAULT_FIT_TOL,
    max_sweeps: int = DEFAULT_MAX_SWEEPS,
) -> Distribution:
    """Return the distribution that has these `margins` and the least divergence from `start`.

    This is iterative proportional fitting (raking), accelerated by Newton steps. The result is a
    product of small tables, has the first margin's total, and carries a `fit_report`. Acyclic
    margins with no `start` are composed, with no iteration.

    With only controls that are complete tables with one `sd` each, the total is the mean of their
    totals, weighted by precision. A first margin of probabilities is rejected beside a control of
    counts; convert it with `control(margin.expected(n))`. For a control with `members`, `start`
    must hold the records, including the variable `on`. Free rows must neither inflate the total
    nor lose nearly all their weight, as in `reweight`.

    If no fit exists, `partial` solves each independent subproblem that has a solution. A margin of
    larger areas links only the zones within each area, if `start` gives each zone's area. If a
    cell of the first margin has no support, `partial` omits it and has a smaller total; `fitted`
    in `residuals` is then a count divided by the first margin's total. If no configuration is
    possible, `partial` is fitted to the longest prefix of `margins` that leaves one.

    Contradictory sets of hard targets are searched for only if the fit's rows are in one table in
    memory, among 1,024 targets at a time, with at most 60 deletions per set. A linear program of
    that search is skipped if it has over 2 million coefficients or runs for 30 seconds.

    Args:
        margins: Distributions of one database. Their `p` is fitted, so their totals may differ.
            The list may hold controls too. Without a margin, the controls determine the total.
        start: The distribution to reweight; its zeros stay zero. It is extended uniformly over
            the variables that only the margins have. With None, the result has maximum entropy.
        start_size: The weight of `start` against the soft controls, as a number of records. At 1,
            it affects little except what they leave undetermined.
        unmatched: How to treat the rows of `start` with a label that a margin does not list, not
            even with weight 0, or that a control omits although its targets sum to the total; and
            the rows that count towards no target, margin or total. "error" raises `InputError`,
            and "drop" gives them weight 0.
        missing: How to treat the rows of `start`, or members, that lack the label of a control's
            variable, if the control has no target for a missing label. None raises `InputError`,
            unless `unmatched` drops the rows. With "free", the control does not constrain them.
        tol: The largest difference in `p` that may remain in any cell of any margin.
        max_sweeps: The maximum number of passes through the margins. The Newton steps take at most
            5 × `max_sweeps` conjugate gradient iterations in all, after which only sweeps run.

    Raises:
        NotConvergedError: No fit exists, or none was reached. `residuals` is a table of the missed
            cells (`margin`, `cell`, `target`, `fitted`), and `partial` is the best fit.
        InputError: An argument has the wrong type or value, or a label is unmatched.
        NotComposableError: A margin or the start is an undefined composition.
    """
    margin_list = parse_margins(margins, allowed_type=Control)
    if start is not None:
        check_distributions(start)
    settings = parse_solver_settings(tol, max_sweeps, start_size)
    check_choice("unmatched", unmatched, ("error", "drop"))
    if missing not in (None, "free"):
        raise InputError(
            f"missing must be None or 'free', not {missing!r}.",
            "To prorate records with gaps, use rc.reweight, or impute their labels first.",
        )
    distributions = [
        f for f in (start, *margin_list) if f is not None and not isinstance(f, Control)
    ]
    if distributions:
        check_comparable(*distributions)
    entries = [
        entry if isinstance(entry, Control) else entry._validate_model() for entry in margin_list
    ]
    start_model = None if start is None else start._validate_model()
    database = distributions[0].database if distributions else get_default_database()
    problem = FitProblem(
        database._engine, entries, start_model, settings, unmatched == "drop", missing == "free"
    )
    if start_model and not problem.drop_unmatched:
        check_start_labels(problem.margins, start_model)
    return run_fit(database, problem, partial(Distribution, database))


def parse_solver_settings(tol: float, max_sweeps: int, start_size: float) -> SolverSettings:
    if not parse_nonnegative("tol", tol):
        raise InputError(f"tol must be above 0, not {tol!r}, since a fit has rounding errors.")
    if not is_integer(max_sweeps, least=1):
        raise InputError(
            f"max_sweeps must be an integer of 1 or more, not {max_sweeps!r}.",
            t"Omit {Option('max_sweeps')} for the default of {DEFAULT_MAX_SWEEPS:,}.",
        )
    if not parse_nonnegative("start_size", start_size):
        raise InputError(
            f"start_size must be above 0, not {start_size!r}, since the start determines what the "
            "controls leave undetermined."
        )
    return SolverSettings(float(tol), int(max_sweeps), float(start_size))


def harmonize(
    margins: Iterable[Distribution],
    *,
    start: Distribution | None = None,
    rtol: float = 0.01,
    atol: float = 0,
    rounded_to: int | None = None,
) -> Harmonized:
    """Return `margins` as a list, adjusted so that each pair agrees on its shared variables.

    Earlier margins take precedence, all get the first one's total, and empty cells stay empty. A
    margin that needs no change is returned as it is. The list's repr and `moves` show the changes.

    If two margins share no variable, the limits apply to their totals. A margin whose total is
    within 2% of 1 holds probabilities, and is compared at the first total that is a count.

    Args:
        margins: Distributions of one database.
        start: A distribution that links margins, for example by giving each zone's district.
        rtol: The relative limit on the change of a shared cell's count.
        atol: The absolute limit, which is added to the relative one.
        rounded_to: The counts were rounded to multiples of this. A shared cell that sums k cells
            of the two tables may then change by a further 3 × (`rounded_to` − 1) × √k. A cell
            that small is emptied if another margin lacks it, even in the first margin. None
            detects multiples of 3 in a table of at least ten cells.

    Raises:
        InputError: The count of a shared cell would change by more than `atol + rtol × count`, or
            the margins cannot agree unless an empty cell is filled.
    """
    margin_list = parse_margins(margins)
    tolerances = parse_nonnegative("rtol", rtol), parse_nonnegative("atol", atol)
    if rounded_to is not None and not is_integer(rounded_to, least=1):
        raise InputError(f"rounded_to must be an integer of 1 or more, not {rounded_to!r}.")
    check_comparable(*margin_list, *[] if start is None else [start])
    models = [margin._validate_model() for margin in margin_list]
    start_model = None if start is None else start._validate_model()
    try:
        limit = harmonization.ChangeLimit(
            *tolerances, rounded_to or harmonization.detect_rounding_base(models)
        )
        inputs = [*models, *([start_model] if start_model else [])]
        adjusted = harmonization.harmonize_margins(models, limit, start_model)
        for index, (margin, original) in enumerate(zip(adjusted, models, strict=True)):
            if margin.model is not original:
                model = mark_model(margin.model, classify_model(original) | Origin.ADJUSTED)
                adjusted[index] = margin._replace(model=attach_recipe(model, "harmonize", inputs))
        return Harmonized(margin_list, adjusted)
    finally:
        drop_unused_tables(margin_list[0].database)


def parse_margins[T](margins: Iterable[T], allowed_type: type = Distribution) -> list[T]:
    takes_controls = allowed_type is Control
    if (
        not isinstance(margins, Iterable)
        or isinstance(margins, str | Mapping)
        or hasattr(margins, "columns")
    ):
        raise InputError(
            f"Expected a list of distributions{' or controls' if takes_controls else ''}, not one "
            f"{type(margins).__name__}.",
            "Write [f, g, ...].",
        )
    margin_list = list(margins)
    if not margin_list:
        raise InputError("The list of margins is empty.", "Pass at least one distribution.")
    invalid = [
        margin for margin in margin_list if not isinstance(margin, allowed_type | Distribution)
    ]
    if invalid and takes_controls:
        raise InputError(
            f"Expected a Distribution or a Control, not a {type(invalid[0]).__name__}.",
            "Load a table of targets with rc.control(source), or a margin with "
            "rc.distribution(source).",
        )
    check_distributions(*invalid)
    return margin_list
