"""Read a sheet of an .xlsx, .xls or .ods workbook with calamine.

The table is found in a grid of text, as in a text file. Its labels then regain their cells' types.
"""

import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from copy import replace
from datetime import date, datetime, time, timedelta
from functools import cache, partial
from itertools import islice
from typing import IO, Any
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError, build_unknown_name_error, format_list, import_optional
from relcomp.hints import Option
from relcomp.io.readers.compression import (
    READ_ERRORS,
    check_expanded_size,
    open_seekable,
    read_inner_name,
)
from relcomp.io.readers.header_detection import (
    Grid,
    LineError,
    align_header,
    find_heading_rows,
    guess_header_row,
)
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.table_detection import RowRole, find_table
from relcomp.io.readers.workbook_scan import (
    CellRange,
    SheetScan,
    XlsxScanner,
    format_cell_reference,
    scan_ods_sheets,
)
from relcomp.labels.column_ops import Column, decode_dictionary, is_text, to_chunked
from relcomp.lazy_imports import is_series

# A sheet may always span this many cells, and this many for each byte of its file.
_MIN_CELL_LIMIT, _MAX_CELLS_PER_BYTE = 20_000_000, 20
_GROUPED_NUMBER_PATTERN = r"^-?[1-9]\d{0,2}\.\d{3}$"
_DURATION_PATTERN = re.compile(r"(-?)PT(\d+)H(\d+)M(\d+(?:\.\d+)?)S")
_DTYPES: dict[frozenset[type], pa.DataType] = {
    frozenset({float}): pa.float64(),
    frozenset({float, int}): pa.float64(),
    frozenset({bool}): pa.bool_(),
    frozenset({date}): pa.date32(),
    frozenset({datetime}): pa.timestamp("us"),
    frozenset({datetime, date}): pa.timestamp("us"),
    frozenset({time}): pa.time64("us"),
    frozenset({timedelta}): pa.duration("us"),
    frozenset({timedelta, time}): pa.duration("us"),
}


class TypedCells:
    """Formats the cells of one source as text, and remembers the value behind each text."""

    def __init__(self, decimal: str) -> None:
        self._decimal = decimal
        self.values: dict[str, object] = {}

    def format_cell(self, value: Any) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, float | int | date | time | timedelta):
            return str(value.value)  # an error such as #N/A
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        text = str(value)
        if isinstance(value, float):
            text = text.replace(".", self._decimal)
        elif isinstance(value, datetime) and value.time() == time.min:
            text = str(value := value.date())
        self.values[text] = value
        return text

    def disambiguate_weights(self, cells: Column) -> Column:
        """Spell a stored 1.125 as 1.1250, whose point cannot be read as a thousands separator."""
        text = decode_dictionary(cells)
        matches = text.filter(pc.match_substring_regex(text, _GROUPED_NUMBER_PATTERN)).unique()
        stored = pa.array([m for m in matches.to_pylist() if m in self.values], text.type)
        return pc.if_else(pc.is_in(text, stored), pc.binary_join_element_wise(text, "0", ""), text)

    def restore_types(self, labels: Column) -> Column:
        """Convert text `labels` that all stand for values of one type, and respell the others."""
        if is_series(labels) or not is_text((text := decode_dictionary(labels)).type):
            return labels
        distinct = text.unique().drop_null()
        values = [self.values.get(label, label) for label in distinct.to_pylist()]
        dtype = _DTYPES.get(frozenset(map(type, values)))
        if dtype == pa.timestamp("us"):
            values = [datetime.fromisoformat(str(value)) for value in values]
        elif dtype == pa.duration("us"):
            values = [
                datetime.combine(date.min, v) - datetime.min if isinstance(v, time) else v
                for v in values
            ]
        elif dtype == pa.float64():
            values = [float(str(value)) for value in values]
        converted = pa.array(values if dtype else map(str, values), dtype or text.type)
        return to_chunked(converted.take(pc.index_in(text, distinct)))


