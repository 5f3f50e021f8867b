"""Escape labels in CSV output against formula injection in spreadsheets.

A label that would be evaluated gets a leading apostrophe, and so does any part that would be
evaluated if the line were split at another delimiter. Text that already has this form gets one more
apostrophe, which makes the escaping reversible.
"""

import re
from functools import partial

import pyarrow as pa

from relcomp.labels.column_ops import is_ascii, is_text, map_matching_cells, may_contain_character

# After a sign, digits and punctuation cannot form a call or a reference: -1, +65, -5--1, -.
_FORMULA_PATTERN = (
    r"""(?:^|(?<=[,;\t\r\n]))(?=^'*[\t\r\n\0]|['"\s\0]*+(?:[=@\uff1d\uff20]"""
    r"|[-+\uff0b\uff0d](?![\d.]+[eE][-+]?\d+\Z)[\d\s.,%+-]*+.))"
)
_PREFILTER_PATTERN = (
    r"^'*[\t\r\n\x00]|[=@\x{FF1D}\x{FF20}]|(^|[,;'\x22\pZ\pC])[-+\x{FF0B}\x{FF0D}].*\D"
)


def escape_formulas(labels: pa.Array) -> pa.Array:
    """Insert an apostrophe before any text that a spreadsheet would evaluate.

    Arrays that are not text are returned unchanged. Dictionary encoding is preserved.
    """
    if isinstance(labels, pa.ChunkedArray):
        return pa.chunked_array(
            [escape_formulas(c) for c in labels.chunks or [labels.combine_chunks()]]
        )
    if pa.types.is_dictionary(labels.type):
        return pa.DictionaryArray.from_arrays(
            labels.indices, escape_formulas(labels.dictionary), ordered=labels.type.ordered
        )
    if pa.types.is_string_view(labels.type):
        labels = labels.cast(pa.large_string())
    if not is_text(labels.type):
        return labels
    if is_ascii(labels) and not may_contain_character(labels, "\t\r\n\0=@+-"):
        return labels
    return map_matching_cells(
        labels, _PREFILTER_PATTERN, partial(re.compile(_FORMULA_PATTERN).sub, "'")
    )


def unescape_formulas(cells: pa.Array) -> pa.Array:
    """Invert `escape_formulas` on a string array."""
    if not may_contain_character(cells, "'"):
        return cells
    return map_matching_cells(
        cells, r"(^|[,;\t\r\n])'", partial(re.compile(_FORMULA_PATTERN + "'").sub, "")
    )
