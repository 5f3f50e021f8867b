"""Sharp bounds by linear programs, two for each cell.

A conditional probability or a mean is a ratio N / D of linear functions. Unless a margin fixes D,
Dinkelbach's method (1967) minimises N − λD, sets λ to the ratio found, and repeats. Unlike the
transformation of Charnes and Cooper, it changes only the objective, so the blocks stay independent
and each solve starts warm.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray, factorize_rows
from relcomp.bounding.bounds_query import BoundsQuery
from relcomp.bounding.cell_program import (
    IN_CELL,
    OUTSIDE_CELL,
    OUTSIDE_GROUP,
    CellProgram,
    RowIndex,
    limit_fan_in,
)
from relcomp.bounding.cluster_tree import ClusterTree, CodeColumns, match_rows
from relcomp.bounding.margin_bounds import build_bounds_output
from relcomp.config import get_config
from relcomp.engine import fetching
from relcomp.engine.progress import show_progress
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import TooLargeError
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, recode_factor
from relcomp.sql.output import Output

# A smaller denominator, in units of the program's masses, is rounding error.
MIN_DENOMINATOR = 1e-7
# The solver cannot resolve the shares of a group whose mass is smaller.
MIN_GROUP_MASS = 1e-5
RATIO_TOLERANCE = 1e-11
# A smaller bound is the rounding error of a difference.
ZERO_TOLERANCE = 1e-15
# Each row whose mass no margin fixes adds this share to the cost of a warm solve.
COST_PER_FREE_ROW = 1 / 64


def solve_programs(query: BoundsQuery) -> tuple[Output, bool]:
    """Return the bounds of all cells, and whether they are sharp.

    A group that is too rare for the solver's tolerance gets the widest bounds.

    Raises:
        TooLargeError: The programs exceed a limit of `EngineConfig`.
        FloatingPointError: HiGHS found no optimum, which only rounding error can cause.
    """
    tree, estimate = ClusterTree(query), query.build_estimate()
    _check_size(query, tree, fetching.count_rows(query.engine, estimate))
    limit_fan_in(tree)
    codes, estimates = _fetch_cells(query, estimate)
    objectives = _Objectives(query, tree, codes, len(estimates))
    outer_keys = [key for key in query.keys if key not in tree.root.keys]
    programs = factorize_rows([codes[key] for key in outer_keys], len(estimates))
    cells_by_program = RowIndex(programs.group_ids)
    low, high = estimates.copy(), estimates.copy()
    with show_progress("Computing bounds", 2 * len(estimates), "bounds") as progress_bar:
        for program_index in range(programs.group_count):
            cells = cells_by_program.find_rows(program_index)
            labels = {key: int(codes[key][cells[0]]) for key in outer_keys}
            program = CellProgram(tree, labels, objectives.mismatch_states)
            # The maxima come first, because their solutions may prove that a minimum is 0.
            for sign, bounds in ((-1, high), (1, low)):
                for cell in cells[~np.isnan(estimates[cells])]:
                    bounds[cell] = objectives.compute_bound(program, cell, estimates[cell], sign)
                    progress_bar.update()
    is_missing = np.isnan(estimates)
    values = {"low": low, "p": estimates, "high": high}
    columns = {key: (query.domains[key], codes[key]) for key in query.keys}
    arrays = {name: pa.array(column, mask=is_missing) for name, column in values.items()}
    table = build_factor_from_arrays(query.engine, "bounds", columns, arrays)
    return build_bounds_output(query, table.step), objectives.is_sharp


def _check_size(query: BoundsQuery, tree: ClusterTree, cell_count: int) -> None:
    def count_strata(variables: Sequence[str]) -> int:
        columns = [codes for variable, codes in tree.root.codes.items() if variable in variables]
        return factorize_rows(columns, tree.root.row_count).group_count

    row_count = sum(cluster.row_count for cluster in tree.clusters)
    free_count = sum(cluster.row_count for cluster in tree.clusters if cluster.mass is None)
    extra_cost = free_count / count_strata(query.common_variables) * COST_PER_FREE_ROW
    common_keys = [v for v in query.common_variables if v in query.keys]
    work = row_count * (1 + extra_cost) * cell_count / count_strata(common_keys)
    if work > get_config().max_bounds_work:
        raise TooLargeError("The linear programs exceed max_bounds_work.")


def _fetch_cells(query: BoundsQuery, estimate: Output) -> tuple[CodeColumns, FloatArray]:
    """Return the keys of the cells in `query.domains`, in label order, and their estimates."""
    selected = [f"{field.sql} AS c{index}" for index, field in enumerate(estimate.fields)]
    order = [f"c{index} ASC" for index in range(len(selected))]
    cells = build_query("cells", t"SELECT {selected} FROM {estimate.step}")
    # Sorting makes the sequence of warm starts, and so the rounding errors, repeatable.
    select = t"SELECT * FROM {cells} ORDER BY {order}"
    *columns, values = query.engine.fetch_rows(build_query("sorted_cells", select)).columns
    codes = {}
    for field, column in zip(estimate.fields, columns, strict=False):
        assert field.domain
        codes[field.name] = column.to_numpy()
        if field.domain is not query.domains[field.name]:
            code_map = field.domain.map_codes_to(query.domains[field.name])
            codes[field.name] = code_map[codes[field.name]]
    return codes, values.to_numpy().astype(float)


class _Objectives:
    """The numerator and the denominator of each cell, as coefficients of the root's rows."""

    def __init__(
        self, query: BoundsQuery, tree: ClusterTree, codes: CodeColumns, cell_count: int
    ) -> None:
        root, self.is_sharp = tree.root, True
        self._weights = np.ones(root.row_count)
        if query.weights:
            table = recode_factor(join_factors(query.weights), tree.domains)
            self._weights = tree.look_up_weights(root.codes, root.row_count, table)
            self._weights /= self._weights.max()
        if root.matches_evidence is not None:
            self._weights *= root.matches_evidence
        values = _fetch_numbers(query)[root.codes[query.mean]] if query.mean else np.ones(1)
        is_missing = np.isnan(values)
        self._weights *= ~is_missing
        # The solver's tolerances are absolute, so a mean is computed for values from 0 to 1.
        self._offset = float(np.nanmin(values)) if query.mean and not is_missing.all() else 0.0
        values = np.where(is_missing, 0, values - self._offset)
        self._unit = float(values.max()) or 1.0
        self._values = np.broadcast_to(values / self._unit, root.row_count)

        self._denominators = None
        if query.is_condition_determined and not is_missing.any():
            self._denominators = np.ones(cell_count)
            if margin := query.find_margin(query.condition):
                table = join_factors([query.apply_evidence(query.tables[margin])], query.given)
                self._denominators = tree.look_up_weights(codes, cell_count, table)
        # A known denominator need not be tracked, which saves a state.
        group_state = OUTSIDE_GROUP if self._denominators is None else OUTSIDE_CELL
        self.mismatch_states: dict[Any, int] = dict.fromkeys([*query.given, None], group_state)
        self.mismatch_states |= dict.fromkeys(query.variables, OUTSIDE_CELL)

        tables = (root.codes, root.row_count), (codes, cell_count)
        self._row_keys, self._cell_keys, _ = match_rows(query.engine, *tables, root.keys)
        row_groups, self._cell_groups = self._row_keys, self._cell_keys
        if self._denominators is None:
            given = [key for key in root.keys if key in query.given]
            row_groups, self._cell_groups, _ = match_rows(query.engine, *tables, given)
        self._rows = RowIndex(np.where(self._weights > 0, row_groups, -1))

    def compute_bound(self, program: CellProgram, cell: int, estimate: float, sign: int) -> float:
        """Return the lower bound of `cell` if `sign` is 1, and its upper bound if it is -1."""
        rows, states = self._rows.find_rows(self._cell_groups[cell]), program.root_states[:, None]
        weights, is_in_cell = self._weights[rows], self._row_keys[rows] == self._cell_keys[cell]
        numerator = (states == IN_CELL) * (weights * self._values[rows] * is_in_cell)
        if self._denominators is not None:
            group_mass = max(self._denominators[cell] * program.scale, MIN_DENOMINATOR)
            bound = float(np.vdot(numerator, program.minimize(rows, sign * numerator)) / group_mass)
        else:
            denominator = (states > OUTSIDE_GROUP) * weights
            start = sign * (estimate - self._offset) / self._unit
            ratio = _minimize_ratio(
                program, rows, sign * numerator, denominator, start, min(sign, 0)
            )
            bound, group_mass = sign * ratio, math.inf
            if ratio == start:
                group_mass = float(np.vdot(denominator, program.minimize(rows, -denominator)))
        if group_mass < MIN_GROUP_MASS:
            bound, self.is_sharp = float(sign < 0), False
        return self._offset + self._unit * (0.0 if bound < ZERO_TOLERANCE else min(bound, 1.0))


def _minimize_ratio(
    program: CellProgram,
    rows: IntArray,
    numerator: FloatArray,
    denominator: FloatArray,
    ratio: float,
    floor: float,
) -> float:
    """Return the least ratio, starting from a `ratio` that is attained. None is below `floor`."""
    while ratio > floor + RATIO_TOLERANCE:
        masses = program.minimize(rows, numerator - ratio * denominator)
        mass = float(np.vdot(denominator, masses))
        new_ratio = float(np.vdot(numerator, masses)) / mass if mass > MIN_DENOMINATOR else math.inf
        if new_ratio > ratio - RATIO_TOLERANCE:
            return ratio
        ratio = new_ratio
    return floor


def _fetch_numbers(query: BoundsQuery) -> FloatArray:
    """Return the value of each code of `mean`. It is NaN if missing, and past the last label."""
    codes, numbers = query.engine.fetch_rows(query.build_numbers().step).columns
    values = np.full(query.domains[str(query.mean)].size + 1, np.nan)
    values[codes.to_numpy()] = numbers.to_numpy()
    return values
