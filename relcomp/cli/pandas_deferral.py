"""Stop pyarrow from importing pandas in the command's process, until something needs it.

pyarrow imports pandas to check the argument types of `array`, `scalar` and `table`, and in
`ChunkedArray.to_numpy`. It tries only once, so it is enough that the first attempt fails. pandas
stays importable, and pyarrow detects it again when it is told to produce a pandas object.

One effect is permanent: `pa.array` does not recognise `pd.NA`, `pd.NaT` or the nanoseconds of a
`pd.Timestamp` among Python objects. No file yields those, but a library user's DataFrame can, so
this module is only for the command.
"""

import sys
from functools import cache
from importlib.machinery import ModuleSpec
from typing import Any

import pyarrow as pa

from relcomp import lazy_imports


class _PandasBlocker:
    """An import finder that fails for pandas."""

    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)
        return None


class _OnDemandPandasApi:
    """Wraps the adapter that pyarrow's scalars ask whether they can return pandas scalars.

    Without pandas, `as_py` raises for a timestamp or duration that has nanoseconds.
    """

    def __init__(self, adapter: Any) -> None:
        self._adapter = adapter

    def __getattr__(self, name: str) -> Any:
        if name == "have_pandas":
            _enable_pandas_in_arrow()
        return getattr(self._adapter, name)


def defer_pandas_import() -> None:
    """Make pyarrow behave as if pandas were not installed, until relcomp or pyarrow needs it."""
    sys.meta_path.insert(0, _PandasBlocker)
    try:
        pa.chunked_array([[0]]).to_numpy()
    finally:
        sys.meta_path.remove(_PandasBlocker)
    lazy_imports.pandas_import_hooks.append(_enable_pandas_in_arrow)
    pa.lib._pandas_api = _OnDemandPandasApi(pa.lib._pandas_api)


@cache
def _enable_pandas_in_arrow() -> None:
    pa.array([0]).to_pandas()
