"""The macros for SQL users, beside hand-written queries and the Python calls."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa

import relcomp as rc
from benchmarks.compose import generate_table_pairs
from benchmarks.harness import assert_same_table
from benchmarks.tables import generate_chain, generate_ring, generate_sparse_table, generate_star
from relcomp.persistence.macro_script import read_macro_script
from relcomp.sql.syntax import quote_literal

HANDWRITTEN_SQL = """
    SELECT s.* EXCLUDE (p), t.* EXCLUDE ({0}, p),
        s.p / (SELECT sum(p) FROM s) * t.p / margin AS p
    FROM s
    JOIN (SELECT {0}, sum(p) AS margin FROM t GROUP BY ALL) USING ({0})
    JOIN t USING ({0})
"""
AGGREGATION_SQL = """
    WITH s AS (SELECT * EXCLUDE (p), sum(p) AS p FROM main.s GROUP BY ALL),
         t AS (SELECT * EXCLUDE (p), sum(p) AS p FROM main.t GROUP BY ALL)
"""
# Dividing the left rows first lets DuckDB build the last hash table on the narrower t.
TUNED_SQL = """
    , scaled AS MATERIALIZED (
        FROM s LEFT JOIN (SELECT {0}, sum(p) AS margin FROM t GROUP BY ALL) USING ({0})
    )
    SELECT * EXCLUDE (p, q, margin), p / margin / (SELECT sum(p) FROM scaled) * q AS p
    FROM scaled JOIN (SELECT * RENAME (p AS q) FROM t) USING ({0})
