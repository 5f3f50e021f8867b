"""Find further heading rows below a header, such as units or the text of a survey's questions.

A subheading has cells that describe their column, and few or none that are like the data below it.
"""

import re
from collections.abc import Collection, Sequence
from itertools import count, islice

from relcomp.hints import Option
from relcomp.io.readers.cell_parsing import TEXT_PATTERN, WORD_PATTERN, contains_cell
from relcomp.io.readers.header_detection import SEARCH_ROWS, Grid
from relcomp.labels.column_ops import Indices
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN

_MAX_SUBHEADING_ROWS = 10
_MIN_COMPARED_RECORDS = 3
_QUANTITY_PATTERN = re.compile(rf"{LOOSE_NUMBER_PATTERN.pattern}|\d+[-/.:]\d+[-/.:]\d+.*")
# A question or a JSON object, unlike a URL or a lone question mark for a missing answer.
_DESCRIPTION_PATTERN = re.compile(r".*\w.*\?(?!\w).*|\{.*\w.*\}", re.DOTALL)
_SENTENCE_PATTERN = re.compile(r"(?=.*[^\W\d]{2})\D.*\d.*", re.DOTALL)  # such as "Income in 2020"


def check_no_subheadings(
    grid: Grid,
    names: Sequence[str],
    rows: Indices,
    columns: Sequence[int],
    marks: Collection[str],
    *,
    has_weights: bool,
    is_crosstab: bool,
) -> None:
    """Raise if the first of `rows` are headings. `names` has the header's text for `columns`."""
    head_rows = rows[rows < rows[0] + SEARCH_ROWS]
    lines = grid.get_rows(rows[0], int(head_rows[-1] - rows[0]) + 1)
    table = [[lines[row - rows[0]][i] for row in head_rows] for i in columns]

    def is_data_cell(row: int, index: int) -> bool:
        cell, *below = table[index][row:]
        # A column for one option of a question holds only the text of its subheading.
        is_option = {*below} == {"", cell} or (not table[0][row] and {*below} == {cell})
        if not cell or cell == names[index] or is_option:
            return False
        if cell in below or (_QUANTITY_PATTERN.fullmatch(cell) and not is_crosstab):
            return True
        column = grid.cells[columns[index]]
        return contains_cell(column[rows[row] + 1 : rows[-1] + 1], column[rows[row]].as_py())

    def is_data_row(row: int) -> bool:
        # A question's text may equal an answer, or be a number. A row with a weight is data.
        heading_count = 0 if has_weights else _count_heading_cells(table, names, row, marks)
        required_count = max(heading_count, 1)
        data_indices = (i for i in range(len(columns)) if is_data_cell(row, i))
        return len([*islice(data_indices, required_count)]) == required_count

    max_count = min(_MAX_SUBHEADING_ROWS, len(head_rows) - 1)
    start = next(row for row in count() if row == max_count or is_data_row(row))
    for row in reversed(range(start)):
        # Among weights, a sign or a letter is a mark, unless its row has no label.
        unit_pattern = WORD_PATTERN if has_weights and table[0][row] else TEXT_PATTERN
        cells = [column[row] for column in table]
        # Rows of unique text look like headings, so they may all be data if no other rows follow.
        data = [column[row + 1 if start == max_count else start :] for column in table]
        is_comparable = len(names) > 1 and (
            has_weights or len(head_rows) - row > _MIN_COMPARED_RECORDS
        )
        descriptions = [
            cell
            for cell, below in zip(cells, data, strict=True)
            if cell not in marks
            and (
                _is_question(cell, below)
                or (is_comparable and _is_unit(cell, below, unit_pattern, has_weights))
            )
        ]
        # A record may give one rare answer several times, so equal texts count once.
        unusual_cells = {
            cell or index
            for index, cell in enumerate(cells)
            if _is_unusual(cell, names[index], data[index], cells)
        }
        if descriptions or len(unusual_cells) > 1:
            first, last = (grid.get_line_number(rows[i]) for i in (0, row))
            subject = "it holds" if first == last else f"lines {first} to {last} hold"
            raise grid.build_error(
                rows[0],
                "is unlike the rows below it, and could be a further heading.",
                t"Pass {Option('first_line', str(grid.get_line_number(rows[row + 1])))} if"
                t" {subject} units or descriptions, or {Option('first_line', str(first))} if it is"
                t" data.",
            )


def _count_heading_cells(
    table: list[list[str]], names: Sequence[str], row: int, marks: Collection[str]
) -> int:
    """Count the distinct cells of `row` that resemble headings. `table` is a list of columns."""
    heading_cells = set[str | int]()
    for index, name in enumerate(names):
        cell, *below = table[index][row:]
        if not cell:
            is_heading = not table[0][row] and _are_quantities(below)
        else:
            is_heading = (cell not in below and cell not in marks) and bool(
                _repeats_name(cell, name)
                or _DESCRIPTION_PATTERN.fullmatch(cell)
                or _is_unit(cell, below, WORD_PATTERN, has_weights=False)
            )
        if is_heading:
            heading_cells.add(cell or index)
    return len(heading_cells)


def _is_question(cell: str, below: list[str]) -> bool:
    return bool(
        _DESCRIPTION_PATTERN.fullmatch(cell)
        and _has_repeated_labels(below)
        and not any(map(_DESCRIPTION_PATTERN.fullmatch, below))
    )


def _is_unit(cell: str, below: list[str], pattern: re.Pattern[str], has_weights: bool) -> bool:
    """Return whether `cell` is text above numbers or dates."""
    is_text = pattern.fullmatch(cell) or (not has_weights and _SENTENCE_PATTERN.fullmatch(cell))
    quantity_count = len([*filter(_QUANTITY_PATTERN.fullmatch, below)])
    return bool(is_text) and 2 * quantity_count > len(below) - below.count("")


def _is_unusual(cell: str, name: str, below: list[str], row: list[str]) -> bool:
    """Return whether `cell` is weak evidence of a heading, which a record could give by chance."""
    if not cell:
        return not row[0] and _are_quantities(below)  # A record with gaps still has its key.
    if _repeats_name(cell, name):
        return True
    is_long = " " in cell and len(cell) > max(map(len, below))
    return _has_repeated_labels(below) and cell not in below and (is_long or row.count(cell) > 1)


def _are_quantities(cells: list[str]) -> bool:
    return len(cells) >= _MIN_COMPARED_RECORDS and all(map(_QUANTITY_PATTERN.fullmatch, cells))


def _repeats_name(cell: str, name: str) -> bool:
    return bool(WORD_PATTERN.fullmatch(cell)) and _strip_name(cell) == _strip_name(name)


def _strip_name(text: str) -> str:
    return re.sub(r"[\W_]", "", text).casefold()


def _has_repeated_labels(cells: list[str]) -> bool:
    labels = [*filter(None, cells)]
    return len({*labels}) < len(labels)
