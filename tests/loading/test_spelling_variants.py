"""Names in another case, numbers in other digits and negative weights, on each loading route."""

import duckdb
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config

ROUTES = {
    "memory": {},
    "scanned": {"max_arrow_load_rows": 0},
    "streamed": {"arrow_bytes_per_value": 1e15, "max_stream_batch_bytes": 4000},
}
FRAME = pd.DataFrame({"AREA": ["x", "y", "y"], "Sex": ["f", "f", "m"], "People": [1, 2, 4]})


@pytest.fixture(params=ROUTES)
def route(request):
    with override_config(**ROUTES[request.param]):
        yield


@pytest.fixture
def write_csv(tmp_path):
    def write_text(text):
        (path := tmp_path / "table.csv").write_text(text, encoding="utf-8")
        return path

    return write_text


def get_counts(f):
    return f.expected().to_pandas().set_index([*f.variables])["count"].to_dict()


@pytest.mark.usefixtures("route")
def test_column_in_another_case_is_the_requested_column(tmp_path, write_csv):
    FRAME.to_parquet(parquet_path := tmp_path / "table.parquet")
    csv_path = write_csv(f"People\nPeople by area\n\n{FRAME.to_csv(index=False)}")
    arguments = {"variables": ["area", "gender"], "weight": "PEOPLE", "rename": {"SEX": "gender"}}
    connection = duckdb.connect()
    connection.from_df(FRAME).create("people")
    with rc.connect(connection) as database:
        tables = [database.distribution(s, **arguments) for s in (FRAME, parquet_path, csv_path)]
        for f in [*tables, database.table("people", **arguments)]:
            assert f.variables == ("area", "gender")
            assert get_counts(f) == pytest.approx({("x", "f"): 1, ("y", "f"): 2, ("y", "m"): 4})


def test_exact_name_is_preferred_and_several_matches_are_rejected():
    frame = pd.DataFrame({"ab": ["x"], "AB": ["y"], "p": [1], "P": [2]})
    assert get_counts(rc.distribution(frame, ["AB"])) == {"y": 1}
    with pytest.raises(rc.InputError, match="no column 'Ab'"):
        rc.distribution(frame, ["Ab"])
    with pytest.raises(rc.InputError, match="no column 'AB'"):
        rc.distribution(frame[["ab", "p"]], ["ab", "AB"])


def test_crosstab_columns_match_in_another_case(write_csv):
    path = write_csv("AREA,Female,Male\nx,1,2\n")
    f = rc.distribution(path, ["area"], across={"sex": "female:MALE"}, rename={"male": "m"})
    assert get_counts(f) == pytest.approx({("x", "Female"): 1, ("x", "m"): 2})


def test_cases_match_variables_in_another_case():
    f = rc.distribution(FRAME, ["area", "sex"], weight="people")
    cases = pd.DataFrame({"Area": ["y", "x"], "SEX": ["f", "m"]})
    # The target's own column must not become evidence.
    assert f.predict(cases, "sex").to_pandas()["sex"].tolist() == ["m", "f"]
    records = pd.DataFrame({"Sex": ["m"], "Note": [1]}).set_index("Sex")
    imputed = f.impute(records, "area").to_pandas().reset_index()
    assert imputed.to_dict("list") == {"sex": ["m"], "Note": [1], "area": ["y"]}


@pytest.mark.usefixtures("route")
def test_other_spellings_of_numbers(write_csv):
    rows = ["1.0,１０", '２,"１，０００．５"', "３０,5", *["2,0"] * 2000, "1,１"]  # noqa: RUF001
    f = rc.distribution(write_csv("\n".join(["zone,p", *rows])))
    assert get_counts(f) == pytest.approx({1: 11, 2: 1000.5, 30: 5})


def test_full_width_digits_within_text_and_superscripts_are_unchanged(write_csv):
    f = rc.distribution(write_csv("age,p\n２０代,1\n12²,2\n"))  # noqa: RUF001
    assert get_counts(f) == pytest.approx({"２０代": 1, "12²": 2})
    with pytest.raises(rc.InputError, match="is not a number"):
        rc.distribution(write_csv("age,p\nx,12²\ny,2\n"))


@pytest.mark.usefixtures("route")
def test_negative_weights_are_dropped_on_request(tmp_path, write_csv):
    frame = pd.DataFrame({"area": ["x", "x", "y", "z"], "p": [5.5, -2, 3, -1]})
    frame.to_parquet(parquet_path := tmp_path / "table.parquet")
    for source in (frame, parquet_path, write_csv(frame.to_csv(index=False))):
        with pytest.raises(rc.InputError, match=r"-2.* is negative.*negative_weights='drop'"):
            rc.distribution(source)
        f = rc.distribution(source, negative_weights="drop")
        assert get_counts(f) == pytest.approx({"x": 5.5, "y": 3})
    assert frame["p"].tolist() == [5.5, -2, 3, -1]


def test_control_rejects_the_option_for_negative_weights():
    with pytest.raises(rc.InputError, match="does not apply to a control"):
        rc.control(FRAME, weight="People", negative_weights="drop")
