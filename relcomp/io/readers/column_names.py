"""Match the names that a caller requests to a source's columns, whose case may differ."""

from collections.abc import Collection, Iterable


def find_column(available: Collection[str], name: str) -> str | None:
    """Return `name` if it is `available`, or else the only column that differs from it by case."""
    if name in available:
        return name
    matches = [column for column in available if column.casefold() == name.casefold()]
    return matches[0] if len(matches) == 1 else None


def match_columns(available: Collection[str], requested: Iterable[object]) -> dict[str, str]:
    """Map each column that is requested only in another case to its requested name."""
    names = dict.fromkeys(name for name in requested if isinstance(name, str))
    columns = {name: find_column(available, name) for name in names.keys() - available}
    return {
        column: name
        for name in reversed(names)
        if (column := columns.get(name)) is not None and column not in names
    }
