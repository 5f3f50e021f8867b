"""An expert's NumPy program for the posterior of one target in many cases."""

import math
import random
from itertools import chain
from string import ascii_letters

import networkx as nx
import numpy as np
import opt_einsum
import pandas as pd
from opt_einsum.path_random import thermal_chooser

BLOCK_CASES = 1_024
# A search takes about as long as a third of this many products.
PRODUCTS_PER_SEARCH, MAX_SEARCHES = 3e7, 64
CASE_AXIS = object()


def read_dense_tables(network):
    """Return the labels, and the (variables, array) table, of each node of a pyAgrum network."""
    labels = {name: pd.Index(network.variable(name).labels()) for name in sorted(network.names())}
    return labels, {
        name: (network.cpt(name).names[::-1], network.cpt(name).toarray()) for name in labels
    }


def select_relevant_tables(tables, target, observed, always_observed):
    """Drop barren nodes, and the tables that always-observed variables separate from `target`."""
    dag = nx.DiGraph([(v, name) for name, (family, _) in tables.items() for v in family])
    ancestors = set().union(*(nx.ancestors(dag, v) | {v} for v in (target, *observed)))
    graph = nx.Graph(
        [
            (v, (name,))
            for name in sorted(ancestors)
            for v in tables[name][0]
            if v not in always_observed
        ]
    )
    component = nx.node_connected_component(graph, target)
    return [table for name, table in tables.items() if (name,) in component]


def compute_einsum_posteriors(labels, tables, cases, target):
    """Return an array of cases by labels. It checks for neither underflow nor impossible cases."""
    always_observed = {v for v in cases if not cases[v].hasnans}
    relevant = select_relevant_tables(tables, target, cases.columns, always_observed)
    codes = {}
    for v in dict.fromkeys(v for family, _ in relevant for v in family if v in cases):
        code_map = np.append(labels[v].get_indexer(cases[v].cat.categories), -1)
        codes[v] = code_map.take(cases[v].cat.codes.to_numpy())
    # Each operand has its axes, an array, and the index of each case in its last axis, or None.
    operands = []
    for family, values in relevant:
        free = [v for v in family if v not in always_observed]
        fixed = [v for v in family if v in always_observed]
        values = np.ascontiguousarray(values.transpose([family.index(v) for v in free + fixed]))
        if fixed:
            cells = np.ravel_multi_index([codes[v] for v in fixed], values.shape[len(free) :])
            operands.append(
                ([*free, CASE_AXIS], values.reshape(*values.shape[: len(free)], -1), cells)
            )
        else:
            operands.append((free, values, None))
    for v in [v for v in codes if v not in always_observed]:
        indicators = np.hstack([np.eye(len(labels[v])), np.ones((len(labels[v]), 1))])
        operands.append(([v, CASE_AXIS], indicators, codes[v]))
    operands.append(([CASE_AXIS], np.ones(1), np.zeros(len(cases), np.intp)))
    steps = plan_einsum_steps([axes for axes, _, _ in operands], labels, target, len(cases))
    posteriors = np.empty((len(cases), len(labels[target])))
    for start in range(0, len(cases), BLOCK_CASES):
        block = slice(start, start + BLOCK_CASES)
        stack = [v if cells is None else v.take(cells[block], axis=-1) for _, v, cells in operands]
        for positions, equation in steps:
            stack.append(np.einsum(equation, *[stack.pop(i) for i in positions]))
        posteriors[block] = (stack[0] / stack[0].sum(axis=0)).T
    return posteriors


def plan_einsum_steps(terms, labels, target, case_count):
    """Return the cheapest of several greedy plans. A longer job justifies a longer search."""
    sizes = {v: len(variable_labels) for v, variable_labels in labels.items()} | {
        CASE_AXIS: case_count
    }
    # With the case axis, the greedy search finds paths that need hundreds of gigabytes.
    problem = [frozenset(term) - {CASE_AXIS} for term in terms], frozenset([target]), sizes
    plans = [build_einsum_steps(opt_einsum.paths.greedy(*problem), terms, target, sizes)]
    while min(plans)[0] > PRODUCTS_PER_SEARCH * len(plans) and len(plans) < MAX_SEARCHES:
        random.seed(len(plans))
        path = opt_einsum.paths.greedy(
            *problem, choose_fn=thermal_chooser, cost_fn="memory-removed-jitter"
        )
        plans.append(build_einsum_steps(path, terms, target, sizes))
    return min(plans)[1]


def build_einsum_steps(path, terms, target, sizes):
    """Return the product count and the (operand positions, equation) steps, with the case last."""
    product_count, steps, terms = 0, [], list(terms)
    for positions in (sorted(step, reverse=True) for step in path):
        inputs = [terms.pop(i) for i in positions]
        axes = sorted(dict.fromkeys(chain(*inputs)), key=lambda v: v is CASE_AXIS)
        product_count += math.prod(map(sizes.get, axes))
        required = {target, CASE_AXIS}.union(*terms)
        terms.append([v for v in axes if v in required])
        letters = dict(zip(axes, ascii_letters, strict=False))
        *left, right = ("".join(map(letters.get, term)) for term in (*inputs, terms[-1]))
        steps.append((positions, f"{','.join(left)}->{right}"))
    return product_count, steps
