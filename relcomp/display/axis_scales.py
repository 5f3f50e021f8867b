"""Mapping of a variable's labels to axis coordinates, with binning if there are many.

Numbers and dates use a continuous scale, which shows the gaps between them. Other labels are evenly
spaced. Labels that cannot be drawn are reported in a note, with their share of the weight.

A bin sums its labels' values, so a variable over which the values are not additive is never binned.
An axis shows only labels that occur in a row, since `given` may have excluded the others.
"""

import datetime as dt
import math
from collections.abc import Sequence
from copy import replace
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relcomp.arrays import FloatArray, IntArray
from relcomp.display.plot_helpers import LITERAL_TEXT, format_labels, format_percent, set_axis_label
from relcomp.errors import import_optional
from relcomp.labels.domain import Domain
from relcomp.labels.label_order import parse_decimal_labels
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from matplotlib.axis import Axis

MAX_BINS = 120
MAX_TICKS = 12
# This is about the number of pixels along a heat map's side.
MAX_UNBINNED_LABELS = 400
# An outlier lies beyond the range from the 5th to the 95th percentile by this many times its width.
OUTLIER_FACTOR = 3
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "decimal")
_DATE_TYPES = ("date", "datetime", "datetime64", "period")
_DURATION_TYPES = ("time", "timedelta", "timedelta64")
_CONTINUOUS_TYPES = _NUMERIC_TYPES + _DATE_TYPES + _DURATION_TYPES
_SECONDS_PER_UNIT = {"days": 86_400, "hours": 3_600, "minutes": 60, "seconds": 1}


@dataclass(frozen=True)
class Scale:
    """`bin_count` bins of equal `width` from `start`. `bins` has each row's bin index, or -1."""

    name: str
    bins: IntArray
    bin_count: int
    start: float = -0.5
    width: float = 1.0
    ticks: Sequence[tuple[int, str]] = ()
    dates: "pd.Index[Any] | None" = None
    unit: str = ""
    notes: Sequence[str] = ()

    @property
    def limits(self) -> tuple[float, float]:
        return self.start, self.start + self.bin_count * self.width

    def configure_axis(self, axis: Axis, **style: Any) -> None:
        """Set the ticks and the label of `axis`."""
        if self.ticks:
            tick_positions, texts = zip(*self.ticks, strict=True)
            axis.set_ticks(tick_positions, texts, **style, **LITERAL_TEXT)
        elif self.dates is not None:
            dates = import_optional("matplotlib.dates", "plot")
            zone = getattr(self.dates, "tz", None)
            axis.axis_date(zone)
            # A colour bar has a numeric locator, which `axis_date` keeps.
            axis.set_major_locator(dates.AutoDateLocator(zone))
            low, high = np.clip(axis.get_view_interval(), *dates.date2num(_get_date_limits(zone)))
            axis.set_view_interval(low, high, ignore=True)
            axis.set_major_formatter(dates.ConciseDateFormatter(axis.get_major_locator(), tz=zone))
        else:
            axis.set_major_formatter(lambda x, _: format(x, ",.12g" if abs(x) >= 1e4 else ".12g"))
        name = format_labels([self.name])
        set_axis_label(axis, f"{name}, in {self.unit}" if self.unit else name)


class RowWeights(NamedTuple):
    """The rows' weights. They are additive only among rows with the same index in `groups`."""

    weights: FloatArray
    groups: IntArray | None = None

    def format_share(self, is_selected: NDArray[np.bool_]) -> str:
        """Format the selected rows' share of the weight, in the group where it is largest."""
        groups = np.zeros(len(self.weights), int) if self.groups is None else self.groups
        totals = np.bincount(groups, self.weights)
        shares = np.bincount(groups, self.weights * is_selected) / np.where(totals, totals, 1)
        share = format_percent(shares.max())
        return share if self.groups is None else f"up to {share} of a group"


