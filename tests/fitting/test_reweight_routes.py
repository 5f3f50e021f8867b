"""The fast routes of `reweight`, compared with the dense solver."""

from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.fitting.calibration import Calibration
from relcomp.fitting.solver.hessian import Hessian
from tests.fitting.dense_solver import RandomSurvey, solve_dense
from tests.fitting.test_controls import build_control
from tests.fitting.test_reweight import METHODS

REPLICATES = [f"r{index}" for index in range(5)]


def spy_on(cls, name):
    return patch.object(cls, name, autospec=True, side_effect=getattr(cls, name))


def force_threads_and_blocks():
    set_config(
        min_threaded_rows=1,
        min_sparse_kernel_rows=1,
        packed_block_values=1,
        hessian_block_rows=64,
        replicate_batch_values=1,
        min_batch_replicates=2,
    )


def generate_answers(seed, size, label_counts, copied_share=0.0):
    """Return records, a table of targets for each variable, and the same problem as a matrix."""
    rng = np.random.default_rng(seed)
    trait = rng.random(size)
    scores = [
        np.where(rng.random(size) < copied_share, trait, rng.random(size)) for _ in label_counts
    ]
    answers = {f"q{i}": (scores[i] * count).astype(int) for i, count in enumerate(label_counts)}
    records = pd.DataFrame(answers).assign(w=rng.uniform(1, 3, size))
    records[REPLICATES] = records.w.to_numpy()[:, None] * rng.choice([0.3, 1, 1.7], (size, 5))
    truth = records.assign(count=records.w * rng.uniform(0.8, 1.2, size) * (1 + trait / 4))
    tables = [truth.groupby(name, as_index=False)["count"].sum()[::-1] for name in answers]
    matrix = np.vstack([t.iloc[:, [0]].to_numpy() == answers[t.columns[0]] for t in tables])
    return records, tables, matrix, pd.concat(tables)["count"].to_numpy()


@pytest.mark.parametrize("is_threaded", [False, True])
@pytest.mark.parametrize("label_counts", [(2, 3, 2), (3, 2, 5, 4, 2, 6, 3)])
@pytest.mark.parametrize("copied_share", [0, 0.9])
def test_raking_needs_newton_steps_only_for_dependent_answers(
    copied_share, label_counts, is_threaded
):
    if is_threaded:
        force_threads_and_blocks()
    records, tables, matrix, target = generate_answers(0, 2_000, label_counts, copied_share)
    with spy_on(Hessian, "factorize_damped") as factorize:
        result = rc.reweight(records, map(rc.control, tables), weight="w")
    assert factorize.called == bool(copied_share)
    expected, _ = solve_dense(matrix, target, records.w.to_numpy())
    assert result.weights.to_numpy() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize(("method", "bounds"), METHODS)
@pytest.mark.parametrize("seed", range(4))
def test_replicates_converge_in_batches(seed, method, bounds):
    if seed % 2:
        force_threads_and_blocks()
    if seed > 1:
        # Few cells are then dense: SQL matches the targets, and the Hessian is sparse.
        set_config(dense_base_cells=seed * 10, dense_cells_per_row=0)
    survey = RandomSurvey(seed, size=400, noise=seed % 3)
    records, options = survey.households, {"method": method, "bounds": bounds}
    records[REPLICATES] = records.w.to_numpy()[:, None] * survey.rng.uniform(0.9, 1.1, (400, 5))
    with spy_on(Calibration, "solve_multipliers") as solve_one:
        result = rc.reweight(
            records, survey.controls, weight="w", replicates=REPLICATES, start_size=400, **options
        )
    assert solve_one.call_count == 1
    softness = survey.sd**2 * 400 / survey.true_weights.sum()
    for name in REPLICATES[::2]:
        start = records[name].to_numpy()
        expected, _ = solve_dense(survey.matrix, survey.target, start, softness, **options)
        assert result.replicates[name].to_numpy() == pytest.approx(expected, abs=1e-6)


def test_replicate_far_from_the_main_weights_is_solved_alone():
    records, tables, matrix, target = generate_answers(1, 300, (3, 4, 2))
    records["r1"] *= 1e9 ** (records.q0 - 1)
    with spy_on(Calibration, "solve_multipliers") as solve_one:
        result = rc.reweight(records, map(rc.control, tables), weight="w", replicates=REPLICATES)
    assert solve_one.call_count == 2
    # Raking undoes a factor that depends only on a controlled label.
    records["r1"] /= 1e9 ** (records.q0 - 1)
    for name in REPLICATES:
        expected, _ = solve_dense(matrix, target, records[name].to_numpy())
        assert result.replicates[name].to_numpy() == pytest.approx(expected, rel=1e-7)


def test_each_replicate_keeps_its_own_total_under_shares():
    records, tables, matrix, target = generate_answers(2, 300, (3, 4))
    total = tables[0]["count"].sum()
    shares = [rc.control(table.assign(count=table["count"] / total)) for table in tables]
    result = rc.reweight(records, shares, weight="w", replicates=REPLICATES)
    for name in REPLICATES:
        start = records[name].to_numpy()
        expected, _ = solve_dense(matrix, target / total * start.sum(), start)
        assert result.replicates[name].to_numpy() == pytest.approx(expected, rel=1e-7)


def test_first_infeasible_replicate_of_a_batch_is_reported():
    records = pd.DataFrame({"sex": list("ffm"), "a": [1, 2, 1], "b": [1, 1, 0], "c": [0, 0, 1]})
    controls = [build_control("sex", ("f", 6), ("m", 4))]
    with pytest.raises(rc.NotConvergedError, match=r"(?s)replicate 'b'.*sex = 'm'") as caught:
        rc.reweight(records, controls, replicates=["a", "b", "c"])
    partial = caught.value.partial.replicates
    assert list(partial) == ["a", "b"]
    assert partial.a.tolist() == pytest.approx([2, 4, 4])


def test_soft_target_without_rows_in_a_replicate_is_missed():
    records = pd.DataFrame({"sex": list("ffm"), "w": [1, 2, 1.0], "r": [1, 2, 0.0]})
    controls = [build_control("sex", ("f", 3), ("m", 1), sd=1)]
    result = rc.reweight(records, controls, weight="w", replicates=["r"])
    assert result.replicates.r.tolist() == pytest.approx([1, 2, 0])
