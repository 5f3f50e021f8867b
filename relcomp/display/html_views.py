"""HTML for notebooks. Users' text is escaped, and excluded from MathJax typesetting."""

from collections.abc import Sequence
from html import escape
from typing import Any

from relcomp.lazy_imports import pd

# JupyterLab, the classic notebook and VS Code each look for one of these classes.
_CONTAINER_TEMPLATE = (
    '<div class="tex2jax_ignore mathjax_ignore" style="white-space: pre-wrap">{}</div>'
)


def render_html(
    lines: Sequence[str], rows: pd.DataFrame | None = None, *, is_truncated: bool = False
) -> str:
    """Return `lines`, the first in bold, then `rows`, then an ellipsis if `is_truncated`."""
    title, *detail_lines = map(escape, lines)
    parts = [
        f"<div><strong>{title}</strong></div>",
        *(f"<div>{line}</div>" for line in detail_lines),
    ]
    if rows is not None:
        truncated_rows = rows.map(_truncate_cell, na_action="ignore")
        table = truncated_rows.to_html(index=False, max_cols=16, border=0, na_rep="")
        parts.append("".join(line.strip() for line in table.splitlines()))
    if is_truncated:
        parts.append("<div>…</div>")
    return _CONTAINER_TEMPLATE.format("".join(parts))


def _truncate_cell(cell: Any) -> Any:
    return f"{cell[:59]}…" if isinstance(cell, str) and len(cell) > 60 else cell
