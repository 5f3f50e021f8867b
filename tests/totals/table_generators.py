"""Seeded tables: without totals under many weight distributions, and with published layouts."""

import itertools
import math

import numpy as np
import pandas as pd


def _draw_independent(rng, shape):
    margins = [rng.multinomial(rng.choice([4, 10, 20, 100]), np.ones(n) / n) for n in shape]
    return math.prod(np.ix_(*margins)).ravel() * rng.choice([1, 0.01, 1 / 7, 12_345])


def _draw_conditional(rng, shape):
    steps, row_count = rng.choice([10, 100, 1000]), math.prod(shape[:-1])
    return rng.multinomial(steps, rng.dirichlet(np.ones(shape[-1]), row_count)).ravel() / steps


def _draw_sample_counts(rng, shape):
    margins = [rng.dirichlet(np.ones(n)) for n in shape]
    return rng.multinomial(int(10 ** rng.uniform(1, 6)), math.prod(np.ix_(*margins)).ravel())


def _draw_skewed(rng, shape):
    return rng.lognormal(rng.uniform(0, 10), rng.uniform(0.5, 2.5), math.prod(shape)).round()


def _draw_decreasing(rng, shape):
    ranks = np.arange(1.0, math.prod(shape) + 1)
    curve = rng.choice([ranks ** -rng.choice([0.5, 1, 2]), rng.choice([0.5, 0.6, 0.9]) ** ranks])
    return (curve * 10 ** rng.integers(2, 8)).round()


def _draw_smooth(rng, shape):
    """Draw an exponential or Gaussian curve, times the shares of the other variables."""
    x = np.linspace(-rng.uniform(0, 3), rng.uniform(1, 4), shape[0])
    curves = [np.exp(-(np.abs(x) ** rng.choice([1, 2]))), *map(rng.random, shape[1:])]
    return (math.prod(np.ix_(*curves)).ravel() * 10 ** rng.uniform(2, 8)).round()


def _draw_flows(rng, shape):
    """Draw a flow matrix: mostly zeros, with a heavy diagonal."""
    cells = rng.poisson(rng.lognormal(0, 2, shape) * 10 ** rng.uniform(-1, 3))
    cells[np.diag_indices(min(shape), len(shape))] *= 50
    return cells.ravel()


def _draw_scaled_sample(rng, shape):
    """Draw a small sample, scaled up to a population and rounded."""
    return (rng.poisson(rng.uniform(1, 20), math.prod(shape)) * rng.uniform(50, 5000)).round()


def _draw_sales(rng, shape):
    prices = rng.choice([4.99, 9.99, 14.98, 19.99, 25, 49.9], math.prod(shape))
    return prices * rng.integers(1, 6, len(prices))


WEIGHT_GENERATORS = {
    "small counts": lambda rng, shape: rng.poisson(rng.uniform(1, 30), math.prod(shape)),
    "round numbers": lambda rng, shape: (
        rng.integers(1, 20, math.prod(shape)) * rng.choice([5, 100])
    ),
    "even counts": lambda rng, shape: rng.integers(1, 10 ** rng.integers(2, 6), math.prod(shape)),
    "skewed counts": _draw_skewed,
    "falling series": _draw_decreasing,
    "samples": _draw_sample_counts,
    "shares of samples": lambda rng, shape: (
        (counts := _draw_sample_counts(rng, shape)) / counts.sum()
    ),
    "independent variables": _draw_independent,
    "conditional probabilities": _draw_conditional,
    "survey weights": lambda rng, shape: rng.gamma(2, 50, math.prod(shape)).round(rng.integers(4)),
    "smooth curves": _draw_smooth,
    "flows": _draw_flows,
    "grossed-up samples": _draw_scaled_sample,
    "sales": _draw_sales,
    "city sizes": lambda rng, shape: ((rng.pareto(1, math.prod(shape)) + 1) * 5000).round(),
    "percentages": lambda rng, shape: (100 * rng.dirichlet(np.ones(math.prod(shape)))).round(1),
    "few weights": lambda rng, shape: rng.choice(rng.uniform(20, 900, 4), math.prod(shape)),
    "growth": lambda rng, shape: (
        1000 * rng.uniform(1.01, 2) ** (np.arange(math.prod(shape)) % 25)
    ).round(),
}


