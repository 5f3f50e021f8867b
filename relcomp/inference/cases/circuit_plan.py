"""The plan of an arithmetic circuit: its factors, its junction tree, and which clusters are dense.

The plan reads only sizes and the pattern of missing values, so it fetches no table.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import is_dense
from relcomp.arrays.cluster_joins import estimate_row_bytes
from relcomp.config import get_config
from relcomp.inference.cases.batch_elimination import TYPICAL_CASES_PER_CLASS
from relcomp.inference.cases.case_batch import estimate_correlated_join
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.case_feasibility import may_have_zeros
from relcomp.inference.cases.case_query import CaseQuery
from relcomp.labels.domain import Domain
from relcomp.optimizer.annealing import anneal_tree
from relcomp.optimizer.cardinality import TableSize, Variable
from relcomp.optimizer.elimination_order import plan_elimination
from relcomp.optimizer.junction_tree import JunctionTree
from relcomp.optimizer.scope_index import find_components
from relcomp.sql.domain_alignment import choose_domains
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.join_hints import MAX_INT32

# Fixed costs, in statements: of SQL per factor, and of joining the sparse clusters.
STATEMENTS_PER_TABLE, SPARSE_SETUP_STATEMENTS = 8, 20
# Annealing improves a tree faster than greedy passes do, so they get this share of their budget.
GREEDY_SEARCH_SHARE = 0.01
# Writing and reading one cell of a message costs as much as this many products.
MESSAGE_CELL_PRODUCTS = 3
# Partitions by observed label leave at least this fraction of a dense cluster's work.
MIN_SPLIT_FRACTION = 0.15
# Listing the positive cells of a dense result costs as much as this many products.
RESULT_PASSES = 4
# The bytes that a circuit holds for each row of a sparse cluster, and each cell of a dense one.
SPARSE_ROW_BYTES, DENSE_CELL_BYTES = 64, 32


class CircuitTable(NamedTuple):
    """A factor, without `keys`: the variables that each case's evidence indexes out of it.

    If `is_constraint`, it does not affect the result unless it is 0, so only its support matters.
    """

    factor: Factor
    keys: Sequence[Variable]
    is_constraint: bool

    @property
    def variables(self) -> list[Variable]:
        return [variable for variable in self.factor.scope if variable not in self.keys]


class CircuitPlan(NamedTuple):
    """A `tree` over `tables`, whose last cluster has the targets, and its estimated costs."""

    tables: Sequence[CircuitTable]
    domains: Mapping[Variable, Domain]
    unobserved_fractions: Mapping[Variable, float]
    tree: JunctionTree
    # The estimated number of classes of cases, by node.
    class_counts: Sequence[float]
    sparse_nodes: Collection[int]
    required_bytes: float
    array_cost: float
    sql_cost: float


def plan_circuit(query: CaseQuery) -> CircuitPlan:
    domains = choose_domains(query.factors, query.domains)
    unobserved_fractions = {
        v: np.count_nonzero(codes == UNOBSERVED) / len(codes) for v, codes in query.codes.items()
    }
    always_observed = {v for v, fraction in unobserved_fractions.items() if not fraction}
    tables = _select_tables(query, domains, always_observed.difference(query.targets))
    tree = _plan_tree(query, tables)
    result_cells = math.prod(float(domains[v].size) for v in query.targets)
    tree = tree.append_cluster(TableSize(result_cells, {}))
    return _choose_layouts(query, tables, domains, tree, unobserved_fractions)


def _select_tables(
    query: CaseQuery, domains: Mapping[Variable, Domain], always_observed: set[Variable]
) -> list[CircuitTable]:
    """Return the factors that can affect a result, given that `always_observed` separate them."""
    scopes = [factor.scope.keys() - always_observed for factor in query.factors]
    connected: Collection[int] = range(len(scopes))
    if query.targets:
        connected = {i - 1 for i in find_components([query.targets, *scopes])[0]}
    tables = []
    for index, factor in enumerate(query.factors):
        if index in connected or may_have_zeros(factor):
            # A sparse table retains its observed variables, as they make its joins selective.
            can_index = is_dense((domains[v].size for v in factor.scope), factor.size.row_count)
            keys = [v for v in factor.scope if can_index and v in always_observed]
            tables.append(CircuitTable(factor, keys, index not in connected))
    return tables or [CircuitTable(UNIT_FACTOR, (), is_constraint=False)]


def _plan_tree(query: CaseQuery, tables: Sequence[CircuitTable]) -> JunctionTree:
    """Search for a tree, for a time in proportion to its cost for all cases."""
    costs, run_count = query.model.costs, len(query.case_indices) / TYPICAL_CASES_PER_CLASS
    sizes = [table.factor.size.round_to_dense().project(table.variables) for table in tables]
    tree = plan_elimination(sizes, query.targets, costs, run_count=run_count * GREEDY_SEARCH_SHARE)
    if tree.cost * run_count < 2 * costs.search_table * len(sizes):
        return tree
    costs = costs._replace(try_move=2 * costs.try_move / run_count, group_row=MESSAGE_CELL_PRODUCTS)
    return anneal_tree(tree, costs)


def _choose_layouts(
    query: CaseQuery,
    tables: Sequence[CircuitTable],
    domains: Mapping[Variable, Domain],
    tree: JunctionTree,
    unobserved_fractions: Mapping[Variable, float],
) -> CircuitPlan:
    """Make each cluster dense or sparse, whichever is estimated to be cheaper."""
    config, costs, case_count = get_config(), query.model.costs, len(query.case_indices)
    memory_budget = query.model.engine.cache.memory_budget
    # Each node's message in the mean case.
    sizes = [_estimate_mean_size(table, unobserved_fractions) for table in tables]
    class_counts = [
        math.prod(
            n + bool(unobserved_fractions[v])
            for v, n in table.factor.size.cardinalities.items()
            if v in unobserved_fractions
        )
        for table in tables
    ]
    sql_cost = STATEMENTS_PER_TABLE * costs.statement * len(query.factors)
    table_rows = sum(table.factor.size.row_count for table in tables)
    array_cost, required_bytes = costs.fetch_row * table_rows, DENSE_CELL_BYTES * table_rows
    sparse_nodes = set[int]()

    def count_cells(variables: Collection[Variable]) -> float:
        return math.prod(float(domains[v].size) for v in variables)

    for node, (inputs, size, row_count) in tree.clusters.items():
        joined = estimate_correlated_join([sizes[i] for i in inputs])
        sizes.append(joined.project(list(size.cardinalities)))
        class_counts.append(
            class_count := min(math.prod(class_counts[i] for i in inputs), case_count)
        )
        sql_cost += class_count * (joined.row_count + len(inputs)) * costs.group_row
        messages = [i for i in inputs if i in tree.clusters or tables[i].keys]
        # A sparse gate enumerates the rows that one message or half the evidence allows.
        selectivities = [sizes[i].row_count / tree.sizes[i].row_count for i in messages]
        selectivity = min([math.sqrt(joined.row_count / row_count), *selectivities])
        sparse_cost = (config.array_costs.store_row + class_count * selectivity) * row_count
        sparse_cost += class_count * len(inputs) * costs.index_row
        sparse_cost += 0 if sparse_nodes else SPARSE_SETUP_STATEMENTS * costs.statement
        variables = tree.get_variables(node)
        cell_count = count_cells(variables)
        # About half of the pairwise products have all the classes. The result is then searched.
        pass_count = max(len(inputs) / 2, 1) + RESULT_PASSES * (node == tree.root - 1)
        cell_cost = config.array_costs.row + class_count * pass_count * config.dense_cell_cost
        dense_cost = cell_cost * cell_count
        for child in messages:
            # A message in the other layout is converted.
            converted_cells = count_cells(tree.sizes[child].cardinalities)
            converted_cells *= min(class_counts[child], case_count)
            if child in sparse_nodes:
                dense_cost += converted_cells * config.array_costs.row
            else:
                sparse_cost += converted_cells * costs.row
        split_fraction = math.prod(
            fraction + (1 - fraction) / domains[v].size
            for v in variables
            if (fraction := unobserved_fractions.get(v)) and v not in query.targets
        )
        dense_cost *= max(split_fraction, MIN_SPLIT_FRACTION)
        can_be_dense = cell_count <= min(memory_budget / DENSE_CELL_BYTES, MAX_INT32)
        if cell_count == 1 or (can_be_dense and dense_cost <= sparse_cost):
            array_cost += dense_cost
        else:
            sparse_nodes.add(node)
            array_cost += sparse_cost
            required_bytes += row_count * (estimate_row_bytes(tree, node) + SPARSE_ROW_BYTES)
    return CircuitPlan(
        tables,
        domains,
        unobserved_fractions,
        tree,
        class_counts,
        sparse_nodes,
        required_bytes,
        array_cost,
        sql_cost,
    )


def _estimate_mean_size(
    table: CircuitTable, unobserved_fractions: Mapping[Variable, float]
) -> TableSize:
    """Return the size of `table` under the evidence of the mean case."""
    row_count, cardinalities = table.factor.size
    mean_counts = {
        v: 1 + unobserved_fractions.get(v, 1.0) * (n - 1) for v, n in cardinalities.items()
    }
    row_count *= math.prod(mean_counts[v] / n for v, n in cardinalities.items())
    return TableSize(max(row_count, 1.0), mean_counts).project(table.variables)
