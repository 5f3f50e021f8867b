"""The `SourceLoader` protocol, and the two loading strategies that its implementations share.

`load_via_arrow` reads a source into memory through the readers. `load_via_sql` encodes a table
inside the database, so that its rows never pass through Python.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from dataclasses import dataclass, field
from functools import partial
from typing import Protocol, cast

import numpy as np
import pyarrow as pa

from relcomp.arrays import Mask
from relcomp.engine.engine import Engine
from relcomp.engine.table_loading import LoadedTable, encode_columns, load_table
from relcomp.errors import InputError
from relcomp.io.readers import Column, ReadOptions, read_weighted, select_columns
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.source_table import SourceTable
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.domain import create_transient_domain
from relcomp.labels.encoding import EncodedColumn
from relcomp.lazy_imports import is_series, pd
from relcomp.loading.label_encoders import LabelEncoder
from relcomp.loading.sql_scan import (
    TableScan,
    WeightSummary,
    load_scan,
    query_weight_profile,
)
from relcomp.loading.survey_reader import read_survey
from relcomp.loading.weight_profile import (
    WeightProfile,
    check_conditional_weights,
    compute_weight_profile,
    estimate_record_weight,
)
from relcomp.model.model import Model
from relcomp.model.term_metadata import Provenance, TermMetadata
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.uncertainty.design_spec import DesignSpec
from relcomp.uncertainty.surveys import Survey


@dataclass(frozen=True)
class LoadRequest:
    """The columns and reading options for one source. No variable may have a `reserved` name."""

    variables: Sequence[str] | None
    weight: str | None
    rename: Mapping[str, str] | None = None
    row_id: str | None = None
    options: ReadOptions = field(default_factory=lambda: ReadOptions())
    reserved: Sequence[str] = ("p",)
    design: DesignSpec | None = None

    def match_weight(self, available: Sequence[str]) -> LoadRequest:
        """Return the request with `weight` in the case that the `available` columns have."""
        return replace(
            self, weight=self.weight and (find_column(available, self.weight) or self.weight)
        )

    def resolve_columns(self, name: str, available: Sequence[str]) -> dict[str, str]:
        """Map each variable to its column. `row_id` maps to a column that the loader must add."""
        row_id_column = {self.row_id: self.row_id} if self.row_id else {}
        selected = select_columns(
            name,
            [*available, *row_id_column],
            self.variables,
            weight=self.weight,
            rename=self.rename,
        )
        selected |= row_id_column
        check_variable_names(selected, self.reserved)
        return selected


class SourceLoader(Protocol):
    """Loads sources into one backend, and selects the strategy for each."""

    def load_source(self, source: object, request: LoadRequest) -> Model:
        """Load a DataFrame, an Arrow stream, a relation or a path."""

    def load_table(self, name: str, request: LoadRequest) -> Model:
        """Load the table or view `name` of the backend's database."""


def get_source_path(source: object) -> str | None:
    return os.fspath(source) if isinstance(source, str | os.PathLike) else None


def derive_name_hint(name: str | None) -> str:
    """Return the stem of the source's name, from which its SQL table is named."""
    return os.path.basename(name).partition(".")[0] if name else "table"


def load_conditional(
    engine: Engine, source: object, request: LoadRequest, given: Sequence[str]
) -> Model:
    """Load and validate a conditional table, with the `given` variables first."""
    return load_via_arrow(engine, get_source_path(source), source, request, given)


