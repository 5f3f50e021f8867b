"""Builds the SQL and the flags with which a saved model's macro compares range bounds to labels.

marginal.sql evaluates these fragments over the columns `label` and `code` of a dictionary, and the
text columns `bound`, `low` and `high`.
"""

from string.templatelib import Template
from typing import NamedTuple

import pyarrow as pa

from relcomp.labels.domain import STRING_DTYPE, Domain, argsort_if_unsorted
from relcomp.labels.label_order import (
    ISO_DATE,
    ISO_YEAR_OR_MONTH,
    YEAR_FIRST_DATE,
    YEAR_LAST_DATE,
    is_number,
    parse_decimal_labels,
)
from relcomp.persistence.manifest import Json
from relcomp.sql.templates import SqlFragment, render_sql

# marginal.sql replaces this with < for the lower bound, and with <= for the upper bound.
_OPERATOR = ":operator"
_UTC_OFFSET_PATTERN = r":\d\d(\.\d+)? ?(Z|[+-][\d:]+)$"
_INTEGER_PATTERN = r"^-?\d+$"
# False if the labels are ISO dates as text, and the bound has another format or is an upper bound
# that gives only the month or the year of a label.
_IS_COMPARABLE_DATE_SQL = (
    t"NOT regexp_matches(arg_min(label, code) OVER (), {ISO_DATE:literal}) "
    t"OR (regexp_matches(bound, {ISO_DATE:literal}) "
    t"AND substr(bound, 11, 1) IN ('', substr(arg_min(label, code) OVER (), 11, 1))) "
    t"OR (regexp_matches(bound, {ISO_YEAR_OR_MONTH:literal}) "
    t"AND NOT ({_OPERATOR:literal} = '<=' AND starts_with(label, bound) AND label <> bound))"
)


class _Conversion(NamedTuple):
    """SQL for the label and for a bound, converted to a common type."""

    label: SqlFragment
    bound: Template


def describe_label_order(domain: Domain) -> Json:
    """Return the properties of `domain` that decide which bounds are valid.

    `present` is the number of non-missing labels. The flags say whether a bound may be a number
    (`numeric`), whether the labels are decimal strings that are compared by value (`decimals`),
    and whether a bound may be a value that is not a label (`free`).
    """
    label_count = domain.non_missing_count
    is_ascending = not domain.has_explicit_order or (
        domain.dtype != STRING_DTYPE and argsort_if_unsorted(domain.labels[:label_count]) is None
    )
    is_stored_as_text = domain.objects is not None or (
        domain.sql_labels.type == STRING_DTYPE != domain.dtype
    )
    return {
        "present": label_count,
        "numeric": not label_count or is_number(domain.get_label(label_count - 1)),
        "decimals": bool(label_count) and parse_decimal_labels(domain) is not None,
        "free": not label_count or (is_ascending and not is_stored_as_text),
    }


def build_comparison_sql(dtype: pa.DataType) -> Json:
    """Return two predicates, which are NULL for a bound that is ambiguous or of another type.

    `label` compares the columns `label` and `bound`. `reversed` tests whether `low` exceeds `high`.
    """
    comparisons = [t"{c.label} {_OPERATOR} {c.bound}" for c in _list_conversions(dtype, "bound")]
    comparison = t"coalesce({comparisons})"
    if dtype == STRING_DTYPE:
        comparison = t"CASE WHEN {_IS_COMPARABLE_DATE_SQL} THEN {comparison} END"
    pairs = zip(_list_conversions(dtype, "low"), _list_conversions(dtype, "high"), strict=True)
    reversals = [t"{low.bound} > {high.bound}" for low, high in pairs]
    return {"label": render_sql(comparison), "reversed": render_sql(t"coalesce({reversals})")}


def _list_conversions(dtype: pa.DataType, column: str) -> list[_Conversion]:
    """List the conversions for labels of `dtype` and a bound in `column`, the most exact first."""
    if dtype == STRING_DTYPE:
        is_date = t"regexp_matches({column}, {YEAR_LAST_DATE:literal})"
        return [_Conversion("encode(label)", t"CASE WHEN NOT {is_date} THEN encode({column}) END")]
    float_type = "FLOAT" if dtype == pa.float32() else "DOUBLE"
    to_float = _Conversion("label", t"nullif(TRY_CAST({column} AS {float_type}), 'NaN')")
    if pa.types.is_floating(dtype):
        return [to_float]
    if pa.types.is_integer(dtype) or pa.types.is_decimal(dtype):
        # DOUBLE alone would merge large integers, and an integer type would round a fraction.
        integer = t"TRY_CAST(regexp_extract({column}, {_INTEGER_PATTERN:literal}) AS HUGEINT)"
        return [_Conversion("label", integer), to_float]
    if pa.types.is_timestamp(dtype) or pa.types.is_date(dtype):
        return _list_date_conversions(dtype, column)
    return [_Conversion("label", t"TRY(cast_to_type({column}, label))")]


def _list_date_conversions(dtype: pa.DataType, column: str) -> list[_Conversion]:
    # DuckDB would parse 01/02/24 as a date in the year 1.
    date_pattern = f"{YEAR_FIRST_DATE}|(?i)infinity"
    date = t"CASE WHEN regexp_matches({column}, {date_pattern:literal}) THEN {column} END"
    has_offset = t"regexp_matches({column}, {_UTC_OFFSET_PATTERN:literal})"
    if pa.types.is_timestamp(dtype) and dtype.tz:
        zone_suffix = dtype.tz if dtype.tz[0] in "+-" else f" {dtype.tz}"
        local_time = t"TRY_CAST({date} AS TIMESTAMP)::VARCHAR || {zone_suffix:literal}"
        timestamp = t"CASE WHEN {has_offset} THEN {date} ELSE {local_time} END"
        return [_Conversion("label", t"TRY_CAST({timestamp} AS TIMESTAMPTZ)")]
    timestamp = t"CASE WHEN NOT {has_offset} THEN {date} END"
    to_microseconds = _Conversion("label::TIMESTAMP", t"TRY_CAST({timestamp} AS TIMESTAMP)")
    if dtype == pa.timestamp("ns"):
        return [_Conversion("label", t"TRY_CAST({timestamp} AS TIMESTAMP_NS)"), to_microseconds]
    return [to_microseconds]
