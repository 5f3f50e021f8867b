"""Locate a table's body in a grid, between header and footnotes, and validate its rows."""

import re
from collections import Counter
from functools import partial
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import map_in_threads
from relcomp.hints import Option
from relcomp.io.readers.cell_parsing import (
    TEXT_PATTERN,
    WORD_PATTERN,
    contains_cell,
    is_blank,
    parse_labels,
    trim_cells,
)
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.header_detection import (
    SEARCH_ROWS,
    Grid,
    align_header,
    count_filled,
    count_recurring_cells,
    find_heading_rows,
)
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable, check_unique_columns
from relcomp.io.readers.subheading_detection import check_no_subheadings
from relcomp.labels.column_ops import (
    Indices,
    Mask,
    combine_chunks,
    count_indices,
    decode_dictionary,
    factorize_column,
    is_dictionary,
    match_pattern,
    take_sorted_rows,
    to_chunked,
    to_mask,
)
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN

# What a row represents: a weighted cell, a record to count, or a case whose index is preserved.
type RowRole = Literal["cell", "record", "case"]

_HEADER_COMPARISON_ROWS = 20  # rows that are compared with the header
_FOOTNOTE_PATTERN = re.compile(
    r"(?i)[-_=]{5,}$|(data )?(sources?|(foot)?notes?|symbols|quellen?|bron|fuente|fonte)\s*:"
    r"|(copyright )?©"
)


def find_table(grid: Grid, weight: str | None, options: ReadOptions, role: RowRole) -> SourceTable:
    """Return the table in `grid`. Its header is expected to contain the column name `weight`."""
    heading_rows = find_heading_rows(grid, weight, options)
    grid = align_header(grid, header := heading_rows[-1])
    levels = grid.get_rows(heading_rows.start, len(heading_rows))
    names = [next(filter(None, reversed(column)), "") for column in zip(*levels, strict=True)]
    start = max(header + 1, grid.find_row(options.get("first_line", 1)))
    last_line = options.get("last_line")
    stop = (
        grid.find_row(last_line + 1)
        if last_line
        else _find_footnote_start(grid, count_filled(names), start, role)
    )
    for line, line_error in grid.line_errors.items():
        if (row := grid.find_row(line)) == header or start <= row < stop:
            raise grid.build_error(row, *line_error)
    body = grid.cells[start : max(start, stop)]
    is_empty = _find_blank_rows(body)
    rows = np.arange(start, start + len(body))
    if is_empty.any():
        rows, body = rows[~is_empty], body.filter(~is_empty)
    used_indices = [i for i, name in enumerate(names) if name or not is_blank(body[i]).all()]
    if len(rows) and (weight is None or find_column(names, weight)):
        used_names = [names[i] for i in used_indices]
        marks = {"", *options.get("marks", ()), *options.get("na_values", ())}
        _check_embedded_headers(
            grid, header, used_names, body.select(used_indices), rows, marks, options, role
        )
        if "first_line" not in options:
            check_no_subheadings(
                grid,
                used_names,
                rows,
                used_indices,
                marks,
                has_weights=role == "cell",
                is_crosstab="across" in options,
            )
    if "header_line" not in options:
        _check_header(grid, header, role)
    _check_row_widths(grid, heading_rows, body, rows, used_indices[-1])
    if role != "cell" and is_empty.any() and options.get("blanks") != "skip":
        empty_rows = start + np.flatnonzero(
            is_empty & to_mask(grid.cells[used_indices[-1]][start:stop].is_valid())
        )
        inner_empty_rows = empty_rows[empty_rows < rows.max(initial=0)]
        # An empty record is plausible only if every column has missing values.
        keeps_empty_rows = role == "case" or len(used_indices) == 1 or "blanks" in options
        if keeps_empty_rows or all(is_blank(body[i]).any() for i in used_indices):
            rows = np.union1d(rows, inner_empty_rows if stop < len(grid.cells) else empty_rows)
            body = grid.cells.take(rows)
        elif len(inner_empty_rows):
            raise grid.build_error(
                int(inner_empty_rows[0]),
                "is empty.",
                t"Pass {Option('blanks', repr('skip'))} to leave out such rows, or"
                t" {Option('blanks', repr('missing'))} if each is a record whose values are all"
                t" missing.",
            )
    if len(used_indices) > 2 and not names[used_indices[0]] and "across" not in options:
        used_indices = used_indices[grid.has_row_numbers(used_indices[0], rows) :]
    if role == "case":
        check_unique_columns(grid.name, names, [*filter(None, names)])
    name_counts, generated_names = Counter(names), {}
    for i in (i for i in used_indices if not names[i] or name_counts[names[i]] > 1):
        generated_names[i] = f"{names[i]} (column {i + 1})" if names[i] else f"column {i + 1}"
    column_names = [generated_names.get(i, names[i]) for i in used_indices]
    return SourceTable(
        grid.name,
        column_names,
        len(rows),
        lambda index: body[used_indices[index]],
        partial(parse_labels, na_values=options.get("na_values", ())),
        lambda row: f"line {grid.get_line_number(int(rows[row]))}",
        generated_names=[*generated_names.values()],
        heading_rows=[[level[i] for i in used_indices] for level in levels],
        delimiter=grid.delimiter,
        is_grid=True,
        grid_rows=rows,
        grid_columns=used_indices,
        encoded_names=column_names,
    )


