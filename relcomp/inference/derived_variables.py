"""The deterministic table that `derive` composes with a model to add a variable."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from relcomp.engine.table_loading import load_table
from relcomp.errors import InputError, format_list
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.column_ops import normalize_column
from relcomp.labels.domain import Codes
from relcomp.labels.encoding import EncodedColumn, encode_column
from relcomp.lazy_imports import is_series, pd
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.provenance import is_unconditioned, mark_unconditioned
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import recode_factor

# Values of these inferred types get a native pandas dtype, which also defines their order.
_NATIVE_INFERRED_DTYPES = "datetime", "timedelta", "period", "interval", "mixed-integer-float"


def build_derivation_table(model: Model, name: str, variable: str, how: Any) -> Model:
    """Return the table that defines `name` as `how` applied to `variable` of a valid `model`.

    A label that evidence excludes is neither passed to a function nor required in a mapping.
    """
    domain = model.schema.domains[variable][0]
    unconditioned = is_unconditioned(model)
    codes = (
        np.arange(domain.size, dtype=np.int32)
        if unconditioned
        else _fetch_possible_codes(model, variable)
    )
    labels = [*domain.to_python_labels(), None]
    if isinstance(how, Mapping) or is_series(how):
        mapped = _canonicalize_mapping(how)
        canonical_labels = list(map(to_canonical_string, labels))
        is_mapped = np.array([text is None or text in mapped for text in canonical_labels])
        if not is_mapped[codes].all():
            required_codes = _fetch_possible_codes(model, variable) if unconditioned else codes
            if missing := [labels[code] for code in required_codes[~is_mapped[required_codes]]]:
                raise InputError(
                    f"The mapping for {name!r} lacks {format_list(missing, 5)} of {variable!r}.",
                    "Map every label, possibly to None, or pass a function such as `mapping.get`.",
                )
            codes = codes[is_mapped[codes]]
        values = [mapped.get(canonical_labels[code]) for code in codes.tolist()]
    else:
        values = [None if (x := labels[code]) is None else how(x) for code in codes.tolist()]
    columns = {
        variable: EncodedColumn(domain, codes),
        name: _encode_derived_labels(name, values, how),
    }
    table, _ = load_table(model.engine, repr(name), name, columns, np.ones(len(codes)))
    term = TableTerm.from_factor(Factor(table, (variable, name)), name=f"derive({name})")
    return Model.from_term(model.engine, mark_unconditioned(term) if unconditioned else term)


def _fetch_possible_codes(model: Model, variable: str) -> Codes:
    """Return the sorted codes of `variable` that have positive probability."""
    factors, _ = queries.factorize_marginal(model, [variable])
    rows = recode_factor(
        join_factors(list(map(drop_weights, factors))), model.schema.get_output_domains([variable])
    )
    return np.sort(np.asarray(model.engine.fetch_rows(rows.step)[0], np.int32))


def _canonicalize_mapping(
    mapping: Mapping[Any, Any] | pd.Series[Any],
) -> dict[CanonicalString, Any]:
    canonical_mapping: dict[CanonicalString, Any] = {}
    for label, value in mapping.items():
        previous = canonical_mapping.setdefault(to_canonical_string(label), value)
        if previous is not value and to_canonical_string(previous) != to_canonical_string(value):
            raise InputError(
                f"The mapping sends the label {label!r} to both {previous!r} and {value!r}.",
                "Map each label to one value.",
            )
    return canonical_mapping


def _encode_derived_labels(name: str, values: list[Any], how: Any) -> EncodedColumn:
    """Encode the new labels `values`. If `how` is a categorical Series, they keep its order."""
    if unhashable := [cls for cls in set(map(type, values)) if cls.__hash__ is None]:
        raise InputError(
            f"A {unhashable[0].__name__} cannot be a label of {name!r}.",
            "Give each label a single value.",
        )
    dtype = getattr(how, "dtype", None)
    column = pd.Series(values, dtype=dtype if isinstance(dtype, pd.CategoricalDtype) else object)
    if pd.api.types.infer_dtype(column) in _NATIVE_INFERRED_DTYPES:
        column = pd.Series(values)
    return encode_column(normalize_column(column), f"The variable {name!r}")
