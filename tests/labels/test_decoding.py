"""A decoded result has only the labels of its rows, in domain order, for every plan."""

import weakref

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import relcomp as rc
from relcomp.labels import decoding
from relcomp.labels.domain import STRING_DTYPE, Ordering, intern_domain
from relcomp.persistence import domain_codec

LEVELS = ["low", "mid", "high"]
BIF = """
variable a { type discrete [ 3 ] { low, mid, high }; }
variable b { type discrete [ 2 ] { yes, no }; }
probability ( a ) { table 0.2, 0.3, 0.5; }
probability ( b | a ) { (low) 0.5, 0.5; (mid) 0.1, 0.9; (high) 0.7, 0.3; }
"""


@pytest.fixture
def bif_path(tmp_path):
    (tmp_path / "n.bif").write_text(BIF)
    return tmp_path / "n.bif"


def load_people(dtype):
    names = pd.Series(["Ann", "Sue", "Zoe", "Sam", None], dtype=dtype)
    regions = ["North", "South", "North", "South", "North"]
    return rc.distribution(pd.DataFrame({"name": names, "region": regions}), weight=None)


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_dataframe_omits_unused_categories(dtype):
    north = load_people(dtype).given(region="North")
    records = pd.DataFrame({"region": ["North"] * 50})
    imputed = north.impute(records, "name", seed=1, missing="label").to_pandas()
    assert list(imputed["name"].cat.categories) == ["Ann", "Zoe"]
    for result in (north, north.sample(50, seed=1), north.population(9, seed=1), north.support):
        frame = result.to_pandas()
        assert list(frame["name"].cat.categories) == ["Ann", "Zoe"]
        assert list(frame["region"].cat.categories) == ["North"]


def test_only_dataframe_retains_unused_ordered_levels(tmp_path):
    levels = pd.CategoricalDtype(["Zoe", "Sue", "Sam", "Ann"], ordered=True)
    north = load_people(levels).given(region="North")
    assert north.to_pandas()["name"].dtype == levels
    names = north.to_arrow(sort=True)["name"].combine_chunks()
    assert names.dictionary.to_pylist() == ["Zoe", "Ann"]
    assert names.to_pylist() == ["Zoe", "Ann", None]
    north.to_parquet(tmp_path / "n.parquet")
    read = pq.read_table(tmp_path / "n.parquet", read_dictionary=["name"])
    assert set(read["name"].combine_chunks().dictionary.to_pylist()) == {"Zoe", "Ann"}


@pytest.mark.parametrize("seed", range(60))
def test_random_codes_decode_to_used_labels(seed):
    rng = np.random.default_rng(seed)
    size = rng.choice([1, 3, 126, 3_000])
    texts = [f"n{i:04}" for i in range(size)] + [None] * rng.integers(2)
    candidate_codes = rng.choice(len(texts), rng.integers(1, len(texts) + 1))
    codes = rng.choice(candidate_codes, rng.choice([0, 1, 20, 70_000]))
    # A rare label, which a sample of the rows would miss.
    codes[1:2] = rng.integers(len(texts))
    column = pa.chunked_array([codes.astype(np.int8 if size < 127 else np.int32)])
    expected = [texts[code] for code in codes]
    actual = decoding.decode_to_pandas(column, intern_domain(pa.array(texts, STRING_DTYPE)))
    assert pa.array(actual).to_pylist() == expected
    assert list(actual.categories) == sorted(set(expected) - {None})
    assert (type(actual.dtype), actual.ordered) == (pd.CategoricalDtype, False)
    ordered = decoding.decode_to_arrow(
        column, intern_domain(pa.array(texts, STRING_DTYPE), ordering=Ordering.CATEGORICAL)
    )
    assert ordered.to_pylist() == expected
    assert ordered.chunk(0).dictionary.to_pylist() == list(actual.categories)


def test_dtype_cache_is_reused_and_does_not_keep_its_domain_alive():
    domain = intern_domain(pa.array(["cached 1", "cached 2", "cached 3"], STRING_DTYPE))
    first, second = (decoding.decode_to_pandas(pa.chunked_array([[0, 2]]), domain) for _ in "12")
    assert first.categories is second.categories
    reference = weakref.ref(domain)
    del domain
    assert reference() is None


