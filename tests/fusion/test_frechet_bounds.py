import random
from collections import defaultdict
from fractions import Fraction
from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from scipy.optimize import linprog

import relcomp as rc
from tests.oracle import UndefinedError
from tests.random_models import (
    generate_table,
    generate_valid_recipe,
    load_binary,
    load_exact,
    random_generators,
    to_row_dict,
)

BOUND_COLUMNS = ["lower", "p", "upper"]


def read_bounds(result):
    """Return {configuration: (lower, p, upper)}."""
    frame = result.to_pandas()
    labels = frame.drop(columns=BOUND_COLUMNS)
    columns = [to_row_dict(labels.assign(p=frame[name])) for name in BOUND_COLUMNS]
    return {key: tuple(column[key] for column in columns) for key in columns[0]}


def compute_exact_bounds(f, g):
    joint = f >> g
    shared = [v for v in f.variables if v in g.variables]
    unshared = [v for v in joint.variables if v not in shared]
    strata, right = f.marginal(*shared).p, joint.marginal(*g.variables).p
    sums = defaultdict(lambda: np.array([Fraction(0)] * 3))
    for row, p in joint.p.items():
        a, b = f.p[joint.project_row(row, f.variables)], right[joint.project_row(row, g.variables)]
        sums[joint.project_row(row, unshared)] += (
            max(a + b - strata[joint.project_row(row, shared)], 0),
            p,
            min(a, b),
        )
    return unshared, sums


@given(random_generators)
def test_bounds_match_oracle(rng):
    f, g = (generate_valid_recipe(rng, 1, derived=0, zeros=zeros) for zeros in (0.4, 0.1))
    result = rc.bounds(f.build(), g.build())
    try:
        unshared, expected = compute_exact_bounds(f.exact(), g.exact())
    except UndefinedError:
        with pytest.raises(rc.NotComposableError):
            result.to_pandas()
        return
    assert list(result.to_pandas().columns) == [*unshared, *BOUND_COLUMNS]
    actual = read_bounds(result)
    assert actual.keys() == expected.keys()
    assert result.num_rows() == len(expected)
    for key, (lower, p, upper) in actual.items():
        assert (lower, p, upper) == pytest.approx(expected[key].astype(float), rel=1e-10, abs=0)
        assert lower <= p <= upper


def test_bounds_match_linear_program():
    rng = random.Random(3)
    f, g = generate_table(rng, ("A", "C", "D"), 0.3), generate_table(rng, ("C", "B"), 0.1)
    joint = f >> g
    support = list(joint.p)
    margins = [joint.marginal(*side.variables) for side in (f, g)]
    constraints = [
        [joint.project_row(r, m.variables) == cell for r in support]
        for m in margins
        for cell in m.p
    ]
    targets = [float(p) for margin in margins for p in margin.p.values()]
    for cell, (lower, _, upper) in read_bounds(rc.bounds(load_exact(f), load_exact(g))).items():
        objective = np.array([float(joint.project_row(row, "ADB") == cell) for row in support])
        minimum, maximum = (
            s * linprog(s * objective, A_eq=constraints, b_eq=targets).fun for s in (1, -1)
        )
        assert (lower, upper) == pytest.approx((minimum, maximum), abs=1e-9)


def test_rare_label_keeps_relative_precision():
    actual = read_bounds(
        rc.bounds(load_binary("AB", 1, 0, 0, 1), load_binary("AC", 1, 1e-30, 1, 1))
    )
    assert actual[0, 1] == pytest.approx([5e-31] * 3, rel=1e-12, abs=0)


def test_bounds_list_only_joinable_pairs():
    n = np.arange(50_000)
    f = rc.distribution(pd.DataFrame({"x": n, "y": n}), weight=None)
    g = rc.distribution(pd.DataFrame({"x": n.astype(str), "z": -n}), weight=None)
    actual = rc.bounds(f, g).to_pandas()
    assert len(actual) == len(n)
    assert (actual.y == -actual.z).all()


def test_oversized_result_is_counted_but_not_fetched():
    n = np.arange(1_000_000)
    result = rc.bounds(*(rc.distribution(pd.DataFrame({v: n}), weight=None) for v in "yz"))
    assert result.num_rows() == 10**12
    with pytest.raises(rc.TooLargeError):
        result.to_pandas()


def test_sql_text_handles_special_column_names():
    names = ['a"{0}', "a 0", "low", "high"]
    frame = pd.DataFrame(product((0, 1), repeat=4), columns=names).assign(p=range(1, 17))
    result = rc.bounds(rc.distribution(frame, names[:2]), rc.distribution(frame, names[2:]))
    by_sql = result.database.connection.sql(result.sql(sort=True)).df()
    pd.testing.assert_frame_equal(by_sql, result.to_pandas(sort=True))


def test_bounds_rejects_invalid_operands():
    upper = rc.distribution(pd.DataFrame({"A": [0, 1], "Upper": [0, 1]}), weight=None)
    with pytest.raises(rc.InputError, match="clashes"):
        rc.bounds(upper, load_binary("AB"))
    assert rc.bounds(upper, upper >> load_binary("AB")).num_rows() == 2
    with pytest.raises(rc.InputError, match="Expected a Distribution"):
        rc.bounds(load_binary("AB"), pd.DataFrame())
    with pytest.raises(rc.ImpossibleEvidenceError):
        rc.bounds(load_binary("AB", 1, 0, 0, 1).given(A=0, B=1), load_binary("BC")).to_pandas()


def test_bounds_match_published_statmatch_values(data):
    directory, shared = data / "tables" / "statmatch", ["c.age", "sex"]
    first, second = (pd.read_csv(directory / f"samp.{name}.csv") for name in "AB")
    a = rc.distribution(first, [*shared, "c.neti"], weight="ww")
    b = rc.distribution(second, [*shared, "labour5"], weight="ww")
    pooled = rc.distribution(pd.concat([first, second]), shared, weight="ww")
    published = pd.read_csv(directory / "published_frechet_bounds.csv")
    published = published.set_index(["c.neti", "labour5"])
    actual = read_bounds(rc.bounds(pooled >> a, b))
    unconditional = read_bounds(rc.bounds(a.marginal("c.neti"), b.marginal("labour5")))
    assert len(actual) == len(published) == 35
    for key, row in published.iterrows():
        assert actual[key] == pytest.approx(row[["low.cx", "CIA", "up.cx"]].tolist(), abs=5e-9)
        assert unconditional[key][::2] == pytest.approx(row[["low.u", "up.u"]].tolist(), abs=5e-9)
    assert np.mean([up - low for low, _, up in actual.values()]) == pytest.approx(
        0.077345, abs=1e-7
    )
