"""Controls and weights on public data, compared with R's survey, PopulationSim and mbi."""

import re

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.fitting import public_problems
from tests.fitting.test_controls import build_control


@pytest.fixture
def school_survey(data):
    directory = data / "calibration" / "api"
    total = pd.read_csv(directory / "apipop_totals.csv", index_col=0).total
    controls = [
        rc.control(total["(Intercept)"]),
        build_control("stype", ("H", total.stypeH), ("M", total.stypeM)),
        build_control("sch.wide", ("Yes", total["sch.wideYes"])),
        build_control("comp.imp", ("Yes", total["comp.impYes"])),
        rc.control(total.api99, of="api99"),
    ]
    schools = pd.read_csv(directory / "apiclus1_weights.csv")
    return schools, controls, pd.read_csv(directory / "expected.csv", index_col=0)


@pytest.mark.parametrize(
    ("case", "method", "bounds"),
    [
        ("rake", "raking", None),
        ("logit_0.6_1.9", "logit", (0.6, 1.9)),
        ("rake_api99", "raking", None),
        ("linear_api99", "linear", None),
        ("logit_api99_0.5_2.5", "logit", (0.5, 2.5)),
    ],
)
def test_weights_and_jackknife_errors_match_r(school_survey, case, method, bounds):
    schools, controls, expected = school_survey
    districts, error = schools.dnum.unique(), expected.se_jk1[case]
    scale = len(districts) / (len(districts) - 1)
    replicates = {f"r{d}": schools.pw * (schools.dnum != d) * scale for d in districts}
    result = rc.reweight(
        schools.assign(**replicates),
        controls[: 4 + ("api99" in case)],
        weight="pw",
        method=method,
        bounds=bounds,
        replicates=() if np.isnan(error) else list(replicates),
    )
    assert result.weights.to_numpy() == pytest.approx(schools[case].to_numpy(), rel=1e-6)
    assert len(schools) / result.effective_size == pytest.approx(expected.kish[case])
    if not np.isnan(error):
        means = schools.api00 @ result.replicates / result.replicates.sum()
        variance = (
            ((means - means.mean()) ** 2).sum() / scale * (1 - len(districts) / schools.fpc[0])
        )
        assert np.sqrt(variance) == pytest.approx(error, rel=1e-6)


def test_bounds_infeasible_in_r_are_widened(school_survey):
    schools, controls, _ = school_survey
    with pytest.raises(rc.NotConvergedError, match="within the bounds") as caught:
        rc.reweight(schools, controls[:4], weight="pw", method="logit", bounds=(0.7, 1.8))
    low, high = map(float, re.search(r"bounds=\((.*), (.*)\)\.", str(caught.value)).groups())
    assert 0.6 < low <= 0.7 < 1.799 < high < 1.9
    rc.reweight(schools, controls[:4], weight="pw", method="logit", bounds=(low, high))


def test_travel_survey_error_is_at_most_populationsim_error(data):
    directory = data / "calibration" / "survey_weighting"
    households, persons, totals = survey = public_problems.read_travel_survey(directory)
    weights = public_problems.reweight_travel_survey(*survey).weights
    assert (
        np.abs(
            public_problems.compute_relative_errors(
                households, weights, totals, public_problems.SURVEY_HOUSEHOLDS
            )
        ).max()
        < 1e-9
    )
    assert (weights / households.HHweight).between(0.5 - 1e-12, 4 + 1e-12).all()
    reference = pd.read_csv(directory / "popsim_weights.csv.gz", index_col=0).balanced_weight[
        households.hhID
    ]
    assert public_problems.compute_person_rmse(
        *survey, weights
    ) <= public_problems.compute_person_rmse(households, persons, totals, reference)


def test_calm_fits_soft_controls_and_reports_infeasible_hard_zones(data):
    controls, start = public_problems.load_calm_problem(data / "calibration" / "calm")
    fit = rc.fit_margins(controls, start=start)
    cells = fit.fit_report.cells.to_pandas()
    missed = cells[(cells.target - cells.fitted).abs() > 0.05]
    assert set(missed.cell.str.extract(r"TAZ = (\d+)")[0]) == {"195", "233", "369"}
    assert fit.sum("NP") == pytest.approx(public_problems.CALM_PERSONS, abs=1)
    with pytest.raises(rc.NotConvergedError) as caught:
        rc.fit_margins(
            public_problems.load_calm_problem(data / "calibration" / "calm", sd=0)[0], start=start
        )
    assert set(re.findall(r"TAZ = (\d+)", str(caught.value))) == {"195", "233", "369"}


def test_noisy_adult_error_is_comparable_to_mbi(data):
    tables = public_problems.read_noisy_adult(data)
    actual = public_problems.compute_total_variation(
        tables, public_problems.get_adult_estimates(tables, public_problems.fit_adult(tables))
    )
    reference = public_problems.compute_total_variation(
        tables, [table.mbi for table in tables.values()]
    )
    assert (np.array(actual) <= 1.05 * np.array(reference)).all()


@pytest.mark.parametrize(
    ("column", "method", "bounds"),
    [
        ("raking", "raking", None),
        ("linear", "linear", None),
        ("greg_numeric", "linear", None),
        ("logit_0.5_2.2", "logit", (0.5, 2.2)),
        ("linear_0.5_2.2", "linear", (0.5, 2.2)),
    ],
)
def test_ratios_match_kalton_and_flores_cervantes(data, column, method, bounds):
    cells = pd.read_csv(data / "survey" / "kalton.csv")
    controls = [rc.control(cells, [variable], weight="population") for variable in "ab"]
    if column == "greg_numeric":
        controls = [rc.control(float(cells.population @ cells[v]), of=v) for v in "ab"]
        controls.append(rc.control(float(cells.population.sum())))
    result = rc.reweight(cells, controls, weight="sample", method=method, bounds=bounds)
    assert result.ratios.to_numpy() == pytest.approx(cells[column].to_numpy(), abs=0.005)
