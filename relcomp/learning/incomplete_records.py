"""The distinct rows of a distribution, with each missing label read as an unobserved value."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FactorArrays, FloatArray, IntArray, fetch_factor_arrays
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import override_size_advice
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.marginal_planning import build_marginal_terms
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.model.provenance import is_unconditioned
from relcomp.model.terms import TableTerm
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.steps import LogBounds

LABEL_OPTION = Option("missing", "'label'")


class IncompleteRecords(NamedTuple):
    """The rows that have an observed value. `weights` sum to 1, and are `mass` of the source.

    Each of `codes` is `UNOBSERVED`, or an index into the variable's `label_codes`, which are codes
    of its domain. `domains` have no missing label.
    """

    engine: Engine
    domains: Mapping[str, Domain]
    label_codes: Mapping[Variable, IntArray]
    codes: Mapping[Variable, IntArray]
    weights: FloatArray
    mass: float

    @property
    def sizes(self) -> dict[Variable, int]:
        return {v: len(codes) for v, codes in self.label_codes.items()}


def needs_em(model: Model, variables: Sequence[str], *, is_smoothed: bool) -> bool:
    """Return whether counting `variables` would give a missing label a positive probability."""
    for variable, domain in model.schema.get_output_domains(variables).items():
        if domain.non_missing_count == domain.size:
            continue
        if is_smoothed and is_unconditioned(model):
            return True
        (term,) = build_marginal_terms(model, [[variable]])
        rows = fetch_factor_arrays(model.engine, term.table, {variable: domain})
        if rows.weights[rows.codes[variable] == domain.non_missing_count].any():
            return True
    return False


def fetch_incomplete_records(
    model: Model, variables: Sequence[str], *, is_smoothed: bool
) -> IncompleteRecords:
    """Return the marginal of `model` on `variables`. A smoothed model keeps unobserved labels.

    Raises:
        InputError: A variable is never observed, or the backend cannot transfer rows to arrays.
    """
    if not model.engine.backend.supports_array_transfer:
        raise InputError(
            "These records have missing values, and learning from those by EM needs DuckDB.",
            t"Load them with rc.distribution, or pass {LABEL_OPTION} if a missing value is a "
            t"category.",
        )
    source_domains = model.schema.get_output_domains(variables)
    coding: dict[Variable, Domain] = dict(source_domains.items())
    with override_size_advice(
        t"This distribution has missing values, and EM lists all of its rows. Pass {LABEL_OPTION} "
        t"if a missing value is a category, or learn from a `sample` of it."
    ):
        rows = fetch_factor_arrays(model.engine, queries.build_marginal(model, variables), coding)
    is_answered = np.zeros(len(rows.weights), bool)
    for variable, domain in source_domains.items():
        is_answered |= rows.codes[variable] < domain.non_missing_count
    answered = rows.filter_rows(is_answered & (rows.weights > 0))
    keeps_labels = is_unconditioned(model)
    domains, label_codes, codes = {}, dict[Variable, IntArray](), dict[Variable, IntArray]()
    for variable, domain in source_domains.items():
        label_count = domain.non_missing_count
        used = np.flatnonzero(np.bincount(answered.codes[variable])[:label_count])
        if not len(used):
            raise InputError(
                f"Variable {variable!r} is missing in every record, so nothing can be learnt "
                "about it.",
                t"Leave it out, or pass {LABEL_OPTION} if a missing value is a category.",
            )
        # The result must not have a label that evidence has excluded.
        retained = np.arange(label_count) if keeps_labels else used
        domains[variable] = (
            domain if len(retained) == domain.size else domain.select_codes(retained)
        )
        used = retained if is_smoothed else used
        label_codes[variable] = np.searchsorted(retained, used)
        code_map = np.full(domain.size, UNOBSERVED, np.min_scalar_type(-len(used) - 1))
        code_map[used] = np.arange(len(used))
        codes[variable] = code_map.take(answered.codes[variable])
    codes, weights = _sort_rows(FactorArrays(codes, answered.weights))
    mass = float(weights.sum())
    return IncompleteRecords(model.engine, domains, label_codes, codes, weights / mass, mass)


def _sort_rows(rows: FactorArrays) -> FactorArrays:
    """Sort `rows`, so that no result depends on the order in which the database returned them."""
    order = np.lexsort(list(rows.codes.values()))
    return FactorArrays({v: c.take(order) for v, c in rows.codes.items()}, rows.weights.take(order))


def build_term_from_rows(
    engine: Engine, rows: FactorArrays, domains: Mapping[str, Domain]
) -> TableTerm:
    """Return a term over `domains` with the distinct `rows`, whose weights are normalised."""
    probabilities = rows.weights / rows.weights.sum()
    low = math.log(probabilities.min())
    weight = LogBounds(low, 0.0, logarithmic=low < -get_config().max_log_weight)
    values = {weight.column: np.log(probabilities) if weight.logarithmic else probabilities}
    columns = {v: (domain, rows.codes[v]) for v, domain in domains.items()}
    factor = build_factor_from_arrays(engine, "expected counts", columns, values, weight)
    return TableTerm.from_factor(factor)
