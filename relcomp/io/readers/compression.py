"""Compressed files, whose codec is chosen by the last suffix of the file name."""

import io
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from compression import bz2, gzip, lzma, zlib, zstd
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import PurePath, PurePosixPath
from typing import IO, Any
from zipfile import ZIP_DEFLATED, BadZipFile, ZipFile, ZipInfo

from relcomp.config import get_config
from relcomp.errors import InputError, format_list
from relcomp.io.readers.file_formats import FORMATS_BY_SUFFIX

_CODECS: dict[str, Any] = {".gz": gzip, ".bz2": bz2, ".xz": lzma, ".zst": zstd}
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    ".bz2": bz2.BZ2Decompressor,
    ".xz": lzma.LZMADecompressor,
}
# Directories, hidden files, macOS's resource forks and Excel's lock files.
_IGNORED_MEMBER_PATTERN = re.compile(r"/$|(^|/)(\.[^./]|__MACOSX/|~\$)")
_DOCUMENT_PATTERN = re.compile(r"(^|/)(read[-_ ]?me|licen[cs]e)[^/]*\.txt$", re.IGNORECASE)

# What reading a missing, truncated or corrupt file raises.
READ_ERRORS = (OSError, EOFError, lzma.LZMAError, zlib.error, zstd.ZstdError, BadZipFile)


def get_compression_suffix(path: str | os.PathLike[str]) -> str:
    """Return the lower-case suffix that names the codec, or "" for an uncompressed file."""
    suffix = PurePath(path).suffix.lower()
    return suffix if suffix in (*_CODECS, ".zip") else ""


def get_format_suffix(path: str | os.PathLike[str]) -> str:
    """Return the lower-case suffix of the uncompressed file: ".csv" for "a.CSV.gz"."""
    return PurePath(os.fspath(path).lower().removesuffix(get_compression_suffix(path))).suffix


def read_inner_name(path: str) -> PurePath:
    """Return the base name of the uncompressed file, or of the table in a zip archive."""
    if (suffix := get_compression_suffix(path)) != ".zip":
        return PurePath(PurePath(path).stem if suffix else PurePath(path).name)
    with translate_read_errors(path), ZipFile(path) as archive:
        return PurePath(PurePosixPath(_find_table_member(path, archive).filename).name)


def _find_table_member(path: str | os.PathLike[str], archive: ZipFile) -> ZipInfo:
    """Return the only file that has a table's suffix, or else the only file."""
    names = [name for name in archive.namelist() if not _IGNORED_MEMBER_PATTERN.search(name)]
    tables = [
        name
        for name in names
        if PurePosixPath(name).suffix.lower() in FORMATS_BY_SUFFIX
        and not _DOCUMENT_PATTERN.search(name)
    ]
    if len(candidates := tables or names) != 1:
        contents = format_list(candidates) if names else "no file"
        raise InputError(
            f"{path} must hold one table, but holds {contents}.",
            "Extract the archive, and pass the path of the table.",
        )
    member = archive.getinfo(candidates[0])
    check_expanded_size(path, member.file_size)
    return member


def check_expanded_size(path: str | os.PathLike[str], byte_count: int) -> None:
    """Raise if `byte_count` exceeds the size to which the file `path` may expand."""
    config = get_config()
    if byte_count > config.min_expansion_limit and byte_count > (
        config.max_expansion_ratio * os.path.getsize(path)
    ):
        raise InputError(
            f"{path} expands to more than {config.min_expansion_limit / 1e6:,g} MB and more than"
            f" {config.max_expansion_ratio} times its size, which is the limit.",
            "If you trust it, save its table as an uncompressed file and pass that.",
        )


@contextmanager
def translate_read_errors(path: str) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise InputError(f"Cannot read {path}: {error}.") from error


@contextmanager
def open_file(path: str | os.PathLike[str], mode: str, **options: Any) -> Iterator[IO[Any]]:
    """Open `path` through the codec that its suffix names. `mode` is "rb", "rt", "wb" or "wt"."""
    suffix = get_compression_suffix(path)
    with ExitStack() as stack:
        file: Any
        if not suffix or (mode[0] == "w" and suffix in _CODECS):
            yield stack.enter_context(
                (_CODECS[suffix].open if suffix else open)(path, mode, **options)
            )
            return
        if mode[0] == "w":
            archive = stack.enter_context(ZipFile(path, "w", ZIP_DEFLATED))
            file = archive.open(PurePath(path).stem, "w", force_zip64=True)
        else:
            file = io.BufferedReader(
                _LimitedReader(path, stack.enter_context(_open_decompressed(path)))
            )
        yield stack.enter_context(file if mode[1] == "b" else io.TextIOWrapper(file, **options))


@contextmanager
def open_seekable(path: str) -> Iterator[IO[bytes]]:
    """Open `path` for random access. A compressed file is expanded into a temporary one."""
    with translate_read_errors(path), open_file(path, "rb") as file:
        if not get_compression_suffix(path):
            yield file
            return
        with tempfile.TemporaryFile() as expanded:
            shutil.copyfileobj(file, expanded)
            expanded.seek(0)
            yield expanded


def _open_decompressed(path: str | os.PathLike[str]) -> Any:
    if (suffix := get_compression_suffix(path)) in _DECOMPRESSORS:
        return _StrictReader(open(path, "rb"), _DECOMPRESSORS[suffix])
    if suffix in _CODECS:
        return _CODECS[suffix].open(path)
    with ZipFile(path) as archive:  # An open member keeps the archive's file open.
        try:
            return archive.open(_find_table_member(path, archive).filename)
        except RuntimeError as error:  # a password, or a method such as Deflate64
            raise InputError(
                f"Cannot read {path}: {error}.",
                "Extract the archive, and pass the path of the table.",
            ) from error


class _LimitedReader(io.RawIOBase):
    """Reads the decompressed `file`, and raises once it exceeds the limit for `path`."""

    def __init__(self, path: str | os.PathLike[str], file: io.RawIOBase) -> None:
        self._path, self._file, self._total_bytes = path, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        byte_count = self._file.readinto(buffer) or 0
        self._total_bytes += byte_count
        check_expanded_size(self._path, self._total_bytes)
        return byte_count


class _StrictReader(io.RawIOBase):
    """Reads concatenated streams. `bz2.open` and `lzma.open` stop silently at a corrupt one."""

    def __init__(self, file: IO[bytes], create_decompressor: Callable[[], Any]) -> None:
        self._file, self._create_decompressor = file, create_decompressor
        self._decompressor = create_decompressor()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = b""
        while not data:
            block = b""
            if self._decompressor.eof:
                # xz allows null bytes between streams.
                blocks = chain([self._decompressor.unused_data], iter(self._read_block, b""))
                if not (block := next(filter(None, (b.lstrip(b"\0") for b in blocks)), b"")):
                    return 0
                self._decompressor = self._create_decompressor()
            elif self._decompressor.needs_input and not (block := self._read_block()):
                raise EOFError("the file ends before the end of its compressed stream")
            data = self._decompressor.decompress(block, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def _read_block(self) -> bytes:
        return self._file.read(io.DEFAULT_BUFFER_SIZE)

    def close(self) -> None:
        self._file.close()
        super().close()
