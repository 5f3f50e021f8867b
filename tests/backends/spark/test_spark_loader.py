"""Loading on Spark: labels, invalid tables, and which data reach the driver."""

import datetime
import random
from decimal import Decimal

import pandas as pd
import pytest

import relcomp as rc
from tests.learning.test_sample_size import build_noise_frame, compute_kish_size
from tests.random_models import to_row_dict
from tests.totals.sampler_cases import CASES


@pytest.fixture
def people(spark):
    cells = [("f", 1, 3.0), ("m", 1, 1.0), ("m", None, 2.0), ("m", None, 2.0), ("x", 2, 0.0)]
    return spark.createDataFrame(cells, "sex string, town int, p double")


EXPECTED_PEOPLE = {("f", 1): 3 / 8, ("m", 1): 1 / 8, ("m", None): 1 / 2}


def list_views(spark):
    return {view.viewName for view in spark.sql("SHOW VIEWS").collect()}


def test_all_sources_and_exports_round_trip(spark, db, load_strategy, people, tmp_path):
    people.createOrReplaceTempView("people")
    people.write.parquet(str(tmp_path / "directory"))
    assert to_row_dict(db.table("people")) == EXPECTED_PEOPLE
    f = db.distribution(tmp_path / "directory")
    assert (f.total, f.num_rows(), f.probability(sex="x")) == (8, 3, 0)
    assert to_row_dict(f.to_arrow().to_pandas()) == EXPECTED_PEOPLE
    f.to_parquet(tmp_path / "out.parquet")
    assert to_row_dict(pd.read_parquet(tmp_path / "out.parquet")) == EXPECTED_PEOPLE
    result = f.to_spark(sort=True)
    del f
    db.connection  # noqa: B018 - drops the tables of what was discarded
    assert result.sparkSession is spark
    assert [tuple(row) for row in result.collect()] == [(*k, p) for k, p in EXPECTED_PEOPLE.items()]


def test_labels_match_across_dtypes_by_canonical_string(spark, db, load_strategy):
    day = datetime.date(2024, 5, 1)
    typed = spark.createDataFrame(
        [(7, True, day, Decimal("1.50"), 2.0), (2**60 + 1, False, None, Decimal(10), float("nan"))],
        "a long, b boolean, c date, d decimal(5, 2), e double",
    )
    texts = [("7", "True", "2024-05-01", "1.5", "2"), (str(2**60 + 1), "False", None, "10", None)]
    f = db.distribution(typed, weight=None)
    remote = spark.createDataFrame(texts, list("abcde"))
    assert f.support.issubset(db.relation(remote))
    assert f.support.issubset(db.relation(pd.DataFrame(texts, columns=list("abcde"))))
    assert f.probability(a="7", b=True, c=day, d=1.5, e=2) == 0.5
    with pytest.raises(rc.InputError, match="No table has the label '07'"):
        f.given(a="07")


def test_validity_reports_witnesses_and_near_match(spark, db, people):
    jobs = spark.createDataFrame([("f", "cook", 1), ("M ", "cook", 1)], ["sex", "job", "p"])
    report = (db.distribution(people) >> db.distribution(jobs)).validate()
    assert to_row_dict(report.witnesses) == {("m",): 5 / 8}
    assert "differ only by case or spaces" in repr(report)


def test_row_id_is_consecutive_across_partitions(spark, db, load_strategy):
    f = db.distribution(spark.range(10, 17, numPartitions=3), weight=None, row_id="row")
    assert set(to_row_dict(f)) == {(10 + i, i) for i in range(7)}
    only = db.distribution(spark.range(4), ["row"], weight=None, row_id="row")
    assert to_row_dict(only) == {(i,): 0.25 for i in range(4)}


@pytest.mark.parametrize(
    ("select", "message"),
    [
        ("SELECT 1 AS a, -1 AS p", "negative"),
        ("SELECT 1 AS a, double('NaN') AS p", "missing|no weight"),
        ("SELECT 1 AS a, int(NULL) AS p", "missing|no weight"),
        ("SELECT 1 AS a, 0 AS p", "Every weight"),
        ("SELECT 1 AS a, 1 AS p WHERE false", "no rows"),
        ("SELECT 1 AS a, '1' AS p", "Cast them"),
        ("SELECT 1 AS a, 1 AS n", "no weight column"),
        ("SELECT 1 AS a, 2 AS A, 1 AS p", "only by case"),
        ("SELECT array(1) AS a, 1 AS p", "cannot be labels"),
        ("SELECT * FROM VALUES ('f', 2), ('m', 3), ('Total', 5) AS t(a, p)", "'Total' in 'a'"),
        ("SELECT * FROM VALUES (1, 31417), (0, 58600), (2, 27183) AS t(a, p)", "0 in 'a'"),
    ],
)
def test_invalid_tables_are_rejected(spark, db, load_strategy, select, message):
    with pytest.raises(rc.InputError, match=message):
        db.distribution(spark.sql(select))


def test_total_in_unselected_column_is_detected(spark, db, load_strategy):
    cells = spark.sql("SELECT 1 AS b, * FROM VALUES ('f', 2), ('m', 3), ('Total', 5) AS t(a, p)")
    with pytest.raises(rc.InputError, match="'Total' in 'a'"):
        db.distribution(cells, ["b"])
    assert db.distribution(cells, ["b"], totals="keep").total == 10


