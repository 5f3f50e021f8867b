"""The posterior of the targets, and the log probability of the evidence, for each case."""

from collections.abc import Callable, Iterator, Sequence
from copy import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from relcomp.arrays import IntArray
from relcomp.arrays.strategy import record_strategy
from relcomp.engine.materialization import materialize_step, union_in_batches
from relcomp.engine.progress import show_progress
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.inference.cases.batch_elimination import eliminate_batch
from relcomp.inference.cases.case_batch import CLASS_VARIABLE, CaseBatch, CaseMessage
from relcomp.inference.cases.case_classes import build_code_table
from relcomp.inference.cases.case_encoding import EncodedCases
from relcomp.inference.cases.case_query import CaseQuery
from relcomp.inference.cases.case_strategy import iter_array_results
from relcomp.inference.cases.circuit_evaluation import CaseSums
from relcomp.inference.cases.circuit_messages import CaseEntries
from relcomp.inference.cases.prediction import (
    select_most_probable_entries,
    select_most_probable_labels,
)
from relcomp.model import queries
from relcomp.model.factor_product import Product
from relcomp.model.model import Model
from relcomp.sql.operators import build_conditional, build_query, get_weight_bounds
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import Step
from relcomp.sql.syntax import format_double

_CASE_COLUMN = "case_id"

# The indices of some cases, and the step that has their results.
type _SqlChunk = tuple[IntArray, Step]


class _ArrayChunk(NamedTuple):
    """The results of `case_indices` from arrays. `columns` has each row's case, then its values."""

    case_indices: IntArray
    columns: Sequence[NDArray[Any]]


def compute_posteriors(model: Model, cases: EncodedCases, targets: Sequence[str]) -> Output:
    """Return the table (case, `targets`, p). An impossible case gets one row of NULLs."""
    return _compute_posterior_rows(CaseQuery(model, cases, targets), lambda entries: entries)


def compute_predictions(model: Model, cases: EncodedCases, targets: Sequence[str]) -> Output:
    """Return each case's most probable row of `compute_posteriors`, in case order."""
    query = CaseQuery(model, cases, targets)
    output = _compute_posterior_rows(query, select_most_probable_entries)
    # Every case has a row, and only those from SQL can have several.
    if output.step.max_rows > cases.case_count:
        output = select_most_probable_labels(output)
    return replace(output, sort_field_count=1, always_sorted=True)


def _compute_posterior_rows(
    query: CaseQuery, select_entries: Callable[[CaseEntries], CaseEntries]
) -> Output:
    """Return the posteriors, of which arrays retain only the rows that `select_entries` returns."""
    targets = query.targets
    shape = [query.domains[v].size for v in targets]
    code_dtype = np.min_scalar_type(-max(shape) - 1)

    def run_sql(case_indices: IntArray) -> Iterator[_SqlChunk]:
        for batch in query.iter_posterior_batches(case_indices):
            for subset, (message,) in eliminate_batch(batch, query.output_variables):
                table = build_conditional(
                    message.factor, [CLASS_VARIABLE] if message.classes else []
                )
                values = [
                    f"m.{table.scope[variable].sql_name}" for variable in query.output_variables
                ]
                values.append(get_weight_bounds(table).build_linear_sql("m"))
                posterior = message._replace(factor=table)
                yield subset.case_indices, _expand_classes(subset, posterior, values)

    def convert_sums(sums: CaseSums) -> _ArrayChunk:
        cases, cells, p = select_entries(sums.message.list_entries(sums.case_indices))
        codes = np.unravel_index(cells, shape) if len(shape) > 1 else [cells]
        columns = [cases, *(c.astype(code_dtype, copy=False) for c in codes), p]
        return _ArrayChunk(sums.case_indices, columns)

    null_code = pa.scalar(None, pa.from_numpy_dtype(code_dtype))
    defaults = [*[null_code] * len(targets), pa.scalar(None, pa.float64())]
    fields = [OutputField(v, f"value{i}", query.domains[v]) for i, v in enumerate(targets)]
    fields = [OutputField("case", _CASE_COLUMN), *fields, OutputField("p", f"value{len(targets)}")]
    rows = _collect_results(query, convert_sums, run_sql, defaults)
    return Output(rows, tuple(fields), len(fields) - 1)


