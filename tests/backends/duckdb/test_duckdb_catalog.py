"""Saving and dropping models is atomic, and preserves the user's objects."""

import os
import subprocess
import sys

import duckdb
import pandas as pd
import pytest

import relcomp as rc
from relcomp.backends.duckdb.duckdb_backend import UPLOAD_VIEW, DuckDBBackend
from tests.oracle import make_binary
from tests.persistence.helpers import assert_query_matches, start_python_process
from tests.random_models import assert_equal, load_binary, load_exact

OLD = make_binary("AB", 1, 2, 3, 4) >> make_binary("BC", 4, 3, 2, 1)
NEW = make_binary("X", 1, 3)


def build_old_model():
    return load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 4, 3, 2, 1)


def list_database_objects(con):
    """List every schema, table, view and macro, with its definition."""
    queries = [
        "SELECT database_name, schema_name, '' FROM duckdb_schemas() WHERE NOT internal",
        "SELECT database_name, table_name, sql FROM duckdb_tables()",
        "SELECT database_name, view_name, sql FROM duckdb_views() "
        f"WHERE NOT internal AND view_name <> '{UPLOAD_VIEW}'",
        "SELECT database_name, function_name, macro_definition FROM duckdb_functions() "
        "WHERE NOT internal",
    ]
    return sorted(con.execute(" UNION ALL ".join(queries)).fetchall())


def test_models_are_listed_replaced_and_dropped(con, db):
    before = list_database_objects(con)
    assert db.models() == []
    db.save("second", build_old_model())
    db.save("First", build_old_model())
    assert db.models() == ["First", "second"]
    with pytest.raises(rc.InputError, match=r"'First' already.*replace=True"):
        db.save("first", load_exact(NEW))
    object_count = len(list_database_objects(con))
    db.save("first", load_exact(NEW), replace=True)
    assert len(list_database_objects(con)) == object_count
    assert con.execute("FROM relcomp_models ORDER BY name").fetchall() == [
        ("first", "X", ["X"]),
        ("second", "AB ▷ BC", ["A", "B", "C"]),
    ]
    db.drop("FIRST")
    assert_query_matches(con, "second", OLD)
    for call in (db.load, db.drop):
        with pytest.raises(rc.InputError, match=r"no saved model 'secnd'. Did you mean 'second'"):
            call("secnd")
    db.drop("second")
    assert list_database_objects(con) == before


@pytest.mark.parametrize("name", ["", " ", "a\0b", None, 7, "Relcomp_Models"])
def test_save_rejects_invalid_name(db, name):
    with pytest.raises(rc.InputError, match="name"):
        db.save(name, build_old_model())


def test_save_rejects_invalid_distribution(db):
    db.save("m", build_old_model())
    with pytest.raises(rc.NotComposableError):
        db.save("m", load_binary("A") >> load_binary("AB", 1, 1, 0, 0), replace=True)
    with pytest.raises(rc.ImpossibleEvidenceError):
        db.save("m", load_binary("AB", 1, 1, 1, 0).given(A=1, B=1), replace=True)
    with pytest.raises(rc.InputError, match="Expected a Distribution"):
        db.save("m", pd.DataFrame(), replace=True)
    with pytest.raises(rc.InputError, match="name comes first"):
        db.save(build_old_model(), "m")
    assert_equal(db.load("m"), OLD)


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE TABLE M AS SELECT 1 AS a",
        "CREATE VIEW m AS SELECT 1 AS a",
        "CREATE MACRO m_marginal(x) AS TABLE SELECT x",
        "CREATE MACRO M_Marginal(x) AS x",
        "CREATE MACRO m_expected(x) AS TABLE SELECT x",
        "CREATE TABLE relcomp_models AS SELECT 1 AS a",
        "CREATE SCHEMA relcomp_store",
    ],
)
def test_save_never_replaces_user_object(con, db, statement):
    con.execute(statement)
    before = list_database_objects(con)
    with pytest.raises(rc.InputError, match="of its own"):
        db.save("m", build_old_model(), replace=True)
    with pytest.raises(rc.InputError, match="no saved model"):
        db.drop("m")
    assert list_database_objects(con) == before


@pytest.mark.parametrize(
    "statement",
    [
        "CREATE OR REPLACE VIEW m AS SELECT 1 AS a",
        "DROP VIEW m; CREATE TABLE m AS SELECT 1 AS a",
        "CREATE OR REPLACE MACRO m_marginal(x) AS TABLE SELECT x",
        "CREATE OR REPLACE MACRO m_probability(x) AS TABLE SELECT x",
    ],
)
def test_user_object_that_replaced_model_object_is_preserved(con, db, statement):
    db.save("m", build_old_model())
    model_objects = list_database_objects(con)
    con.execute(statement)
    user_objects = [entry for entry in list_database_objects(con) if entry not in model_objects]
    with pytest.raises(rc.InputError, match="of its own"):
        db.save("m", build_old_model(), replace=True)
    assert_equal(db.load("m"), OLD)
    db.drop("m")
    assert list_database_objects(con) == user_objects


