"""Parses the Bayesian Interchange Format (BIF), as JavaBayes, bnlearn, pgmpy and aGrUM write it.

    variable wet { type discrete [2] { yes, no }; property anything ; }
    probability ( wet | rain ) { (yes) 0.9, 0.1; default 0.2, 0.8; }

Names may be quoted, and commas and the bar are optional. A row is identified by its parents'
labels. A `table` lists all the cells instead, with the child's state varying slowest.
"""

import math
import os
import re
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.hints import Option
from relcomp.io.readers.compression import READ_ERRORS, get_compression_suffix, open_file
from relcomp.networks.bif_scanner import BifScanner, split_items
from relcomp.networks.dense_network import (
    CyclicNetworkError,
    Family,
    Network,
    Probabilities,
    check_network_size,
    find_invalid_row,
    format_parent_configuration,
    sort_parents_first,
)
from relcomp.networks.external_formats import find_conversion_code
from relcomp.networks.pgmpy_bif import parse_pgmpy_bif

_TYPE_PATTERN = re.compile(r"discrete\s*(?:\[\s*([0-9]{1,9})\s*\])?", re.IGNORECASE)


class _VariableDeclaration(NamedTuple):
    offset: int
    state_indices: dict[str, int]


class _ProbabilityEntry(NamedTuple):
    """A list of probabilities. `keyword` is "table", "default", or "(" for a row of `labels`."""

    offset: int
    keyword: str
    labels: str
    numbers: list[str]


class _ProbabilityBlock(NamedTuple):
    offset: int
    parents: list[str]
    entries: list[_ProbabilityEntry]


