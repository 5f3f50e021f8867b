"""Charts of a table's values: bars, points, histograms and heat maps."""

from collections.abc import Sequence
from copy import replace
from typing import TYPE_CHECKING

import numpy as np

from relcomp.display.plot_helpers import (
    BLUE,
    GREY,
    LITERAL_TEXT,
    format_labels,
    format_number,
    get_or_create_axes,
    set_axis_label,
)
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis

    from relcomp.display.axis_scales import AxisLabels, Scale
    from relcomp.display.axis_values import AxisValues

MAX_ANNOTATED_CELLS = 100
ROTATED_TICKS = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
# The height of a line of text, and the width of a character.
LINE_INCHES, CHARACTER_INCHES = 0.28, 0.075


def create_row_axes(rows: pd.DataFrame, variables: Sequence[str], ax: Axes | None) -> Axes:
    """Return axes with one labelled y tick for each of `rows`, from the top down."""
    labels = [format_labels(row) for row in rows[list(variables)].astype(object).to_numpy()]
    width = 5.5 + CHARACTER_INCHES * max(map(len, labels), default=0)
    ax = get_or_create_axes(ax, width, 1.5 + LINE_INCHES * len(rows))
    ax.set_yticks(range(len(rows)), labels, **LITERAL_TEXT)
    ax.set_ylim(len(rows) - 0.4, -0.6)
    set_axis_label(ax.yaxis, format_labels(variables))
    return ax


def add_legend(ax: Axes, column_count: int = 3) -> None:
    """Add a legend below the axes, where it covers no data."""
    ax.legend(
        frameon=False,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.5,
        ncols=column_count,
    )


def draw_bars(
    rows: pd.DataFrame, variables: Sequence[str], values: AxisValues, ax: Axes | None
) -> Axes:
    """Draw a bar for each row. Non-numeric `values` have no origin, and are drawn as points."""
    ax, texts = create_row_axes(rows, variables, ax), values.format_texts()
    if values.scale is None:
        bar_container = ax.barh(range(len(rows)), np.nan_to_num(values.coordinates), color=BLUE)
        ax.bar_label(bar_container, texts, padding=3, color=GREY)
        ax.set_xlabel(values.name, **LITERAL_TEXT)
    else:
        ax.plot(values.coordinates, range(len(rows)), "o", color=BLUE)
        for y, (x, text) in enumerate(zip(values.coordinates, texts, strict=True)):
            xy, coordinate_system = (
                ((0, y), ax.get_yaxis_transform()) if np.isnan(x) else ((x, y), "data")
            )
            label = ax.annotate(
                text, xy, (7, 0), coordinate_system, "offset points", va="center", color=GREY
            )
            label.set(**LITERAL_TEXT)
        values.scale.configure_axis(ax.xaxis)
    ax.margins(x=0.15)
    return ax


def draw_points(labels: AxisLabels, values: AxisValues, ax: Axes | None) -> Axes:
    """Draw each row's value against its label."""
    coordinates, scale = labels.locate_points(trim=True)
    ax = get_or_create_axes(ax, 7.5, 4.2 + 0.7 * _estimate_tick_inches(scale))
    ax.plot(coordinates, values.coordinates, ".", color=BLUE, rasterized=True)
    scale.configure_axis(ax.xaxis, **ROTATED_TICKS)
    _configure_value_axis(ax.yaxis, values)
    if count := np.isnan(values.coordinates).sum():
        note = f"no finite {values.name} for {count:,} of {labels.size:,} labels"
        scale = replace(scale, notes=[*scale.notes, note])
    _annotate_axis_notes(ax, scale)
    return ax


def _configure_value_axis(axis: Axis, values: AxisValues) -> None:
    if values.scale is None:
        axis.set_label_text(values.name, **LITERAL_TEXT)
    else:
        values.scale.configure_axis(axis)


def add_footer(ax: Axes, text: str) -> None:
    """Add a line of `text` below the rows of axes from `create_row_axes`."""
    y = len(ax.get_yticks())
    ax.set_ylim(bottom=y + 0.6)
    ax.text(0.01, y, text, transform=ax.get_yaxis_transform(), va="center", style="italic")


