"""The LRU cache of materialized steps and prepared models, and its admission policy."""

from collections import OrderedDict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from relcomp.config import get_config
from relcomp.engine.backend import Backend
from relcomp.engine.bounded_cache import BoundedCache
from relcomp.engine.plan_limits import STORED_CELL_BYTES, is_message
from relcomp.sql.steps import ConditionalStep, Query

# Materializing a large conditional costs about as much as recomputing it this many times.
CONDITIONAL_MIN_USE_COUNT = 5
# A message that costs more than this many statements is materialized on its first use.
EAGER_CACHE_STATEMENT_COUNT = 7
# The number of recent steps whose uses are counted.
MAX_TRACKED_STEPS = 16_384


class _CacheEntry(NamedTuple):
    byte_count: float
    release: Callable[[], None]


class StepCache:
    """Entries by key, limited to a quarter of the database's memory.

    The caller must hold the engine's lock, except for `mark_used`.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        # A running plan may read any entry, so only `evict_excess` evicts, and never an insertion.
        # As in `BoundedCache`, an `OrderedDict` without a lock is safe from Ctrl-C.
        self._entries: OrderedDict[object, _CacheEntry] = OrderedDict()
        self._byte_count = 0.0
        # How often each recent step has been computed without being materialized.
        self._use_counts = BoundedCache[str, int](MAX_TRACKED_STEPS)

    @property
    def memory_budget(self) -> float:
        return self._backend.memory_limit / 4

    @property
    def free_bytes(self) -> float:
        """The size of an entry that can be added without an eviction."""
        return self.memory_budget - self._byte_count

    def __contains__(self, key: object) -> bool:
        return key in self._entries

    def add_entry(self, key: object, byte_count: float, release: Callable[[], None]) -> None:
        """Add an entry of `byte_count` bytes. `release` is called when it is evicted."""
        self.discard_entry(key)
        self._entries[key] = _CacheEntry(byte_count, release)
        self._byte_count += byte_count

    def mark_used(self, key: object) -> None:
        """Make the entry of `key`, if there is one, the most recently used."""
        with suppress(KeyError):
            self._entries.move_to_end(key)

    def discard_entry(self, key: object) -> None:
        """Remove the entry of `key`, if there is one, without calling its `release`."""
        if entry := self._entries.pop(key, None):
            self._byte_count -= entry.byte_count

    def evict_excess(self) -> None:
        """Evict the least recently used entries until the count and the size are within limits."""
        entries, max_count = self._entries, get_config().max_cache_entries
        if self._byte_count > self.memory_budget:
            # An interrupted removal leaves the running count too high.
            self._byte_count = sum(entry.byte_count for entry in list(entries.values()))
        while entries and (len(entries) > max_count or self._byte_count > self.memory_budget):
            self._evict_oldest()

    def clear(self) -> None:
        self._use_counts = BoundedCache(MAX_TRACKED_STEPS)
        while self._entries:
            self._evict_oldest()

    def _evict_oldest(self) -> None:
        _, entry = self._entries.popitem(last=False)
        self._byte_count -= entry.byte_count
        entry.release()

    def record_uses(self, steps: Iterable[Query]) -> None:
        for step in steps:
            self._use_counts[step.key] = (self._use_counts.get(step.key) or 0) + 1

    def should_materialize(self, step: Query) -> bool:
        """Return whether recomputing `step` has by now cost as much as materializing it would."""
        if step.is_transient or not (step.is_reusable or is_message(step)):
            return False
        costs, use_count = self._backend.costs, self._use_counts.get(step.key) or 0
        if step.processed_rows < costs.statement:
            return use_count >= (1 if step.is_reusable else costs.statement / costs.step)
        if step.cell_count * STORED_CELL_BYTES > self.memory_budget / 4:
            return False
        if is_message(step) and step.processed_rows > EAGER_CACHE_STATEMENT_COUNT * costs.statement:
            return True
        return use_count >= (CONDITIONAL_MIN_USE_COUNT if isinstance(step, ConditionalStep) else 1)
