import io
from pathlib import Path

import duckdb
import pandas as pd
import pytest

import relcomp as rc
from relcomp.cli import main
from relcomp.cli.error_formatting import format_error
from relcomp.hints import Option
from relcomp.persistence.domain_codec import deserialize_domain
from tests.persistence.helpers import start_python_process
from tests.random_models import to_row_dict

EXAMPLES = Path(__file__).parents[2] / "examples"
FILES = [str(EXAMPLES / "census.csv"), str(EXAMPLES / "survey.csv"), "--weight", "people"]


@pytest.fixture
def run_cli(capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.csv").write_text("sex,town,n\nf,x=1,3\nm,x=1,1\nm,,4\n")
    Path("b.csv").write_text("id,gender,job\n1,f,cook\n2,m,cook\n3,m,none\n")

    def run_command(*arguments):
        return (main(arguments), *capfd.readouterr())

    return run_command


def test_compose_prints_sorted_csv_and_links(run_cli):
    status, out, err = run_cli("compose", *FILES, "--given", "age=65+", "--marginal", "sex,job")
    assert status == 0
    actual = pd.read_csv(io.StringIO(out))
    assert list(actual.job) == ["employed", "retired"] * 2
    assert list(actual.p) == pytest.approx([4 / 7 * 0.05, 4 / 7 * 0.95, 3 / 7 * 0.1, 3 / 7 * 0.9])
    assert "survey.csv) is linked by 'age', 'sex'; adds 'job'" in err


@pytest.mark.parametrize("command", ["compose", "fit", "query"])
def test_bounds_option_prints_ranges(run_cli, command):
    Path("c.csv").write_text("x,y,p\n0,a,3\n0,b,1\n1,a,4\n")
    Path("d.csv").write_text("x,z,p\n0,u,2\n0,v,2\n1,u,4\n")
    files = ["c.csv", "d.csv"]
    if command == "query":
        run_cli("compose", *files, "--output", "m.duckdb")
        files = ["m.duckdb"]
    status, out, _ = run_cli(command, *files, "--given", "z=u", "--marginal", "y", "--bounds")
    assert status == 0
    expected = {"y": ["a", "b"], "lower": [5 / 6, 0], "p": [11 / 12, 1 / 12], "upper": [1, 1 / 6]}
    pd.testing.assert_frame_equal(pd.read_csv(io.StringIO(out)), pd.DataFrame(expected))


def test_bounds_option_reports_repairs(run_cli):
    Path("c.csv").write_text("sex,job,n\nf,cook,1\nf,none,1\n")
    options = "--weight", "n", "--backoff", "", "--marginal", "town,job", "--bounds"
    status, _, err = run_cli("compose", "a.csv", "c.csv", *options)
    assert status == 0
    assert "The bounds take as given" in err


@pytest.mark.parametrize("option", ["--counts", "--population", "--output=m.duckdb"])
def test_bounds_option_rejects_other_results(run_cli, option):
    status, _, err = run_cli("compose", *FILES, "--bounds", option)
    assert status == 2
    assert "--bounds gives a table of probabilities" in err


def test_weight_and_rename_apply_per_file(run_cli):
    common = ["a.csv", "b.csv", "--records", "--weight", "a.csv:n", "--marginal", "job"]
    assert "independent" in run_cli("compose", *common)[2]
    linked = ["compose", *common, "--rename", "b.csv:gender=sex"]
    assert run_cli(*linked, "--given", "town=x=1")[1] == "job,p\ncook,0.875\nnone,0.125\n"
    assert run_cli(*linked, "--given", "town=")[1] == "job,p\ncook,0.5\nnone,0.5\n"
    assert run_cli(*linked, "--given", "town=", "--given", "town=x=1")[1] == run_cli(*linked)[1]


@pytest.mark.parametrize(("name", "read"), [("o.csv", pd.read_csv), ("o.parquet", pd.read_parquet)])
def test_output_writes_csv_and_parquet(run_cli, name, read):
    assert run_cli("compose", *FILES, "--marginal", "region", "--output", name)[:2] == (0, "")
    assert to_row_dict(read(name)) == pytest.approx({("North",): 128 / 334, ("South",): 206 / 334})


def test_terminal_output_is_aligned_table(run_cli, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    assert run_cli("compose", *FILES, "--marginal", "sex")[1].split("\n")[1] == "female 0.508982"


def test_explain_prints_steps(run_cli):
    out = run_cli("compose", *FILES, "--marginal", "job", "--explain")[1]
    assert "conditional" in out
    assert "Largest step" in out


@pytest.mark.parametrize("command", ["check", "compose"])
def test_invalid_model_exits_with_1(run_cli, command):
    Path("c.csv").write_text("sex,n\nf,1\n")
    assert run_cli(command, "c.csv", "a.csv", "--weight", "n")[0] == 0
    status, out, err = run_cli(command, "a.csv", "c.csv", "--weight", "n")
    assert (status, out) == (1, "")
    assert "sex = 'm'" in err
    assert "62.5%" in err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["absent.csv"], "absent.csv"),
        (["a.csv"], "'n'"),
        ([*FILES, "--marginal", "regoin"], "Did you mean 'region'"),
        ([*FILES, "--given", "region"], "VARIABLE=LABEL"),
        ([*FILES, "--given", "age=65+", "--given", "job=student"], "probability 0"),
        ([*FILES, "--output", "out.txt"], ".parquet"),
        ([*FILES, "--output", "absent/out.csv"], "absent/out.csv"),
        (["a.csv", "--weight", "n", "--output", "a.csv"], "overwrite"),
        ([*FILES, "--rename", "a=b"], "--rename FILE:a=b"),
        ([*FILES, "--header-line", "x"], "number"),
        ([*FILES, "--memory-limit", "lots"], "memory_limit"),
    ],
)
def test_bad_input_exits_with_2(run_cli, arguments, cause):
    status, out, err = run_cli("compose", *arguments)
    assert (status, out) == (2, "")
    assert cause in err


