"""Prorating: records with gaps keep their share of the starting weight, and targets get the rest.

Records that lack the same variables and agree on the others form a *gap group*, such as the
northerners without an age. Its *odds* are its starting weight over that of the records with the
same known labels and fewer gaps. The groups take their parts of the targets in proportion to these
odds, those with the most gaps first. So no known label is ignored, and a region keeps its total.
"""

import math
from collections.abc import Iterable, Mapping, Sequence, Set
from copy import replace
from dataclasses import dataclass
from itertools import compress, groupby, product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, Grouping, IntArray, Mask, factorize_rows, sum_by_cell
from relcomp.errors import InputError
from relcomp.fitting.constraints import Constraint, match_amounts
from relcomp.fitting.indexed_cells import Cells
from relcomp.fitting.missing_answers import find_gaps, unite_gaps
from relcomp.labels.domain import LocalDomain, intern_domain
from relcomp.lazy_imports import sparse
from relcomp.optimizer.cardinality import Variable

# Relative differences below these are rounding errors, in the inputs and in the rescaling.
INPUT_TOLERANCE, RESCALING_TOLERANCE = 1e-9, 1e-14
MAX_RESCALING_SWEEPS = 1_000
# The odds of a group whose records all have its gaps, which leave its targets nothing.
MAX_ODDS = 1e30
# A sum that is less than this share of its amounts' magnitudes gives no stable odds.
MIN_NET_SHARE = 0.5


class _GapPattern(NamedTuple):
    """The gap groups that lack one set of variables. Matrices have groups by cells.

    Attributes:
        missing_count: The number of those variables.
        groups: The known labels of each possible group.
        target_groups: The group that agrees with each of the control's targets.
        gap_amounts: The amount that a record adds to a group.
        answered_amounts: The amount that it adds to those with a group's labels and fewer gaps.
        is_listed: The groups whose complete records all count towards a target.
        constrained: The groups that get a target.
    """

    missing_count: int
    groups: Cells
    target_groups: Grouping
    gap_amounts: Any
    answered_amounts: Any
    is_listed: Mask
    constrained: IntArray

    def compute_odds(self, start_shares: FloatArray) -> FloatArray:
        gaps, answered = self.gap_amounts @ start_shares, self.answered_amounts @ start_shares
        odds: FloatArray = MAX_ODDS * (gaps != 0)
        np.divide(gaps, answered, out=odds, where=answered != 0)
        return odds


@dataclass(frozen=True, eq=False)
class Proration:
    """The prorating of one constraint.

    Attributes:
        name: The control's name in messages.
        patterns: The gap groups, by the variables that they lack, with the most first.
        targets: The control's targets, and then those of the gap groups.
        matrix: The coefficients of `targets`.
    """

    name: str
    patterns: Sequence[_GapPattern]
    targets: Cells
    matrix: Any

    @classmethod
    def from_constraint(
        cls, name: str, constraint: Constraint, start: FloatArray
    ) -> Proration | None:
        """Return None if `constraint` has no gaps. `start` has each cell's starting weight.

        The control of `constraint` must have all of its members.
        """
        control, cells, targets = constraint.control, constraint.cells, constraint.targets
        assert control is not None
        member_columns = control.members.columns if control.members else {}
        missing_sets = (
            _list_missing_sets(find_gaps(control, columns))
            for columns in (cells.columns, member_columns)
        )
        patterns = [
            _build_pattern(name, constraint, {*of_record, *of_member}, start)
            for of_record, of_member in product(*missing_sets)
            if of_record or of_member
        ]
        if not patterns:
            return None
        patterns.sort(key=lambda pattern: -pattern.missing_count)
        for pattern in patterns:
            targets = _append_gap_targets(targets, pattern.groups.select_cells(pattern.constrained))
        gap_rows = [pattern.gap_amounts[pattern.constrained] for pattern in patterns]
        return cls(name, patterns, targets, sparse.vstack([constraint.matrix, *gap_rows], "csr"))

    def list_gap_cells(self, constraint: Constraint) -> tuple[Constraint, Mask]:
        """Return `constraint` with the prorated cells no longer free, and a mask of those cells."""
        gap_rows = self.matrix[constraint.targets.size :]
        is_prorated = np.bincount(gap_rows.indices, minlength=constraint.cells.size) > 0
        is_listed = is_prorated | ~constraint.is_free
        if constraint.control and constraint.control.members:
            # As in class 0, a record whose members have only unlisted labels is not free.
            is_listed[self.patterns[0].answered_amounts.indices] = True
        gap_amounts = sum(pattern.gap_amounts.sum(axis=0) for pattern in self.patterns)
        return replace(constraint, is_listed=is_listed, gap_amounts=gap_amounts), is_prorated

    def prorate_targets(
        self, constraint: Constraint, start_shares: FloatArray, total: float | None
    ) -> Constraint:
        """Return `constraint`, which is in counts, with the targets for its gaps.

        `start_shares` has each cell's share of the starting weight. A control that lists only some
        labels has no total of its own, so its gaps get their share of `total`.
        """
        target, sd, gap_targets, gap_errors = constraint.targets.target, constraint.sd, [], []
        for _, patterns in groupby(self.patterns, lambda pattern: pattern.missing_count):
            pairs = [(pattern, pattern.compute_odds(start_shares)) for pattern in patterns]
            divisors = 1 + sum(odds[pattern.target_groups.group_ids] for pattern, odds in pairs)
            target, sd = target / divisors, sd / divisors
            for pattern, odds in pairs:
                gap_shares = pattern.gap_amounts @ start_shares * ~pattern.is_listed
                if total is None and gap_shares[pattern.constrained].any():
                    raise InputError(
                        f"{self.name} lists only some labels, and no control states the "
                        "population's size, so its records with gaps cannot be prorated.",
                        "Add the size n with rc.control(n), or list every label.",
                    )
                own_targets = odds * _sum_by_group(pattern.target_groups, target)
                targets = np.where(pattern.is_listed, own_targets, gap_shares * (total or 0))
                errors = odds * np.sqrt(_sum_by_group(pattern.target_groups, sd**2))
                gap_targets.append(targets[pattern.constrained])
                gap_errors.append(errors[pattern.constrained])
        return replace(
            constraint,
            targets=self.targets.with_target(np.concatenate([target, *gap_targets])),
            sd=np.abs(np.concatenate([sd, *gap_errors])),
            matrix=self.matrix,
        )


