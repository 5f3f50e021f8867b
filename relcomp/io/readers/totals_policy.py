"""Apply the option `totals`: reject, drop or keep the rows that would be counted twice.

Whatever is dropped, the rows that remain are checked. An error suggests a list of labels only
after that list has passed the same checks, and its totals have been found to reconcile.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import cache, cached_property
from numbers import Real
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.arrays import factorize_rows
from relcomp.errors import build_unknown_name_error, format_list
from relcomp.io.readers.cell_parsing import contains_cell
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.column_selection import find_numeric_columns, resolve_column
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.totals_errors import (
    LabelsByColumn,
    build_all_dropped_error,
    build_totals_error,
    describe_duplicates,
    describe_excess,
    describe_labels,
)
from relcomp.labels.column_ops import (
    Column,
    Indices,
    Mask,
    Weights,
    factorize_column,
    take_rows,
    to_list,
)
from relcomp.totals.axis_search import DetectedTotals, find_totals
from relcomp.totals.name_hints import TOTAL_WORD_BITS, compute_name_hints
from relcomp.totals.reconciliation import CellBatch, Comparison, Verdict, compare_with_totals
from relcomp.totals.repeated_codes import is_code_column, match_repeated_rows
from relcomp.totals.row_sampler import InMemorySampler
from relcomp.totals.screening import MAX_UNSCREENED_ROWS, may_contain_totals
from relcomp.totals.sum_evidence import estimate_unit

_WORD_PATTERN = re.compile(r"[^\W\d]{3}")  # Neither a count nor a suppression mark has one.
_MIN_COUNT_CORRELATION = 0.8
_MAX_SUGGESTION_ROUNDS = 4  # Each round searches the rows that remain, and adds what it finds.


@dataclass
class _Findings:
    """What the checks found. `candidates` are labels whose removal may resolve it."""

    is_dropped: Mask
    descriptions: list[str] = field(default_factory=list)
    problems: dict[str | None, str] = field(default_factory=dict)  # one for each column
    candidates: dict[str, list[Any]] = field(default_factory=dict)
    comparisons: dict[str, Comparison] = field(default_factory=dict)
    copy_columns: set[str] = field(default_factory=set)  # whose candidates are duplicates

    def add_candidates(self, column: str, labels: Sequence[Any]) -> None:
        # A suggestion must be a literal, and a listed label is matched by its text.
        labels = [x if isinstance(x, str | int | None) else str(x) for x in labels]
        self.candidates[column] = [*dict.fromkeys([*self.candidates.get(column, ()), *labels])]


def apply_totals_policy(
    table: SourceTable,
    weights: Weights | None,
    variables: Mapping[str, str],
    options: ReadOptions,
    siblings: Mapping[str, Weights],
) -> Indices | None:
    """Return the rows to retain, or None for all. Unselected columns are searched too.

    `weights` may be targets, which can be negative or NaN.
    """
    if (policy := options.get("totals", "error")) == "keep":
        return None
    listed = resolve_listed_labels(table, options, variables)
    checker = _TotalsChecker(
        table, weights, [*variables.values()], options.get("overlap") == "keep"
    )
    if listed:
        findings = checker.check_list(listed)
        is_accepted = not (findings.descriptions or findings.problems)
    else:
        findings = checker.check_search(siblings, is_dropping=policy == "drop")
        is_accepted = not findings.problems and (policy == "drop" or not findings.descriptions)
    if is_accepted:
        return checker.find_retained_rows(findings) if findings.is_dropped.any() else None
    suggestion = checker.suggest_list(listed, findings) if listed or findings.problems else "drop"
    raise build_totals_error(
        table.name, findings.descriptions, [*findings.problems.values()], suggestion
    )


def resolve_listed_labels(
    table: SourceTable, options: ReadOptions, variables: Mapping[str, str]
) -> dict[str, list[Any]]:
    """Return the labels that the option `totals` lists, by column rather than by variable."""
    policy = options.get("totals", "error")
    listed: dict[str, list[Any]] = {}
    for name, labels in () if isinstance(policy, str) else policy.items():
        spelling = find_column([*dict.fromkeys([*variables, *table.names])], name) or name
        column = resolve_column(table.name, table.names, variables.get(spelling, spelling))
        listed.setdefault(column, []).extend(labels)
    return listed


class _TotalsChecker:
    """The checks on one table in memory. If `keeps_overlap`, the rows that remain are trusted."""

    def __init__(
        self, table: SourceTable, weights: Weights | None, selected: list[str], keeps_overlap: bool
    ) -> None:
        self._table, self._selected, self._keeps_overlap = table, selected, keeps_overlap
        self._weights = self._counts = weights
        if weights is not None and not weights.min() >= 0:
            self._weights, self._counts = np.nan_to_num(weights), np.fmax(weights, 0)
        self._encode_column: Callable[[str], tuple[Indices, Column]] = cache(
            lambda name: factorize_column(
                table.parse_cells(table.get_column(table.names.index(name)))
            )
        )

    def check_search(self, siblings: Mapping[str, Weights], *, is_dropping: bool) -> _Findings:
        """Search the whole table, and check what would remain without its totals."""
        findings = _Findings(np.zeros(self._table.row_count, np.bool_))
        dropped: dict[str, Mask] = {}
        for totals in (detected := _detect_totals(self._table, self._counts, siblings)):
            column = self._add_totals(findings, totals, np.arange(self._table.row_count))
            if column and (totals.rows & ~findings.is_dropped).any():
                codes = self._encode_column(column)[0]
                has_label = np.isin(codes, codes[totals.rows | totals.overlapping])
                dropped[column] = has_label | dropped.get(column, False)
            findings.is_dropped |= totals.rows
        if self._keeps_overlap:
            findings.problems.clear()
        elif detected or is_dropping:
            # Without a problem, only totals found by name may leave labels that no sum includes.
            if findings.problems or any(
                compute_name_hints(self._get_labels(*item)).any() for item in dropped.items()
            ):
                self._compare_columns(findings, dropped, is_listed=False)
            self._check_duplicates(findings)
        return findings

    def check_list(self, listed: LabelsByColumn) -> _Findings:
        """Check the rows that remain without `listed`. A column with an empty list is trusted."""
        dropped = {c: match_listed_labels(self._table, c, x) for c, x in listed.items()}
        findings = _Findings(np.any([*dropped.values()], axis=0))
        findings.candidates = {column: [*labels] for column, labels in listed.items()}
        rows = self.find_retained_rows(findings)
        if not self._keeps_overlap:
            compared = {c: x for c, x in dropped.items() if listed[c]}
            self._compare_columns(findings, compared, is_listed=True)
            self._check_duplicates(findings)
        trusted = [c for c in listed if is_trusted(findings.comparisons.get(c))]
        counts = None if self._counts is None else self._counts[rows]
        for totals in _detect_totals(_take_table_rows(self._table, rows), counts, {}):
            if all(self._count_other_rows(column, rows, totals.rows) for column in trusted):
                self._add_totals(findings, totals, rows)
        return findings

    def suggest_list(self, listed: LabelsByColumn, findings: _Findings) -> LabelsByColumn | None:
        """Extend `listed` until it passes the checks. Return None unless it then reconciles."""
        previous, copy_columns = listed, set[str]()
        for _ in range(_MAX_SUGGESTION_ROUNDS):
            candidates, copy_columns = findings.candidates, copy_columns | findings.copy_columns
            masks = [match_listed_labels(self._table, *item) for item in candidates.items()]
            if candidates == previous or np.any(masks, axis=0).all():
                break
            checker = _TotalsChecker(self._table, self._weights, self._selected, False)
            previous, findings = candidates, checker.check_list(candidates)
            if not (findings.descriptions or findings.problems):
                is_reconciled = all(
                    comparison.verdict is Verdict.RECONCILED
                    for column, comparison in findings.comparisons.items()
                    if column not in copy_columns and candidates[column] != listed.get(column)
                )
                return candidates if is_reconciled else None
        return None

    def find_retained_rows(self, findings: _Findings) -> Indices:
        if findings.is_dropped.all():
            raise build_all_dropped_error(self._table.name)
        return np.flatnonzero(~findings.is_dropped)

    @cached_property
    def _label_columns(self) -> list[str]:
        """The columns that an error may name, starting with the variables. Counts are excluded.

        A column of numbers has labels only if the others need it to identify the rows, and its
        values recur or are unrelated to the weights.
        """
        table, numeric = self._table, find_numeric_columns(self._table)
        names = [*dict.fromkeys([*self._selected, *table.names])]

        def count_cells(columns: Sequence[str]) -> int:
            codes = [self._encode_column(column)[0] for column in columns]
            return factorize_rows(codes, table.row_count).group_count

        keys, cell_count = names, count_cells(names) if numeric else 0
        for name in sorted(numeric, key=lambda c: len(self._encode_column(c)[1]))[::-1]:
            if count_cells(others := [key for key in keys if key != name]) == cell_count:
                keys = others

        return [c for c in names if c not in numeric or (c in keys and not self._has_counts(c))]

    def _has_counts(self, column: str) -> bool:
        """Return whether a column of numbers rises with the weights, as the count of men does."""
        codes, labels = self._encode_column(column)
        if self._counts is None or 2 * len(labels) <= len(codes):
            return False
        values = to_list(labels)
        if compute_name_hints(values)[codes[self._counts.argmax()]]:  # a total's code, such as 999
            return False
        numbers = [x if isinstance(x, Real) else re.sub(r"\D", "", str(x)) or 0 for x in values]
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(np.nan_to_num(np.array(numbers, float))[codes], self._counts)
        return bool(correlation[0, 1] > _MIN_COUNT_CORRELATION)

    def _get_labels(self, column: str, rows: Indices | Mask) -> list[Any]:
        codes, labels = self._encode_column(column)
        return to_list(take_rows(labels, np.unique(codes[rows])))

    def _count_other_rows(self, column: str, rows: Indices, mask: Mask) -> int:
        """Count those of `rows` outside `mask` that share a label with a row inside it."""
        codes = self._encode_column(column)[0][rows]
        return int(np.isin(codes[~mask], codes[mask]).sum())

    def _add_totals(self, findings: _Findings, totals: DetectedTotals, rows: Indices) -> str | None:
        """Record `totals` among `rows`, and return the column whose labels select them best."""
        total_rows = rows[totals.rows]
        description = location = self._table.format_location(int(total_rows[0]))
        ranks = {}
        # With a problem, the search may have found only some of the rows of a label.
        max_other_count = len(rows) - len(total_rows) - 1 if totals.problem else 0
        for name in dict.fromkeys([*self._selected, *self._table.names]):
            other_count = self._count_other_rows(name, rows, totals.rows)
            labels = self._get_labels(name, total_rows)
            has_word = any(_WORD_PATTERN.search(x) for x in labels if isinstance(x, str))
            if other_count <= max_other_count and (has_word or name in self._label_columns):
                ranks[name] = other_count, -compute_name_hints(labels).max()
        suspects = ""
        if column := min(ranks, key=ranks.__getitem__, default=None):
            labels = self._get_labels(column, total_rows)
            description = describe_labels(column, labels, location)
            candidates = self._get_labels(column, rows[totals.rows | totals.overlapping])
            findings.add_candidates(column, candidates)
            if len(candidates) > len(labels):
                others = self._get_labels(column, rows[totals.overlapping & ~totals.rows])
                suspects = f" (see also {format_list(others)})"
        findings.descriptions.append(description)
        if totals.problem:
            findings.problems.setdefault(column, f"For {description}, {totals.problem}{suspects}.")
        return column

    def _compare_columns(
        self, findings: _Findings, dropped: Mapping[str, Mask], *, is_listed: bool
    ) -> None:
        if self._weights is None or not dropped:
            return
        names = [*dict.fromkeys(self._table.names)]
        batch = CellBatch(
            [pa.chunked_array([self._encode_column(name)[0]]) for name in names],
            self._weights,
            {names.index(column): mask for column, mask in dropped.items()},
        )
        for column, mask in dropped.items():
            codes = np.unique(self._encode_column(column)[0][mask]).tolist()
            labels_by_code = dict(zip(codes, self._get_labels(column, mask), strict=True))
            comparison = compare_with_totals(
                lambda: [batch], names.index(column), labels_by_code, is_listed=is_listed
            )
            findings.comparisons[column] = comparison
            if problem := describe_excess(column, comparison):
                findings.problems[column] = problem

    def _check_duplicates(self, findings: _Findings) -> None:
        if self._counts is None:
            return
        rows = self.find_retained_rows(findings)
        unit, numeric = estimate_unit(weights := self._counts[rows]), None
        for column in dict.fromkeys(self._table.names):
            codes = self._encode_column(column)[0]
            is_duplicate, is_first = match_repeated_rows(codes[rows], weights, unit)
            if not is_duplicate.any():
                continue
            numeric = numeric or find_numeric_columns(self._table)
            if column in numeric and not (
                column in self._label_columns or is_code_column(self._get_labels(column, rows))
            ):
                continue
            labels = self._get_labels(column, rows[is_duplicate])
            findings.problems.setdefault(column, describe_duplicates(column, labels))
            # Another column may tell the second occurrence from the first, as a name does.
            for other in self._label_columns:
                other_codes = self._encode_column(other)[0][rows]
                is_copy = ~np.isin(other_codes, other_codes[~is_duplicate | is_first])
                if np.isclose(weights[is_copy].sum(), weights[is_duplicate & ~is_first].sum()):
                    findings.add_candidates(other, self._get_labels(other, rows[is_copy]))
                    findings.copy_columns.add(other)
                    break
            return


def is_trusted(comparison: Comparison | None) -> bool:
    """Return whether a listed column needs no further search, given its comparison, if any."""
    return comparison is None or comparison.verdict is Verdict.RECONCILED


def _take_table_rows(table: SourceTable, rows: Indices) -> SourceTable:
    return replace(
        table,
        row_count=len(rows),
        crosstab_height=table.crosstab_height and len(np.unique(rows % table.crosstab_height)),
        get_column=lambda index: take_rows(table.get_column(index), rows),
        format_location=lambda row: table.format_location(int(rows[row])),
    )


def _detect_totals(
    table: SourceTable, weights: Weights | None, siblings: Mapping[str, Weights]
) -> list[DetectedTotals]:
    if weights is None:
        return _find_closing_total(table)
    columns = [table.get_column(index) for index in range(len(table.names))]
    is_screened = len(weights) > MAX_UNSCREENED_ROWS
    if is_screened and not may_contain_totals(InMemorySampler(columns, weights)):
        return []
    parse_cells = table.parse_cells if table.is_grid else None
    detected = [*find_totals(columns, weights, table.crosstab_height, parse_cells)]
    if detected or not siblings:
        return detected
    # The sibling columns add groups, so that smaller sums become significant.
    columns = [c for name, c in zip(table.names, columns, strict=True) if name not in siblings]
    return [*find_totals(columns, np.array([weights, *siblings.values()]), None, parse_cells)]


def match_listed_labels(table: SourceTable, column: str, labels: Sequence[Any]) -> Mask:
    codes, distinct = factorize_column(table.get_labels(column))
    known = ["" if value is None else str(value) for value in to_list(distinct)]
    requested = ["" if label is None else str(label) for label in labels]
    for label in sorted(set(requested).difference(known)):
        raise build_unknown_name_error("label", label, known, f"column {column!r} of {table.name}")
    return np.isin(known, requested)[codes]


def _find_closing_total(table: SourceTable) -> list[DetectedTotals]:
    """Detect a last record whose only text cell is a unique label such as `Total`."""
    last_row = table.row_count - 1
    if not table.is_grid or len(table.names) < 2 or last_row < 2:
        return []
    columns: list[Any] = [table.get_column(index) for index in range(len(table.names))]
    last_cells = [column[last_row].as_py() for column in columns]
    text_indices = [i for i, cell in enumerate(last_cells) if re.search(r"[^\d\s.,%+-]", cell)]
    if len(text_indices) != 1:
        return []
    (i,) = text_indices
    if compute_name_hints([last_cells[i]])[0] not in TOTAL_WORD_BITS or contains_cell(
        columns[i][:last_row], last_cells[i]
    ):
        return []
    is_closing_row = np.arange(table.row_count) == last_row
    return [DetectedTotals(is_closing_row, None, is_closing_row)]
