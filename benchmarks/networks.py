"""Bayesian networks beside pgmpy and pyAgrum: reading, one query, all marginals, sparse tables."""

import gzip
import random
import statistics
import tempfile
from functools import partial, reduce
from operator import rshift
from pathlib import Path

import numpy as np
import pandas as pd
import pyagrum as gum
from pgmpy.factors.discrete import TabularCPD
from pgmpy.inference import VariableElimination
from pgmpy.models import DiscreteBayesianNetwork
from pgmpy.readwrite import BIFReader

import relcomp as rc
from benchmarks.uai_files import PEDIGREES, read_pedigree

# The dense libraries run only while their tables take less than this.
MAX_DENSE_BYTES = 600e6


def decompress_network(bench, name, directory):
    path = Path(directory, f"{name}.bif")
    path.write_bytes(
        gzip.decompress((bench.data_directory / "networks" / f"{name}.bif.gz").read_bytes())
    )
    return path


def report_ratios(bench, timings, peer):
    ratios = [seconds[peer] / next(iter(seconds.values())) for seconds in timings]
    bench.print_note(
        f"{peer} over relcomp: geometric mean {statistics.geometric_mean(ratios):.2f}×, "
        f"from {min(ratios):.2f}× to {max(ratios):.2f}×"
    )


def assert_same_last_table(relcomp_result, peer_result):
    child = relcomp_result.variables[-1]
    cpd = peer_result.get_cpds(child)
    parents = cpd.variables[1:]
    table = relcomp_result.tables[-1].given(
        {parent: cpd.state_names[parent][0] for parent in parents}
    )
    probabilities = [table.probability({child: state}) for state in cpd.state_names[child]]
    assert set(relcomp_result.variables) == set(peer_result)
    np.testing.assert_allclose(probabilities, cpd.get_values()[:, 0], rtol=1e-5)


def benchmark_reading(bench, get_path):
    for name in bench.select_size(["munin", "pathfinder"], ["asia"]):
        path = get_path(name)
        contenders = {
            "relcomp": partial(rc.read_bif, path),
            "pgmpy": lambda path=path: BIFReader(path).get_model(),
        }
        bench.compare_contenders(f"Read {name}", contenders, assert_same_last_table)


def query_relcomp(f, target, evidence):
    return f.given(evidence).marginal(target).to_pandas()


def query_pgmpy(engine, target, evidence, order="greedy"):
    posterior = engine.query([target], evidence, elimination_order=order, show_progress=False)
    return posterior.state_names[target], posterior.values


def create_pyagrum_engine(network, engine_class=gum.VariableElimination):
    """Return an engine on one thread, which is pyAgrum's fastest setting on these networks."""
    engine = engine_class(network)
    engine.setNumberOfThreads(1)
    return network, engine


def query_pyagrum(model, target, evidence):
    network, engine = model
    engine.setEvidence(evidence)
    engine.setTargets({target})
    return network.variable(target).labels(), engine.posterior(target).toarray()


def assert_same_posteriors(relcomp_result, peer_result):
    for frame, (labels, values) in zip(relcomp_result, peer_result, strict=True):
        probabilities = dict(zip(map(str, frame.iloc[:, 0]), frame["p"], strict=True))
        np.testing.assert_allclose(
            [probabilities.get(str(x), 0) for x in labels], values, atol=1e-6
        )


def generate_queries(f, count):
    """A target and three observed variables each, with labels that occur together."""
    rng = random.Random(0)
    for record in f.sample(count, seed=0).to_arrow().to_pylist():
        target, *observed = rng.sample(f.variables, 4)
        yield target, {variable: record[variable] for variable in observed}


def benchmark_single_queries(bench, get_path):
    """Each turn draws its own questions; on the smallest networks, some come up again.

    The first turn is timed apart, on fresh models. Further turns follow `warmup_count` other
    questions, during which relcomp calibrates a junction tree if that pays.
    """
    count, warmup_count, repetitions = *bench.select_size((100, 500), (3, 3)), 7
    small = ["cancer", "earthquake", "survey", "asia", "sachs"]
    large = ["insurance", "alarm", "hailfinder", "hepar2", "pathfinder", "andes", "pigs"]
    for names in bench.select_size([small, large], [["asia"]]):
        cold_timings, warm_timings = [], []
        for name in names:
            source = rc.read_bif(get_path(name))
            queries = list(generate_queries(source, warmup_count + count * repetitions))
            models = {}

            def load_models(name=name, source=source, models=models):
                models[query_relcomp] = rc.read_bif(get_path(name), database=rc.connect())
                models[query_pgmpy] = VariableElimination(source.to_pgmpy())
                models[query_pyagrum] = create_pyagrum_engine(source.to_pyagrum())

            def build_contenders(starts, queries=queries, models=models):
                def run_batch(run_query, starts):
                    return [
                        run_query(models[run_query], *query)
                        for query in queries[next(starts) :][:count]
                    ]

                query_functions = {
                    "relcomp": query_relcomp,
                    "pgmpy": query_pgmpy,
                    "pyAgrum": query_pyagrum,
                }
                return {
                    library: partial(run_batch, run_query, iter(starts))
                    for library, run_query in query_functions.items()
                }

            title, starts = (
                f"{count} single queries on {name}",
                range(warmup_count, len(queries), count),
            )
            cold_contenders = build_contenders([0] * 3)
            cold_timings.append(
                bench.compare_contenders(
                    f"The first {title}", cold_contenders, assert_same_posteriors, setup=load_models
                )
            )
            warm_contenders = build_contenders(starts)
            for run_query, model in models.items():
                for query in queries[: count if run_query is query_pgmpy else warmup_count]:
                    run_query(model, *query)
            warm_timings.append(
                bench.compare_contenders(
                    f"Further {title}", warm_contenders, assert_same_posteriors, repetitions
                )
            )
        for timings in (cold_timings, warm_timings):
            report_ratios(bench, timings, "pgmpy")
            report_ratios(bench, timings, "pyAgrum")


