"""`estimate_errors` against a plain loop that rebuilds the model for each replicate."""

from copy import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from scipy import stats

import relcomp as rc
from relcomp.config import override_config
from tests.arrays.strategy_checks import assert_strategy
from tests.random_models import generate_valid_recipe, random_generators, to_frame, to_row_dict

REPLICATES = ["r0", "r1"]
ERROR_COLUMNS = ["se", "ci_lower", "ci_upper"]


def load_source(frame, survey, weight="p", database=rc):
    """Load `frame` with the design of `survey`, or as an exact table if that is None."""
    design = survey and rc.SurveyDesign(replicates=REPLICATES, method="brr", scale=1, survey=survey)
    variables = [column for column in frame if column not in ("p", *REPLICATES)]
    return database.distribution(frame, variables, weight=weight, design=design)


def compute_loop_errors(sources, compute_values):
    """Return the values of `compute_values(*tables)`, a dict, and their errors from a loop."""
    tables = [load_source(frame, None) for frame, _ in sources]
    estimates = compute_values(*tables)
    variances = dict.fromkeys(estimates, 0.0)
    for survey in {survey for _, survey in sources} - {None}:
        for column in REPLICATES:
            replicate_tables = [
                load_source(frame.assign(p=frame[column] + 1e-20 * frame.p), None)
                if name == survey
                else table
                for (frame, name), table in zip(sources, tables, strict=True)
            ]
            for key, value in compute_values(*replicate_tables).items():
                variances[key] += (value - estimates[key]) ** 2
    return estimates, {key: variance**0.5 for key, variance in variances.items()}


def assert_matches_loop(sources, build_table, strategy, tolerance=1e-9):
    def compute_values(*tables):
        frame = build_table(*tables).to_pandas()
        return to_row_dict(frame, frame.columns[-1])

    estimates, errors = compute_loop_errors(sources, compute_values)
    table = build_table(*(load_source(*source) for source in sources))
    with assert_strategy("replicates", strategy):
        result = table.estimate_errors()
    actual = result.to_pandas()
    assert list(actual.columns) == [*table.to_pandas().columns, *ERROR_COLUMNS]
    keys, name = list(actual.columns[:-4]), result.value_name
    for column, expected in ((name, estimates), ("se", errors)):
        assert to_row_dict(actual[[*keys, column]], column) == pytest.approx(
            expected, rel=tolerance, abs=tolerance, nan_ok=True
        )
    return result


def add_replicates(frame, seed, multipliers=(0.5, 1, 1.5, 2)):
    rng = np.random.default_rng(seed)
    columns = {name: frame.p * rng.choice(multipliers, len(frame)) for name in REPLICATES}
    # The first row has weight, so that no replicate is empty, and the totals are plausible.
    columns = {name: w.where(frame.index > 0, frame.p) for name, w in columns.items()}
    scales = {name: rng.uniform(0.9, 1.1) * frame.p.sum() / w.sum() for name, w in columns.items()}
    return frame.assign(**{name: w * scales[name] for name, w in columns.items()})


def list_tables(recipe):
    if recipe.operation == "table":
        return [recipe.arguments[0]]
    operands = recipe.arguments if recipe.operation == "compose" else recipe.arguments[:1]
    return [table for operand in operands for table in list_tables(operand)]


def build_model(recipe, tables):
    """Build `recipe` from the iterator `tables`."""
    first, *rest = recipe.arguments
    if recipe.operation == "table":
        return next(tables)
    f = build_model(first, tables)
    if recipe.operation == "compose":
        return f >> build_model(rest[0], tables)
    return f.marginal(*rest) if recipe.operation == "marginal" else f.given(*rest)


