"""No database that relcomp opens installs a DuckDB extension automatically."""

import ast
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import duckdb
import pytest

import relcomp as rc
from relcomp.cli import main
from tests.persistence.helpers import ROOT


def get_autoinstall(connection):
    return connection.sql("SELECT current_setting('autoinstall_known_extensions')").fetchall()[0][0]


@pytest.fixture
def extension_repository(tmp_path, monkeypatch):
    """An empty local repository for every new database. An attempt to install names its path."""
    repository, connect = tmp_path / "local_repository", duckdb.connect
    repository.mkdir()
    local_settings = {
        "autoinstall_extension_repository": str(repository),
        "custom_extension_repository": str(repository),
        "extension_directory": str(tmp_path / "extensions"),
    }
    messages = []

    def connect_locally(*args, config=None, **options):
        try:
            return connect(*args, config=local_settings | (config or {}), **options)
        except duckdb.Error as error:
            messages.append(str(error))
            raise

    monkeypatch.setattr(duckdb, "connect", connect_locally)
    yield
    assert not [message for message in messages if repository.name in message]


@pytest.fixture
def database_path(tmp_path):
    duckdb.connect(path := tmp_path / "models.duckdb").close()
    return path


@pytest.mark.usefixtures("extension_repository")
@pytest.mark.parametrize("name", ["data.db", "data.duckdb"])
def test_sqlite_file_is_rejected_without_autoinstall(tmp_path, capsys, name):
    path = tmp_path / name
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE t (a)")
    content = path.read_bytes()
    assert main(["query", str(path)]) == 2
    assert "it is not a DuckDB database" in capsys.readouterr().err
    for read_only in (False, True):
        with pytest.raises(rc.InputError, match=r"not a DuckDB database.*SQLite"):
            rc.connect(path, read_only=read_only)
    assert path.read_bytes() == content


@pytest.mark.usefixtures("extension_repository")
@pytest.mark.parametrize("name", ["t.csv", "t.json", "t.xlsx", "t.avro"])
def test_data_file_is_rejected_in_read_only_mode(tmp_path, name):
    (tmp_path / name).write_text("a,p\n1,1\n")
    with pytest.raises(rc.InputError, match="not a DuckDB database"):
        rc.connect(tmp_path / name, read_only=True)


@pytest.mark.parametrize("target", [None, ":memory:", ":memory:named"])
def test_autoinstall_is_disabled_in_memory(target):
    with rc.connect(target) as db:
        assert not get_autoinstall(db.connection)


@pytest.mark.parametrize("read_only", [False, True])
def test_autoinstall_is_disabled_and_plain_connect_still_works(database_path, read_only):
    with rc.connect(database_path, read_only=read_only) as db:
        assert not get_autoinstall(db.connection)
        duckdb.connect(database_path, read_only=read_only).close()


@pytest.mark.parametrize("read_only", [False, True])
def test_user_connection_keeps_autoinstall(database_path, read_only):
    with duckdb.connect(database_path, read_only=read_only) as connection:
        with rc.connect(connection), rc.connect(database_path, read_only=read_only):
            assert get_autoinstall(connection)
        assert get_autoinstall(connection)


def test_second_read_only_connection_keeps_the_file_lock(database_path):
    with rc.connect(database_path, read_only=True), rc.connect(database_path, read_only=True):
        writer = [sys.executable, "-c", f"import duckdb; duckdb.connect({str(database_path)!r})"]
        assert subprocess.run(writer, capture_output=True).returncode


def test_threads_open_one_file_concurrently(database_path):
    with ThreadPoolExecutor(4) as pool:
        databases = list(pool.map(lambda _: rc.connect(database_path, read_only=True), range(8)))
    for db in databases:
        with db:
            assert not get_autoinstall(db.connection)


def test_only_reviewed_modules_call_duckdb_connect():
    callers = {
        path.relative_to(ROOT).as_posix()
        for path in (ROOT / "relcomp").rglob("*.py")
        if "duckdb.connect" in (source := path.read_text(encoding="utf-8"))
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "duckdb.connect"
    }
    assert callers == {
        "relcomp/backends/duckdb/database_files.py",
        "relcomp/engine/scratch_database.py",
    }
