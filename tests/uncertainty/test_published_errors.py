"""Standard errors from the Census Bureau and from R's survey package."""

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.fitting.test_calibration_data import school_survey  # noqa: F401
from tests.uncertainty.survey_checks import build_records


def test_housing_estimates_equal_those_of_the_census_bureau(data):
    design = rc.SurveyDesign(replicates=[f"WGTP{i}" for i in range(1, 81)], method="sdr")
    path = data / "survey" / "pums_wa_housing_2016.parquet"
    homes = rc.distribution(path, ["TEN", "VACS"], weight="WGTP", design=design)
    tenures = [[1, 2, 3, 4], [1, 2], [3, 4], [1], [2], [3], [4]]
    vacancies = [[1, 2, 3, 4, 5, 6, 7], [1], [3], [2, 4, 5, 6, 7]]
    subsets = [
        homes,
        *(homes.given(TEN=x) for x in tenures),
        *(homes.given(VACS=x) for x in vacancies),
    ]
    actual = pd.concat(f.marginal().expected().estimate_errors().to_pandas() for f in subsets)
    expected = pd.read_csv(data / "survey" / "pums_published.csv")
    np.testing.assert_array_equal(actual[["count", "se"]].round(), expected.iloc[:, 1:])


@pytest.mark.parametrize(
    ("case", "method", "control_count"),
    [("rake", "raking", 4), ("rake_api99", "raking", 5), ("linear_api99", "linear", 5)],
)
def test_calibrated_jackknife_equals_that_of_r(school_survey, case, method, control_count):  # noqa: F811
    schools, controls, expected = school_survey
    design = rc.SurveyDesign(cluster="dnum", population_size="fpc")
    weighting = rc.reweight(
        schools, controls[:control_count], weight="pw", method=method, design=design
    )
    errors = weighting.to_distribution(["api00"]).estimate_errors(lambda m: m.mean("api00"))
    mean, se = errors.to_pandas().loc[0, ["estimate", "se"]]
    # By default, R centres the 15 replicates on their mean, which removes the squared bias.
    bias = (schools.api00 @ weighting.replicates / weighting.replicates.sum()).mean() - mean
    actual = [mean, np.sqrt(se**2 - 14 * (1 - 15 / 757) * bias**2)]
    assert actual == pytest.approx(expected.loc[case, ["mean_api00", "se_jk1"]].tolist(), rel=1e-6)


def test_median_interval_equals_svyquantile():
    design = rc.SurveyDesign("stratum", "psu")
    survey = rc.distribution(build_records(), ["size", "y"], weight="w", design=design)
    actual = survey.quantile("y", 0.5, by="size").estimate_errors().to_pandas()
    assert actual.iloc[0, 1:].tolist() == pytest.approx([10, 1.51777698338, 6, 13])
