"""Size, time and concurrency limits, backpressure, and errors from the HTTP layer."""

import asyncio
import json
from contextlib import suppress

import pytest

from dragoman.server.settings import Settings
from tests.backends.factories import wait_until
from tests.harness import assert_success, start_gateway_in_process
from tests.server.conftest import BLOCKING_REQUEST, CHAT_ROUTE, FLOODING_REQUEST, HELLO_REQUEST


async def send_raw_request(gateway, body, content_length=None):
    """Send `body` on a new connection and return its streams without reading the response."""
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.base_url.port)
    content_length = content_length or len(body)
    head = f"POST {CHAT_ROUTE} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {content_length}"
    writer.write(f"{head}\r\n\r\n{body}".encode())
    return reader, writer


async def test_oversized_body_is_rejected_early_in_the_dialect_format(create_gateway):
    gateway = await create_gateway(limits={"body_bytes": 1000})
    reader, writer = await send_raw_request(gateway, "", content_length=10**12)
    assert b" 413 " in await reader.readline()
    writer.close()

    async def generate_chunked_body():
        for _ in range(5):
            yield b" " * 400

    response = await gateway.post("/generate", content=generate_chunked_body())
    assert (response.status_code, response.json()["error_type"]) == (413, "validation")


@pytest.mark.parametrize("size", [1, 1 << 20])
async def test_unterminated_headers_close_the_connection(create_gateway, size):
    gateway = await create_gateway(limits={"client_seconds": 0.05 if size == 1 else 600})
    reader, writer = await asyncio.open_connection("127.0.0.1", gateway.base_url.port)
    writer.write(b"GET /live HTTP/1.1\r\nx-long: " + b"x" * size)
    with suppress(ConnectionError):
        assert b" 200 " not in await asyncio.wait_for(reader.read(), 30)
    writer.close()


async def test_stalled_reader_times_out(create_gateway, backend):
    gateway = await create_gateway(limits={"client_seconds": 0.2})
    _, writer = await send_raw_request(gateway, json.dumps(FLOODING_REQUEST))
    await wait_until(lambda: backend.flooded_bytes and not backend.blocked_count)
    assert backend.flooded_bytes < 32 << 20
    writer.close()


async def test_size_limits_apply_across_choices_prompts_and_requests(create_gateway, backend):
    gateway = await create_gateway(limits={"body_bytes": 100_000, "all_body_bytes": 100_000})
    biases = dict.fromkeys(range(500), 1)
    for body in {"prompt": "x" * 9000, "n": 128}, {"prompt": ["x"] * 128, "logit_bias": biases}:
        assert (await gateway.post("/v1/completions", json=body)).status_code == 413
    padding = {"user": "x" * 60_000}
    blocked_request = asyncio.create_task(gateway.post(CHAT_ROUTE, json=BLOCKING_REQUEST | padding))
    await wait_until(lambda: backend.blocked_count)
    assert (await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST | padding)).status_code == 429
    backend.release_event.set()
    assert assert_success(await blocked_request)
    assert assert_success(await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST | padding))


async def test_check_route_limits_total_text_size(create_gateway):
    body = {"guided_regex": "a*", "texts": ["a" * 600_000] * 2}
    assert (await (await create_gateway()).post("/dragoman/check", json=body)).status_code == 413


async def test_wrong_method_returns_405_with_allow_header(create_gateway):
    response = await (await create_gateway()).get("/generate")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


async def test_incomplete_body_times_out(create_gateway):
    gateway = await create_gateway(limits={"client_seconds": 0.3})
    reader, writer = await send_raw_request(gateway, "{", content_length=100)
    assert b"must arrive within 0.3 s" in await reader.readuntil(b"}}")
    writer.close()


async def test_overload_returns_429_while_health_and_metrics_respond(create_gateway, backend):
    gateway = await create_gateway(limits={"requests": 1})
    blocked_request = asyncio.create_task(gateway.post(CHAT_ROUTE, json=BLOCKING_REQUEST))
    await wait_until(lambda: backend.blocked_count)
    response = await gateway.post("/generate", json={"inputs": "Hi"})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error_type"] == "overloaded"
    assert assert_success(await gateway.get("/health"))
    assert (await gateway.get("/metrics")).is_success
    backend.release_event.set()
    assert assert_success(await blocked_request)


@pytest.mark.parametrize("stream", [False, True])
async def test_client_disconnect_cancels_upstream_request_and_releases_its_slot(
    create_gateway, backend, stream
):
    gateway = await create_gateway(limits={"requests": 1})
    _, writer = await send_raw_request(gateway, json.dumps(BLOCKING_REQUEST | {"stream": stream}))
    await wait_until(lambda: backend.blocked_count)
    writer.close()
    await wait_until(lambda: not backend.blocked_count)
    assert assert_success(await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST))


async def test_slow_reader_applies_backpressure_to_the_backend(create_gateway, backend):
    gateway = await create_gateway()
    _, writer = await send_raw_request(gateway, json.dumps(FLOODING_REQUEST))
    await wait_until(lambda: backend.flooded_bytes)
    sent_bytes = 0
    while sent_bytes < (sent_bytes := backend.flooded_bytes):
        assert sent_bytes < 32 << 20  # Most of these bytes are in kernel socket buffers.
        await asyncio.sleep(0.3)
    assert assert_success(await gateway.post(CHAT_ROUTE, json=HELLO_REQUEST))
    writer.close()


async def test_drop_fields_removes_fields_with_notes(create_gateway):
    gateway = await create_gateway(drop_fields=["colour", "nvext.top_k"])
    response = await gateway.post(
        CHAT_ROUTE, json=HELLO_REQUEST | {"colour": 1, "nvext": {"top_k": 5}}
    )
    assert assert_success(response)
    assert response.headers["x-dragoman-notes"].count("is dropped by") == 2


async def test_drop_fields_applies_to_fields_that_a_route_reads(backend, tiny_model_directory):
    model = {"replicas": [{"url": backend.url}], "tokenizer": str(tiny_model_directory)}
    drop_fields = ["with_pieces", "return_token_strs", "texts"]
    settings = Settings.parse({"models": {"small": model}, "drop_fields": drop_fields}, "")
    async with start_gateway_in_process(settings) as gateway:
        for text_field, option in ("content", "with_pieces"), ("prompt", "return_token_strs"):
            expected = assert_success(await gateway.post("/tokenize", json={text_field: "Hi"}))
            response = await gateway.post("/tokenize", json={text_field: "Hi", option: True})
            assert assert_success(response) == expected
            assert f"`{option}` is dropped by" in response.headers["x-dragoman-notes"]
        response = await gateway.post("/dragoman/check", json={"guided_regex": "a", "texts": ["a"]})
        assert response.status_code == 400
        assert "`texts` is required, but is dropped by" in response.text


@pytest.mark.parametrize(
    ("route", "body", "finish_marker"),
    [
        (CHAT_ROUTE, HELLO_REQUEST, '"finish_reason":"stop"'),
        ("/v1/responses", {"input": "Hello"}, "response.completed"),
        ("/api/chat", HELLO_REQUEST, '"done":true'),
    ],
)
async def test_stream_that_violates_its_constraint_ends_with_an_error(
    create_gateway, backend, route, body, finish_marker
):
    gateway = await create_gateway()
    backend.outputs = ['{"a": "not a number"}']
    schema = {"type": "object", "properties": {"a": {"type": "number"}}}
    response = await gateway.post(route, json=body | {"guided_json": schema, "stream": True})
    assert "`guided_json` was violated" in response.text.strip().splitlines()[-1]
    assert finish_marker not in response.text
