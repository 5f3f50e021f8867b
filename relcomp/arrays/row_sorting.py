"""Lexicographic sorting of integer columns, as a radix sort whose digits fill a 64-bit word.

NumPy sorts plain integers with vector instructions, several times as fast as any indirect sort. So
each word holds a digit above the row's index.
"""

from collections.abc import Sequence

import numpy as np

from relcomp.arrays.array_types import IntArray
from relcomp.arrays.kernels import gather_values


def argsort_rows(columns: Sequence[IntArray]) -> IntArray:
    """Return the stable order of the rows of one or more `columns` of non-negative 32-bit codes.

    The codes of the first column must be dense.
    """
    leading, *others = columns
    index_bits = len(leading).bit_length()
    words, free_bits = [leading.astype(np.int64)], 63 - index_bits
    leading_count = int(leading.max(initial=0)) + 1
    free_bits -= (leading_count - 1).bit_length()
    for column in others:
        # Only rows with the same leading code are compared, and their codes are often close.
        minima = np.full(leading_count, np.iinfo(column.dtype).max, column.dtype)
        np.minimum.at(minima, leading, column)
        offsets = column - gather_values(minima, leading)
        if (bit_count := int(offsets.max(initial=0)).bit_length()) > free_bits:
            words.append(np.zeros(len(leading), np.int64))
            free_bits = 63 - index_bits
        words[-1] <<= bit_count
        words[-1] += offsets
        free_bits -= bit_count
    order = _argsort_word(words.pop(), index_bits)
    while words:
        order = order.take(_argsort_word(words.pop().take(order), index_bits))
    return order


def _argsort_word(word: IntArray, index_bits: int) -> IntArray:
    """Overwrite `word` with its stable order."""
    word <<= index_bits
    word += np.arange(len(word), dtype=np.uint32)
    word.sort()
    word &= 2**index_bits - 1
    return word
