"""Sums that are split by ranges of a clustered key, compared with the same sums in one join."""

import logging

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config
from tests.random_models import to_row_dict

ORDER_COUNT = 500
SPLIT_QUERIES = {
    "marginal": lambda f: f.marginal("priority", "mode", "brand"),
    "evidence": lambda f: f.given(mode=[0, 2], priority=1).marginal("brand"),
    "range": lambda f: f.given(part=rc.between(3, 12)).marginal("priority", "brand"),
}
UNSPLIT_QUERIES = {
    "key in the result": lambda f: f.marginal("order", "brand"),
    "evidence on the key": lambda f: f.given(order=rc.between(90, 700)).marginal("brand"),
}


@pytest.fixture(autouse=True)
def use_small_ranges():
    set_config(
        key_range_size=100, max_statement_key_ranges=2, min_hinted_rows=0, forced_strategy="sql"
    )


def generate_tables(seed):
    """Return orders, their line items in the order of the key, and parts."""
    rng = np.random.default_rng(seed)
    keys = 2 * np.arange(ORDER_COUNT)
    item_keys = np.repeat(keys, rng.integers(1, 7, ORDER_COUNT))
    tables = [
        {"order": keys, "priority": rng.integers(0, 3, ORDER_COUNT)},
        {
            "order": item_keys,
            "part": rng.integers(0, 60, len(item_keys)),
            "mode": rng.integers(0, 4, len(item_keys)),
        },
        {"part": np.arange(60), "brand": rng.integers(0, 3, 60)},
    ]
    return [pd.DataFrame(table).assign(p=lambda rows: rng.random(len(rows))) for table in tables]


def check_query(query, tables, weight, directory, caplog):
    """Compare `query` on both kinds of table, and return whether its sum was split."""
    options = {"weight": weight, "totals": "keep"}
    expected = rc.compose(*(rc.distribution(t, list(t)[:-1], **options) for t in tables))
    operands = []
    for index, table in enumerate(tables):
        table.to_parquet(path := directory / f"{index}.parquet", index=False)
        with override_config(max_arrow_load_rows=0):
            operands.append(rc.distribution(path, list(table)[:-1], **options))
    with caplog.at_level(logging.DEBUG, "relcomp"):
        actual = to_row_dict(query(rc.compose(*operands)))
    assert actual == pytest.approx(to_row_dict(query(expected)))
    return any("% 100 AS order_id" in message for message in caplog.messages)


@pytest.mark.parametrize("weight", ["p", None])
@pytest.mark.parametrize("name", SPLIT_QUERIES)
def test_split_sum_matches_one_join(tmp_path, caplog, name, weight):
    assert check_query(SPLIT_QUERIES[name], generate_tables(len(name)), weight, tmp_path, caplog)


def test_split_sum_of_logarithms_matches_one_join(tmp_path, caplog):
    set_config(max_log_weight=1.0)
    assert check_query(SPLIT_QUERIES["marginal"], generate_tables(0), "p", tmp_path, caplog)


def test_split_sum_with_unique_lookups_matches_one_join(tmp_path, caplog):
    orders, items, parts = generate_tables(0)
    assert check_query(SPLIT_QUERIES["marginal"], [items, orders, parts], None, tmp_path, caplog)


@pytest.mark.parametrize("name", UNSPLIT_QUERIES)
def test_sum_that_reads_key_is_not_split(tmp_path, caplog, name):
    assert not check_query(UNSPLIT_QUERIES[name], generate_tables(0), "p", tmp_path, caplog)


def test_shuffled_table_is_not_split(tmp_path, caplog):
    tables = [table.sample(frac=1, random_state=0) for table in generate_tables(0)]
    assert not check_query(SPLIT_QUERIES["marginal"], tables, "p", tmp_path, caplog)
