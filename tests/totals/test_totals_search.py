"""The search detects totals by their arithmetic, and accepts tables with chance sums."""

import duckdb
import numpy as np
import pandas as pd
import pytest

from relcomp.errors import InputError
from relcomp.io.readers import read_weighted
from relcomp.totals.hierarchies import find_sums_by_regression
from tests.io.readers.helpers import read_cells, read_with_advice
from tests.totals.table_generators import (
    ORDERS,
    TREATMENTS,
    WEIGHT_GENERATORS,
    generate_clean_table,
    generate_long_table,
    generate_multiway_table,
    generate_nested_table,
)


def parse_frame(text):
    pairs = [item.rsplit(" ", 1) for item in text.split(", ")]
    return pd.DataFrame(pairs, columns=["a", "p"]).astype({"p": float})


def format_retained_labels(frame, **arguments):
    return ", ".join(label for (label,) in read_cells(frame, totals="drop", **arguments))


@pytest.mark.parametrize("case", WEIGHT_GENERATORS)
def test_clean_tables_are_accepted(case):
    for seed in range(25):
        frame = generate_clean_table(case, seed)
        assert len(read_weighted(frame).weights) == len(frame)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("grand", [True, False])
@pytest.mark.parametrize(("noise", "groups"), [(0, 1), (2, 3)])
def test_drop_retains_only_leaf_labels(order, grand, noise, groups):
    for seed in range(8):
        frame, towns = generate_nested_table(
            seed, order, noise=noise, group_count=groups, grand=grand
        )
        with pytest.raises(InputError, match=r"'c\d'.* in 'area'"):
            read_cells(frame)
        assert read_cells(frame, totals="drop") == read_cells(towns)
        wide = frame.pivot(index="group", columns="area", values="p")[frame.area.unique()]
        assert sum(read_cells(wide, across="area", totals="drop").values()) == towns.p.sum()


@pytest.mark.parametrize("treatment", TREATMENTS)
def test_totals_in_multiple_variables_are_dropped(treatment):
    for seed in range(12, 20):
        frame, finest = generate_multiway_table(seed, treatment)
        assert read_cells(frame, totals="drop") == read_cells(frame[finest])


@pytest.mark.parametrize(
    ("text", "total"),
    [
        ("a,p\nPeople,83237\nm,41067\nf,42170\ndarunter Ausländer,10893\n", 83237),
        ("a,p\nTotal,1000\nEurope,600\nof which EU,450\nAsia,300\nOther,100\n", 1000),
        ("a,p\nTotal,1000\nof which men,400\nof which women,600\n", 1000),
        ("a,p\nHela riket,100.0\nx,20.1\ny,30.3\nz,12.2\nw,37.4\n", 100),
        ("a,p\nAmbos sexos,300\nHombres,140\nMujeres,160\n", 300),
        ("a,p\n男女計,300\n男,140\n女,160\n", 300),
        ("a,p\nx,14\ny,16\nGesamtergebnis,30\n", 30),
        ("a,p\n,60\nx,10\ny,20\nz,30\n", 60),
        ("r,t,p\nN,a,10\nN,b,21\nN,,31\nS,a,5\nS,b,7\nS,,12\n,,43\n", 43),
    ],
)
def test_double_counting_in_small_tables_is_detected(write_file, text, total):
    assert sum(read_with_advice(write_file(text)).values()) == pytest.approx(total)


@pytest.mark.parametrize(
    ("text", "label", "total"),
    [
        ("Europe 6123, - dont UE 4511, Asie 3007", "- dont UE", 9130),
        ("UK total 90, x 20, y 30", "UK total", 50),
        ("DE 83019, EU27_2020 446824, FR 67012, US 329000", "EU27_2020", 479_031),
    ],
)
def test_total_that_cannot_reconcile_is_detected_by_name(text, label, total):
    frame = parse_frame(text)
    with pytest.raises(InputError, match=f"'{label}' in 'a'"):
        read_cells(frame, totals="drop")
    assert sum(read_cells(frame, totals={"a": [label]}).values()) == total


