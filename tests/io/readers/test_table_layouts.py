"""Layouts of published and exported tables, and records that must not be dropped."""

import zipfile

import openpyxl
import pandas as pd
import pytest

import relcomp as rc
from relcomp.errors import InputError
from relcomp.io.readers import read_records
from tests.io.readers.helpers import read_cells, read_columns, read_with_advice

EXPECTED_CELLS = {("x",): 1000, ("y",): 2500}


EXPECTED_CROSSTAB = {
    (area, sex, year): 1 + i
    for i, (area, sex, year) in enumerate((a, s, y) for a in "NS" for s in "fm" for y in (20, 21))
}


@pytest.mark.parametrize(
    "headings",
    [
        ";f;f;m;m\narea;20;21;20;21\n",
        "Title\n\narea;f;;m;\n;20;21;20;21\n",
        "sex;f;f;m;m\nyear;20;21;20;21\narea;;;;\n",
        "Title;;;;\n;Sexe;Sexe;Sexe;Sexe\n;f;f;m;m\n;An;An;An;An\narea;20;21;20;21\n",
    ],
)
def test_multirow_header_is_unpivoted(write_file, headings):
    path = write_file(headings + "N;1;2;3;4\nS;5;6;7;8\n")
    assert read_cells(path, ["area"], across=["sex", "year"]) == EXPECTED_CROSSTAB
    assert read_with_advice(path, variables=["area"], across="sex") == EXPECTED_CROSSTAB
    with pytest.raises(InputError, match="one name for each row of headings"):
        read_cells(path, ["area"], across=["sex", "year", "age"])


def test_total_column_in_multirow_header_is_detected(write_file):
    path = write_file("area;f;;m;;Total\n;20;21;20;21;\nN;1;2;3;4;10\nS;5;6;7;8;26\n")
    assert read_with_advice(path, variables=["area"], across=["sex", "year"]) == EXPECTED_CROSSTAB


def test_multiindex_columns_are_unpivoted():
    wide = pd.Series(EXPECTED_CROSSTAB).rename_axis(["area", "s", "y"]).unstack(["s", "y"])
    assert read_cells(wide, across=["sex", "year"]) == EXPECTED_CROSSTAB
    with pytest.raises(InputError, match="2 levels"):
        read_cells(wide)


def test_eurostat_key_column_is_split(write_file):
    path = write_file("unit,sex,geo\\TIME_PERIOD\t2020 \nNR,F,AA\t10 \nNR,M,AA\t12 \n", "t.tsv")
    assert read_cells(path, ["geo", "sex"], weight="2020") == {("AA", "F"): 10, ("AA", "M"): 12}


@pytest.mark.parametrize("delimiter", "\t ,;")
def test_unnamed_row_number_column_is_skipped(write_file, delimiter):
    path = write_file('"a" "p"\n"1" "x" 1000\n"2" "y" 2500\n'.replace(" ", delimiter))
    assert read_cells(path, delimiter=delimiter) == EXPECTED_CELLS


def test_unbalanced_quote_outside_table_is_ignored(write_file):
    text = '"The "best" towns"\n\na,p\nx,1000\ny,2500\n\nNotes:\n1,"So "y" says\n2,"open\nend\n'
    assert (
        read_cells(write_file(text))
        == read_cells(write_file(text), header_line=3, last_line=5)
        == EXPECTED_CELLS
    )
    with pytest.raises(InputError, match=r"Line 8 .* quote"):
        read_cells(write_file(text), last_line=8)


def test_na_values_become_missing_labels(write_file):
    path = write_file("a,b\nNA,x\n1,NA\n2,y\n")
    assert read_columns(path, na_values=["NA"]) == {"a": [None, 1, 2], "b": ["x", None, "y"]}


@pytest.mark.parametrize("text", ["y,n\n2022,7\n2021,6\n2020,5\n", "a,n\nx,2022\ny,15\nz,3\n"])
def test_data_row_is_not_selected_as_header(write_file, text):
    with pytest.raises(InputError, match="no weight column '2022'"):
        read_cells(write_file(text), weight="2022")


@pytest.mark.parametrize(
    "text",
    [
        "Ann,34\nBob,51\nCy,7.5\n",
        "A17,x\nA18,y\n",
        "Ann,Paris\nBob,Rome\nCy,Paris\nDi,Rome\n",
        "Ann,Paris\nBob,Rome\nCy,Paris\n",
        "2024-01-31\n2024-02-01\n",
        "a@x.org,u\nb@y.org,v\n",
    ],
)
def test_missing_header_is_detected(write_file, text):
    with pytest.raises(InputError, match="add a missing one"):
        read_columns(write_file(text))


