"""Selection of the chart type for a table, and of the rows that the chart needs."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from relcomp.display import bound_plots, charts, error_plots, fit_plots
from relcomp.display.axis_scales import AxisLabels, RowWeights
from relcomp.display.axis_values import AxisValues
from relcomp.display.plot_helpers import format_labels, format_number, format_percent
from relcomp.engine import fetching
from relcomp.engine.compiler import format_quantity
from relcomp.engine.engine import Engine
from relcomp.errors import InputError, TooLargeError
from relcomp.hints import Option
from relcomp.lazy_imports import pd
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output, OutputField

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_PLOTTED_ROWS = 10**9
MAX_HEAT_MAP_ROWS = 10**7
# A heat map's axis names every label up to this count.
MAX_HEAT_MAP_TICKS = 40
BOUND_COLUMNS = [("p", "lower", "upper"), ("mean", "lower", "upper")]
COMPARISON_COLUMNS = [("target", "fitted"), ("before", "after")]


def plot_table(engine: Engine, output: Output, top: int, ax: Axes | None) -> Axes:
    """Draw `output`. `Table.plot` documents `top` and the choice of chart."""
    numeric_fields = {field.name: field for field in output.fields if field.domain is None}
    candidates = [*BOUND_COLUMNS, ("p",), ("count",), *COMPARISON_COLUMNS]
    value_names = next((names for names in candidates if numeric_fields.keys() >= set(names)), None)
    draw_rows, draw_interval_points = charts.draw_bars, None
    if output.plotted_field:
        value_names = (output.plotted_field, *numeric_fields)
        if numeric_fields.keys() >= set(error_plots.INTERVAL_COLUMNS):
            draw_rows, draw_interval_points = (
                error_plots.draw_error_rows,
                error_plots.draw_error_points,
            )
    elif value_names in BOUND_COLUMNS:
        draw_rows, draw_interval_points = bound_plots.draw_bound_rows, bound_plots.draw_bound_points
    elif output.grouped_by:
        value_names = (output.fields[-1].name,)
    if value_names is None:
        raise InputError(
            "This table has no column `p` or `count` to plot.",
            t"Load it with rc.distribution(table, {Option('weight', 'None')}) to count its rows.",
        )
    if not (isinstance(top, int | np.integer) and top > 0):
        raise InputError(f"`top` must be a positive integer, not {top!r}.")
    fields = [field for field in output.fields if field.name not in value_names]
    variables = [field.name for field in fields]
    row_count = fetching.count_rows(engine, output)
    if row_count > MAX_PLOTTED_ROWS:
        raise TooLargeError(
            f"The table has {format_quantity(row_count)} rows.",
            "Plot a `marginal` on fewer variables.",
        )
    if value_names in COMPARISON_COLUMNS:
        rows = fetching.fetch_dataframe(engine, output, sort=True)
        labelled = [field.name for field in fields if field.domain]
        return fit_plots.draw_targets(rows, labelled, value_names, top, ax)
    value_field = next(field for field in output.fields if field.name == value_names[0])
    # A column without a domain is a case index, and each case has its own distribution.
    groups = [f.name for f in fields if f.domain is None or f.name in output.grouped_by]
    name = (
        f"p given {format_labels(groups)}"
        if groups and value_field.name == "p"
        else value_field.name
    )
    fits_on_scales = len(fields) == 1 or (
        len(fields) == 2 and row_count <= MAX_HEAT_MAP_ROWS and not draw_interval_points
    )
    if row_count <= top or fits_on_scales:
        rows = fetching.fetch_dataframe(engine, output, sort=True)
        if fits_on_scales and row_count:
            axis_values = AxisValues.from_column(name, rows[value_field.name], value_field.domain)
            labels = _build_axis_labels(rows, fields)
            if draw_interval_points:
                if row_count > top and labels[0].is_ordered:
                    return draw_interval_points(rows, labels[0], axis_values, ax)
            elif drawn_ax := _try_draw_on_scales(labels, axis_values, groups, top, ax):
                return drawn_ax
    if row_count > top:
        rows = fetching.fetch_dataframe(engine, output.select_top(value_field.sql, top), sort=True)
    labels = _build_axis_labels(rows, fields)
    if row_count > top and not labels[0].is_ordered:
        rows = rows.sort_values(value_field.name, ascending=False, kind="stable")
    elif labels:
        rows = rows.iloc[np.lexsort([axis_labels.ranks for axis_labels in reversed(labels)])]
    axis_values = AxisValues.from_column(name, rows[value_field.name], value_field.domain)
    ax = draw_rows(rows, variables, axis_values, ax)
    if row_count > top:
        ax.set_title(f"The {top} largest of {row_count:,} rows")
        note = f"The other {row_count - top:,} are not drawn"
        if not groups:
            remainder = _format_remainder(engine, output, value_field, rows)
            note = f"{remainder} is in the other {row_count - top:,}, and is not drawn"
        charts.add_footer(ax, note)
    return ax


def _format_remainder(
    engine: Engine, output: Output, field: OutputField, drawn_rows: pd.DataFrame
) -> str:
    """Format the part of `field`'s sum that is not in `drawn_rows`."""
    total = _fetch_sum(engine, output, field)
    remainder = max(total - drawn_rows[field.name].sum(), 0)
    share = format_percent(remainder / (total or 1))
    return share if field.name == "p" else f"{format_number(remainder)} ({share})"


def _build_axis_labels(rows: pd.DataFrame, fields: Sequence[OutputField]) -> list[AxisLabels]:
    return [AxisLabels(rows[field.name], field.domain) for field in fields]


def _try_draw_on_scales(
    labels: Sequence[AxisLabels],
    values: AxisValues,
    groups: Sequence[str],
    top: int,
    ax: Axes | None,
) -> Axes | None:
    """Draw a histogram, points or a heat map, or return None if none suits `labels`.

    `values` are not additive over the variables `groups`.
    """
    row_weights = RowWeights(
        values.coordinates, next((x.ranks for x in labels if x.name in groups), None)
    )
    if len(labels) == 1:
        (axis_labels,) = labels
        if axis_labels.size > top and axis_labels.is_ordered:
            if groups:
                return charts.draw_points(axis_labels, values, ax)
            return charts.draw_histogram(axis_labels.build_scale(row_weights, 0), values, ax)
    elif (
        any(variable_labels.is_ordered for variable_labels in labels)
        or max(variable_labels.size for variable_labels in labels) <= MAX_HEAT_MAP_TICKS
    ):
        y_scale, x_scale = (
            variable_labels.build_unbinned_scale(MAX_HEAT_MAP_TICKS)
            if variable_labels.name in groups
            else variable_labels.build_scale(row_weights, MAX_HEAT_MAP_TICKS)
            for variable_labels in labels
        )
        return charts.draw_heat_map(y_scale, x_scale, values, ax)
    return None


def _fetch_sum(engine: Engine, output: Output, field: OutputField) -> float:
    select = t"SELECT sum({field.sql}) AS total FROM {output.step}"
    rows = engine.fetch_rows(build_query("total", select, row_count=1, max_rows=1))
    return float(rows[0][0].as_py())
