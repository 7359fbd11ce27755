"""The engine's default of generating only declared keys."""

import json
from itertools import pairwise
from random import Random

import jsonschema_rs
import pytest

from benchmarks.random_walks import DeadEnd, generate_random_text
from dragoman.contract.errors import InvalidConstraint
from dragoman.contract.grammar_spec import GRAMMAR_SPEC_ADAPTER
from dragoman.grammar.json_schema.compiler import get_guard_pointers
from dragoman.grammar.json_schema.declared_keys import restrict_to_declared_keys
from dragoman.grammar.runtime.verifier import Verifier, find_matcher_violations
from tests.grammar.assertions import compile_source
from tests.grammar.schemas import (
    compile_json_schema,
    generate_random_schema,
    is_accepted_verbatim,
    match_prefix,
)

INTEGER = {"type": "integer"}


def declare_keys(*keys, **keywords):
    return {"properties": dict.fromkeys(keys, INTEGER)} | keywords


def build_object(*keys, **keywords):
    return {"type": "object"} | declare_keys(*keys, **keywords)


def build_instance(keys):
    return dict.fromkeys(keys, 1)


A, AB, AZ = map(build_instance, ("a", "ab", "az"))
FLAG = {"type": "object", "properties": {"a": {"type": "boolean"}}, "required": ["a"]}
GUARDED_CONDITIONS = [
    {"if": {"properties": {key: {"const": 5}}, "required": [key]}, "then": {"required": [next_key]}}
    for key, next_key in pairwise("abcdefghijklmn")
]
"""More conditions than the DNF can expand."""
CASES = {
    "plain": (build_object("a", "b", required=["a"]), [A, AB], [AZ]),
    "nested and referenced": (
        {"properties": {"x": {"items": {"$ref": "#/$defs/a"}}}, "$defs": {"a": build_object("a")}},
        [{"x": [A]}],
        [{"x": [AZ]}, {"z": 1}],
    ),
    "map values": ({"additionalProperties": build_object("a")}, [{"z": A}], [{"z": AZ}]),
    "no properties": ({"type": "object"}, [AZ], []),
    "empty properties": (build_object(), [AZ], []),
    "additionalProperties": (build_object("a", additionalProperties=True), [AZ], []),
    "unevaluatedProperties": (
        {"allOf": [build_object("a")], "unevaluatedProperties": {}},
        [AZ],
        [],
    ),
    "patternProperties": (build_object("a", patternProperties={"^z": INTEGER}), [AZ], []),
    "propertyNames": (build_object("a", propertyNames={"maxLength": 1}), [AZ], []),
    "undeclared required": (build_object("a", required=["b"]), [AB], [AB | AZ]),
    "dependentRequired": (build_object("a", dependentRequired={"a": ["b"]}), [AB], [AB | AZ]),
    "dependentSchemas": (build_object("a", dependentSchemas={"a": declare_keys("b")}), [AB], [AZ]),
    "minProperties that declared keys meet": (build_object("a", "b", minProperties=2), [AB], [AZ]),
    "minProperties beyond declared keys": (build_object("a", minProperties=2), [AZ], []),
    "minProperties with a recursive key": (
        {"type": "object", "properties": {"a": {"$ref": "#"}}, "minProperties": 1},
        [{"z": 1}],
        [],
    ),
    "allOf": ({"allOf": [build_object("a"), build_object("b")]}, [AB], [AZ]),
    "anyOf of partial objects": (
        {"type": "object", "anyOf": [declare_keys(key, required=[key]) for key in "ab"]},
        [A, AB],
        [AZ, {"a": 1, "b": "text"}],
    ),
    "anyOf of whole objects": (
        {"anyOf": [build_object(key, required=[key]) for key in "ab"]},
        [A, {"b": 1}],
        [AB, AZ],
    ),
    "oneOf with a closed branch": (
        {"oneOf": [build_object("a", additionalProperties=False), build_object("a", "b")]},
        [AB],
        [AZ],
    ),
    "oneOf that only an undeclared key decides": (
        {"oneOf": [build_object("a", additionalProperties=False), build_object("a")]},
        [AZ],
        [],
    ),
    "conditional": (
        build_object("a") | {"if": {"required": ["a"]}, "then": declare_keys("b")},
        [AB, {"b": 1}],
        [AZ],
    ),
    "properties only in a condition": (
        {"type": "object", "if": declare_keys("a"), "then": {"required": ["a"]}},
        [AZ],
        [],
    ),
    "guard on declared keys": (
        build_object(*"abcdefghijklmn", allOf=GUARDED_CONDITIONS),
        [A, {"l": 5, "m": 1}],
        [AZ],
    ),
    "guard on an undeclared key": (
        build_object(*"abcdefghijklm", allOf=GUARDED_CONDITIONS),
        [A, {"m": 5, "n": 1}],
        [],
    ),
    "guarded oneOf of whole objects": (
        {"oneOf": [build_object(key, required=[key]) for key in "abcdefghijkl"]},
        [A, {"l": 1}],
        [AZ, {"l": 1, "z": 1}],
    ),
    "const": (build_object("a", const=AZ), [AZ], []),
    "unique items that declared keys distinguish": (
        {"type": "array", "items": FLAG, "uniqueItems": True, "minItems": 2},
        [[{"a": True}, {"a": False}]],
        [[{"a": True}, {"a": True, "z": 1}]],
    ),
    "unique items that need undeclared keys": (
        {"type": "array", "items": FLAG, "uniqueItems": True, "minItems": 3},
        [[{"a": True}, {"a": False}, {"a": True, "z": 1}]],
        [],
    ),
}


