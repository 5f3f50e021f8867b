"""Text keys whose labels stay in the database, compared with the same keys in Python."""

import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config
from relcomp.loading.text_domain import TextDomain
from tests.loading.test_integer_keys import assert_same_rows, get_key_domain, load_via_arrow

KEYS = ["=1+1", "Zoë", "zoo", "it's", "a,b", *map(str, range(60))]


def generate_table(variable, keys):
    rng, keys = np.random.default_rng(0), [*keys, *keys[::2]]
    labels = rng.choice([*"uvw"], len(keys))
    return pa.table({"key": keys, variable: labels, "p": rng.random(len(keys))})


@pytest.fixture
def load_in_sql(tmp_path):
    def load_table(table, db=rc):
        pq.write_table(table, path := tmp_path / "keys.parquet")
        limits = {"max_dictionary_bytes": 50, "max_fetched_integer_labels": 0}
        with override_config(max_arrow_load_rows=0, **limits):
            f = db.distribution(path, totals="keep")
        assert get_key_domain(f).is_in_database
        return f

    return load_table


@pytest.fixture
def forbid_fetching_labels(monkeypatch):
    set_config(forced_strategy="sql", min_threaded_rows=0)
    monkeypatch.setattr(TextDomain, "labels", property(lambda _: pytest.fail("labels fetched")))


@pytest.mark.parametrize("keys", [KEYS, [*KEYS, None]])
def test_evidence_and_files_match_arrow(load_in_sql, forbid_fetching_labels, tmp_path, keys):
    tables = generate_table("a", keys[2:]), generate_table("b", keys)
    actual, expected = (rc.compose(*map(load, tables)) for load in (load_in_sql, load_via_arrow))
    for evidence in (keys[-1], 7, keys[5:50:3], rc.between("a", "zz"), rc.other_than("it's")):
        assert_same_rows(actual.given(key=evidence), expected.given(key=evidence))
    with pytest.raises(rc.InputError, match="No table has the label"):
        actual.given(key="absent")
    for index, load in enumerate((load_in_sql, load_via_arrow)):
        f = load(tables[1])
        f.to_csv(tmp_path / f"{index}.csv", sort=True)
        f.to_parquet(tmp_path / f"{index}.parquet", sort=True)
    cells = [
        [line.rpartition(b",")[0] for line in (tmp_path / name).read_bytes().splitlines()]
        for name in ("0.csv", "1.csv")
    ]
    assert cells[0] == cells[1]
    assert pq.read_table(tmp_path / "0.parquet")[0] == pq.read_table(tmp_path / "1.parquet")[0]


@pytest.mark.parametrize("is_other_in_sql", [False, True])
@pytest.mark.parametrize("other_keys", [KEYS[3:], [*range(50)]])
def test_joins_match_arrow(load_in_sql, forbid_fetching_labels, other_keys, is_other_in_sql):
    tables = generate_table("a", other_keys), generate_table("b", KEYS)
    load_other = load_in_sql if is_other_in_sql else load_via_arrow
    actual = [load_other(tables[0]), load_in_sql(tables[1])]
    expected = [*map(load_via_arrow, tables)]
    assert_same_rows(rc.compose(*actual), rc.compose(*expected))
    assert_same_rows(*(rc.compose(*x[::-1]).validate().witnesses for x in (actual, expected)))
    assert_same_rows(*(rc.compose(*x[::-1], unmatched="keep") for x in (actual, expected)))


def test_near_match_is_reported(load_in_sql, forbid_fetching_labels):
    left, right = generate_table("a", KEYS), generate_table("b", [*KEYS, "ZOO"])
    with pytest.raises(rc.InputError, match="'ZOO' for 'zoo'"):
        (load_in_sql(left) >> load_in_sql(right)).to_pandas()


def test_calls_that_fetch_labels_match_arrow(load_in_sql, tmp_path):
    table = generate_table("a", KEYS)
    actual, expected = load_in_sql(table), load_via_arrow(table)
    for call in (
        lambda f: f.given(key=str.isdigit),
        lambda f: f.derive("length", "key", len),
        lambda f: f.sample(20, seed=1),
        lambda f: pickle.loads(pickle.dumps(f)),
    ):
        assert_same_rows(call(actual), call(expected))
    with rc.connect(tmp_path / "models.duckdb") as db:
        db.save("part", load_in_sql(table, db).given(key=["7", "zoo"]))
        assert get_key_domain(db.load("part")).labels.to_pylist() == ["7", "zoo"]
