"""The mapping between survey records and the rows that the solver weights."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from relcomp.arrays import FloatArray, Grouping, Mask, factorize_rows, sum_by_cell
from relcomp.arrays.cluster_arrays import CellIndex

# The sample that decides whether records are merged expects this many duplicates at break-even.
SAMPLE_DUPLICATES = 32


class RecordRows:
    """Records with a cell in each of `margins`. If `may_merge`, equal records may form one row.

    `zeroed_cells` has the index of a margin and the cells in it whose rows get no weight.

    Attributes:
        margins: The cell of each row in each margin.
    """

    def __init__(
        self,
        margins: Sequence[CellIndex],
        zeroed_cells: Iterable[tuple[int, Mask]],
        *,
        may_merge: bool,
    ) -> None:
        self._grouping = _merge_records(margins) if may_merge else None
        if self._grouping:
            representatives = self._grouping.find_representatives()
            margins = [CellIndex(cells.take(representatives), count) for cells, count in margins]
        self.margins = margins
        is_zeroed = np.zeros(len(margins[0].cells), bool)
        for index, is_zeroed_cell in zeroed_cells:
            if is_zeroed_cell.any():
                is_zeroed |= is_zeroed_cell.take(margins[index].cells)
        self._zeroed_rows = np.flatnonzero(is_zeroed)

    def sum_weights(self, weights: FloatArray) -> FloatArray:
        """Return each row's sum of the records' `weights`, which may be `weights` itself."""
        rows = self._grouping
        return sum_by_cell(rows.group_ids, weights, rows.group_count) if rows else weights

    def compute_shares(self, row_weights: FloatArray, total: float) -> FloatArray:
        """Return the solver's starting weights: shares of `total`, and 0 in the zeroed rows."""
        shares = row_weights / total
        shares[self._zeroed_rows] = 0
        return shares

    def apply_ratios(self, start: FloatArray, ratios: FloatArray) -> FloatArray:
        """Return the records' weights, given their `start` and the rows' `ratios`."""
        # The ratio of a row with weight 0 is unconstrained, and may be infinite.
        ratios = np.minimum(ratios, np.finfo(float).max)
        ratios[self._zeroed_rows] = 0
        ratios = ratios.take(self._grouping.group_ids) if self._grouping else ratios
        return np.multiply(ratios, start, out=ratios)


def _merge_records(margins: Sequence[CellIndex]) -> Grouping | None:
    """Group the records that have the same cells, or return None if that would not halve them.

    If each of n records has one duplicate, a sample of s has about s² / 2n duplicates.
    """
    (columns, sizes), record_count = zip(*margins, strict=True), len(margins[0].cells)
    sample_size = min(record_count, math.isqrt(2 * record_count * SAMPLE_DUPLICATES))
    sample = np.random.default_rng(0).choice(record_count, sample_size, replace=False)
    sampled = factorize_rows((codes.take(sample) for codes in columns), sample_size, sizes)
    if sample_size - sampled.group_count < sample_size**2 // (2 * record_count):
        return None
    return factorize_rows(columns, record_count, sizes, by_first_row=False)
