"""The messages of an arithmetic circuit, which have a table for each class of cases.

A message is dense or sparse, like the cluster that computes it. Its values may be scaled by class.
The logarithms of those scales accumulate in `log_masses`, which has a value per case.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from relcomp.arrays import FloatArray, Grouping, IntArray, intersect_groupings
from relcomp.arrays.batch_contraction import has_long_axis
from relcomp.arrays.kernels import find_min_positive, replace_zeros
from relcomp.lazy_imports import sparse
from relcomp.optimizer.cardinality import Variable

# Random reads mostly hit the CPU cache if a tensor, or each of its classes, has this few cells.
MAX_CACHED_CELLS, MAX_NARROW_CELLS = 2**15, 4

type SparseRows = sparse.csr_array
type CaseSelection = IntArray | slice
# Returns a variable's code in each case.
type CodeReader = Callable[[Variable], IntArray]


class CaseEntries(NamedTuple):
    """The positive cells of each case's normalised table, by case and then by cell."""

    cases: IntArray
    cells: IntArray
    probabilities: FloatArray


class DenseMessage(NamedTuple):
    """A tensor with an axis for each of `variables`, and a last one for the class of cases.

    Without `class_ids`, that axis has an entry for each case, or one for all. The positive `values`
    and 1 are all within a ratio of `exp(log_range)`.
    """

    values: FloatArray
    variables: Sequence[Variable]
    class_ids: IntArray | None
    log_range: float

    @property
    def class_count(self) -> int:
        return int(self.values.shape[-1])

    def count_entries(self, case_count: int) -> int:
        return self.values.size // self.class_count * min(self.class_count, case_count)

    def select_cases(self, cases: CaseSelection) -> DenseMessage:
        if self.class_ids is not None:
            return self._replace(class_ids=self.class_ids[cases])
        if self.class_count == 1:
            return self
        if isinstance(cases, slice):
            return self._replace(values=self.values[..., cases])
        return self._replace(values=self.select_classes(cases, ()))

    def fix_codes(self, codes: Mapping[Variable, int]) -> DenseMessage:
        """Return the tensor with only the label `codes[v]` on the axis of each observed `v`."""
        labels = [codes.get(variable, -1) for variable in self.variables]
        if max(labels, default=-1) < 0:
            return self
        index = tuple(slice(None) if code < 0 else slice(code, code + 1) for code in labels)
        return self._replace(values=self.values[index].copy("K"))

    def select_classes(self, class_ids: IntArray | None, _shape: Sequence[int]) -> FloatArray:
        """Return the tensors of `class_ids`, or of all classes for None."""
        if class_ids is None:
            return self.values
        if self._is_gathered_by_cell:
            return self.values.take(class_ids, -1, mode="clip")
        tables = self.values.reshape(-1, self.class_count).T.take(class_ids, 0, mode="clip")
        return tables.T.reshape(*self.values.shape[:-1], -1)

    def prepare_for_split(self) -> DenseMessage:
        """Store the values in the layout to which `select_classes` would copy them on each call."""
        if self.class_ids is None:
            return self
        if self._is_gathered_by_cell:
            return self._replace(values=np.ascontiguousarray(self.values))
        tables = np.ascontiguousarray(self.values.reshape(-1, self.class_count).T)
        return self._replace(values=tables.T.reshape(self.values.shape))

    def normalize(self, log_masses: FloatArray) -> DenseMessage:
        """Scale each class to sum to 1, and measure `log_range`."""
        totals = replace_zeros(self._sum_cells())
        log_masses += self._expand_classes(np.log(totals))
        values = self.values / totals
        return self._replace(values=values, log_range=measure_log_range(values))

    def to_sparse(self, log_masses: FloatArray) -> SparseMessage:
        values = self.normalize(log_masses).values.reshape(-1, self.class_count)
        class_ids = self.class_ids
        if class_ids is None:
            class_ids = np.arange(len(log_masses)) % self.class_count
        message = SparseMessage(sparse.csr_array(values.T), class_ids)
        return message.select_cases(slice(None))

    def compute_log_totals(self) -> FloatArray:
        """Return the logarithm of each case's sum, or of the one sum for all cases."""
        with np.errstate(divide="ignore"):
            return self._expand_classes(np.log(self._sum_cells()))

    def list_entries(self, case_indices: IntArray) -> CaseEntries:
        values = self.values.reshape(-1, self.class_count)
        shape = case_count, cell_count = len(case_indices), len(values)
        code_dtype, tables = np.min_scalar_type(-cell_count - 1), np.empty(values.shape[::-1])
        with np.errstate(all="raise"):
            np.divide(values, replace_zeros(self._sum_cells()), out=tables.T)
        probabilities = np.broadcast_to(self._expand_classes(tables), shape).ravel()
        cells = np.tile(np.arange(cell_count, dtype=code_dtype), case_count)
        if (is_positive := probabilities > 0).all():
            return CaseEntries(case_indices.repeat(cell_count), cells, probabilities)
        counts = self._expand_classes(np.add.reduce(values > 0, dtype=code_dtype))
        cases = case_indices.repeat(counts)
        return CaseEntries(cases, cells[is_positive], probabilities[is_positive])

    @property
    def _is_gathered_by_cell(self) -> bool:
        """Whether a gather along the last axis beats copying, and transposing, whole classes."""
        is_cached = self.values.size <= max(MAX_CACHED_CELLS, MAX_NARROW_CELLS * self.class_count)
        return is_cached and not has_long_axis(self.values)

    def _sum_cells(self) -> FloatArray:
        totals: FloatArray = self.values.sum(tuple(range(self.values.ndim - 1)))
        return totals

    def _expand_classes[T: np.number[Any]](self, values: NDArray[T]) -> NDArray[T]:
        return values if self.class_ids is None else values.take(self.class_ids, 0)


