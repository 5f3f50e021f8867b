"""The model of one replicate: its survey tables are substituted, and its recipes are replayed."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from copy import replace

import numpy as np

from relcomp.engine.progress import show_progress
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import InputError, RelcompError
from relcomp.model.derived_terms import DerivedTerm, divide_by_parents
from relcomp.model.model import Model
from relcomp.model.recipes import list_nested_terms, list_survey_tables
from relcomp.model.renaming import rename_model
from relcomp.model.terms import Recipe, TableTerm, Term
from relcomp.model.trampoline import Recursive, run_trampoline
from relcomp.sql.steps import LogBounds
from relcomp.uncertainty.schemes import ReplicateScheme, group_schemes

# The ε of the package's docstring. It is far below the rounding error of a nonzero weight.
MAIN_WEIGHT_SHARE = 1e-20

# The schemes of the tables that come from one survey.
type Survey = Sequence[ReplicateScheme]


def list_surveys(model: Model) -> Sequence[Survey]:
    """Return the independent surveys of `model`. Raise if any replicates were lost."""
    for term in list_nested_terms(model):
        if term.metadata.has_omitted_replicates:
            raise InputError(
                "This model was saved or pickled without its replicate weights, which reveal "
                "clusters, so its sampling error is unknown.",
                "Save it with keep_sources=True, or load the records again with `design`.",
                "Even then, they are lost by `do`, by a rewrite such as `to_sequence`, "
                "and by `reweight` to sampled margins. Save their inputs instead.",
            )
        if term.recipe and not term.recipe.rebuild:
            raise InputError(
                f"Replicate weights do not pass through `{term.recipe.operation}`, so the sampling "
                "error of its result is unknown.",
                f"Call `estimate_errors` on the model before `{term.recipe.operation}`, with a "
                "function that applies it and returns a number.",
            )
    schemes = [table.replicates.scheme for table in list_survey_tables(model) if table.replicates]
    if not schemes:
        raise InputError(
            "No table of this model has a survey design, so its sampling error is unknown.",
            "Load the records with rc.distribution(..., design=rc.SurveyDesign(...)). Without "
            "arguments, rc.SurveyDesign() declares a simple random sample.",
        )
    return group_schemes(schemes)


def map_replicate_models[T](
    function: Callable[[Model], T], model: Model, surveys: Sequence[Survey]
) -> Iterator[tuple[ReplicateScheme, slice, T]]:
    """Yield each replicate of each survey, and `function` of its model. `model` must be valid."""
    replicate_count = sum(survey[0].replicate_count for survey in surveys)
    with show_progress("Evaluating replicates", replicate_count) as progress_bar:
        for survey in surveys:
            for index in range(survey[0].replicate_count):
                try:
                    builder = _ReplicateBuilder(survey, index)
                    result = function(run_trampoline(builder.build_model(model, is_signed=True)))
                except RelcompError as error:
                    raise InputError(
                        f"The result is defined for the full sample, but not for replicate "
                        f"{index + 1} of {survey[0].replicate_count}. {error.reason}",
                        *error.hints,
                    ) from error
                yield survey[0], slice(index, index + 1), result
                progress_bar.update()


class _ReplicateBuilder:
    """Builds replicate `index` of the tables of `schemes`. Other tables keep their main weights.

    Fits and rewrites take logarithms, so their inputs have 0 in place of a negative weight.
    `is_signed` is false for those.
    """

    def __init__(self, schemes: Collection[ReplicateScheme], index: int) -> None:
        self._schemes, self._index = schemes, index
        self._terms: dict[tuple[Term, bool], Term] = {}
        self._rebuilt_models: dict[object, Model] = {}

    def build_model(self, model: Model, *, is_signed: bool) -> Recursive[Model]:
        """Return the replicate of `model`, or `model` itself if the schemes do not affect it."""
        for term in model.terms:
            if (term, is_signed) not in self._terms:
                self._terms[term, is_signed] = yield self._build_term(model, term, is_signed)
        terms = tuple(self._terms[term, is_signed] for term in model.terms)
        # The supports are unchanged, so the cached validities still hold.
        return model if terms == model.terms else replace(model, terms=terms)

    def _build_term(self, model: Model, term: Term, is_signed: bool) -> Recursive[Term]:
        if term.recipe:
            return (yield self._replay_recipe(term, term.recipe, is_signed))  # type: ignore[no-any-return]
        if isinstance(term, TableTerm):
            return self._substitute_weights(model, term, is_signed)
        assert isinstance(term, DerivedTerm)
        base = yield self.build_model(term.base, is_signed=is_signed)
        if base is term.base:
            return term
        if term.metadata.parents:
            return divide_by_parents(base, term.metadata.parents).terms[0]
        replicate = replace(term, base=base)
        replicate.cache.is_possible = term.cache.is_possible
        return replicate

    def _replay_recipe(self, term: Term, recipe: Recipe, is_signed: bool) -> Recursive[Term]:
        assert recipe.rebuild is not None
        inputs, is_signed = [], is_signed and recipe.is_lazy
        for source in recipe.inputs:
            inputs.append((yield self.build_model(source, is_signed=is_signed)))
        if tuple(inputs) == recipe.inputs:
            return term
        if (key := (recipe.rebuild, recipe.inputs, is_signed)) not in self._rebuilt_models:
            self._rebuilt_models[key] = recipe.rebuild(*inputs)
        rebuilt = self._rebuilt_models[key]
        terms = rebuilt.terms[recipe.term_index : recipe.term_index + 1]
        if not terms or set(terms[0].domains) != set(recipe.variables):
            raise InputError(
                f"`{recipe.operation}` gives it other tables than the full sample.",
                f"Call `estimate_errors` on the model before `{recipe.operation}`.",
            )
        names = dict(zip(recipe.variables, term.domains, strict=True))
        return rename_model(Model.from_term(rebuilt.engine, terms[0]), names).terms[0]

    def _substitute_weights(self, model: Model, term: TableTerm, is_signed: bool) -> TableTerm:
        source = term.replicates
        if source is None or source.scheme not in self._schemes:
            return term
        (weights,) = source.fetch_batch(slice(self._index, self._index + 1))
        weights = weights if is_signed else np.maximum(weights, 0)
        weights = weights + MAIN_WEIGHT_SHARE * source.main_weights
        rows = slice(None) if weights.all() else np.flatnonzero(weights)
        if not (total := float(weights.sum())) > 0:
            raise InputError(f"Its weights have the total {total:g}, which must be positive.")
        p = weights[rows] / total
        magnitudes = np.abs(p)
        bounds = LogBounds(math.log(magnitudes.min()), math.log(max(magnitudes.max(), 1)))
        columns = {
            variable: (column.domain, codes[rows])
            for (variable, column), codes in zip(
                term.table.scope.items(), source.codes, strict=True
            )
        }
        table = build_factor_from_arrays(model.engine, "replicate", columns, {"p": p}, bounds)
        return replace(
            term,
            table=table,
            total=total,
            conditionals={},
            replicates=None,
            has_negative_weights=bool(p.min() < 0),
        )
