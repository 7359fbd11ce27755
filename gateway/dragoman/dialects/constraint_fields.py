"""The request fields that carry a constraint, under the names that each server uses."""

from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field
from pydantic_core import from_json, to_json

from dragoman.dialects.field_policies import Ignored, MapsTo, MapsToIfTruthy
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.dialects.request_model import FieldGroup, StringList, WireModel
from dragoman.grammar.compiler import Constraint

SchemaValue = dict[str, Any] | bool | str
"""A JSON Schema, as a value or as JSON text."""


def build_json_constraint(schema: SchemaValue) -> Constraint:
    return Constraint("json", _to_json_text(schema))


def _to_json_text(value: Any) -> str:
    """Serialize a value, or reserialize JSON text, so that both forms are equal. Keep key order."""
    if isinstance(value, str):
        try:
            value = from_json(value.removeprefix("\ufeff"), allow_inf_nan=False)
        except ValueError as error:
            raise ValueError(f"is not valid JSON: {error}") from error
    return to_json(value).decode()


ANY_OBJECT_CONSTRAINT = build_json_constraint({"type": "object"})

_JsonSchemaField = Annotated[SchemaValue | None, MapsTo("grammar", build_json_constraint)]
_RegexField = Annotated[str | None, MapsTo("grammar", lambda pattern: Constraint("regex", pattern))]
_ChoiceField = Annotated[
    Annotated[list[str], Field(min_length=1, fail_fast=True)] | None,
    MapsTo("grammar", lambda options: Constraint("choice", _to_json_text(options))),
]
# llama.cpp clients send an empty grammar to mean no constraint.
GrammarField = Annotated[
    str | None, MapsToIfTruthy("grammar", lambda text: Constraint("grammar", text))
]
_StructuralTagField = Annotated[
    dict[str, Any] | str | None,
    MapsTo("grammar", lambda tag: Constraint("structural_tag", _to_json_text(tag))),
]


class NamedSchema(WireModel):
    """OpenAI's `json_schema` object. Only `schema` affects the output."""

    model_config = ConfigDict(extra="forbid")

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    schema_: SchemaValue | None = Field(None, alias="schema")


class ResponseFormat(NamedSchema):
    """OpenAI's `response_format` and `text.format`, and TGI's `grammar`."""

    type: Literal["text", "json_object", "json_schema", "json", "regex", "structural_tag"]
    json_schema: NamedSchema | None = None
    value: SchemaValue | None = None
    format: dict[str, Any] | None = None
    structures: list[Any] | None = None
    triggers: StringList | None = None

    def to_constraint(self) -> Constraint | None:
        value: Any = self.value
        if self.type == "json_schema" and isinstance(value, dict):
            value = value.get("schema", value)
        candidates = (self.json_schema.schema_ if self.json_schema else None, self.schema_, value)
        schemas = [schema for schema in candidates if schema is not None]
        match self.type, schemas:
            case "text", []:
                return None
            case "json_object", []:
                return ANY_OBJECT_CONSTRAINT
            case "structural_tag", []:
                return Constraint("structural_tag", self.model_dump_json(exclude_none=True))
            case "regex", [str(pattern)]:
                return Constraint("regex", pattern)
            case "json" | "json_object" | "json_schema", [schema]:
                return build_json_constraint(schema)
        expected = {"regex": "a pattern in `value`", "text": "no schema"}
        raise ValueError(f"of type {self.type!r} takes {expected.get(self.type, 'one schema')}")


class _MapsToResponseFormat(MapsTo):
    """The type `text` sets nothing, so it does not conflict with another constraint field."""

    def apply_value(self, builder: RequestBuilder, value: ResponseFormat, wire_name: str) -> None:
        if constraint := value.to_constraint():
            builder.set_value(self.target, constraint, wire_name)


ResponseFormatField = Annotated[ResponseFormat | None, _MapsToResponseFormat("grammar")]


class _MapsToAdditionalProperties(MapsTo):
    """An explicit false also disables the engine's default of generating only declared keys."""

    def apply_value(self, builder: RequestBuilder, value: bool, wire_name: str) -> None:
        builder.set_value(self.target, value, wire_name)
        builder.set_value("declared_keys_only", value, wire_name)


class StructuredOutputs(FieldGroup):
    """vLLM's `structured_outputs`."""

    whitespace_pattern: str | None = None
    disable_any_whitespace: bool | None = None
    disable_additional_properties: Annotated[
        bool | None, _MapsToAdditionalProperties("disable_additional_properties")
    ] = None
    json_: Annotated[_JsonSchemaField, Field(alias="json")] = None
    json_object: Annotated[
        bool | None, MapsToIfTruthy("grammar", lambda _: ANY_OBJECT_CONSTRAINT)
    ] = None
    regex: _RegexField = None
    choice: _ChoiceField = None
    grammar: GrammarField = None
    structural_tag: _StructuralTagField = None
    disable_fallback: Ignored = None


class ConstraintFields(FieldGroup):
    """Every dialect accepts these, so that a constraint is never ignored as an unknown field."""

    guided_json: _JsonSchemaField = None
    guided_regex: _RegexField = None
    guided_choice: _ChoiceField = None
    guided_grammar: GrammarField = None
    guided_whitespace_pattern: Annotated[str | None, MapsTo("whitespace_pattern")] = None
    guided_decoding_backend: Annotated[str | None, MapsToIfTruthy("grammar_backend")] = None
    structured_outputs: StructuredOutputs | None = None
    response_format: ResponseFormatField = None
    json_schema: _JsonSchemaField = None
    regex: _RegexField = None
    ebnf: GrammarField = None
    structural_tag: _StructuralTagField = None
