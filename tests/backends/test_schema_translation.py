"""What each backend receives for `nullable` and for a contradicted `format`, and the notes."""

import json

import pytest

from dragoman.backends.profiles.registry import PROFILES
from tests.backends.test_translation import CHAT, run_translate, translate_request

TIME_PATTERN = r"^\d\d:\d\d$"


def build_schema(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def build_constraint_fields(schema):
    return {"guided_json": schema}


def build_tool_fields(schema):
    return {"tools": [{"type": "function", "function": {"name": "save", "parameters": schema}}]}


@pytest.mark.parametrize("build_fields", [build_constraint_fields, build_tool_fields])
@pytest.mark.parametrize("profile", PROFILES)
def test_backend_receives_the_standard_equivalent(profile, build_fields):
    irregular = build_schema(
        age={"type": "integer", "nullable": True, "description": "In years"},
        at={"type": "string", "format": "time", "pattern": TIME_PATTERN},
    )
    standard = build_schema(
        age={"type": ["integer", "null"], "description": "In years"},
        at={"type": "string", "pattern": TIME_PATTERN},
    )
    actual, expected = (
        run_translate(profile, CHAT | build_fields(schema)) for schema in (irregular, standard)
    )
    assert actual.exit_code == expected.exit_code
    if expected.exit_code == 0:  # Some profiles need a tokenizer, or have no constraint field.
        assert json.loads(actual.stdout)["calls"] == json.loads(expected.stdout)["calls"]
        assert "contradicts the format `time` at #/properties/at" in actual.stdout


@pytest.mark.parametrize("build_fields", [build_constraint_fields, build_tool_fields])
def test_misspelt_keyword_is_a_note_that_strict_rejects(build_fields):
    body = CHAT | build_fields({"type": "object", "requierd": ["a"]})
    assert "did you mean `required`?" in translate_request("vllm", body)[1]
    result = run_translate("vllm", body | {"dragoman": {"strict": True}})
    assert result.exit_code == 1
    assert "did you mean `required`?" in result.stderr


@pytest.mark.parametrize("option", [None, False, True])
def test_only_explicit_false_allows_undeclared_keys_in_the_engine(option):
    structured_outputs = {"json": build_schema(a={}), "disable_additional_properties": option}
    body = CHAT | {"structured_outputs": structured_outputs}
    [generation], _ = translate_request("engine", body)
    assert generation["declared_keys_only"] == (option is not False)
    assert ("additionalProperties" in generation["grammar"]["start"]["schema"]) == bool(option)
    [gateway_body], _ = translate_request("dragoman", body)
    forwarded = gateway_body["structured_outputs"].get("disable_additional_properties")
    assert forwarded is (False if option is False else None)
