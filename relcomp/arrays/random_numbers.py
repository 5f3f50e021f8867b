"""The random numbers of `sql/random_numbers.py`, computed with DuckDB's hash in NumPy.

That hash alternates the *fold* x ^ (x >> 32), which is its own inverse, with a multiplication. A
*partial draw* lacks the last fold, which does not change the leading 32 bits.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from relcomp.arrays.array_types import IntArray
from relcomp.engine.engine import Engine
from relcomp.sql.random_numbers import DRAW_BITS, build_draw_sql, derive_draw_salt

type Hashes = NDArray[np.uint64]

MULTIPLIER = np.uint64(0xD6E8FEB86659FD93)


def _fold_bits(values: Hashes) -> Hashes:
    return values ^ (values >> 32)


def hash_keys(keys: IntArray | Hashes) -> Hashes:
    """Return the hashes of non-negative `keys`, without the last fold."""
    return _fold_bits(_fold_bits(keys.astype(np.uint64)) * MULTIPLIER) * MULTIPLIER


def complete_draws(partial_draws: Hashes) -> IntArray:
    """Return the integers of `DRAW_BITS` bits."""
    return (_fold_bits(partial_draws) >> (64 - DRAW_BITS)).view(np.int64)


def to_partial_draws(draws: IntArray) -> Hashes:
    """Invert `complete_draws`."""
    return _fold_bits(draws.astype(np.uint64) << (64 - DRAW_BITS))


def compute_draws(seed: int, purpose: str, keys: Sequence[IntArray]) -> IntArray:
    """Return the value of `build_draw_sql` for each row of `keys`. No keys make one row."""
    hashes = _fold_bits(hash_keys(np.array([derive_draw_salt(seed, purpose, len(keys))])))
    for column in keys:
        hashes = _fold_bits(hashes) * MULTIPLIER ^ _fold_bits(hash_keys(column))
    return complete_draws(hash_keys(hashes))


class DrawStream:
    """`compute_draws` for one column of keys, whose hashes many streams share."""

    def __init__(self, seed: int, purpose: str) -> None:
        salt = np.array([derive_draw_salt(seed, purpose, 1)])
        self._salt_hash = _fold_bits(hash_keys(salt) * MULTIPLIER)[0]

    def fill_partial_draws(self, key_hashes: Hashes, draws: Hashes, buffer: Hashes) -> None:
        """Write to `draws` the partial draws for the results of `hash_keys`."""
        np.bitwise_xor(key_hashes, self._salt_hash, out=draws)
        draws *= MULTIPLIER
        draws ^= np.right_shift(draws, 32, out=buffer)
        draws *= MULTIPLIER


def has_matching_hash(engine: Engine) -> bool:
    """Return whether the database draws the same numbers. DuckDB may change its hash function."""
    keys = {"BIGINT": 2**40 + 1, "INTEGER": 2**20 + 1, "TINYINT": 5}
    draw = build_draw_sql(0, "check", [f"CAST({key} AS {name})" for name, key in keys.items()])
    with engine.lock_backend() as backend:
        ((expected,),) = backend.execute(f"SELECT {draw}")
    return bool(compute_draws(0, "check", [np.array([key]) for key in keys.values()]) == expected)
