"""EM learns the tables of alarm from 100,000 records in which 20% of the values are missing.

Both libraries get the structure and a DataFrame, and add 1 to every cell. relcomp runs to
convergence on all records. pyAgrum's time is an extrapolation: it runs with a limit of one
iteration on the first records, and its time is scaled by the record count, in which it is linear.

That run includes pyAgrum's initialisation, and takes about twice as long as each further iteration,
so the ratio is not one of iterations. More threads do not shorten it. Its model has a lower
likelihood than relcomp's of the same records, so the ratio at equal accuracy is higher than shown.
"""

import numpy as np
import pyagrum as gum

import relcomp as rc
from benchmarks.harness import time_call

MISSING_SHARE = 0.2


def fit_with_pyagrum(records, network):
    learner = gum.BNLearner(records, network, ["?"])
    learner.useSmoothingPrior(1)
    # Without noise, it starts from the records that observe each family, as relcomp does.
    learner.useEMWithDiffCriterion(1e-12, 0.0)
    learner.EMsetMaxIter(1)
    return learner.learnParameters(network.dag())


def run_suite(bench):
    if bench.data_directory is None:
        bench.print_note("Skipped: the networks are absent.")
        return
    record_count, peer_record_count = bench.select_size((100_000, 4_000), (500, 100))
    network = rc.read_bif(bench.data_directory / "networks" / "alarm.bif.gz")
    records = network.sample(record_count, seed=0).to_pandas()
    records = records.mask(np.random.default_rng(0).random(records.shape) < MISSING_SHARE)
    structure = rc.RecursiveModel.from_dag(network.to_dag())

    def fit_with_relcomp(frame):
        return structure.fit(rc.distribution(frame, weight=None), prior=1)

    subset = records[:peer_record_count]
    models = {"relcomp": fit_with_relcomp(subset)}
    seconds = {"relcomp, converged": time_call(fit_with_relcomp, records)[0]}
    if not (bench.skipped_name and bench.skipped_name in "pyAgrum"):
        arguments = subset.astype(object).fillna("?"), network.to_pyagrum()
        peer_seconds, fitted = time_call(fit_with_pyagrum, *arguments)
        scale = record_count / peer_record_count
        seconds["pyAgrum, 1 iteration, scaled"] = peer_seconds * scale
        models["pyAgrum"] = rc.from_pyagrum(fitted)
    bench.report_times(f"EM on {record_count:,} records of alarm", seconds)
    scores = {
        name: model.log_probabilities(subset).to_pandas()["log_p"].mean()
        for name, model in models.items()
    }
    assert scores["relcomp"] >= max(scores.values()) - bench.select_size(0, 0.5), scores
    listed = ", ".join(f"{name} {score:.4f}" for name, score in scores.items())
    bench.print_note(
        f"pyAgrum's time is for its initialisation and one iteration on {peer_record_count:,} "
        f"records, scaled to {record_count:,}. Mean log-likelihood of those records, under each "
        f"library's model of them: {listed}"
    )
