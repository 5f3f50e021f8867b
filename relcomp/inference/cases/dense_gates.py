"""The steps of a dense cluster: tables indexed by the evidence, and pairwise tensor contractions.

A contraction runs once per class of cases while that is cheaper than once per case. Each message
carries a bound on the range of its values, so that it is rescaled only if a product could
underflow. If it still could, the gate raises `FloatingPointError`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, IntArray, ravel_codes
from relcomp.arrays.batch_contraction import Axes, contract_batch
from relcomp.arrays.kernels import sum_by_cell
from relcomp.config import get_config
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.circuit_messages import (
    CodeReader,
    Deferral,
    DenseMessage,
    Message,
    measure_log_range,
)
from relcomp.labels.code_compaction import compact_codes
from relcomp.optimizer.cardinality import Variable

# Values within this logarithmic range of 1 are normal doubles.
MAX_LOG_RANGE = 700
# Finding a case's class costs as much as this many cells, by direct addressing and by sorting.
ADDRESSING_CELLS, SORTING_CELLS = 10, 200


class DenseFactor(NamedTuple):
    """A factor whose last axis is indexed by the codes of `keys`, which all cases observe.

    `keys` maps those variables to their label counts.
    """

    values: FloatArray
    variables: Sequence[Variable]
    keys: Mapping[Variable, int]
    log_range: float
    inputs: tuple[()] = ()

    @classmethod
    def from_rows(
        cls,
        rows: FactorArrays,
        variables: Sequence[Variable],
        keys: Sequence[Variable],
        sizes: Mapping[Variable, int],
    ) -> DenseFactor:
        """Return `rows` as a tensor over `variables` for each configuration of `keys`."""
        shape = [sizes[v] for v in (*variables, *keys)]
        cells = ravel_codes([rows.codes[v] for v in (*variables, *keys)], shape, len(rows.weights))
        values = sum_by_cell(cells, rows.weights, math.prod(shape))
        tensor = values.reshape(*shape[: len(variables)], -1)
        return cls(tensor, variables, {v: sizes[v] for v in keys}, measure_log_range(values))

    def compute_message(
        self, _inputs: Sequence[Message], get_codes: CodeReader, _: FloatArray
    ) -> DenseMessage:
        columns = list(map(get_codes, self.keys))
        class_ids = _ravel_classes(columns, list(self.keys.values())) if columns else None
        return DenseMessage(self.values, self.variables, class_ids, self.log_range)


class DenseObservation(NamedTuple):
    """An evidence indicator: 1 for each of the `size` labels of `variable` that a case allows."""

    variable: Variable
    size: int
    inputs: tuple[()] = ()

    def compute_message(
        self, _inputs: Sequence[Message], get_codes: CodeReader, _: FloatArray
    ) -> DenseMessage | Deferral:
        states = get_codes(self.variable) - UNOBSERVED
        classes = _combine_classes([(states, self.size + 1)], len(states), self.size)
        if deferral := classes.check_size(self.size, len(states)):
            return deferral
        (class_states,) = classes.input_ids
        class_states = np.arange(self.size + 1) if class_states is None else class_states
        is_allowed = (np.arange(1, self.size + 1)[:, None] == class_states) | (class_states == 0)
        return DenseMessage(is_allowed.astype(np.float64), [self.variable], classes.class_ids, 0.0)


class DenseGate(NamedTuple):
    """The contraction of two earlier steps to a tensor over `variables`.

    `sizes` has the label count of each variable of either input. `axes` are indices into it: those
    of both inputs, and those of the result.
    """

    inputs: tuple[int, int]
    variables: Sequence[Variable]
    sizes: Mapping[Variable, int]
    axes: tuple[Axes, Axes, Axes]

    def compute_message(
        self, inputs: Sequence[Message], _: CodeReader, log_masses: FloatArray
    ) -> DenseMessage | Deferral:
        case_count, shape = len(log_masses), list(self.sizes.values())
        for message, axes in zip(inputs, self.axes, strict=False):
            if isinstance(message, DenseMessage):
                for axis, length in zip(axes, message.values.shape, strict=False):
                    shape[axis] = length
        *shapes, result_shape = ([shape[axis] for axis in axes] for axes in self.axes)
        product_count, result_cells = math.prod(shape), math.prod(result_shape)
        classes = _combine_classes(
            [(m.class_ids, m.class_count) for m in inputs], case_count, product_count
        )
        # An input that all cases share is not copied.
        copied = [math.prod(s) for s, m in zip(shapes, inputs, strict=True) if m.class_count > 1]
        if deferral := classes.check_size(max([*copied, result_cells]), case_count):
            return deferral
        log_term_count = math.log(product_count / result_cells)
        if (log_range := log_term_count + sum(m.log_range for m in inputs)) > MAX_LOG_RANGE:
            inputs = [message.normalize(log_masses) for message in inputs]
            if (log_range := log_term_count + sum(m.log_range for m in inputs)) > MAX_LOG_RANGE:
                raise FloatingPointError("underflow")
        operands = zip(inputs, classes.input_ids, shapes, strict=True)
        left, right = (message.select_classes(ids, shape) for message, ids, shape in operands)
        values = contract_batch(left, self.axes[0], right, self.axes[1], self.axes[2])
        return DenseMessage(values, self.variables, classes.class_ids, log_range)


class _CombinedClasses(NamedTuple):
    """The classes of a result, as in `DenseMessage`, and the class of each input in each of them.

    An entry of `input_ids` is None if that input is already aligned, or has one class.
    """

    class_ids: IntArray | None
    class_count: int
    input_ids: Sequence[IntArray | None]

    def check_size(self, cell_count: int, case_count: int) -> Deferral | None:
        """Return a deferral if tensors of `cell_count` cells for all classes are too large."""
        config = get_config()
        max_cells = config.max_gate_products
        if self.class_ids is None:
            # No work is shared, so blocks that fit the CPU cache cost nothing.
            max_cells = min(config.case_block_cells, max_cells)
        excess = self.class_count * cell_count / max_cells
        can_split = min(self.class_count, case_count) > 1
        return Deferral(excess, self.class_ids) if excess > 1 and can_split else None


def _combine_classes(
    inputs: Sequence[tuple[IntArray | None, int]], case_count: int, class_cost: int
) -> _CombinedClasses:
    """Return the cheapest classes that refine `inputs`, if each class costs `class_cost` cells.

    They are all combinations of the inputs' classes, or those that occur, or the cases themselves.
    """
    by_case = _CombinedClasses(None, case_count, [ids if n > 1 else None for ids, n in inputs])
    counts = [count for _, count in inputs if count > 1]
    columns = [ids for ids in by_case.input_ids if ids is not None]
    if not counts:
        return by_case._replace(class_count=1)
    if len(columns) < len(counts):
        return by_case
    grid_size = math.prod(counts)
    if grid_size * max(class_cost, 2 * ADDRESSING_CELLS) <= ADDRESSING_CELLS * case_count:
        keys, class_ids = np.arange(grid_size), _ravel_classes(columns, counts)
        if len(counts) == 1:
            return _CombinedClasses(class_ids, grid_size, [None] * len(inputs))
    elif class_cost < (SORTING_CELLS if grid_size > 4 * case_count else 2):
        # `compact_codes` sorts keys this sparse, and a product of scalars never repays it.
        return by_case
    else:
        keys, class_ids = compact_codes(_ravel_classes(columns, counts))
        if 2 * len(keys) > case_count:
            return by_case
    input_ids = np.unravel_index(keys, [count for _, count in inputs])
    return _CombinedClasses(
        class_ids,
        len(keys),
        [i if n > 1 else None for i, (_, n) in zip(input_ids, inputs, strict=True)],
    )


def _ravel_classes(columns: Sequence[IntArray], counts: Sequence[int]) -> IntArray:
    """Return the flat indices of `columns` in the shape `counts`, in the narrowest dtype."""
    class_ids, dtype = columns[0], np.min_scalar_type(-math.prod(counts) - 1)
    for column, count in zip(columns[1:], counts[1:], strict=True):
        class_ids = np.multiply(class_ids, count, dtype=dtype, casting="unsafe")
        class_ids += column
    return class_ids
