"""The public functions that compose many tables: `compose`, with repairs, and `network`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import rshift
from typing import Literal

from relcomp.api.argument_checks import check_choice
from relcomp.api.distribution import Conditional, Distribution, get_table_scope
from relcomp.api.lazy_table import Table
from relcomp.api.operands import check_distributions
from relcomp.errors import InputError
from relcomp.fusion import composition_repair
from relcomp.lazy_imports import is_list_like
from relcomp.model.label_check import check_labels
from relcomp.model.model import Schema
from relcomp.model.validity_check import find_first_failure
from relcomp.networks.table_order import sort_network_tables

_UNMATCHED_TREATMENTS = {
    "error": None,
    "drop": composition_repair.DROPPED,
    "keep": composition_repair.KEPT,
}


def compose(
    f: Distribution,
    g: Distribution | Conditional,
    *more: Distribution | Conditional,
    backoff: Iterable[Sequence[str]] = (),
    unmatched: Literal["error", "drop", "keep"] = "error",
) -> Distribution:
    """Return `f >> g >> ...`, grouped from the left, with the requested repairs.

    With `backoff` or `unmatched`, the tables are matched eagerly, the result is one term, and its
    `repairs` gives the mass that each repair affected. If no repair applies to an unmatched row,
    the result is undefined, and `validate()` lists those rows. An undefined composition inside an
    operand is not repaired. The matching lists both sides' configurations of the shared variables,
    but builds neither joint.

    Args:
        backoff: Smaller sets of shared variables, such as `[["age", "sex"], ["sex"], []]`. A left
            row with no match gets the right operand's new variables given the first set on which
            it has one. Each composition uses the sets that are subsets of its shared variables.
        unmatched: "drop" removes the left rows that remain unmatched, and renormalises. If no row
            has a match, the result stays undefined. "keep" retains their mass, with the missing
            label for the new variables, as a left join does.

    Raises:
        InputError: A backoff set is a subset of no composition's shared variables. Or a repair is
            requested, and a right operand has a misspelt label that `>>` would reject.
    """
    operands = _to_operands(f, g, *more)
    check_choice("unmatched", unmatched, tuple(_UNMATCHED_TREATMENTS))
    unrepaired = reduce(rshift, [g, *more], operands[0])
    backoff_sets = _parse_backoff(unrepaired._model.schema, backoff)
    if not backoff_sets and unmatched == "error":
        return unrepaired
    models = [operand._model for operand in operands]
    # A repair would hide a misspelt label. An invalid operand is left to the validity test.
    if not any(map(find_first_failure, models)):
        check_labels(unrepaired._model)
    treatment = _UNMATCHED_TREATMENTS[unmatched]
    repaired = composition_repair.compose_with_repairs(models, backoff_sets, treatment)
    # A plain composition does not need this package, so it is not imported at startup.
    from relcomp.bounding.origins import mark_repaired

    return unrepaired._wrap_model(mark_repaired(repaired, unrepaired._model))


def _parse_backoff(schema: Schema, backoff: Iterable[Sequence[str]]) -> list[tuple[str, ...]]:
    # The order matters, so `backoff` itself cannot be a set.
    sets = list(backoff) if is_list_like(backoff, allow_sets=False) else None
    if sets is None or not all(map(is_list_like, sets)):
        raise InputError(
            "backoff is a list of lists of variables, in the order to try them, such as "
            f'[["age", "sex"], ["sex"]]; not {backoff!r}.'
        )
    return list(dict.fromkeys(map(schema.check_variables, sets)))


def _to_operands(*tables: Distribution | Conditional) -> list[Distribution]:
    """Return the distributions that represent `tables`. Raise if a table precedes its parents."""
    operands = [table._operand if isinstance(table, Conditional) else table for table in tables]
    check_distributions(*operands)
    preceding_variables: list[str] = []
    for table in tables:
        if isinstance(table, Conditional):
            table._check_parents(preceding_variables)
        preceding_variables += table.variables
    return operands


def network(tables: Iterable[Distribution | Conditional]) -> Distribution:
    """Compose conditional and plain tables in topological order, each after its parents.

    The given order is kept where possible. A plain table comes after the conditional tables of its
    variables.

    Raises:
        InputError: A parent has no table, a variable has two, or the tables form a cycle.
    """
    if isinstance(tables, Table | Mapping) or not isinstance(tables, Iterable):
        raise InputError(f"`tables` must be a list of tables, not a {type(tables).__name__}.")
    table_list = list(tables)
    if not table_list:
        raise InputError("`tables` is empty, and a network needs at least one table.")
    check_distributions(*(table for table in table_list if not isinstance(table, Conditional)))
    order = sort_network_tables([get_table_scope(table) for table in table_list])
    ordered = [table_list[i] for i in order]
    return reduce(rshift, ordered[1:], _to_operands(*ordered)[0])
