"""Every public call, from Python, SQL and the command line, on a tiny and a large input.

There are no peers here. The figures show which call is disproportionately slow.
"""

import pickle
import subprocess
import sys
import tempfile
from functools import partial
from itertools import pairwise, product, starmap
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd

import relcomp as rc
from benchmarks.harness import time_call
from benchmarks.tables import format_name, generate_sparse_table

CALLS = {
    "validate": lambda f, x: f.validate(),
    "repr": lambda f, x: repr(f),
    "num_rows": lambda f, x: f.num_rows(),
    "marginal": lambda f, x: f.marginal("crop", "buyer").to_pandas(),
    "given": lambda f, x: f.given(buyer=x.buyer[0]).marginal("district").to_pandas(),
    "conditional": lambda f, x: f.conditional("buyer", given=["district"]).to_pandas(),
    "probability": lambda f, x: f.probability(district=x.district[0], buyer=x.buyer[0]),
    "to_pandas": lambda f, x: f.to_pandas(),
    "to_arrow": lambda f, x: f.to_arrow(),
    "to_parquet": lambda f, x: f.to_parquet(x.attrs["directory"] / "out.parquet"),
    "to_csv": lambda f, x: f.to_csv(x.attrs["directory"] / "out.csv"),
    "project, issubset": lambda f, x: f.support.project("farm").issubset(f.support.project("farm")),
    "prepare": lambda f, x: f.prepare(),
    "mean": lambda f, x: f.derive("letters", "buyer", len).mean("letters", by="crop").to_pandas(),
    "top": lambda f, x: f.top(10).to_pandas(),
    "predict": lambda f, x: f.predict(x[["farm", "buyer"]], "crop").to_pandas(),
    "marginals": lambda f, x: f.marginals(),
    "most_probable": lambda f, x: f.most_probable(),
    "posteriors": lambda f, x: f.posteriors(x[["farm", "buyer"]], "crop").to_pandas(),
    "log_probabilities": lambda f, x: f.log_probabilities(x[["district", "mill"]]).to_pandas(),
    "sample": lambda f, x: f.sample(len(x), seed=0).to_pandas(),
    "impute": lambda f, x: f.impute(x[["district", "crop"]], ["buyer"], seed=0).to_pandas(),
    "do": lambda f, x: f.do(buyer=x.buyer[0]).marginal("mill").to_pandas(),
    "entropy": lambda f, x: f.entropy(),
    "mutual_information": lambda f, x: f.mutual_information(["district"], ["buyer"]),
    "kl_divergence": lambda f, x: rc.kl_divergence(f, f.to_perfect()),
    "is_perfect": lambda f, x: f.is_perfect(),
    "to_decomposable": lambda f, x: f.to_decomposable().marginal("buyer").to_pandas(),
    "eliminate": lambda f, x: f.eliminate("farm").marginal("buyer").to_pandas(),
    "consistent": lambda f, x: rc.consistent(*f.tables[:2]),
    "bounds": lambda f, x: rc.bounds(f.marginal("district", "farm"), f.tables[1]).to_pandas(),
    "backoff": lambda f, x: rc.compose(*f.tables[1::-1], backoff=[[]]).marginal("crop").to_pandas(),
    "fit_margins": lambda f, x: rc.fit_margins(
        [f.marginal("district", "buyer"), f.marginal("crop")], start=f.tables[0]
    ),
    "population": lambda f, x: f.tables[0].population(exact=["district"], seed=0).to_pandas(),
    "learn": lambda f, x: rc.learn(f.tables[0]),
    "expected": lambda f, x: f.expected(1e6).to_pandas(),
    "to_pandas, sorted": lambda f, x: f.to_pandas(sort=True),
    "sql, explain": lambda f, x: (f.sql(), f.marginal("crop", "buyer").explain()),
    "labels": lambda f, x: f.labels("farm"),
    "validate, unused": lambda f, x: f.validate().unused,
    "validate, witnesses": lambda f, x: (
        (f.tables[0] >> f.tables[1].given(mill=x.mill[0])).validate().witnesses.to_pandas()
    ),
    "given, other_than": lambda f, x: (
        f.given(farm=rc.other_than(*x.farm)).marginal("buyer").to_pandas()
    ),
    "given_likelihood": lambda f, x: (
        f.given_likelihood(farm={farm: len(farm) for farm in f.labels("farm")})
        .marginal("buyer")
        .to_pandas()
    ),
    "rename": lambda f, x: f.rename({"farm": "site"}).marginal("site").to_pandas(),
    "derive, many labels": lambda f, x: f.derive("size", "farm", len).marginal("size").to_pandas(),
    "std": lambda f, x: f.derive("letters", "buyer", len).std("letters", by="farm").to_pandas(),
    "quantile": lambda f, x: (
        f.derive("letters", "buyer", len).quantile("letters", 0.5, by="district").to_pandas()
    ),
    "multi_information": lambda f, x: f.multi_information(),
    "independent": lambda f, x: f.independent(["district"], ["buyer"], ["crop"]),
    "to_perfect": lambda f, x: f.to_perfect().tables[-1].to_pandas(),
    "to_sequence": lambda f, x: f.to_sequence().tables[-1].to_pandas(),
    "reorder": lambda f, x: f.to_perfect().reorder([1, 0, 2]).marginal("crop").to_pandas(),
    "anticipate": lambda f, x: rc.anticipate(*f.tables[1:], ["mill"]).marginal("buyer").to_pandas(),
    "join": lambda f, x: f.tables[0].support.join(f.tables[1].support).num_rows(),
    "pickle": lambda f, x: pickle.loads(pickle.dumps(f)),
    "fit_margins, acyclic": lambda f, x: rc.fit_margins(f.to_perfect().tables),
    "fit_margins, cells": lambda f, x: rc.fit_margins(
        [f.marginal("farm"), f.marginal("crop")], start=f.tables[0]
    ).fit_report.cells.to_pandas(),
    "harmonize": lambda f, x: rc.harmonize(
        [f.marginal("district", "crop"), f.marginal("crop", "buyer"), f.marginal("farm")]
    ),
    "matching_variables": lambda f, x: rc.matching_variables(
        f.derive("letters", "farm", len).marginal("district", "crop", "letters"),
        f.marginal("district", "crop", "buyer"),
        sample_sizes=(10**6, 10**6),
    ),
    "save, load": lambda f, x: (f.database.save("m", f), f.database.load("m")),
}


