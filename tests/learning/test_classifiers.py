import math
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.learning.smoothing_oracle import compute_smoothed_joint
from tests.learning.test_structure_learning import (
    build_interaction_graph,
    compute_mutual_information,
    generate_records,
    get_term_names,
    to_exact,
)
from tests.random_models import assert_equal, load_binary, to_row_dict


@pytest.fixture
def pets():
    frame = pd.DataFrame(
        {
            "size": ["small", "small", "small", "large", "large"],
            "legs": [4, 4, 2, 4, 4],
            "pet": ["cat", "cat", "bird", "dog", "dog"],
        }
    )
    return rc.distribution(frame, weight=None)


def test_max_size_one_gives_naive_bayes():
    frame = generate_records(0, 50, "ABCD")
    model = rc.learn(rc.distribution(frame, weight=None), target="C", max_size=1, prior=2)
    assert get_term_names(model) == {"AC", "BC", "CD"}
    assert_equal(
        model, compute_smoothed_joint(frame, nx.DiGraph(["CA", "CB", "CD"]), 2, model.variables)
    )


@pytest.mark.parametrize(("seed", "n"), [(0, 150), (1, 600), (2, 5000)])
def test_augmenting_forest_maximises_score(seed, n):
    frame = generate_records(seed, n, label_count=2)
    exact, positive_gain_graph = to_exact(frame), nx.Graph()
    for u, v in combinations("ABCDE", 2):
        if (gain := n * compute_mutual_information(exact, u, v, ["F"]) - 2 - math.log(n)) > 0:
            positive_gain_graph.add_edge(u, v, weight=gain)
    model = rc.learn(rc.distribution(frame, weight=None), target="F")
    assert all("F" in term and len(term) <= 3 for term in model.expression.terms)
    actual = build_interaction_graph(model).subgraph("ABCDE")
    assert actual.edges
    assert nx.utils.edges_equal(actual.edges, nx.maximum_spanning_tree(positive_gain_graph).edges)


def test_independent_features_get_no_edge():
    frame = pd.DataFrame(np.random.default_rng(0).integers(3, size=(2000, 4)), columns=[*"ABCD"])
    model = rc.learn(rc.distribution(frame, weight=None), target="A", max_size=3)
    assert get_term_names(model) == {"AB", "AC", "AD"}


def test_predict_returns_posterior_mode_in_case_order():
    frame = generate_records(3, 400, "ABCD")
    model = rc.learn(rc.distribution(frame, weight=None), target="D", prior=1)
    cases = frame.assign(id=[f"r{400 - i}" for i in range(400)])
    actual = model.predict(cases, "D", keep=["id", "A"]).to_pandas()
    assert list(actual.columns) == ["case", "id", "A", "D", "p"]
    assert actual["case"].tolist() == list(range(400))
    assert actual[["id", "A"]].to_numpy().tolist() == cases[["id", "A"]].to_numpy().tolist()
    exact = compute_smoothed_joint(frame, model.to_dag(), 1, model.variables)
    for case, label, p in zip(frame[[*"ABC"]].to_dict("records"), actual.D, actual.p, strict=True):
        posterior = exact.given(case).marginal("D").p
        assert posterior[label,] == max(posterior.values()) == pytest.approx(p)


def test_predict_handles_ties_and_impossible_cases():
    actual = load_binary("AB", 1, 1, 0, 0).predict(pd.DataFrame({"A": [0, 1, 7]}), "B").to_arrow()
    assert actual.to_pydict() == {"case": [0, 1, 2], "B": [0, None, None], "p": [0.5, None, None]}


def test_posteriors_snapshots_keep_columns(pets):
    cases = pd.DataFrame({"id": [7, 9], "note": [None, "x"], "size": ["large", "small"]})
    actual = pets.posteriors(cases, "pet", keep=["id", "note"])
    cases.loc[0, "id"] = 8
    expected = {(0, 7, None, "dog"): 1, (1, 9, "x", "cat"): 2 / 3, (1, 9, "x", "bird"): 1 / 3}
    assert to_row_dict(actual) == pytest.approx(expected)
    assert pets.predict(cases[:0], "pet", keep=["id", "note"]).to_pandas().shape == (0, 5)


def test_target_column_is_not_evidence(pets):
    actual = pets.predict(pd.DataFrame({"pet": ["bird", "fish"]}), "pet").to_pandas()
    assert actual["p"].tolist() == pytest.approx([0.4, 0.4])


def test_smoothed_model_treats_unseen_labels_as_unobserved(pets):
    model = rc.learn(pets, target="pet", prior=1)
    cases = pd.DataFrame({"size": ["huge", "small", "tiny"], "legs": [2, 6, 4]})
    masked = pd.DataFrame({"size": [None, "small", None], "legs": [2, None, 4]})
    for f in (model, model.given(pet=["cat", "dog"]), model.marginal("pet", "legs", "size")):
        actual = f.posteriors(cases, "pet")
        assert actual.unseen == {"size": 2, "legs": 1}
        assert to_row_dict(actual) == pytest.approx(to_row_dict(f.posteriors(masked, "pet")))
    assert "2 of 'size'" in repr(model.predict(cases, "pet"))
    assert model.predict(cases[::2], "pet").unseen == {"size": 2}
    assert model.predict(masked, "pet").unseen == {}
    scores = model.log_probabilities(cases, unseen="unobserved").to_pandas(sort=True)["log_p"]
    assert scores[0] == pytest.approx(model.log_probability(legs=2))


