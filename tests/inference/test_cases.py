"""`posteriors` and `log_probabilities`, in SQL and in arrays."""

import math
import random
from functools import reduce
from operator import rshift

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import relcomp as rc
from relcomp.config import get_config, set_config
from relcomp.inference.cases import case_strategy
from tests.arrays.strategy_checks import assert_strategy
from tests.inference.case_checks import (
    assert_posteriors,
    assert_predictions,
    check_random_cases,
    drop_unrecognized_columns,
    generate_cases,
    generate_network,
    lower_size_thresholds,
)
from tests.oracle import make_binary
from tests.random_models import load_binary, sample_subset, to_row_dict


@pytest.fixture(params=["sql", "arrays", "sparse arrays"])
def strategy(request):
    name = request.param.removeprefix("sparse ")
    set_config(forced_strategy=name)
    if name != request.param:
        set_config(dense_cell_cost=1e30)
    return name


@pytest.fixture
def strict_strategy(strategy):
    """Fail if any case uses the other strategy. Rejected and empty inputs use neither."""
    with assert_strategy("cases", strategy, required=False):
        yield


@pytest.fixture
def model(strict_strategy):
    return load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 1, 3, 0, 2)


@pytest.mark.parametrize("seed", range(10))
def test_joint_predictions_match_oracle(seed, strict_strategy):
    rng = random.Random(seed)
    recipe = generate_network(rng)
    cases = drop_unrecognized_columns(generate_cases(rng, recipe.variables, 20), recipe)
    targets = sample_subset(rng, recipe.variables, least=2, most=3)
    assert_predictions(recipe.build(), recipe.exact(), cases, targets)


def test_joint_prediction_breaks_ties_in_target_order(strict_strategy):
    f, cases = load_binary("AB", 1, 2, 2, 1) >> load_binary("C"), pd.DataFrame({"C": [0]})
    for targets in (["A", "B"], ["B", "A"]):
        assert f.predict(cases, targets).to_pandas()[targets].to_numpy().tolist() == [[0, 1]]


@pytest.mark.parametrize("seed", range(40))
def test_random_cases_match_oracle(seed, strict_strategy):
    check_random_cases(rc, random.Random(seed))


@pytest.mark.parametrize("seed", range(100, 125))
def test_random_cases_match_oracle_with_low_size_thresholds(seed, strict_strategy, monkeypatch):
    lower_size_thresholds(monkeypatch)
    set_config(
        max_batch_cases=17,
        max_gate_products=12,
        max_buffered_gates=3,
        gate_overhead_cells=seed % 3,
        array_costs=get_config().array_costs._replace(index_row=seed % 2),
    )
    check_random_cases(rc, random.Random(seed))


def test_forced_strategy_runs(model, strategy):
    cases = pd.DataFrame({"B": [0, None]})
    for result in (model.posteriors(cases, "A"), model.log_probabilities(cases)):
        with assert_strategy("cases", strategy):
            result.to_pandas()


def test_impossible_case_returns_one_null_row(model):
    cases = pd.DataFrame({"B": [0, 1, 7, None], "C": [1, 0, 1, None]})
    actual = model.posteriors(cases, "A").to_arrow(sort=True)
    assert actual.schema.field("case").type == pa.int64()
    assert actual["case"].to_pylist() == [0, 0, 1, 2, 3, 3]
    assert actual["A"].to_pylist() == [0, 1, None, None, 0, 1]
    assert actual["p"].to_pylist() == pytest.approx([0.25, 0.75, None, None, 0.3, 0.7])


def test_impossible_evidence_is_detected_when_disconnected_from_target(strict_strategy):
    parts = [("A", 1, 3), ("BC", 1, 0, 0, 1), ("CD", 1, 0, 0, 1)]
    f, exact = (
        reduce(rshift, (make(*part) for part in parts)) for make in (load_binary, make_binary)
    )
    cases = pd.DataFrame({"B": [0, 0, None], "D": [0, 1, 1]}, dtype=object)
    assert_posteriors(f, exact, cases, ["A"])
    assert f.posteriors(cases, "A").to_pandas(sort=True)["p"].isna().tolist().count(True) == 1