@pytest.mark.parametrize("grouping", ["ROLLUP", "CUBE"])
def test_rollup_and_cube_totals_are_detected(grouping):
    rows = "VALUES ('N', 1, 10), ('N', 2, 21), ('S', 1, 5), ('S', 2, 7)"
    query = f"SELECT a, b, sum(n) AS p FROM ({rows}) t(a, b, n) GROUP BY {grouping} (a, b)"
    actual = read_with_advice(duckdb.connect().sql(query))
    assert actual == {("N", 1): 10, ("N", 2): 21, ("S", 1): 5, ("S", 2): 7}


def test_labels_are_normalized_before_search(write_file):
    text = "a,s,p\nSüd ,f,12\nSu\u0308d,m,11\nSüd,Total,23\nN,f,5\nN, m,4\nN,Total,9\n"
    assert sum(read_cells(write_file(text), totals="drop").values()) == 32


def test_sibling_weight_columns_add_evidence(write_file):
    text = "a,2018,2019,2020\nDal,335,417,371\nx,121,170,110\ny,174,207,162\nz,40,40,99\n"
    actual = read_with_advice(write_file(text), variables=["a"], weight="2019")
    assert actual == {("x",): 170, ("y",): 207, ("z",): 40}


def test_successive_unions_are_detected():
    weights = np.random.default_rng(0).integers(10**5, 10**7, 30)
    six, nine = weights[::3].sum(), weights[::3].sum() + weights[7]
    frame = pd.DataFrame({"a": map(str, range(30)), "p": weights})
    frame.loc[10.5], frame.loc[11.5] = ["old", six], ["new", nine]
    frame.loc[12.5] = ["newest", nine + weights[22]]
    with pytest.raises(InputError, match=r"'new', 'newest' in 'a'.*see also 'old'"):
        read_cells(frame.sort_index(), totals="drop")


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("case", ["grand", "subtotals", "named"])
def test_total_in_any_column_of_long_sorted_table_is_dropped(axis, case):
    rng = np.random.default_rng(axis)
    towns = rng.poisson(rng.lognormal(3, 0.5, (8, 4, 1, 1)), (8, 4, 30, 40))
    if case == "grand":
        weights = np.concatenate([towns[:, 0], towns[:, 0].sum(axis=0, keepdims=True)])
        weights = np.tile(weights, (1, 1, 3))
    else:
        weights = np.concatenate([towns, towns.sum(axis=1, keepdims=True)], 1).reshape(40, 30, 40)
    labels = [[f"k{i}" for i in range(n)] for n in weights.shape]
    if case == "named":
        labels[0][4::5] = [f"Total {i}" for i in range(8)]
    labels.insert(axis, labels.pop(0))
    weights = pd.Series(np.moveaxis(weights, 0, axis).ravel(), pd.MultiIndex.from_product(labels))
    retained = read_weighted(weights.rename_axis([*"abc"]), totals="drop").weights
    assert 2 * retained.sum() == weights.sum()


@pytest.mark.parametrize("seed", range(20))
def test_scattered_subtotals_in_long_table_are_dropped(seed):
    frame, finest = generate_long_table(seed)
    assert np.array_equal(read_weighted(frame, totals="drop").weights, frame.p[finest])
    assert len(read_weighted(frame[finest]).weights) == finest.sum()


@pytest.mark.parametrize(
    "relabel",
    [
        lambda zones: pd.Timestamp("2000") + pd.to_timedelta(zones, "D"),
        lambda zones: zones.where(zones > 0),
        lambda zones: zones.astype(str).where(zones > 0),
        lambda zones: zones.map(lambda zone: zone if zone % 2 else f"z{zone}"),
    ],
)
@pytest.mark.parametrize("order", ["zone", "age", "p"])
def test_long_table_is_sliced_on_any_dtype(relabel, order):
    years = np.random.default_rng(0).poisson(50, (2_500, 9))
    wide = pd.DataFrame(years).assign(x=years[:, ::3].sum(axis=1)).rename(columns=str)
    frame = wide.rename_axis(index="zone", columns="age").stack().reset_index(name="p")
    frame = frame.sort_values(order).assign(zone=lambda rows: relabel(rows.zone))
    with pytest.raises(InputError, match="'x' in 'age'"):
        read_weighted(frame)


