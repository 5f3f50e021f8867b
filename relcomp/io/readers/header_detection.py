"""Represent a file as a grid of cells, and find its header.

Lines are skipped only on strong evidence. If a line could also be data, the error names the option
that resolves the ambiguity. A line that an option names is not validated.
"""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from copy import replace
from dataclasses import dataclass
from itertools import pairwise
from string.templatelib import Template
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.io.readers.cell_parsing import (
    WORD_PATTERN,
    is_blank,
    is_row_numbering,
    normalize_cells,
)
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.read_options import ReadOptions
from relcomp.labels.column_ops import Indices, decode_dictionary
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN

SEARCH_ROWS = 200  # rows that are searched for the header, and at the end for footnotes
_MAX_PREAMBLE_ROWS = 12  # rows of export metadata above the header
_MAX_EXCERPT_LENGTH = 80  # characters of a line in a message


class LineError(NamedTuple):
    """A parse error, which is raised only if its line turns out to be in the table."""

    problem: str
    hint: Template


@dataclass(frozen=True)
class Grid:
    """The text cells of a file. A cell is null if its row has fewer cells.

    A column holds strings, or is a dictionary array of distinct strings.
    """

    name: str
    cells: pa.Table
    get_line_number: Callable[[int], int]  # by row index
    line_errors: Mapping[int, LineError]  # parse errors by line number
    delimiter: str = ","

    def get_rows(self, start: int, count: int = SEARCH_ROWS) -> list[list[str]]:
        """Return up to `count` rows from `start`, as normalized strings."""
        part = self.cells.slice(start, count)
        joined = pa.concat_arrays([decode_dictionary(c).combine_chunks() for c in part.columns])
        text = normalize_cells(joined).fill_null("").to_pylist()
        return [text[row :: len(part)] for row in range(len(part))]

    def find_row(self, line: int) -> int:
        """Return the index of the first row that starts at or after `line`."""
        rows = range(len(self.cells))
        head_row = bisect_left(rows[:SEARCH_ROWS], line, key=self.get_line_number)
        return (
            head_row
            if head_row < SEARCH_ROWS
            else bisect_left(rows, line, key=self.get_line_number)
        )

    def follows_gap(self, row: int) -> bool:
        above = "".join(column[row - 1].as_py() or "" for column in self.cells.columns)
        if not above.strip():
            return True
        next_line = self.get_line_number(row - 1) + 1 + above.count("\n")
        return self.get_line_number(row) > next_line

    def has_row_numbers(self, column: int, rows: Indices) -> bool:
        """Return whether `column` numbers the ascending `rows`."""
        return is_row_numbering(self.cells[column].take(rows))

    def build_error(self, row: int, problem: str, *hints: Template | str) -> InputError:
        """Return an error that gives the row's line number and text, followed by `problem`."""
        line = self.get_line_number(row)
        excerpt = self.delimiter.join(self.get_rows(row, 1)[0]).rstrip(self.delimiter)
        if len(excerpt) > _MAX_EXCERPT_LENGTH:
            excerpt = excerpt[:_MAX_EXCERPT_LENGTH] + "..."
        return InputError(f"Line {line} of {self.name}, {excerpt!r}, {problem}", *hints)


def count_filled(row: Collection[str]) -> int:
    return sum(map(bool, row))


def count_recurring_cells(rows: list[list[str]], row: int) -> int:
    """Count the cells of `rows[row]` that occur again lower in their columns."""
    later = rows[row + 1 :]
    return sum(any(cell == r[i] for r in later) for i, cell in enumerate(rows[row]) if cell)


