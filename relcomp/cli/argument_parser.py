"""The `argparse` parser of the `relcomp` command, with its help text."""

import argparse
from typing import Any

# The options that can differ between files, as {name: (metavar, help)}.
PER_FILE_OPTIONS = {
    "weight": ("COLUMN", "the column of probabilities, counts or survey weights (default: p)"),
    "variables": ("A,B", "the columns to keep, by their new names (default: all others)"),
    "rename": ("OLD=NEW", "give a column another name; repeat it for more"),
    "row-id": ("NAME", "a further variable that numbers the rows"),
    "encoding": ("NAME", "the text encoding (default: utf-8)"),
    "delimiter": ("CHAR", "the character between cells"),
    "decimal": ("CHAR", "the decimal mark of the weights: . or ,"),
    "sheet": ("NAME", "the sheet of a workbook, or its position from 1"),
    "header-line": ("N", "the line of the column names"),
    "first-line": ("N", "the first line of data"),
    "last-line": ("N", "the last line of data"),
    "blanks": ("HOW", "'repeat' the label above an empty one, 'skip' empty rows, or 'missing'"),
    "na-values": ("A,B", "labels that stand for a missing value, such as NA"),
    "codes": ("A,B", "the SPSS, Stata or SAS columns to read without their value labels"),
    "totals": ("HOW", "'drop' or 'keep' the totals, or A=LABEL for each one to drop"),
    "overlap": ("HOW", "'keep' the labels that remain without the totals, even if they overlap"),
    "marks": ("MARK=N", "the weight that a mark stands for, such as S=0"),
    "flags": ("A,B", "flags to ignore after a weight, such as p in '2500 p'"),
    "negative-weights": ("HOW", "'drop' the rows whose weight is negative (default: error)"),
    "across": ("NAME[=A,B]", "the variable across the columns, or across these; A,B for two rows"),
}

# The options that describe a survey's design, as {name: (metavar, help)}.
DESIGN_OPTIONS = {
    "strata": ("COLUMN", "the column of strata"),
    "cluster": ("COLUMN", "the column of first-stage clusters"),
    "population-size": ("COLUMN", "the column with each stratum's number of clusters"),
    "single-cluster": ("HOW", "'average' or 'certainty', for a stratum with one cluster"),
    "replicates": ("A,B", "columns of replicate weights; repeat it for more"),
    "variance-method": ("HOW", "'jackknife' (default) or 'bootstrap'; also 'sdr' or 'brr'"),
    "replicate-scale": ("X", "the coefficient of the --replicates' squared deviations"),
    "replicate-count": ("N", "the number of replicates to make"),
    "design-seed": ("N", "the seed of the bootstrap or of the random groups"),
}

# The options that apply to a file of records without weights.
_RECORD_OPTIONS = (
    "encoding",
    "delimiter",
    "sheet",
    "header-line",
    "first-line",
    "last-line",
    "blanks",
    "na-values",
    "codes",
)

_READING_HELP = """\
Each option applies to every file, or to one if its value starts with the file's name and a
colon: --weight survey.csv:w --rename survey.csv:gender=sex
An empty weight counts each row of that file once: --weight people.csv:"""

_DESIGN_HELP = """\
These options add the columns se, ci_lower and ci_upper. They apply to the one file that has
their columns, or to each file that one of them names: --cluster survey.csv:psu
The other files count as exact."""


