"""Inference, sampling, fitting and persistence on Spark match DuckDB or the oracle."""

import json
import uuid
from pathlib import Path

import pandas as pd
import pytest
from scipy.stats import chisquare

import relcomp as rc
from relcomp.config import set_config
from tests.oracle import ExactTable, make_binary
from tests.random_models import assert_equal, load_exact, to_frame, to_row_dict
from tests.test_docs import ROOT, check_page

G, H = make_binary("AB", 1, 2, 3, 4), make_binary("BC", 1, 3, 0, 2)


@pytest.fixture(scope="module")
def db(spark):
    with rc.connect(spark) as database:
        yield database


@pytest.fixture(scope="module")
def load_remote(spark, db):
    return lambda exact: db.distribution(spark.createDataFrame(to_frame(exact).infer_objects()))


@pytest.fixture(scope="module")
def f(load_remote):
    return load_remote(G) >> load_remote(H)


def test_posteriors_match_oracle(spark, f):
    cases = spark.createDataFrame([(1, None), (None, 1), (1, 0), (7, 0)], "B int, C int")
    actual = f.posteriors(cases, "A").to_pandas(sort=True)
    for case, evidence in enumerate([{"B": 1}, {"C": 1}]):
        assert_equal(
            actual[actual.case == case][["A", "p"]], (G >> H).given(evidence).marginal("A")
        )
    assert list(actual[actual.p.isna()].case) == [2, 3]


def test_large_case_frame_is_not_collected(spark, f):
    cases = spark.range(100_001).selectExpr("id % 2 AS B")
    for call in (f.posteriors, f.impute):
        with pytest.raises(rc.TooLargeError, match="toArrow"):
            call(cases, "A")


def test_cases_are_evaluated_once_in_order(spark, f):
    """A JVM property detects re-evaluation, as a random generator would be seeded by the plan."""
    key = f"relcomp.test.{uuid.uuid4().hex}"
    # `setProperty` returns the previous value, which exists only if the row was evaluated before.
    previous_value_sql = (
        f"java_method('java.lang.System', 'setProperty', concat('{key}', id), 'again')"
    )
    cases = spark.range(6, numPartitions=3).selectExpr(
        "id", "id % 2 AS B", f"{previous_value_sql} AS run"
    )
    actual = f.posteriors(cases, "A", keep=["id", "run"]).to_pandas(sort=True)
    assert "again" not in set(actual.run)
    assert actual.id.tolist() == actual.case.tolist()
    assert {row.run for row in cases.collect()} == {"again"}


def test_sample_follows_distribution(f):
    sample = f.sample(4_000, seed=1)
    counts = sample.to_pandas().value_counts().to_dict()
    exact = (G >> H).p
    assert counts.keys() == exact.keys()
    assert (
        chisquare([counts[k] for k in exact], [4_000 * float(p) for p in exact.values()])[1] > 0.01
    )
    assert sample.to_spark().toPandas().value_counts().to_dict() == counts


def test_population_meets_exact_margin(f):
    people = f.population(20, exact=["A"], seed=1).to_pandas()
    assert list(people.groupby("A")["count"].sum()) == [6, 14]


def test_bounds_match_duckdb(f):
    actual = rc.bounds(*f.tables).to_pandas(sort=True)
    pd.testing.assert_frame_equal(
        actual, rc.bounds(load_exact(G), load_exact(H)).to_pandas(sort=True)
    )


@pytest.mark.parametrize(("variables", "mean"), [("A", None), ("", "A")])
def test_conditional_bounds_match_duckdb(f, variables, mean):
    actual, expected = (
        model.compute_bounds(*variables, given="C", mean=mean).to_pandas(sort=True)
        for model in (f, load_exact(G) >> load_exact(H))
    )
    pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize(("variables", "mean"), [("D", None), ("BCD", None), ("", "D")])
