"""Blocks of any size, parsed by Arrow, must give the result of the `csv` module on a whole file."""

import random
from unittest.mock import Mock

import pyarrow as pa
import pytest

from relcomp.config import override_config
from relcomp.errors import InputError
from relcomp.io.readers import csv_reader, read_weighted
from relcomp.io.readers.csv_blocks import count_lines, iter_line_blocks, parse_regular_block
from relcomp.labels.column_ops import is_dictionary
from tests.io.readers.helpers import read_cells, read_columns

UNUSUAL_CELLS = [
    *("", " ", " x ", "é", "e\u0301", "a\xa0b", "a b", "'=1", "01", "\ufeffx", "x\u2003"),
    *('5" disk', '"a,b"', '"two\nlines"', '"a""b"', ' "x"', '"x" ', '""', ' ""', '"a, "'),
]
UNUSUAL_LINES = ["", "", ",,", "town,id,p", "x", '"open', '"a"b,c,1', "a,b,1,", "a,b,1,2", "a,b,S"]


def generate_text(seed):
    rng = random.Random(seed)
    towns = rng.choice([["north", "south"], ["1", "-2"], ['"a\nb"', '"c"']])
    rows = [[rng.choice(towns), f"{rng.choice(['', 'n'])}{i}", str(i % 3)] for i in range(60)]
    for row in rng.sample(rows, rng.choice([0, 2, 20])):
        row[rng.randrange(2)] = rng.choice(UNUSUAL_CELLS)
    lines = ["town,id,p", *map(",".join, rows)]
    for _ in range(rng.randrange(2)):
        lines.insert(rng.randrange(1, len(lines)), rng.choice(UNUSUAL_LINES))
    lines = [*rng.choice([[], ["Title", ""]]), *lines, *rng.choice([[], ["", "Source: x", ""]])]
    return rng.choice(["\n", "\r\n", "\r"]).join(lines)


def read_outcome(path):
    try:
        return read_columns(path), read_cells(path)
    except InputError as error:
        return str(error)


@pytest.mark.parametrize("seed", range(40))
def test_blocks_match_csv_module(write_file, monkeypatch, seed):
    path = write_file(generate_text(seed))
    with override_config(csv_block_bytes=[5, 60, 300, 10_000][seed % 4]):
        actual = read_outcome(path)
    monkeypatch.setattr(csv_reader, "parse_regular_block", lambda *_: None)
    assert actual == read_outcome(path)


@pytest.mark.parametrize("seed", range(3))
def test_unique_columns_are_never_dictionary_encoded(write_file, monkeypatch, seed):
    rng = random.Random(seed)
    rows = (f"t{rng.randrange(9)},id {rng.randrange(10**5)},{rng.random()}\n" for _ in range(4000))
    path = write_file(f"town,id,p\n{''.join(rows)}".encode())
    parse_block = Mock(wraps=csv_reader.parse_regular_block)
    monkeypatch.setattr(csv_reader, "parse_regular_block", parse_block)
    actual = read_outcome(path)
    block, *_, plain_names = max(parse_block.call_args_list, key=lambda c: len(c.args[0])).args
    assert (block.count(b"\n"), sorted(plain_names)) == (4001, ["1", "2"])
    monkeypatch.setattr(csv_reader, "parse_regular_block", lambda *_: None)
    assert actual == read_outcome(path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_regular_file_is_encoded_by_arrow(write_file, monkeypatch, encoding):
    rows = "".join(f'"a,{i % 2}",{i % 3},id {i},{i}.5\r\n' for i in range(300))
    path = write_file(f"Title\r\n\r\ntown,age,id,p\r\n{rows}".encode(encoding))
    monkeypatch.delattr(csv_reader, "_parse_irregular_block")
    with override_config(csv_block_bytes=500, min_threaded_rows=1):
        table = read_weighted(path, encoding=encoding, totals="keep")
    assert [*map(is_dictionary, table.columns.values())] == [True, True, False]
    assert table.columns["age"].type.value_type == pa.int64()
    assert table.weights.tolist() == [i + 0.5 for i in range(300)]


@pytest.mark.parametrize("block_bytes", [1, 4, 100])
def test_one_column_retains_only_inner_empty_lines(write_file, block_bytes):
    path = write_file('\ufeffa\r\nx\r\n\r\n\r\ny\r\n""\r\n\r\n\r\n')
    with override_config(csv_block_bytes=block_bytes):
        assert read_columns(path) == {"a": ["x", None, None, "y", None]}


def test_blocks_end_outside_quotes():
    blocks = [*iter_line_blocks([b'a\n\n"b\n', b'c"\r\nd\r', b"\ne\rf\n\n"])]
    assert blocks == [b"a\n", b'\n"b\nc"\r\n', b"d\r\ne\rf\n"]
    assert [*map(count_lines, blocks)] == [1, 3, 3]


@pytest.mark.parametrize("block", [b'"a"b,c\n', b'a,"b\n', b'  "a",b\n', b"a,b,c\n", b"a,\xff\n"])
def test_irregular_block_is_not_parsed_by_arrow(block):
    assert parse_regular_block(bytearray(block), ",", 2, ()) is None


def test_invalid_byte_in_later_block_is_rejected(write_file):
    path = write_file(b"a,p\n" + b"x,1\n" * 5_000 + b"\xe9,1\n")
    with override_config(csv_block_bytes=8_000), pytest.raises(InputError, match="encoding="):
        read_cells(path)