def test_layout_options_read_wide_table(run_cli):
    Path("t.csv").write_text("area,f,f,m,m\n,y,o,y,o\nNA,1 p,1e,1,5\n")
    flags = ["--variables", "area", "--across", "sex,age", "--flags", "p,e", "--na-values", "NA"]
    out = run_cli("compose", "t.csv", *flags, "--marginal", "area,sex")[1]
    assert out == "area,sex,p\n,f,0.25\n,m,0.75\n"


def test_error_hint_is_formatted_as_flag(run_cli):
    Path("t.csv").write_text("sex,n\nf,2\nm,3\nTotal,5\n")
    assert "totals= is --totals" in run_cli("compose", "t.csv", "--weight", "n")[2]
    assert (
        run_cli("compose", "t.csv", "--weight", "n", "--totals", "drop")[1]
        == "sex,p\nf,0.4\nm,0.6\n"
    )


def test_overwriting_saved_model_requires_replace(run_cli):
    save = ["compose", *FILES, "--output", "m.duckdb"]
    assert run_cli(*save)[0] == run_cli(*save, "--name", "other")[0] == 0
    assert "--replace" in run_cli(*save, "--marginal", "sex")[2]
    with duckdb.connect("m.duckdb") as connection:
        actual = connection.sql("FROM model_marginal(['region'])").df()
    assert to_row_dict(actual) == pytest.approx({("North",): 128 / 334, ("South",): 206 / 334})
    assert run_cli(*save, "--marginal", "sex", "--replace")[0] == 0
    with rc.connect("m.duckdb") as db:
        assert [len(db.load(name).variables) for name in db.models()] == [1, 4]


def test_macros_prints_sql_file(run_cli):
    assert run_cli("macros")[1] == (EXAMPLES.parent / "sql/relcomp.sql").read_text(encoding="utf-8")


def test_fit_reweights_records_to_margins(run_cli):
    Path("sexes.csv").write_text("sex,n\nf,4\nm,6\n")
    Path("jobs.csv").write_text("job,n\ncook,8\nnone,2\n")
    fit = [
        "fit",
        "sexes.csv",
        "jobs.csv",
        "--weight",
        "n",
        "--start",
        "b.csv",
        "--weight",
        "b.csv:",
    ]
    fit += ["--rename", "b.csv:gender=sex", "--marginal", "id"]
    status, out, err = run_cli(*fit, "--counts")
    assert status == 0
    assert list(pd.read_csv(io.StringIO(out))["count"]) == pytest.approx([4, 4, 2])
    assert "sexes.csv) is linked by 'sex'" in err
    assert run_cli(*fit, "--population", "--seed", "1")[1] == "id,count\n1,4\n2,4\n3,2\n"


