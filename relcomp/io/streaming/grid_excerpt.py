"""Locate the table in a large text file, by running `find_table` on an excerpt of its rows.

The excerpt has the rows near both ends of the table, and a witness of each irregularity between
them, such as a short row. A cell can be unique in the excerpt but not in the file, so a row that is
rejected, or taken for a footnote, is checked again beside the other rows that have its cells.
"""

from collections.abc import Callable, Hashable, Iterator
from copy import replace
from dataclasses import dataclass
from functools import partial
from string.templatelib import Template

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError
from relcomp.io.readers.cell_parsing import is_blank
from relcomp.io.readers.header_detection import SEARCH_ROWS, Grid, align_header, find_heading_rows
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.table_detection import RowRole, find_table
from relcomp.io.streaming.batch_tables import map_batches, match_cells, select_rows
from relcomp.io.streaming.spool import Spool
from relcomp.io.streaming.spooled_grid import GridBlock, SpooledGrid
from relcomp.labels.column_ops import (
    Indices,
    Mask,
    decode_dictionary,
    is_dictionary,
    match_pattern,
    to_mask,
)
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN

# The header is among `SEARCH_ROWS` rows, as many below it may be headers too, and each of those is
# compared with as many more.
_WINDOW_ROWS = 3 * SEARCH_ROWS
# The number of rows, beyond the windows, that are checked for being a second table's header.
_MAX_HEADER_CANDIDATES = 50
# A cell that occurs in this many rows also occurs in one that is not the row being checked.
_RECURRENCE_ROWS = 2

type _MaskFinder = Callable[[GridBlock], Iterator[tuple[Hashable, Mask]]]


@dataclass(frozen=True, kw_only=True)
class _Excerpt(Grid):
    """The `rows` of a file. `rejected_rows` collects those that its errors name."""

    rows: Indices
    rejected_rows: list[int]
    is_file_numbered: Callable[[int, int, int], bool]

    def follows_gap(self, row: int) -> bool:
        # A row that follows a gap and may be a header is included with the row above it.
        return bool(self.rows[row] == self.rows[row - 1] + 1) and super().follows_gap(row)

    def has_row_numbers(self, column: int, rows: Indices) -> bool:
        return super().has_row_numbers(column, rows[:SEARCH_ROWS]) and (
            len(rows) <= SEARCH_ROWS
            or self.is_file_numbered(column, self.rows[rows[0]], self.rows[rows[-1]])
        )

    def build_error(self, row: int, problem: str, *hints: Template | str) -> InputError:
        self.rejected_rows.append(int(self.rows[row]))
        return super().build_error(row, problem, *hints)


def find_table_batches(
    spool: Spool, grid: SpooledGrid, weight: str | None, options: ReadOptions, role: RowRole
) -> list[SourceTable]:
    """Return the table that `find_table` finds in the whole of `grid`, as at least one batch."""
    return _TableLocator(spool, grid, weight, options, role).build_batches()


