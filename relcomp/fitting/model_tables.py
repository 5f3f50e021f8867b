"""A model's distribution and support as factors."""

import math
from collections.abc import Sequence

from relcomp.arrays import UNDERFLOW_THRESHOLD
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.inference.small_marginals import compute_marginal_rows, is_small_marginal
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import recode_factor
from relcomp.sql.steps import LogBounds, StoredTable


def build_model_table(model: Model) -> Factor:
    """Return the joint of `model` as one table, coded in its output domains."""
    table = join_factors([queries.build_marginal(model, model.variables)], model.variables)
    return recode_factor(table, model.schema.get_output_domains())


def is_stored_table(model: Model) -> bool:
    term, *others = model.terms
    return not others and isinstance(term, TableTerm) and isinstance(term.table.step, StoredTable)


def compute_model_table(model: Model) -> Factor:
    """Return `build_model_table`, computed now if it is small, for a caller that reads it often."""
    if is_stored_table(model) or not is_small_marginal(model, model.variables):
        return build_model_table(model)
    codes, weights = compute_marginal_rows(model, model.variables)
    if weights.min() < UNDERFLOW_THRESHOLD:
        return build_model_table(model)
    columns = {v: (domain, codes[v]) for v, domain in model.schema.get_output_domains().items()}
    bounds = LogBounds(math.log(weights.min()), 0.0)
    return build_factor_from_arrays(model.engine, "marginal", columns, {"p": weights}, bounds)


def build_support_factors(model: Model, variables: Sequence[str]) -> list[Factor]:
    """Return unweighted factors whose join is the support of `model` on `variables`."""
    if not variables:
        return []
    return list(map(drop_weights, queries.factorize_marginal(model, variables)[0]))