@pytest.mark.parametrize("layout", ["before", "after", "level"])
@pytest.mark.parametrize("shape", [(300, 10, 20), (30, 10, 200), (10, 400, 20), (8, 3000, 1)])
def test_subtotals_in_long_sparse_table_are_dropped(layout, shape):
    rng = np.random.default_rng(0)
    means = rng.lognormal(2, 1, (*shape[:2], 1)) * rng.lognormal(0, 1.5, shape[2])
    towns = rng.poisson(means * max(100 / shape[2] ** 2, 1))
    levels = [towns, towns.sum(axis=1, keepdims=True)][:: -1 if layout == "before" else 1]
    if layout == "level":
        levels = [level.reshape(1, -1, shape[2]) for level in levels]
    wide = pd.DataFrame(np.concatenate(levels, axis=1).reshape(-1, shape[2]))
    frame = wide.rename_axis(index="area", columns="age").stack().reset_index(name="p")
    assert read_weighted(frame[frame.p > 0], totals="drop").weights.sum() == towns.sum()


def test_subtotals_after_long_runs_are_dropped():
    rng = np.random.default_rng(0)
    towns = rng.poisson(rng.lognormal(3, 0.5, (4, 4, 1)), (4, 4, 6_000))
    weights = np.concatenate([towns, towns.sum(axis=1, keepdims=True)], axis=1).ravel()
    areas, offsets = np.divmod(np.arange(len(weights)), 6_000)
    frame = pd.DataFrame({"area": areas, "age": offsets // 2, "p": weights})
    assert read_weighted(frame, totals="drop").weights.sum() == towns.sum()


@pytest.mark.parametrize("groups", [1, 2])
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("seed", range(5))
def test_totals_are_detected_despite_uncovered_label(seed, order, groups):
    frame, towns = generate_nested_table(seed, order, group_count=groups, grand=False)
    frame.loc[len(frame)] = ["Isle", "g0", 370]
    with pytest.raises(InputError, match=r"'c\d'.* in 'area'"):
        read_cells(frame, totals="drop")
    counties = [*frame.area[frame.area.str.startswith("c")]]
    actual = read_cells(frame, totals={"area": counties}, overlap="keep")
    assert sum(actual.values()) == towns.p.sum() + 370


@pytest.mark.parametrize("order", ORDERS)
def test_totals_are_detected_despite_closing_sum(order):
    frame, towns = generate_nested_table(0, order, group_count=2, grand=False)
    frame.loc[len(frame)] = ["Total", None, frame.p.sum()]
    with pytest.raises(InputError, match=r"'c\d' in 'area'.*'Total' in 'area'"):
        read_cells(frame)
    totals = [*frame.area[~frame.area.isin(towns.area)]]
    assert read_cells(frame, totals={"area": totals}) == read_cells(towns)


def test_shuffled_parts_are_detected_with_enough_groups():
    frame, towns = generate_nested_table(3, "before", group_count=60, noise=1)
    assert read_cells(frame.sample(frac=1, random_state=0), totals="drop") == read_cells(towns)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("Aix 10311, Bray 20452, France 44883, Gap 14120", "Aix, Bray, Gap"),
        ("Total 200, North 100, a 60, b 40, South 100, c 70, d 30", "a, b, c, d"),
        ("a 60, b 40, North 100, c 7, East 7, Total 107", "a, b, c"),
        ("Totalt 90, a 10, b 20, North 30, c 25, d 35, South 60", "a, b, c, d"),
        ("Utopia 70123, a 40011, b 10102, c 20010, Total 140246", "a, b, c"),
        ("F 12, M 10, T 22", "F, M"),
        ("Suomi 5548.2, a 2744.6, b 1803.1, c 1000.5", "a, b, c"),
        ("a 60, b 40, Total North 100, South 100", "a, b, South"),
    ],
)
def test_drop_handles_each_total_order(text, parts):
    assert format_retained_labels(parse_frame(text)) == parts


@pytest.mark.parametrize(
    "text",
    [
        "Norge 90418, N 41211, S 49207, a 30110, b 20305, c 25002, d 15001",
        "Total 900, men 400, women 500, young 200, adult 450, old 250",
    ],
)
def test_double_coverage_error_suggests_labels(text):
    frame = parse_frame(text)
    with pytest.raises(InputError, match="the other labels add up to"):
        format_retained_labels(frame)
    actual = read_with_advice(frame, totals="drop")
    assert [label for (label,) in actual] == frame.a[3:].tolist()


def test_incomplete_parts_are_rejected_unless_suppressed():
    with pytest.raises(InputError, match=r"add up to 700, and their total is 1,003"):
        format_retained_labels(parse_frame("Total 1003, a 400, b 300"))
    assert format_retained_labels(parse_frame("Total 1003, a 400, b 300, c 0")) == "a, b, c"


