"""Perfect sequences, local computation, and recursive models on data."""

from functools import reduce

import pytest

import relcomp as rc
from relcomp.config import EngineConfig, override_config
from tests.expressions.exact_schemes import generate_expression, generate_valid_interpretation
from tests.expressions.test_recursive_model import generate_model
from tests.oracle import make_binary
from tests.random_models import (
    assert_equal,
    generate_table,
    generate_valid_recipe,
    load_binary,
    load_exact,
    sample_subset,
)
from tests.sequences.sequence_oracle import (
    VARIABLE_NAMES,
    are_equal,
    assert_same_distribution,
    assert_tables_compose_to,
    compose_all,
    evaluate_or_none,
    generate_sequence,
    generate_valid_tables,
    load_sequence,
    with_random_examples,
)


def is_perfect(tables):
    """Return whether the left and right compositions of every prefix are defined and equal."""
    return all(
        are_equal(
            compose_all(tables[:k]),
            evaluate_or_none(lambda k=k: reduce(lambda g, h: h >> g, tables[:k])),
        )
        for k in range(1, len(tables) + 1)
    )


def generate_cover(rng, scopes):
    """Return the clusters of a random elimination order, reversed."""
    scopes, cover = list(map(set, scopes)), []
    variables = sorted(set().union(*scopes))
    for variable in rng.sample(variables, len(variables)):
        union = set().union(*(scope for scope in scopes if variable in scope))
        scopes = [*(scope for scope in scopes if variable not in scope), union - {variable}]
        cover.insert(0, sorted(union))
    return cover


def run_local_computation(tables, cover):
    """Run the local computation of Jirousek 1997, one term at a time."""

    def project(f, members):
        return f.marginal(*(v for v in f.variables if v in members))

    sets = list(map(set, cover))
    neighbours = {j: [] for j in range(len(sets))}
    for j in range(1, len(sets)):
        boundary = sets[j] & set().union(*sets[:j])
        k = next(k for k in range(j) if boundary <= sets[k])
        neighbours[j].append(k)
        neighbours[k].append(j)
    result = [project(tables[0], members) for members in sets]
    for f in tables[1:]:
        queue = [next(j for j, members in enumerate(sets) if members >= set(f.variables))]
        result[queue[0]] >>= f
        for current in queue:
            for neighbour in (k for k in neighbours[current] if k not in queue):
                result[neighbour] >>= project(result[current], sets[neighbour])
                queue.append(neighbour)
    return result


def test_to_perfect_matches_running_example():
    f = load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 1, 3, 2, 2)
    first, second = f.to_perfect().tables
    assert_equal(first, make_binary("AB", 1, 2, 3, 4))
    assert_equal(second, make_binary("BC", 1, 3, 3, 3))
    assert not f.is_perfect()
    assert f.to_perfect().is_perfect()


def test_perfectness_needs_every_prefix():
    a, b = load_binary("A"), load_binary("A", 1, 3)
    assert rc.consistent(a >> b >> a, a << b << a)
    assert not (a >> b >> a).is_perfect()


@with_random_examples()
def test_lemma_8_and_theorem_2_characterise_perfect_sequences(rng):
    tables = generate_sequence(rng)
    value = compose_all(tables)
    tables = [value.marginal(*t.variables) if rng.random() < 0.7 else t for t in tables]
    assert is_perfect(tables) == all(value.marginal(*t.variables) == t for t in tables)
    assert load_sequence(tables).is_perfect() == is_perfect(tables)


@with_random_examples()
def test_corollary_3_gives_perfect_sequence(rng):
    tables = generate_sequence(rng)
    expected = tables[:1]
    for f in tables[1:]:
        prefix = compose_all(expected)
        expected.append(prefix.marginal(*(v for v in f.variables if v in prefix.variables)) >> f)
    assert is_perfect(expected)
    for actual, exact in zip(load_sequence(tables).to_perfect().tables, expected, strict=True):
        assert_same_distribution(actual, exact)


@pytest.mark.parametrize("max_cells", [0, EngineConfig().max_enumerated_cells])
@with_random_examples()
def test_any_valid_model_can_be_made_perfect(max_cells, rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 4), sequential=rng.random() < 0.5)
    f, exact = recipe.build(), recipe.exact()
    with override_config(max_enumerated_cells=max_cells):
        perfect = f.to_perfect()
        assert perfect.is_perfect()
        if f.expression.is_sequential:
            assert perfect.expression == f.expression
            marginals = all(rc.consistent(f, term) for term in f.tables)
            assert f.is_perfect() == marginals
    assert_equal(perfect, exact)
    for term in perfect.tables:
        assert_equal(term, exact.marginal(*term.variables))


