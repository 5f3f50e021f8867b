"""SQL that reads a DuckDB column as labels."""

from relcomp.sql.templates import render_sql


def build_label_sql(column: str, sql_type: str) -> str:
    """Return SQL for a column's labels, in which NaN is missing and no collation applies."""
    label = t"{column:identifier}"
    if sql_type in ("FLOAT", "DOUBLE"):
        return render_sql(t"CASE WHEN NOT isnan({label}) THEN {label} END")
    return render_sql(t'{label} COLLATE "binary"' if sql_type == "VARCHAR" else label)
