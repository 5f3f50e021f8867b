"""Variable elimination over a sequence's dense conditional tables, which needs no join.

Each table of a valid sequence gives its new variables conditional on the others. A query therefore
reads only the *ancestors* of its targets and its evidence: every other table sums to 1.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, fetch_factor_arrays, ravel_codes, sum_by_cell
from relcomp.arrays.dense_contraction import (
    PRODUCTS_PER_ROW,
    DenseTable,
    build_dense_table,
    compute_tree_marginals,
    contract_tree,
)
from relcomp.arrays.strategy import must_use_arrays
from relcomp.config import get_config
from relcomp.expressions.running_intersection import compute_boundaries
from relcomp.labels.domain import Domain
from relcomp.model.model import Model
from relcomp.model.terms import TableTerm, Term
from relcomp.optimizer.annealing import anneal_contraction_tree
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.contraction_tree import (
    CellCounts,
    ContractionTree,
    iter_bit_indices,
    order_by_min_fill,
)
from relcomp.sql.factors import Factor
from relcomp.sql.join_hints import MAX_INT32
from relcomp.sql.operators import get_weight_bounds
from relcomp.sql.steps import ConditionalStep, Reweighting, Step, StoredTable

# All marginals take this many times as long as one, for the two reverse steps per contraction.
MARGINALS_COST_RATIO = 4
# Ordering a query's own tables costs this many steps for each.
MIN_FILL_STEPS = 2
# A contraction holds its operands, their transposed copies and its result.
WORKING_COPY_COUNT = 5

# A weight for each label of some variables.
type Likelihoods = Mapping[Variable, FloatArray]


class Conditional(NamedTuple):
    """A term given its `parents`. `step` has its rows, which span `cell_count` cells."""

    term: Term
    parents: frozenset[str]
    step: Step
    cell_count: int


class DensePlan(NamedTuple):
    """A model's `conditionals`, their dense size, and the cost of fetching them from SQL."""

    conditionals: list[Conditional]
    byte_count: int
    fetch_cost: float


def plan_dense_tables(model: Model) -> DensePlan | None:
    """Return the plan, or None unless `model` is a sequence of tables that are dense on average."""
    config, costs, domains = get_config(), model.costs, model.schema.domains
    if not (config.use_dense_tables and model.expression.is_sequential):
        return None
    conditionals = []
    for term, parents in zip(model.terms, compute_boundaries(model.expression.terms), strict=True):
        if len(parents) == len(term.domains):
            continue
        cell_count = math.prod(domains[variable][0].size for variable in term.domains)
        if cell_count > MAX_INT32:
            return None
        if isinstance(term, TableTerm):
            factor: Factor | None = term.conditionals.get(parents, term.table)
        else:
            factor = _build_conditional_factor(term, parents)
        if factor is None:
            return None
        conditionals.append(Conditional(term, parents, factor.step, cell_count))
    steps = [conditional.step for conditional in conditionals]
    cell_count = sum(conditional.cell_count for conditional in conditionals)
    max_cells = sum(
        config.dense_cells_per_row * step.row_count + config.dense_base_cells for step in steps
    )
    if not steps or cell_count > max_cells:
        return None
    fetch_cost = sum(
        costs.statement + step.row_count * costs.fetch_row
        for step in steps
        if not _is_in_memory(step)
    )
    # Each variable and each table has masks with a bit for every other.
    mask_bytes = (len(domains) + len(steps)) ** 2 // 8
    return DensePlan(conditionals, 8 * cell_count + mask_bytes, fetch_cost)


def _build_conditional_factor(term: Term, parents: frozenset[str]) -> Factor | None:
    if isinstance(term, TableTerm) and not parents:
        return term.table
    product = term.build_quotient(parents)
    if product is None or len(product.factors) != 1 or product.evidence:
        return None
    return product.factors[0] if product.factors[0].scope.keys() == term.domains.keys() else None


def _is_in_memory(step: Step) -> bool:
    while isinstance(step, ConditionalStep) or (isinstance(step, Reweighting) and step.multiplier):
        step = step.inputs[0]
    return isinstance(step, StoredTable) and step.load_rows() is not None


class _Elimination(NamedTuple):
    """The `tree` for the tables at `indices`, and then `vectors`. `codes` is keyed by bit."""

    tree: ContractionTree
    indices: list[int]
    codes: dict[int, int]
    vectors: list[DenseTable]
    cost: float


