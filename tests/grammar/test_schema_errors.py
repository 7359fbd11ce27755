"""Schemas that are malformed, unsatisfiable, or designed to exhaust time or memory."""

import socket

import pytest

from dragoman.contract.errors import InvalidConstraint
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.runtime.verifier import Verifier
from tests.grammar.schemas import compile_json_schema, filter_accepted, match_prefix


def wrap_in_required_property(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]}


def make_reference_chain(length, wrap_reference):
    definitions = {
        f"d{index}": wrap_reference({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)
    }
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"type": "null"}}}


def make_nested_schema(depth):
    return {"items": make_nested_schema(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    "schema",
    [
        {"enum": []},
        {"type": "integer", "minimum": 0.2, "maximum": 0.8},
        {"type": "integer", "minimum": 8, "maximum": 13, "multipleOf": 7},
        {"type": "string", "pattern": "^[A-Z]{6}$", "maxLength": 3},
        {"type": "string", "format": "uuid", "maxLength": 35},
        {"type": "string", "enum": [1]},
        {"type": "array", "items": {"type": "boolean"}, "minItems": 3, "uniqueItems": True},
        {"type": "array", "items": {"type": "string"}, "contains": {"type": "null"}},
        {"type": "object", "required": ["x"], "additionalProperties": False},
        {"type": "object", "propertyNames": {"enum": ["x"]}, "minProperties": 2},
        {
            "type": "object",
            "required": ["x"],
            "dependentRequired": {"x": ["y"]},
            "maxProperties": 1,
        },
        {"oneOf": [{"type": "string"}, {"type": "string"}]},
        {"not": {"anyOf": [{"minimum": 0}, {"maximum": 0}]}},
        wrap_in_required_property({"$ref": "#/properties/a"}),
    ],
)
def test_unsatisfiable_schema_is_rejected_with_its_pointer(schema):
    with pytest.raises(InvalidConstraint, match="cannot be satisfied at #/properties/a:"):
        compile_json_schema(wrap_in_required_property(schema))
    optional_property = {"properties": {"a": schema}}
    assert match_prefix(compile_json_schema(optional_property), '{"a"') is None


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (False, "cannot be satisfied at #:"),
        ([], "at #: the value must be a schema"),
        (
            wrap_in_required_property({"type": "whole"}),
            "at #/properties/a/type: the value must be one or more of",
        ),
        (
            wrap_in_required_property({"required": True}),
            "at #/properties/a/required: .* a list of property names, got True",
        ),
        ({"minLength": -1}, "must be a non-negative integer"),
        ({"multipleOf": 0}, "must be a number greater than 0"),
        ({"anyOf": []}, "at least one schema"),
        ({"pattern": "("}, "at #/pattern: "),
        ({"$ref": "#/$defs/missing"}, "must point inside the schema"),
        ({"$ref": "#"}, "refers to itself"),
        ({"anyOf": [{"type": "null"}, {"not": {"$ref": "#"}}]}, "refers to itself"),
        ({"description": "x" * (2 << 20)}, "at most 2097152 bytes"),
        (make_nested_schema(101), "at most 100 levels deep, got 102"),
        ({"enum": list(range(20_001))}, "at most 20000 values are allowed, got 20001"),
        ({"prefixItems": [{"enum": list(range(20_000))}] * 3}, "at most 50000 enum values"),
        (
            {"properties": {str(index): {} for index in range(1001)}},
            "at most 1000 entries are allowed, got 1001",
        ),
        ({"pattern": "a" * 16_385}, "at most 16384 characters"),
        ({"pattern": "(a{10000}){10000}"}, "at #/pattern: "),
        (
            make_reference_chain(2001, lambda reference: {"items": reference}),
            "at most 2000 reference targets",
        ),
        (make_reference_chain(1500, wrap_in_required_property), "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_message_names_the_cause(schema, message):
    with pytest.raises(InvalidConstraint, match=message):
        compile_json_schema(schema)


@pytest.mark.parametrize(
    "source", ["{", '{"minimum": NaN}', '{"const": 1e999}', '{"const": "\\ud800"}']
)
def test_invalid_json_source_is_rejected(source):
    with pytest.raises(InvalidConstraint):
        compile_constraint(Constraint("json", source))


def test_remote_references_are_not_fetched(tmp_path):
    (file := tmp_path / "schema.json").write_text('{"type": "null"}')
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        url = f"http://127.0.0.1:{server.getsockname()[1]}/schema.json"
        for uri in url, file.as_uri():
            with pytest.raises(InvalidConstraint, match="remote references are not fetched"):
                compile_json_schema({"$ref": uri})
            assert (
                Verifier(compile_json_schema({"$schema": uri, "const": 1})).find_violation("1")
                is None
            )
        with pytest.raises(BlockingIOError):
            server.accept()


def test_long_reference_chain_does_not_overflow_the_stack():
    schema = make_reference_chain(
        1900, lambda reference: {"type": "object", "properties": {"a": reference}}
    )
    assert filter_accepted(schema, {"a": {"a": {}}}, {"a": {"a": 1}}) == [{"a": {"a": {}}}]


def test_1000_optional_properties_and_1000_branches_are_enforced():
    wide_object = {"properties": {f"k{index}": {"type": "null"} for index in range(1000)}}
    assert filter_accepted(wide_object, {"k999": None, "k0": None}, {"k5": 1}) == [
        {"k999": None, "k0": None}
    ]
    discriminated_union = {
        "oneOf": [wrap_in_required_property({"const": index}) for index in range(1000)]
    }
    assert filter_accepted(discriminated_union, {"a": 999}, {"a": 1000}) == [{"a": 999}]


def test_exponential_dnf_falls_back_to_guards():
    pairs = [
        {"anyOf": [{"required": [f"a{index}"]}, {"required": [f"b{index}"]}]} for index in range(30)
    ]
    complete = {f"{'ab'[index % 2]}{index}": 0 for index in range(30)}
    incomplete = {key: 0 for key in complete if key != "b29"}
    assert filter_accepted({"type": "object", "allOf": pairs}, complete, incomplete) == [complete]


def test_exponential_reference_paths_do_not_stall_the_verifier():
    branches = [{"type": "array", "items": {"$ref": "#"}, "maxItems": limit} for limit in (1, 2)]
    verifier = Verifier(compile_json_schema({"anyOf": branches}))
    assert verifier.find_violation("[" * 60 + "]" * 60) is None
    assert verifier.find_violation("[" * 60 + "1" + "]" * 60)
    assert "[[1]]" in verifier.find_violation("[[1]]")
    chain_verifier = Verifier(
        compile_json_schema(
            make_reference_chain(50, lambda reference: {"allOf": [reference, reference]})
        )
    )
    assert chain_verifier.find_violation("null") is None
    assert chain_verifier.find_violation("1")


def test_huge_size_bounds_compile_and_are_enforced():
    schema = {"maxLength": 2**53 - 1, "maxItems": 2**31 - 1, "maxProperties": 10**30}
    assert filter_accepted(schema, "a", [1], {"a": 1}) == ["a", [1], {"a": 1}]
    assert filter_accepted({"maxLength": 70_000}, "a" * 70_001) == []
