"""`Validity`, the report of the validity test, and the checks that raise if it fails."""

from functools import cached_property, partial
from typing import TYPE_CHECKING

from relcomp.api.lazy_table import Table
from relcomp.display import html_views
from relcomp.expressions import Expression
from relcomp.lazy_imports import LazyModule
from relcomp.model import failure_report
from relcomp.model.link_summary import format_link_summary
from relcomp.model.model import Model
from relcomp.model.queries import check_evidence_possible
from relcomp.model.unused_shares import compute_report_budget, compute_unused_share
from relcomp.model.validity_check import find_first_failure

if TYPE_CHECKING:
    from relcomp.api.database import Database
    from relcomp.inference.prepared import array_results
else:
    array_results = LazyModule("relcomp.inference.prepared.array_results")

VALID_MESSAGE = "Valid: every composition is defined."


class Validity:
    """True if every composition in a model is defined; else it reports the first undefined one.

    A valid model's report shows the variables that link its tables, and their unused shares.
    """

    def __init__(self, database: "Database", model: Model) -> None:
        self._database = database
        self._model = model
        self._failure = find_first_failure(model)

    def __bool__(self) -> bool:
        return self._failure is None

    @property
    def expression(self) -> Expression | None:
        """The first undefined subexpression, in postorder."""
        return self._failure.composition.node if self._failure else None

    @cached_property
    def witnesses(self) -> Table | None:
        """The shared configurations that the right operand lacks, with the left operand's `p`."""
        if self._failure is None:
            return None
        return Table(self._database, partial(failure_report.build_witness_output, self._failure))

    @property
    def mass(self) -> float:
        """The witnesses' total probability in the left operand."""
        return self._failure.mass if self._failure else 0.0

    @cached_property
    def unused(self) -> tuple[float, ...] | None:
        """For each of a valid model's `tables`, the share of its weight on unreachable rows."""
        if self._failure is not None:
            return None
        return tuple(compute_unused_share(self._model, i) for i in range(len(self._model.terms)))

    def __repr__(self) -> str:
        if self._failure is None:
            lines = format_link_summary(self._model, compute_report_budget(self._model))
            return "\n  ".join([VALID_MESSAGE, *lines])
        return f"Invalid: {failure_report.build_failure_error(self._failure)}"

    def _repr_html_(self) -> str:
        return html_views.render_html(repr(self).splitlines())


def check_composable(database: Database, model: Model) -> Model:
    """Return `model`, or raise `NotComposableError` if one of its compositions is undefined."""
    if failure := find_first_failure(model):
        error = failure_report.build_failure_error(failure)
        error.validity = Validity(database, model)
        raise error
    return model


def check_valid(database: Database, model: Model) -> Model:
    """Return `model`, or raise if it is not composable or its evidence has probability 0."""
    check_composable(database, model)
    if not array_results.is_possible(model):
        check_evidence_possible(model.engine, model.terms[0])
    return model
