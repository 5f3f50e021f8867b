"""One marginal, and the validity test, of a chain that is already loaded."""

from functools import partial

import numpy as np
import pandas as pd

import relcomp as rc
from benchmarks.peers import Pandas, Polars
from benchmarks.scipy_peer import build_csr_matrix, multiply_rows
from benchmarks.tables import generate_chain, generate_sparse_table


def load_tables(db, frames):
    tables = [db.distribution(frame) for frame in frames]
    db._engine.cache_steps(*(table._model.terms[0].table.step for table in tables))
    return tables


def benchmark_marginal(bench, frames):
    peer = Pandas(frames, expert=True)
    peer.normalize_tables()
    arrays = [
        [*(table[v].to_numpy(np.intp) for v in scope), table["p"].to_numpy()]
        for table, scope in zip(peer.tables, peer.scopes, strict=True)
    ]
    first, end = peer.scopes[0][0], peer.scopes[-1][-1]
    size = max(map(len, peer.labels.values()))
    middle = sorted(peer.labels[first])[len(peer.labels[first]) // 2]

    # A question reads each matrix by source while its message is sparse, and then by target.
    by_source = [build_csr_matrix(p, source, target, (size, size)) for source, target, p in arrays]
    by_target = [matrix.T.tocsr() for matrix in by_source]

    def build_frame(message):
        positive_codes = np.flatnonzero(message > 0)
        return peer.decode_frame(
            pd.DataFrame({end: positive_codes, "p": message[positive_codes] / message.sum()})
        )

    def run_bincount(allowed=None):
        source, target, p = arrays[0]
        message = np.bincount(target, p if allowed is None else p * allowed[source], size)
        for source, target, p in arrays[1:]:
            message = np.bincount(target, p * message[source], size)
        return build_frame(message)

    def run_csr(message):
        for matrix in by_target:
            message = matrix @ message
        return build_frame(message)

    def run_csr_with_row_selection(message):
        for source_matrix, target_matrix in zip(by_source, by_target, strict=True):
            is_sparse = np.count_nonzero(message > 0) < size / 5
            message = (
                multiply_rows(message, source_matrix) if is_sparse else target_matrix @ message
            )
        return build_frame(message)

    with rc.connect() as db:
        tables = load_tables(db, frames)
        shape = f"chain of {len(frames)} tables of {len(frames[0]):,} rows and {size:,} labels"
        bench.compare_contenders(
            f"The last marginal of a {shape}, as a first question",
            {
                "relcomp": lambda: rc.compose(*tables).marginal(end).to_pandas(),
                "numpy.bincount": run_bincount,
            },
            repeats=5,
            setup=db._engine.cache.clear,
        )
        f = rc.compose(*tables).prepare()
        bench.compare_contenders(
            f"The last marginal of a prepared {shape}",
            {"relcomp": lambda: f.marginal(end).to_pandas(), "numpy.bincount": run_bincount},
            repeats=7,
        )
        for description, condition, allowed in (
            ("one label", middle, np.asarray(peer.labels[first] == middle)),
            # This evidence leaves no message sparse.
            ("half the labels", rc.between(None, middle), np.asarray(peer.labels[first] <= middle)),
        ):
            indicator = np.pad(allowed, (0, size - len(allowed))).astype(float)
            contenders = {
                "relcomp": lambda c=condition: f.given({first: c}).marginal(end).to_pandas(),
                "numpy.bincount": partial(run_bincount, indicator),
                "SciPy CSR": partial(run_csr, indicator),
                "SciPy CSR, selecting rows": partial(run_csr_with_row_selection, indicator),
            }
            bench.compare_contenders(
                f"The same, given {description} of its first variable", contenders, repeats=7
            )


def benchmark_validity(bench, title, frames, expected):
    peer = Polars(frames, expert=True)
    state = {}

    def reload_model():
        state.clear()
        state["f"] = rc.compose(*load_tables(rc.connect(), frames))

    def check_verdicts(relcomp_verdict, peer_verdict):
        assert relcomp_verdict == peer_verdict == expected

    bench.compare_contenders(
        f"Validity of {title}",
        {"relcomp": lambda: bool(state["f"].validate()), "Polars anti-joins": peer.is_valid},
        check_verdicts,
        setup=reload_model,
    )
    if expected:
        end = frames[-1].columns[-2]

        def reload_and_validate():
            reload_model()
            state["f"].validate()
            state["f"].database._engine.cache.clear()

        marginal = {"its last marginal": lambda: state["f"].marginal(end).to_pandas()}
        bench.compare_contenders("For comparison", marginal, setup=reload_and_validate)


def run_suite(bench):
    row_count = bench.select_size(1_000_000, 2_000)
    frames = generate_chain(row_count).frames
    benchmark_marginal(bench, frames)
    benchmark_marginal(bench, generate_chain(2 * row_count, labels=row_count // 2).frames)
    benchmark_validity(bench, "the chain", frames, True)
    last, variable = frames[-1], frames[-1].columns[0]
    incomplete_table = last[last[variable] != frames[-2][variable].iloc[0]]
    benchmark_validity(
        bench,
        "the chain, less one label in its last table",
        [*frames[:-1], incomplete_table],
        False,
    )
    side = round((row_count / 10) ** 0.5)
    wide = [
        generate_sparse_table(
            row_count, {f"{v}{j}": side for j in (i, i + 1) for v in "ab"}, i, [f"a{i}", f"b{i}"]
        )
        for i in range(6)
    ]
    benchmark_validity(bench, "a chain with two-variable links", wide, True)
