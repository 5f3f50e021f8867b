"""How often 95% intervals for areas cover the truth, over repeated samples of clusters.

Each population has an `area`, a covariate `x` and an outcome `y`. Its census counts area and x, and
its survey samples clusters within strata. The composition assumes that y is independent of the area
given x. Where that holds, an area's mean is that of the census composed with the whole population's
table of x and y. So each sample is compared with two truths: that mean, and the actual one.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

import relcomp as rc

CLUSTER_SIZE = 12


class Scenario(NamedTuple):
    """`records` has stratum, cluster, area, x and y. `cluster_count` are sampled per stratum."""

    name: str
    records: pd.DataFrame
    cluster_count: int
    method: str = "jackknife"


def simulate_population(seed, area_count, stratum_count, draw_outcome):
    """Return areas of unequal size and composition, with heavy-tailed effects on the outcome."""
    rng = np.random.default_rng(seed)
    cluster_counts = 20 + rng.gamma(2, 2_500 / area_count, area_count).astype(int)
    cluster_areas = np.repeat(np.arange(area_count), cluster_counts)
    cluster = np.repeat(np.arange(len(cluster_areas)), rng.integers(6, 19, len(cluster_areas)))
    area = cluster_areas[cluster]
    x = rng.binomial(3, rng.beta(5, 5, area_count)[area])
    area_effects = 0.3 * rng.standard_t(5, area_count)
    score = 0.5 * (x - 1.5) + area_effects[area] + rng.normal(0, 0.35, len(cluster_areas))[cluster]
    columns = {"stratum": area % stratum_count, "cluster": cluster, "area": area, "x": x}
    return pd.DataFrame(columns).assign(y=draw_outcome(rng, score))


def cluster_records(records, similarity):
    """Group each area's records into clusters whose members have similar `similarity`."""
    noise = np.random.default_rng(0).normal(0, similarity.std(), len(records))
    records = records.assign(key=similarity + noise).sort_values(["area", "key"], ignore_index=True)
    ranks = records.groupby("area").cumcount()
    cluster = (ranks % CLUSTER_SIZE == 0).cumsum()
    return records.assign(cluster=cluster, stratum=records["area"] % 4).drop(columns="key")


def list_scenarios(data_directory):
    def draw_binary(intercept):
        return lambda rng, score: (rng.random(len(score)) < expit(intercept + score)).astype(int)

    def draw_income(rng, score):
        return np.round(200 * np.exp(0.5 * score + rng.normal(0, 0.6, len(score))))

    def draw_change(rng, score):
        return np.round(10 * (score + rng.laplace(0, 1, len(score))))

    yield Scenario("share, 80 areas", simulate_population(1, 80, 5, draw_binary(-0.7)), 40)
    yield Scenario("share of 4%, 50 areas", simulate_population(2, 50, 5, draw_binary(-3.4)), 50)
    yield Scenario(
        "income, 120 areas", simulate_population(3, 120, 6, draw_income), 50, "bootstrap"
    )
    yield Scenario("income, 30 areas as strata", simulate_population(4, 30, 30, draw_income), 2)
    yield Scenario("signed value, 8 areas", simulate_population(5, 8, 2, draw_change), 20)
    if data_directory is None:
        return
    adult = pd.read_csv(data_directory / "tables/adult/adult.csv")
    columns = {
        "area": adult["occupation"] * 3 + adult["marital-status"].clip(upper=2),
        "x": adult["education-num"].clip(7, 13) // 2 * 2 + adult["sex"],
        "y": adult["income>50K"],
    }
    yield Scenario("Adult, high income", cluster_records(pd.DataFrame(columns), adult["age"]), 50)
    homes = pd.read_parquet(
        data_directory / "survey/pums_wa_housing_2016.parquet",
        columns=["PUMA", "NP", "BDSP", "HINCP"],
    ).dropna()
    columns = {
        "area": pd.factorize(homes["PUMA"])[0],
        "x": homes["NP"].clip(upper=4),
        "y": homes["HINCP"],
    }
    yield Scenario("ACS, income", cluster_records(pd.DataFrame(columns), homes["BDSP"]), 50)


def draw_survey(scenario, rng):
    """Sample clusters without replacement, and add the columns `w` and `population_size`."""
    records = scenario.records
    clusters = records[["stratum", "cluster"]].drop_duplicates()
    clusters["population_size"] = clusters.groupby("stratum")["cluster"].transform("size")
    sampled = clusters.groupby("stratum").sample(scenario.cluster_count, random_state=rng)
    survey = records.merge(sampled)
    return survey.assign(w=survey["population_size"] / scenario.cluster_count)


def simulate_samples(scenario, sample_count):
    """Return the estimates for each sample and area, with both truths."""
    rng = np.random.default_rng(0)
    records = scenario.records
    cell_means = records.groupby("x")["y"].transform("mean")
    truths = records.assign(assumed=cell_means).groupby("area")[["y", "assumed"]].mean()
    results = []
    with rc.connect() as database:
        census = database.distribution(records, ["area", "x"], weight=None)
        for seed in range(sample_count):
            design = rc.SurveyDesign(
                "stratum", "cluster", "population_size", method=scenario.method, seed=seed
            )
            sample = draw_survey(scenario, rng)
            survey = database.distribution(sample, ["area", "x", "y"], weight="w", design=design)
            direct = survey.mean("y", by="area").estimate_errors()
            composed = (census >> survey.marginal("x", "y")).mean("y", by="area").estimate_errors()
            composite = rc.shrink_estimates(direct, composed).to_pandas()
            rows = composite.merge(composed.to_pandas(), on="area", suffixes=("", "_composed"))
            results.append(rows.join(truths, on="area"))
    return pd.concat(results)


def summarize_samples(rows):
    def compute_coverage(truth, suffix=""):
        return rows[truth].between(rows[f"ci_lower{suffix}"], rows[f"ci_upper{suffix}"])

    def compute_rmse(column, selected):
        return np.sqrt(np.mean((selected[column] - selected["y"]) ** 2))

    is_sampled = rows["direct"].notna()
    sampled = rows[is_sampled]
    return {
        "composed, assumption holds": compute_coverage("assumed", "_composed").mean(),
        "composed, it fails": compute_coverage("y", "_composed").mean(),
        "composite": compute_coverage("y").mean(),
        "composite, no sample": compute_coverage("y")[~is_sampled].mean(),
        "RMSE over direct": compute_rmse("estimate", sampled) / compute_rmse("direct", sampled),
        "RMSE over composed": compute_rmse("estimate", rows) / compute_rmse("synthetic", rows),
    }


def run_suite(bench):
    sample_count = bench.select_size(200, 1)
    print(f"\nCoverage of 95% intervals, and the composite's error, in {sample_count} samples")
    for scenario in list_scenarios(None if bench.tiny else bench.data_directory):
        summary = summarize_samples(simulate_samples(scenario, sample_count))
        figures = (f"{name} {value:.1%}" for name, value in summary.items() if not np.isnan(value))
        bench.print_note(f"{scenario.name}: {'; '.join(figures)}")
        assert summary["composite"] > summary["composed, it fails"]
        if not bench.tiny:
            assert 0.92 <= summary["composed, assumption holds"] <= 0.98
            assert summary["composite"] >= 0.9