def _find_blank_rows(body: pa.Table) -> Mask:
    first, *others = sorted(body.columns, key=is_dictionary, reverse=True)
    is_blank_row = is_blank(first)
    for column in others:
        if len(rows := np.flatnonzero(is_blank_row)):
            is_blank_row[rows] = is_blank(_take_cells(column, rows))
    return is_blank_row


def _take_cells(column: pa.ChunkedArray, rows: Indices) -> pa.ChunkedArray:
    return column if len(rows) == len(column) else take_sorted_rows(column, rows)


def _find_footnote_start(grid: Grid, width: int, start: int, role: RowRole) -> int:
    """Return the index of the first footnote row, or the grid's row count if there is none."""
    end, first_column = len(grid.cells), grid.cells[0]
    tail = grid.get_rows(offset := max(start, end - SEARCH_ROWS))

    def is_data(cells: list[str], table: list[list[str]]) -> bool:
        """Return whether the row shares a value with the table, or is full and has a number."""
        is_full = count_filled(cells) >= max(width, 2) and (
            width > 2 or LOOSE_NUMBER_PATTERN.fullmatch(cells[1])
        )
        return bool(is_full or count_recurring_cells([cells[:width], *table], 0))

    for row, (text, *cells) in enumerate(tail[1:], 1):
        # Footnotes have fewer cells than the table's rows, and no data row follows them.
        if not text or any(cells[width > 3 :]) or any(is_data(x, tail[:row]) for x in tail[row:]):
            continue
        grid_row = offset + row
        if contains_cell(first_column[start:grid_row], first_column[grid_row].as_py()):
            continue
        has_note_prefix, follows_gap = _FOOTNOTE_PATTERN.match(text), grid.follows_gap(grid_row)
        is_prose = any(cell.count(" ") >= 2 for cells in tail[row:] for cell in cells)
        # A record may hold any text, but has all its cells. In one column a gap is a missing value.
        is_record = role != "cell" and grid.cells[width - 1][grid_row].is_valid
        if width > 1 and (
            (is_prose and follows_gap) or (has_note_prefix and (follows_gap or not is_record))
        ):
            return grid_row
        is_sparsest = width > 1 and not any(
            0 < count_filled(cells) <= count_filled(tail[row]) for cells in tail[:row]
        )
        is_sentence = width == 1 and is_prose and follows_gap and text.endswith(".")
        if has_note_prefix or is_sentence or (is_sparsest and (is_prose or follows_gap)):
            raise grid.build_error(
                grid_row,
                "could be a note or data.",
                t"Pass {Option('last_line', str(grid.get_line_number(grid_row) - 1))} if the table"
                t" ends above it, or else"
                t" {Option('last_line', str(grid.get_line_number(end - 1)))}.",
            )
    return end