def load_via_arrow(
    engine: Engine,
    name: str | None,
    source: object,
    request: LoadRequest,
    given: Sequence[str] | None = None,
    survey: Survey | None = None,
) -> Model:
    """Read `source` into memory and load it. With `given`, validate it as a conditional table.

    `survey` has the replicates of its rows, unless they come from the request's design.
    """
    design = request.design
    replicate_names = design.replicates if design else ()
    listed = request.variables if isinstance(request.variables, Sequence) else ()
    options = request.options.copy()
    if design:  # Sampled records have no totals, though their weights may match by chance.
        options.setdefault("totals", "keep")
    table = read_weighted(
        source,
        request.variables,
        weight=request.weight,
        rename=request.rename,
        row_id=request.row_id,
        ignored_columns=[name for name in replicate_names if name not in (request.weight, *listed)],
        **options,
    )
    check_variable_names(table.columns, request.reserved)
    columns = encode_columns(table.name, table.columns)
    weights = table.weights
    if weights is None:
        weights = np.ones(len(next(iter(columns.values())).codes) if columns else 1)
        if design and not columns:
            raise InputError("Unweighted records with a `design` need at least one variable.")
    if given is not None:
        check_conditional_weights(table.name, columns, weights, given)
        columns = {variable: columns[variable] for variable in (*given, *columns)}
    categoricals = [
        variable
        for variable, column in table.columns.items()
        if variable not in table.encoded_variables and _is_unordered_categorical(column)
    ]
    positive_count = int(np.count_nonzero(weights > 0))
    has_zeros = 0 < positive_count < len(weights)
    if design:
        survey = read_survey(
            design,
            cast(SourceTable, table.source),
            table.retained_rows,
            request.weight,
            weights,
            request.options,
        )
    narrowed = {}
    if has_zeros and categoricals:
        is_weighted = survey.find_weighted_records() if survey else weights > 0
        narrowed = {v: _drop_empty_categories(columns[v], is_weighted) for v in categoricals}
    loaded = load_table(
        engine, table.name, derive_name_hint(name), {**columns, **narrowed}, weights
    )
    compute_profile = partial(compute_weight_profile, columns, weights, loaded.total)
    (term,) = _build_model(engine, name, request, loaded, positive_count, compute_profile).terms
    # A fit still needs the labels of zero-weight rows, to tell them from misspellings.
    widened_domains = {
        variable: (column.domain, create_transient_domain(columns[variable].domain))
        for variable, column in narrowed.items()
        if column is not columns[variable]
    }
    if survey:
        term = replace(
            cast(TableTerm, term), replicates=survey.build_table_weights(columns | narrowed)
        )
    return Model.from_term(engine, replace(term, domains={**term.domains, **widened_domains}))


def _drop_empty_categories(column: EncodedColumn, is_weighted: Mask) -> EncodedColumn:
    """Drop the categories whose rows all have weight 0, as `value_counts` gives unused ones."""
    # `load_table` omits the rows of weight 0, so they may take the code of any other row.
    codes = np.where(is_weighted, column.codes, column.codes[is_weighted.argmax()])
    used, codes = compact_codes(codes)
    return (
        column
        if len(used) == column.domain.size
        else EncodedColumn(column.domain.select_codes(used), codes)
    )


def _is_unordered_categorical(column: Column) -> bool:
    if is_series(column):
        return isinstance(column.dtype, pd.CategoricalDtype) and not column.dtype.ordered
    return bool(pa.types.is_dictionary(column.type) and not column.type.ordered)


def load_via_sql(
    engine: Engine,
    name: str | None,
    scan: TableScan,
    summary: WeightSummary,
    request: LoadRequest,
    encode_labels: LabelEncoder,
) -> Model:
    """Load `scan` in SQL. `summary` must be valid."""
    loaded, scan = load_scan(engine, scan, summary, encode_labels)
    compute_profile = partial(query_weight_profile, engine, scan, summary)
    return _build_model(engine, name, request, loaded, summary.positive_count, compute_profile)


def _build_model(
    engine: Engine,
    name: str | None,
    request: LoadRequest,
    loaded: LoadedTable,
    row_count: int,
    compute_profile: Callable[[], WeightProfile],
) -> Model:
    node, total = loaded
    term = TableTerm.from_factor(Factor(node, tuple(c.variable for c in node.columns)), total, name)
    weight = None
    if request.weight:
        has_all_columns = request.variables is None
        weight = estimate_record_weight(
            loaded, row_count, compute_profile, has_all_columns=has_all_columns
        )
    metadata = TermMetadata(provenance=Provenance.UNCONDITIONED, record_weight=weight)
    return Model.from_term(engine, replace(term, metadata=metadata))
