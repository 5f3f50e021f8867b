"""Detect totals: labels whose weights are sums of other labels' weights. Every backend uses this.

| Module | Job |
|---|---|
| `row_sampler` | The `RowSampler` protocol, and its implementation for in-memory columns |
| `screening` | Look for indicators of totals in samples of a long table |
| `confirmation` | Confirm those indicators, for a table that stays in the database |
| `axis_search` | The full search: select the axes, and pivot the weights along each |
| `hierarchies` | Propose which labels of an axis are sums of which |
| `sum_evidence`, `name_hints` | Score a proposed sum against chance, and a label's name |
| `sum_selection` | Select the totals, and check that the other labels add up |
| `reconciliation` | Compare the labels that remain with the totals that were dropped |
| `repeated_codes` | Find a code that occurs twice with the same weights |
"""
