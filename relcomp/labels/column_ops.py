"""Operations on a `Column`, which is an Arrow array or, where Arrow would be lossy, a Series."""

import datetime as dt
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.labels.level_order import merge_orders, unify_levels
from relcomp.labels.temporal_values import to_python_values
from relcomp.lazy_imports import is_series, pd

type Column = pa.ChunkedArray | pd.Series[Any]
type Indices = NDArray[np.intp]
type Mask = NDArray[np.bool_]
type Weights = NDArray[np.float64]

PANDAS_EXTENSIONS = ("pandas.interval", "pandas.period")
MAX_SQL_PRECISION = 38  # of a decimal
_BLOCK_ROWS = 65_536
_SCAN_BYTES = 2**18  # A mask of this size stays in the CPU cache.
_MATCH_PROBE_SIZE = 64
_HOMOGENEOUS_DTYPES = {"string", "bytes", "boolean", "integer", "floating", "decimal", "empty"}
_WIDENED_DTYPES = {
    pa.string_view().id: pa.large_string(),
    pa.binary_view().id: pa.large_binary(),
    pa.float16().id: pa.float32(),
}


def is_text(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_string(dtype) or pa.types.is_large_string(dtype))


def is_dictionary(column: Column | pa.Array) -> bool:
    return not is_series(column) and bool(pa.types.is_dictionary(column.type))


def decode_dictionary(column: Column | pa.Array) -> pa.ChunkedArray:
    """Return the plain values of a dictionary array, and any other column unchanged."""
    arrow_column: Any = column
    return arrow_column.cast(arrow_column.type.value_type) if is_dictionary(column) else column


def map_values(function: Callable[[pa.Array], pa.Array], column: pa.ChunkedArray) -> pa.Array:
    """Apply an elementwise `function` that preserves nulls, once for each dictionary value."""
    if not is_dictionary(column) or len(column) <= sum(len(c.dictionary) for c in column.chunks):
        return function(decode_dictionary(column))
    return pa.chunked_array([function(c.dictionary).take(c.indices) for c in column.chunks])


def count_codes(codes: NDArray[np.integer[Any]], size: int) -> Indices:
    """Return the number of occurrences of each code below `size`."""
    counts = np.zeros(size, np.intp)
    # NumPy copies the codes to widen them, and a block's copy stays in the CPU cache.
    block_size = max(_BLOCK_ROWS, 8 * size)
    for start in range(0, len(codes), block_size):
        counts += np.bincount(codes[start : start + block_size], minlength=size)
    return counts


def count_indices(column: pa.DictionaryArray) -> Indices:
    """Return the number of rows that refer to each dictionary value."""
    return count_codes(column.indices.drop_null().to_numpy(), len(column.dictionary))


def get_used_values(column: pa.DictionaryArray) -> pa.Array:
    """Return the dictionary of `column`, with each unused value replaced by a used one or null.

    The indices stay valid, so they need no remapping.
    """
    is_used = count_indices(column) > 0
    if not is_used.any():
        return pa.nulls(len(is_used), column.type.value_type)
    return column.dictionary.take(np.where(is_used, np.arange(len(is_used)), is_used.argmax()))


def drop_unused_values(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Return a dictionary `column` whose dictionary lists only the values of its rows."""
    array = combine_chunks(column)
    is_used = count_indices(array) > 0
    indices = pa.array(is_used.cumsum() - 1).take(array.indices).cast(array.type.index_type)
    dictionary = array.dictionary.filter(is_used)
    return to_chunked(
        pa.DictionaryArray.from_arrays(indices, dictionary, ordered=array.type.ordered)
    )


def get_string_buffers(text: pa.Array) -> tuple[NDArray[np.uint8], NDArray[np.integer[Any]]]:
    """Return the concatenated bytes of the strings, and each one's offset in them, and the end."""
    _, offset_buffer, data = text.buffers()
    if not len(text):
        return np.zeros(0, np.uint8), np.zeros(1, np.int32)
    dtype = np.int64 if pa.types.is_large_string(text.type) else np.int32
    offsets: NDArray[Any] = np.frombuffer(offset_buffer, dtype, text.offset + len(text) + 1)
    offsets = offsets[text.offset :]
    values = np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]]
    return values, offsets - offsets[0] if offsets[0] else offsets


