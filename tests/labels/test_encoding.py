"""Labels match by canonical string, and round-trip with their values and dtypes."""

import datetime
from decimal import Decimal, localcontext
from unittest.mock import Mock

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.labels import domain, encoding
from relcomp.labels.decoding import decode_to_pandas
from tests.random_models import to_row_dict


def load_column(labels, name="a", dtype=None):
    return rc.distribution(pd.DataFrame({name: pd.Series(labels, dtype=dtype)}), weight=None)


COLUMNS_BY_DTYPE = {
    "text": pd.Series(["b", "a", "Aa", "aa", "", " a"]),
    "text with missing": pd.Series(["b", None, "a"]),
    "integers": pd.Series([3, -1, 2**53 + 1, 2**53]),
    "small integers": pd.Series([-128, 127, *range(40)], dtype="int8"),
    "nullable": pd.Series([2**53 + 1, None, 1], dtype="Int64"),
    "unsigned": pd.Series([2**64 - 1, 2**64 - 2], dtype="uint64"),
    "beyond 64 bits": pd.Series([2**70, 1], dtype=object),
    "floats": pd.Series([1.5, np.nan, 2.0, np.inf]),
    "booleans": pd.Series([True, False]),
    "nullable booleans": pd.Series([True, None], dtype="boolean"),
    "dates": pd.Series([datetime.date(2020, 1, 2), datetime.date(1999, 3, 4), None]),
    "timestamps": pd.Series(pd.to_datetime(["2020-01-02 03:04", "2020-01-01 00:00", None])),
    "zoned": pd.Series(pd.to_datetime(["2020-01-02 03:04", "2020-01-01 00:00"]).tz_localize("CET")),
    "durations": pd.Series(pd.to_timedelta([1, 90], unit="min")),
    "decimals": pd.Series([Decimal("1.10"), Decimal("2.00")]),
    "categorical": pd.Series(["b", "a", None], dtype=pd.CategoricalDtype(["z", "b", "a"])),
    "intervals": pd.Series(pd.cut([5, 50, 500], [0, 9, 100])),
    "periods": pd.Series(pd.period_range("2020-01", periods=2, freq="M")),
    "mixed": pd.Series([1, True, "x", 1.5, None], dtype=object),
    "arrow": pd.Series(["b", None, "a"], dtype=pd.ArrowDtype(pa.string())),
    "all missing": pd.Series([None], dtype=object),
}


def to_sorted_list(column):
    return sorted((None if pd.isna(x) else x for x in column.astype(object)), key=repr)


@pytest.mark.parametrize("dtype_name", COLUMNS_BY_DTYPE)
def test_labels_round_trip_and_match_evidence(dtype_name):
    column = COLUMNS_BY_DTYPE[dtype_name]
    f = load_column(column)
    assert to_sorted_list(
        (f >> load_column(column[::-1])).to_pandas(sort=True).a
    ) == to_sorted_list(column)
    assert (
        f.to_arrow().num_rows == len(f.database.connection.sql(f.sql()).fetchall()) == len(column)
    )
    for label in column[:6]:
        assert f.probability(a=label) == pytest.approx(1 / len(column))


@pytest.mark.parametrize("left", [7, 7.0, "7"])
@pytest.mark.parametrize("right", [7, 7.0, "7"])
def test_equal_canonical_strings_match_with_left_dtype(left, right):
    larger = rc.distribution(pd.DataFrame({"a": [right] * 3, "b": [1, 2, 3]}), weight=None)
    (label,) = set((load_column([left]) >> larger).given(a=right).to_pandas().a.tolist())
    assert label == left
    assert type(label) is type(left)


@pytest.mark.parametrize(
    ("left", "right"), [(7, "07"), (1, True), ("Aa", "aa"), (2**53 + 1, 2.0**53)]
)
def test_different_canonical_strings_do_not_match(left, right):
    assert not (load_column([left]) >> load_column([right])).validate()


