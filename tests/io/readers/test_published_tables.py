import datetime

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from relcomp.errors import InputError
from relcomp.io.readers import read_weighted
from tests.io.readers.helpers import read_cells, to_values


def build_frame(**weights):
    return pd.DataFrame({"a": [name.replace("_", " ") for name in weights], "p": weights.values()})


@pytest.mark.parametrize(
    "name", ["Total", "TOTAL ", "All", "All ages", "Insgesamt", "_T", "Total - age", "UK total"]
)
@pytest.mark.parametrize("weight", [500, 503, 497])
def test_totals_policy_rejects_drops_or_keeps(name, weight):
    frame = pd.DataFrame({"a": [name, "x", "y"], "p": [weight, 200, 300]})
    with pytest.raises(InputError, match=f"'{name}' in 'a' .*row 0.* totals='drop'"):
        read_cells(frame)
    assert read_cells(frame, totals="drop") == {("x",): 200, ("y",): 300}
    assert len(read_cells(frame, totals="keep")) == 3


@pytest.mark.parametrize(
    "frame",
    [
        build_frame(All_Saints=100, St_Mary=60, St_John=40),
        build_frame(All=50, Some=30, No=90),
        build_frame(All=50, Nothing=50),
        build_frame(Total=10, Partial=30, Undamaged=90),
        build_frame(Total_loss=40, Partial_loss=30, No_loss=35),
        build_frame(Total=5),
        pd.DataFrame({"a": range(95, 100), "p": [17, 900, 203, 310, 513]}),
        build_frame(All=80, Most=5, Some=11, No=7),
        build_frame(Yes=50, No=31, Dont_know=7),
        build_frame(T=0.5, A=0.25, C=0.25),
        pd.DataFrame({"a": [1, 2, 99], "p": [1, 2, 3]}),
        pd.DataFrame({"a": ["All", "All", "Some", "None"] * 50, "p": 1.0}),
        pd.DataFrame({"a": ["Total", "Total", "Partial", "None"] * 50, "p": 1.0}),
        pd.DataFrame({"a": ["All", "x", "y"] * 2, "b": [*"uuuvvv"], "p": [80, 5, 15, 20, 50, 30]}),
    ],
)
def test_category_with_total_like_name_is_retained(frame):
    assert len(read_weighted(frame).weights) == len(frame)
    assert len(read_weighted(frame, totals="drop").weights) == len(frame)


@given(st.integers(0, 10**6), st.sampled_from(["All", "Total"]), st.booleans())
def test_perturbed_margins_are_dropped(seed, name, as_shares):
    rng = np.random.default_rng(seed)
    counts = pd.DataFrame(rng.integers(100, 900, rng.integers(2, 6, 2)))
    published = counts.copy()
    published[name] = counts.sum(axis=1) + rng.integers(-3, 4, len(counts))
    published.loc[name] = published.sum() + rng.integers(-3, 4, published.shape[1])
    scale = counts.sum().sum() if as_shares else 1
    actual = read_cells(published.rename_axis("row") / scale, across="column", totals="drop")
    assert actual == (counts / scale).stack().to_dict()


def test_subtotals_are_dropped_and_categories_retained():
    frame = build_frame(
        a=10, b=20, Total_North=30, c=400, All_Saints=50, Total_South=450, Total=480
    )
    assert [*read_cells(frame, totals="drop")] == [("a",), ("b",), ("c",), ("All Saints",)]


@pytest.mark.parametrize("name", ["All", "Total"])
def test_grand_total_after_subtotals_is_dropped(write_file, name):
    text = "r,s,p\nN,f,10\nN,m,20\nN,#,30\nS,f,30\nS,m,40\nS,#,70\n#,,100\n".replace("#", name)
    assert sum(read_cells(write_file(text), totals="drop").values()) == 100


def test_total_in_unselected_column_is_detected(write_file):
    path = write_file("year,sex,p\n2020,f,1\n2021,f,2\nTotal,f,3\n")
    with pytest.raises(InputError, match="'Total' in 'year'"):
        read_cells(path, ["sex"])
    assert read_cells(path, totals="drop", row_id="row") == {(2020, "f", 0): 1, (2021, "f", 1): 2}


def test_single_total_in_large_table_is_dropped():
    frame = pd.DataFrame({"a": [*map(str, range(50_000))], "p": 1})
    frame.loc[31_234] = ["Total", 49_999]
    assert read_weighted(frame, totals="drop").weights.sum() == 49_999


