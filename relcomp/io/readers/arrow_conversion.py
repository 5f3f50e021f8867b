"""Turn the columns of every typed source into labels.

Arrow tables, Polars frames, Parquet files and DuckDB relations all yield an Arrow field and its
column, in memory or in batches, and `convert_column` interprets the pair. It never raises because
of a type, since the search for totals reads unused columns too. `encode_column` refuses types.
"""

from collections.abc import Callable

import duckdb
import pyarrow as pa

from relcomp.engine.scratch_database import open_scratch_database
from relcomp.labels.column_ops import PANDAS_EXTENSIONS, Column, normalize_column
from relcomp.labels.field_metadata import add_type_tag, has_label_metadata, restore_labels
from relcomp.lazy_imports import pd

_EXTENSION_KEY = b"ARROW:extension:name"
# The SQL types that DuckDB's export to Arrow changes, or that depend on the caller's settings.
# They are fetched as text, with these type tags.
_TAGS_BY_SQL_TYPE = {
    "hugeint": "int",
    "uhugeint": "int",
    "bignum": "int",
    "time with time zone": "time",
    "bit": None,
    "uuid": None,
    "type": None,
}


def convert_column(field: pa.Field, column: pa.ChunkedArray) -> Column:
    """Return the values that `field` describes, in a layout that Arrow can compute on."""
    if _get_extension_name(field) in PANDAS_EXTENSIONS and column.type.id != pa.uuid().id:
        # pandas registers its extension types when it first converts one to Arrow. Until then,
        # Arrow reads their storage, such as a period's ordinal.
        pa.array(pd.PeriodIndex([], freq="D").array)
        column = pa.ipc.read_schema(pa.schema([field]).serialize()).types[0].wrap_array(column)
    elif getattr(column.type, "vendor_name", None) == "DuckDB":
        with open_scratch_database() as connection:
            table = read_relation(connection.from_arrow(pa.table({"cell": column})))
        field, column = table.field(0), table[0]
    values = normalize_column(column)
    return restore_labels(field, values) if has_label_metadata(field) else values


def has_arrow_only_type(field: pa.Field) -> bool:
    """Return whether SQL engines read a Parquet column as other labels, or in another order."""
    dtype = field.type
    return bool(
        _get_extension_name(field)
        or has_label_metadata(field)
        or pa.types.is_duration(dtype)
        or (pa.types.is_dictionary(dtype) and dtype.ordered)
    )


def _get_extension_name(field: pa.Field) -> str:
    """Return the name of the field's extension type, registered or not, or ''."""
    stored_name = (field.metadata or {}).get(_EXTENSION_KEY, b"").decode(errors="replace")
    return str(getattr(field.type, "extension_name", stored_name))


def prepare_relation(
    relation: duckdb.DuckDBPyRelation,
) -> tuple[duckdb.DuckDBPyRelation, Callable[[pa.Table], pa.Table]]:
    """Return a relation that Arrow can fetch losslessly, and a function that annotates its rows."""
    names, type_ids = relation.columns, [sql_type.id for sql_type in relation.types]
    if not _TAGS_BY_SQL_TYPE.keys().isdisjoint(type_ids):
        select_list = (
            f"CAST(#{number} AS VARCHAR)" if type_id in _TAGS_BY_SQL_TYPE else f"#{number}"
            for number, type_id in enumerate(type_ids, start=1)
        )
        relation = relation.project(", ".join(select_list))

    def annotate_table(table: pa.Table) -> pa.Table:
        fields = [
            field.with_type(pa.dictionary(field.type.index_type, field.type.value_type, True))
            if type_id == "enum"
            else add_type_tag(field, _TAGS_BY_SQL_TYPE.get(type_id))
            for field, type_id in zip(table.rename_columns(names).schema, type_ids, strict=True)
        ]
        return pa.Table.from_arrays(table.columns, schema=pa.schema(fields))

    return relation, annotate_table


def read_relation(relation: duckdb.DuckDBPyRelation) -> pa.Table:
    relation, annotate_table = prepare_relation(relation)
    return annotate_table(relation.to_arrow_table())
