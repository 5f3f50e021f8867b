"""Classify a source's weights as conditional probabilities, counts or survey weights.

Survey weights are summarized by the effective sample size (Σw)² / Σw² of L. Kish (1965), "Survey
Sampling", Wiley.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import factorize_rows
from relcomp.engine.table_loading import LoadedTable, Weights
from relcomp.errors import InputError, build_unknown_name_error
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.column_ops import count_codes
from relcomp.labels.domain import iter_blocks
from relcomp.labels.encoding import EncodedColumn
from relcomp.learning.sample_size import are_integers
from relcomp.model.failure_report import format_label
from relcomp.model.term_metadata import RecordWeight
from relcomp.networks.dense_network import find_invalid_sum
from relcomp.optimizer.cardinality import SPARSE_CELLS_PER_ROW

# A table that is stacked from a few batches repeats its configurations less often than this.
MIN_RECORD_REPEATS = 4
# Counts that leave cells empty by chance have at least this share of 1s. Survey weights have less.
MIN_SINGLETON_SHARE = 0.01
# A source with fewer rows is treated as a table of counts.
MIN_RECORD_COUNT = 100


def check_conditional_weights(
    name: str, columns: Mapping[str, EncodedColumn], weights: Weights, given: Sequence[str]
) -> None:
    """Raise unless the weights sum to 1 for each configuration of `given` that occurs."""
    for variable in given:
        if not isinstance(variable, str) or variable not in columns:
            raise build_unknown_name_error("variable", variable, list(columns), name)
    check_variable_names(given)
    if len(given) == len(columns):
        raise InputError(
            f"`given` names every variable of {name}: {list(given)}.",
            "Leave out the dependent variable.",
        )
    groups = factorize_rows([columns[variable].codes for variable in given], len(weights)).group_ids
    if violation := find_invalid_sum(weights, groups.astype(np.int64, copy=False)):
        row = int(np.argmax(groups == violation[0]))
        labels = {v: columns[v].domain.get_label(int(columns[v].codes[row])) for v in given}
        condition = ", ".join(f"{v} = {format_label(label)}" for v, label in labels.items())
        dependents = ", ".join(repr(variable) for variable in columns if variable not in given)
        raise InputError(
            f"In {name}, the probabilities of {dependents}{condition and ' given '}{condition} "
            f"{violation[1]}.",
            "Correct them. If they are counts or percentages, load the table without `given`, and "
            f"call .conditional({dependents}, given={list(given)}) on it.",
        )


class WeightProfile(NamedTuple):
    """The statistics that distinguish weighted records from cells.

    `singleton_count` counts the weights of 1. `effective_weight` is Kish's weight of one effective
    record, Σw² / Σw. `label_frequencies` lazily yields each column's label count, and the minimum
    and maximum row count of its labels.
    """

    is_integral: bool
    singleton_count: int
    effective_weight: float
    label_frequencies: Iterable[tuple[int, int, int]]


def compute_weight_profile(
    columns: Mapping[str, EncodedColumn], weights: Weights, total: float
) -> WeightProfile:
    frequencies = (count_codes(codes, domain.size) for domain, codes in columns.values())
    parts = [weights[block] for block in iter_blocks(len(weights))]
    return WeightProfile(
        all(map(are_integers, parts)),
        sum(int(np.count_nonzero(part == 1)) for part in parts),
        sum(float(np.einsum("i,i", part / total, part)) for part in parts),
        ((int(np.count_nonzero(n)), int(n[n > 0].min()), int(n.max())) for n in frequencies),
    )


def estimate_record_weight(
    loaded: LoadedTable,
    row_count: int,
    compute_profile: Callable[[], WeightProfile],
    *,
    has_all_columns: bool,
) -> RecordWeight | None:
    """Return the weight of one effective record, or None if the rows are cells of a table.

    `row_count` counts the positive weights. A table lists each configuration once, unless columns
    were omitted, and is dense. Records repeat, or are sparse. Some tables of counts or
    probabilities do so too, but they are a balanced design, or have many counts of 1.
    """
    table, total = loaded
    cell_count = math.prod(column.domain.size for column in table.columns)
    if row_count == table.row_count and cell_count <= SPARSE_CELLS_PER_ROW * row_count:
        return None
    is_integral, singleton_count, effective_weight, frequencies = compute_profile()
    if is_integral or math.isclose(total, 1):
        has_repeats = has_all_columns and row_count > MIN_RECORD_REPEATS * table.row_count
        if (
            singleton_count >= MIN_SINGLETON_SHARE * row_count
            or not (has_repeats or (is_integral and row_count >= MIN_RECORD_COUNT))
            or _is_balanced_design(frequencies)  # last, since it counts every column's labels
        ):
            return None
        return RecordWeight(effective_weight, is_doubtful=not has_repeats)
    return RecordWeight(effective_weight)


def _is_balanced_design(frequencies: Iterable[tuple[int, int, int]]) -> bool:
    """Return whether at least half of the columns have equally frequent labels."""
    is_uniform = [
        min_rows == max_rows
        for label_count, min_rows, max_rows in frequencies
        if max_rows > 1 and label_count > 1
    ]
    return 2 * sum(is_uniform) >= len(is_uniform)
