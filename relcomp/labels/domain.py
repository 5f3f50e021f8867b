"""Domains: the dictionaries that map a column's labels to the integer codes that tables store.

Each table has its own domains, so loading one table never modifies another. Columns with the same
labels share one `Domain` object and join on their codes. Other columns join through a recoding
table. `Domain` is abstract: a `LocalDomain` holds its labels in this process, and a
`remote_domain.RemoteDomain` in the database.
"""

import datetime as dt
import hashlib
import weakref
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterator, Sequence
from enum import Enum
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from relcomp.config import get_config
from relcomp.labels.canonical import CanonicalString, to_canonical_string, widen_float32
from relcomp.labels.column_ops import MAX_SQL_PRECISION
from relcomp.labels.string_arrays import argsort_strings, find_string_indices
from relcomp.labels.temporal_values import clip_to_python_range, to_python_values
from relcomp.lazy_imports import pd

if TYPE_CHECKING:
    from relcomp.sql.steps import Step

type Codes = NDArray[np.int32]
STRING_DTYPE = pa.large_string()
# Up to this many labels, a Python dict is faster than an Arrow compute call.
MAX_DICT_LOOKUP_LABELS = 256
# Sorting the labels takes as long as this many linear scans.
_SCANS_PER_SORT = 8
# A linear scan reads this many labels in the time of one binary search.
_LABELS_PER_SEARCH = 2_000


class Ordering(Enum):
    """What determines the order of a domain's labels."""

    ASCENDING = "ascending"
    # The levels of an ordered categorical. Results are ordered categoricals too.
    CATEGORICAL = "categorical"
    # The states of a network, which are listed in order but have no rank.
    DECLARED = "declared"
    # The rows of a column of records that is only passed through. Its values may repeat.
    ROWS = "rows"


