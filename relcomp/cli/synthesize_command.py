"""The `synthesize` subcommand: integer households, and their persons, that meet controls."""

import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from functools import reduce
from operator import rshift
from typing import Any

from relcomp.api.control_loading import control
from relcomp.api.database import Database
from relcomp.api.distribution import Distribution
from relcomp.api.lazy_table import Table
from relcomp.api.margin_fitting import fit_margins
from relcomp.api.population_table import Population
from relcomp.cli.option_values import group_values_by_file, parse_control_options, split_names
from relcomp.errors import InputError, NotConvergedError, build_unknown_name_error, format_list
from relcomp.fitting.control_targets import Control
from relcomp.io.readers import read_records


def build_synthetic_tables(database: Database, arguments: Namespace) -> tuple[Table, Table | None]:
    """Return the table of households, and that of their persons if --persons is given."""
    if bool(arguments.persons) != bool(arguments.persons_output):
        raise InputError("--persons and --persons-output go together. Give both, or neither.")
    if bool(arguments.on) != bool(arguments.persons or arguments.members):
        raise InputError("--on COLUMN goes with --persons or --members. Give both, or neither.")
    lookups = arguments.lookup
    files = [arguments.records_file, *lookups, *arguments.files]
    record_options, *other_options = parse_control_options(arguments, files)
    tables = [
        database.distribution(file, weight=options.pop("weight", None), **options)
        for file, options in zip(
            [files[0], *lookups], [record_options, *other_options], strict=False
        )
    ]
    start = reduce(rshift, tables)
    across = group_values_by_file("across", arguments.across, files)[1 + len(lookups) :]
    controls = [
        file_control
        for file, options, column_groups in zip(
            arguments.files, other_options[len(lookups) :], across, strict=True
        )
        for file_control in _iter_controls(file, options, column_groups, start.variables, arguments)
    ]
    _check_control_variables(controls, start.variables, has_lookup=bool(lookups))
    fit = fit_margins(
        controls,
        start=start,
        unmatched=arguments.unmatched,
        missing=arguments.missing,
        max_sweeps=arguments.max_sweeps,
    )
    print(fit.fit_report, file=sys.stderr)
    population = build_population(fit, arguments)
    persons = arguments.persons and population.members(
        arguments.persons, arguments.on, arguments.number
    )
    households = population.records(arguments.number)
    cells = population.cells.to_pandas()
    for index, deviations in (cells.target - cells.fitted).abs().groupby(cells.margin):
        print(
            f"Whole households miss margins[{index}] by {round(deviations.sum(), 2):,.15g} in all, "
            f"and at most by {round(deviations.max(), 2):,.15g}.",
            file=sys.stderr,
        )
    return households, persons or None


def build_population(
    model: Distribution, arguments: Namespace, exact: Sequence[str] = ()
) -> Population:
    """Return the population. With --allow-misses, print missed hard targets instead of raising."""
    population = model.population(exact=exact, seed=arguments.seed)
    try:
        if arguments.allow_misses:
            population.num_rows()
    except NotConvergedError as error:
        print(error.reason, file=sys.stderr)
        population = error.partial
    return population


def _iter_controls(
    file: str,
    options: dict[str, Any],
    column_groups: Sequence[str],
    household_variables: Sequence[str],
    arguments: Namespace,
) -> Iterator[Control]:
    """Yield the controls of `file`: one, or one for each --across value in `column_groups`.

    A wide file's column of totals is a further control, which is hard.
    """
    if not column_groups:
        yield control(file, **options)
        return
    wide_options = {key: value for key, value in options.items() if key not in ("across", "weight")}
    persons = options.get("members", arguments.persons)
    person_variables = (
        [v for v in read_records(persons).columns if v not in household_variables]
        if persons
        else []
    )
    variables = [
        name
        for column_group in column_groups
        for name in split_names(column_group.partition("=")[0])
    ]
    for variable in variables:
        if variable not in (*household_variables, *person_variables):
            raise build_unknown_name_error(
                "variable",
                variable,
                [*household_variables, *person_variables],
                "the survey or a --lookup",
            )
        if (
            "members" in options
            and variable in household_variables
            and set(variables) & set(person_variables)
        ):
            raise InputError(
                f"--members would make all of {file} count persons, but {variable!r} describes "
                "households. If its columns count households, leave out --members for this file "
                "and give --persons. If they count persons, move them to a file of their own."
            )
    if "weight" in options:
        yield control(
            file,
            weight=options["weight"],
            **{k: wide_options[k] for k in wide_options.keys() - {"sd"}},
        )
    for column_group in column_groups:
        variable, _, columns = column_group.partition("=")
        pairs = [name.partition(":") for name in split_names(columns)]
        labels = {column: label or column for column, _, label in pairs}
        wide_options["across"] = {variable: labels} if labels else variable
        members = {"members": persons, "on": arguments.on} if variable in person_variables else {}
        yield control(file, **wide_options | members)


def _check_control_variables(
    controls: Sequence[Control], household_variables: Sequence[str], *, has_lookup: bool
) -> None:
    """Raise if the controls add a variable other than the zone: it would be assigned at random."""
    new_variables = list(
        dict.fromkeys(
            v for c in controls for v in c.record_variables if v not in household_variables
        )
    )
    if len(new_variables) > (0 if has_lookup else 1):
        raise InputError(
            f"The controls have {format_list(new_variables)}, but the households have only "
            f"{format_list(household_variables, 30)}. "
            "Give a misnamed column its name with --rename FILE:OLD=NEW, list the areas together "
            "in a --lookup, or say with --members that a control counts persons."
        )
