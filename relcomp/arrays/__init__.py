"""Repeated arithmetic in NumPy, over rows that SQL has joined.

| Module | Job |
|---|---|
| `kernels` | Gather, multiply and sum by cell index. |
| `row_factorization` | Assign a group ID to each distinct row of one table. |
| `packed_cells` | Sum one table's rows by the cells of many margins. |
| `row_sorting` | Sort the rows of one table. |
| `factor_arrays` | Fetch a factor as arrays. |
| `row_matching` | Join tables of codes in SQL. |
| `cluster_arrays` | Hold a junction tree as arrays. |
| `potentials` | Multiply and sum the weights of one cluster. |
| `factored_potentials`, `sorted_matrix` | Do that for a large cluster, in few passes. |
| `grid_potentials` | Do that for a full cluster, without listing its rows. |
| `dense_contraction` | Multiply and sum dense tables. |
| `cluster_joins` | Build those arrays and potentials from the tree's tables. |
| `random_numbers` | Compute the seeded random numbers of SQL. |
| `cluster_support` | Build the arrays of a fit, whose clusters hold their exact support. |
| `batch_contraction` | Contract two dense tensors for a batch of cases. |
| `strategy` | Choose between arrays and SQL, and count the choices. |
"""

from relcomp.arrays.array_types import FloatArray, IntArray, Lookup, Mask
from relcomp.arrays.factor_arrays import FactorArrays, fetch_factor_arrays
from relcomp.arrays.kernels import (
    UNDERFLOW_THRESHOLD,
    is_dense,
    multiply_lookups,
    ravel_codes,
    scatter_add,
    scatter_max,
    sum_by_cell,
    sum_product,
)
from relcomp.arrays.row_factorization import Grouping, factorize_rows, intersect_groupings

__all__ = [
    "UNDERFLOW_THRESHOLD",
    "FactorArrays",
    "FloatArray",
    "Grouping",
    "IntArray",
    "Lookup",
    "Mask",
    "factorize_rows",
    "fetch_factor_arrays",
    "intersect_groupings",
    "is_dense",
    "multiply_lookups",
    "ravel_codes",
    "scatter_add",
    "scatter_max",
    "sum_by_cell",
    "sum_product",
]