def read_bif_file(path: str | os.PathLike[str], encoding: str) -> Network:
    """Return the network in `path`, which is decompressed if its suffix names a codec."""
    file_name = os.fspath(path)
    try:
        with open_file(Path(file_name).expanduser(), "rt", encoding=encoding) as file:
            text = file.read().removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{file_name} is not {encoding} text.",
            t"Pass its encoding, such as {Option('encoding', repr('latin-1'))}.",
            "If it is compressed, end its name in .gz, .bz2, .xz or .zst.",
        ) from error
    except (*READ_ERRORS, LookupError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read {file_name}: {reason}.") from error
    try:
        return parse_bif(text, file_name)
    except InputError as error:
        # If this fails too, the first error is the one that names a line.
        with suppress(ValueError, InputError):
            return parse_pgmpy_bif(text)
        if conversion := find_conversion_code(file_name):
            subject = "the decompressed file" if get_compression_suffix(file_name) else "it"
            raise InputError(
                f"{file_name} is not a BIF file.", f"Read {subject} with {conversion.read_code}."
            ) from error
        raise


def parse_bif(text: str, file_name: str) -> Network:
    """Return the network in `text`, with its variables in declaration order."""
    scanner = BifScanner(text, file_name)
    variables: dict[str, _VariableDeclaration] = {}
    blocks: dict[str, _ProbabilityBlock] = {}
    while keyword := scanner.read_keyword():
        if keyword == "network":
            scanner.read_until("{")
            _expect_keyword(scanner, "}")
        elif keyword == "variable":
            _parse_variable(scanner, variables)
        elif keyword == "probability":
            _parse_probability_block(scanner, blocks)
        elif keyword != ";":
            raise scanner.build_syntax_error("'network', 'variable' or 'probability'")
    _check_declarations(scanner, variables, blocks)
    check_network_size(
        {c: [len(variables[v].state_indices) for v in (*b.parents, c)] for c, b in blocks.items()}
    )
    network = {
        child: _build_family(scanner, child, blocks[child], variables) for child in variables
    }
    try:
        sort_parents_first(network)
    except CyclicNetworkError as error:
        offset = blocks[error.variable].offset
        raise scanner.build_error(error.reason, *error.hints, offset=offset) from None
    return network


def _expect_keyword(scanner: BifScanner, *allowed: str) -> str:
    """Return the next keyword of a block, skipping properties. It must be one of `allowed`."""
    while (keyword := scanner.read_keyword()) not in allowed:
        if keyword == "property":
            scanner.skip_property()
        elif keyword != ";":
            raise scanner.build_syntax_error(" or ".join(map(repr, allowed)))
    return keyword


def _parse_variable(scanner: BifScanner, variables: dict[str, _VariableDeclaration]) -> None:
    offset = scanner.token_offset
    names = split_items(scanner.read_until("{"), 1)
    if len(names) != 1 or not names[0].strip():
        raise scanner.build_error("Expected one name after 'variable'.")
    if (name := names[0]) in variables:
        raise scanner.build_error(
            f"The variable {name!r} is declared twice.", "Remove one declaration."
        )
    _expect_keyword(scanner, "type")
    type_match = _TYPE_PATTERN.fullmatch(" ".join(split_items(scanner.read_until("{;"))))
    if type_match is None or scanner.last_delimiter != "{":
        raise scanner.build_error(
            f"The type of {name!r} must read like 'discrete [2] {{ yes, no }}'."
        )
    state_count = int(type_match[1]) if type_match[1] else None
    states = split_items(scanner.read_until("}"), state_count)
    if not states or state_count not in (None, len(states)):
        declared = state_count or "at least one"
        raise scanner.build_error(
            f"{name!r} should have {declared} states, but lists {format_list(states)}."
        )
    state_indices = {state: index for index, state in enumerate(states)}
    variables[name] = _VariableDeclaration(offset, state_indices)
    if len(state_indices) < len(states):
        duplicate = next(s for index, s in enumerate(states) if state_indices[s] != index)
        raise scanner.build_error(f"{name!r} lists the state {duplicate!r} twice.", "Rename one.")
    _expect_keyword(scanner, "}")


def _parse_probability_block(scanner: BifScanner, blocks: dict[str, _ProbabilityBlock]) -> None:
    offset = scanner.token_offset
    _expect_keyword(scanner, "(")
    names = split_items(scanner.read_until("|)"))
    if not names or (scanner.last_delimiter == "|" and len(names) > 1):
        raise scanner.build_error(
            "A probability block is for one variable, as in '( wet | rain )'."
        )
    if scanner.last_delimiter == "|":
        names += split_items(scanner.read_until(")"))
    child, *parents = names
    if len(set(names)) < len(names):
        raise scanner.build_error(f"The probability block of {child!r} names a variable twice.")
    if child in blocks:
        raise scanner.build_error(f"{child!r} has a second probability block.", "Remove one.")
    _expect_keyword(scanner, "{")
    entries = []
    while (keyword := _expect_keyword(scanner, "(", "table", "default", "}")) != "}":
        start = scanner.token_offset
        labels = scanner.read_until(")") if keyword == "(" else ""
        entries.append(
            _ProbabilityEntry(start, keyword, labels, split_items(scanner.read_until(";")))
        )
    blocks[child] = _ProbabilityBlock(offset, parents, entries)


def _check_declarations(
    scanner: BifScanner,
    variables: dict[str, _VariableDeclaration],
    blocks: dict[str, _ProbabilityBlock],
) -> None:
    for child, block in blocks.items():
        for name in (child, *block.parents):
            if name not in variables:
                suggestions = format_suggestions(name, variables)
                raise scanner.build_error(
                    f"The variable {name!r} is not declared.{suggestions}", offset=block.offset
                )
    for name, variable in variables.items():
        if name not in blocks:
            raise scanner.build_error(
                f"{name!r} has no probability block.", "Add one.", offset=variable.offset
            )
    if not variables:
        raise scanner.build_error("The file declares no variable.", "Is it a BIF file?", offset=0)


def _build_family(
    scanner: BifScanner,
    child: str,
    block: _ProbabilityBlock,
    variables: dict[str, _VariableDeclaration],
) -> Family:
    parents = {parent: variables[parent].state_indices for parent in block.parents}
    state_count = len(variables[child].state_indices)
    row_count = math.prod(map(len, parents.values()))

    def format_row(row: int) -> str:
        return repr(child) + format_parent_configuration(
            row, {v: list(s) for v, s in parents.items()}
        )

    # The key is a row index, "table" or "default".
    entries_by_key: dict[int | str, _ProbabilityEntry] = {}
    for entry in block.entries:
        key = _compute_row_index(scanner, entry, parents) if entry.keyword == "(" else entry.keyword
        expected_count = state_count * row_count if key == "table" else state_count
        if len(entry.numbers) != expected_count:
            raise scanner.build_error(
                f"Expected {expected_count:,} probabilities for {child!r}, "
                f"but found {len(entry.numbers):,}.",
                offset=entry.offset,
            )
        if entries_by_key.setdefault(key, entry) is not entry:
            description = format_row(key) if isinstance(key, int) else repr(child)
            raise scanner.build_error(
                f"The probabilities of {description} are listed twice.", offset=entry.offset
            )

    rows = {key: entry for key, entry in entries_by_key.items() if isinstance(key, int)}
    fallback_entry = entries_by_key.get("table") or entries_by_key.get("default")
    if fallback_entry is None and len(rows) < row_count:
        missing_row = next(row for row in range(row_count) if row not in rows)
        raise scanner.build_error(
            f"There are no probabilities for {format_row(missing_row)}.",
            "Add that row, or a 'default' row.",
            offset=block.offset,
        )
    table = np.empty((row_count, state_count))
    if fallback_entry is not None:
        table[:] = _parse_probabilities(scanner, [fallback_entry]).reshape(state_count, -1).T
    table[list(rows)] = _parse_probabilities(scanner, list(rows.values())).reshape(-1, state_count)
    if invalid_row := find_invalid_row(table):
        source = rows.get(invalid_row[0]) or fallback_entry or block
        raise scanner.build_error(
            f"The probabilities of {format_row(invalid_row[0])} {invalid_row[1]}.",
            offset=source.offset,
        )
    return Family([state or None for state in variables[child].state_indices], block.parents, table)


def _compute_row_index(
    scanner: BifScanner, entry: _ProbabilityEntry, parents: dict[str, dict[str, int]]
) -> int:
    labels = split_items(entry.labels, len(parents))
    if len(labels) != len(parents):
        raise scanner.build_error(
            f"Expected a state of each parent ({format_list(parents)}), "
            f"but found {format_list(labels)}.",
            offset=entry.offset,
        )
    row = 0
    for label, (parent, state_indices) in zip(labels, parents.items(), strict=True):
        if label not in state_indices:
            raise scanner.build_error(
                f"{parent!r} has no state {label!r}.{format_suggestions(label, state_indices)} "
                f"Its states are {format_list(state_indices)}.",
                offset=entry.offset,
            )
        row = row * len(state_indices) + state_indices[label]
    return row


def _parse_probabilities(scanner: BifScanner, entries: list[_ProbabilityEntry]) -> Probabilities:
    texts = chain.from_iterable(entry.numbers for entry in entries)
    try:
        return np.fromiter(map(float, texts), np.float64)
    except ValueError:
        offset, text = next((e.offset, t) for e in entries for t in e.numbers if not _is_number(t))
        raise scanner.build_error(
            f"Expected a probability, but found {text[:30]!r}.", offset=offset
        ) from None


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True
