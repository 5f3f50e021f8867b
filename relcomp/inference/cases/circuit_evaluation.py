"""Evaluation of an arithmetic circuit for many cases, in bounded memory.

As in SQL, cheap steps run once for all cases, and the cases are partitioned for expensive ones.

Where that pays, the partition is by the label of a variable that only some cases observe. In a
partition with one label, that variable's axis has length 1 in every dense tensor. That is cutset
conditioning (Pearl 1988, "Probabilistic Reasoning in Intelligent Systems") on the evidence.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.config import get_config
from relcomp.engine.thread_pool import parallel_map
from relcomp.inference.cases.arithmetic_circuit import Circuit
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.circuit_messages import CaseSelection, Deferral, Message
from relcomp.inference.cases.dense_gates import DenseGate
from relcomp.optimizer.cardinality import Variable

# The partitions that each thread gets at once. More balance the load, and need more memory.
PARTITIONS_PER_THREAD = 4

# Some of a partition's cases, and the codes that all of them have.
type _Split = tuple[CaseSelection, Mapping[Variable, int]]


class CaseSums(NamedTuple):
    """The result for the cases `case_indices`: `message` times `exp(log_scales)` of each case."""

    case_indices: IntArray
    message: Message
    log_scales: FloatArray


class _Partition(NamedTuple):
    """A subset of the cases, with the intermediate `results` that `pending_steps` read.

    All its cases have the `fixed_codes`, which may be `UNOBSERVED`.
    """

    case_indices: IntArray
    fixed_codes: Mapping[Variable, int]
    log_masses: FloatArray
    results: dict[int, Message]
    pending_steps: Sequence[int]

    def select_cases(self, cases: CaseSelection, codes: Mapping[Variable, int]) -> _Partition:
        return _Partition(
            self.case_indices[cases],
            {**self.fixed_codes, **codes},
            self.log_masses[cases],
            {
                i: message.fix_codes(codes).select_cases(cases)
                for i, message in self.results.items()
            },
            self.pending_steps,
        )

    def select_codes(self, codes: IntArray) -> IntArray:
        """Return the entries of `codes`, a column of all cases, for the cases of this partition."""
        is_whole = len(self.case_indices) == len(codes)
        return codes if is_whole else codes.take(self.case_indices)


def evaluate_circuit[T](
    circuit: Circuit,
    codes: Mapping[Variable, IntArray],
    case_indices: IntArray,
    convert: Callable[[CaseSums], T],
    get_thread_count: Callable[[], int],
) -> Iterator[T]:
    """Yield `convert` of the result of each partition of `case_indices`, which must be ascending.

    Raises:
        FloatingPointError: A product may be outside the range of a double.
    """

    def run_task(
        task: tuple[_Partition, _Split],
    ) -> tuple[list[T], list[tuple[_Partition, _Split]]]:
        parent, (cases, fixed_codes) = task
        if len(indices := parent.case_indices[cases]) == 1:
            variables = circuit.split_variables.keys() - parent.fixed_codes.keys()
            fixed_codes = {variable: codes[variable].item(indices[0]) for variable in variables}
        partition = parent.select_cases(cases, fixed_codes)
        partition, deferral = _run_ready_steps(circuit, codes, partition)
        if deferral is None:
            (message,) = partition.results.values()
            return [convert(CaseSums(partition.case_indices, message, partition.log_masses))], []
        splits = _split_by_label(circuit, codes, partition) or _split_evenly(partition, deferral)
        return [], [(partition, split) for split in splits]

    steps = range(len(circuit.steps))
    all_cases = _Partition(case_indices, {}, np.zeros(len(case_indices)), {}, steps)
    results, stack = run_task((all_cases, (slice(None), {})))
    yield from results
    while stack:
        # Taking the newest tasks first bounds the number of partitions in memory.
        thread_count = get_thread_count()
        task_count = PARTITIONS_PER_THREAD * thread_count
        tasks, stack = stack[:task_count], stack[task_count:]
        for results, new_tasks in parallel_map(run_task, tasks, threads=thread_count):
            yield from results
            stack[:0] = new_tasks


@np.errstate(all="raise")
def _run_ready_steps(
    circuit: Circuit, codes: Mapping[Variable, IntArray], partition: _Partition
) -> tuple[_Partition, Deferral | None]:
    """Run the steps within the size limits. If others remain, also return the largest deferral."""
    case_indices, fixed_codes, log_masses, results, _ = partition
    case_count, pending_steps, deferrals = len(case_indices), [], [Deferral(1.0)]
    max_entries = get_config().max_buffered_gates * get_config().max_gate_products
    entry_count = sum(message.count_entries(case_count) for message in results.values())

    def get_codes(variable: Variable) -> IntArray:
        return partition.select_codes(codes[variable])

    for step_index in partition.pending_steps:
        step = circuit.steps[step_index]
        is_buffer_full = entry_count > max_entries and case_count > 1
        if is_buffer_full or any(i not in results for i in step.inputs):
            pending_steps.append(step_index)
            continue
        result = step.compute_message([results[i] for i in step.inputs], get_codes, log_masses)
        if isinstance(result, Deferral):
            pending_steps.append(step_index)
            deferrals.append(result)
            continue
        results[step_index] = result if step.inputs else result.fix_codes(fixed_codes)
        entry_count += results[step_index].count_entries(case_count)
        entry_count -= sum(results.pop(i).count_entries(case_count) for i in step.inputs)
    if not pending_steps:
        return partition, None
    results |= {step: message.prepare_for_split() for step, message in results.items()}
    largest = max(deferrals, key=lambda deferral: deferral.excess)
    return partition._replace(pending_steps=pending_steps), largest


def _split_by_label(
    circuit: Circuit, codes: Mapping[Variable, IntArray], partition: _Partition
) -> list[_Split]:
    """Split by the variable that saves the most work in the pending steps, if one saves any."""
    case_count, fixed_codes = len(partition.case_indices), partition.fixed_codes
    cell_counts = Counter[Variable]()
    for step in map(circuit.steps.__getitem__, partition.pending_steps):
        if isinstance(step, DenseGate):
            sizes = [n for v, n in step.sizes.items() if fixed_codes.get(v, UNOBSERVED) < 0]
            cell_counts.update(dict.fromkeys(step.sizes, math.prod(sizes)))
    partition_cost = len(partition.pending_steps) * get_config().gate_overhead_cells

    def estimate_saving(variable: Variable) -> float:
        size, observed_fraction = circuit.split_variables[variable]
        observed_count = case_count * observed_fraction
        saved_cells = observed_count * cell_counts[variable] * (1 - 1 / size)
        return saved_cells - partition_cost * min(size, observed_count)

    candidates = [v for v in cell_counts if v in circuit.split_variables and v not in fixed_codes]
    variable = max(candidates, key=estimate_saving, default=None)
    if variable is None or estimate_saving(variable) <= 0:
        return []
    column = partition.select_codes(codes[variable])
    order = column.argsort(kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(column.take(order))) + 1)
    return [(cases, {variable: int(column[cases[0]])}) for cases in groups]


def _split_evenly(partition: _Partition, deferral: Deferral) -> list[_Split]:
    case_count = len(partition.case_indices)
    # An even count balances the load of two threads.
    split_count = min(2 * math.ceil(0.625 * deferral.excess), case_count)
    bounds = [case_count * i // split_count for i in range(split_count + 1)]
    blocks = [slice(*pair) for pair in pairwise(bounds)]
    if deferral.class_ids is None:
        return [(block, {}) for block in blocks]
    # Sorting keeps each class contiguous, so that its cases still share their work.
    order = deferral.class_ids.argsort()
    return [(order[block], {}) for block in blocks]
