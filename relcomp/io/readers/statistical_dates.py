"""Convert the numbers that SPSS, Stata and SAS display as dates or times.

pyreadstat's own conversion knows few of Stata's formats, and wraps a duration at 24 hours. Stata's
weeks, and its times with leap seconds (%tC), stay numbers.
"""

import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa

_SECOND, _DAY = 10**6, 86_400 * 10**6  # in microseconds
_EPOCHS = {"SPSS": "1582-10-14", "Stata": "1960-01-01", "SAS": "1960-01-01"}
_FIRST_DAY, _END_DAY = np.datetime64("0001-01-01", "us"), np.datetime64("10000-01-01", "us")
_MAX_OFFSETS = {"month": 10**6, "microsecond": 10**18}  # beyond the year 9999, but within int64


class _DateFormat(NamedTuple):
    """The unit is a number of months for the dtype "month", and otherwise of microseconds."""

    pattern: str
    dtype: Literal["date", "month", "timestamp", "time"]
    unit: int


_SAS_DATES = (
    "DATE|(DDMMYY|MMDDYY|YYMMDD|YYMM|MMYY|YYQR?)[BCDNPS]?|MONYY|YYMON|(WEEK|WORD)DAT[EX]|JULIAN"
    "|YEAR|NLDATE[A-Z]*|(E|B|IS)8601DA"
)
_SAS_TIMESTAMPS = "DATETIME|DATEAMPM|MDYAMPM|DTDATE|NLDATM[A-Z]*|(E|B|IS)8601D[NTZ]"
_DATE_FORMATS = {
    "SPSS": [
        _DateFormat(r"([AEJS]?DATE|QYR|MOYR|WKYR)[\d.]*", "date", _SECOND),
        _DateFormat(r"(DATETIME|YMDHMS)[\d.]*", "timestamp", _SECOND),
        _DateFormat(r"[DM]?TIME[\d.]*", "time", _SECOND),
    ],
    "Stata": [
        _DateFormat(r"%-?t?d.*", "date", _DAY),
        _DateFormat(r"%-?tc.*", "timestamp", _SECOND // 1000),
        _DateFormat(r"%-?tm.*", "month", 1),
        _DateFormat(r"%-?tq.*", "month", 3),
        _DateFormat(r"%-?th.*", "month", 6),
    ],
    "SAS": [
        _DateFormat(rf"({_SAS_DATES})[\d.]*", "date", _DAY),
        _DateFormat(rf"({_SAS_TIMESTAMPS})[\d.]*", "timestamp", _SECOND),
        _DateFormat(r"(TIME|TIMEAMPM|TOD|HHMM|MMSS|(E|B|IS)8601TM)[\d.]*", "time", _SECOND),
    ],
}


def convert_dates(numbers: pa.Array, program: str, display_format: str) -> pa.Array | None:
    """Return the dates or times, or None for another format or a year outside 1 to 9999.

    A month, a quarter or a half-year becomes its first day. Times become durations if one of them
    is not a time of day, and dates become timestamps if one has a time of day.
    """
    formats = (f for f in _DATE_FORMATS[program] if re.fullmatch(f.pattern, display_format))
    if (date_format := next(formats, None)) is None:
        return None
    _, dtype, unit = date_format
    values = numbers.fill_null(0).to_numpy()
    if (
        np.abs(values).max(initial=0)
        > _MAX_OFFSETS["month" if dtype == "month" else "microsecond"] / unit
    ):
        return None
    # The whole part is multiplied as an integer, since a double cannot hold SPSS's microseconds.
    fractions, wholes = np.modf(values)
    offsets = wholes.astype(np.int64) * unit + np.rint(fractions * unit).astype(np.int64)
    is_null = numbers.is_null().to_numpy(zero_copy_only=False)
    if dtype == "time":
        is_time_of_day = ((offsets >= 0) & (offsets < _DAY)).all()
        return pa.array(
            offsets, pa.time64("us") if is_time_of_day else pa.duration("us"), mask=is_null
        )
    if dtype == "month":
        times = (np.datetime64(_EPOCHS[program], "M") + offsets.view("m8[M]")).astype("M8[us]")
    else:
        times = np.datetime64(_EPOCHS[program], "us") + offsets.view("m8[us]")
    if ((times < _FIRST_DAY) | (times >= _END_DAY)).any():
        return None
    days = times.astype("M8[D]")
    return pa.array(days if dtype != "timestamp" and (days == times).all() else times, mask=is_null)
