"""Solve linear and mixed-integer programs with HiGHS, interruptibly.

SciPy's interface to HiGHS has no callbacks, so it cannot cancel a solve. All limits count work and
not time, so that a result does not depend on the machine's load.
"""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from relcomp.engine.interrupts import run_interruptibly

if TYPE_CHECKING:
    from relcomp.arrays import FloatArray, IntArray, Mask

type Interval = tuple[FloatArray | float, FloatArray | float]

ITERATIONS_PER_CALL, MAX_CALLS = 1_000, 1_000


class ProgramSolution(NamedTuple):
    """The best feasible point found. `is_optimal` is false if a limit ended the solve."""

    values: FloatArray
    row_duals: FloatArray
    objective: float
    is_optimal: bool


def solve_program(
    costs: FloatArray,
    matrix: Any,
    row_bounds: Interval,
    column_bounds: Interval,
    options: Mapping[str, bool | int | float | str],
    is_integer: Mask | None = None,
) -> ProgramSolution | None:
    """Minimise `costs @ x`, with `matrix @ x` in `row_bounds` and `x` in `column_bounds`.

    Return None if no feasible point was found, which does not prove infeasibility. `options` are
    HiGHS options, and `is_integer` marks the integer columns.
    """
    import highspy

    solver = _create_solver(costs, matrix, row_bounds, column_bounds, options, is_integer)
    cancelled = threading.Event()
    for callback in (solver.cbSimplexInterrupt, solver.cbIpmInterrupt, solver.cbMipInterrupt):
        callback.subscribe(lambda event: event.interrupt(cancelled.is_set()))

    def run_solver() -> None:
        try:
            solver.run()
        finally:
            # The callback refers to the solver, a cycle that the garbage collector cannot detect.
            solver.disableCallbacks()

    try:
        run_interruptibly(run_solver)
    finally:
        cancelled.set()
    info, solution = solver.getInfo(), solver.getSolution()
    if info.primal_solution_status != highspy.SolutionStatus.kSolutionStatusFeasible:
        return None
    return ProgramSolution(
        np.array(solution.col_value),
        np.array(solution.row_dual),
        info.objective_function_value,
        solver.getModelStatus() == highspy.HighsModelStatus.kOptimal,
    )


class WarmStartProgram:
    """A feasible linear program to solve for many objectives, each from the previous basis."""

    def __init__(self, matrix: Any, row_bounds: Interval, column_bounds: Interval) -> None:
        self.column_count = matrix.shape[1]
        options: dict[str, bool | int | float | str] = {
            "presolve": "off",
            # HiGHS then chooses the primal simplex method whenever the basis is feasible.
            "simplex_strategy": 0,
            "simplex_iteration_limit": ITERATIONS_PER_CALL,
            "dual_feasibility_tolerance": 1e-9,
            "small_matrix_value": 1e-12,
        }
        costs = np.zeros(self.column_count)
        self._solver = _create_solver(costs, matrix, row_bounds, column_bounds, options)
        self._costed_columns: IntArray = np.zeros(0, np.int32)

    def minimize(self, columns: IntArray, costs: FloatArray) -> FloatArray:
        """Return a solution that minimises `costs` on `columns`, with no cost on the others.

        Raises:
            FloatingPointError: HiGHS found no optimum.
        """
        import highspy

        solver, previous = self._solver, self._costed_columns
        solver.changeColsCost(len(previous), previous, np.zeros(len(previous)))
        solver.changeColsCost(len(columns), columns, costs)
        self._costed_columns = columns
        # Python handles Ctrl-C between the calls. A thread and a callback cost more than a solve.
        for _ in range(MAX_CALLS):
            solver.run()
            if (status := solver.getModelStatus()) != highspy.HighsModelStatus.kIterationLimit:
                break
        if status != highspy.HighsModelStatus.kOptimal:
            raise FloatingPointError(f"HiGHS ended with {solver.modelStatusToString(status)!r}.")
        return np.array(solver.getSolution().col_value)


def _create_solver(
    costs: FloatArray,
    matrix: Any,
    row_bounds: Interval,
    column_bounds: Interval,
    options: Mapping[str, bool | int | float | str],
    is_integer: Mask | None = None,
) -> Any:
    import highspy

    solver: Any = highspy.Highs()  # type: ignore[no-untyped-call]
    for name, value in {"output_flag": False, "threads": 1, **options}.items():
        solver.setOptionValue(name, value)
    matrix = matrix.tocsc()
    row_count, column_count = matrix.shape
    solver.passModel(
        column_count,
        row_count,
        matrix.nnz,
        highspy.MatrixFormat.kColwise,
        highspy.ObjSense.kMinimize,
        0.0,
        costs,
        *(np.full(column_count, bound, float) for bound in column_bounds),
        *(np.full(row_count, bound, float) for bound in row_bounds),
        matrix.indptr,
        matrix.indices,
        matrix.data,
        np.zeros(column_count, np.int32) if is_integer is None else is_integer.astype(np.int32),
    )
    return solver
