"""Random numbers for a balanced sample: systematic sampling at every stage.

The m records with the same conditioning codes get m equally spaced numbers, modulo `DRAW_RANGE`,
from a random start (Madow 1949, "On the theory of systematic sampling, II"). Each number is uniform
given its record, so each record has the model's distribution. Each row of the stage's table is
drawn within 1 of its expected count.

The assignment of numbers to records matters if a later stage reads the new variables together with
other columns, the record's *context*. So the records are sorted by context and then permuted by
Fibonacci hashing, which spreads any consecutive run of them over the whole range.
"""

from collections.abc import Container, Sequence
from string.templatelib import Template

import numpy as np

from relcomp.arrays import IntArray, factorize_rows
from relcomp.arrays.random_numbers import compute_draws
from relcomp.arrays.row_sorting import argsort_rows
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.inverse_transform import DRAW_RANGE
from relcomp.sampling.sampling_stages import Stage
from relcomp.sql.random_numbers import build_draw_sql
from relcomp.sql.steps import Step
from relcomp.sql.syntax import build_window_sql

# Up to this size, the Fibonacci hashes of the ranks are distinct and their products fit in 63 bits.
MAX_BALANCED_SAMPLE_SIZE = 10**9
FIBONACCI_MODULUS, FIBONACCI_MULTIPLIER = 2**32, 2_654_435_769
# Further sort keys would only order runs that are too short to matter.
MAX_CONTEXT_COLUMNS = 8


def select_context(stages: Sequence[Stage], available: Container[Variable]) -> list[Variable]:
    """Return the `available` variables that the later `stages` read, and the first does not."""
    read_later = dict.fromkeys(v for stage in stages[1:] for v in stage.given if v in available)
    return [v for v in read_later if v not in stages[0].given][:MAX_CONTEXT_COLUMNS]


def build_systematic_draws_sql(
    records: Step,
    given: Sequence[str],
    context: Sequence[str],
    index_column: str,
    seed: int,
    stage_index: int,
) -> Template:
    """Return a SELECT of `records` with their random numbers in the column `u0`.

    `given`, `context` and `index_column` name columns of `records`.
    """
    source, stream_name = t"{records}", f"even {stage_index}"
    order = [build_draw_sql(seed, f"{stream_name} order", [index_column]), index_column]
    if context:
        rank = t"row_number() {build_window_sql(given, [*context, *order])}"
        rank_hash = t"(CAST({rank} AS BIGINT) * {FIBONACCI_MULTIPLIER}) % {FIBONACCI_MODULUS}"
        source = t"(SELECT *, {rank_hash} AS rank_hash FROM {records}) AS ranked"
        order = ["rank_hash"]
    spacing = t"({DRAW_RANGE} // count(*) {build_window_sql(given)})"
    start = build_draw_sql(seed, f"{stream_name} start", given)
    index = t"(row_number() {build_window_sql(given, order)} - 1)"
    return t"SELECT *,\n    ({index} * {spacing} + {start}) % {DRAW_RANGE} AS u0\n  FROM {source}"


def compute_systematic_draws(
    size: int, given: Sequence[IntArray], context: Sequence[IntArray], seed: int, stage_index: int
) -> IntArray:
    """Return the numbers of `build_systematic_draws_sql` for `size` records, from their codes."""
    stream_name, indices = f"even {stage_index}", np.arange(size)
    groups = factorize_rows(given, size, by_first_row=False)
    counts = np.bincount(groups.group_ids)
    # In any order that starts with the groups, this is each record's rank within its group.
    ranks = indices - (np.cumsum(counts) - counts).repeat(counts)
    keys = compute_draws(seed, f"{stream_name} order", [indices])
    order = argsort_rows([groups.group_ids, *context, keys >> 31, keys & (2**31 - 1)])
    if context:
        rank_hashes = (ranks + 1) * FIBONACCI_MULTIPLIER % FIBONACCI_MODULUS
        order = order.take(argsort_rows([groups.group_ids.take(order), rank_hashes]))
    rows = groups.find_representatives()
    starts = compute_draws(seed, f"{stream_name} start", [codes[rows] for codes in given])
    draws = np.empty(size, np.int64)
    draws[order] = ranks * (DRAW_RANGE // counts).repeat(counts) + starts.repeat(counts)
    draws &= DRAW_RANGE - 1
    return draws
