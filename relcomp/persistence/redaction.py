"""Redaction: rewrites a model so that it holds no rows, labels or variables that it excludes.

A term that hides variables or excludes rows becomes a perfect sequence (Jirousek 1997). Each table
of that sequence is a marginal of the term, so the tables disclose nothing beyond the term itself.
A fitted term stays factorised (see `absorption`). Each term's metadata determines which of its
labels and reports are retained. Replicate weights, which reveal clusters, are always removed, and
so are recipes, which refer to the sources.
"""

from collections.abc import Callable, Iterable, Sequence
from copy import replace
from typing import Any

import numpy as np

from relcomp.bounding.origins import OriginClassifier, add_origin
from relcomp.engine.engine import Engine
from relcomp.engine.materialization import materialize_factor, materialize_step
from relcomp.errors import TooLargeError, format_list
from relcomp.expressions.expression import Composition
from relcomp.hints import Option
from relcomp.inference.marginal_planning import build_marginal_tables
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.conditional_terms import find_smoothed_variables
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import build_sequence, build_table_term
from relcomp.model.provenance import is_unconditioned
from relcomp.model.recipes import has_design
from relcomp.model.term_metadata import Provenance, TermMetadata
from relcomp.model.terms import TableTerm, Term
from relcomp.model.trampoline import Recursive, run_trampoline
from relcomp.persistence.absorption import absorb_multipliers
from relcomp.persistence.node_tables import rename_columns
from relcomp.persistence.redaction_limits import check_redaction_size
from relcomp.sequences.sequence_rewriting import to_table_sequence
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query, recode_factor
from relcomp.sql.steps import Step, StoredTable

# Maps a step with one column of distinct codes to a domain that has only their labels.
type DomainRestrictor = Callable[[Engine, Step], Domain]


def restrict_local_domain(engine: Engine, codes: Step) -> Domain:
    """Return the domain of the labels of `codes`, which must be in this process."""
    return codes.columns[0].domain.select_codes(np.sort(engine.fetch_rows(codes)[0].to_numpy()))


def select_used_labels(codes: Step) -> Step:
    """Select the rows (code, label) for a step that has one column of distinct codes."""
    (column,) = codes.columns
    return build_query(
        "used_labels",
        t"SELECT d.code, d.label FROM {codes} AS c "
        t"JOIN {build_label_table(column.domain)} AS d ON d.code = c.{column.sql_name}",
    )


def redact_model(model: Model, restrict_domain: DomainRestrictor = restrict_local_domain) -> Model:
    """Return a valid model with the same expression, and each term's value and total unchanged.

    Raises:
        TooLargeError: Removing the excluded data would exceed the size limits.
    """
    redacted = run_trampoline(_Redactor(model.engine, restrict_domain).redact_model(model))
    if not has_design(model):
        return redacted
    # Without the flag, the result would count as exact when it is composed with another survey.
    flagged_terms = {
        term: replace(term, metadata=replace(term.metadata, has_omitted_replicates=True))
        for term in redacted.terms
    }
    return replace(redacted, terms=tuple(flagged_terms[term] for term in redacted.terms))


