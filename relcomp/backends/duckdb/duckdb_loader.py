"""DuckDB's `SourceLoader`.

A small table is read into Arrow. A large one is loaded in SQL, within the memory limit. DuckDB
scans it directly if it can. Otherwise the readers process it in batches, which `stream_loader`
stages: text files, the caller's temporary tables, and tables with reading options or invalid rows.
"""

import glob
import os
import re
from collections import deque
from collections.abc import Mapping, Set
from contextlib import closing
from copy import replace
from itertools import chain
from string.templatelib import Template
from typing import Any

import duckdb
import pyarrow as pa

from relcomp.backends.duckdb.duckdb_backend import DuckDBBackend, is_in_transaction
from relcomp.backends.duckdb.label_sql import build_label_sql
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.errors import InputError, RelcompError, TooLargeError, format_list, format_suggestions
from relcomp.io.readers.column_selection import validate_column_arguments
from relcomp.io.readers.compression import get_compression_suffix
from relcomp.io.readers.dataframe_sources import iter_arrow_tables, open_arrow_table
from relcomp.io.readers.file_formats import PARQUET_SUFFIXES
from relcomp.io.readers.file_sources import expand_paths, is_streamable
from relcomp.io.readers.parquet_reader import open_parquet_file
from relcomp.io.readers.read_options import validate_options
from relcomp.io.streaming.size_limits import (
    compute_batch_bytes,
    compute_batch_rows,
    count_fitting_rows,
)
from relcomp.loading.label_encoders import INTEGER_TYPES, encode_labels_locally
from relcomp.loading.parquet_scan import ParquetFiles, inspect_parquet_files
from relcomp.loading.source_loader import (
    LoadRequest,
    SourceLoader,
    derive_name_hint,
    get_source_path,
    load_via_arrow,
    load_via_sql,
)
from relcomp.loading.sql_sampler import SqlSampler
from relcomp.loading.sql_scan import TableScan, summarize_weights
from relcomp.model.model import Model
from relcomp.sql.syntax import quote_identifier
from relcomp.sql.templates import render_sql
from relcomp.totals.confirmation import find_duplicate_codes, needs_full_search

# The assumed sizes of a row and of a value in a text file, and the assumed compression ratio.
_TEXT_BYTES_PER_ROW = 100
_TEXT_BYTES_PER_VALUE = 10
_COMPRESSION_RATIO = 20
_KEY_TYPE_PATTERN = re.compile(rf"{INTEGER_TYPES}|VARCHAR|ENUM\(.*", re.DOTALL)
_NUMERIC_TYPE_PATTERN = re.compile(rf"{INTEGER_TYPES}|FLOAT|DOUBLE|DECIMAL\(.*")
_LABEL_TYPE_PATTERN = re.compile(
    f"{_NUMERIC_TYPE_PATTERN.pattern}|VARCHAR|BOOLEAN|DATE|TIMESTAMP(_M?S)?"
)
# DuckDB reads every timestamp of a Parquet file in microseconds.
_TIMESTAMP_TYPES = {pa.timestamp("s"): "TIMESTAMP_S", pa.timestamp("ms"): "TIMESTAMP_MS"}
# A partition key of any other dtype is a BLOB, which is left to the readers if it is selected.
_PARTITION_KEY_TYPES = {
    pa.int64(): "BIGINT",
    pa.bool_(): "BOOLEAN",
    pa.float64(): "DOUBLE",
    pa.date32(): "DATE",
    pa.timestamp("us"): "TIMESTAMP",
    pa.string(): "VARCHAR",
}


