"""Boundaries and the running intersection property of a sequence of terms X1, …, Xn."""

from collections.abc import Iterable, Sequence


def compute_boundaries(terms: Iterable[frozenset[str]]) -> tuple[frozenset[str], ...]:
    """Return, for each term Xi, the set ∂Xi of its variables that an earlier term has."""
    seen: set[str] = set()
    boundaries = []
    for term in terms:
        boundaries.append(term & seen)
        seen |= term
    return tuple(boundaries)


def find_running_intersection_violation(terms: Sequence[frozenset[str]]) -> int | None:
    """Return the index of the first term that violates the running intersection property.

    That is a term whose ∂Xi is contained in no single earlier term. Return None if there is none.
    """
    first_indices: dict[str, int] = {}
    for index, term in enumerate(terms):
        boundary = [name for name in term if name in first_indices]
        # While the property holds, the first term to cover a set introduces one of its variables.
        if boundary and not terms[max(map(first_indices.__getitem__, boundary))].issuperset(
            boundary
        ):
            return index
        for name in term:
            first_indices.setdefault(name, index)
    return None


def find_acyclic_order(scopes: Iterable[Iterable[str]]) -> list[int] | None:
    """Return a running intersection order by maximum cardinality search; None if none exists."""
    remaining = {index: frozenset(scope) for index, scope in enumerate(scopes)}
    ordered: dict[int, frozenset[str]] = {}
    covered: set[str] = set()
    while remaining:
        next_index = max(remaining, key=lambda index: len(remaining[index] & covered))
        ordered[next_index] = remaining.pop(next_index)
        covered |= ordered[next_index]
    return (
        list(ordered)
        if find_running_intersection_violation(list(ordered.values())) is None
        else None
    )
