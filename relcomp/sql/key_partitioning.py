"""Choosing the ranges of a large key, by which a sum over that key is split.

DuckDB joins and groups through an array only if the key has under a million values. Beyond that, it
uses hash tables that miss the CPU cache, and spills them under a memory limit. If the largest table
is stored roughly in the key's order, each range reads only its own row groups, and its arrays are
small again. TPC-H's orders and line items are then joined in half the time.
"""

from collections.abc import Collection, Sequence
from itertools import batched
from typing import NamedTuple

from relcomp.config import get_config
from relcomp.labels.subsets import LabelSubset
from relcomp.optimizer.cardinality import Variable, estimate_join_size
from relcomp.sql.factors import Factor
from relcomp.sql.steps import ConditionalStep, Contraction, Query, Step, StoredTable

# Filtering a row by a range of its key costs this fraction of joining it.
_SCAN_COST = 0.05


class KeyPartitioning(NamedTuple):
    """The factors with the variable `key`, the other factors, and each statement's key ranges."""

    key: Variable
    keyed_factors: list[Factor]
    other_factors: list[Factor]
    statements: list[tuple[range, ...]]


def choose_key_partitioning(
    factors: Sequence[Factor], keep: Collection[Variable]
) -> KeyPartitioning | None:
    """Return how to split the sum of the product of `factors`, or None if that would not pay."""
    config = get_config()
    largest = max(factors, key=lambda factor: factor.step.row_count)
    table = largest.step.support_step
    if not isinstance(table, StoredTable):
        return None
    keys = (largest.variables[index] for index in table.clustered_columns)
    if (key := next((v for v in keys if v is not None and v not in keep), None)) is None:
        return None
    domain, width = largest.scope[key].domain, config.key_range_size
    parts = [part for factor in factors for part in _split_conditional(factor, key)]
    keyed_factors = [part for part in parts if key in part.scope]
    other_factors = [part for part in parts if key not in part.scope]
    # The keyed factors are joined without recoding tables.
    columns = {(v, c.domain) for factor in keyed_factors for v, c in factor.scope.items()}
    if len(keyed_factors) < 2 or len(dict(columns)) < len(columns):
        return None
    ranges = [range(start, start + width) for start in range(0, domain.size, width)]
    statements = list(batched(ranges, config.max_statement_key_ranges, strict=False))
    repeated_cost = 0.0
    for factor in keyed_factors:
        index = factor.variables.index(key)
        source = find_key_source(factor.step, index)
        if not source or index in dict(factor.filters):
            return None
        # Such a filter would join a table of codes.
        if any(
            isinstance(codes, LabelSubset) and not codes.has_few_runs for _, codes in factor.filters
        ):
            return None
        if source[1] not in source[0].clustered_columns:
            repeated_cost += len(ranges) * source[0].row_count * _SCAN_COST
    result_rows = estimate_join_size([f.size for f in factors]).estimate_distinct_rows(keep)
    statement_cost = result_rows + sum(_count_read_rows(f.step) for f in other_factors)
    if repeated_cost + (len(statements) - 1) * statement_cost > table.row_count:
        return None
    return KeyPartitioning(key, keyed_factors, other_factors, statements)


def find_key_source(step: Step, index: int) -> tuple[StoredTable, int] | None:
    """Return the table and its column from which a table or its marginal has the column `index`."""
    if isinstance(step, Contraction) and len(step.inputs) == 1:
        index = step.sources[index][1]
        if index in dict(step.operands[0].filters):
            return None
        step = step.inputs[0]
    return (step, index) if isinstance(step, StoredTable) else None


def _split_conditional(factor: Factor, key: Variable) -> list[Factor]:
    """Return a conditional table over `key` as its table and its divisor, or else `factor`."""
    step = factor.step
    if not (isinstance(step, ConditionalStep) and key in factor.variables):
        return [factor]
    table, marginal = step.inputs
    filters = dict(factor.filters)
    divisor = Factor(
        marginal,
        tuple(factor.variables[index] for index in step.given),
        -factor.power,
        tuple((i, filters[index]) for i, index in enumerate(step.given) if index in filters),
    )
    return [factor._replace(step=table), divisor]


def _count_read_rows(step: Step) -> float:
    return step.processed_rows if isinstance(step, Query) else step.row_count