def may_contain_character(text: pa.Array | pa.ChunkedArray, characters: str) -> bool:
    """Return False only if no cell has any of the ASCII `characters`, without searching each."""
    buffers = (get_string_buffers(chunk)[0] for chunk in to_chunked(text).chunks)
    return any(
        (data[start : start + _SCAN_BYTES] == byte).any()
        for data in buffers
        for start in range(0, len(data), _SCAN_BYTES)
        for byte in characters.encode()
    )


def is_ascii(text: pa.Array | pa.ChunkedArray) -> bool:
    chunks = to_chunked(text).chunks
    if all(get_string_buffers(chunk)[0].max(initial=0) < 0x80 for chunk in chunks):
        return True
    # A null cell may retain its bytes.
    return bool(text.null_count and pc.all(pc.string_is_ascii(text), min_count=0).as_py())


def take_rows(column: Column, rows: Indices) -> Column:
    """Return the column's values at the indices `rows`."""
    if is_series(column):
        return pd.Series(column.array.take(rows), dtype=column.dtype)
    return column.take(rows)


def take_sorted_rows(column: Column, rows: Indices) -> Column:
    """Return the values at a few ascending `rows`, without concatenating the chunks."""
    if is_series(column) or column.num_chunks == 1:
        return take_rows(column, rows)
    starts = np.cumsum([0, *map(len, column.chunks)])
    parts = np.split(rows, np.searchsorted(rows, starts[1:-1]))
    chunks = zip(column.chunks, parts, starts, strict=False)
    return pa.chunked_array([c.take(part - start) for c, part, start in chunks], column.type)


def to_chunked(array: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])


def combine_chunks(column: pa.ChunkedArray) -> pa.Array:
    if column.num_chunks == 1:
        return column.chunk(0)  # Arrow's method would copy it.
    # Arrow's method fails on a dictionary of dates that has no chunks.
    return column.combine_chunks() if column.num_chunks else pa.nulls(0, column.type)


def to_mask(flags: pa.Array | pa.ChunkedArray) -> Mask:
    """Convert Arrow booleans to a NumPy mask, with null as False."""
    # NumPy unpacks a bitmap several times faster than Arrow's conversion.
    bitmap = combine_chunks(flags) if isinstance(flags, pa.ChunkedArray) else flags
    if not len(bitmap):
        return np.zeros(0, np.bool_)
    bitmap = bitmap.fill_null(False) if bitmap.null_count else bitmap
    bits = np.frombuffer(bitmap.buffers()[1], np.uint8)
    mask = np.unpackbits(bits, count=bitmap.offset + len(bitmap), bitorder="little")
    return mask[bitmap.offset :].view(np.bool_)


def match_pattern(text: pa.Array, pattern: str) -> Mask:
    """Return the mask of the cells that contain the RE2 `pattern`."""
    return to_mask(pc.match_substring_regex(text, pattern))


def is_full_match(text: pa.Array, pattern: str) -> bool:
    """Return whether `pattern` matches all of every non-null cell."""
    # The first cells usually contain a mismatch, if there is one.
    parts = filter(len, (text[:_MATCH_PROBE_SIZE], text[_MATCH_PROBE_SIZE:]))
    anchored = f"^(?:{pattern})$"
    return all(match_pattern(part, anchored).sum() + part.null_count == len(part) for part in parts)