def test_inconsistent_margins_exit_with_1_unless_harmonized(run_cli):
    Path("sexes.csv").write_text("sex,n\nf,301\nm,499\n")
    Path("towns.csv").write_text("sex,town,n\nf,x,300\nm,x,100\nm,y,400\n")
    fit = ["fit", "sexes.csv", "towns.csv", "--weight", "n", "--marginal", "sex"]
    status, out, err = run_cli(*fit)
    assert (status, out) == (1, "")
    assert "--harmonize" in err
    actual = pd.read_csv(io.StringIO(run_cli(*fit, "--harmonize", "0.01")[1]))
    assert list(actual.p) == pytest.approx([301 / 800, 499 / 800])


def test_output_rejects_path_matched_by_input_glob(run_cli):
    before = Path("a.csv").read_text()
    status, _, err = run_cli("compose", "a*.csv", "--weight", "n", "--output", "a.csv")
    assert (status, Path("a.csv").read_text()) == (2, before)
    assert "overwrite" in err


def test_no_option_is_silently_ignored(run_cli):
    table = ["a.csv", "--weight", "n"]
    assert (
        run_cli("compose", *table, "--marginal", "town", "--marginal", "sex")[1][:9] == "town,sex,"
    )
    assert "one policy" in run_cli("compose", *table, "--totals", "sex=f", "--totals", "drop")[2]
    assert "is for z.csv" in run_cli("compose", *table, "--variables", "z.csv:sex")[2]
    assert run_cli("fit", *table, "--start", "")[0] == 2


def test_sheet_accepts_number(run_cli):
    pytest.importorskip("openpyxl")
    with pd.ExcelWriter("book.xlsx") as book:
        for name in "xy":
            pd.DataFrame({"a": [name], "p": 1}).to_excel(book, sheet_name=name, index=False)
    assert run_cli("compose", "book.xlsx", "--sheet", "2")[1] == "a,p\ny,1.0\n"


@pytest.mark.parametrize(
    ("left", "right", "cause"),
    [
        ("0\N{EN DASH}4", "0-4", "kind of dash"),
        ("Liège", "Liege", "accents"),
        ("TRUE", "1", "truth value"),
        ("", "NA", "missing value"),
        ("NA", "", "missing value"),
    ],
)
def test_check_reports_near_match_of_label(run_cli, left, right, cause):
    for name, label in [("l.csv", left), ("r.csv", right)]:
        Path(name).write_text(f"a,p\nsame,1\n{label},2\n", encoding="utf-8")
    status, _, err = run_cli("check", "l.csv", "r.csv")
    assert status == 1
    assert cause in err


def test_repairs_are_opt_in_and_reported(run_cli):
    Path("c.csv").write_text("sex,job,n\nf,cook,1\n")
    compose = ["compose", "a.csv", "c.csv", "--weight", "n", "--marginal", "sex", "--counts"]
    assert "--unmatched drop" in run_cli(*compose)[2]
    _, out, err = run_cli(*compose, "--unmatched", "drop")
    assert (out, err.splitlines()[-1]) == ("sex,count\nf,3.0\n", "62.5000% of the mass was dropped")
    assert run_cli(*compose, "--backoff", "")[1] == "sex,count\nf,3.0\nm,5.0\n"


def test_backoff_accepts_variable_names(run_cli):
    Path("left.csv").write_text("age,sex,n\nold,f,1\nold,m,3\n")
    Path("right.csv").write_text("age,sex,job,n\nold,f,cook,1\nyoung,m,none,1\n")
    compose = ["compose", "left.csv", "right.csv", "--weight", "n", "--marginal", "job"]
    status, out, err = run_cli(*compose, "--backoff", "age", "--backoff", "")
    assert (status, out) == (0, "job,p\ncook,1.0\n")
    assert "75.0000% of the mass was matched on 'age'" in err


