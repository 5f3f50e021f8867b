"""Every label type through every source and every export. Run as a script, it prints failures.

It runs in a new process, since what Arrow reads depends on what pandas has registered before.
"""

import datetime as dt
import json
import pickle
import sys
import traceback
from contextlib import contextmanager, redirect_stdout
from decimal import Decimal
from functools import partial
from io import StringIO
from pathlib import Path
from typing import NamedTuple
from uuid import UUID
from zoneinfo import ZoneInfo

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

import relcomp as rc
from relcomp.cli import main as run_command
from relcomp.config import override_config
from relcomp.labels.canonical import to_canonical_string
from relcomp.persistence.serialization import SerializedTable
from tests.query_log import capture_statements

TEXT = pa.large_string()
ROW_ORDER = [2, 3, 0, 1]  # Label i has the weight i + 1, and the last is the missing label.
STREAMING_CONFIG = {"max_arrow_load_rows": 0, "max_stream_batch_bytes": 50}
# Text that occurs in a statement only if the route has run.
ROUTE_MARKERS = {"scanned": "AS is_used", "streamed": "staging"}
WEIGHT_COLUMNS = {"impute": "w", "predict": "w"}
UNUSUAL_SETTINGS = """
    SET GLOBAL arrow_lossless_conversion = true; SET GLOBAL arrow_output_version = '1.5';
    SET GLOBAL produce_arrow_string_view = true; SET GLOBAL default_order = 'DESC';
    SET GLOBAL default_collation = 'nocase'; SET GLOBAL TimeZone = 'Europe/Prague';
    CREATE TYPE level AS ENUM ('none', 'low', 'medium', 'high')
"""


class LabelType(NamedTuple):
    """Three ascending `labels`, as `to_pandas` returns them, and the `dtype` of `to_arrow`."""

    labels: list
    dtype: pa.DataType
    sources: str = "pandas polars arrow parquet"
    sql_type: str | None = None
    pandas_dtype: object = None
    ticks: list | None = None  # the stored integers, for labels that Arrow cannot convert

    @property
    def is_ordered(self):
        return pa.types.is_dictionary(self.dtype)

    def to_series(self):
        if self.is_ordered:
            return pd.Series(pd.Categorical.from_codes([0, 1, 2, -1], self.labels, ordered=True))
        if self.pandas_dtype:
            return pd.Series([*self.labels, None], dtype=self.pandas_dtype)
        return pd.Series(self.to_array().to_pandas(integer_object_nulls=True))

    def to_array(self):
        if self.is_ordered or self.pandas_dtype:
            return pa.array(self.to_series())
        return pa.array([*(self.ticks or self.labels), None], self.dtype)


def build_ordered_type(value_type):
    return pa.dictionary(pa.int8(), value_type, ordered=True)


def build_timestamps(*texts, tz=None):
    return [pd.Timestamp(text, tz=tz) for text in texts]


def build_durations(unit):
    return [pd.Timedelta(count, unit) for count in (-1, 1, 2)]


