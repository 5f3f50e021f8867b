"""Compile a plan into SQL with one common table expression per step, or into an outline."""

from collections.abc import Callable, Container, Mapping, Sequence

from relcomp.config import get_config
from relcomp.sql.printer import build_select_sql
from relcomp.sql.steps import Query, Step, StoredTable
from relcomp.sql.templates import render_sql

# DuckDB plans a long statement faster when its small steps are not inlined.
MAX_INLINED_STEPS = 6
MAX_MATERIALIZED_CTE_ROWS = 100_000


def list_postorder(roots: Sequence[Step], materialized_keys: Container[str] = ()) -> list[Step]:
    """List each step once, after its inputs. The steps of `materialized_keys` are leaves."""
    steps_by_key: dict[str, Step] = {}
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, is_expanded = stack.pop()
        if node.key in steps_by_key:
            continue
        if is_expanded or isinstance(node, StoredTable) or node.key in materialized_keys:
            steps_by_key[node.key] = node
        else:
            stack.append((node, True))
            stack.extend((source, False) for source in reversed(node.inputs))
    return list(steps_by_key.values())


def find_cut_points(
    nodes: Sequence[Step],
    materialized_keys: Container[str],
    max_steps: int,
    should_materialize: Callable[[Query], bool] = lambda _: False,
) -> list[Query]:
    """Select the steps to materialize, so that each statement has about `max_steps` at most.

    `nodes` are in postorder. The steps that satisfy `should_materialize` are always selected.
    """
    step_counts: dict[str, int] = {}
    cut_points = []
    for node in nodes[:-1]:
        if isinstance(node, Query) and node.key not in materialized_keys:
            step_count = 1 + sum(step_counts.get(source.key, 0) for source in node.inputs)
            if should_materialize(node) or (len(nodes) > max_steps and step_count >= max_steps):
                cut_points.append(node)
            else:
                step_counts[node.key] = step_count
    return cut_points


def _assign_step_names(nodes: Sequence[Step], table_names: Mapping[str, str]) -> dict[str, str]:
    names = {node.key: table_names.get(node.key, node.name) for node in nodes}
    steps = [node for node in nodes if isinstance(node, Query) and node.key not in table_names]
    return names | {node.key: f"{node.name}{number}" for number, node in enumerate(steps, start=1)}


def compile_statement(root: Step, table_names: Mapping[str, str], *, use_join_hints: bool) -> str:
    """Return one SELECT for `root`. `table_names` maps the keys of materialized steps to tables."""
    nodes = list_postorder([root], table_names)
    names = _assign_step_names(nodes, table_names)
    steps = [node for node in nodes if isinstance(node, Query) and node.key not in table_names]
    if not steps:
        return f"SELECT * FROM {names[root.key]}"
    bodies = [
        build_select_sql(step, [names[s.key] for s in step.inputs], use_hints=use_join_hints)
        for step in steps
    ]
    ctes = []
    for step, body in zip(steps[:-1], bodies, strict=False):
        is_small = step.row_count <= MAX_MATERIALIZED_CTE_ROWS
        modifier = "MATERIALIZED " if is_small and len(steps) > MAX_INLINED_STEPS else ""
        indented = body.replace("\n", "\n  ")
        ctes.append(f"{names[step.key]} AS {modifier}(\n  {indented}\n)")
    return ("WITH " + ",\n".join(ctes) + "\n" if ctes else "") + bodies[-1]


def compile_script(
    root: Step, unmerged_tables: Sequence[StoredTable], *, use_join_hints: bool
) -> list[str]:
    """Return the statements for `root` that read only loaded tables: one, unless it is long.

    Each of `unmerged_tables` is read through a subquery that sums its repeated rows.
    """
    table_names = {
        table.key: render_sql(
            t"(SELECT {table.column_names}, sum(p) AS p FROM {table.name} GROUP BY ALL)"
        )
        for table in unmerged_tables
    }
    statements = []
    max_steps = get_config().max_script_statement_steps
    for number, node in enumerate(find_cut_points(list_postorder([root]), (), max_steps), start=1):
        name = f"relcomp_part{number}"
        query = compile_statement(node, table_names, use_join_hints=use_join_hints)
        statements.append(f"CREATE OR REPLACE TEMP TABLE {name} AS\n{query}")
        table_names[node.key] = name
    return [*statements, compile_statement(root, table_names, use_join_hints=use_join_hints)]


def format_plan(root: Step) -> str:
    """Return a text table of the steps, with their estimated rows, variables and inputs."""
    nodes = list_postorder([root])
    names = _assign_step_names(nodes, {})
    lines = [("step", "rows", "variables", "reads")]
    for node in nodes:
        if isinstance(node, Query):
            visible_inputs = [s for s in node.inputs if isinstance(s, Query) or s.lease]
            rows = f"~{format_quantity(node.row_count)}"
            input_names = ", ".join(names[source.key] for source in visible_inputs)
        elif node.lease:
            rows, input_names = format_quantity(node.row_count), "(stored)"
        else:
            continue
        variables = ", ".join(column.variable for column in node.columns) or "-"
        lines.append((names[node.key], rows, variables, input_names))
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    table = [
        f"{name:<{widths[0]}}  {rows:>{widths[1]}}  {variables:<{widths[2]}}  {input_names}"
        for name, rows, variables, input_names in lines
    ]
    largest = max(
        (node.row_count for node in nodes if isinstance(node, Query)), default=root.row_count
    )
    return "\n".join([*table, f"Largest step: about {format_quantity(largest)} rows."])


def format_quantity(quantity: float) -> str:
    return f"{round(quantity):,}" if quantity < 1e18 else f"{min(quantity, 1e300):.1e}"
