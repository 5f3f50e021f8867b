"""Gaps and unlisted labels in `reweight` and `fit_margins`, and limits on the new weights."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import relcomp as rc
from tests.fitting.dense_solver import RandomSurvey, build_ratio_function, solve_dense
from tests.fitting.exact_problems import build_counts
from tests.fitting.test_controls import build_control
from tests.fitting.test_reweight import METHODS

RECORDS = pd.DataFrame(
    {
        "sex": ["f", "f", "m", "m", "f", "m", None, None, "f", "m"],
        "age": ["young", "old", "young", "old", "old", "young", "young", "old", None, None],
        "w": 10.0,
    }
)
UNLISTED_RECORDS = RECORDS.fillna("refused")


def build_controls(sd=0, old_count=60):
    return [
        build_control("sex", ("f", 50), ("m", 50), sd=sd),
        build_control("age", ("young", 40), ("old", old_count), sd=sd),
    ]


def test_gaps_are_rejected_by_default():
    with pytest.raises(rc.InputError, match=r"'sex' is missing for 2 records.*'prorate'.*'free'"):
        rc.reweight(RECORDS, build_controls(), weight="w")
    with pytest.raises(rc.InputError, match="'sex' is missing for 2 records"):
        rc.reweight(RECORDS, [build_counts("sex", ("f", 5), ("m", 5))])
    with pytest.raises(rc.InputError, match="'prorate' or 'free'"):
        rc.reweight(RECORDS, build_controls(), missing="label")


def test_gaps_need_no_option_if_they_have_a_target_or_no_weight():
    listed = build_control("sex", ("f", 40), ("m", 40), (None, 30))
    for missing in (None, "prorate"):
        weights = rc.reweight(RECORDS, [listed], weight="w", missing=missing).weights
        assert weights[RECORDS.sex.isna()].sum() == pytest.approx(30)
    respondents = RECORDS.assign(w=RECORDS.w * RECORDS.notna().all(axis=1))
    assert rc.reweight(respondents, build_controls(), weight="w").weights.sum() == pytest.approx(
        100
    )


@pytest.mark.parametrize("form", ["counts", "shares", "margins"])
def test_prorated_records_keep_their_share(form):
    scale = 100 if form == "shares" else 1
    build = build_counts if form == "margins" else build_control
    controls = [
        build("sex", ("f", 50 / scale), ("m", 50 / scale)),
        build("age", ("young", 40 / scale), ("old", 60 / scale)),
    ]
    result = rc.reweight(RECORDS, controls, weight="w", missing="prorate")
    by_age = result.weights.groupby(RECORDS.age.fillna("gap")).sum().to_dict()
    assert by_age == pytest.approx({"young": 32, "old": 48, "gap": 20})
    assert result.weights[RECORDS.sex == "f"].sum() == pytest.approx(40)
    assert "met, 2 records prorated" in repr(result)
    cells = result.cells.of(1).to_pandas(sort=True)
    assert cells.age.isna().tolist() == [False, False, True]
    assert cells.target.tolist() == pytest.approx([48, 32, 20])


def test_free_gaps_are_not_constrained():
    result = rc.reweight(RECORDS, build_controls(), weight="w", missing="free")
    matrix = np.array(
        [*(RECORDS.sex == s for s in "fm"), *(RECORDS.age == a for a in ("young", "old"))]
    )
    expected, _ = solve_dense(matrix, [50, 50, 40, 60], RECORDS.w.to_numpy())
    assert result.weights.to_numpy() == pytest.approx(expected)
    margin = build_counts("sex", ("f", 50), ("m", 50))
    assert rc.reweight(
        RECORDS, [margin], weight="w", missing="free"
    ).weights.sum() == pytest.approx(120)


def build_prorated_equations(rows, table, start, amount):
    """Return the coefficients, target and standard error of each equation, by the definition."""
    variables = list(table.columns[:-2])
    rows = rows.assign(amount=rows[amount] if amount else 1).fillna(dict.fromkeys(variables, -1))
    groups = {
        labels: np.bincount(group.home, group.amount, len(start))
        for labels, group in rows.groupby(variables)
    }
    cells = {
        tuple(labels): np.array(values)
        for *labels, values in zip(
            *(table[v] for v in variables), table[["count", "se"]].to_numpy(), strict=True
        )
    }

    def list_refinements(group, candidates):
        return [c for c in candidates if all(a in (b, -1) for a, b in zip(group, c, strict=True))]

    equations = []
    for gap_count in range(len(variables), 0, -1):
        odds = {
            g: start
            @ groups[g]
            / sum(start @ groups[r] for r in list_refinements(g, groups) if r != g)
            for g in groups
            if g.count(-1) == gap_count
        }
        for cell in cells:
            cells[cell] = cells[cell] / (
                1 + sum(odds[g] for g in odds if list_refinements(g, [cell]))
            )
        for group, value in odds.items():
            parts = value * np.array([cells[cell] for cell in list_refinements(group, cells)])
            equations.append((groups[group], parts[:, 0].sum(), np.linalg.norm(parts[:, 1])))
    return [*equations, *((groups[cell], *values) for cell, values in cells.items())]


@pytest.mark.parametrize(("method", "bounds"), METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_prorating_matches_dense_solver(seed, method, bounds):
    rng, size, sd = np.random.default_rng(seed), 600, seed % 2 * 3
    homes = pd.DataFrame({"home": range(size), "w": rng.uniform(1, 3, size)})
    homes[["zone", "tenure", "cars", "rooms"]] = rng.integers(1, 3, (size, 4))
    homes["r"] = homes.w * rng.uniform(0.9, 1.1, size)
    persons = pd.DataFrame({"home": rng.integers(0, size, 1_200), "age": rng.integers(0, 3, 1_200)})
    truth = homes.assign(count=homes.w * rng.uniform(0.9, 1.2, size))
    specifications = [
        (["zone"], 0, {}),
        (["zone", "tenure"], sd, {}),
        (["cars"], sd, {"of": "rooms"}),
        (["tenure", "age"], sd, {"members": persons, "on": "home"}),
    ]
    tables = []
    for variables, error, options in specifications:
        rows = truth.merge(persons) if "on" in options else truth
        rows = rows.assign(count=rows["count"] * (rows.rooms if "of" in options else 1))
        tables.append(rows.groupby(variables, as_index=False)["count"].sum().assign(se=error))
    # Only one zone has gaps in tenure, so a share for both zones together would be infeasible.
    homes["tenure"] = homes.tenure.astype("Int64").mask(
        (rng.random(size) < 0.3) & (homes.zone == 1)
    )
    homes["cars"] = homes.cars.astype("Int64").mask(rng.random(size) < 0.2)
    persons["age"] = persons.age.astype("Int64").mask(rng.random(1_200) < 0.2)
    controls = [
        rc.control(t, sd="se", **s[-1]) for t, s in zip(tables, specifications, strict=True)
    ]
    if seed > 1:
        controls = pickle.loads(pickle.dumps(controls))
    options = {"method": method, "bounds": bounds}
    result = rc.reweight(
        homes, controls, weight="w", replicates=["r"], missing="prorate", start_size=50, **options
    )

    def build_equations(start):
        equations = []
        for table, (*_, options) in zip(tables, specifications, strict=True):
            rows = homes.merge(persons) if "on" in options else homes
            equations += build_prorated_equations(rows, table, start, options.get("of"))
        return map(np.array, zip(*equations, strict=True))

    *_, errors = build_equations(homes.w.to_numpy())
    softness = errors**2 * 50 / truth["count"].sum()
    for column, actual in (("w", result.weights), ("r", result.replicates.r)):
        matrix, target, _ = build_equations(start := homes[column].to_numpy())
        expected, _ = solve_dense(matrix, target, start, softness, **options)
        assert actual.to_numpy() == pytest.approx(expected, abs=1e-6)


def test_gaps_of_an_incomplete_control_keep_their_share_of_the_total():
    controls = [rc.control(200), build_control("sex", ("f", 120))]
    weights = rc.reweight(RECORDS, controls, weight="w", missing="prorate").weights
    by_sex = weights.groupby(RECORDS.sex.fillna("gap")).sum().to_dict()
    assert by_sex == pytest.approx({"f": 96, "m": 64, "gap": 40})


def test_incomplete_control_cannot_be_prorated_without_a_total():
    with pytest.raises(rc.InputError, match=r"only some labels.*rc\.control\(n\)"):
        rc.reweight(RECORDS, [build_control("sex", ("f", 120))], weight="w", missing="prorate")


@pytest.mark.parametrize("gap_variables", [["a"], ["a", "b"]])
@pytest.mark.parametrize(
    "scopes", [["ab"], ["ab", "a"], ["ab", "ac"], ["ab", "ac", "c"], ["abc", "ac", "c"]]
)
def test_overlapping_controls_are_prorated_consistently(scopes, gap_variables):
    rng = np.random.default_rng(0)
    records = pd.DataFrame(rng.integers(0, 2, (400, 3)), columns=list("abc"), dtype="Int64")
    truth = records.assign(count=rng.uniform(1, 3, 400))
    controls = [rc.control(truth, list(scope)) for scope in scopes]
    for variable in gap_variables:
        records[variable] = records[variable].mask(rng.random(400) < 0.1)
    weights = rc.reweight(records, controls, missing="prorate").weights
    assert weights.sum() == pytest.approx(truth["count"].sum())
    if gap_variables == ["a"]:
        for variable in {*"".join(scopes)} - {"a"}:
            actual, expected = (w.groupby(truth[variable]).sum() for w in (weights, truth["count"]))
            assert actual.tolist() == pytest.approx(expected.tolist())


REGION_AGES = pd.DataFrame({"r": list("NNSS"), "a": list("yoyo"), "count": [400, 400, 50, 150]})
REGION_RECORDS = pd.DataFrame({"r": list("NNNNSSSS"), "a": [*"yoyoyo", None, None]})


@pytest.mark.parametrize("other_scopes", [[], ["a"], ["a", "r"]])
def test_regions_keep_their_totals_beside_implied_controls(other_scopes):
    controls = [rc.control(REGION_AGES, list(scope)) for scope in (*other_scopes, "ra")]
    weights = rc.reweight(REGION_RECORDS, controls, missing="prorate").weights
    assert weights.tolist() == pytest.approx([200, 200, 200, 200, 25, 75, 50, 50])


@pytest.mark.parametrize("weight", [0, 2])
def test_gap_in_the_region_leaves_the_ages_prorated_by_region(weight):
    records = REGION_RECORDS.assign(w=1.0)
    records.loc[8] = [None, "y", weight]
    weights = rc.reweight(records, [rc.control(REGION_AGES)], weight="w", missing="prorate").weights
    # The complete records that agree with the new one have a weight of 3.
    north, south = 400 / (1 + weight / 3), 50 / (2 + weight / 3)
    south_gap = (south + 75) / 2
    expected = [north / 2, 200, north / 2, 200, south, 75, south_gap, south_gap]
    assert weights.tolist() == pytest.approx([*expected, (north + south) * weight / 3])


def test_prorating_ignores_the_order_of_controls_and_zeroed_records():
    rng = np.random.default_rng(0)
    records = pd.DataFrame(rng.integers(0, 2, (300, 3)), columns=list("abc"), dtype="Int64")
    controls = [rc.control(records.assign(count=1.0 + records.b), list(s)) for s in ("ab", "ac")]
    records["a"] = records.a.mask((rng.random(300) < 0.4) & (records.b == 1))
    first, second = (
        rc.reweight(records, c, missing="prorate").weights for c in (controls, controls[::-1])
    )
    assert first.tolist() == pytest.approx(second.tolist())
    only_women = build_control("sex", ("f", 100), ("m", 0))
    weights = rc.reweight(RECORDS, [only_women], weight="w", missing="prorate").weights
    assert weights[RECORDS.sex.isna()].sum() == pytest.approx(20)


def build_records(counts):
    return pd.DataFrame(
        [labels for labels, n in counts.items() for _ in range(n)], columns=["r", "a"]
    )


def test_weights_that_already_agree_with_the_targets_are_unchanged():
    counts = {("N", "y"): 9, ("N", "o"): 9, ("N", None): 162, ("S", "y"): 90, ("S", "o"): 90}
    records = build_records(counts | {(None, None): 40})
    result = rc.reweight(records, [rc.control(REGION_AGES.assign(count=100))], missing="prorate")
    assert result.weights.tolist() == pytest.approx([1] * 400)


def test_partly_listed_region_without_answers_is_free():
    records = build_records({("S", "y"): 100, ("S", "o"): 100, ("N", None): 200})
    controls = [build_control("r a", ("N", "y", 100), ("S", "y", 100)), rc.control(400)]
    weights = rc.reweight(records, controls, missing="prorate").weights
    assert weights.tolist() == pytest.approx([1] * 400)


def test_sum_that_cancels_is_not_prorated():
    records = pd.DataFrame({"a": ["y", "o", None], "income": [1, -1, 1]})
    control = build_control("a", ("y", 2), ("o", -1), of="income")
    with pytest.raises(rc.InputError, match="largely cancel"):
        rc.reweight(records, [control], missing="prorate")


def test_region_without_any_answer_keeps_its_total():
    records = REGION_RECORDS.assign(a=REGION_RECORDS.a.mask(REGION_RECORDS.r == "S"))
    weights = rc.reweight(records, [rc.control(REGION_AGES)], missing="prorate").weights
    assert weights.tolist() == pytest.approx([200] * 4 + [50] * 4)


def test_gaps_beside_a_free_cell_share_its_remainder():
    controls = [rc.control(REGION_AGES.drop(index=2)), rc.control(REGION_AGES, ["r"])]
    weights = rc.reweight(REGION_RECORDS, controls, missing="prorate").weights
    assert weights[4:].tolist() == pytest.approx([125 / 3, 75, 125 / 3, 125 / 3])


def test_conflict_of_prorated_controls_names_prorating():
    controls = [rc.control(REGION_AGES), build_control("a", ("y", 500), ("o", 500))]
    with pytest.raises(rc.NotConvergedError, match="prorated for missing answers"):
        rc.reweight(REGION_RECORDS, controls, missing="prorate")


def test_gaps_with_only_a_replicate_weight_are_rejected():
    records = RECORDS.assign(w=RECORDS.w * RECORDS.notna().all(axis=1), r=10.0)
    with pytest.raises(rc.InputError, match="'sex' is missing for 2 records"):
        rc.reweight(records, build_controls(), weight="w", replicates=["r"])


def test_replicate_of_zeros_is_rejected():
    with pytest.raises(rc.InputError, match="Every weight in column 'r' is 0"):
        rc.reweight(RECORDS.assign(r=0), [rc.control(5)], replicates=["r"])


def test_partial_controls_with_equal_sums_are_accepted():
    records = pd.DataFrame([*np.ndindex(4, 4)], columns=["a", "b"]).assign(w=1)
    controls = [build_control(variable, (0, 4), (1, 4)) for variable in "ab"]
    assert rc.reweight(records, controls, weight="w").weights.sum() == pytest.approx(16)


def test_members_with_gaps_are_rejected_or_prorated():
    homes = pd.DataFrame({"home": range(4), "w": 10.0})
    persons = pd.DataFrame({"home": [0, 1, 2, 3, 3], "age": ["old", "young", "young", None, "old"]})
    shares = build_control("age", ("old", 0.5), ("young", 0.5), members=persons, on="home")
    with pytest.raises(rc.InputError, match="'age' is missing for 1 member"):
        rc.reweight(homes, [shares], weight="w")
    with pytest.raises(rc.InputError, match="'age' is missing for 1 member"):
        rc.fit_margins([shares, rc.control(40)], start=rc.distribution(homes, weight="w"))
    weights = rc.reweight(homes, [shares], weight="w", missing="prorate").weights
    assert weights.tolist() == pytest.approx([10, 10, 10, 10])
    old = build_control("age", ("old", 30), members=persons, on="home")
    result = rc.reweight(homes, [old, rc.control(40)], weight="w", missing="prorate")
    assert result.weights.tolist() == pytest.approx([14, 8, 8, 10])


def test_missing_amounts_are_reported_and_not_prorated():
    records = pd.DataFrame({"rent": [100, 300, None], "w": 1.0})
    result = rc.reweight(records, [rc.control(400, of="rent")], weight="w")
    assert "1 record without 'rent', counted as 0" in repr(result)
    with pytest.raises(rc.InputError, match="sums 'rent', which is missing for 1 record"):
        rc.reweight(records, [rc.control(400, of="rent")], weight="w", missing="prorate")


@pytest.mark.parametrize(("sd", "old_count"), [(0, 60), (0, 59), (2, 60)])
def test_unlisted_labels_must_not_inflate_the_total(sd, old_count):
    controls = build_controls(sd, old_count)
    with pytest.raises(rc.InputError, match=r"sex = 'refused'.*would inflate"):
        rc.reweight(UNLISTED_RECORDS, controls, weight="w")
    with pytest.raises(rc.InputError, match=r"sex = 'refused'.*would inflate"):
        rc.fit_margins(controls, start=rc.distribution(UNLISTED_RECORDS, weight="w"))
    larger = rc.reweight(UNLISTED_RECORDS, [*controls, rc.control(125)], weight="w")
    assert larger.weights.sum() == pytest.approx(125)


def test_complete_shares_reject_unlisted_labels():
    with pytest.raises(rc.InputError, match="shares already sum to about 1"):
        rc.reweight(UNLISTED_RECORDS, [build_control("sex", ("f", 0.499), ("m", 0.5))], weight="w")


def test_controls_of_the_same_subpopulation_leave_the_others_free():
    adults = RECORDS.dropna()
    records = pd.concat([adults, pd.DataFrame({"sex": ["child"], "age": "child", "w": 30.0})])
    assert rc.reweight(records, build_controls(), weight="w").weights.sum() == pytest.approx(130)


@pytest.mark.parametrize(("sd", "female_count"), [(0, 49.9), (0.05, 50)])
def test_unlisted_labels_must_keep_some_weight(sd, female_count):
    controls = [rc.control(100), build_control("sex", ("f", female_count), ("m", 50), sd=sd)]
    with pytest.raises(rc.InputError, match=r"sex = 'refused'.*almost no weight.*from 20.00%"):
        rc.reweight(UNLISTED_RECORDS, controls, weight="w")
    with pytest.raises(rc.InputError, match="almost no weight"):
        rc.fit_margins(controls, start=rc.distribution(UNLISTED_RECORDS, weight="w"))
    controls[1] = build_control("sex", ("f", 49.9), ("m", 50), ("refused", 0.1))
    assert rc.reweight(UNLISTED_RECORDS, controls, weight="w").weights.min() == pytest.approx(0.05)


def test_start_with_gaps_is_rejected_unless_free():
    start = rc.distribution(RECORDS, weight="w")
    with pytest.raises(rc.InputError, match=r"'sex' is missing for 2 rows.*missing='free'"):
        rc.fit_margins(build_controls(), start=start)
    with pytest.raises(rc.InputError, match=r"use rc\.reweight"):
        rc.fit_margins(build_controls(), start=start, missing="prorate")
    fit = rc.fit_margins(build_controls(), start=start, missing="free")
    assert fit.given(sex="f").total == pytest.approx(50)
    for sd in (0, 1):
        dropped = rc.fit_margins(build_controls(sd), start=start, unmatched="drop")
        assert dropped.total == pytest.approx(100)
        assert dropped.fit_report.emptied == pytest.approx(0.4)
    complete = rc.fit_margins(
        build_controls(), start=start.given(sex=["f", "m"], age=["young", "old"])
    )
    assert complete.total == pytest.approx(100)


@pytest.mark.parametrize(("method", "bounds"), METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_weight_bounds_match_dense_solver(seed, method, bounds):
    survey, limits = RandomSurvey(seed, size=300, noise=seed % 2), (1.25, 2.9)
    homes = survey.households.assign(r=survey.households.w * np.r_[0, np.full(299, 1.01)])
    options = {"method": method, "bounds": bounds, "missing": "free", "start_size": 300}
    result = rc.reweight(
        homes, survey.controls, weight="w", replicates=["r"], weight_bounds=limits, **options
    )
    softness, ratio = (
        survey.sd**2 * 300 / survey.true_weights.sum(),
        build_ratio_function(method, bounds),
    )

    def compute_weights(logs, start):
        return (start * ratio(logs @ survey.matrix)).clip(*limits) * (start > 0)

    def compute_residuals(logs, start):
        return survey.matrix @ compute_weights(logs, start) + softness * logs - survey.target

    for column, actual in (("w", result.weights), ("r", result.replicates.r)):
        start, zeros = homes[column].to_numpy(), np.zeros(len(survey.target))
        logs = least_squares(compute_residuals, zeros, xtol=1e-15, gtol=1e-15, args=[start]).x
        assert actual.to_numpy() == pytest.approx(compute_weights(logs, start), abs=1e-5)
        assert (actual[1:].min(), actual.max()) == pytest.approx(limits)
        assert actual[1:].between(*limits).all()


def test_infeasible_weight_bounds_are_explained():
    records, controls = RECORDS.dropna(), build_controls()
    with pytest.raises(
        rc.NotConvergedError, match=r"(?s)within the bounds.*mean weight of about 16"
    ):
        rc.reweight(records, controls, weight="w", weight_bounds=(None, 15))
    with pytest.raises(rc.NotConvergedError, match=r"(?s)age = 'old'.*Widen weight_bounds"):
        rc.reweight(records, controls, weight="w", weight_bounds=(None, 19))
    with pytest.raises(rc.InputError, match="contradict each other for 6 records"):
        rc.reweight(records, controls, weight="w", bounds=(0.5, 1.5), weight_bounds=(16, 30))
    with pytest.raises(rc.InputError, match=r"weight_bounds=\(5, 1\) is not a range of weights"):
        rc.reweight(records, controls, weight_bounds=(5, 1))
