"""Loading in SQL: repeated rows, and sources that change."""

import pickle

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config
from relcomp.loading import sql_scan
from tests.random_models import to_row_dict


def generate_sparse_rows(seed, repeat_count=10):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({name: rng.integers(0, 60, 300) for name in "abc"})
    rows = pd.concat([rows, rows[:repeat_count]], ignore_index=True)
    return rows.assign(c=rows["c"].map("c{}".format), p=rng.random(len(rows)))


def load_in_sql(db, rows, **options):
    db.connection.register("frame", rows)
    db.connection.execute("CREATE OR REPLACE TABLE source AS FROM frame")
    with override_config(max_arrow_load_rows=0):
        return db.table("source", list("abc"), totals="keep", **options)


def count_stored_rows(db, f):
    table = f._model.terms[0].table.step
    return db.connection.execute(f"SELECT count(*) FROM {table.name}").fetchall()[0][0]


SUM_QUERIES = [
    lambda f, g: f.marginal("a", "c"),
    lambda f, g: f.given(a=rc.between(10, 40)).marginal("b"),
    lambda f, g: (f >> g).marginal("c", "d"),
    lambda f, g: (g >> f).given(d=1).marginal("c"),
]
DISTINCT_QUERIES = [
    lambda f, g: f,
    lambda f, g: g >> f,
    lambda f, g: f.given(a=rc.between(0, 50)),
    lambda f, g: f.conditional("c", given=["a", "b"]),
    lambda f, g: pickle.loads(pickle.dumps(f)),
]


@pytest.mark.parametrize("weight", ["p", None])
@pytest.mark.parametrize("seed", range(len(DISTINCT_QUERIES)))
def test_repeats_are_summed_when_first_needed(seed, weight):
    set_config(forced_strategy="sql")
    rows = generate_sparse_rows(seed)
    other = rows[["a"]].assign(d=rows["b"] % 3, p=1)
    with rc.connect() as db:
        actual, g = load_in_sql(db, rows, weight=weight), db.distribution(other)
        expected = db.distribution(rows, list("abc"), weight=weight, totals="keep")
        for query in [*SUM_QUERIES, DISTINCT_QUERIES[seed]]:
            assert count_stored_rows(db, actual) == len(rows)
            assert len(query(actual, g).to_pandas()) == len(query(expected, g).to_pandas())
            assert to_row_dict(query(actual, g)) == pytest.approx(to_row_dict(query(expected, g)))
        assert count_stored_rows(db, actual) == actual.num_rows() == expected.num_rows()


@pytest.mark.parametrize("query", ["num_rows", "entropy"])
def test_nonlinear_queries_see_distinct_rows(query):
    rows = generate_sparse_rows(0)
    rows = pd.concat([rows, rows[:1], rows[:1]])
    with rc.connect() as db:
        actual = load_in_sql(db, rows, weight=None)
        expected = db.distribution(rows, list("abc"), weight=None)
        assert getattr(actual, query)() == pytest.approx(getattr(expected, query)())


@pytest.mark.parametrize("sample_rows", [100, 10_000])
def test_frequent_repeats_are_summed_while_loading(sample_rows):
    set_config(repeat_sample_rows=sample_rows)
    with rc.connect() as db:
        f = load_in_sql(db, pd.concat([generate_sparse_rows(0, repeat_count=0)] * 5))
        assert count_stored_rows(db, f) == f._model.terms[0].table.step.row_count <= 300


def test_rollback_does_not_expose_repeats():
    with rc.connect() as db:
        f = load_in_sql(db, generate_sparse_rows(0))
        db.connection.execute("BEGIN")
        row_count = len(f.to_pandas())
        db.connection.execute("ROLLBACK")
        assert len(f.to_pandas()) == row_count <= 300


@pytest.mark.parametrize("weight", ["p", None])
@pytest.mark.parametrize("end", ["ROLLBACK", "COMMIT"])
@pytest.mark.parametrize("is_queried", [False, True], ids=["unmerged", "merged in transaction"])
def test_sql_from_transaction_sums_repeats(weight, end, is_queried):
    set_config(forced_strategy="sql")
    rows = generate_sparse_rows(0)
    other = rows[["a"]].assign(d=rows["b"] % 3, p=1)
    queries = [*DISTINCT_QUERIES[:-1], *SUM_QUERIES]
    with rc.connect() as db:
        actual, g = load_in_sql(db, rows, weight=weight), db.distribution(other)
        expected = db.distribution(rows, list("abc"), weight=weight, totals="keep")
        # These calls upload the tables of labels, which therefore outlast the transaction.
        expected_texts = [query(expected, g).sql(sort=True) for query in queries]
        connection = db.connection
        connection.execute("BEGIN")
        if is_queried:
            actual.to_pandas()
        actual_texts = [query(actual, g).sql(sort=True) for query in queries]
        connection.execute(end)
        is_merged = is_queried and end == "COMMIT"
        assert (count_stored_rows(db, actual) < len(rows)) == is_merged
        for texts in zip(actual_texts, expected_texts, strict=True):
            pd.testing.assert_frame_equal(*(connection.execute(text).df() for text in texts))


@pytest.mark.parametrize("weight", ["p", None])
@pytest.mark.parametrize("modulus", [3, 1_000], ids=["dense", "sparse"])
@pytest.mark.parametrize(
    "change",
    [
        "UPDATE source SET a = 1000 WHERE a = 1",
        "UPDATE source SET b = 3 WHERE b = 2",
        "UPDATE source SET c = 'new' WHERE a = 1",
        "DELETE FROM source WHERE a = 1",
    ],
)
def test_source_that_changes_is_rejected(monkeypatch, change, modulus, weight):
    rows = generate_sparse_rows(0)
    rows = rows.assign(a=rows["a"] % modulus, b=rows["b"] % modulus * 2)
    build_encoding_sql = sql_scan._build_encoding_sql
    with rc.connect() as db:

        def change_source(*arguments):
            db.connection.execute(change)
            return build_encoding_sql(*arguments)

        monkeypatch.setattr(sql_scan, "_build_encoding_sql", change_source)
        with pytest.raises(rc.InputError, match="changed while it was being read"):
            load_in_sql(db, rows, weight=weight)