def test_missing_values_share_one_label():
    mixed = load_column([None, np.nan, pd.NA, pd.NaT, "x"], dtype=object)
    assert to_row_dict(mixed) == {(None,): 0.8, ("x",): 0.2}
    polars = rc.distribution(pl.DataFrame({"a": [np.nan, None, -0.0, 0.0]}), weight=None)
    assert to_row_dict(polars) == {(None,): 0.5, (0,): 0.5}
    assert to_row_dict(mixed.given(a=None) >> polars) == {(None,): 1.0}


def test_ordered_categorical_preserves_order():
    levels = pd.CategoricalDtype(["low", "mid", "high"], ordered=True)
    text = rc.distribution(pd.DataFrame({"a": ["high", "low"] * 2, "b": [1, 1, 2, 2]}), weight=None)
    f = (load_column(["high", "low"], dtype=levels) >> text).marginal("a", "b")
    assert f.to_pandas().a.dtype == levels
    assert list(f.to_pandas(sort=True).a) == ["low", "low", "high", "high"]
    assert f.to_arrow()["a"].type.ordered


@pytest.mark.parametrize(
    ("dtype", "low"), [("int8", -128), ("int64", -(2**63)), ("int64", 2**40), ("uint64", 2**62)]
)
def test_integers_are_encoded_and_matched_without_hashing(monkeypatch, dtype, low):
    set_config(max_arrow_only_strings=0)
    monkeypatch.setattr(domain, "_search_integers", spy := Mock(wraps=domain._search_integers))
    rng = np.random.default_rng(0)
    samples = [[low + int(offset) for offset in rng.integers(0, 256, 90)] for _ in range(2)]
    left, right = (encoding.encode_column(pa.chunked_array([sample], dtype)) for sample in samples)
    assert decode_to_pandas(pa.chunked_array([left.codes]), left.domain).tolist() == samples[0]
    known = sorted({*samples[1]})
    assert left.domain.map_codes_to(right.domain).tolist() == [
        known.index(label) if label in known else -1 for label in sorted({*samples[0]})
    ]
    spy.assert_called()


def test_integer_key_strategy_sorts_and_matches_strings(monkeypatch, tmp_path):
    set_config(max_arrow_only_strings=0)
    monkeypatch.setattr(domain, "argsort_strings", spy := Mock(wraps=domain.argsort_strings))
    labels = ["q", "c", None, "x", "a", "m", "z", "d", "k"]
    f = load_column(labels)
    spy.assert_called()
    expected = [*sorted(filter(None, labels)), None]
    assert f.to_arrow(sort=True)["a"].to_pylist() == expected
    assert list(f.to_pandas().a.cat.categories) == expected[:-1]
    assert list(f.given(a=["x", "c"]).to_pandas().sort_values("a").a) == ["c", "x"]
    f.to_parquet(tmp_path / "f.parquet", sort=True)
    assert pl.read_parquet(tmp_path / "f.parquet")["a"].to_list() == expected


def test_zero_weight_label_stays_in_domain():
    f = rc.distribution(pd.DataFrame({"a": ["x", "y"], "p": [1, 0]}))
    assert f.probability(a="y") == 0
    assert not (load_column(["y"]) >> f).validate()
    with pytest.raises(rc.ImpossibleEvidenceError, match="a = 'y'"):
        f.given(a="y").to_pandas()


def test_special_characters_in_names_and_labels_round_trip(tmp_path):
    names = ['a"b', "select", "{0}", "x'; DROP TABLE t; --", "größe", "a b", "a_b", "a_b_id", "c0"]
    labels = ["it's", '"', "{1}", "a,b\nc"]
    f = rc.distribution(pd.DataFrame(dict.fromkeys(names, labels)), weight=None)
    expected = {(label,) * len(names): 0.25 for label in labels}
    assert to_row_dict(f >> f) == expected
    assert to_row_dict(f.database.connection.sql(f.sql(sort=True)).df()) == expected
    assert f.probability({names[3]: "it's"}) == 0.25
    for write, name in ((f.to_csv, "it's.csv"), (f.to_parquet, "it's.parquet")):
        write(tmp_path / name)
        assert rc.distribution(tmp_path / name).variables == tuple(names)
        assert to_row_dict(rc.distribution(tmp_path / name)) == expected


