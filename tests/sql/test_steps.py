"""The SQL of each step type, the steps' declared schemas and bounds, and their caching."""

import gc
import os
import random
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import set_config
from relcomp.engine import compiler
from relcomp.sql.joins import aggregate_join, join_factors, union_steps
from relcomp.sql.operators import (
    anti_join,
    normalize_factor,
    scale_weights,
    set_unit_weights,
)
from relcomp.sql.steps import Query
from tests.oracle import make_binary
from tests.query_log import build_chain_model, capture_statements
from tests.random_models import assert_equal, generate_valid_recipe, load_exact

SNAPSHOT = Path(__file__).with_name("steps.sql")


def get_factors(f):
    return [term.table for term in f._model.terms]


def test_step_sql_matches_snapshot():
    with rc.connect() as db:
        tables = make_binary("ABC", *range(1, 9)), make_binary("BCD", *range(1, 9))
        f = rc.compose(*(load_exact(exact, db) for exact in tables))
        a, b = get_factors(f)
        tiny = scale_weights(a, 1e-300)
        steps = {
            "contraction": join_factors([a._replace(filters=((0, (1,)),)), b], "AD"),
            "maximum": join_factors([a, b._replace(power=-1)], "D", "max"),
            "projection": join_factors([a._replace(power=0)], "B"),
            "sum of logarithms": join_factors([tiny, b], "D"),
            "normalised": normalize_factor(a, "A"),
            "normalised logarithms": normalize_factor(tiny, "A"),
            "exact count": set_unit_weights(a, exact=True),
            "anti-join": anti_join(a, b),
        }
        steps = {name: factor.step for name, factor in steps.items()}
        steps["union"] = union_steps([a.step, a.step])
        steps["reduction"] = aggregate_join(
            "max_sum", [a, b], {"max_sum": "max(a.p + b.p)"}, by="A"
        )
        set_config(min_hinted_rows=0)
        steps["large"] = join_factors([a, f._model.terms[1].get_conditional(frozenset("BC"))]).step
        texts = {
            name: compiler.compile_statement(step, {}, use_join_hints=True)
            for name, step in steps.items()
        }
        texts["large, without hints"] = compiler.compile_statement(
            steps["large"], {}, use_join_hints=False
        )
        assert all(
            db._engine.fetch_rows(step).num_rows for n, step in steps.items() if n != "anti-join"
        )
    text = "\n".join(f"-- {name}\n{sql};\n" for name, sql in texts.items())
    if os.environ.get("RELCOMP_UPDATE_DOCS") == "1":
        SNAPSHOT.write_text(text)
    assert text == SNAPSHOT.read_text()


@pytest.mark.parametrize("seed", range(6))
def test_steps_match_declared_columns_and_row_bounds(seed):
    rng = random.Random(seed)
    f = generate_valid_recipe(rng, 4).build()
    first, last = f.variables[0], f.variables[-1]
    records = f.marginal(first).sample(20, seed=seed).to_pandas()
    left, right = (
        rc.distribution(pd.DataFrame({v: rng.choices(range(2), k=30) for v in names}), weight=None)
        for names in ("xy", "xz")
    )
    results = [
        f,
        f.conditional(*f.variables[1:], given=first),
        f.support,
        f.sample(30, seed=0),
        f.population(30, seed=0),
        f.posteriors(records, last),
        rc.bounds(left, right),
        (left >> right).compute_bounds("z", given="y"),
    ]
    for step in compiler.list_postorder([result._output.step for result in results]):
        if isinstance(step, Query):
            rows = f._engine.fetch_rows(step)
            assert {*step.column_names, *([step.weight.column] if step.weight else [])} <= {
                *rows.schema.names
            }
            assert rows.num_rows <= step.max_rows


def count_executed_joins(f, evidence):
    """Count the joins that one query executes. `expected` always runs in SQL."""
    with capture_statements() as executed:
        f.given(evidence).marginal(f.variables[-1]).expected(1).to_pandas()
    return sum(sql.count("JOIN") for sql in executed)


def test_expensive_message_is_cached_across_queries():
    with rc.connect() as db:
        f = build_chain_model(db, length=5, label_count=500)
        first = count_executed_joins(f, {})
        assert count_executed_joins(f, {}) <= first / 3
        assert count_executed_joins(f, {"x4": [1, 2]}) <= first / 2
        db._engine.cache.clear()
        assert count_executed_joins(f, {}) == first


def test_cheap_step_is_cached_only_after_reuse():
    with rc.connect() as db:
        f = build_chain_model(db)

        def count_stored_steps():
            with capture_statements() as executed:
                count_executed_joins(f, {})
            return sum(
                sql.startswith("CREATE OR REPLACE TEMP TABLE relcomp_step") for sql in executed
            )

        counts = [count_stored_steps() for _ in range(8)]
    assert counts[0] == counts[-1] == 0 < sum(counts)


def test_steps_with_different_filters_have_different_keys():
    with rc.connect() as db:
        n = np.arange(300_000)
        f = db.distribution(pd.DataFrame({"a": n % 3, "b": n % 3, "c": n}), weight=None)
        for label in (0, 1, 2, 0):
            assert f.given(a=label).marginal("b").expected(1).to_pandas()["b"].tolist() == [label]


def test_sql_runs_after_distributions_are_collected():
    g, h = make_binary("AB", 1, 2, 3, 4), make_binary("BC", 4, 3, 2, 1)
    with rc.connect() as db:
        text = (load_exact(g, db) >> load_exact(h, db)).sql()
        gc.collect()
        assert_equal(db.connection.sql(text).df(), g >> h)
