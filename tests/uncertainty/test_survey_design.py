"""Designs and variance rules. The constants are from R's survey 4.5, with `mse=TRUE`."""

import tracemalloc

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse, stats

import relcomp as rc
from relcomp.loading import survey_reader
from relcomp.uncertainty import resampling, surveys
from relcomp.uncertainty.replicate_weights import build_cell_matrix
from relcomp.uncertainty.schemes import ReplicateScheme, group_schemes
from relcomp.uncertainty.variance import VarianceAccumulator
from tests.uncertainty.survey_checks import (
    REPLICATE_NAMES,
    accumulate_statistic,
    build_records,
    compute_mean,
    compute_total_se,
    get_replicates,
    get_row_labels,
)

RECORDS = build_records()
CLUSTERED = {"strata": "stratum", "cluster": "psu"}
GIVEN = {"replicates": REPLICATE_NAMES, "method": "sdr"}


def load_records(records=RECORDS, variables=("y", "g"), **design):
    return rc.distribution(records, variables, weight="w", design=rc.SurveyDesign(**design))


@pytest.mark.parametrize(
    ("design", "mean_se", "total_se", "ci_lower"),
    [
        ({}, 0.771663194678, 758.667107275, 8.85191391737),
        ({"population_size": "size"}, 0.645619748935, 634.746442103, 9.10412626974),
        ({"cluster": "psu"}, 1.24026368328, 964.281597875, 7.63252870393),
        (CLUSTERED, 1.36246495247, 1071.79195742, 7.2541585889),
        # R gives this total's error only with survey.drop.replicates=FALSE.
        (
            CLUSTERED | {"population_size": "stratum_size"},
            0.875043693097,
            718.970606724,
            8.14663698,
        ),
        (
            {"strata": "stratum_with_single", "cluster": "psu", "single_cluster": "certainty"},
            1.11690241923,
            961.794503346,
            7.75495385619,
        ),
        (GIVEN, 2.02194451491, 1859.81451763, 5.61486936803),
        (GIVEN | {"method": "jackknife"}, 2.67478117561, 2460.30334918, 4.07115596781),
        (GIVEN | {"method": "brr"}, 1.01097225745, 929.907258817, 8.0054388857),
        (GIVEN | {"method": "bootstrap"}, 1.08077480427, 994.112675419, 7.84038209069),
        (GIVEN | {"scale": 1 / 8}, 1.01097225745, 929.907258817, 8.0054388857),
    ],
)
def test_errors_equal_those_of_r(design, mean_se, total_se, ci_lower):
    survey = load_records(**design)
    errors = accumulate_statistic(survey, "y", compute_mean).compute_errors(0.95)
    actual = [errors.se[0], compute_total_se(survey), errors.ci_lower[0]]
    assert actual == pytest.approx([mean_se, total_se, ci_lower], rel=1e-9)


def test_single_cluster_average_equals_linearization_in_r():
    survey = load_records(strata="stratum_with_single", cluster="psu", single_cluster="average")
    assert compute_total_se(survey) == pytest.approx(1110.58463082)


def test_sampling_fractions_equal_population_sizes():
    records = RECORDS.assign(fraction=60 / 200)
    survey = load_records(records, population_size="fraction")
    assert compute_total_se(survey) == pytest.approx(634.746442103)


@pytest.mark.parametrize("copy_count", [1, 100])
def test_degrees_of_freedom_of_given_columns_follow_their_rank(copy_count):
    records = pd.concat([RECORDS] * copy_count, ignore_index=True)
    sizes, columns = np.array([4, 4, 3])[np.arange(11) % 3], {}
    for psu, size in enumerate(sizes):
        factors = np.where(records.stratum == psu % 3, size / (size - 1), 1)
        columns[f"jk{psu}"] = records.w * factors * (records.psu != psu)
    design = {"replicates": list(columns), "method": "jackknife", "scale": (sizes - 1) / sizes}
    survey = load_records(records.assign(**columns), **design)
    errors = accumulate_statistic(survey, "y", compute_mean).compute_errors(0.95)
    assert (errors.se[0], errors.degrees_of_freedom[0]) == pytest.approx((1.36246495247, 8))


def test_proportion_interval_equals_svyciprop():
    accumulator = accumulate_statistic(load_records(**CLUSTERED), "g", compute_mean)
    actual = np.ravel(accumulator.compute_errors(0.95, is_proportion=True)[:3])
    assert actual == pytest.approx([0.0403948230757, 0.213115520378, 0.397851028438])


