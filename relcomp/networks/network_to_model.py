"""Converts a Bayesian network to a sequence that has one term for each variable.

A term is the variable's conditional table times the uniform distribution of its parents. It has
every parent configuration, so each composition is defined and needs no validity test.
"""

from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from relcomp.engine.engine import Engine
from relcomp.errors import InputError, format_list
from relcomp.io.readers import read_records
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.domain import STRING_DTYPE, Ordering, intern_domain, invert_permutation
from relcomp.labels.encoding import EncodedColumn, encode_column
from relcomp.lazy_imports import pd
from relcomp.model.conditional_terms import build_conditional_term
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import build_sequence
from relcomp.model.provenance import mark_unconditioned
from relcomp.model.terms import TableTerm
from relcomp.networks.dense_network import Network, Probabilities, sort_parents_first


def build_network_model(engine: Engine, network: Network, rename: Mapping[str, str]) -> Model:
    """Return the model of a checked network. Its tables are uploaded on first use."""
    if not network:
        raise InputError("The network has no variables.")
    if unknown_names := [name for name in rename if name not in network]:
        raise InputError(
            f"Cannot rename {format_list(unknown_names)}: the network's variables are "
            f"{format_list(network)}."
        )
    names = {variable: rename.get(variable, variable) for variable in sort_parents_first(network)}
    check_variable_names(names.values(), ["p"])
    encoded_states = {
        variable: _encode_states(variable, family.states) for variable, family in network.items()
    }
    terms = []
    for child in names:
        _, parents, table = network[child]
        family = {names[v]: encoded_states[v] for v in (*parents, child)}
        terms.append(_build_family_term(engine, family, table))
    domains = {name: (encoded_states[variable].domain,) for variable, name in names.items()}
    return build_sequence(Schema.from_domains(engine, domains), terms, 1.0, valid=True)


def _encode_states(variable: str, states: Sequence[Hashable]) -> EncodedColumn:
    """Encode `states` in a domain whose codes, and so results and exports, follow their order."""
    if all(isinstance(state, str) for state in states) and len(set(states)) == len(states):
        domain = intern_domain(pa.array(states, STRING_DTYPE), ordering=Ordering.DECLARED)
        return EncodedColumn(domain, np.arange(len(states), dtype=np.int32))
    frame = pd.DataFrame({"state": pd.Series(list(states), dtype=object)})
    domain, codes = encode_column(
        read_records(frame).columns["state"], f"The variable {variable!r}"
    )
    if domain.size < len(states):
        raise InputError(
            f"Two states of {variable!r} are the same label: {format_list(states)}.", "Rename one."
        )
    is_missing = codes >= domain.size - domain.has_missing
    order = codes[np.argsort(is_missing, kind="stable")]
    objects = None if domain.objects is None else domain.objects.take(codes[~is_missing])
    return EncodedColumn(
        intern_domain(domain.labels.take(order), objects, Ordering.DECLARED),
        invert_permutation(order)[codes],
    )


def _build_family_term(
    engine: Engine, family: Mapping[str, EncodedColumn], table: Probabilities
) -> TableTerm:
    *parents, child = family
    probabilities = (table / table.sum(axis=1, keepdims=True)).ravel()
    cell_indices = np.flatnonzero(probabilities)
    given = {parent: family[parent] for parent in parents}
    term = build_conditional_term(
        engine, given, {child: family[child]}, cell_indices, probabilities[cell_indices]
    )
    return mark_unconditioned(term)
