"""`Database`, `connect`, and the functions that load into the default database."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from typing import TYPE_CHECKING, Any, Self, Unpack, cast, overload

from relcomp.api.argument_checks import is_spark_instance, to_list, to_local_source
from relcomp.api.backend_setup import BackendServices, open_duckdb, open_spark
from relcomp.api.distribution import Conditional, Distribution
from relcomp.api.operands import check_distributions
from relcomp.api.pickling import register_reducers
from relcomp.api.relation import Relation
from relcomp.api.survey_design import SurveyDesign, check_design
from relcomp.backends.duckdb.duckdb_backend import DuckDBTarget
from relcomp.errors import InputError
from relcomp.io.readers import ReadOptions
from relcomp.loading.source_loader import LoadRequest, load_conditional
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.model.relations import Support

if TYPE_CHECKING:
    from pyspark.sql import SparkSession


class _LoadOptions(ReadOptions, total=False):
    """The keywords of `distribution` that do not determine the type of its result."""

    weight: str | None
    rename: Mapping[str, str] | None
    row_id: str | None
    design: SurveyDesign | None


class Database:
    """A database that holds distributions. Use `connect` to get one."""

    def __init__(self, services: BackendServices) -> None:
        self._engine = services.engine
        self._loader = services.loader
        self._open_catalog = services.open_catalog

    @property
    def connection(self) -> Any:
        """The engine's own DuckDB connection, or your Spark session. Any `sql()` runs there."""
        with self._engine.lock_backend() as backend:
            return backend.expose_connection()

    @overload
    def distribution(
        self,
        source: object,
        variables: Sequence[str] | None = None,
        *,
        given: None = None,
        **options: Unpack[_LoadOptions],
    ) -> Distribution: ...
    @overload
    def distribution(
        self,
        source: object,
        variables: Sequence[str] | None = None,
        *,
        given: str | Sequence[str],
        **options: Unpack[_LoadOptions],
    ) -> Any: ...
    def distribution(
        self,
        source: object,
        variables: Sequence[str] | None = None,
        *,
        weight: str | None = "p",
        rename: Mapping[str, str] | None = None,
        row_id: str | None = None,
        given: str | Sequence[str] | None = None,
        design: SurveyDesign | None = None,
        **options: Unpack[ReadOptions],
    ) -> Distribution | Conditional:
        """Load a table into this database; see `relcomp.distribution`."""
        check_design(design)
        if design and (
            given is not None or options.get("across") or isinstance(source, Distribution)
        ):
            raise InputError(
                "`design` needs one row for each record, so it does not apply with `given` or "
                "`across`, or to a Distribution.",
                "Load the records with `design`, and derive the table from the result.",
            )
        request = LoadRequest(variables, weight, rename, row_id, options, design=design)
        if given is not None:
            return self._load_conditional(source, request, to_list(given))
        model = _inherit_origin(self._loader.load_source(source, request), source, request)
        if not isinstance(source, Distribution):
            return Distribution(self, model)
        # The rows of a distribution hold only probabilities, so its total is restored here.
        total = queries.compute_total(model) * (source.total if weight == "p" else 1)
        return Distribution(
            self, Model.from_term(self._engine, replace(model.terms[0], total=total))
        )

    def table(
        self,
        name: str,
        variables: Sequence[str] | None = None,
        *,
        weight: str | None = "p",
        rename: Mapping[str, str] | None = None,
        design: SurveyDesign | None = None,
        **options: Unpack[ReadOptions],
    ) -> Distribution:
        """Load a table or view that is already in the database. It is never modified."""
        check_design(design)
        request = LoadRequest(variables, weight, rename, options=options, design=design)
        return Distribution(self, self._loader.load_table(name, request))

    def relation(
        self, source: object, variables: Sequence[str] | None = None, **options: Unpack[ReadOptions]
    ) -> Relation:
        """Load a table's distinct rows into this database."""
        request = LoadRequest(variables, None, options=options, reserved=())
        return Relation(self, Support.from_model(self._loader.load_source(source, request)))

    def save(
        self, name: str, f: Distribution, *, replace: bool = False, keep_sources: bool = False
    ) -> None:
        """Store a model of any local database as its small tables, never as its joint.

        SQL clients get the view `name` and the macros `name_marginal`, `name_expected` and
        `name_probability`. The save is atomic, and is committed immediately.

        A term made by `marginal` or `given` is stored without the variables, rows and labels that
        it excludes. With `keep_sources` it is stored as the complete tables that it was made from.
        Only then are replicate weights stored, since they reveal a survey's clusters.

        On your own connection, the model is saved in the database that the connection is using. An
        open transaction sees the model only after it ends.

        Raises:
            NotComposableError: The model is invalid.
            ImpossibleEvidenceError: It is conditioned on an event of probability 0.
            InputError: A model has the name and `replace` is false; an object that relcomp did
                not create has it; the database is read-only or in a newer format; or an open
                transaction would keep the replaced model's data in the file.
            TooLargeError: Removing the data that a term excludes would exceed the size limits.
        """
        if isinstance(f, str) and not isinstance(name, str):
            raise InputError(f"The name comes first, as in db.save({f!r}, model).")
        check_distributions(f)
        self._open_catalog().save(
            _parse_model_name(name),
            f._validate_model(),
            replace=replace,
            keep_sources=keep_sources,
        )

    def load(self, name: str) -> Distribution:
        """Return the saved model. Dropping or replacing it later does not affect the result.

        It has the same expression, tables, totals and reports as the model that was saved.

        Raises:
            InputError: There is no such model, or the database is in a newer format.
        """
        return Distribution(self, self._open_catalog().load(_parse_model_name(name)))

    def drop(self, name: str) -> None:
        """Remove a saved model with its view, macros and tables, in one transaction.

        Dropping the last model also removes relcomp's own tables and views. A view or macro of the
        model that you replaced with your own is kept.

        Raises:
            InputError: There is no such model; the database is read-only or in a newer format; or
                an open transaction would keep the model's data in the file.
        """
        self._open_catalog().drop(_parse_model_name(name))

    def models(self) -> list[str]:
        """Return the names of the saved models, sorted."""
        return self._open_catalog().list_models()

    def install_macros(self) -> None:
        """Store the macros for SQL users (`compose`, `marginal` and the rest) in the database.

        The internal macros of a replaced release are dropped.

        Raises:
            InputError: A macro of your own has one of their names, or the database is read-only.
        """
        self._open_catalog().install_macros()

    def _load_conditional(
        self, source: object, request: LoadRequest, given: Sequence[str]
    ) -> Distribution | Conditional:
        model = load_conditional(self._engine, to_local_source(source), request, given)
        joint = Distribution(self, _inherit_origin(model, source, request))
        return Conditional(joint, given, is_declared=True) if given else joint

    def close(self) -> None:
        """Release the tables. A connection that was passed to `connect` stays open."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _inherit_origin(model: Model, source: object, request: LoadRequest) -> Model:
    """Mark a table that was loaded from a model, so that bounds do not take it as observed."""
    joint = source._source if isinstance(source, Conditional) else source
    if not isinstance(joint, Distribution):
        return model
    # A deferred import, since it loads the packages for fits, which most commands do not need.
    from relcomp.bounding.origins import classify_copy, mark_model

    return mark_model(model, classify_copy(joint._model, model.variables, request.rename))


def _parse_model_name(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise InputError(f"A model's name must be printable text, such as 'jobs', not {name!r}.")
    return name


def connect(
    target: "DuckDBTarget | SparkSession" = None,
    *,
    memory_limit: str | None = None,
    threads: int | None = None,
    read_only: bool = False,
) -> Database:
    """Open a database: in memory, in a DuckDB file, on a DuckDB connection, or in Spark.

    `memory_limit` is text such as "2GB". Beyond it, DuckDB spills to disk. Several processes
    can share a file if all open it `read_only`.

    On Spark, these rules apply in addition to `docs/spark.md`:

    - A path that exists on the driver is never a glob, and the driver reads it if Spark cannot.
    - Partition keys get the same types as on DuckDB. Timestamps with a zone are returned in UTC.
    - In a table's size, a value counts as 8 bytes, plus its length if it is text.
    - A large DataFrame must belong to the session `target`. Of several Spark Connect sessions in
      one process, only the active one works, because PySpark ties every checkpoint to it.
    - The name of a saved model may have only letters, digits and `_`.

    All connections to one file in one process share their limits. If the file is already open, a
    `memory_limit` or `threads` that differs from its settings is rejected.

    A database that relcomp opens never installs a DuckDB extension automatically. Later connections
    to the same file share that setting, so run `INSTALL` for the extensions that you need. If the
    file was open first, its setting is kept.
    """
    if is_spark_instance(target, "SparkSession"):
        session = cast("SparkSession", target)
        return Database(open_spark(session, memory_limit, threads, read_only=read_only))
    duckdb_target = cast(DuckDBTarget, target)
    return Database(open_duckdb(duckdb_target, memory_limit, threads, read_only=read_only))


_default_databases: dict[int, Database] = {}
_default_databases_lock = threading.Lock()


def get_default_database() -> Database:
    """Return this process's in-memory database. A forked child gets its own."""
    with _default_databases_lock:
        database = _default_databases.get(os.getpid())
        if database is None or database._engine.closed:
            database = _default_databases[os.getpid()] = connect()
        return database


