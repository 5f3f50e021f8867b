"""Parsing of --given values into evidence."""

import re
from collections.abc import Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product

from relcomp.errors import InputError
from relcomp.labels.domain import Domain
from relcomp.labels.number_patterns import build_number_pattern
from relcomp.model.evidence_conditions import between, other_than

_OPERATORS = ("=", "!=", ">=", "<=")
_NUMBER_PATTERN = re.compile(build_number_pattern(max_exponent_digits=3))


def parse_evidence(
    texts: Sequence[str], domains: Mapping[str, Domain]
) -> Iterator[dict[str, object]]:
    """Yield evidence dicts that must all hold. The `=` labels of one variable are alternatives."""
    allowed_labels: dict[str, list[str | None]] = {}
    bounds: dict[str, dict[str, list[object]]] = {}
    for text in texts:
        variable, operator, value = _split_condition(text, domains)
        if operator == "=":
            allowed_labels.setdefault(variable, []).append(value or None)
        elif operator == "!=":
            yield {variable: other_than(value or None)}
        elif not value:
            raise InputError(f"--given {text} lacks the bound of its range, as in '{text}3'.")
        else:
            bound = _parse_bound(value, domains.get(variable))
            bounds.setdefault(variable, {}).setdefault(operator, []).append(bound)
    for variable, bounds_by_operator in bounds.items():
        # Pair the bounds, so that `between` can detect a reversed range.
        for low, high in product(
            bounds_by_operator.get(">=", [None]), bounds_by_operator.get("<=", [None])
        ):
            yield {variable: between(low, high)}
    if allowed_labels:
        yield dict(allowed_labels)


def _split_condition(text: str, variables: Mapping[str, Domain]) -> tuple[str, str, str]:
    """Return (variable, operator, value). A name may contain an operator, so the longest wins."""
    candidates = [
        v for v in variables if text.startswith(tuple(v + operator for operator in _OPERATORS))
    ]
    name_pattern = re.escape(max(candidates, key=len)) if candidates else ".*?"
    match = re.fullmatch(f"({name_pattern})({'|'.join(_OPERATORS)})(.*)", text, re.DOTALL)
    if not match:
        raise InputError(
            f"--given takes VARIABLE=LABEL, or !=, >= or <= in place of =, not {text!r}. "
            "Quote it, since the shell treats > and < as redirections."
        )
    return match[1] if candidates else match[1].strip(), match[2], match[3].strip()


def _parse_bound(text: str, domain: Domain | None) -> object:
    """Return a numeric `text` as a number, so that it is never compared lexicographically.

    It stays a string if it is in double quotes, or if `domain` has a declared order.
    """
    bound: object = text
    if len(text) > 1 and text[0] == text[-1] == '"':
        bound = text[1:-1]
    elif _NUMBER_PATTERN.fullmatch(text) and domain and not domain.has_explicit_order:
        number = Decimal(text)
        bound = int(number) if number == int(number) else float(number)
    return bound
