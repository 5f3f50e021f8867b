"""Dictionary-encode a column of labels as a domain and a column of codes."""

import datetime as dt
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.config import get_config
from relcomp.errors import InputError
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.code_compaction import MAX_CODES_PER_ROW, compact_codes
from relcomp.labels.column_ops import (
    Column,
    combine_chunks,
    decode_dictionary,
    is_dictionary,
    normalize_column,
    take_sorted_rows,
    to_mask,
)
from relcomp.labels.domain import (
    STRING_DTYPE,
    Codes,
    Domain,
    Ordering,
    argsort_if_unsorted,
    intern_domain,
    invert_permutation,
    iter_blocks,
    remap_codes,
)
from relcomp.labels.level_order import build_level_order_error, unify_levels
from relcomp.labels.string_arrays import (
    MIN_PARTITIONED_STRINGS,
    factorize_partitioned,
    pack_strings,
)
from relcomp.labels.temporal_values import convert_sql_intervals
from relcomp.lazy_imports import is_series, pd

# The number of rows that are sampled to estimate a column's cardinality.
_CARDINALITY_SAMPLE_SIZE = 2_000
_TEMPORAL_CLASSES = dt.datetime | dt.time | dt.timedelta
_LABEL_DTYPES = (pa.string(), STRING_DTYPE, pa.bool_())


class EncodedColumn(NamedTuple):
    domain: Domain
    codes: Codes


def encode_column(
    column: pa.ChunkedArray | pd.Series[Any], description: str = "A column"
) -> EncodedColumn:
    """Encode `column`, sharing no mutable memory with it. Errors call it `description`."""
    column = column if is_series(column) else normalize_column(column)
    if is_series(column):
        try:
            return _encode_objects(column)
        except (ArithmeticError, NotImplementedError, ValueError) as error:
            raise InputError(
                f"{description} holds a value that cannot be a label: {error}.",
                "Omit it from `variables`, or replace that value.",
            ) from error
    dtype = column.type.value_type if is_dictionary(column) else column.type
    if pa.types.is_interval(dtype):
        column = _convert_intervals(decode_dictionary(column), description)
    elif pa.types.is_nested(getattr(dtype, "storage_type", dtype)):
        raise InputError(
            f"{description} holds values of type {dtype}, which cannot be labels.",
            "Omit it from `variables`, or convert it to strings.",
        )
    if is_dictionary(column):
        if column.type.ordered and unify_levels(column) is None:
            raise build_level_order_error(description)
        return _encode_categorical(column)
    return _build_encoded_column(*_sort_labels(*_factorize_column(_to_hashable(column))))


def encode_record_column(column: Column, description: str = "A column") -> EncodedColumn:
    """Encode a column of a user's records, of any type, that a result returns unchanged.

    Text, categoricals and booleans become labels. Otherwise each row gets its own code, so the
    values need not be hashable, and never pass through SQL's types.
    """
    if is_series(column) and not all(map(pd.api.types.is_hashable, column.dropna())):
        try:
            column = pa.chunked_array([pa.array(column)])
        except pa.ArrowException:
            column = column.map(str, na_action="ignore")
    if is_series(column) or is_dictionary(column) or column.type in _LABEL_DTYPES:
        return encode_column(column, description)
    is_valid = to_mask(column.is_valid())
    codes = np.where(is_valid, is_valid.cumsum(dtype=np.int32) - 1, np.int32(-1))
    # Taking the rows copies them.
    values = combine_chunks(column.take(np.flatnonzero(is_valid)))
    return _build_encoded_column(values, codes, ordering=Ordering.ROWS)


def _convert_intervals(column: pa.ChunkedArray, description: str) -> pa.ChunkedArray:
    if (durations := convert_sql_intervals(combine_chunks(column))) is None:
        raise InputError(
            f"{description} holds values of type INTERVAL that are not fixed durations, such as "
            "months, which cannot be labels.",
            "Omit it from `variables`, or convert it to strings.",
        )
    return pa.chunked_array([durations])


