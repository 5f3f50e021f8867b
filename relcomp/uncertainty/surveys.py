"""Applying a design to records, which gives their replicate scheme and replicate weights."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.arrays import FloatArray, Grouping, IntArray, Mask, factorize_rows, sum_by_cell
from relcomp.engine.blas_threads import limit_blas_threads
from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.labels.domain import iter_blocks
from relcomp.labels.encoding import EncodedColumn
from relcomp.uncertainty import resampling
from relcomp.uncertainty.design_spec import DEFAULT_REPLICATE_COUNT, MAX_EXACT_CLUSTERS, DesignSpec
from relcomp.uncertainty.replicate_weights import (
    DenseReplicateWeights,
    ReplicateWeights,
    ResampledWeights,
    SampleRecords,
    sum_column_by_cell,
)
from relcomp.uncertainty.schemes import ReplicateScheme, SurveyIdentity

# The variance coefficient of each method, as a function of the number of replicates.
DEFAULT_SCALES: dict[str, Callable[[int], float]] = {
    "sdr": lambda count: 4 / count,
    "jackknife": lambda count: (count - 1) / count,
    "brr": lambda count: 1 / count,
    "bootstrap": lambda count: 1 / (count - 1),
}
# The mean total of the replicates must be within this factor of the main weights' total.
MAX_TOTAL_RATIO = 1.9
MAX_SUMMED_VALUES = 4_000_000
RANK_BLOCK_RECORDS = 4_096
# The square of the tolerance that R's survey uses for the rank, since it applies to a Gram matrix.
RANK_TOLERANCE = 1e-10


@dataclass(frozen=True, eq=False, repr=False)
class Survey:
    """The weights of records. `replicates` has stored columns, or a `Resampling` of `clusters`.

    The arrays may share memory with the source.
    """

    scheme: ReplicateScheme
    weights: FloatArray
    clusters: IntArray | None
    replicates: Sequence[FloatArray] | resampling.Resampling

    def compute_replicate(self, index: int) -> FloatArray:
        """Return each record's weight in the replicate `index`."""
        if not isinstance(plan := self.replicates, resampling.Resampling):
            return plan[index]
        multipliers = plan.resampler.compute_multipliers(index)
        return self.weights * multipliers.take(plan.units)[self.clusters]

    def find_weighted_records(self) -> Mask:
        """Return which records have a weight in the full sample or in any replicate."""
        is_weighted = self.weights != 0
        if not isinstance(self.replicates, resampling.Resampling):
            records = np.flatnonzero(~is_weighted)
            for column in self.replicates:
                is_weighted[records] |= column.take(records) != 0
        return is_weighted

    def build_table_weights(self, columns: Mapping[str, EncodedColumn]) -> ReplicateWeights:
        """Sum the weights by the distinct rows of `columns`, into arrays that share no memory."""
        is_weighted = self.find_weighted_records()
        records = slice(None) if is_weighted.all() else np.flatnonzero(is_weighted)
        weights = self.weights[records].copy()
        codes = [column.codes[records] for column in columns.values()]
        sizes = [column.domain.size for column in columns.values()]
        rows = _group_records(codes, sizes, len(weights))
        representatives = rows.find_representatives()
        clusters = None if self.clusters is None else self.clusters[records]
        checksums = {v: _compute_checksum(column.codes) for v, column in columns.items()}
        identity = replace(self.scheme.identity, variable_checksums=checksums)
        common: dict[str, Any] = {
            "scheme": replace(self.scheme, identity=identity),
            "codes": tuple(column.take(representatives) for column in codes),
            "main_weights": sum_by_cell(rows.group_ids, weights, rows.group_count),
            "records": SampleRecords(rows.group_ids, weights, clusters),
        }
        if isinstance(plan := self.replicates, resampling.Resampling):
            return ResampledWeights(**common, resampler=plan.resampler, units=plan.units)
        cells = rows.group_ids.astype(np.int32)
        sums = np.empty((len(plan), rows.group_count))
        is_identity = np.array_equal(rows.group_ids, np.arange(len(weights)))

        def sum_replicate(index: int) -> None:
            column = plan[index][records]
            sums[index] = (
                column if is_identity else sum_column_by_cell(cells, column, rows.group_count)
            )

        map_in_threads(sum_replicate, range(len(plan)), len(weights))
        return DenseReplicateWeights(**common, weights=sums)


def _group_records(codes: Sequence[IntArray], sizes: Sequence[int], record_count: int) -> Grouping:
    """Group the equal records. If one column has no repeated code, none need be hashed."""
    for column, size in zip(codes, sizes, strict=True):
        if size >= record_count and np.bincount(column).max() == 1:
            return Grouping(np.arange(record_count), record_count)
    return factorize_rows(codes, record_count, sizes, by_first_row=False)


