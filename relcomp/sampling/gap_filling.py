"""Replacement of the missing values in a user's column by labels, in the column's own type."""

from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError, format_list
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import (
    Column,
    Indices,
    Mask,
    combine_chunks,
    decode_dictionary,
    is_dictionary,
    to_mask,
)
from relcomp.labels.domain import Domain, to_canonical_strings
from relcomp.labels.encoding import EncodedColumn
from relcomp.lazy_imports import is_series, pd


def find_gaps(column: Column) -> Mask:
    """Return the mask of the rows that are null or NaN."""
    if is_series(column):
        return np.asarray(column.isna(), bool)
    if is_dictionary(column):
        # Arrow cannot decode a dictionary of an extension type.
        chunks = [c.dictionary.is_null(nan_is_null=True).take(c.indices) for c in column.chunks]
        return to_mask(pa.chunked_array(chunks, pa.bool_()).fill_null(True))
    return to_mask(column.is_null(nan_is_null=True))


def fill_column(
    column: Column, rows: Indices, draws: EncodedColumn, description: str, *, is_typed: bool
) -> Column:
    """Return `column` with `draws` at `rows`. Every label of `draws` must occur, and not be null.

    A column that has only gaps may take the type of the labels. If the source declares no type
    (`is_typed` is false), a column that cannot hold the labels becomes text.

    Raises:
        InputError: The column's type cannot represent a label. The message has `description`.
    """
    domain, codes = draws
    if is_series(column):
        labels = _match_objects(column, domain, description)
        return replace_series_rows(column, rows, labels.take(codes))
    is_empty = bool(find_gaps(column).all())
    dtype = column.type.value_type if is_dictionary(column) else column.type
    values = _cast_labels(domain, dtype) if is_typed or not is_empty else None
    if values is None:
        if is_empty:
            column, values = pa.chunked_array([pa.nulls(len(column), domain.dtype)]), domain.labels
        elif is_typed:
            raise _build_type_error(description, dtype, domain)
        else:
            column, values = _format_cells(column), domain.canonical_strings.cast(pa.string())
    indices = _build_take_indices(len(column), rows, codes)
    if not is_dictionary(column):
        return pa.chunked_array([*column.chunks, values]).take(indices)
    categorical = combine_chunks(column)
    new_values = values.filter(pc.invert(pc.is_in(values, categorical.dictionary)))
    if column.type.ordered and len(new_values):
        raise _build_order_error(description, new_values.to_pylist())
    categories = pa.concat_arrays([categorical.dictionary, new_values])
    index_type = column.type.index_type
    if len(categories) > np.iinfo(index_type.to_pandas_dtype()).max:
        index_type = pa.int32()
    parts = (categorical.indices, pc.index_in(values, categories))
    filled = pa.concat_arrays([part.cast(index_type) for part in parts]).take(indices)
    return pa.chunked_array(
        [pa.DictionaryArray.from_arrays(filled, categories, ordered=column.type.ordered)]
    )


def replace_series_rows(
    series: pd.Series[Any], rows: Indices, values: pd.Series[Any]
) -> pd.Series[Any]:
    """Return `series` with `values` at `rows`. A categorical gains the categories that it lacks."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        distinct_values = pd.Index(values.drop_duplicates().tolist())
        is_new = ~distinct_values.astype(object).isin(series.cat.categories.astype(object))
        if is_new.any():
            series = series.cat.add_categories(distinct_values[is_new])
        if isinstance(values.dtype, pd.CategoricalDtype):
            values = values.cat.set_categories(series.cat.categories)
    # Some extension arrays cannot be assigned to.
    combined = pd.concat([series, values.astype(series.dtype)], ignore_index=True)
    indices = _build_take_indices(len(series), rows, np.arange(len(rows)))
    return combined.take(indices).set_axis(series.index)


def _build_take_indices(row_count: int, rows: Indices, value_indices: Any) -> Indices:
    """Return indices into a column followed by values, which select those values at `rows`."""
    indices = np.arange(row_count)
    indices[rows] = value_indices
    indices[rows] += row_count
    return indices


def _cast_labels(domain: Domain, dtype: pa.DataType) -> pa.Array | None:
    """Return the labels of `domain` as `dtype`, or None if one would become another label."""
    for labels in (domain.labels, domain.canonical_strings):
        with suppress(pa.ArrowException):
            values = labels.cast(dtype)
            if to_canonical_strings(values).equals(domain.canonical_strings):
                return values
    return None


def _format_cells(column: pa.ChunkedArray) -> pa.ChunkedArray:
    strings = to_canonical_strings(combine_chunks(decode_dictionary(column)))
    return pa.chunked_array([strings.cast(pa.string())])


def _match_objects(series: pd.Series[Any], domain: Domain, description: str) -> pd.Series[Any]:
    """Return the labels of `domain`, each as the equal value of `series` if there is one."""
    dtype = series.dtype
    is_categorical = isinstance(dtype, pd.CategoricalDtype)
    known_values = series.cat.categories if is_categorical else series.dropna()
    value_by_string = {to_canonical_string(value): value for value in known_values}
    labels = domain.get_labels(0, domain.size)
    new_labels = [label for label in labels if to_canonical_string(label) not in value_by_string]
    if is_categorical and series.cat.ordered and new_labels:
        raise _build_order_error(description, new_labels)
    values = pd.Series(
        [value_by_string.get(to_canonical_string(label), label) for label in labels], dtype=object
    )
    if is_categorical:
        return values
    with suppress(TypeError, ValueError):
        values = values.astype(dtype)
        if list(map(to_canonical_string, values)) == domain.canonical_strings.to_pylist():
            return values
    raise _build_type_error(description, dtype, domain)


def _build_type_error(description: str, dtype: object, domain: Domain) -> InputError:
    return InputError(
        f"{description} has the type {dtype}, which cannot represent all of the drawn labels "
        f"{format_list(domain.get_labels(0, domain.size))}.",
        "Convert the column to the type of the variable's labels, or to strings.",
    )


def _build_order_error(description: str, labels: list[Any]) -> InputError:
    return InputError(
        f"{description} is an ordered categorical that lacks the drawn labels "
        f"{format_list(labels)}.",
        "Add them to its categories, at their positions in the order.",
    )
