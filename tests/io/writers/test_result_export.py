import datetime
import io
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.engine import fetching
from tests.random_models import load_binary


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
@pytest.mark.parametrize(
    "labels",
    [
        [True, False],
        [1.0, 2.5],
        [Decimal("1.50"), Decimal(2)],
        pd.to_datetime(["2024-01-01 00:00", "2024-01-01 12:30"]),
        [datetime.timedelta(1), datetime.timedelta(hours=2)],
        ["=1+1", "a,\tb"],
    ],
)
def test_csv_export_round_trips_labels(labels, name, tmp_path):
    f = rc.distribution(pd.DataFrame({"a": labels, "p": [1, 3]}))
    f.to_csv(tmp_path / name)
    assert rc.consistent(f, rc.distribution(tmp_path / name))
    assert (tmp_path / name).read_text().startswith("a,p" if name == "out.csv" else "a\tp")


def test_integer_counts_round_trip_exactly():
    counts = np.arange(1, 200) ** 2
    f = rc.distribution(pd.DataFrame({"a": counts, "p": counts}))
    assert f.expected().to_pandas(sort=True)["count"].tolist() == counts.tolist()


def test_underestimated_result_is_complete_or_raises(monkeypatch):
    n = np.arange(4_000)
    key = np.where(n < 400, 0, n)
    f, g = (rc.distribution(pd.DataFrame({"k": key, v: n}), weight=None) for v in "ab")
    monkeypatch.setattr(
        fetching, "get_machine_memory", lambda: 400_000 * 4 * fetching.FETCHED_VALUE_BYTES
    )
    assert len((f >> g).to_pandas()) == 400**2 + 3_600
    monkeypatch.setattr(
        fetching, "get_machine_memory", lambda: 100_000 * 4 * fetching.FETCHED_VALUE_BYTES
    )
    with pytest.raises(rc.TooLargeError, match="163,600 rows"):
        (f >> g).to_pandas()


def test_repr_reports_closed_database():
    with rc.connect() as db:
        f = db.distribution(pd.DataFrame({"a": [1], "p": 1}))
        f.to_pandas()
    assert "closed" in repr(f)


@pytest.mark.parametrize(
    ("call", "message_pattern"),
    [
        (lambda: load_binary("AB").conditional("B", given={"A": 1}), "lists variables"),
        (lambda: load_binary("AB").to_csv(io.StringIO()), "path"),
        (lambda: rc.relation(duckdb.sql("SELECT INTERVAL 1 MONTH AS a")), "cannot be labels"),
    ],
)
def test_invalid_arguments_are_rejected(call, message_pattern):
    with pytest.raises(rc.InputError, match=message_pattern):
        call()


def test_large_file_totals_are_detected_in_unselected_columns(tmp_path):
    areas = np.repeat(np.arange(100_000), 3)
    cells = {"area": areas, "sex": ["f", "m", "Total"] * 100_000, "p": [1, 2, 3] * 100_000}
    pd.DataFrame(cells).to_parquet(tmp_path / "t.parquet")
    with rc.connect(memory_limit="50MB") as db, pytest.raises(rc.InputError, match="'Total'"):
        db.distribution(tmp_path / "t.parquet", ["area"])


@pytest.mark.parametrize("call", ["marginals", "eliminate"])
def test_list_argument_error_suggests_unpacking(call):
    with pytest.raises(rc.InputError, match=r"unpack them: \*\['A', 'B'\]"):
        getattr(load_binary("ABC"), call)(["A", "B"])


def test_ordered_column_has_stable_arrow_type():
    level = pd.Categorical(["low", "high", "low"], ["low", "high"], ordered=True)
    f = rc.distribution(pd.DataFrame({"level": level, "b": [1, 1, 2], "p": [1, 2, 3]}))
    results = [f.to_arrow(), f.given(b=1).to_arrow(), f.marginal("level").to_arrow(sort=True)]
    assert len({result["level"].type for result in results}) == 1
