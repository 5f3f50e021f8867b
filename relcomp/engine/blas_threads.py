"""Run small BLAS and LAPACK calls in the calling thread.

After a parallel call, OpenBLAS's threads busy-wait for many milliseconds, on the cores that
relcomp's own threads need next.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

# The limit is global, so overlapping blocks would restore the wrong one.
_lock = threading.RLock()


@cache
def _find_blas_libraries() -> Any:
    # SciPy has a BLAS of its own, which must be loaded before the search.
    import scipy.linalg  # noqa: F401
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController().select(user_api="blas")


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    with _lock, _find_blas_libraries().limit(limits=1):
        yield
