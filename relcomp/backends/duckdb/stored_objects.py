"""Builds the tables, the manifest and the macro plan that a DuckDB database stores for a model.

Nothing here writes to the database. The table names, the column names and the JSON keys belong to
stored format 1, and marginal.sql documents the keys of the macro plan.
"""

import json
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.backends.duckdb.macro_plan import AssignedFactor, MacroPlan, build_macro_plan
from relcomp.backends.duckdb.range_comparisons import build_comparison_sql, describe_label_order
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.labels.domain import STRING_DTYPE, Domain, drop_transient_domains
from relcomp.model.model import Model
from relcomp.model.queries import compute_total
from relcomp.model.terms import Domains
from relcomp.persistence.domain_codec import serialize_domain
from relcomp.persistence.indexer import Indexer
from relcomp.persistence.manifest import Json, pack_model
from relcomp.persistence.node_tables import concatenate_nodes, is_small_node, select_stored_columns
from relcomp.sql.steps import LogBounds, Step
from relcomp.sql.syntax import format_double

DOMAINS_SUFFIX, SHARED_TABLE_SUFFIX, REPLICATES_SUFFIX = "domains", "small", "replicates"


class StoredObjects(NamedTuple):
    """`tables` maps each table's name to a step of the target engine."""

    manifest: str
    tables: dict[str, Step]
    domains_table: str
    macro_plan: Json


def get_node_table_name(token: str, index: int) -> str:
    return f"{token}_node{index}"


def build_stored_objects(model: Model, target: Engine, token: str) -> StoredObjects:
    """Return the objects for a valid model of any DuckDB engine. `token` prefixes table names."""
    packed, plan = pack_model(model), build_macro_plan(model)
    nodes: Indexer[Step] = Indexer(lambda node: node.key)
    for node in [*packed.nodes, *(assigned.factor.step for assigned in plan.factors)]:
        nodes(node)
    small_nodes = {index: node for index, node in enumerate(nodes.items) if is_small_node(node)}

    dictionary_rows, label_ranges = _build_dictionaries(model.schema.domains)
    dictionaries = {f"{token}_labels{index}": rows for index, rows in enumerate(dictionary_rows)}
    blobs = pa.array(map(serialize_domain, packed.domains), pa.large_binary())
    domains_table = f"{token}_{DOMAINS_SUFFIX}"
    arrow_tables = {
        domains_table: pa.table({"domain": np.arange(len(blobs)), "labels": blobs}),
        f"{token}_{SHARED_TABLE_SUFFIX}": concatenate_nodes(model.engine, small_nodes),
        **dictionaries,
    }
    if packed.replicate_rows is not None:
        arrow_tables[f"{token}_{REPLICATES_SUFFIX}"] = packed.replicate_rows
    tables: dict[str, Step] = {
        name: build_table_from_arrow(target, "saved", rows) for name, rows in arrow_tables.items()
    }
    for index, node in enumerate(nodes.items):
        if index not in small_nodes:
            step = _transfer_step(select_stored_columns(node), model.engine, target)
            tables[get_node_table_name(token, index)] = step

    first_clusters = {v: f.cluster + 1 for f in reversed(plan.factors) for v in f.factor.variables}
    macro_plan = {
        "total": format_double(compute_total(model)),
        "names": model.variables,
        "dictionaries": list(dictionaries),
        "comparisons": [build_comparison_sql(rows["label"].type) for rows in dictionary_rows],
        "labels": [entry | {"cluster": first_clusters[v]} for v, entry in enumerate(label_ranges)],
        "blocks": _serialize_blocks(plan),
        "factors": [_serialize_factor(f, nodes(f.factor.step), token) for f in plan.factors],
        "parents": _to_one_based(plan.parents),
    }
    return StoredObjects(json.dumps(packed.manifest), tables, domains_table, macro_plan)


def _transfer_step(step: Step, source: Engine, target: Engine) -> Step:
    """Return `step` in `target`. It is uploaded at once, so Arrow holds one table at a time."""
    if source is not target:
        step = build_table_from_arrow(target, "saved", source.fetch_rows(step))
        target.cache_steps(step)
    return step


def _build_dictionaries(variables: Domains) -> tuple[list[pa.Table], list[Json]]:
    """Return a dictionary table for each label dtype, and each variable's row range in one.

    The columns are `place` (the row index), `label` and `spelling` (the canonical string).
    """
    dtypes: Indexer[pa.DataType] = Indexer()
    parts: dict[int, list[pa.Table]] = {}
    label_ranges: dict[Sequence[Domain], Json] = {}
    row_counts: dict[int, int] = {}
    for domains in dict.fromkeys(variables.values()):
        rows = _build_dictionary_rows(domains)
        dtype_index = dtypes(rows["label"].type)
        start = row_counts.get(dtype_index, 0)
        row_counts[dtype_index] = stop = start + rows.num_rows
        rows = rows.add_column(0, "place", [np.arange(start, stop)])
        parts.setdefault(dtype_index, []).append(rows)
        label_ranges[domains] = {"dictionary": dtype_index + 1, "start": start, "stop": stop}
        label_ranges[domains] |= describe_label_order(domains[0])
    dictionaries = [pa.concat_tables(rows).combine_chunks() for rows in parts.values()]
    return dictionaries, [label_ranges[domains] for domains in variables.values()]


def _build_dictionary_rows(domains: Sequence[Domain]) -> pa.Table:
    """List the first domain's labels by code, then the canonical strings only the others have."""
    first, *others = drop_transient_domains(domains)
    other_strings = pc.unique(pa.chunked_array([d.canonical_strings for d in others], STRING_DTYPE))
    extra_strings = other_strings.filter(
        pc.invert(pc.is_in(other_strings, first.canonical_strings))
    )
    labels = pa.chunked_array(
        [first.sql_labels, pa.nulls(len(extra_strings), first.sql_labels.type)]
    )
    canonical_strings = pa.chunked_array([first.canonical_strings, extra_strings])
    return pa.table({"label": labels, "spelling": canonical_strings})


def _to_one_based(indices: Sequence[object]) -> list[int]:
    return [index + 1 for index in indices if isinstance(index, int)]


def _serialize_blocks(plan: MacroPlan) -> list[Json]:
    return [
        {
            "ids": [block_id],
            "new": _to_one_based(block.children),
            "old": _to_one_based(block.parents),
            # The first block is required, so that the marginal on no variables reads a table.
            "always": block.is_required or block_id == 1,
        }
        for block_id, block in enumerate(plan.blocks, start=1)
    ]


def _serialize_factor(assigned: AssignedFactor, node_index: int, token: str) -> Json:
    node = assigned.factor.step
    weight = node.weight or LogBounds(0.0, 0.0)
    if is_small_node(node):
        table, row_filter = f"{token}_{SHARED_TABLE_SUFFIX}", f"node = {node_index}"
    else:
        table, row_filter = get_node_table_name(token, node_index), "true"
    return {
        "source": table,
        "filter": row_filter,
        "vars": _to_one_based(assigned.factor.variables),
        "block": assigned.block + 1,
        "cluster": assigned.cluster + 1,
        "in_logs": weight.logarithmic,
        # Bounds on how far the factor decreases and increases the logarithm of a sum of products.
        "log_low": _round_log_bound(max(-weight.low, 0)),
        "log_high": _round_log_bound(max(weight.high, 0) + math.log(node.max_rows)),
    }


def _round_log_bound(bound: float) -> float:
    """Round `bound` up to two decimals, and cap it, since JSON has no infinity."""
    return math.ceil(min(bound, 2 * get_config().max_log_weight) * 100) / 100
