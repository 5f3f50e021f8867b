"""A feasible network flow, by the push-relabel method in array operations.

See Goldberg and Tarjan 1988, "A new approach to the maximum-flow problem". Each round labels the
nodes with their distance from a deficit, and pushes all surplus along decreasing labels. SciPy's
`maximum_flow` is not used because it holds the GIL, so Ctrl-C cannot interrupt it.
"""

import numpy as np

from relcomp.arrays import IntArray
from relcomp.sampling.rounding.integer_hashing import hash_integers


def find_feasible_flow(
    tails: IntArray, heads: IntArray, lower: IntArray, upper: IntArray, surplus: IntArray
) -> IntArray | None:
    """Return arc flows within their bounds that cancel each node's `surplus`, or None.

    `surplus` must sum to 0, and `lower <= 0 <= upper`.
    """
    from scipy.sparse import csgraph, csr_array

    arc_count, node_count, surplus = len(tails), len(surplus), surplus.astype(np.int64)
    # Arc i + arc_count is the reverse of arc i.
    tails, heads = np.r_[tails, heads].astype(np.int32), np.r_[heads, tails].astype(np.int32)
    capacities = np.r_[upper, -lower].astype(np.int64)
    while surplus.any():
        arcs = np.flatnonzero(capacities)
        reverse_graph = csr_array(
            (np.ones(len(arcs), bool), (heads[arcs], tails[arcs])), (node_count, node_count)
        )
        distances = csgraph.dijkstra(
            reverse_graph, indices=np.flatnonzero(surplus < 0), unweighted=True, min_only=True
        )
        if np.isinf(max_distance := distances[surplus > 0].max()):
            return None
        labels = distances.clip(max=max_distance + 1).astype(np.int32)
        arcs = arcs[labels[tails[arcs]] == labels[heads[arcs]] + 1]
        arcs = arcs[np.argsort(-labels[tails[arcs]], kind="stable")]
        for layer in np.split(arcs, np.flatnonzero(np.diff(labels[tails[arcs]])) + 1):
            active = layer[surplus[tails[layer]] > 0]
            # In a common order of the arcs, all nodes would push to the same few neighbours.
            active = active[np.lexsort([hash_integers(active), tails[active]])]
            sources, preceding = tails[active], np.cumsum(capacities[active]) - capacities[active]
            preceding -= preceding[np.searchsorted(sources, sources)]
            amounts = (surplus[sources] - preceding).clip(0, capacities[active])
            capacities[active] -= amounts
            capacities[(active + arc_count) % (2 * arc_count)] += amounts
            np.subtract.at(surplus, sources, amounts)
            np.add.at(surplus, heads[active], amounts)
    return np.asarray(upper - capacities[:arc_count], np.int64)
