"""Confirm indicators of totals on samples, for a table that is too large to search in memory."""

from collections.abc import Container, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from relcomp.labels.column_ops import factorize_column, to_list
from relcomp.totals.axis_search import find_totals
from relcomp.totals.repeated_codes import (
    MIN_REPEATED_UNITS,
    LabelClass,
    is_code_column,
    select_duplicate_classes,
)
from relcomp.totals.row_sampler import RowSampler
from relcomp.totals.screening import (
    IndicatorType,
    TotalIndicator,
    contains_totals,
    iter_total_indicators,
)
from relcomp.totals.sum_evidence import estimate_unit

_MAX_MARGINAL_LABELS = 100


class AggregatingSampler(RowSampler, Protocol):
    """A `RowSampler` over a database, which can also group the whole table."""

    def read_heaviest_labels(self, column_index: int, count: int) -> list[tuple[Any, float]]:
        """Return up to `count` labels with their summed weights, starting with the heaviest."""

    def count_label_classes(self, column_index: int, min_weight: float) -> list[LabelClass]:
        """Return the histogram of a column's labels. A repeated label needs `min_weight`."""


class ConfirmedTotals(NamedTuple):
    """Totals that a sample contains. Their column and labels are known only from a marginal."""

    column_index: int | None = None
    labels: Sequence[Any] = ()
    problem: str | None = None  # why the marginal does not add up without them


def needs_full_search(sampler: AggregatingSampler) -> bool:
    """Return whether the table must be read into memory, to be searched in full.

    That can exceed the memory limit, so an indicator that can be a chance is confirmed first.
    """
    return any(
        indicator.type is IndicatorType.TOTAL_NAME or _confirm_indicator(sampler, indicator)
        for indicator in iter_total_indicators(sampler)
    )


def find_confirmed_totals(sampler: AggregatingSampler) -> ConfirmedTotals | None:
    """Return the first totals that are confirmed, for a table that cannot be searched in full."""
    return next(iter_confirmed_totals(sampler), None)


def iter_confirmed_totals(sampler: AggregatingSampler) -> Iterator[ConfirmedTotals]:
    return filter(None, map(partial(_confirm_indicator, sampler), iter_total_indicators(sampler)))


def _confirm_indicator(
    sampler: AggregatingSampler, indicator: TotalIndicator
) -> ConfirmedTotals | None:
    if indicator.column_index is not None:
        return _find_marginal_totals(sampler, indicator.column_index)
    if indicator.type is IndicatorType.SAMPLE_TOTALS or contains_totals(sampler.read_prefix()):
        return ConfirmedTotals()
    return None


def _find_marginal_totals(sampler: AggregatingSampler, column_index: int) -> ConfirmedTotals | None:
    """Search a column's heaviest labels. Placeholders share the weight of the others equally."""
    heaviest = sampler.read_heaviest_labels(column_index, _MAX_MARGINAL_LABELS)
    labels, weights = zip(*heaviest, strict=True)
    placeholder_count = len(labels) if len(labels) == _MAX_MARGINAL_LABELS else 0
    placeholder_weight = (sampler.total_weight - sum(weights)) / _MAX_MARGINAL_LABELS
    names = [*map(str, labels), *(f"other {i}" for i in range(placeholder_count))]
    marginal = np.array([*weights, *[placeholder_weight] * placeholder_count]).clip(0)
    detected = [*find_totals([pa.chunked_array([names])], marginal)]
    indices = [i for totals in detected for i in np.flatnonzero(totals.rows[: len(labels)])]
    problem = next((totals.problem for totals in detected if totals.problem), None)
    return ConfirmedTotals(column_index, [labels[i] for i in indices], problem) if indices else None


def find_duplicate_codes(
    sampler: AggregatingSampler, variable_indices: Container[int]
) -> tuple[int, list[Any]] | None:
    """Return a column's index, and some of its codes that occur twice with the same weights.

    A column of numbers may hold counts, unless it is in `variable_indices` or looks like codes.
    """
    prefix = sampler.read_prefix()
    min_weight = MIN_REPEATED_UNITS * estimate_unit(prefix.weights)
    for index, column in enumerate(prefix.columns):
        labels = to_list(factorize_column(column)[1])
        has_text = any(isinstance(label, str) for label in labels)
        if not (has_text or index in variable_indices or is_code_column(labels)):
            continue
        if classes := select_duplicate_classes(sampler.count_label_classes(index, min_weight)):
            return index, [label_class.example for label_class in classes]
    return None
