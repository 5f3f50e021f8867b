import csv
import io
import os
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relcomp.errors import InputError
from relcomp.io.formula_escaping import escape_formulas, unescape_formulas
from relcomp.io.readers import read_weighted
from tests.io.readers.helpers import read_cells, read_columns

CLEAN_CSV = "town,sex,p\nLiège,f,1500\nLiège,m,2.5\nDe Panne,f,12\nDe Panne,m,7\n"
EXPECTED_CELLS = {
    ("Liège", "f"): 1500,
    ("Liège", "m"): 2.5,
    ("De Panne", "f"): 12,
    ("De Panne", "m"): 7,
}
IRREGULAR_CSVS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars": CLEAN_CSV.replace(",", "|"),
    "byte-order mark": "\ufeff" + CLEAN_CSV.replace("town", '"town"'),
    "CRLF": CLEAN_CSV.replace("\n", "\r\n"),
    "CR": CLEAN_CSV.replace("\n", "\r"),
    "mixed line ends": CLEAN_CSV.replace("\n", "\r\n", 2),
    "spaces": CLEAN_CSV.replace(",", " , ").replace("\n", " \n"),
    "spaces around quotes": CLEAN_CSV.replace(",f,", ',   "f"  ,'),
    "empty rows": CLEAN_CSV.replace("2.5\n", "2.5\n\n,,\n  \n") + ",,\n\n",
    "trailing separators": CLEAN_CSV.replace("\n", ",\n"),
    "trailing separators below the header": CLEAN_CSV.replace("\n", ",\n").replace(",\n", "\n", 1),
    "title": "People by town\n" + CLEAN_CSV,
    "padded title": "People,,\n,,\n" + CLEAN_CSV,
    "title with a comma": "People, 2021\n\n" + CLEAN_CSV,
    "export details": "Exported,2024-01-31\nRows,4\n\n" + CLEAN_CSV,
    "separator line": "sep=;\n" + CLEAN_CSV.replace(",", ";"),
    "source": CLEAN_CSV + "Source: Statbel\n",
    "padded notes": CLEAN_CSV + ",,\nFigures are rounded to units.,,\nProvisional,,\n",
    "notes under a heading": CLEAN_CSV + "\nNotes,,\nRounded to base 3.,,\n",
    "notes with commas": CLEAN_CSV + "\nSource: census\nRounded, as ever\n",
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN_CSV.splitlines())),
    "decomposed accents": CLEAN_CSV.replace("è", "e\u0300", 1),
    "no-break space": CLEAN_CSV.replace("De Panne", "De\xa0Panne", 1),
}


@pytest.mark.parametrize("case", IRREGULAR_CSVS)
def test_irregular_file_matches_clean_file(write_file, case):
    assert read_cells(write_file(IRREGULAR_CSVS[case])) == EXPECTED_CELLS
    if case != "empty rows":  # Among records, `,,` is one whose values are all missing.
        assert read_columns(write_file(IRREGULAR_CSVS[case])) == read_columns(write_file(CLEAN_CSV))


def test_footnotes_and_errors_are_detected_in_long_file(write_file):
    body = "a,b,p\n" + "".join(f"{i},x,1\n" for i in range(1000))
    assert len(read_cells(write_file(body + "\nSource: a census\n"))) == 1000
    with pytest.raises(InputError, match=r"Line 1003 .* more cells"):
        read_cells(write_file(body + "\n7,x,1,500\n"))
    with pytest.raises(InputError, match=r"Line 1002 .* repeats the header"):
        read_columns(write_file(body + body))
    assert read_cells(write_file(body + '7,"two\nlines",1\n'))[7, "two\nlines"] == 1
    assert len(read_cells(write_file(body), first_line=502, last_line=901)) == 400


