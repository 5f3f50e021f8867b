"""A population with integer counts that meets margins and controls.

Configurations that have the same cell in every control form an *equivalence class*. SQL computes
the classes and their expected counts. Balanced rounding, in arrays, gives each class an integer
count. `class_allocation` then allocates each class's records to its configurations, in SQL.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray, Mask, fetch_factor_arrays
from relcomp.arrays.kernels import gather_values
from relcomp.arrays.row_sorting import argsort_rows
from relcomp.engine.compiler import format_quantity
from relcomp.engine.engine import Engine
from relcomp.engine.interrupts import run_interruptibly
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.engine.materialization import materialize_factor
from relcomp.engine.plan_limits import override_size_advice
from relcomp.engine.thread_pool import map_in_threads
from relcomp.engine.uploads import CodeColumns, build_factor_from_arrays
from relcomp.errors import TooLargeError
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.factor_product import eliminate_variables
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.class_allocation import ClassCounts, allocate_records
from relcomp.sampling.rounding.balanced_rounding import round_balanced
from relcomp.sampling.rounding.constraint_groups import ConstraintGroup, Priority
from relcomp.sampling.systematic_rounding import (
    MAX_POPULATION_CELLS,
    check_cell_count,
)
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import get_weight_bounds, normalize_factor
from relcomp.sql.output import Output

# The memory use of balanced rounding.
BYTES_PER_CLASS, BYTES_PER_CLASS_AND_CONTROL = 100, 16
FEWER_CLASSES_ADVICE = (
    "Give `balance` fewer sets of variables, or round with balance=(), which holds nothing in "
    "memory. `sample(n, balanced=True)` works on a model of any size."
)


class BalanceConstraint(NamedTuple):
    """The linear constraints that one margin or control imposes on a population.

    Joining `links` and `cells` gives each configuration a code of the variable `cell`, and `labels`
    has each cell's labels. `matrix[i, j]` is the contribution of a record in cell j to constraint
    i. Without `targets`, each constraint's target is its expectation. `is_required` marks those
    to be met exactly.

    Cells and constraints must be in label order. Otherwise the population would depend on the
    order in which threads returned the rows.
    """

    links: Sequence[Factor]
    cells: Factor
    cell: Variable
    labels: CodeColumns
    matrix: Any
    targets: FloatArray | None
    priorities: IntArray
    is_required: Mask


class BalancedPopulation(NamedTuple):
    """A population, and the value of each control's constraints in it."""

    output: Output
    control_sums: list[FloatArray]


def build_balanced_population(
    model: Model, n: int, controls: Sequence[BalanceConstraint], seed: int
) -> BalancedPopulation:
    """Return a population of `n` records that meets `controls` as closely as integers allow."""
    engine = model.engine
    with override_size_advice(
        f"A balanced population enumerates every class of record. {FEWER_CLASSES_ADVICE}"
    ):
        factors = queries.factorize_marginal(model, model.variables)[0]
        configuration_count = queries.count_rows(engine, factors)
        factors = [*factors, *(factor for control in controls for factor in control.links)]
        classes, expected = _fetch_classes(engine, factors, controls, configuration_count)
    pa.default_memory_pool().release_unused()
    expected *= n / expected.sum()
    counts = _round_class_counts(classes, expected, n, controls, seed)

    configurations_per_class = configuration_count / len(counts)
    nonempty = np.flatnonzero(counts) if n else np.arange(1)
    classes = [cells.take(nonempty) for cells in classes]
    counts, expected = counts.take(nonempty), expected.take(nonempty)
    sums, labels = [], {}
    output_domains: Mapping[Any, Domain] = model.schema.get_output_domains()
    for control, cells in zip(controls, classes, strict=True):
        sums.append(control.matrix @ np.bincount(cells, counts, control.matrix.shape[1]))
        for variable, (domain, codes) in control.labels.items():
            if variable not in labels:
                target = output_domains.get(variable, domain)
                codes = codes if target is domain else domain.map_codes_to(target)[codes]
                labels[variable] = target, gather_values(codes, cells)
    classes_with_counts = ClassCounts(labels, counts, expected, configurations_per_class)
    if configuration_count > MAX_POPULATION_CELLS:
        class_labels = [build_factor_from_arrays(engine, "classes", labels)] if labels else []
        check_cell_count(engine, [*class_labels, *factors])
    return BalancedPopulation(allocate_records(model, factors, classes_with_counts, seed), sums)


