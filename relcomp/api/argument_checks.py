"""Checks and conversions of the arguments that several public calls take."""

import math
import os
import secrets
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, TypeGuard

from relcomp.errors import InputError
from relcomp.lazy_imports import is_list_like


def to_list(names: Any) -> list[Any]:
    """Return a name or an iterable of names as a list. The schema checks the names themselves."""
    return list(names) if is_list_like(names) else [names]


def to_column_list(names: Any) -> list[Any]:
    """Return `to_list(names)`, but sort a set, whose iteration order differs between runs."""
    return sorted(names, key=str) if isinstance(names, set | frozenset) else to_list(names)


def unpack_names(names: Sequence[Any]) -> Sequence[Any]:
    """Return the names of a variadic parameter, which may have been passed as one list."""
    return to_column_list(names[0]) if len(names) == 1 and not isinstance(names[0], str) else names


def is_spark_instance(value: object, class_name: str) -> bool:
    """Test for PySpark's `class_name`, classic or Spark Connect, without importing PySpark."""
    return any(
        cls.__name__ == class_name and cls.__module__.startswith("pyspark.sql")
        for cls in type(value).__mro__
    )


def to_local_source(source: Any) -> Any:
    """Collect `source` on the driver if it is a Spark DataFrame, and else return it unchanged."""
    if not is_spark_instance(source, "DataFrame"):
        return source
    from relcomp.backends.spark.driver_frames import collect_frame

    return collect_frame(source)


def check_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")


def is_whole_number(value: object) -> bool:
    """Return whether `value` is an integer, or a float that equals one."""
    return isinstance(value, Real) and not isinstance(value, bool) and value % 1 == 0


def is_integer(value: object, least: int = 0) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= least


def is_finite_nonnegative(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def parse_nonnegative(name: str, value: Any) -> float:
    if isinstance(value, bool) or not is_finite_nonnegative(value):
        raise InputError(f"{name} must be a finite number and not negative, not {value!r}.")
    return float(value)


def parse_tolerance(tol: object) -> float:
    if not isinstance(tol, Real) or not 0 <= float(tol) < 1:
        raise InputError(
            f"tol is relative to each cell, and must be at least 0 and below 1, not {tol!r}."
        )
    return float(tol)


def parse_parents(given: object) -> list[str]:
    if isinstance(given, Mapping) or not isinstance(given, Iterable):
        raise InputError(
            f"`given` lists variables, not {given!r}.",
            "To fix their labels, call .given(...) first.",
        )
    return to_list(given)


def parse_bif_path(path: object) -> str | os.PathLike[str]:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected the path of a BIF file as `path`, not a {type(path).__name__}.")
    return path


def resolve_seed(seed: object) -> int:
    """Return `seed`, checked. For None, draw one now, so that a lazy result is repeatable."""
    if seed is None:
        return secrets.randbits(64)
    if not is_integer(seed):
        raise InputError(f"seed must be a non-negative integer or None, not {seed!r}.")
    return int(seed)
