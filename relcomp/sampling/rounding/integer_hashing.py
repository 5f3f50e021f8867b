"""A hash of integers, for reproducible pseudo-random choices."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def hash_integers(values: NDArray[np.integer[Any]]) -> NDArray[np.uint64]:
    """Return the SplitMix64 finalizer of each value. Seeded results depend on its constants."""
    hashes = values.astype(np.uint64)
    for shift, multiplier in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        hashes ^= hashes >> shift
        hashes *= np.uint64(multiplier)
    return hashes ^ (hashes >> 31)
