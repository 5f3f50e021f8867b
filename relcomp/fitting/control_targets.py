"""`Control`: target counts or sums for the cells that it lists, each with a standard error.

A control consists of arrays and belongs to no database. A fit serialises its controls in its
metadata, so that a population of a saved fit can still meet them.
"""

from collections.abc import Mapping
from copy import replace
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from relcomp.arrays import FloatArray, IntArray, Mask, factorize_rows
from relcomp.engine.engine import Engine
from relcomp.errors import InputError, format_list
from relcomp.fitting.fit_report import format_count
from relcomp.fitting.indexed_cells import Cells
from relcomp.labels.domain import STRING_DTYPE, Domain
from relcomp.labels.encoding import EncodedColumn, encode_column
from relcomp.labels.near_matches import find_near_matches
from relcomp.labels.number_patterns import has_ambiguous_points
from relcomp.lazy_imports import pd
from relcomp.model.term_metadata import NO_ORIGIN, Origin, rename_keys

type Columns = Mapping[str, EncodedColumn]


@dataclass(frozen=True, eq=False)
class Members:
    """The amounts that each record's members, such as a household's persons, add to each cell.

    Records whose members add the same amounts form an equivalence class. Class 0 adds nothing.

    Attributes:
        on: The variable that identifies a record.
        owners: The labels of `on`.
        owner_classes: The class of each of `owners`.
        columns: The members' variables. With `row_classes` and `amounts`, they form one table of
            the amount that each class adds to each cell.
        is_summed: Whether the amounts are sums of a variable of the members, and not counts.
    """

    on: str
    owners: Domain
    owner_classes: IntArray
    columns: Columns
    row_classes: IntArray
    amounts: FloatArray
    is_summed: bool

    @classmethod
    def from_rows(
        cls,
        on: str,
        owners: EncodedColumn,
        columns: Columns,
        amounts: FloatArray | None,
        is_counted: Mask,
    ) -> Members:
        """Aggregate the rows marked `is_counted` of a table with one row per member."""
        keys = [codes[is_counted] for _, codes in (owners, *columns.values())]
        grouping = factorize_rows(keys, len(keys[0]))
        counted_amounts = None if amounts is None else amounts[is_counted]
        sums = np.bincount(grouping.group_ids, counted_amounts).astype(float)
        first_rows = grouping.find_first_rows()
        owner_codes, *cell_codes = (codes[first_rows] for codes in keys)
        # Records are equivalent if the hashes of their rows have the same sum.
        hashes = pd.util.hash_pandas_object(
            pd.DataFrame(dict(enumerate([sums, *cell_codes]))), index=False
        )
        # Index 0 represents the records without members, so owners start at 1.
        signatures = np.zeros(owners.domain.size + 1, np.uint64)
        np.add.at(signatures, owner_codes + 1, hashes.to_numpy())
        classes = factorize_rows([pd.factorize(signatures)[0]], len(signatures))
        row_classes = classes.group_ids[owner_codes + 1]
        is_representative = classes.find_first_rows()[row_classes] == owner_codes + 1
        return cls(
            on=on,
            owners=owners.domain,
            owner_classes=classes.group_ids[1:].astype(np.int32),
            columns={
                variable: EncodedColumn(domain, codes[is_representative])
                for (variable, (domain, _)), codes in zip(columns.items(), cell_codes, strict=True)
            },
            row_classes=row_classes[is_representative].astype(np.int32),
            amounts=sums[is_representative],
            is_summed=amounts is not None,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Control:
    """Targets for `fit_margins` and `reweight`. Use `control` to get one.

    Attributes:
        name: The file that it was read from, or None.
        of: The variable whose sums the targets are, or None if they are counts.
        variables: The variables that define its cells.
    """

    name: str | None
    columns: Columns
    target: FloatArray
    sd: FloatArray
    of: str | None = None
    members: Members | None = None
    # The number of members with a label that the control does not list.
    free_member_count: int = field(default=0, kw_only=True)
    # The number of members that lack each variable, of those with no target for a missing label.
    member_gap_counts: Mapping[str, int] = field(default_factory=dict, kw_only=True)
    # If members lack a label, the same control with all members, including those that it omits.
    with_all_members: Control | None = field(default=None, kw_only=True)
    # Whether it had `members` before its fit was saved or pickled.
    is_redacted: bool = field(default=False, kw_only=True)
    # Set if it was read from a model. A fit copies it to its own term.
    origin: Origin = field(default=NO_ORIGIN, kw_only=True)

    @property
    def variables(self) -> tuple[str, ...]:
        return tuple(self.columns)

    @property
    def counts_records(self) -> bool:
        """Whether each record adds 1 or 0 to a target, and not an amount or a member count."""
        return not (self.of or self.members)

    @property
    def record_variables(self) -> list[str]:
        """The cell variables that belong to the records, and not to the members."""
        return [v for v in self.columns if not (self.members and v in self.members.columns)]

    @property
    def record_amounts(self) -> list[str]:
        """`[of]` if `of` is a variable of the records, and otherwise an empty list."""
        return [self.of] if self.of and not (self.members and self.members.is_summed) else []

    @property
    def required_variables(self) -> list[str]:
        """All variables that the records must have."""
        on = [self.members.on] if self.members else []
        return list(dict.fromkeys([*self.record_variables, *self.record_amounts, *on]))

    def to_cells(self, engine: Engine) -> Cells:
        return Cells(engine, dict(self.columns.items()), self.target)

    def _rename_variables(self, names: Mapping[str, str]) -> Control:
        members = self.members and replace(
            self.members,
            on=names.get(self.members.on, self.members.on),
            columns=rename_keys(self.members.columns, names),
        )
        of = self.of and names.get(self.of, self.of)
        return replace(self, columns=rename_keys(self.columns, names), of=of, members=members)

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            deserialize_control,
            (self.name, serialize_control(self)),
            {
                "free_member_count": self.free_member_count,
                "member_gap_counts": self.member_gap_counts,
                "with_all_members": self.with_all_members,
            },
        )

    def __repr__(self) -> str:
        measure_text = f"sum of {self.of!r}" if self.of else "count"
        members_text = f" over the members by {self.members.on!r}" if self.members else ""
        cells_text = f"{format_count(len(self.target), 'cell')} of {format_list(self.columns)}"
        scope_text = cells_text if self.columns else "all"
        soft_count = int(np.count_nonzero(self.sd))
        softness_text = {len(self.sd): "soft", 0: "hard"}.get(soft_count, f"{soft_count:,} soft")
        return (
            f"Control: the {measure_text}{members_text} in {scope_text}, "
            f"total {self.target.sum():,.10g}, {softness_text}"
        )


