"""`impute` for variables that the records have, and its policies for the missing label."""

import datetime
import random
from decimal import Decimal
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.sampling import imputation
from tests.inference.case_checks import (
    drop_unrecognized_columns,
    generate_cases,
    generate_model,
    lower_size_thresholds,
    to_evidence_dicts,
)
from tests.oracle import ExactTable
from tests.random_models import LABELS, load_binary, load_exact, sample_subset
from tests.sampling.goodness_of_fit import assert_distributed_as

# Only a child can lack a job.
JOBS = ExactTable.from_rows(
    ["age", "job"],
    [(("child", None), 3), (("child", "a"), 1), (("adult", "a"), 1), (("adult", "b"), 3)],
)


@pytest.mark.parametrize("seed", range(20))
def test_joint_draws_in_gaps_match_oracle(seed, monkeypatch):
    if seed % 4 == 0:
        lower_size_thresholds(monkeypatch)
    rng = random.Random(seed)
    while True:
        recipe = generate_model(rng)
        cases = drop_unrecognized_columns(generate_cases(rng, recipe.variables, 8), recipe)
        if cases.shape[1] > 1:
            break
    exact = recipe.exact()
    targets = list(
        dict.fromkeys([*sample_subset(rng, cases.columns, least=2), rng.choice(exact.variables)])
    )
    records = pd.concat([cases] * 800)
    result = recipe.build().impute(records, targets, seed, unmatched="keep", missing="unobserved")
    actual, unmatched = result.to_pandas(), []
    assert list(actual) == list(dict.fromkeys([*cases, *targets]))
    for index, evidence in enumerate(to_evidence_dicts(cases)):
        rows, gaps = actual.loc[index], [v for v in targets if v not in evidence]
        unchanged = [v for v in cases if v not in gaps]
        pd.testing.assert_frame_equal(rows[unchanged], records.loc[index, unchanged])
        evidence |= {v: [x for x in LABELS[v] if x is not None] for v in gaps}
        if gaps and exact.probability(evidence):
            assert_distributed_as(rows[gaps], exact.given(evidence).marginal(*gaps))
        elif gaps:
            assert rows[gaps].isna().all(axis=None)
            unmatched += range(index, len(records), len(cases))
    assert result.unmatched == sorted(unmatched)


@pytest.mark.parametrize("columns", [["age"], ["age", "job"]])
def test_default_rejects_only_possible_draws_of_missing_label(columns):
    f = load_exact(JOBS)
    records = pd.DataFrame({"age": ["adult", "child"], "job": None})[columns]
    with pytest.raises(rc.InputError, match=r"(?s)'job'.*missing='unobserved'.*missing='label'"):
        f.impute(records, "job")
    assert f.impute(records[:1], "job").to_pandas()["job"].notna().all()
    assert f.given(job=["a", "b"]).impute(records, "job").to_pandas()["job"].notna().all()
    assert f.impute(records, "job", missing="unobserved").to_pandas()["job"][1] == "a"


def test_label_policy_draws_missing_label_and_retains_gaps():
    f, records = load_exact(JOBS), pd.DataFrame({"age": ["child"] * 2000})
    drawn = f.impute(records, "job", seed=0, missing="label").to_pandas()
    assert_distributed_as(drawn, JOBS.given({"age": "child"}))
    pd.testing.assert_frame_equal(f.impute(drawn, "job", missing="label").to_pandas(), drawn)


def test_record_that_allows_only_missing_label_is_unmatched():
    f = load_exact(ExactTable.from_rows("AB", [((0, None), 1), ((1, "x"), 1)]))
    result = f.impute(pd.DataFrame({"A": [1, 0]}), "B", missing="unobserved")
    with pytest.raises(rc.ImpossibleEvidenceError, match="no drawn variable has the missing label"):
        result.to_pandas()
    assert result.unmatched == [1]


def test_unseen_label_of_smoothed_model_is_not_overwritten():
    f = rc.learn(rc.distribution(pd.DataFrame({"A": [*"ab"], "B": [0, 1]}), weight=None), prior=1)
    records = pd.DataFrame({"A": ["new", None, "a"], "B": [None, 1, 0]})
    actual = f.impute(records, ["A", "B"]).to_pandas()
    assert actual["A"][0] == "new"
    assert actual.notna().all(axis=None)


