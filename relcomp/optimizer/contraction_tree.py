"""Binary trees that contract dense tables, planned in microseconds per table.

A variable is a bit, and a *mask* is a set of variables. `elimination_order` estimates the rows of
sparse joins, which takes longer than contracting a small network does. Here the size of a table
depends on its mask alone.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from relcomp.optimizer.cardinality import MAX_CARDINALITY

MAX_CACHED_MASKS = 2**15
# A table of more variables cannot be stored, so their fill is not counted.
MAX_SCORED_NEIGHBORS = 40


def iter_bit_indices(mask: int) -> Iterator[int]:
    """Yield the indices of the set bits of `mask`, in ascending order."""
    while mask:
        bit = mask & -mask
        yield bit.bit_length() - 1
        mask ^= bit


class CellCounts(dict[int, float]):
    """The cell count of each mask, computed on demand from the label count of each bit."""

    def __init__(self, sizes: Sequence[float]) -> None:
        super().__init__()
        self.sizes = sizes

    def __missing__(self, mask: int) -> float:
        cell_count, remaining, sizes = 1.0, mask, self.sizes
        while remaining:
            index = remaining.bit_length() - 1
            cell_count *= sizes[index]
            remaining ^= 1 << index
        if len(self) >= MAX_CACHED_MASKS:
            self.clear()
        self[mask] = cell_count = min(cell_count, MAX_CARDINALITY)
        return cell_count


class ContractionTree:
    """A forest whose nodes are numbered: first the tables, and then the contractions.

    `children` has the two inputs of each contraction, after those of its descendants. `masks` has
    the variables of each node that occur outside its subtree, or in the output.
    """

    def __init__(
        self,
        masks: list[int],
        children: dict[int, tuple[int, int]],
        roots: list[int],
        cell_counts: CellCounts,
    ) -> None:
        self.masks, self.children, self.roots = masks, children, roots
        self.cell_counts = cell_counts

    @classmethod
    def from_bit_order(cls, scopes: Sequence[int], output: int, cell_counts: CellCounts) -> Self:
        """Return one tree that eliminates the variables outside `output`, lowest bit first."""
        masks = list(scopes)
        children: dict[int, tuple[int, int]] = {}
        # Each node waits in the bucket of its next variable, or in the last one if it has none.
        last_bit = 1 << len(cell_counts.sizes)
        buckets: dict[int, list[int]] = {}
        eliminated, pending = ~output, 0
        for node, mask in enumerate(scopes):
            mask &= eliminated
            bit = mask & -mask or last_bit
            buckets.setdefault(bit, []).append(node)
            pending |= mask
        while buckets:
            bit = pending & -pending or last_bit
            pending ^= bit
            nodes = buckets.pop(bit)
            if len(nodes) > 2:
                nodes.sort(key=lambda node: masks[node].bit_count())
            node = nodes[0]
            mask = masks[node]
            for other in nodes[1:]:
                children[len(masks)] = node, other
                node, mask = len(masks), mask | masks[other]
                masks.append(mask)
            if bit != last_bit:
                masks[node] = mask = mask ^ bit
                mask &= eliminated
                buckets.setdefault(mask & -mask or last_bit, []).append(node)
        # A variable is summed out as soon as no other node has it, which may precede its bucket.
        masks[node] &= output
        for parent, (left, right) in reversed(children.items()):
            masks[left] &= masks[parent] | masks[right]
            masks[right] &= masks[parent] | masks[left]
        return cls(masks, children, [node], cell_counts)

    @classmethod
    def from_min_fill(cls, scopes: Sequence[int], output: int, cell_counts: CellCounts) -> Self:
        """Return one tree that eliminates the variables outside `output` in min-fill order."""
        order = order_by_min_fill(scopes, cell_counts, output)
        ranks = {index: rank for rank, index in enumerate(order)}
        ranked_scopes = [_map_bits(scope, ranks) for scope in scopes]
        tree = cls.from_bit_order(ranked_scopes, _map_bits(output, ranks), cell_counts)
        tree.masks = [_map_bits(mask, order) for mask in tree.masks]
        return tree

    def compute_cost(self, output_cell_cost: float) -> float:
        """Return the number of products, plus `output_cell_cost` for each cell that is written."""
        masks, cell_counts, cost = self.masks, self.cell_counts, 0.0
        for node, (left, right) in self.children.items():
            cost += cell_counts[masks[left] | masks[right]]
            cost += cell_counts[masks[node]] * output_cell_cost
        return cost

    def list_nodes(self) -> list[int]:
        """Return all nodes, each after its children."""
        order = list(self.roots)
        for node in order:
            order += self.children.get(node, ())
        return order[::-1]


def _map_bits(mask: int, new_indices: Sequence[int] | Mapping[int, int]) -> int:
    mapped = 0
    while mask:
        index = mask.bit_length() - 1
        mask ^= 1 << index
        mapped |= 1 << new_indices[index]
    return mapped


def order_by_min_fill(scopes: Sequence[int], cell_counts: CellCounts, output: int = 0) -> list[int]:
    """Return an elimination order of the bit indices in `scopes`. `output` is not eliminated.

    Each step takes the variable that makes the fewest new pairs adjacent, weighted by their label
    counts, and among those the one with the smallest table (Kjærulff 1990). In a tie, a variable
    with many labels comes last, so that it is the innermost axis of its tables.
    """
    sizes = cell_counts.sizes
    neighbors: dict[int, int] = {}
    for scope in scopes:
        for index in iter_bit_indices(scope):
            neighbors[index] = neighbors.get(index, 0) | scope ^ 1 << index

    def score_variable(index: int) -> tuple[float, float, float, int]:
        adjacent = remaining = neighbors[index]
        degree = adjacent.bit_count()
        if degree > MAX_SCORED_NEIGHBORS or output >> index & 1:
            return MAX_CARDINALITY, degree, 0, index
        fill, cell_count = 0.0, sizes[index]
        while remaining:
            other = remaining.bit_length() - 1
            remaining ^= 1 << other
            size = sizes[other]
            # A pair weighs the sum of its squared label counts, which needs no loop over pairs.
            fill += (degree - 1 - (adjacent & neighbors[other]).bit_count()) * size * size
            cell_count *= size
        return fill, cell_count, sizes[index], index

    scores = {index: score_variable(index) for index in neighbors}
    queue, order = sorted(scores.values()), []
    while scores:
        fill, _, _, index = score = heapq.heappop(queue)
        if scores.get(index) is not score:
            continue
        if fill == MAX_CARDINALITY:
            break
        order.append(index)
        del scores[index]
        adjacent = list(iter_bit_indices(neighbors[index]))
        for other in adjacent:
            neighbors[other] = (neighbors[other] | neighbors[index]) & ~(1 << other | 1 << index)
        for other in adjacent:
            scores[other] = score_variable(other)
            heapq.heappush(queue, scores[other])
    return order + sorted(scores, key=scores.__getitem__)
