"""Replicate weights are stored only with `keep_sources`."""

import pickle

import numpy as np
import pandas as pd
import pytest

import relcomp as rc
from relcomp.model.recipes import list_nested_terms, list_survey_tables
from relcomp.persistence import replicate_codec
from relcomp.uncertainty.schemes import group_schemes
from tests.uncertainty.survey_checks import REPLICATE_NAMES, build_records

RECORDS = build_records()
DESIGNS = [
    rc.SurveyDesign("stratum", "psu"),
    rc.SurveyDesign(method="bootstrap", replicate_count=5, seed=2**70),
    rc.SurveyDesign(replicates=REPLICATE_NAMES, method="sdr"),
]


@pytest.mark.parametrize("design", DESIGNS, ids=["jackknife", "bootstrap", "columns"])
def test_keep_sources_preserves_replicates(design, tmp_path, monkeypatch):
    monkeypatch.setattr(replicate_codec, "CHUNK_BYTES", 500)
    survey = rc.distribution(RECORDS, ["y", "g"], weight="w", design=design)
    with rc.connect(tmp_path / "models.duckdb") as database:
        database.save("model", survey.given(g=True).marginal("y"), keep_sources=True)
    with rc.connect(tmp_path / "models.duckdb") as database:
        (term,) = list_survey_tables(database.load("model")._model)
    actual, expected = term.replicates, survey._model.terms[0].replicates
    np.testing.assert_array_equal(actual.codes, expected.codes)
    np.testing.assert_array_equal(
        actual.fetch_batch(slice(None)), expected.fetch_batch(slice(None))
    )
    np.testing.assert_array_equal(actual.unit_weights.toarray(), expected.unit_weights.toarray())
    assert len(group_schemes([actual.scheme, expected.scheme])) == 1


@pytest.mark.parametrize(
    "derive",
    [
        lambda f: f,
        lambda f: f.marginal("y"),
        lambda f: f.marginal("g", "y"),
        lambda f: f.marginal("g") >> f,
    ],
)
def test_save_and_pickle_omit_replicates(derive):
    model = derive(rc.distribution(RECORDS, ["y", "g"], weight="w", design=DESIGNS[0]))
    with rc.connect() as database:
        database.save("model", model)
        database.save("again", database.load("model"), keep_sources=True)
        tables = database.connection.sql("SELECT table_name FROM duckdb_tables()").fetchall()
        assert not any("replicates" in name for (name,) in tables)
        for restored in (database.load("again"), pickle.loads(pickle.dumps(model))):
            assert not list_survey_tables(restored._model)
            assert any(
                t.metadata.has_omitted_replicates for t in list_nested_terms(restored._model)
            )


def test_model_without_its_replicates_refuses_errors():
    survey = rc.distribution(RECORDS, ["y", "g"], weight="w", design=DESIGNS[0])
    other = rc.distribution(RECORDS[:40], ["g", "psu"], weight="w", design=rc.SurveyDesign())
    with pytest.raises(rc.InputError, match="without its replicate weights"):
        (other >> pickle.loads(pickle.dumps(survey))).marginal("y").estimate_errors()
    with rc.connect() as database:
        database.save("survey", survey, keep_sources=True)
        actual = database.load("survey").estimate_errors().to_pandas(sort=True)
        np.testing.assert_allclose(actual.se, survey.estimate_errors().to_pandas(sort=True).se)
        database.save("rewrite", survey.eliminate("g"), keep_sources=True)
        with pytest.raises(rc.InputError, match="by a rewrite"):
            database.load("rewrite").estimate_errors()


CENSUS = pd.DataFrame({"stratum": [0, 1, 2, 3], "p": [4, 3, 2, 1]})
COMPUTED_MODELS = {
    "backoff": lambda c, s: rc.compose(c, s, backoff=[[]]),
    "keep": lambda c, s: rc.compose(c, s, unmatched="keep"),
    "fit": lambda c, s: rc.fit_margins([c.given(stratum=[0, 1, 2])], start=s),
    "fit to controls": lambda c, s: rc.fit_margins(
        [rc.control(CENSUS[:3], weight="p", sd=0.1), rc.control(9)], start=s
    ),
    "fit to a repair": lambda c, s: rc.fit_margins([c, rc.compose(c, s, backoff=[[]])]),
    "rewrite": lambda c, s: (c.given(stratum=[0, 1]) >> s).to_sequence(),
}


def build_computed_model(operation, design):
    survey = rc.distribution(RECORDS, ["stratum", "g", "y"], weight="w", design=design)
    model = COMPUTED_MODELS[operation](rc.distribution(CENSUS), survey.marginal("stratum", "g"))
    return model.rename({"g": "flag"})


@pytest.mark.parametrize("operation", [name for name in COMPUTED_MODELS if name != "rewrite"])
def test_keep_sources_preserves_the_errors_of_fits_and_repairs(operation):
    model = build_computed_model(operation, rc.SurveyDesign(replicate_count=2))
    with rc.connect() as database:
        database.save("model", model, keep_sources=True)
        database.save("again", database.load("model"), keep_sources=True)
        actual, expected = (
            f.marginal("flag").estimate_errors().to_pandas(sort=True).se
            for f in (database.load("again"), model)
        )
    assert expected[0] > 0
    np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize("operation", COMPUTED_MODELS)
def test_redaction_removes_recipes(operation):
    restored = pickle.loads(pickle.dumps(build_computed_model(operation, DESIGNS[0])))
    terms = list_nested_terms(restored._model)
    assert not any(term.recipe or "y" in term.domains for term in terms)
