"""Per-request state: reading the body, detecting a disconnect, and writing the response."""

import asyncio
import logging
import re
import secrets
from collections.abc import Awaitable, Callable, Collection, Mapping
from time import perf_counter
from typing import Any
from urllib.parse import quote

from pydantic_core import to_json
from starlette.datastructures import QueryParams
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dragoman.contract.errors import InvalidRequest, RequestTooLarge
from dragoman.contract.events import Note
from dragoman.dialects.base import Dialect, Renderer
from dragoman.dialects.request_builder import RequestBuilder
from dragoman.sandbox.offload import offload_if_large
from dragoman.server.field_names import sanitize_field_path
from dragoman.server.metrics import NOTES
from dragoman.server.settings import ApiKeyConfig, Limits

log = logging.getLogger(__name__)

MAX_NOTES_BYTES = 2048
_WATCH_DELAY_SECONDS = 0.1  # Faster requests avoid the cost of a watcher task.
_REQUEST_ID = re.compile(rb"[\w.-]{1,64}")
_TRACEPARENT = re.compile(rb"[0-9a-f]{2}-[0-9a-f]{32}-[0-9a-f]{16}-[0-9a-f]{2}")
_PRINTABLE = "".join(chr(code) for code in range(0x20, 0x7F) if chr(code) not in "%;")


class RequestContext:
    """One HTTP request and its response, on top of ASGI's `receive` and `send`."""

    def __init__(
        self, route: str, dialect: Dialect, scope: Scope, receive: Receive, send: Send
    ) -> None:
        self.route, self.dialect, self.scope = route, dialect, scope
        self.start_time = perf_counter()
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        client_id = self.headers.get(b"x-request-id", b"")
        self.id = client_id.decode() if _REQUEST_ID.fullmatch(client_id) else secrets.token_hex(12)
        self.key: ApiKeyConfig | None = None
        self.builder: RequestBuilder | None = None
        """Set once the body is parsed. It maps the field of an error to the client's name."""
        self.stream_renderer: Renderer | None = None
        self.status = self.body_bytes = 0
        self.interruption: Exception | None = None
        """Why the handler was cancelled. None if the cause was a shutdown."""
        self._body_received = asyncio.Event()
        self._receive, self._send = receive, send
        self._response_headers = [(b"x-request-id", self.id.encode())]
        self._watcher: asyncio.TimerHandle | asyncio.Task[None] | None = None

    @property
    def query_model(self) -> str:
        """The `model` query parameter, for requests whose body names no model."""
        query = self.scope["query_string"]
        return (query and QueryParams(query).get("model")) or "default"

    @property
    def upstream_headers(self) -> dict[str, str]:
        headers = {"x-request-id": self.id}
        if _TRACEPARENT.fullmatch(parent := self.headers.get(b"traceparent", b"")):
            headers["traceparent"] = parent.decode()
        return headers

    async def read_body(self, limits: Limits, reserve_bytes: Callable[[int], None]) -> bytes:
        """Return the body, calling `reserve_bytes` with the size of each chunk.

        From this call on, the current task is cancelled if the body is late or the client
        disconnects.
        """
        loop, handler = asyncio.get_running_loop(), asyncio.current_task()
        assert handler
        self._watcher = loop.call_later(_WATCH_DELAY_SECONDS, self._start_watching, handler, limits)
        size = int(self.headers.get(b"content-length", 0))
        body = bytearray()
        while size <= limits.max_body_bytes:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message["body"]
            self.body_bytes = len(body)
            reserve_bytes(len(message["body"]))
            size = max(size, len(body))
            if not message.get("more_body") and size <= limits.max_body_bytes:
                self._body_received.set()
                return bytes(body)
        raise RequestTooLarge(f"the body may have {limits.max_body_bytes} bytes, got {size}")

    def _start_watching(self, handler: asyncio.Task[None], limits: Limits) -> None:
        async def watch_client() -> None:
            try:
                async with asyncio.timeout(seconds := limits.client_timeout_seconds):
                    await self._body_received.wait()
                await self._receive()  # After the body, the only message is the disconnect.
                self.interruption = ClientDisconnect()
            except TimeoutError:
                self.interruption = InvalidRequest(f"the body must arrive within {seconds:g} s")
            handler.cancel()

        self._watcher = asyncio.create_task(watch_client())

    def stop_watching(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    def add_notes_header(self, notes: Collection[Note]) -> None:
        if not (lines := list(dict.fromkeys(map(str, notes)))):
            return
        NOTES.labels(self.route).inc(len(lines))
        header = "; ".join(quote(line, _PRINTABLE) for line in lines)
        if len(header) > MAX_NOTES_BYTES:
            header = header[:MAX_NOTES_BYTES].rpartition(" ")[0] + " ..."
        # The messages are not logged, because they may quote the request.
        fields = dict.fromkeys(sanitize_field_path(note.field) for note in notes)
        log.info("%s has notes on %s", self.route, ", ".join(fields)[:MAX_NOTES_BYTES])
        self.add_headers({"x-dragoman-notes": header})

    def add_headers(self, headers: Mapping[str, str]) -> None:
        self._response_headers += [
            (name.encode(), value.encode()) for name, value in headers.items()
        ]

    async def send_json(self, content: Any, status: int = 200) -> None:
        await self.send_response(to_json(content), "application/json", status)

    async def send_rendered(self, size_bytes: int, render: Callable[[], Any]) -> None:
        """Send the JSON of `render()`, whose approximate size is `size_bytes`."""
        body = await offload_if_large(size_bytes, lambda: to_json(render()))
        await self.send_response(body, "application/json")

    async def send_response(self, body: bytes, content_type: str, status: int = 200) -> None:
        self._response_headers.append((b"content-length", b"%d" % len(body)))
        await self._start_response(status, content_type)
        await self.end_response(body)

    async def start_stream(self, renderer: Renderer) -> None:
        self.add_headers({"cache-control": "no-cache", "x-accel-buffering": "no"})
        self.stream_renderer = renderer
        await self._start_response(200, renderer.stream_content_type)

    def send_chunk(self, chunk: bytes) -> Awaitable[None]:
        """Send a chunk. It waits for a slow client, which applies backpressure to the backend."""
        return self._send({"type": "http.response.body", "body": chunk, "more_body": True})

    async def end_response(self, chunk: bytes) -> None:
        self.stop_watching()
        await self._send({"type": "http.response.body", "body": chunk})

    async def _start_response(self, status: int, content_type: str) -> None:
        self.status = status
        headers = [*self._response_headers, (b"content-type", content_type.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
