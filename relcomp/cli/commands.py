"""The subcommands. Each takes the parsed arguments, calls the API and writes the result.

Modules that only one subcommand or option needs are imported there, to keep startup fast.
"""

import shutil
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import reduce
from itertools import chain
from operator import rshift
from pathlib import Path

from relcomp.api.database import Database, connect
from relcomp.api.distribution import Distribution
from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import VALID_MESSAGE, check_composable
from relcomp.cli.argument_parser import DESIGN_OPTIONS
from relcomp.cli.evidence_parser import parse_evidence
from relcomp.cli.option_values import group_values_by_file, parse_reading_options, split_names
from relcomp.cli.table_formatting import format_table
from relcomp.engine import fetching
from relcomp.errors import InputError, format_list
from relcomp.io.readers.compression import get_format_suffix
from relcomp.io.readers.file_sources import expand_paths
from relcomp.io.writers.atomic_write import write_atomically
from relcomp.model.link_summary import format_links
from relcomp.model.unused_shares import compute_report_budget

MAX_TERMINAL_ROWS = 1_000
DATABASE_SUFFIXES = (".duckdb", ".ddb", ".db")
OUTPUT_SUFFIXES = (".csv", ".parquet", ".duckdb")


def run_compose(arguments: Namespace) -> None:
    _check_output_options(arguments, arguments.files)
    with connect(memory_limit=arguments.memory_limit) as database:
        tables = _load_distributions(database, arguments, arguments.files)
        model = _compose_and_print_links(tables)
        if len(tables) > 1 and (arguments.backoff or arguments.unmatched != "error"):
            from relcomp.api.composition import compose

            backoff = [_parse_variables([text], model) for text in arguments.backoff]
            model = compose(*tables, backoff=backoff, unmatched=arguments.unmatched)
            for treatment, mass in model.repairs.items():
                description = (
                    treatment
                    if isinstance(treatment, str)
                    else f"matched on {format_list(treatment)}"
                )
                print(f"{mass:.4%} of the mass was {description}", file=sys.stderr)
        _query_and_output_result(model, arguments)


def run_check(arguments: Namespace) -> None:
    with connect(memory_limit=arguments.memory_limit) as database:
        model = _compose_and_print_links(_load_distributions(database, arguments, arguments.files))
        check_composable(database, model._model)
        print(VALID_MESSAGE)


def run_fit(arguments: Namespace) -> None:
    from relcomp.api.margin_fitting import fit_margins, harmonize

    files = arguments.files if arguments.start is None else [*arguments.files, arguments.start]
    _check_output_options(arguments, files)
    with connect(memory_limit=arguments.memory_limit) as database:
        margins = _load_distributions(database, arguments, files)
        start = margins.pop() if arguments.start else None
        # A fit uses all of every margin, so there is no unused share.
        _print_links(reduce(rshift, [start, *margins] if start else margins), row_budget=None)
        if arguments.harmonize is not None:
            margins = harmonize(margins, start=start, rtol=arguments.harmonize)
            print(margins, file=sys.stderr)
        model = fit_margins(
            margins,
            start=start,
            tol=arguments.tol,
            max_sweeps=arguments.max_sweeps,
            unmatched=arguments.unmatched,
        )
        print(model.fit_report, file=sys.stderr)
        _query_and_output_result(model, arguments)


def run_learn(arguments: Namespace) -> None:
    from relcomp.api.learning import learn
    from relcomp.api.structure import RecursiveModel

    if arguments.term and (arguments.max_size is not None or arguments.target is not None):
        raise InputError("--term fixes the structure, so omit --max-size and --target.")
    _check_output_options(arguments, [arguments.file])
    names = "prior", "sample_size", "missing", "tol", "max_iterations"
    options = {name: getattr(arguments, name) for name in names}
    with connect(memory_limit=arguments.memory_limit) as database:
        (records,) = _load_distributions(database, arguments, [arguments.file])
        if arguments.term:
            terms = [_parse_variables([text], records) for text in arguments.term]
            model = RecursiveModel(terms).fit(records, **options)
        else:
            max_size = 2 if arguments.max_size is None else arguments.max_size
            model = learn(records, max_size=max_size, target=arguments.target, **options)
        print(model.expression, file=sys.stderr)
        _query_and_output_result(model, arguments)


def run_reweight(arguments: Namespace) -> None:
    from relcomp.cli.reweight_command import build_weighted_records

    if arguments.output is None:
        _print_table(build_weighted_records(arguments), sort=False)
        return
    _check_output_path(
        arguments.output, _list_record_and_control_files(arguments), OUTPUT_SUFFIXES[:2]
    )
    _write_table(build_weighted_records(arguments), arguments.output)


