import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from scipy.optimize import linprog

import relcomp as rc
from relcomp.api.lazy_table import Table
from relcomp.fusion.two_table_bounds import build_two_table_bounds
from relcomp.model.evidence_conditions import parse_evidence
from tests.oracle import ExactTable
from tests.random_models import (
    Recipe,
    generate_evidence,
    generate_table,
    load_binary,
    load_exact,
    random_generators,
    sample_subset,
    to_row_dict,
)


def compute_bounds(f, g, variables=(), given=(), evidence=None, mean=None):
    evidence = parse_evidence((f >> g)._model.schema, evidence, {})
    output = build_two_table_bounds(f._model, g._model, variables, given, evidence, mean)
    return Table(f.database, lambda: output)


def generate_tables(rng):
    """Return oracle tables with a defined composition. One has N, a number that can be missing."""
    while True:
        names = rng.sample("ABCDE", 4)
        shared = names[: rng.choice([0, 1, 1, 2])]
        split = rng.randint(len(shared), 3)
        scopes = [[*shared, *names[len(shared) : split]], [*shared, *names[split:]]]
        tables = [
            generate_table(rng, tuple(scope or "A"), rng.choice([0, 0.4])) for scope in scopes
        ]
        numbers = rng.choice([[-2.5, 0.0, 1.0, 7.0], [1, 2, None], list(range(9))])
        for side in rng.choice([[0], [0], [1], [1], [0, 1]]):
            numbers = numbers[-3:] if side and "N" in tables[0].variables else numbers
            rows = [
                ((*row, number), p * rng.choice([1, 2, 20]))
                for row, p in tables[side].p.items()
                for number in sample_subset(rng, numbers, 2, 6)
            ]
            tables[side] = ExactTable.from_rows((*tables[side].variables, "N"), rows)
        operands = tuple(Recipe("table", (table,), table.variables) for table in tables)
        variables = tuple(dict.fromkeys(tables[0].variables + tables[1].variables))
        if (recipe := Recipe("compose", operands, variables)).is_valid():
            return recipe, *tables


def solve_fractional_program(joint, tables, numerator, denominator):
    """Return the range of a ratio of sums over the joint support (Charnes and Cooper)."""
    constraints = [[*denominator, 0]]
    for table in tables:
        cells = [joint.project_row(row, table.variables) for row in joint.p]
        for cell, p in joint.marginal(*table.variables).p.items():
            constraints.append([*(other == cell for other in cells), -float(p)])
    targets, objective = np.eye(len(constraints))[0], np.append(numerator, 0.0)
    return [s * linprog(s * objective, A_eq=constraints, b_eq=targets).fun for s in (1, -1)]


@pytest.mark.parametrize("mean", [None, "N"])
@settings(max_examples=settings().max_examples * 2 // 3)
@given(random_generators)
def test_bounds_match_linear_program(mean, rng):
    recipe, f, g = generate_tables(rng)
    joint = recipe.exact()
    keys = sample_subset(rng, [v for v in joint.variables if v != mean], 0 if mean else 1)
    given_count = len(keys) if mean else rng.randrange(len(keys))
    evidence = generate_evidence(rng, recipe) if rng.random() < 0.5 else {}
    result = compute_bounds(
        load_exact(f), load_exact(g), keys[given_count:], keys[:given_count], evidence, mean
    )
    if not Recipe("given", (recipe, evidence), ()).is_valid():
        with pytest.raises(rc.ImpossibleEvidenceError):
            result.to_pandas()
        return
    conditioned, frame = joint.given(evidence), result.to_pandas()
    value_names = ["lower", "mean" if mean else "p", "upper"]
    assert list(frame.columns) == [*keys, *value_names]
    columns = [to_row_dict(frame[[*keys, name]], name) for name in value_names]
    assert columns[0].keys() == conditioned.marginal(*keys).p.keys()
    assert result.num_rows() == len(frame)
    cells = [joint.project_row(row, keys) for row in joint.p]
    p = np.array([float(conditioned.p.get(row, 0)) for row in joint.p])
    for cell in sample_subset(rng, columns[0], 3, 3):
        values = (
            [joint.project_row(r, "N")[0] for r in joint.p] if mean else map(cell.__eq__, cells)
        )
        values = np.array(list(values), float)
        is_selected = (p > 0) & [c[:given_count] == cell[:given_count] for c in cells]
        is_selected &= ~np.isnan(values)
        lower, estimate, upper = (column[cell] for column in columns)
        if not is_selected.any():
            assert np.isnan([lower, estimate, upper]).all()
            continue
        numerator = np.where(is_selected, values, 0)
        expected = solve_fractional_program(joint, (f, g), numerator, is_selected)
        assert [lower, upper] == pytest.approx(expected, abs=1e-7)
        assert estimate == pytest.approx(p @ numerator / (p @ is_selected))
        assert lower <= estimate <= upper


def test_mean_bounds_equal_trimmed_means_in_large_strata():
    rng = np.random.default_rng(0)
    values, counts = (
        np.sort(rng.lognormal(size=(3, 300))),
        rng.multinomial(296, [0.01, 0.09, 0.3, 0.6], 3) + 1,
    )
    f = rc.distribution(
        pd.DataFrame({"x": np.repeat(range(3), 300), "y": values.ravel()}), weight=None
    )
    g = rc.distribution(pd.DataFrame(counts).stack().rename_axis(["x", "z"]).reset_index(name="p"))
    actual = compute_bounds(f, g, given="z", mean="y").to_pandas(sort=True)
    for name, rows in (("lower", values), ("upper", values[:, ::-1])):
        sums = np.take_along_axis(rows.cumsum(axis=1), counts - 1, axis=1)
        assert actual[name].tolist() == pytest.approx(sums.sum(axis=0) / counts.sum(axis=0))


def test_query_on_one_table_has_zero_width():
    f, g = load_binary("ABC", *range(1, 9)), load_binary("CD", 1, 2, 3, 7)
    for query in ({"variables": "A"}, {"mean": "A"}):
        actual = compute_bounds(f, g, given="B", **query).to_pandas()
        assert actual.lower.tolist() == actual.upper.tolist()


def test_rare_condition_selects_extreme_values():
    f = rc.distribution(pd.DataFrame({"y": [-np.inf, 1, 2, 3], "p": [1, 5, 5, 1e-25]}))
    actual = compute_bounds(f, load_binary("Z", 1, 1e-30), given="Z", mean="y").to_pandas(sort=True)
    assert actual.iloc[1].tolist() == [1, -np.inf, -np.inf, pytest.approx(3)]


def test_mean_bounds_do_not_pair_all_values_with_all_conditions():
    n = 100_000
    f, g = (rc.distribution(pd.DataFrame({v: np.arange(n)}), weight=None) for v in "yz")
    actual = compute_bounds(f, g, given="z", mean="y").to_pandas()
    assert len(actual) == n
    assert actual[["lower", "upper"]].to_numpy() == pytest.approx(np.tile([0, n - 1], (n, 1)))
