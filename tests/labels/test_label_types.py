"""Labels keep their value, type and order through every source and export."""

import datetime as dt
import json
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.backends.duckdb import duckdb_loader
from relcomp.config import set_config
from relcomp.io.readers.partition_keys import parse_partition_labels
from tests.labels import label_matrix


@pytest.fixture(params=["small", "scanned", "streamed"])
def route(request, monkeypatch):
    if request.param == "streamed":
        monkeypatch.setattr(duckdb_loader, "inspect_parquet_files", lambda _: None)
    configs = {"scanned": {"min_scanned_rows": 0}, "streamed": label_matrix.STREAMING_CONFIG}
    set_config(**configs.get(request.param, {}))


def test_every_label_type_survives_every_source_and_export(tmp_path):
    label_matrix.write_sources(tmp_path)
    process = subprocess.run(
        [sys.executable, "-m", label_matrix.__name__, tmp_path],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert not process.returncode, process.stderr
    report = json.loads(process.stdout)
    failures, routes = report["failures"], report["routes"]
    assert failures.keys() == label_matrix.LABEL_TYPES.keys()
    messages = [f"{name}, {failure}" for name in failures for failure in failures[name]]
    assert not messages, "\n".join(messages)
    large_routes = {
        f"{r} {s}" for r in ("scanned", "streamed") for s in ("parquet", "hive", "table")
    }
    for name in ("text", "integer", "float", "boolean", "date", "timestamp"):
        assert large_routes <= set(routes[name]), name
    assert {"scanned parquet", "scanned table"} <= set(routes["milliseconds"])
    for name in ("ordered text", "duration"):
        assert {"streamed parquet", "streamed table"} <= set(routes[name]), name


UNUSUAL_SQL_VALUES = [
    "DATE 'infinity'",
    "TIMESTAMP '-infinity'",
    "TIMESTAMPTZ 'infinity'",
    "DATE '20000-01-01'",
    "TIME '24:00:00'",
    "TIMETZ '24:00:00+02'",
    "INTERVAL 1 MONTH",
    "[DATE 'infinity']",
    "{'a': 1::HUGEINT}",
    "MAP {1: 2}",
    "union_value(a := 1)",
    "1::VARIANT",
    "'101'::BIT",
    "'{}'::JSON",
    "'POINT(1 2)'::GEOMETRY",
    "make_type('INTEGER')",
    "uuid()",
    "NULL",
]


@pytest.mark.parametrize("is_lossless", [False, True])
def test_unused_columns_never_fail_a_load(route, is_lossless):
    connection = duckdb.connect(config={"arrow_lossless_conversion": is_lossless})
    columns = ", ".join(f"{value} AS c{i}" for i, value in enumerate(UNUSUAL_SQL_VALUES))
    relation = connection.sql(f"SELECT i AS x, 2 ** i AS p, {columns} FROM range(4) AS t(i)")
    assert rc.distribution(relation, ["x"]).probability(x=3) == pytest.approx(8 / 15)


def test_unused_column_may_differ_in_type_between_files(route, tmp_path):
    for index, note in enumerate([1, "one"]):
        table = pa.table({"x": [index], "note": [note], "p": [index + 1]})
        pq.write_table(table, tmp_path / f"{index}.parquet")
    assert rc.distribution(tmp_path, ["x"]).probability(x=1) == pytest.approx(2 / 3)
    with pytest.raises(rc.InputError, match="'note' has different types"):
        rc.distribution(tmp_path)


@pytest.mark.parametrize(
    ("value", "type_name"),
    [("INTERVAL 1 MONTH", "INTERVAL"), ("[1]", "list"), ("{a: 1}", "struct")],
)
def test_unsupported_types_are_refused_by_name(route, value, type_name, tmp_path):
    relation = duckdb.sql(f"SELECT {value} AS x, 1 AS p")
    relation.to_parquet(str(path := tmp_path / "t.parquet"))
    for source in (relation, path):
        with pytest.raises(rc.InputError, match=f"Column 'x' .* of type {type_name}"):
            rc.distribution(source)


def test_parquet_intervals_without_months_are_durations(route, tmp_path):
    sql = "SELECT unnest([INTERVAL '1 day 2 ms', INTERVAL 1 HOUR, NULL]) AS x, 1 AS p"
    duckdb.sql(sql).to_parquet(str(path := tmp_path / "t.parquet"))
    labels = rc.distribution(path).to_arrow(sort=True)["x"].to_pylist()
    assert labels == [dt.timedelta(hours=1), dt.timedelta(1, milliseconds=2), None]


def test_arrow_tables_from_a_lossless_connection_are_decoded():
    connection = duckdb.connect(config={"arrow_lossless_conversion": True})
    sql = "SELECT -7::HUGEINT AS a, 7::BIGNUM AS b, true AS c, '101'::BIT AS d, 1 AS p"
    rows = rc.distribution(connection.sql(sql).to_arrow_table()).to_arrow().to_pylist()
    assert rows == [{"a": -7, "b": 7, "c": True, "d": "101", "p": 1}]


@pytest.mark.parametrize("dtype", [pa.decimal32(4, 1), pa.decimal64(12, 1), pa.decimal128(4, -1)])
@pytest.mark.parametrize("is_encoded", [False, True])
def test_every_decimal_layout_is_exported(route, dtype, is_encoded, tmp_path):
    labels = pa.array([Decimal(20), Decimal(100)], dtype)
    column = pa.DictionaryArray.from_arrays([0, 1], labels) if is_encoded else labels
    f = rc.distribution(pa.table({"x": column, "p": [1, 3]}).to_reader())
    f.to_parquet(path := tmp_path / "f.parquet")
    assert rc.distribution(path).probability(x=rc.between(30, None)) == 0.75


def write_ordered_files(directory, *level_lists):
    for index, levels in enumerate(level_lists):
        frame = pd.DataFrame({"x": pd.Categorical(levels, levels, ordered=True), "p": 1})
        rc.distribution(frame).to_parquet(directory / f"{index}.parquet")


@pytest.mark.parametrize("levels", [["low", "medium", "high"], [3, 1, 2], label_matrix.INTERVALS])
def test_files_with_different_levels_have_one_order(route, levels, tmp_path):
    write_ordered_files(tmp_path, levels[::2], levels[1:], levels[:2])
    assert rc.distribution(tmp_path).to_pandas(sort=True)["x"].tolist() == levels


@pytest.mark.parametrize("other_levels", [["high", "low"], ["low", "medium"]])
def test_levels_without_a_single_order_are_refused(route, other_levels, tmp_path):
    write_ordered_files(tmp_path, ["low", "high"], other_levels)
    with pytest.raises(rc.InputError, match="no single order"):
        rc.distribution(tmp_path)
    assert rc.distribution(tmp_path, []).total == 2


def test_parquet_orders_the_used_levels_for_other_readers(tmp_path):
    levels = ["low", "secret", "medium", "high"]
    labels = pd.Categorical(["high", "medium", "secret", "low"], levels, ordered=True)
    f = rc.distribution(pd.DataFrame({"id": range(4), "x": labels, "p": 1})).given(id=[0, 1, 3])
    set_config(export_batch_cells=1)
    f.to_parquet(path := tmp_path / "f.parquet", sort=True)
    assert pq.read_metadata(path).num_row_groups == 3
    assert pd.read_parquet(path)["x"].dtype == pd.CategoricalDtype(["low", "medium", "high"], True)
    assert pl.read_parquet(path)["x"].to_list() == ["high", "medium", "low"]
    assert duckdb.sql(f"SELECT x FROM '{path}'").fetchall() == [("high",), ("medium",), ("low",)]


def test_type_tag_of_changed_values_is_ignored():
    periods = pd.period_range("2020-01", periods=2, freq="M")
    table = rc.distribution(pd.DataFrame({"x": periods, "p": 1})).to_arrow()
    table = table.set_column(0, table.field(0), pa.array(["2020-01", "later"], table[0].type))
    assert rc.distribution(table).labels("x") == ["2020-01", "later"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["true", "false", ""], [True, False, None]),
        (["2020-01-02 03:04:05.000000"], [dt.datetime(2020, 1, 2, 3, 4, 5)]),
        (["2020-01-02 03:00:00+01"], [dt.datetime(2020, 1, 2, 2, tzinfo=dt.UTC)]),
        (["1.1", "1.10"], None),
        (["1", "1.0", "2.5"], None),
        (["true", "True"], None),
        (["1", "1.0"], None),
        (["1", "\N{FULLWIDTH DIGIT ONE}"], None),
        (["-0", "0"], None),
        (["a", " a", "'=a", "=a", "", None], None),
        (["1e3", "1000"], None),
        (["1e-05", "1.0E-4", "0.5"], [1e-5, 1e-4, 0.5]),
        (["123456789012345.12345"], None),
        (["2020-02-30"], None),
        (["0.12345678901234567890123"], None),
    ],
)
def test_partition_keys_are_typed_only_if_nothing_is_lost(cells, expected):
    assert parse_partition_labels(cells).to_pylist() == (expected or cells)


