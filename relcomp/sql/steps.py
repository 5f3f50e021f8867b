"""The steps of a logical query plan: stored tables, and typed operations on other steps.

A step's rows are distinct on its coded columns. Most steps also have a weight. The support is the
set of rows that exist, whether or not a weight has underflowed to 0.

Long products exceed the range of a double. Each step therefore carries bounds on its weights, and
stores their logarithms if the bounds exceed that range.

Steps are declarative. `printer` translates them to SQL.
"""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass, field
from itertools import count
from typing import Literal, NamedTuple

import pyarrow as pa

from relcomp.labels.domain import Domain
from relcomp.labels.subsets import LabelSubset


class LogBounds(NamedTuple):
    """Bounds on the natural logarithms of a step's weights, and whether it stores logarithms."""

    low: float
    high: float
    logarithmic: bool = False

    @property
    def column(self) -> str:
        return "log_p" if self.logarithmic else "p"

    def build_linear_sql(self, alias: str = "") -> str:
        """Return SQL for the weight of a row of the table `alias`."""
        value = f"{alias}.{self.column}" if alias else self.column
        return f"exp({value})" if self.logarithmic else value

    def build_log_sql(self, alias: str = "") -> str:
        """Return SQL for the logarithm of the weight of a row of the table `alias`."""
        value = f"{alias}.{self.column}" if alias else self.column
        return value if self.logarithmic else f"ln({value})"


# Sentinel, compared by identity, for exact integer weights. They are never stored as logarithms.
INTEGER_WEIGHTS = LogBounds(0.0, 0.0)


class Column(NamedTuple):
    """A column of codes.

    Attributes:
        variable: Its display name. Steps are joined by column index, through factors.
        sql_name: Its name in the database.
        domain: The labels of its codes.
        cardinality: The estimated number of distinct codes.
        fanout: An upper bound on the rows that have any one code.
        origin: The variable's name before any renaming. Later steps name their columns after it,
            so that renamed models have the same SQL and share cached results.
    """

    variable: str
    sql_name: str
    domain: Domain
    cardinality: float
    fanout: float
    origin: str = ""


_lease_counter = count()


class Lease:
    """A token that retains a table in the database until it is garbage collected."""

    def __init__(self) -> None:
        self.creation_index = next(_lease_counter)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Step:
    """A relation in a plan.

    Attributes:
        name: Its display name, which for a stored table is also the table's name.
        columns: Its columns of codes.
        weight: Bounds on its weights, or None if it is unweighted.
        row_count: The estimated number of rows.
        max_rows: An upper bound on the number of rows.
        is_full: Whether it has every combination of its domains' labels.
        inputs: The steps that it reads.
        key: The cache key. Structurally equal steps have the same key.
        lease: A cached result is dropped when this is garbage collected.
    """

    name: str
    columns: tuple[Column, ...]
    weight: LogBounds | None
    row_count: float
    max_rows: float
    is_full: bool = False
    inputs: tuple[Step, ...] = ()
    key: str = field(init=False)
    lease: Lease | None = field(init=False)

    def _set_identity(self, key: str, lease: Lease | None) -> None:
        object.__setattr__(self, "key", key)
        object.__setattr__(self, "lease", lease)

    @property
    def column_names(self) -> list[str]:
        return [column.sql_name for column in self.columns]

    @property
    def cell_count(self) -> float:
        return self.row_count * (len(self.columns) + 2)

    @property
    def support_step(self) -> Step:
        """The cheapest step with the same columns and rows, ignoring the weights."""
        return self

    @property
    def summand_step(self) -> Step:
        """The cheapest step with the same sums. It may split a row's weight over several rows."""
        return self


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class StoredTable(Step):
    """A table in the database, which is dropped when any of its `owners` is garbage collected.

    It is uploaded when a query first reads it. `load_rows` returns its rows while they are in
    Python's memory, and `on_upload` is called after the upload. `has_exact_cardinalities` says that
    the columns' cardinalities are counts and not estimates. `clustered_columns` has the indices of
    the large keys whose codes are close together in neighbouring rows.

    If `merge_rows` is set, the table may still have repeated rows, which `row_count` includes. The
    engine calls it to sum them in place, before a query reads the table other than as a summand.
    """

    owners: tuple[Lease | Domain, ...]
    load_rows: Callable[[], pa.Table | None] = lambda: None
    on_upload: Callable[[], None] = lambda: None
    has_exact_cardinalities: bool = False
    merge_rows: Callable[[], None] | None = None
    clustered_columns: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        self._set_identity(self.name, self.owners[0] if isinstance(self.owners[0], Lease) else None)

    @property
    def summand_step(self) -> Step:
        if not self.merge_rows:
            return self
        unmerged = replace(self, merge_rows=None)
        unmerged._set_identity(f"{self.key} unmerged", self.lease)
        return unmerged


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Query(Step, ABC):
    """A step that is computed from its inputs.

    `processed_rows` estimates the rows that it reads or joins. `is_reusable` marks a query that is
    likely to recur, and is worth caching even if it is small. `is_transient` marks one that is
    never cached.
    """

    processed_rows: float
    is_reusable: bool = False
    is_transient: bool = False

    def __post_init__(self) -> None:
        layout = (
            self.column_names,
            self.weight and self.weight.logarithmic,
            self.weight is INTEGER_WEIGHTS,
        )
        text = repr((self._get_signature(), layout, [step.key for step in self.inputs]))
        # A cached result shares the lease of its newest table, which usually expires first.
        leases = [step.lease for step in self.inputs if step.lease]
        lease = max(leases, key=lambda lease: lease.creation_index, default=None)
        self._set_identity(hashlib.sha256(text.encode()).hexdigest(), lease)

    @abstractmethod
    def _get_signature(self) -> tuple[object, ...]:
        """Return the parameters that determine the result, given the inputs."""


