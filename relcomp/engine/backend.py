"""The protocol between the engine and a database. The packages under `backends` implement it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NoReturn, Protocol

import pyarrow as pa

from relcomp.config.costs import Costs
from relcomp.sql.templates import render_sql

logger = logging.getLogger("relcomp")

CLOSED_DATABASE_MESSAGE = "The database is closed, and its tables have been released."


class Backend(Protocol):
    """A database that runs the engine's statements, which are written in DuckDB's dialect.

    Callers test a `supports_` capability, never the class of the backend.
    """

    # Whether its optimizer benefits from the hints on join keys and cardinalities.
    supports_join_hints: ClassVar[bool]
    # Whether a query can decode codes by indexing into list columns.
    supports_list_lookup: ClassVar[bool]
    # Whether fetching rows is cheap enough for the strategies that compute on arrays.
    supports_array_transfer: ClassVar[bool]
    # Whether `create_table` may read the table that it replaces, and earlier SQL sees the new one.
    supports_table_replacement: ClassVar[bool]
    # Whether `stream_batches` holds only a few batches in memory.
    supports_streaming: ClassVar[bool]
    # Whether `expose_frame` is available.
    supports_spark_frames: ClassVar[bool]

    @property
    def costs(self) -> Costs:
        """The cost model from which plans and strategies are chosen."""

    @property
    def memory_limit(self) -> int:
        """The bytes that the database may hold in memory."""

    @property
    def thread_count(self) -> int:
        """The number of threads that array work in this process may use."""

    def execute(self, sql: str) -> list[tuple[Any, ...]]:
        """Run `sql`, and return its rows as tuples."""

    def fetch_arrow(self, sql: str) -> pa.Table:
        """Run `sql`, and return its rows as an Arrow table."""

    def fetch_numeric(self, sql: str) -> pa.Table:
        """Like `fetch_arrow`, but faster for a small result of integer and double columns."""

    def stream_batches(
        self, sql: str, batch_rows: int, consume: Callable[[Iterator[pa.RecordBatch]], None]
    ) -> None:
        """Call `consume` with the result of `sql`, in at least one batch of up to `batch_rows`."""

    def create_table(self, name: str, select: str, *, large: bool = False) -> int:
        """Create a temporary table from `select`, and return its row count.

        A `large` table need not preserve the order of its rows.
        """

    def create_uniform_table(
        self, name: str, columns: Sequence[str], select: str, weight: float
    ) -> None:
        """Create a large table of the code `columns` of `select`, with `weight` as every `p`."""
        select = render_sql(t"SELECT {columns}, {weight} AS p FROM ({select}) AS codes")
        self.create_table(name, select, large=True)

    def upload_table(
        self, name: str, rows: pa.Table, build_select: Callable[[str], str] | None = None
    ) -> int:
        """Create a temporary table from `rows`, and return its row count.

        `build_select` takes the name of a view of `rows`, and returns the SELECT to store instead.
        """

    def drop_table(self, name: str) -> None:
        """Drop a temporary table, if it exists."""

    def list_temporary_tables(self) -> set[str]:
        """Return the names of the temporary tables that exist now."""

    def is_in_transaction(self) -> bool:
        """Return whether the user has a transaction open, whose rollback would drop new tables."""

    def expose_connection(self) -> Any:
        """Return the connection, for queries that are not the engine's."""

    def expose_frame(self, select: str) -> Any:
        """Return `select` as a lazy Spark DataFrame. Requires `supports_spark_frames`."""

    def format_script(self, statements: Sequence[str]) -> str:
        """Join `statements` into text that a user can run on the connection."""

    def expect_long_queries(self, *, enabled: bool = True) -> AbstractContextManager[None]:
        """Make the statements in the block report progress and respond to Ctrl-C, if `enabled`."""

    def close(self) -> None:
        """Release the temporary tables, and any connection that the backend opened."""

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "Cannot pickle a Database, or a lazy result that reads from one. Pickle the rows, from "
            "to_pandas() or to_arrow(), or pickle the Distribution and repeat the call on arrival."
        )


def iter_batches(reader: pa.RecordBatchReader) -> Iterator[pa.RecordBatch]:
    """Yield the batches of `reader`. An empty result yields one batch, which carries its schema."""
    yield next(reader, None) or pa.RecordBatch.from_pylist([], reader.schema)
    yield from reader
