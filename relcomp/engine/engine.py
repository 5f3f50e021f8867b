"""`Engine` runs plans on a backend: it uploads their inputs, and caches reusable steps."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import count

import pyarrow as pa

from relcomp.config import get_config
from relcomp.engine import compiler
from relcomp.engine.backend import CLOSED_DATABASE_MESSAGE, Backend
from relcomp.engine.plan_limits import STORED_CELL_BYTES, TABLE_OVERHEAD_BYTES, check_plan_size
from relcomp.engine.progress import show_progress
from relcomp.engine.row_clustering import cluster_rows
from relcomp.engine.step_cache import StepCache
from relcomp.engine.table_registry import TableRegistry
from relcomp.errors import RelcompError, TooLargeError
from relcomp.sql.steps import Join, Query, Step, StoredTable
from relcomp.sql.syntax import sanitize_identifier

# A statement that processes fewer values is too fast to need a progress bar or interruption.
LONG_QUERY_VALUE_COUNT = 3_000_000


class Engine:
    """One database's tables and cache. A lock serializes queries, each of which uses all cores.

    `query_cost` and `upload_cost` accumulate the estimated costs of its queries and uploads.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.cache = StepCache(backend)
        self.closed = False
        self.query_cost = self.upload_cost = 0.0
        self._tables = TableRegistry(backend, self.cache.discard_entry)
        self._lock = threading.RLock()
        self._lock_depth = 0
        self._table_counter, self._cached_step_counter = count(1), count(1)
        self._row_budget: float | None = None
        # The tables that SQL returned to the user reads. They are dropped only by `close`.
        self._pinned_tables: dict[str, StoredTable] = {}

    def generate_table_name(self, name_hint: str) -> str:
        return f"rc{next(self._table_counter)}_{sanitize_identifier(name_hint)}"

    def check_open(self) -> None:
        if self.closed:
            raise RelcompError(CLOSED_DATABASE_MESSAGE)

    @contextmanager
    def lock_backend(self) -> Iterator[Backend]:
        """Acquire the backend, reentrantly. No table is dropped until the outermost block ends."""
        with self._lock:
            self.check_open()
            if not self._lock_depth:
                self._tables.drop_orphans()
            self._lock_depth += 1
            try:
                yield self.backend
            finally:
                self._lock_depth -= 1
                if not self._lock_depth:
                    self.cache.evict_excess()

    @contextmanager
    def limit_rows(self, max_rows: float) -> Iterator[None]:
        """Raise `TooLargeError` once the plans in the block may process over `max_rows` rows."""
        with self.lock_backend():
            self._row_budget = max_rows
            try:
                yield
            finally:
                self._row_budget = None

    def charge_budget(self, row_counts: Iterable[float]) -> None:
        """Subtract steps of `row_counts` rows from the budget of `limit_rows`, if one is set."""
        with self._lock:
            if self._row_budget is not None:
                step_overhead = self.backend.costs.statement / 10
                self._row_budget -= sum(step_overhead + row_count for row_count in row_counts)
                if self._row_budget < 0:
                    raise TooLargeError("The query exceeds its row budget.")

    def register_table(self, table: StoredTable) -> StoredTable:
        """Manage the lifetime of a database table that was created as `table.name`."""
        with self.lock_backend():
            self._tables.register_table(table.key, table.name, table.owners)
        return table

    def fetch_rows(self, root: Step, *, is_numeric: bool = False) -> pa.Table:
        """Run `root`. Pass `is_numeric` if all columns are numbers, which is faster to fetch."""
        is_short = is_numeric and not _is_large(root)
        fetch = self.backend.fetch_numeric if is_short else self.backend.fetch_arrow
        with self.prepare_statement(root) as select:
            return fetch(select)

    def create_table(self, name: str, root: Step) -> int:
        """Store `root` as `name`, and return its row count. Call `register_table` afterwards."""
        with self.prepare_statement(root) as select:
            return self.backend.create_table(name, select, large=_is_large(root))

    def cache_steps(self, *steps: Step) -> None:
        """Materialize `steps` in the cache now, so that later plans read them until eviction."""
        with self.lock_backend():
            check_plan_size(self._list_uncached(steps))
            for step in steps:
                remaining_steps = self._prepare_inputs(step)
                if isinstance(step, Query) and step.key not in self.cache:
                    self._cache_step(step, remaining_steps)

    def build_standalone_sql(self, root: Step) -> str:
        """Return SQL for `root` that reads no cached step, and is valid until `close`."""
        steps = compiler.list_postorder([root])
        with self.lock_backend():
            self._tables.sync_transaction()
            tables = [step for step in steps if isinstance(step, StoredTable)]
            # A rollback would undo a merge in place, so the SQL must then sum the repeated rows.
            is_in_transaction = self.backend.is_in_transaction()
            unmerged = [table for table in tables if table.merge_rows and is_in_transaction]
            self._upload_pending([step for step in steps if step not in unmerged])
            self._pinned_tables.update((table.key, table) for table in tables)
        return self.backend.format_script(
            compiler.compile_script(root, unmerged, use_join_hints=self.backend.supports_join_hints)
        )

    @contextmanager
    def prepare_statement(self, root: Step) -> Iterator[str]:
        """Yield a SELECT for `root`. The tables that it reads exist until the block ends."""
        with (
            self.lock_backend(),
            self._compile_and_track(root, self._prepare_inputs(root)) as select,
        ):
            yield select

    def close(self) -> None:
        with self._lock:
            self._tables.clear()
            self._pinned_tables.clear()
            self.cache.clear()
            self.closed = True
            self.backend.close()

    def _prepare_inputs(self, root: Step) -> list[Query]:
        """Upload and cache the inputs of `root`, and return the steps left for its statement."""
        self._tables.sync_transaction()
        steps = compiler.list_postorder([root], self.cache)
        queries = self._filter_uncached(steps)
        self.charge_budget(max(query.max_rows, query.processed_rows) for query in queries)
        check_plan_size(queries)
        self._upload_pending(steps)
        max_steps = self.backend.costs.max_steps
        if cut_points := compiler.find_cut_points(
            steps, self.cache, max_steps, self.cache.should_materialize
        ):
            total_rows = sum(step.processed_rows for step in cut_points)
            with show_progress("Running a query", total_rows) as progress_bar:
                for step in cut_points:
                    self._cache_step(step, self._list_uncached([step]))
                    progress_bar.update(step.processed_rows)
        self.cache.record_uses(queries)
        return self._list_uncached([root]) if cut_points else queries

    def _list_uncached(self, roots: Sequence[Step]) -> list[Query]:
        return self._filter_uncached(compiler.list_postorder(roots, self.cache))

    def _filter_uncached(self, steps: Sequence[Step]) -> list[Query]:
        return [step for step in steps if isinstance(step, Query) and step.key not in self.cache]

    @contextmanager
    def _compile_and_track(self, root: Step, queries: Sequence[Query]) -> Iterator[str]:
        """Yield the SELECT for `root`, and add the cost of its `queries` to `query_cost`."""
        costs = self.backend.costs
        self.query_cost += costs.statement + sum(
            costs.step * len(query.inputs) + query.processed_rows for query in queries
        )
        value_count = sum(map(_compute_max_value_count, queries))
        with self.backend.expect_long_queries(enabled=value_count > LONG_QUERY_VALUE_COUNT):
            yield compiler.compile_statement(
                root, self._tables.names, use_join_hints=self.backend.supports_join_hints
            )

    def _upload_pending(self, steps: Sequence[Step]) -> None:
        for step in steps:
            if step.key in self.cache:
                self.cache.mark_used(step.key)
            if isinstance(step, StoredTable) and step.merge_rows:
                step.merge_rows()
            if not isinstance(step, StoredTable) or step.key in self._tables.names:
                continue
            if (rows := step.load_rows()) is not None:
                self.backend.upload_table(step.name, cluster_rows(rows, step, steps))
                self._tables.register_table(step.key, step.name, step.owners, step.on_upload)
                self.upload_cost += self.backend.costs.statement + rows.num_rows

    def _cache_step(self, step: Query, queries: Sequence[Query]) -> None:
        name = f"relcomp_step{next(self._cached_step_counter)}"
        with self._compile_and_track(step, queries) as select:
            row_count = self.backend.create_table(name, select, large=_is_large(step))
        self._tables.register_table(step.key, name, [step.lease] if step.lease else [])
        byte_count = TABLE_OVERHEAD_BYTES + row_count * (len(step.columns) + 2) * STORED_CELL_BYTES
        self.cache.add_entry(step.key, byte_count, partial(self._tables.drop_table, step.key))


def _is_large(step: Step) -> bool:
    return step.max_rows > get_config().parallel_result_rows


def _compute_max_value_count(step: Query) -> float:
    """Return an upper bound on the number of values that `step` processes."""
    row_count = max(
        step.processed_rows, step.max_rows, step.max_joined_rows if isinstance(step, Join) else 0
    )
    return row_count * max(len(step.columns), 1)
