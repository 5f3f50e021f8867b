"""Construction of a junction tree's clusters, in which SQL joins each cluster's tables once.

`build_potentials` and `build_cluster_arrays` start from tables in memory. They join many clusters
in one statement, and leave unmatched rows in with weight 0. `cluster_support` starts from tables
in the database, and finds the exact support.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays.cluster_arrays import CellIndex, ClusterArrays
from relcomp.arrays.factor_arrays import FactorArrays
from relcomp.arrays.factored_potentials import to_potential
from relcomp.arrays.grid_potentials import GridPotential
from relcomp.arrays.kernels import is_dense
from relcomp.arrays.potentials import Axis, Potential, RowPotential
from relcomp.arrays.row_matching import CodeColumns, fetch_natural_joins, rank_shared_cells
from relcomp.config.costs import Costs
from relcomp.engine.engine import Engine
from relcomp.optimizer.cardinality import TableSize, Variable, choose_join_order, estimate_join_size
from relcomp.optimizer.junction_tree import JunctionTree


class PotentialTree(NamedTuple):
    """The clusters and the root of `tree`, by node. Their product is that of the tables.

    `axes[node]` numbers the cells of the separator between `node` and its parent, at both ends.
    """

    tree: JunctionTree
    potentials: dict[int, Potential]
    axes: dict[int, Axis]


def estimate_row_bytes(tree: JunctionTree, node: int) -> int:
    """Return the bytes per row of `build_cluster_arrays`, including working copies of a weight."""
    return 4 * (len(tree.get_variables(node)) + len(tree.children[node])) + 32


def find_covering_table(tree: JunctionTree, node: int) -> int | None:
    """Return a table of `node` that has all its variables, so that it needs no join, or None."""
    variable_count = len(tree.get_variables(node))
    tables = (i for i in tree.children[node] if i < len(tree.tables))
    return next((i for i in tables if len(tree.tables[i].cardinalities) == variable_count), None)


def build_cluster_arrays(
    engine: Engine,
    tree: JunctionTree,
    tables: Sequence[FactorArrays],
    sizes: Mapping[Variable, int],
) -> ClusterArrays:
    """Return the clusters of `tables`, with codes and linear weights. Some weights may be 0.

    `sizes` has each variable's label count. The root of `tree` must have no variables.

    Raises:
        TooLargeError: The rows exceed the memory budget of the engine's cache.
    """
    table_potentials = [to_potential(table, sizes) for table in tables]
    _, potentials, axes = build_potentials(engine, tree, table_potentials, sizes)
    clusters = ClusterArrays(tree, {}, {})
    for node, potential in potentials.items():
        rows = potential.to_rows()
        clusters.rows[node] = FactorArrays(dict(rows.index.codes), rows.weights)
        edges = {child: rows.index[axes[child]] for child in tree.children[node] if child in axes}
        if node != tree.root:
            edges[tree.parents[node]] = rows.index[axes[node]]
        clusters.edges[node] = edges
    return clusters


def build_potentials(
    engine: Engine,
    tree: JunctionTree,
    tables: Sequence[RowPotential],
    sizes: Mapping[Variable, int],
    grid_nodes: Collection[int] = (),
) -> PotentialTree:
    """Return the clusters of `build_cluster_arrays` as potentials. `grid_nodes` need no join."""
    potentials = _join_clusters(engine, tree, tables, sizes, grid_nodes)
    # Equal separators get equal axes, as does the divisor of a conditional table.
    ranks = {variable: rank for rank, variable in enumerate(sizes)}
    axes = {}
    for node, potential in potentials.items():
        factors = []
        for child in tree.children[node]:
            if (child_potential := potentials.get(child) or tables[child]) is potential:
                continue
            variables = tuple(sorted(tree.sizes[child].cardinalities, key=ranks.__getitem__))
            axis = _index_separator(engine, potential, child_potential, variables, child)
            if child in potentials:
                axes[child] = axis
            else:
                factors.append((axis, child_potential.sum_by_axis(axis)))
        potentials[node] = potential.multiply_factors(factors)
    return PotentialTree(tree, potentials, axes)


def _index_separator(
    engine: Engine, parent: Potential, child: Potential, variables: tuple[Variable, ...], node: int
) -> Axis:
    """Return an axis for the separator `variables` above `node`, and store it at both ends."""
    indices = [end.index for end in (parent, child) if isinstance(end, RowPotential)]
    if len(indices) < 2 or is_dense(
        (indices[0].sizes[variable] for variable in variables), parent.row_count + child.row_count
    ):
        for index in indices:
            index.store_axis(variables)
        return variables
    *sides, cell_count = rank_shared_cells(engine, indices[0].codes, indices[1].codes, variables)
    for index, cells in zip(indices, sides, strict=True):
        index[node] = CellIndex(cells, cell_count)
    return node


def _join_clusters(
    engine: Engine,
    tree: JunctionTree,
    tables: Sequence[RowPotential],
    sizes: Mapping[Variable, int],
    grid_nodes: Collection[int],
) -> dict[int, Potential]:
    """Return a superset of each cluster's support. Most trees need a single statement."""
    node_rows: dict[int, Potential] = dict(enumerate(tables))
    node_rows[tree.root] = to_potential(FactorArrays({}, np.ones(1)), sizes)
    for node in tree.clusters:
        if node in grid_nodes:
            node_rows[node] = GridPotential({v: sizes[v] for v in tree.get_variables(node)})
        elif (table_index := find_covering_table(tree, node)) is not None:
            node_rows[node] = tables[table_index]
    memory_budget, costs = engine.cache.memory_budget, engine.backend.costs
    while pending := [node for node in tree.clusters if node not in node_rows]:
        joins = {
            node: inputs
            for node in pending
            if (inputs := _select_join_inputs(tree, node, node_rows, sizes, costs))
        }
        # A large join gains nothing from batching, and alone its rows need no sorting.
        small_nodes = [node for node in joins if tree.clusters[node].joined_rows <= costs.find_rows]
        joins = {node: joins[node] for node in small_nodes or [min(joins)]}
        row_bytes = max(estimate_row_bytes(tree, node) for node in joins)
        max_rows = int(max(memory_budget, 0) / row_bytes)
        results = fetch_natural_joins(engine, list(joins.values()), sizes, max_rows)
        for node, codes in zip(joins, results, strict=True):
            weights = np.ones(max(map(len, codes.values())))
            node_rows[node] = to_potential(FactorArrays(codes, weights), sizes)
            memory_budget -= len(weights) * estimate_row_bytes(tree, node)
    return {node: node_rows[node] for node in (*tree.clusters, tree.root)}


