"""Variable elimination over dense tables returns the oracle's results, without SQL."""

import math
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction
from itertools import combinations, pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relcomp as rc
from relcomp.config import override_config, set_config
from relcomp.config.engine_config import EngineConfig
from relcomp.inference.prepared import dense_tables, preparation
from relcomp.optimizer.annealing import anneal_tree
from tests.api import oracle_checks
from tests.arrays.strategy_checks import assert_strategy
from tests.oracle import ExactTable
from tests.query_log import build_chain_model, capture_statements
from tests.random_models import (
    assert_equal,
    generate_evidence,
    generate_table,
    generate_valid_recipe,
    load_binary,
    load_exact,
    random_generators,
    sample_subset,
    to_row_dict,
)

pytestmark = pytest.mark.default_strategy

# Under the second, tiny tables are annealed and multiplied as matrices.
CONFIGURATIONS = {
    "default": {},
    "large": {
        "max_einsum_cells": 0,
        "array_costs": EngineConfig.array_costs._replace(step=0, try_move=0.01),
        "forced_strategy": "arrays",
    },
}


@pytest.fixture(params=CONFIGURATIONS)
def configuration(request):
    set_config(preparation_cost_fraction=math.inf, **CONFIGURATIONS[request.param])


def get_prepared(f):
    return preparation._get_state(f._model).prepared


def build_grid_network(width, database=rc):
    """Return a binary variable at each grid point, given its upper and left neighbours."""
    rng, tables = np.random.default_rng(0), []
    for row, column in np.ndindex(width, width):
        points = [(row - 1, column), (row, column - 1), (row, column)]
        names = [f"x{i}_{j}" for i, j in points if min(i, j) >= 0]
        frame = pd.DataFrame(np.ndindex((2,) * len(names)), columns=names)
        tables.append(database.distribution(frame.assign(p=rng.random(len(frame)) + 0.1)))
    return rc.compose(*tables)


@given(random_generators, st.integers(1, 7))
def test_queries_match_oracle_without_sql(configuration, rng, terms):
    recipe = generate_valid_recipe(rng, terms, derived=0, sequential=True)
    f, exact = recipe.build(), recipe.exact()
    assert f.validate()
    evidence = generate_evidence(rng, recipe)
    variables = sample_subset(rng, exact.variables, least=0, most=4)
    p = exact.probability(evidence)
    with capture_statements() as executed, assert_strategy("query", "arrays"):
        assert f.probability(evidence) == pytest.approx(float(p), rel=1e-10, abs=0)
        assert_equal(f.marginal(*variables), exact.marginal(*variables))
        if p:
            posterior, expected = f.given(evidence), exact.given(evidence)
            assert_equal(posterior.marginal(*variables), expected.marginal(*variables))
            for variable, actual in posterior.marginals().items():
                assert_equal(actual.to_pandas(), expected.marginal(variable))
                assert actual.total == pytest.approx(f.total * float(p))
    assert not executed
    assert get_prepared(f).tree is None
    if not p:
        for call in (lambda g: g.marginal(*variables).to_pandas(), rc.Distribution.marginals):
            with pytest.raises(rc.ImpossibleEvidenceError):
                call(f.given(evidence))


@given(random_generators, st.integers(1, 6))
def test_likelihoods_match_oracle(configuration, rng, terms):
    recipe = generate_valid_recipe(rng, terms, derived=0.05, sequential=True)
    f, exact = recipe.build(), recipe.exact()
    variable, variables = rng.choice(exact.variables), sample_subset(rng, exact.variables)
    weights = {label: rng.randint(1, 9) for label in recipe.labels(variable)}
    index = exact.variables.index(variable)
    expected = ExactTable.from_rows(
        exact.variables, [(row, p * weights[row[index]]) for row, p in exact.p.items()]
    )
    posterior = f.given_likelihood({variable: weights})
    assert_equal(posterior.marginal(*variables), expected.marginal(*variables))
    for name, actual in posterior.marginals().items():
        assert_equal(actual, expected.marginal(name))


@pytest.mark.parametrize(
    "check",
    [oracle_checks.check_conditions, oracle_checks.check_rename, oracle_checks.check_derive],
)
@given(random_generators, st.integers(1, 5))
def test_variable_operations_match_oracle(check, rng, terms):
    check(rc, rng, terms)


