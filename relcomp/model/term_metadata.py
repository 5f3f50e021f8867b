"""Typed metadata of a term: its origin, and what saving or pickling may write of it.

Metadata that refers to variables has three methods. `rename` applies a renaming, `redact` removes
what a saved model must not contain, and `serialize` returns the values of the stored format.
"""

from collections.abc import Collection, Mapping, Sequence
from copy import replace
from dataclasses import dataclass
from enum import Enum, Flag, auto
from pathlib import PureWindowsPath
from typing import Any, Protocol


class Provenance(Enum):
    """Which excluded data a table may still contain, and saving must therefore remove.

    Conditioning filters rows but does not shrink the domains, and a computed table inherits them.
    """

    # Every label and row may be saved.
    UNCONDITIONED = auto()
    # Only the labels that occur in its rows may be saved.
    CONDITIONED = auto()
    # Only the rows that the tables before it reach may be saved.
    HAS_UNREACHABLE_ROWS = auto()


class Origin(Flag):
    """How a term differs from an observed table, which bounds must know. The names are saved."""

    REPAIRED = auto()
    SMOOTHED = auto()
    LEARNT = auto()
    # It was harmonized, or is the fitted value of a soft control.
    ADJUSTED = auto()
    # It was conditioned on evidence that it no longer holds.
    CONDITIONED = auto()
    # It may rest on the assumptions of a model that it no longer refers to.
    COMPUTED = auto()


NO_ORIGIN = Origin(0)


@dataclass(frozen=True)
class RecordWeight:
    """The weight of one effective record. `is_doubtful` is set if the weights may be counts."""

    value: float
    is_doubtful: bool = False


@dataclass(frozen=True)
class RepairMetadata:
    """The share of the mass that each repair affected, by backoff set, "dropped" or "kept".

    `scopes` has the variables of each table of the repaired sequence, if the term's base still is
    that sequence.
    """

    masses: Mapping[tuple[str, ...] | str, float]
    scopes: tuple[tuple[str, ...], ...] = ()

    def rename(self, names: Mapping[str, str]) -> RepairMetadata:
        return RepairMetadata(
            {
                repair if isinstance(repair, str) else rename_variables(repair, names): mass
                for repair, mass in self.masses.items()
            },
            tuple(rename_variables(scope, names) for scope in self.scopes),
        )

    def redact(self, variables: Collection[str]) -> RepairMetadata:
        """Return a copy without the backoff sets that have a variable outside `variables`."""
        return RepairMetadata(
            {
                repair: mass
                for repair, mass in self.masses.items()
                if isinstance(repair, str) or all(v in variables for v in repair)
            },
            self.scopes,
        )

    def serialize(self) -> list[Any]:
        return list(self.masses.items())

    @classmethod
    def deserialize(cls, entries: Sequence[Any], scopes: Sequence[Any]) -> RepairMetadata:
        masses = {key if isinstance(key, str) else tuple(key): mass for key, mass in entries}
        return cls(masses, tuple(map(tuple, scopes)))


class FitRecord(Protocol):
    """The interface of a fit's metadata, which the `fitting` package implements."""

    def rename(self, names: Mapping[Any, str]) -> FitRecord: ...

    def redact(self) -> FitRecord: ...

    def serialize(self) -> dict[str, Any]: ...


