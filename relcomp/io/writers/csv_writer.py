"""Write batches of codes to a delimited text file.

Each distinct label is formatted once, with its delimiter, so a batch's text is one gather of cells.
A line break is the prefix of a line's first cell, so the weight in its last cell needs no affix.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import ThreadPool, map_in_threads
from relcomp.io.formula_escaping import escape_formulas
from relcomp.io.readers.compression import get_compression_suffix, open_file
from relcomp.io.writers.value_formatting import format_values
from relcomp.labels.column_ops import get_string_buffers, is_text, may_contain_character
from relcomp.labels.decoding import decode_to_dictionary
from relcomp.labels.domain import STRING_DTYPE, Domain, Ordering, to_canonical_strings
from relcomp.sql.output import Output

TEXT_BATCH_ROWS = 2**15
# Doubles below this magnitude are written without an exponent if they are integers.
_MAX_PLAIN_INTEGER = 1e16


class _CodedCells(NamedTuple):
    """A column whose text is `cells[indices]`, or `cells` if `indices` is None."""

    cells: pa.Array
    indices: pa.Array | None = None


class _Affixes(NamedTuple):
    prefix: str
    suffix: str


def write_csv(output: Output, path: Path, batches: Iterator[pa.RecordBatch]) -> None:
    """Format `batches` on all cores, and write them in order. The suffixes choose the format."""
    formatter = _LineFormatter(output, "\t" if ".tsv" in path.suffixes else ",")
    # The default level of gzip takes several times as long, and saves little.
    options = {"compresslevel": 6} if get_compression_suffix(path) == ".gz" else {}
    thread_count = pa.cpu_count()
    with open_file(path, "wb", **options) as file, ThreadPool(thread_count) as pool:
        file.write(formatter.format_header())
        file.writelines(pool.map(formatter.format_batch, batches, buffersize=2 * thread_count))
        file.write(b"\n")


class _LineFormatter:
    def __init__(self, output: Output, delimiter: str) -> None:
        self._fields, self._delimiter = output.fields, delimiter
        suffixes = [*[delimiter] * (len(output.fields) - 1), ""]
        self._affixes = [_Affixes("" if i else "\n", suffix) for i, suffix in enumerate(suffixes)]
        # A domain with more labels than the result has rows is formatted batch by batch.
        columns = [
            (domain, affixes)
            for domain, affixes in {
                *zip((field.domain for field in output.fields), self._affixes, strict=True)
            }
            if domain and domain.has_local_labels and domain.size <= output.step.row_count
        ]
        cells = map_in_threads(
            lambda column: self._format_labels(column[0].labels, *column),
            columns,
            sum(domain.size for domain, _ in columns),
        )
        self._cells_by_column = dict(zip(columns, cells, strict=True))

    def format_header(self) -> bytes:
        names = pa.array([field.name for field in self._fields], STRING_DTYPE)
        return self._delimiter.join(self._quote_text(names).to_pylist()).encode()

    def format_batch(self, batch: pa.RecordBatch) -> memoryview:
        domains = (field.domain for field in self._fields)
        columns = [*map(self._format_column, batch.columns, domains, self._affixes, strict=True)]
        return get_string_buffers(_interleave_cells(columns, batch.num_rows))[0].data

    def _format_column(
        self, column: pa.Array, domain: Domain | None, affixes: _Affixes
    ) -> _CodedCells:
        if domain is None:
            is_string = is_text(column.type)
            text = self._quote_text(column) if is_string else _format_numbers(column)
            return _CodedCells(self._add_affixes(text, affixes))
        cells = self._cells_by_column.get((domain, affixes))
        if cells is None or column.null_count:
            coded = decode_to_dictionary(column, domain)
            labels = pa.concat_arrays([coded.dictionary, pa.nulls(1, coded.dictionary.type)])
            indices = coded.indices.cast(pa.int32()).fill_null(len(labels) - 1)
            return _CodedCells(self._format_labels(labels, domain, affixes), indices)
        is_short = len(cells) <= len(column)
        return _CodedCells(cells, column) if is_short else _CodedCells(cells.take(column))

    def _format_labels(self, labels: pa.Array, domain: Domain, affixes: _Affixes) -> pa.Array:
        """Return cells that are read back as the same labels."""
        is_label = domain.ordering is not Ordering.ROWS or _has_label_format(labels.type)
        text = to_canonical_strings(labels) if is_label else format_values(labels)
        return self._add_affixes(self._quote_text(text), affixes)

    def _quote_text(self, text: pa.Array) -> pa.Array:
        """Escape formulas, and quote text that is empty, or could split or comment out a line."""
        text = escape_formulas(text.cast(STRING_DTYPE))
        special_characters = f'"#\r\n{self._delimiter}'
        min_length = pc.min(pc.binary_length(text)).as_py()
        if min_length and not may_contain_character(text, special_characters):
            return text
        needs_quotes = pc.match_substring_regex(text, f"^$|[{special_characters}]")
        escaped = pc.replace_substring(text.filter(needs_quotes), '"', '""')
        return pc.replace_with_mask(text, needs_quotes, _concatenate_text('"', escaped, '"'))

    def _add_affixes(self, text: pa.Array, affixes: _Affixes) -> pa.Array:
        # Readers would skip an empty line, so a missing value that is alone in its line is quoted.
        text = text.fill_null('""' if len(self._fields) == 1 else "") if text.null_count else text
        return _concatenate_text(affixes.prefix, text, affixes.suffix) if any(affixes) else text


def _has_label_format(dtype: pa.DataType) -> bool:
    """Return whether a passed-through column is written as labels. DuckDB is faster for others."""
    predicates = pa.types.is_integer, pa.types.is_duration, pa.types.is_decimal256
    return any(predicate(dtype) for predicate in predicates)


def _format_numbers(values: pa.Array) -> pa.Array:
    """Return the shortest exact text. An integral double ends in ".0", to be read as a double."""
    text = values.cast(STRING_DTYPE)
    if not pa.types.is_floating(values.type):
        return text
    is_integral = pc.and_(
        pc.equal(pc.trunc(values), values), pc.less(pc.abs(values), _MAX_PLAIN_INTEGER)
    )
    if not len(integers := values.filter(is_integral).cast(pa.int64())):
        return text
    digits = _concatenate_text(integers.cast(STRING_DTYPE), ".0")
    return pc.replace_with_mask(text, is_integral, digits)


def _concatenate_text(*parts: pa.Array | str) -> pa.Array:
    *operands, separator = (
        pa.scalar(part, STRING_DTYPE) if isinstance(part, str) else part for part in (*parts, "")
    )
    return pc.binary_join_element_wise(*operands, separator)


def _interleave_cells(columns: Sequence[_CodedCells], row_count: int) -> pa.Array:
    """Return the cells of all `columns`, row by row."""
    all_indices, start = np.empty((row_count, len(columns)), np.int32), 0
    for column_index, (cells, indices) in enumerate(columns):
        local_indices = np.arange(row_count) if indices is None else indices.to_numpy()
        np.add(local_indices, np.int32(start), out=all_indices[:, column_index])
        start += len(cells)
    all_cells = pa.concat_arrays([column.cells for column in columns])
    return pc.take(all_cells, pa.array(all_indices.ravel()), boundscheck=False)
