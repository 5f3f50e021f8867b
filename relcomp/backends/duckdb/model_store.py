"""The SQL objects of stored format 1 in a DuckDB database: creating, finding and dropping them.

The schema relcomp_store has the tables `format` and `models`, and each model's tables. The schema
main has what users query: each model's view and macros, and the view relcomp_models.

Each save generates a token. It prefixes the names of the model's tables and occurs in the
definitions of its view and macros, which distinguishes them from user objects of the same name.
"""

import json
import re
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from relcomp.backends.catalog_checks import (
    FORMAT_VERSION,
    build_model_exists_error,
    build_unknown_model_error,
    build_user_object_error,
    check_format_version,
)
from relcomp.backends.duckdb.attached_database import AttachedDatabase, fold_case
from relcomp.backends.duckdb.model_macros import build_macro_definitions, build_macro_names
from relcomp.backends.duckdb.stored_objects import (
    DOMAINS_SUFFIX,
    REPLICATES_SUFFIX,
    SHARED_TABLE_SUFFIX,
    StoredObjects,
)
from relcomp.errors import InputError
from relcomp.labels.domain import Domain
from relcomp.model.model import Model
from relcomp.persistence.domain_codec import deserialize_domain
from relcomp.persistence.manifest import Json
from relcomp.sql.templates import SqlFragment, render_sql

STORE_SCHEMA = "relcomp_store"
MODELS_VIEW = "relcomp_models"
TOKEN_PREFIX = "model"
# This alias in the definition of MODELS_VIEW distinguishes it from a user's view of that name.
_MODELS_ALIAS = f"{STORE_SCHEMA}_models"
_TABLE_NAME_PATTERN = re.compile(rf"({TOKEN_PREFIX}_[0-9a-f]{{16}})_")


class CatalogEntry(NamedTuple):
    """A saved model's name, in its original letter case, and its token."""

    name: str
    token: str


