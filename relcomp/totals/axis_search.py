"""The full search for totals: along each variable of a table, and along its rows and columns."""

import math
from collections.abc import Callable, Iterator, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from relcomp.arrays import Grouping, factorize_rows
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import (
    Column,
    Indices,
    Mask,
    Weights,
    factorize_column,
    normalize_column,
    take_sorted_rows,
    to_list,
)
from relcomp.totals.hierarchies import (
    MAX_UNORDERED_LABELS,
    find_sums_by_regression,
    is_level_share,
    may_contain_sums,
)
from relcomp.totals.name_hints import (
    CODE_BITS,
    EXACT_NAME_BITS,
    GENERIC_NAME_BITS,
    compute_name_hints,
)
from relcomp.totals.sum_evidence import SUM_TOLERANCE, WeightMatrix, estimate_unit
from relcomp.totals.sum_selection import find_paired_labels, find_total_labels

_MAX_MATRIX_CELLS = 2_000_000
_MAX_HINTED_LABELS = 256  # the heaviest labels of a column, whose names are checked
_PREFILTER_BITS = 5  # The groups may raise this evidence to `REQUIRED_BITS`.
MIN_DENSITY = 0.25  # Published tables have at least this share of their possible cells.
_SHUFFLED_STEP_SHARE = 0.4  # In a shuffled table, half of the steps between labels descend.
MIN_TOTAL_WEIGHT_RATIO = 1.5  # A total's rows outweigh others; a frequent answer's do not.
# Within its tolerance, a sum of several labels has at least this multiple of the lightest's weight.
_MIN_SUM_RATIO = 1.7


class DetectedTotals(NamedTuple):
    """The rows of the totals on one axis.

    If `problem` is set, the other rows do not add up, and dropping `overlapping` too may fix that.
    """

    rows: Mask
    problem: str | None
    overlapping: Mask


class _EncodedColumn(NamedTuple):
    codes: Indices
    hints: Weights  # for each code
    labels: Column


def find_totals(
    columns: Sequence[Column],
    weights: Weights,
    height: int | None = None,
    parse_cells: Callable[[Column], Column] | None = None,
) -> Iterator[DetectedTotals]:
    """Yield the totals among the rows, one axis at a time.

    `weights` is a vector, or a matrix with one layer for each weight column, such as a year.
    `height` is the row count of the crosstab that `columns` unpivot. `parse_cells` converts the
    cells of a grid to labels.
    """
    # Squares of huge weights would overflow.
    layers = np.atleast_2d(weights / weights.max() if weights.max() > 2.0**400 else weights)
    weights, unit, row_count = layers.sum(axis=0), estimate_unit(layers), layers.shape[1]
    encoded = [
        _encode_column((parse_cells or normalize_column)(column), weights) for column in columns
    ]
    if parse_cells or len(encoded) > 1:  # In a DataFrame of one column, a blank is a missing value.
        _hint_blank_totals(encoded, weights, height or row_count)
    hinted = [column for column in encoded if column.hints.any()]
    if not hinted and abs(weights.sum() - 1) < SUM_TOLERANCE:
        return  # Weights that sum to 1 are probabilities, which have no totals.
    axes, row_codes, column_codes = _build_axes(
        [column.codes for column in encoded], row_count, height or row_count
    )
    is_active, lacks_parts = np.ones(row_count, np.bool_), np.zeros(row_count, np.bool_)
    axis_count = len(axes)  # An axis with totals is appended, to be searched again without hints.
    for axis_index, (codes, groups) in enumerate(axes):
        hints = _collect_hints(hinted if axis_index < axis_count else (), codes)
        is_suspect = (
            len(axes) > axis_count or lacks_parts.any() or (hints[hints > 0] != CODE_BITS).any()
        )
        if not (is_suspect or _passes_prefilter(codes, groups, layers, unit)):
            continue
        if not (rows := _find_comparable_rows(codes, groups, is_active)).any():
            continue
        if codes is row_codes or codes is column_codes:
            hints[codes[lacks_parts]] = GENERIC_NAME_BITS
        else:
            order = _infer_label_order(codes, groups)
            codes, hints = np.argsort(order)[codes], hints[order]
        sums = find_total_labels(
            _build_matrix(codes[rows], groups[rows], layers[:, rows], hints, unit)
        )
        if sums.labels:
            is_total = np.isin(codes, sums.labels)
            # In sparse records, a few groups match by chance while most have no parts to compare.
            is_sparse = weights[is_total & rows].sum() < MIN_DENSITY * weights[is_total].sum()
            if is_sparse and not is_suspect:
                continue
            if not sums.problem:  # A spreadsheet's sum may itself have counted a total.
                axes.append((codes, groups))
            lacks_parts = (
                (lacks_parts | is_total) & is_active & ~(is_total & (rows | (weights == 0)))
            )
            is_active &= ~is_total | lacks_parts
            yield DetectedTotals(is_total, sums.problem, np.isin(codes, [*sums.overlapping]))
    has_totals = len(axes) > axis_count
    for codes, _ in axes[:axis_count] if has_totals else ():
        mass = np.bincount(codes, weights * is_active).astype(float)
        if len(duplicates := find_paired_labels(mass, unit, row_count)):
            is_total = np.isin(codes, duplicates)
            yield DetectedTotals(
                is_total, "each equals another label, which may be its only part", is_total
            )
    if (lacks_parts := lacks_parts & is_active).any():
        yield DetectedTotals(lacks_parts, "some totals have no parts in the table", lacks_parts)


