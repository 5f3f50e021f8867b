"""A ratio within one cluster has a missing error, and never one of about 0."""

import numpy as np
import pandas as pd
import pytest

import relcomp as rc

RECORDS = pd.DataFrame(
    {
        "area": list("aaabbbbbb"),
        "psu": [1, 1, 1, 2, 2, 2, 3, 3, 3],
        "sex": list("fmmffmfmm"),
        "y": [0, 1, 5, 2, 3, 4, 5, 7, 9],
    }
)
CLUSTERED = rc.SurveyDesign(cluster="psu")


def load_survey(design=CLUSTERED):
    return rc.distribution(RECORDS, ["area", "sex", "y"], weight=None, design=design)


def load_margin(variable, labels):
    return rc.distribution(pd.DataFrame({variable: list(labels), "p": [40, 60]}))


MODELS = {
    "grouped jackknife": lambda: load_survey(rc.SurveyDesign(cluster="psu", replicate_count=2)),
    "composition": lambda: load_margin("area", "ab") >> load_survey(),
    "fit": lambda: rc.fit_margins(
        [load_margin("area", "ab"), load_margin("sex", "fm")], start=load_survey()
    ),
    "calibration": lambda: rc.reweight(
        RECORDS, [load_margin("sex", "fm")], design=CLUSTERED
    ).to_distribution(["area", "y"]),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_table_has_no_error_for_one_cluster(name):
    model = MODELS[name]()
    means = model.mean("y", by="area").estimate_errors().to_pandas(sort=True)
    assert means.se.isna().tolist() == means.ci_lower.isna().tolist() == [True, False]
    assert model.given(area="a").marginal("y").estimate_errors().to_pandas().se.isna().all()


def test_an_exact_table_keeps_its_error_of_0():
    census = rc.distribution(RECORDS.assign(size=RECORDS.y), ["area", "size"], weight=None)
    means = (census >> load_survey()).mean("size", by="area").estimate_errors().to_pandas()
    assert means.se.tolist() == [0, 0]


@pytest.mark.parametrize(
    "function", [lambda m: m.given(area="a").mean("y"), lambda m: load_survey().mean("y")]
)
def test_a_constant_function_has_no_error(function):
    row = load_survey().estimate_errors(function).to_pandas().iloc[0]
    assert np.isnan(row).tolist() == [False, True, True, True]
