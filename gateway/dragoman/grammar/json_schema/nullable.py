"""Rewrites OpenAPI 3.0's `nullable: true` to standard keywords that also accept null."""

from collections.abc import Collection, Iterable
from typing import Any

from dragoman.grammar.json_schema.json_pointer import resolve_pointer
from dragoman.grammar.json_schema.keywords import KEYWORDS_BY_DRAFT, REFERENCE_KEYWORDS

_WRAPPED_KEYWORDS = frozenset({*REFERENCE_KEYWORDS, "allOf", "oneOf", "not", "if", "const"})
"""These may reject null, and their values cannot be extended to accept it."""

ReferenceTargets = dict[tuple[str, str], str]
"""The pointer of each reference's target, by the pointer of its subschema and its keyword."""


def expand_nullable(
    root: Any, draft: int, pointers: Iterable[str], references: ReferenceTargets
) -> None:
    """Rewrite the subschemas of `root` at `pointers` in place. Annotations stay where they are."""
    schemas = {pointer: resolve_pointer(root, pointer) for pointer in pointers}
    moved_keywords = {
        pointer: _list_moved_keywords(schema, draft) for pointer, schema in schemas.items()
    }
    moved_pointers = {
        f"{pointer}/{keyword}" for pointer, moved in moved_keywords.items() for keyword in moved
    }
    for (pointer, keyword), target_pointer in references.items() if moved_pointers else ():
        schema = resolve_pointer(root, pointer)
        schema[keyword] = _redirect_uri(schema[keyword], target_pointer, moved_pointers)
    for pointer, schema in schemas.items():
        del schema["nullable"]
        if moved := moved_keywords[pointer]:
            branch = {keyword: schema.pop(keyword) for keyword in moved}
            schema["anyOf"] = [branch, {"type": "null"}]
        else:
            _add_null(schema)


def _list_moved_keywords(schema: dict[str, Any], draft: int) -> list[str]:
    """Return the keywords that move into an `anyOf` branch. Usually there are none."""
    keywords = KEYWORDS_BY_DRAFT[draft]
    if draft <= 7 and "$ref" in schema:  # Its siblings are ignored, and must stay ignored.
        keywords = keywords | {"id", "$id"}
    has_implied_type = "properties" in schema and "type" not in schema
    if not (has_implied_type or _WRAPPED_KEYWORDS & keywords & schema.keys()):
        return []
    return [keyword for keyword in schema if keyword in keywords]


def _add_null(schema: dict[str, Any]) -> None:
    if isinstance(type_name := schema.get("type"), str) and type_name != "null":
        schema["type"] = [type_name]
    for keyword, null in ("type", "null"), ("enum", None), ("anyOf", {"type": "null"}):
        if isinstance(values := schema.get(keyword), list) and null not in values:
            schema[keyword] = [*values, null]


def _redirect_uri(uri: str, target_pointer: str, moved_pointers: Collection[str]) -> str:
    """Insert `/anyOf/0` into the fragment of `uri` before each keyword that moves."""
    resource, _, fragment = uri.partition("#")
    if not fragment.startswith("/"):
        return uri
    redirected = ""
    for token in reversed(fragment.split("/")[1:]):
        prefix = "/anyOf/0" if target_pointer in moved_pointers else ""
        redirected = f"{prefix}/{token}{redirected}"
        target_pointer = target_pointer.rpartition("/")[0]
    return f"{resource}#{redirected}"
