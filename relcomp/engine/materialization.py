"""Materialize steps as tables that the step cache does not evict."""

from collections.abc import Sequence
from itertools import batched

from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.table_loading import set_row_count
from relcomp.sql.factors import Factor
from relcomp.sql.joins import union_steps
from relcomp.sql.steps import Lease, Step, StoredTable


def materialize_step(engine: Engine, node: Step) -> StoredTable:
    """Compute `node` into a table, which is dropped once the returned step is unreferenced."""
    if isinstance(node, StoredTable):
        return node
    name = engine.generate_table_name(node.name)
    with engine.lock_backend():
        row_count = engine.create_table(name, node)
        columns = tuple(
            column._replace(
                cardinality=min(column.cardinality, row_count), fanout=min(column.fanout, row_count)
            )
            for column in node.columns
        )
        table = StoredTable(
            name=name,
            columns=columns,
            weight=node.weight,
            row_count=row_count,
            max_rows=row_count,
            owners=(Lease(),),
        )
        return engine.register_table(set_row_count(table, row_count))


def materialize_factor(engine: Engine, factor: Factor) -> Factor:
    """Return `factor` with its step materialized by `materialize_step`."""
    return factor._replace(step=materialize_step(engine, factor.step))


def union_in_batches(engine: Engine, nodes: Sequence[Step]) -> Step:
    """Return the union of `nodes`, which have the same columns. Batches are materialized."""
    batch_size = get_config().max_union_inputs
    while len(nodes) > batch_size:
        batches = batched(nodes, batch_size, strict=False)
        nodes = [materialize_step(engine, union_steps(batch)) for batch in batches]
    return union_steps(nodes)
