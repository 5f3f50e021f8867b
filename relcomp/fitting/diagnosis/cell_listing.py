"""The parts that all failure messages share: a list of cells, and the message's structure."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from string.templatelib import Template
from typing import NamedTuple

from relcomp.engine.engine import Engine
from relcomp.errors import format_list, format_suggestions
from relcomp.fitting.cell_comparison import (
    VALUE_COLUMNS,
    Comparison,
)
from relcomp.fitting.fit_report import format_count
from relcomp.labels.canonical import to_canonical_string
from relcomp.lazy_imports import pd
from relcomp.model.evidence_conditions import MAX_SUGGESTION_CANDIDATES
from relcomp.model.model import Model

MAX_LISTED_CELLS = 5
MAX_LISTED_CAUSES = 4

# Formats the left and the right value of a cell.
type ValueFormatter = Callable[[float, float], str]


class Diagnosis(NamedTuple):
    """The `reason` and `hints` of a `NotConvergedError`."""

    reason: str
    hints: Sequence[Template | str]


def format_cells(
    engine: Engine,
    heading: str,
    cells: Comparison,
    format_values: ValueFormatter,
    spelling_source: Model | None = None,
) -> list[str]:
    """Return one paragraph on the cells with the largest differences; an empty list if none.

    `spelling_source` is a model that lacks these cells. Its labels are searched for near matches.
    """
    cell_count = cells.summarize_differences(engine)[0]
    if not cell_count:
        return []
    rows = cells.fetch_rows(engine, MAX_LISTED_CELLS)
    differences = (rows["left_value"] - rows["right_value"]).abs()
    rows = rows.loc[differences.sort_values(ascending=False, kind="stable").index]
    variables_text = f" of {format_list(cells.variables)}" if cells.variables else ""
    lines = [f"{heading} {format_count(cell_count, 'cell')}{variables_text}:"]
    for cell, left_value, right_value in rows[["cell", *VALUE_COLUMNS]].itertuples(index=False):
        lines.append(f"  {cell}: {format_values(left_value, right_value)}")
    if cell_count > MAX_LISTED_CELLS:
        lines.append(f"  and {cell_count - MAX_LISTED_CELLS:,} more")
    if spelling_source:
        lines += islice(_suggest_spellings(cells.variables, rows, spelling_source), 1)
    return ["\n".join(lines)]


def _suggest_spellings(variables: Sequence[str], rows: pd.DataFrame, model: Model) -> Iterator[str]:
    for index, variable in enumerate(variables):
        for domain in model.schema.domains.get(variable, ())[:1]:
            texts = [text for text in map(to_canonical_string, rows[str(index)]) if text]
            matches = domain.find_codes(texts)
            for text in (text for text in texts if text not in matches and not text.isdigit()):
                candidates = filter(None, domain.get_first_strings(MAX_SUGGESTION_CANDIDATES))
                if hint := format_suggestions(text, candidates):
                    yield f"  Its labels of {variable!r} do not include {text!r}.{hint}"
