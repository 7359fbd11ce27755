"""`nullable`, a `pattern` that contradicts its `format`, and misspelt keywords."""

import json

import jsonschema_rs
import pytest

from dragoman.contract.grammar_spec import GrammarSpec, JsonSchemaNode
from dragoman.grammar.compiler import Constraint, ConstraintCompiler
from dragoman.grammar.runtime.verifier import Verifier
from tests.grammar.assertions import assert_language
from tests.grammar.schemas import compile_json_schema, filter_accepted, is_accepted_verbatim

INTEGER, NULLABLE = {"type": "integer"}, {"nullable": True}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER_REFERENCE = {"$ref": "#/$defs/integer", "$defs": {"integer": INTEGER}}
# The time patterns of zod 4.1, which sets `format` beside them. The date is simplified.
ZOD_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
LOCAL_TIME = {"type": "string", "format": "time", "pattern": f"^{ZOD_TIME}$"}


def build_date_time(pattern):
    return {"type": "string", "format": "date-time", "pattern": rf"^\d{{4}}-\d\d-\d\dT{pattern}"}


def get_notes(schema, **options):
    return ConstraintCompiler().compile(Constraint("json", json.dumps(schema), **options)).notes


def assert_instances(schema, valid, invalid):
    """Check the masks, the verifier, and another validator on the schema that a backend gets."""
    assert_language("json", schema, list(map(json.dumps, valid)), list(map(json.dumps, invalid)))
    validator = jsonschema_rs.validator_for(
        compile_json_schema(schema).start.schema, validate_formats=True
    )
    assert list(filter(validator.is_valid, valid + invalid)) == valid


@pytest.mark.parametrize(
    "schema",
    [
        INTEGER,
        {"type": ["integer", "boolean"]},
        {"type": ["integer", "null"]},
        INTEGER | {"enum": [1, 2]},
        {"const": 1},
        INTEGER_REFERENCE,
        DRAFT_7 | INTEGER_REFERENCE | {"minimum": 5},
        {"allOf": [INTEGER]},
        {"anyOf": [INTEGER, {"type": "boolean"}]},
        {"oneOf": [INTEGER | NULLABLE, {"type": "null"}]},
        {"not": {"type": ["null", "string"]}},
    ],
    ids=json.dumps,
)
def test_nullable_adds_null_without_a_note(schema):
    assert_instances(schema | NULLABLE, [1, None], ["a"])
    assert get_notes(schema | NULLABLE) == get_notes(schema)


def test_nullable_false_and_a_property_named_nullable_have_no_effect():
    schema = {"type": "object", "properties": {"nullable": INTEGER | {"nullable": False}}}
    assert_instances(schema, [{"nullable": 1}], [None, {"nullable": None}])


def test_reference_into_a_nullable_subschema_keeps_its_target():
    schema = {
        "type": "object",
        "properties": {
            "a": {"allOf": [INTEGER]} | NULLABLE,
            "b": {"$ref": "#/properties/a/allOf/0"},
            "c": {"$ref": "#/properties/a"},
        },
    }
    assert_instances(schema, [{"a": None, "b": 1, "c": None}], [{"b": None}, {"c": "a"}])


def test_nullable_properties_without_type_generate_an_object_or_null():
    schema = {"properties": {"a": INTEGER}} | NULLABLE
    assert filter_accepted(schema, {"a": 1}, None, "a", True) == [{"a": 1}, None]


def test_nullable_combines_with_disable_additional_properties():
    schema = {"allOf": [{"type": "object", "properties": {"a": INTEGER}}]} | NULLABLE
    accepted = filter_accepted(schema, None, {"a": 1}, {"z": 1}, disable_additional_properties=True)
    assert accepted == [None, {"a": 1}]


def test_nullable_applies_in_a_stored_spec_and_in_a_grammar():
    stored_spec = GrammarSpec(JsonSchemaNode(INTEGER | NULLABLE))
    assert is_accepted_verbatim(stored_spec, "null")
    assert Verifier(stored_spec).find_violation("null") is None
    grammar = f'start: "=" value\nvalue: %json {json.dumps(INTEGER | NULLABLE)}'
    assert_language("grammar", grammar, ["=1", "=null"], ["=true"])


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        (LOCAL_TIME, ["10:30", "10:30:00"], ["10:30:00Z", "25:00"]),
        (LOCAL_TIME | NULLABLE, ["10:30", None], ["10:30:00Z"]),
        ({"format": "time", "allOf": [{"pattern": f"^{ZOD_TIME}$"}]}, ["10:30"], ["10:30:00Z"]),
        (
            build_date_time(f"{ZOD_TIME}(?:Z|)$"),
            ["2024-05-17T10:30", "2024-05-17T10:30:00Z"],
            ["2024-05-17T10:30:00+01:00"],
        ),
        ({"format": "date", "pattern": r"^\d\d/\d\d$"}, ["05/17"], ["2024-05-17"]),
    ],
)
def test_pattern_overrides_a_contradicted_format_with_a_note(schema, valid, invalid):
    assert_instances(schema, valid, invalid)
    [note] = get_notes(schema)
    assert f"contradicts the format `{schema['format']}` at #:" in note


