"""Parse and encode one column of labels, in two passes over its batches.

The first pass builds a dictionary of the distinct cells, which are then parsed and encoded as a
column in memory is. If the dictionary outgrows its budget, the column is passed on as labels.
"""

import math
from collections.abc import Callable, Sequence
from copy import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.io.readers.cell_parsing import normalize_cells
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.streaming.batch_tables import split_dictionary
from relcomp.io.streaming.spool import ColumnLoader, Spool
from relcomp.labels.column_ops import (
    Mask,
    combine_chunks,
    encode_with_nulls,
    is_text,
    to_chunked,
)
from relcomp.labels.domain import Domain, invert_permutation, remap_codes
from relcomp.labels.encoding import encode_column, factorize_high_cardinality
from relcomp.labels.level_order import build_level_order_error, merge_dictionaries, to_ordered_array

# Each merge hashes the dictionary again, so it waits for this many times its size in new cells.
_MERGE_RATIO = 4
# Besides text and integers, the dtypes that a database returns unchanged.
_PORTABLE_DTYPES = (pa.float32(), pa.float64(), pa.date32(), pa.timestamp("us"))
_NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"
_TEXT_WITNESS = "\x01text"  # no integer, and not among anyone's `na_values`


class LabelCollector:
    """Call `add_batch` for each of `batches` in order, then `finish_labels`, then `read_batch`.

    `read_batch` returns codes of `domain`, or labels if `domain` is None. With an infinite
    `max_bytes` there is always a domain. Unless `keeps_order`, an ordered categorical ascends.
    """

    domain: Domain | None = None

    def __init__(
        self,
        spool: Spool,
        batches: Sequence[SourceTable],
        name: str,
        max_bytes: float,
        *,
        keeps_order: bool,
    ) -> None:
        self._spool, self._batches, self._name = spool, batches, name
        self._parse_cells: Callable[[Any], Any] = batches[0].parse_cells
        self._is_grid = batches[0].is_grid
        dtype = batches[0].get_cells(name).type
        self._is_ordered = keeps_order and pa.types.is_dictionary(dtype) and dtype.ordered
        dtype = dtype.value_type if pa.types.is_dictionary(dtype) else dtype
        is_portable = is_text(dtype) or pa.types.is_integer(dtype) or dtype in _PORTABLE_DTYPES
        self._max_bytes = max_bytes if is_portable and not self._is_ordered else math.inf
        self._has_dictionary = self._max_bytes == math.inf or not pa.types.is_integer(dtype)
        self._dictionary = pa.nulls(0, dtype)
        self._pending: list[pa.Array] = []
        self._pending_bytes = 0
        self._level_lists: list[pa.Array] = []  # of an ordered categorical
        # For each merged batch, the index of each of its values in `_dictionary`.
        self._index_loaders: list[ColumnLoader] = []
        # Without a dictionary, the cells beside which a batch parses as the whole column would.
        self._witnesses = pa.nulls(0, dtype)
        self._is_text = self._has_big_integers = False
        self._spaced_variants: list[pa.Array] = []

    def add_batch(self, index: int) -> None:
        if self._is_ordered:
            for chunk in self._batches[index].get_cells(self._name).chunks:
                if not any(map(chunk.dictionary.equals, self._level_lists[-1:])):
                    self._level_lists.append(chunk.dictionary)
        if self._has_dictionary:
            self._pending.append(self._read_values(index))
            self._pending_bytes += self._pending[-1].nbytes
            if self._pending_bytes >= min(_MERGE_RATIO * self._dictionary.nbytes, self._max_bytes):
                self._merge_pending()
        elif self._is_grid:
            self._update_witnesses(self._read_values(index))

    def finish_labels(self) -> None:
        self._merge_pending()
        if self._has_big_integers and not self._is_text:
            # No SQL type holds these integers, so they need the dictionary after all.
            self._has_dictionary, self._max_bytes, self._index_loaders = True, math.inf, []
            for index in range(len(self._batches)):
                self.add_batch(index)
            self._merge_pending()
        if self._has_dictionary:
            self._encode_dictionary()
        elif self._spaced_variants:
            self._add_spaced_witnesses()

    def read_batch(self, index: int, *, narrow_codes: bool = False) -> pa.Array:
        values, indices = split_dictionary(self._batches[index].get_cells(self._name))
        if self.domain is not None:
            codes = self._codes.take(self._index_loaders[index]().to_numpy())
            if narrow_codes and self.domain.size <= 2**16:
                codes = codes.astype(np.min_scalar_type(self.domain.size - 1))
            return pa.array(codes if indices is None else codes.take(indices))
        if self._is_grid:
            values = self._parse_with_witnesses(values)
        return values if indices is None else values.take(indices)

    def match_codes(self, match_rows: Callable[[SourceTable], Mask]) -> Mask:
        """Return a mask by code, from a table of the distinct cells. Requires a `domain`."""
        cells = to_chunked(self._dictionary)
        table = replace(self._batches[0], row_count=len(cells), get_column=lambda _: cells)
        return np.isin(np.arange(int(self._codes.max()) + 1), self._codes[match_rows(table)])

    def _read_values(self, index: int) -> pa.Array:
        return split_dictionary(self._batches[index].get_cells(self._name))[0]

    def _merge_pending(self) -> None:
        if not self._pending:
            return
        start = len(self._dictionary)
        self._dictionary, indices = _extend_dictionary(self._dictionary, self._pending)
        for values in self._pending:
            self._index_loaders.append(self._spool.write_column(indices.slice(start, len(values))))
            start += len(values)
        self._pending, self._pending_bytes = [], 0
        if self._dictionary.nbytes > self._max_bytes:
            if self._is_grid:
                self._update_witnesses(self._dictionary)
            self._has_dictionary, self._dictionary = False, pa.nulls(0, self._dictionary.type)

    def _encode_dictionary(self) -> None:
        cells = self._dictionary
        description = f"Column {self._name!r} of {self._batches[0].name}"
        if self._level_lists:
            if (levels := merge_dictionaries(self._level_lists)) is None:
                raise build_level_order_error(description)
            cells = to_ordered_array(cells, levels)
        self.domain, self._codes = encode_column(self._parse_cells(to_chunked(cells)), description)

    def _parse_with_witnesses(self, values: pa.Array) -> Any:
        """Return the labels of `values`, or None if they are integers beyond 64 bits."""
        labels = self._parse_cells(pa.chunked_array([self._witnesses, values]))
        if not isinstance(labels, pa.ChunkedArray):
            return None
        labels = combine_chunks(labels[len(self._witnesses) :])
        return labels.dictionary_decode() if pa.types.is_dictionary(labels.type) else labels

    def _update_witnesses(self, values: pa.Array) -> None:
        """Record whether the labels are integers, and which have a no-break space."""
        if len(matches := values.filter(pc.match_substring(values, _NO_BREAK_SPACE))):
            variants = pc.replace_substring(normalize_cells(matches), _NO_BREAK_SPACE, " ")
            self._spaced_variants.append(variants)
        if self._is_text:
            return
        labels = self._parse_with_witnesses(values)
        self._has_big_integers |= labels is None
        if labels is None or labels.null_count == len(labels):
            return
        self._is_text = is_text(labels.type)
        witness = _TEXT_WITNESS if self._is_text else values.filter(labels.is_valid())[0].as_py()
        self._witnesses = pa.array([witness], values.type)

    def _add_spaced_witnesses(self) -> None:
        """Add the cells that equal another cell but for its no-break spaces."""
        variants, parts = pa.chunked_array(self._spaced_variants).unique(), [self._witnesses]
        for values in map(self._read_values, range(len(self._batches))):
            parts.append(values.filter(pc.is_in(normalize_cells(values), variants)).unique())
        self._witnesses = pa.chunked_array(parts).unique()


def _extend_dictionary(
    dictionary: pa.Array, parts: Sequence[pa.Array]
) -> tuple[pa.Array, pa.Array]:
    """Append the new values of `parts`. Also return the indices of `dictionary` and `parts`."""
    cells = pa.chunked_array([dictionary, *parts])
    if not (factorized := is_text(cells.type) and factorize_high_cardinality(cells)):
        encoded = encode_with_nulls(cells)
        return encoded.dictionary, encoded.indices
    values, codes = factorized
    known_codes, is_new = codes[: len(dictionary)], np.ones(len(values), np.bool_)
    is_new[known_codes] = False
    order = np.concatenate([known_codes, np.flatnonzero(is_new)])
    indices = remap_codes(codes, invert_permutation(order))
    return values.take(order).cast(cells.type), pa.array(indices)
