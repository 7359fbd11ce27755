"""vLLM's `disable_additional_properties`: adds `additionalProperties: false` to a schema."""

from copy import deepcopy
from typing import Any

from dragoman.contract.grammar_spec import Schema
from dragoman.grammar.json_schema.json_pointer import resolve_pointer
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.subschema import Conjunction, Subschema, collect_reachable

_DECLARING_KEYWORDS = ("properties", "patternProperties")
_FALLBACK_KEYWORDS = ("additionalProperties", "unevaluatedProperties")
_CONDITION_KEYWORDS = {"not", "if", "contains"}


def disable_additional_properties(resolved_schema: ResolvedSchema) -> Schema:
    """Return a copy of the schema in which objects that declare properties allow no others.

    An object that is composed of several subschemas, as by `allOf`, is closed at the outermost
    one and allows the properties of all components. Conditions are not closed.
    """
    result = deepcopy(resolved_schema.standard_schema)
    subschemas = collect_reachable([resolved_schema.root], Subschema.iter_children)
    components = {
        component
        for subschema in subschemas
        if not _is_pure_union_or_ref(subschema)
        for component in _collect_components(subschema)
    }
    value_schemas = [resolved_schema.root]
    for subschema in subschemas:
        value_schemas += (
            *subschema.get("properties", {}).values(),
            *subschema.get("patternProperties", {}).values(),
        )
        value_schemas += (
            subschema[keyword]
            for keyword in ("items", "additionalProperties")
            if keyword in subschema
        )
        value_schemas += subschema.get("prefixItems", ())

    def should_close_branches(subschema: Subschema) -> bool:
        return _is_pure_union_or_ref(subschema) and components.isdisjoint(
            subschema.iter_annotating_children()
        )

    def get_branches_to_close(subschema: Subschema) -> list[Subschema]:
        return (
            list(subschema.iter_annotating_children()) if should_close_branches(subschema) else []
        )

    conditions = collect_conditions(subschemas)
    for subschema in reversed(collect_reachable(value_schemas, get_branches_to_close)):
        if subschema.pointer[0] == "#" and not (
            should_close_branches(subschema) or subschema in components or subschema in conditions
        ):
            _close_object(resolve_pointer(result, subschema.pointer), subschema)
    return result


def collect_conditions(subschemas: Conjunction) -> Conjunction:
    """Return the subschemas that test a value instead of describing it, without `$ref` targets."""
    roots = (
        subschema[keyword]
        for subschema in subschemas
        for keyword in _CONDITION_KEYWORDS & subschema.keys()
    )
    return collect_reachable(roots, _get_inline_children)


def _is_pure_union_or_ref(schema: Subschema) -> bool:
    return len(schema.keys() - {"type"}) == 1 and not schema.keys().isdisjoint(
        ("$ref", "anyOf", "oneOf")
    )


def _collect_components(schema: Subschema) -> tuple[Subschema, ...]:
    return collect_reachable(schema.iter_annotating_children(), Subschema.iter_annotating_children)


def _get_inline_children(schema: Subschema) -> list[Subschema]:
    return [child for child in schema.iter_children() if child is not schema.ref_target]


def _close_object(source: Any, schema: Subschema) -> None:
    """Edit `source`, the JSON object that `schema` was parsed from, in place."""
    components = (schema, *_collect_components(schema))
    keywords = {keyword for component in components for keyword in component}
    if keywords.isdisjoint(_DECLARING_KEYWORDS) or not keywords.isdisjoint(_FALLBACK_KEYWORDS):
        return
    for keyword in filter(keywords.__contains__, _DECLARING_KEYWORDS):
        keys = (key for component in components for key in component.get(keyword, ()))
        source[keyword] = {key: {} for key in keys} | source.get(keyword, {})
    source["additionalProperties"] = False
    if "$ref" in source:  # Drafts up to 7 ignore the siblings of `$ref`.
        source["allOf"] = [*source.get("allOf", ()), {"$ref": source.pop("$ref")}]
