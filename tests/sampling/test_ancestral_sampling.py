import os
import random
import subprocess
import sys
from functools import reduce
from itertools import combinations, pairwise, product
from operator import rshift

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import chisquare

import relcomp as rc
from relcomp.config import set_config
from tests.oracle import ExactTable, make_binary
from tests.random_models import (
    generate_valid_recipe,
    load_binary,
    load_exact,
    random_generators,
    to_frame,
    to_row_dict,
)
from tests.sampling.goodness_of_fit import assert_distributed_as


def build_pair_table(a, b, weights=(3, 1, 1, 3), database=rc):
    return database.distribution(pd.DataFrame({a: [0, 0, 1, 1], b: [0, 1, 0, 1], "p": weights}))


@settings(max_examples=settings().max_examples * 2 // 3)
@given(rng=random_generators, terms=st.integers(1, 6))
def test_samples_match_oracle(lookup_strategy, rng, terms):
    recipe = generate_valid_recipe(rng, terms, derived=0.3)
    drawn = recipe.build().sample(20_000, seed=rng.randrange(100)).to_pandas()
    assert len(drawn) == 20_000
    assert_distributed_as(drawn, recipe.exact())


def test_lookup_strategy_fixture_selects_strategy(lookup_strategy):
    sql = build_pair_table("A", "B").sample(5, seed=0).sql()
    assert ("guide_table" in sql) == (lookup_strategy == "guide_table")


def test_goodness_of_fit_check_detects_small_error():
    drawn = load_binary("AB", 10, 10, 10, 10).sample(20_000, seed=0).to_pandas()
    with pytest.raises(AssertionError):
        assert_distributed_as(drawn, make_binary("AB", 10, 10, 10, 12))


def test_sample_handles_skewed_groups():
    rng = random.Random(1)
    sizes = {"one": 1, "few": 3, "many": 700}
    cells = [(a, b) for a, size in sizes.items() for b in rng.sample(range(900), size)]
    right = ExactTable.from_rows("AB", [(cell, rng.choice([1, 5, 2000])) for cell in cells])
    left = ExactTable.from_rows("A", [(("one",), 1), (("few",), 2), (("many",), 7)])
    assert_distributed_as(
        (load_exact(left) >> load_exact(right)).sample(200_000, seed=2).to_pandas(), left >> right
    )


def test_records_are_independent_of_each_other_and_of_other_seeds():
    f = rc.distribution(pd.DataFrame({"A": range(10)}), weight=None)
    first, second = (f.sample(200_000, seed).to_pandas()["A"].to_numpy() for seed in (0, 1))
    for a, b in [(first, second), *((first[:-lag], first[lag:]) for lag in (1, 2, 2048, 65_536))]:
        assert chisquare(np.bincount(10 * a + b)).pvalue > 1e-4


def test_seeded_sample_is_independent_of_thread_count():
    rng = np.random.default_rng(0)
    frames = [
        pd.DataFrame({a: rng.integers(40, size=300_000), b: rng.integers(40, size=300_000)}).assign(
            p=rng.random(300_000)
        )
        for a, b in ("AB", "BC", "CD")
    ]
    results = []
    for threads in (1, 4):
        with rc.connect(threads=threads) as db:
            model = reduce(rshift, map(db.distribution, frames)).given(D=[1, 2])
            results.append(model.sample(300_000, seed=7).to_pandas())
    pd.testing.assert_frame_equal(*results)


def test_seeded_sample_is_independent_of_hash_seed():
    script = """
import random, hashlib
from tests.random_models import generate_valid_recipe
rng = random.Random(3)
for _ in range(12):
    f = generate_valid_recipe(rng, 6, derived=0.3).build()
    while len(f.variables) < 2:
        f = generate_valid_recipe(rng, 6, derived=0.3).build()
    drawn = f.sample(50, seed=1).to_pandas()
    imputed = f.impute(drawn.iloc[:, 1::2], f.variables[::2], seed=1, missing='label').to_pandas()
    print(hashlib.sha256((drawn.to_csv() + imputed.to_csv()).encode()).hexdigest())
"""
    root = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONHASHSEED": salt}
        )
        for salt in "12"
    ]
    assert outputs[0].split() == outputs[1].split()
    assert len(outputs[0].split()) == 12


