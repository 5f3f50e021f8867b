"""Margins and controls as linear equations over the cells of a small table.

SQL enumerates the configurations of a control's variables, and joins them with its targets and its
members. Each row of a fit lies in exactly one of these *cells*. A cell may count towards several
targets. A cell whose labels no target lists is *free*.
"""

from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask
from relcomp.engine.compiler import format_quantity
from relcomp.engine.engine import Engine
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.engine.uploads import build_factor_from_arrays, build_index_column
from relcomp.errors import InputError, TooLargeError, format_list
from relcomp.fitting.control_targets import Control, Members, parse_numeric_labels
from relcomp.fitting.indexed_cells import Cells, match_cells, materialize_named_factor
from relcomp.fitting.solver.dual_state import Equations
from relcomp.fitting.solver.fit_network import RowWeights
from relcomp.labels.domain import Domain
from relcomp.lazy_imports import sparse
from relcomp.model import queries
from relcomp.model.factor_product import eliminate_variables
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors

# The solver's approximate memory use.
SOLVER_BYTES_PER_CELL = 300
# Published probabilities sum to 1 only up to their rounding error.
SHARE_TOTAL_TOLERANCE = 0.02

# Maps variables to unweighted factors whose join contains the fit's support on them.
type SupportBuilder = Callable[[Sequence[str]], list[Factor]]


