"""Information measures, consistency and numerical independence."""

import math
from unittest import mock

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import EngineConfig, override_config
from relcomp.sequences import numerical_equality
from relcomp.sequences.covers import find_cover
from tests.random_models import generate_table, generate_valid_recipe, load_binary, load_exact
from tests.sequences import sequence_oracle as exact
from tests.sequences.sequence_oracle import (
    compose_all,
    generate_disjoint_lists,
    generate_sequence,
    load_sequence,
    with_random_examples,
)


def approx_bits(value):
    return pytest.approx(value, abs=1e-11)


def test_measures_match_running_example():
    f = load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 1, 3, 2, 2)
    for model in (f, f.to_perfect()):
        assert model.entropy() == pytest.approx(2.770951, abs=5e-7)
        assert model.multi_information() == pytest.approx(0.052241, abs=5e-7)


def test_local_entropy_formula_fails_for_imperfect_sequence():
    a, ab = load_binary("A", 1, 0), load_binary("AB", 1, 0, 1, 1)
    assert a.entropy() + ab.entropy() - ab.marginal("A").entropy() == approx_bits(2 / 3)
    assert (a >> ab).entropy() == approx_bits(0)


def test_measures_are_zero_without_variables():
    f = load_binary("AB", 1, 2, 3, 4)
    for empty in (f.marginal(), f.given(A=1).marginal(), f.eliminate("A", "B")):
        assert empty.entropy() == empty.multi_information() == rc.kl_divergence(empty, empty) == 0
        assert empty.to_decomposable().is_perfect()
        assert empty.to_perfect().to_pandas().p.tolist() == [1]


@with_random_examples()
def test_measures_match_oracle(rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 5))
    f, joint = recipe.build(), recipe.exact()

    def compute_entropy(*variables):
        return exact.compute_entropy(joint.marginal(*variables))

    x, y, z = generate_disjoint_lists(rng, f.variables)
    assert f.entropy() == approx_bits(compute_entropy(*f.variables))
    assert f.multi_information() == approx_bits(
        sum(map(compute_entropy, f.variables)) - compute_entropy(*f.variables)
    )
    assert f.mutual_information(x, y, z) == approx_bits(
        compute_entropy(*x, *z)
        + compute_entropy(*y, *z)
        - compute_entropy(*x, *y, *z)
        - compute_entropy(*z)
    )


@with_random_examples()
def test_divergence_matches_oracle(rng):
    left = generate_valid_recipe(rng, rng.randint(1, 4))
    while not set(left.variables) <= set(
        (right := generate_valid_recipe(rng, rng.randint(1, 5), zeros=0.05)).variables
    ):
        pass
    f, g = left.build(), right.build().marginal(*reversed(left.variables))
    assert rc.kl_divergence(f, g) == approx_bits(
        exact.compute_divergence(left.exact(), right.exact())
    )
    assert rc.kl_divergence(f, f) == approx_bits(0)


@with_random_examples(1 / 10)
def test_local_formulas_hold_for_perfect_sequence(rng):
    k = load_exact(generate_table(rng, tuple("ABCD"), zeros=0.5))
    f = rc.RecursiveModel([["A", "B"], ["B", "C"], ["B", "D"]]).fit(k, missing="label")
    local = sum(term.entropy() for term in f.tables) - 2 * k.marginal("B").entropy()
    assert f.entropy() == approx_bits(local)
    assert f.multi_information() == approx_bits(sum(term.multi_information() for term in f.tables))
    assert rc.kl_divergence(k, f) == approx_bits(f.entropy() - k.entropy())
    assert rc.kl_divergence(k, f) == approx_bits(k.multi_information() - f.multi_information())


@pytest.mark.parametrize("max_cells", [0, EngineConfig().max_enumerated_cells])
@with_random_examples()
def test_independence_matches_oracle(max_cells, rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 5))
    f = recipe.build()
    x, y, z = generate_disjoint_lists(rng, f.variables)
    with override_config(max_enumerated_cells=max_cells):
        assert f.independent(x, y, z) == exact.are_independent(recipe.exact(), x, y, z)


@with_random_examples()
def test_consistency_of_wide_models_is_tested_on_a_cover(rng):
    tables = generate_sequence(rng)
    value, index = compose_all(tables), rng.randrange(len(tables))
    changed = list(tables)
    changed[index] = generate_table(rng, tables[index].variables, zeros=0)
    with override_config(max_enumerated_cells=0):
        assert rc.consistent(load_sequence(tables), load_exact(value))
        if changed_value := exact.evaluate_or_none(lambda: compose_all(changed)):
            assert rc.consistent(
                load_sequence(tables), load_sequence(changed)
            ) == exact.are_consistent(value, changed_value)


@pytest.mark.parametrize("max_cells", [0, 4])
def test_cell_limit_selects_comparison_on_cover(max_cells):
    f = load_binary("AB", 1, 2, 3, 4)
    with (
        override_config(max_enumerated_cells=max_cells),
        mock.patch.object(numerical_equality, "find_cover", wraps=find_cover) as spy,
    ):
        assert rc.consistent(f, f)
    assert spy.called == (max_cells == 0)


def test_pairwise_independence_is_not_independence():
    f = load_binary("ABC", 1, 0, 0, 1, 0, 1, 1, 0)
    assert f.independent("A", "B")
    assert not f.independent("A", "B", given="C")
    assert not f.independent("A", ["B", "C"])
    assert f.mutual_information("A", "B", given="C") == approx_bits(1)


def test_tolerance_is_relative_to_each_cell():
    rare = load_binary("A", 1, 1e-15)
    assert not rc.consistent(rare, load_binary("A", 1, 2e-15))
    assert not rc.consistent(rare, load_binary("A", 1, 0), tol=0.9)
    assert not rc.consistent(load_binary("A", 1, 0), rare, tol=0.9)
    assert not rc.consistent(rare, load_binary("A", 1, 1.001e-15))
    assert rc.consistent(rare, load_binary("A", 1, 1.001e-15), tol=0.002)
    assert (rare >> load_binary("A", 1, 1.001e-15)).is_perfect(tol=0.002)


def test_comparison_does_not_materialise_large_product():
    n = 200_000
    ids = np.arange(n)
    f = rc.distribution(pd.DataFrame({"a": ids, "b": ids, "c": ids}), weight=None)
    product = rc.compose(*map(f.marginal, "abc"))
    assert not f.independent("a", ["b", "c"])
    assert not rc.RecursiveModel([["a"], ["b"], ["c"]]).conforms(f)
    assert rc.kl_divergence(product, f) == math.inf
    assert rc.kl_divergence(f, product) == pytest.approx(2 * math.log2(n))
    assert product.entropy() == pytest.approx(3 * math.log2(n))
