"""Elimination orders, junction trees and message passing, which need table sizes only."""

import math
import random
import statistics
import weakref
from itertools import pairwise, product

import networkx as nx
import pytest
from hypothesis import given

from relcomp.config.costs import Costs
from relcomp.optimizer.annealing import anneal_tree
from relcomp.optimizer.cardinality import TableSize
from relcomp.optimizer.elimination_order import build_junction_tree, plan_elimination
from relcomp.optimizer.junction_tree import Cluster, JunctionTree
from relcomp.optimizer.message_passing import MessagePassing, collect_to_root
from tests.random_models import random_generators, sample_subset

COSTS = Costs()


def make_dense_size(*variables, cardinality=10):
    return TableSize(
        float(cardinality) ** len(variables), dict.fromkeys(variables, float(cardinality))
    )


def compute_width(tree):
    return max(len(tree.get_variables(node)) for node in tree.clusters)


def shuffle_sizes(sizes):
    return random.Random(0).sample(sizes, len(sizes))


def generate_tree(rng):
    sizes = [
        make_dense_size(*sample_subset(rng, range(9)), cardinality=rng.choice([2, 30]))
        for _ in range(rng.randint(1, 12))
    ]
    return plan_elimination(sizes, (), COSTS)


def test_chain_and_star_have_small_width():
    chain = [make_dense_size(*pair) for pair in pairwise(range(60))]
    star = [make_dense_size("hub", spoke) for spoke in range(60)]
    for sizes in (chain, star):
        assert compute_width(plan_elimination(shuffle_sizes(sizes), {0}, COSTS)) <= 3


def test_grid_width_is_near_side_length():
    edges = nx.grid_2d_graph(7, 7).edges
    sizes = shuffle_sizes([make_dense_size(*edge) for edge in edges])
    assert compute_width(plan_elimination(sizes, (), COSTS)) <= 10


def test_elimination_order_uses_cardinalities():
    """Every order on a cycle joins three variables, but only one avoids joining "a" with "c"."""
    cardinalities = {"a": 1e4, "b": 2.0, "c": 1e4, "d": 2.0}
    cycle = [
        TableSize(2e4, {v: cardinalities[v] for v in pair}) for pair in ("ba", "bc", "dc", "da")
    ]
    assert plan_elimination(cycle, (), COSTS).cost < 1e6


def test_annealing_reduces_message_rows():
    def count_message_rows(tree):
        return sum(cluster.size.row_count for cluster in tree.clusters.values())

    def compute_gain(seed):
        rng = random.Random(seed)
        sizes = [make_dense_size(*rng.sample(range(40), 3), cardinality=4) for _ in range(45)]
        tree = plan_elimination(sizes, (), COSTS)
        return count_message_rows(tree) / count_message_rows(anneal_tree(tree, COSTS))

    assert statistics.geometric_mean(map(compute_gain, range(3))) > 1.2


def test_only_small_clusters_are_merged():
    def count_clusters(cardinality, costs=COSTS):
        chain = [make_dense_size(*pair, cardinality=cardinality) for pair in pairwise(range(7))]
        return len(build_junction_tree(chain, {6}, costs).clusters)

    assert (count_clusters(2), count_clusters(1_000)) == (1, 6)
    assert count_clusters(30) > count_clusters(30, Costs(step=1e15))


@pytest.mark.parametrize(
    "transform",
    [
        lambda tree: tree,
        lambda tree: tree.merge_small_clusters(COSTS),
        lambda tree: tree.merge_subsumed_clusters(),
        lambda tree: tree.limit_fan_in(2),
        lambda tree: anneal_tree(tree, COSTS),
    ],
)
@given(random_generators)
def test_tree_has_running_intersection_property(transform, rng):
    tree = transform(generate_tree(rng))
    graph = nx.Graph(tree.build_adjacency())
    assert nx.is_tree(graph)
    for variable in {v for size in tree.tables for v in size.cardinalities}:
        assert nx.is_connected(
            graph.subgraph(n for n in graph if variable in tree.get_variables(n))
        )


@given(random_generators)
def test_no_cluster_is_subsumed_after_merging(rng):
    tree = generate_tree(rng).merge_subsumed_clusters()
    for a, b in product(tree.clusters, repeat=2):
        assert a == b or not set(tree.get_variables(a)) <= set(tree.get_variables(b))


@given(random_generators)
def test_subtree_is_union_of_paths(rng):
    tree = generate_tree(rng)
    graph = nx.Graph(tree.build_adjacency())
    nodes = sample_subset(rng, range(tree.root + 1), most=4)
    expected = {node for end in nodes for node in nx.shortest_path(graph, nodes[0], end)}
    assert nx.utils.graphs_equal(nx.Graph(tree.find_subtree(nodes)), graph.subgraph(expected))


@given(random_generators)
def test_messages_are_cached_until_invalidated(rng):
    tree = generate_tree(rng)
    neighbours, sent = tree.build_adjacency(), []
    values = {node: rng.randint(2, 9) for node in neighbours}

    def send_message(source, target, inbox):
        sent.append((source, target))
        return values[source] * math.prod(m for sender, m in inbox.items() if sender != target)

    def is_calibrated():
        totals = {
            values[node] * math.prod(messages.collect_inbox(node).values()) for node in neighbours
        }
        return totals == {math.prod(values.values())}

    messages = MessagePassing(neighbours, send_message)
    assert is_calibrated()
    assert len(sent) == len(set(sent)) == 2 * tree.root
    node = rng.choice(list(neighbours))
    values[node] += 1
    messages.invalidate_node(node)
    assert is_calibrated()
    assert len(sent) == 3 * tree.root


@given(random_generators)
def test_collect_reads_each_table_once(rng):
    tree = generate_tree(rng)
    tables = [[index] for index in range(len(tree.tables))]
    messages = collect_to_root(tree, tables, lambda inputs, _: [i for part in inputs for i in part])
    assert sorted([i] for message in messages for i in message) == tables


@given(random_generators)
def test_collect_releases_consumed_messages(rng):
    tree, live_messages, live_counts = generate_tree(rng), weakref.WeakSet(), []

    def combine_messages(inputs, _):
        live_counts.append(len(live_messages))
        live_messages.add(message := lambda: None)
        return message

    collect_to_root(tree, [None] * len(tree.tables), combine_messages)
    unread = [sum(i < node <= tree.parents[i] for i in tree.clusters) for node in tree.clusters]
    assert live_counts == unread


def test_cluster_with_many_groups_is_merged_into_a_lookup():
    def count_clusters(product_count):
        sizes = [
            TableSize(1e9, {"customer": 1e6, "product": product_count}),
            TableSize(1e6, {"customer": 1e6, "segment": 10}),
            TableSize(product_count, {"product": product_count, "category": 30}),
        ]
        by_customer = TableSize(10 * product_count, {"product": product_count, "segment": 10})
        by_product = TableSize(300, {"segment": 10, "category": 30})
        clusters = [
            Cluster((0, 1), by_customer, 1e9),
            Cluster((3, 2), by_product, 10 * product_count),
        ]
        return len(JunctionTree(sizes, clusters, [4]).merge_small_clusters(COSTS).clusters)

    assert count_clusters(1e5) == 1
    assert count_clusters(1e3) == 2
