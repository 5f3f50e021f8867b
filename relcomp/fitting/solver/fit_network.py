"""The solver's interface to a fit's rows: aggregates by cell, under changing multipliers.

The fit is `start` times one multiplier per cell of each margin. Only the multipliers change, so the
rest is planned once, as a junction tree whose first leaves are the margins. A *network* passes
messages on that tree. If the joint support is not much larger than the tree's clusters, the tree
has a single cluster, which holds the support.

A message is cached until a multiplier in its subtree changes. A sweep visits the margins in
depth-first order, so it computes each message about once.

The method is iterative proportional fitting on a junction tree.
"""

import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import STORED_CELL_BYTES
from relcomp.fitting.indexed_cells import Cells
from relcomp.optimizer.cardinality import estimate_join_size
from relcomp.optimizer.elimination_order import build_junction_tree
from relcomp.optimizer.junction_tree import JunctionTree
from relcomp.optimizer.message_passing import MessagePassing
from relcomp.sql.factors import Factor


class FitPlan(NamedTuple):
    """A junction tree whose leaves are `tables`: each margin's index table, then the start."""

    engine: Engine
    margins: Sequence[Cells]
    tables: Sequence[Factor]
    tree: JunctionTree

    @classmethod
    def from_margins(
        cls, engine: Engine, margins: Sequence[Cells], start: Sequence[Factor], speedup: float = 1
    ) -> FitPlan:
        """Choose between one cluster and a tree. `start` must have only the margins' variables.

        `speedup` is the factor by which a single cluster reduces the solver's number of passes.
        """
        tables = [*(cells.build_index_table() for cells in margins), *start]
        # A cell index is functionally dependent on the labels, so size estimates omit it.
        sizes = [t.size.project([v for v in t.scope if not isinstance(v, Cells)]) for t in tables]
        joined_rows = estimate_join_size(sizes).row_count
        costs, lookup_speedup = engine.backend.costs, get_config().fit_lookup_speedup
        if joined_rows > lookup_speedup * max(costs.step, *(size.row_count for size in sizes)):
            tree = build_junction_tree(sizes, (), costs)
            max_joined_rows = max(cluster.joined_rows for cluster in tree.clusters.values())
            # Joins are streamed, so only their inputs and results need memory.
            max_stored_rows = max(size.row_count for size in tree.sizes)
            row_budget = engine.cache.memory_budget / (STORED_CELL_BYTES * (len(margins) + 2))
            break_even_rows = lookup_speedup * speedup * max_joined_rows
            if joined_rows > min(
                break_even_rows, max(row_budget, lookup_speedup * max_stored_rows)
            ):
                return cls(engine, margins, tables, tree)
        return cls(engine, margins, tables, JunctionTree(sizes, (), range(len(sizes))))

    def get_sweep_order(self, first: int = 0) -> list[int]:
        """Return the margins in depth-first order from the margin `first`."""
        adjacency, visited, stack = self.tree.build_adjacency(), [], [(first, first)]
        while stack:
            node, parent = stack.pop()
            visited.append(node)
            stack += [
                (neighbor, node) for neighbor in reversed(adjacency[node]) if neighbor != parent
            ]
        return [node for node in visited if node < len(self.margins)]


class RowAggregator(Protocol):
    """Aggregates row sums by the cells of a margin.

    Each margin assigns a value to each of its cells. A *row sum* adds the values of a row's cells.
    """

    def set_values(self, margin: int, values: FloatArray) -> None:
        """Assign `values` to the cells of `margin`. The caller must not mutate them later."""

    def compute_unscaled_marginal(self, margin: int) -> FloatArray:
        """Return the aggregate in each cell of `margin`, of row sums over the other margins."""