def test_table_with_150_variables_composes():
    codes = np.random.default_rng(0).integers(0, 4, (50, 150))
    data = pd.DataFrame(np.vstack([codes, codes[:1]])).add_prefix("v")
    f = rc.distribution(data, weight=None)
    assert (f >> f).num_rows() == 50
    assert f.probability(data.iloc[0].to_dict()) == pytest.approx(2 / 51)


def test_mutating_source_or_result_does_not_affect_model():
    data = pd.DataFrame({"a": np.array([0, 1], "int32"), "b": ["x", "y"], "p": [0.25, 0.75]})
    f = rc.distribution(data)
    data.loc[0] = [1, "y", 9.0]
    result = f.to_pandas(sort=True)
    result.loc[0] = [1, "y", 9.0]
    assert to_row_dict(f) == {(0, "x"): 0.25, (1, "y"): 0.75}


@pytest.mark.parametrize("missing", [[], [None]])
@pytest.mark.parametrize("size", [5, 300, 25_000])
@pytest.mark.parametrize("label", [int, "{}é".format, "{:05}".format])
def test_find_codes_agrees_across_lookup_strategies(label, size, missing):
    encoded_domain, _ = encoding.encode_column(
        pa.chunked_array([[*map(label, range(size)), *missing]])
    )
    codes = {text: code for code, text in enumerate(encoded_domain.canonical_strings.to_pylist())}
    texts = [None, "", "1x", "\U0001f600", *(str(label(i)) for i in (0, 3, 99, size - 1, size))]
    for query_strings in 2 * [[], *([text] for text in texts), texts[::-1], [texts[-2], texts[-4]]]:
        expected = [(text, code) for text, code in codes.items() if text in query_strings]
        assert list(encoded_domain.find_codes(query_strings).items()) == expected


@pytest.mark.parametrize(("digits", "start"), [(4, "1234.5"), (28, "1." + "0" * 30)])
def test_decimal_labels_ignore_context_precision(digits, start):
    first, second = Decimal(start + "6"), Decimal(start + "7")
    with localcontext(prec=digits):
        f = rc.distribution(pd.DataFrame({"x": [first, second], "p": [1, 3]}))
        assert f.probability(x=first) == 0.25
        assert f.probability(x=Decimal(start + "700")) == 0.75


@pytest.mark.parametrize("seed", range(20))
def test_dictionary_chunks_encode_like_plain_values(seed):
    rng = np.random.default_rng(seed)
    values = [*"abcdefg", None] if seed % 2 else [*range(7), None]
    dtype = pa.string() if seed % 2 else pa.int64()
    chunks = []
    for _ in range(rng.integers(1, 5)):
        dictionary = pa.array([values[i] for i in rng.integers(8, size=6)], dtype)
        indices = pa.array(rng.integers(6, size=9), mask=rng.random(9) < 0.2)
        chunk = pa.DictionaryArray.from_arrays(indices, dictionary)
        chunks += [chunk[:2], chunk[2:2], chunk[4:]]
    column = pa.chunked_array(chunks)
    actual = encoding.encode_column(column)
    expected = encoding.encode_column(pa.chunked_array([pa.array(column.to_pylist(), dtype)]))
    assert actual.domain.labels == expected.domain.labels
    assert actual.codes.tolist() == expected.codes.tolist()


def test_chunks_with_nan_and_null_share_the_missing_label():
    labels = pa.chunked_array([[1.5, np.nan], [None, 2.5]])
    f = rc.distribution(pa.table({"a": labels, "p": [1, 2, 4, 9]}))
    assert to_row_dict(f) == {(1.5,): 1 / 16, (None,): 6 / 16, (2.5,): 9 / 16}


@pytest.mark.parametrize("dtype", [pa.decimal32(5, 2), pa.decimal64(5, 2)])
def test_narrow_decimals_are_labels(dtype):
    labels = [Decimal("1.25"), Decimal("2.50")]
    f = rc.distribution(pa.table({"a": pa.array(labels, dtype), "p": [1, 3]}))
    assert f.to_arrow(sort=True).to_pydict() == {"a": labels, "p": [0.25, 0.75]}
