import math

import pandas as pd
import pytest

import relcomp as rc
from relcomp.cli import main


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "people.csv").write_text("id,age,job\n01,old,\n02,,a\n03,young,a\n")
    (tmp_path / "other.csv").write_text("age;job\nold;b\nnew;NA\n")
    jobs = pd.DataFrame({"age": ["young", "old", "old"], "job": ["a", "b", None], "p": [5, 3, 2]})
    with rc.connect(tmp_path / "models.duckdb") as database:
        database.save("jobs", database.distribution(jobs))
        database.save("smoothed", rc.learn(database.distribution(jobs), prior=1))

    def run_command(command, arguments):
        return main([command, "models.duckdb", *arguments.split()]), *capsys.readouterr()

    return run_command


def test_impute_fills_gaps_in_place(run_command):
    arguments = "people.csv --name jobs --target age,job --seed 1"
    status, _, err = run_command("impute", arguments)
    assert (status, "--missing unobserved" in err, "--missing label" in err) == (2, True, True)
    status, out, _ = run_command("impute", f"{arguments} --missing unobserved")
    assert (status, out) == (0, "id,age,job\n01,old,b\n02,young,a\n03,young,a\n")
    assert run_command("impute", f"{arguments} --missing unobserved --output out.parquet")[0] == 0
    assert pd.read_parquet("out.parquet")["job"].tolist() == ["b", "a", "a"]
    assert "overwrite" in run_command("impute", f"{arguments} --output people.csv")[2]


def test_impute_reports_unmatched_records(run_command):
    arguments = "other.csv --name jobs --target job --na-values NA"
    status, _, err = run_command("impute", arguments)
    assert (status, "--unmatched keep" in err) == (2, True)
    status, out, err = run_command("impute", f"{arguments} --unmatched keep")
    assert (status, out, "without a draw: 1" in err) == (0, "age,job\nold,b\nnew,\n", True)


def test_predict_accepts_several_targets(run_command):
    arguments = "people.csv --name jobs --target age,job"
    assert "--ignore A,B" in run_command("predict", arguments)[2]
    status, out, _ = run_command("predict", f"{arguments} --keep id")
    assert (status, out.splitlines()[:2]) == (0, ["case,id,age,job,p", "0,01,young,a,0.5"])


@pytest.mark.parametrize(("option", "expected"), [("", -math.inf), ("--unseen unobserved", 0)])
def test_log_probabilities_applies_unseen_policy(run_command, option, expected):
    arguments = f"other.csv --name smoothed --na-values NA --output out.csv {option}"
    status, _, err = run_command("log-probabilities", arguments)
    assert (status, "1 of 'age'" in err) == (0, True)
    assert pd.read_csv("out.csv")["log_p"][1] == pytest.approx(expected, abs=1e-12)
