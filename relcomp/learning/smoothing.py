"""Additive (Laplace) smoothing of conditional tables, in space linear in their observed rows.

With a prior a, a child of K labels has P(x | u) = (n(u, x) + a) / (n(u) + aK). All unobserved
parent configurations u have the same uniform row, so a large table need not list them. It is
factorized like a trie, over a few parents at a time. A hidden state indexes the observed prefixes,
and has one additional label for all the others:

    (u1, u2, u3) → s1,    (s1, u4) → s2,    (s2, u5) → x.

Two more factorizations bound each table's size for variables with many labels. A parent is split
into digits. And the child becomes a mixture of its observed labels and, with the prior's weight, a
uniform distribution.

Each factor is a conditional table, so they form a sequence, and the term is its marginal.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import replace
from itertools import count

import numpy as np
import pyarrow as pa

from relcomp.arrays import FactorArrays, IntArray, fetch_factor_arrays, ravel_codes
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.table_loading import Weights
from relcomp.inference.marginal_planning import build_marginal_terms
from relcomp.labels.canonical import fold_name
from relcomp.labels.domain import Domain, intern_domain
from relcomp.labels.encoding import EncodedColumn
from relcomp.model import queries
from relcomp.model.conditional_terms import build_conditional_term
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import build_sequence
from relcomp.model.provenance import is_unconditioned, mark_unconditioned
from relcomp.model.term_metadata import TermMetadata
from relcomp.model.terms import Domains, TableTerm, Term
from relcomp.optimizer.cardinality import Variable

# Variables, each with its code in every observed row.
type Axes = dict[str, EncodedColumn]

MIN_POSITIVE_WEIGHT = float(np.finfo(float).tiny)


def list_families(scopes: Sequence[Sequence[str]]) -> dict[str, list[str]]:
    """Return each variable's parents, followed by the variable itself.

    Each new variable of a scope is conditioned on the scope's old variables and earlier new ones.
    """
    families: dict[str, list[str]] = {}
    for scope in scopes:
        old, new = [v for v in scope if v in families], [v for v in scope if v not in families]
        families |= {v: [*old, *new[: index + 1]] for index, v in enumerate(new)}
    return families


def fit_smoothed_model(
    model: Model, scopes: Sequence[Sequence[str]], prior: float, sample_size: float
) -> Model:
    """Return a sequence on `scopes`, with `prior` added to the counts of `sample_size` records."""
    engine, families = model.engine, list_families(scopes)
    source_domains = model.schema.get_output_domains(model.schema.check_variables(families))
    coding: dict[Variable, Domain] = dict(source_domains.items())
    marginals = zip(families, build_marginal_terms(model, list(families.values())), strict=True)
    observed = {v: fetch_factor_arrays(engine, term.table, coding) for v, term in marginals}
    domains = source_domains
    if not is_unconditioned(model):
        # The prior must not reintroduce a label that evidence has excluded.
        domains = {
            v: _restrict_domain(source_domains[v], rows.codes[v]) for v, rows in observed.items()
        }
    counts = {
        child: (
            {v: _encode_axis(rows, v, source_domains[v], domains[v]) for v in families[child]},
            rows.weights * sample_size,
        )
        for child, rows in observed.items()
    }
    return build_smoothed_model(model, scopes, counts, prior)


def build_smoothed_model(
    model: Model,
    scopes: Sequence[Sequence[str]],
    counts: Mapping[str, tuple[Axes, Weights]],
    prior: float,
) -> Model:
    """Return a sequence on `scopes` with the total of `model`, from each family's `counts`."""
    engine = model.engine
    domains = {v: axes[v].domain for v, (axes, _) in counts.items()}
    used_names = {fold_name(variable) for variable in model.variables}
    uniform = {v: _build_uniform_term(engine, v, domain) for v, domain in domains.items()}
    terms, seen = [], set[str]()
    for scope in filter(None, scopes):
        old, new = [v for v in scope if v in seen], [v for v in scope if v not in seen]
        seen.update(new)
        builder = _TermBuilder(engine, prior, _iter_state_names(new[0], used_names))
        for child in new:
            builder.add_family(*counts[child])
        terms.append(
            builder.build_term([uniform[v] for v in old], {v: (domains[v],) for v in old + new})
        )
    schema = Schema.from_domains(engine, {v: (domain,) for v, domain in domains.items()})
    return build_sequence(schema, terms, queries.compute_total(model), valid=True)