def open_sheet_table(
    path: str, weight: str | None, options: ReadOptions, role: RowRole, typed_cells: TypedCells
) -> SourceTable:
    """Open the table in the sheet that `options` names, or else in the only nonempty one."""
    with open_seekable(path) as file, _translate_workbook_errors(path):
        title, values, scan = _read_sheet(path, file, options.get("sheet"))
    name = f"{path} (sheet {title!r})"
    if not values:
        raise InputError(f"{name} is empty.")
    line_errors = {
        row + 1: LineError(
            f"has a formula with no stored value in cell {format_cell_reference(row, column)}.",
            t"Open the workbook in a spreadsheet program and save it, or write the value there.",
        )
        for row, column in scan.uncached_formulas
    }
    columns = [
        ["" if value is None else typed_cells.format_cell(value) for value in column]
        for column in zip(*values, strict=True)
    ]
    del values

    merged_ranges = _clip_merged_ranges(name, columns, scan.merged_ranges)
    header = options.get("header_line", 0) - 1

    def build_grid(select_cells: Callable[[range, range], tuple[range, range]]) -> Grid:
        """Write each merged range's text to the rows and columns that `select_cells` returns."""
        for text, all_rows, all_indices in merged_ranges:
            extent = all_rows, all_indices
            for (rows, indices), value in ((extent, ""), (select_cells(*extent), text)):
                for index in indices:
                    columns[index][rows.start : rows.stop] = [value] * len(rows)
        arrays = [pa.array(column, pa.string()) for column in columns]
        cells = pa.table(arrays, [*map(str, range(len(columns)))])
        return Grid(name, cells, lambda row: row + 1, line_errors)

    def select_one_cell(rows: range, indices: range) -> tuple[range, range]:
        if header not in rows:
            return rows[:1], indices[:1]
        # A heading of several rows belongs to the last, beside the other columns' own names.
        return range(header, header + 1) if "header_line" in options else rows[-1:], indices[:1]

    if merged_ranges and header < 0:
        header = guess_header_row(build_grid(lambda rows, indices: (rows, indices[:1])), weight)
    # Titles and notes are recognized by their few cells, so merged cells are filled afterwards.
    unfilled = table = find_table(grid := build_grid(select_one_cell), weight, options, role)
    if merged_ranges:
        headings = find_heading_rows(grid, weight, options)
        filled = align_header(build_grid(lambda rows, indices: (rows, indices)), headings[-1])
        levels = filled.get_rows(headings.start, len(headings))
        table = replace(
            table,
            get_column=lambda i: filled.cells[unfilled.grid_columns[i]].take(unfilled.grid_rows),
            heading_rows=[[level[i] for i in table.grid_columns] for level in levels],
        )
    # A count that spans several cells counts once, whereas each record has its own weight.
    get_cells = (unfilled if role == "cell" else table).get_column

    def get_weights(index: int) -> Column:
        return typed_cells.disambiguate_weights(get_cells(index))

    getters = {name: partial(get_weights, index) for index, name in enumerate(table.names)}
    return replace(table, weight_getters=getters)


def _clip_merged_ranges(
    name: str, columns: list[list[str]], ranges: Sequence[CellRange]
) -> list[tuple[str, range, range]]:
    """Return the text, the rows and the column indices of each range that lies in the grid."""
    all_rows, all_indices = range(len(columns[0])), range(len(columns))
    clipped = [
        (columns[left][top], rows, indices)
        for (top, left), (bottom, right) in ranges
        if (rows := all_rows[top : bottom + 1]) and (indices := all_indices[left : right + 1])
    ]
    if sum(len(rows) * len(indices) for _, rows, indices in clipped) > len(all_rows) * len(columns):
        raise InputError(
            f"The merged cells of {name} overlap.",
            "Open the workbook in a spreadsheet program and save it.",
        )
    return clipped


@contextmanager
def _translate_workbook_errors(path: str) -> Iterator[None]:
    calamine = import_optional("python_calamine", "excel")
    parse_errors = calamine.CalamineError, LookupError, SyntaxError, ValueError, OverflowError
    try:
        yield
    except InputError:
        raise
    except BaseException as error:
        # A panic in Rust is not an `Exception`, and its class cannot be imported.
        is_panic = type(error).__name__ == "PanicException"
        if not (is_panic or isinstance(error, (*parse_errors, *READ_ERRORS))):
            raise
        suffix = read_inner_name(path).suffix.lower()
        raise InputError(
            f"Cannot read {path} as an {suffix} workbook: {str(error).rstrip('.')}.",
            "It has a password, is damaged, or has another format. Save it as .xlsx without a"
            " password or, if it is text, end its name in .csv.",
        ) from error


