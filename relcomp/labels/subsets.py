"""Subsets of a domain, stored as runs of codes so that any range takes two integers."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from relcomp.config import get_config
from relcomp.labels.canonical import CanonicalString
from relcomp.labels.domain import Domain


class LabelSubset:
    """The codes in the half-open runs [edges[0], edges[1]), [edges[2], edges[3]) and so on.

    Error messages refer to the subset by its `description`.
    """

    def __init__(self, domain: Domain, edges: ArrayLike, description: str = "") -> None:
        self.domain, self.description = domain, description
        # A duplicated edge delimits an empty run or an empty gap, so both copies are removed.
        distinct_edges, counts = np.unique(np.asarray(edges, np.int64), return_counts=True)
        self.edges = distinct_edges[counts % 2 == 1]
        self._size = int((self.edges[1::2] - self.edges[::2]).sum())
        self._translations: dict[Domain, LabelSubset] = {}

    @classmethod
    def from_codes(
        cls, domain: Domain, codes: Iterable[int] | NDArray[Any], description: str = ""
    ) -> LabelSubset:
        """Build the subset of `codes`, which must be distinct."""
        starts = codes if isinstance(codes, np.ndarray) else np.fromiter(codes, np.int64)
        return cls(domain, np.concatenate([starts, starts + 1]), description)

    @classmethod
    def from_runs(cls, domain: Domain, runs: ArrayLike, description: str = "") -> LabelSubset:
        """Build the union of half-open `runs` (start, stop), which may overlap or be unsorted."""
        starts, stops = np.sort(np.asarray(runs, np.int64).reshape(-1, 2), axis=0).T
        # At a gap, as many runs have stopped as have started.
        gaps = np.flatnonzero(starts[1:] > stops[:-1])
        return cls(
            domain,
            np.concatenate([starts[:1], starts[gaps + 1], stops[gaps], stops[-1:]]),
            description,
        )

    @classmethod
    def from_union(cls, subsets: Sequence[LabelSubset], description: str = "") -> LabelSubset:
        """Build the union of one or more `subsets` of the same domain."""
        return cls.from_runs(
            subsets[0].domain, np.concatenate([s.edges for s in subsets]), description
        )

    def __len__(self) -> int:
        return self._size

    @cached_property
    def name(self) -> str:
        return hashlib.sha256(self.domain.name.encode() + self.edges.tobytes()).hexdigest()[:16]

    def __repr__(self) -> str:
        # This is hashed into the key of a step that filters by the subset.
        return f"Subset({self.name})"

    @property
    def has_few_runs(self) -> bool:
        """Whether SQL can filter by the runs themselves, instead of a table of the codes."""
        return len(self.edges) <= 2 * get_config().max_filter_runs

    def list_runs(self) -> list[list[int]]:
        """Return each run as [start, stop], where `stop` is exclusive."""
        runs: list[list[int]] = self.edges.reshape(-1, 2).tolist()
        return runs

    def to_mask(self) -> NDArray[np.bool_]:
        """Return a Boolean mask over all codes of the domain."""
        lengths = np.diff(self.edges, prepend=0, append=self.domain.size)
        return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)

    def __iter__(self) -> Iterator[int]:
        return (code for run in self.list_runs() for code in range(*run))

    def _contains_codes(self, codes: ArrayLike) -> NDArray[np.bool_]:
        is_contained: NDArray[np.bool_] = np.searchsorted(self.edges, codes, "right") % 2 == 1
        return is_contained

    def map_to_domain(self, domain: Domain) -> LabelSubset:
        """Return the subset of `domain` that has this subset's labels."""
        if domain is self.domain:
            return self
        if domain not in self._translations:
            self._translations[domain] = self._translate_runs_or_codes(domain)
        return self._translations[domain]

    def _translate_runs_or_codes(self, domain: Domain) -> LabelSubset:
        source = self.domain
        are_integers = all(
            pa.types.is_integer(d.dtype) and d.is_native_sorted for d in (source, domain)
        )
        if not ((source.bitmaps or domain.bitmaps) and are_integers and self.has_few_runs):
            codes = domain.translate_masked_codes(source, self.to_mask())
            return LabelSubset.from_codes(domain, codes, self.description)
        # A run of a large key is mapped by its ends. It may gain labels that `source` lacks, which
        # match no row of the variable's first table.
        runs, missing_code = [], source.non_missing_count
        for start, stop in self.list_runs():
            if stop > missing_code:
                runs.append((domain.non_missing_count, domain.size))
            if start < (stop := min(stop, missing_code)):
                low, high = source.get_label(start), source.get_label(stop - 1)
                runs.append(
                    (domain.bisect_labels(low, "left"), domain.bisect_labels(high, "right"))
                )
        return LabelSubset.from_runs(domain, runs, self.description)

    def build_complement(self, description: str) -> LabelSubset:
        return LabelSubset(self.domain, np.append(self.edges, [0, self.domain.size]), description)

    def __and__(self, other: LabelSelection) -> LabelSelection:
        if not isinstance(other, LabelSubset):
            code_by_string = self.domain.find_codes(other)
            return frozenset(
                text for text, code in code_by_string.items() if self._contains_codes(code)
            )
        mapped_other = other.map_to_domain(self.domain)
        edges = np.union1d(self.edges, mapped_other.edges)
        changes = np.diff(
            self._contains_codes(edges) & mapped_other._contains_codes(edges), prepend=False
        )
        return LabelSubset(
            self.domain, edges[changes], f"{other.description} and {self.description}"
        )

    __rand__ = __and__


# The labels that evidence allows a variable: canonical strings, or a subset of a domain.
type LabelSelection = frozenset[CanonicalString] | LabelSubset


def find_selected_codes(labels: LabelSelection, domain: Domain) -> tuple[int, ...] | LabelSubset:
    """Return the codes of the `labels` that are in `domain`."""
    if isinstance(labels, LabelSubset):
        return labels.map_to_domain(domain)
    codes = tuple(domain.find_codes(labels).values())
    if len(codes) <= get_config().max_listed_codes:
        return codes
    return LabelSubset.from_codes(domain, codes)
