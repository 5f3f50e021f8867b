"""Translating a plan to a `weight_graph`. SQL matches the rows of each join once.

A step whose weights depend on no survey table runs in SQL as usual. For any other join, the codes
of its array operands are uploaded with their row indices, and the join returns those indices.
"""

from collections.abc import Iterable, Mapping, Sequence
from copy import replace
from typing import NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, Grouping, IntArray, factorize_rows
from relcomp.engine import fetching
from relcomp.engine.compiler import list_postorder
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_factor_from_arrays, build_index_column
from relcomp.inference.replication.weight_graph import (
    Node,
    Operand,
    ProductNode,
    build_product_node,
    build_survey_node,
    build_union_node,
)
from relcomp.labels.code_compaction import compact_codes
from relcomp.model.terms import TableTerm
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import (
    Column,
    ConditionalStep,
    Contraction,
    Normalization,
    RangeJoin,
    Reweighting,
    SqlStep,
    Step,
    Union,
)

# The memory for each fetched value, which includes the copies and matrices that are built from it.
MATCHED_VALUE_BYTES = 32


class _Match(NamedTuple):
    """The rows of a join, before it is summed by `grouping` into the rows `codes`.

    `rows` has the row indices of each array operand by input index, as in `Operand`. `constant` is
    the product of the other operands.
    """

    rows: Mapping[int, IntArray | None]
    constant: Node | None
    codes: Sequence[IntArray]
    grouping: Grouping | None


