"""Adjustment of rounded or perturbed margins to pairwise consistency.

Each margin in turn is the start of a fit to the earlier margins' marginals on the shared variables.
That I-projection changes it least in divergence, and keeps its empty cells empty.

With a `start`, a margin also shares the variables that its own functionally determine there, as a
zone determines its district.
"""

import math
from collections.abc import Sequence
from itertools import permutations
from string.templatelib import Template
from typing import NamedTuple

from relcomp.errors import InputError
from relcomp.fitting.cell_comparison import DIFFERENCE_SQL, Comparison
from relcomp.fitting.constraints import is_share_total
from relcomp.fitting.diagnosis.cell_listing import format_cells
from relcomp.fitting.fit_pipeline import solve_fit
from relcomp.fitting.fit_problem import FitProblem
from relcomp.fitting.fit_report import format_margin_name
from relcomp.fitting.functional_dependencies import build_lookup, find_dependent_variables
from relcomp.fitting.indexed_cells import materialize_named_factor
from relcomp.fitting.model_tables import build_model_table, compute_model_table, is_stored_table
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.hints import Option
from relcomp.inference.small_marginals import is_small_marginal
from relcomp.model import derived_terms, queries
from relcomp.model.model import Model
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import (
    anti_join,
    build_query,
    get_weight_bounds,
    normalize_factor,
    recode_factor,
)

# Smaller relative changes of a count are rounding error.
MIN_RELATIVE_CHANGE = 1e-11
IS_CHANGED_SQL = t"{DIFFERENCE_SQL} > left_value * {MIN_RELATIVE_CHANGE}"
# The tolerance is far below that of `fit_margins`, since the errors of several margins accumulate.
ADJUSTMENT_SETTINGS = SolverSettings(tol=1e-13, max_sweeps=1_000)
MAX_ADJUSTMENT_ERROR = 1e-11
# Random rounding to multiples of this base is detected in margins with at least this many cells.
RANDOM_ROUNDING_BASE, MIN_ROUNDED_CELLS = 3, 10
# The detection reads at most this many distinct counts of each margin.
MAX_DISTINCT_COUNTS = 10_000
# Rounding explains a change of this multiple of its maximum error: five standard deviations.
ROUNDING_ERROR_FACTOR = 3

type NamedMargin = tuple[str, Model]


class AdjustedMargin(NamedTuple):
    """An adjusted margin. `changed_count` and `max_change` refer to its shared cells."""

    model: Model
    total_before: float
    total_after: float
    changed_count: int = 0
    max_change: float = 0.0


class ChangeLimit(NamedTuple):
    """The limit on the change of a count. The fields are parameters of `harmonize`."""

    rtol: float
    atol: float
    rounded_to: float = 1

    def build_exceeded_sql(self) -> Template:
        """Return the condition that a cell of a `Comparison` exceeds the limit.

        Rounding errors are independent, so they grow with the square root of the aggregated rows.
        """
        rounding_error = float(ROUNDING_ERROR_FACTOR * (self.rounded_to - 1))
        return (
            t"{DIFFERENCE_SQL} > {float(self.atol)} + "
            t"left_value * {self.rtol + MIN_RELATIVE_CHANGE} + {rounding_error} * sqrt(row_count)"
        )


def detect_rounding_base(margins: Sequence[Model]) -> int:
    """Return 3 if the counts appear to be rounded to multiples of 3, and otherwise 1."""
    cell_count = divisor = 0
    for margin in margins:
        table, total = build_model_table(margin), float(queries.compute_total(margin))
        template = (
            t"SELECT round({get_weight_bounds(table).build_linear_sql()} * {total}, 4) AS value, "
            t"count(*) AS cell_count FROM {table.step} GROUP BY 1 LIMIT {MAX_DISTINCT_COUNTS}"
        )
        histogram = margin.engine.fetch_rows(build_query("counts", template))
        values = histogram["value"].to_numpy()
        if (values % RANDOM_ROUNDING_BASE).any() or values.max() > 2**53:
            return 1
        cell_count += histogram["cell_count"].to_numpy().sum()
        divisor = math.gcd(divisor, *values.astype(int).tolist())
    return (
        RANDOM_ROUNDING_BASE
        if divisor == RANDOM_ROUNDING_BASE and cell_count >= MIN_ROUNDED_CELLS
        else 1
    )


