"""Random records: the logic of `sample` and `impute`."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cache, cached_property
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from relcomp.api.argument_checks import (
    check_choice,
    is_integer,
    resolve_seed,
    to_list,
    to_local_source,
)
from relcomp.api.lazy_table import Table, check_sort_flag
from relcomp.api.validity_report import check_valid
from relcomp.arrays import Mask
from relcomp.engine import fetching
from relcomp.errors import InputError, TooLargeError, format_list
from relcomp.hints import Option
from relcomp.inference.cases.case_encoding import UNOBSERVED, EncodedCases, encode_cases
from relcomp.io.readers import ReadOptions
from relcomp.io.writers.export import export_arrow_table
from relcomp.lazy_imports import pd
from relcomp.model.model import Model
from relcomp.sampling.ancestral_sampling import MAX_SAMPLE_SIZE, build_record_range, sample_records
from relcomp.sampling.gap_filling import find_gaps
from relcomp.sampling.imputation import Imputation, build_unmatched_error, impute_variables
from relcomp.sampling.missing_labels import (
    exclude_missing_labels,
    find_variable_with_missing_draws,
    has_missing_label,
)
from relcomp.sampling.record_snapshot import RecordSnapshot
from relcomp.sampling.systematic_sampling import MAX_BALANCED_SAMPLE_SIZE
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from relcomp.api.database import Database


def build_sample_table(
    database: Database, model: Model, n: int, seed: int | None, balanced: bool
) -> Table:
    """Check the arguments of `Distribution.sample`. The records are drawn on the first read."""
    if not is_integer(n):
        raise InputError(f"The number of records, n, must be a non-negative integer, not {n!r}.")
    if not isinstance(balanced, bool | np.bool_):
        raise InputError(
            f"`balanced` must be True or False, not {balanced!r}.",
            "To choose the margins that integer counts meet, use population(n, balance=...).",
        )
    if n > (limit := MAX_BALANCED_SAMPLE_SIZE if balanced else MAX_SAMPLE_SIZE):
        description = "balanced sample" if balanced else "sample"
        raise TooLargeError(
            f"A {description} has at most {limit:,} records, and n is {n:,}.", "Reduce n."
        )
    resolved_seed = resolve_seed(seed)

    def build_output() -> Output:
        check_valid(database, model)
        return sample_records(model, int(n), resolved_seed, balanced=balanced)

    return Table(database, build_output)


def build_imputed_table(
    database: Database,
    model: Model,
    records: object,
    variables: str | Iterable[str],
    seed: int | None,
    unmatched: str,
    missing: str | None,
    options: ReadOptions,
) -> Imputed:
    """Check the arguments of `Distribution.impute`, and copy and encode `records`."""
    check_choice("unmatched", unmatched, ("error", "keep"))
    if missing is not None:
        check_choice("missing", missing, ("label", "unobserved"))
    schema, resolved_seed = model.schema, resolve_seed(seed)
    drawn_variables = schema.check_variables(to_list(variables))
    if not drawn_variables:
        raise InputError(
            "`variables` is empty.",
            f"Name the variables to draw, from {format_list(schema.variables, 30)}.",
        )
    snapshot = RecordSnapshot(to_local_source(records), **options)
    snapshot.match_names(schema.variables)
    snapshot.check_columns(schema.variables, drawn_variables)
    cases = encode_cases(snapshot.frame, model, missing_is_label=missing != "unobserved")
    gaps = _find_gaps_to_fill(snapshot, cases, drawn_variables, missing_is_label=missing == "label")
    for variable in gaps.keys() & cases.codes.keys():
        snapshot.check_fillable(variable)
        cases.codes[variable][gaps[variable]] = UNOBSERVED
    excludes_missing = _must_exclude_missing_labels(database, model, cases, gaps, missing)

    def compute_draws() -> Imputation:
        check_valid(database, model)
        source = exclude_missing_labels(model, gaps) if excludes_missing else model
        return impute_variables(source, cases, gaps, resolved_seed)

    return Imputed(
        database,
        snapshot,
        cases,
        [variable for variable in drawn_variables if variable not in cases.codes],
        compute_draws,
        keep_unmatched=unmatched == "keep",
        excludes_missing=excludes_missing,
    )


def _find_gaps_to_fill(
    records: RecordSnapshot,
    cases: EncodedCases,
    variables: Sequence[str],
    *,
    missing_is_label: bool,
) -> dict[str, Mask]:
    """Return the mask of the records that lack each variable. A complete column has no entry."""
    gaps = {}
    for variable in variables:
        if variable not in cases.codes:
            gaps[variable] = np.broadcast_to(True, records.row_count)
        elif not (missing_is_label and has_missing_label(cases.domains[variable])):
            # The codes do not distinguish a gap from a label that a smoothed model lacks.
            mask = find_gaps(records.frame.columns[variable])
            gaps |= {variable: mask} if mask.any() else {}
    return gaps


def _must_exclude_missing_labels(
    database: Database,
    model: Model,
    cases: EncodedCases,
    gaps: Mapping[str, Mask],
    missing: str | None,
) -> bool:
    """Return whether a draw could be a missing label that the policy `missing` does not allow.

    Raises:
        InputError: A draw could be the missing label, and `missing` is None.
    """
    domains = model.schema.get_output_domains(gaps).values()
    if missing == "label" or not cases.case_count or not any(map(has_missing_label, domains)):
        return False
    variable = find_variable_with_missing_draws(check_valid(database, model), cases, gaps)
    if variable is not None and missing is None:
        raise InputError(
            f"A draw of {variable!r} could be the missing label, which is one of its labels in "
            "the model.",
            t"If a missing value is an answer that was not observed, pass "
            t"{Option('missing', repr('unobserved'))} to draw real labels only.",
            t"If it is a category, such as 'not applicable', pass "
            t"{Option('missing', repr('label'))}.",
        )
    return variable is not None


class Imputed(Table):
    """A user's records with the variables that were drawn for them.

    Its rows are always in the records' order, so `sort` changes nothing.
    """

    def __init__(
        self,
        database: "Database",
        records: RecordSnapshot,
        cases: EncodedCases,
        new_variables: Sequence[str],
        compute_draws: Callable[[], Imputation],
        *,
        keep_unmatched: bool,
        excludes_missing: bool,
    ) -> None:
        self.database = database
        self._records, self._cases, self._keep_unmatched = records, cases, keep_unmatched
        self._new_variables, self._excludes_missing = new_variables, excludes_missing
        self._get_draws, self.unseen = cache(compute_draws), cases.unseen

    @property
    def given(self) -> tuple[str, ...]:
        """The records' columns that are evidence."""
        return tuple(self._cases.codes)

    @property
    def unmatched(self) -> list[int]:
        """The indices, from 0, of the records that need a draw and have none."""
        return list(self._get_draws().unmatched_indices)

    def _get_checked_draws(self) -> Imputation:
        draws = self._get_draws()
        if not self._keep_unmatched and draws.unmatched_indices:
            raise build_unmatched_error(
                self._records.frame,
                self._cases,
                draws.unmatched_indices,
                excludes_missing=self._excludes_missing,
            )
        return draws

    @cached_property
    def _filled_records(self) -> RecordSnapshot:
        draws = self._get_checked_draws()
        if variables := [v for v in draws.gaps if v not in self._new_variables]:
            return self._records.fill_gaps(draws.fetch_gap_draws(self._engine, variables))
        return self._records

    def _build_output(self) -> Output:
        return self._get_checked_draws().join_to_records(
            self._new_variables, *self._filled_records.to_database(self._engine)
        )

    def _build_drawn_columns(self) -> Output:
        return self._get_checked_draws().join_to_records(
            self._new_variables, build_record_range(self._engine, self._records.row_count)
        )

    def to_pandas(self, *, sort: bool = False) -> pd.DataFrame:
        """Return the rows as a DataFrame, with the dtypes and index of a DataFrame source."""
        check_sort_flag(sort)
        records = self._filled_records.to_pandas()
        if not self._new_variables:
            return records
        draws = fetching.fetch_dataframe(self._engine, self._build_drawn_columns(), sort=False)
        return pd.concat([records, draws.set_axis(records.index)], axis=1)

    def to_arrow(self, *, sort: bool = False) -> pa.Table:
        """Return the rows as an Arrow table."""
        check_sort_flag(sort)
        records = self._filled_records.to_arrow()
        if not self._new_variables:
            return records
        draws = fetching.fetch_arrow_table(self._engine, self._build_drawn_columns(), sort=False)
        schema = pa.schema([*records.schema, *draws.schema])
        return pa.Table.from_arrays([*records.columns, *draws.columns], schema=schema)

    def to_parquet(self, path: str | os.PathLike[str], *, sort: bool = False) -> None:
        """Write the rows of `to_arrow` to a Parquet file, which is written atomically."""
        export_arrow_table(self.to_arrow(sort=sort), path)

    def num_rows(self) -> int:
        """Return the number of records."""
        return self._get_checked_draws().record_count

    def _format_heading(self) -> list[str]:
        title = f"{self._records.row_count:,} records with draws given {format_list(self.given)}"
        return [title, *self._cases.summary_lines]
