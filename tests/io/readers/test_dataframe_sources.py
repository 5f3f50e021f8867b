import datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from relcomp.errors import InputError
from relcomp.io.readers import read_records, read_weighted, select_columns
from relcomp.loading.parquet_scan import inspect_parquet_files
from tests.io.readers.helpers import read_cells, read_columns, to_values

DATA = {"a": ["x", None, "y"], "b": [1, 2, 2**53 + 1], "p": [1.0, 0.0, 3.0]}
EXPECTED_CELLS = {("x", 1): 1, (None, 2): 0, ("y", 2**53 + 1): 3}


def write_parquet_parts(directory):
    for i, part in enumerate([pa.table(DATA)[:1], pa.table(DATA)[1:]]):
        pq.write_table(part, directory / f"part{i}.parquet")
    return directory / "part*.parquet"


SOURCES = {
    "pandas": lambda _: pd.DataFrame(DATA, index=[7, 7, 3]),
    "nullable": lambda _: pd.DataFrame(DATA).convert_dtypes(),
    "Arrow-backed": lambda _: pd.DataFrame(DATA).convert_dtypes(dtype_backend="pyarrow"),
    "objects": lambda _: pd.DataFrame(DATA, dtype=object),
    "categorical": lambda _: pd.DataFrame(DATA).astype("category"),
    "index": lambda _: pd.DataFrame(DATA).set_index(["a", "b"]),
    "index and column": lambda _: pd.DataFrame(DATA).set_index("a", drop=False),
    "Series": lambda _: pd.DataFrame(DATA).set_index(["a", "b"])["p"],
    "Polars": lambda _: pl.DataFrame(DATA),
    "lazy Polars": lambda _: pl.LazyFrame(DATA).cast({"a": pl.Categorical, "b": pl.Int128}),
    "string views": lambda _: pa.table(pl.DataFrame(DATA).cast({"a": pl.Enum(["y", "x"])})),
    "one-shot stream": lambda _: pa.table(DATA).to_reader(max_chunksize=1),
    "relation": lambda _: duckdb.connect().from_arrow(pa.table(DATA)),
    "Parquet": write_parquet_parts,
}


@pytest.mark.parametrize("source_type", SOURCES)
def test_all_source_types_give_same_cells(source_type, tmp_path):
    assert read_cells(SOURCES[source_type](tmp_path)) == EXPECTED_CELLS
    assert read_columns(SOURCES[source_type](tmp_path)) == DATA


@pytest.mark.parametrize(
    ("labels", "in_arrow"),
    [
        (pd.Series([True, None], dtype=object), True),
        (pd.Series([datetime.date(2020, 1, 2), None]), True),
        (pd.Series(pd.to_datetime(["2020-01-02 03:00"], utc=True)), True),
        (pd.Series([2**63 + 1], dtype="uint64"), True),
        (pd.Series([1.0, np.nan]), True),
        (pd.Series([1, 0], dtype="Sparse[int]"), True),
        (pd.Series([1, "1", 1.5, None], dtype=object), False),
        (pd.Series([True, 2], dtype=object), False),
        (pd.Series([2**53 + 1, 0.5], dtype=object), False),
        (pd.Series([2**70, 1]), False),
        (pd.Series([datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3)]), False),
        (pd.Series(pd.cut([1, 9], [0, 5, 10])), False),
        (pd.Series(pd.period_range("2020", periods=2, freq="M")), False),
    ],
)
def test_label_values_are_preserved(labels, in_arrow):
    column = read_weighted(pd.DataFrame({"a": labels, "p": 1})).columns["a"]
    assert isinstance(column, pa.ChunkedArray) == in_arrow
    assert to_values(column) == to_values(labels)


def test_categorical_preserves_order_and_unused_categories():
    labels = pd.Categorical(["high", None], ["low", "high"], ordered=True)
    column = read_records(pd.DataFrame({"a": labels})).columns["a"]
    assert column.type.ordered
    assert column.chunk(0).dictionary.to_pylist() == ["low", "high"]


def test_text_is_not_copied():
    frame = pd.DataFrame({"a": pd.Series(["x", "y"], dtype="string[pyarrow]"), "p": 1})
    column = read_weighted(frame).columns["a"]
    original = pa.chunked_array(pa.array(frame["a"]))
    assert column.chunk(0).buffers()[2].address == original.chunk(0).buffers()[2].address


def test_series_values_are_weights():
    frame = pd.DataFrame({"a": ["x", "x", "y"]})
    assert read_cells(frame.value_counts()) == {("x",): 2, ("y",): 1}
    assert read_cells(frame.groupby("a")["a"].count()) == {("x",): 2, ("y",): 1}
    assert read_cells(frame["a"], weight=None) == {("x",): 2, ("y",): 1}
    with pytest.raises(InputError, match=r"rename=.'index'"):
        read_cells(pd.Series({"x": 1}))
    assert read_cells(pd.Series({"x": 1}), rename={"index": "a"}) == {("x",): 1}


def test_variables_are_renamed_ordered_and_numbered():
    frame = pd.DataFrame({**DATA, "unused": [[1], [2], [3]]})
    table = read_weighted(frame, ["c", "a"], rename={"b": "c"}, row_id="row")
    assert list(table.columns) == ["c", "a", "row"]
    assert to_values(table.columns["row"]) == [0, 1, 2]
    assert list(read_weighted(frame, ["row", "a"], row_id="row").columns) == ["row", "a"]
    for variables in (pd.Index(["b", "a"]), iter(["b", "a"])):
        assert list(read_weighted(frame, variables).columns) == ["b", "a"]
    assert read_weighted(frame, ["a"], weight=None).weights is None
    swapped = select_columns("t", ["a", "b", "p"], None, weight="p", rename={"a": "b", "b": "a"})
    assert swapped == {"b": "a", "a": "b"}


