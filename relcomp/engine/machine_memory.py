"""The memory available to this process, as DuckDB detects it for its default `memory_limit`."""

import duckdb

from relcomp.engine.scratch_database import open_scratch_database

# DuckDB's default `memory_limit` is this fraction of the available memory.
DEFAULT_MEMORY_FRACTION = 0.8
_UNIT_EXPONENTS = {"bytes": 0, "KiB": 10, "MiB": 20, "GiB": 30, "TiB": 40, "PiB": 50}

_default_limit = 0


def get_machine_memory(default_connection: duckdb.DuckDBPyConnection | None = None) -> int:
    """Return the bytes that this process may use: the machine's, container's or Slurm job's limit.

    `default_connection` must still have the default `memory_limit`. It saves opening a database.
    """
    global _default_limit
    if not _default_limit:
        _default_limit = read_memory_limit(default_connection or open_scratch_database())
    return int(_default_limit / DEFAULT_MEMORY_FRACTION)


def get_known_default_limit() -> int:
    """Return DuckDB's default `memory_limit` in bytes, or 0 if no database has been opened yet."""
    return _default_limit


def read_memory_limit(connection: duckdb.DuckDBPyConnection) -> int:
    """Return the `memory_limit` of `connection` in bytes."""
    ((setting,),) = connection.execute("SELECT current_setting('memory_limit')").fetchall()
    number, unit = setting.split()
    return int(float(number) * 2 ** _UNIT_EXPONENTS[unit])
