"""A fit's clusters have the same rows, whether they are indexed directly or joined in SQL."""

import logging
from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config


def generate_problem(seed):
    """Return a sparse start with further labels, and the margins of a cycle on part of it."""
    rng = np.random.default_rng(seed)
    start = pd.DataFrame(product(range(4), repeat=4), columns=[*"abcd"])
    start = start.sample(frac=0.3, random_state=seed).assign(p=lambda x: rng.random(len(x)))
    truth = start[(start.a != seed % 4) & (start.b != start.c)]
    truth = truth.assign(p=rng.random(len(truth)))
    return start, [truth.groupby([*pair], as_index=False).p.sum() for pair in pairwise("abcda")]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("start_variables", ["abcd", "db", ""])
@pytest.mark.parametrize("is_eliminated", [False, True])
def test_indexed_rows_match_joined_rows(seed, start_variables, is_eliminated, caplog):
    start, margins = generate_problem(seed)
    if is_eliminated:
        set_config(fit_lookup_speedup=0, max_merged_inputs=0)

    def run_fit():
        with rc.connect() as db:
            start_table = db.distribution(start, [*start_variables]) if start_variables else None
            caplog.clear()
            with caplog.at_level(logging.DEBUG, "relcomp"):
                fit = rc.fit_margins(
                    map(db.distribution, margins), start=start_table, unmatched="drop", tol=1e-12
                )
            has_join = any(message.startswith("WITH product") for message in caplog.messages)
            return fit.to_pandas(sort=True), fit.fit_report.emptied, has_join

    indexed, indexed_share, indexed_has_join = run_fit()
    with override_config(dense_cells_per_row=0, dense_base_cells=0):
        joined, joined_share, joined_has_join = run_fit()
    assert joined_has_join
    assert not indexed_has_join
    pd.testing.assert_frame_equal(indexed, joined, atol=1e-9)
    assert indexed_share == pytest.approx(joined_share)
