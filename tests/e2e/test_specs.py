"""Responses validate against the OpenAPI documents of OpenAI and TGI. Requires `--specs`."""

from functools import cache

import jsonschema
import pytest
import yaml

from tests.e2e.client import CHAT, COMPLETIONS, RESPONSES, build_body, send_request, stream_events
from tests.e2e.test_tools import FUNCTIONS, TOOLS
from tests.harness import assert_success

OPENAI_SPEC, TGI_SPEC, OLD_TGI_SPEC = (
    "openai-openapi.yaml",
    "tgi-openapi.json",
    "tgi-1.1-openapi.json",
)


def convert_to_json_schema(node):
    """Convert OpenAPI 3.0's `nullable`, which all three documents use, to `anyOf`."""
    if isinstance(node, list):
        return list(map(convert_to_json_schema, node))
    if not isinstance(node, dict):
        return node
    schema = {key: convert_to_json_schema(value) for key, value in node.items()}
    return {"anyOf": [schema, {"type": "null"}]} if node.get("nullable") is True else schema


@cache
def load_components(path):
    return convert_to_json_schema(yaml.load(path.read_bytes(), yaml.CSafeLoader)["components"])


@pytest.fixture
def validate_against_spec(request):
    if not (spec_directory := request.config.getoption("--specs")):
        pytest.skip("needs --specs")

    def validate_against_spec(spec_name, schema_name, *documents):
        schema = {
            "$ref": f"#/components/schemas/{schema_name}",
            "components": load_components(spec_directory / spec_name),
        }
        for document in documents:
            jsonschema.Draft202012Validator(schema).validate(document)

    return validate_against_spec


TOOL_CALL_FIELDS = {"token_limit": 64, "tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize(
    "fields", [{"logprobs": True, "top_logprobs": 2, "n": 2}, TOOL_CALL_FIELDS | {"tools": TOOLS}]
)
def test_chat_matches_openai_spec(validate_against_spec, gateway, fields):
    validate_against_spec(
        OPENAI_SPEC, "CreateChatCompletionResponse", send_request(gateway, CHAT, **fields)
    )
    chunks = stream_events(gateway, CHAT, stream_options={"include_usage": True}, **fields)
    validate_against_spec(OPENAI_SPEC, "CreateChatCompletionStreamResponse", *chunks)


def test_completions_models_and_errors_match_openai_spec(validate_against_spec, gateway):
    validate_against_spec(
        OPENAI_SPEC, "CreateCompletionResponse", send_request(gateway, COMPLETIONS, logprobs=2)
    )
    validate_against_spec(
        OPENAI_SPEC, "ListModelsResponse", assert_success(gateway.get("/v1/models"))
    )
    validate_against_spec(OPENAI_SPEC, "ErrorResponse", gateway.post(CHAT, json={}).json())


RESPONSES_TOOLS = [{"type": "function", **function} for function in FUNCTIONS]


@pytest.mark.parametrize(
    "fields", [{"top_logprobs": 2}, TOOL_CALL_FIELDS | {"tools": RESPONSES_TOOLS}]
)
def test_responses_match_openai_spec(validate_against_spec, gateway, fields):
    validate_against_spec(OPENAI_SPEC, "Response", send_request(gateway, RESPONSES, **fields))
    validate_against_spec(
        OPENAI_SPEC, "ResponseStreamEvent", *stream_events(gateway, RESPONSES, **fields)
    )


@pytest.mark.parametrize("spec_name", [TGI_SPEC, OLD_TGI_SPEC])
def test_tgi_routes_match_tgi_spec(validate_against_spec, gateway, spec_name):
    details = {"details": True, "top_n_tokens": 2, "sampling": {"temperature": 0.9}}
    response = send_request(gateway, "/generate", best_of=2, decoder_input_details=True, **details)
    validate_against_spec(spec_name, "GenerateResponse", response, *send_request(gateway, "/"))
    validate_against_spec(
        spec_name, "StreamResponse", *stream_events(gateway, "/generate_stream", **details)
    )
    validate_against_spec(spec_name, "Info", assert_success(gateway.get("/info")))
    validate_against_spec(
        spec_name, "ErrorResponse", gateway.post("/generate", json=build_body("/", "", 1)).json()
    )
