import math
from functools import reduce
from itertools import combinations, pairwise
from operator import rshift

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import relcomp as rc
from relcomp.learning.entropy_cache import EntropyCache
from tests.oracle import ExactTable
from tests.random_models import (
    assert_equal,
    generate_valid_recipe,
    load_binary,
    random_generators,
    to_row_dict,
)


def compute_entropy(exact, variables):
    return -sum(p * math.log(p) for p in map(float, exact.marginal(*variables).p.values()))


def compute_mutual_information(exact, u, v, given=()):
    h_u, h_v, h_uv = (
        compute_entropy(exact, [*given, *variables]) for variables in ([u], [v], [u, v])
    )
    return h_u + h_v - h_uv - compute_entropy(exact, given)


def build_interaction_graph(model):
    graph = nx.empty_graph(model.variables)
    graph.add_edges_from(pair for term in model.expression.terms for pair in combinations(term, 2))
    return graph


def get_term_names(model):
    return {"".join(sorted(term)) for term in model.expression.terms}


def generate_records(seed, n, variables="ABCDEF", label_count=3):
    """Return records in which each variable is a noisy maximum or sum of two earlier ones."""
    rng, columns = np.random.default_rng(seed), []
    for _ in variables:
        column = rng.integers(label_count, size=n)
        if len(columns) > 1:
            a, b = (columns[i] for i in rng.choice(len(columns), 2, replace=False))
            rule = np.maximum(a, b) if rng.random() < 0.7 else (a + b) % label_count
            column = np.where(rng.random(n) < rng.uniform(0.3, 0.8), rule, column)
        columns.append(column)
    return pd.DataFrame(dict(zip(variables, columns, strict=True)))


def to_exact(frame):
    return ExactTable.from_rows(frame.columns, frame.value_counts().items())


@given(random_generators)
def test_learn_returns_perfect_sequence_of_marginals(rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 4))
    f, exact, size = recipe.build(), recipe.exact(), rng.randint(1, 4)
    model = rc.learn(f, max_size=size, sample_size=1e4, missing="label")
    assert set(model.variables) == set(f.variables)
    assert model.total == pytest.approx(f.total)
    assert model.expression.is_canonical
    assert model.expression.is_reduced
    assert max(map(len, model.expression.terms)) <= size
    marginals = [exact.marginal(*term.variables) for term in model.tables]
    assert_equal(model, reduce(rshift, marginals))
    for marginal in marginals:
        assert_equal(model.marginal(*marginal.variables), marginal)


@pytest.mark.parametrize(("seed", "n", "labels"), [(0, 60, 3), (1, 500, 3), (2, 2000, 2)])
def test_tree_maximises_mutual_information(seed, n, labels):
    frame = generate_records(seed, n, "ABCDE", labels)
    exact = to_exact(frame)
    weights = {
        frozenset(pair): compute_mutual_information(exact, *pair) for pair in combinations(frame, 2)
    }
    trees = (edges for edges in combinations(weights, 4) if nx.is_tree(nx.Graph(map(tuple, edges))))
    best = max(sum(map(weights.get, edges)) for edges in trees)
    model = rc.learn(rc.distribution(frame, weight=None))
    assert sum(map(weights.get, model.expression.terms)) == pytest.approx(best)


@pytest.mark.parametrize("max_size", [3, 4])
@pytest.mark.parametrize("seed", [0, 2, 3, 4])
def test_larger_terms_match_reference_greedy_search(seed, max_size):
    frame = generate_records(seed, 20_000, label_count=2)
    exact, f = to_exact(frame), rc.distribution(frame, weight=None)
    graph = build_interaction_graph(rc.learn(f))
    while True:
        gains = {}
        for u, v in nx.non_edges(graph):
            common = list(nx.common_neighbors(graph, u, v))
            if len(common) + 2 <= max_size and nx.is_chordal(nx.Graph([*graph.edges, (u, v)])):
                cost = math.log(len(frame)) / 2 * len(exact.marginal(*common).p)
                gains[u, v] = len(frame) * compute_mutual_information(exact, u, v, common) - cost
        if max(gains.values(), default=0) <= 0:
            break
        graph.add_edge(*max(gains, key=gains.get))
    assert len(graph.edges) > len(graph) - 1
    assert get_term_names(rc.learn(f, max_size=max_size)) == {
        "".join(sorted(clique)) for clique in nx.find_cliques(graph)
    }


def test_batched_entropies_match_pandas():
    frame = generate_records(0, 30_000, [f"x{i}" for i in range(12)], label_count=3)
    cache = EntropyCache(rc.distribution(frame, weight=None)._model)
    assert 1 < len(cache.variable_groups["x0"]) < 12
    scopes = [*combinations(frame, 2), *combinations(frame.columns[:5], 3)]
    cache.compute_entropies(scopes)
    for scope in scopes:
        p = frame.value_counts(list(scope), normalize=True)
        assert cache[scope] == pytest.approx((-(p * np.log(p)).sum(), len(p)))


def test_larger_term_requires_sufficient_sample_size():
    f = load_binary("ABC", 3, 2, 2, 3, 2, 3, 3, 2)
    assert f.total == pytest.approx(1)
    assert len(rc.learn(f, max_size=3, sample_size=1).tables) == 2
    assert len(rc.learn(f, max_size=3, sample_size=100).tables) == 2
    assert get_term_names(rc.learn(f, max_size=3, sample_size=1000)) == {"ABC"}
    counted = rc.distribution(f.expected(1000).to_pandas(), weight="count")
    assert get_term_names(rc.learn(counted, max_size=3)) == {"ABC"}


def test_chain_is_recovered_without_materialising_joint():
    names = [f"x{i}" for i in range(9)]
    wide = pd.DataFrame(np.ndindex(12, 12), columns=["a", "b"])
    wide["p"] = 1 + 20 * (wide.a == wide.b)
    f = rc.compose(*(rc.distribution(wide, rename={"a": u, "b": v}) for u, v in pairwise(names)))
    assert set(rc.learn(f).expression.terms) == set(map(frozenset, pairwise(names)))


def test_saved_model_keeps_label_of_later_table():
    wider = rc.distribution(pd.DataFrame({"A": [0, 1, 2], "B": [0, 1, 1]}), weight=None)
    with rc.connect() as db:
        db.save("m", rc.learn(load_binary("A") >> wider))
        assert db.load("m").probability(A=2) == 0


def test_learn_accepts_one_or_zero_variables():
    assert to_row_dict(rc.learn(load_binary("A", 1, 3))) == pytest.approx({(0,): 0.25, (1,): 0.75})
    assert to_row_dict(rc.learn(load_binary("A").marginal(), max_size=3, sample_size=9)) == {(): 1}


@pytest.mark.parametrize(
    "options",
    [{"max_size": 0}, {"max_size": 2.5}, {"max_size": "3"}, {"sample_size": 0},
     {"sample_size": math.nan}, {"sample_size": "many"}, {"prior": -1}, {"prior": math.inf},
     {"prior": True}],
)  # fmt: skip
def test_learn_rejects_invalid_options(options):
    with pytest.raises(rc.InputError, match=next(iter(options))):
        rc.learn(load_binary("AB"), **options)


def test_learn_rejects_invalid_model_and_dataframe():
    with pytest.raises(rc.NotComposableError):
        rc.learn(load_binary("A") >> load_binary("AB", 1, 1, 0, 0))
    with pytest.raises(rc.InputError, match="Expected a Distribution"):
        rc.learn(pd.DataFrame({"A": [1]}))
