"""The error for an undefined composition: its location, witnesses, likely cause and repairs."""

import re
import unicodedata
import warnings
from collections.abc import Iterator, Sequence
from copy import replace
from string.templatelib import Template

from relcomp.engine import fetching
from relcomp.errors import NotComposableError, format_list
from relcomp.expressions.running_intersection import find_acyclic_order
from relcomp.hints import Option
from relcomp.labels.canonical import CanonicalString, fold_name, to_canonical_string
from relcomp.labels.domain import Domain
from relcomp.lazy_imports import pd
from relcomp.model.factor_product import marginalize_factors
from relcomp.model.queries import has_rows
from relcomp.model.term_formatting import format_share, format_term_name
from relcomp.model.terms import Term
from relcomp.model.validity_check import CompositionFailure
from relcomp.sql.factors import Factor
from relcomp.sql.label_tables import build_recoding_table
from relcomp.sql.output import Output, build_output

MAX_REPORTED_WITNESSES = 8
MAX_COMPARED_LABELS = 100_000
_BOOLEAN_STRINGS = {True: ("true", "yes", "1"), False: ("false", "no", "0")}
_MISSING_STRINGS = ("", "na", "n/a", "nan", "none", "null", "<na>")
_ASCII_PUNCTUATION = str.maketrans("\u2010\u2012\u2013\u2014\u2212\u2018\u2019", "-----''")
_DATE_PATTERN = re.compile(
    r"\d{1,4}[-/. ]\w{1,9}[-/., ]+\d{1,4}\b.*|[a-z]{3,9}\.? \d{1,2},? \d{4}|\d{8}"
)


def build_witness_output(failure: CompositionFailure) -> Output:
    output = build_output(failure.witnesses, _get_left_domains(failure, failure.shared))
    return replace(output, count_rows=failure.count_witnesses)


def _get_left_domains(failure: CompositionFailure, variables: Sequence[str]) -> dict[str, Domain]:
    """Return each variable's domain in the left operand's first table that has it.

    That domain has all the labels that the left operand reaches.
    """
    terms = failure.terms[failure.composition.start :]
    return {v: next(t.domains[v][0] for t in terms if v in t.domains) for v in variables}


def build_failure_error(failure: CompositionFailure) -> NotComposableError:
    """Return the error that reports `failure`. The first line of its reason is a summary."""
    composition, unmatched = failure.composition, failure.unmatched_rows
    variables = [variable for variable in failure.shared if variable in unmatched.scope]
    output = build_output(unmatched, _get_left_domains(failure, variables))
    output = output.select_top(output.fields[-1].sql, MAX_REPORTED_WITNESSES + 1)
    rows = fetching.fetch_dataframe(failure.schema.engine, output, sort=True)
    rows = rows.sort_values("p", ascending=False, kind="stable")
    expression = str(composition.node)
    if len(expression) > 300:
        expression = f"{expression[:140]} ... {expression[-140:]}"
    left = _format_operand(failure.terms, composition.start, composition.middle)
    right = _format_operand(failure.terms, composition.middle, composition.stop)
    lines = [
        f"{expression} is undefined.",
        f"The right side, {right}, lacks configurations of {format_list(failure.shared)} that the "
        f"left side, {left}, has. They hold {format_share(failure.mass)} of the left side's mass:",
        *_format_witnesses(variables, rows),
    ]
    label_hints = (
        hint
        for v in variables
        for hint in _iter_label_hints(failure, v, list(map(to_canonical_string, rows[v])))
    )
    cycle_hints, repair_hint = _iter_cycle_hints(failure, variables), _build_repair_hint(failure)
    return NotComposableError("\n".join(lines), *label_hints, *cycle_hints, repair_hint)


def _iter_cycle_hints(failure: CompositionFailure, variables: Sequence[str]) -> Iterator[Template]:
    """Yield a hint if the tables form a cycle, and no left table has all the unmatched `variables`.

    Composition has then combined labels that may occur together in no table.
    """
    composition, terms = failure.composition, failure.terms
    left_terms = terms[composition.start : composition.middle]
    if not (
        any(term.domains.keys() >= set(variables) for term in left_terms)
        or any(term.metadata.parents for term in terms)
        or find_acyclic_order(term.domains for term in terms)
    ):
        yield (
            t"These tables form a cycle, so no order of composition need agree with them all. If "
            t"they are margins of one population, {Option('rc.fit_margins')} finds a "
            t"distribution that does."
        )


def _format_witnesses(variables: Sequence[str], rows: pd.DataFrame) -> list[str]:
    lines = []
    for *labels, p in rows.head(MAX_REPORTED_WITNESSES).itertuples(index=False):
        pairs = (f"{v} = {format_label(x)}" for v, x in zip(variables, labels, strict=True))
        lines.append(f"  {', '.join(pairs)}   (p = {p:.4g})")
    return [*lines, "  and more"] if len(rows) > MAX_REPORTED_WITNESSES else lines