def test_unverifiable_subtotal_is_rejected():
    frame = parse_frame("a 0, b 41, Total North 60, c 100, d 90, Total South 190")
    with pytest.raises(InputError, match="named like totals"):
        format_retained_labels(frame)
    assert sum(read_cells(frame, totals={"a": ["Total North", "Total South"]}).values()) == 231


def test_total_is_detected_despite_suppressed_cell(write_file):
    path = write_file(
        "area,f,m,x\nEesti,7012,6420,911\nA,4001,S,500\nB,1011,2010,301\nC,2000,1302,110\n"
    )
    actual = read_cells(path, ["area"], across="sex", marks={"S": 0}, totals="drop")
    assert {area for area, _ in actual} == {"A", "B", "C"}


def test_unlisted_columns_are_still_searched():
    counts = pd.DataFrame([[31, 42], [53, 64]], pd.Index(["x", "y"], name="a"), ["f", "m"])
    counts["Total"], counts.loc["Both"] = counts.sum(axis=1), [84, 106, 190]
    assert sum(read_with_advice(counts, across="s", totals={"a": ["Both"]}).values()) == 190


def test_outline_totals_are_dropped(write_file):
    text = "state,county,town,p\nA,,,7023\nA,x,,3012\nA,x,a,1001\nA,x,b,2011\nA,y,,4011\n"
    text += "A,y,c,1500\nA,y,d,2511\nB,,,913\nB,z,,913\nB,z,e,402\nB,z,f,511\n"
    actual = read_cells(write_file(text), blanks="missing", totals="drop")
    assert [town for _, _, town in actual] == [*"abcdef"]


def test_total_without_parts_is_rejected(write_file):
    path = write_file("y,s,p\n1,f,11\n1,m,20\n1,Total,31\n2,f,12\n2,m,25\n2,Total,37\n3,Total,45\n")
    with pytest.raises(InputError, match="no parts"):
        read_cells(path, totals="drop")


@pytest.mark.parametrize("shuffled", [False, True])
def test_totals_in_large_table_are_dropped(shuffled):
    frame, towns = generate_nested_table(1, "before", group_count=3000, grand=shuffled)
    frame = frame.sample(frac=1, random_state=0) if shuffled else frame
    assert read_weighted(frame, totals="drop").weights.sum() == towns.p.sum()


def test_subtotals_in_long_list_are_dropped():
    towns = np.random.default_rng(0).integers(100, 9000, (8000, 4))
    weights = np.column_stack([towns, towns.sum(axis=1)]).ravel()
    frame = pd.DataFrame({"code": np.arange(len(weights)), "p": weights})
    assert read_weighted(frame, totals="drop").weights.tolist() == towns.ravel().tolist()


def test_named_subtotals_of_long_runs_are_dropped():
    towns = np.random.default_rng(0).integers(100, 9000, (40, 1000))
    names = [f"{i}.{j}" if j < 1000 else f"Total {i}" for i in range(40) for j in range(1001)]
    frame = pd.DataFrame({"a": names, "p": np.column_stack([towns, towns.sum(axis=1)]).ravel()})
    assert read_weighted(frame, totals="drop").weights.sum() == towns.sum()


def read_published_table(data, name, variables=None, **arguments):
    return read_with_advice(data / "tables/published" / name, variables=variables, **arguments)


@pytest.mark.parametrize(
    ("name", "variables", "arguments", "total"),
    [
        ("nomis_cars-raw.csv", ["GEO_LABEL"], {"weight": "F989"}, 922_452),
        ("ssb_befolkning.csv", ["name"], {"weight": "2019"}, 5_328_212),
        ("statcan_1710000501-eng.csv", None, {"weight": "2025"}, 41_651_653),
        ("genesis_23211-0004.csv", None, {"across": "x"}, 510_578),
    ],
)
def test_published_files_load_with_suggested_options(data, name, variables, arguments, total):
    assert sum(read_published_table(data, name, variables, **arguments).values()) == total


