"""Converts models and results to picklable values, for another process of the same version.

A model is serialised in its stored format, so it is redacted in the same way as a saved model.
"""

from copy import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from relcomp.engine import fetching
from relcomp.engine.engine import Engine
from relcomp.engine.uploads import build_table_from_arrow
from relcomp.labels.code_compaction import compact_codes
from relcomp.labels.domain import Domain, Ordering, intern_domain
from relcomp.labels.encoding import encode_column
from relcomp.lazy_imports import pd
from relcomp.model.model import Model, ValidityCache
from relcomp.persistence import manifest, node_tables
from relcomp.persistence.redaction import redact_model, restrict_local_domain, select_used_labels
from relcomp.sql.output import Output, OutputField
from relcomp.sql.steps import Step


class _SerializedDomain(NamedTuple):
    labels: pa.Array
    objects: "pd.Index[Any] | None"
    ordering: Ordering

    @classmethod
    def from_domain(cls, domain: Domain) -> _SerializedDomain:
        domain = domain.to_local()
        # Copied, since pickling a slice would include its whole buffer.
        labels = pa.concat_arrays([domain.labels])
        return cls(labels, domain.objects, domain.ordering)


class SerializedModel(NamedTuple):
    """A model whose terms are valid. Unless `is_valid`, it is validated again after loading."""

    manifest: manifest.Json
    domains: list[_SerializedDomain]
    row_tables: list[pa.Table]
    is_valid: bool

    @classmethod
    def from_model(cls, model: Model) -> SerializedModel:
        engine = model.engine
        packed = manifest.pack_model(redact_model(model, _fetch_restricted_domain))
        small_nodes = {
            n: node for n, node in enumerate(packed.nodes) if node_tables.is_small_node(node)
        }
        large_nodes = [{n: node} for n, node in enumerate(packed.nodes) if n not in small_nodes]
        return cls(
            packed.manifest,
            [_SerializedDomain.from_domain(domain) for domain in packed.domains],
            [
                node_tables.concatenate_nodes(engine, nodes)
                for nodes in (small_nodes, *large_nodes)
                if nodes
            ],
            model.validity.is_known and not model.validity.failure,
        )

    def to_model(self, engine: Engine) -> Model:
        domains = [intern_domain(*d) for d in self.domains]
        schemas = manifest.read_node_schemas(self.manifest, domains)
        nodes_by_index = dict(
            pair
            for rows in self.row_tables
            for pair in node_tables.split_nodes(engine, rows, schemas)
        )
        ordered_nodes = [nodes_by_index[index] for index in range(len(schemas))]
        model = manifest.unpack_model(engine, self.manifest, ordered_nodes, domains)
        if self.is_valid:
            return model
        return replace(
            model,
            composition_validities=tuple(ValidityCache() for _ in model.composition_validities),
            validity=ValidityCache(),
        )


class SerializedTable(NamedTuple):
    """A result's rows. A column that has a domain holds codes, and the domain only its labels."""

    rows: pa.Table
    domains: list[_SerializedDomain | None]
    sort_field_count: int | None

    @classmethod
    def from_output(cls, engine: Engine, output: Output) -> SerializedTable:
        columns = fetching.fetch_decoded_columns(engine, output, _restrict_column, sort=False)
        return cls(
            pa.table({name: values for name, (values, _) in columns.items()}),
            [domain for _, domain in columns.values()],
            output.sort_field_count,
        )

    def to_output(self, engine: Engine) -> Output:
        fields = tuple(
            OutputField(name, f"v{index}", domain and intern_domain(*domain))
            for index, (name, domain) in enumerate(
                zip(self.rows.column_names, self.domains, strict=True)
            )
        )
        columns = dict(zip((field.sql for field in fields), self.rows.columns, strict=True))
        rows = pa.table({"row_index": np.arange(self.rows.num_rows), **columns})
        node = build_table_from_arrow(engine, "saved", rows)
        return Output(node, fields, self.sort_field_count, order_column="row_index")


def _restrict_column(
    column: pa.ChunkedArray, domain: Domain | None
) -> tuple[Any, _SerializedDomain | None]:
    """Return a fetched `column` as codes of a domain that has only the labels of its rows."""
    if domain is None:
        return column, None
    if not domain.has_local_labels:
        domain, codes = encode_column(column)
    else:
        domain = domain.with_missing if column.null_count else domain
        used_codes, codes = compact_codes(
            column.cast(pa.int32()).fill_null(domain.size - 1).to_numpy()
        )
        domain = domain.select_codes(used_codes)
    return codes.astype(np.int32), _SerializedDomain.from_domain(domain)


def _fetch_restricted_domain(engine: Engine, codes: Step) -> Domain:
    """Return a local domain of the labels of `codes`. This is a `DomainRestrictor`."""
    domain = codes.columns[0].domain
    if domain.has_local_labels:
        return restrict_local_domain(engine, codes)
    rows = engine.fetch_rows(select_used_labels(codes))
    return intern_domain(rows.sort_by("code")["label"].cast(domain.dtype).combine_chunks())
