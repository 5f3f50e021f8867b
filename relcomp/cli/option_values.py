"""Conversion of command-line option strings to the keyword arguments of the Python API."""

import csv
import re
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from relcomp.cli.argument_parser import PER_FILE_OPTIONS
from relcomp.errors import InputError, format_list
from relcomp.io.readers.file_formats import TABLE_SUFFIX_PATTERN

_FILE_PREFIX_PATTERN = re.compile(rf"([^=,]+(?:{TABLE_SUFFIX_PATTERN}|\.gz)):", re.IGNORECASE)
_LIST_OPTIONS = ("variables", "na-values", "codes", "flags")


def split_names(text: str) -> list[str]:
    """Split `text` at commas. A name that contains a comma is quoted as in CSV."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def _split_assignment(option: str, text: str) -> tuple[str, str]:
    key, separator, value = text.rpartition("=")
    if not separator:
        expected_form = (
            "one policy, or A=LABEL for each" if option == "totals" else PER_FILE_OPTIONS[option][0]
        )
        raise InputError(f"--{option} takes {expected_form}, not {text!r}.")
    return key, value


def parse_number(option: str, text: str, convert: Callable[[str], float]) -> float:
    try:
        return convert(text)
    except ValueError:
        raise InputError(f"--{option} needs a number, not {text!r}.") from None


def _parse_option_value(option: str, texts: Sequence[str]) -> Any:
    last = texts[-1]
    if option == "weight":
        return last or None
    if option == "rename":
        return dict(_split_assignment(option, text) for text in texts)
    if option == "marks":
        pairs = (_split_assignment(option, text) for text in texts)
        return {mark: parse_number(option, weight, float) for mark, weight in pairs}
    if option == "totals" and ("=" in last or len(set(texts)) > 1):
        pairs = (_split_assignment(option, text) for text in texts)
        labels: dict[str, list[str]] = {}
        for variable, label in pairs:
            labels.setdefault(variable, []).append(label)
        return labels
    if option == "across" and "=" in last:
        variable, _, columns = last.partition("=")
        column_names = split_names(columns)
        return {variable: column_names if len(column_names) > 1 else columns}
    if option == "across" and len(levels := split_names(last)) > 1:
        return levels
    if option in _LIST_OPTIONS:
        return [name for text in texts for name in split_names(text)]
    if option.endswith("-line"):
        return parse_number(option, last, int)
    return "\t" if (option, last) == ("delimiter", r"\t") else last


def group_values_by_file(
    option: str, texts: Sequence[str], files: Sequence[str]
) -> list[list[str]]:
    """Return for each file the values with its FILE: prefix, or else those without a prefix."""
    values_by_file: list[list[str]] = [[] for _ in files]
    common_values = []
    for text in texts:
        has_file_prefix = False
        for values, file in zip(values_by_file, files, strict=True):
            for prefix in {f"{file}:", f"{Path(file).name}:"}:
                if text.startswith(prefix):
                    values.append(text.removeprefix(prefix))
                    has_file_prefix = True
        if not has_file_prefix:
            if prefix_match := _FILE_PREFIX_PATTERN.match(text):
                raise InputError(
                    f"--{option} {text} is for {prefix_match[1]}, and the files are "
                    f"{format_list(files)}."
                )
            common_values.append(text)
    if option == "rename" and common_values and len(files) > 1:
        raise InputError(
            f"Say which file has the column: --rename FILE:{common_values[0]}, where FILE is "
            f"one of {format_list([Path(file).name for file in files])}."
        )
    if option in ("rename", "marks", "totals", "replicates", *_LIST_OPTIONS):
        return [values or common_values for values in values_by_file]
    if len(common_values) == len(files):
        return [
            values or [text] for values, text in zip(values_by_file, common_values, strict=True)
        ]
    if len(common_values) > 1:
        raise InputError(
            f"--{option} is given {len(common_values)} times for {len(files)} files.",
            "Give it once, once for each file, or with the file's name: "
            f"--{option} {files[-1]}:{common_values[-1]}",
        )
    return [values or common_values for values in values_by_file]


def parse_reading_options(arguments: Namespace, files: Sequence[str]) -> list[dict[str, Any]]:
    """Return the keyword arguments of `distribution` for each of `files`."""
    options: list[dict[str, Any]] = [{"weight": None} if arguments.records else {} for _ in files]
    for option in PER_FILE_OPTIONS:
        keyword = option.replace("-", "_")
        values_by_file = group_values_by_file(option, getattr(arguments, keyword), files)
        for file_options, texts in zip(options, values_by_file, strict=True):
            if texts:
                file_options[keyword] = _parse_option_value(option, texts)
    return options


def parse_control_options(arguments: Namespace, files: list[str]) -> list[dict[str, Any]]:
    """Return the keyword arguments for each of `files`: the records first, the controls last."""
    # Without a file prefix, --weight applies to the records, and --of, --sd and --members to the
    # controls.
    record_options, *other_options = parse_reading_options(arguments, files)
    for options, file in zip(other_options, files[1:], strict=True):
        has_record_weight = options.get("weight") == record_options.get("weight")
        if has_record_weight and not _has_file_prefix(arguments.weight, file):
            options.pop("weight", None)
    controls = other_options[-len(arguments.files) :]
    for option in ("of", "sd", "members"):
        values_by_file = group_values_by_file(option, getattr(arguments, option), arguments.files)
        for options, texts in zip(controls, values_by_file, strict=True):
            options |= _parse_control_option(option, texts[-1], arguments.on) if texts else {}
    return [record_options, *other_options]


def _has_file_prefix(texts: list[str], file: str) -> bool:
    return any(text.startswith((f"{file}:", f"{Path(file).name}:")) for text in texts)


def _parse_control_option(option: str, text: str, on: str | None) -> dict[str, Any]:
    if option == "members":
        return {"members": text, "on": on}
    if option == "sd":
        with suppress(ValueError):
            return {"sd": float(text)}
    return {option: text}
