"""The junction tree that an elimination order induces on a product of tables.

It is a bucket tree (Kask, Dechter, Larrosa and Dechter 2005, "Unifying Cluster-Tree Decompositions
for Reasoning in Graphical Models"). Its leaves are the tables, and each elimination step is a
cluster that joins earlier nodes. The nodes that contain any one variable are connected (the running
intersection property). A message along an edge therefore covers only the separator: the variables
that both ends share.
"""

from collections.abc import Callable, Iterable, Sequence
from heapq import heapify, heappop, heappush
from itertools import batched
from typing import NamedTuple

from relcomp.config import get_config
from relcomp.config.costs import Costs
from relcomp.optimizer.cardinality import TableSize, Variable, estimate_join_size

# A separate GROUP BY is worthwhile if it reduces the row count by at least this ratio.
MIN_GROUPING_RATIO = 4


class Cluster(NamedTuple):
    """The join of the nodes `inputs`. `size` describes its message to its parent."""

    inputs: tuple[int, ...]
    size: TableSize
    joined_rows: float


class JunctionTree:
    """A tree whose nodes are numbered: the tables, the clusters in postorder, and the root.

    The root joins `root_inputs`, whose messages have only query variables. `sizes` has the size of
    each other node's message to its parent.
    """

    def __init__(
        self, tables: Sequence[TableSize], clusters: Iterable[Cluster], root_inputs: Iterable[int]
    ) -> None:
        self.tables, self.root_inputs = tuple(tables), tuple(root_inputs)
        self.clusters = dict(enumerate(clusters, start=len(tables)))
        self.sizes = [*tables, *(cluster.size for cluster in self.clusters.values())]
        self.root = len(self.sizes)
        inputs = (cluster.inputs for cluster in self.clusters.values())
        self.children: list[tuple[int, ...]] = [*[()] * len(tables), *inputs, self.root_inputs]
        self.parents = [self.root] * self.root
        for node, cluster in self.clusters.items():
            for child in cluster.inputs:
                self.parents[child] = node

    @property
    def cost(self) -> float:
        return sum(
            cluster.joined_rows + cluster.size.row_count for cluster in self.clusters.values()
        )

    def build_adjacency(self) -> dict[int, tuple[int, ...]]:
        """Return each node's neighbours: its children, and then its parent."""
        adjacency = {
            node: (*self.children[node], parent) for node, parent in enumerate(self.parents)
        }
        return adjacency | {self.root: self.root_inputs}

    def find_subtree(self, nodes: Iterable[int]) -> dict[int, list[int]]:
        """Return the adjacency lists of the smallest subtree that contains `nodes`."""
        adjacency: dict[int, list[int]] = {node: [] for node in nodes}
        frontier = list(adjacency)
        heapify(frontier)
        while len(frontier) > 1:
            node = heappop(frontier)
            parent = self.parents[node]
            adjacency[node].append(parent)
            if parent in adjacency:
                adjacency[parent].append(node)
            else:
                adjacency[parent] = [node]
                heappush(frontier, parent)
        return adjacency

    def get_separator(self, node: int, neighbour: int) -> TableSize:
        return self.sizes[min(node, neighbour)]

    def get_variables(self, node: int) -> list[Variable]:
        """Return the variables of a table, or of a cluster's join before aggregation."""
        parts = [node] if node < len(self.tables) else self.children[node]
        return list(dict.fromkeys(v for part in parts for v in self.sizes[part].cardinalities))

    def append_cluster(self, size: TableSize) -> JunctionTree:
        """Return the tree with a last cluster of `size`, which joins the root's inputs."""
        last = Cluster(self.root_inputs, size, size.row_count)
        return JunctionTree(self.tables, [*self.clusters.values(), last], [self.root])

    def merge_small_clusters(self, costs: Costs) -> JunctionTree:
        """Merge each cluster into its parent if a step's overhead exceeds their row costs.

        A cluster whose aggregation does not pay is merged too, if its parent adds no rows to the
        join. It removes few rows, or its groups outgrow both the CPU cache and the parent's tables.
        """
        small_row_count = costs.step / costs.row / 2
        max_inputs = get_config().max_merged_inputs

        def estimate_merged_rows(
            child: Cluster, parent: Cluster, inputs: Sequence[int]
        ) -> float | None:
            is_weak_reduction = child.size.row_count * MIN_GROUPING_RATIO > child.joined_rows
            other_rows = sum(self.sizes[i].row_count for i in inputs[len(child.inputs) :])
            has_many_groups = child.size.row_count > max(
                costs.max_cached_groups, MIN_GROUPING_RATIO * other_rows
            )
            is_wasteful = is_weak_reduction or has_many_groups
            limit = max(small_row_count, child.joined_rows if is_wasteful else 0)
            if max(parent.joined_rows, child.joined_rows) > limit or len(inputs) > max_inputs:
                return None
            row_count = estimate_join_size([self.sizes[i] for i in inputs]).row_count
            return row_count if row_count <= limit else None

        return self._merge_clusters(estimate_merged_rows)

    def merge_subsumed_clusters(self) -> JunctionTree:
        """Merge each cluster with a child that contains all of its variables."""

        def estimate_merged_rows(child: Cluster, _: Cluster, inputs: Sequence[int]) -> float | None:
            others = inputs[len(child.inputs) :]
            covers = all(
                self.sizes[i].cardinalities.keys() <= child.size.cardinalities.keys()
                for i in others
            )
            return child.joined_rows if covers else None

        return self._merge_clusters(estimate_merged_rows)

    def _merge_clusters(
        self, estimate_merged_rows: Callable[[Cluster, Cluster, Sequence[int]], float | None]
    ) -> JunctionTree:
        """Merge each child into its parent, unless `estimate_merged_rows` returns None."""
        clusters = dict(self.clusters)
        for node, cluster in self.clusters.items():
            for child in cluster.inputs:
                if child in clusters:
                    parent = clusters[node]
                    inputs = (*clusters[child].inputs, *(i for i in parent.inputs if i != child))
                    row_count = estimate_merged_rows(clusters[child], parent, inputs)
                    if row_count is not None:
                        clusters[node] = Cluster(inputs, cluster.size, row_count)
                        del clusters[child]
        new_indices = {old: new for new, old in enumerate([*range(len(self.tables)), *clusters])}
        return JunctionTree(
            self.tables,
            (c._replace(inputs=tuple(new_indices[i] for i in c.inputs)) for c in clusters.values()),
            (new_indices[i] for i in self.root_inputs),
        )

    def limit_fan_in(self, max_inputs: int) -> JunctionTree:
        """Return the tree with intermediate clusters, so that no node exceeds `max_inputs`."""
        sizes, clusters = list(self.tables), list[Cluster]()
        new_indices = list(range(len(sizes)))

        def add_cluster(inputs: Sequence[int], original: Cluster | None = None) -> int:
            joined = estimate_join_size([sizes[i] for i in inputs])
            clusters.append(
                Cluster(tuple(inputs), original.size if original else joined, joined.row_count)
            )
            sizes.append(clusters[-1].size)
            return len(sizes) - 1

        def group_inputs(inputs: Sequence[int]) -> list[int]:
            level = [new_indices[i] for i in inputs]
            while len(level) > max_inputs:
                level = [add_cluster(group) for group in batched(level, max_inputs, strict=False)]
            return level

        for cluster in self.clusters.values():
            new_indices.append(add_cluster(group_inputs(cluster.inputs), cluster))
        root_inputs = group_inputs(self.root_inputs)
        return JunctionTree(self.tables, clusters, root_inputs)