def draw_histogram(scale: Scale, values: AxisValues, ax: Axes | None) -> Axes:
    heights = np.bincount(scale.bins + 1, values.coordinates, scale.bin_count + 1)[1:]
    ax = get_or_create_axes(ax, 7.5, 4.2 + 0.7 * _estimate_tick_inches(scale))
    centres = scale.start + scale.width * (np.arange(scale.bin_count) + 0.5)
    ax.bar(centres, heights, scale.width, color=BLUE, edgecolor="white", linewidth=0.4)
    ax.margins(x=0.01)
    scale.configure_axis(ax.xaxis, **ROTATED_TICKS)
    ax.set_ylabel(values.name)
    _annotate_axis_notes(ax, scale)
    return ax


def draw_heat_map(y_scale: Scale, x_scale: Scale, values: AxisValues, ax: Axes | None) -> Axes:
    """Draw `values` on a grid. Cells outside the support, or without a finite value, are blank."""
    is_drawn = (y_scale.bins >= 0) & (x_scale.bins >= 0)
    cell_indices = (y_scale.bins * x_scale.bin_count + x_scale.bins)[is_drawn]
    shape = y_scale.bin_count, x_scale.bin_count
    cells = np.bincount(cell_indices, values.coordinates[is_drawn], np.prod(shape)).astype(float)
    cells[np.bincount(cell_indices, minlength=cells.size) == 0] = np.nan
    cells = cells.reshape(shape)
    width = 2.4 + _compute_side_inches(x_scale, 0.7, 0.22) + _estimate_tick_inches(y_scale)
    height = 1.4 + _compute_side_inches(y_scale, 0.4, 0.2) + 0.7 * _estimate_tick_inches(x_scale)
    note_count = len(y_scale.notes) + len(x_scale.notes)
    ax = get_or_create_axes(ax, max(width, 7.0 if note_count else 0), height + 0.2 * note_count)
    # A categorical y axis runs downwards, as in a table, and a continuous one upwards.
    extent = (*x_scale.limits, *y_scale.limits)
    image = ax.imshow(
        cells, "YlGnBu", aspect="auto", interpolation="none", origin="lower", extent=extent
    )
    if values.is_mass:
        image.set_clim(vmin=0)
    ax.yaxis.set_inverted(bool(y_scale.ticks))
    _configure_value_axis(ax.figure.colorbar(image, ax=ax).ax.yaxis, values)
    y_scale.configure_axis(ax.yaxis)
    x_scale.configure_axis(
        ax.xaxis, **(ROTATED_TICKS if _estimate_tick_inches(x_scale) > 2 * CHARACTER_INCHES else {})
    )
    _annotate_axis_notes(ax, x_scale, y_scale)
    has_all_ticks = (len(y_scale.ticks), len(x_scale.ticks)) == shape
    if cells.size <= MAX_ANNOTATED_CELLS and has_all_ticks and values.scale is None:
        midpoint = np.mean(image.get_clim())
        for y, x in np.argwhere(~np.isnan(cells)).tolist():
            colour = "white" if cells[y, x] > midpoint else "black"
            ax.text(
                x,
                y,
                format_number(cells[y, x]),
                ha="center",
                va="center",
                color=colour,
                size="small",
            )
    return ax


def _annotate_axis_notes(ax: Axes, *scales: Scale) -> None:
    """Annotate the x axis's label with the notes, so that they survive a change of that label."""
    notes = [
        f"{format_labels([scale.name], 20)}: {note}" for scale in scales for note in scale.notes
    ]
    if notes:
        text = ax.annotate("\n".join(notes), (0.5, 0), (0, -6), ax.xaxis.label, "offset points")
        text.set(ha="center", va="top", size="small", style="italic", **LITERAL_TEXT)


def _compute_side_inches(
    scale: Scale, preferred_cell_inches: float, min_cell_inches: float
) -> float:
    """Return the length of a heat map's side. With few bins, cells are large enough for text."""
    if len(scale.ticks) != scale.bin_count:
        return 5.0
    return max(
        min(preferred_cell_inches * scale.bin_count, 9.0), min_cell_inches * scale.bin_count, 1.0
    )


def _estimate_tick_inches(scale: Scale) -> float:
    return CHARACTER_INCHES * max((len(text) for _, text in scale.ticks), default=6)
