from itertools import combinations, product
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import relcomp as rc
from relcomp.config import set_config
from relcomp.sampling import balanced_population, class_allocation
from relcomp.sampling.rounding.balanced_rounding import round_balanced
from relcomp.sampling.rounding.constraint_groups import ConstraintGroup, Priority
from tests.random_models import (
    generate_valid_recipe,
    load_binary,
    random_generators,
    sample_subset,
    to_row_dict,
)
from tests.sampling.goodness_of_fit import assert_marginals_within_one


def fit_random_margins(sizes, margins, n, seed=0, density=1.0, db=rc, **options):
    """Return a fit to the margins of a random integer table, and those margins' counts."""
    rng = np.random.default_rng(seed)
    cells = pd.DataFrame(product(*map(range, sizes.values())), columns=list(sizes))
    cells = cells[rng.random(len(cells)) < density]
    cells["p"] = rng.gamma(2, size=len(cells))
    true_table = cells.assign(p=rng.multinomial(n, cells.p / cells.p.sum()))
    counts = [true_table.groupby(list(names)).p.sum() for names in margins]
    tables = [db.distribution(count.reset_index()) for count in counts]
    return rc.fit_margins(tables, start=db.distribution(cells), **options), counts


def compute_margin_errors(population, counts):
    sums = (population.groupby(count.index.names)["count"].sum() for count in counts)
    return [a.sub(b, fill_value=0).abs().sum() for a, b in zip(sums, counts, strict=True)]


def build_group(indices, coefficients=None, priority=Priority.HARD):
    coefficients = (
        None if coefficients is None else np.reshape(coefficients, (len(indices), -1)).astype(float)
    )
    return ConstraintGroup(
        np.reshape(indices, (len(indices), -1)), coefficients, np.max(indices) + 1, priority
    )


@given(random_generators)
def test_cells_and_guaranteed_marginals_are_within_one(rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 3))
    oracle, exact_variables = recipe.exact(), sample_subset(rng, recipe.variables, least=0)
    balance_sets = [sample_subset(rng, recipe.variables, least=0) for _ in range(rng.randint(1, 4))]
    n = rng.choice([0, 1, 7, 360, 10**6 + 3, 10**12])
    population = recipe.build().population(
        n, exact=exact_variables, balance=balance_sets, seed=rng.randrange(99)
    )
    counts = to_row_dict(population.to_pandas(), "count")
    assert list(population.to_pandas().columns) == [*oracle.variables, "count"]
    guaranteed_sets = [exact_variables[:depth] for depth in range(len(exact_variables) + 1)]
    guaranteed_sets += balance_sets if len(balance_sets) + bool(exact_variables) <= 2 else []
    assert_marginals_within_one(counts, oracle, n, guaranteed_sets)
    cells = population.cells.to_pandas().groupby("margin")[["target", "fitted"]].sum()
    assert cells.to_numpy() == pytest.approx(np.full((len(balance_sets), 2), n))


@pytest.mark.parametrize(
    ("size", "density", "n"), [(3, 1, 11), (60, 0.3, 3_000), (400, 0.05, 10**7)]
)
def test_two_margins_are_always_met(size, density, n):
    fit, counts = fit_random_margins({"a": size, "b": size + 1}, ["a", "b"], n, density=density)
    for seed in range(3):
        assert compute_margin_errors(fit.population(seed=seed).to_pandas(), counts) == [0, 0]
    assert size < 10 or any(
        compute_margin_errors(fit.population(balance=(), seed=0).to_pandas(), counts)
    )


def test_two_margins_are_met_from_approximate_expectations():
    rng = np.random.default_rng(0)
    a, b = np.indices((40, 40)).reshape(2, -1)
    expected = 0.25 + rng.normal(0, 0.02, len(a))
    targets = {build_group(a): np.full(40, 10), build_group(b): np.full(40, 10)}
    counts = round_balanced(expected * 400 / expected.sum(), 400, list(targets), targets, 0)
    assert {*np.bincount(a, counts), *np.bincount(b, counts)} == {10}


def test_zone_and_district_margins_are_met():
    sizes = {"district": 3, "zone": 6, "size": 3, "age": 3, "income": 3, "work": 2, "rest": 2}
    margins = [["district", "zone", v] for v in ("size", "age", "income")] + [["district", "work"]]
    fit, counts = fit_random_margins(sizes, margins, 900)
    population = fit.population(seed=1)
    assert compute_margin_errors(population.to_pandas(), counts) == [0] * 4
    merged = fit.expected().to_pandas().merge(population.to_pandas(), on=list(sizes), how="outer")
    assert ((merged.count_x - merged.count_y.fillna(0)).abs() < 1).all()
    cells = population.cells.to_pandas()
    assert list(cells.columns) == ["margin", "cell", "target", "fitted"]
    assert cells.target.to_numpy() == pytest.approx(cells.fitted)
    assert population.cells.of(3).to_pandas(sort=True).fitted.tolist() == counts[3].tolist()


def test_all_two_way_margins_are_met():
    fit, counts = fit_random_margins(dict.fromkeys("abc", 5), list(combinations("abc", 2)), 700)
    assert compute_margin_errors(fit.population(seed=0).to_pandas(), counts) == [0] * 3


def test_cells_report_infeasible_margins():
    # Any two of these four cells share a label, so two records cannot split all three evenly.
    frame = pd.DataFrame([(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0)], columns=list("abc"))
    f = rc.distribution(frame, weight=None)
    for seed in range(5):
        cells = f.population(2, exact="c", balance=["a", "b"], seed=seed).cells.to_pandas()
        assert (cells.target - cells.fitted).abs().sum() == 2


