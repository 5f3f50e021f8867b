"""The public functions that import a Bayesian network."""

import os
from collections.abc import Mapping

from relcomp.api.argument_checks import parse_bif_path
from relcomp.api.database import Database, get_default_database
from relcomp.api.distribution import Distribution
from relcomp.errors import InputError
from relcomp.networks import bif_reader, pgmpy_models, pyagrum_models
from relcomp.networks.dense_network import Network
from relcomp.networks.network_to_model import build_network_model


def read_bif(
    path: str | os.PathLike[str],
    *,
    rename: Mapping[str, str] | None = None,
    encoding: str = "utf-8",
    database: Database | None = None,
) -> Distribution:
    """Read a Bayesian network from a BIF file, plain or compressed, as one term for each variable.

    Labels are the file's state names, as text. `rename` maps the file's variable names to new
    ones, and `database` holds the model; None means the default in-memory database.

    The variables keep the file's order, except that each follows its parents. States keep their
    declared order, and numbers are read in double precision. A state may be any text, such as `<5`,
    `12+` or the quoted `"a, b"`, and `""` is the missing label.

    In a probability block, `(a, b) 0.1, 0.9;` is the row for those states of the parents, and rows
    may come in any order. `default 0.5, 0.5;` gives every row that is not listed. `table ...;`
    gives all cells, with the variable's own state changing slowest. Commas and the bar after the
    variable are optional. Properties and comments are ignored, and are not written back.

    Raises:
        InputError: The file is not a complete, acyclic network whose rows sum to 1 within rounding.
            The message gives the line.
        TooLargeError: The tables have over 20 million cells in total.
    """
    return _build_distribution(
        bif_reader.read_bif_file(parse_bif_path(path), encoding), rename, database
    )


def from_pgmpy(
    model: object, *, rename: Mapping[str, str] | None = None, database: Database | None = None
) -> Distribution:
    """Copy pgmpy's `DiscreteBayesianNetwork`. Node names become text, and states keep their type.

    `rename` and `database` are as for `read_bif`.

    Raises:
        InputError: A CPD is absent, disagrees with the graph or with a parent's states, or has a
            row that does not sum to 1 within rounding.
    """
    return _build_distribution(pgmpy_models.from_pgmpy(model), rename, database)


def from_pyagrum(
    model: object, *, rename: Mapping[str, str] | None = None, database: Database | None = None
) -> Distribution:
    """Copy pyAgrum's `BayesNet`. Range and integer variables get integer labels, and others text.

    `rename` and `database` are as for `read_bif`.

    Raises:
        InputError: A table has a row that does not sum to 1 within rounding.
    """
    return _build_distribution(pyagrum_models.from_pyagrum(model), rename, database)


def _build_distribution(network: Network, rename: object, database: object) -> Distribution:
    rename = {} if rename is None else rename
    if not isinstance(rename, Mapping) or not all(isinstance(v, str) for v in rename.values()):
        raise InputError(
            f"`rename` must map old names to new ones, as {{'A': 'age'}}, not {rename!r}."
        )
    database = get_default_database() if database is None else database
    if not isinstance(database, Database):
        raise InputError(f"`database` must come from rc.connect, and cannot be {database!r}.")
    return Distribution(database, build_network_model(database._engine, network, rename))
