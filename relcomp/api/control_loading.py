"""`rc.control`: reading and validating a table of targets."""

import math
import os
from collections.abc import Mapping, Sequence
from copy import replace
from functools import partial
from numbers import Real
from string.templatelib import Template
from typing import Any, Unpack

import numpy as np

from relcomp.api.argument_checks import parse_nonnegative, to_local_source
from relcomp.api.distribution import Distribution
from relcomp.arrays import FloatArray, factorize_rows, sum_by_cell
from relcomp.bounding.origins import classify_copy
from relcomp.engine.table_loading import encode_columns
from relcomp.errors import InputError, build_unknown_name_error
from relcomp.fitting.control_targets import (
    Columns,
    Control,
    Members,
    check_near_labels,
    parse_numeric_labels,
)
from relcomp.fitting.missing_answers import find_gaps, unite_gaps
from relcomp.hints import Option
from relcomp.io.readers import Column, ReadOptions, RecordTable, read_records, read_weighted
from relcomp.io.readers.column_selection import validate_column_arguments
from relcomp.io.readers.dataframe_sources import build_lazy_table
from relcomp.io.readers.weight_reader import WeightReader
from relcomp.labels.canonical import check_variable_names, to_canonical_string
from relcomp.labels.encoding import EncodedColumn
from relcomp.lazy_imports import is_list_like
from relcomp.model.evidence_conditions import Condition
from relcomp.model.failure_report import format_label


def control(
    source: object,
    variables: Sequence[str] | None = None,
    *,
    weight: str = "count",
    of: str | None = None,
    members: object = None,
    on: str | None = None,
    sd: float | str = 0,
    rename: Mapping[str, str] | None = None,
    **options: Unpack[ReadOptions],
) -> Control:
    """Read target counts or sums for the cells of a table, for `fit_margins` and `reweight`.

    A cell that is not listed, or whose mark is given as None (`marks={"S": None}`), is free.
    A control belongs to no database, and can serve many fits. A fit raises `InputError` if a label
    differs from a listed one only by case, spaces or leading zeros, or if none of a variable's
    listed labels occurs.

    Args:
        source: A table, as for `distribution`; or one number, a grand total.
        variables: The variables of its cells. Rows with equal labels in these are summed.
        weight: The column of targets.
        of: The targets are sums of this numeric variable. A missing value adds nothing.
        members: A table of rows, such as persons, which the targets count or sum over. A variable
            belongs to the members if this table has it, and otherwise to the records.
        on: The variable that identifies each member's record.
        sd: Each target's standard error, or the name of a column of them. A target with 0 must be
            met. Others are soft: they may be negative or inconsistent, and share the misses.
        rename: Maps column names to variable names.
        options: How to read a file. For a wide one, `across={"size": {"HHSIZE1": 1, ...}}` gives
            the label that each column represents.
    """
    for argument, value in {"of": of, "on": on}.items():
        if not isinstance(value, str | None):
            raise InputError(f"`{argument}` must be the name of one variable, not {value!r}.")
    if (members is None) != (on is None):
        raise InputError(
            "`members` and `on` must be given together, as in members=persons, on='household'."
        )
    name = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    columns: Columns
    if isinstance(source, Real) and not isinstance(source, bool):
        if variables or rename or options or isinstance(sd, str) or not math.isfinite(source):
            raise InputError(
                f"source={source!r} is a grand total, so it must be finite, and takes no "
                "`variables`, `rename`, reading options or column name for `sd`."
            )
        title, columns, target, standard_errors = (
            "the grand total",
            {},
            np.array([source], float),
            None,
        )
    else:
        title, columns, target, standard_errors = _read_targets(
            source, variables, weight, sd, rename, options
        )
    check_variable_names(columns, ["p"])
    grouping = factorize_rows((codes for _, codes in columns.values()), len(target))
    groups, first_rows = grouping.group_ids, grouping.find_first_rows()
    target = sum_by_cell(groups, target, len(first_rows))
    standard_errors = (
        np.full(len(target), parse_nonnegative("sd", sd))
        if standard_errors is None
        else np.sqrt(np.bincount(groups, standard_errors**2))
    )
    if not (is_listed := ~np.isnan(target)).any():
        raise InputError(
            f"Every cell of {title} is free, so it has no target.", "Omit this control."
        )
    columns = {
        v: EncodedColumn(domain, codes[first_rows[is_listed]])
        for v, (domain, codes) in columns.items()
    }
    target, standard_errors = target[is_listed], standard_errors[is_listed]
    _check_targets(
        title,
        columns,
        ~(standard_errors < math.inf),
        "has no finite sd",
        "Give each target one, 0 if it is exact.",
    )
    if not of:
        _check_targets(
            title,
            columns,
            (target < 0) & (standard_errors == 0),
            "is negative, which a count cannot be",
            t"If it is noisy, pass its {Option('sd', '')}.",
        )
    result = Control(name, columns, target, standard_errors, of)
    if isinstance(source, Distribution):
        result = replace(result, origin=classify_copy(source._model, columns, rename))
    if on is None:
        return result
    return _attach_members(result, title, read_records(to_local_source(members)), on)


