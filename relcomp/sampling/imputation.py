"""Imputation: one draw from the conditional distribution for each of a user's records.

The model's variables are eliminated under the evidence of all records at once, by
`inference.cases`. The buckets of that elimination, in reverse order, are the sampling stages.
"""

from collections.abc import Mapping, Sequence
from copy import replace
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from relcomp.arrays import Grouping, IntArray, Mask
from relcomp.engine.engine import Engine
from relcomp.engine.materialization import materialize_step, union_in_batches
from relcomp.errors import ImpossibleEvidenceError, format_list
from relcomp.hints import Option
from relcomp.inference.cases.batch_elimination import eliminate_batch
from relcomp.inference.cases.case_batch import CLASS_VARIABLE, CaseBatch
from relcomp.inference.cases.case_classes import build_code_column
from relcomp.inference.cases.case_encoding import UNKNOWN, UNOBSERVED, EncodedCases
from relcomp.inference.cases.case_feasibility import find_nonempty_cases
from relcomp.inference.cases.case_query import CaseQuery
from relcomp.io.readers import RecordTable
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.column_ops import Indices, take_rows, to_list
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import EncodedColumn
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable
from relcomp.sampling.ancestral_sampling import (
    RECORD_COLUMN,
    apply_stages,
    build_output_fields,
    create_record_table,
)
from relcomp.sampling.sampling_stages import Stage, StageCollector, split_evidence_core
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import Step
from relcomp.sql.syntax import generate_column_names

# For each variable, its domain and its code in each record.
type RecordColumns = dict[Variable, tuple[Domain, IntArray]]

MAX_REPORTED_RECORDS = 3


@dataclass(frozen=True)
class Imputation:
    """`table` has a row of draws for each record with a gap, unless it is in `unmatched_indices`.

    `gaps` has, for each variable of `table`, the mask of the records that lack it.
    """

    record_count: int
    gaps: Mapping[str, Mask]
    table: Factor
    unmatched_indices: list[int]

    def join_to_records(
        self, variables: Sequence[str], records: Step, input_fields: Sequence[OutputField] = ()
    ) -> Output:
        """Return all `records` in order: `input_fields`, then the draws of `variables` or nulls."""
        fields, draws = build_output_fields(self.table, variables), self.table.step
        if fields:
            select = t"""\
SELECT {["a.*", *(f"b.{field.sql}" for field in fields)]}
FROM {records} AS a
LEFT JOIN {draws} AS b ON b.{RECORD_COLUMN} = a.{RECORD_COLUMN}"""
            columns = [self.table.scope[variable] for variable in variables]
            records = build_query("imputed", select, columns=columns)
        return Output(
            records,
            (*input_fields, *fields),
            sort_field_count=0,
            count_rows=lambda: self.record_count,
            order_column=RECORD_COLUMN,
        )

    def fetch_gap_draws(
        self, engine: Engine, variables: Sequence[str]
    ) -> dict[str, tuple[Indices, EncodedColumn]]:
        """Return the records that get a draw of each of `variables`, and the drawn labels."""
        columns = [self.table.scope[variable] for variable in variables]
        names = [RECORD_COLUMN, *(column.sql_name for column in columns)]
        rows = engine.fetch_rows(build_query("draws", t"SELECT {names} FROM {self.table.step}"))
        indices, *code_columns = (column.to_numpy() for column in rows.columns)
        draws = {}
        for variable, column, codes in zip(variables, columns, code_columns, strict=True):
            if (is_gap := self.gaps[variable][indices]).any():
                used_codes, gap_codes = compact_codes(codes[is_gap])
                domain = column.domain.to_local().select_codes(used_codes)
                draws[variable] = indices[is_gap], EncodedColumn(domain, gap_codes.astype(np.int32))
        return draws


def impute_variables(
    model: Model, cases: EncodedCases, gaps: Mapping[str, Mask], seed: int
) -> Imputation:
    """Draw each variable of `gaps` from a valid model, jointly in each record that has a gap."""
    variables, has_gap = list(gaps), np.zeros(cases.case_count, bool)
    for mask in gaps.values():
        has_gap |= mask
    engine, domains = model.engine, model.schema.get_output_domains(variables)
    # Calls with the same seed and different variables must use different random numbers.
    stream_name = f"impute {list(variables)!r}"
    observed = cases.observed_variables
    core, operand_stages = split_evidence_core(model, variables, observed)
    fully_observed = [
        v for v in observed if v in core.query_variables and (cases.codes[v] != UNOBSERVED).all()
    ]
    query = CaseQuery(core.model, cases, sorted(core.query_variables.difference(fully_observed)))
    batch_results: list[Step] = []
    for batch in query.iter_posterior_batches(query.case_indices[has_gap[query.case_indices]]):
        batch.trace = []
        for sub_batch, sums in eliminate_batch(batch, (), multiply_results=False):
            indices = sub_batch.case_indices
            stages, columns = _build_backward_stages(sub_batch, query, core.record_variables)
            columns |= {v: (cases.domains[v], cases.codes[v][indices]) for v in fully_observed}
            is_possible = find_nonempty_cases(sub_batch, sums)
            records = _build_record_table(engine, columns, indices, is_possible)
            records = apply_stages(records, stages + operand_stages, domains, seed, stream_name)
            batch_results.append(materialize_step(engine, records.step))
    draws = union_in_batches(engine, batch_results or [_build_empty_draws(engine, domains)])
    unmatched = _find_unmatched_indices(engine, has_gap, draws)
    return Imputation(cases.case_count, gaps, Factor(draws, tuple(variables)), unmatched)


