"""Parallel work still runs after the main thread has ended."""

import subprocess
import sys

SCRIPT = """
import atexit, tempfile, threading
import pandas as pd, pyarrow as pa
import relcomp as rc
from relcomp.config import override_config

def print_probability():
    with override_config(min_threaded_rows=1, min_factored_rows=0, min_sparse_kernel_rows=0):
        left = pd.DataFrame({"a": [0, 0, 1], "b": [0, 1, 1], "p": [1, 3, 4]})
        right = pd.DataFrame({"b": [0, 1, 1], "c": [0, 0, 1], "p": [1, 1, 1]})
        with rc.connect() as db:
            f = (db.distribution(left) >> db.distribution(right)).prepare()
            with tempfile.TemporaryDirectory() as directory:
                f.to_csv(f"{directory}/f.csv")
                f.to_parquet(f"{directory}/f.parquet")
            print(round(f.given(a=0).probability(c=1), 6))

def print_after_main_thread():
    threading.main_thread().join()
    print_probability()

pa.set_cpu_count(2)
print_probability()
threading.Thread(target=print_after_main_thread).start()
atexit.register(print_probability)
"""


def test_queries_run_after_main_thread_ends():
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], capture_output=True, text=True, timeout=100, check=True
    )
    assert result.stdout.split() == ["0.375"] * 3, result.stderr