def load_label_model(labels):
    """Return a model in which `key` is the index of `value` in `labels`."""
    return rc.distribution(pd.DataFrame({"key": range(len(labels)), "value": labels}), weight=None)


INTERVALS = pd.interval_range(0, 2)
DATES = [datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)]
TIMES = pd.date_range("2020-01-01", periods=2, tz="Europe/Prague")


@pytest.mark.parametrize(
    ("labels", "values", "dtype"),
    [
        ([1, 2], [1, 2], "Int8"),
        ([1, 2], [1, 2], "float32"),
        ([1, 2], [1, 2], "Sparse[float64]"),
        ([1, 2], [1, 2], "int64[pyarrow]"),
        ([1, 2], ["1", "2"], "str"),
        ([1, 2], ["1", "2"], object),
        (["1", "2"], [1, 2], "float64"),
        (["1", "2"], [1, 2], object),
        ([1, 2**60 + 1], [1, 2**60 + 1], "Int64"),
        ([0.1, 0.2], [0.1, 0.2], "float32"),
        ([0.5, 0.2], [Decimal("0.5"), Decimal("0.2")], object),
        (["True", "False"], [True, False], "boolean"),
        ([True, False], ["True", "False"], "string"),
        ([1, "x"], [1, "x"], object),
        (["a", "b"], ["a", "b"], pd.CategoricalDtype(["z", "b", "a"], ordered=True)),
        (["1", "2"], [1, 2], pd.CategoricalDtype([2, 1, 0])),
        (INTERVALS, INTERVALS, INTERVALS.astype("interval[float64]").dtype),
        (["(0, 1]", "(1, 2]"], INTERVALS, pd.CategoricalDtype(INTERVALS, ordered=True)),
        (DATES, DATES, object),
        (DATES, DATES, "datetime64[s]"),
        (TIMES, TIMES, TIMES.dtype),
    ],
)
def test_pandas_column_retains_dtype_and_position(labels, values, dtype):
    expected = pd.DataFrame({"value": pd.Series([*values, values[0]], dtype=dtype)})
    expected = expected.assign(key=[0, 1, 0]).set_axis([7, 7, 3])
    records = expected.assign(value=pd.Series([values[0], None, None], dtype=dtype).array)
    records = records.astype({"value": dtype})
    result = load_label_model(labels).impute(records, "value")
    pd.testing.assert_frame_equal(result.to_pandas(), expected)
    assert result.to_arrow()["value"].null_count == 0
    assert records["value"].isna().sum() == 2


@pytest.mark.parametrize(
    "dtype",
    [pa.int8(), pa.uint64(), pa.float32(), pa.string(), pa.dictionary(pa.int8(), pa.string())],
)
def test_arrow_column_retains_type_in_every_export(dtype, tmp_path):
    values = pa.array(["1", None, None]).cast(dtype)
    records = pa.table({"value": pa.chunked_array([values[:2], values[2:]]), "key": [0, 1, 0]})
    pq.write_table(records, tmp_path / "in.parquet")
    for source in (records, tmp_path / "in.parquet"):
        result = load_label_model([1, 2]).impute(source, "value")
        result.to_parquet(tmp_path / "out.parquet")
        for table in (result.to_arrow(), pq.read_table(tmp_path / "out.parquet")):
            assert table.schema == records.schema
            assert table["value"].cast(pa.string()).to_pylist() == ["1", "2", "1"]
    result.to_csv(tmp_path / "out.csv")
    assert pd.read_csv(tmp_path / "out.csv")["value"].tolist() == [1, 2, 1]


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical, pl.Enum(["b", "a"])])
def test_polars_column_retains_dtype(dtype):
    records = pl.DataFrame({"value": pl.Series(["a", None], dtype=dtype), "key": [0, 1]})
    actual = pl.DataFrame(load_label_model(["a", "b"]).impute(records, "value").to_arrow())
    assert actual["value"].to_list() == ["a", "b"]
    assert (actual["value"].dtype == pl.String) == (dtype == pl.String)


@pytest.mark.parametrize(
    ("labels", "cells", "expected"),
    [
        ([1, 2], ["1", "NA"], [1, 2]),
        ([1, 2], ["", ""], [1, 2]),
        (["01", "02"], ["01", ""], ["01", "02"]),
        ([1.5, 2.0], ["1.5", ""], [1.5, 2.0]),
        (["1", "2+"], ["1", ""], ["1", "2+"]),
    ],
)
def test_csv_gaps_are_filled(labels, cells, expected, tmp_path):
    (tmp_path / "in.csv").write_text(f"value,key\n{cells[0]},0\n{cells[1]},1\n")
    result = load_label_model(labels).impute(tmp_path / "in.csv", "value", na_values=["NA"])
    assert result.to_arrow().to_pydict() == {"value": expected, "key": [0, 1]}