@pytest.mark.parametrize("case", CASES)
def test_totals_verdict_matches_other_samplers(spark, db, case):
    cells, is_part = CASES[case]()
    table = spark.createDataFrame(cells.assign(is_part=is_part)).cache()
    expected = "in 'area'" if "grand" in case else "There are totals"
    with pytest.raises(rc.InputError, match=expected):
        db.distribution(table.drop("is_part"))
    assert db.distribution(table.where("is_part"), []).total == cells.p[is_part].sum()


def test_duplicate_code_is_rejected(spark, db, load_strategy):
    rows = "('a', 410), ('b', 977), ('c', 123), ('b', 977)"
    with pytest.raises(rc.InputError, match=r"twice with the same weights, such as 'b'"):
        db.distribution(spark.sql(f"SELECT * FROM VALUES {rows} AS t(code, p)"), totals="drop")


def build_subtotal_table(spark):
    """Return towns after their region's subtotal, by sex, and the sum of the towns."""
    rng, cells = random.Random(0), []
    for region in ("North", "South", "West"):
        towns = {f"{region[0]}{i}": rng.sample(range(1000, 9000), 2) for i in range(4)}
        towns = {region: [*map(sum, zip(*towns.values(), strict=True))], **towns}
        cells += [(area, *cell) for area, n in towns.items() for cell in zip("fm", n, strict=True)]
    return spark.createDataFrame(cells, ["area", "sex", "p"]), sum(c[2] for c in cells) / 2


@pytest.mark.parametrize("load_strategy", ["small", "large", "huge"], indirect=True)
def test_subtotals_are_not_counted_twice(spark, db, load_strategy):
    table, total = build_subtotal_table(spark)
    regions = ["North", "South", "West"]
    with pytest.raises(rc.InputError, match="There are totals"):
        db.distribution(table)
    for totals in ("drop", {"area": regions}):
        if load_strategy == "huge":
            with pytest.raises(rc.InputError, match="filter them out"):
                db.distribution(table, totals=totals)
        else:
            assert db.distribution(table, ["sex"], totals=totals).total == total
    assert db.distribution(table.where(~table.area.isin(regions))).total == total


def test_integer_survey_weights_are_not_treated_as_counts(spark, db, load_strategy):
    records = build_noise_frame(lambda w: (1000 * w).round(), width=3, n=500)
    f = db.distribution(spark.createDataFrame(records), ["x0", "x1", "x2"])
    with pytest.raises(rc.InputError, match=f"sample_size={compute_kish_size(records):.6g}"):
        rc.learn(f, max_size=3)


def test_source_is_evaluated_once(spark, db, load_strategy):
    before = (
        f"java_method('java.lang.System', 'setProperty', concat('{load_strategy}', id), 'again')"
    )
    source = spark.range(6, numPartitions=3).selectExpr(f"{before} AS run", "1 AS p")
    assert "again" not in db.distribution(source).labels("run")
    assert db.distribution(source).labels("run") == ["again"]


def test_csv_directory_is_read_on_driver(db, tmp_path):
    (tmp_path / "one.csv").write_text("a,p\nx,1\ny,3\n")
    assert to_row_dict(db.distribution(tmp_path)) == {("x",): 0.25, ("y",): 0.75}


def test_driver_local_file_is_read_on_driver(db, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The JVM keeps the directory that it started in.
    pd.DataFrame({"a": ["x", "y"], "p": [1, 3]}).to_parquet("here.parquet")
    assert to_row_dict(db.distribution("here.parquet")) == {("x",): 0.25, ("y",): 0.75}


def test_duckdb_reads_spark_dataframe(people):
    assert to_row_dict(rc.distribution(people)) == EXPECTED_PEOPLE


def test_unsupported_requests_are_rejected(spark, db, people):
    local = rc.distribution(pd.DataFrame({"sex": ["f"], "p": 1}))
    for call, message in (
        (lambda: local >> db.distribution(people, ["sex"]), "two different databases"),
        (local.to_spark, "DuckDB database"),
        (lambda: db.table("absent"), "absent"),
        (lambda: db.distribution("absent.parquet"), "absent.parquet"),
        (lambda: db.distribution(people, decimal=","), "only totals"),
        (lambda: rc.connect(spark, threads=1), "are for DuckDB"),
    ):
        with pytest.raises(rc.InputError, match=message):
            call()


def test_data_stays_in_cluster_and_close_drops_views(spark, monkeypatch):
    ids = spark.range(30_000)
    left = ids.selectExpr("concat('k', id) AS key", "id % 3 AS a", "1 AS p")
    right = spark.range(31_000).selectExpr("concat('k', id) AS key", "id % 2 AS b", "1 AS p")
    collected_sizes = []
    for name in ("collect", "toArrow"):
        original = getattr(type(ids), name)

        def record_size(frame, original=original):
            result = original(frame)
            collected_sizes.append(len(result))
            return result

        monkeypatch.setattr(type(ids), name, record_size)
    before = list_views(spark)
    with rc.connect(spark) as db:
        f = db.distribution(left) >> db.distribution(right)
        assert to_row_dict(f.given(key=["k0", "k1"]).marginal("a", "b")) == {
            (0, 0): 0.5,
            (1, 1): 0.5,
        }
        assert f.to_spark().count() == 30_000
        assert list_views(spark) > before
    assert 0 < max(collected_sizes) <= 2_000
    assert list_views(spark) == before
    with pytest.raises(rc.RelcompError, match="closed"):
        f.to_pandas()