def generate_extreme_table(rng):
    """Return a table without empty cells, whose weights span 200 orders of magnitude."""
    table = generate_table(rng, zeros=0)
    rows = [(row, p * Fraction(1, 10 ** rng.choice([0, 0, 90, 200]))) for row, p in table.p.items()]
    return ExactTable.from_rows(table.variables, rows)


@given(random_generators, st.integers(2, 5))
def test_extreme_weights_match_oracle(configuration, rng, terms):
    exact = generate_extreme_table(rng)
    f = load_exact(exact)
    for _ in range(terms - 1):
        table = generate_extreme_table(rng)
        f, exact = f >> load_exact(table), exact >> table
    row = dict(zip(exact.variables, rng.choice(list(exact.p)), strict=True))
    evidence = {v: row[v] for v in sample_subset(rng, exact.variables, most=4)}
    p, variables = exact.probability(evidence), sample_subset(rng, exact.variables)
    log_p = math.log(p.numerator) - math.log(p.denominator)
    assert f.log_probability(evidence) == pytest.approx(log_p, abs=1e-9)
    posterior, exact = f.given(evidence), exact.given(evidence)
    for result in (posterior.marginal(*variables), *posterior.marginals().values()):
        expected = {row: float(p) for row, p in exact.marginal(*result.variables).p.items()}
        assert to_row_dict(result) == pytest.approx(expected, rel=1e-9, abs=1e-307)


def test_concurrent_first_queries_match_serial_queries():
    def query_model(f, index):
        return to_row_dict(f.given(x3_3=index % 2).marginal(f"x{index % 4}_{index % 3}"))

    serial_model, shared_model = build_grid_network(4), build_grid_network(4)
    expected = [pytest.approx(query_model(serial_model, index)) for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(query_model, [shared_model] * 200, range(200))) == expected


@given(random_generators, st.integers(1, 5))
def test_results_match_sql_schema(rng, terms):
    recipe = generate_valid_recipe(rng, terms, derived=0.05, sequential=True)
    f, variables = recipe.build(), sample_subset(rng, recipe.variables)
    for result in (f.marginal(*variables), *f.marginals().values()):
        frame, schema = result.to_pandas(sort=True), result.to_arrow().schema
        with override_config(forced_strategy="sql"):
            pd.testing.assert_frame_equal(frame, result.to_pandas(sort=True))
            assert schema == result.to_arrow().schema


def test_grid_network_matches_sql(configuration):
    f, evidence = build_grid_network(6), {"x5_5": 1, "x2_4": 0, "x3_1": [0, 1]}
    with assert_strategy("query", "arrays"):
        marginals = f.given(evidence).marginals()
        joint = to_row_dict(f.given(evidence).marginal("x4_4", "x0_0", "x2_4"))
    set_config(forced_strategy="sql")
    assert joint == pytest.approx(to_row_dict(f.given(evidence).marginal("x4_4", "x0_0", "x2_4")))
    for variable, expected in f.given(evidence).marginals().items():
        assert to_row_dict(marginals[variable]) == pytest.approx(to_row_dict(expected))


def test_annealed_junction_tree_matches_dense_tables(monkeypatch):
    f, annealed_trees = build_grid_network(8), []
    query = f.given(x7_7=1, x2_6=0).marginal("x6_1")
    expected = to_row_dict(query)

    def record_tree(tree, costs):
        annealed_trees.append(anneal_tree(tree, costs))
        return annealed_trees[-1]

    monkeypatch.setattr(preparation, "anneal_tree", record_tree)
    get_prepared(f.prepare()).tables = None
    with assert_strategy("query", "arrays"):
        assert to_row_dict(query) == pytest.approx(expected)
    assert annealed_trees


def test_marginals_of_wide_shallow_network_are_pruned_separately(monkeypatch):
    roots = [f"r{i}" for i in range(20)]
    pairs = combinations(roots, 2)
    children = (load_binary((a, b, a + b), 1, 1, 1, 1, 1, 1, 1, 3) for a, b in pairs)
    f = rc.compose(*(load_binary([root], 1, 1) for root in roots), *children)
    with assert_strategy("query", "arrays"):
        monkeypatch.setattr(dense_tables, "compute_tree_marginals", None)
        assert to_row_dict(f.marginals()["r0r1"]) == pytest.approx({(0,): 7 / 16, (1,): 9 / 16})