class SparseMessage(NamedTuple):
    """A matrix with a row for each class of cases. The sum of a non-empty row is 1."""

    rows: SparseRows
    class_ids: IntArray

    @property
    def class_count(self) -> int:
        return int(self.rows.shape[0])

    @property
    def classes(self) -> Grouping:
        return Grouping(self.class_ids, self.class_count)

    @property
    def log_range(self) -> float:
        return measure_log_range(self.rows.data)

    def count_entries(self, _case_count: int) -> int:
        return int(self.rows.nnz)

    def select_cases(self, cases: CaseSelection) -> SparseMessage:
        old_ids = self.class_ids[cases]
        classes = intersect_groupings([Grouping(old_ids, self.class_count)])
        return SparseMessage(self.rows[old_ids[classes.find_representatives()]], classes.group_ids)

    def select_classes(self, class_ids: IntArray | None, shape: Sequence[int]) -> FloatArray:
        """Return dense tensors of `shape` for `class_ids`, or for all classes for None."""
        rows = self.rows if class_ids is None else self.rows[class_ids]
        tensors: FloatArray = rows.toarray(order="F").T.reshape(*shape, -1)
        return tensors

    def fix_codes(self, _codes: Mapping[Variable, int]) -> SparseMessage:
        return self

    def prepare_for_split(self) -> SparseMessage:
        return self

    def normalize(self, _log_masses: FloatArray) -> SparseMessage:
        return self

    def to_sparse(self, _log_masses: FloatArray) -> SparseMessage:
        return self

    def compute_log_totals(self) -> FloatArray:
        return np.where(count_row_entries(self.rows), 0.0, -np.inf).take(self.class_ids)

    def list_entries(self, case_indices: IntArray) -> CaseEntries:
        entries = self.rows.sorted_indices()[self.class_ids].tocoo()
        return CaseEntries(case_indices.take(entries.row), entries.col, entries.data)


type Message = DenseMessage | SparseMessage


class Deferral(NamedTuple):
    """A step that exceeds its size limit by the ratio `excess`, so that the cases must be split.

    Cases with equal `class_ids` share work, and should stay together.
    """

    excess: float
    class_ids: IntArray | None = None


def measure_log_range(values: FloatArray) -> float:
    """Return the logarithm of the largest ratio among 1 and the positive `values`."""
    if not (maximum := values.max(initial=0)):
        return 0.0
    minimum = find_min_positive(values.ravel("K")).item()
    return math.log(max(maximum, 1)) - math.log(min(minimum, 1))


def count_row_entries(rows: SparseRows) -> IntArray:
    lengths: IntArray = np.diff(rows.indptr)
    return lengths
