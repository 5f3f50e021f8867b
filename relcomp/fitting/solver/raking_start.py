"""Starting multipliers for raking records, by proportional fitting over packed cells.

A sweep makes one pass over the records for each group of margins, and rescales the group's small
table to each of its margins. Where the answers are nearly independent, a few sweeps meet the
targets, and Newton's method has only to verify them.
"""

import math

import numpy as np

from relcomp.arrays import FloatArray
from relcomp.arrays.packed_cells import PackedCells

# Once a sweep divides the error by less than this, Newton steps are faster.
MIN_ERROR_REDUCTION = 6


def compute_raking_start(
    cells: PackedCells, start: FloatArray, targets: FloatArray, tol: float, max_sweeps: int
) -> FloatArray:
    """Return each cell's log multiplier. `targets` has NaN for a cell without a target."""
    weights, multipliers = start.copy(), np.ones(len(targets))
    update, previous_error = None, math.inf
    with np.errstate(all="ignore"):
        for _ in range(max_sweeps):
            sums = np.empty(len(targets))
            for group, margins in enumerate(cells.groups):
                table = cells.rescale_and_sum(weights, update, group)
                factors = np.ones(1)
                for axis, margin in enumerate(margins):
                    margin_cells, other_axes = cells.slices[margin], {*range(table.ndim)} - {axis}
                    cell_sums = table.sum(tuple(other_axes), keepdims=True)
                    sums[margin_cells] = cell_sums.ravel()
                    ratios = targets[margin_cells] / sums[margin_cells]
                    ratios[~np.isfinite(ratios)] = 1
                    multipliers[margin_cells] *= ratios
                    table *= (ratios := ratios.reshape(cell_sums.shape))
                    factors = factors * ratios
                update = group, factors.ravel()
            # This is the error before the sweep, which has reduced it by about the same factor.
            error = float(np.nanmax(np.abs(sums - targets), initial=0))
            reduction = previous_error / max(error, 1e-300)
            is_met = error * MIN_ERROR_REDUCTION < tol * (reduction if reduction < math.inf else 1)
            if is_met or not reduction >= MIN_ERROR_REDUCTION:
                break
            previous_error = error
        logs = np.log(multipliers)
    return logs if np.isfinite(logs).all() else np.zeros(len(logs))