def test_variances_of_surveys_add_with_satterthwaite_degrees():
    accumulator = VarianceAccumulator(np.zeros(2))
    accumulator.add_batch(ReplicateScheme(np.ones(1), 4), slice(None), np.array([[3.0, 2]]))
    accumulator.add_batch(ReplicateScheme(np.ones(1), 9), slice(None), np.array([[4.0, 0]]))
    errors, degrees = accumulator.compute_errors(0.9), [25**2 / (81 / 4 + 256 / 9), 4]
    assert errors.ci_upper == pytest.approx(stats.t.ppf(0.95, degrees) * [5, 2])


def test_undefined_replicates_are_omitted():
    accumulator = VarianceAccumulator(np.ones(3))
    values = np.array([[np.nan, np.nan, 1], [3, 1, 1]])
    accumulator.add_batch(ReplicateScheme(np.ones(2), 1), slice(None), values)
    np.testing.assert_array_equal(accumulator.compute_errors(0.95).se, [2, np.nan, 0])


@pytest.mark.parametrize(
    "build_plan", [resampling.build_grouped_jackknife, resampling.build_bootstrap]
)
@pytest.mark.parametrize("sizes", [[40], [2] * 9, [1, 3, 8, 23, 4]])
def test_random_replicates_are_unbiased_for_totals(build_plan, sizes):
    rng, strata = np.random.default_rng(0), np.repeat(range(len(sizes)), sizes)
    totals = pd.Series(rng.normal(10 * strata))
    factors = rng.uniform(0.2, 1, len(sizes)) * (np.array(sizes) > 1)
    variances = []
    for seed in range(400):
        resampler, units, coefficients, _ = build_plan(strata, factors, 6, seed)
        multipliers = np.array([resampler.compute_multipliers(r)[units] for r in range(6)])
        variances.append(coefficients @ ((multipliers - 1) @ totals.to_numpy()) ** 2)
    expected = (totals.groupby(strata).var() * sizes * factors).sum()
    # The bootstrap's usual coefficient is 1 / (R - 1).
    expected *= 6 / 5 if build_plan is resampling.build_bootstrap else 1
    assert np.mean(variances) == pytest.approx(expected, rel=0.08)


def test_bootstrap_approaches_the_jackknife():
    design = CLUSTERED | {"population_size": "stratum_size"}
    survey = load_records(**design, method="bootstrap", replicate_count=2_000)
    assert compute_total_se(survey) == pytest.approx(718.970606724, rel=0.05)


@pytest.mark.parametrize(
    "design", [CLUSTERED, {"replicate_count": 7}, {"method": "bootstrap"}, GIVEN]
)
def test_sums_by_cell_equal_those_of_the_fetched_batch(design):
    replicates, rng = get_replicates(load_records(**design)), np.random.default_rng(0)
    cells, values = rng.integers(3, size=replicates.row_count), rng.random(replicates.row_count)
    batch = replicates.fetch_batch(slice(None))[2:5]
    expected = [np.bincount(cells, values * weights) for weights in batch]
    product = replicates.build_product(build_cell_matrix(cells, 3, values))
    np.testing.assert_allclose(product(slice(2, 5)), expected)
    identity = sparse.eye_array(replicates.row_count).tocoo()
    np.testing.assert_allclose(replicates.build_product(identity)(slice(2, 5)), batch)


def test_large_jackknife_needs_no_matrix_of_replicates():
    records = pd.DataFrame({"y": np.arange(50_000), "w": 1.0})
    tracemalloc.start()
    replicates = get_replicates(load_records(records, ["y"]))
    totals = replicates.build_cell_sums(np.zeros(len(records), int), 1)(slice(None))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert totals.ravel() == pytest.approx([len(records)] * 200)
    assert peak_bytes < len(records) * 200 * 8 / 4


