"""Joins between tables of codes in memory, which are uploaded and matched in SQL."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays.array_types import IntArray
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.errors import TooLargeError
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.operators import build_query
from relcomp.sql.steps import Step, StoredTable
from relcomp.sql.syntax import build_dense_rank_sql

# A relation as a column of codes for each variable. Its rows may repeat.
type CodeColumns = Mapping[Variable, IntArray]


def rank_shared_cells(
    engine: Engine, left: CodeColumns, right: CodeColumns, variables: Sequence[Variable]
) -> tuple[IntArray, IntArray, int]:
    """Assign the same cell index to the rows of both relations that agree on `variables`.

    Returns:
        The cell of each row of `left`, the cell of each row of `right`, and the cell count.
    """
    left_count = len(left[variables[0]])
    row_count = left_count + len(right[variables[0]])
    columns = {f"c{i}": np.append(left[v], right[v]) for i, v in enumerate(variables)}
    table = build_table_from_arrow(
        engine, "codes", pa.table({"row_index": np.arange(row_count), **columns})
    )
    rank = build_dense_rank_sql(list(columns))
    query = build_query("cells", t"SELECT row_index, CAST({rank} AS INTEGER) AS cell FROM {table}")
    row_indices, ranks = (column.to_numpy() for column in engine.fetch_rows(query).columns)
    cells = np.empty(len(ranks), np.int32)
    cells[row_indices] = ranks
    return cells[:left_count], cells[left_count:], int(ranks.max(initial=-1)) + 1


def fetch_natural_joins(
    engine: Engine,
    joins: Sequence[Sequence[CodeColumns]],
    sizes: Mapping[Variable, int],
    max_rows: int,
) -> list[dict[Variable, IntArray]]:
    """Return the distinct rows of each of `joins`, from one statement.

    Each join is left-deep, in the order of its relations. On a small network, one statement per
    join would cost far more than the rows do. So a row's codes are packed as bit fields below the
    index of its join, and two rows match if their words agree under that join's mask.

    Raises:
        TooLargeError: At some stage, the joins together have more than `max_rows` rows.
    """
    shift = get_config().packed_word_bits - len(joins).bit_length()
    layouts = [
        _assign_bit_fields(dict.fromkeys(chain(*relations)), sizes, shift) for relations in joins
    ]
    word_count = 1 + max(field.word for layout in layouts for field in layout.values())
    stage_count = max(map(len, joins))
    blocks, masks = [], np.zeros((stage_count, word_count, len(joins)), np.int64)
    masks[:, 0] = -1 << shift
    for join_index, (relations, layout) in enumerate(zip(joins, layouts, strict=True)):
        joined_variables: set[Variable] = set()
        # A join with fewer stages is padded at the front with relations of one empty row.
        for stage, relation in enumerate([*[{}] * (stage_count - len(relations)), *relations]):
            block = np.zeros(
                (word_count + 1, max(map(len, relation.values()), default=1)), np.int64
            )
            block[0], block[-1] = join_index << shift, stage
            for variable, codes in relation.items():
                word, offset, mask = layout[variable]
                block[word] |= codes.astype(np.int64) << offset
                if variable in joined_variables:
                    masks[stage, word, join_index] |= mask << offset
            joined_variables.update(relation)
            blocks.append(block)
    names = [f"word{i}" for i in range(word_count)]
    table = build_table_from_arrow(
        engine, "codes", pa.table(list(np.hstack(blocks)), [*names, "stage"])
    )
    cell_count = sum(math.prod(sizes[variable] for variable in layout) for layout in layouts)
    joined = _build_staged_join(
        table, names, masks.tolist(), shift, max_rows if cell_count > max_rows else None
    )
    order = " ORDER BY word0 ASC" if len(joins) > 1 else ""
    max_result_rows = min(cell_count, max_rows + 2)
    rows = build_query("rows", t"SELECT * FROM {joined}{order}", max_rows=max_result_rows)
    word_columns = [
        column.to_numpy() for column in engine.fetch_rows(rows, is_numeric=True).columns
    ]
    if word_columns[0].min(initial=0) < 0:
        raise TooLargeError(f"A stage of the batched joins exceeds max_rows={max_rows:,}.")
    row_ranges = pairwise(
        [0, *word_columns[0].searchsorted(np.arange(1, len(joins)) << shift), None]
    )
    return [
        {
            variable: _unpack_codes(word_columns[field.word][start:stop], field)
            for variable, field in layout.items()
        }
        for layout, (start, stop) in zip(layouts, row_ranges, strict=True)
    ]


class _BitField(NamedTuple):
    word: int
    offset: int
    mask: int


def _assign_bit_fields(
    variables: Iterable[Variable], sizes: Mapping[Variable, int], word_bits: int
) -> dict[Variable, _BitField]:
    fields, word, offset = {}, 0, 0
    for variable in variables:
        bit_count = (sizes[variable] - 1).bit_length()
        if offset + bit_count > word_bits:
            word, offset = word + 1, 0
        fields[variable] = _BitField(word, offset, 2**bit_count - 1)
        offset += bit_count
    return fields


def _unpack_codes(words: IntArray, field: _BitField) -> IntArray:
    codes = np.right_shift(
        words, field.offset, out=np.empty(len(words), np.int32), casting="unsafe"
    )
    codes &= field.mask
    return codes


def _build_staged_join(
    table: StoredTable,
    names: Sequence[str],
    masks: Sequence[Sequence[list[int]]],
    shift: int,
    max_rows: int | None,
) -> Step:
    """Return the joined rows, plus a sentinel row of -1 if any stage exceeded `max_rows`."""
    relations = build_query("relations", t"SELECT DISTINCT * FROM {table}")
    stages = [build_query("stage", t"SELECT {names} FROM {relations} WHERE stage = 0")]
    merged_words = [f"a.{name} | b.{name} AS {name}" for name in names]
    limit = t"" if max_rows is None else t"\nLIMIT {max_rows + 1}"
    for stage, word_masks in enumerate(masks[1:], start=1):
        condition = " AND ".join(
            " = ".join(f"({side}.{name} & {mask}[({side}.word0 >> {shift}) + 1])" for side in "ab")
            for name, mask in zip(names, word_masks, strict=True)
        )
        select = (
            t"SELECT {merged_words}\nFROM {stages[-1]} AS a\n"
            t"JOIN {relations} AS b ON b.stage = {stage} AND {condition}{limit}"
        )
        stages.append(build_query("stage", select, max_rows=max_rows))
    if max_rows is None:
        return stages[-1]
    row_counts = [t"(SELECT count(*) FROM {step})" for step in reversed(stages)]
    select = (
        t"SELECT {names} FROM {stages[-1]}\nUNION ALL\n"
        t"SELECT {[-1] * len(names)} WHERE greatest({row_counts}) > {max_rows}"
    )
    return build_query("joins", select)
