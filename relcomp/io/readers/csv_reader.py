"""Parse a delimited text file into a grid of text cells.

The file is split into blocks of lines, which Arrow parses and dictionary-encodes in threads. The
`csv` module parses the first rows, and any block that is too irregular for Arrow.
"""

import codecs
import csv
import io
import os
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Buffer, Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import accumulate, chain, islice, tee, zip_longest
from string.templatelib import Template
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine.thread_pool import map_ahead, map_in_threads
from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.io.readers.compression import open_file, read_inner_name, translate_read_errors
from relcomp.io.readers.csv_blocks import count_lines, iter_line_blocks, parse_regular_block
from relcomp.io.readers.file_formats import check_not_binary
from relcomp.io.readers.header_detection import SEARCH_ROWS, Grid, LineError
from relcomp.io.readers.read_options import ReadOptions
from relcomp.labels.column_ops import Indices, decode_dictionary, is_dictionary, to_chunked

_DELIMITERS = ",;\t|"
# The share of the lines that must contain a delimiter, if the first line lacks it.
_MIN_DELIMITED_SHARE = 0.25
# Merging the blocks' dictionaries costs more than it saves if more of the cells are distinct.
_MAX_DISTINCT_SHARE = 0.5
# Uniformly random labels of that share in a block have this share in the probe at its start.
_PROBE_SHARE, _MAX_PROBE_DISTINCT_SHARE = 1 / 16, 0.95
_MIN_PROBE_ROWS = 100
_HEAD_BYTES = 4096  # that are checked for binary data
# Those that Windows saves. cp1251 is last because it decodes nearly any bytes.
_COMMON_ENCODINGS = {
    "cp1252": "Western European Windows",
    "utf-16": '"Unicode text"',
    "cp932": "Japanese",
    "gb18030": "Chinese",
    "cp1251": "Cyrillic",
}


class CsvDialect(NamedTuple):
    """What the first rows of a file show. `width` is their maximum cell count."""

    encoding: str
    delimiter: str
    width: int
    last_error_line: int  # the last malformed line among them, or 0


class CellBatch(NamedTuple):
    """The rows of one block, in at least `CsvDialect.width` columns named "0", "1" and so on.

    A column holds strings or dictionary-encoded strings. A cell is null if its row is shorter.
    """

    cells: pa.Table
    get_line_numbers: Callable[[], Indices]  # each row's first line, from 1
    line_errors: Mapping[int, LineError]


