"""Likelihood evidence and interventions: the logic of `given_likelihood` and `do`."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from relcomp.api.validity_report import check_composable
from relcomp.errors import InputError
from relcomp.inference.intervention import apply_intervention, check_intervention
from relcomp.inference.likelihood_evidence import build_likelihood_factor
from relcomp.model import derived_terms
from relcomp.model.evidence_conditions import parse_evidence
from relcomp.model.model import Model
from relcomp.model.recipes import attach_recipe

if TYPE_CHECKING:
    from relcomp.api.database import Database


def condition_on_likelihoods(
    model: Model, likelihoods: Mapping[str, Any] | None, keyword_likelihoods: Mapping[str, Any]
) -> Model:
    """Multiply `model` by one likelihood factor for each entry of the two mappings."""
    if likelihoods is not None and not isinstance(likelihoods, Mapping):
        raise InputError(
            f"`likelihoods` must be a dict of variables, not a {type(likelihoods).__name__}.",
            "Write {'smoker': {'yes': 0.8, 'no': 0.1}}.",
        )
    factors = [
        build_likelihood_factor(model.schema, variable, weights_by_variable[variable])
        for weights_by_variable in (likelihoods or {}, keyword_likelihoods)
        for variable in model.schema.check_variables(weights_by_variable)
    ]
    return derived_terms.condition_model(model, {}, factors)


def intervene_on_model(
    database: Database, model: Model, evidence: object, labels: Mapping[str, Any]
) -> Model:
    """Return the model after the interventions, or `model` itself if there are none."""
    interventions = parse_evidence(model.schema, evidence, labels)
    check_intervention(model, interventions)
    if not interventions:
        return model
    intervene = partial(apply_intervention, assignments=interventions)
    return attach_recipe(intervene(check_composable(database, model)), "do", [model], intervene)
