"""The options of a survey design on `relcomp compose` and `fit`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.cli import main
from tests.uncertainty.survey_checks import REPLICATE_NAMES, build_records

RECORDS = build_records().assign(g=lambda frame: frame.g.astype(int), y=lambda frame: frame.y % 3)
CENSUS = pd.DataFrame({"stratum": [0, 0, 1, 1], "g": [0, 1, 0, 1], "w": [10, 30, 25, 5]})
FILES = ["census.csv", "survey.csv", "--weight", "w", "--variables", "survey.csv:g,y"]
REPLICATE_OPTIONS = [f"--replicates={name}" for name in REPLICATE_NAMES]


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    CENSUS.to_csv("census.csv", index=False)
    RECORDS.to_csv("survey.csv", index=False)
    return lambda *arguments: (main(arguments), *capfd.readouterr())


@pytest.mark.parametrize(
    ("options", "keywords"),
    [
        (["--strata", "stratum", "--cluster", "psu"], {"strata": "stratum", "cluster": "psu"}),
        (["--strata", "survey.csv:stratum"], {"strata": "stratum"}),
        (["--variance-method", "survey.csv:jackknife"], {}),
        (
            ["--cluster=psu", "--variance-method=bootstrap", "--replicate-count=9"],
            {"cluster": "psu", "method": "bootstrap", "replicate_count": 9},
        ),
        (
            [*REPLICATE_OPTIONS[:2], "--variance-method=brr", "--replicate-scale=0.3"],
            {"replicates": REPLICATE_NAMES[:2], "method": "brr", "scale": 0.3},
        ),
    ],
)
def test_compose_prints_errors_of_python_call(run_cli, options, keywords):
    status, out, err = run_cli("compose", *FILES, *options, "--counts", "--level", "0.9")
    assert status == 0, err
    survey = rc.distribution(RECORDS, ["g", "y"], weight="w", design=rc.SurveyDesign(**keywords))
    counts = (rc.distribution(CENSUS, weight="w") >> survey).expected()
    expected = counts.estimate_errors(level=0.9).to_pandas(sort=True)
    actual = pd.read_csv(io.StringIO(out))
    assert list(actual) == list(expected)
    np.testing.assert_allclose(actual, expected)
    assert "census.csv: exact" in err
    assert "sampling error only" in err


def test_fit_writes_errors_of_its_start(run_cli):
    options = ["--weight=w", "--variables=survey.csv:g,y", "--variables=census.csv:g"]
    arguments = ["census.csv", "--start=survey.csv", *options, "--cluster=psu", "--output=out.csv"]
    assert run_cli("fit", *arguments)[0] == 0
    assert (pd.read_csv(Path("out.csv")).se > 0).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--strata", "stratum"], "any of 'census.csv', 'survey.csv'"),
        (["--variance-method", "bootstrap"], "--variance-method survey.csv:bootstrap"),
        (["--cluster", "village"], "No file has all the design's columns, 'village'"),
        (["--cluster", "psu", "--population"], "--population gives no standard errors"),
        (["--cluster", "psu", "--replicate-count", "many"], "needs a number"),
        (["--level", "0.9"], "--level needs a design"),
        (["--cluster=psu", "--strata=stratum_with_single"], "--single-cluster HOW"),
    ],
)
def test_unusable_design_is_rejected(run_cli, options, message):
    status, out, err = run_cli("compose", *FILES, *options)
    assert (status, out) == (2, "")
    assert message in err
