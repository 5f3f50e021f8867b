"""Open an in-memory source (pandas, Polars, Arrow or a DuckDB relation) as a `SourceTable`."""

import math
import re
import sys
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import duckdb
import pyarrow as pa

from relcomp.engine.backend import iter_batches
from relcomp.errors import InputError
from relcomp.io.readers.arrow_conversion import convert_column, prepare_relation, read_relation
from relcomp.io.readers.source_table import SourceTable
from relcomp.labels.column_ops import Column, normalize_column
from relcomp.lazy_imports import is_dataframe, is_series, pd

_POLARS_ONLY_TYPE_PATTERN = re.compile(r"^(?!Enum).*\b(Object|U?Int128)\b")


def open_frame(source: Any, *, index_holds_labels: bool) -> SourceTable:
    """Open an in-memory source. An unnamed index becomes a column only if `index_holds_labels`."""
    if is_series(source):
        # The values' own name may repeat a level's, as in frame.groupby("a")["a"].count().
        name = "values" if source.name is None else str(source.name)
        while name in source.index.names:
            name += "_"
        return _open_pandas("the Series", source.to_frame(name), index_holds_labels)
    if is_dataframe(source):
        has_range_index = isinstance(source.index, pd.RangeIndex)
        return _open_pandas("the DataFrame", source, index_holds_labels and not has_range_index)
    polars = sys.modules.get("polars")
    if polars and isinstance(source, polars.DataFrame | polars.LazyFrame):
        try:
            frame = source.collect() if isinstance(source, polars.LazyFrame) else source
        except (polars.exceptions.PolarsError, OSError) as error:
            raise InputError(f"Cannot read the LazyFrame: {error}") from error

        def get_column(index: int) -> Column:
            series = frame.to_series(index)
            if _POLARS_ONLY_TYPE_PATTERN.search(str(series.dtype)):
                return pd.Series(series.to_list(), dtype=object)
            table = series.to_frame().to_arrow()
            return convert_column(table.field(0), table[0])

        return build_lazy_table("the DataFrame", frame.columns, frame.height, get_column)
    if isinstance(source, duckdb.DuckDBPyRelation):
        with _translate_read_errors("the relation"):
            return open_arrow_table("the relation", read_relation(source))
    if hasattr(source, "__arrow_c_stream__"):
        with _translate_read_errors("the table"):
            reader = pa.RecordBatchReader.from_stream(source)
            return open_arrow_table("the table", reader.read_all())
    if isinstance(source, SourceTable):
        return source
    raise InputError(
        f"A {type(source).__name__} is not a table.",
        "Pass a pandas or Polars DataFrame, an Arrow table or stream, a DuckDB relation, or the"
        " path of a CSV, Parquet, workbook, SPSS, Stata or SAS file.",
    )


def build_lazy_table(
    name: str, names: list[str], row_count: int, get_column: Callable[[int], Column]
) -> SourceTable:
    """Return a table that calls `get_column(index)` only for the columns that are read."""
    return SourceTable(
        name, names, row_count, lambda index: normalize_column(get_column(index)), normalize_column
    )


def open_arrow_table(name: str, table: pa.Table) -> SourceTable:
    def get_column(index: int) -> Column:
        return convert_column(table.field(index), table.column(index))

    return build_lazy_table(name, table.column_names, table.num_rows, get_column)


def iter_arrow_tables(name: str, source: Any, row_count: int) -> Generator[pa.Table]:
    """Yield a relation or a reader as tables of `row_count` rows, and then a shorter one."""
    with _translate_read_errors(name):
        if not isinstance(source, duckdb.DuckDBPyRelation):
            yield from regroup_batches(iter_batches(source), row_count)
            return
        relation, annotate_table = prepare_relation(source)
        with relation.to_arrow_reader(row_count) as reader:
            yield from map(annotate_table, regroup_batches(iter_batches(reader), row_count))


def regroup_batches(
    batches: Iterable[pa.RecordBatch], row_count: int, max_bytes: float = math.inf
) -> Iterator[pa.Table]:
    """Yield one or more `batches` as tables of `row_count` rows, and then a shorter one.

    A table also ends with the batch that brings it to `max_bytes`.
    """
    pending, pending_rows, pending_bytes = list[pa.RecordBatch](), 0, 0
    for batch in batches:
        while len(batch):
            pending.append(part := batch[: row_count - pending_rows])
            pending_rows, pending_bytes = pending_rows + len(part), pending_bytes + part.nbytes
            batch = batch[len(part) :]
            if pending_rows == row_count or pending_bytes >= max_bytes:
                yield pa.Table.from_batches(pending)
                pending, pending_rows, pending_bytes = [], 0, 0
    yield pa.Table.from_batches(pending, batch.schema)


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, duckdb.Error, OSError, RuntimeError) as error:
        if "Query interrupted" in str(error):
            raise KeyboardInterrupt from None
        if type(error) is RuntimeError:
            raise
        raise InputError(f"Cannot read {name}: {error}") from error


def _open_pandas(name: str, frame: pd.DataFrame, keep_unnamed: bool) -> SourceTable:
    def get_level(i: int) -> pd.Series[Any]:
        return pd.Series(frame.index.get_level_values(i))

    levels: dict[int, str] = {}
    unnamed = []
    for i, label in enumerate(frame.index.names):
        if label is None:
            if keep_unnamed:
                unnamed.append(f"level_{i}" if frame.index.nlevels > 1 else "index")
                levels[i] = unnamed[-1]
        # set_index(drop=False) leaves the same column in the index and the frame.
        elif not (label in frame and get_level(i).equals(frame[label].reset_index(drop=True))):
            levels[i] = str(label)
    level_indices, index_names = list(levels), list(levels.values())

    def get_column(i: int) -> Column:
        if i < len(index_names):
            return get_level(level_indices[i])
        # Indexing with a tuple, as in iloc[:, i], takes twice as long.
        return cast(Any, frame.iloc)(axis=1)[i - len(index_names)]

    headings = frame.columns
    names = [*index_names, *map(str, headings)]
    return SourceTable(
        name,
        names,
        len(frame),
        get_column,
        normalize_column,
        column_index=headings,
        index_names=index_names,
        generated_names=unnamed,
    )