@pytest.mark.parametrize("nullable_first", [True, False])
def test_leftmost_table_determines_dtype(nullable_first):
    plain = pd.DataFrame({"k": [1, 2], "p": 1})
    nullable = pd.DataFrame({"k": pd.array([1, 2, None], "Int64"), "p": [1, 1, 0]})
    left, right = (nullable, plain) if nullable_first else (plain, nullable)
    right = right.merge(pd.DataFrame({"b": range(50)}), how="cross")
    f = rc.distribution(left) >> rc.distribution(right)
    results = [f, f.marginal("k"), f.given(b=1), f.given(b=1).marginal("k"), f.sample(5)]
    assert {str(r.to_pandas()["k"].dtype) for r in results} == {str(left["k"].dtype)}


def test_network_states_preserve_declared_order(bif_path, tmp_path):
    with rc.connect(tmp_path / "m.duckdb") as db:
        db.save("net", rc.read_bif(bif_path, database=db))
        db.save("part", rc.read_bif(bif_path, database=db).given(a=["high", "low"]))
    other = rc.distribution(pd.DataFrame({"a": LEVELS * 9, "c": range(27)}), weight=None)
    with rc.connect(tmp_path / "m.duckdb") as db:
        assert db.load("part").marginal("a").to_pandas(sort=True)["a"].tolist() == ["low", "high"]
        for net in (rc.read_bif(bif_path), db.load("net"), rc.read_bif(bif_path) >> other):
            for result in (
                net.marginal("a", "b"),
                net.given(b="no").marginal("a"),
                net.marginals("a")["a"],
                net.posteriors(pd.DataFrame({"b": ["no"]}), "a"),
                net.sample(200, seed=1),
                net.population(100, seed=1),
            ):
                column = result.to_pandas(sort=True)["a"]
                assert list(column.cat.categories) == list(column.unique()) == LEVELS
                assert result.to_arrow(sort=True)["a"].unique().to_pylist() == LEVELS


def test_format_1_states_preserve_order():
    table = pa.table(
        {"label": pa.array(LEVELS, STRING_DTYPE)}, metadata={"relcomp": '{"ordered": false}'}
    )
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as stream:
        stream.write_table(table)
    assert domain_codec.deserialize_domain(bytes(sink.getvalue())).ordering is Ordering.DECLARED


@pytest.mark.parametrize("method", ["to_pandas", "to_arrow", "sql", "to_csv", "to_parquet"])
@pytest.mark.parametrize("sort", ["p", ["name"], "False"])
def test_sort_rejects_non_boolean(method, sort, tmp_path):
    path = [tmp_path / "out"] if method in ("to_csv", "to_parquet") else []
    with pytest.raises(rc.InputError, match="sort_values"):
        getattr(load_people("str"), method)(*path, sort=sort)
    assert not list(tmp_path.iterdir())


def test_connection_default_order_does_not_affect_results():
    connection = duckdb.connect()
    connection.execute("SET default_order = 'DESC'; SET default_null_order = 'NULLS_FIRST'")
    with rc.connect(connection) as db:
        f = db.distribution(pd.DataFrame({"a": [1, 2, 3], "b": [4, 5, 6], "p": 1}))
        assert f.to_pandas(sort=True)["a"].tolist() == [1, 2, 3]
        assert f.impute(pd.DataFrame({"a": [1, 1, 3]}), "b").to_pandas()["b"].tolist() == [4, 4, 6]


def test_validity_repr_lists_table_links():
    def build_table(*names):
        return rc.distribution(pd.DataFrame({name: [0] for name in names}), weight=None)

    assert repr(
        (build_table("age", "sex") >> build_table("Alter", "job")).validate()
    ).splitlines() == [
        "Valid: every composition is defined.",
        "  table 1 has 'age', 'sex'",
        "  table 2 shares no variable, so it is independent; adds 'Alter', 'job'",
    ]
    chain = [build_table(f"x{i}", f"x{i + 1}") for i in range(20)]
    lines = repr(
        rc.compose(*chain, build_table("y"), build_table("y", "z")).validate()
    ).splitlines()
    assert len(lines) == 13
    assert lines[-2].startswith("  table 21 shares no variable")
    assert lines[-1] == "  and 11 more tables, all linked"


def test_repeated_query_preserves_dtypes_and_order(bif_path):
    for f, evidence in (
        (rc.read_bif(bif_path), {"b": "no"}),
        (load_people("str"), {"region": "North"}),
    ):
        first, *later = (f.given(evidence).to_pandas(sort=True) for _ in range(30))
        pd.testing.assert_frame_equal(later[-1], first)


def test_results_do_not_share_their_row_index():
    f = rc.distribution(pd.DataFrame({"a": LEVELS, "p": [1, 2, 4]}))
    row_numbers = np.asarray(f.to_pandas().index)
    assert not np.shares_memory(row_numbers, np.asarray(f.to_pandas().index))
