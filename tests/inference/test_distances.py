"""`compare_distributions` against a dense computation, and against StatMatch."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import relcomp as rc

DISTANCES = ["total_variation", "hellinger", "total_absolute_error", "srmse"]


def generate_counts(rng, variables):
    """Return counts whose labels are a random subset of five, one of which is missing."""
    labels = np.array(["a", "b", "c", "d", None], object)
    columns = {v: rng.choice(rng.permutation(labels)[: rng.integers(2, 6)], 12) for v in variables}
    return pd.DataFrame(columns).assign(count=rng.integers(1, 50, 12))


def compute_distances(actual, reference, variables, by):
    sides = [
        frame.astype(dict.fromkeys([*by, *variables], object)).fillna("z").assign(side=side)
        for side, frame in enumerate([actual, reference])
    ]
    rows = pd.concat(sides).assign(all=0)
    cell_count = np.prod([rows[variable].nunique() for variable in variables])
    results = []
    for _, group in rows.groupby(["all", *by]):
        cells = group.pivot_table("count", variables, "side", "sum", 0)
        a, b = cells.reindex(columns=[0, 1], fill_value=0).to_numpy(float).T
        p, q = (counts / (counts.sum() or np.nan) for counts in (a, b))
        srmse = np.sqrt(((a - b) ** 2).sum() / cell_count) / (b.sum() / cell_count or np.nan)
        hellinger = np.sqrt(np.maximum(1 - np.sqrt(p * q).sum(), 0))
        results.append([abs(p - q).sum() / 2, hellinger, abs(a - b).sum(), srmse])
    return results


@given(st.integers(0, 10**6), st.sampled_from([[], ["x"], ["y", "x"]]), st.booleans())
def test_distances_match_dense_computation(seed, by, use_population):
    rng = np.random.default_rng(seed)
    actual, reference = generate_counts(rng, "xyzu"), generate_counts(rng, "vzyx")
    f, g = (rc.distribution(frame, weight="count") for frame in (actual, reference))
    result = rc.compare_distributions(f.population(seed=1) if use_population else f, g, by=by)
    rows = result.to_pandas(sort=True)
    assert list(rows) == [*by, *DISTANCES]
    expected = compute_distances(actual, reference, [v for v in "xyz" if v not in by], by)
    np.testing.assert_allclose(rows[DISTANCES].to_numpy(float), expected, atol=1e-7)


def test_balanced_population_is_compared_with_its_margin():
    ages = pd.DataFrame({"zone": [1, 1, 2, 2], "age": [*"yoyo"], "count": [7, 3, 4, 9]})
    sexes = pd.DataFrame({"zone": [1, 1, 2, 2], "sex": [*"fmfm"], "count": [5, 5, 6, 7]})
    margins = [rc.distribution(frame, weight="count") for frame in (ages, sexes)]
    population = rc.fit_margins(margins).population(seed=1)
    for operands in [(population, margins[0]), (margins[1], population), (population, population)]:
        rows = rc.compare_distributions(*operands, by="zone").to_pandas(sort=True)
        assert rows["zone"].tolist() == [1, 2]
        np.testing.assert_allclose(rows[DISTANCES], 0, atol=1e-12)


def test_labels_match_across_types():
    f = rc.distribution(pd.DataFrame({"zone": [1, 2], "x": [1, 2]}), weight=None)
    g = rc.distribution(pd.DataFrame({"zone": ["2", "3"], "x": ["2", "2"]}), weight=None)
    rows = rc.compare_distributions(f, g, by="zone").to_pandas(sort=True)
    assert rows["zone"].astype(str).tolist() == ["1", "2", "3"]
    assert rows["total_absolute_error"].tolist() == [1, 0, 1]


def test_statmatch_distances(data):
    f, g = (
        rc.distribution(data / f"tables/statmatch/samp.{name}.csv", ["sex", "c.age"], weight="ww")
        for name in "AB"
    )
    (row,) = rc.compare_distributions(f, g).to_arrow().to_pylist()
    assert row["total_variation"] == pytest.approx(0.02600212, abs=5e-9)
    assert row["hellinger"] == pytest.approx(0.02614962, abs=5e-9)


@pytest.mark.parametrize(
    ("variables", "by", "message"),
    [
        (["z"], (), "share no variable, so"),
        (["x"], "x", "no variable besides `by`"),
        (["x", "z"], "z", "which only one of f and g has"),
        (["x"], "w", "no variable 'w'"),
    ],
)
def test_unusable_variables_are_rejected(variables, by, message):
    records = pd.DataFrame({"x": [1], "y": [1], "z": [1]})
    f, g = (rc.distribution(records, names, weight=None) for names in (["x", "y"], variables))
    with pytest.raises(rc.InputError, match=message):
        rc.compare_distributions(f, g, by=by)
    with pytest.raises(rc.InputError, match="not a DataFrame"):
        rc.compare_distributions(f, records)
