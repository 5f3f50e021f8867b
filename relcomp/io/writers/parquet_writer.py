"""Write batches of codes to a Parquet file, as dictionary pages unless labels rarely repeat."""

import base64
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import ThreadPool
from relcomp.io.streaming.spool import Spool
from relcomp.io.writers.value_formatting import format_values
from relcomp.labels.column_ops import Indices, combine_chunks, is_dictionary, to_chunked
from relcomp.labels.decoding import decode_to_dictionary
from relcomp.labels.domain import STRING_DTYPE, Domain, Ordering
from relcomp.labels.field_metadata import add_levels, add_type_tag, infer_type_tag
from relcomp.labels.temporal_values import convert_sql_intervals
from relcomp.sql.output import Output, OutputField

ROW_GROUP_ROWS = 2**18
# Arrow hashes each label of a dictionary, which takes as long as writing this many plain rows.
_MIN_ROWS_PER_LABEL = 4


def write_parquet(output: Output, path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    """Write a row group for each of `batches`, while the next one is fetched and decoded."""
    with Spool() as spool:
        _write_row_groups(output, path, *_find_used_levels(output, batches, spool))


def write_arrow_table(table: pa.Table, path: Path) -> None:
    """Write decoded columns, so that they are read back with their types and levels."""
    import pyarrow.parquet as pq

    columns, fields = [_convert_intervals(c, _has_fixed_intervals(c)) for c in table.columns], []
    for field, column in zip(table.schema, columns, strict=True):
        if is_dictionary(column) and column.type.ordered and column.num_chunks:
            field = add_levels(field, column.chunk(0).dictionary)
        fields.append(field.with_type(column.type))
    pq.write_table(pa.Table.from_arrays(columns, schema=pa.schema(fields)), path)


def _find_used_levels(
    output: Output, batches: Iterator[pa.RecordBatch], spool: Spool
) -> tuple[Iterator[pa.RecordBatch], dict[str, Indices]]:
    """Return `batches` again, and the codes that occur in each ordered categorical.

    Readers take the order of the levels from the first row group, which must so list all that
    occur. Batches wait in `spool` until those are known.
    """
    is_used = {
        index: np.zeros(field.domain.non_missing_count, np.bool_)
        for index, field in enumerate(output.fields)
        if field.domain and field.domain.ordering is Ordering.CATEGORICAL
    }
    spooled, last_batch = [], []
    for batch in batches:
        for index, mask in is_used.items():
            codes = batch[index].unique().drop_null().to_numpy()
            mask[codes[codes < len(mask)]] = True
        if all(mask.all() for mask in is_used.values()):
            last_batch.append(batch)
            break
        spooled.append([*map(spool.write_column, batch.columns)])
    names = batch.column_names
    replayed = (
        pa.record_batch([combine_chunks(load()) for load in part], names) for part in spooled
    )
    used_codes = {output.fields[i].name: np.flatnonzero(mask) for i, mask in is_used.items()}
    return chain(replayed, last_batch, batches), used_codes


def _write_row_groups(
    output: Output,
    path: Path,
    batches: Iterator[pa.RecordBatch],
    used_levels: Mapping[str, Indices],
) -> None:
    import pyarrow.parquet as pq

    names, first_batch = [field.name for field in output.fields], next(batches)
    encoded_names = [
        field.name
        for field, column in zip(output.fields, first_batch.columns, strict=True)
        if field.domain
        and (field.name in used_levels or _has_repeated_labels(column, field.domain))
    ]
    duration_names = {
        field.name
        for field in output.fields
        if field.domain and field.domain.has_local_labels
        if _has_fixed_intervals(to_chunked(field.domain.labels))
    }

    def decode_column(column: pa.Array, field: OutputField) -> pa.Array | pa.ChunkedArray:
        if (domain := field.domain) is None:
            return column
        if domain.dtype != STRING_DTYPE or field.name not in encoded_names:
            labels = domain.decode_column(pa.chunked_array([column]))
            return _convert_intervals(labels, field.name in duration_names)
        if (codes := used_levels.get(field.name)) is None:
            return decode_to_dictionary(column, domain)
        indices = pc.index_in(column, pa.array(codes, column.type))
        return pa.DictionaryArray.from_arrays(indices, domain.labels.take(codes), ordered=True)

    def decode_batch(batch: pa.RecordBatch) -> pa.Table:
        return pa.table([*map(decode_column, batch.columns, output.fields, strict=True)], names)

    first_table, tables = decode_batch(first_batch), map(decode_batch, batches)
    with (
        pq.ParquetWriter(
            path,
            first_table.schema,
            use_dictionary=encoded_names,
            # Arrow finds a dictionary's minimum and maximum again for each page and each write
            # batch, which would take two thirds of the time.
            write_batch_size=ROW_GROUP_ROWS,
            max_rows_per_page=ROW_GROUP_ROWS,
            dictionary_pagesize_limit=2**30,
            store_schema=False,
        ) as writer,
        ThreadPool(1) as pool,
    ):
        list(pool.map(writer.write_table, chain([first_table], tables), buffersize=2))
        fields = [
            _describe_field(stored_field, field.domain, used_levels.get(field.name))
            for stored_field, field in zip(first_table.schema, output.fields, strict=True)
        ]
        writer.add_key_value_metadata(
            {"ARROW:schema": base64.b64encode(pa.schema(fields).serialize())}
        )


def _has_repeated_labels(column: pa.Array, domain: Domain) -> bool:
    max_label_count = len(column) / _MIN_ROWS_PER_LABEL
    return domain.size <= max_label_count or len(column.unique()) <= max_label_count


def _has_intervals(dtype: pa.DataType) -> bool:
    """Return whether `dtype` is or contains an SQL interval, which Arrow cannot write."""
    children = (dtype.field(index).type for index in range(dtype.num_fields))
    return pa.types.is_interval(dtype) or any(map(_has_intervals, children))


def _has_fixed_intervals(column: pa.ChunkedArray) -> bool:
    is_interval = pa.types.is_interval(column.type)
    return bool(is_interval) and convert_sql_intervals(combine_chunks(column)) is not None


def _convert_intervals(column: pa.ChunkedArray, is_duration: bool) -> pa.ChunkedArray:
    """Return a `column` that has intervals as durations, or else as its text in a CSV file."""
    if is_duration:
        return to_chunked(convert_sql_intervals(combine_chunks(column)))
    return pa.chunked_array([format_values(column)]) if _has_intervals(column.type) else column


def _describe_field(field: pa.Field, domain: Domain | None, levels: Indices | None) -> pa.Field:
    """Return `field` as readers should see it. Text is a categorical only if it is ordered."""
    if domain is None:
        return field
    if domain.dtype == STRING_DTYPE:
        text = pa.string()
        field = field.with_type(text if levels is None else pa.dictionary(pa.int32(), text, True))
    field = add_type_tag(field, infer_type_tag(domain.objects))
    return field if levels is None else add_levels(field, domain.labels.take(levels))
