"""A fit's networks over `ClusterArrays`, where a message has a value per separator cell.

A sweep only gathers, multiplies and sums. Each cluster maintains the running product of its
incoming messages, so the cost of a message does not depend on the cluster's number of margins.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import UNDERFLOW_THRESHOLD, FloatArray, IntArray, scatter_add, scatter_max
from relcomp.arrays.cluster_arrays import CellIndex, ClusterArrays
from relcomp.arrays.cluster_support import fetch_cluster_arrays
from relcomp.arrays.kernels import GATHER_BLOCK_ROWS
from relcomp.arrays.strategy import can_use_arrays, record_strategy
from relcomp.config import get_config
from relcomp.fitting.solver.fit_network import (
    ClusterSlopes,
    FitPlan,
    MessageNetwork,
    ProductNetwork,
    RowAggregator,
)
from relcomp.labels.domain import iter_blocks

# Up to this many neighbours, one pass per pair is faster than several passes per neighbour.
MAX_PAIRWISE_NEIGHBORS = 6

# Log weights are recomputed after changes of this total size, which bounds their rounding error.
MAX_LOG_DRIFT = 1e4

type Inbox = Mapping[int, FloatArray | None]


def build_array_network(plan: FitPlan) -> ProductNetwork | None:
    """Return the network of `plan` in arrays, or None if it must run in SQL.

    It must if arrays are unavailable, or if the support is empty or exceeds the memory budget.
    """
    engine, margins, tables, tree = plan
    if not can_use_arrays(engine):
        return None
    if (clusters := fetch_cluster_arrays(engine, tree, tables, margins)) is None:
        return None
    record_strategy("fit", "arrays")
    return _ArrayNetwork(clusters)


def build_record_max_network(margins: Sequence[CellIndex]) -> RowAggregator:
    """Return the max network of one table of records, given their cells in each of `margins`."""
    return _MaxNetwork(ClusterArrays.from_cell_indices(margins))


def build_record_mean_network_factory(
    margins: Sequence[CellIndex], weights: FloatArray, sums: Sequence[FloatArray]
) -> Callable[[], RowAggregator]:
    """Return a factory of mean networks over records. `sums` has their `weights` by cell."""
    clusters = ClusterArrays.from_cell_indices(
        [CellIndex(cells.astype(np.intp, copy=False), count) for cells, count in margins]
    )
    ((root, edges),) = clusters.edges.items()
    root_weights = _ClusterWeights.from_edges(edges, weights, dict(enumerate(sums)))
    return partial(_MeanNetwork, clusters, {root: root_weights})


class _MaxNetwork(MessageNetwork):
    """A max-sum network: a message has the maximum of the row sums in each cell."""

    def __init__(self, clusters: ClusterArrays) -> None:
        super().__init__(clusters.tree)
        self._clusters = clusters
        # By cluster: the last message from each neighbour, and their combination in each row.
        self._absorbed: dict[int, dict[int, FloatArray]] = {node: {} for node in clusters.rows}
        self._running: dict[int, FloatArray] = {}

    def _compute_message(self, source: int, target: int, inbox: Inbox) -> FloatArray | None:
        if source not in self._clusters.rows:
            return self.values.get(source)
        aggregate = self._aggregate_rows(source, target, inbox)
        # The target's message is constant within a cell, so it can be subtracted afterwards.
        received = self._absorbed[source].get(target)
        return aggregate if received is None else aggregate - received

    def _aggregate_rows(self, node: int, target: int, inbox: Inbox) -> FloatArray:
        """Return the message to `target`, before its own message is subtracted."""
        cells, cell_count = self._clusters.edges[node][target]
        return scatter_max(cells, self._update_row_sums(node, inbox), cell_count)

    def _absorb_messages(self, node: int, inbox: Inbox) -> Iterator[tuple[FloatArray, IntArray]]:
        """Yield each new message's difference from its predecessor, and each row's cell in it."""
        absorbed = self._absorbed[node]
        for sender, message in inbox.items():
            if message is not None and message is not (previous := absorbed.get(sender)):
                absorbed[sender] = message
                change = message if previous is None else message - previous
                yield change, self._clusters.edges[node][sender].cells

    def _update_row_sums(self, node: int, inbox: Inbox) -> FloatArray:
        for change, cells in self._absorb_messages(node, inbox):
            if node in self._running:
                for block in iter_blocks(len(cells), GATHER_BLOCK_ROWS):
                    self._running[node][block] += change.take(cells[block], mode="wrap")
            else:
                self._running[node] = change.take(cells, mode="wrap")
        if node not in self._running:
            return np.zeros(len(self._clusters.rows[node].weights))
        return self._running[node]


class _ArrayNetwork(_MaxNetwork, ProductNetwork):
    """A sum-product network: a message has the logarithm of the total weight in each cell.

    A cluster's running values are its row weights divided by `exp(shift)`. Once their range
    exceeds that of a double, the cluster also maintains their logarithms.
    """

    def __init__(self, clusters: ClusterArrays) -> None:
        super().__init__(clusters)
        self._shifts: dict[int, float] = {}
        self._log_weights: dict[int, _LogWeights] = {}

    def compute_cluster_slopes(self) -> Mapping[int, ClusterSlopes]:
        cluster_slopes = {}
        for node, edges in self._clusters.edges.items():
            weights, shift = self._update_weights(node, self._messages.collect_inbox(node))
            cluster_slopes[node] = ClusterSlopes(
                edges, weights * np.exp(shift), np.broadcast_to(1.0, len(weights))
            )
        return cluster_slopes

    def build_max_network(self) -> RowAggregator:
        return _MaxNetwork(self._clusters)

    def build_mean_network_factory(self) -> Callable[[], RowAggregator]:
        cluster_weights = {}
        for node, edges in self._clusters.edges.items():
            weights, shift = self._update_weights(node, self._messages.collect_inbox(node))
            # The product of an edge's two messages is the total weight in each of its cells.
            received = self._absorbed[node]
            log_sums_by_edge = {
                i: self._messages.compute_message(node, i) + received.get(i, 0) for i in edges
            }
            sums = {i: np.exp(log_sums - shift) for i, log_sums in log_sums_by_edge.items()}
            cluster_weights[node] = _ClusterWeights.from_edges(edges, weights, sums)
        return partial(_MeanNetwork, self._clusters, cluster_weights)

    def _aggregate_rows(self, node: int, target: int, inbox: Inbox) -> FloatArray:
        cells, cell_count = self._clusters.edges[node][target]
        weights, shift = self._update_weights(node, inbox)
        sums = scatter_add(cells, weights, cell_count)
        shifts: FloatArray = np.asarray(shift)
        if node in self._log_weights and (is_underflow := sums < UNDERFLOW_THRESHOLD).any():
            shifts = np.full(cell_count, shift)
            underflow_rows = np.flatnonzero(is_underflow.take(cells))
            log_weights = self._log_weights[node].values.take(underflow_rows)
            cells = cells.take(underflow_rows)
            shifts[is_underflow] = scatter_max(cells, log_weights, cell_count)[is_underflow]
            weights = np.exp(log_weights - shifts.take(cells))
            sums[is_underflow] = scatter_add(cells, weights, cell_count)[is_underflow]
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(sums) + shifts)

    def _update_weights(self, node: int, inbox: Inbox) -> tuple[FloatArray, float]:
        """Absorb `inbox`, and return the running weights of `node` and their shift."""
        if node not in self._log_weights:
            try:
                with np.errstate(all="raise"):
                    if node not in self._running:
                        self._set_running_weights(node, self._recompute_log_weights(node, inbox))
                    for change, cells in self._absorb_messages(node, inbox):
                        weights, factors = self._running[node], np.exp(change)
                        for block in iter_blocks(len(weights), GATHER_BLOCK_ROWS):
                            weights[block] *= factors.take(cells[block], mode="wrap")
            except FloatingPointError:
                if self._running.pop(node, None) is not None:
                    return self._update_weights(node, inbox)
                self._log_weights[node] = _LogWeights(self._clusters.rows[node].weights, np.inf)
        if node in self._log_weights:
            log_weights, drift = self._log_weights[node]
            changes = list(self._absorb_messages(node, inbox))
            drift += sum(np.abs(change).max() for change, _ in changes)
            if not drift < MAX_LOG_DRIFT:
                log_weights, drift = self._recompute_log_weights(node, inbox).copy(), 0
            elif not changes:
                return self._running[node], self._shifts[node]
            else:
                for change, cells in changes:
                    log_weights += change.take(cells, mode="wrap")
            self._log_weights[node] = _LogWeights(log_weights, drift)
            self._set_running_weights(
                node, log_weights, min_log_weight=np.log(UNDERFLOW_THRESHOLD) - 50
            )
        return self._running[node], self._shifts[node]

    def _set_running_weights(
        self, node: int, log_weights: FloatArray, min_log_weight: float = -np.inf
    ) -> None:
        """Exponentiate `log_weights`, clipped at `min_log_weight` because subnormals are slow."""
        self._shifts[node] = shift = float(log_weights.max())
        weights = np.maximum(log_weights - shift, min_log_weight)
        self._running[node] = np.exp(weights, out=weights)

    def _recompute_log_weights(self, node: int, inbox: Inbox) -> FloatArray:
        """Return the log weights of `node`, recomputed from all the messages in `inbox`."""
        self._absorbed[node].clear()
        changes = (change.take(cells) for change, cells in self._absorb_messages(node, inbox))
        return sum(changes, self._clusters.rows[node].weights)


class _LogWeights(NamedTuple):
    """A cluster's log weights, and their total change since they were last recomputed."""

    values: FloatArray
    drift: float