def _restrict_domain(domain: Domain, codes: IntArray) -> Domain:
    used = np.unique(codes)
    return domain if len(used) == domain.size else domain.select_codes(used)


def _encode_axis(
    rows: FactorArrays, variable: str, source: Domain, target: Domain
) -> EncodedColumn:
    codes = rows.codes[variable]
    return EncodedColumn(
        target, codes.astype(np.int32) if target is source else source.map_codes_to(target)[codes]
    )


def _iter_state_names(child: str, used_names: set[str]) -> Iterator[str]:
    names = (f"{child} state {number}" for number in count(1))
    return (name for name in names if fold_name(name) not in used_names)


class _TermBuilder:
    """Accumulates the conditional tables of one smoothed term."""

    def __init__(self, engine: Engine, prior: float, state_names: Iterator[str]) -> None:
        self.engine, self.prior, self.state_names = engine, prior, state_names
        self.terms: list[TableTerm] = []

    def add_family(self, family: Axes, counts: Weights) -> None:
        """Add the tables for the last variable of `family`, conditional on the others."""
        *parents, child = family
        # Rescaling by the largest value prevents overflow in the sums.
        scale = max(self.prior, counts.max())
        counts, prior = counts / scale, max(self.prior / scale, MIN_POSITIVE_WEIGHT)
        max_states = len(counts) + 1
        config = get_config()
        max_cells = max(config.smoothing_cells_per_row * max_states, config.smoothing_dense_cells)
        axes: Axes = {}
        # The first parent is never split into digits, so it is the one with the most labels.
        # Ties are broken by name, so that tables with the same parents get the same states.
        parents.sort(key=lambda v: (-family[v].domain.size, v))
        pending = [(v, family[v]) for v in parents]
        while pending:
            name, axis = pending.pop(0)
            state_count = min(_count_cells(axes), max_states)
            if axes and state_count * axis.domain.size > max_cells:
                pending[:0] = self._split_into_digits(name, axis, max_cells // state_count).items()
                continue
            if axes and _count_cells(axes) * axis.domain.size > max_cells:
                axes = self._merge_into_state(axes)
            axes[name] = axis
        label_count = family[child].domain.size
        if _count_cells(axes) * label_count > max_cells and _count_cells(axes) > max_states:
            axes = self._merge_into_state(axes)
        if axes and _count_cells(axes) * label_count > max_cells:
            self._add_mixture_tables(axes, child, family[child], counts, prior)
        else:
            self._add_dense_table(axes, child, family[child], counts, prior)

    def build_term(self, parents: Sequence[TableTerm], domains: Domains) -> Term:
        """Return the tables as one term. `parents` has a uniform table for each old variable."""
        metadata = TermMetadata(prior=self.prior)
        if len(self.terms) == 1:
            return mark_unconditioned(replace(self.terms[0], domains=domains, metadata=metadata))
        terms = [*parents, *self.terms]
        schema = Schema.from_domains(
            self.engine, {v: d for term in terms for v, d in term.domains.items()}
        )
        base = build_sequence(schema, terms, 1.0, valid=True)
        return DerivedTerm(base=base, domains=domains, total=1.0, metadata=metadata)

    def _add_dense_table(
        self, parents: Axes, child: str, axis: EncodedColumn, counts: Weights, prior: float
    ) -> None:
        """Add the child's table with every cell listed."""
        shape = _count_cells(parents), axis.domain.size
        cells = _compute_cell_indices({**parents, child: axis})
        table = np.full(shape, prior, np.float64)
        table.flat[cells] += counts
        table /= table.sum(axis=1, keepdims=True)
        self._add_table(parents, {child: axis.domain}, np.arange(table.size), table.ravel())

    def _add_mixture_tables(
        self, parents: Axes, child: str, axis: EncodedColumn, counts: Weights, prior: float
    ) -> None:
        """Add a hidden selector of an observed label or a uniform draw, and then the child."""
        rows, labels = np.arange(_count_cells(parents)), np.arange(axis.domain.size)
        width, observed = len(labels) + 1, _compute_cell_indices(parents)
        cells = np.concatenate([observed * width + axis.codes, rows * width + len(labels)])
        weights = np.concatenate([counts, np.full(len(rows), prior * len(labels), float)])
        probabilities: Weights = weights / np.bincount(cells // width, weights)[cells // width]
        name, selector = next(self.state_names), _build_range_domain(width)
        self._add_table(parents, {name: selector}, cells, probabilities)
        cells = np.concatenate([labels * width, len(labels) ** 2 + labels])
        probabilities = np.repeat([1, 1 / len(labels)], len(labels))
        self._add_table(
            {name: _encode_all_labels(selector)}, {child: axis.domain}, cells, probabilities
        )

    def _merge_into_state(self, axes: Axes) -> Axes:
        """Replace `axes` with one hidden variable that indexes their observed configurations."""
        # States are in sorted order, unlike those of `factorize_rows`, so that they do not depend
        # on the row order and equal tables can be shared.
        observed_cells, codes = np.unique(_compute_cell_indices(axes), return_inverse=True)
        next_states = np.full(_count_cells(axes), len(observed_cells))
        next_states[observed_cells] = np.arange(len(observed_cells))
        name, domain = next(self.state_names), _build_range_domain(len(observed_cells) + 1)
        self._add_deterministic_table(axes, {name: domain}, next_states)
        return {name: EncodedColumn(domain, codes.astype(np.int32))}

    def _split_into_digits(self, name: str, axis: EncodedColumn, base: int) -> Axes:
        """Replace the variable `name` with hidden variables of at most `base` labels each."""
        sizes = [axis.domain.size]
        while sizes[0] > base:
            sizes[:1] = -(-sizes[0] // base), base
        domains = {next(self.state_names): _build_range_domain(size) for size in sizes}
        self._add_deterministic_table({name: axis}, domains, np.arange(axis.domain.size))
        digits = zip(domains.items(), np.unravel_index(axis.codes, sizes), strict=True)
        return {v: EncodedColumn(domain, codes.astype(np.int32)) for (v, domain), codes in digits}

    def _add_deterministic_table(
        self, parents: Axes, children: Mapping[str, Domain], values: IntArray
    ) -> None:
        """Add a table that maps each cell of `parents` to the cell `values[cell]` of `children`."""
        width = math.prod(domain.size for domain in children.values())
        self._add_table(
            parents, children, np.arange(len(values)) * width + values, np.ones(len(values))
        )

    def _add_table(
        self, parents: Axes, children: Mapping[str, Domain], cells: IntArray, weights: Weights
    ) -> None:
        """Add a table with `weights` in `cells`, which are flat indices over all its variables."""
        parent_axes = {v: _encode_all_labels(axis.domain) for v, axis in parents.items()}
        child_axes = {v: _encode_all_labels(domain) for v, domain in children.items()}
        # A cell stays in the support even if its probability underflows.
        weights = np.maximum(weights, MIN_POSITIVE_WEIGHT)
        term = build_conditional_term(self.engine, parent_axes, child_axes, cells, weights)
        self.terms.append(mark_unconditioned(term))


def _build_uniform_term(engine: Engine, variable: str, domain: Domain) -> TableTerm:
    cells, weights = np.arange(domain.size), np.full(domain.size, 1 / domain.size)
    return mark_unconditioned(
        build_conditional_term(engine, {}, {variable: _encode_all_labels(domain)}, cells, weights)
    )


def _count_cells(axes: Axes) -> int:
    return math.prod(axis.domain.size for axis in axes.values())


def _compute_cell_indices(axes: Axes) -> IntArray:
    """Return each observed row's flat index in the dense table over `axes`."""
    columns = [axis.codes.astype(np.int64) for axis in axes.values()]
    return ravel_codes(columns, [axis.domain.size for axis in axes.values()], 1)


def _build_range_domain(size: int) -> Domain:
    return intern_domain(pa.array(np.arange(size)))


def _encode_all_labels(domain: Domain) -> EncodedColumn:
    return EncodedColumn(domain, np.arange(domain.size, dtype=np.int32))
