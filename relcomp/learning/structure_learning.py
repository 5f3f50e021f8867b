"""Structure learning of a decomposable model: the Chow–Liu tree, then greedy edge addition.

The spanning tree of maximum mutual information is the closest tree in Kullback–Leibler divergence
(Chow and Liu 1968, "Approximating discrete probability distributions with dependence trees"). A
chordal graph stays chordal with an edge u–v if and only if the common neighbours S separate u from
v. The edge creates a term over S, u and v, and adds N · I(u; v | S) to the log-likelihood of N
records. Edges are added in decreasing order of their gain in BIC.

A classifier starts from naive Bayes, the star around its target. With terms of three variables the
search is then Kruskal's algorithm, and finds the best augmenting forest. That is a penalised
variant of tree-augmented naive Bayes (Friedman, Geiger and Goldszmidt 1997, "Bayesian network
classifiers"). The penalty is that of AIC, which estimates the likelihood of new records, plus ln N
for each edge to exclude spurious ones.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations
from typing import NamedTuple

import networkx as nx

from relcomp.learning.entropy_cache import EntropyCache, Scope
from relcomp.learning.smoothing import fit_smoothed_model
from relcomp.model import queries
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import build_sequence, build_table_term
from relcomp.model.provenance import inherit_provenance

# Mutual information is rounded, so that the summation order cannot break a tie.
INFORMATION_DECIMALS = 11


class _CandidateEdge(NamedTuple):
    """A heap entry. `loss` is the negated gain of adding the edge u–v."""

    loss: float
    u: str
    v: str
    separator: Scope


def learn_decomposable_model(
    model: Model,
    max_size: int,
    get_sample_size: Callable[[], float],
    prior: float,
    target: str | None,
) -> Model:
    """Return a perfect sequence of marginals on the learnt terms, smoothed if `prior` > 0."""
    # This can raise, so it precedes the expensive part.
    sample_size = get_sample_size() if prior or is_penalized(max_size, target) else 0.0
    entropies = EntropyCache(model)
    graph = search_graph(entropies, max_size, sample_size, target)
    if prior:
        return fit_smoothed_model(model, list(iter_cliques(graph)), prior, sample_size)
    total = queries.compute_total(model)
    terms = [
        build_table_term(entropies.build_marginal(clique), model.schema, total)
        for clique in iter_cliques(graph)
    ]
    schema = Schema.from_domains(
        model.engine, {v: d for term in terms for v, d in term.domains.items()}
    )
    # Marginals of one distribution, in running-intersection order, always compose.
    return build_sequence(schema, inherit_provenance(model, terms), total, valid=True)


def is_penalized(max_size: int, target: str | None) -> bool:
    """Return whether the search weighs edges against a penalty, which needs the sample size."""
    return max_size + (target is not None) > 2


def select_penalty(target: str | None) -> Callable[[float, float], float]:
    """Return an edge's penalty, as a function of its parameter count and the sample size."""
    return _compute_bic_penalty if target is None else _compute_classifier_penalty


def build_initial_graph(variables: Sequence[str], target: str | None) -> nx.Graph[str]:
    """Return the graph without edges, or the star around `target`."""
    graph: nx.Graph[str] = nx.empty_graph(sorted(variables, key=lambda v: v != target))
    if target is not None:
        graph.add_edges_from((target, v) for v in variables if v != target)
    return graph


def search_graph(
    entropies: EntropyCache, max_size: int, sample_size: float, target: str | None
) -> nx.Graph[str]:
    """Return a chordal graph whose cliques have at most `max_size` variables besides `target`."""
    graph = build_initial_graph(entropies.model.variables, target)
    if target is None and max_size > 1:
        graph.add_edges_from(_find_chow_liu_tree(entropies))
    if is_penalized(max_size, target):
        max_size += target is not None
        _add_chordal_edges(graph, entropies, max_size, sample_size, select_penalty(target))
    return graph


