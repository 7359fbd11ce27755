"""The validators, and the instance generator that they label."""

import json

import pytest

from dragoman.conformance.case import Instance, ToolCallConstraint
from dragoman.conformance.instance_generator import generate_instances
from dragoman.conformance.suite import BUILTIN_CASES
from dragoman.conformance.validators import SchemaValidator, create_validator
from dragoman.grammar.compiler import Constraint

TEXT_CASES = [case for case in BUILTIN_CASES if not isinstance(case.constraint, ToolCallConstraint)]


def test_validators_agree_with_every_builtin_label():
    for case in TEXT_CASES:
        validator = create_validator(case.constraint, case.equivalent_regex)
        assert {instance.is_valid for instance in case.instances} == {True, False}, case.name
        for instance in case.instances:
            is_valid = validator.find_violation(instance.text) is None
            assert is_valid == instance.is_valid, (case.name, instance)
            assert validator.find_disagreement(instance.text) is None, (case.name, instance)


def test_prefix_of_valid_text_is_never_a_violation():
    for case in TEXT_CASES:
        for validator in (
            create_validator(case.constraint, case.equivalent_regex),
            create_validator(case.constraint),
        ):
            for text in (instance.text for instance in case.instances if instance.is_valid):
                prefixes = (text[:end] for end in range(len(text) + 1))
                assert not any(map(validator.find_prefix_violation, prefixes)), case.name


def test_secondary_validator_disagreement_is_reported():
    validator = SchemaValidator({"multipleOf": 0.01})
    assert validator.find_violation("19.99") is None
    assert (
        validator.find_disagreement("19.99")
        == "jsonschema disagrees: 19.99 is not a multiple of 0.01"
    )


def test_secondary_validator_skips_catastrophic_backtracking():
    validator, text = SchemaValidator({"pattern": "^(a+)+$"}), json.dumps("a" * 60 + "!")
    assert (bool(validator.find_violation(text)), validator.find_disagreement(text)) == (True, None)


@pytest.mark.parametrize(
    ("schema", "keywords"),
    [
        (
            {"type": "integer", "minimum": 3, "maximum": 90, "multipleOf": 5},
            "minimum maximum multipleOf",
        ),
        (
            {"type": "number", "exclusiveMinimum": 0, "exclusiveMaximum": 1},
            "exclusiveMinimum exclusiveMaximum",
        ),
        ({"type": "string", "minLength": 8, "maxLength": 9}, "minLength maxLength"),
        ({"type": "string", "pattern": "^[A-Z]{2}-\\d+$"}, "pattern"),
        ({"type": "string", "format": "date"}, "format"),
        ({"type": "string", "enum": ["a", "b"], "not": {"const": "b"}}, "enum not"),
        (
            {
                "type": "array",
                "items": {"type": "integer"},
                "minItems": 2,
                "maxItems": 3,
                "uniqueItems": True,
            },
            "minItems maxItems uniqueItems",
        ),
        ({"type": "array", "items": {"type": "integer"}, "contains": {"const": 7}}, "contains"),
        ({"type": "object", "minProperties": 1, "maxProperties": 2}, "minProperties maxProperties"),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, ""),
    ],
)
def test_mutations_violate_each_keyword_of_nested_schema(schema, keywords):
    root = {"type": "object", "properties": {"v": {"$ref": "#/$defs/v"}}, "required": ["v"]}
    root |= {"additionalProperties": False, "$defs": {"v": schema}}
    valid_instance, *mutations = generate_instances(Constraint("json", json.dumps(root)))
    violations = [
        SchemaValidator(root).find_violation(mutation.text)
        for mutation in mutations
        if not mutation.is_valid
    ]
    assert valid_instance.is_valid, valid_instance
    violated_keywords = {violation.replace(":", " ").split()[0] for violation in violations}
    assert violated_keywords >= {"type", "required", "additionalProperties", *keywords.split()}


@pytest.mark.parametrize(
    ("schema", "valid_text"),
    [
        ({"type": "integer", "nullable": True}, "null"),
        ({"allOf": [{"type": "integer"}], "nullable": True}, "null"),
        ({"type": "string", "format": "time", "pattern": "^10:30$"}, '"10:30"'),
    ],
)
def test_validator_and_generator_read_irregular_schemas_like_the_gateway(schema, valid_text):
    constraint = Constraint("json", json.dumps(schema))
    assert Instance(valid_text, is_valid=True) in generate_instances(constraint)
    assert create_validator(constraint).find_disagreement(valid_text) is None
