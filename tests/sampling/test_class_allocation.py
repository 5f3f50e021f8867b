import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from tests.oracle import ExactTable
from tests.random_models import load_exact, to_row_dict
from tests.sampling.goodness_of_fit import assert_marginals_within_one

HOUSEHOLDS = ExactTable.from_rows(
    ["size", "id"],
    [((i % 3, i), weight) for i, weight in enumerate([1, 2, 30, 7, 11, 5, 3, 40, 1])],
)


@pytest.mark.parametrize("zone_size", [1, 13])
def test_zones_that_share_a_profile_are_rounded_without_bias(zone_size):
    zone_count = 3_000
    zones = rc.distribution(pd.DataFrame({"zone": range(zone_count)}), weight=None)
    population = (zones >> load_exact(HOUSEHOLDS)).population(
        zone_size * zone_count, balance=[["zone", "size"]], exact="zone", seed=0
    )
    counts = population.to_pandas().pivot_table("count", "zone", "id", fill_value=0)
    expected = np.array([float(zone_size * HOUSEHOLDS.p[i % 3, i]) for i in counts.columns])
    assert counts.shape == (zone_count, 9)
    assert (np.abs(counts - expected) < 1).all(axis=None)
    errors = np.sqrt(expected % 1 * (1 - expected % 1) / zone_count)
    assert (np.abs(counts.mean() - expected) < 4 * errors).all()


@pytest.mark.parametrize("n", [0, 100, 10**9, 10**13 + 7])
def test_counts_are_within_one_of_oracle_at_any_size(n):
    for seed in range(3):
        population = load_exact(HOUSEHOLDS).population(n, balance=["size"], seed=seed)
        counts = to_row_dict(population.to_pandas(), "count")
        assert_marginals_within_one(counts, HOUSEHOLDS, n, [[], ["size"]])


def test_model_without_variables_has_one_configuration():
    population = load_exact(HOUSEHOLDS).marginal().population(5, balance=[[]], seed=0)
    assert population.to_pandas()["count"].tolist() == [5]
