"""The array strategy for many cases, against a dense joint table, in each of its layouts."""

import math
from itertools import chain

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import relcomp as rc
from relcomp.arrays import batch_contraction
from relcomp.arrays.batch_contraction import contract_batch
from relcomp.config import override_config
from relcomp.inference.cases import circuit_evaluation, circuit_messages, circuit_plan
from tests.arrays.strategy_checks import assert_strategy
from tests.random_models import to_row_dict

CASE_COUNT = 400


def generate_network(rng):
    """Return a network with zeros over the variables v0 to v6, and its joint table."""
    sizes = rng.choice([1, 2, 2, 3, 3, 4], 7)
    tables, joint = [], np.ones(sizes)
    for child in range(len(sizes)):
        family = [*sorted(rng.permutation(child)[: rng.integers(1, 4)]), child]
        values = rng.random(sizes[family]) * (rng.random(sizes[family]) < rng.choice([0.6, 1]))
        values[..., 0] += 0.1
        values /= values.sum(-1, keepdims=True)
        joint *= values.reshape([n if v in family else 1 for v, n in enumerate(sizes)])
        codes = np.indices(values.shape).reshape(len(family), -1)
        columns = {f"v{v}": column for v, column in zip(family, codes, strict=True)}
        tables.append(rc.distribution(pd.DataFrame(columns | {"p": values.ravel()})))
    return rc.compose(*tables), joint


def check_random_network(seed):
    rng = np.random.default_rng(seed)
    model, joint = generate_network(rng)
    codes = rng.integers(joint.shape, size=(CASE_COUNT, joint.ndim))
    codes[0] = 0
    codes[rng.random(codes.shape) < rng.choice([0, 0.5, 0.5, 1], joint.ndim)] = -1
    cases = pd.DataFrame(codes, dtype="Int64").add_prefix("v").mask(codes < 0)
    targets = rng.permutation(joint.ndim)[: 1 + seed % 2].tolist()
    expected, log_masses = {}, []
    for case, row in enumerate(codes):
        indicators = [
            ((np.arange(size) == code) | (code < 0), [axis])
            for axis, (size, code) in enumerate(zip(joint.shape, row, strict=True))
        ]
        sums = np.einsum(joint, range(joint.ndim), *chain(*indicators), targets)
        log_masses.append(math.log(sums.sum()) if sums.any() else -math.inf)
        expected |= {(case, *cell): p / sums.sum() for cell, p in np.ndenumerate(sums) if p}
        if not sums.any():
            expected[case, *[None] * len(targets)] = math.nan
    with assert_strategy("cases", "arrays"):
        actual = to_row_dict(model.posteriors(cases, [f"v{v}" for v in targets]).to_pandas())
        log_p = model.log_probabilities(cases).to_pandas(sort=True)["log_p"]
    assert actual == pytest.approx(expected, rel=1e-10, abs=0, nan_ok=True)
    np.testing.assert_allclose(log_p, log_masses, atol=1e-10)


def record_results(monkeypatch, owner, name):
    """Return a list that receives each result of the function `name` of `owner`."""
    results, function = [], getattr(owner, name)

    def record_result(*arguments):
        results.append(result := function(*arguments))
        return result

    monkeypatch.setattr(owner, name, record_result)
    return results


def test_partitions_by_label_match_joint_table(monkeypatch):
    splits = record_results(monkeypatch, circuit_evaluation, "_split_by_label")
    monkeypatch.setattr(circuit_messages, "MAX_CACHED_CELLS", 4)
    for seed in range(6):
        monkeypatch.setattr(batch_contraction, "MIN_LONG_AXIS_LENGTH", 3 + seed % 3)
        with override_config(
            forced_strategy="arrays",
            case_block_cells=500,
            max_gate_products=1_000,
            max_buffered_gates=1 + seed,
            gate_overhead_cells=10,
        ):
            check_random_network(seed)
    assert {bool(groups) for groups in splits} == {False, True}