class _Redactor:
    def __init__(self, engine: Engine, restrict_domain: DomainRestrictor) -> None:
        self._engine, self._restrict_domain = engine, restrict_domain
        self._redacted_terms: dict[Term, Term] = {}

    def redact_model(self, model: Model) -> Recursive[Model]:
        reachable_terms = _remove_unreachable_rows(model)
        for term in reachable_terms:
            if term not in self._redacted_terms:
                self._redacted_terms[term] = yield self._redact_term(term)
        terms = tuple(self._redacted_terms[term] for term in reachable_terms)
        return replace(
            model, schema=_build_schema(self._engine, model.variables, terms), terms=terms
        )

    def _redact_term(self, term: Term) -> Recursive[Term]:
        if isinstance(term, TableTerm):
            if term.replicates or term.recipe:
                term = replace(term, replicates=None, recipe=None)
            step, provenance = term.table.step, term.metadata.provenance
            is_stored = isinstance(step, StoredTable) and step.has_exact_cardinalities
            if is_stored and provenance is Provenance.UNCONDITIONED:
                return term
            return self._redact_table_term(term)
        assert isinstance(term, DerivedTerm)
        try:
            rewritten = self._rewrite_term(term) if self._has_excluded_data(term) else None
        except TooLargeError as error:
            hidden = [v for v in term.base.variables if v not in term.domains]
            raise _build_size_error(term.domains, hidden) from error
        base, weights = rewritten or ((yield self.redact_model(term.base)), term.weights)
        metadata = term.metadata.redact(term.domains)
        if rewritten and not metadata.fit:
            base, metadata = _mark_origins(term, base, metadata)
        return replace(
            term,
            base=base,
            domains=base.schema.select_domains(term.domains),
            evidence={},
            recipe=None,
            weights=tuple(
                self._detach_table(self._restrict_to_used_labels(factor)) for factor in weights
            ),
            metadata=metadata,
        )

    def _redact_table_term(self, term: TableTerm) -> TableTerm:
        """Return `term` with stored tables that do not refer to their sources."""
        table, domains = term.table, term.domains
        if term.metadata.provenance is not Provenance.UNCONDITIONED:
            table = self._restrict_to_used_labels(table)
            domains = {v: (table.scope[v].domain,) for v in domains}
        table_domains = {v: column.domain for v, column in table.scope.items()}
        conditionals = {
            given: self._detach_table(recode_factor(factor, table_domains))
            for given, factor in term.conditionals.items()
            if isinstance(factor.step, StoredTable)
        }
        table = self._detach_table(table)
        metadata = term.metadata.redact(domains)
        return replace(
            term, table=table, domains=domains, conditionals=conditionals, metadata=metadata
        )

    def _has_excluded_data(self, term: DerivedTerm) -> bool:
        """Return whether the base and weights of `term` hold data that its value excludes."""
        if term.metadata.prior is not None:
            # A smoothed term's hidden variables only index the rows of its own table.
            return False
        if term.evidence or term.metadata.parents or len(term.domains) < len(term.base.variables):
            return True
        if not term.weights:
            return False
        if any(
            variable not in term.domains for weight in term.weights for variable in weight.scope
        ):
            return True
        factors, _ = queries.factorize_marginal(term.base, set(term.conditioned_variables))
        row_count = queries.count_rows(self._engine, factors)
        retained_count = queries.count_rows(self._engine, [*factors, *term.weights])
        return retained_count < row_count or row_count >= queries.MAX_EXACT_COUNT

    def _rewrite_term(self, term: DerivedTerm) -> tuple[Model, Sequence[Factor]]:
        """Return a base and weights for `term` that depend only on its value."""
        model = Model.from_term(self._engine, term)
        has_all_labels = is_unconditioned(model)
        if term.metadata.fit:
            tables, weights = absorb_multipliers(self._engine, term)
        else:
            tables = _compute_sequence_tables(model, must_be_perfect=not has_all_labels)
            weights = []
        domains = model.schema.get_output_domains()
        tables = [
            materialize_factor(self._engine, recode_factor(table, domains)) for table in tables
        ]
        if not has_all_labels:
            # Each table has the support of a marginal, and so all the labels that occur.
            tables_by_variable = {str(v): table for table in tables for v in table.scope}
            domains = {
                v: self._find_used_domain(table, v) for v, table in tables_by_variable.items()
            }
        known_domains = term.domains if has_all_labels else {v: (domains[v],) for v in term.domains}
        schema, terms = Schema.from_domains(self._engine, known_domains), []
        # A label that evidence excluded is removed, and must not be treated as an unseen label.
        smoothed = frozenset(
            v for v in find_smoothed_variables(model) if domains[v].size == term.domains[v][0].size
        )
        for table in tables:
            detached = self._detach_table(recode_factor(table, domains))
            table_term = TableTerm.from_factor(
                detached, domains=schema.select_domains(table.variables)
            )
            metadata = TermMetadata(
                provenance=Provenance.UNCONDITIONED,
                smoothed_variables=smoothed.intersection(table_term.domains),
            )
            terms.append(replace(table_term, metadata=metadata))
        return build_sequence(schema, terms, queries.compute_total(model), valid=True), weights

    def _restrict_to_used_labels(self, table: Factor) -> Factor:
        """Recode `table` to domains that have only the labels of its rows."""
        stored = materialize_factor(self._engine, join_factors([table._replace(power=1)]))
        used_domains = {v: self._find_used_domain(stored, v) for v in stored.scope}
        return recode_factor(stored, used_domains)._replace(power=table.power)

    def _find_used_domain(self, table: Factor, variable: Any) -> Domain:
        column = table.scope[variable]
        if table.step.is_full:
            return column.domain
        select = t"SELECT DISTINCT {column.sql_name} FROM {table.step}"
        return self._restrict_domain(self._engine, build_query("codes", select, columns=[column]))

    def _detach_table(self, table: Factor) -> Factor:
        """Store `table` with column names and weight bounds that depend only on its own rows."""
        step, weight = table.step, table.step.weight
        columns = rename_columns(step.columns, [str(variable) for variable in table.variables])
        pairs = zip(step.column_names, columns, strict=True)
        selected = [f"{old_name} AS {column.sql_name}" for old_name, column in pairs]
        select = t"SELECT {[*selected, weight.column if weight else '1 AS one']} FROM {step}"
        query = build_query("saved", select, columns=columns, weight=weight)
        stored = materialize_step(self._engine, query)
        if weight:
            log_weight = weight.build_log_sql()
            select = t"SELECT min({log_weight}) AS low, max({log_weight}) AS high FROM {stored}"
            (bounds,) = self._engine.fetch_rows(build_query("bounds", select)).to_pylist()
            stored = replace(stored, weight=weight._replace(**bounds))
        return table._replace(step=stored)