def test_smaller_sample_is_prefix_of_larger(monkeypatch):
    f = build_pair_table("A", "B") >> build_pair_table("B", "C")
    small = f.sample(1001, seed=4).to_pandas()
    set_config(max_stored_record_indices=16, forced_strategy="sql")
    sample = f.sample(5003, seed=4)
    assert "b.record * " in sample.sql()
    large = sample.to_pandas()
    assert len(large) == 5003
    pd.testing.assert_frame_equal(large.head(1001), small)


def test_default_seed_is_fixed_at_call_time():
    f = build_pair_table("A", "B")
    drawn = f.sample(200)
    assert drawn.to_arrow() == drawn.to_arrow() != f.sample(200).to_arrow()


def test_every_export_returns_same_records(lookup_strategy, tmp_path):
    exact = ExactTable.from_rows("AB", [(("x", 1), 1), (("y", None), 2), ((None, 3), 3)])
    drawn = load_exact(exact).sample(500, seed=1)
    expected = drawn.to_arrow().to_pylist()
    drawn.to_parquet(tmp_path / "s.parquet")
    connection = drawn.database.connection
    for query in (drawn.sql(), f"FROM '{tmp_path / 's.parquet'}'"):
        assert connection.sql(query).to_arrow_table().to_pylist() == expected
    assert drawn.num_rows() == 500
    assert drawn.to_pandas(sort=True)["A"].dropna().is_monotonic_increasing


def test_labels_have_leftmost_dtype():
    ages = pd.Categorical(["young", "old"], ["young", "old"], ordered=True)
    left = rc.distribution(pd.DataFrame({"age": ages, "n": [7, 8]}), weight=None)
    right = rc.distribution(pd.DataFrame({"n": ["7", "8", "9"], "job": [*"abc"]}), weight=None)
    drawn = (left >> right).given(job=["a", "b"]).sample(100, seed=0).to_pandas()
    assert set(map(tuple, drawn.to_numpy())) == {("young", 7, "a"), ("old", 8, "b")}
    assert drawn["age"].dtype == ages.dtype


def test_high_treewidth_sequence_needs_no_elimination():
    """There is a child for each pair of 8 roots, so any elimination would join 40^8 rows."""
    uniform = pd.DataFrame(list(product(range(40), repeat=2)), columns=["a", "b"])
    less = rc.distribution(uniform.assign(c=uniform.a < uniform.b), weight=None).to_pandas()
    roots = [rc.distribution(pd.DataFrame({f"r{i}": range(40)}), weight=None) for i in range(8)]
    children = [
        rc.distribution(less, rename={"a": f"r{i}", "b": f"r{j}", "c": f"c{i}{j}"}).marginal(
            f"r{i}", f"r{j}", f"c{i}{j}"
        )
        for i, j in combinations(range(8), 2)
    ]
    model = reduce(rshift, [*roots, *children]).given(c01=True) >> build_pair_table("A", "B")
    drawn = model.sample(2000, seed=0).to_pandas()
    assert drawn["c01"].all()
    for i, j in combinations(range(8), 2):
        assert drawn[f"c{i}{j}"].equals(drawn[f"r{i}"] < drawn[f"r{j}"])


def test_sample_handles_underflowing_evidence(lookup_strategy):
    model = build_pair_table("H", "K")
    for i in range(12):
        model >>= build_pair_table("H", f"E{i}", (1, 1e-60, 1, 1e-60 * (3 if i == 0 else 1)))
    drawn = model.given({f"E{i}": 1 for i in range(12)}).marginal("H", "K").sample(20_000, seed=3)
    assert_distributed_as(drawn.to_pandas(), make_binary("HK", 3, 1, 3, 9))


def test_long_chain_is_split_into_statements():
    set_config(forced_strategy="sql")
    model = reduce(
        rshift, (build_pair_table(f"X{i}", f"X{i + 1}", (1, 0, 0, 2)) for i in range(120))
    )
    drawn = model.sample(3000, seed=0).to_pandas()
    assert (drawn.nunique(axis=1) == 1).all()
    assert_distributed_as(drawn[["X120"]], ExactTable.from_rows(["X120"], [((0,), 1), ((1,), 2)]))


