"""The posterior of one target for many cases, beside batched `einsum` and a loop in pyAgrum.

Each case is a record drawn from the network, with half of its variables observed: the same half in
all cases, or a half drawn for each. All contenders start from one DataFrame of labels and a model
that has answered no query. The loop is timed on the first cases and scaled up to all.
"""

import statistics
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import psutil
import pyagrum as gum

import relcomp as rc
from benchmarks.cases_peers import compute_einsum_posteriors, read_dense_tables
from benchmarks.harness import time_call

EINSUM = "batched einsum"
# The variable that each network was built to diagnose or to forecast, or one of them.
TARGETS = {
    "alarm": "HYPOVOLEMIA",
    "insurance": "Accident",
    "hepar2": "Cirrhosis",
    "hailfinder": "R5Fcst",
    "pathfinder": "Fault",
}


def observe_same_half(records, target, rng):
    evidence_columns = records.columns.drop(target)
    return records[rng.choice(evidence_columns, records.shape[1] // 2, replace=False)]


def observe_random_half(records, target, rng):
    evidence_columns = records.drop(columns=target)
    return evidence_columns.where(
        rng.random(evidence_columns.shape).argsort(axis=1) < records.shape[1] // 2
    )


PATTERNS = {observe_same_half: "same half", observe_random_half: "random half"}


def run_relcomp(path, cases, target):
    """Return the seconds and the posteriors, from a new database."""
    with rc.connect(memory_limit="2GB") as db:
        f = rc.read_bif(path, database=db)
        return time_call(lambda: f.posteriors(cases, target).to_pandas())


def measure_peak_memory(path, cases, target):
    run_relcomp(path, cases, target)
    return read_peak_memory()


def read_peak_memory():
    try:
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if "VmHWM" in line) * 1024
    except FileNotFoundError:
        return psutil.Process().memory_info().rss


def run_pyagrum(engine, network, cases, target):
    """Return the posteriors and the seconds per case, from one engine whose target is set."""
    records = [row.dropna().to_dict() for _, row in cases.iterrows()]
    inference = engine(network)
    inference.addTarget(target)
    inference.setNumberOfThreads(1)
    posteriors = []
    start = time.perf_counter()
    for record in records:
        inference.setEvidence(record)
        posteriors.append(inference.posterior(target).toarray())
    return np.array(posteriors), (time.perf_counter() - start) / len(records)


def benchmark_network(bench, name, observe, case_count, peer_case_count):
    path, target = bench.data_directory / "networks" / f"{name}.bif.gz", TARGETS[name]
    f = rc.read_bif(path)
    network = f.to_pyagrum()
    cases = observe(f.sample(case_count, seed=0).to_pandas(), target, np.random.default_rng(0))
    labels, tables = read_dense_tables(network)
    own_times, einsum_times = [], []
    while len(own_times) < bench.select_size(9, 1) and sum(own_times + einsum_times) < 10:
        seconds, answer = run_relcomp(path, cases, target)
        own_times.append(seconds)
        seconds, expected = time_call(compute_einsum_posteriors, labels, tables, cases, target)
        einsum_times.append(seconds)
    table = np.zeros_like(expected)
    table[answer["case"], labels[target].get_indexer(answer[target])] = answer["p"]
    np.testing.assert_allclose(table, expected, rtol=1e-9)
    times = {"relcomp": statistics.median(own_times), EINSUM: statistics.median(einsum_times)}
    for engine in (gum.LazyPropagation, gum.VariableElimination):
        peer_posteriors, seconds_per_case = run_pyagrum(
            engine, network, cases.head(peer_case_count), target
        )
        np.testing.assert_allclose(table[:peer_case_count], peer_posteriors, atol=1e-9)
        times[f"pyAgrum {engine.__name__}"] = seconds_per_case * case_count
    title = f"{case_count:,} cases of {name}, {PATTERNS[observe]} observed"
    bench.report_times(title, times)
    bench.print_note(f"pyAgrum timed on {peer_case_count:,} cases and scaled")
    if not bench.tiny:
        with ProcessPoolExecutor(1, get_context("spawn")) as executor:
            peak = executor.submit(measure_peak_memory, path, cases, target).result()
        bench.print_note(f"relcomp peak {peak / 1e9:.2f} GB")
    own_seconds, einsum_seconds, *loop_seconds = times.values()
    return {
        EINSUM: einsum_seconds / own_seconds,
        "the faster loop": min(loop_seconds) / own_seconds,
    }


def run_suite(bench):
    if bench.data_directory is None:
        bench.print_note("Skipped: the public networks are absent.")
        return
    case_count, peer_case_count = bench.select_size((100_000, 1_000), (200, 10))
    names = list(TARGETS)[: bench.select_size(None, 2)]
    for observe in PATTERNS:
        ratios = [
            benchmark_network(bench, name, observe, case_count, peer_case_count) for name in names
        ]
        for peer in ratios[0]:
            peer_ratios = [by_peer[peer] for by_peer in ratios]
            bench.print_note(
                f"{PATTERNS[observe].capitalize()}, against {peer}: geometric mean "
                f"{statistics.geometric_mean(peer_ratios):.1f}×, least {min(peer_ratios):.1f}×"
            )
