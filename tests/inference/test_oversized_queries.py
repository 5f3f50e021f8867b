"""An intractable call raises before it runs, with advice that works for that call."""

from itertools import product

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import get_config, set_config
from relcomp.engine import plan_limits
from relcomp.optimizer import elimination_order
from relcomp.optimizer.cardinality import TableSize

GRID_SIZE = 12
CORNER = f"x{GRID_SIZE - 1}_{GRID_SIZE - 1}"


def iter_grid_families(grid_size):
    for i, j in product(range(grid_size), repeat=2):
        yield [f"x{a}_{b}" for a, b in ((i - 1, j), (i, j - 1), (i, j)) if min(a, b) >= 0]


@pytest.fixture(scope="module")
def large_grid():
    rng = np.random.default_rng(0)
    tables = (
        pd.DataFrame(product(range(3), repeat=len(v)), columns=v)
        for v in iter_grid_families(GRID_SIZE)
    )
    return rc.compose(
        *(rc.distribution(table.assign(p=rng.random(len(table)))) for table in tables)
    )


@pytest.fixture
def grid(large_grid, monkeypatch):
    monkeypatch.setattr(plan_limits, "get_machine_memory", lambda: 2e7)
    set_config(max_elimination_passes=0)
    return large_grid


def build_incomplete_cases():
    """Return cases that observe all but one variable, and a last one with only the corner."""
    cases = pd.DataFrame(
        0.0, range(4), [family[-1] for family in iter_grid_families(GRID_SIZE)][1:]
    )
    cases.iloc[-1, :-1] = np.nan
    return cases


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda f: f.marginal(CORNER).to_pandas(), "`given` removes those dependencies"),
        (lambda f: f.probability({CORNER: 0}), "from a `sample`"),
        (lambda f: f.most_probable(), "best labels"),
        (lambda f: f.given({CORNER: 0}).sample(5).to_pandas(), "keep the records that agree"),
        (lambda f: f.population(5).to_pandas(), "A population rounds"),
        (lambda f: f.posteriors(build_incomplete_cases(), "x0_0").to_pandas(), "single case"),
        (lambda f: f.log_probabilities(build_incomplete_cases()).to_pandas(), "single case"),
        (lambda f: f.impute(build_incomplete_cases(), "x0_0").to_pandas(), "single case"),
    ],
)
def test_too_large_error_has_call_specific_advice(grid, call, advice):
    # Arrays are limited by the database's memory, which is ample here.
    set_config(forced_strategy="sql")
    with pytest.raises(
        rc.TooLargeError, match=f"(?s)The best plan found.*({advice})"
    ) as error_info:
        call(grid)
    assert "class" not in str(error_info.value)


def test_advised_calls_succeed(grid):
    cutset = {v: 0 for v in grid.variables if int(v[1:].partition("_")[0]) % 3 == 2 and v != CORNER}
    assert len(grid.given(cutset).marginal(CORNER).to_pandas()) == 3
    assert len(grid.given(cutset).most_probable()[0]) == GRID_SIZE**2
    assert len(grid.marginal(*grid.variables[: 2 * GRID_SIZE]).most_probable()[0]) == 2 * GRID_SIZE
    assert len(grid.sample(5).to_pandas()) == 5
    assert len(grid.posteriors(build_incomplete_cases().fillna(cutset), "x0_0").to_pandas()) == 12


def test_full_support_table_skips_validity_query(grid):
    right = pd.DataFrame({CORNER: [0, 1, 2], "y": 0, "p": [1, 1, 1e-9]})
    with pytest.raises(rc.TooLargeError, match=r"validity test.*small weight"):
        (grid >> rc.distribution(right[:2])).validate()
    assert (grid >> rc.distribution(right)).validate()


def test_combined_step_memory_is_checked(monkeypatch):
    monkeypatch.setattr(plan_limits, "get_machine_memory", lambda: 1e9)
    sums = [plan_limits.StepDemand(2e7, 1e7, "abc")] * 6
    plan_limits.check_step_demands(sums[:4], 100, "")
    plan_limits.check_step_demands(sums, 1e7, "")
    with pytest.raises(rc.TooLargeError, match="1,200 MB in all"):
        plan_limits.check_step_demands(sums, 100, "")


def test_planner_stops_early_on_intractable_plan(monkeypatch):
    passes, greedy = [], elimination_order._search_greedily
    monkeypatch.setattr(
        elimination_order, "_search_greedily", lambda *args: passes.append(1) or greedy(*args)
    )
    sizes = [
        TableSize(2.0 ** len(family), dict.fromkeys(family, 2.0))
        for family in iter_grid_families(30)
    ]
    elimination_order.plan_elimination(sizes, (), get_config().duckdb_costs)
    assert len(passes) == 3
