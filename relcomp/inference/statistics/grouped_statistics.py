"""Means, sums, standard deviations and quantiles of one variable, by group.

Each is SQL over the model's factors, planned by `grouped_moments` or `grouped_quantiles`. Missing
values are excluded. A group with only missing values gets NULL, or 0 for a sum.
"""

from decimal import Decimal
from functools import partial

import numpy as np
import pyarrow as pa

from relcomp.engine.uploads import build_factor_from_arrays
from relcomp.errors import InputError, format_list
from relcomp.hints import Option
from relcomp.inference.prepared.preparation import ModelQuery, run_if_prepared
from relcomp.inference.statistics.group_sql import (
    aggregate_groups,
    build_equijoin_sql,
    get_columns,
    list_keys,
)
from relcomp.inference.statistics.grouped_moments import Moments, compute_moments
from relcomp.inference.statistics.grouped_quantiles import compute_quantiles
from relcomp.labels.domain import STRING_DTYPE, Domain
from relcomp.labels.label_order import parse_decimal_labels
from relcomp.labels.number_patterns import LOOSE_NUMBER_PATTERN, has_ambiguous_points
from relcomp.labels.subsets import LabelSubset
from relcomp.model import queries
from relcomp.model.factor_product import Product, marginalize_factors
from relcomp.model.model import Model
from relcomp.model.trampoline import run_trampoline
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, get_weight_bounds, recode_factor, scale_weights
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import LogBounds
from relcomp.sql.templates import render_sql


def is_numeric(domain: Domain) -> bool:
    """Return whether the labels of `domain` are numbers. A Boolean dtype counts as numeric."""
    if domain.objects is not None:
        number_types = int | float | Decimal | np.integer | np.floating
        return all(isinstance(x, number_types) and not isinstance(x, bool) for x in domain.objects)
    predicates = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    has_numeric_dtype = any(predicate(domain.dtype) for predicate in predicates)
    return (
        has_numeric_dtype
        or not domain.non_missing_count
        or parse_decimal_labels(domain) is not None
    )


def check_statistic_domain(domain: Domain, variable: str, statistic: str) -> None:
    """Raise unless the labels are numbers or, for a quantile, have a non-lexicographic order."""
    has_order = domain.dtype != STRING_DTYPE or domain.has_explicit_order
    has_order |= domain.objects is not None and domain.objects.dtype != object
    if not ((statistic == "quantile" and has_order) or is_numeric(domain)):
        examples = domain.get_labels(max(domain.non_missing_count - 3, 0), domain.non_missing_count)
        is_ambiguous = domain.dtype == STRING_DTYPE and has_ambiguous_points(
            pa.array(map(str, examples), STRING_DTYPE)
        )
        reason = "have points that may separate thousands" if is_ambiguous else "are not numbers"
        hints = [t"Use `derive` to give each label a number, and ask about that."]
        if domain.has_explicit_order and not is_ambiguous:
            labels = domain.get_labels(0, domain.non_missing_count)
            examples = [x for x in labels if not LOOSE_NUMBER_PATTERN.fullmatch(str(x))][
                -3:
            ] or examples
            hints.append(
                t"For value labels of SPSS, Stata or SAS, load the file with"
                t" {Option('codes', repr([variable]))}, and list those that mean no answer in"
                t" {Option('na_values', '')}."
            )
        raise InputError(
            f"Cannot take the {statistic} of {variable!r}: its labels, such as "
            f"{format_list(examples)}, {reason}.",
            *hints,
        )


def get_prepared_marginal(model: Model) -> Factor | None:
    """Return `model` as one table if its base is already prepared, and otherwise None."""
    _, evidence, weights = query = ModelQuery.from_model(model)
    domains = model.schema.get_output_domains()
    sums = run_if_prepared(
        query, lambda prepared: prepared.compute_marginal(model.variables, evidence, weights)
    )
    if sums is None or not len(cells := sums.nonzero()[0]):
        return None
    p = sums[cells] / sums.sum()
    codes = np.unravel_index(cells, [domain.size for domain in domains.values()])
    columns = {v: (d, c) for (v, d), c in zip(domains.items(), codes, strict=True)}
    return build_factor_from_arrays(
        model.engine, "marginal", columns, {"p": p}, LogBounds(np.log(p.min()), 0)
    )