def parse_numeric_labels(domain: Domain, variable: str) -> FloatArray:
    """Return the numeric value of each label of `domain`, with 0 for a missing label."""
    labels = domain.labels
    if labels.type == STRING_DTYPE and has_ambiguous_points(labels):
        raise InputError(
            f"of={variable!r} needs numbers, but the points in its labels may separate thousands, "
            "as in 1.500.",
            "Remove the thousands separators.",
        )
    try:
        if pa.types.is_temporal(labels.type):
            raise pa.ArrowInvalid(f"a {labels.type}")
        values: FloatArray = labels.cast(pa.float64(), safe=False).fill_null(0).to_numpy()
    except pa.ArrowInvalid, pa.ArrowNotImplementedError:
        values = pd.to_numeric(
            pd.Series(domain.canonical_strings.to_pylist()), errors="coerce"
        ).to_numpy(float)
    for code in np.flatnonzero(~np.isfinite(values))[:1]:
        raise InputError(
            f"of={variable!r} needs finite numbers, but that variable has the label "
            f"{domain.get_label(int(code))!r}.",
            "Correct it, or make it missing.",
        )
    return values


def check_near_labels(
    name: str, variable: str, listed_domain: Domain, actual_domain: Domain, subject: str
) -> None:
    """Raise if labels differ only by case, spaces or zeros, or if the domains are disjoint.

    `subject` introduces a label of `actual_domain` in the message, as in "a record has".
    """
    if actual_domain is listed_domain:
        return
    unlisted = actual_domain.list_near_match_candidates(listed_domain)
    if not unlisted:
        return
    codes = find_near_matches(
        pa.array(unlisted, STRING_DTYPE), listed_domain.canonical_strings, strip_zeros=True
    )
    for text, code in zip(unlisted, codes.tolist(), strict=True):
        if code >= 0:
            listed_label = listed_domain.canonical_strings[code].as_py()
            raise InputError(
                f"{name} lists {variable} = {listed_label!r}, but {subject} {text!r}, which "
                "would be left free.",
                "Use the same spelling in both. If the labels do differ, list both.",
            )
    if (listed_domain.map_codes_to(actual_domain) < 0).all():
        labels = format_list(listed_domain.canonical_strings.to_pylist())
        raise InputError(
            f"{name} lists {variable} = {labels}, which no row has, whereas {subject} "
            f"{unlisted[0]!r}.",
            "Use the same labels in both, or omit the control.",
        )


