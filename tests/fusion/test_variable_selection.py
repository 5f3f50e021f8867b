import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from tests.random_models import load_binary


def generate_survey(seed, n, outcome, effect=1.0):
    rng = np.random.default_rng(seed)
    labels = {"noise2": 2, "x1": 3, "noise30": 30, "x2": 2, "noise500": 500}
    frame = pd.DataFrame({name: rng.integers(size, size=n) for name, size in labels.items()})
    signal = frame.x1 - 1 + (frame.x2 - 0.5) * {"y": 1.2, "z": -1.2}[outcome]
    cuts = {"y": [0], "z": [-0.6, 0.6]}[outcome]
    frame[outcome] = np.digitize(effect * signal + rng.normal(size=n), cuts)
    return rc.distribution(frame, weight=None)


@pytest.mark.parametrize(
    ("n", "effect", "best"), [(400, 1, {"x1", "x2"}), (3_000, 1, {"x1", "x2"}), (3_000, 0, set())]
)
def test_noise_variables_are_not_selected(n, effect, best):
    for seed in range(3):
        f, g = generate_survey(seed, n, "y", effect), generate_survey(seed + 10, n, "z", effect)
        result = rc.matching_variables(f, g, sample_sizes=(n, n))
        assert set(result.best) == best
        candidates = result.to_pandas().set_index("variables")
        assert candidates.score.idxmin() == ", ".join(result.best)
        assert candidates.width["noise30"] < candidates.width[""]


def test_widths_match_frechet_bounds():
    f, g = (
        generate_survey(i, 2_000, v).marginal("x1", "x2", "noise2", v) for i, v in enumerate("yz")
    )
    candidates = rc.matching_variables(f, g, sample_sizes=(2_000, 2_000)).to_pandas()
    assert list(candidates.columns) == ["variables", "width", "score"]
    assert len(candidates) == 1 + 3 + 2 + 1
    for names, width, score in candidates.itertuples(index=False):
        names = names.split(", ") if names else []
        bounds = rc.bounds(f.marginal(*names, "y"), g.marginal(*names, "z")).to_pandas()
        assert width == pytest.approx((bounds.upper - bounds.lower).mean())
        assert score >= width


def test_smaller_samples_select_fewer_variables():
    f, g = (generate_survey(i, 3_000, v).marginal("x1", "x2", v) for i, v in enumerate("yz"))
    assert len(rc.matching_variables(f, g, sample_sizes=(3_000, 3_000)).best) == 2
    assert rc.matching_variables(f, g, sample_sizes=(8, 8)).best == ()


def test_unmatched_group_has_maximal_width():
    f = pd.DataFrame({"x": ["a", "b", None], "y": [0, 1, 1], "p": [45, 45, 10]})
    g = pd.DataFrame({"x": ["a", "b", "c"], "z": [0, 1, 1], "p": [5, 5, 1]})
    result = rc.matching_variables(*map(rc.distribution, (f, g)), sample_sizes=(1e4, 1e4))
    assert (result.best, result.unmatched) == (("x",), pytest.approx(0.1))
    assert result.to_pandas().width[1] == pytest.approx(0.1 * 2 / 4)
    assert "10% of the first table then needs a repair" in repr(result)


def test_selection_is_empty_without_shared_variables():
    result = rc.matching_variables(load_binary("A"), load_binary("B"), sample_sizes=(9, 9))
    assert (result.best, result.num_rows()) == ((), 1)


@pytest.mark.parametrize("sizes", [5, (5,), (5, 0), (5, "5"), (5, np.nan), None, {5: 1, 6: 1}])
def test_selection_rejects_invalid_sample_sizes(sizes):
    with pytest.raises(rc.InputError, match="sample_sizes"):
        rc.matching_variables(load_binary("AB"), load_binary("AC"), sample_sizes=sizes)


def test_selection_rejects_unsuitable_tables(monkeypatch):
    with pytest.raises(rc.InputError, match="second table has no variable of its own"):
        rc.matching_variables(load_binary("AB"), load_binary("A"), sample_sizes=(9, 9))
    relabelled = rc.distribution(pd.DataFrame({"A": ["no", "yes"], "C": [0, 1]}), weight=None)
    with pytest.raises(rc.InputError, match="no label of 'A' in common"):
        rc.matching_variables(load_binary("AB"), relabelled, sample_sizes=(9, 9))
    set_config(max_matching_cells=7)
    with pytest.raises(rc.TooLargeError, match="'A' gives 2 groups"):
        rc.matching_variables(load_binary("AB"), load_binary("AC"), sample_sizes=(9, 9))


def test_selection_matches_statmatch(data):
    directory = data / "tables" / "statmatch"
    shared = ["area5", "urb", "hsize5", "c.age", "sex", "marital", "edu7"]
    a = rc.distribution(directory / "samp.A.csv", [*shared, "c.neti"], weight=None)
    b = rc.distribution(directory / "samp.B.csv", [*shared, "labour5"], weight=None)
    amounts = rc.distribution(directory / "samp.A.csv", [*shared, "n.income"], weight=None)
    for f in (amounts, a):
        result = rc.matching_variables(f, b, sample_sizes=(a.total, b.total))
        assert result.best == ("c.age", "sex", "edu7")
    widths = result.to_pandas().set_index("variables").width
    published = pd.read_csv(directory / "selMtc_by_unc.csv").fillna({"x.vars": ""})
    # StatMatch weighs the groups by both surveys, and fills those that one lacks.
    names = published["x.vars"].str.replace("*", ", ")
    assert widths[names].tolist() == pytest.approx(published.avw.tolist(), rel=0.03)


def select_for_outcome(transform, effect=1.0):
    """Select for an outcome that is `transform` of a normal variable, which x1 shifts."""
    rng, n = np.random.default_rng(0), 2_000
    frame = pd.DataFrame({"x1": rng.integers(3, size=n), "noise30": rng.integers(30, size=n)})
    frame["y"] = transform(effect * frame.x1 + rng.normal(size=n))
    g = generate_survey(1, n, "z", effect).marginal("x1", "noise30", "z")
    return rc.matching_variables(rc.distribution(frame, weight=None), g, sample_sizes=(n, n))


@pytest.mark.parametrize(
    "transform",
    [np.exp, lambda y: y.map("{:.4f}".format), lambda y: y.rank().astype(int) // 25],
    ids=["floats", "decimal_text", "80_integers"],
)
def test_numeric_outcome_is_judged_by_quintiles(transform):
    actual = select_for_outcome(transform)
    assert (actual.best, actual.binned_outcomes) == (("x1",), ("y",))
    assert "judged by the quintiles of 'y'" in repr(actual)
    expected = select_for_outcome(lambda y: pd.qcut(y, 5, labels=False))
    assert actual.to_pandas().width[:3].tolist() == pytest.approx(
        expected.to_pandas().width[:3].tolist(), rel=0.01
    )


def test_missing_outcome_has_its_own_bin():
    actual = select_for_outcome(lambda y: y.where(y > 0))
    expected = select_for_outcome(lambda y: pd.qcut(y.where(y > 0), 5, labels=False))
    assert actual.to_pandas().width[1] == pytest.approx(expected.to_pandas().width[1], rel=0.01)


@pytest.mark.parametrize("effect", [0, 2])
def test_integer_codes_are_judged_like_text(effect):
    codes, text = (
        select_for_outcome(lambda y, form=form: (2 * y).astype(int).map(form), effect)
        for form in (int, "code {}".format)
    )
    assert (codes.best, codes.binned_outcomes) == (text.best, ())
    assert codes.to_pandas().width.tolist() == pytest.approx(text.to_pandas().width.tolist())
