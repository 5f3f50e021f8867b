import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from relcomp.lazy_imports import LazyModule, is_dataframe, is_list_like, is_series


def test_lazy_module_imports_on_first_attribute_access(monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    calls = []
    module = LazyModule("colorsys", [lambda: calls.append("colorsys" in sys.modules)])
    assert not hasattr(module, "__wrapped__")
    assert "colorsys" not in sys.modules
    assert module.rgb_to_hsv is module.rgb_to_hsv is sys.modules["colorsys"].rgb_to_hsv
    assert calls == [True]


@pytest.mark.parametrize(
    "value",
    [
        *["ab", b"ab", None, 1, list, (), [1], {1}, {1: 2}, {1: 2}.keys(), range(2), iter([])],
        *[np.array(1), np.array([1]), np.str_("ab"), pa.array([1]), pd.Series([1]), pd.DataFrame()],
    ],
    ids=lambda value: type(value).__name__,
)
def test_type_checks_agree_with_pandas(value):
    assert is_series(value) == isinstance(value, pd.Series)
    assert is_dataframe(value) == isinstance(value, pd.DataFrame)
    for allow_sets in (True, False):
        expected = pd.api.types.is_list_like(value, allow_sets=allow_sets)
        assert is_list_like(value, allow_sets=allow_sets) == expected
