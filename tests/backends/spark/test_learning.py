import pandas as pd
import pytest

import relcomp as rc
from tests.random_models import to_row_dict


def test_smoothed_classifier_predicts_unseen_label(spark, db):
    records = spark.createDataFrame(list(zip("abc", "kkl", strict=True)), ["A", "C"])
    f = db.distribution(records, weight=None)
    model = rc.learn(f, target="C", max_size=1, prior=1)
    predictions = model.predict(pd.DataFrame({"id": [5, 6], "A": ["c", "new"]}), "C", keep="id")
    assert predictions.unseen == {"A": 1}
    assert to_row_dict(predictions) == pytest.approx({(0, 5, "l"): 0.625, (1, 6, "k"): 0.6})
    with pytest.raises(rc.InputError, match="not available on Spark"):
        rc.learn(f.given(C="k"), prior=1, max_size=1)


def test_missing_values_are_rejected_unless_they_are_labels(spark, db):
    f = db.distribution(spark.createDataFrame([("a", 3), (None, 1)], ["A", "p"]))
    with pytest.raises(rc.InputError, match="by EM needs DuckDB"):
        rc.learn(f)
    assert rc.learn(f, missing="label").probability(A="a") == pytest.approx(0.75)


def test_network_composes_conditional_tables(spark, db):
    first = db.distribution(spark.createDataFrame([("a", 3), ("b", 1)], ["A", "p"]))
    factors = spark.createDataFrame([("a", 0, 0.5), ("a", 1, 0.5), ("b", 1, 1.0)], ["A", "B", "p"])
    model = rc.network([db.distribution(factors, given="A"), first])
    assert model.probability(B=1) == pytest.approx(0.625)
    with pytest.raises(rc.InputError, match="not to 1"):
        db.distribution(factors, given="B")


def test_gaps_are_filled_with_real_labels(spark, db):
    records = pd.DataFrame({"A": ["a", "a", "b", None], "B": [1, None, 2, 2]}).astype(
        {"B": "Int64"}
    )
    f = db.distribution(records, weight=None)
    with pytest.raises(rc.InputError, match="missing='unobserved'"):
        f.impute(records, ["A", "B"])
    result = f.impute(records, ["A", "B"], missing="unobserved")
    assert result.to_arrow().to_pydict() == {"A": [*"aabb"], "B": [1, 1, 2, 2]}
    assert result.to_spark().count() == 4
    predictions = f.predict(pd.DataFrame({"A": ["a"]}), ["A", "B"]).to_pandas()
    assert predictions.to_dict("records") == [{"case": 0, "A": "a", "B": 1, "p": 0.25}]
