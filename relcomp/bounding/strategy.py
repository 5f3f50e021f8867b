"""Choosing how a query is bounded: in closed form, by linear programs, or from outside."""

from collections.abc import Sequence
from contextlib import suppress
from enum import Enum, auto

from relcomp.bounding import margin_bounds
from relcomp.bounding.bounds_query import BoundsQuery
from relcomp.bounding.sources import Source, build_source_tables
from relcomp.errors import TooLargeError
from relcomp.fusion.two_table_bounds import build_two_table_bounds
from relcomp.model.model import Model
from relcomp.model.terms import TableTerm
from relcomp.sql.factors import Factor
from relcomp.sql.output import Output


class BoundsStrategy(Enum):
    ONE_TABLE = auto()
    TWO_TABLES = auto()
    DECOMPOSABLE = auto()
    LINEAR_PROGRAMS = auto()
    OUTER = auto()


def compute_bounds(query: BoundsQuery) -> tuple[Output, BoundsStrategy]:
    """Return the bounds of a query on a valid model. Only linear programs are solved eagerly."""
    if query.is_determined:
        return margin_bounds.build_zero_width_bounds(query), BoundsStrategy.ONE_TABLE
    if len(query.sources) == len(query.margins) == 2 and not query.weights:
        f, g = _build_operands(query, *query.margins)
        output = build_two_table_bounds(
            f, g, query.variables, query.given, query.evidence, query.mean
        )
        output = margin_bounds.replace_estimate(query, output) if query.has_fit else output
        return output, BoundsStrategy.TWO_TABLES
    if margin_bounds.has_closed_form(query):
        return margin_bounds.build_margin_bounds(query), BoundsStrategy.DECOMPOSABLE
    # The closed forms need neither SciPy nor HiGHS.
    from relcomp.bounding.program_bounds import solve_programs

    with suppress(TooLargeError, FloatingPointError):
        output, is_sharp = solve_programs(query)
        return output, BoundsStrategy.LINEAR_PROGRAMS if is_sharp else BoundsStrategy.OUTER
    return margin_bounds.build_margin_bounds(query), BoundsStrategy.OUTER


def _build_operands(query: BoundsQuery, left: Source, right: Source) -> Sequence[Model]:
    """Return two margins as models. The right one is left a conditional, which saves a join."""
    is_conditional = right.parents == set(left.scope) & set(right.scope)
    sources = [left] if is_conditional else [left, right]
    tables = list(build_source_tables(query.engine, sources, query.domains).values())
    if is_conditional:
        tables.append(right.build_table(right.scope))

    def build_model(table: Factor) -> Model:
        domains = {str(v): (query.domains.get(str(v), c.domain),) for v, c in table.scope.items()}
        return Model.from_term(query.engine, TableTerm.from_factor(table, domains=domains))

    return list(map(build_model, tables))
