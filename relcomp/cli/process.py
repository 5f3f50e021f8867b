"""The entry point of the `relcomp` process, with settings that would be wrong in a user's."""

import atexit
import gc
import os
import sys
from contextlib import suppress
from typing import NoReturn

from relcomp.cli import main


def run_process() -> NoReturn:
    """Run the command in `sys.argv`, and exit with its status."""
    status: int | None = None

    # Registered first, so it runs after the threads are joined and the libraries' handlers ran.
    @atexit.register
    def skip_module_teardown() -> None:
        if status is not None:
            with suppress(OSError):
                sys.stdout.flush()
            os._exit(status)

    # The imports allocate many objects and free almost none.
    gc.disable()
    status = main(prepare_process=_import_commands)
    sys.exit(status)


def _import_commands() -> None:
    # By default, OpenBLAS's idle threads spin for 2**26 cycles, starting when NumPy is imported.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")
    from relcomp.cli.pandas_deferral import defer_pandas_import
    from relcomp.engine.scratch_database import preopen_scratch_database

    # Only now, because loading a shared library and opening a database slow each other down.
    preopen_scratch_database()
    defer_pandas_import()
    import relcomp.cli.commands  # noqa: F401
    from relcomp.api.database import close_default_database

    atexit.register(close_default_database)
    gc.freeze()
    gc.enable()
