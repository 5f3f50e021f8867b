"""Sort, factorize and match large string arrays through order-preserving integer keys.

Hashing or comparing strings dereferences pointers, which is slow once they exceed the CPU cache.
Two kinds of key avoid that. An 8-byte prefix distinguishes most strings. An identifier such as
"E01000123" varies so little at each offset that it fits one integer in mixed-radix encoding.
"""

import math
import operator
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap, takewhile
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.labels.column_ops import get_string_buffers

# Arrow's hash table of this many strings exceeds the CPU cache.
MIN_PARTITIONED_STRINGS = 150_000
MAX_PACKED_STRING_BYTES = 40
# A block of this many rows fits in the CPU cache.
_BLOCK_ROWS = 16_384
# NumPy reduces long rows far faster than short ones, so this many are concatenated.
_REDUCTION_WIDTH = 256
_PARTITION_COUNT = 8

type Bytes = NDArray[np.uint8]


def pack_strings(strings: pa.Array) -> NDArray[np.int64] | None:
    """Return int64 keys with the order and equality of `strings`, or None if they do not fit."""
    if strings.null_count or not len(strings):
        return None
    strings = strings.cast(pa.large_string())
    min_width, width = (n.as_py() for n in pc.min_max(pc.binary_length(strings)).values())
    is_padded = min_width < width
    if not 0 < width <= MAX_PACKED_STRING_BYTES or (
        is_padded and not get_string_buffers(strings)[0].all()
    ):
        return None
    padded = pc.ascii_rpad(strings, width, "\0") if is_padded else strings
    byte_matrix = get_string_buffers(padded)[0].reshape(-1, width)
    high = _reduce_columns(np.maximum, byte_matrix)
    # Subtracting 1 wraps the padding to 255, so the minimum is one below the least data byte.
    low = _reduce_columns(np.minimum, byte_matrix - np.uint8(1) if is_padded else byte_matrix)
    low[:min_width] += is_padded
    bases = (high.astype(int) - low + 1).tolist()
    if math.prod(bases) >= 2**63:
        return None
    varying_offsets = [offset for offset, base in enumerate(bases) if base > 1]
    keys = np.zeros(len(byte_matrix), np.int64)
    for start in range(0, len(byte_matrix), _BLOCK_ROWS):
        block, key = byte_matrix[start : start + _BLOCK_ROWS], keys[start : start + _BLOCK_ROWS]
        for offset in varying_offsets:
            digits = block[:, offset].copy()
            if offset >= min_width:
                np.maximum(digits, low[offset], out=digits)
            key *= bases[offset]
            key += digits - low[offset]
    return keys


def factorize_partitioned(strings: pa.Array) -> tuple[pa.Array, NDArray[np.int32]]:
    """Return the distinct values of the non-null `strings`, and each row's index among them.

    Equal strings hash to the same partition, whose hash table fits in the CPU cache.
    """
    data, offsets = get_string_buffers(strings)
    starts, stops = offsets[:-1], offsets[1:]
    middle, last = (data.take(offset, mode="clip") for offset in ((starts + stops) >> 1, stops - 1))
    partitions = (middle + last) * (starts < stops) % _PARTITION_COUNT

    def factorize_partition(partition: int) -> tuple[NDArray[np.intp], pa.DictionaryArray]:
        row_indices = np.flatnonzero(partitions == partition)
        return row_indices, strings.take(row_indices).dictionary_encode()

    codes, dictionaries = np.empty(len(strings), np.int32), list[pa.Array]()
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        for row_indices, dictionary_array in pool.map(factorize_partition, range(_PARTITION_COUNT)):
            codes[row_indices] = dictionary_array.indices.to_numpy() + sum(map(len, dictionaries))
            dictionaries.append(dictionary_array.dictionary)
    return pa.concat_arrays(dictionaries), codes


def argsort_strings(strings: pa.Array) -> NDArray[np.integer[Any]]:
    """Return the indices that sort `strings`, which are distinct and non-null."""
    prefixes = _pack_prefixes(strings, _count_common_prefix_bytes(*pc.min_max(strings).values()))
    order = prefixes.argsort()
    equals_next = np.diff(prefixes[order]) == 0
    tied_indices = np.flatnonzero(np.append(equals_next, False) | np.append(False, equals_next))
    tied_rows = order[tied_indices]
    order[tied_indices] = tied_rows[pc.sort_indices(strings.take(tied_rows)).to_numpy()]
    return order


def find_string_indices(strings: pa.Array, known: pa.Array) -> NDArray[np.int32]:
    """Return the index of each of `strings` in `known`, or -1. Both have distinct values.

    It is fast if both arrays are sorted.
    """
    prefix_length = _count_common_prefix_bytes(known[0], known[-1])
    query_keys = _pack_prefixes(strings, prefix_length)
    known_keys = _pack_prefixes(known, prefix_length)
    indices = np.minimum(known_keys.searchsorted(query_keys), len(known) - 1).astype(np.int32)
    mismatches = np.flatnonzero(pc.not_equal(known.take(indices), strings))
    if len(mismatches):
        # The hash lookup needs only the known strings that the binary search did not match.
        is_unmatched = np.ones(len(known), bool)
        is_unmatched[np.delete(indices, mismatches)] = False
        unmatched_indices = np.flatnonzero(is_unmatched)
        fallback_indices = (
            pc.index_in(strings.take(mismatches), known.take(unmatched_indices))
            .fill_null(-1)
            .to_numpy()
        )
        indices[mismatches] = np.append(unmatched_indices, -1)[fallback_indices]
    return indices


def _count_common_prefix_bytes(first: pa.Scalar, last: pa.Scalar) -> int:
    """Return the length of the prefix that all strings from `first` to `last` share."""
    byte_pairs = zip(first.as_py().encode(), last.as_py().encode(), strict=False)
    return sum(takewhile(bool, starmap(operator.eq, byte_pairs)))


def _pack_prefixes(strings: pa.Array, start: int) -> NDArray[np.uint64]:
    """Return the 8 bytes from `start` of each string as a big-endian integer."""
    prefixes = pc.binary_slice(strings.view(pa.large_binary()), start, start + 8)
    data, _ = get_string_buffers(pc.ascii_rpad(prefixes.view(pa.large_string()), 8, "\0"))
    return data.view(">u8").astype(np.uint64)


def _reduce_columns(ufunc: np.ufunc, byte_matrix: Bytes) -> Bytes:
    """Compute `ufunc.reduce(byte_matrix, axis=0)`, faster for a narrow matrix."""
    row_count, width = byte_matrix.shape
    aligned_rows = row_count - row_count % _REDUCTION_WIDTH
    parts = [byte_matrix[aligned_rows:]]
    if aligned_rows:
        wide_matrix = byte_matrix[:aligned_rows].reshape(-1, _REDUCTION_WIDTH * width)
        parts.append(ufunc.reduce(wide_matrix).reshape(-1, width))
    result: Bytes = ufunc.reduce(np.concatenate(parts))
    return result
