import datetime as dt
import gzip
import math
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest

import relcomp as rc
from relcomp.cli import main
from relcomp.errors import InputError
from relcomp.io.readers import read_records, statistical_reader
from relcomp.io.readers.statistical_dates import convert_dates
from tests.io.readers.helpers import read_cells, read_columns
from tests.random_models import to_row_dict

# Written by R's haven, with the columns id, t, day, ts and tm.
SAS_PATH = Path(__file__).parent / "data/visits.sas7bdat.gz"
LEVELS = {1: "low", 2: "medium", 3: "high", 4: "extreme"}


@pytest.fixture(params=["sav", "dta"])
def write_survey(request, tmp_path):
    """Return a function that writes `columns` with `labels`. There, 9 is a missing code."""

    def write_columns(columns, labels, stem="survey"):
        frame, path = pd.DataFrame(columns), tmp_path / f"{stem}.{request.param}"
        if request.param == "sav":
            labels = {name: codes | {9: "refused"} for name, codes in labels.items()}
            missing = {"missing_ranges": {name: [9] for name in labels}}
        else:
            names = [name for name in labels if 9 in columns[name]]
            frame = frame.assign(**{n: frame[n].astype(object).replace(9, "a") for n in names})
            labels = labels | {name: labels[name] | {"a": "refused"} for name in names}
            missing = {"missing_user_values": {name: ["a"] for name in names}}
        write = getattr(pyreadstat, f"write_{request.param}")
        write(frame, path, variable_value_labels=labels, **missing)
        return path

    return write_columns


def get_categories(source, name, **options):
    column = read_records(source, **options).columns[name]
    assert column.type.ordered
    return column.combine_chunks().dictionary.to_pylist()


def test_value_labels_are_ordered_and_missing_codes_are_missing(write_survey):
    path = write_survey({"risk": [3, 1, 2, 9], "w": [1.0, 4, 2, 3]}, {"risk": LEVELS})
    assert read_cells(path, weight="w") == {("high",): 1, ("low",): 4, ("medium",): 2, (None,): 3}
    assert get_categories(path, "risk") == [*LEVELS.values()]
    survey = rc.distribution(path, weight="w")
    assert survey.probability(risk=rc.between("medium", None)) == pytest.approx(0.3)


def test_partly_labelled_column_keeps_every_code(write_survey):
    columns = {"age": [18, 90, 7, 99, 9], "income": [5, 2.5, 1, 1, 9]}
    path = write_survey(columns, {"age": {90: "90+", 99: "unknown"}, "income": {0: "none", 1: "1"}})
    assert get_categories(path, "age") == ["7", "18", "90+", "unknown"]
    assert read_columns(path)["income"] == [5, 2.5, 1, 1, None]
    assert read_columns(path, codes=["AGE"])["age"] == [18, 90, 7, 99, None]
    for missing in ("unknown", "99"):
        assert get_categories(path, "age", na_values=[missing]) == ["7", "18", "90+"]
        assert read_columns(path, na_values=[missing, "90+"])["age"] == [18, None, 7, None, None]
    with pytest.raises(InputError, match="Did you mean 'age'"):
        read_columns(path, codes=["agee"])


def test_codes_with_one_label_remain_distinct(write_survey):
    path = write_survey({"a": [1, 2, 3, 5]}, {"a": {1: "other", 2: "other", 3: "5"}})
    assert read_columns(path)["a"] == ["other (1)", "other (2)", "5 (3)", "5"]


def test_negative_zero_has_the_label_of_zero(write_survey):
    path = write_survey({"a": [-0.0, 0.0, 0.5]}, {"a": {0: "none"}})
    assert read_columns(path)["a"] == ["none", "none", "0.5"]


def test_labelled_weights_are_their_codes(write_survey):
    columns = {"a": [1, 2, 2], "w": [1, 3, 0]}
    path = write_survey(columns, {"a": LEVELS, "w": {0: "not sampled", 1: "7"}})
    assert read_cells(path, weight="W") == {("low",): 1, ("medium",): 3}
    assert read_cells(path, ["a"], across="wave") == {("low", "w"): 1, ("medium", "w"): 3}
    control = rc.control(pd.DataFrame({"a": ["low", "medium"], "n": [10, 30]}), weight="n")
    assert [*rc.reweight(path, [control], weight="w").weights] == pytest.approx([10, 30, 0])


