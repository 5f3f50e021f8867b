"""The exact support of a junction tree's clusters, with log weights, for a fit.

A cluster that lies within one table takes that table's rows, and a dense one takes all its cells.
If its other tables are dense too, each row indexes them directly. SQL joins every other cluster.

`cluster_joins` is about four times faster on many small clusters that need a join, and this module
three to ten times faster on large tables with sparse keys.
"""

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from relcomp.arrays.cluster_arrays import CellIndex, ClusterArrays
from relcomp.arrays.factor_arrays import FactorArrays, fetch_factor_arrays
from relcomp.arrays.kernels import find_rows_by_cell, is_dense, ravel_codes
from relcomp.arrays.row_factorization import factorize_rows
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_factor_from_arrays, build_index_column
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import Variable, estimate_join_size
from relcomp.optimizer.junction_tree import JunctionTree
from relcomp.sql.domain_alignment import choose_domains
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, get_weight_bounds, set_unit_weights

# The memory of a fetched row: for each of its cell indices, and for its weight and working copies.
CELL_INDEX_BYTES, ROW_WEIGHT_BYTES = 12, 64

# Rows with log weights, and the domain of each of their columns.
type CodedRows = tuple[FactorArrays, Mapping[Variable, Domain]]


def fetch_cluster_arrays(
    engine: Engine, tree: JunctionTree, tables: Sequence[Factor], id_variables: Sequence[Variable]
) -> ClusterArrays | None:
    """Return the exact support of each cluster, with finite log weights and no codes.

    Each leading table has one of `id_variables`, which numbers its rows and is not part of `tree`.
    Such a table gets an edge from its cluster. The result is None if the product is empty, or if
    the rows exceed the memory budget of the engine's cache.
    """
    children = {node: tree.children[node] for node in (*tree.clusters, tree.root)}
    row_bytes = {n: ROW_WEIGHT_BYTES + CELL_INDEX_BYTES * (len(c) + 1) for n, c in children.items()}
    row_estimates = {
        node: estimate_join_size([tree.sizes[i] for i in inputs]).row_count
        for node, inputs in children.items()
    }
    memory_budget = engine.cache.memory_budget
    if memory_budget < sum(row_estimates[node] * row_bytes[node] for node in children):
        return None
    node_tables, node_ids = dict(enumerate(tables)), dict(enumerate(id_variables))
    clusters = ClusterArrays(tree, {}, {})
    for node, inputs in children.items():
        input_ids = {child: node_ids[child] for child in inputs if child in node_ids}
        separator = list(tree.sizes[node].cardinalities) if node < tree.root else []
        factors = [node_tables[child] for child in inputs]
        # The estimate may be too low, so a join stops just beyond the memory budget.
        max_rows = int(memory_budget / row_bytes[node]) + 1
        (codes, log_weights), domains = _try_index_rows(
            engine, factors, {*input_ids.values()}, row_estimates[node], max_rows
        ) or _fetch_joined_rows(engine, factors, [*input_ids.values(), *separator], max_rows)
        memory_budget -= len(log_weights) * row_bytes[node]
        if memory_budget < 0 or not len(log_weights):
            return None
        clusters.rows[node] = FactorArrays({}, log_weights)
        clusters.edges[node] = {
            child: CellIndex(codes[v].astype(np.intp, copy=False), domains[v].size)
            for child, v in input_ids.items()
        }
        if node < tree.root:
            cells = factorize_rows(
                [codes[v] for v in separator],
                len(log_weights),
                [domains[v].size for v in separator],
                by_first_row=False,
            )
            clusters.edges[node][tree.parents[node]] = CellIndex(*cells)
            indices, node_ids[node] = cells.find_representatives(), object()
            columns = {v: (domains[v], codes[v].take(indices)) for v in separator}
            columns[node_ids[node]] = build_index_column(cells.group_count)
            node_tables[node] = build_factor_from_arrays(engine, "cells", columns)
    clusters.drop_dangling_rows()
    return clusters