def test_mixed_dense_and_sparse_clusters_match_joint_table(monkeypatch):
    choose_layouts, edges = circuit_plan._choose_layouts, set()
    rng = np.random.default_rng(0)

    def choose_random_layouts(*arguments):
        plan = choose_layouts(*arguments)
        tree = plan.tree
        nodes = {node for node in tree.clusters if tree.get_variables(node) and rng.random() < 0.5}
        edges.update((node in nodes, tree.parents[node] in nodes) for node in tree.clusters)
        return plan._replace(sparse_nodes=nodes)

    monkeypatch.setattr(circuit_plan, "_choose_layouts", choose_random_layouts)
    for seed in range(10, 20):
        with override_config(
            forced_strategy="arrays", max_gate_products=1_000, gate_overhead_cells=10
        ):
            check_random_network(seed)
    assert len(edges) == 4


def test_batch_contraction_matches_einsum():
    rng = np.random.default_rng(0)
    for _ in range(300):
        sizes = rng.integers(1, 5, rng.integers(6))
        owners = rng.integers(3, size=len(sizes))
        left_axes, right_axes = (np.flatnonzero(owners != other).tolist() for other in (0, 1))
        output = np.flatnonzero(rng.random(len(sizes)) < 0.7).tolist()
        lengths = [1, *[rng.choice([3, 40])] * 2]
        left, right = (
            rng.random([*sizes[axes], rng.choice(lengths)]) for axes in (left_axes, right_axes)
        )
        expected = np.einsum(left, [*left_axes, ...], right, [*right_axes, ...], [*output, ...])
        actual = contract_batch(left, left_axes, right, right_axes, output)
        np.testing.assert_allclose(actual, expected, strict=True)


@pytest.mark.parametrize("label_count", [3, 126, 127, 128, 300])
@pytest.mark.parametrize("strategy", ["arrays", "sql"])
def test_categorical_cases_match_plain_labels(label_count, strategy):
    labels = [f"a{i:03}" for i in range(label_count)]
    rows = pd.MultiIndex.from_product([labels, [0, 1]], names=["A", "B"]).to_frame(index=False)
    model = rc.distribution(rows.assign(p=np.arange(len(rows)) + 1))
    values = [labels[-1], None, labels[0], labels[-1], None, labels[1], *labels[:3]]
    total = label_count * (2 * label_count + 1)
    expected = [math.log((4 * labels.index(v) + 3) / total) if v else 0 for v in values]
    indices = pa.array([2, 0, 1, 3, 0, None, 4, 3, 4, 5], pa.uint8())
    dictionary = [labels[-1], None, "unused", *labels[:3]]
    for cases in [
        pd.DataFrame({"A": values}),
        pd.DataFrame({"A": pd.Categorical(values, labels)}),
        pd.DataFrame({"A": pd.Categorical(values, ["unused", *labels[::-1]], ordered=True)}),
        pa.table({"A": pa.DictionaryArray.from_arrays(indices, dictionary)[1:]}),
    ]:
        with override_config(forced_strategy=strategy):
            actual = model.log_probabilities(cases).to_pandas(sort=True)["log_p"]
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.mark.parametrize("evidence", [[1, 1], [None, 1, 0]])
def test_predictions_match_sql_for_ties_and_impossible_cases(evidence):
    rows = pd.DataFrame(
        {"A": [0, 1, 2, 2], "B": [0, 0, 0, 1], "C": [0, 0, 0, 1], "p": [1, 2, 2, 1]}
    )
    model = rc.distribution(rows)
    cases = pd.DataFrame({"B": pd.array(evidence, "Int64"), "C": 0})
    predictions = []
    for strategy in ("arrays", "sql"):
        with override_config(forced_strategy=strategy), assert_strategy("cases", strategy):
            predictions.append(model.predict(cases, "A").to_pandas())
    pd.testing.assert_frame_equal(*predictions)
