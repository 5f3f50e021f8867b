"""Structure learning from incomplete records by structural EM.

Each round completes the records under the current model, runs the search for complete records on
them, and fits the resulting terms by EM. The rounds end when that no longer improves the penalised
likelihood of the observed values.

The first completion ignores the dependences, and so weakens those of the variables with the most
missing values. The first round therefore also tries the Chow–Liu tree of the observed pairs.

Friedman (1997), "Learning belief networks in the presence of missing values and hidden variables".
"""

from itertools import combinations
from typing import NamedTuple

import networkx as nx
import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, IntArray, factorize_rows, sum_by_cell
from relcomp.engine.progress import ProgressBar
from relcomp.engine.uploads import build_index_column
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.learning import structure_learning
from relcomp.learning.entropy_cache import EntropyCache
from relcomp.learning.expectation_maximization import EMProblem, Estimate
from relcomp.learning.incomplete_records import IncompleteRecords, build_term_from_rows
from relcomp.learning.record_completion import complete_records
from relcomp.model.model import Model

# The convergence criteria of a fit that only scores a structure.
SEARCH_TOLERANCE, MAX_SEARCH_ITERATIONS = 1e-5, 100


class _Candidate(NamedTuple):
    score: float
    problem: EMProblem
    estimate: Estimate


def search_structure(
    records: IncompleteRecords,
    max_size: int,
    target: str | None,
    sample_size: float,
    prior: float,
    progress: ProgressBar,
) -> tuple[EMProblem, FloatArray]:
    """Return the problem of the selected terms, and nearly converged counts for it.

    `prior` is a share of the records, as for `EMProblem`.
    """
    visited: set[frozenset[frozenset[str]]] = set()

    def fit_graph(graph: nx.Graph[str]) -> _Candidate | None:
        """Return the scored fit of `graph`, or None if it was fitted before."""
        if (edges := frozenset(map(frozenset, graph.edges))) in visited:
            return None
        visited.add(edges)
        problem = EMProblem(records, list(structure_learning.iter_cliques(graph)), prior)
        estimate = problem.estimate_counts(SEARCH_TOLERANCE, MAX_SEARCH_ITERATIONS, progress)
        score = estimate.log_likelihood
        if structure_learning.is_penalized(max_size, target):
            compute_penalty = structure_learning.select_penalty(target)
            parameter_count = problem.count_parameters(estimate.counts, sample_size)
            penalty = compute_penalty(parameter_count, sample_size)
            penalty += (len(edges) - 1) * compute_penalty(0, sample_size)
            score -= penalty / sample_size
        return _Candidate(score, problem, estimate)

    def propose_graph(current: _Candidate) -> nx.Graph[str]:
        parameters = current.problem.compute_parameters(current.estimate.counts)
        model = _build_complete_model(records, complete_records(current.problem, parameters))
        return structure_learning.search_graph(EntropyCache(model), max_size, sample_size, target)

    best = fit_graph(structure_learning.build_initial_graph(list(records.domains), target))
    assert best is not None
    if max_size > 1:
        graphs = [propose_graph(best)]
        if target is None:
            graphs.append(_find_pairwise_tree(records))
        best = max(filter(None, map(fit_graph, graphs)), key=lambda c: c.score, default=best)
        while (candidate := fit_graph(propose_graph(best))) and candidate.score > best.score:
            best = candidate
    return best.problem, best.estimate.counts


def _build_complete_model(records: IncompleteRecords, rows: FactorArrays) -> Model:
    domains = {str(v): build_index_column(size)[0] for v, size in records.sizes.items()}
    return Model.from_term(records.engine, build_term_from_rows(records.engine, rows, domains))


def _find_pairwise_tree(records: IncompleteRecords) -> nx.Graph[str]:
    """Return the Chow–Liu tree, with each pair counted in the records that observe both."""
    states = {v: codes - UNOBSERVED for v, codes in records.codes.items()}

    def compute_information(u: str, v: str) -> float:
        pairs = factorize_rows([states[u], states[v]], len(records.weights), by_first_row=False)
        rows = pairs.find_representatives()
        is_observed = (states[u][rows] > 0) & (states[v][rows] > 0)
        joint = sum_by_cell(pairs.group_ids, records.weights, pairs.group_count)[is_observed]
        rows, joint = rows[is_observed], joint / (joint.sum() or 1)

        def compute_log_marginal(codes: IntArray) -> FloatArray:
            return np.log(sum_by_cell(codes, joint, 0)[codes])

        log_product = compute_log_marginal(states[u][rows]) + compute_log_marginal(states[v][rows])
        information = float((joint * (np.log(joint) - log_product)).sum())
        return round(information, structure_learning.INFORMATION_DECIMALS)

    complete_graph: nx.Graph[str] = nx.empty_graph(records.domains)
    complete_graph.add_weighted_edges_from(
        (u, v, compute_information(u, v)) for u, v in combinations(records.domains, 2)
    )
    tree: nx.Graph[str] = nx.maximum_spanning_tree(complete_graph)
    return tree
