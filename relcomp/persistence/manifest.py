"""Converts a model to and from a JSON manifest, which refers to nodes and domains by index.

A *node* is a table of codes and weights that one or more factors read. The caller stores the nodes
and the domains. The manifest lists its terms in topological order without nesting, so neither
conversion recurses on a model's depth. Its keys are part of stored format 1.
"""

from collections.abc import Callable, Hashable, Sequence
from copy import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from relcomp.bounding.origins import add_origin
from relcomp.engine.engine import Engine
from relcomp.fitting.fit_metadata import FitMetadata
from relcomp.labels.canonical import CanonicalString
from relcomp.labels.domain import Domain, drop_transient_domains
from relcomp.labels.subsets import LabelSelection, LabelSubset
from relcomp.model.derived_terms import DerivedTerm
from relcomp.model.model import Model, Schema, ValidityCache
from relcomp.model.model_builders import build_bracketed_expression
from relcomp.model.term_metadata import Origin, Provenance, TermMetadata, strip_directory
from relcomp.model.terms import Domains, Recipe, TableTerm, Term
from relcomp.model.trampoline import Recursive, run_trampoline
from relcomp.persistence.indexer import Indexer
from relcomp.persistence.recipe_codec import REBUILD_FUNCTIONS
from relcomp.persistence.replicate_codec import pack_replicates, unpack_replicates
from relcomp.sql.factors import Factor
from relcomp.sql.steps import LogBounds, Step, StoredTable
from relcomp.uncertainty.replicate_weights import ReplicateWeights

type Json = dict[str, Any]


class PackedModel(NamedTuple):
    """`replicate_rows` is None unless one of the tables has replicate weights."""

    manifest: Json
    nodes: list[Step]
    domains: list[Domain]
    replicate_rows: pa.Table | None


class NodeSchema(NamedTuple):
    """The name and domain of each column of a node, and the bounds on its weights."""

    columns: list[tuple[str, Domain]]
    weight: LogBounds | None


def pack_model(model: Model) -> PackedModel:
    """Return the manifest of a valid model. A repeated table or term is listed once."""
    packer = _ModelPacker()
    root = run_trampoline(packer.pack_model(model))
    nodes = [
        {"columns": packer.pack_columns(node), "weight": node.weight} for node in packer.nodes.items
    ]
    manifest = {"model": root, "terms": packer.terms, "nodes": nodes}
    replicate_rows = None
    if packer.replicates.items:
        manifest["replicates"], replicate_rows = pack_replicates(packer.replicates.items)
    return PackedModel(manifest, packer.nodes.items, packer.domains.items, replicate_rows)


def read_node_schemas(manifest: Json, domains: Sequence[Domain]) -> list[NodeSchema]:
    """Return the schema of each node, by index."""
    return [
        NodeSchema(
            [(variable, domains[index]) for variable, index in node["columns"]],
            LogBounds(*node["weight"]) if node["weight"] else None,
        )
        for node in manifest["nodes"]
    ]


def unpack_model(
    engine: Engine,
    manifest: Json,
    nodes: Sequence[Step],
    domains: Sequence[Domain],
    fetch_replicate_rows: Callable[[], pa.Table] | None = None,
) -> Model:
    """Invert `pack_model`. `nodes` are tables of `engine`."""
    unpacker = _ModelUnpacker(engine, nodes, domains)
    if fetch_replicate_rows and "replicates" in manifest:
        unpacker.replicates = unpack_replicates(manifest["replicates"], fetch_replicate_rows())
    for entry in manifest["terms"]:
        unpacker.terms.append(unpacker.unpack_term(entry))
    return unpacker.unpack_model(manifest["model"])