@pytest.mark.parametrize("pattern", ["10", "10.*$", r"10:\d\d:\d\dZ$"])
def test_compatible_pattern_and_format_both_apply(pattern):
    schema = build_date_time(pattern)
    invalid = ["2024-05-17T11:30:00Z", "2024-13-17T10:30:00Z", "2024-05-17T10:30:00"]
    assert_instances(schema, ["2024-05-17T10:30:00Z"], invalid)
    assert get_notes(schema) == ()


@pytest.mark.parametrize("is_closed", [False, True])
@pytest.mark.parametrize(
    ("key", "value", "keyword"),
    [
        ("requierd", ["a"], "required"),
        ("maxLenght", 3, "maxLength"),
        ("enums", ["a"], "enum"),
        ("emum", ["a"], "enum"),
        ("itmes", {}, "items"),
        ("MINIMUM", 1, "minimum"),
        ("min_items", 1, "minItems"),
        ("additionalProperty", False, "additionalProperties"),
        ("ref", "#", "$ref"),
        ("nulable", True, "nullable"),
    ],
)
def test_misspelt_keyword_gets_a_note(key, value, keyword, is_closed):
    schema = {"properties": {"a/b": {"type": "string", key: value}}} | NULLABLE
    assert get_notes(schema, disable_additional_properties=is_closed) == (
        f"has the unknown keyword `{key}` at #/properties/a~1b, which has no effect: "
        f"did you mean `{keyword}`?",
    )


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"requierd": {}}, "$defs": {"enums": {}}},
        {key: {"requierd": ["a"]} for key in ("const", "default", "example")},
        {"examples": [{"requierd": ["a"]}], "x-required": ["a"], "x-data": {"enums": [1]}},
        {"note": "a", "id": "a", "enumNames": ["a"], "propertyOrdering": ["a"], "readonly": True},
        {"_format": "date", "multiple": True, "form": True, "descripton": "a", "": 1},
    ],
)
def test_names_data_and_annotations_get_no_note(schema):
    assert get_notes(schema) == ()


@pytest.mark.parametrize(
    ("name", "expected"),
    [("datetime", "date-time"), ("Date", "date"), ("uuid4", "uuid"), ("url", "uri")],
)
def test_misspelt_format_gets_a_note(name, expected):
    assert get_notes({"items": {"type": "string", "format": name}}) == (
        f"has the unknown format `{name}` at #/items, which has no effect: "
        f"did you mean `{expected}`?",
    )


@pytest.mark.parametrize("name", ["date", "int32", "double", "binary", "password", "path", ""])
def test_standard_or_unrelated_format_gets_no_note(name):
    assert get_notes({"type": "string", "format": name}) == ()


@pytest.mark.parametrize(
    ("draft", "subschema", "keyword", "location"),
    [
        (4, {"type": "string", "const": "a"}, "const", ""),
        (7, {"prefixItems": [INTEGER]}, "prefixItems", ""),
        (7, {"$ref": "#/definitions/a", "maximum": 5, "title": "A"}, "maximum", " beside `$ref`"),
    ],
)
def test_keyword_that_the_draft_ignores_gets_a_note(draft, subschema, keyword, location):
    schema = {"properties": {"a": subschema}, "definitions": {"a": INTEGER}}
    assert get_notes(schema) == ()
    assert get_notes(schema | {"$schema": f"http://json-schema.org/draft-0{draft}/schema#"}) == (
        f"has the keyword `{keyword}`{location} at #/properties/a, which has no effect in the "
        "draft that `$schema` names: remove `$schema` to enforce it",
    )


def test_ref_sibling_that_repeats_its_target_gets_no_note():
    schema = DRAFT_7 | {"items": {"$ref": "#/definitions/a"} | INTEGER}
    assert get_notes(schema | {"definitions": {"a": INTEGER}}) == ()