def map_matching_cells(text: pa.Array, pattern: str, transform: Callable[[str], str]) -> pa.Array:
    """Apply `transform` to the cells that contain `pattern`, which are expected to be few."""
    is_match = pc.match_substring_regex(text, pattern).fill_null(False)
    replacements = pa.array(map(transform, text.filter(is_match).to_pylist()), text.type)
    return pc.replace_with_mask(text, is_match, replacements)


def encode_with_nulls(column: pa.ChunkedArray) -> pa.DictionaryArray:
    """Dictionary-encode `column` in order of first appearance, with null as a value."""
    # Arrow cannot combine encoded chunks whose dictionary has both NaN and null.
    values = combine_chunks(column) if pa.types.is_floating(column.type) else column
    return combine_chunks(to_chunked(values.dictionary_encode(null_encoding="encode")))


def factorize_column(column: Column) -> tuple[Indices, Column]:
    """Return each row's code, and the distinct values in order of first appearance."""
    try:
        if is_series(column):
            codes, _ = pd.factorize(column, use_na_sentinel=False)
            return codes, take_rows(column, np.unique(codes, return_index=True)[1])
        encoded = encode_with_nulls(decode_dictionary(column))
    except pa.ArrowNotImplementedError, TypeError:  # Nested values are treated as one label.
        return np.zeros(len(column), dtype=np.intp), pa.chunked_array([[""]])
    return np.asarray(encoded.indices, dtype=np.intp), to_chunked(encoded.dictionary)


def to_list(column: Column) -> list[Any]:
    return column.tolist() if is_series(column) else to_python_values(column)


def normalize_column(values: Column) -> Column:
    """Return the values as an Arrow array if that is lossless, and otherwise as a Series."""
    if not is_series(values):
        return _normalize_arrow_layout(values)
    if isinstance(values.array, pd.arrays.ArrowStringArray):
        return to_chunked(pa.array(values.array))
    is_native = isinstance(values.dtype, np.dtype) and values.dtype.isnative
    if is_native and (values.dtype.kind in "iub" or values.dtype == np.float64):
        # Converting the Series instead takes ten times as long for a short column.
        return to_chunked(pa.array(values.to_numpy(), from_pandas=True))
    if isinstance(values.array, pd.Categorical):
        dictionary_array = _convert_categorical(values.array)
        if dictionary_array is not None:
            return to_chunked(dictionary_array)
    series = values.reset_index(drop=True)
    dtype = series.dtype
    if isinstance(dtype, pd.SparseDtype):
        return normalize_column(pd.Series(series.to_numpy()))
    if isinstance(dtype, pd.CategoricalDtype | pd.IntervalDtype | pd.PeriodDtype):
        return series
    if dtype == np.dtype(object) and not _is_homogeneous(series):
        return series
    try:
        return _normalize_arrow_layout(to_chunked(pa.array(series)))
    except pa.ArrowException, OverflowError, TypeError, UnicodeError:
        return series


def _convert_categorical(categorical: pd.Categorical) -> pa.DictionaryArray | None:
    """Return `categorical` without copying its codes, or None if Arrow would be lossy."""
    labels = categorical.categories.array
    is_arrow = isinstance(labels, pd.arrays.ArrowStringArray)
    categories = (
        to_chunked(pa.array(labels))
        if is_arrow
        else normalize_column(pd.Series(categorical.categories))
    )
    if is_series(categories) or not len(categories):
        return None
    codes = np.ascontiguousarray(categorical.codes)
    # NumPy packs the validity bitmap twenty times faster than `pa.array(codes, mask=...)`.
    has_nulls = codes.min(initial=0) < 0
    validity = pa.py_buffer(np.packbits(codes >= 0, bitorder="little")) if has_nulls else None
    indices = pa.Array.from_buffers(
        pa.from_numpy_dtype(codes.dtype), len(codes), [validity, pa.py_buffer(codes)]
    )
    return pa.DictionaryArray.from_arrays(
        indices, combine_chunks(categories), ordered=bool(categorical.ordered), safe=False
    )


