"""The potential of a cluster that has every combination of its labels, and lists no rows.

Such a cluster closes a cycle of small separators, as in a ring of tables. It remains a product of
dense tables on those separators, and each sum is a tensor contraction.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np

from relcomp.arrays.array_types import FloatArray, IntArray
from relcomp.arrays.dense_contraction import PRODUCTS_PER_ROW, build_dense_table, contract_tree
from relcomp.arrays.potentials import (
    Axis,
    AxisFactor,
    Potential,
    RowIndex,
    RowPotential,
    merge_factors,
)
from relcomp.config import get_config
from relcomp.optimizer.annealing import anneal_contraction_tree
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.contraction_tree import CellCounts, ContractionTree
from relcomp.optimizer.junction_tree import JunctionTree
from relcomp.sql.join_hints import MAX_INT32

# The most variables and neighbours of a grid, each of whose sums reads all its factors.
MAX_GRID_OPERANDS = 16
# A cached plan is searched for as if it ran this often.
EXPECTED_PLAN_USES = 8


class GridPotential(Potential):
    """The product of `factors` over all configurations of `shape`, which has the label counts.

    Each of its axes is a tuple of variables.
    """

    def __init__(
        self, shape: Mapping[Variable, int], factors: dict[Axis, FloatArray] | None = None
    ) -> None:
        self._shape, self._factors = shape, factors or {}
        self._indices = {variable: index for index, variable in enumerate(shape)}
        self.variables, self.row_count = shape.keys(), math.prod(shape.values())
        self.scan_cost = self.row_count // PRODUCTS_PER_ROW

    def multiply_factors(self, factors: Sequence[AxisFactor]) -> GridPotential:
        return GridPotential(self._shape, merge_factors([*self._factors.items(), *factors]))

    def sum_by_axis(self, axis: Axis, factors: Sequence[AxisFactor] = ()) -> FloatArray:
        merged = merge_factors([*self._factors.items(), *factors])
        covered = {index for factor_axis in merged for index in self._to_indices(factor_axis)}
        for variable, index in self._indices.items():
            if index not in covered:
                merged[variable,] = np.ones(self._shape[variable])
        sizes, output = tuple(self._shape.values()), self._to_indices(axis)
        tables = []
        for factor_axis, values in merged.items():
            indices = self._to_indices(factor_axis)
            tensor = values.reshape([sizes[i] for i in indices])
            tensor = tensor.transpose([indices.index(i) for i in sorted(indices)])
            tables.append(build_dense_table(tensor, sum(1 << i for i in indices)))
        scopes = tuple(mask for _, mask, _ in tables)
        tree = _plan_contraction(sizes, scopes, sum(1 << i for i in output))
        sums = contract_tree(tree, tables)
        return sums.transpose([sorted(output).index(i) for i in output]).ravel()

    def to_rows(self) -> RowPotential:
        columns = np.indices(tuple(self._shape.values()), np.int32).reshape(-1, self.row_count)
        index = RowIndex(dict(zip(self._shape, columns, strict=True)), self._shape, self.row_count)
        rows = RowPotential(index, np.ones(self.row_count))
        return rows.multiply_factors(list(self._factors.items()))

    def list_arrays(self) -> list[FloatArray | IntArray]:
        return list(self._factors.values())

    def _to_indices(self, axis: Axis) -> list[int]:
        assert isinstance(axis, tuple)
        return [self._indices[variable] for variable in axis]


@lru_cache(1_024)
def _plan_contraction(
    sizes: tuple[int, ...], scopes: tuple[int, ...], output: int
) -> ContractionTree:
    costs = get_config().array_costs
    tree = ContractionTree.from_bit_order(scopes, output, CellCounts(sizes))
    anneal_contraction_tree(tree, costs, EXPECTED_PLAN_USES * costs.row / PRODUCTS_PER_ROW)
    return tree


def is_grid_cluster(tree: JunctionTree, node: int, sizes: Mapping[Variable, int]) -> bool:
    """Return whether the join of `node` is large, nearly full, and far larger than its inputs."""
    config, children = get_config(), tree.children[node]
    if (joined_rows := tree.clusters[node].joined_rows) < config.min_factored_rows:
        return False
    variables = tree.get_variables(node)
    cell_count = math.prod(sizes[variable] for variable in variables)
    max_separator_cells = max(
        math.prod(sizes[variable] for variable in tree.sizes[neighbor].cardinalities)
        for neighbor in (node, *children)
    )
    return (
        config.max_pruned_density * cell_count <= joined_rows
        and config.min_grid_label_count * max_separator_cells <= cell_count <= MAX_INT32
        # A contraction is slower than the rows if its axes are short.
        and config.min_grid_label_count ** len(variables) <= cell_count
        and max(len(variables), len(children)) <= MAX_GRID_OPERANDS
    )
