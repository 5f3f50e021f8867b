import datetime
import gc
import random
from functools import reduce
from itertools import product
from operator import rshift
from unittest import mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import relcomp as rc
from relcomp.config import set_config
from relcomp.sampling import imputation
from tests.inference.case_checks import (
    drop_unrecognized_columns,
    generate_cases,
    generate_model,
    lower_size_thresholds,
)
from tests.oracle import ExactTable, make_binary
from tests.random_models import (
    LABELS,
    generate_valid_recipe,
    load_binary,
    load_exact,
    random_generators,
    sample_subset,
)
from tests.sampling.goodness_of_fit import assert_distributed_as

COPIES_PER_CASE = 2500


@pytest.fixture
def jobs():
    """Age and sex determine the job, and (old, M) has probability 0."""
    rows = [("young", "F", "a"), ("young", "M", "b"), ("old", "F", "c")]
    return rc.distribution(pd.DataFrame(rows, columns=["age", "sex", "job"]), weight=None)


@settings(max_examples=settings().max_examples * 2 // 3)
@given(rng=random_generators, terms=st.integers(1, 6))
def test_draws_match_oracle(lookup_strategy, rng, terms):
    """None means unobserved, and some records are impossible or have an unknown label."""
    recipe = generate_valid_recipe(rng, terms, derived=0.3)
    targets = sample_subset(rng, recipe.variables, most=2)
    observed = sample_subset(rng, [v for v in recipe.variables if v not in targets], most=4)
    choices = [LABELS[v] + [None] * rng.randint(0, 1) for v in observed]
    distinct_cases = sample_subset(rng, dict.fromkeys(product(*choices)), least=4, most=6)
    cases = pd.DataFrame(
        [(i, *k) for i, k in enumerate(distinct_cases)], columns=["id", *observed], dtype=object
    )
    assume(observed and drop_unrecognized_columns(cases, recipe).shape == cases.shape)
    cases = pd.concat([cases] * COPIES_PER_CASE, ignore_index=True)

    check_draws(recipe, cases, targets)


@pytest.mark.parametrize("seed", range(40))
def test_draws_match_oracle_with_split_batches(seed, monkeypatch):
    lower_size_thresholds(monkeypatch)
    rng = random.Random(seed)
    while len((recipe := generate_model(rng)).variables) < 4:
        pass
    targets = sample_subset(rng, recipe.variables, most=2)
    others = [v for v in recipe.variables if v not in targets]
    while (
        distinct_cases := drop_unrecognized_columns(generate_cases(rng, others, 12), recipe)
    ).shape[1] < 2:
        pass
    check_draws(recipe, pd.concat([distinct_cases.rename_axis("id").reset_index()] * 600), targets)


def check_draws(recipe, cases, targets):
    """Compare the draws with the oracle. Cases with the same `id` must be identical."""
    exact, cases = recipe.exact(), cases.reset_index(drop=True)
    result = recipe.build().impute(cases, targets, seed=5, unmatched="keep", missing="unobserved")
    imputed, impossible = result.to_pandas(), []
    for case in cases.drop_duplicates("id").to_dict("records"):
        drawn = imputed.loc[imputed["id"] == case.pop("id"), list(targets)]
        evidence = {v: label for v, label in case.items() if label is not None}
        evidence |= {v: [x for x in LABELS[v] if x is not None] for v in targets}
        if exact.probability(evidence):
            assert_distributed_as(drawn, exact.given(evidence).marginal(*targets))
        else:
            assert drawn.isna().all(axis=None)
            impossible += list(drawn.index)
    assert result.unmatched == sorted(impossible)


@settings(max_examples=settings().max_examples // 3)
@given(rng=random_generators, terms=st.integers(1, 5))
def test_imputing_dropped_columns_restores_distribution(rng, terms):
    recipe = generate_valid_recipe(rng, terms)
    f, dropped = recipe.build(), sample_subset(rng, recipe.variables)
    assume(len(dropped) < len(f.variables))
    remaining = f.sample(20_000, seed=1).to_pandas().drop(columns=list(dropped))
    imputed = f.impute(remaining, dropped, seed=1, missing="label").to_pandas()
    assert_distributed_as(imputed[list(f.variables)], recipe.exact())


def test_calls_with_same_seed_draw_independently():
    f = load_binary("A") >> load_binary("B") >> load_binary("C")
    first = f.impute(pd.DataFrame({"C": [0] * 5000}), "A", seed=0)
    assert_distributed_as(f.impute(first, "B", seed=0).to_pandas()[["A", "B"]], make_binary("AB"))


def test_missing_value_matches_missing_label():
    exact = ExactTable.from_rows("ABC", [(("x", 0, 0), 1), ((None, 0, 1), 1), ((None, 1, 2), 1)])
    cases = pd.DataFrame({"A": [None] * 3000, "B": [None] * 3000})
    as_label = load_exact(exact).impute(cases, "C", seed=0).to_pandas()
    assert_distributed_as(as_label[["C"]], exact.given({"A": None}).marginal("C"))
    unobserved = load_exact(exact).impute(cases, "C", seed=0, missing="unobserved").to_pandas()
    assert_distributed_as(unobserved[["C"]], exact.marginal("C"))


def test_observed_variables_are_not_cross_joined():
    """Sixty children of one parent have 2^60 combinations."""
    sign = pd.DataFrame({"cause": [0, 0, 1, 1], "sign": [0, 1, 0, 1], "p": [9, 1, 1, 9]})
    f = reduce(rshift, (rc.distribution(sign, rename={"sign": f"s{i}"}) for i in range(60)))
    complete = f.sample(1000, seed=0).to_pandas()
    signs = complete.drop(columns="cause")
    masked = signs.mask(np.random.default_rng(0).random(signs.shape) < 0.1)
    for cases in (signs, masked):
        assert f.impute(cases, "cause", seed=0).to_pandas()["cause"].equals(complete["cause"])


def test_seeded_draws_are_independent_of_thread_count():
    rng = np.random.default_rng(0)
    donors = pd.DataFrame({v: rng.integers(30, size=200_000) for v in "ABC"})
    results = []
    for threads in (1, 4):
        with rc.connect(threads=threads) as db:
            f = db.distribution(donors.assign(p=np.sqrt(donors.index + 1)))
            results.append(f.impute(donors[["A"]], ["C"], seed=3).to_arrow())
    assert results[0] == results[1]


def test_seeded_draws_are_independent_of_memory_limit_and_preparation(monkeypatch):
    set_config(case_step_row_bytes=1e7)
    cases = pd.DataFrame({"A": [0, 1, None] * 100, "D": [None, 0, 1, 1] * 75})
    results = []
    for memory in ("100MB", "2GB"):
        with rc.connect(memory_limit=memory) as db:
            f = rc.compose(
                *(load_exact(make_binary(pair, 1, 2, 3, 4), db) for pair in ("AB", "BC", "CD"))
            )
            results.append(f.impute(cases, ["B", "C"], seed=3).to_arrow())
            f.prepare()
            results.append(f.impute(cases, ["B", "C"], seed=3).to_arrow())
    assert all(draws == results[0] for draws in results)


def build_mixed_dtype_frame():
    return pd.DataFrame(
        {
            "sex": pd.Categorical(["M", "F", "F"], ["M", "F", "X"]),
            "age": ["young", "old", "young"],
            "p": [0.1, np.nan, -0.0],
            "record": pd.array([2**60 + 1, None, 3], "Int64"),
            "small": np.array([1, 2, 3], np.int8),
            "mixed": [1, "1", True],
            "lists": [[1], [], [2, 3]],
            "band": pd.cut([1, 5, 9], [0, 4, 10]),
            "when": pd.date_range("2020-01-01", periods=3, tz="Europe/Prague"),
            "wait": [datetime.timedelta(days=i) for i in range(3)],
            'a "{0}"; --': ["=1+1", " x ", None],
            7: [True, False, True],
        },
        index=[30, 10, 10],
    )


def test_impute_preserves_input_frame(jobs):
    records = build_mixed_dtype_frame()
    imputed = jobs.impute(records, ["job"])
    records.loc[:, "age"] = "old"
    actual = imputed.to_pandas()
    pd.testing.assert_frame_equal(actual.drop(columns="job"), build_mixed_dtype_frame())
    assert list(actual["job"]) == ["b", "c", "a"]
    assert imputed.given == ("age", "sex")
    assert "3 records with draws given 'age', 'sex'" in repr(imputed)


def test_every_export_preserves_input_columns(jobs, tmp_path):
    imputed = jobs.impute(build_mixed_dtype_frame(), "job")
    rows = imputed.to_arrow()
    assert rows["record"].to_pylist() == [2**60 + 1, None, 3]
    assert rows["lists"].to_pylist() == [[1], [], [2, 3]]
    imputed.to_parquet(tmp_path / "f.parquet")
    assert pq.read_table(tmp_path / "f.parquet").to_pylist() == rows.to_pylist()
    in_sql = imputed.database.connection.sql(imputed.sql()).to_arrow_table()
    assert in_sql.drop(["wait"]).to_pylist() == rows.drop(["wait"]).to_pylist()
    imputed.to_csv(tmp_path / "f.csv", sort=True)
    written = pd.read_csv(tmp_path / "f.csv")
    assert list(written["job"]) == ["b", "c", "a"]
    assert written['a "{0}"; --'][0] == "'=1+1"


def test_impute_reads_arrow_polars_and_csv(jobs, tmp_path):
    columns = {"id": [2**60 + 1, None], "code": ["01", "1"], "age": ["old", "young"]}
    columns["sex"] = [None, "M"]
    pl.DataFrame(columns).write_csv(tmp_path / "r.csv")
    for source in (pa.table(columns).to_reader(), pl.DataFrame(columns), tmp_path / "r.csv"):
        imputed = jobs.impute(source, ["job"])
        assert imputed.to_arrow().to_pydict() == columns | {"job": ["c", "b"]}
        assert imputed.to_pandas()["id"][0] == 2**60 + 1


def test_discarded_results_leave_no_tables():
    with rc.connect() as db:
        f = load_exact(make_binary("AB", 1, 2, 3, 4), db) >> load_exact(
            make_binary("BC", 1, 2, 3, 4), db
        )
        counts = []
        for seed in range(6):
            f.impute(f.marginal("A", "C").sample(50, seed), "B", seed).to_pandas()
            gc.collect()
            counts.append(db.connection.execute("SELECT count(*) FROM duckdb_tables()").fetchall())
        assert counts[-1] == counts[-2] == counts[-3]


def test_impute_accepts_empty_input(jobs):
    imputed = jobs.impute(pd.DataFrame({"age": pd.Series([], dtype=str)}), "job")
    assert imputed.to_pandas().shape == (0, 2)
    assert imputed.num_rows() == 0


def test_error_lists_unmatched_records(jobs):
    records = pd.DataFrame({"age": ["young", "old", "Old", "old"], "sex": ["F", "M", "F", "F"]})
    with pytest.raises(rc.ImpossibleEvidenceError, match="2 of the 4 records") as caught:
        jobs.impute(records, "job").to_pandas()
    assert caught.value.records == [1, 2]
    assert "Record 1: age = 'old', sex = 'M' has" in str(caught.value)
    assert "Record 2: age = 'Old' has" in str(caught.value)
    with_missing = jobs.impute(records, "job", unmatched="keep")
    assert with_missing.to_arrow()["job"].to_pylist() == ["a", None, None, "c"]
    assert with_missing.unmatched == [1, 2]
    assert jobs.impute(records[1:3], "job", unmatched="keep").unmatched == [0, 1]


@pytest.mark.parametrize(
    ("columns", "variables", "options", "message"),
    [
        (["Job "], ["job"], {}, "differ only by case"),
        (["Age "], ["job"], {}, "differ only by case"),
        (["ages", "id"], ["job"], {}, "No column.*is a variable.*Did you mean 'age'.*`sample`"),
        (["age"], ["jbo"], {}, "Did you mean 'job'"),
        (["age"], None, {}, "no variable None"),
        (["age"], [], {}, "Name the variables"),
        (["age"], ["job", "job"], {}, "named twice"),
        (["age"], ["job"], {"unmatched": "drop"}, "'error' or 'keep'"),
        (["age"], ["job"], {"missing": "drop"}, "'label' or 'unobserved'"),
    ],
)
def test_impute_rejects_invalid_arguments(jobs, columns, variables, options, message):
    with pytest.raises(rc.InputError, match=message):
        jobs.impute(pd.DataFrame(dict.fromkeys(columns, ("old",))), variables, **options)


def test_impute_rejects_invalid_model():
    invalid = load_binary("AB") >> load_binary("BC", 1, 1, 0, 0)
    with pytest.raises(rc.NotComposableError):
        invalid.impute(pd.DataFrame({"A": [0]}), "B").to_pandas()


def test_impute_handles_many_missing_values_in_wide_table():
    """A record allows about 6^15 combinations, but its other labels identify one row."""
    rng = np.random.default_rng(0)
    wide = pd.DataFrame(rng.integers(6, size=(500, 30))).add_prefix("v")
    f = rc.distribution(wide, weight=None, row_id="row")
    imputed = f.impute(wide.mask(rng.random(wide.shape) < 0.5), "row", seed=0).to_pandas()
    assert list(imputed["row"]) == list(range(500))


def test_draws_match_oracle_across_batches(monkeypatch):
    set_config(max_batch_cases=700)
    exact = make_binary("AB", 1, 2, 0, 4) >> make_binary("BCD", 1, 2, 3, 4, 5, 6, 0, 0)
    f = load_binary("AB", 1, 2, 0, 4) >> load_binary("BCD", 1, 2, 3, 4, 5, 6, 0, 0)
    cases = pd.DataFrame({"A": [0] * 1500 + [None] * 1500 + [1], "C": [None] * 1500 + [1] * 1501})
    with mock.patch.object(imputation, "apply_stages", wraps=imputation.apply_stages) as apply:
        result = f.impute(cases, ["D", "B"], seed=0, unmatched="keep")
        imputed = result.to_pandas()[["D", "B"]]
    assert apply.call_count >= len(cases) / 700
    assert_distributed_as(imputed[:1500], exact.given({"A": 0}).marginal("D", "B"))
    assert_distributed_as(imputed[1500:3000], exact.given({"C": 1}).marginal("D", "B"))
    assert result.unmatched == [3000]


def test_sort_rejects_column_name(tmp_path):
    f = rc.distribution(pd.DataFrame({"a": [0, 1], "b": [0, 1], "p": [1, 1]}))
    imputed = f.impute(pd.DataFrame({"a": [0]}), "b", seed=0)
    path = tmp_path / "records.parquet"
    for read in (
        imputed.to_pandas,
        imputed.to_arrow,
        lambda sort: imputed.to_parquet(path, sort=sort),
    ):
        with pytest.raises(rc.InputError, match="True or False"):
            read(sort="a")
    assert not list(tmp_path.iterdir())


def test_decimal_file_columns_are_returned_as_numbers(tmp_path):
    f = rc.distribution(pd.DataFrame({"a": [0, 1], "b": [0, 1], "p": [1, 1]}))
    (tmp_path / "records.csv").write_text("a,height\n0,1.80\n1,1.755\n")
    imputed = f.impute(tmp_path / "records.csv", "b", seed=0)
    imputed.to_parquet(tmp_path / "out.parquet")
    imputed.to_csv(tmp_path / "out.csv")
    read = (
        imputed.to_pandas(),
        imputed.to_arrow().to_pandas(),
        pd.read_parquet(tmp_path / "out.parquet"),
    )
    assert [frame.height.tolist() for frame in read] == [[1.8, 1.755]] * 3
    assert (tmp_path / "out.csv").read_text() == "a,height,b\n0,1.80,0\n1,1.755,1\n"