ALL = "pandas polars arrow parquet hive"
ARROW = "arrow parquet"
DECIMALS = [Decimal("-1.5"), Decimal("2.0"), Decimal("10.1")]
TIMES = ["1999-12-31", "2020-01-01 00:00:01", "2020-06-01 12:00"]
INTERVALS = [pd.Interval(0, 5), pd.Interval(5, 10), pd.Interval(10, 20)]
PRAGUE = "Europe/Prague"
LABEL_TYPES = {
    "period": LabelType(
        [*pd.period_range("2019-12", periods=3, freq="M")], TEXT, pandas_dtype="period[M]"
    ),
    "interval": LabelType(
        [pd.Interval(a, b, "left") for a, b in [(-np.inf, 2.5), (2.5, 10.0), (10.0, 20.0)]],
        TEXT,
        pandas_dtype="interval[float64, left]",
    ),
    "time interval": LabelType(
        [*pd.interval_range(pd.Timestamp("2020-01-01", tz=PRAGUE), periods=3, freq="13h")],
        TEXT,
        "pandas arrow parquet",
        pandas_dtype=f"interval[datetime64[us, {PRAGUE}], right]",
    ),
    "text": LabelType(["01234", "A", "a"], TEXT, ALL, "VARCHAR"),
    "integer": LabelType([-(2**63), 2, 10], pa.int64(), ALL, "BIGINT"),
    "unsigned": LabelType(
        [2, 10, 2**64 - 1], pa.uint64(), sql_type="UBIGINT", pandas_dtype="UInt64"
    ),
    "hugeint": LabelType([-(2**127), 2, 10], TEXT, "pandas", "HUGEINT", object),
    "uhugeint": LabelType([2, 10, 2**128 - 1], TEXT, "pandas hive", "UHUGEINT", object),
    "bignum": LabelType([2, 10, 10**50], TEXT, "", "BIGNUM"),
    "float": LabelType([-0.1, 2.0, 10.5], pa.float64(), ALL, "DOUBLE"),
    "float32": LabelType([-0.5, 2.0, 10.5], pa.float32(), sql_type="FLOAT"),
    "boolean": LabelType([False, True, None], pa.bool_(), ALL, "BOOLEAN"),
    "decimal": LabelType(DECIMALS, pa.decimal128(3, 1), sql_type="DECIMAL(3, 1)"),
    "long decimal": LabelType([*DECIMALS[:2], Decimal(10**45)], pa.decimal256(50, 1), ARROW),
    "binary": LabelType([b"\0", b"a", b"\xff"], pa.binary(), "pandas arrow parquet"),
    "uuid": LabelType([UUID(int=i) for i in (1, 2, 16)], TEXT, "pandas", pandas_dtype=object),
    "date": LabelType([dt.date(y, 1, 2) for y in (1, 2020, 9999)], pa.date32(), ALL, "DATE"),
    "infinite date": LabelType(
        ["-infinity", dt.date.max, "infinity"],
        pa.date32(),
        ARROW,
        "DATE",
        ticks=[1 - 2**31, 2_932_896, 2**31 - 1],
    ),
    "timestamp": LabelType(
        build_timestamps(*TIMES[:2], "9999-12-31"), pa.timestamp("us"), f"{ALL} int96", "TIMESTAMP"
    ),
    "seconds": LabelType(
        build_timestamps(*TIMES), pa.timestamp("s"), f"pandas {ARROW}", "TIMESTAMP_S"
    ),
    "milliseconds": LabelType(
        build_timestamps(*TIMES), pa.timestamp("ms"), sql_type="TIMESTAMP_MS"
    ),
    "nanoseconds": LabelType(build_timestamps(1, 2, 3), pa.timestamp("ns"), ALL, "TIMESTAMP_NS"),
    "zoned": LabelType(
        build_timestamps(*TIMES, tz=ZoneInfo(PRAGUE)),
        pa.timestamp("us", PRAGUE),
        sql_type="TIMESTAMPTZ",
    ),
    "time": LabelType(
        [dt.time(0), dt.time(9, 0, 0, 1), dt.time(10)],
        pa.time64("us"),
        f"pandas {ARROW} hive",
        "TIME",
    ),
    "time with nanoseconds": LabelType(
        [dt.time(0), "00:00:00.000000001", "00:00:00.000000002"],
        pa.time64("ns"),
        f"polars {ARROW}",
        "TIME_NS",
        ticks=[0, 1, 2],
    ),
    "zoned time": LabelType(
        [*map(dt.time.fromisoformat, ["10:00+02", "09:00+00", "10:00+00"])],
        TEXT,
        "pandas",
        "TIMETZ",
        object,
    ),
    "duration": LabelType(build_durations("us"), pa.duration("us"), sql_type="INTERVAL"),
    "Python datetime": LabelType(
        [*map(dt.datetime.fromisoformat, TIMES)], TEXT, "pandas", pandas_dtype=object
    ),
    "Python timedelta": LabelType(
        [dt.timedelta(days) for days in (-1, 2, 10)], TEXT, "pandas", pandas_dtype=object
    ),
    "short duration": LabelType(build_durations("ns"), pa.duration("ns")),
    "ordered text": LabelType(
        ["low", "medium", "high"], build_ordered_type(TEXT), sql_type="level"
    ),
    "ordered integer": LabelType([3, 1, 2], build_ordered_type(pa.int64()), "pandas arrow"),
    "ordered interval": LabelType(INTERVALS, build_ordered_type(TEXT), "pandas arrow"),
}


def build_table(label_type):
    return pa.table({"x": label_type.to_array(), "p": [1, 2, 3, 4]}).take(ROW_ORDER)


