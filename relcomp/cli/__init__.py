"""The `relcomp` command."""

import io
import os
import sys
from collections.abc import Callable, Sequence

from relcomp.cli.argument_parser import build_parser
from relcomp.cli.error_formatting import format_error
from relcomp.errors import NotComposableError, NotConvergedError, RelcompError
from relcomp.persistence.macro_script import read_macro_script

EXIT_INVALID_MODEL, EXIT_BAD_INPUT, EXIT_INTERRUPTED, EXIT_BROKEN_PIPE = 1, 2, 130, 141


def main(
    argv: Sequence[str] | None = None, *, prepare_process: Callable[[], None] | None = None
) -> int:
    """Run a command, and return its exit status.

    `prepare_process` is called once the arguments are parsed, if the command needs the library.
    """
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        # Windows would write a pipe in its code page, and translate newlines within labels.
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    arguments = build_parser().parse_args(argv)
    try:
        if arguments.command == "macros":
            sys.stdout.write(read_macro_script())
        else:
            if prepare_process:
                prepare_process()
            # A deferred import, so that --help does not import the library.
            from relcomp.cli.commands import COMMANDS

            COMMANDS[arguments.command](arguments)
        sys.stdout.flush()
    except RelcompError as error:
        print(format_error(error), file=sys.stderr)
        is_model_error = isinstance(error, NotComposableError | NotConvergedError)
        return EXIT_INVALID_MODEL if is_model_error else EXIT_BAD_INPUT
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
    except BrokenPipeError:
        # Python flushes stdout again at exit, which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_BROKEN_PIPE
    except OSError as error:
        print(f"relcomp: {error}", file=sys.stderr)
        return EXIT_BAD_INPUT
    return 0