def test_likelihood_evidence_applies_to_every_case(model):
    soft = model.given_likelihood(C={0: 0.9, 1: 0.2})
    cases = pd.DataFrame({"B": [0, None]})
    expected = {
        (case, *labels): p
        for case, evidence in enumerate([{"B": 0}, {}])
        for labels, p in to_row_dict(soft.given(evidence).marginal("A")).items()
    }
    assert to_row_dict(soft.posteriors(cases, "A")) == pytest.approx(expected)
    actual = soft.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    assert actual.tolist() == pytest.approx([soft.log_probability(B=0), 0])


def test_empty_cases_return_no_rows(model):
    cases = pd.DataFrame({"B": pd.Series([], dtype=int)})
    assert model.posteriors(cases, "A").to_pandas().shape == (0, 3)
    assert model.log_probabilities(cases).to_pandas().shape == (0, 2)


def test_posteriors_read_csv_and_write_parquet(model, tmp_path):
    (tmp_path / "cases.csv").write_text("id,B,C\nann,0,\nbob,,0\n")
    result = model.posteriors(tmp_path / "cases.csv", "A", ignore="id")
    expected = {(0, 0): 0.25, (0, 1): 0.75, (1, 0): 0.25, (1, 1): 0.75}
    result.to_parquet(tmp_path / "out.parquet")
    assert to_row_dict(pd.read_parquet(tmp_path / "out.parquet")) == pytest.approx(expected)
    assert to_row_dict(model.database.connection.sql(result.sql()).df()) == pytest.approx(expected)
    assert result.num_rows() == 4


def test_result_is_isolated_from_input_mutation(model):
    cases = pd.DataFrame({"B": [0]})
    result = model.posteriors(cases, "A")
    cases.loc[0, "B"] = 1
    assert to_row_dict(result) == pytest.approx({(0, 0): 0.25, (0, 1): 0.75})


def test_result_is_readable_after_oversized_preview(strategy):
    model = load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 1, 3, 0, 2)
    set_config(preview_row_budget=1)
    result = model.posteriors(pd.DataFrame({"B": [0]}), "A")
    assert "too large" in repr(result)
    with assert_strategy("cases", strategy):
        assert result.num_rows() == 2


def test_many_improbable_observations_do_not_underflow(strict_strategy):
    rare, sensor_names = 1e-9, [f"x{i}" for i in range(120)]
    sensor = pd.DataFrame({"A": [0, 0, 1, 1], "x": [0, 1, 0, 1], "p": [1, rare, 1, rare * 1.01]})
    f = reduce(
        rshift, (rc.distribution(sensor, rename={"x": x}) for x in sensor_names), load_binary("A")
    )
    cases = pd.DataFrame([[1] * 120, [1, None] * 60], columns=sensor_names)
    log_likelihoods = np.log([rare / (1 + rare), rare * 1.01 / (1 + rare * 1.01)])
    joint = np.log(0.5) + np.outer([120, 60], log_likelihoods)
    totals = np.logaddexp(*joint.T)
    assert f.log_probabilities(cases).to_pandas(sort=True)["log_p"].tolist() == pytest.approx(
        totals
    )
    actual = f.posteriors(cases, "A").to_pandas(sort=True)["p"]
    assert actual.tolist() == pytest.approx(np.exp(joint - totals[:, None]).ravel())