@pytest.mark.parametrize(
    ("name", "total", "labels"),
    [("ons_ts007-rgn.csv", 59_597_545, 101), ("nomis_QS405EW.csv", 23_366_044, 10)],
)
def test_nested_census_headings_are_dropped(data, name, total, labels):
    run = [c for c in pd.read_csv(data / "tables/published" / name) if "measures" in c]
    actual = read_published_table(data, name, ["geography"], across={"x": run})
    assert (sum(actual.values()), len({x for _, x in actual})) == (total, labels)


def test_published_time_series_match_official_totals(data):
    actual = read_published_table(data, "norpd_befolkning.csv", ["year"], weight="befolkning")
    assert actual[2016,] == pytest.approx(5_236_623, abs=2)  # The published cells have this error.
    weight = "Donorregister, vastgelegde keuze (x 1 000)"
    actual = read_published_table(data, "cbs_donor.csv", ["Perioden"], weight=weight)
    assert actual["2021",] == pytest.approx(13_907.5)


@pytest.mark.parametrize("year", range(2008, 2020))
def test_eurostat_unions_are_detected(data, year):
    arguments = {"weight": str(year), "totals": "drop", "overlap": "keep"}
    actual = read_published_table(data, "eurostat_tps00001.tsv", ["geo"], **arguments)
    assert all(len(geo) == 2 for (geo,) in actual)
    assert {("DE",), ("LT",), ("UK",)} <= set(actual)


def test_zero_label_is_not_blank():
    frame = pd.DataFrame({"a": [0, 0, 1, 1], "b": [0, 1, 0, 1], "p": [9, 1, 3, 5]})
    assert len(read_cells(frame)) == 4


def test_union_without_its_members_is_accepted():
    assert len(read_cells(parse_frame("EU27_2020 446824, FR 67012, US 529000"))) == 3


def test_partial_coverage_is_rejected():
    frame = parse_frame("a 410113, b 204527, North 614640, c 88001, d 12007, e 99001")
    with pytest.raises(InputError, match="add up to 813,649 and 'North' is 614,640"):
        format_retained_labels(frame)
    assert format_retained_labels(frame, overlap="keep") == "a, b, c, d, e"


@pytest.mark.parametrize("name", ["SPOLU", "SPOLU 35%", "Koalice SPOLU"])
def test_largest_party_is_not_total(name):
    frame = parse_frame(f"{name} 1493905, a 1458140, b 839776, c 513910, d 251562, e 250397")
    assert len(read_cells(frame)) == 6
    frame.loc[0, "p"] = frame.p[1:].sum()
    assert format_retained_labels(frame) == "a, b, c, d, e"


@pytest.mark.parametrize("name", ["Ensemble", "Razem", "All"])
def test_largest_of_percentages_is_not_total(name):
    assert len(read_cells(parse_frame(f"{name} 35, a 27, b 16, c 11, d 7, e 4"))) == 6


def test_long_table_with_unorderable_labels_is_accepted():
    labels = pd.Series([pd.NA, 1, "x"] * 10_000, dtype=object)
    frame = pd.DataFrame({"a": labels, "p": np.arange(len(labels)) % 101})
    assert len(read_weighted(frame).weights) == len(frame)


def test_single_part_totals_are_rejected_with_other_totals():
    weights_by_label = {"x": [5701, 8939], "y": [1608, 2709], "Total": [7309, 11648]}
    frame = (
        pd.DataFrame(weights_by_label).T.rename_axis("a")[[0, 1, 0, 1]].set_axis([*"NSns"], axis=1)
    )
    with pytest.raises(InputError, match="may be its only part"):
        read_cells(frame, across="b", totals="drop")
    assert sum(read_with_advice(frame, across="b").values()) == 18_957


@pytest.mark.parametrize(("seed", "treatment"), [(500_197, "perturbed"), (500_135, "suppressed")])
def test_levels_with_approximately_equal_weight_are_dropped(seed, treatment):
    frame, finest = generate_multiway_table(seed, treatment)
    assert sum(read_cells(frame, totals="drop").values()) == frame.p[finest].sum()


@pytest.mark.parametrize("seed", [85, 182, 259])
def test_regression_accepts_weights_of_extreme_magnitudes(seed):
    rng = np.random.default_rng(seed)
    cells = 10.0 ** rng.uniform(-100, 0, (6, 4)) * (rng.random((6, 4)) < 0.5)
    for total, parts in find_sums_by_regression(cells, np.arange(6)):
        assert cells[parts].sum(axis=1).max(initial=0) <= cells[total].sum()
