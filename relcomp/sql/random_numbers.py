"""Counter-based random numbers in SQL: hashes of a seed and keys, independent of threading."""

import hashlib
from collections.abc import Sequence

DRAW_BITS = 62


def derive_salt(seed: int, purpose: str) -> int:
    """Return a 56-bit integer that depends only on `seed` and `purpose`."""
    return int.from_bytes(hashlib.sha256(f"{seed} {purpose}".encode()).digest()[:7])


def derive_draw_salt(seed: int, purpose: str, key_count: int) -> int:
    return derive_salt(seed, f"{purpose} {key_count}")


def build_draw_sql(seed: int, purpose: str, keys: Sequence[str]) -> str:
    """Return SQL for a random integer of `DRAW_BITS` bits. `keys` are integer expressions."""
    arguments = [str(derive_draw_salt(seed, purpose, len(keys))), *keys]
    # Hashing several values only combines their hashes, so the result is hashed again.
    return f"CAST(hash(hash({', '.join(arguments)})) >> 2 AS BIGINT)"
