"""Standard errors from 80 replicate weights, beside svy and beside a loop over the replicates.

Each contender starts from the records in the library that it prefers, and ends with a table.
"""

from functools import partial

import numpy as np
import pandas as pd
import polars as pl

import relcomp as rc
from benchmarks.harness import assert_same_table

REPLICATES = [f"r{number}" for number in range(1, 81)]


def add_replicates(frame, rng):
    """Add a weight `w`, and replicates with the multipliers of successive differences."""
    weights = rng.lognormal(3, 0.5, len(frame))
    multipliers = np.array([1 - 0.5**0.5, 1, 1, 1 + 0.5**0.5])
    columns = {name: weights * multipliers[rng.integers(4, size=len(frame))] for name in REPLICATES}
    return pd.concat([frame.assign(w=weights), pd.DataFrame(columns)], axis=1)


def load_survey(records, variables):
    design = rc.SurveyDesign(replicates=REPLICATES, method="sdr")
    return rc.distribution(records, variables, weight="w", design=design)


def select_errors(frame, key):
    return frame[[key, "se"]].rename(columns={"se": "p"})


def estimate_means(survey):
    return select_errors(survey.mean("y", by="domain").estimate_errors().to_pandas(), "domain")


def load_svy_sample(records):
    import svy

    design = svy.Design(wgt="w", rep_wgts=svy.SdrWgts(prefix="r", n_reps=len(REPLICATES)))
    return svy.Sample(records, design)


def estimate_means_with_svy(sample):
    options = {"method": "replication", "variance_center": "estimate"}
    means = sample.estimation.mean("y", by="domain", **options)
    return select_errors(means.to_polars().to_pandas().astype({"domain": int}), "domain")


def compare_means(bench, title, record_count, draw_values):
    rng = np.random.default_rng(0)
    columns = {"domain": rng.integers(50, size=record_count), "y": draw_values(rng, record_count)}
    records = add_replicates(pd.DataFrame(columns), rng)
    polars_records = pl.from_pandas(records)
    title = f"Means of {title} in 50 domains, {record_count:,} records, 80 replicates"
    bench.compare_contenders(
        title,
        {
            "relcomp": lambda: estimate_means(load_survey(records, list(columns))),
            "svy": lambda: estimate_means_with_svy(load_svy_sample(polars_records)),
        },
    )
    bench.compare_contenders(
        f"{title}, already loaded",
        {
            "relcomp": partial(estimate_means, load_survey(records, list(columns))),
            "svy": partial(estimate_means_with_svy, load_svy_sample(polars_records)),
        },
    )


def load_tables(census, survey):
    return rc.distribution(census), load_survey(survey, ["group", "job"])


def estimate_marginal(left, right):
    return select_errors((left >> right).marginal("job").estimate_errors().to_pandas(), "job")


def estimate_marginal_in_loop(census, survey):
    """Load the census once, and the survey once for each replicate."""
    left = rc.distribution(census)
    main, *replicates = (
        (left >> rc.distribution(survey[["group", "job", weight]], weight=weight))
        .marginal("job")
        .to_pandas(sort=True)
        for weight in ["w", *REPLICATES]
    )
    squares = sum((replicate.p - main.p) ** 2 for replicate in replicates)
    return main.assign(p=np.sqrt(4 / len(REPLICATES) * squares))


def compare_composition(bench, row_count):
    rng = np.random.default_rng(0)

    def generate_table(variable):
        """Return 10 distinct labels of `variable` for each group, in random order."""
        rows = rng.permutation(row_count)
        offsets = rng.integers(1_000, size=row_count // 10)[rows // 10]
        return pd.DataFrame({"group": rows // 10, variable: (offsets + 97 * (rows % 10)) % 1_000})

    census = generate_table("area").assign(p=rng.uniform(1, 100, row_count))
    survey = add_replicates(generate_table("job"), rng)
    bench.compare_contenders(
        f"A marginal of two composed tables of {row_count:,} rows, 80 replicates",
        {
            "relcomp": lambda: estimate_marginal(*load_tables(census, survey)),
            "relcomp, already loaded": partial(estimate_marginal, *load_tables(census, survey)),
            "rebuilding for each replicate": partial(estimate_marginal_in_loop, census, survey),
        },
        check=partial(assert_same_table, rtol=1e-7),
    )


def run_suite(bench):
    row_count = bench.select_size(1_000_000, 1_000)
    compare_means(bench, "distinct values", row_count, lambda rng, n: rng.lognormal(10, 1, n))
    compare_means(bench, "100 integers", row_count, lambda rng, n: rng.integers(100, size=n))
    compare_composition(bench, row_count)
