"""Contraction trees compute what `np.einsum` does, with every planner and kernel."""

import numpy as np
import pytest

from relcomp.arrays import dense_contraction
from relcomp.arrays.dense_contraction import build_dense_table, contract_tree
from relcomp.config import get_config, set_config
from relcomp.optimizer.annealing import anneal_contraction_tree
from relcomp.optimizer.contraction_tree import CellCounts, ContractionTree, iter_bit_indices


def generate_tables(rng, sizes):
    """Return tables that cover all of `sizes`, with zeros and with random memory layouts."""
    scopes = [1 << index for index in range(len(sizes))]
    scopes += rng.integers(1 << len(sizes), size=5).tolist()
    tables = []
    for scope in scopes:
        shape = np.array([sizes[index] for index in iter_bit_indices(scope)], int)
        axes = rng.permutation(len(shape))
        values = np.array(rng.random(shape[axes]) * (rng.random(shape[axes]) < 0.9))
        tables.append(build_dense_table(values.transpose(axes.argsort()), scope))
    return tables


def contract_directly(tables, output):
    operands = [x for values, mask, _ in tables for x in (values, list(iter_bit_indices(mask)))]
    return np.einsum(*operands, list(iter_bit_indices(output)))


@pytest.mark.parametrize("build_tree", ["from_bit_order", "from_min_fill"])
@pytest.mark.parametrize("max_einsum_cells", [0, 10**6])
def test_trees_match_einsum(build_tree, max_einsum_cells):
    set_config(max_einsum_cells=max_einsum_cells)
    rng = np.random.default_rng(0)
    for _ in range(25):
        sizes = rng.integers(2, 7, size=6).tolist()
        tables, cell_counts = generate_tables(rng, sizes), CellCounts(sizes)
        scopes = [mask for _, mask, _ in tables]
        for output in (int(rng.integers(64)), 0):
            tree = getattr(ContractionTree, build_tree)(scopes, output, cell_counts)
            anneal_contraction_tree(tree, get_config().array_costs, rng.choice([1e-9, 10]))
            expected = contract_directly(tables, output)
            np.testing.assert_allclose(contract_tree(tree, tables), expected, rtol=1e-10)
        for bit, actual in dense_contraction.compute_tree_marginals(tree, tables, [1, 8]).items():
            np.testing.assert_allclose(actual, contract_directly(tables, bit), rtol=1e-10)


def test_min_fill_sums_leaves_of_star_first():
    scopes, cell_counts = [1 | 2 << index for index in range(12)] * 2, CellCounts([2] * 13)
    assert ContractionTree.from_bit_order(scopes, 0, cell_counts).compute_cost(0) > 2**12
    assert ContractionTree.from_min_fill(scopes, 0, cell_counts).compute_cost(0) < 2**7
