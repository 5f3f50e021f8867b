"""A million samples of a Bayesian network, beside pyAgrum."""

import tempfile
from functools import partial

import numpy as np
import pandas as pd
import pyagrum as gum

import relcomp as rc
from benchmarks.harness import time_call
from benchmarks.networks import decompress_network, report_ratios

RECORDS_CHECKED = 2_000


def draw_in_pyagrum(network, size):
    """`generateSample` calls this generator too, and then builds a DataFrame."""
    generator = gum.BNDatabaseGenerator(network)
    generator.drawSamples(size)
    return generator


def assert_same_frequencies(relcomp_result, generator):
    """Assert that each label is about as frequent in relcomp's sample as in pyAgrum's."""
    size = min(RECORDS_CHECKED, len(relcomp_result))
    for column, variable in enumerate(generator.varOrderNames()):
        peer_result = pd.Series([generator.samplesLabelAt(row, column) for row in range(size)])
        shares = relcomp_result[variable].value_counts(normalize=True)
        differences = shares.sub(peer_result.value_counts(normalize=True), fill_value=0)
        assert differences.abs().max() < 4 / size**0.5, variable


def benchmark_samples(bench, directory):
    """relcomp goes on to a DataFrame. pyAgrum only draws: its own DataFrame costs far more."""
    size, timings = bench.select_size(1_000_000, 2_000), []
    names = ["alarm", "insurance", "hepar2", "hailfinder", "pathfinder", "munin1"]
    for name in bench.select_size(names, ["asia"]):
        path = decompress_network(bench, name, directory)
        model, network = rc.read_bif(path), gum.loadBN(str(path))
        contenders = {
            "relcomp, to a DataFrame": lambda model=model: model.sample(size).to_pandas(),
            "pyAgrum": partial(draw_in_pyagrum, network, size),
        }
        title = f"{size:,} samples of {name}"
        timings.append(
            bench.compare_contenders(title, contenders, assert_same_frequencies, repeats=2)
        )
    if "pyAgrum" in timings[0]:
        report_ratios(bench, timings, "pyAgrum")


def benchmark_imputation(bench):
    """The time must not grow with the number of distinct patterns of gaps."""
    size = bench.select_size(100_000, 200)
    name = bench.select_size("alarm", "asia")
    model = rc.read_bif(bench.data_directory / "networks" / f"{name}.bif.gz")
    complete = model.sample(size, seed=0).to_pandas()
    gaps = np.random.default_rng(0).random(complete.shape) < 0.2
    seconds = {}
    for title, mask in {"100 patterns": gaps[np.arange(size) % 100], "random": gaps}.items():
        imputed = model.impute(complete.mask(mask), model.variables, seed=0)
        seconds[title], filled = time_call(imputed.to_pandas)
        assert filled.notna().all(axis=None)
        assert filled.mask(mask).equals(complete.mask(mask))
    for title, duration in seconds.items():
        bench.print_note(
            f"Filling 20% gaps in {size:,} records of {name}, {title}: {duration:.2f} s"
        )


def run_suite(bench):
    if bench.data_directory is None:
        bench.print_note("The samples are skipped: RELCOMP_DATA names no directory of public data.")
        return
    with tempfile.TemporaryDirectory() as directory:
        benchmark_samples(bench, directory)
    benchmark_imputation(bench)
