"""Allocation of each equivalence class's records to its configurations, by systematic sampling.

A factor over the labels of a class is constant within it. The other factors read only some of those
labels, the class's *profile*. So all classes with one profile, such as one type of household in
every zone, share a partition of the unit interval among their configurations, in a random order.

A class scales that partition by its expected count and adds a random offset. A configuration gets a
record for each integer in its interval, which is unbiased and within 1 of its expectation.
"""

from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, factorize_rows
from relcomp.config import get_config
from relcomp.engine.materialization import materialize_step, union_in_batches
from relcomp.engine.progress import show_progress
from relcomp.engine.uploads import CodeColumns, build_factor_from_arrays, build_index_column
from relcomp.labels.domain import iter_blocks
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.inverse_transform import DRAW_RANGE
from relcomp.sampling.rounding.constraint_groups import ZERO_TOLERANCE, draw_uniforms
from relcomp.sampling.systematic_rounding import build_population_output
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, get_weight_bounds, normalize_factor, recode_factor
from relcomp.sql.output import Output
from relcomp.sql.random_numbers import build_draw_sql
from relcomp.sql.steps import Column
from relcomp.sql.syntax import build_window_sql, generate_column_names

MAX_BATCH_COUNT = 512
# The profile index. A tuple cannot collide with a variable name.
PROFILE_VARIABLE = ("profile",)


class ClassCounts(NamedTuple):
    """Classes with their integer `counts` and `expected` counts.

    The `labels` of a model's variables are coded in its output domains.
    """

    labels: CodeColumns
    counts: IntArray
    expected: FloatArray
    mean_configuration_count: float


def allocate_records(
    model: Model, factors: Sequence[Factor], classes: ClassCounts, seed: int
) -> Output:
    """Allocate the records of `classes` in proportion to the product of `factors`."""
    factors = [factor for factor in factors if not factor.scope.keys() <= classes.labels.keys()]
    class_count = len(classes.counts)
    # The database would sort all configurations in memory, so the classes are sent in batches.
    batch_size = max(
        int(get_config().population_batch_rows / classes.mean_configuration_count),
        class_count // MAX_BATCH_COUNT + 1,
    )
    batch_results = []
    with show_progress("Choosing records", class_count) as progress_bar:
        for batch in iter_blocks(class_count, batch_size):
            output = _allocate_batch(model, factors, classes, batch, seed)
            batch_results.append(materialize_step(model.engine, output.step))
            progress_bar.update(len(classes.counts[batch]))
    return replace(output, step=union_in_batches(model.engine, batch_results))


def _allocate_batch(
    model: Model, factors: Sequence[Factor], classes: ClassCounts, batch: slice, seed: int
) -> Output:
    counts = classes.counts[batch]
    labels = {v: (domain, codes[batch]) for v, (domain, codes) in classes.labels.items()}
    keys = {v: column for v, column in labels.items() if any(v in f.scope for f in factors)}
    profiles = factorize_rows(
        (codes for _, codes in keys.values()), len(counts), by_first_row=False
    )
    rows, index_column = profiles.find_representatives(), build_index_column(profiles.group_count)
    profile_columns = {v: (domain, codes[rows]) for v, (domain, codes) in keys.items()}
    profile_table = build_factor_from_arrays(
        model.engine, "profiles", {**profile_columns, PROFILE_VARIABLE: index_column}
    )
    variables = [v for v in model.variables if v in keys or v not in labels]
    intervals = _build_intervals(
        model, [profile_table, *(factors or [UNIT_FACTOR])], variables, seed
    )

    uniforms = draw_uniforms(seed, "offset", batch.start + np.arange(len(counts)))
    columns = {v: labels[v] for v in model.variables if v not in variables}
    class_table = build_factor_from_arrays(
        model.engine,
        "classes",
        {**columns, PROFILE_VARIABLE: (index_column[0], profiles.group_ids)},
        _compute_class_values(counts, classes.expected[batch], uniforms),
    )
    return _join_intervals(model, class_table, intervals)


