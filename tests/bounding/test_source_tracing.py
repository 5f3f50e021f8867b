"""Which tables count as facts: operands that are models, and rewritten or saved forms."""

import pickle
import random
import re
from itertools import product

import pandas as pd
import pytest
from hypothesis import assume, given, reject

import relcomp as rc
from relcomp.persistence import manifest
from tests.bounding.joint_program import JointProgram, assert_bounds, read_bounds
from tests.oracle import ExactTable
from tests.random_models import (
    LABELS,
    generate_table,
    load_binary,
    load_exact,
    random_generators,
    sample_subset,
)

TRUTH = generate_table(random.Random(5), tuple("ABCDE"), zeros=0.7)


@pytest.fixture(scope="module")
def chain():
    return [load_exact(TRUTH.marginal(*scope)) for scope in ("AB", "BC", "CD")]


def create_program(*scopes):
    program = JointProgram({v: LABELS[v] for v in sorted(set("".join(scopes)))})
    for scope in scopes:
        program.add_table(TRUTH.marginal(*scope))
    return program


def copy_by_pickle(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "build_model",
    [
        lambda f, g, h: (f >> g).marginal("A", "C") >> h,
        lambda f, g, h: f >> (g >> h),
        lambda f, g, h: f >> (h >> g).marginal("B", "D"),
        lambda f, g, h: h >> (f >> g).marginal("A", "C"),
        lambda f, g, h: f >> g.conditional("C", given="B") >> h,
        lambda f, g, h: f >> (g.conditional("C", given="B") >> h.conditional("D", given="C")),
        lambda f, g, h: rc.fit_margins([g, f]) >> h,
        lambda f, g, h: f >> rc.fit_margins([h, g]),
        lambda f, g, h: (f >> g >> h).to_perfect(),
        lambda f, g, h: rc.distribution(f) >> rc.distribution(f >> g, ["B", "C"]) >> h,
        lambda f, g, h: rc.compose(f, g, h, unmatched="drop"),
        lambda f, g, h: copy_by_pickle(f >> g.conditional("C", given="B") >> h),
        lambda f, g, h: copy_by_pickle((f >> g >> h).derive("Z", "A", str).marginal(*"DCBA")),
        lambda f, g, h: (f >> g).marginal("A", "C").rename({"C": "B"}) >> h.rename({"C": "B"}),
    ],
)
def test_equivalent_forms_have_the_bounds_of_their_sources(chain, build_model):
    result = build_model(*chain).compute_bounds("A", "D")
    assert result.is_sharp
    assert result.estimated_tables == ()
    assert_bounds(result, create_program("AB", "BC", "CD").bound_query("AD"))


def test_bounds_of_a_marginal_operand_cover_its_hidden_variable(chain):
    f, g, h = chain
    result = rc.bounds((f >> g).marginal("A", "C"), h)
    assert_bounds(result, create_program("AB", "BC", "CD").bound_query("AD"))


def test_evidence_on_a_left_operand_conditions_the_whole_model(chain):
    f, g, h = chain
    program = create_program("AB", "BC", "CD")
    assert_bounds(rc.bounds(f.given(A=0), g), program.bound_query("AC", evidence={"A": 0}))
    result = (f.given(A=0).marginal("B") >> g >> h).compute_bounds("D")
    assert_bounds(result, program.bound_query("D", evidence={"A": 0}))


def test_later_tables_may_lack_the_rows_that_evidence_excludes(chain):
    f, g, h = chain
    sliced = load_exact(TRUTH.given({"B": ["x", "y"]}).marginal("B", "C"))
    program = JointProgram({v: LABELS[v] for v in "ABCD"} | {"B": ["x", "y"]})
    program.add_table(TRUTH.given({"B": ["x", "y"]}).marginal("A", "B"))
    program.add_table(TRUTH.given({"B": ["x", "y"]}).marginal("B", "C"))
    program.add_table(TRUTH.marginal("C", "D"), ["C"])
    expected = program.bound_query("AD")
    assert_bounds((f.given(B=["x", "y"]) >> sliced >> h).compute_bounds("A", "D"), expected)
    model = f.given(B=["x", "y"]) >> g.given(B=["x", "y"])
    assert_bounds(model.compute_bounds("A", "C"), program.bound_query("AC"))


