"""Replicate schemes, and the rule for which tables come from one survey."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.errors import InputError


@dataclass(frozen=True)
class SurveyIdentity:
    """The evidence for whether two tables come from one survey. A checksum is a CRC-32.

    Attributes:
        name: The design's `survey`.
        design_token: Identifies the design object.
        layout_checksum: Equal for tables whose replicates treat each cluster alike.
        is_positional: Set if a record's index determines its multipliers.
        weight_checksum: That of the records' weights. If those are all equal, it is that of their
            clusters or of their first replicate, or else None.
        variable_checksums: That of the records' codes, by variable.
    """

    name: str | None = None
    design_token: str | None = None
    layout_checksum: int = 0
    is_positional: bool = False
    weight_checksum: int | None = None
    variable_checksums: Mapping[str, int] = field(default_factory=dict)

    def compare_variables(self, other: SurveyIdentity) -> list[bool]:
        """Return, for each variable that both tables have, whether its columns are equal."""
        checksums = other.variable_checksums
        return [checksums[v] == crc for v, crc in self.variable_checksums.items() if v in checksums]

    def is_same_survey(self, other: SurveyIdentity) -> bool:
        if self.name is not None and other.name is not None:
            return self.name == other.name
        if self.design_token is not None and self.design_token == other.design_token:
            return True
        if matches := self.compare_variables(other):
            return all(matches)
        return self.weight_checksum is not None and self.weight_checksum == other.weight_checksum


@dataclass(frozen=True, eq=False)
class ReplicateScheme:
    """The variance of an estimate θ is Σ `coefficients[r]` (θ[r] − θ)², over the replicates r.

    `is_jackknife` is set if no replicate deletes more than one cluster.
    """

    coefficients: FloatArray
    degrees_of_freedom: float
    identity: SurveyIdentity = field(default_factory=SurveyIdentity)
    is_jackknife: bool = False

    @property
    def replicate_count(self) -> int:
        return len(self.coefficients)


def group_schemes(schemes: Iterable[ReplicateScheme]) -> list[list[ReplicateScheme]]:
    """Partition the distinct `schemes` by survey. Groups are independent of each other.

    The schemes of one group have equal coefficients, and their tables take replicate r together.
    Sharing replicates between independent samples adds only covariances of expectation 0, so weak
    evidence suffices for it, whereas ignoring a true covariance biases the variance.

    Raises:
        InputError: Two tables come from one survey, but their replicates do not correspond.
    """
    distinct = list(dict.fromkeys(schemes))
    groups = {scheme: [scheme] for scheme in distinct}
    for left, right in combinations(distinct, 2):
        if left.identity.is_same_survey(right.identity) and groups[left] is not groups[right]:
            _check_replicates_correspond(left, right)
            merged = groups[left] + groups[right]
            groups |= dict.fromkeys(merged, merged)
    return [group for scheme, group in groups.items() if group[0] is scheme]


def _check_replicates_correspond(left: ReplicateScheme, right: ReplicateScheme) -> None:
    first, second = left.identity, right.identity
    if (
        first.layout_checksum == second.layout_checksum
        and np.array_equal(left.coefficients, right.coefficients)
        and (not first.is_positional or all(first.compare_variables(second)))
    ):
        return
    evidence = "appear to have the same records"
    if first.name is not None and first.name == second.name:
        evidence = f"are both of the survey {first.name!r}"
    elif first.design_token == second.design_token:
        evidence = "were loaded with the same SurveyDesign"
    raise InputError(
        f"Two tables {evidence}, but cannot share replicates, because they differ in their "
        f"{'records' if first.is_positional else 'clusters'} or in how the replicates are made.",
        "If they come from one survey, load both with one design and with all its clusters. "
        "Select a subpopulation afterwards with `given`, or set the other weights to 0.",
        "If they are independent samples, give each its own design and name, as in "
        "SurveyDesign(..., survey='2024').",
    )
