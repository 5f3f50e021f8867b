import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relcomp as rc
from relcomp.arrays import random_numbers
from relcomp.config import override_config
from tests.arrays.strategy_checks import assert_strategy
from tests.random_models import generate_valid_recipe, load_binary, random_generators


def assert_same_draws_as_sql(draw_table):
    with override_config(sample_block_rows=700), assert_strategy("sample", "arrays"):
        actual = draw_table().to_pandas()
    with override_config(forced_strategy="sql"), assert_strategy("sample", "sql"):
        expected = draw_table().to_pandas()
    pd.testing.assert_frame_equal(actual, expected)


@settings(max_examples=settings().max_examples // 2 + 1)
@given(
    rng=random_generators,
    terms=st.integers(1, 6),
    size=st.sampled_from([1, 30, 2_000]),
    balanced=st.booleans(),
)
def test_arrays_draw_same_records_as_sql(rng, terms, size, balanced):
    model = generate_valid_recipe(rng, terms, derived=0.3).build() >> load_binary("Z", 1, 2)
    assert_same_draws_as_sql(lambda: model.sample(size, seed=terms, balanced=balanced))


@pytest.mark.parametrize("label_count", [126, 127, 129, 40_000])
def test_arrays_match_sql_on_skewed_tables_with_many_labels(label_count):
    rng = np.random.default_rng(label_count)
    labels = np.arange(label_count)
    left = pd.DataFrame({"A": labels, "B": labels % 7, "p": rng.random(label_count) ** 40})
    right = pd.DataFrame({"A": labels.repeat(3), "C": rng.integers(200, size=3 * label_count)})
    model = rc.distribution(left) >> rc.distribution(right, weight=None)
    assert_same_draws_as_sql(lambda: model.sample(20_000, seed=1))


def test_balanced_arrays_match_sql_if_stages_have_context():
    rng = np.random.default_rng(0)
    scopes = ["A", "AB", "AC", "BD", "CE", "DEF"]
    model = rc.compose(*(load_binary(s, *rng.integers(1, 9, 2 ** len(s)).tolist()) for s in scopes))
    assert_same_draws_as_sql(lambda: model.sample(3_000, seed=1, balanced=True))


def test_balanced_sample_beyond_memory_limit_runs_in_sql():
    with rc.connect(memory_limit="100MB") as db, assert_strategy("sample", "sql"):
        model = db.distribution(pd.DataFrame({"A": [1, 2]}), weight=None)
        assert model.sample(10**6, balanced=True).num_rows() == 10**6


def test_sparse_conditioning_codes_are_joined_in_sql():
    diagonal = pd.DataFrame({"A": range(1_000), "B": range(1_000)})
    model = rc.distribution(diagonal, weight=None)
    model >>= rc.distribution(diagonal.assign(C=range(1_000)), weight=None)
    with assert_strategy("sample", "sql"):
        assert (model.sample(50, seed=0).to_pandas().nunique(axis=1) == 1).all()


def test_sample_runs_in_sql_if_database_has_another_hash(monkeypatch):
    model = load_binary("AB", 1, 2, 3, 4)
    expected = model.sample(100, seed=0).to_arrow()
    monkeypatch.setattr(random_numbers, "MULTIPLIER", np.uint64(3))
    with assert_strategy("sample", "sql"):
        assert model.sample(100, seed=0).to_arrow() == expected


@pytest.mark.parametrize("size", [0, 1_000])
@pytest.mark.parametrize("extension", ["csv", "parquet"])
def test_files_are_independent_of_strategy(tmp_path, size, extension):
    frame = pd.DataFrame({"A": ["x", None, "=y"], "B": [1.5, 2, None], "C": [True, False, True]})
    model, contents = rc.distribution(frame, weight=None), []
    for strategy in ("arrays", "sql"):
        path = tmp_path / f"{strategy}.{extension}"
        with override_config(forced_strategy=strategy, export_batch_cells=900):
            getattr(model.sample(size, seed=2), f"to_{extension}")(path)
        contents.append(getattr(pd, f"read_{extension}")(path))
    assert len(contents[0]) == size
    pd.testing.assert_frame_equal(*contents)


def test_imputed_records_with_intervals_are_written_to_parquet(tmp_path):
    intervals = pa.array([(1, 2, 0), None], pa.month_day_nano_interval())
    records = pa.table({"A": [0, 1], "gap": intervals})
    load_binary("AB", 1, 0, 0, 1).impute(records, "B", seed=0).to_parquet(tmp_path / "out.parquet")
    actual = pd.read_parquet(tmp_path / "out.parquet")
    assert actual["gap"].dropna().tolist() == ["1 month 2 days"]
    assert actual["B"].tolist() == [0, 1]