def _is_homogeneous(series: pd.Series[Any]) -> bool:
    # Arrow would accept mixed types, coerce True to 1.0 or a time of day to midnight, and drop the
    # offset of a time.
    if (dtype := pd.api.types.infer_dtype(series, skipna=True)) not in ("date", "time"):
        return dtype in _HOMOGENEOUS_DTYPES
    variants = {(type(value), getattr(value, "tzinfo", None)) for value in series.dropna()}
    return variants in ({(dt.date, None)}, {(dt.time, None)})


def _normalize_arrow_layout(column: pa.ChunkedArray) -> Column:
    """Convert the column to a layout that Arrow's compute functions support."""
    dtype = column.type
    if getattr(dtype, "extension_name", "") in PANDAS_EXTENSIONS:
        return pd.Series(dtype.to_pandas_dtype().__from_arrow__(column))
    if pa.types.is_run_end_encoded(dtype):
        return _normalize_arrow_layout(pc.run_end_decode(column))
    if pa.types.is_dictionary(dtype):
        return _normalize_dictionary(column)
    if isinstance(dtype, pa.Bool8Type):
        return column.cast(dtype.storage_type).cast(pa.bool_())
    if pa.types.is_decimal(dtype) and (dtype.bit_width < 128 or dtype.scale < 0):
        # Neither Parquet nor SQL has a negative scale.
        precision = dtype.precision - min(dtype.scale, 0)
        build_dtype = pa.decimal128 if precision <= MAX_SQL_PRECISION else pa.decimal256
        return column.cast(build_dtype(precision, max(dtype.scale, 0)))
    return column.cast(_WIDENED_DTYPES[dtype.id]) if dtype.id in _WIDENED_DTYPES else column


def _normalize_dictionary(column: pa.ChunkedArray) -> Column:
    """Normalize the dictionaries, and give the chunks of an ordered categorical a common one."""
    dtype = column.type
    if is_text(dtype.value_type):
        dictionaries = []
    else:
        dictionaries = [_normalize_arrow_layout(to_chunked(c.dictionary)) for c in column.chunks]
    if dictionaries and is_series(dictionaries[0]):
        parts = zip(column.chunks, map(pd.Index, dictionaries), strict=True)
        return concatenate_columns([build_object_column(*part) for part in parts])
    if dictionaries and dictionaries[0].type != dtype.value_type:
        column = pa.chunked_array(
            pa.DictionaryArray.from_arrays(c.indices, combine_chunks(d), ordered=dtype.ordered)
            for c, d in zip(column.chunks, dictionaries, strict=True)
        )
    unified = unify_levels(column) if dtype.ordered else None
    return column if unified is None else unified


def build_object_column(array: pa.DictionaryArray, objects: pd.Index[Any]) -> pd.Series[Any]:
    """Return the rows of `array`, with `objects` in place of its dictionary."""
    codes = array.indices.cast(pa.int32()).fill_null(-1).to_numpy()
    if array.type.ordered:
        return pd.Series(pd.Categorical.from_codes(codes, objects, ordered=True))
    values = objects.array.take(codes, allow_fill=True)
    return pd.Series(values, dtype=object if objects.dtype == object else None)


def concatenate_columns(parts: Sequence[Column]) -> Column:
    """Concatenate normalized columns. Raise `pa.ArrowException` if they have no common type."""
    if not any(map(is_series, parts)):
        tables = [pa.table({"column": part}) for part in parts]
        return _normalize_arrow_layout(pa.concat_tables(tables, promote_options="permissive")[0])
    series = [p if is_series(p) else pd.Series(to_list(p), dtype=object) for p in parts]
    if all(getattr(part.dtype, "ordered", False) for part in series):
        if (levels := merge_orders(part.cat.categories for part in series)) is None:
            raise pa.ArrowTypeError("No single order follows from the levels of the parts.")
        series = [part.cat.set_categories(levels) for part in series]
    return pd.concat(series, ignore_index=True)
