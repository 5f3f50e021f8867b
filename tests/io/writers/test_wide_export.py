"""Export of results with many columns, and cleanup after a killed export."""

import gzip
import subprocess
import sys

import pandas as pd
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.io.writers import atomic_write
from tests.labels.test_encoding import COLUMNS_BY_DTYPE


def build_all_dtypes_model():
    columns = {
        dtype_name: column.take([0, -1, len(column) // 2])
        for dtype_name, column in COLUMNS_BY_DTYPE.items()
    }
    columns["=formula"] = pd.Series(["=1+1", 'a,"b"\n', "é"])
    columns["ordered"] = pd.Series(pd.Categorical(list("bab"), list("cba"), ordered=True))
    frame = pd.DataFrame(
        {dtype_name: column.reset_index(drop=True) for dtype_name, column in columns.items()}
    )
    return rc.distribution(frame, weight=None)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv", "out.csv.gz"])
@pytest.mark.parametrize("size", [0, 7])
def test_csv_is_independent_of_batch_size(name, size, tmp_path):
    def export_bytes(result):
        result.to_csv(tmp_path / name, sort=True)
        data = (tmp_path / name).read_bytes()
        return gzip.decompress(data) if name.endswith(".gz") else data

    f = build_all_dtypes_model()
    results = [f, f.sample(size, seed=1), f.marginal("text with missing").sample(size * 20, seed=1)]
    expected = list(map(export_bytes, results))
    set_config(export_batch_cells=2)
    assert list(map(export_bytes, results)) == expected
    assert [file.name for file in tmp_path.iterdir()] == [name]


@pytest.mark.parametrize("batch_cells", [50, 10**6])
@pytest.mark.parametrize("size", [0, 7])
def test_parquet_matches_fetched_result(batch_cells, size, tmp_path):
    records = build_all_dtypes_model().sample(size, seed=1)
    set_config(export_batch_cells=batch_cells)
    records.to_parquet(tmp_path / "out.parquet")
    assert pq.read_table(tmp_path / "out.parquet").to_pydict() == records.to_arrow().to_pydict()


@pytest.mark.parametrize("size", [0, 7])
def test_wide_sql_matches_narrow(size):
    records = build_all_dtypes_model().sample(size, seed=1)
    expected = records.database.connection.sql(records.sql()).to_arrow_table()
    set_config(max_label_joins=0)
    assert "label_lists" in records.sql()
    assert records.database.connection.sql(records.sql()).to_arrow_table() == expected


def test_export_handles_1200_columns(tmp_path):
    data = pd.DataFrame({f"v{i}": [f"a{i}", f"b{i % 7}"] for i in range(1_200)})
    f = rc.distribution(data, weight=None)
    expected = data.assign(p=0.5).to_dict("list")
    f.to_parquet(tmp_path / "f.parquet", sort=True)
    f.to_csv(tmp_path / "f.csv", sort=True)
    assert pq.read_table(tmp_path / "f.parquet").to_pydict() == expected
    assert pd.read_csv(tmp_path / "f.csv").to_dict("list") == expected
    assert f.database.connection.sql(f.sql(sort=True)).to_arrow_table().to_pydict() == expected


@pytest.mark.parametrize("labels", [["x", None], [1.5, None]])
def test_single_column_missing_label_round_trips(labels, tmp_path):
    records = rc.distribution(pd.DataFrame({"a": labels}), weight=None).sample(1_000, seed=1)
    records.to_csv(tmp_path / "a.csv")
    missing_count = records.to_pandas()["a"].isna().sum()
    assert (tmp_path / "a.csv").read_text().splitlines().count('""') == missing_count > 400
    reloaded = rc.distribution(tmp_path / "a.csv", weight=None)
    assert reloaded.total == 1_000
    assert reloaded.probability(a=None) == pytest.approx(missing_count / 1_000)


WRITER_SCRIPT = """
import sys
from pathlib import Path
from relcomp.io.writers.atomic_write import write_atomically

with write_atomically(Path(sys.argv[1])) as staging_path:
    staging_path.write_text("partial")
    print(staging_path, flush=True)
    sys.stdin.read()
"""


def test_export_removes_only_abandoned_temporary_files(tmp_path):
    def export_and_list_files():
        atomic_write._remove_stale_directories.cache_clear()  # as in a new process
        rc.distribution(pd.DataFrame({"a": [1], "p": 1})).to_csv(tmp_path / "other.csv")
        return {file.name for file in tmp_path.rglob("*.csv")}

    (tmp_path / ".relcomp-user").mkdir()
    command = [sys.executable, "-c", WRITER_SCRIPT, tmp_path / "out.csv"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert export_and_list_files() == {"other.csv", "out.csv"}
        writer.kill()
    assert export_and_list_files() == {"other.csv"}
    assert {file.name for file in tmp_path.iterdir()} == {"other.csv", ".relcomp-user"}
