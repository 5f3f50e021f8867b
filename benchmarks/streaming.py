"""Sources that are larger than the memory limit: the time and peak memory to load and query them.

Each run has a process of its own. The peer is one DuckDB query under the same limit. It answers
this question only, whereas relcomp also validates the table and stores it for later questions.
"""

import tempfile
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import relcomp as rc
from benchmarks.harness import assert_same_table
from benchmarks.scaling import measure_in_subprocess
from relcomp.config import set_config

MEMORY_LIMIT = "500MB"
REGION = "'region ' || hash(i, 2) % 20 AS region"
WEIGHT = "round((hash(i, 4) % 100000 + 1) / 997, 4) AS p"
SALES = (
    "'customer ' || hash(i) % 200000 AS customer, 'product ' || hash(i, 1) % 5000 AS product, "
    f"{REGION}, hash(i, 3) % 100 AS store, {WEIGHT}"
)
WIDE = ", ".join(f"'v' || hash(i, {k}, 0) % {k + 2} AS x{k}" for k in range(100))
# The select list and the row count of each CSV file, which has about 1 GB.
SHAPES = {
    "sales": (SALES, 21_000_000),
    "unique integers": (f"hash(i) // 4 AS id, {REGION}, {WEIGHT}", 27_000_000),
    "unique text": (f"md5(CAST(i AS VARCHAR)) AS id, {REGION}, {WEIGHT}", 20_000_000),
    "100 columns": (f"{WIDE}, {REGION}, {WEIGHT}", 2_700_000),
}


def write_table(path, shape, scale):
    select_list, row_count = SHAPES[shape]
    with duckdb.connect(config={"memory_limit": "2GB"}) as connection:
        connection.execute(
            f"COPY (SELECT {select_list} FROM range({int(row_count * scale)}) t(i)) TO '{path}'"
        )


def write_ordered_copy(source, path):
    """Copy a Parquet file, with `region` as an ordered categorical."""
    regions, writer = pa.array(f"region {i}" for i in range(20)), None
    for batch in pq.ParquetFile(source).iter_batches(2**20):
        indices = pc.index_in(batch["region"], regions)
        region = pa.DictionaryArray.from_arrays(indices, regions, ordered=True)
        batch = batch.drop_columns("region").append_column("region", region)
        writer = writer or pq.ParquetWriter(path, batch.schema)
        writer.write(batch)
    writer.close()


def open_connection(path, table_type):
    """Open a connection on which `sales` has the rows of `path`."""
    config = {"memory_limit": MEMORY_LIMIT, "temp_directory": f"{path}.spill"}
    connection = duckdb.connect(config=config)
    connection.execute(
        f"SET enable_progress_bar = false; CREATE {table_type} sales AS FROM '{path}'"
    )
    return connection


def query_with_relcomp(path, table_type, arguments, tiny):
    if tiny:
        set_config(max_arrow_load_rows=0)
    if table_type:
        f = rc.connect(open_connection(path, table_type)).table("sales")
    else:
        f = rc.connect(memory_limit=MEMORY_LIMIT).distribution(path, **arguments)
    return f.marginal("region").to_pandas().astype({"region": str})


def query_in_sql(path, table_type):
    return (
        open_connection(path, table_type or "VIEW")
        .sql("SELECT region, sum(p) / sum(sum(p)) OVER () AS p FROM sales GROUP BY region")
        .df()
    )


def benchmark_source(bench, title, path, table_type=None, **arguments):
    runs = {
        "relcomp": measure_in_subprocess(
            query_with_relcomp, path, table_type, arguments, bench.tiny
        ),
        "one query by hand": measure_in_subprocess(query_in_sql, path, table_type),
    }
    assert_same_table(*(answer for *_, answer in runs.values()), rtol=1e-7)
    title = f"{title} ({path.stat().st_size / 1e9:.2f} GB) under {MEMORY_LIMIT}"
    bench.report_times(title, {name: figures[0] for name, figures in runs.items()})
    for name, (_, peak, *_) in runs.items():
        bench.print_note(f"{name}: peak memory {peak:.2f} GB")


def run_suite(bench):
    scale = bench.select_size(1, 1e-4)
    with tempfile.TemporaryDirectory() as directory:
        for shape in bench.select_size(SHAPES, ["sales"]):
            write_table(path := Path(directory, "table.csv"), shape, scale)
            benchmark_source(bench, f"CSV, {shape}", path)
        write_table(path := Path(directory, "sales.parquet"), "sales", scale)
        benchmark_source(bench, "Parquet with row_id", path, row_id="row")
        benchmark_source(bench, "Creating and loading the caller's table", path, "TEMP TABLE")
        write_ordered_copy(path, ordered_path := Path(directory, "ordered.parquet"))
        benchmark_source(bench, "Parquet with an ordered categorical", ordered_path)