@settings(max_examples=max(settings().max_examples // 2, 1))
@given(random_generators)
def test_random_models_match_a_loop_over_replicates(rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 4), derived=0.3)
    name = rng.choice(["p", "conditional", "expected", "mean", "sum", "std"])
    variables = rng.sample(recipe.variables, rng.randint(1, len(recipe.variables)))
    # A ratio omits a replicate that empties its domain, which the loop does not.
    multipliers = (0, 0, 1, 2.5) if name in ("expected", "sum") else (0.5, 1, 1.5, 2)
    sources = [
        (
            add_replicates(to_frame(table), rng.getrandbits(32), multipliers),
            rng.choice(["a", "a", "b", None]),
        )
        for table in list_tables(recipe)
    ]
    index = rng.randrange(len(sources))
    sources[index] = sources[index][0], "a"
    numbers = {0: -1.5, 1: 2.0, 2: 7.0, "x": 3.0, "y": 0.0, "u": -4.0, "v": 1.0, 5: 5.0}

    def build_table(*tables):
        model = build_model(recipe, iter(tables))
        match name:
            case "p":
                return model.marginal(variables)
            case "conditional":
                return model.conditional(variables[0], given=variables[1:])
            case "expected":
                return model.marginal(variables).expected()
        model = model.derive("number", variables[0], numbers)
        return getattr(model, name)("number", by=variables[1:] or variables)

    strategy = rng.choice(["arrays", "arrays", "arrays", "sql"])
    with override_config(
        forced_strategy="sql" if strategy == "sql" else None,
        propagation_batch_values=rng.choice([1, 10**6]),
        max_collapsed_cells=rng.choice([0, 1000]),
    ):
        assert_matches_loop(sources, build_table, strategy, 1e-7)


CENSUS = add_replicates(
    pd.DataFrame(
        {
            "area": list("nnnnssss"),
            "age": [1, 1, 2, 3, 1, 2, 2, 4],
            "sex": list("fmfmffmm"),
            "p": [30.0, 20, 25, 5, 10, 40, 35, 15],
        }
    ),
    1,
)
SURVEY = add_replicates(
    pd.DataFrame(
        {
            "age": [1, 1, 1, 1, 2, 2, 2, 2, 3, 3],
            "sex": list("ffmmffmmff"),
            "income": [10, 20, 10, 40, 20, 30, 10, 40, 20, 30],
            "p": [3.0, 1, 2, 2, 5, 1, 4, 3, 2, 6],
        }
    ),
    2,
)


def restrict_ages(table):
    return table.given(age=[1, 2])


def compose_matched(census, survey):
    return restrict_ages(census) >> survey


OPERATIONS = {
    "rename": (
        "arrays",
        lambda c, s: compose_matched(c, s).rename({"age": "sex", "sex": "age"}),
    ),
    "likelihood": (
        "arrays",
        lambda c, s: compose_matched(c, s).given_likelihood(sex={"f": 0.2, "m": 0.7}),
    ),
    "conditional operand": (
        "arrays",
        lambda c, s: restrict_ages(c) >> s.conditional("income", given=["age", "sex"]),
    ),
    "drop": ("arrays", lambda c, s: rc.compose(c, s, unmatched="drop")),
    "backoff": ("arrays", lambda c, s: rc.compose(c, s, backoff=[["age"], []])),
    "backoff and drop": (
        "arrays",
        lambda c, s: rc.compose(c, s, backoff=[["age"]], unmatched="drop").given(sex="m"),
    ),
    "keep": ("sql", lambda c, s: rc.compose(c, s, backoff=[["age"]], unmatched="keep")),
    "fit start": (
        "sql",
        lambda c, s: rc.fit_margins(
            [restrict_ages(c).marginal("area", "age"), restrict_ages(c).marginal("area", "sex")],
            start=restrict_ages(s),
            tol=1e-12,
        ),
    ),
    "renamed fit of margins": (
        "sql",
        lambda c, s: (
            rc.fit_margins([c.marginal("area", "age"), s.marginal("income")])
            .rename({"age": "years"})
            .given(years=[1, 2])
        ),
    ),
    "to_sequence": ("sql", lambda c, s: compose_matched(c, s).to_sequence()),
    "to_perfect": ("sql", lambda c, s: compose_matched(c, s).to_perfect()),
    "eliminate": ("sql", lambda c, s: compose_matched(c, s).eliminate("sex")),
    "do": (
        "sql",
        lambda c, s: (c.marginal("area") >> c.marginal("area", "sex") >> s).do(sex="m"),
    ),
}


@pytest.mark.parametrize("operation", OPERATIONS)
def test_replicates_pass_through(operation):
    strategy, build = OPERATIONS[operation]
    assert_matches_loop(
        [(CENSUS, "census"), (SURVEY, "survey")],
        lambda c, s: build(c, s).marginal("area", "income").expected(),
        strategy,
    )


@pytest.mark.parametrize("max_backoff_growth", [0, 100])
def test_backoff_from_an_exact_table_runs_in_arrays(max_backoff_growth):
    with override_config(max_backoff_growth=max_backoff_growth):
        assert_matches_loop(
            [(CENSUS, None), (SURVEY, "survey")],
            lambda c, s: rc.compose(c, s, backoff=[["age"], []]).sum("income", by="area"),
            "arrays",
        )


def test_a_design_changes_no_repair_or_report():
    exact, sampled = (
        rc.compose(load_source(CENSUS, survey), load_source(SURVEY, survey), backoff=[[]])
        for survey in (None, "a")
    )
    assert sampled.marginal("income").repairs == pytest.approx(exact.repairs)
    assert rc.fit_margins([sampled.marginal("age")], start=sampled).fit_report is not None


def test_marginals_keep_their_replicates():
    assert_matches_loop([(SURVEY, "a")], lambda s: s.marginals()["income"], "arrays")


def test_counts_with_a_fixed_total_are_scaled_proportions():
    result = assert_matches_loop([(SURVEY, "a")], lambda s: s.expected(1000), "arrays")
    assert result.to_pandas().ci_lower.min() > 0


@pytest.mark.parametrize("surveys", [("a", "a"), ("a", "b"), (None, "a")])
def test_function_matches_a_loop_over_replicates(surveys):
    def compute_ratio(model):
        return model.sum("income") / model.given(area="n").total

    def build_model(census, survey):
        return rc.compose(census, survey, backoff=[["sex"]])

    sources = list(zip((CENSUS, SURVEY), surveys, strict=True))
    estimates, errors = compute_loop_errors(sources, lambda *t: {0: compute_ratio(build_model(*t))})
    model = build_model(*(load_source(*source) for source in sources))
    result = model.estimate_errors(compute_ratio).to_pandas()
    assert list(result.columns) == ["estimate", *ERROR_COLUMNS]
    assert result.iloc[0, :2].tolist() == pytest.approx([estimates[0], errors[0]])


@pytest.mark.default_strategy
def test_negative_replicate_weights_are_summed_with_their_sign():
    frame = SURVEY.assign(r0=SURVEY.r0.where(SURVEY.income != 30, -0.5))
    survey = load_source(frame, "a")

    def compute_se(statistic):
        return np.hypot(*(statistic(frame[name]) - statistic(frame.p) for name in REPLICATES))

    total_se = compute_se(lambda w: w @ frame.income)
    assert survey.estimate_errors(lambda m: m.sum("income")).to_pandas().se[0] == pytest.approx(
        total_se
    )
    count_se = compute_se(lambda w: w[frame.income == 30].sum())
    for strategy in (None, "sql"):
        with override_config(forced_strategy=strategy):
            counts = survey.marginal("income").expected().estimate_errors().to_pandas(sort=True)
        assert counts.se[2] == pytest.approx(count_se)
    share = survey.estimate_errors(lambda m: m.probability(income=30)).to_pandas()
    assert share.se[0] == pytest.approx(compute_se(lambda w: w[frame.income == 30].sum() / w.sum()))
    with pytest.raises(rc.InputError, match=r"replicate 1 of 2\. It has negative weights"):
        survey.estimate_errors(lambda m: m.entropy())
    fit = rc.fit_margins([load_source(CENSUS, None).marginal("sex")], start=survey)
    assert (fit.marginal("income").estimate_errors().to_pandas().se > 0).all()


def test_a_row_that_only_a_replicate_has_is_no_row_of_the_result():
    frame = pd.DataFrame({"x": list("abc"), "p": [1, 1, 0], "r0": [1, 1, 2], "r1": [1, 1, 0]})
    result = load_source(frame, "a").estimate_errors().to_pandas(sort=True)
    assert result.x.tolist() == ["a", "b"]
    assert result.se.tolist() == pytest.approx([0.25, 0.25])


def test_an_emptied_cell_takes_the_proportions_of_the_full_sample():
    census = rc.distribution(pd.DataFrame({"age": [1, 2], "p": [1, 1]}))
    frame = pd.DataFrame({"age": [1, 1, 2, 2], "job": list("xyxy"), "p": [1, 1, 1, 3]})
    survey = load_source(frame.assign(r0=[3, 1, 0, 0], r1=frame.p), "a")
    result = (census >> survey).marginal("job").estimate_errors().to_pandas()
    assert result.se.tolist() == pytest.approx([0.5 * (0.75 - 0.5)] * 2)


@pytest.mark.parametrize("strategy", [None, "sql"])
def test_a_domain_within_one_cluster_has_no_error(strategy):
    records = pd.DataFrame({"area": list("aabbbb"), "psu": [1, 1, 2, 2, 3, 3], "y": range(6)})
    f = rc.distribution(records, ["area", "y"], weight=None, design=rc.SurveyDesign(cluster="psu"))
    with override_config(forced_strategy=strategy):
        means = f.mean("y", by="area").estimate_errors().to_pandas(sort=True)
        sums = f.sum("y", by="area").estimate_errors().to_pandas(sort=True)
        shares = f.given(area="a").estimate_errors().to_pandas()
    assert means["mean"].tolist() == pytest.approx([0.5, 3.5])
    assert means.se.tolist() == pytest.approx([np.nan, (4 / 3) ** 0.5], nan_ok=True)
    assert sums.se[0] == pytest.approx(1)
    assert shares[ERROR_COLUMNS].isna().all(axis=None)


def test_the_interval_of_a_mean_of_booleans_stays_within_0_and_1():
    survey = load_source(SURVEY, "a").derive("rich", "income", lambda income: income > 20)
    means = survey.mean("rich", by="sex").estimate_errors().to_pandas(sort=True)
    shares = survey.conditional("rich", given="sex").estimate_errors().to_pandas(sort=True)
    np.testing.assert_allclose(means[ERROR_COLUMNS], shares[shares.rich][ERROR_COLUMNS])


def test_a_sum_that_is_split_by_key_ranges_matches_one_join():
    rows = np.arange(8_000)
    census = rc.distribution(pd.DataFrame({"key": rows // 8, "area": rows % 8, "p": 1 + rows % 7}))
    records = pd.DataFrame({"key": rows, "job": rows % 5, "p": 2.0 + rows % 3})[:1_000]
    survey = load_source(add_replicates(records, 0), "a")
    expected = (survey >> census).marginal("job", "area").estimate_errors()
    (term,) = census._model.terms
    step = replace(term.table.step, clustered_columns=(0,))
    term = replace(term, table=term.table._replace(step=step))
    clustered = census._wrap_model(replace(census._model, terms=(term,)))
    with override_config(key_range_size=300, max_statement_key_ranges=2):
        table = (survey >> clustered).marginal("job", "area")
        assert "ranges" in table.explain()
        actual = table.estimate_errors()
    pd.testing.assert_frame_equal(actual.to_pandas(sort=True), expected.to_pandas(sort=True))


def test_a_result_beyond_the_memory_limit_is_refused():
    with rc.connect(memory_limit="64MB") as db:
        areas = db.distribution(pd.DataFrame({"area": range(200_000)}), weight=None)
        with pytest.raises(rc.TooLargeError, match="memory limit"):
            (areas >> load_source(SURVEY, "a", database=db)).estimate_errors()


def test_quantiles_have_woodruffs_intervals():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"g": rng.integers(3, size=600), "y": rng.normal(size=600).round(2)})
    frame = add_replicates(frame.assign(p=rng.uniform(1, 3, 600), y=frame.y.where(frame.g < 2)), 3)
    table = load_source(frame, "a").quantile("y", 0.4, by="g")
    result = table.estimate_errors(level=0.5).to_pandas(sort=True)
    pd.testing.assert_frame_equal(result[["g", "quantile"]], table.to_pandas(sort=True))
    assert result.loc[2, ERROR_COLUMNS].isna().all()
    t = stats.t.ppf(
        0.75, load_source(frame, "a")._model.terms[0].replicates.scheme.degrees_of_freedom
    )
    for g, rows in frame.dropna().groupby("g"):
        main, *shares = (
            np.average(rows.y <= result["quantile"][g], weights=rows[name])
            for name in ("p", *REPLICATES)
        )
        margin = t * np.hypot(*(np.array(shares) - main))
        lower, upper = np.quantile(
            rows.y, [main - margin, main + margin], weights=rows.p, method="inverted_cdf"
        )
        expected = [(upper - lower) / (2 * t), lower, upper]
        assert result.loc[g, ERROR_COLUMNS].tolist() == pytest.approx(expected)


def test_the_heading_warns_only_of_an_assumed_independence():
    census, survey = load_source(CENSUS, None), load_source(SURVEY, "a")
    for model in (
        compose_matched(census, survey),
        rc.compose(census, survey, backoff=[[]]),
        rc.fit_margins([census.marginal("area", "sex")], start=survey),
    ):
        text = repr(model.marginal("income").estimate_errors())
        for part in ("sampling error only", "compute_bounds", "shrink_estimates"):
            assert part in text
    raked = rc.fit_margins([census.marginal("sex")], start=survey)
    for model in (
        survey.derive("rich", "income", lambda x: x > 20),
        census.marginal("sex") >> survey,
        raked,
    ):
        assert repr(model.estimate_errors(level=0.9)).startswith(
            "Estimates with 90% confidence intervals\n"
        )


LOSSY_OPERATIONS = {
    "learn": lambda s: rc.learn(s),
    "RecursiveModel.fit": lambda s: rc.RecursiveModel([["age"], ["age", "income"]]).fit(s),
    "reorder": lambda s: (load_source(CENSUS, None).marginal("area") >> s).reorder([1, 0]),
    "harmonize": lambda s: rc.harmonize([load_source(CENSUS, None).marginal("sex"), s], rtol=100)[
        1
    ],
}


@pytest.mark.parametrize("operation", LOSSY_OPERATIONS)
def test_an_operation_that_loses_replicates_is_refused_by_name(operation):
    result = LOSSY_OPERATIONS[operation](load_source(SURVEY, "a"))
    # Another design must not hide the loss.
    model = result >> load_source(CENSUS, "b").marginal("area")
    with pytest.raises(rc.InputError, match=f"do not pass through `{operation}`"):
        model.marginal("area").estimate_errors()


def test_invalid_requests_are_refused():
    census, survey = load_source(CENSUS, None), load_source(SURVEY, "a")
    ordered = survey.derive("day", "age", lambda age: pd.Timestamp(2020, 1, age))
    for request, message in [
        (census.estimate_errors, "No table of this model has a survey design"),
        (lambda: census.estimate_errors(lambda m: m.total), "No table of this model"),
        (survey.top(2).estimate_errors, "does not apply to this table"),
        (lambda: survey.estimate_errors(level=95), "`level` must be"),
        (lambda: survey.estimate_errors(0.9), "`function` must be a function"),
        (lambda: survey.estimate_errors(lambda m: m), "must return one number"),
        (survey.rename({"age": "se"}).estimate_errors, "'se'"),
        (ordered.quantile("day", 0.5, by="sex").estimate_errors, "needs numbers"),
    ]:
        with pytest.raises(rc.InputError, match=message):
            request()
    with pytest.raises(rc.NotComposableError):
        (census >> survey).estimate_errors()
    with pytest.raises(rc.ImpossibleEvidenceError):
        survey.given(age=3, sex="m").estimate_errors()


def test_a_fit_that_fails_for_a_replicate_names_it():
    margins = [
        load_source(SURVEY, name).marginal("age", v) for name, v in (("a", "sex"), (None, "income"))
    ]
    with pytest.raises(rc.InputError, match="not for replicate 1 of 2"):
        rc.fit_margins(margins).estimate_errors()
