"""Converts the replicate weights of a model's tables to and from stored chunks of bytes.

The manifest has each table's scalars, and the names of its arrays in one NumPy archive. The archive
is split into chunks, since a database limits the size of a value.
"""

import io
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.labels.domain import iter_blocks
from relcomp.uncertainty.replicate_weights import (
    DenseReplicateWeights,
    ReplicateWeights,
    ResampledWeights,
    SampleRecords,
)
from relcomp.uncertainty.resampling import Bootstrap, Jackknife
from relcomp.uncertainty.schemes import ReplicateScheme, SurveyIdentity

CHUNK_BYTES = 1 << 22
_RESAMPLERS = {"jackknife": Jackknife, "bootstrap": Bootstrap}


def pack_replicates(tables: Sequence[ReplicateWeights]) -> tuple[list[dict[str, Any]], pa.Table]:
    """Return an entry of the manifest for each table, and the rows (`chunk`, `bytes`)."""
    arrays: dict[str, Any] = {}

    def add_array(array: Any) -> str | None:
        if array is None:
            return None
        arrays[name := f"array{len(arrays)}"] = array
        return name

    entries = []
    for table in tables:
        entry = {
            "identity": asdict(table.scheme.identity),
            "degrees_of_freedom": table.scheme.degrees_of_freedom,
            "is_jackknife": table.scheme.is_jackknife,
            "coefficients": add_array(table.scheme.coefficients),
            "codes": list(map(add_array, table.codes)),
            "main_weights": add_array(table.main_weights),
            "records": table.records and list(map(add_array, table.records)),
        }
        if isinstance(table, ResampledWeights):
            entry["method"] = "jackknife" if isinstance(table.resampler, Jackknife) else "bootstrap"
            entry["resampler"] = {k: add_array(v) for k, v in vars(table.resampler).items()}
            entry["units"] = add_array(table.units)
        else:
            entry["weights"] = add_array(table.fetch_batch(slice(None)))
        entries.append(entry)
    np.savez(archive := io.BytesIO(), allow_pickle=False, **arrays)
    data = archive.getbuffer()
    chunks = [data[block] for block in iter_blocks(len(data), CHUNK_BYTES)]
    rows = {"chunk": np.arange(len(chunks)), "bytes": pa.array(chunks, pa.large_binary())}
    return entries, pa.table(rows)


def unpack_replicates(entries: Sequence[dict[str, Any]], rows: pa.Table) -> list[ReplicateWeights]:
    """Invert `pack_replicates`. `rows` may be in any order."""
    data = b"".join(rows["bytes"][i].as_buffer() for i in np.argsort(rows["chunk"].to_numpy()))
    with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
        return [_unpack_table(entry, arrays) for entry in entries]


def _unpack_table(entry: dict[str, Any], arrays: Any) -> ReplicateWeights:
    identity, records = SurveyIdentity(**entry["identity"]), entry["records"]
    common: dict[str, Any] = {
        "scheme": ReplicateScheme(
            arrays[entry["coefficients"]],
            entry["degrees_of_freedom"],
            identity,
            entry["is_jackknife"],
        ),
        "codes": tuple(arrays[name] for name in entry["codes"]),
        "main_weights": arrays[entry["main_weights"]],
        "records": records and SampleRecords(*(name and arrays[name] for name in records)),
    }
    if "weights" in entry:
        return DenseReplicateWeights(**common, weights=arrays[entry["weights"]])
    fields = {field: arrays[name] for field, name in entry["resampler"].items()}
    resampler = _RESAMPLERS[entry["method"]](**fields)
    return ResampledWeights(**common, resampler=resampler, units=arrays[entry["units"]])
