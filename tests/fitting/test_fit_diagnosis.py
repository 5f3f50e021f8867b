import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, sparse

import relcomp as rc
from relcomp.config import set_config
from relcomp.fitting.solver import infeasibility
from tests.fitting.exact_problems import build_counts, catch_fit_error

DISTRICTS = dict(zip("abcdef", "AABBCC", strict=True))


@pytest.mark.parametrize("scale", [1, 10])
@pytest.mark.parametrize("area", ["district", "ward"])
def test_only_inconsistent_district_is_reported(area, scale):
    # Each ward equals its district, but only `start` links the two variables.
    rows = ((z, d, d, age, 1) for z, d in DISTRICTS.items() for age in "oy")
    start = build_counts("zone district ward age", *rows)
    start = start.marginal("zone", area, "age") if area == "district" else start
    zones = build_counts("zone", *zip(DISTRICTS, [3_000, 2_000, 100, 200, 50, 60], strict=True))
    totals = np.array([2_500, 2_500, 100, 240, 50, 60]) * scale
    ages = build_counts(f"{area} age", *zip("AABBCC", "oyoyoy", totals, strict=True))
    message = str(catch_fit_error([zones, ages], start=start))
    assert "margins[0] and margins[1], which `start` links, disagree in 1 cell" in message
    assert "district = 'B'" in message
    assert f"(counts 300 and {340 * scale:,})" in message
    assert "start=start" in message
    assert not any(text in message for text in ("'A'", "'C'", "zeros"))


def test_shared_cell_with_equal_counts_is_not_reported():
    message = str(catch_fit_error([build_counts("d", ("A", 90), ("B", n)) for n in (10, 20)]))
    assert "d = 'B'" in message
    assert "d = 'A'" not in message


@pytest.mark.parametrize("widest_low", [0, -math.inf])
@pytest.mark.parametrize("bounds", [(0.9, 1.1), (0.1, 1.1), (0.9, math.inf), (None, 1.1)])
@pytest.mark.parametrize("seed", range(3))
def test_narrowest_bounds_match_direct_linear_program(seed, bounds, widest_low):
    rng = np.random.default_rng(seed)
    low, high = widest_low if bounds[0] is None else bounds[0], bounds[1]
    matrix, start = rng.integers(0, 2, (8, 20)).astype(float), rng.uniform(1, 3, 20)
    target = matrix @ (start * rng.uniform(0.2, 2, 20))
    program = infeasibility._FeasibilityProgram(sparse.csr_array(matrix), target, start, None)
    result = program.find_narrowest_bounds((low, high), (widest_low, math.inf))
    # The unknowns are the ratios, and then both bounds.
    is_finite, ones, zeros = np.isfinite([low, high]), np.ones(20), np.zeros(20)
    rows = np.array([np.c_[-np.eye(20), ones, zeros], np.c_[np.eye(20), zeros, -ones]])
    ranges = np.where(is_finite[:, None], [(widest_low, low), (high, math.inf)], 0)
    expected = optimize.linprog(
        np.r_[zeros, -1, 1],
        A_ub=np.vstack(rows[is_finite]),
        b_ub=np.zeros(20 * is_finite.sum()),
        A_eq=np.c_[matrix * start, np.zeros((8, 2))],
        b_eq=target,
        bounds=[(widest_low, None)] * 20 + ranges.tolist(),
    )
    assert np.where(is_finite, result, 0) @ [-1, 1] == pytest.approx(expected.fun)


def test_program_at_iteration_limit_is_undecided(monkeypatch):
    set_config(max_interior_point_iterations=1)
    program = infeasibility._FeasibilityProgram(
        sparse.csr_array([[1.0, 1]]), np.array([9.0]), np.ones(2), np.outer([0.5, 2], np.ones(2))
    )
    assert program.find_infeasible_subset(1e-9) is None
    with pytest.raises(rc.NotConvergedError, match="Run again without `bounds`"):
        rc.reweight(pd.DataFrame({"w": [1, 1]}), [rc.control(9)], weight="w", bounds=(0.5, 2))
