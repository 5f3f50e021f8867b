"""Parse the text cells of a file or sheet into labels.

A column of cells holds strings, or dictionary-encoded strings of which each is parsed only once.
"""

import re
import unicodedata
from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import map_in_threads
from relcomp.io.formula_escaping import unescape_formulas
from relcomp.labels.column_ops import (
    Column,
    Mask,
    combine_chunks,
    decode_dictionary,
    get_string_buffers,
    get_used_values,
    is_ascii,
    is_dictionary,
    is_full_match,
    map_matching_cells,
    map_values,
    may_contain_character,
    to_chunked,
    to_mask,
)
from relcomp.labels.number_patterns import (
    CANONICAL_INTEGER_PATTERN,
    are_canonical_integers,
    has_ambiguous_points,
    is_plain_decimal,
)
from relcomp.lazy_imports import is_series, pd

TEXT_PATTERN = re.compile(r"(?!(n/?a|nan|none|null)$)\D+", re.IGNORECASE)
# Text with two consecutive letters, which excludes suppression marks.
WORD_PATTERN = re.compile(rf"(?=.*[^\W\d]{{2}}){TEXT_PATTERN.pattern}", re.IGNORECASE)
_WHOLE_NUMBER_PATTERN = rf"{CANONICAL_INTEGER_PATTERN}(\.0)?"
_MAX_INTEGER_DIGITS = 4000  # below the limit of Python's `int`
# Accents, and the vowels and finals of Hangul.
_COMBINING_MARK_PATTERN = r"[\p{M}\x{1160}-\x{11FF}]"
# Full-width digits, signs and separators. NFKC would also turn the footnote of 12² into a digit.
_FULL_WIDTH_TABLE = {ord(character) + 0xFEE0: character for character in "0123456789+-.,%"}
_FULL_WIDTH_DIGIT_PATTERN = r"[\x{FF10}-\x{FF19}]"
_NUMERAL_PATTERN = rf"[-+.,%\d{''.join(map(chr, _FULL_WIDTH_TABLE))}]*"
_FULL_WIDTH_NUMBER_PATTERN = f"^{_NUMERAL_PATTERN}{_FULL_WIDTH_DIGIT_PATTERN}{_NUMERAL_PATTERN}$"


def trim_cells(cells: pa.Array) -> pa.Array:
    """Strip whitespace, and the NUL padding of fixed-width exports, from both ends."""
    if not any(map(_may_have_padding, to_chunked(cells).chunks)):
        return cells
    return pc.utf8_trim_whitespace(pc.ascii_trim(cells, "\0 "))


def _may_have_padding(cells: pa.Array) -> bool:
    """Return False if each cell starts and ends with a visible ASCII character."""
    data, offsets = get_string_buffers(cells)
    signed = data.view(np.int8)  # The bytes of other characters become negative.
    if not len(data) or signed.min() > ord(" "):
        return False
    return any(signed.take(i, mode="clip").min() <= ord(" ") for i in (offsets, offsets - 1))


def is_blank(cells: pa.ChunkedArray) -> Mask:
    return ~to_mask(
        map_values(lambda text: pc.binary_length(trim_cells(text)).cast(pa.bool_()), cells)
    )


def contains_cell(cells: pa.ChunkedArray, text: str) -> bool:
    return bool(pc.any(map_values(lambda values: pc.equal(values, text), cells)).as_py())


def convert_full_width_digits(text: pa.Array, pattern: str = _FULL_WIDTH_DIGIT_PATTERN) -> pa.Array:
    """Write the digits, signs and separators in ASCII, in the cells that contain `pattern`."""
    if is_ascii(text):
        return text
    return map_matching_cells(text, pattern, lambda cell: cell.translate(_FULL_WIDTH_TABLE))


def normalize_cells(cells: pa.Array) -> pa.Array:
    """Trim, unescape and NFC-normalize the cells. An empty cell becomes null."""
    text = unescape_formulas(trim_cells(cells))
    if not is_ascii(text):
        text = map_matching_cells(
            convert_full_width_digits(text, _FULL_WIDTH_NUMBER_PATTERN),
            _COMBINING_MARK_PATTERN,
            partial(unicodedata.normalize, "NFC"),
        )
    if pc.min(pc.binary_length(text)).as_py():
        return text
    return pc.if_else(pc.equal(text, ""), None, text)


def is_row_numbering(cells: pa.ChunkedArray) -> bool:
    """Return whether the cells are the row numbers that pandas and R write by default."""
    cells = decode_dictionary(cells)
    numbers = to_chunked(pa.array(np.arange(len(cells) + 1))).cast(cells.type)
    return bool(cells.equals(numbers[1:]) or cells.equals(numbers[:-1]))


def parse_decimals(labels: Column, delimiter: str) -> Column:
    """Convert text to floats if it is unambiguously decimal and no two labels would merge."""
    if is_series(labels) or labels.type != pa.string():
        return labels
    if not is_plain_decimal(labels) or has_ambiguous_points(labels, delimiter):
        return labels
    numbers = pc.replace_substring(labels, ",", ".").cast(pa.float64())
    return numbers if len(numbers.unique()) == len(labels.unique()) else labels


def parse_labels(cells: Column, na_values: Sequence[str] = ()) -> Column:
    """Return integers if all cells are integers such as 85 or 85.0, and otherwise text.

    Dictionary-encoded cells give a dictionary array, whose values may repeat.
    """
    if not is_dictionary(cells):
        return _parse_plain_labels(to_chunked(cells), na_values)
    encoded = combine_chunks(to_chunked(cells))
    labels = _parse_plain_labels(to_chunked(get_used_values(encoded)), na_values)
    indices = encoded.indices
    if is_series(labels):
        return pd.Series(
            [None if i is None else labels[i] for i in indices.to_pylist()], dtype=object
        )
    values = combine_chunks(labels)
    if values.null_count:  # Arrow cannot unify dictionaries that hold nulls.
        is_valid = to_mask(values.is_valid())
        indices = pa.array(is_valid.cumsum() - 1, pa.int32(), mask=~is_valid).take(indices)
        values = values.drop_null()
    return to_chunked(pa.DictionaryArray.from_arrays(indices, values, safe=False))


def _parse_plain_labels(cells: pa.ChunkedArray, na_values: Sequence[str]) -> Column:
    text = pa.chunked_array(map_in_threads(normalize_cells, cells.chunks, len(cells)), cells.type)
    if na_values:
        missing = normalize_cells(pa.array(na_values, pa.string())).drop_null().to_pylist()
        missing += [f"{v}.0" for v in missing if re.fullmatch(CANONICAL_INTEGER_PATTERN, v)]
        text = pc.if_else(pc.is_in(text, pa.array([*na_values, *missing], text.type)), None, text)
    if not is_ascii(text):
        if pc.any(pc.match_substring(text, "\N{NO-BREAK SPACE}")).as_py():
            # A no-break space where other rows have a plain one would split a label invisibly.
            spaced = pc.replace_substring(text, "\N{NO-BREAK SPACE}", " ")
            text = pc.if_else(pc.is_in(spaced, text), spaced, text)
    elif 0 < (pc.max(pc.binary_length(text)).as_py() or 0) < _MAX_INTEGER_DIGITS:
        if may_contain_character(text, ".") and is_full_match(text, _WHOLE_NUMBER_PATTERN):
            text = pc.replace_substring(text, ".0", "")
        if are_canonical_integers(text):
            try:
                return text.cast(pa.int64())
            except pa.ArrowInvalid:
                return pd.Series([cell and int(cell) for cell in text.to_pylist()], dtype=object)
    return text
