"""Charts of estimates with their confidence intervals. Rows are never binned: errors do not add."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.display import charts
from relcomp.display.axis_scales import AxisLabels
from relcomp.display.axis_values import AxisValues
from relcomp.display.plot_helpers import BLUE, GREY, LITERAL_TEXT, RED
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

INTERVAL_COLUMNS = ("ci_lower", "ci_upper")
# The inputs of a composite estimate, which are drawn beside it.
_COMPONENT_STYLES: dict[str, dict[str, Any]] = {
    "direct": {"marker": "x", "color": RED},
    "synthetic": {"marker": "s", "color": GREY, "markerfacecolor": "none"},
}
_INTERVAL_STYLE: dict[str, Any] = {"fmt": "none", "ecolor": BLUE, "label": "confidence interval"}


def draw_error_rows(
    rows: pd.DataFrame, variables: Sequence[str], values: AxisValues, ax: Axes | None
) -> Axes:
    """Draw a point and a horizontal error bar for each of `rows`."""
    ax = charts.create_row_axes(rows, variables, ax)
    positions = np.arange(len(rows))
    centres, radii = _compute_error_bars(rows)
    ax.errorbar(centres, positions, xerr=radii, capsize=3, **_INTERVAL_STYLE)
    for name, style in _select_components(rows, variables).items():
        ax.plot(_to_floats(rows[name]), positions, ls="", markersize=5, label=name, **style)
    ax.plot(values.coordinates, positions, "o", color=BLUE, label=values.name)
    for y, (text, radius) in enumerate(zip(values.format_texts(), radii, strict=True)):
        has_value = not np.isnan(values.coordinates[y])
        note = f"{text}, no interval" if has_value and np.isnan(radius) else text
        ax.text(1.01, y, note, transform=ax.get_yaxis_transform(), va="center", color=GREY)
    ax.set_xlabel(values.name, **LITERAL_TEXT)
    charts.add_legend(ax, column_count=4)
    return ax


def draw_error_points(
    rows: pd.DataFrame, labels: AxisLabels, values: AxisValues, ax: Axes | None
) -> Axes:
    """Draw a point and a vertical error bar for each of `rows`, against its label."""
    ax = charts.draw_points(labels, values, ax)
    ax.lines[-1].set(label=values.name, zorder=3)
    positions = labels.locate_points(trim=True)[0]
    centres, radii = _compute_error_bars(rows)
    ax.errorbar(positions, centres, radii, alpha=0.4, rasterized=True, **_INTERVAL_STYLE)
    for name, style in _select_components(rows, [labels.name]).items():
        ax.plot(positions, _to_floats(rows[name]), ls="", markersize=3, label=name, **style)
    # The notes of `draw_points` are below the axes.
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=4)
    return ax


def _select_components(rows: pd.DataFrame, variables: Sequence[str]) -> dict[str, dict[str, Any]]:
    return {k: style for k, style in _COMPONENT_STYLES.items() if k in rows and k not in variables}


def _compute_error_bars(rows: pd.DataFrame) -> tuple[FloatArray, FloatArray]:
    """Return each interval's centre and half width. It need not be centred on its estimate."""
    lower, upper = (_to_floats(rows[name]) for name in INTERVAL_COLUMNS)
    return (lower + upper) / 2, (upper - lower) / 2


def _to_floats(column: pd.Series) -> FloatArray:
    return AxisValues.from_column("", column, None).coordinates
