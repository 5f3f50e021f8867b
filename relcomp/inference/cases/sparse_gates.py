"""The steps of a sparse cluster, whose rows SQL has joined.

For one case, the remaining work is to multiply messages elementwise, two at a time, and to sum the
products with the cluster's weights. Only the products that the evidence allows are computed.

Each row of a message is normalised. A product that still underflows raises `FloatingPointError`, so
a cell is empty only if the evidence excludes it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, Grouping, IntArray, factorize_rows, intersect_groupings
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.config import get_config
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.circuit_messages import (
    CodeReader,
    Deferral,
    Message,
    SparseMessage,
    SparseRows,
    count_row_entries,
)
from relcomp.lazy_imports import sparse
from relcomp.optimizer.cardinality import Variable


class SparseObservation(NamedTuple):
    """An evidence indicator: 1 for each of the `size` labels of `variable` that a case allows."""

    variable: Variable
    size: int
    inputs: tuple[()] = ()

    def compute_message(
        self, _inputs: Sequence[Message], get_codes: CodeReader, _: FloatArray
    ) -> SparseMessage:
        size = self.size
        labels = np.tile(np.arange(size, dtype=np.int32), 2)
        row_offsets = np.append(np.int32(0), np.arange(size, 2 * size + 1, dtype=np.int32))
        rows = sparse.csr_array((np.ones(2 * size), labels, row_offsets))
        return SparseMessage(rows, get_codes(self.variable) - UNOBSERVED).select_cases(slice(None))


class _TermCells(NamedTuple):
    """The cell of one input that each term reads, as indices and as a 0/1 matrix."""

    cells: IntArray
    gather_matrix: SparseRows


type _Operand = tuple[SparseMessage, _TermCells]


class SparseGate(NamedTuple):
    """A step that computes terms, each the product of one cell of each of the steps `inputs`.

    Its result has `size` cells: the terms themselves, or their product with `sum_matrix`, whose
    weights have been divided by `exp(log_scale)`.
    """

    inputs: tuple[int, ...]
    term_cells: tuple[_TermCells, ...]
    size: int
    sum_matrix: SparseRows | None = None
    log_scale: float = 0.0

    def compute_message(
        self, inputs: Sequence[Message], _: CodeReader, log_masses: FloatArray
    ) -> SparseMessage | Deferral:
        # A deferred gate must leave `log_masses` unchanged.
        log_scales = np.zeros(len(log_masses))
        messages = [message.to_sparse(log_scales) for message in inputs]
        if messages:
            classes = intersect_groupings(message.classes for message in messages)
            operands = list(zip(messages, self.term_cells, strict=True))
            costs = [_estimate_cost(order, classes) for order in (operands, operands[::-1])]
            operands = operands if costs[0] <= costs[1] else operands[::-1]
            excess = min(costs) / get_config().max_gate_products
            if excess > 1 and len(log_masses) > 1:
                return Deferral(excess, operands[0][0].class_ids)
            terms, class_ids = _multiply_operands(operands, classes), classes.group_ids
        else:
            terms, class_ids = sparse.csr_array(np.ones((1, 1))), np.zeros(len(log_masses), np.intp)
        sums = terms if self.sum_matrix is None else terms @ self.sum_matrix
        log_masses += log_scales + (_normalize_rows(sums) + self.log_scale).take(class_ids)
        return _merge_equal_rows(SparseMessage(sums, class_ids))


def build_product_gate(
    inputs: Mapping[int, CellIndex], row_count: int
) -> tuple[SparseGate, CellIndex]:
    """Return a gate that multiplies the steps `inputs` in each of a cluster's rows, and its cells.

    Rows that read the same cells share a term.
    """
    columns, sizes = [i.cells for i in inputs.values()], [i.cell_count for i in inputs.values()]
    terms = factorize_rows(columns, row_count, sizes, by_first_row=False)
    # Without inputs there is one term, the empty product.
    representatives, term_count = terms.find_representatives(), terms.group_count if inputs else 1
    term_cells = []
    for row_cells, size in inputs.values():
        cells = row_cells[representatives]
        matrix = _build_csr(np.ones(term_count), cells, np.arange(term_count), size, term_count)
        term_cells.append(_TermCells(cells.astype(np.intp), matrix))
    gate = SparseGate(tuple(inputs), tuple(term_cells), term_count)
    return gate, CellIndex(terms.group_ids, term_count)


def build_sum_gate(
    inputs: Mapping[int, CellIndex], weights: FloatArray, output: CellIndex
) -> SparseGate:
    """Return a gate that sums `weights` times the steps `inputs` into the cells `output`."""
    product, terms = build_product_gate(inputs, len(weights))
    # SciPy does not report underflow, so the weights are scaled to be at least 1.
    min_weight = weights.min(initial=1.0)
    matrix = _build_csr(
        weights / min_weight, terms.cells, output.cells, terms.cell_count, output.cell_count
    )
    return product._replace(size=output.cell_count, sum_matrix=matrix, log_scale=np.log(min_weight))


def _build_csr(values: FloatArray, rows: IntArray, columns: IntArray, *shape: int) -> SparseRows:
    indices = rows.astype(np.int32), columns.astype(np.int32)
    return sparse.csr_array((values, indices), shape=shape)


def _estimate_cost(operands: Sequence[_Operand], classes: Grouping) -> float:
    """Return the cost of `_multiply_operands`, in multiplications."""
    (first, (_, gather_matrix)), *others = operands
    term_count = count_row_entries(gather_matrix).take(first.rows.indices).sum()
    term_count *= classes.group_count / first.class_count
    lookup_cost = term_count * get_config().array_costs.index_row
    lookup_costs = (min(_estimate_densify_cost(other.rows), lookup_cost) for other, _ in others)
    return float(term_count + sum(lookup_costs))


def _estimate_densify_cost(rows: SparseRows) -> float:
    return float(math.prod(rows.shape)) * get_config().array_costs.row


def _multiply_operands(operands: Sequence[_Operand], classes: Grouping) -> SparseRows:
    """Return the terms that are nonzero in the first operand, times their cells of the second."""
    representatives = classes.find_representatives()
    (first, (_, gather_matrix)), *others = operands
    terms = first.rows @ gather_matrix
    for (rows, class_ids), (term_cells, _) in others:
        terms = terms[first.class_ids.take(representatives)]
        row_indices = np.repeat(class_ids.take(representatives), count_row_entries(terms))
        cells = term_cells.take(terms.indices)
        if _estimate_densify_cost(rows) < terms.nnz * get_config().array_costs.index_row:
            row_indices *= rows.shape[1]
            row_indices += cells
            terms.data *= rows.toarray().ravel().take(row_indices)
        elif terms.nnz:
            terms.data *= rows.sorted_indices()[row_indices, cells]
        terms.eliminate_zeros()
    return terms


def _normalize_rows(rows: SparseRows) -> FloatArray:
    """Scale `rows` in place to sum to 1. Return the log of each sum, or 0 for an empty row."""
    totals: FloatArray = rows @ np.ones(rows.shape[1])
    rows.data /= np.repeat(totals, count_row_entries(rows))
    return np.log(np.where(totals, totals, 1.0))


def _merge_equal_rows(message: SparseMessage) -> SparseMessage:
    """Merge the classes whose rows have the same single entry, as with an observed separator."""
    rows, class_ids = message
    singleton_rows = np.flatnonzero(count_row_entries(rows) == 1)
    if len(singleton_rows) <= 2 * rows.shape[1]:
        return message
    cells = rows.indices.take(rows.indptr.take(singleton_rows))
    merged_ids = np.arange(message.class_count)
    representatives = Grouping(cells, rows.shape[1]).find_representatives()
    merged_ids[singleton_rows] = singleton_rows[representatives.take(cells)]
    return SparseMessage(rows, merged_ids.take(class_ids)).select_cases(slice(None))
