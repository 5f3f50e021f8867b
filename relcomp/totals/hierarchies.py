"""Propose which labels are sums of which, for each layout that published tables use.

A sum holds in every group, so it also holds between the labels' marginal weights (`mass`). These
alone yield the candidates, and `may_contain_sums` rejects most tables before they are grouped.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from relcomp.labels.column_ops import Indices, Mask, Weights
from relcomp.totals.sum_evidence import (
    SUM_TOLERANCE,
    WeightMatrix,
    compute_significance,
    compute_tolerance,
)

LEVEL_COUNTS = np.arange(2, 7)  # the possible numbers of levels, each of which covers everything
MAX_UNORDERED_LABELS = 100  # Up to this label count, a total's parts may be in any order.
_MIN_CANDIDATE_BITS = 4  # the evidence from which a match is scored in full
_CHANCE_BITS = 2  # the evidence that the closest run has by chance
_RANK_CUTOFFS = 10, MAX_UNORDERED_LABELS, 1000  # counts of heaviest labels to search among
_MIN_LEVEL_WEIGHT_RATIO = 1.25  # Totals of two parts each weigh 1.5 times the mean of all labels.
_MIN_EXPLAINED_RATIO = 8
_RUN_PENALTY = 0.99  # A run gains 1 bit for each part after the first, so a single part gains 0.01.


class CandidateSum(NamedTuple):
    parts: Indices
    bits: float  # net of the cost of selecting the parts


type Hierarchy = dict[int, CandidateSum]


def is_level_share(share: float) -> bool:
    """Return whether `share` is 1/k for a plausible number k of equally heavy levels."""
    return bool(np.abs(share * LEVEL_COUNTS - 1).min() <= SUM_TOLERANCE)


def _match_runs(
    mass: Weights, shift: float = 0, min_mass: float = 0
) -> tuple[Indices, Indices, Indices, Weights]:
    return next(_iter_run_matches(mass, [shift], min_mass))


def _iter_run_matches(
    mass: Weights, shifts: Iterable[float], min_mass: float
) -> Iterator[tuple[Indices, Indices, Indices, Weights]]:
    """Match each label above `min_mass` with the run of labels that has about its weight.

    On the cumulative weights, the run ends just before the label, or starts a shift before it.
    For each shift, yields the labels, their runs' starts and stops, and the residuals.
    """
    (ends, middles), (labels,) = _accumulate_mass(mass), (mass > min_mass).nonzero()
    label_mass, label_starts = mass[labels], ends[labels]
    for shift in shifts:
        begin = label_starts - (shift or label_mass)
        starts = middles.searchsorted(begin)
        stops = middles.searchsorted(begin + label_mass) if shift else labels
        yield labels, starts, stops, np.abs(ends[stops] - ends[starts] - label_mass)


def _accumulate_mass(mass: Weights) -> tuple[Weights, Weights]:
    """Return the cumulative weights from 0, and the middle of each label's interval in them."""
    ends = np.zeros(len(mass) + 1)
    mass.cumsum(out=ends[1:])
    return ends, ends[1:] - mass / 2


