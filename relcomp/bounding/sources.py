"""A model's source tables as linear constraints on an unknown distribution P.

A *margin* fixes the marginal of P on its scope. A later table of a sequence fixes only the
conditional given its `parents`, but that makes it a margin too if one margin has all the parents.
A fit adds its controls, and the factors of its support.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from relcomp.engine.engine import Engine
from relcomp.errors import InputError
from relcomp.fitting.control_targets import Control
from relcomp.fusion.backoff import build_disjoint_union
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.factor_product import drop_weights, marginalize_factors
from relcomp.model.model import Model
from relcomp.model.term_metadata import Origin
from relcomp.sql.factors import Factor
from relcomp.sql.joins import join_factors
from relcomp.sql.operators import (
    anti_join,
    build_conditional,
    build_point_mass,
    mark_reusable,
    recode_factor,
    set_unit_weights,
)


class Role(Enum):
    MARGIN = auto()
    CONDITIONAL = auto()
    CONTROL = auto()
    SUPPORT = auto()


@dataclass(eq=False)
class Source:
    """One constraint. Tracing creates sources for each query, and pruning mutates them.

    Attributes:
        build_table: Returns the table's marginal on some of its variables.
        host: The margin that has all `parents`, if that makes this table a margin.
        may_lack_rows: Set if the table was validated only against rows that match some evidence.
        estimates: The origin and the scope of each estimated table that it depends on.
        refusal: The error to raise if a query depends on it.
        fit: The fit that `control` belongs to.
        has_total: Whether the total of `fit` is determined.
    """

    role: Role
    scope: list[str]
    build_table: Callable[[Sequence[str]], Factor]
    parents: frozenset[str] = frozenset()
    host: Source | None = None
    may_lack_rows: bool = False
    estimates: frozenset[tuple[Origin, tuple[str, ...]]] = frozenset()
    refusal: InputError | None = None
    control: Control | None = None
    fit: Model | None = None
    has_total: bool = True


class SourceIndex:
    """The sources that have each variable."""

    def __init__(self, sources: Iterable[Source] = ()) -> None:
        self.sources_by_variable: dict[str, dict[Source, None]] = {}
        for source in sources:
            self.add_source(source)

    def add_source(self, source: Source) -> None:
        for variable in source.scope:
            self.sources_by_variable.setdefault(variable, {})[source] = None

    def find_margin(
        self, variables: Collection[str], exclude: Source | None = None
    ) -> Source | None:
        """Return the first margin that has all of `variables`, which must not be empty."""
        candidates = [self.sources_by_variable.get(variable, {}) for variable in variables]
        for source in min(candidates, key=len):
            is_margin = source.role is Role.MARGIN and source is not exclude
            if is_margin and all(source in others for others in candidates):
                return source
        return None


def promote_conditionals(sources: Sequence[Source]) -> SourceIndex:
    """Make a margin of each conditional whose parents lie in an earlier margin."""
    index = SourceIndex()
    for source in sources:
        if source.role is Role.CONDITIONAL and (host := index.find_margin(source.parents)):
            source.role, source.host = Role.MARGIN, host
            source.estimates |= host.estimates
            source.refusal = source.refusal or host.refusal
        index.add_source(source)
    return index


def prune_sources(sources: Sequence[Source], variables: Collection[str]) -> list[Source]:
    """Return fewer and smaller sources that allow the same marginals on `variables`.

    This is selective reduction. It sums out a variable that only one source has, and drops a source
    that the others imply. A distribution that meets the rest can be composed with what was removed.
    """
    index, retained = promote_conditionals(sources), set(variables)
    live, pending = dict.fromkeys(sources), list(sources)
    while pending:
        if (source := pending.pop()) not in live or source.role is Role.CONTROL:
            continue
        parents = source.parents if source.role is Role.CONDITIONAL else frozenset()
        for variable in list(source.scope):
            is_private = len(index.sources_by_variable[variable]) == 1
            if is_private and variable not in retained and variable not in parents:
                source.scope.remove(variable)
                del index.sources_by_variable[variable]
        if parents.issuperset(source.scope) or index.find_margin(source.scope, exclude=source):
            del live[source]
            for variable in source.scope:
                del (others := index.sources_by_variable[variable])[source]
                pending += others if len(others) == 1 else ()
    return list(live)


def build_join_tree(scopes: Sequence[Collection[str]], root: int = 0) -> dict[int, int | None]:
    """Return each scope's parent in a spanning tree with the largest separators, in preorder."""
    sets = list(map(frozenset, scopes))
    tree: dict[int, int | None] = {root: None}
    links = {i: (len(scope & sets[root]), root) for i, scope in enumerate(sets) if i != root}
    while links:
        node = max(links, key=lambda i: links[i][0])
        tree[node] = links.pop(node)[1]
        for i, (size, _) in links.items():
            if (shared_count := len(sets[i] & sets[node])) > size:
                links[i] = shared_count, node
    return tree


def is_acyclic(scopes: Sequence[Collection[str]]) -> bool:
    """Return whether `scopes` have an order with the running intersection property."""
    seen: set[str] = set()
    for node, parent in build_join_tree(scopes).items():
        if parent is not None and not seen.intersection(scopes[node]) <= set(scopes[parent]):
            return False
        seen.update(scopes[node])
    return True


def build_source_tables(
    engine: Engine, sources: Sequence[Source], domains: Mapping[str, Domain]
) -> dict[Source, Factor]:
    """Return the table of each of `sources`, with one domain per variable, preferably `domains`.

    The table of a conditional is divided by its marginal on the parents.
    """
    required: dict[Source, dict[str, None]] = {}
    for source in sources:
        ancestors: list[Source] = []
        ancestor: Source | None = source
        while ancestor and ancestor not in required:
            ancestors.append(ancestor)
            ancestor = ancestor.host
        required |= {s: dict.fromkeys([*s.scope, *sorted(s.parents)]) for s in reversed(ancestors)}
    for source in required:
        if source.host:
            required[source.host] |= dict.fromkeys(sorted(source.parents))

    domains, tables = dict(domains), dict[Source, Factor]()
    # A conditional's parents may be left only in a later margin.
    for source in sorted(required, key=lambda s: s.role is Role.CONDITIONAL):
        table = source.build_table(list(required[source]))
        for variable, column in table.scope.items():
            domains.setdefault(str(variable), column.domain)
        table, parents = recode_factor(table, domains), sorted(source.parents)
        if parents:
            table = build_conditional(table, parents)
        if parents and source.may_lack_rows:
            earlier = [tables[source.host]] if source.host else list(tables.values())
            table = _add_missing_rows(engine, table, parents, earlier)
        if source.host:
            parent_table = join_factors([tables[source.host]], parents)
            table = mark_reusable(join_factors([parent_table, table], table.scope))
        tables[source] = table
    return {source: join_factors([tables[source]], source.scope) for source in sources}


def _add_missing_rows(
    engine: Engine, table: Factor, parents: Sequence[str], earlier: Sequence[Factor]
) -> Factor:
    """Extend the conditional `table` to each configuration of `parents` that `earlier` reach.

    The evidence excludes the added rows. Their other variables get a code past the last label.
    """
    reached = marginalize_factors(list(map(drop_weights, earlier)), parents, engine.backend.costs)
    missing = anti_join(reached, drop_weights(table))
    if not queries.has_rows(engine, missing):
        return table
    placeholders = [
        build_point_mass(str(variable), column.domain, column.domain.size)
        for variable, column in table.scope.items()
        if variable not in parents
    ]
    added = join_factors([set_unit_weights(missing), *placeholders], table.scope)
    return build_disjoint_union(engine, [table, added])
