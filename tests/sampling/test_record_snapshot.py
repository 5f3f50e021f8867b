"""The records that a call returns are those at the time of the call."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import relcomp as rc


@pytest.mark.parametrize("create_table", [pa.table, pl.DataFrame, pd.DataFrame])
def test_imputed_records_ignore_later_changes(create_table):
    incomes = np.array([1.5, 2.5])
    f = rc.distribution(pd.DataFrame({"a": ["x"], "b": ["y"], "p": 1}))
    imputed = f.impute(create_table({"a": ["x", "x"], "income": incomes}), "b", seed=0)
    incomes[:] = 0
    assert imputed.to_pandas()["income"].tolist() == [1.5, 2.5]
