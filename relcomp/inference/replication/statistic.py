"""The description of a table whose sampling errors can be estimated."""

from typing import Literal, NamedTuple

from relcomp.model.model import Model

type StatisticName = Literal["p", "count", "mean", "sum", "std", "quantile"]


class Statistic(NamedTuple):
    """The last column of a table of `model`.

    Attributes:
        by: The variables that it is conditional on, which are the model's first. A `mean`, `sum`,
            `std` or `quantile` is of the only other variable.
        parameter: The `q` of a quantile, or the fixed total of the counts.
    """

    name: StatisticName
    model: Model
    by: tuple[str, ...] = ()
    parameter: float | None = None