class _VersionAction(argparse.Action):
    """Like `action="version"`, but reads the package's metadata only if the option is given."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print(f"relcomp {version('relcomp')}")
        parser.exit()


def _add_command(commands: Any, name: str, summary: str, examples: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = commands.add_parser(
        name,
        help=summary,
        description=f"{summary[0].upper()}{summary[1:]}.",
        epilog=f"examples:\n{examples}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    return parser


def _add_memory_limit_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--memory-limit", metavar="SIZE", help="such as 2GB; the rest spills")


def _add_file_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s FILE... [options]"
    parser.add_argument(
        "files", nargs="+", metavar="FILE", help="CSV, Parquet, a workbook, .sav, .dta or .sas7bdat"
    )
    _add_memory_limit_option(parser)
    _add_reading_options(parser)


def _add_reading_options(parser: argparse.ArgumentParser, note: str = "") -> None:
    group = parser.add_argument_group("reading the files", note + _READING_HELP)
    group.add_argument(
        "--records", action="store_true", help="count each row once in files with no --weight"
    )
    for name, (metavar, help_text) in PER_FILE_OPTIONS.items():
        group.add_argument(
            f"--{name}", action="append", default=[], metavar=metavar, help=help_text
        )


def _add_design_options(parser: argparse.ArgumentParser, note: str = _DESIGN_HELP) -> None:
    group = parser.add_argument_group("standard errors", note)
    for name, (metavar, help_text) in DESIGN_OPTIONS.items():
        group.add_argument(
            f"--{name}", action="append", default=[], metavar=metavar, help=help_text
        )
    group.add_argument(
        "--level", type=float, metavar="X", help="of the confidence intervals (default: 0.95)"
    )


def _add_bounds_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bounds", action="store_true", help="add the range that the tables allow for each p"
    )


def _add_query_options(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(bounds=False)
    parser.add_argument(
        "--marginal", action="append", metavar="A,B", help="keep only these variables"
    )
    parser.add_argument(
        "--given",
        action="append",
        default=[],
        metavar="A=x",
        help="condition on A=x, 'A!=x', 'A>=3' or 'A<=3'; repeat it for more conditions, "
        "or with = to allow more labels",
    )
    parser.add_argument("--output", metavar="FILE", help="write a .csv, .parquet or .duckdb file")
    parser.add_argument(
        "--name",
        help="the model's name in a .duckdb file (default: the only one, or 'model' if new)",
    )
    parser.add_argument("--replace", action="store_true", help="replace a saved model of that name")
    parser.add_argument(
        "--keep-sources",
        action="store_true",
        help="save the whole tables, with all that --given and --marginal leave out",
    )
    parser.add_argument("--counts", action="store_true", help="give expected counts in place of p")
    parser.add_argument(
        "--population", action="store_true", help="give whole counts that add up to the total"
    )
    parser.add_argument(
        "--exact", action="append", metavar="A,B", help="keep the population's totals on these"
    )
    _add_rounding_options(parser)
    parser.add_argument("--explain", action="store_true", help="print the plan, not the rows")
    parser.add_argument("--sql", action="store_true", help="print the SQL, not the rows")


def _add_reweight_command(commands: Any) -> None:
    parser = _add_command(
        commands,
        "reweight",
        "write records with new weights that meet the controls",
        "  relcomp reweight people.csv ages.csv regions.csv --weight w --bounds 0.5,2\n"
        "  relcomp reweight homes.csv sizes.csv ages.csv --members ages.csv:people.csv --on home\n"
        "  relcomp reweight homes.csv sizes.csv pay.csv --of pay.csv:pay --sd pay.csv:5000",
    )
    parser.add_argument("records_file", metavar="RECORDS", help="one row for each record")
    parser.add_argument("--method", choices=["raking", "linear", "logit"], default="raking")
    parser.add_argument("--bounds", metavar="LOW,HIGH", help="on each new weight over its old one")
    parser.add_argument("--weight-bounds", metavar="LOW,HIGH", help="on each new weight itself")
    parser.add_argument(
        "--missing",
        choices=["prorate", "free"],
        help="for records that lack a control's label: keep their share, or leave them free",
    )
    parser.add_argument(
        "--estimate",
        action="append",
        default=[],
        metavar="A,B",
        help="with a design, the columns to print estimates and errors of (default: the first 20)",
    )
    parser.add_argument(
        "--mean",
        action="append",
        default=[],
        metavar="A,B",
        help="with a design, the columns to print the means of, even if they have few values",
    )
    parser.add_argument(
        "--by", metavar="A,B", help="print those estimates for each of these groups"
    )
    _add_design_options(
        parser,
        "The records' design. Its replicates are calibrated too, and estimates are printed with\n"
        "their errors. Without --variance-method, --replicates are only calibrated.",
    )
    _add_control_arguments(parser)


def _add_synthesize_command(commands: Any) -> None:
    parser = _add_command(
        commands,
        "synthesize",
        "write whole households, and their persons, that meet the controls",
        "  relcomp synthesize homes.csv sizes.csv cars.csv --weight w --output households.csv\n"
        "  relcomp synthesize homes.csv zones.csv --variables zones.csv:zone --sd 1 \\\n"
        "    --weight zones.csv:TOTAL --across zones.csv:size=SIZE1:1,SIZE2:2,SIZE3:3",
    )
    parser.add_argument("records_file", metavar="RECORDS", help="one row for each household")
    parser.add_argument(
        "--lookup",
        action="append",
        default=[],
        metavar="FILE",
        help="links areas, such as each zone to its tract; repeat it for more",
    )
    parser.add_argument("--persons", metavar="FILE", help="the members of the records")
    parser.add_argument("--persons-output", metavar="FILE", help="write each household's persons")
    parser.add_argument(
        "--number", default="record", metavar="NAME", help="the column that numbers the households"
    )
    _add_unmatched_option(parser, "for households and areas that count towards no target")
    parser.add_argument(
        "--missing", choices=["free"], help="leave free the rows that lack a control's label"
    )
    _add_rounding_options(parser)
    _add_control_arguments(parser)


def _add_case_command(
    commands: Any, name: str, summary: str, examples: str
) -> argparse.ArgumentParser:
    parser = _add_command(commands, name, summary, examples)
    parser.usage = "%(prog)s MODEL RECORDS [options]"
    parser.add_argument("file", metavar="MODEL", help="a .duckdb file, or a .bif network")
    parser.add_argument("records_file", metavar="RECORDS", help="one row for each record")
    parser.add_argument("--name", help="the model's name in a .duckdb file (default: the only one)")
    parser.add_argument("--output", metavar="FILE", help="write a .csv or .parquet file")
    _add_memory_limit_option(parser)
    group = parser.add_argument_group("reading the records")
    for option in _RECORD_OPTIONS:
        metavar, help_text = PER_FILE_OPTIONS[option]
        group.add_argument(
            f"--{option}", action="append", default=[], metavar=metavar, help=help_text
        )
    parser.set_defaults(
        records=False, target=[], **{option.replace("-", "_"): [] for option in PER_FILE_OPTIONS}
    )
    return parser


def _add_case_commands(commands: Any) -> None:
    impute = _add_case_command(
        commands,
        "impute",
        "write records with random draws in their gaps, or of variables that they lack",
        "  relcomp impute models.duckdb people.csv --target age,job --seed 1 --output full.csv\n"
        "  relcomp impute models.duckdb people.csv --target job --missing unobserved",
    )
    predict = _add_case_command(
        commands,
        "predict",
        "write each record's most probable labels",
        "  relcomp predict models.duckdb people.csv --target job,region --keep id",
    )
    log_probabilities = _add_case_command(
        commands,
        "log-probabilities",
        "write the natural logarithm of each record's probability",
        "  relcomp log-probabilities models.duckdb people.csv --ignore id",
    )
    for parser, verb in ((impute, "draw"), (predict, "predict")):
        parser.add_argument(
            "--target",
            action="append",
            required=True,
            metavar="A,B",
            help=f"the variables to {verb} jointly",
        )
    impute.add_argument("--seed", type=int, metavar="N", help="the random seed")
    impute.add_argument(
        "--missing",
        choices=["label", "unobserved"],
        help="whether a missing value is a category, or an answer that was not observed",
    )
    impute.add_argument(
        "--unmatched",
        choices=["error", "keep"],
        default="error",
        help="for records of probability 0; keep leaves their gaps",
    )
    for parser in (predict, log_probabilities):
        parser.add_argument(
            "--ignore", action="append", default=[], metavar="A,B", help="not evidence"
        )
    predict.add_argument(
        "--keep", action="append", default=[], metavar="A,B", help="columns to copy to the result"
    )
    log_probabilities.add_argument(
        "--unseen",
        choices=["impossible", "unobserved"],
        default="impossible",
        help="for a label that a smoothed model lacks (default: impossible)",
    )


def _add_learn_command(commands: Any) -> None:
    parser = _add_command(
        commands,
        "learn",
        "learn a model of small tables from records, and print or save it",
        "  relcomp learn people.csv --records --max-size 3 --prior 1 --output people.duckdb\n"
        "  relcomp learn people.csv --weight w --term age,sex --term age,job --marginal job",
    )
    parser.usage = "%(prog)s FILE [options]"
    parser.add_argument(
        "file", metavar="FILE", help="CSV, Parquet, a workbook, .sav, .dta or .sas7bdat"
    )
    parser.add_argument(
        "--max-size", type=int, metavar="N", help="the most variables in a term (default: 2)"
    )
    parser.add_argument("--target", metavar="A", help="learn a classifier for this variable")
    parser.add_argument(
        "--term", action="append", metavar="A,B", help="fit this term; repeat it for each, in order"
    )
    parser.add_argument(
        "--prior", type=float, default=0, metavar="N", help="a count to add to every cell"
    )
    parser.add_argument(
        "--sample-size", type=float, metavar="N", help="the number of records behind the weights"
    )
    parser.add_argument(
        "--missing",
        choices=["unobserved", "label"],
        default="unobserved",
        help="whether a missing value is an unobserved answer (the default) or a category",
    )
    parser.add_argument(
        "--tol", type=float, default=1e-6, help="the change in p at which EM stops (default: 1e-6)"
    )
    parser.add_argument(
        "--max-iterations", type=int, default=1000, metavar="N", help="of EM (default: 1000)"
    )
    _add_query_options(parser)
    _add_memory_limit_option(parser)
    _add_reading_options(parser)


def _add_unmatched_option(parser: argparse.ArgumentParser, help_text: str) -> None:
    parser.add_argument("--unmatched", choices=["error", "drop"], default="error", help=help_text)


def _add_rounding_options(parser: argparse._ActionsContainer) -> None:
    parser.add_argument("--seed", type=int, metavar="N", help="the population's random seed")
    parser.add_argument(
        "--allow-misses",
        action="store_true",
        help="give the best population even if it misses a hard target",
    )


def _add_control_arguments(parser: argparse.ArgumentParser) -> None:
    for name, (metavar, help_text) in {
        "sd": ("N", "the standard error of a control's targets, or a column of them"),
        "of": ("COLUMN", "a control's targets are sums of this"),
        "members": ("FILE", "a control's targets count the rows of this file"),
    }.items():
        parser.add_argument(
            f"--{name}", action="append", default=[], metavar=metavar, help=help_text
        )
    parser.add_argument("--on", metavar="COLUMN", help="says which record a member belongs to")
    parser.add_argument("--max-sweeps", type=int, default=1000, metavar="N", help="(default: 1000)")
    parser.add_argument("--output", metavar="FILE", help="write a .csv or .parquet file")
    _add_reading_options(
        parser, "--weight COLUMN is the records'; targets are in the column count.\n"
    )
    parser.add_argument("files", nargs="+", metavar="CONTROL", help="a table of targets")
    parser.usage = "%(prog)s RECORDS CONTROL... [options]"


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="relcomp",
        description="Compose tables over a few variables each into one joint distribution.",
        epilog="Exit status: 0; 1 for an invalid or unconverged model; 2 for bad input.",
    )
    parser.add_argument(
        "--version", action=_VersionAction, nargs=0, help="show program's version number and exit"
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    compose = _add_command(
        commands,
        "compose",
        "compose the files from left to right, and print the result",
        "  relcomp compose census.csv survey.csv --weight people --marginal region,job\n"
        "  relcomp compose census.csv survey.csv --weight people --given region=North\n"
        "  relcomp compose census.csv sample.csv --weight w --cluster psu --marginal job\n"
        "  relcomp compose a.parquet b.parquet --output joint.parquet\n"
        "  relcomp compose a.parquet b.parquet --output models.duckdb --name jobs",
    )
    compose.add_argument(
        "--backoff",
        action="append",
        default=[],
        metavar="A,B",
        help="match the rows that have no match on just these variables; repeat it for fewer",
    )
    compose.add_argument(
        "--unmatched",
        choices=["error", "drop", "keep"],
        default="error",
        help="for rows that still have none; keep gives them missing labels",
    )
    _add_query_options(compose)
    _add_bounds_option(compose)
    _add_file_arguments(compose)
    _add_design_options(compose)

    check = _add_command(
        commands,
        "check",
        "test whether the files can be composed from left to right",
        "  relcomp check census.csv survey.csv --weight people",
    )
    _add_file_arguments(check)

    fit = _add_command(
        commands,
        "fit",
        "find the distribution that has the files as its margins, and print it",
        "  relcomp fit ages.csv sexes.csv --weight n --start national.csv --counts\n"
        "  relcomp fit ages.csv sexes.csv --weight n --start people.csv --weight people.csv:\n"
        "  relcomp fit ages.csv sexes.csv --weight n --harmonize 0.02 --population --exact town",
    )
    fit.add_argument("--start", metavar="FILE", help="the table or the records to reweight")
    fit.add_argument(
        "--tol", type=float, default=1e-9, help="the error allowed in p (default: 1e-9)"
    )
    fit.add_argument("--max-sweeps", type=int, default=1000, metavar="N", help="(default: 1000)")
    fit.add_argument(
        "--harmonize",
        type=float,
        metavar="SHARE",
        help="first make the margins agree, moving no count by more than this share",
    )
    _add_unmatched_option(fit, "for rows of --start with a label that a margin does not know")
    _add_query_options(fit)
    _add_bounds_option(fit)
    _add_file_arguments(fit)
    _add_design_options(fit)

    _add_reweight_command(commands)
    _add_synthesize_command(commands)
    _add_learn_command(commands)

    query = _add_command(
        commands,
        "query",
        "query a saved model or a Bayesian network, and print the result",
        "  relcomp query models.duckdb --name jobs --marginal job --given 'region!=North'\n"
        "  relcomp query asia.bif --marginal lung --given smoke=yes",
    )
    query.usage = "%(prog)s FILE [options]"
    query.add_argument(
        "file", metavar="FILE", help="a .duckdb file, or a .bif file that may be compressed"
    )
    query.add_argument(
        "--encoding", default="utf-8", metavar="NAME", help="of a BIF file (default: utf-8)"
    )
    _add_query_options(query)
    _add_bounds_option(query)
    _add_memory_limit_option(query)

    _add_case_commands(commands)

    _add_command(
        commands,
        "macros",
        "print the macros for DuckDB's own clients",
        "  relcomp macros > relcomp.sql\n  relcomp macros | duckdb mine.duckdb",
    )
    return parser
