"""Integer keys whose labels stay in the database, compared with the same keys in Python."""

import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config
from relcomp.loading.bitmap_domain import BitmapDomain

KEY_COUNT = 150
KEY_GENERATORS = {
    "dense": lambda rng: np.arange(-70, KEY_COUNT - 70),
    "gaps": lambda rng: np.sort(rng.choice(600, KEY_COUNT, replace=False)) - 200,
    "spread": lambda rng: np.sort(
        np.append(rng.integers(-(2**63), 2**63, KEY_COUNT - 2), [-(2**63), 2**63 - 1])
    ),
    "unsigned": lambda rng: np.sort(rng.integers(0, 2**64, KEY_COUNT, np.uint64)),
}


class Tables:
    """Generates tables over the integers `keys`, and loads them by either strategy."""

    def __init__(self, directory, key_layout, has_missing):
        self.directory, self.rng = directory, np.random.default_rng(0)
        values = KEY_GENERATORS[key_layout](self.rng)
        self.dtype = pa.from_numpy_dtype(values.dtype)
        self.keys = [*values.tolist(), *[None] * has_missing]
        self.absent_key = next(k + 1 for k in self.keys if k + 1 not in self.keys)

    def generate_table(self, variable, keys, dtype=None):
        keys = [*keys, *keys[::2]]
        return pa.table(
            {
                "key": pa.array(keys, self.dtype).cast(dtype or self.dtype),
                variable: self.rng.choice(["u", "v", "w"], len(keys)),
                "p": self.rng.random(len(keys)),
            }
        )

    def load_in_sql(self, table, db=rc):
        pq.write_table(table, path := self.directory / "keys.parquet")
        with override_config(max_arrow_load_rows=0, max_fetched_integer_labels=0):
            f = db.distribution(path, totals="keep")
        assert isinstance(get_key_domain(f), BitmapDomain)
        return f


def load_via_arrow(table):
    return rc.distribution(table, totals="keep")


def get_key_domain(f):
    return f._model.schema.domains["key"][0]


def assert_same_rows(actual, expected):
    pd.testing.assert_frame_equal(actual.to_pandas(sort=True), expected.to_pandas(sort=True))
    assert actual.to_arrow().schema == expected.to_arrow().schema


@pytest.fixture(
    params=[("dense", True), ("gaps", False), ("spread", True), ("unsigned", False)], ids=str
)
def tables(request, tmp_path):
    return Tables(tmp_path, *request.param)


@pytest.fixture
def forbid_fetching_labels(monkeypatch):
    set_config(forced_strategy="sql", min_threaded_rows=0)
    monkeypatch.setattr(BitmapDomain, "labels", property(lambda _: pytest.fail("labels fetched")))


def test_evidence_matches_arrow(tables, forbid_fetching_labels):
    left, right = (
        tables.generate_table("a", tables.keys[3:]),
        tables.generate_table("b", tables.keys),
    )
    actual = tables.load_in_sql(left) >> tables.load_in_sql(right)
    expected = load_via_arrow(left) >> load_via_arrow(right)
    assert_same_rows(actual, expected)
    keys = tables.keys
    for evidence in (
        keys[-1],
        str(keys[70]),
        keys[5:140:3],
        rc.between(keys[10], keys[100]),
        rc.between(keys[10] + 1, None),
        rc.between(-np.inf, keys[64] - 1),
        [rc.between(keys[i], keys[i + 1]) for i in range(4, 100, 5)],
        rc.other_than(keys[7], rc.between(keys[20], keys[30])),
    ):
        assert_same_rows(actual.given(key=evidence), expected.given(key=evidence))
    messages = set()
    for f in (actual, expected):
        with pytest.raises(rc.InputError, match="No table has the label") as error:
            f.given(key=tables.absent_key)
        messages.add(str(error.value))
    assert len(messages) == 1


