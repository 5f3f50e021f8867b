"""Operations on named variables: the logic of `rename`, `derive` and `marginals`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from relcomp.api.validity_report import check_composable, check_valid
from relcomp.bounding.origins import OriginClassifier
from relcomp.errors import InputError
from relcomp.expressions.variable_names import check_disjoint, parse_name_or_names
from relcomp.inference.derived_variables import build_derivation_table
from relcomp.inference.posterior_marginals import compute_variable_marginals
from relcomp.labels.canonical import fold_name
from relcomp.lazy_imports import is_series
from relcomp.model.derived_terms import marginalize_model
from relcomp.model.model import Model, Schema
from relcomp.model.model_builders import compose_unchecked
from relcomp.model.recipes import has_design
from relcomp.model.renaming import rename_model

if TYPE_CHECKING:
    from relcomp.api.database import Database


def rename_variables(model: Model, mapping: Mapping[str, str]) -> Model:
    if not isinstance(mapping, Mapping):
        raise InputError(f"Write `mapping` as a dict, {{old: new}}, not {mapping!r}.")
    model.schema.check_variables(mapping)
    unchanged = [variable for variable in model.schema.variables if variable not in mapping]
    _check_new_names(unchanged, list(mapping.values()))
    return rename_model(model, mapping)


def derive_variable(
    database: Database,
    model: Model,
    name: str,
    variable: str,
    how: Mapping[Any, Any] | Callable[[Any], Any],
) -> Model:
    """Compose `model` with a deterministic table of `name` given `variable`."""
    model.schema.check_variables([variable])
    _check_new_names(model.variables, [name])
    if not (isinstance(how, Mapping) or is_series(how) or callable(how)):
        raise InputError(
            f"`how` must be a dict from the labels of {variable!r} to those of {name!r}, or a "
            f"function of a label; not a {type(how).__name__}."
        )
    check_valid(database, model)
    return compose_unchecked(model, build_derivation_table(model, name, variable, how))


def compute_marginals(
    database: Database, model: Model, variables: Sequence[str]
) -> dict[str, Model]:
    """Return the marginal of each of `variables`, or of every variable if that is empty."""
    selected = model.schema.check_variables(variables or model.variables)
    if has_design(model):
        # Lazy marginals retain the replicates.
        return {v: marginalize_model(check_valid(database, model), [v]) for v in selected}
    classifier = OriginClassifier(check_composable(database, model))
    origins = {v: classifier.model_origin | classifier.classify_marginal([v]) for v in selected}
    return compute_variable_marginals(model, origins)


def parse_disjoint_sets(schema: Schema, *sets: Iterable[str]) -> list[tuple[str, ...]]:
    """Return each name or list of names as a tuple. Raise if two of them share a variable."""
    scopes = [schema.check_variables(parse_name_or_names(names)) for names in sets]
    check_disjoint(*map(set, scopes))
    return scopes


def _check_new_names(variables: Sequence[str], new_names: Sequence[object]) -> None:
    """Raise unless `new_names` are valid and differ from each other, `variables` and "p"."""
    descriptions = {"p": "the column of probabilities"}
    descriptions |= {fold_name(variable): f"the variable {variable!r}" for variable in variables}
    for name in new_names:
        if not isinstance(name, str) or not fold_name(name) or "\0" in name:
            raise InputError(
                f"{name!r} cannot name a variable.", "Use a non-empty string, such as 'month'."
            )
        if conflict := descriptions.get(fold_name(name)):
            raise InputError(f"The name {name!r} is taken by {conflict}.", "Choose another.")
        descriptions[fold_name(name)] = f"the variable {name!r}"
