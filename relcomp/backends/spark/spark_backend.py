"""The Spark implementation of `Backend`, for a classic or a Spark Connect session."""

import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from relcomp.backends.spark import spark_dialect
from relcomp.config import get_config
from relcomp.config.costs import Costs
from relcomp.engine.backend import CLOSED_DATABASE_MESSAGE, Backend, iter_batches, logger
from relcomp.errors import InputError, RelcompError, TooLargeError

# A table of up to this many rows gets one partition and a known size, so that joins broadcast it.
MAX_BROADCAST_ROWS = 250_000
# The memory that the step cache assumes for each core of the cluster.
BYTES_PER_CORE = 2**30


class SparkBackend(Backend):
    """Runs statements in the user's session, so its credentials, catalogs and settings apply.

    No setting is changed. A table is a checkpoint behind a temporary view, so no plan has a long
    lineage. Each backend's views have a unique prefix. Garbage collection frees the checkpoints.
    """

    connection: SparkSession
    supports_join_hints = False
    supports_list_lookup = False
    supports_array_transfer = False
    supports_table_replacement = False
    supports_streaming = False
    supports_spark_frames = True

    def __init__(self, session: SparkSession) -> None:
        self.connection = session
        self._prefix = f"relcomp_{uuid.uuid4().hex[:8]}_"
        self._closed = False
        self._tables: set[str] = set()
        # The tables that an exposed DataFrame reads. They are dropped only by `close`.
        self._pinned_tables: set[str] = set()

    @property
    def costs(self) -> Costs:
        return get_config().spark_costs

    @property
    def thread_count(self) -> int:
        return 1

    @cached_property
    def memory_limit(self) -> int:
        # Spark Connect does not expose the core count, but a range has one partition per core.
        with self.guard_statement("-- count the cores"):
            core_count = (
                self.connection.range(10**5).select(sf.spark_partition_id()).distinct().count()
            )
        return BYTES_PER_CORE * max(core_count, 2)

    @contextmanager
    def guard_statement(self, sql: str) -> Iterator[None]:
        """Like `translate_spark_errors`, but first raise if the backend is closed."""
        if self._closed:
            raise RelcompError(CLOSED_DATABASE_MESSAGE)
        with translate_spark_errors(sql):
            yield

    def run_spark_sql(self, text: str) -> DataFrame:
        """Submit `text`, which is in Spark's dialect."""
        return self.connection.sql(self._escape_substitutions(text))

    def _escape_substitutions(self, text: str) -> str:
        """Escape `${` against Spark's variable substitution.

        Spark substitutes in a single pass, and replaces an unknown key by the empty string.
        """
        if "${" in text and self._is_setting_enabled("spark.sql.variable.substitute"):
            return text.replace("${", "$${relcomp.undefined}{")
        return text

    def _is_setting_enabled(self, setting: str) -> bool:
        return str(self.connection.conf.get(setting)).strip().lower() == "true"

    def translate_sql(self, sql: str) -> str:
        """Translate `sql` to Spark's dialect, and prefix the names of this backend's views."""
        return spark_dialect.translate_to_spark(
            sql, self._prefix, self._find_referenced_tables(sql)
        )

    def _find_referenced_tables(self, sql: str) -> frozenset[str]:
        return frozenset(self._tables.intersection(re.findall(r"\w+", sql)))

    def build_frame(self, select: str) -> DataFrame:
        return self.run_spark_sql(self.translate_sql(select))

    def execute(self, sql: str) -> list[tuple[Any, ...]]:
        with self.guard_statement(sql):
            return list(map(tuple, self.build_frame(sql).collect()))

    def fetch_arrow(self, sql: str) -> pa.Table:
        with self.guard_statement(sql):
            return self.build_frame(sql).toArrow()

    def fetch_numeric(self, sql: str) -> pa.Table:
        return self.fetch_arrow(sql)

    def stream_batches(
        self, sql: str, batch_rows: int, consume: Callable[[Iterator[pa.RecordBatch]], None]
    ) -> None:
        consume(iter_batches(self.fetch_arrow(sql).to_reader(batch_rows)))

    def create_table(self, name: str, select: str, *, large: bool = False) -> int:
        with self.guard_statement(select):
            return self.checkpoint_frame(name, self.build_frame(select))

    def checkpoint_frame(self, name: str, frame: DataFrame) -> int:
        """Store `frame` as the table `name`, and return its row count."""
        checkpoint = frame.localCheckpoint(eager=False)
        row_count = checkpoint.count()
        if row_count <= MAX_BROADCAST_ROWS:
            checkpoint = checkpoint.coalesce(1).limit(row_count)
        self.register_view(name, checkpoint)
        return row_count

    def upload_table(
        self, name: str, rows: pa.Table, build_select: Callable[[str], str] | None = None
    ) -> int:
        with self.guard_statement(f"-- upload {name}"):
            frame = self._upload_frame(_cast_to_spark_types(rows))
            if build_select is None and rows.num_rows <= MAX_BROADCAST_ROWS:
                self.register_view(name, frame.coalesce(1))
                return int(rows.num_rows)
            source = f"{name}_source"
            self.register_view(source, frame)
        try:
            select = build_select(source) if build_select else f"SELECT * FROM {source}"
            return self.create_table(name, select)
        finally:
            self.drop_table(source)

    def _upload_frame(self, rows: pa.Table) -> DataFrame:
        """Send naive timestamps as strings, or Spark would assign the session's time zone."""
        if not rows.num_rows:  # Spark Connect infers no types from an empty table.
            return self._upload_frame(rows.take(pa.nulls(1, pa.int64()))).limit(0)
        naive_columns = [f.name for f in rows.schema if f.type == pa.timestamp("us")]
        fields = [f.with_type(pa.string()) if f.name in naive_columns else f for f in rows.schema]
        frame = self.connection.createDataFrame(rows.cast(pa.schema(fields)))
        casts = {name: sf.col(name).cast(st.TimestampNTZType()) for name in naive_columns}
        return frame.withColumns(casts) if casts else frame

    def register_view(self, name: str, frame: DataFrame) -> None:
        """Make `frame` readable as the table `name`, without materializing it."""
        frame.createOrReplaceTempView(self._prefix + name)
        self._tables.add(name)

    def is_same_session(self, frame: DataFrame) -> bool:
        """Return whether `frame` belongs to this session, which may have several Python objects."""
        probe = f"{self._prefix}probe"
        frame.limit(0).createOrReplaceTempView(probe)
        try:
            return self.connection.catalog.tableExists(probe)
        finally:
            frame.sparkSession.catalog.dropTempView(probe)

    def drop_table(self, name: str) -> None:
        if name in self._tables and name not in self._pinned_tables:
            self._tables.remove(name)
            with translate_spark_errors(f"-- drop {name}"):
                self.connection.catalog.dropTempView(self._prefix + name)

    def list_temporary_tables(self) -> set[str]:
        return set(self._tables)

    def is_in_transaction(self) -> bool:
        return False

    def expose_connection(self) -> SparkSession:
        return self.connection

    def expect_long_queries(self, *, enabled: bool = True) -> AbstractContextManager[None]:
        return nullcontext()

    def format_script(self, statements: Sequence[str]) -> str:
        return self._escape_substitutions(self.translate_sql(";\n".join(statements)))

    def expose_frame(self, select: str) -> DataFrame:
        with self.guard_statement(select):
            # Spark Connect resolves a DataFrame's views at every use.
            self._pinned_tables |= self._find_referenced_tables(select)
            return self.build_frame(select)

    def close(self) -> None:
        self._closed = True
        self._pinned_tables.clear()
        # The user may have stopped the session already, which has released everything.
        with suppress(RelcompError):
            for name in list(self._tables):
                self.drop_table(name)


