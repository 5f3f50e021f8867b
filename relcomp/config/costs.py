"""The cost model: what each operation costs on a backend, for choosing plans and strategies.

All costs are estimates, so that no choice depends on the clock. Their unit is the time in which
DuckDB joins one row.
"""

import math
from typing import NamedTuple


class Costs(NamedTuple):
    """The fixed costs of a backend, and its costs per row. The defaults are DuckDB's."""

    # The overhead of one more step in a statement, and of one statement.
    step: float = 10_000
    statement: float = 30_000
    # Planning time grows faster than a statement's length, so a longer statement is split.
    max_steps: int = 48
    # Joining a row, storing it, adding it to its group's sum, and indexing or finding it by key.
    row: float = 1
    store_row: float = 10
    group_row: float = 12
    index_row: float = 8
    # With more groups, adding a row to its sum costs more than looking it up in a smaller table.
    max_cached_groups: float = 200_000
    # Matching rows for arrays: the overhead of the upload and the statement, and fetching a row.
    find_rows: float = 120_000
    fetch_row: float = 5
    # The planner's own time to build a step, to search greedily over a table, and to try a move.
    plan_step: float = 1_000
    search_table: float = 50_000
    try_move: float = 150


DUCKDB_COSTS = Costs()
# Spark plans a named step again wherever it is read, so its statements are shorter.
SPARK_COSTS = Costs(max_steps=12)
ARRAY_COSTS = Costs(
    step=400, statement=0, row=0.25, store_row=25, index_row=4, max_cached_groups=math.inf
)
