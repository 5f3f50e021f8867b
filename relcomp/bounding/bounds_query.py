"""A query for bounds, with the sources that it depends on."""

from collections.abc import Sequence
from functools import cached_property

from relcomp.bounding.source_tracing import trace_sources
from relcomp.bounding.sources import Role, Source, SourceIndex, build_source_tables, prune_sources
from relcomp.errors import format_list
from relcomp.inference.statistics.grouped_statistics import GroupedStatistics
from relcomp.model import queries
from relcomp.model.derived_terms import marginalize_model
from relcomp.model.factor_product import Product
from relcomp.model.model import Model
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query
from relcomp.sql.output import Output


class BoundsQuery:
    """The range of P(`variables`), or of the mean of `mean`, in each group of `given`.

    Attributes:
        keys: The variables that identify a row of the result, which is called a cell.
        condition: `given`, and the variables of the evidence and the weights.

    Raises:
        InputError: The query depends on a table that is not known to be a fact.
    """

    def __init__(
        self, model: Model, variables: Sequence[str], given: Sequence[str], mean: str | None
    ) -> None:
        self.model, self.variables, self.given, self.mean = model, variables, given, mean
        self.engine, self.keys = model.engine, [*given, *variables]
        self.domains = model.schema.get_output_domains([*self.keys, *([mean] if mean else [])])
        self.value_name = "mean" if mean else "p"
        trace = trace_sources(model)
        self.evidence, self.weights, self.has_fit = trace.evidence, trace.weights, trace.has_fit
        self.condition = [*given, *trace.conditioned_variables]
        self.sources = prune_sources(trace.sources, [*self.domains, *self.condition])
        self.margins = [source for source in self.sources if source.role is Role.MARGIN]
        # If one margin answers the query, the other sources do not matter.
        if margin := self.find_margin([*self.domains, *self.condition]):
            self.sources = self.margins = [margin]
        for source in self.sources:
            if source.refusal:
                raise source.refusal

    def find_margin(self, variables: Sequence[str]) -> Source | None:
        """Return a margin that has all of `variables`; None if there is none, or no variable."""
        return SourceIndex(self.margins).find_margin(variables) if variables else None

    @property
    def is_determined(self) -> bool:
        return self.sources == self.margins and len(self.margins) <= 1

    @property
    def is_condition_determined(self) -> bool:
        """Whether all agreeing distributions give each group the same probability."""
        return not self.weights and not (self.condition and not self.find_margin(self.condition))

    def describe_estimates(self) -> tuple[str, ...]:
        estimates = {estimate for source in self.sources for estimate in source.estimates}
        return tuple(
            sorted(
                f"the {str(origin.name).lower()} "
                + (f"table of {format_list(scope)}" if scope else "total")
                for origin, scope in estimates
            )
        )

    @cached_property
    def tables(self) -> dict[Source, Factor]:
        return build_source_tables(self.engine, self.sources, self.domains)

    @cached_property
    def common_variables(self) -> list[str]:
        """The variables that all sources have, by whose labels the constraints separate."""
        if any(source.role is Role.CONTROL for source in self.sources):
            return []
        sources = [source for source in self.sources if source.role is not Role.SUPPORT]
        scopes = [s.parents if s.role is Role.CONDITIONAL else s.scope for s in sources]
        return [v for v in sources[0].scope if all(v in x for x in scopes)] if sources else []

    def apply_evidence(self, table: Factor, variables: Sequence[str] | None = None) -> Factor:
        """Return the rows of `table` that match the evidence on `variables`, or all evidence."""
        evidence = {v: x for v, x in self.evidence.items() if variables is None or v in variables}
        return join_factors(Product((table,), evidence).apply_evidence(table.scope), table.scope)

    def build_estimate(self) -> Output:
        """Return the model's own answer.

        It has a row for each possible cell. A composition has the join of its tables' supports, and
        a fit has the largest support that its constraints allow.
        """
        marginal = marginalize_model(self.model, self.domains)
        if self.mean:
            return GroupedStatistics(marginal).compute_mean()
        return queries.build_model_output(marginal, self.given)

    def build_numbers(self) -> Factor:
        """Return the labels of `mean`, with their values in the column `x`."""
        assert self.mean
        labels = build_label_table(self.domains[self.mean])
        select = t"SELECT code, CAST(label AS DOUBLE) AS x\nFROM {labels}"
        return Factor(build_query("numbers", select, columns=labels.columns), (self.mean,), 0)
