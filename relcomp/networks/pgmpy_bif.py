"""Parses BIF as pgmpy writes it, which quotes nothing.

A name such as `heart attack` or a state such as `(0, 5]` is then not valid BIF. But the layout is
fixed, so lines and the declared counts show where each ends.
"""

import math
import re
from collections.abc import Collection
from itertools import accumulate, product

import numpy as np

from relcomp.networks.dense_network import (
    Family,
    Network,
    Probabilities,
    find_invalid_row,
    sort_parents_first,
)

_HEADER = re.compile(r"network .* \{\n\}\n")
_VARIABLE = re.compile(
    r"variable (.+) \{\n    type discrete \[ (\d{1,9}) \] \{ (.*) \};\n(?:    property .*\n)*+\}\n"
)
_BLOCK = re.compile(r"probability \( (.+) \) \{\n((?:    .*\n)++)\n?\}\n")
_SEPARATOR = ", "


def parse_pgmpy_bif(text: str) -> Network:
    """Return the network in `text`.

    Raises:
        ValueError: `text` has another layout or ambiguous names, or is not a valid network.
    """
    if not (header := _HEADER.match(text)):
        raise ValueError("The network block is missing.")
    offset, states, families = header.end(), dict[str, list[str]](), dict[str, Family]()
    while (match := _VARIABLE.match(text, offset)) and match[1] not in states:
        states[match[1]], offset = _split_states(match[3], int(match[2])), match.end()
    while match := _BLOCK.match(text, offset):
        child, *parents = _split_names(match[1], states)
        if child in families:
            break
        table = _parse_rows(match[2].split("\n")[:-1], [states[parent] for parent in parents])
        if find_invalid_row(table):
            raise ValueError(f"The probabilities of {child!r} are invalid.")
        labels = [state or None for state in states[child]]
        families[child] = Family(labels, parents, table.reshape(len(table), len(labels)))
        offset = match.end()
    if text[offset:].strip() or not states or families.keys() != states.keys():
        raise ValueError("A variable or a probability block is invalid.")
    sort_parents_first(families)
    return {variable: families[variable] for variable in states}


def _split_states(text: str, count: int) -> list[str]:
    """Split at each comma, or if that gives too many states, at those outside brackets."""
    states = text.split(_SEPARATOR)
    if len(states) > count:
        depths = accumulate(sum(map(s.count, "([{")) - sum(map(s.count, ")]}")) for s in states)
        ends = [index for index, depth in enumerate(depths, start=1) if not depth]
        if ends[-1:] == [len(states)]:
            states = [_SEPARATOR.join(states[a:b]) for a, b in zip([0, *ends], ends, strict=False)]
    if not len(states) == len(set(states)) == count:
        raise ValueError(f"{text!r} does not list {count} states.")
    return states


def _split_names(text: str, variables: Collection[str]) -> list[str]:
    """Split `child | parent, parent` at the separators that follow a variable's name."""
    names, start = list[str](), 0
    for separator in re.finditer(r" \| |, |$", text):
        expected = _SEPARATOR if names else " | "
        if separator[0] in ("", expected) and text[start : separator.start()] in variables:
            names.append(text[start : separator.start()])
            start = separator.end()
    if start < len(text) or len(set(names)) < len(names):
        raise ValueError(f"{text!r} does not list distinct variables.")
    return names


def _parse_rows(lines: list[str], parent_states: list[list[str]]) -> Probabilities:
    """Return the probabilities of `lines`, which list the parents' states in order."""
    if len(lines) != math.prod(map(len, parent_states)):
        raise ValueError("A row is missing.")
    rows = []
    for line, labels in zip(lines, product(*parent_states), strict=True):
        prefix = f"    ( {_SEPARATOR.join(labels)} ) " if labels else "    table "
        if not (line.startswith(prefix) and line.endswith(";")):
            raise ValueError(f"{line!r} does not start with {prefix!r}.")
        rows.append([*map(float, line[len(prefix) : -1].split(","))])
    return np.array(rows)
