"""Canonical forms, which define equality for labels and for variable names.

Labels are equal if their canonical strings are: 7, 7.0 and "7" are equal, but not "07" or True.
"""

import datetime
import math
from collections.abc import Iterable
from decimal import Decimal

import numpy as np

from relcomp.errors import InputError
from relcomp.hints import Hint, Option
from relcomp.lazy_imports import is_interval, is_pandas_na, pd

type CanonicalString = str | None


def to_canonical_string(label: object) -> CanonicalString:
    """Return the string by which `label` is matched, or None for the missing label."""
    if isinstance(label, str):
        return label
    if label is None or is_pandas_na(label) or label != label:
        return None
    if isinstance(label, float | np.floating | Decimal):
        if label not in (math.inf, -math.inf) and label == int(label):
            return str(int(label))
        if isinstance(label, Decimal):
            # `Decimal.normalize` would round to the precision of the user's context.
            return format(label, "f").rstrip("0")
        # NumPy and Python switch to scientific notation at different magnitudes.
        return str(label if isinstance(label, float) else float(str(label)))
    if isinstance(label, datetime.datetime | np.datetime64):
        timestamp = pd.Timestamp(label)
        if timestamp.tz is not None:
            return str(timestamp.tz_convert("UTC"))
        return str(timestamp.date() if timestamp == timestamp.normalize() else timestamp)
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return str(pd.Timedelta(label))
    if is_interval(label):
        opening, closing = "(["[label.closed_left], ")]"[label.closed_right]
        left, right = map(to_canonical_string, (label.left, label.right))
        return f"{opening}{left}, {right}{closing}"
    return str(label)


def widen_float32(label: float) -> float:
    """Convert a float32 by its canonical string: to 0.1, and not to 0.10000000149011612."""
    return float(str(to_canonical_string(np.float32(label))))


def fold_name(name: str) -> str:
    """Strip and case-fold `name`, as SQL and most file readers do when they compare names."""
    return name.strip().casefold()


def check_variable_names(variables: Iterable[str], reserved: Iterable[str] = ()) -> None:
    """Raise if a name is invalid, or collides after folding with another or a `reserved` one."""
    reserved_names = set(reserved)
    name_by_key: dict[str, str] = {}
    for name in variables:
        key = fold_name(name)
        if not key or "\0" in name:
            raise InputError(f"{name!r} cannot name a variable.", _build_rename_hint(name))
        if key in reserved_names:
            raise InputError(
                f"The variable {name!r} clashes with the result's column {key!r}.",
                _build_rename_hint(name),
            )
        if (previous_name := name_by_key.get(key)) == name:
            raise InputError(f"The variable {name!r} is named twice.", "Name it once.")
        if previous_name is not None:
            raise InputError(
                f"The variables {previous_name!r} and {name!r} differ only by case or spaces, so "
                "they cannot be told apart.",
                _build_rename_hint(name, previous_name),
                "Choose another name if they are different variables.",
            )
        name_by_key[key] = name


def _build_rename_hint(old_name: str, new_name: str = "another name") -> Hint:
    return Hint(t"Load its table with {Option('rename', repr({old_name: new_name}))}.")
