import numpy as np
import pytest

from relcomp.arrays.row_sorting import argsort_rows


@pytest.mark.parametrize("row_count", [0, 1, 1_000])
@pytest.mark.parametrize("scale", [1, 1_000, 2**29])
@pytest.mark.parametrize("column_count", [1, 2, 7])
def test_order_matches_lexsort(row_count, scale, column_count):
    columns = np.random.default_rng(0).integers(3, size=(column_count, row_count), dtype=np.int32)
    columns[1:] *= scale
    np.testing.assert_array_equal(argsort_rows(list(columns)), np.lexsort(columns[::-1]))
