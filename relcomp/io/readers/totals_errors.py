"""The errors about totals, which are the same for a table in memory, in a stream and on Spark."""

from collections.abc import Mapping, Sequence
from string.templatelib import Template
from typing import Any

from relcomp.errors import InputError, format_list
from relcomp.hints import Option
from relcomp.totals.reconciliation import Comparison, Verdict

type LabelsByColumn = Mapping[str, Sequence[Any]]

KEEP_HINT = t"Pass {Option('totals', repr('keep'))} if they are categories."
PARTS_HINT = (
    t"To keep only the parts, list in {Option('totals')} each total and every label that contains"
    t" or repeats others, under the name of its column."
)
_OVERLAP_HINT = (
    t"If the labels that then remain may overlap, or lie outside those totals, also set"
    t" {Option('overlap')} to 'keep'."
)


def build_totals_error(
    name: str,
    descriptions: Sequence[str],
    problems: Sequence[str],
    suggestion: str | LabelsByColumn | None,
) -> InputError:
    """Build the error for the totals in `descriptions`, and for `problems` with the other rows.

    `suggestion` is a value of the option `totals`. A list must have been found to reconcile.
    """
    reason = f"The rows of {name} would count some weights twice."
    if descriptions:
        reason = (
            f"There are totals in {name}, which would count the other rows twice:"
            f" {'; '.join(descriptions)}."
        )
    hints: list[Template] = [PARTS_HINT, _OVERLAP_HINT]
    if suggestion:
        hints = [t"Pass {Option('totals', repr(suggestion))} to keep only the parts."]
    return InputError(" ".join([reason, *problems]), *hints, *([KEEP_HINT] if descriptions else []))


def describe_labels(column: str, labels: Sequence[Any], location: str) -> str:
    return f"{format_list(labels)} in {column!r} (see {location})"


def describe_excess(column: str, comparison: Comparison) -> str | None:
    """Return a sentence that says by how much the labels overlap, or None if they do not."""
    verdict, label, total, remaining = comparison
    if verdict is not Verdict.EXCESS:
        return None
    overlap = "but they overlap in some combinations of the other columns"
    if remaining > total:
        overlap = f"so the labels overlap by {remaining - total:,.12g}"
    return (
        f"In {column!r}, the other labels add up to {remaining:,.12g} and {label!r} is"
        f" {total:,.12g}, {overlap}."
    )


def describe_duplicates(column: str, labels: Sequence[Any]) -> str:
    return (
        f"In {column!r}, some labels occur twice with the same weights, such as"
        f" {format_list(labels, 3)}. Unless another column tells the two occurrences apart, one"
        " must be removed from the source."
    )


def build_all_dropped_error(name: str) -> InputError:
    return InputError(
        f"No rows of {name} are left without the totals.",
        t"List fewer labels in {Option('totals')}.",
    )
