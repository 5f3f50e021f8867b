"""The algebraic laws of Jirousek 1997, with each side compared with the oracle."""

import pytest

import relcomp as rc
from tests.oracle import ExactTable, make_binary
from tests.random_models import assert_equal, generate_table, load_binary, load_exact, sample_subset
from tests.sequences.sequence_oracle import (
    VARIABLE_NAMES,
    are_consistent,
    assert_same_distribution,
    compose_all,
    evaluate_or_none,
    generate_sequence,
    generate_valid_tables,
    with_random_examples,
)


def assert_same_or_both_undefined(f, exact):
    assert bool(f.validate()) == (exact is not None)
    if exact is not None:
        assert_same_distribution(f, exact)


def generate_three_scopes(rng, covering):
    """Return three scopes. The one at index `covering` contains the others' intersection."""
    scopes = [sample_subset(rng, VARIABLE_NAMES) for _ in range(2)]
    covering_scope = dict.fromkeys(
        [*sample_subset(rng, VARIABLE_NAMES, most=2), *(v for v in scopes[0] if v in scopes[1])]
    )
    scopes.insert(covering, tuple(covering_scope))
    return scopes


def generate_consistent_triple(rng, scopes, partner_index):
    """Return three tables. The first and the one at `partner_index` are consistent."""
    joint = generate_table(rng, tuple(dict.fromkeys(scopes[0] + scopes[partner_index])), zeros=0.6)
    return [
        joint.marginal(*scope) if i in (0, partner_index) else generate_table(rng, scope, zeros=0.1)
        for i, scope in enumerate(scopes)
    ]


@with_random_examples()
def test_lemma_1_support_inclusion(rng):
    wide = sample_subset(rng, VARIABLE_NAMES, least=2)
    narrow = wide[: rng.randint(1, len(wide))]
    while True:
        r, q = generate_table(rng, wide, zeros=0.7), generate_table(rng, wide)
        if evaluate_or_none(lambda r=r, q=q: r.marginal(*narrow) >> q):
            break
    projected = load_exact(r.marginal(*narrow)) >> load_exact(q)
    assert projected.support.issubset(load_exact(q).support)
    assert load_exact(r).support.issubset(projected.support) == (r.p.keys() <= q.p.keys())


@with_random_examples()
def test_lemma_2_marginal_distributes_over_composition(rng):
    g, h = generate_sequence(rng, max_length=2)
    retained = {*sample_subset(rng, VARIABLE_NAMES), *set(g.variables) & set(h.variables)}
    left, right = (
        load_exact(t).marginal(*(v for v in t.variables if v in retained)) for t in (g, h)
    )
    assert_same_distribution(
        left >> right, (g >> h).marginal(*(v for v in (g >> h).variables if v in retained))
    )


@with_random_examples()
def test_lemma_3_consistent_tables_commute(rng):
    g, h = generate_sequence(rng, max_length=2)
    if rng.random() < 0.5:
        h = (g >> h).marginal(*h.variables)
    right, left = load_exact(g) >> load_exact(h), load_exact(g) << load_exact(h)
    assert rc.consistent(load_exact(g), load_exact(h)) == are_consistent(g, h)
    assert bool(left.validate() and rc.consistent(left, right)) == are_consistent(g, h)


@with_random_examples()
def test_lemma_4_covered_operands_commute(rng):
    a, b, c = (generate_table(rng, scope, zeros=0.15) for scope in generate_three_scopes(rng, 0))
    assert_same_or_both_undefined(
        load_exact(a) >> load_exact(c) >> load_exact(b), evaluate_or_none(lambda: a >> b >> c)
    )


@with_random_examples()
def test_theorem_1_anticipation_restores_associativity(rng):
    tables = [generate_table(rng, sample_subset(rng, VARIABLE_NAMES), zeros=0.2) for _ in range(3)]
    a, b, c = map(load_exact, tables)
    anticipated_variables = [v for v in c.variables if v in a.variables and v not in b.variables]
    anticipated = rc.anticipate(b, c, [*a.variables, "unheard of"])
    assert anticipated.variables == (b >> c).variables
    assert_same_or_both_undefined(
        anticipated,
        evaluate_or_none(
            lambda: tables[2].marginal(*anticipated_variables) >> tables[1] >> tables[2]
        ),
    )
    if (a >> anticipated).validate():
        assert_same_distribution(a >> anticipated, compose_all(tables))


@pytest.mark.parametrize("covering", [0, 1])
@with_random_examples()
def test_corollary_1_covering_scope_gives_associativity(covering, rng):
    while True:
        a, b, c = generate_valid_tables(rng, generate_three_scopes(rng, covering))
        if evaluate_or_none(lambda b=b, c=c: b >> c):
            break
    assert_same_distribution(load_exact(b) >> load_exact(c) << load_exact(a), a >> b >> c)