@pytest.mark.parametrize("sensor_count", [20, 34, 35, 36, 37, 120])
def test_label_below_double_range_remains_possible(strategy, sensor_count):
    """The sensors make A=1 less likely by a ratio beyond double range, and C=1 excludes A=0."""
    sensor = pd.DataFrame({"A": [0, 0, 1, 1], "x": [0, 1, 0, 1], "p": [1, 1, 1, 1e-9]})
    sensors = [rc.distribution(sensor, rename={"x": f"x{i}"}) for i in range(sensor_count)]
    f = rc.compose(load_binary("AB", 1, 0, 0, 1), *sensors, load_binary("BC", 1, 0, 1, 1))
    cases = pd.DataFrame(1, range(2), [f"x{i}" for i in range(sensor_count)]).assign(C=[1, None])
    actual = to_row_dict(f.posteriors(cases, "B"))
    assert actual.keys() == {(0, 1), (1, 0), (1, 1)}
    assert [actual[0, 1], actual[1, 0]] == pytest.approx([1, 1])
    expected = [
        math.log(0.25) - sensor_count * math.log(1e9 + 1),
        (sensor_count + 1) * math.log(0.5),
    ]
    log_p = f.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    assert log_p.tolist() == pytest.approx(expected)


def test_cheaper_strategy_is_selected():
    rng = np.random.default_rng(0)
    chain_model = rc.compose(*(load_binary([f"x{i}", f"x{i + 1}"], 1, 2, 3, 4) for i in range(30)))
    cases = chain_model.sample(500, seed=0).to_pandas()
    with assert_strategy("cases", "arrays"):
        chain_model.posteriors(cases.mask(rng.random(cases.shape) < 0.5), "x0").to_pandas()
    records = pd.DataFrame(rng.integers(1000, size=(200_000, 3)), columns=[*"ABC"])
    with assert_strategy("cases", "sql"):
        rc.distribution(records, weight=None).posteriors(records[["A", "B"]][:5], "C").to_pandas()


def test_oversized_preview_skips_circuit_evaluation(monkeypatch):
    chain_model = rc.compose(*(load_binary([f"x{i}", f"x{i + 1}"], 1, 2, 3, 4) for i in range(30)))
    cases = chain_model.sample(50_000, seed=0).to_pandas()
    set_config(preview_row_budget=10_000)
    monkeypatch.setattr(case_strategy, "evaluate_circuit", None)
    assert "too large" in repr(chain_model.posteriors(cases.mask(cases == 0), "x0"))


def test_high_cardinality_sparse_tables_fit_memory_limit(strict_strategy):
    size = 50_000
    step = pd.DataFrame({"x": np.arange(size), "y": (np.arange(size) + 1) % size, "p": 1.0})
    with rc.connect(memory_limit="300MB") as db:
        names = [{"x": f"v{i}", "y": f"v{i + 1}"} for i in range(5)]
        f = reduce(rshift, (db.distribution(step, rename=rename) for rename in names))
        starts = np.arange(2000.0)
        cases = pd.DataFrame({"v0": starts, "v5": starts + 5})
        cases.loc[::3, "v0"] = cases.loc[1::3, "v5"] = math.nan
        actual = f.posteriors(cases, "v2").to_pandas(sort=True)
    assert actual["v2"].tolist() == (starts + 2).tolist()
    assert actual["p"].tolist() == pytest.approx([1] * 2000)


def test_log_probabilities_of_wide_table_with_many_missingness_patterns(strict_strategy):
    rng = np.random.default_rng(0)
    records = pd.DataFrame(rng.integers(0, 5, (300, 40))).add_prefix("v")
    cases = records.head(200).drop(columns="v0").mask(rng.random((200, 39)) < 0.9)
    f = rc.distribution(records, weight=None)
    matches = (
        (cases.to_numpy()[:, None] == records.to_numpy()[:, 1:]) | cases.isna().to_numpy()[:, None]
    ).all(2)
    actual = f.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    assert actual.tolist() == pytest.approx(np.log(matches.mean(1)))