def _find_comparable_rows(codes: Indices, groups: Indices, is_active: Mask) -> Mask:
    """Return the active rows whose group has several labels, so that there is a sum to check."""
    active_codes, active_groups = codes[is_active], groups[is_active]
    last_codes = np.zeros(len(codes), dtype=np.intp)
    last_codes[active_groups] = active_codes
    differs = active_codes != last_codes[active_groups]
    return is_active & (np.bincount(active_groups, differs, len(codes)) > 0)[groups]


def _encode_column(column: Column, weights: Weights) -> _EncodedColumn:
    """Factorize a column, and compute the name hints of its heaviest labels."""
    codes, labels = factorize_column(column)
    if len(labels) <= _MAX_HINTED_LABELS:
        return _EncodedColumn(codes, compute_name_hints(to_list(labels)), labels)
    hints = np.zeros(len(labels))
    heaviest = np.sort(
        np.argpartition(-np.bincount(codes, weights), _MAX_HINTED_LABELS)[:_MAX_HINTED_LABELS]
    )
    hints[heaviest] = compute_name_hints(to_list(take_sorted_rows(labels, heaviest)))
    return _EncodedColumn(codes, hints, labels)


def _hint_blank_totals(columns: Sequence[_EncodedColumn], weights: Weights, height: int) -> None:
    """Treat blank labels as "Total" if an all-blank row has a grand total's share of the weight.

    A spreadsheet's sum and SQL's ROLLUP produce such a row.
    """
    row_weights = weights.reshape(-1, height).sum(axis=0)
    heaviest_row, total = row_weights.argmax(), row_weights.sum()
    is_share = (
        height > 2
        and total
        and is_level_share(row_weights[heaviest_row] / total)
        and abs(total - 1) > SUM_TOLERANCE
    )
    if is_share and np.count_nonzero(row_weights == row_weights[heaviest_row]) == 1:
        stubs = [column for column in columns if column.codes[:height].any()]
        labels = [to_list(column.labels[column.codes[heaviest_row] :][:1])[0] for column in stubs]
        if not any(map(to_canonical_string, labels)):
            for column in stubs:
                column.hints[column.codes[heaviest_row]] = EXACT_NAME_BITS


