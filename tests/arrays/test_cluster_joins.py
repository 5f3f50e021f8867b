"""Both constructors of `ClusterArrays` represent the same product."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.arrays import fetch_factor_arrays, sum_product
from relcomp.arrays.cluster_joins import build_cluster_arrays
from relcomp.arrays.cluster_support import fetch_cluster_arrays
from relcomp.model.queries import build_marginal
from relcomp.optimizer.elimination_order import plan_elimination
from relcomp.sql.domain_alignment import choose_domains


def compute_total(clusters, to_linear):
    """Return the sum of the clusters' product, by one pass towards the root."""
    messages = {}
    for node, rows in clusters.rows.items():
        edges = clusters.edges[node]
        lookups = [(messages[child], edges[child].cells) for child in edges if child < node]
        output = np.zeros(len(rows.weights), int), 1
        if node != clusters.tree.root:
            output = edges[clusters.tree.parents[node]]
        messages[node] = sum_product(to_linear(rows.weights), lookups, *output)
    return messages[clusters.tree.root].item()


@pytest.mark.parametrize("seed", range(3))
def test_constructors_sum_sparse_cycle_to_matrix_trace(seed):
    rng = np.random.default_rng(seed)
    matrices = rng.random((5, 6, 6)) * (rng.random((5, 6, 6)) < 0.4)
    matrices /= matrices.sum(axis=(1, 2), keepdims=True)
    factors = []
    for (left, right), matrix in zip(pairwise("abcdea"), matrices, strict=True):
        rows, columns = matrix.nonzero()
        table = rc.distribution(pd.DataFrame({left: rows, right: columns, "p": matrix[matrix > 0]}))
        factors.append(build_marginal(table._model, [left, right]))
    engine, domains = table._model.engine, choose_domains(factors, {})
    tree = plan_elimination([factor.size for factor in factors], (), engine.backend.costs)
    tables = [fetch_factor_arrays(engine, factor, domains) for factor in factors]
    linear = build_cluster_arrays(engine, tree, tables, {v: d.size for v, d in domains.items()})
    logarithmic = fetch_cluster_arrays(engine, tree, factors, ())
    expected = pytest.approx(np.linalg.multi_dot(matrices).trace())
    assert compute_total(linear, np.asarray) == expected
    assert compute_total(logarithmic, np.exp) == expected
    for edges in logarithmic.edges.values():
        assert all(len(np.unique(cells)) == cell_count for cells, cell_count in edges.values())
