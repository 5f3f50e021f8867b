"""A prepared model returns the same results as an unprepared one, without SQL."""

import gc
import math
import random
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relcomp as rc
from relcomp.arrays.grid_potentials import GridPotential
from relcomp.config import override_config, set_config
from relcomp.config.costs import Costs
from relcomp.config.engine_config import EngineConfig
from relcomp.inference.prepared import preparation, propagation
from tests import oracle_checks
from tests.arrays.strategy_checks import assert_strategy, capture_strategies
from tests.oracle import ExactTable
from tests.query_log import build_chain_model, capture_statements
from tests.random_models import (
    assert_equal,
    generate_evidence,
    generate_valid_recipe,
    load_binary,
    random_generators,
    sample_subset,
    to_row_dict,
)

UNMERGED = {"array_costs": EngineConfig.array_costs._replace(step=0)}
# Configurations under which tiny models run the code for large ones.
CONFIGURATIONS = {
    "default": {},
    "unmerged": UNMERGED,
    "large": {
        **UNMERGED,
        "min_factored_rows": 0,
        "min_sparse_kernel_rows": 0,
        "min_threaded_rows": 1,
        "max_cached_label_rows": 0,
        "max_pruned_density": 2,
    },
    "factored": {**UNMERGED, "min_factored_rows": 3, "max_pruned_density": 0},
    "sorted": {
        **UNMERGED,
        "min_factored_rows": 0,
        "min_sparse_kernel_rows": 0,
        "min_threaded_rows": 1,
        "scans_per_sort": 0,
        "max_selective_density": 0.6,
        "min_grid_label_count": 1,
    },
    "sparse": {
        **UNMERGED,
        "min_factored_rows": 0,
        "min_sparse_kernel_rows": 0,
        "max_selective_density": 0.6,
        "dense_cells_per_row": 1e-4,
        "dense_base_cells": 1,
        "packed_word_bits": 6,
        "duckdb_costs": Costs(find_rows=0, statement=0, step=0),
    },
}
SPARSE_KERNEL_THRESHOLDS = [0, EngineConfig.min_sparse_kernel_rows]


@pytest.fixture(params=CONFIGURATIONS)
def configuration(request):
    set_config(forced_strategy="arrays", **CONFIGURATIONS[request.param])


def uses_arrays(f):
    with capture_strategies("query") as strategies:
        f.marginal(f.variables[0]).to_pandas()
    return strategies == {"arrays"}


@given(random_generators, st.integers(1, 7))
def test_queries_match_oracle_without_sql(configuration, rng, terms):
    recipe = generate_valid_recipe(rng, terms)
    f, exact = recipe.build().prepare(), recipe.exact()
    evidence, query_variables = (
        generate_evidence(rng, recipe),
        sample_subset(rng, exact.variables, least=0, most=4),
    )
    p = exact.probability(evidence)
    with capture_statements() as executed, assert_strategy("query", "arrays"):
        assert f.probability(evidence) == pytest.approx(float(p), rel=1e-10, abs=0)
        assert f.log_probability(evidence) == pytest.approx(math.log(p) if p else -math.inf)
        assert_equal(f.marginal(*query_variables), exact.marginal(*query_variables))
        if p:
            assert_equal(
                f.given(evidence).marginal(*query_variables),
                exact.given(evidence).marginal(*query_variables),
            )
    assert not executed
    if not p:
        for call in (lambda g: g.marginal(*query_variables).to_pandas(), rc.Distribution.marginals):
            with pytest.raises(rc.ImpossibleEvidenceError):
                call(f.given(evidence))
        return
    for variable, actual in f.given(evidence).marginals().items():
        assert_equal(actual, exact.given(evidence).marginal(variable))
        assert actual.total == pytest.approx(f.total * float(p))


