"""Fixtures for the server tests: a fake backend that can block, and an in-process gateway."""

import asyncio
from contextlib import AsyncExitStack, suppress

import pytest
from aiohttp import web

from dragoman.server.settings import Settings
from tests.backends.fake_backends import Vllm, encode_sse_events
from tests.harness import make_user_messages, start_gateway_in_process

CHAT_ROUTE = "/v1/chat/completions"
HELLO_REQUEST = {"messages": make_user_messages("Hello")}
BLOCKING_REQUEST = {"messages": make_user_messages("Wait")}
FLOODING_REQUEST = {"messages": make_user_messages("Flood"), "stream": True}


def encode_chunk(text, finish_reason=None):
    return encode_sse_events(
        {"choices": [{"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}]}
    )


class BlockingBackend(Vllm):
    """A fake vLLM server that keeps two kinds of request open until `release_event` is set.

    BLOCKING_REQUEST stays idle, and FLOODING_REQUEST streams as fast as the gateway reads.
    """

    def __init__(self):
        super().__init__()
        self.release_event = asyncio.Event()
        self.blocked_count = self.flooded_bytes = 0

    async def handle_completion(self, request, body):
        prompt = body["messages"][0]["content"]
        if prompt not in ("Wait", "Flood"):
            return await super().handle_completion(request, body)
        response = web.StreamResponse(headers={"content-type": "text/event-stream"})
        if body.get("stream"):
            await response.prepare(request)
            await response.write(encode_chunk("Begun"))
        self.blocked_count += 1
        while request.transport and not self.release_event.is_set():
            await asyncio.sleep(0.01 if prompt == "Wait" else 0)
            if prompt == "Flood":
                self.flooded_bytes += 50_000
                with suppress(ConnectionError):
                    await response.write(encode_chunk("x" * 50_000))
        self.blocked_count -= 1
        if not body.get("stream"):
            return await super().handle_completion(request, body)
        await response.write(encode_chunk(" and done", "stop") + encode_sse_events("[DONE]"))
        return response


@pytest.fixture
async def backend():
    server = await BlockingBackend().start()
    yield server
    await server.stop()


@pytest.fixture
async def create_gateway(backend):
    """Return a function that starts a gateway with two models and the given config sections."""
    async with AsyncExitStack() as stack:

        async def start(**sections):
            replicas = {"replicas": [{"url": backend.url}]}
            models = {"models": {"small": replicas, "large": replicas}}
            return await stack.enter_async_context(
                start_gateway_in_process(Settings.parse(models | sections, ""))
            )

        yield start
