"""The subcommands `impute`, `predict` and `log-probabilities`, which apply a model to records."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from relcomp.api.case_queries import CaseTable
from relcomp.api.distribution import Distribution
from relcomp.api.lazy_table import Table
from relcomp.cli.option_values import parse_reading_options, split_names


def build_case_table(model: Distribution, variables: Sequence[str], arguments: Namespace) -> Table:
    """Return the result of `arguments.command`, and print its summary to stderr."""
    file = arguments.records_file
    options: dict[str, Any] = parse_reading_options(arguments, [file])[0]
    if arguments.command == "impute":
        imputed = model.impute(
            file,
            variables,
            arguments.seed,
            unmatched=arguments.unmatched,
            missing=arguments.missing,
            **options,
        )
        lines = imputed._format_heading()
        if arguments.unmatched == "keep" and imputed.unmatched:
            lines.append(f"  Records without a draw: {len(imputed.unmatched):,}")
        print("\n".join(lines), file=sys.stderr)
        return imputed
    ignore = _split_all_names(arguments.ignore)
    table: CaseTable
    if arguments.command == "predict":
        keep = _split_all_names(arguments.keep)
        table = model.predict(file, variables, ignore=ignore, keep=keep, **options)
    else:
        table = model.log_probabilities(file, ignore=ignore, unseen=arguments.unseen, **options)
    for line in table._summary_lines:
        print(line.strip(), file=sys.stderr)
    return table


def _split_all_names(texts: Sequence[str]) -> list[str]:
    return [name for text in texts for name in split_names(text)]