@pytest.mark.parametrize("design", [CLUSTERED, GIVEN])
def test_every_source_gives_the_same_distribution_and_errors(design, tmp_path):
    RECORDS.to_csv(tmp_path / "records.csv", index=False)
    RECORDS.to_csv(tmp_path / "commas.csv", index=False, sep=";", decimal=",")
    RECORDS.rename(columns=str.upper).to_parquet(tmp_path / "records.parquet")
    table = pa.table(RECORDS)
    sources = [
        *tmp_path.iterdir(),
        pl.from_arrow(table),
        table.to_reader(),
        duckdb.from_df(RECORDS),
    ]
    surveys = [load_records(source, ["y"], **design) for source in sources]
    with rc.connect() as database:
        database.connection.from_df(RECORDS).create("records")
        surveys.append(
            database.table("records", ["y"], weight="w", design=rc.SurveyDesign(**design))
        )
        expected = rc.distribution(RECORDS, ["y"], weight="w").to_pandas(sort=True)
        for survey in surveys:
            pd.testing.assert_frame_equal(survey.to_pandas(sort=True), expected)
            assert compute_total_se(survey) == pytest.approx(
                compute_total_se(load_records(**design))
            )


def test_replicate_columns_are_not_default_variables():
    survey = load_records(RECORDS[["y", "w", *REPLICATE_NAMES]], None, **GIVEN)
    assert list(survey.variables) == ["y"]
    assert list(load_records(variables=["r0"], **GIVEN).variables) == ["r0"]


@pytest.mark.parametrize("design", [{}, GIVEN])
def test_replicates_share_no_memory_with_the_source(design):
    arrays = {name: RECORDS[name].to_numpy(copy=True) for name in ["w", *REPLICATE_NAMES]}
    arrays["y"] = np.arange(60)
    survey = load_records(pa.table(arrays), ["y"], **design)
    expected = compute_total_se(load_records(pa.table(arrays), ["y"], **design))
    for array in arrays.values():
        array[:] = 1
    assert compute_total_se(survey) == expected


@pytest.mark.parametrize("dtype", ["int64", "category"])
def test_record_of_weight_zero_counts_in_the_replicates(dtype):
    records = pd.DataFrame(
        {"y": [1, 2, 5, 7], "w": [2, 2, 0, 0], "a": [1, 2, 1, 0], "b": [2, 2, -1, 0]}
    )
    survey = load_records(records.astype({"y": dtype}), ["y"], replicates=["a", "b"], method="brr")
    assert survey.to_pandas(sort=True).y.tolist() == [1, 2]
    assert compute_total_se(survey) == pytest.approx(np.sqrt((4**2 + 5**2) / 2))


def test_cluster_of_weight_zero_counts_as_sampled():
    is_selected = RECORDS.psu < 8
    survey = load_records(RECORDS.assign(w=RECORDS.w * is_selected), **CLUSTERED)
    expected = load_records(RECORDS.assign(y=RECORDS.y * is_selected), **CLUSTERED)
    assert compute_total_se(survey) == pytest.approx(compute_total_se(expected))


def test_dropped_negative_record_has_no_replicate_weight():
    records = RECORDS.assign(w=RECORDS.w.mask(RECORDS.index == 3, -1))
    design = rc.SurveyDesign(**GIVEN)
    survey = rc.distribution(records, ["y"], weight="w", design=design, negative_weights="drop")
    expected = load_records(RECORDS.drop(index=3), **GIVEN)
    assert compute_total_se(survey) == pytest.approx(compute_total_se(expected))


def test_rows_match_their_labels():
    survey = load_records(**GIVEN)
    actual = pd.Series(get_replicates(survey).fetch_batch(slice(3, 4))[0])
    actual = actual.groupby(get_row_labels(survey, "y")).sum()
    np.testing.assert_allclose(actual, RECORDS.groupby("y").r3.sum())


def count_surveys(*distributions):
    return len(group_schemes(get_replicates(f).scheme for f in distributions))


def test_tables_share_replicates_by_records_design_or_name():
    other = RECORDS.assign(y=RECORDS.y[::-1].to_numpy(), w=RECORDS.w + 1).iloc[:40]
    first, design = load_records(**CLUSTERED), rc.SurveyDesign(**CLUSTERED)
    assert count_surveys(first, load_records(variables=["y"], **CLUSTERED)) == 1
    assert count_surveys(first, load_records(variables=["size"], **CLUSTERED)) == 1
    assert count_surveys(first, load_records(other, **CLUSTERED)) == 2
    tables = [rc.distribution(r, ["y"], weight="w", design=design) for r in (RECORDS, other)]
    assert count_surveys(*tables) == 1
    named = load_records(**CLUSTERED, survey="a")
    assert count_surveys(named, load_records(other, **CLUSTERED, survey="a")) == 1
    assert count_surveys(named, load_records(**CLUSTERED, survey="b")) == 2


