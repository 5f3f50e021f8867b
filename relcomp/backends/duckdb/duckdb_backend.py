"""The DuckDB implementation of `Backend`: its connection, statements and error translation."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, NoReturn

import duckdb
import pyarrow as pa

from relcomp.backends.duckdb.database_files import open_database
from relcomp.backends.duckdb.database_settings import configure_database
from relcomp.config import get_config
from relcomp.config.costs import Costs
from relcomp.engine.backend import CLOSED_DATABASE_MESSAGE, Backend, iter_batches, logger
from relcomp.engine.machine_memory import (
    get_known_default_limit,
    get_machine_memory,
    read_memory_limit,
)
from relcomp.engine.progress import is_progress_enabled, show_progress
from relcomp.engine.scratch_database import try_recycle_database
from relcomp.engine.thread_pool import get_thread_pool
from relcomp.errors import InputError, RelcompError, TooLargeError
from relcomp.hints import Option
from relcomp.sql.templates import render_sql

# The size of DuckDB's row groups. It scans each batch of an Arrow table in one thread.
UPLOAD_BATCH_ROWS = 122_880
# The limit on concurrent long queries, over all databases of this process.
MAX_CONCURRENT_QUERIES = 64
UPLOAD_VIEW = "relcomp_upload"
_SESSION_SETTINGS = {
    # DuckDB then tracks each query's progress without printing it.
    "enable_progress_bar_print": False,
    # Codes are dense, so grouping by them can index an array instead of hashing.
    "perfect_ht_threshold": 20,
}
# The generated SQL relies on these defaults, which another connection may have changed.
_REQUIRED_DEFAULTS = {
    "arrow_lossless_conversion": False,
    "arrow_output_version": "'1.0'",
    "default_collation": "''",
    "default_null_order": "'NULLS_LAST'",
    "default_order": "'ASC'",
    "enable_optimizer": True,
    "errors_as_json": False,
    "ieee_floating_point_ops": True,
    "integer_division": False,
    "preserve_identifier_case": True,
    "preserve_insertion_order": True,
}

type DuckDBTarget = str | os.PathLike[str] | duckdb.DuckDBPyConnection | None


class _UploadBuffer:
    """The rows of the current upload, behind one view that stays registered.

    Registering a view for each upload would double the time of a small upload.
    """

    rows = pa.table({"placeholder": pa.nulls(0, pa.int8())})

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.rows.__arrow_c_stream__(requested_schema)


class DuckDBBackend(Backend):
    """Runs statements on a dedicated connection, even if `target` is the user's connection.

    It has its own session settings, transactions and temporary tables, so the user's are unchanged.
    """

    supports_join_hints = True
    supports_list_lookup = True
    supports_array_transfer = True
    supports_table_replacement = True
    supports_streaming = True
    supports_spark_frames = False

    def __init__(
        self,
        target: DuckDBTarget,
        memory_limit: str | None,
        threads: int | None,
        *,
        read_only: bool,
    ) -> None:
        self._is_connection_exposed = self._expects_long_queries = self._is_closed = False
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._scratch_database: duckdb.DuckDBPyConnection | None = None
        self._upload_buffer = _UploadBuffer()
        limits = {"memory_limit": memory_limit, "threads": threads}
        settings = {name: str(value) for name, value in limits.items() if value is not None}
        self.user_connection = target if isinstance(target, duckdb.DuckDBPyConnection) else None
        # Whether the database is in memory, with default settings and only temporary tables.
        self.is_scratch = target is None and not settings and not read_only
        if self.user_connection is None:
            if not self.is_scratch:
                self._open_database(target, settings, read_only=read_only)
        elif conflicting_options := [*settings, *(["read_only"] if read_only else [])]:
            raise InputError(
                f"{' and '.join(conflicting_options)} would change the settings of your own "
                "connection.",
                "Set them on that connection instead.",
            )
        else:
            self._start_session(self.user_connection.cursor(), _REQUIRED_DEFAULTS)

    @property
    def connection(self) -> duckdb.DuckDBPyConnection:
        """The connection. A scratch database opens on first use, as many jobs run no statement."""
        if self._connection is not None:
            return self._connection
        if self._is_closed:
            raise RelcompError(CLOSED_DATABASE_MESSAGE)
        return self._open_database(None, {}, read_only=False)

    def _open_database(
        self, target: DuckDBTarget, settings: Mapping[str, str], *, read_only: bool
    ) -> duckdb.DuckDBPyConnection:
        connection = open_database(target, read_only=read_only)
        try:
            configure_database(connection, target, settings, read_only=read_only)
        except InputError:
            connection.close()
            raise
        if self.is_scratch:
            # This connection retains the database after the session and its tables have ended.
            self._scratch_database, connection = connection, connection.cursor()
        self._start_session(connection, {} if target is None else _REQUIRED_DEFAULTS)
        return connection

    def _start_session(
        self, connection: duckdb.DuckDBPyConnection, defaults: Mapping[str, object]
    ) -> None:
        self._try_set_session(
            connection, **_SESSION_SETTINGS, **defaults, enable_progress_bar=is_progress_enabled()
        )
        connection.register(UPLOAD_VIEW, self._upload_buffer)
        self._connection = connection

    def _try_set_session(self, connection: duckdb.DuckDBPyConnection, **settings: object) -> None:
        """Apply `settings` to the session of `connection`, unless the configuration is locked."""
        for name, value in settings.items():
            sql = f"SET SESSION {name} = {value}"
            with self.guard_statement(sql), suppress(duckdb.InvalidInputException):
                connection.execute(sql)

    @property
    def costs(self) -> Costs:
        return get_config().duckdb_costs

    @cached_property
    def memory_limit(self) -> int:
        if self._connection is None and (default_limit := get_known_default_limit()):
            return default_limit
        with self.guard_statement("-- find the memory limit"):
            return min(read_memory_limit(self.connection), get_machine_memory())

    @property
    def thread_count(self) -> int:
        return int(self.execute("SELECT current_setting('threads')")[0][0])

    @contextmanager
    def guard_statement(self, sql: str) -> Iterator[None]:
        """Log `sql`, and translate a DuckDB exception in the block into a `RelcompError`."""
        logger.debug("%s", sql)
        try:
            yield
        except (duckdb.OutOfMemoryException, MemoryError) as error:
            raise TooLargeError(
                f"The query ran out of memory. DuckDB said: {_get_first_line(error)}",
                t"Ask for a marginal on fewer variables, or give rc.connect a larger "
                t"{Option('memory_limit')}.",
            ) from error
        except duckdb.ConnectionException as error:
            raise RelcompError(CLOSED_DATABASE_MESSAGE) from error
        except (duckdb.Error, RuntimeError) as error:
            # KeyboardInterrupt may also be raised in the callback that supplies an upload's rows.
            if re.search("(^|failed: )KeyboardInterrupt", str(error)) or (
                isinstance(error, RuntimeError) and "Query interrupted" in str(error)
            ):
                raise KeyboardInterrupt from None
            if re.search("No space left|quota exceeded|File too large", str(error)):
                raise TooLargeError(f"Out of disk space. {_get_first_line(error)}") from error
            query_error = RelcompError(f"DuckDB could not run a query. {_get_first_line(error)}")
            query_error.add_note(sql)
            raise query_error from error

    def expose_connection(self) -> duckdb.DuckDBPyConnection:
        connection = self.connection
        self._is_connection_exposed, self.is_scratch = True, False
        return connection

    def expose_frame(self, select: str) -> NoReturn:
        raise NotImplementedError("DuckDBBackend.supports_spark_frames is false.")

    def is_in_transaction(self) -> bool:
        sql = "-- check for a transaction"
        return self._is_connection_exposed and self.run_statement(
            sql, lambda: is_in_transaction(self.connection)
        )

    def list_temporary_tables(self) -> set[str]:
        rows = self.execute("SELECT table_name FROM duckdb_tables() WHERE temporary")
        return {name for (name,) in rows}

    def format_script(self, statements: Sequence[str]) -> str:
        return ";\n\n".join(statements)

    @contextmanager
    def expect_long_queries(self, *, enabled: bool = True) -> Iterator[None]:
        was_enabled = self._expects_long_queries
        self._expects_long_queries = was_enabled or enabled
        try:
            yield
        finally:
            self._expects_long_queries = was_enabled

    def run_statement[T](self, sql: str, call: Callable[[], T]) -> T:
        """Return the result of `call`, which runs `sql` on the connection."""
        connection = self.connection
        with self.guard_statement(sql):
            if not self._expects_long_queries:
                return call()
            # DuckDB checks for Ctrl-C only between its tasks, and one task can take minutes.
            with show_progress("Running a query", 100) as progress_bar:
                future = get_thread_pool(MAX_CONCURRENT_QUERIES).submit(call)
                try:
                    while not wait([future], timeout=0.2).done:
                        progress_bar.advance_to(connection.query_progress())
                finally:
                    while not future.done():
                        connection.interrupt()
                        wait([future], timeout=0.05)
                return future.result()

    def execute(self, sql: str) -> list[tuple[Any, ...]]:
        return self.run_statement(sql, lambda: self.connection.execute(sql).fetchall())

    def fetch_arrow(self, sql: str) -> pa.Table:
        return self.run_statement(sql, lambda: self.connection.sql(sql).to_arrow_table())

    def fetch_numeric(self, sql: str) -> pa.Table:
        # `connection.sql` binds the statement twice, which takes a fifth of a small query's time.
        return pa.table(self.run_statement(sql, lambda: self.connection.execute(sql).fetchnumpy()))

    def stream_batches(
        self, sql: str, batch_rows: int, consume: Callable[[Iterator[pa.RecordBatch]], None]
    ) -> None:
        def read_batches() -> None:
            with self.connection.sql(sql).to_arrow_reader(batch_rows) as reader:
                consume(_read_batches(reader))

        with self.expect_long_queries():
            self.run_statement(sql, read_batches)

    def create_table(self, name: str, select: str, *, large: bool = False) -> int:
        sql = f"CREATE OR REPLACE TEMP TABLE {name} AS\n{select}"
        return self._insert_unordered(sql) if large else int(self.execute(sql)[0][0])

    def create_uniform_table(
        self, name: str, columns: Sequence[str], select: str, weight: float
    ) -> None:
        # A generated column takes no memory.
        definitions = [*(t"{column} INTEGER" for column in columns), t"p DOUBLE AS ({weight})"]
        self.execute(render_sql(t"CREATE OR REPLACE TEMP TABLE {name} ({definitions})"))
        try:
            self._insert_unordered(f"INSERT INTO {name}\n{select}")
        except BaseException:
            with suppress(RelcompError):
                self.drop_table(name)
            raise

    def _insert_unordered(self, sql: str) -> int:
        # Preserving the row order costs time and memory. It is restored for the user's queries.
        self._try_set_session(self.connection, preserve_insertion_order=False)
        try:
            return int(self.execute(sql)[0][0])
        finally:
            # After a failure inside a user's transaction, DuckDB rejects this statement too.
            with suppress(RelcompError):
                self._try_set_session(self.connection, preserve_insertion_order=True)

    def upload_table(
        self, name: str, rows: pa.Table, build_select: Callable[[str], str] | None = None
    ) -> int:
        select = build_select(UPLOAD_VIEW) if build_select else f"SELECT * FROM {UPLOAD_VIEW}"
        batches = rows.to_batches(UPLOAD_BATCH_ROWS)
        self._upload_buffer.rows = pa.Table.from_batches(batches, rows.schema)
        try:
            return self.create_table(name, select, large=len(batches) > 1)
        finally:
            del self._upload_buffer.rows

    def append_rows(self, name: str, rows: pa.Table) -> None:
        """Append `rows` to the temporary table `name`, in their order."""
        self._upload_buffer.rows = rows
        try:
            self.execute(f"INSERT INTO temp.{name} SELECT * FROM {UPLOAD_VIEW}")
        finally:
            del self._upload_buffer.rows

    def drop_table(self, name: str) -> None:
        self.execute(f"DROP TABLE IF EXISTS temp.{name}")

    def close(self) -> None:
        database, self._scratch_database, self._is_closed = self._scratch_database, None, True
        if self._connection is not None:
            self._connection.close()
        if database is not None and not (self.is_scratch and try_recycle_database(database)):
            database.close()


def _read_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Yield the batches, and restore DuckDB's exceptions, which Arrow raises as `OSError`."""
    try:
        yield from iter_batches(reader)
    except OSError as error:
        is_out_of_memory = str(error).startswith("Out of Memory")
        raise (duckdb.OutOfMemoryException if is_out_of_memory else duckdb.Error)(error) from error


def is_in_transaction(connection: duckdb.DuckDBPyConnection) -> bool:
    # Outside a transaction, each statement gets a new transaction ID.
    sql = "SELECT txid_current()"
    return connection.execute(sql).fetchall() == connection.execute(sql).fetchall()


def _get_first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0]
