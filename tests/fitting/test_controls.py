import json
import pickle

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.fitting import constraints
from relcomp.fitting.recorded_targets import rebuild_constraints
from tests.fitting.dense_solver import RandomSurvey, solve_dense, solve_with_free_total
from tests.fitting.exact_problems import build_counts, catch_fit_error
from tests.random_models import to_row_dict


def build_control(variables, *records, **options):
    return rc.control(pd.DataFrame(records, columns=[*variables.split(), "count"]), **options)


def get_household_weights(fit, households):
    actual = fit.marginal("hh").expected().to_pandas().set_index("hh")["count"]
    return actual.reindex(households.hh, fill_value=0).to_numpy()


def assert_matches_dense_solver(survey):
    fit = rc.fit_margins(
        survey.controls,
        start=rc.distribution(survey.households, weight="w"),
        start_size=30,
        tol=1e-11,
    )
    softness = survey.sd**2 * 30 / survey.true_weights.sum()
    expected, _ = solve_dense(
        survey.matrix, survey.target, survey.households.w.to_numpy(), softness
    )
    assert get_household_weights(fit, survey.households) == pytest.approx(expected, abs=1e-6)
    cells = fit.fit_report.cells.to_pandas().sort_values("target")
    assert cells.target.to_numpy() == pytest.approx(np.sort(survey.target))
    assert np.sort(cells.fitted) == pytest.approx(np.sort(survey.matrix @ expected), abs=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_control_fit_matches_dense_solver(seed, monkeypatch):
    set_config(hessian_block_rows=16)
    if seed >= 6:
        set_config(hessian_base_flops=-np.inf)
    assert_matches_dense_solver(RandomSurvey(seed, noise=seed % 2))


@pytest.mark.usefixtures("each_fit_strategy")
def test_control_fit_matches_dense_solver_with_each_strategy():
    assert_matches_dense_solver(RandomSurvey(4, noise=2))


@pytest.mark.parametrize("seed", range(3))
def test_start_total_has_no_effect_without_hard_total(seed):
    survey = RandomSurvey(seed, noise=0.5, has_total=False)
    start = rc.distribution(survey.households.assign(w=survey.households.w * 1e4), weight="w")
    # With this sd the total has no influence, but it covers the rows that are otherwise free.
    controls = [*survey.controls, rc.control(1, sd=1e9)]
    fit = rc.fit_margins(controls, start=start, start_size=30)
    shares = (survey.households.w / survey.households.w.sum()).to_numpy()
    expected = solve_with_free_total(survey.matrix, survey.target, shares, survey.sd, 30)
    assert get_household_weights(fit, survey.households) == pytest.approx(expected, rel=1e-4)


def test_suppressed_cell_is_free_and_zero_is_hard(tmp_path):
    (tmp_path / "c.csv").write_text("a,count\nx,30\ny,S\nz,0\n")
    cells = rc.control(tmp_path / "c.csv", marks={"S": None})
    fit = rc.fit_margins([cells, rc.control(100)])
    assert to_row_dict(fit.expected(), "count") == pytest.approx({("x",): 30, ("y",): 70})


def test_contradictory_soft_targets_give_least_squares_fit():
    first, second = (
        build_control("a", (0, 5000), (1, 3000), sd=1),
        build_control("a", (0, 5050), (1, 2900), sd=2),
    )
    actual = to_row_dict(rc.fit_margins([first, second]).expected(), "count")
    assert actual == pytest.approx({(0,): 5010, (1,): 2980}, abs=0.01)


def test_margins_are_shares_and_start_links_derived_variable():
    ages = build_counts("age", *((age, 1) for age in range(4))).derive(
        "band", "age", lambda a: a // 2
    )
    shares = build_counts("sex", ("f", 0.25), ("m", 0.75))
    entries = [
        build_control("band", (0, 30)),
        build_counts("age", (0, 10), (1, 20), (2, 30), (3, 40)),
        shares,
    ]
    fit = rc.fit_margins(entries, start=ages)
    assert (fit.total, fit.probability(band=0, sex="f")) == pytest.approx((100, 0.075))
    cells = fit.fit_report.cells.to_pandas(sort=True)
    assert cells.target.tolist() == pytest.approx([30, 10, 20, 30, 40, 25, 75])


def test_control_accepts_wide_table():
    wide = pd.DataFrame({"zone": [1, 2], "HH": [9, 5], "HH1": [4, 5], "HH2": [5, 0]})
    sizes = rc.control(wide, ["zone"], across={"size": {"HH1": 1, "HH2": 2}})
    fit = rc.fit_margins([sizes], start=build_counts("size", (1, 1), (2, 1)))
    assert to_row_dict(fit.expected(), "count") == pytest.approx({(1, 1): 4, (2, 1): 5, (1, 2): 5})


def test_failure_names_minimal_infeasible_subset():
    start = build_counts("age tenure", ("y", "rent", 1), ("o", "rent", 1), ("o", "own", 1))
    ages = build_control("zone age", ("N", "y", 30), ("N", "o", 70), ("S", "y", 80), ("S", "o", 20))
    households = [(zone, tenure, 50) for zone in "NS" for tenure in ("rent", "own")]
    error = catch_fit_error(
        [ages, build_control("zone tenure", *households), rc.control(200)], start=start
    )
    named = [line for line in str(error).splitlines() if line.startswith("  ")]
    assert len(named) == 2 * str(error).count("meet these together") > 0
    assert all("zone = 'S'" in line for line in named)
    assert "sd=" in str(error)
    assert error.residuals.num_rows()
    fit = rc.fit_margins([ages, build_control("zone tenure", *households, sd=1)], start=start)
    assert fit.probability(zone="S", tenure="own") * 200 == pytest.approx(20, abs=1e-3)


def test_hard_totals_differing_by_one_fail():
    error = catch_fit_error([build_control("a", (0, 500_000), (1, 500_000)), rc.control(1_000_001)])
    assert "margins[1], total: target 1,000,001" in str(error)


def test_unsupported_target_fails_if_hard_and_is_missed_if_soft():
    start, cells = build_counts("a", (0, 1), (1, 1)), [(0, 5), (1, 6), (2, 7)]
    assert "margins[0], a = 2: target 7" in str(
        catch_fit_error([build_control("a", *cells)], start=start)
    )
    actual = rc.fit_margins([build_control("a", *cells, sd=0.01)], start=start).fit_report.cells
    assert actual.to_pandas(sort=True).fitted.tolist() == pytest.approx([5, 6, 0], abs=1e-3)


def test_saved_fit_keeps_controls_and_redacts_members(tmp_path):
    households = pd.DataFrame({"hh": ["h1", "h2", "h3", "secret"], "keep": [1, 1, 1, 0], "p": 1})
    persons = pd.DataFrame({"hh": ["h1", "h1", "h2", "secret"], "age": [1, 2, 2, 2], "name": "Ann"})
    ages = build_control("age", (1, 10), (2, 30), members=persons, on="hh", sd=1)
    fit = rc.fit_margins(
        [build_counts("keep", (1, 50)), ages], start=rc.distribution(households).given(keep=1)
    )
    with rc.connect(tmp_path / "fits.duckdb") as db:
        db.save("fit", fit)
    with rc.connect() as db:
        db.save("fit", fit, keep_sources=True)
        constraints = rebuild_constraints(db.load("fit")._model)
        assert [c.targets.target.tolist() for c in constraints] == [[50], [10, 30]]
    with rc.connect(tmp_path / "fits.duckdb") as db:
        loaded = db.load("fit")
        assert loaded.fit_report == fit.fit_report
        assert to_row_dict(loaded) == pytest.approx(to_row_dict(fit))
        before, after = (f.fit_report.cells.to_pandas(sort=True) for f in (fit, loaded))
        pd.testing.assert_frame_equal(before, after)
        notes = json.dumps(loaded._model.terms[0].metadata.serialize(loaded.variables))
    for word in ("secret", "Ann"):
        assert word not in notes
        assert word.encode() not in (tmp_path / "fits.duckdb").read_bytes()


def test_member_fit_supports_composition_and_sampling():
    survey = RandomSurvey(0)
    members = build_control("zone age", ("a", 0, 20), members=survey.persons, on="hh")
    fit = rc.fit_margins(
        [survey.controls[0], members], start=rc.distribution(survey.households, weight="w")
    )
    assert to_row_dict((fit.marginal("zone") >> fit).marginal("hh")) == pytest.approx(
        to_row_dict(fit.marginal("hh"))
    )
    assert fit.sample(50, seed=0).num_rows() == 50


def test_control_exceeding_memory_raises_too_large(monkeypatch):
    monkeypatch.setattr(constraints, "get_machine_memory", lambda: 1e5)
    with pytest.raises(rc.TooLargeError, match="2,500 configurations of 'a', 'b'"):
        rc.fit_margins([build_control("a b", *((i, i, 1) for i in range(50)))])


PERSONS = pd.DataFrame({"a": [0, 7]})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: build_control("a", (0, -1)), "a = 0 is negative"),
        (lambda: build_control("a", (0, 1), sd=-1), "not negative"),
        (lambda: build_control("a", (0, 1), sd="se"), "no column 'se'"),
        (lambda: build_control("a se", (0, None, 1), sd="se"), "no finite sd"),
        (lambda: build_control("a", (0, None)), "missing"),
        (lambda: build_control("a", (0, 1), on="a"), "given together"),
        (lambda: build_control("a", (0, 1), of="b"), "no variable 'b'"),
        (lambda: build_control("a", (0, 1), of="c"), "needs finite numbers"),
        (lambda: build_control("a", ("00", 1)), "lists a = '00', but the fit also has '0'"),
        (lambda: build_control("a", (0, 0), (1, 0)), "leave no configuration"),
        (lambda: rc.control(5, members=PERSONS, on="a"), "none has a = 7"),
        (lambda: rc.control(float("nan")), "finite"),
    ],
)
def test_invalid_controls_raise_input_error(make, message):
    with pytest.raises(rc.InputError, match=message):
        rc.fit_margins([make()], start=build_counts("a c", (0, "x", 1), (1, "y", 1)))