def _mark_origins(
    term: DerivedTerm, base: Model, metadata: TermMetadata
) -> tuple[Model, TermMetadata]:
    """Record which tables of `base`, the rewriting of `term`, its source tables determine."""
    model = term.base if term.metadata.parents else Model.from_term(base.engine, term)
    classifier = OriginClassifier(model)
    terms = tuple(add_origin(t, classifier.classify_marginal(t.domains)) for t in base.terms)
    repairs = metadata.repairs and replace(metadata.repairs, scopes=())
    metadata = replace(metadata, origin=classifier.model_origin, repairs=repairs)
    return replace(base, terms=terms), metadata


def _remove_unreachable_rows(model: Model) -> list[Term]:
    """Return the terms, with a marginal in place of each right operand that has unreachable rows.

    The marginal is that of the operand's composition. It has only the rows that the left operand
    reaches, and leaves the value of the composition unchanged.
    """
    terms, compositions_by_start = list(model.terms), dict[int, list[Composition]]()
    for composition in model.expression.compositions:
        is_leaf = composition.stop - composition.middle == 1
        if (
            is_leaf
            and terms[composition.middle].metadata.provenance is Provenance.HAS_UNREACHABLE_ROWS
        ):
            compositions_by_start.setdefault(composition.start, []).append(composition)
    for start, compositions in compositions_by_start.items():
        # Later operands change no earlier marginal, so the outermost composition gives them all.
        node, *_, stop, _ = compositions[-1]
        subterms = model.terms[start:stop]
        schema = _build_schema(
            model.engine, [v for term in subterms for v in term.domains], subterms
        )
        scopes = [list(terms[composition.middle].domains) for composition in compositions]
        try:
            tables = check_redaction_size(
                build_marginal_tables(Model(schema, node, subterms), scopes)
            )
        except TooLargeError as error:
            raise _build_size_error(model.variables, []) from error
        for composition, table in zip(compositions, tables, strict=True):
            origin = terms[composition.middle].metadata.origin
            terms[composition.middle] = add_origin(build_table_term(table, schema, 1.0), origin)
    return terms


def _build_schema(engine: Engine, variables: Iterable[str], terms: Iterable[Term]) -> Schema:
    domains_by_variable: dict[str, dict[Domain, None]] = {variable: {} for variable in variables}
    for term in terms:
        for variable, domains in term.domains.items():
            domains_by_variable[variable] |= dict.fromkeys(domains)
    return Schema.from_domains(
        engine, {variable: tuple(domains) for variable, domains in domains_by_variable.items()}
    )


def _build_size_error(variables: Iterable[str], hidden: Sequence[str]) -> TooLargeError:
    excluded = format_list(hidden) if hidden else "the rows that it excludes"
    return TooLargeError(
        f"Cannot save the distribution of {format_list(variables)} without {excluded}: the "
        "required table is too large.",
        "Save a marginal on fewer variables.",
        t"Or pass {Option('keep_sources', 'True')} to store its source tables, including all the "
        t"data that it excludes.",
    )


def _compute_sequence_tables(model: Model, *, must_be_perfect: bool) -> list[Factor]:
    """Return the tables of a sequence equal to `model`, preferably its marginals.

    If the marginals exceed the size limits, `must_be_perfect` decides whether that raises.
    """
    terms = [term for term in to_table_sequence(model).terms if isinstance(term, TableTerm)]
    tables = check_redaction_size([term.table for term in terms])
    if len(terms) <= 1:
        return tables
    try:
        scopes = [list(term.domains) for term in terms]
        return check_redaction_size(build_marginal_tables(model, scopes))
    except TooLargeError:
        if must_be_perfect:
            raise
        return tables
