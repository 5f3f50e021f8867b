"""The public functions of data fusion: `bounds` and `matching_variables`."""

from collections.abc import Mapping, Sequence, Set
from functools import partial

from relcomp.api.argument_checks import is_finite_nonnegative, to_list
from relcomp.api.bounds_table import Bounds
from relcomp.api.database import Database
from relcomp.api.distribution import Distribution
from relcomp.api.lazy_table import Table
from relcomp.api.operands import check_comparable, check_distributions
from relcomp.errors import InputError, format_list
from relcomp.fusion import variable_selection
from relcomp.fusion.table_pair import list_unshared_variables
from relcomp.sampling.systematic_rounding import MAX_POPULATION_SIZE


def bounds(f: Distribution, g: Distribution) -> Bounds:
    """Return `(f >> g).compute_bounds` of the variables that only f has, and those only g has.

    For two tables, these are the Fréchet bounds: any joint that has f as a marginal, and g's
    conditionals given the shared variables, lies between `lower` and `upper` in every cell, and
    each bound is attained by one. An omitted configuration has probability 0 in all of them.

    Raises:
        InputError: As for `compute_bounds`, or a variable of the result is named like one of its
            last three columns. On reading, a label of g differs from one of f only by case or
            spaces.
        NotComposableError: On reading, if `f >> g` is undefined.
    """
    check_distributions(f, g)
    left, right = f._model, g._model
    variables = [*list_unshared_variables(left, right), *list_unshared_variables(right, left)]
    return Bounds(f.database, (f >> g)._model, variables)


class MatchingVariables(Table):
    """The sets of shared variables that were tried: `variables`, `width` and `score`.

    Attributes:
        best: The set that was chosen, in the order in which its variables were added.
        unmatched: The share of f in groups of `best` that g lacks. Above 0, composing on `best`
            needs a repair.
        binned_outcomes: The numeric outcomes that were judged by their quintiles.
    """

    def __init__(self, database: Database, selection: variable_selection.Selection) -> None:
        best, candidates, self.binned_outcomes = selection
        super().__init__(
            database,
            partial(variable_selection.build_candidates_output, database._engine, candidates),
        )
        self.best, self.unmatched = best.variables, best.unmatched

    def _format_heading(self) -> list[str]:
        lines = [f"Match on {format_list(self.best, 30) if self.best else 'no variable'}"]
        if self.binned_outcomes:
            lines.append(f"  judged by the quintiles of {format_list(self.binned_outcomes)}")
        if self.unmatched:
            lines.append(f"  {100 * self.unmatched:.2g}% of the first table then needs a repair")
        return lines


def matching_variables(
    f: Distribution, g: Distribution, *, sample_sizes: Sequence[float]
) -> MatchingVariables:
    """Select the shared variables on which to match two surveys, by forward selection.

    Variables are added one at a time, while they lower the `score`. That is the mean `width` of the
    bounds, plus a penalty for the narrowing that noise would cause in groups of the same sizes.
    `f >> g` need not be defined: a group that g lacks counts as uninformative.

    A numeric outcome with more than 100 values is judged by its quintiles. If no variable is then
    chosen, the search is repeated with the quintiles of every one that has more than 10. Text is
    never binned, unless it consists of decimal numbers.

    Args:
        sample_sizes: The numbers of records behind f and g. With unequal survey weights w, give
            the effective sizes, (Σw)² / Σw².

    Raises:
        InputError: `sample_sizes` is not two numbers of at least 1, a table has no unshared
            variable, or a shared variable has no label in common.
        TooLargeError: A set's group count times the outcome count exceeds ten million.
    """
    check_comparable(f, g)
    sizes = [] if isinstance(sample_sizes, Mapping | Set) else to_list(sample_sizes)
    if len(sizes) != 2 or not all(
        is_finite_nonnegative(n) and 1 <= n <= MAX_POPULATION_SIZE for n in sizes
    ):
        raise InputError(
            "sample_sizes must be the two surveys' numbers of records, as in (3_000, 5_000), not "
            f"{sample_sizes!r}."
        )
    for ordinal, table, other_table in (("first", f, g), ("second", g, f)):
        if not list_unshared_variables(table._model, other_table._model):
            raise InputError(
                f"The {ordinal} table has no variable of its own, so there is nothing to match.",
                "Each survey needs its shared variables, and one that the other lacks.",
            )
    return MatchingVariables(
        f.database,
        variable_selection.select_matching_variables(
            f._validate_model(), g._validate_model(), sizes
        ),
    )