def serialize_control(control: Control) -> dict[str, Any]:
    """Return `control` as JSON values. The keys are part of the stored format."""
    names = [*control.columns, control.of, control.members and control.members.on]
    serialized: dict[str, Any] = {
        "names": names,
        "columns": [
            (names.index(v), _serialize_column(*column)) for v, column in control.columns.items()
        ],
        "target": control.target.tolist(),
        "sd": control.sd.tolist(),
    }
    if control.is_redacted:
        # Without this key, a release that predates redaction would read a count of records.
        serialized["members"] = {"is_redacted": True}
    if members := control.members:
        serialized["members"] = {
            "owners": _serialize_labels(members.owners),
            "kinds": members.owner_classes.tolist(),
            "columns": [
                (names.index(v), _serialize_column(*column))
                for v, column in members.columns.items()
            ],
            "kind": members.row_classes.tolist(),
            "amount": members.amounts.tolist(),
            "is_summed": members.is_summed,
        }
    return serialized


def deserialize_control(name: str | None, serialized: Mapping[str, Any]) -> Control:
    members, (*names, of, on) = None, serialized["names"]
    member_fields = serialized.get("members", {})
    is_redacted = member_fields.get("is_redacted", False)
    if member_fields and not is_redacted:
        owners, codes = _deserialize_labels(member_fields["owners"])
        owner_classes = np.empty(owners.size, np.int32)
        owner_classes[codes] = member_fields["kinds"]
        row_classes = np.array(member_fields["kind"], np.int32)
        amounts = np.array(member_fields["amount"], float)
        members = Members(
            on,
            owners,
            owner_classes,
            _deserialize_columns(member_fields, names),
            row_classes,
            amounts,
            member_fields["is_summed"],
        )
    target, sd = np.array(serialized["target"], float), np.array(serialized["sd"], float)
    return Control(
        name,
        _deserialize_columns(serialized, names),
        target,
        sd,
        of,
        members,
        is_redacted=is_redacted,
    )


def _serialize_column(domain: Domain, codes: IntArray) -> dict[str, Any]:
    used_codes, indices = np.unique(codes, return_inverse=True)
    return {"labels": _serialize_labels(domain.select_codes(used_codes)), "codes": indices.tolist()}


def _serialize_labels(domain: Domain) -> list[Any]:
    dtype = domain.dtype
    is_json_native = pa.types.is_signed_integer(dtype) or pa.types.is_boolean(dtype)
    is_json_native = is_json_native or (
        dtype == pa.float64() and pc.all(pc.is_finite(domain.labels)).as_py()
    )
    return list((domain.labels if is_json_native else domain.canonical_strings).to_pylist())


def _deserialize_labels(labels: list[Any]) -> EncodedColumn:
    return encode_column(pa.chunked_array([pa.array(labels)]))


def _deserialize_columns(serialized: Mapping[str, Any], names: list[str]) -> Columns:
    columns = {}
    for name_index, column in serialized["columns"]:
        domain, codes = _deserialize_labels(column["labels"])
        columns[names[name_index]] = EncodedColumn(
            domain, codes[np.array(column["codes"], np.intp)]
        )
    return columns