def test_derived_variable_of_a_conditioned_model_is_bounded(chain):
    f, g, h = chain
    model = (f >> g >> h).given(A=1, C=[0, 1]).derive("Z", "C", {0: "low", 1: "high"})
    program = create_program("AB", "BC", "CD")
    expected = program.bound_query("CD", evidence={"A": 1, "C": [0, 1]})
    expected = {(["low", "high"][c], d): interval for (c, d), interval in expected.items()}
    assert_bounds(model.compute_bounds("Z", "D"), expected)


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda f, g, h: f >> g.given(C=1) >> h, "Condition after composing"),
        (lambda f, g, h: f >> g.given_likelihood(C={0: 1, 1: 2, 2: 3}) >> h, "conditioned on 'C'"),
        (lambda f, g, h: copy_by_pickle(f >> g.given(C=1) >> h), "conditioned before"),
        (lambda f, g, h: copy_by_pickle(f.given(A=0)) >> g >> h, "conditioned before"),
        (lambda f, g, h: (f.given(A=0) >> g >> h).to_sequence(), "conditioned before"),
        (lambda f, g, h: (f.marginal("A") >> h.marginal("C")) >> (f >> g >> h), "no table has"),
        (lambda f, g, h: copy_by_pickle((f >> g).marginal("A", "C")) >> h, "keep_sources"),
        (lambda f, g, h: copy_by_pickle((f >> g >> h).given(B="x")), "was computed"),
        (lambda f, g, h: (f >> g >> h).eliminate("B"), "was computed"),
        (lambda f, g, h: rc.distribution(f >> g >> h), "was computed"),
        (lambda f, g, h: rc.distribution(f >> g, rename={"C": "D"}), "was computed"),
        (lambda f, g, h: f >> rc.distribution(g.given(C=1)) >> h, "conditioned before"),
        (
            lambda f, g, h: f >> rc.distribution((g >> h).conditional("D", given="B"), given="B"),
            "was computed",
        ),
        (
            lambda f, g, h: copy_by_pickle(
                rc.fit_margins([rc.control(f >> g >> h, ["A", "D"])], start=f >> g >> h)
            ),
            "was computed",
        ),
        (lambda f, g, h: (f >> g >> h).to_decomposable([[*"ABC"], [*"CD"]]), "was computed"),
        (lambda f, g, h: rc.fit_margins([(f >> g).marginal("A", "C"), h]), "was computed"),
        (lambda f, g, h: f >> (f >> g >> h).given(A=0).marginals()["D"], "was computed|before"),
    ],
)
def test_assumption_is_refused(chain, build_model, message):
    model = build_model(*chain)
    with pytest.raises(rc.InputError, match=message):
        model.compute_bounds("A", "D")


def test_irrelevant_assumption_is_not_refused(chain):
    f, g, h = chain
    result = (f >> g >> h.given(D="u")).compute_bounds("A", "C")
    assert_bounds(result, create_program("AB", "BC").bound_query("AC"))


def test_saved_model_with_sources_keeps_its_bounds(tmp_path):
    with rc.connect(tmp_path / "models.duckdb") as database:
        f, g, h = (load_exact(TRUTH.marginal(*scope), database) for scope in ("AB", "BC", "CD"))
        model = (f >> g >> h).given(B=["x", None]).marginal("A", "D")
        database.save("model", model, keep_sources=True)
        expected = create_program("AB", "BC", "CD").bound_query("AD", evidence={"B": ["x", None]})
        assert_bounds(database.load("model").compute_bounds("A", "D"), expected)


def test_marginal_saved_without_origins_is_refused(chain, monkeypatch):
    f, g, _ = chain
    unpack_term = manifest._ModelUnpacker.unpack_term

    def unpack_without_origins(self, entry):
        notes = {key: value for key, value in entry["notes"].items() if key != "origin"}
        return unpack_term(self, {**entry, "has_origins": False, "notes": notes})

    monkeypatch.setattr(manifest._ModelUnpacker, "unpack_term", unpack_without_origins)
    with pytest.raises(rc.InputError, match="was computed"):
        copy_by_pickle((f >> g).marginal("A", "C")).compute_bounds("A", "C")


@pytest.mark.parametrize(
    "options", [{"backoff": [[]]}, {"unmatched": "keep"}, {"unmatched": "drop"}], ids=str
)
def test_repaired_table_counts_as_given(chain, options):
    right = load_exact(TRUTH.given({"B": ["x", "y"]}).marginal("B", "C"))
    fused = rc.compose(chain[0], right, **options)
    f, g = (rc.distribution(fused.marginal(*scope).to_pandas()) for scope in ("AB", "BC"))
    expected = {cell: row[::2] for cell, row in read_bounds(rc.bounds(f, g)).items()}
    assert max(upper - lower for lower, upper in expected.values()) > 0.1
    donors = fused.marginal("B", "C")
    for model in (fused, copy_by_pickle(fused), f >> donors, f >> copy_by_pickle(donors)):
        result = model.compute_bounds("A", "C")
        assert_bounds(result, expected)
        assert "the repaired table of 'B', 'C'" in result.estimated_tables
        assert "Taken as given: the repaired table" in repr(result)


