"""Building join steps, which join, filter, multiply and aggregate factors."""

import math
from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from typing import Any

from relcomp.config import get_config
from relcomp.labels.domain import Domain
from relcomp.labels.subsets import LabelSubset
from relcomp.optimizer.cardinality import (
    MAX_CARDINALITY,
    Variable,
    choose_join_order,
    estimate_join_size,
    find_hub,
)
from relcomp.sql import join_hints
from relcomp.sql.code_tables import build_code_table
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.key_partitioning import KeyPartitioning, choose_key_partitioning, find_key_source
from relcomp.sql.label_tables import build_recoding_table
from relcomp.sql.steps import (
    INTEGER_WEIGHTS,
    Aggregate,
    Column,
    ConditionalStep,
    Contraction,
    JoinedColumn,
    JoinOperand,
    LogBounds,
    RangeJoin,
    Reduction,
    Step,
    StoredTable,
    Union,
)
from relcomp.sql.syntax import generate_column_names
from relcomp.sql.templates import SqlFragment, bind_fragment


def join_factors(
    factors: Sequence[Factor], keep: Iterable[Variable] | None = None, aggregate: Aggregate = "sum"
) -> Factor:
    """Return the product of `factors`, aggregated over the variables outside `keep`.

    The result has power 1 and no filters, and its columns are in the order of `keep`. If no factor
    has weights, the result is the projection of the natural join.
    """
    if keep is None:
        keep = dict.fromkeys(v for factor in factors for v in factor.scope)
    output_variables = tuple(keep)
    factors = factors or [UNIT_FACTOR]
    if len(factors) == 1 and factors[0] == Factor(factors[0].step, output_variables):
        return factors[0]
    hub = None
    if len(factors) > 2:
        sizes = [factor.size for factor in factors]
        hub = find_hub(sizes)
        factors = [factors[i] for i in choose_join_order(sizes, hub)]
    last_use = {v: i for i, factor in enumerate(factors) for v in factor.scope}
    last_use.update(dict.fromkeys(output_variables, len(factors)))
    max_tables, keep_order = get_config().max_join_tables, hub is not None
    group: list[Factor] = []
    for index, factor in enumerate(factors):
        if len(group) == max_tables:
            live_variables = {v: None for f in group for v in f.scope if last_use[v] >= index}
            group = [
                contract_factors(group, tuple(live_variables), aggregate, keep_order=keep_order)
            ]
        group.append(factor)
    return contract_factors(group, output_variables, aggregate, keep_order=keep_order)


def contract_factors(
    factors: Sequence[Factor], keep: Sequence[Variable], aggregate: Aggregate, *, keep_order: bool
) -> Factor:
    """Return `join_factors` as a single step that joins `factors` in the given order.

    `keep_order` prevents DuckDB from reordering the join.
    """
    variables = {variable for factor in factors for variable in factor.variables} - {None}
    aggregate = aggregate if len(keep) < len(variables) else None
    if aggregate == "sum":
        factors = _use_summand_steps(factors)
        if partitioning := choose_key_partitioning(factors, keep):
            return _sum_by_key_ranges(partitioning, keep)
    return _build_contraction(factors, keep, aggregate, keep_order=keep_order)


def _build_contraction(
    factors: Sequence[Factor],
    keep: Sequence[Variable],
    aggregate: Aggregate,
    *,
    keep_order: bool = False,
) -> Factor:
    fields = _build_join_fields(factors, keep, keep_order=keep_order)
    step = Contraction(
        name="marginal" if aggregate else "selection" if len(factors) == 1 else "product",
        weight=_compute_product_bounds(
            factors, math.log(fields["max_joined_rows"]) if aggregate else 0.0
        ),
        is_full=len(fields["inputs"]) == len(factors) and _is_full(factors, keep),
        aggregate=aggregate,
        **fields,
    )
    return Factor(step, tuple(keep))


def _use_summand_steps(factors: Sequence[Factor]) -> list[Factor]:
    """Return the cheapest factors whose product has the same sums as that of `factors`."""
    is_projection = not any(factor.weight for factor in factors)
    # The numerators of a sum, and all factors of a projection, may have repeated rows.
    summands = [
        factor._replace(step=factor.step.summand_step)
        if is_projection or (factor.weight and factor.power > 0)
        else factor
        for factor in factors
    ]
    lookups = [
        factor._replace(step=factor.step.support_step, power=0) if _is_lookup(factor) else factor
        for factor in summands
    ]
    return lookups if any(factor.weight for factor in lookups) else summands


