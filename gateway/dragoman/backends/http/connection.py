"""A keep-alive HTTP/1.1 client connection, built on httptools (the parser that uvicorn uses).

A general-purpose client costs more CPU time per request than the rest of the gateway together.
"""

import asyncio
from math import inf
from typing import cast

import httptools

from dragoman.contract.errors import BackendFailure

KEEP_ALIVE_SECONDS = 4  # uvicorn and llama.cpp close after 5 s, so the gateway closes first.
MAX_BUFFER_BYTES = 256 << 10
MAX_HEADER_BYTES = 64 << 10


class ServerDisconnected(BackendFailure):
    """The server closed the connection before the first byte of a response."""


class Connection(asyncio.Protocol):
    """Carries one request at a time: `send_request`, `read` until `is_at_end`, then `release`.

    Deadlines are in event-loop time, and raise `TimeoutError` when they pass. A reusable connection
    adds itself to `idle_connections`, an insertion-ordered set.
    """

    _transport: asyncio.Transport

    def __init__(self, idle_connections: dict[Connection, None]) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self.is_at_end = False
        """`read` has returned the last byte of the body."""
        self._idle_connections = idle_connections
        self._loop = asyncio.get_running_loop()
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._buffered_bytes = 0
        self._non_body_bytes = 0
        """Bytes received since the last body byte. The parser would buffer them without limit."""
        self._is_in_use = self._is_response_complete = self._is_keep_alive = False
        self._error: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._deadline = self._timer_deadline = inf
        self._timer: asyncio.TimerHandle | None = None

    async def send_request(self, message: bytes, deadline: float) -> None:
        """Write the serialized request, and return when `status` and `headers` are set."""
        self.status, self.headers, self._non_body_bytes = 0, {}, 0
        self._is_in_use = True
        self._is_response_complete = self._is_keep_alive = self.is_at_end = False
        if not self._transport.is_closing():
            self._transport.write(message)
        while not self.status:
            await self._wait_for_data(deadline)

    async def read(self, deadline: float) -> bytes:
        """Return the body bytes received since the last call. They are empty only at the end."""
        while not (self._chunks or self._is_response_complete):
            await self._wait_for_data(deadline)
        self.is_at_end = self._is_response_complete
        return self._pop_buffer()

    def release(self, *, drain: bool = True) -> None:
        """Make the connection reusable once the rest of the response has been discarded.

        Without `drain`, an incomplete response closes the connection instead, which tells the
        backend to stop generating.
        """
        self._is_in_use = False
        self._pop_buffer()
        if self._error or not (self._is_keep_alive and (drain or self._is_response_complete)):
            return self.close()
        if self._is_response_complete:
            self._idle_connections[self] = None
        return self._set_deadline(self._loop.time() + KEEP_ALIVE_SECONDS)

    def close(self) -> None:
        self._idle_connections.pop(self, None)
        self._transport.abort()

    def _pop_buffer(self) -> bytes:
        if self._buffered_bytes > MAX_BUFFER_BYTES and not self._transport.is_closing():
            self._transport.resume_reading()
        chunks, self._chunks, self._buffered_bytes = self._chunks, [], 0
        return b"".join(chunks)

    def _wait_for_data(self, deadline: float) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._set_deadline(deadline)
        self._waiter = self._loop.create_future()
        return self._waiter

    def _set_error(self, error: Exception) -> None:
        self._error = self._error or error
        self._wake_waiter()

    def _wake_waiter(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

    def _set_deadline(self, deadline: float) -> None:
        """Set the timeout to `deadline`, in event-loop time.

        A timer that fires earlier is kept and re-arms itself, which avoids one `call_at` per read.
        """
        self._deadline = deadline
        if deadline < self._timer_deadline:
            if self._timer:
                self._timer.cancel()
            self._timer_deadline = deadline
            self._timer = self._loop.call_at(deadline, self._on_timer)

    def _on_timer(self) -> None:
        fired_deadline, self._timer_deadline = self._timer_deadline, inf
        if self._deadline > fired_deadline:
            self._set_deadline(self._deadline)
        elif not self._is_in_use:
            self.close()
        elif self._waiter and not self._waiter.done():
            # Without a pending read, the consumer is slow and the backend is not at fault.
            self._set_error(TimeoutError())

    # asyncio.Protocol callbacks.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._non_body_bytes += len(data)
        try:
            self._parser.feed_data(data)
            if self._non_body_bytes > MAX_HEADER_BYTES:
                raise httptools.HttpParserError
        except httptools.HttpParserError, httptools.HttpParserUpgrade:
            self._set_error(BackendFailure("sent a response that is not HTTP"))
            self.close()
        self._wake_waiter()

    def connection_lost(self, exc: Exception | None) -> None:
        self._idle_connections.pop(self, None)
        if self._timer:
            self._timer.cancel()
        if not (self.status or self._non_body_bytes):
            return self._set_error(ServerDisconnected("closed the connection without a response"))
        # A body without a length header ends when the connection closes (RFC 9112, section 6.3).
        length_headers = self.headers.keys() & {"content-length", "transfer-encoding"}
        if self.status and not (length_headers or exc or self._error):
            self._is_response_complete = True
        return self._set_error(
            BackendFailure("closed the connection before the response was complete")
        )

    # httptools callbacks.

    def on_message_begin(self) -> None:
        if self._is_response_complete:
            raise httptools.HttpParserError("unsolicited response")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status, self._is_keep_alive = status, self._parser.should_keep_alive()

    def on_body(self, data: bytes) -> None:
        self._non_body_bytes = 0
        if self._is_in_use:
            self._chunks.append(data)
            self._buffered_bytes += len(data)
            if self._buffered_bytes > MAX_BUFFER_BYTES:
                self._transport.pause_reading()

    def on_message_complete(self) -> None:
        self._is_response_complete = bool(self.status)
        if not (self._is_in_use or self._transport.is_closing()):
            self._idle_connections[self] = None
