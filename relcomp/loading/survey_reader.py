"""Reading the columns of a survey design."""

from copy import replace

from relcomp.arrays import FloatArray
from relcomp.engine.machine_memory import get_machine_memory
from relcomp.engine.table_loading import encode_columns
from relcomp.engine.thread_pool import map_in_threads
from relcomp.errors import InputError, TooLargeError, build_unknown_name_error
from relcomp.io.readers import ReadOptions
from relcomp.io.readers.column_names import find_column
from relcomp.io.readers.source_reader import read_labels
from relcomp.io.readers.source_table import SourceTable
from relcomp.io.readers.weight_reader import WeightReader
from relcomp.labels.column_ops import Indices
from relcomp.uncertainty.design_spec import (
    DesignSpec,
    list_design_columns,
    list_label_columns,
    list_numeric_columns,
)
from relcomp.uncertainty.surveys import Survey, build_survey

# The memory per record: a base amount, and that of one replicate column as read and as stored.
RECORD_BYTES, REPLICATE_BYTES = 150, 24


def read_survey(
    design: DesignSpec,
    table: SourceTable,
    rows: Indices | None,
    weight: str | None,
    weights: FloatArray,
    options: ReadOptions,
) -> Survey:
    """Apply `design` to the `rows` of `table`, or to all rows. They have the given `weights`."""
    columns = {}
    for name in list_design_columns(design):
        if (column := find_column(table.names, name)) is None:
            raise build_unknown_name_error("column", name, table.names, table.name)
        columns[name] = column
    weight = weight and find_column(table.names, weight)
    if weight in map(columns.get, design.replicates):
        raise InputError(f"{weight!r} is the main weight.", "Leave it out of `replicates`.")
    byte_count = table.row_count * (RECORD_BYTES + REPLICATE_BYTES * len(design.replicates))
    if byte_count > (memory := get_machine_memory()):
        raise TooLargeError(
            f"A design keeps its {table.row_count:,} records in memory, which would take about "
            f"{byte_count / 1e9:,.1f} GB, but the machine has {memory / 1e9:,.1f} GB.",
            "Sum the weights by the variables, strata and clusters first.",
        )
    table.prefetch_columns(list(columns.values()))
    reader = replace(WeightReader.from_options(options, are_targets=False), are_targets=True)

    def read_numbers(column: str) -> FloatArray:
        values = reader.read_weights(table, [column], copy=False)
        return values if rows is None else values[rows]

    names = list_numeric_columns(design)
    values = map_in_threads(read_numbers, [columns[name] for name in names], len(weights))
    if weight and reader.drops_negative and design.replicates:
        is_retained = read_numbers(weight) >= 0
        values = [column * is_retained for column in values]
    labels = {name: read_labels(table, columns[name], rows) for name in list_label_columns(design)}
    numbers = dict(zip(names, values, strict=True))
    return build_survey(design, weights, encode_columns(table.name, labels), numbers)