class _ClusterWeights(NamedTuple):
    """A cluster's weights, and the reciprocals of their sums by cell for each neighbour.

    A large cluster with few neighbours also has `pair_matrices`: for each pair of neighbours, the
    sparse matrix of the weights by their cells.
    """

    weights: FloatArray
    inverse_sums: Mapping[int, FloatArray]
    pair_matrices: Mapping[tuple[int, int], Any]

    @classmethod
    def from_edges(
        cls, edges: Mapping[int, CellIndex], weights: FloatArray, sums: Mapping[int, FloatArray]
    ) -> _ClusterWeights:
        inverse_sums = {
            i: 1 / np.where(np.abs(cell_sums) > 1e-300, cell_sums, np.inf)
            for i, cell_sums in sums.items()
        }
        pair_matrices = {}
        is_large = len(weights) >= get_config().min_sparse_kernel_rows
        if is_large and len(edges) <= MAX_PAIRWISE_NEIGHBORS:
            from scipy.sparse import coo_array

            cells = {i: edge.cells.astype(np.int32) for i, edge in edges.items()}
            for i, j in combinations(edges, 2):
                shape = edges[i].cell_count, edges[j].cell_count
                pair_matrices[i, j] = coo_array((weights, (cells[i], cells[j])), shape)
                pair_matrices[j, i] = pair_matrices[i, j].T
        return cls(weights, inverse_sums, pair_matrices)


class _MeanNetwork(_MaxNetwork):
    """A network whose message has the weighted mean of the row sums in each cell."""

    def __init__(
        self, clusters: ClusterArrays, cluster_weights: Mapping[int, _ClusterWeights]
    ) -> None:
        super().__init__(clusters)
        self._cluster_weights = cluster_weights

    def _aggregate_rows(self, node: int, target: int, inbox: Inbox) -> FloatArray:
        weights, inverse_sums, pair_matrices = self._cluster_weights[node]
        if pair_matrices:
            products = (
                pair_matrices[target, i] @ m
                for i, m in inbox.items()
                if i != target and m is not None
            )
            return inverse_sums[target] * sum(products)
        cells, cell_count = self._clusters.edges[node][target]
        row_sums, sums = self._update_row_sums(node, inbox), np.zeros(cell_count)
        for block in iter_blocks(len(cells), GATHER_BLOCK_ROWS):
            np.add.at(sums, cells[block], weights[block] * row_sums[block])
        return inverse_sums[target] * sums
