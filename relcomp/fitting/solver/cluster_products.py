"""One cluster's contribution A W Aᵀ to the Hessian, where W holds the slopes of its rows.

Neighbours with few cells are cross-tabulated. The rows' coefficients are gathered only for the
others, since a sparse product costs several times as much for each pair of neighbours.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, is_dense
from relcomp.arrays.cluster_arrays import CellIndex
from relcomp.arrays.packed_cells import PackedCells
from relcomp.config import get_config
from relcomp.fitting.solver.dual_state import Equations
from relcomp.labels.domain import iter_blocks
from relcomp.lazy_imports import sparse

# SciPy drops explicit zeros, but the cached elimination order must cover rows with slope 0.
MIN_SLOPE = 1e-100


class Coefficients(NamedTuple):
    """The coefficients of all constraints as one sparse `matrix` of cells by unknowns.

    `offsets` maps each neighbour in the junction tree to the matrix row of its first cell.
    """

    matrix: Any
    offsets: Mapping[int, int]

    @classmethod
    def from_equations(
        cls, equations: Sequence[Equations], message_cell_count: int = 0
    ) -> Coefficients:
        """Stack `equations` and an identity block for `message_cell_count` message cells."""
        matrices = [
            sparse.eye_array(len(e.target), format="csr") if e.matrix is None else e.matrix
            for e in equations
        ]
        matrices.append(sparse.eye_array(message_cell_count, format="csr"))
        offsets = [0, *accumulate(part.shape[1] for part in matrices)]
        # `sparse.block_diag` converts each block twice, which takes longer than a small fit.
        row_lengths = np.concatenate([np.diff(part.indptr) for part in matrices])
        indices = [part.indices + offset for part, offset in zip(matrices, offsets, strict=False)]
        stacked = sparse.csc_array(
            (
                np.concatenate([part.data for part in matrices]),
                # Products inherit the index dtype, and int32 reduces memory traffic.
                np.concatenate(indices, dtype=np.int32),
                np.append(0, row_lengths).cumsum(dtype=np.int32),
            ),
            (offsets[-1], len(row_lengths)),
        )
        return cls(stacked.tocsr(), dict(enumerate(offsets[:-1])))

    def iter_blocks(self, row_count: int) -> Iterator[slice]:
        """Yield row blocks. Each costs a pass over the unknowns, so it is at least that long."""
        return iter_blocks(row_count, max(get_config().hessian_block_rows, self.matrix.shape[1]))

    def gather_rows(self, edges: Mapping[int, CellIndex], block: slice) -> Any:
        """Return the rows in `block` by the unknowns. `edges` has cell indices per neighbour."""
        indices = np.column_stack(
            [edge.cells[block] + self.offsets[i] for i, edge in edges.items()]
        )
        gathered = self.matrix[indices.ravel()]
        rows = gathered.data, gathered.indices, np.ascontiguousarray(gathered.indptr[:: len(edges)])
        return sparse.csr_array(rows, shape=(len(indices), self.matrix.shape[1]))


class _GatheredBlock(NamedTuple):
    """A block's `rows` by the unknowns, their transpose, and the rows by packed combinations."""

    rows: Any
    columns: Any
    combinations: Any


class ClusterProduct:
    """The product for the rows that have the cells `edges`, under changing slopes."""

    def __init__(self, coefficients: Coefficients, edges: Mapping[int, CellIndex]) -> None:
        row_count = len(next(iter(edges.values())).cells)
        neighbors = sorted(edges, key=lambda i: edges[i].cell_count)
        sizes = accumulate(edges[i].cell_count for i in neighbors)
        packed_count = sum(is_dense([size, size], row_count) for size in sizes)
        self._coefficients, self._cached_blocks = coefficients, dict[int, _GatheredBlock]()
        self._gathered_edges = {i: edges[i] for i in sorted(neighbors[packed_count:])}
        self._packed: PackedCells | None = None
        if packed := neighbors[:packed_count]:
            # The table of two groups then has no more cells than there are rows.
            self._packed = PackedCells([edges[i] for i in packed], math.sqrt(row_count))
            cells = [coefficients.offsets[i] + np.arange(edges[i].cell_count) for i in packed]
            self._cell_rows = coefficients.matrix[np.concatenate(cells)]
            self._cell_columns = self._cell_rows.T

    def iter_terms(self, slopes: FloatArray, *, is_dense: bool) -> Iterator[Any]:
        """Yield matrices that sum to the product: NumPy arrays if `is_dense`, and otherwise COO."""
        if not (is_dense and slopes.min() >= MIN_SLOPE):
            slopes = np.where(np.abs(slopes) < MIN_SLOPE, MIN_SLOPE, slopes)
        if self._packed:
            table = self._packed.crosstabulate(slopes)
            if is_dense:
                yield self._cell_columns @ (self._cell_columns @ table).T
            else:
                yield (self._cell_columns @ sparse.csr_array(table) @ self._cell_rows).tocoo()
        for term in self._iter_gathered_terms(slopes) if self._gathered_edges else ():
            yield term.toarray() if is_dense else term.tocoo()

    def _iter_gathered_terms(self, slopes: FloatArray) -> Iterator[Any]:
        mixed_terms = []
        for block in self._coefficients.iter_blocks(len(slopes)):
            rows, columns, combinations = self._gather_block(block)
            weighted = columns.data * slopes[block].take(columns.indices)
            left = sparse.csr_array((weighted, columns.indices, columns.indptr), columns.shape)
            yield left @ rows
            if self._packed:
                mixed_terms.append((left @ combinations).tocoo())
        if self._packed:
            mixed = sum_coo_matrices(mixed_terms) @ (self._packed.expansion @ self._cell_rows)
            yield from (mixed, mixed.T)

    def _gather_block(self, block: slice) -> _GatheredBlock:
        if not (gathered := self._cached_blocks.get(block.start)):
            rows, packed = self._coefficients.gather_rows(self._gathered_edges, block), self._packed
            combinations = packed and packed.build_blocks(block, rows.shape[0])[0].matrix
            gathered = _GatheredBlock(rows, rows.T.tocsr(), combinations)
            if block.start < get_config().hessian_cached_rows:
                self._cached_blocks[block.start] = gathered
        return gathered


def sum_coo_matrices(terms: Sequence[Any]) -> Any:
    """Sum COO matrices in one pass. The result has the shape of the first."""
    data, row, col = map(np.concatenate, zip(*((t.data, t.row, t.col) for t in terms), strict=True))
    return sparse.csr_array((data, (row, col)), terms[0].shape)
