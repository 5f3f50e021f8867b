"""Reads the pedigrees of the UAI 2014 inference competition, for benchmarks and tests."""

import gzip
from typing import NamedTuple

import numpy as np

PEDIGREES = ["Pedigree_11", "Pedigree_12"]


class Pedigree(NamedTuple):
    """A pyAgrum `network`, its `evidence`, and the published answers under that evidence."""

    network: object
    evidence: dict
    marginals: dict
    log10_probability: float


def read_pedigree(data_directory, name):
    """Read a model in UAI format, each of whose tables is conditional on all but its last axis."""
    import pyagrum as gum

    def read_numbers(suffix):
        with gzip.open(data_directory / "uai" / f"{name}.uai{suffix}.gz", "rt") as file:
            return iter([float(word) for word in file.read().split() if not word.isalpha()])

    def read_list(numbers):
        return [next(numbers) for _ in range(int(next(numbers)))]

    numbers, network = read_numbers(""), gum.BayesNet()
    for index, size in enumerate(read_list(numbers)):
        network.add(gum.LabelizedVariable(f"x{index}", "", [f"s{i}" for i in range(int(size))]))
    scopes = [list(map(int, read_list(numbers))) for _ in range(int(next(numbers)))]
    for *parents, child in scopes:
        # In pyAgrum the first parent varies fastest, and in the file the last one.
        for parent in reversed(parents):
            network.addArc(parent, child)
        network.cpt(child).fillWith(read_list(numbers))
    _, *pairs = map(int, read_numbers(".evid"))
    evidence = {f"x{v}": f"s{code}" for v, code in zip(pairs[::2], pairs[1::2], strict=True)}
    numbers = read_numbers(".MAR")
    marginals = {f"x{index}": np.array(read_list(numbers)) for index in range(int(next(numbers)))}
    return Pedigree(network, evidence, marginals, next(read_numbers(".PR")))
