"""Factor products in SQL, for many cases at once.

A message has an extra column with a class of cases (see `case_classes`). A product starts from the
distinct combinations of its inputs' classes, so repeated evidence is processed once. Only the last
steps of a plan have nearly as many classes as cases.

A variable is *live* in a case if it is unobserved and relevant to the result. Sizes are estimated
for the *mean case*, in which each variable has its average number of live labels.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from copy import copy, replace
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from relcomp.arrays import Grouping, IntArray, Mask, intersect_groupings
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.engine.materialization import materialize_step
from relcomp.inference.cases.case_classes import build_code_table
from relcomp.inference.cases.case_encoding import UNOBSERVED
from relcomp.inference.cases.evidence_restriction import ABSENT, LIVE, restrict_factor
from relcomp.inference.cases.support_merging import merge_equal_supports
from relcomp.labels.domain import Domain
from relcomp.optimizer.cardinality import (
    MAX_CARDINALITY,
    SPARSE_CELLS_PER_ROW,
    TableSize,
    Variable,
    choose_join_order,
    estimate_join_size,
)
from relcomp.sql.factors import Factor
from relcomp.sql.joins import aggregate_join, contract_factors, join_factors
from relcomp.sql.steps import Query, Step

# The variable of a message's class column.
CLASS_VARIABLE = object()
# The number of classes from which a product's rows are estimated.
CLASS_SAMPLE_SIZE = 2_000


class CaseMessage(NamedTuple):
    """A factor for each class of cases or, if `classes` is None, one factor for all.

    `size` is its size in the mean case. It applies to the cases in `case_mask`, and equals 1 in the
    others. `factor_index` is set if it is one of the batch's input factors.
    """

    factor: Factor
    classes: Grouping | None
    size: TableSize
    case_mask: Mask
    factor_index: int | None = None

    @property
    def class_count(self) -> int:
        return self.classes.group_count if self.classes else 1


class PlannedProduct(NamedTuple):
    """An uncomputed product, with a representative case per class and its estimated rows."""

    inputs: Sequence[CaseMessage]
    classes: Grouping | None
    representatives: IntArray
    joined_size: TableSize
    row_count: float

    @property
    def cost(self) -> float:
        """Per row, one lookup in each input and two more for the aggregation."""
        return self.row_count * (len(self.inputs) + 2)

    def needs_split(self, max_rows: float) -> bool:
        """Return whether the product exceeds `max_rows` and has several classes to split."""
        return self.row_count > max_rows and len(self.representatives) > 1


class TraceEntry(NamedTuple):
    """A product that was summed to `separator`, for the cases `case_indices`."""

    product: Factor
    separator: Sequence[Variable]
    case_indices: IntArray
    classes: Grouping | None


class CaseBatch:
    """A product of factors for the cases `case_indices`, whose evidence is `codes`.

    Each factor has a mask of the cases that it applies to, and each variable has one domain
    throughout. `index_domain` is the domain of the class columns. If `trace` is a list, each sum is
    appended to it, so that `impute` can sample the eliminated variables.
    """

    def __init__(
        self,
        engine: Engine,
        index_domain: Domain,
        case_indices: IntArray,
        codes: Mapping[Variable, IntArray],
        factors: Sequence[tuple[Factor, Mask]],
    ) -> None:
        self.engine, self.index_domain = engine, index_domain
        self.case_indices, self.codes, self.factors = case_indices, codes, factors
        self.trace: list[TraceEntry] | None = None
        # By variable: the cases in which it is live, its label count, and their fraction.
        self.live_masks: dict[Variable, Mask] = {}
        self.label_counts: dict[Variable, float] = {}
        for factor, case_mask in factors:
            for variable, column in factor.scope.items():
                self.live_masks[variable] = case_mask | self.live_masks.get(variable, False)
                self.label_counts[variable] = max(
                    self.label_counts.get(variable, 1.0), column.cardinality
                )
        for variable in self.live_masks.keys() & codes.keys():
            self.live_masks[variable] &= codes[variable] == UNOBSERVED
        self.live_fractions = {
            v: int(np.count_nonzero(m)) / len(case_indices) for v, m in self.live_masks.items()
        }
        # The label count in the mean case, of each variable that is live in some case.
        self.mean_label_counts = {
            v: 1 + s * (self.label_counts[v] - 1) for v, s in self.live_fractions.items() if s
        }

    def select_cases(self, mask: Mask) -> CaseBatch:
        """Return the same product for the cases that `mask` selects."""
        indices = np.flatnonzero(mask)
        codes = {variable: column.take(indices) for variable, column in self.codes.items()}
        factors = [(factor, case_mask.take(indices)) for factor, case_mask in self.factors]
        subset = CaseBatch(
            self.engine, self.index_domain, self.case_indices.take(indices), codes, factors
        )
        subset.trace = copy(self.trace)
        return subset

    def build_leaf_messages(self, factor_indices: Iterable[int]) -> list[CaseMessage]:
        """Return a message for each of `factor_indices` that applies to some case."""
        return [
            self._build_leaf_message(index)
            for index in factor_indices
            if self.factors[index][1].any()
        ]

    def _build_leaf_message(self, factor_index: int) -> CaseMessage:
        """Return a factor under each case's evidence, equal to 1 where it does not apply."""
        factor, case_mask = self.factors[factor_index]
        factor, applies_to_all = join_factors([factor]), bool(case_mask.all())
        scope = factor.scope
        size = self._rescale_size(factor.size, self.label_counts)
        states = {
            v: self._encode_states(v, case_mask, applies_to_all=applies_to_all)
            for v in scope
            if self.live_fractions[v] < 1
        }
        if applies_to_all and not states:
            return CaseMessage(factor, None, size, case_mask, factor_index)
        state_columns = [
            Grouping(states[v] - ABSENT, scope[v].domain.size - ABSENT) for v in states
        ]
        classes = intersect_groupings(
            state_columns
            if applies_to_all
            else [*state_columns, Grouping(case_mask.view(np.int8), 2)]
        )
        representatives = classes.find_representatives()
        states = {variable: codes[representatives] for variable, codes in states.items()}
        columns = {f"state{i}": (scope[v].domain, states[v]) for i, v in enumerate(states)}
        applies = (self.index_domain, case_mask[representatives].view(np.int8))
        table = self._build_class_table("evidence", classes, {"applies": applies, **columns})
        step = restrict_factor(
            factor,
            table,
            states,
            case_mask[representatives],
            size.cardinalities,
            self.engine.backend.costs,
        )
        row_count = self.estimate_rows(size, representatives)
        leaf = _override_estimates(
            Factor(step, (CLASS_VARIABLE, *size.cardinalities)),
            classes,
            row_count,
            max(row_count, step.processed_rows),
        )
        return CaseMessage(leaf, classes, size, case_mask, factor_index)

    def _encode_states(
        self, variable: Variable, case_mask: Mask, *, applies_to_all: bool
    ) -> IntArray:
        """Return the code of `variable` in each case that observes it, else `LIVE` or `ABSENT`."""
        codes = self.codes.get(variable)
        if codes is not None and applies_to_all:
            return codes
        is_live = self.live_masks[variable].view(np.int8)
        unobserved = is_live * np.int8(LIVE - ABSENT) + np.int8(ABSENT)
        return unobserved if codes is None else unobserved + case_mask * (codes - unobserved)

    def inherit_messages(
        self, messages: Iterable[CaseMessage], parent: CaseBatch, mask: Mask
    ) -> list[CaseMessage]:
        """Restrict the `messages` of `parent` to this batch, which is its cases in `mask`."""
        inherited = []
        for message in messages:
            if message.factor_index is not None:
                inherited += self.build_leaf_messages([message.factor_index])
            elif (case_mask := message.case_mask[mask]).any():
                size = self._rescale_size(message.size, parent.mean_label_counts)
                dropped_variables = dict.fromkeys(
                    message.size.cardinalities.keys() - size.cardinalities.keys()
                )
                classes = message.classes and Grouping(
                    message.classes.group_ids[mask], message.class_count
                )
                inherited.append(
                    CaseMessage(message.factor.rename(dropped_variables), classes, size, case_mask)
                )
        return inherited

    def plan_product(self, inputs: Sequence[CaseMessage]) -> PlannedProduct:
        """Return the classes and the estimated size of the product of `inputs`."""
        groupings = [message.classes for message in inputs if message.classes]
        classes = intersect_groupings(groupings) if groupings else None
        representatives = classes.find_representatives() if classes else np.zeros(1, np.intp)
        joined = estimate_correlated_join([message.size for message in inputs])
        return PlannedProduct(
            inputs, classes, representatives, joined, self.estimate_rows(joined, representatives)
        )

    def compute_product(self, step: PlannedProduct, separator: Collection[Variable]) -> CaseMessage:
        """Return the product `step` summed to `separator`, materialised if it is large."""
        separator = [
            variable for variable in step.joined_size.cardinalities if variable in separator
        ]
        size = step.joined_size.project(separator)
        case_mask = reduce(or_, (message.case_mask for message in step.inputs))
        if step.classes is None:
            factors = [message.factor for message in step.inputs]
            self._append_trace(join_factors(factors), separator, None)
            return CaseMessage(join_factors(factors, separator), None, size, case_mask)
        factors, classes = self._link_classes(step, step.classes)
        # Another order would join two inputs before the class map has paired their classes.
        product = contract_factors(
            factors, [CLASS_VARIABLE, *step.joined_size.cardinalities], None, keep_order=True
        )
        product = _override_estimates(product, classes, step.row_count, step.row_count)
        self._append_trace(product, separator, classes)
        product = _sum_within_classes(product, [CLASS_VARIABLE, *separator])
        row_count = min(self.estimate_rows(size, step.representatives), step.row_count)
        message = CaseMessage(
            _override_estimates(product, classes, row_count, step.row_count),
            classes,
            size,
            case_mask,
        )
        if step.row_count > self.engine.backend.costs.statement:
            message = self.materialize_message(message)
        if product.weight is None:
            message = message._replace(
                classes=merge_equal_supports(self.engine, message.factor.step, classes)
            )
        return message

    def _append_trace(
        self, product: Factor, separator: Sequence[Variable], classes: Grouping | None
    ) -> None:
        # An unweighted product only filters other products, so nothing is sampled from it.
        if self.trace is not None and product.weight:
            self.trace.append(TraceEntry(product, separator, self.case_indices, classes))

    def materialize_message(self, message: CaseMessage) -> CaseMessage:
        """Return `message` as a stored table, with its actual size in place of the estimate."""
        planned = message.factor.step
        step = materialize_step(self.engine, planned)
        weight = step.weight
        if (
            weight
            and not weight.logarithmic
            and weight.high - weight.low > get_config().max_log_weight / 4
        ):
            # Bounds widen at every step, and would soon force log weights, which are slow.
            weight_range = aggregate_join(
                "weight_range",
                [message.factor._replace(step=step)],
                {"low": "min(p)", "high": "max(p)"},
            )
            low, high = (
                math.log(c[0].as_py() or 1.0) for c in self.engine.fetch_rows(weight_range).columns
            )
            step = replace(step, weight=weight._replace(low=low, high=high))
        size = message.size._replace(
            row_count=max(message.size.row_count * step.row_count / planned.row_count, 1.0)
        )
        if size.row_count > size.cell_count:
            size = size._replace(
                cardinalities={
                    variable: self.mean_label_counts[variable] for variable in size.cardinalities
                }
            )
        return message._replace(
            factor=message.factor._replace(step=step), size=size.project(list(size.cardinalities))
        )

    def _link_classes(
        self, step: PlannedProduct, classes: Grouping
    ) -> tuple[list[Factor], Grouping]:
        """Return the factors of `step` in join order, and the classes, which the first one has."""
        order = choose_join_order([message.size for message in step.inputs])
        inputs = [step.inputs[i] for i in order]
        factors = [message.factor for message in inputs]
        groupings = {i: message.classes for i, message in enumerate(inputs) if message.classes}
        (first, first_classes), *others = groupings.items()
        if not others and first_classes.group_count == classes.group_count:
            # `intersect_groupings` preserves the IDs of a single grouping without empty groups.
            return [factors.pop(first), *factors], first_classes
        class_columns = {
            f"input{i}": (self.index_domain, c.group_ids[step.representatives])
            for i, c in groupings.items()
        }
        table = self._build_class_table("classes", classes, class_columns)
        class_map = Factor(table, (CLASS_VARIABLE, *((CLASS_VARIABLE, i) for i in groupings)))
        renamed = (f.rename({CLASS_VARIABLE: (CLASS_VARIABLE, i)}) for i, f in enumerate(factors))
        return [class_map, *renamed], classes

    def _build_class_table(
        self, name_hint: str, classes: Grouping, columns: Mapping[str, tuple[Domain, IntArray]]
    ) -> Step:
        class_ids = (self.index_domain, np.arange(classes.group_count))
        return build_code_table(self.engine, name_hint, {"class_id": class_ids, **columns})

    def _rescale_size(
        self, size: TableSize, old_label_counts: Mapping[Variable, float]
    ) -> TableSize:
        """Return `size`, which assumes `old_label_counts`, rescaled to this batch's mean case."""
        ratios = {
            v: self.mean_label_counts.get(v, 1.0) / old_label_counts[v] for v in size.cardinalities
        }
        row_count = max(size.row_count * math.prod(ratios.values()), 1.0)
        labels = {v: min(max(n * ratios[v], 1.0), row_count) for v, n in size.cardinalities.items()}
        return TableSize(
            row_count, {v: n for v, n in labels.items() if v in self.mean_label_counts}
        )

    def estimate_rows(self, size: TableSize, representatives: IntArray) -> float:
        """Estimate a message's rows over all its classes, from its `size` in the mean case.

        Classes with less evidence have more rows, so the estimate samples the actual classes.
        """
        sample = representatives[:: len(representatives) // CLASS_SAMPLE_SIZE + 1]
        log_rows = np.full(len(sample), math.log(size.row_count))
        for variable in size.cardinalities:
            log_rows += self.live_masks[variable][sample] * math.log(self.label_counts[variable])
            log_rows -= math.log(self.mean_label_counts[variable])
        mean_rows = np.exp(log_rows.clip(0, math.log(MAX_CARDINALITY))).mean()
        return len(representatives) * float(mean_rows)


def estimate_correlated_join(sizes: Sequence[TableSize]) -> TableSize:
    """Estimate a join's size, assuming that nearly dense tables have the same zeros."""
    joined = estimate_join_size(sizes)
    density = min(size.row_count / size.cell_count for size in sizes)
    if density * SPARSE_CELLS_PER_ROW < 1:
        return joined
    return joined._replace(row_count=max(joined.row_count, joined.cell_count * density))


def _override_estimates(
    factor: Factor, classes: Grouping, row_count: float, processed_rows: float
) -> Factor:
    """Return `factor` with these estimates, since `join_factors` does not model classes."""
    step = factor.step
    assert isinstance(step, Query)
    max_rows = min(
        classes.group_count * math.prod(float(c.domain.size) for c in step.columns[1:]),
        MAX_CARDINALITY,
    )
    first, *others = (column._replace(fanout=max_rows) for column in step.columns)
    columns = (first._replace(cardinality=classes.group_count), *others)
    return factor._replace(
        step=replace(
            step,
            columns=columns,
            row_count=row_count,
            max_rows=max_rows,
            processed_rows=processed_rows,
        )
    )


def _sum_within_classes(product: Factor, separator: Sequence[Variable]) -> Factor:
    """Sum `product` to `separator`, with a tighter weight bound as no sum crosses classes."""
    result = join_factors([product], separator)
    if not (product.weight and result.weight):
        return result
    log_term_count = sum(
        math.log(c.domain.size) for v, c in product.scope.items() if v not in separator
    )
    weight = result.weight._replace(high=product.weight.high + log_term_count)
    return result._replace(step=replace(result.step, weight=weight))
