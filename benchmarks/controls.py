"""Controls and weights, beside mbi and PopulationSim's balancing.

The two libraries need environments of their own. RELCOMP_PEERS names a directory with the virtual
environments `mbi` (with pandas) and `populationsim`. Their times leave out starting and reading.
"""

import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import relcomp as rc
from benchmarks.harness import time_call
from tests.fitting import public_problems


def compare_with_external_peer(bench, title, run_relcomp, library, job, write_inputs):
    """Report the times, and return both results. `write_inputs` writes the peer's input files."""
    seconds, result = min(
        (time_call(run_relcomp) for _ in range(bench.select_size(2, 1))), key=lambda pair: pair[0]
    )
    python = Path(os.environ.get("RELCOMP_PEERS", ""), library.lower(), "bin", "python")
    if "RELCOMP_PEERS" not in os.environ or not python.exists():
        bench.report_times(title, {"relcomp": seconds})
        bench.print_note(f"{library} is skipped: RELCOMP_PEERS has no environment for it.")
        return result, None
    with tempfile.TemporaryDirectory() as directory:
        write_inputs(Path(directory))
        script = shutil.copy(Path(__file__).with_name("controls_peers.py"), directory)
        subprocess.run([python, script, job, directory], check=True, cwd=directory)
        peer_seconds, peer_result = json.loads(Path(directory, "answer.json").read_text())
    bench.report_times(title, {"relcomp": seconds, library: peer_seconds})
    return result, peer_result


def build_indicators(rows, controls):
    """A column of 0 and 1 for each column of a wide table of totals."""
    pairs = ((v, *item) for v, columns in controls.items() for item in columns.items())
    return pd.DataFrame({column: (rows[v] == label) * 1 for v, column, label in pairs})


def read_importances(directory, names):
    spec = pd.read_csv(directory / "controls.csv", index_col="control_field").rename(names)
    return spec.importance


def benchmark_noisy_margins(bench):
    tables = public_problems.read_noisy_adult(bench.data_directory)

    def write_inputs(directory):
        shutil.copy(
            bench.data_directory / "tables" / "adult" / "adult-domain.json",
            directory / "domain.json",
        )
        pd.concat(tables.values()).to_csv(directory / "measurements.csv")

    def run_relcomp():
        return public_problems.get_adult_estimates(tables, public_problems.fit_adult(tables))

    answers = compare_with_external_peer(
        bench,
        "Fit 19 noisy margins of Adult",
        run_relcomp,
        "mbi",
        "run_mirror_descent",
        write_inputs,
    )
    distances = np.array(
        [public_problems.compute_total_variation(tables, answer) for answer in answers if answer]
    )
    assert (distances[0] <= 1.05 * distances[-1]).all()
    bench.print_note(f"Total variation, one-way and others: {distances.round(4).tolist()}")


def benchmark_travel_survey(bench):
    source = bench.data_directory / "calibration" / "survey_weighting"
    households, persons, totals = survey = public_problems.read_travel_survey(source)

    def write_inputs(directory):
        members = build_indicators(persons, public_problems.SURVEY_PERSONS).assign(persons=1)
        members = (
            members.groupby(persons.hhID).sum().reindex(households.hhID).set_axis(households.index)
        )
        rows = (
            build_indicators(households, public_problems.SURVEY_HOUSEHOLDS)
            .join(members)
            .assign(total=1)
        )
        names = {"HH_Total": "total", "POP_Total": "persons"}
        totals.set_index("SUBREGCluster").rename(columns=names)[rows.columns].to_csv(
            directory / "totals.csv"
        )
        rows.assign(weight=households.HHweight, region=households.SUBREGCluster).to_csv(
            directory / "incidence.csv"
        )
        read_importances(source, names).to_csv(directory / "importance.csv")

    def run_relcomp():
        return public_problems.reweight_travel_survey(*survey).weights.tolist()

    title = "Weight 27,980 households within bounds, to their own and their members' controls"
    answers = compare_with_external_peer(
        bench, title, run_relcomp, "PopulationSim", "balance_survey", write_inputs
    )
    errors = [public_problems.compute_person_rmse(*survey, answer) for answer in answers if answer]
    assert errors[0] <= errors[-1]
    bench.print_note(
        f"Root mean square relative error of the persons: {np.round(errors, 4).tolist()}"
    )