@dataclass(frozen=True, kw_only=True)
class TermMetadata:
    """The properties of a term other than its value.

    Attributes:
        provenance: Applies to tables. The default is safe, so code must opt in to saving labels.
        prior: The count that smoothing added to every cell, if the term is smoothed.
        smoothed_variables: The smoothed variables of a table that is a marginal of such a term.
        record_weight: Set if a table was loaded from weighted records.
        parents: Set if a derived term is a conditional table, to the variables that are given.
            Its base then holds their counts, and must not be saved.
        repairs: Set if the term is a repaired composition.
        fit: Set if the term is a fit.
        origin: Set if the term is not simply observed, or derived from its base.
        has_omitted_replicates: Set if the term depends on a survey whose replicate weights were
            omitted by saving or pickling, so that its sampling error is unknown.
    """

    provenance: Provenance = Provenance.CONDITIONED
    prior: float | None = None
    smoothed_variables: frozenset[str] = frozenset()
    record_weight: RecordWeight | None = None
    parents: frozenset[str] = frozenset()
    repairs: RepairMetadata | None = None
    fit: FitRecord | None = None
    origin: Origin = NO_ORIGIN
    has_omitted_replicates: bool = False

    def rename(self, names: Mapping[str, str]) -> TermMetadata:
        return replace(
            self,
            smoothed_variables=frozenset(rename_variables(self.smoothed_variables, names)),
            parents=frozenset(rename_variables(self.parents, names)),
            repairs=self.repairs and self.repairs.rename(names),
            fit=self.fit and self.fit.rename(names),
        )

    def redact(self, variables: Collection[str]) -> TermMetadata:
        """Return the metadata of the term over `variables` after its tables are redacted."""
        return replace(
            self,
            provenance=Provenance.UNCONDITIONED,
            parents=frozenset(),
            repairs=self.repairs and self.repairs.redact(variables),
            fit=self.fit and self.fit.redact(),
        )

    def serialize(self, variables: Sequence[str]) -> dict[str, Any]:
        """Return the `notes` of the stored term over `variables`.

        The stored term's `suspect` flag holds the rest of `provenance`.
        """
        notes: dict[str, Any] = {
            "overreaching": self.provenance is Provenance.HAS_UNREACHABLE_ROWS or None,
            "smoothed": self.prior,
            "smoothed_at": [i for i, v in enumerate(variables) if v in self.smoothed_variables]
            or None,
            "parents": sorted(self.parents) or None,
            "repairs": self.repairs and self.repairs.serialize(),
            "repaired_scopes": (self.repairs and self.repairs.scopes) or None,
            "origin": [flag.name for flag in self.origin] or None,
            "omitted_replicates": self.has_omitted_replicates or None,
        }
        if weight := self.record_weight:
            notes["doubtful_record_weight" if weight.is_doubtful else "record_weight"] = (
                weight.value
            )
        notes |= self.fit.serialize() if self.fit else {}
        return {key: value for key, value in notes.items() if value is not None}

    @classmethod
    def deserialize(
        cls,
        notes: Mapping[str, Any],
        variables: Sequence[str],
        fit: FitRecord | None,
        *,
        is_suspect: bool,
    ) -> TermMetadata:
        provenance = Provenance.CONDITIONED if is_suspect else Provenance.UNCONDITIONED
        weight = notes.get("record_weight", notes.get("doubtful_record_weight"))
        return cls(
            provenance=Provenance.HAS_UNREACHABLE_ROWS if "overreaching" in notes else provenance,
            prior=notes.get("smoothed"),
            smoothed_variables=frozenset(variables[i] for i in notes.get("smoothed_at", ())),
            record_weight=weight and RecordWeight(weight, "record_weight" not in notes),
            parents=frozenset(notes.get("parents", ())),
            repairs=RepairMetadata.deserialize(notes["repairs"], notes.get("repaired_scopes", ()))
            if "repairs" in notes
            else None,
            origin=Origin(sum(Origin[name].value for name in notes.get("origin", ()))),
            fit=fit,
            has_omitted_replicates="omitted_replicates" in notes,
        )


def rename_variables(variables: Collection[str], names: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(names.get(variable, variable) for variable in variables)


def rename_keys[K, V](mapping: Mapping[K, V], names: Mapping[Any, K]) -> dict[K, V]:
    return {names.get(variable, variable): value for variable, value in mapping.items()}


def strip_directory(source: str | None) -> str | None:
    """Return the file name of `source`, splitting at both slashes and backslashes."""
    return source and PureWindowsPath(source).name
