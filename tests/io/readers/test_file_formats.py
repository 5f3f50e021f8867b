import gzip
import io
import random
import re
import zipfile
from compression import zstd

import pandas as pd
import pytest

import relcomp as rc
from relcomp.config import override_config
from relcomp.errors import InputError
from tests.io.readers.helpers import read_cells, read_columns, read_with_advice
from tests.random_models import to_row_dict

FRAME = pd.DataFrame({"a": ["x", "y"], "p": [1, 3]})
EXPECTED_CELLS = {("x",): 1, ("y",): 3}
WRITERS = {
    "csv": lambda file: FRAME.to_csv(file, index=False),
    "parquet": FRAME.to_parquet,
    "xlsx": lambda file: FRAME.to_excel(file, index=False),
    "dta": lambda file: FRAME.to_stata(file, write_index=False),
}


def serialize_frame(suffix):
    WRITERS[suffix](content := io.BytesIO())
    return content.getvalue()


def build_zip(members):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return content.getvalue()


@pytest.mark.parametrize("suffix", WRITERS)
def test_compressed_table_of_each_format_is_read(write_file, suffix):
    name, content = f"data/t.{suffix.upper()}", serialize_frame(suffix)
    ignored = ["data/", "README.txt", "codebook.pdf", f"__MACOSX/{name}", f"data/._t.{suffix}"]
    archive = build_zip({**dict.fromkeys(ignored, b""), name: content})
    for path in (
        write_file(archive, "t.zip"),
        write_file(gzip.compress(content), f"t.{suffix}.gz"),
    ):
        assert to_row_dict(rc.distribution(path)) == {("x",): 0.25, ("y",): 0.75}


def test_zipped_text_is_streamed_and_written(tmp_path):
    rc.distribution(FRAME).to_csv(path := tmp_path / "t.csv.zip", sort=True)
    with zipfile.ZipFile(path) as archive:
        assert archive.read("t.csv") == b"a,p\nx,0.25\ny,0.75\n"
    with override_config(max_arrow_load_rows=0):
        assert to_row_dict(rc.distribution(path)) == {("x",): 0.25, ("y",): 0.75}


def test_archive_must_hold_one_readable_table(write_file):
    content = serialize_frame("csv")
    archive = build_zip({"table": content})
    assert read_cells(write_file(archive, "t.zip")) == EXPECTED_CELLS
    encrypted = re.sub(rb"(PK\x01\x02....)\0", b"\\1\x01", archive, flags=re.DOTALL)
    for invalid, message in [
        (build_zip({"a.csv": content, "b.txt": content}), r"holds 'a\.csv', 'b\.txt'"),
        (build_zip({}), "holds no file"),
        (build_zip({"inner.zip": archive}), "not text, but a zip archive"),
        (archive[:-30], "Cannot read"),
        (archive[:40] + b"??" + archive[42:], "Cannot read"),
        (encrypted, "password"),
    ]:
        with pytest.raises(InputError, match=message):
            read_cells(write_file(invalid, "t.zip"))


@pytest.mark.parametrize("name", ["t.zip", "t.csv.zst", "t.dta.zst", "t.xlsx"])
def test_expansion_is_limited(write_file, name):
    text = b"a,p\n" + b"x,1\n" * 500_000
    content = zstd.compress(text) if name.endswith("zst") else build_zip({"t.csv": text})
    with (
        override_config(min_expansion_limit=10**6),
        pytest.raises(InputError, match="more than 1 MB and more than 200 times its size"),
    ):
        read_cells(write_file(content, name))


@pytest.mark.parametrize("encoding", [None, "latin-1"])
def test_binary_file_is_not_taken_for_text(write_file, encoding):
    for content, message in [
        (serialize_frame("xlsx"), r"a workbook\. End its name in \.zip, \.xlsx"),
        (serialize_frame("parquet"), r"End its name in \.parquet"),
        (serialize_frame("dta"), r"End its name in \.dta"),
        (gzip.compress(b"a\nx\n"), r"End its name in \.gz"),
        (random.Random(0).randbytes(300), "not text, but a binary file"),
    ]:
        with pytest.raises(InputError, match=message) as error:
            read_columns(write_file(content), encoding=encoding)
        assert "encoding=" not in str(error.value)


def test_text_with_control_characters_is_not_binary(write_file):
    assert read_columns(write_file("PAR1\né\x01\x02\n")) == {"PAR1": ["é\x01\x02"]}
    path = write_file("a\x01b\né\x01y\n".encode("cp1252"))
    assert read_columns(path, encoding="cp1252", delimiter="\x01") == {"a": ["é"], "b": ["y"]}
    for encoding in ("utf-16", "utf-16-le"):
        path = write_file("город\nЮля é\n".encode(encoding))
        assert read_columns(path, encoding=encoding) == {"город": ["Юля é"]}


def test_encoding_advice_never_repeats_a_failed_codec(write_file):
    path, failed = write_file("県,人口\n青森,1246\n".encode("cp932")), []
    for encoding, next_encoding in [
        ("utf8", "cp1252"),
        ("windows-1252", "utf-16"),
        ("utf-16", "cp932"),
    ]:
        with pytest.raises(InputError, match=f"is not {encoding} text") as error:
            read_cells(path, weight="人口", encoding=encoding)
        advised = re.findall(r"encoding='(.*?)'", str(error.value))
        assert advised[0] == next_encoding
        assert {*advised}.isdisjoint(failed)
        failed.append(next_encoding)
    assert read_cells(path, weight="人口", encoding="cp932") == {("青森",): 1246}


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("wrong_encoding", ["utf-8", "cp1252"])
def test_wide_text_is_not_decoded_by_a_narrow_codec(write_file, encoding, wrong_encoding):
    path = write_file("town,p\nBonn,1\n".encode(encoding))
    assert read_with_advice(path, encoding=wrong_encoding) == {("Bonn",): 1}


def test_na_values_match_every_spelling_of_an_integer(write_file):
    path = write_file("a\n1\n-9.0\n-9\n\uff18\n8\n")
    assert read_columns(path, na_values=["-9", "\uff18"]) == {"a": [1, None, None, None, None]}