def test_members_keep_the_types_of_their_columns(tmp_path):
    columns = {
        "a": ["x", "x"],
        "time": pa.array([1, None], pa.timestamp("s", "Europe/Prague")),
        "wait": pa.array([1, 2], pa.duration("ns")),
        "tags": pa.array([None, [1]], pa.list_(pa.field("element", pa.int8()))),
        "key": pa.array([b"0" * 16, None], pa.uuid()),
    }
    population = rc.distribution(pa.table({"a": ["x"], "p": [1]})).population(1, seed=0)
    members = population.members(pa.table(columns), "a")
    expected = pa.table(columns).drop_columns("a")
    assert members.to_arrow().select(expected.column_names).equals(expected)
    members.to_parquet(path := tmp_path / "f.parquet")
    assert pq.read_table(path, columns=expected.column_names).to_pylist() == expected.to_pylist()
    members.to_csv(path := tmp_path / "f.csv")
    assert pd.read_csv(path)["tags"][1] == "[1]"


def test_text_partition_keys_are_not_normalized(route, tmp_path):
    labels = ["", " a", "1", "1.0", "a", None]
    pq.write_to_dataset(pa.table({"x": labels, "p": range(1, 7)}), tmp_path, ["x"])
    assert rc.distribution(tmp_path).labels("x") == labels