def _check_header(grid: Grid, header: int, role: RowRole) -> None:
    """Raise if the header resembles the rows below it, as the first record of a file would."""
    head, data_like_names = grid.get_rows(header), list[str]()
    for column in zip(*head[:_HEADER_COMPARISON_ROWS], strict=True):
        name_shape, *below = (re.sub(r"-?\d+(\.\d+)?", "0", cell) for cell in column)
        # In text, only punctuation such as an email address's is informative.
        if "0" not in name_shape:
            name_shape, *below = (re.sub(r"[^@/:]", "", cell) for cell in column)
        data_like_names += column[:1] if name_shape and set(below) - {""} == {name_shape} else ()
    # Columns may be numbered from 0, as pandas writes them, or be a run of years.
    first_number = (
        int(data_like_names[0])
        if len(data_like_names) > 1 and re.fullmatch(r"0|[12]\d{3}", data_like_names[0])
        else 0
    )
    is_numbered = data_like_names == [str(first_number + i) for i in range(len(data_like_names))]
    # A column of unique words is uninformative, so the other columns decide.
    columns = zip(*head, strict=True)
    informative_columns = [
        c for c in columns if len({*c}) < len(c) or any(map(LOOSE_NUMBER_PATTERN.fullmatch, c))
    ]
    compared_count = min(count_filled(head[0]), len(informative_columns))
    is_recurring = 2 * count_recurring_cells(head, 0) > compared_count
    if is_recurring or (role != "cell" and not is_numbered):
        raise grid.build_error(
            header,
            "should be the header, but is like the rows below.",
            t"Remove any repeated header, add a missing one, or pass"
            t" {Option('header_line', str(grid.get_line_number(header)))} if it is the header.",
        )


def _check_row_widths(
    grid: Grid, heading_rows: range, body: pa.Table, rows: Indices, last_column: int
) -> None:
    """Raise if a row has too many or too few cells, which may then be in the wrong columns."""
    width, header = max(
        (sum(column[row].is_valid for column in grid.cells.columns), row) for row in heading_rows
    )
    if last_column >= width:
        raise grid.build_error(
            rows[_find_blank_rows(body.select(range(width, body.num_columns))).argmin()],
            f"has more cells than the {width} of the header on line"
            f" {grid.get_line_number(header)}.",
            t"Quote any cell that holds {grid.delimiter!r}, name every column, or locate the table"
            t" with {Option('header_line', '')} and {Option('last_line', '')}.",
        )
    if body[last_column].null_count:
        is_short = to_mask(body[last_column].is_null())
        short_rows, full_rows = rows[is_short], rows[~is_short]
        hints = [t"Complete it or remove it."]
        if len(full_rows) and short_rows[0] > full_rows[-1]:
            option = Option("last_line", str(grid.get_line_number(short_rows[0]) - 1))
            hints.append(t"If the table ends above it, pass {option}.")
        elif len(full_rows) and short_rows[-1] < full_rows[0]:
            option = Option("first_line", str(grid.get_line_number(full_rows[0])))
            hints.append(t"If the table starts below it, pass {option}.")
        problem = f"has fewer cells than the header on line {grid.get_line_number(header)}."
        raise grid.build_error(short_rows[0], problem, *hints)


def _check_embedded_headers(
    grid: Grid,
    header: int,
    names: list[str],
    body: pa.Table,
    rows: Indices,
    known_marks: set[str],
    options: ReadOptions,
    role: RowRole,
) -> None:
    """Raise if the body has a repeated header, or the header of a second table."""
    candidates, name_matches = _find_header_candidates(
        body, names, allows_numbers="across" in options
    )
    if not len(candidates):
        return
    if name_matches.max() == len(names) and "header_line" not in options:
        option = Option("header_line", str(grid.get_line_number(header)))
        raise grid.build_error(
            rows[candidates[name_matches.argmax()]],
            "repeats the header.",
            t"Remove it, or keep it with {option}.",
        )
    if "last_line" in options:
        return
    tail_columns = zip(
        *grid.get_rows(rows[-SEARCH_ROWS:][0], len(rows[-SEARCH_ROWS:])), strict=True
    )
    if not any(
        LOOSE_NUMBER_PATTERN.fullmatch(c[-1]) or len({*c} - {""}) < count_filled(c)
        for c in tail_columns
    ):
        # Every row is unique, so only a column name marks a header.
        candidates = candidates[name_matches > 0]
    for candidate_count, index in enumerate(candidates[candidates < len(body) - 1].tolist()):
        follows_gap = index > 0 and grid.follows_gap(rows[index])
        line = grid.get_line_number(rows[index])
        # The candidates that directly follow the header can only be subheadings.
        if not follows_gap and (index == candidate_count or candidate_count > SEARCH_ROWS):
            continue
        columns = [
            trim_cells(
                decode_dictionary(column[index : index + SEARCH_ROWS]).fill_null("")
            ).to_pylist()
            for column in body.columns
        ]
        is_incomplete = not (columns[0][0] and columns[-1][0])
        # Among weights, a sign or a letter is a mark, unless it follows a gap.
        unit_pattern = WORD_PATTERN if role == "cell" and not follows_gap else TEXT_PATTERN
        for name, column, (cell, *below) in zip(names, body.columns, columns, strict=True):
            number_count = len([*filter(LOOSE_NUMBER_PATTERN.fullmatch, below)])
            is_numeric = 2 * number_count > count_filled(below)
            is_unit = cell not in known_marks and is_numeric and unit_pattern.fullmatch(cell)
            if (is_unit and is_incomplete and role == "cell") or (
                follows_gap
                and cell not in known_marks
                and (is_unit or cell == name or _has_repeated_new_labels(below, column[:index]))
            ):
                raise grid.build_error(
                    rows[index],
                    "could begin a second table.",
                    t"Pass {Option('last_line', str(line - 1))} to read the first, or"
                    t" {Option('last_line', str(grid.get_line_number(rows[-1])))} if they are all"
                    t" one table.",
                )