def generate_clean_table(generator_name, seed):
    """Return 1 to 3 variables with 3 to 30,000 cells, possibly sorted or without zero rows."""
    rng = np.random.default_rng([seed, list(WEIGHT_GENERATORS).index(generator_name)])
    shape = [int(n) for n in rng.integers(2, 9, rng.integers(3))]
    max_label_count = rng.choice([8, 60, 30_000 // math.prod(shape)], p=[0.55, 0.35, 0.1])
    shape = rng.permutation([*shape, int(3 * (max_label_count / 3) ** rng.random())]).tolist()
    labels = itertools.product(*([f"k{i}" for i in range(n)] for n in shape))
    frame = pd.DataFrame(labels, columns=[*"abc"][: len(shape)])
    frame["p"] = WEIGHT_GENERATORS[generator_name](rng, shape)
    if not frame.p.any():
        frame["p"] = 1
    if rng.random() < 0.2:
        frame = frame.sort_values("p", ascending=False)
    return frame[frame.p > 0] if rng.random() < 0.5 else frame


ORDERS = ["before", "after", "by level"]


def generate_nested_table(seed, order, *, noise=0, group_count=1, grand=True):
    """Return towns with unnamed county totals, and the towns alone."""
    rng = np.random.default_rng(seed)
    sizes = [rng.integers(2, 7), *rng.integers(1, 9, rng.integers(2, 8))]
    counties = [rng.lognormal(8, 1, (n, 1)) * rng.uniform(0.5, 1, (n, group_count)) for n in sizes]
    rows = []
    for i, towns in enumerate(county.round() + 10 for county in counties):
        rows += [(1, f"c{i}", towns.sum(axis=0))]
        rows += [(2, f"t{i}.{j}", town) for j, town in enumerate(towns)]
    if grand:
        rows.insert(0, (0, "Utopia", sum(cells for level, _, cells in rows if level == 1)))
    if order != "before":
        rows = rows[::-1] if order == "after" else sorted(rows, key=lambda row: row[0])
    frame = pd.DataFrame(
        [(area, f"g{g}", cell) for _, area, cells in rows for g, cell in enumerate(cells)],
        columns=["area", "group", "p"],
    )
    frame["p"] += rng.integers(-noise, noise + 1, len(frame))
    return frame, frame[frame.area.str.startswith("t")]


TOTAL_NAMES = ["Ukupno", "Σύνολο", "Toplam", "합계", "Kokku", "Ensemble", "Landet", "00", "Jami"]
TREATMENTS = ["exact", "rounded", "thousands", "perturbed", "suppressed", "no zeros"]


def _generate_hierarchy(rng, letter, depth):
    """Return labels in a published order, the leaves that each covers, and which are leaves."""
    nodes, leaves = [], itertools.count()

    def add_subtree(level):
        if level == depth:
            covered = [next(leaves)]
            nodes.append((level, covered))
            return covered
        nodes.append((level, covered := []))
        for _ in range(rng.integers(2 if level < max(depth - 1, 1) else 1, 7 if depth < 3 else 5)):
            covered += add_subtree(level + 1)
        return covered

    leaf_count = len(add_subtree(0))
    grand, *nodes = nodes
    order = rng.choice(ORDERS)
    nodes = sorted(nodes, key=lambda node: node[0]) if order == "by level" else nodes
    nodes = nodes[::-1] if order == "after" or rng.random() < 0.2 else nodes
    names = [f"{letter}{'+' * (depth - level)}{i}" for i, (level, _) in enumerate(nodes)]
    if depth == 1 or rng.random() < 0.7:
        index = rng.choice([0, len(nodes)])
        nodes.insert(index, grand)
        names.insert(index, rng.choice(TOTAL_NAMES))
    covers = np.array([np.isin(np.arange(leaf_count), covered) for _, covered in nodes])
    return names, covers, np.array([level == depth for level, _ in nodes])


def generate_multiway_table(seed, treatment):
    """Return a table with totals in up to three variables, and the mask of its leaf cells."""
    rng = np.random.default_rng([seed, TREATMENTS.index(treatment)])
    depths = [rng.integers(1, 4), *rng.integers(0, 3, rng.integers(3))]
    axes = [
        _generate_hierarchy(rng, letter, depth)
        if depth
        else (["x", "y", "z"], np.eye(3), np.ones(3, bool))
        for letter, depth in zip("abc", depths, strict=False)
    ]
    margins = [rng.lognormal(0, 0.8, covers.shape[1]) for _, covers, _ in axes]
    cells = math.prod(np.ix_(*margins)) * 10 ** rng.uniform(3, 5)
    cells = (cells * rng.lognormal(0, 0.3, cells.shape)).round()
    if treatment == "no zeros" and len(axes) > 1:
        cells *= rng.random(cells.shape) > 0.2
    for axis, (_, covers, _) in enumerate(axes):
        cells = np.moveaxis(np.tensordot(covers, cells, (1, axis)), 0, axis)
    finest = math.prod(np.ix_(*(is_part * 1 for _, _, is_part in axes))).ravel() > 0
    frame = pd.MultiIndex.from_product([names for names, _, _ in axes]).to_frame(False)
    frame, cells = frame.rename(columns=dict(enumerate("abc"))), cells.ravel()
    frame["p"] = {
        "rounded": (cells / 5).round() * 5,
        "thousands": (cells / 1000).round(1 if cells.mean() > 1e5 else 2),
        "perturbed": (cells + rng.integers(-3, 4, len(cells))).clip(1),
        "suppressed": cells * (cells >= np.quantile(cells, 0.04 * (len(axes) > 1))),
    }.get(treatment, cells)
    is_published = (frame.p > 0) | (treatment != "no zeros")
    return frame[is_published], finest[is_published]


def generate_long_table(seed, row_count=40_000):
    """Return a dense table whose subtotals are not adjacent to their parts, and its leaf mask.

    The subtotals have no name hint and no grand total. The rows are sorted or shuffled.
    """
    rng = np.random.default_rng(seed)
    label_count, other_sizes = rng.integers(8, 60), [*rng.integers(2, 8, rng.integers(3))]
    zone_count = row_count // label_count // int(np.prod(other_sizes))
    means = rng.lognormal(3, 1, zone_count) * rng.lognormal(
        0, 0.5, [label_count, *[1] * len(other_sizes), 1]
    )
    weights = rng.poisson(means, [label_count, *other_sizes, zone_count])
    bands = np.array_split(rng.permutation(label_count), max(label_count // rng.integers(3, 8), 2))
    weights = np.concatenate([weights, [weights[band].sum(axis=0) for band in bands]])
    converters = [
        lambda n: n,
        lambda n: [f"x{i}" for i in n],
        lambda n: pd.Categorical(n.astype(str)),
    ]
    levels = [converters[rng.integers(3)](rng.permutation(n)) for n in weights.shape]
    names = [*"abcd"][: weights.ndim]
    frame = pd.MultiIndex.from_product(levels, names=names).to_frame(index=False)
    frame = frame[rng.permutation(names)].assign(p=weights.ravel())
    if rng.integers(2):
        frame = frame.sample(frac=1, random_state=seed)
    else:
        frame = frame.sort_values([*rng.permutation(names)])
    return frame.reset_index(drop=True), frame.index.to_numpy() < label_count * weights[0].size


OVERLAP_LAYOUTS = ["groups", "some towns", "second breakdown"]


def generate_overlapping_table(seed, layout):
    """Return areas by year under a grand total, the labels that are no parts, and the parts' sum.

    The grand total is the first of those labels. The column `men` is a further count.
    """
    rng = np.random.default_rng([seed, OVERLAP_LAYOUTS.index(layout)])
    year_count, part_count = rng.integers(2, 5), rng.integers(6, 15)
    parts = rng.lognormal(11, 0.8, (part_count, 1)) * rng.uniform(0.8, 1, (part_count, year_count))
    total = (parts := parts.round()).sum(axis=0)
    if layout == "groups":
        members = [rng.permutation(part_count)[: rng.integers(2, 6)] for _ in range(3)]
        extras = [parts[indices].sum(axis=0) for indices in members]
    elif layout == "some towns":
        extras = [*(parts[: rng.integers(2, 4)] * rng.uniform(0.1, 0.6)).round()]
    else:  # The first year lacks the second breakdown.
        dense = (total * rng.uniform(0.3, 0.7, year_count)).round()
        extras = [cells * (np.arange(year_count) > 0) for cells in (dense, total - dense)]
    name = "World" if layout == "groups" else str(rng.choice(["Total", "Utopia", "00"]))
    totals = [name, *(f"extra {i}" for i in range(len(extras)))]
    areas = [*zip(totals, [total, *extras], strict=True)]
    index = len(areas) if layout == "second breakdown" else 1
    areas[index:index] = [(f"part {i}", cells) for i, cells in enumerate(parts)]
    if layout == "groups":
        areas = [areas[i] for i in rng.permutation(len(areas))]
    rows = [(area, 2000 + i, cells[i]) for i in range(year_count) for area, cells in areas]
    frame = pd.DataFrame(rows, columns=["area", "year", "p"]).query("p > 0").astype({"p": int})
    return frame.assign(men=frame.p * 100 // 205), totals, total.sum()