class PlanTranslator:
    """Translates plans that read `survey_tables`, and shares the nodes that they have in common.

    `value_step` is a dense table of one column. It is a placeholder for weights by code, which may
    be negative, and which `translate_step` takes.
    """

    def __init__(
        self, engine: Engine, survey_tables: Iterable[TableTerm], value_step: Step | None = None
    ) -> None:
        self._engine, self._value_key = engine, value_step and value_step.key
        self._nodes: dict[str, Node] = {}
        for term in survey_tables:
            if term.replicates and (step := term.table.step).key not in self._nodes:
                node = build_survey_node(term.replicates)
                self._nodes |= dict.fromkeys([step.key, step.summand_step.key], node)
        self._matches: dict[str, _Match] = {}
        self._marginals: dict[object, ProductNode] = {}
        self._memory_budget = engine.backend.memory_limit

    def translate_step(self, root: Step, values: FloatArray | None = None) -> Node:
        """Return the node of `root`, in which `value_step` has the weights `values`."""
        nodes = dict(self._nodes)
        steps = list_postorder([root], nodes)
        value_keys = set()
        if self._value_key and values is not None:
            nodes[self._value_key] = Node(codes=[np.arange(len(values))], weights=values)
            value_keys.add(self._value_key)
        required_keys = {root.key}
        for step in reversed(steps):
            if step.key in required_keys:
                required_keys.update(source.key for source in _list_weight_inputs(step))
        for step in steps:
            input_keys = {source.key for source in _list_weight_inputs(step)}
            if step.key in nodes or step.key not in required_keys or not nodes.keys() & input_keys:
                continue
            nodes[step.key] = self._build_node(step, nodes, values)
            if value_keys & input_keys:
                value_keys.add(step.key)
            else:
                self._nodes[step.key] = nodes[step.key]
        return nodes.get(root.key) or self._fetch_step(root)

    def _build_node(self, step: Step, nodes: Mapping[str, Node], values: FloatArray | None) -> Node:
        if isinstance(step, Union):
            return build_union_node([nodes.get(s.key) or self._fetch_step(s) for s in step.inputs])
        if isinstance(step, ConditionalStep | Normalization):
            table = nodes[step.inputs[0].key]
            sums = self._sum_node(table, step.columns, step.given)
            assert sums.grouping is not None
            divisor = Operand(sums, sums.grouping.group_ids, -1)
            return build_product_node(table.codes, [Operand(table), divisor])
        if isinstance(step, Contraction):
            return self._build_contraction(step, nodes)
        if isinstance(step, RangeJoin):
            # The sums over all ranges are added up, so the first can stand for the whole join.
            return _scale_node(self.translate_step(step.join, values), float(0 in step.ranges[0]))
        if isinstance(step, Reweighting) and step.multiplier:
            return _scale_node(nodes[step.inputs[0].key], step.multiplier)
        if isinstance(step, SqlStep) and step.copies_weights:
            return self._build_selection(step, nodes[step.inputs[0].key])
        raise NotImplementedError(f"PlanTranslator: unsupported step {step.name!r}.")

    def _sum_node(
        self, table: Node, columns: Sequence[Column], indices: Sequence[int]
    ) -> ProductNode:
        """Return the marginal of `table` on the `indices` of its `columns`."""
        if (key := (table, tuple(indices))) not in self._marginals:
            codes, grouping = _group_codes(
                [table.codes[i] for i in indices], [columns[i] for i in indices], table.row_count
            )
            self._marginals[key] = build_product_node(
                codes, _expand_operand(Operand(table)), grouping
            )
        return self._marginals[key]

    def _build_contraction(self, step: Contraction, nodes: Mapping[str, Node]) -> Node:
        factors = _list_factors(step)
        tables = {
            i: nodes[f.step.key] for i, f in factors.items() if f.power and f.step.key in nodes
        }
        if step.aggregate and len(factors) == 1 and factors[0].power > 0 and not factors[0].filters:
            return self._sum_node(tables[0], step.inputs[0].columns, [i for _, i in step.sources])
        if step.key not in self._matches:
            self._matches[step.key] = self._match_rows(step, factors, tables)
        rows, constant, codes, grouping = self._matches[step.key]
        operands = [
            operand
            for index, table in tables.items()
            for operand in _expand_operand(Operand(table, rows[index], factors[index].power))
        ]
        return build_product_node(
            codes, [*operands, *([Operand(constant)] if constant else [])], grouping
        )

    def _match_rows(
        self, step: Contraction, factors: Mapping[int, Factor], tables: Mapping[int, Node]
    ) -> _Match:
        outputs = [factors[index].variables[column] for index, column in step.sources]
        factors, tables = dict(factors), dict(tables)
        # The rows of a dense table are its codes, so it is looked up and not joined.
        lookups = {}
        for index, factor in list(factors.items()):
            if factor.step.key == self._value_key and any(
                factor.variables[0] in other.scope
                for other in factors.values()
                if other is not factor
            ):
                lookups[index] = factors.pop(index).variables[0]
                del tables[index]
        rows: dict[int, IntArray | None]
        (first_index, first), *others = factors.items()
        if tables and not (others or first.filters):
            table, constant, rows = tables[first_index], None, {first_index: None}
            codes = dict(zip(first.variables, table.codes, strict=True))
            row_count = table.row_count
        else:
            variables = [*outputs, *lookups.values()]
            codes, rows, constant = self._join_rows(factors, tables, variables)
            row_count = len(next(iter(codes.values())))
        rows |= {index: codes[variable] for index, variable in lookups.items()}
        output_codes = [codes[variable] for variable in outputs]
        if not step.aggregate:
            return _Match(rows, constant, output_codes, None)
        return _Match(rows, constant, *_group_codes(output_codes, step.columns, row_count))

    def _join_rows(
        self,
        factors: Mapping[int, Factor],
        tables: Mapping[int, Node],
        variables: Sequence[Variable | None],
    ) -> tuple[dict[Variable | None, IntArray], dict[int, IntArray | None], Node | None]:
        """Return the join's codes of `variables`, its rows of `tables`, and its other weights."""
        operands = dict(factors)
        row_variables = {index: ("row", index) for index in tables}
        for index, table in tables.items():
            factor = factors[index]
            columns = [
                (c.domain, codes) for c, codes in zip(factor.step.columns, table.codes, strict=True)
            ]
            columns.append(build_index_column(table.row_count))
            indexed = build_factor_from_arrays(self._engine, "rows", dict(enumerate(columns)))
            variables_with_row = (*factor.variables, row_variables[index])
            operands[index] = Factor(indexed.step, variables_with_row, 0, factor.filters)
        selected = list(dict.fromkeys([*variables, *row_variables.values()]))
        joined = join_factors(list(operands.values()), selected, None)
        fetched = self._fetch_step(joined.step)
        fetched_columns, weights = list(fetched.codes), fetched.weights
        rows: dict[int, IntArray | None] = {}
        largest = max(tables, key=lambda index: tables[index].row_count, default=None)
        if largest is not None and tables[largest].row_count == fetched.row_count:
            # If each row of the largest table has one match, using its order saves a gather.
            order = np.full(fetched.row_count, -1)
            order[fetched_columns[selected.index(row_variables[largest])]] = np.arange(len(order))
            if order.min(initial=0) >= 0:
                fetched_columns = [column.take(order) for column in fetched_columns]
                weights, rows[largest] = weights.take(order), None
        codes: dict[Variable | None, IntArray] = dict(zip(selected, fetched_columns, strict=True))
        rows = {index: codes[variable] for index, variable in row_variables.items()} | rows
        return codes, rows, Node(codes=(), weights=weights) if joined.weight else None

    def _build_selection(self, step: SqlStep, table: Node) -> Node:
        """Run `step` with row indices in place of its input's weights."""
        (source,) = step.inputs
        assert source.weight is not None
        columns = [(c.domain, codes) for c, codes in zip(source.columns, table.codes, strict=True)]
        values = {source.weight.column: np.arange(table.row_count)}
        indexed = build_factor_from_arrays(
            self._engine, "rows", dict(enumerate(columns)), values, source.weight
        )
        renamed = [
            t"{new} AS {old}"
            for new, old in zip(indexed.step.column_names, source.column_names, strict=True)
        ]
        select = t"SELECT {[*renamed, source.weight.column]} FROM {indexed.step}"
        rows = self._engine.fetch_rows(replace(step, inputs=(build_query("rows", select),)))
        codes = [rows[name].to_numpy() for name in step.column_names]
        return build_product_node(codes, [Operand(table, rows[source.weight.column].to_numpy())])

    def _fetch_step(self, step: Step) -> Node:
        """Run `step` in SQL, and charge its rows to the memory budget."""
        row_bytes = MATCHED_VALUE_BYTES * (len(step.columns) + 1)
        output = Output(step, tuple(OutputField(name, name) for name in step.column_names))
        destination = "within the memory limit together with its replicates"
        fetching.check_row_limit(
            self._engine, output, self._memory_budget / row_bytes, destination, ""
        )
        rows = self._engine.fetch_rows(step)
        self._memory_budget -= rows.num_rows * row_bytes
        weights = rows[step.weight.column].to_numpy() if step.weight else np.ones(rows.num_rows)
        return Node(
            codes=[rows[name].to_numpy() for name in step.column_names],
            weights=np.exp(weights) if step.weight and step.weight.logarithmic else weights,
        )


