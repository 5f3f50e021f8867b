"""Atomic file replacement through a hidden staging directory.

The writer holds a lock in the directory, which the operating system releases however the process
ends. The next process that writes to the same parent removes the directories that are not locked.
"""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from relcomp.errors import InputError, TooLargeError

# Released versions use the same names, so each version removes the others' stale directories.
_STAGING_PREFIX, _LOCK_NAME, _FILES_NAME = ".relcomp-", "lock", "drafts"


def resolve_output_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"Expected a file's path, not a {type(path).__name__}.")
    return Path(path).expanduser().resolve()


@contextmanager
def write_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a staging path, whose file replaces `path` only if the block succeeds."""
    target = resolve_output_path(path)
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {os.fspath(path)}: it is not a regular file.")
    try:
        with create_staging_directory(target.parent) as directory:
            staging_path = directory / target.name
            yield staging_path
            if target.exists():
                shutil.copymode(target, staging_path)
            staging_path.replace(target)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise TooLargeError(f"Out of disk space for {os.fspath(path)}: {error}.") from error
        # Windows cannot replace a file that is open.
        is_open = isinstance(error, PermissionError) and error.filename2 is not None
        hints = ["If a program has it open, close it there."] if is_open else []
        reason = f"Cannot write {os.fspath(path)}: {error.strerror or error}."
        raise InputError(reason, *hints) from error


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[Path]:
    """Yield an empty directory below `parent`, and remove it when the block exits."""
    _remove_stale_directories(parent)
    with (
        # On Windows, removal fails while a virus scanner has a file open.
        tempfile.TemporaryDirectory(
            prefix=_STAGING_PREFIX, dir=parent, ignore_cleanup_errors=True
        ) as directory,
        Path(directory, _LOCK_NAME).open("wb") as lock_file,
    ):
        # On a file system without locks, no other process can lock and remove the directory.
        _try_lock(lock_file)
        # Created after the lock, so that a new directory is never taken for a stale one.
        (staging_directory := Path(directory, _FILES_NAME)).mkdir()
        yield staging_directory


# Cached, since listing `parent` for each of many files would take quadratic time.
@lru_cache(maxsize=1024)
def _remove_stale_directories(parent: Path) -> None:
    for directory in parent.glob(f"{_STAGING_PREFIX}*"):
        with suppress(OSError):
            if directory.is_symlink() or not (directory / _FILES_NAME).is_dir():
                continue
            with (directory / _LOCK_NAME).open("r+b") as lock_file:
                is_stale = _try_lock(lock_file)
            if is_stale:
                shutil.rmtree(directory)


def _try_lock(file: BinaryIO) -> bool:
    """Lock `file` until it is closed. Return False if it is locked or locks are unsupported."""
    # Unlike FileLock, this never creates the file or falls back to a lock that outlives a crash.
    from filelock import lock_descriptor

    try:
        return lock_descriptor(file.fileno(), blocking=False)
    except OSError:
        return False
