import numpy as np
import pytest

from relcomp.sampling.rounding import pair_exchanges
from relcomp.sampling.rounding.pair_exchanges import RESERVED_CELLS, run_pair_exchanges
from tests.sampling.test_balanced_population import build_group

SHAPE = 4, 4, 4, 3


def run_in_equal_zones(fractions, zone_count, member_counts):
    """Return the values after the exchanges, the fractional cells, and the groups."""
    zones, *labels = np.indices((zone_count, *SHAPE), np.int32).reshape(5, -1)
    groups = [build_group(zones * 4 + codes) for codes in labels[:3]]
    groups.append(build_group(zones[:, None] * 2 + [0, 1], member_counts[labels[3]]))
    values, cells = np.tile(fractions, zone_count), np.arange(len(zones))
    return values, run_pair_exchanges(values, cells, zones, groups, 0, lambda _: None), groups


@pytest.mark.parametrize("member_counts", [[[1, 0], [2, 1], [2, 3]], [[0.5, 7], [1.25, 7], [0, 0]]])
def test_exchanges_keep_every_sum_and_expectation(monkeypatch, member_counts):
    monkeypatch.setattr(pair_exchanges, "CELLS_PER_BATCH", 50_001)
    zone_count, fractions = 2_000, np.random.default_rng(0).uniform(0.02, 0.98, np.prod(SHAPE))
    values, remaining, groups = run_in_equal_zones(fractions, zone_count, np.array(member_counts))
    assert remaining.tolist() == np.flatnonzero(values % 1).tolist()
    assert len(remaining) < 0.7 * len(values)
    assert values.min() == 0
    assert values.max() == 1
    for group in groups:
        assert np.abs(group.compute_sums(values - np.tile(fractions, zone_count))).max() < 1e-7
    differences = values.reshape(zone_count, -1) - fractions
    assert not differences[:, -RESERVED_CELLS:].any()
    errors = differences.std(axis=0) / zone_count**0.5
    assert (np.abs(differences.mean(axis=0)) <= 4.5 * errors).all()
