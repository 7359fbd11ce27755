"""The handling of invalid, unknown, conflicting and ineffective request fields."""

import json

import pytest

from tests.e2e.client import CHAT, COMPLETIONS, RESPONSES, build_body
from tests.harness import assert_success

TOOL = {"type": "function", "function": {"name": "f"}}
DEEPLY_NESTED = json.loads("[" * 150 + "]" * 150)
REJECTED_REQUESTS = [
    (CHAT, {"temperature": 3}, "`temperature` must be less than or equal to 2, got 3"),
    (CHAT, {"temperature": "1"}, '`temperature` must be a valid number, got "1"'),
    (CHAT, {"n": True}, "`n` must be a valid integer, got true"),
    (CHAT, {"n": 129}, "`n` must be less than or equal to 128, got 129"),
    (CHAT, {"nvext": {"min_p": 2}}, "`nvext.min_p` must be less than or equal to 1, got 2"),
    (CHAT, {"nvext": {"token_data": [1, -1]}}, "`nvext.token_data[1]` must be greater than"),
    (CHAT, {"nvext": {"token_data": [99999]}}, "`nvext.token_data` must hold ids below 49152"),
    (CHAT, {"logit_bias": {"99999": 1}}, "`logit_bias` must hold ids below 49152"),
    (CHAT, {"logit_bias": {"5": 101}}, "`logit_bias` must hold values from -100 to 100, got 101"),
    (CHAT, {"messages": []}, "`messages` must have at least 1 item"),
    (CHAT, {"messages": [{"content": "Hi"}]}, "`messages[0].role` is required"),
    (CHAT, {"messages": [{"role": "user"}] * 10_001}, "`messages` must have at most 10000 items"),
    (CHAT, {"messages": [{"role": "user", "contnet": "Hi"}]}, "has no `content` in message 0"),
    (CHAT, {"top_k": 1.5}, "`top_k` must be a multiple of 1, got 1.5"),
    (CHAT, {"stop": ["x"] * 33}, "`stop` must have at most 32 items"),
    (CHAT, {"max_tokens": 192}, "`max_tokens` must be less than the model's context of 192"),
    (CHAT, {"min_tokens": 5}, "`min_tokens` must be at most `max_tokens` (1), got 5"),
    (CHAT, {"top_logprobs": 2}, "`top_logprobs` needs `logprobs: true`"),
    (CHAT, {"colour": 1}, "`colour` is not a known field"),
    (CHAT, {"nvext": {"colour": 1}}, "`nvext.colour` is not a known field"),
    (CHAT, {"guided_choise": ["a"]}, "did you mean `guided_choice`?"),
    (CHAT, {"top_k": 1, "nvext": {"top_k": 2}}, "`top_k` conflicts with `nvext.top_k`"),
    (CHAT, {"guided_regex": "a", "guided_choice": ["a"]}, "conflicts with `guided_choice`"),
    (CHAT, {"nvext": {"guided_regex": "(a"}}, "`nvext.guided_regex`"),
    (CHAT, {"guided_json": "{"}, "`guided_json` is not valid JSON"),
    (CHAT, {"guided_json": {"const": DEEPLY_NESTED}}, "`guided_json`"),
    (CHAT, {"response_format": {"type": "json_schema"}}, "takes one schema"),
    (CHAT, {"tools": [TOOL, TOOL]}, "`tools` has two tools named 'f'"),
    (CHAT, {"tool_choice": TOOL}, "`tool_choice` names 'f', which is not in `tools`"),
    (CHAT, {"tools": [TOOL], "dragoman": {"strict": True}}, "rejected under `dragoman.strict`"),
    (CHAT, {"use_beam_search": True}, "`use_beam_search` is not supported"),
    (COMPLETIONS, {"prompt": ["a", "b"], "n": 65}, "must be at most 128, got 130"),
    (COMPLETIONS, {"prompt": " a" * 200}, "`prompt`"),
    (COMPLETIONS, {"best_of": 2, "stream": True}, "`best_of` cannot be streamed"),
    (RESPONSES, {"store": True}, "`store` is not supported: nothing is stored"),
    ("/generate", {"top_k": 0}, "`parameters.top_k` must be greater than or equal to 1, got 0"),
    ("/generate", {"best_of": 2}, "`parameters.best_of` above 1 needs sampling"),
    ("/generate", {"max_new_token": 2}, "did you mean `parameters.max_new_tokens`?"),
    ("/generate", {"grammar": {"type": "regex", "value": "["}}, "`parameters.grammar`"),
    ("/generate_stream", {"decoder_input_details": True}, "is not available when streaming"),
    ("/completion", {"bias_tokens": "1=2,"}, "`bias_tokens` must be `ID=BIAS` items"),
    ("/completion", {"logit_bias": [[5]]}, "`logit_bias[0][1]` is required"),
    ("/completion", {"n_threads": 0}, "`n_threads` must be greater than or equal to 1, got 0"),
    ("/completion", {"samplers": ["top_q"]}, "`samplers` must name each of"),
    ("/completion", {"grammar": "root ::= a"}, "`grammar`"),
    ("/completion", {"dragoman": {"colour": 1}}, "`dragoman.colour` is not a known field"),
    ("/api/chat", {"temperature": 0}, "did you mean `options.temperature`?"),
    ("/api/chat", {"options": {"top_p": 2}}, "`options.top_p` must be less than or equal to 1"),
]


def get_error_message(route, response):
    """Assert that `response` is a 4xx in the route's error format, and return its message."""
    body = response.json()
    if route in ("/", "/generate", "/generate_stream"):
        assert response.status_code != 400
        assert body.keys() == {"error", "error_type"}
    elif route.startswith("/v1"):
        assert body["error"].keys() == {"message", "type", "param", "code"}
    elif route == "/completion":
        assert body["error"].keys() == {"code", "message", "type"}
        assert body["error"]["code"] == response.status_code
    assert 400 <= response.status_code < 500
    return body["error"] if isinstance(body["error"], str) else body["error"]["message"]


