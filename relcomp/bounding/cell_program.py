"""The linear program for the cells that have the same labels outside the root cluster.

Carrying the query's variables to the root would multiply the clusters' rows. Instead, each
separator carries a *state*: whether the labels below it match the cell. A cluster splits each row's
mass by the states of its children, and passes up the least of those and of the row's own state.
States are variables like any other, so the program is exact. Where a margin fixes a cluster, the
mass in its first combination of states is the remainder, and needs no column. A chain of margins
thus becomes a maximum flow problem.

The matrix falls into independent blocks, such as one for each label of a variable that all tables
share. A block has its own solver, which starts from the previous objective's basis.
"""

from collections.abc import Mapping
from functools import cache
from itertools import pairwise, product
from typing import Any

import numpy as np
from scipy.sparse.csgraph import connected_components

from relcomp.arrays import FloatArray, IntArray
from relcomp.bounding.cluster_tree import Cluster, ClusterTree, Matching
from relcomp.config import get_config
from relcomp.engine.highs import WarmStartProgram
from relcomp.lazy_imports import sparse

OUTSIDE_GROUP, OUTSIDE_CELL, IN_CELL = range(3)
# HiGHS's tolerances are absolute, at 1e-7. The masses are scaled to this total.
TOTAL_MASS = 2.0**16
REMEMBERED_SOLUTIONS = 512


def limit_fan_in(tree: ClusterTree) -> None:
    """Insert copies of clusters until none has over two children that pass up several states."""
    has_states: dict[Cluster, bool] = {}
    for cluster in tree.clusters[::-1]:
        active = [child for child in cluster.children if has_states[child]]
        has_states[cluster] = bool(active or cluster.keys or cluster.matches_evidence is not None)
        while len(active) > 2:
            rows, moved = np.arange(cluster.row_count), [active.pop(), active.pop()]
            separator = Matching(rows, rows, len(rows))
            copy = Cluster(cluster.codes, len(rows), cluster.mass, separator, moved)
            cluster.children = [copy, *(child for child in cluster.children if child not in moved)]
            tree.clusters.insert(tree.clusters.index(cluster) + 1, copy)
            active.append(copy)


