"""Infer the type of a Hive partition key, of which directory names retain only the text."""

from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

import pyarrow as pa

from relcomp.io.readers.cell_parsing import parse_labels
from relcomp.labels.column_ops import Column, is_full_match, to_chunked
from relcomp.labels.number_patterns import CANONICAL_INTEGER_PATTERN

_DATE = r"\d{4}-\d\d-\d\d"
_TIME = r"\d\d:\d\d:\d\d(\.\d+)?"
# A float has no padding and a signed exponent, so the version 1.10 and the codes 01.5 and 1e3
# remain text.
_FLOAT = r"-?(0|[1-9]\d{0,14})(\.0|\.\d*[1-9])?|-?[1-9](\.\d+)?(e[+-]|E-)\d{1,3}"
_TYPE_PATTERNS = [
    ("(?i:true|false)", pa.bool_()),
    (_FLOAT, pa.float64()),
    (_DATE, pa.date32()),
    *((f"{_DATE}[ T]{_TIME}", pa.timestamp(unit)) for unit in ("us", "ns")),
    (rf"{_DATE}[ T]{_TIME}(Z|[+-]\d\d(:?\d\d)?)", pa.timestamp("us", "UTC")),
    (_TIME, pa.time64("us")),
]


def parse_partition_labels(cells: Sequence[str | None]) -> Column:
    """Return the labels of a key, in the first type that all `cells` have and that changes none.

    A program wrote the cells, so they are not normalized as those of a CSV file are. An empty
    cell is missing, unless the key is text.
    """
    text = to_chunked(pa.array([cell or None for cell in cells], pa.string()))
    if text.null_count < len(text):
        if is_full_match(text, CANONICAL_INTEGER_PATTERN):
            return parse_labels(text)
        for pattern, dtype in _TYPE_PATTERNS:
            with suppress(pa.ArrowInvalid):
                if is_full_match(text, pattern) and _is_lossless_cast(text, dtype):
                    return _cast_text(text, dtype)
    return to_chunked(pa.array(cells, pa.string()))


def _is_lossless_cast(text: pa.ChunkedArray, dtype: pa.DataType) -> bool:
    """Return whether `dtype` keeps the cells distinct, and rounds none."""
    cells = text.drop_null().unique()
    if pa.types.is_floating(dtype):
        numbers = {Decimal(repr(float(cell))): cell for cell in cells.to_pylist()}
        return len(numbers) == len(cells) and all(n == Decimal(c) for n, c in numbers.items())
    return len(_cast_text(to_chunked(cells), dtype).unique()) == len(cells)


def _cast_text(text: pa.ChunkedArray, dtype: pa.DataType) -> pa.ChunkedArray:
    if not pa.types.is_time(dtype):
        return text.cast(dtype)
    # Arrow parses a time only as part of a timestamp.
    timestamps = [cell and f"1970-01-01 {cell}" for cell in text.to_pylist()]
    return pa.chunked_array([timestamps], pa.string()).cast(pa.timestamp("us")).cast(dtype)
