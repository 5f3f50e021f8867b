import json
import pickle
from pathlib import Path

import pandas as pd
import pytest

import relcomp as rc
from tests.random_models import to_row_dict
from tests.uncertainty.survey_checks import build_records, compute_total_se


def test_models_saved_by_0_2_0_load(spark, db):
    """Never regenerate this fixture: it represents the catalogs that users have."""
    saved = json.loads(Path(__file__).with_name("format1_0.2.0.json").read_text(encoding="utf-8"))
    for name, table in saved["tables"].items():
        spark.createDataFrame(table["rows"], table["schema"]).write.saveAsTable(name)
    for view in saved["views"]:
        spark.sql(view)
    expected = {(1, 1, "no", False): 0.4, (2, 2, None, True): 0.4, (3, 2, None, True): 0.2}
    assert to_row_dict(spark.table("joined").toPandas()) == pytest.approx(expected)
    assert to_row_dict(db.load("joined")) == pytest.approx(expected)
    cells = db.load("fit").fit_report.cells.to_pandas(sort=True)
    assert cells["fitted"].tolist() == pytest.approx([10, 16])
    db.drop("fit")
    db.drop("joined")


def test_saved_fit_omits_dropped_labels(db):
    zones = db.distribution(pd.DataFrame({"zone": ["a", "b", "secret"], "p": 1}))
    ages = db.distribution(pd.DataFrame({"age": [1, 2], "p": [1, 3]}))
    control = rc.control(pd.DataFrame({"zone": ["a", "b"], "count": [4, 12]}))
    fit = rc.fit_margins([control], start=ages >> zones, unmatched="drop")
    assert b"secret" not in pickle.dumps(fit)
    db.save("dropped", fit)
    loaded = db.load("dropped")
    assert loaded.probability(zone="b", age=2) == pytest.approx(9 / 16)
    with pytest.raises(rc.InputError, match="No table has the label"):
        loaded.probability(zone="secret")
    db.drop("dropped")


def test_replicate_weights_are_saved_with_keep_sources(spark, db):
    records = spark.createDataFrame(build_records()[["stratum", "psu", "w", "y"]])
    survey = db.distribution(records, ["y"], weight="w", design=rc.SurveyDesign("stratum", "psu"))
    db.save("survey", survey, keep_sources=True)
    assert compute_total_se(db.load("survey")) == pytest.approx(1071.79195742)
    db.drop("survey")
