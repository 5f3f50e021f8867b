"""Order a large table's rows by its join key before the upload.

Once a hash table outgrows the CPU cache, each of its lookups waits for memory. If both tables of a
join are ordered by ranges of the key, consecutive rows need only a small part of the hash table.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.config import get_config
from relcomp.engine.thread_pool import map_in_threads, split_rows_by_core
from relcomp.sql.steps import Column, Join, Step, StoredTable


def cluster_rows(rows: pa.Table, table: StoredTable, plan: Sequence[Step]) -> pa.Table:
    """Return the `rows` of `table`, in the order that suits the first large key in `plan`."""
    min_key_count = get_config().min_clustered_keys
    if rows.num_rows > max(2 * min_key_count, get_config().parallel_result_rows):
        for key in _iter_keys(table, plan):
            if math.prod(column.cardinality for column in key) >= min_key_count:
                column = max(key, key=lambda column: column.domain.size)
                parts = [rows[part] for part in split_rows_by_core(rows.num_rows)]
                sort_part = partial(_sort_by_code_range, column)
                return pa.concat_tables(map_in_threads(sort_part, parts, rows.num_rows))
    return rows


def _iter_keys(table: StoredTable, plan: Sequence[Step]) -> Iterator[list[Column]]:
    """Yield the columns by which each step that reads all of `table` joins or groups it."""
    for step in plan:
        if not isinstance(step, Join) or any(operand.filters for operand in step.operands):
            continue
        linked = {
            column
            for operand in step.operands
            for index, source in operand.links
            for column in ((operand.input_index, index), source)
        }
        key = [
            table.columns[index]
            for input_index, index in sorted(linked or step.sources)
            if step.inputs[input_index].key == table.key
        ]
        if key:
            yield key


def _sort_by_code_range(column: Column, rows: pa.Table) -> pa.Table:
    """Sort by as many leading bits of `column` as fit in 32 bits beside the row's index."""
    index_bits = rows.num_rows.bit_length()
    dropped_bits = max(column.domain.size.bit_length() + index_bits - 32, 0)
    # Sorting such values is several times faster than `argsort`.
    keys = rows[column.sql_name].to_numpy().astype(np.uint32)
    keys >>= dropped_bits
    keys <<= index_bits
    keys |= np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    keys &= (1 << index_bits) - 1
    return pc.take(rows, pa.array(keys), boundscheck=False)
