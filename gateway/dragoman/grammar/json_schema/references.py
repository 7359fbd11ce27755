"""Resolution of `$ref`, `$dynamicRef` and `$recursiveRef`. Remote references are never fetched."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin

lazy import jsonschema

from dragoman.grammar.json_schema.json_pointer import escape_token, split_pointer
from dragoman.grammar.json_schema.subschema import SCHEMA_MAP_KEYWORDS

_DEFAULT_BASE_URI = "https://schema.invalid/"
_INSTANCE_KEYWORDS = frozenset({"const", "enum", "default", "examples"})
"""Their values are instances, in which `$id` and `$anchor` have no meaning."""
_MAP_KEYWORDS = frozenset({*SCHEMA_MAP_KEYWORDS, "$defs", "definitions", "dependencies"})

DynamicScope = tuple[tuple[str, str], ...]
"""Pairs of a dynamic anchor in scope and the URI of the outermost resource that defines it."""


class SchemaLocation(NamedTuple):
    """A value in the client's schema, with its JSON Pointer and the URI of its resource."""

    value: Any
    pointer: str
    base_uri: str


class RefResolver:
    """Resolves references within one schema, and to the meta-schemas of drafts 4, 6 and 7."""

    def __init__(self, root: Any, draft: int) -> None:
        self._draft = draft
        self._id_keyword = "id" if draft == 4 else "$id"
        self.root = self._apply_id(SchemaLocation(root, "#", _DEFAULT_BASE_URI))

    def get_child(self, location: SchemaLocation, *tokens: str | int) -> SchemaLocation:
        value, pointer = location.value, location.pointer
        for token in tokens:
            value = value[token]
            pointer += "/" + escape_token(token)
        child = SchemaLocation(value, pointer, location.base_uri)
        return self._apply_id(child) if type(value) is dict and self._id_keyword in value else child

    def resolve_ref(self, reference: str, base_uri: str) -> SchemaLocation | None:
        uri, _, fragment = reference.partition("#")
        resource_uri, fragment = _join_uri(base_uri, uri), unquote(fragment)
        if fragment and not fragment.startswith("/"):
            return self._locations_by_uri.get(f"{resource_uri}#{fragment}")
        resource = (
            self.root
            if resource_uri == self.root.base_uri
            else self._locations_by_uri.get(resource_uri)
        )
        if not resource and (meta_schema := _find_meta_schema(resource_uri)):
            resource = SchemaLocation(meta_schema, f"{resource_uri}#", resource_uri)
        target = resource and self._follow_pointer(resource, fragment)
        # Some schema generators put an id on every subschema, and still use `#` for the root.
        return target or (None if uri else self._follow_pointer(self.root, fragment))

    def resolve_dynamic_ref(
        self, reference: str, base_uri: str, scope: DynamicScope
    ) -> SchemaLocation | None:
        target = self.resolve_ref(reference, base_uri)
        anchor = unquote(reference.partition("#")[2])
        if (
            target
            and _get_dynamic_anchor(target.value) == anchor
            and (resource_uri := dict(scope).get(anchor))
        ):
            return self.resolve_ref(f"#{anchor}", resource_uri)
        return target

    def extend_scope(self, scope: DynamicScope, base_uri: str) -> DynamicScope:
        """Add the dynamic anchors of the resource at `base_uri` that `scope` does not have yet."""
        anchors = dict.fromkeys(self._dynamic_anchors_by_uri.get(base_uri, ()), base_uri)
        return tuple(sorted((anchors | dict(scope)).items()))

    def _follow_pointer(self, location: SchemaLocation, pointer: str) -> SchemaLocation | None:
        for token in split_pointer(pointer):
            try:
                location = self.get_child(
                    location, int(token) if isinstance(location.value, list) else token
                )
            except LookupError, TypeError, ValueError:
                return None
        return location

    def _apply_id(self, location: SchemaLocation) -> SchemaLocation:
        uri = self._get_id(location.value).partition("#")[0]
        return location._replace(base_uri=_join_uri(location.base_uri, uri)) if uri else location

    def _get_id(self, value: Any) -> str:
        if not isinstance(value, dict) or (self._draft <= 7 and "$ref" in value):
            return ""
        identifier = value.get(self._id_keyword)
        return identifier if isinstance(identifier, str) else ""

    @cached_property
    def _locations(self) -> list[SchemaLocation]:
        """Every object that may be a subschema, in breadth-first order."""
        locations = [self.root] if isinstance(self.root.value, dict) else []
        for location in locations:
            children = self._iter_children(location)
            locations += (child for child in children if isinstance(child.value, dict))
        return locations

    def _iter_children(self, location: SchemaLocation) -> Iterator[SchemaLocation]:
        for keyword, value in location.value.items():
            if keyword in _MAP_KEYWORDS and isinstance(value, dict):
                yield from (self.get_child(location, keyword, key) for key in value)
            elif keyword not in _INSTANCE_KEYWORDS and isinstance(value, list):
                yield from (self.get_child(location, keyword, index) for index in range(len(value)))
            elif keyword not in _INSTANCE_KEYWORDS and isinstance(value, dict):
                yield self.get_child(location, keyword)

    @cached_property
    def _locations_by_uri(self) -> dict[str, SchemaLocation]:
        """Resources by `uri`, and anchors by `uri#anchor`."""
        index: dict[str, SchemaLocation] = {}
        for location in self._locations:
            index.setdefault(location.base_uri, location)
            id_fragment = self._get_id(location.value).partition("#")[2]
            for anchor in (
                id_fragment,
                location.value.get("$anchor"),
                location.value.get("$dynamicAnchor"),
            ):
                if anchor and isinstance(anchor, str):
                    index.setdefault(f"{location.base_uri}#{anchor}", location)
        return index

    @cached_property
    def _dynamic_anchors_by_uri(self) -> dict[str, list[str]]:
        anchors: dict[str, list[str]] = {}
        for location in self._locations:
            if (anchor := _get_dynamic_anchor(location.value)) is not None:
                anchors.setdefault(location.base_uri, []).append(anchor)
        return anchors


def _get_dynamic_anchor(value: Any) -> str | None:
    """Return the anchor's name. Draft 2019-09's `$recursiveAnchor` has the empty name."""
    match value:
        case {"$dynamicAnchor": str(name)}:
            return name
        case {"$recursiveAnchor": True}:
            return ""
    return None


def _find_meta_schema(uri: str) -> Any:
    """Return the meta-schema of draft 4, 6 or 7 that the `jsonschema` package bundles, or None."""
    validators = jsonschema.Draft4Validator, jsonschema.Draft6Validator, jsonschema.Draft7Validator
    meta_schemas = (validator.META_SCHEMA for validator in validators)
    return next((schema for schema in meta_schemas if schema["$schema"] == f"{uri}#"), None)


def _join_uri(base_uri: str, uri: str) -> str:
    try:
        return urljoin(base_uri, uri) if uri else base_uri
    except ValueError:
        return uri
