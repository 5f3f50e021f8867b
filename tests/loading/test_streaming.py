"""A source that is streamed gives the same distribution, or the same error, as one in memory."""

import gc
import itertools
import os
import random
import re
from dataclasses import astuple
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.backends.duckdb import duckdb_loader, stream_loader
from relcomp.backends.duckdb.duckdb_backend import DuckDBBackend
from relcomp.config import override_config, set_config
from relcomp.io.streaming.batch_sources import spool_tables
from relcomp.io.streaming.spool import Spool
from relcomp.io.streaming.weighted_stream import WeightedStream
from relcomp.loading import sql_scan
from tests.loading.messy_files import write_messy_source
from tests.totals.table_generators import generate_long_table

SEEDS = range(int(os.environ.get("RELCOMP_EXAMPLES", "60")))
# No table fits in memory then, not even for the search for totals.
NOTHING_FITS = {"arrow_bytes_per_value": 1e15}


def describe_outcome(load):
    """Return the error message, or the rows in the order of their labels, the dtypes and total."""
    try:
        f = load()
    except rc.InputError as error:
        return str(error)
    rows = f.to_pandas(sort=True)
    labels = rows.drop(columns="p").astype(object)
    return (
        labels.where(labels.notna(), None).to_dict("list"),
        [*rows.dtypes.items()],
        rows["p"].tolist(),
        f.total,
    )


def assert_same_when_streamed(load, **config):
    """Compare the two routes, and assert that the second reads nothing into memory."""
    expected = describe_outcome(load)
    with (
        override_config(**{**NOTHING_FITS, "max_stream_batch_bytes": 4000, **config}),
        pytest.MonkeyPatch.context() as patch,
    ):
        for module in (duckdb_loader, stream_loader):
            patch.delattr(module, "load_via_arrow")
        actual = describe_outcome(load)
    if isinstance(expected, str) or isinstance(actual, str):
        assert actual == expected
    else:
        assert actual[:2] == expected[:2]
        np.testing.assert_allclose([*actual[2], actual[3]], [*expected[2], expected[3]], rtol=1e-12)
    return expected


@pytest.mark.parametrize("seed", SEEDS)
def test_messy_text_matches_readers(tmp_path, seed):
    rng = random.Random(seed)
    source, arguments = write_messy_source(rng, tmp_path)
    if arguments["weight"] or "across" in arguments:
        arguments["totals"] = "keep"
    assert_same_when_streamed(
        lambda: rc.distribution(source, **arguments),
        max_stream_batch_bytes=rng.choice([1500, 8000, 10**6]),
        max_dictionary_bytes=rng.choice([0, 2000, 10**6]),
    )


def write_rows(path, header, rows):
    path.write_text("\n".join([header, *rows, ""]), encoding="utf-8")
    return path


def build_rows(format_row, changes):
    return [changes.get(i) or format_row(i) for i in range(3000)]


