"""One order for the levels of an ordered categorical whose chunks list different levels."""

from collections.abc import Hashable, Iterable, Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import pyarrow as pa
import pyarrow.compute as pc

from relcomp.errors import InputError


def merge_orders[T: Hashable](orders: Iterable[Iterable[T]]) -> list[T] | None:
    """Return the only order that agrees with all `orders`, or None if there are none or several."""
    sorter, merged = TopologicalSorter[T](), list[T]()
    for order in map(dict.fromkeys, orders):
        for level in order:
            sorter.add(level)
        for lower, higher in pairwise(order):
            sorter.add(higher, lower)
    try:
        sorter.prepare()
    except CycleError:
        return None
    while len(lowest := sorter.get_ready()) == 1:
        merged += lowest
        sorter.done(*lowest)
    return None if lowest else merged


def merge_dictionaries(dictionaries: Sequence[pa.Array]) -> pa.Array | None:
    """Apply `merge_orders` to the non-null values of one or more `dictionaries`."""
    if all(dictionary.equals(dictionaries[0]) for dictionary in dictionaries[1:]):
        return dictionaries[0].drop_null().unique()
    levels = pa.chunked_array(dictionaries).drop_null().unique()
    order = merge_orders(pc.index_in(d, levels).drop_null().to_pylist() for d in dictionaries)
    return None if order is None else levels.take(pa.array(order, pa.int64()))


def to_ordered_array(values: pa.Array, levels: pa.Array) -> pa.DictionaryArray:
    """Return plain or dictionary-encoded `values` as an ordered categorical of `levels`."""
    if pa.types.is_dictionary(values.type):
        indices = pc.index_in(values.dictionary, levels).take(values.indices)
    else:
        indices = pc.index_in(values, levels)
    return pa.DictionaryArray.from_arrays(indices, levels, ordered=True, safe=False)


def unify_levels(column: pa.ChunkedArray) -> pa.ChunkedArray | None:
    """Give the chunks of an ordered `column` one dictionary, or return None if no order follows.

    Arrow would append each chunk's new levels, and so put them last.
    """
    dictionaries = [chunk.dictionary for chunk in column.chunks]
    if all(dictionary.equals(dictionaries[0]) for dictionary in dictionaries[1:]):
        return column
    if (levels := merge_dictionaries(dictionaries)) is None:
        return None
    return pa.chunked_array([to_ordered_array(chunk, levels) for chunk in column.chunks])


def build_level_order_error(description: str) -> InputError:
    return InputError(
        f"{description} is an ordered categorical whose files or chunks list different levels, "
        "from which no single order follows.",
        "Give every part the same levels, or convert the column to strings.",
    )