@pytest.mark.parametrize("names", [["0", "1"], ["2020", "2021"], ["x1", "x2"]])
def test_numbered_column_names_are_accepted(write_file, names):
    assert list(read_columns(write_file(",".join(names) + "\n5,7\n6,8\n"))) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("end", ["\n", "\r\n"])
def test_empty_line_in_single_column_is_missing_value(write_file, encoding, end):
    path = write_file('a\n\nx\n""\n\nnone of these\n""\n\n\n'.replace("\n", end).encode(encoding))
    assert read_columns(path, encoding=encoding)["a"] == [
        None,
        "x",
        None,
        None,
        "none of these",
        None,
    ]
    assert read_cells(path, weight=None, encoding=encoding)[None,] == 4
    assert read_columns(path, encoding=encoding, blanks="skip")["a"] == ["x", "none of these"]


def test_all_missing_record_is_counted(write_file):
    assert read_cells(write_file("a,b\nx,\n,\n,u\n,\n"), weight=None)[None, None] == 2
    assert (
        read_cells(write_file("a,b\nx,u\n,\ny,v\n"), weight=None, blanks="missing")[None, None] == 1
    )


@pytest.mark.parametrize("text", ["a\nx\ny\nNote: late\n", "a,b\nx,\ny,u\nNote: late,\n"])
def test_footnote_like_record_is_not_dropped(write_file, text):
    with pytest.raises(InputError, match="or else last_line=4"):
        read_columns(write_file(text))
    assert read_columns(write_file(text), last_line=4)["a"][-1] == "Note: late"


def test_second_header_in_long_file_is_detected(write_file):
    path = write_file("a,b\n" + "x,1\ny,2\n" * 60_000 + "\nc,d\nu,3\nv,4\n")
    with pytest.raises(InputError, match=r"Line 120003 .* second table"):
        read_columns(path)


def test_formula_requires_cached_value(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    for row in [["a", "b"], ["x", "=1+1"], ["y", '=""']]:
        book.active.append(row)
    book.save(path)
    with pytest.raises(InputError, match="no stored value in cell B2"):
        read_columns(path)
    with zipfile.ZipFile(path) as old, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as new:
        for name in old.namelist():
            text = old.read(name).decode().replace("1+1</f><v />", "1+1</f><v>2</v>")
            new.writestr(name, text.replace('r="B3"', 'r="B3" t="str"'))
    assert read_columns(tmp_path / "saved.xlsx")["b"] == [2, None]


def test_decimals_are_numeric_values_but_text_labels(write_file):
    frame = read_records(write_file("a;b;c;d;e\n1.50;0,5;10.1;01.5;1,500\n2;;10.10;2;12\n"))
    assert frame.columns["a"].to_pylist() == ["1.50", "2"]
    values = [frame.get_parsed_column(name).to_pylist() for name in "abcde"]
    assert values == [[1.5, 2], [0.5, None], ["10.1", "10.10"], ["01.5", "2"], ["1,500", "12"]]


def test_ambiguous_points_are_rejected_in_statistics(write_file):
    path = write_file("rent;p\n1.500;1\n2.250;3\n")
    rents = rc.distribution(path)
    with pytest.raises(InputError, match=r"may separate thousands.*derive"):
        rents.mean("rent")
    with pytest.raises(InputError, match="may separate thousands"):
        rc.reweight(path, [rc.control(4, of="rent")])
    euros = rents.derive("euros", "rent", lambda text: int(text.replace(".", "")))
    assert euros.mean("euros") == 2062.5


def test_empty_target_can_be_unconstrained():
    targets = pd.DataFrame({"a": ["x", "y"], "count": [1, None]})
    with pytest.raises(InputError, match=r"marks=\{'': None\} to leave that cell free, or"):
        rc.control(targets)
    assert rc.control(targets, marks={"": None})


@pytest.mark.parametrize("text", ["smoker,sex\nsmoker,f\nno,f\n", "id,smoker\n1,smoker\n2,no\n"])
def test_column_name_may_equal_label(write_file, text):
    assert "smoker" in read_columns(write_file(text))
