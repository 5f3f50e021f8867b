"""Runs contenders alternately, checks that they agree, and prints their ratios."""

import gc
import os
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd


def assert_same_table(actual, expected, rtol=1e-9, atol=0.0):
    """Assert that two DataFrames, or lists of them, have the same rows in any order."""
    if isinstance(actual, list | tuple):
        for actual_hashes, expected_hashes in zip(actual, expected, strict=True):
            assert_same_table(actual_hashes, expected_hashes, rtol, atol)
    elif isinstance(actual, pd.DataFrame):
        assert set(actual.columns) == set(expected.columns), (actual.columns, expected.columns)
        assert len(actual) == len(expected), (len(actual), len(expected))
        keys = [column for column in actual.columns if column != "p"]
        (actual_hashes, actual_weights), (expected_hashes, expected_weights) = (
            _sort_by_hash(frame, keys) for frame in (actual, expected)
        )
        np.testing.assert_array_equal(actual_hashes, expected_hashes)
        np.testing.assert_allclose(actual_weights, expected_weights, rtol=rtol, atol=atol)
    else:
        np.testing.assert_allclose(actual, expected, rtol=rtol, atol=atol)


def time_call(function, *arguments):
    """Return the seconds that the call takes, and its result."""
    start_time = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start_time, result


def _sort_by_hash(frame, keys):
    hashes = pd.util.hash_pandas_object(frame[keys], index=False).to_numpy()
    order = np.argsort(hashes)
    return hashes[order], frame["p"].to_numpy()[order]


@dataclass
class BenchmarkRunner:
    """Times and reports the suites. With `tiny`, sizes are only large enough to check results."""

    tiny: bool = False
    skipped_name: str | None = None  # contenders whose name contains this do not run
    results: list = field(default_factory=list)

    @property
    def data_directory(self):
        """The directory of public data sets, or None."""
        default_directory = Path(__file__).resolve().parents[2] / "shared" / "data"
        directory = Path(os.environ.get("RELCOMP_DATA", default_directory))
        return directory if directory.is_dir() else None

    def select_size(self, full, tiny):
        return tiny if self.tiny else full

    def compare_contenders(self, title, contenders, check=assert_same_table, repeats=3, setup=None):
        """Time {name: function}, relcomp first, and return the median seconds by name.

        `check(relcomp_result, peer_result)` must raise if the results differ. `setup` runs,
        untimed, before each call. A contender that takes over 20 seconds runs once.
        """
        if self.skipped_name:
            contenders = {n: call for n, call in contenders.items() if self.skipped_name not in n}
        times = {name: [] for name in contenders}
        reference_result = None
        for repetition in range(1 if self.tiny else repeats):
            for index, (name, call) in enumerate(contenders.items()):
                if repetition and times[name][0] > 20:
                    continue
                if setup:
                    setup()
                if not self.tiny:
                    gc.collect()
                start = time.perf_counter()
                result = call()
                times[name].append(time.perf_counter() - start)
                if not repetition and index:
                    check(reference_result, result)
                elif not repetition:
                    reference_result = result
                del result
            reference_result = None
        seconds = {name: statistics.median(values) for name, values in times.items()}
        self.report_times(title, seconds)
        return seconds

    def report_times(self, title, seconds):
        """Print {name: seconds}, each as a multiple of the first."""
        print(f"\n{title}")
        reference_seconds = next(iter(seconds.values()))
        for name, value in seconds.items():
            print(f"  {name:<34}{value:10.4f} s {value / reference_seconds:9.2f}×", flush=True)
        self.results.append({"title": title, "seconds": seconds})

    def print_note(self, text):
        print(f"  {text}", flush=True)
        self.results.append({"note": text})
