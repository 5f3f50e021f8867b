"""Translating one step to a SELECT in DuckDB's dialect."""

import math
from collections.abc import Sequence
from textwrap import indent

from relcomp.labels.subsets import LabelSubset
from relcomp.sql.join_hints import MAX_INT32
from relcomp.sql.steps import (
    INTEGER_WEIGHTS,
    AntiJoin,
    Contraction,
    Join,
    JoinedColumn,
    JoinHints,
    JoinOperand,
    LogBounds,
    Normalization,
    Query,
    RangeJoin,
    Reduction,
    Reweighting,
    SqlParts,
    SqlStep,
    Step,
    Union,
)
from relcomp.sql.syntax import build_packed_key_sql, build_window_sql, format_double

MAX_PACKED_KEY = 2**62


def build_select_sql(step: Query, tables: Sequence[str], *, use_hints: bool = True) -> str:
    """Return the SELECT of `step`, where `tables` has the table name of each input.

    `use_hints` applies a join's hints, which only help DuckDB.
    """
    match step:
        case Contraction() | Reduction():
            from_clause = _FromClause(step, tables, step.hints if use_hints else JoinHints())
            if isinstance(step, Reduction):
                return _build_reduction_sql(from_clause, step, tables)
            return _build_contraction_sql(from_clause, step)
        case RangeJoin():
            return _build_range_join_sql(step, tables)
        case Normalization():
            return _build_normalization_sql(step, tables[0])
        case Reweighting():
            return _build_reweighting_sql(step, _build_weight_sql(step), tables[0])
        case AntiJoin():
            return _build_anti_join_sql(step, *tables)
        case Union():
            return "\nUNION ALL\n".join(f"SELECT * FROM {table}" for table in tables)
        case SqlStep():
            return _render_parts(step.parts, tables)
    raise NotImplementedError(f"build_select_sql: unsupported step type {type(step).__name__}.")


def _render_parts(parts: SqlParts, tables: Sequence[str]) -> str:
    return "".join(tables[part] if isinstance(part, int) else part for part in parts)


def get_input_alias(index: int) -> str:
    """Return the table alias of a join's input `index`."""
    return "abcdefgh"[index] if index < 8 else f"t{index}"


class _FromClause:
    """A join's FROM clause (`sql`), and its output columns without and with aliases."""

    def __init__(self, step: Join, tables: Sequence[str], hints: JoinHints) -> None:
        self._step, self._hints = step, hints
        self._is_aliased = len(tables) > 1 or isinstance(step, Reduction)
        self.keys = [self._build_column_sql(source) for source in step.sources]
        self.selected = [
            key if key.rpartition(".")[2] == name else f"{key} AS {name}"
            for key, name in zip(self.keys, step.column_names, strict=True)
        ]
        lines: list[str] = []
        conditions: list[str] = []
        for operand in step.operands:
            table = self._build_table_sql(operand.input_index, tables[operand.input_index])
            conditions = [
                *self._build_join_conditions(operand),
                *conditions,
                *self._build_filter_conditions(operand),
            ]
            if not lines:
                lines.append(f"FROM {table}")
            elif conditions:
                lines.append(f"JOIN {table} ON {' AND '.join(conditions)}")
                conditions = []
            else:
                lines.append(f"CROSS JOIN {table}")
        if hints.build_side is not None:
            # This is true even of a replicate's negative weights, but it lowers DuckDB's row
            # estimate, so the table is hashed.
            conditions.append(f"{get_input_alias(hints.build_side)}.p >= -1e308")
        self.sql = "\n".join([*lines, f"WHERE {' AND '.join(conditions)}"] if conditions else lines)

    def get_alias(self, index: int) -> str:
        return get_input_alias(index) if self._is_aliased else ""

    def _build_table_sql(self, index: int, name: str) -> str:
        if index in self._hints.overestimated:
            name = f"(SELECT * FROM {name} LIMIT {int(self._step.inputs[index].max_rows)})"
        return f"{name} AS {get_input_alias(index)}" if self._is_aliased else name

    def _build_column_sql(self, source: JoinedColumn) -> str:
        table, index = source
        name = self._step.inputs[table].columns[index].sql_name
        return f"{get_input_alias(table)}.{name}" if self._is_aliased else name

    def _build_join_conditions(self, operand: JoinOperand) -> list[str]:
        columns = self._step.inputs[operand.input_index].columns
        groups: list[list[tuple[str, str, int]]] = []
        for column_index, source in operand.links:
            size = columns[column_index].domain.size
            is_packed = groups and operand.input_index in self._hints.packed
            if not is_packed or size * math.prod(n for _, _, n in groups[-1]) > MAX_PACKED_KEY:
                groups.append([])
            column = self._build_column_sql((operand.input_index, column_index))
            groups[-1].append((column, self._build_column_sql(source), size))
        sides = (zip(*group, strict=True) for group in groups)
        return [
            f"{_build_key_sql(left, sizes)} = {_build_key_sql(right, sizes)}"
            for left, right, sizes in sides
        ]

    def _build_filter_conditions(self, operand: JoinOperand) -> list[str]:
        return [
            _build_filter_sql(self._build_column_sql((operand.input_index, i)), codes)
            for i, codes in operand.filters
        ]