def _read_sheet(
    path: str, file: IO[bytes], selector: str | int | None
) -> tuple[str, list[list[Any]], SheetScan]:
    """Return the sheet's title, its values from A1 on, and its scan with all the merged ranges."""
    calamine = import_optional("python_calamine", "excel")
    ods_scans, xlsx_scanner = dict[str, SheetScan](), None
    if file.read(2) == b"PK":  # Programs give any of the suffixes to any of the formats.
        archive = ZipFile(file)
        check_expanded_size(path, sum(member.file_size for member in archive.infolist()))
        # calamine ignores the declared sizes, which this confirms.
        if corrupt_member := archive.testzip():
            raise ValueError(f"{corrupt_member} is corrupt")
        if "content.xml" in archive.namelist():
            ods_scans = scan_ods_sheets(archive)
            _check_sheet_sizes(path, ods_scans.values())  # All are allocated on opening.
        else:
            xlsx_scanner = XlsxScanner(archive)
    file.seek(0)
    with calamine.CalamineWorkbook.from_filelike(file) as workbook:

        @cache
        def load_sheet(title: str) -> tuple[Any, SheetScan]:
            if title in ods_scans:
                return workbook.get_sheet_by_name(title, load_merged_cells=False), ods_scans[title]
            index = workbook.sheet_names.index(title)
            scan = xlsx_scanner.scan_sheet(index) if xlsx_scanner else SheetScan()
            _check_sheet_sizes(path, [scan])
            sheet = workbook.get_sheet_by_name(title, load_merged_cells=True)
            return sheet, replace(scan, merged_ranges=sheet.merged_cell_ranges)

        def count_cells(title: str) -> int:
            sheet, scan = load_sheet(title)
            return int(sheet.height * sheet.width) + len(scan.uncached_formulas)

        worksheet_type = calamine.SheetTypeEnum.WorkSheet
        titles = [s.name for s in workbook.sheets_metadata if s.typ == worksheet_type]
        sheet, scan = load_sheet(title := _select_sheet(path, titles, selector, count_cells))
    rows = sheet.to_python(skip_empty_area=False, preserve_errors=True, empty_as_none=True)
    if ods_scans:
        rows = [[*map(_parse_ods_duration, cells)] for cells in rows]
    _restore_stored_values(rows, scan)
    return title, rows, scan


def _parse_ods_duration(value: object) -> object:
    """Convert the ISO text that calamine returns for a time outside one day."""
    if not (isinstance(value, str) and (match := _DURATION_PATTERN.fullmatch(value))):
        return value
    duration = timedelta(hours=int(match[2]), minutes=int(match[3]), seconds=float(match[4]))
    return -duration if match[1] else duration


def _restore_stored_values(rows: list[list[Any]], scan: SheetScan) -> None:
    if scan.uncached_formulas:  # calamine's range omits them.
        rows += ([] for _ in range(scan.row_count - len(rows)))
        for cells in rows:
            cells += [None] * (scan.column_count - len(cells))
    for row, column in scan.uncached_formulas:
        rows[row][column] = "=..."
    for (row, column), integer in scan.long_integers.items():
        rows[row][column] = integer
    for (row, column), days in scan.negative_numbers.items():
        if isinstance(rows[row][column], time):
            rows[row][column] = scan.date_epoch + timedelta(milliseconds=round(days * 86_400_000))


def _check_sheet_sizes(path: str, scans: Collection[SheetScan]) -> None:
    check_expanded_size(path, sum(scan.text_length for scan in scans))
    cell_limit = max(_MIN_CELL_LIMIT, _MAX_CELLS_PER_BYTE * os.path.getsize(path))
    if sum(scan.row_count * scan.column_count for scan in scans) > cell_limit:
        scan = max(scans, key=lambda scan: scan.row_count * scan.column_count)
        last_cell = format_cell_reference(scan.row_count - 1, scan.column_count - 1)
        raise InputError(
            f"A sheet of {path} extends to cell {last_cell}, and a workbook of this size may span"
            f" at most {cell_limit:,} cells.",
            "Delete any stray cells far from the table, or save the table as CSV.",
        )


def _select_sheet(
    path: str, titles: list[str], selector: str | int | None, count_cells: Callable[[str], int]
) -> str:
    if selector is None:
        nonempty = [*islice(filter(count_cells, titles), 2)]
        if len(nonempty) > 1:
            raise InputError(
                f"{path} has the sheets {format_list(titles)}.",
                t"Choose one, such as {Option('sheet', repr(max(nonempty, key=count_cells)))}.",
            )
        return (nonempty or titles)[0]
    if selector in titles:
        return str(selector)
    if str(selector).isdecimal() and 1 <= int(selector) <= len(titles):
        return titles[int(selector) - 1]
    raise build_unknown_name_error("sheet", selector, titles, path)
