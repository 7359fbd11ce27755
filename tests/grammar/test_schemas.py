"""The instances and the canonical form that a compiled schema accepts."""

import json

import pytest

from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GRAMMAR_SPEC_ADAPTER
from dragoman.grammar.json_schema.compiler import get_guard_pointers
from dragoman.grammar.runtime.verifier import Verifier, find_matcher_violations
from tests.grammar.schemas import (
    compile_json_schema,
    filter_accepted,
    is_accepted_verbatim,
    match_prefix,
)

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
DRAFT_19 = {"$schema": "https://json-schema.org/draft/2019-09/schema"}
INTEGER, STRING = {"type": "integer"}, {"type": "string"}
DEFINITIONS = {"$defs": {"small": {"maximum": 5}}}
UUID = "123e4567-e89b-12d3-a456-426614174000"

CASES = {
    "draft 4 bounds": (DRAFT_4 | {"minimum": 1, "exclusiveMinimum": True}, [2], [1]),
    "draft 4 integers": (DRAFT_4 | INTEGER | {"multipleOf": 2}, [4], [4.0]),
    "draft 4 has no const": (DRAFT_4 | {"not": {"not": {"const": 1}}}, [1, 2], []),
    "integral float is an integer": (INTEGER, [4.0], [4.5]),
    "draft 7 tuples": (DRAFT_7 | {"items": [INTEGER], "additionalItems": False}, [[1]], [[1, 1]]),
    "legacy dependencies": (
        {"dependencies": {"a": ["b"], "c": {"required": ["a"]}}},
        [{"b": 1}, {"c": 1, "b": 1, "a": 1}],
        [{"a": 1}, {"c": 1}],
    ),
    "dependencies with dependentRequired": (
        {"dependencies": {"a": ["b"]}, "dependentRequired": {"a": ["c"]}},
        [{"a": 1, "b": 1, "c": 1}],
        [{"a": 1, "b": 1}, {"a": 1, "c": 1}],
    ),
    "uuid in draft 4": (DRAFT_4 | {"format": "uuid"}, [UUID], ["123"]),
    "an unknown format": ({"format": "int32"}, ["x", 2**40], []),
    "leap years": ({"format": "date"}, ["2024-02-29", "2000-02-29"], ["1900-02-29", "2023-04-31"]),
    "a guarded format": ({"format": "regex"}, ["(a)"], ["(a"]),
    "siblings of $ref": (DEFINITIONS | {"$ref": "#/$defs/small", "minimum": 3}, [4], [2, 6]),
    "siblings in draft 7": (
        DRAFT_7 | DEFINITIONS | {"$ref": "#/$defs/small", "minimum": 3},
        [2],
        [6],
    ),
    "an anchor": ({"$ref": "#it", "$defs": {"x": {"$anchor": "it"} | INTEGER}}, [1], ["a"]),
    "a URI relative to $id": (
        {"$id": "http://example.org/a/b", "$ref": "../c", "$defs": {"x": {"$id": "/c"} | STRING}},
        ["a"],
        [1],
    ),
    "an escaped pointer": ({"$ref": "#/$defs/a~1b%20c", "$defs": {"a/b c": STRING}}, ["a"], [1]),
    "a dynamic reference": (
        {
            "$id": "http://example.org/strings",
            "$ref": "list",
            "$defs": {
                "item": {"$dynamicAnchor": "item"} | STRING,
                "list": {
                    "$id": "list",
                    "items": {"$dynamicRef": "#item"},
                    "$defs": {"item": {"$dynamicAnchor": "item"}},
                },
            },
        },
        [["a"]],
        [[1]],
    ),
    "a recursive reference": (
        DRAFT_19 | {"$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}},
        [[[], [[]]]],
        [[1]],
    ),
    "a meta-schema": (
        {"$ref": "http://json-schema.org/draft-07/schema#"},
        [{"type": "string"}],
        [{"type": "text"}],
    ),
    "lookaround": ({"pattern": r"^(?=.*\d)(?!adm)\w+(?<!_)$"}, ["a1"], ["ab", "adm1", "1_"]),
    "a backreference": ({"pattern": r"^(\w)-\1$"}, ["a-a"], ["a-b"]),
    "a hyphen after a class escape": ({"pattern": r"^[\w-.]+$"}, ["a-b.c"], ["a b"]),
    "a pattern over escapes": ({"pattern": '^[^a]"\n$'}, ['\\"\n'], ['a"\n']),
    "lengths count characters": ({"minLength": 2, "maxLength": 2}, ["😀\n"], ["😀", "abc"]),
    "a large constant": ({"const": 2**53 + 1}, [2**53 + 1], [2**53]),
    "a large bound": ({"maximum": 2**64 - 1}, [2**63 + 5, 2**64 - 1], [2**64]),
    "a bound above the default digit limit": ({"minimum": 10**40}, [10**40], [10**40 - 1]),
    "the largest float": ({"maximum": 1.797e308, "minimum": 0}, [1e300, 0.1], [-1]),
    "a decimal multipleOf": ({"multipleOf": 0.01}, [19.99], [19.999]),
    "x-guidance is ignored": (
        {
            "x-guidance": {"lenient": True, "coerce_one_of": True},
            "oneOf": [INTEGER, {"minimum": 0}],
        },
        [-1, 0.5],
        [1],
    ),
    "properties imply type object": (
        {"properties": {"a": {"properties": {}}}},
        [{}],
        [1, {"a": 1}],
    ),
    "properties in anyOf imply type object": (
        {"anyOf": [{"properties": {"a": INTEGER}}]},
        [{}],
        [None],
    ),
    "negated patternProperties": (
        {"type": "object", "not": {"patternProperties": {"^x": STRING}}, "maxProperties": 2},
        [{"a": 1, "xy": 1}],
        [{"a": 1, "xy": ""}],
    ),
    "key order per branch": (
        {"anyOf": [{"required": ["a", "b"], "maxProperties": 2}, {"required": ["c", "b", "a"]}]},
        [{"b": 1, "a": 1}, {"a": 1, "b": 1, "c": 1}],
        [{"a": 1}],
    ),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_schema_accepts_valid_and_rejects_invalid_instances(schema, valid, invalid):
    assert json.dumps(filter_accepted(schema, *valid, *invalid)) == json.dumps(valid)


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"const": 1e23}, [10**23, 1e23], [int(1e23)]),
        ({"enum": [{"a": [1e23]}]}, [{"a": [10**23]}], [{"a": [int(1e23)]}]),
        ({"maximum": 1e23}, [10**23, 0.5], [10**23 + 1]),
        ({"exclusiveMinimum": 1e23}, [10**23 + 1], [10**23]),
        ({"minimum": -1.797e308, "maximum": 1.797e308}, [0.5, -3, 1e300], [10**309]),
        ({"pattern": r"^\<a\>$"}, ["<a>"], ["a"]),
        ({"pattern": r"\bcat\b"}, ["a cat", "écat"], ["cats"]),
        ({"not": {"pattern": r"\Bé"}}, ["aé"], ["é"]),
    ],
)
def test_verifier_and_matcher_agree(schema, valid, invalid):
    find_violation = Verifier(compile_json_schema(schema)).find_violation
    assert [value for value in valid + invalid if not find_violation(json.dumps(value))] == valid
    assert filter_accepted(schema, *valid, *invalid) == valid


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        (INTEGER, "1" * 25),
        ({"minimum": 0, "maximum": 1}, "0." + "1" * 21),
        ({"type": "number"}, "1e999"),
        ({"exclusiveMaximum": 1}, "0." + "9" * 17),  # Rounds to 1 as a float.
        ({"type": "array"}, "[  "),
        ({"type": "array"}, "[1,\n"),
        (STRING, '"\\u00e9'),
        ({"properties": {"a": INTEGER}}, '{"a": 1, "\\u0061'),
        ({"properties": {"a": INTEGER}}, '{"a": 1, "a"'),
    ],
)
def test_unbounded_or_non_canonical_text_is_rejected(schema, text):
    assert match_prefix(compile_json_schema(schema), text) is None


