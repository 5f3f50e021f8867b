"""A billion sales in Parquet, composed with customers and products under a limit of 4 GB.

`python -m benchmarks billion` uses a twentieth of the rows. For all of them, run
`python -m benchmarks.billion`. In a terminal, relcomp shows its progress bars.
"""

import argparse
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import duckdb

import relcomp as rc
from benchmarks.harness import BenchmarkRunner, assert_same_table
from benchmarks.scaling import measure_in_subprocess

FULL_ROW_COUNT = 1_000_000_000
MEMORY_LIMIT = "4GB"
# The Parquet file, and relcomp's copy of it if all of that is spilled without compression.
DISK_BYTES_PER_ROW = 28


def check_disk_space(directory, row_count):
    required_bytes, free_bytes = DISK_BYTES_PER_ROW * row_count, shutil.disk_usage(directory).free
    if free_bytes < required_bytes:
        raise SystemExit(
            f"{row_count:,} rows need {required_bytes / 1e9:.1f} GB in {directory}, which has "
            f"{free_bytes / 1e9:.1f} GB free. Set TMPDIR to a directory on a larger disk."
        )


def generate_tables(directory, row_count):
    """Write sales in random order, nearly all distinct. The customer keys have gaps."""
    customer_count, product_count = max(row_count // 1_000, 100), max(row_count // 10_000, 100)
    selects = {
        "sales": f"""
            SELECT CAST(3 * (h % {customer_count}) AS INTEGER) AS customer,
                   CAST((h >> 24) % {product_count} AS INTEGER) AS product,
                   ['app', 'phone', 'shop', 'web'][CAST(h >> 62 AS INTEGER) + 1] AS channel
            FROM (SELECT hash(i) AS h FROM range({row_count}) AS t(i))""",
        "customers": f"""
            SELECT 3 * i AS customer, 'segment ' || hash(i) % 10 AS segment
            FROM range({customer_count}) AS t(i)""",
        "products": f"""
            SELECT i AS product, 'category ' || hash(i) % 30 AS category
            FROM range({product_count}) AS t(i)""",
    }
    with duckdb.connect(config={"preserve_insertion_order": False}) as connection:
        connection.execute("SET enable_progress_bar = false")
        for name, select in selects.items():
            connection.sql(select).write_parquet(str(Path(directory, f"{name}.parquet")))


def query_with_relcomp(directory):
    with rc.connect(memory_limit=MEMORY_LIMIT) as db:
        sales, customers, products = (
            db.distribution(Path(directory, f"{name}.parquet"), weight=None)
            for name in ("sales", "customers", "products")
        )
        f = sales >> customers >> products
        assert f.validate()
        return f.marginal("channel", "segment", "category").to_pandas()


def query_in_sql(directory):
    """Assume that the keys are unique and match, and so neither copy nor validate."""
    config = {"memory_limit": MEMORY_LIMIT, "temp_directory": str(Path(directory, "spill"))}
    with duckdb.connect(config=config) as connection:
        connection.execute("SET enable_progress_bar = false")
        for name in ("sales", "customers", "products"):
            connection.read_parquet(str(Path(directory, f"{name}.parquet"))).create_view(name)
        return connection.sql(
            """SELECT channel, segment, category, count(*) / (SELECT count(*) FROM sales) AS p
               FROM sales JOIN customers USING (customer) JOIN products USING (product)
               GROUP BY ALL"""
        ).df()


def measure_directory_size(directory):
    byte_count = 0
    # A spill file may be deleted after it is listed.
    with suppress(FileNotFoundError):
        for path in Path(directory).rglob("*"):
            byte_count += path.stat().st_size
    return byte_count


def measure_resources(query, directory):
    """Return the CPU seconds of `query`, the peak bytes in `directory`, and the result."""
    # relcomp spills to the directory for temporary files.
    tempfile.tempdir = directory
    start_time, peak_bytes = time.process_time(), 0
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(query, directory)
        while True:
            peak_bytes = max(peak_bytes, measure_directory_size(directory))
            if wait([future], timeout=0.5).done:
                return time.process_time() - start_time, peak_bytes, future.result()


def compare_queries(bench, directory, row_count):
    queries = {"relcomp": query_with_relcomp, "one query by hand": query_in_sql}
    seconds, notes, answers = {}, [], []
    for name, query in queries.items():
        seconds[name], peak_memory, _, (cpu_seconds, peak_bytes, answer) = measure_in_subprocess(
            measure_resources, query, directory
        )
        answers.append(answer)
        notes.append(
            f"{name}: {cpu_seconds:.1f} s of CPU, peak memory {peak_memory:.2f} GB, "
            f"peak disk {peak_bytes / 1e9:.2f} GB with the source files"
        )
    assert_same_table(*answers, rtol=1e-7)
    bench.report_times(f"{row_count:,} sales ▷ customers ▷ products, {MEMORY_LIMIT}", seconds)
    for note in notes:
        bench.print_note(note)


def run_suite(bench, row_count=None):
    row_count = row_count or bench.select_size(FULL_ROW_COUNT // 20, 20_000)
    with tempfile.TemporaryDirectory() as directory:
        check_disk_space(directory, row_count)
        generate_tables(directory, row_count)
        compare_queries(bench, directory, row_count)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=FULL_ROW_COUNT, help="the number of sales")
    run_suite(BenchmarkRunner(), parser.parse_args().rows)
