"""python -m benchmarks [SUITE...] [--tiny] [--skip TEXT] [--json FILE]"""

import argparse
import importlib
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks.harness import BenchmarkRunner

suites = [
    path.stem
    for path in sorted(Path(__file__).parent.glob("[a-z]*.py"))
    if "\ndef run_suite(bench" in path.read_text(encoding="utf-8")
]
parser = argparse.ArgumentParser(description="Time relcomp beside its peers.")
parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(suites))
parser.add_argument("--tiny", action="store_true", help="only check the answers")
parser.add_argument("--skip", metavar="TEXT", help="omit the peers whose name contains this")
parser.add_argument("--json", type=Path, help="also write the figures to this file")
arguments = parser.parse_args()
if unknown := set(arguments.suites) - set(suites):
    parser.error(f"no such suite: {', '.join(sorted(unknown))}")

libraries = ", ".join(f"{n} {version(n)}" for n in ("duckdb", "pandas", "polars", "pyarrow"))
print(f"Python {platform.python_version()}, {libraries}; {os.cpu_count()} cores")
print("Each ratio is a contender's time over the first one's.")
bench = BenchmarkRunner(arguments.tiny, arguments.skip)
for suite in arguments.suites or suites:
    print(f"\n== {suite}")
    importlib.import_module(f"benchmarks.{suite}").run_suite(bench)
if arguments.json:
    arguments.json.write_text(json.dumps(bench.results, indent=1))