def close_default_database() -> None:
    """Close this process's in-memory database if it has one, which removes its spill files."""
    if database := _default_databases.get(os.getpid()):
        database.close()


register_reducers(get_default_database)


@overload
def distribution(
    source: object,
    variables: Sequence[str] | None = None,
    *,
    given: None = None,
    **options: Unpack[_LoadOptions],
) -> Distribution: ...
@overload
def distribution(
    source: object,
    variables: Sequence[str] | None = None,
    *,
    given: str | Sequence[str],
    **options: Unpack[_LoadOptions],
) -> Any: ...
def distribution(
    source: object,
    variables: Sequence[str] | None = None,
    *,
    weight: str | None = "p",
    rename: Mapping[str, str] | None = None,
    row_id: str | None = None,
    given: str | Sequence[str] | None = None,
    design: SurveyDesign | None = None,
    **options: Unpack[ReadOptions],
) -> Distribution | Conditional:
    """Load a table as a distribution, into the default in-memory database.

    Equal configurations are summed, rows of weight 0 are dropped, and the weights are normalised.
    Later changes to the source do not affect the result. `docs/input.md` has the reading options
    and the common rules. The rules for rare cases follow.

    Paths:
        - A path that exists is never a glob. Files and subdirectories whose names start with `_`
          or `.` are skipped, as are `Thumbs.db`, `desktop.ini` and Excel's lock files.
        - A binary file is never read as text, whatever `encoding` is.
        - A `.zip` that holds a SAS catalog is refused, and must be extracted first.

    Columns:
        - A column that differs only by case from a requested name matches it, if there is just
          one. The variable gets the requested spelling.
        - A DataFrame's column label that is not a string is named by `str`.
        - The row names of R's `write.table` become `column 1`. Eurostat's first column, whose
          heading lists several variables, is split into one column for each.
        - The unused categories of an unordered categorical are omitted, since they remain from
          filtered rows. For the same reason, categories of weight 0 are never saved.

    Text files and sheets:
        - Notes below the table are skipped if they start with `Source:`, `Note:` or the like, or
          follow an empty row and hold a sentence. A skipped line may have an unbalanced quote.
        - Further headings below the header, such as units, are refused. So is a first line that
          resembles the records below it, such as `Ann,34` above `Bob,51`.
        - A part with a misplaced quote, or a row wider than the first rows, is parsed more slowly.
          There, and near the top of a file, a cell of over 131,072 characters is refused.
        - In a file of one column, an empty line or a quoted empty string is a record with a missing
          value. Trailing empty lines are not records.
        - With `weight=None`, a row such as `,,` is a record if every column has missing values
          elsewhere too. Otherwise it is skipped at the end, and needs `blanks` within the table.
        - Among several rows of headings for `across`, a blank cell continues the heading to its
          left, and a row with only one text is a caption. `header_line` is the last of the rows.
          A line without weights right below the headings names the rows' variables.

    Labels and weights in text:
        - Labels are normalised to NFC. A label that occurs in a column both with no-break spaces
          and with plain spaces is one label. Integers may have full-width digits.
        - If every point in a column of labels could separate thousands, as in `1.500` and `2.250`,
          the labels are refused as numbers. Use `derive` to map them to numbers.
        - The weights `1.125` and `12` are 1.125 and 12, but need `decimal` in a text file whose
          delimiter is not a comma.

    SPSS, Stata and SAS:
        - Two codes with one value label stay distinct, as `Other (7)` and `Other (8)`.
        - A column in which no labelled code occurs holds numbers. Weights ignore value labels.
        - Dates and times keep their type. A month or a quarter becomes its first day.

    Args:
        source: A pandas or Polars DataFrame, an Arrow stream, a DuckDB relation, or the path,
            glob or directory of text, Parquet, workbook, SPSS, Stata or SAS files.
        variables: The variables to keep, by their new names. By default, every other column.
        weight: The column of probabilities, counts or survey weights. None counts each row once.
        rename: Maps column names to variable names.
        row_id: The name of a further variable that numbers the rows, to keep records distinct.
        given: Makes it a `Conditional` table, whose weights must sum to 1, within rounding,
            for each configuration of these variables. `[]` checks a plain table in this way.
        design: How the records were sampled, so that every model made from them can
            `estimate_errors`. The records are then read into memory.
        options: Reading options; see `relcomp.io.readers.ReadOptions`.
    """
    load: Callable[..., Distribution | Conditional] = get_default_database().distribution
    return load(
        source,
        variables,
        weight=weight,
        rename=rename,
        row_id=row_id,
        given=given,
        design=design,
        **options,
    )


def relation(
    source: object, variables: Sequence[str] | None = None, **options: Unpack[ReadOptions]
) -> Relation:
    """Load a table's distinct rows as a relation, into the default in-memory database."""
    return get_default_database().relation(source, variables, **options)