def run_synthesize(arguments: Namespace) -> None:
    from relcomp.cli.synthesize_command import build_synthetic_tables

    inputs = [*_list_record_and_control_files(arguments), *arguments.lookup]
    inputs += [arguments.persons] if arguments.persons else []
    outputs = [output for output in (arguments.output, arguments.persons_output) if output]
    for output in outputs:
        _check_output_path(output, inputs, OUTPUT_SUFFIXES[:2])
    # Windows and macOS ignore the case of a file's name.
    if len({str(Path(name).expanduser().resolve()).lower() for name in outputs}) < len(outputs):
        raise InputError("--output and --persons-output name one file. Give each its own.")
    with connect() as database:
        households, persons = build_synthetic_tables(database, arguments)
        if persons:
            _write_table(persons, arguments.persons_output)
        if arguments.output:
            _write_table(households, arguments.output)
        else:
            _print_table(households, sort=False)


def _list_record_and_control_files(arguments: Namespace) -> list[str]:
    members = group_values_by_file("members", arguments.members, arguments.files)
    return [arguments.records_file, *arguments.files, *chain(*members)]


def _write_table(table: Table, output: str, *, sort: bool = False) -> None:
    path = Path(output).expanduser()
    (table.to_csv if get_format_suffix(path) == ".csv" else table.to_parquet)(path, sort=sort)


def run_query(arguments: Namespace) -> None:
    _check_output_options(arguments, [arguments.file])
    with _open_model(arguments, arguments.encoding) as model:
        _query_and_output_result(model, arguments)


def run_case_command(arguments: Namespace) -> None:
    from relcomp.cli.case_commands import build_case_table

    if arguments.output is not None:
        inputs = [arguments.file, arguments.records_file]
        _check_output_path(arguments.output, inputs, OUTPUT_SUFFIXES[:2])
    with _open_model(arguments, "utf-8") as model:
        table = build_case_table(model, _parse_variables(arguments.target, model), arguments)
        # The other results are always in the records' order.
        sort = arguments.command == "log-probabilities"
        if arguments.output is None:
            _print_table(table, sort=sort)
        else:
            _write_table(table, arguments.output, sort=sort)


@contextmanager
def _open_model(arguments: Namespace, bif_encoding: str) -> Iterator[Distribution]:
    path = Path(arguments.file).expanduser()
    if get_format_suffix(path) == ".bif":
        from relcomp.api.network_import import read_bif

        with connect(memory_limit=arguments.memory_limit) as database:
            yield read_bif(path, encoding=bif_encoding, database=database)
    elif path.suffix.lower() in DATABASE_SUFFIXES:
        with connect(path, memory_limit=arguments.memory_limit, read_only=True) as database:
            name = (
                _get_only_model_name(database, path) if arguments.name is None else arguments.name
            )
            yield database.load(name)
    else:
        raise InputError(
            f"{arguments.command} reads a .duckdb file of saved models or a .bif network, not "
            f"{path.name!r}. To query a table, or to save it as a model, use relcomp compose."
        )


def _get_only_model_name(database: Database, path: Path) -> str:
    model_names = database.models()
    if not model_names:
        raise InputError(f"{path} has no saved model. relcomp compose --output saves one.")
    if len(model_names) > 1:
        raise InputError(
            f"{path} has the models {format_list(model_names)}. Choose one with --name."
        )
    return model_names[0]


def _load_distributions(
    database: Database, arguments: Namespace, files: Sequence[str]
) -> list[Distribution]:
    options = parse_reading_options(arguments, files)
    if _has_design_options(arguments):
        from relcomp.cli.design_options import parse_designs

        designs = parse_designs(arguments, files, options)
        for file, file_options, design in zip(files, options, designs, strict=True):
            file_options["design"] = design
            print(f"{file}: {design or 'exact, with no design'}", file=sys.stderr)
    return [
        database.distribution(file, **file_options)
        for file, file_options in zip(files, options, strict=True)
    ]


def _has_design_options(arguments: Namespace) -> bool:
    return any(getattr(arguments, name.replace("-", "_"), None) for name in DESIGN_OPTIONS)


def _check_design_options(arguments: Namespace, suffix: str) -> None:
    level = getattr(arguments, "level", None)
    if not _has_design_options(arguments):
        if level is not None:
            raise InputError("--level needs a design. Name its columns, as in --cluster COLUMN.")
        return
    for flag in ("population", "bounds", "explain", "sql"):
        if getattr(arguments, flag, False):
            raise InputError(f"--{flag} gives no standard errors. Leave out the design's options.")
    if suffix == ".duckdb" and level is not None:
        raise InputError("A .duckdb file holds a model, and no intervals. Leave out --level.")


def _estimate_errors_and_print_notes(table: Table, level: float | None) -> Table:
    errors = table.estimate_errors(level=0.95 if level is None else level)
    print("\n".join(errors._format_heading()), file=sys.stderr)
    return errors


def _compose_and_print_links(tables: Sequence[Distribution]) -> Distribution:
    """Compose `tables` from the left, and print their shared variables to stderr."""
    model = reduce(rshift, tables)
    _print_links(model, compute_report_budget(model._model))
    return model


def _print_links(model: Distribution, row_budget: float | None) -> None:
    print("\n".join(format_links(model._model, row_budget)), file=sys.stderr)