class GroupedStatistics:
    """Statistics of a valid model's last variable, within each configuration of the others."""

    def __init__(self, model: Model, table: Factor | None = None) -> None:
        self._model, self._domains = model, model.schema.get_output_domains()
        *self._by, self._variable = self._domains
        self._costs = model.costs
        product = Product((table,)) if table else run_trampoline(model.build_product(self._domains))
        self._is_normalized = product.is_normalized
        self._all_factors = queries.filter_factors(product, self._domains)
        self._factors = [exclude_missing(factor, self._variable) for factor in self._all_factors]

    def compute_sum(self) -> Output:
        (means, terms), total = self._compute_moments(), queries.compute_total(self._model)
        if terms and total and self._is_normalized:
            columns = get_columns(means, self._by)
            values = {"x": render_sql(t"sum(p * x) * {float(total)}")}
            step = aggregate_groups("sums", terms, columns, values, means.step.row_count)
            sums = Factor(step, tuple(self._by), power=0)
            return self._build_output("sum", sums, "x", default="0e0")
        # Here a sum of products could overflow or underflow where its result does not.
        counts = marginalize_factors(self._factors, self._by, self._costs)
        if not self._is_normalized:
            mass = marginalize_factors(self._all_factors, (), self._costs)
            counts = join_factors([counts, mass._replace(power=-1)])
        counts = scale_weights(recode_factor(counts, self._domains), total or 1.0)
        value = "b.x * a.p" if total else "0e0"
        if total and get_weight_bounds(counts).logarithmic:
            value = "CASE WHEN b.x = 0 THEN 0e0 ELSE sign(b.x) * exp(ln(abs(b.x)) + a.log_p) END"
        sums = self._join_groups(counts, means, "x", f"{value} AS x")
        return self._build_output("sum", sums, "x", default="0e0")

    def compute_mean(self) -> Output:
        return self._build_output("mean", self._compute_moments().table, "x")

    def compute_std(self) -> Output:
        return self._build_output("std", self._compute_moments(with_std=True).table, "std")

    def compute_quantile(self, q: float) -> Output:
        domain = self._domains[self._variable]
        quantiles = compute_quantiles(self._factors, self._domains, q, self._costs)
        is_coded = parse_decimal_labels(domain) is None
        return self._build_output("quantile", quantiles, "x", domain if is_coded else None)

    def _compute_moments(self, *, with_std: bool = False) -> Moments:
        return compute_moments(self._model.engine, self._factors, self._domains, with_std=with_std)

    def _join_groups(self, left: Factor, right: Factor, column: str, selected: str) -> Factor:
        """Left-join `left` as `a` with `column` of `right` as `b`, and select `selected`."""
        columns = get_columns(left, self._by)
        keys = list_keys(columns, "a")
        select = t"SELECT {[*keys, selected]}\nFROM {left.step} AS a "
        if self._by:
            condition = build_equijoin_sql(keys, list_keys(get_columns(right, self._by), "b"))
            select += t"LEFT JOIN {right.step} AS b ON {condition}"
        else:
            # Spark can be set to reject an outer join without a key. An aggregate always has a row.
            select += t"CROSS JOIN (SELECT max({column}) AS {column} FROM {right.step}) AS b"
        step = build_query("statistic", select, columns=columns)
        return Factor(step, tuple(self._by), power=0)

    def _build_output(
        self,
        name: str,
        table: Factor,
        column: str,
        domain: Domain | None = None,
        default: str = "NULL",
    ) -> Output:
        """Output `column` of `table` as `name`. A group of only missing values gets `default`."""
        if self._factors != self._all_factors:
            groups = recode_factor(
                marginalize_factors(self._all_factors, self._by, self._costs),
                self._domains,
            )
            table = self._join_groups(
                groups, table, column, f"coalesce({column}, {default}) AS {column}"
            )
        scope, model = table.scope, self._model
        fields = [OutputField(v, scope[v].sql_name, scope[v].domain) for v in self._by]
        return Output(
            table.step,
            (*fields, OutputField(name, column, domain)),
            sort_field_count=len(self._by),
            check_empty=partial(queries.check_evidence_possible, model.engine, model.terms[0]),
            grouped_by=tuple(self._by),
        )


def exclude_missing(factor: Factor, variable: str) -> Factor:
    """Return `factor` without the rows in which `variable` has the missing label."""
    column = factor.scope.get(variable)
    if column is None or column.domain.non_missing_count == column.domain.size:
        return factor
    present = LabelSubset(column.domain, [0, column.domain.non_missing_count])
    return factor._replace(filters=(*factor.filters, (factor.variables.index(variable), present)))