def _find_last_levels(mass: Weights) -> list[tuple[float, Indices]]:
    """Find where a last level would start if its first two labels, or its last two, were sums.

    Returns the shift to their parts, and the level's indices in order from that end.
    """
    (ends, middles), label_count = _accumulate_mass(mass), len(mass)
    # The level has at most half of the weight and of the labels, and its labels are heavy.
    first_cut = max(label_count // 2 + 1, int(middles.searchsorted(ends[-1] / 2)))
    if first_cut >= label_count - 1:
        return []
    level_mass = ends[-1] - ends[first_cut : label_count - 1]
    level_size = np.arange(label_count - first_cut, 1, -1)
    is_heavy = level_mass * label_count > ends[-1] * level_size * _MIN_LEVEL_WEIGHT_RATIO
    cuts = first_cut + is_heavy.nonzero()[0]
    if not len(cuts):
        return []
    heads = ends[[cuts + 1, cuts + 2]] - ends[cuts]
    tails = ends[cuts] - mass[:-3:-1].cumsum()[:, None]
    levels = []
    for bounds in (heads, tails):
        residual = np.abs(ends[middles.searchsorted(bounds)] - bounds).sum(axis=0)
        # By chance, the best of n cuts is off by about a label's weight over the root of n.
        if residual.min() * math.sqrt(len(cuts)) * 2**_MIN_CANDIDATE_BITS < ends[-1] / label_count:
            indices = np.arange(cut := cuts[residual.argmin()], label_count)
            is_head = bounds is heads
            levels.append(
                (ends[cut], indices) if is_head else (ends[-1] - ends[cut], indices[::-1])
            )
    return levels


def _find_pair_sums(
    mass: Weights, unit: float, required_bits: float
) -> tuple[Indices, Indices, Weights]:
    """Among ascending weights, return the sums of two, their pairs, and the selection cost."""
    min_part = np.maximum(mass / 2, unit * 2**required_bits * len(mass))
    totals, larger = np.nonzero((mass[:, None] > mass) & (mass >= min_part[:, None]))
    remainder = mass[totals] - mass[larger]
    smaller = ((mass[1:] + mass[:-1]) / 2).searchsorted(remainder)
    costs = 1 + np.log2(np.bincount(totals)[totals] * totals)
    bits = np.log2(remainder / (unit + 2 * np.abs(remainder - mass[smaller]))) - costs
    is_likely = (bits > required_bits) & (smaller < larger)
    return totals[is_likely], np.array([larger[is_likely], smaller[is_likely]]).T, costs[is_likely]


def _select_heaviest(mass: Weights) -> Weights:
    count = min(len(mass), _RANK_CUTOFFS[-1])
    return np.sort(np.partition(mass, -count)[-count:])


def _select_significant(
    bits: Weights, label_mass: Weights, heaviest: Weights, label_count: int
) -> tuple[float, list[Indices]]:
    """Return the evidence of the best matches in a long list, and their indices for each cutoff.

    Matches among the `heaviest` weights, which ascend, cost fewer bits to select.
    """
    best_bits, best, order = 0.0, list[Indices](), np.argsort(-bits)
    sorted_mass = label_mass[order]
    for cutoff in {label_count, *(min(rank, label_count) for rank in _RANK_CUTOFFS)}:
        heavy = order if cutoff == label_count else order[sorted_mass >= heaviest[-cutoff]][:cutoff]
        if len(heavy):
            gains = compute_significance(bits[heavy] - _CHANCE_BITS, cutoff)
            match_count = gains.argmax()
            best_bits, best = max(best_bits, gains[match_count]), [*best, heavy[:match_count]]
    return best_bits, best


def may_contain_sums(mass: Weights, unit: float, group_count: float, required_bits: float) -> bool:
    """Return whether `mass`, summed over `group_count` groups, has a sum with `required_bits`."""
    if (label_count := len(mass := mass[mass > 0])) < 3:
        return False
    # A grand total, or a level of labels at either end, has an even share of the weight.
    ends = mass.cumsum()
    shares = ends[-1] / LEVEL_COUNTS
    tolerance = compute_tolerance(shares, label_count * group_count, unit) / LEVEL_COUNTS
    if (np.abs(mass.max() - shares) <= tolerance).any():
        return True
    bounds = np.array([shares, ends[-1] - shares])
    indices = (ends - mass / 2).searchsorted(bounds) - 1
    is_even = np.abs(ends[indices] - bounds) <= mass[indices] / 2**_MIN_CANDIDATE_BITS - unit
    mirrored = np.concatenate([mass, mass[::-1]])
    heaviest = _select_heaviest(mass)
    min_mass = max(heaviest[0], 2 * _MIN_CANDIDATE_BITS * unit)
    level_shifts = [
        shift for ordered in (mass, mass[::-1]) for shift, _ in _find_last_levels(ordered)
    ]
    shifts = (0, *shares[is_even.any(axis=0)], *level_shifts)
    for labels, starts, stops, residual in _iter_run_matches(mirrored, shifts, min_mass):
        label_mass, lengths = mirrored[labels], stops - starts
        tolerance = compute_tolerance(label_mass, lengths * group_count, unit)
        if (is_near := (lengths > 1) & (residual <= tolerance)).any():
            bits = np.log2(label_mass[is_near] / (unit + 2 * residual[is_near]) / lengths[is_near])
            if label_count > MAX_UNORDERED_LABELS:
                best_bits = _select_significant(
                    bits, label_mass[is_near], heaviest.repeat(2), len(mirrored)
                )[0]
            else:
                best_bits = compute_significance(bits, label_count).max()
            if best_bits > required_bits:
                return True
    return (
        3 < label_count <= MAX_UNORDERED_LABELS
        and len(_find_pair_sums(np.sort(mass), unit, required_bits)[0]) > 0
    )


def propose_hierarchies(matrix: WeightMatrix, labels: Indices) -> Iterator[Hierarchy]:
    """Yield a hierarchy for each layout, simplest first. `labels` is in table order."""
    yield from (_find_nested_totals(matrix, order, {}) for order in (labels, labels[::-1]))
    for order in (labels, labels[::-1]):
        for subset in (order, np.delete(order, matrix.mass[order].argmax())):
            for hierarchy in _iter_level_totals(matrix, subset):
                yield _find_nested_totals(matrix, order, hierarchy)
    if 3 < len(labels) <= MAX_UNORDERED_LABELS:  # Among three labels, any parts form a run.
        ascending = labels[np.argsort(matrix.mass[labels], kind="stable")]
        yield _find_scattered_totals(matrix, labels)
        yield {  # a union that equals its earlier form plus one new member
            int(ascending[i]): CandidateSum(ascending[pair], bits)
            for i, pair, cost in zip(
                *_find_pair_sums(matrix.mass[ascending], matrix.unit, _MIN_CANDIDATE_BITS),
                strict=True,
            )
            if (bits := matrix.compute_evidence(matrix.cells[ascending[i]], ascending[pair]) - cost)
            > _MIN_CANDIDATE_BITS
        }


def find_roots(labels: Indices, hierarchy: Hierarchy) -> Indices:
    """Return the labels that are not part of any total."""
    return labels[~np.isin(labels, np.concatenate([[], *(x.parts for x in hierarchy.values())]))]


def _score_total_candidate(
    matrix: WeightMatrix, label: int, parts: Indices, cost: float | None = None
) -> CandidateSum:
    """Score `label` as the sum of `parts`. `cost` is the bits to select them, if not a run."""
    bits, hint = matrix.compute_evidence(matrix.cells[label], parts), matrix.hints[label]
    if len(parts) == 1:  # Of two labels that are equal, the name hint decides which is the total.
        return CandidateSum(parts, bits if hint >= matrix.hints[parts[0]] else -math.inf)
    if hint and bits > -math.inf:
        bits = max(bits, 0) + hint
    return CandidateSum(parts, bits - (1 + math.log2(len(parts)) if cost is None else cost))


def _find_nested_totals(matrix: WeightMatrix, order: Indices, hierarchy: Hierarchy) -> Hierarchy:
    """Add totals that follow their parts, finest first, and a grand total at any index."""
    for _ in range(2 * LEVEL_COUNTS[-1]):
        roots = find_roots(order, hierarchy)
        heaviest = int(roots[matrix.mass[roots].argmax()])
        if heaviest not in hierarchy and len(roots) > 2:
            # A heaviest label at either end is evidence, unless the labels are sorted by weight.
            steps = np.diff(matrix.mass[other_roots := roots[roots != heaviest]])
            is_informative = heaviest in order[[0, -1]] and steps.min() < 0 < steps.max()
            grand_total = _score_total_candidate(
                matrix, heaviest, other_roots, -math.log2(len(other_roots)) * is_informative
            )
            if grand_total.bits > -math.inf:
                return hierarchy | {heaviest: grand_total}
        if not (level := _find_adjacent_totals(matrix, roots, hierarchy)):
            break
        hierarchy = hierarchy | level
    return hierarchy


def _find_adjacent_totals(matrix: WeightMatrix, roots: Indices, hierarchy: Hierarchy) -> Hierarchy:
    """Return the best set of labels that each follow a run of their parts, with disjoint runs."""
    is_complete = (matrix.cells > 0)[roots].all(axis=0)
    is_compared = is_complete | (not is_complete.any())
    mass, group_count = (matrix.cells @ is_compared)[roots], is_compared.sum()
    _, starts, stops, residual = _match_runs(mass, min_mass=-1)
    is_near = residual <= group_count * compute_tolerance(
        mass / group_count, stops - starts, matrix.unit
    )
    is_near &= (starts < stops) & ~np.isin(roots, list(hierarchy))
    if is_near.sum() > 1 and is_level_share(mass.max() / mass.sum()):
        is_near[mass.argmax()] &= np.count_nonzero(mass == mass.max()) > 1  # Defer a grand total.
    stops = np.flatnonzero(is_near)
    # Long lists have many chance matches, so only the best are scored.
    if len(roots) > MAX_UNORDERED_LABELS:
        bits = np.log2(mass[stops] / (matrix.unit + 2 * residual[stops]) / (stops - starts[stops]))
        bits += matrix.hints[roots[stops]]
        _, best_matches = _select_significant(bits, mass[stops], _select_heaviest(mass), len(mass))
        stops = stops[sorted({*chain.from_iterable(best_matches)})]
    # Weighted interval scheduling: each entry has a score, its last total and the entry before.
    best: list[tuple[float, Hierarchy, int]] = [(0, {}, 0)]
    for stop, previous in zip(stops, stops.searchsorted(starts[stops]), strict=True):
        total = _score_total_candidate(
            matrix, label := int(roots[stop]), roots[starts[stop] : stop]
        )
        score = best[previous][0] + max(total.bits, 0) + len(total.parts) - _RUN_PENALTY
        is_better = total.bits > -math.inf and score > best[-1][0]
        best.append((score, {label: total}, previous) if is_better else best[-1])
    level, (_, last, previous) = dict[int, CandidateSum](), best[-1]
    while last:
        level |= last
        _, last, previous = best[previous]
    return level


def _iter_level_totals(matrix: WeightMatrix, order: Indices) -> Iterator[Hierarchy]:
    """Match equally heavy levels, such as all towns, then all regions, then all countries."""
    (ends, middles), last = _accumulate_mass(mass := matrix.mass[order]), len(order) - 1
    for shift in mass.sum() / LEVEL_COUNTS[::-1]:
        # Every label must match its run, so the last one alone rejects most shifts.
        start, stop = middles.searchsorted([begin := ends[last] - shift, begin + mass[last]])
        if stop and not (
            start < stop <= last
            and _score_total_candidate(matrix, int(order[last]), order[start:stop]).bits
            != -math.inf
        ):
            continue
        indices = np.flatnonzero(_match_runs(mass, shift)[2])
        hierarchy = _match_shifted_runs(matrix, order, shift, indices)
        if hierarchy and len(hierarchy) == len(indices):
            yield hierarchy


def propose_partial_levels(matrix: WeightMatrix, labels: Indices) -> Iterator[Hierarchy]:
    """Yield a level at either end, for tables in which some labels belong to no total."""
    for order in (labels, labels[::-1]):
        hierarchy = dict[int, CandidateSum]()
        for shift, indices in _find_last_levels(matrix.mass[order]):
            hierarchy |= _match_shifted_runs(matrix, order, shift, indices)
        yield hierarchy


def _match_shifted_runs(
    matrix: WeightMatrix, order: Indices, shift: float, indices: Indices
) -> Hierarchy:
    """Match the labels at `indices` with the runs `shift` before them, until one fails."""
    _, starts, stops, _ = _match_runs(matrix.mass[order], shift)
    is_invalid = (starts[indices] >= stops[indices]) | (stops[indices] > indices)
    indices = indices[: np.append(is_invalid, True).argmax()]
    labels, starts, stops = order[indices], starts[indices], stops[indices]
    # With equal weights every label has a match, and scoring each candidate is too slow.
    is_copy = (stops - starts == 1) & _match_copies(matrix, labels, order[starts])
    hierarchy = dict[int, CandidateSum]()
    for i, label in enumerate(labels.tolist()):
        parts = order[starts[i] : stops[i]]
        total = (
            CandidateSum(parts, 0) if is_copy[i] else _score_total_candidate(matrix, label, parts)
        )
        if total.bits == -math.inf:
            break
        hierarchy[label] = total
    return hierarchy


def _match_copies(matrix: WeightMatrix, labels: Indices, parts: Indices) -> Mask:
    """Return where `labels[i]` has the cells of `parts[i]` and no weaker hint: a 0-bit sum."""
    mass, hints = matrix.mass[labels], matrix.hints[labels]
    is_copy: Mask = (mass == matrix.mass[parts]) & (hints >= matrix.hints[parts])
    is_copy &= np.isfinite(mass)
    is_copy[is_copy] = (matrix.cells[labels[is_copy]] == matrix.cells[parts[is_copy]]).all(axis=1)
    return is_copy


def find_sums_by_regression(
    cells: Weights, labels: Indices, min_part_count: int = 1
) -> Iterator[tuple[int, Indices]]:
    """Yield each label that least squares finds to be a sum of lighter ones, with its parts."""
    labels = labels[cells.sum(axis=1)[labels].argsort(kind="stable")]
    # A matrix product wakes the BLAS threads, which then occupy the other cores for about 0.1 s.
    rows = cells[labels]
    gram = np.matvec(rows, rows) if rows.size <= 3 * MAX_UNORDERED_LABELS**2 else rows @ rows.T
    # Row i of the inverse Cholesky factor regresses label i on those before it.
    gram.flat[:: len(gram) + 1] += gram.diagonal() / 2**36 + 2.0**-900
    cholesky = np.linalg.cholesky(gram)
    # LAPACK pivots by rows, which in an upper triangle never meets a zero, whatever the scales.
    parts = np.linalg.inv((cholesky / cholesky.diagonal()).T).T < -0.5
    if not (has_parts := parts.sum(axis=1) >= min_part_count).any():
        return
    # A total's residual is much smaller than the variation of its parts.
    residual = np.linalg.norm(cholesky - np.vecmat(parts.astype(float), cholesky), axis=1)
    part_variation = (parts * cholesky.diagonal()).max(axis=1)
    for i in np.flatnonzero(has_parts & (residual * _MIN_EXPLAINED_RATIO < part_variation)):
        yield int(labels[i]), labels[parts[i]]


def _find_scattered_totals(matrix: WeightMatrix, labels: Indices) -> Hierarchy:
    """Find totals whose parts are in any order, which needs at least as many groups as labels."""
    hierarchy, cells = dict[int, CandidateSum](), matrix.cells
    if np.count_nonzero(~matrix.has_zero) >= len(labels):
        cells = cells[:, ~matrix.has_zero]
    while len(labels) <= cells.shape[1]:
        for label, parts in find_sums_by_regression(cells, labels):
            total = _score_total_candidate(
                matrix, label, parts, math.log2(math.comb(len(labels), len(parts)))
            )
            if total.bits >= 0:
                hierarchy[label], labels = total, labels[labels != label]
                break
        else:
            break
    return hierarchy
