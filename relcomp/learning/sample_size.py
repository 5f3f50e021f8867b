"""Inference of a distribution's sample size, which scales a prior or a complexity penalty."""

import numpy as np

from relcomp.engine.table_loading import Weights
from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.model import queries
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model
from relcomp.model.terms import TableTerm
from relcomp.sql.operators import build_query, get_weight_bounds
from relcomp.sql.templates import render_sql

# The relative error that summation and normalization can introduce into an integer count.
INTEGER_TOLERANCE = 1e-10


def infer_sample_size(model: Model) -> float:
    """Return the total if the weights are counts, or else the effective sample size.

    Evidence scales either by its probability. Raise `InputError` if neither applies.
    """
    first_term, total = model.terms[0], queries.compute_total(model)
    # A fit or a smoothed table has a total of its own, and no longer any counts. Likelihoods
    # scale the total by an arbitrary factor.
    while (
        isinstance(first_term, DerivedTerm) and first_term.total is None and not first_term.weights
    ):
        first_term = first_term.base.terms[0]
    if isinstance(first_term, TableTerm) and first_term.total:
        if weight := first_term.metadata.record_weight:
            effective_count = total / weight.value
            if not weight.is_doubtful:
                return effective_count
            raise InputError(
                "The weights of this distribution are integers, but its rows look like the records "
                "of a survey.",
                t"If they are, pass {Option('sample_size', f'{effective_count:.6g}')}, their "
                t"effective number. If the weights are counts, pass "
                t"{Option('sample_size', f'{total:.15g}')}.",
            )
        if _has_integer_counts(model, first_term):
            return total
    raise InputError(
        f"The weights of this distribution, which sum to {total:.10g}, are not counts, so they "
        "do not determine its number of records.",
        t"Pass that number as `{Option('sample_size')}`.",
    )


def are_integers(weights: Weights) -> bool:
    rounded = weights.round()
    return bool((np.abs(weights - rounded) <= rounded * INTEGER_TOLERANCE).all())


def build_is_fractional_sql(weight: str) -> str:
    """Return the SQL condition that `weight` is not an integer."""
    return render_sql(t"abs({weight} - round({weight})) > round({weight}) * {INTEGER_TOLERANCE}")


def _has_integer_counts(model: Model, term: TableTerm) -> bool:
    p = get_weight_bounds(term.table).build_linear_sql()
    counts = t"SELECT {p} * {float(term.total or 0)} AS n FROM {term.table.step}"
    condition = build_is_fractional_sql("n")
    select = t"SELECT 1 AS one FROM ({counts}) AS counts WHERE {condition} LIMIT 1"
    return not model.engine.fetch_rows(build_query("fractions", select)).num_rows
