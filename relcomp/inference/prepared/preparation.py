"""The policy for preparing a model, and the choice between arrays and SQL for each query.

It is a rent-or-buy rule. Queries run in SQL until their cost reaches `preparation_cost_fraction` of
the cost of preparation, since a model with that many queries probably gets as many again. Dense
tables that are already in memory cost nothing to prepare, so they serve the first query, until a
calibrated tree pays in turn. All costs are estimates, so the strategy does not depend on the clock.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

import numpy as np

from relcomp.arrays.cluster_joins import build_potentials, estimate_row_bytes, find_covering_table
from relcomp.arrays.dense_contraction import PRODUCTS_PER_ROW
from relcomp.arrays.factored_potentials import fetch_potential
from relcomp.arrays.grid_potentials import is_grid_cluster
from relcomp.arrays.strategy import can_use_arrays, must_use_arrays, record_strategy
from relcomp.config import get_config
from relcomp.errors import TooLargeError
from relcomp.inference.prepared.calibrated_tree import CalibratedTree
from relcomp.inference.prepared.dense_tables import DenseTables, plan_dense_tables
from relcomp.inference.prepared.prepared_model import PreparedModel
from relcomp.labels.domain import Domain
from relcomp.model.derived_terms import unwrap_derived
from relcomp.model.factor_product import Evidence
from relcomp.model.model import Model
from relcomp.model.recipes import has_negative_weights
from relcomp.model.trampoline import run_trampoline
from relcomp.model.validity_check import find_first_failure
from relcomp.optimizer.annealing import anneal_tree
from relcomp.optimizer.cardinality import Variable
from relcomp.optimizer.elimination_order import plan_elimination
from relcomp.optimizer.junction_tree import JunctionTree
from relcomp.sql.domain_alignment import choose_domains
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.join_hints import MAX_INT32

# The fraction of a tree's rows that a typical query reads.
TYPICAL_ROW_FRACTION = 1 / 3
# Calibration sums each cluster once towards the root, and once away from it.
CALIBRATION_PASS_COUNT = 2
# The share of a dense query's cost that counts towards calibrating. A tree saves only part of it.
DENSE_COST_SHARE = 1 / 8
# The fixed cost of planning and building a tree, which is small only beside queries in SQL.
CALIBRATION_OVERHEAD = 600_000
# Calibration drops zero rows, so a tree is often cheaper than its estimate by this factor.
TREE_OVERESTIMATE = 2
# A tree that competes with dense tables is annealed as if its joins ran this often.
ANNEALED_RUN_COUNT = 32


class ModelQuery(NamedTuple):
    """A derived model as its `base` model, its `evidence` and its likelihood `weights`."""

    base: Model
    evidence: Evidence
    weights: Sequence[Factor]

    @classmethod
    def from_model(cls, model: Model) -> ModelQuery:
        return cls(*unwrap_derived(model))


class _PreparationPlan(NamedTuple):
    """A junction tree, the estimated size of its clusters, and the `cost` of calibrating them.

    `row_count` counts only the joined clusters. A query reads a table's rows in SQL too.
    """

    factors: list[Factor]
    domains: dict[Variable, Domain]
    tree: JunctionTree
    grid_nodes: set[int]
    row_count: float
    byte_count: float
    cost: float


class _PreparationState:
    """A model's accumulated SQL costs, and lower bounds on the cost of each representation."""

    def __init__(self, model: Model) -> None:
        self.engine, self.cache_key = model.engine, object()
        costs = self.engine.backend.costs
        # A table costs half a step here, as the joins are batched in one statement.
        self.preparation_cost = costs.find_rows + costs.step / 2 * len(model.terms)
        self.dense_fetch_cost = 0.0
        # The compute cost excludes uploads, which only the first queries incur.
        self.total_sql_cost = self.sql_compute_cost = 0.0
        self.query_count = 0
        self.plan: _PreparationPlan | None = None
        self.prepared: PreparedModel | None = None
        self.byte_count = 0

    def should_load_tables(self) -> bool:
        if self.dense_fetch_cost == math.inf or (self.prepared and self.prepared.tables):
            return False
        fraction = get_config().preparation_cost_fraction
        return self.total_sql_cost / fraction >= self.dense_fetch_cost

    def should_calibrate(self) -> bool:
        if self.prepared and self.prepared.tree:
            return False
        config = get_config()
        row_count = self.plan.row_count if self.plan else 0
        query_cost = row_count * TYPICAL_ROW_FRACTION * config.array_costs.row
        saving = self.total_sql_cost - self.query_count * query_cost
        tables = self.prepared.tables if self.prepared else None
        if tables and tables.query_count * query_cost <= tables.total_cost * TREE_OVERESTIMATE:
            saving += max(tables.total_cost - CALIBRATION_OVERHEAD, 0) * DENSE_COST_SHARE
        return saving >= config.preparation_cost_fraction * self.preparation_cost

    @np.errstate(all="raise")
    def try_arrays[T](self, run_arrays: Callable[[PreparedModel], T | None]) -> T | None:
        """Return the result of `run_arrays`, or None if the query needs SQL."""
        if (prepared := self.prepared) is None or not can_use_arrays(self.engine):
            return None
        self.engine.check_open()
        self.engine.cache.mark_used(self.cache_key)
        try:
            result = run_arrays(prepared)
        except FloatingPointError, MemoryError, TooLargeError:
            # SQL can switch to log weights, spill to disk, or explain which step is too large.
            return None
        if result is not None:
            record_strategy("query", "arrays")
        return result

    def add_bytes(self, byte_count: int) -> None:
        """Add to the prepared model's size in the cache, which may evict it but not retain it."""
        self.byte_count += byte_count
        release = partial(_evict_prepared_model, ref(self))
        self.engine.cache.add_entry(self.cache_key, self.byte_count, release)

    def estimate_break_even_rows(self, plan: _PreparationPlan) -> float:
        """Return the row count that arrays process in the time of one SQL query."""
        if must_use_arrays():
            return MAX_INT32
        costs = self.engine.backend.costs
        query_cost = costs.statement + costs.step * len(plan.factors) * TYPICAL_ROW_FRACTION
        query_cost = self.sql_compute_cost / self.query_count if self.query_count else query_cost
        input_rows = sum(factor.step.row_count for factor in plan.factors)
        return max(query_cost, input_rows) / get_config().array_costs.row


