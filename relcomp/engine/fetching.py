"""Fetch an `Output` as a row count, an Arrow table or a DataFrame, within the memory limit."""

import math
import sys
from collections.abc import Callable
from typing import Any

import pyarrow as pa

from relcomp.engine.compiler import format_quantity
from relcomp.engine.engine import Engine
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError, TooLargeError
from relcomp.labels import decoding
from relcomp.labels.dataframes import build_dataframe
from relcomp.labels.domain import Domain
from relcomp.lazy_imports import pd
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output
from relcomp.sql.steps import StoredTable

# The peak memory of a fetched value: its code, its label and a temporary copy.
FETCHED_VALUE_BYTES = 16
# A result's row count rarely exceeds its estimate by this factor.
ROW_ESTIMATE_SAFETY_FACTOR = 3


def count_rows(engine: Engine, output: Output) -> int:
    """Count the rows of `output`, without computing them if it provides its own count."""
    output.check_empty()
    if output.count_rows:
        return output.count_rows()
    count_step = build_query(
        "count", t"SELECT count(*) AS n FROM {output.step}", row_count=1, max_rows=1
    )
    return int(engine.fetch_rows(count_step)[0][0].as_py())


def check_row_limit(
    engine: Engine, output: Output, max_rows: float, destination: str, advice: str
) -> None:
    """Raise if `output` has more than `max_rows` rows. It is counted only if its bound is higher.

    `destination` ends the reason, as in "in memory", and `advice` is appended to the hint.
    """
    if output.step.max_rows > max_rows and (row_count := count_rows(engine, output)) > max_rows:
        raise TooLargeError(
            f"The result has {format_quantity(row_count)} rows of {len(output.fields)} columns, "
            f"which cannot fit {destination}.",
            f"Ask for a `marginal` on fewer variables, or narrow it with `given`{advice}.",
        )


def _compute_max_fetched_rows(output: Output) -> float:
    return get_machine_memory() / (FETCHED_VALUE_BYTES * max(len(output.fields), 1))


def check_fits_in_memory(engine: Engine, output: Output) -> None:
    advice = "; `to_parquet` streams it to disk" if engine.backend.supports_streaming else ""
    check_row_limit(engine, output, _compute_max_fetched_rows(output), "in memory", advice)


def _fetch_codes(engine: Engine, output: Output, *, sort: bool, limit: int | None) -> pa.Table:
    """Fetch the codes of `output` by the cheapest method that is guaranteed to fit in memory."""
    if output.iter_code_batches and not sort and limit is None:
        check_fits_in_memory(engine, output)
        return pa.Table.from_batches(output.iter_code_batches(sys.maxsize))
    is_unordered = not (sort or output.is_ordered) and limit is None
    names = [field.sql for field in output.fields]
    rows = (
        output.step.load_rows() if is_unordered and isinstance(output.step, StoredTable) else None
    )
    if rows is not None and output.step.lease and set(names) == set(rows.column_names):
        engine.check_open()
        return rows.select(names)
    if is_unordered and output.can_fetch_directly(engine.backend.costs.statement):
        return engine.fetch_rows(output.step, is_numeric=True).select(names)
    max_rows = _compute_max_fetched_rows(output)
    probe_limit = math.ceil(ROW_ESTIMATE_SAFETY_FACTOR * output.step.row_count) + 1_000
    if is_unordered and probe_limit < max_rows < output.step.max_rows:
        # A result within `probe_limit` fits in memory, which saves the query that counts it.
        codes = engine.fetch_rows(output.select_codes(limit=probe_limit))
        if codes.num_rows < probe_limit:
            return codes
    check_fits_in_memory(engine, output)
    return engine.fetch_rows(output.select_codes(sort=sort, limit=limit), is_numeric=True)


def fetch_decoded_columns(
    engine: Engine,
    output: Output,
    decode: Callable[[pa.ChunkedArray, Domain | None], Any],
    *,
    sort: bool,
    limit: int | None = None,
) -> dict[str, Any]:
    codes = _fetch_codes(engine, output, sort=sort, limit=limit)
    if not codes.num_rows:
        output.check_empty()
    names, domains = [f.name for f in output.fields], [f.domain for f in output.fields]
    columns = codes.columns
    if output.is_unnormalized:
        weights = columns[-1].to_numpy()
        columns[-1] = pa.chunked_array([weights / weights.sum()])
    pairs = [
        domain.localize_column(column) if domain else (column, None)
        for column, domain in zip(columns, domains, strict=True)
    ]
    # A column of values is only copied, which takes about as long as waking a thread.
    is_parallel = sum(domain is not None for domain in domains) > 1
    decoded = map_in_threads(lambda pair: decode(*pair), pairs, codes.num_rows * is_parallel)
    return dict(zip(names, decoded, strict=True))


def fetch_arrow_table(
    engine: Engine, output: Output, *, sort: bool, limit: int | None = None
) -> pa.Table:
    columns = fetch_decoded_columns(
        engine, output, decoding.decode_to_arrow, sort=sort, limit=limit
    )
    return decoding.tag_label_types(pa.table(columns), (field.domain for field in output.fields))


def fetch_dataframe(
    engine: Engine, output: Output, *, sort: bool, limit: int | None = None
) -> pd.DataFrame:
    if not output.fields:
        return pd.DataFrame(index=range(count_rows(engine, output)))
    columns = fetch_decoded_columns(
        engine, output, decoding.decode_to_pandas, sort=sort, limit=limit
    )
    return build_dataframe(tuple(columns), list(columns.values()))


def build_spark_frame(engine: Engine, output: Output, *, sort: bool) -> Any:
    """Return the result as a lazy Spark DataFrame, whose rows stay in the cluster."""
    if not engine.backend.supports_spark_frames:
        raise InputError(
            "This table is in a DuckDB database.",
            "Load its sources with rc.connect(spark), or pass `to_arrow()` to "
            "spark.createDataFrame.",
        )
    output.check_empty()
    with engine.prepare_statement(output.select_labels(sort=sort)) as select:
        return engine.backend.expose_frame(select)
