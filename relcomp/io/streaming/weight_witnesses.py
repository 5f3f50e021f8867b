"""Find the rows that decide how a column of weights is parsed.

The decimal mark, the percent sign and most errors depend only on the formats that occur in the
column. A cell's format is its text with most digits replaced, so the first row of each suffices.
"""

from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.io.readers.cell_parsing import convert_full_width_digits, trim_cells
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.streaming.batch_tables import (
    concatenate_batches,
    copy_rows,
    map_batches,
)
from relcomp.labels.column_ops import combine_chunks, decode_dictionary, get_string_buffers, is_text

# A column with more formats holds text, and its first witnesses raise the error.
_MAX_FORMATS = 5_000


def find_weight_witnesses(
    batches: Sequence[SourceTable], names: Sequence[str], marks: Collection[str]
) -> SourceTable:
    """Return the first row of each format in the weight columns `names`, with only those."""

    def list_formats(batch: SourceTable) -> dict[tuple[str, bytes], int]:
        first_rows: dict[tuple[str, bytes], int] = {}
        for name in names:
            if is_text((cells := decode_dictionary(batch.get_cells(name))).type):
                encoded = _mask_digits(cells, marks).dictionary_encode()
                # The indices are numbered in order of first appearance.
                running_max = np.maximum.accumulate(encoded.indices.to_numpy())
                formats = encoded.dictionary[:_MAX_FORMATS].to_pylist()
                rows = np.searchsorted(running_max, np.arange(len(formats), dtype=np.int32))
                first_rows |= {(name, f): int(row) for f, row in zip(formats, rows, strict=True)}
        return first_rows

    witnesses, known = [copy_rows(batches[0], np.arange(0), names)], set[tuple[str, bytes]]()
    if any(is_text(witnesses[0].get_cells(name).type) for name in names):
        results = map_batches(f"Checking {batches[0].name}", list_formats, batches)
        for first_rows, batch in zip(results, batches, strict=True):
            rows = [row for key, row in first_rows.items() if key not in known]
            if rows and len(known) < _MAX_FORMATS * len(names):
                witnesses.append(copy_rows(batch, np.unique(rows), names))
                known.update(first_rows)
    table = concatenate_batches(witnesses)
    return copy_rows(table, np.arange(table.row_count), names)


def _mask_digits(cells: pa.ChunkedArray, marks: Collection[str]) -> pa.Array:
    """Replace each digit by 1, except a 0 at either end of a run of digits."""
    if numeric_marks := [mark for mark in marks if any(map(str.isdigit, mark))]:
        is_mark = pc.is_in(trim_cells(cells), pa.array(numeric_marks, cells.type))
        cells = pc.if_else(is_mark, "\0", cells)
    text = combine_chunks(cells.fill_null("").cast(pa.large_string()))
    data, offsets = get_string_buffers(convert_full_width_digits(text))
    digits = data - np.uint8(ord("0"))
    is_digit = digits < 10
    # Element i says whether a run of digits continues from byte i - 1 to byte i.
    is_joined = np.zeros(len(data) + 1, np.bool_)
    np.logical_and(is_digit[:-1], is_digit[1:], out=is_joined[1:-1])
    is_joined[offsets] = False
    is_masked = is_digit & (digits != 0) | is_joined[:-1] & is_joined[1:]
    masked = data - (digits - np.uint8(1)) * is_masked
    return pa.Array.from_buffers(
        pa.large_binary(), len(cells), [None, pa.py_buffer(offsets), pa.py_buffer(masked)]
    )
