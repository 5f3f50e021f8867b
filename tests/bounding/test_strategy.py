"""Each strategy against linear programs over the whole joint."""

import pickle
import random
from collections import Counter
from functools import reduce
from operator import rshift

import numpy as np
import pandas as pd
import pytest
from hypothesis import given

import relcomp as rc
from relcomp.bounding.strategy import BoundsStrategy
from relcomp.config import override_config, set_config
from relcomp.engine.highs import WarmStartProgram
from tests.bounding.joint_program import JointProgram, assert_bounds, get_strategy, read_bounds
from tests.oracle import ImpossibleError, UndefinedError
from tests.random_models import (
    LABELS,
    generate_table,
    load_binary,
    load_exact,
    random_generators,
    sample_subset,
    to_frame,
)

SHAPES = ["AB BC CD DE", "AB AC AD AE", "AB BC AC CD", "ABC ACD ABD", "A B ABC CE", "AB CD BCE"]


def generate_scopes(rng):
    if rng.random() < 0.3:
        return [sample_subset(rng, LABELS, least=2) for _ in range(rng.randint(2, 4))]
    names = dict(zip("ABCDE", rng.sample("ABCDE", 5), strict=True))
    return [tuple(names[v] for v in scope) for scope in rng.choice(SHAPES).split()]


def generate_query(rng, exact):
    """Return the arguments of `JointProgram.bound_query`, with evidence that `exact` allows."""
    names = rng.sample(exact.variables, len(exact.variables))
    numeric = [v for v in names if v in "ACE"]
    mean = numeric[0] if numeric and rng.random() < 0.3 else None
    variables = [] if mean else names[: rng.randint(1, 3)]
    others = [v for v in names if v not in (*variables, mean)]
    evidence, row = {}, rng.choice(list(exact.p))
    for variable in sample_subset(rng, names, 0, 2) if rng.random() < 0.4 else ():
        labels = [exact.project_row(r, [variable])[0] for r in (row, rng.choice(list(exact.p)))]
        evidence[variable] = list(dict.fromkeys(labels))
    return variables, others[: rng.choice([0, 0, 1, 2])], mean, evidence


def create_program(exact):
    return JointProgram({v: LABELS[v] for v in exact.variables})


def check_query(model, program, query, truth=None):
    variables, groups, mean, evidence = query
    result = model.given(evidence).compute_bounds(*variables, given=list(groups), mean=mean)
    # The programs over the joint take most of the time, so they check a sample of the cells.
    rows = list(program.list_rows([*groups, *variables]))
    rows = random.Random(len(program.equations)).sample(rows, min(len(rows), 4))
    assert_bounds(result, program.bound_query(*query, rows=rows), rows)
    conditioned = model.given(evidence)
    if mean:
        estimates = conditioned.mean(mean, by=list(groups))
        estimates = estimates.to_pandas(sort=True)["mean"] if groups else [estimates]
    else:
        estimates = conditioned.conditional(*variables, given=list(groups)).to_pandas(sort=True).p
    np.testing.assert_allclose(result.to_pandas(sort=True).iloc[:, -2], estimates, atol=1e-12)
    if truth and not mean:
        joint, actual = truth.given(evidence).marginal(*groups, *variables), read_bounds(result)
        for row, p in joint.p.items():
            share = p / joint.marginal(*groups).p[row[: len(groups)]]
            assert actual[row][0] - 1e-8 <= share <= actual[row][2] + 1e-8
    return get_strategy(result)


def check_sequence(rng):
    while True:
        tables = [generate_table(rng, scope, zeros=0.15) for scope in generate_scopes(rng)]
        try:
            exact = reduce(rshift, tables)
            break
        except UndefinedError, ImpossibleError:
            continue
    program, seen = create_program(exact), set()
    for table in tables:
        program.add_table(table, [v for v in table.variables if v in seen])
        seen.update(table.variables)
    model = reduce(rshift, map(load_exact, tables))
    return check_query(model, program, generate_query(rng, exact))


