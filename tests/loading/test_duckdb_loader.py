"""Tables that are already in the database, and loading in SQL."""

import logging

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given

import relcomp as rc
from relcomp.config import set_config
from tests.random_models import (
    assert_equal,
    generate_table,
    random_generators,
    to_frame,
    to_row_dict,
)
from tests.totals.table_generators import generate_long_table


@pytest.fixture(params=["arrow", "sql"])
def load_strategy(request):
    if request.param == "sql":
        set_config(max_arrow_load_rows=0)
    return request.param


@given(random_generators)
def test_parquet_matches_oracle(load_strategy, tmp_path, caplog, rng):
    exact = generate_table(rng)
    data = to_frame(exact).convert_dtypes().astype({"p": float})
    pd.concat([data, data.assign(p=0.0), data]).to_parquet(tmp_path / "t[1].parquet", index=False)
    with caplog.at_level(logging.DEBUG, "relcomp"):
        f = rc.distribution(tmp_path / "t[1].parquet")
    assert_equal(f, exact)
    assert f.total == pytest.approx(2)
    assert any(") AS encoded" in message for message in caplog.messages) == (load_strategy == "sql")


def write_partitions(directory, parts):
    for name, columns in parts.items():
        (directory / name).mkdir(parents=True)
        pq.write_table(pa.table(columns), directory / name / "part.parquet")
    return directory / "**" / "*.parquet"


def test_partition_keys_are_labels(load_strategy, tmp_path, caplog):
    missing = "__HIVE_DEFAULT_PARTITION__"
    directories = ["y=1/z=01", "y=1/z=NULL", f"y={missing}/z=it's%2F", f"y=20/z={missing}"]
    parts = {name: {"a": ["x"], "p": [2.0**i]} for i, name in enumerate(directories)}
    with caplog.at_level(logging.DEBUG, "relcomp"):
        f = rc.distribution(write_partitions(tmp_path, parts), ["y", "z"])
    expected = {(1, "01"): 1, (1, "NULL"): 2, (None, "it's/"): 4, (20, None): 8}
    assert to_row_dict(f.expected(), "count") == pytest.approx(expected)
    assert any(") AS encoded" in message for message in caplog.messages) == (load_strategy == "sql")


def test_dtypes_are_unified_across_files(load_strategy, tmp_path):
    parts = {"1": {"a": [1], "p": [1]}, "2": {"a": [1.25], "p": [0.25]}}
    assert to_row_dict(rc.distribution(write_partitions(tmp_path, parts))) == {
        (1,): 0.8,
        (1.25,): 0.2,
    }


def test_ordered_categorical_preserves_order(load_strategy, tmp_path):
    sizes = pd.Categorical(["small", "large"], ["small", "large"], ordered=True)
    pd.DataFrame({"size": sizes, "p": 1}).to_parquet(tmp_path / "t.parquet")
    actual = rc.distribution(tmp_path / "t.parquet").to_pandas(sort=True)
    assert actual["size"].tolist() == ["small", "large"]


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"1": {"a": [1], "p": [1]}, "2": {"a": [1], "b": [2], "p": [1]}}, "differ in format"),
        ({"1": {"a": [1], "A": [2], "p": [1]}}, "only by case"),
        ({"A=1": {"a": [1], "p": [1]}}, "only by case"),
    ],
)
def test_ambiguous_parquet_columns_are_rejected(load_strategy, tmp_path, parts, message):
    with pytest.raises(rc.InputError, match=message):
        rc.distribution(write_partitions(tmp_path, parts))


def test_labels_are_independent_of_strategy(load_strategy):
    with rc.connect() as db:
        db.connection.execute(
            "CREATE TABLE t (s VARCHAR COLLATE NOCASE, x DOUBLE, i TINYINT, n INTEGER);"
            "INSERT INTO t VALUES ('Aa', 'nan', -128, 1), ('aa', NULL, -127, 2),"
            "(NULL, 1.5, -127, 1), ('unused', 1.5, -127, 0)"
        )
        f = db.table("T", weight="n")
        expected = {("Aa", None, -128): 0.25, ("aa", None, -127): 0.5, (None, 1.5, -127): 0.25}
        assert to_row_dict(f) == expected
        assert f.probability(s="unused") == 0
        db.connection.execute("DELETE FROM t")
        assert to_row_dict(f) == expected


