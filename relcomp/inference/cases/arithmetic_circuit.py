"""Compilation of a junction tree to an arithmetic circuit that serves every case.

A circuit is a list of steps. Each is a leaf that reads the evidence, or a gate that multiplies the
results of earlier steps, and each result is read once. The last step has the result of the query.

Darwiche (2003), "A differential approach to inference in Bayesian networks", Journal of the ACM
50(3).
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, fetch_factor_arrays, ravel_codes
from relcomp.arrays.cluster_arrays import CellIndex, ClusterArrays
from relcomp.arrays.cluster_joins import build_cluster_arrays
from relcomp.inference.cases.case_query import CaseQuery
from relcomp.inference.cases.circuit_plan import CircuitPlan
from relcomp.inference.cases.dense_gates import DenseFactor, DenseGate, DenseObservation
from relcomp.inference.cases.sparse_gates import (
    SparseGate,
    SparseObservation,
    build_product_gate,
    build_sum_gate,
)
from relcomp.optimizer.cardinality import MAX_JOIN_CANDIDATES, TableSize, Variable
from relcomp.optimizer.junction_tree import JunctionTree

type CircuitStep = DenseFactor | DenseObservation | DenseGate | SparseObservation | SparseGate
type _Axes = tuple[Variable, ...]


class Circuit(NamedTuple):
    """The `steps`, and the variables whose axes can be fixed to the label that some cases observe.

    `split_variables` has the label count of each, and the fraction of the cases that observe it.
    """

    steps: Sequence[CircuitStep]
    split_variables: Mapping[Variable, tuple[int, float]]


class _Operand(NamedTuple):
    """A step whose result is a tensor over `axes`, for an estimated number of classes."""

    cell_count: int
    class_count: float
    step: int
    axes: _Axes


def build_circuit(query: CaseQuery, plan: CircuitPlan) -> Circuit:
    """Fetch the tables of `plan`, join its sparse clusters in SQL, and return the circuit.

    Raises:
        TooLargeError: The rows of the sparse clusters exceed the memory budget.
    """
    # The cells of the result and of sparse messages are numbered over all labels.
    excluded = {*query.targets, *(v for n in plan.sparse_nodes for v in plan.tree.get_variables(n))}
    split_variables = {
        variable: (plan.domains[variable].size, 1 - fraction)
        for variable, fraction in plan.unobserved_fractions.items()
        if variable not in excluded
    }
    return Circuit(_CircuitBuilder(query, plan).build_steps(), split_variables)


class _CircuitBuilder:
    def __init__(self, query: CaseQuery, plan: CircuitPlan) -> None:
        self._query, self._plan, self._tree = query, plan, plan.tree
        self._sizes = {variable: domain.size for variable, domain in plan.domains.items()}
        # The longest axis of a tensor is its last, except that the targets retain their order.
        lengths: dict[Variable, int] = dict.fromkeys(
            query.targets, max(map(self._sizes.__getitem__, query.targets), default=0)
        )
        lengths |= {v: size for v, size in self._sizes.items() if v not in lengths}
        self._ranks = {v: rank for rank, v in enumerate(sorted(lengths, key=lengths.__getitem__))}
        self._steps: list[CircuitStep] = []
        # By node: the step that computes its message, and the axes of that message if it is dense.
        self._outputs: dict[int, int] = {}
        self._axes = [self._sort_axes(size.cardinalities) for size in plan.tree.sizes]
        self._axes[-1] = self._sort_axes(query.targets)

    def build_steps(self) -> list[CircuitStep]:
        plan, tree = self._plan, self._tree
        # The tables that become weights of a sparse cluster, and the others.
        weight_tables, dense_tables = dict[int, FactorArrays](), dict[int, DenseFactor]()
        for node, (factor, keys, is_constraint) in enumerate(plan.tables):
            rows = fetch_factor_arrays(self._query.model.engine, factor, plan.domains)
            if is_constraint:
                rows = rows._replace(weights=np.sign(rows.weights))
            if tree.parents[node] in plan.sparse_nodes and not keys:
                weight_tables[node] = rows
            else:
                dense_tables[node] = DenseFactor.from_rows(
                    rows, self._axes[node], keys, self._sizes
                )
        clusters, cluster_ids = self._join_sparse_clusters(weight_tables, dense_tables)
        for node in tree.clusters:
            for child in dense_tables.keys() & tree.children[node]:
                self._outputs[child] = self._add_step(dense_tables[child])
            if clusters and node in cluster_ids:
                self._outputs[node] = self._add_sparse_cluster(node, clusters, cluster_ids)
            else:
                self._outputs[node] = self._add_dense_cluster(node)
        return self._steps

    def _add_step(self, step: CircuitStep) -> int:
        self._steps.append(step)
        return len(self._steps) - 1

    def _sort_axes(self, variables: Iterable[Variable]) -> _Axes:
        """Return `variables` in the order of all tensors. One with a single label needs no axis."""
        return tuple(
            sorted((v for v in variables if self._sizes[v] > 1), key=self._ranks.__getitem__)
        )

    def _get_shape(self, axes: _Axes) -> list[int]:
        return [self._sizes[variable] for variable in axes]

    def _build_operand(self, step: int, axes: _Axes, class_count: float) -> _Operand:
        class_count = min(class_count, len(self._query.case_indices))
        return _Operand(math.prod(self._get_shape(axes)), class_count, step, axes)

    def _add_dense_cluster(self, node: int) -> int:
        """Add gates that contract the inputs of `node` in a greedy order, and return the last."""
        tree, output = self._tree, self._axes[node]
        operands = [
            self._build_operand(self._outputs[i], self._axes[i], self._estimate_classes(i))
            for i in tree.children[node]
        ]
        # Evidence is applied where its variable is eliminated, and to the targets at the end.
        for variable in self._sort_axes(tree.get_variables(node)):
            if variable in self._query.codes and variable not in tree.sizes[node].cardinalities:
                size = self._sizes[variable]
                step = self._add_step(DenseObservation(variable, size))
                operands.append(self._build_operand(step, (variable,), size + 1))
        if len(operands) == 1 and operands[0].axes != output:
            step = self._add_step(DenseFactor(np.ones(1), (), {}, 0.0))
            operands.append(self._build_operand(step, (), 1))
        use_counts = Counter([*output, *(v for operand in operands for v in operand.axes)])
        heapq.heapify(operands)
        while len(operands) > 1:
            left = heapq.heappop(operands)
            candidates = [heapq.heappop(operands) for _ in operands[:MAX_JOIN_CANDIDATES]]
            right = min(candidates, key=lambda other: self._estimate_product(left, other))
            for other in candidates:
                if other is not right:
                    heapq.heappush(operands, other)
            use_counts.subtract([*left.axes, *right.axes])
            axes = self._sort_axes(v for v in {*left.axes, *right.axes} if use_counts[v])
            use_counts.update(axes)
            heapq.heappush(operands, self._add_dense_gate(left, right, axes))
        return operands[0].step

    def _estimate_classes(self, node: int) -> float:
        if node in self._tree.clusters:
            return self._plan.class_counts[node]
        return math.prod(self._sizes[variable] for variable in self._plan.tables[node].keys)

    def _estimate_product(self, left: _Operand, right: _Operand) -> tuple[int, float]:
        """Return the cells and the classes of the product of two operands."""
        new_cells = math.prod(self._sizes[v] for v in left.axes if v not in right.axes)
        return new_cells * right.cell_count, left.class_count * right.class_count

    def _add_dense_gate(self, left: _Operand, right: _Operand, axes: _Axes) -> _Operand:
        variables = self._sort_axes({*left.axes, *right.axes})
        left_axes, right_axes, result_axes = (
            list(map(variables.index, x)) for x in (left.axes, right.axes, axes)
        )
        sizes = {variable: self._sizes[variable] for variable in variables}
        gate = DenseGate((left.step, right.step), axes, sizes, (left_axes, right_axes, result_axes))
        class_count = left.class_count * right.class_count
        return self._build_operand(self._add_step(gate), axes, class_count)

    def _join_sparse_clusters(
        self, weight_tables: dict[int, FactorArrays], dense_tables: dict[int, DenseFactor]
    ) -> tuple[ClusterArrays | None, dict[int, int]]:
        """Return the sparse clusters as a tree of their own, and the ID of each one in it.

        A dense input of a sparse cluster is replaced by its support.
        """
        tree, sparse_nodes = self._tree, sorted(self._plan.sparse_nodes)
        if not sparse_nodes:
            return None, {}
        supports = {
            node: table.values.sum(-1, keepdims=True) for node, table in dense_tables.items()
        }
        for node in tree.clusters:
            if node not in self._plan.sparse_nodes:
                supports[node] = self._compute_support(node, supports)
        leaves = [
            i for n in sparse_nodes for i in tree.children[n] if i not in self._plan.sparse_nodes
        ]
        ids = {node: index for index, node in enumerate([*leaves, *sparse_nodes])}
        roots = [n for n in sparse_nodes if tree.parents[n] not in self._plan.sparse_nodes]
        clusters = {
            n: tree.clusters[n]._replace(inputs=tuple(ids[i] for i in tree.children[n]))
            for n in sparse_nodes
        }
        clusters |= {n: clusters[n]._replace(size=TableSize(1, {})) for n in roots}
        subtree = JunctionTree(
            [tree.sizes[i] for i in leaves], clusters.values(), map(ids.__getitem__, roots)
        )
        tables = [weight_tables.get(i) or self._list_support(i, supports[i]) for i in leaves]
        arrays = build_cluster_arrays(self._query.model.engine, subtree, tables, self._sizes)
        return arrays, {node: ids[node] for node in sparse_nodes}

    def _compute_support(self, node: int, supports: dict[int, FloatArray]) -> FloatArray:
        """Return a tensor that is positive wherever the dense `node` can be, under any evidence."""
        axes = self._sort_axes(self._tree.get_variables(node))
        is_possible = np.ones(self._get_shape(axes), bool)
        for child in supports.keys() & self._tree.children[node]:
            shape = [self._sizes[v] if v in self._axes[child] else 1 for v in axes]
            is_possible &= supports.pop(child).reshape(shape) > 0
        summed = tuple(i for i, v in enumerate(axes) if v not in self._axes[node])
        return np.asarray(is_possible.any(summed), np.float64)

    def _list_support(self, node: int, support: FloatArray) -> FactorArrays:
        cells = np.flatnonzero(support)
        variables = sorted(self._tree.sizes[node].cardinalities, key=self._ranks.__getitem__)
        codes = {}
        for variable in reversed(variables):
            cells, codes[variable] = np.divmod(cells, self._sizes[variable])
        return FactorArrays({v: c.astype(np.int32) for v, c in codes.items()}, np.ones(len(cells)))

    def _add_sparse_cluster(self, node: int, clusters: ClusterArrays, ids: dict[int, int]) -> int:
        """Add gates that multiply the inputs of `node`, smallest first, and return the last."""
        tree, edges = self._tree, clusters.edges[ids[node]]
        is_nonzero = clusters.rows[ids[node]].weights > 0
        rows = clusters.rows[ids[node]].filter_rows(is_nonzero)

        def index_cells(neighbor: int, axes: _Axes) -> CellIndex:
            if neighbor in ids:
                cells, cell_count = edges[ids[neighbor]]
                return CellIndex(cells[is_nonzero], cell_count)
            shape = self._get_shape(axes)
            cells = ravel_codes([rows.codes[v] for v in axes], shape, len(rows.weights))
            return CellIndex(cells, math.prod(shape))

        senders = [child for child in tree.children[node] if child in self._outputs]
        inputs = {self._outputs[i]: index_cells(i, self._axes[i]) for i in senders}
        # Evidence is idempotent, and applying it on every branch keeps the messages sparse.
        applied = {v for i in senders if i in ids for v in tree.sizes[i].cardinalities}
        for variable, codes in rows.codes.items():
            if variable in self._query.codes and variable not in applied:
                size = self._sizes[variable]
                inputs[self._add_step(SparseObservation(variable, size))] = CellIndex(codes, size)
        queue = sorted((index.cell_count, step) for step, index in inputs.items())
        while len(queue) > 2:
            pair = [heapq.heappop(queue)[1] for _ in range(2)]
            gate, terms = build_product_gate({i: inputs.pop(i) for i in pair}, len(rows.weights))
            inputs[step := self._add_step(gate)] = terms
            heapq.heappush(queue, (gate.size, step))
        output = index_cells(tree.parents[node], self._axes[node])
        return self._add_step(build_sum_gate(inputs, rows.weights, output))
