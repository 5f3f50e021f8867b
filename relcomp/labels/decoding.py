"""Decode columns of codes into labels, for Arrow and for pandas.

A result is often shared with others, so its dictionaries hold only the labels of its rows. The
exception is a DataFrame, which retains all the levels of an ordered categorical or a network.
"""

import weakref
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.column_ops import combine_chunks
from relcomp.labels.dataframes import build_string_index
from relcomp.labels.domain import (
    MAX_DICT_LOOKUP_LABELS,
    STRING_DTYPE,
    Domain,
    Ordering,
    take_in_blocks,
)
from relcomp.labels.encoding import encode_column
from relcomp.labels.field_metadata import add_type_tag, infer_type_tag
from relcomp.labels.temporal_values import clip_to_python_range, to_python_values
from relcomp.lazy_imports import pd

type Integers = NDArray[np.signedinteger[Any]]

# Building a dtype takes longer than a small query, so each domain has an LRU cache of them.
_MAX_CACHED_DTYPES = 64
_dtype_caches: weakref.WeakKeyDictionary[Domain, Callable[[bytes | None], pd.CategoricalDtype]]
_dtype_caches = weakref.WeakKeyDictionary()


def decode_to_arrow(column: pa.ChunkedArray, domain: Domain | None) -> pa.ChunkedArray:
    if domain is None:
        return column
    if domain.ordering is not Ordering.CATEGORICAL:
        return domain.decode_column(column)
    used_codes, codes = compact_codes(_to_pandas_codes(column, domain))
    indices = pa.array(codes.astype(np.min_scalar_type(-domain.size), copy=False), mask=codes < 0)
    labels = domain.labels.take(used_codes)
    return pa.chunked_array([pa.DictionaryArray.from_arrays(indices, labels, ordered=True)])


def tag_label_types(table: pa.Table, domains: Iterable[Domain | None]) -> pa.Table:
    """Return decoded columns with the metadata that restores the types of their `domains`."""
    tags = [infer_type_tag(domain.objects) if domain else None for domain in domains]
    if not any(tags):
        return table
    fields = map(add_type_tag, table.schema, tags, strict=True)
    return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))


def convert_to_series(values: pa.Array | pa.ChunkedArray, **options: Any) -> pd.Series[Any]:
    """Return `values.to_pandas(**options)`, also for dates and times beyond Python's range."""
    dtype = values.type
    is_numpy_type = pa.types.is_duration(dtype) or (pa.types.is_timestamp(dtype) and not dtype.tz)
    if not is_numpy_type and clip_to_python_range(values)[1] is not None:
        return pd.Series(to_python_values(values), dtype=object)
    series: pd.Series[Any] = values.to_pandas(**options)
    return series


def decode_to_dictionary(column: pa.Array, domain: Domain) -> pa.DictionaryArray:
    """Return the labels of `column`, with a dictionary of only those that occur."""
    chunks = pa.chunked_array([column])
    if not domain.has_local_labels:
        return combine_chunks(domain.decode_column(chunks).dictionary_encode())
    used_codes, codes = compact_codes(_to_pandas_codes(chunks, domain))
    indices = pa.array(codes, mask=codes < 0 if column.null_count or domain.has_missing else None)
    labels = combine_chunks(domain.decode_column(pa.chunked_array([used_codes])))
    return pa.DictionaryArray.from_arrays(indices, labels, safe=False)