@pytest.mark.parametrize(
    "tag", ["int", "Fraction", "timedelta", "period[Y]", "decimal128(1,2)[pyarrow]", "exit()"]
)
@pytest.mark.parametrize("labels", [["01", "1"], ["1e999999999"], ["2020", "2020-02"]])
def test_type_tag_never_changes_labels(tag, labels):
    field = pa.field("x", pa.string(), metadata={"relcomp.type": tag})
    table = pa.table([labels], schema=pa.schema([field])).append_column("p", [[1] * len(labels)])
    assert rc.distribution(table).labels("x") == labels


@pytest.mark.parametrize(
    "labels",
    [
        [pd.Interval(0, 5, "both"), pd.Interval(5, 10.5), pd.Interval(10.5, 20, "neither")],
        [pd.Timestamp(1), pd.Timestamp(2)],
        [pd.Timedelta(days=2), pd.Timedelta(days=10)],
    ],
)
def test_pandas_scalars_in_object_columns_keep_type_and_order(labels, tmp_path):
    f = rc.distribution(pd.DataFrame({"x": pd.Series(labels[::-1], dtype=object), "p": 1}))
    f.to_parquet(path := tmp_path / "f.parquet")
    assert f.labels("x") == rc.distribution(path).labels("x") == labels


def test_end_of_day_is_saved_and_loaded():
    database = rc.connect()
    database.save("f", database.distribution(duckdb.sql("SELECT TIME '24:00:00' AS x, 1 AS p")))
    assert database.load("f").labels("x") == ["24:00:00"]


def test_infinite_decimal_is_a_label():
    frame = pd.DataFrame({"x": [Decimal(1), Decimal("Infinity")], "p": [1, 3]})
    assert rc.distribution(frame).probability(x=Decimal("Infinity")) == 0.75


@pytest.mark.parametrize("value", [dt.timedelta.max, "\ud800"], ids=["duration", "surrogate"])
def test_unrepresentable_objects_are_refused_by_column(value):
    frame = pd.DataFrame({"x": pd.Series([value, 1], dtype=object), "p": 1})
    with pytest.raises(rc.InputError, match=r"Column 'x' .* cannot be a label"):
        rc.distribution(frame)


@pytest.mark.parametrize("row_count", [0, 3])
def test_imputed_records_omit_unused_categories(row_count, tmp_path):
    columns = {
        "a": "a",
        "plain": pd.Categorical(["x", None, "y", "secret"]),
        "ordered": pd.Categorical([1, None, 3, 777], [3, 777, 1], ordered=True),
    }
    model = rc.distribution(pa.table({"a": ["a"], "b": ["b"], "p": [1]}))
    imputed = model.impute(pd.DataFrame(columns)[:row_count], "b", seed=0)
    imputed.to_parquet(path := tmp_path / "f.parquet")
    assert b"secret" not in path.read_bytes()
    assert imputed.to_arrow()["ordered"].to_pylist() == [1, None, 3][:row_count]
    if row_count:
        assert rc.distribution(path, weight=None).labels("ordered") == [3, 1, None]


def test_sql_intervals_of_records_are_exported_as_durations(tmp_path):
    records = duckdb.sql("SELECT 'a' AS a, INTERVAL '1 day 2 us' AS wait, INTERVAL 1 MONTH AS term")
    model = rc.distribution(pa.table({"a": ["a"], "b": ["b"], "p": [1]}))
    for result in (model.impute(records, "b"), model.population(1).members(records, "a")):
        result.to_parquet(path := tmp_path / "f.parquet")
        rows = pq.read_table(path, columns=["wait", "term"]).to_pylist()
        assert rows == [{"wait": dt.timedelta(1, microseconds=2), "term": "1 month"}]
