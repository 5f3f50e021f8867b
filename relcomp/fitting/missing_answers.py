"""Records that lack the label of a control's variable, where the control has no target for that.

Such a *gap* may be a category or an unobserved answer, so by default it is refused.
"""

from collections.abc import Mapping
from string.templatelib import Template
from typing import Any

import numpy as np

from relcomp.arrays import IntArray, Mask
from relcomp.errors import InputError, format_list
from relcomp.fitting.control_targets import Control
from relcomp.fitting.fit_report import format_count
from relcomp.hints import Option
from relcomp.labels.domain import Domain

FREE_OPTION = Option("missing", "'free'")


def find_gaps(control: Control, columns: Mapping[Any, tuple[Domain, IntArray]]) -> dict[str, Mask]:
    """Return the rows of `columns` that lack each variable, unless `control` lists that label."""
    gaps = {}
    for variable, (listed_domain, _) in control.columns.items():
        if variable in columns and not listed_domain.has_missing:
            domain, codes = columns[variable]
            if domain.has_missing and (is_missing := codes == domain.size - 1).any():
                gaps[variable] = is_missing
    return gaps


def unite_gaps(gaps: Mapping[str, Mask], row_count: int) -> Mask:
    """Return the rows that have any of `gaps`."""
    return np.asarray(np.any([np.zeros(row_count, bool), *gaps.values()], axis=0))


def check_no_gaps(
    name: str, control: Control, counts: Mapping[str, int | None], noun: str, advice: Template
) -> None:
    """Raise if the members of `control` have gaps, or if `counts` of rows called `noun` do.

    A count of None is positive but unknown.
    """
    member_counts = {v: n for v, n in control.member_gap_counts.items() if v in control.columns}
    descriptions = [
        f"{variable!r} is missing for "
        + (format_count(count, row_noun) if count else f"some {row_noun}s")
        for row_noun, variable_counts in ((noun, counts), ("member", member_counts))
        for variable, count in variable_counts.items()
        if count != 0
    ]
    if descriptions:
        raise InputError(
            f"{name} has no target for a missing label, but {', and '.join(descriptions)}.",
            advice,
            t"If the control should not constrain them, pass {FREE_OPTION}. If a missing label is "
            t"a category, such as 'not applicable', you can instead give it a target.",
        )


def check_amounts_present(name: str, control: Control, record_count: int) -> None:
    """Raise if `record_count` records, or any members, lack the variable that `control` sums."""
    if control.of and (count := record_count or control.member_gap_counts.get(control.of, 0)):
        rows = format_count(count, "record" if record_count else "member")
        raise InputError(
            f"{name} sums {format_list([control.of])}, which is missing for {rows}. Only labels "
            "can be prorated.",
            "If a missing value means that there is none, fill in 0. Otherwise impute it first.",
        )
