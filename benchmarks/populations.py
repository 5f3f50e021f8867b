"""Balanced populations and samples, and the choice of matching variables."""

import resource
import sys
import time
from collections import Counter

import numpy as np
import pandas as pd

import relcomp as rc
from benchmarks import populationsim_peer
from tests.fitting.public_problems import CALM_PERSONS, CALM_TRACTS, CALM_ZONES, load_calm_problem

TRAITS = {"size": 4, "age": 4, "income": 4, "workers": 4, "dwelling": 2}


def fit_synthetic_region(db, zones, households, records=2_000):
    """A fit of survey records to three margins by zone, and two by tract of 25 zones."""
    rng = np.random.default_rng(0)
    survey = pd.DataFrame({name: rng.integers(size, size=records) for name, size in TRAITS.items()})
    zone_codes = rng.integers(zones, size=households, dtype=np.int32)
    record_indices = rng.integers(records, size=households, dtype=np.int32)
    margins = []
    for name, size in TRAITS.items():
        is_coarse = name in ("workers", "dwelling")
        area, area_codes = ("tract", zone_codes // 25) if is_coarse else ("zone", zone_codes)
        counts = np.bincount(area_codes * size + survey[name].to_numpy()[record_indices])
        cells = np.flatnonzero(counts)
        margins.append(pd.DataFrame({area: cells // size, name: cells % size, "p": counts[cells]}))
    lookup = pd.DataFrame({"zone": np.unique(zone_codes), "tract": np.unique(zone_codes) // 25})
    start = db.distribution(survey, weight=None, row_id="record")
    start >>= db.distribution(lookup, weight=None)
    return rc.fit_margins([db.distribution(margin) for margin in margins], start=start)


def compute_total_errors(population):
    cells = population.cells.to_pandas()
    return (cells.target - cells.fitted).abs().groupby(cells.margin).sum().round().astype(int)


def benchmark_rounding(bench):
    zones = bench.select_size(50_000, 50)
    with rc.connect() as db:
        start_time = time.perf_counter()
        fit = fit_synthetic_region(db, zones, 200 * zones)
        fit_end_time = time.perf_counter()
        population = fit.population(seed=0)
        households = population.to_arrow()["count"].to_numpy().sum()
        seconds = {
            "round": time.perf_counter() - fit_end_time,
            "fit, with loading": fit_end_time - start_time,
        }
        assert households == 200 * zones
        bench.report_times(
            f"{households:,} households in {zones:,} zones, from 2,000 records", seconds
        )
        bench.print_note(f"total error of each margin: {compute_total_errors(population).tolist()}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    bench.print_note(
        f"peak memory so far: {peak / (1e9 if sys.platform == 'darwin' else 1e6):.1f} GB"
    )


def compute_calm_errors(directory, seed, households):
    """The total error in the zones' totals, in each of the five controls, and in the persons."""
    merged_households = households[["TAZ", "TRACT", "hhnum"]].merge(seed)
    zones = pd.read_csv(directory / "control_totals_taz.csv", index_col="TAZ")
    tracts = pd.read_csv(directory / "control_totals_tract.csv", index_col="TRACT")
    errors = [zones.HHBASE.sub(merged_households.TAZ.value_counts(), fill_value=0).abs().sum()]
    for table, controls in ((zones, CALM_ZONES), (tracts, CALM_TRACTS)):
        for name, labels in controls.items():
            targets = table[list(labels)].rename(columns=labels).stack()
            counts = merged_households.value_counts([table.index.name, name]).rename_axis(
                targets.index.names
            )
            errors.append(targets.sub(counts, fill_value=0).abs().sum())
    return [int(error) for error in (*errors, abs(merged_households.NP.sum() - CALM_PERSONS))]


def benchmark_calm(bench):
    directory, results = bench.data_directory / "calibration" / "calm", {}

    def run_relcomp():
        controls, start = load_calm_problem(directory)
        population = rc.fit_margins(controls, start=start).population(seed=0)
        results["relcomp"] = population.records().to_pandas()

    def run_populationsim():
        results["PopulationSim"] = populationsim_peer.synthesize_calm_households(
            directory, CALM_PERSONS
        )

    contenders = {"relcomp": run_relcomp}
    if populationsim_peer.PYTHON:
        contenders["PopulationSim"] = run_populationsim
    else:
        bench.print_note("PopulationSim is skipped: RELCOMP_PEERS has no environment for it.")
    bench.compare_contenders(
        "CALM: from the files to whole households", contenders, lambda *_: None
    )
    seed = load_calm_problem(directory)[1].tables[0].to_pandas()
    for name, households in results.items():
        totals, *control_errors, persons = compute_calm_errors(directory, seed, households)
        bench.print_note(
            f"{name} misses zone totals by {totals}, controls by {control_errors}, "
            f"persons by {persons}"
        )
        assert name != "relcomp" or (not totals and sum(control_errors) <= 57 and persons <= 54)


def measure_rounding_bias(bench):
    """Each of many equal zones is one more trial of the same rounding."""
    zones = bench.select_size(4_000, 40)
    for trait_count, households in ((3, 8), (3, 80), (4, 80)):
        names = list(TRAITS)[:trait_count]
        types = pd.DataFrame(
            np.indices([4] * trait_count).reshape(trait_count, -1).T, columns=names
        )
        types["p"] = np.random.default_rng(0).gamma(1, size=len(types))
        shares = pd.DataFrame({"label": range(4), "p": np.array([1, 2, 2, 3]) * households / 8})
        margins = [rc.distribution(shares.rename(columns={"label": name})) for name in names]
        fit = rc.fit_margins(margins, start=rc.distribution(types))
        model = rc.distribution(pd.DataFrame({"zone": range(zones)}), weight=None) >> fit
        sets = [["zone", name] for name in names]
        population = model.population(households * zones, balance=sets, seed=0)
        expected = fit.expected().to_pandas().set_index(names)["count"]
        means = population.to_pandas().groupby(names)["count"].sum() / zones
        differences = means.sub(expected, fill_value=0)
        noise = (expected % 1 * (1 - expected % 1)).mean() / zones
        bench.print_note(
            f"{zones:,} equal zones of {households} households, {trait_count} margins: total error "
            f"{compute_total_errors(population).sum()}; a cell's mean count is off by "
            f"{(differences**2).mean() ** 0.5:.4f} (root mean square; chance alone gives "
            f"{noise**0.5:.4f}), and at most by {differences.abs().max():.3f}"
        )


def measure_adult_samples(bench):
    records = pd.read_csv(bench.data_directory / "tables" / "adult" / "adult.csv")
    tree = rc.learn(rc.distribution(records, weight=None))
    terms = [sorted(term) for term in tree.expression.terms]
    for n in (len(records), 50_000):
        for balanced in (False, True):
            drawn = tree.sample(n, seed=0, balanced=balanced).to_pandas()
            pairs = (
                [f.value_counts(term, normalize=True) for f in (drawn, records)] for term in terms
            )
            distance = np.mean([a.sub(b, fill_value=0).abs().sum() / 2 for a, b in pairs])
            bench.print_note(
                f"Adult's tree, {n:,} records, {balanced=}: total variation {distance:.4f}"
            )


def measure_statmatch_bounds(bench):
    directory, pair = bench.data_directory / "tables" / "statmatch", ["c.neti", "labour5"]
    shared = ["c.age", "sex", "edu7", "area5", "urb", "hsize5", "marital"]
    a, b, c = (
        rc.distribution(directory / f"samp.{name}.csv", variables, weight=None)
        for name, variables in (("A", [*shared, pair[0]]), ("B", [*shared, pair[1]]), ("C", pair))
    )
    best = rc.matching_variables(a, b, sample_sizes=(a.total, b.total)).best
    bench.print_note(f"StatMatch's surveys: match on {best}")
    for matching_variables in (shared[:2], shared[:3], shared[:4], shared):
        left, right = (
            a.marginal(*matching_variables, pair[0]),
            b.marginal(*matching_variables, pair[1]),
        )
        donors = rc.compose(left, right, backoff=[shared[:2]]).marginal(
            *matching_variables, pair[1]
        )
        cells = rc.bounds(left, donors).to_pandas().merge(c.to_pandas(), "left", pair)
        outside = ~cells.p_y.fillna(0).between(cells.lower - 1e-12, cells.upper + 1e-12)
        width = (cells.upper - cells.lower).mean()
        bench.print_note(
            f"{matching_variables}: width {width:.3f}; the third survey is outside {outside.sum()}"
        )


def measure_variable_selection(bench):
    def generate_survey(rng, n, effect, outcome, slope, cuts):
        sizes = {"x1": 3, "x2": 2, "n2": 2, "n5": 5, "n50": 50, "n1000": 1_000}
        frame = pd.DataFrame({name: rng.integers(size, size=n) for name, size in sizes.items()})
        signal = effect * (frame.x1 - 1 + slope * (frame.x2 - 0.5))
        frame[outcome] = np.digitize(signal + rng.normal(size=n), cuts)
        return rc.distribution(frame, weight=None)

    for n, effect in ((300, 1), (3_000, 1), (3_000, 0)):
        selection_counts = Counter()
        for rng in map(np.random.default_rng, range(bench.select_size(20, 1))):
            f = generate_survey(rng, n, effect, "y", 1.2, [0])
            g = generate_survey(rng, n, effect, "z", -1.2, [-0.6, 0.6])
            selection_counts[
                tuple(sorted(rc.matching_variables(f, g, sample_sizes=(n, n)).best))
            ] += 1
        description = "x1 and x2 matter" if effect else "nothing matters"
        bench.print_note(
            f"Simulated surveys of {n:,} records, where {description}: {dict(selection_counts)}"
        )


def run_suite(bench):
    benchmark_rounding(bench)
    measure_rounding_bias(bench)
    measure_variable_selection(bench)
    for suite in (
        (benchmark_calm, measure_adult_samples, measure_statmatch_bounds)
        if bench.data_directory
        else ()
    ):
        suite(bench)