@with_random_examples()
def test_consistent_tables_with_running_intersection_are_perfect(rng):
    joint = generate_table(rng, tuple(VARIABLE_NAMES), zeros=0.8)
    cover = generate_cover(rng, [sample_subset(rng, VARIABLE_NAMES) for _ in range(3)])
    assert load_sequence([joint.marginal(*members) for members in cover]).is_perfect()


def test_to_decomposable_matches_worked_example():
    f = load_binary("A") >> load_binary("AB", 1, 2, 3, 4) >> load_binary("BC", 1, 3, 2, 2)
    first, second = f.to_decomposable([["A", "B"], ["B", "C"]]).tables
    assert_equal(first, make_binary("AB", 7, 14, 9, 12))
    assert_equal(second, make_binary("BC", 4, 12, 13, 13))


@with_random_examples()
def test_theorems_3_and_4_give_decomposable_model(rng):
    tables = generate_sequence(rng)
    cover = generate_cover(rng, [t.variables for t in tables])
    expected = run_local_computation(tables, cover)
    assert is_perfect(expected)
    assert are_equal(compose_all(expected), compose_all(tables))
    for actual, exact in zip(
        load_sequence(tables).to_decomposable(cover).tables, expected, strict=True
    ):
        assert_same_distribution(actual, exact)


@with_random_examples()
def test_cover_is_found_for_any_valid_model(rng):
    recipe = generate_valid_recipe(rng, rng.randint(1, 6))
    f, exact = recipe.build().to_decomposable(), recipe.exact()
    terms = f.expression.terms
    assert f.expression.is_canonical
    assert not any(a <= b for i, a in enumerate(terms) for b in terms[:i] + terms[i + 1 :])
    assert f.variables == exact.variables
    assert_tables_compose_to(f, exact)
    for term in f.tables:
        assert_equal(term, exact.marginal(*term.variables))


@pytest.mark.parametrize("chord", ["AC", "BD"])
def test_conditioned_model_accepts_any_cover_of_its_tables(chord):
    cycle = [
        make_binary("AB", 1, 2, 3, 4),
        make_binary("BC", 1, 3, 2, 2),
        make_binary("AD", 5, 1, 1, 2),
    ]
    tables = [*cycle, make_binary("CDE", *range(1, 9))]
    cover = [[*chord, v] for v in "ABCD" if v not in chord] + [["C", "D", "E"]]
    f = load_sequence(tables).given(E=1).to_decomposable(cover)
    assert_tables_compose_to(f, compose_all(tables).given({"E": 1}))


@with_random_examples()
def test_fit_and_conforms_match_oracle(rng):
    m = rc.RecursiveModel(generate_model(rng, VARIABLE_NAMES).terms)
    exact = generate_table(rng, tuple(VARIABLE_NAMES), zeros=rng.choice([0.2, 0.9]))
    for _ in range(2):
        fitted = evaluate_or_none(
            lambda f=exact: compose_all(f.marginal(*sorted(t)) for t in m.terms)
        )
        assert bool(m.fit(load_exact(exact), missing="label").validate()) == (fitted is not None)
        assert m.conforms(load_exact(exact)) == are_equal(exact, fitted)
        if fitted is None:
            break
        assert_same_distribution(m.fit(load_exact(exact), missing="label"), fitted)
        exact = fitted


@with_random_examples()
def test_lemma_6_2_regular_expression_conforms(rng):
    while not (e := generate_expression(rng, max_terms=4)).is_regular or len(e.terms) < 3:
        pass
    tables, _ = generate_valid_interpretation(rng, e)
    assert rc.RecursiveModel(e.terms).conforms(e.interpret(map(load_exact, tables)))


@with_random_examples()
def test_theorems_6_3_and_6_5_sequence_conforms_to_model_and_dag(rng):
    m = rc.RecursiveModel(generate_model(rng, VARIABLE_NAMES).terms)
    f = load_sequence(generate_valid_tables(rng, list(map(sorted, m.terms))))
    assert m.conforms(f)
    assert rc.RecursiveModel.from_dag(m.to_dag()).conforms(f)


def test_fit_sums_out_other_variables_and_keeps_the_total():
    f = load_binary("ABC", *range(1, 9)).given(A=1)
    fitted = rc.RecursiveModel([["C"], ["B"]]).fit(f)
    assert_equal(fitted, make_binary("C", 12, 14) >> make_binary("B", 11, 15))
    assert fitted.total == pytest.approx(26 / 36)


def test_fit_that_reaches_a_missing_configuration_is_invalid():
    m = rc.RecursiveModel([["A"], ["B"], ["A", "B", "C"]])
    f = load_binary("ABC", 1, 1, 0, 0, 0, 0, 1, 1)
    assert m.fit(f).validate().mass == 0.5
    assert not m.conforms(f)
