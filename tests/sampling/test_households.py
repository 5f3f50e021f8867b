from itertools import product

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.fitting.public_problems import load_calm_problem
from tests.random_models import load_binary


@pytest.fixture(scope="module")
def survey():
    rng = np.random.default_rng(0)
    households = pd.DataFrame({"hh": np.arange(200) * 3, "cars": rng.integers(3, size=200)})
    persons = households.loc[households.index.repeat(rng.integers(1, 5, 200)), ["hh"]].reset_index(
        drop=True
    )
    persons["age"] = rng.choice(["child", "adult", "senior"], len(persons))
    return households, persons.assign(height=rng.normal(1.7, 0.1, len(persons)))


def compute_control_errors(population):
    cells = population.cells.to_pandas()
    return (cells.target - cells.fitted).abs().groupby(cells.margin).sum().tolist()


def test_population_meets_household_and_person_controls(survey):
    seed_households, persons = survey
    true_table = seed_households.sample(900, replace=True, random_state=0).assign(
        zone=np.arange(900) % 12
    )
    cars = true_table.value_counts(["zone", "cars"]).sort_index()
    ages = true_table.merge(persons).value_counts(["zone", "age"]).sort_index()
    controls = [
        rc.control(cars.reset_index()),
        rc.control(ages.reset_index(), members=persons, on="hh"),
    ]
    population = rc.fit_margins(
        controls, start=rc.distribution(seed_households, weight=None)
    ).population(seed=0)
    households = population.records("household").to_pandas()
    members = population.members(persons, on="hh", number="household").to_pandas()

    assert compute_control_errors(population) == [0, 0]
    assert households.household.tolist() == list(range(1, 901))
    expected = households[["household", "hh"]].merge(persons)
    pd.testing.assert_frame_equal(members.astype({"age": str}), expected)
    assert households.value_counts(["zone", "cars"]).to_dict() == cars.to_dict()
    assert households.merge(members).value_counts(["zone", "age"]).to_dict() == ages.to_dict()


def test_partial_targets_scale_with_population_size(survey):
    start = rc.distribution(survey[0], weight=None)
    fit = rc.fit_margins(
        [rc.control(100), rc.control(pd.DataFrame({"cars": [0], "count": [40]}))], start=start
    )
    for size, target in ((None, 40), (50, 20)):
        cells = fit.population(size, seed=0).cells.of(1).to_pandas()
        assert cells.to_numpy().tolist() == [[0, pytest.approx(target), target]]


def test_hard_total_overrides_conflicting_soft_targets():
    household_types = pd.DataFrame({"size": [1, 2, 2], "other": [0, 0, 1]})
    zones = pd.DataFrame({"zone": range(30), "count": 10})
    controls = [
        rc.control(zones),
        rc.control(zones.assign(size=2, count=5), sd=1),
        rc.control(30 * 15 + 12, of="size"),
    ]
    fit = rc.fit_margins(controls, start=rc.distribution(household_types, weight=None))
    assert compute_control_errors(fit.population(seed=0)) == [0, 12, 0]


def test_records_repeat_each_configuration_in_order():
    f = load_binary("AB", 5_000, 0, 1, 9_000)
    records = f.population(14_001, seed=0).records()
    assert records.num_rows() == 14_001
    expected = [[0, 0]] * 5_000 + [[1, 0]] + [[1, 1]] * 9_000
    assert records.to_pandas().set_index("record").to_numpy().tolist() == expected
    assert f.marginal().population(2).records().to_pandas().record.tolist() == [1, 2]
    assert f.population(0).records().to_pandas().shape == (0, 3)


@pytest.mark.parametrize(
    ("columns", "on", "message"),
    [
        ({"A": [0, 7, 7]}, "A", "2 of the members .* none has A = 7"),
        ({"A": [*range(10, 310)] * 2}, "A", "600 of the members .* 14 and 295 more"),
        ({"A": [0, None]}, "A", "belong to no record"),
        ({"b": [0]}, "A", "no column 'A'"),
        ({"C": [0]}, "C", "no variable 'C'"),
        ({"A": [0], "Record": [1]}, "A", "cannot be called 'record'"),
    ],
)
def test_members_rejects_invalid_source(columns, on, message):
    with pytest.raises(rc.InputError, match=message):
        load_binary("AB").population(5).members(pd.DataFrame(columns), on)


@pytest.mark.parametrize("number", ["A", "", None])
def test_records_rejects_invalid_number_column(number):
    with pytest.raises(rc.InputError, match="cannot be called"):
        load_binary("AB").population(5).records(number)


def test_calm_error_is_below_populationsim(data):
    controls, start = load_calm_problem(data / "calibration" / "calm")
    totals, *five, persons = compute_control_errors(
        rc.fit_margins(controls, start=start).population(seed=0)
    )
    assert (totals, persons) == (0, 0)
    assert sum(five) <= 12


@pytest.mark.parametrize("seed", range(6))
def test_population_is_a_rounding_if_a_feasible_one_exists(seed):
    rng = np.random.default_rng(seed)
    households = pd.DataFrame({"home": range(6), "car": rng.choice(["no", "yes"], 6)})
    persons = pd.DataFrame({"home": rng.integers(0, 6, 12), "sex": rng.choice(["f", "m"], 12)})
    true_table = households.merge(pd.DataFrame({"zone": [0, 1]}), "cross")
    true_table["count"] = rng.integers(1, 5, 12)
    controls = [
        rc.control(true_table, ["zone", "car"], totals="keep"),
        rc.control(
            true_table.merge(persons), ["zone", "sex"], members=persons, on="home", totals="keep"
        ),
    ]
    fit = rc.fit_margins(controls, start=rc.distribution(households, weight=None))
    population = fit.population(seed=seed)
    expected, actual = (
        true_table[["zone", "home"]].merge(table.to_pandas(), "left")["count"].fillna(0).to_numpy()
        for table in (fit.expected(), population)
    )
    members = pd.crosstab(persons.home, persons.sex).reindex(true_table.home, fill_value=0)
    coefficients = np.hstack([pd.get_dummies(true_table.car), members])
    matrix = np.hstack(
        [coefficients * (true_table[["zone"]].to_numpy() == zone) for zone in (0, 1)]
    )
    roundings = np.array(list(product(*({np.floor(e), np.ceil(e)} for e in expected.round(6)))))
    roundings = roundings[roundings.sum(axis=1) == true_table["count"].sum()]
    # Each equivalence class of households also stays within 1 of its expectation.
    is_equivalent = (matrix[:, None] == matrix).all(axis=2)
    roundings = roundings[(np.abs((roundings - expected) @ is_equivalent) < 1).all(axis=1)]
    errors = np.abs((roundings - true_table["count"].to_numpy()) @ matrix).sum(axis=1)
    assert not ((actual - true_table["count"].to_numpy()) @ matrix).any()
    assert (roundings == actual).all(axis=1).any() == (errors.min() == 0)
    expected_members = population.records().to_pandas().merge(persons)
    assert len(population.members(persons, on="home").to_pandas()) == len(expected_members)
