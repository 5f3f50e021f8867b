"""Repairs for an undefined composition: backoff, and dropping or keeping unmatched rows.

The result's metadata records the probability mass that each repair affected.
"""

from collections.abc import Sequence
from typing import NamedTuple

from relcomp.config import get_config
from relcomp.errors import InputError, format_list
from relcomp.fusion.backoff import DonorPools, Variables
from relcomp.fusion.left_join import compose_left_join
from relcomp.model import derived_terms, queries
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.model_builders import compose_unchecked
from relcomp.model.recipes import attach_recipe, has_design
from relcomp.model.term_metadata import RepairMetadata, TermMetadata
from relcomp.model.validity_check import find_first_failure
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import set_unit_weights

type RepairMasses = dict[Variables | str, float]

DROPPED, KEPT = "dropped", "kept"


class _RepairResult(NamedTuple):
    """A composition, and the fraction of its left operand's mass that each repair affected."""

    model: Model
    masses: RepairMasses


def compose_with_repairs(
    models: Sequence[Model], backoff: Sequence[Variables], unmatched_policy: str | None
) -> Model:
    """Compose `models` from the left, as one term whose metadata records the repairs.

    `unmatched_policy`, which is `DROPPED`, `KEPT` or None, applies to rows that have no match after
    `backoff`. A composition that cannot be repaired stays undefined, for the validity test to
    report.
    """
    _check_backoff_sets(models, backoff)
    result, retained_mass = models[0], 1.0
    masses: RepairMasses = dict.fromkeys(
        [*backoff, *([unmatched_policy] if unmatched_policy else [])], 0.0
    )
    applied_repairs: set[Variables | str] = set()
    for right in models[1:]:
        result, step_masses = _repair_composition(result, right, backoff, unmatched_policy)
        for repair, mass in step_masses.items():
            masses[repair] += retained_mass * mass
        retained_mass *= 1 - step_masses.get(DROPPED, 0.0)
        applied_repairs.update(step_masses)
    # Dropping rows only conditions the operands, but the other repairs make new tables.
    if applied_repairs - {DROPPED} and has_design(*models):
        result = attach_recipe(
            Model.from_term(result.engine, DerivedTerm(base=result, domains=result.schema.domains)),
            "compose",
            models,
            lambda *operands: compose_with_repairs(operands, backoff, unmatched_policy),
            # A longer union of backoff levels is materialized.
            is_lazy=KEPT not in applied_repairs and len(backoff) < get_config().max_union_inputs,
            get_arguments=lambda: {"backoff": backoff, "unmatched_policy": unmatched_policy},
        )
    metadata = TermMetadata(repairs=RepairMetadata(masses))
    term = DerivedTerm(base=result, domains=result.schema.domains, metadata=metadata)
    return Model.from_term(result.engine, term)


def get_repair_masses(model: Model) -> RepairMasses:
    """Return the recorded repairs of a model of one term, and no repairs for any other model."""
    repairs = model.terms[0].metadata.repairs
    return dict(repairs.masses) if repairs and len(model.terms) == 1 else {}


def _check_backoff_sets(models: Sequence[Model], backoff: Sequence[Variables]) -> None:
    seen = set(models[0].variables)
    shared_sets = []
    for model in models[1:]:
        shared_sets.append([variable for variable in model.variables if variable in seen])
        seen.update(model.variables)
    for variables in backoff:
        if not any(set(variables) <= set(shared) for shared in shared_sets):
            raise InputError(
                f"Cannot back off to {list(variables)}: no table shares all of these with the "
                f"tables before it. They are linked by {format_list(shared_sets)}.",
                "Each set in `backoff` must be a subset of one of those.",
            )


def _repair_composition(
    left: Model, right: Model, backoff: Sequence[Variables], unmatched_policy: str | None
) -> _RepairResult:
    composition = left >> right
    failure = find_first_failure(composition)
    if failure is None or find_first_failure(left) or find_first_failure(right):
        return _RepairResult(composition, {})
    shared = tuple(failure.shared)
    if applicable_sets := [variables for variables in backoff if set(variables) < set(shared)]:
        pools = DonorPools(left, right, [shared, *applicable_sets])
        masses: RepairMasses = {level: p for level, p in pools.masses.items() if level != shared}
        if masses:
            if pools.unmatched_mass is not None:
                if unmatched_policy != DROPPED:
                    model, further_masses = _repair_composition(
                        left, pools.build_extended_right(), (), unmatched_policy
                    )
                    return _RepairResult(model, masses | further_masses if unmatched_policy else {})
                left = _restrict_to_rows(left, [pools.matched_configurations])
                masses[DROPPED] = pools.unmatched_mass
            return _RepairResult(pools.compose_with(left), masses)
    if unmatched_policy == KEPT:
        return _RepairResult(compose_left_join(left, right, failure), {KEPT: failure.mass})
    if unmatched_policy == DROPPED:
        restricted = _restrict_to_rows(left, failure.right_support)
        if queries.has_rows(left.engine, queries.build_marginal(restricted, ())):
            return _RepairResult(compose_unchecked(restricted, right), {DROPPED: failure.mass})
    return _RepairResult(composition, {})


def _restrict_to_rows(left: Model, tables: Sequence[Factor]) -> Model:
    """Condition `left` on matching a row of each of `tables`."""
    return derived_terms.condition_model(
        left, {}, [set_unit_weights(join_factors([drop_weights(table)])) for table in tables]
    )
