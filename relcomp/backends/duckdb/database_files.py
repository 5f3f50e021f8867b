"""Open a DuckDB database file safely, and translate a failure into an actionable error.

No database opened here installs an extension automatically, which would download code.
"""

import os
import threading
from contextlib import suppress

import duckdb

from relcomp.engine.scratch_database import NO_AUTOINSTALL_CONFIG, open_scratch_database
from relcomp.errors import InputError
from relcomp.sql.templates import SqlFragment, render_sql

# The oldest client that can read a new file. DuckDB preserves the format of an existing file.
STORAGE_VERSION = "v1.5.0"
# One thread's validation of a file would conflict with another thread's connection to it.
_OPEN_LOCK = threading.Lock()

_ADVICE_BY_ERROR_TEXT = {
    "Could not set lock": (
        "another process has it locked. Close it there, or open it read-only in both"
    ),
    "being used by another process": "another process has it locked. Close it there",
    "not a valid DuckDB database": (
        "it is not a DuckDB database. To read a table from a file, use rc.distribution. "
        "Export a table of another database, such as SQLite, to CSV or Parquet first"
    ),
    "different configuration": (
        "this process has it open with other options. Pass that connection to rc.connect"
    ),
    "already attached": (
        "a connection in this process has it attached. Pass that connection to rc.connect"
    ),
}


def open_database(path: object, *, read_only: bool = False) -> duckdb.DuckDBPyConnection:
    """Connect to the file at `path`, or to a new in-memory database if `path` is None.

    A missing file is created, and a file without write permission is opened read-only.
    """
    if path is None or (isinstance(path, str) and path.startswith(":memory:")):
        if read_only:
            raise InputError("A database in memory cannot be read-only.", "Give a file's path.")
        if path is None:
            return open_scratch_database()
        return _connect_without_autoinstall(path, read_only=False)
    if not isinstance(path, str | os.PathLike):
        raise InputError(
            f"Cannot connect to a {type(path).__name__}.",
            "Give a DuckDB file's path, a DuckDB connection, a SparkSession, or nothing for a "
            "database in memory.",
        )
    # In a relative path such as "md:x", DuckDB would read the prefix as a database type.
    file = os.path.abspath(os.path.expanduser(path))
    message_prefix = f"Cannot open the database {os.fspath(path)!r}"
    if os.path.isdir(file):
        raise InputError(f"{message_prefix}: it is a directory.", "Give a file's path.")
    if not os.path.exists(required_path := file if read_only else os.path.dirname(file)):
        raise InputError(f"{message_prefix}: {required_path} does not exist.")
    read_only = read_only or (os.path.exists(file) and not os.access(file, os.W_OK))
    try:
        with _OPEN_LOCK:
            if not (read_only and _is_readable_database(file)):
                _create_or_validate_file(file, read_only=read_only)
            return _connect_without_autoinstall(file, read_only=read_only)
    except duckdb.Error as error:
        matches = (
            f": {advice}" for text, advice in _ADVICE_BY_ERROR_TEXT.items() if text in str(error)
        )
        raise InputError(f"{message_prefix}{next(matches, '')}. DuckDB said: {error}") from error


def _connect_without_autoinstall(database: str, *, read_only: bool) -> duckdb.DuckDBPyConnection:
    """Connect, and disable auto-install unless another connection shares the database's settings.

    An option passed to `connect` would lock out this process's other connections to the database.
    """
    connection = duckdb.connect(database, read_only=read_only)
    if connection.execute("FROM system.main.duckdb_connection_count()").fetchall() == [(1,)]:
        connection.execute("SET autoinstall_known_extensions = false")
    return connection


def _is_readable_database(file: str) -> bool:
    """Return whether `file` opens as a DuckDB database without auto-install, or is open already.

    An open file must not be attached, as closing that handle would release this process's lock.
    """
    query = "FROM duckdb_databases() WHERE type = 'duckdb' AND path IS NOT NULL"
    try:
        with duckdb.connect(file, read_only=True, config=NO_AUTOINSTALL_CONFIG) as probe:
            return bool(probe.execute(query).fetchall())
    except duckdb.Error as error:
        # DuckDB reports this process's other connections as a configuration conflict.
        return isinstance(error, duckdb.ConnectionException)


def _create_or_validate_file(file: str, *, read_only: bool) -> None:
    """Attach `file` once, strictly as a DuckDB database, with auto-install disabled.

    `connect` would open a CSV file as an in-memory database, where saved models are lost. It would
    also install any extension that opening the file needs, such as the SQLite reader.
    """
    options: list[SqlFragment] = ["TYPE duckdb"]
    if read_only:
        options.append("READ_ONLY")
    if not os.path.exists(file):
        options.append(t"STORAGE_VERSION {STORAGE_VERSION:literal}")
    # A file that this process has open is known to be a database.
    with open_scratch_database() as scratch, suppress(duckdb.ResourceInUseException):
        scratch.execute(render_sql(t"ATTACH {file:literal} AS file ({options})"))
