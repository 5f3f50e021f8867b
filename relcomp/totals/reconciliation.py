"""Compare the labels that remain in a column with the totals that were dropped from it.

The table is read in batches, so a table in memory and a stream get the same verdict. The sums are
compared in each group (a combination of the other variables) that has the heaviest dropped label.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.arrays import factorize_rows
from relcomp.labels.column_ops import Indices, Mask, Weights, combine_chunks, factorize_column
from relcomp.totals.hierarchies import LEVEL_COUNTS
from relcomp.totals.name_hints import (
    CODE_BITS,
    EXACT_NAME_BITS,
    GENERIC_NAME_BITS,
    compute_name_hints,
    is_subset_name,
)
from relcomp.totals.screening import MAX_UNSCREENED_ROWS
from relcomp.totals.sum_evidence import compute_tolerance, estimate_unit

# Among more dropped labels than this, some subset has almost any sum by chance.
_MAX_ENUMERATED_LABELS = 16
_MIN_UNCAPPED_UNITS = 100  # From this total on, its size hardly limits `compute_tolerance`.


class CellBatch(NamedTuple):
    """Consecutive rows of a table. `dropped` maps a column's index to the rows that it drops.

    Such a column holds integer codes from 0.
    """

    columns: Sequence[pa.ChunkedArray]
    weights: Weights
    dropped: Mapping[int, Mask]

    def match_retained_rows(self, *ignored_indices: int) -> Mask:
        is_retained = np.ones(len(self.weights), np.bool_)
        for index in self.dropped.keys() - {*ignored_indices}:
            is_retained &= ~self.dropped[index]
        return is_retained

    def list_dropping_columns(self) -> list[int]:
        """Return the columns that drop every row. An outline's grand total has several."""
        return [index for index, mask in self.dropped.items() if mask.all()]

    def get_codes(self, index: int) -> Indices:
        return np.asarray(self.columns[index], np.intp)

    def take_rows(self, rows: Indices) -> CellBatch:
        dropped = {index: mask[rows] for index, mask in self.dropped.items()}
        return CellBatch([c.take(rows) for c in self.columns], self.weights[rows], dropped)


class Verdict(Enum):
    RECONCILED = auto()
    EXCESS = auto()  # The labels that remain exceed a total that covers them.
    SHORTFALL = auto()
    UNCOVERED = auto()  # The dropped labels are no total of all that remain.


class Comparison(NamedTuple):
    """The heaviest dropped label and its weight, beside the weight of the labels that remain."""

    verdict: Verdict
    label: Any = None
    total: float = 0
    remaining: float = 0


class _GroupSums(NamedTuple):
    """Arrays over the groups, except for `dropped_mass`, which has each dropped label's weight."""

    total: Weights
    remaining: Weights
    dropped: Weights
    max_remaining: Weights
    has_zero: Mask
    cell_counts: Weights
    dropped_mass: Weights
    lacks_parts: bool  # Some group has the total and no other label.


type BatchReader = Callable[[], Iterable[CellBatch]]


def compare_with_totals(
    read_batches: BatchReader,
    column_index: int,
    labels_by_code: Mapping[int, Any],
    *,
    is_listed: bool = True,
) -> Comparison:
    """Compare one column. `labels_by_code` has its dropped labels, in ascending order of code.

    `is_listed` says that the user chose them. Otherwise the search has found their parts.
    """
    dropped_codes, labels = np.array([*labels_by_code]), [*labels_by_code.values()]
    mass = np.zeros(len(labels))
    for batch in read_batches():
        mass += _sum_by_label(batch, column_index, dropped_codes, batch.dropped[column_index])
    if not mass.max() > 0:
        return Comparison(Verdict.RECONCILED)
    heaviest = int(mass.argmax())
    sample, total_row_count = _sample_rows(read_batches, column_index, int(dropped_codes[heaviest]))
    total_rows = sample.take_rows(np.arange(total_row_count))
    keys = _select_group_columns(sample, column_index, total_rows.list_dropping_columns())
    sums = _sum_groups(read_batches, column_index, dropped_codes, total_rows, keys)
    if not len(sums.total):  # The total may span a variable, where its label is blank.
        keys = [key for key in keys if _has_shared_label(sample.columns[key], total_row_count)]
        sums = _sum_groups(read_batches, column_index, dropped_codes, total_rows, keys)
    if not len(sums.total):
        return Comparison(Verdict.UNCOVERED)
    unit = estimate_unit(np.abs(sample.weights))
    verdict = _classify_sums(sums, labels, heaviest, unit, is_listed=is_listed)
    return Comparison(verdict, labels[heaviest], sums.total.sum(), sums.remaining.sum())


