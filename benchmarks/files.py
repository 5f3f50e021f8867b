"""Compose two files into a third, in Python and with the command, beside one DuckDB query."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import duckdb

import relcomp as rc
from benchmarks.compose import generate_table_pairs, generate_unusual_pairs
from benchmarks.harness import assert_same_table


def compose_files(inputs, output):
    with rc.connect() as db:
        joint = rc.compose(*map(db.distribution, inputs))
        (joint.to_csv if output.suffix == ".csv" else joint.to_parquet)(output)
    return output


def build_composition_sql(inputs, shared, output):
    """Return one query that trusts the tables: it neither adds up repeats nor tests validity."""
    left, right = (f"'{path}'" for path in inputs)
    keys = ", ".join(shared)
    return f"""
        SET preserve_insertion_order = false; SET enable_progress_bar = false;
        COPY (
          WITH a AS {"" if output.suffix == ".csv" else "NOT"} MATERIALIZED (FROM {left}),
               b AS MATERIALIZED (FROM {right})
          SELECT * EXCLUDE (p, q), p * q / (SELECT sum(p) FROM a) AS p
          FROM a JOIN (
            SELECT * EXCLUDE (p, s), p / s AS q
            FROM b JOIN (SELECT {keys}, sum(p) AS s FROM b GROUP BY ALL) USING ({keys})
          ) USING ({keys})
        ) TO '{output}'"""


def run_query(inputs, shared, output):
    with duckdb.connect() as connection:
        connection.execute(build_composition_sql(inputs, shared, output))
    return output


def run_program(name, *arguments, output):
    command = [Path(sys.executable).with_name(name), *arguments]
    subprocess.run(command, check=True, capture_output=True)
    return output


def assert_same_file(*paths):
    frames = (duckdb.sql(f"FROM '{path}'").to_arrow_table() for path in paths)
    assert_same_table(*(frame.to_pandas(strings_to_categorical=True) for frame in frames))


def compare_file_jobs(bench, title, frames, directory):
    shared = [name for name in frames[0] if name in frames[1] and name != "p"]
    sizes = " and ".join(f"{len(frame):,}" for frame in frames)
    for suffix in ("parquet", "csv"):
        *inputs, relcomp_output, peer_output = (
            Path(directory, f"{name}.{suffix}")
            for name in ("left", "right", "relcomp_output", "peer_output")
        )
        for frame, path in zip(frames, inputs, strict=True):
            if suffix == "csv":
                duckdb.read_parquet(str(path.with_suffix(".parquet"))).write_csv(str(path))
            else:
                frame.to_parquet(path, index=False)
        compare = partial(bench.compare_contenders, check=assert_same_file, repeats=2)
        compare(
            f"Compose {sizes} rows, {suffix} to {suffix}, in Python: {title}",
            {
                "relcomp": partial(compose_files, inputs, relcomp_output),
                "one DuckDB query": partial(run_query, inputs, shared, peer_output),
            },
        )
        if suffix == "parquet":
            arguments = "compose", *inputs, "--output", relcomp_output
            sql = build_composition_sql(inputs, shared, peer_output)
            compare(
                f"Compose {sizes} rows, {suffix} to {suffix}, with the command: {title}",
                {
                    "relcomp": partial(run_program, "relcomp", *arguments, output=relcomp_output),
                    "the DuckDB client": partial(
                        run_program, "duckdb", "-c", sql, output=peer_output
                    ),
                },
            )


def run_suite(bench):
    row_count = bench.select_size(2_000_000, 3_000)
    with tempfile.TemporaryDirectory() as directory:
        for pairs in (generate_table_pairs(row_count), generate_unusual_pairs(row_count)):
            for title, frames in pairs:
                compare_file_jobs(bench, title, frames, directory)
                if bench.tiny:
                    break
