"""The cost-based choice between arrays and SQL for a table of cases.

Arrays first need all the rows of every cluster, and then cost little per case. SQL joins only the
rows that a case's evidence allows, so it needs no memory for the others.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache

import numpy as np

from relcomp.arrays.strategy import can_use_arrays, must_use_arrays
from relcomp.errors import TooLargeError
from relcomp.inference.cases.arithmetic_circuit import Circuit, build_circuit
from relcomp.inference.cases.case_query import CaseQuery
from relcomp.inference.cases.circuit_evaluation import CaseSums, evaluate_circuit
from relcomp.inference.cases.circuit_plan import plan_circuit


def iter_array_results[T](query: CaseQuery, convert: Callable[[CaseSums], T]) -> Iterator[T]:
    """Yield `convert` of the sums that arrays compute, which are none if SQL is chosen.

    The iteration stops early on underflow, and leaves the remaining cases to SQL's log weights.
    """
    engine = query.model.engine
    if not can_use_arrays(engine) or not len(query.case_indices):
        return

    @cache
    def get_thread_count() -> int:
        # This runs a statement, which takes longer than a small circuit does.
        with engine.lock_backend() as backend:
            return backend.thread_count

    with suppress(TooLargeError, FloatingPointError):
        if circuit := _try_build_circuit(query):
            for case_indices in query.split_into_batches(query.case_indices):
                yield from evaluate_circuit(
                    circuit, query.codes, case_indices, convert, get_thread_count
                )


@np.errstate(all="raise")
def _try_build_circuit(query: CaseQuery) -> Circuit | None:
    """Return the circuit of `query` and charge it to the row budget, or None if SQL is chosen."""
    engine, plan = query.model.engine, plan_circuit(query)
    if plan.required_bytes > engine.cache.memory_budget:
        return None
    if plan.sql_cost <= plan.array_cost and not must_use_arrays():
        return None
    engine.charge_budget([plan.array_cost / engine.backend.costs.group_row])
    return build_circuit(query, plan)