def test_listed_total_is_dropped():
    frame = build_frame(Flanders=6, Wallonia=4, Belgium=10)
    assert sum(read_cells(frame, totals={"a": ["Belgium"]}).values()) == 10
    with pytest.raises(InputError, match="Did you mean 'Belgium'"):
        read_cells(frame, totals={"a": ["belgium"]})


def test_closing_total_of_records_is_detected(write_file):
    path = write_file("sex,income\nf,10\nm,20\nTotal,30\n")
    with pytest.raises(InputError, match="line 4"):
        read_cells(path, weight=None)
    assert read_cells(path, weight=None, totals="drop") == {("f", 10): 1, ("m", 20): 1}
    assert len(read_cells(write_file("loss,n\nTotal,1\nNone,2\nTotal,3\n"), weight=None)) == 3


def test_blank_stubs_require_blanks_option(write_file):
    path = write_file("sex,age,p\nf,young,1\n,old,2\nm,young,3\n,old,4\n")
    with pytest.raises(InputError, match=r"blank on line 3.*blanks='repeat'"):
        read_cells(path)
    assert read_cells(path, blanks="repeat")["m", "old"] == 4
    assert read_cells(path, blanks="missing")[None, "old"] == 6
    assert (
        read_cells(write_file("sex,age,p\nf,young,1\n,old,2\nm,old,3\n,young,4\n"))[None, "old"]
        == 2
    )


def test_crosstab_file_is_unpivoted(write_file):
    path = write_file("age;2020;2021\n0;1,500;2,5\n1;3;4\n")
    long = {(0, 2020): 1.5, (0, 2021): 2.5, (1, 2020): 3, (1, 2021): 4}
    assert read_cells(path, ["age"], across="year") == long
    assert read_cells(path, ["age"], across={"year": "2020:2021"}) == long
    assert read_cells(path, ["year"], across={"year": [2021]}, rename={"2021": "x"}) == {
        ("x",): 6.5
    }
    with pytest.raises(InputError, match=r"variables=\['age'\]"):
        read_cells(path, across="year")
    with pytest.raises(InputError, match=r"'x' .* column 'm', line 3"):
        read_cells(write_file("r,f,m\nN,1,2\nS,3,x\n"), ["r"], across="sex")


def test_pandas_crosstab_preserves_labels():
    frame = pd.DataFrame({"a": [*"xxy"], "b": pd.Categorical([*"hlh"], [*"lh"], ordered=True)})
    actual = read_weighted(pd.crosstab(frame["a"], frame["b"]), across="b")
    assert to_values(actual.columns["b"]) == [*"llhh"]
    assert actual.columns["b"].type.ordered
    assert actual.weights.tolist() == [1, 0, 1, 1]


