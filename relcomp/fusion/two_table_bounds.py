"""The closed form that bounds a query on the composition of two tables."""

from collections.abc import Sequence

from relcomp.fusion.frechet_bounds import build_frechet_bounds
from relcomp.fusion.mean_bounds import build_mean_bounds
from relcomp.model.factor_product import Evidence
from relcomp.model.model import Model
from relcomp.sql.output import Output


def build_two_table_bounds(
    f: Model,
    g: Model,
    variables: Sequence[str],
    given: Sequence[str] = (),
    evidence: Evidence | None = None,
    mean: str | None = None,
) -> Output:
    """Return sharp bounds on P(`variables`), or on the mean of `mean`, in each group of `given`.

    f and g each count as one known table, and f ▷ g must be valid. `evidence` conditions f ▷ g.
    """
    if mean is None:
        return build_frechet_bounds(f, g, variables, given, evidence or {})
    return build_mean_bounds(f, g, mean, given, evidence or {})
