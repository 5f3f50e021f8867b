import re

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.api import weighting
from relcomp.config import set_config
from tests.fitting.dense_solver import RandomSurvey, solve_dense
from tests.fitting.exact_problems import build_counts
from tests.fitting.test_controls import build_control

METHODS = [
    ("raking", None),
    ("raking", (0.8, 1.3)),
    ("linear", None),
    ("linear", (0.8, 1.3)),
    ("logit", (0.7, 1.5)),
]
RECORDS = pd.DataFrame({"sex": list("ffmmx"), "w": [1, 3, 2, 0, 2.0]}, index=list("vwxyz"))


@pytest.mark.parametrize(("method", "bounds"), METHODS)
@pytest.mark.parametrize("seed", range(3))
def test_weights_and_replicates_match_dense_solver(seed, method, bounds, monkeypatch):
    if seed == 2:
        set_config(hessian_base_flops=-np.inf)
    survey = RandomSurvey(seed, size=200, noise=seed % 2)
    households = survey.households.assign(
        r=survey.households.w * np.r_[-0.1, 0, survey.rng.uniform(0.9, 1.1, 198)]
    )
    options = {"method": method, "bounds": bounds}
    result = rc.reweight(
        households,
        survey.controls,
        weight="w",
        replicates=["r"],
        start_size=200,
        missing="free",
        **options,
    )
    softness = survey.sd**2 * 200 / survey.true_weights.sum()
    for column, actual in (("w", result.weights), ("r", result.replicates.r)):
        expected, _ = solve_dense(
            survey.matrix, survey.target, households[column].to_numpy(), softness, **options
        )
        assert actual.to_numpy() == pytest.approx(expected, abs=1e-6)


def test_every_record_is_weighted_and_free_records_are_counted():
    result = rc.reweight(RECORDS, [build_control("sex", ("f", 8), ("m", 6))], weight="w")
    assert result.weights.to_dict() == pytest.approx({"v": 2, "w": 6, "x": 6, "y": 0, "z": 2})
    assert result.effective_size == pytest.approx(16**2 / 80)
    assert "ratios from 1 to 3" in repr(result)
    assert "2 cells, met, 1 record free" in repr(result)
    assert result.cells.to_pandas(sort=True).fitted.tolist() == pytest.approx([8, 6])


def test_default_weights_sum_to_total_and_empty_cell_gets_zero():
    margin = build_counts("sex", ("f", 600), ("m", 400), ("x", 0))
    result = rc.reweight(RECORDS, [margin], bounds=(0, 1.6))
    assert result.weights.tolist() == pytest.approx([300, 300, 200, 200, 0])
    with pytest.raises(rc.InputError, match="does not list the records' sex = 'x'"):
        rc.reweight(RECORDS, [build_counts("sex", ("f", 6), ("m", 4))])


@pytest.mark.parametrize("method", ["raking", "linear", "logit"])
def test_infeasible_bounds_report_narrowest_feasible_bounds(method):
    controls = [build_control("sex", ("f", 2), ("m", 6), ("x", 2))]
    with pytest.raises(rc.NotConvergedError, match="within the bounds") as caught:
        rc.reweight(RECORDS, controls, weight="w", method=method, bounds=(0.8, 2))
    assert "sex = 'x'" not in str(caught.value)
    bounds = tuple(map(float, re.search(r"bounds=\((.*), (.*)\)\.", str(caught.value)).groups()))
    assert bounds == (0.499, 3.001)
    result = rc.reweight(RECORDS, controls, weight="w", method=method, bounds=bounds)
    assert result.weights.sum() == pytest.approx(10)


def test_infeasible_replicate_is_reported():
    with pytest.raises(rc.NotConvergedError, match=r"(?s)replicate 'r'.*sex = 'm'"):
        rc.reweight(
            RECORDS.assign(r=[1, 1, 0, 0, 1]), [build_control("sex", ("m", 6))], replicates="r"
        )


