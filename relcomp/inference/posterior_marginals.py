"""The marginals of many single variables at once, from a prepared model or from SQL."""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray
from relcomp.config import get_config
from relcomp.engine.materialization import union_in_batches
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.inference.marginal_planning import list_queries, plan_marginals
from relcomp.inference.prepared.preparation import ModelQuery, run_query
from relcomp.inference.prepared.prepared_model import PreparedModel
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.model.provenance import inherit_provenance
from relcomp.model.term_metadata import Origin, TermMetadata
from relcomp.model.terms import TableTerm
from relcomp.model.trampoline import run_trampoline
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor
from relcomp.sql.steps import LogBounds, Query


class _LabelProbabilities(NamedTuple):
    """The codes with positive probability, and their probabilities (logs, if `logarithmic`)."""

    codes: IntArray
    weights: FloatArray
    logarithmic: bool = False


def compute_variable_marginals(model: Model, origins: Mapping[str, Origin]) -> dict[str, Model]:
    """Eagerly compute the marginal of each variable of `origins`, as a table with that origin.

    Raises:
        ImpossibleEvidenceError: The evidence of `model` has probability 0.
    """
    if not (variables := list(origins)):
        return {}
    run_arrays = partial(_compute_in_arrays, model, variables)
    run_sql = partial(_compute_in_sql, model, variables)
    probabilities, total = run_query(ModelQuery.from_model(model), run_arrays, run_sql)
    terms = [
        _build_marginal_term(model, v, marginal, total, origins[v])
        for v, marginal in zip(variables, probabilities, strict=True)
    ]
    pairs = zip(variables, inherit_provenance(model, terms), strict=True)
    return {variable: Model.from_term(model.engine, term) for variable, term in pairs}


def _compute_in_arrays(
    model: Model, variables: Sequence[str], prepared: PreparedModel
) -> tuple[list[_LabelProbabilities], float] | None:
    base, evidence, weights = ModelQuery.from_model(model)
    label_sums = prepared.compute_marginals(variables, evidence, weights)
    if label_sums is None or not label_sums[0].any():
        return None
    probabilities = [
        _LabelProbabilities(sums.nonzero()[0], sums[sums > 0] / sums.sum()) for sums in label_sums
    ]
    return probabilities, queries.compute_total(base) * float(label_sums[0].sum())


def _compute_in_sql(
    model: Model, variables: Sequence[str]
) -> tuple[list[_LabelProbabilities], float]:
    engine, domains = model.engine, model.schema.get_output_domains(variables)
    queries.check_evidence_possible(engine, model.terms[0])
    product = run_trampoline(model.build_product(domains))
    factors = queries.filter_factors(product, domains)
    scopes = [[variable] for variable in variables]
    planned = plan_marginals(model, factors, scopes, is_normalized=product.is_normalized)
    tables = [recode_factor(table, domains) for table in planned]
    with engine.lock_backend():
        engine.cache_steps(*(step for step in list_queries(tables) if step.is_reusable))
        rows = engine.fetch_rows(
            union_in_batches(engine, [_select_with_tag(t, i) for i, t in enumerate(tables)])
        )
    tags, codes, weights = (column.to_numpy() for column in rows.sort_by("tag").columns)
    offsets = tags.searchsorted(np.arange(1, len(tables)))
    logarithmic = (get_weight_bounds(table).logarithmic for table in tables)
    probabilities = map(
        _LabelProbabilities,
        np.split(codes, offsets),
        np.split(weights, offsets),
        logarithmic,
        strict=True,
    )
    return list(probabilities), queries.compute_total(model)


def _select_with_tag(table: Factor, tag: int) -> Query:
    code, weight = table.step.column_names[0], get_weight_bounds(table).column
    select = t"SELECT {tag} AS tag, {code} AS code, {weight} AS weight FROM {table.step}"
    return build_query("marginals", select)


def _build_marginal_term(
    model: Model, variable: str, marginal: _LabelProbabilities, total: float, origin: Origin
) -> TableTerm:
    codes, weights, logarithmic = marginal
    low = float(weights.min()) if logarithmic else math.log(weights.min())
    bounds = LogBounds(low, 0.0, logarithmic and low < -get_config().max_log_weight)
    weights = np.exp(weights) if logarithmic and not bounds.logarithmic else weights
    domains = model.schema.domains[variable]
    columns = {variable: (domains[0], codes)}
    table = build_factor_from_arrays(
        model.engine, "marginal", columns, {bounds.column: weights}, bounds
    )
    metadata = TermMetadata(origin=origin)
    return TableTerm(table=table, total=total, domains={variable: domains}, metadata=metadata)
