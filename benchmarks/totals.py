"""The search for totals: its false positives, its false negatives and its cost."""

import itertools
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd

import relcomp as rc
from benchmarks.tables import generate_chain, generate_ring, generate_star
from relcomp.config import override_config
from relcomp.io.readers import read_weighted
from tests.totals.table_generators import (
    ORDERS,
    TREATMENTS,
    WEIGHT_GENERATORS,
    generate_clean_table,
    generate_long_table,
    generate_multiway_table,
    generate_nested_table,
)

FIRST_HELD_OUT_SEED = 600_000  # The search was tuned on the seeds below this one.


def is_rejected(frame):
    try:
        read_weighted(frame)
    except rc.InputError:
        return True
    return False


def iter_public_tables(data):
    """The counts of records by one or two columns, and the tables of the networks."""
    for name in ("adult/adult.csv", "mushroom/mushrooms.csv", "cakemap/ind.csv"):
        records = pd.read_csv(data / "tables" / name)
        for size in (1, 2):
            for columns in itertools.combinations(records, size):
                yield records.groupby(list(columns)).size().rename("p").reset_index()
    for path in sorted((data / "tables/classic").glob("*.csv")):
        yield pd.read_csv(path, index_col=0).rename(columns={"Freq": "p", "count": "p"})
    for path in sorted((data / "tables/belgium").glob("*.txt")):
        yield pd.read_csv(path, sep="\t").rename(columns={"Freq": "p", "COUNT": "p"})
    for name in ("alarm", "hailfinder", "hepar2", "insurance", "pathfinder"):
        network = rc.read_bif(data / "networks" / f"{name}.bif.gz")
        for term in network.expression.terms:
            yield network.marginal(*term).to_pandas(sort=True)


def measure_false_positives(bench):
    count = bench.select_size(1_000, 10)
    print("\nClean tables that are rejected")
    for generator_name in WEIGHT_GENERATORS:
        rejected_count = sum(
            is_rejected(generate_clean_table(generator_name, FIRST_HELD_OUT_SEED + seed))
            for seed in range(count)
        )
        bench.print_note(f"{generator_name}: {rejected_count} of {count:,}")
    if bench.data_directory:
        outcomes = list(
            map(is_rejected, itertools.islice(iter_public_tables(bench.data_directory), count))
        )
        bench.print_note(f"public data: {sum(outcomes)} of {len(outcomes):,}")


def classify_outcome(frame, towns):
    try:
        retained_weights = read_weighted(frame, totals="drop").weights
    except rc.InputError:
        return "rejected"
    if len(retained_weights) == len(frame):
        return "missed"
    return (
        "right"
        if np.array_equal(retained_weights[retained_weights > 0], towns.p[towns.p > 0])
        else "wrong"
    )


def measure_false_negatives(bench):
    print("\nNested totals with ordinary names, under totals='drop'")
    for noise, groups in itertools.product((0, 2), (1, 3)):
        cases = itertools.product(range(bench.select_size(100, 2)), ORDERS, (True, False))
        outcomes = Counter(
            classify_outcome(
                *generate_nested_table(
                    FIRST_HELD_OUT_SEED + seed, order, noise=noise, group_count=groups, grand=grand
                )
            )
            for seed, order, grand in cases
        )
        bench.print_note(f"perturbed by up to {noise}, {groups} weights an area: {dict(outcomes)}")
    for treatment in TREATMENTS:
        tables = (
            generate_multiway_table(FIRST_HELD_OUT_SEED + seed, treatment)
            for seed in range(bench.select_size(200, 2))
        )
        outcomes = Counter(classify_outcome(frame, frame[finest]) for frame, finest in tables)
        bench.print_note(f"totals in up to three variables, {treatment}: {dict(outcomes)}")
    tables = (
        generate_long_table(FIRST_HELD_OUT_SEED + seed, 100_000)
        for seed in range(bench.select_size(200, 2))
    )
    outcomes = Counter(classify_outcome(frame, frame[finest]) for frame, finest in tables)
    bench.print_note(f"long tables whose subtotals lie apart from their parts: {dict(outcomes)}")


def benchmark_search(bench, title, source):
    """Report the minimum of many times, since the difference is smaller than their noise."""
    seconds = {"keep": [], "error": []}
    for _, totals in itertools.product(range(bench.select_size(15, 1)), seconds):
        with rc.connect() as db:
            start = time.perf_counter()
            db.distribution(source, totals=totals)
            seconds[totals].append(time.perf_counter() - start)
    bench.report_times(
        title, {"totals='keep'": min(seconds["keep"]), "searched": min(seconds["error"])}
    )


def run_suite(bench):
    measure_false_positives(bench)
    measure_false_negatives(bench)
    for row_count in bench.select_size([10_000, 1_000_000], [2_000]):
        for generate_workload in (generate_chain, generate_star, generate_ring):
            shape = generate_workload.__name__.removeprefix("generate_")
            benchmark_search(
                bench,
                f"A table of the {shape}, {row_count:,} rows",
                generate_workload(row_count).frames[0],
            )
    rng = np.random.default_rng(0)
    for zones in bench.select_size([5_000, 25_000], [200]):
        levels = [[f"zone {i}" for i in range(zones)], range(100), ["f", "m"]]
        frame = pd.MultiIndex.from_product(levels, names=["zone", "age", "sex"]).to_frame(False)
        frame["p"] = rng.poisson(np.repeat(rng.lognormal(3, 1, zones), 200))
        benchmark_search(bench, f"A dense DataFrame of {len(frame):,} rows", frame)
        benchmark_search(
            bench, f"The same {len(frame):,} rows, shuffled", frame.sample(frac=1, random_state=0)
        )
    with tempfile.TemporaryDirectory() as directory, override_config(max_arrow_load_rows=0):
        frame.to_parquet(path := Path(directory, "cells.parquet"))
        benchmark_search(bench, f"Parquet of {len(frame):,} rows, loaded in SQL", path)