def find_crossed_columns(
    columns: Sequence[Indices], max_labels: int
) -> tuple[dict[int, Indices], int]:
    """Return each variable's column index with its rows' group codes, and the cell count.

    A variable is a column of at most `max_labels` labels that is crossed with the other variables,
    which excludes ids, measures and synonyms. A group is a combination of the other variables.
    """
    row_count, label_counts = len(columns[0]), [int(codes.max()) + 1 for codes in columns]
    groupings: dict[tuple[int, ...], Grouping] = {
        (key,): Grouping(*pair) for key, pair in enumerate(zip(columns, label_counts, strict=True))
    }
    groupings[()] = Grouping(np.zeros(row_count, np.intp), 1)

    def group_rows(*keys: int) -> Grouping:
        if keys not in groupings:
            group_ids, group_count = group_rows(*keys[:-1])
            groupings[keys] = factorize_rows(
                (group_ids, columns[keys[-1]]), row_count, (group_count, label_counts[keys[-1]])
            )
        return groupings[keys]

    def count_groups(*keys: int) -> int:
        if keys in groupings:
            return groupings[keys].group_count
        # Sorting is several times faster than numbering the groups.
        cells = group_rows(*keys[:-1]).group_ids * label_counts[keys[-1]] + columns[keys[-1]]
        cells.sort()
        return 1 + int(np.count_nonzero(cells[1:] != cells[:-1]))

    def group_by_others(key: int) -> Grouping:
        return group_rows(*(other for other in keys if other != key))

    keys, cell_count = list[int](), 1
    for key, label_count in enumerate(label_counts):
        is_candidate = 1 < label_count <= max_labels and cell_count < row_count
        if is_candidate and (count := count_groups(*keys, key)) > cell_count:
            keys, cell_count = [*keys, key], count
    for key in keys[-2::-1]:
        if group_by_others(key).group_count == cell_count:
            keys.remove(key)
    groups = {key: np.asarray(group_by_others(key).group_ids, np.intp) for key in keys}
    return groups, cell_count


def _build_axes(
    columns: list[Indices], row_count: int, height: int
) -> tuple[list[tuple[Indices, Indices]], Indices, Indices]:
    """Return (codes, group codes) for each axis, and each cell's row index and column index."""
    column_codes, row_codes = np.divmod(np.arange(row_count), height)
    groups, cell_count = find_crossed_columns(
        columns := [*columns, row_codes, column_codes], 2 * row_count // 3
    )
    axes = [(columns[key], others) for key, others in groups.items()]
    # If the labels do not form a full grid, a single row or column may be a total.
    if not math.prod(int(codes.max()) + 1 for codes, _ in axes) == row_count == cell_count:
        axes += [(row_codes, column_codes), (column_codes, row_codes)][: 1 + (height < row_count)]
    return axes, row_codes, column_codes


def _infer_label_order(codes: Indices, groups: Indices) -> Indices:
    """Sort the labels topologically by their order within groups, each of which may lack some."""
    rows, labels = np.argsort(groups, kind="stable"), np.arange(codes.max() + 1)
    steps = np.column_stack([codes[rows[:-1]], codes[rows[1:]]])[np.diff(groups[rows]) == 0]
    if not 0 < np.count_nonzero(steps[:, 0] > steps[:, 1]) < _SHUFFLED_STEP_SHARE * len(steps):
        return labels
    sorter = TopologicalSorter(dict.fromkeys(labels.tolist(), ()))
    steps = steps[factorize_rows(steps.T, len(steps)).find_first_rows()]
    for before, after in set(map(tuple, steps.tolist())):
        sorter.add(after, before)
    try:
        return np.array([*sorter.static_order()])
    except CycleError:
        return labels


def _collect_hints(columns: Sequence[_EncodedColumn], codes: Indices) -> Weights:
    """Return each label's strongest name hint, from any column that identifies the label."""
    hints = np.zeros(codes.max() + 1)
    for column in columns:
        column_codes = np.zeros(len(hints), dtype=np.intp)
        column_codes[codes] = column.codes
        if np.array_equal(column_codes[codes], column.codes):
            is_unique = np.bincount(column_codes)[column_codes] == 1
            is_identifying = is_unique | (2 * len(column.hints) > len(hints) + 1)
            hints = np.maximum(hints, column.hints[column_codes] * is_identifying)
    return hints


