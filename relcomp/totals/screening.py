"""Screen a long table for indicators of totals, since the full search is slower than loading it.

The checks read the table through a `RowSampler`, so every backend runs the same ones:

1. a heavy row has a label that is named like a total;
2. the heaviest row has a label with a grand total's share of the weight;
3. the search finds totals in the first rows;
4. a label's weight is the sum of its neighbours' weights;
5. the search finds totals in a slice of a dense table, such as all ages of a few areas.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.labels.column_ops import (
    Column,
    Indices,
    Mask,
    Weights,
    factorize_column,
    take_sorted_rows,
    to_list,
    to_mask,
)
from relcomp.lazy_imports import is_series, pd
from relcomp.totals.axis_search import (
    MIN_DENSITY,
    MIN_TOTAL_WEIGHT_RATIO,
    find_crossed_columns,
    find_totals,
)
from relcomp.totals.hierarchies import (
    LEVEL_COUNTS,
    MAX_UNORDERED_LABELS,
    is_level_share,
    may_contain_sums,
)
from relcomp.totals.name_hints import GENERIC_NAME_BITS, compute_name_hints
from relcomp.totals.row_sampler import (
    BLOCK_COUNT,
    RowSample,
    RowSampler,
    compute_sample_size,
    draw_rows,
    is_sorted,
    match_row_label,
    to_comparable,
)
from relcomp.totals.sum_evidence import MIN_UNSUPPRESSED_SHARE, estimate_unit

# A table of up to this many rows is searched in full. Above it, screening is much faster.
MAX_UNSCREENED_ROWS = 20_000
_SEARCHED_HEAD_ROWS = 2_000
_HEAD_RUN_COUNT = 1024  # runs of equal labels that are compared with their neighbours
_SHORT_RUN_ROWS = 256  # Most runs end within this prefix, which is compared first.
# A total of two parts has a third of the rows, or more if the parts are sparse.
_MAX_TOTAL_ROW_SHARE = 0.45
_SCREENING_BITS = 12  # A false positive costs a pass over every row.


class IndicatorType(Enum):
    TOTAL_NAME = auto()
    GRAND_TOTAL_SHARE = auto()
    PREFIX_SUM = auto()  # Searching the sampler's prefix confirms or refutes it.
    SAMPLE_TOTALS = auto()  # The search has found totals in a sample.


class TotalIndicator(NamedTuple):
    """A reason to suspect totals. The first two types name a column."""

    type: IndicatorType
    column_index: int | None = None


def may_contain_totals(sampler: RowSampler) -> bool:
    """Return whether the table has any indicator of totals, confirmed or not."""
    return next(iter_total_indicators(sampler), None) is not None


def iter_total_indicators(sampler: RowSampler) -> Iterator[TotalIndicator]:
    """Yield the indicators of totals lazily, starting with those that name a column."""
    indicators = _Screening(sampler).iter_total_indicators()
    while True:
        # Sums that overflow are no indicator. The setting must not reach the caller at a `yield`.
        with np.errstate(all="ignore"):
            indicator = next(indicators, None)
        if indicator is None:
            return
        yield indicator


def contains_totals(sample: RowSample) -> bool:
    """Return whether the full search finds totals in `sample`."""
    return bool(len(sample.weights)) and any(find_totals(sample.columns, sample.weights))


class _Screening:
    """The checks on one table. Each sample is read at most once, and only if a check needs it."""

    def __init__(self, sampler: RowSampler) -> None:
        self._sampler = sampler
        self._row_count = sampler.row_count
        self._heavy = sampler.read_heavy_rows()

    def iter_total_indicators(self) -> Iterator[TotalIndicator]:
        is_long = self._row_count > MAX_UNSCREENED_ROWS
        if is_long and self._heavy.weights.max() == self._sampler.min_weight:
            return  # Equal weights are those of records.
        yield from self._iter_column_indicators()
        head_size = _SEARCHED_HEAD_ROWS if is_long else self._row_count
        columns, weights = self._prefix
        if contains_totals(RowSample([c[:head_size] for c in columns], weights[:head_size])):
            yield TotalIndicator(IndicatorType.SAMPLE_TOTALS)
        if not is_long:
            return
        if self._has_adjacent_sums():
            yield TotalIndicator(IndicatorType.PREFIX_SUM)
        for label_shares in _plan_slices(self._label_counts, self._row_count):
            if not label_shares and self._has_all_rows:
                yield TotalIndicator(
                    IndicatorType.PREFIX_SUM
                )  # The slice would be the whole table.
            elif contains_totals(self._sampler.read_slice(label_shares)):
                yield TotalIndicator(IndicatorType.SAMPLE_TOTALS)

    @cached_property
    def _prefix(self) -> RowSample:
        return self._sampler.read_prefix()

    @property
    def _has_all_rows(self) -> bool:
        return len(self._prefix.weights) == self._row_count

    @cached_property
    def _random_columns(self) -> Sequence[Column]:
        return self._sampler.read_random_rows()

    @cached_property
    def _random_codes(self) -> list[Indices]:
        return [factorize_column(column)[0] for column in self._random_columns]

    @cached_property
    def _label_counts(self) -> dict[int, float]:
        """The estimated label count of each variable of a dense table. Empty for a sparse one."""
        if not self._has_all_rows and all(
            len(factorize_column(column)[1]) > MAX_UNORDERED_LABELS
            for column in self._prefix.columns
        ):
            return {}  # No slice would be searched, so the pass for the random rows is skipped.
        return _estimate_dense_variables(self._random_codes, self._row_count)

    def _iter_column_indicators(self) -> Iterator[TotalIndicator]:
        weights = self._heavy.weights
        top_row = int(weights.argmax())
        candidates = []
        for index, column in enumerate(self._heavy.columns):
            names = [*map(str, to_list(column))]
            is_named = compute_name_hints(names).max() >= GENERIC_NAME_BITS
            # A constant column is a filter that was applied, such as sex = "Total".
            if is_named and (len({*names}) > 1 or not self._match_top_label(index).all()):
                yield TotalIndicator(IndicatorType.TOTAL_NAME, index)
            # A grand total has the heaviest row, and at least its share of the heavy rows' weight.
            top_weight = weights @ [name == names[top_row] for name in names]
            if top_weight * (LEVEL_COUNTS[-1] + 1) >= weights.sum():
                candidates.append(index)
        if not (candidates := [*filter(self._has_grand_total_frequency, candidates)]):
            return
        shares = self._sampler.measure_top_labels(candidates)
        for index, (weight_share, row_share) in zip(candidates, shares, strict=True):
            min_share = MIN_TOTAL_WEIGHT_RATIO * MIN_UNSUPPRESSED_SHARE * row_share
            if is_level_share(weight_share) and weight_share > min_share:
                yield TotalIndicator(IndicatorType.GRAND_TOTAL_SHARE, index)

    def _match_top_label(self, index: int) -> Mask:
        """Return which of the heaviest row and the random rows have the heaviest row's label."""
        top_row = int(self._heavy.weights.argmax())
        parts = self._heavy.columns[index][top_row : top_row + 1], self._random_columns[index]
        return match_row_label(_concatenate_columns(*parts), 0)

    def _has_grand_total_frequency(self, index: int) -> bool:
        """Return whether the top label is rare enough, and frequent enough, for a grand total."""
        if self._row_count <= MAX_UNSCREENED_ROWS:
            return True  # The sample is too small to tell, and measuring is cheap.
        is_top = self._match_top_label(index)
        if is_top.mean() >= _MAX_TOTAL_ROW_SHARE:
            return False
        max_row_count = (math.sqrt(is_top.sum()) + 2) ** 2 / len(is_top) * self._row_count
        max_weight = max_row_count * self._heavy.weights.max()
        return bool(max_weight * LEVEL_COUNTS[-1] >= self._sampler.total_weight)

    def _has_adjacent_sums(self) -> bool:
        """Return whether a label or a row of the prefix weighs as much as its neighbours."""
        columns, weights = self._prefix
        unit = estimate_unit(weights[:_HEAD_RUN_COUNT])
        for index, column in enumerate(columns):
            if not self._needs_whole_column(index):
                column = column[
                    : max(MAX_UNSCREENED_ROWS, _HEAD_RUN_COUNT * _measure_first_run(column))
                ]
            is_truncated = len(column) < self._row_count
            if _has_label_sums(to_comparable(column), weights, unit, is_truncated=is_truncated):
                return True
        weights = weights if self._is_skewed_list() else weights[:_HEAD_RUN_COUNT]
        return may_contain_sums(weights, unit, 1, _SCREENING_BITS)

    def _needs_whole_column(self, index: int) -> bool:
        """Among many labels only the order shows a total's parts, so no slice can replace them."""
        return (
            self._has_all_rows
            and self._label_counts.get(index, 0) > MAX_UNORDERED_LABELS
            and any(is_sorted(self._random_codes[i]) for i in self._label_counts)
        )

    def _is_skewed_list(self) -> bool:
        """Return whether the first column is a key, and one row or one end is unusually heavy."""
        if not (self._has_all_rows and self._random_codes):
            return False
        codes, weights = self._random_codes[0], self._prefix.weights
        if codes.max() + 1 < len(codes):
            return False
        block_size = -(-len(weights) // BLOCK_COUNT)
        end_weight = max(weights[:block_size].mean(), weights[-block_size:].mean())
        mean_weight = self._sampler.total_weight / len(weights)
        return bool(
            self._heavy.weights.max() / MAX_UNORDERED_LABELS > mean_weight
            or end_weight / MIN_TOTAL_WEIGHT_RATIO > mean_weight
        )


def _concatenate_columns(first: Column, second: Column) -> Column:
    if is_series(first):
        return pd.concat([first, second], ignore_index=True)
    return pa.chunked_array([*first.chunks, *second.chunks], first.type)


def _estimate_dense_variables(codes: Sequence[Indices], row_count: int) -> dict[int, float]:
    """Estimate each variable's label count from random rows, if the table is dense."""
    if not (codes and (sample_size := len(codes[0]))):
        return {}
    indices, cell_count = find_crossed_columns(codes, sample_size - 1)
    label_counts = {}
    for index in indices:
        frequencies = np.bincount(codes[index])
        label_counts[index] = float(len(frequencies))
        if len(frequencies) > MAX_UNORDERED_LABELS:
            # The inverse of the collision probability accounts for labels outside the sample.
            collisions = int(frequencies @ (frequencies - 1))
            label_counts[index] = max(
                len(frequencies), sample_size * (sample_size - 1) / collisions
            )
    is_dense = MIN_DENSITY * math.prod(label_counts.values()) <= row_count
    return label_counts if cell_count == sample_size and is_dense else {}


def _plan_slices(label_counts: Mapping[int, float], row_count: int) -> Iterator[dict[int, float]]:
    """Yield small slices, such that each low-cardinality variable is complete in one of them.

    A slice maps column indices to the share of their labels that it retains.
    """
    pending = [i for i, count in label_counts.items() if 3 < count <= MAX_UNORDERED_LABELS]
    while pending:
        # Least squares needs more groups than labels.
        max_count = max(label_counts[i] for i in pending)
        row_budget = max(3 * max_count**2, compute_sample_size(row_count))
        label_shares: dict[int, float] = {}
        for index in sorted(label_counts, key=lambda i: (i not in pending, label_counts[i])):
            if label_counts[index] > row_budget:
                label_shares = {index: row_budget / label_counts[index]} | label_shares
            row_budget = max(row_budget / label_counts[index], 1)
        pending = [i for i in pending if i in label_shares]
        yield label_shares


def _has_label_sums(
    labels: pa.ChunkedArray, weights: Weights, unit: float, *, is_truncated: bool
) -> bool:
    """Return whether the labels' summed weights, in order of appearance, may contain a sum."""
    min_count = _HEAD_RUN_COUNT + 1 if is_truncated else len(labels)
    starts = np.append(_find_run_starts(labels, min_count), len(labels))
    if is_truncated:
        starts = starts[: _HEAD_RUN_COUNT + 1]
    codes = factorize_column(take_sorted_rows(labels, starts[:-1]))[0]
    if is_truncated:  # Only complete cycles of the labels add up.
        codes = codes[: np.flatnonzero(codes[1:] < codes[:-1]).max(initial=-1) + 1 or len(codes)]
    end = starts[len(codes)]
    mass = np.bincount(codes, np.add.reduceat(weights[:end], starts[: len(codes)])).astype(float)
    return may_contain_sums(mass, unit, end / len(mass), _SCREENING_BITS)


def _measure_first_run(column: Column) -> int:
    """Return the length of the first run of equal labels, or 0 above `MAX_UNSCREENED_ROWS`."""
    for row_count in (_SHORT_RUN_ROWS, MAX_UNSCREENED_ROWS):
        if run_length := int(match_row_label(column[:row_count], 0).argmin()):
            break
    return run_length


def _find_run_starts(labels: pa.ChunkedArray, min_count: int) -> Indices:
    """Return the rows where the label changes, or at least the first `min_count` of them.

    A sample detects runs of equal length faster.
    """
    rows, run_length = draw_rows(len(labels)), _measure_first_run(labels)
    if run_length > 1:
        run_starts = rows // run_length * run_length
        if take_sorted_rows(labels, rows).equals(take_sorted_rows(labels, run_starts)):
            return np.arange(0, len(labels), run_length)
    head = labels[: 2 * min_count]
    while True:
        is_changed = ~to_mask(pc.equal(head[1:], head[:-1]))
        starts = np.append(0, np.flatnonzero(is_changed) + 1)
        if len(starts) >= min_count or len(head) == len(labels):
            return starts
        head = labels[: 2 * len(head) * min_count // len(starts)]
