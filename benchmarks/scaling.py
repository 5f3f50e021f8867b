"""Growth with rows and with terms, TPC-H beyond the memory limit, and large integer keys.

Each run has a process of its own, so that its peak memory can be read.
"""

import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import duckdb
import psutil

import relcomp as rc
from benchmarks.harness import assert_same_table
from benchmarks.tables import generate_sparse_table

# SQL for the key of row i.
INTEGER_KEYS = {
    "dense": "i",
    "with gaps": "i // 8 * 32 + i % 8",
    "spread over 64 bits": "CAST(CAST(hash(i) AS HUGEINT) - 9223372036854775808 AS BIGINT)",
}


def _measure_job(job, *arguments):
    rc.distribution  # noqa: B018 - imports the package before the baseline is read
    baseline_bytes = psutil.Process().memory_info().rss
    start = time.perf_counter()
    answer = job(*arguments)
    seconds = time.perf_counter() - start
    status = Path("/proc/self/status")
    if status.exists():
        # On Linux, ru_maxrss also counts the parent's peak.
        peak = 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / 1e9, (peak - baseline_bytes) / 1e9, answer


def measure_in_subprocess(job, *arguments):
    """Return the seconds, the peak gigabytes, the gigabytes added, and the result."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_measure_job, (job, *arguments))


def query_chain(frames):
    f = rc.compose(*map(rc.distribution, frames))
    assert f.validate()
    first, last = f.variables[0], f.variables[-1]
    end = f.marginal(last).to_pandas()
    back = f.given({last: end[last][0]}).marginal(first).to_pandas()
    assert abs(end["p"].sum() - 1) < 1e-9
    assert abs(back["p"].sum() - 1) < 1e-9
    return f.num_rows()


def benchmark_chains(bench, title, shapes):
    seconds, notes = {}, []
    for term_count, row_count in shapes:
        labels = max(row_count // 20, 20)
        frames = [
            generate_sparse_table(row_count, {f"x{i}": labels, f"x{i + 1}": labels}, i, [f"x{i}"])
            for i in range(term_count)
        ]
        name = f"{term_count:,} tables of {row_count:,} rows"
        seconds[name], _, added, joint = measure_in_subprocess(query_chain, frames)
        notes.append(f"{name}: {added:.3f} GB added; the joint has 10^{len(str(joint)) - 1} rows")
    bench.report_times(f"{title}: load, validate, two marginals, count the joint", seconds)
    for note in notes:
        bench.print_note(note)


def query_tpch_with_limit(directory, memory_limit):
    return query_tpch(rc.connect(memory_limit=memory_limit), directory)


def query_tpch(database, directory):
    with database as db:

        def load_table(name, **columns):
            rename = {column: variable for variable, column in columns.items()}
            path = Path(directory, f"{name}.parquet")
            return db.distribution(path, list(columns), weight=None, rename=rename)

        orders = load_table("orders", order="o_orderkey", priority="o_orderpriority")
        items = load_table("lineitem", order="l_orderkey", part="l_partkey", mode="l_shipmode")
        parts = load_table("part", part="p_partkey", brand="p_brand")
        f = orders >> items >> parts
        assert f.validate()
        return f.marginal("priority", "mode", "brand").to_pandas()


def query_tpch_in_sql(directory, memory_limit):
    """Assume that the keys are unique and match, and so neither encode nor validate."""
    config = {"temp_directory": str(Path(directory, "spill"))}
    if memory_limit:
        config["memory_limit"] = memory_limit
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        for name in ("orders", "lineitem", "part"):
            connection.read_parquet(str(Path(directory, f"{name}.parquet"))).create_view(name)
        return connection.sql(
            """SELECT o_orderpriority AS priority, l_shipmode AS mode, p_brand AS brand,
                      sum(1 / n) / (SELECT count(*) FROM orders) AS p
               FROM lineitem JOIN orders ON o_orderkey = l_orderkey
               JOIN part ON p_partkey = l_partkey
               JOIN (SELECT l_orderkey, count(*) AS n FROM lineitem GROUP BY 1) USING (l_orderkey)
               GROUP BY ALL"""
        ).df()


def generate_tpch(directory, scale):
    tool = Path(sys.executable).with_name("tpchgen-cli")
    options = ["-s", str(scale), "--tables", "orders,lineitem,part", "--output-dir", directory]
    subprocess.run([tool, "parquet", *options], check=True, capture_output=True)


def benchmark_tpch(bench, scale):
    jobs = {"relcomp": query_tpch_with_limit, "one query by hand": query_tpch_in_sql}
    with tempfile.TemporaryDirectory() as directory:
        generate_tpch(directory, scale)
        for memory_limit in (None, "2GB"):
            runs = {
                name: measure_in_subprocess(job, directory, memory_limit)
                for name, job in jobs.items()
            }
            assert_same_table(*(answer for *_, answer in runs.values()), rtol=1e-7)
            bench.report_times(
                f"TPC-H scale {scale} from Parquet, {memory_limit or 'no limit'}: "
                "orders ▷ line items ▷ parts",
                {name: seconds for name, (seconds, *_) in runs.items()},
            )
            for name, (_, peak, *_) in runs.items():
                bench.print_note(f"{name}: peak memory {peak:.2f} GB")


def query_integer_key(path):
    with rc.connect(memory_limit="2GB") as db:
        f = db.distribution(path, weight=None)
        return f.given(key=rc.between(0, None)).marginal("kind").to_pandas()


def benchmark_integer_keys(bench, row_count):
    seconds, notes = {}, []
    for name, key in INTEGER_KEYS.items():
        with tempfile.TemporaryDirectory() as directory, duckdb.connect() as connection:
            path = str(Path(directory, "keys.parquet"))
            connection.execute("SET enable_progress_bar = false")
            connection.sql(
                f"SELECT {key} AS key, i % 5 AS kind FROM range({row_count}) AS t(i)"
            ).write_parquet(path)
            seconds[name], peak, _, answer = measure_in_subprocess(query_integer_key, path)
            expected = connection.sql(
                "SELECT kind, count(*) / sum(count(*)) OVER () AS p "
                "FROM read_parquet($path) WHERE key >= 0 GROUP BY kind",
                params={"path": path},
            ).df()
        assert_same_table(answer, expected, rtol=1e-7)
        notes.append(f"{name}: peak memory {peak:.2f} GB")
    bench.report_times(f"{row_count:,} integer keys, 2GB: load, and query a range", seconds)
    for note in notes:
        bench.print_note(note)


def run_suite(bench):
    row_count, term_count = bench.select_size(100_000, 200), bench.select_size(150, 3)
    benchmark_chains(bench, "Ten times the rows", [(12, row_count), (12, 10 * row_count)])
    benchmark_chains(bench, "Ten times the terms", [(term_count, 200), (10 * term_count, 200)])

    for scale in bench.select_size((3, 10), (0.01,)):
        benchmark_tpch(bench, scale)
    benchmark_integer_keys(bench, bench.select_size(100_000_000, 1_000))