def compute_marginals_in_relcomp(f, evidence):
    return [marginal.to_pandas() for marginal in f.given(evidence).marginals().values()]


def compute_marginals_in_pyagrum(network, engine_class, variables, evidence):
    _, engine = create_pyagrum_engine(network, engine_class)
    engine.setEvidence(evidence)
    engine.makeInference()
    return [(network.variable(v).labels(), engine.posterior(v).toarray()) for v in variables]


def benchmark_pedigrees(bench):
    """Each turn starts from a freshly loaded network, so it includes planning."""
    for name in bench.select_size(PEDIGREES, PEDIGREES[:1]):
        network, evidence, *_ = read_pedigree(bench.data_directory, name)
        repetitions = bench.select_size(5, 1)
        models = [rc.from_pyagrum(network, database=rc.connect()) for _ in range(repetitions)]
        contenders = {
            "relcomp, to DataFrames": lambda models=models, evidence=evidence: (
                compute_marginals_in_relcomp(models.pop(), evidence)
            )
        }
        for engine_class in (gum.LazyPropagation, gum.ShaferShenoyInference):
            contenders[f"pyAgrum, {engine_class.__name__}"] = partial(
                compute_marginals_in_pyagrum, network, engine_class, models[0].variables, evidence
            )
        title = f"All {network.size()} marginals of {name}, given {len(evidence)} variables"
        bench.compare_contenders(title, contenders, assert_same_posteriors, repetitions)


def generate_sparse_chain(labels, successors, links=6):
    """Tables of x0 → x1 → ..., in which each label leads to a few others."""
    rng = np.random.default_rng(labels)
    frames = [pd.DataFrame({"x0": np.arange(labels), "p": 1 / labels})]
    for i in range(links):
        before = np.repeat(np.arange(labels), successors)
        steps = np.tile(rng.choice(labels, successors, replace=False), labels)
        after = (rng.permutation(labels)[before] + steps) % labels
        p = rng.dirichlet(np.ones(successors), labels).ravel()
        frames.append(pd.DataFrame({f"x{i}": before, f"x{i + 1}": after, "p": p}))
    return frames


def to_dense(frame, labels):
    table = np.zeros((labels,) * (frame.shape[1] - 1))
    table[tuple(frame[column] for column in frame.columns[:-1])] = frame["p"]
    return table


def build_pgmpy_chain(frames, labels):
    model = DiscreteBayesianNetwork([tuple(frame.columns[:2]) for frame in frames[1:]])
    for frame in frames:
        *parents, child, _ = frame.columns
        values = to_dense(frame, labels).reshape(-1, labels).T
        model.add_cpds(TabularCPD(child, labels, values, parents, [labels] * len(parents)))
    return VariableElimination(model)


def build_pyagrum_chain(frames, labels):
    network = gum.BayesNet()
    for frame in frames:
        *parents, child, _ = frame.columns
        network.add(gum.RangeVariable(child, "", 0, labels - 1))
        for parent in parents:
            network.addArc(parent, child)
        network.cpt(child)[:] = to_dense(frame, labels)
    return network


def benchmark_sparsity(bench):
    """The first variable given the last. The tables are loaded, and each turn has new evidence."""
    shapes = [(n, round(n * share)) for n in (300, 1000, 3000) for share in (0.3, 0.03, 0.003)]
    for labels, successors in bench.select_size([*shapes, (200_000, 5)], [(30, 3)]):
        frames = generate_sparse_chain(labels, successors)
        size = 8.0 * labels**2 * (len(frames) - 1)

        def build_contender(run_query, model, last=frames[-1].columns[1]):
            observed = iter(range(10))
            return lambda: [run_query(model, "x0", {last: next(observed)})]

        with rc.connect(memory_limit="2GB") as db:
            f = reduce(rshift, map(db.distribution, frames))
            contenders = {"relcomp": build_contender(query_relcomp, f)}
            if size < MAX_DENSE_BYTES:
                # pgmpy's default order multiplies whole matrices here, so it gets the best one.
                run_query = partial(
                    query_pgmpy, order=[f"x{i}" for i in range(len(frames) - 2, 0, -1)]
                )
                contenders["pgmpy"] = build_contender(run_query, build_pgmpy_chain(frames, labels))
                contenders["pyAgrum"] = build_contender(
                    query_pyagrum, create_pyagrum_engine(build_pyagrum_chain(frames, labels))
                )
            title = f"A query on a chain of {labels:,} labels, {successors / labels:.2g} dense"
            bench.compare_contenders(title, contenders, assert_same_posteriors, repeats=5)
        if size >= MAX_DENSE_BYTES:
            rows = sum(map(len, frames))
            bench.print_note(f"Its {rows:,} rows would take {size / 1e9:,.0f} GB as dense tables.")


def run_suite(bench):
    benchmark_sparsity(bench)
    if bench.data_directory is None:
        bench.print_note(
            "The other network benchmarks need the public data sets; set RELCOMP_DATA."
        )
        return
    with tempfile.TemporaryDirectory() as directory:
        for benchmark in (benchmark_reading, benchmark_single_queries):
            benchmark(bench, partial(decompress_network, bench, directory=directory))
    benchmark_pedigrees(bench)
