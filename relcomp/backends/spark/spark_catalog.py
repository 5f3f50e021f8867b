"""The Spark implementation of `Catalog`.

A model is a view with labels and `p`, over tables whose names start with a random token for each
save. The view's properties hold the token and the format version. The tables are written first and
are immutable, so replacing the view replaces the model atomically.
"""

import base64
import dataclasses
import json
import re
from typing import Any

import pyarrow as pa

from relcomp.backends.catalog import Catalog
from relcomp.backends.catalog_checks import (
    FORMAT_VERSION,
    build_model_exists_error,
    build_unknown_model_error,
    build_user_object_error,
    check_format_version,
    generate_token,
)
from relcomp.backends.spark.spark_backend import SparkBackend
from relcomp.backends.spark.spark_dialect import quote_spark_identifier
from relcomp.backends.spark.spark_domain import SparkLabelEncoder
from relcomp.engine import compiler
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.errors import InputError
from relcomp.labels.domain import Domain
from relcomp.model import queries
from relcomp.model.model import Model
from relcomp.persistence import domain_codec, manifest, node_tables
from relcomp.persistence.redaction import redact_model, restrict_local_domain, select_used_labels
from relcomp.sql.label_tables import build_label_table
from relcomp.sql.operators import build_query
from relcomp.sql.steps import Step, StoredTable
from relcomp.sql.templates import join_sql, render_sql

# Spark would redact the value of a property with "token" in its name.
_TOKEN_PROPERTY, _FORMAT_PROPERTY = "relcomp.tables", "relcomp.format"


