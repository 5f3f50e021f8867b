"""Label types and paths on Spark, against the same sources in DuckDB."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from tests.labels import label_matrix


def test_spark_types_survive_loading_and_parquet(spark, db, load_strategy, tmp_path):
    schema = "d date, t timestamp, n timestamp_ntz, b boolean, f float, c decimal(3, 1), p int"
    last_day = dt.datetime(9999, 12, 31)
    row = {
        "d": last_day.date(),
        "t": last_day.replace(tzinfo=dt.UTC),
        "n": last_day,
        "b": True,
        "f": 0.5,
        "c": Decimal("1.5"),
        "p": 1,
    }
    frame = spark.createDataFrame([tuple(row.values())], schema)
    unused = frame.selectExpr("*", "array(1) AS a", "INTERVAL 1 MONTH AS i")
    f = db.distribution(unused, [*row][:-1], totals="keep")
    assert f.to_arrow().to_pylist() == [row]
    f.to_parquet(tmp_path / "f.parquet")
    assert rc.distribution(tmp_path / "f.parquet").to_arrow().to_pylist() == [row]
    # Spark writes the zoned timestamp as INT96, which has no zone.
    frame.write.parquet(str(tmp_path / "written"))
    assert rc.distribution(tmp_path / "written").to_arrow().to_pylist() == [row | {"t": last_day}]


def test_partition_keys_have_the_types_of_the_readers(db, load_strategy, tmp_path):
    for weight, keys in enumerate(
        [
            "zip=01234/n=7/b=true/t=2020-01-02 03%3A04%3A05/d=2020-01-02/f=1.5",
            "zip=1234/n=__HIVE_DEFAULT_PARTITION__/b=false/t=2021-01-01 00%3A00%3A00/"
            "d=2021-01-01/f=2.0",
        ],
        start=1,
    ):
        (directory := tmp_path / keys).mkdir(parents=True)
        pq.write_table(pa.table({"p": [weight]}), directory / "0.parquet")
    expected = rc.distribution(tmp_path).to_arrow(sort=True)
    assert expected["zip"].to_pylist() == ["01234", "1234"]
    assert db.distribution(tmp_path, totals="keep").to_arrow(sort=True).equals(expected)


def test_existing_path_is_not_a_glob(db, tmp_path):
    for name in ("t[1]", "t1", "t{1}"):
        pq.write_table(pa.table({"x": [name]}), tmp_path / f"{name}.parquet")
    for name in ("t[1]", "t{1}"):
        f = db.distribution(tmp_path / f"{name}.parquet", weight=None)
        assert not f._model.schema.domains["x"][0].has_local_labels
        assert f.to_arrow()["x"].to_pylist() == [name]


@pytest.mark.parametrize("name", ["period", "short duration", "ordered text"])
def test_types_that_spark_lacks_are_read_on_the_driver(db, name, tmp_path):
    label_type = label_matrix.LABEL_TYPES[name]
    pq.write_table(label_matrix.build_table(label_type), path := tmp_path / "t.parquet")
    label_matrix.check_labels(db.distribution(path), label_type)


def test_types_that_spark_lacks_are_rejected_at_a_uri(db, tmp_path):
    table = label_matrix.build_table(label_matrix.LABEL_TYPES["period"])
    (directory := tmp_path / "data").mkdir()
    pq.write_table(table.append_column("y", table["p"]), directory / "part [1] 5%.parquet")
    with pytest.raises(rc.InputError, match="would change the labels or the order of 'x'"):
        db.distribution(directory.as_uri())
    assert db.distribution(directory.as_uri(), ["y"]).variables == ("y",)


def test_column_names_may_differ_in_case(spark, db, load_strategy):
    frame = spark.createDataFrame([("f", 1, 3.0), ("m", 1, 1.0)], "Sex string, Town int, W double")
    f = db.distribution(frame, ["sex", "place"], weight="w", rename={"town": "place"})
    expected = {"sex": ["f", "m"], "place": [1, 1], "p": [0.75, 0.25]}
    assert f.to_arrow(sort=True).to_pydict() == expected
