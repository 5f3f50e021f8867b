"""Serialises a domain as an Arrow IPC stream of its labels.

Labels that Arrow cannot represent are JSON in the schema's metadata. Nothing is pickled, so loading
a file never executes code from it.
"""

import datetime as dt
import json
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from functools import cache
from typing import Any, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa

from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.domain import Domain, Ordering, argsort_if_unsorted, intern_domain
from relcomp.lazy_imports import pd


def serialize_domain(domain: Domain) -> bytes:
    metadata: dict[str, Any] = {
        "ordered": domain.ordering is Ordering.CATEGORICAL,
        "declared": domain.ordering is Ordering.DECLARED,
    }
    if domain.objects is not None:
        metadata |= {
            "dtype": str(domain.objects.dtype),
            "objects": _serialize_labels(domain.objects),
        }
    table = pa.table({"label": domain.labels}, metadata={"relcomp": json.dumps(metadata)})
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_stream(sink, table.schema, options=options) as stream:
        stream.write_table(table)
    return bytes(sink.getvalue())


def deserialize_domain(data: bytes) -> Domain:
    table = pa.ipc.open_stream(data).read_all()
    table.validate(full=not pa.types.is_time(table["label"].type))  # Arrow rejects 24:00.
    metadata = json.loads(table.schema.metadata[b"relcomp"])
    objects = None
    if "objects" in metadata:
        objects = pd.Index(
            _deserialize_labels(metadata["objects"]), metadata["dtype"], tupleize_cols=False
        )
    labels, ordered = table["label"].combine_chunks(), metadata["ordered"]
    if "declared" not in metadata:
        # Early files lack this key. In them, only a network's declared states are unsorted.
        metadata["declared"] = (
            objects is None and not ordered and argsort_if_unsorted(labels) is not None
        )
    ordering = Ordering.DECLARED if metadata["declared"] else Ordering.ASCENDING
    return intern_domain(labels, objects, Ordering.CATEGORICAL if ordered else ordering)


class _LabelCodec(NamedTuple):
    """Converts labels of the class `label_type` to and from JSON values."""

    label_type: type
    serialize: Callable[[Any], Any]
    deserialize: Callable[[Any], object]


def _serialize_labels(labels: Any) -> list[tuple[str, Any]]:
    return [_serialize_label(label) for label in labels]


def _serialize_label(label: object) -> tuple[str, Any]:
    for name, codec in _get_label_codecs().items():
        if isinstance(label, codec.label_type):
            return name, codec.serialize(label)
    # Only pickle could restore a user-defined class. Its canonical string is an equal label.
    return "plain", to_canonical_string(label)


def _deserialize_labels(entries: list[tuple[str, Any]]) -> list[Any]:
    return [_get_label_codecs()[name].deserialize(value) for name, value in entries]


def _serialize_timestamp(timestamp: dt.datetime) -> tuple[str, str | None]:
    return timestamp.isoformat(), getattr(timestamp.tzinfo, "key", None)


def _deserialize_timestamp(value: tuple[str, str | None]) -> pd.Timestamp:
    text, zone = value
    return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)


def _deserialize_interval(value: tuple[list[tuple[str, Any]], Any]) -> object:
    left, right = _deserialize_labels(value[0])
    return pd.Interval(left, right, value[1])


@cache
def _get_label_codecs() -> dict[str, _LabelCodec]:
    # The keys are part of the stored format. A subclass must precede its base class.
    return {
        "numpy": _LabelCodec(
            np.generic,
            lambda x: (x.dtype.str, x.tobytes().hex()),
            lambda v: np.frombuffer(bytes.fromhex(v[1]), v[0])[0] if v[1] else "",
        ),
        "plain": _LabelCodec(str, str.__str__, lambda v: v),
        "bool": _LabelCodec(bool, bool, bool),
        "int": _LabelCodec(int, int, int),
        "float": _LabelCodec(float, float.hex, float.fromhex),
        "complex": _LabelCodec(complex, str, complex),
        "decimal": _LabelCodec(Decimal, str, Decimal),
        "fraction": _LabelCodec(Fraction, str, Fraction),
        "bytes": _LabelCodec(bytes, bytes.hex, bytes.fromhex),
        "uuid": _LabelCodec(UUID, str, UUID),
        "timestamp": _LabelCodec(pd.Timestamp, _serialize_timestamp, _deserialize_timestamp),
        "datetime": _LabelCodec(
            dt.datetime, _serialize_timestamp, lambda v: _deserialize_timestamp(v).to_pydatetime()
        ),
        "date": _LabelCodec(dt.date, str, dt.date.fromisoformat),
        "time": _LabelCodec(dt.time, str, dt.time.fromisoformat),
        "duration": _LabelCodec(pd.Timedelta, str, pd.Timedelta),
        "timedelta": _LabelCodec(
            dt.timedelta, lambda x: (x.days, x.seconds, x.microseconds), lambda v: dt.timedelta(*v)
        ),
        "period": _LabelCodec(
            pd.Period,
            lambda x: (x.ordinal, x.freqstr),
            lambda v: pd.Period(ordinal=v[0], freq=v[1]),
        ),
        "interval": _LabelCodec(
            pd.Interval,
            lambda x: (_serialize_labels([x.left, x.right]), x.closed),
            _deserialize_interval,
        ),
        "tuple": _LabelCodec(tuple, _serialize_labels, lambda v: tuple(_deserialize_labels(v))),
    }
