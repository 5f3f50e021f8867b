"""The targets of survey weights in counts, which may depend on the starting weights.

Shares apply to a column's starting total, and prorated targets keep its share of gaps.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from relcomp.arrays import FloatArray, sum_by_cell
from relcomp.fitting.constraints import Constraint, estimate_total, find_total_constraint
from relcomp.fitting.proration import Proration, reconcile_targets
from relcomp.fitting.record_rows import RecordRows
from relcomp.fitting.relative_targets import find_relative_targets
from relcomp.fitting.solver.record_weights import RecordWeights
from relcomp.fitting.unlisted_labels import (
    check_free_cells_have_weight,
    check_shares_leave_remainder,
    check_total_not_inflated,
    check_weight_retained,
    find_unlisted_cells,
)


class WeightTargets:
    """Converts the `unscaled` constraints, which replaces the starting weights of `network`.

    `row_weights` are the rows' main starting weights, and `margin_totals` has the total of each
    constraint that is a margin.

    Attributes:
        total: The total that the targets determine or imply, or else that of `row_weights`.
        constraints: The constraints in counts, for the main weights.
    """

    def __init__(
        self,
        unscaled: Sequence[Constraint],
        names: Sequence[str],
        margin_totals: Mapping[int, float],
        prorations: Mapping[int, Proration],
        rows: RecordRows,
        network: RecordWeights,
        row_weights: FloatArray,
        *,
        has_start_weights: bool,
        are_gaps_free: bool,
    ) -> None:
        self.unscaled, self.prorations, self._names = unscaled, prorations, names
        self._rows, self._network = rows, network
        start_total = float(row_weights.sum())
        network.set_start(rows.compute_shares(row_weights, start_total))
        self.relative = find_relative_targets(
            unscaled, margin_totals, network, has_start_weights=has_start_weights
        )
        constraints = self.relative.convert_to_counts(unscaled, network, start_total)
        self._unlisted_cells = find_unlisted_cells(
            constraints, network, are_gaps_free=are_gaps_free
        )
        self._start_shares = list(map(network.sum_start_weights, range(len(names))))
        self.total = self._determine_total(constraints) or start_total
        self.constraints = self._prorate_constraints(
            constraints, row_weights, start_total if has_start_weights else self.total
        )

    def convert_constraints(self, row_weights: FloatArray) -> Sequence[Constraint]:
        """Return the constraints in counts for the rows' weights in a replicate."""
        depends_on_start = self.relative.indices or self.prorations
        if not (depends_on_start and (start_total := float(row_weights.sum()))):
            return self.constraints
        self._network.set_start(self._rows.compute_shares(row_weights, start_total))
        constraints = self.relative.convert_to_counts(self.unscaled, self._network, start_total)
        return self._prorate_constraints(constraints, row_weights, start_total)

    def check_free_records(self) -> None:
        """Raise if the network's solution leaves the free records nearly no weight."""
        check_weight_retained(
            self.constraints, self._names, self._network, self._unlisted_cells, self._start_shares
        )

    def _determine_total(self, constraints: Sequence[Constraint]) -> float | None:
        network, names = self._network, self._names
        unlisted, shares = self._unlisted_cells, self._start_shares
        if (total_index := find_total_constraint(constraints, network)) is not None:
            total = float(constraints[total_index].targets.target.sum())
            check_free_cells_have_weight(constraints, names, network, total)
            return total
        for i in sorted(self.relative.indices):
            check_shares_leave_remainder(names[i], self.unscaled[i], unlisted[i], shares[i])
        check_total_not_inflated(constraints, names, network, unlisted, shares)
        return estimate_total(constraints, shares)

    def _prorate_constraints(
        self, constraints: list[Constraint], row_weights: FloatArray, start_total: float
    ) -> list[Constraint]:
        """Add the targets for gaps, given `row_weights`, which count as `start_total`."""
        if not self.prorations:
            return constraints
        network, prorated = self._network, list(constraints)
        complete = [
            c
            for index, c in enumerate(constraints)
            if c.counts_rows and not c.is_free[network.find_supported_cells(index)].any()
        ]
        totals = [
            c.targets.target.sum() for c in [c for c in complete if not c.sd.any()] or complete
        ]
        default_total = start_total if self.relative.indices else None
        total = float(np.mean(totals)) if totals else default_total
        # The network lacks the rows that a target of 0 empties, which count towards the shares.
        row_shares = row_weights / row_weights.sum()
        for index, proration in self.prorations.items():
            cells, cell_count = self._rows.margins[index]
            shares = sum_by_cell(cells, row_shares, cell_count)
            prorated[index] = proration.prorate_targets(constraints[index], shares, total)
        reconcile_targets(constraints, prorated, self.prorations)
        return prorated