@pytest.mark.parametrize("max_dictionary_bytes", [0, 10**6])
@pytest.mark.parametrize(
    ("header", "format_row", "changes", "arguments", "message"),
    [
        ("a,p", "{0},2".format, {2999: "x,-1"}, {}, "line 3001, is negative"),
        ("a,p", "{0},2".format, {1500: "x,-1", 1700: "y,"}, {}, "line 1702, is missing"),
        ("a,p", "{0},0".format, {}, {}, "Every weight in column 'p'"),
        ("a,p", "{0},0.000".format, {1500: "7,0.010"}, {}, None),
        ("a;p", "{0};1.500".format, {}, {}, "decimal mark or a thousands"),
        ("a;p", "{0};1.500".format, {1500: "x;2,25"}, {}, None),
        ("a;p", "{0};1.500".format, {1500: "x;2.25"}, {}, None),
        ("a,p", "{0},5%".format, {1500: "x,5"}, {}, "is not a number"),
        ("a,p", "{0}.0,1".format, {1500: "7,1"}, {}, None),
        ("a,p", "{0},1".format, {1500: f"{10**30},1"}, {}, None),
        ("a,p", "x {0},1".format, {1500: "x\u00a07,1", 1600: "y\u00a07,1"}, {}, None),
        (",a,p", "{0},x,1".format, {}, {}, None),
        (",a,p", "{0},x,1".format, {1500: "7,x,1"}, {}, "no name of its own"),
        ("a;p", "r{0};x;1".format, {}, {"variables": ["a"]}, None),
        ("a,p,", "x,1,".format, {1500: "x,1,y"}, {}, "no name of its own"),
        ("a,p", "x,1".format, {1500: "a,p"}, {}, "Line 1502 .* repeats the header"),
        ("a,p", "x,1".format, {1500: "\nb,count"}, {}, "Line 1503 .* second table"),
        ("a,p", "x,1".format, {1500: "end,1", 2999: "\nend"}, {}, "fewer cells"),
        ("a,b", "x,1".format, {2999: "Total,9"}, {"weight": None}, "There are totals"),
        ("a,b", "x,1".format, {2999: "Total,9"}, {"weight": None, "totals": "drop"}, None),
        ("a,b", "x,1".format, {1500: "Total,1", 2999: "Total,9"}, {"weight": None}, None),
        ("a,b", "x,y".format, {1300: "x,", 1500: ","}, {"weight": None}, "is empty"),
        ("a,b", "x,y".format, {1300: "x,", 1400: ",y", 1500: ","}, {"weight": None}, None),
        ("a,p", "{0},1".format, {9: "all,2999"}, {"totals": {"a": ["all"]}, "row_id": "i"}, None),
        ("a,p", "x,1".format, {}, {"totals": {"a": ["x"]}}, "No rows"),
        ("a,p", "x,1".format, {}, {"totals": {"a": ["y"]}}, "no label 'y'"),
        ("a,p", "x,1".format, {}, {"totals": {"b": ["y"]}}, "no column 'b'"),
        (
            "sex,geo\\time\t2020\t2021",
            "F,g{0}\t1 p\t:".format,
            {},
            {
                "delimiter": "\t",
                "variables": ["geo", "sex"],
                "across": "year",
                "flags": ["p"],
                "marks": {":": 0},
            },
            None,
        ),
    ],
)
def test_distant_row_decides_for_whole_file(
    tmp_path, header, format_row, changes, arguments, message, max_dictionary_bytes
):
    path = write_rows(tmp_path / "t.csv", header, build_rows(format_row, changes))
    outcome = assert_same_when_streamed(
        lambda: rc.distribution(path, **arguments), max_dictionary_bytes=max_dictionary_bytes
    )
    assert re.search(message, outcome) if message else not isinstance(outcome, str), outcome


def test_unknown_column_is_reported_before_file_is_read(tmp_path, monkeypatch):
    path = write_rows(tmp_path / "t.csv", "area,count", ["north,1", "south,2"] * 20_000)
    monkeypatch.delattr(stream_loader, "open_file_batches")
    assert "no weight column 'p'" in assert_same_when_streamed(lambda: rc.distribution(path))


@pytest.fixture
def table_with_total():
    counts = np.random.default_rng(0).integers(1, 999, (3, 9000))
    areas, weights = np.repeat([*"123", "Utopia"], 9000), np.append(counts, counts.sum(axis=0))
    return pd.DataFrame({"area": areas, "b": np.tile(np.arange(9000), 4), "p": weights})


@pytest.mark.parametrize("totals", ["error", "drop", "keep", {"area": ["Utopia"]}])
@pytest.mark.parametrize("name", ["t.csv", "t.parquet"])
def test_totals_are_handled_without_full_search(tmp_path, table_with_total, name, totals):
    write = table_with_total.to_csv if name == "t.csv" else table_with_total.to_parquet
    write(path := tmp_path / name, index=False)
    outcome = assert_same_when_streamed(
        lambda: rc.distribution(path, totals=totals), max_stream_batch_bytes=10**5
    )
    assert isinstance(outcome, str) == (totals == "error")