def test_drop_preserves_user_table_in_store_schema(con, db):
    db.save("m", build_old_model())
    con.execute("CREATE TABLE relcomp_store.user_table AS SELECT 1 AS a")
    db.drop("m")
    assert con.execute("FROM relcomp_store.user_table").fetchall() == [(1,)]
    db.save("m", build_old_model())
    assert db.models() == ["m"]


def test_install_macros_is_idempotent_and_preserves_user_macros(con, db):
    db.install_macros()
    db.install_macros()
    con.execute("CREATE TABLE t AS SELECT 'x' AS a, 5 AS p")
    assert con.execute("FROM compose('t', 't')").fetchall() == [("x", 1.0)]
    con.execute("CREATE OR REPLACE MACRO Compose(a, b) AS TABLE SELECT a || b")
    before = list_database_objects(con)
    with pytest.raises(rc.InputError, match="its own named 'compose',"):
        db.install_macros()
    assert list_database_objects(con) == before


@pytest.mark.parametrize("is_upgrade", [False, True])
def test_install_macros_drops_obsolete_macros_only_on_upgrade(con, db, is_upgrade):
    con.execute("""
        CREATE MACRO relcomp_text(x) AS x::VARCHAR;
        CREATE MACRO relcomp_key(x BIGINT) AS x, (x) AS relcomp_text(x);
        CREATE MACRO relcomp_rows(t) AS TABLE SELECT relcomp_key(1) FROM query_table(t);
        CREATE MACRO relcomp_label(x) AS x + 1;
    """)
    if is_upgrade:
        con.execute("""CREATE MACRO marginal(t) AS TABLE
            WITH relcomp_t AS (FROM query_table(t)) FROM relcomp_rows('relcomp_t')""")
    called = {"relcomp_text", "relcomp_key", "relcomp_rows"}
    for _ in range(2):
        db.install_macros()
        names = {name for _, name, _ in list_database_objects(con)}
        assert names & called == (set() if is_upgrade else called)
        # An earlier release had a macro of this name, but no installed macro calls it.
        assert con.execute("SELECT relcomp_label(1)").fetchall() == [(2,)]


def test_user_connection_state_is_preserved(con):
    con.execute(
        "CREATE TABLE committed AS SELECT 1 AS a, 1 AS p; SET preserve_insertion_order = false"
    )
    con.execute(
        "BEGIN; CREATE TABLE uncommitted AS FROM (VALUES (1, 'x', 1), (1, 'y', 3)) v(a, b, p)"
    )
    settings, before = con.execute("FROM duckdb_settings()").fetchall(), list_database_objects(con)
    with rc.connect(con) as db:
        f = db.table("committed") >> db.table("uncommitted")
        assert f.probability(b="y") == 0.75
        db.save("m", f)
        db.load("m").to_pandas()
        for failing_call in (lambda: db.table("absent"), lambda: db.load("absent")):
            with pytest.raises(rc.InputError):
                failing_call()
        with pytest.raises(rc.RelcompError, match="Another connection"):
            db.save("uncommitted", f)
    assert con.execute("FROM duckdb_settings()").fetchall() == settings
    assert list_database_objects(con) == before
    con.execute("ROLLBACK")
    assert con.execute("SHOW TABLES").fetchall() == [("committed",), ("m",), ("relcomp_models",)]
    assert con.execute("FROM m ORDER BY b").fetchall() == [(1, "x", 0.25), (1, "y", 0.75)]
    with rc.connect(con) as db:
        db.drop("m")
    assert [name for _, name, _ in list_database_objects(con)] == ["committed"]


def test_save_uses_current_database_of_user_connection(con, db):
    con.execute('ATTACH \':memory:\' AS "my db"; CREATE SCHEMA "my db".s; USE "my db".s')
    db.save("m", build_old_model())
    db.install_macros()
    assert {database for database, _, _ in list_database_objects(con)} == {"my db"}
    assert_query_matches(con, "marginal('m', ['C'])", OLD.marginal("C"))
    assert_equal(db.load("m"), OLD)
    assert db.connection.execute("SELECT current_database()").fetchall() == [("memory",)]


def test_save_preserves_open_transaction_on_engine_connection():
    with rc.connect() as db:
        db.connection.execute("BEGIN; CREATE TABLE user_table AS SELECT 1 AS a")
        with pytest.raises(rc.InputError, match="transaction open"):
            db.save("m", build_old_model())
        assert db.connection.execute("COMMIT; FROM user_table").fetchall() == [(1,)]


def test_newer_format_version_raises(con, db):
    db.save("m", build_old_model())
    con.execute("UPDATE relcomp_store.format SET relcomp = 2")
    for call in (
        db.models,
        lambda: db.load("m"),
        lambda: db.drop("m"),
        lambda: db.save("n", build_old_model()),
    ):
        with pytest.raises(rc.InputError, match=r"format 2.*Upgrade relcomp"):
            call()