def test_controls_are_preserved_by_rename_and_pickle():
    survey = RandomSurvey(1, noise=1)
    controls = pickle.loads(pickle.dumps(survey.controls))
    assert repr(controls) == repr(survey.controls)
    fit = rc.fit_margins(controls, start=rc.distribution(survey.households, weight="w"))
    renamed = fit.rename({"hh": "zone", "zone": "hh"})
    for f in (renamed, pickle.loads(pickle.dumps(renamed))):
        assert f.fit_report.cells.of(0).to_pandas().columns[0] == "hh"
    before, after = (
        [c.matrix.sum() for c in rebuild_constraints(f._model)] for f in (fit, renamed)
    )
    assert after == pytest.approx(before)


@pytest.mark.parametrize("sd", [0, 1])
def test_share_margin_with_count_control_is_rejected(sd):
    shares = rc.distribution(pd.DataFrame({"a": ["x", "y"], "p": [0.4, 0.6]}))
    people = rc.control(pd.DataFrame({"b": ["u", "v"], "count": [30, 70]}), sd=sd)
    records = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv")})
    advice = r"holds shares.*counts 100.*rc.control\(margin.expected\(n\)\)"
    with pytest.raises(rc.InputError, match=advice):
        rc.fit_margins([shares, people])
    for margin in (shares, rc.control(shares.expected(100))):
        weights = rc.reweight(records, [margin, people]).weights
        assert list(weights) == pytest.approx([12, 28, 18, 42], abs=0.01)
    also_shares = rc.control(pd.DataFrame({"b": ["u", "v"], "count": [0.3, 0.7]}))
    assert rc.fit_margins([shares, also_shares]).total == pytest.approx(1)


