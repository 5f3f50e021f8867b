"""Spark's `SourceLoader`.

As on DuckDB, a small table is loaded via Arrow. A large one is loaded in SQL, and its rows and
labels stay in the cluster, unless it needs the full search for totals and fits on the driver.
"""

import glob
import os
import re
from collections.abc import Sequence
from copy import replace
from typing import NamedTuple

from pyspark.sql import DataFrame
from pyspark.sql import functions as sf
from pyspark.sql import types as st

from relcomp.backends.spark import driver_frames
from relcomp.backends.spark.parquet_source import list_arrow_only_columns, read_parquet_frame
from relcomp.backends.spark.spark_backend import SparkBackend
from relcomp.backends.spark.spark_domain import (
    LABEL_TYPES,
    SparkLabelEncoder,
    add_row_numbers,
    normalize_label_column,
)
from relcomp.config import get_config
from relcomp.engine.engine import Engine
from relcomp.errors import InputError, RelcompError, format_list
from relcomp.hints import Option
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.file_formats import PARQUET_SUFFIXES, TABLE_SUFFIX_PATTERN
from relcomp.io.readers.read_options import validate_options
from relcomp.io.readers.totals_errors import KEEP_HINT, describe_duplicates
from relcomp.io.readers.weight_reader import build_zero_weights_error
from relcomp.loading.source_loader import (
    LoadRequest,
    SourceLoader,
    derive_name_hint,
    get_source_path,
    load_via_arrow,
    load_via_sql,
)
from relcomp.loading.sql_sampler import SqlSampler
from relcomp.loading.sql_scan import TableScan, WeightSummary, summarize_weights
from relcomp.model.model import Model
from relcomp.totals.confirmation import (
    find_confirmed_totals,
    find_duplicate_codes,
    needs_full_search,
)

SPARK_BYTES_PER_VALUE = 8
_SOURCE_VIEW = "source_rows"
_TOO_LARGE_ADVICE = "It is too large for relcomp to drop them, so filter them out in Spark."
# A scheme has two letters or more, unlike a Windows drive.
_URI_PATTERN = re.compile(r"[A-Za-z][\w+.-]+:/")
# The files that the driver reads.
_DRIVER_FILE_PATTERN = re.compile(
    rf"(?!{'|'.join(map(re.escape, PARQUET_SUFFIXES))})(?:{TABLE_SUFFIX_PATTERN})(\.\w+)?$",
    re.IGNORECASE,
)


class _Snapshot(NamedTuple):
    """A checkpoint of the needed columns, since a source may be costly or nondeterministic.

    `aliases` maps each source column to its name in `frame`, and `selected` each variable to its
    source column.
    """

    frame: DataFrame
    aliases: dict[str, str]
    selected: dict[str, str]
    row_count: int
    byte_count: int