@dataclass(frozen=True, eq=False)
class Constraint:
    """One margin or control, bound to the rows of a fit.

    Attributes:
        variables: The fit's variables that determine a row's cell.
        cells: The cells that rows can lie in.
        targets: The cells that have a target, in counts. For a margin they are the same as `cells`.
        sd: Each target's standard error.
        matrix: The coefficients, targets by cells; None for a margin.
        link_tables: If the control counts members, the table of each record's equivalence class.
        control: The control, or None for a margin.
        is_listed: The cells whose labels some target lists, or None for all.
        gap_amounts: The amount that a record of each cell adds with gaps that are to be prorated.
    """

    variables: tuple[str, ...]
    cells: Cells
    targets: Cells
    sd: FloatArray
    matrix: Any = None
    link_tables: tuple[Factor, ...] = ()
    control: Control | None = None
    is_listed: Mask | None = None
    gap_amounts: FloatArray | float = 0.0

    @classmethod
    def from_margin(cls, cells: Cells, total: float) -> Constraint:
        targets = cells.with_target(cells.target * total)
        return cls(tuple(cells.variables), cells, targets, np.zeros(cells.size))

    @classmethod
    def from_control(
        cls,
        engine: Engine,
        name: str,
        control: Control,
        build_support: SupportBuilder,
        domains: Mapping[str, Domain],
    ) -> Constraint:
        """Bind `control` to the rows whose support `build_support` gives."""
        cell_variables: list[Variable] = list(
            dict.fromkeys([*control.record_variables, *control.record_amounts])
        )
        links = []
        if members := control.members:
            links.append(_link_members(engine, name, members, build_support, domains[members.on]))
            cell_variables.append(links[0].variables[1])
        cells = _enumerate_cells(
            engine, name, [*build_support(control.required_variables), *links], cell_variables
        )
        return cls.from_cells(control, cells, tuple(links))

    @classmethod
    def from_cells(
        cls, control: Control, cells: Cells, link_tables: tuple[Factor, ...] = ()
    ) -> Constraint:
        """Bind `control` to `cells`. If it has members, the last column holds their classes."""
        targets = control.to_cells(cells.engine)
        indices, values = match_amounts(control, cells, targets)
        # Each pair occurs once, so sorting replaces SciPy's slower conversion from COO.
        order = np.argsort(indices[1].astype(np.int64) * cells.size + indices[0])
        row_starts = np.searchsorted(indices[1][order], np.arange(targets.size + 1))
        arrays = values[order], indices[0][order], row_starts
        matrix = sparse.csr_array(arrays, (targets.size, cells.size))
        matrix.eliminate_zeros()
        is_listed = np.bincount(indices[0], minlength=cells.size) > 0
        if control.members:
            # Records of class 0 have no counted members, so they are not free: they add 0.
            is_listed |= list(cells.columns.values())[-1][1] == 0
        return cls(
            tuple(control.required_variables),
            cells,
            targets,
            control.sd,
            matrix,
            link_tables,
            control,
            is_listed,
        )

    @property
    def factors(self) -> list[Factor]:
        """The tables that map each row of the fit to its index in `cells`."""
        return [*self.link_tables, self.cells.build_index_table()]

    def sum_by_target(self, cell_values: FloatArray) -> FloatArray:
        return cell_values if self.matrix is None else self.matrix @ cell_values

    @property
    def counts_rows(self) -> bool:
        return self.control is None or self.control.counts_records

    @property
    def is_sum(self) -> bool:
        """Whether the targets are sums of a numeric variable, and not counts."""
        return bool(self.control and self.control.of)

    @property
    def is_free(self) -> Mask:
        """A mask of the cells whose labels no target lists."""
        return np.zeros(self.cells.size, bool) if self.is_listed is None else ~self.is_listed

    def determines_total(self, has_rows: Mask) -> bool:
        """Return whether it is hard and counts each row once, given the cells in `has_rows`."""
        return self.counts_rows and not self.sd.any() and not self.is_free[has_rows].any()

    def find_zeroed_cells(self) -> Mask:
        """Return the cells that a hard target of 0 forces to 0, given non-negative weights."""
        is_zero = (self.targets.target == 0) & (self.sd == 0)
        if self.matrix is None or not is_zero.any():
            return np.zeros(self.cells.size, bool)
        has_one_sign = ((self.matrix > 0).sum(axis=1) == 0) | ((self.matrix < 0).sum(axis=1) == 0)
        return np.asarray(abs(self.matrix).T @ (is_zero & has_one_sign) > 0)

    def drop_cells(self, is_dropped: Mask) -> Constraint:
        """Return a copy without the cells `is_dropped`, whose rows then leave the fit."""
        if (is_retained := ~is_dropped).all():
            return self
        return replace(
            self,
            cells=self.cells.select_cells(is_retained),
            matrix=self.matrix[:, is_retained],
            is_listed=~self.is_free[is_retained],
        )

    def sort_by_label(self) -> Constraint:
        """Return a copy with its targets sorted by label. A control's cells are already sorted."""
        order = self.targets.argsort_by_label()
        ordered = replace(self, targets=self.targets.select_cells(order), sd=self.sd[order])
        if self.matrix is None:
            return replace(ordered, cells=self.cells.select_cells(order))
        return replace(ordered, matrix=self.matrix[order])

    @cached_property
    def unit(self) -> float:
        """The mean absolute amount that one record adds to a target."""
        return float(np.abs(self.matrix.data).mean()) if self.is_sum and self.matrix.nnz else 1.0

    def to_equations(self, total: float, start_size: float) -> Equations:
        """Return the solver's equations, in shares of `total` and multiples of `unit`."""
        target, cell_indices = self.targets.target / (total * self.unit), None
        if self.matrix is None:
            return Equations(target)
        # A target for prorated gaps may count several cells.
        if self.counts_rows and np.diff(self.matrix.indptr).max() <= 1:
            cell_indices = np.zeros(len(target), np.intp)
            cell_indices[np.diff(self.matrix.indptr) > 0] = self.matrix.indices
        softness = start_size * (self.sd / (total * self.unit)) ** 2
        matrix = self.matrix / self.unit if self.is_sum else self.matrix
        return Equations(target, matrix, softness, cell_indices)


def is_share_total(total: float) -> bool:
    """Return whether a table that sums to `total` holds probabilities, and not counts."""
    return 1 - SHARE_TOTAL_TOLERANCE <= total <= 1 + SHARE_TOTAL_TOLERANCE