def test_non_ascii_text_is_not_escaped():
    matcher = match_prefix(compile_json_schema({"const": {"飲料": "緑茶/\x7f"}}), "")
    assert matcher.compute_forced_bytes().decode() == '{"飲料": "緑茶/\x7f"}'


def test_check_canonicalizes_layout_key_order_escapes_and_numbers():
    spec = compile_json_schema({"properties": {"b": {"maximum": 1}, "a": {"pattern": "^é/$"}}})
    texts = [' {"x":1e40,\n"a":"\\u00e9\\/" , "b":1e-1} ', '{"b": 2}', '{"x": 1, "x": 1}', "{"]
    valid, above_maximum, duplicate_key, malformed = find_matcher_violations(spec, texts)
    assert valid is None
    assert above_maximum == """'2}' is not allowed after '{"b": '"""
    assert 'repeats the key "x"' in duplicate_key
    assert "not JSON" in malformed


@pytest.mark.parametrize(
    ("options", "accepted", "rejected"),
    [
        ({}, ['{"a": [1, 2]}'], ['{"a":[1,2]}']),
        ({"disable_any_whitespace": True}, ['{"a":[1,2]}'], ['{"a": [1, 2]}']),
        (
            {"whitespace_pattern": r"[\n ]{0,2}"},
            ['{"a":[1,2]}', '{\n "a" : [ 1,  2 ]\n}', '{"a":[  ]}'],
            ['{   "a":[]}', '{"a":[   ]}', '{"a":\t[]}'],
        ),
        ({"whitespace_pattern": r"\s*"}, ["{" + " " * 64 + "}"], ["{" + " " * 65 + "}", "{\f}"]),
    ],
)
def test_layout_options_determine_whitespace(options, accepted, rejected):
    spec = compile_json_schema({"properties": {"a": {"items": INTEGER}}}, **options)
    assert [text for text in accepted + rejected if is_accepted_verbatim(spec, text)] == accepted
    assert find_matcher_violations(spec, ['{ "a": [1,\t2] }']) == [None]