def test_bit_packing_preserves_draws(monkeypatch):
    rng = np.random.default_rng(0)
    sizes = [1, 2, 300, *rng.choice([1, 2, 5, 40], 21)]
    tables = (
        pd.DataFrame(product(range(a), range(b)), columns=[f"X{i}", f"X{i + 1}"])
        for i, (a, b) in enumerate(pairwise(sizes))
    )
    f = reduce(rshift, (rc.distribution(pairs, weight=None) for pairs in tables))
    expected = f.sample(300, seed=0).to_pandas()
    set_config(max_unpacked_sample_columns=0, forced_strategy="sql")
    packed = f.sample(300, seed=0)
    assert "packed_id" in packed.sql()
    pd.testing.assert_frame_equal(packed.to_pandas(), expected)


def test_sample_supports_fitted_repaired_and_intervened_models():
    margins = [
        build_pair_table("A", "B", (4, 1, 2, 3)),
        build_pair_table("B", "C", (4, 2, 1, 3)),
        build_pair_table("A", "C"),
    ]
    incomplete = load_binary("BC", 1, 2, 0, 0)
    for f in (
        rc.fit_margins(margins) >> build_pair_table("C", "D"),
        rc.compose(load_binary("AB", 1, 2, 3, 4), incomplete, backoff=[[]]),
        rc.compose(load_binary("AB", 1, 2, 3, 4), incomplete, unmatched="drop"),
        (
            load_binary("A", 1, 2) >> build_pair_table("A", "B") >> load_binary("ABC", *range(1, 9))
        ).do(B=1),
        load_binary("B", 1, 4) >> build_pair_table("A", "B").given_likelihood(A={0: 1, 1: 5}),
    ):
        exact = ExactTable.from_rows(f.variables, to_row_dict(f).items())
        drawn = f.sample(20_000, seed=0).to_pandas()
        assert_distributed_as(drawn, exact)
        imputed = f.impute(drawn.iloc[:, 1:], f.variables[0], seed=0).to_pandas()
        assert_distributed_as(imputed[list(f.variables)], exact)


@pytest.mark.parametrize("strategy", ["arrays", "sql"])
def test_sample_larger_than_memory_streams_to_parquet(tmp_path, strategy):
    set_config(forced_strategy=strategy)
    with rc.connect(memory_limit="100MB", threads=2) as db:
        model = reduce(
            rshift, (build_pair_table(f"X{i}", f"X{i + 1}", database=db) for i in range(3))
        )
        model.sample(4_000_000, seed=0).to_parquet(tmp_path / "s.parquet")
        query = f"SELECT count(*), avg(CAST(X0 = X1 AS INTEGER)) FROM '{tmp_path / 's.parquet'}'"
        assert db.connection.execute(query).fetchall() == [(4_000_000, pytest.approx(0.75, 2e-3))]


def test_sample_accepts_zero_records_or_variables():
    f = build_pair_table("A", "B")
    assert f.sample(0).to_pandas().shape == (0, 2)
    assert f.marginal().sample(3).to_pandas().shape == (3, 0)


@pytest.mark.parametrize("arguments", [(-1,), (2.5,), ("3",), (True,), (3, -1), (3, "a"), (3, 0.5)])
def test_sample_rejects_invalid_arguments(arguments):
    with pytest.raises(rc.InputError, match="non-negative integer"):
        build_pair_table("A", "B").sample(*arguments)


def test_sample_rejects_excessive_size():
    with pytest.raises(rc.TooLargeError, match="at most"):
        build_pair_table("A", "B").sample(10**13)
    with pytest.raises(rc.TooLargeError, match="to_parquet"):
        build_pair_table("A", "B").sample(10**12).to_pandas()


def test_sample_rejects_invalid_model_and_impossible_evidence():
    incomplete = rc.distribution(to_frame(make_binary("BC", 1, 1, 0, 0)))
    with pytest.raises(rc.NotComposableError):
        (load_binary("AB") >> incomplete).marginal("A").sample(5).to_pandas()
    with pytest.raises(rc.ImpossibleEvidenceError):
        load_binary("AB", 1, 0, 0, 1).given(A=0, B=1).sample(5).to_pandas()
