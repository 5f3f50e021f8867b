"""Load batches that DuckDB cannot scan: stage them in a table, and encode that in SQL."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from copy import replace
from typing import Any

import pyarrow as pa

from relcomp.backends.duckdb.duckdb_backend import UPLOAD_BATCH_ROWS, DuckDBBackend
from relcomp.backends.duckdb.label_sql import build_label_sql
from relcomp.engine.engine import Engine
from relcomp.errors import RelcompError
from relcomp.io.readers.dataframe_sources import regroup_batches
from relcomp.io.readers.file_sources import parse_partition_keys
from relcomp.io.readers.read_options import FILE_OPTIONS, ReadOptions, check_options_absent
from relcomp.io.readers.source_reader import resolve_row_role, select_weighted_columns
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.weight_reader import build_zero_weights_error
from relcomp.io.streaming.batch_sources import open_file_batches, open_text_head, spool_tables
from relcomp.io.streaming.batch_tables import UnsupportedColumnError
from relcomp.io.streaming.size_limits import (
    compute_batch_bytes,
    compute_dictionary_bytes,
    count_fitting_rows,
)
from relcomp.io.streaming.spool import Spool
from relcomp.io.streaming.stream_totals import StreamTotalsChecker
from relcomp.io.streaming.weighted_stream import ROW_ID_COLUMN, WEIGHT_COLUMN, WeightedStream
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.column_ops import Column, to_chunked
from relcomp.labels.domain import Domain
from relcomp.loading.label_encoders import encode_labels_locally
from relcomp.loading.source_loader import (
    LoadRequest,
    derive_name_hint,
    load_via_arrow,
    load_via_sql,
)
from relcomp.loading.sql_sampler import SqlSampler
from relcomp.loading.sql_scan import (
    UNIT_WEIGHT,
    TableScan,
    WeightSummary,
    is_dense_table,
    summarize_weights,
)
from relcomp.model.model import Model
from relcomp.totals.confirmation import needs_full_search
from relcomp.totals.repeated_codes import LabelClass
from relcomp.totals.row_sampler import RowSample

# A row group of a wide table is split if it takes as much memory as this many batches.
_ROW_GROUP_BATCHES = 4


def try_load_files(
    engine: Engine, backend: DuckDBBackend, source: str, paths: list[str], request: LoadRequest
) -> Model | None:
    """Load text or Parquet files, or return None if they must be read into memory."""
    weight, role = resolve_row_role(request.weight, request.options)
    batch_bytes = compute_batch_bytes(backend.memory_limit)
    with Spool() as spool, suppress(UnsupportedColumnError):
        # A misspelled column is reported before the whole file has been read.
        is_partitioned = bool(parse_partition_keys(source, paths))
        if not is_partitioned and (
            head := open_text_head(spool, paths[0], weight, request.options, role)
        ):
            select_weighted_columns(replace(head, name=source), *_get_selection(request))
        batches = open_file_batches(
            spool, source, paths, weight, request.options, role, batch_bytes
        )
        return _try_load_batches(engine, backend, source, spool, batches, request)
    return None


def load_tables(
    engine: Engine,
    backend: DuckDBBackend,
    name: str | None,
    source_name: str,
    tables: Iterable[pa.Table],
    request: LoadRequest,
) -> Model:
    """Load the consecutive parts of a source, which error messages call `source_name`."""
    resolve_row_role(request.weight, request.options)
    check_options_absent(request.options, FILE_OPTIONS, source_name)
    with Spool() as spool:
        batches, read_whole = spool_tables(spool, source_name, tables)
        with suppress(UnsupportedColumnError):
            if model := _try_load_batches(engine, backend, name, spool, batches, request):
                return model
        return load_via_arrow(engine, name, read_whole(), request)


def _get_selection(
    request: LoadRequest,
) -> tuple[Sequence[str] | None, str | None, Mapping[str, str] | None, str | None, ReadOptions]:
    return request.variables, request.weight, request.rename, request.row_id, request.options


def _try_load_batches(
    engine: Engine,
    backend: DuckDBBackend,
    name: str | None,
    spool: Spool,
    batches: Sequence[SourceTable],
    request: LoadRequest,
) -> Model | None:
    """Load `batches`, or return None if they may have totals and fit in memory to be searched.

    The totals of a larger table are those that samples and marginals confirm, as on Spark.
    """
    stream = WeightedStream(spool, batches, *_get_selection(request))
    row_id_column = {request.row_id: ROW_ID_COLUMN} if request.row_id else {}
    variables = [*dict.fromkeys([*(request.variables or ()), *stream.selected, *row_id_column])]
    check_variable_names(variables, request.reserved)
    keys = stream.list_key_columns() if stream.may_have_totals else []
    names = [*dict.fromkeys([*stream.selected.values(), *keys])]
    checker = StreamTotalsChecker(stream, keys)
    with engine.lock_backend():
        max_bytes = compute_dictionary_bytes(backend.memory_limit)
        while True:
            columns = stream.encode_columns(names, max_bytes)
            staged = {v: columns[c].name for v, c in stream.selected.items()} | row_id_column
            staged = {variable: staged[variable] for variable in variables}
            coded = {v: d for v, c in stream.selected.items() if (d := columns[c].domain)}
            # A table that will be merged is copied anyway, and can be narrow.
            batches_to_stage = stream.iter_batches(
                narrow_codes=len(coded) == len(staged)
                and is_dense_table(
                    coded.values(), stream.row_count, is_weighted=bool(stream.weight_columns)
                )
            )
            with _stage_batches(engine, backend, batches_to_stage, staged.values()) as staging:
                table, types = staging
                scan = TableScan(
                    stream.name,
                    derive_name_hint(name),
                    table,
                    {v: build_label_sql(column, types[column]) for v, column in staged.items()},
                    WEIGHT_COLUMN if stream.weight_columns else UNIT_WEIGHT,
                    coded,
                    staged,
                )
                summary = summarize_weights(engine, scan)
                if not summary.positive_count:
                    column = "" if "across" in request.options else f"column {request.weight!r} of "
                    raise build_zero_weights_error(column + stream.name)
                if keys:
                    domains = {columns[key].name: columns[key].domain for key in keys}
                    sampler = _DecodingSampler(engine, scan, domains, summary)
                    if summary.row_count <= count_fitting_rows(backend.memory_limit, len(columns)):
                        if needs_full_search(sampler) or checker.find_problems(sampler):
                            return None
                    elif checker.drop_next_totals(sampler):
                        continue
                return load_via_sql(engine, name, scan, summary, request, encode_labels_locally)


@contextmanager
def _stage_batches(
    engine: Engine,
    backend: DuckDBBackend,
    batches: Generator[pa.RecordBatch],
    first_columns: Collection[str],
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield the name and the column types of a table with the rows of `batches`, in order."""
    name = engine.generate_table_name("staging")
    max_bytes = _ROW_GROUP_BATCHES * compute_batch_bytes(backend.memory_limit)
    try:
        with closing(batches):
            # DuckDB appends a whole row group without a second copy.
            for index, table in enumerate(regroup_batches(batches, UPLOAD_BATCH_ROWS, max_bytes)):
                rows = table.select([*dict.fromkeys([*first_columns, *table.column_names])])
                if not index:
                    backend.upload_table(name, rows[:0])
                backend.append_rows(name, rows)
        del table, rows
        pa.default_memory_pool().release_unused()
        yield name, {row[0]: row[1] for row in backend.execute(f"DESCRIBE {name}")}
    finally:
        # After a failure inside a user's transaction, DuckDB rejects this statement too.
        with suppress(RelcompError):
            backend.drop_table(name)