def _fetch_joined_rows(
    engine: Engine, factors: Sequence[Factor], variables: Sequence[Variable], max_rows: int
) -> CodedRows:
    """Return the columns `variables` of at most `max_rows` rows of the join of `factors`."""
    table = join_factors(factors, variables, aggregate=None)
    table = table if table.weight else set_unit_weights(table)
    limit = t" LIMIT {max_rows}" if table.step.max_rows > max_rows else t""
    query = build_query("rows", t"SELECT * FROM {table.step}{limit}")
    rows, weight = engine.fetch_rows(query, is_numeric=True), get_weight_bounds(table)
    weights, scope = rows[weight.column].to_numpy(), table.scope
    codes = {variable: rows[column.sql_name].to_numpy() for variable, column in scope.items()}
    log_weights = weights if weight.logarithmic else np.log(weights)
    return FactorArrays(codes, log_weights), {v: column.domain for v, column in scope.items()}


def _try_index_rows(
    engine: Engine,
    factors: Sequence[Factor],
    id_variables: Collection[Variable],
    row_estimate: float,
    max_rows: int,
) -> CodedRows | None:
    """Return the rows of the product of `factors`, or None if that needs a join."""
    keys = [[v for v in factor.scope if v not in id_variables] for factor in factors]
    variables = list(dict.fromkeys(v for key in keys for v in key))
    covering_index = min(
        (index for index, key in enumerate(keys) if len(key) == len(variables)),
        key=lambda index: factors[index].step.max_rows,
        default=None,
    )
    covering = [] if covering_index is None else [factors[covering_index]]
    others = [(factors[i], key) for i, key in enumerate(keys) if i != covering_index]
    domains = choose_domains([*covering, *factors], {})
    shape = [domains[variable].size for variable in variables]
    row_count = covering[0].step.max_rows if covering else math.prod(shape)
    if not (
        row_count < max_rows
        and (covering or is_dense(shape, row_estimate))
        and all(_has_local_arrays(factor, domains) for factor in factors)
        and all(
            is_dense((domains[v].size for v in key), row_count + factor.step.row_count)
            for factor, key in others
        )
    ):
        return None
    if covering:
        rows = _fetch_log_rows(engine, covering[0], domains)
    else:
        grid = np.unravel_index(np.arange(int(row_count)), shape) if shape else ()
        rows = FactorArrays(dict(zip(variables, grid, strict=True)), np.zeros(int(row_count)))
    for factor, key in others:
        table, sizes = _fetch_log_rows(engine, factor, domains), [domains[v].size for v in key]
        table_cells, cells = (
            ravel_codes([side.codes[v] for v in key], sizes, len(side.weights))
            for side in (table, rows)
        )
        if (indices := find_rows_by_cell(table_cells, cells, math.prod(sizes))).min(initial=0) < 0:
            rows, indices = rows.filter_rows(indices >= 0), indices[indices >= 0]
        if factor.weight:
            rows = rows._replace(weights=rows.weights + table.weights.take(indices))
        for variable in table.codes.keys() - key:
            rows.codes[variable] = table.codes[variable].astype(np.intp).take(indices)
    return rows, domains


def _has_local_arrays(factor: Factor, domains: Mapping[Variable, Domain]) -> bool:
    """Return whether `factor` has linear weights, and recoding it to `domains` needs no SQL."""
    return not (factor.step.weight and factor.step.weight.logarithmic) and all(
        domain.has_local_labels and not domain.is_in_database
        for variable, column in factor.scope.items()
        if column.domain is not domains[variable]
        for domain in (column.domain, domains[variable])
    )


def _fetch_log_rows(
    engine: Engine, factor: Factor, domains: Mapping[Variable, Domain]
) -> FactorArrays:
    """Return the rows of `factor` whose labels are in `domains`, with log weights."""
    rows = fetch_factor_arrays(engine, factor, domains)
    rows = rows if rows.weights.all() else rows.filter_rows(rows.weights > 0)
    return rows._replace(weights=np.log(rows.weights))
