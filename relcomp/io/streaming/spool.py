"""A temporary file of Arrow columns, from which each can be read many times."""

import os
import tempfile
import threading
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing
from functools import partial
from typing import Self

import pyarrow as pa

from relcomp.errors import TooLargeError

type ColumnLoader = Callable[[], pa.ChunkedArray]


class Spool:
    """Thread-safe. The file is not memory-mapped, since mapped pages count as resident memory."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="relcomp-")  # noqa: SIM115
        self._lock = threading.Lock()
        self.resources = ExitStack()  # closed with the spool

    def write_column(self, column: pa.Array | pa.ChunkedArray) -> ColumnLoader:
        """Store `column`, and return a function that reads it."""
        table, sink = pa.table({"column": column}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        data = sink.getvalue()
        with self._lock:
            try:
                offset = self._file.seek(0, os.SEEK_END)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise TooLargeError(
                    f"Cannot write a temporary file in {tempfile.gettempdir()}: {error}.",
                    "Free some disk space, or set TMPDIR to another directory.",
                ) from error
        return partial(self._read_column, offset, data.size)

    def _read_column(self, offset: int, byte_count: int) -> pa.ChunkedArray:
        data = pa.allocate_buffer(byte_count)
        with self._lock:
            self._file.seek(offset)
            self._file.readinto(memoryview(data))
        return pa.ipc.open_stream(data).read_all().column(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.resources.close()
        # Closing the raw file discards the bytes that a full disk has left in the buffer.
        self._file.raw.close()
        self._file.close()


class SpooledColumn:
    """A column of `part_count` parts, which are read and stored only as far as they are needed."""

    def __init__(self, spool: Spool, parts: Generator[pa.ChunkedArray], part_count: int) -> None:
        self._spool, self._part_count = spool, part_count
        self._parts = spool.resources.enter_context(closing(parts))
        self._loaders: list[ColumnLoader] = []
        self._error: Exception | None = None
        self._lock = threading.Lock()

    def read_part(self, index: int) -> pa.ChunkedArray:
        with self._lock:
            while len(self._loaders) <= index:
                try:
                    self._loaders.append(self._spool.write_column(next(self._parts)))
                except Exception as error:
                    # The first error ends the generator, and other threads must report it too.
                    self._error = self._error or error
                    raise self._error from self._error.__cause__
            if len(self._loaders) == self._part_count:
                self._parts.close()
        return self._loaders[index]()
