"""Following the advice in an error gives the expected table."""

import io
import os
import re

import duckdb
import openpyxl
import pandas as pd
import polars as pl
import pytest

from relcomp.errors import InputError
from relcomp.io.readers import select_columns
from tests.io.readers.helpers import read_cells, read_columns, read_with_advice

CSV_TEXT = "a,p\nx,1000\ny,2500\n"
FRAME = pd.DataFrame({"a": ["x", "y"], "p": [1000, 2500]})
EXPECTED_CELLS = {("x",): 1000, ("y",): 2500}
WIDE_CSV = "a,f,m\nx,1,2\n"
EXPECTED_CROSSTAB = {("x", "f"): 1, ("x", "m"): 2}
ACROSS_OPTIONS = {"variables": ["a"], "across": "s"}
EXPECTED_RECORDS = {("x", "u"): 1, ("y", "v"): 1}
RECORD_OPTIONS = {"weight": None}


@pytest.fixture
def read_source(write_file):
    def read_content(source, **arguments):
        return read_cells(
            write_file(source) if isinstance(source, str | bytes) else source, **arguments
        )

    return read_content


@pytest.mark.parametrize(
    ("text", "arguments", "expected"),
    [
        ("a\tp\nx\t1000 e\ny\t2500bp\nz\t: c\nw\t:\n", {}, EXPECTED_CELLS | {("z",): 0, ("w",): 0}),
        ("a,p\nx,1000*\ny,2500 (r)\n", {}, EXPECTED_CELLS),
        ("a,p\nx,1000\nz,..\ny,2500\nw,\n", {}, EXPECTED_CELLS | {("z",): 0, ("w",): 0}),
        ('a,p\nx,"1,000"\ny,2500\n', {}, EXPECTED_CELLS),
        ("a,p\n,%\nx,1000\ny,2500\n", {}, EXPECTED_CELLS),
        ("a,p\nArea,Number of people\nx,1000\ny,2500\n", {}, EXPECTED_CELLS),
        ("a,p\n,Persons\nx,1000\ny,2500\n,Years\nMedian,41\n", {}, EXPECTED_CELLS),
        ("a,p\nx,1000\ny,2500\n\nb,q\nu,1\nv,2\n", {}, EXPECTED_CELLS),
        ("a,p\nx,1000\ny,2500\nnot yet final,\n", {}, EXPECTED_CELLS),
        ("a,p\nx,1000\ny,2500\nRazem,3500\n", {}, EXPECTED_CELLS),
        ("a;b,p\nx;u,1\n", {"variables": ["a"], "weight": None}, {("x",): 1}),
        (
            "a,p\nx,1000\ny,2500\n".replace("x", "é").encode("cp1252"),
            {},
            {("é",): 1000, ("y",): 2500},
        ),
        ("A,a,p\nx,u,1\ny,v,2\n", {}, {("x", "u"): 1, ("y", "v"): 2}),
        ("a,f,m\nx,1,2\n", {"across": "s"}, {("x", "f"): 1, ("x", "m"): 2}),
        ("y,a,f,m\n1,x,1,-\n", {"across": "s"}, {(1, "x", "f"): 1, (1, "x", "m"): 0}),
        ("a,b\nx,u\n,\ny,v\n", {"weight": None}, {("x", "u"): 1, ("y", "v"): 1}),
        ("a,b\nx,u\ny,v\nNote: a draft,\n", {"weight": None}, {("x", "u"): 1, ("y", "v"): 1}),
        ("a,p\nx,1000\ny,2500\nz\nw\n", {"header_line": 1, "last_line": 5}, EXPECTED_CELLS),
        ("a,p\nz\nw\nx,1000\ny,2500\n", {"header_line": 1}, EXPECTED_CELLS),
        ("a;p\nx;1000,0\ny;2500\n", {"decimal": "."}, EXPECTED_CELLS),
        ("a,7\nx,1\ny,2\n", {"weight": None}, {("x", 1): 1, ("y", 2): 1}),
    ],
)
def test_suggested_option_resolves_error(write_file, text, arguments, expected):
    assert read_with_advice(write_file(text), **arguments) == expected


