import datetime as dt
import re
from decimal import Decimal
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot as plt

import relcomp as rc
from tests.fusion.test_two_table_bounds import compute_bounds
from tests.random_models import load_binary

INVALID_MATHTEXT = r"$\oops{<b>&$"


def get_texts(items):
    return [item.get_text() for item in items]


def load_mathtext_distribution():
    return rc.distribution(
        pd.DataFrame({INVALID_MATHTEXT: [INVALID_MATHTEXT, None], "n": [1, 2], "p": [1, 3]})
    )


def test_one_variable_draws_bars_with_literal_labels():
    ax = load_mathtext_distribution().marginal(INVALID_MATHTEXT).plot()
    assert [bar.get_width() for bar in ax.patches] == [0.25, 0.75]
    assert get_texts(ax.get_yticklabels()) == [INVALID_MATHTEXT, "(missing)"]


def test_two_variables_draw_heat_map_masked_outside_support():
    ax = plt.subplots()[1]
    assert load_mathtext_distribution().expected().plot(ax=ax) is ax
    np.testing.assert_equal(ax.images[0].get_array().filled(-1), [[1, -1], [-1, 3]])


def test_top_limits_plot_to_largest_rows():
    ax = load_binary("ABC", 1, 8, 3, 4, 5, 6, 7, 2).plot(top=2)
    assert get_texts(ax.get_yticklabels()) == ["0, 0, 1", "1, 1, 0"]
    assert ax.get_title() == "The 2 largest of 8 rows"
    assert ax.texts[-1].get_text() == "58.3% is in the other 6, and is not drawn"


def load_column(labels, weights=1):
    return rc.distribution(pd.DataFrame({"x": labels, "p": weights}))


def get_bar_heights(ax):
    return np.array([bar.get_height() for bar in ax.patches])


def parse_omitted_share(ax):
    return sum(map(float, re.findall(r"([\d.]+)% is", " ".join(get_texts(ax.texts))))) / 100


def test_unordered_labels_are_sorted_by_descending_value():
    ax = load_column(list("abcd"), [10, 30, 40, 20]).expected().plot(top=2)
    assert get_texts(ax.get_yticklabels()) == ["c", "b"]
    assert ax.texts[-1].get_text().startswith("30 (30%) is in the other 2")


