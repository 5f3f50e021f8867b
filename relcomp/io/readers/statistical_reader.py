"""Open the files of SPSS, Stata and SAS with pyreadstat. Columns are read only on request.

A column in which a labelled code occurs becomes an ordered categorical, in the order of the codes.
A code without a label is its own label, and codes that share a label stay apart: "Other (8)".
"""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from copy import replace
from functools import cache, partial
from itertools import batched, product
from pathlib import PurePosixPath
from typing import Any
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.compute as pc

from relcomp.engine.machine_memory import get_machine_memory
from relcomp.errors import InputError, TooLargeError, import_optional
from relcomp.hints import Option
from relcomp.io.readers.column_selection import resolve_column
from relcomp.io.readers.compression import get_compression_suffix, open_seekable, read_inner_name
from relcomp.io.readers.dataframe_sources import build_lazy_table
from relcomp.io.readers.read_options import ReadOptions
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.statistical_dates import convert_dates
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import is_text, to_chunked

type Code = float | str

_PROGRAMS = {".sav": "SPSS", ".zsav": "SPSS", ".dta": "Stata", ".sas7bdat": "SAS"}
_READ_FUNCTIONS = {"SPSS": "read_sav", "Stata": "read_dta", "SAS": "read_sas7bdat"}
# pyreadstat returns Python objects, so many columns are read in several passes over the file.
_MIN_PASS_VALUES, _MAX_PASS_COUNT = 10_000_000, 8
_BYTES_PER_VALUE = 16  # as an array, with its share of one pass's objects


