"""Open a file, directory or glob as one `SourceTable`."""

import glob
import os
import re
from collections.abc import Sequence
from copy import replace
from fnmatch import fnmatch
from functools import partial
from itertools import chain, takewhile
from pathlib import PurePath
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.io.readers.compression import read_inner_name
from relcomp.io.readers.csv_reader import read_csv_grid
from relcomp.io.readers.file_formats import (
    CONVERSION_HINT,
    FORMATS_BY_SUFFIX,
    PARQUET_SUFFIXES,
    UNSUPPORTED_SUFFIXES,
    FileFormat,
)
from relcomp.io.readers.parquet_reader import open_parquet_table
from relcomp.io.readers.partition_keys import parse_partition_labels
from relcomp.io.readers.read_options import (
    FILE_OPTIONS,
    GRID_OPTIONS,
    ReadOptions,
    check_options_absent,
)
from relcomp.io.readers.source_table import MixedTypesError, SourceTable, concatenate_tables
from relcomp.io.readers.statistical_reader import open_statistical_tables
from relcomp.io.readers.table_detection import RowRole, find_table
from relcomp.io.readers.workbook_reader import TypedCells, open_sheet_table
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.column_ops import (
    Column,
    concatenate_columns,
    decode_dictionary,
    is_dictionary,
    take_rows,
    to_list,
)
from relcomp.lazy_imports import is_series

_PARTITION_PATTERN = re.compile(r"([^=]+)=(.*)")
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
# Windows' and Excel's own files, and SAS's catalogs of value labels.
_IGNORED_FILE_PATTERN = re.compile(r"(^|[\\/])(~\$[^\\/]*|Thumbs\.db|desktop\.ini)$|\.sas7bcat$")
_OPTIONS_BY_FORMAT: dict[FileFormat, tuple[str, Sequence[str]]] = {
    "text": ("a text file", ("encoding", "delimiter", *GRID_OPTIONS)),
    "workbook": ("a workbook", ("sheet", *GRID_OPTIONS)),
    "statistical": ("an SPSS, Stata or SAS file", ("encoding", "na_values", "codes")),
    "parquet": ("a Parquet file", ()),
}


def expand_paths(source: str | os.PathLike[str]) -> list[str]:
    """Return the sorted files that `source` names. An existing path is never treated as a glob."""
    source_path = os.fsdecode(source)
    if re.match(r"[A-Za-z][\w+.-]+://", source_path):
        raise InputError(f"{source_path} is a URL.", "Download the file, and pass its path.")
    path = os.path.expanduser(source_path)
    if os.path.isfile(path):
        return [path]
    if os.path.isdir(path):
        path = os.path.join(glob.escape(path), "**", "*")
    elif os.path.exists(path):
        raise InputError(
            f"{source_path} is a pipe or a device.", "Save its contents to a file first."
        )
    # Writers store unfinished parts and metadata under names such as _temporary and _SUCCESS.
    explicit_parts = [part for part in PurePath(path).parts if part.startswith("_")]
    paths = sorted(
        match
        for match in set(filter(os.path.isfile, glob.glob(path, recursive=True)))
        if not _IGNORED_FILE_PATTERN.search(match)
        and all(
            part[0] != "_"
            or "=" in part
            or any(fnmatch(part, pattern) for pattern in explicit_parts)
            for part in PurePath(match).parts
        )
    )
    if not paths:
        directory, name = os.path.split(path)
        siblings = glob.glob("[!_]*", root_dir=directory or None)
        where = "in the directory " if os.path.isdir(source_path) else ""
        raise InputError(
            f"There is no file {where}{source_path}.{format_suggestions(name, siblings)}"
        )
    return paths


def parse_partition_keys(
    source: str | os.PathLike[str], paths: list[str]
) -> dict[str, list[str | None]]:
    """Return each file's value for each Hive partition key, such as `year=2020`.

    Only directories below the literal prefix of `source` count.
    """
    pattern = os.path.expanduser(os.fsdecode(source))
    literal_parts = takewhile(
        lambda part: glob.escape(part) == part, PurePath(pattern).parent.parts
    )
    depth = len(PurePath(pattern).parts if os.path.exists(pattern) else list(literal_parts))
    keys_by_file = [
        {
            unquote(m[1]): unquote(m[2])
            for m in map(_PARTITION_PATTERN.fullmatch, directories[depth:])
            if m
        }
        for directories in (PurePath(path).parent.parts for path in paths)
    ]
    for path, keys in zip(paths, keys_by_file, strict=True):
        if keys.keys() != keys_by_file[0].keys():
            raise InputError(
                f"The partition directories of {paths[0]} and {path} have different keys:"
                f" {format_list(keys_by_file[0])} and {format_list(keys)}.",
                "Match the files of one data set.",
            )
    return {
        key: [None if keys[key] == _NULL_PARTITION else keys[key] for keys in keys_by_file]
        for key in keys_by_file[0]
    }


