"""Charts of estimates within their bounds. Rows are never binned: sharp bounds do not add."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from relcomp.display import charts
from relcomp.display.axis_scales import AxisLabels
from relcomp.display.axis_values import AxisValues
from relcomp.display.plot_helpers import BLUE, GREY, LITERAL_TEXT, format_number
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_RANGE_STYLE: dict[str, Any] = {"colors": BLUE, "alpha": 0.3, "label": "lower to upper"}


def draw_bound_rows(
    rows: pd.DataFrame, variables: Sequence[str], values: AxisValues, ax: Axes | None
) -> Axes:
    """Draw a point and a horizontal range for each of `rows`."""
    ax = charts.create_row_axes(rows, variables, ax)
    positions = range(len(rows))
    ax.hlines(positions, rows["lower"], rows["upper"], linewidth=9, **_RANGE_STYLE)
    ax.plot(values.coordinates, positions, "o", color=BLUE, label="estimate", clip_on=False)
    for y, (lower, upper) in enumerate(zip(rows["lower"], rows["upper"], strict=True)):
        text = f"{format_number(lower)} to {format_number(upper)}"
        if lower == upper:
            text = f"exactly {format_number(lower)}"
        elif pd.isna(lower):
            text = "no values"
        ax.text(1.01, y, text, transform=ax.get_yaxis_transform(), va="center", color=GREY)
    if values.name != "mean":
        ax.set_xlim(left=0)
    ax.set_xlabel(values.name, **LITERAL_TEXT)
    charts.add_legend(ax)
    return ax


def draw_bound_points(
    rows: pd.DataFrame, labels: AxisLabels, values: AxisValues, ax: Axes | None
) -> Axes:
    """Draw a point and a vertical range for each of `rows`, against its label."""
    ax = charts.draw_points(labels, values, ax)
    ax.lines[-1].set(label="estimate", zorder=3)
    positions = labels.locate_points(trim=True)[0]
    ax.vlines(positions, rows["lower"], rows["upper"], linewidth=3, rasterized=True, **_RANGE_STYLE)
    # The notes of `draw_points` are below the axes.
    ax.legend(frameon=False, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2)
    return ax
