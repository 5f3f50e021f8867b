"""The `reweight` subcommand: records with new weights that meet controls."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from copy import replace
from typing import Any

import pyarrow as pa

from relcomp.api.control_loading import control
from relcomp.api.database import get_default_database
from relcomp.api.lazy_table import Table
from relcomp.api.survey_design import SurveyDesign
from relcomp.api.weighting import NUMBER_FORMAT_OPTIONS, reweight
from relcomp.api.weighting_result import Weighting
from relcomp.cli.argument_parser import DESIGN_OPTIONS
from relcomp.cli.design_options import parse_designs
from relcomp.cli.option_values import (
    parse_control_options,
    parse_number,
    split_names,
)
from relcomp.cli.table_formatting import format_table
from relcomp.engine.table_loading import defer_upload
from relcomp.errors import InputError
from relcomp.io.readers import RecordTable
from relcomp.io.readers.read_options import FILE_OPTIONS
from relcomp.labels.canonical import fold_name
from relcomp.model.evidence_conditions import other_than
from relcomp.model.renaming import allocate_name
from relcomp.sampling.ancestral_sampling import RECORD_COLUMN
from relcomp.sampling.record_snapshot import RecordSnapshot
from relcomp.sql.output import Output, OutputField
from relcomp.uncertainty.design_spec import list_design_columns

NEW_WEIGHT_SUFFIX = "_new"
MAX_DEFAULT_ESTIMATES, MAX_SHARE_LABELS = 20, 12


def build_weighted_records(arguments: Namespace) -> Table:
    """Return the records, in order and with their original text, plus columns of new weights."""
    files = [arguments.records_file, *arguments.files]
    record_options, *control_options_by_file = parse_control_options(arguments, files)
    records = RecordSnapshot(
        files[0], **{key: record_options[key] for key in FILE_OPTIONS if key in record_options}
    )
    if "rename" in record_options:
        raise InputError(
            "The records keep their column names. Rename a control's, as in --rename FILE:OLD=NEW."
        )
    design = _parse_design(arguments, record_options)
    replicates = [name for text in arguments.replicates for name in split_names(text)]
    replicates = list(design.replicates) if design else replicates
    new_names = [f"{name}{NEW_WEIGHT_SUFFIX}" for name in ("weight", *replicates)]
    for name in records.frame.columns:
        if fold_name(name) in map(fold_name, new_names):
            raise InputError(f"{files[0]} already has a column {name!r}. Rename or remove it.")
    if arguments.on and not arguments.members:
        raise InputError("--on applies to --members. Add it, or leave --on out.")
    controls = [
        control(file, **options)
        for file, options in zip(arguments.files, control_options_by_file, strict=True)
    ]
    frame, by = records.frame, split_names(arguments.by or "")
    if design and not by:
        # A statistic with groups evaluates its replicates together, so all records form one group.
        by = [allocate_name("records", set(map(fold_name, frame.columns)))]
        group = pa.chunked_array([pa.repeat("all", frame.row_count)])
        frame = replace(frame, columns={**frame.columns, by[0]: group})
    weighting = reweight(
        frame,
        controls,
        weight=record_options.get("weight"),
        method=arguments.method,
        bounds=_parse_bounds("bounds", arguments.bounds),
        weight_bounds=_parse_bounds("weight-bounds", arguments.weight_bounds),
        missing=arguments.missing,
        replicates=() if design else replicates,
        design=design,
        max_sweeps=arguments.max_sweeps,
        **{
            key: record_options[key]
            for key in NUMBER_FORMAT_OPTIONS
            if key in record_options and (record_options.get("weight") or replicates)
        },
    )
    print(weighting, file=sys.stderr)
    if design:
        calibrated = [variable for entry in controls for variable in entry.required_variables]
        excluded = [*list_design_columns(design), record_options.get("weight") or "", *calibrated]
        _print_estimates(arguments, weighting, frame, by, excluded)
    database = get_default_database()
    records_step, fields = records.to_database(database._engine)
    rows: pa.Table = records_step.load_rows()
    for index, column in enumerate([weighting.weights, *map(weighting.replicates.get, replicates)]):
        rows = rows.append_column(f"new{index}", pa.array(column))
        fields.append(OutputField(new_names[index], f"new{index}"))
    return Table(
        database,
        lambda: Output(defer_upload(records_step, rows), tuple(fields), order_column=RECORD_COLUMN),
    )


def _parse_design(arguments: Namespace, options: dict[str, Any]) -> SurveyDesign | None:
    """Return the records' design. --replicates alone only names further columns of weights."""
    given = {name for name in DESIGN_OPTIONS if getattr(arguments, name.replace("-", "_"))}
    if given - {"replicates"}:
        return parse_designs(arguments, [arguments.records_file], [options])[0]
    if arguments.estimate or arguments.mean or arguments.by or arguments.level is not None:
        raise InputError(
            "--estimate, --mean, --by and --level need the survey's design.",
            "Add --cluster or --strata, or --variance-method with --replicates. For a simple "
            "random sample, add --variance-method jackknife.",
        )
    return None


def _print_estimates(
    arguments: Namespace,
    weighting: Weighting,
    frame: RecordTable,
    by: Sequence[str],
    excluded: Sequence[str],
) -> None:
    """Print the means of --mean, and the shares or the mean of each column of --estimate.

    Without either, it tries all but the `excluded` columns and text that has many values.
    """
    requested, means = (
        [name for text in texts for name in split_names(text)]
        for texts in (arguments.estimate, arguments.mean)
    )
    excluded_names = set(map(fold_name, [*excluded, *by]))
    defaults = [name for name in frame.columns if fold_name(name) not in excluded_names]
    level = {} if arguments.level is None else {"level": arguments.level}

    def print_errors(title: str, table: Table) -> None:
        errors = table.estimate_errors(**level)
        rows = errors.to_arrow(sort=True).drop_columns([] if arguments.by else by)
        heading = f"{title}, with {100 * errors.level:g}% confidence intervals"
        print(f"\n{heading}\n{format_table(rows)}", file=sys.stderr)

    for name in requested if requested or means else defaults[:MAX_DEFAULT_ESTIMATES]:
        survey, mean = weighting.to_distribution([*by, name]), None
        domain = survey._model.schema.get_output_domains()[name]
        has_many_labels = domain.non_missing_count > MAX_SHARE_LABELS
        if has_many_labels:
            with suppress(InputError):  # The labels are not numbers.
                mean = survey.mean(name, by=by)
        if mean is not None:
            print_errors(f"Mean of {name}", mean)
        elif requested or not has_many_labels:
            title = f"Shares of {name}"
            # As in a mean, records without an answer are not in the denominator.
            if domain.has_missing and survey.probability({name: other_than(None)}):
                survey, title = survey.given({name: other_than(None)}), f"{title} among the answers"
            print_errors(title, survey.conditional(name, given=by))
    for name in means:
        print_errors(f"Mean of {name}", weighting.to_distribution([*by, name]).mean(name, by=by))


def _parse_bounds(flag: str, text: str | None) -> Any:
    if text is None:
        return None
    if len(bounds := text.split(",")) != 2:
        raise InputError(f"--{flag} takes LOW,HIGH, such as 0.5,2, not {text!r}.")
    return tuple(parse_number(flag, bound, float) if bound.strip() else None for bound in bounds)
