import math
import random
from fractions import Fraction

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.backends.duckdb.macro_plan import build_macro_plan
from relcomp.config import get_config, set_config
from relcomp.engine.compiler import list_postorder
from relcomp.expressions.running_intersection import compute_boundaries
from relcomp.model.trampoline import run_trampoline
from tests.arrays.strategy_checks import assert_strategy
from tests.learning.smoothing_oracle import (
    build_dense_network,
    compute_log_likelihoods,
    compute_smoothed_joint,
)
from tests.networks.helpers import assert_equal_as_strings, get_network_path, import_pgmpy
from tests.persistence.helpers import assert_query_matches, build_marginal_call
from tests.random_models import assert_equal, load_binary, to_row_dict


@pytest.fixture
def small_table_limits():
    """Lower the size limits, so that a few records need states, digits and mixtures."""
    set_config(smoothing_dense_cells=1)
    set_config(smoothing_cells_per_row=2)


def fit_random_model(seed, database=rc):
    rng, terms, seen = random.Random(seed), [], []
    sizes = dict(zip("ABCDE", rng.sample([1, 2, 2, 3, 5, 7], 5), strict=True))
    frame = pd.DataFrame({v: [rng.randrange(n) for _ in range(9)] for v, n in sizes.items()})
    while remaining := [v for v in sizes if v not in seen]:
        new = remaining[: rng.choice([1, 1, 1, 2])]
        terms.append([*(v for v in seen if rng.random() < 0.8), *new])
        seen += new
    structure, prior = rc.RecursiveModel(terms), rng.choice([Fraction(1), Fraction(1, 4)])
    model = structure.fit(database.distribution(frame, weight=None), prior=float(prior))
    assert model.expression.terms == structure.terms

    def compute_exact(**interventions):
        return compute_smoothed_joint(
            frame, structure.to_dag(), prior, model.variables, interventions
        )

    return rng, structure, model, compute_exact


def list_stored_row_counts(model):
    factors = run_trampoline(model._model.build_product(model.variables)).factors
    return [step.row_count for step in list_postorder([f.step for f in factors]) if not step.inputs]


@pytest.mark.parametrize("seed", range(4))
def test_dense_tables_match_oracle(seed):
    _, _, model, exact = fit_random_model(seed)
    assert_equal(model, exact())
    assert model.total == pytest.approx(9)


@pytest.mark.parametrize("seed", range(12))
def test_sparse_model_queries_match_oracle(seed, small_table_limits):
    rng, structure, model, compute_exact = fit_random_model(seed)
    exact = compute_exact()
    assert model.validate()
    assert_equal(model, exact)
    assert model.num_rows() == len(exact.p)
    assert set(model.to_dag().edges) == set(structure.to_dag().edges)
    assert model.most_probable()[1] == pytest.approx(float(max(exact.p.values())))
    assert model.entropy() == pytest.approx(-sum(p * math.log2(p) for p in exact.p.values()))
    row = dict(zip(exact.variables, rng.choice(list(exact.p)), strict=True))
    for _ in range(2):
        target, *others = rng.sample(exact.variables, 3)
        evidence = {v: row[v] for v in others}
        assert_equal(model.given(evidence).marginal(target), exact.given(evidence).marginal(target))
        model.prepare()
    for term, boundary in zip(structure.terms, compute_boundaries(structure.terms), strict=True):
        if len(intervention := {v: row[v] for v in term - boundary}) == 1:
            assert_equal(model.do(intervention), compute_exact(**intervention))


@pytest.mark.parametrize("strategy", ["sql", "arrays"])
@pytest.mark.parametrize("seed", range(6))
def test_sparse_model_posteriors_match_oracle(seed, strategy, small_table_limits):
    set_config(forced_strategy=strategy)
    rng, _, model, compute_exact = fit_random_model(seed)
    exact, target = compute_exact(), rng.choice("ABCDE")
    drawn = [dict(zip(exact.variables, r, strict=True)) for r in rng.choices(list(exact.p), k=12)]
    cases = [
        {v: x for v, x in case.items() if v != target and rng.random() < 0.6} for case in drawn
    ]
    frame = pd.DataFrame(cases, dtype="Int64")
    with assert_strategy("cases", strategy):
        posteriors = model.posteriors(frame, target).to_pandas()
    assert to_row_dict(posteriors) == pytest.approx(
        {
            (number, *label): float(p)
            for number, case in enumerate(cases)
            for label, p in exact.given(case).marginal(target).p.items()
        }
    )
    actual = model.log_probabilities(frame).to_pandas(sort=True)["log_p"]
    assert list(actual) == pytest.approx([math.log(exact.probability(case)) for case in cases])