def test_chain_bounds_match_duckdb(load_remote, variables, mean):
    tables = G, H, make_binary("CD", 9, 1, 1, 5)
    actual, expected = (
        (f >> g >> h).compute_bounds(*variables, given="A", mean=mean).to_pandas(sort=True)
        for f, g, h in (map(load_remote, tables), map(load_exact, tables))
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_fit_margins_matches_duckdb(load_remote):
    joint = make_binary("ABC", 1, 2, 3, 4, 5, 6, 7, 9)
    margins = [joint.marginal(*pair) for pair in ("AB", "BC", "AC")]
    fitted = rc.fit_margins(map(load_remote, margins), tol=1e-5)
    assert to_row_dict(fitted) == pytest.approx(
        to_row_dict(rc.fit_margins(map(load_exact, margins))), abs=1e-4
    )


@pytest.mark.parametrize(
    "call",
    [
        rc.learn,
        lambda f: f.marginals()["C"],
        lambda f: f.given_likelihood(C={0: 1, 1: 3}),
        lambda f: f.given(f.most_probable()[0]),
        lambda f: f.eliminate("B"),
        lambda f: rc.compose(f.tables[0], f.given(B=0), backoff=[["A"]]),
    ],
)
def test_other_calls_match_duckdb(f, call):
    assert to_row_dict(call(f)) == pytest.approx(to_row_dict(call(load_exact(G) >> load_exact(H))))


def test_bif_export_round_trips(f, tmp_path):
    f.to_bif(tmp_path / "network.bif")
    assert_equal(rc.read_bif(tmp_path / "network.bif").to_pandas().astype(float), G >> H)


def test_saving_remote_model_to_duckdb_raises(f):
    with (
        rc.connect() as duckdb_database,
        pytest.raises(rc.InputError, match="not available on Spark"),
    ):
        duckdb_database.save("m", f)


def test_saved_model_is_view_and_reloads(spark, db, f):
    mixed = (f >> load_exact(make_binary("CD", 1, 1, 1, 3), db)).given(D=1).marginal("A", "C")
    exact = (G >> H >> make_binary("CD", 1, 1, 1, 3)).given({"D": 1}).marginal("A", "C")
    spark.sql("CREATE VIEW user_view AS SELECT 1 AS one")
    db.save("m", f)
    for name, options, message_pattern in (
        ("m", {}, "already"),
        ("user_view", {"replace": True}, "of its own"),
    ):
        with pytest.raises(rc.InputError, match=message_pattern):
            db.save(name, mixed, **options)
    db.save("m", mixed, replace=True)
    assert_equal(spark.sql("SELECT * FROM m").toPandas(), exact)
    with rc.connect(spark) as second_database:
        assert second_database.models() == ["m"]
        loaded = second_database.load("m")
        second_database.drop("m")
        assert_equal(loaded, exact)
    remaining_tables = [
        t.tableName for t in spark.sql("SHOW TABLES").collect() if not t.isTemporary
    ]
    assert remaining_tables == ["user_view"]
    with pytest.raises(rc.InputError, match="DuckDB's"):
        db.install_macros()


def test_saved_model_is_redacted(spark, db):
    records = [("anna", "North", 1), ("ben", "North", 1), ("secret", "secret South", 0)]
    people = spark.createDataFrame(records, "name string, region string, secret_code int")
    f = db.distribution(people, weight=None).given(region="North").marginal("name", "region")
    for model in (f, f.marginals("name")["name"]):
        db.save("m", model, replace=True)
        for table in spark.sql("SHOW TABLES LIKE 'relcomp_*'").collect():
            if not table.isTemporary:
                assert "secret" not in str(spark.table(table.tableName).collect())
        assert "secret" not in spark.sql("SHOW CREATE TABLE m").first()[0]
        assert {row.name: row.p for row in spark.table("m").collect()} == {"anna": 0.5, "ben": 0.5}
        assert db.load("m").total == pytest.approx(2)
    db.drop("m")


def test_format_1_model_loads(spark, db):
    """Never rewrite this fixture: it represents the catalogs that users have."""
    saved = json.loads(Path(__file__).with_name("format1.json").read_text(encoding="utf-8"))
    for name, table in saved["tables"].items():
        spark.createDataFrame(table["rows"], table["schema"]).write.saveAsTable(name)
    spark.sql(saved["view"])
    first = ExactTable.from_rows(("A", "B"), [(("x", 0), 5), (("x", 1), 1), ((None, 1), 2)])
    inner = (make_binary("BC", 1, 2, 3, 4) >> make_binary("CD", 4, 0, 2, 1)).given({"D": 0})
    exact = first >> (inner.marginal("B", "C") >> make_binary("CE", 1, 1, 1, 7))
    assert_equal(spark.table("nested").toPandas(), exact)
    assert_equal(db.load("nested"), exact)
    db.drop("nested")
    assert not any(map(spark.catalog.tableExists, saved["tables"]))


def test_spark_docs_example_runs(spark, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    set_config(max_driver_bytes=2**27)
    # The JVM keeps its initial working directory.
    read_csv = type(spark.read).csv
    monkeypatch.setattr(
        type(spark.read),
        "csv",
        lambda self, path, **options: read_csv(self, str(tmp_path / path), **options),
    )
    check_page(ROOT / "docs/spark.md", {}, capfd)


def test_balanced_population_and_sample_meet_targets(f):
    people = f.population(40, balance=["A", "B", "C"], seed=1)
    cells = people.cells.to_pandas()
    assert ((cells.target - cells.fitted).abs() < 1).all()
    assert people.records().to_pandas().record.tolist() == list(range(1, 41))
    members = people.members(pd.DataFrame({"A": f.labels("A") * 2}), on="A")
    assert len(members.to_pandas()) == 80
    sample = f.sample(1_000, seed=1, balanced=True).to_pandas()
    assert sorted(sample.A.value_counts()) == [300, 700]


def test_matching_variables_match_duckdb(f):
    actual = rc.matching_variables(*f.tables, sample_sizes=(900, 900)).to_pandas()
    expected = rc.matching_variables(
        load_exact(G), load_exact(H), sample_sizes=(900, 900)
    ).to_pandas()
    pd.testing.assert_frame_equal(actual, expected)