# SQL text, interleaved with the indices of the inputs whose table names belong there.
type SqlParts = tuple[str | int, ...]
# Pairs of a column index and the codes that are allowed in that column.
type CodeFilters = tuple[tuple[int, tuple[int, ...] | LabelSubset], ...]
# A column of a join, as (input index, column index).
type JoinedColumn = tuple[int, int]
# None asserts that the dropped columns are functionally dependent on the output columns.
type Aggregate = Literal["sum", "max"] | None


class JoinOperand(NamedTuple):
    """A table in a join. `links` equates its column indices with columns of earlier operands.

    Its weights are raised to `power`, which is 1, -1, or 0 to ignore them.
    """

    input_index: int
    links: tuple[tuple[int, JoinedColumn], ...]
    power: int = 0
    filters: CodeFilters = ()


class JoinHints(NamedTuple):
    """Execution hints for a join, by input index. They do not change the result.

    The `packed` inputs are matched on one packed integer key. The `overestimated` inputs are
    smaller than DuckDB estimates. `build_side` is the input for the hash table.
    """

    packed: frozenset[int] = frozenset()
    overestimated: frozenset[int] = frozenset()
    build_side: int | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Join(Query, ABC):
    """A step over joined and filtered tables. `sources` has the source of each output column.

    `max_joined_rows` is an upper bound on the rows before aggregation.
    """

    operands: tuple[JoinOperand, ...]
    sources: tuple[JoinedColumn, ...]
    hints: JoinHints
    max_joined_rows: float


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Contraction(Join):
    """The product of the operands' weights, aggregated over the columns that are not output."""

    aggregate: Aggregate

    def _get_signature(self) -> tuple[object, ...]:
        return "contraction", self.operands, self.sources, self.aggregate


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ConditionalStep(Contraction):
    """The first input divided by the second, which is its marginal on the columns `given`."""

    @property
    def given(self) -> list[int]:
        return [index for _, (_, index) in self.operands[1].links]

    @property
    def support_step(self) -> Step:
        return self.inputs[0]

    @property
    def summand_step(self) -> Step:
        table, *others = self.inputs
        summand = table.summand_step
        return self if summand is table else replace(self, inputs=(summand, *others))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RangeJoin(Query):
    """The rows of `join` whose key is in `ranges`, joined separately for each range.

    The inputs of `join` are stored tables or their marginals. This step's inputs are those tables,
    in the same order, and `key_indices` has each one's key column. The key is output modulo the
    size of a range, so it can only be summed out.
    """

    join: Contraction
    key_indices: tuple[int, ...]
    ranges: tuple[range, ...]

    def _get_signature(self) -> tuple[object, ...]:
        return "range join", self.join.key, self.key_indices, self.ranges


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reduction(Join):
    """Named SQL aggregates, grouped by the output columns. It has no weight."""

    values: tuple[tuple[str, SqlParts], ...]
    # If false, the output columns determine the joined row, and `values` are scalar expressions.
    is_grouped: bool = True

    def _get_signature(self) -> tuple[object, ...]:
        return "reduction", self.operands, self.sources, self.values, self.is_grouped


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Normalization(Query):
    """The input's weights divided by their sum within each configuration of `given`."""

    given: tuple[int, ...]

    def _get_signature(self) -> tuple[object, ...]:
        return "normalised", self.given


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Reweighting(Query):
    """The input's rows with their weights times `multiplier`, or with weight 1 if that is None."""

    multiplier: float | None

    def _get_signature(self) -> tuple[object, ...]:
        return "reweighted", self.multiplier


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class AntiJoin(Query):
    """The first input's rows that match no row of the second. `links` pairs column indices."""

    links: tuple[tuple[int, int], ...]

    def _get_signature(self) -> tuple[object, ...]:
        return "anti-join", self.links


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Union(Query):
    """The UNION ALL of inputs that have the same columns."""

    def _get_signature(self) -> tuple[object, ...]:
        return ("union",)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class SqlStep(Query):
    """An arbitrary SELECT, which `operators.build_query` builds from a t-string.

    It has the columns and the weight that it declares, and may have further value columns.
    `copies_weights` declares that each row has the unchanged weight of one row of its only input.
    """

    parts: SqlParts
    copies_weights: bool = False

    def _get_signature(self) -> tuple[object, ...]:
        return "sql", self.parts