def write_sources(directory):
    """Write the files of each label type, in another process than the one that reads them."""
    for name, label_type in LABEL_TYPES.items():
        if "parquet" in label_type.sources:
            pq.write_table(build_table(label_type), directory / f"{name}.parquet", row_group_size=3)
        if "int96" in label_type.sources:
            options = {"use_deprecated_int96_timestamps": True, "store_schema": False}
            pq.write_table(build_table(label_type), directory / f"{name}.int96.parquet", **options)
        if "hive" in label_type.sources:
            for weight, label in enumerate([*label_type.labels, None], start=1):
                key = "__HIVE_DEFAULT_PARTITION__" if label is None else str(label)
                partition = directory / name / f"x={key.replace(':', '%3A')}"
                partition.mkdir(parents=True, exist_ok=True)
                pq.write_table(pa.table({"p": [weight]}), partition / f"{weight}.parquet")


def check_labels(distribution, label_type):
    """Assert the values, the types and the order of the labels of `x`."""
    expected = [label for label in label_type.labels if label is not None]
    frame = distribution.to_pandas(sort=True)
    actual = frame["x"].dropna().tolist()
    assert [(x, type(x)) for x in actual] == [(x, type(x)) for x in expected], actual
    assert np.allclose(frame["p"][: len(expected)], [0.1, 0.2, 0.3][: len(expected)]), frame
    assert len(frame) == len(expected) + 1, frame
    dtype = distribution.to_arrow()["x"].type
    assert dtype == label_type.dtype, dtype


def check_wide_column(distribution, frame, name, *, keeps_types):
    """Assert that the column `name` of `frame`, which is sorted by `p`, has the original labels."""
    label_type = LABEL_TYPES[name]
    expected = [label for label in label_type.labels if label is not None]
    actual = frame[name].dropna().tolist()
    assert [*map(to_canonical_string, actual)] == [*map(to_canonical_string, expected)], actual
    if keeps_types:
        assert [*map(type, actual)] == [*map(type, expected)], actual
        assert distribution.labels(name)[:-1] == expected, distribution.labels(name)
        assert distribution.to_arrow()[name].type == label_type.dtype


def check_conditions(distribution, label_type):
    _, second, third = label_type.labels
    assert np.isclose(distribution.probability(x=second), 0.2)
    expected = 0.2 if third is None else 0.5
    assert np.isclose(distribution.probability(x=rc.between(second, None)), expected)
    assert np.isclose(distribution.probability(x=rc.between(None, second)), 0.3)
    assert "0.2" in repr(distribution)


