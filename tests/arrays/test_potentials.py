"""Every form of a potential has the sums of the plain one."""

import math
from functools import partial
from itertools import combinations

import numpy as np
import pytest

from relcomp.arrays import FactorArrays
from relcomp.arrays.factored_potentials import FactoredPotential, to_potential
from relcomp.arrays.grid_potentials import GridPotential
from relcomp.arrays.kernels import find_min_positive
from relcomp.arrays.potentials import RowPotential
from relcomp.arrays.sorted_matrix import SortedMatrix
from relcomp.config import set_config

SIZES = {"a": 30, "b": 17, "c": 4}
AXES = [axis for length in range(3) for axis in combinations(SIZES, length)]


@pytest.fixture(params=[0, 10**6], ids=["scipy", "numpy"])
def kernel(request):
    set_config(
        min_factored_rows=0,
        min_sparse_kernel_rows=request.param,
        min_threaded_rows=1,
        scans_per_sort=0,
    )


def generate_factors(rng, max_count):
    """Return factors that are dense, sparse, or have a single positive cell."""
    factors = []
    for index in rng.integers(len(AXES), size=rng.integers(max_count + 1)):
        cell_count = math.prod(SIZES[variable] for variable in AXES[index])
        values = rng.random(cell_count) * (rng.random(cell_count) < rng.choice([0, 0.05, 0.5, 1]))
        values[rng.integers(cell_count)] = 2
        factors.append((AXES[index], values))
    return factors


def generate_rows(rng, row_count=300):
    codes = {v: (size * rng.random(row_count) ** 3).astype(np.int32) for v, size in SIZES.items()}
    return FactorArrays(codes, rng.random(row_count) * (rng.random(row_count) < 0.9))


def assert_same_sums(rng, actual, expected):
    for _ in range(30):
        axis, factors = AXES[rng.integers(len(AXES))], generate_factors(rng, 2)
        np.testing.assert_allclose(
            actual.sum_by_axis(axis, factors), expected.sum_by_axis(axis, factors), rtol=1e-12
        )
        multipliers = rng.random(math.prod(SIZES[variable] for variable in axis))
        np.testing.assert_allclose(
            actual.compute_message(axis, factors, multipliers),
            expected.sum_by_axis(axis, factors) * multipliers,
            rtol=1e-12,
        )


@pytest.mark.parametrize("has_memory", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_factored_potential_matches_plain_rows(kernel, seed, has_memory):
    rng = np.random.default_rng(seed)
    rows = generate_rows(rng)
    if seed % 2:
        rows.codes["a"] = np.sort(rows.codes["a"].clip(seed // 2, 25))
    actual = to_potential(rows, SIZES)
    actual.index.store_axis(("a", "c"))
    actual.index.store_axis(("b", "c"))
    expected = RowPotential(actual.index, actual.weights).normalize_within(("a",))
    actual = actual.normalize_within(("a",))
    for _ in range(3):
        assert isinstance(actual, FactoredPotential)
        actual.reserve_memory = lambda _: has_memory
        assert_same_sums(rng, actual, expected)
        assert has_memory or not actual._matrices
        factors = [(axis, values + 0.1) for axis, values in generate_factors(rng, 2)]
        factors.append((("b",), (np.arange(SIZES["b"]) % (seed + 1) == 0).astype(float)))
        actual = actual.multiply_factors(factors).drop_zero_rows()
        expected = expected.multiply_factors(factors)


@pytest.mark.parametrize("seed", range(4))
def test_grid_potential_matches_its_rows(seed):
    rng = np.random.default_rng(seed)
    grid = GridPotential(SIZES).multiply_factors(generate_factors(rng, 3))
    assert_same_sums(rng, grid, grid.to_rows())


def test_rows_are_sorted_after_repeated_scans():
    set_config(min_factored_rows=0, min_sparse_kernel_rows=0, scans_per_sort=3)
    potential, requests = to_potential(generate_rows(np.random.default_rng(0)), SIZES), []
    potential.reserve_memory = lambda byte_count: requests.append(byte_count) or True
    for scan_count in range(8):
        assert len(potential._matrices) == len(requests) == (scan_count > 3)
        potential.sum_by_axis(("b",), [(("a",), np.ones(SIZES["a"]))])


def test_presorted_rows_form_matrix_without_copy():
    set_config(min_factored_rows=0, min_sparse_kernel_rows=0)
    rows = generate_rows(np.random.default_rng(0))
    rows.codes["a"].sort()
    potential = to_potential(rows, SIZES)
    potential.reserve_memory = lambda byte_count: byte_count < rows.weights.nbytes
    potential.sum_by_axis(("a",), [(("b",), np.ones(SIZES["b"]))])
    assert potential._matrices[("a",), ("b",)]._weights is rows.weights


@pytest.mark.parametrize("density", [1 / 30, 1])
@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_underflow_and_overflow_raise(kernel, scale, density):
    codes, weights = generate_rows(np.random.default_rng(0))
    potential = to_potential(FactorArrays(codes, weights * scale), SIZES)
    values = scale * (np.arange(SIZES["a"])[::-1] < density * SIZES["a"])
    source, target = potential.index["a",], potential.index["b",]
    get_min_weight = partial(find_min_positive, potential.weights)
    matrix = SortedMatrix(potential.weights, source, target, get_min_weight)
    transpose = SortedMatrix(potential.weights, target, source, get_min_weight)
    grid = GridPotential(SIZES, {("a", "b"): np.full(SIZES["a"] * SIZES["b"], scale)})
    for call in (
        lambda: potential.sum_by_axis(("b",), [(("a",), values)]),
        lambda: matrix.sum_by_target(values),
        lambda: transpose.sum_by_source(values, None),
        lambda: grid.sum_by_axis(("b",), [(("a",), values)]),
    ):
        with np.errstate(all="raise"), pytest.raises(FloatingPointError):
            call()
