"""Dropped totals are checked against the rows that remain, and advice leads to the right total."""

import ast
from contextlib import contextmanager

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.backends.duckdb import stream_loader
from relcomp.cli import main
from relcomp.config import override_config
from tests.io.readers.helpers import read_cells
from tests.totals.table_generators import (
    OVERLAP_LAYOUTS,
    TREATMENTS,
    generate_multiway_table,
    generate_overlapping_table,
)
from tests.totals.test_totals_search import parse_frame

CITIES = pd.DataFrame(
    [
        (7101, "Ash (N)", 5210, 3377),
        (7102, "Birch (N)", 90_417, 12_058),
        (7215, "Cedar (S)", 33_871, 8_142),
        (7230, "Elm (S)", 1_209, 4_466),
        (7102, "Birch", 90_417, 12_058),
    ],
    columns=["code", "name", "owned", "rented"],
).assign(Total=lambda rows: rows.owned + rows.rented)


@contextmanager
def force_streaming():
    """Read a file in small batches, with no memory for the full search."""
    with (
        override_config(arrow_bytes_per_value=1e15, max_stream_batch_bytes=600),
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.delattr(stream_loader, "load_via_arrow")
        patch.delattr("relcomp.backends.duckdb.duckdb_loader.load_via_arrow")
        yield


def follow_advice(load, **options):
    """Apply each error's first hint. Return the total, or the error whose hint gives no value."""
    for _ in range(4):
        try:
            return load(**options)
        except rc.InputError as error:
            advised = [option for option in error.hints[0].options if option.value]
            if not advised:
                return error
            options |= {name: ast.literal_eval(value) for name, value in advised}
    raise AssertionError(f"The advice does not terminate: {options}")


def build_loader(source, variables=None, **arguments):
    return lambda **options: rc.distribution(source, variables, **arguments, **options).total


@pytest.mark.parametrize("layout", OVERLAP_LAYOUTS)
@pytest.mark.parametrize("seed", range(8))
def test_advice_ends_in_right_total_or_refusal(layout, seed):
    frame, totals, expected = generate_overlapping_table(seed, layout)
    wide = frame.pivot(index="year", columns="area", values="p")[frame.area.unique()].fillna(0)
    for source, arguments in [(frame, {"variables": ["area"]}), (wide, {"across": "area"})]:

        def load(source=source, arguments=arguments, **options):
            return sum(read_cells(source, **arguments, **options).values())

        for policy in ("error", "drop", {"area": totals[:1]}, {"area": totals[:-1]}):
            outcome = follow_advice(load, totals=policy)
            assert isinstance(outcome, rc.InputError) or outcome == expected, policy
            assert "'men'" not in str(outcome)
        assert load(totals={"area": totals}) == expected


@pytest.mark.parametrize("layout", OVERLAP_LAYOUTS)
@pytest.mark.parametrize("seed", range(2))
def test_stream_gives_same_verdict(tmp_path, layout, seed):
    frame, totals, expected = generate_overlapping_table(seed, layout)
    frame.to_csv(path := tmp_path / "areas.csv", index=False)
    load = build_loader(path, ["area", "year"])
    with pytest.raises(rc.InputError, match="overlap by") as in_memory:
        load(totals={"area": totals[:-1]})
    overlap = in_memory.value.reason.rpartition("In 'area'")[2]
    with force_streaming():
        with pytest.raises(rc.InputError, match=overlap):
            load(totals={"area": totals[:-1]})
        outcome = follow_advice(load)
        assert isinstance(outcome, rc.InputError) or outcome == expected
        assert load(totals={"area": totals}) == expected
        assert load(totals={"AREA": totals[:-1]}, overlap="keep") > expected


@pytest.mark.parametrize("treatment", TREATMENTS)
def test_complete_list_is_accepted_in_any_row_order(treatment):
    for seed in range(6):
        frame, finest = generate_multiway_table(seed, treatment)
        totals = {c: [*{*frame[c]} - {*frame[c][finest]}] for c in frame.columns[:-1]}
        shuffled = frame.sample(frac=1, random_state=seed)
        assert read_cells(shuffled, totals=totals) == read_cells(frame[finest])


@pytest.mark.parametrize("load_margin", [rc.control, rc.distribution])
def test_error_quantifies_overlap_and_suggests_no_list(load_margin):
    frame = parse_frame("a 4103, b 2051, ab 5990, c 877, d 1260, e 95, World 8386")
    for totals in ("error", "drop", {"a": ["World"]}):
        with pytest.raises(rc.InputError, match="overlap by 5,990") as caught:
            load_margin(frame, weight="p", totals=totals)
        assert "{" not in str(caught.value)


def test_overlap_in_small_counts_is_rejected():
    parts = np.random.default_rng(0).poisson([9, 14, 11, 1], (400, 4))
    wide = pd.DataFrame(parts, columns=[*"abcd"]).assign(Total=parts[:, :3].sum(axis=1))
    with pytest.raises(rc.InputError, match=f"overlap by {parts[:, 3].sum()}"):
        read_cells(wide, across="x", row_id="zone", totals={"x": ["Total"]})


def test_total_that_spans_another_variable_is_compared():
    rows = [("x", "f", 410), ("x", "m", 377), ("y", "f", 95), ("y", "m", 81), ("Land", None, 787)]
    with pytest.raises(rc.InputError, match="overlap by 176"):
        read_cells(pd.DataFrame(rows, columns=["a", "sex", "p"]), totals={"a": ["Land"]})


def test_groups_without_total_are_not_compared():
    rows = [(1, "x", 410), (1, "y", 377), (1, "Total", 787), (2, "x", 501), (2, "y", 380)]
    frame = pd.DataFrame(rows, columns=["year", "a", "p"])
    assert sum(read_cells(frame, totals={"a": ["Total"]}).values()) == 1668


def test_negative_targets_are_compared_with_their_sign():
    frame = parse_frame("a 500, b 450, c -300, Total 650")
    assert len(read_cells(frame, totals={"a": ["Total"]}, are_targets=True)) == 3


def test_list_that_leaves_grand_total_is_extended():
    frame = parse_frame("a 4103, b 2051, North 6154, c 877, d 1260, South 2137, Total 8291")
    with pytest.raises(rc.InputError, match="'Total' in 'a'"):
        read_cells(frame, totals={"a": ["North"]})
    assert follow_advice(build_loader(frame), totals={"a": ["North"]}) == 8291


def test_duplicate_code_is_rejected(tmp_path):
    CITIES.to_csv(path := tmp_path / "cities.csv", index=False)
    load = build_loader(path, ["code", "name"], across="tenure")
    with pytest.raises(rc.InputError, match=r"'code'.* twice .* 7102"):
        load(totals="drop")
    assert follow_advice(load) == CITIES.Total[:4].sum()
    assert load(totals="drop", overlap="keep") == CITIES.Total.sum()
    with force_streaming(), pytest.raises(rc.InputError, match=r"'code'.* twice .* 7102"):
        load(totals="drop")


@pytest.mark.parametrize("config", [{}, {"max_arrow_load_rows": 0}])
def test_duplicate_code_in_long_table_is_rejected(tmp_path, config):
    weights = np.random.default_rng(0).integers(100, 9000, 25_000)
    frame = pd.DataFrame({"code": np.arange(len(weights)), "p": weights})
    pd.concat([frame, frame[70:72]]).to_parquet(path := tmp_path / "codes.parquet", index=False)
    with override_config(**config), pytest.raises(rc.InputError, match="such as 70, 71"):
        rc.distribution(path, totals="drop")


def test_records_that_share_household_weights_are_accepted():
    rng = np.random.default_rng(0)
    sizes = rng.integers(1, 5, 300)
    households = pd.DataFrame({"size": sizes, "p": rng.gamma(4, 200, len(sizes))})
    persons = households.loc[households.index.repeat(sizes)].reset_index(names="household")
    assert sum(read_cells(persons, totals="drop").values()) == pytest.approx(persons.p.sum())


def test_counts_are_not_named_where_labels_are_ambiguous():
    frame = parse_frame("a 410113, b 204527, a 614640, c 11007, d 9913")
    with pytest.raises(rc.InputError, match="There are totals") as caught:
        read_cells(frame.assign(men=[200_871, 99_412, 300_283, 5_420, 4_871]))
    assert "men" not in str(caught.value)


def test_command_line_accepts_list_and_overlap(tmp_path, capsys):
    parse_frame("a 600, b 200, c 200, North 800").to_csv(path := tmp_path / "t.csv", index=False)
    arguments = ["compose", str(path), "--totals", "a=North"]
    assert main(arguments)
    assert "overlap is --overlap" in capsys.readouterr().err
    assert not main([*arguments, "--overlap", "keep"])
    assert "a,0.6" in capsys.readouterr().out


def test_listed_column_matches_in_another_case():
    frame = pd.DataFrame({"Area": ["Total", "a", "b"], "n": [30, 12, 18]})
    for rename, key in ({}, "AREA"), ({"Area": "Zone"}, "zone"):
        result = rc.distribution(frame, weight="n", rename=rename, totals={key: ["Total"]})
        assert sorted(result.to_pandas().p) == pytest.approx([0.4, 0.6])


def test_sums_in_few_groups_of_sparse_records_are_not_totals():
    rng = np.random.default_rng(0)
    singles = [(i, [0, 0, 1, 2][i % 4], 40.0) for i in range(12, 300)] * 2
    parts = rng.integers(20, 90, (12, 2)).tolist()
    matches = [(i, x, w) for i, (a, b) in enumerate(parts) for x, w in enumerate([a + b, a, b])]
    records = pd.DataFrame(matches + singles, columns=["cluster", "x", "w"])
    records = records.sample(frac=1, random_state=0)
    assert len(rc.distribution(records, ["x"], weight="w").to_pandas()) == 3


def test_records_with_a_design_are_not_searched():
    records = pd.DataFrame({"answer": ["Total", "a", "b"], "w": [30, 12, 18]})
    result = rc.distribution(records, weight="w", design=rc.SurveyDesign())
    assert len(result.to_pandas()) == 3


def test_listed_total_is_checked_however_much_the_remaining_labels_overlap():
    weights = {"Earth": 1000, "Club": 613, "Union": 871, "Pact": 742, "a": 317, "b": 402, "c": 281}
    frame = pd.DataFrame({"area": [*weights], "p": [*weights.values()]})
    with pytest.raises(rc.InputError, match="overlap by 1,613"):
        read_cells(frame, totals={"area": ["Earth", "Club"]})
    cells = read_cells(frame, totals={"area": ["Earth", "Club", "Union", "Pact"]})
    assert sum(cells.values()) == 1000