class AxisLabels:
    """A column's distinct labels, in order. `codes` has each row's index, or -1 if missing."""

    def __init__(self, column: pd.Series, domain: Domain | None) -> None:
        self.name = str(column.name)
        codes, labels = pd.factorize(column, sort=_is_sortable(column))
        self.labels = pd.Index(labels.tolist()) if labels.dtype == "category" else labels
        self.codes: IntArray = codes.astype(np.int32)
        self.inferred_type = pd.api.types.infer_dtype(self.labels)
        if domain is not None and domain.has_explicit_order:
            self.inferred_type = "ordered"
        elif domain is not None and parse_decimal_labels(domain) is not None:
            order = np.argsort(self.labels.to_numpy(float), kind="stable")
            self.labels, self.inferred_type = self.labels[order], "decimal"
            self.codes = np.append(np.argsort(order), -1)[codes]
        elif self.inferred_type == "floating" and np.isinf(self.labels.to_numpy(float)).all():
            self.inferred_type = "infinite"
        self.size = len(self.labels) + int((self.codes < 0).any())

    @property
    def is_ordered(self) -> bool:
        return self.inferred_type in ("ordered", "interval", *_CONTINUOUS_TYPES)

    @property
    def is_numeric(self) -> bool:
        return self.inferred_type in (*_NUMERIC_TYPES, "infinite")

    @property
    def ranks(self) -> IntArray:
        """The codes, with the missing label last."""
        return np.where(self.codes < 0, len(self.labels), self.codes)

    def build_scale(self, row_weights: RowWeights, max_ticks: int) -> Scale:
        """Return a scale with a tick for each label, up to `max_ticks`; else a binned one."""
        if self.size <= max_ticks:
            return self._build_categorical_scale(np.arange(self.size))
        if not self.is_ordered:
            return self._build_top_labels_scale(row_weights, max_ticks)
        scale = (
            self._build_continuous_scale(row_weights)
            if self.inferred_type in _CONTINUOUS_TYPES
            else self._build_ordinal_scale()
        )
        if self.size > len(self.labels):
            note = _format_omission(row_weights.format_share(self.codes < 0), "is missing")
            scale = replace(scale, notes=[*scale.notes, note])
        return replace(scale, bins=np.append(scale.bins, np.int32(-1))[self.codes])

    def build_unbinned_scale(self, max_ticks: int) -> Scale:
        """Return one bin per label. Excess labels are subsampled if ordered, else truncated."""
        stride = math.ceil(self.size / MAX_UNBINNED_LABELS)
        if self.size <= max_ticks or not self.is_ordered:
            ranks, selection_text = np.arange(min(self.size, max_ticks)), f"the first {max_ticks:,}"
            scale = self._build_categorical_scale(ranks)
        else:
            ranks, selection_text = np.arange(0, self.size, stride), f"one in every {stride:,}"
            scale = self._build_categorical_scale(ranks, math.ceil(len(ranks) / MAX_TICKS))
        if len(ranks) == self.size:
            return scale
        return replace(scale, notes=[f"shows only {selection_text} of {self.size:,} labels"])

    def locate_points(self, *, trim: bool = False) -> tuple[FloatArray, Scale]:
        """Return each row's coordinate or NaN, and the scale. With `trim`, outliers get NaN."""
        count = len(self.labels)
        if self.inferred_type not in _CONTINUOUS_TYPES:
            scale = self._build_categorical_scale(
                np.arange(count), math.ceil(count / MAX_TICKS) or 1
            )
            coordinates = np.arange(count, dtype=float)
        else:
            values, unit = self._compute_coordinates()
            first, stop = _find_inlier_slice(values) if trim else (0, count)
            coordinates = np.full(count, np.nan)
            coordinates[first:stop] = values[first:stop]
            notes = [
                f"{size:,} {side} to {format_labels([self.labels[end]])}, not drawn"
                for size, side, end in ((first, "lower, down", 0), (count - stop, "higher, up", -1))
                if size
            ]
            dates = self.labels if self.inferred_type in _DATE_TYPES else None
            scale = Scale(self.name, self.codes, count, dates=dates, unit=unit, notes=notes)
        if self.size > count:
            scale = replace(scale, notes=[*scale.notes, "the missing label is not drawn"])
        return np.append(coordinates, np.nan)[self.codes], scale

    def _build_categorical_scale(
        self, ranks: NDArray[np.integer[Any]], tick_stride: int = 1
    ) -> Scale:
        """Return a scale with one unit-width bin for each of `ranks`."""
        bins = np.full(self.size, -1, np.int32)
        bins[ranks] = range(len(ranks))
        ticks = [
            (
                int(bins[rank]),
                format_labels([self.labels[rank] if rank < len(self.labels) else None], 40),
            )
            for rank in ranks[::tick_stride].tolist()
        ]
        return Scale(self.name, bins[self.ranks], len(ranks), ticks=ticks)

    def _build_top_labels_scale(self, row_weights: RowWeights, count: int) -> Scale:
        totals = np.bincount(self.ranks, row_weights.weights)
        scale = self._build_categorical_scale(np.argsort(-totals, kind="stable")[:count])
        share = row_weights.format_share(scale.bins < 0)
        return replace(
            scale, notes=[_format_omission(share, f"is in {self.size - count:,} smaller labels")]
        )

    def _build_ordinal_scale(self) -> Scale:
        size = len(self.labels)
        labels_per_bin = _choose_steps_per_bin(size)
        tick_codes = range(0, size, math.ceil(size / MAX_TICKS))
        ticks = [(code, format_labels([self.labels[code]], 30)) for code in tick_codes]
        notes = [f"{labels_per_bin:,} labels in each bin"] if labels_per_bin > 1 else []
        bins = np.arange(size, dtype=np.int32) // labels_per_bin
        return Scale(
            self.name,
            bins,
            math.ceil(size / labels_per_bin),
            -0.5,
            labels_per_bin,
            ticks,
            notes=notes,
        )

    def _build_continuous_scale(self, row_weights: RowWeights) -> Scale:
        values, unit = self._compute_coordinates()
        first, stop = _find_inlier_slice(values)
        start, width = _choose_bins(np.unique(values[first:stop]))
        bins = np.full(len(values), -1, np.int32)
        bins[first:stop] = (values[first:stop] - start) // width
        sizes = np.bincount(bins[first:stop])
        notes = [f"{stop - first:,} labels in {len(sizes)} bins"] if sizes.max() > 1 else []
        tails = {0: (self.ranks < first, "lower, down"), -1: (self.codes >= stop, "higher, up")}
        for end, (is_in_tail, side) in tails.items():
            if is_in_tail.any():
                share = row_weights.format_share(is_in_tail)
                notes.append(
                    _format_omission(share, f"is {side} to {format_labels([self.labels[end]])}")
                )
        dates = self.labels if self.inferred_type in _DATE_TYPES else None
        return Scale(self.name, bins, len(sizes), start, width, (), dates, unit, notes)

    def _compute_coordinates(self) -> tuple[FloatArray, str]:
        """Return the labels' axis coordinates, and their unit if they are durations."""
        labels = self.labels
        if self.inferred_type in _DATE_TYPES:
            timestamps = labels.to_timestamp() if isinstance(labels, pd.PeriodIndex) else labels
            return import_optional("matplotlib.dates", "plot").date2num(timestamps), ""
        if self.inferred_type in _DURATION_TYPES:
            durations = pd.to_timedelta(
                labels.astype(str) if self.inferred_type == "time" else labels
            )
            seconds = durations.total_seconds().to_numpy()
            unit = next(
                (u for u, size in _SECONDS_PER_UNIT.items() if np.ptp(seconds) > 3 * size),
                "seconds",
            )
            return seconds / _SECONDS_PER_UNIT[unit], unit
        return labels.to_numpy(float), ""


