"""The entropies of many small marginals of one distribution, from grouped sums in SQL.

Variables with few labels are partitioned into groups. One scan of the table gives the marginal on a
few groups, and all the marginals within those are computed from that small result. If the joint is
too large to store, each marginal is a query of the model.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from copy import replace
from itertools import count, zip_longest
from typing import NamedTuple

import numpy as np

from relcomp.config import get_config
from relcomp.inference.small_marginals import compute_marginal_rows, is_small_marginal
from relcomp.labels.domain import iter_blocks
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.optimizer.cardinality import TableSize
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import build_query, get_weight_bounds
from relcomp.sql.steps import Query, Step
from relcomp.sql.templates import join_sql

type Scope = frozenset[str]

SCOPES_PER_SELECT = 256
SELECTS_PER_STATEMENT = 32


class MarginalEntropy(NamedTuple):
    """A marginal's entropy in nats, and the size of its support."""

    entropy: float
    cell_count: int


class EntropyCache:
    """Computes marginal entropies in batches. Index it with a scope after `compute_entropies`."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.entries: dict[Scope, MarginalEntropy] = {frozenset(): MarginalEntropy(0.0, 1)}
        factors, _ = queries.factorize_marginal(model, model.variables)
        self.joint = None
        if (
            len(factors) == 1
            or join_factors(factors).step.max_rows <= get_config().max_learning_joint_rows
        ):
            self.joint = queries.build_marginal(model, model.variables)
            model.engine.cache_steps(self.joint.step)
        self.variable_groups = _group_variables(self.joint) if self.joint else {}

    def __getitem__(self, variables: Iterable[str]) -> MarginalEntropy:
        return self.entries[frozenset(variables)]

    def build_marginal(self, variables: Sequence[str]) -> Factor:
        if self.joint is None:
            return queries.build_marginal(self.model, variables)
        return join_factors([self.joint], variables)

    def compute_entropies(self, scopes: Iterable[Collection[str]]) -> None:
        """Add the entries of all `scopes` that are not cached yet."""
        uncached = [
            scope for scope in dict.fromkeys(map(frozenset, scopes)) if scope not in self.entries
        ]
        covers: dict[Scope, list[Scope]] = {}
        for scope in uncached:
            if self.joint is None and is_small_marginal(self.model, scope):
                weights = compute_marginal_rows(self.model, sorted(scope)).weights
                p = weights[weights > 0]
                self.entries[scope] = MarginalEntropy(-float((p * np.log(p)).sum()), len(p))
                continue
            cover = scope.union(*(self.variable_groups.get(variable, ()) for variable in scope))
            covers.setdefault(cover, []).append(scope)
        selects: list[tuple[Factor, list[Scope]]] = []
        for cover, covered_scopes in covers.items():
            batch_size = SCOPES_PER_SELECT if self._is_small(cover) else 1
            for block in iter_blocks(len(covered_scopes), batch_size):
                group = covered_scopes[block]
                variables = frozenset().union(*group)
                selects.append((self.build_marginal(sorted(variables)), group))
        for block in iter_blocks(len(selects), SELECTS_PER_STATEMENT):
            self._fetch_entropies(selects[block])

    def _is_small(self, cover: Scope) -> bool:
        if self.joint is None:
            return False
        size = self.joint.size
        return size.estimate_distinct_rows(cover) <= _compute_max_group_cells(size)

    def _fetch_entropies(self, selects: Sequence[tuple[Factor, list[Scope]]]) -> None:
        """Replicate each table's rows for each of its scopes, and aggregate in one statement."""
        scopes = [scope for _, group in selects for scope in group]
        keys = [f"key{index}" for index in range(max(map(len, scopes)))]
        scope_indices, branches = count(), []
        for table, group in selects:
            columns = table.scope
            rows = [[next(scope_indices), *(columns[v].sql_name for v in sorted(s))] for s in group]
            lists = zip_longest(["scope", *keys], *rows, fillvalue=0)
            unnested = [t"unnest([{values}]) AS {name}" for name, *values in lists]
            p = get_weight_bounds(table).build_linear_sql()
            branches.append(t"SELECT {unnested}, {p} AS p FROM {_mark_single_use(table.step)}")
        select = t"""\
SELECT scope, -sum(p * ln(p)) AS entropy, count(*) AS cell_count FROM (
SELECT scope, sum(p) AS p FROM (
{join_sql(" UNION ALL ", branches)}
) AS replicated
GROUP BY scope, {keys}
) AS marginals WHERE p > 0 GROUP BY scope"""
        for row in self.model.engine.fetch_rows(build_query("entropies", select)).to_pylist():
            self.entries[scopes[row["scope"]]] = MarginalEntropy(row["entropy"], row["cell_count"])


def _mark_single_use(step: Step) -> Step:
    """Return `step`, marked so that the engine does not cache its result."""
    return replace(step, is_transient=True) if isinstance(step, Query) else step


def _compute_max_group_cells(size: TableSize) -> float:
    """Return the largest marginal that is cheaper to regroup repeatedly than the table to scan."""
    return min(max(size.row_count / 16, 2_048), 2**16)


def _group_variables(table: Factor) -> dict[str, list[str]]:
    """Map each variable to its group. One scan gives all pairwise marginals of two groups."""
    size = table.size
    max_cells = _compute_max_group_cells(size)
    limit = math.sqrt(max_cells) if size.row_count > max_cells else max_cells
    groups: dict[str, list[str]] = {}
    group: list[str] = []
    for variable in sorted(map(str, size.cardinalities), key=size.cardinalities.__getitem__):
        if size.estimate_distinct_rows([*group, variable]) > limit:
            group = []
        group.append(variable)
        groups[variable] = group
    return groups
