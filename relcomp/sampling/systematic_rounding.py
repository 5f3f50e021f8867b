"""Rounding of expected counts to integers, by nested systematic sampling in SQL.

Every cell gets the floor of its expectation. The remaining records are allocated down a tree: to
the labels of the first `exact` variable, within each of those to the labels of the second, and
finally to the cells. Each parent adds a random offset to the cumulative sum of its children's
fractional parts, and a child gets one record for each integer in its interval (Madow 1949, "On the
theory of systematic sampling, II").

The offset is drawn among those that reproduce the parent's own allocation. It is then uniform
overall, so every node of the tree is unbiased and within 1 of its expectation.

Each parent has its own offset and its own random order of children. With one offset and sorted
rows, zones with similar expectations would all be rounded in the same direction.
"""

import math
from collections.abc import Sequence
from string.templatelib import Interpolation, Template

from relcomp.engine.compiler import format_quantity
from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import override_size_advice
from relcomp.errors import TooLargeError
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.sampling.ancestral_sampling import build_output_fields
from relcomp.sampling.rounding.balanced_rounding import compute_integer_tolerance
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor
from relcomp.sql.output import Output, OutputField
from relcomp.sql.random_numbers import DRAW_BITS, build_draw_sql
from relcomp.sql.steps import LogBounds
from relcomp.sql.syntax import build_window_sql
from relcomp.sql.templates import join_sql, parse_template, render_sql

# Fractional parts are fixed-point integers, so that their sums do not depend on the order.
FRACTION_BITS = 32
FRACTION_SCALE = 2**FRACTION_BITS
MAX_POPULATION_CELLS = 2**30
# Above this size, the floating-point error of an expected count approaches one record.
MAX_POPULATION_SIZE = 10**14
# A parent with more children splits them into random blocks, which sort in parallel.
MAX_SIBLINGS_PER_SORT = 4_096
FEWER_CELLS_ADVICE = "Take a `marginal` on fewer variables first, or draw records with `sample`."


def build_expected_counts(total: float, distribution: Output) -> Output:
    """Replace the column `p` of `distribution` with `count`, which sums to `total`."""
    count = t"{distribution.fields[-1].sql} * {float(total)}"
    # Normalization and rescaling perturb the last bits of integer counts.
    is_integer = t"abs({count} - round({count})) < {count} * 1e-14"
    snapped = render_sql(t"CASE WHEN {is_integer} THEN round({count}) ELSE {count} END")
    return distribution.replace_values(OutputField("count", snapped))


def build_population(model: Model, n: int, exact: Sequence[str], seed: int) -> Output:
    """Return the configurations with a positive integer `count`. The counts sum to `n`."""
    # Output codes are in label order, so the draw does not depend on a source's row order.
    joint = queries.build_marginal(model, model.variables)
    cells = recode_factor(joint, model.schema.get_output_domains())
    if cells.step.max_rows > MAX_POPULATION_CELLS:
        check_cell_count(model.engine, queries.factorize_marginal(model, model.variables)[0])
    p = get_weight_bounds(cells).build_linear_sql()
    total = t"SELECT {_build_exact_sum_sql(p)} AS mass FROM {cells.step}"
    expectations = t"""\
SELECT *, {p} * ({float(n)} / mass) AS expected
FROM {cells.step} CROSS JOIN ({total}) AS total"""
    select = _build_rounding_sql(cells, expectations, n, exact, seed)
    step = build_query("population", select, columns=cells.step.columns)
    return build_population_output(Factor(step, cells.variables), model.variables)


def build_population_output(table: Factor, variables: Sequence[str]) -> Output:
    """Return `table`, which has each configuration's count in `records`, as a population."""
    label_fields = build_output_fields(table, variables)
    return Output(table.step, (*label_fields, OutputField("count", "records")))


def build_population_factor(population: Output) -> Factor:
    """Return a result of `build_population_output` as a factor whose weights are the counts."""
    *labels, count = population.fields
    step = population.step
    columns_by_name = {column.sql_name: column for column in step.columns}
    keys = [field.sql for field in labels]
    counts = build_query(
        "counts",
        t"SELECT {keys}, CAST({count.sql} AS DOUBLE) AS p FROM {step}",
        columns=[columns_by_name[key] for key in keys],
        weight=LogBounds(0.0, math.log(MAX_POPULATION_SIZE)),
    )
    return Factor(counts, tuple(field.name for field in labels))


def check_cell_count(engine: Engine, factors: Sequence[Factor]) -> None:
    """Raise `TooLargeError` if the join of `factors` has too many rows to round."""
    with override_size_advice(f"A population rounds every configuration. {FEWER_CELLS_ADVICE}"):
        cell_count = queries.count_rows(engine, factors)
    if cell_count > MAX_POPULATION_CELLS:
        raise TooLargeError(
            "A population rounds every configuration, and this model has "
            f"{format_quantity(cell_count)}.",
            FEWER_CELLS_ADVICE,
        )


