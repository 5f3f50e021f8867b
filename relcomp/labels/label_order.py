"""Resolve ranges to codes by locating their endpoints, labels or not, in a domain's order."""

import datetime as dt
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from decimal import Decimal, InvalidOperation
from functools import cached_property
from itertools import pairwise
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.hints import Option
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.domain import STRING_DTYPE, Domain
from relcomp.labels.number_patterns import NUMBER_PATTERN, has_ambiguous_points
from relcomp.labels.subsets import LabelSubset
from relcomp.labels.temporal_values import clip_to_python_range
from relcomp.lazy_imports import is_pandas_instance, pd

type Side = Literal["left", "right"]

NUMERAL_PATTERN = f"^(?:{NUMBER_PATTERN})$"
# These patterns also run in DuckDB, whose regular expressions have no backreferences.
YEAR_LAST_DATE = r"^\s*\d\d?(/\d\d?/|-\d\d?-|\. ?\d\d?\. ?)\d{4}\b"
YEAR_FIRST_DATE = r"^\s*\d{4}(\d{4}|\D|$)"
ISO_DATE = r"^\d{4}-(0[1-9]|1[0-2])-([0-2]\d|3[01])([T ]|$)"
ISO_YEAR_OR_MONTH = r"^\d{4}(-\d\d)?$"
_NAMED_MONTH_OR_QUARTER = (
    r"(?i)(?=.*(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|q))(?=.*\d{4}\b)"
)


def is_number(value: object) -> bool:
    return isinstance(value, Real | Decimal) and not isinstance(value, np.timedelta64)


def is_numeral(value: object) -> bool:
    return isinstance(value, str) and bool(re.match(NUMERAL_PATTERN, value, re.ASCII))


def parse_decimal_labels(domain: Domain) -> NDArray[np.float64] | None:
    """Return the labels' values if they are decimal numbers stored as strings, or else None.

    Strings of digits only count as identifiers, since integers would have been loaded as numbers.
    """
    if domain.dtype != STRING_DTYPE or not domain.is_native_sorted or not domain.has_local_labels:
        return None
    if domain.is_in_database and not is_numeral(domain.get_label(0)):
        return None
    texts = domain.labels[: domain.non_missing_count]
    are_numerals = pc.all(pc.match_substring_regex(texts, NUMERAL_PATTERN)).as_py()
    are_decimals = are_numerals and pc.any(pc.match_substring(texts, ".")).as_py()
    if not are_decimals or has_ambiguous_points(texts):
        return None
    values: NDArray[np.float64] = texts.cast(pa.float64()).to_numpy()
    return values


class _Endpoint(NamedTuple):
    """An endpoint of a range. `rank` is the number of labels before its boundary.

    `value` is comparable with the labels. It is None if the endpoint was looked up as a label.
    """

    rank: int
    value: Any = None


