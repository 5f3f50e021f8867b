"""Queries on a valid model: marginals, conditionals, probabilities, totals and row counts."""

import math
from collections.abc import Collection, Sequence
from copy import replace
from functools import partial

from relcomp.config import get_config
from relcomp.config.costs import Costs
from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import override_size_advice
from relcomp.errors import ImpossibleEvidenceError, format_list
from relcomp.labels.subsets import LabelSelection, LabelSubset
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.factor_product import (
    Evidence,
    Product,
    drop_constant_factors,
    drop_weights,
    eliminate_variables,
    marginalize_factors,
)
from relcomp.model.model import Model
from relcomp.model.terms import Term
from relcomp.model.trampoline import run_trampoline
from relcomp.optimizer.cardinality import Variable, estimate_join_size
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.joins import aggregate_join, join_factors
from relcomp.sql.operators import build_query, get_weight_bounds, normalize_factor, set_unit_weights
from relcomp.sql.output import Output, build_output

# `count_rows` is exact below this count, which fits in a 128-bit integer.
MAX_EXACT_COUNT = 1e37


def factorize_marginal(model: Model, variables: Collection[str]) -> tuple[list[Factor], bool]:
    """Return factors whose product is the marginal on `variables`, and whether it sums to 1."""
    product = run_trampoline(model.build_product(variables))
    return _factorize_product(product, variables, model.costs), product.is_normalized


def filter_factors(product: Product, variables: Collection[Variable]) -> list[Factor]:
    """Return the factors that the marginal on `variables` depends on, filtered by the evidence."""
    factors = product.apply_evidence(variables)
    if variables and not product.is_normalized:
        factors = drop_constant_factors(factors, set(variables))
    return factors


def _factorize_product(
    product: Product, variables: Collection[Variable], costs: Costs
) -> list[Factor]:
    return eliminate_variables(filter_factors(product, variables), variables, costs)


def _join_normalized(factors: Sequence[Factor], costs: Costs, *, is_normalized: bool) -> Factor:
    if is_normalized:
        return join_factors(factors)
    if (
        len(factors) > 1
        and estimate_join_size([factor.size for factor in factors]).row_count
        > get_config().max_buffered_rows
    ):
        # Unlike a window function, dividing by a separate total lets the result stream.
        return join_factors([*factors, marginalize_factors(factors, (), costs)._replace(power=-1)])
    return normalize_factor(join_factors(factors))


def build_normalized_marginal(
    product: Product, variables: Collection[Variable], costs: Costs
) -> Factor:
    """Return the normalised marginal of `product` on `variables`, as one factor."""
    return _join_normalized(
        _factorize_product(product, variables, costs), costs, is_normalized=product.is_normalized
    )


def build_marginal(model: Model, variables: Collection[str]) -> Factor:
    """Return the normalised marginal of `model` on `variables`, as one factor."""
    return build_normalized_marginal(
        run_trampoline(model.build_product(variables)), variables, model.costs
    )


def build_model_output(
    model: Model, given: Sequence[str] = (), *, allow_unnormalized: bool = False
) -> Output:
    """Return the model's rows and their probabilities, conditional on the variables `given`.

    With `allow_unnormalized`, the caller may have to normalise the fetched rows
    (`Output.is_unnormalized`), which saves a pass in SQL.
    """
    factors, is_normalized = factorize_marginal(model, model.schema.domains)
    is_unnormalized = False
    if given:
        factor = normalize_factor(join_factors(factors), given)
    elif (
        allow_unnormalized
        and not is_normalized
        and not get_weight_bounds(product := join_factors(factors)).logarithmic
    ):
        factor, is_unnormalized = product, True
    else:
        factor = _join_normalized(factors, model.costs, is_normalized=is_normalized)
    return replace(
        build_output(factor, model.schema.get_output_domains()),
        is_unnormalized=is_unnormalized,
        grouped_by=tuple(given),
        check_empty=partial(check_evidence_possible, model.engine, model.terms[0]),
        count_rows=partial(count_rows, model.engine, factors),
    )


def fetch_scalar(engine: Engine, factor: Factor) -> tuple[float, float]:
    """Return the weight of a factor without variables, and its logarithm."""
    weight = get_weight_bounds(factor)
    value = weight.build_linear_sql()
    # A replicate's probability can be negative, and has no logarithm then.
    log_value = weight.column if weight.logarithmic else "ln(greatest(p, 0e0))"
    select = t"SELECT {value} AS value, {log_value} AS log_value FROM {factor.step}"
    rows = engine.fetch_rows(build_query("scalar", select), is_numeric=True).to_pylist()
    return (rows[0]["value"], rows[0]["log_value"]) if rows else (0.0, -math.inf)


