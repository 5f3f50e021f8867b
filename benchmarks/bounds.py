"""Sharp bounds, beside one linear program over the joint's support for each bound."""

from functools import reduce
from operator import rshift

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.optimize import linprog

import relcomp as rc
from benchmarks.harness import time_call
from benchmarks.tables import count_flights

# Each workload has its cubes, and variables that no cube has together.
WORKLOADS = {
    "three cubes in a chain": ("carrier origin, origin dest, dest month", "carrier month"),
    "three cubes in a cycle": ("carrier origin, origin dest, dest carrier", "carrier origin dest"),
    "four cubes in a cycle": (
        "carrier origin, origin month, month dest, dest carrier",
        "carrier month",
    ),
}
TINY_WORKLOADS = {"three small cubes": ("carrier month, month hour, hour origin", "carrier origin")}


class JointProgram:
    """The margins as equations over the join of their supports, built once for all cells."""

    def __init__(self, frames):
        self.support = reduce(pd.merge, (frame.drop(columns="p") for frame in frames))
        columns, blocks = np.arange(len(self.support)), []
        for frame in frames:
            cells = self.support.merge(frame.reset_index(), how="left")["index"].to_numpy()
            blocks.append(sparse.csr_array((np.ones(len(cells)), (cells, columns))))
        self.matrix = sparse.vstack(blocks)
        self.targets = np.concatenate([frame.p for frame in frames])
        self.total = frames[0].p.sum()

    def bound_cell(self, labels):
        costs = (self.support[labels.index] == labels).all(axis=1).to_numpy(float)
        return [
            sign * linprog(sign * costs, A_eq=self.matrix, b_eq=self.targets).fun / self.total
            for sign in (1, -1)
        ]


def benchmark_flights(bench, title, cubes, variables):
    """The peer takes up to hours, so its time is extrapolated from a random sample of the cells."""
    frames = count_flights(*(cube.split() for cube in cubes.split(", ")))
    variables = variables.split()

    def compute_bounds():
        fit = rc.fit_margins(rc.distribution(frame) for frame in frames)
        result = fit.compute_bounds(*variables)
        assert result.is_sharp
        return result.to_pandas(sort=True)

    seconds, table = time_call(compute_bounds)
    program, peer_seconds = JointProgram(frames), []
    for _, row in table.sample(bench.select_size(20, 1), random_state=0).iterrows():
        cell_seconds, expected = time_call(program.bound_cell, row[variables])
        np.testing.assert_allclose([row.lower, row.upper], expected, atol=1e-7)
        peer_seconds.append(cell_seconds)
        if sum(peer_seconds) > 8:
            break
    times = {"relcomp, with the fit": seconds, "SciPy's HiGHS": np.mean(peer_seconds) * len(table)}
    bench.report_times(f"{title}: {len(table):,} cells, {len(program.support):,} rows", times)
    bench.print_note(f"The peer's time is extrapolated from {len(peer_seconds)} cells.")


def benchmark_chain(bench):
    """The two ends of a Markov chain of records, whose true table must lie within the bounds."""
    label_count, rng = bench.select_size(30, 4), np.random.default_rng(0)
    steps = rng.choice(np.arange(-4, 5), (100_000, 11), p=[0.005] * 4 + [0.96] + [0.005] * 4)
    steps[:, 0] = rng.integers(label_count, size=len(steps))
    records = pd.DataFrame(steps.cumsum(axis=1) % label_count).add_prefix("x")
    tables = [rc.distribution(records, [f"x{i}", f"x{i + 1}"], weight=None) for i in range(10)]
    model = reduce(rshift, tables)
    result = model.compute_bounds("x0", "x10")
    seconds, table = time_call(result.to_pandas)
    table = table.join(records.value_counts(["x0", "x10"], normalize=True), on=["x0", "x10"])
    assert result.is_sharp
    assert table.proportion.fillna(0).between(table.lower - 1e-9, table.upper + 1e-9).all()
    title = f"A chain of 10 tables: {len(table):,} cells, {model.num_rows():,} rows in the joint"
    bench.report_times(title, {"relcomp": seconds})


def run_suite(bench):
    benchmark_chain(bench)
    for title, workload in bench.select_size(WORKLOADS, TINY_WORKLOADS).items():
        benchmark_flights(bench, f"Flights, {title}", *workload)
