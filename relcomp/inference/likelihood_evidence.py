"""Likelihood (virtual) evidence: an uncertain observation, as a weight for each label."""

import math
from collections.abc import Mapping
from decimal import Decimal
from numbers import Real

import numpy as np
import pyarrow as pa

from relcomp.engine.table_loading import load_table
from relcomp.errors import InputError, format_list
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.domain import STRING_DTYPE
from relcomp.labels.encoding import encode_column
from relcomp.lazy_imports import is_series
from relcomp.model.evidence_conditions import resolve_labels
from relcomp.model.model import Schema
from relcomp.sql.factors import Factor
from relcomp.sql.operators import scale_weights


def build_likelihood_factor(schema: Schema, variable: str, weights: object) -> Factor:
    """Validate a user's `weights`, a mapping from label to weight, and return them as a factor."""
    description = f"the likelihood of {variable!r}"
    if not (isinstance(weights, Mapping) or is_series(weights)):
        raise InputError(
            f"Expected a dict of labels and weights for {description}, such as "
            f"{{'yes': 0.8, 'no': 0.1}}, not a {type(weights).__name__}."
        )
    label_weights: dict[CanonicalString, float] = {}
    for label, weight in weights.items():
        if not (isinstance(weight, Real | Decimal) and 0 <= float(weight) < math.inf):
            raise InputError(
                f"In {description}, {label!r} has the weight {weight!r}.",
                "It must be a finite number and not negative.",
            )
        if to_canonical_string(label) in label_weights:
            raise InputError(
                f"In {description}, the label {label!r} has two weights.", "Give it one."
            )
        label_weights[to_canonical_string(label)] = float(weight)
    resolve_labels(schema, variable, weights.keys())
    _check_all_labels_weighted(schema, variable, label_weights)
    if not any(label_weights.values()):
        raise InputError(
            f"Every weight in {description} is 0.", "At least one label must be possible."
        )
    labels = encode_column(pa.chunked_array([pa.array(list(label_weights), STRING_DTYPE)]))
    values = np.array(list(label_weights.values()))
    table, total = load_table(schema.engine, description, "likelihood", {variable: labels}, values)
    return scale_weights(Factor(table, (variable,)), total)


def _check_all_labels_weighted(
    schema: Schema, variable: str, label_weights: Mapping[CanonicalString, float]
) -> None:
    # Neither 0 nor 1 is a safe default for an omitted label.
    domain = schema.domains[variable][0]
    if len(domain.find_codes(label_weights)) < domain.size:
        missing = [
            text
            for text in domain.get_first_strings(len(label_weights) + 5)
            if text not in label_weights
        ]
        raise InputError(
            f"The likelihood of {variable!r} has no weight for {format_list(missing[:5])}.",
            "Give every label a weight; use 0 to exclude a label.",
        )