_states: WeakKeyDictionary[Model, _PreparationState] = WeakKeyDictionary()


def _get_state(model: Model) -> _PreparationState:
    return _states.get(model) or _states.setdefault(model, _PreparationState(model))


def prepare_model(model: Model) -> PreparedModel | None:
    """Prepare the base of a valid `model` now. Return None if arrays cannot hold it."""
    base = ModelQuery.from_model(model).base
    state = _get_state(base)
    tree = _try_calibrate(base, state, only_if_amortized=False)
    if tree:
        # Without the sorted copies, queries scan the rows.
        with suppress(FloatingPointError, MemoryError):
            tree.sort_clusters()
    return state.prepared


def run_if_prepared[T](
    query: ModelQuery, run_arrays: Callable[[PreparedModel], T | None]
) -> T | None:
    """Return the result of `run_arrays`, or None if the model is not prepared."""
    return _get_state(query.base).try_arrays(run_arrays)


def run_query[T](
    query: ModelQuery, run_arrays: Callable[[PreparedModel], T | None], run_sql: Callable[[], T]
) -> T:
    """Return the result of `run_arrays` if preparation is amortised, and else of `run_sql`.

    `run_arrays` returns None to fall back to SQL.
    """
    state = _get_state(query.base)
    if state.should_load_tables():
        _try_load_tables(query.base, state)
    if must_use_arrays() and state.prepared is None and not find_first_failure(query.base):
        _try_calibrate(query.base, state, only_if_amortized=False)
    elif state.should_calibrate():
        _try_calibrate(query.base, state, only_if_amortized=True)
    if (array_result := state.try_arrays(run_arrays)) is not None:
        return array_result
    record_strategy("query", "sql")
    engine = state.engine
    compute_cost, upload_cost = engine.query_cost, engine.upload_cost
    result = run_sql()
    state.sql_compute_cost += engine.query_cost - compute_cost
    state.total_sql_cost += engine.query_cost - compute_cost + engine.upload_cost - upload_cost
    state.query_count += 1
    return result


def _can_prepare(model: Model) -> bool:
    """Return whether arrays may hold `model`. They skip the weights that are not positive."""
    return can_use_arrays(model.engine) and not has_negative_weights(model)


def _try_load_tables(model: Model, state: _PreparationState) -> None:
    """Add dense tables to the prepared form of `model`, if it is valid and they are amortised."""
    engine = model.engine
    if not _can_prepare(model) or find_first_failure(model):
        return
    with engine.lock_backend():
        plan = plan_dense_tables(model)
        if plan is None or plan.byte_count > engine.cache.memory_budget:
            state.dense_fetch_cost = math.inf
            return
        state.dense_fetch_cost = max(state.dense_fetch_cost, plan.fetch_cost)
        if state.should_load_tables():
            prepared = state.prepared or PreparedModel(model)
            prepared.tables = DenseTables(model, plan.conditionals)
            state.prepared = prepared
            state.add_bytes(plan.byte_count)


