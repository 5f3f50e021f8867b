"""The public function `compare_distributions`."""

from collections.abc import Sequence
from copy import replace

from relcomp.api.argument_checks import to_column_list
from relcomp.api.distribution import Distribution
from relcomp.api.lazy_table import Table
from relcomp.api.population_table import Population
from relcomp.errors import InputError, format_list
from relcomp.inference.distances import DISTANCE_COLUMNS, build_distances
from relcomp.labels.canonical import check_variable_names
from relcomp.model.derived_terms import marginalize_model
from relcomp.model.model import Schema
from relcomp.model.queries import build_model_output
from relcomp.sampling.systematic_rounding import build_population_factor
from relcomp.sql.joins import join_factors
from relcomp.sql.output import Output, build_output
from relcomp.sql.templates import render_sql


def compare_distributions(
    f: Distribution | Population, g: Distribution | Population, *, by: str | Sequence[str] = ()
) -> Table:
    """Return the distances of f from the reference g, on the variables that they share.

    There is one row for each group of `by` that either has. `total_variation` and `hellinger`
    compare the shares within the group, and lie between 0 and 1. `total_absolute_error` and `srmse`
    compare the counts, which are not scaled to equal totals. `srmse` is the root mean squared error
    of a cell divided by g's mean count, over all combinations of the labels that occur in f or g.
    A distance is missing if it would divide by the total of an empty group.

    Raises:
        InputError: A variable of `by` is not shared, or no other variable is.
    """
    schemas = _get_schema(f), _get_schema(g)
    group_variables = to_column_list(() if by is None else by)
    (schemas[0] | schemas[1]).check_variables(group_variables)
    shared = [variable for variable in schemas[0].variables if variable in schemas[1].domains]
    if unshared := [variable for variable in group_variables if variable not in shared]:
        raise InputError(f"`by` has {format_list(unshared)}, which only one of f and g has.")
    if len(shared) == len(group_variables):
        raise InputError(
            f"f and g share no variable{' besides `by`' if shared else ''}, so there is nothing to "
            f"compare. f has {format_list(schemas[0].variables)}, and g has "
            f"{format_list(schemas[1].variables)}.",
            "Use `rename` to give a variable the same name in both, or leave one out of `by`.",
        )
    check_variable_names(group_variables, DISTANCE_COLUMNS)
    return Table(
        f.database,
        lambda: build_distances(
            _build_count_table(f, shared), _build_count_table(g, shared), group_variables
        ),
    )


def _get_schema(operand: object) -> Schema:
    if isinstance(operand, Distribution):
        return operand._model.schema
    if isinstance(operand, Population):
        return operand._schema
    raise InputError(
        f"Expected a Distribution or a Population, not a {type(operand).__name__}.",
        "Load a table of counts with rc.distribution(source, weight='count').",
    )


def _build_count_table(operand: Distribution | Population, variables: list[str]) -> Output:
    if isinstance(operand, Distribution):
        marginal = build_model_output(marginalize_model(operand._validate_model(), variables))
        *labels, p = marginal.fields
        count = p._replace(sql=render_sql(t"{p.sql} * {float(operand.total)}"))
        return replace(marginal, fields=(*labels, count))
    counts = join_factors([build_population_factor(operand._output)], variables)
    return build_output(counts, operand._schema.get_output_domains(variables))
