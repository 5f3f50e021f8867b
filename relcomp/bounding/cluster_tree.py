"""A junction tree of a query's sources, with each cluster's rows and the equations on their masses.

Any masses that meet the equations and agree on the separators are the marginals of a distribution
that agrees with the sources. The tree need not cover the query: see `cell_program`.
"""

import math
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from relcomp.arrays import FloatArray, IntArray, Mask, factorize_rows, fetch_factor_arrays, is_dense
from relcomp.arrays.factor_arrays import FactorArrays
from relcomp.arrays.row_matching import rank_shared_cells
from relcomp.bounding.bounds_query import BoundsQuery
from relcomp.bounding.sources import Role, Source, build_join_tree, is_acyclic
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.errors import TooLargeError
from relcomp.fitting.constraints import Constraint
from relcomp.fitting.model_tables import build_support_factors
from relcomp.labels.domain import Domain
from relcomp.labels.subsets import find_selected_codes
from relcomp.lazy_imports import sparse
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights
from relcomp.optimizer.cardinality import TableSize
from relcomp.sequences.covers import find_cover
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors

type CodeColumns = Mapping[Any, IntArray]


class Matching(NamedTuple):
    """The cell of each row of two tables, in a numbering that both share."""

    left: IntArray
    right: IntArray
    cell_count: int


@dataclass(eq=False)
class Cluster:
    """A node of the tree.

    Attributes:
        mass: Each row's probability, if a margin fixes it.
        separator: Matches its rows with those of its parent.
        keys: The query's keys that no cluster above it has.
        matches_evidence: Whether each row matches the evidence on such variables, if there is any.
    """

    codes: CodeColumns
    row_count: int
    mass: FloatArray | None
    separator: Matching | None = None
    children: list[Cluster] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    matches_evidence: Mask | None = None


class Equations(NamedTuple):
    """`matrix` times the masses of `cluster` equals `target`, or `scales` times unknowns.

    Equations with the same `scale_key` share those unknowns, which are non-negative.
    """

    cluster: Cluster
    matrix: Any
    target: FloatArray
    scales: Any = None
    scale_key: object = None


def match_rows(
    engine: Engine,
    left: tuple[CodeColumns, int],
    right: tuple[CodeColumns, int],
    variables: Sequence[str],
) -> Matching:
    """Match two tables, each given by its codes and its row count, on `variables`."""
    columns, row_count = [np.append(left[0][v], right[0][v]) for v in variables], left[1] + right[1]
    sizes = [int(codes.max()) + 1 for codes in columns]
    if variables and not is_dense(sizes, row_count):
        return Matching(*rank_shared_cells(engine, left[0], right[0], variables))
    # In a dense table, a row's codes are its index, so no join is needed.
    cells, cell_count = factorize_rows(columns, row_count, sizes, by_first_row=False)
    return Matching(cells[: left[1]], cells[left[1] :], cell_count)