@pytest.mark.parametrize("seed", range(4))
def test_sparse_model_supports_sample_save_and_export(seed, small_table_limits, tmp_path):
    with rc.connect(tmp_path / "m.duckdb") as db:
        _, _, model, compute_exact = fit_random_model(seed, db)
        exact, sizes, n = compute_exact(), sorted(list_stored_row_counts(model)), 20_000
        drawn = model.sample(n, seed=1).to_pandas()
        assert list(drawn.columns) == list(model.variables)
        counts = drawn.value_counts()
        chi_square = sum((counts.get(row, 0) - n * p) ** 2 / (n * p) for row, p in exact.p.items())
        assert chi_square < len(exact.p) + 5 * math.sqrt(2 * len(exact.p))
        model.to_bif(tmp_path / "m.bif")
        assert_equal_as_strings(rc.read_bif(tmp_path / "m.bif"), exact)
        db.save("m", model)
    with rc.connect(tmp_path / "m.duckdb") as db:
        loaded = db.load("m")
        assert_equal(loaded, exact)
        assert sorted(list_stored_row_counts(loaded)) == sizes
        assert loaded.predict(pd.DataFrame({"A": [99], "E": [99]}), "C").unseen == {"A": 1, "E": 1}
        actual = db.connection.execute("FROM m_marginal(['E'])").df()
        assert_equal(actual[["E", "p"]], exact.marginal("E"))


def test_dense_dag_storage_is_bounded_by_record_count(tmp_path):
    frame, dag = build_dense_network()
    assert (len(dag), len(dag.edges), max(n for _, n in dag.in_degree)) == (82, 861, 23)
    model = rc.RecursiveModel.from_dag(dag).fit(rc.distribution(frame, weight=None), prior=1)
    assert model.validate()
    assert max(list_stored_row_counts(model)) <= get_config().smoothing_dense_cells
    cases = pd.concat([frame[:20], model.do(x40=1).sample(20, seed=0).to_pandas()])
    assert cases["x40"][20:].eq(1).all()
    actual = model.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    np.testing.assert_allclose(actual, compute_log_likelihoods(frame, dag, 1, cases))
    with pytest.raises(rc.TooLargeError, match="20,000,000 cells"):
        model.to_bif(tmp_path / "m.bif")


def test_child_of_23_parents_is_saved_sparse():
    frame = pd.DataFrame(np.random.default_rng(0).integers(2, size=(500, 24))).add_prefix("x")
    structure = rc.RecursiveModel([*([v] for v in frame.columns[:-1]), frame.columns])
    with rc.connect() as db:
        model = structure.fit(db.distribution(frame, weight=None), prior=1)
        db.save("m", model)
        sizes = "SELECT sum(estimated_size) FROM duckdb_tables() WHERE NOT temporary"
        assert db.connection.execute(sizes).fetchall()[0][0] < 4 * sum(
            list_stored_row_counts(model)
        )
        assert to_row_dict(db.load("m").marginal("x23")) == pytest.approx(
            to_row_dict(model.marginal("x23"))
        )


@pytest.mark.parametrize("seed", range(3))
def test_saved_tables_with_same_parents_share_states(seed, small_table_limits):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.integers([4, 4, 4, 2, 2, 2], size=(9, 6)), columns=[*"ABCXYZ"])
    terms = [[*term] for term in ("A", "B", "C", "ABCX", "CBAY", "BACZ")]
    structure = rc.RecursiveModel(terms)
    exact = compute_smoothed_joint(frame, structure.to_dag(), Fraction(1), [*frame])
    with rc.connect() as db:
        model = structure.fit(db.distribution(frame, weight=None), prior=1)
        db.save("m", model)
        db.save("part", db.load("m").given(Z=frame.Z[0]), keep_sources=True)
        for name, expected in {"m": exact, "part": exact.given({"Z": frame.Z[0]})}.items():
            for variables in ("Y", "XZ", "BY", "ABCXYZ", ""):
                assert_query_matches(
                    db.connection,
                    build_marginal_call(name, [*variables]),
                    expected.marginal(*variables),
                )
        given = {"X": int(frame.X[0])}
        call = build_marginal_call("m", ["Y"], given)
        assert_query_matches(db.connection, call, exact.given(given).marginal("Y"))
        # Each additional child adds one table, and no states.
        records = db.distribution(frame, weight=None)
        parts = db.load("m"), rc.RecursiveModel(terms[:4]).fit(records, prior=1)
        three_child_count, one_child_count = (
            len(build_macro_plan(part._model).factors) for part in parts
        )
        assert (three_child_count - one_child_count, one_child_count > 5) == (2, True)


