"""Hugin propagation on a junction tree in arrays.

In a calibrated tree, each cluster's weights are the marginal on its variables. The joint is their
product divided by the separators' marginals, the *priors*. A message is divided by its prior, so it
equals 1 if its subtree has no evidence, and can be skipped.

Jensen, Lauritzen and Olesen (1990), "Bayesian updating in causal probabilistic networks by local
computations", Computational Statistics Quarterly 4.
"""

import math
from collections.abc import Collection, Mapping

import numpy as np

from relcomp.arrays import FloatArray, ravel_codes, sum_by_cell
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.cluster_joins import PotentialTree
from relcomp.arrays.kernels import replace_zeros
from relcomp.arrays.potentials import Axis, AxisFactor, Potential, RowPotential, is_mostly_zero
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.message_passing import MessagePassing

# A total this close to 1 differs from it only by rounding.
TOTAL_TOLERANCE = 1e-14
# The overhead of a cached message, in cells, and the number of messages that must fit in a cache.
CACHE_ENTRY_CELLS, MIN_CACHE_ENTRIES = 40, 16

# The target variables of a subtree, and a matrix of separator cells by their configurations.
type _MatrixMessage = tuple[list[Variable], FloatArray]


class MessageCache:
    """Messages that depend on a single vector, which is a likelihood or another cached message.

    They recur in every query that observes the same label. A vector is keyed by identity, so each
    entry keeps it alive. All entries are dropped once they exceed `max_cells`.
    """

    def __init__(self, max_cells: int) -> None:
        self.max_cells, self._cell_count = max_cells, 0
        self.entries: dict[tuple[int, int, int], tuple[FloatArray, FloatArray]] = {}

    def add_message(
        self, source: int, target: int, vector: FloatArray, message: FloatArray
    ) -> None:
        cell_count = len(vector) + len(message) + CACHE_ENTRY_CELLS
        if cell_count * MIN_CACHE_ENTRIES <= self.max_cells:
            if self._cell_count + cell_count > self.max_cells:
                self.entries, self._cell_count = {}, 0
            self.entries[source, target, id(vector)] = message, vector
            self._cell_count += cell_count


class Propagation:
    """One round of messages in the subtree `neighbors`, under the `evidence` at each cluster.

    `inverse_priors` is keyed by the child node of each edge.
    """

    def __init__(
        self,
        clusters: PotentialTree,
        inverse_priors: Mapping[int, FloatArray],
        neighbors: Mapping[int, Collection[int]],
        evidence: Mapping[int, list[AxisFactor]],
        cache: MessageCache | None = None,
    ) -> None:
        self._cache = cache
        # The messages of this round that depend on several likelihoods, by identity.
        self._combined: set[int] = set()
        self._potentials, self._axes = clusters.potentials, clusters.axes
        self._inverse_priors = inverse_priors
        self._neighbors, self._evidence = neighbors, evidence
        self._beliefs: dict[int, Potential] = {}

    def create_messages(self) -> MessagePassing[FloatArray]:
        return MessagePassing(self._neighbors, self._compute_message)

    def compute_belief(self, node: int, inbox: Mapping[int, FloatArray]) -> Potential:
        """Return the potential of `node` under all the evidence. `inbox` must be complete."""
        if node not in self._beliefs:
            factors = self._collect_factors(node, inbox)
            self._beliefs[node] = self._potentials[node].multiply_factors(factors)
        return self._beliefs[node]

    def sum_belief(self, node: int, inbox: Mapping[int, FloatArray], axis: Axis) -> FloatArray:
        """Return the potential of `node` under its evidence and `inbox`, summed by `axis`."""
        return self._potentials[node].sum_by_axis(axis, self._collect_factors(node, inbox))

    def _collect_factors(self, node: int, inbox: Mapping[int, FloatArray]) -> list[AxisFactor]:
        factors, axes = [*self._evidence.get(node, ())], self._axes
        for sender, message in inbox.items():
            factors.append((axes[sender if sender < node else node], message))
        return factors

    def _compute_message(
        self, source: int, target: int, inbox: Mapping[int, FloatArray]
    ) -> FloatArray:
        child = source if source < target else target
        axis, inverse_prior = self._axes[child], self._inverse_priors[child]
        if target in inbox:
            # All neighbours share one belief. A cell that the target sent as 0 is never used.
            sums = self.compute_belief(source, inbox).sum_by_axis(axis)
            return sums / replace_zeros(inbox[target]) * inverse_prior
        factors = self._collect_factors(source, inbox)
        cache, vector = self._cache, factors[0][1] if len(factors) == 1 else None
        if cache is None or vector is None or id(vector) in self._combined:
            message = self._potentials[source].compute_message(axis, factors, inverse_prior)
            self._combined.add(id(message))
        elif entry := cache.entries.get((source, target, id(vector))):
            message = entry[0]
        else:
            message = self._potentials[source].compute_message(axis, factors, inverse_prior)
            cache.add_message(source, target, vector, message)
        return message


