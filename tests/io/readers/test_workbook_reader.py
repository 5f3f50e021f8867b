import datetime as dt
import gzip
import io
import sys
import zipfile
from pathlib import Path

import openpyxl
import pytest

import relcomp as rc
from relcomp.config import override_config
from relcomp.errors import InputError
from tests.io.readers.helpers import read_cells, read_columns, read_with_advice

DAY = dt.date(2020, 1, 2)
NOON = dt.datetime(2020, 1, 2, 12)
TOWN_CELLS = {
    ("North", DAY, 1.125): 1,
    ("North", dt.date(2020, 1, 3), 2.375): 2,
    ("South", dt.date(2020, 1, 3), 1.125): 6,
}


@pytest.fixture
def write_xlsx(tmp_path):
    """Return a function that saves `rows`, and applies `replacements` to the workbook's XML."""

    def write_workbook(rows, merged=(), replacements=(), name="book.xlsx", added_members=()):
        book, path = openpyxl.Workbook(), tmp_path / name
        for row in rows:
            book.active.append(row)
        for cell_range in merged:
            book.active.merged_cells.add(cell_range)  # This keeps the covered cells' values.
        book.save(content := io.BytesIO())
        with zipfile.ZipFile(content) as archive:
            members = {member: archive.read(member).decode() for member in archive.namelist()}
        for old, new in replacements:
            assert any(old in text for text in members.values()), old
            members = {member: text.replace(old, new) for member, text in members.items()}
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for member, text in (members | dict(added_members)).items():
                archive.writestr(member, text)
        return path

    return write_workbook


@pytest.fixture
def write_ods(tmp_path):
    """Return a function that saves one sheet. A row is its cells' XML, after a repeat count."""

    def write_workbook(*rows):
        namespaces = " ".join(
            f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
            for name in ("office", "table", "text")
        )
        body = "".join(
            f'<table:table-row table:number-rows-repeated="{count}">{"".join(cells)}'
            "</table:table-row>"
            for count, *cells in rows
        )
        with zipfile.ZipFile(path := tmp_path / "book.ods", "w") as archive:
            archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
            archive.writestr("META-INF/manifest.xml", "<manifest/>")
            archive.writestr(
                "content.xml",
                f"<office:document-content {namespaces}><office:body><office:spreadsheet>"
                f'<table:table table:name="Towns">{body}</table:table>'
                "</office:spreadsheet></office:body></office:document-content>",
            )
        return path

    return write_workbook


def format_ods_cell(value, attributes=""):
    typed = {
        str: '"string"',
        dt.date: f'"date" office:date-value="{value}"',
    }.get(type(value), f'"float" office:value="{value}"')
    return (
        f"<table:table-cell office:value-type={typed} {attributes}><text:p>{value}</text:p>"
        "</table:table-cell>"
    )


@pytest.mark.parametrize("decimal", [None, ","])
@pytest.mark.parametrize(
    "labels",
    [
        [1.125, 2.375],
        [1.0, 2.5, 1e-7],
        [7, -3],
        [True, False],
        [DAY, dt.date(1850, 5, 6), dt.date(9999, 12, 31)],
        [NOON, dt.datetime(2020, 1, 3)],
        [dt.time(9, 30), dt.time(0, 0, 1)],
        [dt.timedelta(hours=30), dt.timedelta(minutes=1)],
        ["10.10", "10.1", "01"],
    ],
    ids=str,
)
def test_labels_keep_their_value_and_type(write_xlsx, labels, decimal):
    path = write_xlsx([["a", "p"], *([label, 1.125] for label in labels), [None, 2.375]])
    actual = read_cells(path, decimal=decimal)
    assert actual == {**{(label,): 1.125 for label in labels}, (None,): 2.375}
    assert [type(label) for (label,) in actual] == [*map(type, labels), type(None)]


def test_numbers_are_never_taken_for_thousands(write_xlsx):
    path = write_xlsx([["rate", "p"], [1.125, 1], [2.375, 1]])
    assert rc.distribution(path).mean("rate") == 1.75
    path = write_xlsx([["a", "p"], [1.125, 1.125], ["none", "2,5"]])
    assert read_cells(path, decimal=",") == {("1.125",): 1.125, ("none",): 2.5}
    with pytest.raises(InputError, match="in one way"):
        read_cells(path)
    with pytest.raises(InputError, match="in one way"):
        rc.reweight(path, [rc.control(path, ["a"], weight="p", decimal=",")], weight="p")


