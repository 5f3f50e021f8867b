"""Converts a valid model to a Bayesian network, through an equal sequence of tables.

The chain rule splits each table. A new variable's parents are the table's shared variables, and
then the new variables that precede it (Malvestuto 2016, section 6).
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from relcomp.engine.engine import Engine
from relcomp.errors import InputError, TooLargeError
from relcomp.inference.posterior_marginals import compute_variable_marginals
from relcomp.labels.domain import Codes, Domain, Ordering
from relcomp.model.conditional_terms import find_smoothed_variables
from relcomp.model.model import Model
from relcomp.model.provenance import is_unconditioned
from relcomp.model.term_metadata import Origin
from relcomp.model.terms import TableTerm
from relcomp.networks.dense_network import Family, Network, Probabilities, check_network_size
from relcomp.sequences.sequence_rewriting import to_table_sequence
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import get_weight_bounds, normalize_factor, recode_factor
from relcomp.sql.output import Output, OutputField

if TYPE_CHECKING:
    import networkx as nx


def _iter_families(model: Model) -> Iterator[tuple[str, list[str], TableTerm]]:
    """Yield each variable, its parents and the term that introduces it, in topological order."""
    seen: set[str] = set()
    for term in to_table_sequence(model).terms:
        assert isinstance(term, TableTerm)
        parents = [variable for variable in term.domains if variable in seen]
        for variable in term.domains:
            if variable not in seen:
                yield variable, list(parents), term
                parents.append(variable)
                seen.add(variable)


def build_dag(model: Model) -> nx.DiGraph[str]:
    """Return the graph of a valid model's network, without computing its tables."""
    import networkx as nx

    dag: nx.DiGraph[str] = nx.DiGraph()
    dag.add_nodes_from(model.variables)
    for child, parents, _ in _iter_families(model):
        dag.add_edges_from((parent, child) for parent in parents)
    return dag


def build_network(model: Model) -> Network:
    """Return a valid model's network. An impossible parent configuration gets a uniform row."""
    if not model.variables:
        raise InputError("A network needs at least one variable, and this distribution has none.")
    domains, families = model.schema.get_output_domains(), list(_iter_families(model))
    state_codes = _find_state_codes(model, {child: term for child, _, term in families})
    check_network_size(
        {child: [len(state_codes[v]) for v in (*parents, child)] for child, parents, _ in families}
    )
    network = {}
    for child, parents, term in families:
        family = {variable: domains[variable] for variable in (*parents, child)}
        table = _build_dense_table(
            model.engine, _build_conditional(term, child, parents), family, state_codes
        )
        labels = domains[child].get_labels(0, int(state_codes[child][-1]) + 1)
        network[child] = Family([labels[code] for code in state_codes[child]], parents, table)
    return {variable: network[variable] for variable in model.variables}


def _find_state_codes(model: Model, terms: Mapping[str, TableTerm]) -> dict[str, Codes]:
    """Return the codes of each variable's labels that have positive probability.

    `terms` has the term that introduces each variable. An unconditioned model also keeps its
    declared states, and keeps all its labels if inference is intractable.
    """
    domains = model.schema.get_output_domains()
    has_all_labels = is_unconditioned(model)
    smoothed = find_smoothed_variables(model)
    unverified_variables = [
        variable
        for variable, term in terms.items()
        if not (
            has_all_labels
            and (domains[variable].ordering is Ordering.DECLARED or variable in smoothed)
        )
        and not (term.table.step.is_full and term.table.scope[variable].domain is domains[variable])
    ]
    states = {v: np.arange(domain.size, dtype=np.int32) for v, domain in domains.items()}
    try:
        origins = dict.fromkeys(unverified_variables, Origin.COMPUTED)
        marginals_by_variable = compute_variable_marginals(model, origins)
    except TooLargeError:
        if has_all_labels:
            return states
        raise
    for variable, marginal in marginals_by_variable.items():
        (term,) = marginal.terms
        assert isinstance(term, TableTerm)
        codes, _ = _fetch_columns(model.engine, term.table, {variable: domains[variable]})
        states[variable] = np.sort(codes)
    return states


def _build_conditional(term: TableTerm, child: str, parents: Sequence[str]) -> Factor:
    if len(term.domains) == len(parents) + 1 and frozenset(parents) in term.conditionals:
        return term.conditionals[frozenset(parents)]
    return normalize_factor(join_factors([term.table], [*parents, child]), parents)


def _fetch_columns(
    engine: Engine, table: Factor, domains: Mapping[str, Domain]
) -> list[NDArray[Any]]:
    """Return the code columns of `table`, recoded to `domains`, and then its weights."""
    rows = recode_factor(table, domains)
    names = [
        *(rows.scope[variable].sql_name for variable in domains),
        get_weight_bounds(rows).build_linear_sql(),
    ]
    output = Output(rows.step, tuple(OutputField(name, name) for name in names))
    return [column.to_numpy() for column in engine.fetch_rows(output.select_codes()).columns]


def _build_dense_table(
    engine: Engine,
    conditional: Factor,
    domains: Mapping[str, Domain],
    state_codes: Mapping[str, Codes],
) -> Probabilities:
    *columns, p = _fetch_columns(engine, conditional, domains)
    cell_indices, is_retained, cell_count = np.zeros(len(p), np.int64), np.ones(len(p), bool), 1
    for (variable, domain), codes in zip(domains.items(), columns, strict=True):
        state_count = len(state_codes[variable])
        state_indices = np.full(domain.size, -1)
        state_indices[state_codes[variable]] = np.arange(state_count)
        is_retained &= state_indices[codes] >= 0
        cell_indices = cell_indices * state_count + state_indices[codes]
        cell_count *= state_count
    table = np.zeros((cell_count // state_count, state_count))
    table.flat[cell_indices[is_retained]] = p[is_retained]
    # Only a row of an impossible parent configuration can be absent or incomplete.
    table[table.sum(axis=1) < 1 - 1e-9] = 1 / state_count
    return table
