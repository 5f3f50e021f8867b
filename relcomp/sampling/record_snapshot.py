"""A copy of a user's records, which is returned together with draws or new weights."""

from collections.abc import Mapping, Sequence
from copy import copy, replace
from typing import Any, Unpack

import numpy as np
import pyarrow as pa

from relcomp.engine.engine import Engine
from relcomp.errors import InputError, build_unknown_name_error, format_list, format_suggestions
from relcomp.io.readers import Column, ReadOptions, read_records
from relcomp.io.readers.column_names import match_columns
from relcomp.labels import decoding
from relcomp.labels.canonical import fold_name
from relcomp.labels.column_ops import Indices, drop_unused_values, is_dictionary, take_rows, to_list
from relcomp.labels.domain import Codes, Domain, remap_codes
from relcomp.labels.encoding import EncodedColumn, encode_column, encode_record_column
from relcomp.lazy_imports import is_dataframe, is_series, pd
from relcomp.sampling.ancestral_sampling import RECORD_COLUMN, create_record_table
from relcomp.sampling.gap_filling import fill_column, replace_series_rows
from relcomp.sql.output import OutputField
from relcomp.sql.steps import StoredTable


class RecordSnapshot:
    """The rows of a source at the time of a call. A DataFrame keeps its dtypes and index."""

    def __init__(self, source: object, **options: Unpack[ReadOptions]) -> None:
        source = source.copy() if is_dataframe(source) or is_series(source) else source
        self._original = source if is_dataframe(source) else None
        frame = read_records(source, **options)
        # The numbers of an Arrow or Polars table may be a view of the user's NumPy array.
        columns = {name: _copy_fixed_width(column) for name, column in frame.columns.items()}
        self.frame = replace(frame, columns=columns)
        self.row_count = self.frame.row_count

    def match_names(self, requested: Sequence[str]) -> None:
        """Rename each column that differs from one of the `requested` names only by case."""
        if self._original is not None:
            names = match_columns(self.frame.columns, requested)
            index_names = [names.get(str(name), name) for name in self._original.index.names]
            self._original = self._original.rename(columns=names).rename_axis(index_names)
        self.frame = self.frame.match_names(requested)

    def check_columns(
        self, model_variables: Sequence[str], imputed_variables: Sequence[str]
    ) -> None:
        """Raise `InputError` if a column would be silently ignored as evidence."""
        variables = {fold_name(variable): variable for variable in model_variables}
        for column in self.frame.columns:
            variable = variables.get(fold_name(column), column)
            if variable != column:
                raise InputError(
                    f"Column {column!r} of {self.frame.name} and the variable {variable!r} differ "
                    "only by case or spaces.",
                    f"Rename the column: to {variable!r} if it is that variable, and otherwise to "
                    "something else.",
                )
        if self.frame.columns.keys().isdisjoint(model_variables):
            candidates = [v for v in model_variables if v not in imputed_variables]
            suggestions = (format_suggestions(name, candidates) for name in self.frame.columns)
            raise InputError(
                f"No column of {self.frame.name} is a variable of the model, so the draws would "
                f"not depend on the records.{next(filter(None, suggestions), '')} Its columns are "
                f"{format_list(self.frame.columns)}, and the variables are "
                f"{format_list(model_variables, 30)}.",
                "Rename the columns that are evidence, or use `sample` for unconditional draws.",
            )

    def check_fillable(self, name: str) -> None:
        """Raise `InputError` if the column `name` is a level of a DataFrame's index."""
        if self._original is not None and name not in map(str, self._original.columns):
            raise InputError(
                f"{name!r} has missing values in the index of {self.frame.name}, and `impute` "
                "never changes the index.",
                f"Make it a column with reset_index({name!r}).",
            )

    def fill_gaps(self, draws: Mapping[str, tuple[Indices, EncodedColumn]]) -> RecordSnapshot:
        """Return a copy in which each column of `draws` has the given labels at the given rows."""
        filled, frame, original = copy(self), self.frame, self._original
        filled.frame = replace(frame, columns=dict(frame.columns))
        filled._original = None if original is None else original.copy()
        names = [] if original is None else list(map(str, original.columns))
        for name, (rows, labels) in draws.items():
            series = None if original is None else original.iloc[:, names.index(name)]
            column = filled.frame.columns[name] = fill_column(
                frame.columns[name],
                rows,
                labels,
                f"Column {name!r} of {frame.name}",
                is_typed=not (frame.is_grid or (series is not None and series.dtype == object)),
            )
            if series is not None and filled._original is not None:
                # The stubs of `isetitem` omit Series, which alone preserves the dtype object.
                values: Any = _copy_filled_rows(series, frame.columns[name], column, rows, labels)
                filled._original.isetitem(names.index(name), values)
        return filled

    def to_pandas(self) -> pd.DataFrame:
        if self._original is not None:
            return self._original.copy()
        columns = {
            name: _to_pandas(self.frame.get_parsed_column(name)) for name in self.frame.columns
        }
        return pd.DataFrame(columns, index=pd.RangeIndex(self.row_count))

    def to_arrow(self) -> pa.Table:
        pairs = {name: _to_arrow(self.frame.get_parsed_column(name)) for name in self.frame.columns}
        table = pa.table({name: column for name, (column, _) in pairs.items()})
        return decoding.tag_label_types(table, (domain for _, domain in pairs.values()))

    def encode_owner_column(self, on: str, domain: Domain) -> Codes:
        """Return the codes of the column `on` in `domain`, which must have all its labels."""
        if on not in self.frame.columns:
            raise build_unknown_name_error("column", on, list(self.frame.columns), self.frame.name)
        column_domain, codes = encode_column(
            self.frame.columns[on], f"Column {on!r} of {self.frame.name}"
        )
        codes = remap_codes(codes, column_domain.map_codes_to(domain))
        if len(unmatched_rows := np.flatnonzero(codes < 0)):
            labels = to_list(_to_arrow(self.frame.columns[on])[0].take(unmatched_rows).unique())
            raise InputError(
                f"{len(unmatched_rows):,} of the members in {self.frame.name} belong to no record: "
                f"none has {on} = {format_list(labels, 5)}.",
                f"Use the same labels of {on!r} in both tables, or remove those members.",
            )
        return codes

    def to_database(
        self, engine: Engine, *, preserve_text: bool = True, **extra_columns: Codes
    ) -> tuple[StoredTable, list[OutputField]]:
        """Return the records as a table, with a field for each of their columns.

        All columns but numbers are encoded, so that they are exported as labels are. With
        `preserve_text`, numbers that were read from a text file keep their original text.
        """
        fields, values = [], {RECORD_COLUMN: np.arange(self.row_count), **extra_columns}
        for index, (name, column) in enumerate(self.frame.columns.items()):
            column = column if preserve_text else self.frame.get_parsed_column(name)
            sql, domain = f"input{index}", None
            if is_series(column) or not _is_number(column.type):
                domain, column = encode_record_column(
                    column, f"Column {name!r} of {self.frame.name}"
                )
            fields.append(OutputField(name, sql, domain))
            values[sql] = column
        return create_record_table(engine, self.row_count, lambda: pa.table(values)), fields


