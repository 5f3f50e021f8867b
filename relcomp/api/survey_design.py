"""`rc.SurveyDesign`, which validates its arguments."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Literal

from relcomp.api.argument_checks import (
    check_choice,
    is_integer,
    parse_nonnegative,
    resolve_seed,
    to_column_list,
    to_list,
)
from relcomp.errors import InputError, format_list
from relcomp.hints import Option
from relcomp.lazy_imports import is_list_like
from relcomp.uncertainty.design_spec import MAX_REPLICATE_COUNT, DesignSpec
from relcomp.uncertainty.surveys import DEFAULT_SCALES


class SurveyDesign(DesignSpec):
    """How records were sampled. Pass it to `distribution` or `reweight`, to estimate errors.

    Either name the `strata` and `cluster` columns, from which replicates are made, or list the
    columns of `replicates`. With neither, the records are sampled independently.

    Args:
        strata: The column of strata.
        cluster: The column of first-stage clusters (PSUs), which are nested in the strata. With
            None, each record is its own cluster.
        population_size: The column with the number of clusters in each stratum's population, or
            with its sampling fraction if no value exceeds 1. It gives the finite population
            correction. With None, clusters count as drawn with replacement.
        replicates: The columns of complete replicate weights, which may be negative. They are not
            among a distribution's default variables.
        method: "jackknife" (the default) or "bootstrap" (Rao and Wu's), to make replicates.
            `replicates` requires it, and also takes "sdr" and "brr".
        scale: The coefficient of each squared deviation of the R `replicates`, or a list with one
            for each. It defaults to 4/R for "sdr", (R − 1)/R for "jackknife", 1/R for "brr" and
            1/(R − 1) for "bootstrap". A stratified jackknife and Fay's method need their own.
        replicate_count: The number of replicates to make, 200 by default. A jackknife has at most
            one for each cluster, and by default exactly that for up to 1,000 clusters.
        seed: The seed of the bootstrap or of the random groups. None is a fixed seed.
        single_cluster: The rule for a stratum with one sampled cluster. It is an "error", adds no
            variance ("certainty"), or adds the "average" of the other strata.
        survey: A name. Tables with the same name share their replicates, and tables with different
            names are independent. Without names, tables share them if they are loaded with the
            same design object or from the same records.
    """

    def __init__(
        self,
        strata: str | None = None,
        cluster: str | None = None,
        population_size: str | None = None,
        *,
        replicates: Iterable[str] | None = None,
        method: Literal["jackknife", "bootstrap", "sdr", "brr"] | None = None,
        scale: float | Iterable[float] | None = None,
        replicate_count: int | None = None,
        seed: int | None = None,
        single_cluster: Literal["error", "certainty", "average"] = "error",
        survey: str | None = None,
    ) -> None:
        columns = {"strata": strata, "cluster": cluster, "population_size": population_size}
        for parameter, name in columns.items():
            if not isinstance(name, str | None):
                raise InputError(
                    f"`{parameter}` is the name of one column, not a {type(name).__name__}.",
                    "Combine the columns of strata into one. Of several stages, name the first.",
                )
        if not isinstance(survey, str | None):
            raise InputError(f"`survey` is a name, such as 'ACS 2016', not {survey!r}.")
        check_choice("single_cluster", single_cluster, ("error", "certainty", "average"))
        names: tuple[str, ...] = ()
        if replicates is None:
            _check_resampling(method, scale, replicate_count)
        else:
            rule = None if single_cluster == "error" else single_cluster
            others = {"replicate_count": replicate_count, "seed": seed, "single_cluster": rule}
            for parameter in (k for k, value in (columns | others).items() if value is not None):
                raise InputError(
                    f"`{parameter}` does not apply to `replicates`, which already hold the design.",
                    t"Omit {Option(parameter)}.",
                )
            names = _parse_replicates(replicates, method)
        super().__init__(
            strata=strata,
            cluster=cluster,
            population_size=population_size,
            replicates=names,
            method=method or "jackknife",
            scale=None if scale is None else _parse_scale(scale, len(names)),
            replicate_count=replicate_count and int(replicate_count),
            seed=None if seed is None else resolve_seed(seed),
            single_cluster=single_cluster,
            survey=survey,
        )

    def __repr__(self) -> str:
        arguments = {name: repr(value) for name, value in vars(self).items() if value is not None}
        arguments["replicates"] = f"[{format_list(self.replicates, 3) if self.replicates else ''}]"
        if self.scale:
            arguments["scale"] = repr(self.scale[0]) if len(set(self.scale)) == 1 else "[...]"
        defaults = ("replicates", "[]"), ("single_cluster", "'error'"), ("token", repr(self.token))
        parts = ("=".join(item) for item in arguments.items() if item not in defaults)
        return f"SurveyDesign({', '.join(parts)})"


def check_design(design: object) -> None:
    if not isinstance(design, SurveyDesign | None):
        raise InputError(
            f"`design` must be a SurveyDesign, not a {type(design).__name__}.",
            "Pass one such as rc.SurveyDesign(strata='stratum', cluster='psu').",
        )


def _check_resampling(method: str | None, scale: object, replicate_count: object) -> None:
    if method in ("sdr", "brr") or scale is not None:
        subject = f"method={method!r}" if scale is None else "`scale`"
        raise InputError(
            f"{subject} applies only to replicate weights that are already columns.",
            t"List them in {Option('replicates')}.",
        )
    if method is not None:
        check_choice("method", method, ("jackknife", "bootstrap"))
    if replicate_count is not None and not (
        is_integer(replicate_count, 2) and replicate_count <= MAX_REPLICATE_COUNT
    ):
        raise InputError(
            f"replicate_count must be an integer from 2 to {MAX_REPLICATE_COUNT:,}, "
            f"not {replicate_count!r}."
        )


def _parse_replicates(replicates: Any, method: str | None) -> tuple[str, ...]:
    names = tuple(to_column_list(replicates))
    if getattr(replicates, "ndim", 1) > 1 or not all(isinstance(name, str) for name in names):
        raise InputError("`replicates` takes the names of columns, and not their values.")
    if len(names) < 2:
        raise InputError(f"`replicates` must list at least 2 columns, not {list(names)!r}.")
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"`replicates` lists the column {name!r} twice.", "List each once.")
    if method is None:
        raise InputError(
            "The variance of `replicates` depends on the method that made them.",
            t"Pass the one in the survey's documentation: {format_list(DEFAULT_SCALES)}.",
        )
    check_choice("method", method, tuple(DEFAULT_SCALES))
    return names


def _parse_scale(scale: object, count: int) -> tuple[float, ...]:
    values = to_list(scale) if is_list_like(scale) else [scale] * count
    if len(values) != count:
        raise InputError(f"`scale` has {len(values):,} values for {count:,} `replicates`.")
    coefficients = tuple(parse_nonnegative("scale", value) for value in values)
    if not any(coefficients):
        raise InputError("`scale` is 0, which would make every standard error 0.")
    return coefficients
