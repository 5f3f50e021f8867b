"""The public `expression` and `RecursiveModel`, which describe a model's structure."""

from typing import Literal

from relcomp import expressions
from relcomp.api.argument_checks import parse_nonnegative, parse_tolerance
from relcomp.api.distribution import Distribution
from relcomp.api.learning import check_em_arguments, make_sample_size_getter, wrap_em_result
from relcomp.api.operands import check_distributions, check_same_variables
from relcomp.bounding.origins import mark_learnt
from relcomp.expressions import Expression
from relcomp.learning.incomplete_learning import EMOptions, fit_incomplete_records
from relcomp.learning.incomplete_records import needs_em
from relcomp.learning.smoothing import fit_smoothed_model
from relcomp.model.recipes import attach_recipe
from relcomp.sequences.perfect_sequences import compose_marginals, is_conforming


def expression(text: str) -> Expression:
    """Parse `"ABC > (AB > CD)"`, with one capital per variable, or `"{age, sex} > {sex, job}"`.

    Raises:
        InputError: `text` is not an expression. The message marks the offending character.
    """
    return expressions.parse_expression(text)


class RecursiveModel(expressions.RecursiveModel):
    """A sequence of sets of variables, each of which has a variable that no earlier one has."""

    def fit(
        self,
        f: Distribution,
        *,
        prior: float = 0,
        sample_size: float | None = None,
        missing: Literal["unobserved", "label"] = "unobserved",
        tol: float = 1e-6,
        max_iterations: int = 1000,
    ) -> Distribution:
        """Return the composition of f's marginals on the terms. Other variables are summed out.

        Without the running intersection property, the earlier terms can reach a configuration
        that f lacks. The result is then invalid, and its `validate()` lists those. With a `prior`
        it is always valid; that and `sample_size` are as for `learn`.

        If the terms' variables have missing values, the tables are estimated by EM. `missing`,
        `tol` and `max_iterations` are as for `learn`.

        Raises:
            InputError: f lacks a variable of the model. Or there is a prior, and f's weights do
                not determine the `sample_size`. Or a variable is never observed.
            NotConvergedError: EM reached `max_iterations`. The error's `partial` is the last model.
        """
        check_distributions(f)
        model, scopes = f._validate_model(), self._list_terms()
        prior = parse_nonnegative("prior", prior)
        get_sample_size = make_sample_size_getter(model, sample_size)
        check_em_arguments(missing, tol, max_iterations)
        variables = model.schema.check_variables(self.variables)
        if missing == "unobserved" and needs_em(model, variables, is_smoothed=prior > 0):
            options = EMOptions(prior, get_sample_size() if prior else 0.0, tol, max_iterations)
            result = fit_incomplete_records(model, scopes, options)
            return wrap_em_result(f, result, options, "RecursiveModel.fit")
        if prior:
            fitted = fit_smoothed_model(model, scopes, prior, get_sample_size())
        else:
            fitted = compose_marginals(model, scopes)
        return f._wrap_model(attach_recipe(mark_learnt(fitted), "RecursiveModel.fit", [model]))

    def conforms(self, f: Distribution, *, tol: float = 1e-9) -> bool:
        """Return whether f equals its own fit, within `tol` relative to each cell.

        A missing value is a label here.

        Raises:
            InputError: f does not have exactly the model's variables.
        """
        check_distributions(f)
        check_same_variables(self.variables, f.variables, "model and the distribution")
        tol = parse_tolerance(tol)
        return is_conforming(f._validate_model(), self._list_terms(), tol)