class _ModelPacker:
    def __init__(self) -> None:
        self.nodes: Indexer[Step] = Indexer(lambda node: node.key)
        self.domains: Indexer[Domain] = Indexer()
        self.replicates: Indexer[ReplicateWeights] = Indexer()
        self.terms: list[Json] = []
        self._term_indices: dict[Term, int] = {}
        self._column_names: dict[str, Sequence[Hashable]] = {}
        self._hidden_variables: Indexer[Hashable] = Indexer()

    def pack_model(self, model: Model) -> Recursive[Json]:
        for term in model.terms:
            if term not in self._term_indices:
                entry = yield self._pack_term(term)
                if term.recipe and term.recipe.get_arguments:
                    entry["recipe"] = yield self._pack_recipe(term.recipe)
                self.terms.append(entry)
                self._term_indices[term] = len(self.terms) - 1
        return {
            "stops": [composition.stop for composition in model.expression.compositions],
            "terms": [self._term_indices[term] for term in model.terms],
            "variables": self._pack_domains(model.schema.domains),
        }

    def pack_columns(self, node: Step) -> list[tuple[Hashable, int]]:
        """Name the columns as the model first uses them, which omits names from before a rename."""
        names = self._column_names.get(node.key) or [column.variable for column in node.columns]
        return [(name, self.domains(c.domain)) for name, c in zip(names, node.columns, strict=True)]

    def _pack_recipe(self, recipe: Recipe) -> Recursive[Json]:
        inputs = []
        for source in recipe.inputs:
            inputs.append((yield self.pack_model(source)))
        return {
            "operation": recipe.operation,
            "inputs": inputs,
            "term_index": recipe.term_index,
            "variables": recipe.variables,
            "arguments": recipe.get_arguments and recipe.get_arguments(),
        }

    def _pack_term(self, term: Term) -> Recursive[Json]:
        metadata = term.metadata
        if term.recipe and not term.recipe.get_arguments:
            metadata = replace(metadata, has_omitted_replicates=True)
        if isinstance(term, TableTerm):
            # A lazy conditional can be recomputed from the table, but a stored one was an input.
            stored_conditionals = [
                (g, f) for g, f in term.conditionals.items() if isinstance(f.step, StoredTable)
            ]
            return {
                "name": strip_directory(term.name),
                "table": self._pack_factor(term.table),
                "variables": self._pack_domains(term.domains),
                "suspect": term.metadata.provenance is not Provenance.UNCONDITIONED,
                "total": term.total,
                "notes": metadata.serialize([*term.domains]),
                "conditionals": [
                    (sorted(given), self._pack_factor(f)) for given, f in stored_conditionals
                ],
                **({"replicates": self.replicates(term.replicates)} if term.replicates else {}),
            }
        assert isinstance(term, DerivedTerm)
        return {
            "name": strip_directory(term.name),
            "base": (yield self.pack_model(term.base)),
            "variables": self._pack_domains(term.domains),
            "evidence": [
                (self._pack_variable(v), self._pack_labels(x)) for v, x in term.evidence.items()
            ],
            "weights": [self._pack_factor(factor) for factor in term.weights],
            "has_origins": True,
            "total": term.total,
            "notes": metadata.serialize([*term.domains]),
        }

    def _pack_labels(self, labels: LabelSelection) -> Json | list[CanonicalString]:
        if not isinstance(labels, LabelSubset):
            return sorted(labels, key=repr)
        edges = labels.edges.tolist()
        return {"domain": self.domains(labels.domain), "edges": edges, "text": labels.description}

    def _pack_domains(self, domains: Domains) -> Json:
        return {
            v: list(map(self.domains, drop_transient_domains(variable_domains)))
            for v, variable_domains in domains.items()
        }

    def _pack_variable(self, variable: Hashable) -> str | int | None:
        """Return the name of `variable`, or an index if it is hidden."""
        if variable is None or isinstance(variable, str):
            return variable
        return self._hidden_variables(variable)

    def _pack_factor(self, factor: Factor) -> Json:
        if all(isinstance(variable, str) for variable in factor.variables):
            self._column_names.setdefault(factor.step.key, factor.variables)
        return {
            "node": self.nodes(factor.step),
            "variables": list(map(self._pack_variable, factor.variables)),
            "power": factor.power,
            "allowed": [(column_index, list(codes)) for column_index, codes in factor.filters],
        }


