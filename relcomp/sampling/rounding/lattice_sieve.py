"""A search for exchanges of many cells, by sieving short vectors as in lattice reduction.

With many margins, any two cells differ in most constraints, so no swap corrects one without
violating others. Branch and bound is ineffective too: the linear relaxation is feasible, so nothing
is pruned. But a few swaps change only some constraints, and a few pairs of those change still
fewer. Each generation keeps the shortest of these *moves*, and the shortest residuals that they
reach.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.sampling.rounding.integer_hashing import hash_integers

# Moves double in length with each generation, until most pairs of them share a cell.
GENERATION_COUNT = 6
# Vectors are multiples of 1 / QUANTIZATION_SCALE, so that inner products are exact in any order.
QUANTIZATION_SCALE = 64
# Most of the shortest sums are duplicates, so this many are examined for each that is kept.
OVERSAMPLING = 8
ROWS_PER_PRODUCT = 256


class _Pool(NamedTuple):
    """Sets of cells, each with its effect vector, its members as a bitset, and its total cost."""

    vectors: FloatArray
    members: NDArray[np.uint8]
    costs: FloatArray

    def select_rows(self, indices: IntArray) -> _Pool:
        return _Pool(self.vectors[indices], self.members[indices], self.costs[indices])

    @property
    def squared_norms(self) -> FloatArray:
        return np.asarray(np.square(self.vectors).sum(axis=1))


def generate_exchanges(
    columns: FloatArray, residual: FloatArray, costs: FloatArray, pool_size: int
) -> Iterator[Mask]:
    """Yield for each generation masks of cells whose `columns` nearly cancel `residual`.

    Of two sets with the same effect, the one with the lower sum of `costs` is kept.
    """
    bits = np.packbits(np.eye(len(columns), dtype=bool), axis=1)
    moves = _Pool(_quantize_values(columns), bits, costs)
    states = _Pool(_quantize_values(residual[None]), np.zeros_like(bits[:1]), np.zeros(1))
    for generation in range(GENERATION_COUNT):
        if generation:
            moves = _combine_pools(moves, moves, pool_size)
        for _ in range(2):
            states = _combine_pools(states, moves, pool_size)
        best_members = states.members[:ROWS_PER_PRODUCT]
        yield np.unpackbits(best_members, axis=1, count=len(columns)).astype(bool)


def _quantize_values(values: FloatArray) -> FloatArray:
    return (np.round(values * QUANTIZATION_SCALE) / QUANTIZATION_SCALE).astype(np.float32)


def _combine_pools(pool: _Pool, moves: _Pool, pool_size: int) -> _Pool:
    """Return the shortest distinct vectors among `pool` and its sums with disjoint `moves`."""
    left, right = _find_shortest_sums(pool, moves, pool_size * OVERSAMPLING)
    is_disjoint = ~(pool.members[left] & moves.members[right]).any(axis=1)
    first, second = pool.select_rows(left[is_disjoint]), moves.select_rows(right[is_disjoint])
    merged = _Pool(
        np.concatenate([pool.vectors, first.vectors + second.vectors]),
        np.concatenate([pool.members, first.members | second.members]),
        np.concatenate([pool.costs, first.costs + second.costs]),
    )
    order = np.lexsort([merged.costs, merged.squared_norms])
    coefficients = hash_integers(np.arange(merged.vectors.shape[1])).view(np.int64)
    hashes = (merged.vectors * QUANTIZATION_SCALE).astype(np.int64) @ coefficients
    first_indices = np.unique(hashes[order], return_index=True)[1]
    return merged.select_rows(order[np.sort(first_indices)[:pool_size]])


def _find_shortest_sums(pool: _Pool, moves: _Pool, count: int) -> tuple[IntArray, IntArray]:
    """Return the indices into `pool` and `moves` of the `count` pairs with the shortest sums."""
    # |a + b|² is the inner product of (a, |a|², 1) and (2b, 1, |b|²).
    left = np.c_[pool.vectors, pool.squared_norms, np.ones_like(pool.squared_norms)]
    right = np.c_[2 * moves.vectors, np.ones_like(moves.squared_norms), moves.squared_norms]
    indices, norms, limit = np.zeros(0, np.intp), np.zeros(0, np.float32), np.inf
    for start in range(0, len(left), ROWS_PER_PRODUCT):
        block = left[start : start + ROWS_PER_PRODUCT] @ right.T
        if not start and block.size > count:
            limit = float(np.nextafter(np.partition(block, count, axis=None)[count], np.inf))
        shorter = np.flatnonzero(block < limit)
        indices = np.r_[indices, shorter + start * len(right)]
        norms = np.r_[norms, block.ravel()[shorter]]
        if len(norms) > count:
            shortest = np.argsort(norms, kind="stable")[:count]
            indices, norms = indices[shortest], norms[shortest]
            limit = float(norms[-1])
    return np.divmod(indices, len(right))
