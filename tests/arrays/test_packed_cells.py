import numpy as np
import pytest

from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.packed_cells import PackedCells
from relcomp.config import set_config


@pytest.mark.parametrize("is_threaded", [False, True])
@pytest.mark.parametrize("max_size", [0, 12, 10_000])
@pytest.mark.parametrize("seed", range(4))
def test_sums_match_dense_indicator_matrix(seed, max_size, is_threaded):
    if is_threaded:
        set_config(min_threaded_rows=1, min_sparse_kernel_rows=1, packed_block_values=7)
    rng = np.random.default_rng(seed)
    counts, weights = rng.integers(1, 7, rng.integers(1, 6)), rng.normal(size=(150, 3))
    margins = [CellIndex(rng.integers(0, count, 150), int(count)) for count in counts]
    indicators = np.hstack([np.eye(count)[cells] for cells, count in margins])
    packed, column = PackedCells(margins, max_size), weights[:, 0].copy()

    assert packed.sum_rows(lambda b: weights[b.rows], 3) == pytest.approx(indicators.T @ weights)
    assert packed.sum_rows(lambda b: column[b.rows], 1) == pytest.approx(column @ indicators)
    assert packed.crosstabulate(column) == pytest.approx(indicators.T * column @ indicators)

    first, last = packed.groups[0], packed.groups[-1]
    factors = rng.random(counts[first])
    expected = column * factors[tuple(margins[i].cells for i in first)]
    table = np.zeros(counts[last])
    np.add.at(table, tuple(margins[i].cells for i in last), expected)
    assert packed.rescale_and_sum(column, (0, factors.ravel()), -1) == pytest.approx(table)
    assert column == pytest.approx(expected)


def test_many_single_cell_margins_stay_within_the_axis_limit():
    packed = PackedCells([CellIndex(np.zeros(5, np.int32), 1)] * 100, 1_000)
    assert packed.sum_rows(lambda block: np.ones(5), 1).tolist() == [5] * 100