def harmonize_margins(
    margins: Sequence[Model], limit: ChangeLimit, start: Model | None = None
) -> list[AdjustedMargin]:
    """Return each margin, adjusted to be consistent with those before it."""
    linked = list(map(_compute_if_small, margins))
    linked = _add_dependent_variables(linked, start) if start else linked
    trimmed_margins = _drop_unmatched_cells(linked, limit) if limit.rounded_to > 1 else linked
    results = []
    for margin, linked_margin, trimmed, adjusted in zip(
        margins, linked, trimmed_margins, _adjust_sequentially(trimmed_margins, limit), strict=True
    ):
        if trimmed is not linked_margin:
            adjusted = adjusted._replace(total_before=queries.compute_total(margin))
            changed_count, max_change = compare_changed_cells(
                linked_margin, adjusted
            ).summarize_differences(margin.engine)
            adjusted = adjusted._replace(changed_count=changed_count, max_change=max_change)
        if adjusted.model is linked_margin:
            adjusted = adjusted._replace(model=margin)
        elif linked_margin is not margin:
            table = build_model_table(
                derived_terms.marginalize_model(adjusted.model, margin.variables)
            )
            adjusted = adjusted._replace(model=_replace_table(margin, table, adjusted.total_after))
        results.append(adjusted)
    return results


def _compute_if_small(margin: Model) -> Model:
    """Return a small `margin` as a stored table, so that each comparison need not plan it again."""
    if is_stored_table(margin) or not is_small_marginal(margin, margin.variables):
        return margin
    return _replace_table(margin, compute_model_table(margin), queries.compute_total(margin))


def _replace_table(margin: Model, table: Factor, total: float) -> Model:
    """Return `table` as a model with the name and the domains of `margin`."""
    table = materialize_named_factor(margin.engine, table, "harmonized")
    domains = {str(v): (column.domain,) for v, column in table.scope.items()}
    term = TableTerm.from_factor(
        table, total, margin.name, domains={**domains, **margin.schema.domains}
    )
    return Model.from_term(margin.engine, term)


def _add_dependent_variables(margins: Sequence[Model], start: Model) -> list[Model]:
    """Extend each margin by the shared variables that its own determine in `start`."""
    engine, linked = start.engine, []
    for index, (margin, dependencies) in enumerate(
        zip(margins, find_dependent_variables(margins, start), strict=True)
    ):
        table = build_model_table(margin)
        for variable, key in dependencies.items():
            lookup = build_lookup(start, key, variable)
            cells = Comparison.from_tables(
                anti_join(table, lookup), table, key, (queries.compute_total(margin), 0)
            ).filter_cells("left_value > 0")
            name = format_margin_name(index, margin.name)
            heading = f"`start` does not determine the {variable!r} of {name} in"
            for message in format_cells(engine, heading, cells, lambda n, _: f"{n:,.8g}", start):
                raise InputError(message, "Use the same spelling in both, or add rows to `start`.")
            table = recode_factor(
                join_factors([table, lookup], [*table.scope, variable]),
                margin.schema.get_output_domains(),
            )
        linked.append(
            _replace_table(margin, table, queries.compute_total(margin)) if dependencies else margin
        )
    return linked


def _drop_unmatched_cells(margins: Sequence[Model], limit: ChangeLimit) -> list[Model]:
    """Remove the counts within `limit` whose shared cell another margin has rounded to 0."""
    trimmed, is_changed = list(margins), True
    while is_changed:
        is_changed = False
        for index, other_index in permutations(range(len(trimmed)), 2):
            margin, engine = trimmed[index], trimmed[index].engine
            if not (shared := [v for v in margin.variables if v in trimmed[other_index].variables]):
                continue
            table, total = build_model_table(margin), queries.compute_total(margin)
            comparison = Comparison.from_tables(
                table, build_model_table(trimmed[other_index]), shared, (total, 1)
            )
            unmatched_cells = comparison.filter_cells(
                t"right_value = 0 AND NOT ({limit.build_exceeded_sql()})"
            ).cells
            if queries.has_rows(engine, unmatched_cells) and queries.has_rows(
                engine, remaining := anti_join(table, unmatched_cells)
            ):
                share = queries.fetch_scalar(engine, join_factors([remaining], ()))[0]
                trimmed[index] = _replace_table(margin, normalize_factor(remaining), total * share)
                is_changed = True
    return trimmed


def _adjust_sequentially(margins: Sequence[Model], limit: ChangeLimit) -> list[AdjustedMargin]:
    totals = [queries.compute_total(margin) for margin in margins]
    # Margins of probabilities are scaled to the total of the first margin of counts.
    common_total = next((total for total in totals if not is_share_total(total)), totals[0])
    adjusted = [AdjustedMargin(margins[0], totals[0], totals[0])]
    for margin, total in zip(margins[1:], totals[1:], strict=True):
        total_before = (
            total if is_share_total(total) == is_share_total(common_total) else total * common_total
        )
        adjusted.append(_adjust_margin(adjusted, margin, (total_before, common_total), limit))
    return adjusted