class DenseTables:
    """Computes a model's unnormalised marginals. Each table is loaded when a query first needs it.

    A query returns None if SQL is estimated to be faster, or if it would exceed the memory budget.
    It raises `FloatingPointError` on underflow. `total_cost` is the cost of all queries so far.
    """

    def __init__(self, model: Model, conditionals: Sequence[Conditional]) -> None:
        self._engine = model.engine
        self._domains: Mapping[Any, Domain] = model.schema.get_output_domains()
        self._conditionals = conditionals
        self._tables: list[DenseTable | None] = [None] * len(conditionals)
        self.total_cost, self.query_count = 0.0, 0
        # The bits follow one elimination order, which suits most subsets of the tables too. A
        # variable with a single label needs no axis.
        variables = [v for v, domain in self._domains.items() if domain.size > 1]
        self._assign_bits(variables)
        order = order_by_min_fill(self._scopes, self._cell_counts)
        self._assign_bits([variables[index] for index in order])
        # These masks have a bit for each table.
        self._ancestors: dict[Variable, int] = {}
        self._large_tables = 0
        costs = get_config().array_costs
        for index, (term, parents, _, cell_count) in enumerate(conditionals):
            ancestors = self._find_ancestors(parents) | 1 << index
            self._ancestors.update((v, ancestors) for v in term.domains if v not in parents)
            self._large_tables |= (cell_count * costs.row > costs.step) << index

    def _assign_bits(self, order: Sequence[Variable]) -> None:
        self._bits: dict[Variable, int] = dict.fromkeys(self._domains, 0)
        self._bits.update((variable, 1 << index) for index, variable in enumerate(order))
        self._cell_counts = CellCounts([self._domains[variable].size for variable in order])
        self._scopes = [self._build_mask(c.term.domains) for c in self._conditionals]

    def _build_mask(self, variables: Iterable[Variable]) -> int:
        return sum(map(self._bits.__getitem__, variables))

    def _find_ancestors(self, variables: Iterable[Variable]) -> int:
        ancestors = 0
        for variable in variables:
            ancestors |= self._ancestors[variable]
        return ancestors

    def estimate_read_cost(self, variables: Iterable[Variable]) -> float:
        """Return the cost of reading the ancestors of `variables`, which needs no planning."""
        ancestors, costs = self._find_ancestors(variables), get_config().array_costs
        cost = ancestors.bit_count() * costs.step
        if large_tables := ancestors & self._large_tables:
            for index in iter_bit_indices(large_tables):
                cost += self._conditionals[index].cell_count * costs.row
        return cost

    def compute_marginal(
        self, variables: Sequence[Variable], likelihoods: Likelihoods
    ) -> FloatArray | None:
        """Return the weight of each configuration of `variables`, in row-major order of codes."""
        self.query_count += 1
        plan = self._plan_elimination(variables, likelihoods, self._build_mask(variables))
        return None if plan is None else self._contract_marginal(plan, variables)

    def _contract_marginal(self, plan: _Elimination, variables: Sequence[Variable]) -> FloatArray:
        sums = contract_tree(plan.tree, self._slice_tables(plan))
        if sums.ndim > 1:
            bits = [bit for variable in variables if (bit := self._bits[variable])]
            sums = sums.transpose([sorted(bits).index(bit) for bit in bits])
        return sums.ravel()

    def compute_marginals(
        self, variables: Sequence[Variable], likelihoods: Likelihoods, max_cost: float
    ) -> list[FloatArray] | None:
        """Return the marginal of each of `variables`, from one tree or from a pruned one each.

        The result is also None if its estimated cost exceeds `max_cost`.
        """
        if MARGINALS_COST_RATIO * self.estimate_read_cost((*variables, *likelihoods)) > max_cost:
            return None
        self.query_count += 1
        shared = self._plan_elimination(variables, likelihoods, 0, MARGINALS_COST_RATIO)
        budget = min(shared.cost if shared else math.inf, max_cost)
        if plans := self._plan_separately(variables, likelihoods, budget):
            return [self._contract_marginal(p, [v]) for p, v in zip(plans, variables, strict=True)]
        if shared is None or shared.cost > max_cost:
            return None
        tables = self._slice_tables(shared)
        bits = {self._bits[variable] for variable in variables} - shared.codes.keys() - {0}
        marginals = compute_tree_marginals(shared.tree, tables, bits) if bits else {}
        mass = marginals[min(bits)].sum() if bits else contract_tree(shared.tree, tables)
        # Any other variable has one possible label.
        return [
            marginals[bit] if (bit := self._bits[v]) in bits else mass * _to_support(likelihoods, v)
            for v in variables
        ]

    def _plan_separately(
        self, variables: Sequence[Variable], likelihoods: Likelihoods, budget: float
    ) -> list[_Elimination]:
        """Return one plan per variable, or [] if one needs SQL or their cost exceeds `budget`."""
        observed, step_cost = self._find_ancestors(likelihoods), get_config().array_costs.step
        if step_cost * sum((observed | self._ancestors[v]).bit_count() for v in variables) > budget:
            return []
        plans = []
        # The last variables of a sequence have the most ancestors, so this order fails fastest.
        for variable in reversed(variables):
            plan = self._plan_elimination([variable], likelihoods, self._bits[variable])
            if plan is None or (budget := budget - plan.cost) < 0:
                return []
            plans.append(plan)
        return plans[::-1]

    def _plan_elimination(
        self,
        variables: Sequence[Variable],
        likelihoods: Likelihoods,
        output: int,
        pass_count: int = 1,
    ) -> _Elimination | None:
        """Plan a sum to the mask `output`, over the ancestors of `variables` and `likelihoods`."""
        codes, vectors = {}, []
        for variable, weights in likelihoods.items():
            bit, (nonzero_codes,) = self._bits[variable], weights.nonzero()
            if len(nonzero_codes) == 1 and bit & ~output and weights[nonzero_codes[0]] == 1:
                codes[bit] = int(nonzero_codes[0])
            else:
                vectors.append(build_dense_table(weights if bit else weights.reshape(()), bit))
        indices = list(iter_bit_indices(self._find_ancestors((*variables, *likelihoods))))
        unobserved, all_scopes = ~sum(codes), self._scopes
        scopes = [all_scopes[i] & unobserved for i in indices] + [mask for _, mask, _ in vectors]
        tree = ContractionTree.from_bit_order(scopes, output, self._cell_counts)
        costs = get_config().array_costs
        product_cost = pass_count * costs.row / PRODUCTS_PER_ROW
        cost = tree.compute_cost(costs.group_row) * product_cost
        search_cost = MIN_FILL_STEPS * costs.step * len(scopes)
        if cost > search_cost:
            # The model's order can be far from the best for a small part of a wide network.
            other_tree = ContractionTree.from_min_fill(scopes, output, self._cell_counts)
            other_cost = other_tree.compute_cost(costs.group_row) * product_cost
            if other_cost < cost:
                tree, cost = other_tree, other_cost
        if cost > search_cost:
            # The search must stay cheap beside SQL too, where sparse joins are far smaller.
            sql_cost = math.inf if must_use_arrays() else self._estimate_sql_cost(tree, indices)
            budget_share = min(pass_count * sql_cost / cost, 1)
            anneal_contraction_tree(tree, costs, product_cost * budget_share)
            cost = tree.compute_cost(costs.group_row) * product_cost
            if cost > pass_count * sql_cost or not self._fits_in_memory(tree, pass_count > 1):
                return None
        cost += pass_count * costs.step * len(scopes)
        return _Elimination(tree, indices, codes, vectors, cost)

    def _fits_in_memory(self, tree: ContractionTree, retains_results: bool) -> bool:
        result_cells = [tree.cell_counts[tree.masks[node]] for node in tree.children]
        peak_cells = WORKING_COPY_COUNT * max(result_cells, default=0)
        peak_cells += retains_results * sum(result_cells)
        return 8 * peak_cells <= self._engine.cache.memory_budget

    def _estimate_sql_cost(self, tree: ContractionTree, indices: Sequence[int]) -> float:
        """Return the cost of sparse joins along `tree`, if the tables' zeros are independent."""
        masks, cell_counts, costs = tree.masks, tree.cell_counts, self._engine.backend.costs
        densities = [1.0] * len(masks)
        for node, index in enumerate(indices):
            conditional = self._conditionals[index]
            densities[node] = conditional.step.row_count / conditional.cell_count
        sql_cost = costs.statement + costs.step * len(indices)
        for node, (left, right) in tree.children.items():
            row_count = cell_counts[masks[left] | masks[right]] * densities[left] * densities[right]
            densities[node] = min(row_count / cell_counts[masks[node]], 1)
            sql_cost += row_count * costs.row
        return sql_cost

    def _slice_tables(self, plan: _Elimination) -> list[DenseTable]:
        """Record the cost of `plan`, and return its tables at the observed codes."""
        self.total_cost += plan.cost
        tables, observed = [], sum(plan.codes)
        for index in plan.indices:
            table = self._tables[index] or self._load_table(index)
            while bits := table[1] & observed:
                (values, mask, bound), bit = table, bits & -bits
                leading_axes = (slice(None),) * (mask & bit - 1).bit_count()
                selection: Any = (*leading_axes, plan.codes[bit], ...)
                table = values[selection], mask ^ bit, bound
            tables.append(table)
        return tables + plan.vectors

    def _load_table(self, index: int) -> DenseTable:
        term, parents, *_ = self._conditionals[index]
        factor = _build_conditional_factor(term, parents)
        assert factor is not None
        codes, weights = fetch_factor_arrays(self._engine, factor, self._domains)
        variables = sorted(filter(self._bits.__getitem__, term.domains), key=self._bits.__getitem__)
        shape = [self._domains[variable].size for variable in variables]
        cells = ravel_codes([codes[variable] for variable in variables], shape, len(weights))
        values = sum_by_cell(cells, weights, math.prod(shape)).reshape(shape)
        bound = math.exp(min(get_weight_bounds(factor).low, 0))
        table = self._tables[index] = values, self._scopes[index], bound
        return table


def _to_support(likelihoods: Likelihoods, variable: Variable) -> FloatArray:
    return np.sign(likelihoods[variable]) if variable in likelihoods else np.ones(1)
