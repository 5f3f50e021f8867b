"""Compose two tables: DataFrames with text labels in, a DataFrame out, loading included."""

from itertools import chain

import relcomp as rc
from benchmarks.peers import build_peer_contenders
from benchmarks.tables import count_flights, format_identifier, format_name, generate_sparse_table


def run_relcomp(frames):
    with rc.connect() as db:
        return rc.compose(*map(db.distribution, frames)).to_pandas()


def generate_table_pairs(row_count):
    side = round((row_count / 3) ** 0.5)
    for title, shared, skewed, label in (
        ("two shared variables", {"zone": side, "trade": side}, [], format_name),
        ("skewed keys", {"zone": side, "trade": side}, ["zone", "trade"], format_identifier),
        ("linked by many identifiers", {"firm": row_count // 3}, [], format_identifier),
        ("linked by many names", {"firm": row_count // 3}, [], format_name),
    ):
        left = generate_sparse_table(
            row_count, {"age": 100, "town": 5000, **shared}, 1, (), skewed, label
        )
        yield (
            title,
            [
                left,
                generate_sparse_table(
                    row_count, {**shared, "product": 2000}, 2, list(shared), (), label
                ),
            ],
        )


def generate_unusual_pairs(row_count):
    """Yield shapes that differ from those of `generate_table_pairs` in their labels or size."""

    def generate_pair(row_count, left_sizes, right_sizes, label):
        shared = [variable for variable in left_sizes if variable in right_sizes]
        return [
            generate_sparse_table(row_count, left_sizes, 3, (), (), label),
            generate_sparse_table(row_count, right_sizes, 4, shared, (), label),
        ]

    sizes = {"town": 5000, "firm": row_count // 2}, {"product": 2000, "firm": row_count // 2}
    yield "integer labels", generate_pair(row_count, *sizes, lambda _, number: 7 * number + 1000)
    half = row_count // 2
    sizes = {"person": 2 * half, "home": half // 2}, {"home": half // 2, "item": half}
    yield "mostly unique labels", generate_pair(half, *sizes, format_name)
    wide = ({f"{letter}{i}": 2 + i % 7 for i in range(20)} | {"home": half // 4} for letter in "xy")
    yield "41 columns", generate_pair(half // 2, *wide, format_name)
    for small_count in (row_count // 8, row_count // 200):
        homes = max(small_count // 3, 1)
        sizes = {"age": 100, "town": 500, "home": homes}, {"home": homes, "item": 200}
        yield f"{small_count} rows", generate_pair(small_count, *sizes, format_name)


def run_suite(bench):
    def compare_peers(title, frames):
        sizes = " and ".join(f"{len(frame):,}" for frame in frames)
        peers = build_peer_contenders(lambda load_peer: load_peer(frames).compute_joint())
        contenders = {"relcomp": lambda: run_relcomp(frames), **peers}
        # Fresh memory is much of this job's cost, and its price varies from run to run.
        bench.compare_contenders(f"Compose {sizes} rows: {title}", contenders, repeats=3)

    row_count = bench.select_size(2_000_000, 3_000)
    for title, frames in chain(generate_table_pairs(row_count), generate_unusual_pairs(row_count)):
        compare_peers(title, frames)
    left, right = count_flights(["date", "origin", "tailnum"], ["tailnum", "dest"])
    compare_peers("flights", [left[: bench.select_size(None, 500)], right])
