"""Derived terms: marginalised, conditioned or reweighted models that compose as one term."""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import cast

from relcomp.config import get_config
from relcomp.expressions.running_intersection import compute_boundaries
from relcomp.model.factor_product import Evidence, Product, intersect_evidence, multiply_products
from relcomp.model.model import Model, Schema
from relcomp.model.term_metadata import TermMetadata
from relcomp.model.terms import Term
from relcomp.model.trampoline import Recursive, run_trampoline
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_conditional, mark_reusable, normalize_factor

_EMPTY_METADATA = TermMetadata()


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DerivedTerm(Term):
    """The model `base` times `weights`, given `evidence`, summed to `domains` and normalised.

    `weights` and `evidence` refer to variables of `base`. If `total` is None, the term's total is
    that of `base` times the share of the mass that conditioning retains.
    """

    base: Model
    evidence: Evidence = field(default_factory=dict)
    weights: tuple[Factor, ...] = ()

    @property
    def conditioned_variables(self) -> list[str]:
        """The variables of the evidence and of the weights."""
        scopes = chain(self.evidence, *(factor.scope for factor in self.weights))
        return [variable for variable in scopes if isinstance(variable, str)]

    def apply_conditioning(self, product: Product) -> Product:
        """Return `product` times the term's weights, restricted to its evidence."""
        weights = Product(self.weights, is_normalized=not self.weights)
        return multiply_products([product, weights]).add_evidence(self.evidence)

    def build_product(self, query_variables: Collection[str]) -> Recursive[Product]:
        return self.apply_conditioning(
            (yield self.base.build_product({*query_variables, *self.conditioned_variables}))
        )

    def build_operand(self, query_variables: Collection[str]) -> Recursive[Product]:
        key = frozenset(query_variables)
        if (cached := self.cache.operand_products.get(key)) is not None:
            return cached
        product: Product = yield self.build_product(key)
        cell_count = math.prod(self.domains[variable][0].size for variable in key)
        # Collapsing a small operand to one table keeps nesting from lengthening plans.
        if cell_count <= get_config().max_collapsed_cells:
            table = join_factors(product.marginalize(key, self.base.costs))
            table = table if product.is_normalized else normalize_factor(table)
            self.cache.operand_products[key] = product = Product((mark_reusable(table),))
        return product

    def build_quotient(self, given: frozenset[str]) -> Product | None:
        if self.metadata.parents:
            return self._divide_base(given) if self.metadata.parents <= given else None
        return None if self.metadata.prior is None else self._multiply_conditionals(given)

    def _divide_base(self, given: frozenset[str]) -> Product | None:
        """Return the quotient of `base`, in which `weights` cancel, if `base` is one table."""
        if (table := self.cache.conditionals.get(given)) is None:
            (source,) = self.base.terms
            product = run_trampoline(source.build_operand(self.domains))
            factors = product.marginalize(self.domains, self.base.costs)
            if len(factors) > 1:
                return None
            joint = join_factors(factors, self.domains)
            joint = joint if product.is_normalized else normalize_factor(joint)
            table = build_conditional(joint, [v for v in self.domains if v in given])
            self.cache.conditionals[given] = table
        return Product((table,))

    def _multiply_conditionals(self, given: frozenset[str]) -> Product | None:
        """Return the quotient of a smoothed sequence: the tables after its parents' terms."""
        scopes, start = self.base.expression.terms, len(given)
        if frozenset().union(*scopes[:start]) != given:
            return None
        pairs = zip(self.base.terms[start:], compute_boundaries(scopes)[start:], strict=True)
        return multiply_products(
            cast(Product, term.build_quotient(boundary)) for term, boundary in pairs
        )


def unwrap_derived(model: Model) -> tuple[Model, Evidence, tuple[Factor, ...]]:
    """Return the base, evidence and weights of `model`, so that derived terms need not nest."""
    term = model.terms[0]
    is_transparent = len(model.terms) == 1 and term.total is None and not term.recipe
    if is_transparent and isinstance(term, DerivedTerm):
        return term.base, term.evidence, term.weights
    return model, {}, ()


def _derive_model(
    model: Model, schema: Schema, evidence: Evidence, weights: tuple[Factor, ...]
) -> Model:
    base, base_evidence, base_weights = unwrap_derived(model)
    term = DerivedTerm(
        base=base,
        domains=schema.domains,
        evidence=intersect_evidence(base_evidence, evidence),
        weights=base_weights + weights,
        metadata=_EMPTY_METADATA if base is model else model.terms[0].metadata,
    )
    if base is not model and not (evidence or weights):
        term.cache.inherit_from(model.terms[0].cache)
    return Model(schema, schema.leaf_expression, (term,))


def marginalize_model(model: Model, variables: Iterable[object]) -> Model:
    return _derive_model(model, model.schema.project(variables), {}, ())


def condition_model(model: Model, evidence: Evidence, weights: Iterable[Factor] = ()) -> Model:
    """Return `model` times the factors `weights`, conditioned on `evidence`."""
    return _derive_model(model, model.schema, evidence, tuple(weights))


def divide_by_parents(model: Model, parents: Collection[str]) -> Model:
    """Return the conditional table of a one-term `model`, with uniformly distributed `parents`.

    After an operand that has `parents`, it composes like `model`. No result computed from it
    reveals the counts of `parents`.
    """
    product = run_trampoline(model.build_product(parents))
    term = DerivedTerm(
        base=model,
        domains=model.schema.domains,
        weights=product.invert_marginal(parents, model.costs).factors,
        total=1.0,
        metadata=TermMetadata(parents=frozenset(parents)),
    )
    # The validity test checks the evidence of `base`, and the weights exclude no row.
    term.cache.is_possible = True
    return Model(model.schema, model.schema.leaf_expression, (term,))
