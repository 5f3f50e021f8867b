"""`reweight` with a survey design, and the distribution of its result."""

import pickle

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.fitting.test_controls import build_control
from tests.uncertainty.survey_checks import (
    REPLICATE_NAMES,
    accumulate_statistic,
    build_records,
    compute_mean,
    compute_total_se,
    get_replicates,
)

RECORDS = build_records()
CLUSTERED = rc.SurveyDesign("stratum", "psu")


def reweight_records(records=RECORDS, **options):
    controls = [build_control("g", (False, 700), (True, 300))]
    return rc.reweight(records, controls, **({"weight": "w"} | options))


def test_errors_equal_those_of_poststratify_in_r():
    survey = reweight_records(design=CLUSTERED).to_distribution(["y", "g"])
    errors = accumulate_statistic(survey, "y", compute_mean).compute_errors(0.95)
    assert (survey.mean("y"), errors.se[0]) == pytest.approx((10.3911460066, 1.39857184989))
    assert compute_total_se(survey, "g") == pytest.approx(0, abs=1e-7)


def test_design_columns_are_calibrated_like_replicates():
    design = rc.SurveyDesign(replicates=REPLICATE_NAMES, method="sdr")
    expected = reweight_records(replicates=REPLICATE_NAMES)
    pd.testing.assert_frame_equal(reweight_records(design=design).replicates, expected.replicates)
    assert get_replicates(expected.to_distribution(["y"])) is None


def test_equal_starting_weights_are_scaled_in_the_replicates():
    options = {"design": CLUSTERED, "bounds": (0.5, 2)}
    expected = reweight_records(RECORDS.assign(w=1000 / 60), **options).replicates
    pd.testing.assert_frame_equal(reweight_records(weight=None, **options).replicates, expected)


@pytest.mark.parametrize("options", [{"replicate_count": 10}, {"method": "bootstrap"}])
def test_weight_bounds_scale_with_the_replicates(options):
    design, controls = rc.SurveyDesign(**options), [rc.control(1000)]
    bounded = rc.reweight(RECORDS, controls, weight="w", design=design, weight_bounds=(12, 25))
    free = rc.reweight(RECORDS, controls, weight="w", design=design, bounds=(0.1, 9))
    assert bounded.weights.min() == pytest.approx(12)
    is_deleted = free.replicates < 1
    assert is_deleted.any(axis=None)
    assert (bounded.replicates[is_deleted].fillna(0) < 1.5).all(axis=None)
    np.testing.assert_allclose(bounded.replicates.sum(), 1000)


def test_distribution_ignores_later_changes_to_the_records():
    records = RECORDS.copy()
    weighting = reweight_records(records, design=CLUSTERED)
    records.loc[:, "y"] = 0
    assert weighting.to_distribution(["y"]).mean("y") == pytest.approx(10.3911460066)


def test_pickle_has_no_records_or_design_replicates():
    data = pickle.dumps(reweight_records(RECORDS.assign(name="confidential"), design=CLUSTERED))
    restored = pickle.loads(data)
    assert (b"confidential" in data, restored.replicates.shape) == (False, (60, 0))
    with pytest.raises(rc.InputError, match="unpickled"):
        restored.to_distribution(["y"])


def test_replicate_that_empties_a_cell_is_named():
    with pytest.raises(rc.NotConvergedError, match=r"(?s)'replicate_1'.*omits some clusters"):
        rc.reweight(
            RECORDS, [rc.control(1000), build_control("psu", (0, 90))], weight="w", design=CLUSTERED
        )


def test_invalid_uses_are_refused():
    with pytest.raises(rc.InputError, match="both give replicate weights"):
        reweight_records(design=CLUSTERED, replicates=REPLICATE_NAMES)
    controls = [rc.control(1000), rc.control(2000, of="y")]
    with pytest.raises(rc.InputError, match="negative weights"):
        rc.reweight(RECORDS, controls, weight="w", method="linear").to_distribution(["y"])


def test_columns_match_by_case_and_negative_records_are_dropped():
    records = RECORDS.assign(w=RECORDS.w.mask(RECORDS.index == 3, -1)).rename(columns=str.upper)
    weighting = reweight_records(records, replicates=["r1"], negative_weights="drop")
    assert (weighting.weights[3], weighting.replicates.r1[3]) == (0, 0)
    assert weighting.weights.sum() == pytest.approx(1000)


def test_margin_with_a_design_adds_its_variance():
    design = rc.SurveyDesign(cluster="psu", survey="other")
    margin = rc.distribution(RECORDS[:40], ["g"], weight="w", design=design)

    def estimate_mean(margin, design):
        weighting = rc.reweight(RECORDS, [margin], weight="w", design=design)
        return weighting.to_distribution(["y"])

    def compute_variance(model, function):
        return model.estimate_errors(function).to_pandas().se[0] ** 2

    exact_margin = rc.distribution(RECORDS[:40], ["g"], weight="w")
    expected = compute_variance(estimate_mean(exact_margin, CLUSTERED), lambda m: m.mean("y"))
    means = RECORDS.groupby("g").apply(lambda group: np.average(group.y, weights=group.w))
    expected += compute_variance(margin, lambda m: m.probability(g=True) * means.diff()[True])
    actual = compute_variance(estimate_mean(margin, CLUSTERED), lambda m: m.mean("y"))
    assert actual == pytest.approx(expected)


@pytest.mark.parametrize(
    "options",
    [
        {"replicates": ["R0", "r1"]},
        {"design": rc.SurveyDesign(replicates=["R0", "r1"], method="brr")},
        {"design": CLUSTERED},
    ],
)
def test_a_dropped_record_has_no_weight_in_any_replicate(options):
    records = RECORDS.assign(w=RECORDS.w.where(RECORDS.index != 1, -1))
    result = reweight_records(records, weight="W", negative_weights="drop", **options)
    assert result.weights[1] == 0
    assert (result.replicates.loc[1] == 0).all()
