"""Saved models and macros in the DuckDB command-line clients."""

import json
import os
import random
import re
import shutil
import subprocess
import sysconfig

import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config
from relcomp.persistence.macro_script import read_macro_script
from tests.persistence.helpers import ROOT, start_python_process
from tests.random_models import generate_table, load_binary, to_row_dict


@pytest.fixture(params=["current", "1.5"])
def run_client(request):
    """A function that runs a client, and returns the rows of each result."""
    if request.param == "current":
        program = shutil.which("duckdb", path=sysconfig.get_path("scripts"))
        reason = "the DuckDB client is absent; install duckdb-cli"
    else:
        program = os.environ.get("RELCOMP_OLD_DUCKDB")
        reason = "set RELCOMP_OLD_DUCKDB to the path of a DuckDB 1.5 client"
    if not program:
        pytest.skip(reason)

    def run_command(*arguments):
        command = [program, "-init", os.devnull, "-bail", "-json", *map(str, arguments)]
        process = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8")
        assert process.returncode == 0, process.stderr
        return json.loads("[" + process.stdout.replace("]\n[", "],[") + "]")

    if request.param == "1.5":
        assert run_command("-c", "SELECT version() AS v")[0][0]["v"].startswith("v1.5")
    return run_command


@pytest.fixture(scope="module")
def jobs():
    census, survey = (
        rc.distribution(ROOT / "examples" / name, weight="people")
        for name in ("census.csv", "survey.csv")
    )
    return census >> survey


@pytest.fixture(scope="module")
def saved_path(tmp_path_factory, jobs):
    """A file written in two sessions, with both a shared table and single-node tables."""
    path = tmp_path_factory.mktemp("saved") / "models.duckdb"
    with rc.connect(path) as db:
        db.save("m", load_binary("A"))
    with rc.connect(path) as db, override_config(max_shared_table_rows=12):
        db.save("m", jobs, replace=True)
        db.install_macros()
        assert db.connection.sql("FROM duckdb_tables() WHERE table_name LIKE '%node_'").fetchall()
    return path


def assert_rows(records, f, **tolerance):
    assert list(records[0]) == [*f.variables, "p"]
    assert to_row_dict(pd.DataFrame(records)) == pytest.approx(to_row_dict(f), **tolerance)


def test_example_script_matches_python(run_client, jobs):
    composable, by_region, north, unmatched = run_client("-f", "sql/example.sql")
    assert str(composable[0]["composable"]).lower() == "true"
    assert_rows(by_region, jobs.marginal("region", "job"), abs=5e-5)
    assert_rows(north, jobs.given(region="North").marginal("job"), abs=5e-5)
    assert sum(row["p"] for row in unmatched) == pytest.approx(
        jobs.probability(age="65+"), abs=2e-4
    )


def test_compose_macro_matches_oracle(run_client):
    rng = random.Random(0)
    script, compositions = "", []
    for _ in range(6):
        left, right = generate_table(rng), generate_table(rng, zeros=0)
        for name, exact in (("s", left), ("t", right)):
            rows = [str((*row, float(p))).replace("None", "NULL") for row, p in exact.p.items()]
            script += f"""CREATE OR REPLACE TABLE {name} AS
                FROM (VALUES {", ".join(rows * 2)}) AS v({", ".join(exact.variables)}, p);"""
        script += "FROM compose('s', 't');"
        compositions.append(left >> right)
    results = run_client("-c", ".read sql/relcomp.sql", "-c", script)
    for records, expected in zip(results, compositions, strict=True):
        actual = {tuple(row[v] for v in expected.variables): row["p"] for row in records}
        assert len(records) == len(expected.p)
        assert actual == pytest.approx({row: float(p) for row, p in expected.p.items()})


def test_saved_model_and_macros_work_read_only(run_client, saved_path, jobs):
    script = """
        FROM m;
        FROM m_marginal(['job', 'region']);
        FROM m_marginal(['job'], given := {'region': 'North', 'age': ['65+', '40-64']});
        WITH s AS (FROM marginal('m', ['region', 'age', 'sex'])) FROM compose('s', 'm');
        FROM compose(['m', 'm', 'm'], keep := ['job']);
        SELECT name, expression FROM relcomp_models;
    """
    joint, marginal, given, composed, projected, model_rows = run_client(
        "-readonly", saved_path, "-c", script
    )
    assert_rows(joint, jobs)
    assert_rows(marginal, jobs.marginal("job", "region"))
    assert_rows(given, jobs.given(region="North", age=["65+", "40-64"]).marginal("job"))
    assert_rows(composed, jobs)
    assert_rows(projected, jobs.marginal("job"))
    assert model_rows == [{"name": "m", "expression": str(jobs.expression)}]