@pytest.mark.parametrize(
    ("text", "message", "option", "rows"),
    [
        ("Place,,Who\nt,a,s\nx,1,f\nx,2,m\n", "header_line=2", {"header_line": 2}, 2),
        ("By,me\nOn,Monday\n\nt,s\nx,f\nx,m\ny,f\n", "header_line=4", {"header_line": 4}, 3),
        ("x,f\ny,m\nx,m\ny,f\n", "missing one", {"header_line": 1}, 3),
        ("s,age\n,years\nf,1\nm,2\nf,3\n", "first_line=3", {"first_line": 3}, 3),
        ("t,s\nx,f\ny,m\nnot yet final,\n", "last_line=3", {"last_line": 3}, 2),
        ("t,s\nx,f\ny,m\nnot yet final,\n", "last_line=4", {"last_line": 4}, 3),
        ("t,s,u\nx,f,1\ny,m,2\ny,m", "Line 4 .* fewer cells", {"last_line": 3}, 2),
        ("t,s\nx,f\ny,m\n,\nProvisional,\n", "last_line=4", {"last_line": 4}, 2),
        ("t,u;v\nx,y;z\n", "delimiter=", {"delimiter": ";"}, 1),
    ],
)
def test_ambiguous_line_error_names_option(write_file, text, message, option, rows):
    with pytest.raises(InputError, match=message):
        read_columns(write_file(text))
    assert {len(column) for column in read_columns(write_file(text), **option).values()} == {rows}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ('"\r"\n', "is empty"),
        (" \n,,\n", "is empty"),
        ("a,p\n", "no rows"),
        ('a,p\nx,1\n"y,2\nz,3\n', "Line 3 .* quote"),
        ("a,p\nx,1\ny,1,500\nz,2\n", "Line 3 .* more cells"),
        ("a,p\nx,1,5\ny,2,25\n", "Line 2 .* more cells"),
        (",a,p\n7,x,5\n2,y,6\n", "rename=.'column 1'"),
        ("a,a,p\nx,y,1\n", r"rename=.'a \(column 1\)'"),
        ("a,p\né,1\n".encode("cp1252"), "encoding="),
    ],
)
def test_malformed_file_is_rejected(write_file, text, message):
    with pytest.raises(InputError, match=message):
        read_cells(write_file(text))


def test_sparse_records_are_not_footnotes(write_file):
    text = "answer,age\n1) Agree fully,30\nno idea at all,\n2) Agree in part,\n"
    assert read_columns(write_file(text), last_line=4)["age"] == [30, None, None]
    text = "answer,age\nyes,\nno,4\nno idea at all,\n"
    assert read_columns(write_file(text))["answer"] == ["yes", "no", "no idea at all"]
    assert read_columns(write_file("a\nx;y\nz\nnone of the above\n"))["a"] == [
        "x;y",
        "z",
        "none of the above",
    ]


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["1", "-20", "", "0"], [1, -20, None, 0]),
        (["85.0", "-1.0"], [85, -1]),
        (["1.0", "2", "1"], [1, 2, 1]),
        (["1.0", "2", "1.5"], ["1.0", "2", "1.5"]),
        (["1.00", "2"], ["1.00", "2"]),
        (["1"] * 30_000 + ["01"], ["1"] * 30_000 + ["01"]),
        (["10.1", "10.10"], ["10.1", "10.10"]),
        (["NA", "1", "2", "1", "None", "yes"], ["NA", "1", "2", "1", "None", "yes"]),
        (["+65", "-0"], ["+65", "-0"]),
        (["9007199254740993", "1"], [2**53 + 1, 1]),
        ([str(2**70), "", "0"], [2**70, None, 0]),
    ],
)
def test_label_text_is_preserved(write_file, cells, labels):
    assert (
        read_columns(write_file("a,b\n" + "".join(f"{cell},x\n" for cell in cells)))["a"] == labels
    )