class ClusterTree:
    """`clusters` are in preorder. The root has the variables of the query's mean and weights.

    `total_probability` is that of the rows, of which evidence may have removed some.

    Raises:
        TooLargeError: The clusters have more than `max_bounds_rows` rows.
    """

    def __init__(self, query: BoundsQuery) -> None:
        self._query, self._engine = query, query.engine
        # Rows that the evidence on a common variable excludes constrain no others.
        self._tables = {
            source: query.apply_evidence(table, query.common_variables)
            for source, table in query.tables.items()
        }
        self.domains: dict[Any, Domain] = {
            v: column.domain for table in self._tables.values() for v, column in table.scope.items()
        }
        scopes, root = self._plan_scopes()
        parents = build_join_tree(scopes, root)
        self._remaining_rows = get_config().max_bounds_rows
        margins = {frozenset(margin.scope): margin for margin in query.margins}
        plans = {i: self._plan_rows(scopes[i], margins.get(frozenset(scopes[i]))) for i in parents}

        clusters: dict[int, Cluster] = {}
        for index, parent in parents.items():
            codes, weights = fetch_factor_arrays(self._engine, plans[index], self.domains)
            cluster = Cluster(codes, len(weights), weights if plans[index].weight else None)
            shared = [] if parent is None else [v for v in scopes[index] if v in scopes[parent]]
            if parent is not None:
                clusters[parent].children.append(cluster)
                other = clusters[parent].codes, clusters[parent].row_count
                cluster.separator = match_rows(self._engine, (codes, len(weights)), other, shared)
            self._assign_query(cluster, [v for v in scopes[index] if v not in shared])
            clusters[index] = cluster
        self.clusters = list(clusters.values())
        self.equations = self._list_equations()
        self.total_probability = 1.0
        if query.margins and query.evidence:
            table = join_factors([self._tables[query.margins[0]]], ())
            self.total_probability = queries.fetch_scalar(self._engine, table)[0]

    @property
    def root(self) -> Cluster:
        return self.clusters[0]

    def look_up_weights(self, codes: CodeColumns, row_count: int, table: Factor) -> FloatArray:
        """Return the weight in `table` of each of the rows `codes`, or 0 where it has none."""
        rows = fetch_factor_arrays(self._engine, table, self.domains)
        other, variables = (rows.codes, len(rows.weights)), list(map(str, table.scope))
        left, right, cell_count = match_rows(self._engine, (codes, row_count), other, variables)
        return np.bincount(right, rows.weights, cell_count)[left]

    def _plan_scopes(self) -> tuple[list[list[str]], int]:
        """Return the variables of each cluster, and the index of the root."""
        query = self._query
        weighted = [str(v) for factor in query.weights for v in factor.scope]
        required = list(dict.fromkeys([*weighted, *([query.mean] if query.mean else [])]))
        scopes = _list_maximal_scopes([*(source.scope for source in query.sources), required])
        if not is_acyclic(scopes):
            label_counts: dict[Hashable, float] = {v: float(self.domains[v].size) for v in required}
            sizes = [table.size for table in self._tables.values()]
            sizes.append(TableSize(math.prod(label_counts.values()), label_counts))
            scopes = _list_maximal_scopes(find_cover(sizes, self._engine.backend.costs))

        # Cells that differ only in the root's labels share a program.
        def count_cells(index: int) -> float:
            return sum(math.log1p(self.domains[v].size) for v in scopes[index] if v in query.keys)

        candidates = (i for i, scope in enumerate(scopes) if set(required) <= set(scope))
        return scopes, max(candidates, key=count_cells)

    def _plan_rows(self, scope: Sequence[str], margin: Source | None) -> Factor:
        """Return the table of `margin`, or else the rows over `scope` that all tables allow."""
        factors = [
            join_factors([drop_weights(table)], shared)
            for table in ([self._tables[margin]] if margin else self._tables.values())
            if (shared := [v for v in scope if v in table.scope])
        ]
        rows = self._tables[margin] if margin else join_factors(factors, scope)
        row_count = rows.step.max_rows
        if row_count > self._remaining_rows / 100:
            row_count = queries.count_rows(self._engine, factors)
        self._remaining_rows -= row_count
        if self._remaining_rows < 0:
            raise TooLargeError("The clusters of the junction tree exceed max_bounds_rows.")
        return rows

    def _assign_query(self, cluster: Cluster, variables: Collection[str]) -> None:
        cluster.keys = [v for v in self._query.keys if v in variables]
        masks = [
            np.isin(cluster.codes[v], list(find_selected_codes(labels, self.domains[v])))
            for v, labels in self._query.evidence.items()
            if v in variables
        ]
        cluster.matches_evidence = np.logical_and.reduce(masks) if masks else None

    def _list_equations(self) -> list[Equations]:
        equations = []
        for source in self._query.sources:
            hosts = [c for c in self.clusters if c.codes.keys() >= set(source.scope)]
            # The model meets every source, so one within a fixed cluster needs no equation.
            if source.role is not Role.SUPPORT and all(host.mass is None for host in hosts):
                equations.append(self._build_equations(source, hosts[0]))
        if not self._query.margins:
            ones = sparse.csr_array(np.ones((1, self.root.row_count)))
            equations.append(Equations(self.root, ones, np.ones(1)))
        return equations

    def _build_equations(self, source: Source, cluster: Cluster) -> Equations:
        table, coefficients = self._tables[source], None
        if source.control:
            (codes, weights), coefficients = self._bind_control(source)
        else:
            codes, weights = fetch_factor_arrays(self._engine, table, self.domains)
        cluster_rows, size = (cluster.codes, cluster.row_count), len(weights)
        left, right, count = match_rows(self._engine, cluster_rows, (codes, size), source.scope)
        matrix = _build_indicator_matrix(left, count)[right]
        if source.role is Role.CONDITIONAL:
            groups = factorize_rows([codes[v] for v in sorted(source.parents)], size)
            scales = sparse.csr_array((weights, (np.arange(size), groups.group_ids)))
            return Equations(cluster, matrix, np.zeros(size), scales, source)
        if coefficients is None:
            return Equations(cluster, matrix, weights)
        matrix, target = coefficients @ matrix, coefficients @ weights
        if source.has_total:
            return Equations(cluster, matrix, target)
        # The targets are counts, and the total that they are shares of is unknown.
        scales = sparse.csr_array(target[:, None])
        return Equations(cluster, matrix, np.zeros(len(target)), scales, source.fit)

    def _bind_control(self, source: Source) -> tuple[FactorArrays, Any]:
        """Return the fit's marginal on the control's variables, and each row's coefficients."""
        fit, control = source.fit, source.control
        assert fit
        assert control
        build_support, domains = (
            partial(build_support_factors, fit),
            fit.schema.get_output_domains(),
        )
        constraint = Constraint.from_control(
            self._engine, "a control", control, build_support, domains
        )
        cells = constraint.cells
        table = join_factors([self._tables[source], *constraint.factors], [*source.scope, cells])
        rows = fetch_factor_arrays(
            self._engine, table, self.domains | {cells: table.scope[cells].domain}
        )
        return rows, constraint.matrix[:, rows.codes[cells]] / constraint.unit


def _build_indicator_matrix(cells: IntArray, cell_count: int) -> Any:
    """Return the matrix that sums a vector by `cells`."""
    arrays = np.ones(len(cells)), (cells, np.arange(len(cells)))
    return sparse.csr_array(arrays, (cell_count, len(cells)))


def _list_maximal_scopes(scopes: Sequence[Sequence[str]]) -> list[list[str]]:
    maximal: dict[frozenset[str], list[str]] = {}
    for scope in sorted(scopes, key=len, reverse=True):
        if not any(other.issuperset(scope) for other in maximal):
            maximal[frozenset(scope)] = list(scope)
    return list(maximal.values())