def test_log_probability_of_unseen_label_is_negative_infinity(pets):
    model = rc.learn(pets, target="pet", prior=1)
    cases = pd.DataFrame({"size": ["huge", "small", None], "legs": [2, 4, 4]})
    actual = model.log_probabilities(cases)
    expected = [-np.inf, model.log_probability(size="small", legs=4), model.log_probability(legs=4)]
    assert actual.to_pandas(sort=True)["log_p"].tolist() == pytest.approx(expected)
    assert actual.unseen == {"size": 1}
    assert "taken as impossible: 1 of 'size'" in repr(actual)
    with pytest.raises(rc.InputError, match="'impossible' or 'unobserved'"):
        model.log_probabilities(cases, unseen="ignore")


def test_adult_held_out_likelihood_favours_more_training_records(data):
    frame = pd.read_csv(data / "tables" / "adult" / "adult.csv").sample(frac=1, random_state=0)
    small, large = (
        rc.learn(rc.distribution(frame[:row_count], weight=None), prior=1)
        .log_probabilities(frame[-2000:])
        .to_pandas(sort=True)["log_p"]
        for row_count in (20, 40_000)
    )
    assert small.sum() <= large.sum()
    assert small.median() < large.median()


def test_impute_treats_unseen_label_as_unobserved():
    frame = pd.DataFrame({"A": ["a", None], "B": [0, 1], "p": [800, 200]})
    model = rc.learn(rc.distribution(frame), prior=0.001, missing="label")
    actual = model.impute(pd.DataFrame({"A": ["a", None, "new"] * 2000}), "B", seed=1)
    assert actual.unseen == {"A": 2000}
    assert "2,000 of 'A'" in repr(actual)
    drawn = actual.to_pandas()
    assert drawn["A"][2] == "new"
    assert drawn["B"].to_numpy().reshape(-1, 3).mean(0) == pytest.approx([0, 1, 0.2], abs=0.04)


@pytest.mark.parametrize("case", [{"size": ["huge"]}, {"legs": [6, 6]}, {"legs": [2.5]}])
def test_unknown_label_has_no_prediction_without_prior(pets, case):
    actual = pets.predict(pd.DataFrame(case), "pet")
    assert actual.unseen == {}
    assert actual.to_pandas()[["pet", "p"]].isna().all(axis=None)


@pytest.mark.parametrize("prior", [0, 1])
@pytest.mark.parametrize(
    "case", [{"size": ["S", "L"] * 10}, {"size": ["Small"]}, {"size": [1]}, {"legs": [True]}]
)
def test_predict_rejects_miscoded_column(pets, prior, case):
    with pytest.raises(rc.InputError, match="knows none of the labels"):
        rc.learn(pets, prior=prior).predict(pd.DataFrame(case), "pet")


@pytest.mark.parametrize(
    ("target", "keep", "message"),
    [
        ("pet", ["id", "pet"], "Cannot keep the column 'pet'"),
        ("pet", "idd", "`keep` names 'idd'.*Did you mean 'id'"),
        ("pet", ["id", "id"], "id"),
        ("pet", (), "Column 'id' .* ignore="),
        ("pets", "id", "Did you mean 'pet'"),
        ([], "id", "at least one"),
        (["pet", "pet"], "id", "named twice"),
    ],
)
def test_predict_rejects_invalid_arguments(pets, target, keep, message):
    with pytest.raises(rc.InputError, match=message):
        pets.predict(pd.DataFrame({"id": [1], "pet": ["cat"]}), target, keep=keep)


def test_learn_rejects_unknown_target(pets):
    with pytest.raises(rc.InputError, match="Did you mean 'pet'"):
        rc.learn(pets, target="pets")


@pytest.mark.parametrize("seed", range(3))
def test_adult_test_accuracy_exceeds_85_percent(data, seed):
    frame = pd.read_csv(data / "tables" / "adult" / "adult.csv").sample(frac=1, random_state=seed)
    test, train = frame[: len(frame) // 5], frame[len(frame) // 5 :]
    model = rc.learn(rc.distribution(train, weight=None), target="income>50K", prior=1)
    actual = model.predict(test, "income>50K").to_pandas()
    assert actual["p"].notna().sum() == 9768
    assert np.mean(actual["income>50K"].to_numpy() == test["income>50K"].to_numpy()) > 0.85


def test_keep_columns_from_file_have_inferred_dtypes(pets, tmp_path):
    (tmp_path / "cases.csv").write_text("id,kg,size\n007,30.50,large\n010,,small\n011,4,small\n")
    actual = pets.predict(tmp_path / "cases.csv", "pet", keep=["id", "kg"]).to_arrow().to_pydict()
    assert (actual["id"], actual["kg"]) == (["007", "010", "011"], [30.5, None, 4])
