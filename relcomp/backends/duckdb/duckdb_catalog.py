"""The `Catalog` of a DuckDB database: the transactions that save, load and drop models.

A model's tables are immutable, and one transaction adds, replaces or removes its entry, view and
macros. The tables are committed in an earlier transaction, so that they share no block with the
`models` table. `model_store` has the statements, and `secure_delete` erases dropped data.
"""

from collections.abc import Mapping
from contextlib import ExitStack, suppress

from relcomp.backends.catalog import Catalog
from relcomp.backends.catalog_checks import generate_token
from relcomp.backends.duckdb import secure_delete
from relcomp.backends.duckdb.attached_database import WRITE_LOCK, AttachedDatabase
from relcomp.backends.duckdb.duckdb_backend import DuckDBBackend
from relcomp.backends.duckdb.macro_installation import install_macro_script
from relcomp.backends.duckdb.model_store import TOKEN_PREFIX, CatalogEntry, ModelStore
from relcomp.backends.duckdb.stored_objects import build_stored_objects, get_node_table_name
from relcomp.engine.engine import Engine
from relcomp.errors import RelcompError
from relcomp.model.model import Model
from relcomp.persistence.manifest import read_node_schemas, unpack_model
from relcomp.persistence.node_tables import copy_stored_table, split_nodes
from relcomp.persistence.redaction import redact_model


class DuckDBCatalog(Catalog):
    """The saved models of the database that is current on the user's connection."""

    def __init__(self, engine: Engine, backend: DuckDBBackend) -> None:
        self._engine = engine
        with engine.lock_backend():
            self._database = AttachedDatabase(backend)
        self._store = ModelStore(self._database)

    def list_models(self) -> list[str]:
        with self._engine.lock_backend():
            return self._store.list_names()

    def save(self, name: str, model: Model, *, replace: bool, keep_sources: bool) -> None:
        database, store = self._database, self._store
        with self._engine.lock_backend(), WRITE_LOCK:
            database.check_writable()
            if store.find_replaceable_entry(name, replace=replace):
                with secure_delete.erase_on_exit(database):
                    secure_delete.check_erasable(database)
        model = model if keep_sources else redact_model(model)
        entry = CatalogEntry(name, generate_token(TOKEN_PREFIX))
        objects = build_stored_objects(model, self._engine, entry.token)
        with ExitStack() as stack:
            # The engine creates its temporary tables first, since a rollback would drop them.
            selects = {
                table: stack.enter_context(self._engine.prepare_statement(step))
                for table, step in objects.tables.items()
            }
            stack.enter_context(WRITE_LOCK)
            stack.enter_context(secure_delete.erase_on_exit(database))
            # The marker is committed first, since DuckDB writes a large table before its commit.
            marker = secure_delete.create_marker(database)
            is_isolated = self._commit_tables(selects)
            with database.open_transaction():
                if replaced_entry := store.find_replaceable_entry(name, replace=replace):
                    store.drop_model(replaced_entry)
                else:
                    secure_delete.drop_marker(database, marker)
                if is_isolated:
                    secure_delete.mark_isolated(database, map(store.qualify_table, selects))
                store.register_model(entry, model, objects)
            if replaced_entry:
                secure_delete.erase_after_commit(database)
            else:
                # The model is durable in the write-ahead log even if the checkpoint fails.
                with suppress(RelcompError):
                    database.try_checkpoint()

    def load(self, name: str) -> Model:
        engine, store = self._engine, self._store
        with engine.lock_backend():
            token = store.get_entry(name).token
            manifest, domains = store.read_manifest(token), store.read_domains(token)
            schemas = read_node_schemas(manifest, domains)
            nodes = dict(split_nodes(engine, store.read_shared_table(token, len(schemas)), schemas))
            for index, schema in enumerate(schemas):
                if index not in nodes:
                    table = store.qualify_table(get_node_table_name(token, index))
                    nodes[index] = copy_stored_table(engine, table, schema)
            return unpack_model(
                engine,
                manifest,
                [nodes[i] for i in sorted(nodes)],
                domains,
                lambda: store.read_replicate_rows(token),
            )

    def drop(self, name: str) -> None:
        database = self._database
        with self._engine.lock_backend(), WRITE_LOCK:
            database.check_writable()
            entry = self._store.get_entry(name)
            with secure_delete.erase_on_exit(database):
                secure_delete.check_erasable(database)
                with database.open_transaction():
                    secure_delete.create_marker(database)
                    self._store.drop_model(entry)
                secure_delete.erase_after_commit(database)

    def install_macros(self) -> None:
        with self._engine.lock_backend():
            install_macro_script(self._database)

    def resume_erasure(self) -> None:
        """Finish an erasure that a crash or an open transaction interrupted."""
        with self._engine.lock_backend():
            secure_delete.resume_erasure(self._database)

    def _commit_tables(self, selects: Mapping[str, str]) -> bool:
        """Create the tables, and return whether a checkpoint wrote them and nothing else."""
        was_log_empty = self._database.try_checkpoint()
        with self._database.open_transaction():
            self._store.create_tables(selects)
        return was_log_empty and self._database.try_checkpoint()
