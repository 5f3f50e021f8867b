"""Backoff: an unmatched row takes its new variables from a coarser pool of donors.

Each shared configuration z of the left operand is assigned to one pool, (k, z[Sk]), for the first
set Sk on which the right operand has a match. S0 is the set of all shared variables. Each
configuration of the right operand belongs to one pool of every level, with equal weight. So

    f ▷ {z, pool} ▷ (g ▷ {z, pool})[pool, new variables]

gives each row of f the distribution of the new variables in its pool. The result is an ordinary
model. It never joins the unmatched rows with the new variables, or materializes an operand's joint.
"""

import math
from collections.abc import Sequence
from copy import replace

import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.materialization import materialize_factor, union_in_batches
from relcomp.labels.domain import intern_domain
from relcomp.model import derived_terms, queries
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.model_builders import build_table_term, compose_unchecked
from relcomp.model.recipes import has_design
from relcomp.model.renaming import allocate_name
from relcomp.model.terms import TableTerm
from relcomp.optimizer.cardinality import estimate_join_size
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import (
    anti_join,
    build_query,
    get_weight_bounds,
    recode_factor,
    scale_weights,
    set_unit_weights,
)
from relcomp.sql.steps import Column, LogBounds, Step
from relcomp.sql.syntax import generate_column_names

type Variables = tuple[str, ...]