def _try_calibrate(
    model: Model, state: _PreparationState, *, only_if_amortized: bool
) -> CalibratedTree | None:
    """Calibrate `model`, which must be valid: it was validated, or a query on it succeeded."""
    engine = model.engine
    with engine.lock_backend():
        if not _can_prepare(model):
            return None
        if not (state.prepared and state.prepared.tree) and state.preparation_cost < math.inf:
            if state.plan is None:
                state.plan = _plan_preparation(model)
                fits_in_memory = state.plan.byte_count <= engine.cache.memory_budget
                state.preparation_cost += state.plan.cost if fits_in_memory else math.inf
            if state.preparation_cost < math.inf and (
                state.should_calibrate() or not only_if_amortized
            ):
                _calibrate_and_cache_tree(model, state, _refine_plan(model, state.plan))
        return state.prepared.tree if state.prepared else None


def _refine_plan(model: Model, plan: _PreparationPlan) -> _PreparationPlan:
    """Return `plan` or a smaller one. Annealing scores dense sizes, so it suits dense models."""
    is_large = plan.row_count * ANNEALED_RUN_COUNT > model.costs.find_rows
    if not is_large or plan_dense_tables(model) is None:
        return plan
    return min(plan, _plan_preparation(model, anneal=True), key=lambda p: p.byte_count)


def _plan_preparation(model: Model, *, anneal: bool = False) -> _PreparationPlan:
    costs, array_costs = model.costs, get_config().array_costs
    product = run_trampoline(model.build_product(model.variables))
    factors = product.apply_evidence(model.variables) or [UNIT_FACTOR]
    tree = plan_elimination([factor.size.round_to_dense() for factor in factors], (), costs)
    if anneal:
        move_cost = costs.try_move / ANNEALED_RUN_COUNT
        tree = anneal_tree(tree, costs._replace(try_move=move_cost, group_row=1))
    tree = tree.merge_small_clusters(array_costs).merge_subsumed_clusters()
    domains = choose_domains(factors, model.schema.get_output_domains())
    sizes = {variable: domain.size for variable, domain in domains.items()}
    grid_nodes = set()
    row_count = byte_count = cost = 0.0
    for node, cluster in tree.clusters.items():
        if (table_index := find_covering_table(tree, node)) is not None:
            cluster_row_count = factors[table_index].size.row_count
            cost += cluster_row_count * CALIBRATION_PASS_COUNT * array_costs.row
        elif is_grid_cluster(tree, node, sizes):
            grid_nodes.add(node)
            scan_cost = cluster.joined_rows / PRODUCTS_PER_ROW
            row_count += scan_cost
            cost += scan_cost * CALIBRATION_PASS_COUNT * array_costs.row
            cluster_row_count = cluster.joined_rows / get_config().min_grid_label_count
        else:
            cluster_row_count = cluster.joined_rows
            row_count += cluster_row_count
            cost += cluster_row_count * costs.fetch_row
        byte_count += cluster_row_count * estimate_row_bytes(tree, node)
    return _PreparationPlan(factors, domains, tree, grid_nodes, row_count, byte_count, cost)


@np.errstate(all="raise")
def _calibrate_and_cache_tree(
    model: Model, state: _PreparationState, plan: _PreparationPlan
) -> None:
    engine, (factors, domains, tree, grid_nodes, *_) = state.engine, plan
    try:
        sizes = {variable: domain.size for variable, domain in domains.items()}
        tables = [fetch_potential(engine, factor, domains, sizes) for factor in factors]
        clusters = build_potentials(engine, tree, tables, sizes, grid_nodes)
        # Calibration frees each cluster's uncalibrated weights as it replaces them.
        del tables
        max_rows = state.estimate_break_even_rows(plan)
        reserve_memory = partial(_reserve_memory, ref(state))
        calibrated = CalibratedTree(clusters, domains, max_rows, reserve_memory)
    except TooLargeError, FloatingPointError, MemoryError:
        state.preparation_cost = math.inf
        return
    prepared = state.prepared or PreparedModel(model)
    prepared.tree, state.prepared = calibrated, prepared
    state.add_bytes(calibrated.count_bytes())


def _reserve_memory(state_ref: ref[_PreparationState], byte_count: int) -> bool:
    """Charge `byte_count` further bytes to a prepared model, if they fit in the cache's budget."""
    if (state := state_ref()) is None:
        return False
    with state.engine.lock_backend():
        is_granted = state.prepared is not None and byte_count <= state.engine.cache.free_bytes
        if is_granted:
            state.add_bytes(byte_count)
        return is_granted


def _evict_prepared_model(state_ref: ref[_PreparationState]) -> None:
    if state := state_ref():
        state.prepared, state.query_count, state.byte_count = None, 0, 0
        state.total_sql_cost = state.sql_compute_cost = 0.0
        # Exponential backoff prevents thrashing between models that do not fit in memory together.
        state.preparation_cost *= 2
        state.dense_fetch_cost = 2 * state.dense_fetch_cost + state.engine.backend.costs.statement
