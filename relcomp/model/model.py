"""The `Model` type, an expression with a distribution for each term, and its `Schema`."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from relcomp.config.costs import Costs
from relcomp.engine.bounded_cache import BoundedCache
from relcomp.engine.engine import Engine
from relcomp.errors import InputError, build_unknown_name_error
from relcomp.expressions import Expression
from relcomp.labels.canonical import check_variable_names, fold_name
from relcomp.labels.domain import Domain
from relcomp.model.factor_product import Product
from relcomp.model.lowering import lower_expression
from relcomp.model.terms import Domains, Term
from relcomp.model.trampoline import Recursive

MAX_CACHED_PROJECTIONS = 512


@dataclass
class ValidityCache:
    """The cached outcome of a validity test, which has run if `is_known`.

    `failure` is the `validity_check.CompositionFailure`, or None. `label_check_pending` is set for
    a composition that has not yet passed `label_check.check_labels`.
    """

    is_known: bool = False
    failure: Any = None
    label_check_pending: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Schema:
    """The ordered variables of a model or a relation, their domains, and the owning engine."""

    engine: Engine
    domains: Domains
    variables_by_folded_name: dict[str, str]

    @classmethod
    def from_domains(cls, engine: Engine, domains: Domains) -> Schema:
        return cls(engine, domains, {fold_name(variable): variable for variable in domains})

    @property
    def costs(self) -> Costs:
        """The cost model of the backend that runs its queries."""
        return self.engine.backend.costs

    @cached_property
    def _projections(self) -> BoundedCache[tuple[object, ...], Schema]:
        return BoundedCache(MAX_CACHED_PROJECTIONS)

    @cached_property
    def variables(self) -> tuple[str, ...]:
        return tuple(self.domains)

    @cached_property
    def leaf_expression(self) -> Expression:
        """The expression of one term with these variables."""
        return Expression.term(self.domains)

    def get_output_domains(self, variables: Iterable[str] | None = None) -> dict[str, Domain]:
        """Return the domain that determines each variable's output dtype and label order."""
        return {v: self.domains[v][0] for v in (self.domains if variables is None else variables)}

    def check_variables(self, variables: Iterable[object]) -> tuple[str, ...]:
        """Return `variables` as a tuple. Raise unless they are distinct variables of the schema."""
        names = []
        for name in variables:
            if isinstance(name, str) and name in self.domains:
                names.append(name)
            elif isinstance(name, list | tuple | set | frozenset):
                raise InputError(
                    f"{name!r} is a collection, where one variable's name is expected.",
                    f"Pass the names one by one, or unpack them: *{name!r}.",
                )
            else:
                raise build_unknown_name_error("variable", name, self.variables, "this table")
        if len(set(names)) < len(names):
            check_variable_names(names)
        return tuple(names)

    def select_domains(self, variables: Iterable[object]) -> Domains:
        return {v: self.domains[v] for v in self.check_variables(variables)}

    def project(self, variables: Iterable[object]) -> Schema:
        """Return the schema of `variables`. It is cached, because queries tend to recur."""
        names = tuple(variables)
        try:
            projection = self._projections.get(names)
        except TypeError:
            # An unhashable name is reported by `check_variables`.
            projection = None
        if projection is None:
            projection = Schema.from_domains(self.engine, self.select_domains(names))
            self._projections[names] = projection
        return projection

    def __or__(self, other: Schema) -> Schema:
        if self.engine is not other.engine:
            raise InputError(
                "These tables are in two different databases.",
                "Load both with the same `db.distribution`, or both with `rc.distribution`.",
            )
        domains = {**self.domains, **other.domains}
        for key in self.variables_by_folded_name.keys() & other.variables_by_folded_name.keys():
            variable = self.variables_by_folded_name[key]
            check_variable_names(dict.fromkeys([variable, other.variables_by_folded_name[key]]))
            domains[variable] = tuple(
                dict.fromkeys(self.domains[variable] + other.domains[variable])
            )
        return Schema(
            self.engine, domains, self.variables_by_folded_name | other.variables_by_folded_name
        )


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """An expression, with one of `terms` for each of its leaves.

    It references its operands' terms but not the operands, so that a long chain takes linear
    memory. `validity` is that of the whole model. `composition_validities` has one entry per
    composition, in postorder, which it shares with the models that it was composed from.
    """

    schema: Schema
    expression: Expression
    terms: tuple[Term, ...]
    composition_validities: tuple[ValidityCache, ...] = ()
    validity: ValidityCache = field(default_factory=ValidityCache)

    @classmethod
    def from_term(cls, engine: Engine, term: Term) -> Model:
        schema = Schema.from_domains(engine, term.domains)
        return cls(schema, schema.leaf_expression, (term,))

    @property
    def engine(self) -> Engine:
        return self.schema.engine

    @property
    def costs(self) -> Costs:
        return self.schema.costs

    @property
    def variables(self) -> tuple[str, ...]:
        return self.schema.variables

    @property
    def name(self) -> str | None:
        """The display name of its only term, or None."""
        return self.terms[0].name if len(self.terms) == 1 else None

    def __rshift__(self, right: Model) -> Model:
        return Model(
            self.schema | right.schema,
            self.expression >> right.expression,
            self.terms + right.terms,
            (*self.composition_validities, *right.composition_validities, ValidityCache()),
        )

    def build_product(self, query_variables: Collection[str]) -> Recursive[Product]:
        """Return a product whose marginal on `query_variables` is that of the model."""
        return lower_expression(self.expression, self.terms, query_variables, self.costs)


def set_label_check(composed: Model, *, enabled: bool) -> Model:
    """Enable or disable the label check for the last composition of `composed`, in place.

    `Model.__rshift__` leaves the check disabled, so internal compositions are exempt.
    """
    composed.composition_validities[-1].label_check_pending = enabled
    return composed
