"""Factorisation of composite keys: one group ID for each distinct row of integer columns.

The columns are packed into one mixed-radix 64-bit key, which is factorised whenever another column
would overflow it, and once more at the end.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays.array_types import IntArray, Mask

# Up to this many possible keys per row, direct addressing is faster than hashing.
MAX_DENSE_KEYS_PER_ROW = 8


class Grouping(NamedTuple):
    """A partition of rows. `group_ids` has each row's group, in `range(group_count)`."""

    group_ids: IntArray
    group_count: int

    def find_representatives(self) -> IntArray:
        """Return the index of each group's last row. It is arbitrary for an empty group."""
        rows = np.empty(self.group_count, np.intp)
        rows[self.group_ids] = np.arange(len(self.group_ids))
        return rows

    def find_first_rows(self) -> IntArray:
        """Return the index of each group's first row. It is arbitrary for an empty group."""
        rows = np.empty(self.group_count, np.intp)
        rows[self.group_ids[::-1]] = np.arange(len(self.group_ids))[::-1]
        return rows


def factorize_rows(
    columns: Iterable[IntArray | Mask],
    row_count: int,
    sizes: Sequence[int] | None = None,
    *,
    by_first_row: bool = True,
) -> Grouping:
    """Group the rows that are equal in all `columns`. No group is empty.

    Args:
        columns: Non-negative codes, `row_count` of them in each. No columns make one group.
        sizes: An exclusive upper bound on each column's codes, which saves a scan for its maximum.
        by_first_row: Whether group IDs must follow the order of first occurrence. Otherwise their
            order is deterministic but unspecified, which is faster for small key ranges.
    """
    keys: IntArray = np.zeros(row_count, np.int64)
    key_range = 1
    for index, codes in enumerate(columns):
        size = int(codes.max(initial=0)) + 1 if sizes is None else sizes[index]
        if key_range * size >= 2**63:
            keys, key_range = _factorize_keys(keys, key_range, by_first_row=by_first_row)
        if key_range > 1:
            keys *= size
        keys += codes
        key_range *= size
    return _factorize_keys(keys, key_range, by_first_row=by_first_row)


def intersect_groupings(groupings: Iterable[Grouping]) -> Grouping:
    """Return the common refinement of one or more `groupings`, without empty groups.

    A single grouping that has no empty group keeps its IDs.
    """
    columns, sizes = zip(*groupings, strict=True)
    return factorize_rows(columns, len(columns[0]), sizes, by_first_row=False)


def _factorize_keys(keys: IntArray, key_range: int, *, by_first_row: bool) -> Grouping:
    if by_first_row or key_range > MAX_DENSE_KEYS_PER_ROW * len(keys):
        encoded = pa.array(keys).dictionary_encode()
        return Grouping(encoded.indices.to_numpy().astype(np.int64), len(encoded.dictionary))
    is_present = np.zeros(key_range, bool)
    is_present[keys] = True
    present_keys = np.flatnonzero(is_present)
    ids_by_key = np.empty(key_range, np.int64)
    ids_by_key[present_keys] = np.arange(len(present_keys))
    return Grouping(ids_by_key.take(keys), len(present_keys))
