"""Queries over a table of cases: the logic of `posteriors`, `predict` and `log_probabilities`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from relcomp.api.argument_checks import check_choice, to_list, to_local_source
from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import check_valid
from relcomp.errors import InputError
from relcomp.inference.cases import case_posteriors
from relcomp.inference.cases.case_encoding import EncodedCases, read_cases
from relcomp.inference.cases.prediction import attach_case_columns
from relcomp.io.readers import ReadOptions, RecordTable, read_records
from relcomp.labels.canonical import check_variable_names
from relcomp.labels.encoding import EncodedColumn, encode_record_column
from relcomp.model.model import Model
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from relcomp.api.database import Database


class CaseTable(Table):
    """The results for a table of cases.

    `unseen` maps each variable to the number of cases whose label a smoothed model lacks.
    """

    def __init__(
        self, database: "Database", build_output: Callable[[], Output], cases: EncodedCases
    ) -> None:
        super().__init__(database, build_output)
        self.unseen = cases.unseen
        self._summary_lines = cases.summary_lines

    def _format_heading(self) -> list[str]:
        return ["Table", *self._summary_lines]


def build_posterior_table(
    database: Database,
    model: Model,
    cases: object,
    target: str | Sequence[str],
    ignore: str | Sequence[str],
    keep: str | Sequence[str],
    options: ReadOptions,
) -> CaseTable:
    targets = _check_targets(model, target)
    records = _read_cases(model, cases, [*to_list(ignore), *to_list(keep)], options)
    return _build_case_table(
        database, model, records, targets, ignore, keep, case_posteriors.compute_posteriors
    )


def build_prediction_table(
    database: Database,
    model: Model,
    cases: object,
    target: str | Sequence[str],
    ignore: str | Sequence[str],
    keep: str | Sequence[str],
    options: ReadOptions,
) -> CaseTable:
    targets = _check_targets(model, target)
    records = _read_cases(model, cases, [*to_list(ignore), *to_list(keep)], options)
    ignored = [*to_list(ignore), *records.columns.keys() & targets]
    return _build_case_table(
        database, model, records, targets, ignored, keep, case_posteriors.compute_predictions
    )


def build_log_probability_table(
    database: Database,
    model: Model,
    cases: object,
    ignore: str | Sequence[str],
    unseen: str,
    options: ReadOptions,
) -> CaseTable:
    check_choice("unseen", unseen, ("impossible", "unobserved"))
    records = _read_cases(model, cases, to_list(ignore), options)
    encoded_cases = read_cases(records, model, to_list(ignore), unseen_policy=unseen)

    def build_output() -> Output:
        check_valid(database, model)
        return case_posteriors.compute_log_probabilities(model, encoded_cases)

    return CaseTable(database, build_output, encoded_cases)


def _read_cases(
    model: Model, cases: object, other_names: Sequence[str], options: ReadOptions
) -> RecordTable:
    records = read_records(to_local_source(cases), **options)
    return records.match_names([*other_names, *model.variables])


def _check_targets(model: Model, target: str | Sequence[str]) -> tuple[str, ...]:
    targets = model.schema.check_variables(to_list(target))
    if not targets:
        raise InputError(
            f"`target` must name at least one target variable, not {target!r}.",
            "`log_probabilities` needs none.",
        )
    return targets


def _build_case_table(
    database: Database,
    model: Model,
    records: RecordTable,
    targets: Sequence[str],
    ignore: str | Sequence[str],
    keep: str | Sequence[str],
    compute_rows: Callable[[Model, EncodedCases, Sequence[str]], Output],
) -> CaseTable:
    """Return the result of `compute_rows` for `targets`, with the `keep` columns."""
    check_variable_names(targets, ["case"])
    kept_names = to_list(keep)
    cases = read_cases(records, model, to_list(ignore), kept_names)
    if conflicts := [name for name in kept_names if name in ("case", *targets, "p")]:
        raise InputError(
            f"Cannot keep the column {conflicts[0]!r}: the result has a column of that name.",
            "Copy it under another name, and pass that in `keep`.",
        )
    check_variable_names([*targets, *kept_names], ["case", "p"])
    kept_columns = {}
    for name in kept_names:
        column = records.columns[name] if name in cases.codes else records.get_parsed_column(name)
        domain, codes = encode_record_column(column, f"Column {name!r} of {records.name}")
        kept_columns[name] = EncodedColumn(domain, codes.copy())

    def build_output() -> Output:
        check_valid(database, model)
        return attach_case_columns(model.engine, compute_rows(model, cases, targets), kept_columns)

    return CaseTable(database, build_output, cases)
