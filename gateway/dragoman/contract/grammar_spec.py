"""GrammarSpec: the intermediate representation that every kind of constraint compiles to.

It is a context-free grammar extended with Boolean operators and JSON Schema nodes. Its JSON form
is a stored format. Composite nodes have no slots, so that the compiler can memoize on them.
"""

import typing
from dataclasses import dataclass, field
from functools import cached_property
from operator import not_
from typing import Annotated, Any

from pydantic import Field, TypeAdapter, with_config

Schema = dict[str, Any] | bool


@dataclass(frozen=True, slots=True)
class JsonLayout:
    """The whitespace of a JSON document. The default is one line, which forces the most tokens."""

    item_separator: typing.Literal[", ", ","] = ", "
    key_separator: typing.Literal[": ", ":"] = ": "
    whitespace_pattern: str | None = None
    """A regex for optional whitespace on either side of a separator and inside brackets."""


@dataclass(frozen=True)
class JsonSchemaNode:
    """A JSON document that matches `schema`, whose key order sets the order of the output."""

    schema: Schema
    layout: JsonLayout = JsonLayout()
    declared_keys_only: Annotated[bool, Field(exclude_if=not_)] = False
    """Set by the engine for `Generation.declared_keys_only`. It narrows masks, not validation."""
    kind: typing.Literal["json"] = field(default="json", kw_only=True, repr=False)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle without the compiled schema that the compiler memoizes on the node."""
        return JsonSchemaNode, (self.schema, self.layout, self.declared_keys_only)


@dataclass(frozen=True, slots=True)
class Literal:
    """Exactly `text`."""

    text: str
    kind: typing.Literal["literal"] = field(default="literal", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class Chars:
    """One character from sorted, disjoint, inclusive ranges of code points."""

    ranges: tuple[tuple[int, int], ...]
    kind: typing.Literal["chars"] = field(default="chars", kw_only=True, repr=False)


@dataclass(frozen=True)
class Sequence:
    """The concatenation of the items."""

    items: tuple[Node, ...]
    kind: typing.Literal["sequence"] = field(default="sequence", kw_only=True, repr=False)


@dataclass(frozen=True)
class Alternatives:
    """Any one of the items."""

    items: tuple[Node, ...]
    kind: typing.Literal["alternatives"] = field(default="alternatives", kw_only=True, repr=False)


@dataclass(frozen=True)
class Repeat:
    """The item, `min` to `max` times. A `max` of None is unbounded."""

    item: Node
    min: int = 0
    max: int | None = None
    kind: typing.Literal["repeat"] = field(default="repeat", kw_only=True, repr=False)


@dataclass(frozen=True)
class And:
    """Text that all the items match. They must be regular."""

    items: tuple[Node, ...]
    kind: typing.Literal["and"] = field(default="and", kw_only=True, repr=False)


@dataclass(frozen=True)
class Not:
    """Any text that the item does not match. It must be regular."""

    item: Node
    kind: typing.Literal["not"] = field(default="not", kw_only=True, repr=False)


@dataclass(frozen=True)
class Regex:
    """A client's pattern, and its syntax tree with anchors, classes and lookaround resolved."""

    pattern: str
    tree: Node
    exact: bool = True
    """False if the pattern needs backtracking: `tree` over-approximates, and `pattern` decides."""
    kind: typing.Literal["regex"] = field(default="regex", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class Ref:
    """A reference to a rule of the GrammarSpec."""

    rule: str
    kind: typing.Literal["ref"] = field(default="ref", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class Marker:
    """Text such as `</think>`, which a model's tokenizer may encode as one special token."""

    text: str
    kind: typing.Literal["marker"] = field(default="marker", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class FreeText:
    """Any text, possibly empty, that contains no string of `until`. One of them may follow it."""

    until: tuple[str, ...]
    kind: typing.Literal["free_text"] = field(default="free_text", kw_only=True, repr=False)


@dataclass(frozen=True, slots=True)
class Opaque:
    """An llguidance extension, as a Lark expression. Only backends that use llguidance take it."""

    lark: str
    kind: typing.Literal["opaque"] = field(default="opaque", kw_only=True, repr=False)


Node = Annotated[
    Literal
    | Chars
    | Sequence
    | Alternatives
    | Repeat
    | And
    | Not
    | Regex
    | JsonSchemaNode
    | Ref
    | Marker
    | FreeText
    | Opaque,
    Field(discriminator="kind"),
]


@with_config(extra="forbid")
@dataclass(frozen=True, eq=False)
class GrammarSpec:
    """The set of valid outputs. Specs are compared and hashed by their serialized form."""

    start: Node
    rules: dict[str, Node] = field(default_factory=dict)
    version: typing.Literal[1] = 1

    @cached_property
    def serialized(self) -> bytes:
        return GRAMMAR_SPEC_ADAPTER.dump_json(self)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, GrammarSpec) and self.serialized == other.serialized

    def __hash__(self) -> int:
        return hash(self.serialized)


GRAMMAR_SPEC_ADAPTER = TypeAdapter(GrammarSpec)