def _build_rounding_sql(
    cells: Factor, expectations: Template, n: int, exact: Sequence[str], seed: int
) -> Template:
    """Return a SELECT of the rows of `cells` that get records, with their count in `records`.

    `expectations` selects those rows with the additional column `expected`. The tree is one
    statement, so that all its levels read identical fractional parts.
    """
    scope = cells.scope
    codes = [scope[variable].sql_name for variable in sorted(scope, key=str)]
    levels = [[scope[variable].sql_name for variable in exact[:i]] for i in range(len(exact) + 1)]
    # A cell below 1 keeps a positive fraction, so that a parent's record always has a recipient.
    fraction = t"greatest(round((expected - floor_count) * {FRACTION_SCALE}), 1 - floor_count)"
    columns = [*codes, t"floor_count, CAST({fraction} AS BIGINT) AS fraction"]
    sibling_count = cells.step.row_count / cells.size.estimate_distinct_rows(exact)
    if sibling_count > MAX_SIBLINGS_PER_SORT:
        block_count = math.isqrt(round(sibling_count))
        columns.append(t"{build_draw_sql(seed, 'block', codes)} % {block_count} AS block")
        levels.append([*levels[-1], "block"])

    floors = "SELECT *, CAST(floor(expected) AS BIGINT) AS floor_count FROM expectations"
    ctes = {"expectations": expectations, "cells": t"SELECT {columns}\nFROM ({floors}) AS floors"}
    tables = [*(f"sums_{depth}" for depth in range(len(levels))), "cells"]
    sums = [f"CAST(sum({name}) AS BIGINT) AS {name}" for name in ("floor_count", "fraction")]
    for depth, keys in reversed(list(enumerate(levels))):
        group_by = t" GROUP BY {keys}" if keys else ""
        ctes[tables[depth]] = t"SELECT {[*keys, *sums]}\nFROM {tables[depth + 1]}{group_by}"
    ctes["allocated_0"] = t"SELECT fraction, {n} - floor_count AS extra FROM sums_0"
    for depth, (parent_keys, keys) in enumerate(zip(levels, [*levels[1:], codes], strict=True)):
        offsets = f"offsets_{depth}"
        tolerance = (
            round(compute_integer_tolerance(n) * FRACTION_SCALE) if depth < len(exact) else 0
        )
        ctes[offsets] = _build_offsets_sql(f"allocated_{depth}", parent_keys, seed)
        ctes[f"allocated_{depth + 1}"] = _build_allocation_sql(
            tables[depth + 1], keys, offsets, parent_keys, seed, tolerance
        )
    # `cells` is read twice.
    definitions = (
        t"{name} AS {'MATERIALIZED ' if name == 'cells' else ''}{_parenthesize_sql(select)}"
        for name, select in ctes.items()
    )
    counts = [*cells.step.column_names, "floor_count + extra AS records"]
    tree = t"WITH {join_sql(',\n', definitions)}\nSELECT {counts} FROM allocated_{len(levels)}"
    return t"SELECT * FROM {_parenthesize_sql(tree)} AS rounded\nWHERE records > 0"


def _parenthesize_sql(select: Template) -> Template:
    """Return `select` as an indented subquery."""
    parts, inputs = parse_template(select)
    indented = (
        part.replace("\n", "\n  ") if isinstance(part, str) else Interpolation(inputs[part])
        for part in parts
    )
    return Template("(\n  ", *indented, "\n)")


def _build_exact_sum_sql(p: str) -> Template:
    """Return SQL for an accurate sum of `p`. The integer-valued high parts add up exactly."""
    scale = float(2**51)
    high = t"floor({p} * {scale})"
    return t"(sum({high}) + sum({p} * {scale} - {high})) / {scale}"


def _build_offsets_sql(parents: str, keys: Sequence[str], seed: int) -> Template:
    """Draw for each parent an offset `start` with which its children cover `extra` integers."""
    excess = t"extra * {FRACTION_SCALE} - fraction"
    # Scaling, unlike a modulus, keeps the offset continuous in the expectations.
    bits = 63 - FRACTION_BITS
    uniform = t"({build_draw_sql(seed, 'offset', keys)} >> {DRAW_BITS - bits})"
    start = t"greatest({excess}, 0) + (({uniform} * ({FRACTION_SCALE} - abs({excess}))) >> {bits})"
    return t"SELECT {[*keys, 'extra AS parent_extra']}, {start} AS start\nFROM {parents}"


def _build_allocation_sql(
    children: str,
    keys: Sequence[str],
    offsets: str,
    parent_keys: Sequence[str],
    seed: int,
    tolerance: int,
) -> Template:
    """Allocate each parent's `extra` records to its children.

    If all of them are within `tolerance` of positive integers with the parent's sum, they get
    those integers.
    """
    window = build_window_sql(parent_keys, [build_draw_sql(seed, "order", keys)], cumulative=True)
    columns = [*keys, "floor_count", "fraction"]
    interval_columns = t"start + CAST(sum(fraction) {window} AS BIGINT) AS stop"
    extra = t"(stop >> {FRACTION_BITS}) - ((stop - fraction) >> {FRACTION_BITS})"
    if tolerance:
        nearest = t"((fraction + {FRACTION_SCALE // 2}) >> {FRACTION_BITS})"
        siblings = build_window_sql(parent_keys)
        interval_columns += (
            t", max(abs(fraction - {nearest} * {FRACTION_SCALE})) {siblings} <= {tolerance}"
            t" AND min(floor_count + {nearest}) {siblings} > 0"
            t" AND sum({nearest}) {siblings} = parent_extra AS are_integers"
        )
        extra = t"CASE WHEN are_integers THEN {nearest} ELSE {extra} END"
    join = t"JOIN {offsets} USING ({parent_keys})" if parent_keys else t"CROSS JOIN {offsets}"
    return t"""\
SELECT {columns}, {extra} AS extra
FROM (
  SELECT {columns}, {interval_columns}
  FROM {children} {join}
) AS intervals"""