def benchmark_calm(bench):
    source = bench.data_directory / "calibration" / "calm"

    def write_inputs(directory):
        households, names = (
            public_problems.read_calm_households(source),
            {"HHBASE": "total", "POPBASE": "persons"},
        )
        zone_indicators, tract_indicators = (
            build_indicators(households, c)
            for c in (public_problems.CALM_ZONES, public_problems.CALM_TRACTS)
        )
        rows = zone_indicators.join(tract_indicators).assign(
            total=1, persons=households.NP, weight=households.WGTP
        )
        rows.to_csv(directory / "incidence.csv")
        zones = pd.read_csv(source / "control_totals_taz.csv", index_col=0).rename(columns=names)
        tracts = pd.read_csv(source / "control_totals_tract.csv", index_col="TRACT")[
            tract_indicators.columns
        ]
        zone_columns = ["total", *zone_indicators]
        zones[zone_columns].assign(tract=zones.TRACTCE).to_csv(directory / "zones.csv")
        zones.groupby("TRACTCE")[[*zone_columns, "persons"]].sum().join(tracts).to_csv(
            directory / "tracts.csv"
        )
        read_importances(source, names).to_csv(directory / "importance.csv")

    def run_relcomp():
        controls, start = public_problems.load_calm_problem(source)
        cells = rc.fit_margins(controls, start=start).fit_report.cells.to_pandas()
        return (
            (cells.target - cells.fitted)[cells.margin <= len(public_problems.CALM_ZONES)]
            .abs()
            .sum()
        )

    title = "Fit CALM's households to zones, tracts and the region"
    errors = [
        e
        for e in compare_with_external_peer(
            bench, title, run_relcomp, "PopulationSim", "balance_zones", write_inputs
        )
        if e
    ]
    assert errors[0] <= errors[-1]
    bench.print_note(f"Total absolute error in the zones: {np.round(errors, 1).tolist()}")


def time_zone_fit(zone_count):
    """Time a fit of 100 household types in zones, tracts of twenty zones, and one region."""
    rng = np.random.default_rng(0)
    household_types = pd.DataFrame(list(np.ndindex(5, 4, 5)), columns=["size", "age", "income"])
    zones = pd.DataFrame({"zone": range(zone_count), "tract": np.arange(zone_count) // 20})
    truth = zones.merge(household_types, "cross").assign(
        count=rng.poisson(2, zone_count * len(household_types))
    )
    scopes = ["zone"], ["zone", "size"], ["zone", "age"], ["tract", "income"]
    tables = [truth.groupby(scope, as_index=False)["count"].sum() for scope in scopes]
    persons = float(truth["size"] @ truth["count"])

    def run_fit():
        controls = [
            rc.control(table, sd=min(i, 1), totals="keep") for i, table in enumerate(tables)
        ]
        seed = rc.distribution(household_types.assign(p=rng.lognormal(0, 1, len(household_types))))
        start = seed >> rc.distribution(zones, weight=None)
        return rc.fit_margins([*controls, rc.control(persons, of="size", sd=1)], start=start)

    return time_call(run_fit)[0]


def benchmark_scaling(bench):
    counts = bench.select_size([500, 5_000, 50_000], [40])
    bench.report_times(
        "Fitting, by the number of zones", {f"{n:,} zones": time_zone_fit(n) for n in counts}
    )


def run_suite(bench):
    benchmark_scaling(bench)
    if not bench.data_directory:
        bench.print_note("The comparisons with mbi and PopulationSim need the public data.")
    elif not bench.tiny:
        benchmark_noisy_margins(bench)
        benchmark_travel_survey(bench)
        benchmark_calm(bench)