class DonorPools:
    """The assignment of the left operand's shared configurations to pools of donors.

    `levels` has the set of all shared variables, and then the backoff sets. For each level in use,
    `masses` has the left operand's mass, and `assignments` has the configurations with their pools.
    `unmatched_mass` is the mass without a pool, or None if every row has one.
    """

    def __init__(self, left: Model, right: Model, levels: Sequence[Variables]) -> None:
        self.engine, self.right, self.levels = left.engine, right, levels
        self.shared = shared = levels[0]
        self.new_variables = [variable for variable in right.variables if variable not in shared]
        # A pool's key is its level and copies of the shared variables.
        used_names = set((left.schema | right.schema).variables_by_folded_name)
        self.key_copies = {
            variable: allocate_name(f"pool {variable}", used_names) for variable in shared
        }
        self.level_variable = allocate_name("level", used_names)
        self.pool_variables = (*self.key_copies.values(), self.level_variable)

        self.donors = self._build_right_marginal(shared)
        # A merged table would fix the total of `left`, which varies between a survey's replicates.
        self.is_left_single_table = _is_single_table(left) and not has_design(left)
        remaining = queries.build_marginal(left, shared)
        self.engine.cache_steps(self.donors.step, remaining.step)
        self.masses: dict[Variables, float] = {}
        self.assignments: list[Factor] = []
        for level in levels:
            pools = self._add_pool_columns(
                join_factors([drop_weights(self.donors)], level), level, level
            )
            assignments = join_factors(
                [remaining, pools], dict.fromkeys([*shared, *self.pool_variables]), None
            )
            assignments = recode_factor(assignments, left.schema.get_output_domains(shared))
            assignments = materialize_factor(self.engine, assignments)
            if assignments.step.row_count:
                self.masses[level] = self._compute_mass(assignments)
                self.assignments.append(set_unit_weights(assignments))
                remaining = materialize_factor(self.engine, anti_join(remaining, assignments))
            if not remaining.step.row_count:
                break
        self.unmatched_mass = self._compute_mass(remaining) if remaining.step.row_count else None

    @property
    def matched_configurations(self) -> Factor:
        """The shared configurations that have a pool."""
        return join_factors(
            [build_disjoint_union(self.engine, self.assignments)], self.shared, None
        )

    def compose_with(self, left: Model) -> Model:
        """Return the composition, for a `left` operand in which every row has a pool."""
        assignment_model, donor_model = self._build_operands()
        assigned = compose_unchecked(left, assignment_model)
        if self.is_left_single_table:
            # With the pool in each row, every plan aggregates by pool before it joins.
            table = queries.build_marginal(assigned, assigned.variables)
            term = build_table_term(table, assigned.schema, queries.compute_total(left))
            assigned = Model.from_term(self.engine, term)
        joint = compose_unchecked(assigned, donor_model)
        return derived_terms.marginalize_model(joint, (left.schema | self.right.schema).variables)

    def build_extended_right(self) -> Model:
        """Return a right operand that matches exactly the configurations that have a pool."""
        extended = derived_terms.marginalize_model(
            compose_unchecked(*self._build_operands()), self.right.variables
        )
        return Model.from_term(self.engine, replace(extended.terms[0], name=self.right.name))

    def _build_operands(self) -> tuple[Model, Model]:
        """Return the model of the assignments, and that of the pools with the new variables."""
        factors, _ = queries.factorize_marginal(self.right, self.right.variables)
        adjacent_factors = [factor for factor in factors if factor.scope.keys() & self.shared]
        sizes = [factor.size for factor in adjacent_factors]
        max_rows = get_config().max_backoff_growth * max(size.row_count for size in sizes)
        if estimate_join_size(sizes).row_count > max_rows:
            return self._build_lazy_operands()
        adjacent = [
            v for v in self.new_variables if any(v in factor.scope for factor in adjacent_factors)
        ]
        table = self._build_right_marginal([*self.shared, *adjacent])
        parts = [
            self._add_pool_columns(join_factors([table], [*level, *adjacent]), level, adjacent)
            for level in self.masses
        ]
        assignments, members = self._union_levels(parts)
        donor_model = self._build_mixture_model(members)
        if adjacent != self.new_variables:
            # The other new variables depend on the shared ones only through `adjacent`.
            donor_model = compose_unchecked(
                donor_model, derived_terms.marginalize_model(self.right, self.new_variables)
            )
        return self._build_assignment_model(assignments), donor_model

    def _build_lazy_operands(self) -> tuple[Model, Model]:
        """Return the same two models, but defer the sum over each pool's donors to queries."""
        parts = [self._add_pool_columns(self.donors, level, self.shared) for level in self.masses]
        assignments, members = self._union_levels(parts)
        joint = compose_unchecked(self.right, self._build_mixture_model(members))
        variables = [*self.pool_variables, *self.new_variables]
        donor_model = derived_terms.marginalize_model(joint, variables)
        return self._build_assignment_model(assignments), donor_model

    def _union_levels(self, parts: Sequence[Factor]) -> tuple[Factor, Factor]:
        """Return the assignments and members of all levels, with accurate join size estimates."""
        assignments = build_disjoint_union(self.engine, self.assignments)
        members = build_disjoint_union(self.engine, parts)
        # A planner that assumed equal pool sizes might join each assignment with all its donors.
        pair_count = sum(
            assignment.step.row_count
            * part.step.row_count
            / part.size.estimate_distinct_rows(self.pool_variables)
            for assignment, part in zip(self.assignments, parts, strict=True)
        )
        pool_count = assignments.step.row_count * members.step.row_count / pair_count
        assignments = self._cap_pool_estimate(pool_count, assignments)
        return assignments, self._cap_pool_estimate(pool_count, members)

    def _build_assignment_model(self, assignments: Factor) -> Model:
        table = scale_weights(assignments, 1 / assignments.step.row_count)
        term = TableTerm.from_factor(table, conditionals={frozenset(self.shared): assignments})
        return Model.from_term(self.engine, term)

    def _build_mixture_model(self, levels: Factor) -> Model:
        return Model.from_term(
            self.engine, TableTerm.from_factor(scale_weights(levels, 1 / len(self.masses)))
        )

    def _cap_pool_estimate(self, pool_count: float, table: Factor) -> Factor:
        """Reduce the cardinality estimates of `table` so that they imply at most `pool_count`."""
        scope = table.scope
        for copy in self.key_copies.values():
            excess = max(
                math.prod(scope[v].cardinality for v in self.pool_variables) / pool_count, 1
            )
            scope[copy] = scope[copy]._replace(cardinality=max(scope[copy].cardinality / excess, 1))
        return table._replace(step=replace(table.step, columns=tuple(scope.values())))

    def _build_right_marginal(self, variables: Sequence[str]) -> Factor:
        return recode_factor(
            queries.build_marginal(self.right, variables),
            self.right.schema.get_output_domains(variables),
        )

    def _add_pool_columns(
        self, table: Factor, level: Variables, variables: Sequence[str]
    ) -> Factor:
        """Select `variables` from a table of the right operand, and each row's pool on `level`."""
        scope, max_rows = table.scope, table.step.max_rows
        sources = {v: (scope[v].sql_name, scope[v]) for v in variables}
        for variable, copy in self.key_copies.items():
            if variable in level:
                sources[copy] = scope[variable].sql_name, scope[variable]
            else:
                # This level ignores the variable, so its code is an arbitrary constant.
                column = self.donors.scope[variable]._replace(cardinality=1, fanout=max_rows)
                sources[copy] = "0", column
        level_column = Column("", "", intern_domain(pa.array(range(len(self.levels)))), 1, max_rows)
        sources[self.level_variable] = str(self.levels.index(level)), level_column
        selected, columns = [], []
        for variable, sql_name in zip(sources, generate_column_names(sources), strict=True):
            code, column = sources[variable]
            selected.append(f"{code} AS {sql_name}")
            columns.append(column._replace(variable=variable, sql_name=sql_name))
        if table.weight:
            selected.append(table.weight.column)
        select = t"SELECT {selected}\nFROM {table.step}"
        step = build_query("pools", select, columns=columns, weight=table.weight)
        return Factor(replace(step, copies_weights=True), tuple(sources))

    def _compute_mass(self, rows: Factor) -> float:
        return min(queries.fetch_scalar(self.engine, join_factors([rows], ()))[0], 1.0)


def build_disjoint_union(engine: Engine, parts: Sequence[Factor]) -> Factor:
    """Return the union of disjoint weighted tables with the same variables and domains."""
    weights = [get_weight_bounds(part) for part in parts]
    weight = LogBounds(
        min(w.low for w in weights),
        max(w.high for w in weights),
        logarithmic=any(w.logarithmic for w in weights),
    )
    steps: list[Step] = [
        (part if bounds.column == weight.column else scale_weights(part, 1, logarithmic=True)).step
        for part, bounds in zip(parts, weights, strict=True)
    ]
    columns = tuple(
        aligned[0]._replace(
            cardinality=min(sum(column.cardinality for column in aligned), aligned[0].domain.size),
            fanout=sum(column.fanout for column in aligned),
        )
        for aligned in zip(*(step.columns for step in steps), strict=True)
    )
    step = replace(union_in_batches(engine, steps), columns=columns, weight=weight)
    return Factor(step, parts[0].variables)


def _is_single_table(model: Model) -> bool:
    """Return whether `model` is one table, possibly conditioned or marginalized.

    Summing out a pool would then also leave a single table.
    """
    while len(model.terms) == 1 and isinstance(term := model.terms[0], derived_terms.DerivedTerm):
        model = term.base
    return len(model.terms) == 1
