"""Refining an expensive elimination plan by simulated annealing on its contraction tree.

A greedy search commits to small joins before it sees the large ones that they cause. Here its plan
becomes a binary join tree. One move rotates (A·B)·C into (A·C)·B, which changes a single
intermediate result and is therefore cheap to score. For speed, a set of variables is a bit mask,
and a move is scored as if every table were dense.

The method is that of Kalachev, Panteleev and Yung, "Multi-Tensor Contraction for XEB Verification
of Quantum Circuits", arXiv:2108.05665.
"""

import random
from collections.abc import Iterable

from relcomp.config.costs import Costs
from relcomp.optimizer.cardinality import Variable, estimate_join_size
from relcomp.optimizer.contraction_tree import CellCounts, ContractionTree
from relcomp.optimizer.junction_tree import Cluster, JunctionTree

# A sweep tries one move at each join. The sweeps take at most this share of the plan's own cost.
MAX_ANNEALING_SWEEPS, MAX_SEARCH_COST_SHARE = 1_000, 0.25
# A move that multiplies the cost of its two joins by r > 1 is accepted with probability
# r ** (-1 / temperature). The temperature decreases linearly from this value towards 0.
INITIAL_TEMPERATURE = 0.3
# A round of sweeps over a dense tree rotates the contractions with at least this share of its cost.
SWEEPS_PER_ROUND, MIN_ROTATED_COST_SHARE = 4, 1e-3


def anneal_tree(tree: JunctionTree, costs: Costs) -> JunctionTree:
    """Return a tree for the same sum that is cheaper under `costs`, or `tree` itself.

    The result is deterministic.
    """
    cardinalities = {v: n for table in tree.tables for v, n in table.cardinalities.items()}
    bits = {variable: 1 << index for index, variable in enumerate(cardinalities)}
    binary_tree = _to_contraction_tree(tree, bits, CellCounts(list(cardinalities.values())))
    rng = random.Random(0)
    max_moves = MAX_SEARCH_COST_SHARE * tree.cost / costs.try_move
    sweep_count = int(min(MAX_ANNEALING_SWEEPS, max_moves / max(len(binary_tree.children), 1)))
    for remaining_sweeps in range(sweep_count, 0, -1):
        temperature = INITIAL_TEMPERATURE * remaining_sweeps / sweep_count
        _run_sweep(binary_tree, binary_tree.children, temperature, costs, rng)
    annealed = _to_junction_tree(binary_tree, tree, bits)
    return min(tree, annealed, key=lambda tree: _estimate_tree_cost(tree, costs))


def anneal_contraction_tree(tree: ContractionTree, costs: Costs, cell_cost: float) -> None:
    """Improve `tree` in place, for a time in proportion to its cost at `cell_cost` per product.

    Only the expensive contractions are rotated, and the budget shrinks with the cost.
    """
    masks, cell_counts, rng = tree.masks, tree.cell_counts, random.Random(0)
    cost, search_cost = tree.compute_cost(costs.group_row), 0.0
    for _ in range(MAX_ANNEALING_SWEEPS // SWEEPS_PER_ROUND):
        min_cells = cost * MIN_ROTATED_COST_SHARE
        nodes = [
            node
            for node, (left, right) in tree.children.items()
            if cell_counts[masks[left] | masks[right]] * costs.group_row > min_cells
        ]
        search_cost += SWEEPS_PER_ROUND * len(nodes) * costs.try_move
        progress = search_cost / (MAX_SEARCH_COST_SHARE * cost * cell_cost)
        if progress >= 1:
            break
        for _ in range(SWEEPS_PER_ROUND):
            _run_sweep(tree, nodes, INITIAL_TEMPERATURE * (1 - progress), costs, rng)
        cost = tree.compute_cost(costs.group_row)
    if tree.children:
        tree.children = {n: tree.children[n] for n in tree.list_nodes() if n in tree.children}


def _estimate_tree_cost(tree: JunctionTree, costs: Costs) -> float:
    return sum(
        joined_rows + size.row_count * costs.group_row
        for _, size, joined_rows in tree.clusters.values()
    )


def _run_sweep(
    tree: ContractionTree,
    nodes: Iterable[int],
    temperature: float,
    costs: Costs,
    rng: random.Random,
) -> None:
    """Try one move at each of `nodes`. `tree.children` may lose its order."""
    children, masks, cell_counts = tree.children, tree.masks, tree.cell_counts
    for node in nodes:
        inner, c = children[node]
        if rng.getrandbits(1):
            inner, c = c, inner
        if inner not in children:
            continue
        a, b = children[inner] if rng.getrandbits(1) else children[inner][::-1]
        old_mask, new_mask = masks[inner], (masks[a] | masks[c]) & (masks[b] | masks[node])
        old_cost = cell_counts[masks[a] | masks[b]] + cell_counts[old_mask | masks[c]]
        old_cost += cell_counts[old_mask] * costs.group_row
        new_cost = cell_counts[masks[a] | masks[c]] + cell_counts[new_mask | masks[b]]
        new_cost += cell_counts[new_mask] * costs.group_row
        if new_cost <= old_cost or rng.random() < (old_cost / new_cost) ** (1 / temperature):
            children[inner], children[node], masks[inner] = (a, c), (inner, b), new_mask


def _to_contraction_tree(
    tree: JunctionTree, bits: dict[Variable, int], cell_counts: CellCounts
) -> ContractionTree:
    masks = [sum(bits[v] for v in table.cardinalities) for table in tree.tables]
    children: dict[int, tuple[int, int]] = {}
    nodes = list(range(len(masks)))
    for inputs, size, _ in tree.clusters.values():
        last, *others = sorted((nodes[i] for i in inputs), key=lambda i: cell_counts[masks[i]])
        for other in others:
            children[len(masks)] = last, other
            masks.append(masks[last] | masks[other])
            last = len(masks) - 1
        masks[last] = sum(bits[v] for v in size.cardinalities)
        nodes.append(last)
    return ContractionTree(masks, children, [nodes[i] for i in tree.root_inputs], cell_counts)


def _to_junction_tree(
    tree: ContractionTree, original: JunctionTree, bits: dict[Variable, int]
) -> JunctionTree:
    sizes, clusters, new_indices = list(original.tables), list[Cluster](), dict[int, int]()
    for node in tree.list_nodes():
        is_join = node in tree.children
        inputs = tuple(new_indices[i] for i in tree.children[node]) if is_join else (node,)
        joined = estimate_join_size([sizes[i] for i in inputs])
        separator = [v for v in joined.cardinalities if bits[v] & tree.masks[node]]
        if is_join or len(separator) < len(joined.cardinalities):
            new_indices[node] = len(sizes)
            clusters.append(Cluster(inputs, joined.project(separator), joined.row_count))
            sizes.append(clusters[-1].size)
        else:
            new_indices[node] = node
    return JunctionTree(original.tables, clusters, (new_indices[i] for i in tree.roots))
