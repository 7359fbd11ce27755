"""Upstream requests and their response streams. Events are read in batches, one per socket read."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import closing
from urllib.parse import unquote

from dragoman.backends.adapters.base import PARSE_ERRORS, UpstreamRequest
from dragoman.backends.discovery.backend import Backend
from dragoman.backends.dispatch.merge import StreamMerger
from dragoman.backends.http.client import MAX_ERROR_BODY_BYTES, read_body
from dragoman.backends.http.connection import Connection
from dragoman.backends.http.framing import BODY_DECODERS
from dragoman.backends.translation.postprocess import OutputPostprocessor, PostprocessOptions
from dragoman.contract.errors import BackendFailure, BackendTimeout, DragomanError
from dragoman.contract.events import Delta, Event, Note, StartEvent
from dragoman.sandbox.offload import offload_if_large

MAX_PARALLEL_REQUESTS = 8


class UpstreamStream:
    """One upstream request: call `read_first_batch`, `read` until it is empty, then `close`."""

    _connection: Connection | None = None
    _start_event: StartEvent | None = None

    def __init__(
        self,
        backend: Backend,
        request: UpstreamRequest,
        postprocess: PostprocessOptions | None,
        headers: Mapping[str, str],
    ) -> None:
        self._backend, self._request, self._headers = backend, request, headers
        self._decoder, self._parser = BODY_DECODERS[request.framing](), request.create_parser()
        self._postprocessor = OutputPostprocessor(postprocess) if postprocess else None
        self._unfinished_choices = set(range(request.choice_count))
        self._remaining_bytes = backend.max_response_bytes
        self._get_time = asyncio.get_running_loop().time

    async def read_first_batch(self) -> list[Event]:
        """Send the request, and return a StartEvent followed by at least one other event."""
        backend, request = self._backend, self._request
        is_streaming = request.framing != "json"
        timeout = backend.timeouts.first_token if is_streaming else backend.timeouts.non_streaming
        deadline = self._get_time() + timeout
        try:
            connection = self._connection = await backend.client.send_request(
                request.path, request.body, self._headers, deadline
            )
            if connection.status != 200:
                body = await read_body(connection, MAX_ERROR_BODY_BYTES, deadline)
                raise self._parser.parse_error_response(connection.status, body)
            self._parser.parse_headers(connection.headers)
            if notes := connection.headers.get("x-dragoman-notes"):
                message = f"is behind a gateway that notes: {backend.redact_text(unquote(notes))}"
                self._start_event = StartEvent((Note("model", message),))
            events = None
            while not events:
                data = await connection.read(deadline)
                # A non-streaming body is parsed at its end, in one call.
                size_bytes = len(data) + backend.max_response_bytes - self._remaining_bytes
                events = await offload_if_large(
                    size_bytes * connection.is_at_end,
                    self._parse_events,
                    data,
                    connection.is_at_end,
                )
        except TimeoutError:
            message = f"sent no {'token' if is_streaming else 'response'} in {timeout:g} s"
            raise backend.record_failure(BackendTimeout(message)) from None
        except DragomanError as error:
            raise backend.record_failure(error, request.body) from None
        if postprocessor := self._postprocessor:
            events = await offload_if_large(size_bytes, postprocessor.process_events, events)
            events = events or await self.read()
        return [self._start_event or StartEvent(), *events]

    async def read(self) -> list[Event]:
        """Return the next batch of events, which is empty once every choice has finished."""
        connection, postprocessor = self._connection, self._postprocessor
        idle_timeout = self._backend.timeouts.idle
        assert connection
        events: list[Event] | None = []
        try:
            while self._unfinished_choices and not (
                events or (postprocessor and postprocessor.is_finished)
            ):
                if events is not None:  # Only a complete frame resets the timeout, not a ping.
                    deadline = self._get_time() + idle_timeout
                events = self._parse_events(await connection.read(deadline), connection.is_at_end)
                if events and postprocessor:
                    events = postprocessor.process_events(events)
        except TimeoutError:
            message = f"stalled for {idle_timeout:g} s"
            raise self._backend.record_failure(BackendTimeout(message)) from None
        except DragomanError as error:
            raise self._backend.record_failure(error, self._request.body) from None
        return events or []

    def close(self) -> None:
        """Release the connection. If a choice is unfinished, this cancels the request."""
        if self._connection:
            self._connection.release(drain=not self._unfinished_choices)

    def _parse_events(self, data: bytes, is_at_end: bool) -> list[Event] | None:
        """Return the events of the frames that `data` completes, or None if it completes none."""
        self._remaining_bytes -= len(data)
        if self._remaining_bytes < 0:
            limit = self._backend.max_response_bytes
            raise BackendFailure(f"sent a response of more than {limit} bytes")
        frames = self._decoder.feed(data)
        if is_at_end:
            frames += self._decoder.flush()
        elif not frames:
            return None
        events: list[Event] = []
        try:
            for frame in frames:
                for event in self._parser.parse_frame(frame):
                    if isinstance(event, Delta) and event.choice_index in self._unfinished_choices:
                        events.append(event)
                    elif isinstance(event, StartEvent):
                        self._start_event = event
                    elif event.choice_index in self._unfinished_choices:
                        self._unfinished_choices.remove(event.choice_index)
                        events.append(event)
                    else:
                        raise BackendFailure("sent a choice that was finished or not requested")
        except PARSE_ERRORS:
            raise BackendFailure("sent a malformed response") from None
        if is_at_end and not events:
            raise BackendFailure("ended its response before every choice had finished")
        return events


class FanOutStream:
    """Runs one single-choice request per choice, behind the interface of UpstreamStream."""

    _merger: StreamMerger[list[Event]] | None = None
    _start_event: Event | None = None

    def __init__(self, streams: Sequence[UpstreamStream]) -> None:
        self._streams = streams

    async def read_first_batch(self) -> list[Event]:
        batch_iterators = [self._iter_batches(stream) for stream in self._streams]
        self._merger = StreamMerger(batch_iterators, MAX_PARALLEL_REQUESTS)
        events = await self.read()
        assert self._start_event
        return [self._start_event, *events]

    async def read(self) -> list[Event]:
        assert self._merger
        async for choice_index, events in self._merger:
            remap_choice_indices(events, [choice_index])
            return events
        return []

    def close(self) -> None:
        if self._merger:
            self._merger.close()

    async def _iter_batches(self, stream: UpstreamStream) -> AsyncGenerator[list[Event]]:
        with closing(stream):
            self._start_event, *events = await stream.read_first_batch()
            while events:
                yield events
                events = await stream.read()


def remap_choice_indices(events: list[Event], new_indices: Sequence[int]) -> None:
    """Replace each event's choice index `i` with `new_indices[i]`, in place."""
    for event in events:
        if not isinstance(event, StartEvent):
            event.choice_index = new_indices[event.choice_index]
