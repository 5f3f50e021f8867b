"""Score how unlikely it is that a label's weights equal a sum of other labels' by chance.

Evidence is measured in bits: a match with b bits occurs by chance with a probability of about 2^-b.
"""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from relcomp.labels.column_ops import Indices, Mask, Weights

SUM_TOLERANCE = 0.002  # the relative error allowed in a sum of many rounded weights
_MAX_PERTURBATION = 5  # the counts by which disclosure control may perturb a cell
_MAX_ROUNDING_SHARE, _MAX_PERTURBATION_SHARE = (
    0.05,
    0.15,
)  # relative to the total
MIN_UNSUPPRESSED_SHARE = 0.75  # of a total, which its unsuppressed parts must reach
_MAX_DENOMINATOR = 10**5  # Single precision still resolves a ratio with this denominator.
_MULTIPLES = np.arange(1, 129)[:, None]
_UNIT_SAMPLE_SIZE = 16  # the weights from which the unit is estimated


def estimate_unit(weights: Weights) -> float:
    """Return the step to which the weights are counted or rounded, such as 100, 1, 0.1 or 1/17."""
    max_weight, steps = weights.max(), 1
    if max_weight < 2**53 and ((integers := weights.astype(np.int64)) == weights).all():
        return float(np.gcd.reduce(integers, axis=None)) or 1
    for weight in weights[weights > 0][:_UNIT_SAMPLE_SIZE]:
        steps = math.lcm(
            steps, Fraction(weight / max_weight).limit_denominator(_MAX_DENOMINATOR).denominator
        )
        if steps > _MAX_DENOMINATOR:
            break
    return float(max_weight / min(steps, _MAX_DENOMINATOR))


def _estimate_granularity(weights: Weights) -> float:
    """Return the unit, or a larger step of which the weights are rounded multiples.

    A sample that is scaled up to a population has such a step.
    """
    unit, largest = estimate_unit(weights), np.unique(weights[weights > 0])[-_UNIT_SAMPLE_SIZE:]
    steps = largest[-1] / _MULTIPLES
    fits = np.abs(largest - (largest / steps).round() * steps).max(axis=1) <= unit
    # Any weights are close to multiples of a step that is small enough.
    is_significant = (len(largest) - 2) * np.log(steps / (2 * unit)) > np.log(
        _UNIT_SAMPLE_SIZE * _MULTIPLES
    )
    return float(steps[fits & is_significant[:, 0]].max(initial=unit))


def compute_tolerance(
    total: Weights, cell_count: Indices | Weights | float, unit: float
) -> Weights:
    """Return the error allowed in a sum of `cell_count` rounded or perturbed cells."""
    root = np.sqrt(cell_count + 1)
    rounded = np.minimum(root * unit, _MAX_ROUNDING_SHARE * total)
    perturbed = np.minimum(
        root * (_MAX_PERTURBATION * min(unit, 1)), _MAX_PERTURBATION_SHARE * total
    )
    return np.asarray(np.maximum(rounded, perturbed) + total / 2**30)  # plus floating-point error


def compute_significance(bits: Weights, candidate_count: int) -> Weights:
    """Return the evidence of the best 0, 1, 2... matches.

    The bits that it takes to select them from `candidate_count` candidates are subtracted.
    """
    ranks = np.arange(len(bits))
    gains = np.sort(bits)[::-1] - np.log2((candidate_count - ranks) / (ranks + 1))
    return np.concatenate([[0], gains.cumsum()])


@dataclass(frozen=True)
class WeightMatrix:
    """The weights of one axis, with a row for each label and a column for each group."""

    cells: Weights
    mass: Weights  # each label's weight, summed over the groups
    hints: Weights
    has_zero: Mask  # the groups with a weight of 0, which may stand for a suppressed one
    unit: float
    is_normalized: bool  # The weights sum to 1 or 100, so only a name can indicate a total.

    def find_matching_groups(self, total: Weights, parts: Indices) -> Mask | None:
        """Return the groups in which the sum can be checked, or None if it fails in them.

        The other groups lack the total, or have a part that may be suppressed.
        """
        residual = total - self.cells[parts].sum(axis=0)
        tolerance = compute_tolerance(total, len(parts), self.unit)
        is_compared = (total > 0) & ~(self.has_zero & (residual > tolerance))
        return (
            is_compared
            if np.abs(residual[is_compared]).sum() <= tolerance[is_compared].sum()
            else None
        )

    def compute_evidence(self, total: Weights, parts: Indices) -> float:
        """Return the bits for `total` being the sum of `parts`, or -inf if it is not."""
        cells, is_compared = self.cells[parts], self.find_matching_groups(total, parts)
        if is_compared is None or cells[:, total > 0].sum() < MIN_UNSUPPRESSED_SHARE * total.sum():
            return -math.inf
        if not is_compared.any() or len(parts) == 1 or self.is_normalized:
            return 0
        selection_bits = math.log2(
            math.comb(np.count_nonzero(total + cells.sum(axis=0)), is_compared.sum())
        )
        total, cells = total[is_compared], cells[:, is_compared]
        sums, mass = cells.sum(axis=0), cells.sum(axis=1)
        # By chance the total could lie anywhere above its largest part.
        granularity, residual = (
            _estimate_granularity(np.append(mass, total.sum())),
            abs(total.sum() - mass.sum()),
        )
        bits = math.log2(max(mass.sum() - mass.max(), granularity) / (granularity + 2 * residual))
        ratio = Fraction(mass.max() / total.sum()).limit_denominator(4)
        if abs(ratio * total.sum() - mass.max()) <= self.unit:  # a series: 1 = 1/2 + 1/4 + ...
            bits = min(bits, 2 * math.log2(ratio.denominator))
        if len(total) > 1:  # A further group adds evidence only where its proportions differ.
            deviation = np.abs(cells - np.outer(mass / mass.sum(), sums)).max(axis=0)
            deviation = np.minimum(deviation, sums - cells[mass.argmax()])  # beyond one part
            half_step = _estimate_granularity(np.vstack([total, cells])) / 2
            gains = np.log2(
                (half_step + deviation * (deviation > half_step))
                / (half_step + np.abs(total - sums))
            )
            bits += max(0, gains.mean() * (len(total) - 1))
        return bits - selection_bits
