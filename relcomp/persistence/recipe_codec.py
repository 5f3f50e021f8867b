"""Repeats the operation of a saved `Recipe`, given its `arguments` and replicates of its inputs.

The operations are imported on first use, since loading a model does not need them.
"""

from collections.abc import Callable, Mapping
from typing import Any

from relcomp.model.model import Model


def _repeat_composition(arguments: Mapping[str, Any], *operands: Model) -> Model:
    from relcomp.fusion.composition_repair import compose_with_repairs

    backoff = list(map(tuple, arguments["backoff"]))
    return compose_with_repairs(operands, backoff, arguments["unmatched_policy"])


def _repeat_fit(arguments: Mapping[str, Any], *inputs: Model) -> Model:
    from relcomp.fitting.replicate_fit import deserialize_problem, fit_replicate

    return fit_replicate(deserialize_problem(arguments, inputs), *inputs)


REBUILD_FUNCTIONS: Mapping[str, Callable[..., Model]] = {
    "compose": _repeat_composition,
    "fit_margins": _repeat_fit,
}