def read_csv_grid(path: str, options: ReadOptions) -> Grid:
    """Read a text file. Empty lines are skipped, unless it has only one column."""
    dialect = detect_dialect(path, options)
    # Smaller blocks keep all threads busy on a small file, but repeat more dictionary values.
    max_bytes, thread_bytes = get_config().csv_block_bytes, os.path.getsize(path) // pa.cpu_count()
    block_bytes = min(max(thread_bytes // 3, max_bytes // 8) + 1, max_bytes)
    batches = [*iter_cell_batches(path, dialect, block_bytes)]
    starts = [0, *accumulate(len(batch.cells) for batch in batches)]
    line_getters = [cache(batch.get_line_numbers) for batch in batches]

    def get_line_number(row: int) -> int:
        batch_index = bisect_right(starts, row) - 1
        return int(line_getters[batch_index]()[row - starts[batch_index]])

    cells = concat_cells([batch.cells for batch in batches])
    line_errors = {line: error for batch in batches for line, error in batch.line_errors.items()}
    return Grid(path, cells, get_line_number, line_errors, dialect.delimiter)


def detect_dialect(path: str, options: ReadOptions) -> CsvDialect:
    encoding, line_errors = options.get("encoding", "utf-8"), dict[int, LineError]()
    with _translate_read_errors(path, encoding), open_file(path, "rb") as file:
        check_not_binary(path, file.read(_HEAD_BYTES), encoding, options.get("delimiter", ""))
    head_lines = [*islice(lines := _iter_lines(path, encoding), SEARCH_ROWS)]
    delimiter = options.get("delimiter") or _detect_delimiter(path, head_lines)
    rows = _parse_rows(chain(head_lines, lines), delimiter, line_errors)
    head = islice(filter(None, (cells for _, cells in rows)), SEARCH_ROWS)
    if not (width := max(map(len, head), default=0)):
        raise InputError(f"{path} is empty.")
    return CsvDialect(encoding, delimiter, width, max(line_errors, default=0))


def iter_cell_batches(path: str, dialect: CsvDialect, block_bytes: int) -> Generator[CellBatch]:
    """Yield the file's rows in order, reading one block of about `block_bytes` ahead per thread."""
    plain_names, first_line, pending = set[str](), 1, bytearray()

    def parse_block(task: tuple[bytearray, list[str]]) -> tuple[bytearray, pa.Table | None, int]:
        block, names = task
        cells = parse_regular_block(block, dialect.delimiter, dialect.width, names)
        return block, cells, count_lines(block)

    with _translate_read_errors(path, dialect.encoding):
        blocks = iter_line_blocks(_iter_utf8_chunks(path, dialect.encoding, block_bytes))
        for first_block in islice(blocks, 1):
            plain_names.update(_find_unique_columns(first_block, dialect))
            blocks = chain([first_block], blocks)
        tasks = ((block, [*plain_names]) for block in blocks)
        for block, cells, line_count in map_ahead(parse_block, tasks, pa.cpu_count() + 1):
            if pending:  # The previous block ended inside a quote.
                block, cells, line_count = parse_block((pending + block, [*plain_names]))
            if cells is not None and first_line > dialect.last_error_line:
                plain_names.update(
                    name for name in cells.column_names if not _has_small_dictionaries(cells[name])
                )
                get_line_numbers = partial(np.arange, first_line, first_line + line_count)
                if line_count != len(cells):
                    get_line_numbers = partial(
                        _find_row_lines, block, dialect, first_line, len(cells)
                    )
                yield CellBatch(cells, get_line_numbers, {})
            else:
                try:
                    yield _parse_irregular_block(block, dialect, first_line, is_final=False)
                except EOFError:
                    pending = block
                    continue
            first_line, pending = first_line + line_count, bytearray()
        if pending:
            yield _parse_irregular_block(pending, dialect, first_line, is_final=True)


def concat_cells(tables: Sequence[pa.Table]) -> pa.Table:
    """Concatenate batches. A column becomes one dictionary array, unless it is mostly unique."""

    def concat_column(index: int) -> pa.ChunkedArray:
        parts = [table[index] if index < table.num_columns else None for table in tables]
        dtypes = {part.type for part in parts if part is not None}
        dtype = dtypes.pop() if len(dtypes) == 1 else pa.string()
        chunks = [
            [pa.nulls(len(table), dtype)] if part is None else part.cast(dtype).chunks
            for table, part in zip(tables, parts, strict=True)
        ]
        column = pa.chunked_array([*chain.from_iterable(chunks)], dtype)
        if column.num_chunks > 1 and _has_small_dictionaries(column):
            return to_chunked(column.unify_dictionaries().combine_chunks())
        return decode_dictionary(column) if column.num_chunks > 1 else column

    indices = range(max(table.num_columns for table in tables))
    row_count = sum(map(len, tables))
    return pa.table(map_in_threads(concat_column, indices, row_count), [*map(str, indices)])


def _find_unique_columns(block: bytearray, dialect: CsvDialect) -> list[str]:
    """Return the columns whose first cells show that encoding all of `block` would not pay."""
    probe = block[: block.rfind(b"\n", 0, int(_PROBE_SHARE * len(block))) + 1]
    if probe.count(b"\n") < _MIN_PROBE_ROWS:
        return []
    if not (cells := parse_regular_block(probe, dialect.delimiter, dialect.width, ())):
        return []
    return [
        name
        for name in cells.column_names
        if len(cells[name].chunk(0).dictionary) > _MAX_PROBE_DISTINCT_SHARE * len(cells)
    ]


def _has_small_dictionaries(column: pa.ChunkedArray) -> bool:
    return is_dictionary(column) and (
        sum(len(chunk.dictionary) for chunk in column.chunks) <= _MAX_DISTINCT_SHARE * len(column)
    )


@contextmanager
def _translate_read_errors(path: str, encoding: str) -> Iterator[None]:
    try:
        with translate_read_errors(path):
            yield
    except UnicodeError as error:
        # Only later codecs are advised, so that following the advice never returns to a failed one.
        names, failed_name = [*_COMMON_ENCODINGS], codecs.lookup(encoding).name
        untried = names[names.index(failed_name) + 1 :] if failed_name in names else names
        raise InputError(
            f"{path} is not {encoding} text ({error}).", _build_encoding_hint(untried)
        ) from error
    except LookupError as error:
        raise InputError(
            f"Cannot read {path}: {encoding!r} is not a text encoding.",
            _build_encoding_hint([*_COMMON_ENCODINGS]),
        ) from error


def _build_encoding_hint(encodings: Sequence[str]) -> Template:
    hint = t"Name the encoding in which it was saved"
    for index, encoding in enumerate(encodings):
        separator = ", such as" if not index else "," if index < len(encodings) - 1 else " or"
        option = Option("encoding", repr(encoding))
        hint += t"{separator} {option} for {_COMMON_ENCODINGS[encoding]}"
    return hint + t"."


def _iter_lines(path: str, encoding: str) -> Iterator[str]:
    with (
        _translate_read_errors(path, encoding),
        open_file(path, "rt", encoding=encoding, newline="") as file,
    ):
        yield file.readline().removeprefix("\ufeff")
        yield from file


def _iter_utf8_chunks(path: str, encoding: str, size: int) -> Iterator[Buffer]:
    """Yield the text in chunks, each of which is valid only until the next is read."""
    if codecs.lookup(encoding).name in ("utf-8", "utf-8-sig"):
        buffer = np.empty(size, np.uint8).data  # reused, since fresh memory is slow to fill
        with open_file(path, "rb") as file:
            while byte_count := cast(io.BufferedIOBase, file).readinto(buffer):
                yield buffer[:byte_count]
    else:
        with open_file(path, "rt", encoding=encoding, newline="") as file:
            yield from map(str.encode, iter(partial(file.read, size), ""))


def _find_row_lines(
    block: bytearray, dialect: CsvDialect, first_line: int, row_count: int
) -> Indices:
    """Return each row's first line, in a block with empty lines or line breaks inside cells."""
    lengths = np.fromiter(map(len, block.splitlines()), np.intp)
    if dialect.width > 1 and np.count_nonzero(lengths) == row_count:
        return first_line + np.flatnonzero(lengths)
    return _parse_irregular_block(block, dialect, first_line, is_final=True).get_line_numbers()


def _parse_irregular_block(
    block: bytearray, dialect: CsvDialect, first_line: int, *, is_final: bool
) -> CellBatch:
    """Parse `block` with the `csv` module. Unless `is_final`, an open quote raises `EOFError`."""
    lines, line_errors = io.StringIO(block.decode(), newline=""), dict[int, LineError]()
    parsed = _parse_rows(lines, dialect.delimiter, line_errors, first_line, is_final=is_final)
    rows = {line: cells or [""] for line, cells in parsed if cells or dialect.width == 1}
    padded = zip_longest([None] * dialect.width, *rows.values())
    columns = [pa.array(column[1:], pa.string()).dictionary_encode() for column in padded]
    line_numbers = np.fromiter(rows, np.intp)
    return CellBatch(
        pa.table(columns, [*map(str, range(len(columns)))]), lambda: line_numbers, line_errors
    )


def _parse_rows(
    lines: Iterator[str],
    delimiter: str,
    line_errors: dict[int, LineError],
    first_line: int = 1,
    *,
    is_final: bool = True,
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's first line number and cells.

    A malformed line is yielded as one cell, and recorded in `line_errors`. Unless `is_final`,
    further lines may close a quote that is open at the end, which raises `EOFError`.
    """
    padding = re.compile(rf'(?<!")("(?:"")*) +(?={re.escape(delimiter)}|\r|$)')
    if delimiter != " ":  # Spaces after a closing quote would be an error.
        lines = (padding.sub(r"\1", line) if '" ' in line else line for line in lines)
    line, pending = first_line, list[str]()
    while True:
        parser_lines, replay_lines = tee(chain(pending, lines))
        reader = csv.reader(parser_lines, delimiter=delimiter, skipinitialspace=True, strict=True)
        consumed = 0
        try:
            for cells in reader:
                yield line + consumed, cells
                while consumed < reader.line_num:
                    consumed += 1
                    next(replay_lines)
            return
        except csv.Error as error:
            if not is_final and "unexpected end of data" in str(error):
                raise EOFError from error
            first, *lookahead = islice(replay_lines, reader.line_num - consumed)
            line, pending = line + consumed + 1, lookahead + pending[reader.line_num :]
            line_errors[line - 1] = _describe_csv_error(error, delimiter)
            yield line - 1, [first.strip()[:1000]]


def _describe_csv_error(error: csv.Error, delimiter: str) -> LineError:
    if "field limit" in str(error):
        return LineError(
            f"has a cell of more than {csv.field_size_limit():,} characters, or a quote that never"
            " closes.",
            t"Close the quote, remove the long column, or save it as Parquet.",
        )
    return LineError(
        "opens a quote that does not close at the end of a cell.",
        t'Close it, write a quote inside a quoted cell as "", or pass {Option("delimiter", "")} if'
        t" the cells are not separated by {delimiter!r}.",
    )


def _detect_delimiter(path: str, lines: list[str]) -> str:
    """Return the delimiter that splits the most lines into the same number of cells."""
    unquoted = re.sub(r'(?<![^\s,;|])"[^"]*(?:""[^"]*)*"', "x", "".join(lines))
    nonblank_lines = [line for line in re.split(r"[\r\n]+", unquoted) if line.strip()]
    scores = {}
    for delimiter in _DELIMITERS:
        counts = Counter(line.count(delimiter) for line in nonblank_lines if delimiter in line)
        score = max(counts.values(), default=0)
        # In a file of one column, a few labels may hold the character.
        if score and (
            delimiter in nonblank_lines[0]
            or score > max(1, _MIN_DELIMITED_SHARE * len(nonblank_lines))
        ):
            scores[delimiter] = score
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if ".tsv" in read_inner_name(path).name.lower() and (not best or "\t" in best):
        return "\t"
    if len(best) > 1:
        raise InputError(
            f"The cells of {path} could be separated by {' or '.join(map(repr, best))}, as in"
            f" {nonblank_lines[-1][:80]!r}.",
            t"Specify which, such as {Option('delimiter', repr(best[-1]))}.",
        )
    return best[0] if best else ","
