"""Tracking which survey tables a model depends on.

A lazy operation keeps its operands' terms, so their replicate weights stay reachable. An operation
that computes new tables must call `attach_recipe`, or its result would count as exact.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from itertools import starmap
from typing import Any

from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model
from relcomp.model.terms import Recipe, TableTerm, Term


def list_submodels(*models: Model) -> list[Model]:
    """Return `models`, and every model that one of their terms is derived or computed from."""
    submodels, seen = list(models), set(models)
    for model in submodels:
        for term in model.terms:
            bases = [term.base] if isinstance(term, DerivedTerm) else []
            sources = [
                m for m in (*bases, *(term.recipe.inputs if term.recipe else ())) if m not in seen
            ]
            seen.update(sources)
            submodels += sources
    return submodels


def list_nested_terms(*models: Model) -> list[Term]:
    """Return the distinct terms of `list_submodels`."""
    return list(dict.fromkeys(term for model in list_submodels(*models) for term in model.terms))


def list_survey_tables(model: Model) -> list[TableTerm]:
    """Return the tables with replicate weights that `model` depends on, at any depth."""
    tables = (term for term in list_nested_terms(model) if isinstance(term, TableTerm))
    return list(filter(_is_survey_table, tables))


def has_design(*models: Model) -> bool:
    """Return whether one of `models` depends on a survey, even one whose replicates are omitted."""
    return any(
        _is_survey_table(term) or term.metadata.has_omitted_replicates
        for term in list_nested_terms(*models)
    )


def _is_survey_table(term: Term) -> bool:
    return isinstance(term, TableTerm) and term.replicates is not None and not term.recipe


def has_negative_weights(*models: Model) -> bool:
    """Return whether one of `models` is a replicate that has a negative weight."""
    return any(
        isinstance(t, TableTerm) and t.has_negative_weights for t in list_nested_terms(*models)
    )


def assumes_independence(model: Model) -> bool:
    """Return whether a composition at any depth joins variables that no operand has together.

    The function that `derive` composes is known, and so assumes nothing.
    """
    for submodel in list_submodels(model):
        for node, _, middle, stop, shared in submodel.expression.compositions:
            assert node.left is not None
            assert node.right is not None
            is_function = stop - middle == 1 and (submodel.terms[middle].name or "").startswith(
                "derive("
            )
            if shared < node.left.frame and shared < node.right.frame and not is_function:
                return True
    return False


def attach_recipe(
    result: Model,
    operation: str,
    inputs: Sequence[Model],
    rebuild: Callable[..., Model] | None = None,
    *,
    is_lazy: bool = False,
    get_arguments: Callable[[], Mapping[str, Any]] | None = None,
) -> Model:
    """Return `result`, in which each new term records that `operation` computed it from `inputs`.

    If no input has a design, `result` is returned as it is. The arguments are as in `Recipe`.
    """
    input_terms = {term for model in inputs for term in model.terms}
    if input_terms.issuperset(result.terms) or not has_design(*inputs):
        return result

    def mark_term(index: int, term: Term) -> Term:
        if term in input_terms:
            return term
        recipe = Recipe(
            operation, tuple(inputs), rebuild, index, tuple(term.domains), is_lazy, get_arguments
        )
        marked = replace(term, recipe=recipe)
        marked.cache.inherit_from(term.cache)
        return marked

    return replace(result, terms=tuple(starmap(mark_term, enumerate(result.terms))))
