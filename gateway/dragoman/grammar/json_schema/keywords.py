"""The keywords of each draft, their valid values, and the conversion of legacy keywords."""

import math
import re
from collections.abc import Callable
from typing import Any

from dragoman.grammar.json_schema.subschema import (
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    Subschema,
)

TYPE_NAMES = ("null", "boolean", "integer", "number", "string", "array", "object")

_DRAFT_URI = re.compile(r"json-schema\.org/draft(?:-0([3467])|/20(19)-09)/")
_KEYWORDS_ADDED_BY_DRAFT = {
    6: "const contains propertyNames",
    7: "if then else",
    19: "dependentRequired dependentSchemas minContains maxContains unevaluatedItems "
    "unevaluatedProperties $recursiveRef",
    20: "prefixItems $dynamicRef",
}


def detect_draft(schema: Any) -> int:
    """Return 4, 6, 7, 19 (2019-09) or 20 (2020-12), from `$schema`.

    The default, 20, also accepts the keywords of older drafts, because many schemas mix them.
    """
    uri = schema.get("$schema") if isinstance(schema, dict) else None
    match = _DRAFT_URI.search(uri) if isinstance(uri, str) else None
    return max(int(match[1] or match[2]), 4) if match else 20


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value) is float and math.isfinite(value))


def _is_count(value: Any) -> bool:
    return _is_number(value) and 0 <= value == int(value)


def _is_finite(value: Any) -> bool:
    if isinstance(value, dict | list):
        return all(map(_is_finite, value.values() if isinstance(value, dict) else value))
    return not isinstance(value, float) or math.isfinite(value)


def is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _is_type_value(value: Any) -> bool:
    return value in TYPE_NAMES or (
        is_string_list(value) and 0 < len(value) == len(set(value) & set(TYPE_NAMES))
    )


def _make_type_check(*types: type) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, types)


COUNT_KEYWORDS = tuple(
    prefix + suffix
    for prefix in ("min", "max")
    for suffix in ("Length", "Items", "Properties", "Contains")
)
REFERENCE_KEYWORDS = ("$ref", "$dynamicRef", "$recursiveRef")

KEYWORD_VALUE_CHECKS: dict[str, tuple[Callable[[Any], bool], str]] = {
    **dict.fromkeys(SCHEMA_KEYWORDS, (_make_type_check(dict, bool), "a schema")),
    **dict.fromkeys(SCHEMA_LIST_KEYWORDS, (_make_type_check(list), "a list of schemas")),
    **dict.fromkeys((*SCHEMA_MAP_KEYWORDS, "dependencies"), (_make_type_check(dict), "an object")),
    **dict.fromkeys(
        (*REFERENCE_KEYWORDS, "pattern", "format"), (_make_type_check(str), "a string")
    ),
    **dict.fromkeys(COUNT_KEYWORDS, (_is_count, "a non-negative integer")),
    **dict.fromkeys(("minimum", "maximum"), (_is_number, "a number")),
    **dict.fromkeys(
        ("exclusiveMinimum", "exclusiveMaximum"),
        (lambda value: _is_number(value) or isinstance(value, bool), "a number"),
    ),
    "multipleOf": (lambda value: _is_number(value) and value > 0, "a number greater than 0"),
    "type": (_is_type_value, f"one or more of {', '.join(TYPE_NAMES)}"),
    "enum": (lambda value: isinstance(value, list) and _is_finite(value), "a list of values"),
    "const": (_is_finite, "a JSON value without infinite numbers"),
    "uniqueItems": (_make_type_check(bool), "true or false"),
    "items": (_make_type_check(dict, bool, list), "a schema"),
    "additionalItems": (_make_type_check(dict, bool), "a schema"),
    "required": (is_string_list, "a list of property names"),
    "dependentRequired": (
        lambda value: isinstance(value, dict) and all(map(is_string_list, value.values())),
        "an object of lists of property names",
    ),
}
"""For each keyword that affects validation: a predicate on its value, and the expected value."""

KEYWORDS_BY_DRAFT = {
    draft: KEYWORD_VALUE_CHECKS.keys()
    - {
        keyword
        for first_draft, keywords in _KEYWORDS_ADDED_BY_DRAFT.items()
        if first_draft > draft
        for keyword in keywords.split()
    }
    for draft in (4, *_KEYWORDS_ADDED_BY_DRAFT)
}


def convert_legacy_keywords(schema: dict[str, Any]) -> None:
    """Rewrite the keywords of older drafts to their 2020-12 equivalents, in place."""
    additional_items = schema.pop("additionalItems", None)
    if isinstance(schema.get("items"), list):
        schema["prefixItems"] = schema.pop("items")
        if additional_items is not None:
            schema["items"] = additional_items
    for key, dependency in schema.pop("dependencies", {}).items():
        keyword = "dependentRequired" if isinstance(dependency, list) else "dependentSchemas"
        if key in schema.setdefault(keyword, {}):
            schema["allOf"] = [*schema.get("allOf", ()), Subschema({keyword: {key: dependency}})]
        else:
            schema[keyword][key] = dependency
    for inclusive, exclusive in ("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum"):
        if (
            isinstance(schema.get(exclusive), bool)
            and schema.pop(exclusive)
            and inclusive in schema
        ):
            schema[exclusive] = schema.pop(inclusive)
    for keyword in "prefixItems", "allOf":
        if schema.get(keyword) == []:
            del schema[keyword]