def check_fit(rng):
    scopes = generate_scopes(rng)
    truth = generate_table(rng, tuple(dict.fromkeys(v for scope in scopes for v in scope)), 0.3)
    program, entries, start = create_program(truth), [], None
    has_start = rng.random() < 0.3
    for scope in scopes:
        margin = truth.marginal(*scope)
        frame = to_frame(margin)
        if entries and has_start and rng.random() < 0.5 and "B" not in scope and "E" not in scope:
            row = next(iter(margin.p))
            entries.append(rc.control(frame.head(1), weight="p"))
            program.equations.append(program.select_cells(scope, row) - float(margin.p[row]))
        else:
            entries.append(rc.distribution(frame))
            program.add_table(margin)
    if has_start:
        start = rc.distribution(to_frame(truth).assign(p=1.0))
        program.equations.append([cell not in truth.p for cell in program.cells])
    fit = rc.fit_margins(entries, start=start, tol=1e-11)
    if rng.random() < 0.3:
        fit = pickle.loads(pickle.dumps(fit))
    return check_query(fit, program, generate_query(rng, truth), truth)


@given(random_generators)
def test_sequence_bounds_match_joint_program(rng):
    options = {"min_bounds_block_columns": 1, "dense_base_cells": 0, "dense_cells_per_row": 0}
    with override_config(**options if rng.random() < 0.3 else {}):
        assert check_sequence(rng) is not BoundsStrategy.OUTER


@given(random_generators)
def test_fit_bounds_match_joint_program(rng):
    assert check_fit(rng) is not BoundsStrategy.OUTER


@pytest.mark.parametrize("check_model", [check_sequence, check_fit])
def test_outer_bounds_contain_sharp_bounds(check_model):
    set_config(max_bounds_rows=0)
    rng, strategies = random.Random(0), Counter()
    while strategies[BoundsStrategy.OUTER] < 3 and strategies.total() < 50:
        strategies[check_model(rng)] += 1
    assert strategies[BoundsStrategy.OUTER] == 3
    assert not strategies[BoundsStrategy.LINEAR_PROGRAMS]


def build_margins(scopes, seed=0):
    """Return the margins of a random joint, and the program that has them."""
    variables = tuple(dict.fromkeys(scopes.replace(" ", "")))
    truth = generate_table(random.Random(seed), variables, zeros=0.6)
    program, margins = create_program(truth), [truth.marginal(*scope) for scope in scopes.split()]
    for margin in margins:
        program.add_table(margin)
    return list(map(load_exact, margins)), program


@pytest.mark.parametrize(
    ("scopes", "query", "expected"),
    [
        ("AB BC AC", ("A", "B", None, {}), BoundsStrategy.ONE_TABLE),
        ("AB BC CD", ("AC", "", None, {}), BoundsStrategy.TWO_TABLES),
        ("AB BC CD", ("ABCD", "", None, {}), BoundsStrategy.DECOMPOSABLE),
        ("AB BC CD", ("CD", "A", None, {"B": ["x"]}), BoundsStrategy.DECOMPOSABLE),
        ("AB AC AD", ("BD", "", None, {"C": [0, 1]}), BoundsStrategy.DECOMPOSABLE),
        ("AB BC CD", ("AD", "", None, {}), BoundsStrategy.LINEAR_PROGRAMS),
        ("AB AC AD AE", ("BC", "DE", None, {}), BoundsStrategy.LINEAR_PROGRAMS),
        ("AB AC AD AE", ("", "BDE", "C", {}), BoundsStrategy.LINEAR_PROGRAMS),
    ],
)
def test_strategy_is_chosen_by_structure(scopes, query, expected):
    margins, program = build_margins(scopes)
    assert check_query(rc.fit_margins(margins, tol=1e-11), program, query) is expected


@pytest.mark.parametrize("limit", ["max_bounds_rows", "max_bounds_work"])
def test_each_size_limit_gives_outer_bounds(limit):
    set_config(**{limit: 5})
    margins, program = build_margins("AB BC CD")
    result = reduce(rshift, margins).compute_bounds("A", "D")
    assert not result.is_sharp
    assert repr(result).startswith("Outer bounds")
    assert_bounds(result, program.bound_query("AD"))


@pytest.mark.parametrize("query", [("AC", "", None, {}), ("", "A", "C", {"B": ["x", "y"]})])
def test_two_margins_keep_the_estimate_that_the_start_implies(query):
    margins, program = build_margins("AB BC")
    start = load_exact(generate_table(random.Random(0), ("A", "C"), zeros=0))
    fit = rc.fit_margins(margins, start=start, tol=1e-11)
    assert check_query(fit, program, query) is BoundsStrategy.TWO_TABLES