def _pivot_weights(codes: Indices, groups: Indices, layers: Weights, height: int) -> Weights:
    """Sum the weights into a matrix with a row for each label and a column for each group."""
    indices, size = groups * height + codes, (groups.max() + 1) * height
    return np.array([np.bincount(indices, w, size) for w in layers], float).reshape(-1, height).T


def _build_matrix(
    codes: Indices, groups: Indices, layers: Weights, hints: Weights, unit: float
) -> WeightMatrix:
    height, width = len(hints), int(groups.max()) + 1
    if height * width > _MAX_MATRIX_CELLS:  # Retain only the heaviest groups.
        groups = np.argsort(np.argsort(-np.bincount(groups, layers[0])))[groups]
        is_retained = groups < (width := max(_MAX_MATRIX_CELLS // height, 1))
        codes, groups, layers = codes[is_retained], groups[is_retained], layers[:, is_retained]
    cells = _pivot_weights(codes, groups, layers, height)
    has_zero = np.concatenate([np.bincount(groups, weights == 0) > 0 for weights in layers])
    mass, sums = cells.sum(axis=1), cells.sum(axis=0)
    if hints.any():
        row_counts = np.bincount(codes, minlength=height)
        grid_size = np.count_nonzero(row_counts) * np.count_nonzero(np.bincount(groups))
        is_sparse = 2 * len(codes) < grid_size
        if is_sparse or np.bincount(groups * height + codes).max() > 1:  # These may be records.
            hints = hints * (
                mass * (row_counts.sum() - row_counts)
                >= MIN_TOTAL_WEIGHT_RATIO * (mass.sum() - mass) * row_counts
            )
    sums, is_percent_total = sums[sums > 0], (cells[:, sums > 0] == 100).all(axis=1)
    is_normalized = any(
        (np.abs(x - 1) < SUM_TOLERANCE).all() for x in (sums.sum(), sums, sums / 100)
    )
    return WeightMatrix(
        cells, mass, np.maximum(hints, CODE_BITS * is_percent_total), has_zero, unit, is_normalized
    )


def _is_full_grid(codes: Indices, groups: Indices) -> bool:
    """Return whether every group has every label, so that a sum must hold between the marginals."""
    height = int(codes.max()) + 1
    size = height * (int(groups.max()) + 1)
    return size <= len(codes) and bool(np.bincount(groups * height + codes, minlength=size).all())


def _passes_prefilter(codes: Indices, groups: Indices, layers: Weights, unit: float) -> bool:
    """Return whether the axis may have a sum. This rejects nearly all axes without totals."""
    if has_zeros := not layers.all():  # Sums hold only where nothing is suppressed.
        is_full = (np.bincount(groups, ~layers.all(axis=0)) == 0)[groups]
        layers = layers * is_full if is_full.any() else layers
    mass = np.bincount(codes, layers.sum(axis=0)).astype(float)
    if not has_zeros and mass.max() < _MIN_SUM_RATIO * mass.min() and _is_full_grid(codes, groups):
        return False
    if may_contain_sums(mass, unit, layers.size / len(mass), _PREFILTER_BITS):
        return True
    label_count, width = int(np.count_nonzero(mass)), len(layers) * (int(groups.max()) + 1)
    if not 3 < label_count <= min(MAX_UNORDERED_LABELS, width, layers.size / width / MIN_DENSITY):
        return False
    # Merging groups preserves sums, and three groups for each label suffice.
    cells = _pivot_weights(codes, groups % (3 * len(mass)), layers, len(mass))
    return any(find_sums_by_regression(cells, np.flatnonzero(mass), min_part_count=2))