def _check_output_options(arguments: Namespace, files: Sequence[str]) -> None:
    """Reject output options that would otherwise fail, or be ignored, after the computation."""
    if not arguments.population and (arguments.exact or arguments.seed is not None):
        raise InputError("--exact and --seed apply to --population. Add it, or leave them out.")
    if arguments.allow_misses and not arguments.population:
        raise InputError("--allow-misses applies to --population. Add it, or leave it out.")
    output = arguments.output
    suffix = Path(output or "").suffix.lower()
    _check_design_options(arguments, suffix)
    if arguments.keep_sources and suffix != ".duckdb":
        raise InputError("--keep-sources applies to --output FILE.duckdb. Add it, or leave it out.")
    if arguments.bounds and (arguments.counts or arguments.population or suffix == ".duckdb"):
        raise InputError(
            "--bounds gives a table of probabilities, so it cannot be combined with --counts, "
            "--population or --output FILE.duckdb."
        )
    if output is None:
        return
    _check_output_path(output, files, OUTPUT_SUFFIXES)
    if suffix == ".duckdb" and (arguments.population or arguments.counts):
        raise InputError("A .duckdb file holds a model. Write counts to a .csv or .parquet file.")


def _check_output_path(output: str, files: Sequence[str], suffixes: Sequence[str]) -> None:
    """Raise unless `output` has one of `suffixes`, and differs from every input file."""
    if Path(output).suffix.lower() not in suffixes and get_format_suffix(output) != ".csv":
        raise InputError(f"--output must end in {' or '.join(suffixes)}, not {output!r}.")
    target = Path(output).expanduser()
    inputs = [path for file in files for path in expand_paths(file)]
    if target.exists() and any(map(target.samefile, inputs)):
        raise InputError(f"--output would overwrite the input {output}. Choose another name.")


def _parse_variables(texts: Sequence[str], model: Distribution) -> list[str]:
    """Split each text at commas, unless it is itself the name of a variable."""
    return [v for text in texts for v in ([text] if text in model.variables else split_names(text))]


def _query_and_output_result(model: Distribution, arguments: Namespace) -> None:
    """Apply --given, --marginal, --counts, --bounds and --population, and output the result."""
    for condition in parse_evidence(arguments.given, model._model.schema.get_output_domains()):
        model = model.given(condition)
    if arguments.marginal is not None:
        model = model.marginal(*_parse_variables(arguments.marginal, model))
    table = model.expected() if arguments.counts else model
    if arguments.bounds:
        table = _compute_bounds_and_print_notes(model)
    if arguments.population:
        from relcomp.cli.synthesize_command import build_population

        table = build_population(model, arguments, _parse_variables(arguments.exact or (), model))
    if _has_design_options(arguments) and Path(arguments.output or "").suffix.lower() != ".duckdb":
        table = _estimate_errors_and_print_notes(table, arguments.level)
    if arguments.explain:
        print(table.explain())
    if arguments.sql:
        print(f"{table.sql()};")
    if arguments.output is None:
        if not (arguments.explain or arguments.sql):
            _print_table(table)
    elif get_format_suffix(path := Path(arguments.output).expanduser()) == ".csv":
        table.to_csv(path, sort=True)
    elif path.suffix.lower() == ".parquet":
        table.to_parquet(path)
    else:
        _save_model(model, path, arguments)


def _compute_bounds_and_print_notes(model: Distribution) -> Table:
    bounds = model.compute_bounds(*model.variables)
    if not bounds.is_sharp:
        print("These bounds are valid but not sharp, so they may be too wide.", file=sys.stderr)
    for description in bounds.estimated_tables:
        print(f"The bounds take as given: {description}", file=sys.stderr)
    return bounds


def _save_model(model: Distribution, path: Path, arguments: Namespace) -> None:
    from relcomp.backends.duckdb.model_macros import build_macro_names

    name = "model" if arguments.name is None else arguments.name
    # An existing database is updated in place. A new file is written atomically.
    destination = nullcontext(path) if path.exists() else write_atomically(path)
    with destination as file, connect(file) as database:
        database.save(name, model, replace=arguments.replace, keep_sources=arguments.keep_sources)
    macros = ", ".join(build_macro_names(name))
    print(f"Saved in {path}: the view {name}, and the macros {macros}.", file=sys.stderr)


def _print_table(table: Table, *, sort: bool = True) -> None:
    """Print an aligned, truncated table to a terminal, or the complete CSV to a pipe."""
    if sys.stdout.isatty():
        rows = fetching.fetch_arrow_table(
            table._engine, table._output, sort=sort, limit=MAX_TERMINAL_ROWS + 1
        )
        print(format_table(rows[:MAX_TERMINAL_ROWS]))
        if len(rows) > MAX_TERMINAL_ROWS:
            print(f"... {table.num_rows():,} rows in all; --output or a pipe gets them all.")
        return
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory:
        path = Path(directory, "result.csv")
        table.to_csv(path, sort=sort)
        sys.stdout.flush()
        with path.open("rb") as file:
            shutil.copyfileobj(file, sys.stdout.buffer)


COMMANDS = {
    "compose": run_compose,
    "check": run_check,
    "fit": run_fit,
    "learn": run_learn,
    "reweight": run_reweight,
    "synthesize": run_synthesize,
    "query": run_query,
    "impute": run_case_command,
    "predict": run_case_command,
    "log-probabilities": run_case_command,
}