"""
MARGINAL_SQL = "SELECT {0}, sum(p) / sum(sum(p)) OVER () AS p FROM s GROUP BY {0}"
# Each table's columns, and what a user would keep by hand after composing with it.
TPCH = {
    "orders": ("o_orderkey AS order_id, o_orderpriority AS priority", []),
    "lineitem": ("l_orderkey AS order_id, l_partkey AS part", ["priority", "part"]),
    "partsupp": ("ps_partkey AS part, ps_suppkey AS supplier", ["priority", "supplier"]),
    "supplier": ("s_suppkey AS supplier, s_nationkey AS nation", ["priority", "nation"]),
    "customer": (
        "c_nationkey AS nation, c_custkey AS customer, c_mktsegment AS segment",
        ["priority", "nation", "segment"],
    ),
    "nation": ("n_nationkey AS nation, n_regionkey AS region", ["priority", "segment", "region"]),
}
DIGEST = "count(*), sum(p), sum(p * (hash(UNPACK(COLUMNS(* EXCLUDE (p)))) % 1000))"


def assert_same_rows(actual, expected):
    """By a digest that weighs each row by its labels, as sorted copies would take gigabytes."""
    assert_same_table(
        *(duckdb.from_arrow(rows).aggregate(DIGEST).fetchall() for rows in (actual, expected))
    )


def encode_frames(frames):
    """The frames with integers for labels."""
    labels = pd.concat(frames).drop(columns="p").apply(lambda column: pd.factorize(column)[0])
    parts = labels[: len(frames[0])], labels[len(frames[0]) :]
    return [
        part.assign(p=frame.p)[frame.columns] for part, frame in zip(parts, frames, strict=True)
    ]


def generate_shapes(row_count):
    """Yield a title and two tables, for each shape."""
    for index, (title, frames) in enumerate(generate_table_pairs(row_count)):
        yield title, frames
        if index == 0:
            yield f"{title}, integer labels", encode_frames(frames)
    shared = {"zone": row_count // 3}
    left, right = ({f"{prefix}{i}": 12 for i in range(8)} for prefix in "ab")
    yield (
        "wide tables",
        [
            generate_sparse_table(row_count, {**left, **shared}, 1),
            generate_sparse_table(row_count, {**shared, **right}, 2, list(shared)),
        ],
    )
    yield (
        "mostly unique labels",
        [
            generate_sparse_table(row_count, {"age": 100, "person": row_count * 3 // 4}, 1),
            generate_sparse_table(
                row_count, {"person": row_count * 3 // 4, "product": row_count}, 2, ["person"]
            ),
        ],
    )


def benchmark_compose_and_marginal(bench, title, frames):
    left_variables = list(frames[0].columns.drop("p"))
    shared = ", ".join(v for v in left_variables if v in frames[1])
    jobs = {
        "Compose two tables": {
            "compose macro": "FROM compose('s', 't')",
            "by hand, adding up repeats": AGGREGATION_SQL + HANDWRITTEN_SQL.format(shared),
            "the same, tuned": AGGREGATION_SQL + TUNED_SQL.format(shared),
            "by hand, trusting the tables": HANDWRITTEN_SQL.format(shared),
        }
    }
    for variables in (left_variables[:1], [left_variables[0], left_variables[-1]]):
        jobs[f"The marginal on {variables} of a table"] = {
            "marginal macro": f"FROM marginal('s', {variables})",
            "by hand": MARGINAL_SQL.format(", ".join(variables)),
        }
    with duckdb.connect() as con:
        con.execute(read_macro_script())
        for name, frame in zip("st", frames, strict=True):
            con.from_arrow(pa.Table.from_pandas(frame, preserve_index=False)).create(name)
        for job, queries in jobs.items():
            bench.compare_contenders(
                f"{job} of {len(frames[0]):,} rows in SQL: {title}",
                {name: lambda q=q: con.sql(q).to_arrow_table() for name, q in queries.items()},
                assert_same_rows,
            )


def build_contenders(con, queries):
    return {name: lambda q=query: con.execute(q).df() for name, query in queries.items()}


def benchmark_keep(bench, scale):
    with tempfile.TemporaryDirectory() as directory, duckdb.connect() as con:
        tool = Path(sys.executable).with_name("tpchgen-cli")
        options = ["-s", str(scale), "--output-dir", directory]
        subprocess.run([tool, "parquet", *options], check=True, capture_output=True)
        con.execute(read_macro_script())
        for name, (columns, _) in TPCH.items():
            path = quote_literal(str(Path(directory, f"{name}.parquet")))
            con.execute(f"CREATE TABLE {name} AS SELECT {columns}, 1 AS p FROM {path}")
        steps = ["m0 AS (FROM orders)"]
        for i, (name, (_, keep)) in enumerate(list(TPCH.items())[1:], start=1):
            steps += [
                f"c{i} AS (FROM compose('m{i - 1}', '{name}'))",
                f"m{i} AS MATERIALIZED (FROM marginal('c{i}', {keep}))",
            ]
        queries = {
            "compose with keep": f"FROM compose({list(TPCH)}, keep := {keep})",
            "with marginals put in by hand": f"WITH {', '.join(steps)} FROM m{i}",
        }
        title = f"A marginal of six tables of TPC-H scale {scale}, composed in SQL"
        bench.compare_contenders(title, build_contenders(con, queries))


def measure_peak_megabytes(con, query):
    """Return the peak size of DuckDB's buffers during `query`, stored tables included."""
    ((_, profile),) = con.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {query}").fetchall()
    return json.loads(profile)["system"]["peak_buffer_memory"] / 1e6


def benchmark_totals_check(bench, row_count, fanout):
    with duckdb.connect() as con:
        con.execute(f"""{read_macro_script()}
            CREATE TABLE s AS SELECT 'a' || range % 500 AS a, 'b' || range // 500 AS b,
                1 + hash(range) % 1000 AS p FROM range({row_count});
            CREATE TABLE t AS SELECT b, 'c' || range AS c, 1 + range AS p
            FROM (SELECT DISTINCT b FROM s), range({fanout});
            CREATE TABLE u AS SELECT DISTINCT c, 'd' || range AS d, 1 AS p FROM t, range(2);
            CREATE VIEW v AS FROM compose('s', 't')
        """)
        # DuckDB 2 does not expand `compose` within itself, so its input is a saved model's view.
        with rc.connect(con) as db:
            db.save("saved", db.table("s") >> db.table("t"))
        composition = f"its composition of {row_count * fanout:,} rows"
        for title, macro, arguments in (
            ("a table", "marginal", "'s', ['a']"),
            (f"{composition}, as a view", "marginal", "'v', ['a']"),
            (f"{composition}, as a saved model", "compose", "'saved', 'u', keep := ['d']"),
        ):
            queries = {
                macro: f"FROM {macro}({arguments})",
                "with totals := 'keep'": f"FROM {macro}({arguments}, totals := 'keep')",
            }
            bench.compare_contenders(
                f"The check for totals, {row_count:,} rows: {title}", build_contenders(con, queries)
            )
            peaks = (f"{measure_peak_megabytes(con, query):.0f} MB" for query in queries.values())
            bench.print_note(f"peak memory: {' against '.join(peaks)}")


