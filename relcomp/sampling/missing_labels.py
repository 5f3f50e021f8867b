"""Detection and exclusion of imputed values that would be the missing label."""

from collections.abc import Collection, Mapping

import numpy as np

from relcomp.arrays import Mask
from relcomp.inference.cases.case_encoding import EncodedCases
from relcomp.inference.cases.case_posteriors import compute_log_probabilities
from relcomp.labels.domain import Domain
from relcomp.labels.subsets import LabelSubset
from relcomp.model.derived_terms import condition_model
from relcomp.model.factor_product import Evidence
from relcomp.model.model import Model
from relcomp.sql.operators import build_query


def has_missing_label(domain: Domain) -> bool:
    return domain.non_missing_count < domain.size


def find_variable_with_missing_draws(
    model: Model, cases: EncodedCases, gaps: Mapping[str, Mask]
) -> str | None:
    """Return the first variable whose missing label is possible in one of its `gaps`, or None.

    A domain may have the missing label although the model's or a record's evidence excludes it.
    """
    for variable, domain in model.schema.get_output_domains(gaps).items():
        if has_missing_label(domain):
            rows = np.flatnonzero(gaps[variable])
            codes = {v: column[rows] for v, column in cases.codes.items()}
            codes[variable] = np.full(len(rows), domain.size - 1, np.int32)
            domains = cases.domains | {variable: domain}
            output = compute_log_probabilities(model, EncodedCases(len(rows), domains, codes, {}))
            select = t"SELECT max({output.fields[-1].sql}) AS log_p FROM {output.step}"
            if model.engine.fetch_rows(build_query("maximum", select))[0][0].as_py() > -np.inf:
                return variable
    return None


def exclude_missing_labels(model: Model, variables: Collection[str]) -> Model:
    """Return `model` given that none of `variables` has the missing label."""
    evidence: Evidence = {
        variable: LabelSubset(domain, [0, domain.non_missing_count], "is not missing")
        for variable, domain in model.schema.get_output_domains(variables).items()
        if has_missing_label(domain)
    }
    return condition_model(model, evidence)
