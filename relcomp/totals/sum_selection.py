"""Select the totals of one axis from the proposals, and check that the other labels add up."""

import math
from collections.abc import Iterable
from copy import replace
from typing import NamedTuple

import numpy as np

from relcomp.labels.column_ops import Indices, Weights
from relcomp.totals.hierarchies import (
    LEVEL_COUNTS,
    CandidateSum,
    Hierarchy,
    find_roots,
    propose_hierarchies,
    propose_partial_levels,
)
from relcomp.totals.name_hints import (
    AMBIGUOUS_NAME_BITS,
    CODE_BITS,
    EXACT_NAME_BITS,
    GENERIC_NAME_BITS,
    QUALIFIED_NAME_BITS,
    SUBSET_BITS,
)
from relcomp.totals.sum_evidence import WeightMatrix, compute_significance, compute_tolerance

REQUIRED_BITS = 9  # Fewer than one table in 1,000 reaches this by chance.
_MIN_LABELS_FOR_RANK = 5  # Above this label count, being the heaviest is evidence.
_MIN_EXACT_SUM = 200  # An exact sum above this confirms a code such as 999, even if it is round.
_UNRESOLVED_PROBLEM = "other labels are named like totals, and their weights do not settle it"


class TotalLabels(NamedTuple):
    """The totals of one axis. `problem` describes why the other labels do not add up, if so."""

    labels: list[int]
    problem: str | None = None
    overlapping: Iterable[int] = ()  # further labels that would have to be dropped


def find_total_labels(matrix: WeightMatrix) -> TotalLabels:
    """Return the totals, and any labels that are a subset of another, such as "of which men"."""
    totals, is_subset = _select_totals(matrix), matrix.hints == SUBSET_BITS
    # A subset label is valid as a total, or as a part of the total just before it.
    run_starts = np.flatnonzero(np.diff(is_subset, prepend=False) & is_subset)
    if all(not totals.problem and {i, i - 1}.intersection(totals.labels) for i in run_starts):
        return totals
    remaining = _select_totals(replace(matrix, mass=matrix.mass * ~is_subset))
    problem = remaining.problem or "some only repeat the weights of other labels"
    return TotalLabels(
        [*remaining.labels, *np.flatnonzero(is_subset)], problem, remaining.overlapping
    )


def find_paired_labels(mass: Weights, unit: float, row_count: int) -> Indices:
    """Return one label of each pair, if all labels pair up by weight as single-part totals do."""
    ascending = np.argsort(mass, kind="stable")[np.count_nonzero(mass == 0) :]
    if len(ascending) < 4 or len(ascending) % 2:
        return ascending[:0]
    lower, upper = mass[ascending[::2]], mass[ascending[1::2]]
    bits = np.log2(np.diff(lower, prepend=0).clip(unit) / (unit + 2 * (upper - lower)))
    is_paired = (upper - lower <= compute_tolerance(lower, row_count / len(ascending), unit)).all()
    return ascending[::2] if is_paired and bits.min() > REQUIRED_BITS / 2 else ascending[:0]


def _select_totals(matrix: WeightMatrix) -> TotalLabels:
    if len(labels := np.flatnonzero(matrix.mass)) < 2:
        return TotalLabels([])
    best_score, hierarchy, proposed = _select_best_hierarchy(
        labels, propose_hierarchies(matrix, labels)
    )
    grand_total = _find_grand_total(matrix, find_roots(labels, hierarchy), hierarchy)
    if grand_total is not None:
        return _reconcile_totals(matrix, [*{*hierarchy, grand_total}], grand_total)
    if best_score < math.inf:
        best_score, hierarchy, proposed = _select_best_hierarchy(
            labels, [proposed, *propose_partial_levels(matrix, labels)]
        )
    remaining = np.setdiff1d(labels, list(hierarchy))
    if hierarchy and len(named := remaining[matrix.hints[remaining] >= GENERIC_NAME_BITS]):
        return TotalLabels([*hierarchy], _UNRESOLVED_PROBLEM, named)
    if best_score == math.inf or all(
        matrix.hints[label] >= GENERIC_NAME_BITS for label in hierarchy
    ):
        return TotalLabels([*hierarchy])
    # If a union was extended twice and its first form dominates the rest, that is a total too.
    mass = matrix.mass[remaining]
    min_part_mass = min(matrix.mass[total.parts].max() for total in hierarchy.values())
    is_heavy = mass >= min_part_mass
    is_extended_union = any(
        hierarchy.keys() & x.parts.tolist() for x in hierarchy.values() if len(x.parts) == 2
    )
    is_dominant = (
        is_extended_union
        and 2 * is_heavy.sum() < len(remaining)
        and min_part_mass > 2 * mass[~is_heavy].max()
    )
    # Beside other totals, the exact copy of a large weight is a total of one part.
    copies = [
        label
        for label, total in proposed.items()
        if len(total.parts) == 1
        and matrix.mass[label] == matrix.mass[total.parts[0]] > _MIN_EXACT_SUM
    ]
    return TotalLabels(
        [*hierarchy],
        "no total covers the other labels",
        [*remaining[is_heavy & is_dominant], *copies],
    )


