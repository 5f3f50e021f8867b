"""Validation of `reweight`'s limits on the ratios and on the new weights."""

import math
from numbers import Real
from typing import Any

from relcomp.api.argument_checks import to_list
from relcomp.arrays import FloatArray
from relcomp.errors import InputError
from relcomp.fitting.fit_report import format_count
from relcomp.fitting.reweighting import WeightingOptions, get_widest_bounds
from relcomp.fitting.solver.infeasibility import Bounds
from relcomp.hints import Option

RATIO_EXAMPLE, WEIGHT_EXAMPLE = Option("bounds", "(0.5, 2)"), Option("weight_bounds", "(1, 500)")


def parse_ratio_bounds(bounds: Any, method: str) -> Bounds:
    low, high = _parse_range(bounds, method, RATIO_EXAMPLE, "ratios")
    if method == "logit" and not low < 1 < high < math.inf:
        raise InputError(
            f"method='logit' needs finite bounds on either side of 1, not {bounds!r}.",
            t"For example, pass {RATIO_EXAMPLE}.",
        )
    return low, high


def parse_weight_bounds(bounds: Any, method: str) -> Bounds | None:
    """Return the limits on the new weights, or None if `method` cannot exceed them."""
    limits = _parse_range(bounds, method, WEIGHT_EXAMPLE, "weights")
    return None if limits == get_widest_bounds(method) else limits


def _parse_range(bounds: Any, method: str, example: Option, noun: str) -> Bounds:
    example_hint, name = t"For example, pass {example}.", example.name
    ends, widest = [None, None] if bounds is None else to_list(bounds), get_widest_bounds(method)
    if len(ends) != 2 or not all(isinstance(end, Real | None) for end in ends):
        raise InputError(f"{name} must be a pair of {noun}, not {bounds!r}.", example_hint)
    low, high = (
        float(limit if end is None else end) for end, limit in zip(ends, widest, strict=True)
    )
    if not (widest[0] <= low < high):
        sign_hints = ["Only method='linear' gives negative weights."] if low < widest[0] else []
        raise InputError(f"{name}={bounds!r} is not a range of {noun}.", example_hint, *sign_hints)
    return low, high


def check_bounds_compatible(
    column: str | None, start: FloatArray, options: WeightingOptions
) -> None:
    """Raise if no ratio within the bounds takes a weight of `start` within the weight bounds."""
    if not options.weight_bounds:
        return
    (low, high), (min_weight, max_weight) = options.bounds, options.weight_bounds
    weights = start[start > 0]
    if len(conflicts := weights[(weights * low > max_weight) | (weights * high < min_weight)]):
        source = f" in column {column!r}" if column else ""
        raise InputError(
            f"`bounds` and `weight_bounds` contradict each other for "
            f"{format_count(len(conflicts), 'record')}. A starting weight of {conflicts[0]:,.6g}"
            f"{source} must stay between {conflicts[0] * low:,.6g} and {conflicts[0] * high:,.6g}.",
            t"Widen {Option('bounds')} or {Option('weight_bounds')}.",
        )
