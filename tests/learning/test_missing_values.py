"""Learning from records with missing values, by EM."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume

import relcomp as rc
from relcomp.cli import main
from relcomp.config import override_config
from relcomp.engine.progress import ProgressBar
from relcomp.inference.cases import expected_counts
from relcomp.learning import incomplete_learning
from relcomp.learning.expectation_maximization import EMProblem
from relcomp.learning.incomplete_records import fetch_incomplete_records
from relcomp.learning.record_completion import complete_records
from tests.learning.em_oracle import (
    build_allowed_cells,
    compute_expected_joint,
    run_plain_em,
    to_dense_joint,
)
from tests.random_models import generate_valid_recipe
from tests.sequences.sequence_oracle import with_random_examples

CHAIN = ["AB", "BC", "CD"]
STRUCTURES = [CHAIN, ["A", "B", "ABC", "CD"], ["AB", "AC", "BCD"], ["AB", "CD"], ["ABCD"]]


def build_structure(terms):
    return rc.RecursiveModel(map(list, terms))


def load_records(frame):
    return rc.distribution(frame, weight=None)


def sample_chain(record_count, seed=0):
    """Return records of the Markov chain A, B, C, D."""
    generator = np.random.default_rng(seed)
    columns, previous = {}, generator.integers(3, size=record_count)
    for variable, size in zip("ABCD", (3, 3, 2, 2), strict=True):
        noise = generator.integers(size, size=record_count)
        is_copied = generator.random(record_count) < 0.6
        columns[variable] = previous = np.where(is_copied, previous % size, noise)
    return pd.DataFrame(columns, dtype="Int64")


def mask_values(frame, shares, seed=1):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < shares)


def assert_same_distribution(actual, expected, atol=1e-12):
    frames = (
        model.to_pandas().sort_values(list(expected.variables), ignore_index=True)
        for model in (actual, expected)
    )
    pd.testing.assert_frame_equal(*frames, rtol=0, atol=atol)


def list_terms(model):
    return sorted("".join(sorted(term)) for term in model.expression.terms)


@pytest.mark.parametrize("prior", [0, 0.5])
@pytest.mark.parametrize("shares", [0.25, [0, 0.3, 0, 0.3], [0.4, 0, 0, 0]])
@pytest.mark.parametrize("terms", STRUCTURES)
def test_fit_matches_plain_em(terms, shares, prior):
    frame, structure = mask_values(sample_chain(1500), shares), build_structure(terms)
    model = structure.fit(load_records(frame), prior=prior, tol=1e-11)
    expected = run_plain_em(frame, np.ones(len(frame)), structure.to_dag(), prior)
    np.testing.assert_allclose(to_dense_joint(model, frame), expected, atol=1e-7)
    assert model.total == len(frame)
    assert model.validate()


@pytest.mark.parametrize(
    ("settings", "min_block_count"),
    [
        ({"gate_overhead_cells": 0}, 10),
        ({"case_block_cells": 40}, 10),
    ],
)
def test_partitions_and_blocks_match_plain_em(settings, min_block_count):
    frame, terms = mask_values(sample_chain(1500), 0.25), ["AB", "AC", "BCD"]
    with override_config(**settings):
        records = fetch_incomplete_records(load_records(frame)._model, "ABCD", is_smoothed=False)
        assert len(EMProblem(records, terms, 0)._circuit._blocks) >= min_block_count
        model = build_structure(terms).fit(load_records(frame), tol=1e-8)
    expected = run_plain_em(frame, np.ones(len(frame)), build_structure(terms).to_dag())
    np.testing.assert_allclose(to_dense_joint(model, frame), expected, atol=1e-6)


def test_rescaling_preserves_counts_and_log_likelihood(monkeypatch):
    source = load_records(mask_values(sample_chain(500), 0.3))
    problem = EMProblem(
        fetch_incomplete_records(source._model, "ABCD", is_smoothed=False), CHAIN, 0
    )
    expected = problem.estimate_counts(0, 2, ProgressBar())
    monkeypatch.setattr(expected_counts, "MAX_MESSAGE_LOG_RANGE", 0)
    actual = problem.estimate_counts(0, 2, ProgressBar())
    np.testing.assert_allclose(actual.counts, expected.counts)
    assert actual.log_likelihood == pytest.approx(expected.log_likelihood)


def test_records_whose_probability_underflows():
    generator = np.random.default_rng(0)
    classes = generator.integers(2, size=60)
    frame = pd.DataFrame(
        {f"x{i}": classes * 10 + generator.integers(10, size=60) for i in range(350)}
    )
    frame = mask_values(frame.assign(y=classes).astype("Int64"), 0.1)
    model = rc.learn(load_records(frame), target="y", max_size=1)
    assert model.probability(y=1) == pytest.approx(classes.mean())


def test_survey_weights_and_effective_sample_size():
    frame, structure = mask_values(sample_chain(800), 0.25), build_structure(CHAIN)
    weights = np.random.default_rng(2).uniform(50, 400, len(frame))
    model = structure.fit(rc.distribution(frame.assign(w=weights), weight="w"), prior=2, tol=1e-11)
    effective_weights = weights * weights.sum() / np.square(weights).sum()
    expected = run_plain_em(frame, effective_weights, structure.to_dag(), 2)
    np.testing.assert_allclose(to_dense_joint(model, frame), expected, atol=1e-7)
    assert model.total == pytest.approx(weights.sum())


def test_recovers_distribution_when_missingness_depends_on_another_variable():
    complete = sample_chain(40_000)
    frame = complete.copy()
    frame["B"] = mask_values(complete["B"], np.where(complete["A"] == 0, 0.8, 0.05))
    expected = (complete["B"] == 0).mean()
    assert abs((frame["B"].dropna() == 0).mean() - expected) > 0.1
    assert rc.learn(load_records(frame)).probability(B=0) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("shares", [0.3, [0.05, 0.7, 0.05, 0.5]])
@pytest.mark.parametrize("max_size", [2, 3])
def test_structural_em_recovers_chain(max_size, shares):
    frame = mask_values(sample_chain(20_000), shares)
    model = rc.learn(load_records(frame), max_size=max_size)
    assert list_terms(model) == CHAIN
    expected = to_dense_joint(build_structure(CHAIN).fit(load_records(frame)), frame)
    np.testing.assert_allclose(to_dense_joint(model, frame), expected, atol=1e-4)


@pytest.mark.parametrize(("max_size", "terms"), [(1, ["AB", "BC", "BD"]), (2, ["AB", "BCD"])])
def test_classifier_learns_from_records_without_target(max_size, terms):
    frame = mask_values(sample_chain(5000), 0.3)
    model = rc.learn(load_records(frame), target="B", max_size=max_size, prior=1, tol=1e-10)
    assert list_terms(model) == terms
    expected = run_plain_em(frame, np.ones(len(frame)), model.to_dag(), 1)
    np.testing.assert_allclose(to_dense_joint(model, frame), expected, atol=1e-7)


def test_structure_does_not_depend_on_row_order():
    frame = mask_values(sample_chain(300), 0.4)
    with override_config(min_completion_weight=0.1):
        models = [rc.learn(load_records(rows), max_size=3) for rows in (frame, frame[::-1])]
    assert_same_distribution(*models)


@pytest.mark.parametrize(("min_weight", "atol"), [(1e-12, 1e-12), (1e-3, 5e-3)])
def test_completion_matches_expected_joint(min_weight, atol):
    frame = mask_values(sample_chain(2000), 0.3).dropna(how="all")
    source = load_records(frame)
    records = fetch_incomplete_records(source._model, "ABCD", is_smoothed=False)
    problem = EMProblem(records, CHAIN, 0)
    counts = problem.estimate_counts(1e-14, 200, ProgressBar()).counts
    with override_config(min_completion_weight=min_weight):
        rows = complete_records(problem, problem.compute_parameters(counts))
    joint = to_dense_joint(build_structure(CHAIN).fit(source, tol=1e-14), frame)
    actual = np.zeros(joint.shape)
    actual[tuple(rows.codes.values())] = rows.weights
    expected = compute_expected_joint(
        build_allowed_cells(frame), np.full(len(frame), 1 / len(frame)), joint
    )
    np.testing.assert_allclose(actual, expected, atol=atol)
    assert actual.sum() == pytest.approx(1)


@pytest.mark.parametrize("prior", [0, 1])
def test_complete_records_skip_em(monkeypatch, prior):
    monkeypatch.delattr(incomplete_learning, "fetch_incomplete_records")
    frame = sample_chain(200)
    frame["D"] = mask_values(frame["D"], 0.3)
    source = load_records(frame)
    for complete in (source.marginal("A", "B", "C"), source.given(D=[0, 1])):
        expected = rc.learn(complete, prior=prior, missing="label")
        assert_same_distribution(rc.learn(complete, prior=prior), expected)
    assert build_structure(["AB", "BC"]).fit(source, prior=prior).variables == tuple("ABC")


def test_missing_label_option_counts_a_category():
    source = load_records(pd.DataFrame({"A": ["x", "x", "y", None]}))
    assert rc.learn(source, missing="label").probability(A=None) == pytest.approx(0.25)
    assert rc.learn(source).probability(A="x") == pytest.approx(2 / 3)


@pytest.mark.parametrize("prior", [0, 1])
def test_records_without_answers_only_add_to_total(prior):
    frame = mask_values(sample_chain(300), 0.2)
    padded = frame.reindex(range(30_000))
    expected, model = (rc.learn(load_records(f), max_size=3, prior=prior) for f in (frame, padded))
    assert_same_distribution(model, expected)
    assert model.total == 30_000


def test_cell_that_no_complete_record_has_gets_probability():
    frame = pd.DataFrame({"A": ["x", "y", None, "z"], "B": ["u", "u", "v", None], "C": "c"})
    frame.loc[0, "C"] = None
    model = build_structure(["AB", "BC"]).fit(load_records(frame))
    assert model.probability(B="v") > 0.25
    assert np.isfinite(model.log_probabilities(frame).to_pandas()["log_p"]).all()


def test_cell_that_no_record_allows_is_absent():
    frame = pd.DataFrame({"A": ["x", "y", "y"], "B": ["u", "v", None]})
    assert rc.learn(load_records(frame)).probability(A="x", B="v") == 0


def test_smoothing_omits_missing_label_without_weight():
    source = rc.distribution(pd.DataFrame({"A": ["x", "y", None], "n": [3, 0, 0]}), weight="n")
    assert rc.learn(source, prior=1).to_pandas()["p"].tolist() == pytest.approx([0.8, 0.2])


@pytest.mark.parametrize("prior", [0, 1])
def test_ordered_categorical_keeps_order(prior):
    sizes = pd.Categorical(["low", "high", None, "mid"], ["low", "mid", "high"], ordered=True)
    model = rc.learn(load_records(pd.DataFrame({"A": sizes, "B": [0, 1, 1, None]})), prior=prior)
    column = model.marginal("A").to_pandas()["A"]
    assert column.tolist() == ["low", "mid", "high"]
    assert column.dtype == sizes.dtype


@with_random_examples(1 / 3)
def test_model_of_any_source_is_valid_and_has_no_missing_label(rng):
    source = generate_valid_recipe(rng, rng.randint(1, 4)).build()
    is_missing = source.to_pandas().isna()
    assume(not is_missing.all().any())
    options = {"max_size": rng.randint(1, 3), "prior": rng.choice([0, 1]), "sample_size": 1e3}
    model = rc.learn(source, **options)
    rows = model.to_pandas()
    assert rows.notna().all(axis=None)
    assert rows["p"].sum() == pytest.approx(1)
    assert model.total == pytest.approx(source.total)


def test_source_with_too_many_rows_recommends_label_option():
    rows = [(left, right) for left in ("a", "b", None) for right in ("a", "b", None)]
    frames = [pd.DataFrame(rows, columns=[f"v{i}", f"v{i + 1}"]) for i in range(30)]
    source = rc.compose(*map(load_records, frames))
    with pytest.raises(rc.TooLargeError, match="missing='label'"):
        rc.learn(source)
    assert rc.learn(source, missing="label").variables


def test_composed_source():
    source = load_records(mask_values(sample_chain(500), 0.2))
    composed = source.marginal("A", "B") >> source.marginal("B", "C")
    expected = rc.learn(rc.distribution(composed.to_pandas()))
    assert_same_distribution(rc.learn(composed), expected, atol=1e-5)


@pytest.mark.parametrize("prior", [0, 1])
def test_saved_and_pickled_models_have_only_family_tables(tmp_path, prior):
    frame = mask_values(sample_chain(500), 0.2).assign(E=["kept", "excluded-label"] * 250)
    model = rc.learn(load_records(frame).given(E="kept"), prior=prior)
    terms = [t for term in model._model.terms for t in getattr(term, "base", model._model).terms]
    tables = [term.table for term in terms if hasattr(term, "table")]
    assert max(table.step.row_count for table in tables) <= 9
    with rc.connect(tmp_path / "model.duckdb") as database:
        database.save("model", model, keep_sources=True)
        assert_same_distribution(database.load("model"), model)
    pickled = pickle.dumps(model)
    assert_same_distribution(pickle.loads(pickled), model)
    assert b"excluded-label" not in pickled + (tmp_path / "model.duckdb").read_bytes()


def test_variable_that_is_never_observed_is_rejected():
    with pytest.raises(rc.InputError, match="'E' is missing in every record"):
        rc.learn(load_records(sample_chain(20).assign(E=None)))


@pytest.mark.parametrize(
    "options", [{"missing": "drop"}, {"missing": None}, {"tol": -1}, {"max_iterations": 0}]
)
def test_invalid_options_are_rejected(options):
    for call in (rc.learn, build_structure(CHAIN).fit):
        with pytest.raises(rc.InputError, match=f"{next(iter(options))} must be"):
            call(load_records(sample_chain(20)), **options)


def test_iteration_limit_raises_with_partial_model():
    with pytest.raises(rc.NotConvergedError, match="max_iterations=2") as caught:
        build_structure(CHAIN).fit(
            load_records(mask_values(sample_chain(99), 0.5)), max_iterations=2
        )
    assert caught.value.partial.to_pandas()["p"].sum() == pytest.approx(1)


def test_progress_is_reported_and_interrupt_leaves_source_usable(monkeypatch):
    source, notes = load_records(mask_values(sample_chain(500), 0.3)), []

    def record_note(_bar, note):
        notes.append(note)
        if len(notes) == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr(ProgressBar, "update", record_note)
    with pytest.raises(KeyboardInterrupt):
        build_structure(CHAIN).fit(source)
    assert all(note.startswith("change ") for note in notes)
    assert build_structure(CHAIN).fit(source).total == 500


def test_family_beyond_memory_limit_is_rejected():
    frame = mask_values(pd.DataFrame({v: range(3000) for v in "ABCD"}), 0.1)
    with pytest.raises(rc.TooLargeError, match="EM needs every combination of 'A', 'B'"):
        build_structure(["ABCD"]).fit(load_records(frame))


def test_backend_without_array_transfer_is_rejected(monkeypatch):
    source = load_records(mask_values(sample_chain(20), 0.3))
    monkeypatch.setattr(source._model.engine.backend, "supports_array_transfer", False)
    with pytest.raises(rc.InputError, match="needs DuckDB"):
        rc.learn(source)


def test_command_line(tmp_path, capsys):
    path = tmp_path / "records.csv"
    path.write_text("A,B\nx,u\nx,u\ny,v\n,v\n")
    command = ["learn", str(path), "--records", "--marginal", "A"]
    for options, expected in [([], [0.5, 0.5]), (["--term", "A"], [2 / 3, 1 / 3]),
                              (["--missing", "label"], [0.5, 0.25, 0.25])]:  # fmt: skip
        assert main([*command, *options]) == 0
        rows = capsys.readouterr().out.splitlines()[1:]
        assert [float(row.split(",")[1]) for row in rows] == pytest.approx(expected, abs=1e-4)
    assert main([*command, "--term", "A,B", "--max-iterations", "1"]) == 1
    error = capsys.readouterr().err
    assert all(flag in error for flag in ("--max-iterations N", "--tol X", "--prior N"))
    assert main([*command, "--term", "A,B", "--target", "A"]) == 2
    path.write_text("A,p\nx,0.4\ny,0.6\n")
    assert main(["learn", str(path), "--prior", "1"]) == 2
    assert "--sample-size N" in capsys.readouterr().err


def test_crimes_survey(data):
    model = rc.learn(rc.distribution(data / "survey" / "crimes.csv", weight="count"))
    expected = [0.6971, 0.0986, 0.1358, 0.0685]
    assert model.to_pandas()["p"].tolist() == pytest.approx(expected, abs=5e-5)


def test_asia_predicts_every_complete_case(data):
    network = rc.read_bif(data / "networks" / "asia.bif.gz")
    complete = network.sample(10_000, seed=0).to_pandas()
    source = load_records(mask_values(complete, 0.3))
    structure = rc.RecursiveModel.from_dag(network.to_dag())
    for model in (structure.fit(source), rc.learn(source), rc.learn(source, target="lung")):
        assert model.probability(smoke="yes") == pytest.approx(0.5, abs=0.02)
        assert model.predict(complete, "lung").to_pandas()["p"].notna().all()


# On some networks, such as survey, pyAgrum aborts with a "likelihood divergence".
@pytest.mark.parametrize("name", ["asia", "cancer", "earthquake"])
def test_fit_matches_pyagrum(data, name):
    gum = pytest.importorskip("pyagrum")
    network = rc.read_bif(data / "networks" / f"{name}.bif.gz")
    frame, template = (
        mask_values(network.sample(150, seed=0).to_pandas(), 0.2),
        network.to_pyagrum(),
    )
    learner = gum.BNLearner(frame.astype(object).fillna("?"), template, ["?"])
    learner.useSmoothingPrior(1)
    learner.useEMWithDiffCriterion(1e-12, 0.0)
    learner.EMdisableEpsilon()
    learner.EMsetMaxIter(20)
    expected = rc.from_pyagrum(learner.learnParameters(template.dag()))
    dag = network.to_dag()
    model = rc.RecursiveModel.from_dag(dag).fit(load_records(frame), prior=1, tol=1e-9)
    for child in dag:
        family = [*dag.predecessors(child), child]
        assert rc.kl_divergence(model.marginal(*family), expected.marginal(*family)) < 1e-6
