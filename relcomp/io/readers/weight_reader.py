"""Parse and validate weight columns."""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from copy import replace
from dataclasses import dataclass
from decimal import Decimal
from itertools import accumulate
from numbers import Real
from string.templatelib import Template
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.io.readers.cell_parsing import convert_full_width_digits, trim_cells
from relcomp.io.readers.read_options import ReadOptions, check_options_absent
from relcomp.io.readers.source_table import SourceTable
from relcomp.labels.column_ops import (
    Column,
    Weights,
    decode_dictionary,
    get_used_values,
    is_dictionary,
    is_full_match,
    is_text,
    match_pattern,
    may_contain_character,
    normalize_column,
    to_chunked,
    to_list,
)
from relcomp.labels.number_patterns import (
    LOOSE_MANTISSA_PATTERN,
    build_number_pattern,
    has_ambiguous_points,
)
from relcomp.lazy_imports import is_series, pd

_GROUP_SEPARATOR = r"[ '\x{A0}\x{2009}\x{2019}\x{202F}]"  # between thousands, in either convention


_NUMBER_PATTERNS = {
    mark: build_number_pattern(mark, group_separator=f"(?:[{thousands}]|{_GROUP_SEPARATOR})")
    for mark, thousands in ((".", ","), (",", "."))
}
_FLAGGED_NUMBER_PATTERN = re.compile(rf"{LOOSE_MANTISSA_PATTERN}%?\s*([^\d\s.,%]\D*)")
# Marks a cell without a target during parsing, while NaN still marks an empty cell.
_FREE_CELL_SENTINEL = float(np.finfo(float).min)


