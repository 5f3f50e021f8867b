"""Models that are learnt from incomplete records. They hold family tables, and no records."""

from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from relcomp.engine.progress import show_progress
from relcomp.expressions.running_intersection import find_running_intersection_violation
from relcomp.labels.encoding import EncodedColumn
from relcomp.learning.expectation_maximization import EMProblem, Estimate
from relcomp.learning.incomplete_records import build_term_from_rows, fetch_incomplete_records
from relcomp.learning.smoothing import build_smoothed_model
from relcomp.learning.structural_em import search_structure
from relcomp.model import queries
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import build_sequence
from relcomp.model.provenance import inherit_provenance


class EMOptions(NamedTuple):
    """The arguments of `learn`. `sample_size` is used only with a prior or a penalty."""

    prior: float
    sample_size: float
    tol: float
    max_iterations: int


class EMResult(NamedTuple):
    """A `model`, and the largest `change` of a probability in its last iteration."""

    model: Model
    change: float


def fit_incomplete_records(
    model: Model, scopes: Sequence[Sequence[str]], options: EMOptions
) -> EMResult:
    """Return the sequence on `scopes` that maximises the likelihood of the observed values."""
    variables = list(dict.fromkeys(variable for scope in scopes for variable in scope))
    with show_progress("Learning", unit="iterations") as progress:
        records = fetch_incomplete_records(model, variables, is_smoothed=options.prior > 0)
        problem = EMProblem(records, scopes, _scale_prior(options, records.mass))
        estimate = problem.estimate_counts(options.tol, options.max_iterations, progress)
        return _build_result(model, problem, estimate, options)


def learn_from_incomplete_records(
    model: Model, max_size: int, target: str | None, options: EMOptions
) -> EMResult:
    """Return a decomposable model, whose terms are selected by structural EM."""
    with show_progress("Learning", unit="iterations") as progress:
        records = fetch_incomplete_records(model, model.variables, is_smoothed=options.prior > 0)
        sample_size, prior = options.sample_size * records.mass, _scale_prior(options, records.mass)
        problem, counts = search_structure(records, max_size, target, sample_size, prior, progress)
        estimate = problem.estimate_counts(options.tol, options.max_iterations, progress, counts)
        return _build_result(model, problem, estimate, options)


def _scale_prior(options: EMOptions, mass: float) -> float:
    """Return the prior as a share of the answered records, capped where it makes tables uniform."""
    return min(options.prior / options.sample_size / mass, 1e30) if options.prior else 0.0


def _build_result(
    source: Model, problem: EMProblem, estimate: Estimate, options: EMOptions
) -> EMResult:
    records, scopes = problem.records, problem.scopes
    families, domains = problem.list_family_rows(estimate.counts), records.domains
    if options.prior:
        counts = {
            child: (
                {
                    str(v): EncodedColumn(domains[str(v)], codes.astype(np.int32))
                    for v, codes in rows.codes.items()
                },
                rows.weights * (options.sample_size * records.mass),
            )
            for child, rows in families.items()
        }
        model = build_smoothed_model(source, scopes, counts, options.prior)
        return EMResult(model, estimate.change)
    # The family of a scope's last new variable has all of the scope's variables.
    rows_by_scope = {frozenset(rows.codes): rows for rows in families.values()}
    total = queries.compute_total(source)
    terms = [
        build_term_from_rows(source.engine, rows_by_scope[frozenset(s)], {v: domains[v] for v in s})
        for s in scopes
    ]
    terms = inherit_provenance(source, [replace(term, total=total) for term in terms])
    schema = Schema.from_domains(source.engine, {v: (domains[v],) for v in families})
    is_valid = find_running_intersection_violation(list(map(frozenset, scopes))) is None
    return EMResult(build_sequence(schema, terms, total, valid=is_valid), estimate.change)
