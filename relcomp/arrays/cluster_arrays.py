"""A junction tree as arrays: each cluster's rows, and their cell indices along each edge.

Arithmetic circuits and fits pass messages over this structure. A message is an array with a value
per cell of an edge. `cluster_joins` builds the structure.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays.array_types import IntArray, Mask
from relcomp.arrays.factor_arrays import FactorArrays
from relcomp.optimizer.cardinality import TableSize
from relcomp.optimizer.junction_tree import JunctionTree


class CellIndex(NamedTuple):
    """The cell of each row of a cluster along one edge, in `range(cell_count)`."""

    cells: IntArray
    cell_count: int


class ClusterArrays(NamedTuple):
    """The clusters and the root of `tree`, by node. Their weights multiply to the tables' product.

    `edges[node][neighbor]` indexes the rows of `node` by the cells of the separator, and both ends
    of an edge use the same numbering. A neighbour may also be a table, whose rows are the cells.
    The weights are linear or logarithmic, as the function that built them states.
    """

    tree: JunctionTree
    rows: dict[int, FactorArrays]
    edges: dict[int, dict[int, CellIndex]]

    @classmethod
    def from_cell_indices(cls, indices: Sequence[CellIndex]) -> ClusterArrays:
        """Return a root whose log weights are 0, with one table for each of `indices`."""
        tree = JunctionTree([TableSize(1, {})] * len(indices), (), range(len(indices)))
        rows = FactorArrays({}, np.broadcast_to(0.0, len(indices[0].cells)))
        return cls(tree, {tree.root: rows}, {tree.root: dict(enumerate(indices))})

    def filter_cluster(self, node: int, mask: Mask) -> None:
        """Retain only the rows of `node` that `mask` selects."""
        self.rows[node] = self.rows[node].filter_rows(mask)
        self.edges[node] = {
            neighbor: CellIndex(cells[mask], cell_count)
            for neighbor, (cells, cell_count) in self.edges[node].items()
        }

    def remap_separator(self, node: int, cell_map: IntArray, cell_count: int) -> None:
        """Replace each cell `i` between `node` and its parent by `cell_map[i]`, at both ends."""
        parent = self.tree.parents[node]
        for source, target in ((node, parent), (parent, node)):
            cells = cell_map.take(self.edges[source][target].cells)
            self.edges[source][target] = CellIndex(cells, cell_count)

    def drop_dangling_rows(self) -> None:
        """Remove, from the root down, the rows and cells that match no row of their parent."""
        for node in reversed(self.tree.clusters):
            parent = self.tree.parents[node]
            parent_cells, cell_count = self.edges[parent][node]
            is_matched = np.bincount(parent_cells, minlength=cell_count) > 0
            self.filter_cluster(node, is_matched[self.edges[node][parent].cells])
            self.remap_separator(node, np.cumsum(is_matched) - 1, int(is_matched.sum()))
