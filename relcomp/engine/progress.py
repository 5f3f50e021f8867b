"""Show a progress bar on a terminal or in a notebook, but not if standard error is a pipe."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from relcomp.config import get_config

_PERCENT_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}"
_FRACTION_FORMAT = "{desc}: {n:,} of {total:,} {unit} |{bar}| {elapsed}"
_COUNT_FORMAT = "{desc}: {elapsed}, {unit}: {n:,}{postfix}"


class ProgressBar:
    """A thread-safe wrapper of a tqdm bar. Its methods do nothing if `bar` is None."""

    def __init__(self, bar: Any = None) -> None:
        self._bar = bar

    def update(self, n: float = 1, note: str | None = None) -> None:
        if self._bar is None:
            return
        with self._bar.get_lock():
            if note is not None:
                self._bar.set_postfix_str(note, refresh=False)
            self._bar.update(n)

    def advance_to(self, completed: float) -> None:
        if self._bar is not None:
            self.update(max(completed - self._bar.n, 0))

    @contextmanager
    def track_step(self, size: float) -> Iterator[None]:
        """Advance by `size` over the block, following the progress that it shows in percent."""
        if self._bar is None:
            yield
            return
        start = self._bar.n
        _thread_state.step = _StepProgress(self, start, size)
        try:
            yield
        finally:
            _thread_state.step = None
        self.advance_to(start + size)


class _StepProgress(ProgressBar):
    """Shows a percentage as the part of `parent` that begins at `start` and has `size`."""

    def __init__(self, parent: ProgressBar, start: float, size: float) -> None:
        super().__init__()
        self._parent, self._start, self._size = parent, start, size

    def advance_to(self, completed: float) -> None:
        self._parent.advance_to(self._start + self._size * completed / 100)


_thread_state = threading.local()


def is_progress_enabled() -> bool:
    """Return whether the session is interactive and `RELCOMP_PROGRESS` is not 0."""
    if os.environ.get("RELCOMP_PROGRESS") == "0":
        return False
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


@contextmanager
def show_progress(
    description: str, total: float | None = None, unit: str = "%"
) -> Iterator[ProgressBar]:
    """Show a progress bar for the block, unless this thread is showing one already."""
    if getattr(_thread_state, "bar", None) is not None or not is_progress_enabled():
        yield getattr(_thread_state, "step", None) or ProgressBar()
        return
    from tqdm import tqdm

    bar_format = _PERCENT_FORMAT if unit == "%" else _FRACTION_FORMAT if total else _COUNT_FORMAT
    options: dict[str, Any] = {
        "delay": get_config().progress_delay_seconds,
        "leave": False,
        "miniters": 0,
        "bar_format": bar_format,
    }
    with tqdm(desc=description, total=total, unit=unit, **options) as _thread_state.bar:
        progress_bar, finished = ProgressBar(_thread_state.bar), threading.Event()
        refresh_thread = threading.Thread(
            target=_refresh_periodically, args=(progress_bar, finished), daemon=True
        )
        try:
            refresh_thread.start()
            yield progress_bar
        finally:
            _thread_state.bar = None
            finished.set()
            refresh_thread.join()


def _refresh_periodically(progress_bar: ProgressBar, finished: threading.Event) -> None:
    """Redraw the elapsed time. tqdm draws only on an update, and one step can take minutes."""
    while not finished.wait(get_config().progress_refresh_seconds):
        progress_bar.update(0)