def _find_header_candidates(
    body: pa.Table, names: list[str], *, allows_numbers: bool
) -> tuple[Indices, Indices]:
    """Return the rows that could be headers, and how many cells of each equal the column's name.

    Each cell of such a row is blank, its column's name, or text that is unique in its column.
    """

    def estimate_cost(index: int) -> tuple[bool, bool, int]:
        # Numbers, and a column with few labels, rule out the most rows at the least cost.
        head = decode_dictionary(body[index][:SEARCH_ROWS])
        is_numeric = not allows_numbers and _is_unsigned_decimal(head).all()
        return not is_dictionary(body[index]), not is_numeric, len(head.unique())

    rows, name_matches = np.arange(len(body)), np.zeros(len(body), np.intp)
    for i in sorted(range(len(names)), key=estimate_cost):
        column = body[i]
        if not (is_dictionary(column) or allows_numbers):
            cells = _take_cells(column, rows)
            is_retained = ~_is_unsigned_decimal(cells) | to_mask(pc.equal(cells, names[i]))
            rows, name_matches = rows[is_retained], name_matches[is_retained]
        if not len(rows):
            break
        codes, distinct, counts = _count_cells(column, rows)
        text = pc.utf8_trim(trim_cells(distinct), '\ufeff"')  # BOMs of concatenated files
        is_name, is_unique_text = to_mask(pc.equal(text, names[i])), counts == 1
        if not allows_numbers:
            is_unique_text &= ~match_pattern(text, f"^(?:{LOOSE_NUMBER_PATTERN.pattern})$")
        is_candidate = (is_unique_text | is_name | is_blank(text)) & (counts > 0)
        retained = np.flatnonzero(is_candidate[codes]) if is_candidate.any() else rows[:0]
        rows, name_matches = rows[retained], name_matches[retained] + is_name[codes[retained]]
        if not len(rows):
            break
    return rows, name_matches


def _is_unsigned_decimal(cells: pa.ChunkedArray) -> Mask:
    """Return the cells of only digits and points that end in a digit, without a slow pattern."""

    def test_chunk(chunk: pa.Array) -> pa.Array:
        is_numeral = pc.equal(pc.ascii_ltrim(chunk, "0123456789."), "")
        return pc.and_not(is_numeral, pc.or_(pc.ends_with(chunk, "."), pc.equal(chunk, "")))

    return to_mask(
        pa.chunked_array(map_in_threads(test_chunk, cells.chunks, len(cells)), pa.bool_())
    )


def _count_cells(
    column: pa.ChunkedArray, rows: Indices
) -> tuple[Indices, pa.ChunkedArray, Indices]:
    """Return the codes at `rows`, each code's cell, and that cell's count in the whole column."""
    if is_dictionary(column):
        encoded = combine_chunks(column)
        distinct = pa.chunked_array([encoded.dictionary, [""]], pa.string())
        indices = _take_cells(to_chunked(encoded.indices), rows).fill_null(len(distinct) - 1)
        return indices.to_numpy(), distinct, np.append(count_indices(encoded), encoded.null_count)
    column = column.fill_null("")
    codes, distinct = factorize_column(_take_cells(column, rows))
    all_codes = codes if len(rows) == len(column) else pc.index_in(column, distinct).drop_null()
    return codes, distinct, np.bincount(all_codes, minlength=len(distinct))


def _has_repeated_new_labels(labels: list[str], earlier_cells: pa.ChunkedArray) -> bool:
    """Return whether `labels` has repeats, and none of them occurs in `earlier_cells`."""
    return (
        len({*labels}) < len(labels)
        and not to_mask(pc.is_in(decode_dictionary(earlier_cells), pa.array(labels))).any()
    )
