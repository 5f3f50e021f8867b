"""Split UTF-8 text into blocks of whole lines, and parse a regular block with Arrow.

Arrow accepts misplaced and unclosed quotes silently, so a block's quotes are validated first.
"""

import re
from codecs import BOM_UTF8
from collections.abc import Buffer, Collection, Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from relcomp.labels.domain import iter_blocks

_SCAN_BYTES = 2**18  # A mask of this size stays in the CPU cache.
_ENCODED_CELL_DTYPE = pa.dictionary(pa.int32(), pa.string())


def iter_line_blocks(chunks: Iterable[Buffer]) -> Iterator[bytearray]:
    """Regroup `chunks` into blocks that each end with a nonempty line and its line break.

    The byte-order mark and the empty lines at the end of the text are dropped.
    """
    data, prefix = bytearray(), BOM_UTF8
    for chunk in chunks:
        data += chunk
        if end := _find_block_end(data):
            remainder = data[end:]
            del data[end:], data[: len(prefix) * data.startswith(prefix)]
            yield data
            data, prefix = remainder, b""
    if data := data.removeprefix(prefix).rstrip(b"\r\n"):
        yield data + b"\n"


def _find_block_end(data: bytearray) -> int:
    """Return the offset after the last nonempty line, preferably outside quotes, or else 0."""
    # A final carriage return may be the first half of a line break.
    line_break = b"\n" if b"\n" in data else b"\r"
    last_break = end = data.rfind(line_break, 0, len(data) - (line_break == b"\r"))
    quote_count = _count_byte(data, b'"', max(end, 0))
    while quote_count % 2 and end > 0:
        earlier = data.rfind(line_break, 0, data.rfind(b'"', 0, end))
        quote_count -= data.count(b'"', max(earlier, 0), end)
        end = earlier
    for candidate in (end, last_break):
        while candidate > 0 and data[candidate - 1] in b"\r\n":
            candidate -= 1
        if candidate > 0:
            return candidate + (2 if data.startswith(b"\r\n", candidate) else 1)
    return 0


def _count_byte(data: bytearray, byte: bytes, stop: int | None = None) -> int:
    """Return `data.count(byte, 0, stop)`, several times faster and without holding the GIL."""
    if byte not in data:
        return 0
    values = np.frombuffer(data, np.uint8)[:stop]
    return sum(
        int(np.count_nonzero(values[block] == ord(byte)))
        for block in iter_blocks(len(values), _SCAN_BYTES)
    )


def count_lines(block: bytearray) -> int:
    line_count = _count_byte(block, b"\n")
    if b"\r" in block:
        values = np.frombuffer(block, np.uint8)
        is_bare_return = (values[:-1] == ord("\r")) & (values[1:] != ord("\n"))
        line_count += int(np.count_nonzero(is_bare_return)) + block.endswith(b"\r")
    return line_count


def parse_regular_block(
    block: bytearray, delimiter: str, width: int, plain_names: Collection[str]
) -> pa.Table | None:
    """Return the cells, or None for a row wider than `width`, a misplaced quote or invalid UTF-8.

    The columns are named "0", "1" and so on, and dictionary-encoded unless in `plain_names`.
    """
    if delimiter == " " or not (
        delimiter.isascii() and (delimiter.isprintable() or delimiter == "\t")
    ):
        return None
    data: bytes | bytearray = block
    if (has_quotes := b'"' in data) and not _has_regular_quotes(data, delimiter):
        # Arrow recognizes no opening quote after spaces. Before a closing one they are padding too.
        data = re.sub(rb'(?<=\x%02x) +(?="[^"])' % ord(delimiter), b"", data)
        if not _has_regular_quotes(data, delimiter):
            return None
    if data.startswith(BOM_UTF8):  # Arrow drops one, but this one is part of a cell.
        data = BOM_UTF8 + data
    read_options = pyarrow.csv.ReadOptions(
        column_names=[*map(str, range(width))], use_threads=False, block_size=len(data) + 1
    )
    parse_options = pyarrow.csv.ParseOptions(
        delimiter=delimiter,
        quote_char=has_quotes and '"',
        newlines_in_values=has_quotes,
        ignore_empty_lines=width > 1,
        pad_short_rows=True,
    )
    convert_options = pyarrow.csv.ConvertOptions(
        default_column_type=_ENCODED_CELL_DTYPE,
        column_types=dict.fromkeys(plain_names, pa.string()),
    )
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data), read_options, parse_options, convert_options
        )
    except pa.ArrowInvalid:
        return None


def _has_regular_quotes(data: bytes | bytearray, delimiter: str) -> bool:
    """Return whether each cell that starts with a quote does so unindented, and ends with one."""
    separators = rf"\x{ord(delimiter):02x}\r\n"
    cell = rf'"(?:[^"]|"")*" *| *(?:[^ "{separators}][^{separators}]*)?'
    buffers = [None, pa.py_buffer(np.array([0, len(data)], np.int64)), pa.py_buffer(data)]
    text = pa.Array.from_buffers(pa.large_binary(), 1, buffers)
    return bool(pc.match_substring_regex(text, rf"^(?:(?:{cell})[{separators}])*$")[0].as_py())
