import datetime as dt

import numpy as np
import pyarrow as pa
import pytest

from relcomp.cli.table_formatting import format_table


@pytest.mark.parametrize("seed", range(40))
def test_layout_matches_pandas(seed):
    rng = np.random.default_rng(seed)
    row_count = rng.integers(1, 6)
    weights = (rng.random(row_count) * 10.0 ** rng.integers(-8, 10)).round(rng.integers(12))
    table = pa.table(
        {
            "town": rng.choice(["x", "a long name", "tab\there"], row_count),
            "age": rng.integers(-5, 10 ** rng.integers(1, 6), row_count),
            "p": weights,
        }
    )
    assert format_table(table) == table.to_pandas().to_string(index=False)


def test_missing_values_are_blank_and_midnight_is_a_date():
    table = pa.table(
        {"a": ["x", None], "n": [None, 7], "day": [dt.datetime(2020, 1, 2), None], "p": [None, 0.5]}
    )
    assert format_table(table).splitlines() == [
        "a  n        day   p",
        "x    2020-01-02    ",
        "   7            0.5",
    ]


def test_table_without_rows_has_a_header():
    assert format_table(pa.table({"a": ["x"], "p": [1.0]})[:0]) == "a  p"


@pytest.mark.parametrize("unit", ["s", "us", "ns"])
def test_duration_formats_as_canonical_string(unit):
    table = pa.table({"wait": pa.array([dt.timedelta(seconds=61)], pa.duration(unit))})
    assert format_table(table).splitlines()[1] == "0 days 00:01:01"
