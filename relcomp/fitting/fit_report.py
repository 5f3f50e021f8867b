"""`FitReport`: the convergence summary that is stored in a fit's metadata and saved with it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from relcomp.errors import InputError, format_list
from relcomp.model.term_metadata import strip_directory

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from relcomp.api.cell_table import CellTable

MAX_REPORTED_MARGINS = 12


@dataclass(frozen=True, repr=False)
class FitReport:
    """The summary of a fit. `names`, `variables`, `totals` and `errors` have an entry per margin.

    The margins themselves are not saved. In the `cells` of a loaded fit, a margin's `target` is
    the fit's own count, or NaN if that margin was not met.

    Attributes:
        tol: The requested tolerance.
        names: The file or table that the margin was read from, or None.
        variables: The margin's variables.
        totals: The margin's weight before normalising, or the sum of a control's targets.
        errors: The largest difference in `p` between the margin and the fit, over its cells.
            A soft target is compared with its optimal value under the penalty.
        history: The largest error after each sweep. Empty if the margins were only composed.
        extended: The variables over which `start` was extended uniformly.
        emptied: The share of `start` that has no weight in the fit, because a margin is empty
            there. None if there is no start. Also None if `start` was extended, the support is too
            large to join, and computing the share would cost more than 30 sweeps.
        misses: For a control, the root mean square of its soft targets' misses, each over its `sd`;
            None for a margin. Empty if there are only margins.
        free_rows: The number of rows of the extended `start` that add nothing to a control's
            targets; or None if counting is too costly. Empty if there are only margins.
    """

    tol: float
    names: tuple[str | None, ...]
    variables: tuple[tuple[str, ...], ...]
    totals: tuple[float, ...]
    errors: tuple[float, ...]
    history: tuple[float, ...]
    extended: tuple[str, ...]
    emptied: float | None = None
    misses: tuple[float | None, ...] = ()
    free_rows: tuple[int | None, ...] = ()
    _cells: "Callable[[], CellTable] | None" = field(default=None, compare=False)

    @property
    def cells(self) -> CellTable:
        """A table of all targets: `margin`, `cell`, and the counts `target` and `fitted`."""
        if not self._cells:
            raise InputError(
                "`cells` is unavailable, because this report is a detached copy.",
                "Read `fit_report.cells` from the fitted distribution.",
            )
        return self._cells()

    def is_margin(self, index: int) -> bool:
        return not self.misses or self.misses[index] is None

    @property
    def _margin_totals(self) -> list[float]:
        return [total for index, total in enumerate(self.totals) if self.is_margin(index)]

    @property
    def total(self) -> float:
        """The first margin's total, to which all margins are scaled; 0 without a margin."""
        return next(iter(self._margin_totals), 0.0)

    @property
    def sweeps(self) -> int:
        return len(self.history)

    @property
    def converged(self) -> bool:
        """Whether every cell of every margin is within `tol`."""
        return max(self.errors) <= self.tol

    def plot(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the largest error after each sweep. Needs the extra `plot`."""
        from relcomp.display import fit_plots

        return fit_plots.draw_convergence(self.history or [max(self.errors)], self.tol, ax)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "_cells"}
        return state | {"names": tuple(map(strip_directory, self.names))}

    def __repr__(self) -> str:
        is_composed = self.converged and not self.sweeps
        method_text = (
            "by composition" if is_composed else f"after {format_count(self.sweeps, 'sweep')}"
        )
        lines = [f"{'Fitted' if self.converged else 'Not fitted'} to {self.tol:g} {method_text}."]
        totals = self._margin_totals or [0]
        if not math.isclose(low := min(totals), high := max(totals)):
            lines.insert(
                0,
                f"The margins' totals differ, from {low:,.10g} to {high:,.10g}. "
                f"Each was scaled to the first, {self.total:,.10g}.",
            )
        margins = list(zip(self.names, self.variables, self.totals, self.errors, strict=True))
        for index, (name, variables, total, error) in enumerate(margins[:MAX_REPORTED_MARGINS]):
            miss = self.misses and self.misses[index]
            free_count = self.free_rows and self.free_rows[index]
            lines.append(
                f"  {format_margin_name(index, name)} over {format_list(variables)}: "
                f"total {total:,.10g}, "
                + (f"missed by {miss:.2g} sd" if miss else f"error {error:.1e}")
                + (f", {format_count(free_count, 'row')} free" if free_count else "")
            )
        if len(margins) > MAX_REPORTED_MARGINS:
            lines.append(f"  and {len(margins) - MAX_REPORTED_MARGINS:,} more")
        if self.extended:
            lines.append(f"  start was extended uniformly over {format_list(self.extended)}")
        if self.emptied is not None:
            share = f"{100 * self.emptied:.3g}%" if self.emptied else "none"
            lines.append(f"  {share} of start was emptied")
        return "\n".join(lines)


def format_margin_name(index: int, name: str | None, argument: str = "margins") -> str:
    return f"{argument}[{index}]" + (f" ({name})" if name else "")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