def _sum_by_label(batch: CellBatch, index: int, codes: Indices, rows: Mask) -> Weights:
    ranks = codes.searchsorted(batch.get_codes(index)[rows])
    return np.bincount(ranks, batch.weights[rows], len(codes)).astype(float)


def _sample_rows(read_batches: BatchReader, index: int, total_code: int) -> tuple[CellBatch, int]:
    """Return the first rows of the total, then the first that remain, and the former's count."""
    # The total's rows that no other column drops, all its rows, and the rows that remain.
    samples: list[list[CellBatch]] = [[], [], []]
    row_counts = [0, 0, 0]
    for batch in read_batches():
        is_total = batch.get_codes(index) == total_code
        masks = is_total & batch.match_retained_rows(index), is_total, batch.match_retained_rows()
        for i, mask in enumerate(masks):
            rows = np.flatnonzero(mask)[: MAX_UNSCREENED_ROWS - row_counts[i]]
            samples[i].append(batch.take_rows(rows))
            row_counts[i] += len(rows)
        if min(row_counts) == MAX_UNSCREENED_ROWS:
            break
    total_sample = 0 if row_counts[0] else 1
    parts = samples[total_sample] + samples[2]
    sample = CellBatch(
        [
            pa.chunked_array([*map(combine_chunks, chunks)])
            for chunks in zip(*(part.columns for part in parts), strict=True)
        ],
        np.concatenate([part.weights for part in parts]),
        {i: np.concatenate([part.dropped[i] for part in parts]) for i in parts[0].dropped},
    )
    return sample, row_counts[total_sample]


def _select_group_columns(sample: CellBatch, index: int, excluded: Sequence[int]) -> list[int]:
    """Return the other variables: not synonyms, attributes or measures, which split no cell."""
    codes = [factorize_column(column)[0] for column in sample.columns]

    def count_cells(indices: Iterable[int]) -> int:
        columns = [codes[i] for i in (index, *indices)]
        return factorize_rows(columns, len(sample.weights)).group_count

    keys = sorted({*range(len(codes))} - {*excluded}, key=lambda i: (codes[i].max(), i))
    # A column that is constant in the sample may vary in later rows.
    constants, crossed = [i for i in keys if not codes[i].any()], list[int]()
    cell_count = count_cells([])
    for key in keys:
        if cell_count < len(sample.weights) and (n := count_cells([*crossed, key])) > cell_count:
            crossed, cell_count = [*crossed, key], n
    for key in crossed[-2::-1]:
        if count_cells(i for i in crossed if i != key) == cell_count:
            crossed.remove(key)
    return constants + crossed


def _has_shared_label(column: pa.ChunkedArray, total_row_count: int) -> bool:
    codes = factorize_column(column)[0]
    return bool(np.isin(codes[:total_row_count], codes[total_row_count:]).any())


def _assign_groups(batch: CellBatch, total_rows: CellBatch, keys: Sequence[int]) -> Indices:
    """Return for each row the first of `total_rows` with its labels in `keys`, or -1."""
    height, columns = len(total_rows.weights), []
    for key in keys:
        labels = combine_chunks(total_rows.columns[key])
        parts = [pc.index_in(rows.columns[key], labels) for rows in (total_rows, batch)]
        columns.append(np.concatenate([part.fill_null(height) for part in parts]).astype(np.intp))
    grouping = factorize_rows(columns, height + len(batch.weights))
    first_rows = grouping.find_first_rows()[grouping.group_ids[height:]]
    return np.where(first_rows < height, first_rows, -1)


def _sum_groups(
    read_batches: BatchReader,
    index: int,
    dropped_codes: Indices,
    total_rows: CellBatch,
    keys: Sequence[int],
) -> _GroupSums:
    size, total_code = len(total_rows.weights), total_rows.get_codes(index)[0]
    total, remaining, dropped, max_remaining = np.zeros((4, size))
    zero_counts, part_counts, cell_counts = np.zeros((3, size))
    # A total of weight 0 may be suppressed, so its group is not compared.
    total_groups = _assign_groups(total_rows, total_rows, keys)
    is_compared = np.append(np.bincount(total_groups, total_rows.weights, size) > 0, False)
    dropped_mass, total_columns = np.zeros(len(dropped_codes)), total_rows.list_dropping_columns()
    for batch in read_batches():
        groups = _assign_groups(batch, total_rows, keys)
        is_included = is_compared[groups] & batch.match_retained_rows(*total_columns)
        is_dropped = is_included & batch.dropped[index]
        dropped_mass += _sum_by_label(batch, index, dropped_codes, is_dropped)
        dropped += np.bincount(groups[is_dropped], batch.weights[is_dropped], size)
        is_total = is_included & (batch.get_codes(index) == total_code)
        total += np.bincount(groups[is_total], batch.weights[is_total], size)
        cell_counts += np.bincount(groups[is_included], minlength=size)
        is_part = is_included & batch.match_retained_rows()
        groups, weights = groups[is_part], batch.weights[is_part]
        remaining += np.bincount(groups, weights, size)
        part_counts += np.bincount(groups, minlength=size)
        zero_counts += np.bincount(groups, weights == 0, size)
        np.maximum.at(max_remaining, groups, weights)
    rows = part_counts > 0
    return _GroupSums(
        total[rows],
        remaining[rows],
        dropped[rows],
        max_remaining[rows],
        zero_counts[rows] > 0,
        cell_counts[rows],
        dropped_mass,
        bool(total[~rows].any()),
    )


