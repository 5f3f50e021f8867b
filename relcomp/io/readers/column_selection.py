"""Map the columns of a source to variables."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from relcomp.errors import InputError, build_unknown_name_error, format_list, format_suggestions
from relcomp.hints import Option
from relcomp.io.readers.column_names import find_column, match_columns
from relcomp.io.readers.source_table import SourceTable, check_unique_columns
from relcomp.labels.column_ops import (
    Column,
    decode_dictionary,
    is_dictionary,
    normalize_column,
    to_list,
)
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN
from relcomp.lazy_imports import is_list_like

_TYPE_SAMPLE_ROWS = 100  # rows from which a column's type is inferred
_MIN_NUMERIC_SHARE = 0.3  # the share of numbers above which a column is numeric


def validate_column_arguments(
    variables: Any, weight: Any, rename: Any, row_id: Any = None
) -> list[str] | None:
    """Check the types of the arguments that name columns, and return `variables` as a list."""
    if isinstance(variables, str):
        raise InputError(
            f"`variables` is a list of names, not {variables!r}.", f"Pass [{variables!r}]."
        )
    if isinstance(variables, set | frozenset):
        raise InputError(f"`variables` needs an order, and {variables!r} is a set.", "Pass a list.")
    if not isinstance(variables, Iterable | None):
        raise InputError(f"`variables` is a list of names, not {variables!r}.")
    if is_list_like(weight):
        raise InputError(
            f"`weight` is the name of one column, not a {type(weight).__name__}.",
            "Put the weights in the table.",
        )
    if not isinstance(rename, Mapping | None):
        raise InputError(
            "`rename` maps column names to variable names, as in {'gender': 'sex'}, "
            f"and cannot be {rename!r}."
        )
    variable_list = None if variables is None else list(variables)
    column_names = [name for name in (weight, row_id) if name is not None]
    for name in [*column_names, *(variable_list or ()), *(rename or {}).values()]:
        if not isinstance(name, str):
            raise InputError(
                f"Column and variable names are strings, so pass {str(name)!r} for {name!r}."
            )
    return variable_list


def select_columns(
    name: str,
    available: Sequence[str],
    variables: Sequence[str] | None,
    *,
    weight: str | None,
    rename: Mapping[str, str] | None,
) -> dict[str, str]:
    """Map each variable to its column in the table `name`, in the order of `variables`."""
    variables = validate_column_arguments(variables, weight, rename)
    available = list(available)
    renames = {
        resolve_column(name, available, str(column)): variable
        for column, variable in (rename or {}).items()
    }
    if weight is not None:
        if (weight_column := find_column(available, weight)) is None:
            raise build_missing_weight_error(name, weight, available, available)
        check_unique_columns(name, available, [weight := weight_column])
    columns = [column for column in available if column != weight]
    names = [renames.get(column, column) for column in columns]
    spellings = match_columns(names, variables or ())
    names = [spellings.get(variable, variable) for variable in names]
    requested = names if variables is None else list(variables)
    by_folded_name: dict[str, str] = {}
    for variable in requested:
        if variable not in names:
            if variable == weight:
                raise InputError(
                    f"{weight!r} is the weight of {name}.", "Leave it out of `variables`."
                )
            if variable in renames:
                raise InputError(f"{variable!r} is renamed, so list it as {renames[variable]!r}.")
            raise build_unknown_name_error("column", variable, names, name)
        check_unique_columns(name, names, [variable])
        if requested.count(variable) > 1:
            raise InputError(f"`variables` lists {variable!r} twice.")
        if (
            existing := by_folded_name.setdefault(variable.strip().casefold(), variable)
        ) != variable:
            suggested = renames | {columns[names.index(variable)]: f"{variable.strip()} 2"}
            raise InputError(
                f"The variables {existing!r} and {variable!r} of {name} differ only by case or "
                "spaces.",
                t"Pass {Option('rename', repr(suggested))}, or leave one out of `variables`.",
            )
    return {variable: columns[names.index(variable)] for variable in requested}


def resolve_column(name: str, available: Sequence[str], column: str) -> str:
    """Return the spelling of `column` in the table `name`, or raise if it has no such column."""
    if (match := find_column(available, column)) is None:
        raise build_unknown_name_error("column", column, available, name)
    return match


def build_missing_weight_error(
    name: str, weight: str, available: Sequence[str], candidates: Sequence[str]
) -> InputError:
    """Return the error for a missing `weight` column, which suggests `candidates`."""
    choice = t"Add one"
    if candidates:
        choice = t"Pass one of {format_list(candidates, 30)} as {Option('weight', '')}"
    across_hint = t"If several columns hold counts, name their variable in {Option('across', '')}."
    return InputError(
        f"There is no weight column {weight!r} in {name}.{format_suggestions(weight, available)}",
        t"{choice}, or pass {Option('weight', 'None')} to count each row once.",
        *([across_hint] if len(candidates) > 1 and candidates != available else []),
        *([] if candidates == available else [f"Its columns are {format_list(available, 30)}."]),
    )


def find_numeric_columns(table: SourceTable) -> list[str]:
    """Return the columns whose first rows are numeric, allowing for suppression marks."""
    table.prefetch_columns(table.names)
    samples = (table.get_column(i)[:_TYPE_SAMPLE_ROWS] for i in range(len(table.names)))
    return [
        name
        for name, sample in zip(table.names, samples, strict=True)
        if _is_numeric(decode_dictionary(sample) if name in table.encoded_names else sample)
    ]


def _is_numeric(column: Column) -> bool:
    column = normalize_column(column)
    if is_dictionary(column):
        return False
    cells = [str(cell).strip() for cell in to_list(column) if cell is not None]
    number_count = sum(bool(LOOSE_NUMBER_PATTERN.fullmatch(cell)) for cell in cells)
    mark_count = sum(bool(re.fullmatch(r"[-–.:…]+", cell)) for cell in cells)
    return (
        number_count > _MIN_NUMERIC_SHARE * len(cells)
        or 0 < len(cells) == number_count + mark_count
    )