def parse_result(result):
    status, out, err = result
    assert status == 0, err
    actual = pd.read_csv(io.StringIO(out), dtype=str, keep_default_na=False)
    return dict(zip(actual.iloc[:, 0], actual.iloc[:, -1].astype(float), strict=True))


@pytest.mark.parametrize("command", ["compose", "fit", "query"])
@pytest.mark.parametrize(
    ("conditions", "names"),
    [
        (["age>=9"], "bcd"),
        (["age >= 8.5", "age<=10"], "bc"),
        (["age!=9"], "acde"),
        (["age!=9", "age!="], "acd"),
        (["age=2", "age=9", "age=30", "age<=9"], "ab"),
        (["name>=b", "name!=d"], "bce"),
        (["size<=9.75"], "ab"),
        (["a>=b>=5"], "e"),
        (['code>="2"'], "bcde"),
    ],
)
def test_given_selects_matching_rows(run_cli, command, conditions, names):
    Path("t.csv").write_text(
        "name,age,size,a>=b,code,p\n"
        "a,2,1.5,1,10,1\nb,9,9.5,2,2,1\nc,10,10.5,3,3,1\nd,30,20.25,4,x,1\ne,,,5,y,1\n"
    )
    assert run_cli("compose", "t.csv", "--output", "t.duckdb")[0] == 0
    given = [word for condition in conditions for word in ("--given", condition)]
    file = "t.duckdb" if command == "query" else "t.csv"
    actual = parse_result(run_cli(command, file, *given, "--marginal", "name", "--counts"))
    assert actual == pytest.approx(dict.fromkeys(names, 1))


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("age>=40", "double quotes, as in --given 'A>=\"3\"'"),
        ("age>40", "!=, >= or <="),
        ("age>=", "lacks the bound"),
        ("age!=old", "No table has the label 'old'"),
        ("aeg>=3", "Did you mean 'age'"),
    ],
)
def test_given_rejects_invalid_condition(run_cli, condition, cause):
    status, _, err = run_cli("compose", *FILES, "--given", condition)
    assert status == 2
    assert cause in err


def test_query_opens_file_read_only(run_cli):
    run_cli("compose", *FILES, "--output", "m.duckdb", "--name", "jobs")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    program = """
        import duckdb
        with duckdb.connect("m.duckdb", read_only=True):
            print(flush=True)
            input()
    """
    with start_python_process(program, Path.cwd()) as reader:
        reader.stdout.readline()
        result = run_cli("query", "m.duckdb", "--marginal", "job")
        reader.communicate("\n")
    assert parse_result(result) == pytest.approx(
        parse_result(run_cli("compose", *FILES, "--marginal", "job"))
    )
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_query_reports_invalid_file(run_cli):
    duckdb.connect("empty.duckdb").close()
    for name, variable in {"one": "job", "two": "sex"}.items():
        run_cli("compose", *FILES, "--marginal", variable, "--output", "m.duckdb", "--name", name)
    assert set(parse_result(run_cli("query", "m.duckdb", "--name", "two"))) == {"female", "male"}
    for arguments, cause in {
        ("m.duckdb",): "'one', 'two'. Choose one with --name",
        ("m.duckdb", "--name", "tow"): "no saved model 'tow'",
        ("m.duckdb", "--name", "one", "--output", "m.duckdb"): "would overwrite",
        ("empty.duckdb",): "has no saved model",
        ("absent.duckdb",): "absent.duckdb",
        ("a.csv",): "relcomp compose",
    }.items():
        status, _, err = run_cli("query", *arguments)
        assert status == 2
        assert cause in err
    assert not Path("absent.duckdb").exists()


@pytest.mark.parametrize("states", [("low", "mid", "high"), ("2", "10", "11"), ("0", "1", "2")])
def test_query_uses_declared_state_order(run_cli, states):
    Path("n.bif").write_text(
        f"network n {{}} variable x {{ type discrete [3] {{{', '.join(states)}}}; }}"
        "probability (x) { table 0.5, 0.125, 0.375; }"
    )
    expected = {states[1]: 0.25, states[2]: 0.75}
    assert parse_result(run_cli("query", "n.bif", "--given", f"x>={states[1]}")) == pytest.approx(
        expected
    )
    run_cli("query", "n.bif", "--output", "n.duckdb")
    assert parse_result(
        run_cli("query", "n.duckdb", "--given", f"x>={states[1]}")
    ) == pytest.approx(expected)


