"""What an expert would write with `pandas.factorize`, SciPy's CSR matrices and `numpy.einsum`.

It suits models whose every message passes through one matrix, such as a chain, a star or a ring.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import coo_array

from benchmarks.peers import Pandas


class Tensor(NamedTuple):
    values: np.ndarray
    variables: list


class Matrix(NamedTuple):
    """A table with its last variable as `column`, times the tensors `pending`."""

    values: Any
    row_variables: list
    column: str
    pending: tuple = ()


def build_csr_matrix(weights, rows, columns, shape):
    matrix = coo_array((weights, (rows, columns)), shape=shape)
    # Products do not need sorted columns, and skipping that sort saves two thirds of the time.
    matrix.has_canonical_format = True
    return matrix.tocsr()


def multiply_rows(vector, matrix):
    """Return `vector @ matrix`. A sparse `vector` reads only its own rows."""
    if np.count_nonzero(is_positive := vector > 0) < len(vector) / 5:
        rows = np.flatnonzero(is_positive)
        return vector[rows] @ matrix[rows]
    return vector @ matrix


def contract_tensors(tensors, output_variables):
    subscripts = {v: i for i, v in enumerate({v for t in tensors for v in t.variables})}
    operands = [x for t in tensors for x in (t.values, [subscripts[v] for v in t.variables])]
    output = [subscripts[v] for v in output_variables]
    return Tensor(np.einsum(*operands, output, optimize=len(subscripts) > 2), output_variables)


class SciPy(Pandas):
    def __init__(self, frames):
        super().__init__(frames, expert=True)

    def get_shape(self, variables):
        return [len(self.labels[v]) for v in variables]

    def ravel_cells(self, table, variables):
        cells = table[variables[0]].to_numpy()
        for variable in variables[1:]:
            cells = cells * len(self.labels[variable]) + table[variable].to_numpy()
        return cells

    def mark_cells(self, table, variables):
        is_present = np.zeros(math.prod(self.get_shape(variables)), bool)
        is_present[self.ravel_cells(table, variables)] = True
        return is_present

    def count_distinct(self, table, variables):
        return np.count_nonzero(self.mark_cells(table, variables))

    def has_unmatched_rows(self, left, right, shared):
        return (self.mark_cells(left, shared) > self.mark_cells(right, shared)).any()

    def compute_conditional(self, table, scope, given, materialize):
        *row_variables, column = scope
        weights = table["p"].to_numpy()
        if given:
            cells = self.ravel_cells(table, given)
            weights = weights / np.bincount(cells, weights)[cells]
        shape = math.prod(self.get_shape(row_variables)), len(self.labels[column])
        rows = self.ravel_cells(table, row_variables)
        matrix = build_csr_matrix(weights, rows, table[column].to_numpy(), shape)
        return Matrix(matrix, row_variables, column)

    def filter_rows(self, table, variable, label):
        if isinstance(table, Tensor):
            values = table.values.take(label, table.variables.index(variable))
            return Tensor(values, [v for v in table.variables if v != variable])
        matrix, row_variables, column, _ = table
        shape = self.get_shape(row_variables)
        if variable == column:
            values = matrix @ (np.arange(matrix.shape[1]) == label).astype(float)
            return Tensor(values.reshape(shape), row_variables)
        if len(row_variables) == 1:
            return Tensor(matrix[[label]].toarray()[0], [column])
        rows = np.arange(matrix.shape[0]).reshape(shape).take(label, row_variables.index(variable))
        return Matrix(matrix[rows.ravel()], [v for v in row_variables if v != variable], column)

    def multiply_factors(self, factors, output_variables, summed=False):
        tensors = [table for table, _ in factors if isinstance(table, Tensor)]
        if len(tensors) == len(factors):
            return contract_tensors(tensors, output_variables)
        (table,) = (table for table, _ in factors if isinstance(table, Matrix))
        matrix, row_variables, column, pending = table
        tensors += pending
        if column not in output_variables:
            vector = math.prod((t.values for t in tensors), start=np.ones(matrix.shape[1]))
            return Tensor((matrix @ vector).reshape(self.get_shape(row_variables)), row_variables)
        if output_variables != [column]:
            return table._replace(pending=tuple(tensors))
        tensors.append(Tensor(np.ones(self.get_shape(row_variables)), row_variables))
        vector = contract_tensors(tensors, row_variables).values.ravel()
        return Tensor(multiply_rows(vector, matrix), [column])

    def fetch_result(self, table):
        (variable,), codes = table.variables, np.flatnonzero(table.values)
        return self.decode_frame(pd.DataFrame({variable: codes, "p": table.values[codes]}))