class SparkLoader(SourceLoader):
    def __init__(
        self, engine: Engine, backend: SparkBackend, encode_labels: SparkLabelEncoder
    ) -> None:
        self._engine = engine
        self._backend = backend
        self._encode_labels = encode_labels

    def load_source(self, source: object, request: LoadRequest) -> Model:
        """Load a Spark DataFrame or Parquet in Spark, and any other source on the driver."""
        if isinstance(source, DataFrame):
            return self._load_dataframe(None, source, request)
        path = os.fsdecode(source) if isinstance(source, str | os.PathLike) else ""
        if not (path and _is_spark_path(expanded_path := os.path.expanduser(path))):
            return load_via_arrow(self._engine, get_source_path(source), source, request)
        try:
            with self._backend.guard_statement(f"-- read {path}"):
                frame = read_parquet_frame(self._backend.connection, expanded_path)
        except RelcompError as error:
            if os.path.exists(expanded_path):  # The cluster cannot read the driver's files.
                return load_via_arrow(self._engine, get_source_path(source), source, request)
            raise InputError(
                f"Cannot read {path} as Parquet. {error.reason}", *error.hints
            ) from error
        with self._backend.guard_statement(f"-- inspect {path}"):
            arrow_only = list_arrow_only_columns(self._backend.connection, frame, expanded_path)
        if arrow_only:
            selected = request.match_weight(frame.columns).resolve_columns(path, frame.columns)
            if columns := sorted(arrow_only.intersection(selected.values())):
                if _URI_PATTERN.match(path):
                    raise InputError(
                        f"In {path}, Spark would change the labels or the order of "
                        f"{format_list(columns)}: it has no periods, durations or ordered "
                        "categoricals.",
                        "Copy the files to the driver and pass their path. To accept the stored "
                        "integers or text, pass spark.read.parquet(...) as the source.",
                    )
                return load_via_arrow(self._engine, get_source_path(source), source, request)
        return self._load_dataframe(path, frame, request)

    def load_table(self, name: str, request: LoadRequest) -> Model:
        try:
            with self._backend.guard_statement(f"-- find {name}"):
                frame = _resolve_schema(self._backend.connection.table(name))
        except RelcompError as error:
            raise InputError(
                f"Cannot read the table {name!r}. {error.reason}", *error.hints
            ) from error
        return self._load_dataframe(name, frame, request)

    def _load_dataframe(self, name: str | None, frame: DataFrame, request: LoadRequest) -> Model:
        if request.design:
            return load_via_arrow(self._engine, name, driver_frames.collect_frame(frame), request)
        display_name = name or "the DataFrame"
        request = replace(request, options=validate_options(request.options))
        request = request.match_weight(frame.columns)
        if unsupported := request.options.keys() - {"totals", "overlap"}:
            raise InputError(
                f"Of the reading options, only totals and overlap apply to a table in Spark, and "
                f"{format_list(sorted(unsupported))} was given.",
                "Filter or reshape the DataFrame first.",
            )
        with self._engine.lock_backend(), self._backend.guard_statement(f"-- load {display_name}"):
            snapshot = _take_snapshot(display_name, frame, request)
            is_small = (
                snapshot.row_count <= get_config().max_driver_rows
                and snapshot.byte_count <= get_config().max_driver_bytes
            )
            # Without a column, Arrow would lose the number of rows.
            is_collected = is_small and snapshot.aliases
            if not is_collected and (model := self._try_load_via_sql(name, snapshot, request)):
                return model
            rows = driver_frames.cast_to_utc(snapshot.frame.toArrow()).rename_columns(
                list(snapshot.aliases)
            )
        rename = {
            c: v for c, v in (request.rename or {}).items() if find_column(snapshot.aliases, str(c))
        }
        return load_via_arrow(self._engine, name, rows, replace(request, rename=rename))

    def _try_load_via_sql(
        self, name: str | None, snapshot: _Snapshot, request: LoadRequest
    ) -> Model | None:
        """Load the table in SQL, or return None if the readers must handle its totals."""
        engine, backend, display_name = self._engine, self._backend, name or "the DataFrame"
        frame, aliases, fits_driver = (
            snapshot.frame,
            snapshot.aliases,
            snapshot.byte_count <= get_config().max_driver_bytes,
        )
        policy = request.options.get("totals", "error")
        if not isinstance(policy, str):
            if fits_driver:
                return None
            raise InputError(
                f"totals={policy!r} cannot be applied to {display_name}.", _TOO_LARGE_ADVICE
            )
        if not backend.is_same_session(frame):
            raise InputError(
                "The DataFrame belongs to another Spark session.",
                "Pass that session to rc.connect.",
            )
        try:
            if request.row_id:
                aliases = aliases | {request.row_id: "row_id"}
                frame = add_row_numbers(backend, f"{_SOURCE_VIEW}_numbered", frame, "row_id")
            backend.register_view(_SOURCE_VIEW, frame)
            labels = {variable: aliases[column] for variable, column in snapshot.selected.items()}
            weight = aliases[request.weight] if request.weight else "1e0"
            scan = TableScan(display_name, derive_name_hint(name), _SOURCE_VIEW, labels, weight)
            summary = summarize_weights(engine, scan)
            _check_weights(display_name, request.weight, summary)
            if request.weight and policy != "keep":
                keys = {
                    field.name: column
                    for column, field in zip(snapshot.aliases, snapshot.frame.schema, strict=True)
                    if isinstance(field.dataType, st.StringType | st.IntegralType)
                }
                sampler = SqlSampler(engine, scan, list(keys), summary)
                names = list(keys.values())
                if not fits_driver:
                    _check_no_totals(display_name, sampler, names)
                elif needs_full_search(sampler):
                    return None
                indices = [i for i, c in enumerate(names) if c in snapshot.selected.values()]
                is_checked = policy == "drop" and request.options.get("overlap") != "keep"
                if is_checked and (duplicates := find_duplicate_codes(sampler, indices)):
                    if fits_driver:
                        return None
                    reason = describe_duplicates(names[duplicates[0]], duplicates[1])
                    raise InputError(reason, _TOO_LARGE_ADVICE)
            return load_via_sql(engine, name, scan, summary, request, self._encode_labels)
        finally:
            backend.drop_table(_SOURCE_VIEW)
            backend.drop_table(f"{_SOURCE_VIEW}_numbered")