@given(random_generators, st.integers(1, 6))
def test_likelihoods_match_oracle(configuration, rng, terms):
    recipe = generate_valid_recipe(rng, terms)
    f, exact = recipe.build().prepare(), recipe.exact()
    variable, query_variables = rng.choice(exact.variables), sample_subset(rng, exact.variables)
    weights = {label: rng.randint(1, 9) for label in recipe.labels(variable)}
    index = exact.variables.index(variable)
    expected = ExactTable.from_rows(
        exact.variables, [(row, p * weights[row[index]]) for row, p in exact.p.items()]
    )
    with capture_statements() as executed, assert_strategy("query", "arrays"):
        actual = f.given_likelihood({variable: weights}).marginal(*query_variables).to_pandas()
    assert_equal(actual, expected.marginal(*query_variables))
    assert not executed


@pytest.mark.parametrize(
    "check",
    [
        oracle_checks.check_verdict_and_value,
        oracle_checks.check_queries,
        oracle_checks.check_conditional,
    ],
)
@pytest.mark.parametrize("changes", [{"forced_strategy": "arrays"}, {"use_dense_tables": True}])
@given(random_generators, st.integers(2, 7))
def test_properties_hold_in_arrays(check, changes, rng, terms):
    set_config(**changes)
    check(rc, rng, terms)


@pytest.mark.parametrize("is_prepared", [False, True])
@pytest.mark.parametrize("strategy", ["sql", "arrays"])
def test_forced_strategy_runs(strategy, is_prepared):
    f = build_chain_model().prepare() if is_prepared else build_chain_model()
    set_config(forced_strategy=strategy)
    with assert_strategy("query", strategy):
        for label in range(6):
            f.given(x0=label).marginal("x4").to_pandas()
        f.probability(x1=0)
        f.marginals()


@given(random_generators, st.integers(1, 5), st.booleans())
def test_results_match_sql_schema_and_order(rng, terms, sort):
    recipe = generate_valid_recipe(rng, terms)
    query_variables = sample_subset(rng, recipe.variables)
    unprepared, prepared = (
        f.marginal(*query_variables) for f in (recipe.build(), recipe.build().prepare())
    )
    assert prepared.to_arrow(sort=sort).schema == unprepared.to_arrow(sort=sort).schema
    pd.testing.assert_frame_equal(prepared.to_pandas(sort=True), unprepared.to_pandas(sort=True))


def test_prepare_preserves_sql_and_seeded_draws():
    f = build_chain_model()

    def take_snapshot():
        marginal = f.given(x2=1).marginal("x4", "x0")
        marginal.to_pandas()
        marginal_sql = re.sub(r"rc\d+", "", f.given(x2=1).marginals()["x0"].sql())
        return (
            marginal.sql(),
            marginal_sql,
            marginal.explain(),
            marginal.sample(50, seed=1).to_arrow(),
        )

    before = take_snapshot()
    assert f.prepare() is f
    assert take_snapshot() == before


def test_independent_evidence_is_checked_without_messages(monkeypatch):
    set_config(**UNMERGED)
    f = rc.compose(
        load_binary("a", 1, 3),
        load_binary("b", 1, 1),
        load_binary("abc", 1, 0, 0, 1, 0, 1, 1, 0),
        load_binary("bd", 1, 0, 0, 1),
        load_binary("ae", 1, 0, 1, 2),
    ).prepare()
    with pytest.raises(rc.ImpossibleEvidenceError):
        f.given(b=0, d=1).marginal("e").to_pandas()
    assert f.given(d=1, c=1).marginal("e").to_pandas().p.tolist() == [1]
    monkeypatch.setattr(propagation.Propagation, "_compute_message", None)
    assert f.given(d=1).marginal("e").to_pandas().p.tolist() == pytest.approx([0.5, 0.5])


def test_cached_messages_match_sql_and_stay_within_their_limit():
    set_config(**UNMERGED)
    f, rng = build_chain_model().prepare(), random.Random(0)
    cache = preparation.prepare_model(f._model).tree._message_cache
    cache.max_cells, entry_counts = 1_000, []
    for _ in range(40):
        target, *observed = rng.sample(f.variables, 3)
        query = f.given({variable: rng.randrange(6) for variable in observed}).marginal(target)
        with assert_strategy("query", "arrays"):
            actual = to_row_dict(query)
        with override_config(forced_strategy="sql"):
            assert actual == pytest.approx(to_row_dict(query), rel=1e-10)
        entry_counts.append(len(cache.entries))
    assert 0 < max(entry_counts) <= 1_000 / propagation.CACHE_ENTRY_CELLS
    assert entry_counts != sorted(entry_counts)