class MessageNetwork(ABC):
    """A `RowAggregator` that passes messages on `tree`. A subclass defines the messages."""

    def __init__(self, tree: JunctionTree) -> None:
        self.tree = tree
        self.values: dict[int, FloatArray] = {}
        # A reference cycle would keep the messages and their tables alive after the fit.
        send = weakref.WeakMethod(self._compute_message)
        self._messages = MessagePassing[Any](tree.build_adjacency(), lambda *edge: send()(*edge))  # type: ignore[misc]

    def set_values(self, margin: int, values: FloatArray) -> None:
        self.values[margin] = values
        self._messages.invalidate_node(margin)

    def compute_unscaled_marginal(self, margin: int) -> FloatArray:
        """Return the aggregate in each cell of `margin`, without that margin's own `values`."""
        message: FloatArray = self._messages.compute_message(self.tree.parents[margin], margin)
        return message

    @abstractmethod
    def _compute_message(self, source: int, target: int, inbox: Mapping[int, Any]) -> Any:
        """Return the message from `source` to `target`. It is an array if `target` is a margin."""


class ClusterSlopes(NamedTuple):
    """A cluster's rows, for Newton's method.

    `edges` has each row's cell by neighbour, and `slopes` has the derivative of each row's weight
    with respect to its row sum.
    """

    edges: Mapping[int, CellIndex]
    slopes: FloatArray
    start_weights: FloatArray


class WeightLimits(NamedTuple):
    """The limits on the weight of each row whose starting weight is positive.

    With `reference`, a row's limits are multiplied by its starting weight over its reference
    weight, and a row whose reference weight is 0 has none.
    """

    low: float
    high: float
    reference: FloatArray | None = None

    def rescale(self, total: float) -> WeightLimits:
        """Return the limits for weights that are divided by `total`."""
        reference = None if self.reference is None else self.reference / total
        return WeightLimits(self.low / total, self.high / total, reference)

    def compute_ranges(self, start: FloatArray) -> FloatArray:
        """Return the lowest and the highest weights, for one or more columns of `start`."""
        with np.errstate(divide="ignore", invalid="ignore"):
            factors = 1.0 if self.reference is None else (start.T / self.reference).T
            is_limited = (start > 0) & np.isfinite(factors)
            ends = (self.low * factors, -np.inf), (self.high * factors, np.inf)
        return np.array([np.where(is_limited, *end) for end in ends])


class RowWeights(ABC):
    """Rows whose weights are a non-decreasing function of their row sums."""

    has_negative_start = False
    weight_limits: WeightLimits | None = None

    @abstractmethod
    def set_values(self, margin: int, values: FloatArray) -> None:
        """Assign `values` to the cells of `margin`. The caller must not mutate them later."""

    @abstractmethod
    def find_supported_cells(self, margin: int) -> Mask:
        """Return whether each cell of `margin` has a row."""

    @abstractmethod
    def compute_sums(self, margin: int) -> FloatArray:
        """Return the total weight in each cell of `margin`."""

    def compute_slopes(self, margin: int) -> FloatArray:
        """Return the derivative of each cell's weight with respect to its value."""
        return self.compute_sums(margin)

    def compute_potential(self, margin: int) -> FloatArray:
        """Return the integral of each cell's weight with respect to its value."""
        return self.compute_sums(margin)

    def compute_cluster_slopes(self) -> Mapping[int, ClusterSlopes]:
        """Return each cluster's rows by node, or an empty mapping if they are not in arrays."""
        return {}

    @abstractmethod
    def build_max_network(self) -> RowAggregator:
        """Return an aggregator of the same rows that takes the maximum."""

    @abstractmethod
    def build_mean_network_factory(self) -> Callable[[], RowAggregator]:
        """Return a factory of aggregators that take the mean, weighted by the rows' slopes.

        Such an aggregator computes directional derivatives of this network.
        """


class ProductNetwork(MessageNetwork, RowWeights):
    """Rows whose weights are products of multipliers, as in raking.

    The values are log multipliers. The aggregate is the logarithm of a cell's total weight, which
    is -inf for a cell without rows.
    """

    def find_supported_cells(self, margin: int) -> Mask:
        return np.isfinite(self.compute_unscaled_marginal(margin))

    def compute_sums(self, margin: int) -> FloatArray:
        return np.exp(self.compute_unscaled_marginal(margin) + self.values.get(margin, 0))