class _DecodingSampler:
    """A sampler of a staged table. It returns labels for each column that has a domain."""

    def __init__(
        self,
        engine: Engine,
        scan: TableScan,
        domains: Mapping[str, Domain | None],
        summary: WeightSummary,
    ) -> None:
        self._sampler = sampler = SqlSampler(engine, scan, [*domains], summary)
        self._domains = [*domains.values()]
        self.row_count, self.total_weight = sampler.row_count, sampler.total_weight
        self.min_weight, self.measure_top_labels = sampler.min_weight, sampler.measure_top_labels

    def read_prefix(self) -> RowSample:
        return self._decode_sample(self._sampler.read_prefix())

    def read_heavy_rows(self) -> RowSample:
        return self._decode_sample(self._sampler.read_heavy_rows())

    def read_random_rows(self) -> Sequence[Column]:
        return self._decode_columns(self._sampler.read_random_rows())

    def read_slice(self, label_shares: Mapping[int, float]) -> RowSample:
        return self._decode_sample(self._sampler.read_slice(label_shares))

    def read_heaviest_labels(self, column_index: int, count: int) -> list[tuple[Any, float]]:
        rows = self._sampler.read_heaviest_labels(column_index, count)
        domain = self._domains[column_index]
        return [(domain.get_label(code), weight) for code, weight in rows] if domain else rows

    def count_label_classes(self, column_index: int, min_weight: float) -> list[LabelClass]:
        histogram = self._sampler.count_label_classes(column_index, min_weight)
        domain = self._domains[column_index]
        return [
            c._replace(example=domain.get_label(c.example)) if domain and c.repeated_count else c
            for c in histogram
        ]

    def _decode_sample(self, sample: RowSample) -> RowSample:
        return RowSample(self._decode_columns(sample.columns), sample.weights)

    def _decode_columns(self, columns: Sequence[Column]) -> list[Column]:
        return [
            to_chunked(domain.decode_column(column)) if domain else column
            for domain, column in zip(self._domains, columns, strict=True)
        ]
