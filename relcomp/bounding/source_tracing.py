"""Tracing a model back to its source tables, so that no assumption is taken for a fact.

- A marginal keeps the sources of its base, whose other variables become hidden.
- Evidence conditions the whole model, also where it was applied to a left operand. Later tables
  describe the whole population, and need not hold within the evidence.
- A right operand that is a model counts as the sequence of its tables, starting from one that has
  all the shared variables. It may be conditioned only on those variables.
- A fit is its margins, its controls at their fitted values, and its support.

Where these rules do not apply, the source carries the error that a query on it raises.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

from relcomp.bounding.sources import (
    Role,
    Source,
    build_join_tree,
    build_source_tables,
    is_acyclic,
    prune_sources,
)
from relcomp.errors import InputError, format_list
from relcomp.expressions.running_intersection import compute_boundaries
from relcomp.fitting.fit_metadata import FitMetadata
from relcomp.fusion.composition_repair import DROPPED
from relcomp.hints import Option
from relcomp.model import queries
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.factor_product import Evidence, drop_weights, intersect_evidence
from relcomp.model.model import Model
from relcomp.model.renaming import NameMapping, allocate_name, rename_model
from relcomp.model.term_metadata import Origin, RepairMetadata, rename_keys
from relcomp.model.terms import Term
from relcomp.model.trampoline import Recursive, run_trampoline
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors

# A model that nests copies of itself has exponentially many sources.
MAX_TRACED_TERMS = 20_000
ESTIMATED = Origin.REPAIRED | Origin.SMOOTHED | Origin.LEARNT | Origin.ADJUSTED

_OWN_TABLE_HINT = (
    "If the operand does describe the whole population, load it as a table of its own, with "
    "rc.distribution(operand.to_pandas())."
)


@dataclass
class Trace:
    """The `sources` of a model, which is their distribution times `weights`, given `evidence`.

    `has_lost_evidence` is set if the sources were conditioned already, by evidence that is gone.
    `has_fit` is set if the model contains a fit, and so may differ from the sources' composition.
    """

    sources: list[Source]
    evidence: Evidence = field(default_factory=dict)
    weights: tuple[Factor, ...] = ()
    has_lost_evidence: bool = False
    has_fit: bool = False

    @property
    def conditioned_variables(self) -> list[str]:
        scopes = [self.evidence, *(factor.scope for factor in self.weights)]
        return list(dict.fromkeys(str(variable) for scope in scopes for variable in scope))


def trace_sources(model: Model) -> Trace:
    """Return the sources of `model`, without running a query."""
    return run_trampoline(_Tracer(model).trace_model(model))


def order_as_sequence(sources: Sequence[Source], root: Collection[str] = ()) -> list[Source] | None:
    """Order pruned `sources` so that they are equivalent to a sequence; None if no order is.

    The first table has all the variables `root`.
    """
    margins = [source for source in sources if source.role is Role.MARGIN]
    conditionals = [source for source in sources if source.role is Role.CONDITIONAL]
    first = next((i for i, source in enumerate(margins) if set(root) <= set(source.scope)), None)
    scopes = [source.scope for source in margins]
    if first is None or len(margins) + len(conditionals) < len(sources) or not is_acyclic(scopes):
        return None
    return [*(margins[index] for index in build_join_tree(scopes, first)), *conditionals]


class _Tracer:
    def __init__(self, model: Model) -> None:
        self._engine, self._term_count = model.engine, 0
        self._used_names = set(model.schema.variables_by_folded_name)

    def trace_model(self, model: Model) -> Recursive[Trace]:
        traces: list[Trace] = []
        for term in model.terms:
            trace = yield self._trace_term(term)
            _apply_origin(trace, term.metadata.origin)
            traces.append(trace)
        for _, start, middle, stop, shared in model.expression.compositions:
            left, visible = traces[start], {v for t in model.terms[middle:stop] for v in t.domains}
            sources = self._condition_operand(traces[middle], shared, visible)
            is_conditioned = bool(left.evidence or left.weights)
            for source in sources:
                source.may_lack_rows |= is_conditioned
                if left.has_lost_evidence:
                    source.refusal = _build_lost_evidence_error()
            left.sources += sources
            left.has_fit |= traces[middle].has_fit
        return traces[0]

    def _trace_term(self, term: Term) -> Recursive[Trace]:
        self._term_count += 1
        metadata = term.metadata
        if not isinstance(term, DerivedTerm) or metadata.prior is not None:
            trace = Trace([self._build_term_source(term, term.domains)])
            if metadata.prior is not None:
                _apply_origin(trace, Origin.SMOOTHED)
            return trace
        if isinstance(metadata.fit, FitMetadata):
            return Trace(self._list_fit_sources(term, metadata.fit), has_fit=True)
        if self._term_count > MAX_TRACED_TERMS:
            source = self._build_term_source(term, term.domains)
            source.refusal = InputError(
                f"Bounds are limited to models that nest at most {MAX_TRACED_TERMS:,} tables."
            )
            return Trace([source])
        hidden = [v for v in term.base.variables if v not in term.domains]
        allocated = {v: allocate_name(v, self._used_names) for v in hidden}
        names: NameMapping = {old: new for old, new in allocated.items() if old != new}
        base = rename_model(term.base, names) if names else term.base
        if metadata.repairs and metadata.repairs.scopes:
            trace = Trace(_list_repaired_sources(base, metadata.repairs.rename(names)))
            # The left operand may have been a fit.
            trace.has_fit = len(trace.sources) > 2
        else:
            trace = yield self.trace_model(base)
        trace.evidence = intersect_evidence(trace.evidence, rename_keys(term.evidence, names))
        trace.weights += tuple(factor.rename(names) for factor in term.weights)
        return trace

    def _build_term_source(self, term: Term, scope: Iterable[str]) -> Source:
        def build_table(variables: Sequence[str]) -> Factor:
            return _build_marginal(Model.from_term(self._engine, term), variables)

        return Source(Role.MARGIN, list(scope), build_table)

    def _list_fit_sources(self, term: Term, metadata: FitMetadata) -> list[Source]:
        """The fit's own marginals stand for its targets, so the constraints are consistent."""
        fit, report, sources = Model.from_term(self._engine, term), metadata.report, []
        for index, scope in enumerate(report.variables):
            control = entry.control if (entry := metadata.controls.get(index)) else None
            source = self._build_term_source(term, control.required_variables if control else scope)
            if control and control.is_redacted:
                source.role, source.scope = Role.CONTROL, []
                source.refusal = InputError(
                    "Bounds need the `members` of a control, which were left out when this fit was "
                    "saved or pickled.",
                    t"Save the fit with {Option('keep_sources', 'True')}.",
                )
            # A control that counts every row once is a margin.
            elif control and not (control.counts_records and report.free_rows[index:][:1] == (0,)):
                source.role, source.control, source.fit = Role.CONTROL, control, fit
            if control and control.sd.any():
                source.estimates = frozenset({(Origin.ADJUSTED, scope)})
            sources.append(source)
        margins = [source for source in sources if source.role is Role.MARGIN]
        # A control's share depends on the total, even if pruning drops the margin that sets it.
        if all(margin.estimates for margin in margins):
            for source in (s for s in sources if s.role is Role.CONTROL):
                source.estimates = source.estimates.union(*(m.estimates for m in margins))
        for factor in queries.factorize_marginal(fit, fit.variables)[0]:
            if factor.filters or not factor.step.is_full:
                build_table = partial(join_factors, [drop_weights(factor)])
                sources.append(Source(Role.SUPPORT, list(map(str, factor.scope)), build_table))
        # A dense start may be the only table that has a variable.
        covered = {variable for source in sources for variable in source.scope}
        for variable in (v for v in fit.variables if v not in covered):
            sources.append(Source(Role.SUPPORT, [variable], partial(_build_support, fit)))
        for source in sources:
            source.has_total = bool(margins)
            if max(report.errors) > report.tol:
                source.refusal = InputError(
                    "This fit has not converged, so no distribution is known to meet its margins.",
                    "Resolve the conflicts that its NotConvergedError lists, and fit again.",
                )
        return sources

    def _condition_operand(
        self, operand: Trace, shared: frozenset[str], visible: Collection[str]
    ) -> list[Source]:
        """Return the sources of a right operand, with their marginal on `shared` left free."""
        sources, refusal = operand.sources, None
        if unshared := [v for v in operand.conditioned_variables if v not in shared]:
            refusal = InputError(
                f"A right operand is conditioned on {format_list(unshared)}, which the tables "
                "before it lack, so it does not describe their population.",
                "Condition after composing, as in (f >> g).given(...).compute_bounds(...).",
                _OWN_TABLE_HINT,
            )
        elif operand.has_lost_evidence:
            refusal = _build_lost_evidence_error()
        if shared and (len(sources) > 1 or sources[0].role is not Role.MARGIN):
            sources = self._rewrite_operand(prune_sources(sources, visible), shared)
        elif shared:
            sources[0].role, sources[0].parents = Role.CONDITIONAL, shared
        for source in sources:
            source.refusal = refusal or source.refusal
        return sources

    def _rewrite_operand(self, sources: Sequence[Source], shared: frozenset[str]) -> list[Source]:
        if not (ordered := order_as_sequence(sources, shared)):
            scope = list(dict.fromkeys([*sorted(shared), *(v for s in sources for v in s.scope)]))
            refusal = InputError(
                f"A right operand is a model in which no table has all of "
                f"{format_list(sorted(shared))}, or a fit that is no sequence. Its conditional "
                "given those variables is therefore an assumption.",
                "Compose the source tables from the left, as in (f >> g >> h).compute_bounds(...), "
                "or use rc.fit_margins([f, g, h]).compute_bounds(...).",
            )
            return [
                Source(Role.CONDITIONAL, scope, sources[0].build_table, shared, refusal=refusal)
            ]
        build_tables = cache(partial(build_source_tables, self._engine, ordered, {}))

        def build_table(source: Source, variables: Sequence[str]) -> Factor:
            return join_factors([build_tables()[source]], variables)

        boundaries = compute_boundaries([shared, *(frozenset(s.scope) for s in ordered)])[1:]
        return [
            Source(
                Role.CONDITIONAL if parents else Role.MARGIN,
                list(source.scope),
                partial(build_table, source) if source.host else source.build_table,
                parents,
                may_lack_rows=source.may_lack_rows,
                estimates=source.estimates,
                refusal=source.refusal,
            )
            for source, parents in zip(ordered, boundaries, strict=True)
        ]