@dataclass(frozen=True)
class WeightReader:
    """Parses weights. Only targets may be negative, or NaN where `marks` maps a cell to None."""

    marks: Mapping[str, float | None]
    flags: Sequence[str]
    decimal: str | None
    are_targets: bool
    may_be_free: bool
    drops_negative: bool = False
    delimiter: str = ","
    format_location: Callable[[int], str] = str  # formats the origin of the value at an index

    @classmethod
    def from_options(cls, options: ReadOptions, *, are_targets: bool) -> WeightReader:
        marks = options.get("marks", {})
        if None in marks.values() and not are_targets:
            raise InputError(
                f"marks={marks!r} is not valid, as only rc.control can leave a cell free.",
                t"Pass a weight for each mark, such as {Option('marks', repr({'-': 0}))}.",
            )
        check_options_absent(options, ["negative_weights"] * are_targets, "a control's targets")
        flags, decimal = options.get("flags", ()), options.get("decimal")
        drops_negative = options.get("negative_weights") == "drop"
        return cls(marks, flags, decimal, are_targets, are_targets, drops_negative)

    def read_weights(
        self, table: SourceTable, columns: Sequence[str], *, copy: bool = True
    ) -> Weights:
        """Return the concatenated weights of `columns`. In a grid they share one decimal mark.

        Unless `copy`, the result may share memory with the source.
        """

        def format_location(index: int) -> str:
            column, row = divmod(index + sum(map(len, weights)), table.row_count)
            return f"{table.name}, column {columns[column]!r}, {table.format_location(row)}"

        parts: list[Any] = [table.get_weight_cells(name) for name in columns]
        if table.is_grid and len(parts) > 1:
            parts = [
                pa.chunked_array([c for part in parts for c in decode_dictionary(part).chunks])
            ]
        weights = list[Weights]()
        for part in parts:
            weights.append(
                replace(
                    self, delimiter=table.delimiter, format_location=format_location
                )._read_column(part)
            )
        return np.concatenate(weights) if copy or len(weights) > 1 else weights[0]

    def _read_column(self, values: Column) -> Weights:
        weights = self._to_floats(values)
        if not self._are_valid(weights):
            weights = np.where(np.isnan(weights), self._get_mark_weight(""), weights)
            for row in np.flatnonzero(np.isnan(weights)):
                raise InputError(
                    f"The weight in {self.format_location(int(row))}, is missing (empty or NaN).",
                    t"Fill it in, or {self._build_marks_advice([''])}",
                )
            for row in np.flatnonzero(np.isinf(weights)):
                raise self._build_error(
                    values, row, "is infinite.", "Correct it or remove the row."
                )
            if not self.are_targets and (is_negative := weights < 0).any():
                if not self.drops_negative:
                    option = Option("negative_weights", repr("drop"))
                    hint = t"Correct it, or pass {option} to leave out every such row."
                    raise self._build_error(values, is_negative.argmax(), "is negative.", hint)
                weights[is_negative] = 0
            weights = np.where(weights == _FREE_CELL_SENTINEL, np.nan, weights)
        return weights

    def _are_valid(self, weights: Weights) -> bool:
        # As unsigned integers, NaN and negative numbers exceed infinity, so one pass finds all.
        if weights.view(np.uint64).max(initial=0) < np.float64(np.inf).view(np.uint64):
            return True
        return self.are_targets and bool(
            _FREE_CELL_SENTINEL < weights.min() <= weights.max() < np.inf
        )

    def _get_mark_weight(self, mark: str) -> float:
        return (
            _FREE_CELL_SENTINEL
            if (weight := self.marks.get(mark, np.nan)) is None
            else float(weight)
        )

    def _build_marks_advice(self, marks: list[str]) -> Template:
        free, zero = (
            Option("marks", repr({**self.marks, **dict.fromkeys(marks, weight)}))
            for weight in (None, 0)
        )
        free_advice = t"{free} to leave that cell free, or " if self.may_be_free else t""
        return t"pass {free_advice}{zero} to count it as 0."

    def _build_error(
        self, values: Column, row: Any, problem: str, *hints: Template | str
    ) -> InputError:
        (value,) = to_list(values[row : row + 1])
        return InputError(f"The weight {value!r} in {self.format_location(row)}, {problem}", *hints)

    def _to_floats(self, values: Column) -> Weights:
        if is_series(values) and values.dtype == np.float64:
            return values.to_numpy()
        if is_series(values := normalize_column(values)):
            return self._parse_text(
                pa.chunked_array([map(self._format_value, values)], pa.string())
            )
        if is_dictionary(values):
            return self._parse_dictionary(values)
        if is_text(dtype := values.type):
            return self._parse_text(values)
        numeric_predicates = (
            pa.types.is_integer,
            pa.types.is_floating,
            pa.types.is_decimal,
            pa.types.is_null,
        )
        if not any(predicate(dtype) for predicate in numeric_predicates):
            raise self._build_error(
                values, 0, f"is a {dtype}, not a number.", "Name another column."
            )
        return np.asarray(values.cast(pa.float64(), safe=False), dtype=np.float64)

    def _parse_dictionary(self, values: pa.ChunkedArray) -> Weights:
        if values.num_chunks == 1 and not values.null_count:
            encoded = values.chunk(0)
            with suppress(InputError):  # The error must name a row, so it is raised again below.
                reader = replace(self, format_location=str)
                numbers = reader._to_floats(to_chunked(get_used_values(encoded)))
                return numbers.take(np.asarray(encoded.indices))
        return self._to_floats(decode_dictionary(values))

    def _format_value(self, value: Any) -> str:
        """Format a value of a mixed column. The exponent makes the decimal mark unambiguous."""
        if pd.isna(value) is True:
            return ""
        is_number = isinstance(value, Real | Decimal) and not isinstance(value, bool)
        exact = Decimal(value if isinstance(value, int) else float(value)) if is_number else None
        return str(value) if exact is None else f"{exact:.17e}".replace(".", self.decimal or ".")

    def _parse_text(self, cells: pa.ChunkedArray) -> Weights:
        if (
            not self.marks
            and self.decimal != ","
            and not has_ambiguous_points(cells, self.delimiter)
        ):
            with suppress(pa.ArrowInvalid):
                return _cast_to_floats(cells, ".")
        if self._has_only_decimal_commas(cells):
            with suppress(pa.ArrowInvalid):
                # Arrow also accepts "nan" and "inf", for which the errors below have better hints.
                if np.isfinite(weights := _cast_to_floats(cells, ",")).all():
                    return weights
        text = trim_cells(
            pa.chunked_array(map(convert_full_width_digits, cells.chunks), cells.type)
        )
        if flags := "|".join(map(re.escape, self.flags)):
            stem = "|".join([r"[\d%]", *(f"^{re.escape(mark)}" for mark in self.marks if mark)])
            text = pc.replace_substring_regex(text, rf"({stem})(?:\s*(?:{flags}))+$", r"\1")
        mark = pc.index_in(text, pa.array(marks := [*self.marks, ""], text.type))
        text = pc.if_else(mark.is_valid(), None, text)
        if is_percent := pc.all(pc.ends_with(text, "%")).as_py():
            text = trim_cells(pc.utf8_slice_codeunits(text, 0, -1))
        thousands = "," if self._detect_decimal_mark(text) == "." else "."
        text = pc.replace_substring_regex(text, f"[{thousands}]|{_GROUP_SEPARATOR}", "")
        numbers = pc.replace_substring(text, ",", ".").cast(pa.float64())
        numbers = pc.divide(numbers, 100) if is_percent else numbers
        return np.asarray(
            pc.coalesce(numbers, pa.array(map(self._get_mark_weight, marks)).take(mark))
        )

    def _has_only_decimal_commas(self, cells: pa.ChunkedArray) -> bool:
        """Return whether the cells have no points, and their commas cannot separate thousands."""
        if self.marks or self.flags or self.decimal == "." or may_contain_character(cells, "."):
            return False
        return self.decimal == "," or not is_full_match(cells, _NUMBER_PATTERNS["."])

    def _detect_decimal_mark(self, text: pa.ChunkedArray) -> str:
        """Return the decimal mark under which every cell is an unambiguous number."""
        valid_marks = [
            mark for mark in self.decimal or ".," if is_full_match(text, _NUMBER_PATTERNS[mark])
        ]
        if len(valid_marks) == 2 and (
            match_pattern(text, ",").any() or has_ambiguous_points(text, self.delimiter)
        ):
            raise self._build_error(
                text,
                match_pattern(text, "[.,]").argmax(),
                "could have a decimal mark or a thousands separator.",
                t"Pass {Option('decimal', repr('.'))} if a point marks the decimals in this table,"
                t" or {Option('decimal', repr(','))} if a comma does.",
            )
        if valid_marks:
            return valid_marks[0]
        is_invalid = {
            m: match_pattern(text, "") & ~match_pattern(text, f"^{_NUMBER_PATTERNS[m]}$")
            for m in _NUMBER_PATTERNS
        }
        if (is_non_numeric := is_invalid["."] & is_invalid[","]).any():
            hints = self._build_hints(text.filter(is_non_numeric).unique()[:12].to_pylist())
            raise self._build_error(text, is_non_numeric.argmax(), "is not a number.", *hints)
        best = min(is_invalid, key=lambda mark: is_invalid[mark].sum())
        hint = t"Pass {Option('decimal', repr(best))}."
        if is_invalid[best].any():
            hint = t"Write all the weights in one way."
        problem = f"is not a number if {(mark := self.decimal or best)!r} marks decimals."
        raise self._build_error(text, is_invalid[mark].argmax(), problem, hint)

    def _build_hints(self, cells: list[str]) -> list[Template]:
        """Return hints for the non-numeric `cells`. None suggests counting a number as 0."""
        flagged = [_FLAGGED_NUMBER_PATTERN.fullmatch(cell) for cell in cells]
        if flagged[0]:
            flags = list(dict.fromkeys([*self.flags, *(match[1] for match in flagged if match)]))
            option = Option("flags", repr(flags))
            return [t"If {flagged[0][1]!r} only flags the number before it, pass {option}."]
        if cells[0] not in (marks := [cell for cell in cells if re.fullmatch(r"\D*|<.*", cell)]):
            return [t"Write it as a plain number."]
        hints = [t"If it marks a suppressed or empty cell, {self._build_marks_advice(marks)}"]
        if len(cells[0]) > 3:
            hints.insert(0, t"If the column holds labels, list it in `variables`.")
        return hints


def _cast_to_floats(cells: pa.ChunkedArray, decimal_mark: str) -> Weights:
    weights = np.empty(len(cells))
    starts = accumulate(map(len, cells.chunks), initial=0)

    def cast_chunk(task: tuple[int, pa.Array]) -> None:
        start, chunk = task
        if decimal_mark != ".":
            chunk = pc.replace_substring(chunk, decimal_mark, ".")
        weights[start : start + len(chunk)] = chunk.cast(pa.float64()).to_numpy(
            zero_copy_only=False
        )

    map_in_threads(cast_chunk, [*zip(starts, cells.chunks, strict=False)], len(cells))
    return weights


def build_zero_weights_error(name: str) -> InputError:
    return InputError(f"Every weight in {name} is 0, so there is no distribution.")


def build_no_rows_error(name: str) -> InputError:
    return InputError(f"There are no rows in {name}.")