@pytest.mark.parametrize(("schema", "generated", "excluded"), CASES.values(), ids=CASES)
def test_masks_exclude_undeclared_keys_that_the_schema_does_not_need(schema, generated, excluded):
    spec = compile_json_schema(schema)
    texts = list(map(json.dumps, generated + excluded))
    assert not any(map(Verifier(spec).find_violation, texts))
    restricted = GRAMMAR_SPEC_ADAPTER.validate_json(restrict_to_declared_keys(spec).serialized)
    accepted = [text for text in texts if is_accepted_verbatim(restricted, text)]
    assert accepted == texts[: len(generated)]


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("grammar", f'start: "<a>" value "</a>"\nvalue: %json {json.dumps(build_object("a"))}'),
        (
            "structural_tag",
            {
                "structures": [{"begin": "<a>", "schema": build_object("a"), "end": "</a>"}],
                "triggers": ["<a"],
            },
        ),
    ],
    ids=["lark", "structural_tag"],
)
def test_embedded_schemas_are_restricted(kind, source):
    spec = compile_source(kind, source)
    texts = [f"<a>{json.dumps(value)}</a>" for value in (A, AZ)]
    assert find_matcher_violations(spec, texts) == [None, None]
    violations = find_matcher_violations(restrict_to_declared_keys(spec), texts)
    assert [violation is None for violation in violations] == [True, False]


def test_random_walk_completes_to_an_instance_of_the_schema_as_written():
    for random in map(Random, range(2000, 2150)):
        schema = build_object("a", "c") | {"allOf": [generate_random_schema(random)]}
        try:
            spec = restrict_to_declared_keys(compile_json_schema(schema))
        except InvalidConstraint:
            continue
        matcher = match_prefix(spec, "")
        try:
            text = generate_random_text(matcher, random, 12)
            suffix = matcher.compute_completion_tokens()
        except DeadEnd:
            suffix = None
        if suffix is None:
            assert get_guard_pointers(spec), schema
        else:
            validator = jsonschema_rs.JsonTextValidator(schema, validate_formats=True)
            assert validator.is_valid(text + bytes(suffix)), schema