def _select_best_hierarchy(
    labels: Indices, proposals: Iterable[Hierarchy]
) -> tuple[float, Hierarchy, Hierarchy]:
    """Return the best proposal's evidence, its significant part, and the whole proposal."""
    best = 0.0, dict[int, CandidateSum](), dict[int, CandidateSum]()
    for proposed in filter(None, proposals):
        score, significant = _filter_significant(labels, proposed)
        best = (score, significant, proposed) if score > best[0] else best
        if score == math.inf:
            break
    return best


def _filter_significant(labels: Indices, hierarchy: Hierarchy) -> tuple[float, Hierarchy]:
    """Return the evidence (infinite if every label has a total) and the significant sums."""
    uncovered_count = len(set(find_roots(labels, hierarchy).tolist()) - hierarchy.keys())
    # Single-part totals add no evidence, and neither do repeated proportions.
    bits = np.array([total.bits for total in hierarchy.values() if len(total.parts) > 1])
    score = compute_significance(np.unique(bits.round(6)), len(bits) + uncovered_count).max()
    if score < REQUIRED_BITS:
        return 0, {}
    # The fewer labels are uncovered, the less evidence each further total needs.
    min_bits = math.log2(4 * uncovered_count / len(bits)) if uncovered_count else -math.inf
    retained = [label for label, total in hierarchy.items() if total.bits >= min_bits]
    for label in retained:
        retained += hierarchy.keys() & hierarchy[label].parts.tolist()
    return score if uncovered_count else math.inf, {label: hierarchy[label] for label in retained}


def _find_grand_total(matrix: WeightMatrix, roots: Indices, hierarchy: Hierarchy) -> int | None:
    """Return the label that covers all others, even if those overlap or are incomplete."""
    hints, mass = matrix.hints, matrix.mass
    candidate = int(roots[np.lexsort((mass[roots], hints[roots] == EXACT_NAME_BITS))[-1]])
    remaining, total = roots[roots != candidate], matrix.cells[candidate]
    if not len(remaining):
        return candidate
    if candidate in hierarchy and hints[remaining].max() >= max(
        hints[candidate], GENERIC_NAME_BITS
    ):
        return None
    coverage = mass[remaining].sum() / mass[candidate]  # 2 if both regions and counties are listed
    is_covered = (
        (candidate not in hierarchy) < round(coverage) < min(LEVEL_COUNTS[-1], len(remaining) / 2)
    )
    if (
        is_covered
        and matrix.compute_evidence(round(coverage) * total, remaining) + hints[candidate] / 2
        >= REQUIRED_BITS + 3
    ):
        return candidate
    if (
        hints[candidate] >= CODE_BITS
        and len(remaining) > 1
        and mass[candidate] > _MIN_EXACT_SUM
        and math.isclose(coverage, 1)
    ):
        return candidate
    # Shares that sum to 1 or 100 count nothing twice, and a party may be the largest category.
    if coverage > 1 and (matrix.is_normalized or hints[candidate] == AMBIGUOUS_NAME_BITS):
        return None
    # To outweigh every other label is little evidence, unless they are many or light.
    is_outlier = np.count_nonzero(mass) > _MIN_LABELS_FOR_RANK or (
        hints[candidate] in (QUALIFIED_NAME_BITS, AMBIGUOUS_NAME_BITS)
        and len(remaining) > 1
        and coverage < 1
    )
    if hints[candidate] < (
        GENERIC_NAME_BITS if is_outlier and candidate not in hierarchy else EXACT_NAME_BITS
    ):
        return None
    excess = (matrix.cells[remaining].max(axis=0) - total)[total > 0].clip(0)
    return candidate if excess.sum() <= compute_tolerance(total, 1, matrix.unit).sum() else None


def _reconcile_totals(matrix: WeightMatrix, totals: list[int], grand_total: int) -> TotalLabels:
    """Check that the other labels sum to the grand total, dropping named totals on an excess."""
    remaining = np.setdiff1d(np.flatnonzero(matrix.mass), totals)
    mass, total_mass = matrix.mass[remaining], matrix.mass[grand_total]
    is_compared = matrix.find_matching_groups(matrix.cells[grand_total], remaining)
    named = remaining[matrix.hints[remaining] >= GENERIC_NAME_BITS]
    if is_compared is not None:
        return (
            TotalLabels(totals)
            if is_compared.any() or not len(named)
            else TotalLabels(totals, _UNRESOLVED_PROBLEM, named)
        )
    if mass.sum() > total_mass and len(named):
        return _reconcile_totals(matrix, [*totals, *named], grand_total)
    # Labels that cover everything twice may form blocks, of which the finest is retained.
    blocks = ((mass.cumsum() - mass / 2) // total_mass).astype(np.intp)
    is_finest = blocks == np.bincount(blocks, minlength=1).argmax()
    is_consistent = bool(
        np.any(matrix.find_matching_groups(matrix.cells[grand_total], remaining[is_finest]))
    )
    problem = (
        f"the other labels add up to {mass.sum():,.12g}, and their total is {total_mass:,.12g}"
    )
    return TotalLabels(totals, problem, remaining[~is_finest & is_consistent])