class SparkCatalog(Catalog):
    """The saved models of the session's current database."""

    def __init__(self, engine: Engine, backend: SparkBackend, encoder: SparkLabelEncoder) -> None:
        self._engine, self._backend, self._encoder = engine, backend, encoder
        with backend.guard_statement("-- find the current database"):
            catalog = backend.connection.catalog
            self._namespace = catalog.currentCatalog(), catalog.currentDatabase()
        self._schema = ".".join(map(quote_spark_identifier, self._namespace))

    def list_models(self) -> list[str]:
        views = self._run_spark_sql(f"SHOW VIEWS IN {self._schema}")
        return sorted(
            v.viewName for v in views if not v.isTemporary and self._read_token(v.viewName)
        )

    def save(self, name: str, model: Model, *, replace: bool, keep_sources: bool) -> None:
        if model.engine is not self._engine:
            raise InputError("Spark saves only its own models.", "Load the tables into it first.")
        if not re.fullmatch(r"\w+", name, re.ASCII):
            raise InputError(f"In Spark, name may have only letters, digits and _, not {name!r}.")
        old_token = self._find_token(name)
        if old_token is None and self._has_table(name):
            raise build_user_object_error(name, f"table or view {name!r}")
        if old_token and not replace:
            raise build_model_exists_error(name)
        model = model if keep_sources else redact_model(model, self._restrict_domain)
        token = generate_token("relcomp")
        try:
            select = self._backend.translate_sql(self._write_tables(model, token))
            columns = ", ".join(map(quote_spark_identifier, [*model.variables, "p"]))
            properties = (
                f"'{_TOKEN_PROPERTY}' = '{token}', '{_FORMAT_PROPERTY}' = '{FORMAT_VERSION}'"
            )
            view = f"{self._qualify_view(name)} ({columns}) TBLPROPERTIES ({properties})"
            self._run_spark_sql(f"CREATE OR REPLACE VIEW {view} AS\n{select}")
        finally:
            if unused_token := old_token if self._find_token(name) == token else token:
                self._drop_tables_by_token(unused_token)

    def load(self, name: str) -> Model:
        with self._engine.lock_backend() as backend:
            ((text,),) = backend.execute(
                f"SELECT * FROM {self._qualify_table(self._get_token(name))}"
            )
            saved = json.loads(text)
            domains = [self._load_domain(entry) for entry in saved["domains"]]
            shapes = manifest.read_node_schemas(saved["manifest"], domains)
            nodes = [
                node_tables.copy_stored_table(
                    self._engine, self._build_stored_table_sql(table, columns), shape
                )
                for (table, columns), shape in zip(saved["nodes"], shapes, strict=True)
            ]

        def fetch_replicate_rows() -> pa.Table:
            with self._engine.lock_backend() as backend:
                table = self._qualify_table(saved["replicates"])
                return backend.fetch_arrow(f"SELECT * FROM {table}")

        return manifest.unpack_model(
            self._engine, saved["manifest"], nodes, domains, fetch_replicate_rows
        )

    def drop(self, name: str) -> None:
        token = self._get_token(name)
        self._run_spark_sql(f"DROP VIEW {self._qualify_view(name)}")
        self._drop_tables_by_token(token)

    def install_macros(self) -> None:
        raise InputError("The macros are DuckDB's.", "In Spark, query a saved model's view.")

    def _write_tables(self, model: Model, token: str) -> str:
        """Write the tables, and return the SELECT of the model over them."""
        table_by_key: dict[str, str] = {}
        # A text format would not distinguish an empty string from null, and would trim spaces.
        default_format = str(self._backend.connection.conf.get("spark.sql.sources.default")).lower()
        using_clause = " USING parquet" if default_format in ("csv", "json", "text", "xml") else ""

        def write_table(node: Step, name: str | None = None) -> str:
            if node.key not in table_by_key:
                table_by_key[node.key] = name or f"{token}_{len(table_by_key)}"
                with self._engine.prepare_statement(node) as select:
                    table = f"{self._schema}.{table_by_key[node.key]}"
                    spark_select = self._backend.translate_sql(select)
                    self._run_spark_sql(f"CREATE TABLE {table}{using_clause} AS\n{spark_select}")
            return table_by_key[node.key]

        def serialize_domain(domain: Domain) -> dict[str, str]:
            if not domain.has_local_labels:
                return {"table": write_table(build_label_table(domain))}
            return {"bytes": base64.b64encode(domain_codec.serialize_domain(domain)).decode()}

        packed = manifest.pack_model(model)
        saved: dict[str, Any] = {
            "manifest": packed.manifest,
            "nodes": [(write_table(node), _list_stored_columns(node)) for node in packed.nodes],
            "domains": list(map(serialize_domain, packed.domains)),
        }
        if (rows := packed.replicate_rows) is not None:
            saved["replicates"] = write_table(build_table_from_arrow(self._engine, "saved", rows))
        write_table(
            build_table_from_arrow(self._engine, "saved", pa.table({"saved": [json.dumps(saved)]})),
            token,
        )
        # Only the view's column list has the user's names, as Spark reparses the SELECT on use.
        output = queries.build_model_output(model)
        fields = (field._replace(name=f"c{i}") for i, field in enumerate(output.fields))
        root = dataclasses.replace(output, fields=tuple(fields)).select_labels()
        for node in compiler.list_postorder([root], table_by_key):
            if isinstance(node, StoredTable):
                write_table(node)
        return compiler.compile_statement(
            root,
            {key: self._qualify_table(t) for key, t in table_by_key.items()},
            use_join_hints=False,
        )

    def _restrict_domain(self, engine: Engine, codes: Step) -> Domain:
        """Return the domain of only the labels that occur in the column of `codes`."""
        (column,) = codes.columns
        if column.domain.has_local_labels:
            return restrict_local_domain(engine, codes)
        select = t"SELECT label, true AS is_used FROM {select_used_labels(codes)}"
        with engine.prepare_statement(build_query("used", select)) as rows_sql:
            return self._encoder(engine, rows_sql).usage.domain

    def _load_domain(self, entry: dict[str, str]) -> Domain:
        if "bytes" in entry:
            return domain_codec.deserialize_domain(base64.b64decode(entry["bytes"]))
        # Codes follow the labels' order, so encoding them again gives the same codes.
        rows_sql = f"SELECT label, true AS is_used FROM {self._qualify_table(entry['table'])}"
        return self._encoder(self._engine, rows_sql).usage.domain

    def _build_stored_table_sql(self, table: str, columns: list[str]) -> str:
        *codes, weight = columns
        renamed = [*(f"{name} AS c{i}" for i, name in enumerate(codes)), f"{weight} AS w"]
        return f"(SELECT {', '.join(renamed)} FROM {self._qualify_table(table)}) AS saved"

    def _qualify_table(self, name: str) -> str:
        """Return the qualified `name` in the engine's dialect."""
        return render_sql(
            join_sql(".", (t"{part:identifier}" for part in [*self._namespace, name]))
        )

    def _qualify_view(self, name: str) -> str:
        """Return the qualified `name` in Spark's dialect."""
        return f"{self._schema}.{quote_spark_identifier(name)}"

    def _run_spark_sql(self, sql: str) -> list[Any]:
        """Run `sql`, which is in Spark's dialect."""
        with self._engine.lock_backend(), self._backend.guard_statement(sql):
            return self._backend.run_spark_sql(sql).collect()

    def _has_table(self, name: str) -> bool:
        table_rows = self._run_spark_sql(f"SHOW TABLES IN {self._schema}")
        return any(not t.isTemporary and t.tableName.lower() == name.lower() for t in table_rows)

    def _find_token(self, name: str) -> str | None:
        """Return the token of the saved model `name`, or None if there is none."""
        return self._read_token(name) if self._has_table(name) else None

    def _read_token(self, name: str) -> str | None:
        """Like `_find_token`, for a table or view that is known to exist."""
        properties = dict(self._run_spark_sql(f"SHOW TBLPROPERTIES {self._qualify_view(name)}"))
        token: str | None = properties.get(_TOKEN_PROPERTY)
        if token:
            check_format_version(properties.get(_FORMAT_PROPERTY), f"The model {name!r}")
        return token

    def _get_token(self, name: str) -> str:
        if token := self._find_token(name):
            return token
        raise build_unknown_model_error(name, self.list_models())

    def _drop_tables_by_token(self, token: str) -> None:
        for table in self._run_spark_sql(f"SHOW TABLES IN {self._schema}"):
            if re.fullmatch(rf"{re.escape(token)}(_\d+)?", table.tableName):
                self._run_spark_sql(f"DROP TABLE {self._schema}.{table.tableName}")


def _list_stored_columns(node: Step) -> list[str]:
    return [*node.column_names, node.weight.column if node.weight else "1e0"]