def _build_key_sql(columns: Sequence[str], sizes: Sequence[int]) -> str:
    first, *others = columns
    needs_bigint = math.prod(sizes) > MAX_INT32
    return build_packed_key_sql(
        [f"CAST({first} AS BIGINT)" if needs_bigint else first, *others], sizes
    )


def _build_filter_sql(column: str, codes: Sequence[int] | LabelSubset) -> str:
    if isinstance(codes, LabelSubset):
        runs = [f"{column} BETWEEN {start} AND {stop - 1}" for start, stop in codes.list_runs()]
        return f"({' OR '.join(runs)})" if len(runs) > 1 else "".join(runs) or "false"
    if len(codes) > 1:
        return f"{column} IN ({', '.join(map(str, codes))})"
    return f"{column} = {codes[0]}" if codes else "false"


def _build_contraction_sql(from_clause: _FromClause, step: Contraction) -> str:
    selected, weight = from_clause.selected, step.weight
    if weight:
        value = _build_product_sql(from_clause, step, weight)
        if weight.logarithmic and step.aggregate == "sum":
            return _build_log_sum_exp_sql(from_clause, step, value)
        value = f"{step.aggregate}({value})" if step.aggregate else value
        selected = [*selected, f"{value} AS {weight.column}"]
    # A projection uses GROUP BY too: unlike DISTINCT, DuckDB can run it on an array.
    grouping = f"\n{_build_group_by_sql(from_clause.keys)}" if step.aggregate else ""
    return f"SELECT {', '.join(selected) or '1 AS one'}\n{from_clause.sql}{grouping}"


def _build_log_sum_exp_sql(from_clause: _FromClause, step: Contraction, log_weight: str) -> str:
    """Return a SELECT that sums each group relative to its maximum, to avoid underflow."""
    maximum = f"max({log_weight}) {build_window_sql(from_clause.keys)} AS max_log_p"
    inner_columns = ", ".join([*from_clause.selected, f"{log_weight} AS log_p", maximum])
    terms = _build_subquery_sql(f"SELECT {inner_columns}\n{from_clause.sql}", "terms")
    total = "max(max_log_p) + ln(sum(exp(log_p - max_log_p))) AS log_p"
    columns = ", ".join([*step.column_names, total])
    return f"SELECT {columns}\nFROM {terms}\n{_build_group_by_sql(step.column_names)}"


def _build_product_sql(from_clause: _FromClause, step: Contraction, result: LogBounds) -> str:
    """Return SQL for the weight of a joined row."""
    weighted = sorted((o for o in step.operands if o.power), key=lambda operand: -operand.power)
    parts = [
        (o.power > 0, _get_weight(step.inputs[o.input_index]), from_clause.get_alias(o.input_index))
        for o in weighted
    ]
    if result.logarithmic:
        sql = " ".join(
            f"{'+' if is_numerator else '-'} {w.build_log_sql(alias)}"
            for is_numerator, w, alias in parts
        )
        return sql.removeprefix("+ ")
    sql = " ".join(
        f"{'*' if is_numerator else '/'} {w.build_linear_sql(alias)}"
        for is_numerator, w, alias in parts
    )
    return sql[2:] if sql.startswith("*") else f"1 {sql}"