def _build_marginal(model: Model, variables: Sequence[str]) -> Factor:
    return join_factors([queries.build_marginal(model, variables)], variables)


def _build_support(model: Model, variables: Sequence[str]) -> Factor:
    return join_factors([drop_weights(_build_marginal(model, variables))])


def _list_repaired_sources(model: Model, repairs: RepairMetadata) -> list[Source]:
    """Return the marginals of a repaired `model` on the scopes of its tables, as a sequence."""
    boundaries = compute_boundaries(map(frozenset, repairs.scopes))
    sources = [
        Source(
            Role.CONDITIONAL if parents else Role.MARGIN,
            list(scope),
            partial(_build_marginal, model),
            parents,
        )
        for scope, parents in zip(repairs.scopes, boundaries, strict=True)
    ]
    _apply_origin(Trace(sources[0 if repairs.masses.get(DROPPED) else 1 :]), Origin.REPAIRED)
    return sources


def _apply_origin(trace: Trace, origin: Origin) -> None:
    if not origin:
        return
    trace.has_lost_evidence |= Origin.CONDITIONED in origin
    for source in trace.sources:
        if source.role is not Role.SUPPORT:
            source.estimates |= {(flag, tuple(source.scope)) for flag in origin & ESTIMATED}
        if Origin.COMPUTED in origin:
            source.refusal = InputError(
                f"The table of {format_list(source.scope)} was computed from a model whose source "
                "tables it does not keep, so it may rest on that model's assumptions.",
                "Call compute_bounds on the model of the source tables themselves, such as "
                "f >> g >> h or rc.fit_margins([f, g, h]).",
                t"A marginal or a conditioned model keeps its sources if it is saved with "
                t"{Option('keep_sources', 'True')}.",
            )


def _build_lost_evidence_error() -> InputError:
    return InputError(
        "An operand was conditioned before it was saved, fitted or rewritten, so it may not "
        "describe the population of the other tables.",
        t"Condition after composing, as in (f >> g).given(...).compute_bounds(...), or save the "
        t"operand with {Option('keep_sources', 'True')}.",
        _OWN_TABLE_HINT,
    )