def find_heading_rows(grid: Grid, weight: str | None, options: ReadOptions) -> range:
    """Return the indices of the heading rows. There are several only with `across`."""
    across, line = options.get("across"), options.get("header_line")
    header = grid.find_row(line) if line else guess_header_row(grid, weight)
    if line and not (
        any(map(any, grid.get_rows(header, 1))) and grid.get_line_number(header) == line
    ):
        raise InputError(
            f"Line {line} of {grid.name}, which `header_line` names, holds no header.",
            "Count the lines from 1, including empty ones, or leave the option out.",
        )
    if isinstance(across, list | tuple):
        block = _find_heading_block(grid, header, len(across))
        return range(block.start, header + 1) if line else block
    may_have_stub_names = not (line or "first_line" in options or "" in options.get("marks", ()))
    if across and may_have_stub_names and _has_stub_names(grid.get_rows(header)):
        return range(header, header + 2)
    if not line and not (weight and find_column(grid.get_rows(header, 1)[0], weight)):
        block = _find_heading_block(grid, header, 2) if weight or across else range(0)
        levels = _drop_captions(grid.get_rows(block.start, len(block)))
        # Headings that repeat, with others above or below them, belong to several variables.
        if len(levels) > 1 and any(len(set(row) - {""}) < count_filled(row) for row in levels):
            level_names = [f"level {i + 1}" for i in range(len(levels))]
            raise grid.build_error(
                header,
                f"is one of {len(levels)} rows of headings.",
                t"Name the variable of each, as in {Option('across', repr(level_names))}, or choose"
                t" one row with {Option('header_line', '')} and {Option('first_line', '')}.",
            )
        if (alternative := _find_alternative_header(grid, header)) is not None:
            first, second = sorted(
                [grid.get_line_number(header), grid.get_line_number(alternative)]
            )
            raise grid.build_error(
                min(header, alternative),
                f"could be the header, and so could line {second}.",
                t"Pass {Option('header_line', str(first))} or"
                t" {Option('header_line', str(second))}.",
            )
    return range(header, header + 1)


def guess_header_row(grid: Grid, weight: str | None) -> int:
    """Return the row that contains `weight`, or else the first with the table's typical width."""
    head = grid.get_rows(0)
    if not (width_counts := Counter(filter(None, map(count_filled, head)))):
        raise InputError(f"{grid.name} is empty.")
    typical_width = max(
        width_counts, key=lambda width: (width > 1, width * width_counts[width], width)
    )

    def is_full(cells: list[str]) -> bool:
        corner = [*map(bool, cells), True].index(True)  # leading blank headings
        return (
            any(cells)
            and count_filled(cells) + (corner if corner < count_filled(cells) else 1)
            >= typical_width
        )

    first = [*map(is_full, head)].index(True)
    for row, cells in enumerate(head):
        name = weight and find_column(cells, weight)
        if name and count_filled(cells) >= min(typical_width, 2):
            if row <= first and count_filled(cells) + 1 >= typical_width:
                return row
            # Further down, a label could equal the name; but only a header has numbers below it.
            # A name that is itself a number is a weight or a label, unless it starts a table.
            below = [below[cells.index(name)] for below in head[row + 1 : row + 4]]
            is_over_numbers = row > first and any(map(LOOSE_NUMBER_PATTERN.fullmatch, below))
            starts_table = (
                is_over_numbers
                and grid.follows_gap(row)
                and not LOOSE_NUMBER_PATTERN.fullmatch(cells[0])
            )
            if starts_table or (is_over_numbers and not LOOSE_NUMBER_PATTERN.fullmatch(name)):
                return row
    return first


def _has_stub_names(rows: list[list[str]]) -> bool:
    """Return whether the row below the header, and no other, fills only the label columns."""
    if len(rows) < 3 or not 0 < (width := count_filled(rows[1])) < count_filled(rows[0]):
        return False
    return (
        all(rows[1][:width])
        and any(map(LOOSE_NUMBER_PATTERN.fullmatch, rows[2][width:]))
        # Captions of sections recur, unlike notes, which no data row follows.
        and all(any(a[width:]) or not (any(a) and any(b[width:])) for a, b in pairwise(rows[2:]))
        and not any(map(LOOSE_NUMBER_PATTERN.fullmatch, rows[1]))
    )


