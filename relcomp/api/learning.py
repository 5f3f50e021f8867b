"""The public function `learn`, which learns a model's structure from records."""

from collections.abc import Callable
from functools import cache, partial
from typing import Literal

from relcomp.api.argument_checks import (
    check_choice,
    is_finite_nonnegative,
    is_integer,
    is_whole_number,
    parse_nonnegative,
)
from relcomp.api.distribution import Distribution
from relcomp.api.operands import check_distributions
from relcomp.bounding.origins import mark_learnt
from relcomp.errors import InputError, NotConvergedError
from relcomp.hints import Option
from relcomp.learning import structure_learning
from relcomp.learning.incomplete_learning import EMOptions, EMResult, learn_from_incomplete_records
from relcomp.learning.incomplete_records import needs_em
from relcomp.learning.sample_size import infer_sample_size
from relcomp.model.model import Model
from relcomp.model.recipes import attach_recipe


def learn(
    f: Distribution,
    *,
    max_size: int = 2,
    sample_size: float | None = None,
    prior: float = 0,
    target: str | None = None,
    missing: Literal["unobserved", "label"] = "unobserved",
    tol: float = 1e-6,
    max_iterations: int = 1000,
) -> Distribution:
    """Return a decomposable model of f: the composition of its marginals on small terms.

    `expression` shows the terms. Their order determines the order of the variables.

    An edge between u and v, whose common neighbours are S, is added only if

        N·I(u; v | S) > k·max(½ ln N, 1)
        k = (labels of u - 1)·(labels of v - 1)·(configurations of S that occur)

    I is the conditional mutual information in nats, and N is the sample size. With `target`, the
    threshold is k + ln N: Akaike's criterion, which predicts better than BIC, plus a fixed penalty
    that excludes edges due to chance.

    Smoothing covers every label that the source lists, even with a count of 0, or those that remain
    possible if f is conditioned. Unobserved parent configurations share one uniform row. A large
    table is a chain of tables that each have at most 16,384 rows, or four for each observed row if
    that is more.

    With missing values, the search alternates between completing the records under the current
    model and searching them, while the penalised likelihood of the observed values improves.
    Completions that weigh less than 2^-17 of the total are sampled with a fixed seed, but the
    tables always come from exact EM. `tol` and `max_iterations` apply only to the final fit.
    `prior` is added to the expected counts in every iteration; without one, a cell is absent only
    if no record allows it. A record without observed values counts towards `total`, but not towards
    the sample size. A table or an inference step beyond the memory limit raises `TooLargeError`.

    For the default `sample_size`, rows are records if they repeat a configuration or fill less than
    2% of the possible cells. Their fractional weights are survey weights. For integer weights, the
    first rule that applies decides. (1) They are counts if at least 1% of them are 1, or if half of
    the variables have all their labels equally often. (2) They are survey weights if all columns
    were loaded, and a configuration has more than four rows on average. (3) They are counts if
    there are fewer than 100 rows, and otherwise ambiguous.

    Args:
        max_size: The maximum number of variables in a term. With 2, the result is the Chow–Liu
            tree. Larger terms grow greedily from that tree while they improve the BIC score.
        sample_size: The number of records behind f. By default it is f's `total` if the weights
            are counts, and the effective number of records if those had survey weights.
        prior: A pseudocount that is added to every cell of each variable's conditional table,
            including unobserved cells.
        target: A variable that every term has besides its `max_size` others, which makes a
            classifier. `max_size=1` then gives naive Bayes, and each further edge must gain more
            log-likelihood than the penalty for its parameters.
        missing: With "unobserved", a missing value is an answer that was not observed. The model
            maximises the likelihood of the observed values, by EM, and has no missing label. With
            "label", it is a category like any other.
        tol: EM has converged when an iteration changes no probability of a variable and its
            parents by more than this.
        max_iterations: The limit on the iterations of EM for the selected terms.

    Raises:
        InputError: An argument is out of range. Or the result depends on `sample_size`, and f's
            weights do not determine it. Or a variable is never observed.
        NotConvergedError: EM reached `max_iterations`. The error's `partial` is the last model.
    """
    check_distributions(f)
    if not (is_whole_number(max_size) and max_size >= 1):
        raise InputError(f"max_size must be a positive integer, not {max_size!r}.")
    if target is not None:
        f._model.schema.check_variables([target])
    prior, model = parse_nonnegative("prior", prior), f._validate_model()
    get_sample_size = make_sample_size_getter(model, sample_size)
    check_em_arguments(missing, tol, max_iterations)
    if missing == "unobserved" and needs_em(model, model.variables, is_smoothed=prior > 0):
        needs_size = prior or structure_learning.is_penalized(int(max_size), target)
        options = EMOptions(prior, get_sample_size() if needs_size else 0.0, tol, max_iterations)
        result = learn_from_incomplete_records(model, int(max_size), target, options)
        return wrap_em_result(f, result, options, "learn")
    learned = structure_learning.learn_decomposable_model(
        model, int(max_size), get_sample_size, prior, target
    )
    return f._wrap_model(attach_recipe(mark_learnt(learned), "learn", [model]))


def check_em_arguments(missing: object, tol: object, max_iterations: object) -> None:
    check_choice("missing", missing, ("unobserved", "label"))
    parse_nonnegative("tol", tol)
    if not is_integer(max_iterations, 1):
        raise InputError(f"max_iterations must be a positive integer, not {max_iterations!r}.")


def wrap_em_result(
    f: Distribution, result: EMResult, options: EMOptions, operation: str
) -> Distribution:
    """Return the model of `result` in the database of f, or raise if it has not converged."""
    learned = f._wrap_model(attach_recipe(mark_learnt(result.model), operation, [f._model]))
    if result.change <= options.tol:
        return learned
    error = NotConvergedError(
        f"EM did not converge with max_iterations={options.max_iterations}: the last iteration "
        f"changed a probability by {result.change:.2g}, which exceeds tol={options.tol}.",
        t"Increase {Option('max_iterations')} or {Option('tol')}. A {Option('prior')} speeds up "
        t"convergence where few records observe a term.",
    )
    error.add_note("`.partial` is the model after the last iteration.")
    error.residuals, error.partial = None, learned
    raise error


def make_sample_size_getter(model: Model, sample_size: float | None) -> Callable[[], float]:
    """Return a getter of `sample_size`, or of a default that is inferred on the first call."""
    if sample_size is None:
        return cache(partial(infer_sample_size, model))
    if isinstance(sample_size, bool) or not (
        is_finite_nonnegative(sample_size) and sample_size > 0
    ):
        raise InputError(f"sample_size must be a positive number, not {sample_size!r}.")
    return partial(float, sample_size)