@pytest.mark.parametrize("alias", ["shared", '"my ""odd"".name"'])
def test_attached_model_resolves_despite_name_collision(
    run_client, saved_path, jobs, tmp_path, alias
):
    with rc.connect(tmp_path / "local.duckdb") as db:
        db.save("m", load_binary("A", 1, 3))
    script = f"""
        ATTACH '{saved_path}' AS {alias} (READ_ONLY);
        FROM {alias}.m;
        FROM {alias}.m_marginal(['job'], given := {{'region': 'North'}});
        FROM m_marginal(['A']);
        FROM {alias}.m_expected(['job'], given := {{'age': {{'between': ['3', NULL]}}}});
        FROM {alias}.m_probability({{'region': {{'other_than': 'North'}}}});
        USE {alias};
        FROM m_marginal(['job']);
    """
    joint, north, local, counts, others, after_use = run_client(
        tmp_path / "local.duckdb", "-c", script
    )
    assert_rows(joint, jobs)
    assert_rows(north, jobs.given(region="North").marginal("job"))
    assert_rows(local, load_binary("A", 1, 3))
    older = jobs.given(age=["40-64", "65+"]).marginal("job").expected()
    assert to_row_dict(pd.DataFrame(counts), "count") == pytest.approx(to_row_dict(older, "count"))
    assert others == [{"p": pytest.approx(1 - jobs.probability(region="North"))}]
    assert_rows(after_use, jobs.marginal("job"))


@pytest.mark.parametrize(
    "query",
    [
        "FROM marginal('joint', ['a'])",
        "WITH m AS NOT MATERIALIZED (FROM joint WHERE c <> '') FROM marginal('m', ['a'])",
        "SELECT a, 0.01::DOUBLE AS p FROM s WHERE composable('s', 'joint')",
    ],
)
def test_totals_check_does_not_buffer_composed_view(run_client, query):
    """The view's 2 million rows would take over 100 MB."""
    script = f"""
        SET threads = 1; SET memory_limit = '50MB'; SET temp_directory = '';
        CREATE TABLE s AS SELECT 'a' || range AS a, 'b' AS b, 1 AS p FROM range(100);
        CREATE TABLE t AS SELECT 'b' AS b, 'c' || range AS c, 1 + range AS p FROM range(20000);
        CREATE VIEW joint AS FROM compose('s', 't');
        {query};
    """
    (rows,) = run_client("-c", ".read sql/relcomp.sql", "-c", script)
    assert [row["p"] for row in rows] == pytest.approx([0.01] * 100)


def test_ranges_work_for_every_label_type(run_client, tmp_path):
    days = pd.to_datetime(["2020-03-01", "2020-03-03"])
    columns = {
        "n": ([1, 3], "1.5"),
        "f": ([0.5, 1.5], "1"),
        "decimals": (["9.5", "10.5"], "10"),
        "flag": ([False, True], "true"),
        "moment": (days.as_unit("ns"), "DATE '2020-03-02'"),
        "zoned": (days.tz_localize("Asia/Tokyo"), "'2020-03-02'"),
        "zoned_nanos": (days.tz_localize("Asia/Tokyo").as_unit("ns"), "'2020-03-02'"),
        "level": (pd.Categorical(["low", "high"], ["low", "high"], ordered=True), "'high'"),
    }
    frame = pd.DataFrame({name: labels for name, (labels, _) in columns.items()} | {"p": [1, 3]})
    with rc.connect(path := tmp_path / "types.duckdb") as db:
        db.save("m", rc.distribution(frame))
    given = ", ".join(f"{name}: {{'between': [{end}, NULL]}}" for name, (_, end) in columns.items())
    assert run_client("-readonly", path, "-c", f"FROM m_probability({{{given}}})") == [
        [{"p": 0.75}]
    ]


def test_macro_script_imports_no_third_party_library():
    program = """
        import sys
        from relcomp.persistence.macro_script import read_macro_script
        print(len(read_macro_script()), {"pandas", "duckdb", "pyarrow", "numpy"} & set(sys.modules))
    """
    assert read_macro_script() == (ROOT / "sql" / "relcomp.sql").read_text(encoding="utf-8")
    assert (
        start_python_process(program, ROOT).communicate()[0]
        == f"{len(read_macro_script())} set()\n"
    )


def test_documented_sql_runs(run_client, jobs, tmp_path):
    page = (ROOT / "docs" / "sql.md").read_text(encoding="utf-8")
    *macro_blocks, saved_block, attach_block = re.findall(r"```sql\n(.*?)```", page, re.DOTALL)
    path = tmp_path / "models.duckdb"
    with rc.connect(path) as db:
        db.save("jobs", jobs)
    results = run_client("-c", ".read sql/relcomp.sql", "-c", "\n".join(macro_blocks))
    assert_rows(results[1], jobs.marginal("region", "job"))
    assert sum(row["p"] for row in results[-1]) == pytest.approx(1)
    assert_rows(run_client(path, "-c", saved_block)[2], jobs.marginal("region", "job"))
    (result,) = run_client("-c", attach_block.replace(path.name, str(path)))
    assert_rows(result, jobs.marginal("job"))
