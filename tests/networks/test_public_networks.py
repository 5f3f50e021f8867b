"""Tests on the bnlearn repository's networks and other programs' files, with published results."""

import math
import random
from functools import cache

import numpy as np
import pytest

import relcomp as rc
from benchmarks.uai_files import PEDIGREES, read_pedigree
from relcomp.config import set_config
from tests.arrays.strategy_checks import assert_strategy
from tests.networks.helpers import (
    NETWORKS,
    assert_same_network,
    get_network_path,
    read_with_pyagrum,
)
from tests.random_models import to_row_dict


@pytest.fixture
def db():
    with rc.connect(memory_limit="1GB") as database:
        yield database


@pytest.fixture(scope="module")
def read_reference(data, tmp_path_factory):
    """`read_with_pyagrum`, cached by `name`. Tests must not modify the networks."""
    directory = tmp_path_factory.mktemp("bif")
    return cache(lambda name: read_with_pyagrum(data, name, directory))


@pytest.mark.default_strategy
@pytest.mark.parametrize("strategy", ["sql", "default", "prepared"])
@pytest.mark.parametrize("name", NETWORKS)
def test_posteriors_agree_with_pyagrum(data, db, read_reference, name, strategy):
    set_config(forced_strategy="sql" if strategy == "sql" else None)
    gum = pytest.importorskip("pyagrum")
    reference = read_reference(name)
    f, rng = rc.read_bif(get_network_path(data, name), database=db), random.Random(name)
    f = f.prepare() if strategy == "prepared" else f
    for seed, max_observed in enumerate((1, 3, 6)):
        target, *observed = rng.sample(f.variables, min(max_observed + 1, len(f.variables)))
        evidence = f.marginal(*observed).sample(1, seed=seed).to_arrow().to_pylist()[0]
        engine = gum.LazyPropagation(reference)
        engine.setEvidence(evidence)
        engine.addTarget(target)
        labels = reference.variable(target).labels()
        posterior = zip(labels, engine.posterior(target).tolist(), strict=True)
        expected = {(label,): p for label, p in posterior if p}
        assert to_row_dict(f.given(evidence).marginal(target)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.default_strategy
@pytest.mark.parametrize("name", PEDIGREES)
def test_pedigree_matches_published_answers(data, db, name):
    pytest.importorskip("pyagrum")
    network, evidence, expected_marginals, log10_probability = read_pedigree(data, name)
    f = rc.from_pyagrum(network, database=db)
    with assert_strategy("query", "arrays"):
        marginals = f.given(evidence).marginals()
        actual = f.log_probability(evidence) / math.log(10)
    assert actual == pytest.approx(log10_probability, abs=1e-4)
    assert marginals.keys() == expected_marginals.keys()
    for variable, probabilities in expected_marginals.items():
        expected = {(f"s{code}",): p for code, p in enumerate(probabilities) if p}
        assert to_row_dict(marginals[variable]) == pytest.approx(expected, rel=1e-5, abs=0)


@pytest.mark.parametrize("name", ["alarm", "hailfinder", "insurance"])
def test_round_trip_preserves_graph_states_and_tables(data, db, tmp_path, name):
    # `importorskip` suppresses warnings. pyAgrum crashes if one at import is raised as an error.
    pytest.importorskip("pyagrum")
    rc.read_bif(get_network_path(data, name), database=db).to_bif(tmp_path / "again.bif.gz")
    reloaded = rc.read_bif(tmp_path / "again.bif.gz", database=db)
    assert_same_network(reloaded.to_pyagrum(), read_with_pyagrum(data, name, tmp_path), atol=1e-7)


@pytest.mark.parametrize("name", ["alarm", "mildew", "pathfinder"])
def test_sample_frequencies_match_marginals(data, db, name):
    f, sample_size = rc.read_bif(get_network_path(data, name), database=db), 20_000
    sample = f.sample(sample_size, seed=0).to_pandas()
    for variable in random.Random(0).sample(f.variables, 4):
        counts, exact = sample[variable].value_counts(), to_row_dict(f.marginal(variable))
        assert sum(counts[label] for (label,) in exact) == sample_size
        for (label,), p in exact.items():
            assert abs(counts[label] - sample_size * p) <= 5 * math.sqrt(sample_size * p) + 2


@pytest.mark.parametrize("name", ["barley", "link", "mildew", "munin"])
def test_oversized_query_raises_before_execution(data, db, name):
    f = rc.read_bif(get_network_path(data, name), database=db)
    leaves = [variable for variable, children in f.to_dag().out_degree if not children]
    query_variables = dict.fromkeys([*leaves[:40], *f.variables[:48:2]])
    with pytest.raises(rc.TooLargeError, match=r"The best plan found|cannot fit"):
        f.marginal(*query_variables).to_pandas()


def test_intractable_query_raises(data, db):
    f = rc.read_bif(get_network_path(data, "link"), database=db)
    with pytest.raises(rc.TooLargeError, match="The best plan found"):
        f.marginal(*f.variables[-400:]).to_pandas()


ASIA_QUERIES = {
    "agrum_asia_default": ("lung_cancer", "0", {"visit_to_Asia": "0", "dyspnoea": "0"}),
    "agrum_asia_table": ("lung_cancer", "e1", {"visit_to_Asia": "a1", "dyspnoea": "h1"}),
    "javabayes_asia": ("Cancer", "Present", {"VisitAsia": "Visit", "Dyspnea": "Present"}),
}


@pytest.mark.parametrize("name", ASIA_QUERIES)
def test_asia_in_each_dialect(data, name):
    variable, label, evidence = ASIA_QUERIES[name]
    f = rc.read_bif(data / "bif" / f"{name}.bif")
    assert f.given(evidence).probability({variable: label}) == pytest.approx(0.09953, abs=5e-6)


def test_other_dialect_files_parse(data):
    def read_dialect_file(name):
        return rc.read_bif(data / "bif" / f"{name}.bif")

    assert read_dialect_file("agrum_watersprinkler").probability(w=1) == pytest.approx(0.6471)
    dog = read_dialect_file("javabayes_dog-problem").given(bowel_problem="false", family_out="true")
    assert dog.probability(dog_out="true") == pytest.approx(0.9)
    car = read_dialect_file("javabayes_car-starts")
    assert len(car.variables) == 18
    with pytest.raises(rc.InputError, match=r"line 58: Expected 12 probabilities for 'n6'"):
        read_dialect_file("agrum_reader_file3")


def test_published_asia_figures(data):
    """Højsgaard, the vignette of gRain 1.4.5."""
    asia = rc.read_bif(get_network_path(data, "asia"))

    def compute_yes_probabilities(f, variables):
        return [f.probability({variable: "yes"}) for variable in variables.split()]

    assert compute_yes_probabilities(asia, "tub lung bronc") == pytest.approx([0.0104, 0.055, 0.45])
    assert compute_yes_probabilities(asia.given(smoke="yes"), "tub lung bronc") == pytest.approx(
        [0.0104, 0.1, 0.6]
    )
    assert asia.probability(asia="yes", dysp="yes") == pytest.approx(0.004501, abs=5e-7)
    assert compute_yes_probabilities(
        asia.given(asia="yes", dysp="yes"), "tub lung bronc smoke either xray"
    ) == (pytest.approx([0.08775, 0.09953, 0.81140, 0.62592, 0.18230, 0.21954], abs=5e-6))
    joint = asia.marginal("bronc", "lung", "tub").to_pandas(sort=True)["p"]
    published = [3276, 311724, 43524, 4141476, 2444, 232556, 54756, 5210244]
    np.testing.assert_allclose(joint * 1e7, published)
    assert asia.probability(either="no", tub="yes") == 0
    with pytest.raises(rc.ImpossibleEvidenceError):
        asia.given(either="no", tub="yes").marginal("lung").to_pandas()


def test_published_alarm_figures(data):
    """The tutorial "Using pyAgrum", for aGrUM's variant of the network."""
    published = {
        ("NORMAL", "ZERO"): [0.0569, 0.2669, 0.2005, 0.4757],
        ("NORMAL", "LOW"): [0.0208, 0.2515, 0.0553, 0.6724],
        ("NORMAL", "NORMAL"): [0.0769, 0.3267, 0.1772, 0.4192],
        ("NORMAL", "HIGH"): [0.0501, 0.1633, 0.2796, 0.5071],
        ("HIGH", "ZERO"): [0.0589, 0.2726, 0.1997, 0.4688],
        ("HIGH", "LOW"): [0.0318, 0.2237, 0.0521, 0.6924],
        ("HIGH", "NORMAL"): [0.1735, 0.5839, 0.1402, 0.1024],
        ("HIGH", "HIGH"): [0.0711, 0.2347, 0.2533, 0.4410],
    }
    alarm = rc.read_bif(data / "bif" / "pyagrum331_alarm_dsl.bif")
    actual = to_row_dict(alarm.conditional("PRESS", given=["SHUNT", "VENTALV"]))
    for given, expected in published.items():
        row = [actual[*given, label] for label in ("ZERO", "LOW", "NORMAL", "HIGH")]
        assert row == pytest.approx(expected, abs=5e-5)
