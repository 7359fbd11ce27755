"""Measure the gateway's latency for each route and request type, at a typical size and at 10x.

python -m benchmarks.routes
"""

import json
from itertools import count
from statistics import median
from time import perf_counter

import httpx

from benchmarks.gateway_harness import (
    CHAT_ROUTE,
    SCHEMA,
    SENTENCE,
    make_chat_body,
    start_dragoman,
    start_mock_backend,
)

REPEAT_COUNT = 15
_unique_ids = count()


def make_text(scale):
    return SENTENCE * 9 * scale


def make_messages(scale):
    return [{"role": "user", "content": make_text(1)}] * scale


def make_schema(extra_property_count, is_unique=False):
    """Return a schema that the mock backend's output matches. A unique one misses the caches."""
    names = [f"field_{index}" for index in range(extra_property_count)]
    names += [f"new_{next(_unique_ids)}"] * is_unique
    extra_properties = {name: {"type": "string", "maxLength": 80} for name in names}
    return SCHEMA | {"properties": SCHEMA["properties"] | extra_properties}


def make_tools(tool_count):
    def make_function(index):
        parameters = {"type": "object", "properties": {f"argument_{index}": {"type": "string"}}}
        return {"name": f"tool_{index}", "description": SENTENCE, "parameters": parameters}

    return [{"type": "function", "function": make_function(index)} for index in range(tool_count)]


def make_guided_body(scale, **fields):
    return {"guided_json": make_schema(5 * scale)} | fields


CASES = {  # label: (route, function from a scale to a request body)
    "Chat": (
        CHAT_ROUTE,
        lambda scale: make_guided_body(scale, messages=make_messages(scale), max_tokens=16 * scale),
    ),
    "Completions": (
        "/v1/completions",
        lambda scale: make_guided_body(scale, prompt=make_text(scale), max_tokens=16 * scale),
    ),
    "Responses": (
        "/v1/responses",
        lambda scale: make_guided_body(
            scale, input=make_messages(scale), max_output_tokens=16 * scale
        ),
    ),
    "TGI": (
        "/generate",
        lambda scale: make_guided_body(
            scale, inputs=make_text(scale), parameters={"max_new_tokens": 16 * scale}
        ),
    ),
    "llama.cpp": (
        "/completion",
        lambda scale: make_guided_body(scale, prompt=make_text(scale), n_predict=16 * scale),
    ),
    "Ollama": (
        "/api/chat",
        lambda scale: make_guided_body(
            scale, messages=make_messages(scale), stream=False, options={"num_predict": 16 * scale}
        ),
    ),
    "Explain": (
        f"/dragoman/explain{CHAT_ROUTE}",
        lambda scale: make_guided_body(scale, messages=make_messages(scale)),
    ),
    "Check": (
        "/dragoman/check",
        lambda scale: make_guided_body(
            1, texts=['{"age": 1, "name": "A", "city": "B"}'] * 10 * scale
        ),
    ),
    "Regex": (
        CHAT_ROUTE,
        lambda scale: make_chat_body(
            response_format=None, guided_regex=r"\{[^}]+\}", max_tokens=16 * scale
        ),
    ),
    "An uncached schema of 10 properties": (
        CHAT_ROUTE,
        lambda scale: make_chat_body(make_schema(10 * scale, is_unique=True)),
    ),
    "A 1 MB prompt": (CHAT_ROUTE, lambda scale: make_chat_body(sentence_count=17_500 * scale)),
    "100 tools": (
        CHAT_ROUTE,
        lambda scale: make_chat_body(response_format=None, tools=make_tools(100 * scale)),
    ),
    "100 tokens with 5 logprobs each": (
        CHAT_ROUTE,
        lambda scale: make_chat_body(max_tokens=100 * scale, logprobs=True, top_logprobs=5),
    ),
}


def measure_latency(client, route, bodies):
    """Return the milliseconds of the first request, and the median of the others."""

    def measure_once(body):
        content = json.dumps(body).encode()
        start_time = perf_counter()
        response = client.post(route, content=content)
        assert response.is_success, response.text
        return (perf_counter() - start_time) * 1000

    cold_ms, *warm_ms = map(measure_once, bodies)
    return cold_ms, median(warm_ms)


def main():
    with (
        start_mock_backend() as backend,
        start_dragoman(backend) as gateway,
        httpx.Client(base_url=gateway.url, timeout=120, trust_env=False) as client,
    ):
        print("| Request | Typical size, ms (cold) | 10 times that size, ms (cold) |")
        print("|---|---|---|")
        for label, (route, make_body) in CASES.items():
            latencies = [
                measure_latency(client, route, map(make_body, [scale] * REPEAT_COUNT))
                for scale in (1, 10)
            ]
            cells = (f"{warm_ms:.1f} ({cold_ms:.0f})" for cold_ms, warm_ms in latencies)
            print(f"| {label} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
