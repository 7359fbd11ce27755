"""uvicorn's HTTP protocol, with the limits and timeouts that an ASGI app cannot enforce."""

import asyncio
from collections.abc import Callable
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 64 << 10


class _CoalescingTransport:
    """Sends the headers and the body of a response in one system call, where uvicorn makes two."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._headers = b""
        self.close = transport.close
        self.write: Callable[[bytes], None] = self._defer_headers

    def _defer_headers(self, headers: bytes) -> None:
        self._headers, self.write = headers, self._write_with_headers

    def _write_with_headers(self, data: bytes) -> None:
        self.write = self._transport.write
        self._transport.writelines((self._headers, data))


class BoundedProtocol(HttpToolsProtocol):
    """Closes the connection on oversized or late headers, or if the client stops reading."""

    _header_bytes = 0
    _header_timer: asyncio.TimerHandle | None = None
    _write_timer: asyncio.TimerHandle | None = None

    def __init__(self, *, timeout_seconds: float, **uvicorn_options: Any) -> None:
        super().__init__(**uvicorn_options)
        self._timeout_seconds = timeout_seconds

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._header_timer = self._start_timer()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        # The gateway follows the headers with a body or a first chunk at once. A HEAD response has
        # neither, and the client waits for a 100 response.
        if self.scope["method"] == "POST" and not self.expect_100_continue:
            self.cycle.transport = cast(asyncio.Transport, _CoalescingTransport(self.transport))

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        if self.scope and "method" in self.scope:  # uvicorn sets it after the last header.
            if self._header_timer:
                self._header_timer.cancel()
                self._header_timer, self._header_bytes = None, 0
            return
        self._header_timer = self._header_timer or self._start_timer()
        self._header_bytes += len(data)
        if self._header_bytes > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"a request's headers may have {MAX_HEADER_BYTES} bytes")

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self._start_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in filter(None, (self._header_timer, self._write_timer)):
            timer.cancel()

    def _start_timer(self) -> asyncio.TimerHandle:
        return self.loop.call_later(self._timeout_seconds, self.transport.abort)