@pytest.mark.parametrize(
    ("delimiter", "cells", "weights"),
    [
        (";", ["0,5", "1,500"], [0.5, 1.5]),
        (";", ["1.234,5", "1.500"], [1234.5, 1500]),
        (";", ["1\xa0234,5", "2"], [1234.5, 2]),
        (";", ["0.125", "1.500"], [0.125, 1.5]),
        (",", ["1,500", "2.5"], [1500, 2.5]),
        (",", ["1,500", "1,234,567"], [1500, 1234567]),
        (",", ["1.125", "12"], [1.125, 12]),
        (",", ["1.500", "2.250"], [1.5, 2.25]),
        (",", ["1e3", " 2 "], [1000, 2]),
        (",", ["12.5%", "87.5 %"], [0.125, 0.875]),
    ],
)
def test_weights_parse_with_either_decimal_mark(write_file, delimiter, cells, weights):
    text = f"a{delimiter}p\n" + "".join(f'x{delimiter}"{cell}"\n' for cell in cells)
    assert read_weighted(write_file(text)).weights.tolist() == weights


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(("cell", "point", "comma"), [("1,500", 1500, 1.5), ("1.500", 1.5, 1500)])
def test_ambiguous_separator_requires_decimal_option(write_file, delimiter, cell, point, comma):
    path = write_file(f'a{delimiter}p\nx{delimiter}12\ny{delimiter}"{cell}"\n')
    with pytest.raises(InputError, match=rf"'{cell}' .* line 3, .* decimal="):
        read_cells(path)
    assert read_cells(path, decimal=".")["y",] == point
    assert read_cells(path, decimal=",")["y",] == comma


def test_nan_among_decimal_commas_is_not_a_number(write_file):
    with pytest.raises(InputError, match=r"'nan' .* line 3, is not a number"):
        read_cells(write_file("a;p\nx;0,5\ny;nan\n"))


def test_mixed_decimal_marks_are_rejected(write_file):
    with pytest.raises(InputError, match=r"'2,5' .* line 4, .* one way"):
        read_cells(write_file("a;p\nx;0.5\ny;1.5\nz;2,5\n"))


def test_mark_error_names_line(write_file):
    path = write_file('Title\n\na,p\n"two\nlines",1\n\ny,S\nz,\n')
    with pytest.raises(InputError, match=r"'S' .* column 'p', line 7, .* marks=\{'S': 0\}"):
        read_cells(path)
    with pytest.raises(InputError, match="line 8, is missing"):
        read_cells(path, marks={"S": 2})
    assert read_weighted(path, marks={"S": 2, "": 0}).weights.tolist() == [1, 2, 0]


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_encoding_option_decodes_file(write_file, encoding):
    assert read_cells(write_file(CLEAN_CSV.encode(encoding)), encoding=encoding) == EXPECTED_CELLS


def test_glob_concatenates_and_existing_path_is_literal(write_file, tmp_path):
    write_file("a,p\n1,1\n", "t1.csv")
    write_file("Second part\np;a\n2;01\n", "t2.csv")
    assert read_cells(tmp_path / "t?.csv") == {("1",): 1, ("01",): 2}
    assert read_cells(write_file("a,p\nown,1\n", "t[1].csv")) == {("own",): 1}
    write_file("a,p\n3,x\n", "t3.csv")
    with pytest.raises(InputError, match=r"line 2 of .*t3\.csv"):
        read_cells(tmp_path / "t?.csv")
    write_file("b,p\n3,1\n", "t3.csv")
    with pytest.raises(InputError, match=r"t3\.csv has 'b', 'p'"):
        read_cells(tmp_path / "t?.csv")


def test_concurrent_reads_leave_no_temporary_files(write_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = write_file(IRREGULAR_CSVS["mixed line ends"])
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(read_cells, [path] * 12)) == [EXPECTED_CELLS] * 12
    assert os.listdir() == ["table.csv"]


def test_only_formulas_are_escaped():
    formulas = ["=1+1", "@SUM(A1)", "+cmd|x", "-A1", "-2+3*A1", "\tx", "\rx", "'=1", ' "=1']
    formulas += [sign + "A1" for sign in "\uff1d\uff0b\uff0d\uff20"]
    ordinary = [
        "-1",
        "+65",
        "-",
        "--",
        "-5--1",
        "-1.5e-3",
        "a=b",
        "'s-Gravenhage",
        "a;-1",
        "",
        None,
    ]
    inner = escape_formulas(pa.array(["a;=1+1", "a,@b\t+c", 'a\n"=1'])).to_pylist()
    assert inner == ["a;'=1+1", "a,'@b\t'+c", "a\n'\"=1"]
    assert escape_formulas(pa.array(formulas)).to_pylist() == ["'" + label for label in formulas]
    assert escape_formulas(pa.array(ordinary)).to_pylist() == ordinary
    assert escape_formulas(pa.array(["=a", "b"]).dictionary_encode()).to_pylist() == ["'=a", "b"]
    assert escape_formulas(pa.array([-1])).to_pylist() == [-1]