def test_reads_150_variables():
    frame = pd.DataFrame(np.eye(150, dtype=int))
    assert list(read_weighted(frame, weight=None).columns) == [str(i) for i in range(150)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": "p "}, "Did you mean 'p'.* one of 'b', 'p' as weight="),
        ({"variables": ["a "]}, "no column 'a '.* Did you mean 'a'"),
        ({"variables": ["a", "a"]}, "twice"),
        ({"variables": "a"}, r"Pass \['a'\]"),
        ({"variables": ["a", "p"]}, "is the weight"),
        ({"variables": ["a"], "rename": {"a": "c"}}, "list it as 'c'"),
        ({"rename": {"a": "b"}}, "2 columns named 'b'"),
        ({"rename": {"z": "c"}}, "no column 'z'"),
        ({"row_id": "a"}, "another row_id"),
        ({"delimeter": ";"}, "Did you mean 'delimiter'"),
        ({"delimiter": ";"}, "does not apply to the DataFrame"),
        ({"totals": "yes"}, "totals='yes' is not valid"),
        ({"weight": None, "marks": {"S": 0}}, "does not apply"),
    ],
)
def test_invalid_arguments_are_rejected(arguments, message):
    with pytest.raises(InputError, match=message):
        read_weighted(pd.DataFrame(DATA), **arguments)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"a": [1]}, "A dict is not a table"),
        (pd.DataFrame(DATA)[:0], "no rows in the DataFrame"),
        (pd.DataFrame({"a": [[1]], "p": 1}), "holds lists"),
        (pd.DataFrame({"p": [1, 2]}, index=["x", "y"]), "give the index a name"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "a", "p"]), "2 columns named 'a'"),
    ],
)
def test_invalid_sources_are_rejected(source, message):
    with pytest.raises(InputError, match=message):
        read_weighted(source)


def read_weight_values(values):
    return read_weighted(pd.DataFrame({"w": values}).assign(a=0), weight="w").weights.tolist()


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1, -2], "-2 in the DataFrame, column 'w', row 1 .* negative"),
        ([1, np.inf], "inf in the DataFrame, column 'w', row 1 .* infinite"),
        ([1, np.nan], "column 'w', row 1 .* missing"),
        ([1, "S"], "'S' in the DataFrame, column 'w', row 1 .* not a number"),
        ([True, False], "not a number"),
        ([0, 0], "Every weight in column 'w' of the DataFrame is 0"),
        ([], "no rows"),
    ],
)
def test_invalid_weights_are_rejected(weights, message):
    with pytest.raises(InputError, match=message):
        read_weight_values(weights)


def test_mixed_type_weights_are_converted():
    mixed = pd.Series([1.125, Decimal("0.1"), 10**30, "2"])
    assert read_weight_values(mixed) == [1.125, 0.1, 1e30, 2]
    assert read_weight_values([Decimal("0.5")]) == [0.5]


def test_parquet_sources_are_recognized_and_read(tmp_path, write_file):
    paths = [str(tmp_path / f"part{i}.parquet") for i in (0, 1)]
    assert inspect_parquet_files(write_parquet_parts(tmp_path)).paths == paths
    assert inspect_parquet_files(write_file("a\n")) is None
    assert inspect_parquet_files(pd.DataFrame()) is None
    frame = pd.DataFrame({"a": pd.interval_range(0, 2), "p": 1}, index=[5, 3])
    frame.to_parquet(tmp_path / "t.parquet")
    assert read_cells(tmp_path / "t.parquet") == read_cells(frame)
    with pytest.raises(InputError, match="as Parquet"):
        read_cells(write_file("a,p\n", "text.parquet"))


def test_globbed_directories_give_partition_keys(tmp_path):
    directory = tmp_path / "run=1"
    frame = pd.DataFrame({"year": [2020, 2021, 2021], "a": ["x/y", "x/y", None], "b": 0, "p": 1})
    pq.write_to_dataset(pa.table(frame), directory, ["year", "a"])
    pattern = directory / "**" / "*.parquet"
    assert read_cells(pattern) == {(0, 2020, "x/y"): 1, (0, 2021, "x/y"): 1, (0, 2021, None): 1}
    assert read_cells(directory / "year=2020" / "*" / "*.parquet") == {(0, "x/y"): 1}
    frame.to_parquet(directory / "stray.parquet")
    with pytest.raises(InputError, match="different keys"):
        read_cells(pattern)


def test_named_range_index_in_parquet_is_variable(tmp_path):
    path = tmp_path / "years.parquet"
    pd.DataFrame({"a": "x", "p": [1, 2]}, pd.RangeIndex(2020, 2030, 5, name="y")).to_parquet(path)
    assert read_cells(path) == {(2020, "x"): 1, (2025, "x"): 2}
    assert inspect_parquet_files(path) is None


def test_common_argument_errors_suggest_fix():
    frame = pd.DataFrame({"a": ["x", "y"], "p": 1})
    for source, arguments, message in [
        (frame.a, {}, "weight=None"),
        (frame, {"weight": frame.p}, "name of one column"),
        (frame, {"variables": 3}, "list of names"),
    ]:
        with pytest.raises(InputError, match=message):
            read_cells(source, **arguments)
    with pytest.raises(InputError, match="LazyFrame"):
        read_cells(pytest.importorskip("polars").LazyFrame({"a": [1]}).select("b"))
