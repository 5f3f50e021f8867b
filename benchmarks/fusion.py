"""Populations, backoff, bounds and learning: DataFrames with text labels in, loading included."""

from functools import partial
from itertools import combinations

import networkx as nx
import numpy as np
import pandas as pd
from pgmpy.estimators import TreeSearch

import relcomp as rc
from benchmarks.harness import assert_same_table
from benchmarks.tables import generate_sparse_table


def run_relcomp(run_job, *frames, weight="p"):
    with rc.connect() as db:
        return run_job(*(db.distribution(frame, weight=weight) for frame in frames))


def to_categorical(*frames):
    """The frames with common categories, which pandas groups and joins fastest."""
    frames = [f.astype(dict.fromkeys(f.columns.drop("p"), "category")) for f in frames]
    for variable in frames[0].columns.intersection(frames[-1].columns).drop("p"):
        labels = frames[0][variable].cat.categories.union(frames[-1][variable].cat.categories)
        for frame in frames:
            frame[variable] = frame[variable].cat.set_categories(labels)
    return frames


def normalize_weights(frame, given):
    return frame.p / frame.groupby(given).p.transform("sum")


def round_with_pandas(frame):
    """Systematic rounding of the cells, shuffled within their zones."""
    rng = np.random.default_rng(0)
    (cells,) = to_categorical(frame)
    cells = cells.sample(frac=1, random_state=rng).sort_values("zone", kind="stable")
    counts = np.diff(np.floor(cells.p.cumsum() + rng.random()), prepend=0).astype(np.int64)
    return cells.drop(columns="p").assign(count=counts)[counts > 0]


