"""The definition of bounds, as linear programs over every cell of the joint."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog

from relcomp.bounding.strategy import BoundsStrategy


class JointProgram:
    """The distributions over `labels`, a dict of lists, that meet the constraints added to it."""

    def __init__(self, labels):
        self.labels = labels
        self.cells = list(product(*labels.values()))
        self.columns = {
            v: np.array([cell[i] for cell in self.cells], object) for i, v in enumerate(labels)
        }
        # Homogeneous equations, so that the total is free for Charnes and Cooper's transformation.
        self.equations = []

    def select_cells(self, variables, row):
        mask = np.ones(len(self.cells))
        for variable, labels in zip(variables, row, strict=True):
            allowed = labels if isinstance(labels, list) else [labels]
            mask *= [label in allowed for label in self.columns[variable]]
        return mask

    def list_rows(self, variables):
        return product(*(self.labels[variable] for variable in variables))

    def add_table(self, table, parents=()):
        """Require the conditional of the oracle `table` given `parents`, where it is defined."""
        sums = table.marginal(*parents).p
        for row in self.list_rows(table.variables):
            if (group := table.project_row(row, parents)) in sums:
                share = float(table.p.get(row, 0) / sums[group])
                cell = self.select_cells(table.variables, row)
                self.equations.append(cell - share * self.select_cells(parents, group))

    def bound_ratio(self, numerator, denominator):
        """Return the range of the ratio, or None if the denominator is always 0."""
        matrix = np.array([*self.equations, denominator])
        targets = np.append(np.zeros(len(self.equations)), 1)
        results = [linprog(sign * numerator, A_eq=matrix, b_eq=targets) for sign in (1, -1)]
        return (results[0].fun, -results[1].fun) if results[0].success else None

    def bound_query(self, variables, given=(), mean=None, evidence=None, weights=1, rows=None):
        """Return {cell: (lower, upper)} for each possible cell, or for those among `rows`."""
        bounds, evidence = {}, evidence or {}
        weights = weights * self.select_cells(evidence, evidence.values())
        for row in rows or self.list_rows([*given, *variables]):
            group = weights * self.select_cells(given, row[: len(given)])
            if mean:
                values = np.array(self.columns[mean], float)
                interval = self.bound_ratio(
                    group * np.nan_to_num(values), group * ~np.isnan(values)
                )
            else:
                interval = self.bound_ratio(
                    group * self.select_cells(variables, row[len(given) :]), group
                )
            if interval and (mean or interval[1] > 1e-9):
                bounds[row] = interval
        return bounds


def read_bounds(result):
    """Return {cell: (lower, estimate, upper)}, without the groups that have no mean."""
    rows = result.to_pandas().astype(object).to_numpy()
    rows = np.where(pd.isna(rows), None, rows).tolist()
    return {tuple(row[:-3]): tuple(row[-3:]) for row in rows if row[-2] is not None}


def get_strategy(result):
    return result._solution[1]


def assert_bounds(result, expected, rows=None, tolerance=1e-7):
    """Assert that `result` equals `expected`, or contains it if the bounds are outer ones."""
    actual = {cell: x for cell, x in read_bounds(result).items() if not rows or cell in rows}
    # A fit leaves a probability near its tolerance in a cell that only a cycle of margins empties.
    actual = {cell: x for cell, x in actual.items() if cell in expected or not 0 < x[1] < 1e-9}
    assert actual.keys() == expected.keys()
    assert result.is_sharp == (get_strategy(result) is not BoundsStrategy.OUTER)
    for cell, (lower, estimate, upper) in actual.items():
        assert lower <= estimate <= upper
        if result.is_sharp:
            assert (lower, upper) == pytest.approx(expected[cell], abs=tolerance), cell
        else:
            assert lower - tolerance <= expected[cell][0] <= expected[cell][1] <= upper + tolerance
