"""Expected cell counts for weighted cases, by a backward pass over the dense gates of a circuit.

A cell's expected count is its parameter times the derivative of the log-likelihood with respect to
it (Darwiche 2003, "A differential approach to inference in Bayesian networks"). The derivative of a
message, its *adjoint*, has that message's classes, so cases share their work in both passes.

The tables are slices of one vector of parameters, so that a plan serves every iteration of EM.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, scatter_add
from relcomp.arrays.batch_contraction import Axes, contract_batch
from relcomp.arrays.dense_contraction import contract_pair
from relcomp.arrays.kernels import replace_zeros
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.thread_pool import map_ahead
from relcomp.errors import TooLargeError, format_list
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.circuit_messages import DenseMessage, measure_log_range
from relcomp.inference.cases.circuit_plan import DENSE_CELL_BYTES
from relcomp.inference.cases.dense_gates import DenseGate, DenseObservation
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.domain import iter_blocks
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.contraction_tree import (
    CellCounts,
    ContractionTree,
    iter_bit_indices,
    order_by_min_fill,
)
from relcomp.optimizer.scope_index import find_components

# A message with a wider logarithmic range is rescaled, so that a product of two cannot underflow.
MAX_MESSAGE_LOG_RANGE = 300
# A positive value of a rescaled message is raised to this. EM drives some parameters towards 0.
MIN_MESSAGE_VALUE = 1e-100


class IndexedTable(NamedTuple):
    """A table whose cell for a case is `offsets[case]`, plus each code times its stride."""

    offsets: IntArray
    strides: Mapping[Variable, int]


class _Plan(NamedTuple):
    """A circuit whose steps are `tables`, an indicator for each of `observations`, and `gates`.

    `tables` has an index into the input tables, and the variables that remain as its axes.
    """

    tables: Sequence[tuple[int, Sequence[Variable]]]
    observations: Sequence[DenseObservation]
    gates: Sequence[DenseGate]


class _Block(NamedTuple):
    """Cases that run together. Each table has its distinct offsets, and each case's among them."""

    plan: _Plan
    case_indices: IntArray
    table_classes: Sequence[tuple[IntArray, IntArray]]


class _ForwardPass(NamedTuple):
    """Each step's message, its values before any rescaling, and each table's parameter indices."""

    messages: list[DenseMessage]
    unscaled_values: dict[int, FloatArray]
    table_cells: list[IntArray]
    log_scales: FloatArray