def test_temporary_tables_are_dropped(strict_strategy):
    with rc.connect() as db:
        f = db.distribution(pd.DataFrame({"A": [0, 1], "B": [0, 1], "p": 1}))

        def run_and_count_tables():
            f.posteriors(pd.DataFrame({"A": [0, 1, None]}), "B").to_pandas()
            f.to_pandas()
            return len(db.connection.sql("SELECT * FROM duckdb_tables()").fetchall())

        assert run_and_count_tables() == run_and_count_tables()


@pytest.mark.parametrize(
    ("columns", "target", "options", "message"),
    [
        (["B "], "A", {}, r"not a variable.*Did you mean 'B'.*ignore=\['B '\]"),
        (["B"], "Z", {}, "no variable 'Z'"),
        (["B"], [], {}, "at least one target"),
        (["B"], ["A", "A"], {}, "named twice"),
        (["B"], "A", {"ignore": ["id"]}, "`ignore` names 'id'"),
    ],
)
def test_posteriors_rejects_invalid_arguments(model, columns, target, options, message):
    with pytest.raises(rc.InputError, match=message):
        model.posteriors(pd.DataFrame([[0]], columns=columns), target, **options)


@pytest.mark.parametrize(
    "column", [[True, False], [True, None], pd.Categorical(["no", "yes"], ["no", "yes", "0"])]
)
def test_column_without_known_labels_is_rejected(model, column):
    cases, message = pd.DataFrame({"B": column}), r"column 'B'.*has (True|False|'no').*has 0, 1"
    with pytest.raises(rc.InputError, match=message):
        model.posteriors(cases, "A")
    with pytest.raises(rc.InputError, match=message):
        model.log_probabilities(cases)
    assert model.posteriors(cases, "A", ignore="B").num_rows() == 4


def test_label_only_in_later_table_has_zero_probability():
    later = pd.DataFrame({"A": [0, 1, 2], "B": 0, "p": 1})
    actual = (load_binary("A") >> rc.distribution(later)).log_probabilities(
        pd.DataFrame({"A": [2]})
    )
    assert actual.to_pandas()["log_p"].tolist() == [-math.inf]


def test_variable_named_case_is_rejected_only_as_target():
    f = rc.distribution(pd.DataFrame({"case": [3, 4], "A": [0, 1], "p": 1}))
    with pytest.raises(rc.InputError, match="clashes"):
        f.posteriors(pd.DataFrame({"A": [0]}), "case")
    assert to_row_dict(f.posteriors(pd.DataFrame({"case": [4]}), "A")) == {(0, 1): 1}


def test_invalid_or_impossible_model_raises(model):
    cases = pd.DataFrame({"B": [0]})
    for failing_model, error in [
        (load_binary("AB", 1, 0, 1, 0) >> load_binary("BC", 0, 0, 1, 1), rc.NotComposableError),
        (model.given(B=1, C=0), rc.ImpossibleEvidenceError),
    ]:
        for result in (
            failing_model.posteriors(cases, "A"),
            failing_model.log_probabilities(cases),
        ):
            with pytest.raises(error):
                result.to_pandas()


def test_oversized_plan_raises_too_large_error():
    db = rc.connect(memory_limit="500MB")
    rng = np.random.default_rng(0)
    grid = pd.MultiIndex.from_product([range(60)] * 2 + [range(2)]).to_frame(index=False)
    causes = [f"c{i}" for i in range(9)]
    parts = [db.distribution(pd.DataFrame({cause: range(60), "p": 1})) for cause in causes]
    effects = {f"{a}{b}": (a, b) for a in causes for b in causes if a < b}
    for effect, pair in effects.items():
        cells = grid.set_axis([*pair, effect], axis=1).assign(p=rng.random(len(grid)) + 1)
        parts.append(db.distribution(cells))
    cases = pd.DataFrame(rng.integers(0, 2, (50, len(effects))), columns=list(effects))
    with db, pytest.raises(rc.TooLargeError, match="for a single case"):
        reduce(rshift, parts).posteriors(cases, "c0").to_pandas()
