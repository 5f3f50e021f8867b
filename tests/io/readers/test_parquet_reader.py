import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.io.readers import read_records, read_weighted
from relcomp.labels.column_ops import is_dictionary
from tests.io.readers.helpers import read_cells


def generate_table(seed, row_count=2_000):
    rng = np.random.default_rng(seed)
    labels = pa.array([*(f"town {seed % 2 + i}" for i in range(9)), "", None], pa.large_string())
    return pa.table(
        {
            "town": labels.take(rng.integers(len(labels), size=row_count)),
            "person": [f"person {i}" for i in rng.permutation(row_count)],
            "p": rng.random(row_count),
        }
    )


@pytest.mark.parametrize(
    ("options", "is_encoded"),
    [
        ({}, True),
        ({"row_group_size": 300}, True),
        ({"write_statistics": False}, True),
        ({"use_dictionary": False}, False),
        ({"use_dictionary": False, "column_encoding": {"town": "DELTA_BYTE_ARRAY"}}, False),
    ],
)
def test_only_small_dictionaries_stay_encoded(tmp_path, options, is_encoded):
    pq.write_table(table := generate_table(0), path := tmp_path / "t.parquet", **options)
    columns = read_weighted(path).columns
    assert [*map(is_dictionary, columns.values())] == [is_encoded, False]
    assert read_cells(path) == read_cells(table)
    assert pa.table(read_records(path).columns).equals(table)


@pytest.mark.parametrize("is_encoded", [True, False])
def test_partitions_with_unequal_dictionaries_are_concatenated(tmp_path, is_encoded):
    tables = []
    for seed in range(3):
        (directory := tmp_path / f"year={2020 + seed}").mkdir()
        table = generate_table(seed)
        pq.write_table(table, directory / "t.parquet", use_dictionary=is_encoded or seed != 1)
        tables.append(table.append_column("year", [[2020 + seed] * len(table)]))
    assert is_dictionary(read_weighted(tmp_path).columns["town"]) == is_encoded
    assert read_cells(tmp_path) == read_cells(pa.concat_tables(tables))
    assert read_records(tmp_path).columns["year"].type == pa.int64()


@pytest.mark.parametrize("is_categorical", [True, False])
def test_zero_weight_labels_are_dropped_only_from_categoricals(tmp_path, is_categorical):
    labels = pa.array(["north", "south", "west"] * 200)
    labels = labels.dictionary_encode() if is_categorical else labels
    table = pa.table({"region": labels, "p": [1, 0, 2] * 200})
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert is_dictionary(read_weighted(path).columns["region"])
    with rc.connect() as db:
        (term,) = db.distribution(path)._model.terms
        assert term.domains["region"][0].size == (2 if is_categorical else 3)


@pytest.mark.parametrize(
    ("totals", "expected"), [("error", ["town", "person", "p"]), ("keep", ["town", "p"])]
)
def test_required_columns_are_read_once(tmp_path, monkeypatch, totals, expected):
    pq.write_table(generate_table(0), path := tmp_path / "t.parquet")
    requests, read = [], pq.ParquetFile.read
    monkeypatch.setattr(
        pq.ParquetFile, "read", lambda file, names: requests.append(names) or read(file, names)
    )
    read_weighted(path, ["town"], totals=totals)
    assert requests == [expected]


def test_encoded_text_can_hold_weights(tmp_path):
    table = pa.table({"a": ["north", "south"] * 200, "w": ["1,5", "2,25"] * 200})
    pq.write_table(table, path := tmp_path / "t.parquet")
    assert read_cells(path, weight="w") == {("north",): 300, ("south",): 450}
    with pytest.raises(rc.InputError, match="Pass one of 'w' as"):
        read_weighted(path)