def _check_no_totals(name: str, sampler: SqlSampler, column_names: Sequence[str]) -> None:
    """Raise if samples of the table `name`, which is too large to collect, contain totals."""
    if (totals := find_confirmed_totals(sampler)) is None:
        return
    description = "some of its rows are sums of others"
    if totals.column_index is not None:
        description = f"{format_list(totals.labels)} in {column_names[totals.column_index]!r}"
    raise InputError(
        f"There are totals in {name}, which would count the other rows twice: {description}.",
        _TOO_LARGE_ADVICE,
        KEEP_HINT,
    )


def _is_spark_path(path: str) -> bool:
    """Return whether `path` may be Parquet. Spark's file system need not be the driver's."""
    if _URI_PATTERN.match(path) or path.lower().endswith(PARQUET_SUFFIXES):
        return True
    if os.path.isdir(path):
        files = glob.iglob("**/[!_]*", root_dir=path, recursive=True)
        return not any(map(_DRIVER_FILE_PATTERN.search, files))
    return not (
        _DRIVER_FILE_PATTERN.search(path) or os.path.exists(path) or glob.glob(path, recursive=True)
    )


def _resolve_schema(frame: DataFrame) -> DataFrame:
    """Return `frame` after resolving its source, which Spark Connect otherwise defers."""
    frame.schema  # noqa: B018
    return frame


def _take_snapshot(name: str, frame: DataFrame, request: LoadRequest) -> _Snapshot:
    driver_frames.check_not_streaming(frame)
    fields = {
        f"c{i}": field
        for i, field in enumerate(frame.schema)
        if not field.name.startswith("__index_level_")
    }
    if request.row_id in frame.columns:
        raise InputError(
            f"{name} has a variable {request.row_id!r}.", t"Choose another {Option('row_id')}."
        )
    selected = request.resolve_columns(name, [field.name for field in fields.values()])
    # A total in a column that is summed out would count twice as well.
    policy = request.options.get("totals", "error")
    is_searched = (request.weight and policy != "keep") or not isinstance(policy, str)
    aliases, expressions = {}, {}
    for alias, field in fields.items():
        column, dtype = field.name, field.dataType
        if column == request.weight:
            if not isinstance(dtype, st.NumericType):
                raise InputError(
                    f"The weights in column {column!r} of {name} are of type "
                    f"{dtype.simpleString()}.",
                    "Cast them to a number.",
                )
            expressions[column] = sf.col(alias).cast("double")
        elif column in selected.values() or (is_searched and isinstance(dtype, LABEL_TYPES)):
            expressions[column] = normalize_label_column(
                sf.col(alias), dtype, f"Column {column!r} of {name}"
            )
        else:
            continue
        aliases[column] = alias
    projection = (expressions[column].alias(alias) for column, alias in aliases.items())
    frame = driver_frames.rename_by_index(frame).select(*projection).localCheckpoint(eager=False)
    text_columns = (f.name for f in frame.schema if isinstance(f.dataType, st.StringType))
    ((row_count, *lengths),) = frame.agg(
        sf.count("*"), *(sf.sum(sf.octet_length(text)) for text in text_columns)
    ).collect()
    byte_count = row_count * len(aliases) * SPARK_BYTES_PER_VALUE + sum(
        length or 0 for length in lengths
    )
    return _Snapshot(frame, aliases, selected, row_count, byte_count)


def _check_weights(name: str, column: str | None, summary: WeightSummary) -> None:
    if summary.invalid_count:
        raise InputError(
            f"In column {column!r} of {name}, {summary.invalid_count:,} weights are negative, "
            "infinite or missing.",
            "Correct them or filter their rows out.",
        )
    if not summary.positive_count:
        raise build_zero_weights_error(name)
