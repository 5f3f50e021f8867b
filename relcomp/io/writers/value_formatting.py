"""Text for the values of a user's records that are not labels, such as lists and SQL intervals."""

import pyarrow as pa

from relcomp.engine.scratch_database import open_scratch_database


def format_values(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Return the text that DuckDB gives each of `values`."""
    with open_scratch_database() as connection:
        relation = connection.from_arrow(pa.table({"cell": values}))
        return relation.project("CAST(cell AS VARCHAR)").to_arrow_table()[0].combine_chunks()
