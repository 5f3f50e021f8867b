"""The stages of a sample in arrays, which give the same records as their SQL.

A stage's table becomes a dense guide table, with an axis for its conditioning codes and one for
the leading bits of the random number. Most slots lie within the interval of one row, and hold that
row's codes. Only a draw in any other slot needs a binary search.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from relcomp.arrays import IntArray, fetch_factor_arrays, is_dense, ravel_codes, sum_by_cell
from relcomp.arrays.random_numbers import (
    DrawStream,
    Hashes,
    complete_draws,
    has_matching_hash,
    hash_keys,
    to_partial_draws,
)
from relcomp.arrays.row_sorting import argsort_rows
from relcomp.arrays.strategy import can_use_arrays, record_strategy
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.progress import show_progress
from relcomp.engine.thread_pool import parallel_map
from relcomp.labels.domain import Domain, iter_blocks
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.sampling_stages import Stage
from relcomp.sampling.systematic_sampling import compute_systematic_draws, select_context
from relcomp.sql.operators import get_weight_bounds, normalize_factor
from relcomp.sql.random_numbers import DRAW_BITS
from relcomp.sql.steps import StoredTable

# With this many slots for each row, at most one draw in as many needs a search.
SLOTS_PER_ROW = 256
# More slots would leave the CPU cache. Only a table with many rows gets them, 4 for each row.
MAX_CACHED_SLOTS, MIN_SLOTS_PER_ROW = 2**18, 4
# The peak memory of building a guide table, for each row and each of its columns.
BYTES_PER_ROW, BYTES_PER_CODE = 120, 40
# The slot does not determine the row.
AMBIGUOUS = -1

type StageDomains = Mapping[Variable, Domain]


def can_sample_in_arrays(
    engine: Engine, stages: Sequence[Stage], domains: StageDomains, balanced_size: int
) -> bool:
    """Return whether all `stages` have dense conditioning codes, and fit in memory together.

    The `balanced_size` records of a balanced sample must fit in memory too.
    """
    record_bytes = BYTES_PER_ROW + sum(get_code_dtype(d).itemsize for d in domains.values())
    byte_count = balanced_size * record_bytes + sum(
        stage.table.step.max_rows * (BYTES_PER_ROW + BYTES_PER_CODE * len(stage.table.scope))
        for stage in stages
    )
    return (
        can_use_arrays(engine)
        and byte_count <= engine.backend.memory_limit / 4
        and not any(domain.is_in_database for domain in domains.values())
        and all(
            is_dense((domains[v].size for v in stage.given), stage.table.step.max_rows)
            for stage in stages
        )
        and has_matching_hash(engine)
    )


class GuideTable:
    """One stage, whose slots are indexed by its conditioning codes and then by a draw's bits."""

    def __init__(
        self, engine: Engine, stage: Stage, domains: StageDomains, record_count: int
    ) -> None:
        self.given, self.drawn = stage.given, stage.drawn
        self._sizes = [domains[variable].size for variable in self.given]
        table = stage.table
        if get_weight_bounds(table).logarithmic:
            table = normalize_factor(table, self.given)
        rows = fetch_factor_arrays(engine, table, domains)
        rows = rows.filter_rows(rows.weights > 0)
        cells = ravel_codes([rows.codes[v] for v in self.given], self._sizes, len(rows.weights))
        order = argsort_rows([cells, *(rows.codes[v] for v in self.drawn)])
        cells, weights = cells[order].astype(np.int64), rows.weights[order]
        self._row_codes = [
            rows.codes[v][order].astype(get_code_dtype(domains[v])) for v in self.drawn
        ]

        cell_count = math.prod(self._sizes)
        shares = weights / sum_by_cell(cells, weights, cell_count)[cells]
        spans = (shares * 2.0**DRAW_BITS).astype(np.uint64)
        # The running sum wraps around, but its differences within a cell are exact.
        lows = np.cumsum(spans) - spans
        lows = np.minimum(lows - lows[cells.searchsorted(cells)], 2**DRAW_BITS - 1).view(np.int64)
        # Complex numbers sort by their real part first.
        self._search_keys = cells + 1j * lows

        slot_count = max(
            min(SLOTS_PER_ROW * len(cells), MAX_CACHED_SLOTS), MIN_SLOTS_PER_ROW * len(cells)
        )
        self._slot_bits = max((min(slot_count, record_count) // cell_count).bit_length() - 1, 0)
        shift = DRAW_BITS - self._slot_bits
        first_slots = (cells << self._slot_bits) + (lows >> shift)
        lengths = np.diff(first_slots, append=cell_count << self._slot_bits)
        # No record has the conditioning codes of the slots before the first row.
        lengths[:1] += first_slots[:1]
        self._slot_codes = [codes.repeat(lengths) for codes in self._row_codes]
        self._slot_codes[0][first_slots[lows & (2**shift - 1) != 0]] = AMBIGUOUS

    def draw_codes(
        self, codes: Mapping[Variable, IntArray], draws: Hashes, slots: IntArray
    ) -> None:
        """Write the `codes` of the drawn variables, from those of the given ones.

        `draws` are partial draws, and `slots` is a buffer of int64.
        """
        np.right_shift(draws, 64 - self._slot_bits, out=slots.view(np.uint64))
        if self.given:
            # Narrow integers are faster to multiply.
            first, *others = (codes[variable] for variable in self.given)
            offsets = first.astype(np.min_scalar_type(-len(self._slot_codes[0]) - 1))
            for column, size in zip(others, self._sizes[1:], strict=True):
                offsets *= size
                offsets += column
            offsets *= 2**self._slot_bits
            slots += offsets
        for variable, slot_codes in zip(self.drawn, self._slot_codes, strict=True):
            slot_codes.take(slots, out=codes[variable], mode="wrap")
        if len(ambiguous := (codes[self.drawn[0]] == AMBIGUOUS).nonzero()[0]):
            # As a double, a draw must not be rounded up to the end of the range.
            exact_draws = complete_draws(draws[ambiguous]) & -(2 ** (DRAW_BITS - 53))
            keys = (slots[ambiguous] >> self._slot_bits) + 1j * exact_draws
            rows = self._search_keys.searchsorted(keys, "right") - 1
            for variable, row_codes in zip(self.drawn, self._row_codes, strict=True):
                codes[variable][ambiguous] = row_codes[rows]


def get_code_dtype(domain: Domain) -> np.dtype[np.signedinteger]:
    """Return the type of pandas' categorical codes for `domain`."""
    return np.min_scalar_type(-domain.size - 2)


def build_guide_tables(
    engine: Engine, stages: Sequence[Stage], domains: StageDomains, record_count: int
) -> list[GuideTable]:
    record_strategy("sample", "arrays")
    with engine.lock_backend():
        # A stage's table is built from those of the later stages.
        steps = [stage.table.step for stage in reversed(stages)]
        engine.cache_steps(*(step for step in steps if not isinstance(step, StoredTable)))
        return [GuideTable(engine, stage, domains, record_count) for stage in stages]


def draw_balanced_records(
    engine: Engine, stages: Sequence[Stage], domains: StageDomains, size: int, seed: int
) -> dict[Variable, IntArray]:
    """Return the codes of a balanced sample of `size` records from the sorted `stages`."""
    codes: dict[Variable, IntArray] = {}
    with show_progress("Sampling", len(stages)) as progress_bar:
        for index, table in enumerate(build_guide_tables(engine, stages, domains, size)):
            given = [codes[v] for v in table.given]
            context = [codes[v] for v in select_context(stages[index:], codes)]
            draws = compute_systematic_draws(size, given, context, seed, index)
            codes |= {v: np.empty(size, get_code_dtype(domains[v])) for v in table.drawn}
            table.draw_codes(codes, to_partial_draws(draws), draws)
            progress_bar.update()
    return codes


class ArraySampler:
    """Draws topologically sorted `stages`, each with the random numbers of its stream."""

    def __init__(
        self,
        engine: Engine,
        stages: Mapping[DrawStream, Stage],
        domains: StageDomains,
        record_count: int,
    ) -> None:
        self._domains, self._thread_count = domains, engine.backend.thread_count
        tables = build_guide_tables(engine, list(stages.values()), domains, record_count)
        self._tables = dict(zip(stages, tables, strict=True))

    def draw_records(
        self, record_indices: IntArray, variables: Sequence[Variable]
    ) -> list[IntArray]:
        """Return the codes of `variables` for the records at `record_indices`."""
        codes = {
            v: np.empty(len(record_indices), get_code_dtype(self._domains[v])) for v in variables
        }
        draw_block = partial(self._draw_block, record_indices, codes)
        blocks = list(iter_blocks(len(record_indices), get_config().sample_block_rows))
        map_blocks = partial(parallel_map, threads=self._thread_count) if len(blocks) > 1 else map
        list(map_blocks(draw_block, blocks))
        return list(codes.values())

    def _draw_block(
        self, record_indices: IntArray, all_codes: Mapping[Variable, IntArray], block: slice
    ) -> None:
        hashes = hash_keys(record_indices[block])
        draws, buffer = np.empty_like(hashes), np.empty_like(hashes)
        codes = {variable: column[block] for variable, column in all_codes.items()}
        for stream, table in self._tables.items():
            for variable in table.drawn:
                if variable not in codes:
                    codes[variable] = np.empty(len(hashes), get_code_dtype(self._domains[variable]))
            stream.fill_partial_draws(hashes, draws, buffer)
            table.draw_codes(codes, draws, buffer.view(np.int64))
