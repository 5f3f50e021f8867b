"""Each replicate's sums of a model by group, from which every table's statistic is computed.

The arrays strategy translates the plan once, and evaluates it for batches of replicates. A model
that holds computed weights, such as a fit, is rebuilt and planned for each replicate instead.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray
from relcomp.arrays.row_matching import rank_shared_cells
from relcomp.arrays.strategy import record_strategy
from relcomp.config import get_config
from relcomp.engine.thread_pool import map_ahead
from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import TooLargeError
from relcomp.inference.replication.plan_translation import PlanTranslator
from relcomp.inference.replication.replicate_models import Survey, map_replicate_models
from relcomp.inference.replication.weight_graph import BatchEvaluator, Node
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.factor_product import Product, marginalize_factors
from relcomp.model.model import Model
from relcomp.model.recipes import list_nested_terms, list_survey_tables
from relcomp.model.terms import TableTerm
from relcomp.model.trampoline import run_trampoline
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.factors import Factor
from relcomp.sql.operators import recode_factor
from relcomp.sql.steps import LogBounds
from relcomp.uncertainty.schemes import ReplicateScheme

# The memory for each value of a batch, which includes its temporary copies.
BATCH_VALUE_BYTES = 32


class SumQuery(NamedTuple):
    """For each array of `values`, the sum of p × values[code of `variable`] by `groups`.

    Without a `variable`, there is one sum, of p. `has_total` asks for the model's total too.
    """

    groups: Mapping[str, Domain]
    variable: str | None = None
    values: Sequence[FloatArray] = ()
    has_total: bool = False


class Sums(NamedTuple):
    """Arrays of shape (replicates, groups), up to one factor per replicate, and the totals."""

    sums: Sequence[FloatArray]
    totals: FloatArray


class GroupSums:
    """The `query` on a valid `model`. `codes` has the groups, and `main` the full-sample sums."""

    def __init__(self, model: Model, query: SumQuery) -> None:
        self._model, self._query = model, query
        self._is_lazy = get_config().forced_strategy != "sql" and all(
            term.recipe is None or term.recipe.is_lazy for term in list_nested_terms(model)
        )
        record_strategy("replicates", "arrays" if self._is_lazy else "sql")
        self._plan = _SumPlan(model, query, list_survey_tables(model) if self._is_lazy else [])
        self.codes, self.main = self._plan.codes, self._plan.main

    def iter_batches(
        self, surveys: Sequence[Survey]
    ) -> Iterator[tuple[ReplicateScheme, slice, Sums]]:
        if not self._is_lazy:
            yield from map_replicate_models(self._compute_aligned_sums, self._model, surveys)
            return
        memory_limit = self._model.engine.backend.memory_limit
        for survey in surveys:
            evaluator = BatchEvaluator(self._plan.roots, survey)
            if (batch_limit := memory_limit // (BATCH_VALUE_BYTES * evaluator.row_count)) < 1:
                raise TooLargeError(
                    f"One replicate of this result has {evaluator.row_count:,} intermediate "
                    "values, which exceed the memory limit.",
                    "Ask for a `marginal` on fewer variables, or narrow it with `given`.",
                )
            thread_count = min(pa.cpu_count(), batch_limit)
            batches = list(
                evaluator.iter_batches(memory_limit // (BATCH_VALUE_BYTES * thread_count))
            )
            results = map_ahead(evaluator.evaluate_batch, batches, thread_count)
            for batch, weights in zip(batches, results, strict=True):
                yield survey[0], batch, self._plan.collect_sums(weights)

    def _compute_aligned_sums(self, replicate: Model) -> Sums:
        """Return the sums of the model `replicate`, in the order of the full sample's groups."""
        plan = _SumPlan(replicate, self._query, [])
        if all(np.array_equal(codes, plan.codes[v]) for v, codes in self.codes.items()):
            return plan.main
        main_cells, cells, cell_count = rank_shared_cells(
            replicate.engine, self.codes, plan.codes, list(self.codes)
        )
        sums = [np.bincount(cells, row, cell_count)[None, main_cells] for (row,) in plan.main.sums]
        return Sums(sums, plan.main.totals)


class _SumPlan:
    """The nodes of a query's sums, followed by those of its total."""

    def __init__(self, model: Model, query: SumQuery, survey_tables: Sequence[TableTerm]) -> None:
        variables = [*query.groups, *([query.variable] if query.variable else [])]
        factors = queries.filter_factors(run_trampoline(model.build_product(variables)), variables)
        value_step = None
        if query.variable:
            factors.append(_build_value_factor(model, query.variable))
            value_step = factors[-1].step
        translator = PlanTranslator(model.engine, survey_tables, value_step)
        table = recode_factor(marginalize_factors(factors, query.groups, model.costs), query.groups)
        with np.errstate(all="ignore"):
            values = [*query.values, *([] if query.values else [None])]
            self.roots = [translator.translate_step(table.step, v) for v in values]
            self._sum_count = len(self.roots)
            self.codes: dict[Variable, IntArray] = {
                v: self.roots[0].codes[table.variables.index(v)] for v in query.groups
            }
            self._total_factor = 1.0
            if query.has_total:
                self._plan_total(model, translator, survey_tables)
            self.main = self.collect_sums([root.weights[None] for root in self.roots])

    def _plan_total(
        self, model: Model, translator: PlanTranslator, survey_tables: Sequence[TableTerm]
    ) -> None:
        """Append the numerator and the denominator of each factor of `queries.compute_total`."""

        def translate_mass(product: Product) -> Node:
            mass = marginalize_factors(product.apply_evidence(), (), model.costs)
            return translator.translate_step(mass.step)

        term = model.terms[0]
        while isinstance(term, DerivedTerm) and term.total is None:
            if term.conditioned_variables:
                product = run_trampoline(term.base.build_product(term.conditioned_variables))
                self.roots += map(translate_mass, [term.apply_conditioning(product), product])
            term = term.base.terms[0]
        if isinstance(term, TableTerm) and term in survey_tables:
            self.roots += [
                translate_mass(Product((term.table,))),
                Node(codes=(), weights=np.ones(1)),
            ]
        else:
            assert term.total is not None
            self._total_factor = term.total

    def collect_sums(self, weights: Sequence[FloatArray]) -> Sums:
        """Return the sums, given the weights of `roots` for one batch."""
        sums, masses = weights[: self._sum_count], weights[self._sum_count :]
        totals = np.full((len(sums[0]), 1), self._total_factor)
        for numerator, denominator in zip(masses[::2], masses[1::2], strict=True):
            totals *= numerator / denominator
        return Sums(sums, totals)


def _build_value_factor(model: Model, variable: str) -> Factor:
    """Return a table with a row for each label of `variable`. It is never uploaded."""
    domain = model.schema.domains[variable][0]
    columns = {variable: (domain, np.arange(domain.size, dtype=np.int32))}
    return build_factor_from_arrays(
        model.engine, "values", columns, {"p": np.ones(domain.size)}, LogBounds(0.0, 0.0)
    )