class DuckDBLoader(SourceLoader):
    def __init__(self, engine: Engine, backend: DuckDBBackend) -> None:
        self._engine = engine
        self._backend = backend
        # A source may be an open result of the connection, which can run no statement until that
        # is drained. Even `lock_backend` may run one, to drop unused tables.
        self._memory_limit = backend.memory_limit

    def load_source(self, source: object, request: LoadRequest) -> Model:
        if request.design:
            return self._load_survey(source, request)
        if isinstance(source, duckdb.DuckDBPyRelation | pa.RecordBatchReader):
            return self._load_arrow_stream(None, source, _validate_request(request))
        model = None
        if path := get_source_path(source):
            model = self._try_load_large_files(path, _validate_request(request))
        return model or load_via_arrow(self._engine, path, source, request)

    def load_table(self, name: str, request: LoadRequest) -> Model:
        engine, backend = self._engine, self._backend
        with engine.lock_backend():
            # Only the caller's own connection sees its temporary tables and its open transaction.
            connection = backend.user_connection or backend.expose_connection()
            with backend.guard_statement(f"-- find {name}"):
                table, is_persistent = _resolve_table_name(connection, name)
                is_scannable = backend.user_connection is None or (
                    is_persistent and not is_in_transaction(connection)
                )
            request = _validate_request(request)
            if request.design:
                return load_via_arrow(engine, name, connection.sql(f"FROM {table}"), request)
            if is_scannable and (model := self._try_load_via_sql(name, table, request)):
                return model
            return self._load_arrow_stream(name, connection.sql(f"SELECT * FROM {table}"), request)

    def _load_survey(self, source: object, request: LoadRequest) -> Model:
        """Load records with a design, which are always read into memory."""
        path = get_source_path(source)
        if path and sum(map(os.path.getsize, expand_paths(path))) > get_machine_memory() / 2:
            raise TooLargeError(
                f"A design keeps its records in memory, and {path} is too large for that.",
                "Pass a DuckDB relation with only the variables and the design's columns.",
            )
        return load_via_arrow(self._engine, path, source, request)

    def _try_load_large_files(self, source: str, request: LoadRequest) -> Model | None:
        """Load the files in SQL, or return None if they are to be read into memory."""
        paths = expand_paths(source)
        if not all(map(is_streamable, paths)):
            return None
        sizes = [self._measure_file(path, request) for path in paths]
        exceeds_memory = sum(share for _, share in sizes) >= 1
        is_long = sum(row_count for row_count, _ in sizes) >= get_config().min_scanned_rows
        if (exceeds_memory or is_long) and (files := inspect_parquet_files(source)):
            scan_sql = _build_parquet_scan_sql(files)
            if model := self._try_load_via_sql(source, scan_sql, request, files.arrow_only_columns):
                return model
        # Streaming is several times slower than reading into memory.
        if not exceeds_memory:
            return None
        # A deferred import, since most sources are small.
        from relcomp.backends.duckdb.stream_loader import try_load_files

        return try_load_files(self._engine, self._backend, source, paths, request)

    def _measure_file(self, path: str, request: LoadRequest) -> tuple[float, float]:
        """Estimate the file's row count, and its share of the largest table that fits in memory."""
        if path.lower().endswith(PARQUET_SUFFIXES):
            with open_parquet_file(path) as file:
                row_count, column_count = file.metadata.num_rows, file.metadata.num_columns
        else:
            ratio = _COMPRESSION_RATIO if get_compression_suffix(path) else 1
            row_count = os.path.getsize(path) * ratio / _TEXT_BYTES_PER_ROW
            # Every column of a text file is parsed, whether it is selected or not.
            column_count = _TEXT_BYTES_PER_ROW // _TEXT_BYTES_PER_VALUE
            request = replace(request, variables=None)
        max_rows = self._count_arrow_rows(request, column_count)
        return row_count, row_count / max_rows if max_rows else 1

    def _count_arrow_rows(self, request: LoadRequest, column_count: int) -> float:
        """Return the row count from which a table is not read into memory."""
        fitting_rows = count_fitting_rows(
            self._memory_limit, len(request.variables or range(column_count))
        )
        return min(get_config().max_arrow_load_rows, fitting_rows)

    def _load_arrow_stream(self, name: str | None, source: Any, request: LoadRequest) -> Model:
        """Load a relation or a reader, which is read only once, and in memory until it is large."""
        is_relation = isinstance(source, duckdb.DuckDBPyRelation)
        source_name = "the relation" if is_relation else "the table"
        column_count = len(source.columns if is_relation else source.schema)
        max_rows = self._count_arrow_rows(replace(request, variables=None), column_count)
        batch_rows = compute_batch_rows(compute_batch_bytes(self._memory_limit), column_count)
        with closing(iter_arrow_tables(source_name, source, batch_rows)) as tables:
            head, row_count = deque[pa.Table](), 0
            for table in tables:
                head.append(table)
                if (row_count := row_count + len(table)) >= max_rows:
                    from relcomp.backends.duckdb.stream_loader import load_tables

                    parts = chain((head.popleft() for _ in range(len(head))), tables)
                    return load_tables(
                        self._engine, self._backend, name, source_name, parts, request
                    )
        return load_via_arrow(
            self._engine, name, open_arrow_table(source_name, pa.concat_tables(head)), request
        )

    def _try_load_via_sql(
        self,
        name: str,
        source_sql: str,
        request: LoadRequest,
        arrow_only_columns: Set[str] = frozenset(),
    ) -> Model | None:
        """Scan the table in SQL, or return None if it is small or needs the readers."""
        policy = request.options.get("totals", "error")
        if request.row_id or request.options.keys() - {"totals"} or not isinstance(policy, str):
            return None
        if not (types := self._describe_if_large(source_sql, request)):
            return None
        available = [column for column in types if not column.startswith("__index_level_")]
        request = request.match_weight(available)
        columns = request.resolve_columns(name, available)
        if not all(_LABEL_TYPE_PATTERN.fullmatch(types[column]) for column in columns.values()):
            return None
        if not arrow_only_columns.isdisjoint([*columns.values(), request.weight]):
            return None
        if request.weight and not _NUMERIC_TYPE_PATTERN.fullmatch(types[request.weight]):
            return None

        labels = {variable: build_label_sql(c, types[c]) for variable, c in columns.items()}
        weight = t"CAST({request.weight:identifier} AS DOUBLE)" if request.weight else t"1e0"
        scan = TableScan(name, derive_name_hint(name), source_sql, labels, render_sql(weight))
        summary = summarize_weights(self._engine, scan)
        if not summary.is_valid:
            return None
        if request.weight and policy != "keep":
            keys = [
                c for c in types if c != request.weight and _KEY_TYPE_PATTERN.fullmatch(types[c])
            ]
            key_sql = [*map(quote_identifier, keys)]
            sampler = SqlSampler(self._engine, scan, key_sql, summary)
            if needs_full_search(sampler) or (
                policy == "drop" and find_duplicate_codes(sampler, range(len(keys)))
            ):
                return None
        return load_via_sql(self._engine, name, scan, summary, request, encode_labels_locally)

    def _describe_if_large(self, source_sql: str, request: LoadRequest) -> Mapping[str, str] | None:
        """Return each column's SQL type, or None if the table is small or cannot be scanned."""
        try:
            with self._engine.lock_backend() as backend:
                description = backend.execute(f"DESCRIBE SELECT * FROM {source_sql}")
                ((row_count,),) = backend.execute(f"SELECT count(*) FROM {source_sql}")
        except RelcompError:
            return None
        max_rows = self._count_arrow_rows(request, len(description))
        is_large = row_count >= min(max_rows, get_config().min_scanned_rows)
        return {row[0]: row[1] for row in description} if is_large else None