@pytest.mark.parametrize("statement", ["CREATE TABLE", "CREATE VIEW", "INSERT", "COMMIT"])
def test_interrupted_save_changes_nothing(con, db, monkeypatch, statement):
    db.save("m", build_old_model())
    before, new, execute = list_database_objects(con), load_exact(NEW, db), DuckDBBackend.execute

    def execute_or_interrupt(self, sql):
        if sql.startswith(statement):
            raise KeyboardInterrupt
        return execute(self, sql)

    with monkeypatch.context() as patch:
        patch.setattr(DuckDBBackend, "execute", execute_or_interrupt)
        with pytest.raises(KeyboardInterrupt):
            db.save("m", new, replace=True)
    assert list_database_objects(con) == before
    assert_equal(new, NEW)
    db.save("m", new, replace=True)
    assert_query_matches(con, "m", NEW)


@pytest.mark.parametrize(
    ("action", "statement"),
    [("db.save('m', f, replace=True)", "INSERT"), ("db.drop('m')", "CREATE OR REPLACE TABLE")],
)
def test_killed_process_leaves_old_model_intact(tmp_path, action, statement):
    """The kill follows the drop of the old tables and, in a save, the write of a large one."""
    with rc.connect(tmp_path / "file.duckdb") as db:
        db.save("m", build_old_model())
        before = [entry for entry in list_database_objects(db.connection) if entry[0] != "temp"]
    program = f"""
        import logging, sys, numpy as np, pandas as pd, relcomp as rc
        class Pause(logging.Handler):
            def emit(self, record):
                if record.getMessage().startswith({statement!r}):
                    print("paused", flush=True)
                    sys.stdin.read()
        logging.getLogger("relcomp").addHandler(Pause())
        logging.getLogger("relcomp").setLevel("DEBUG")
        db = rc.connect("file.duckdb")
        f = db.distribution(pd.DataFrame({{"x": np.arange(700_000)}}), weight=None)
        {action}
    """
    with start_python_process(program, tmp_path) as child:
        try:
            assert child.stdout.readline() == "paused\n"
            with pytest.raises(rc.InputError, match="another process has it locked"):
                rc.connect(tmp_path / "file.duckdb")
        finally:
            child.kill()
    with rc.connect(tmp_path / "file.duckdb") as db:
        assert list_database_objects(db.connection) == before
        assert_query_matches(db.connection, "m", OLD)
        assert_equal(db.load("m"), OLD)


def test_read_only_database_loads_and_rejects_writes(tmp_path):
    path = tmp_path / "file.duckdb"
    with rc.connect(path) as db:
        db.save("m", build_old_model())
    with rc.connect(path, read_only=True) as db:
        assert_equal(db.load("m").marginal("C"), OLD.marginal("C"))
        for call in (
            db.install_macros,
            lambda: db.drop("m"),
            lambda: db.save("n", build_old_model()),
        ):
            with pytest.raises(rc.InputError, match="read-only"):
                call()
        with pytest.raises(rc.InputError, match="Pass that connection"):
            rc.connect(path)


def test_unwritable_file_opens_read_only(tmp_path, monkeypatch):
    with rc.connect(tmp_path / "file.duckdb") as db:
        db.save("m", build_old_model())
    # File modes do not restrict the superuser, which runs the tests in containers.
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    with rc.connect(tmp_path / "file.duckdb") as db:
        assert db.models() == ["m"]
        with pytest.raises(rc.InputError, match="read-only"):
            db.drop("m")


def test_one_process_opens_file_repeatedly(tmp_path):
    path = tmp_path / "file.duckdb"
    with rc.connect(path) as first, rc.connect(path) as second, duckdb.connect(path) as plain:
        first.save("m", build_old_model())
        assert second.models() == ["m"]
        assert_query_matches(plain, "m", OLD)
        program = f"import duckdb; duckdb.connect({str(path)!r})"
        assert (
            b"lock" in subprocess.run([sys.executable, "-c", program], capture_output=True).stderr
        )


@pytest.mark.parametrize(
    ("name", "content"),
    [("t.csv", b"a,p\n1,1\n"), ("t.db", b"SQLite format 3\0" + bytes(9000)), ("t.duckdb", b"")],
)
def test_non_database_file_is_rejected_unmodified(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(rc.InputError, match="not a DuckDB database"):
        rc.connect(tmp_path / name)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [content]


def test_connect_rejects_non_file_path(tmp_path):
    with pytest.raises(rc.InputError, match="is a directory"):
        rc.connect(tmp_path)
    with pytest.raises(rc.InputError, match="absent does not exist"):
        rc.connect(tmp_path / "absent" / "file.duckdb")
    with pytest.raises(rc.InputError, match="new does not exist"):
        rc.connect(tmp_path / "new", read_only=True)
    with pytest.raises(rc.InputError, match="in memory cannot be read-only"):
        rc.connect(read_only=True)