def _is_lookup(factor: Factor) -> bool:
    """Return whether `factor` is a large conditional table given a unique key, so all 1s."""
    step = factor.step
    return (
        isinstance(step, ConditionalStep)
        and isinstance(step.support_step, StoredTable)
        and step.support_step.has_exact_cardinalities
        and step.row_count >= get_config().min_hinted_rows
        and any(step.columns[index].fanout <= 1 for index in step.given)
    )


def _sum_by_key_ranges(partitioning: KeyPartitioning, keep: Sequence[Variable]) -> Factor:
    """Return the sum over the key as the total of one partial sum for each statement."""
    key, keyed_factors, other_factors, statements = partitioning
    variables = tuple(dict.fromkeys(v for factor in keyed_factors for v in factor.scope))
    join = _build_contraction(keyed_factors, variables, None).step
    assert isinstance(join, Contraction)
    sources = [find_key_source(f.step, f.variables.index(key)) for f in keyed_factors]
    tables, key_indices = zip(*filter(None, sources), strict=True)
    partial_sums = []
    for ranges in statements:
        step = RangeJoin(
            name="ranges",
            columns=join.columns,
            weight=join.weight,
            row_count=join.row_count / len(statements),
            max_rows=join.max_rows,
            inputs=tables,
            processed_rows=join.processed_rows / len(statements),
            join=join,
            key_indices=key_indices,
            ranges=ranges,
        )
        factors = [Factor(step, variables), *other_factors]
        partial_sums.append(_build_contraction(factors, keep, "sum"))
    if len(partial_sums) == 1:
        return partial_sums[0]
    union = union_steps([factor.step for factor in partial_sums])
    # A code may now occur in each of the partial sums.
    columns = tuple(column._replace(fanout=union.max_rows) for column in union.columns)
    return _build_contraction([Factor(replace(union, columns=columns), tuple(keep))], keep, "sum")


def union_steps(steps: Sequence[Step]) -> Step:
    """Return the UNION ALL of `steps`, which must have the same columns."""
    first, *others = steps
    if not others:
        return first
    row_count = sum(step.row_count for step in steps)
    return Union(
        name="union",
        columns=first.columns,
        weight=first.weight,
        row_count=row_count,
        max_rows=sum(step.max_rows for step in steps),
        inputs=tuple(steps),
        processed_rows=row_count,
    )


def aggregate_join(
    name: str,
    factors: Sequence[Factor],
    values: Mapping[str, SqlFragment],
    by: Sequence[Variable] = (),
) -> Reduction:
    """Return a step that computes the aggregates `values` over the join, grouped by `by`.

    Without `by`, it has one row. A value refers to a joined table by `printer.get_input_alias`,
    and a subquery in it may interpolate the step of any of `factors`.
    """
    fields = _build_join_fields(factors, by, keep_order=False)
    aggregates = tuple(
        (column, bind_fragment(value, fields["inputs"])) for column, value in values.items()
    )
    return Reduction(name=name, weight=None, values=aggregates, **fields)


def _build_join_fields(
    factors: Sequence[Factor], keep: Sequence[Variable], *, keep_order: bool
) -> dict[str, Any]:
    """Return the constructor arguments of a `Join` of `factors` that outputs `keep`."""
    sizes = [factor.size for factor in factors]
    joined_size = estimate_join_size(sizes)
    output_size = joined_size.project(keep)
    inputs, operands, columns_by_variable = _link_operands(factors)
    # Reading a variable from its largest table avoids carrying it through the join.
    sources = tuple(
        max(columns_by_variable[v], key=lambda source: sizes[source[0]].row_count) for v in keep
    )
    source_columns = [inputs[table].columns[index] for table, index in sources]
    max_joined_rows = _bound_joined_rows(factors)
    max_rows = min(max_joined_rows, _count_cells(source_columns))
    columns = []
    origins = [column.origin or column.variable for column in source_columns]
    for v, column, origin, name in zip(
        keep, source_columns, origins, generate_column_names(origins), strict=True
    ):
        fanout = min(column.fanout, max_rows) if len(factors) == 1 else max_rows
        display_name = v if isinstance(v, str) else column.variable
        columns.append(
            Column(display_name, name, column.domain, output_size.cardinalities[v], fanout, origin)
        )
    return {
        "inputs": inputs,
        "operands": operands,
        "sources": sources,
        "columns": tuple(columns),
        "row_count": min(output_size.row_count, max_rows),
        "max_rows": max_rows,
        "max_joined_rows": max_joined_rows,
        "processed_rows": max(
            joined_size.row_count, *(factor.step.row_count for factor in factors)
        ),
        "hints": join_hints.choose_join_hints(factors, sizes, operands, keep_order=keep_order),
    }