def test_result_frames_share_no_state():
    f = build_chain_model().prepare()
    first = f.given(x0=1).marginal("x4").to_pandas()
    snapshot = first.copy()
    second = f.given(x0=2).marginal("x4").to_pandas()
    second.loc[0, ["x4", "p"]] = 5, -1.0
    second.columns.name = "changed"
    pd.testing.assert_frame_equal(first, snapshot)
    pd.testing.assert_frame_equal(f.given(x0=1).marginal("x4").to_pandas(), snapshot)


def test_repeated_queries_trigger_preparation():
    f = build_chain_model()
    assert not uses_arrays(f)
    for label in range(5):
        f.given(x0=label).marginal("x4").to_pandas()
    assert uses_arrays(f)


@pytest.mark.parametrize("strategy", [None, "arrays"])
def test_invalid_model_is_never_prepared(strategy):
    set_config(forced_strategy=strategy)
    f = load_binary("AB", 1, 1, 1, 1) >> load_binary("BC", 1, 1, 0, 0)
    for call in [f.prepare, *[f.marginal("A").to_pandas] * 10]:
        with pytest.raises(rc.NotComposableError):
            call()


def test_model_above_memory_limit_uses_sql():
    with rc.connect(memory_limit="40MB", threads=1) as db:
        assert uses_arrays(build_chain_model(db, label_count=30).prepare())
        assert not uses_arrays(build_chain_model(db, label_count=300).prepare())


def test_sorted_copies_stay_within_memory_budget():
    with rc.connect(memory_limit="60MB", threads=1) as db:
        models = [build_chain_model(db, label_count=200, seed=seed) for seed in range(2)]

        def count_matrices(f):
            potentials = preparation.prepare_model(f._model).tree._factored.values()
            return [len((potential._scaled or potential)._matrices) for potential in potentials]

        assert set(count_matrices(models[0])) == {2}
        db._engine.cache.add_entry("filler", db._engine.cache.free_bytes - 4e6, lambda: None)
        assert min(count_matrices(models[1])) < 2
        assert db._engine.cache.free_bytes >= 0
        assert uses_arrays(models[0])
        assert uses_arrays(models[1])


@pytest.mark.parametrize("seed", range(3))
def test_ring_is_contracted_as_grids_and_matches_sql(seed):
    set_config(**UNMERGED, min_factored_rows=20, min_grid_label_count=3)
    rng, frames = np.random.default_rng(seed), []
    for i in range(5):
        cells = np.indices((4, 4, 6)).reshape(3, -1)
        cells = cells[:, (rng.random(96) < 0.6) | (cells[2] == 0)]
        columns = dict(zip([f"s{i}", f"s{(i + 1) % 5}", f"d{i}"], cells, strict=True))
        frames.append(pd.DataFrame(columns | {"p": rng.random(cells.shape[1]) + 0.1}))
    f = rc.compose(*map(rc.distribution, frames))
    with capture_statements() as executed:
        potentials = preparation.prepare_model(f._model).tree.clusters.potentials.values()
    assert not executed
    assert any(isinstance(potential, GridPotential) for potential in potentials)
    for _ in range(10):
        observed, *targets = rng.permutation(f.variables)[: rng.integers(2, 4)].tolist()
        query = f.given({observed: 1}).marginal(*targets)
        with assert_strategy("query", "arrays"):
            actual = to_row_dict(query)
        with override_config(forced_strategy="sql"):
            assert actual == pytest.approx(to_row_dict(query), rel=1e-10)


def test_least_recently_used_prepared_model_is_evicted():
    with rc.connect(memory_limit="60MB", threads=1) as db:
        models = [build_chain_model(db, label_count=200, seed=seed).prepare() for seed in range(8)]
        assert uses_arrays(models[-1])
        assert not uses_arrays(models[0])