def test_records_exceeding_memory_raise_too_large(monkeypatch):
    monkeypatch.setattr(weighting, "get_machine_memory", lambda: 100)
    with pytest.raises(rc.TooLargeError, match="5 records"):
        rc.reweight(RECORDS, [rc.control(5)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": [build_control("sex", ("F ", 1))]}, "lists sex = 'F ', but a record has 'f'"),
        ({"controls": [build_control("age", (1, 1))]}, "no column 'age'"),
        (
            {"controls": [rc.control(1, members=pd.DataFrame({"w": [9]}), on="w")]},
            "Several records",
        ),
        (
            {"records": RECORDS[:2], "controls": [rc.control(1, members=RECORDS, on="w")]},
            "no record",
        ),
        ({"records": RECORDS.assign(w=-1), "weight": "w"}, "negative"),
        ({"records": RECORDS.assign(r=np.nan), "replicates": ["r"]}, "missing"),
        ({"records": RECORDS[:0]}, "no rows"),
        ({"method": "logit"}, "finite bounds"),
        ({"method": "rake"}, "'raking' or"),
        ({"bounds": (2, 1)}, "not a range"),
        ({"bounds": 2}, "pair"),
        ({"start_size": 0}, "above 0"),
    ],
)
def test_invalid_arguments_raise_input_error(options, message):
    with pytest.raises(rc.InputError, match=message):
        rc.reweight(**{"records": RECORDS, "controls": [rc.control(5)]} | options)


def test_number_format_options_apply_to_weight_columns(tmp_path):
    file = tmp_path / "records.csv"
    file.write_text("sex;w;r\nf;1.500;-1,5\nf;500;3,5p\nf;;-\n")
    options = {"decimal": ",", "marks": {"": 0, "-": 0}, "flags": ["p"]}
    result = rc.reweight(file, [rc.control(4)], weight="w", replicates=["r"], **options)
    assert list(result.weights) == pytest.approx([3, 1, 0])
    assert list(result.replicates.r) == pytest.approx([-3, 7, 0])
    with pytest.raises(rc.InputError, match="does not apply to records that have no weights"):
        rc.reweight(file, [rc.control(4)], decimal=",")
    with pytest.raises(rc.InputError, match="can leave a cell free"):
        rc.reweight(file, [rc.control(4)], replicates=["r"], marks={"-": None})


def test_unconverged_replicate_is_reported():
    records = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "w": 1, "r": [9, 1, 2, 7]})
    controls = [rc.control(pd.DataFrame({v: records[v].unique(), "count": 2})) for v in "ab"]
    with pytest.raises(rc.NotConvergedError, match="replicate 'r'"):
        rc.reweight(records, controls, weight="w", replicates=["r"], max_sweeps=1)


def test_ambiguous_thousands_separator_is_rejected(tmp_path):
    file = tmp_path / "records.csv"
    file.write_text("sex;w;rent\nf;1.500;1.200\nm;2.500;950\n")
    with pytest.raises(rc.InputError, match="thousands separator"):
        rc.reweight(file, [rc.control(4)], weight="w")
    with pytest.raises(rc.InputError, match="may separate thousands"):
        rc.reweight(file, [rc.control(4, of="rent")])
    with pytest.raises(rc.InputError, match="derive"):
        rc.distribution(file, weight=None).mean("rent")
    result = rc.reweight(file, [rc.control(8_000)], weight="w", decimal=",", bounds=(1, 3))
    assert list(result.weights) == pytest.approx([3_000, 5_000])


@pytest.mark.parametrize("negative", [0.2, 0.5, 0.8])
@pytest.mark.parametrize("seed", range(4))
def test_linear_method_solves_replicate_with_negative_weights(seed, negative):
    rng = np.random.default_rng(seed)
    records = pd.DataFrame(rng.integers(1, 5, (60, 3)), columns=["a", "b", "x"]).assign(w=2.0)
    records["r"] = rng.uniform(1, 3, 60) * np.where(rng.random(60) < negative, -1, 1)
    truth = records.assign(count=rng.uniform(1.5, 3, 60))
    controls = [rc.control(truth, [variable]) for variable in "ab"]
    controls.append(rc.control(float(truth["count"] @ truth.x), of="x"))
    result = rc.reweight(records, controls, weight="w", replicates=["r"], method="linear")
    dummies = [np.eye(4)[records.a - 1], np.eye(4)[records.b - 1][:, 1:]]
    x, start = np.column_stack([*dummies, records.x]), records.r.to_numpy()
    multipliers = np.linalg.solve(x.T * start @ x, (truth["count"] - start).to_numpy() @ x)
    assert result.replicates.r.to_numpy() == pytest.approx(start * (1 + x @ multipliers), rel=1e-6)