def _list_weight_inputs(step: Step) -> Sequence[Step]:
    """Return the inputs whose weights determine those of `step`."""
    if step.weight is None or (isinstance(step, Reweighting) and step.multiplier is None):
        return ()
    if isinstance(step, ConditionalStep):
        return step.inputs[:1]
    if isinstance(step, Contraction):
        return [step.inputs[operand.input_index] for operand in step.operands if operand.power]
    return step.inputs


def _list_factors(step: Contraction) -> dict[int, Factor]:
    """Return the operands by input index. A variable is the first of the columns that it links."""
    factors: dict[int, Factor] = {}
    for index, links, power, filters in step.operands:
        source = step.inputs[index]
        variables: list[Variable | None] = [(index, i) for i in range(len(source.columns))]
        for column, (linked_index, linked_column) in links:
            variables[column] = factors[linked_index].variables[linked_column]
        factors[index] = Factor(source, tuple(variables), power, filters)
    return factors


def _scale_node(table: Node, multiplier: float) -> Node:
    multipliers = Node(codes=(), weights=np.full(table.row_count, multiplier))
    return build_product_node(table.codes, [Operand(table), Operand(multipliers)])


def _expand_operand(operand: Operand) -> list[Operand]:
    """Replace a quotient by its operands, which saves storing it for each replicate."""
    node, rows, power = operand
    if not isinstance(node, ProductNode) or node.grouping or len(node.operands) > 2:
        return [operand]

    def select_rows(inner_rows: IntArray | None) -> IntArray | None:
        if rows is None or inner_rows is None:
            return inner_rows if rows is None else rows
        return inner_rows.take(rows)

    return [Operand(o.node, select_rows(o.rows), o.power * power) for o in node.operands]


def _group_codes(
    codes: Sequence[IntArray], columns: Sequence[Column], row_count: int
) -> tuple[Sequence[IntArray], Grouping]:
    """Return the distinct rows of `codes`, and the index of each row among them."""
    if len(codes) == 1:
        distinct_codes, group_ids = compact_codes(codes[0])
        return [distinct_codes], Grouping(group_ids, len(distinct_codes))
    sizes = [column.domain.size for column in columns]
    grouping = factorize_rows(codes, row_count, sizes, by_first_row=False)
    representatives = grouping.find_representatives()
    return [column.take(representatives) for column in codes], grouping