@pytest.mark.parametrize(("prior", "origin"), [(0, "learnt"), (1, "smoothed")])
def test_learnt_table_counts_as_given(prior, origin):
    records = load_binary("ABC", 5, 1, 2, 4, 1, 3, 7, 2)
    model = rc.RecursiveModel([["A", "B"], ["B", "C"]]).fit(records, prior=prior, sample_size=25)
    f, g = (rc.distribution(model.marginal(*scope).to_pandas()) for scope in ("AB", "BC"))
    result = model.compute_bounds("A", "C")
    assert_bounds(result, {cell: row[::2] for cell, row in read_bounds(rc.bounds(f, g)).items()})
    assert result.estimated_tables[-1] == f"the {origin} table of 'B', 'C'"


@pytest.mark.parametrize(
    ("source", "sd", "expected"),
    [
        (100, 0, ()),
        (100, 5, ("the adjusted total",)),
        (pd.DataFrame({"B": [0, 1], "count": [40, 60]}), 5, ("the adjusted table of 'B'",)),
    ],
)
def test_soft_control_that_sets_the_total_counts_as_given(source, sd, expected):
    controls = [rc.control(pd.DataFrame({"A": [0], "count": [30]})), rc.control(source, sd=sd)]
    fit = rc.fit_margins(controls, start=load_binary("AB", 1, 2, 3, 4))
    assert fit.compute_bounds("A").estimated_tables == expected


def test_partial_fit_is_refused():
    margins = [load_binary("AB", 9, 1, 1, 9), load_binary("BC", 9, 1, 1, 9)]
    with pytest.raises(rc.NotConvergedError) as error:
        rc.fit_margins([*margins, load_binary("AC", 1, 9, 9, 1)])
    with pytest.raises(rc.InputError, match="not converged"):
        error.value.partial.compute_bounds("A", "B", "C")


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ([], {}, "either variables or `mean`"),
        (["A"], {"mean": "C"}, "not both"),
        (["A"], {"given": "A"}, "both asked about and in `given`"),
        (["Z"], {}, "no variable 'Z'"),
        ([], {"mean": "B"}, "not numbers"),
        (["A"], {"given": {"B": "x"}}, "lists variables"),
    ],
)
def test_compute_bounds_rejects_invalid_arguments(chain, arguments, options, message):
    with pytest.raises(rc.InputError, match=message):
        (chain[0] >> chain[1]).compute_bounds(*arguments, **options)


def generate_model(rng, truth, depth):
    """Return a random model of margins of `truth`, and the evidence of its leftmost operands."""
    if not depth:
        return load_exact(truth.marginal(*sample_subset(rng, truth.variables, least=2))), {}
    model, evidence = generate_model(rng, truth, depth - 1)
    operation = rng.choice(["compose"] * 4 + ["marginal", "given", "pickle", "rewrite", "fit"])
    if operation == "compose":
        return model >> generate_model(rng, truth, rng.randrange(depth))[0], evidence
    if operation == "marginal":
        return model.marginal(sample_subset(rng, model.variables, least=2)), evidence
    if operation == "given" and not evidence:
        variable = rng.choice(model.variables)
        evidence = {variable: LABELS[variable][:-1]}
        return model.given(evidence), evidence
    if operation == "fit":
        return rc.fit_margins([model]), evidence
    return copy_by_pickle(model) if operation == "pickle" else model.to_perfect(), evidence


@given(random_generators)
def test_truth_is_within_all_bounds_that_are_not_refused(rng):
    # A few heavy cells make the assumptions of a composition far from true.
    cells = product(*LABELS.values())
    truth = ExactTable.from_rows(LABELS, [(cell, rng.choice([1] * 9 + [999])) for cell in cells])
    try:
        model, evidence = generate_model(rng, truth, rng.randint(2, 4))
        variables = sample_subset(rng, model.variables, least=2)
        actual = read_bounds(model.compute_bounds(*variables))
    except rc.InputError as error:
        assume(not re.search("assumption|conditioned", str(error)))
        raise
    except rc.NotComposableError:
        reject()
    for cell, p in truth.given(evidence).marginal(*variables).p.items():
        assert actual[cell][0] - 1e-8 <= p <= actual[cell][2] + 1e-8
