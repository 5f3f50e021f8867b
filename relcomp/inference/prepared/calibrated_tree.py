"""Marginals and probabilities from a calibrated junction tree."""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from relcomp.arrays import FloatArray, is_dense
from relcomp.arrays.cluster_joins import PotentialTree
from relcomp.arrays.factored_potentials import FactoredPotential, ReserveMemory
from relcomp.arrays.potentials import AxisFactor, RowPotential
from relcomp.config import get_config
from relcomp.inference.prepared.dense_tables import Likelihoods
from relcomp.inference.prepared.propagation import (
    MessageCache,
    Propagation,
    calibrate_clusters,
    compute_joint_marginal,
)
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.message_passing import MessagePassing

# The limits on the cells of a tree's cached messages.
CACHED_CELLS_PER_ROW, MAX_CACHED_CELLS = 16, 2**18


class CalibratedTree:
    """Computes a model's unnormalised marginals from a calibrated junction tree.

    A query returns None if it would read more rows than its `max_rows`. SQL is faster beyond the
    attribute `max_rows`. `reserve_memory` grants the bytes of caches that `count_bytes` excludes.
    """

    def __init__(
        self,
        clusters: PotentialTree,
        domains: Mapping[Variable, Domain],
        max_rows: float,
        reserve_memory: ReserveMemory,
    ) -> None:
        self.domains, self.max_rows = domains, max_rows
        self.clusters, self._inverse_priors = clusters, calibrate_clusters(clusters)
        self._potentials = clusters.potentials
        self._scan_costs = {node: p.scan_cost for node, p in self._potentials.items()}
        self._total_scan_cost = sum(self._scan_costs.values())
        # The clusters that have each variable, in ascending order of cost.
        self.clusters_by_variable: dict[Variable, list[int]] = {}
        for node in sorted(self._scan_costs, key=self._scan_costs.__getitem__):
            for variable in self._potentials[node].variables:
                self.clusters_by_variable.setdefault(variable, []).append(node)
        self._factored = {
            node: p for node, p in self._potentials.items() if isinstance(p, FactoredPotential)
        }
        for potential in self._factored.values():
            potential.reserve_memory = reserve_memory
        # A large cluster has caches of its own.
        small_rows = sum(p.row_count for p in self._potentials.values() if type(p) is RowPotential)
        self._message_cache = MessageCache(min(small_rows * CACHED_CELLS_PER_ROW, MAX_CACHED_CELLS))

    def count_bytes(self) -> int:
        """Return the memory of the arrays, and of the marginals and messages that may be cached."""
        arrays = [a for potential in self._potentials.values() for a in potential.list_arrays()]
        array_bytes = {
            id(array): array.nbytes for array in (*arrays, *self._inverse_priors.values())
        }
        indices = (index for p in self._factored.values() for index in p.index.values())
        cached_cells = self._message_cache.max_cells + sum(index.cell_count for index in indices)
        return sum(array_bytes.values()) + 8 * cached_cells

    @np.errstate(all="raise")
    def sort_clusters(self) -> None:
        """Sort each large cluster that has two axes in both directions, ahead of the queries."""
        for potential in self._factored.values():
            potential.sort_both_ways()

    def compute_marginal(
        self, variables: Sequence[Variable], likelihoods: Likelihoods, max_rows: float
    ) -> FloatArray | None:
        """Return the weight of each configuration of `variables`, in row-major order of codes."""
        factors = self._assign_to_clusters(likelihoods)
        sizes = {variable: self.domains[variable].size for variable in variables}
        root = (
            self._find_host_cluster(variables)
            if variables
            else next(iter(factors), self.clusters.tree.root)
        )
        if root is None:
            return self._compute_joint(sizes, factors, max_rows)
        neighbors = self.clusters.tree.find_subtree([root, *factors])
        if not self._is_within_row_limit(neighbors, max_rows) or (
            len(sizes) > 1 and not is_dense(sizes.values(), self.max_rows)
        ):
            return None
        propagation = Propagation(
            self.clusters, self._inverse_priors, neighbors, factors, self._message_cache
        )
        inbox = propagation.create_messages().collect_inbox(root)
        return propagation.sum_belief(root, inbox, tuple(variables))

    def estimate_marginals_cost(self) -> float:
        """Return the cost of `compute_marginals`, which scans each cluster in both directions."""
        return 2 * self._total_scan_cost * get_config().array_costs.row

    def compute_marginals(
        self, variables: Sequence[Variable], likelihoods: Likelihoods
    ) -> list[FloatArray]:
        """Return the marginal of each of `variables`, by one collect and one distribute pass."""
        factors = self._assign_to_clusters(likelihoods)
        hosts = [self.clusters_by_variable[variable][0] for variable in variables]
        # Without evidence, every message is 1.
        neighbors = self.clusters.tree.find_subtree([*factors, *hosts]) if factors else {}
        propagation = Propagation(self.clusters, self._inverse_priors, neighbors, factors)
        messages = propagation.create_messages()
        inboxes = {node: messages.collect_inbox(node) for node in sorted(neighbors, reverse=True)}
        return [
            propagation.compute_belief(host, inboxes.get(host, {})).sum_by_axis((variable,))
            for variable, host in zip(variables, hosts, strict=True)
        ]

    def _assign_to_clusters(self, likelihoods: Likelihoods) -> dict[int, list[AxisFactor]]:
        """Return `likelihoods` as factors, by the cluster that applies each."""
        factors: dict[int, list[AxisFactor]] = {}
        for variable, weights in likelihoods.items():
            host = self.clusters_by_variable[variable][0]
            factors.setdefault(host, []).append(((variable,), weights))
        return factors

    def _find_host_cluster(self, variables: Sequence[Variable]) -> int | None:
        """Return the smallest cluster that has all of `variables`, or None."""
        for node in self.clusters_by_variable[variables[0]]:
            if len(variables) == 1 or all(v in self._potentials[node].variables for v in variables):
                return node
        return None

    def _is_within_row_limit(self, nodes: Collection[int], max_rows: float) -> bool:
        scan_costs = map(self._scan_costs.__getitem__, nodes)
        return self._total_scan_cost <= max_rows or sum(scan_costs) <= max_rows

    def _compute_joint(
        self, sizes: dict[Variable, int], factors: dict[int, list[AxisFactor]], max_rows: float
    ) -> FloatArray | None:
        """Return the marginal of variables that no single cluster contains.

        The root has the variable with the most labels, so that no message carries it.
        """
        root = self.clusters_by_variable[max(sizes, key=sizes.__getitem__)][0]
        root_variables = self._potentials[root].variables
        targets: dict[int, dict[Variable, int]] = {}
        for variable, size in sizes.items():
            host = root if variable in root_variables else self.clusters_by_variable[variable][0]
            targets.setdefault(host, {})[variable] = size
        neighbors = self.clusters.tree.find_subtree([*targets, *factors])
        work = math.prod(sizes.values())

        def count_columns(source: int, target: int, inbox: Mapping[int, int]) -> int:
            nonlocal work
            inbox_columns = math.prod(inbox.values())
            column_count = inbox_columns * math.prod(targets.get(source, {}).values())
            work += self._potentials[source].row_count * inbox_columns
            work += len(self._inverse_priors[min(source, target)]) * column_count
            return column_count

        root_columns = math.prod(
            MessagePassing(neighbors, count_columns).collect_inbox(root).values()
        )
        if work + self._potentials[root].row_count * root_columns > max_rows:
            return None
        order, sums = compute_joint_marginal(
            self.clusters, self._inverse_priors, neighbors, factors, targets, root
        )
        tensor = sums.reshape([sizes[v] for v in order if sizes[v] > 1])
        axes = [v for v in order if sizes[v] > 1]
        return tensor.transpose([axes.index(v) for v in sizes if sizes[v] > 1]).ravel()
