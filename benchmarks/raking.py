"""Survey weights, beside rimpy and svy, which both rake in Rust.

Each contender starts from the records in the library that it prefers, and from a table or a
dictionary of targets for each variable. rimpy takes no starting weights, so it rakes equal ones.
"""

from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pandas as pd
import polars as pl

import relcomp as rc

# The peers' tolerance is relative to each target, and relcomp's default of 1e-11 to the total.
PEER_TOLERANCE = 1e-10
POLL_LABEL_COUNTS = 2, 6, 4, 5, 9, 3, 7, 2

# The label count of each variable, the answers' correlation, and whether the labels are text.
SHAPES = {
    "10 variables of 20 integers": ([20] * 10, 0.0, False),
    "10 correlated variables of 12 integers": ([12] * 10, 0.3, False),
    "8 correlated variables of 2 to 9 texts": (POLL_LABEL_COUNTS, 0.3, True),
}


@dataclass
class Survey:
    records: pd.DataFrame
    tables: list
    replicates: list

    @cached_property
    def polars_records(self):
        return pl.from_pandas(self.records)

    @property
    def targets(self):
        return {t.columns[0]: dict(t.itertuples(index=False)) for t in self.tables}


def generate_survey(shape, record_count, replicate_count=0):
    """Return records whose answers share a latent trait, and the totals of other weights."""
    (label_counts, correlation, is_text), rng = shape, np.random.default_rng(0)
    trait, answers = rng.normal(size=record_count), {}
    true_weights = np.full(record_count, 50.0)
    for index, label_count in enumerate(label_counts):
        scores = np.sqrt(correlation) * trait
        scores += np.sqrt(1 - correlation) * rng.normal(size=record_count)
        shares = rng.dirichlet([8] * label_count).cumsum()[:-1]
        codes = np.searchsorted(np.quantile(scores[:10_000], shares), scores)
        true_weights *= rng.lognormal(0, 0.15, label_count)[codes]
        labels = pd.array([f"answer {code}" for code in range(label_count)])
        answers[f"q{index}"] = labels.take(codes) if is_text else codes
    start = rng.uniform(0.6, 1.4, record_count) * true_weights.mean()
    replicates = {
        f"r{index + 1}": start * rng.choice([0.3, 1, 1.7], record_count, p=[0.25, 0.5, 0.25])
        for index in range(replicate_count)
    }
    records = pd.DataFrame(answers | {"w": start} | replicates, copy=False)
    truth = records[list(answers)].assign(count=true_weights)
    tables = [truth.groupby(name, as_index=False)["count"].sum() for name in answers]
    return Survey(records, tables, list(replicates))


def rake_with_relcomp(survey, weight, sd=0, **options):
    controls = [rc.control(table, sd=sd) for table in survey.tables]
    result = rc.reweight(
        survey.records, controls, weight=weight, replicates=survey.replicates, **options
    )
    return (result.replicates.iloc[:, -1] if survey.replicates else result.weights).to_numpy()


def rake_with_rimpy(survey):
    import rimpy

    total = survey.tables[0]["count"].sum()
    shares = {
        name: {label: count / total for label, count in counts.items()}
        for name, counts in survey.targets.items()
    }
    result = rimpy.rake(
        survey.polars_records, shares, convergence_threshold=PEER_TOLERANCE, total=total
    )
    return result["weight"].to_numpy()


def rake_with_svy(survey, weight):
    import svy

    count = len(survey.replicates)
    replicates = svy.SdrWgts(prefix="r", n_reps=count) if count else None
    records = survey.polars_records
    if weight is None:
        records = records.with_columns(w=1.0)
    sample = svy.Sample(records, svy.Design(wgt="w", rep_wgts=replicates))
    result = sample.weighting.rake(
        controls=survey.targets, wgt_name="raked", tol=PEER_TOLERANCE, max_iter=1_000, inplace=True
    )
    return result.data[f"raked{count or ''}"].to_numpy()


def compare_raking(bench, name, record_count, replicate_count=0):
    survey = generate_survey(SHAPES[name], record_count, replicate_count)
    weight = "w" if replicate_count else None
    contenders = {"relcomp": partial(rake_with_relcomp, survey, weight)}
    if not replicate_count:
        contenders["rimpy"] = partial(rake_with_rimpy, survey)
    contenders["svy"] = partial(rake_with_svy, survey, weight)
    replicates_text = f", with {replicate_count} replicates" if replicate_count else ""
    bench.compare_contenders(
        f"Rake {record_count:,} records to {name}{replicates_text}",
        contenders,
        partial(np.testing.assert_allclose, rtol=1e-6),
        repeats=3 if replicate_count else 5,
        setup=lambda: survey.polars_records,
    )


def time_methods(bench, record_count):
    """Time the calibrations that neither peer has."""
    survey = generate_survey(SHAPES["10 correlated variables of 12 integers"], record_count)
    options = {
        "raking": {},
        "bounded raking": {"bounds": (0.4, 2.5)},
        "linear": {"method": "linear"},
        "logit": {"method": "logit", "bounds": (0.3, 3)},
        "soft controls": {"sd": 100},
    }
    bench.compare_contenders(
        f"Calibrate {record_count:,} records, by method",
        {name: partial(rake_with_relcomp, survey, "w", **kw) for name, kw in options.items()},
        lambda raked, weights: np.testing.assert_allclose(weights.sum(), raked.sum(), rtol=1e-3),
    )


def run_suite(bench):
    for record_count in bench.select_size([5_000, 100_000, 1_000_000], [2_000]):
        for name in SHAPES:
            compare_raking(bench, name, record_count)
            compare_raking(bench, name, record_count, bench.select_size(80, 4))
        time_methods(bench, record_count)