def build_survey(
    design: DesignSpec,
    weights: FloatArray,
    labels: Mapping[str, EncodedColumn],
    numbers: Mapping[str, FloatArray],
) -> Survey:
    """Apply `design` to records. `labels` and `numbers` have its columns, by name."""
    is_constant = weights.min() == weights.max()
    identity = SurveyIdentity(
        design.survey,
        design.token,
        weight_checksum=None if is_constant else _compute_checksum(weights),
    )
    if design.replicates:
        return _build_given_survey(
            design, identity, weights, [*map(numbers.__getitem__, design.replicates)]
        )
    return _build_resampled_survey(design, identity, weights, labels, numbers)


def _build_given_survey(
    design: DesignSpec, identity: SurveyIdentity, weights: FloatArray, columns: list[FloatArray]
) -> Survey:
    count, total = len(columns), float(weights.sum())
    # A few columns usually settle it, but their totals can vary widely if there are few clusters.
    for summed_columns in (columns[: max(MAX_SUMMED_VALUES // len(weights), 2)], columns):
        mean_total = float(np.mean(map_in_threads(np.sum, summed_columns, len(weights))))
        if total / MAX_TOTAL_RATIO <= mean_total <= total * MAX_TOTAL_RATIO:
            break
    else:
        raise InputError(
            f"The `replicates` sum to {mean_total:,.6g} on average, but the main weights sum to "
            f"{total:,.6g}.",
            t"Pass the column of their full-sample weights as {Option('weight')}.",
            "If they are multipliers, multiply them by that column first.",
        )
    if identity.weight_checksum is None:
        identity = replace(identity, weight_checksum=_compute_checksum(columns[0]))
    coefficients = np.array(design.scale or [DEFAULT_SCALES[design.method](count)] * count)
    scheme = ReplicateScheme(
        coefficients, max(_compute_rank(columns) - 1, 1), identity, design.method == "jackknife"
    )
    return Survey(scheme, weights, None, columns)


@limit_blas_threads()
def _compute_rank(columns: Sequence[FloatArray]) -> int:
    """Return the rank of the matrix of `columns`, from as few evenly spaced records as needed."""
    stride = -(-len(columns[0]) // RANK_BLOCK_RECORDS)
    sample = np.array([column[::stride] for column in columns])
    # The Gram matrix is formed on the shorter axis, which is the records' for a small sample.
    gram = sample.T @ sample if stride == 1 and len(sample) > sample.shape[1] else sample @ sample.T
    rank = np.linalg.matrix_rank(gram, rtol=RANK_TOLERANCE, hermitian=True)
    if rank < len(columns) and stride > 1:
        for records in iter_blocks(len(columns[0]), RANK_BLOCK_RECORDS):
            block = np.array([column[records] for column in columns])
            gram += block @ block.T
        rank = np.linalg.matrix_rank(gram, rtol=RANK_TOLERANCE, hermitian=True)
    return int(rank)


def _build_resampled_survey(
    design: DesignSpec,
    identity: SurveyIdentity,
    weights: FloatArray,
    labels: Mapping[str, EncodedColumn],
    numbers: Mapping[str, FloatArray],
) -> Survey:
    for name, (domain, codes) in labels.items():
        if missing_count := np.count_nonzero(codes >= domain.non_missing_count):
            raise InputError(
                f"The design's column {name!r} has no value in {missing_count:,} of the records.",
                "Every record needs its stratum and its cluster. Fill them in.",
            )
    record_count = len(weights)
    stratum_column = None if design.strata is None else labels[design.strata]
    strata = _rank_codes(stratum_column.codes if stratum_column else np.zeros(record_count, int))
    units = np.arange(record_count) if design.cluster is None else labels[design.cluster].codes
    clusters = _rank_codes(strata.group_ids * (int(units.max()) + 1) + units)
    representatives = clusters.find_representatives()
    cluster_strata = strata.group_ids[representatives]

    def format_stratum(stratum: int) -> str:
        if stratum_column is None:
            return "the sample"
        code = stratum_column.codes[np.argmax(strata.group_ids == stratum)]
        return f"stratum {stratum_column.domain.get_label(int(code))!r}"

    sizes = np.bincount(cluster_strata)
    factors = np.ones(len(sizes))
    if (size_column := design.population_size) is not None:
        factors -= _compute_sampling_fractions(
            size_column, numbers[size_column], strata, sizes, format_stratum
        )
    _apply_single_cluster_rule(design, sizes, factors, format_stratum)

    seed, count = design.seed or 0, design.replicate_count or DEFAULT_REPLICATE_COUNT
    if design.method == "bootstrap":
        plan = resampling.build_bootstrap(cluster_strata, factors, count, seed)
    elif sizes[factors > 0].sum() > (design.replicate_count or MAX_EXACT_CLUSTERS):
        plan = resampling.build_grouped_jackknife(cluster_strata, factors, count, seed)
    else:
        plan = resampling.build_jackknife(cluster_strata, factors)
    is_weighted = sum_by_cell(clusters.group_ids, weights, clusters.group_count) > 0
    is_weighted &= factors[cluster_strata] > 0
    degrees = is_weighted.sum() - np.count_nonzero(np.bincount(cluster_strata[is_weighted]))
    layout_checksum = _compute_checksum(
        *vars(plan.resampler).values(),
        plan.units,
        *(_join_labels(column, representatives) for column in labels.values() if design.cluster),
    )
    if identity.weight_checksum is None and design.cluster:
        checksum = _compute_checksum(clusters.group_ids) ^ layout_checksum
        identity = replace(identity, weight_checksum=checksum)
    scheme = ReplicateScheme(
        plan.coefficients,
        max(min(int(degrees), plan.max_degrees_of_freedom), 1),
        replace(identity, layout_checksum=layout_checksum, is_positional=design.cluster is None),
        design.method == "jackknife",
    )
    return Survey(scheme, weights, clusters.group_ids, plan)


def _rank_codes(codes: IntArray) -> Grouping:
    """Group equal `codes`, with group IDs in their order, whatever the order of the records."""
    distinct, ranks = np.unique(codes, return_inverse=True)
    return Grouping(ranks, len(distinct))


def _compute_sampling_fractions(
    name: str,
    values: FloatArray,
    strata: Grouping,
    sizes: IntArray,
    format_stratum: Callable[[int], str],
) -> FloatArray:
    """Return each stratum's sampling fraction, from the column `name` of population sizes."""
    by_stratum = values[strata.find_representatives()]
    for record in np.flatnonzero(values != by_stratum[strata.group_ids])[:1]:
        stratum = strata.group_ids[record]
        raise InputError(
            f"The population size {name!r} is both {values[record]:g} and "
            f"{by_stratum[stratum]:g} in {format_stratum(stratum)}.",
            t"It must be constant within each of the {Option('strata')}.",
        )
    if by_stratum.min() >= 0 and by_stratum.max() <= 1:
        return by_stratum
    for stratum in np.flatnonzero(by_stratum < sizes)[:1].tolist():
        raise InputError(
            f"The population size {name!r} is {by_stratum[stratum]:g} in "
            f"{format_stratum(stratum)}, which has {sizes[stratum]:,} sampled clusters.",
            t"It counts the population's clusters, or its records if there is no "
            t"{Option('cluster')}.",
        )
    return sizes / by_stratum


def _apply_single_cluster_rule(
    design: DesignSpec, sizes: IntArray, factors: FloatArray, format_stratum: Callable[[int], str]
) -> None:
    """Update the strata's variance `factors` in place, so that single clusters have none."""
    singles = np.flatnonzero((sizes == 1) & (factors > 0))
    factors[singles] = 0
    if not factors.any():
        raise InputError(
            "The design gives no sampling variance: every stratum has only one cluster, or its "
            "whole population.",
            t"Check {Option('strata')} and {Option('cluster')}. A census needs no design.",
        )
    if len(singles) and design.single_cluster == "error":
        others = f", and so in {len(singles) - 1:,} more" if len(singles) > 1 else ""
        raise InputError(
            f"There is only one cluster in {format_stratum(int(singles[0]))}{others}, so its "
            "variance cannot be estimated.",
            "If the records are a subpopulation, load them all and select it with `given`.",
            t"Otherwise merge similar strata, or pass {Option('single_cluster', repr('average'))} "
            t"to assume the mean variance of the others, or "
            t"{Option('single_cluster', repr('certainty'))} if it was certain to be sampled.",
        )
    if design.single_cluster == "average":
        factors *= len(sizes) / (len(sizes) - len(singles))


def _join_labels(column: EncodedColumn, records: IntArray) -> NDArray[np.uint8]:
    """Return the bytes of the labels of `records`, which do not depend on the column's dtype."""
    strings = column.domain.canonical_strings.take(column.codes[records])
    joined = pc.binary_join(
        pa.ListArray.from_arrays([0, len(strings)], strings), pa.scalar("\0", strings.type)
    )
    return np.frombuffer(joined[0].as_buffer(), np.uint8)


def _compute_checksum(*arrays: NDArray[Any]) -> int:
    checksum = 0
    for array in arrays:
        checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
    return checksum