@pytest.mark.parametrize("count", [1, 2, 3, 4])
def test_rounding_bias_is_negligible(count):
    # Each of the identical zones is an independent trial.
    trial_count, shape = 1_500, (2, 3, 2, 2)
    labels = np.indices(shape).reshape(4, -1)
    expected = np.random.default_rng(3).gamma(1, size=24)
    for label in np.tile(labels, (200, 1)):
        expected *= (12 / (label.max() + 1) / np.bincount(label, expected))[label]
    zones = np.repeat(np.arange(trial_count), 24)
    groups = [
        build_group(zones * k + np.tile(v, trial_count)) for k, v in zip(shape, labels, strict=True)
    ]
    counts = round_balanced(np.tile(expected, trial_count), 12 * trial_count, groups[:count], {}, 1)
    for group in groups[:count]:
        assert np.ptp(group.compute_sums(counts)[:-1]) == 0
    bias = np.abs(counts.reshape(trial_count, 24).mean(axis=0) - expected)
    error = np.sqrt(expected % 1 * (1 - expected % 1) / trial_count)
    assert (bias < 4 * error + 0.02 * (count > 2)).all()


def test_fractional_margins_are_rounded_without_bias():
    expected, groups = (
        np.array([0.1, 0.7, 0.45, 1.75]),
        [build_group([0, 0, 1, 1]), build_group([0, 1, 0, 1])],
    )
    counts = [round_balanced(expected, 3, groups, {}, seed) for seed in range(300)]
    assert np.mean(counts, axis=0) == pytest.approx(expected, abs=0.09)


def test_member_counts_and_amounts_are_within_tolerance():
    rng = np.random.default_rng(0)
    zone = np.repeat(np.arange(20), 300)
    members, income = rng.integers(0, 4, (6_000, 2)), rng.gamma(2, 20_000, 6_000)
    expected = rng.gamma(1, size=6_000)
    expected *= 50 / np.bincount(zone, expected)[zone]
    groups = [
        build_group(zone),
        build_group(zone[:, None] * 2 + [0, 1], members),
        build_group(zone, income),
    ]
    counts = round_balanced(expected, 1_000, groups, {}, 0)
    zones, persons, incomes = (np.abs(t.compute_sums(counts - expected)).max() for t in groups)
    assert zones < 1e-9
    assert persons < 1
    assert incomes < 0.1 * income.mean()


def test_seeded_population_is_independent_of_thread_count():
    sizes, results = {"zone": 150, "a": 6, "b": 5, "c": 4, "rest": 12}, []
    for threads in (1, 4):
        with rc.connect(threads=threads) as db:
            fit = fit_random_margins(sizes, [["zone", v] for v in "abc"], 30_000, db=db)[0]
            results.append(fit.population(seed=5).to_pandas(sort=True))
            reseeded = fit.population(seed=6).to_pandas(sort=True)
    pd.testing.assert_frame_equal(*results)
    assert not reseeded.equals(results[0])


def test_population_is_independent_of_batch_size(monkeypatch):
    fit = fit_random_margins({"a": 9, "b": 9, "rest": 5}, ["a", "b"], 300)[0]
    expected = fit.population(seed=0).to_pandas(sort=True)
    set_config(population_batch_rows=10)
    with mock.patch.object(
        class_allocation, "_allocate_batch", wraps=class_allocation._allocate_batch
    ) as allocate:
        population = fit.population(seed=0)
        population.num_rows()
    assert allocate.call_count > 1
    pd.testing.assert_frame_equal(population.to_pandas(sort=True), expected)
    assert len(population.records().to_pandas()) == 300


def test_loaded_fit_is_balanced(tmp_path):
    with rc.connect(tmp_path / "fit.duckdb") as db:
        fit, counts = fit_random_margins({"a": 20, "b": 20}, ["a", "b"], 500, db=db)
        db.save("fit", fit)
    with rc.connect(tmp_path / "fit.duckdb") as db:
        assert compute_margin_errors(db.load("fit").population(seed=0).to_pandas(), counts) == [
            0,
            0,
        ]


def test_cells_are_empty_without_balance():
    cells = load_binary("AB", 1, 2, 3, 4).population(5, seed=0).cells.to_pandas()
    assert (list(cells.columns), len(cells)) == (["margin", "cell", "target", "fitted"], 0)


@pytest.mark.parametrize(
    ("balance", "message"),
    [
        (True, "not a bool"),
        ([["A", "C"]], "no variable 'C'"),
        (3, "no variable 3"),
        ([["A", "A"]], "A"),
    ],
)
def test_population_rejects_invalid_balance(balance, message):
    with pytest.raises(rc.InputError, match=message):
        load_binary("AB").population(5, balance=balance)


def test_population_rejects_tables_as_balance():
    with pytest.raises(rc.InputError, match="fit_margins"):
        load_binary("AB").population(5, balance=[load_binary("A")])


def test_population_rejects_too_many_classes(monkeypatch):
    f = load_binary("AB", 1, 2, 3, 4)
    monkeypatch.setattr(balanced_population, "get_machine_memory", lambda: 300)
    with pytest.raises(rc.TooLargeError, match=r"4 classes.*balance=\(\)"):
        f.population(5, balance=["A", "B"]).to_pandas()
    assert f.population(5, balance=()).to_pandas()["count"].sum() == 5


def test_population_rejects_too_many_configurations():
    f = rc.compose(*(load_binary([f"x{i}"]) for i in range(40)))
    with pytest.raises(rc.TooLargeError, match="sample"):
        f.population(10, balance=["x0", "x1"]).to_pandas()