def open_concatenated_table(
    source: str | os.PathLike[str], weight: str | None, options: ReadOptions, role: RowRole
) -> SourceTable:
    """Concatenate the files' rows. `weight`, `options` and `role` are passed to `find_table`."""
    paths = expand_paths(source)
    formats = {path: detect_file_format(path, options) for path in paths}
    statistical_paths = [path for path in paths if formats[path] == "statistical"]
    statistical_tables = iter(open_statistical_tables(statistical_paths, options))
    typed_cells = TypedCells(options.get("decimal", "."))

    def open_table(path: str) -> SourceTable:
        match formats[path]:
            case "parquet":
                return open_parquet_table(path, keeps_dictionaries=role != "case")
            case "statistical":
                return next(statistical_tables)
            case "workbook":
                return open_sheet_table(path, weight, options, role, typed_cells)
            case "text":
                return find_table(read_csv_grid(path, options), weight, options, role)

    table = concatenate_files(source, paths, [*map(open_table, paths)])
    if not typed_cells.values:
        return table
    return replace(table, parse_cells=lambda c: typed_cells.restore_types(table.parse_cells(c)))


def concatenate_files(
    source: str | os.PathLike[str], paths: list[str], tables: Sequence[SourceTable]
) -> SourceTable:
    """Concatenate the table of each of `paths`, and add a column for each partition key."""
    name, first = os.fsdecode(source), tables[0]
    keys = {
        key: v for key, v in parse_partition_keys(source, paths).items() if key not in first.names
    }
    names = [*first.names, *keys]
    if len(tables) == 1 and not keys:
        return first if first.name != paths[0] else replace(first, name=name)
    for table in tables:
        if sorted(table.names) != sorted(first.names) or table.is_grid != first.is_grid:
            raise InputError(
                f"The files of {name} differ in format or columns: {first.name} has"
                f" {format_list(first.names)}, and {table.name} has {format_list(table.names)}.",
                "Pass a glob that matches the files of one table.",
            )
    row_counts = [table.row_count for table in tables]

    def prefetch_columns(requested: Sequence[str]) -> None:
        stored = [name for name in requested if name not in keys]
        map_in_threads(lambda table: table.prefetch_columns(stored), tables, sum(row_counts))

    def get_cells(column: str) -> Column:
        if column in keys:
            cells = keys[column]
            labels = (
                pa.chunked_array([[cell or "" for cell in cells]])
                if first.is_grid
                else parse_partition_labels(cells)
            )
            file_indices = np.repeat(np.arange(len(tables)), row_counts)
            return take_rows(
                labels if is_series(labels) else labels.dictionary_encode(), file_indices
            )
        parts = [table.get_cells(column) for table in tables]
        is_encoded = [column in table.encoded_names for table in tables]
        if not (all(is_encoded) and all(map(is_dictionary, parts))):
            parts = [
                decode_dictionary(p) if e else p for p, e in zip(parts, is_encoded, strict=True)
            ]
        return concatenate_parts(column, parts)

    def concatenate_parts(column: str, parts: Sequence[Column]) -> Column:
        try:
            return concatenate_columns(parts)
        except pa.ArrowException as error:
            mixed_error = MixedTypesError(
                f"Column {column!r} has different types in the files of {name}.",
                "Save it with one type in them all.",
            )
            strings = [[*map(to_canonical_string, to_list(part))] for part in parts]
            mixed_error.cells = pa.chunked_array(strings, pa.large_string())
            raise mixed_error from error

    def get_weights(column: str) -> Column:
        parts = [decode_dictionary(table.get_weight_cells(column)) for table in tables]
        return concatenate_parts(column, parts)

    delimiter = next((t.delimiter for t in tables if t.delimiter != ","), ",")
    return replace(
        concatenate_tables([*map(add_file_name_to_locations, tables)], names, get_cells),
        name=name,
        delimiter=delimiter,
        encoded_names={*keys, *chain.from_iterable(table.encoded_names for table in tables)},
        prefetch_columns=prefetch_columns,
        weight_getters={n: partial(get_weights, n) for t in tables for n in t.weight_getters},
    )


def add_file_name_to_locations(table: SourceTable) -> SourceTable:
    """Return `table`, with its name after each row's location in error messages."""
    return replace(
        table, format_location=lambda row: f"{table.format_location(row)} of {table.name}"
    )


def detect_file_format(path: str, options: ReadOptions) -> FileFormat:
    """Return the format of `path`. Raise if it is unsupported, or if `options` do not apply."""
    if not os.path.getsize(path):
        raise InputError(f"{path} is empty.")
    if (suffix := read_inner_name(path).suffix.lower()) in UNSUPPORTED_SUFFIXES:
        raise InputError(f"Cannot read the format of {path}.", CONVERSION_HINT)
    file_format = FORMATS_BY_SUFFIX.get(suffix, "text")
    description, keys = _OPTIONS_BY_FORMAT[file_format]
    other_keys = [key for key in FILE_OPTIONS if key not in keys]
    check_options_absent(options, other_keys, f"{description}, such as {path}")
    return file_format


def is_streamable(path: str) -> bool:
    """Return whether `path` can be read in batches: it is text, or uncompressed Parquet."""
    return path.lower().endswith(PARQUET_SUFFIXES) or detect_file_format(path, {}) == "text"
