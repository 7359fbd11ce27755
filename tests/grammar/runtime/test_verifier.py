"""The Verifier on complete and truncated output."""

import json

import pytest

from dragoman.contract.errors import ResourceLimitExceeded
from dragoman.grammar.compiler import Constraint, compile_constraint
from dragoman.grammar.runtime.verifier import Verifier
from tests.grammar.runtime.specs import PERSON_SCHEMA, embed_schema
from tests.grammar.schemas import compile_json_schema, is_accepted_verbatim


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ('\n{ "n":19.99 , "\\u0061":1e0}\n', None),
        ('{"n": 19.990000000000000001}', "at /n: "),
        ('{"a": 1, "\\u0061": "x"}', 'repeats the key "a"'),
        ('{"n": NaN}', "not JSON"),
        ('{"x": "\\ud800"}', "not JSON"),
        ("{} and more", "not JSON"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_json_is_validated_exactly_in_any_layout(text, expected_message):
    schema = {"properties": {"a": {"type": "integer"}, "n": {"multipleOf": 0.01}}}
    violation = Verifier(compile_json_schema(schema)).find_violation(text)
    if expected_message is None:
        assert violation is None
    else:
        assert expected_message in violation


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("[1e99999999999]", "exponent outside -1000 to 1000"),
        ("[1e-1001]", "exponent outside -1000 to 1000"),
        (f"[0.{'1' * 999}]", "more than 1000 characters"),
        (f"[{'1' * 5000}]", "more than 4300 digits"),
        ("[" * 200 + "]" * 200, "more than 128 deep"),
    ],
    ids=lambda value: value[:30],
)
def test_json_beyond_a_parser_limit_is_not_a_violation(text, expected_message):
    with pytest.raises(ResourceLimitExceeded, match=expected_message):
        Verifier(compile_json_schema({"type": "array"})).find_violation(text)
    with pytest.raises(ResourceLimitExceeded, match=expected_message):
        Verifier(embed_schema({"type": "array"})).find_violation(f"hm</think>{text};")


def test_json_beyond_the_recursion_limit_is_not_a_violation():
    with pytest.raises(ResourceLimitExceeded, match="more than 128 deep"):
        Verifier(compile_json_schema({})).find_violation("[" * 100_000 + "]" * 100_000)


def test_embedded_json_is_validated_in_any_layout():
    verifier = Verifier(embed_schema(PERSON_SCHEMA))
    person = {"sides": ["über", "left"], "born": "2000-01-01", "name": "Al"}
    assert verifier.find_violation(f"hm</think>{json.dumps(person, indent=2)};") is None
    assert verifier.find_violation(f"hm</think>{json.dumps(person | {'name': 'A'})};")
    assert verifier.find_violation("hm") == "the text ends too early"


@pytest.mark.parametrize("pattern", [r"^a\<b\>$", "^[[:alpha:]]<b>$"])
def test_schema_pattern_has_same_semantics_as_in_matcher(pattern):
    spec = compile_json_schema({"pattern": pattern})
    assert is_accepted_verbatim(spec, '"a<b>"')
    assert Verifier(spec).find_violation('"a<b>"') is None
    assert Verifier(spec).find_violation('"ab"')


def test_regex_backreference_is_enforced():
    verifier = Verifier(compile_constraint(Constraint("regex", r"(\w+)-\1")))
    assert verifier.find_violation("ab-ab") is None
    assert verifier.find_violation("ab-ba")


def test_truncated_output_must_be_valid_prefix():
    json_verifier = Verifier(compile_json_schema(PERSON_SCHEMA))
    for text in "", ' {\n"name": "\ufffd', "{} \n":
        assert json_verifier.find_prefix_violation(text) is None
    assert json_verifier.find_prefix_violation("Sure! Here")

    regex_verifier = Verifier(compile_constraint(Constraint("regex", r"\d+x")))
    assert regex_verifier.find_prefix_violation("12") is None
    assert regex_verifier.find_prefix_violation("1y")
