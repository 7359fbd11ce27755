"""A fake backend that sends scripted bytes, for fault injection."""

import asyncio

from aiohttp import web

from tests.backends.factories import wait_until
from tests.backends.fake_backends import FakeBackend, encode_sse_events

STALL, RESET = "stall", "reset"


def make_chunk(text, finish_reason=None):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return {"choices": [choice]}


HELLO_EVENTS = encode_sse_events(make_chunk("Hel"), make_chunk("lo"))
STOP_EVENT = encode_sse_events(make_chunk("", "stop"))
DONE_EVENT = encode_sse_events("[DONE]")


class ScriptedBackend(FakeBackend):
    """Runs `steps` in order for each generation request.

    A step is bytes to send in one write, a predicate to wait for, RESET to abort the connection,
    or STALL to wait until the client disconnects.
    """

    def __init__(self, *steps, status=200, headers=None):
        super().__init__()
        self.steps, self.status, self.response_headers = steps, status, headers
        self.disconnect_count = 0

    async def handle_completion(self, request, body):
        self.requests.append(body)
        response = web.StreamResponse(status=self.status, headers=self.response_headers)
        for step in self.steps:
            if step == STALL:
                await wait_until(lambda: request.transport is None)
                self.disconnect_count += 1
            elif callable(step):
                await wait_until(step)
            elif step == RESET:
                request.transport.abort()
            else:
                await response.prepare(request)
                await response.write(step)
                await asyncio.sleep(0.001)
        return response