def _compute_class_values(
    counts: IntArray, expected: FloatArray, uniforms: FloatArray
) -> dict[str, FloatArray | IntArray]:
    """Draw for each class an offset `start` with which its intervals cover `counts` integers."""
    # A count beyond the floor or the ceiling of its expectation replaces the expectation.
    expected = np.where(np.abs(counts - expected) < 1 - ZERO_TOLERANCE, expected, counts)
    excess = counts - expected
    start = np.minimum(np.maximum(excess, 0) + uniforms * (1 - np.abs(excess)), np.nextafter(1, 0))
    return {"records": counts, "expected": expected, "start": start}


def _build_intervals(
    model: Model, tables: Sequence[Factor], variables: Sequence[str], seed: int
) -> Factor:
    """Return each profile's configurations of `variables`, with the bounds `low` and `high`."""
    cells = join_factors(tables, [*variables, PROFILE_VARIABLE], None)
    # Output codes are in label order, so the draw does not depend on a source's row order.
    cells = recode_factor(cells, model.schema.get_output_domains())
    cells = normalize_factor(cells, [PROFILE_VARIABLE])
    names, profile = cells.step.column_names, [cells.scope[PROFILE_VARIABLE].sql_name]
    codes = [cells.scope[variable].sql_name for variable in sorted(variables)]
    order = [build_draw_sql(seed, "order", codes)] if codes else profile
    p = get_weight_bounds(cells).build_linear_sql()
    # Integer sums are exact, so the intervals neither overlap nor leave gaps.
    select = t"""\
SELECT {names},
  CAST(stop - span AS DOUBLE) / {float(DRAW_RANGE)} AS low,
  CASE WHEN next_span > 0 THEN CAST(stop AS DOUBLE) / {float(DRAW_RANGE)} ELSE 2e0 END AS high
FROM (
  SELECT {names}, span,
    CAST(sum(span) {build_window_sql(profile, order, cumulative=True)} AS BIGINT) AS stop,
    lead(span) {build_window_sql(profile, order)} AS next_span
  FROM (
    SELECT {names}, greatest(CAST({p} * {float(DRAW_RANGE)} AS BIGINT), 1) AS span FROM {cells.step}
  ) AS spans
) AS sums"""
    return Factor(build_query("intervals", select, columns=cells.step.columns), cells.variables)


def _join_intervals(model: Model, class_table: Factor, intervals: Factor) -> Output:
    """Count the integers in each class's intervals. The last, whose `high` is 2, takes the rest."""
    sources: dict[Variable, tuple[str, Column]] = {
        v: (f"{alias}.{column.sql_name}", column)
        for alias, table in (("c", intervals), ("k", class_table))
        for v, column in table.scope.items()
    }
    names = generate_column_names(model.variables)
    row_count = class_table.step.row_count * intervals.step.row_count
    row_count /= intervals.scope[PROFILE_VARIABLE].domain.size
    max_rows = class_table.step.max_rows * min(
        intervals.scope[PROFILE_VARIABLE].fanout, intervals.step.max_rows
    )
    selected, columns = [], []
    for variable, name in zip(model.variables, names, strict=True):
        code, column = sources[variable]
        selected.append(f"{code} AS {name}")
        columns.append(column._replace(sql_name=name, fanout=max_rows))
    low, high = (f"least(floor(k.expected * c.{b} + k.start), k.records)" for b in ("low", "high"))
    count = t"CAST(CASE WHEN c.high = 2 THEN k.records ELSE {high} END - {low} AS BIGINT)"
    class_key, key = (t.scope[PROFILE_VARIABLE].sql_name for t in (class_table, intervals))
    select = t"""\
SELECT * FROM (
  SELECT {[*selected, t"{count} AS records"]}
  FROM {class_table.step} AS k JOIN {intervals.step} AS c ON c.{key} = k.{class_key}
) AS rounded
WHERE records > 0"""
    step = build_query(
        "population", select, columns=columns, row_count=row_count, max_rows=max_rows
    )
    return build_population_output(Factor(step, tuple(model.variables)), model.variables)
