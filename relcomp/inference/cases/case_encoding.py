"""Encoding of a user's records as evidence, in the domains of a model."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import IntArray
from relcomp.engine.table_loading import encode_columns
from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.hints import Option
from relcomp.io.readers import RecordTable
from relcomp.labels.canonical import fold_name, to_canonical_string
from relcomp.labels.column_ops import Column
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import EncodedColumn, encode_column
from relcomp.model.conditional_terms import find_smoothed_variables
from relcomp.model.model import Model

# The codes of a missing value, and of a label that the variable's domain lacks.
UNOBSERVED = -1
UNKNOWN = -2
# Limits for diagnosing a mismatched column: labels in the message, and model labels compared.
MAX_EXAMPLE_LABELS = 6
MAX_COMPARED_LABELS = 10_000
# With fewer cases, a smoothed variable may plausibly have only unseen labels.
MIN_CASES_FOR_MISMATCH = 20


class EncodedCases(NamedTuple):
    """`case_count` records, with a column of `codes` for each variable in `domains`.

    `unseen` counts, by variable, the labels that a smoothed model lacks. They were treated as
    `unseen_policy` says: "unobserved" or "impossible".
    """

    case_count: int
    domains: dict[str, Domain]
    codes: dict[str, IntArray]
    unseen: dict[str, int]
    unseen_policy: str = "unobserved"

    @property
    def observed_variables(self) -> list[str]:
        """The variables that at least one case observes."""
        return [variable for variable, codes in self.codes.items() if (codes != UNOBSERVED).any()]

    @property
    def summary_lines(self) -> list[str]:
        """The lines of a result's summary that report `unseen`."""
        counts = ", ".join(f"{n:,} of {variable!r}" for variable, n in self.unseen.items())
        return [f"  Unseen labels, taken as {self.unseen_policy}: {counts}"] if counts else []


def encode_cases(
    frame: RecordTable,
    model: Model,
    ignore: Collection[str] = (),
    *,
    missing_is_label: bool = False,
    unseen_policy: str = "unobserved",
) -> EncodedCases:
    """Encode the columns of `frame` that are variables, sharing no memory with `frame`.

    The codes are those of each variable's leftmost table, since any other label has probability 0.
    For a smoothed variable, such a label is treated as `unseen_policy` says. A missing value is
    unobserved, unless `missing_is_label` is set and the variable has the missing label.
    """
    schema, smoothed = model.schema, find_smoothed_variables(model)
    domains = schema.get_output_domains(
        v for v in schema.variables if v in frame.columns and v not in ignore
    )
    codes, unseen = {}, {}
    # Only the categories of a categorical are encoded, which saves several passes over its rows.
    categoricals = {v: c for v in domains if (c := _get_categorical(frame.columns[v])) is not None}
    columns = encode_columns(
        frame.name, {v: frame.columns[v] for v in domains if v not in categoricals}
    )
    for variable, domain in domains.items():
        matches_missing = missing_is_label and domain.non_missing_count < domain.size
        missing_code = domain.size - 1 if matches_missing else UNOBSERVED
        if variable in categoricals:
            categorical = categoricals[variable]
            description = f"Column {variable!r} of {frame.name}"
            code_map = _map_categories(categorical.dictionary, domain, description)
            column_codes = _map_indices(categorical.indices, code_map)
        else:
            code_map = _build_code_map(columns[variable].domain, domain)
            column_codes = code_map.take(columns[variable].codes)
        if column_codes.max(initial=UNOBSERVED) < 0:
            may_be_new = variable in smoothed and frame.row_count < MIN_CASES_FOR_MISMATCH
            column = columns.get(variable) or encode_column(frame.columns[variable])
            if mismatched := _find_mismatched_labels(
                column, schema.domains[variable], may_be_new=may_be_new
            ):
                raise _build_mismatch_error(frame.name, variable, mismatched, domain)
        if missing_code != UNOBSERVED:
            column_codes[column_codes == UNOBSERVED] = missing_code
        if variable in smoothed and (code_map == UNKNOWN).any():
            unknown = np.flatnonzero(column_codes == UNKNOWN)
            unseen[variable] = len(unknown)
            if unseen_policy == "unobserved":
                column_codes[unknown] = UNOBSERVED
        codes[variable] = column_codes
    unseen = {variable: count for variable, count in unseen.items() if count}
    return EncodedCases(frame.row_count, domains, codes, unseen, unseen_policy)


def _get_categorical(column: Column) -> pa.DictionaryArray | None:
    is_categorical = isinstance(column, pa.ChunkedArray) and pa.types.is_dictionary(column.type)
    return column.chunk(0) if is_categorical and column.num_chunks == 1 and len(column) else None


def _build_code_map(column_domain: Domain, model_domain: Domain) -> IntArray:
    """Return the evidence code of each label, as in `EncodedCases`."""
    model_codes = column_domain.map_codes_to(model_domain)
    code_map = np.where(model_codes < 0, UNKNOWN, model_codes).astype(
        _select_code_dtype(model_domain)
    )
    if column_domain.labels.null_count:
        code_map[-1] = UNOBSERVED
    return code_map