@pytest.mark.parametrize("seed", range(3))
def test_scattered_subtotals_are_rejected(tmp_path, seed):
    cells, finest = generate_long_table(seed)
    cells.to_csv(path := tmp_path / "cells.csv", index=False)
    with override_config(**NOTHING_FITS), pytest.raises(rc.InputError, match="There are totals"):
        rc.distribution(path)
    # A table that fits in memory is searched in full.
    set_config(max_arrow_load_rows=0)
    with pytest.raises(rc.InputError, match=r"There are totals.*see line"):
        rc.distribution(path)
    cells[finest].to_csv(path, index=False)
    assert rc.distribution(path).total == cells.p[finest].sum()


def generate_typed_frame(rng, row_count):
    sizes = ["small", "medium", "unused", "large"]
    columns = {
        "size": pd.Categorical(rng.choice([*sizes[:2], "large", None], row_count), sizes, True),
        "rank": pd.Categorical(rng.choice(["3", "1", "2"], row_count), ["3", "2", "1"], True),
        "kind": pd.Categorical(rng.choice(["b", "a"], row_count), ["b", "c", "a"]),
        "text": pd.array(rng.choice([" a", "a", "", "01", None], row_count), "str"),
        "key": pd.array(rng.choice([-(2**40), 3, 4, None], row_count), "Int64"),
        "real": rng.choice([0.0, -0.0, np.nan, 1.5], row_count),
        "flag": rng.random(row_count) < 0.5,
        "time": pd.to_datetime(rng.integers(0, 3, row_count), utc=True),
    }
    names = [str(name) for name in rng.choice([*columns], rng.integers(1, 4), replace=False)]
    weights = rng.integers(0, 9, row_count)
    return pd.DataFrame(columns)[names].assign(p=weights)


@pytest.mark.parametrize("seed", SEEDS[:30])
def test_typed_sources_match_readers(tmp_path, seed):
    rng = np.random.default_rng(seed)
    frame = generate_typed_frame(rng, 300)
    frame["p"] = frame["p"].astype([str, float, int][seed % 3])
    if seed % 7 == 0:
        frame.loc[250, "p"] = frame["p"].iloc[:1].astype(int).sub(99).astype(frame["p"].dtype)[0]
    if seed % 5 == 0:
        frame = frame.rename_axis("number")
    for key, part in {"1": frame[:100], "02": frame[:0], "3": frame[100:]}.items():
        (tmp_path / f"k={key}").mkdir()
        part.to_parquet(tmp_path / f"k={key}" / "t.parquet", row_group_size=70)
    table = pa.Table.from_pandas(frame)
    arguments = {"totals": "keep", "row_id": "row" if seed % 2 else None}
    config = {"max_stream_batch_bytes": 2000, "max_dictionary_bytes": rng.choice([0, 10**6])}
    for open_source in (
        lambda: tmp_path,
        lambda: table.to_reader(45),
        lambda: duckdb.from_arrow(table),
    ):
        assert_same_when_streamed(
            lambda open_source=open_source: rc.distribution(open_source(), **arguments), **config
        )


def test_dtypes_are_unified_across_files(tmp_path):
    pq.write_table(pa.table({"a": [1, 2], "p": [1, 2]}), tmp_path / "1.parquet")
    pq.write_table(pa.table({"p": [0.5, 1.5], "a": [1.0, 1.5]}), tmp_path / "2.parquet")
    assert_same_when_streamed(lambda: rc.distribution(tmp_path))