def test_files_of_a_glob_share_one_order(write_survey, tmp_path):
    write_survey({"a": [30, 5], "w": [1, 2]}, {"a": {40: "top"}, "w": {1: "one"}}, "1")
    write_survey({"a": [50, 10], "w": [4, 8.5]}, {"a": {50: "top"}}, "2")
    assert get_categories(tmp_path, "a") == ["5", "10", "30", "top"]
    assert read_cells(tmp_path, weight="w") == {("30",): 1, ("5",): 2, ("top",): 4, ("10",): 8.5}


def test_only_the_used_columns_are_read(write_survey, monkeypatch):
    path, requests = write_survey({name: [1, 2] for name in "abcp"}, {}), []
    read_file = getattr(pyreadstat, function_name := f"read_{path.suffix[1:]}")

    def record_request(*arguments, **options):
        requests.append(options.get("usecols"))
        return read_file(*arguments, **options)

    monkeypatch.setattr(pyreadstat, function_name, record_request)
    assert read_cells(path, ["b"], weight=None) == {(1,): 1, (2,): 1}
    assert read_cells(path, ["a"], totals="keep") == {(1,): 1, (2,): 2}
    monkeypatch.setattr(statistical_reader, "_MIN_PASS_VALUES", 3)
    assert read_columns(path) == {name: [1, 2] for name in "abcp"}
    assert [*filter(None, requests)] == [["b"], ["a", "p"], ["a", "b"], ["c", "p"]]
    monkeypatch.setattr(statistical_reader, "get_machine_memory", lambda: 100)
    with pytest.raises(rc.TooLargeError, match="4 columns of the 2 rows"):
        read_columns(path)


def test_file_is_a_source_of_controls_records_and_cases(write_survey):
    labels = {"a": LEVELS, "b": {1: "yes", 2: "no"}}
    path = write_survey({"a": [1, 2], "b": [1, 2], "p": [1, 3]}, labels)
    model = rc.distribution(path)
    records = write_survey({"a": [1, 2, 2], "b": [9, 9, 2]}, labels, "records")
    imputed = model.impute(records, ["b"], seed=0).to_pandas()
    assert imputed["b"].tolist() == ["yes", "no", "no"]
    cases = model.log_probabilities(records).to_pandas()
    assert [*cases.iloc[:, -1]] == pytest.approx([*map(math.log, [0.25, 0.75, 0.75])])
    reweighted = rc.reweight(records, [rc.control(path, ["a"], weight="p")])
    assert [*reweighted.weights] == pytest.approx([1, 1.5, 1.5])


def test_cli_reads_file_with_its_own_options(write_survey, capfd):
    path = write_survey({"a": [2, 1], "b": [1, 1], "p": [3, 1]}, {"a": LEVELS, "b": LEVELS})
    assert main(["compose", str(path), "--codes", f"{path.name}:b"]) == 0
    assert capfd.readouterr().out.split() == ["a,b,p", "low,1,0.25", "medium,1,0.75"]


def test_text_codes_are_labelled_and_empty_text_is_missing(tmp_path):
    pyreadstat.write_sav(
        pd.DataFrame({"sex": ["m", "f", "x", ""], "town": ["Zoë", "", "01", "-"]}),
        path := tmp_path / "a.zsav",
        compress=True,
        variable_value_labels={"sex": {"m": "Male", "f": "Female", "x": "Refused"}},
        missing_ranges={"sex": ["x"]},
    )
    assert read_columns(path, na_values=["-"]) == {
        "sex": ["Male", "Female", None, None],
        "town": ["Zoë", None, "01", None],
    }


def test_single_precision_labels_keep_their_spelling(tmp_path):
    frame = pd.DataFrame({"a": pd.array([0.1, 0.7], "float32"), "p": [1, 3]})
    frame.to_stata(path := tmp_path / "a.dta", write_index=False)
    assert rc.distribution(path).probability(a=0.1) == 0.25


def test_sas_file_is_read_with_dates_and_durations():
    actual = read_columns(SAS_PATH)
    assert actual["t"] == ["a", None, "é", "b", "c", None]
    assert actual["day"][:3] == [dt.date(2020, 1, 2), None, dt.date(9999, 12, 31)]
    assert actual["ts"][0] == dt.datetime(2020, 1, 2, 3, 4, 5, 500_000)
    assert actual["tm"][1:3] == [dt.timedelta(hours=1), dt.timedelta(hours=25)]
    assert to_row_dict(rc.distribution(SAS_PATH, ["id"], weight=None))[6,] == pytest.approx(1 / 6)


