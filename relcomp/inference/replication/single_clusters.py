"""Detecting ratios whose domain has one sampled cluster, so that their variance is unknown.

Scaling a cluster's weights leaves such a ratio unchanged. A replicate that empties the domain
reveals this, but a grouped jackknife empties none, and a composition or a fit refills it.
"""

import numpy as np

from relcomp.arrays.row_matching import CodeColumns, rank_shared_cells
from relcomp.inference.replication.error_estimation import ErrorEstimates
from relcomp.inference.replication.small_areas import count_clusters
from relcomp.inference.replication.statistic import Statistic
from relcomp.model.derived_terms import unwrap_derived
from relcomp.model.model import Model
from relcomp.model.recipes import has_design, list_nested_terms, list_survey_tables
from relcomp.sql.operators import build_query
from relcomp.sql.outer_join import build_outer_join, name_key_columns


def mask_single_clusters(statistic: Statistic, estimates: ErrorEstimates) -> ErrorEstimates:
    """Return `estimates` with NaN in place of the error and the interval of each such ratio."""
    name, model, by, total = statistic
    is_ratio = name != "sum" and (name != "count" or total is not None)
    # A fit's multipliers vary within a cluster, which gives a small spurious error instead of 0.
    has_fit = any(term.metadata.fit for term in list_nested_terms(model))
    is_masked = (estimates.se == 0) | has_fit
    if not (is_ratio and is_masked.any() and _has_clusters(model)) or _is_exact(model):
        return estimates
    counts, engine = count_clusters(statistic, by), model.engine
    domains = {v: estimates.keys[v][0] for v in by}
    keys = name_key_columns(domains)
    table = build_outer_join([counts], domains) if by else counts.output.step
    count = "cluster_count" if by else counts.values["cluster_count"]
    select = t"SELECT {[*keys.values(), count]} FROM {table} AS counts WHERE {count} < 1 + 1e-9"
    rows = engine.fetch_rows(build_query("single_clusters", select))
    if not rows.num_rows:
        return estimates
    if by:
        single_codes: CodeColumns = {
            v: rows[key].to_numpy().astype(np.int32) for v, key in keys.items()
        }
        codes: CodeColumns = {v: estimates.keys[v][1] for v in by}
        cells, single_cells, _ = rank_shared_cells(engine, codes, single_codes, list(by))
        is_masked &= np.isin(cells, single_cells)
    se, lower, upper = np.where(is_masked, np.nan, [estimates.se, estimates.lower, estimates.upper])
    return estimates._replace(se=se, lower=lower, upper=upper)


def _has_clusters(model: Model) -> bool:
    """Return whether every survey identifies its clusters, which replicate columns do not."""
    weights = (table.replicates for table in list_survey_tables(model))
    return all(w and w.records and w.records.clusters is not None for w in weights)


def _is_exact(model: Model) -> bool:
    """Return whether `model` is a marginal of a first table that has no design."""
    base, evidence, weights = unwrap_derived(model)
    first = base.terms[0]
    variables = {*model.variables, *evidence, *(v for weight in weights for v in weight.scope)}
    return variables <= set(first.domains) and not has_design(Model.from_term(model.engine, first))
