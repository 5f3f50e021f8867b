"""Scan the XML of an .xlsx or .ods workbook for what calamine does not report.

That is a sheet's size before it is allocated, formulas without a stored value, the merged cells of
an .ods file, and the numbers that calamine's conversions would change.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import cache, cached_property
from xml.etree.ElementTree import Element, fromstring, iterparse
from zipfile import ZipFile

type CellIndex = tuple[int, int]  # the row and the column, from 0
type CellRange = tuple[CellIndex, CellIndex]  # the first and the last cell

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_VALUE_TYPE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}value-type"
_SPACE_COUNT = "{urn:oasis:names:tc:opendocument:xmlns:text:1.0}c"
_MAX_EXACT_DIGITS = 15  # of an integer in a double


@dataclass
class SheetScan:
    """`row_count` and `column_count` extend from A1 to the last cells that have a value."""

    row_count: int = 0
    column_count: int = 0
    text_length: int = 0  # of shared or repeated text, counted once for each cell
    uncached_formulas: list[CellIndex] = field(default_factory=list)
    merged_ranges: list[CellRange] = field(default_factory=list)
    long_integers: dict[CellIndex, int] = field(default_factory=dict)
    # If such a number is formatted as a date, calamine returns only its time of day.
    negative_numbers: dict[CellIndex, float] = field(default_factory=dict)
    date_epoch: datetime = datetime(1899, 12, 30)

    def include_cell(self, row: int, column: int) -> None:
        if row >= self.row_count:
            self.row_count = row + 1
        if column >= self.column_count:
            self.column_count = column + 1


class XlsxScanner:
    """Scans the sheets of an .xlsx workbook, in the Transitional or the Strict namespaces."""

    def __init__(self, archive: ZipFile) -> None:
        self._archive = archive
        self._members = {n.replace("\\", "/").lower(): n for n in archive.namelist()}
        self._workbook = fromstring(archive.read(self._resolve_member("workbook.xml")))
        relationships = fromstring(archive.read(self._resolve_member("_rels/workbook.xml.rels")))
        self._targets = {r.get("Id"): r.attrib["Target"] for r in relationships}

    def _resolve_member(self, target: str) -> str:
        path = posixpath.normpath(posixpath.join("/xl", target))
        return self._members[path.lstrip("/").lower()]

    def _iter_elements(self, target: str, tag: str) -> Iterator[Element]:
        with self._archive.open(self._resolve_member(target)) as file:
            for _, element in iterparse(file):
                if element.tag.endswith(tag):
                    yield element
                    element.clear()

    @cached_property
    def _string_lengths(self) -> list[int]:
        return [sum(map(len, s.itertext())) for s in self._iter_elements("sharedStrings.xml", "si")]

    def scan_sheet(self, index: int) -> SheetScan:
        """Scan the sheet at `index`, from 0, among all the workbook's sheets."""
        scan, row = SheetScan(), -1
        if any(e.get("date1904") in ("1", "true") for e in self._workbook.findall("{*}workbookPr")):
            scan.date_epoch = datetime(1904, 1, 1)
        sheet = self._workbook.findall("{*}sheets/{*}sheet")[index]
        (target,) = (self._targets[v] for key, v in sheet.items() if key.endswith("}id"))
        for cells in self._iter_elements(target, "row"):
            row, column = int(cells.get("r", row + 2)) - 1, -1
            value_tag, formula_tag = (cells.tag.removesuffix("row") + name for name in "vf")
            for cell in cells:
                if reference := cell.get("r"):
                    letters = reference.rstrip("0123456789")
                    row, column = int(reference[len(letters) :]) - 1, _parse_column(letters)
                else:
                    column += 1
                if not len(cell):
                    continue
                scan.include_cell(row, column)
                dtype = cell.get("t", "n")
                if not (value := cell.findtext(value_tag)):
                    if dtype not in ("str", "inlineStr") and cell.find(formula_tag) is not None:
                        scan.uncached_formulas.append((row, column))
                elif dtype == "s":
                    scan.text_length += self._string_lengths[int(value)]
                elif dtype == "n":
                    if len(value) > _MAX_EXACT_DIGITS and value.removeprefix("-").isdecimal():
                        scan.long_integers[row, column] = int(value)
                    elif value[0] == "-" and cell.get("s"):
                        scan.negative_numbers[row, column] = float(value)
        return scan


@cache
def _parse_column(letters: str) -> int:
    if not re.fullmatch("[A-Za-z]{1,3}", letters):
        raise ValueError(f"{letters!r} is not a column")
    return sum((ord(c) - 64) * 26**power for power, c in enumerate(letters.upper()[::-1])) - 1


def format_cell_reference(row: int, column: int) -> str:
    """Return a reference such as "B3" for the indices 2 and 1."""
    letters = ""
    while column >= 0:
        letters, column = chr(65 + column % 26) + letters, column // 26 - 1
    return f"{letters}{row + 1}"


def scan_ods_sheets(archive: ZipFile) -> dict[str, SheetScan]:
    """Scan each sheet, by name. An element of an .ods file may stand for many rows or cells."""
    scans, scan, row = dict[str, SheetScan](), SheetScan(), 0
    with archive.open("content.xml") as file:
        for _, element in iterparse(file):
            if element.tag == f"{_TABLE}table":
                scans[element.get(f"{_TABLE}name", "")], scan, row = scan, SheetScan(), 0
            elif element.tag == f"{_TABLE}table-row":
                row_count = _get_count(element, "rows-repeated")
                _scan_ods_row(scan, element, row, row_count)
                row += row_count
                element.clear()
    return scans


def _scan_ods_row(scan: SheetScan, cells: Element, row: int, row_count: int) -> None:
    column = 0
    for cell in cells:
        column_count = _get_count(cell, "columns-repeated")
        if len(cell) or cell.get(_VALUE_TYPE):
            scan.include_cell(row + row_count - 1, column + column_count - 1)
            length = sum(map(len, cell.itertext()))
            length += sum(abs(int(child.get(_SPACE_COUNT, 0))) for child in cell.iter())
            scan.text_length += length * row_count * column_count
            height, width = _get_count(cell, "rows-spanned"), _get_count(cell, "columns-spanned")
            if height * width > 1:
                scan.merged_ranges.append(((row, column), (row + height - 1, column + width - 1)))
        elif cell.get(f"{_TABLE}formula"):
            scan.include_cell(row, column)
            scan.uncached_formulas.append((row, column))
        column += column_count


def _get_count(element: Element, name: str) -> int:
    return max(int(element.get(f"{_TABLE}number-{name}", 1)), 1)
