"""Parsing user evidence (labels, ranges, complements and predicates) into label selections."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import chain
from typing import Any

from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.domain import Domain
from relcomp.labels.label_order import LabelOrder
from relcomp.labels.subsets import LabelSelection, LabelSubset
from relcomp.lazy_imports import is_list_like, is_series
from relcomp.model.factor_product import Evidence, intersect_evidence
from relcomp.model.model import Schema

MAX_SUGGESTION_CANDIDATES = 20_000
# The most conditions of a list that an error message names.
MAX_DESCRIBED_CONDITIONS = 4


class Condition(ABC):
    """A predicate on labels, which is resolved against a variable's domain when it is used."""

    @abstractmethod
    def select_labels(self, schema: Schema, variable: str) -> LabelSubset:
        """Return the labels of `variable` that satisfy the condition."""

    def __bool__(self) -> bool:
        raise InputError(
            f"{self!r} is neither true nor false.",
            "Pass it as the evidence itself, as in given(age=rc.between(30, 40)). For the union of "
            "several conditions, pass a list. For their intersection, call `given` twice.",
        )


@dataclass(frozen=True, repr=False)
class Between(Condition):
    low: Any
    high: Any

    def __repr__(self) -> str:
        return f"between({self.low!r}, {self.high!r})"

    def select_labels(self, schema: Schema, variable: str) -> LabelSubset:
        return _select_union(schema, variable, [self])


@dataclass(frozen=True, repr=False)
class OtherThan(Condition):
    excluded: tuple[object, ...]

    def __repr__(self) -> str:
        return f"other_than({format_list(self.excluded, 4) if self.excluded else ''})"

    def select_labels(self, schema: Schema, variable: str) -> LabelSubset:
        # Excluding None is not an unknown-label error, even if no label is missing.
        domain = schema.domains[variable][0]
        excluded = [
            x for x in self.excluded if domain.non_missing_count < domain.size or not _is_missing(x)
        ]
        return _select_union(schema, variable, excluded).build_complement(repr(self))


def between(low: object = None, high: object = None) -> Condition:
    """Return evidence for the labels from `low` to `high` inclusive, in the variable's order.

    None means no bound. The bounds need not be labels, unless the variable has a declared order, as
    an ordered categorical does. The missing label never matches.

    A date given as text must start with its year, or name its month and give its year, so
    "01/02/2024" is ambiguous. So is `high="2024-03"` if the variable has dates after 1 March in
    that month. A number cannot be compared with text labels.

    Raises:
        InputError: A bound is not a single value. When the condition is used: `low` comes after
            `high`, or a bound is an ambiguous date or cannot be compared with the labels.
    """
    for name, bound in (("low", low), ("high", high)):
        is_single = isinstance(bound, tuple) or not (is_list_like(bound) or _is_condition(bound))
        if bound is not None and (not is_single or to_canonical_string(bound) is None):
            raise InputError(
                f"between: `{name}` must be one value, or None for no bound, not {bound!r}."
            )
    return Between(low, high)


def other_than(*labels: object) -> Condition:
    """Return evidence for all labels except `labels`, including the missing label.

    An argument may also be a list or a condition.
    """
    lists = (x if is_list_like(x) and not isinstance(x, tuple) else [x] for x in labels)
    return OtherThan(tuple(chain.from_iterable(lists)))  # type: ignore[arg-type]


def parse_evidence(schema: Schema, evidence: object, labels: Mapping[str, Any]) -> Evidence:
    """Return the intersection of the dict `evidence` and the keyword arguments `labels`.

    Raises:
        InputError: `evidence` is not a mapping, or a variable or label is not in `schema`.
    """
    if is_series(evidence):
        evidence = evidence.to_dict()
    if evidence is not None and not isinstance(evidence, Mapping):
        raise InputError(
            f"`evidence` must be a dict of variables and labels, not a {type(evidence).__name__}.",
            "Pass {'region': 'North'}, or region='North'.",
        )
    return reduce(
        intersect_evidence,
        [_parse_mapping(schema, part) for part in (evidence, labels) if part],
        {},
    )


def _parse_mapping(schema: Schema, evidence: Mapping[Any, Any]) -> Evidence:
    parsed: dict[Any, LabelSelection] = {}
    for variable in schema.check_variables(evidence):
        value = evidence[variable]
        if type(value) is str and schema.domains[variable][0].find_codes((value,)):
            # Most evidence is one known string, and parsing it is a tenth of a small query.
            parsed[variable] = frozenset((value,))
            continue
        values = list(value) if is_list_like(value) else [value]
        resolve = _select_union if any(map(_is_condition, values)) else resolve_labels
        parsed[variable] = resolve(schema, variable, values)
    return parsed


def _is_condition(value: object) -> bool:
    return isinstance(value, Condition) or callable(value)


def _is_missing(value: object) -> bool:
    return not _is_condition(value) and to_canonical_string(value) is None


def _select_union(schema: Schema, variable: str, values: Iterable[Any]) -> LabelSubset:
    """Return the labels of `variable` that equal or satisfy any of `values`."""
    domain = schema.domains[variable][0]
    ranges: list[Between] = []
    subsets, labels = [], []
    for value in values:
        if isinstance(value, Between):
            ranges.append(value)
        elif isinstance(value, Condition):
            subsets.append(value.select_labels(schema, variable))
        elif callable(value):
            subsets.append(_select_by_predicate(domain, value))
        else:
            labels.append(value)
    if labels or not (subsets or ranges):
        codes = domain.find_codes(resolve_labels(schema, variable, labels)).values()
        subsets.append(LabelSubset.from_codes(domain, codes, format_list(labels, 4)))
    descriptions = [*map(repr, ranges), *(part.description for part in subsets)]
    if (omitted_count := len(descriptions) - MAX_DESCRIBED_CONDITIONS) > 0:
        descriptions[MAX_DESCRIBED_CONDITIONS:] = [f"{omitted_count:,} more"]
    subsets.append(LabelOrder(domain, variable).select_ranges([(r.low, r.high) for r in ranges]))
    return LabelSubset.from_union(subsets, " or ".join(descriptions))


def _select_by_predicate(domain: Domain, predicate: Any) -> LabelSubset:
    codes = (code for code, label in enumerate(domain.to_python_labels()) if predicate(label))
    return LabelSubset.from_codes(
        domain, codes, f"the labels that pass {getattr(predicate, '__name__', 'a predicate')}"
    )


def resolve_labels(
    schema: Schema, variable: str, labels: Iterable[object]
) -> frozenset[CanonicalString]:
    """Return the canonical strings of `labels`. Raise if one is in no domain of `variable`."""
    requested = {to_canonical_string(label): label for label in labels}
    missing = dict(requested)
    for domain in schema.domains[variable]:
        for text in domain.find_codes(missing) if missing else ():
            del missing[text]
    for text, label in missing.items():
        samples = [
            d.get_first_strings(MAX_SUGGESTION_CANDIDATES) for d in schema.domains[variable][:4]
        ]
        candidates = dict.fromkeys(chain(*samples))
        suggestions = format_suggestions(text, filter(None, candidates)) if text else ""
        raise InputError(
            f"No table has the label {label!r} for the variable {variable!r}.{suggestions} "
            f"Its labels include {format_list(list(candidates)[:12])}."
        )
    return frozenset(requested)
