"""Error bars of `estimate_errors` and `shrink_estimates`."""

import numpy as np
import pytest

import relcomp as rc
from tests.display.test_grouped_plots import read_text
from tests.uncertainty.survey_checks import build_records


@pytest.fixture(scope="module")
def survey():
    records = build_records().assign(area=lambda frame: frame.psu // 2)
    design = rc.SurveyDesign(cluster="psu")
    return rc.distribution(records, ["area", "g", "y"], weight="w", design=design)


def read_intervals(ax, axis):
    (container,) = ax.containers
    segments = container.lines[2][0].get_segments()
    return [segment[:, axis] if len(segment) else [np.nan] * 2 for segment in segments]


@pytest.mark.parametrize(("top", "axis"), [(25, 0), (3, 1)])
def test_bars_span_each_interval(survey, top, axis):
    direct = survey.mean("y", by="area").estimate_errors()
    synthetic = (survey.marginal("area", "g") >> survey.marginal("g", "y")).mean("y", by="area")
    for table in (direct, rc.shrink_estimates(direct, synthetic)):
        ax = table.plot(top=top)
        expected = table.to_pandas(sort=True)[["ci_lower", "ci_upper"]]
        np.testing.assert_allclose(read_intervals(ax, axis), expected)
    assert {"direct", "synthetic", "estimate"} <= set(read_text(ax).split("\n"))


def test_missing_interval_is_named(survey):
    assert "no interval" in read_text(survey.mean("y", by="area").estimate_errors().plot())


def test_legend_of_composition_names_sampling_error(survey):
    model = survey.marginal("area", "g") >> survey.marginal("g", "y")
    ax = model.mean("y", by="area").estimate_errors(level=0.9).plot()
    assert {"mean", "90% interval, sampling error only"} <= set(read_text(ax).split("\n"))


def test_two_variables_get_bars_and_no_heat_map(survey):
    ax = survey.marginal("area", "g").estimate_errors().plot(top=4)
    assert len(read_intervals(ax, 0)) == 4
    assert "4 largest" in ax.get_title()


def test_function_estimate_has_one_bar(survey):
    table = survey.estimate_errors(lambda model: model.mean("y"))
    expected = table.to_pandas()[["ci_lower", "ci_upper"]]
    np.testing.assert_allclose(read_intervals(table.plot(), 0), expected)