class ParametricCircuit:
    """The product of `tables` under the evidence `codes`, for any vector of positive parameters.

    `sizes` has each variable's label count. The product is summed over all variables except
    `target`, which no case may observe.

    Raises:
        TooLargeError: The tensors of one case exceed the memory budget.
    """

    def __init__(
        self,
        engine: Engine,
        tables: Sequence[IndexedTable],
        codes: Mapping[Variable, IntArray],
        sizes: Mapping[Variable, int],
        target: Variable | None = None,
    ) -> None:
        self._tables, self._codes, self._sizes, self._target = tables, codes, sizes, target
        self._max_cells = engine.cache.memory_budget / DENSE_CELL_BYTES
        with engine.lock_backend() as backend:
            self._thread_count = backend.thread_count
        self._blocks: list[_Block] = []
        # Some cases, and their cells in a table all of whose variables they observe.
        self._observed_cells: list[tuple[IntArray, IntArray]] = []
        is_complete = np.ones(len(tables[0].offsets), bool)
        for column in codes.values():
            is_complete &= column != UNOBSERVED
        pending: list[IntArray] = [np.flatnonzero(is_complete), np.flatnonzero(~is_complete)]
        while pending:
            if len(case_indices := pending.pop()):
                pending += self._add_or_split_partition(case_indices)

    def compute_expected_counts(
        self, parameters: FloatArray, weights: FloatArray
    ) -> tuple[FloatArray, float]:
        """Return each parameter's expected count, and the log-likelihood, for case `weights`."""
        counts = np.zeros(len(parameters))
        for case_indices, cells in self._observed_cells:
            np.add.at(counts, cells, weights.take(case_indices))
        log_likelihood = float((counts * np.log(parameters)).sum())
        count_block = partial(self._count_block, parameters, weights)
        for table_counts, term in map_ahead(count_block, self._blocks, self._thread_count):
            log_likelihood += term
            for cells, values in table_counts:
                np.add.at(counts, cells.ravel(), values.ravel())
        return counts, log_likelihood

    def iter_posteriors(self, parameters: FloatArray) -> Iterator[tuple[IntArray, FloatArray]]:
        """Yield the indices of some cases, and a row with the target's posterior for each."""

        def compute_block(block: _Block) -> tuple[IntArray, FloatArray]:
            root = self._run_forward(parameters, block).messages[-1]
            values = root.select_classes(root.class_ids, ())
            shape = len(block.case_indices), len(values)
            return block.case_indices, np.broadcast_to((values / values.sum(0)).T, shape)

        return map_ahead(compute_block, self._blocks, self._thread_count)

    def _add_or_split_partition(self, case_indices: IntArray) -> list[IntArray]:
        """Add blocks for `case_indices`, or return the halves that observe and lack a variable."""
        codes = {v: column.take(case_indices) for v, column in self._codes.items()}
        observed_counts = {v: int(np.count_nonzero(c != UNOBSERVED)) for v, c in codes.items()}
        live = {v for v, count in observed_counts.items() if count < len(case_indices)}
        plan = _plan_gates(self._tables, live, self._sizes, self._target)
        if (variable := _choose_split_variable(plan, observed_counts)) is not None:
            is_observed = codes[variable] != UNOBSERVED
            return [case_indices[is_observed], case_indices[~is_observed]]

        def compute_offsets(table: IndexedTable) -> IntArray:
            offsets = table.offsets[case_indices]
            for v in table.strides.keys() - live:
                offsets += codes[v] * np.intp(table.strides[v])
            return offsets

        if self._target is None:
            self._observed_cells += [
                (case_indices, compute_offsets(table))
                for table in self._tables
                if live.isdisjoint(table.strides)
            ]
        if plan.gates:
            offsets = [compute_offsets(self._tables[index]) for index, _ in plan.tables]
            for rows in iter_blocks(len(case_indices), self._choose_block_size(plan, offsets)):
                classes = [compact_codes(column[rows]) for column in offsets]
                classes = [
                    (keys, ids.astype(np.min_scalar_type(-len(keys)))) for keys, ids in classes
                ]
                self._blocks.append(_Block(plan, case_indices[rows], classes))
        return []

    def _choose_block_size(self, plan: _Plan, offsets: Sequence[IntArray]) -> int:
        """Return a case count for which no gate defers, and all messages fit in memory."""
        config = get_config()
        scopes = [variables for _, variables in plan.tables]
        scopes += [[observation.variable] for observation in plan.observations]
        scopes += [gate.variables for gate in plan.gates]
        cell_counts = [math.prod(self._sizes[v] for v in scope) for scope in scopes]
        if sum(cell_counts) > self._max_cells:
            largest = scopes[cell_counts.index(max(cell_counts))]
            raise TooLargeError(
                f"Summing over the missing values of one record needs a table over "
                f"{format_list(largest)}, whose {max(cell_counts):,} cells exceed the memory "
                "limit.",
                "Use smaller terms, or merge labels of those variables.",
            )
        # A table that is the same for all cases is not copied.
        is_shared = [column.min() == column.max() for column in offsets]
        per_case = [n for i, n in enumerate(cell_counts) if i >= len(offsets) or not is_shared[i]]
        max_message_cells = min(config.case_block_cells, config.max_gate_products)
        max_total_cells = config.max_buffered_gates * config.max_gate_products
        return max(min(max_message_cells // max(per_case), max_total_cells // sum(per_case)), 1)

    def _run_forward(self, parameters: FloatArray, block: _Block) -> _ForwardPass:
        result = _ForwardPass([], {}, [], np.zeros(len(block.case_indices)))
        messages = result.messages
        for (index, variables), (cells, class_ids) in zip(
            block.plan.tables, block.table_classes, strict=True
        ):
            for v in reversed(variables):
                stride = self._tables[index].strides[v]
                cells = np.add.outer(np.arange(self._sizes[v]) * stride, cells)
            result.table_cells.append(cells)
            values = parameters.take(cells)
            messages.append(DenseMessage(values, variables, class_ids, measure_log_range(values)))

        def get_codes(variable: Variable) -> IntArray:
            return self._codes[variable].take(block.case_indices)

        steps: list[DenseObservation | DenseGate] = [*block.plan.observations, *block.plan.gates]
        for step in steps:
            inputs = [messages[i] for i in step.inputs]
            message = step.compute_message(inputs, get_codes, result.log_scales)
            assert isinstance(message, DenseMessage)
            if message.log_range > MAX_MESSAGE_LOG_RANGE:
                result.unscaled_values[len(messages)] = message.values
                message = message.normalize(result.log_scales)
                if message.log_range > -math.log(MIN_MESSAGE_VALUE):
                    values = np.maximum(message.values, (message.values > 0) * MIN_MESSAGE_VALUE)
                    message = message._replace(values=values, log_range=measure_log_range(values))
            messages.append(message)
        return result

    def _count_block(
        self, parameters: FloatArray, weights: FloatArray, block: _Block
    ) -> tuple[list[tuple[IntArray, FloatArray]], float]:
        """Return each table's parameter indices and expected counts, and the log-likelihood."""
        messages, unscaled_values, table_cells, log_scales = self._run_forward(parameters, block)
        plan, weights, root = block.plan, weights.take(block.case_indices), messages[-1]
        log_likelihood = float((weights * (log_scales + root.compute_log_totals())).sum())
        class_weights = _sum_by_class(weights, root.class_ids, root.class_count)
        adjoints = {len(messages) - 1: class_weights / replace_zeros(root.values)}
        indicators = range(len(plan.tables), len(plan.tables) + len(plan.observations))
        for gate in reversed(plan.gates):
            message = messages.pop()
            adjoint = adjoints.pop(len(messages))
            if (unscaled := unscaled_values.get(len(messages))) is not None:
                # Rescaling preserves the expected count, which is the value times its adjoint.
                adjoint = adjoint * message.values / replace_zeros(unscaled)
            inputs = [messages[i] for i in gate.inputs]
            for side, step in enumerate(gate.inputs):
                if step not in indicators:
                    adjoints[step] = _differentiate_gate(gate, inputs, message, adjoint, side)
        counts = [(cells, adjoints[i] * messages[i].values) for i, cells in enumerate(table_cells)]
        return counts, log_likelihood


def _plan_gates(
    tables: Sequence[IndexedTable],
    live: set[Variable],
    sizes: Mapping[Variable, int],
    target: Variable | None,
) -> _Plan:
    """Return the circuit that sums over the `live` variables, which some case does not observe."""
    scopes = {i: s for i, t in enumerate(tables) if (s := [v for v in t.strides if v in live])}
    if target is not None:
        indices = list(scopes)
        connected = sorted(find_components([[target], *scopes.values()])[0])[1:]
        scopes = {indices[i - 1]: scopes[indices[i - 1]] for i in connected}
    if not scopes:
        return _Plan((), (), ())

    def build_masks(variables: Sequence[Variable]) -> tuple[list[int], CellCounts]:
        bits = {v: 1 << index for index, v in enumerate(variables)}
        masks = [sum(bits[v] for v in scope) for scope in scopes.values()]
        return [*masks, *bits.values()], CellCounts([sizes[v] for v in variables])

    def list_variables(mask: int) -> list[Variable]:
        return [variables[index] for index in iter_bit_indices(mask)]

    variables = list(dict.fromkeys(v for scope in scopes.values() for v in scope))
    variables = [variables[index] for index in order_by_min_fill(*build_masks(variables))]
    masks, cell_counts = build_masks(variables)
    output = 0 if target is None else 1 << variables.index(target)
    tree = ContractionTree.from_bit_order(masks, output, cell_counts)
    gates = []
    for node, inputs in tree.children.items():
        left, right, result = (list_variables(tree.masks[i]) for i in (*inputs, node))
        joined = list_variables(tree.masks[inputs[0]] | tree.masks[inputs[1]])
        left_axes, right_axes, axes = (list(map(joined.index, x)) for x in (left, right, result))
        gate_sizes = {v: sizes[v] for v in joined}
        gates.append(DenseGate(inputs, result, gate_sizes, (left_axes, right_axes, axes)))
    return _Plan(
        [(index, list_variables(mask)) for index, mask in zip(scopes, masks, strict=False)],
        [DenseObservation(v, sizes[v]) for v in variables],
        gates,
    )


def _choose_split_variable(plan: _Plan, observed_counts: Mapping[Variable, int]) -> Variable | None:
    """Return the variable whose observers save the most work in a plan of their own, if any."""
    savings = Counter[Variable]()
    for gate in plan.gates:
        cell_count = math.prod(gate.sizes.values())
        for variable, size in gate.sizes.items():
            savings[variable] += observed_counts[variable] * (cell_count - cell_count // size)
    overhead = len(plan.gates) * get_config().gate_overhead_cells
    return next((v for v, saving in savings.most_common(1) if saving > overhead), None)


def _differentiate_gate(
    gate: DenseGate,
    inputs: Sequence[DenseMessage],
    result: DenseMessage,
    adjoint: FloatArray,
    side: int,
) -> FloatArray:
    """Return the adjoint of `inputs[side]`, from the `adjoint` of the gate's `result`."""
    operand, other = inputs[side], inputs[1 - side]
    axes, other_axes, result_axes = gate.axes[side], gate.axes[1 - side], gate.axes[2]
    values = other.select_classes(_map_classes(result, other), ())
    if operand.class_count > 1 or result.class_count == 1:
        product = contract_batch(adjoint, result_axes, values, other_axes, axes)
        return _sum_by_class(product, _map_classes(result, operand), operand.class_count)

    def build_mask(axes: Axes) -> int:
        return sum(1 << axis for axis in axes)

    # The classes are one more variable to sum over, which avoids a tensor for each of them.
    class_bit = 1 << len(gate.sizes)
    left = adjoint, build_mask(result_axes) | class_bit, 1.0
    right = values, build_mask(other_axes) | class_bit, 1.0
    cell_counts = CellCounts([*gate.sizes.values(), result.class_count])
    return contract_pair(left, right, build_mask(axes), cell_counts)[0][..., None]


def _map_classes(result: DenseMessage, operand: DenseMessage) -> IntArray | None:
    """Return the class of `operand` in each class of `result`, or None if it needs no lookup."""
    if operand.class_count == 1:
        return None
    if result.class_ids is None or operand.class_ids is None:
        return operand.class_ids
    # A class without cases has an adjoint of 0, so its entry is arbitrary.
    class_ids = np.zeros(result.class_count, np.intp)
    class_ids[result.class_ids] = operand.class_ids
    return class_ids


def _sum_by_class(values: FloatArray, class_ids: IntArray | None, class_count: int) -> FloatArray:
    """Sum the last axis of `values` by `class_ids`. This is the adjoint of `select_classes`."""
    if class_count == 1:
        sums: FloatArray = values.sum(-1, keepdims=True)
        return sums
    if class_ids is None:
        return values
    shape = *values.shape[:-1], class_count
    cells = np.arange(0, math.prod(shape), class_count)[:, None] + class_ids
    return scatter_add(cells.ravel(), values.ravel(), math.prod(shape)).reshape(shape)
