"""Builds and sends equivalent generation requests to the route of each dialect."""

from tests.harness import assert_success, make_user_messages, parse_events
from tests.regression_cases import extract_text

CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
STORY = "Once upon a time"


def build_body(route, prompt, token_limit, sampling=None, **fields):
    """Return a request body for `route`, greedy unless `sampling` sets a temperature."""
    sampling = {"temperature": 0} | (sampling or {})
    ollama_options = {"options": sampling | {"num_predict": token_limit}}
    tgi_body = {"inputs": prompt, "parameters": sampling | {"max_new_tokens": token_limit} | fields}
    bodies = {
        CHAT: {"messages": make_user_messages(prompt), "max_tokens": token_limit} | sampling,
        COMPLETIONS: {"prompt": prompt, "max_tokens": token_limit} | sampling,
        RESPONSES: {"input": prompt, "max_output_tokens": token_limit} | sampling,
        "/completion": {"prompt": prompt, "n_predict": token_limit} | sampling,
        "/api/generate": {"prompt": prompt, "stream": False} | ollama_options,
        "/api/chat": {"messages": make_user_messages(prompt), "stream": False} | ollama_options,
    }
    return bodies[route] | fields if route in bodies else tgi_body


def send_request(gateway, route, prompt=STORY, token_limit=8, **fields):
    return assert_success(
        gateway.post(route, json=build_body(route, prompt, token_limit, **fields))
    )


def stream_events(gateway, route, prompt=STORY, token_limit=8, **fields):
    body = build_body(route, prompt, token_limit, **fields) | {"stream": True}
    return parse_events(gateway.post(route, json=body))


def get_text(gateway, route, prompt=STORY, token_limit=8, **fields):
    return extract_text(route, send_request(gateway, route, prompt, token_limit, **fields))


def get_streamed_text(gateway, route, prompt=STORY, token_limit=8, **fields):
    events = stream_events(gateway, route, prompt, token_limit, **fields)
    return "".join(extract_text(route, event) for event in events)


def tokenize_text(gateway, text):
    return assert_success(gateway.post("/tokenize", json={"content": text}))["tokens"]
