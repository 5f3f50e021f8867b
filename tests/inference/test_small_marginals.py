"""Marginals from a prepared model give the same fits and structures as those from SQL."""

from itertools import pairwise, product

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config, set_config
from tests.arrays.strategy_checks import capture_strategies

VARIABLES = "abcd"


def generate_chain(seed):
    """Return a chain whose tables lack some cells. Only the last has the label 3."""
    rng, tables = np.random.default_rng(seed), []
    for pair in pairwise(VARIABLES):
        frame = pd.DataFrame(product(range(3 + ("d" in pair)), repeat=2), columns=[*pair])
        frame = frame.drop(index=rng.integers(len(frame)))
        tables.append(rc.distribution(frame.assign(p=rng.random(len(frame)) + 0.1)))
    return rc.compose(*tables)


def run_algorithms(seed):
    chain = generate_chain(seed)
    margins = [chain.given(d=[0, 3]).marginal(*pair) for pair in pairwise(VARIABLES)]
    perturbed = [margins[0], chain.marginal("b", "c")]
    results = [
        rc.fit_margins(margins),
        rc.fit_margins(margins[::2], start=chain),
        rc.harmonize(perturbed, rtol=10)[1],
        rc.learn(chain),
    ]
    return [result.marginal(*sorted(result.variables)).to_pandas(sort=True) for result in results]


@pytest.mark.parametrize("seed", range(2))
def test_arrays_match_sql(seed):
    set_config(max_learning_joint_rows=0)
    with capture_strategies("query") as strategies:
        rc.learn(generate_chain(seed))
    assert "arrays" in strategies
    with override_config(forced_strategy="sql"):
        expected_frames = run_algorithms(seed)
    for actual, expected in zip(run_algorithms(seed), expected_frames, strict=True):
        pd.testing.assert_frame_equal(actual, expected, atol=1e-8)


def test_margin_with_impossible_evidence_raises():
    with pytest.raises(rc.ImpossibleEvidenceError):
        rc.fit_margins([(chain := generate_chain(0)).given(c=3).marginal("a")], start=chain)
