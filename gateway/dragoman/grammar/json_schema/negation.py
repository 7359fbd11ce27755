"""Negation of a subschema's keywords, except for its boolean applicators.

By De Morgan's law, an instance violates a subschema if it violates any one keyword, so each
keyword contributes its own disjuncts. A violation that no disjunct can express becomes a guard.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from dragoman.grammar.json_schema.intersection import (
    PROPERTY_KEYWORDS,
    Intersector,
    add_guard,
    add_lower_bound,
    add_upper_bound,
    apply_item_schemas,
    get_type_names,
    restrict_size,
)
from dragoman.grammar.json_schema.normal_form import (
    UNLIMITED,
    ArraySchema,
    ContainsConstraint,
    Disjunct,
    Guard,
    NumberSchema,
    ObjectSchema,
    PresenceClause,
    StringSchema,
    Witness,
)
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.subschema import FALSE_SCHEMA, TRUE_SCHEMA, Subschema
from dragoman.grammar.json_schema.values import get_json_type, to_decimal


class Negator:
    """Enumerates the subsets of a disjunct that violate a subschema."""

    def __init__(self, resolved_schema: ResolvedSchema, intersector: Intersector) -> None:
        self._resolved_schema = resolved_schema
        self._intersector = intersector

    def negate_assertions(
        self, disjunct: StringSchema | NumberSchema | ArraySchema | ObjectSchema, schema: Subschema
    ) -> Iterator[Disjunct]:
        """Yield the subsets of `disjunct` that violate `schema`. They may overlap or be empty."""
        if (type_names := get_type_names(schema)) and disjunct.json_type not in type_names:
            if isinstance(disjunct, NumberSchema) and "integer" in type_names:
                yield replace(disjunct, excludes_integers=True)
            else:
                yield disjunct
        if "enum" in schema or "const" in schema:
            values = self._intersector.get_enum(schema).values.values()
            yield from _exclude_values(
                disjunct,
                [value for value in values if get_json_type(value) == disjunct.json_type],
                schema,
            )
            return
        match disjunct:
            case StringSchema():
                yield from self._negate_string_keywords(disjunct, schema)
            case NumberSchema():
                yield from _negate_number_keywords(disjunct, schema)
            case ArraySchema():
                yield from _negate_array_keywords(disjunct, schema)
            case ObjectSchema():
                yield from self._negate_object_keywords(disjunct, schema)

    def _negate_string_keywords(
        self, disjunct: StringSchema, schema: Subschema
    ) -> Iterator[Disjunct]:
        yield from _negate_size_bounds(disjunct, schema, "Length")
        if (pattern := schema.get("pattern")) and pattern not in disjunct.patterns:
            if self._resolved_schema.patterns[pattern].exact:
                yield replace(disjunct, negated_patterns=(*disjunct.negated_patterns, pattern))
            else:
                yield _add_negated_guard(disjunct, schema, "pattern")
        if "format" in schema and schema["format"] not in disjunct.formats:
            yield _add_negated_guard(disjunct, schema, "format")

    def _negate_object_keywords(
        self, disjunct: ObjectSchema, schema: Subschema
    ) -> Iterator[Disjunct]:
        intersector = self._intersector
        yield from _negate_size_bounds(disjunct, schema, "Properties")
        omittable_keys = [key for key in schema.get("required", ()) if key not in disjunct.required]
        if len(omittable_keys) == 1:
            yield intersector.forbid_property(disjunct, omittable_keys[0])
        elif omittable_keys:
            guard = Guard("not", schema.select_keywords("required").negation)
            yield intersector.add_clause(
                disjunct,
                PresenceClause(frozenset(omittable_keys), frozenset(), guard),
                omittable_keys,
            )
        for key, dependencies in schema.get("dependentRequired", {}).items():
            yield from (
                intersector.forbid_property(intersector.require_property(disjunct, key), dependency)
                for dependency in dependencies
            )
        name_schema = schema.get("propertyNames")
        if name_schema and name_schema not in disjunct.name_schemas:
            yield _add_witness(
                disjunct, name_schema.negation, TRUE_SCHEMA, schema.select_keywords("propertyNames")
            )
        if schema not in disjunct.applied_subschemas:
            yield from self._negate_property_keywords(disjunct, schema)

    def _negate_property_keywords(
        self, disjunct: ObjectSchema, schema: Subschema
    ) -> Iterator[Disjunct]:
        intersector = self._intersector
        keys = list(declared := schema.get("properties", {}))
        additional_schema = schema.get("additionalProperties", TRUE_SCHEMA)
        if additional_schema is FALSE_SCHEMA and "patternProperties" not in schema:
            guard = Guard("not", schema.select_keywords(*PROPERTY_KEYWORDS).negation)
            clause = PresenceClause(frozenset(), frozenset(keys), guard, is_complemented=True)
            yield intersector.add_clause(disjunct, clause, keys)
        elif additional_schema or "patternProperties" in schema:
            if any(map(_is_closed, disjunct.applied_subschemas)):
                keys += (key for key in disjunct.properties if key not in declared)
            else:
                yield from _negate_undeclared_properties(disjunct, schema)
        for key in keys:
            current_schemas = intersector.get_property_schemas(disjunct, key)
            if current_schemas == (FALSE_SCHEMA,):
                continue
            for value_schema in intersector.conjoin_property_schemas(schema, key):
                if value_schema not in current_schemas:
                    yield intersector.require_property(disjunct, key, value_schema.negation)


def _negate_undeclared_properties(disjunct: ObjectSchema, schema: Subschema) -> Iterator[Disjunct]:
    """Require a property that violates `patternProperties` or `additionalProperties`."""
    pattern_properties = schema.get("patternProperties", {})
    for pattern, value_schema in pattern_properties.items():
        if value_schema:
            violated = Subschema({"patternProperties": {pattern: value_schema}}, schema.pointer)
            yield _add_witness(
                disjunct, Subschema({"pattern": pattern}), value_schema.negation, violated
            )
    if additional_schema := schema.get("additionalProperties"):
        matched_names = [Subschema({"enum": list(schema.get("properties", ()))})]
        matched_names += (Subschema({"pattern": pattern}) for pattern in pattern_properties)
        name_schema = Subschema({"anyOf": matched_names}).negation
        yield _add_witness(
            disjunct,
            name_schema,
            additional_schema.negation,
            schema.select_keywords(*PROPERTY_KEYWORDS),
        )


def _add_witness(
    disjunct: ObjectSchema, name_schema: Subschema, value_schema: Subschema, violated: Subschema
) -> ObjectSchema:
    witness = Witness(name_schema, value_schema, Guard("not", violated.negation))
    return replace(restrict_size(disjunct, min_size=1), witnesses=(*disjunct.witnesses, witness))


def _is_closed(schema: Subschema) -> bool:
    return schema.get("additionalProperties") is FALSE_SCHEMA and "patternProperties" not in schema


def _add_negated_guard(disjunct: Disjunct, schema: Subschema, *keywords: str) -> Disjunct:
    return add_guard(disjunct, "not", schema.select_keywords(*keywords).negation)


def _negate_size_bounds(
    disjunct: StringSchema | ArraySchema | ObjectSchema, schema: Subschema, keyword_suffix: str
) -> Iterator[Disjunct]:
    if min_size := schema.get(f"min{keyword_suffix}"):
        yield restrict_size(disjunct, max_size=min_size - 1)
    if (max_size := schema.get(f"max{keyword_suffix}")) is not None:
        yield restrict_size(disjunct, min_size=max_size + 1)


def _exclude_values(disjunct: Disjunct, values: list[Any], schema: Subschema) -> Iterator[Disjunct]:
    if not values:
        yield disjunct
    elif isinstance(disjunct, StringSchema):
        yield replace(disjunct, excluded_values=(*disjunct.excluded_values, *values))
    elif isinstance(disjunct, NumberSchema):
        for value in sorted(values, key=to_decimal):
            yield add_upper_bound(disjunct, value, is_exclusive=True)
            disjunct = add_lower_bound(disjunct, value, is_exclusive=True)
        yield disjunct
    elif isinstance(disjunct, ArraySchema | ObjectSchema) and not any(values):
        yield replace(disjunct, min_size=max(disjunct.min_size, 1))
    else:
        yield add_guard(disjunct, "not", schema.negation)


def _negate_number_keywords(disjunct: NumberSchema, schema: Subschema) -> Iterator[Disjunct]:
    for keyword, limit in schema.items():
        if keyword in ("minimum", "exclusiveMinimum"):
            yield add_upper_bound(disjunct, limit, is_exclusive=keyword == "minimum")
        elif keyword in ("maximum", "exclusiveMaximum"):
            yield add_lower_bound(disjunct, limit, is_exclusive=keyword == "maximum")
        elif keyword == "multipleOf" and to_decimal(limit) != disjunct.multiple_of:
            yield (
                replace(disjunct, excludes_integers=True)
                if limit == 1
                else _add_negated_guard(disjunct, schema, keyword)
            )


def _negate_array_keywords(disjunct: ArraySchema, schema: Subschema) -> Iterator[Disjunct]:
    def add_contains(constraint: ContainsConstraint) -> ArraySchema:
        return replace(disjunct, contains=(*disjunct.contains, constraint))

    yield from _negate_size_bounds(disjunct, schema, "Items")
    prefix_items = schema.get("prefixItems", [])
    for index, item_schema in enumerate(prefix_items):
        yield restrict_size(
            apply_item_schemas(disjunct, [TRUE_SCHEMA] * index + [item_schema.negation]),
            min_size=index + 1,
        )
    items = schema.get("items")
    if items is FALSE_SCHEMA:
        yield restrict_size(disjunct, min_size=len(prefix_items) + 1)
    elif items and prefix_items:
        yield _add_negated_guard(
            restrict_size(disjunct, min_size=len(prefix_items) + 1), schema, "prefixItems", "items"
        )
    elif items and schema not in disjunct.applied_subschemas:
        yield add_contains(ContainsConstraint(items.negation))
    if schema.get("uniqueItems") and not disjunct.unique_items_guard:
        yield _add_negated_guard(restrict_size(disjunct, min_size=2), schema, "uniqueItems")
    if "contains" in schema:
        if min_count := schema.get("minContains", 1):
            yield add_contains(ContainsConstraint(schema["contains"], 0, min_count - 1))
        if (max_count := schema.get("maxContains", UNLIMITED)) < UNLIMITED:
            yield add_contains(ContainsConstraint(schema["contains"], max_count + 1))
