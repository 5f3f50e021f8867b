"""Stream a result to a Parquet or CSV file. It is fetched as codes, one batch at a time."""

import os
import shutil
from collections.abc import Callable, Iterator
from copy import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.fetching import check_fits_in_memory, check_row_limit
from relcomp.io.writers.atomic_write import write_atomically
from relcomp.io.writers.csv_writer import TEXT_BATCH_ROWS, write_csv
from relcomp.io.writers.parquet_writer import ROW_GROUP_ROWS, write_arrow_table, write_parquet
from relcomp.sql.output import Output, OutputField


def export_parquet(
    engine: Engine, output: Output, path: str | os.PathLike[str], *, sort: bool
) -> None:
    _export_result(engine, output, path, write_parquet, ROW_GROUP_ROWS, sort=sort)


def export_arrow_table(table: pa.Table, path: str | os.PathLike[str]) -> None:
    with write_atomically(path) as staging_path:
        write_arrow_table(table, staging_path)


def export_csv(engine: Engine, output: Output, path: str | os.PathLike[str], *, sort: bool) -> None:
    _export_result(engine, output, path, write_csv, TEXT_BATCH_ROWS, sort=sort)


def _export_result(
    engine: Engine,
    output: Output,
    path: str | os.PathLike[str],
    write_batches: Callable[[Output, Path, Iterator[pa.RecordBatch]], None],
    max_batch_rows: int,
    *,
    sort: bool,
) -> None:
    output.check_empty()
    # A file needs a column, to show whether a relation without variables has its row.
    output = replace(output, fields=output.fields or (OutputField("one", "1"),))
    batch_rows = min(max_batch_rows, -(-get_config().export_batch_cells // len(output.fields)))
    with write_atomically(path) as staging_path:
        if engine.backend.supports_streaming:
            # Even the best compression needs about one byte per row.
            free_bytes = shutil.disk_usage(staging_path.parent).free
            check_row_limit(engine, output, free_bytes, "on the disk", "")
        else:
            check_fits_in_memory(engine, output)
        if output.iter_code_batches and not sort:
            write_batches(output, staging_path, output.iter_code_batches(batch_rows))
            return
        # No query can look labels up while the result streams.
        step = output.select_codes(sort=sort, decode_keys=True)
        fields = [
            field._replace(domain=field.domain.get_decoded_domain())
            if field.domain and field.domain.is_in_database
            else field
            for field in output.fields
        ]
        with engine.prepare_statement(step) as select:
            consume = partial(write_batches, replace(output, fields=(*fields,)), staging_path)
            engine.backend.stream_batches(select, batch_rows, consume)
