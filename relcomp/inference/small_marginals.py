"""Small marginals that an algorithm needs in memory, such as the targets of a fit.

Each counts as a query of its model. An algorithm that needs many therefore gets them from a
prepared model, instead of planning each one in SQL.
"""

from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from relcomp.arrays import FactorArrays, fetch_factor_arrays, is_dense
from relcomp.arrays.strategy import can_use_arrays
from relcomp.inference.prepared.array_results import ArrayResult
from relcomp.inference.prepared.preparation import ModelQuery, run_query
from relcomp.inference.prepared.prepared_model import PreparedModel
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.sql.joins import join_factors


def is_small_marginal(model: Model, variables: Collection[str]) -> bool:
    """Return whether `compute_marginal_rows` accepts the marginal of `model` on `variables`."""
    domains = [model.schema.domains[variable] for variable in variables]
    return (
        bool(variables)
        and can_use_arrays(model.engine)
        and is_dense((output_domain.size for output_domain, *_ in domains), 0)
        and all(d.has_local_labels and not d.is_in_database for d in chain.from_iterable(domains))
    )


def compute_marginal_rows(model: Model, variables: Sequence[str]) -> FactorArrays:
    """Return the marginal of a valid `model` in its output domains. A weight may underflow to 0.

    Raises:
        ImpossibleEvidenceError: `model` is conditioned on an event of probability 0.
    """
    query = ModelQuery.from_model(model)
    domains: Mapping[Any, Domain] = model.schema.get_output_domains(variables)

    def run_arrays(prepared: PreparedModel) -> FactorArrays | None:
        if (result := ArrayResult.from_query(prepared, query, tuple(variables))) is None:
            return None
        codes = np.unravel_index(result.cells, [domains[v].size for v in variables])
        return FactorArrays(dict(zip(variables, codes, strict=True)), result.p)

    def run_sql() -> FactorArrays:
        table = join_factors([queries.build_marginal(model, variables)], variables)
        rows = fetch_factor_arrays(model.engine, table, dict(domains.items()))
        if not len(rows.weights):
            queries.check_evidence_possible(model.engine, model.terms[0])
        return rows

    return run_query(query, run_arrays, run_sql)