class ModelStore:
    """Statements on the stored objects. The caller manages locks and transactions."""

    def __init__(self, database: AttachedDatabase) -> None:
        self._database = database
        self._execute = database.execute
        self._schema = database.qualify_schema(STORE_SCHEMA)
        self._main_schema = database.main_schema

    def qualify_table(self, table: str) -> str:
        return render_sql(t"{self._schema}.{table:identifier}")

    def has_schema(self) -> bool:
        """Return whether the store exists. Raise `InputError` if its format is unsupported."""
        is_format_table = "table_name = 'format' AND contains(sql, '(relcomp INTEGER)')"
        if not self._database.query_system_catalog("tables", "1", is_format_table, STORE_SCHEMA):
            return False
        ((version,),) = self._execute(t"SELECT max(relcomp) FROM {self._schema}.format")
        check_format_version(version, f"The catalog of the database {self._database.name!r}")
        return True

    def list_entries(self) -> list[CatalogEntry]:
        if not self.has_schema():
            return []
        rows = self._execute(t"SELECT name, token FROM {self._schema}.models")
        return [CatalogEntry(*row) for row in rows]

    def list_names(self) -> list[str]:
        return sorted(entry.name for entry in self.list_entries())

    def find_entry(self, name: str) -> CatalogEntry | None:
        return next((e for e in self.list_entries() if fold_case(e.name) == fold_case(name)), None)

    def get_entry(self, name: str) -> CatalogEntry:
        if entry := self.find_entry(name):
            return entry
        raise build_unknown_model_error(name, self.list_names())

    def list_tables(self, condition: SqlFragment = "true") -> dict[str, list[str]]:
        """Return the qualified names of the models' tables that meet `condition`, by token."""
        rows = self._database.query_system_catalog("tables", "table_name", condition, STORE_SCHEMA)
        tables_by_token: dict[str, list[str]] = {}
        for (table,) in rows:
            if match := _TABLE_NAME_PATTERN.match(table):
                tables_by_token.setdefault(match[1], []).append(self.qualify_table(table))
        return tables_by_token

    def find_replaceable_entry(self, name: str, *, replace: bool) -> CatalogEntry | None:
        """Return the entry that saving as `name` would replace, if any.

        Raises:
            InputError: The model exists and `replace` is false, or a user's object has a name
                that the save needs.
        """
        database, entry = self._database, self.find_entry(name)
        if entry and not replace:
            raise build_model_exists_error(entry.name)
        if fold_case(name) == MODELS_VIEW:
            raise InputError(
                f"The name {name!r} is reserved for the view that lists the models.",
                "Choose another name.",
            )
        relations, macros = database.find_relations(name), self._find_model_macros(name)
        definitions = {f"{object_type} {name!r}": sql for object_type, sql in relations.items()}
        definitions |= {f"macro {macro!r}": body for macro, body in macros.items()}
        for description, definition in definitions.items():
            if not entry or entry.token not in definition:
                raise build_user_object_error(name, description)
        if not self.has_schema() and (
            database.find_relations(MODELS_VIEW)
            or database.query_system_catalog("schemas", "1", schema=STORE_SCHEMA)
        ):
            raise InputError(
                f"The database has a schema {STORE_SCHEMA} or a table or view {MODELS_VIEW} of "
                "its own, and relcomp needs those names for its catalog.",
                "Rename those objects.",
            )
        return entry

    def read_manifest(self, token: str) -> Json:
        ((text,),) = self._execute(
            t"SELECT manifest FROM {self._schema}.models WHERE token = {token:literal}"
        )
        manifest: Json = json.loads(text)
        return manifest

    def read_domains(self, token: str) -> list[Domain]:
        table = self.qualify_table(f"{token}_{DOMAINS_SUFFIX}")
        rows = self._execute(t"SELECT labels FROM {table} ORDER BY domain ASC")
        return [deserialize_domain(blob) for (blob,) in rows]

    def read_shared_table(self, token: str, node_count: int) -> pa.Table:
        """Return the rows of the small nodes, sorted by node.

        Nodes from index `node_count` on are skipped, since only the macros use them.
        """
        table = self.qualify_table(f"{token}_{SHARED_TABLE_SUFFIX}")
        select = t"FROM {table} WHERE node < {node_count} ORDER BY node ASC"
        return self._database.backend.fetch_arrow(render_sql(select))

    def read_replicate_rows(self, token: str) -> pa.Table:
        table = self.qualify_table(f"{token}_{REPLICATES_SUFFIX}")
        return self._database.backend.fetch_arrow(render_sql(t"FROM {table}"))

    def create_tables(self, selects: Mapping[str, str]) -> None:
        """Create a table from each SELECT, and the schema if it does not exist."""
        if not self.has_schema():
            self._create_schema()
        for table, select in selects.items():
            self._execute(t"CREATE TABLE {self.qualify_table(table)} AS\n{select}")

    def register_model(self, entry: CatalogEntry, model: Model, objects: StoredObjects) -> None:
        """Create the macros, the view and the row in `models` for a model whose tables exist."""
        name, token = entry
        definitions = build_macro_definitions(name, objects.domains_table, objects.macro_plan)
        for macro, definition in definitions.items():
            self._execute(t"CREATE MACRO {self._main_schema}.{macro:identifier}{definition}")
        variables = t"[{model.variables:literal}]::VARCHAR[]"
        self._execute(
            t"CREATE VIEW {self._main_schema}.{name:identifier} "
            t"AS FROM {build_macro_names(name).marginal:identifier}({variables}) AS {token}"
        )
        values = [name, token, str(model.expression), objects.manifest]
        self._execute(t"INSERT INTO {self._schema}.models VALUES ({values:literal}, {variables})")

    def drop_model(self, entry: CatalogEntry) -> None:
        """Drop the model's objects, except a view or macro that the user has replaced."""
        name, token = entry
        if token in self._database.find_relations(name).get("view", ""):
            self._execute(t"DROP VIEW {self._main_schema}.{name:identifier}")
        for macro, body in self._find_model_macros(name).items():
            if token in body:
                self._execute(t"DROP MACRO TABLE {self._main_schema}.{macro:identifier}")
        self.drop_tables(token)

    def drop_tables(self, token: str) -> None:
        """Drop the tables of `token`, and its row in `models`."""
        for table in self.list_tables().get(token, ()):
            self._execute(t"DROP TABLE {table}")
        # Both tables are rewritten, since a deleted row stays in the file, as does a shared block.
        for name, condition in {"models": t"token <> {token:literal}", "format": t"true"}.items():
            table = f"{self._schema}.{name}"
            self._execute(t"CREATE OR REPLACE TABLE {table} AS FROM {table} WHERE {condition}")

    def drop_schema(self) -> None:
        """Drop the empty store. This fails if the schema holds an object of the user's."""
        if _MODELS_ALIAS in self._database.find_relations(MODELS_VIEW).get("view", ""):
            self._execute(t"DROP VIEW {self._main_schema}.{MODELS_VIEW}")
        self._execute(t"DROP TABLE {self._schema}.models; DROP TABLE {self._schema}.format")
        self._execute(t"DROP SCHEMA {self._schema}")

    def _create_schema(self) -> None:
        self._execute(t"""
            CREATE SCHEMA {self._schema};
            CREATE TABLE {self._schema}.format AS SELECT {FORMAT_VERSION} AS relcomp;
            CREATE TABLE {self._schema}.models (
                name VARCHAR, token VARCHAR, expression VARCHAR, manifest VARCHAR,
                variables VARCHAR[]
            );
            CREATE VIEW {self._main_schema}.{MODELS_VIEW} AS
                SELECT name, expression, variables FROM {STORE_SCHEMA}.models AS {_MODELS_ALIAS}
        """)

    def _find_model_macros(self, name: str) -> dict[str, str]:
        return self._database.find_macros([*build_macro_names(name)])