def _classify_sums(
    sums: _GroupSums, labels: Sequence[Any], heaviest: int, unit: float, *, is_listed: bool
) -> Verdict:
    total, remaining, mass = sums.total.sum(), sums.remaining.sum(), sums.dropped_mass
    tolerance = _compute_sum_tolerance(sums.total, sums.cell_counts, unit)
    if not _exceeds_tolerance(sums.remaining - sums.total, sums, unit):
        is_short = _exceeds_tolerance((sums.total - sums.remaining) * ~sums.has_zero, sums, unit)
        return Verdict.SHORTFALL if is_short or sums.lacks_parts else Verdict.RECONCILED
    outweighs_parts = total > sums.max_remaining.sum()
    hints = compute_name_hints(labels)
    is_named = hints[heaviest] in (EXACT_NAME_BITS, GENERIC_NAME_BITS)
    if outweighs_parts and is_named and np.count_nonzero(hints == hints[heaviest]) == 1:
        return Verdict.EXCESS
    # Without a grand total, the dropped labels may be whole levels: all regions and all counties.
    level_tolerance = compute_tolerance(sums.remaining, sums.cell_counts, unit).sum()
    covers_remaining = np.abs(mass.sum() / (LEVEL_COUNTS - 1) - remaining).min() <= level_tolerance
    # If the heaviest equals each level of the others, it is a grand total. Among many equal
    # subtotals, one often has a third or a quarter of the weight by chance.
    level_counts = LEVEL_COUNTS[:1] if covers_remaining else LEVEL_COUNTS
    has_levels = len(mass) > 2 and np.abs(mass.sum() - level_counts * total).min() <= tolerance
    if outweighs_parts and has_levels:
        return Verdict.EXCESS
    is_enumerable = len(mass) <= _MAX_ENUMERATED_LABELS
    if covers_remaining or (is_enumerable and _has_subset_sum(mass, remaining, tolerance)):
        return Verdict.RECONCILED
    # The parts of whole levels fall short of them where a weight is suppressed.
    residuals = sums.remaining - sums.dropped / (LEVEL_COUNTS[:, None] - 1)
    errors = np.abs(np.where(sums.has_zero, residuals.clip(0), residuals)).sum(axis=1)
    if errors.min() <= level_tolerance or (remaining <= mass.sum() and not is_enumerable):
        return Verdict.UNCOVERED
    # Arithmetic cannot tell a total whose parts overlap from a subtotal beside other labels. The
    # first would count people twice, so it is assumed unless the search found several subtotals.
    is_dominant = 2 * total > remaining or (len(mass) == 1 and hints[heaviest] <= CODE_BITS)
    is_covering = (
        outweighs_parts and (is_listed or is_dominant) and not is_subset_name(labels[heaviest])
    )
    return Verdict.EXCESS if is_covering else Verdict.UNCOVERED


def _compute_sum_tolerance(total: Weights, cell_counts: Weights, unit: float) -> float:
    """Return the error allowed in a sum over all groups, if their errors are independent."""
    return float(compute_tolerance(np.asarray(total.sum()), cell_counts.sum(), unit))


def _exceeds_tolerance(residual: Weights, sums: _GroupSums, unit: float) -> bool:
    """Return whether the groups' positive residuals are more than rounding or perturbation."""
    if residual.min() >= 0:  # Noise would have both signs.
        return bool(residual.sum() > _compute_sum_tolerance(sums.total, sums.cell_counts, unit))
    # Noise cancels in the net residual, but so would a shortfall in some groups.
    uncapped_total = sums.total.clip(_MIN_UNCAPPED_UNITS * unit)
    return bool(
        residual.sum() > compute_tolerance(sums.total, sums.cell_counts, unit).sum()
        or residual.clip(0).sum() > compute_tolerance(uncapped_total, sums.cell_counts, unit).sum()
    )


def _has_subset_sum(mass: Weights, target: float, tolerance: float) -> bool:
    subset_sums = np.zeros(1)
    for weight in mass:
        subset_sums = np.append(subset_sums, subset_sums + weight)
    return bool(np.abs(subset_sums - target).min() <= tolerance)