@pytest.mark.parametrize("dtype", [object, float, "category", "str"])
def test_column_of_only_gaps_is_filled(dtype):
    records = pd.DataFrame({"value": pd.Series([None, None], dtype=dtype), "key": [0, 1]})
    result = load_label_model(["a", "b"]).impute(records, "value")
    assert result.to_pandas()["value"].tolist() == ["a", "b"]
    assert result.to_arrow()["value"].to_pylist() == ["a", "b"]


def test_unordered_categorical_gains_categories():
    labels = [f"v{index}" for index in range(200)]
    records = pd.DataFrame({"value": pd.Categorical(["v0", *[None] * 199]), "key": range(200)})
    result = load_label_model(labels).impute(records, "value")
    assert result.to_pandas()["value"].cat.categories[0] == "v0"
    assert result.to_pandas()["value"].tolist() == result.to_arrow()["value"].to_pylist() == labels


@pytest.mark.parametrize(
    ("labels", "column", "message"),
    [
        (["1", "2+"], pd.array([1, None], "Int64"), "type int64.*'2\\+'"),
        ([1, 300], pd.array([1, None], "Int8"), "type int8.*300"),
        (["1", "02"], pd.array([1, None], "Int64"), "type int64.*'02'"),
        (["a", "b"], pd.Categorical(["a", None], ordered=True), "ordered categorical.*'b'"),
    ],
)
def test_column_that_cannot_represent_draw_is_rejected(labels, column, message):
    result = load_label_model(labels).impute(
        pd.DataFrame({"value": column, "key": [0, 1]}), "value"
    )
    with pytest.raises(rc.InputError, match=message):
        result.to_pandas()


def test_gaps_in_index_are_rejected():
    records = pd.DataFrame({"value": ["a", None], "key": [0, 1]}).set_index("value")
    with pytest.raises(rc.InputError, match="reset_index"):
        load_label_model(["a", "b"]).impute(records, "value")


@pytest.mark.parametrize("row_count", [0, 2])
def test_records_without_gaps_are_unchanged(row_count, tmp_path):
    """The second record has probability 0, but needs no draw."""
    records = pd.DataFrame({"value": ["a", "a"], "key": [0, 1]})[:row_count]
    result = load_label_model(["a", "b"]).impute(records, "value")
    pd.testing.assert_frame_equal(result.to_pandas(), records)
    result.to_csv(tmp_path / "out.csv")
    assert len(pd.read_csv(tmp_path / "out.csv")) == result.num_rows() == row_count


def test_gap_patterns_share_one_elimination():
    f = rc.compose(
        *(load_binary(a + b, 1, 2, 3, 4) for a, b in zip("ABCDEFG", "BCDEFGH", strict=True))
    )
    records = f.sample(2000, seed=0).to_pandas()
    records = records.mask(np.random.default_rng(0).random(records.shape) < 0.5)
    assert len(records.isna().drop_duplicates()) > 250
    with mock.patch.object(imputation, "eliminate_batch", wraps=imputation.eliminate_batch) as spy:
        assert f.impute(records, f.variables).to_pandas().notna().all(axis=None)
    assert spy.call_count == 1


def test_arrow_dictionary_of_intervals_is_filled():
    frame = pd.DataFrame({"key": [0, 1], "value": pd.Categorical.from_codes([0, -1], INTERVALS)})
    result = load_label_model(INTERVALS).impute(pa.Table.from_pandas(frame), "value")
    assert result.to_pandas()["value"].tolist() == [*INTERVALS[:2]]


def test_error_for_records_without_donors_recommends_learning():
    records = pd.DataFrame({"key": [0, 1, 2], "value": ["a", "b", None]})
    source = rc.distribution(records, weight=None)
    with pytest.raises(rc.ImpossibleEvidenceError, match=r"rc\.learn with a `prior`"):
        source.impute(records, "value", missing="unobserved").to_pandas()
    assert rc.learn(source, prior=1).impute(records, "value").to_pandas()["value"].notna().all()
