"""Find a code that occurs twice with the same weights, as a city does that is listed again.

The verdict needs only a histogram of the labels, which NumPy or SQL computes.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import factorize_rows
from relcomp.labels.column_ops import Indices, Mask, Weights

# A label's distinct weights must add up to this many units. Smaller ones are often equal by chance.
MIN_REPEATED_UNITS = 20
# In a repeated label, each positive weight occurs a multiple of one of these numbers of times.
COPY_COUNTS = 2, 3


class LabelClass(NamedTuple):
    """The labels that have `row_count` rows. `repeated_count` of them are repeated."""

    row_count: int
    label_count: int
    repeated_count: int
    example: Any = None  # one of the latter


def is_code_column(numbers: Iterable[object]) -> bool:
    """Return whether `numbers` are integers with one digit count, as codes are unlike counts."""
    texts = [str(number) for number in numbers if number is not None]
    return all(map(str.isdigit, texts)) and len({*map(len, texts)}) == 1


def select_duplicate_classes(histogram: Sequence[LabelClass]) -> list[LabelClass]:
    """Return the classes whose repeated labels are duplicates.

    Their row count is a multiple of the median. If most longer labels are not repeated, they are
    crossed with another variable, and equal weights are chance.
    """
    classes = sorted(histogram)
    label_counts = np.cumsum([c.label_count for c in classes])
    median = classes[label_counts.searchsorted(label_counts[-1] / 2)].row_count
    longer = [c for c in classes if c.row_count >= 2 * median]
    duplicates = [c for c in longer if c.repeated_count and not c.row_count % median]
    is_chance = 2 * sum(c.repeated_count for c in duplicates) < sum(c.label_count for c in longer)
    return [] if is_chance else duplicates


def match_repeated_rows(codes: Indices, weights: Weights, unit: float) -> tuple[Mask, Mask]:
    """Return the rows of the duplicate codes, and those among them where a weight first occurs."""
    row_counts = np.bincount(codes)
    if row_counts.max() < 2 * row_counts[row_counts > 0].min():
        return np.zeros(len(codes), np.bool_), np.zeros(len(codes), np.bool_)
    cells = factorize_rows((codes, np.unique(weights, return_inverse=True)[1]), len(codes))
    first_rows, occurrences = cells.find_first_rows(), np.bincount(cells.group_ids)
    cell_codes, cell_weights = codes[first_rows], weights[first_rows]
    is_repeated = np.bincount(cell_codes, cell_weights) >= MIN_REPEATED_UNITS * unit
    is_repeated &= np.any(
        [np.bincount(cell_codes, occurrences % n * cell_weights) == 0 for n in COPY_COUNTS], axis=0
    )
    label_counts, repeated_counts = np.bincount(row_counts), np.bincount(row_counts, is_repeated)
    histogram = [
        LabelClass(n, int(label_counts[n]), int(repeated_counts[n]))
        for n in np.unique(row_counts[row_counts > 0]).tolist()
    ]
    duplicate_counts = [c.row_count for c in select_duplicate_classes(histogram)]
    is_duplicate = (is_repeated & np.isin(row_counts, duplicate_counts))[codes]
    return is_duplicate, is_duplicate & (first_rows[cells.group_ids] == np.arange(len(codes)))
