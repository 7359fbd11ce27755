"""Regression cases: small model-written requests based on public bug reports, and their checks."""

import json
import re
from pathlib import Path

import jsonschema

CASES = json.loads((Path(__file__).parent / "data/regression-cases.json").read_text())


def extract_text(route, body):
    """Return the generated text in a non-streaming response, or in one stream event."""
    match route:
        case "/v1/chat/completions":
            [choice] = body["choices"] or [{"delta": {}}]
            return (choice.get("message") or choice["delta"]).get("content") or ""
        case "/v1/completions":
            return "".join(choice["text"] for choice in body["choices"])
        case "/v1/responses" if "output" in body:
            messages = [item for item in body["output"] if item["type"] == "message"]
            return "".join(part["text"] for item in messages for part in item["content"])
        case "/v1/responses":
            return body["delta"] if body["type"] == "response.output_text.delta" else ""
        case "/" | "/generate" | "/generate_stream" if "token" in body:
            return "" if body["token"]["special"] else body["token"]["text"]
        case "/":
            return body[0]["generated_text"]
        case "/generate":
            return body["generated_text"]
        case "/completion":
            return body["content"]
        case "/api/generate":
            return body["response"]
        case "/api/chat":
            return body["message"]["content"]
    raise AssertionError(route)


def matches_schema(text, schema):
    try:
        jsonschema.validate(json.loads(text), schema)
    except ValueError, jsonschema.ValidationError:
        return False
    return True


def find_failure(case, response):
    """Return a description of how `response` differs from the case's expectations, or None."""
    expectations = case["expect"]
    if response.status_code != expectations["status"]:
        return f"status {response.status_code}: {response.text[:300]}"
    if response.status_code != 200:
        return (
            None if expectations["error_mentions"] in response.text else f"error: {response.text}"
        )
    body = response.json()
    text = extract_text(case["route"], body)
    choice = body.get("choices", [{}])[0]

    def has_tool_call(expected):
        [call, *_] = choice["message"].get("tool_calls") or [{"function": {"name": None}}]
        function = call["function"]
        return function["name"] == expected["name"] and matches_schema(
            function["arguments"], expected["schema"]
        )

    checks = {
        "finish_reason": lambda expected: choice["finish_reason"] == expected,
        "json_schema": lambda _: matches_schema(text, expectations["schema"]),
        "fullmatch": lambda pattern: re.fullmatch(pattern, text),
        "one_of": lambda options: text in options,
        "not_contains": lambda substring: substring not in text,
        "tool_call": has_tool_call,
    }
    failed_keys = [
        key for key, check in checks.items() if key in expectations and not check(expectations[key])
    ]
    return f"{', '.join(failed_keys)}: {choice or text!r}" if failed_keys else None