def reconcile_targets(
    originals: Sequence[Constraint], prorated: list[Constraint], indices: Iterable[int]
) -> None:
    """Adjust `prorated`, so that hard controls which agreed on their shared variables still do.

    Region by sex and age by sex prorate the sexes in different groups, which gives them different
    totals. Among `indices`, the smaller table is therefore fitted to the larger one's totals, and
    keeps those of its own variables.
    """
    order = sorted(
        indices, key=lambda i: (-originals[i].targets.size, sorted(originals[i].variables))
    )
    for rank, index in enumerate(order):
        cells, margins, shared = prorated[index].targets, [], set[Variable]()
        for other in order[:rank]:
            pairs = originals[index], prorated[index], originals[other], prorated[other]
            if margin := _find_shared_margin(*pairs):
                margins.append(margin)
                shared.update(prorated[other].targets.columns)
        if margins:
            own_codes = (codes for v, (_, codes) in cells.columns.items() if v not in shared)
            own = factorize_rows(own_codes, cells.size)
            target = _rescale_to_margins(
                cells.target, [(own, _sum_by_group(own, cells.target)), *margins]
            )
            prorated[index] = replace(prorated[index], targets=cells.with_target(target))


def _find_shared_margin(
    original: Constraint, prorated: Constraint, other_original: Constraint, other: Constraint
) -> tuple[Grouping, FloatArray] | None:
    """Return the groups of `prorated` and their totals in `other`, if the originals agree."""
    first, second = original.control, other.control
    assert first is not None
    assert second is not None
    is_same_measure = (first.of, first.members is None) == (second.of, second.members is None)
    shared = [variable for variable in first.columns if variable in second.columns]
    if not (shared and is_same_measure) or original.sd.any() or other_original.sd.any():
        return None
    cells, other_cells, keys = prorated.targets, other.targets, []
    for variable in shared:
        (domain, codes), (other_domain, other_codes) = (
            table.columns[variable] for table in (cells, other_cells)
        )
        keys.append(np.append(codes, other_domain.map_codes_to(domain)[other_codes]) + 1)
    group_ids, count = factorize_rows(keys, cells.size + other_cells.size)
    groups, other_groups = (Grouping(ids, count) for ids in np.split(group_ids, [cells.size]))
    sums = _sum_by_group(groups, original.targets.target)
    other_sums = _sum_by_group(other_groups, other_original.targets.target)
    if not np.allclose(sums, other_sums, rtol=INPUT_TOLERANCE, atol=0):
        return None
    return groups, _sum_by_group(other_groups, other_cells.target)