CHAIN_CALLS = {
    "marginals": lambda f, pairs: f.marginals(),
    "entropy": lambda f, pairs: f.entropy(),
    "learn": lambda f, pairs: rc.learn(f),
    "fit_margins, acyclic": lambda f, pairs: rc.fit_margins(starmap(f.marginal, pairs)),
    "harmonize": lambda f, pairs: rc.harmonize(starmap(f.marginal, pairs)),
}


def run_python(*arguments):
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)


def benchmark_calls(bench, row_count, directory):
    sizes = {"farm": row_count // 3, "mill": max(row_count // 50, 3)}
    frames = [
        generate_sparse_table(
            row_count,
            {"district": 300, "crop": 40, "farm": sizes["farm"]},
            1,
            (),
            ["crop"],
            format_name,
        ),
        generate_sparse_table(row_count // 2, sizes, 2, ["farm"], ["mill"], format_name),
        generate_sparse_table(
            row_count // 25 + 3, {"mill": sizes["mill"], "buyer": 60}, 3, ["mill"], (), format_name
        ),
    ]

    def load_model(db):
        return rc.compose(*map(db.distribution, frames))

    with rc.connect() as db:
        cases = load_model(db).sample(row_count // 10, seed=1).to_arrow().to_pandas()
        seconds = {"load three DataFrames": time_call(load_model, db)[0]}
        totals = frames[0].groupby(["district", "farm"], as_index=False).p.sum()
        with_totals = pd.concat([frames[0], totals.assign(crop="Total")])
        load_with_totals = partial(db.distribution, with_totals, totals="drop")
        seconds["load a DataFrame with totals"] = time_call(load_with_totals)[0]
    cases.attrs["directory"] = directory
    for name, call in CALLS.items():
        with rc.connect() as db:
            seconds[name] = time_call(call, load_model(db), cases)[0]

    files = [directory / f"{i}.csv" for i in range(3)]
    for frame, file in zip(frames, files, strict=True):
        frame.to_csv(file, index=False)
    saved_path = directory / f"{row_count}.duckdb"
    for name, arguments in {
        "check": ["check", *files],
        "compose --marginal": ["compose", *files, "--marginal", "crop,buyer"],
        "compose --output .duckdb": ["compose", *files, "--output", saved_path],
        "compose --output .csv": ["compose", *files, "--output", directory / "out.csv"],
        "fit": ["fit", files[0], "--marginal", "crop"],
        "query": ["query", saved_path, "--marginal", "crop,buyer"],
    }.items():
        seconds[f"relcomp {name}"] = time_call(run_python, "-m", "relcomp", *arguments)[0]
    with duckdb.connect(saved_path) as connection:
        query = "FROM model_marginal(['crop', 'buyer'])"
        seconds["SQL: model_marginal"], _ = time_call(
            lambda: connection.sql(query).to_arrow_table()
        )
    total_rows = sum(map(len, frames))
    bench.report_times(
        f"Each call on a fresh model of {total_rows:,} rows, with {len(cases):,} cases", seconds
    )


def benchmark_chain(bench, length):
    """Time calls whose cost grows with the number of tables, and not with their rows."""
    rng, pairs = np.random.default_rng(0), list(pairwise(f"x{i}" for i in range(length + 1)))
    frames = [
        pd.DataFrame(product(range(4), repeat=2), columns=pair).assign(p=rng.random(16) + 0.05)
        for pair in pairs
    ]
    seconds = {}
    for name, call in CHAIN_CALLS.items():
        with rc.connect() as db:
            seconds[name] = time_call(call, rc.compose(*map(db.distribution, frames)), pairs)[0]
    bench.report_times(f"Each call on a fresh chain of {length} tables of 16 rows", seconds)


def run_suite(bench):
    benchmark_chain(bench, bench.select_size(50, 4))
    with tempfile.TemporaryDirectory() as directory:
        for row_count in bench.select_size([60, 1_000_000], [60]):
            benchmark_calls(bench, row_count, Path(directory))
