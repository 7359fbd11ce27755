"""Mutation-based instance generation: builds an instance of a schema, and mutations of it.

The instance is intended to be valid, and each mutation to violate one keyword. The generator is a
heuristic that resolves no `$id` and follows one branch of a union, so SchemaValidator labels each
result as valid or invalid. Neither uses the JSON Schema compiler, which these instances test.
"""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from urllib.parse import unquote

from dragoman.conformance.case import Instance
from dragoman.conformance.validators import SchemaValidator, ValidatorError
from dragoman.contract.errors import DragomanError
from dragoman.contract.grammar_spec import Schema
from dragoman.grammar.compiler import Constraint
from dragoman.grammar.ir.dfa import find_shortest_match
from dragoman.grammar.json_schema.json_pointer import resolve_pointer
from dragoman.grammar.regex.compiler import parse_regex

MAX_INSTANCES = 48
MAX_SUBSCHEMAS = 400
MAX_REFERENCE_DEPTH = 16
MAX_RECURSIVE_EXPANSIONS = 2
"""The number of times that one `$ref` is expanded on a path from the root."""
MAX_ITEMS = 10
MAX_CHARACTERS = 300

_FORMAT_EXAMPLES = {
    "date-time": "2024-05-17T09:30:00Z",
    "date": "2024-05-17",
    "time": "09:30:00Z",
    "duration": "P3D",
    "email": "ada@example.org",
    "hostname": "example.org",
    "ipv4": "192.0.2.7",
    "ipv6": "2001:db8::7",
    "uri": "https://example.org/",
    "uuid": "3e4666bf-d5e5-4aa7-b8ce-cefe41c7568a",
}
_WORDS = ["amber", "birch", "cedar", "delta", "ember", "fjord", "grove", "heath", "inlet", "jetty"]
_TYPES_BY_KEYWORD = {
    **dict.fromkeys(("properties", "required", "additionalProperties"), "object"),
    **dict.fromkeys(("items", "prefixItems", "contains", "uniqueItems"), "array"),
    **dict.fromkeys(("minimum", "maximum", "multipleOf"), "number"),
}
_COMMONLY_ENFORCED = ("type", "required", "enum", "const")
"""Keywords that servers rarely fail to enforce, so their mutations have the lowest priority."""
_ADDITIONAL_KEY = "note"
"""An arbitrary undeclared property, for a value that violates `additionalProperties`."""
_FORBIDDEN_KEY = "Extra note!"
"""An undeclared property. Its space and punctuation also violate typical `propertyNames`."""
_MAX_LENGTH_EXCESS = 3
"""The number of characters by which a mutation exceeds `maxLength`."""

Mutation = tuple[str, Any]
"""A keyword, and a value that is intended to violate it."""
_NULL_MUTATION: Mutation = ("nullable", None)
"""Unlike the other mutations it is valid, which tests that null is accepted."""


def generate_instances(constraint: Constraint) -> tuple[Instance, ...]:
    """Return labelled instances: the valid candidate first, then the mutations.

    Mutations are ordered round-robin by keyword, with the commonly enforced keywords last in each
    round.
    """
    if constraint.kind != "json":
        return ()
    try:
        validator = SchemaValidator(json.loads(constraint.source))
        schema = validator.schema
        valid_value, mutations = _InstanceGenerator(schema).generate_value(schema, 0)
    except ValidatorError, TypeError, AttributeError:
        # A keyword of another JSON Schema draft may have a value of any type.
        return ()
    keyword_counts: dict[str, int] = {}
    ranked_values = []
    for keyword, value in mutations:
        keyword_counts[keyword] = keyword_counts.get(keyword, 0) + 1
        ranked_values.append(((keyword_counts[keyword], keyword in _COMMONLY_ENFORCED), value))
    values = [valid_value, *(value for _, value in sorted(ranked_values, key=lambda pair: pair[0]))]
    texts = (json.dumps(value, ensure_ascii=False) for value in islice(values, MAX_INSTANCES))
    return tuple(
        Instance(text, validator.find_violation(text) is None) for text in dict.fromkeys(texts)
    )


