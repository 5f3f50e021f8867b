"""Recording the `Origin` of computed tables, which no longer refer to their sources."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from copy import replace

from relcomp.bounding.source_tracing import order_as_sequence, trace_sources
from relcomp.bounding.sources import Source, promote_conditionals, prune_sources
from relcomp.fitting.control_targets import Control
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model
from relcomp.model.term_metadata import NO_ORIGIN, Origin
from relcomp.model.terms import Term


class OriginClassifier:
    """Finds the origin of each marginal of `model`."""

    def __init__(self, model: Model) -> None:
        trace = trace_sources(model)
        self._index = promote_conditionals(trace.sources)
        self._conditioned_variables = trace.conditioned_variables
        is_conditioned = self._conditioned_variables or trace.has_lost_evidence
        self.model_origin = Origin.CONDITIONED if is_conditioned else NO_ORIGIN

    def classify_marginal(self, scope: Collection[str]) -> Origin:
        """Return the origin of the marginal on `scope`, apart from `model_origin`."""
        if not scope:
            return NO_ORIGIN
        margin = self._index.find_margin([*scope, *self._conditioned_variables])
        if not margin or margin.refusal:
            return Origin.COMPUTED
        return _unite_estimates([margin])


def classify_model(model: Model, scope: Collection[str] | None = None) -> Origin:
    """Return the origin of `model`, or of its marginal on `scope`, as one table."""
    classifier = OriginClassifier(model)
    variables = model.variables if scope is None else scope
    return classifier.model_origin | classifier.classify_marginal(variables)


def classify_copy(model: Model, names: Collection[str], rename: Mapping[str, str] | None) -> Origin:
    """Return the origin of a table loaded from `model`, whose variables `rename` made `names`."""
    return classify_model(model, [v for v in model.variables if (rename or {}).get(v, v) in names])


def add_origin[T: Term](term: T, origin: Origin) -> T:
    if origin in term.metadata.origin:
        return term
    marked = dataclasses.replace(
        term, metadata=replace(term.metadata, origin=term.metadata.origin | origin)
    )
    marked.cache.inherit_from(term.cache)
    return marked


def mark_model(model: Model, origin: Origin) -> Model:
    """Return `model` with `origin` added to each of its terms."""
    terms = tuple(add_origin(term, origin) for term in model.terms)
    return model if terms == model.terms else replace(model, terms=terms)


def mark_fit(fit: Model, targets: Sequence[Model | Control]) -> Model:
    """Return `fit` with the origins of its margins and controls."""
    for target in targets:
        origin = target.origin if isinstance(target, Control) else classify_model(target)
        fit = mark_model(fit, origin)
    return fit


def mark_learnt(model: Model) -> Model:
    terms = (add_origin(t, Origin.LEARNT) if t.metadata.prior is None else t for t in model.terms)
    return replace(model, terms=tuple(terms))


def mark_rewritten(result: Model, model: Model) -> Model:
    """Return `result`, whose new terms were computed from `model`, with their origins."""
    if result is model:
        return model
    classifier, original_terms = OriginClassifier(model), set(model.terms)
    terms = [
        t if t in original_terms else add_origin(t, classifier.classify_marginal(t.domains))
        for t in result.terms
    ]
    if result.terms[0] not in original_terms:
        terms[0] = add_origin(terms[0], classifier.model_origin)
    return replace(result, terms=tuple(terms))


def mark_repaired(repaired: Model, unrepaired: Model) -> Model:
    """Return `repaired` with the scopes of the tables that `unrepaired` composes."""
    (term,) = repaired.terms
    assert isinstance(term, DerivedTerm)
    assert term.metadata.repairs
    if term.base.terms == unrepaired.terms:
        return repaired
    trace = trace_sources(unrepaired)
    sources = order_as_sequence(prune_sources(trace.sources, repaired.variables))
    if (
        not sources
        or trace.conditioned_variables
        or trace.has_lost_evidence
        or any(s.refusal or not term.domains.keys() >= set(s.scope) for s in sources)
    ):
        return mark_model(repaired, Origin.COMPUTED)
    repairs = replace(term.metadata.repairs, scopes=tuple(tuple(s.scope) for s in sources))
    metadata = replace(term.metadata, repairs=repairs, origin=_unite_estimates(sources))
    return replace(repaired, terms=(replace(term, metadata=metadata),))


def _unite_estimates(sources: Sequence[Source]) -> Origin:
    return Origin(sum({flag.value for source in sources for flag, _ in source.estimates}))
