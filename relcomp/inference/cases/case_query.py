"""The factors that a query over many cases needs, and their division into batches of cases.

`posteriors`, `log_probabilities` and `impute` all start here.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property

from relcomp.arrays import IntArray
from relcomp.config import get_config
from relcomp.engine.uploads import build_index_column
from relcomp.inference.cases.case_batch import CaseBatch
from relcomp.inference.cases.case_encoding import UNOBSERVED, EncodedCases, find_known_cases
from relcomp.inference.cases.case_feasibility import find_possible_cases, may_have_zeros
from relcomp.inference.cases.factor_relevance import (
    ALL_CASES,
    find_connected_cases,
    find_required_cases,
    to_bitset,
    unpack_bitset,
)
from relcomp.labels.domain import Domain, iter_blocks
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.trampoline import run_trampoline
from relcomp.optimizer.cardinality import Variable
from relcomp.sql.domain_alignment import align_domains
from relcomp.sql.factors import UNIT_FACTOR, Factor
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query, set_unit_weights
from relcomp.sql.steps import LogBounds

# A batch holds a few values in Python for each pair of a case and a factor.
MAX_CASE_FACTOR_PAIRS = 16_000_000


class CaseQuery:
    """A query on `targets` for many cases, with the factors of `model` that it needs.

    `case_indices` are the cases without an unknown label. A batch drops the codes of an observed
    variable, so a target that some case observes is read from a copy. `output_variables` has the
    variable to read for each target.
    """

    def __init__(self, model: Model, cases: EncodedCases, targets: Sequence[str]) -> None:
        self.model, self.case_count, self.targets = model, cases.case_count, targets
        self.codes: dict[Variable, IntArray] = {v: cases.codes[v] for v in cases.observed_variables}
        self.case_indices = find_known_cases(cases.case_count, self.codes.values())
        query_variables = {*map(str, self.codes), *targets}
        self.product = run_trampoline(model.build_product(query_variables))
        self.domains = model.schema.get_output_domains()
        factors = align_domains(self.product.apply_evidence(query_variables), self.domains)
        self.factors = [factor if factor.weight else set_unit_weights(factor) for factor in factors]
        self._identity_factors = {
            v: _build_identity_factor(v, self.domains[v]) for v in targets if v in self.codes
        }
        self.output_variables = [
            self._identity_factors[v].variables[1] if v in self._identity_factors else v
            for v in targets
        ]
        self._batch_size = min(
            get_config().max_batch_cases, MAX_CASE_FACTOR_PAIRS // max(len(factors), 1) + 1
        )

    @cached_property
    def index_domain(self) -> Domain:
        """The domain of the class columns in SQL."""
        return build_index_column(min(self.case_count, self._batch_size) + 1)[0]

    def split_into_batches(self, case_indices: IntArray) -> list[IntArray]:
        return [case_indices[block] for block in iter_blocks(len(case_indices), self._batch_size)]

    def iter_mass_batches(self, case_indices: IntArray) -> Iterator[CaseBatch]:
        """Yield batches whose product sums to the mass of each case's evidence."""
        for batch_indices in self.split_into_batches(case_indices):
            chunk = _CaseChunk(self, batch_indices)
            yield chunk.build_batch(
                [*self.factors, UNIT_FACTOR], [*chunk.required_bitsets, ALL_CASES]
            )

    def iter_posterior_batches(self, case_indices: IntArray) -> Iterator[CaseBatch]:
        """Yield batches whose product is proportional to each case's posterior.

        They have only the factors connected to a target, and omit cases that the others exclude.
        """
        factors = [*self.factors, *self._identity_factors.values()]
        for batch_indices in self.split_into_batches(case_indices):
            chunk = _CaseChunk(self, batch_indices)
            required = [*chunk.required_bitsets, *[ALL_CASES] * len(self._identity_factors)]
            connected = find_connected_cases(
                factors, required, self.output_variables, chunk.observed_bitsets
            )
            # The other factors only scale the posterior, unless they make the case impossible.
            bitsets = zip(factors, required, connected, strict=True)
            constraining = [
                (required_cases & ~connected_cases) * may_have_zeros(factor)
                for factor, required_cases, connected_cases in bitsets
            ]
            possible = find_possible_cases(
                chunk.build_batch(list(map(drop_weights, factors)), constraining)
            )
            if possible.any():
                batch = chunk.build_batch(factors, connected)
                yield batch if possible.all() else batch.select_cases(possible)


class _CaseChunk:
    """The evidence of the cases `case_indices`, none of which has an unknown label."""

    def __init__(self, query: CaseQuery, case_indices: IntArray) -> None:
        self.query, self.case_indices = query, case_indices
        first, last = case_indices[0], case_indices[-1]
        rows = slice(first, last + 1) if last - first < len(case_indices) else case_indices
        self.codes: dict[Variable, IntArray] = {v: codes[rows] for v, codes in query.codes.items()}
        self.observed_bitsets = {
            v: to_bitset(codes != UNOBSERVED) for v, codes in self.codes.items()
        }
        query_bitsets = self.observed_bitsets | dict.fromkeys(query.targets, ALL_CASES)
        self.required_bitsets = find_required_cases(query.model, query.factors, query_bitsets)

    def build_batch(self, factors: Sequence[Factor], bitsets: Sequence[int]) -> CaseBatch:
        """Return the product of `factors`, each applied to the cases in its entry of `bitsets`."""
        masks = [unpack_bitset(bits, len(self.case_indices)) for bits in bitsets]
        applicable = [
            (factor, mask) for factor, mask in zip(factors, masks, strict=True) if mask.any()
        ]
        query = self.query
        return CaseBatch(
            query.model.engine, query.index_domain, self.case_indices, self.codes, applicable
        )


def _build_identity_factor(variable: str, domain: Domain) -> Factor:
    """Return the identity relation between `variable` and a new anonymous variable."""
    labels = build_label_table(domain)
    columns = [
        labels.columns[0]._replace(variable=variable, sql_name=name)
        for name in ("source_code", "copy_code")
    ]
    select = t"SELECT code AS source_code, code AS copy_code, 1e0 AS p FROM {labels}"
    step = build_query("identity", select, columns=columns, weight=LogBounds(0.0, 0.0))
    return Factor(step, (variable, object()))
