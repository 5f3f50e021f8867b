"""Fay-Herriot estimates: against quadrature and closed forms, and through the public call."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import relcomp as rc
from relcomp.uncertainty import fay_herriot
from relcomp.uncertainty.fay_herriot import AreaEstimates

COLUMNS = ["direct", "synthetic", "estimate", "rmse", "ci_lower", "ci_upper"]
CLUSTER_COUNTS = [0, 1, 2, 3, 4, 6, 9, 40]


@pytest.mark.parametrize(("area_count", "effect_sd"), [(4, 2.0), (12, 0.0), (60, 1.0)])
def test_posterior_means_match_quadrature(area_count, effect_sd):
    rng = np.random.default_rng(area_count)
    psi = rng.uniform(0.2, 3, area_count)
    r = rng.normal(0, np.sqrt(psi + effect_sd**2))

    def integrate_posterior(function):
        def evaluate_integrand(a):
            likelihood = np.prod(4 * stats.norm.pdf(r, 0, np.sqrt(a + psi)))
            return np.append(function(a), 1) * likelihood / (a + stats.hmean(psi))

        *integrals, mass = integrate.quad_vec(evaluate_integrand, 0, np.inf, epsrel=1e-6)[0]
        return np.array(integrals) / mass

    means = integrate_posterior(lambda a: a / (a + psi) * r)
    variances = integrate_posterior(
        lambda a: a * psi / (a + psi) + (a / (a + psi) * r - means) ** 2
    )
    weight, mse, _ = fay_herriot.average_over_posterior(np.append(r, np.nan), np.append(psi, 1), 0)
    np.testing.assert_allclose(weight[:-1] * r, means, rtol=2e-3)
    np.testing.assert_allclose(mse, [*variances, *integrate_posterior(float)], rtol=2e-3)


def test_many_areas_give_the_james_stein_weight():
    residuals = np.random.default_rng(0).normal(0, 2, 20_000)
    weight, mse, _ = fay_herriot.average_over_posterior(residuals, np.ones(20_000), 0)
    np.testing.assert_allclose([weight, mse], 1 - 1 / np.mean(residuals**2), rtol=1e-3)


@pytest.mark.parametrize("degrees", [1, 400])
def test_variances_are_pooled_only_if_they_are_noisy(degrees):
    rng = np.random.default_rng(0)
    psi = np.ones(300) if degrees == 1 else np.tile([1.0, 100.0], 150)
    variances, ones = psi * rng.chisquare(degrees, 300) / degrees, np.ones(300)
    areas = AreaEstimates(ones, variances, ones, ones, ones * (degrees + 1), ones, ones)
    smoothed = fay_herriot.smooth_variances(areas, "real")[0]
    np.testing.assert_allclose(np.quantile(smoothed / psi, [0.1, 0.9]), 1, rtol=0.25)


def test_intervals_are_exact_for_binomial_and_poisson_counts():
    share = np.array([0.12])
    actual = fay_herriot.compute_intervals(share, share * (1 - share) / 50, 0.9, "proportion")
    np.testing.assert_allclose(np.ravel(actual), stats.binomtest(6, 50).proportion_ci(0.9))
    actual = fay_herriot.compute_intervals(np.array([10.0]), np.array([10.0]), 0.95, "positive")
    np.testing.assert_allclose(np.ravel(actual), [4.7954, 18.3904], atol=1e-4)


def generate_records(cluster_counts=CLUSTER_COUNTS):
    """Return clusters of 8 records. Nobody is poor in the area with the second most clusters."""
    rng = np.random.default_rng(0)
    area = np.repeat(np.arange(len(cluster_counts)), np.multiply(cluster_counts, 8))
    x = rng.integers(0, 2, len(area))
    y = (x + 0.8 * rng.normal(size=len(cluster_counts))[area] + rng.normal(size=len(area))).round(1)
    columns = {"area": area, "x": x, "y": y, "cluster": np.arange(len(area)) // 8, "w": 100}
    return pd.DataFrame(columns).assign(
        poor=((y < 0) & (area != 6)).astype(int), income=np.exp(y), band=np.digitize(y, [0, 1])
    )


def load_tables(records, design=None):
    """Return the survey, and its composition with a census whose areas are text."""
    survey = rc.distribution(records, weight="w", design=design or rc.SurveyDesign(None, "cluster"))
    cells = [
        (str(a), x, 400 * k + 50 + 9 * x * a) for a, k in enumerate(CLUSTER_COUNTS) for x in (0, 1)
    ]
    census = rc.distribution(pd.DataFrame(cells, columns=["area", "x", "p"]), totals="keep")
    return survey, census >> survey.marginal("x", "y", "poor", "income", "band")


def shrink_tables(tables, query, **options):
    direct, synthetic = map(query, tables)
    return rc.shrink_estimates(direct.estimate_errors(), synthetic, **options).to_pandas(sort=True)


@pytest.fixture(scope="module")
def tables():
    return load_tables(generate_records())


@pytest.mark.parametrize(
    ("query", "low", "high"),
    [
        (lambda f: f.mean("y", by="area"), -np.inf, np.inf),
        (lambda f: f.mean("poor", by="area"), 0, 1),
        (lambda f: f.mean("income", by="area"), 0, np.inf),
        (lambda f: f.sum("y", by="area"), -np.inf, np.inf),
        (lambda f: f.std("y", by="area"), 0, np.inf),
        (lambda f: f.quantile("y", 0.5, by="area"), -np.inf, np.inf),
        (lambda f: f.given(x=1).marginal("area").expected(), 0, np.inf),
    ],
)
def test_estimates_lie_between_their_inputs(tables, query, low, high):
    rows = shrink_tables(tables, query)
    assert list(rows) == ["area", *COLUMNS]
    direct, synthetic = (query(table).to_pandas(sort=True).iloc[:, -1] for table in tables)
    np.testing.assert_allclose(rows.direct, [np.nan, *direct])
    np.testing.assert_allclose(rows.synthetic, synthetic)
    assert rows.estimate[0] == rows.synthetic[0]
    assert ((rows.estimate - rows.direct) * (rows.estimate - rows.synthetic) <= 1e-20)[1:].all()
    assert (rows.rmse > 0).all()
    assert low <= rows.ci_lower.min() < rows.ci_upper.max() <= high
    assert rows.estimate.between(rows.ci_lower, rows.ci_upper, "neither").all()


def test_more_clusters_give_more_weight_and_less_error(tables):
    rows = shrink_tables(tables, lambda f: f.mean("y", by="area"))
    weights = (rows.estimate - rows.synthetic) / (rows.direct - rows.synthetic)
    assert weights[1] < weights[4] < weights[7]
    assert weights[7] > 0.97
    assert rows.rmse[0] > rows.rmse[1] > rows.rmse[4] > rows.rmse[7]
    se = tables[0].mean("y", by="area").estimate_errors().to_pandas(sort=True).se.iloc[-1]
    assert rows.rmse[7] == pytest.approx(se, rel=0.2)
    narrow = shrink_tables(tables, lambda f: f.mean("y", by="area"), level=0.5)
    np.testing.assert_allclose(narrow.ci_upper, rows.estimate + stats.norm.ppf(0.75) * rows.rmse)


def test_conditional_table_agrees_with_mean_and_sums_to_one(tables):
    means = shrink_tables(tables, lambda f: f.mean("poor", by="area"))
    shares = shrink_tables(tables, lambda f: f.conditional("poor", given="area"))
    assert means.direct[6] == 0 < means.estimate[6]
    np.testing.assert_allclose(shares[shares.poor == 1][COLUMNS], means[COLUMNS], rtol=1e-4)
    bands = shrink_tables(tables, lambda f: f.conditional("band", given="area"))
    np.testing.assert_allclose(bands.groupby("area").estimate.sum(), 1)


def test_areas_from_a_lookup_give_the_same_estimates(tables):
    survey, model = tables
    lookup = pd.DataFrame({"zone": range(8), "area": range(8)})
    linked = survey.rename({"area": "zone"}) >> rc.distribution(lookup, weight=None)
    results = [
        shrink_tables((f, model), lambda f: f.mean("y", by="area")) for f in (survey, linked)
    ]
    np.testing.assert_allclose(results[0][COLUMNS], results[1][COLUMNS], rtol=1e-4)


def test_totals_are_not_biased_towards_areas_with_large_samples():
    rng = np.random.default_rng(0)
    records = pd.DataFrame({"area": rng.integers(0, 300, 600), "y": rng.normal(9, 1, 600), "w": 50})
    survey = rc.distribution(records, weight="w", design=rc.SurveyDesign())
    census = rc.distribution(pd.DataFrame({"area": range(300), "p": 100}), totals="keep")
    rows = shrink_tables((survey, census >> survey.marginal("y")), lambda f: f.sum("y", by="area"))
    assert rows.estimate.mean() == pytest.approx(900, rel=0.03)


def test_sampled_area_without_the_outcome_has_a_direct_count_of_zero(tables):
    rows = shrink_tables(tables, lambda f: f.given(poor=1).marginal("area").expected())
    sums = tables[0].sum("poor", by="area").to_pandas(sort=True)["sum"]
    np.testing.assert_allclose(rows.direct, [np.nan, *sums])
    assert rows.direct[6] == 0 < rows.estimate[6] < rows.synthetic[6]


@pytest.mark.parametrize("weight", [1, 1_000])
def test_totals_in_different_units_are_rejected(weight):
    tables = load_tables(generate_records().assign(w=weight))
    for query in (lambda f: f.sum("y", by="area"), lambda f: f.marginal("area").expected()):
        with pytest.raises(rc.InputError, match="not of the same population"):
            shrink_tables(tables, query)


def test_agreeing_tables_still_have_an_error(tables):
    exact = rc.distribution(generate_records(), weight="w")
    rows = shrink_tables((tables[0], exact), lambda f: f.quantile("y", 0.5, by="area"))
    np.testing.assert_allclose(rows.estimate, rows.direct)
    assert (rows.rmse > 0.01).all()


@pytest.mark.parametrize(
    ("cluster_counts", "message"),
    [
        ([0, 5, 5], "at least 3 areas"),
        ([1] * 8, "No area of `direct` has a positive standard error"),
        ([2] * 10, "no estimate for 2 of the areas of `direct`, such as"),
    ],
)
def test_unusable_sample_is_rejected(cluster_counts, message):
    with pytest.raises(rc.InputError, match=message):
        shrink_tables(
            load_tables(generate_records(cluster_counts)), lambda f: f.mean("y", by="area")
        )


def test_mismatched_tables_are_rejected(tables):
    survey, model = tables
    direct, synthetic = (table.mean("y", by="area").estimate_errors() for table in tables)
    joint = model.marginal("area", "poor")
    for arguments, message in [
        ((synthetic, direct), "does not know each record's area"),
        ((direct, model.sum("y", by="area")), "the mean of 'y' by 'area', but"),
        ((direct, model.mean("poor", by="area")), "same question"),
        (
            (survey.marginal("area", "poor").estimate_errors(), joint),
            "which variables are the areas",
        ),
        ((direct, model.top(3)), "not a table of estimates by area"),
        ((survey.estimate_errors(lambda f: f.total), synthetic), "not a table of estimates"),
        ((direct.to_pandas(), synthetic), "must be a result of `estimate_errors`"),
    ]:
        with pytest.raises(rc.InputError, match=message):
            rc.shrink_estimates(*arguments)
