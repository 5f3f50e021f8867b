"""A small survey whose errors were computed with R's survey package, and ways to read errors."""

import numpy as np
import pandas as pd

from relcomp.uncertainty.variance import VarianceAccumulator

REPLICATE_NAMES = [f"r{k}" for k in range(8)]


def build_records():
    index = np.arange(60)
    psu = index % 11
    records = pd.DataFrame(
        {
            "stratum": psu % 3,
            "psu": psu,
            "w": 10.0 + index * 7 % 13,
            "y": (index**2 + 3 * index) % 17 + psu,
            "g": index * 5 % 7 < 2,
            "stratum_size": np.array([8, 4, 30])[psu % 3],
            "stratum_with_single": np.where(psu == 10, 3, psu % 3),
            "size": 200,
        }
    )
    for k, name in enumerate(REPLICATE_NAMES):
        records[name] = records.w * ((index * (k + 2) + k**2) % 11 / 5 - 0.1)
    return records


def get_replicates(distribution):
    return distribution._model.terms[0].replicates


def get_row_labels(distribution, variable):
    term = distribution._model.terms[0]
    codes = term.replicates.codes[term.table.variables.index(variable)]
    return np.array(term.table.scope[variable].domain.to_python_labels())[codes]


def accumulate_statistic(distribution, variable, statistic):
    """Accumulate `statistic(weights, labels)` in a plain loop over the replicates."""
    replicates, labels = get_replicates(distribution), get_row_labels(distribution, variable)
    accumulator = VarianceAccumulator(np.array([statistic(replicates.main_weights, labels)]))
    values = [[statistic(weights, labels)] for weights in replicates.fetch_batch(slice(None))]
    accumulator.add_batch(replicates.scheme, slice(None), np.array(values))
    return accumulator


def compute_mean(weights, labels):
    return weights @ labels / weights.sum()


def compute_total_se(distribution, variable="y"):
    return accumulate_statistic(distribution, variable, np.dot).compute_errors(0.95).se[0]
