"""Renumber a column of codes so that only the codes which occur remain."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from relcomp.labels.domain import MAX_DICT_LOOKUP_LABELS, iter_blocks, take_in_blocks

# Up to this many possible codes per row, indexing an array is faster than sorting or hashing.
MAX_CODES_PER_ROW = 8
# A sample with this many rows per label rarely misses a label.
_SAMPLE_ROWS_PER_LABEL = 16


def compact_codes(codes: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the distinct `codes`, sorted, and each row's index among them. -1 maps to -1."""
    if not len(codes) or (max_code := int(codes.max())) < 0:
        return np.arange(0), codes
    min_code = int(codes.min())
    if max_code > MAX_CODES_PER_ROW * len(codes) + MAX_DICT_LOOKUP_LABELS:
        # The cost of a short result must not grow with the size of its domain.
        used_codes, indices = np.unique(codes, return_inverse=True)
        indices = indices.astype(codes.dtype)
        return (used_codes[1:], indices - 1) if min_code < 0 else (used_codes, indices)
    # The code -1 indexes the extra last element.
    is_used = np.zeros(max_code + 2, bool)
    first_code = max(min_code, 0)
    stride = len(codes) // (_SAMPLE_ROWS_PER_LABEL * (max_code + 1 - first_code))
    if stride > 1:
        is_used[codes[::stride]] = True
    if stride <= 1 or not is_used[first_code:-1].all():
        for block in iter_blocks(len(codes)):
            is_used[codes[block].astype(np.intp)] = True
    used_codes = is_used[:-1].nonzero()[0]
    if len(used_codes) == max_code + 1 - first_code:
        return used_codes, codes - first_code if first_code else codes
    index_by_code = np.full(max_code + 2, -1, codes.dtype)
    index_by_code[used_codes] = np.arange(len(used_codes), dtype=codes.dtype)
    return used_codes, take_in_blocks(index_by_code, codes)
