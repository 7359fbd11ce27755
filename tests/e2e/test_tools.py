"""Tool calls and reasoning, with a real model."""

import json
import shutil

import pytest

from dragoman.text.hub import resolve_model_directory
from tests.e2e.client import (
    CHAT,
    RESPONSES,
    build_body,
    get_text,
    send_request,
    stream_events,
    tokenize_text,
)
from tests.harness import SMALL_MODEL, assert_success, make_user_messages, start_gateway
from tests.regression_cases import matches_schema

CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"enum": ["Oslo", "Lima"]}},
    "required": ["city"],
}
TIME_SCHEMA = {"type": "object", "properties": {"utc": {"type": "boolean"}}, "required": ["utc"]}
FUNCTIONS = [
    {"name": "weather", "parameters": CITY_SCHEMA},
    {"name": "time", "parameters": TIME_SCHEMA},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
QUESTION = "What is the weather in Oslo?"


def request_choice(gateway, token_limit=64, **fields):
    return send_request(gateway, CHAT, QUESTION, token_limit, tools=TOOLS, **fields)["choices"][0]


def get_validated_calls(choice):
    calls = [call["function"] for call in choice["message"]["tool_calls"]]
    schemas = {function["name"]: function["parameters"] for function in FUNCTIONS}
    assert all(matches_schema(call["arguments"], schemas[call["name"]]) for call in calls)
    return calls


def test_required_and_named_calls_match_their_schemas(gateway):
    choice = request_choice(gateway, tool_choice="required", parallel_tool_calls=False)
    assert (len(get_validated_calls(choice)), choice["finish_reason"]) == (1, "tool_calls")
    assert choice["message"]["content"] is None
    named_choice = request_choice(
        gateway, tool_choice={"type": "function", "function": {"name": "time"}}
    )
    assert [call["name"] for call in get_validated_calls(named_choice)] == ["time"]


def test_call_under_auto_tool_choice_matches_its_schema(gateway):
    example = [
        *make_user_messages("What is the weather in Lima?"),
        {"role": "assistant", "tool_calls": [make_tool_call("weather", city="Lima")]},
        {"role": "tool", "tool_call_id": "c1", "content": "Sunny"},
        {"role": "assistant", "content": "It is sunny."},
    ]
    messages = [*example * 3, *make_user_messages("What is the weather in Paris?")]
    assert get_validated_calls(
        request_choice(gateway, messages=messages, parallel_tool_calls=False)
    )


def make_tool_call(name, **arguments):
    function = {"name": name, "arguments": json.dumps(arguments)}
    return {"id": "c1", "type": "function", "function": function}


def test_parallel_calls_have_distinct_ids_and_stream_as_deltas(gateway):
    fields = {"tool_choice": "required", "min_tokens": 50}
    non_streamed_calls = request_choice(gateway, 160, **fields)["message"]["tool_calls"]
    assert len({call["id"] for call in non_streamed_calls}) == len(non_streamed_calls) > 1

    calls = []
    for event in stream_events(gateway, CHAT, QUESTION, 160, tools=TOOLS, **fields):
        for delta in event["choices"][0]["delta"].get("tool_calls", ()):
            if "id" in delta:
                calls.append({"name": delta["function"]["name"], "arguments": ""})
            calls[delta["index"]]["arguments"] += delta["function"]["arguments"]
    assert calls == [call["function"] for call in non_streamed_calls]


def test_tool_choice_none_returns_plain_text(gateway):
    choice = request_choice(gateway, 8, tool_choice="none")
    assert choice["message"]["content"] == get_text(gateway, CHAT, QUESTION)


def test_tools_are_injected_if_template_has_no_tool_support(gateway):
    messages = [
        *make_user_messages(QUESTION),
        {
            "role": "assistant",
            "content": None,
            "tool_calls": [make_tool_call("weather", city="Oslo")],
        },
        {"role": "tool", "tool_call_id": "c1", "content": "Sleet"},
    ]
    fields = {"messages": messages, "tools": TOOLS, "annotations": ["formatted_prompt"]}
    response = gateway.post(CHAT, json=build_body(CHAT, "", 1, **fields))
    prompt = assert_success(response)["nvext"]["annotations"]["formatted_prompt"]
    assert '"name": "time"' in prompt
    assert '{"city": "Oslo"}' in prompt
    assert "<tool_response>\nSleet\n" in prompt
    assert "`tools` are written into the prompt" in response.headers["x-dragoman-notes"]


def test_tools_combine_with_response_format(gateway):
    [brace_id], [angle_bracket_id] = tokenize_text(gateway, '{"'), tokenize_text(gateway, "<")
    fields = {
        "guided_json": TIME_SCHEMA | {"additionalProperties": False},
        "parallel_tool_calls": False,
    }
    assert get_validated_calls(
        request_choice(gateway, logit_bias={angle_bracket_id: 100}, **fields)
    )
    assert matches_schema(
        request_choice(gateway, logit_bias={brace_id: 100}, **fields)["message"]["content"],
        TIME_SCHEMA,
    )


def test_structural_tag_is_enforced_after_trigger(gateway):
    closed_schema = CITY_SCHEMA | {"additionalProperties": False}
    tag = {"type": "structural_tag", "triggers": [" Paris"]}
    tag["structures"] = [{"begin": " Paris<go>", "schema": closed_schema, "end": "</go>"}]
    text = get_text(gateway, "/v1/completions", "The capital of France is", 20, response_format=tag)
    assert text.startswith(" Paris<go>")
    assert matches_schema(text.removeprefix(" Paris<go>").partition("</go>")[0], closed_schema)


def test_responses_api_returns_and_accepts_function_call_items(gateway):
    tools = [{"type": "function", **function} for function in FUNCTIONS]
    fields = {"tools": tools, "tool_choice": {"type": "function", "name": "weather"}}
    [call] = send_request(gateway, RESPONSES, QUESTION, 64, **fields)["output"]
    assert (call["type"], call["name"]) == ("function_call", "weather")
    events = stream_events(gateway, RESPONSES, QUESTION, 64, **fields)
    deltas = [
        event["delta"]
        for event in events
        if event["type"] == "response.function_call_arguments.delta"
    ]
    assert "".join(deltas) == call["arguments"]

    result = {"type": "function_call_output", "call_id": call["call_id"], "output": "Sleet"}
    body = build_body(RESPONSES, [*make_user_messages(QUESTION), call, result], 4, tools=tools)
    explanation = assert_success(gateway.post(f"/dragoman/explain{RESPONSES}", json=body))
    _, call_message, result_message = explanation["generation"]["prompt"]["messages"]
    assert call_message["tool_calls"][0]["id"] == result_message["tool_call_id"]


@pytest.fixture(scope="module")
def reasoning_gateway(tmp_path_factory):
    """Serve the small model with a template that starts reasoning, like Qwen3's and R1's."""
    model_directory = tmp_path_factory.mktemp("reasoning-model")
    shutil.copytree(
        resolve_model_directory(SMALL_MODEL, include_weights=True),
        model_directory,
        dirs_exist_ok=True,
    )
    (model_directory / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "<|im_start|>assistant\n<think>{% if enable_thinking is false %}</think>{% endif %}\n\n"
    )
    with start_gateway("--model", model_directory) as client:
        yield client


def test_reasoning_respects_budget_and_answer_respects_constraint(reasoning_gateway):
    question = "Why is the sea salty?"
    fields = {"guided_choice": ["yes", "no"], "nvext": {"max_thinking_tokens": 6}}
    response = send_request(reasoning_gateway, CHAT, question, 32, **fields)
    message = response["choices"][0]["message"]
    assert message["content"] in ("yes", "no")
    assert len(tokenize_text(reasoning_gateway, message["reasoning"])) == 6
    assert response["usage"]["completion_tokens_details"]["reasoning_tokens"] >= 6

    deltas = [
        event["choices"][0]["delta"]
        for event in stream_events(reasoning_gateway, CHAT, question, 32, **fields)
    ]
    for key in "reasoning", "content":
        assert "".join(delta.get(key, "") for delta in deltas) == message[key]
    output = send_request(reasoning_gateway, RESPONSES, question, 32, **fields)["output"]
    reasoning_item, message_item = output
    assert reasoning_item["content"][0]["text"] == message["reasoning"]
    assert message_item["content"][0]["text"] == message["content"]


def test_reasoning_can_be_disabled(reasoning_gateway):
    for fields in (
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"reasoning_effort": "none"},
    ):
        assert (
            "reasoning"
            not in send_request(reasoning_gateway, CHAT, **fields)["choices"][0]["message"]
        )
    assert "thinking" in send_request(reasoning_gateway, "/api/chat")["message"]
    assert "thinking" not in send_request(reasoning_gateway, "/api/chat", think=False)["message"]