@with_random_examples()
def test_lemma_5_consistent_first_pair_can_be_reordered(rng):
    a, b, c = generate_consistent_triple(rng, generate_three_scopes(rng, 1), 1)
    f = load_exact(a) >> load_exact(b) >> load_exact(c)
    exact = evaluate_or_none(lambda: b >> c >> a)
    assert_same_or_both_undefined(f, exact)
    if exact:
        assert_same_distribution(f.reorder([1, 2, 0]), exact)
    assert_same_or_both_undefined(
        load_exact(a) >> load_exact(b) << load_exact(c), evaluate_or_none(lambda: c >> b >> a)
    )


@with_random_examples()
def test_lemma_6_consistent_outer_pair_can_be_reordered(rng):
    a, b, c = generate_consistent_triple(rng, generate_three_scopes(rng, 0), 2)
    exact = evaluate_or_none(lambda: a >> b >> c)
    assert_same_or_both_undefined(load_exact(a) >> load_exact(b) << load_exact(c), exact)
    if exact:
        assert_same_distribution(
            (load_exact(a) >> load_exact(b) >> load_exact(c)).reorder([2, 0, 1]), exact
        )


def test_anticipate_without_variables_equals_composition():
    g, h = load_binary("AB", 1, 2, 3, 4), load_binary("BC", 1, 3, 2, 2)
    assert rc.anticipate(g, h, []).expression == (g >> h).expression
    assert_equal(rc.anticipate(g, h, "A"), make_binary("ABC", 1, 3, 4, 4, 3, 9, 8, 8))


def test_anticipating_can_be_undefined_where_the_sequence_is_not():
    a, ab, b = load_binary("A", 1, 0), load_binary("AB", 1, 0, 0, 1), load_binary("B", 1, 0)
    assert_equal(a >> ab >> b, make_binary("AB", 1, 0, 0, 0))
    assert not rc.anticipate(ab, b, ["A"]).validate()


def test_anticipating_does_not_hide_an_invalid_sequence():
    a, ab, b = load_binary("A"), load_binary("AB"), load_binary("B", 1, 0)
    with pytest.raises(rc.NotComposableError):
        (a >> rc.anticipate(ab, b, a.variables)).to_pandas()


def test_laws_fail_without_side_conditions():
    a, b, ab = load_binary("A"), load_binary("B"), load_binary("AB", 2, 1, 1, 2)
    assert all(rc.consistent(*pair) for pair in [(a, b), (a, ab), (b, ab)])
    assert not (a >> b >> ab).is_perfect()
    assert_same_distribution(a >> b >> ab, make_binary("AB"))
    assert_same_distribution(a >> rc.anticipate(b, ab, ["A"]), make_binary("AB"))
    for rearranged in (a >> ab >> b, b >> ab >> a, a >> b << ab, a >> (b >> ab), ab >> b >> a):
        assert_same_distribution(rearranged, make_binary("AB", 2, 1, 1, 2))


def test_two_undefined_sides_are_not_equal():
    g, h = load_binary("A", 1, 0), load_binary("A", 0, 1)
    assert not (g >> h).validate()
    assert not (g << h).validate()
    assert not rc.consistent(g, h)


def test_recursive_model_fit_matches_closed_form():
    rows = [([(n >> bit) & 1 for bit in range(7)], 1 + n * n % 11) for n in range(128)]
    f = ExactTable.from_rows("ABCDEFG", rows)
    m = rc.RecursiveModel([list("ABC"), list("ADE"), list("CEFG")])
    abc, ade, cefg, a, ce = (f.marginal(*t).p for t in ["ABC", "ADE", "CEFG", "A", "CE"])
    formula = {
        r: abc[r[:3]] * ade[r[0], r[3], r[4]] * cefg[r[2], *r[4:]] / (a[r[:1]] * ce[r[2], r[4]])
        for r in f.p
    }
    assert_equal(m.fit(load_exact(f), missing="label"), ExactTable(f.variables, formula))
    assert not m.conforms(load_exact(f))


def assert_same_rows(left, right):
    assert left.issubset(right)
    assert right.issubset(left)


@with_random_examples()
def test_lemma_2_3_and_theorems_2_4_2_5_support_and_independence(rng):
    tables = generate_sequence(rng, max_length=2)
    g, h = map(load_exact, tables)
    f, shared = g >> h, set(g.variables) & set(h.variables)
    assert g.support.join(h.support).num_rows() == len(compose_all(tables).p)
    assert_same_rows(f.support, g.support.join(h.support))
    assert_same_rows(f.marginal(*h.variables).support, f.support.project(*h.variables))
    assert_equal(f.marginal(*g.variables), tables[0])
    assert_equal(f.marginal(*g.variables) >> f.marginal(*h.variables), compose_all(tables))
    assert f.independent(set(g.variables) - shared, set(h.variables) - shared, shared)
