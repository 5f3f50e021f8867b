"""Read batches as `read_weighted` reads one table, except for the search for totals."""

import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import accumulate
from operator import methodcaller
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.engine.progress import show_progress
from relcomp.engine.thread_pool import ThreadPool
from relcomp.io.readers.cell_parsing import normalize_cells
from relcomp.io.readers.crosstabs import STUB_SAMPLE_ROWS, resolve_blank_stubs, unpivot_table
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_reader import (
    check_selected_columns,
    read_labels,
    select_weighted_columns,
)
from relcomp.io.readers.source_table import MixedTypesError, SourceTable
from relcomp.io.readers.totals_errors import (
    LabelsByColumn,
    build_all_dropped_error,
    describe_labels,
)
from relcomp.io.readers.totals_policy import (
    apply_totals_policy,
    match_listed_labels,
    resolve_listed_labels,
)
from relcomp.io.readers.weight_reader import WeightReader
from relcomp.io.streaming.batch_tables import (
    UnsupportedColumnError,
    concatenate_batches,
    copy_rows,
    count_threads,
    map_batches,
    select_head,
    select_rows,
)
from relcomp.io.streaming.label_collector import LabelCollector
from relcomp.io.streaming.spool import Spool
from relcomp.io.streaming.weight_witnesses import find_weight_witnesses
from relcomp.labels.column_ops import (
    Indices,
    Mask,
    Weights,
    combine_chunks,
    decode_dictionary,
    is_text,
    to_chunked,
)
from relcomp.labels.domain import Domain
from relcomp.totals.reconciliation import CellBatch, Comparison, compare_with_totals
from relcomp.totals.row_sampler import match_row_label

ROW_ID_COLUMN = "row_index"
WEIGHT_COLUMN = "p"


class _Batch(NamedTuple):
    """`wide` has the source's rows from index `start` on, and `table` their retained cells.

    `load_rows` returns the indices of those cells among all, once `wide` is unpivoted.
    """

    wide: SourceTable
    start: int
    table: SourceTable
    load_rows: Callable[[], Indices]


class StreamColumn(NamedTuple):
    """A column of the stream, with codes of `domain`, or labels if that is None."""

    name: str
    domain: Domain | None


