"""The SQL macros reject a right-hand label that differs from a left one by case or spaces."""

import random

import duckdb
import pyarrow as pa
import pytest

from relcomp.persistence.macro_script import read_macro_script


@pytest.fixture(scope="module")
def connection():
    with duckdb.connect() as connection:
        connection.execute(read_macro_script())
        yield connection


def run_macro(connection, call, left_ages, right_ages):
    return connection.execute(
        "WITH s AS (SELECT unnest($1) AS age, 1 AS sex, 1 AS p), "
        f"t AS (SELECT unnest($2) AS age, 1 AS sex, 'x' AS job, 1 AS p) {call}",
        [left_ages, right_ages],
    ).fetchall()


@pytest.mark.parametrize("label", ["Old", " old", "o\u00a0ld\t"])
@pytest.mark.parametrize(
    "call",
    [
        "FROM compose('s', 't')",
        "FROM compose(['s', 't'], keep := ['job'])",
        "SELECT composable('s', 't')",
    ],
)
def test_near_match_is_rejected(connection, call, label):
    with pytest.raises(
        duckdb.Error, match=f"column age, t has the label '{label}', but s has 'old'"
    ):
        run_macro(connection, call, ["old", None], ["old", label, None])


@pytest.mark.parametrize(
    ("left_ages", "right_ages"),
    [(["old", "Old"], ["old", "Old", "young"]), (["old"], ["old", "older", None])],
)
def test_other_unused_labels_are_accepted(connection, left_ages, right_ages):
    rows = run_macro(connection, "SELECT age FROM compose('s', 't')", left_ages, right_ages)
    assert sorted(age for (age,) in rows) == sorted(left_ages)


def has_near_match(left_labels, right_labels):
    def fold_labels(labels):
        return {"".join(label.lower().split()) for label in labels if label is not None}

    return bool(fold_labels(left_labels) & fold_labels(set(right_labels) - set(left_labels)))


@pytest.mark.parametrize("seed", range(20))
def test_near_match_verdict_matches_reference(connection, seed):
    rng = random.Random(seed)
    labels = ["a b", "AB", "a\u2003b", "é", "É\t", "c", "", " ", None]
    domains = [rng.sample(labels, 3), rng.sample(labels, 2)]
    right_rows = [tuple(map(rng.choice, domains)) for _ in range(5)]
    left_rows = rng.sample(right_rows, 2) + [tuple(map(rng.choice, domains))] * (seed % 2)
    left_columns, right_columns = (
        list(zip(*rows, strict=True)) for rows in (left_rows, right_rows)
    )
    for name, columns in (("left_table", left_columns), ("right_table", right_columns)):
        arrays = [pa.array(column, pa.string()) for column in columns]
        connection.register(name, pa.table(arrays, names=["x", "y"]))
    query = "SELECT composable('left_table', 'right_table', weight := NULL)"
    if any(map(has_near_match, left_columns, right_columns, strict=True)):
        with pytest.raises(duckdb.Error, match="differs only by case or spaces"):
            connection.execute(query).fetchall()
    else:
        assert connection.execute(query).fetchall() == [(set(left_rows) <= set(right_rows),)]
