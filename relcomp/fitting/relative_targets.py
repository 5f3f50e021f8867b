"""Detection of reweighting targets that are shares or means, and their conversion to counts.

Shares do not determine the sum of the weights. It comes from the first margin of counts, or else
from a control that counts every record, or else from the starting weights.
"""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np

from relcomp.fitting.constraints import Constraint, estimate_total, is_share_total
from relcomp.fitting.solver.record_weights import RecordWeights

# A margin with a smaller total holds shares. After rounding or `given` they need not sum to 1.
MIN_COUNT_TOTAL = 1.5
# The tolerance on the sum of the rounded shares in a control that lists every label.
MAX_SHARE_ROUNDING_ERROR = 0.1


@dataclass(frozen=True)
class RelativeTargets:
    """The `indices` of the constraints whose targets are relative to `total`.

    `total` is None if each column of starting weights keeps its own sum.
    """

    indices: frozenset[int]
    total: float | None

    def convert_to_counts(
        self, constraints: Sequence[Constraint], network: RecordWeights, start_total: float
    ) -> list[Constraint]:
        """Return `constraints` in counts. The starting weights of `network` must sum to 1."""
        total, converted = self.total or start_total, list(constraints)
        for index in self.indices:
            constraint, factor = constraints[index], total
            if _is_share_table(constraint, network, index):
                if not constraint.counts_rows:
                    # Shares of members apply to the starting number of members per record.
                    start = network.sum_start_weights(index)
                    gap_count = (constraint.gap_amounts * start).sum()
                    factor *= constraint.sum_by_target(start).sum() + gap_count
                if not _has_free_rows(constraint, network, index):
                    factor /= constraint.targets.target.sum()
            targets = constraint.targets.with_target(constraint.targets.target * factor)
            converted[index] = replace(constraint, targets=targets, sd=constraint.sd * abs(factor))
        return converted


def find_relative_targets(
    constraints: Sequence[Constraint],
    margin_totals: Mapping[int, float],
    network: RecordWeights,
    *,
    has_start_weights: bool,
) -> RelativeTargets:
    """Classify the constraints. The starting weights of `network` must sum to 1.

    `margin_totals` has the original total of each margin, whose constraint holds probabilities.
    """
    indices = {
        index
        for index, constraint in enumerate(constraints)
        if index in margin_totals or _is_share_table(constraint, network, index)
    }
    totals = [total for total in margin_totals.values() if total >= MIN_COUNT_TOTAL]
    if totals or not indices:
        return RelativeTargets(frozenset(indices), next(iter(totals), None))
    # If one constraint holds shares, fractional targets for a subset of labels are shares too.
    indices |= {i for i, c in enumerate(constraints) if c.counts_rows and _has_fractions(c)}
    others = {
        i: c for i, c in enumerate(constraints) if i not in indices and c.targets.target.any()
    }
    if all(not c.counts_rows and _can_be_means(c) for c in others.values()):
        return RelativeTargets(frozenset(range(len(constraints))), None)
    for index in sorted(others, key=lambda i: others[i].sd.any()):
        if others[index].counts_rows and not _has_free_rows(others[index], network, index):
            return RelativeTargets(frozenset(indices), float(others[index].targets.target.sum()))
    if has_start_weights:
        return RelativeTargets(frozenset(indices), None)
    start_shares = [network.sum_start_weights(index) for index in others]
    return RelativeTargets(
        frozenset(indices), estimate_total(list(others.values()), start_shares) or None
    )


def _can_be_means(constraint: Constraint) -> bool:
    """Return whether each target's magnitude is within that of the largest coefficient."""
    max_coefficients = abs(constraint.matrix).max(axis=1).toarray()
    return bool((np.abs(constraint.targets.target) <= max_coefficients + constraint.sd).all())


def _is_share_table(constraint: Constraint, network: RecordWeights, index: int) -> bool:
    """Return whether `constraint` counts records or members by label, and sums to 1."""
    control, total = constraint.control, float(constraint.targets.target.sum())
    if not (control and control.columns and not constraint.is_sum and _has_fractions(constraint)):
        return False
    is_complete = not (control.free_member_count or _has_free_rows(constraint, network, index))
    return is_share_total(total) or (is_complete and abs(total - 1) <= MAX_SHARE_ROUNDING_ERROR)


def _has_fractions(constraint: Constraint) -> bool:
    """Return whether all targets are in [0, 1], up to small noise, and not all are integers."""
    target, sd = constraint.targets.target, constraint.sd
    is_in_range = (target >= -3 * sd) & (target <= 1) & (sd < 1)
    return bool(is_in_range.all() and (target % 1).any() and target.sum() < MIN_COUNT_TOTAL)


def _has_free_rows(constraint: Constraint, network: RecordWeights, index: int) -> bool:
    return bool(constraint.is_free[network.find_supported_cells(index)].any())