class CellProgram:
    """Optimises the masses of the root, which are indexed by combination of states and by row.

    Args:
        labels: The code of each key outside the root.
        mismatch_states: The state of a row that differs in each key. None stands for evidence.

    Attributes:
        root_states: The least state in each of the root's combinations.
        scale: The ratio of a mass to its probability.
    """

    def __init__(
        self, tree: ClusterTree, labels: Mapping[str, int], mismatch_states: Mapping[Any, int]
    ) -> None:
        self._tree, self._labels, self._mismatch_states = tree, labels, mismatch_states
        self.scale = TOTAL_MASS / tree.total_probability
        self._combinations: dict[Cluster, IntArray] = {}
        self._states: dict[Cluster, list[int]] = {}
        # The masses of all clusters are numbered consecutively, starting with the root's.
        self._indices: dict[Cluster, IntArray] = {}
        for cluster in tree.clusters[::-1]:
            self._list_states(cluster)
        self._mass_count = 0
        for cluster in tree.clusters:
            shape = len(self._combinations[cluster]), cluster.row_count
            self._indices[cluster] = self._allocate_masses(shape[0] * shape[1]).reshape(shape)
        self.root_states = self._combinations[tree.root].min(axis=1, initial=IN_CELL)
        self._blocks = _BlockSolver(*self._substitute_remainders(*self._build_equations()))

    def minimize(self, rows: IntArray, costs: FloatArray) -> FloatArray:
        """Return the masses of the root's `rows` that minimise their products with `costs`."""
        root = self._tree.root
        columns = self._indices[root][: len(costs) - (root.mass is not None), rows]
        if root.mass is None:
            return self._blocks.minimize(columns.ravel(), costs.ravel()).reshape(costs.shape)
        differences = costs[1:] - costs[0]
        masses = self._blocks.minimize(columns.ravel(), differences.ravel()).reshape(columns.shape)
        return np.vstack([root.mass[rows] * self.scale - masses.sum(axis=0), masses])

    def _allocate_masses(self, count: int) -> IntArray:
        self._mass_count += count
        return np.arange(self._mass_count - count, self._mass_count)

    def _list_states(self, cluster: Cluster) -> None:
        child_states = [self._states[child] for child in cluster.children]
        self._combinations[cluster] = np.array(list(product(*child_states)), np.intp)
        sources = [*cluster.keys, *([] if cluster.matches_evidence is None else [None])]
        states = {IN_CELL, *(self._mismatch_states[source] for source in sources)}
        self._states[cluster] = sorted(states.union(*child_states))

    def _compute_passed_states(self, cluster: Cluster) -> IntArray:
        """Return the state that each mass of `cluster` passes up."""
        matches: dict[str | None, Any] = {None: cluster.matches_evidence}
        matches |= {key: cluster.codes[key] == self._labels[key] for key in cluster.keys}
        states = np.full(cluster.row_count, IN_CELL)
        for key, is_match in matches.items():
            if is_match is not None:
                states = np.minimum(states, np.where(is_match, IN_CELL, self._mismatch_states[key]))
        below = self._combinations[cluster].min(axis=1, initial=IN_CELL)
        return np.minimum(below[:, None], states)

    def _build_equations(self) -> tuple[Any, FloatArray]:
        """Return the matrix over all masses, and its targets."""
        entries: list[tuple[IntArray, IntArray, FloatArray]] = []
        targets: list[FloatArray] = []
        row_count = 0

        def add_entries(rows: Any, columns: IntArray, values: Any) -> None:
            rows, columns, values = np.broadcast_arrays(rows, columns, values)
            is_used = rows >= 0
            entries.append((rows[is_used] + row_count, columns[is_used], values[is_used]))

        for parent in self._tree.clusters:
            for position, child in enumerate(parent.children):
                assert child.separator
                child_cells, parent_cells, cell_count = child.separator
                # Two margins agree on their separator, which implies the equations of one state.
                is_implied = parent.mass is not None and child.mass is not None
                states = self._states[child][is_implied:]
                offsets = np.full(IN_CELL + 1, -cell_count)
                offsets[states] = np.arange(len(states)) * cell_count
                passed = offsets[self._compute_passed_states(child)]
                received = offsets[self._combinations[parent][:, position, None]]
                add_entries(passed + child_cells, self._indices[child], 1.0)
                add_entries(received + parent_cells, self._indices[parent], -1.0)
                targets.append(np.zeros(len(states) * cell_count))
                row_count += len(targets[-1])
        scale_columns: dict[object, IntArray] = {}
        for cluster, matrix, target, scales, scale_key in self._tree.equations:
            matrix = matrix.tocoo()
            add_entries(matrix.row, self._indices[cluster][:, matrix.col], matrix.data)
            if scales is not None:
                scales = scales.tocoo()
                if scale_key not in scale_columns:
                    scale_columns[scale_key] = self._allocate_masses(scales.shape[1])
                add_entries(scales.row, scale_columns[scale_key][scales.col], -scales.data)
            targets.append(target * self.scale)
            row_count += len(target)
        rows, columns, values = map(np.concatenate, zip(*entries, strict=True))
        matrix = sparse.csr_array((values, (rows, columns)), (row_count, self._mass_count))
        return matrix, np.concatenate(targets)

    def _substitute_remainders(
        self, matrix: Any, targets: FloatArray
    ) -> tuple[Any, FloatArray, FloatArray, FloatArray]:
        """Return the matrix, row bounds and column limits, with the remainders eliminated."""
        constants, limits = np.zeros(self._mass_count), np.full(self._mass_count, np.inf)
        # The remainder that each mass is subtracted from, or -1.
        remainders = np.full(self._mass_count, -1)
        is_column, is_shared = np.ones(self._mass_count, bool), np.zeros(self._mass_count, bool)
        for cluster, indices in self._indices.items():
            if cluster.mass is not None:
                constants[indices[0]] = limits[indices] = cluster.mass * self.scale
                is_column[indices[0]], is_shared[indices[0]] = False, len(indices) > 2
                remainders[indices[1:]] = indices[0]
        columns = np.flatnonzero(is_column)
        parts = np.flatnonzero(remainders[columns] >= 0)
        rows = np.append(columns, remainders[columns[parts]])
        values = np.repeat([1.0, -1.0], [len(columns), len(parts)])
        substitution = sparse.csr_array(
            (values, (rows, np.append(np.arange(len(columns)), parts))),
            (self._mass_count, len(columns)),
        )
        # A remainder of one column is kept non-negative by that column's limit.
        inequalities, targets = np.flatnonzero(is_shared), targets - matrix @ constants
        return (
            sparse.vstack([matrix @ substitution, substitution[inequalities]], format="csr"),
            np.append(targets, -constants[inequalities]),
            np.append(targets, np.full(len(inequalities), np.inf)),
            limits[columns],
        )