def _get_date_limits(zone: dt.tzinfo | None) -> list[dt.datetime]:
    """Return the widest date axis: matplotlib needs the years 1 to 9999, in UTC and in `zone`."""
    zero = dt.timedelta()
    first, last = (
        (zone and zone.utcoffset(dt.datetime(year, 1, 3))) or zero for year in (1, dt.MAXYEAR)
    )
    second = dt.timedelta(seconds=1)
    return [dt.datetime.min - min(first, zero), dt.datetime.max - second - max(last, zero)]


def _is_sortable(column: pd.Series) -> bool:
    """Return whether `column` can be sorted. Labels of mixed types keep the order of the rows."""
    return column.dtype != object or pd.api.types.infer_dtype(column) in _CONTINUOUS_TYPES


def _format_omission(share: str, reason: str) -> str:
    return f"{share} {reason}, and is not drawn"


def _find_inlier_slice(values: FloatArray) -> tuple[int, int]:
    """Return the slice of the ascending `values` without infinities and sentinels such as 9999."""
    low, high = np.quantile(values[np.isfinite(values)], [0.05, 0.95], method="nearest")
    margin = OUTLIER_FACTOR * (high - low)
    return int(values.searchsorted(low - margin)), int(values.searchsorted(high + margin, "right"))


def _choose_bins(values: FloatArray) -> tuple[float, float]:
    """Return (start, width). For evenly spaced `values`, width is a multiple of their step.

    Otherwise bins would hold unequal numbers of labels, and the histogram would show aliasing.
    """
    gaps = np.diff(values) if len(values) > 1 else np.maximum(np.abs(values), 1)
    span = values[-1] - values[0]
    # Months and years count as evenly spaced, although their lengths differ.
    step = gaps.mean() if gaps.max() < 1.5 * gaps.min() else max(gaps.min(), 1e-9 * span)
    return values[0] - step / 2, step * _choose_steps_per_bin(round(span / step) + 1)


def _choose_steps_per_bin(steps: int) -> int:
    """Return a bin size that gives at most `MAX_BINS` bins, and the fullest last bin."""
    min_steps = math.ceil(steps / MAX_BINS)
    return min(
        range(min_steps, min_steps + min(min_steps, MAX_BINS)),
        key=lambda size: -steps % size / size,
    )