def _sum_by_group(groups: Grouping, values: FloatArray) -> FloatArray:
    """Sum `values`, which may omit the last rows of `groups`."""
    return sum_by_cell(groups.group_ids[: len(values)], values, groups.group_count)


def _rescale_to_margins(
    target: FloatArray, margins: Sequence[tuple[Grouping, FloatArray]]
) -> FloatArray:
    """Fit `target` proportionally to `margins`. The first is met even if they conflict."""
    for _ in range(MAX_RESCALING_SWEEPS):
        previous = target
        for groups, totals in reversed(margins):
            sums = _sum_by_group(groups, target)
            ratios = np.divide(totals, sums, out=np.ones(len(sums)), where=sums != 0)
            target = target * ratios[groups.group_ids]
        if np.allclose(target, previous, rtol=RESCALING_TOLERANCE, atol=0):
            break
    return target


def _list_missing_sets(gaps: Mapping[str, Mask]) -> list[list[str]]:
    """Return the empty set, and each set of variables that a row lacks."""
    rows: Any = np.unique(np.column_stack(list(gaps.values())), axis=0) if gaps else []
    return [[], *(list(compress(gaps, row)) for row in rows if row.any())]


def _build_pattern(
    name: str, constraint: Constraint, missing: Set[str], start: FloatArray
) -> _GapPattern:
    """Return the groups that lack exactly the variables `missing`."""
    control, cells, targets = constraint.control, constraint.cells, constraint.targets
    assert control is not None
    columns = {v: column for v, column in targets.columns.items() if v not in missing}
    grouping = factorize_rows((codes for _, codes in columns.values()), targets.size)
    groups = Cells(cells.engine, columns, targets.target).select_cells(grouping.find_first_rows())
    (cell_indices, group_indices, *member_rows), values = match_amounts(control, cells, groups)
    gaps = {v: is_gap[cell_indices] for v, is_gap in find_gaps(control, cells.columns).items()}
    if control.members:
        member_gaps = find_gaps(control, control.members.columns)
        gaps |= {v: is_gap[member_rows[0]] for v, is_gap in member_gaps.items()}
    is_gap = np.all([gaps[variable] for variable in missing], axis=0)
    gap_amounts, answered_amounts, complete_amounts = (
        sparse.csr_array((values * mask, (group_indices, cell_indices)), (groups.size, cells.size))
        for mask in (is_gap, ~is_gap, ~unite_gaps(gaps, len(values)))
    )
    gap_amounts.eliminate_zeros()
    is_unstable = abs(answered_amounts @ start) < MIN_NET_SHARE * (abs(answered_amounts) @ start)
    if gap_amounts[np.flatnonzero(is_unstable)].nnz:
        raise InputError(
            f"{name} sums {control.of!r}, whose positive and negative values largely cancel, so "
            "its records with gaps have no share of the sum to keep.",
            "Impute their labels, or give the positive and the negative values a control each.",
        )
    complete, listed = complete_amounts @ start, constraint.sum_by_target(start)
    is_listed = np.isclose(complete, _sum_by_group(grouping, listed), INPUT_TOLERANCE, atol=0)
    # Without complete records, only a target for every label shows that none is free.
    known_columns = dict(cells.columns)
    known_columns.update(control.members.columns.items() if control.members else ())
    label_count = math.prod(known_columns[variable][0].non_missing_count for variable in missing)
    is_listed &= (complete != 0) | (np.bincount(grouping.group_ids) >= label_count)
    # The total of a region with free cells is unknown, so its gaps are as free as those cells.
    has_target = (np.diff(gap_amounts.indptr) > 0) & (is_listed | (not columns))
    return _GapPattern(
        len(missing),
        groups,
        grouping,
        gap_amounts,
        answered_amounts,
        is_listed,
        np.flatnonzero(has_target),
    )


def _append_gap_targets(targets: Cells, groups: Cells) -> Cells:
    """Append a cell for each of `groups`, with the missing label in the other variables."""
    columns = {}
    for variable, (domain, codes) in targets.columns.items():
        if variable in groups.columns:
            gap_codes = groups.columns[variable][1]
        else:
            assert isinstance(domain, LocalDomain)
            gap_codes = np.full(groups.size, domain.non_missing_count, np.int32)
            labels = pa.concat_arrays([domain.labels.drop_null(), pa.nulls(1, domain.dtype)])
            domain = intern_domain(labels, domain.objects, domain.ordering)
        columns[variable] = domain, np.concatenate([codes, gap_codes])
    return Cells(targets.engine, columns, np.zeros(targets.size + groups.size))
