"""Controls and margins as constraints on survey records, with each record's cell in them.

A control's cells are the distinct configurations of the records in its variables.
"""

from collections.abc import Mapping, Sequence
from copy import replace
from typing import Literal, NamedTuple

import numpy as np

from relcomp.arrays import (
    FloatArray,
    IntArray,
    Mask,
    factorize_rows,
    is_dense,
    ravel_codes,
    sum_by_cell,
)
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import CodeColumns
from relcomp.errors import InputError, format_list
from relcomp.fitting.constraints import Constraint, classify_records
from relcomp.fitting.control_targets import Columns, Control, check_near_labels
from relcomp.fitting.fit_report import format_count
from relcomp.fitting.indexed_cells import Cells
from relcomp.fitting.missing_answers import (
    check_amounts_present,
    check_no_gaps,
    find_gaps,
    unite_gaps,
)
from relcomp.fitting.model_tables import build_model_table
from relcomp.fitting.proration import Proration
from relcomp.hints import Option
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.domain import Domain
from relcomp.labels.encoding import EncodedColumn
from relcomp.lazy_imports import sparse
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable

PRORATE_ADVICE = (
    t"If these answers are unobserved, pass {Option('missing', repr('prorate'))}, which keeps "
    t"their share of the weight, or impute them first."
)

type MissingRule = Literal["prorate", "free"] | None


class RecordConstraint(NamedTuple):
    """A constraint, each record's cell in it, and the summary's notes on it.

    `constraint` lacks the targets for gaps, which `proration` adds for each column of weights.
    """

    constraint: Constraint
    cells: IntArray
    proration: Proration | None
    notes: list[str]


def build_record_constraints(
    engine: Engine,
    names: Sequence[str],
    entries: Sequence[Model | Control],
    columns: Columns,
    start: FloatArray,
    missing: MissingRule,
) -> list[RecordConstraint]:
    """Bind `entries` to the records that have the labels `columns` and the weights `start`."""
    bound = []
    for name, entry in zip(names, entries, strict=True):
        control = entry if isinstance(entry, Control) else _convert_to_control(entry)
        bound_control = (control.with_all_members if missing == "prorate" else None) or control
        cells, cell_indices = _build_record_cells(engine, name, bound_control, columns, len(start))
        notes = _check_gaps(name, control, columns, start, missing)
        constraint = Constraint.from_cells(bound_control, cells)
        if control is not entry:
            is_gap = unite_gaps(find_gaps(control, cells.columns), cells.size)
            constraint = _add_zero_targets(name, constraint, is_gap)
        proration, counts = None, {}
        if missing == "prorate":
            cell_weights = sum_by_cell(cell_indices, start, cells.size)
            proration = Proration.from_constraint(name, constraint, cell_weights)
        if proration:
            constraint, is_prorated = proration.list_gap_cells(constraint)
            counts["record", "prorated"] = _count_in_cells(is_prorated, cell_indices)
        counts["record", "free"] = _count_in_cells(constraint.is_free, cell_indices)
        counts["member", "free"] = bound_control.free_member_count
        texts = [
            f"{format_count(n, noun)} {text}" for (noun, text), n in (counts | notes).items() if n
        ]
        bound.append(RecordConstraint(constraint, cell_indices, proration, texts))
    return bound


def check_replicate_gaps(
    names: Sequence[str], constraints: Sequence[Constraint], columns: Columns, weights: FloatArray
) -> None:
    """Raise if replicate `weights` are not 0 for records with gaps, as their main weights are."""
    for name, constraint in zip(names, constraints, strict=True):
        assert constraint.control is not None
        _check_gaps(name, constraint.control, columns, weights, None)


def _count_in_cells(is_selected: Mask, cell_indices: IntArray) -> int:
    return int(np.count_nonzero(is_selected.take(cell_indices))) if is_selected.any() else 0


def _check_gaps(
    name: str, control: Control, columns: Columns, start: FloatArray, missing: MissingRule
) -> dict[tuple[str, str], int]:
    """Raise for gaps that `missing` does not allow. Return the counts of missing amounts."""
    if missing is None:
        gaps = find_gaps(control, {v: columns[v] for v in control.record_variables})
        counts = {variable: _count_records(is_gap, start) for variable, is_gap in gaps.items()}
        check_no_gaps(name, control, counts, "record", PRORATE_ADVICE)
    if not control.of:
        return {}
    record_count = sum(
        _count_records(columns[v].codes == columns[v].domain.non_missing_count, start)
        for v in control.record_amounts
    )
    if missing == "prorate":
        check_amounts_present(name, control, record_count)
    text = f"without {control.of!r}, counted as 0"
    member_count = control.member_gap_counts.get(control.of, 0)
    return {("record", text): record_count, ("member", text): member_count}


