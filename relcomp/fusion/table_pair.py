"""Two tables as a set of couplings, which is what their bounds are computed from.

With X shared, Y only in f and Z only in g, a distribution agrees with f ▷ g if it has the marginal
f and the conditional g(z | x). Each configuration x is a stratum of mass f(x), in which Y and Z
have any coupling of f(y | x) and g(z | x), independently of the other strata.
"""

from collections.abc import Collection
from string.templatelib import Template

from relcomp.model import queries
from relcomp.model.factor_product import Evidence, Product
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_conditional, get_weight_bounds, recode_factor
from relcomp.sql.output import OutputField
from relcomp.sql.printer import get_input_alias
from relcomp.sql.templates import SqlFragment, render_sql

# Rounding error can make probabilities that sum to 1 exceed it by this much.
PROBABILITY_TOLERANCE = 1e-14
# A narrower range, relative to its estimate, is rounding error.
WIDTH_TOLERANCE = 1e-12


def list_unshared_variables(model: Model, other: Model) -> list[str]:
    return [variable for variable in model.variables if variable not in other.schema.domains]


class TablePair:
    """The marginals of f and g that a query on `variables` under `evidence` depends on.

    Each of `variables` has its output domain in all the factors.
    """

    def __init__(self, f: Model, g: Model, variables: Collection[str], evidence: Evidence) -> None:
        self.shared = [variable for variable in f.variables if variable in g.schema.domains]
        self._evidence = evidence
        domains = (f.schema | g.schema).get_output_domains(variables)
        retained = {*self.shared, *variables, *evidence}
        self._tables = [
            recode_factor(
                queries.build_marginal(m, [v for v in m.variables if v in retained]), domains
            )
            for m in (f, g)
        ]
        self.strata = self._apply_evidence(join_factors(self._tables[:1], self.shared))

    def build_conditionals(self, variables: Collection[str]) -> list[Factor]:
        """Return f(y, evidence | x) and g(z, evidence | x), where y and z are in `variables`."""
        conditionals = []
        for table in self._tables:
            retained = [v for v in table.scope if v in self.shared or v in variables]
            unsummed = [v for v in table.scope if v in retained or v in self._evidence]
            conditional = build_conditional(join_factors([table], unsummed), self.shared)
            conditionals.append(join_factors([self._apply_evidence(conditional)], retained))
        return conditionals

    def _apply_evidence(self, table: Factor) -> Factor:
        return join_factors(Product((table,), self._evidence).apply_evidence(table.scope))


def list_weight_sql(factors: Collection[Factor]) -> list[str]:
    """Return SQL for the weight of each of `factors` in their `aggregate_join`."""
    return [
        get_weight_bounds(factor).build_linear_sql(get_input_alias(index))
        for index, factor in enumerate(factors)
    ]


def build_min_overlap_sql(a: SqlFragment, b: SqlFragment) -> Template:
    """Return SQL for max(0, a + b − 1), the least probability of two events' intersection."""
    # If one probability is 1, a + b - 1 would lose a small other one to cancellation.
    return (
        t"CASE WHEN {a} >= 1 OR {b} >= 1 THEN least({a}, {b}) "
        t"WHEN {a} + {b} > {1 + PROBABILITY_TOLERANCE} THEN {a} + {b} - 1 ELSE 0 END"
    )


def build_bound_fields(name: str, column: str) -> list[OutputField]:
    """Return the fields `lower`, `name` and `upper`, from the columns low, `column` and high."""
    if_determined = t"CASE WHEN high - low < {WIDTH_TOLERANCE} * abs({column}) THEN {column}"
    return [
        OutputField("lower", render_sql(t"{if_determined} ELSE least(low, {column}) END")),
        OutputField(name, column),
        OutputField("upper", render_sql(t"{if_determined} ELSE greatest(high, {column}) END")),
    ]
