"""Stored tables of a domain: its labels by code, and the mapping of its codes to another domain."""

import hashlib
from collections.abc import Callable, Iterable
from functools import partial
from string.templatelib import Template

import pyarrow as pa

from relcomp.labels.domain import Domain, to_canonical_strings
from relcomp.sql.label_bitmaps import build_expansion_sql, build_lookup_sql, get_integer_type
from relcomp.sql.steps import Column, SqlStep, Step, StoredTable
from relcomp.sql.templates import parse_template

# Converts labels for output, for example to the strings of a CSV file.
type LabelTransform = Callable[[pa.Array], pa.Array]


def build_label_table(domain: Domain, transform: LabelTransform | None = None) -> Step:
    """Return the table (code, label) of `domain`, with `transform` applied to the labels."""
    if domain.label_table and transform in (None, to_canonical_strings):
        return domain.label_table
    columns = (Column("code", "code", domain, domain.size, 1),)
    if domain.bitmaps and not transform:
        select = build_expansion_sql(domain, range(domain.size))
        return _build_select_step("labels", select, columns, domain.size, is_full=True)
    return StoredTable(
        name=f"{transform.__name__ if transform else 'labels'}_{domain.name}",
        columns=columns,
        weight=None,
        row_count=domain.size,
        max_rows=domain.size,
        is_full=True,
        owners=(domain,),
        load_rows=partial(domain.build_label_rows, transform),
    )


def build_label_lists(
    domains: Iterable[Domain],
) -> tuple[StoredTable, dict[Domain, tuple[str, int]]]:
    """Return a one-row table with the labels of all `domains`, in one list column per dtype.

    Also return each domain's column name and the 1-based list index of its code 0.
    """
    domains_by_dtype: dict[pa.DataType, list[Domain]] = {}
    for domain in dict.fromkeys(domains):
        domains_by_dtype.setdefault(domain.sql_labels.type, []).append(domain)
    domains_by_column = {
        f"labels{index}": group for index, group in enumerate(domains_by_dtype.values())
    }
    offsets = {}
    for column, group in domains_by_column.items():
        start = 1
        for domain in group:
            offsets[domain] = column, start
            start += domain.size

    def build_list_array(group: list[Domain]) -> pa.Array:
        labels = pa.concat_arrays([domain.sql_labels for domain in group])
        return pa.LargeListArray.from_arrays([0, len(labels)], labels)

    digest = hashlib.sha256(" ".join(domain.name for domain in offsets).encode()).hexdigest()
    table = StoredTable(
        name=f"label_lists_{digest[:16]}",
        columns=(),
        weight=None,
        row_count=1,
        max_rows=1,
        owners=tuple(offsets),
        load_rows=lambda: pa.table(
            {column: build_list_array(group) for column, group in domains_by_column.items()}
        ),
    )
    return table, offsets


def build_recoding_table(source: Domain, target: Domain) -> Step:
    """Return the table (old, new) of the codes that equal labels have in `source` and `target`."""
    row_count = min(source.size, target.size)
    columns = (
        Column("old", "old", source, row_count, 1),
        Column("new", "new", target, row_count, 1),
    )
    if source.bitmaps or target.bitmaps:
        is_reversed = not target.bitmaps or bool(source.bitmaps and source.size > target.size)
        select = (
            _build_bitmap_recoding_sql(target, source, "new", "old")
            if is_reversed
            else _build_bitmap_recoding_sql(source, target, "old", "new")
        )
        return _build_select_step("recoding", select, columns, row_count, is_reusable=True)
    is_text_key = bool(source.label_table or target.label_table)
    if is_text_key or not (source.has_local_labels or target.has_local_labels):
        key_column = "label" if is_text_key or source.dtype == target.dtype else "spelling"
        a, b = (
            build_label_table(domain, to_canonical_strings if is_text_key else None)
            for domain in (source, target)
        )
        select = (
            t"SELECT a.code AS old, b.code AS new\n"
            t"FROM {a} AS a JOIN {b} AS b"
            t" ON a.{key_column} IS NOT DISTINCT FROM b.{key_column}"
        )
        return _build_select_step("recoding", select, columns, row_count, is_reusable=True)
    return StoredTable(
        name=f"recode_{source.name}_{target.name}",
        columns=columns,
        weight=None,
        row_count=row_count,
        max_rows=row_count,
        owners=(source, target),
        load_rows=lambda: pa.table(source.match_codes(target), ["old", "new"]),
    )


def _build_bitmap_recoding_sql(
    probe: Domain, keys: Domain, probe_column: str, key_column: str
) -> Template:
    """Return a SELECT that looks up each label of `probe` in the bitmaps of `keys`."""
    if probe.dtype == keys.dtype and probe.objects is None:
        integers = t"{build_label_table(probe)}"
    else:
        labels = build_label_table(probe, None if probe.bitmaps else to_canonical_strings)
        value = t"TRY_CAST(label AS {get_integer_type(keys.dtype)})"
        # The cast also accepts "07" and "7.0", which are different labels from 7.
        integers = (
            t"(SELECT code, {value} AS label FROM {labels} AS t "
            t"WHERE CAST({value} AS VARCHAR) IS NOT DISTINCT FROM CAST(t.label AS VARCHAR))"
        )
    code, condition = build_lookup_sql(keys, "a.label", "b")
    return (
        t"SELECT old, new FROM (\n"
        t"  SELECT a.code AS {probe_column}, {code} AS {key_column}\n"
        t"  FROM {integers} AS a JOIN {keys.bitmaps} AS b ON {condition}\n"
        t") WHERE {key_column} IS NOT NULL"
    )


def _build_select_step(
    name: str, select: Template, columns: tuple[Column, ...], row_count: int, **flags: bool
) -> SqlStep:
    parts, inputs = parse_template(select)
    return SqlStep(
        name=name,
        columns=columns,
        weight=None,
        row_count=row_count,
        max_rows=row_count,
        parts=parts,
        inputs=inputs,
        processed_rows=max(row_count, sum(step.row_count for step in inputs)),
        **flags,
    )