class _InstanceGenerator:
    """Recursively builds a value for each subschema of `root`, and mutations of that value."""

    def __init__(self, root: Schema) -> None:
        self._root = root
        self._subschema_count = 0
        self._reference_stack: list[str] = []

    def generate_value(self, schema: Any, variant: int) -> tuple[Any, list[Mutation]]:
        """Return a probably valid value and its mutations. Each `variant` gives another value."""
        self._subschema_count += 1
        is_over_limit = (
            self._subschema_count > MAX_SUBSCHEMAS
            or len(self._reference_stack) > MAX_REFERENCE_DEPTH
        )
        if is_over_limit or not isinstance(schema, dict):
            return _WORDS[variant % len(_WORDS)], []
        if isinstance(pointer := schema.get("$ref"), str):
            self._reference_stack.append(pointer)
            merged = _merge_schemas(_omit_key(schema, "$ref"), self._resolve_reference(pointer))
            generated = self.generate_value(merged, variant)
            self._reference_stack.pop()
            return generated
        for keyword in ("allOf", "anyOf", "oneOf"):
            if branches := schema.get(keyword):
                branch = branches[-1 if self._is_recursing else 0]
                selected = branches if keyword == "allOf" else [branch]
                merged = _merge_schemas(_omit_key(schema, keyword), *selected)
                value, mutations = self.generate_value(merged, variant)
                return value, mutations + [_NULL_MUTATION] * ({"type": "null"} in branches)
        value, mutations = self._generate_by_type(schema, variant)
        if allowed_values := [schema["const"]] if "const" in schema else schema.get("enum"):
            mutations.insert(0, ("enum", value))
            value = allowed_values[variant % len(allowed_values)]
        if isinstance(forbidden := schema.get("not"), dict):
            merged = _merge_schemas(_omit_key(schema, "not"), forbidden)
            mutations.append(("not", self.generate_value(merged, 0)[0]))
        if "type" in schema:
            mutations.append(("type", 7 if isinstance(value, str) else "seven"))
        if isinstance(type_names := schema.get("type"), list) and "null" in type_names:
            mutations.append(_NULL_MUTATION)
        return value, mutations

    @property
    def _is_recursing(self) -> bool:
        return len(set(self._reference_stack)) < len(self._reference_stack)

    def _resolve_reference(self, pointer: str) -> Any:
        is_local = pointer.partition("/")[0] == "#"
        if self._reference_stack.count(pointer) > MAX_RECURSIVE_EXPANSIONS or not is_local:
            return {}
        try:
            return resolve_pointer(self._root, unquote(pointer))
        except LookupError, TypeError, ValueError:
            return {}

    def _generate_by_type(self, schema: dict[str, Any], variant: int) -> tuple[Any, list[Mutation]]:
        implied_types = filter(None, map(_TYPES_BY_KEYWORD.get, schema))
        json_type = schema.get("type") or next(implied_types, "string")
        match json_type[0] if isinstance(json_type, list) else json_type:
            case "object":
                return self._generate_object(schema, variant)
            case "array":
                return self._generate_array(schema)
            case "integer" | "number":
                return _generate_number(schema, variant), [*_iter_number_mutations(schema)]
            case "boolean":
                return variant % 2 == 0, []
            case "null":
                return None, []
        return _generate_string(schema, variant), [*_iter_string_mutations(schema)]

    def _generate_object(self, schema: dict[str, Any], variant: int) -> tuple[Any, list[Mutation]]:
        """Include an optional property only in its own mutations, which keeps prompts short."""
        required, properties = schema.get("required", []), schema.get("properties", {})
        additional_schema = schema.get("additionalProperties", True)
        keys = dict.fromkeys([*(() if self._is_recursing else properties), *required])
        children = {
            key: self.generate_value(properties.get(key, additional_schema), variant)
            for key in keys
        }
        value = {key: child for key, (child, _) in children.items() if key in required}

        def with_property(key: str, child: Any) -> dict[str, Any]:
            return {
                name: child if name == key else value[name]
                for name in children
                if name == key or name in value
            }

        mutations = [
            (keyword, with_property(key, invalid_value))
            for key, (_, child_mutations) in children.items()
            for keyword, invalid_value in child_mutations
        ]
        mutations += [("required", _omit_key(value, key)) for key in required[:1]]
        for keyword in ("dependentRequired", "dependentSchemas"):
            triggers = children.keys() & schema.get(keyword, {})
            mutations += [
                (keyword, with_property(key, children[key][0])) for key in sorted(triggers)
            ]
        extra_value, child_mutations = self.generate_value(additional_schema, variant)
        mutations += [
            (keyword, value | {_ADDITIONAL_KEY: invalid_value})
            for keyword, invalid_value in child_mutations
        ]
        if additional_schema is False or schema.keys() & {"unevaluatedProperties", "propertyNames"}:
            mutations.append(("additionalProperties", value | {_FORBIDDEN_KEY: extra_value}))
        if (max_count := schema.get("maxProperties", math.inf)) < MAX_ITEMS:
            extra_properties = dict.fromkeys(_WORDS[: int(max_count) + 1], extra_value)
            mutations.append(("maxProperties", value | extra_properties))
        if schema.get("minProperties", 0) > len(value):
            mutations.append(("minProperties", value))
            value = {key: child for key, (child, _) in children.items()}
            missing_count = max(int(schema["minProperties"]) - len(value), 0)
            value |= dict.fromkeys(_WORDS[:missing_count], extra_value)
        return value, mutations

    def _generate_array(self, schema: dict[str, Any]) -> tuple[Any, list[Mutation]]:
        prefix_schemas, additional_schema = schema.get("prefixItems", []), schema.get("items")
        if isinstance(additional_schema, list):
            prefix_schemas, additional_schema = additional_schema, schema.get("additionalItems")
        min_count, max_count = int(schema.get("minItems", 0)), schema.get("maxItems", math.inf)
        preferred_count = max(min_count, len(prefix_schemas), 0 if self._is_recursing else 1)
        item_count = int(min(preferred_count, max_count, MAX_ITEMS))
        children = [
            self.generate_value(
                prefix_schemas[index] if index < len(prefix_schemas) else additional_schema, index
            )
            for index in range(item_count)
        ]
        value = [child for child, _ in children]
        mutations = [
            (keyword, [*value[:index], invalid_value, *value[index + 1 :]])
            for index, (_, child_mutations) in enumerate(children[: len(prefix_schemas) + 1])
            for keyword, invalid_value in child_mutations
        ]
        if min_count:
            mutations.append(("minItems", value[:-1]))
        if max_count < MAX_ITEMS:
            extra_items = (
                self.generate_value(additional_schema, index)[0]
                for index in range(item_count, int(max_count) + 1)
            )
            mutations.append(("maxItems", [*value, *extra_items]))
        if schema.get("uniqueItems"):
            mutations.append(("uniqueItems", [*value[:1], *value[: max(item_count - 1, 1)]]))
        if "contains" in schema:
            mutations.append(("contains", value))
            merged = _merge_schemas(additional_schema, schema["contains"])
            value = [*value[:-1], self.generate_value(merged, 0)[0]]
        return value, mutations