def test_group_below_the_solver_tolerance_gets_outer_bounds():
    model = load_binary("AB", 1, 1, 1e-20, 1e-20) >> load_binary("BC") >> load_binary("CD")
    for result in (model.compute_bounds("D", given="A"), model.compute_bounds("C", given=[*"AD"])):
        assert not result.is_sharp
        assert all(x[::2] == (0, 1) for cell, x in read_bounds(result).items() if cell[0])


def test_variable_that_only_a_dense_start_has_is_unconstrained():
    fit = rc.fit_margins([load_binary("A", 1, 3)], start=load_binary("AC", 1, 2, 3, 4))
    assert_bounds(fit.compute_bounds(mean="C", given="A"), {(0,): (0, 1), (1,): (0, 1)})
    expected = {(a, c): (0, [0.25, 0.75][a]) for a in (0, 1) for c in (0, 1)}
    assert_bounds(fit.compute_bounds("A", "C"), expected)


def test_likelihood_evidence_weights_the_condition():
    margins, program = build_margins("AB BC CD")
    model = reduce(rshift, margins).given_likelihood(A={0: 0.9, 1: 0.2}, D={"u": 1, "v": 3})
    weights = np.where(program.columns["A"], 0.2, 0.9) * np.where(program.columns["D"] == "u", 1, 3)
    assert_bounds(model.compute_bounds("C"), program.bound_query("C", weights=weights))


def test_soft_and_summed_controls_hold_at_their_fitted_values():
    rng = random.Random(1)
    start, margin = generate_table(rng, ("A", "C", "D"), 0.2), generate_table(rng, ("A",), 0)
    controls = [
        rc.control(pd.DataFrame({"D": ["u"], "n": [0.7]}), weight="n", sd=0.1),
        rc.control(pd.DataFrame({"A": [0], "n": [0.4]}), weight="n", of="C"),
    ]
    fit = rc.fit_margins([load_exact(margin), *controls], start=load_exact(start), tol=1e-11)
    program = create_program(start)
    program.add_table(margin)
    program.equations += [
        [cell not in start.p for cell in program.cells],
        program.select_cells("D", ["u"]) - fit.probability(D="u"),
        program.select_cells("A", [0]) * program.columns["C"].astype(float) - 0.4,
    ]
    result = fit.compute_bounds("C", "D")
    assert_bounds(result, program.bound_query("CD"))
    assert result.estimated_tables == ("the adjusted table of 'D'",)


def test_total_that_no_control_determines_is_free():
    homes = pd.DataFrame({"home": [1, 2, 3], "size": [1, 2, 4]})
    persons = homes.loc[homes.index.repeat(homes["size"]), ["home"]]
    start = rc.distribution(homes, weight=None)
    fit = rc.fit_margins([rc.control(700, members=persons, on="home")], start=start)
    assert read_bounds(fit.compute_bounds(mean="size"))[()][::2] == pytest.approx((1, 4))
    with pytest.raises(rc.InputError, match="members"):
        pickle.loads(pickle.dumps(fit)).compute_bounds("size")


def test_interrupt_stops_the_programs_and_allows_a_retry(monkeypatch):
    margins, program = build_margins("AB BC CD")
    result = reduce(rshift, margins).compute_bounds("A", "D")

    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(WarmStartProgram, "minimize", raise_interrupt)
        with pytest.raises(KeyboardInterrupt):
            result.to_pandas()
    monkeypatch.setattr("relcomp.engine.highs.ITERATIONS_PER_CALL", 2)
    assert result.is_sharp
    assert_bounds(result, program.bound_query("AD"))


def test_bounds_match_published_autoworkers_values(data):
    frame = pd.read_csv(data / "tables" / "classic" / "autoworkers.csv")
    variables = list(frame.columns[:6])
    joint = rc.distribution(frame, variables, weight="count")
    scopes = ["mental family", "smoke mental phys protein", "smoke systol protein"]
    fit = rc.fit_margins([joint.marginal(scope.split()) for scope in scopes])
    actual = read_bounds(fit.compute_bounds(*variables))
    assert len(actual) == len(frame)
    for *cell, _, lower, upper in frame.itertuples(index=False):
        assert np.multiply(actual[tuple(cell)][::2], 1841) == pytest.approx((lower, upper))
