"""The rules that every choice between arrays and SQL shares, and a count of the choices made."""

from collections import Counter
from typing import Literal

from relcomp.config import get_config
from relcomp.engine.engine import Engine

type Operation = Literal["cases", "fit", "quantile", "query", "replicates", "sample"]
type Strategy = Literal["arrays", "sql", "sort", "radix_search"]

# How often each strategy has run in this process. Tests use it to verify a forced strategy.
strategy_counts = Counter[tuple[Operation, Strategy]]()


def can_use_arrays(engine: Engine) -> bool:
    """Return whether the backend can transfer rows to arrays, and SQL is not forced."""
    return engine.backend.supports_array_transfer and get_config().forced_strategy != "sql"


def must_use_arrays() -> bool:
    """Return whether arrays are forced. That overrides cost estimates, but not memory limits."""
    return get_config().forced_strategy == "arrays"


def record_strategy(operation: Operation, strategy: Strategy) -> None:
    strategy_counts[operation, strategy] += 1
