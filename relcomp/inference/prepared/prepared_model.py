"""A model in arrays, which answers each query from the cheaper of its two representations."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from relcomp.arrays import FloatArray, fetch_factor_arrays, sum_by_cell
from relcomp.config import get_config
from relcomp.expressions.ancestry import Ancestry
from relcomp.inference.prepared.calibrated_tree import CalibratedTree
from relcomp.inference.prepared.dense_tables import DenseTables, Likelihoods
from relcomp.labels.domain import Domain
from relcomp.labels.subsets import LabelSelection, LabelSubset
from relcomp.model.factor_product import Evidence
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor

# Indicator vectors and prior marginals are cached for domains of up to this many labels.
MAX_CACHED_VECTOR_LABELS = 256


class PreparedModel:
    """Computes a model's unnormalised marginals under evidence and likelihood weights.

    `tables` cost a query work on all its ancestors. `tree` is expensive to build, but then costs
    only the clusters between the evidence and the targets. Either may be absent.

    A query returns None if SQL is faster, or if a weight has several variables. It raises
    `FloatingPointError` on underflow, if it runs under `np.errstate(all="raise")`.
    """

    def __init__(self, model: Model) -> None:
        self._engine = model.engine
        self.domains: Mapping[Any, Domain] = model.schema.get_output_domains()
        self.tables: DenseTables | None = None
        self.tree: CalibratedTree | None = None
        self._ancestry = Ancestry(model.expression)
        self._priors: dict[Variable, FloatArray] = {}
        self._indicators: dict[tuple[Variable, LabelSelection], FloatArray] = {}
        # The decoded label columns of small results, by their variables and cells.
        self.label_columns: dict[object, list[Any]] = {}

    def compute_marginal(
        self, variables: Sequence[str], evidence: Evidence, weights: Sequence[Factor]
    ) -> FloatArray | None:
        """Return the weight of each configuration of `variables`, in row-major order of codes."""
        if (likelihoods := self._build_likelihoods(evidence, weights)) is None:
            return None
        related, *groups = self._ancestry.partition_variables(likelihoods, variables)
        if not groups:
            return self._sum_group(variables, likelihoods)
        sums = self._sum_group(variables, {v: likelihoods[v] for v in related})
        # Independent evidence only scales the sums.
        for group in groups:
            if sums is None:
                return None
            mass = self._sum_group((), {v: likelihoods[v] for v in group})
            sums = None if mass is None else sums * mass
        return sums

    def _sum_group(
        self, variables: Sequence[Variable], likelihoods: Likelihoods
    ) -> FloatArray | None:
        """Return `compute_marginal`. A group of one variable needs only its prior."""
        if not (group := [*variables, *likelihoods]):
            return np.ones(1)
        if len(group) > 1 or self.domains[group[0]].size > MAX_CACHED_VECTOR_LABELS:
            return self._sum_by_cheapest(variables, likelihoods)
        if (prior := self._priors.get(group[0])) is None:
            if (prior := self._sum_by_cheapest(group, {})) is None:
                return None
            self._priors[group[0]] = prior
        return prior if variables else np.add.reduce(prior * likelihoods[group[0]], keepdims=True)

    def _sum_by_cheapest(
        self, variables: Sequence[Variable], likelihoods: Likelihoods
    ) -> FloatArray | None:
        tables, tree, sums = self.tables, self.tree, None
        if tables and tree:
            max_rows = _estimate_break_even_rows(tables, (*variables, *likelihoods))
            sums = tree.compute_marginal(variables, likelihoods, max_rows)
        if tables and sums is None:
            sums = tables.compute_marginal(variables, likelihoods)
        if tree and sums is None:
            sums = tree.compute_marginal(variables, likelihoods, tree.max_rows)
        return sums

    def compute_mass(self, evidence: Evidence, weights: Sequence[Factor]) -> float | None:
        sums = self.compute_marginal((), evidence, weights) if evidence or weights else [1.0]
        return None if sums is None else float(sums[0])

    def compute_marginals(
        self, variables: Sequence[str], evidence: Evidence, weights: Sequence[Factor]
    ) -> list[FloatArray] | None:
        """Return the marginal of each of `variables`."""
        if (likelihoods := self._build_likelihoods(evidence, weights)) is None:
            return None
        tables, tree, marginals = self.tables, self.tree, None
        if tables:
            max_cost = tree.estimate_marginals_cost() if tree else math.inf
            marginals = tables.compute_marginals(variables, likelihoods, max_cost)
        if tree and marginals is None:
            marginals = tree.compute_marginals(variables, likelihoods)
        return marginals

    def _build_likelihoods(
        self, evidence: Evidence, weights: Sequence[Factor]
    ) -> Likelihoods | None:
        """Return `evidence` and `weights` as one weight per label of each variable."""
        likelihoods = {v: self._get_indicator(v, labels) for v, labels in evidence.items()}
        for weight in weights:
            if len(weight.scope) != 1:
                return None
            variable, values = self._to_label_weights(weight)
            likelihoods[variable] = values * likelihoods.get(variable, 1.0)
        return likelihoods

    def _get_indicator(self, variable: Variable, labels: LabelSelection) -> FloatArray:
        values = self._indicators.get((variable, labels))
        if values is None:
            domain = self.domains[variable]
            if isinstance(labels, LabelSubset):
                return labels.map_to_domain(domain).to_mask().astype(float)
            values = np.zeros(domain.size)
            for code in domain.find_codes(labels).values():
                values[code] = 1
            if len(labels) == 1 and domain.size <= MAX_CACHED_VECTOR_LABELS:
                self._indicators[variable, labels] = values
        return values

    def _to_label_weights(self, weight: Factor) -> tuple[Variable, FloatArray]:
        rows = fetch_factor_arrays(self._engine, weight, self.domains)
        ((variable, codes),) = rows.codes.items()
        return variable, sum_by_cell(codes, rows.weights, self.domains[variable].size)


def _estimate_break_even_rows(tables: DenseTables, variables: Sequence[Variable]) -> float:
    """Return the row count that a tree processes in the time of one query on `tables`."""
    mean_cost = tables.total_cost / max(tables.query_count, 1)
    return max(tables.estimate_read_cost(variables), mean_cost) / get_config().array_costs.row
