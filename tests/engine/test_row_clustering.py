"""Ordering a table by its join key changes no result."""

import random
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.engine import row_clustering
from tests.oracle_checks import check_queries, check_verdict_and_value


@pytest.fixture
def sort_spy(monkeypatch):
    set_config(min_clustered_keys=1, parallel_result_rows=0, min_threaded_rows=1)
    set_config(forced_strategy="sql")
    spy = Mock(wraps=row_clustering._sort_by_code_range)
    monkeypatch.setattr(row_clustering, "_sort_by_code_range", spy)
    return spy


def test_clustered_models_match_oracle(sort_spy):
    rng = random.Random(0)
    for _ in range(10):
        check_verdict_and_value(rc, rng, 3)
        check_queries(rc, rng, 3)
    assert sort_spy.called


def test_key_that_exceeds_the_sort_key_keeps_all_rows(sort_spy):
    keys = np.random.default_rng(0).permutation(200_000)
    f, g = (rc.distribution(pd.DataFrame({"k": keys, v: keys % 7, "p": keys + 1})) for v in "ab")
    joint = (f >> g).to_pandas(sort=True)
    assert sort_spy.called
    assert joint["k"].tolist() == list(range(200_000))
    assert (joint["b"] == joint["k"] % 7).all()
    np.testing.assert_allclose(joint["p"], (joint["k"] + 1) / (keys + 1).sum())