def _build_group_by_sql(keys: Sequence[str]) -> str:
    # Without keys, an aggregate returns one row even for an empty input.
    return f"GROUP BY {', '.join(keys)}" if keys else "HAVING count(*) > 0"


def _build_reduction_sql(from_clause: _FromClause, step: Reduction, tables: Sequence[str]) -> str:
    values = [f"{_render_parts(parts, tables)} AS {name}" for name, parts in step.values]
    keys = from_clause.keys if step.is_grouped else []
    grouping = f"\n{_build_group_by_sql(keys)}" if keys else ""
    return f"SELECT {', '.join([*from_clause.selected, *values])}\n{from_clause.sql}{grouping}"


def _build_range_join_sql(step: RangeJoin, tables: Sequence[str]) -> str:
    def build_input_sql(index: int, codes: range) -> str:
        source, key = step.join.inputs[index], step.inputs[index].columns[step.key_indices[index]]
        # The remainder tells DuckDB that the key is small enough to index an array.
        rows = (
            f"(SELECT * REPLACE ({key.sql_name} % {len(codes)} AS {key.sql_name}) "
            f"FROM {tables[index]} WHERE {key.sql_name} BETWEEN {codes[0]} AND {codes[-1]})"
        )
        return f"({build_select_sql(source, [rows])})" if isinstance(source, Query) else rows

    selects = [
        build_select_sql(
            step.join, [build_input_sql(i, codes) for i in range(len(tables))], use_hints=False
        )
        for codes in step.ranges
    ]
    # DuckDB estimates a range at a few percent of its rows, and would hash them all for the next
    # join. This adds no row, but corrects the estimate.
    zeros = ", ".join("0" * (len(step.columns) + bool(step.weight)))
    selects.append(f"(SELECT {zeros} FROM range({math.ceil(step.row_count)}) LIMIT (SELECT 0))")
    return "\nUNION ALL\n".join(selects)


def _build_normalization_sql(step: Normalization, table: str) -> str:
    window = build_window_sql([step.columns[index].sql_name for index in step.given])
    if not _get_weight(step).logarithmic:
        return _build_reweighting_sql(step, f"p / sum(p) {window}", table)
    log = _get_weight(step.inputs[0]).build_log_sql()
    shifted = _build_subquery_sql(
        _build_reweighting_sql(step, f"{log} - max({log}) {window}", table), "shifted"
    )
    return _build_reweighting_sql(step, f"log_p - ln(sum(exp(log_p)) {window})", shifted)


def _build_weight_sql(step: Reweighting) -> str:
    if step.multiplier is None:
        return "CAST(1 AS HUGEINT)" if step.weight is INTEGER_WEIGHTS else "1e0"
    if _get_weight(step).logarithmic:
        log_weight = _get_weight(step.inputs[0]).build_log_sql()
        return f"{log_weight} + {format_double(math.log(step.multiplier))}"
    return f"p * {format_double(step.multiplier)}"


def _build_reweighting_sql(step: Query, value: str, table: str) -> str:
    """Return a SELECT of the rows of `table` with `value` as their weight."""
    columns = [*step.column_names, f"{value} AS {_get_weight(step).column}"]
    return f"SELECT {', '.join(columns)}\nFROM {table}"


def _build_anti_join_sql(step: AntiJoin, left: str, right: str) -> str:
    left_columns, right_columns = (side.column_names for side in step.inputs)
    condition = " AND ".join(
        f"b.{right_columns[right_index]} = a.{left_columns[left_index]}"
        for left_index, right_index in step.links
    )
    return (
        f"SELECT a.*\nFROM {left} AS a\n"
        f"WHERE NOT EXISTS (SELECT 1 FROM {right} AS b WHERE {condition or 'true'})"
    )


def _build_subquery_sql(query: str, name: str) -> str:
    return f"(\n{indent(query, '  ')}\n) AS {name}"


def _get_weight(step: Step) -> LogBounds:
    assert step.weight is not None
    return step.weight