def _count_records(is_selected: Mask, start: FloatArray) -> int:
    """Count the selected records, except those of weight 0, which affect nothing."""
    return int(np.count_nonzero(start[is_selected]))


def _build_record_cells(
    engine: Engine, name: str, control: Control, columns: Columns, record_count: int
) -> tuple[Cells, IntArray]:
    """Return the cells of `control` that have records, and each record's index among them."""
    for variable in control.record_variables:
        listed_domain = control.columns[variable].domain
        check_near_labels(name, variable, listed_domain, columns[variable].domain, "a record has")
    cell_columns: dict[Variable, tuple[Domain, IntArray]] = {
        variable: columns[variable]
        for variable in (*control.record_variables, *control.record_amounts)
    }
    if members := control.members:
        domain, codes = columns[members.on]
        for code in np.flatnonzero(np.bincount(codes)[: domain.non_missing_count] > 1)[:1]:
            raise InputError(
                f"Several records have {members.on} = {domain.get_label(int(code))!r}, so the "
                f"members in {name} have no unique record.",
                "Give each record its own label.",
            )
        class_domain, classes = classify_records(name, members, domain)
        cell_columns[object()] = class_domain, classes.take(codes)
    return _group_records(engine, cell_columns, record_count)


def _group_records(
    engine: Engine, columns: CodeColumns, record_count: int
) -> tuple[Cells, IntArray]:
    """Return the distinct rows of `columns`, and each record's index among them."""
    sizes = [domain.size for domain, _ in columns.values()]
    record_codes = [codes for _, codes in columns.values()]
    cell_codes: list[IntArray]
    if is_dense(sizes, record_count):
        used_cells, cell_indices = compact_codes(ravel_codes(record_codes, sizes, record_count))
        cell_codes = list(np.unravel_index(used_cells, sizes)) if sizes else []
    else:
        grouping = factorize_rows(record_codes, record_count, sizes)
        used_cells, cell_indices = grouping.find_first_rows(), grouping.group_ids
        cell_codes = [codes.take(used_cells) for codes in record_codes]
    cell_columns: Mapping[Variable, tuple[Domain, IntArray]] = {
        variable: (domain, codes.astype(np.int32))
        for (variable, (domain, _)), codes in zip(columns.items(), cell_codes, strict=True)
    }
    return Cells(engine, cell_columns, np.ones(len(used_cells))), cell_indices


def _convert_to_control(margin: Model) -> Control:
    if not all(domain.has_local_labels for domain in margin.schema.get_output_domains().values()):
        raise InputError(
            "Weighting to a margin whose labels stay in the cluster is not available on Spark.",
            "Pass rc.control(margin), which fetches its counts.",
        )
    cells = Cells.from_table(margin.engine, build_model_table(margin))
    columns = {
        str(v): EncodedColumn(d.to_local(), codes.astype(np.int32))
        for v, (d, codes) in cells.columns.items()
    }
    return Control(margin.name, columns, cells.target, np.zeros(cells.size))


def _add_zero_targets(name: str, constraint: Constraint, is_gap: Mask) -> Constraint:
    """Add a target of 0 to a margin's `constraint` for each cell that it lacks, except gaps."""
    missing_cells, columns = np.flatnonzero(constraint.is_free & ~is_gap), {}
    for variable, (listed_domain, codes) in constraint.targets.columns.items():
        domain, record_codes = constraint.cells.columns[variable]
        added_codes = domain.map_codes_to(listed_domain)[record_codes[missing_cells]]
        if (added_codes < 0).any():
            labels = format_list(
                domain.get_label(int(code))
                for code in np.unique(record_codes[missing_cells][added_codes < 0])
            )
            raise InputError(
                f"{name} does not list the records' {variable} = {labels}.",
                "Use the same spelling in both. To give these records no weight, list them with "
                "weight 0. To leave them free, load the table with rc.control.",
            )
        columns[variable] = listed_domain, np.concatenate([codes, added_codes])
    target = np.append(constraint.targets.target, np.zeros(len(missing_cells)))
    return replace(
        constraint,
        targets=Cells(constraint.cells.engine, columns, target),
        sd=np.zeros(len(target)),
        matrix=sparse.vstack(
            [
                constraint.matrix,
                sparse.eye_array(constraint.cells.size, format="csr")[missing_cells],
            ],
            "csr",
        ),
        is_listed=~is_gap,
    )