def _find_alternative_header(grid: Grid, header: int) -> int | None:
    """Return another row that could be the header, if there is one."""
    head = grid.get_rows(0)
    above = [row for row in range(header) if any(head[row])]
    candidates = []
    for row in reversed(above):  # A header may have fewer names than there are cells.
        is_adjacent = row == above[-1] and not grid.follows_gap(header)
        is_word = is_adjacent and head[row][0].isalpha() and not grid.cells[1][row].is_valid
        if is_word or (
            count_filled(head[row]) > 1 and (is_adjacent or count_recurring_cells(head, header))
        ):
            candidates.append(row)
    if candidates:  # Subheadings and records with gaps may lie between the header and `header`.
        text_rows = (row for row in candidates if WORD_PATTERN.match(head[row][0]))
        return next((r for r in text_rows if not count_recurring_cells(head, r)), candidates[0])
    # A preamble as wide as the table: none of its cells, or of the next row's, recurs.
    below = range(header, min(header + _MAX_PREAMBLE_ROWS, len(head) - 1))
    row = next((row for row in below if count_recurring_cells(head, row)), header) - 1
    if (
        row > header
        and count_filled(head[row]) >= count_filled(head[header])
        and grid.follows_gap(row)
    ):
        return None if any(map(LOOSE_NUMBER_PATTERN.fullmatch, head[row])) else row
    return None


def _drop_captions(levels: list[list[str]]) -> list[list[str]]:
    """Return the heading rows that have several distinct texts, without their first cell."""
    return [row[1:] for row in levels if len(set(row[1:]) - {""}) > 1]


def _find_heading_block(grid: Grid, top: int, variable_count: int) -> range:
    """Return the heading rows adjacent to row `top`, expecting `variable_count` of them."""
    while top and not grid.follows_gap(top) and any(grid.get_rows(top - 1, 1)[0][1:]):
        top -= 1
    rows = grid.get_rows(top)
    for end, (stub, *cells) in enumerate(rows[1:], 1):
        numbers = [*filter(LOOSE_NUMBER_PATTERN.fullmatch, cells)]
        is_data = numbers or (stub and any(cells) and not any(map(WORD_PATTERN.fullmatch, cells)))
        # Numbers such as years are headings if more heading rows are expected and they repeat.
        needs_more_rows = len(_drop_captions(rows[:end])) < variable_count
        are_headings = needs_more_rows and (not stub or 2 * len(set(numbers)) <= len(numbers))
        if not any(rows[end]) or (is_data and not are_headings):
            return range(top, top + end)
    return range(top, top + len(rows))


def align_header(grid: Grid, header: int) -> Grid:
    """Align each heading with its column, for the formats of Eurostat and R's write.table."""
    names = [column[header].as_py() for column in grid.cells.columns]
    body = grid.cells[header + 1 :]
    columns = grid.cells.columns
    if packed := re.fullmatch(r"(\w+(?:,\w+)+)\\\w+", names[0].strip()):  # sex,age,geo\time
        pattern = ",".join(f"(?P<k{i}>[^,]*)" for i in range(packed[1].count(",") + 1))
        first = pc.replace_substring(decode_dictionary(columns[0]), packed[0], packed[1])
        key, *keys = pc.extract_regex(first, f"^{pattern}$").flatten()
        columns[:1] = [pc.coalesce(key, first), *(key.fill_null("") for key in keys)]
    elif names.count(None) == 1 and not (body[-1].null_count or is_blank(body[-1]).all()):
        # These are row names, unless an unquoted comma has split a label or a number.
        cells = pa.table([*map(decode_dictionary, columns)], body.column_names)
        body = cells[header + 1 :]
        is_numbered = grid.has_row_numbers(0, np.arange(header + 1, len(grid.cells)))
        is_split = not is_numbered or pc.all(pc.ascii_is_decimal(body[-2])).as_py()
        if len(body[0].unique()) == len(body) and not (is_split and grid.delimiter == ","):
            shifted = pa.table([[name] for name in ["", *names[:-1]]], schema=body.schema)
            columns = pa.concat_tables([cells[:header], shifted, body]).columns
    return replace(grid, cells=pa.table(columns, [*map(str, range(len(columns)))]))
