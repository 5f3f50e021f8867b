"""The value column of a plot: numbers, or labels such as the dates of a quantile."""

from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.display.axis_scales import AxisLabels, Scale
from relcomp.display.plot_helpers import format_labels, format_number
from relcomp.labels.domain import Domain
from relcomp.lazy_imports import pd


class AxisValues(NamedTuple):
    """Each row's coordinate on the value axis, or NaN if it has none.

    `scale` configures that axis if the values are not numbers. `is_mass` is true for
    probabilities and counts, whose colour scale starts at 0.
    """

    name: str
    column: "pd.Series"
    coordinates: FloatArray
    scale: Scale | None
    is_mass: bool

    @classmethod
    def from_column(cls, name: str, column: pd.Series, domain: Domain | None) -> AxisValues:
        column = column.rename(name) if domain else column
        if domain is not None and not (labels := AxisLabels(column, domain)).is_numeric:
            return cls(name, column, *labels.locate_points(), is_mass=False)
        numbers = column.to_numpy(float, na_value=np.nan)
        coordinates = np.where(np.isfinite(numbers), numbers, np.nan)
        return cls(name, column, coordinates, None, is_mass=column.name in ("p", "count"))

    def format_texts(self) -> list[str]:
        return list(map(self._format_value, self.column))

    def _format_value(self, value: Any) -> str:
        if pd.isna(value):
            return "no value"
        return format_labels([value]) if self.scale else format_number(float(value))
