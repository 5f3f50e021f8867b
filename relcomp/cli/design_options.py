"""The options that describe a survey design, and the rule for which files they apply to."""

from argparse import Namespace
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from relcomp.api.survey_design import SurveyDesign
from relcomp.cli.argument_parser import DESIGN_OPTIONS
from relcomp.cli.option_values import group_values_by_file, parse_number, split_names
from relcomp.errors import InputError, format_list
from relcomp.io.readers.read_options import FILE_OPTIONS, ReadOptions

_KEYWORDS = {"variance-method": "method", "replicate-scale": "scale", "design-seed": "seed"}
_NUMBER_TYPES = {"replicate-count": int, "design-seed": int, "replicate-scale": float}
_COLUMN_KEYWORDS = ("strata", "cluster", "population_size")


def parse_designs(
    arguments: Namespace, files: Sequence[str], reading_options: Sequence[Mapping[str, Any]]
) -> list[SurveyDesign | None]:
    """Return each file's design, or None for a file that is exact.

    A file has a design if an option has its FILE: prefix, and the options without a prefix apply to
    those files. If no option has a prefix, the design is that of the only file with its columns.
    """
    texts_by_option = {name: getattr(arguments, name.replace("-", "_")) for name in DESIGN_OPTIONS}
    texts = [text for option_texts in texts_by_option.values() for text in option_texts]
    if not texts:
        return [None] * len(files)
    keywords: list[dict[str, Any]] = [{} for _ in files]
    for option, option_texts in texts_by_option.items():
        values_by_file = group_values_by_file(option, option_texts, files)
        for file_keywords, values in zip(keywords, values_by_file, strict=True):
            if values:
                keyword = _KEYWORDS.get(option, option.replace("-", "_"))
                file_keywords[keyword] = _parse_value(option, values)
    prefixes = [(f"{file}:", f"{Path(file).name}:") for file in files]
    is_survey = [any(text.startswith(prefix) for text in texts) for prefix in prefixes]
    if not any(is_survey):
        is_survey[_find_survey_file(files, keywords, reading_options)] = True
    return [
        SurveyDesign(**file_keywords) if has_design else None
        for file_keywords, has_design in zip(keywords, is_survey, strict=True)
    ]


def _parse_value(option: str, texts: Sequence[str]) -> Any:
    if option == "replicates":
        return [name for text in texts for name in split_names(text)]
    if option in _NUMBER_TYPES:
        return parse_number(option, texts[-1], _NUMBER_TYPES[option])
    return texts[-1]


def _find_survey_file(
    files: Sequence[str],
    keywords: Sequence[Mapping[str, Any]],
    reading_options: Sequence[Mapping[str, Any]],
) -> int:
    """Return the index of the only file that has all the design's columns."""
    if len(files) == 1:
        return 0
    columns = [keywords[0][key] for key in _COLUMN_KEYWORDS if key in keywords[0]]
    columns += keywords[0].get("replicates", ())
    indices = [
        index
        for index, (file, options) in enumerate(zip(files, reading_options, strict=True))
        if not columns or set(columns) <= set(_read_column_names(file, options))
    ]
    if len(indices) == 1:
        return indices[0]
    if not indices:
        raise InputError(f"No file has all the design's columns, {format_list(columns)}.")
    name = Path(files[indices[-1]]).name
    example = f"--variance-method {name}:{keywords[0].get('method', 'jackknife')}"
    raise InputError(
        f"The design could be that of any of {format_list([files[index] for index in indices])}.",
        f"Name each survey's file in one of the design's options, as in {example}.",
    )


def _read_column_names(file: str, options: Mapping[str, Any]) -> Sequence[str]:
    from relcomp.io.readers.file_sources import expand_paths, open_concatenated_table
    from relcomp.io.readers.source_reader import resolve_row_role
    from relcomp.io.streaming.batch_sources import open_text_head
    from relcomp.io.streaming.spool import Spool

    read_options = cast(
        ReadOptions, {key: options[key] for key in (*FILE_OPTIONS, "across") if key in options}
    )
    weight, role = resolve_row_role(options.get("weight", "p"), read_options)
    with Spool() as spool:
        head = open_text_head(spool, expand_paths(file)[0], weight, read_options, role)
        return (head or open_concatenated_table(file, weight, read_options, role)).names