def _to_hashable(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert `column` to a dtype that Arrow can hash, with one representation per label."""
    dtype = column.type
    if isinstance(dtype, pa.BaseExtensionType):
        return pa.chunked_array(
            [pa.array(map(to_canonical_string, column.to_pylist()), STRING_DTYPE)]
        )
    if pa.types.is_null(dtype):
        return column.cast(STRING_DTYPE)
    if pa.types.is_floating(dtype):
        # Adding zero turns -0.0 into 0.0.
        return pc.if_else(pc.is_nan(column), None, pc.add(column, pa.scalar(0, column.type)))
    return column


def _factorize_column(column: pa.ChunkedArray) -> tuple[pa.Array, Codes]:
    """Return the distinct labels, and each row's index among them, or -1 if it is missing."""
    dtype = column.type
    if pa.types.is_integer(dtype) and len(column) and not column.null_count:
        values = column.to_numpy()
        low, high = int(values.min()), int(values.max())
        if high - low < min(MAX_CODES_PER_ROW * len(values), 2**31) and high < 2**63:
            offsets = np.subtract(values, np.int64(low), dtype=np.int32, casting="unsafe")
            used_offsets, codes = compact_codes(offsets)
            return pa.array(np.add(used_offsets, low, dtype=np.int64)), codes
    if dtype in (pa.string(), STRING_DTYPE) and (factorized := factorize_high_cardinality(column)):
        return factorized
    dictionary_array = combine_chunks(column.dictionary_encode())
    labels = dictionary_array.dictionary
    if pa.types.is_string(dtype):
        labels = labels.cast(STRING_DTYPE)
    elif pa.types.is_integer(dtype) and (pc.max(labels).as_py() or 0) < 2**63:
        labels = labels.cast(pa.int64())
    return labels, _get_dictionary_indices(dictionary_array)


def factorize_high_cardinality(column: pa.ChunkedArray) -> tuple[pa.Array, Codes] | None:
    """Factorize a column of many distinct strings, or return None if Arrow would be faster."""
    max_arrow_strings = get_config().max_arrow_only_strings
    if len(column) <= max_arrow_strings or column.null_count:
        return None
    distinct_sample = take_sorted_rows(
        column, np.linspace(0, len(column) - 1, _CARDINALITY_SAMPLE_SIZE, dtype=np.intp)
    ).unique()
    duplicate_count = _CARDINALITY_SAMPLE_SIZE - len(distinct_sample)
    if duplicate_count > _estimate_sample_duplicates(max_arrow_strings):
        return None
    column = column.cast(STRING_DTYPE)
    strings = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pack_strings(distinct_sample) is not None and (keys := pack_strings(strings)) is not None:
        distinct_keys, codes = _sort_labels(*_factorize_column(pa.chunked_array([keys])))
        row_indices = np.empty(len(distinct_keys), np.int64)
        row_indices[codes] = np.arange(len(codes))
        return strings.take(row_indices), codes
    max_duplicates = _estimate_sample_duplicates(MIN_PARTITIONED_STRINGS)
    if len(strings) > MIN_PARTITIONED_STRINGS and duplicate_count <= max_duplicates:
        return factorize_partitioned(strings)
    return None


def _estimate_sample_duplicates(cardinality: int) -> float:
    """Estimate the duplicates in a sample of s rows from n labels as s² / 2n (birthday problem)."""
    return _CARDINALITY_SAMPLE_SIZE**2 / (2 * cardinality)


def _get_dictionary_indices(dictionary_array: pa.DictionaryArray) -> Codes:
    if (indices := dictionary_array.indices).type != pa.int32():
        indices = indices.cast(pa.int32())
    codes: Codes = (indices.fill_null(-1) if indices.null_count else indices).to_numpy()
    return codes


def _sort_labels(labels: pa.Array, codes: Codes) -> tuple[pa.Array, Codes]:
    """Sort `labels` and remap `codes`, so that columns with equal labels share one domain."""
    if (order := argsort_if_unsorted(labels)) is None:
        return labels, codes
    return labels.take(order), remap_codes(codes, invert_permutation(order))


def _build_encoded_column(
    labels: pa.Array,
    codes: Codes,
    objects: pd.Index[Any] | None = None,
    *,
    ordering: Ordering = Ordering.ASCENDING,
) -> EncodedColumn:
    """Intern the domain of `labels`. The code -1, if it occurs, becomes a final missing label."""
    if len(codes) and codes.min() < 0:
        codes = np.where(codes < 0, np.int32(len(labels)), codes)
        labels = pa.concat_arrays([labels, pa.nulls(1, labels.type)])
    return EncodedColumn(intern_domain(labels, objects, ordering), codes)


def _encode_categorical(column: pa.ChunkedArray) -> EncodedColumn:
    """Encode the chunks' dictionaries together, and translate each chunk's indices."""
    runs: list[list[pa.DictionaryArray]] = []  # consecutive chunks that share a dictionary
    for chunk in column.chunks:
        if not (runs and chunk.dictionary.equals(runs[-1][0].dictionary)):
            runs.append([])
        runs[-1].append(chunk)
    dictionaries = [chunks[0].dictionary for chunks in runs]
    categories = _to_hashable(pa.chunked_array(dictionaries, column.type.value_type))
    labels, category_codes = _factorize_column(categories)
    if ordered := column.type.ordered:
        listed_codes = category_codes[category_codes >= 0]
        order = np.unique(listed_codes, return_index=True)[1].argsort()
        labels, category_codes = (
            labels.take(order),
            remap_codes(category_codes, invert_permutation(order)),
        )
    else:
        labels, category_codes = _sort_labels(labels, category_codes)
    codes, row = np.empty(len(column), np.int32), 0
    code_maps = np.split(category_codes, np.cumsum([*map(len, dictionaries)], dtype=np.intp))
    for chunks, code_map in zip(runs, code_maps, strict=False):
        lookup = np.append(code_map, np.int32(-1))
        for part in (chunk[block] for chunk in chunks for block in iter_blocks(len(chunk))):
            indices = _get_dictionary_indices(part)
            lookup.take(indices, out=codes[row : (row := row + len(part))], mode="wrap")
    if not ordered:
        # Filtering a DataFrame leaves its categories, which would reveal the removed rows.
        used_codes, codes = compact_codes(codes)
        labels = labels if len(used_codes) == len(labels) else labels.take(used_codes)
    return _build_encoded_column(
        labels, codes, ordering=Ordering.CATEGORICAL if ordered else Ordering.ASCENDING
    )


def _encode_objects(column: pd.Series[Any]) -> EncodedColumn:
    """Encode values that Arrow cannot represent: intervals, periods and mixed types."""
    ordered = False
    codes: Codes
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes = np.array(column.cat.codes, np.int32)
        objects = column.cat.categories
        if not (ordered := bool(column.cat.ordered)):
            used_codes, codes = compact_codes(codes)
            objects = objects.take(used_codes)
    elif column.dtype == object:
        # Python's equality would merge True with 1, and distinguish 7 from "7".
        codes, objects = np.arange(len(column), dtype=np.int32), pd.Index(column, dtype=object)
    else:
        indices, objects = pd.factorize(column, sort=True)
        codes = indices.astype(np.int32)
    object_strings = [to_canonical_string(label) for label in objects]
    first_index: dict[CanonicalString, int] = {}
    for index, text in enumerate(object_strings):
        first_index.setdefault(text, index)
    first_index.pop(None, None)
    strings = list(first_index)
    if objects.dtype == object and not ordered:
        strings.sort(key=lambda text: _get_mixed_sort_key(objects[first_index[text]], text))
        labels = objects[[*first_index.values()]]
        if all(isinstance(label, _TEMPORAL_CLASSES | pd.Interval) for label in labels):
            with suppress(TypeError):  # Naive and zoned values are not comparable.
                strings = sorted(strings, key=lambda text: objects[first_index[text]])
    code_by_string = {text: i for i, text in enumerate(strings)}
    codes = remap_codes(
        codes, np.array([code_by_string.get(text, -1) for text in object_strings], np.int32)
    )
    return _build_encoded_column(
        pa.array(strings, STRING_DTYPE),
        codes,
        objects.take([first_index[text] for text in strings]),
        ordering=Ordering.CATEGORICAL if ordered else Ordering.ASCENDING,
    )


def _get_mixed_sort_key(label: object, text: CanonicalString) -> tuple[bool, Any]:
    return (False, label) if isinstance(label, Real) else (True, text)
