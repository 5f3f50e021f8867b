"""Aligned text tables for a terminal, laid out as `DataFrame.to_string` does, without pandas."""

from collections.abc import Sequence
from datetime import datetime, timedelta

import pyarrow as pa

from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.temporal_values import to_python_values

DECIMAL_PLACES = 6
_ESCAPES = str.maketrans({"\t": r"\t", "\n": r"\n", "\r": r"\r"})


def format_table(table: pa.Table) -> str:
    """Return the header and the rows, with right-aligned columns and blank missing values."""
    columns = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        values = to_python_values(column)
        is_float = pa.types.is_floating(column.type)
        cells = _format_floats(values) if is_float else list(map(_format_label, values))
        is_numeric = is_float or pa.types.is_integer(column.type)
        cells.insert(0, " " * is_numeric + name.translate(_ESCAPES))
        width = max(map(len, cells))
        columns.append([cell.rjust(width) for cell in cells])
    return "\n".join(map(" ".join, zip(*columns, strict=True)))


def _format_label(label: object) -> str:
    if isinstance(label, timedelta) or (isinstance(label, datetime) and label.tzinfo is None):
        label = to_canonical_string(label)
    return "" if label is None else str(label).translate(_ESCAPES)


def _format_floats(values: Sequence[float | None]) -> list[str]:
    """Use one notation and precision for all `values`: scientific if one is too small or long."""

    def format_all(specification: str) -> list[str]:
        return ["" if value is None else format(value, specification) for value in values]

    cells = format_all(f".{DECIMAL_PLACES}f")
    decimal_count = max((len(cell.partition(".")[2].rstrip("0")) for cell in cells), default=0)
    cells = format_all(f".{max(decimal_count, 1)}f")
    magnitudes = [abs(value) for value in values if value]
    is_too_long = any(len(cell) > 2 * DECIMAL_PLACES for cell in cells)
    if any(x < 10**-DECIMAL_PLACES or (is_too_long and x > 10**DECIMAL_PLACES) for x in magnitudes):
        return format_all(f".{DECIMAL_PLACES}e")
    return cells