def _map_categories(categories: pa.Array, model_domain: Domain, description: str) -> IntArray:
    """Return the evidence code of each of `categories`, which may repeat or be null."""
    if (
        model_domain.has_local_labels
        and not categories.null_count
        and categories.equals(model_domain.labels)
    ):
        return np.arange(len(categories), dtype=_select_code_dtype(model_domain))
    domain, codes = encode_column(pa.chunked_array([categories]), description)
    return _build_code_map(domain, model_domain).take(codes)


def _select_code_dtype(domain: Domain) -> np.dtype[Any]:
    """Return the narrowest signed dtype that holds `code - UNKNOWN` for every code of `domain`."""
    return np.min_scalar_type(UNKNOWN - domain.size)


def _map_indices(indices: pa.Array, code_map: IntArray) -> IntArray:
    """Return a new array of `code_map[indices]`, with `UNOBSERVED` for a null index."""
    validity, data = indices.buffers()
    rows = slice(indices.offset, indices.offset + len(indices))
    # A null slot has an arbitrary value.
    values = np.frombuffer(data, indices.type.to_pandas_dtype(), rows.stop)[rows]
    is_identity = (code_map == np.arange(len(code_map))).all()
    codes = values.astype(code_map.dtype) if is_identity else code_map.take(values, mode="clip")
    if indices.null_count:
        is_valid = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows]
        # All bits of `UNOBSERVED` are set.
        codes |= is_valid.view(np.int8) - 1
    return codes


def _find_mismatched_labels(
    column: EncodedColumn, model_domains: Sequence[Domain], *, may_be_new: bool
) -> list[object]:
    """Return example labels if `column` seems to use another coding than the model, else [].

    That requires all its labels to be unknown. They must also have another type, or differ from the
    model's only in case or whitespace, or be several while `may_be_new` is false.
    """
    column_domain, codes = column
    used_codes = [
        code
        for code in np.unique(codes).tolist()
        if code < column_domain.size - column_domain.labels.null_count
    ]
    if not used_codes or any(
        (column_domain.map_codes_to(domain)[used_codes] >= 0).any() for domain in model_domains
    ):
        return []
    labels = [column_domain.get_label(code) for code in used_codes[:MAX_EXAMPLE_LABELS]]
    model_labels = {
        fold_name(text) for text in model_domains[0].get_first_strings(MAX_COMPARED_LABELS) if text
    }
    if (
        (len(used_codes) > 1 and not may_be_new)
        or all(
            _get_label_type(column_domain) != _get_label_type(domain) for domain in model_domains
        )
        or all(fold_name(to_canonical_string(label) or "") in model_labels for label in labels)
    ):
        return labels
    return []


def _get_label_type(domain: Domain) -> object:
    """Return a key for the dtype of `domain` that is equal for all numeric dtypes."""
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return "number" if any(predicate(domain.dtype) for predicate in predicates) else domain.dtype.id


def _build_mismatch_error(
    source: str, variable: str, labels: Sequence[object], model_domain: Domain
) -> InputError:
    model_labels = [
        model_domain.get_label(code) for code in range(min(model_domain.size, MAX_EXAMPLE_LABELS))
    ]
    return InputError(
        f"The model knows none of the labels in column {variable!r} of {source}. The column "
        f"has {format_list(labels)}, where the model has {format_list(model_labels)}.",
        "Recode the column, or drop it if it is not evidence.",
    )


def read_cases(
    frame: RecordTable,
    model: Model,
    ignore: Collection[str] = (),
    keep: Collection[str] = (),
    *,
    unseen_policy: str = "unobserved",
) -> EncodedCases:
    """Encode `frame`, in which each column must be a variable, or be in `ignore` or `keep`."""
    for argument, names in (("ignore", ignore), ("keep", keep)):
        for name in names:
            if not isinstance(name, str) or name not in frame.columns:
                raise InputError(
                    f"`{argument}` names {name!r}, which is not a column of {frame.name}."
                    f"{format_suggestions(str(name), frame.columns)} "
                    f"Its columns are {format_list(frame.columns)}."
                )
    schema, expected = model.schema, {*model.variables, *ignore, *keep}
    unexpected = [name for name in frame.columns if name not in expected]
    if unexpected:
        ignore_option = Option("ignore", f"[{format_list([*ignore, *unexpected])}]")
        raise InputError(
            f"Column {unexpected[0]!r} of {frame.name} is not a variable of the model."
            f"{format_suggestions(unexpected[0], schema.variables)}",
            t"Rename it, or pass {ignore_option} if it is not evidence.",
            f"The variables are {format_list(schema.variables, 30)}.",
        )
    return encode_cases(frame, model, ignore, unseen_policy=unseen_policy)


def find_known_cases(case_count: int, columns: Iterable[IntArray]) -> IntArray:
    """Return the indices of the cases that have no `UNKNOWN` code in `columns`."""
    is_known = np.ones(case_count, bool)
    for codes in columns:
        if codes.min(initial=0) == UNKNOWN:
            is_known &= codes != UNKNOWN
    return np.flatnonzero(is_known)
