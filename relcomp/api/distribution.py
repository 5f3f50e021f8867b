"""The public classes `Distribution` and `Conditional`, whose operators return each other.

A method documents its contract and delegates to a function on the `Model`. The modules that a
plain composition does not need are imported on first use, to keep the import fast.
"""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, Self, Unpack

from relcomp.api.argument_checks import (
    parse_bif_path,
    parse_parents,
    parse_tolerance,
    unpack_names,
)
from relcomp.api.lazy_table import Table
from relcomp.api.relation import Relation
from relcomp.api.validity_report import Validity, check_composable, check_valid
from relcomp.config import get_config
from relcomp.errors import InputError, format_list, format_suggestions
from relcomp.expressions import Expression
from relcomp.inference.replication.statistic import Statistic
from relcomp.io.readers import ReadOptions
from relcomp.lazy_imports import LazyModule
from relcomp.model import derived_terms, queries
from relcomp.model.evidence_conditions import parse_evidence
from relcomp.model.link_summary import format_link_summary
from relcomp.model.model import Model, set_label_check
from relcomp.model.recipes import has_negative_weights
from relcomp.model.relations import Support
from relcomp.model.validity_check import find_failing_terms
from relcomp.networks.table_order import TableScope
from relcomp.sql.output import Output

if TYPE_CHECKING:
    import networkx as nx
    from matplotlib.axes import Axes

    from relcomp.api import (
        bounds_table,
        case_queries,
        error_table,
        evidence_operations,
        fit_execution,
        population_table,
        record_sampling,
        sequence_operations,
        summary_statistics,
        variable_operations,
    )
    from relcomp.api.database import Database
    from relcomp.fitting.fit_report import FitReport
    from relcomp.fusion import composition_repair
    from relcomp.inference import information_measures, max_product
    from relcomp.inference.prepared import array_results, preparation
    from relcomp.networks import model_to_network
    from relcomp.sequences import numerical_equality, perfect_sequences, sequence_rewriting
else:
    bounds_table = LazyModule("relcomp.api.bounds_table")
    case_queries = LazyModule("relcomp.api.case_queries")
    error_table = LazyModule("relcomp.api.error_table")
    evidence_operations = LazyModule("relcomp.api.evidence_operations")
    fit_execution = LazyModule("relcomp.api.fit_execution")
    population_table = LazyModule("relcomp.api.population_table")
    record_sampling = LazyModule("relcomp.api.record_sampling")
    sequence_operations = LazyModule("relcomp.api.sequence_operations")
    summary_statistics = LazyModule("relcomp.api.summary_statistics")
    variable_operations = LazyModule("relcomp.api.variable_operations")
    composition_repair = LazyModule("relcomp.fusion.composition_repair")
    information_measures = LazyModule("relcomp.inference.information_measures")
    max_product = LazyModule("relcomp.inference.max_product")
    array_results = LazyModule("relcomp.inference.prepared.array_results")
    preparation = LazyModule("relcomp.inference.prepared.preparation")
    model_to_network = LazyModule("relcomp.networks.model_to_network")
    numerical_equality = LazyModule("relcomp.sequences.numerical_equality")
    perfect_sequences = LazyModule("relcomp.sequences.perfect_sequences")
    sequence_rewriting = LazyModule("relcomp.sequences.sequence_rewriting")