def test_single_label_variable_failure_suggests_marks():
    table = pd.DataFrame({"job": ["none", "some"], "count": [30, None]})
    with pytest.raises(rc.NotConvergedError, match=r"one label of 'job'.*marks=\{'': None\}"):
        rc.fit_margins([rc.control(100), rc.control(table[:1])])
    fit = rc.fit_margins([rc.control(100), rc.control(table, marks={"": None})])
    assert list(fit.expected().to_pandas(sort=True)["count"]) == pytest.approx([30, 70])


@pytest.mark.parametrize("label", [None, "x"])
def test_start_rows_left_without_weight_are_rejected_unless_dropped(label):
    start = rc.distribution(pd.DataFrame({"sex": ["f", "m", label], "p": 1}))
    sexes = rc.control(pd.DataFrame({"sex": ["f", "m"], "count": [8, 6]}))
    with pytest.raises(rc.InputError, match="no target for the records with sex = "):
        rc.fit_margins([sexes, rc.control(14)], start=start, missing="free")
    dropped = rc.fit_margins([sexes, rc.control(14)], start=start, unmatched="drop")
    assert dropped.probability(sex="f") == pytest.approx(8 / 14)
    shared = rc.fit_margins([sexes, rc.control(15)], start=start, missing="free")
    assert shared.probability(sex=[label]) == pytest.approx(1 / 15)
