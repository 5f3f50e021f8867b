"""Each subcommand on tiny files, as a process, where imports take most of the time.

The lower bound is a process that only imports the libraries and opens a database.
"""

import os
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb

FILES = {
    "left.csv": "a,b,p\nx,u,1\ny,u,2\ny,v,3\n",
    "right.csv": "b,c,p\nu,s,1\nu,t,2\nv,s,3\n",
    "control.csv": "b,count\nu,5\nv,4\n",
}
COMMANDS = {
    "compose, CSV to stdout": "compose left.csv right.csv",
    "compose, Parquet to Parquet": "compose left.parquet right.parquet --output out.parquet",
    "compose, CSV to DuckDB": "compose left.csv right.csv --output saved.duckdb --replace",
    "query": "query saved.duckdb --given a=y --marginal c",
    "check": "check left.csv right.csv",
    "fit": "fit left.csv right.csv --harmonize 0.5",
    "reweight": "reweight left.csv control.csv --weight p",
    "synthesize": "synthesize left.csv control.csv --weight p",
    "--help": "--help",
}
SCRIPTS = {
    "libraries only": "import duckdb, numpy, pyarrow.compute; duckdb.connect()",
    "a first DataFrame job": (
        "import pandas as pd, relcomp as rc; "
        "left, right = (rc.distribution(pd.read_csv(f)) for f in ['left.csv', 'right.csv']); "
        "(left >> right).to_pandas()"
    ),
    "python": "pass",
}


def run_python(directory, *arguments):
    # An installed package has cached bytecode.
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    subprocess.run(
        [sys.executable, *arguments],
        cwd=directory,
        env=environment,
        check=True,
        capture_output=True,
    )


def create_files(directory):
    for name, text in FILES.items():
        path = directory / name
        path.write_text(text, encoding="utf-8")
        duckdb.read_csv(str(path)).write_parquet(str(path.with_suffix(".parquet")))


def run_suite(bench):
    with tempfile.TemporaryDirectory() as directory:
        create_files(Path(directory))
        contenders = {
            name: partial(run_python, directory, "-m", "relcomp", *command.split())
            for name, command in COMMANDS.items()
        }
        for name, script in SCRIPTS.items():
            contenders[name] = partial(run_python, directory, "-c", script)
        # The median excludes the first run, which may compile bytecode.
        bench.compare_contenders("Processes on tiny files", contenders, lambda *_: None, repeats=5)
