"""Dates, times and durations that Arrow and SQL can store, but Python's classes cannot.

Examples are `DATE 'infinity'`, the year 20000, `TIME '24:00'` and a time with nanoseconds. They
keep their Arrow type, and their Python value is their text.
"""

import datetime as dt
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

_SECONDS_PER_DAY = 86_400
_TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FIRST_DAY, _LAST_DAY = ((day - dt.date(1970, 1, 1)).days for day in (dt.date.min, dt.date.max))

type ArrowColumn = pa.Array | pa.ChunkedArray


def to_python_values(values: ArrowColumn) -> list[Any]:
    """Return `values.to_pylist()`, with text for the values that Python cannot represent."""
    if pa.types.is_dictionary(values.type) and pa.types.is_temporal(values.type.value_type):
        values = values.cast(values.type.value_type)
    nearest, excess = clip_to_python_range(values)
    result: list[Any] = nearest.to_pylist()
    for index in () if excess is None else np.flatnonzero(excess).tolist():
        result[index] = _format_ticks(values[index].value, values.type)
    return result


def clip_to_python_range(values: ArrowColumn) -> tuple[ArrowColumn, NDArray[np.int64] | None]:
    """Return the nearest values that Python can represent, and the sign of each one's remainder.

    The signs are None if no value has changed.
    """
    dtype = values.type
    if not pa.types.is_temporal(dtype) or pa.types.is_interval(dtype):
        return values, None
    integer = pa.int32() if dtype.bit_width == 32 else pa.int64()
    ticks = values.cast(integer).fill_null(0).to_numpy().astype(np.int64, copy=False)
    clipped = ticks.clip(*_get_tick_range(dtype))
    if dtype == pa.time64("ns"):
        clipped -= clipped % 1_000
    if np.array_equal(clipped, ticks):
        return values, None
    nearest = pa.array(clipped, integer, mask=np.asarray(values.is_null())).cast(dtype)
    return nearest, np.sign(ticks - clipped)


def _get_unit(dtype: pa.DataType) -> str:
    return str(getattr(dtype, "unit", "D" if dtype == pa.date32() else "ms"))


def _get_tick_range(dtype: pa.DataType) -> tuple[int, int]:
    """Return the lowest and highest stored integer that has a Python value."""
    first_day, last_day = _FIRST_DAY, _LAST_DAY
    if pa.types.is_time(dtype):
        first_day = last_day = 0
    elif pa.types.is_duration(dtype):
        first_day, last_day = dt.timedelta.min.days, dt.timedelta.max.days
    elif getattr(dtype, "tz", None) not in (None, "UTC", "Etc/UTC"):
        # The local time must be in range too.
        first_day, last_day = first_day + 1, last_day - 1
    unit = _get_unit(dtype)
    ticks_per_day = 1 if unit == "D" else _SECONDS_PER_DAY * _TICKS_PER_SECOND[unit]
    limit = _get_infinity(dtype) - 1
    return max(first_day * ticks_per_day, -limit), min((last_day + 1) * ticks_per_day - 1, limit)


def _get_infinity(dtype: pa.DataType) -> int:
    """Return the integer that DuckDB stores for infinity."""
    return (1 << (int(dtype.bit_width) - 1)) - 1


def _format_ticks(ticks: int, dtype: pa.DataType) -> str:
    unit: Any = _get_unit(dtype)
    if pa.types.is_duration(dtype):
        return str(np.timedelta64(ticks, unit))
    if abs(ticks) == _get_infinity(dtype):
        return "infinity" if ticks > 0 else "-infinity"
    date, _, time = str(np.datetime64(ticks, unit)).partition("T")
    seconds, _, fraction = time.partition(".")
    time = f"{seconds}.{fraction:0<6}" if fraction.strip("0") else seconds
    if pa.types.is_time(dtype):
        return time if date == "1970-01-01" else f"24{time[2:]}"
    if getattr(dtype, "tz", None):
        return f"{date} {time}+00:00"
    return date if time in ("", "00:00:00") else f"{date} {time}"


def convert_sql_intervals(intervals: pa.Array) -> pa.Array | None:
    """Return SQL intervals as durations, or None if one has months or is not a valid duration."""
    layout = np.dtype([("months", "i4"), ("days", "i4"), ("nanoseconds", "i8")])
    filled = intervals.fill_null(pa.scalar((0, 0, 0), intervals.type))
    parts = np.frombuffer(filled.buffers()[1] or b"", layout, len(filled), 16 * filled.offset)
    microseconds, remainders = np.divmod(parts["nanoseconds"], 1_000)
    days = parts["days"].astype(np.int64)
    # 10^8 days of microseconds still fit in 64 bits.
    if parts["months"].any() or remainders.any() or (abs(days) > 10**8).any():
        return None
    microseconds += days * _SECONDS_PER_DAY * 10**6
    return pa.array(microseconds, pa.duration("us"), mask=np.asarray(intervals.is_null()))
