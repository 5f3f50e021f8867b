"""Terms: the distributions at the leaves of an expression.

A term is a table (`TableTerm`), or is derived from another model (`derived_terms.DerivedTerm`).
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

from relcomp.engine.bounded_cache import BoundedCache
from relcomp.labels.domain import Domain
from relcomp.model.factor_product import Product
from relcomp.model.term_metadata import TermMetadata
from relcomp.model.trampoline import Recursive, wrap_result
from relcomp.sql.factors import Factor
from relcomp.sql.operators import build_conditional
from relcomp.uncertainty.replicate_weights import ReplicateWeights

if TYPE_CHECKING:
    from relcomp.model.model import Model

# A variable's domain in each table that has it. The leftmost determines its output dtype.
type Domains = Mapping[str, tuple[Domain, ...]]

MAX_TERM_CACHE_ENTRIES = 32


class TermCache:
    """Cached results for one term. They never change a query's result.

    `is_possible` is set once the term's evidence is known to have positive probability.
    """

    def __init__(self) -> None:
        self.is_possible = False
        self.total: float | None = None

    # These are lazy, because every query creates a derived term and most never use them.
    @cached_property
    def operand_products(self) -> BoundedCache[frozenset[str], Product]:
        """Collapsed operands, by their variables."""
        return BoundedCache(MAX_TERM_CACHE_ENTRIES)

    @cached_property
    def conditionals(self) -> BoundedCache[frozenset[str], Factor]:
        """Conditional tables, by their given variables."""
        return BoundedCache(MAX_TERM_CACHE_ENTRIES)

    def inherit_from(self, other: TermCache) -> None:
        """Copy the entries of `other` that are invariant under marginalising and renaming."""
        self.is_possible, self.total = other.is_possible, other.total


@dataclass(frozen=True, eq=False, repr=False)
class Recipe:
    """How a term was computed from models that have a survey design. Redaction removes it.

    Attributes:
        operation: The name of the public function, for messages.
        rebuild: Repeats the operation on replicates of `inputs`. If it is None, the term's sampling
            error cannot be estimated.
        term_index: The term's index in the result of `rebuild`.
        variables: The term's variables in that result, before any renaming.
        is_lazy: Whether the term holds no computed weight, but only plans over the inputs' tables.
        get_arguments: Returns the JSON values from which `persistence.recipe_codec` restores
            `rebuild`. If it is None, the recipe cannot be saved.
    """

    operation: str
    inputs: "tuple[Model, ...]"
    rebuild: "Callable[..., Model] | None"
    term_index: int
    variables: tuple[str, ...]
    is_lazy: bool
    get_arguments: Callable[[], Mapping[str, Any]] | None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Term(ABC):
    """A distribution that is one leaf of an expression. `name` is its display name, if any.

    `total` is its weight before normalising, or None if that is derived from another model's.
    """

    domains: Domains
    name: str | None = None
    total: float | None = None
    metadata: TermMetadata = field(default_factory=TermMetadata)
    recipe: Recipe | None = None
    # `replace` gives the copy an empty cache.
    cache: TermCache = field(default_factory=TermCache, init=False)

    @abstractmethod
    def build_product(self, query_variables: Collection[str]) -> Recursive[Product]:
        """Return a product whose marginal on `query_variables` is that of the term."""

    def build_operand(self, query_variables: Collection[str]) -> Recursive[Product]:
        """Return `build_product` in the form that is best for multiplying with other terms."""
        return self.build_product(query_variables)

    def build_quotient(self, given: frozenset[str]) -> Product | None:
        """Return the term divided by its marginal on `given`, or None if it has no direct form."""
        return None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TableTerm(Term):
    """A normalised table. `conditionals` are precomputed quotients, by their given variables.

    `replicates` is set if the table was loaded with a survey design. One such replicate may itself
    be a table, which alone can have negative weights.
    """

    table: Factor
    conditionals: Mapping[frozenset[str], Factor] = field(default_factory=dict)
    replicates: ReplicateWeights | None = None
    has_negative_weights: bool = False

    @classmethod
    def from_factor(
        cls,
        table: Factor,
        total: float = 1.0,
        name: str | None = None,
        *,
        domains: Domains | None = None,
        conditionals: Mapping[frozenset[str], Factor] | None = None,
    ) -> Self:
        """Return the term for a normalised, unfiltered `table`. `domains` may have more labels."""
        domains = domains or {str(v): (column.domain,) for v, column in table.scope.items()}
        return cls(
            table=table, domains=domains, total=total, name=name, conditionals=conditionals or {}
        )

    def build_product(self, query_variables: Collection[str]) -> Recursive[Product]:
        return wrap_result(Product((self.table,)))

    def build_quotient(self, given: frozenset[str]) -> Product:
        return Product((self.get_conditional(given),))

    def get_conditional(self, given: frozenset[str]) -> Factor:
        """Return the table divided by its marginal on `given`, building it on first use."""
        factor = self.conditionals.get(given) or self.cache.conditionals.get(given)
        if factor is None:
            factor = build_conditional(self.table, [v for v in self.domains if v in given])
            self.cache.conditionals[given] = factor
        return factor
