"""The inputs of `fit_margins`, and the tables that every fitting strategy derives from them."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import or_, rshift

import numpy as np
import pyarrow as pa

from relcomp.engine.engine import Engine
from relcomp.errors import InputError
from relcomp.fitting.control_targets import Control
from relcomp.fitting.fit_report import format_margin_name
from relcomp.fitting.indexed_cells import Cells, materialize_named_factor, upload_log_weights
from relcomp.fitting.model_tables import compute_model_table
from relcomp.fitting.solver.array_network import build_array_network
from relcomp.fitting.solver.dual_state import DualState
from relcomp.fitting.solver.fit_network import FitPlan, ProductNetwork
from relcomp.fitting.solver.iteration import SolverSettings
from relcomp.fitting.solver.sql_network import build_sql_network
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import encode_column
from relcomp.model import queries
from relcomp.model.model import Model, Schema
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors


@dataclass(frozen=True, eq=False)
class FitProblem:
    """The targets and the start of a fit. All models are valid, and belong to `engine`.

    Attributes:
        entries: The margins and controls. Dictionaries of this class are keyed by their index.
        start: The distribution to minimise the divergence from; None for a uniform one.
        drop_unmatched: Whether rows of `start` that match no margin or control get weight 0,
            instead of raising `InputError`.
        are_gaps_free: Whether a control leaves free the rows that lack one of its labels, instead
            of raising `InputError`.
    """

    engine: Engine
    entries: Sequence[Model | Control]
    start: Model | None
    settings: SolverSettings
    drop_unmatched: bool = False
    are_gaps_free: bool = False

    @cached_property
    def margins(self) -> dict[int, Model]:
        return {i: entry for i, entry in enumerate(self.entries) if isinstance(entry, Model)}

    @cached_property
    def controls(self) -> dict[int, Control]:
        return {i: entry for i, entry in enumerate(self.entries) if isinstance(entry, Control)}

    @cached_property
    def names(self) -> list[str]:
        """Each entry's name in messages."""
        return [format_margin_name(index, entry.name) for index, entry in enumerate(self.entries)]

    @cached_property
    def scopes(self) -> list[tuple[str, ...]]:
        return [entry.variables for entry in self.entries]

    @cached_property
    def totals(self) -> tuple[float, ...]:
        """Each margin's total, or the sum of each control's targets."""
        return tuple(
            queries.compute_total(entry) if isinstance(entry, Model) else float(entry.target.sum())
            for entry in self.entries
        )

    @cached_property
    def margin_tables(self) -> dict[int, Factor]:
        return {index: compute_model_table(margin) for index, margin in self.margins.items()}

    @cached_property
    def margin_cells(self) -> dict[int, Cells]:
        return {
            index: Cells.from_table(self.engine, join_factors([table], self.scopes[index]))
            for index, table in self.margin_tables.items()
        }

    @property
    def start_variables(self) -> tuple[str, ...]:
        return self.start.variables if self.start else ()

    @cached_property
    def new_variables(self) -> tuple[str, ...]:
        """The variables of the fit that `start` lacks."""
        scopes = (e.variables if isinstance(e, Model) else e.record_variables for e in self.entries)
        start_variables = set(self.start_variables)
        return tuple(
            dict.fromkeys(v for scope in scopes for v in scope if v not in start_variables)
        )

    @cached_property
    def uniform_tables(self) -> dict[str, Factor]:
        """A uniform distribution for each of `new_variables`."""
        return {variable: self._build_uniform_table(variable) for variable in self.new_variables}

    @cached_property
    def extended_start(self) -> Model:
        """`start` composed with `uniform_tables`."""
        models = [self.start] if self.start else []
        for table in self.uniform_tables.values():
            models.append(Model.from_term(self.engine, TableTerm.from_factor(table)))
        if not models and self.controls:
            raise InputError(
                "fit_margins: every control is a grand total, so there is no variable to fit.",
                "Pass `start`, or a control that has variables.",
            )
        return reduce(rshift, models or self.margins.values())

    @cached_property
    def schema(self) -> Schema:
        # A variable that only controls have gets its domain from its uniform table.
        start = self.extended_start if self.controls else self.start
        models = [start, *self.margins.values()] if start else self.margins.values()
        return reduce(or_, (model.schema for model in models))

    def factorize_start(self, variables: Iterable[str]) -> list[Factor]:
        """Return factors whose product is the marginal of `start` on the `variables` it has."""
        if not self.start:
            return []
        shared = [variable for variable in variables if variable in self.start.schema.domains]
        return list(queries.factorize_marginal(self.start, shared)[0]) if shared else []

    def build_message_network(
        self, cells: Sequence[Cells], start_factors: Iterable[Factor], speedup: float = 1
    ) -> tuple[FitPlan, ProductNetwork]:
        """Plan the join of `cells` and `start_factors`, in arrays if it fits and otherwise in SQL.

        `speedup` is the factor by which a single cluster reduces the solver's passes.
        """
        tables = [
            materialize_named_factor(self.engine, factor, "start") for factor in start_factors
        ]
        plan = FitPlan.from_margins(self.engine, cells, tables, speedup)
        return plan, build_array_network(plan) or build_sql_network(plan)

    def build_multiplier_tables(self, state: DualState, cells: Mapping[int, Cells]) -> list[Factor]:
        """Store the multipliers of `state` for the constraints whose indices `cells` has."""
        domains, tables = self.schema.get_output_domains(), []
        for index, constraint_cells in cells.items():
            logs = state.equations[index].sum_by_cell(state.log_multipliers[state.slices[index]])
            tables.append(constraint_cells.build_multiplier_table(logs, domains))
        return tables

    def _build_uniform_table(self, variable: str) -> Factor:
        """Use the labels of the first margin that has `variable`, or else of all controls."""
        if cells := next((c for c in self.margin_cells.values() if variable in c.columns), None):
            domain, codes = cells.columns[variable]
            codes = np.flatnonzero(np.bincount(codes))
        else:
            controls = [c for c in self.controls.values() if variable in c.record_variables]
            domain = _unite_domains([control.columns[variable].domain for control in controls])
            codes = np.arange(domain.size)
        log_weights = np.full(len(codes), -math.log(len(codes)))
        column = domain, codes.astype(np.int32)
        return upload_log_weights(
            self.engine, f"uniform {variable}", {variable: column}, log_weights
        )


def _unite_domains(domains: Sequence[Domain]) -> Domain:
    for domain in domains:
        if all(other.is_subset_of(domain) for other in domains):
            return domain
    has_single_dtype = len({domain.dtype for domain in domains}) == 1
    labels = [d.labels if has_single_dtype else d.canonical_strings for d in domains]
    return encode_column(pa.chunked_array(labels)).domain
