"""Intersection of a disjunct with a subschema's keywords, except for its boolean applicators."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from decimal import Decimal
from fractions import Fraction
from typing import Any

from dragoman.grammar.json_schema.formats import FORMATS
from dragoman.grammar.json_schema.normal_form import (
    UNLIMITED,
    ArraySchema,
    Bound,
    ContainsConstraint,
    Disjunct,
    EnumSchema,
    Guard,
    NumberSchema,
    ObjectSchema,
    PresenceClause,
    StringSchema,
)
from dragoman.grammar.json_schema.resolved_schema import ResolvedSchema
from dragoman.grammar.json_schema.subschema import (
    FALSE_SCHEMA,
    TRUE_SCHEMA,
    Conjunction,
    Subschema,
    conjoin,
)
from dragoman.grammar.json_schema.values import get_json_type, make_equality_key, to_decimal

PROPERTY_KEYWORDS = ("properties", "patternProperties", "additionalProperties")

_INTEGER_STEP = Decimal(1)
_CONTAINS_KEYWORDS = ("contains", "minContains", "maxContains")
_KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "array": {"prefixItems", "items", "minItems", "maxItems", "uniqueItems", "contains"},
    "object": {
        *PROPERTY_KEYWORDS,
        *("required", "minProperties", "maxProperties", "propertyNames", "dependentRequired"),
    },
}
_TYPE_SPECIFIC_KEYWORDS = sorted(set(_CONTAINS_KEYWORDS).union(*_KEYWORDS_BY_TYPE.values()))


def add_guard[D: Disjunct](disjunct: D, keyword: str, schema: Subschema) -> D:
    return replace(disjunct, guards=(*disjunct.guards, Guard(keyword, schema)))


def restrict_size[D: StringSchema | ArraySchema | ObjectSchema](
    disjunct: D, min_size: int = 0, max_size: int = UNLIMITED
) -> D:
    if min_size <= disjunct.min_size and max_size >= disjunct.max_size:
        return disjunct
    return replace(
        disjunct,
        min_size=max(disjunct.min_size, min_size),
        max_size=min(disjunct.max_size, max_size),
    )


def add_lower_bound(disjunct: NumberSchema, limit: Any, *, is_exclusive: bool) -> NumberSchema:
    return replace(disjunct, lower=max(disjunct.lower, Bound(to_decimal(limit), is_exclusive)))


def add_upper_bound(disjunct: NumberSchema, limit: Any, *, is_exclusive: bool) -> NumberSchema:
    bounds = disjunct.upper, Bound(to_decimal(limit), is_exclusive)
    return replace(
        disjunct, upper=min(bounds, key=lambda bound: (bound.value, not bound.is_exclusive))
    )


def get_type_names(schema: Subschema) -> list[str] | None:
    type_value: str | list[str] | None = schema.get("type")
    return [type_value] if isinstance(type_value, str) else type_value


def filter_values(disjunct: EnumSchema, predicate: Callable[[Any], bool]) -> EnumSchema | None:
    values = {key: value for key, value in disjunct.values.items() if predicate(value)}
    return EnumSchema(values) if values else None


class Intersector:
    """Adds constraints to disjuncts. Arguments are never modified."""

    def __init__(self, resolved_schema: ResolvedSchema) -> None:
        self._resolved_schema = resolved_schema
        self._enum_cache: dict[Subschema, EnumSchema] = {}
        self._type_specific_cache: dict[Subschema, Subschema] = {}

    def intersect_subschema(self, disjunct: Disjunct, schema: Subschema) -> Disjunct | None:
        """Return the intersection, or None if it is trivially empty."""
        if isinstance(disjunct, EnumSchema):
            return self._intersect_enum(disjunct, schema)
        if (type_names := get_type_names(schema)) and disjunct.json_type not in type_names:
            if not (isinstance(disjunct, NumberSchema) and "integer" in type_names):
                return None
            disjunct = replace(_add_multiple_of(disjunct, _INTEGER_STEP), has_integer_type=True)
        if "enum" in schema or "const" in schema:
            return filter_values(
                self.get_enum(schema), lambda value: self.contains_value(disjunct, value)
            )
        if _KEYWORDS_BY_TYPE[disjunct.json_type].isdisjoint(schema):
            return disjunct
        match disjunct:
            case StringSchema():
                return self._intersect_string(disjunct, schema)
            case NumberSchema():
                return _intersect_number(disjunct, schema)
            case ArraySchema():
                return _intersect_array(disjunct, schema)
            case ObjectSchema():
                return self._intersect_object(disjunct, schema)

    def get_enum(self, schema: Subschema) -> EnumSchema:
        """Return the `enum` or `const` values of `schema` that satisfy its other assertions."""
        if schema not in self._enum_cache:
            values = {make_equality_key(value): value for value in schema.get("enum", ())}
            if "const" in schema:
                key = make_equality_key(schema["const"])
                values = {key: schema["const"]} if key in values or "enum" not in schema else {}
            valid_values = {
                key: value
                for key, value in values.items()
                if self._satisfies_assertions(value, schema)
            }
            self._enum_cache[schema] = EnumSchema(valid_values)
        return self._enum_cache[schema]

    def _intersect_enum(self, disjunct: EnumSchema, schema: Subschema) -> EnumSchema | None:
        if "enum" in schema or "const" in schema:
            smaller, larger = sorted((disjunct.values, self.get_enum(schema).values), key=len)
            values = {key: value for key, value in smaller.items() if key in larger}
            return EnumSchema(values) if values else None
        return filter_values(disjunct, lambda value: self._satisfies_assertions(value, schema))

    def _satisfies_assertions(self, value: Any, schema: Subschema) -> bool:
        """Validate `value` against `type` and the type-specific keywords of `schema` only."""
        json_type, type_names = get_json_type(value), get_type_names(schema)
        is_integer = json_type == "number" and value == int(value)
        if (
            type_names
            and json_type not in type_names
            and not (is_integer and "integer" in type_names)
        ):
            return False
        if json_type not in _KEYWORDS_BY_TYPE or _KEYWORDS_BY_TYPE[json_type].isdisjoint(schema):
            return True
        if schema not in self._type_specific_cache:
            self._type_specific_cache[schema] = schema.select_keywords(*_TYPE_SPECIFIC_KEYWORDS)
        return self._resolved_schema.is_valid((self._type_specific_cache[schema],), value)

    def contains_value(self, disjunct: Disjunct, value: Any) -> bool:
        """Return whether `value` satisfies every constraint and guard of `disjunct`."""
        if isinstance(disjunct, EnumSchema):
            return make_equality_key(value) in disjunct.values
        if disjunct.json_type != get_json_type(value):
            return False
        is_valid, matches = self._resolved_schema.is_valid, self._resolved_schema.matches_pattern
        if not all(is_valid((guard.schema,), value) for guard in disjunct.guards):
            return False
        if isinstance(disjunct, NumberSchema):
            return _contains_number(disjunct, to_decimal(value))
        if not disjunct.min_size <= len(value) <= disjunct.max_size:
            return False
        match disjunct:
            case StringSchema():
                return (
                    value not in disjunct.excluded_values
                    and all(matches(pattern, value) for pattern in disjunct.patterns)
                    and not any(matches(pattern, value) for pattern in disjunct.negated_patterns)
                    and is_valid(tuple(FORMATS[name].schema for name in disjunct.formats), value)
                )
            case ArraySchema():
                return (
                    all(
                        is_valid(disjunct.get_item_schemas(index), item)
                        for index, item in enumerate(value)
                    )
                    and (
                        not disjunct.unique_items_guard
                        or is_valid((disjunct.unique_items_guard.schema,), value)
                    )
                    and all(
                        min_count <= sum(is_valid((schema,), item) for item in value) <= max_count
                        for schema, min_count, max_count in disjunct.contains
                    )
                )
            case ObjectSchema():
                return (
                    disjunct.required <= value.keys()
                    and is_valid(tuple(guard.schema for guard in disjunct.fallback_guards), value)
                    and all(
                        is_valid(self.get_property_schemas(disjunct, key), property_value)
                        for key, property_value in value.items()
                    )
                )

    def get_property_schemas(self, disjunct: ObjectSchema, key: str) -> Conjunction:
        """Return the schemas for the value of `key`, whether the property is declared or not."""
        if key in disjunct.properties:
            return disjunct.properties[key]
        if not self._resolved_schema.is_valid(disjunct.name_schemas, key):
            return (FALSE_SCHEMA,)
        conjunction: Conjunction = ()
        for schema in disjunct.applied_subschemas:
            conjunction = self.conjoin_property_schemas(schema, key, conjunction)
        return conjunction

    def conjoin_property_schemas(
        self, schema: Subschema, key: str, conjunction: Conjunction = ()
    ) -> Conjunction:
        """Extend `conjunction` by what the property keywords of `schema` apply to `key`."""
        pattern_properties = schema.get("patternProperties", {})
        value_schemas = [
            value_schema
            for pattern, value_schema in pattern_properties.items()
            if self._resolved_schema.matches_pattern(pattern, key)
        ]
        if key in schema.get("properties", ()):
            value_schemas.insert(0, schema["properties"][key])
        for value_schema in value_schemas or [schema.get("additionalProperties", TRUE_SCHEMA)]:
            conjunction = conjoin(conjunction, value_schema)
        return conjunction

    def declare_properties(self, disjunct: ObjectSchema, keys: Iterable[str]) -> ObjectSchema:
        """Return an equivalent disjunct in which `keys` are declared properties."""
        new_properties = {
            key: self.get_property_schemas(disjunct, key)
            for key in keys
            if key not in disjunct.properties
        }
        if not new_properties:
            return disjunct
        return replace(disjunct, properties=disjunct.properties | new_properties)

    def require_property(
        self, disjunct: ObjectSchema, key: str, schema: Subschema = TRUE_SCHEMA
    ) -> ObjectSchema:
        properties = disjunct.properties | {
            key: conjoin(self.get_property_schemas(disjunct, key), schema)
        }
        return replace(disjunct, properties=properties, required=disjunct.required | {key})

    def forbid_property(self, disjunct: ObjectSchema, key: str) -> ObjectSchema:
        return replace(disjunct, properties=disjunct.properties | {key: (FALSE_SCHEMA,)})

    def add_clause(
        self, disjunct: ObjectSchema, clause: PresenceClause, keys: Iterable[str]
    ) -> ObjectSchema:
        """Add `clause`, and declare its `keys` in the given order."""
        return replace(self.declare_properties(disjunct, keys), clauses=(*disjunct.clauses, clause))

    def apply_property_keywords(self, disjunct: ObjectSchema, schema: Subschema) -> ObjectSchema:
        declared = schema.get("properties", {})
        properties = self.declare_properties(disjunct, declared).properties
        if "patternProperties" in schema or "additionalProperties" in schema:
            updated = {
                key: self.conjoin_property_schemas(schema, key, conjunction)
                for key, conjunction in properties.items()
            }
        else:
            updated = {
                key: conjoin(properties[key], value_schema)
                for key, value_schema in declared.items()
            }
        return replace(
            disjunct,
            properties=properties | updated,
            applied_subschemas=(*disjunct.applied_subschemas, schema),
        )

    def _intersect_object(self, disjunct: ObjectSchema, schema: Subschema) -> ObjectSchema:
        if any(keyword in schema for keyword in PROPERTY_KEYWORDS):
            disjunct = self.apply_property_keywords(disjunct, schema)
        if (name_schema := schema.get("propertyNames")) is not None:
            invalid_keys = (
                key
                for key in disjunct.properties
                if not self._resolved_schema.is_valid((name_schema,), key)
            )
            properties = disjunct.properties | dict.fromkeys(invalid_keys, (FALSE_SCHEMA,))
            disjunct = replace(
                disjunct,
                properties=properties,
                name_schemas=conjoin(disjunct.name_schemas, name_schema),
            )
        if required := schema.get("required"):
            disjunct = replace(
                self.declare_properties(disjunct, required),
                required=disjunct.required.union(required),
            )
        for key, dependencies in schema.get("dependentRequired", {}).items():
            for dependency in dependencies:
                guard_schema = Subschema({"dependentRequired": {key: [dependency]}}, schema.pointer)
                guard = Guard("dependentRequired", guard_schema)
                clause = PresenceClause(frozenset([key]), frozenset([dependency]), guard)
                disjunct = self.add_clause(disjunct, clause, (key, dependency))
        return restrict_size(
            disjunct, schema.get("minProperties", 0), schema.get("maxProperties", UNLIMITED)
        )

    def _intersect_string(self, disjunct: StringSchema, schema: Subschema) -> StringSchema:
        if (pattern := schema.get("pattern")) and pattern not in disjunct.patterns:
            disjunct = replace(disjunct, patterns=(*disjunct.patterns, pattern))
            if not self._resolved_schema.patterns[pattern].exact:
                disjunct = add_guard(disjunct, "pattern", schema.select_keywords("pattern"))
        if (format_name := schema.get("format")) and format_name not in disjunct.formats:
            disjunct = replace(disjunct, formats=(*disjunct.formats, format_name))
            if not FORMATS[format_name].is_sound:
                disjunct = add_guard(disjunct, "format", schema.select_keywords("format"))
        return restrict_size(
            disjunct, schema.get("minLength", 0), schema.get("maxLength", UNLIMITED)
        )


def _intersect_number(disjunct: NumberSchema, schema: Subschema) -> NumberSchema:
    for keyword, limit in schema.items():
        if keyword in ("minimum", "exclusiveMinimum"):
            disjunct = add_lower_bound(disjunct, limit, is_exclusive=keyword != "minimum")
        elif keyword in ("maximum", "exclusiveMaximum"):
            disjunct = add_upper_bound(disjunct, limit, is_exclusive=keyword != "maximum")
        elif keyword == "multipleOf":
            disjunct = _add_multiple_of(disjunct, to_decimal(limit))
    return disjunct


def _add_multiple_of(disjunct: NumberSchema, step: Decimal) -> NumberSchema:
    """Set `multiple_of` to the least common multiple of its current value and `step`."""
    if disjunct.multiple_of and disjunct.multiple_of != step:
        left, right = Fraction(disjunct.multiple_of), Fraction(step)
        numerator = math.lcm(left.numerator, right.numerator)
        scale = -min(
            int(disjunct.multiple_of.as_tuple().exponent), int(step.as_tuple().exponent), 0
        )
        scaled = numerator * 10**scale // math.gcd(left.denominator, right.denominator)
        step = Decimal(f"{scaled}e-{scale}")
    return replace(disjunct, multiple_of=step)


def _contains_number(disjunct: NumberSchema, number: Decimal) -> bool:
    (lower, excludes_lower), (upper, excludes_upper) = disjunct.lower, disjunct.upper
    return (
        (lower < number if excludes_lower else lower <= number)
        and (number < upper if excludes_upper else number <= upper)
        and not (disjunct.multiple_of and Fraction(number) % Fraction(disjunct.multiple_of))
        and not (disjunct.excludes_integers and number == int(number))
    )


def _intersect_array(disjunct: ArraySchema, schema: Subschema) -> ArraySchema:
    if "prefixItems" in schema or "items" in schema:
        prefix_items, items = schema.get("prefixItems", []), schema.get("items", TRUE_SCHEMA)
        disjunct = apply_item_schemas(disjunct, prefix_items, items)
        disjunct.applied_subschemas += (schema,)
    if schema.get("uniqueItems"):
        guard = Guard("uniqueItems", schema.select_keywords("uniqueItems"))
        disjunct = replace(disjunct, unique_items_guard=guard)
    if "contains" in schema:
        constraint = ContainsConstraint(
            schema["contains"], schema.get("minContains", 1), schema.get("maxContains", UNLIMITED)
        )
        disjunct = replace(disjunct, contains=(*disjunct.contains, constraint))
    return restrict_size(disjunct, schema.get("minItems", 0), schema.get("maxItems", UNLIMITED))


def apply_item_schemas(
    disjunct: ArraySchema, prefix_items: list[Subschema], items: Subschema = TRUE_SCHEMA
) -> ArraySchema:
    padded = prefix_items + [items] * (len(disjunct.prefix_items) - len(prefix_items))
    conjunctions = tuple(
        conjoin(disjunct.get_item_schemas(index), schema) for index, schema in enumerate(padded)
    )
    return replace(
        disjunct,
        prefix_items=conjunctions,
        additional_items=conjoin(disjunct.additional_items, items),
    )
