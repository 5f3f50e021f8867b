"""The public function `shrink_estimates`."""

from contextlib import suppress

from relcomp.api.distribution import Distribution
from relcomp.api.error_table import ErrorTable
from relcomp.api.lazy_table import Table
from relcomp.errors import InputError, format_list
from relcomp.inference.replication.small_areas import (
    COMPOSITE_COLUMNS,
    EstimateTable,
    build_composite_table,
    is_direct_estimate,
    list_keys,
)
from relcomp.inference.replication.statistic import Statistic
from relcomp.labels.canonical import check_variable_names
from relcomp.model.recipes import has_design
from relcomp.uncertainty.fay_herriot import ValueRange
from relcomp.uncertainty.variance import check_confidence_level

# Totals that differ by more than this factor are in different units, or of different populations.
MAX_TOTAL_RATIO = 2


def shrink_estimates(direct: ErrorTable, synthetic: Table, *, level: float = 0.95) -> Table:
    """Return Fay–Herriot estimates: for each area, a weighted mean of `direct` and `synthetic`.

    The columns are the tables' variables, `direct`, `synthetic`, `estimate`, `rmse`, `ci_lower` and
    `ci_upper`. `rmse` includes the error of the model's assumption, which is estimated from the
    differences between the two tables. The intervals have their `level` on average over the areas.

    An area without a sample gets the synthetic estimate. A direct standard error is smoothed
    towards those of areas with similar samples, and is replaced by theirs if it is 0 or missing.

    Args:
        direct: The result of `estimate_errors` for the survey alone. The areas are the `by` of a
            statistic, the `given` of a conditional table, or the only variable of any other table.
            Each outcome of a conditional table has its own weights, and an area's estimates are
            then scaled to sum to 1.
        synthetic: The same table from a composed model, with or without its errors.

    Raises:
        InputError: The tables differ in their statistic or variables, or `synthetic` lacks an area
            of `direct`. They are sums or counts, and one model's total weight is more than twice
            the other's. Or fewer than three areas have a sample, or none has two clusters.
    """
    check_confidence_level(level)
    if not isinstance(direct, ErrorTable) or not isinstance(synthetic, Table):
        raise InputError(
            "`direct` must be a result of `estimate_errors`, and `synthetic` a table, not a "
            f"{type(direct).__name__} and a {type(synthetic).__name__}.",
            "Write shrink_estimates(survey.mean('income', by='area').estimate_errors(), "
            "model.mean('income', by='area')).",
        )
    statistics = _get_statistic("direct", direct), _get_statistic("synthetic", synthetic)
    _check_same_statistic(*statistics)
    if direct.assumes_independence and not is_direct_estimate(statistics[0]):
        raise InputError(
            "`direct` comes from a composition that does not know each record's area.",
            "Pass the survey's own estimates first, and the composed model's second.",
        )
    name, model, by, parameter = statistics[0]
    if not by and len(model.variables) > 1:
        # One variance of the area effects for all outcomes would be too small for the rare ones.
        raise InputError(
            f"`direct` is a joint table of {format_list(model.variables)}, which does not say "
            "which variables are the areas.",
            "Use conditional('poor', given='area') for shares. For the counts of one outcome, use "
            "given(poor=1).marginal('area').expected(), or `sum` with `by`.",
        )
    if name in ("sum", "count") and parameter is None:
        _check_total_weights(*(Distribution(direct.database, s.model).total for s in statistics))
    check_variable_names(list_keys(statistics[0]), COMPOSITE_COLUMNS)
    if not isinstance(synthetic, ErrorTable) and has_design(statistics[1].model):
        synthetic = synthetic.estimate_errors()
    output = build_composite_table(
        EstimateTable(statistics[0], direct._output),
        EstimateTable(statistics[1], synthetic._output),
        _find_value_range(direct, *statistics),
        float(level),
    )
    return Table(direct.database, lambda: output)


def _get_statistic(parameter: str, table: Table) -> Statistic:
    source = table._source if isinstance(table, ErrorTable) else table
    if source is not None:
        with suppress(InputError):
            return source._get_statistic()
    raise InputError(
        f"`{parameter}` is not a table of estimates by area.",
        "Use `mean`, `sum`, `std` or `quantile` with `by`, `conditional`, or `expected`.",
    )


def _check_same_statistic(direct: Statistic, synthetic: Statistic) -> None:
    variables = (direct.model.schema | synthetic.model.schema).variables
    is_same = (direct.name, direct.parameter) == (synthetic.name, synthetic.parameter)
    if not (
        is_same
        and set(direct.by) == set(synthetic.by)
        and len(variables) == len(direct.model.variables) == len(synthetic.model.variables)
    ):
        raise InputError(
            f"`direct` is {_format_statistic(direct)}, but `synthetic` is "
            f"{_format_statistic(synthetic)}.",
            "Ask the survey and the model the same question.",
        )


def _check_total_weights(direct: float, synthetic: float) -> None:
    if max(direct, synthetic) > MAX_TOTAL_RATIO * min(direct, synthetic):
        raise InputError(
            f"The weights of `direct` sum to {direct:,.6g}, and those of `synthetic` to "
            f"{synthetic:,.6g}, so their sums and counts are not of the same population.",
            "Shrink a `mean` or a `conditional` table, and multiply it by each area's population. "
            "Or scale the survey's weights to the population.",
        )


def _format_statistic(statistic: Statistic) -> str:
    name, model, by, parameter = statistic
    variables = [variable for variable in model.variables if variable not in by]
    text = f"{name}{'' if parameter is None else f' ({parameter:g})'} of {format_list(variables)}"
    return f"the {text} by {format_list(by)}" if by else f"the {text}"


def _find_value_range(direct: ErrorTable, *statistics: Statistic) -> ValueRange:
    name, _, by, _ = statistics[0]
    if name == "p" and by:
        return "proportion"
    if name in ("p", "count", "std"):
        return "positive"
    values = [
        float(label)
        for _, model, _, _ in statistics
        for label in Distribution(direct.database, model).labels(model.variables[-1])
        if label is not None
    ]
    if min(values, default=0) < 0:
        return "real"
    return "proportion" if name == "mean" and max(values, default=0) <= 1 else "positive"