@pytest.mark.parametrize(
    ("other", "design"),
    [
        (RECORDS[RECORDS.psu > 0], CLUSTERED),
        (RECORDS.assign(psu=RECORDS.psu + 20), CLUSTERED),
        (RECORDS[::-1], {}),
    ],
)
def test_one_survey_needs_corresponding_replicates(other, design):
    tables = [load_records(records, **design, survey="a") for records in (RECORDS, other)]
    with pytest.raises(rc.InputError, match="both of the survey 'a', but cannot share"):
        count_surveys(*tables)


@pytest.mark.parametrize(
    ("design", "message"),
    [
        ({"cluster": ["psu", "y"]}, "name of one column"),
        ({"cluster": "pus"}, "no column 'pus'"),
        ({"cluster": "gaps"}, "no value in 1 of the records"),
        ({"strata": "stratum_with_single", "cluster": "psu"}, "only one cluster in stratum 3"),
        ({"strata": "psu", "cluster": "psu"}, "no sampling variance"),
        ({"population_size": "stratum_size"}, "is both 8 and"),
        ({"strata": "stratum", "population_size": "stratum_size"}, "has 22 sampled clusters"),
        ({"method": "brr"}, "only to replicate weights"),
        ({"scale": 1}, "only to replicate weights"),
        ({"replicate_count": 1}, "from 2 to"),
        ({"single_cluster": "adjust"}, "single_cluster must be"),
        ({"survey": 1}, "is a name"),
        ({"replicates": REPLICATE_NAMES}, "depends on the method"),
        (GIVEN | {"cluster": "psu"}, "`cluster` does not apply"),
        (GIVEN | {"scale": [1, 2]}, "2 values for 8"),
        (GIVEN | {"scale": 0}, "`scale` is 0"),
        (GIVEN | {"replicates": "r0"}, "at least 2"),
        (GIVEN | {"replicates": ["r0", "r0"]}, "twice"),
        (GIVEN | {"replicates": RECORDS[REPLICATE_NAMES]}, "not their values"),
        (GIVEN | {"replicates": ["w", "r0"]}, "is the main weight"),
        (GIVEN | {"replicates": ["r0", "gaps"]}, "column 'gaps', row 0 .* is missing"),
        (GIVEN | {"replicates": ["stratum", "psu"]}, "If they are multipliers"),
    ],
)
def test_invalid_design_is_refused(design, message):
    with pytest.raises(rc.InputError, match=message):
        load_records(RECORDS.assign(gaps=RECORDS.psu.mask(RECORDS.index == 0)), **design)


def test_design_needs_records_that_fit_in_memory(monkeypatch):
    design = rc.SurveyDesign()
    for source, options in [(RECORDS, {"given": "g"}), (load_records(), {})]:
        with pytest.raises(rc.InputError, match="one row for each record"):
            rc.distribution(source, design=design, **options)
    with pytest.raises(rc.InputError, match="must be a SurveyDesign"):
        rc.distribution(RECORDS, design="psu")
    monkeypatch.setattr(survey_reader, "get_machine_memory", lambda: 100)
    with pytest.raises(rc.TooLargeError, match="60 records in memory"):
        load_records()


def test_repr_shows_the_arguments():
    assert (
        repr(rc.SurveyDesign("a", "b"))
        == "SurveyDesign(strata='a', cluster='b', method='jackknife')"
    )


def test_replicates_with_very_unequal_totals_are_accepted(monkeypatch):
    monkeypatch.setattr(surveys, "MAX_SUMMED_VALUES", 1)
    factors = dict(zip("abcd", [0.25, 0.25, 1.75, 1.75], strict=True))
    records = RECORDS.assign(**{name: RECORDS.w * factor for name, factor in factors.items()})
    survey = load_records(records, replicates=list(factors), method="brr")
    assert compute_total_se(survey) == pytest.approx(0.75 * RECORDS.w @ RECORDS.y)


@pytest.mark.parametrize(
    "options", [{"cluster": "psu"}, {"replicates": REPLICATE_NAMES, "method": "sdr"}]
)
def test_unweighted_tables_of_the_same_records_share_replicates(options):
    records = build_records().assign(w=16)
    y, g = (
        rc.distribution(records, [variable], weight="w", design=rc.SurveyDesign(**options))
        for variable in "yg"
    )
    assert len(group_schemes([get_replicates(y).scheme, get_replicates(g).scheme])) == 1