ORDERED_LABEL_FACTORIES = {
    "integers": lambda n: np.arange(n) - 7,
    "fives": lambda n: 5 * np.arange(n),
    "floats": lambda n: np.arange(n) / 10,
    "decimals": lambda n: [Decimal(i) / 4 for i in range(n)],
    "decimals as text": lambda n: [f"{i / 2:.2f}" for i in range(n)],
    "days": lambda n: [dt.date(2020, 1, 1) + dt.timedelta(i) for i in range(n)],
    "months": lambda n: pd.date_range("1800", periods=n, freq="MS"),
    "hours in a zone": lambda n: pd.date_range("2020", periods=n, freq="h", tz="Europe/Prague"),
    "periods": lambda n: pd.period_range("1900", periods=n, freq="M"),
    "durations": lambda n: pd.to_timedelta(np.arange(n), "min"),
    "times": lambda n: [dt.time(i // 3600, i // 60 % 60, i % 60) for i in range(n)],
    "intervals": lambda n: pd.interval_range(0, n),
    "levels": lambda n: pd.Categorical(x := [f"${n - i}$" for i in range(n)], x, ordered=True),
}


EXTREME_DATES = {
    "first days": [dt.date.min + dt.timedelta(i) for i in range(50)],
    "all centuries": [dt.date(year, 12, 31) for year in range(199, 10_000, 200)],
    "last seconds": [dt.datetime.max - dt.timedelta(seconds=i) for i in range(50)],
    **{
        zone: [dt.datetime(year, 1, 2, tzinfo=ZoneInfo(zone)) for year in range(199, 10_000, 200)]
        for zone in ("Asia/Tokyo", "America/New_York")
    },
}


@pytest.mark.parametrize("label_type", EXTREME_DATES)
def test_plot_draws_extreme_dates(label_type):
    rows = pd.DataFrame({"x": pd.Series(EXTREME_DATES[label_type], dtype=object), "y": "a", "p": 1})
    f = rc.distribution(rows)
    for ax in (f.plot(), histogram := f.marginal("x").plot(top=np.int64(25))):
        ax.figure.draw_without_rendering()
    assert sum(get_bar_heights(histogram)) == pytest.approx(1)


@pytest.mark.parametrize("size", [60, 3_600])
@pytest.mark.parametrize("label_type", ORDERED_LABEL_FACTORIES)
def test_histogram_preserves_label_order_and_mass(label_type, size):
    weights = np.random.default_rng(size).uniform(1, 9, size)
    rows = pd.DataFrame({"x": ORDERED_LABEL_FACTORIES[label_type](size), "p": weights})
    ax = rc.distribution(rows.sample(frac=1, random_state=0)).plot()
    expected = weights.reshape(min(size, 120), -1).sum(axis=1) / weights.sum()
    np.testing.assert_allclose(get_bar_heights(ax), expected)


def test_decimal_strings_are_sorted_numerically():
    ax = load_column(["10.5", "9.5", None, "1.25"], [1, 2, 3, 4]).expected().plot()
    assert get_texts(ax.get_yticklabels()) == ["1.25", "9.5", "10.5", "(missing)"]
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [4, 2, 1, 3])


def test_histogram_preserves_numeric_gaps():
    ax = load_column([*range(20), *range(50, 70)]).plot()
    assert [bar.get_center()[0] for bar in ax.patches if bar.get_height()] == [
        *range(20),
        *range(50, 70),
    ]


def test_histogram_notes_share_of_outliers_and_missing():
    ax = load_column([*range(90), 9999, None, -np.inf], [1] * 90 + [5, 3, 2]).plot()
    assert len(ax.patches) == 90
    assert get_texts(ax.texts)[0].splitlines() == [
        "x: 2% is lower, down to -inf, and is not drawn",
        "x: 5% is higher, up to 9999, and is not drawn",
        "x: 3% is missing, and is not drawn",
    ]


@pytest.mark.parametrize(
    "labels", [[1, None], [1.0, np.inf], [np.inf, -np.inf], [2**62, 2**62 + 1]]
)
def test_plot_draws_two_extreme_labels(labels):
    ax = load_column(labels).plot(top=1)
    bar_lengths = [bar.get_width() if ax.get_title() else bar.get_height() for bar in ax.patches]
    assert sum(bar_lengths) + parse_omitted_share(ax) == pytest.approx(1)


@pytest.mark.parametrize("seed", range(6))
def test_drawn_and_omitted_mass_sum_to_one(seed):
    rng = np.random.default_rng(seed)
    skewed = np.where(rng.random(4000) < 0.1, np.nan, rng.standard_cauchy(4000).round(seed))
    rows = pd.DataFrame({"x": skewed, "town": [f"t{i}" for i in rng.zipf(1.5, 4000)]})
    f = rc.distribution(rows.assign(kind=rng.choice(["a", "b", None], 4000)), weight=None)
    ax = f.marginal("x").plot()
    assert get_bar_heights(ax).sum() + parse_omitted_share(ax) == pytest.approx(1, abs=1e-3)
    ax = f.plot()
    assert sum(bar.get_width() for bar in ax.patches) + parse_omitted_share(ax) == pytest.approx(
        1, abs=1e-3
    )
    for pair in (["kind", "x"], ["x", "kind"]):
        ax = f.marginal(*pair).plot()
        assert ax.images[0].get_array().sum() + parse_omitted_share(ax) == pytest.approx(
            1, abs=1e-3
        )


def test_heat_map_bins_numbers_and_keeps_top_labels():
    rows = pd.DataFrame({"town": [f"t{i // 4}" for i in range(240)], "x": range(240)})
    ax = rc.distribution(rows.assign(p=1 + rows.x // 4)).expected().plot()
    cells = ax.images[0].get_array()
    assert get_texts(ax.get_yticklabels()) == [f"t{i}" for i in range(59, 19, -1)]
    assert cells.shape == (40, 120)
    np.testing.assert_allclose(cells[0].filled(0), [0] * 118 + [120, 120])
    assert parse_omitted_share(ax) == pytest.approx(210 / 1830, abs=1e-3)


def test_bounds_plot_draws_intervals():
    bounds = rc.bounds(load_binary("AB", 1, 2, 3, 4), load_binary("BC", 1, 3, 2, 2))
    ax, expected = bounds.plot(), bounds.to_pandas(sort=True)
    ends = [segment[:, 0] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(ends, expected[["lower", "upper"]])
    np.testing.assert_allclose(ax.lines[0].get_xdata(), expected.p)


@pytest.mark.parametrize(("group_count", "axis"), [(3, 0), (40, 1)])
def test_mean_bounds_plot_draws_every_group(group_count, axis):
    f = rc.distribution(pd.DataFrame({"y": np.arange(-90, 10)}), weight=None)
    g = rc.distribution(pd.DataFrame({"z": np.arange(group_count), "p": range(1, group_count + 1)}))
    bounds = compute_bounds(f, g, given="z", mean="y")
    ax, expected = bounds.plot(), bounds.to_pandas(sort=True)
    ends = [segment[:, axis] for segment in ax.collections[0].get_segments()]
    np.testing.assert_allclose(ends, expected[["lower", "upper"]])
    np.testing.assert_allclose(ax.lines[0].get_data()[axis], expected["mean"])
    assert (ax.get_xlim(), ax.get_ylim())[axis][0] < expected.lower.min()


def test_fit_report_plot_draws_error_history():
    joint = load_binary("ABC", 1, 2, 3, 4, 5, 6, 7, 9)
    report = rc.fit_margins([joint.marginal(*pair) for pair in ("AB", "BC", "AC")]).fit_report
    np.testing.assert_allclose(report.plot().lines[0].get_ydata(), report.history, atol=1e-16)


def test_few_targets_draw_bars_with_deviations():
    soft = rc.control(pd.DataFrame({"x": [INVALID_MATHTEXT, "b"], "count": [40, 80]}), sd=1)
    cells = rc.fit_margins([rc.control(100), soft]).fit_report.cells
    ax, rows = cells.plot(), cells.to_pandas(sort=True)
    np.testing.assert_allclose([bar.get_width() for bar in ax.patches], [100, 40, 80])
    np.testing.assert_allclose(ax.lines[0].get_xdata(), rows.fitted)
    assert get_texts(ax.texts)[0] == "100"
    assert re.fullmatch(r"30\S* \(−\S+\)", get_texts(ax.texts)[1])
    assert ax.get_title().startswith("2 of 3 cells differ, by up to 10")
    assert get_texts(cells.of(1).plot().get_yticklabels()) == [INVALID_MATHTEXT, "b"]


def test_many_targets_draw_scatter_plot():
    joint = load_binary("ABC", 1, 2, 3, 4, 5, 6, 7, 900)
    f = rc.fit_margins([joint.marginal(*pair) for pair in ("AB", "BC", "AC")])
    assert f.fit_report.cells.plot(top=5).get_title() == "All 12 cells agree"
    cells = f.population(50, seed=1).cells
    points = np.concatenate([line.get_xydata() for line in cells.plot(top=5).lines[:-1]])
    np.testing.assert_allclose(points, cells.to_pandas(sort=True)[["target", "fitted"]])
    assert joint.population(5, seed=1).cells.plot().get_title() == "The table has no cells"


def test_plot_rejects_invalid_requests():
    large_model = rc.compose(*(load_binary([f"x{i}"]) for i in range(130)))
    with pytest.raises(rc.TooLargeError):
        large_model.plot()
    for call in (load_binary("A").support.plot, lambda: load_binary("A").plot(top=0)):
        with pytest.raises(rc.InputError):
            call()


@pytest.mark.parametrize(("counts", "scale"), [([3, 12], "linear"), ([0.02, 60], "log")])
def test_weighting_plot_draws_ratios(counts, scale):
    records = pd.DataFrame({"x": list("aabbbb"), "w": [1, 1, 2, 2, 2, 0]}, index=list("uvwxyz"))
    control = rc.control(pd.DataFrame({"x": ["a", "b"], "count": counts}))
    w = rc.reweight(records, [control], weight="w", bounds=(None, 20))
    expected = [counts[0] / 2] * 2 + [counts[1] / 6] * 3 + [np.nan]
    pd.testing.assert_series_equal(w.ratios, pd.Series(expected, records.index, name="ratio"))
    ax = w.plot()
    assert (list(get_bar_heights(ax)[[0, -1]]), get_bar_heights(ax).sum(), ax.get_xscale()) == (
        [2, 3],
        5,
        scale,
    )
    assert [line.get_xdata()[0] for line in ax.lines] == [1, 20]
    assert w.cells.plot().get_title() == "All 2 cells agree"


def test_posterior_plot_does_not_sum_across_cases():
    ax = load_binary("AB", 1, 2, 3, 4).posteriors(pd.DataFrame({"A": [0, 1] * 200}), "B").plot()
    assert ax.images[0].get_array().max() == pytest.approx(2 / 3)