@pytest.mark.parametrize("pattern", ["x", "("])
def test_invalid_whitespace_pattern_is_rejected(pattern):
    with pytest.raises(InvalidConstraint, match="whitespace_pattern"):
        compile_json_schema({}, whitespace_pattern=pattern)


@pytest.mark.parametrize("draft", [{}, DRAFT_4])
def test_disable_additional_properties_keeps_properties_of_all_components(draft):
    base = {"$ref": "#/definitions/base"}
    schema = draft | {
        "definitions": {"base": {"properties": {"id": INTEGER}}},
        "properties": {
            "plain": base,
            "derived": {"allOf": [base, {"properties": {"name": STRING}}]},
            "either": {"anyOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
            "map": {"type": "object"},
            "open": {"properties": {}, "additionalProperties": True},
        },
    }
    valid = [{"derived": {"id": 1, "name": ""}}, {"map": {"x": 1}, "open": {"x": 1}}]
    invalid = [
        {"x": 1},
        {"plain": {"name": ""}},
        {"derived": {"x": 1}},
        {"either": {"a": 1, "b": 1}},
    ]
    assert filter_accepted(schema, *valid, *invalid) == valid + invalid
    assert filter_accepted(schema, *valid, *invalid, disable_additional_properties=True) == valid


@pytest.mark.parametrize("schema", [True, {}, {"items": True}])
def test_disable_additional_properties_ignores_schema_without_properties(schema):
    closed_spec = compile_json_schema(schema, disable_additional_properties=True)
    assert closed_spec == compile_json_schema(schema)


def test_boolean_applicators_need_no_guards():
    schema = {
        "properties": {"n": INTEGER | {"not": {"enum": [3]}}, "tags": {"contains": STRING}},
        "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        "if": {"required": ["a"]},
        "then": {"properties": {"n": {"minimum": 5}}},
        "dependentRequired": {"tags": ["n"]},
        "propertyNames": {"pattern": "^[a-z]+$"},
    }
    assert get_guard_pointers(compile_json_schema(schema)) == []
    schema["properties"]["tags"]["uniqueItems"] = True
    assert get_guard_pointers(compile_json_schema(schema)) == ["#/properties/tags/uniqueItems"]


def test_stored_spec_preserves_key_order_and_large_integers():
    spec = compile_json_schema(
        {"properties": {"z": {"const": 2**70}, "a": {}}, "required": ["z", "a"]}
    )
    stored = GRAMMAR_SPEC_ADAPTER.validate_json(spec.serialized)
    assert match_prefix(stored, "").compute_forced_bytes() == b'{"z": %d, "a": ' % 2**70