def calibrate_clusters(clusters: PotentialTree) -> dict[int, FloatArray]:
    """Replace each potential by its normalised marginal, and return the inverse priors."""
    tree, potentials, axes = clusters
    messages: dict[int, FloatArray] = {}
    for node, potential in potentials.items():
        inbox = [(axes[child], messages[child]) for child in tree.children[node] if child in axes]
        potentials[node] = potential.multiply_factors(inbox)
        messages[node] = potentials[node].sum_by_axis(axes.get(node, ()))
    # A cluster whose message equals its prior is calibrated, and keeps its cached marginals.
    if not math.isclose(total := messages[tree.root].item(), 1, rel_tol=TOTAL_TOLERANCE):
        potentials[tree.root] = potentials[tree.root].multiply_factors(
            [((), 1 / np.array([total]))]
        )
    inverse_priors = {}
    for node in reversed(tree.clusters):
        axis, message = axes[node], messages.pop(node)
        prior = potentials[tree.parents[node]].sum_by_axis(axis)
        if (prior != message).any():
            ratios = prior / replace_zeros(message)
            potentials[node] = potentials[node].multiply_factors([(axis, ratios)])
        potentials[node] = potentials[node].drop_zero_rows()
        inverse_priors[node] = 1 / replace_zeros(_compact_separator(clusters, node, prior))
    for node, potential in potentials.items():
        if isinstance(potential, RowPotential):
            potential.retain_axes({axes.get(i, ()) for i in (node, *tree.children[node])})
    return inverse_priors


def _compact_separator(clusters: PotentialTree, node: int, prior: FloatArray) -> FloatArray:
    """Merge the cells above `node` whose `prior` is 0 into cell 0, and return the new prior.

    A separator of one variable keeps its axis, which evidence and targets share.
    """
    tree, potentials, axes = clusters
    axis, ends = axes[node], (potentials[node], potentials[tree.parents[node]])
    indices = [end.index for end in ends if isinstance(end, RowPotential)]
    if (isinstance(axis, tuple) and len(axis) < 2) or len(indices) < 2 or not is_mostly_zero(prior):
        return prior
    is_positive = prior > 0
    cell_map = np.cumsum(is_positive, dtype=np.int32) * is_positive
    compact_prior = np.append(0.0, prior[is_positive])
    # The old axis may be `node`, so the new numbering needs another identifier.
    axes[node] = -node
    for index in indices:
        index[-node] = CellIndex(cell_map.take(index[axis].cells), len(compact_prior))
    return compact_prior


def compute_joint_marginal(
    clusters: PotentialTree,
    inverse_priors: Mapping[int, FloatArray],
    neighbors: Mapping[int, Collection[int]],
    evidence: Mapping[int, list[AxisFactor]],
    targets: Mapping[int, Mapping[Variable, int]],
    root: int,
) -> tuple[list[Variable], FloatArray]:
    """Return the marginal on `targets`, which has variables and their label counts by cluster.

    A message is a matrix with a column for each configuration of the targets in its subtree.

    Returns:
        The order of the variables, and the weight of each configuration in row-major order.
    """

    def sum_cluster(node: int, inbox: Mapping[int, _MatrixMessage], axis: Axis) -> _MatrixMessage:
        rows = clusters.potentials[node].multiply_factors(evidence.get(node, ())).to_rows()
        local_targets, output = targets.get(node, {}), rows.index[axis]
        variables, values = list(local_targets), rows.weights[:, None]
        for sender, (carried_variables, matrix) in inbox.items():
            columns = matrix.take(rows.index[clusters.axes[min(node, sender)]].cells, axis=0)
            values = (values[:, :, None] * columns[:, None, :]).reshape(len(values), -1)
            variables += carried_variables
        sizes, column_count = [output.cell_count, *local_targets.values()], values.shape[1]
        cells = ravel_codes(
            [output.cells, *(rows.index.codes[v] for v in local_targets)], sizes, len(values)
        )
        flat_indices = (
            cells.astype(np.intp)[:, None] * column_count + np.arange(column_count)
        ).ravel()
        flat_sums = sum_by_cell(flat_indices, values.ravel(), int(np.prod(sizes)) * column_count)
        return variables, flat_sums.reshape(output.cell_count, -1)

    def compute_message(
        source: int, target: int, inbox: Mapping[int, _MatrixMessage]
    ) -> _MatrixMessage:
        variables, matrix = sum_cluster(source, inbox, clusters.axes[min(source, target)])
        return variables, matrix * inverse_priors[min(source, target)][:, None]

    inbox = MessagePassing(neighbors, compute_message).collect_inbox(root)
    variables, matrix = sum_cluster(root, inbox, ())
    return variables, matrix[0]