SPECIAL_CHARACTER_TEXT = st.text("'=+-@ 1e.a,;|\t\"\n\ré\uff0d", max_size=6)


@given(st.lists(SPECIAL_CHARACTER_TEXT, min_size=1))
def test_formula_escaping_round_trips(labels):
    assert unescape_formulas(escape_formulas(pa.array(labels))).to_pylist() == labels


@given(
    st.lists(st.tuples(*[SPECIAL_CHARACTER_TEXT.map(str.strip)] * 2), min_size=1, max_size=8),
    st.sampled_from(["\n", "\r\n"]),
)
def test_escaped_csv_round_trips(tmp_path_factory, rows, line_end):
    columns = [["x", *column] for column in zip(*rows, strict=True)]
    text = io.StringIO()
    written = [escape_formulas(pa.array(column)).to_pylist() for column in columns]
    for row in [("=A", "B", "p"), *zip(*written, range(1, 99), strict=False)]:
        csv.writer(text).writerow(row)
        text.seek(text.tell() - 2)
        text.write(line_end)
        text.truncate()
    path = tmp_path_factory.mktemp("written") / "t.csv"
    path.write_bytes(text.getvalue().encode())
    table = read_weighted(path, blanks="missing", totals="keep")
    assert list(table.columns) == ["=A", "B"]
    for actual, labels in zip(table.columns.values(), columns, strict=True):
        assert actual.to_pylist() == [x or None for x in labels]


@given(st.text('ap1,;" \n\r\t\0.', max_size=40), st.sampled_from(["p", None]))
def test_arbitrary_text_gives_table_or_input_error(tmp_path_factory, text, weight):
    path = tmp_path_factory.mktemp("any") / "t.csv"
    path.write_bytes(text.encode())
    try:
        table = read_weighted(path, weight=weight)
    except InputError as error:
        assert "t.csv" in str(error)  # noqa: PT017
    else:
        assert len({len(column) for column in table.columns.values()}) <= 1


@pytest.mark.parametrize(
    ("second", "arguments"),
    [
        ("age,n\nyoung,1\nold,2\n", {"weight": "n"}),
        ("age,people\nyoung,4\nold,5\n", {"weight": "n"}),
        ("age,town\nyoung,x\nold,y\nold,x\n", {"weight": None}),
        ("age,n\nyoung,4\n", {"variables": ["sex"], "across": "year"}),
    ],
)
@pytest.mark.parametrize("gap", ["\n", ",\n"])
def test_second_table_is_detected(write_file, second, gap, arguments):
    path = write_file(f"sex,n\nf,1\nm,2\nf,3\n{gap}{second}")
    with pytest.raises(InputError, match=r"Line 6 .* second table. Pass last_line=5"):
        read_cells(path, **arguments)
    assert {row[0] for row in read_cells(path, **arguments, last_line=5)} == {"f", "m"}


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffx,y\na,b\n\ufeffx,y\nc,d\n",
        '\ufeff"x","y"\na,b\n\ufeff"x","y"\nc,d\n',
        "x\n" + "f\n" * 120_000 + "x\nm\n",
    ],
    ids=["marked", "marked and quoted", "one column"],
)
def test_concatenated_files_are_rejected(write_file, text):
    with pytest.raises(InputError, match="repeats the header"):
        read_columns(write_file(text))


def test_blank_line_does_not_start_second_table(write_file):
    assert len(read_columns(write_file("a,b\nx,u\ny,v\n\nz,w\nx,v\ny,u\ny,u\n"))["a"]) == 6
    assert len(read_cells(write_file("a,p\nx,1\n\ny,S\nz,2\nw,3\n"), marks={"S": 0})) == 4


def test_oversized_cell_error_names_line(write_file):
    with pytest.raises(InputError, match=r"Line 2 .* more than 131,072 characters"):
        read_columns(write_file(f'a,b\n"{"x" * 200_000}",1\n'))


def test_windows_system_files_are_ignored(write_file, tmp_path):
    for name in ("~$table.xlsx", "Thumbs.db", "desktop.ini"):
        write_file(b"\xff", name)
    write_file(CLEAN_CSV)
    assert read_cells(tmp_path) == EXPECTED_CELLS