def test_intervals_are_read_into_memory(tmp_path):
    frame = pd.DataFrame({"a": pd.interval_range(0, 3), "b": [*"xyx"], "p": [1, 5, 9]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    assert_same_when_streamed(lambda: rc.distribution(path, ["b"], row_id="i"))
    set_config(**NOTHING_FITS)
    for source in (path, pa.Table.from_pandas(frame).to_reader()):
        assert rc.distribution(source).to_pandas(sort=True)["a"].tolist() == frame["a"].tolist()


def read_state(connection):
    queries = "FROM duckdb_settings()", "SHOW ALL TABLES", "SELECT txid_current()"
    return [connection.execute(sql).fetchall() for sql in queries]


@pytest.mark.parametrize("name", ["stored", "temporary_rows", "rows_view"])
def test_caller_sees_own_transaction_and_keeps_state(name):
    with duckdb.connect() as connection, rc.connect(connection) as db:
        connection.execute(
            "CREATE TYPE size AS ENUM ('small', 'large');"
            "CREATE TABLE stored AS SELECT 'x' || i % 7 AS a, i % 5 AS p FROM range(900) t(i);"
            "CREATE TEMP TABLE temporary_rows AS SELECT *, 'small'::size AS s FROM stored;"
            "CREATE TEMP VIEW rows_view AS FROM temporary_rows"
        )
        committed = assert_same_when_streamed(lambda: db.table(name))
        connection.execute("BEGIN; UPDATE stored SET p = 1; UPDATE temporary_rows SET p = 1")
        state = read_state(connection)
        assert assert_same_when_streamed(lambda: db.table(name))[-1] == 900
        assert "no column 'b'" in assert_same_when_streamed(lambda: db.table(name, ["b"]))
        assert read_state(connection) == state
        with override_config(**NOTHING_FITS):
            f = db.table(name)
        connection.execute("ROLLBACK")
        assert f.total == 900
        assert f.marginal("a").num_rows() == 7
        assert describe_outcome(lambda: db.table(name)) == committed


@pytest.mark.parametrize(
    ("owner", "method"), [(Spool, "write_column"), (DuckDBBackend, "append_rows")]
)
def test_interrupt_releases_resources(tmp_path, monkeypatch, owner, method):
    path = write_rows(tmp_path / "t.csv", "a,p", build_rows("{0},1".format, {}))
    original, calls = getattr(owner, method), itertools.count()

    def interrupt_third_call(*arguments):
        if next(calls) == 2:
            raise KeyboardInterrupt
        return original(*arguments)

    def list_open_paths():
        return {file.path for file in psutil.Process().open_files()}

    monkeypatch.setattr(owner, method, interrupt_third_call)
    set_config(max_arrow_load_rows=0, max_stream_batch_bytes=2000)
    with duckdb.connect() as connection, rc.connect(connection) as db:
        connection.execute(f"BEGIN; CREATE TEMP TABLE t AS FROM '{path}'")
        open_paths = list_open_paths()
        for load in (lambda: db.distribution(path), lambda: db.table("t")):
            calls = itertools.count()
            with pytest.raises(KeyboardInterrupt):
                load()
            assert list_open_paths() <= open_paths
            assert db.connection.execute("FROM duckdb_tables()").fetchall() == []
        assert db.table("t").total == 3000


def test_float_labels_with_nan_and_null_are_streamed(tmp_path):
    labels = [0.5, np.nan, None, 1.5] * 300
    pq.write_table(pa.table({"a": labels}), path := tmp_path / "floats.parquet")
    with override_config(**NOTHING_FITS, max_stream_batch_bytes=4000):
        f = rc.distribution(path, weight=None, row_id="row")
    assert f.marginal("a").to_arrow(sort=True).to_pydict() == {
        "a": [0.5, 1.5, None],
        "p": pytest.approx([0.25, 0.25, 0.5]),
    }


@pytest.mark.parametrize(
    "labels",
    [
        pd.to_timedelta([1, 2], "s"),
        pd.period_range("2020-01", periods=2, freq="M"),
        [Decimal(10**40), Decimal(10**40 + 1)],
    ],
    ids=["duration", "period", "decimal256"],
)
def test_parquet_dtypes_that_duckdb_lacks_keep_their_labels(tmp_path, labels):
    pd.DataFrame({"a": labels, "p": [1, 3]}).to_parquet(path := tmp_path / "labels.parquet")
    expected = rc.distribution(path).labels("a")
    with override_config(**NOTHING_FITS):
        f = rc.distribution(path)
    assert f.labels("a") == expected
    assert f.probability(a=labels[1]) == pytest.approx(0.75)


@pytest.mark.parametrize("config", [{}, NOTHING_FITS], ids=["in memory", "streamed"])
def test_open_result_of_own_connection_is_loaded(config):
    with rc.connect() as db, override_config(**config):
        connection = db.connection
        # The table of this distribution is dropped by the next call that locks the backend.
        db.distribution(pd.DataFrame({"a": [1, 1, 2], "p": 1}))
        gc.collect()
        reader = connection.sql("SELECT range % 5 AS a, 1 AS p FROM range(3000)").to_arrow_reader()
        assert db.distribution(reader, totals="keep").total == 3000


@pytest.mark.parametrize("seed", range(24))
def test_staged_table_is_encoded_in_place(monkeypatch, seed):
    rng = np.random.default_rng(seed)
    row_count = 400
    # Integer weights without a 1 are records, unless the design is balanced.
    weights = [rng.random(row_count), rng.integers(1, 9, row_count), rng.integers(2, 9, row_count)]
    rows = pa.table(
        {
            "unselected": rng.integers(0, 5, row_count),
            "row": rng.integers(0, 50, row_count).astype(str),
            "b": pa.array(rng.integers(-3, 3, row_count), mask=rng.random(row_count) < 0.1),
            "c": rng.integers(0, 200, row_count).astype(str),
            "n": weights[seed % 3],
        }
    )
    arguments = {
        "variables": ["c", *(["id"] if seed % 4 == 0 else []), "b", "row"],
        "row_id": "id" if seed % 4 == 0 else None,
        "weight": "n" if seed % 5 else None,
    }
    calls, record_weights = [], []
    encode_in_place = sql_scan._encode_in_place
    monkeypatch.setattr(
        sql_scan, "_encode_in_place", lambda *args: calls.append(args) or encode_in_place(*args)
    )

    def load():
        f = rc.distribution(pa.concat_tables([rows, rows[:5]]).to_reader(), **arguments)
        record_weights.append(f._model.terms[0].metadata.record_weight)
        return f

    assert_same_when_streamed(load)
    assert len(calls) == 1
    expected, actual = record_weights
    assert (actual and astuple(actual)) == (expected and pytest.approx(astuple(expected)))


def test_weights_are_validated_once_for_dropped_totals(monkeypatch):
    rows = pa.table({"a": ["x", "y", "Total"] * 2, "b": [*"uuuvvv"], "p": [1, 2, 3, 4, 5, 9]})
    with Spool() as spool:
        batches, _ = spool_tables(spool, "the table", [rows])
        stream = WeightedStream(spool, batches, None, "p", None, None, {"totals": {"a": ["Total"]}})
        monkeypatch.delattr(WeightedStream, "_read_weights")
        stream.drop_labels({"b": ["v"]})


def test_narrow_codes_are_widened_in_place():
    """A single column is dense, so it is staged in 8 bits, and unique, so it is not merged."""
    rows = pa.table({"a": [f"a{i}" for i in range(200)], "p": range(1, 201)})
    with rc.connect() as db, override_config(**NOTHING_FITS):
        f = db.distribution(rows.to_reader(), totals="keep")
        description = db.connection.execute(f"DESCRIBE {f._model.terms[0].table.step.name}")
        assert [row[1] for row in description.fetchall()] == ["INTEGER", "DOUBLE"]
    assert_same_when_streamed(lambda: rc.distribution(rows.to_reader(), totals="keep"))
