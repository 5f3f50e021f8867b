"""The repr of a table: a heading, and the first rows if they are cheap to compute."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from relcomp.config import get_config
from relcomp.display import html_views
from relcomp.engine import fetching
from relcomp.engine.engine import Engine
from relcomp.errors import ImpossibleEvidenceError, RelcompError, TooLargeError
from relcomp.lazy_imports import pd
from relcomp.sql.output import Output

PREVIEW_ROWS = 10


class Preview(NamedTuple):
    """A heading and first rows. `rows` is None if they were not computed."""

    lines: Sequence[str]
    rows: "pd.DataFrame | None" = None
    is_truncated: bool = False

    def to_text(self) -> str:
        lines = list(self.lines)
        if self.rows is not None:
            table_text = self.rows.to_string(index=False, max_cols=16, max_colwidth=40)
            lines.append(table_text if len(self.rows) else "No rows.")
            if self.is_truncated:
                lines.append("...")
        return "\n".join(lines)

    def to_html(self) -> str:
        return html_views.render_html(self.lines, self.rows, is_truncated=self.is_truncated)


def build_preview(
    engine: Engine, heading: Sequence[str], build_output: Callable[[], Output]
) -> Preview:
    """Return a preview, which shows a `RelcompError` instead of raising it.

    `build_output` may run queries, so the row budget applies to it too.
    """
    row_budget = get_config().preview_row_budget
    try:
        with engine.limit_rows(row_budget):
            output = build_output()
            if output.step.max_rows > row_budget:
                raise TooLargeError
            rows = fetching.fetch_dataframe(engine, output, sort=True, limit=PREVIEW_ROWS + 1)
    except TooLargeError:
        return Preview([*heading, "Not computed: too large to preview."])
    except ImpossibleEvidenceError as error:
        # The error's message quotes the evidence, including labels that `other_than` excludes.
        return Preview([*heading, f"{type(error).__name__}: The evidence has probability 0."])
    except RelcompError as error:
        return Preview([*heading, f"{type(error).__name__}: {_summarize_error(error)}"])
    return Preview(heading, rows.head(PREVIEW_ROWS), is_truncated=len(rows) > PREVIEW_ROWS)


def _summarize_error(error: RelcompError) -> str:
    """Return one line: the first of a multi-line reason, or else the reason with its hints."""
    first_line, *detail_lines = error.reason.split("\n")
    return first_line if detail_lines else " ".join([first_line, *map(str, error.hints)])
