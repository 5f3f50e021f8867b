"""Quantile bins, which replace a numeric variable's many values by a few of similar mass."""

import numpy as np

from relcomp.engine.uploads import build_factor_from_arrays, build_index_column
from relcomp.inference.statistics.grouped_statistics import is_numeric
from relcomp.labels.label_order import parse_decimal_labels
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor

BIN_COUNT = 5


def build_quantile_bins(model: Model, variable: str, max_label_count: int) -> Factor | None:
    """Return a table of `variable` and its bin, which is a new, anonymous variable.

    Return None unless the model has more than `max_label_count` numbers as labels of `variable`.
    Equal values share a bin, and the missing label has its own.
    """
    domain = model.schema.domains[variable][0]
    if domain.non_missing_count <= max_label_count or not is_numeric(domain):
        return None
    marginal = recode_factor(queries.build_marginal(model, [variable]), {variable: domain})
    key, weight = marginal.scope[variable].sql_name, get_weight_bounds(marginal).build_linear_sql()
    step = build_query("values", t"SELECT {key} AS code, {weight} AS p FROM {marginal.step}")
    codes, p = (column.to_numpy() for column in model.engine.fetch_rows(step).columns)
    order = np.flatnonzero(codes < domain.non_missing_count)
    if len(order) <= max_label_count:
        return None
    numbers = parse_decimal_labels(domain)
    order = order[np.argsort(codes[order] if numbers is None else numbers[codes[order]])]
    midpoints = (np.cumsum(p[order]) - p[order] / 2) / p[order].sum()
    bins = np.full(len(codes), BIN_COUNT)
    bins[order] = np.minimum(BIN_COUNT * midpoints, BIN_COUNT - 1)
    columns = {variable: (domain, codes), object(): (build_index_column(BIN_COUNT + 1)[0], bins)}
    return build_factor_from_arrays(model.engine, "bins", columns)
