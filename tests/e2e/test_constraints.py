"""Each kind of constraint in each dialect, with a real model."""

import json
import re

import pytest

from tests.e2e.client import (
    CHAT,
    COMPLETIONS,
    RESPONSES,
    get_streamed_text,
    get_text,
    send_request,
    stream_events,
)
from tests.harness import assert_success, make_user_messages
from tests.regression_cases import matches_schema

PET_SCHEMA = {
    "type": "object",
    "properties": {"kind": {"enum": ["cat", "dög"]}, "legs": {"type": "integer", "maximum": 9}},
    "required": ["kind", "legs"],
    "additionalProperties": False,
}
CODE_PATTERN = r"[A-Z]{2}-\d{3}"
GBNF = 'root ::= "(" item ("," item)? ")"\nitem ::= "up" | "down"'
LARK = 'start: "(" ITEM ("," ITEM)? ")"\nITEM: "up" | "down"'
VALIDATORS = {
    "json": lambda text: matches_schema(text, PET_SCHEMA),
    "regex": re.compile(CODE_PATTERN).fullmatch,
    "choice": lambda text: text in ("mauve", "mauvé"),
    "grammar": re.compile(r"\((up|down)(,(up|down))?\)").fullmatch,
}
GUIDED_FIELDS = [
    ("json", {"guided_json": PET_SCHEMA}),
    ("regex", {"guided_regex": CODE_PATTERN}),
    ("choice", {"guided_choice": ["mauve", "mauvé"]}),
    ("grammar", {"guided_grammar": GBNF}),
    ("grammar", {"guided_grammar": LARK}),
]
ROUTES = [CHAT, COMPLETIONS, RESPONSES, "/", "/generate", "/completion", "/api/chat"]
NAMED_SCHEMA = {"name": "pet", "schema": PET_SCHEMA}
CASES = [
    *((route, kind, fields) for route in ROUTES for kind, fields in GUIDED_FIELDS),
    *((CHAT, kind, {"nvext": fields}) for kind, fields in GUIDED_FIELDS),
    (CHAT, "json", {"guided_json": json.dumps(PET_SCHEMA)}),
    (CHAT, "json", {"response_format": {"type": "json_schema", "json_schema": NAMED_SCHEMA}}),
    (CHAT, "json", {"structured_outputs": {"json": PET_SCHEMA}}),
    (CHAT, "regex", {"structured_outputs": {"regex": CODE_PATTERN}}),
    (CHAT, "choice", {"structured_outputs": {"choice": ["mauve", "mauvé"]}}),
    (CHAT, "grammar", {"structured_outputs": {"grammar": LARK}}),
    (RESPONSES, "json", {"text": {"format": {"type": "json_schema", **NAMED_SCHEMA}}}),
    ("/generate", "json", {"grammar": {"type": "json", "value": PET_SCHEMA}}),
    ("/generate", "regex", {"grammar": {"type": "regex", "value": CODE_PATTERN}}),
    ("/completion", "json", {"json_schema": PET_SCHEMA}),
    ("/completion", "grammar", {"grammar": GBNF}),
    ("/api/generate", "json", {"format": PET_SCHEMA}),
]


@pytest.mark.parametrize(("route", "kind", "fields"), CASES)
def test_output_satisfies_constraint_with_and_without_streaming(gateway, route, kind, fields):
    text = get_text(gateway, route, "Write a poem.", 40, **fields)
    assert VALIDATORS[kind](text), text
    route = "/generate_stream" if route == "/generate" else route
    assert get_streamed_text(gateway, route, "Write a poem.", 40, **fields) == text


def test_truncation_is_reported_in_every_dialect(gateway):
    fields = {"token_limit": 3, "guided_json": PET_SCHEMA}
    assert send_request(gateway, CHAT, **fields)["choices"][0]["finish_reason"] == "length"
    assert send_request(gateway, RESPONSES, **fields)["status"] == "incomplete"
    tgi_response = send_request(gateway, "/generate", details=True, **fields)
    assert tgi_response["details"]["finish_reason"] == "length"
    assert send_request(gateway, "/completion", **fields)["stop_type"] == "limit"
    assert send_request(gateway, "/api/chat", **fields)["done_reason"] == "length"


def test_stop_string_inside_json_finishes_with_length(gateway):
    [choice] = send_request(gateway, CHAT, token_limit=40, guided_json=PET_SCHEMA, stop="legs")[
        "choices"
    ]
    assert choice["finish_reason"] == "length"


def test_forced_completion_yields_valid_json_within_max_tokens(gateway):
    schema = {"properties": {"essay": {"type": "string"}, "ok": {"type": "boolean"}}}
    schema["required"] = ["essay", "ok"]
    fields = {"guided_json": schema, "dragoman": {"on_length": "close"}, "min_tokens": 0}
    response = send_request(gateway, CHAT, "Write a long essay about the sea.", 14, **fields)
    assert matches_schema(response["choices"][0]["message"]["content"], schema)
    assert response["choices"][0]["finish_reason"] == "length"
    assert response["usage"]["completion_tokens"] <= 14


def test_forced_tokens_are_flagged(gateway):
    events = stream_events(gateway, "/completion", n_probs=1, guided_regex=r"It is the number \d")
    entries = [token for event in events for token in event.get("completion_probabilities", ())]
    forced_by_text = {token["token"]: token.get("forced", False) for token in entries}
    assert forced_by_text[" the"]
    assert not any(is_forced for text, is_forced in forced_by_text.items() if text.isdigit())


def test_explain_returns_canonical_and_backend_requests(gateway):
    body = {"inputs": "Hi", "parameters": {"top_k": 3, "guided_regex": "a+", "colour": 1}}
    explanation = assert_success(gateway.post("/dragoman/explain/generate", json=body))
    assert explanation["generation"]["sampling"]["top_k"] == 3
    assert explanation["grammar"]["start"]["pattern"] == "a+"
    assert explanation["request"]["body"]["sampling"]["top_k"] == 3
    assert explanation["notes"] == ["`parameters.colour` is not a known field, and is ignored"]


def test_show_schema_adds_schema_to_prompt(gateway):
    body = {
        "messages": make_user_messages("Hi"),
        "guided_json": PET_SCHEMA,
        "dragoman": {"show_schema": True},
    }
    body |= {"max_tokens": 1, "nvext": {"annotations": ["formatted_prompt"]}}
    annotations = assert_success(gateway.post(CHAT, json=body))["nvext"]["annotations"]
    assert '"enum":["cat","dög"]' in annotations["formatted_prompt"]


@pytest.mark.parametrize(
    ("constraint", "valid_text", "invalid_text"),
    [
        (
            {"guided_json": PET_SCHEMA},
            '{\n "legs": 4,"kind": "cat"}',
            '{"kind": "cat", "legs": 40}',
        ),
        ({"guided_regex": CODE_PATTERN}, "AB-123", "AB-12"),
        ({"guided_choice": ["a.c"]}, "a.c", "abc"),
        ({"guided_grammar": GBNF}, "(up,down)", "(up,)"),
    ],
)
def test_check_accepts_valid_and_rejects_invalid_text(
    gateway, constraint, valid_text, invalid_text
):
    body = constraint | {"texts": [valid_text, invalid_text]}
    accepted, rejected = assert_success(gateway.post("/dragoman/check", json=body))["results"]
    assert accepted == {"accepted": True, "reason": None}
    assert not rejected["accepted"]
    assert rejected["reason"]
