"""The file formats that are sources, and the recognition of a binary file that is read as text."""

import codecs
import re
from typing import Literal

from relcomp.errors import InputError
from relcomp.hints import Option

type FileFormat = Literal["text", "parquet", "workbook", "statistical"]

PARQUET_SUFFIXES = (".parquet", ".parq", ".pq")
FORMATS_BY_SUFFIX: dict[str, FileFormat] = {
    ".csv": "text",
    ".tsv": "text",
    ".txt": "text",
    ".dat": "text",
    ".tab": "text",
    **dict.fromkeys(PARQUET_SUFFIXES, "parquet"),
    ".xlsx": "workbook",
    ".xlsm": "workbook",
    ".xls": "workbook",
    ".ods": "workbook",
    ".sav": "statistical",
    ".zsav": "statistical",
    ".dta": "statistical",
    ".sas7bdat": "statistical",
}
TABLE_SUFFIX_PATTERN = "|".join(map(re.escape, [*FORMATS_BY_SUFFIX, ".zip"]))
UNSUPPORTED_SUFFIXES = (".xlsb", ".json", ".jsonl", ".rds", ".feather", ".arrow", ".duckdb")
CONVERSION_HINT = "Save it as CSV, Parquet or .xlsx, or load it as a DataFrame and pass that."

# The first bytes of each binary format, its name, and the suffixes under which it is read.
_SIGNATURES = (
    (rb"PK\x03\x04", "a zip archive or a workbook", ".zip, .xlsx or .ods"),
    (rb"\xd0\xcf\x11\xe0", "an Office document", ".xls"),
    (rb"PAR1\x15", "a Parquet file", ".parquet"),
    (rb"\$FL[23]@\(#\)", "an SPSS file", ".sav"),
    (rb"<stata_dta>|[n-s][\x01\x02]\x01\0", "a Stata file", ".dta"),
    (rb"\0{12}\xc2\xea\x81\x60", "a SAS file", ".sas7bdat"),
    (rb"\x1f\x8b", "compressed with gzip", ".gz"),
    (rb"BZh\d1AY&SY", "compressed with bzip2", ".bz2"),
    (rb"\xfd7zXZ", "compressed with xz", ".xz"),
    (rb"\x28\xb5\x2f\xfd", "compressed with Zstandard", ".zst"),
    (rb"%PDF-\d", "a PDF document", None),
    (rb"HEADER RECORD\*{7}LIB", "a SAS transport file", None),
    (rb"SQLite format 3\0", "an SQLite database", None),
)
# NUL pads fixed-width exports, and the other exclusions are whitespace, SUB and ESC.
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x01-\x08\x0e-\x19\x1c-\x1f]")
# By encoding: a byte-order mark, or else the NUL bytes of the first three Latin letters.
_WIDE_TEXT_SIGNATURES = {
    "utf-32": rb"\xff\xfe\0\0|\0\0\xfe\xff",
    "utf-16": rb"\xff\xfe|\xfe\xff",
    "utf-16-le": rb"([^\0]\0){3}",
    "utf-16-be": rb"(\0[^\0]){3}",
}
_MAX_CONTROL_SHARE = 0.01  # Random bytes have 0.09.


def check_not_binary(path: str, head: bytes, encoding: str, delimiter: str) -> None:
    """Raise if a file that starts with `head` is binary, or wide text in a narrow `encoding`.

    A codec might decode either without an error.
    """
    for signature, description, suffixes in _SIGNATURES:
        if re.match(signature, head):
            hint = f"End its name in {suffixes}." if suffixes else CONVERSION_HINT
            raise InputError(f"{path} is not text, but {description}.", hint)
    if not codecs.lookup(encoding).name.startswith(("utf-16", "utf-32")):
        for name, signature in _WIDE_TEXT_SIGNATURES.items():
            if re.match(signature, head):
                raise InputError(
                    f"{path} is not {encoding} text, but starts like {name}.",
                    t"Pass {Option('encoding', repr(name))}.",
                )
    # Labels in UTF-8 may hold any character, and in UTF-16 any byte may be half of a letter.
    if (
        head.startswith((b"\xff\xfe", b"\xfe\xff"))
        or "\ufffd" not in str(head, errors="replace")[:-1]
    ):
        return
    text = head.decode(encoding, "replace").replace("\0", "").replace(delimiter, "")
    if len(_CONTROL_CHARACTER_PATTERN.findall(text)) > _MAX_CONTROL_SHARE * len(text):
        raise InputError(f"{path} is not text, but a binary file.", CONVERSION_HINT)