def _fetch_classes(
    engine: Engine,
    factors: Sequence[Factor],
    controls: Sequence[BalanceConstraint],
    support_size: int,
) -> tuple[list[IntArray], FloatArray]:
    """Return each class's cell in each control, and its weight, sorted by those cells."""
    label_variables = dict.fromkeys(v for control in controls for v in control.labels)
    tables = eliminate_variables(factors, label_variables, engine.backend.costs)
    for control in controls:
        # A factor over a control's own variables is cheaper to join to its cells than to classes.
        covered = [table for table in tables if table.scope.keys() <= control.labels.keys()]
        tables = [table for table in tables if not table.scope.keys() <= control.labels.keys()]
        tables.append(materialize_factor(engine, join_factors([control.cells, *covered])))
    class_bytes = BYTES_PER_CLASS + BYTES_PER_CLASS_AND_CONTROL * len(controls)
    max_classes = get_machine_memory() / class_bytes
    if support_size > max_classes:
        class_count = queries.count_rows(engine, tables)
        if class_count > max_classes:
            raise TooLargeError(
                f"The margins and controls distinguish {format_quantity(class_count)} classes of "
                "record, too many to balance in this machine's memory.",
                FEWER_CLASSES_ADVICE,
            )
    # The cells determine the labels, so no rows need to be summed.
    table = join_factors(tables, [control.cell for control in controls], None)
    if get_weight_bounds(table).logarithmic:
        table = normalize_factor(table)
    domains = {variable: column.domain for variable, column in table.scope.items()}
    codes, weights = fetch_factor_arrays(engine, table, domains)
    columns = [codes[control.cell] for control in controls]
    order = run_interruptibly(lambda: argsort_rows(columns))
    classes = map_in_threads(lambda column: column.take(order), columns, len(order))
    return classes, weights.take(order)


def _round_class_counts(
    classes: Sequence[IntArray],
    expected: FloatArray,
    n: int,
    controls: Sequence[BalanceConstraint],
    seed: int,
) -> IntArray:
    """Round the `expected` counts, with one constraint group per control and priority."""
    groups, targets, required = [], {}, {}
    for control, cells in zip(controls, classes, strict=True):
        for priority in np.unique(control.priorities):
            rows = np.flatnonzero(control.priorities == priority)
            group = _build_constraint_group(control.matrix[rows], cells, Priority(int(priority)))
            groups.append(group)
            if control.targets is not None:
                targets[group], required[group] = control.targets[rows], control.is_required[rows]
    return round_balanced(expected, n, groups, targets, seed, required)


def _build_constraint_group(matrix: Any, cells: IntArray, priority: Priority) -> ConstraintGroup:
    """Convert the columns `cells` of a sparse matrix to padded arrays of their nonzero entries."""
    constraint_count = matrix.shape[0]
    columns = matrix.tocsc()
    columns.eliminate_zeros()
    lengths = np.diff(columns.indptr)
    is_entry = np.arange(max(lengths.max(), 1)) < lengths[:, None]
    indices = np.full(is_entry.shape, constraint_count, np.int32)
    coefficients = np.zeros(is_entry.shape)
    indices[is_entry], coefficients[is_entry] = columns.indices, columns.data
    is_count = indices.shape[1] == 1 and (columns.data == 1).all()
    if is_count:
        return ConstraintGroup(
            gather_values(indices[:, 0], cells)[:, None], None, constraint_count, priority
        )
    return ConstraintGroup(indices[cells], coefficients[cells], constraint_count, priority)
