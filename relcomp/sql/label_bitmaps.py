"""SQL for a set of integers that is stored as bitmaps, one for each block of 64 with a member.

A bitmap table has the columns (block, bits, first_code). The code of a label is its rank:
`first_code` plus the number of lower bits that are set. So dense keys are looked up in a table of
a 64th of their number. The missing label is bit 0 of the block NULL.
"""

from string.templatelib import Template

import pyarrow as pa

from relcomp.labels.domain import Domain
from relcomp.sql.templates import SqlFragment

BLOCK_SHIFT = 6
BLOCK_SIZE = 1 << BLOCK_SHIFT


def get_integer_type(dtype: pa.DataType) -> str:
    return "UBIGINT" if dtype == pa.uint64() else "BIGINT"


def build_block_sql(label: SqlFragment) -> Template:
    # DuckDB knows the range of a quotient, unlike that of a shift, and then groups by an array.
    negative, other = t"({label} + 1) // {BLOCK_SIZE} - 1", t"{label} // {BLOCK_SIZE}"
    return t"CAST(CASE WHEN {label} < 0 THEN {negative} ELSE {other} END AS BIGINT)"


def build_bit_sql(label: SqlFragment) -> Template:
    """Return SQL for the bitmap that has only `label`."""
    last = BLOCK_SIZE - 1
    # A left shift is slower, because DuckDB tests it for overflow.
    shift = t"CAST(coalesce((~({label})) & {last}, {last}) AS UBIGINT)"
    return t"(CAST({1 << last} AS UBIGINT) >> {shift})"


def build_rank_sql(bit: SqlFragment, alias: str) -> Template:
    """Return SQL for the number of labels before `bit` of the bitmap `alias`."""
    return t"{alias}.first_code + bit_count({alias}.bits & ({bit} - 1))"


def build_lookup_sql(domain: Domain, label: SqlFragment, alias: str) -> tuple[Template, Template]:
    """Return SQL for the code of `label` or NULL, and the condition that joins its bitmap."""
    bit = build_bit_sql(label)
    operator = "IS NOT DISTINCT FROM" if domain.has_missing else "="
    return (
        t"CASE WHEN ({alias}.bits & {bit}) <> 0 THEN {build_rank_sql(bit, alias)} END",
        t"{alias}.block {operator} {build_block_sql(label)}",
    )


def build_expansion_sql(domain: Domain, codes: range) -> Template:
    """Return a SELECT of (code, label) for `codes` and possibly a few codes around them."""
    integer = get_integer_type(domain.dtype)
    # Only the bits between the lowest and the highest set bit are tried. log2 may round up.
    lowest = t"bit_count(xor(bits, bits - 1)) - 1"
    highest = t"least(CAST(floor(log2(bits)) AS BIGINT), {BLOCK_SIZE - 1})"
    bit = build_bit_sql("bit_index")
    return (
        t"SELECT {build_rank_sql(bit, 'b')} AS code, "
        t"CAST(block AS {integer}) * {BLOCK_SIZE} + CAST(bit_index AS {integer}) AS label\n"
        t"FROM (SELECT *, unnest(range({lowest}, {highest} + 1)) AS bit_index "
        t"FROM {domain.bitmaps} "
        t"WHERE first_code > {codes.start - BLOCK_SIZE} AND first_code < {codes.stop}) AS b\n"
        t"WHERE (bits & {bit}) <> 0"
    )
