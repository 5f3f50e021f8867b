"""Parameter learning from incomplete records by EM (Dempster, Laird and Rubin 1977).

The state is one vector with the expected count of each cell of each *family*, which is a variable
and its parents. An iteration normalises the counts to conditional tables, and computes the counts
that those imply. Every third iteration starts from an extrapolation of the previous two, which is
discarded if it lowers the objective (SQUAREM: Varadhan and Roland 2008, "Simple and globally
convergent methods for accelerating the convergence of any EM algorithm").

A family is dense over its variables that have missing values. Of the others, its *keys*, it has
only the configurations that occur.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, IntArray, factorize_rows, sum_by_cell
from relcomp.arrays.kernels import replace_zeros
from relcomp.engine.progress import ProgressBar
from relcomp.errors import TooLargeError, format_list
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.expected_counts import IndexedTable, ParametricCircuit
from relcomp.learning.incomplete_records import LABEL_OPTION, IncompleteRecords
from relcomp.learning.smoothing import MIN_POSITIVE_WEIGHT, list_families
from relcomp.optimizer.cardinality import Variable

# EM cannot leave a probability of 0, and a record must not become impossible.
MIN_PARAMETER = 1e-30
# The share of each starting table that comes from its variable's marginal.
START_MARGINAL_SHARE = 0.02
# An extrapolation retains at least this share of each count.
MIN_EXTRAPOLATED_SHARE = 0.01
# The ratio by which the limit on an extrapolation's step length grows or shrinks.
STEP_LIMIT_RATIO = 4
# The memory for each parameter, in all the vectors of an iteration.
PARAMETER_BYTES = 128


class Estimate(NamedTuple):
    """The `counts` after an iteration, whose largest `change` it measured.

    `log_likelihood` is the mean for a record, at the start of that iteration.
    """

    counts: FloatArray
    log_likelihood: float
    change: float


class _Family(NamedTuple):
    """The `cells` of a family in the vector, row-major over its keys and then `table.strides`.

    `key_rows` has a record for each configuration of the keys.
    """

    variables: Sequence[str]
    cells: slice
    table: IndexedTable
    key_rows: IntArray


class EMProblem:
    """The conditional tables of the terms `scopes`, to be estimated from `records`.

    `prior` is the pseudocount of each cell, as a share of the records.

    Raises:
        TooLargeError: The tables exceed the memory budget.
    """

    def __init__(
        self, records: IncompleteRecords, scopes: Sequence[Sequence[str]], prior: float
    ) -> None:
        self.records, self.scopes, self._prior = records, scopes, prior
        self._sizes = records.sizes
        self.incomplete_codes = {v: c for v, c in records.codes.items() if c.min() == UNOBSERVED}
        self._families: dict[str, _Family] = {}
        # Each cell's configuration of the parents, and the child's label count in each of those.
        condition_ids, label_counts, cell_count, condition_count = [], [], 0, 0
        for child, variables in list_families(scopes).items():
            self._families[child] = family = self._build_family(variables, cell_count)
            ids = self._index_conditions(family)
            condition_ids.append(ids + condition_count)
            label_counts.append(np.full(ids.max() + 1, self._sizes[child]))
            cell_count, condition_count = family.cells.stop, condition_count + len(label_counts[-1])
        self._condition_ids = np.concatenate(condition_ids)
        self._label_counts = np.concatenate(label_counts)
        self.tables = [family.table for family in self._families.values()]
        self._circuit = ParametricCircuit(
            records.engine, self.tables, self.incomplete_codes, self._sizes
        )

    def estimate_counts(
        self,
        tol: float,
        max_iterations: int,
        progress: ProgressBar,
        start: FloatArray | None = None,
    ) -> Estimate:
        """Iterate until no count changes by more than `tol`, or for `max_iterations`."""
        if start is None:
            start = self._circuit.compute_expected_counts(
                self._compute_start_parameters(), self.records.weights
            )[0]
        for estimate in islice(self._iter_estimates(start), max_iterations):
            progress.update(note=f"change {estimate.change:.1e}")
            if estimate.change <= tol:
                break
        return estimate

    def compute_parameters(self, counts: FloatArray) -> FloatArray:
        """Return the conditional probability of each cell. This is the maximisation step."""
        totals = replace_zeros(self._sum_conditions(counts) + self._prior * self._label_counts)
        return np.maximum((counts + self._prior) / totals[self._condition_ids], MIN_PARAMETER)

    def count_parameters(self, counts: FloatArray, sample_size: float) -> float:
        """Return the free parameters. A row with less than one expected record counts in part."""
        shares = np.minimum(self._sum_conditions(counts) * sample_size, 1)
        return float((shares * (self._label_counts - 1)).sum())

    def list_family_rows(self, counts: FloatArray) -> dict[str, FactorArrays]:
        """Return each variable's family, in the cells that some record allows, with `counts`."""
        records = self.records
        # The support is computed separately, since an expected count can underflow to 0.
        support, _ = self._circuit.compute_expected_counts(
            np.ones(len(counts)), np.ones(len(records.weights))
        )
        min_count = max(records.weights.min() * np.finfo(float).eps, MIN_POSITIVE_WEIGHT)
        rows = {}
        for child, family in self._families.items():
            cells = np.flatnonzero(support[family.cells])
            codes: dict[Variable, IntArray] = {
                v: records.label_codes[v].take(self._decode_cells(family, cells, v))
                for v in family.variables
            }
            rows[child] = FactorArrays(codes, np.maximum(counts[family.cells][cells], min_count))
        return rows

    def _build_family(self, variables: Sequence[str], first_cell: int) -> _Family:
        records, strides, stride = self.records, dict[Variable, int](), 1
        for variable in reversed(variables):
            if variable in self.incomplete_codes:
                strides[variable], stride = stride, stride * self._sizes[variable]
        key_codes = [records.codes[v] for v in variables if v not in strides]
        keys = factorize_rows(key_codes, len(records.weights), by_first_row=False)
        cells = slice(first_cell, first_cell + keys.group_count * stride)
        if cells.stop * PARAMETER_BYTES > records.engine.cache.memory_budget:
            raise TooLargeError(
                f"EM needs every combination of {format_list(reversed(strides))}, which have "
                f"missing values. With that table the model has {cells.stop:,} cells, which exceed "
                "the memory limit.",
                t"Use smaller terms, merge labels of those variables, or pass {LABEL_OPTION} if a "
                t"missing value is a category.",
            )
        offsets = keys.group_ids * stride + first_cell
        if keys.group_count == 1:
            offsets = np.broadcast_to(offsets[0], len(offsets))
        return _Family(variables, cells, IndexedTable(offsets, strides), keys.find_first_rows())

    def _decode_cells(self, family: _Family, cells: IntArray, variable: str) -> IntArray:
        """Return the code of `variable` in `cells`, which count from the family's first."""
        strides = family.table.strides
        if variable in strides:
            return cells // strides[variable] % self._sizes[variable]
        keys = cells // math.prod(self._sizes[v] for v in strides)
        return self.records.codes[variable][family.key_rows[keys]]

    def _index_conditions(self, family: _Family) -> IntArray:
        """Return an ID of the parents' configuration in each cell of `family`."""
        cells = np.arange(family.cells.stop - family.cells.start)
        parents = (self._decode_cells(family, cells, v) for v in family.variables[:-1])
        return factorize_rows(parents, len(cells), by_first_row=False).group_ids

    def _sum_conditions(self, counts: FloatArray) -> FloatArray:
        return sum_by_cell(self._condition_ids, counts, len(self._label_counts))

    def _compute_start_parameters(self) -> FloatArray:
        """Return tables from the records that observe a whole family, mixed with the marginals."""
        codes, weights = self.records.codes, self.records.weights
        counts, marginals = np.zeros(len(self._condition_ids)), []
        for child, family in self._families.items():
            cells, is_observed = family.table.offsets, np.ones(len(weights), bool)
            for variable, stride in family.table.strides.items():
                cells = cells + codes[variable] * np.intp(stride)
                is_observed &= codes[variable] != UNOBSERVED
            np.add.at(counts, cells[is_observed], weights[is_observed])
            marginal = sum_by_cell(codes[child] - UNOBSERVED, weights, self._sizes[child] + 1)[1:]
            cells = np.arange(family.cells.stop - family.cells.start)
            marginals.append((marginal / marginal.sum())[self._decode_cells(family, cells, child)])
        has_records = self._sum_conditions(counts)[self._condition_ids] > 0
        shares = np.where(has_records, START_MARGINAL_SHARE, 1)
        mixture = (1 - shares) * self.compute_parameters(counts)
        start: FloatArray = mixture + shares * np.concatenate(marginals)
        return np.maximum(start, MIN_PARAMETER)

    def _run_iteration(self, counts: FloatArray) -> tuple[Estimate, float]:
        """Return the estimate after `counts`, and the objective at `counts`."""
        new_counts, log_likelihood = self._circuit.compute_expected_counts(
            self.compute_parameters(counts), self.records.weights
        )
        objective, prior = log_likelihood, self._prior
        if prior:
            # The log density of the prior, up to a constant. It includes the unlisted cells.
            totals = self._sum_conditions(counts) + prior * self._label_counts
            objective += prior * np.log(counts + prior).sum()
            objective -= prior * (self._label_counts * np.log(totals)).sum()
        change = float(np.abs(new_counts - counts).max())
        return Estimate(new_counts, log_likelihood, change), objective

    def _iter_estimates(self, counts: FloatArray) -> Iterator[Estimate]:
        """Yield the best estimate after each iteration."""
        step_limit = STEP_LIMIT_RATIO
        while True:
            first, _ = self._run_iteration(counts)
            yield first
            second, objective = self._run_iteration(first.counts)
            yield second
            step = first.counts - counts
            curvature = second.counts - first.counts - step
            ratio = np.square(step).sum() / (np.square(curvature).sum() or math.inf)
            length = min(max(math.sqrt(ratio), 1), step_limit)
            extrapolated = counts + 2 * length * step + length**2 * curvature
            third, new_objective = self._run_iteration(
                np.maximum(extrapolated, MIN_EXTRAPOLATED_SHARE * second.counts)
            )
            if new_objective < objective:
                third, step_limit = second, max(step_limit // STEP_LIMIT_RATIO, 1)
            elif length == step_limit:
                step_limit *= STEP_LIMIT_RATIO
            yield third
            counts = third.counts