def test_high_cardinality_storage_is_linear_in_rows():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.integers(3000, size=(5000, 3)), columns=list("ABC"))
    dag = nx.DiGraph(["AB", "AC", "BC"])
    model = rc.RecursiveModel.from_dag(dag).fit(rc.distribution(frame, weight=None), prior=0.01)
    assert max(list_stored_row_counts(model)) <= get_config().smoothing_cells_per_row * 5001
    cases = pd.concat([frame[:50], frame[:50].assign(B=frame.B[50:100].to_numpy())])
    actual = model.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    np.testing.assert_allclose(actual, compute_log_likelihoods(frame, dag, 0.01, cases))


def test_smoothing_omits_labels_excluded_by_evidence():
    frame = pd.DataFrame({"A": list("xxyz"), "B": ["a", "b", "a", "secret"]})
    model = rc.learn(rc.distribution(frame, weight=None).given(A=["x", "y"]), prior=1)
    expected = {("x", "a"): 0.3, ("x", "b"): 0.3, ("y", "a"): 0.8 / 3, ("y", "b"): 0.4 / 3}
    assert to_row_dict(model) == pytest.approx(expected)


@pytest.mark.parametrize(("prior", "expected"), [(5e-324, 0.25), (1e308, 0.5)])
def test_extreme_prior_keeps_full_support(prior, expected):
    model = rc.learn(load_binary("AB", 1, 0, 0, 3), prior=prior, sample_size=1000)
    assert model.num_rows() == 4
    assert model.probability(B=0) == pytest.approx(expected)


def test_fit_rejects_unknown_variable():
    with pytest.raises(rc.InputError, match="no variable 'C'"):
        rc.RecursiveModel([["A", "C"]]).fit(load_binary("AB"), prior=1, sample_size=4)


def test_zero_count_label_gets_prior():
    f = rc.distribution(pd.DataFrame({"A": ["x", "y", None], "n": [5, 0, 2]}), weight="n")
    assert to_row_dict(rc.learn(f, prior=1, missing="label")) == pytest.approx(
        {("x",): 0.6, ("y",): 0.1, (None,): 0.3}
    )


@pytest.fixture(scope="module", params=["asia", "alarm", "insurance", "hepar2"])
def smoothed_sample(data, request):
    """Records drawn from a network, and the model that is fitted to them with `prior=1`."""
    network = rc.read_bif(get_network_path(data, request.param))
    frame, dag = network.sample(10_000, seed=0).to_pandas().astype(str), network.to_dag()
    model = rc.RecursiveModel.from_dag(dag).fit(rc.distribution(frame, weight=None), prior=1)
    assert model.validate()
    return frame, model


@pytest.mark.filterwarnings("ignore:.*BayesianEstimator.* is deprecated")
def test_smoothed_tables_match_pgmpy(smoothed_sample):
    estimators = import_pgmpy("pgmpy.estimators")
    frame, model = smoothed_sample
    actual = model.to_pgmpy()
    for cpd in estimators.BayesianEstimator(actual, frame).get_parameters(
        prior_type="K2", n_jobs=1
    ):
        assert actual.get_cpds(cpd.variable).__eq__(cpd, atol=1e-12)


def test_smoothed_tables_match_pyagrum(smoothed_sample):
    gum = pytest.importorskip("pyagrum")
    frame, model = smoothed_sample
    actual = model.to_pyagrum()
    learner = gum.BNLearner(frame, actual)
    learner.useSmoothingPrior(1)
    expected = learner.learnParameters(actual.dag())
    for variable in model.variables:
        cpt = expected.cpt(variable).reorganize(actual.cpt(variable).names)
        np.testing.assert_allclose(actual.cpt(variable).toarray(), cpt.toarray(), rtol=1e-9)
