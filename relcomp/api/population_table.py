"""Integer populations: the logic of `population`, and its result type."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple, Unpack

import numpy as np

from relcomp.api.argument_checks import (
    is_whole_number,
    resolve_seed,
    to_column_list,
    to_list,
    to_local_source,
)
from relcomp.api.cell_table import CellTable, build_not_converged_error
from relcomp.api.lazy_table import Table
from relcomp.api.validity_report import check_valid
from relcomp.arrays import IntArray, Mask
from relcomp.display.previews import Preview
from relcomp.errors import InputError
from relcomp.fitting.cell_comparison import Comparison
from relcomp.fitting.constraints import Constraint
from relcomp.fitting.diagnosis.cell_listing import Diagnosis
from relcomp.fitting.diagnosis.population_misses import (
    describe_population_failure,
    find_required_targets,
    summarise_misses,
)
from relcomp.fitting.fit_report import format_margin_name
from relcomp.fitting.indexed_cells import Cells
from relcomp.fitting.model_tables import build_model_table
from relcomp.fitting.recorded_targets import compare_targets, get_fit_report, rebuild_constraints
from relcomp.hints import Option
from relcomp.io.readers import ReadOptions
from relcomp.labels.canonical import check_variable_names, fold_name
from relcomp.model import derived_terms, queries
from relcomp.model.model import Model, Schema
from relcomp.sampling.balanced_population import BalanceConstraint, build_balanced_population
from relcomp.sampling.households import expand_records, join_members
from relcomp.sampling.record_snapshot import RecordSnapshot
from relcomp.sampling.rounding.balanced_rounding import compute_integer_tolerance
from relcomp.sampling.rounding.constraint_groups import ZERO_TOLERANCE, Priority
from relcomp.sampling.systematic_rounding import MAX_POPULATION_SIZE, build_population
from relcomp.sql.output import Output

if TYPE_CHECKING:
    from relcomp.api.database import Database


class RoundingResult(NamedTuple):
    """`miss_summary` is for the repr. `diagnosis` is set if a required target is missed."""

    output: Output
    record_count: int
    cells: Sequence[Comparison]
    miss_summary: Sequence[str] = ()
    diagnosis: Diagnosis | None = None
    residuals: Sequence[Comparison] = ()


def build_population_table(
    database: Database,
    model: Model,
    n: int | None,
    exact: str | Sequence[str],
    balance: Iterable[str | Iterable[str]] | None,
    seed: int | None,
) -> Population:
    """Check the arguments of `Distribution.population`. The rounding runs on the first read."""
    schema = model.schema
    check_variable_names(schema.variables, ["count"])
    exact_variables = schema.check_variables(to_list(exact))
    balance_sets = None
    if balance is not None:
        balance_sets = [schema.check_variables(names) for names in _parse_balance(balance)]
    requested_count = None if n is None else _parse_record_count(n)
    resolved_seed = resolve_seed(seed)

    def compute_rounding() -> RoundingResult:
        check_valid(database, model)
        record_count = requested_count
        if record_count is None:
            record_count = _get_default_record_count(queries.compute_total(model))
        return _round_population(model, record_count, exact_variables, balance_sets, resolved_seed)

    return Population(database, schema, compute_rounding)


class Population(Table):
    """Configurations and their integer `count`."""

    def __init__(
        self, database: "Database", schema: Schema, compute_rounding: Callable[[], RoundingResult]
    ) -> None:
        get_rounding = cache(compute_rounding)
        get_checked_rounding = partial(_check_targets, database, schema, get_rounding)
        super().__init__(database, lambda: get_checked_rounding().output)
        self._schema = schema
        self._get_rounding = get_rounding
        self._get_checked_rounding = get_checked_rounding

    def _build_preview(self) -> Preview:
        preview = super()._build_preview()
        # If the preview skipped the rounding as too costly, the summary must not start it.
        if not self._get_rounding.cache_info().currsize:
            return preview
        return preview._replace(lines=[*preview.lines, *self._get_rounding().miss_summary])

    @property
    def cells(self) -> CellTable:
        """Each balanced cell: `margin`, `cell`, its `target`, and the actual sum, `fitted`."""
        return CellTable(self.database, self._get_checked_rounding().cells, ("target", "fitted"))

    def records(self, number: str = "record") -> Table:
        """Return one row per record, in label order. The column `number` counts from 1.

        Raises:
            InputError: `number` is the name of a variable.
        """
        _check_number_column(number, self._schema.variables)
        return Table(
            self.database,
            lambda: expand_records(self._output, self._get_checked_rounding().record_count, number),
        )

    def members(
        self, source: object, on: str, number: str = "record", **options: Unpack[ReadOptions]
    ) -> Table:
        """Return the members of every record, such as a household's persons, in record order.

        The columns are `number`, as in `records`, and all those of the source.

        Args:
            source: A table with a row for each member of the survey's records.
            on: The variable, and the source's column, that identifies a member's record.
            options: Reading options; see `relcomp.io.readers.ReadOptions`.

        Raises:
            InputError: The source lacks `on`, has a column `number`, or has a member of no record.
        """
        member_records = RecordSnapshot(to_local_source(source), **options)
        member_records.match_names([on])
        _check_number_column(number, member_records.frame.columns)
        owners = member_records.encode_owner_column(
            on, self._schema.project([on]).get_output_domains()[on]
        )
        records = self.records(number)
        return Table(
            self.database,
            lambda: join_members(self._engine, records._output, member_records, on, owners),
        )


def _check_targets(
    database: Database, schema: Schema, get_rounding: Callable[[], RoundingResult]
) -> RoundingResult:
    """Return the rounding, or raise `NotConvergedError` if it misses a required target."""
    result = get_rounding()
    if result.diagnosis is None:
        return result
    best = Population(database, schema, lambda: result._replace(diagnosis=None))
    raise build_not_converged_error(database, result.diagnosis, result.residuals, best)


def _check_number_column(number: object, existing_names: Iterable[str]) -> None:
    if (
        not isinstance(number, str)
        or not number
        or fold_name(number) in map(fold_name, existing_names)
    ):
        raise InputError(
            f"The column of record numbers cannot be called {number!r}.",
            t"Pass a name that no other column has, such as "
            t"{Option('number', repr('household_number'))}.",
        )


def _parse_balance(balance: Any) -> list[list[Any]]:
    if isinstance(balance, bool | Mapping | Table):
        raise InputError(
            f"`balance` lists sets of variables, as in [['zone', 'age'], ['zone', 'sex']], and is "
            f"not a {type(balance).__name__}. None balances a fit's margins, and () nothing."
        )
    entries = to_column_list(balance)
    if any(isinstance(names, Table) for names in entries):
        raise InputError(
            "`balance` lists sets of variables, not tables. To meet a table's counts, fit to it "
            "first with rc.fit_margins; the population of a fit meets its margins."
        )
    return [to_column_list(names) for names in entries]


def _parse_record_count(n: float) -> int:
    if is_whole_number(n) and 0 <= n <= MAX_POPULATION_SIZE:
        return int(n)
    raise InputError(f"n must be a whole number from 0 to {MAX_POPULATION_SIZE:,}, not {n!r}.")


def _get_default_record_count(total: float) -> int:
    if not 1 <= round(total) <= MAX_POPULATION_SIZE:
        raise InputError(
            f"This distribution's total, {total:g}, cannot be a number of records.",
            "Give one: population(n).",
        )
    return round(total)


def _round_population(
    model: Model,
    n: int,
    exact: Sequence[str],
    balance_sets: Sequence[Sequence[str]] | None,
    seed: int,
) -> RoundingResult:
    if balance_sets is None:
        # Targets are counts at the fit's total. They are not rescaled if n is that total, rounded.
        total = queries.compute_total(model) if (constraints := rebuild_constraints(model)) else n
        scale = 1.0 if n == round(total) else n / total
    else:
        constraints = [_build_marginal_constraint(model, variables) for variables in balance_sets]
        scale = n
    if not constraints:
        placeholder = Comparison.from_values(Cells.create_grand_total(model.engine, 0), np.zeros(1))
        return RoundingResult(
            build_population(model, n, exact, seed), n, [placeholder.filter_cells("false")]
        )
    constraints = [constraint.sort_by_label() for constraint in constraints]
    constraints = [
        replace(c, targets=c.targets.with_target(c.targets.target * scale)) for c in constraints
    ]
    exact_constraints = [
        _build_marginal_constraint(model, exact[: depth + 1]).sort_by_label()
        for depth in range(len(exact))
    ]
    report = get_fit_report(model) if balance_sets is None else None
    tolerance = compute_integer_tolerance(n) + ZERO_TOLERANCE
    # No target is required if n is not the fit's total, or if the fit's own error reaches a record.
    required_masks = [
        find_required_targets(constraint, tolerance)
        & bool(report and report.converged and scale == 1 and report.errors[index] * n < 1)
        for index, constraint in enumerate(constraints)
    ]
    balances = [
        *(
            _build_balance(
                constraint, np.where(constraint.sd > 0, Priority.SOFT, Priority.HARD), mask
            )
            for constraint, mask in zip(constraints, required_masks, strict=True)
        ),
        *(
            _build_balance(constraint, np.full(constraint.cells.size, Priority.EXACT))
            for constraint in exact_constraints
        ),
    ]
    # A marginal's only targets are its expected counts.
    first_marginal_index = len(constraints) if balance_sets is None else 0
    balances[first_marginal_index:] = [
        balance._replace(targets=None) for balance in balances[first_marginal_index:]
    ]
    output, sums = build_balanced_population(model, n, balances, seed)
    sums = sums[: len(constraints)]
    names = [
        format_margin_name(index, report.names[index])
        if report
        else format_margin_name(index, None, "balance")
        for index in range(len(constraints))
    ]
    summary = summarise_misses(constraints, names, sums, tolerance)
    result = RoundingResult(
        output, n, list(map(compare_targets, constraints, sums, strict=True)), summary
    )
    # Only a control can be missed: a margin holds shares, which are met as closely as possible.
    missed_masks = [
        mask & (values != constraint.targets.target.round()) & (constraint.control is not None)
        for constraint, values, mask in zip(constraints, sums, required_masks, strict=True)
    ]
    if not any(mask.any() for mask in missed_masks):
        return result
    return result._replace(
        diagnosis=describe_population_failure(constraints, names, sums, missed_masks, n),
        residuals=list(map(compare_targets, constraints, sums, missed_masks, strict=True)),
    )


def _build_marginal_constraint(model: Model, variables: Sequence[str]) -> Constraint:
    table = build_model_table(derived_terms.marginalize_model(model, variables))
    return Constraint.from_margin(Cells.from_table(model.engine, table), 1.0)


def _build_balance(
    constraint: Constraint, priorities: IntArray, is_required: Mask | None = None
) -> BalanceConstraint:
    from scipy.sparse import eye_array

    matrix = (
        eye_array(constraint.cells.size, format="csr")
        if constraint.matrix is None
        else constraint.matrix
    )
    return BalanceConstraint(
        constraint.link_tables,
        constraint.cells.build_index_table(),
        constraint.cells,
        constraint.cells.columns,
        matrix,
        constraint.targets.target,
        priorities,
        np.zeros(len(priorities), bool) if is_required is None else is_required,
    )
