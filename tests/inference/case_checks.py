"""Generators of random cases, and checks against the oracle that run on any backend."""

import math

import pandas as pd
import pytest

from relcomp.config import get_config, set_config
from relcomp.optimizer import annealing
from tests.random_models import (
    LABELS,
    Recipe,
    generate_table,
    generate_valid_recipe,
    sample_subset,
    to_row_dict,
)


def lower_size_thresholds(monkeypatch):
    """Make small models run the code that only large ones otherwise reach."""
    set_config(
        max_first_pass_rows=6,
        max_case_step_rows=25,
        max_semijoin_selectivity=2,
        max_case_join_inputs=3,
        min_support_merge_classes=2,
        support_word_bits=3,
        max_union_inputs=2,
        duckdb_costs=get_config().duckdb_costs._replace(
            statement=10, store_row=0.4, index_row=0, try_move=0.2
        ),
    )
    # The annealed tree must be used even where the greedy one is cheaper.
    monkeypatch.setattr(annealing, "_estimate_tree_cost", lambda tree, _: -len(tree.clusters))


def generate_network(rng):
    """Return a sequence with one new variable per table, possibly conditioned or marginalised."""
    while True:
        order = rng.sample(list(LABELS), len(LABELS))
        recipe = None
        for index, variable in enumerate(order):
            family = (*sample_subset(rng, order[:index], least=0, most=2), variable)
            term = Recipe("table", (generate_table(rng, family, rng.choice([0, 0.15])),), family)
            variables = tuple(order[: index + 1])
            recipe = Recipe("compose", (recipe, term), variables) if recipe else term
        if rng.random() < 0.3:
            variable = rng.choice(order)
            evidence = {variable: list(sample_subset(rng, recipe.labels(variable), most=2))}
            recipe = Recipe("given", (recipe, evidence), recipe.variables)
        if rng.random() < 0.3:
            retained = sample_subset(rng, order, least=2, most=4)
            recipe = Recipe("marginal", (recipe, *retained), retained)
        if recipe.is_valid():
            return recipe


def generate_model(rng):
    if rng.random() < 0.5:
        return generate_network(rng)
    return generate_valid_recipe(rng, rng.randint(1, 5), sequential=rng.random() < 0.3)


def generate_cases(rng, variables, case_count):
    """Return columns that are always, sometimes or never observed, with a few unknown labels."""
    columns = {}
    for variable in sample_subset(rng, variables, most=5):
        labels = [label for label in LABELS[variable] if label is not None] * 12 + ["unknown"]
        observed_fraction = rng.choice([0, 0.3, 0.5, 0.8, 1])
        values = [
            rng.choice(labels) if rng.random() < observed_fraction else None
            for _ in range(case_count)
        ]
        columns[variable] = pd.Series(values, dtype=object)
    return pd.DataFrame(columns)


def drop_unrecognized_columns(cases, recipe):
    """Return `cases` without the columns whose labels are all unknown to `recipe`."""
    observed_labels = {v: set(cases[v].dropna()) for v in cases if v in recipe.variables}
    return cases.drop(
        columns=[
            v
            for v, labels in observed_labels.items()
            if labels and labels.isdisjoint(recipe.labels(v))
        ]
    )


def to_evidence_dicts(cases):
    return [{v: x for v, x in row.items() if x is not None} for row in cases.T.to_dict().values()]


def assert_posteriors(f, exact, cases, targets):
    expected = {}
    for case, evidence in enumerate(to_evidence_dicts(cases)):
        if exact.probability(evidence):
            posterior = exact.given(evidence).marginal(*targets)
            expected |= {(case, *labels): float(p) for labels, p in posterior.p.items()}
        else:
            expected[case, *[None] * len(targets)] = math.nan
    actual = f.posteriors(cases, targets).to_pandas()
    assert list(actual.columns) == ["case", *targets, "p"]
    assert to_row_dict(actual) == pytest.approx(expected, rel=1e-10, abs=0, nan_ok=True)


def assert_predictions(f, exact, cases, targets):
    actual = f.predict(cases, targets).to_arrow()
    assert actual.column_names == ["case", *targets, "p"]
    rows = zip(actual.to_pylist(), to_evidence_dicts(cases), strict=True)
    for case, (row, observed) in enumerate(rows):
        evidence = {v: label for v, label in observed.items() if v not in targets}
        assert row["case"] == case
        if exact.probability(evidence):
            posterior = exact.given(evidence).marginal(*targets).p
            assert posterior[tuple(row[v] for v in targets)] == max(posterior.values())
            assert row["p"] == pytest.approx(float(max(posterior.values())))
        else:
            assert row["p"] is None


def assert_log_probabilities(f, exact, cases):
    probabilities = [exact.probability(evidence) for evidence in to_evidence_dicts(cases)]
    actual = f.log_probabilities(cases).to_pandas(sort=True)
    assert list(actual.columns) == ["case", "log_p"]
    assert actual["case"].tolist() == list(range(len(cases)))
    expected = [math.log(p) if p else -math.inf for p in probabilities]
    assert actual["log_p"].tolist() == pytest.approx(expected, rel=1e-10, abs=1e-12)


def check_random_cases(database, rng, case_count=25):
    recipe = generate_model(rng)
    f, exact = recipe.build(database), recipe.exact()
    cases = drop_unrecognized_columns(generate_cases(rng, exact.variables, case_count), recipe)
    assert_posteriors(
        f, exact, cases, sample_subset(rng, exact.variables, most=rng.choice([1, 1, 2]))
    )
    assert_log_probabilities(f, exact, cases)