class _StatisticalFile:
    """A file's metadata, and the columns that have been read but not yet converted."""

    def __init__(self, path: str, options: ReadOptions) -> None:
        self.path, self._encoding = path, options.get("encoding")
        self._na_values = {*options.get("na_values", ())}
        self.program = _PROGRAMS[read_inner_name(path).suffix.lower()]
        self._read_data = partial(
            self._read_file, path, _READ_FUNCTIONS[self.program], disable_datetime_conversion=True
        )
        _, self.metadata = self._read_data(metadataonly=True, user_missing=True)
        self.names: list[str] = self.metadata.column_names
        self.labels_by_column: dict[str, dict[Code, str]] = self.metadata.variable_value_labels
        if self.program == "SAS" and (catalog_path := _find_sas_catalog(path)):
            self.labels_by_column = self._read_sas_labels(catalog_path)
        self._pending: dict[str, pa.Array] = {}
        self.row_count: int = self.metadata.number_rows or 0
        if not self.row_count and self.names:  # Some writers leave it out of the header.
            self.row_count = len(self.read_codes(self.names[0]))

    def _read_file(self, path: str, function_name: str, **arguments: Any) -> tuple[Any, Any]:
        pyreadstat = import_optional("pyreadstat", "stats")
        try:
            with open_seekable(path) as file:
                data, metadata = getattr(pyreadstat, function_name)(
                    file if get_compression_suffix(path) else path,
                    encoding=self._encoding,
                    output_format="dict",
                    **arguments,
                )
        except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError, UnicodeError) as error:
            hint = t"Check that it is complete, and that its suffix names its format."
            if isinstance(error, UnicodeError) or re.search("encoding|character set", str(error)):
                example = Option("encoding", "" if self._encoding else repr("cp1252"))
                hint = t"Name the encoding in which its text was saved, with {example}."
            elif path != self.path:
                hint = t"Move this catalog away to read {self.path} without value labels."
            subject = f"{self.program} data" + (f" in {self._encoding}" if self._encoding else "")
            raise InputError(f"Cannot read {path} as {subject}: {error}.", hint) from error
        return data, metadata

    def _read_sas_labels(self, catalog_path: str) -> dict[str, dict[Code, str]]:
        formats = self._read_file(catalog_path, "read_sas7bcat")[1].value_labels
        formats = {name.upper(): labels for name, labels in formats.items()}
        # A column's format may end in a width, which a format's name never does.
        return {
            column: formats.get(name.rstrip(".0123456789").upper(), {})
            for column, name in self.metadata.variable_to_label.items()
        }

    def prefetch_columns(self, names: Sequence[str]) -> None:
        unread = [name for name in dict.fromkeys(names) if name not in self._pending]
        if (size := _BYTES_PER_VALUE * self.row_count * len(unread)) > get_machine_memory():
            raise TooLargeError(
                f"Reading {len(unread):,} columns of the {self.row_count:,} rows of {self.path}"
                f" would take about {size / 1e9:,.1f} GB, which is more than the machine has.",
                t"List fewer {Option('variables')} and pass {Option('totals', repr('keep'))}, so"
                t" that no other columns are read, or save the file as Parquet.",
            )
        pass_width = max(_MIN_PASS_VALUES // (self.row_count + 1), len(unread) // _MAX_PASS_COUNT)
        for group in batched(unread, pass_width + 1, strict=False):
            data, _ = self._read_data(usecols=[*group])
            for name in group:
                dtype = pa.string() if self._is_text(name) else pa.float64()
                self._pending[name] = pa.array(data.pop(name), dtype, from_pandas=True)

    def _is_text(self, name: str) -> bool:
        return bool(self.metadata.readstat_variable_types[name] == "string")

    def read_codes(self, name: str) -> pa.Array:
        """Return the stored values, with null for missing codes, empty text and `na_values`."""
        self.prefetch_columns([name])
        codes = self._pending.pop(name)
        labels = self._get_declared_labels(name)
        missing: list[Code] = [code for code, label in labels.items() if label in self._na_values]
        if self._is_text(name):
            missing += self._na_values if "" in labels else ["", *self._na_values]
        else:
            codes = pc.add(codes, 0.0)  # Arrow's lookups would tell -0.0 from 0.0.
            missing += [float(v) for v in self._na_values if re.fullmatch(r"-?\d+(\.\d+)?", v)]
        if missing:
            codes = pc.if_else(pc.is_in(codes, pa.array(missing, codes.type)), None, codes)
        return codes

    def _get_declared_labels(self, name: str) -> dict[Code, str]:
        # The keys of Stata's .a to .z, and of SAS's .A to .Z, are letters.
        return {
            code: label.strip()
            for code, label in self.labels_by_column.get(name, {}).items()
            if isinstance(code, str) == self._is_text(name) and code == code
        }

    def get_value_labels(self, name: str) -> dict[Code, str]:
        """Return the labels of the codes that are not missing, unless they only repeat the code."""
        missing_ranges = self.metadata.missing_ranges.get(name, ())
        return {
            code: label
            for code, label in self._get_declared_labels(name).items()
            if label not in ("", text := to_canonical_string(code))
            and self._na_values.isdisjoint([label, text])
            and not any(bounds["lo"] <= code <= bounds["hi"] for bounds in missing_ranges)
        }

    def convert_codes(self, name: str, codes: pa.Array) -> pa.Array:
        """Return dates, times or numbers of the stored precision."""
        if is_text(codes.type):
            return codes
        display_format = self.metadata.original_variable_types[name] or ""
        if (dates := convert_dates(codes, self.program, display_format)) is not None:
            return dates
        is_single = self.metadata.readstat_variable_types[name] == "float"
        return codes.cast(pa.float32()) if is_single else codes


def open_statistical_tables(paths: Sequence[str], options: ReadOptions) -> list[SourceTable]:
    """Open the files of one table, in all of which a column gets the same type and order."""
    files = [_StatisticalFile(path, options) for path in paths]
    code_names = {
        resolve_column(file.path, file.names, name)
        for file, name in product(files, options.get("codes", ()))
    }
    converted_names, codes_by_name = set[str](), dict[str, list[pa.Array]]()

    @cache
    def convert_column(name: str) -> list[pa.Array]:
        converted_names.add(name)
        codes = [file.read_codes(name) for file in files]
        if len({part.type for part in codes}) == 1 and name not in code_names:
            labels = [file.get_value_labels(name) for file in files]
            if any(map(_has_labelled_code, codes, labels, strict=True)):
                converters = [partial(file.convert_codes, name) for file in files]
                categoricals, codes_by_name[name] = _build_categoricals(codes, labels, converters)
                return categoricals
        parts = zip(files, codes, strict=True)
        return _cast_to_integers([file.convert_codes(name, part) for file, part in parts])

    def open_table(index: int, file: _StatisticalFile) -> SourceTable:
        def prefetch_columns(names: Sequence[str]) -> None:
            file.prefetch_columns([name for name in names if name not in converted_names])

        def get_column(name: str) -> pa.ChunkedArray:
            return to_chunked(convert_column(name)[index])

        def get_weights(name: str) -> pa.ChunkedArray:
            columns = convert_column(name)
            return to_chunked(codes_by_name.get(name, columns)[index])

        names = file.names
        return replace(
            build_lazy_table(file.path, names, file.row_count, lambda i: get_column(names[i])),
            format_location=lambda row: f"record {row + 1}",
            prefetch_columns=prefetch_columns,
            weight_getters={
                name: partial(get_weights, name)
                for name in names
                if any(name in f.labels_by_column for f in files)
            },
        )

    return [open_table(index, file) for index, file in enumerate(files)]


def _find_sas_catalog(path: str) -> str | None:
    """Return the catalog of formats beside `path`: one with its stem, or else SAS's default."""
    names = f"{read_inner_name(path).stem}.sas7bcat", "formats.sas7bcat"
    if get_compression_suffix(path) == ".zip":
        with ZipFile(path) as archive:
            members = [m for m in archive.namelist() if PurePosixPath(m).name in names]
        if members:
            raise InputError(
                f"{path} holds the catalog {members[0]!r}, which cannot be read in an archive.",
                "Extract the archive, and pass the path of the table.",
            )
    candidates = (os.path.join(os.path.dirname(path), name) for name in names)
    return next(filter(os.path.isfile, candidates), None)


def _has_labelled_code(codes: pa.Array, labels: dict[Code, str]) -> bool:
    return bool(labels and pc.any(pc.is_in(codes, pa.array([*labels], codes.type))).as_py())


def _cast_to_integers(parts: list[pa.Array]) -> list[pa.Array]:
    """Return integers if all the floats are whole, since SPSS and SAS store no integers."""
    if all(pa.types.is_floating(part.type) for part in parts):
        try:
            return [part.cast(pa.int64()) for part in parts]
        except pa.ArrowInvalid:
            pass
    return parts


def _build_categoricals(
    parts: Sequence[pa.Array],
    labels_by_part: Sequence[dict[Code, str]],
    converters: Sequence[Callable[[pa.Array], pa.Array]],
) -> tuple[list[pa.Array], list[pa.Array]]:
    """Encode each file's codes by its own labels, with one ordered dictionary for all.

    Also return the codes again, as dictionary arrays that share the indices to save memory.
    """
    names_by_part = []
    for codes, labels, convert_codes in zip(parts, labels_by_part, converters, strict=True):
        distinct = pa.array({*labels, *codes.unique().drop_null().to_pylist()}, codes.type)
        values = convert_codes(distinct).to_numpy(zero_copy_only=False)
        pairs = zip(distinct.to_pylist(), values, strict=True)
        texts: dict[Code, str] = {code: str(to_canonical_string(value)) for code, value in pairs}
        counts = Counter((texts | labels).values())
        shared = {c: f"{label} ({texts[c]})" for c, label in labels.items() if counts[label] > 1}
        names_by_part.append(texts | labels | shared)
    first_codes = dict[str, Code]()
    for code, name in sorted(pair for names in names_by_part for pair in names.items()):
        first_codes.setdefault(name, code)
    dictionary, categoricals, encoded_parts = pa.array([*first_codes], pa.string()), [], []
    for codes, names in zip(parts, names_by_part, strict=True):
        indices = pc.index_in(pa.array(names.values(), pa.string()), dictionary).take(
            pc.index_in(codes, pa.array(names.keys(), codes.type))
        )
        categoricals.append(pa.DictionaryArray.from_arrays(indices, dictionary, ordered=True))
        own_codes = first_codes | {name: code for code, name in names.items()}
        code_values = pa.array(own_codes.values(), codes.type)
        encoded_parts.append(pa.DictionaryArray.from_arrays(indices, code_values))
    return categoricals, encoded_parts
