"""The command as a process: what it imports, and that deferring pandas changes no result."""

import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pandas as pd
import pytest

from relcomp.cli import main

HEAVY_MODULES = {"pandas", "scipy", "networkx", "highspy", "pyarrow.dataset", "tqdm"}
# Packages that only other subcommands or options need.
UNUSED_PACKAGES = {"relcomp.fitting", "relcomp.sampling", "relcomp.fusion", "relcomp.sequences"}
RUN_AND_LIST_MODULES = """
import sys
from relcomp.cli.process import run_process
try:
    run_process()
finally:
    print(*sys.modules, file=sys.stderr)
"""


def run_python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, encoding="utf-8")


def list_imported_modules(command, setup=""):
    process = run_python("-c", setup + RUN_AND_LIST_MODULES, *command.split())
    assert process.returncode == 0, process.stderr
    return set(process.stderr.splitlines()[-1].split())


@pytest.fixture(autouse=True)
def create_input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    left = pd.DataFrame({"a": ["x", "y", "y"], "b": [1, 1, 2], "p": [1, 2, 3]})
    right = pd.DataFrame({"b": [1, 1, 2, 3], "c": ["u", "v", None, "u"], "p": [1.5, 2, 3, 1]})
    for name, frame in {"left": left, "right": right}.items():
        frame.to_csv(f"{name}.csv", index=False)
        frame.to_parquet(f"{name}.parquet")


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
@pytest.mark.parametrize("output", ["", "--output out.csv", "--output out.parquet"])
def test_compose_imports_no_heavy_module(suffix, output):
    modules = list_imported_modules(f"compose left.{suffix} right.{suffix} {output}")
    assert not modules & (HEAVY_MODULES | UNUSED_PACKAGES)


def test_terminal_output_does_not_import_pandas():
    setup = "import sys; sys.stdout.isatty = lambda: True"
    assert "pandas" not in list_imported_modules("compose left.csv right.parquet", setup)


@pytest.mark.parametrize(
    "command",
    [
        "check left.csv right.csv",
        "fit left.csv --start right.csv --unmatched drop",
        "query saved.duckdb --given a=y --marginal c",
    ],
)
def test_other_subcommands_import_no_heavy_module(command):
    assert main(["compose", "left.csv", "right.csv", "--output", "saved.duckdb"]) == 0
    assert not list_imported_modules(command) & HEAVY_MODULES


@pytest.mark.parametrize("command", ["--help", "--version", "macros"])
def test_help_imports_no_library(command):
    assert not list_imported_modules(command) & {"numpy", "pyarrow", "duckdb"}


NANOSECOND_TIMES = pd.to_datetime(["2020-01-01 00:00:00.000000001", "2020-01-01 00:00:00.0", None])


@pytest.mark.parametrize(
    "labels",
    [
        NANOSECOND_TIMES,
        NANOSECOND_TIMES.tz_localize("Europe/Paris"),
        pd.to_timedelta([1, 2, None], unit="ns"),
        pd.Categorical(["low", "high", None], ["low", "high"], ordered=True),
        [Decimal("1.5"), Decimal("2"), None],
        [str(10**30), "2", None],
    ],
    ids=["timestamp", "zoned", "duration", "ordered", "decimal", "large_integer"],
)
@pytest.mark.parametrize("is_valid", [True, False])
def test_process_agrees_with_a_call_after_importing_pandas(labels, is_valid, capfd):
    frame = pd.DataFrame({"key": labels, "a": ["x", "y", "z"], "p": [1, 2, 4]})
    frame.to_parquet("left.parquet")
    frame[0 if is_valid else 1 :].rename(columns={"a": "b"}).to_parquet("right.parquet")
    arguments = ["compose", "left.parquet", "right.parquet"]
    process = run_python("-m", "relcomp", *arguments)
    expected = (main(arguments), *capfd.readouterr())
    assert (process.returncode, process.stdout, process.stderr) == expected
    assert process.returncode == (0 if is_valid else 1)


@pytest.mark.parametrize(
    "assertion",
    [
        "pa.array(pd.Series(['x', 'x'], dtype='category')).dictionary.to_pylist() == ['x']",
        "pa.array(pd.Series([float('nan')])).null_count == 1",
        "pa.scalar(1, pa.timestamp('ns')).as_py().nanosecond == 1",
        "pa.scalar(1, pa.duration('ns')).as_py().nanoseconds == 1",
        "pa.table({'a': [1]}).to_pandas().a.tolist() == [1]",
    ],
)
def test_arrow_supports_pandas_once_it_is_needed(assertion):
    Path("script.py").write_text(f"""
import sys
import pyarrow as pa
from relcomp.cli.pandas_deferral import defer_pandas_import
from relcomp.lazy_imports import pd
defer_pandas_import()
pa.table({{"a": [1]}})["a"].to_numpy()
assert "pandas" not in sys.modules
assert {assertion}
""")
    process = run_python("script.py")
    assert process.returncode == 0, process.stderr


def test_main_leaves_the_calling_process_unchanged():
    script = """
import gc
from relcomp.cli import main
main(["compose", "left.csv", "right.parquet"])
import pandas as pd, pyarrow as pa
assert gc.isenabled() and not gc.get_freeze_count()
assert pa.array([pd.NA, 1], from_pandas=True).null_count == 1
"""
    process = run_python("-c", script)
    assert process.returncode == 0, process.stderr


def test_output_is_flushed_before_exit_with_an_error_status():
    process = run_python("-m", "relcomp", "compose", "left.csv", "--sql", "--output", "no/out.csv")
    assert process.returncode == 2
    assert process.stdout.endswith(";\n")
    assert "Cannot write" in process.stderr