def test_options_name_a_number_by_its_plain_spelling(write_xlsx):
    path = write_xlsx([["a", 1.125], [2.375, 1.125], [3.5, 2]])
    assert read_cells(path, weight="1.125", na_values=["2.375"]) == {(None,): 1.125, (3.5,): 2}


def test_files_of_a_glob_share_their_types(write_xlsx, tmp_path):
    write_xlsx([["a", "p"], [1.125, 1]], name="1.xlsx")
    write_xlsx([["a", "p"], [2.375, 2], [None, 3]], ["A2:A3"], name="2.xlsx")
    assert read_cells(tmp_path) == {(1.125,): 1, (2.375,): 5}


def test_long_integers_and_errors_are_preserved(write_xlsx):
    rows = [["id", "b"], [111, "#N/A"], [222, "x"]]
    replacements = [(">111<", f">{2**53}<"), (">222<", f">{2**53 + 1}<")]
    actual = read_columns(write_xlsx(rows, replacements=replacements))
    assert actual == {"id": [2**53, 2**53 + 1], "b": ["#N/A", "x"]}


@pytest.mark.parametrize(
    "replacements",
    [
        [(">x<", ">x_x000D_<")],
        [("<fill><patternFill /></fill>", "<fill/>")],
        [(f' r="{reference}"', "") for reference in ("A1", "B1", "A2", "B2", "1", "2")],
        [
            ("schemas.openxmlformats.org/spreadsheetml/2006", "purl.oclc.org/ooxml/spreadsheetml"),
            (
                "schemas.openxmlformats.org/officeDocument/2006",
                "purl.oclc.org/ooxml/officeDocument",
            ),
        ],
    ],
    ids=["escaped return", "empty fill", "no references", "strict"],
)
def test_xml_variants_are_read(write_xlsx, replacements):
    path = write_xlsx([["a", "p"], ["x", 1], ["x ", 2], ["y", 4]], replacements=replacements)
    assert read_cells(path) == {("x",): 3, ("y",): 4}


def test_merged_label_applies_to_all_its_rows(write_xlsx):
    rows = [
        ["People by town"],
        ["year", "region", "town", "p"],
        [2020, "North", "a", 1],
        [None, "hidden", "b", 2],
        [None, None, "c", 6],
        [2021, "Abroad", None, 11],
        ["Source: the census"],
    ]
    path = write_xlsx(rows, ["A1:D1", "A3:A5", "B3:B4", "B6:C6", "A7:XFD1048576"])
    assert read_cells(path) == {
        (2020, "North", "a"): 1,
        (2020, "North", "b"): 2,
        (2020, None, "c"): 6,
        (2021, "Abroad", "Abroad"): 11,
    }
    assert read_columns(path, last_line=6)["region"] == ["North", "North", None, "Abroad"]


def test_merged_weight_is_not_counted_twice(write_xlsx):
    path = write_xlsx([["a", "p"], ["x", 5], ["y"], ["z", 2]], ["B2:B3"])
    assert read_with_advice(path) == {("x",): 5, ("y",): 0, ("z",): 2}


def test_merged_headings_label_their_columns(write_xlsx):
    rows = [
        ["region", "f", None, "m", None, "unknown"],
        [None, "young", "old", "young", "old"],
        ["North", 1, 2, 4, 8, 16],
        ["South", 3, 5, 7, 9, 11],
    ]
    path = write_xlsx(rows, ["A1:A2", "B1:C1", "D1:E1", "F1:F2"])
    actual = read_cells(path, ["region"], across=["sex", "age"])
    assert len(actual) == 10
    assert (actual["North", "m", "old"], actual["South", "unknown", "unknown"]) == (8, 11)


@pytest.mark.parametrize("options", [{}, {"header_line": 2}])
def test_heading_of_two_rows_names_its_column(write_xlsx, options):
    rows = [["region", "sex", None, "unknown"], [None, "f", "m"], ["N", 1, 2, 4], ["S", 3, 5, 7]]
    path = write_xlsx(rows, ["A1:A2", "B1:C1", "D1:D2"])
    actual = read_cells(path, ["region"], across="sex", **options)
    assert [actual["S", sex] for sex in ("f", "m", "unknown")] == [3, 5, 7]
    path = write_xlsx([["a", "b"], [], ["x", "u"], ["y", "u"]], ["A1:A2", "B1:B2"])
    assert read_columns(path, **options) == {"a": ["x", "y"], "b": ["u", "u"]}


