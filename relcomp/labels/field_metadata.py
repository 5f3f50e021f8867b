"""Metadata of an Arrow field that restores what Arrow or Parquet would lose of its labels.

Labels without an Arrow type, such as periods, are stored as their canonical strings, which every
program can read. A type tag then tells relcomp how to parse them. Parquet retains the order of a
dictionary only if it is text, so the levels of another ordered categorical are metadata too.
"""

import base64
import datetime as dt
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from typing import Any
from uuid import UUID

import pyarrow as pa

from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import (
    Column,
    build_object_column,
    combine_chunks,
    decode_dictionary,
    is_text,
)
from relcomp.labels.level_order import to_ordered_array, unify_levels
from relcomp.lazy_imports import pd

_TYPE_KEY = b"relcomp.type"
_LEVELS_KEY = b"relcomp.levels"


def _parse_time(text: str) -> dt.time:
    if text.startswith("24"):  # Python would return the start of the day.
        raise ValueError(text)
    return dt.time.fromisoformat(text)


def _parse_numeric_interval(text: str) -> object:
    left, right = (int(x) if x.lstrip("-").isdigit() else float(x) for x in text[1:-1].split(", "))
    closed: Any = {"[]": "both", "[)": "left", "(]": "right"}.get(text[0] + text[-1], "neither")
    return pd.Interval(left, right, closed)


# A type tag is one of these class names, or a pandas dtype of periods or intervals.
_PARSERS: dict[str, Callable[[str], object]] = {
    "int": int,
    "complex": complex,
    # `Fraction(text)` would expand an exponent of any size.
    "Fraction": lambda text: Fraction(*map(int, text.split("/"))),
    "UUID": UUID,
    "time": _parse_time,
    "datetime": dt.datetime.fromisoformat,
    "timedelta": lambda text: pd.Timedelta(text).to_pytimedelta(),
    "Timestamp": lambda text: pd.Timestamp(text),
    "Timedelta": lambda text: pd.Timedelta(text),
    "Interval": _parse_numeric_interval,
}


def has_label_metadata(field: pa.Field) -> bool:
    return not {_TYPE_KEY, _LEVELS_KEY}.isdisjoint(field.metadata or ())


def add_type_tag(field: pa.Field, tag: str | None) -> pa.Field:
    return _add_metadata(field, _TYPE_KEY, tag.encode()) if tag else field


def add_levels(field: pa.Field, levels: pa.Array) -> pa.Field:
    """Return `field` with the `levels` of its ordered categorical, unless they are text."""
    if is_text(levels.type):
        return field
    batch, sink = pa.record_batch([levels], ["level"]), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return _add_metadata(field, _LEVELS_KEY, base64.b64encode(sink.getvalue()))


def _add_metadata(field: pa.Field, key: bytes, value: bytes) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), key: value})


def infer_type_tag(objects: pd.Index[Any] | None) -> str | None:
    """Return the tag for a domain's `objects`, or None if their types are mixed or unknown."""
    if objects is None:
        return None
    if isinstance(dtype := objects.infer_objects().dtype, pd.PeriodDtype | pd.IntervalDtype):
        return str(dtype)
    class_names = {cls.__name__ for cls in set(map(type, objects))}
    return next((tag for tag in _PARSERS if class_names == {tag}), None)


def restore_labels(field: pa.Field, column: pa.ChunkedArray) -> Column:
    """Apply the metadata of `field`, unless another program has changed the values since."""
    metadata = field.metadata or {}
    with suppress(pa.ArrowException, ValueError, TypeError, ArithmeticError, NotImplementedError):
        if _TYPE_KEY in metadata:
            return _parse_column(column, metadata[_TYPE_KEY].decode())
        if _LEVELS_KEY in metadata:
            batch = pa.ipc.open_stream(base64.b64decode(metadata[_LEVELS_KEY])).read_next_batch()
            batch.validate(full=not pa.types.is_time(batch[0].type))  # Arrow rejects 24:00.
            values = combine_chunks(decode_dictionary(column)).cast(batch[0].type)
            if (ordered := to_ordered_array(values, batch[0])).null_count == values.null_count:
                return pa.chunked_array([ordered])
    return column


def _parse_column(column: pa.ChunkedArray, tag: str) -> Column:
    is_ordered = pa.types.is_dictionary(column.type) and column.type.ordered
    if tag == "int" and is_text(column.type):
        with suppress(pa.ArrowInvalid):
            if (integers := column.cast(pa.int64())).cast(column.type).equals(column):
                return integers
    encoded = unify_levels(column) if is_ordered else column.dictionary_encode()
    if encoded is None or not is_text(encoded.type.value_type):
        return column
    array = combine_chunks(encoded)
    objects = _parse_strings(strings := array.dictionary.to_pylist(), tag)
    # A parser would merge other spellings. DuckDB writes a time's offset without its minutes.
    is_unchanged = tag == "time" or [*map(to_canonical_string, objects)] == strings
    return build_object_column(array, objects) if is_unchanged else column


def _parse_strings(strings: list[str], tag: str) -> pd.Index[Any]:
    if parse := _PARSERS.get(tag):
        return pd.Index(list(map(parse, strings)), dtype=object)
    dtype: Any = pd.api.types.pandas_dtype(tag)
    if not isinstance(dtype, pd.IntervalDtype):
        return pd.PeriodIndex(strings, dtype=dtype)
    endpoints = [endpoint for text in strings for endpoint in text[1:-1].split(", ")]
    subtype: Any = dtype.subtype
    values = pd.Index(endpoints, dtype=object).astype(subtype)
    return pd.IntervalIndex.from_arrays(values[::2], values[1::2], dtype.closed)
