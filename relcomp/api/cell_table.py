"""Result tables that compare the cells of several margins."""

from collections.abc import Sequence
from functools import partial
from numbers import Integral
from typing import TYPE_CHECKING

from relcomp.api.lazy_table import Table
from relcomp.errors import InputError, NotConvergedError

if TYPE_CHECKING:
    from relcomp.api.database import Database
    from relcomp.fitting.cell_comparison import Comparison
    from relcomp.fitting.diagnosis.cell_listing import Diagnosis


class CellTable(Table):
    """Cells of several margins: `margin` (an index from 0), `cell` (as text), and two values."""

    def __init__(
        self,
        database: "Database",
        comparisons: "Sequence[Comparison]",
        value_names: tuple[str, str],
    ) -> None:
        from relcomp.fitting.cell_comparison import concatenate_comparisons

        super().__init__(
            database, partial(concatenate_comparisons, database._engine, comparisons, value_names)
        )
        self._comparisons = comparisons
        self._value_names = value_names

    def of(self, margin: int) -> Table:
        """Return the rows of one margin, with a column per variable instead of `cell`."""
        return Table(
            self.database,
            partial(get_margin(self._comparisons, margin).to_output, self._value_names),
        )


def get_margin[T](margins: Sequence[T], index: int) -> T:
    if not (isinstance(index, Integral) and 0 <= index < len(margins)):
        raise InputError(f"`margin` must be an index from 0 to {len(margins) - 1}, not {index!r}.")
    return margins[index]


def build_not_converged_error(
    database: Database,
    diagnosis: Diagnosis,
    residuals: Sequence[Comparison],
    partial_result: object,
) -> NotConvergedError:
    error = NotConvergedError(diagnosis.reason, *diagnosis.hints)
    # A note appears in tracebacks but not on the command line, where attributes are of no use.
    error.add_note("`.residuals` lists the missed cells, and `.partial` is the best fit.")
    error.residuals = CellTable(database, residuals, ("target", "fitted"))
    error.partial = partial_result
    return error
