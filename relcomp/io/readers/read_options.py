"""Define and validate the reading options."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, Literal, TypedDict, cast

from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.hints import Option

type Across = str | Sequence[str] | Mapping[str, str | Sequence[Any]]


class ReadOptions(TypedDict, total=False):
    """How to read a source. An option that is None is treated as absent."""

    encoding: str
    delimiter: str
    decimal: Literal[".", ","]
    sheet: str | int
    header_line: int
    first_line: int
    last_line: int
    blanks: Literal["missing", "repeat", "skip"]
    na_values: Sequence[str]
    codes: Sequence[str]
    totals: Literal["error", "drop", "keep"] | Mapping[str, Sequence[Any]]
    overlap: Literal["error", "keep"]
    marks: Mapping[str, float | None]
    flags: Sequence[str]
    negative_weights: Literal["error", "drop"]
    across: Across


_LINE_OPTIONS = ("header_line", "first_line", "last_line")
GRID_OPTIONS = (*_LINE_OPTIONS, "blanks", "na_values")
FILE_OPTIONS = ("encoding", "delimiter", "sheet", *GRID_OPTIONS, "codes")
WEIGHT_OPTIONS = ("decimal", "marks", "flags", "negative_weights", "overlap", "across")


def _is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= 1


def _is_string_list(value: object) -> bool:
    return isinstance(value, list | tuple) and all(isinstance(x, str) and x for x in value)


def _is_mapping_of(value: object, is_valid: Callable[[Any], bool]) -> bool:
    return isinstance(value, Mapping) and all(
        isinstance(key, str) and is_valid(item) for key, item in value.items()
    )


_LINE_RULE = (_is_positive_int, "a line number, counted from 1")
_VALIDATION_RULES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "encoding": (lambda v: isinstance(v, str), "a name such as 'cp1252'"),
    "delimiter": (
        lambda v: isinstance(v, str) and len(v) == 1 and v not in '"\r\n',
        "one character, such as ';'",
    ),
    "decimal": (lambda v: v in (".", ","), "'.' or ','"),
    "sheet": (lambda v: isinstance(v, str) or _is_positive_int(v), "a name, or a position from 1"),
    "header_line": _LINE_RULE,
    "first_line": _LINE_RULE,
    "last_line": _LINE_RULE,
    "blanks": (lambda v: v in ("missing", "repeat", "skip"), "'missing', 'repeat' or 'skip'"),
    "na_values": (_is_string_list, "a list such as ['NA']"),
    "codes": (_is_string_list, "a list of columns, such as ['age']"),
    "flags": (_is_string_list, "a list such as ['p', 'e']"),
    "negative_weights": (lambda v: v in ("error", "drop"), "'error' or 'drop'"),
    "totals": (
        lambda v: (
            v in ("error", "drop", "keep")
            or _is_mapping_of(v, lambda x: isinstance(x, list | tuple))
        ),
        "'error', 'drop', 'keep', or the labels to drop, such as {'area': ['Belgium']}",
    ),
    "overlap": (lambda v: v in ("error", "keep"), "'error' or 'keep'"),
    "marks": (
        lambda v: _is_mapping_of(
            v, lambda x: x is None or (isinstance(x, Real) and 0 <= float(x) < math.inf)
        ),
        "a weight for each mark, such as {'-': 0}",
    ),
    "across": (
        lambda v: (
            isinstance(v, str)
            or (_is_string_list(v) and len(v) == len(set(v)) > 0)
            or (
                _is_mapping_of(v, lambda x: isinstance(x, str | list | tuple) and bool(x))
                and len(v) == 1
            )
        ),
        "a variable's name, a name for each row of headings, or one name with its columns, such as"
        " {'sex': ['Male', 'Female']}",
    ),
}


def validate_options(options: Mapping[str, Any]) -> ReadOptions:
    """Validate the names and values of `options`, and return those that are not None."""
    validated: dict[str, Any] = {}
    for key, value in options.items():
        if key not in _VALIDATION_RULES:
            raise InputError(
                f"There is no reading option {key!r}.{format_suggestions(key, _VALIDATION_RULES)}"
                f" The options are {format_list(_VALIDATION_RULES)}."
            )
        is_valid, expected = _VALIDATION_RULES[key]
        if value is not None:
            if not is_valid(value):
                raise InputError(
                    f"{key}={value!r} is not valid.", t"Pass {expected} for {Option(key)}."
                )
            validated[key] = value
    return cast(ReadOptions, validated)


def check_options_absent(options: ReadOptions, keys: Collection[str], subject: str) -> None:
    """Raise if `options` has one of `keys`, which would be ignored for `subject`."""
    for key in keys:
        if key in options:
            raise InputError(
                f"The option {key!r} does not apply to {subject}.", "Leave it out for this source."
            )
