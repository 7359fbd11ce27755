"""Replaces JSON Schema nodes by their lowered rules, for grammar formats that have no schemas."""

from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.grammar.ir import walk_spec
from dragoman.grammar.ir.transforms import substitute_nodes
from dragoman.grammar.json_schema.compiler import lower_schema


def inline_json_nodes(spec: GrammarSpec) -> tuple[GrammarSpec, tuple[str, ...]]:
    """Return the rewritten `spec`, and the schema keywords that its rules do not enforce."""
    lowered_schemas = {
        id(node): lower_schema(node) for node in walk_spec(spec) if isinstance(node, JsonSchemaNode)
    }
    if not lowered_schemas:
        return spec, ()
    unenforced_keywords = dict.fromkeys(
        guard.keyword for lowered in lowered_schemas.values() for guard in lowered.guards
    )
    replacements = {node_id: lowered.spec for node_id, lowered in lowered_schemas.items()}
    return substitute_nodes(spec, replacements), tuple(unenforced_keywords)