def test_currency_amount_is_not_suggested_as_mark(write_file):
    with pytest.raises(InputError, match=r"'\$1200' .* Write it as a plain number"):
        read_cells(write_file("a,p\nx,$1200\n"))


@pytest.mark.parametrize(
    ("source", "arguments", "advice", "change", "expected"),
    [
        (CSV_TEXT, {"weight": "p "}, "Did you mean 'p'", {"weight": "p"}, EXPECTED_CELLS),
        ("a,b\nx,u\ny,v\n", {}, "weight=None", RECORD_OPTIONS, EXPECTED_RECORDS),
        (CSV_TEXT, {"weight": FRAME.p}, "name of one column", {"weight": "p"}, EXPECTED_CELLS),
        ("a,5\nx,1000\ny,2500\n", {"weight": 5}, "pass '5' for 5", {"weight": "5"}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": "a"}, "Pass ['a']", {"variables": ["a"]}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": {"a"}}, "Pass a list", {"variables": ["a"]}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": 3}, "list of names", {"variables": ["a"]}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": ["a "]}, "Did you mean 'a'", {"variables": ["a"]}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": ["a", "a"]}, "'a' twice", {"variables": ["a"]}, EXPECTED_CELLS),
        (CSV_TEXT, {"variables": ["a", "p"]}, "Leave it out", {"variables": ["a"]}, EXPECTED_CELLS),
        (
            CSV_TEXT,
            {"variables": ["a"], "rename": {"a": "b"}},
            "as 'b'",
            {"variables": ["b"]},
            EXPECTED_CELLS,
        ),
        (CSV_TEXT, {"rename": ["b"]}, "maps column names", {"rename": {"a": "b"}}, EXPECTED_CELLS),
        (
            CSV_TEXT,
            {"rename": {"a ": "b"}},
            "Did you mean 'a'",
            {"rename": {"a": "b"}},
            EXPECTED_CELLS,
        ),
        (
            ",p\nx,1000\ny,2500\n",
            {},
            "rename={'column 1':",
            {"rename": {"column 1": "a"}},
            EXPECTED_CELLS,
        ),
        (
            ",p\nx,1000\ny,2500\n",
            {},
            "from 'column 1'",
            {"variables": ["column 1"]},
            EXPECTED_CELLS,
        ),
        ("A,a,p\nu,x,1000\nu,y,2500\n", {}, "leave one out", {"variables": ["a"]}, EXPECTED_CELLS),
        ("a,p\nx,1\n", {"row_id": "a"}, "another row_id", {"row_id": "i"}, {("x", 0): 1}),
        ("p\n1\n2\n", {}, "row_id=", {"row_id": "i"}, {(0,): 1, (1,): 2}),
        (FRAME.a, {}, "weight=None", RECORD_OPTIONS, {("x",): 1, ("y",): 1}),
        (
            FRAME.assign(b=[[1], [2]]),
            {},
            "leave the column out",
            {"variables": ["a"]},
            EXPECTED_CELLS,
        ),
        (
            FRAME.assign(b=True),
            {"variables": ["a"], "weight": "b"},
            "another",
            {"weight": "p"},
            EXPECTED_CELLS,
        ),
        (CSV_TEXT, {"decimal": "point"}, "Pass '.' or ','", {"decimal": "."}, EXPECTED_CELLS),
        (FRAME, {"delimiter": ","}, "Leave it out", {"delimiter": None}, EXPECTED_CELLS),
        (
            CSV_TEXT + "z,S\n",
            {"marks": {"S": None}},
            "a weight",
            {"marks": {"S": 0}},
            EXPECTED_CELLS | {("z",): 0},
        ),
        (
            "\n" + CSV_TEXT,
            {"header_line": 1},
            "leave the option out",
            {"header_line": None},
            EXPECTED_CELLS,
        ),
        (
            CSV_TEXT.encode("utf-16"),
            {},
            "encoding='utf-16'",
            {"encoding": "utf-16"},
            EXPECTED_CELLS,
        ),
        (
            CSV_TEXT,
            {"encoding": "ansi-x"},
            "such as encoding='cp1252'",
            {"encoding": "cp1252"},
            EXPECTED_CELLS,
        ),
        ('a:p\n"x":1000\n"y":2500\n', {}, "pass delimiter=", {"delimiter": ":"}, EXPECTED_CELLS),
        (
            "By,me\nOn,Monday\n\na,b\nx,u\nx,u\n",
            RECORD_OPTIONS | {"last_line": 6},
            "",
            {"header_line": 4},
            {("x", "u"): 2},
        ),
        (
            "a,b,p\nx,u,1\n,v,2\ny,u,3\n,v,4\n",
            {"variables": ["a"]},
            "blanks='repeat'",
            {"blanks": "repeat"},
            {("x",): 3, ("y",): 7},
        ),
        (
            "a,b\na,b\nx,u\ny,v\nz,w\n",
            RECORD_OPTIONS | {"last_line": 2},
            "header_line=1",
            {"header_line": 1},
            {("a", "b"): 1},
        ),
        (
            "Place,,Who\na,b,c\nx,u,i\n",
            RECORD_OPTIONS,
            "header_line=2",
            {"header_line": 2},
            {("x", "u", "i"): 1},
        ),
        (
            "a,p\n" + "x,1\n" * 300 + "a,p\n",
            RECORD_OPTIONS,
            "keep it with header_line=1",
            {"header_line": 1},
            {("x", "1"): 300, ("a", "p"): 1},
        ),
        (
            "a,f,m\nx,1,2\n",
            ACROSS_OPTIONS | {"last_line": 1},
            "no rows",
            {"last_line": 2},
            EXPECTED_CROSSTAB,
        ),
        (
            CSV_TEXT + "Total,3500\n",
            {},
            "totals='keep'",
            {"totals": "keep"},
            EXPECTED_CELLS | {("Total",): 3500},
        ),
        (
            CSV_TEXT + "z,3\n",
            {"totals": {"a": ["Z"]}},
            "mean 'z'",
            {"totals": {"a": ["z"]}},
            EXPECTED_CELLS,
        ),
        (
            CSV_TEXT + "z,3\n",
            {"totals": {"a ": ["z"]}},
            "mean 'a'",
            {"totals": {"a": ["z"]}},
            EXPECTED_CELLS,
        ),
        (
            CSV_TEXT + "z,3\n",
            {"totals": {"a": [*"xyz"]}},
            "fewer",
            {"totals": {"a": ["z"]}},
            EXPECTED_CELLS,
        ),
        (
            WIDE_CSV,
            ACROSS_OPTIONS | {"weight": "f"},
            "Drop weight='f'",
            {"weight": "p"},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            {"across": {"a": ["f", "m"]}},
            "another name",
            {"across": {"s": "f:m"}},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            {"across": {"s": ["f ", "m"]}},
            "mean 'f'",
            {"across": {"s": ["f", "m"]}},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            {"across": {"s": [*"ffm"]}},
            "twice",
            {"across": {"s": ["f", "m"]}},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            {"variables": ["a", "f"], "across": {"s": "f:m"}},
            "both",
            {"variables": ["a"]},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            ACROSS_OPTIONS | {"variables": [*"afm"]},
            "List only",
            {"variables": ["a"]},
            EXPECTED_CROSSTAB,
        ),
        (
            WIDE_CSV,
            ACROSS_OPTIONS | {"across": ["s", "t"]},
            "has 1",
            {"across": ["s"]},
            EXPECTED_CROSSTAB,
        ),
        ("f,m\n1,2\n", {"across": "s"}, "row_id=", {"row_id": "i"}, {("f", 0): 1, ("m", 0): 2}),
        (
            "a,b,f,m\nx,word,1,2\n",
            ACROSS_OPTIONS,
            "list it in `variables`",
            {"variables": ["a", "b"]},
            {("x", "word", "f"): 1, ("x", "word", "m"): 2},
        ),
        (
            "a,f,\nx,1,2\n",
            ACROSS_OPTIONS | {"header_line": 1},
            "rename={'column 3':",
            {"rename": {"column 3": "m"}},
            EXPECTED_CROSSTAB,
        ),
        (
            "a,f,m,\nx,1,2,9\n",
            ACROSS_OPTIONS | {"header_line": 1},
            "list the columns",
            {"across": {"s": ["f", "m"]}},
            EXPECTED_CROSSTAB,
        ),
        (
            "a,f,f,m,m\n,u,v,u,v\nx,1,5,2,7\n",
            ACROSS_OPTIONS,
            "header_line= and first_line=",
            {
                "header_line": 1,
                "first_line": 3,
                "across": {"s": ["f (column 2)", "m (column 4)"]},
                "rename": {"f (column 2)": "f", "m (column 4)": "m"},
            },
            EXPECTED_CROSSTAB,
        ),
        (
            pd.Series({("x", "f", 1): 2}).rename_axis([*"ast"]).unstack([1, 2]),
            {},
            "across= a list",
            {"across": ["s", "t"]},
            {("x", "f", 1): 2},
        ),
    ],
)
def test_described_argument_change_resolves_error(
    read_source, source, arguments, advice, change, expected
):
    with pytest.raises(InputError, match=re.escape(advice) or None):
        read_source(source, **arguments)
    assert read_source(source, **arguments | change) == expected