class _ModelUnpacker:
    def __init__(self, engine: Engine, nodes: Sequence[Step], domains: Sequence[Domain]) -> None:
        self.engine, self.nodes, self.domains = engine, nodes, domains
        self.terms: list[Term] = []
        self.replicates: Sequence[ReplicateWeights] = ()
        self._hidden_variables: dict[int, object] = {}

    def unpack_model(self, entry: Json) -> Model:
        terms = tuple(self.terms[index] for index in entry["terms"])
        # Only a valid model is saved.
        return Model(
            Schema.from_domains(self.engine, self._unpack_domains(entry["variables"])),
            build_bracketed_expression(terms, entry["stops"]),
            terms,
            tuple(ValidityCache(is_known=True) for _ in terms[1:]),
            ValidityCache(is_known=True),
        )

    def _unpack_recipe(self, entry: Json) -> Recipe:
        return Recipe(
            entry["operation"],
            tuple(map(self.unpack_model, entry["inputs"])),
            partial(REBUILD_FUNCTIONS[entry["operation"]], entry["arguments"]),
            entry["term_index"],
            tuple(entry["variables"]),
            # Saving materializes the term's plans.
            is_lazy=False,
            get_arguments=lambda: entry["arguments"],
        )

    def unpack_term(self, entry: Json) -> Term:
        recipe = self._unpack_recipe(entry["recipe"]) if "recipe" in entry else None
        if "table" in entry:
            conditionals = {frozenset(g): self._unpack_factor(f) for g, f in entry["conditionals"]}
            table = self._unpack_factor(entry["table"])
            domains = self._unpack_domains(entry.get("variables", {}))
            table_term = TableTerm.from_factor(
                table, entry["total"], entry["name"], domains=domains, conditionals=conditionals
            )
            return replace(
                table_term,
                metadata=_unpack_metadata(entry, [*table_term.domains]),
                recipe=recipe,
                replicates=self.replicates[entry["replicates"]] if "replicates" in entry else None,
            )
        term = DerivedTerm(
            base=self.unpack_model(entry["base"]),
            domains=self._unpack_domains(entry["variables"]),
            evidence={
                self._unpack_variable(v): self._unpack_labels(labels)
                for v, labels in entry["evidence"]
            },
            weights=tuple(map(self._unpack_factor, entry["weights"])),
            total=entry["total"],
            metadata=_unpack_metadata(entry, [*entry["variables"]]),
            name=entry["name"],
            recipe=recipe,
        )
        # Without this key, a base that hides nothing may be a rewriting of unknown sources.
        is_opaque = term.metadata.fit or term.metadata.prior is not None
        hides_data = term.conditioned_variables or len(term.domains) < len(term.base.variables)
        if not (entry.get("has_origins") or is_opaque or hides_data):
            term = add_origin(term, Origin.COMPUTED)
        term.cache.is_possible = True
        return term

    def _unpack_labels(self, entry: Json | list[CanonicalString]) -> LabelSelection:
        if isinstance(entry, list):
            return frozenset(entry)
        return LabelSubset(self.domains[entry["domain"]], entry["edges"], entry["text"])

    def _unpack_domains(self, entry: Json) -> Domains:
        return {v: tuple(self.domains[i] for i in indices) for v, indices in entry.items()}

    def _unpack_variable(self, name: str | int | None) -> Hashable:
        return self._hidden_variables.setdefault(name, object()) if isinstance(name, int) else name

    def _unpack_factor(self, entry: Json) -> Factor:
        return Factor(
            self.nodes[entry["node"]],
            tuple(map(self._unpack_variable, entry["variables"])),
            entry["power"],
            tuple((column_index, tuple(codes)) for column_index, codes in entry["allowed"]),
        )


def _unpack_metadata(entry: Json, variables: Sequence[str]) -> TermMetadata:
    notes = entry.get("notes", {})
    fit = FitMetadata.deserialize(notes)
    return TermMetadata.deserialize(notes, variables, fit, is_suspect=entry.get("suspect", True))