class Domain(ABC):
    """Distinct labels in code order. The missing label, if present, has the last code.

    Results are sorted by code. If Arrow cannot represent the user's values, `labels` holds their
    canonical strings and `objects` holds the values.
    """

    # Whether `labels` is available. Otherwise only SQL can decode and match the codes.
    has_local_labels: ClassVar[bool]
    objects: "pd.Index[Any] | None" = None
    # The table that holds the integer labels of a large key (see `sql.label_bitmaps`). Reading
    # `labels` then runs a query that fetches them all.
    bitmaps: "Step | None" = None
    # Likewise, the table (code, label) of a large text key.
    label_table: "Step | None" = None
    ordering = Ordering.ASCENDING
    # Whether `labels` ends with a null.
    has_missing = False
    # A transient domain extends a table's known labels in this session, and is never saved.
    is_transient = False

    def __init__(self, name: str, dtype: pa.DataType, size: int) -> None:
        self.name = name
        self.dtype = dtype
        self.size = size
        self._code_maps: weakref.WeakKeyDictionary[Domain, Codes] = weakref.WeakKeyDictionary()

    @property
    @abstractmethod
    def labels(self) -> pa.Array:
        """All labels, as SQL and Arrow show them. Raises `InputError` unless `has_local_labels`."""

    @cached_property
    def canonical_strings(self) -> pa.Array:
        return to_canonical_strings(self.labels)

    @cached_property
    def sql_labels(self) -> pa.Array:
        """The labels in a type that SQL holds exactly, which is text if there is no other."""
        labels, dtype = self.labels, self.dtype
        if pa.types.is_decimal256(dtype):
            if dtype.precision > MAX_SQL_PRECISION:
                return self.canonical_strings
            return labels.cast(pa.decimal128(dtype.precision, dtype.scale))
        # Intervals have microseconds, as do zoned timestamps in Spark and DuckDB 1.5.
        if dtype == pa.duration("ns") or getattr(dtype, "tz", None):
            try:
                return labels.cast(
                    pa.timestamp("us", dtype.tz) if hasattr(dtype, "tz") else pa.duration("us")
                )
            except pa.ArrowInvalid:
                return self.canonical_strings
        return labels

    @cached_property
    def non_missing_count(self) -> int:
        return self._count_non_missing()

    @property
    def is_in_database(self) -> bool:
        """Whether reading `labels` would fetch them from DuckDB."""
        return bool(self.bitmaps or self.label_table)

    @property
    def has_explicit_order(self) -> bool:
        """Whether the source specified the order of the labels."""
        return self.ordering is not Ordering.ASCENDING

    @property
    def is_native_sorted(self) -> bool:
        """Whether the labels are native Arrow values in ascending order."""
        return self.objects is None and not self.has_explicit_order

    @property
    def with_missing(self) -> Domain:
        """The domain of the same labels and the missing label."""
        return self if self.non_missing_count < self.size else self._append_missing()

    def select_codes(self, codes: NDArray[np.integer[Any]]) -> Domain:
        """Return the domain of the labels of `codes`, which must ascend."""
        objects = self.objects
        if objects is not None:
            objects = objects.take(codes[codes < len(objects)])
        return intern_domain(self.labels.take(codes), objects, self.ordering)

    def get_decoded_domain(self) -> Domain | None:
        """Return the domain of a column that SQL has decoded, or None for plain values."""
        return None

    def localize_column(self, column: pa.ChunkedArray) -> tuple[pa.ChunkedArray, Domain]:
        """Return a fetched `column` in a domain that decodes it without running a query."""
        return column, self

    def get_label(self, code: int) -> object:
        return self.get_labels(code, code + 1)[0]

    def to_python_labels(self) -> list[Any]:
        """Return the non-missing labels for a user's callback, with times as pandas scalars."""
        labels = self.get_labels(0, self.non_missing_count)
        if self.dtype == pa.float32():
            return list(map(widen_float32, labels))
        if pa.types.is_timestamp(self.dtype) or pa.types.is_duration(self.dtype):
            convert = pd.Timestamp if pa.types.is_timestamp(self.dtype) else pd.Timedelta
            return [label if isinstance(label, str) else convert(label) for label in labels]
        return labels

    def map_codes_to(self, other: Domain) -> Codes:
        """Return, for each code of this domain, the code of the same label in `other`, or -1."""
        if other not in self._code_maps:
            self._code_maps[other] = other._lookup_codes(self)
        return self._code_maps[other]

    def find_unmatched_strings(self, other: Domain) -> pa.Array:
        """Return the canonical strings of the non-missing labels that `other` lacks."""
        return self.canonical_strings.filter(self.map_codes_to(other) < 0).drop_null()

    def has_same_representation(self, other: Domain) -> bool:
        """Return whether a shared label decodes to the same value and dtype from both domains."""
        return self is other or (
            (self.dtype, self.has_missing) == (other.dtype, other.has_missing)
            and self.is_native_sorted
            and other.is_native_sorted
        )

    @abstractmethod
    def to_local(self) -> Domain:
        """Return a domain with the same codes whose labels are in this process."""

    @abstractmethod
    def get_labels(self, start: int, stop: int) -> list[Any]:
        """Return the labels of the codes in `range(start, stop)`, as the user's values."""

    @abstractmethod
    def get_first_strings(self, limit: int) -> list[CanonicalString]:
        """Return the canonical strings of at most `limit` labels, for an error message."""

    @abstractmethod
    def decode_column(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        """Return the labels of a fetched `column`, with this domain's dtype."""

    @abstractmethod
    def build_label_rows(
        self, transform: Callable[[pa.Array], pa.Array] | None = None
    ) -> pa.Table | None:
        """Return the (code, label) rows to upload, or None if the database has them already.

        `transform` is applied to the labels.
        """

    @abstractmethod
    def find_codes(self, strings: Collection[CanonicalString]) -> dict[CanonicalString, int]:
        """Return the code of each of `strings` that is in this domain, in code order."""

    @abstractmethod
    def bisect_labels(self, value: Any, side: str) -> int:
        """Count the labels less than `value`, or at most `value` if `side` is "right"."""

    @abstractmethod
    def match_codes(self, other: Domain) -> list[Codes]:
        """Return the codes of the shared labels: in this domain, and in `other`."""

    @abstractmethod
    def translate_masked_codes(self, other: Domain, mask: NDArray[np.bool_]) -> NDArray[Any]:
        """Return this domain's codes for the labels of `other` that `mask` selects."""

    @abstractmethod
    def list_near_match_candidates(self, other: Domain) -> list[str]:
        """Return the canonical strings, absent from `other`, that may nearly match its labels."""

    @abstractmethod
    def is_subset_of(self, other: Domain) -> bool:
        """Return whether `other` is known to have every label of this domain."""

    @abstractmethod
    def _lookup_codes(self, other: Domain) -> Codes:
        """Compute `other.map_codes_to(self)`."""

    @abstractmethod
    def _count_non_missing(self) -> int: ...

    @abstractmethod
    def _append_missing(self) -> Domain: ...


class LocalDomain(Domain):
    """A domain whose labels are an Arrow array in this process. Build one with `intern_domain`."""

    has_local_labels = True

    def __init__(
        self,
        name: str,
        labels: pa.Array,
        objects: pd.Index[Any] | None,
        ordering: Ordering = Ordering.ASCENDING,
    ) -> None:
        super().__init__(name, labels.type, len(labels))
        self.objects = objects
        self.ordering = ordering
        self.has_missing = bool(labels.null_count)
        self._labels = labels
        self._scan_count = 0

    @property
    def labels(self) -> pa.Array:
        return self._labels

    def to_local(self) -> Domain:
        return self

    def get_labels(self, start: int, stop: int) -> list[Any]:
        objects = [] if self.objects is None else list(self.objects[start:stop])
        return [*objects, *to_python_values(self._labels[start + len(objects) : stop])]

    def get_first_strings(self, limit: int) -> list[CanonicalString]:
        strings: list[CanonicalString] = self.canonical_strings[:limit].to_pylist()
        return strings

    def decode_column(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return self._labels.take(column)

    def build_label_rows(self, transform: Callable[[pa.Array], pa.Array] | None = None) -> pa.Table:
        labels = transform(self._labels) if transform else self.sql_labels
        return pa.table({"code": np.arange(self.size, dtype=np.int32), "label": labels})

    def find_codes(self, strings: Collection[CanonicalString]) -> dict[CanonicalString, int]:
        if self.size <= MAX_DICT_LOOKUP_LABELS:
            code_by_string = self._code_by_string
            if len(strings) != 1:
                return {text: code for text, code in code_by_string.items() if text in strings}
            (text,) = strings
            return {text: code_by_string[text]} if text in code_by_string else {}
        is_sorted = self.dtype == STRING_DTYPE and self.is_native_sorted
        may_search = is_sorted or self._scan_count >= _SCANS_PER_SORT
        if may_search and len(strings) <= 1 + self.size // _LABELS_PER_SEARCH:
            string_by_code = {self._search_code(text): text for text in strings}
            return {string_by_code[code]: code for code in sorted(string_by_code) if code >= 0}
        self._scan_count += 1
        value_set = pa.array(list(strings), STRING_DTYPE)
        codes = pc.indices_nonzero(pc.is_in(self.canonical_strings, value_set))
        matches = self.canonical_strings.take(codes)
        return dict(zip(matches.to_pylist(), codes.to_pylist(), strict=True))

    def bisect_labels(self, value: Any, side: str) -> int:
        def get_sort_key(code: int) -> Any:
            nearest, excess = clip_to_python_range(self._labels[code : code + 1])
            label = self.get_label(code) if excess is None else nearest[0].as_py()
            label = pd.Timestamp(label) if isinstance(label, dt.date) else label
            return label, 0 if excess is None else excess[0]

        bisect = bisect_left if side == "left" else bisect_right
        return bisect(range(self.non_missing_count), (value, 0), key=get_sort_key)

    def match_codes(self, other: Domain) -> list[Codes]:
        code_map = self.map_codes_to(other)
        matched_codes = np.flatnonzero(code_map >= 0).astype(np.int32)
        return [matched_codes, code_map[matched_codes]]

    def translate_masked_codes(self, other: Domain, mask: NDArray[np.bool_]) -> NDArray[Any]:
        # An unmatched label maps to -1, which indexes the appended False.
        return np.flatnonzero(np.append(mask, False)[self.map_codes_to(other)])

    def list_near_match_candidates(self, other: Domain) -> list[str]:
        candidates: list[str] = self.find_unmatched_strings(other).to_pylist()
        return candidates

    def is_subset_of(self, other: Domain) -> bool:
        return self is other or bool(self.map_codes_to(other).min() >= 0)

    def _lookup_codes(self, other: Domain) -> Codes:
        known_labels, query_labels = (
            domain.labels if self.dtype == other.dtype else domain.canonical_strings
            for domain in (self, other)
        )
        if other.size > get_config().max_arrow_only_strings and not (
            known_labels.null_count or query_labels.null_count
        ):
            if known_labels.type == STRING_DTYPE:
                return find_string_indices(query_labels, known_labels)
            if pa.types.is_integer(known_labels.type) and self.is_native_sorted:
                return _search_integers(query_labels.to_numpy(), known_labels.to_numpy())
        codes: Codes = pc.index_in(query_labels, known_labels).fill_null(-1).to_numpy()
        return codes

    def _count_non_missing(self) -> int:
        return self.size - self.has_missing

    def _append_missing(self) -> Domain:
        labels = pa.concat_arrays([self._labels, pa.nulls(1, self.dtype)])
        return intern_domain(labels, self.objects, self.ordering)

    @cached_property
    def _code_by_string(self) -> dict[CanonicalString, int]:
        return {text: code for code, text in enumerate(self.canonical_strings.to_pylist())}

    @cached_property
    def _codes_in_string_order(self) -> Sequence[int] | NDArray[np.integer[Any]]:
        """The codes of the non-missing labels, sorted by canonical string."""
        strings = self.canonical_strings[: self.non_missing_count]
        return range(len(strings)) if (order := argsort_if_unsorted(strings)) is None else order

    def _search_code(self, text: CanonicalString) -> int:
        """Return the code of `text` by binary search, or -1."""
        if text is None:
            return self.size - 1 if self.has_missing else -1
        codes, strings = self._codes_in_string_order, self.canonical_strings
        index = bisect_left(codes, text, hi=len(codes) - 1, key=lambda code: strings[code].as_py())
        return int(codes[index]) if strings[codes[index]].as_py() == text else -1


def _search_integers(values: NDArray[Any], known: NDArray[Any]) -> Codes:
    """Return the index of each of `values` in the ascending `known`, or -1."""
    indices: Codes = known.searchsorted(values).astype(np.int32)
    indices[known.take(indices, mode="clip") != values] = -1
    return indices


_interned_domains: weakref.WeakValueDictionary[str, Domain] = weakref.WeakValueDictionary()


def intern_domain(
    labels: pa.Array,
    objects: pd.Index[Any] | None = None,
    ordering: Ordering = Ordering.ASCENDING,
) -> Domain:
    """Return the shared domain of `labels`. Its name is a content hash, so SQL is reproducible."""
    object_key = None if objects is None else (objects.dtype, objects.tolist())
    key = str(labels.type), ordering is Ordering.CATEGORICAL, object_key
    digest = hashlib.sha256(repr(key).encode())
    digest.update(
        ordering.value.encode() if ordering in (Ordering.DECLARED, Ordering.ROWS) else b""
    )
    digest.update(pa.record_batch([labels], ["label"]).serialize())
    name = digest.hexdigest()[:16]
    return _interned_domains.setdefault(name, LocalDomain(name, labels, objects, ordering))


def create_transient_domain(domain: Domain) -> Domain:
    """Return a transient domain with the labels of `domain`."""
    transient = LocalDomain(f"{domain.name}t", domain.labels, domain.objects)
    transient.is_transient = True
    return transient


def drop_transient_domains(domains: Sequence[Domain]) -> tuple[Domain, ...]:
    """Return a variable's `domains` that may be saved. The first always is: its table uses it."""
    return domains[0], *(domain for domain in domains[1:] if not domain.is_transient)


def to_canonical_strings(labels: pa.Array) -> pa.Array:
    """Apply `to_canonical_string` to each of `labels`."""
    if labels.type == STRING_DTYPE or pa.types.is_integer(labels.type):
        return labels.cast(STRING_DTYPE)
    # A NumPy scalar formats a float32 with the shortest digits for that precision.
    is_float = pa.types.is_floating(labels.type)
    values = labels.to_numpy(zero_copy_only=False) if is_float else to_python_values(labels)
    return pa.array(map(to_canonical_string, values), STRING_DTYPE)


def argsort_if_unsorted(labels: pa.Array) -> NDArray[np.integer[Any]] | None:
    """Return the indices that sort the distinct `labels`, or None if they ascend already."""
    if len(labels) < 2 or not pc.less(labels[:-1], labels[1:]).false_count:
        return None
    if pa.types.is_float64(labels.type) and not labels.null_count:
        # NumPy's vectorized sort is several times as fast as Arrow's.
        return np.argsort(labels.to_numpy())
    use_integer_keys = (
        labels.type == STRING_DTYPE
        and len(labels) > get_config().max_arrow_only_strings
        and not labels.null_count
    )
    return argsort_strings(labels) if use_integer_keys else pc.sort_indices(labels).to_numpy()


def remap_codes(codes: Codes, code_map: Codes) -> Codes:
    """Return `code_map[codes]`, except that -1 maps to -1."""
    return take_in_blocks(np.append(code_map, np.int32(-1)), codes)


def take_in_blocks[T: np.generic](values: NDArray[T], indices: NDArray[Any]) -> NDArray[T]:
    """Return `values[indices]`. NumPy widens the indices first, which then stay in the cache."""
    result = np.empty(len(indices), values.dtype)
    for block in iter_blocks(len(indices)):
        values.take(indices[block], out=result[block], mode="wrap")
    return result


def iter_blocks(row_count: int, block_size: int = 65_536) -> Iterator[slice]:
    """Yield slices that cover `row_count` rows. The default `block_size` fits the CPU cache."""
    return (slice(start, start + block_size) for start in range(0, row_count, block_size))


def invert_permutation(permutation: NDArray[np.integer[Any]]) -> Codes:
    inverse = np.empty(len(permutation), np.int32)
    inverse[permutation] = np.arange(len(permutation), dtype=np.int32)
    return inverse
