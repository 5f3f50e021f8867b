"""The sizes that keep the loading of a source near the database's memory limit."""

from relcomp.config import get_config

# Each thread holds several copies of a batch, and hashes a few times the size of a dictionary.
_BATCH_MEMORY_SHARE = 1 / 64
_DICTIONARY_MEMORY_SHARE = 1 / 10
# The assumed size of a value in a batch of a typed source.
_BYTES_PER_VALUE = 12


def count_fitting_rows(memory_limit: int, column_count: int) -> float:
    """Return the number of rows that the readers can hold within `memory_limit`."""
    return memory_limit / (get_config().arrow_bytes_per_value * (column_count + 1))


def compute_batch_bytes(memory_limit: int) -> int:
    return min(int(_BATCH_MEMORY_SHARE * memory_limit), get_config().max_stream_batch_bytes)


def compute_batch_rows(batch_bytes: int, column_count: int) -> int:
    return max(batch_bytes // (_BYTES_PER_VALUE * max(column_count, 1)), 1)


def compute_dictionary_bytes(memory_limit: int) -> int:
    return min(int(_DICTIONARY_MEMORY_SHARE * memory_limit), get_config().max_dictionary_bytes)