@pytest.mark.parametrize("other", ["sql", "integers", "text"])
def test_joins_and_failures_match_arrow(tables, forbid_fetching_labels, other):
    dtype = pa.string() if other == "text" else None
    load_other = tables.load_in_sql if other == "sql" else load_via_arrow
    for keys, other_keys in [(tables.keys, tables.keys[3:]), (tables.keys[3:], tables.keys)]:
        sources = tables.generate_table("a", keys), tables.generate_table("b", other_keys, dtype)
        actual = [tables.load_in_sql(sources[0]), load_other(sources[1])]
        expected = list(map(load_via_arrow, sources))
        if len(keys) > len(other_keys):
            actual.reverse()
            expected.reverse()
        assert_same_rows(rc.compose(*actual), rc.compose(*expected))
        failure, expected_failure = (
            rc.compose(*operands[::-1]).validate() for operands in (actual, expected)
        )
        assert not failure
        assert_same_rows(failure.witnesses, expected_failure.witnesses)
        with pytest.raises(rc.NotComposableError, match=str(tables.keys[0])):
            rc.compose(*actual[::-1]).to_pandas()
        assert_same_rows(
            *(rc.compose(*pair[::-1], unmatched="keep") for pair in (actual, expected))
        )


def test_equal_keys_share_domain(tables):
    a, b, c = (
        tables.load_in_sql(tables.generate_table("a", keys))
        for keys in (tables.keys, tables.keys[::-1], tables.keys[:5] + tables.keys[6:])
    )
    assert get_key_domain(a) is get_key_domain(b) is not get_key_domain(c)


def test_small_key_shares_domain_with_arrow(tables):
    table = tables.generate_table("a", tables.keys)
    assert get_key_domain(tables.load_in_sql(table)).to_local() is get_key_domain(
        load_via_arrow(table)
    )


def test_calls_that_fetch_labels_match_arrow(tables, tmp_path):
    table = tables.generate_table("a", tables.keys)
    actual, expected = tables.load_in_sql(table), load_via_arrow(table)
    for call in (
        lambda f: f.given(key=lambda key: key % 3 == 0),
        lambda f: f.derive("is_odd", "key", lambda key: key % 2 == 1),
        lambda f: rc.RecursiveModel([["key"], ["key", "a"]]).fit(f, prior=1, sample_size=9),
        lambda f: f.sample(20, seed=1),
        lambda f: pickle.loads(pickle.dumps(f)),
    ):
        assert_same_rows(call(actual), call(expected))
    assert actual.labels("key") == expected.labels("key")
    for name, f in {"actual": actual, "expected": expected}.items():
        f.to_csv(tmp_path / f"{name}.csv", sort=True)
    assert_same_rows(*(rc.distribution(tmp_path / f"{n}.csv") for n in ("actual", "expected")))


def test_saved_model_has_only_retained_labels(tables, tmp_path):
    table, evidence = tables.generate_table("a", tables.keys), tables.keys[5:50:4]
    with rc.connect(tmp_path / "models.duckdb") as db:
        f = tables.load_in_sql(table, db)
        db.save("whole", f)
        db.save("part", f.given(key=evidence))
    with rc.connect(tmp_path / "models.duckdb") as db:
        assert_same_rows(db.load("whole"), load_via_arrow(table))
        assert get_key_domain(db.load("part")).labels.to_pylist() == evidence


def test_text_with_spaces_is_reported_as_near_match(tmp_path, forbid_fetching_labels):
    tables = Tables(tmp_path, "dense", has_missing=False)
    left = tables.load_in_sql(tables.generate_table("a", [1, 2]))
    right = load_via_arrow(pa.table({"key": ["1", "2", " 2", "02"], "b": [*"wxyz"], "p": [1] * 4}))
    with pytest.raises(rc.InputError, match="' 2' for '2'"):
        (left >> right).to_pandas()


def test_margin_with_large_key_reweights_records_of_another_database(tmp_path):
    tables = Tables(tmp_path, "gaps", has_missing=False)
    targets = np.arange(1.0, KEY_COUNT + 1)
    with rc.connect() as db:
        margin = tables.load_in_sql(pa.table({"key": tables.keys, "p": targets}), db)
        weighting = rc.reweight(pd.DataFrame({"key": tables.keys}), [margin])
    np.testing.assert_allclose(weighting.weights, targets)