class _BlockSolver:
    """Minimises costs on a few columns, by solving only the blocks that have them."""

    def __init__(self, matrix: Any, low: FloatArray, high: FloatArray, limits: FloatArray) -> None:
        column_count = matrix.shape[1]
        graph = sparse.block_array([[None, matrix.T], [matrix, None]], format="csr")
        component_count, components = connected_components(graph, directed=False)
        # Each call of the solver has an overhead, so small components share a block.
        sizes = np.bincount(components[:column_count], minlength=component_count)
        blocks = ((sizes.cumsum() - sizes) // get_config().min_bounds_block_columns)[components]
        self._column_blocks = blocks[:column_count]
        # A row without columns holds up to rounding error.
        row_blocks = np.where(np.diff(matrix.indptr), blocks[column_count:], -1)
        columns, rows = RowIndex(self._column_blocks), RowIndex(row_blocks)
        self._positions = np.empty(column_count, np.int32)

        @cache
        def get_block(block: int) -> _Block:
            block_rows, block_columns = rows.find_rows(block), columns.find_rows(block)
            self._positions[block_columns] = np.arange(len(block_columns))
            entries = matrix[block_rows]
            arrays = entries.data, self._positions[entries.indices], entries.indptr
            block_matrix = sparse.csr_array(arrays, (len(block_rows), len(block_columns)))
            return _Block(block_matrix, low[block_rows], high[block_rows], limits[block_columns])

        self._get_block = get_block

    def minimize(self, columns: IntArray, costs: FloatArray) -> FloatArray:
        values, blocks = np.empty(len(columns)), self._column_blocks[columns]
        order = blocks.argsort(kind="stable")
        used_blocks = np.flatnonzero(np.bincount(blocks))
        starts = blocks[order].searchsorted(used_blocks).tolist()
        for start, stop in pairwise([*starts, len(order)]):
            part = order[start:stop]
            block = self._get_block(int(blocks[part[0]]))
            values[part] = block.minimize(self._positions[columns[part]], costs[part])
        return values


class _Block:
    """A program that remembers, as bits, which columns were at an extreme in each solution.

    Most columns of a vertex are, so earlier solutions are already optimal for many objectives.
    """

    def __init__(self, matrix: Any, low: FloatArray, high: FloatArray, limits: FloatArray) -> None:
        self._program = WarmStartProgram(matrix, (low, high), (0.0, limits))
        # An equation without negative coefficients limits each of its columns.
        entries = matrix.tocoo()
        is_limiting = np.bincount(entries.row, entries.data <= 0, len(high))[entries.row] == 0
        ratios = high[entries.row[is_limiting]] / entries.data[is_limiting]
        self._extremes = np.stack([np.zeros(len(limits)), limits])
        np.minimum.at(self._extremes[1], entries.col[is_limiting], ratios)
        self._bits = np.zeros((REMEMBERED_SOLUTIONS // 8, *self._extremes.shape), np.uint8)
        self._solution_count = 0

    def minimize(self, columns: IntArray, costs: FloatArray) -> FloatArray:
        sides = (costs < 0).view(np.uint8)
        bits = self._bits[: self._solution_count // 8 + 1, sides, columns]
        if np.bitwise_and.reduce(bits, axis=1).any():
            return self._extremes[sides, columns]
        values = self._program.minimize(columns, costs)
        byte, bit = divmod(self._solution_count % REMEMBERED_SOLUTIONS, 8)
        is_extreme = np.abs(values - self._extremes) <= 1e-14 * values
        self._bits[byte] = self._bits[byte] & (255 - 2**bit) | is_extreme.view(np.uint8) << bit
        self._solution_count += 1
        return values[columns]


class RowIndex:
    """Lists the rows that have a given group ID."""

    def __init__(self, group_ids: IntArray) -> None:
        self._order = group_ids.argsort(kind="stable")
        self._sorted_ids = group_ids[self._order].astype(np.int64)

    def find_rows(self, group_id: int) -> IntArray:
        start, stop = self._sorted_ids.searchsorted([group_id, group_id + 1])
        return self._order[start:stop]
