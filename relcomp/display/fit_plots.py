"""Diagnostic plots of a fit or a weighting: convergence, weight ratios and deviations."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.display import charts
from relcomp.display.plot_helpers import (
    BLUE,
    GREY,
    LIGHT_BLUE,
    LITERAL_TEXT,
    RED,
    format_labels,
    format_number,
    get_or_create_axes,
)
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from matplotlib.axes import Axes

RATIO_BIN_COUNT = 50
# Values that span more than this factor get a logarithmic axis.
LOG_SCALE_RATIO = 30
MAX_COLOURS = 10
# A smaller relative deviation from a target is the solver's rounding error.
DEVIATION_RTOL = 1e-6


def draw_convergence(errors: Sequence[float], tolerance: float, ax: Axes | None) -> Axes:
    ax = get_or_create_axes(ax, 6.0, 3.6)
    # An error of exactly 0 cannot be drawn on a logarithmic axis.
    clipped_errors = np.maximum(errors, 1e-17)
    ax.semilogy(
        range(1, len(errors) + 1), clipped_errors, ".-", color=BLUE, label="largest error in a cell"
    )
    ax.axhline(tolerance, color=GREY, linestyle="--", label="tolerance")
    ax.locator_params("x", integer=True, min_n_ticks=1)
    ax.set_xlabel("sweep")
    charts.add_legend(ax)
    return ax


def draw_weight_ratios(values: FloatArray, bounds: Sequence[float], ax: Axes | None) -> Axes:
    """Draw a histogram of `values`, the new weights divided by the starting weights."""
    ax = get_or_create_axes(ax, 6.5, 4.0)
    low, high = values.min(), values.max()
    ax.set_title(f"{len(values):,} ratios, from {format_number(low)} to {format_number(high)}")
    if high > LOG_SCALE_RATIO * low > 0:
        edges = np.geomspace(low, high, RATIO_BIN_COUNT + 1)
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter("{x:g}")
    else:
        # Ratios that differ only by rounding share a bar.
        padding = max(0.05 * max(abs(high), 1) - (high - low), 0) / 2
        edges = np.linspace(low - padding, high + padding, RATIO_BIN_COUNT + 2)
    ax.hist(values, edges.tolist(), color=BLUE, edgecolor="white", linewidth=0.4)
    ax.axvline(1, color=GREY, linewidth=1, label="unchanged")
    for index, bound in enumerate(bounds):
        ax.axvline(bound, color=RED, linestyle="--", label=None if index else "bound")
    ax.locator_params("y", integer=True)
    ax.set(xlabel="new weight ÷ starting weight", ylabel="records")
    charts.add_legend(ax)
    return ax


def draw_targets(
    rows: pd.DataFrame, variables: Sequence[str], names: Sequence[str], top: int, ax: Axes | None
) -> Axes:
    """Compare the columns `names`: as bars, or as a scatter plot beyond `top` rows."""
    if rows.empty:
        ax = get_or_create_axes(ax, 4.0, 1.0)
        ax.set_axis_off()
        ax.set_title("The table has no cells")
        return ax
    expected, actual = (rows[name].to_numpy() for name in names)
    deviations = np.where(np.isclose(actual, expected, DEVIATION_RTOL), 0, actual - expected)
    if len(rows) > top:
        ax = _draw_target_scatter(rows, names, ax)
    else:
        ax = charts.create_row_axes(rows, variables, ax)
        ax.barh(range(len(rows)), expected, color=LIGHT_BLUE, label=names[0])
        ax.plot(actual, range(len(rows)), "o", color=BLUE, label=names[1], clip_on=False)
        for index, deviation in enumerate(deviations):
            text, colour = format_number(actual[index]), "black" if deviation else GREY
            if deviation:
                text += f" ({'+' if deviation > 0 else '−'}{format_number(abs(deviation))})"
            anchor = max(np.maximum(expected[index], actual[index]), 0), index
            ax.annotate(text, anchor, (7, 0), textcoords="offset points", va="center", color=colour)
        ax.margins(x=0.3)
    charts.add_legend(ax)
    title = f"All {len(rows):,} cells agree"
    if deviations.any():
        worst_index = int(np.abs(deviations).argmax())
        title = (
            f"{np.count_nonzero(deviations):,} of {len(rows):,} cells differ, by up to "
            f"{format_number(abs(deviations[worst_index]))}\n"
            f"in {format_labels(rows[list(variables)].iloc[worst_index], 44)}"
        )
    ax.set_title(title, size="medium", **LITERAL_TEXT)
    return ax


def _draw_target_scatter(rows: pd.DataFrame, names: Sequence[str], ax: Axes | None) -> Axes:
    ax = get_or_create_axes(ax, 6.0, 6.2)
    groups = {"cells": rows}
    if "margin" in rows and rows["margin"].nunique() <= MAX_COLOURS:
        groups = {f"margin {margin}": group for margin, group in rows.groupby("margin")}
    for label, group in groups.items():
        x, y = (group[name] for name in names)
        ax.plot(x, y, "o", markersize=4, alpha=0.6, label=label, rasterized=len(rows) > 10_000)
    values = rows[list(names)].to_numpy()
    limits = values.min(), values.max()
    ax.plot(limits, limits, color=GREY, linewidth=0.8, zorder=1, label="equal")
    magnitudes = np.abs(values[:, 0][values[:, 0] != 0])
    if len(magnitudes) and magnitudes.max() > LOG_SCALE_RATIO * (
        low_quantile := np.quantile(magnitudes, 0.05)
    ):
        # symlog is linear around 0, so it can show an empty cell or a negative target.
        linear_threshold = 10 ** np.floor(np.log10(low_quantile))
        ax.set_xscale("symlog", linthresh=linear_threshold, linscale=0.5)
        ax.set_yscale("symlog", linthresh=linear_threshold, linscale=0.5)
        ax.autoscale()
    ax.set(xlabel=names[0], ylabel=names[1])
    return ax