def compute_mass_ratio(
    engine: Engine, numerator: Product, denominator: Product
) -> tuple[float, float]:
    """Return the mass of `numerator` divided by that of `denominator`, and its logarithm."""
    factors = numerator.marginalize((), engine.backend.costs)
    if not denominator.is_normalized:
        factors += denominator.invert_marginal((), engine.backend.costs).factors
    return fetch_scalar(engine, join_factors(factors))


def compute_probability(model: Model, evidence: Evidence) -> tuple[float, float]:
    """Return the probability of `evidence`, and its logarithm."""
    product = run_trampoline(model.build_product([str(variable) for variable in evidence]))
    value, log = compute_mass_ratio(model.engine, product.add_evidence(evidence), product)
    if log == -math.inf:
        check_evidence_possible(model.engine, model.terms[0])
    return (min(value, 1.0), min(log, 0.0)) if evidence else (1.0, 0.0)


def compute_total(model: Model) -> float:
    """Return the first table's total, times the share that each conditioning retains."""
    nested = []
    term = model.terms[0]
    while isinstance(term, DerivedTerm) and term.total is None and term.cache.total is None:
        nested.append(term)
        term = term.base.terms[0]
    weight = term.cache.total if term.total is None else term.total
    assert weight is not None
    for derived in reversed(nested):
        if derived.conditioned_variables:
            check_evidence_possible(model.engine, derived)
            product = run_trampoline(derived.base.build_product(derived.conditioned_variables))
            conditioned = derived.apply_conditioning(product)
            weight *= compute_mass_ratio(model.engine, conditioned, product)[0]
        derived.cache.total = weight
    return weight


def has_rows(engine: Engine, factor: Factor) -> bool:
    select = t"SELECT 1 AS one FROM {factor.step} LIMIT 1"
    first_row = build_query("first_row", select, row_count=1, max_rows=1)
    return bool(engine.fetch_rows(first_row).num_rows)


def has_unmatched(engine: Engine, left: Factor, right: Factor) -> bool:
    """Return whether a row of `left` matches no row of `right`, whose variables it must have."""
    left = drop_weights(left._replace(step=left.step.summand_step))
    left = join_factors([left]) if left.filters else left
    # Each row has at most one match. Counting matches is several times faster than an anti-join.
    aggregates = {"n": t"(SELECT count(*) FROM {left.step}) - count(*)"}
    query = aggregate_join("unmatched_count", [left, drop_weights(right)], aggregates)
    return bool(engine.fetch_rows(query)[0][0].as_py())


def check_evidence_possible(engine: Engine, term: Term) -> None:
    """Raise `ImpossibleEvidenceError` if `term` is conditioned on an event of probability 0."""
    if not isinstance(term, DerivedTerm) or term.cache.is_possible:
        return
    if term.evidence or term.weights:
        factors = drop_constant_factors(run_trampoline(term.build_product(())).apply_evidence(), ())
        if factors and not has_rows(engine, marginalize_factors(factors, (), engine.backend.costs)):
            raise ImpossibleEvidenceError(
                f"The evidence{_format_evidence(term.evidence)} has probability 0 in this model, "
                "so nothing can be conditioned on it.",
                "Use `probability` to find which part of it is impossible.",
            )
    term.cache.is_possible = True


def _format_evidence(evidence: Evidence) -> str:
    def format_labels(labels: LabelSelection) -> str:
        if isinstance(labels, LabelSubset):
            return f"in {labels.description}"
        text = format_list(sorted(labels, key=str), 4) if labels else ""
        return f"= {text}" if len(labels) == 1 else f"in [{text}]"

    parts = [f" {variable} {format_labels(labels)}" for variable, labels in evidence.items()]
    return ",".join(parts[:8]) + (f" and {len(parts) - 8:,} more" if len(parts) > 8 else "")


@override_size_advice(
    "Counting the rows requires this step. Take a `marginal` on fewer variables, restrict the "
    "model with `given`, or draw a `sample`."
)
def count_rows(engine: Engine, factors: Sequence[Factor]) -> int:
    """Count the rows of the join of `factors` by variable elimination, without enumerating them.

    The count is exact below `MAX_EXACT_COUNT`, and has 10 significant digits above it.
    """
    supports = [drop_weights(factor) for factor in factors or [UNIT_FACTOR]]

    def build_count(*, exact: bool) -> Factor:
        unit_factors = [set_unit_weights(factor, exact=exact) for factor in supports]
        return marginalize_factors(unit_factors, (), engine.backend.costs)

    value, log = fetch_scalar(engine, build_count(exact=False))
    if value < 1e9:
        return round(value)
    if value < MAX_EXACT_COUNT:
        exact = build_count(exact=True)
        digits = aggregate_join("digits", [exact], {"digits": "CAST(sum(p) AS VARCHAR)"})
        return int(engine.fetch_rows(digits)[0][0].as_py())
    exponent = int(log / math.log(10)) - 9
    return int(round(math.exp(log - exponent * math.log(10))) * 10**exponent)