def decode_to_pandas(column: pa.ChunkedArray, domain: Domain | None) -> Any:
    """Return the labels of `column` as a writeable array for a DataFrame."""
    if domain is None:
        return _ensure_writeable(column.to_numpy())
    if not domain.has_local_labels:
        # The query returned labels instead of codes.
        domain, local_codes = encode_column(column)
        column = pa.chunked_array([local_codes])
    is_ordered = domain.ordering is Ordering.CATEGORICAL
    if domain.objects is None and not is_ordered and domain.dtype != STRING_DTYPE:
        is_nullable = domain.has_missing or column.null_count
        if pa.types.is_integer(domain.dtype) and not is_nullable:
            return take_in_blocks(domain.labels.to_numpy(), column.to_numpy())
        # Without a nullable type, pandas would convert integers with a missing label to floats.
        types_mapper = _get_nullable_dtype if is_nullable else None
        return convert_to_series(domain.labels.take(column), types_mapper=types_mapper).copy()
    codes = _to_pandas_codes(column, domain)
    if domain.objects is not None and domain.objects.dtype == object and not is_ordered:
        return pd.Series(np.append(domain.objects.to_numpy(), [None])[codes], dtype=object)
    used_codes, codes = (None, codes) if domain.has_explicit_order else compact_codes(codes)
    return pd.Categorical.from_codes(
        _ensure_writeable(codes), dtype=_get_categorical_dtype(domain, used_codes), validate=False
    )


def _get_nullable_dtype(dtype: pa.DataType) -> object:
    if pa.types.is_integer(dtype):
        return pd.api.types.pandas_dtype(str(dtype).replace("u", "U").replace("i", "I"))
    return pd.BooleanDtype() if pa.types.is_boolean(dtype) else None


def _ensure_writeable(values: NDArray[Any]) -> NDArray[Any]:
    return values if values.flags.writeable else values.copy()


def _to_pandas_codes(column: pa.ChunkedArray, domain: Domain) -> Integers:
    """Return the codes, with -1 for the missing label."""
    codes: Integers = (column.fill_null(-1) if column.null_count else column).to_numpy()
    return np.where(codes == domain.size - 1, -1, codes) if domain.has_missing else codes


def _get_categorical_dtype(domain: Domain, used_codes: Integers | None) -> pd.CategoricalDtype:
    """Return the dtype for the labels of `used_codes`, or for all labels if that is None."""
    if used_codes is not None and len(used_codes) == domain.size - domain.has_missing:
        used_codes = None
    if used_codes is not None and len(used_codes) > MAX_DICT_LOOKUP_LABELS:
        return _build_categorical_dtype(domain, used_codes)
    if (get_dtype := _dtype_caches.get(domain)) is None:
        # A strong reference from the cache would keep its key alive.
        get_dtype = _dtype_caches[domain] = _create_dtype_cache(weakref.proxy(domain))
    return get_dtype(None if used_codes is None else used_codes.astype(np.int32).tobytes())


def _create_dtype_cache(domain: Domain) -> Callable[[bytes | None], pd.CategoricalDtype]:
    @lru_cache(_MAX_CACHED_DTYPES)
    def get_dtype(code_bytes: bytes | None) -> pd.CategoricalDtype:
        used_codes = None if code_bytes is None else np.frombuffer(code_bytes, np.int32)
        return _build_categorical_dtype(domain, used_codes)

    return get_dtype


def _build_categorical_dtype(domain: Domain, used_codes: Integers | None) -> pd.CategoricalDtype:
    if domain.objects is not None:
        labels = domain.objects if used_codes is None else domain.objects.take(used_codes)
    else:
        present = domain.labels[: domain.size - domain.has_missing]
        arrow_labels = present if used_codes is None else present.take(used_codes)
        labels = (
            build_string_index(arrow_labels)
            if arrow_labels.type == STRING_DTYPE
            else pd.Index(convert_to_series(arrow_labels, deduplicate_objects=False))
        )
    if domain.ordering is Ordering.CATEGORICAL:
        return pd.CategoricalDtype(labels, ordered=True)
    return pd.Categorical.from_codes(
        [], dtype=_define_unchecked_dtype()(labels), validate=False
    ).dtype


@cache
def _define_unchecked_dtype() -> Callable[[pd.Index[Any]], pd.CategoricalDtype]:
    class UncheckedCategoricalDtype(pd.CategoricalDtype):
        """Categories known to be distinct. As `ordered` is None, pandas copies the dtype.

        The base constructor would box each label to check uniqueness: 60 ms for a million labels.
        """

        def __init__(self, labels: pd.Index[Any]) -> None:
            super().__init__(ordered=None)
            self.labels = labels

        @property
        def categories(self) -> pd.Index[Any]:
            return self.labels

    return UncheckedCategoricalDtype