def test_workbook_sheet_is_selected_and_read(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "book.xlsx"
    day = datetime.datetime(2020, 1, 2)
    for row in [["People"], [], ["code", "day", "p"], ["01", day, 1.125], [1, None, "S"]]:
        book.active.append(row)
    book.save(path)
    with pytest.raises(InputError, match=r"'S' in .*\(sheet 'Sheet'\), column 'p', line 5"):
        read_cells(path)
    book.create_sheet("Notes").append(["Rounded"])
    book.save(path)
    with pytest.raises(InputError, match="sheet='Sheet'"):
        read_cells(path)
    with pytest.raises(InputError, match="Did you mean 'Notes'"):
        read_cells(path, sheet="notes")
    for options in [{"sheet": 1}, {"sheet": "Sheet", "decimal": ","}]:
        actual = read_cells(path, marks={"S": 0}, **options)
        assert actual == {("01", day.date()): 1.125, ("1", None): 0}


def test_reads_belgium_tables(data):
    for margin in ["Age", "Dipl", "Genre", "Statut"]:
        actual = read_cells(data / f"tables/belgium/Contrainte{margin}.txt", weight="COUNT")
        assert sum(actual.values()) == 476_835
    national = read_cells(data / "tables/belgium/BelgiqueConting.txt", weight="Freq")
    assert ("10.14", "Femmes", "Aucun", "Chômeurs") in national


def test_reads_cakemap_constraints(data):
    path = data / "tables/cakemap/cons.csv"
    runs = ["m16_24:f65_74", ["Car", "NoCar"], "X1.1:Other"]
    margins = [read_cells(path, across={"group": run}, row_id="ward") for run in runs]
    assert margins[1]["NoCar", 1] == 2925
    assert sum(sum(margin.values()) for margin in margins) == 4_871_397


def test_reads_tablebuilder_list(data):
    path = data / "tables/census_raw/abs_sa1_sex.csv"
    with pytest.raises(InputError, match="header_line=4"):
        read_cells(path)
    actual = read_cells(path, header_line=4, weight="column 3", totals="drop")
    assert actual[1138301, "Male"] == 276
    assert sum(actual.values()) == 777_650


def test_reads_tablebuilder_crosstab(data):
    actual = read_cells(
        data / "tables/census_raw/abs_2016_sex_family_state.csv",
        ["sex", "family"],
        rename={"column 1": "sex", "STATE": "family"},
        across="state",
        first_line=12,
        blanks="repeat",
        totals="drop",
    )
    assert len(actual) == 2 * 3 * 9
    assert actual["Female", "Lone grandparent", "Victoria"] == 9441


def test_sdmx_totals_are_detected_by_name_and_code(data):
    directory = data / "tables/census_raw"
    path, codes = directory / "statsnz_dwelling_heating.csv", ["CEN23_HED_003", "CEN23_DTD_004"]
    with pytest.raises(InputError, match=r"Total - New Zealand.*Total stated.*999"):
        read_cells(path, codes, weight="OBS_VALUE")
    # A dwelling may have several kinds of heating, so these add up to more than their total.
    with pytest.raises(InputError, match="the other labels add up to"):
        read_cells(path, codes, weight="OBS_VALUE", totals="drop")
    actual = read_cells(path, codes, weight="OBS_VALUE", totals="drop", overlap="keep")
    assert set(actual) == {
        (heating, dwelling_type) for heating in range(9) for dwelling_type in range(10, 14)
    }
    path = directory / "statsnz_population_by_dwelling.csv"
    assert len(read_cells(path, ["Area", "Age"], weight="OBS_VALUE", totals="drop")) == 17


@pytest.mark.parametrize("weight", ["2023 (column 3)", "2024 (column 7)", "2024 (column 10)"])
def test_reads_sheet_with_suppressed_cells_and_subtotals(data, weight):
    path = data / "tables/census_raw/statsnz_agriculture_2024_table7.csv"
    arguments = {"header_line": 7, "weight": weight, "rename": {"column 1": "region"}}
    with pytest.raises(InputError, match=r"'S' .* line 12"):
        read_cells(path, ["region"], **arguments)
    actual = read_cells(path, ["region"], marks={"S": 0, "-": 0}, totals="drop", **arguments)
    assert len(actual) == 17
    assert not any("Total" in region for (region,) in actual)


def test_grand_total_distinguishes_subtotal_from_category():
    frame = build_frame(a=0, b=40, Total_North=60, c=100, d=90, Total=250)
    assert sum(read_cells(frame, totals="drop").values()) == 230
    frame = build_frame(Total_loss=60, Partial_loss=100, No_loss=90, Total=250)
    assert sum(read_cells(frame, totals="drop").values()) == 250


@pytest.mark.parametrize(
    ("text", "arguments", "total"),
    [
        ("a,b,p\nx,u,10\ny,v,20\n,,30\n", {}, 30),
        ("a,f,m,Total\nx,1,2,3\ny,4,5,9\n,5,7,12\n", {"variables": ["a"], "across": "s"}, 12),
        ("a,p\nx,10\ny,12\nAll,25\n", {}, 22),
        ("a,p\nx,100\ny,200\nz,S\nAll,350\n", {"marks": {"S": 0}}, 300),
        ("a,p\n999,500\n1,200\n2,300\n", {}, 500),
        ("a,p\nAll Saints,503\nx,201\ny,302\n", {}, 503),
        ("a,p\nAll Students,300\nx,100\ny,200\n", {}, 300),
    ],
)
def test_totals_with_weak_evidence_are_detected(write_file, text, arguments, total):
    with pytest.raises(InputError, match="totals='drop'"):
        read_cells(write_file(text), **arguments)
    assert sum(read_cells(write_file(text), **arguments, totals="drop").values()) == total


@pytest.mark.parametrize("text", ["a,p\nx,0.25\ny,0.25\n,0.5\n", "a,p\nx,10\ny,20\n,29\n"])
def test_missing_label_in_last_row_is_not_total(write_file, text):
    assert (None,) in read_cells(write_file(text))
