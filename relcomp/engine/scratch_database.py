"""Private in-memory DuckDB databases, which serve as a utility library on every backend."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import duckdb

# Installing an extension automatically would download code.
NO_AUTOINSTALL_CONFIG: dict[str, Any] = {"autoinstall_known_extensions": False}

_preopened_databases: list[Future[duckdb.DuckDBPyConnection]] = []


def open_scratch_database() -> duckdb.DuckDBPyConnection:
    """Connect to an empty in-memory database that no other connection can share."""
    try:
        future = _preopened_databases.pop()
    except IndexError:
        return duckdb.connect(config=NO_AUTOINSTALL_CONFIG)
    return future.result()


def preopen_scratch_database() -> None:
    """Open the next scratch database in a background thread. It takes 40 ms, without the GIL."""

    def open_and_warm_up() -> duckdb.DuckDBPyConnection:
        connection = duckdb.connect(config=NO_AUTOINSTALL_CONFIG)
        # The first statement of a process is several times slower than the others.
        connection.execute("SELECT 1").fetchall()
        return connection

    executor = ThreadPoolExecutor(1)
    _preopened_databases.append(executor.submit(open_and_warm_up))
    executor.shutdown(wait=False)


def try_recycle_database(connection: duckdb.DuckDBPyConnection) -> bool:
    """Retain `connection` as the next scratch database if possible. Opening one takes 20 ms.

    The database must be empty, with default limits and no other connection.
    """
    try:
        ((directory,),) = connection.execute("SELECT current_setting('temp_directory')").fetchall()
    except duckdb.Error:  # A fatal error has invalidated the database.
        return False
    # DuckDB removes its spill directory only when the database closes.
    if _preopened_databases or os.path.exists(directory):
        return False
    future = Future[duckdb.DuckDBPyConnection]()
    future.set_result(connection)
    _preopened_databases.append(future)
    return True


def close_preopened_databases() -> None:
    with suppress(IndexError):
        while True:
            _preopened_databases.pop().result().close()


if hasattr(os, "register_at_fork"):
    # A child would inherit the databases without their threads.
    os.register_at_fork(before=close_preopened_databases)
