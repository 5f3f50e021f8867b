"""The CSV and Parquet writers, read back by other libraries and compared with the oracle."""

import csv
import datetime
import random

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.config import set_config
from tests.random_models import assert_equal, generate_valid_recipe

AWKWARD_TEXT = ["plain", "a,b", 'say "x"', "two\nlines", "cr\rlf", "#1", "tab\t.", "é中", "", " a "]


@pytest.mark.parametrize("seed", range(12))
def test_exported_models_match_oracle(seed, tmp_path):
    rng = random.Random(seed)
    recipe = generate_valid_recipe(rng, 3)
    set_config(export_batch_cells=rng.choice([1, 20, 10**6]))
    f = recipe.build()
    f.to_parquet(tmp_path / "f.parquet")
    f.to_csv(tmp_path / "f.csv")
    assert_equal(pd.read_parquet(tmp_path / "f.parquet"), recipe.exact())
    assert_equal(pd.read_csv(tmp_path / "f.csv"), recipe.exact())


@pytest.mark.parametrize(("name", "delimiter"), [("f.csv", ","), ("f.tsv", "\t")])
@pytest.mark.parametrize("batch_cells", [3, 10**6])
def test_csv_quotes_labels_and_names(name, delimiter, batch_cells, tmp_path):
    set_config(export_batch_cells=batch_cells)
    f = rc.distribution(pd.DataFrame({'a,\t"b': AWKWARD_TEXT}), weight=None)
    f.to_csv(tmp_path / name, sort=True)
    with (tmp_path / name).open(encoding="utf-8", newline="") as file:
        rows = list(csv.reader(file, delimiter=delimiter, strict=True))
    assert rows == [['a,\t"b', "p"], *([text, "0.1"] for text in sorted(AWKWARD_TEXT))]


def test_csv_numbers_round_trip_exactly(tmp_path):
    weights = 10.0 ** np.random.default_rng(0).uniform(-100, 20, 2_000)
    counts = rc.distribution(pd.DataFrame({"a": range(2_000), "p": weights})).expected()
    counts.to_csv(tmp_path / "f.csv", sort=True)
    actual = pd.read_csv(tmp_path / "f.csv")
    pd.testing.assert_frame_equal(actual, counts.to_pandas(sort=True), check_exact=True)


def test_csv_writes_integral_doubles_with_a_point(tmp_path):
    rc.distribution(pd.DataFrame({"a": ["x"], "p": [1e12]})).expected().to_csv(tmp_path / "f.csv")
    assert (tmp_path / "f.csv").read_text() == "a,count\nx,1000000000000.0\n"


def test_parquet_has_dictionaries_only_for_repeated_labels(tmp_path):
    numbers = range(200)
    frame = pd.DataFrame(
        {
            "id": numbers,
            "name": [f"n{i}" if i else None for i in numbers],
            "age": [i % 3 for i in numbers],
            "town": [f"t{i % 5}" if i else None for i in numbers],
        }
    )
    f = rc.distribution(frame, weight=None)
    set_config(export_batch_cells=400)
    f.to_parquet(path := tmp_path / "f.parquet", sort=True)
    row_group = pq.read_metadata(path).row_group(0)
    assert [row_group.column(i).has_dictionary_page for i in range(4)] == [False, False, True, True]
    table = pq.read_table(path)
    assert table.schema.types[:4] == [pa.int64(), pa.string()] * 2
    assert table.to_pydict() == f.to_arrow(sort=True).to_pydict()


def test_parquet_has_plain_text_statistics_and_no_other_labels(tmp_path):
    frame = pd.DataFrame({"name": ["ann", "secret", "zoe"], "group": [1, 2, 1]})
    rc.distribution(frame, weight=None).given(group=1).to_parquet(path := tmp_path / "f.parquet")
    assert pq.read_schema(path).types == [pa.string(), pa.int64(), pa.float64()]
    assert pl.read_parquet(path)["name"].dtype == pl.String
    assert duckdb.sql(f"SELECT name FROM '{path}' WHERE name > 'b'").fetchall() == [("zoe",)]
    statistics = pq.read_metadata(path).row_group(0).column(0).statistics
    assert (statistics.min, statistics.max) == ("ann", "zoe")
    dictionary = pq.read_table(path, read_dictionary=["name"])["name"].chunk(0).dictionary
    assert dictionary.to_pylist() == ["ann", "zoe"]


def test_record_columns_of_other_types_are_exported(tmp_path):
    records = pa.table(
        {
            "a": ["x"],
            "time": pa.array([datetime.datetime(2020, 1, 2, 3)], pa.timestamp("ns")),
            "wait": [datetime.timedelta(hours=2)],
            "tags": [[1, 2]],
            "flag": [True],
        }
    )
    f = rc.distribution(pd.DataFrame({"a": ["x"], "b": ["y"], "p": 1}))
    imputed = f.impute(records, "b", seed=0)
    imputed.to_parquet(tmp_path / "f.parquet")
    imputed.to_csv(tmp_path / "f.csv")
    assert pq.read_table(tmp_path / "f.parquet").to_pydict() == records.to_pydict() | {"b": ["y"]}
    line = (tmp_path / "f.csv").read_text().splitlines()[1]
    assert line == 'x,2020-01-02 03:00:00,0 days 02:00:00,"[1, 2]",True,y'


@pytest.mark.parametrize("batch_cells", [1, 10**6])
def test_parquet_writes_sql_intervals_as_text(batch_cells, tmp_path):
    set_config(export_batch_cells=batch_cells)
    members = duckdb.sql(
        "SELECT a, term, [term] AS terms"
        " FROM (VALUES ('x', INTERVAL '1 month 2 days'), ('y', NULL)) AS t(a, term)"
    )
    population = rc.distribution(pd.DataFrame({"a": ["x", "y"], "p": 1})).population(2, seed=0)
    population.members(members, "a").to_parquet(tmp_path / "f.parquet", sort=True)
    assert pq.read_table(tmp_path / "f.parquet", columns=["term", "terms"]).to_pydict() == {
        "term": ["1 month 2 days", None],
        "terms": ["[1 month 2 days]", "[NULL]"],
    }