def _adjust_margin(
    earlier: Sequence[AdjustedMargin],
    margin: Model,
    totals: tuple[float, float],
    limit: ChangeLimit,
) -> AdjustedMargin:
    """Fit `margin` to the `earlier` margins. `totals` are its totals before and after."""
    engine, table = margin.engine, build_model_table(margin)
    targets = {
        shared: (index, derived_terms.marginalize_model(earlier[index].model, shared))
        for shared, index in _find_maximal_overlaps(earlier, margin).items()
    }
    name = format_margin_name(len(earlier), margin.name)
    named_targets = [
        (format_margin_name(i, earlier[i].model.name), target) for i, target in targets.values()
    ]
    changed_count, max_change = 0, 0.0
    for (other_name, target), (index, _) in zip(named_targets, targets.values(), strict=True):
        if empty_lines := _describe_empty_cells((name, margin), (other_name, target), totals[1]):
            raise _build_empty_cells_error(empty_lines, (name, margin), named_targets, totals[0])
        reference = earlier[index].model if limit.rounded_to > 1 else target
        changes = Comparison.from_tables(
            table, build_model_table(reference), target.variables, totals
        )
        _check_change_limit(margin, changes, limit, name, other_name)
        cell_count, difference = changes.filter_cells(IS_CHANGED_SQL).summarize_differences(engine)
        changed_count, max_change = changed_count + cell_count, max(max_change, difference)
    if not changed_count and math.isclose(
        queries.compute_total(margin), totals[1], rel_tol=MIN_RELATIVE_CHANGE
    ):
        return AdjustedMargin(margin, *totals)
    if changed_count and any(targets):
        marginals = [target for _, target in targets.values()]
        result = solve_fit(FitProblem(engine, marginals, margin, ADJUSTMENT_SETTINGS))
        if max(result.outcome.errors) > MAX_ADJUSTMENT_ERROR:
            names = " and ".join(dict.fromkeys(other_name for other_name, _ in named_targets))
            raise InputError(
                f"{name} could not be made to agree with {names} at once while its empty cells "
                "stay empty.",
                t"Move it earlier in the list, or merge labels. Or fit the tables unchanged, each "
                t"loaded with rc.control(..., {Option('sd', '')}).",
            )
        table = build_model_table(result.model)
    return AdjustedMargin(
        _replace_table(margin, table, totals[1]), *totals, changed_count, max_change
    )


def _find_maximal_overlaps(
    earlier: Sequence[AdjustedMargin], margin: Model
) -> dict[tuple[str, ...], int]:
    """Map each maximal set of variables shared with an `earlier` margin to that margin's index."""
    index_by_overlap: dict[tuple[str, ...], int] = {}
    for index, other in enumerate(earlier):
        index_by_overlap.setdefault(
            tuple(v for v in margin.variables if v in other.model.variables), index
        )
    return {
        s: i
        for s, i in index_by_overlap.items()
        if not any(set(s) < set(superset) for superset in index_by_overlap)
    }


def _describe_empty_cells(
    named_margin: NamedMargin, named_other: NamedMargin, total: float
) -> list[str]:
    """Describe the shared cells that `named_other` has and `named_margin` lacks."""
    (name, model), (other_name, other) = named_margin, named_other
    shared = [variable for variable in other.variables if variable in model.variables]
    cells = Comparison.from_tables(
        build_model_table(other), build_model_table(model), shared, (total, 1)
    ).filter_cells("right_value = 0")
    heading = f"{name} is empty where {other_name} is not, in"
    return format_cells(model.engine, heading, cells, lambda count, _: f"{count:,.8g}", model)


def _build_empty_cells_error(
    lines: Sequence[str], margin: NamedMargin, others: Sequence[NamedMargin], total: float
) -> InputError:
    """Suggest moving `margin` to the front only if `others` have all its cells."""
    for other in others:
        if other_lines := _describe_empty_cells(other, margin, total):
            return InputError(
                "\n".join([*lines, *other_lines]),
                "An empty cell is never filled, so no order of these margins is feasible. Use the "
                "same spelling in both, merge labels, or select the common labels with `given`.",
            )
    return InputError(
        "\n".join(lines),
        f"An empty cell is never filled. Put {margin[0]} first, with an atol that allows the "
        "other margins to empty these cells, or merge labels.",
    )


def _check_change_limit(
    margin: Model, changes: Comparison, limit: ChangeLimit, name: str, other_name: str
) -> None:
    def format_values(before: float, after: float) -> str:
        return f"from {before:,.8g} to {after:,.8g}, by {after - before:+,.4g}"

    heading = f"To agree with {other_name}, {name} would move too far in"
    for message in format_cells(
        margin.engine, heading, changes.filter_cells(limit.build_exceeded_sql()), format_values
    ):
        raise InputError(
            message,
            f"A count may move by atol + rtol × count, with atol={limit.atol:g} and "
            f"rtol={limit.rtol:g}. Check that the tables count the same population, or increase "
            "these. For counts rounded to multiples of 5, for example, pass rounded_to=5.",
        )


def compare_changed_cells(margin: Model, adjusted: AdjustedMargin) -> Comparison:
    """Return the cells of `margin` whose counts differ in `adjusted`."""
    tables = compute_model_table(margin), compute_model_table(adjusted.model)
    return Comparison.from_tables(
        *tables, margin.variables, (adjusted.total_before, adjusted.total_after)
    ).filter_cells(IS_CHANGED_SQL)