def _select_join_inputs(
    tree: JunctionTree,
    node: int,
    node_rows: Mapping[int, Potential],
    sizes: Mapping[Variable, int],
    costs: Costs,
) -> list[CodeColumns] | None:
    """Return the relations to join for `node`, or None if its children should be joined first.

    A variable that no available relation has takes all its labels, unless that adds many rows.
    """
    children = tree.children[node]
    inputs = {
        i: rows.index.codes
        for i in children
        if isinstance(rows := node_rows.get(i), RowPotential) and _is_selective(rows, tree.sizes[i])
    }
    input_sizes = [tree.sizes[i] for i in inputs]
    relations: list[CodeColumns] = [
        {v: codes[v] for v in tree.sizes[i].cardinalities} for i, codes in inputs.items()
    ]
    if missing := [v for v in tree.get_variables(node) if not any(v in r for r in relations)]:
        input_sizes += [TableSize(sizes[v], {v: sizes[v]}) for v in missing]
        max_rows = tree.clusters[node].joined_rows + costs.statement
        has_pending_child = any(child not in node_rows for child in children)
        if has_pending_child and estimate_join_size(input_sizes).row_count > max_rows:
            return None
        relations += [{v: np.arange(sizes[v])} for v in missing]
    selected, joined = [], TableSize(1.0, {})
    widest = max(range(len(input_sizes)), key=lambda i: len(input_sizes[i].cardinalities))
    for i in choose_join_order(input_sizes, widest):
        extended = joined.join(input_sizes[i])
        # A relation that only filters is optional, as the rows that it would remove get weight 0.
        adds_variable = len(extended.cardinalities) > len(joined.cardinalities)
        if adds_variable or joined.row_count - extended.row_count > costs.step:
            selected.append(relations[i])
            joined = extended
    return selected


def _is_selective(rows: RowPotential, separator: TableSize) -> bool:
    """Return whether `rows` probably lack some configuration of `separator`."""
    cardinalities = separator.cardinalities
    return bool(cardinalities) and rows.row_count <= math.prod(cardinalities.values())
