"""Ancestral (forward) sampling: in SQL, each stage adds columns of codes to a table of records."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import replace
from itertools import chain
from string.templatelib import Template
from typing import Any

import numpy as np
import pyarrow as pa

from relcomp.arrays.random_numbers import DrawStream
from relcomp.arrays.strategy import record_strategy
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.plan_limits import check_lazy_plans, override_size_advice
from relcomp.engine.progress import show_progress
from relcomp.engine.table_loading import build_stored_table
from relcomp.expressions.topological_sort import sort_topologically
from relcomp.labels.domain import Domain
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.array_sampling import (
    ArraySampler,
    StageDomains,
    can_sample_in_arrays,
    draw_balanced_records,
)
from relcomp.sampling.bit_packing import CodeSource, PackedWord, pack_codes, unpack_codes
from relcomp.sampling.inverse_transform import build_stage_lookup
from relcomp.sampling.sampling_stages import Stage, plan_stages
from relcomp.sampling.systematic_sampling import build_systematic_draws_sql, select_context
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query, recode_factor
from relcomp.sql.output import Output, OutputField
from relcomp.sql.random_numbers import build_draw_sql
from relcomp.sql.steps import Step, StoredTable
from relcomp.sql.syntax import generate_column_names
from relcomp.sql.templates import join_sql

# The zero-based record index. It is not a variable, so `Step.columns` omits it.
RECORD_COLUMN = "record"
MAX_SAMPLE_SIZE = 10**12
# The prefix of the names of a sample's random streams, in SQL and in arrays.
SAMPLE_STREAM = "sample"
# A round is a set of mutually independent stages that share one SELECT.
MAX_STAGES_PER_ROUND = 8
# A stage is added to one of this many most recent rounds, or starts a new one.
ROUND_LOOKBACK = 4


def sample_records(model: Model, size: int, seed: int, *, balanced: bool = False) -> Output:
    """Draw `size` records from a valid model. They are independent unless `balanced`."""
    engine, output_domains = model.engine, model.schema.get_output_domains()
    stages = plan_stages(model)
    with override_size_advice(
        "Evidence or a fit makes these variables dependent. A composition without evidence can be "
        "sampled at any size: sample that, and keep the records that agree with the evidence."
    ):
        check_lazy_plans([stage.table.step for stage in stages])
    records = Factor(build_record_range(engine, size), ())
    records = apply_stages(records, stages, output_domains, seed, SAMPLE_STREAM, balanced=balanced)
    fields = build_output_fields(records, output_domains)
    output = Output(records.step, fields, count_rows=lambda: size, order_column=RECORD_COLUMN)
    domains = _get_stage_domains(stages, output_domains)
    balanced_size = size if balanced else 0
    if not (size and fields and can_sample_in_arrays(engine, stages, domains, balanced_size)):
        record_strategy("sample", "sql")
        return output
    variables = list(output_domains)

    def iter_code_batches(batch_rows: int) -> Iterator[pa.RecordBatch]:
        names = [f"c{index}" for index in range(len(variables))]
        if balanced:
            codes = draw_balanced_records(engine, _sort_by_first_use(stages), domains, size, seed)
            yield from pa.table([codes[v] for v in variables], names).to_batches(batch_rows)
            return
        sampler = ArraySampler(engine, _assign_streams(stages, seed), domains, size)
        with show_progress("Sampling", size) as progress_bar:
            for start in range(0, size, batch_rows):
                indices = np.arange(start, min(start + batch_rows, size))
                yield pa.record_batch(sampler.draw_records(indices, variables), names)
                progress_bar.update(len(indices))

    return replace(output, iter_code_batches=iter_code_batches)


def _get_stage_domains(
    stages: Sequence[Stage], output_domains: Mapping[Any, Domain]
) -> StageDomains:
    """Return the domain in which each variable is drawn: its output domain, or its stage's."""
    return {v: s.table.scope[v].domain for s in stages for v in s.drawn} | {**output_domains}


