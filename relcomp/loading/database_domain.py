"""The base class of the domains whose labels are too many to fetch, and stay in DuckDB."""

import weakref
from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property
from string.templatelib import Template
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.engine.engine import Engine
from relcomp.labels.canonical import CanonicalString, to_canonical_string
from relcomp.labels.domain import Codes, Domain, intern_domain
from relcomp.labels.remote_domain import RemoteDomain
from relcomp.sql.label_tables import build_recoding_table
from relcomp.sql.operators import build_query


class DatabaseDomain(RemoteDomain):
    """Joins, evidence and results read the labels in SQL.

    `labels` fetches them all, for the calls that need them in Python, such as a predicate.
    """

    has_local_labels = True

    def __init__(
        self, engine: Engine, name_hint: str, dtype: pa.DataType, size: int, *, has_missing: bool
    ) -> None:
        super().__init__(engine.generate_table_name(name_hint), dtype, size)
        self.has_missing = has_missing
        self._engine = engine
        self._labels: pa.Array | None = None
        self._subset_tests: weakref.WeakKeyDictionary[Domain, bool] = weakref.WeakKeyDictionary()

    @property
    def labels(self) -> pa.Array:
        if self._labels is None:
            self._labels = self._fetch_labels(np.arange(self.size, dtype=np.int32))
        return self._labels

    @property
    def with_missing(self) -> Domain:
        return self if self.has_missing else self._extended_domain

    @cached_property
    def _extended_domain(self) -> Domain:
        """Such domains are not interned, so only this cache lets their columns join on codes."""
        return self._append_missing()

    def to_local(self) -> Domain:
        return intern_domain(self.labels)

    def select_codes(self, codes: NDArray[np.integer[Any]]) -> Domain:
        return intern_domain(self._fetch_labels(codes))

    def localize_column(self, column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, Domain]:
        used_codes = pc.unique(column).drop_null().to_numpy()
        # The missing label decides the dtype in pandas, even if no row has it.
        codes = np.union1d(used_codes, np.arange(self.non_missing_count, self.size))
        return pc.index_in(column, pa.array(codes, column.type)), self.select_codes(codes)

    def decode_column(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        codes, domain = self.localize_column(column)
        return domain.decode_column(codes)

    def build_label_rows(self, transform: Callable[[pa.Array], pa.Array] | None = None) -> pa.Table:
        return self.to_local().build_label_rows(transform)

    def get_labels(self, start: int, stop: int) -> list[Any]:
        return list(self._fetch_labels(np.arange(start, min(stop, self.size))).to_pylist())

    def get_first_strings(self, limit: int) -> list[CanonicalString]:
        return list(map(to_canonical_string, self.get_labels(0, limit)))

    def map_codes_to(self, other: Domain) -> Codes:
        if other not in self._code_maps:
            self._code_maps[other] = self._fetch_code_map(self, other)
        return self._code_maps[other]

    def match_codes(self, other: Domain) -> list[Codes]:
        pairs = self._engine.fetch_rows(build_recoding_table(self, other))
        return [column.to_numpy() for column in pairs.columns]

    def _lookup_codes(self, other: Domain) -> Codes:
        return self._fetch_code_map(other, self)

    def _count_non_missing(self) -> int:
        return self.size - self.has_missing

    def _fetch_code_map(self, source: Domain, target: Domain) -> Codes:
        old_codes, new_codes = self._engine.fetch_rows(build_recoding_table(source, target)).columns
        code_map = np.full(source.size, -1, np.int32)
        code_map[old_codes.to_numpy()] = new_codes.to_numpy()
        return code_map

    def _fetch_integer(self, select: Template) -> int:
        step = build_query("count", select, row_count=1, max_rows=1)
        return int(self._engine.fetch_rows(step)[0][0].as_py())

    def is_subset_of(self, other: Domain) -> bool:
        if self is other or self.size > other.size:
            return self is other
        if other not in self._subset_tests:
            self._subset_tests[other] = self._count_shared_labels(other) == self.size
        return self._subset_tests[other]

    def _count_shared_labels(self, other: Domain) -> int:
        return self._fetch_integer(t"SELECT count(*) FROM {build_recoding_table(other, self)}")

    def _fetch_labels(self, codes: NDArray[np.integer[Any]]) -> pa.Array:
        """Return the labels of `codes`, which must ascend."""
        return self._query_labels(codes) if self._labels is None else self._labels.take(codes)

    @abstractmethod
    def _query_labels(self, codes: NDArray[np.integer[Any]]) -> pa.Array:
        """Read the labels of the ascending `codes` from the database."""
