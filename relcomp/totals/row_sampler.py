"""The interface through which screening reads a table, and its in-memory implementation."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import map_in_threads
from relcomp.labels.column_ops import (
    Column,
    Indices,
    Mask,
    Weights,
    combine_chunks,
    decode_dictionary,
    factorize_column,
    is_dictionary,
    is_text,
    map_values,
    normalize_column,
    take_sorted_rows,
    to_chunked,
    to_mask,
)
from relcomp.lazy_imports import is_series

# The number of equal blocks of an in-memory table whose heaviest rows are sampled.
BLOCK_COUNT = 128


class RowSample(NamedTuple):
    """Some rows of a table, as label columns and weights."""

    columns: Sequence[Column]
    weights: Weights


class LabelShare(NamedTuple):
    """The fractions of a table's weight and of its rows that one label has."""

    weight_share: float
    row_share: float


class RowSampler(Protocol):
    """Read access to a weighted table. Columns are identified by index.

    Every method is deterministic, and costs at most one pass over the table.
    """

    @property
    def row_count(self) -> int:
        """The number of rows, including those of weight 0."""

    @property
    def total_weight(self) -> float: ...

    @property
    def min_weight(self) -> float:
        """The smallest weight, or an upper bound on it from a sample."""

    def read_prefix(self) -> RowSample:
        """Return the longest prefix that is cheap to read, which may be the whole table.

        It has at least `MAX_UNSCREENED_ROWS` rows, if the table does.
        """

    def read_heavy_rows(self) -> RowSample:
        """Return about 100 heavy rows, including the heaviest."""

    def read_random_rows(self) -> Sequence[Column]:
        """Return the labels of about `compute_sample_size(row_count)` pseudo-random rows."""

    def read_slice(self, label_shares: Mapping[int, float]) -> RowSample:
        """Return the rows of about `label_shares[i]` of the labels of each column `i`."""

    def measure_top_labels(self, column_indices: Sequence[int]) -> list[LabelShare]:
        """Measure the label that the heaviest row has in each of these columns."""


class InMemorySampler:
    """A `RowSampler` over Arrow or pandas columns. Its prefix is the whole table."""

    def __init__(self, columns: Sequence[Column], weights: Weights) -> None:
        self._table = RowSample([*map(normalize_column, columns)], weights)
        self.row_count = len(weights)
        block_size = -(-self.row_count // BLOCK_COUNT)
        # Block maxima take one pass, and are several times faster than a partial sort.
        starts = range(0, self.row_count, block_size)
        self._heavy_rows = np.array([i + weights[i : i + block_size].argmax() for i in starts])
        self.min_weight = float(weights[::block_size].min())

    @cached_property
    def total_weight(self) -> float:
        return float(self._table.weights.sum())

    def read_prefix(self) -> RowSample:
        return self._table

    def read_heavy_rows(self) -> RowSample:
        return self._take_rows(self._heavy_rows)

    def read_random_rows(self) -> Sequence[Column]:
        return self._take_rows(draw_rows(self.row_count)).columns

    def read_slice(self, label_shares: Mapping[int, float]) -> RowSample:
        rows = None
        for index, share in label_shares.items():
            column = self._table.columns[index]
            column = column if rows is None else take_sorted_rows(column, rows)
            selected = _select_label_share(column, share)
            rows = selected if rows is None else rows[selected]
        return self._table if rows is None else self._take_rows(rows)

    def measure_top_labels(self, column_indices: Sequence[int]) -> list[LabelShare]:
        columns, weights = self._table
        top_row = self._heavy_rows[weights[self._heavy_rows].argmax()]
        total_weight = self.total_weight

        def measure_label(index: int) -> LabelShare:
            rows = np.flatnonzero(match_row_label(columns[index], top_row))
            return LabelShare(weights[rows].sum() / total_weight, len(rows) / self.row_count)

        return map_in_threads(measure_label, column_indices, self.row_count)

    def _take_rows(self, rows: Indices) -> RowSample:
        columns, weights = self._table
        return RowSample([_take_labels(column, rows) for column in columns], weights[rows])


def compute_sample_size(row_count: int) -> int:
    """Return a size at which a sample of a dense table has rows that differ in only one column."""
    return 4 * math.isqrt(row_count)


@lru_cache(maxsize=8)
def draw_rows(row_count: int) -> Indices:
    """Draw ascending row indices with a fixed seed. The result is shared, so it is read-only."""
    size = min(compute_sample_size(row_count), row_count)
    rows = np.sort(np.random.default_rng(0).choice(row_count, size, replace=False))
    rows.flags.writeable = False
    return rows


def find_label_quantile(labels: pa.ChunkedArray, share: float) -> pa.Scalar:
    """Return the quantile of the distinct labels. Filtering on it is faster than hashing."""
    distinct = labels.unique().sort()
    return distinct[max(math.ceil(share * (len(distinct) - distinct.null_count)) - 1, 0)]


def is_sorted(codes: Indices) -> bool:
    return bool((np.diff(codes) >= 0).all())


def match_row_label(column: Column, row: int) -> Mask:
    """Return the mask of the rows that have the same label as `row`."""
    label = (labels := to_comparable(column))[row]
    return to_mask(pc.equal(labels, label) if label.is_valid else labels.is_null())


def to_comparable(column: Column) -> pa.ChunkedArray:
    """Return strings or integers that are equal exactly where the labels are."""
    if not is_series(column):
        if pa.types.is_dictionary(column.type):
            return to_chunked(combine_chunks(column.unify_dictionaries()).indices)
        if is_text(column.type) or pa.types.is_integer(column.type):
            return column
    return pa.chunked_array([factorize_column(column)[0]])


def _take_labels(column: Column, rows: Indices) -> Column:
    """Return the labels at a few ascending `rows`, without the dictionaries of the whole column."""
    return decode_dictionary(take_sorted_rows(column, rows))


def _select_label_share(column: Column, share: float) -> Indices:
    """Return the rows of about `share` of the column's labels."""
    # Text gives the same rows, whether or not a reader has dictionary-encoded it.
    dtype: pa.DataType = column.dtype if is_series(column) else column.type
    is_encoded_text = is_dictionary(column) and is_text(dtype.value_type) and not dtype.ordered
    labels: pa.ChunkedArray = column if is_encoded_text else to_comparable(column)
    sample = _take_labels(labels, sample_rows := draw_rows(len(labels)))
    codes = factorize_column(sample)[0]
    if is_sorted(codes) and (later := sample_rows[codes >= share * (codes[-1] + 1)]).any():
        # The table is sorted by this column, so the rows are a prefix.
        return np.flatnonzero(~match_row_label(labels[: later[0] + 1], later[0]))
    bound = find_label_quantile(sample, share)
    if not bound.is_valid:
        return np.flatnonzero(to_mask(labels.is_null()))
    return np.flatnonzero(to_mask(map_values(lambda values: pc.less_equal(values, bound), labels)))