def test_weights_summing_to_zero_in_cell_are_calibrated():
    records = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "w": 1, "r": [1, -1, 2, 3]})
    controls = [build_control("a", ("x", 3), ("y", 4)), build_control("b", ("u", 5), ("v", 2))]
    result = rc.reweight(records, controls, weight="w", replicates=["r"], method="linear")
    weights = result.replicates.r
    assert [weights[:2].sum(), weights[2:].sum(), weights[::2].sum()] == pytest.approx([3, 4, 5])


def test_weights_are_independent_of_hessian_block_size(monkeypatch):
    survey = RandomSurvey(0, size=200)
    expected = rc.reweight(survey.households, survey.controls, weight="w").weights
    set_config(hessian_block_rows=1)
    set_config(hessian_cached_rows=1)
    result = rc.reweight(survey.households, survey.controls, weight="w", max_sweeps=12).weights
    assert result.to_numpy() == pytest.approx(expected.to_numpy())


@pytest.mark.parametrize(("label", "expected_text"), [(None, "missing"), ("x", "'x'")])
def test_free_records_left_without_weight_are_rejected(label, expected_text):
    records, sexes = RECORDS.assign(sex=[*"ffmm", label]), build_control("sex", ("f", 8), ("m", 6))
    with pytest.raises(
        rc.InputError, match=rf"controls\[0\] has no target .* sex = {expected_text},"
    ):
        rc.reweight(records, [sexes, rc.control(14)], weight="w", missing="free")
    result = rc.reweight(records, [sexes, rc.control(15)], weight="w", missing="free")
    assert result.weights.z == pytest.approx(1)
    unweighted = rc.reweight(records.assign(w=[1, 1, 1, 1, 0]), [sexes, rc.control(14)], weight="w")
    assert unweighted.weights.tolist() == pytest.approx([4, 4, 3, 3, 0])


def test_soft_control_with_disjoint_labels_is_rejected():
    with pytest.raises(rc.InputError, match="sex = '1', '2', which no row has"):
        rc.reweight(RECORDS, [build_control("sex", (1, 8), (2, 6), sd=1)])
    with pytest.raises(rc.InputError, match="a member has 'f'"):
        build_control("sex", (1, 8), (2, 6), sd=1, members=RECORDS, on="w")


def test_unequal_totals_are_reported():
    sexes = build_control("sex", ("f", 8), ("m", 6), ("x", 1))
    with pytest.raises(rc.NotConvergedError, match=r"\[1\] sums to 17 and controls\[0\] to 15"):
        rc.reweight(RECORDS, [sexes, rc.control(17)])
    with pytest.raises(rc.NotConvergedError) as error:
        rc.reweight(RECORDS, [sexes, rc.control(15)], bounds=(0.9, 1.1))
    assert "totals differ" not in str(error.value)


@pytest.mark.parametrize("labels", [[2, 3], (2, 3), range(2, 4), rc.between(2, None)])
def test_across_column_must_map_to_single_label(labels):
    wide = pd.DataFrame({"zone": ["A"], "ONE": [3], "MORE": [4]})
    with pytest.raises(rc.InputError, match="'MORE' must map to one label of 'size'"):
        rc.control(wide, ["zone"], across={"size": {"ONE": 1, "MORE": labels}}, sd=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controls": [RECORDS]}, r"with rc\.control"),
        ({"controls": rc.control(8)}, "or controls, not one Control"),
        ({"controls": {"sex": {"f": 8}}}, "or controls, not one dict"),
        ({"weight": RECORDS.w}, "not their values"),
        ({"replicates": RECORDS[["w"]] * 2}, "not their values"),
    ],
)
def test_wrong_argument_types_raise_input_error(options, message):
    with pytest.raises(rc.InputError, match=message):
        rc.reweight(RECORDS, **{"controls": [rc.control(8)]} | options)


def test_bounds_inconsistent_with_total_get_hint():
    records = RECORDS.assign(r=RECORDS.w)
    with pytest.raises(rc.NotConvergedError, match=r"sum to 8, .* about 9") as error:
        rc.reweight(records, [rc.control(9)], weight="w", bounds=(2, 5), replicates=["r"])
    assert "replicates that were not reached" in str(error.value)
