"""Conversion of a prepared model's marginals to the results that SQL would return."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.arrays import FloatArray, IntArray
from relcomp.config import get_config
from relcomp.inference.prepared.preparation import ModelQuery, run_if_prepared, run_query
from relcomp.inference.prepared.prepared_model import PreparedModel
from relcomp.labels import decoding
from relcomp.labels.dataframes import build_dataframe
from relcomp.labels.domain import Domain
from relcomp.lazy_imports import pd
from relcomp.model import queries
from relcomp.model.factor_product import Evidence, intersect_evidence
from relcomp.model.model import Model

MAX_CACHED_LABEL_COLUMNS = 1_024
MAX_DENSE_RESULT_CELLS = 2**22


class ArrayResult(NamedTuple):
    """The probabilities `p` of `cells`, which are flat indices of configurations of `variables`.

    `label_columns` caches the decoded columns of small results.
    """

    variables: tuple[str, ...]
    domains: Mapping[str, Domain]
    cells: IntArray
    p: FloatArray
    label_columns: dict[object, list[Any]]

    @classmethod
    def from_query(
        cls,
        prepared: PreparedModel,
        query: ModelQuery,
        variables: tuple[str, ...],
        given_count: int = 0,
    ) -> ArrayResult | None:
        """Return the distribution of `variables`, conditional on the first `given_count` of them.

        The result is None if it has no rows, or if the query needs SQL.
        """
        sums = prepared.compute_marginal(variables, query.evidence, query.weights)
        if sums is None or not len(cells := sums.nonzero()[0]):
            return None
        p = sums if len(cells) == len(sums) else sums.take(cells)
        if given_count:
            groups = cells // math.prod(prepared.domains[v].size for v in variables[given_count:])
            p = p / np.bincount(groups, p).take(groups)
        else:
            p = p / np.add.reduce(p)
        return cls(variables, prepared.domains, cells, p, prepared.label_columns)

    def to_arrow(self) -> pa.Table:
        coded = self._unravel_columns()
        columns = {v: decoding.decode_to_arrow(codes, domain) for v, codes, domain in coded}
        domains = [*(domain for *_, domain in coded), None]
        return decoding.tag_label_types(pa.table(columns | {"p": self.p}), domains)

    def to_pandas(self) -> pd.DataFrame:
        if len(self.p) > get_config().max_cached_label_rows:
            columns = self._decode_columns()
        else:
            key = self.variables, self.cells.tobytes()
            if (cached_columns := self.label_columns.get(key)) is None:
                if len(self.label_columns) >= MAX_CACHED_LABEL_COLUMNS:
                    self.label_columns.clear()
                cached_columns = self.label_columns[key] = self._decode_columns()
            columns = [column.copy() for column in cached_columns]
        return build_dataframe((*self.variables, "p"), [*columns, self.p])

    def _decode_columns(self) -> list[Any]:
        return [decoding.decode_to_pandas(codes, d) for _, codes, d in self._unravel_columns()]

    def _unravel_columns(self) -> list[tuple[str, pa.ChunkedArray, Domain]]:
        columns, cells = [], self.cells
        for variable in reversed(self.variables):
            domain = self.domains[variable]
            is_first = variable == self.variables[0]
            cells, codes = (cells, cells) if is_first else np.divmod(cells, domain.size)
            columns.append((variable, pa.chunked_array([codes.astype(np.int32)]), domain))
        return columns[::-1]


def evaluate_marginal[T](
    model: Model, given_count: int, convert: Callable[[ArrayResult], T], run_sql: Callable[[], T]
) -> T:
    """Return the rows of `model`, conditional on its first `given_count` variables.

    They come from `convert` on arrays, or else from `run_sql`. Rows from arrays are sorted by
    label, as codes follow the labels' order.
    """
    query, variables = ModelQuery.from_model(model), model.variables
    if query.base is model or not _fits_dense_array(model):
        return run_sql()

    def run_arrays(prepared: PreparedModel) -> T | None:
        result = ArrayResult.from_query(prepared, query, variables, given_count)
        return convert(result) if result else None

    return run_query(query, run_arrays, run_sql)


def _fits_dense_array(model: Model) -> bool:
    """Return whether a dense array can hold `model`. A larger query never triggers preparation."""
    domains = model.schema.domains
    return (
        len(domains) == 1
        or math.prod(variable_domains[0].size for variable_domains in domains.values())
        <= MAX_DENSE_RESULT_CELLS
    )


def evaluate_probability(
    model: Model, event: Evidence, get_valid_model: Callable[[], Model]
) -> tuple[float, float]:
    """Return the probability of `event` and its logarithm.

    `get_valid_model` validates and returns `model`. Only the SQL strategy calls it.
    """
    _, evidence, weights = query = ModelQuery.from_model(model)

    def run_arrays(prepared: PreparedModel) -> tuple[float, float] | None:
        evidence_mass = prepared.compute_mass(evidence, weights)
        event_mass = prepared.compute_mass(intersect_evidence(evidence, event), weights)
        if not evidence_mass or event_mass is None:
            return None
        log_p = math.log(event_mass) - math.log(evidence_mass) if event_mass else -math.inf
        return min(event_mass / evidence_mass, 1.0), min(log_p, 0.0)

    return run_query(
        query, run_arrays, lambda: queries.compute_probability(get_valid_model(), event)
    )


def is_possible(model: Model) -> bool:
    """Return whether `model` is already prepared and its evidence has positive mass in arrays."""
    _, evidence, weights = query = ModelQuery.from_model(model)
    return bool(run_if_prepared(query, lambda prepared: prepared.compute_mass(evidence, weights)))