def benchmark_measures(bench, frames):
    with duckdb.connect() as con, rc.connect(con) as db:
        db.save("m", rc.compose(*map(db.distribution, frames)))
        labels = sorted(set(frames[0].x0))
        half = [quote_literal(label) for label in labels[: len(labels) // 2]]
        given = f"{{x0: {{'between': [NULL, {half[-1]}]}}}}"
        others = (
            f"{{x0: {{'other_than': {{'between': [{quote_literal(labels[len(half)])}, NULL]}}}}}}"
        )
        shares = "SELECT x3, count / sum(count) OVER () AS p FROM"
        queries = {
            "m_marginal, a range": f"FROM m_marginal(['x3'], {given})",
            "m_marginal, a list": f"FROM m_marginal(['x3'], {{x0: [{', '.join(half)}]}})",
            "m_marginal, a complement": f"FROM m_marginal(['x3'], {others})",
            "m_expected": f"{shares} m_expected(['x3'], {given})",
        }
        title = f"a saved chain of {len(frames)} tables of {len(frames[0]):,} rows"
        bench.compare_contenders(
            f"Evidence of {len(half):,} labels on {title}", build_contenders(con, queries)
        )
        label = quote_literal(frames[2].x3[0])
        queries = {
            "m_probability": f"FROM m_probability({{x3: {label}}})",
            "a row of m_marginal": f"SELECT p FROM m_marginal(['x3']) WHERE x3 = {label}",
        }
        bench.compare_contenders(
            f"An event's probability on {title}",
            build_contenders(con, queries),
            lambda actual, expected: assert_same_table(actual.p[0], expected.p[0]),
        )


def build_macro_sql(question):
    given = ", ".join(f"{v}: {quote_literal(label)}" for v, label in question.evidence.items())
    return f"FROM m_marginal({question.target}{f', given := {{{given}}}' if given else ''})"


def benchmark_marginals(bench, title, workload):
    """Python has its conditionals stored, like the saved model, and no message from earlier."""
    frames, questions = workload
    with duckdb.connect() as con, rc.connect(con) as db:
        f = rc.compose(*map(db.distribution, frames))
        db.save("m", f)

        def query_in_sql():
            return [con.execute(build_macro_sql(question)).df() for question in questions]

        def query_in_python():
            answers = []
            for target, evidence, _ in questions:
                db._engine.cache.clear()
                answers.append(f.given(evidence).marginal(*target).to_pandas())
            return answers

        for target, evidence, _ in questions * 2:
            f.given(evidence).marginal(*target).to_pandas()
        bench.compare_contenders(
            f"{len(questions)} marginals of a saved {title} of {len(frames)} tables "
            f"of {len(frames[0]):,} rows",
            {"m_marginal": query_in_sql, "Python": query_in_python},
        )


def run_suite(bench):
    for row_count in bench.select_size([10_000, 300_000, 2_000_000], [3_000]):
        for title, frames in generate_shapes(row_count):
            benchmark_compose_and_marginal(bench, title, frames)
    rows = bench.select_size(1_000_000, 2_000)
    benchmark_keep(bench, bench.select_size(0.1, 0.01))
    benchmark_totals_check(bench, rows, fanout=5)
    benchmark_totals_check(bench, rows // 100, fanout=500)
    benchmark_measures(bench, generate_chain(rows, length=3).frames)
    for title, generate_workload in {
        "chain": generate_chain,
        "star": generate_star,
        "ring": generate_ring,
    }.items():
        frames, questions = generate_workload(rows)
        benchmark_marginals(bench, title, (frames, questions[:: bench.select_size(1, 7)]))