def match_amounts(
    control: Control, cells: Cells, targets: Cells
) -> tuple[list[IntArray], FloatArray]:
    """Return the matching indices of `cells`, `targets` and any members' rows, and the amounts."""
    if members := control.members:
        class_variable, (class_domain, _) = list(cells.columns.items())[-1]
        columns = dict[Variable, Any](members.columns.items())
        columns[class_variable] = class_domain, members.row_classes
        indices = match_cells(cells, targets, Cells(cells.engine, columns, members.amounts))
        amounts = members.amounts[indices[2]]
    else:
        indices = match_cells(cells, targets)
        amounts = np.ones(len(indices[0]))
    for variable in control.record_amounts:
        domain, codes = cells.columns[variable]
        amounts = amounts * parse_numeric_labels(domain, variable)[codes[indices[0]]]
    return indices, amounts


def find_total_constraint(constraints: Sequence[Constraint], network: RowWeights) -> int | None:
    """Return the index of the constraint that determines the total, or None.

    That is the first margin, or else the largest hard control that counts every row once.
    """
    candidates = [
        (constraint.control is None, constraint.targets.size * bool(constraint.control), -index)
        for index, constraint in enumerate(constraints)
        if constraint.determines_total(network.find_supported_cells(index))
    ]
    return -max(candidates)[2] if candidates else None


def estimate_total(constraints: Sequence[Constraint], shares: Sequence[FloatArray]) -> float:
    """Return the total that the targets imply, given the start's `shares` of the cells."""
    ratios: dict[bool, list[float]] = {True: [], False: []}
    for constraint, share in zip(constraints, shares, strict=True):
        start = np.abs(constraint.sum_by_target(share))
        if target := abs(constraint.targets.target[start > 0].sum()):
            ratios[constraint.counts_rows].append(target / start.sum())
    return float(np.median(ratios[True] or ratios[False] or [0]))


def _enumerate_cells(
    engine: Engine, name: str, factors: Sequence[Factor], cell_variables: Sequence[Variable]
) -> Cells:
    if not cell_variables:
        return Cells.create_grand_total(engine)
    projected = eliminate_variables(factors, cell_variables, engine.backend.costs)
    max_cell_count = get_machine_memory() / SOLVER_BYTES_PER_CELL
    table = join_factors(projected, cell_variables)
    if (
        table.step.max_rows > max_cell_count
        and (row_count := queries.count_rows(engine, projected)) > max_cell_count
    ):
        variables = format_list(v for v in cell_variables if isinstance(v, str))
        gigabytes = row_count * SOLVER_BYTES_PER_CELL / 1e9
        raise TooLargeError(
            f"{name} needs a multiplier for each of {format_quantity(row_count)} configurations of "
            f"{variables}, which would take about {gigabytes:,.0f} GB.",
            "If some of these variables determine others, give `start` a table that links them. "
            "Otherwise fit one region at a time.",
        )
    cells = Cells.from_table(engine, table)
    return cells.select_cells(cells.argsort_by_label())


def classify_records(name: str, members: Members, record_domain: Domain) -> tuple[Domain, IntArray]:
    """Return the domain of the equivalence classes, and the class of each record's label."""
    owner_codes = members.owners.map_codes_to(record_domain)
    if len(unmatched_owners := np.flatnonzero(owner_codes < 0)):
        labels = format_list(members.owners.get_label(int(code)) for code in unmatched_owners[:5])
        omitted_count = len(unmatched_owners) - 5
        remainder = f" and {omitted_count:,} more" if omitted_count > 0 else ""
        raise InputError(
            f"Some members in {name} belong to no record: none has {members.on} = "
            f"{labels}{remainder}.",
            "Use the same spelling in both tables, or remove those members.",
        )
    classes = np.zeros(record_domain.size, np.int32)
    classes[owner_codes] = members.owner_classes
    return build_index_column(int(classes.max()) + 1)[0], classes


def _link_members(
    engine: Engine,
    name: str,
    members: Members,
    build_support: SupportBuilder,
    record_domain: Domain,
) -> Factor:
    """Return the table of each record's equivalence class."""
    class_variable, record_codes = object(), np.arange(record_domain.size, dtype=np.int32)
    columns = {
        members.on: (record_domain, record_codes),
        class_variable: classify_records(name, members, record_domain),
    }
    table = build_factor_from_arrays(engine, "member_classes", columns)
    return materialize_named_factor(
        engine,
        join_factors([table, *build_support([members.on])], [members.on, class_variable]),
        "member_classes",
    )