def _build_repair_hint(failure: CompositionFailure) -> Template:
    backoff = Option("backoff", "[...]")
    keep, drop = Option("unmatched", '"keep"'), Option("unmatched", '"drop"')
    # Dropping every row would leave nothing to renormalise.
    drop_advice = "" if failure.mass > 1 - 1e-9 else t"; {drop} removes them"
    return (
        t"`validate().witnesses` lists them all. Add them to the right side, merge or respell "
        t"labels, or compose the other way round. rc.compose(..., {backoff}) matches them on "
        t"fewer variables, and {keep} gives them missing labels{drop_advice}."
    )


def format_label(label: object) -> str:
    return repr(label) if isinstance(label, str) else to_canonical_string(label) or "missing"


def _format_operand(terms: Sequence[Term], start: int, stop: int) -> str:
    return format_term_name(terms, start) if stop - start == 1 else f"tables {start + 1} to {stop}"


def _fetch_right_labels(
    failure: CompositionFailure, variable: str, domain: Domain
) -> list[CanonicalString]:
    """Return the right operand's first labels. `domain` also has those that evidence excluded."""
    support = build_output(
        marginalize_factors(failure.right_support, [variable], failure.schema.costs),
        {variable: domain},
    )
    limit = len(domain.get_first_strings(MAX_COMPARED_LABELS))
    rows = fetching.fetch_dataframe(failure.schema.engine, support, sort=True, limit=limit)
    return list(map(to_canonical_string, rows[variable].array))


def _iter_label_hints(
    failure: CompositionFailure, variable: str, labels: Sequence[CanonicalString]
) -> Iterator[str]:
    """Yield a hint if the right operand formats `labels` differently, or has no common label."""
    composition = failure.composition
    terms = failure.terms[composition.middle : composition.stop]
    right = next(term.domains[variable][0] for term in terms if variable in term.domains)
    matched = right.find_codes(labels)
    missing = [text for text in dict.fromkeys(labels) if text not in matched]
    if not missing:
        return
    right_labels = _fetch_right_labels(failure, variable, right)
    for cause, interpret in (
        ("differ only by case or spaces", _normalize_whitespace),
        ("differ only by accents, spaces or the kind of dash", _strip_typography),
        ("are one number in two spellings", _parse_number),
        ("may be one date in two spellings", _parse_dates),
        ("may be one truth value in two spellings", _parse_boolean),
        ("may both stand for a missing value", _parse_missing_label),
    ):
        left_by_value = {value: text for text in missing for value in interpret(text or "")}
        matches = (
            (left_by_value[value], text)
            for text in right_labels
            for value in interpret(text or "")
            if value in left_by_value
        )
        if left_by_value and (match := next(matches, None)):
            yield (
                f"In {variable!r}, the left side's {format_label(match[0])} and the right side's "
                f"{format_label(match[1])} {cause}. Spell them alike in both tables."
            )
            return
    recoding = build_recoding_table(_get_left_domains(failure, [variable])[variable], right)
    if not has_rows(failure.schema.engine, Factor(recoding, (None, None))):
        yield (
            f"The two sides have no label of {variable!r} in common; the right side has "
            f"{format_list(right_labels[:5])}. If it is a record id, or means two things, "
            "leave it out with `variables` or rename it."
        )


def _parse_missing_label(text: str) -> list[object]:
    return [None] if fold_name(text) in _MISSING_STRINGS else []


def _parse_boolean(text: str) -> list[object]:
    return [boolean for boolean, words in _BOOLEAN_STRINGS.items() if fold_name(text) in words]


def _strip_typography(text: str) -> list[object]:
    letters = unicodedata.normalize("NFKD", fold_name(text)).translate(_ASCII_PUNCTUATION)
    return ["".join(c for c in letters if not unicodedata.combining(c) and not c.isspace())]


def _normalize_whitespace(text: str) -> list[object]:
    return [" ".join(fold_name(text).split())]


def _parse_number(text: str) -> list[object]:
    try:
        return [float(text.replace(",", "."))]
    except ValueError:
        return []


def _parse_dates(text: str) -> list[object]:
    if not _DATE_PATTERN.fullmatch(fold_name(text)):
        return []
    with warnings.catch_warnings(action="ignore"):
        timestamps = [
            pd.to_datetime(text, dayfirst=day_first, errors="coerce") for day_first in (False, True)
        ]
    return [timestamp.date() for timestamp in timestamps if not pd.isna(timestamp)]
