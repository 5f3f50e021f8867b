"""A plan's arithmetic as a graph of arrays, evaluated with the replicates as one more axis.

The weights of a node for a batch have the shape (replicates, rows). Survey tables are not
normalised, so results are correct up to one factor per replicate.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, Grouping, IntArray
from relcomp.arrays.kernels import sum_by_cell
from relcomp.config import get_config
from relcomp.inference.replication.replicate_models import MAIN_WEIGHT_SHARE
from relcomp.lazy_imports import sparse
from relcomp.uncertainty.replicate_weights import BatchFunction, ReplicateWeights
from relcomp.uncertainty.schemes import ReplicateScheme


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Node:
    """A table: the codes of each column of its step, and its full-sample `weights`.

    `schemes` are those that its weights depend on. The base class is a constant.
    """

    codes: Sequence[IntArray]
    weights: FloatArray
    schemes: frozenset[ReplicateScheme] = frozenset()

    @property
    def row_count(self) -> int:
        return len(self.weights)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SurveyNode(Node):
    replicates: ReplicateWeights


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UnionNode(Node):
    parts: Sequence[Node]


class Operand(NamedTuple):
    """The weights of `node` at `rows`, to the `power` 1 or -1. None selects all rows in order."""

    node: Node
    rows: IntArray | None = None
    power: int = 1

    def apply_power(self, weights: FloatArray) -> FloatArray:
        if self.power > 0:
            return weights
        # A sum of 0, as when negative weights cancel, leaves its rows out.
        return np.divide(1, weights, out=np.zeros_like(weights), where=weights != 0)

    def gather_weights(self, weights: FloatArray) -> FloatArray:
        weights = self.apply_power(weights)
        return weights if self.rows is None else weights.take(self.rows, axis=-1, mode="clip")


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ProductNode(Node):
    """The product of `operands` over matched rows, summed by `grouping` unless that is None."""

    operands: Sequence[Operand]
    grouping: Grouping | None


def build_survey_node(replicates: ReplicateWeights) -> SurveyNode:
    return SurveyNode(
        codes=replicates.codes,
        weights=replicates.main_weights,
        schemes=frozenset([replicates.scheme]),
        replicates=replicates,
    )


def build_union_node(parts: Sequence[Node]) -> UnionNode:
    return UnionNode(
        codes=list(map(np.concatenate, zip(*(part.codes for part in parts), strict=True))),
        weights=np.concatenate([part.weights for part in parts]),
        schemes=frozenset().union(*(part.schemes for part in parts)),
        parts=parts,
    )


def build_product_node(
    codes: Sequence[IntArray], operands: Sequence[Operand], grouping: Grouping | None = None
) -> ProductNode:
    weights = _multiply_main_weights(operands)
    if grouping:
        weights = sum_by_cell(grouping.group_ids, weights, grouping.group_count)
    schemes = frozenset().union(*(operand.node.schemes for operand in operands))
    return ProductNode(
        codes=codes, weights=weights, schemes=schemes, operands=operands, grouping=grouping
    )


def _multiply_main_weights(operands: Sequence[Operand]) -> FloatArray:
    return reduce(
        np.multiply, (operand.gather_weights(operand.node.weights) for operand in operands)
    )


class _Instruction(NamedTuple):
    """`compute(replicates, *weights of inputs)` returns a node's weights for a batch.

    `row_count` is the length of its longest array for one replicate.
    """

    compute: Callable[..., FloatArray]
    inputs: Sequence[Node]
    row_count: int


class BatchEvaluator:
    """Evaluates `roots` for the replicates of one survey. Other tables keep their main weights."""

    def __init__(self, roots: Sequence[Node], survey: Collection[ReplicateScheme]) -> None:
        self._roots, self._survey = roots, survey
        compiled: dict[Node, _Instruction] = {}
        # The instructions are in postorder.
        self._instructions: dict[Node, _Instruction] = {}
        stack = list(roots)
        while stack:
            if (node := stack[-1]) in compiled:
                self._instructions.setdefault(stack.pop(), compiled[node])
            else:
                compiled[node] = self._compile_node(node)
                stack += compiled[node].inputs
        self.row_count = sum(instruction.row_count for instruction in compiled.values())

    def iter_batches(self, max_values: int) -> Iterator[slice]:
        """Split the replicates into batches of at most `max_values` values, or of one replicate."""
        count = next(iter(self._survey)).replicate_count
        size = min(max_values, get_config().propagation_batch_values) // self.row_count or 1
        return (slice(start, min(start + size, count)) for start in range(0, count, size))

    def evaluate_batch(self, replicates: slice) -> list[FloatArray]:
        weights: dict[Node, FloatArray] = {}
        for node, (compute, inputs, _) in self._instructions.items():
            weights[node] = compute(replicates, *(weights[source] for source in inputs))
        return [weights[root] for root in self._roots]

    def _is_varying(self, node: Node) -> bool:
        return not node.schemes.isdisjoint(self._survey)

    def _compile_node(self, node: Node) -> _Instruction:
        if not self._is_varying(node):
            return _Instruction(partial(_repeat_weights, node.weights), (), node.row_count)
        if isinstance(node, SurveyNode):
            return _compile_survey_sums(node, node.replicates.fetch_batch)
        if isinstance(node, UnionNode):
            return _Instruction(lambda _, *parts: np.hstack(parts), node.parts, node.row_count)
        assert isinstance(node, ProductNode)
        return self._compile_product(node)

    def _compile_product(self, node: ProductNode) -> _Instruction:
        """Fold the constant operands and the grouping into one sparse matrix."""
        varying = [operand for operand in node.operands if self._is_varying(operand.node)]
        constants = [operand for operand in node.operands if not self._is_varying(operand.node)]
        cells = node.grouping.group_ids if node.grouping else np.arange(node.row_count)
        cells, row_count = cells.astype(np.int32, copy=False), len(cells)
        values = _multiply_main_weights(constants) if constants else np.ones(row_count)

        def build_matrix(columns: IntArray | None, column_count: int) -> sparse.coo_array:
            columns = np.arange(row_count, dtype=np.int32) if columns is None else columns
            indices = cells, columns.astype(np.int32, copy=False)
            return sparse.coo_array((values, indices), (node.row_count, column_count))

        source, rows, power = varying[0]
        if len(varying) == 1 and power == 1 and isinstance(source, SurveyNode):
            # A linear function of a survey table needs no copy of its replicates.
            if rows is None and not constants:
                compute_sums = source.replicates.build_cell_sums(cells, node.row_count)
            else:
                compute_sums = source.replicates.build_product(build_matrix(rows, source.row_count))
            return _compile_survey_sums(node, compute_sums)
        # The last operand is the vector of a matrix product, which gathers, multiplies and sums.
        *others, last = varying = sorted(varying, key=lambda operand: operand.rows is not None)
        matrix = build_matrix(last.rows, last.node.row_count)
        # A constant that depends only on that operand's row multiplies the vector instead.
        vector_values = np.zeros(last.node.row_count)
        vector_values[matrix.col] = values
        is_folded = np.array_equal(vector_values.take(matrix.col), values)

        def compute_product(_: slice, *weights: FloatArray) -> FloatArray:
            vectors = last.apply_power(weights[-1])
            if not others:
                return np.reshape(matrix @ vectors.T, (node.row_count, -1)).T
            entries = reduce(
                np.multiply, map(Operand.gather_weights, others, weights[:-1], strict=True)
            )
            entries, vectors = (
                (entries, vectors * vector_values) if is_folded else (entries * values, vectors)
            )
            replicate_matrix, sums = copy(matrix), np.empty((len(vectors), node.row_count))
            for index, vector in enumerate(vectors):
                replicate_matrix.data = np.ascontiguousarray(entries[index])
                sums[index] = replicate_matrix @ vector
            return sums

        return _Instruction(compute_product, [operand.node for operand in varying], row_count)


def _compile_survey_sums(node: Node, compute_sums: BatchFunction) -> _Instruction:
    """Return the instruction for a linear function of a survey table, with its zeros replaced."""
    floor = MAIN_WEIGHT_SHARE * node.weights

    def compute_weights(replicates: slice) -> FloatArray:
        # SciPy drops the axis of a matrix with one row.
        sums = compute_sums(replicates).reshape(-1, node.row_count)
        return sums if sums.all() else sums + floor

    return _Instruction(compute_weights, (), node.row_count)


def _repeat_weights(weights: FloatArray, replicates: slice) -> FloatArray:
    return np.broadcast_to(weights, (replicates.stop - replicates.start, len(weights)))