def compute_log_probabilities(model: Model, cases: EncodedCases) -> Output:
    """Return the table (case, log_p), with -inf for an impossible case.

    Rounding never takes a certain event above probability 1.
    """
    query = CaseQuery(model, cases, ())
    log_mass = -queries.compute_mass_ratio(model.engine, Product(), query.product)[1]

    def run_sql(case_indices: IntArray) -> Iterator[_SqlChunk]:
        for batch in query.iter_mass_batches(case_indices):
            for subset, (message,) in eliminate_batch(batch, ()):
                log_weight = get_weight_bounds(message.factor).build_log_sql("m")
                log_p = (
                    f"least(coalesce({log_weight}, CAST('-Infinity' AS DOUBLE)) "
                    f"- {format_double(log_mass)}, 0e0)"
                )
                yield subset.case_indices, _expand_classes(subset, message, [log_p])

    def convert_sums(sums: CaseSums) -> _ArrayChunk:
        log_p = sums.log_scales + sums.message.compute_log_totals() - log_mass
        return _ArrayChunk(sums.case_indices, [sums.case_indices, np.minimum(log_p, 0.0)])

    rows = _collect_results(query, convert_sums, run_sql, [pa.scalar(-np.inf)])
    return Output(rows, (OutputField("case", _CASE_COLUMN), OutputField("log_p", "value0")), 1)


def _collect_results(
    query: CaseQuery,
    convert_sums: Callable[[CaseSums], _ArrayChunk],
    run_sql: Callable[[IntArray], Iterator[_SqlChunk]],
    defaults: Sequence[pa.Scalar],
) -> Step:
    """Return the union of the results from arrays, those from SQL, and `defaults` for the rest.

    If no case needs SQL, that is one table in memory.
    """
    engine = query.model.engine
    names = [_CASE_COLUMN, *(f"value{i}" for i in range(len(defaults)))]
    batches, tables = list[pa.RecordBatch](), list[Step]()
    # The cases that have been evaluated, and those that have a row.
    evaluated, answered = list[IntArray](), list[IntArray]()
    with show_progress("Answering cases", len(query.case_indices), "cases") as progress_bar:
        for case_indices, columns in iter_array_results(query, convert_sums):
            record_strategy("cases", "arrays")
            batches.append(pa.record_batch(columns, names))
            evaluated.append(case_indices)
            answered.append(_drop_repeats(columns[0], case_indices))
            progress_bar.update(len(case_indices))
        if len(pending := _subtract_cases(query.case_indices, evaluated)):
            record_strategy("cases", "sql")
            for case_indices, rows in run_sql(pending):
                tables.append(materialize_step(engine, rows))
                answered.append(case_indices)
                progress_bar.update(len(case_indices))
    unanswered = _subtract_cases(range(query.case_count), answered)
    if len(unanswered) or not (batches or tables):
        values = [pa.repeat(default, len(unanswered)) for default in defaults]
        batches.append(pa.record_batch([unanswered, *values], names))
    if batches:
        tables.append(build_table_from_arrow(engine, "results", pa.Table.from_batches(batches)))
    return union_in_batches(engine, tables)


def _drop_repeats(cases: IntArray, all_cases: IntArray) -> IntArray:
    """Return the distinct `cases`, a subset of `all_cases` in which equal values are adjacent."""
    is_first = np.append(np.ones(min(len(cases), 1), bool), cases[1:] != cases[:-1])
    return all_cases if np.count_nonzero(is_first) == len(all_cases) else cases[is_first]


def _subtract_cases(cases: IntArray | range, subsets: Sequence[IntArray]) -> IntArray:
    """Return the `cases` that are in none of their disjoint `subsets`."""
    if sum(map(len, subsets)) == len(cases):
        return np.arange(0)
    indices = np.arange(len(cases)) if isinstance(cases, range) else cases
    return indices[~np.isin(indices, np.concatenate([indices[:0], *subsets]), kind="table")]


def _expand_classes(batch: CaseBatch, message: CaseMessage, values: Sequence[str]) -> Step:
    """Select `values` from each row `m` of each case's class, or NULLs if the class is empty."""
    columns = {_CASE_COLUMN: (batch.index_domain, batch.case_indices)}
    condition = "true"
    if message.classes:
        columns["class_id"] = (batch.index_domain, message.classes.group_ids)
        condition = f"m.{message.factor.scope[CLASS_VARIABLE].sql_name} = k.class_id"
    cases, step = build_code_table(batch.engine, "cases", columns), message.factor.step
    select = t"{_build_select_sql(values)}\nFROM {cases} AS k\nLEFT JOIN {step} AS m ON {condition}"
    row_count = cases.row_count * max(step.row_count / message.class_count, 1.0)
    max_rows = cases.row_count * step.max_rows
    return build_query(
        "results", select, row_count=row_count, max_rows=max_rows, processed_rows=row_count
    )


def _build_select_sql(values: Sequence[str]) -> str:
    select_list = ", ".join(f"{value} AS value{i}" for i, value in enumerate(values))
    return f"SELECT CAST(k.{_CASE_COLUMN} AS BIGINT) AS {_CASE_COLUMN}, {select_list}"
