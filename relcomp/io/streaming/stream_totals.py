"""Apply the option `totals` to a stream, which is too large to be searched in full."""

from collections.abc import Sequence
from typing import Any

from relcomp.errors import InputError
from relcomp.hints import Option
from relcomp.io.readers.totals_errors import (
    KEEP_HINT,
    PARTS_HINT,
    build_totals_error,
    describe_duplicates,
    describe_excess,
)
from relcomp.io.readers.totals_policy import is_trusted
from relcomp.io.streaming.weighted_stream import WeightedStream
from relcomp.totals.confirmation import (
    AggregatingSampler,
    find_duplicate_codes,
    iter_confirmed_totals,
)
from relcomp.totals.reconciliation import Comparison


class StreamTotalsChecker:
    """Drops and checks the totals of `stream`. Each sampler has its current rows, in `keys`."""

    def __init__(self, stream: WeightedStream, keys: Sequence[str]) -> None:
        self._stream, self._keys = stream, keys
        self._dropped: dict[str, list[Any]] = {c: [*x] for c, x in stream.listed_labels.items()}
        self._descriptions: list[str] = []
        self._marginal_problems: dict[str, str] = {}
        self._comparisons: dict[str, Comparison] | None = None

    def drop_next_totals(self, sampler: AggregatingSampler) -> bool:
        """Drop the next totals under totals="drop", or return False if the rows pass the checks."""
        stream = self._stream
        for column_index, labels, problem in iter_confirmed_totals(sampler):
            if column_index is None:
                raise self._build_too_large_error()
            column = self._keys[column_index]
            if column in stream.listed_labels and is_trusted(self._compare_totals().get(column)):
                continue
            self._descriptions.append(description := stream.describe_totals(column, labels))
            if problem:
                self._marginal_problems[column] = f"For {description}, {problem}."
            self._dropped.setdefault(column, []).extend(labels)
            self._comparisons = None
            if stream.policy == "drop":
                stream.drop_labels({column: labels})
                return True
            problems = self._find_sum_problems()
            suggestion = None if problems or stream.listed_labels else "drop"
            raise build_totals_error(stream.name, self._descriptions, problems, suggestion)
        if problems := self.find_problems(sampler):
            raise build_totals_error(stream.name, self._descriptions, problems, None)
        return False

    def find_problems(self, sampler: AggregatingSampler) -> list[str]:
        """Describe how the rows that remain fail to add up, or repeat each other."""
        if self._stream.policy == "error" or self._stream.keeps_overlap:
            return []
        problems, variables = self._find_sum_problems(), self._stream.selected.values()
        indices = [index for index, key in enumerate(self._keys) if key in variables]
        if duplicates := find_duplicate_codes(sampler, indices):
            problems.append(describe_duplicates(self._keys[duplicates[0]], duplicates[1]))
        return problems

    def _compare_totals(self) -> dict[str, Comparison]:
        if self._comparisons is None and not self._stream.keeps_overlap:
            self._comparisons = self._stream.compare_totals(self._dropped)
        return self._comparisons or {}

    def _find_sum_problems(self) -> list[str]:
        # A marginal hides suppressed cells, so its problem counts only if the groups confirm it.
        problems = (
            describe_excess(column, comparison) or self._marginal_problems.get(column)
            for column, comparison in self._compare_totals().items()
            if not is_trusted(comparison)
        )
        return [*filter(None, problems)]

    def _build_too_large_error(self) -> InputError:
        reason = (
            f"There are totals in {self._stream.name}, which would count the other rows twice: some"
            " of its rows are sums of others. It is too large to be searched for them in full."
        )
        return InputError(
            " ".join([reason, *self._find_sum_problems()]),
            PARTS_HINT,
            t"A larger {Option('memory_limit')} in rc.connect allows the full search.",
            KEEP_HINT,
        )
