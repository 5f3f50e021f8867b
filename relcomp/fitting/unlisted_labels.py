"""Checks that the records which a control leaves free do not distort the result.

Their weight is whatever the other targets leave. That is a mistake if a control was meant to cover
everyone: the records then lose their weight, or they add to the population.
"""

import math
from collections.abc import Sequence
from itertools import permutations

import numpy as np

from relcomp.arrays import FloatArray, Mask
from relcomp.errors import InputError
from relcomp.fitting.constraints import SHARE_TOTAL_TOLERANCE, Constraint
from relcomp.fitting.missing_answers import find_gaps, unite_gaps
from relcomp.fitting.solver.fit_network import RowWeights
from relcomp.model.failure_report import format_label

# Free records must keep this much of their share of the starting weight.
MIN_RETAINED_SHARE = 0.1
# A control that leaves more of the starting weight unlisted is not meant to cover everyone.
MAX_UNLISTED_SHARE = 0.4
UNLISTED_HINT = "Fill in or correct their labels, give them a share of the total, or remove them."


def find_unlisted_cells(
    constraints: Sequence[Constraint], network: RowWeights, *, are_gaps_free: bool
) -> list[Mask]:
    """Return each count control's cells with rows and with a label that no count control mentions.

    A suppressed cell's labels are mentioned, and so it is free on purpose.
    """
    controls = [c.control for c in constraints if c.control and c.counts_rows]
    masks = []
    for index, constraint in enumerate(constraints):
        cells, control = constraint.cells, constraint.control
        masks.append(is_unlisted := np.zeros(cells.size, bool))
        if not (control and constraint.counts_rows and constraint.is_free.any()):
            continue
        for variable in control.columns:
            domain, codes = cells.columns[variable]
            listed_domains = (c.columns[variable].domain for c in controls if variable in c.columns)
            listed_codes = np.concatenate([d.map_codes_to(domain) for d in listed_domains])
            is_unlisted |= ~np.isin(codes, listed_codes)
        is_unlisted &= constraint.is_free & network.find_supported_cells(index)
        if are_gaps_free:
            is_unlisted &= ~unite_gaps(find_gaps(control, cells.columns), cells.size)
    return masks


def check_free_cells_have_weight(
    constraints: Sequence[Constraint], names: Sequence[str], network: RowWeights, total: float
) -> None:
    """Raise if a control's targets sum to `total`, so that its free cells get weight 0."""
    for index, (name, constraint) in enumerate(zip(names, constraints, strict=True)):
        is_exact_count = constraint.counts_rows and not constraint.sd.any()
        if not (is_exact_count and math.isclose(constraint.targets.target.sum(), total)):
            continue
        if (is_free := constraint.is_free & network.find_supported_cells(index)).any():
            raise InputError(
                f"{_describe_free_cells(name, constraint, is_free)}, and its targets sum to the "
                f"whole total of {total:,.10g}, so those records would get no weight.",
                UNLISTED_HINT,
                "If their answers are missing and unobserved, rc.reweight can prorate them.",
            )


def check_total_not_inflated(
    constraints: Sequence[Constraint],
    names: Sequence[str],
    network: RowWeights,
    unlisted_cells: Sequence[Mask],
    start_shares: Sequence[FloatArray],
) -> None:
    """Raise if two controls state the same total, and a row counts in one but not in the other.

    Call this if no target determines the total. Controls that leave the same rows free describe a
    part of the population, such as the adults.
    """
    for first, second in permutations(range(len(constraints)), 2):
        constraint, other = constraints[first], constraints[second]
        is_nearly_complete = (
            0 < start_shares[first][unlisted_cells[first]].sum() < MAX_UNLISTED_SHARE
        )
        if not (is_nearly_complete and _have_equal_totals(constraint, other)):
            continue
        maxima = network.build_max_network()
        maxima.set_values(second, np.where(other.is_free, 0.0, 1.0))
        is_counted = unlisted_cells[first] & (maxima.compute_unscaled_marginal(first) > 0.5)
        if is_counted.any():
            raise InputError(
                f"{_describe_free_cells(names[first], constraint, is_counted)}. Both it and "
                f"{names[second]} state a total of about {other.targets.target.sum():,.10g}, "
                "which those records would inflate.",
                UNLISTED_HINT,
                "If the population is larger than that, add its size n with rc.control(n).",
            )


def check_shares_leave_remainder(
    name: str, constraint: Constraint, is_unlisted: Mask, start_shares: FloatArray
) -> None:
    """Raise if the shares of `constraint` sum to about 1, although cells are unlisted."""
    remainder = 1 - constraint.targets.target.sum()
    max_remainder = min(SHARE_TOTAL_TOLERANCE, start_shares[is_unlisted].sum() / 2)
    if is_unlisted.any() and remainder <= max_remainder:
        raise InputError(
            f"{_describe_free_cells(name, constraint, is_unlisted)}, and its shares already sum to "
            "about 1, so those records would inflate the total.",
            UNLISTED_HINT,
        )


def check_weight_retained(
    constraints: Sequence[Constraint],
    names: Sequence[str],
    network: RowWeights,
    unlisted_cells: Sequence[Mask],
    start_shares: Sequence[FloatArray],
) -> None:
    """Raise if the solved `network` has left a control's unlisted records almost no weight."""
    for index, is_unlisted in enumerate(unlisted_cells):
        if not is_unlisted.any():
            continue
        start, fitted = start_shares[index], network.compute_sums(index)
        start_share, share = (sums[is_unlisted].sum() / sums.sum() for sums in (start, fitted))
        if share < MIN_RETAINED_SHARE * start_share:
            raise InputError(
                f"{_describe_free_cells(names[index], constraints[index], is_unlisted)}, and the "
                f"targets leave those records almost no weight: their share would fall from "
                f"{start_share:.2%} to {share:.2%}.",
                UNLISTED_HINT,
                "If that share is right, list their label with its target.",
            )


def _have_equal_totals(first: Constraint, second: Constraint) -> bool:
    if not all(c.counts_rows and c.targets.size > 1 for c in (first, second)):
        return False
    totals = first.targets.target.sum(), second.targets.target.sum()
    return math.isclose(*totals, rel_tol=SHARE_TOTAL_TOLERANCE)


def _describe_free_cells(name: str, constraint: Constraint, is_free: Mask) -> str:
    """Describe the first of the cells `is_free`."""
    labels = ", ".join(
        f"{variable} = {format_label(domain.get_label(int(codes[is_free.argmax()])))}"
        for variable, (domain, codes) in constraint.cells.columns.items()
    )
    return f"{name} has no target for the records with {labels}"