def test_saved_marginal_omits_excluded_labels_unless_keep_sources(run_cli):
    Path("people.csv").write_text(
        "name,region,ill\nQuillfeather,North,yes\nZabriskie,North,no\nOxenbould,South,no\n"
    )
    arguments = [
        "compose",
        "people.csv",
        "--records",
        "--given",
        "region=North",
        "--marginal",
        "ill",
    ]

    def find_stored_labels(path):
        """Search the file's bytes, every stored value, and the deserialised labels."""
        with duckdb.connect(path, read_only=True) as con:
            tables = con.sql("SELECT table_name FROM duckdb_tables()").fetchall()
            cells = [
                cell
                for (table,) in tables
                for row in con.sql(f"FROM relcomp_store.{table}").fetchall()
                for cell in row
            ]
        labels = [deserialize_domain(x).labels.to_pylist() for x in cells if isinstance(x, bytes)]
        text = f"{Path(path).read_bytes().decode('latin-1')} {cells} {labels}"
        return [
            word for word in ("Quillfeather", "Zabriskie", "Oxenbould", "South") if word in text
        ]

    assert run_cli(*arguments, "--output", "o.duckdb")[0] == 0
    assert find_stored_labels("o.duckdb") == []
    assert parse_result(run_cli("query", "o.duckdb", "--counts")) == {"no": 1, "yes": 1}
    assert run_cli(*arguments, "--output", "all.duckdb", "--keep-sources")[0] == 0
    assert len(find_stored_labels("all.duckdb")) == 4
    assert "applies to --output" in run_cli(*arguments, "--keep-sources")[2]


def test_oversized_marginal_suggests_keep_sources(run_cli):
    for i in range(32):
        Path(f"t{i:02}.csv").write_text(f"hub,v{i},p\n0,0,1\n0,1,2\n1,0,3\n1,1,1\n")
    leaves = ",".join(f"v{i}" for i in range(32))
    arguments = ["compose", *map(str, sorted(Path().glob("t*.csv"))), "--marginal", leaves]
    status, _, err = run_cli(*arguments, "--output", "o.duckdb")
    assert status == 2
    assert "keep_sources=True is --keep-sources" in err
    assert run_cli(*arguments, "--output", "o.duckdb", "--keep-sources")[0] == 0


def test_fit_drops_unmatched_records_only_with_flag(run_cli):
    Path("jobs.csv").write_text("job,p\ncook,4\n")
    arguments = [
        "fit",
        "jobs.csv",
        "--start",
        "b.csv",
        "--weight",
        "b.csv:",
        "--marginal",
        "gender",
    ]
    status, _, err = run_cli(*arguments)
    assert status == 2
    assert "--unmatched drop" in err
    assert parse_result(run_cli(*arguments, "--unmatched", "drop", "--counts")) == {"f": 2, "m": 2}


def test_unmatched_keep_assigns_missing_label(run_cli):
    Path("pay.csv").write_text("job,pay\ncook,low\n")
    result = run_cli(
        "compose", "b.csv", "pay.csv", "--records", "--unmatched=keep", "--marginal=pay"
    )
    assert parse_result(result) == pytest.approx({"low": 2 / 3, "": 1 / 3})
    assert "33.3333% of the mass was kept" in result[2]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ([Option("totals", "'drop'"), Option("totals", "'keep'")], "totals= is --totals HOW"),
        ([Option("weight", "None")], "weight=None is --records"),
        ([Option("max_sweeps"), Option("start_size")], "max_sweeps is --max-sweeps N"),
    ],
)
def test_format_error_lists_each_flag_once(options, expected):
    error = rc.InputError("Reason.", *(t"Pass {option}." for option in options))
    assert format_error(error) == f"relcomp: {error}\nOn the command line, {expected}."


def test_format_error_does_not_parse_message_text():
    error = rc.InputError("The label 'totals=' is unknown.", "Check max_sweeps.")
    assert format_error(error) == f"relcomp: {error}"
