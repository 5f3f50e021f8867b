"""Load a model, validate it, and ask 20 different questions, some with evidence."""

from functools import partial
from itertools import chain

import pandas as pd

import relcomp as rc
from benchmarks.peers import build_peer_contenders
from benchmarks.scipy_peer import SciPy
from benchmarks.tables import (
    Question,
    Workload,
    count_records,
    format_name,
    generate_chain,
    generate_ring,
    generate_sparse_table,
    generate_star,
)


def run_relcomp(workload):
    with rc.connect() as db:
        f = rc.compose(*map(db.distribution, workload.frames))
        assert f.validate()
        return [f.given(q.evidence).marginal(*q.target).to_pandas() for q in workload.questions]


def run_peer(workload, load_peer):
    peer = load_peer(workload.frames)
    assert peer.is_valid()
    peer.normalize_tables()
    return [peer.run_query(*question) for question in workload.questions]


def build_adult_workload(path):
    """A chain of three-way counts of the Adult census extract."""
    records = (
        pd.read_csv(path).iloc[:, [0, 2, 11, 5, 3, 12, 1, 6]].set_axis(list("abcdefgh"), axis=1)
    )
    names = list(records)
    frames = count_records(records, [names[i : i + 3] for i in range(6)])
    questions = []
    for i in range(20):
        target, observed = i % 8, names[(i * 3 + 1) % 8]
        evidence = {observed: str(records[observed][i])} if i >= 8 else {}
        order = [*names[:target], *reversed(names[target + 1 :])]
        questions.append(Question([names[target]], evidence, order))
    return Workload(frames, questions)


def generate_wide_chain(row_count, length=5, width=6):
    """A chain whose tables each have `width` further variables of 5 to 40 labels."""
    links = [f"x{i}" for i in range(length + 1)]
    attributes = [[f"a{i}_{j}" for j in range(width)] for i in range(length)]
    frames = [
        generate_sparse_table(
            row_count,
            dict.fromkeys(links[i : i + 2], row_count // 20)
            | {variable: 5 + 7 * j for j, variable in enumerate(attributes[i])},
            i,
            [links[i]],
        )
        for i in range(length)
    ]
    questions = []
    for number in range(20):
        table = number % length
        observed = attributes[(table + 1 + number // length) % length][(number + 1) % width]
        order = [*chain(*attributes), *links[: table + 1], *reversed(links[table + 1 :])]
        evidence = {observed: None} if number >= 8 else {}
        questions.append(Question([attributes[table][number % width]], evidence, order))
    return replace_evidence(Workload(frames, questions))


def replace_evidence(workload):
    """Take all evidence from one row of the composition, so that it is possible at any density."""
    labels = {}
    for frame in workload.frames:
        for variable in frame.columns.intersection(list(labels)):
            frame = frame[frame[variable] == labels[variable]]
        labels |= frame.drop(columns="p").iloc[:1].to_dict("records")[0]
    questions = [
        question._replace(evidence={variable: labels[variable] for variable in question.evidence})
        for question in workload.questions
    ]
    return workload._replace(questions=questions)


def iter_workloads(bench):
    """Yield a title, a workload, and whether the SciPy peer can run it."""
    row_count = bench.select_size(1_000_000, 2_000)
    yield "chain", generate_chain(row_count), True
    yield "skewed chain of names", generate_chain(row_count, skew=True, label=format_name), True
    yield "star", generate_star(row_count), True
    yield "ring", generate_ring(row_count), True
    integers = generate_chain(row_count, label=lambda _, number: 7 * number)
    yield "chain of integers", replace_evidence(integers), True
    unique = generate_chain(row_count, labels=row_count * 2 // 3)
    yield "chain of mostly unique labels", replace_evidence(unique), True
    yield "chain of wide tables", generate_wide_chain(row_count // 2), False
    for row_count in bench.select_size([10_000, 100_000, 300_000], []):
        yield "chain", replace_evidence(generate_chain(row_count)), True
        yield "star", replace_evidence(generate_star(row_count)), True
    if bench.data_directory:
        yield "Adult", build_adult_workload(bench.data_directory / "tables/adult/adult.csv"), False
    else:
        print("Skipped Adult: the public data sets are absent.")


def run_suite(bench):
    for title, workload, suits_scipy in iter_workloads(bench):
        contenders = {
            "relcomp": partial(run_relcomp, workload),
            **build_peer_contenders(partial(run_peer, workload)),
        }
        if suits_scipy:
            contenders["expert SciPy"] = partial(run_peer, workload, SciPy)
        bench.compare_contenders(
            f"Load, validate and ask {len(workload.questions)} questions: {title}, "
            f"{len(workload.frames)} tables, {sum(map(len, workload.frames)):,} rows",
            contenders,
        )