@contextmanager
def translate_spark_errors(sql: str) -> Iterator[None]:
    """Log `sql`, and translate a Spark exception in the block into a `RelcompError`."""
    logger.debug("%s", sql)
    try:
        yield
    except Exception as error:
        # A Spark Connect client may lack py4j, and a classic client may lack grpc.
        if not type(error).__module__.startswith(("pyspark", "py4j", "grpc")):
            raise
        message = str(getattr(error, "java_exception", error)).strip().partition("\n")[0]
        if re.search("OutOfMemoryError|maxResultSize", message):
            raise TooLargeError(
                f"Spark ran out of memory. Spark said: {message}",
                "Ask for a marginal on fewer variables, or keep the result in the cluster with "
                "`to_spark`.",
            ) from error
        if re.search("No DataFrame with id", message):
            # PySpark ties each checkpoint to the active session, whichever session made it.
            raise InputError(
                "The DataFrame or the database is of another Spark session than the active one.",
                "With Spark Connect, use the session that SparkSession.active() returns for both.",
            ) from error
        query_error = RelcompError(f"Spark could not run a query. {message}")
        query_error.add_note(sql)
        raise query_error from error


def _cast_to_spark_types(rows: pa.Table) -> pa.Table:
    fields = [field.with_type(_to_spark_dtype(field.type)) for field in rows.schema]
    try:
        return rows.cast(pa.schema(fields))
    except pa.ArrowInvalid as error:
        raise InputError(
            f"Spark cannot represent a label: {error}.", "Convert it to a string."
        ) from error


def _to_spark_dtype(dtype: pa.DataType) -> pa.DataType:
    if pa.types.is_timestamp(dtype):
        return pa.timestamp("us", dtype.tz)
    if pa.types.is_duration(dtype):
        return pa.duration("us")
    if pa.types.is_unsigned_integer(dtype):
        return pa.decimal128(20) if dtype == pa.uint64() else pa.int64()
    return pa.string() if pa.types.is_null(dtype) else dtype
