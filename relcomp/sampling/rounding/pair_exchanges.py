"""Four-cell exchanges: the steps of the flight phase that need no linear algebra.

If the columns of four cells satisfy a - b = c - d, then adding t to a and d, and subtracting it
from b and c, changes no sum. Neighbours in a sorted table differ in few labels, so such differences
recur often. They are found by sorting a linear hash of the columns.
"""

from collections.abc import Callable, Sequence

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.arrays.random_numbers import Hashes
from relcomp.engine.thread_pool import map_in_threads
from relcomp.labels.domain import iter_blocks
from relcomp.sampling.rounding.constraint_groups import (
    ZERO_TOLERANCE,
    ConstraintGroup,
    select_fractional_cells,
)
from relcomp.sampling.rounding.integer_hashing import hash_integers
from relcomp.sql.random_numbers import derive_salt

# A sweep that rounds a smaller share of the cells is slower than the general step.
MIN_ROUNDED_SHARE = 0.03
CELLS_PER_BATCH = 2**18
# The last cells of a stratum are left to the general step, which then ends among close neighbours.
# Ending among scattered cells doubled the swaps that local search must make.
RESERVED_CELLS = 64


def run_pair_exchanges(
    values: FloatArray,
    cells: IntArray,
    strata: IntArray,
    groups: Sequence[ConstraintGroup],
    seed: int,
    report_progress: Callable[[float], None],
) -> IntArray:
    """Round the `values` of some `cells` in place, and return the cells that stay fractional.

    `cells` must be sorted by stratum, and so is the result.
    """

    def exchange_batch(batch: slice) -> IntArray:
        batch_cells = cells[batch]
        batch_strata = strata.take(cells[batch.start : batch.stop + RESERVED_CELLS])
        is_eligible = batch_strata[:-RESERVED_CELLS] == batch_strata[RESERVED_CELLS:]
        eligible = batch_cells.take(is_eligible.nonzero()[0])
        # Cells exchange only within a stratum, which keeps its share of the coarser sums too.
        hashes = _hash_columns(groups, eligible).view(np.int64)
        hashes *= 2 * strata.take(eligible).astype(np.int64) + 1
        rng = np.random.default_rng(derive_salt(seed, f"pairs {batch.start}"))
        _exchange_pairs(values, eligible, hashes, rng)
        remaining = select_fractional_cells(values, batch_cells)
        report_progress(len(batch_cells) - len(remaining))
        return remaining

    batches = list(iter_blocks(len(cells), CELLS_PER_BATCH))
    return np.concatenate([cells[:0], *map_in_threads(exchange_batch, batches, len(cells))])


def _hash_columns(groups: Sequence[ConstraintGroup], cells: IntArray) -> Hashes:
    """Return for each of `cells` the sum of the hashes of its constraints and coefficients."""
    hashes = np.zeros(len(cells), np.uint64)
    for group_index, group in enumerate(groups):
        entries = group.constraint_hashes.take(group.indices.take(cells, axis=0))
        if group.coefficients is not None:
            entries = hash_integers(entries ^ group.coefficients[cells].view(np.uint64))
        entries *= hash_integers(np.array([~group_index])) | 1
        for column in entries.T:
            hashes += column
    return hashes


def _exchange_pairs(
    values: FloatArray, cells: IntArray, hashes: IntArray, rng: np.random.Generator
) -> None:
    """Sweep over `cells`, whose columns have `hashes`, until a sweep rounds few of them."""
    fractions, start = values.take(cells), 0
    while len(cells) >= 4:
        quadruples = _find_quadruples(hashes, start)
        fractions[quadruples] = _take_random_steps(fractions.take(quadruples), rng)
        is_fractional = (fractions > ZERO_TOLERANCE) & (fractions < 1 - ZERO_TOLERANCE)
        rounded, remaining = (~is_fractional).nonzero()[0], is_fractional.nonzero()[0]
        values[cells.take(rounded)] = fractions.take(rounded).round()
        cells, hashes = cells.take(remaining), hashes.take(remaining)
        fractions = fractions.take(remaining)
        if len(rounded) <= MIN_ROUNDED_SHARE * len(cells):
            break
        start = 1 - start
    values[cells] = fractions


def _find_quadruples(hashes: IntArray, start: int) -> IntArray:
    """Return disjoint indices in rows a, d, b and c, from the pairs of neighbours after `start`."""
    differences = hashes[start:-1:2] - hashes[start + 1 :: 2]
    index_bits = len(hashes).bit_length()
    # A key has the absolute difference, and then the index of the cell with the larger hash.
    keys = np.abs(differences) & -(1 << index_bits)
    keys += np.arange(0, 2 * len(keys), 2)
    keys += differences < 0
    keys.sort()
    is_match = (keys[:-1] ^ keys[1:]) < 1 << index_bits
    # A match at an odd index is used only if neither neighbour takes one of its pairs.
    is_match[1::2] &= ~is_match[:-1:2]
    is_match[1:-1:2] &= ~is_match[2::2]
    matches = is_match.nonzero()[0]
    a, c = (keys.take(matches + offset) & (2**index_bits - 1) for offset in (0, 1))
    quadruples = np.stack([a, c ^ 1, a ^ 1, c])
    quadruples += start
    # The keys lack the last bits of the differences.
    added, subtracted = hashes.take(quadruples).reshape(2, 2, -1).sum(axis=1)
    return quadruples if np.array_equal(added, subtracted) else quadruples[:, added == subtracted]


def _take_random_steps(fractions: FloatArray, rng: np.random.Generator) -> FloatArray:
    """Add a random t to the first two rows of `fractions`, and subtract it from the other two."""
    a, d, b, c = fractions
    max_increase = np.minimum(1 - np.maximum(a, d), np.minimum(b, c))
    max_decrease = np.minimum(1 - np.maximum(b, c), np.minimum(a, d))
    width = max_increase + max_decrease
    shift = (rng.random(len(a)) * width < max_decrease) * width - max_decrease
    fractions[:2] += shift
    fractions[2:] -= shift
    return fractions