def test_arrays_are_freed_with_model_and_closed_database_raises():
    with rc.connect() as db:
        f, g = build_chain_model(db), build_chain_model(db).prepare()
        prepared = weakref.ref(preparation.prepare_model(f._model))
        del f
        gc.collect()
        assert prepared() is None
    with pytest.raises(rc.RelcompError, match="closed"):
        g.marginal("x1").to_pandas()


@pytest.mark.parametrize("kernel_threshold", SPARSE_KERNEL_THRESHOLDS)
def test_improbable_evidence_does_not_underflow(kernel_threshold):
    set_config(min_sparse_kernel_rows=kernel_threshold, min_factored_rows=kernel_threshold)
    set_config(**UNMERGED)
    steps = (load_binary(pair, 1, 1e-30, 1e-30, 1) for pair in pairwise(f"x{i}" for i in range(41)))
    f = rc.compose(*steps).prepare()
    assert uses_arrays(f)
    alternating = {f"x{i}": i % 2 for i in range(40)}
    assert f.log_probability(alternating) == pytest.approx(math.log(0.5) + 39 * math.log(1e-30))
    assert to_row_dict(f.given(alternating).marginal("x40")) == pytest.approx(
        {(0,): 1e-30, (1,): 1}, rel=1e-9, abs=0
    )
    assert to_row_dict(f.given(alternating).marginals("x40")["x40"]).keys() == {(0,), (1,)}


def test_wide_star_and_long_chain_are_prepared():
    rng = random.Random(0)
    for pairs in ([("x0", f"x{i}") for i in range(1, 401)], pairwise(f"x{i}" for i in range(1201))):
        f = rc.compose(
            *(load_binary(pair, *(rng.randint(1, 9) for _ in range(4))) for pair in pairs)
        )
        expected = to_row_dict(f.given(x400=1).marginal("x1"))
        assert uses_arrays(f.prepare())
        assert to_row_dict(f.given(x400=1).marginal("x1")) == pytest.approx(expected)


def test_prepared_model_is_thread_safe():
    f = build_chain_model().prepare()
    expected = [to_row_dict(f.given(x0=label).marginal("x4")) for label in range(6)]
    with ThreadPoolExecutor(6) as pool:
        actual = list(pool.map(lambda i: to_row_dict(f.given(x0=i % 6).marginal("x4")), range(600)))
    assert actual == expected * 100


@pytest.mark.parametrize("end", ["ROLLBACK", "COMMIT"])
def test_prepared_model_remains_valid_after_transaction(end):
    with rc.connect() as db:
        f, expected = build_chain_model(db), to_row_dict(build_chain_model().marginal("x4"))
        for statement in ("BEGIN", end, "BEGIN", "ROLLBACK"):
            db.connection.execute(statement)
            assert to_row_dict(f.prepare().marginal("x4")) == pytest.approx(expected)
            assert f.num_rows() == 6**5


@pytest.mark.parametrize("kernel_threshold", SPARSE_KERNEL_THRESHOLDS)
@pytest.mark.parametrize("weights", [(1e200, 2e200), (1e-200, 2e-200), (1e-150, 1e150)])
def test_extreme_likelihoods_match_sql(kernel_threshold, weights):
    set_config(min_sparse_kernel_rows=kernel_threshold, min_factored_rows=kernel_threshold)
    set_config(preparation_cost_fraction=math.inf)
    unprepared, prepared = (
        load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 4, 3, 2, 1) for _ in range(2)
    )
    likelihoods = {variable: dict(enumerate(weights)) for variable in "ABC"}
    f, g = (model.given_likelihood(likelihoods) for model in (unprepared, prepared.prepare()))
    assert to_row_dict(g.marginal("B")) == pytest.approx(
        to_row_dict(f.marginal("B")), rel=1e-9, abs=0
    )
    assert to_row_dict(g.marginals()["B"]) == pytest.approx(
        to_row_dict(f.marginal("B")), rel=1e-9, abs=0
    )
    assert g.log_probability(A=0) == pytest.approx(f.log_probability(A=0))
