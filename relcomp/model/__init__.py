"""Compositional models: their terms, their lowering to factor products, and queries on them.

| Modules | Job |
|---|---|
| `model`, `terms`, `derived_terms`, `conditional_terms` | Define a model and its leaves. |
| `evidence_conditions`, `renaming`, `model_builders` | Parse evidence, and derive new models. |
| `validity_check`, `label_check`, `failure_report` | Test each composition, and report failures. |
| `lowering`, `factor_product` | Convert a model to factors, and eliminate their variables. |
| `queries`, `relations` | Plan marginals, probabilities, row counts and supports. |
| `term_metadata`, `provenance` | Record what saving a term may write. |
| `recipes` | Track the survey tables that a model depends on. |
| `link_summary`, `unused_shares`, `term_formatting` | Describe how the tables are linked. |
"""
