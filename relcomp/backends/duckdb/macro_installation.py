"""Installs the macros of sql/relcomp.sql in a database, without replacing a user's macros."""

import re

from relcomp.backends.duckdb.attached_database import AttachedDatabase
from relcomp.errors import InputError, format_list
from relcomp.persistence.macro_script import read_macro_script

# Every release's public macros contain this CTE. The internal ones are installed only with them.
_PUBLIC_MACRO_SIGNATURE = "relcomp_t AS"
_INTERNAL_MACRO_PREFIX = "relcomp_"
_INTERNAL_CALL_PATTERN = re.compile(rf"\b({_INTERNAL_MACRO_PREFIX}\w+)\(")


def install_macro_script(database: AttachedDatabase) -> None:
    """Create or update the macros, and drop those of earlier releases, in one transaction.

    Raises:
        InputError: `database` is not writable, or a user's macro has the name of one of them.
    """
    script = read_macro_script()
    database.check_writable()
    # A macro resolves the macros that it calls in the current database.
    with database.use_as_current(), database.open_transaction():
        names = re.findall(r"CREATE OR REPLACE MACRO (\w+)", script)
        bodies = database.find_macros(names)
        installed = {name for name, body in bodies.items() if _PUBLIC_MACRO_SIGNATURE in body}
        obsolete = _find_called_macros(database, [bodies[name] for name in installed]) - {*names}
        if installed:
            installed |= {name for name in bodies if name.startswith(_INTERNAL_MACRO_PREFIX)}
        if user_defined := sorted(bodies.keys() - installed):
            raise InputError(
                f"The database has macros of its own named {format_list(user_defined)}, and "
                "relcomp does not replace them.",
                "Rename or drop them first.",
            )
        database.backend.execute(
            script.replace("REPLACE MACRO ", f"REPLACE MACRO {database.main_schema}.")
        )
        for name in sorted(obsolete):
            database.execute(t"DROP MACRO {database.main_schema}.{name:identifier}")


def _find_called_macros(database: AttachedDatabase, bodies: list[str]) -> set[str]:
    """Return the internal macros that `bodies` call, directly or not.

    Any other macro with their prefix may be the user's.
    """
    condition = t"starts_with(function_name, {_INTERNAL_MACRO_PREFIX:literal})"
    overloads = database.query_system_catalog(
        "functions", "function_name, macro_definition", condition
    )
    called: set[str] = set()
    while callees := {*_INTERNAL_CALL_PATTERN.findall(" ".join(bodies))} - called:
        called |= callees
        bodies = [body or "" for name, body in overloads if name in callees]
    return called & {name for name, _ in overloads}