def test_mean_of_value_labels_advises_the_codes(write_survey):
    path = write_survey({"kids": [0, 1, 2, 3, 8]}, {"kids": {0: "none", 8: "unsure"}})
    with pytest.raises(InputError, match=r"such as 'none', 'unsure', are(?s:.*)codes=\['kids'\]"):
        rc.distribution(path, weight=None).mean("kids")
    survey = rc.distribution(path, weight=None, codes=["kids"], na_values=["unsure"])
    assert survey.mean("kids") == pytest.approx(1.5)


def test_sas_labels_come_from_the_catalog(write_file, tmp_path, tmp_path_factory, monkeypatch):
    write_file(gzip.decompress(SAS_PATH.read_bytes()), "visits.sas7bdat")
    write_file("not a catalog", "formats.sas7bcat")
    with pytest.raises(InputError, match="Move this catalog away"):
        read_columns(tmp_path)
    archive = shutil.make_archive(str(tmp_path_factory.mktemp("archive") / "a"), "zip", tmp_path)
    with pytest.raises(InputError, match=r"holds the catalog 'formats\.sas7bcat'"):
        read_columns(archive)
    # No free program writes catalogs.
    catalog = SimpleNamespace(value_labels={"TIME": {1.0: "brief"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda *_, **__: ({}, catalog))
    assert read_columns(tmp_path)["tm"][:2] == ["brief", "0 days 01:00:00"]


@pytest.mark.parametrize(
    ("program", "display_format", "number", "expected"),
    [
        ("Stata", "%tdDD/NN/CCYY", -1, dt.date(1959, 12, 31)),
        ("Stata", "%tc", 1500, dt.datetime(1960, 1, 1, 0, 0, 1, 500_000)),
        ("Stata", "%tm", 721, dt.date(2020, 2, 1)),
        ("Stata", "%tq", -1, dt.date(1959, 10, 1)),
        ("Stata", "%ty", 2020, None),
        ("Stata", "%td", 1e7, None),
        ("Stata", "%td", 1e300, None),
        ("SPSS", "ADATE10", 86_400, dt.date(1582, 10, 15)),
        ("SPSS", "EDATE10", 90_000, dt.datetime(1582, 10, 15, 1)),
        ("SPSS", "TIME8", 3600, dt.time(1)),
        ("SPSS", "F8.2", 1, None),
        ("SAS", "YYMMDD10.", 366, dt.date(1961, 1, 1)),
        ("SAS", "DTDATE9.", 60, dt.datetime(1960, 1, 1, 0, 1)),
    ],
)
def test_numbers_become_dates_by_their_format(program, display_format, number, expected):
    actual = convert_dates(pa.array([number, None], pa.float64()), program, display_format)
    assert (actual and actual.to_pylist()) == (expected and [expected, None])


def test_undeclared_encoding_can_be_named(tmp_path):
    pd.DataFrame({"a": ["XXXX"]}).to_stata(path := tmp_path / "a.dta", version=114)
    path.write_bytes(path.read_bytes().replace(b"XXXX", "東京".encode("cp932")))
    assert read_columns(path, encoding="cp932")["a"] == ["東京"]
    with pytest.raises(InputError, match=r"in utf-8: .* with encoding=\.$"):
        read_columns(path, encoding="utf-8")


def test_invalid_files_and_options_are_rejected(write_survey, write_file, monkeypatch):
    path = write_survey({"a": [*range(1000)]}, {})
    with pytest.raises(InputError, match="'sheet' does not apply to an SPSS, Stata or SAS file"):
        read_columns(path, sheet=1)
    for source in (write_file("a\nx\n"), pd.DataFrame({"a": [1]})):
        with pytest.raises(InputError, match="'codes' does not apply"):
            read_columns(source, codes=["a"])
    for content in (path.read_bytes()[:2000], b"a\nx\n"):
        with pytest.raises(InputError, match="Check that it is complete"):
            read_columns(write_file(content, f"damaged{path.suffix}"))
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    with pytest.raises(InputError, match="extra 'stats'"):
        read_columns(path)
