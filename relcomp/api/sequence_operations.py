"""Rewriting a model as a sequence: the logic of `to_decomposable`, `eliminate` and `reorder`."""

from collections.abc import Callable, Iterable, Sequence
from numbers import Integral
from typing import TYPE_CHECKING

from relcomp.api.argument_checks import parse_tolerance
from relcomp.api.validity_report import check_valid
from relcomp.bounding.origins import mark_rewritten
from relcomp.errors import InputError, format_list
from relcomp.expressions.variable_names import parse_distinct_names
from relcomp.model.derived_terms import marginalize_model
from relcomp.model.model import Model, Schema
from relcomp.model.recipes import attach_recipe
from relcomp.sequences import reordering
from relcomp.sequences.sequence_rewriting import ensure_sequential, to_table_sequence

if TYPE_CHECKING:
    from relcomp.api.database import Database


def parse_cover(
    schema: Schema, cover: Iterable[Iterable[str]] | None
) -> list[tuple[str, ...]] | None:
    if cover is None:
        return None
    if isinstance(cover, str) or not isinstance(cover, Iterable):
        raise InputError(
            f"`cover` must be a list of lists, such as [['A', 'B'], ['B', 'C']], not {cover!r}."
        )
    return [schema.check_variables(parse_distinct_names(scope)) for scope in cover]


def rewrite_model(operation: str, rewrite: Callable[[Model], Model], model: Model) -> Model:
    """Return `rewrite(model)`, whose new tables record what bounds and standard errors need."""
    return attach_recipe(mark_rewritten(rewrite(model), model), operation, [model], rewrite)


def eliminate_variables(database: Database, model: Model, variables: Sequence[str]) -> Model:
    eliminated = set(model.schema.check_variables(variables))
    remaining = [variable for variable in model.variables if variable not in eliminated]
    marginal = marginalize_model(check_valid(database, model), remaining)
    return rewrite_model("eliminate", to_table_sequence, marginal)


def reorder_tables(model: Model, positions: Iterable[int], tol: float) -> Model:
    """Permute the tables of a valid `model`, after checking that `positions` is a permutation."""
    sequence = mark_rewritten(ensure_sequential(model), model)
    indices = list(range(len(sequence.terms)))
    order = list(positions) if isinstance(positions, Iterable) else [positions]
    if not all(isinstance(index, Integral) for index in order) or sorted(order) != indices:
        tables = "`tables`" if sequence is model else "`to_sequence().tables`"
        raise InputError(
            f"`positions` must list each position of {tables}, from 0 to {len(indices) - 1}, once."
            f" It has {format_list(order)}."
        )
    reordered = reordering.reorder_sequence(sequence, list(map(int, order)), parse_tolerance(tol))
    # The orders agree for the full sample, but need not for a replicate.
    return attach_recipe(reordered, "reorder", [model])