def _read_targets(
    source: object, variables: Any, weight: str, sd: float | str, rename: Any, options: ReadOptions
) -> tuple[str, dict[str, EncodedColumn], FloatArray, FloatArray | None]:
    variables = validate_column_arguments(variables, weight, rename)
    if isinstance(source, Distribution):
        source = source.expected()
    across: Any = options.get("across")
    if across:
        weight = "p" if weight == "count" else weight
        for variable, labels in across.items() if isinstance(across, Mapping) else ():
            if isinstance(labels, Mapping):
                options = options | {"across": {**across, variable: list(labels)}}
                rename = {**(rename or {}), **_format_across_labels(variable, labels)}
    if isinstance(sd, str) and variables is not None and sd not in variables:
        variables = [*variables, sd]
    table = read_weighted(
        to_local_source(source),
        variables,
        weight=weight,
        rename=rename,
        are_targets=True,
        **options,
    )
    if table.weights is None:
        raise InputError(
            "`weight` names the column of targets, so it cannot be None.",
            t"To use row counts as targets, pass "
            t"rc.distribution(source, {Option('weight', 'None')}) to rc.control.",
        )
    columns, standard_errors = dict(table.columns), None
    if isinstance(sd, str):
        if sd not in columns:
            raise build_unknown_name_error("column", sd, list(columns), table.name)
        marks: dict[str, float | None] = dict.fromkeys(["", *options.get("marks", ())])
        reader = WeightReader.from_options(options | {"marks": marks}, are_targets=True)
        standard_errors = read_numeric_column(table.name, sd, columns.pop(sd), reader)
        if (standard_errors < 0).any():
            raise InputError(f"Column {sd!r} of {table.name} has a negative standard error.")
    return table.name, encode_columns(table.name, columns), table.weights, standard_errors


def _format_across_labels(variable: str, labels: Mapping[str, object]) -> dict[str, str]:
    """Return the canonical string of the label that each column of a wide table represents."""
    for column, label in labels.items():
        if is_list_like(label) or isinstance(label, Condition):
            raise InputError(
                f"In `across`, the column {column!r} must map to one label of {variable!r}, not "
                f"to {label!r}.",
                "Add a column to the records or members that groups their labels as the control "
                "does, and name that column in `across`.",
            )
    return {column: to_canonical_string(label) or "" for column, label in labels.items()}


def read_numeric_column(
    name: str, heading: str, column: Column, reader: WeightReader
) -> FloatArray:
    """Parse `column`, already read from the table `name`, by the rules for weights."""
    table = build_lazy_table(name, [heading], len(column), lambda _: column)
    return reader.read_weights(replace(table, delimiter=reader.delimiter), [heading])


def _check_targets(
    title: str, columns: Columns, is_invalid: Any, problem: str, hint: Template | str
) -> None:
    for row in np.flatnonzero(is_invalid)[:1]:
        labels = (
            f"{v} = {format_label(d.get_label(int(codes[row])))}"
            for v, (d, codes) in columns.items()
        )
        cell = f" for {', '.join(labels)}" if columns else ""
        raise InputError(f"In {title}, the target{cell} {problem}.", hint)


def _attach_members(control: Control, title: str, frame: RecordTable, on: str) -> Control:
    """Return `control` with the aggregated members of `frame`."""
    cells, of = control.columns, control.of
    frame = frame.match_names([on, of, *cells])
    if on not in frame.columns:
        raise build_unknown_name_error("column", on, list(frame.columns), "`members`")
    member_variables = [
        variable for variable in cells if variable in frame.columns and variable != on
    ]
    column_names = [on, *member_variables, *([of] if of in frame.columns else [])]
    columns = encode_columns(frame.name, {str(v): frame.columns[str(v)] for v in column_names})
    if columns[on].domain.has_missing:
        raise InputError(
            f"Some members belong to no record, as their {on!r} is missing.",
            "Remove those members.",
        )
    is_counted = np.ones(frame.row_count, bool)
    for variable in member_variables:
        (member_domain, codes), listed_domain = columns[variable], cells[variable].domain
        check_near_labels("The control", variable, listed_domain, member_domain, "a member has")
        is_listed = np.isin(member_domain.map_codes_to(listed_domain), cells[variable].codes)
        is_counted &= is_listed[codes]
    amounts = (
        parse_numeric_labels(columns[of].domain, of)[columns[of].codes]
        if of and of in columns
        else None
    )
    member_columns = {variable: columns[variable] for variable in member_variables}
    aggregate = partial(Members.from_rows, on, columns[on], member_columns, amounts)
    gaps = find_gaps(control, member_columns)
    gap_counts = {variable: int(is_missing.sum()) for variable, is_missing in gaps.items()}
    if of and of in columns and of not in cells and columns[of].domain.has_missing:
        gap_counts[of] = int(np.count_nonzero(columns[of].codes == columns[of].domain.size - 1))
    control = replace(control, member_gap_counts=gap_counts)
    complete = (
        replace(
            control,
            members=aggregate(np.ones(frame.row_count, bool)),
            free_member_count=int((~is_counted & ~unite_gaps(gaps, frame.row_count)).sum()),
        )
        if gaps
        else None
    )
    return replace(
        control,
        members=aggregate(is_counted),
        free_member_count=int((~is_counted).sum()),
        with_all_members=complete,
    )
