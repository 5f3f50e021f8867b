"""Post-processing of posteriors: the most probable label, and input columns to pass through."""

from collections.abc import Mapping
from copy import replace

import numpy as np

from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_index_column
from relcomp.inference.cases.case_classes import build_code_table
from relcomp.inference.cases.circuit_messages import CaseEntries
from relcomp.labels.encoding import EncodedColumn
from relcomp.sql.operators import build_query
from relcomp.sql.output import ASCENDING, Output, OutputField

# Probabilities are rounded to this many decimals, so that rounding errors do not break ties.
TIE_DECIMALS = 12


def select_most_probable_entries(entries: CaseEntries) -> CaseEntries:
    """Return each case's most probable entry. Ties go to the first cell."""
    cases, cells, probabilities = entries
    starts = np.flatnonzero(np.diff(cases, prepend=-1))
    lengths = np.diff(starts, append=len(cases))
    rounded = np.rint(probabilities * 10.0**TIE_DECIMALS)
    is_best = rounded == np.maximum.reduceat(rounded, starts).repeat(lengths)
    best = np.flatnonzero(is_best)
    best = best[np.diff(cases.take(best), prepend=-1) > 0]
    return CaseEntries(cases.take(best), cells.take(best), probabilities.take(best))


def select_most_probable_labels(posteriors: Output) -> Output:
    """Return the rows of `select_most_probable_entries`, in SQL."""
    case, *labels, p = (field.sql for field in posteriors.fields)
    order = [f"round({p}, {TIE_DECIMALS}) DESC NULLS LAST", *(f"{x} {ASCENDING}" for x in labels)]
    rank = t"row_number() OVER (PARTITION BY {case} ORDER BY {order})"
    ranked = t"SELECT *, {rank} AS label_rank FROM {posteriors.step}"
    select = t"SELECT {case}, {labels}, {p}\nFROM ({ranked}) AS ranked WHERE label_rank = 1"
    return replace(posteriors, step=build_query("predictions", select))


def attach_case_columns(
    engine: Engine, output: Output, columns: Mapping[str, EncodedColumn]
) -> Output:
    """Return `output` with the cases' `columns` inserted after the column `case`."""
    if not columns:
        return output
    case, *values = output.fields
    case_fields = [
        OutputField(v, f"attached{i}", column.domain)
        for i, (v, column) in enumerate(columns.items())
    ]
    case_count = len(next(iter(columns.values())).codes)
    encoded_columns = {field.sql: columns[field.name] for field in case_fields}
    cases = build_code_table(
        engine, "case_columns", {case.sql: build_index_column(case_count), **encoded_columns}
    )
    select = (
        t"SELECT a.*, {[f'k.{name}' for name in encoded_columns]}\n"
        t"FROM {output.step} AS a JOIN {cases} AS k ON k.{case.sql} = a.{case.sql}"
    )
    return replace(
        output,
        step=build_query("results", select),
        fields=(case, *case_fields, *values),
        sort_field_count=(output.sort_field_count or 0) + len(case_fields),
    )