def benchmark_populations(bench):
    for row_count in (5_000, bench.select_size(3_000_000, 6_000)):
        sizes = {"zone": row_count // 300, "age": 90, "job": 40, "home": 6}
        frame = generate_sparse_table(row_count, sizes, 1, skewed=["job"])
        frame["p"] = 1_000 * normalize_weights(frame, "zone")

        def check_populations(*populations, frame=frame):
            for people in populations:
                assert (people.groupby("zone")["count"].sum() == 1_000).all()
                cells = frame.merge(people, how="outer").fillna({"count": 0})
                assert ((cells["count"] - cells.p).abs() < 1).all()

        def run_job(f):
            return f.population(exact="zone", seed=0).to_pandas()

        bench.compare_contenders(
            f"Round {len(frame):,} cells to whole people, with exact zone totals",
            {
                "relcomp": partial(run_relcomp, run_job, frame),
                "pandas": partial(round_with_pandas, frame),
            },
            check_populations,
        )


def back_off_with_pandas(left, right):
    """The marginal on town and product, with each side summed before it is joined."""
    left, right = to_categorical(left, right)
    left = left.groupby(["town", "zone", "trade"], as_index=False).p.sum()
    parts = []
    for level in (["zone", "trade"], ["trade"]):
        donors = right.groupby([*level, "product"], as_index=False).p.sum()
        donors["q"] = normalize_weights(donors, level)
        is_matched = pd.MultiIndex.from_frame(left[level]).isin(
            pd.MultiIndex.from_frame(donors[level])
        )
        matched = left[is_matched].groupby(["town", *level], as_index=False).p.sum()
        pairs = matched.merge(donors.drop(columns="p"), on=level)
        parts.append((pairs.p * pairs.q).groupby([pairs.town, pairs["product"]]).sum())
        left = left[~is_matched]
    sums = pd.concat(parts).groupby(["town", "product"]).sum()
    return (sums / sums.sum()).rename("p").reset_index()


def benchmark_backoff(bench):
    def run_job(f, g):
        return rc.compose(f, g, backoff=[["trade"]]).marginal("town", "product").to_pandas()

    for row_count in (5_000, bench.select_size(2_000_000, 6_000)):
        shared = {"zone": row_count // 200, "trade": 50}
        left = generate_sparse_table(row_count, {"town": 300, "age": 90, **shared}, 1)
        right = generate_sparse_table(
            row_count, {**shared, "product": 200}, 2, ["trade"], skewed=["zone"]
        )
        bench.compare_contenders(
            f"Back off between {len(left):,} and {len(right):,} rows, and take a marginal",
            {
                "relcomp": partial(run_relcomp, run_job, left, right),
                "pandas": partial(back_off_with_pandas, left, right),
            },
        )


def compute_bounds_with_pandas(left, right):
    shared = ["zone", "age"]
    left, right = to_categorical(left, right)
    left["x"] = left.groupby(shared).p.transform("sum") / left.p.sum()
    left["a"], right["b"] = normalize_weights(left, shared), normalize_weights(right, shared)
    pairs = left.drop(columns="p").merge(right.drop(columns="p"), on=shared)
    x, a, b = pairs.x, pairs.a, pairs.b
    pairs = pairs.assign(lower=x * (a + b - 1).clip(0), p=x * a * b, upper=x * np.minimum(a, b))
    return pairs.groupby(["income", "job"], as_index=False)[["lower", "p", "upper"]].sum()


def assert_same_bounds(*tables):
    for column in ("lower", "p", "upper"):
        assert_same_table(*(t[["income", "job"]].assign(p=t[column]) for t in tables), atol=1e-14)


def benchmark_bounds(bench):
    def run_job(f, g):
        return rc.bounds(f, g).to_pandas()

    for row_count in (5_000, bench.select_size(2_000_000, 6_000)):
        shared = {"zone": row_count // 400, "age": 80}
        left = generate_sparse_table(row_count, {**shared, "income": 100}, 1, skewed=["income"])
        right = generate_sparse_table(
            row_count, {**shared, "job": 400}, 2, list(shared), skewed=["job"]
        )
        bench.compare_contenders(
            f"Bounds between {len(left):,} and {len(right):,} rows",
            {
                "relcomp": partial(run_relcomp, run_job, left, right),
                "pandas": partial(compute_bounds_with_pandas, left, right),
            },
            assert_same_bounds,
        )


def compute_mean_bounds_with_numpy(left, right):
    """Trimmed means, by interpolating the cumulative sums of all zones' sorted incomes."""
    left, right = left.astype({"zone": "category"}), right.astype({"job": "category"})
    zones, right_zones = (
        left.zone.cat.codes.to_numpy(),
        left.zone.cat.categories.get_indexer(right.zone),
    )
    order = np.lexsort([left.income, zones])
    p = left.p.to_numpy()[order]
    masses, sums = (np.append(0, np.cumsum(x)) for x in (p, p * left.income.to_numpy()[order]))
    edges = masses[np.append(0, np.cumsum(np.bincount(zones)))]
    start, stop = edges[right_zones], edges[right_zones + 1]
    mass = (stop - start) * normalize_weights(right, "zone")
    integrate = partial(np.interp, xp=masses, fp=sums)
    totals = (
        right.assign(
            mass=mass,
            lower=integrate(start + mass) - integrate(start),
            upper=integrate(stop) - integrate(stop - mass),
        )
        .groupby("job")[["mass", "lower", "upper"]]
        .sum()
    )
    return totals[["lower", "upper"]].div(totals.mass, axis=0).reset_index()


def assert_same_mean_bounds(*tables):
    for column in ("lower", "upper"):
        assert_same_table(*(t[["job"]].assign(p=t[column]) for t in tables), atol=1e-6)


def benchmark_mean_bounds(bench):
    def run_job(f, g):
        return (f >> g).compute_bounds(mean="income", given="job").to_pandas()

    for row_count in (5_000, bench.select_size(1_000_000, 6_000)):
        rng, zone_count = np.random.default_rng(0), row_count // 400
        right = generate_sparse_table(row_count, {"zone": zone_count, "job": 400}, 2, ["zone"])
        zones = right.zone.take(rng.integers(len(right), size=row_count))
        left = pd.DataFrame({"zone": zones, "income": rng.lognormal(size=row_count), "p": 1.0})
        right = right[right.zone.isin(zones.unique())]
        bench.compare_contenders(
            f"Bounds on means between {len(left):,} and {len(right):,} rows",
            {
                "relcomp": partial(run_relcomp, run_job, left, right),
                "NumPy, by hand": partial(compute_mean_bounds_with_numpy, left, right),
            },
            assert_same_mean_bounds,
        )


def generate_tree_records(row_count, variables, labels):
    """Each variable is a noisy copy of an earlier one."""
    rng, names = np.random.default_rng(0), pd.Index([f"label {i}" for i in range(labels)])
    columns = [rng.integers(labels, size=row_count)]
    while len(columns) < variables:
        parent = columns[rng.integers(len(columns))]
        is_copied = rng.random(row_count) < rng.uniform(0.3, 0.7)
        columns.append(np.where(is_copied, parent, rng.integers(labels, size=row_count)))
    return pd.DataFrame({f"v{i}": names.take(column) for i, column in enumerate(columns)})


def learn_tree_with_pgmpy(records):
    codes = records.apply(lambda column: pd.factorize(column)[0])
    return TreeSearch(codes, records.columns[0], n_jobs=1).estimate(show_progress=False).edges


def learn_tree_with_numpy(records):
    def compute_entropy(cells):
        p = np.bincount(cells) / len(cells)
        return -p[p > 0] @ np.log(p[p > 0])

    codes = {variable: pd.factorize(column)[0] for variable, column in records.items()}
    sizes = {variable: column.max() + 1 for variable, column in codes.items()}
    entropies = {variable: compute_entropy(column) for variable, column in codes.items()}
    graph = nx.Graph()
    for u, v in combinations(codes, 2):
        graph.add_edge(
            u,
            v,
            weight=entropies[u] + entropies[v] - compute_entropy(codes[u] * sizes[v] + codes[v]),
        )
    return nx.maximum_spanning_tree(graph).edges


def assert_same_tree(terms, edges):
    assert set(terms) == set(map(frozenset, edges))


def benchmark_trees(bench):
    def run_job(f):
        return rc.learn(f).expression.terms

    shapes = [(2_000, 8, 4), (20_000, 60, 3), (1_000_000, 16, 10)]
    for row_count, variables, labels in shapes[: bench.select_size(None, 1)]:
        records = generate_tree_records(row_count, variables, labels)
        bench.compare_contenders(
            f"Chow–Liu tree of {row_count:,} records of {variables} variables",
            {
                "relcomp": partial(run_relcomp, run_job, records, weight=None),
                "pgmpy": partial(learn_tree_with_pgmpy, records),
                "NumPy, by hand": partial(learn_tree_with_numpy, records),
            },
            assert_same_tree,
        )


def run_suite(bench):
    for suite in (
        benchmark_populations,
        benchmark_backoff,
        benchmark_bounds,
        benchmark_mean_bounds,
        benchmark_trees,
    ):
        suite(bench)
