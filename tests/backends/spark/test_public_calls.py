"""Each public call returns the same result on Spark as on DuckDB, under non-default settings."""

import pickle

import networkx as nx
import pandas as pd
import pyarrow as pa
import pytest

import relcomp as rc
from relcomp.config import override_config
from tests.backends.spark.conftest import NONDEFAULT_SETTINGS, override_spark_settings
from tests.oracle_checks import run_sql

TABLES = {
    "homes": {"home": [1, 2, 3], "Area": ["n", "n", "s"], "rooms": [1, 4, 4], "p": [20, 30, 70]},
    "rents": {"rooms": [1, 1, 4, 4], "rent": ["", " hi", " hi", None], "p": [7, 2, 5, 12]},
    "north": {"Area": ["n"], "sea": [True], "p": [1]},
    "areas": {"Area": ["n", "s"], "p": [60, 40]},
    "chances": {"Area": ["n", "n", "s"], "wet": [0, 1, 1], "p": [0.25, 0.75, 1]},
    "persons": {"home": [1, 2, 2, 3], "sex": ["f", "f", "m", "m"]},
    "targets": {"Area": ["n", "s"], "count": [30, 10]},
    "women": {"sex": ["f"], "count": [45]},
    "cases": {"id": [7, 8, 9], "Area": ["s", "n", "n"], "rooms": [4, 1, 4]},
}


class CallContext:
    """`TABLES` as a backend's native DataFrames, and a model of two of them."""

    def __init__(self, db, to_frame):
        self.db = db
        for name, columns in TABLES.items():
            setattr(self, name, to_frame(columns))
        self.g, self.h, self.margin = map(db.distribution, (self.homes, self.rents, self.areas))
        self.f = self.g >> self.h

    def save_and_load(self, model, **options):
        self.db.save("calls", model, **options)
        try:
            return self.db.load("calls").to_pandas(sort=True)
        finally:
            self.db.drop("calls")

    def build_population(self):
        return self.g.population(12, balance=["Area", "rooms"], seed=1)

    def fit_controls(self, *controls, **options):
        return rc.fit_margins(list(controls), start=self.g, **options)


CALLS = {
    "between": lambda w: w.f.given(rooms=rc.between(2, 9)).marginal(["rent", "Area"]),
    "other_than": lambda w: w.f.probability(rent=rc.other_than(" hi")),
    "function": lambda w: w.f.probability(home=lambda home: home % 2),
    "labels": lambda w: w.f.given(Area="s").labels("rent"),
    "rename": lambda w: w.f.rename({"rent": "a.* ${b}`"}).marginal("a.* ${b}`"),
    "derive": lambda w: w.f.derive("big", "rooms", {1: "no", 4: "yes"}).marginal("big", "rent"),
    "mean": lambda w: w.f.mean("rooms", by="rent"),
    "sum": lambda w: w.f.sum("rooms"),
    "std": lambda w: w.f.std("rooms"),
    "quantile": lambda w: w.f.quantile("home", 0.3, by="Area"),
    "top": lambda w: w.f.top(2),
    "prepare": lambda w: w.f.prepare().given(rent=" hi").marginal("Area"),
    "pickle": lambda w: pickle.loads(pickle.dumps(w.f.marginal("Area", "rent"))),
    "left join": lambda w: rc.compose(w.g, w.db.distribution(w.north), unmatched="keep"),
    "product": lambda w: w.margin >> w.h,
    "sql": lambda w: run_sql(w.db, w.f.sql(sort=True)).p.tolist(),
    "save": lambda w: w.save_and_load(w.f.marginal("rent")),
    "keep_sources": lambda w: w.save_and_load(w.h.given(rooms=4), keep_sources=True),
    "conditional": lambda w: w.margin >> w.g.conditional("rooms", given="Area"),
    "network": lambda w: rc.network([w.db.distribution(w.chances, given="Area"), w.margin]),
    "control": lambda w: w.fit_controls(rc.control(w.targets)).fit_report.cells,
    "sum control": lambda w: w.fit_controls(rc.control(100), rc.control(340, of="rooms")),
    "members control": lambda w: w.fit_controls(
        rc.control(w.women, members=w.persons, on="home"), unmatched="drop"
    ),
    "soft control": lambda w: w.fit_controls(rc.control(w.targets, sd=2)),
    "harmonize": lambda w: rc.harmonize([w.margin, w.g.marginal("Area")], rtol=0.5)[1],
    "reweight": lambda w: rc.reweight(w.homes, [rc.control(w.targets)], weight="p").weights,
    "reweight to a margin": lambda w: rc.reweight(w.homes, [w.margin], weight="p").weights,
    "population": lambda w: w.build_population().cells,
    "records": lambda w: w.build_population().records(),
    "households": lambda w: w.build_population().members(w.persons, on="home"),
    "balanced sample": lambda w: (
        w.margin.sample(5, seed=1, balanced=True).to_pandas().Area.eq("n").sum()
    ),
    "learn": lambda w: rc.learn(w.g, max_size=3),
    "smoothing": lambda w: rc.learn(w.h, prior=1, missing="label"),
    "smoothing a part": lambda w: rc.learn(w.h.given(rooms=4), prior=1, missing="label"),
    "smoothed fit": lambda w: rc.RecursiveModel.from_dag(nx.DiGraph([("rooms", "rent")])).fit(
        w.h, prior=2, missing="label"
    ),
    "predict": lambda w: rc.learn(w.h, target="rent", prior=1, missing="label").predict(
        w.cases[["id", "rooms"]], "rent", keep="id"
    ),
    "log_probabilities": lambda w: w.f.log_probabilities(w.cases, ignore="id"),
    "impute": lambda w: w.g.impute(w.cases, ["home"], seed=1),
}
# These need all the labels of a variable, which a large table leaves in the cluster.
NEEDS_LOCAL_LABELS = {"sum control", "reweight to a margin", "smoothing a part"}


@pytest.fixture(scope="module")
def duckdb_context():
    with rc.connect() as db:
        yield CallContext(db, pd.DataFrame)


@pytest.fixture(scope="module", params=["small", "huge"])
def spark_context(request, spark):
    def to_spark_frame(columns):
        return spark.createDataFrame(pa.table(columns))

    with (
        override_spark_settings(spark, NONDEFAULT_SETTINGS),
        override_config(max_driver_bytes=2**27 if request.param == "small" else 0),
    ):
        initial_settings = spark.conf.getAll
        with rc.connect(spark) as db:
            yield CallContext(db, to_spark_frame), request.param
        assert spark.conf.getAll == initial_settings


@pytest.mark.parametrize("name", CALLS)
def test_call_matches_duckdb_or_raises(spark_context, duckdb_context, name):
    context, strategy = spark_context
    assert context.g._model.terms[0].domains["Area"][0].has_local_labels == (strategy == "small")
    if strategy == "huge" and name in NEEDS_LOCAL_LABELS:
        with pytest.raises(rc.InputError, match="not available on Spark"):
            CALLS[name](context)
        return
    actual, expected = CALLS[name](context), CALLS[name](duckdb_context)
    if isinstance(expected, rc.Table):
        actual, expected = actual.to_pandas(sort=True), expected.to_pandas(sort=True)
    if isinstance(expected, pd.DataFrame | pd.Series):
        pd.testing.assert_frame_equal(pd.DataFrame(actual), pd.DataFrame(expected), rtol=1e-6)
    else:
        assert actual == pytest.approx(expected)
