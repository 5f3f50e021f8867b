"""Merging of the classes of cases that have equal rows in an unweighted table.

Many classes do, and merging them keeps the later steps of a feasibility check small.
"""

import math

import numpy as np

from relcomp.arrays import Grouping, intersect_groupings
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.lazy_imports import pd
from relcomp.sql.operators import build_query
from relcomp.sql.steps import Step
from relcomp.sql.syntax import build_packed_key_sql

# A support is a bitset with one bit per configuration. Larger bitsets are not compared.
MAX_BITSET_WORDS = 12


def merge_equal_supports(engine: Engine, step: Step, classes: Grouping) -> Grouping:
    """Return `classes`, merged where their rows in the table `step` (class, codes) are equal."""
    class_column, *columns = step.columns
    sizes = [column.domain.size for column in columns]
    config = get_config()
    word_bits = config.support_word_bits
    word_count = -(-math.prod(sizes) // word_bits)
    if classes.group_count < config.min_support_merge_classes or word_count > MAX_BITSET_WORDS:
        return classes
    cell = build_packed_key_sql(step.column_names[1:], sizes) if columns else "0"
    words = [
        t"sum(CASE WHEN cell BETWEEN {start} AND {start + word_bits - 1} "
        t"THEN power(2e0, cell - {start}) ELSE 0e0 END) AS from{start}"
        for start in range(0, word_count * word_bits, word_bits)
    ]
    select = (
        t"SELECT class_id, {words}\n"
        t"FROM (SELECT {class_column.sql_name} AS class_id, {cell} AS cell FROM {step}) AS cells\n"
        t"GROUP BY class_id"
    )
    class_ids, *word_columns = engine.fetch_rows(build_query("supports", select)).columns
    bits = np.zeros((classes.group_count, word_count))
    bits[class_ids.to_numpy()] = np.column_stack([word.to_numpy() for word in word_columns])
    support_groups = intersect_groupings(
        Grouping(word_ids, classes.group_count) for word_ids, _ in map(pd.factorize, bits.T)
    )
    merged_ids = support_groups.find_representatives()[support_groups.group_ids]
    return Grouping(merged_ids.take(classes.group_ids), classes.group_count)