class _TableLocator:
    def __init__(
        self,
        spool: Spool,
        grid: SpooledGrid,
        weight: str | None,
        options: ReadOptions,
        role: RowRole,
    ) -> None:
        self._spool, self._grid = spool, grid
        self._weight, self._options, self._role = weight, options, role
        self._rows = np.arange(0)
        # For each block that has blank rows, by its start, a function that reads their mask.
        self._blank_masks: dict[int, Callable[[], pa.ChunkedArray]] = {}
        start = grid.find_row(options.get("first_line", 1))
        last_line = options.get("last_line")
        self._stop = grid.find_row(last_line + 1) if last_line else grid.row_count
        header_row = grid.find_row(options.get("header_line", 1))
        self._include_rows([0, header_row, start, self._stop, grid.row_count], _WINDOW_ROWS)
        excerpt = self._build_excerpt()
        header = find_heading_rows(excerpt, weight, options)[-1]
        self._header_cells = excerpt.cells.take([header])
        self._names = excerpt.get_rows(header, 1)[0]
        self._start = max(int(self._rows[header]) + 1, start)

    def build_batches(self) -> list[SourceTable]:
        self._include_irregular_rows()
        table = self._find_verified_table()
        if not table.row_count:
            return [table]
        rows = self._rows[table.grid_rows]
        columns = map(table.get_column, range(len(table.names)))
        keeps_blank_rows = np.all([*map(is_blank, columns)], axis=0).any()
        # Eurostat packs several columns into the first, which `align_header` splits.
        extra_count = self._split_first_column(self._header_cells[0]).num_columns - 1

        def read_column(block: GridBlock, index: int) -> pa.ChunkedArray:
            column = table.grid_columns[index]
            if column > extra_count or not extra_count:
                return block.read_column(column - extra_count)
            return self._split_first_column(block.read_column(0))[column]

        batches = []
        for block in self._grid.blocks:
            is_kept = self._match_range(block, rows[0], rows[-1] + 1)
            if block.start in self._blank_masks:
                is_record = keeps_blank_rows and to_mask(
                    read_column(block, len(table.names) - 1).is_valid()
                )
                is_kept &= ~self._read_blank_mask(block) | is_record
            batch = replace(
                table,
                row_count=block.row_count,
                get_column=partial(read_column, block),
                format_location=partial(_format_line, block),
            )
            if is_kept.all():
                batches.append(batch)
            elif len(kept_rows := np.flatnonzero(is_kept)):
                load_rows = self._spool.write_column(pa.array(kept_rows))
                batches.append(select_rows(batch, len(kept_rows), load_rows))
        return batches

    def _split_first_column(self, cells: pa.ChunkedArray) -> pa.Table:
        chunks = [*self._header_cells[0].chunks, *decode_dictionary(cells).chunks]
        grid = Grid(self._grid.name, pa.table({"0": pa.chunked_array(chunks)}), int, {})
        return align_header(grid, 0).cells[1:]

    def _find_verified_table(self) -> SourceTable:
        verified_rows = set[int]()
        while True:
            excerpt = self._build_excerpt()
            try:
                table = find_table(excerpt, self._weight, self._options, self._role)
            except InputError:
                if not (suspects := {*excerpt.rejected_rows} - verified_rows):
                    raise
            else:
                end = table.grid_rows[-1] + 1 if table.row_count else len(self._rows)
                rest = enumerate(excerpt.get_rows(end, len(self._rows)), end)
                footer = [int(self._rows[row]) for row, cells in rest if any(cells)][:1]
                if "last_line" in self._options or not (suspects := {*footer} - verified_rows):
                    return table
            verified_rows |= suspects
            for row in suspects:
                self._include_recurrences(row)

    def _build_excerpt(self) -> _Excerpt:
        cells, lines = self._grid.read_rows(self._rows)
        included_lines = set(lines.tolist())
        return _Excerpt(
            self._grid.name,
            cells,
            lambda row: int(lines[row]),
            {n: error for n, error in self._grid.line_errors.items() if n in included_lines},
            self._grid.delimiter,
            rows=self._rows,
            rejected_rows=[],
            is_file_numbered=self._is_numbered,
        )

    def _include_rows(self, rows: list[int], radius: int = 0) -> None:
        windows = np.add.outer(np.array(rows, np.intp), np.arange(-radius, radius + 1))
        self._rows = np.union1d(self._rows, windows.clip(0, self._grid.row_count - 1))

    def _find_witnesses(self, find_masks: _MaskFinder, count: int) -> dict[Hashable, list[int]]:
        """Return the first `count` rows of each mask, and its last, below the header."""

        def scan_block(block: GridBlock) -> list[tuple[Hashable, Indices]]:
            is_inside = self._match_range(block, self._start, self._stop)
            matches = ((key, np.flatnonzero(m & is_inside)) for key, m in find_masks(block))
            return [
                (key, _trim_rows(rows, count) + block.start) for key, rows in matches if len(rows)
            ]

        witnesses: dict[Hashable, list[int]] = {}
        for matches in map_batches(f"Checking {self._grid.name}", scan_block, self._grid.blocks):
            for key, rows in matches:
                witnesses[key] = _trim_rows(
                    np.array([*witnesses.get(key, ()), *rows]), count
                ).tolist()
        return witnesses

    def _include_irregular_rows(self) -> None:
        witnesses = self._find_witnesses(self._iter_irregular_masks, _MAX_HEADER_CANDIDATES)
        if self._blank_masks and self._role != "cell":
            witnesses |= self._find_witnesses(self._iter_blank_masks, 1)
        self._include_rows(witnesses.pop("header", []), SEARCH_ROWS)
        filled_rows = witnesses.pop("filled", [])
        self._include_rows(filled_rows[:1] + filled_rows[-1:], _WINDOW_ROWS)
        self._include_rows([row for rows in witnesses.values() for row in (rows[0], rows[-1])])

    def _iter_irregular_masks(self, block: GridBlock) -> Iterator[tuple[Hashable, Mask]]:
        columns, lines = [*map(block.read_column, range(self._grid.width))], block.load_lines()
        is_blank_row = _match_all(columns, lambda _, cells: is_blank(cells))
        if is_blank_row.any():
            self._blank_masks[block.start] = self._spool.write_column(pa.array(is_blank_row))
        yield "filled", (is_filled := ~is_blank_row)
        if self._grid.line_errors:
            yield "malformed", np.isin(lines, [*self._grid.line_errors])
        for index, (name, column) in enumerate(zip(self._names, columns, strict=True)):
            if column.null_count:
                is_null = to_mask(column.is_null())
                yield ("short", index), is_null & ~is_blank_row
                yield ("full", index), ~is_null & ~is_blank_row
            else:
                yield ("full", index), is_filled
            if not name:
                yield ("unnamed", index), ~match_cells(column, is_blank)
        headings = [cell[0].as_py() or "" for cell in self._header_cells.columns]
        named = [i for i, name in enumerate(self._names) if name]
        yield (
            "repeated header",
            _match_all(
                [columns[i] for i in named],
                lambda i, cells: to_mask(pc.match_substring(cells, headings[named[i]].strip())),
            ),
        )
        follows_gap = (np.diff(lines) > 1) | is_blank_row[:-1]
        may_start_table = np.append(True, follows_gap)
        is_incomplete = np.zeros(block.row_count, np.bool_)
        for index in {0, named[-1]} if self._role == "cell" else ():
            is_incomplete |= match_cells(columns[index], is_blank)
        candidates = (may_start_table | is_incomplete) & ~is_blank_row
        is_header = _match_all(columns, self._is_heading, candidates)
        if is_header[0] and not is_incomplete[0]:
            is_header[0] = block.start > 0 and self._follows_gap(block.start)
        yield "header", is_header

    def _follows_gap(self, row: int) -> bool:
        cells, lines = self._grid.read_rows(np.array([row - 1, row]))
        return Grid(self._grid.name, cells, lambda index: int(lines[index]), {}).follows_gap(1)

    def _is_heading(self, column: int, cells: pa.Array) -> Mask:
        if "across" in self._options:
            return np.ones(len(cells), np.bool_)
        is_number = match_pattern(cells, f"^(?:{LOOSE_NUMBER_PATTERN.pattern})$")
        return ~is_number | to_mask(pc.equal(cells, self._names[column]))

    def _iter_blank_masks(self, block: GridBlock) -> Iterator[tuple[Hashable, Mask]]:
        """Yield the masks that decide whether an empty row is a record."""
        is_blank_row = self._read_blank_mask(block)
        for index, column in enumerate(map(block.read_column, range(self._grid.width))):
            yield ("empty record", index), is_blank_row & to_mask(column.is_valid())
            yield ("missing value", index), ~is_blank_row & match_cells(column, is_blank)

    def _include_recurrences(self, row: int) -> None:
        """Include other rows with the cells of `row`, and with those of the rows below it."""
        below = np.arange(row, min(row + SEARCH_ROWS, self._grid.row_count))
        cells, _ = self._grid.read_rows(below)

        def iter_masks(block: GridBlock) -> Iterator[tuple[Hashable, Mask]]:
            for index, values in enumerate(cells.columns):
                column = block.read_column(index)
                for key, value_set in (("cell", values[:1]), ("below", values[1:])):
                    is_in = partial(_is_in, value_set.combine_chunks())
                    yield (key, index), match_cells(column, is_in)

        for rows in self._find_witnesses(iter_masks, _RECURRENCE_ROWS).values():
            self._include_rows(rows)

    def _is_numbered(self, column: int, first_row: int, last_row: int) -> bool:
        """Return whether the filled rows in this range count on from the first one's number."""
        number = int(self._grid.read_rows(np.array([first_row]))[0][column][0].as_py())
        for block in self._grid.blocks:
            is_kept = self._match_range(block, first_row, last_row + 1)
            cells = block.read_column(column).filter(is_kept & ~self._read_blank_mask(block))
            expected = pa.chunked_array([np.arange(number, number + len(cells))])
            if not decode_dictionary(cells).equals(expected.cast(pa.string())):
                return False
            number += len(cells)
        return True

    def _read_blank_mask(self, block: GridBlock) -> Mask:
        load_mask = self._blank_masks.get(block.start)
        return to_mask(load_mask()) if load_mask else np.zeros(block.row_count, np.bool_)

    @staticmethod
    def _match_range(block: GridBlock, start: int, stop: int) -> Mask:
        mask = np.zeros(block.row_count, np.bool_)
        mask[max(start - block.start, 0) : max(stop - block.start, 0)] = True
        return mask


def _match_all(
    columns: list[pa.ChunkedArray],
    predicate: Callable[[int, pa.Array], Mask],
    candidates: Mask | None = None,
) -> Mask:
    """Return the `candidates` that satisfy `predicate(index, cells)` in each of `columns`."""
    mask = np.ones(len(columns[0]), np.bool_) if candidates is None else candidates
    # Among all rows, a dictionary rules out most at the least cost. Among a few, the weights do.
    is_few = candidates is not None
    for index, column in sorted(enumerate(columns), key=lambda x: is_dictionary(x[1]) == is_few):
        if mask.all():
            mask = match_cells(column, partial(predicate, index))
        elif len(rows := np.flatnonzero(mask)):
            cells = decode_dictionary(column.take(rows))
            mask[rows] = match_cells(cells, partial(predicate, index))
    return mask


def _is_in(value_set: pa.Array, cells: pa.Array) -> Mask:
    return to_mask(pc.is_in(cells, value_set))


def _trim_rows(rows: Indices, count: int) -> Indices:
    """Return the first `count` of `rows`, and the last."""
    return np.append(rows[:count], rows[count:][-1:])


def _format_line(block: GridBlock, row: int) -> str:
    return f"line {block.load_lines()[row]}"
