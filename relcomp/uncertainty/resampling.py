"""Jackknife and bootstrap replicates, as multipliers of the weights of sampling units.

A unit is a cluster, or a stratum's clusters in one random group. Multipliers are computed on
request, so memory does not grow with the number of replicates.

For a total, each method has the expected variance Σ v·n·s², where a stratum has n clusters whose
totals have the sample variance s². Its *variance factor* v is the finite population correction.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, factorize_rows


@dataclass(frozen=True, eq=False)
class Jackknife:
    """Replicate r lowers the weights of the units in group r, and raises the rest of their strata.

    For each unit, `groups` is its group or -1, `deleted` is its multiplier in that replicate, and
    `retained` is that of the other units in its stratum.
    """

    strata: IntArray
    groups: IntArray
    deleted: FloatArray
    retained: FloatArray

    def compute_multipliers(self, replicate: int) -> FloatArray:
        units = np.flatnonzero(self.groups == replicate)
        by_stratum = np.ones(len(self.strata))
        by_stratum[self.strata[units]] = self.retained[units]
        multipliers = by_stratum.take(self.strata)
        multipliers[units] = self.deleted[units]
        return multipliers


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """Rao and Wu's bootstrap, which draws n − 1 of each stratum's n clusters with replacement.

    `draw_starts` and `draw_sizes` give the range of units for each draw. A unit's multiplier is its
    entry of `intercepts`, plus that of `slopes` for each time that it is drawn. `entropy` is the
    seed, as the words that seed NumPy's generator.
    """

    draw_starts: IntArray
    draw_sizes: IntArray
    intercepts: FloatArray
    slopes: FloatArray
    entropy: IntArray

    def compute_multipliers(self, replicate: int) -> FloatArray:
        uniforms = np.random.default_rng([*self.entropy, replicate]).random(len(self.draw_sizes))
        drawn = self.draw_starts + (uniforms * self.draw_sizes).astype(np.intp)
        return self.intercepts + self.slopes * np.bincount(drawn, minlength=len(self.slopes))


type Resampler = Jackknife | Bootstrap


class Resampling(NamedTuple):
    """`units` has each cluster's unit, and `coefficients` each replicate's variance coefficient."""

    resampler: Resampler
    units: IntArray
    coefficients: FloatArray
    max_degrees_of_freedom: int


def build_jackknife(strata: IntArray, variance_factors: FloatArray) -> Resampling:
    """Delete each cluster in turn (JK1 and JKn). `strata` has the stratum of each cluster."""
    sizes, factors = np.bincount(strata)[strata], variance_factors[strata]
    is_random = factors > 0
    groups = np.where(is_random, np.cumsum(is_random) - 1, -1)
    jackknife = Jackknife(strata, groups, np.zeros(len(strata)), sizes / np.maximum(sizes - 1, 1))
    coefficients = (factors * (sizes - 1) / sizes)[is_random]
    return Resampling(jackknife, np.arange(len(strata)), coefficients, len(strata))


def build_grouped_jackknife(
    strata: IntArray, variance_factors: FloatArray, group_count: int, seed: int
) -> Resampling:
    """Delete random groups of clusters, which are spread evenly over the sorted `strata`.

    Deleting a group outright overstates the variance of strata with fewer clusters than there are
    groups. So a group with the share q of a stratum moves the stratum's total by √(v / (1 − q))
    times its clusters' deviations from their mean, which is unbiased for strata of any size.
    """
    random_clusters = np.flatnonzero(variance_factors[strata] > 0)
    shuffled = np.random.default_rng(seed).permutation(random_clusters)
    groups = np.full(len(strata), -1)
    order = shuffled[np.argsort(strata[shuffled], kind="stable")]
    groups[order] = np.arange(len(order)) % group_count
    units = factorize_rows([strata, groups + 1], len(strata), by_first_row=False)
    clusters = units.find_representatives()
    unit_strata, unit_groups = strata[clusters], groups[clusters]
    shares = np.bincount(units.group_ids) / np.bincount(strata)[unit_strata]
    shares[unit_groups < 0] = 0
    shifts = np.sqrt(variance_factors[unit_strata] / (1 - shares))
    jackknife = Jackknife(unit_strata, unit_groups, 1 - shifts * (1 - shares), 1 + shifts * shares)
    # The deviations within a stratum sum to 0, which makes the groups that share it dependent.
    constraint_count = -(-group_count * np.count_nonzero(variance_factors) // len(order))
    degrees = int(group_count - constraint_count)
    return Resampling(jackknife, units.group_ids, np.ones(group_count), degrees)


def build_bootstrap(
    strata: IntArray, variance_factors: FloatArray, replicate_count: int, seed: int
) -> Resampling:
    """Resample the clusters within the sorted `strata`."""
    sizes = np.bincount(strata)
    roots = np.sqrt(variance_factors)
    bootstrap = Bootstrap(
        np.repeat(np.cumsum(sizes) - sizes, sizes - 1),
        np.repeat(sizes, sizes - 1),
        (1 - roots)[strata],
        (roots * sizes / np.maximum(sizes - 1, 1))[strata],
        np.random.SeedSequence(seed).generate_state(4),
    )
    coefficients = np.full(replicate_count, 1 / (replicate_count - 1))
    return Resampling(bootstrap, np.arange(len(strata)), coefficients, replicate_count - 1)
