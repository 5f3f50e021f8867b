"""The validated description of a survey design."""

import secrets
from dataclasses import dataclass, field

# A jackknife deletes each cluster in turn up to this count, and random groups of them beyond it.
MAX_EXACT_CLUSTERS = 1_000
# With this many replicates, a standard error has a relative error of about 5%.
DEFAULT_REPLICATE_COUNT = 200
MAX_REPLICATE_COUNT = 100_000


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class DesignSpec:
    """The arguments of `SurveyDesign`. `token` identifies the object, also in other processes."""

    strata: str | None
    cluster: str | None
    population_size: str | None
    replicates: tuple[str, ...]
    method: str
    scale: tuple[float, ...] | None
    replicate_count: int | None
    seed: int | None
    single_cluster: str
    survey: str | None
    token: str = field(default_factory=secrets.token_hex)


def list_label_columns(design: DesignSpec) -> list[str]:
    return [name for name in (design.strata, design.cluster) if name is not None]


def list_numeric_columns(design: DesignSpec) -> list[str]:
    return [
        *([] if design.population_size is None else [design.population_size]),
        *design.replicates,
    ]


def list_design_columns(design: DesignSpec) -> list[str]:
    return [*list_label_columns(design), *list_numeric_columns(design)]