def _build_parquet_scan_sql(files: ParquetFiles) -> str:
    """Return a subquery over the files, with a column for each partition key.

    DuckDB's own Hive partitioning is off, because it reads `01` as 1 and `NULL` as missing.
    """
    casts = [
        t"CAST({name:identifier} AS {_TIMESTAMP_TYPES[dtype]}) AS {name:identifier}"
        for name, dtype in files.dtypes.items()
        if dtype in _TIMESTAMP_TYPES
    ]
    select_list: list[Template] = [t"* REPLACE ({casts})" if casts else t"*"]
    for key, labels in files.partition_keys.items():
        literals = [t"NULL" if label is None else t"{str(label):literal}" for label in labels]
        sql_type = _PARTITION_KEY_TYPES.get(files.dtypes.get(key), "BLOB")
        values = t"CAST([{literals}] AS {sql_type}[])"
        select_list.append(t"{values}[CAST(file_index AS BIGINT) + 1] AS {key:identifier}")
    paths = [*map(glob.escape, files.paths)]
    # The search for totals also reads the unselected columns whose types differ between files.
    options = f"hive_partitioning = false, union_by_name = {bool(files.arrow_only_columns)}"
    return render_sql(t"(SELECT {select_list} FROM read_parquet([{paths:literal}], {options}))")


def _validate_request(request: LoadRequest) -> LoadRequest:
    options = validate_options(request.options)
    variables = validate_column_arguments(
        request.variables, request.weight, request.rename, request.row_id
    )
    return replace(request, variables=variables, options=options)


def _resolve_table_name(connection: duckdb.DuckDBPyConnection, name: str) -> tuple[str, bool]:
    """Return the quoted full name, and whether it is neither temporary nor a view.

    They come from the catalog, since a failed query aborts a transaction.
    """
    tables = connection.execute(
        "SELECT table_catalog, table_schema, table_name, table_catalog = 'temp' OR "
        "(table_catalog = current_database() AND table_schema = current_schema()) "
        "AS is_in_search_path, table_type = 'BASE TABLE' "
        "FROM information_schema.tables "
        "ORDER BY table_catalog = 'temp' DESC, is_in_search_path DESC, 1 ASC, 2 ASC, 3 ASC"
    ).fetchall()
    candidates = []
    for catalog, schema, table, is_in_search_path, is_persistent in tables:
        forms = [[catalog, schema, table], [schema, table], [catalog, table]]
        if is_in_search_path:
            forms.append([table])
        aliases = [
            ".".join(map(format_part, parts)).lower()
            for parts in forms
            for format_part in (str, quote_identifier)
        ]
        if isinstance(name, str) and name.lower() in aliases:
            return ".".join(map(quote_identifier, forms[0])), is_persistent
        if catalog != "temp":
            candidates.append(table if is_in_search_path else ".".join(forms[0]))
    raise InputError(
        f"The database has no table or view {name!r}.{format_suggestions(str(name), candidates)} "
        f"It has {format_list(candidates)}."
    )