@pytest.mark.parametrize(
    ("labels", "weights", "message"),
    [
        (["a", "b"], [1.0, -3.0], "-3"),
        (["a", "b"], [1.0, None], "row"),
        (["a", "b"], [1.0, float("nan")], "row"),
        (["a", "b"], [0.0, 0.0], "0"),
        (["a", "b", "Total"], [1.0, 2.0, 3.0], "totals='drop'"),
        (["a", "Utopia", "b"], [31_417.0, 58_600.0, 27_183.0], "'Utopia' in 'a'"),
        ([*"NabSde"], [5860.0, 3141.0, 2719.0, 3147.0, 1414.0, 1733.0], "'N', 'S' in 'a'"),
    ],
)
def test_errors_are_independent_of_strategy(load_strategy, tmp_path, labels, weights, message):
    pq.write_table(pa.table({"a": labels, "p": weights}), tmp_path / "t.parquet")
    with pytest.raises(rc.InputError, match=message):
        rc.distribution(tmp_path / "t.parquet")


@pytest.mark.parametrize("label", ["Utopia", 0])
def test_unnamed_total_at_end_of_large_table_is_detected(load_strategy, tmp_path, caplog, label):
    counts = np.random.default_rng(0).integers(1, 999, (3, 9000))
    areas = np.repeat([type(label)(i) for i in (1, 2, 3)] + [label], 9000)
    weights = np.append(counts, counts.sum(axis=0))
    table = pa.table({"area": areas, "b": np.tile(np.arange(9000), 4), "p": weights})
    pq.write_table(table, path := tmp_path / "t.parquet")
    with pytest.raises(rc.InputError, match=f"{label!r} in 'area'"):
        rc.distribution(path, ["b"])
    pq.write_table(table[:27_000], path)
    with caplog.at_level(logging.DEBUG, "relcomp"):
        assert rc.distribution(path).total == counts.sum()
    assert any(") AS encoded" in message for message in caplog.messages) == (load_strategy == "sql")


def test_hidden_and_temporary_files_are_ignored(load_strategy, tmp_path):
    parts = {name: {"a": ["x"], "p": [1]} for name in ("y=1", "y=2", "_temporary/0/y=1", ".y=3")}
    pattern = write_partitions(tmp_path / "_sales[1]", parts)
    (pattern.parents[1] / "_SUCCESS").touch()
    for source in (pattern.parents[1], tmp_path / "_sales*" / "**" / "*.parquet"):
        assert to_row_dict(rc.distribution(source).expected(), "count") == {
            ("x", 1): 1,
            ("x", 2): 1,
        }


@pytest.mark.parametrize("order", ["ASC", "DESC"])
def test_temporary_table_shadows_persistent_table(order):
    with duckdb.connect() as connection, rc.connect(connection) as db:
        connection.execute(
            f"SET default_order = '{order}'; CREATE TABLE t AS SELECT 'main' AS a, 1 AS p"
        )
        connection.execute("CREATE TEMP TABLE t AS SELECT 'temp' AS a, 1 AS p")
        assert to_row_dict(db.table("t")) == {("temp",): 1}


def test_loading_leaves_caller_transaction_open():
    connection = duckdb.connect()
    connection.execute("CREATE SCHEMA s; CREATE VIEW s.\"a.b\" AS SELECT 'v' AS a, 1 AS p; BEGIN")
    connection.execute("CREATE TEMP TABLE \"my t\" AS SELECT 'temp' AS a, 2 AS p")
    with rc.connect(connection) as db:
        f = db.table("my t")
        assert to_row_dict(db.table('"s"."a.b"')) == to_row_dict(db.table("s.a.b")) == {("v",): 1}
        for name in ("absent", "my t; DROP TABLE x", "read_csv('x')"):
            with pytest.raises(rc.InputError, match="no table or view"):
                db.table(name)
        assert connection.execute('SELECT count(*) FROM "my t"').fetchall() == [(1,)]
        connection.execute("ROLLBACK")
        assert to_row_dict(f) == {("temp",): 1}
    assert connection.execute("SELECT count(*) FROM duckdb_tables()").fetchall() == [(0,)]


@pytest.mark.parametrize("seed", range(6))
def test_scattered_subtotals_in_large_table_are_detected(load_strategy, tmp_path, seed):
    cells, finest = generate_long_table(seed)
    cells = cells.astype(dict.fromkeys(cells.select_dtypes("category"), str))
    cells.to_parquet(path := tmp_path / "cells.parquet")
    with pytest.raises(rc.InputError, match="There are totals"):
        rc.distribution(path)
    cells[finest].to_parquet(path, index=False)
    assert rc.distribution(path).total == cells.p[finest].sum()