def _omit_key(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def _merge_schemas(*schemas: Any) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    for schema in filter(lambda schema: isinstance(schema, dict), schemas):
        shared_keys = merged.keys() & schema.keys()
        combined = {key: merged[key] | schema[key] for key in shared_keys & {"properties"}}
        combined |= {key: merged[key] + schema[key] for key in shared_keys & {"required", "allOf"}}
        merged |= schema | combined
    return merged


def _get_bounds(schema: dict[str, Any]) -> dict[str, float]:
    """Return the numeric bounds. Draft 4's boolean `exclusive*` values are skipped."""
    names = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
    bounds = {name: schema[name] for name in names if type(schema.get(name)) in (int, float)}
    return {name: bound for name, bound in bounds.items() if abs(bound) < 2**53}


def _generate_number(schema: dict[str, Any], variant: int) -> float:
    bounds = _get_bounds(schema)
    step: float = schema.get("multipleOf", 1)
    minimum = bounds.get("minimum", bounds.get("exclusiveMinimum"))
    maximum = bounds.get("maximum", bounds.get("exclusiveMaximum"))
    if minimum is not None and maximum is not None and maximum - minimum <= step:
        return bounds.get("minimum", bounds.get("maximum", (minimum + maximum) / 2))
    # Rounding to 12 places removes floating-point error, as in 3 * 0.1.
    if minimum is None and maximum is not None:
        return round((math.ceil(maximum / step) - 1 - variant) * step, 12)
    return round((math.floor((minimum or 0) / step) + 1 + variant) * step, 12)


def _iter_number_mutations(schema: dict[str, Any]) -> Iterator[Mutation]:
    offsets = {"minimum": -1, "maximum": 1}
    for keyword, bound in _get_bounds(schema).items():
        yield keyword, bound + offsets.get(keyword, 0)
    if step := schema.get("multipleOf"):
        yield "multipleOf", _generate_number(schema, 0) + (1 if step > 1 else step / 2)


def _generate_string(schema: dict[str, Any], variant: int) -> str:
    if example := _FORMAT_EXAMPLES.get(schema.get("format", "")):
        return example
    if "pattern" in schema:
        with suppress(DragomanError):
            return find_shortest_match(parse_regex(schema["pattern"], search=True).tree) or ""
    word = _WORDS[variant % len(_WORDS)]
    length = min(max(schema.get("minLength", 0), len(word)), schema.get("maxLength", math.inf))
    return _generate_text(min(length, MAX_CHARACTERS), variant)


def _iter_string_mutations(schema: dict[str, Any]) -> Iterator[Mutation]:
    for keyword in sorted(schema.keys() & {"pattern", "format"}):
        yield keyword, "Not that, at all!"
    if 0 < (min_length := schema.get("minLength", 0)) <= MAX_CHARACTERS:
        yield "minLength", _generate_text(min_length - 1)
    if (max_length := schema.get("maxLength", math.inf)) < MAX_CHARACTERS:
        yield "maxLength", _generate_text(max_length + _MAX_LENGTH_EXCESS)


def _generate_text(length: float, variant: int = 0) -> str:
    return " ".join(_WORDS[variant % len(_WORDS) :] + _WORDS * MAX_CHARACTERS)[: int(length)]