def _assign_streams(stages: Sequence[Stage], seed: int) -> dict[DrawStream, Stage]:
    """Return `stages` in drawing order, by the random numbers that `apply_stages` gives them."""
    return {
        DrawStream(seed, f"{SAMPLE_STREAM} {round_index} {stage_index}"): stage
        for round_index, group in enumerate(_group_into_rounds(_sort_by_first_use(stages)))
        for stage_index, stage in enumerate(group)
    }


def build_output_fields(factor: Factor, variables: Collection[str]) -> tuple[OutputField, ...]:
    scope = factor.scope
    return tuple(OutputField(v, scope[v].sql_name, scope[v].domain) for v in variables)


def create_record_table(
    engine: Engine, row_count: int, load_rows: Callable[[], pa.Table]
) -> StoredTable:
    """Return a table of indexed records, which is uploaded when a query first reads it."""
    return replace(build_stored_table(engine, "records", {}, None, row_count), load_rows=load_rows)


def build_record_range(engine: Engine, size: int) -> Step:
    """Return a step whose only column has the record indices 0 to `size` - 1."""
    # A database scans a stored table in parallel, but not a generated range.
    max_stored = get_config().max_stored_record_indices
    if size <= max_stored:
        return create_record_table(engine, size, lambda: pa.table({RECORD_COLUMN: np.arange(size)}))
    block_count = -(-size // max_stored)
    block_size = -(-size // block_count)
    index = t"b.{RECORD_COLUMN} * {block_size} + a.{RECORD_COLUMN}"
    select = t"""\
SELECT {index} AS {RECORD_COLUMN}
FROM {build_record_range(engine, block_size)} AS a
CROSS JOIN {build_record_range(engine, block_count)} AS b
WHERE {index} < {size}"""
    return build_query("records", select, row_count=size, max_rows=size, processed_rows=size)


def apply_stages(
    records: Factor,
    stages: Sequence[Stage],
    output_domains: Mapping[str, Domain],
    seed: int,
    stream_name: str,
    *,
    balanced: bool = False,
) -> Factor:
    """Draw all `stages` for `records`, and return the variables of `output_domains` in its codes.

    Calls with the same `seed` and different `stream_name`s draw independently.
    """
    stages = _sort_by_first_use(stages)
    rounds = [[stage] for stage in stages] if balanced else _group_into_rounds(stages)
    last_use = {v: i for i, group in enumerate(rounds) for stage in group for v in stage.given}
    is_wide = len(output_domains) > get_config().max_unpacked_sample_columns
    for index, group in enumerate(rounds):
        if balanced:
            draws = _build_balanced_draws_sql(records, stages[index:], seed, index)
        else:
            draws = _build_independent_draws_sql(
                records.step, len(group), seed, f"{stream_name} {index}"
            )
        recoded = [_recode_stage(stage, records, output_domains) for stage in group]
        sources, from_clause = _join_stages(records, recoded, draws)
        finished = {
            v for v in sources if last_use.get(v, -1) <= index and not isinstance(v, PackedWord)
        }
        sources = {v: s for v, s in sources.items() if v not in finished or v in output_domains}
        if is_wide:
            sources = pack_codes(sources, finished)
        records = _select_codes("draw", sources, from_clause, records.step.max_rows)
    sources = unpack_codes(_get_code_sources(records))
    sources = {v: sources[v] for v in output_domains}
    return _select_codes("draws", sources, t"{records.step} AS r", records.step.max_rows)


def _sort_by_first_use(stages: Sequence[Stage]) -> list[Stage]:
    """Order each stage shortly before its first consumer, to keep few columns live."""
    producers = {variable: i for i, stage in enumerate(stages) for variable in stage.drawn}
    dependencies = [
        [producers[v] for v in reversed(stage.given) if v in producers] for stage in stages
    ]
    consumed = set(chain(*dependencies))
    sinks = [i for i in range(len(stages)) if i not in consumed]
    return [stages[i] for i in sort_topologically(sinks, dependencies.__getitem__)]


def _group_into_rounds(stages: Sequence[Stage]) -> list[list[Stage]]:
    """Group topologically sorted stages so that none depends on another of its round."""
    rounds: list[list[Stage]] = []
    available_from: dict[Variable, int] = {}
    for stage in stages:
        earliest = max((available_from.get(v, 0) for v in stage.given), default=0)
        index = max(earliest, len(rounds) - ROUND_LOOKBACK)
        while index < len(rounds) and len(rounds[index]) == MAX_STAGES_PER_ROUND:
            index += 1
        if index == len(rounds):
            rounds.append([])
        rounds[index].append(stage)
        available_from.update(dict.fromkeys(stage.drawn, index + 1))
    return rounds


def _recode_stage(stage: Stage, records: Factor, output_domains: Mapping[str, Domain]) -> Stage:
    """Recode the stage's table to the records' domains, which is cheaper than the reverse."""
    scope = records.scope
    domains = {variable: scope[variable].domain for variable in stage.given}
    domains |= {
        v: output_domains[v] for v in stage.drawn if isinstance(v, str) and v in output_domains
    }
    return stage._replace(table=recode_factor(stage.table, domains))


def _get_code_sources(records: Factor) -> dict[Variable, CodeSource]:
    return {v: CodeSource(f"r.{column.sql_name}", column) for v, column in records.scope.items()}


def _build_independent_draws_sql(
    records: Step, stage_count: int, seed: int, stream_name: str
) -> Template:
    """Return a SELECT of `records` with a random number for each stage, in `u0`, `u1`, …."""
    draws = [
        f"{build_draw_sql(seed, f'{stream_name} {i}', [RECORD_COLUMN])} AS u{i}"
        for i in range(stage_count)
    ]
    return t"SELECT {join_sql(',\n    ', ['*', *draws])}\n  FROM {records}"


def _build_balanced_draws_sql(
    records: Factor, stages: Sequence[Stage], seed: int, stage_index: int
) -> Template:
    """Return systematic draws for `stages[0]`, stratified by the columns that the others read."""
    scope = records.scope
    keys = [scope[v].sql_name for v in stages[0].given]
    context = [scope[v].sql_name for v in select_context(stages, scope)]
    return build_systematic_draws_sql(records.step, keys, context, RECORD_COLUMN, seed, stage_index)


def _join_stages(
    records: Factor, stages: Sequence[Stage], draws: Template
) -> tuple[dict[Variable, CodeSource], Template]:
    """Return the source of each variable's code after `stages`, and the FROM clause for them."""
    sources = _get_code_sources(records)
    from_clause = t"(\n  {draws}\n) AS r"
    for i, stage in enumerate(stages):
        keys = [sources[variable].sql for variable in stage.given]
        lookup = build_stage_lookup(stage, keys, f"r.u{i}", f"s{i}")
        from_clause += lookup.joins
        for variable, code in zip(stage.drawn, lookup.codes, strict=True):
            sources[variable] = CodeSource(code, stage.table.scope[variable])
    return sources, from_clause


def _select_codes(
    name: str, sources: Mapping[Variable, CodeSource], from_clause: Template, max_rows: float
) -> Factor:
    """Select the record index and `sources`. The first table of `from_clause` has the records."""
    sql_names = generate_column_names(source.column.variable for source in sources.values())
    selected, columns = [f"r.{RECORD_COLUMN}"], []
    for (code, column), sql_name in zip(sources.values(), sql_names, strict=True):
        selected.append(f" {code}" if code == f"r.{sql_name}" else f"\n  {code} AS {sql_name}")
        columns.append(column._replace(sql_name=sql_name, fanout=max_rows))
    select = t"SELECT {','.join(selected)}\nFROM {from_clause}"
    return Factor(build_query(name, select, columns=columns), tuple(sources))