def _link_operands(
    factors: Sequence[Factor],
) -> tuple[tuple[Step, ...], tuple[JoinOperand, ...], dict[Variable, list[JoinedColumn]]]:
    """Return the join's input steps, its operands, and the columns bound to each variable.

    The factors' steps are the first inputs. Recoding tables and code tables follow them.
    """
    inputs = [factor.step for factor in factors]
    operands = []
    columns_by_variable: dict[Variable, list[JoinedColumn]] = {}

    def get_domain(source: JoinedColumn) -> Domain:
        return inputs[source[0]].columns[source[1]].domain

    for input_index, factor in enumerate(factors):
        links = []
        for column_index, variable in enumerate(factor.variables):
            if variable is None:
                continue
            if occurrences := columns_by_variable.setdefault(variable, []):
                domain = factor.step.columns[column_index].domain
                source = next((s for s in occurrences if get_domain(s) is domain), None)
                if source is None:
                    operands.append(JoinOperand(len(inputs), ((0, occurrences[0]),)))
                    source = len(inputs), 1
                    inputs.append(build_recoding_table(get_domain(occurrences[0]), domain))
                links.append((column_index, source))
            occurrences.append((input_index, column_index))
        power = factor.power if factor.weight else 0
        filters, lookups = [], []
        for column_index, codes in factor.filters:
            if isinstance(codes, LabelSubset) and not codes.has_few_runs:
                lookups.append(JoinOperand(len(inputs), ((0, (input_index, column_index)),)))
                inputs.append(build_code_table(codes))
            else:
                filters.append((column_index, codes))
        operands += [JoinOperand(input_index, tuple(links), power, tuple(filters)), *lookups]
    return tuple(inputs), tuple(operands), columns_by_variable


def _compute_product_bounds(factors: Sequence[Factor], log_max_summands: float) -> LogBounds | None:
    """Return bounds on the weights of the product, or None if no factor has weights.

    `log_max_summands` is the logarithm of the maximum number of rows in one sum.
    """
    weights = [(factor.power, weight) for factor in factors if (weight := factor.weight)]
    if not weights:
        return None
    if weights[0][1] is INTEGER_WEIGHTS:
        return INTEGER_WEIGHTS
    intervals = [(w.low, w.high) if power > 0 else (-w.high, -w.low) for power, w in weights]
    # Partial products must stay in range as well, so opposite extremes do not cancel.
    low = sum(min(low, 0.0) for low, _ in intervals)
    high = sum(max(high, 0.0) for _, high in intervals) + log_max_summands
    exceeds_range = max(-low, high) > get_config().max_log_weight
    return LogBounds(low, high, exceeds_range or any(weight.logarithmic for _, weight in weights))


def _count_cells(columns: Iterable[Column]) -> float:
    return min(math.prod(float(column.domain.size) for column in columns), MAX_CARDINALITY)


def _bound_joined_rows(factors: Sequence[Factor]) -> float:
    bound = _bound_rows_in_order(factors)
    if bound <= get_config().min_hinted_rows:
        return bound
    # Lookups by key add no rows to a large table, but the bound reflects that only if it is first.
    return min(bound, _bound_rows_in_order(sorted(factors, key=lambda f: -f.step.max_rows)))


def _bound_rows_in_order(factors: Sequence[Factor]) -> float:
    """Return an upper bound on the joined rows, from each factor's maximum matches per row."""
    bound = 1.0
    seen: set[Variable] = set()
    for factor in factors:
        scope, columns = factor.scope, factor.step.columns
        limits = [factor.step.max_rows, _count_cells(c for v, c in scope.items() if v not in seen)]
        limits += [column.fanout for v, column in scope.items() if v in seen]
        limits += [columns[index].fanout * len(codes) for index, codes in factor.filters]
        bound = min(bound * max(min(limits), 1.0), MAX_CARDINALITY)
        seen.update(scope)
    return bound


def _is_full(factors: Sequence[Factor], keep: Sequence[Variable]) -> bool:
    """Return whether the result is guaranteed to have every combination of its labels."""
    if any(factor.filters for factor in factors):
        return False
    step = factors[0].step
    if (
        len(factors) == 1
        and len(keep) == 1
        and isinstance(step, StoredTable)
        and step.has_exact_cardinalities
    ):
        column = factors[0].scope[keep[0]]
        return column.cardinality == column.domain.size
    return all(factor.step.is_full for factor in factors)
