"""LU factorization of the dual's Hessian A W Aᵀ, for exact Newton steps.

A small Hessian is dense. Otherwise targets are eliminated in order of increasing degree: zones,
then tracts, then regions. With nested geographies, the time is linear in the number of zones.

If the rows are distributed over a junction tree, the Hessian is dense. The system is then augmented
with the messages between clusters as unknowns, each with its defining equation. A cluster
contributes only products within its own rows, so the augmented system is sparse.
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

import numpy as np

from relcomp.arrays import FloatArray, IntArray, is_dense
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.config import get_config
from relcomp.engine.blas_threads import limit_blas_threads
from relcomp.engine.interrupts import NativeCall
from relcomp.fitting.solver.cluster_products import ClusterProduct, Coefficients, sum_coo_matrices
from relcomp.fitting.solver.dual_state import Equations
from relcomp.fitting.solver.fit_network import ClusterSlopes
from relcomp.labels.domain import invert_permutation
from relcomp.lazy_imports import sparse

# The multiplications that a factorization may take per row, beyond `hessian_base_flops`.
MAX_FLOPS_PER_ROW = 2_000
# With pivoting, a diagonal entry is accepted if it is this fraction of its column's maximum.
PIVOT_THRESHOLD = 1e-3
# SuperLU's workspace entries per unknown. Its default is tuned for denser factors.
SUPERLU_PANEL_SIZE = 2

# Solves for a vector, or for each column of a matrix.
type LinearSolver = Callable[[FloatArray], FloatArray]


class Hessian:
    """The Hessian for a fixed set of rows, whose slopes change between Newton steps."""

    def __init__(
        self, equations: Sequence[Equations], clusters: Mapping[int, ClusterSlopes]
    ) -> None:
        edge_sizes = {
            (node, neighbour): int(edge.cells.max()) + 1
            for node, rows in clusters.items()
            for neighbour, edge in rows.edges.items()
            if neighbour in clusters
        }
        edge_offsets = dict(
            zip(edge_sizes, accumulate(edge_sizes.values(), initial=0), strict=False)
        )
        matrix, offsets = Coefficients.from_equations(equations, sum(edge_sizes.values()))
        self._products = {}
        for node, rows in clusters.items():
            messages = {
                i: offsets[len(equations)] + edge_offsets[node, i]
                for i in clusters.keys() & rows.edges
            }
            coefficients = Coefficients(matrix, {**offsets, **messages})
            edges = {i: CellIndex(rows.edges[i].cells, edge_sizes[node, i]) for i in messages}
            self._products[node] = ClusterProduct(coefficients, {**rows.edges, **edges})
        reverse_indices = [
            edge_offsets[neighbour, node] + np.arange(size)
            for (node, neighbour), size in edge_sizes.items()
        ]
        # For each message cell, the index of the same cell in the reverse message.
        self._reverse_indices = np.concatenate([np.zeros(0, np.intp), *reverse_indices])
        self._order: IntArray | None = None
        row_count, size = sum(len(rows.slopes) for rows in clusters.values()), matrix.shape[1]
        self._max_flops = get_config().hessian_base_flops + MAX_FLOPS_PER_ROW * row_count
        self._is_dense = is_dense([size, size], row_count) and size**3 / 3 <= self._max_flops

    def factorize_damped(
        self, clusters: Mapping[int, ClusterSlopes], damping: FloatArray
    ) -> LinearSolver | None:
        """Factorise with `damping` added to the diagonal. Return None if that is too costly."""
        target_count, messages = len(damping), np.arange(len(self._reverse_indices))
        terms = (
            term
            for node, rows in clusters.items()
            for term in self._products[node].iter_terms(rows.slopes, is_dense=self._is_dense)
        )
        matrix: Any
        if self._is_dense:
            matrix = sum(terms, np.diag(np.pad(damping, (0, len(messages)))))
        else:
            matrix = sum_coo_matrices([*terms, sparse.diags_array(damping, format="coo")])
        diagonal = matrix.diagonal()
        if self._order is None and not self._is_dense:
            if _estimate_factorization_flops(matrix) > self._max_flops:
                return None
            is_message = np.arange(len(diagonal)) >= target_count
            self._order = np.lexsort([np.diff(matrix.indptr), is_message])
        if len(messages):
            indices = (
                target_count + np.tile(messages, 2),
                target_count + np.append(messages, self._reverse_indices),
            )
            definitions = np.tile(diagonal[target_count:], 2), indices
            matrix = matrix - sparse.csr_array(definitions, matrix.shape)
        solve = (
            _factorize_dense(matrix, diagonal)
            if self._order is None
            else factorize_matrix(matrix, diagonal, self._order, use_pivoting=bool(len(messages)))
        )
        if not len(messages):
            return solve
        return lambda rhs: solve(np.append(rhs, np.zeros(len(messages))))[:target_count]


def _factorize_dense(matrix: FloatArray, diagonal: FloatArray) -> LinearSolver:
    """Return a solver for `matrix`, scaled symmetrically by `diagonal`."""
    from scipy.linalg import lapack

    scale = np.abs(diagonal) ** -0.5
    with limit_blas_threads():
        factors, pivots, _ = lapack.dgetrf(matrix * scale * scale[:, None])

    def solve_system(rhs: FloatArray) -> FloatArray:
        with limit_blas_threads():
            solution, _ = lapack.dgetrs(factors, pivots, (scale * rhs.T).T)
        return np.ascontiguousarray((scale * solution.T).T)

    return solve_system


def factorize_matrix(
    matrix: Any, diagonal: FloatArray, order: IntArray, *, use_pivoting: bool = False
) -> LinearSolver:
    """Return a solver for `matrix`, scaled symmetrically by `diagonal` and permuted by `order`."""
    scale = np.abs(diagonal[order]) ** -0.5
    rows = matrix.tocsr()[order]
    columns = invert_permutation(order).take(rows.indices)
    rows.data *= scale.take(columns)
    scaled = sparse.csr_array((rows.data, columns, rows.indptr), rows.shape).tocsc()
    scaled.data *= scale.take(scaled.indices)
    options = {"SymmetricMode": True}
    # The import must not run in the worker, which an interrupt abandons.
    splu = sparse.linalg.splu
    factorization = NativeCall(
        lambda: splu(
            scaled,
            "NATURAL",
            PIVOT_THRESHOLD * use_pivoting,
            relax=1,
            panel_size=SUPERLU_PANEL_SIZE,
            options=options,
        )
    )

    def solve_system(rhs: FloatArray) -> FloatArray:
        solution = np.empty(rhs.shape)
        solution[order] = (scale * factorization.result.solve((scale * rhs[order].T).T).T).T
        return solution

    return solve_system


def _estimate_factorization_flops(matrix: Any) -> float:
    """Return an upper bound on the multiplications, for elimination by increasing degree.

    A target's column can fill in only at later targets in or adjacent to its connected component.
    """
    ranks, flops = np.log2(np.diff(matrix.indptr)).astype(int), 0.0
    pattern = matrix.astype(bool)
    for rank in np.unique(ranks):
        eliminated = np.flatnonzero(ranks <= rank)
        rows = pattern[eliminated]
        component_count, components = sparse.csgraph.connected_components(
            rows[:, eliminated], directed=False
        )
        later = rows[:, ranks >= rank].tocoo()
        fill = sparse.csr_array(
            (np.ones(later.nnz), (components[later.row], later.col)),
            (component_count, later.shape[1]),
        )
        flops += (
            float((np.diff(fill.indptr)[components[ranks[eliminated] == rank]] ** 2.0).sum()) / 3
        )
    return flops