def test_query_loads_only_ancestors():
    f = build_chain_model()
    with assert_strategy("query", "arrays"):
        f.given(x2=0).marginal("x0").to_pandas()
    assert [table is not None for table in get_prepared(f).tables._tables] == [1, 1, 0, 0]


def test_repeated_queries_trigger_calibration():
    f = build_chain_model()
    with assert_strategy("query", "arrays"):
        for index in range(1_000):
            f.given(x0=index % 6).marginal("x4").to_arrow()
            assert index > 10 or get_prepared(f).tree is None
    assert get_prepared(f).tree is not None
    assert get_prepared(f).tables.query_count < 1_000


def test_sparse_tables_use_sql():
    labels = np.arange(1_000)
    f = rc.compose(
        *(rc.distribution(pd.DataFrame({a: labels, b: labels, "p": 1})) for a, b in pairwise("abc"))
    )
    with assert_strategy("query", "sql"):
        assert len(f.given(c=3).marginal("a").to_pandas()) == 1


def test_contraction_above_memory_budget_is_not_planned():
    roots = [f"r{i}" for i in range(8)]
    with rc.connect(memory_limit="40MB", threads=1) as db:
        tables = [pd.DataFrame({root: range(10), "p": 1}) for root in roots]
        for a, b in combinations(roots, 2):
            tables.append(pd.DataFrame(np.ndindex(10, 10, 2), columns=[a, b, a + b]).assign(p=1))
        f = rc.compose(*map(db.distribution, tables))
        f.marginal("r0").to_pandas()
        likelihoods = {a + b: np.array([1.0, 0.0]) for a, b in combinations(roots, 2)}
        set_config(forced_strategy="arrays")
        assert get_prepared(f).tables.compute_marginal(["r0"], likelihoods) is None


def test_improbable_evidence_does_not_underflow(configuration):
    steps = (load_binary(pair, 1, 1e-30, 1e-30, 1) for pair in pairwise(f"x{i}" for i in range(41)))
    f = rc.compose(*steps)
    # The product of the tables' minima underflows, but no intermediate result does.
    with assert_strategy("query", "arrays"):
        assert f.probability(x0=0, x40=1) == pytest.approx(20e-30, rel=1e-9, abs=0)
    alternating = {f"x{i}": i % 2 for i in range(40)}
    assert f.log_probability(alternating) == pytest.approx(math.log(0.5) + 39 * math.log(1e-30))
    posterior = f.given(alternating)
    for result in (posterior.marginal("x40"), posterior.marginals()["x40"]):
        assert to_row_dict(result) == pytest.approx({(0,): 1e-30, (1,): 1}, rel=1e-9, abs=0)


@pytest.mark.parametrize("weights", [(1e200, 2e200), (1e-200, 2e-200), (1e-150, 1e150)])
def test_extreme_likelihoods_match_sql(configuration, weights):
    f = load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 4, 3, 2, 1)
    f = f.given_likelihood({variable: dict(enumerate(weights)) for variable in "ABC"})
    actual = [to_row_dict(f.marginal("B")), to_row_dict(f.marginals()["B"])]
    set_config(forced_strategy="sql")
    assert actual == [pytest.approx(to_row_dict(f.marginal("B")), rel=1e-9, abs=0)] * 2


def test_invalid_model_raises():
    f = load_binary("AB", 1, 1, 1, 1) >> load_binary("BC", 1, 1, 0, 0)
    for call in (f.marginal("A").to_pandas, f.marginals, lambda: f.probability(A=0)):
        with pytest.raises(rc.NotComposableError):
            call()


def test_result_frames_share_no_state():
    f = build_chain_model()
    for result in (f.marginal("x4"), f.marginals()["x4"]):
        expected, modified = result.to_pandas().copy(), result.to_pandas()
        modified.loc[0, ["x4", "p"]] = 5, -1.0
        modified.columns.name = modified.index.name = "changed"
        pd.testing.assert_frame_equal(result.to_pandas(), expected)
        # A shared `RangeIndex` would retain its materialised values after the frames are freed.
        assert not np.shares_memory(modified.index.values, result.to_pandas().index.values)
