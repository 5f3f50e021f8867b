"""The cells of a text file, parsed once and stored in a `Spool`."""

import os
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.engine.progress import show_progress
from relcomp.io.readers.compression import get_compression_suffix
from relcomp.io.readers.csv_reader import CellBatch, concat_cells, detect_dialect, iter_cell_batches
from relcomp.io.readers.header_detection import LineError
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.streaming.spool import ColumnLoader, Spool
from relcomp.labels.column_ops import Indices, decode_dictionary

# Each core parses a part of a block ahead. A small part also fits in the CPU cache.
_MAX_PART_BYTES = 2 * 2**20


class GridBlock(NamedTuple):
    """The rows from index `start` on. `load_lines` returns the line on which each begins."""

    start: int
    row_count: int
    columns: list[ColumnLoader]
    load_lines: Callable[[], Indices]

    def read_column(self, index: int) -> pa.ChunkedArray:
        if index < len(self.columns):
            return self.columns[index]()
        return pa.chunked_array([pa.nulls(self.row_count, pa.string())])


class SpooledGrid:
    """Like a `Grid`, it includes the header and any title or footnotes."""

    def __init__(
        self,
        spool: Spool,
        path: str,
        options: ReadOptions,
        block_bytes: int,
        max_blocks: int | None = None,
    ) -> None:
        dialect = detect_dialect(path, options)
        self.name, self.delimiter = path, dialect.delimiter
        self.blocks: list[GridBlock] = []
        self.line_errors: dict[int, LineError] = {}
        self.row_count = 0
        parts_per_block = -(-block_bytes // _MAX_PART_BYTES)
        parts = iter_cell_batches(path, dialect, block_bytes // parts_per_block)
        is_compressed = bool(get_compression_suffix(path))
        block_count = None if is_compressed else os.path.getsize(path) / block_bytes + 1
        unit = "blocks" if is_compressed else "%"
        with closing(parts), show_progress(f"Reading {path}", block_count, unit) as progress_bar:
            for group in islice(batched(parts, parts_per_block, strict=False), max_blocks):
                self._add_block(spool, group)
                progress_bar.update()
        self.width = max(len(block.columns) for block in self.blocks)

    def _add_block(self, spool: Spool, parts: Sequence[CellBatch]) -> None:
        for part in parts:
            self.line_errors |= part.line_errors
        if row_count := len(cells := concat_cells([part.cells for part in parts])):
            columns = [*map(spool.write_column, cells.columns)]
            lines = np.concatenate([part.get_line_numbers() for part in parts])
            block = GridBlock(self.row_count, row_count, columns, _store_lines(spool, lines))
            self.blocks.append(block)
            self.row_count += row_count

    def find_row(self, line: int) -> int:
        """Return the index of the first row that starts at or after `line`."""
        index = bisect_left(self.blocks, line, key=lambda block: block.load_lines()[-1])
        if index == len(self.blocks):
            return self.row_count
        block = self.blocks[index]
        return block.start + int(np.searchsorted(block.load_lines(), line))

    def read_rows(self, rows: Indices) -> tuple[pa.Table, Indices]:
        """Return the cells and the line numbers of the ascending `rows`."""
        tables, lines = [], []
        first = bisect_right(self.blocks, rows[0], key=lambda block: block.start) - 1
        for block in self.blocks[first:]:
            low, high = np.searchsorted(rows, [block.start, block.start + block.row_count])
            if len(offsets := rows[low:high] - block.start):
                columns = (block.read_column(i).take(offsets) for i in range(self.width))
                names = [*map(str, range(self.width))]
                tables.append(pa.table([*map(decode_dictionary, columns)], names))
                lines.append(block.load_lines()[offsets])
        return pa.concat_tables(tables).combine_chunks(), np.concatenate(lines)


def _store_lines(spool: Spool, lines: Indices) -> Callable[[], Indices]:
    first, last = int(lines[0]), int(lines[-1])
    if last - first + 1 == len(lines):
        return partial(np.arange, first, last + 1)
    load_column = spool.write_column(pa.array(lines))
    return lambda: load_column().to_numpy()