class Distribution(Table):
    """A lazy, immutable probability distribution over named variables.

    As a table it has one row for each configuration of its support: the variables, then `p`.
    Reading an invalid composition raises `NotComposableError`. It is pickled as it is saved, and
    unpickled into the default database.
    """

    def __init__(self, database: "Database", model: Model) -> None:
        self.database = database
        self._model = model

    # Composition

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of the variables, in column order."""
        return self._model.variables

    @property
    def total(self) -> float:
        """The weight before normalising: the first table's, times the evidence's probability."""
        return queries.compute_total(self._check_composable_model())

    @property
    def expression(self) -> Expression:
        """The expression that composes `tables`."""
        return self._model.expression

    @property
    def tables(self) -> tuple[Distribution, ...]:
        """The distribution of each term of `expression`."""
        return tuple(
            self._wrap_model(Model.from_term(self._engine, term)) for term in self._model.terms
        )

    @property
    def support(self) -> Relation:
        """The configurations that have positive probability."""
        return Relation(self.database, Support.from_model(self._model))

    @property
    def repairs(self) -> dict[tuple[str, ...] | str, float]:
        """The mass that each repair of `compose` affected, as a share of its first operand's.

        The keys are the backoff sets, as tuples, and "dropped" or "kept". The masses are summed
        over the compositions, so a row that backs off for two tables counts twice. A marginal or a
        conditioned distribution inherits the dict unchanged; after a further composition it is on
        that term of `tables`. It is saved with the model.
        """
        return composition_repair.get_repair_masses(self._check_composable_model())

    @property
    def fit_report(self) -> "FitReport | None":
        """The report of the `fit_margins` call that returned this distribution, or None."""
        return fit_execution.build_fit_report(self.database, self._model)

    def __rshift__(self, right: Distribution) -> Distribution:
        """Return f ▷ g: f times the conditional of g's other variables given the shared ones."""
        if not isinstance(right, Distribution):
            return NotImplemented
        return self._wrap_model(set_label_check(self._model >> right._model, enabled=True))

    def __lshift__(self, right: Distribution) -> Distribution:
        """Return f ◁ g, which is `g >> f`."""
        return right >> self if isinstance(right, Distribution) else NotImplemented

    def validate(self) -> Validity:
        """Test whether every composition is defined. An invalid model does not raise.

        Printing a large model skips the query for each table's unused share. The printed report
        allows a costlier query, and its `unused` always computes the shares.

        Raises:
            InputError: A right operand has a label that its left operand lacks, and that differs
                from one of the left operand's only by case or spaces.
        """
        return Validity(self.database, self._model)

    def rename(self, mapping: Mapping[str, str]) -> Distribution:
        """Return the model with its variables renamed by {old: new}. The tables are shared.

        `explain()` shows the new names. In the text of `sql()`, a stored table keeps the names that
        it was loaded with, so that its renamed copies share their results.

        Raises:
            InputError: An old name is not a variable, or two variables would have the same name.
        """
        return self._wrap_model(variable_operations.rename_variables(self._model, mapping))

    def derive(
        self, name: str, variable: str, how: Mapping[Any, Any] | Callable[[Any], Any]
    ) -> Distribution:
        """Return the distribution with a new variable `name`, a function of `variable`.

        `how` is a dict or a Series from old labels to new ones, or a function that is called once
        for each label. The missing label stays missing unless it is a key of the mapping. A
        categorical Series gives its order to the new variable.

        Raises:
            InputError: `name` is in use, or the mapping lacks a label of positive probability.
        """
        return self._wrap_model(
            variable_operations.derive_variable(self.database, self._model, name, variable, how)
        )

    def plot_tree(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the syntax tree, with the first undefined composition in red."""
        from relcomp.display import graph_plots

        return graph_plots.draw_syntax_tree(self.expression, find_failing_terms(self._model), ax)

    def plot_dag(self, *, ax: "Axes | None" = None) -> "Axes":
        """Draw the Bayesian network that `to_dag` returns."""
        from relcomp.display import graph_plots

        return graph_plots.draw_dag(self.to_dag(), ax)

    # Marginals and evidence

    def marginal(self, *variables: str | Iterable[str]) -> Distribution:
        """Return the distribution of `variables`, in this order. They may be passed as one list."""
        return self._wrap_model(
            derived_terms.marginalize_model(self._model, unpack_names(variables))
        )

    def marginals(self, *variables: str) -> dict[str, Distribution]:
        """Return the marginal of each of `variables`; by default, of every variable.

        The marginals are computed eagerly, and share their messages.

        Separate queries are used if they are estimated to be cheaper, as in a large network with
        little evidence.

        Raises:
            ImpossibleEvidenceError: The distribution is conditioned on an impossible event.
        """
        models = variable_operations.compute_marginals(self.database, self._model, variables)
        return {variable: self._wrap_model(model) for variable, model in models.items()}

    def given(self, evidence: Mapping[str, Any] | None = None, /, **labels: Any) -> Distribution:
        """Return the distribution given, for each named variable, a label, a list or a condition.

        A condition is `between(low, high)`, `other_than(*labels)`, or a predicate on the label.
        """
        event = parse_evidence(self._model.schema, evidence, labels)
        return self._wrap_model(derived_terms.condition_model(self._model, event))

    def given_likelihood(
        self, likelihoods: Mapping[str, Any] | None = None, /, **weights: Any
    ) -> Distribution:
        """Return the distribution given uncertain reports, written {variable: {label: weight}}.

        A label's weight is the probability of the report if that label is the true one. Only the
        ratios affect the probabilities; the result's `total` is scaled by the mean weight.

        Raises:
            InputError: A label is unknown or has no weight, a weight is negative or not finite,
                or all weights are 0.
            ImpossibleEvidenceError: On reading, if the weights exclude every configuration.
        """
        return self._wrap_model(
            evidence_operations.condition_on_likelihoods(self._model, likelihoods, weights)
        )

    def do(self, evidence: Mapping[str, Any] | None = None, /, **labels: Any) -> Distribution:
        """Return the distribution after an intervention that sets each named variable to a label.

        The model must be a sequence in which the variable is the only new one of its table, as in
        a Bayesian network. That table is replaced; the variables and the total are unchanged.

        If the variable's table `t` has other new variables, split it by writing
        `t.marginal("cause") >> t` in its position, without brackets. Recompose `f >> (g >> h)` from
        the left, in causal order. A conditioned, marginalised, fitted or repaired model counts as
        one table: call `do` before `given` or `marginal`, and for the other two compose the model's
        marginals in causal order. If the result is invalid, its `validate()` lists the rows to add.

        Raises:
            InputError: The model is not such a sequence, or a variable gets no single known label.
            NotComposableError: The model is invalid. Or, on reading the result, the intervention
                leads to a configuration that a later table lacks.
        """
        model = evidence_operations.intervene_on_model(self.database, self._model, evidence, labels)
        return self if model is self._model else self._wrap_model(model)

    def conditional(self, *variables: str, given: str | Sequence[str] = ()) -> Conditional:
        """Return a table of the `given` variables, `variables`, and their conditional `p`.

        It can be composed after a distribution that has the `given` variables.
        """
        parents = parse_parents(given)
        joint = self.marginal([*parents, *unpack_names(variables)])
        return Conditional(joint, parents, has_counts=True)

    def probability(self, evidence: Mapping[str, Any] | None = None, /, **labels: Any) -> float:
        """Return the probability of an event, which is written as for `given`."""
        return self._compute_probability(evidence, labels)[0]

    def log_probability(self, evidence: Mapping[str, Any] | None = None, /, **labels: Any) -> float:
        """Return the natural logarithm of `probability`, accurate even where that underflows."""
        return self._compute_probability(evidence, labels)[1]

    def labels(self, variable: str) -> list[Any]:
        """Return the labels of positive probability, in order. The missing label is None."""
        column = self.marginal([variable]).to_pandas(sort=True)[variable]
        return summary_statistics.to_label_list(column)

    def prepare(self) -> Self:
        """Precompute the data structures for many fast queries, and return this distribution.

        Without the call, this happens once past queries justify its cost. It can change the last
        digits of a result, but no `sql()` and no seeded draw, and does nothing if the model is too
        large. A query still runs in SQL if that is faster, or if its probabilities underflow.
        """
        preparation.prepare_model(self._validate_model())
        return self

    # Statistics

    def expected(self, total: float | None = None) -> Table:
        """Return a table with the column `count`, which is `p` times the total, instead of `p`."""
        return summary_statistics.build_expected_table(self, self._model, total)

    def mean(self, variable: str, *, by: summary_statistics.GroupBy = ()) -> Any:
        """Return the mean of a numeric variable; with `by`, a table of those variables and `mean`.

        Missing values are ignored. If all values are missing, the result is NaN.

        If the variable and `by` lie in different tables, the cost is a few times that of the
        marginal of `by`. The pairs of a group and a value need not be listed.

        Raises:
            InputError: The labels are not numbers.
        """
        return summary_statistics.compute_mean(self.database, self._model, variable, by)

    def sum(self, variable: str, *, by: summary_statistics.GroupBy = ()) -> Any:
        """Return the sum of the values times their expected counts. `by` is as for `mean`."""
        return summary_statistics.compute_sum(self.database, self._model, variable, by)

    def std(self, variable: str, *, by: summary_statistics.GroupBy = ()) -> Any:
        """Return the population standard deviation. The arguments are those of `mean`."""
        return summary_statistics.compute_std(self.database, self._model, variable, by)

    def quantile(self, variable: str, q: float, *, by: summary_statistics.GroupBy = ()) -> Any:
        """Return the least label whose cumulative probability reaches `q`, ignoring missing values.

        A number is returned as a float, and a date or an ordered category unchanged. Unordered
        text is rejected. With `by`, the result is a table of those variables and `quantile`.

        If the variable and `by` lie in different tables, the cost is about one pass over the tables
        for each factor of 8 in the variable's number of labels.
        """
        return summary_statistics.compute_quantile(self.database, self._model, variable, q, by)

    def estimate_errors(
        self, function: Callable[[Distribution], float] | None = None, *, level: float = 0.95
    ) -> "error_table.ErrorTable":
        """Return the errors of `p`, as `Table.estimate_errors` does, or those of `function`.

        `function` maps a model to a number, as `lambda m: m.sum("rent") / m.sum("income")` does.
        It is called with this model and then with each replicate, and anything else that it reads
        counts as exact. The result has one row: `estimate`, `se`, `ci_lower` and `ci_upper`. The
        error is missing if no replicate changes the value. Prefer a table's own errors for a
        quantile, for which the jackknife is inconsistent, and for a domain that may lie within one
        cluster, which only a table detects after calibration.

        Raises:
            InputError: As for `Table.estimate_errors`. Or `function` does not return a number.
        """
        if function is None:
            return super().estimate_errors(level=level)
        return error_table.estimate_function_errors(
            self.database, self._model, function, self._wrap_model, level
        )

    def compute_bounds(
        self, *variables: str, given: str | Sequence[str] = (), mean: str | None = None
    ) -> "bounds_table.Bounds":
        """Return the range of P(`variables` | `given`) that the source tables alone allow.

        The columns are `given`, `variables`, `lower`, `p` and `upper`, where `p` is this model's
        answer. With `mean` instead of `variables`, the range is that of the variable's mean, and
        `mean` replaces `p`. A configuration that is impossible has no row.

        The range is over all distributions that agree with the sources. For a composition, they
        have the first table as a marginal, and each later table's conditional given its shared
        variables. For a fit, they meet its margins and controls as it does, within the support of
        `start`. Evidence conditions them, even if it was applied to a left operand.

        Raises:
            InputError: The answer depends on a table that rests on an assumption, or on a right
                operand that is conditioned on its own variables or is no sequence of tables.
        """
        names = unpack_names(variables)
        if bool(names) == (mean is not None):
            raise InputError(
                "compute_bounds needs either variables or `mean`, and not both.",
                "Write compute_bounds('job'), or compute_bounds(mean='pay', given='job').",
            )
        groups = [] if given is None else parse_parents(given)
        return bounds_table.Bounds(self.database, self._model, names, groups, mean)

    def top(self, k: int) -> Table:
        """Return the `k` most probable configurations by descending `p`, even with `sort`.

        The joint is never built. For the top labels of some variables, call it on their marginal.
        """
        return summary_statistics.build_top_table(self.database, self._model, k)

    def most_probable(self) -> tuple[dict[str, Any], float]:
        """Return a most probable configuration, as {variable: label}, and its probability.

        For the most probable labels of only some variables, call it on their `marginal`. Of
        several equally probable configurations it returns one.

        If the probability underflows, it is 0, and `log_probability(labels)` gives its logarithm.

        Raises:
            ImpossibleEvidenceError: The distribution is conditioned on an impossible event.
        """
        return max_product.find_most_probable(self._validate_model())

    # Tables of cases

    def posteriors(
        self,
        cases: object,
        target: str | Sequence[str],
        *,
        ignore: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        **options: Unpack[ReadOptions],
    ) -> case_queries.CaseTable:
        """Return a table `case`, `keep`, `target`, `p`: the target's posterior for each case.

        `case` is the row's index from 0. An impossible case, or one with a label that the model
        lacks, gets one row in which the target and `p` are missing. A smoothed model treats such a
        label as unobserved instead, and the result's `unseen` counts those. The cases are read
        eagerly, and the posteriors are computed when the table is first read.

        The answers then stay in the database, so `sql()` and `explain()` show only how they are
        read back. A target label of posterior probability 0 gets no row. Evidence that the model is
        already conditioned on applies to every case. In a text file, a row of empty cells is a case
        without evidence, and an empty line is not a case.

        A column is rejected as miscoded if the model knows none of its labels, and they are several
        or differ in type or spelling, such as True for 1. For a smoothed model, several labels
        count only if they occur in 20 or more cases.

        Args:
            cases: A source whose columns are variables. A missing value means unobserved.
            target: A variable, or several for their joint posterior.
            ignore: Columns that are not evidence, such as an identifier or the true target.
            keep: Columns to copy into the result. Those that are variables are still evidence.
            options: Reading options, as for `distribution`.

        Raises:
            InputError: A column or a target is not a variable, a target is named `case`, or the
                model has none of a column's labels.
        """
        return case_queries.build_posterior_table(
            self.database, self._model, cases, target, ignore, keep, options
        )

    def predict(
        self,
        cases: object,
        target: str | Sequence[str],
        *,
        ignore: str | Sequence[str] = (),
        keep: str | Sequence[str] = (),
        **options: Unpack[ReadOptions],
    ) -> case_queries.CaseTable:
        """Return a table `case`, `keep`, `target`, `p`: each case's most probable label, in order.

        Several targets get their jointly most probable labels. Of equally probable labels it
        returns the first. A column named like a target is not evidence. All else is as for
        `posteriors`.

        The jointly most probable labels can differ from each target's own, and finding them
        computes the targets' whole joint posterior.
        """
        return case_queries.build_prediction_table(
            self.database, self._model, cases, target, ignore, keep, options
        )

    def log_probabilities(
        self,
        cases: object,
        *,
        ignore: str | Sequence[str] = (),
        unseen: Literal["impossible", "unobserved"] = "impossible",
        **options: Unpack[ReadOptions],
    ) -> case_queries.CaseTable:
        """Return a table `case`, `log_p`: the natural logarithm of each case's probability.

        An impossible case, or one with a label that the model lacks, gets -inf. With
        `unseen="unobserved"`, a smoothed model sums over such a variable instead, which favours
        the model with fewer labels. The other arguments are those of `posteriors`.

        Raises:
            InputError: A column is not a variable, or the model has none of its labels.
        """
        return case_queries.build_log_probability_table(
            self.database, self._model, cases, ignore, unseen, options
        )

    # Samples and populations

    def sample(self, n: int, seed: int | None = None, *, balanced: bool = False) -> Table:
        """Return a table of `n` independent records, in the order drawn. The joint is never built.

        A seed gives the same records at any thread count, and a larger `n` only appends more.
        None draws a seed at the call, so every read of the table returns the same records.

        If `balanced`, each record still has this distribution, but together they reproduce each
        table's counts to within rounding. They are then not independent, and depend on `n`.

        Probabilities are resolved to about 1e-16 per table, and a row of probability 0 is never
        drawn. On DuckDB, arrays replace the joins, with the same result, if each table's shared
        variables are dense and the tables fit in a quarter of the memory limit. The records of a
        balanced sample must fit there too.

        Raises:
            InputError: `n` or `seed` is not a non-negative integer.
            TooLargeError: `n` exceeds 10^12, or 10^9 if `balanced`.
        """
        return record_sampling.build_sample_table(self.database, self._model, n, seed, balanced)

    def impute(
        self,
        records: object,
        variables: str | Iterable[str],
        seed: int | None = None,
        *,
        unmatched: Literal["error", "keep"] = "error",
        missing: Literal["label", "unobserved"] | None = None,
        **options: Unpack[ReadOptions],
    ) -> record_sampling.Imputed:
        """Return each record, in order, with one joint draw of the `variables` that it lacks.

        The columns that are variables of this distribution are the evidence. A smoothed model
        treats an unknown label as unobserved, and the result's `unseen` counts those.

        `to_pandas` keeps a DataFrame's columns, dtypes and index. A text file is read like any
        other table, so `85.0` becomes an integer. In a filled column, an unordered categorical
        gains the categories that it lacks, and a column with no value may take the labels' type.
        If the type cannot represent a drawn label, as in an ordered categorical that lacks it, a
        text file's column becomes text and any other raises `InputError`. A record with nothing
        to draw is returned unchanged, even if its probability is 0.

        Args:
            records: A source, as for `relcomp.distribution`. It is copied at the call.
            variables: The variables to draw. One that is a column of `records` is drawn only
                where it is missing, and keeps its position and type. The others are appended.
            seed: As for `sample`.
            unmatched: The policy for a record that has probability 0, or an unknown label.
                With "keep", it gets no draw and the result's `unmatched` lists it.
            missing: With "label", a missing value matches the variable's missing label, as in a
                composition, and that label may be drawn; if there is none, the value is not
                evidence. With "unobserved" it is never evidence, and the missing label is never
                drawn. None is like "label", but raises if a draw could be the missing label.
            options: Reading options; see `relcomp.io.readers.ReadOptions`.

        Raises:
            InputError: A variable is unknown, no column is a variable, or the model has none of
                the labels of a column that is. Or `missing` is None and a draw could be the missing
                label. On reading, if a column's type cannot represent a drawn label.
            ImpossibleEvidenceError: On reading, if some record has no draw. The message lists the
                first ones, and the error's `records` has the indices of all, from 0.
        """
        return record_sampling.build_imputed_table(
            self.database, self._model, records, variables, seed, unmatched, missing, options
        )

    def population(
        self,
        n: int | None = None,
        *,
        exact: str | Sequence[str] = (),
        balance: Iterable[str | Iterable[str]] | None = None,
        seed: int | None = None,
    ) -> population_table.Population:
        """Return configurations of the support, with an integer `count` that sums to `n`.

        Each count is its expectation `n * p` rounded up or down at random. Configurations with a
        count of 0 are omitted. The rounding is unbiased, except for the few exchanges that
        balancing three or more margins can need. A count deviates further only to meet a hard
        target of the fit.

        A total is met if it is one of the two integers next to its expectation. If one of those is
        a control's target, only that one counts. If all the totals in a group are within `n` / 1e8,
        and within 0.25, of positive integers, they get exactly those integers, which absorbs a
        fit's tolerance. The rounding runs on the first read, and `sql()` reads its stored result.

        Args:
            n: The number of records. By default, `total` rounded to the nearest integer.
            exact: Variables whose joint marginal is also within 1 of its expectation, so that
                its integer totals are met. The same holds for every prefix of the list.
            balance: Sets of variables whose marginals are met too, as closely as integers allow.
                None means the margins and controls of the fit that returned this distribution,
                if any, and () means none. The result's `cells` shows the deviations.
            seed: A seed determines the population. None draws a seed at the call.

        Raises:
            InputError: `n` is not an integer from 0 to 10^14.
            NotConvergedError: On reading, if `balance` is None, `n` is the fit's total, and no
                population was found that meets every integer target of the hard controls.
                `partial` is the best `Population`, and `residuals` lists the targets it misses.
            TooLargeError: On reading, if the model has over a billion configurations, or the
                equivalence classes of records to be balanced do not fit in memory.
        """
        return population_table.build_population_table(
            self.database, self._model, n, exact, balance, seed
        )

    # Bayesian networks

    def to_dag(self) -> "nx.DiGraph[str]":
        """Return the graph of an equivalent Bayesian network, as a networkx `DiGraph`.

        In a sequence, a variable's parents are the variables of its table that precede it.
        Any other model is first rewritten as a sequence.
        """
        return model_to_network.build_dag(self._validate_model())

    def to_bif(self, path: str | os.PathLike[str]) -> None:
        """Write the network on `to_dag()` as BIF, compressed if `path` has a codec's suffix.

        Labels are written as text, and the missing label as `""`. Labels of probability 0 are
        omitted, and a parent configuration of probability 0 gets a uniform row. The file is written
        atomically. pyAgrum reads only labels that are plain words or integers, not `15-39` or
        `65+`, and no variable with a single label; `to_pyagrum` has neither limit.

        Finding the labels of probability 0 takes each variable's marginal. A loaded network keeps
        all its states, and so does a model that is too large for exact inference, provided that it
        has no `given` or `marginal`. BIF has no escape characters: names and labels with commas,
        spaces or brackets are written in double quotes, which other programs may not read.

        Raises:
            InputError: A name or label has a double quote or a line break, or is empty text; or
                `path` has the suffix of another format, such as `.net`.
            TooLargeError: The dense tables would have over 20 million cells in total.
        """
        from relcomp.networks import bif_writer

        bif_writer.write_bif_file(
            model_to_network.build_network(self._validate_model()), parse_bif_path(path)
        )

    def to_pgmpy(self) -> Any:
        """Return the network on `to_dag()` as pgmpy's `DiscreteBayesianNetwork`, with its labels.

        Raises:
            InputError: pgmpy is not installed.
            TooLargeError: As for `to_bif`.
        """
        from relcomp.networks import pgmpy_models

        return pgmpy_models.to_pgmpy(model_to_network.build_network(self._validate_model()))

    def to_pyagrum(self) -> Any:
        """Return the network on `to_dag()` as pyAgrum's `BayesNet`, with labels as in `to_bif`.

        Raises:
            InputError: pyAgrum is not installed, or a label is empty text.
            TooLargeError: As for `to_bif`.
        """
        from relcomp.networks import pyagrum_models

        return pyagrum_models.to_pyagrum(model_to_network.build_network(self._validate_model()))

    # Sequences. These methods first rewrite a model that has brackets, as `to_sequence` does.

    def to_sequence(self) -> Distribution:
        """Return the same distribution as plain tables composed from the left.

        Brackets are removed, and a marginalised, conditioned or fitted term is decomposed into
        small tables. Other tables are unchanged.
        """
        return self._rewrite_model("to_sequence", sequence_rewriting.to_table_sequence)

    def is_perfect(self, *, tol: float = 1e-9) -> bool:
        """Return whether every table is a marginal of the joint, within relative error `tol`."""
        return perfect_sequences.is_perfect(self._validate_model(), parse_tolerance(tol))

    def to_perfect(self) -> Distribution:
        """Return the same distribution, with each table replaced by the marginal on its scope."""
        return self._rewrite_model("to_perfect", perfect_sequences.to_perfect)

    def to_decomposable(self, cover: Iterable[Iterable[str]] | None = None) -> Distribution:
        """Return the same distribution as the perfect sequence of its marginals on `cover`.

        `cover` lists sets of variables, such as `[["A", "B"], ["B", "C"]]`. By default a cover
        with small tables is chosen.

        Raises:
            InputError: `cover` lacks the running intersection property in the order given, or
                none of its sets contains some table's variables.
        """
        scopes = sequence_operations.parse_cover(self._model.schema, cover)
        return self._rewrite_model(
            "to_decomposable", lambda model: perfect_sequences.to_decomposable(model, scopes)
        )

    def eliminate(self, *variables: str) -> Distribution:
        """Return the marginal without `variables`, as a sequence of tables that lack them.

        A sequence of plain tables gets no longer, but its tables can get wider, and the result
        need not be perfect.
        """
        return self._wrap_model(
            sequence_operations.eliminate_variables(self.database, self._model, variables)
        )

    def reorder(self, positions: Iterable[int], *, tol: float = 1e-9) -> Distribution:
        """Return the same distribution, with its tables in another order.

        `positions` lists the tables' current indices, from 0, in the new order.

        Raises:
            InputError: The new order is undefined or has another value. The message names two
                tables that cannot be swapped, and the condition that fails for them.
        """
        return self._wrap_model(
            sequence_operations.reorder_tables(self._validate_model(), positions, tol)
        )

    # Independence and information

    def independent(
        self, x: Iterable[str], y: Iterable[str], given: Iterable[str] = (), *, tol: float = 1e-9
    ) -> bool:
        """Return whether x ⫫ y | given holds numerically, within `tol` relative to each cell.

        `x`, `y` and `given` are each a name or a list of names, and must be disjoint.
        """
        x, y, given = variable_operations.parse_disjoint_sets(self._model.schema, x, y, given)
        return numerical_equality.are_independent(
            self._validate_model(), x, y, given, parse_tolerance(tol)
        )

    def entropy(self) -> float:
        """Return the Shannon entropy in bits. The joint is never built."""
        return information_measures.compute_entropy(self._validate_model())

    def multi_information(self) -> float:
        """Return the sum of the variables' marginal entropies minus the joint entropy, in bits."""
        return information_measures.compute_multi_information(self._validate_model())

    def mutual_information(
        self, x: Iterable[str], y: Iterable[str], given: Iterable[str] = ()
    ) -> float:
        """Return I(x; y | given) in bits. The arguments are those of `independent`."""
        x, y, given = variable_operations.parse_disjoint_sets(self._model.schema, x, y, given)
        return information_measures.compute_mutual_information(self._validate_model(), x, y, given)

    # Protocols and internal methods

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _wrap_model(self, model: Model) -> Self:
        return type(self)(self.database, model)

    def _rewrite_model(self, operation: str, rewrite: Callable[[Model], Model]) -> Self:
        model = sequence_operations.rewrite_model(operation, rewrite, self._validate_model())
        return self._wrap_model(model)

    def _get_statistic(self) -> Statistic:
        return Statistic("p", self._model)

    def _check_composable_model(self) -> Model:
        return check_composable(self.database, self._model)

    def _validate_model(self) -> Model:
        """Return the valid model, for an operation that needs its weights to be positive."""
        if has_negative_weights(self._model):
            raise InputError(
                "It has negative weights, which only sums, means and probabilities allow.",
                "Fit or rewrite the model before `estimate_errors`, which then reads them as 0.",
            )
        return check_valid(self.database, self._model)

    def _fit_as_margins(self, others: Sequence[Self], /) -> Self:
        """Return the value of a starred expression: the fit to `self` and `others` as margins."""
        margins = [margin._validate_model() for margin in (self, *others)]
        return fit_execution.fit_with_defaults(self.database, margins, self._wrap_model)

    def _compute_probability(
        self, evidence: object, labels: Mapping[str, Any]
    ) -> tuple[float, float]:
        """Return the probability of the event, and its natural logarithm."""
        event = parse_evidence(self._model.schema, evidence, labels)
        return array_results.evaluate_probability(self._model, event, self._check_composable_model)

    def _fetch_rows[T](
        self,
        convert_array_result: Callable[[array_results.ArrayResult], T],
        fetch_with_sql: Callable[[], T],
    ) -> T:
        return array_results.evaluate_marginal(
            self._model, given_count=0, convert=convert_array_result, run_sql=fetch_with_sql
        )

    def _build_output(self) -> Output:
        return queries.build_model_output(self._check_composable_model())

    def _build_output_for_fetching(self, given: Sequence[str] = ()) -> Output:
        return queries.build_model_output(
            self._check_composable_model(), given, allow_unnormalized=True
        )

    @property
    def _output_for_fetching(self) -> Output:
        """The plan for fetching all rows: the solver's joint table, if a fit has one."""
        # The test avoids importing the solver for a model that is not a fit.
        is_fit = self._model.terms[0].metadata.fit is not None
        fitted_output = fit_execution.build_fitted_output(self._model) if is_fit else None
        return fitted_output or super()._output_for_fetching

    def _format_heading(self) -> list[str]:
        lines = format_link_summary(self._model, get_config().preview_row_budget)
        title = f"Distribution over {format_list(self.variables)}"
        return [title, *(f"  {line}" for line in lines)]


class Conditional(Table):
    """A table whose `p` sums to 1 for each configuration of its `parents`.

    It does not define the parents' distribution, so it composes only after tables that have them.
    """

    def __init__(
        self,
        source: Distribution,
        given: Sequence[str],
        *,
        has_counts: bool = False,
        is_declared: bool = False,
    ) -> None:
        self.database = source.database
        self._source = source
        self._parents = tuple(given)
        self._has_counts = has_counts
        self._is_declared = is_declared

    @property
    def variables(self) -> tuple[str, ...]:
        """The parents, then the variables that depend on them."""
        return self._source.variables

    @property
    def parents(self) -> tuple[str, ...]:
        """The conditioning variables."""
        return self._parents

    def __rrshift__(self, left: Distribution) -> Distribution:
        if not isinstance(left, Distribution):
            return NotImplemented
        self._check_parents(left.variables)
        composed = (left >> self._operand)._model
        # Misspelt labels would split the counts. A declared table has no counts to split.
        return left._wrap_model(set_label_check(composed, enabled=not self._is_declared))

    def __rshift__(self, right: Distribution | Conditional) -> Any:
        """Return the composition with `right`: a conditional table with the same parents."""
        if not isinstance(right, Distribution | Conditional):
            return NotImplemented
        children = get_table_scope(right).children
        if introduced_parents := [variable for variable in children if variable in self._parents]:
            raise self._build_order_error(introduced_parents)
        joint = self._operand >> right
        if not self._parents:
            return joint
        return Conditional(joint, self._parents, is_declared=self._is_declared)

    def __lshift__(self, right: Distribution | Conditional) -> Any:
        return right >> self if isinstance(right, Distribution | Conditional) else NotImplemented

    __rlshift__ = __rshift__

    @cached_property
    def _operand(self) -> Distribution:
        """The distribution that represents this table in a composition, without parent counts."""
        if not (self._has_counts and self._parents):
            return self._source
        model = derived_terms.divide_by_parents(self._source._model, self._parents)
        return self._source._wrap_model(model)

    def _check_parents(self, preceding_variables: Sequence[str]) -> None:
        if missing := [parent for parent in self._parents if parent not in preceding_variables]:
            suggestion = format_suggestions(missing[0], preceding_variables)
            raise self._build_order_error(missing, suggestion)

    def _build_order_error(
        self, missing_parents: Sequence[str], suggestion: str = ""
    ) -> InputError:
        return InputError(
            f"The table of {get_table_scope(self)} must come after a table that has "
            f"{format_list(missing_parents)}.{suggestion}",
            "Compose that one first, or let rc.network([...]) find the order.",
        )

    def _fetch_rows[T](
        self,
        convert_array_result: Callable[[array_results.ArrayResult], T],
        fetch_with_sql: Callable[[], T],
    ) -> T:
        return array_results.evaluate_marginal(
            self._source._model, len(self._parents), convert_array_result, fetch_with_sql
        )

    def _build_output(self) -> Output:
        return queries.build_model_output(self._source._check_composable_model(), self._parents)

    def _build_output_for_fetching(self) -> Output:
        return self._source._build_output_for_fetching(self._parents)

    def _get_statistic(self) -> Statistic:
        return Statistic("p", self._source._model, self._parents)

    def _format_heading(self) -> list[str]:
        return [f"Conditional table of {get_table_scope(self)}"]


def get_table_scope(table: Distribution | Conditional) -> TableScope:
    """Return the table's variables, split into children and parents."""
    parents = table.parents if isinstance(table, Conditional) else ()
    return TableScope(table.variables[len(parents) :], parents)
