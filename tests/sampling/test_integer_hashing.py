import numpy as np
import pandas as pd
import pytest

from relcomp.sampling.rounding.integer_hashing import hash_integers


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
def test_hashes_match_those_of_pandas(dtype):
    values = np.random.default_rng(0).integers(np.iinfo(dtype).max, size=100, dtype=dtype)
    np.testing.assert_array_equal(hash_integers(values), pd.util.hash_array(values))
