"""One database of a DuckDB connection: its system catalog, transactions and checkpoints."""

import string
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from string.templatelib import Template
from typing import Any

import duckdb

from relcomp.backends.duckdb.duckdb_backend import DuckDBBackend
from relcomp.errors import InputError, RelcompError
from relcomp.sql.templates import SqlFragment, join_sql, render_sql

# Only one process can write to a file, and this lock serialises its threads. Otherwise a rewrite
# of the models table could lose a new row, and a transaction could block another thread's erasure.
WRITE_LOCK = threading.RLock()
CHECKPOINT_RETRY_SECONDS = 0.02


class AttachedDatabase:
    """The database that is current on the user's connection when this object is created.

    The caller holds the engine's lock around the constructor and every method.
    """

    def __init__(self, backend: DuckDBBackend) -> None:
        self.backend = backend
        backend.is_scratch = False  # Saved models and macros outlive a connection.
        connection = backend.user_connection or backend.connection
        with backend.guard_statement(query := "SELECT current_database()"):
            self.name: str = connection.execute(query).fetchall()[0][0]
        self.main_schema = self.qualify_schema("main")

    def qualify_schema(self, schema: str) -> str:
        return render_sql(t"{self.name:identifier}.{schema}")

    def execute(self, statement: Template) -> list[tuple[Any, ...]]:
        return self.backend.execute(render_sql(statement))

    def query_system_catalog(
        self, object_type: str, columns: str, condition: SqlFragment = "true", schema: str = "main"
    ) -> list[tuple[Any, ...]]:
        """Return `columns` for the objects in `schema` that meet `condition`.

        `object_type` selects the table function: "tables" for duckdb_tables(), and so on.
        """
        return self.execute(
            t"SELECT {columns} FROM system.main.duckdb_{object_type}() WHERE ({condition}) "
            t"AND database_name = {self.name:literal} "
            t"AND {_build_name_match_sql('schema_name', schema)}"
        )

    def find_relations(self, name: str) -> dict[str, str]:
        """Map "table" or "view" to the definition of the relation `name`. A table's is empty."""
        tables = self.query_system_catalog("tables", "1", _build_name_match_sql("table_name", name))
        views = self.query_system_catalog("views", "sql", _build_name_match_sql("view_name", name))
        if tables:
            return {"table": ""}
        return {"view": views[0][0]} if views else {}

    def find_macros(self, names: list[str]) -> dict[str, str]:
        """Return the bodies of the existing macros among `names`, by case-folded name.

        An overloaded macro gets an empty body, since relcomp creates no overloads.
        """
        condition = join_sql(" OR ", (_build_name_match_sql("function_name", n) for n in names))
        rows = self.query_system_catalog("functions", "function_name, macro_definition", condition)
        bodies: dict[str, str] = {}
        for name, body in rows:
            bodies[fold_case(name)] = "" if fold_case(name) in bodies else body or ""
        return bodies

    def get_file_path(self) -> str | None:
        """Return the path of the database's file, or None if it is in memory."""
        ((path,),) = self._query_property("path")
        return path or None

    def check_writable(self) -> None:
        """Raise `InputError` if the database is read-only or a transaction is open."""
        if self._query_property("readonly") != [(False,)]:
            raise InputError(
                f"The database {self.name!r} is read-only.",
                "Open it for writing, or use another database.",
            )
        if self.backend.is_in_transaction():
            raise InputError(
                "db.connection has a transaction open, and changing saved models requires a "
                "separate transaction.",
                "Commit it or roll it back first.",
            )

    def try_checkpoint(self, timeout: float = 0) -> bool:
        """Run a checkpoint. Return False if transactions block it for `timeout` seconds."""
        deadline = time.monotonic() + timeout
        while True:
            try:
                with self.backend.expect_long_queries():
                    self.execute(t"CHECKPOINT {self.name:identifier}")
            except RelcompError as error:
                if not isinstance(error.__cause__, duckdb.TransactionException):
                    raise
            else:
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(CHECKPOINT_RETRY_SECONDS)

    @contextmanager
    def open_transaction(self) -> Iterator[None]:
        """Run the block in a transaction, which any exception rolls back."""
        try:
            with WRITE_LOCK:
                self.execute(t"BEGIN")
                with self.backend.expect_long_queries():
                    yield
                self.execute(t"COMMIT")
        except BaseException as error:
            # A failed commit has already rolled back.
            with suppress(RelcompError):
                self.execute(t"ROLLBACK")
            cause = error.__cause__
            if isinstance(cause, duckdb.TransactionException) and "conflict" in str(cause).lower():
                raise RelcompError(
                    "Another connection is changing the same objects, so nothing was changed. "
                    f"{error}",
                    "Try again once it has committed.",
                ) from error
            raise

    @contextmanager
    def use_as_current(self) -> Iterator[None]:
        """Make this the current database of the backend's connection during the block."""
        ((previous_name,),) = self.execute(t"SELECT current_database()")
        if previous_name != self.name:
            self.execute(t"USE {self.main_schema}")
        try:
            yield
        finally:
            if previous_name != self.name:
                self.execute(t"USE {previous_name:identifier}.main")

    def _query_property(self, column: str) -> list[tuple[Any, ...]]:
        return self.execute(
            t"SELECT {column} FROM system.main.duckdb_databases() "
            t"WHERE database_name = {self.name:literal}"
        )


def fold_case(name: str) -> str:
    """Return `name` as DuckDB compares identifiers: with only its ASCII letters in lower case."""
    return name.encode().lower().decode()


def _build_name_match_sql(column: str, name: str) -> Template:
    uppercase, lowercase = string.ascii_uppercase, string.ascii_lowercase
    folded_column = t"translate({column}, {uppercase:literal}, {lowercase:literal})"
    return t"{folded_column} = {fold_case(name):literal}"
