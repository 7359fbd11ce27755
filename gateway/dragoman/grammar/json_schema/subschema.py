"""The schema graph: schema objects in draft 2020-12 form, and conjunctions of them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

# Applicator keywords, by whether their value is a schema, a list of schemas or a map of schemas.
SCHEMA_KEYWORDS = (
    "not",
    "if",
    "then",
    "else",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
    "items",
    "unevaluatedItems",
    "contains",
)
SCHEMA_LIST_KEYWORDS = ("allOf", "anyOf", "oneOf", "prefixItems")
SCHEMA_MAP_KEYWORDS = ("properties", "patternProperties", "dependentSchemas")


class Subschema(dict[str, Any]):
    """A schema object without metadata keywords such as `title` and `description`.

    It is hashed and compared by identity.
    """

    __slots__ = ("_negation", "pointer", "ref_target")
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__
    __ne__ = object.__ne__

    def __init__(self, keywords: dict[str, Any], pointer: str = "#") -> None:
        super().__init__(keywords)
        self.pointer = pointer
        """The location of this subschema in the client's schema."""
        self.ref_target: Subschema | None = None
        self._negation: Subschema | None = None

    @property
    def negation(self) -> Subschema:
        """`{"not": self}`. It is cached, so `schema.negation.negation is schema`."""
        if self._negation is None:
            self._negation = Subschema({"not": self}, self.pointer)
            self._negation._negation = self
        return self._negation

    def select_keywords(self, *keywords: str) -> Subschema:
        selected = {keyword: self[keyword] for keyword in keywords if keyword in self}
        return Subschema(selected, self.pointer)

    def iter_conjuncts(self) -> Iterator[Subschema]:
        """Yield the children that always apply to the same instance: `$ref` and `allOf`."""
        if self.ref_target is not None:
            yield self.ref_target
        yield from self.get("allOf", ())

    def iter_annotating_children(self) -> Iterator[Subschema]:
        """Yield the in-place children that can mark properties or items as evaluated.

        JSON Schema calls these marks annotations. The `unevaluated*` keywords depend on them.
        """
        yield from self.iter_conjuncts()
        yield from self.get("anyOf", ())
        yield from self.get("oneOf", ())
        yield from (self[keyword] for keyword in ("if", "then", "else") if keyword in self)
        yield from self.get("dependentSchemas", {}).values()

    def get_in_place_children(self) -> list[Subschema]:
        """Return the children that may apply to the same instance as this subschema."""
        return [*self.iter_annotating_children(), *([self["not"]] if "not" in self else [])]

    def iter_children(self) -> Iterator[Subschema]:
        if self.ref_target is not None:
            yield self.ref_target
        for keyword, value in self.items():
            if keyword in SCHEMA_KEYWORDS:
                yield value
            elif keyword in SCHEMA_LIST_KEYWORDS:
                yield from value
            elif keyword in SCHEMA_MAP_KEYWORDS:
                yield from value.values()


TRUE_SCHEMA = Subschema({})
"""Accepts every instance. As an empty dict it is falsy, and `FALSE_SCHEMA` is truthy."""
FALSE_SCHEMA = TRUE_SCHEMA.negation

Conjunction = tuple[Subschema, ...]
"""Subschemas that an instance must all satisfy. The empty conjunction accepts every instance."""


def collect_reachable(
    roots: Iterable[Subschema], get_successors: Callable[[Subschema], Iterable[Subschema]]
) -> Conjunction:
    """Return `roots` and every subschema reachable from them, in depth-first preorder."""
    visited: dict[Subschema, None] = {}
    stack = list(roots)[::-1]
    while stack:
        if (schema := stack.pop()) not in visited:
            visited[schema] = None
            stack += list(get_successors(schema))[::-1]
    return tuple(visited)


def to_plain_data(value: Any) -> Any:
    """Copy `value` with a dict for each Subschema. Unlike JSON, this preserves a Decimal."""
    if isinstance(value, dict):
        return {key: to_plain_data(child) for key, child in value.items()}
    return list(map(to_plain_data, value)) if isinstance(value, list) else value


def get_pointer(conjunction: Conjunction) -> str:
    """Return the location of the last subschema in `conjunction` that has one, or else `#`.

    `#` is skipped because it is also the default pointer of synthesized subschemas.
    """
    return next((schema.pointer for schema in reversed(conjunction) if schema.pointer != "#"), "#")


def conjoin(conjunction: Conjunction, schema: Subschema) -> Conjunction:
    """Return `conjunction` AND `schema`, simplified so that it is an effective memoization key."""
    # A schema whose only keyword is `$ref` is equivalent to its target.
    while schema.ref_target is not None and len(schema) == 1:
        schema = schema.ref_target
    if not schema or schema in conjunction or conjunction == (FALSE_SCHEMA,):
        return conjunction
    return (schema,) if schema is FALSE_SCHEMA else (*conjunction, schema)
