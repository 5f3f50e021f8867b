"""Lazy imports of modules, and type checks that do not import pandas.

Importing pandas or SciPy takes longer than a small job from files to a file, which needs neither.
`pd` and `sparse` import them on the first attribute access, since Python 3.14 has no `lazy import`.
`NamedTuple` and `dataclass` evaluate the annotations of their fields, even quoted ones in a
dataclass on Python 3.15, so refer to `pd` there through a `type` alias.
"""

import importlib
import sys
from collections.abc import Callable, Sequence, Set
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeIs

__all__ = [
    "LazyModule",
    "is_dataframe",
    "is_interval",
    "is_list_like",
    "is_pandas_instance",
    "is_pandas_na",
    "is_series",
    "pandas_import_hooks",
    "pd",
    "sparse",
    "special",
]


# Called once `pd` has imported pandas. Only the command adds a hook.
pandas_import_hooks: list[Callable[[], None]] = []


class LazyModule:
    """A proxy that imports a module on the first attribute access, and then calls `hooks`.

    Unlike `importlib.util.LazyLoader`, it is not in `sys.modules`, so other code is unaffected.
    """

    def __init__(self, name: str, hooks: Sequence[Callable[[], None]] = ()) -> None:
        self.__name = name
        self.__hooks = hooks
        self.__module: ModuleType | None = None

    def __getattr__(self, name: str) -> Any:
        if self.__module is None:
            # Tools such as doctest and pytest probe every global for special attributes.
            if name.startswith("__"):
                raise AttributeError(name)
            module = importlib.import_module(self.__name)
            for hook in self.__hooks:
                hook()
            self.__module = module
        return getattr(self.__module, name)


if TYPE_CHECKING:
    import pandas as pd
    from scipy import sparse, special
else:
    pd = LazyModule("pandas", pandas_import_hooks)
    sparse = LazyModule("scipy.sparse")
    special = LazyModule("scipy.special")


def is_pandas_instance(value: object, class_name: str) -> bool:
    """Test for an instance of a pandas class. None can exist before pandas is imported."""
    return "pandas" in sys.modules and isinstance(value, getattr(pd, class_name))


def is_series(value: object) -> TypeIs[pd.Series[Any]]:
    return is_pandas_instance(value, "Series")


def is_dataframe(value: object) -> TypeIs[pd.DataFrame]:
    return is_pandas_instance(value, "DataFrame")


def is_interval(value: object) -> TypeIs[pd.Interval[Any]]:
    return is_pandas_instance(value, "Interval")


def is_pandas_na(value: object) -> bool:
    return "pandas" in sys.modules and value is pd.NA


def is_list_like(value: object, *, allow_sets: bool = True) -> bool:
    """Test for an iterable other than a string, as `pandas.api.types.is_list_like` does."""
    return (
        getattr(value, "__iter__", None) is not None
        and not isinstance(value, str | bytes | type)
        and getattr(value, "ndim", None) != 0
        and (allow_sets or not isinstance(value, Set))
    )