def test_overlapping_merged_cells_are_rejected(write_xlsx):
    with pytest.raises(InputError, match="overlap"):
        read_cells(
            write_xlsx(
                [["a", "p"], ["x", 1]],
                ["A1:B2"],
                [('"A1:B2" /></m', '"A1:B2" /><mergeCell ref="A1:B1" /></m')],
            )
        )


def test_formula_in_last_row_requires_stored_value(write_xlsx):
    with pytest.raises(InputError, match="no stored value in cell A4"):
        read_columns(write_xlsx([["a"], ["x"], ["x"], ["=A2"]]))


@pytest.mark.parametrize("name", ["towns.xls", "towns.xlsx"])
def test_xls_is_read_whatever_its_suffix(write_file, name):
    content = gzip.decompress((Path(__file__).parent / "data/towns.xls.gz").read_bytes())
    assert read_cells(write_file(content, name)) == TOWN_CELLS


def test_ods_is_read_with_merged_and_repeated_cells(write_ods):
    first, second, third = ([*map(format_ods_cell, (*k, p))] for k, p in TOWN_CELLS.items())
    first[0] = format_ods_cell("North", 'table:number-rows-spanned="2"')
    second[0] = "<table:covered-table-cell/>"
    padding = '<table:table-cell table:number-columns-repeated="1024"/>'
    header = map(format_ods_cell, ["region", "day", "rate", "p"])
    path = write_ods(
        (2, padding),
        (1, *header),
        (1, *first),
        (1, *second),
        (1, *third, padding),
        (1_048_000, padding),
    )
    assert read_cells(path, header_line=3) == TOWN_CELLS


def test_ods_durations_may_exceed_a_day(write_ods):
    cell = '<table:table-cell office:value-type="time" office:time-value="{}H30M00S"/>'
    rows = [(1, cell.format(hours)) for hours in ("PT01", "PT30", "-PT02")]
    actual = read_columns(write_ods((1, format_ods_cell("a")), *rows))
    assert actual == {"a": [dt.timedelta(hours=hours) for hours in (1.5, 30.5, -2.5)]}


def test_ods_formula_requires_stored_value(write_ods):
    formula = '<table:table-cell table:formula="of:=1+1"/>'
    with pytest.raises(InputError, match="no stored value in cell A4"):
        read_columns(write_ods((1, format_ods_cell("a")), (2, format_ods_cell("x")), (1, formula)))


def test_oversized_sheets_are_rejected(write_xlsx, write_ods):
    path = write_xlsx([["a", "p"], ["x", 1]], replacements=[('r="B2"', 'r="CA1000000"')])
    with pytest.raises(InputError, match=r"extends to cell CA1000000, .* 20,000,000 cells"):
        read_cells(path)
    path = write_ods((1_000_000, format_ods_cell(1, 'table:number-columns-repeated="90"')))
    with pytest.raises(InputError, match="extends to cell CL1000000"):
        read_cells(path)
    with pytest.raises(InputError, match="expands to more than 500 MB"):
        read_cells(write_ods((1_000_000, format_ods_cell("x" * 1000))))


def test_shared_strings_count_once_for_each_cell(write_xlsx):
    strings = f'<sst xmlns="urn:x"><si><t>{"x" * 30_000}</t></si></sst>'
    path = write_xlsx(
        [["a"], *[[7]] * 100],
        replacements=[('t="n"><v>7', 't="s"><v>0')],
        added_members={"xl/sharedStrings.xml": strings},
    )
    assert read_columns(path) == {"a": ["x" * 30_000] * 100}
    with override_config(min_expansion_limit=10**6), pytest.raises(InputError, match="1 MB"):
        read_columns(path)


def test_advice_names_the_larger_sheet(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Read me"])
    sheet = book.create_sheet("Data")
    for row in [["a", "p"], ["x", 1]]:
        sheet.append(row)
    book.save(path := tmp_path / "book.xlsx")
    assert read_with_advice(path) == {("x",): 1}


def test_damaged_workbook_is_rejected(write_xlsx):
    path = write_xlsx([["a", "p"], ["x", 1]], replacements=[("</sheetData>", "")])
    with pytest.raises(InputError, match=r"as an \.xlsx workbook"):
        read_cells(path)
    path.write_bytes(path.read_bytes()[:500])
    with pytest.raises(InputError, match=r"as an \.xlsx workbook"):
        read_cells(path)
    path.write_bytes(b"")
    with pytest.raises(InputError, match="is empty"):
        read_cells(path)


def test_missing_extra_is_named(write_xlsx, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(InputError, match="extra 'excel'"):
        read_cells(write_xlsx([["a", "p"], ["x", 1]]))
