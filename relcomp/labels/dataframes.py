"""Assembly of decoded columns into a DataFrame.

The constructor of `DataFrame` takes longer than a query on a small network, and pandas' interface
for libraries takes a tenth of that time.
"""

import importlib
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.lazy_imports import pd

MAX_CACHED_LAYOUTS = 2_048


def build_dataframe(names: tuple[str, ...], columns: Sequence[Any]) -> pd.DataFrame:
    """Return a DataFrame that takes ownership of one or more `columns` from `decode_to_pandas`."""
    column_index, placements = _build_column_layout(names)
    blocks = []
    for column, placement in zip(columns, placements, strict=True):
        if isinstance(dtype := column.dtype, np.dtype) and dtype.kind in "biuf":
            blocks.append((np.asarray(getattr(column, "array", column))[None], placement))
        elif hasattr(column, "categories"):
            blocks.append((column, placement))
        else:
            return pd.DataFrame(dict(zip(names, columns, strict=True)), copy=False)
    # Views of one RangeIndex would share, and retain, the writable array that it caches.
    row_index = pd.RangeIndex.from_range(range(len(columns[0])))
    frame: pd.DataFrame = _get_block_constructor()(blocks, row_index, column_index.view())
    return frame


@lru_cache(1)
def _get_block_constructor() -> Any:
    # pandas-stubs lacks this public module.
    return importlib.import_module("pandas.api.internals").create_dataframe_from_blocks


@lru_cache(MAX_CACHED_LAYOUTS)
def _build_column_layout(names: tuple[str, ...]) -> tuple[Any, list[Any]]:
    """Return the index of `names`, and the placement of each column's block."""
    index = build_string_index(pa.array(names, pa.large_string()))
    return index, [np.array([position]) for position in range(len(names))]


def build_string_index(strings: pa.Array) -> pd.Index[Any]:
    """Return large `strings` as an index of dtype `str`. Inferring it takes 4 times as long."""
    values = pd.arrays.ArrowStringArray(strings, dtype=pd.StringDtype("pyarrow", np.nan))  # type: ignore[call-arg]
    return pd.Index(values, copy=False)