class LabelOrder:
    """The order of a variable's labels. Scans of the labels are cached for all its ranges."""

    def __init__(self, domain: Domain, variable: str) -> None:
        self._domain, self._variable = domain, variable

    def select_ranges(self, ranges: Sequence[tuple[Any, Any]]) -> LabelSubset:
        """Select the labels in any of the closed `ranges` (low, high), where None is unbounded.

        Raises:
            InputError: A range is reversed, or an endpoint is ambiguous or not comparable.
        """
        code_runs, value_runs = [], []
        for low, high in ranges if self._domain.non_missing_count else ():
            are_numbers = all(x is None or is_number(x) or is_numeral(x) for x in (low, high))
            if are_numbers and self._sorted_decimals is not None:
                value_runs.append(self._find_run(low, high, self._locate_decimal))
            else:
                code_runs.append(self._find_run(low, high, self._locate_endpoint))
        subset = LabelSubset.from_runs(self._domain, code_runs)
        if value_runs and self._sorted_decimals is not None:
            codes, _ = self._sorted_decimals
            selected = LabelSubset.from_runs(self._domain, value_runs).to_mask()[: len(codes)]
            return LabelSubset.from_union(
                [subset, LabelSubset.from_codes(self._domain, codes[selected])]
            )
        return subset

    @cached_property
    def _sorted_decimals(self) -> tuple[NDArray[np.intp], NDArray[np.float64]] | None:
        """The codes and the values of decimals stored as text, in ascending order of value."""
        if (values := parse_decimal_labels(self._domain)) is None:
            return None
        codes = np.argsort(values, kind="stable")
        return codes, values[codes]

    @cached_property
    def _last_label(self) -> Any:
        # In a column of mixed types, the numbers sort first.
        domain, code = self._domain, self._domain.non_missing_count - 1
        if pa.types.is_temporal(domain.dtype) and domain.has_local_labels:
            return clip_to_python_range(domain.labels[code : code + 1])[0][0].as_py()
        return domain.get_label(code)

    @cached_property
    def _is_searchable(self) -> bool:
        domain = self._domain
        return not domain.has_explicit_order or _are_ascending_values(
            domain.get_labels(0, domain.non_missing_count)
        )

    @cached_property
    def _first_text_date(self) -> str | None:
        """The first label, if it is an ISO date string. Words like "unknown" sort after dates."""
        label = self._domain.get_label(0)
        return label if isinstance(label, str) and re.match(ISO_DATE, label) else None

    def _find_run(
        self, low: Any, high: Any, locate: Callable[[Any, Side], _Endpoint]
    ) -> tuple[int, int]:
        start = _Endpoint(0) if low is None else locate(low, "left")
        stop = _Endpoint(self._domain.non_missing_count) if high is None else locate(high, "right")
        if low is None or high is None or start.rank < stop.rank:
            return start.rank, stop.rank
        # A range in ascending order is empty only if neither endpoint is a label.
        if start.value is None or stop.value is None or start.value > stop.value:
            is_text = isinstance(start.value, str)
            advice = (
                "For another order, load an ordered categorical or list the labels. Otherwise swap"
                if is_text
                else "Swap"
            )
            order = "alphabetical order" if is_text else "order"
            raise InputError(
                f"The range from {low!r} to {high!r} is reversed: {low!r} comes after {high!r} in "
                f"the {order} of {self._variable!r}.",
                f"{advice} the ends.",
            )
        return start.rank, stop.rank

    def _locate_decimal(self, endpoint: Any, side: Side) -> _Endpoint:
        assert self._sorted_decimals is not None
        return _Endpoint(
            int(self._sorted_decimals[1].searchsorted(float(endpoint), side)), float(endpoint)
        )

    def _locate_endpoint(self, endpoint: object, side: Side) -> _Endpoint:
        """Locate `endpoint`. If `side` is "right", a label equal to it is before the boundary."""
        domain, variable, last_label = self._domain, self._variable, self._last_label
        if is_number(endpoint) and isinstance(last_label, str):
            raise InputError(
                f"Cannot compare the number {endpoint!r} with the labels of {variable!r}, which "
                f"include text such as {last_label!r}.",
                "Pass a function of the label, or use `derive` to give each label a number.",
                t"Or pass {Option('a bound of type str')}, to compare by the labels' own order.",
            )
        if not domain.is_native_sorted or self._is_temporal_text(endpoint):
            for code in domain.find_codes([to_canonical_string(endpoint)]).values():
                return _Endpoint(code + (side == "right"))
        if not self._is_searchable:
            first_strings = domain.get_first_strings(domain.non_missing_count)
            texts = [text for text in first_strings if text is not None]
            raise InputError(
                f"The endpoint {endpoint!r} is not among the labels of {variable!r}, which have an "
                f"explicit order.{format_suggestions(str(endpoint), texts)}",
                f"Pass one of them as the endpoint: {format_list(texts)}.",
            )
        if isinstance(endpoint, str):
            self._check_date_unambiguous(endpoint)
        try:
            value = _coerce_endpoint(last_label, endpoint, domain.dtype)
            index = domain.bisect_labels(value, side)
        except (TypeError, ValueError, InvalidOperation) as error:
            raise InputError(
                f"Cannot compare {endpoint!r} with the labels of {variable!r}, such as "
                f"{last_label!r}.",
                "Pass an endpoint of their type, or a function of the label.",
            ) from error
        if side == "right" and isinstance(endpoint, str):
            if isinstance(last_label, dt.date) or is_pandas_instance(last_label, "Period"):
                self._check_date_complete(endpoint, index)
            if self._first_text_date:
                self._check_text_date_complete(endpoint, index)
        return _Endpoint(index, value)

    def _is_temporal_text(self, endpoint: object) -> bool:
        """Return whether `endpoint` is the text of a label such as the date `infinity`."""
        domain = self._domain
        if not (isinstance(endpoint, str) and pa.types.is_temporal(domain.dtype)):
            return False
        return (
            domain.has_local_labels
            and clip_to_python_range(domain.labels)[1] is not None
            and any(
                isinstance(domain.get_label(code), str)
                for code in domain.find_codes([endpoint]).values()
            )
        )

    def _check_date_unambiguous(self, endpoint: str) -> None:
        """Raise if a parser would have to guess the day, month or year of `endpoint`."""
        variable, last_label = self._variable, self._last_label
        if isinstance(last_label, dt.date) or is_pandas_instance(last_label, "Period"):
            if not (
                re.match(YEAR_FIRST_DATE, endpoint) or re.match(_NAMED_MONTH_OR_QUARTER, endpoint)
            ):
                raise InputError(
                    f"Cannot compare {endpoint!r} with the labels of {variable!r}: it is not an "
                    "unambiguous date.",
                    "Write it as YYYY-MM-DD, such as '2024-03-01'.",
                )
        elif isinstance(last_label, str) and (
            re.match(YEAR_LAST_DATE, endpoint)
            or (
                self._first_text_date
                and not _is_comparable_to_iso_date(endpoint, self._first_text_date)
            )
        ):
            raise InputError(
                f"Cannot compare {endpoint!r} with the labels of {variable!r}: they are text, such "
                f"as {last_label!r}, and only dates written as YYYY-MM-DD sort correctly as text.",
                "Write both the labels and the endpoint in that format, or convert the labels to "
                "dates with `derive`.",
            )

    def _check_text_date_complete(self, high: str, index: int) -> None:
        """Raise if `high` is a month or a year that contains the next label, at `index`.

        As a string, such a period sorts before all its days.
        """
        if re.match(ISO_DATE, high) or index == self._domain.non_missing_count:
            return
        if str(label := self._domain.get_label(index)).startswith(high):
            raise InputError(
                f"The end {high!r} is ambiguous: {self._variable!r} has labels within that period, "
                f"such as {label!r}.",
                "Give the day too.",
            )

    def _check_date_complete(self, high: str, index: int) -> None:
        """Raise if `high` is a month, a quarter or a year whose choice of day affects the range."""
        try:
            period = pd.Period(high)
        except ValueError:
            return
        if period.asfreq("D", "start") == (last_day := period.asfreq("D", "end")):
            return
        domain = self._domain
        period_end = _coerce_endpoint(self._last_label, period.end_time, domain.dtype)
        if domain.bisect_labels(period_end, "right") > index:
            raise InputError(
                f"The end {high!r} is ambiguous: {self._variable!r} has labels after the start of "
                "that period and within it.",
                f"Give the day too, such as '{last_day}'.",
            )