class WeightedStream:
    """The selected columns and validated weights of `batches`. The arguments must be validated.

    `selected` maps each variable but `row_id` to its column.
    """

    def __init__(
        self,
        spool: Spool,
        batches: Sequence[SourceTable],
        variables: Sequence[str] | None,
        weight: str | None,
        rename: Mapping[str, str] | None,
        row_id: str | None,
        options: ReadOptions,
    ) -> None:
        self._spool, self._has_row_id = spool, row_id is not None
        self._collectors: dict[str, LabelCollector] = {}
        self._are_weights_validated = False
        batches = [batch for batch in batches if batch.row_count] or batches[:1]
        head = concatenate_batches(select_head(batches, STUB_SAMPLE_ROWS))
        self.name = head.name
        self.weight_columns, self.selected, headings = select_weighted_columns(
            head, variables, weight, rename, row_id, options
        )
        self._weight_reader = WeightReader.from_options(options, are_targets=False)
        self._weight_witnesses = find_weight_witnesses(
            batches, self.weight_columns, self._weight_reader.marks
        )
        if self._weight_witnesses.row_count:
            # The first rows show which decimal mark is the usual one, if there are several.
            parts = [copy_rows(head, np.arange(head.row_count), self.weight_columns)]
            sample = concatenate_batches([*parts, self._weight_witnesses])
            self._weight_reader.read_weights(sample, self.weight_columns)
        unpivot = partial(
            unpivot_table, weight_columns=self.weight_columns, headings=headings, cached_columns=()
        )
        table = unpivot(resolve_blank_stubs(head, self.weight_columns, options))
        check_selected_columns(table, self.selected, by_default=variables is None, row_id=row_id)
        for column in self.selected.values():
            read_labels(table, column, None)
        filled = _fill_blanks(batches, options) if options.get("blanks") == "repeat" else batches
        starts = accumulate((batch.row_count for batch in batches), initial=0)
        self._batches = [
            _Batch(wide, start, table, partial(np.arange, table.row_count))
            for wide, table, start in zip(batches, map(unpivot, filled), starts, strict=False)
        ]
        self.policy = options.get("totals", "error")
        self.keeps_overlap = options.get("overlap") == "keep"
        self.listed_labels = resolve_listed_labels(table, options, self.selected)
        self._source_batches = self._batches  # with the rows that are dropped later
        self.drop_labels(self.listed_labels)
        if table.is_grid and not self.weight_columns and self.policy != "keep":
            self._check_closing_total()

    @property
    def row_count(self) -> int:
        return sum(batch.table.row_count for batch in self._batches)

    @property
    def may_have_totals(self) -> bool:
        """Whether the caller must screen the stream for totals."""
        return bool(self.weight_columns) and self.policy != "keep"

    def list_key_columns(self) -> list[str]:
        """Return the columns to screen for totals, whether selected or not."""
        return self._filter_columns(lambda dtype: is_text(dtype) or pa.types.is_integer(dtype))

    def encode_columns(self, names: Sequence[str], max_bytes: float) -> dict[str, StreamColumn]:
        """Choose the label columns of `iter_batches`, whose dictionaries may take `max_bytes`."""
        self._collectors = self._collect_labels(names, max_bytes / max(len(names), 1))
        return {
            name: StreamColumn(f"c{index}", collector.domain)
            for index, (name, collector) in enumerate(self._collectors.items())
        }

    def iter_batches(self, *, narrow_codes: bool) -> Generator[pa.RecordBatch]:
        """Yield the encoded columns, `WEIGHT_COLUMN` and any `ROW_ID_COLUMN`, in row order.

        Codes have 32 bits, or with `narrow_codes` the fewest that their domain needs.
        """
        read_batch = partial(self._read_batch, narrow_codes=narrow_codes)
        yield from map_batches(f"Loading {self.name}", read_batch, range(len(self._batches)))
        self._are_weights_validated = True

    def drop_labels(self, labels_by_column: Mapping[str, Sequence[Any]]) -> None:
        """Drop the rows that have any of these labels."""
        matchers = [self._build_matcher(*item) for item in labels_by_column.items()]
        if matchers:
            self._drop_rows(lambda index: np.any([match(index) for match in matchers], axis=0))

    def describe_totals(self, column: str, labels: Sequence[Any]) -> str:
        """Describe the totals that have `labels` in `column`, as the readers do."""
        parts = []
        for label in labels:
            masks = map(self._build_matcher(column, [label]), range(len(self._batches)))
            index, mask = next((i, mask) for i, mask in enumerate(masks) if mask.any())
            parts.append((index, int(mask.argmax()), label))
        parts.sort(key=lambda part: part[:2])
        location = self._batches[parts[0][0]].table.format_location(parts[0][1])
        return describe_labels(column, [label for *_, label in parts], location)

    def compare_totals(self, labels_by_column: LabelsByColumn) -> dict[str, Comparison]:
        """Compare these labels with the source's other labels, in each column that has any."""
        dropped = {column: labels for column, labels in labels_by_column.items() if labels}
        if not (dropped and self.weight_columns):
            return {}
        collectors = self._collect_labels([*dropped], math.inf, self._source_batches)
        code_masks = {
            column: collectors[column].match_codes(
                partial(match_listed_labels, column=column, labels=labels)
            )
            for column, labels in dropped.items()
        }
        names = self._filter_columns(lambda dtype: is_text(dtype) or pa.types.is_primitive(dtype))
        names += [column for column in dropped if column not in names]

        def read_cells(index: int) -> CellBatch:
            batch = self._source_batches[index]
            columns, masks = [], {}
            for i, name in enumerate(names):
                if name in dropped:
                    cells = collectors[name].read_batch(index)
                    masks[i] = code_masks[name][cells.to_numpy()]
                else:
                    cells = combine_chunks(decode_dictionary(batch.table.get_cells(name)))
                    cells = normalize_cells(cells) if batch.table.is_grid else cells
                columns.append(to_chunked(cells))
            return CellBatch(columns, self._read_weights(batch.wide), masks)

        def read_batches() -> Iterator[CellBatch]:
            indices = range(len(self._source_batches))
            return map_batches(f"Checking the totals of {self.name}", read_cells, indices)

        comparisons = {}
        for column, collector in collectors.items():
            assert collector.domain is not None
            codes = np.flatnonzero(code_masks[column]).tolist()
            labels = {code: collector.domain.get_label(code) for code in codes}
            comparisons[column] = compare_with_totals(read_batches, names.index(column), labels)
        return comparisons

    def _filter_columns(self, accepts_dtype: Callable[[pa.DataType], bool]) -> list[str]:
        table = self._batches[0].table
        names = []
        for name in (name for name in table.names if table.names.count(name) == 1):
            with suppress(UnsupportedColumnError, MixedTypesError):
                dtype = decode_dictionary(table.get_cells(name)[:0]).type
                names += [name] if accepts_dtype(dtype) else []
        return names

    def _read_batch(self, index: int, *, narrow_codes: bool) -> pa.RecordBatch:
        batch = self._batches[index]
        columns = {
            f"c{i}": collector.read_batch(index, narrow_codes=narrow_codes)
            for i, collector in enumerate(self._collectors.values())
        }
        if self._has_row_id:
            columns[ROW_ID_COLUMN] = batch.start + batch.load_rows() % batch.wide.row_count
        if self.weight_columns:
            weights = self._read_weights(batch.wide)
            is_whole = len(weights) == batch.table.row_count
            columns[WEIGHT_COLUMN] = weights if is_whole else weights[batch.load_rows()]
        # A table without columns has no rows.
        return pa.record_batch(columns or {WEIGHT_COLUMN: np.ones(batch.table.row_count)})

    def _read_weights(self, wide: SourceTable) -> Weights:
        if not (witness_count := self._weight_witnesses.row_count):
            return self._weight_reader.read_weights(wide, self.weight_columns)
        table = concatenate_batches([self._weight_witnesses, wide])
        weights = self._weight_reader.read_weights(table, self.weight_columns)
        return weights.reshape(len(self.weight_columns), -1)[:, witness_count:].ravel()

    def _collect_labels(
        self, names: Sequence[str], max_bytes: float, batches: Sequence[_Batch] = ()
    ) -> dict[str, LabelCollector]:
        # Arrow's pool retains the memory that other threads used in the previous pass.
        pa.default_memory_pool().release_unused()
        tables = [batch.table for batch in batches or self._batches]
        collectors = {
            name: LabelCollector(
                self._spool, tables, name, max_bytes, keeps_order=name in self.selected.values()
            )
            for name in names
        }
        steps = [
            *(methodcaller("add_batch", i) for i in range(len(tables))),
            methodcaller("finish_labels"),
        ]
        with (
            ThreadPool(count_threads(), "relcomp") as pool,
            show_progress(f"Encoding {self.name}", len(steps)) as progress_bar,
        ):
            for step in steps:
                list(pool.map(step, collectors.values()))
                progress_bar.update()
        pa.default_memory_pool().release_unused()
        return collectors

    def _build_matcher(self, column: str, labels: Sequence[Any]) -> Callable[[int], Mask]:
        """Return a function from a batch's index to the mask of its rows with one of `labels`."""
        match_rows = partial(match_listed_labels, column=column, labels=labels)
        collector = self._collect_labels([column], math.inf)[column]
        is_listed = collector.match_codes(match_rows)
        return lambda index: is_listed[collector.read_batch(index).to_numpy()]

    def _drop_rows(self, match_rows: Callable[[int], Mask]) -> None:
        def filter_batch(index: int) -> _Batch:
            batch, kept_rows = self._batches[index], np.flatnonzero(~match_rows(index))
            if len(kept_rows) == batch.table.row_count:
                return batch
            load_kept = self._spool.write_column(pa.array(kept_rows))
            return batch._replace(
                table=select_rows(batch.table, len(kept_rows), load_kept),
                load_rows=lambda: batch.load_rows()[load_kept().to_numpy()],
            )

        indices = range(len(self._batches))
        if self.weight_columns and not self._are_weights_validated:
            # The weights of dropped rows must be valid too.
            wide_tables = [batch.wide for batch in self._batches]
            for _ in map_batches(f"Checking {self.name}", self._read_weights, wide_tables):
                pass
            self._are_weights_validated = True
        batches = map_batches(f"Dropping the totals of {self.name}", filter_batch, indices)
        self._batches = [batch for batch in batches if batch.table.row_count]
        if not self._batches:
            raise build_all_dropped_error(self.name)

    def _check_closing_total(self) -> None:
        """Apply the option `totals` to the last record, which is a total only if it is unique."""
        tables = [batch.table for batch in self._batches]
        names, last = tables[0].names, tables[-1]
        last_row = copy_rows(last, [last.row_count - 1], names)
        other_tables = select_head(tables, sum(table.row_count for table in tables) - 1)
        parts = select_head(other_tables, 2)

        def apply_policy(policy: Literal["error", "drop"]) -> Indices | None:
            table = concatenate_batches([*parts, last_row])
            return apply_totals_policy(table, None, self.selected, {"totals": policy}, {})

        if apply_policy("drop") is None:
            return
        for name in names:
            for table in other_tables:
                cells = concatenate_batches([last_row, table]).get_cells(name)
                if (is_equal := match_row_label(cells, 0)[1:]).any():
                    parts.append(copy_rows(table, [is_equal.argmax()], names))
                    break
        if apply_policy("drop" if self.policy == "drop" else "error") is not None:
            self._drop_rows(
                lambda index: (
                    np.arange(tables[index].row_count)
                    == (last.row_count - 1 if tables[index] is last else -1)
                )
            )


def _fill_blanks(batches: Sequence[SourceTable], options: ReadOptions) -> list[SourceTable]:
    """Forward-fill blank labels, continuing each batch from the last row of the one before."""
    filled, previous = [], list[SourceTable]()
    for batch in batches:
        table = resolve_blank_stubs(concatenate_batches([*previous, batch]), (), options)
        rows = partial(np.arange, table.row_count - batch.row_count, table.row_count)
        filled.append(select_rows(table, batch.row_count, rows))
        previous = [copy_rows(table, [table.row_count - 1], table.names)]
    return filled
