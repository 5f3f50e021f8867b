"""Checking that a composition does not ignore rows because their labels are misspelt.

g ▷ h ignores the rows of h whose labels g lacks. That is intended if h covers more than g. But if
such a label differs from one of g's only by case or whitespace, h's conditional distribution for
g's label would be computed from only part of its rows. Only compositions that a user wrote are
checked (`ValidityCache.label_check_pending`).
"""

from bisect import bisect_left
from string.templatelib import Template

import numpy as np

from relcomp.engine import fetching
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import CodeColumns, build_factor_from_arrays
from relcomp.errors import InputError
from relcomp.labels.canonical import to_canonical_string
from relcomp.labels.domain import STRING_DTYPE, Domain, Ordering, to_canonical_strings
from relcomp.labels.near_matches import WHITESPACE, find_near_matches
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights
from relcomp.model.model import Model
from relcomp.model.term_formatting import format_share, format_term_name
from relcomp.model.terms import Term
from relcomp.optimizer.scope_index import ScopeIndex
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query
from relcomp.sql.output import build_output
from relcomp.sql.steps import Column

MAX_REPORTED_PAIRS = 5
# The variables of a table of near matches.
LEFT, RIGHT = "left_label", "right_label"


def check_labels(model: Model) -> None:
    """Run the pending label checks of `model`, whose terms must be valid.

    Raises:
        InputError: A right operand has positive weight on a label that is not in the left
            operand's domain, and that differs from one there only by case or whitespace.
    """
    if not any(validity.label_check_pending for validity in model.composition_validities):
        return
    terms_by_variable = ScopeIndex([term.domains for term in model.terms]).indices_by_variable
    for composition, validity in zip(
        model.expression.compositions, model.composition_validities, strict=True
    ):
        if validity.label_check_pending:
            for variable in sorted(composition.shared):
                # An operand's first term with the variable has all the labels that it reaches.
                indices = terms_by_variable[variable]
                left_index = indices[bisect_left(indices, composition.start)]
                right_index = indices[bisect_left(indices, composition.middle)]
                _check_variable(model, variable, left_index, right_index)
            validity.label_check_pending = False


def _check_variable(model: Model, variable: str, left_index: int, right_index: int) -> None:
    engine, right_term = model.engine, model.terms[right_index]
    left_domains, right = model.terms[left_index].domains[variable], right_term.domains[variable][0]
    left = next((domain for domain in left_domains[1:2] if domain.is_transient), left_domains[0])
    # A network declares its states, so similar states are distinct by intent.
    if (
        left is right
        or right.ordering is Ordering.DECLARED
        or STRING_DTYPE not in (left.dtype, right.dtype)
    ):
        return
    is_local = all(
        domain.has_local_labels and not domain.is_in_database for domain in (left, right)
    )
    pairs = _find_pairs(engine, left, right) if is_local else _plan_pairs(left, right)
    if pairs is None:
        return
    ignored = _weigh_pairs(engine, pairs, right_term, variable)
    if not queries.has_rows(engine, ignored):
        return
    output = build_output(ignored, {LEFT: left, RIGHT: right})
    rows = fetching.fetch_dataframe(
        engine, output.select_top(output.fields[-1].sql, MAX_REPORTED_PAIRS), sort=True
    )
    examples = ", ".join(
        f"{to_canonical_string(right_label)!r} for {to_canonical_string(left_label)!r}"
        for left_label, right_label in zip(rows[LEFT], rows[RIGHT], strict=True)
    )
    share = queries.fetch_scalar(engine, join_factors([ignored], ()))[0]
    left_name, right_name = (format_term_name(model.terms, i) for i in (left_index, right_index))
    raise InputError(
        f"In {variable!r}, {right_name} has labels that differ from those of {left_name} only by "
        f"case or spaces: {examples}. Composing would ignore their rows, which hold "
        f"{format_share(share)} of its weight.",
        "Spell the labels alike. If they do differ, list them in the left table with weight 0, or "
        "exclude them from the right table with `given`.",
    )


def _weigh_pairs(engine: Engine, pairs: Factor, right_term: Term, variable: str) -> Factor:
    """Return the `pairs` whose right label occurs in `right_term`, weighted by its probability."""
    marginal = queries.build_marginal(Model.from_term(engine, right_term), [variable])
    return join_factors([marginal.rename({variable: RIGHT}), drop_weights(pairs)])


def _find_pairs(engine: Engine, left: Domain, right: Domain) -> Factor | None:
    """Return each label that only `right` has, paired with a near match in `left`; or None."""
    # The validity test has matched the labels in this direction already.
    matched_codes = left.map_codes_to(right)
    is_unknown = np.ones(right.size, bool)
    is_unknown[matched_codes[matched_codes >= 0]] = False
    if not len(right_codes := np.flatnonzero(is_unknown)):
        return None
    left_codes = find_near_matches(
        right.canonical_strings.take(right_codes), left.canonical_strings
    )
    if not (is_near := left_codes >= 0).any():
        return None
    columns: CodeColumns = {LEFT: (left, left_codes[is_near]), RIGHT: (right, right_codes[is_near])}
    return build_factor_from_arrays(engine, "near matches", columns)


def _plan_pairs(left: Domain, right: Domain) -> Factor:
    """Return the pairs of `_find_pairs` as a query, for labels that are not held locally."""
    select = (
        t"SELECT min(l.code) AS {LEFT}, r.code AS {RIGHT}\n"
        t"FROM {_build_folding_sql(left)} AS l JOIN {_build_folding_sql(right)} AS r"
        t" ON r.folded = l.folded\n"
        t"GROUP BY r.code HAVING max(CASE WHEN l.original = r.original THEN 1 ELSE 0 END) = 0"
    )
    size = right.size
    columns = Column(LEFT, LEFT, left, left.size, size), Column(RIGHT, RIGHT, right, size, 1)
    step = build_query("near_matches", select, columns=columns, row_count=size, max_rows=size)
    return Factor(step, (LEFT, RIGHT))


def _build_folding_sql(domain: Domain) -> Template:
    """Return a subquery of each code, its canonical string, and that without case or whitespace."""
    if domain.bitmaps:
        table, column = build_label_table(domain), "CAST(label AS VARCHAR)"
    elif domain.has_local_labels:
        table, column = build_label_table(domain, to_canonical_strings), "label"
    else:
        table, column = build_label_table(domain), "spelling"
    # Upper-casing first approximates case folding: it turns ß into SS.
    folded = t"translate(lower(upper({column})), {WHITESPACE:literal}, '')"
    return t"(SELECT code, {column} AS original, {folded} AS folded FROM {table})"