def _is_comparable_to_iso_date(endpoint: str, label: str) -> bool:
    """Return whether `endpoint` is an ISO year, month or date with `label`'s time separator."""
    is_date = bool(re.match(ISO_DATE, endpoint)) and endpoint[10:11] in ("", label[10:11])
    return is_date or bool(re.match(ISO_YEAR_OR_MONTH, endpoint))


def _are_ascending_values(labels: list[Any]) -> bool:
    """Return whether `labels` ascend and are not strings, which may ascend by coincidence."""
    with suppress(TypeError):
        return not isinstance(labels[0], str) and all(a < b for a, b in pairwise(labels))
    return False


def _coerce_endpoint(label: Any, endpoint: Any, dtype: pa.DataType) -> Any:
    """Convert `endpoint` to the type of `label`, consistently with its canonical string."""
    if isinstance(label, bool):
        return {"False": False, "True": True}.get(endpoint, endpoint)
    if is_number(label):
        number = Decimal(str(to_canonical_string(endpoint)))
        if number.is_nan():
            raise ValueError(endpoint)
        if isinstance(label, float):
            return float(np.float32(number) if dtype == pa.float32() else number)
        return number
    if is_number(endpoint):
        raise TypeError(endpoint)
    if isinstance(label, dt.date):
        timestamp = pd.Timestamp(endpoint)
        if timestamp is pd.NaT:
            raise ValueError(endpoint)
        timezone = getattr(label, "tzinfo", None)
        return timestamp.tz_localize(timezone) if timestamp.tz is None else timestamp
    if isinstance(label, dt.timedelta):
        return pd.Timedelta(endpoint)
    if is_pandas_instance(label, "Period"):
        return pd.Period(endpoint, label.freqstr)
    if isinstance(label, dt.time) and isinstance(endpoint, str):
        return dt.time.fromisoformat(endpoint)
    if not isinstance(endpoint, type(label)):
        raise TypeError(endpoint)
    return endpoint