@pytest.mark.parametrize(
    ("source", "advice", "corrected"),
    [
        ("", "is empty", CSV_TEXT),
        (" \n,,\n", "is empty", CSV_TEXT),
        ("a,p\n", "no rows", CSV_TEXT),
        ("a,p\nx,0\ny,0\n", "Every weight", CSV_TEXT),
        (CSV_TEXT + "z,inf\n", "remove the row", CSV_TEXT),
        ("a,p\nx,1000\ny,\n", "Fill it in", CSV_TEXT),
        ("a;p\nx;1000.0\ny;2500,0\n", "in one way", "a;p\nx;1000,0\ny;2500,0\n"),
        ('a,p\n"x,1000\ny,2500\n', "Close it", 'a,p\n"x",1000\ny,2500\n'),
        ("a,p\nx,1,000.0\ny,2500\n", "Quote any cell", 'a,p\nx,"1,000.0"\ny,2500\n'),
        ("a,p\nx,1000\nz\ny,2500\n", "Complete it or remove it.", CSV_TEXT),
        (f'a,p,b\nx,1000,"{"x" * 200_000}"\n', "remove the long column", CSV_TEXT),
        (CSV_TEXT + CSV_TEXT, "Remove", CSV_TEXT),
        (CSV_TEXT.replace("p", "n"), "one of 'n' as weight", CSV_TEXT),
        (pd.concat([FRAME, FRAME.a], axis=1), "its own name", FRAME),
        (FRAME.set_index("a").rename_axis(None), "the index a name", FRAME.set_index("a")),
        (FRAME.assign(a=[["x"], ["y"]]), "Turn them into text", FRAME),
        (FRAME.to_dict(), "Pass a pandas", FRAME),
        (pl.LazyFrame(FRAME).select("b"), "unable to find column", pl.LazyFrame(FRAME)),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else None,
)
def test_described_source_change_resolves_error(read_source, source, advice, corrected):
    with pytest.raises(InputError, match=re.escape(advice)):
        read_source(source)
    assert read_source(corrected) == EXPECTED_CELLS


def test_misspelled_option_gets_suggestion(read_source):
    with pytest.raises(InputError, match="Did you mean 'delimiter'"):
        read_source(CSV_TEXT, delimeter=",")
    assert read_source(CSV_TEXT, delimiter=",") == EXPECTED_CELLS


def test_failing_relation_raises_input_error():
    query = "SELECT a, CAST(p AS INTEGER) AS p FROM (VALUES ('x', '1000'), ('y', '{}')) t(a, p)"
    with pytest.raises(InputError, match="Could not convert string 'many'"):
        read_cells(duckdb.connect().sql(query.format("many")))
    assert read_cells(duckdb.connect().sql(query.format(2500))) == EXPECTED_CELLS


def test_records_reject_duplicate_column_names(write_file):
    with pytest.raises(InputError, match="its own name"):
        read_columns(write_file("a,a\nx,y\n"))
    assert read_columns(write_file("a,b\nx,y\n")) == {"a": ["x"], "b": ["y"]}


def test_total_without_unique_label_is_reported_by_line(read_source):
    text = "a,p\nx,41011\ny,20452\nx,61463\n"
    with pytest.raises(InputError, match=r"line 4\. Pass totals='drop'"):
        read_source(text)
    assert read_source(text, totals="drop") == {("x",): 41011, ("y",): 20452}


def test_invalid_paths_raise_with_advice(write_file, tmp_path):
    path = write_file(CSV_TEXT)
    for source, advice in [
        (f"file://{path}", "pass its path"),
        (tmp_path / "tabel.csv", "Did you mean 'table.csv'"),
        (os.devnull, "Save its contents to a file"),
        (write_file(CSV_TEXT, "table.xlsb"), "Save it as CSV"),
        (write_file(CSV_TEXT, "table.xlsx"), "as an .xlsx workbook"),
        (write_file(CSV_TEXT, "table.parquet"), "as Parquet"),
        (write_file(CSV_TEXT, "table.csv.gz"), "Not a gzipped file"),
    ]:
        with pytest.raises(InputError, match=advice):
            read_cells(source)
    assert read_cells(path) == EXPECTED_CELLS


def test_inconsistent_file_sets_raise_with_advice(write_file, tmp_path):
    FRAME[:1].to_parquet(tmp_path / "1.parquet")
    FRAME[1:].assign(a=7).to_parquet(tmp_path / "2.parquet")
    with pytest.raises(InputError, match="one type"):
        read_cells(tmp_path)
    FRAME[1:].to_parquet(tmp_path / "2.parquet")
    write_file("b,p\nz,1\n")
    with pytest.raises(InputError, match="Pass a glob"):
        read_cells(tmp_path)
    (tmp_path / "year=1").mkdir()
    FRAME.to_parquet(tmp_path / "year=1/3.parquet")
    with pytest.raises(InputError, match="Match the files of one data set"):
        read_cells(tmp_path / "**/*.parquet")
    assert read_cells(tmp_path / "*.parquet") == EXPECTED_CELLS


def test_invalid_workbooks_raise_with_advice(write_file):
    def save_workbook():
        book.save(content := io.BytesIO())
        return write_file(content.getvalue(), "book.xlsx")

    book = openpyxl.Workbook()
    with pytest.raises(InputError, match="is empty"):
        read_cells(save_workbook())
    for row in [["a", "p"], ["x", 1000], ["y", "=50*50"]]:
        book.active.append(row)
    with pytest.raises(InputError, match=r"B3\. .* write the value there"):
        read_cells(save_workbook())
    book.active["B3"] = 2500
    book.create_sheet("Notes").append(["Rounded"])
    with pytest.raises(InputError, match="Did you mean 'Sheet'"):
        read_cells(save_workbook(), sheet="sheet")
    assert read_with_advice(save_workbook()) == EXPECTED_CELLS


def test_missing_weight_column_lists_candidates():
    with pytest.raises(InputError, match="one of 'a', 'n' as weight="):
        select_columns("t", ["a", "n"], None, weight="p", rename=None)
    assert select_columns("t", ["a", "n"], None, weight="n", rename=None) == {"a": "a"}
