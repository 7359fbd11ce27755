"""Pydantic models of a structural tag. The type and field names are XGrammar's."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from dragoman.grammar.regex.scanner import MAX_REPEAT_COUNT

NonEmptyString = Annotated[str, Field(min_length=1)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, defer_build=True)


class ConstStringFormat(_StrictModel):
    """Exactly the string `value`."""

    type: Literal["const_string"]
    value: str


class JsonSchemaFormat(_StrictModel):
    """A JSON document that is valid against `json_schema`."""

    type: Literal["json_schema"]
    json_schema: dict[str, Any] | bool
    style: Literal["json"] = "json"


class RegexFormat(_StrictModel):
    """Text that `pattern` matches in full."""

    type: Literal["regex"]
    pattern: str


class GrammarFormat(_StrictModel):
    """Text in a GBNF or Lark grammar. The language is detected, so `syntax` has no effect."""

    type: Literal["grammar"]
    grammar: str
    syntax: Literal["ebnf", "lark"] | None = None


class AnyTextFormat(_StrictModel):
    """Free text that contains neither `excludes` nor an `end` string of the enclosing tag."""

    type: Literal["any_text"]
    excludes: list[NonEmptyString] = []


class GroupFormat(_StrictModel):
    """The concatenation or the alternation of `elements`."""

    type: Literal["sequence", "or"]
    elements: list[Format] = Field(min_length=1)


class QuantifierFormat(_StrictModel):
    """`content` under the quantifier `?`, `*` or `+`."""

    type: Literal["optional", "star", "plus"]
    content: Format


class RepeatFormat(_StrictModel):
    """`content` repeated `min` to `max` times. A `max` of -1 means unbounded."""

    type: Literal["repeat"]
    content: Format
    min: int = Field(ge=0, le=MAX_REPEAT_COUNT)
    max: int = Field(ge=-1, le=MAX_REPEAT_COUNT)


class TagFormat(_StrictModel):
    """`content` between `begin` and one of the `end` strings."""

    type: Literal["tag"] = "tag"
    begin: str
    content: Format
    end: str | Annotated[list[str], Field(min_length=1)]


class _TagListFormat(_StrictModel):
    tags: list[TagFormat] = Field(min_length=1)
    at_least_one: bool = False
    stop_after_first: bool = False


class TriggeredTagsFormat(_TagListFormat):
    """Free text in which each occurrence of a trigger must begin one of `tags`."""

    type: Literal["triggered_tags"]
    triggers: list[NonEmptyString] = Field(min_length=1)
    excludes: list[NonEmptyString] = []


class TagsWithSeparatorFormat(_TagListFormat):
    """A list of `tags` joined by `separator`, with no free text."""

    type: Literal["tags_with_separator"]
    separator: str


Format = Annotated[
    ConstStringFormat
    | JsonSchemaFormat
    | RegexFormat
    | GrammarFormat
    | AnyTextFormat
    | GroupFormat
    | QuantifierFormat
    | RepeatFormat
    | TagFormat
    | TriggeredTagsFormat
    | TagsWithSeparatorFormat,
    Field(discriminator="type"),
]


class LegacyStructure(_StrictModel):
    """A tag of the legacy form: a JSON document between `begin` and `end`."""

    begin: str
    schema_: dict[str, Any] | bool | None = Field(None, alias="schema")
    end: str


class StructuralTag(_StrictModel):
    """The root object, with either `format` or the legacy `structures` and `triggers`."""

    type: Literal["structural_tag"] = "structural_tag"
    format: Format | None = None
    structures: list[LegacyStructure] = []
    triggers: list[NonEmptyString] = []