@pytest.mark.parametrize(
    ("route", "fields", "expected_message"),
    REJECTED_REQUESTS,
    ids=[case[2] for case in REJECTED_REQUESTS],
)
def test_error_names_the_field_by_its_wire_name(tiny_gateway, route, fields, expected_message):
    response = tiny_gateway.post(
        route,
        json=build_body(route, "Hi", 1)
        | ({"parameters": fields} if "generate" in route else fields),
    )
    assert expected_message in get_error_message(route, response)


@pytest.mark.parametrize("route", ["/generate", "/completion", "/api/chat"])
def test_unknown_field_gets_a_note_if_the_original_server_ignores_it(tiny_gateway, route):
    body = build_body(route, "Hi", 1) | {"é\r\nx-evil: 1": 1}
    response = tiny_gateway.post(route, json=body)
    assert assert_success(response)
    assert "x-evil" not in response.headers
    assert response.headers["x-dragoman-notes"].startswith("`%C3%A9%0D%0Ax-evil: 1` is not a known")
    assert "strict" in get_error_message(
        route, tiny_gateway.post(route, json=body | {"dragoman": {"strict": True}})
    )


def test_fields_of_other_servers_are_not_treated_as_typos(tiny_gateway):
    foreign_fields = [
        "min_tokens",
        "top_a",
        "mirostat_mode",
        "sampler_seed",
        "repetition_penalty_range",
    ]
    response = tiny_gateway.post(
        "/completion", json=build_body("/completion", "Hi", 1) | dict.fromkeys(foreign_fields, 0)
    )
    assert response.headers["x-dragoman-notes"].count("is not a known field") == len(foreign_fields)


@pytest.mark.parametrize(
    ("fields", "noted_field"),
    [
        ({"use_raw_prompt": True, "tools": [TOOL]}, "tools"),
        ({"token_data": [5], "chat_template_kwargs": {"a": 1}}, "chat_template_kwargs"),
        (
            {"token_data": [5], "guided_json": {}, "dragoman": {"show_schema": True}},
            "dragoman.show_schema",
        ),
        ({"dragoman": {"on_length": "close"}}, "dragoman.on_length"),
        ({"guided_regex": "a", "guided_whitespace_pattern": " "}, "guided_whitespace_pattern"),
        ({"tools": [TOOL]}, "tools"),
    ],
)
@pytest.mark.parametrize("prefix", ["", "/dragoman/explain"])
def test_field_not_applied_as_requested_gets_a_note(tiny_gateway, prefix, fields, noted_field):
    response = tiny_gateway.post(prefix + CHAT, json=build_body(CHAT, "Hi", 1, **fields))
    assert response.headers["x-dragoman-notes"].startswith(f"`{noted_field}` ")


def test_ollama_normalizes_tool_schemas_and_continues_assistant_message(tiny_gateway):
    parameters = {"required": None, "properties": {"a": {"type": "integer, string", "enum": None}}}
    body = {"tools": [{"function": {"name": "f", "parameters": parameters}}]}
    body["messages"] = [{"role": "user"}, {"role": "assistant", "content": "It is"}]
    generation = assert_success(tiny_gateway.post("/dragoman/explain/api/chat", json=body))[
        "generation"
    ]
    assert generation["tools"][0]["parameters"] == {
        "properties": {"a": {"type": ["integer", "string"]}}
    }
    assert generation["prompt"]["ending"] == "continue"


def test_null_neutral_and_ignored_fields_get_no_note(tiny_gateway):
    fields = {"colour": None, "user": "me", "use_beam_search": False, "top_k": 40.0, "tools": []}
    fields |= {"echo": False, "best_of": 1, "function_call": "none", "include_reasoning": True}
    fields["messages"] = [{"role": "user", "content": "Hi", "colour": 1}]
    response = tiny_gateway.post(CHAT, json=build_body(CHAT, "Hi", 1, **fields))
    assert assert_success(response)
    assert "x-dragoman-notes" not in response.headers


@pytest.mark.parametrize(
    ("body", "expected_message"),
    [
        (b"", "not valid JSON"),
        (b"[]", "must be a JSON object"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "not valid JSON"),
        (b'{"prompt": "a", "temperature": NaN}', "`temperature`"),
        (b'{"prompt": "a", "frequency_penalty": 1e999}', "`frequency_penalty`"),
        (b'{"prompt": "a", "guided_json": {"maximum": 1e999}}', "`guided_json`"),
        (b'{"prompt": "a", "x": ' + b"[" * 100_000, "not valid JSON"),
        (b'{"prompt": [' + b"1," * 300_000 + b"1]}", "may hold at most 300000 JSON values"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_body_is_rejected(tiny_gateway, body, expected_message):
    assert expected_message in get_error_message(
        "/completion", tiny_gateway.post("/completion", content=body)
    )


def test_commas_in_strings_do_not_count_as_json_values(tiny_gateway):
    body = {"prompt": "Hi", "n_predict": 1, "id_slot": '\\",[{' * 200_000}
    assert assert_success(tiny_gateway.post("/completion", json=body))


def test_body_with_bom_crlf_and_form_content_type_is_accepted(tiny_gateway):
    body = b'\xef\xbb\xbf{\r\n"prompt": "Hi",\r\n"guided_choice": ["ok"]}\r\n'
    form_headers = {"content-type": "application/x-www-form-urlencoded"}
    assert (
        assert_success(tiny_gateway.post("/completion", content=body, headers=form_headers))[
            "content"
        ]
        == "ok"
    )