def _copy_fixed_width(column: Column) -> Column:
    if is_series(column) or not pa.types.is_primitive(column.type):
        return column
    return pa.chunked_array([pa.concat_arrays([chunk]) for chunk in column.chunks], column.type)


def _copy_filled_rows(
    series: pd.Series[Any], column: Column, filled: Column, rows: Indices, draws: EncodedColumn
) -> pd.Series[Any]:
    """Return `series`, which was read as `column`, with the values of `filled` at `rows`."""
    values = take_rows(filled, rows)
    has_same_type = is_series(column) or is_dictionary(filled) or filled.type == column.type
    if series.dtype == object:
        if not has_same_type:
            labels = draws.domain.get_labels(0, draws.domain.size)
            values = pd.Series(labels, dtype=object).take(draws.codes)
        return replace_series_rows(series, rows, pd.Series(to_list(values), dtype=object))
    if has_same_type:
        return replace_series_rows(series, rows, _to_pandas(values))
    # The column had only gaps, and has taken the type of the labels.
    return _to_pandas(filled).set_axis(series.index)


def _to_pandas(column: Column) -> pd.Series[Any]:
    if is_series(column):
        return column
    # NumPy dtypes would convert an integer column with nulls to floats.
    is_integral = pa.types.is_integer(column.type) or pa.types.is_boolean(column.type)
    return decoding.convert_to_series(
        column, types_mapper=pd.ArrowDtype if is_integral and column.null_count else None
    )


def _to_arrow(column: Column) -> tuple[pa.ChunkedArray, Domain | None]:
    """Convert `column` to Arrow. Also return its domain, if it had no Arrow type."""
    if not is_series(column):
        # Filtering a DataFrame leaves its categories, which would reveal the removed rows.
        return drop_unused_values(column) if is_dictionary(column) else column, None
    domain, codes = encode_record_column(column)
    return decoding.decode_to_arrow(pa.chunked_array([codes]), domain), domain


def _is_number(dtype: pa.DataType) -> bool:
    return bool(pa.types.is_integer(dtype) or pa.types.is_floating(dtype))
