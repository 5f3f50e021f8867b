"""Conversion to and from pgmpy."""

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relcomp as rc
from tests.networks.helpers import import_pgmpy
from tests.random_models import (
    assert_equal,
    generate_valid_recipe,
    load_binary,
    random_generators,
    to_row_dict,
)

models = import_pgmpy("pgmpy.models")
factors = import_pgmpy("pgmpy.factors.discrete")
readwrite = import_pgmpy("pgmpy.readwrite")


@settings(max_examples=settings().max_examples * 2 // 3)
@given(rng=random_generators, terms=st.integers(1, 5))
def test_valid_model_round_trips_through_pgmpy(rng, terms):
    recipe = generate_valid_recipe(rng, terms, derived=0.3)
    f, exact = recipe.build(), recipe.exact()
    converted = f.to_pgmpy()
    assert converted.check_model()
    assert set(converted.edges) == set(f.to_dag().edges)
    assert_equal(rc.from_pgmpy(converted).marginal(*exact.variables), exact)

    # A round trip hides an error that import and export share, so query pgmpy too.
    row, p = rng.choice(list(exact.p.items()))
    labels = dict(zip(exact.variables, row, strict=True))
    assert converted.get_state_probability(labels) == pytest.approx(float(p))


def test_pgmpy_reads_exported_bif(tmp_path):
    f = load_binary("AB", 1, 2, 0, 4e-7) >> load_binary("ABC", *range(1, 9))
    f.to_bif(tmp_path / "n.bif")
    reloaded = rc.from_pgmpy(readwrite.BIFReader(tmp_path / "n.bif").get_model())
    assert reloaded.probability(A=1, C=0) == pytest.approx(f.probability(A=1, C=0), rel=1e-6)


def build_pgmpy_model(parent_states=("x", "y"), values=((0.9, 0.2), (0.1, 0.8)), edges=((1, "B"),)):
    model = models.DiscreteBayesianNetwork(list(edges))
    model.add_nodes_from([1, "B"])
    model.add_cpds(
        factors.TabularCPD(1, 2, [[0.25], [0.75]], state_names={1: ["x", "y"]}),
        factors.TabularCPD("B", 2, values, [1], [2], {"B": [True, False], 1: list(parent_states)}),
    )
    return model


def test_pgmpy_states_are_matched_by_label():
    f = rc.from_pgmpy(build_pgmpy_model(parent_states=("y", "x")), rename={"1": "A"})
    assert f.probability(A="y", B=True) == pytest.approx(0.75 * 0.9)
    assert f.to_pgmpy().get_cpds("B").state_names["B"] == [True, False]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (build_pgmpy_model(parent_states=("x", "z")), "its states are 'x', 'y'"),
        (build_pgmpy_model(values=[[0.9, 0.2], [0.1, 0.7]]), "'B' given 1 = 'y' sum to 0.9"),
        (build_pgmpy_model(edges=()), "its parents in the graph are none"),
        (build_pgmpy_model(edges=[(1, "B"), ("B", "C")]), "no CPD for 'C'"),
        (models.DiscreteBayesianNetwork(), "no variables"),
        ("asia.bif", "not a str"),
    ],
)
def test_invalid_pgmpy_models_raise(model, message):
    with pytest.raises(rc.InputError, match=message):
        rc.from_pgmpy(model)


@pytest.mark.parametrize(
    "states",
    [
        ["(0-5]", "a|b"],
        ["(0, 5]", "(5, 10]"],
        ["{a}", "b;c"],
        ["http://x", '5" disk'],
        ["a)", "/*"],
    ],
)
def test_bif_with_unquoted_names_is_read_as_pgmpy_wrote_it(states, tmp_path):
    names = ["heart attack", "age (years), banded", "a | b"]
    cells = pd.MultiIndex.from_product([states] * 3, names=names)
    f = rc.distribution(pd.Series(range(1, 9), cells))
    (path := tmp_path / "f.bif").write_text(str(readwrite.BIFWriter(f.to_pgmpy())))
    assert to_row_dict(rc.read_bif(path).marginal(*names)) == pytest.approx(to_row_dict(f))
