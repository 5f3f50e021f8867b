import io

import pandas as pd
import pytest

from relcomp.cli import main
from tests.uncertainty.survey_checks import build_records

FILES = {
    "homes.csv": "home,sex,w,r1\n09,m,1.50,1\n07,f,1,2\n08,m,1.50,3\n",
    "sexes.csv": "sex,count\nf,4\nm,6\n",
    "people.csv": "home,age\n07,old\n08,old\n08,old\n09,young\n",
    "ages.csv": "age,n\nold,8\n",
}


@pytest.fixture
def run_reweight(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    return lambda arguments: (
        main(f"reweight homes.csv sexes.csv {arguments}".split()),
        *capsys.readouterr(),
    )


def test_output_preserves_record_order_and_formatting(run_reweight):
    status, out, err = run_reweight("--weight w --replicates r1")
    actual = pd.read_csv(io.StringIO(out), dtype={"home": str, "w": str})
    assert (status, "effective size" in err) == (0, True)
    assert (actual.home.tolist(), actual.w.tolist()) == (["09", "07", "08"], ["1.50", "1", "1.50"])
    assert actual.weight_new.tolist() == pytest.approx([3, 4, 3])
    assert actual.r1_new.tolist() == pytest.approx([1.5, 4, 4.5])


def test_control_may_count_members(run_reweight):
    options = "--weight ages.csv:n --members ages.csv:people.csv --on home --output new.parquet"
    assert run_reweight(f"ages.csv {options}")[0] == 0
    assert pd.read_parquet("new.parquet").weight_new.tolist() == pytest.approx([4, 4, 2])


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("--weight w --bounds 0.5,3", 1, "bounds=(0.499, 4.001)"),
        ("--bounds 2", 2, "LOW,HIGH"),
        ("--output homes.csv", 2, "overwrite"),
        ("--output new.duckdb", 2, "must end in"),
    ],
)
def test_failures_set_exit_status_and_message(run_reweight, options, status, message):
    actual, out, err = run_reweight(options)
    assert (actual, out, message in err) == (status, "", True)


def test_gaps_are_rejected_or_prorated_within_weight_bounds(run_reweight, tmp_path):
    (tmp_path / "homes.csv").write_text("sex,w\nf,1\nm,1\nm,2\n,1\n")
    status, _, err = run_reweight("--weight w")
    assert (status, "is --missing prorate" in err) == (2, True)
    status, out, _ = run_reweight("--weight w --missing prorate --weight-bounds 1.8,")
    assert pd.read_csv(io.StringIO(out)).weight_new.tolist() == pytest.approx([3.2, 1.8, 3, 2])


def test_design_prints_estimates_with_errors(run_reweight, tmp_path):
    records = build_records().assign(sex=lambda r: r.g.map({False: "m", True: "f"}))
    records[["stratum", "psu", "w", "sex", "y"]].assign(y=records.y / 2).to_csv(
        tmp_path / "homes.csv", index=False
    )
    (tmp_path / "sexes.csv").write_text("sex,count\nf,300\nm,700\n")
    status, out, err = run_reweight("--weight w --strata stratum --cluster psu")
    assert (status, out.splitlines()[0]) == (0, "stratum,psu,w,sex,y,weight_new")
    *_, title, _, row = err.splitlines()
    # These are half the mean and the error from R's postStratify.
    assert title == "Mean of y, with 95% confidence intervals"
    assert list(map(float, row.split()[:2])) == pytest.approx([5.19557, 0.699286], rel=1e-3)
    _, _, err = run_reweight("--weight w --cluster psu --estimate sex --by stratum --level 0.9")
    assert err.splitlines()[-7].split() == ["stratum", "sex", "p", "se", "ci_lower", "ci_upper"]


def test_estimates_omit_missing_answers(run_reweight, tmp_path):
    rows = ["f,1,1", "f,2,0", "f,3,0", "f,4,", "m,1,1", "m,2,0", "m,3,0", "m,4,"]
    (tmp_path / "homes.csv").write_text("\n".join(["sex,psu,owns", *rows]))
    status, _, err = run_reweight("--cluster psu --estimate owns --mean owns")
    shares, means = (part.splitlines() for part in err.split("\n\n")[1:])
    assert (status, "among the answers" in shares[0]) == (0, True)
    assert [float(row.split()[1]) for row in shares[2:]] == pytest.approx([2 / 3, 1 / 3], rel=1e-3)
    assert float(means[2].split()[0]) == pytest.approx(1 / 3, rel=1e-3)


def test_estimates_need_a_design(run_reweight):
    status, _, err = run_reweight("--estimate sex")
    assert (status > 0, "need the survey's design" in err) == (True, True)