class LabelMatrix:
    def __init__(self, directory):
        self.directory, self.failures = directory, {name: [] for name in LABEL_TYPES}
        self.routes = {name: [] for name in LABEL_TYPES}
        self.connection = duckdb.connect()
        self.connection.execute(UNUSUAL_SETTINGS).fetchall()
        self.database, self.user_database = rc.connect(), rc.connect(self.connection)
        # These tables are read before pandas has registered its extension types.
        self.early_tables = {
            name: pq.read_table(directory / f"{name}.parquet") for name in ("period", "interval")
        }

    @contextmanager
    def record_failure(self, name, route):
        try:
            yield
        except Exception:
            self.failures[name].append(f"{route}: {traceback.format_exc(-3)}")

    def iter_sources(self, name, label_type):
        """Yield each source's name, the source, and whether it has routes for large tables."""
        sources, directory = label_type.sources.split(), self.directory
        for source_name, file in (
            ("parquet", f"{name}.parquet"),
            ("int96", f"{name}.int96.parquet"),
            ("hive", name),
        ):
            if source_name in sources:
                yield source_name, directory / file, True
        if name in self.early_tables:
            yield "unregistered", self.early_tables[name], False
        if "pandas" in sources:
            frame = pd.DataFrame({"x": label_type.to_series(), "p": [1, 2, 3, 4]})
            yield "pandas", frame.take(ROW_ORDER), False
        if "arrow" in sources:
            yield "arrow", build_table(label_type), False
        if "polars" in sources:
            frame = pl.from_arrow(build_table(label_type))
            dtypes = {"x": pl.Enum(label_type.labels)} if label_type.is_ordered else {}
            yield "polars", frame.cast(dtypes), False
        if label_type.sql_type:
            self.connection.execute(
                f"CREATE OR REPLACE TABLE t (x {label_type.sql_type}, p INTEGER)"
            ).fetchall()
            for index in ROW_ORDER:
                label = [*label_type.labels, None][index]
                if isinstance(label, pd.Timedelta):
                    label = f"{label // pd.Timedelta(1, 'us')} us"
                values = [None if label is None else str(label), index + 1]
                self.connection.execute("INSERT INTO t VALUES (?, ?)", values).fetchall()
            yield "table", "t", True

    def check_sources(self, name, label_type):
        """Load each source by each route, and return one of the distributions."""
        distribution = None
        for source_name, source, has_routes in self.iter_sources(name, label_type):
            is_table = source_name == "table"
            load = partial(
                self.user_database.table if is_table else self.database.distribution, source
            )
            routes = {"small": ({}, {})}
            if has_routes:
                routes["scanned"] = {"min_scanned_rows": 0}, {}
                # A reading option prevents the scan.
                routes["streamed"] = STREAMING_CONFIG, {"totals": {}}
            for route, (config, options) in routes.items():
                with self.record_failure(name, f"{route} {source_name}"), override_config(**config):
                    with capture_statements() as statements:
                        loaded = load(**options)
                    if config and any(ROUTE_MARKERS[route] in sql for sql in statements):
                        self.routes[name].append(f"{route} {source_name}")
                    check_labels(loaded, label_type)
                    distribution = distribution or loaded
            with self.record_failure(name, f"unused in {source_name}"):
                assert load([]).to_arrow()["p"].to_pylist() == [1]
        return distribution

    def check_exports(self, name, label_type, distribution):
        database, check = self.database, partial(check_labels, label_type=label_type)
        with self.record_failure(name, "conditions"):
            check_conditions(distribution, label_type)
        with self.record_failure(name, "to_arrow"):
            check(database.distribution(distribution.to_arrow()))
        with self.record_failure(name, "to_parquet"), override_config(export_batch_cells=2):
            distribution.to_parquet(path := self.directory / "out.parquet")
            check(database.distribution(path))
        with self.record_failure(name, "pickle"):
            check(pickle.loads(pickle.dumps(distribution)))

    def check_wide_exports(self, tables):
        """Run the slower exports once, on a table with a column for each label type."""
        columns = [table["x"].take([0, 1, 2, len(table) - 1]) for table in tables.values()]
        fields = [table.field("x").with_name(name) for name, table in tables.items()]
        records = pa.table(columns, schema=pa.schema(fields)).append_column("w", [[1, 2, 3, 4]])
        for route, source, keeps_types in self.iter_wide_exports(records):
            distribution = source
            if not isinstance(source, rc.Distribution):
                weight = WEIGHT_COLUMNS.get(route, "p")
                distribution = self.database.distribution(source, [*tables], weight=weight)
            frame = distribution.to_pandas().sort_values("p")
            for name in tables:
                with self.record_failure(name, route):
                    check_wide_column(distribution, frame, name, keeps_types=keeps_types)

    def iter_wide_exports(self, records):
        """Yield each export's name, its result, and whether that can retain the types."""
        database, path = self.database, self.directory / "wide.parquet"
        distribution = database.distribution(records, weight="w")
        database.save("saved", distribution)
        yield "save", database.load("saved"), True
        yield "view", database.connection.sql("FROM saved"), False
        yield "sql", database.connection.sql(distribution.sql()), False
        distribution.to_csv(path.with_suffix(".csv"))
        yield "to_csv", path.with_suffix(".csv"), False
        # The tables of reports and errors are pickled in this form.
        payload = pickle.dumps(SerializedTable.from_output(database._engine, distribution._output))
        table = rc.Table(database, partial(pickle.loads(payload).to_output, database._engine))
        yield "pickled table", table.to_arrow(), True
        distribution.to_parquet(path)
        with redirect_stdout(StringIO()):
            output_path = self.directory / "command.parquet"
            assert not run_command(["compose", str(path), "--output", str(output_path)])
        yield "command", output_path, True
        model = database.distribution(pa.table({"a": ["a"], "b": ["b"], "p": [1]}))
        cases = records.append_column("a", [["a"] * len(records)])
        for route, result in (
            ("impute", model.impute(cases, "b", seed=0)),
            ("predict", model.predict(cases, "b", keep=records.column_names)),
        ):
            assert len(result.to_pandas()) == len(cases)
            result.to_csv(path.with_suffix(".csv"))
            cells = pd.read_csv(path.with_suffix(".csv"), dtype=str)[[*LABEL_TYPES]]
            assert cells.nunique().equals(cells.count())
            result.to_parquet(path)
            yield route, path, True


def run_matrix(directory):
    matrix, tables = LabelMatrix(directory), {}
    for name, label_type in LABEL_TYPES.items():
        with matrix.record_failure(name, "setup"):
            distribution = matrix.check_sources(name, label_type)
            matrix.check_exports(name, label_type, distribution)
            tables[name] = distribution.to_arrow(sort=True)
    matrix.check_wide_exports(tables)
    return {"failures": matrix.failures, "routes": matrix.routes}


if __name__ == "__main__":
    print(json.dumps(run_matrix(Path(sys.argv[1]))))