def _list_entropy_scopes(u: str, v: str, given: Scope) -> list[Scope]:
    return [given | {u}, given | {v}, given | {u, v}, given]


def _compute_mutual_information(
    entropies: EntropyCache, u: str, v: str, given: Scope = frozenset()
) -> float:
    h_u, h_v, h_uv, h_given = (
        entropies[scope].entropy for scope in _list_entropy_scopes(u, v, given)
    )
    return round(h_u + h_v - h_uv - h_given, INFORMATION_DECIMALS)


def _find_chow_liu_tree(entropies: EntropyCache) -> Iterable[tuple[str, str]]:
    pairs = list(combinations(entropies.model.variables, 2))
    entropies.compute_entropies(
        scope for u, v in pairs for scope in _list_entropy_scopes(u, v, frozenset())
    )
    complete_graph: nx.Graph[str] = nx.Graph()
    complete_graph.add_weighted_edges_from(
        (u, v, _compute_mutual_information(entropies, u, v)) for u, v in pairs
    )
    return nx.maximum_spanning_tree(complete_graph).edges


def _compute_bic_penalty(parameter_count: float, sample_size: float) -> float:
    # Below 8 records BIC's penalty would be less than AIC's, and 0 for one record.
    return parameter_count * max(math.log(max(sample_size, 1)) / 2, 1)


def _compute_classifier_penalty(parameter_count: float, sample_size: float) -> float:
    return parameter_count + math.log(max(sample_size, 1))


def _add_chordal_edges(
    graph: nx.Graph[str],
    entropies: EntropyCache,
    max_size: int,
    sample_size: float,
    compute_penalty: Callable[[float, float], float],
) -> None:
    """Greedily add the edges whose gain exceeds their penalty and that keep `graph` chordal."""
    heap: list[_CandidateEdge] = []
    entropies.compute_entropies([variable] for variable in graph)

    def find_separator(u: str, v: str) -> Scope:
        return frozenset(graph[u].keys() & graph[v].keys())

    def push_candidates(pairs: Iterable[tuple[str, str]]) -> None:
        separators = {
            (u, v): find_separator(u, v) for u, v in map(sorted, pairs) if not graph.has_edge(u, v)
        }
        candidates = [
            (u, v, given) for (u, v), given in separators.items() if len(given) + 2 <= max_size
        ]
        entropies.compute_entropies(
            scope for edge in candidates for scope in _list_entropy_scopes(*edge)
        )
        for u, v, given in candidates:
            parameter_count = (
                (entropies[[u]].cell_count - 1)
                * (entropies[[v]].cell_count - 1)
                * entropies[given].cell_count
            )
            information = _compute_mutual_information(entropies, u, v, given)
            gain = sample_size * information - compute_penalty(parameter_count, sample_size)
            if gain > 0:
                heapq.heappush(heap, _CandidateEdge(-gain, u, v, given))

    push_candidates(pair for variable in graph for pair in combinations(graph[variable], 2))
    while heap:
        _, u, v, given = heapq.heappop(heap)
        # An entry is stale if the separator has changed. The pair was then pushed again.
        if given == find_separator(u, v) and not nx.has_path(
            nx.restricted_view(graph, given, []), u, v
        ):
            pairs = [*((u, w) for w in graph[v]), *((v, w) for w in graph[u])]
            graph.add_edge(u, v)
            push_candidates(pairs)


def iter_cliques(graph: nx.Graph[str]) -> Iterator[list[str]]:
    """Yield a chordal graph's cliques in running-intersection order.

    The method is maximum cardinality search.
    """
    visited_neighbours: dict[str, list[str]] = {variable: [] for variable in graph}
    clique: list[str] = []
    while visited_neighbours:
        variable = max(visited_neighbours, key=lambda v: len(visited_neighbours[v]))
        parents = visited_neighbours.pop(variable)
        if len(parents) < len(clique):
            yield clique
        clique = [*parents, variable]
        for neighbour in graph[variable].keys() & visited_neighbours.keys():
            visited_neighbours[neighbour].append(variable)
    yield clique