def _build_backward_stages(
    batch: CaseBatch, query: CaseQuery, record_variables: Mapping[str, Variable]
) -> tuple[list[Stage], RecordColumns]:
    """Return the stages that reverse `batch.trace`, and the class columns that they read."""
    targets = {
        target: record_variables[v]
        for v, target in zip(query.targets, query.output_variables, strict=True)
    }
    collector = StageCollector(targets.values())
    classes: dict[Variable, tuple[IntArray, Grouping]] = {}
    # A variable that is live in no case of the batch has code 0 in every row, and is dropped.
    renaming = {
        v: targets.get(v, object()) if v in batch.mean_label_counts else None
        for v in batch.live_masks
    }
    for product, retained, case_indices, case_classes in batch.trace or ():
        renaming[CLASS_VARIABLE] = key = object()
        if case_classes:
            classes[key], retained = (case_indices, case_classes), [CLASS_VARIABLE, *retained]
        collector.eliminate_bucket(
            [product.rename(renaming)], [renaming[v] for v in retained if renaming[v] is not None]
        )
    columns = {}
    for key in (v for stage in collector.stages for v in stage.given if v in classes):
        case_indices, (class_indices, _) = classes[key]
        if case_indices is not batch.case_indices:
            class_indices = class_indices[case_indices.searchsorted(batch.case_indices)]
        columns[key] = batch.index_domain, class_indices
    return collector.stages, columns


def _build_record_table(
    engine: Engine, columns: RecordColumns, record_indices: IntArray, is_selected: Mask
) -> Factor:
    record_count = int(np.count_nonzero(is_selected))
    names = generate_column_names(v if isinstance(v, str) else "class" for v in columns)
    code_columns = tuple(
        build_code_column(name, domain, max(record_count, 1))
        for name, (domain, _) in zip(names, columns.values(), strict=True)
    )
    arrays = [record_indices[is_selected]]
    arrays += [codes[is_selected].astype(np.int32) for _, codes in columns.values()]
    step = create_record_table(
        engine, record_count, lambda: pa.table(arrays, [RECORD_COLUMN, *names])
    )
    return Factor(replace(step, columns=code_columns), tuple(columns))


def _build_empty_draws(engine: Engine, domains: Mapping[str, Domain]) -> Step:
    empty = np.zeros(0, np.intp)
    columns: RecordColumns = {v: (domain, empty) for v, domain in domains.items()}
    return _build_record_table(engine, columns, empty, empty > 0).step


def _find_unmatched_indices(engine: Engine, has_gap: Mask, draws: Step) -> list[int]:
    if draws.row_count >= np.count_nonzero(has_gap):
        return []
    matched = engine.fetch_rows(build_query("matched", t"SELECT {RECORD_COLUMN} FROM {draws}"))
    is_unmatched = has_gap.copy()
    is_unmatched[matched[0].to_numpy()] = False
    return list(map(int, np.flatnonzero(is_unmatched)))


def build_unmatched_error(
    frame: RecordTable,
    cases: EncodedCases,
    unmatched_indices: Sequence[int],
    *,
    excludes_missing: bool,
) -> ImpossibleEvidenceError:
    """Return the error that lists the records whose evidence has probability 0."""
    lines = [
        f"There is no draw for {len(unmatched_indices):,} of the {cases.case_count:,} records of "
        f"{frame.name}, at the positions {format_list(unmatched_indices)} (from 0)."
    ]
    for index in unmatched_indices[:MAX_REPORTED_RECORDS]:
        row = np.array([index])
        observed = [v for v, codes in cases.codes.items() if codes[index] != UNOBSERVED]
        unknown = [v for v in observed if cases.codes[v][index] == UNKNOWN]
        labels = [
            f"{v} = {to_list(take_rows(frame.columns[v], row))[0]!r}" for v in unknown or observed
        ]
        lines.append(f"  Record {index}: {', '.join(labels)} has probability 0 in the model.")
    if excludes_missing:
        lines.append(
            "That is given that no drawn variable has the missing label. A model from rc.learn "
            "with a `prior` has no missing label, and a draw for every record."
        )
    error = ImpossibleEvidenceError(
        "\n".join(lines),
        t"Correct those labels, or give fewer columns as evidence. With "
        t"{Option('unmatched', repr('keep'))}, these records are kept with missing values.",
    )
    error.records = list(unmatched_indices)
    return error
