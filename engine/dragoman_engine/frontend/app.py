"""The engine's ASGI application. Requests are Generations, and responses are NDJSON events."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from hmac import compare_digest

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from dragoman.contract import errors
from dragoman.contract.events import EVENT_ADAPTER, ErrorEvent, Event, StartEvent
from dragoman.contract.model_card import MODEL_CARD_ADAPTER
from dragoman.security.hosts import is_allowed_host, is_loopback_address
from dragoman.text.prompt_report import serialize_prompt_event
from dragoman_engine.core.engine_core import to_client_error
from dragoman_engine.frontend.async_engine import AsyncEngine

MAX_BODY_BYTES = 64 << 20
"""A GrammarSpec is several times the size of the schema that the gateway received."""
JSON_MEDIA_TYPE = "application/json"

Handler = Callable[[Request, Send], Awaitable[Response | None]]
"""Returns the response, or None if it has streamed the response itself."""


class EngineApp:
    """Authenticates and routes the engine's HTTP requests."""

    def __init__(
        self, engine: AsyncEngine, api_key: str | None, listen_host: str = "127.0.0.1"
    ) -> None:
        self._engine = engine
        self._api_key = api_key and api_key.encode()
        self._accepts_any_host = bool(api_key) or not is_loopback_address(listen_host)
        self._handlers: dict[str, Handler] = {
            "POST /generate": self._handle_generate,
            "POST /prompt": self._handle_prompt,
            "GET /dragoman/engine": self._handle_model_card,
            "GET /health": self._handle_health,
            "GET /metrics": self._handle_metrics,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        try:
            response = await self._resolve_handler(request)(request, send)
        except ClientDisconnect:
            return
        except Exception as exc:
            error = to_client_error(exc)
            headers = {"retry-after": "1"} if error.status in (429, 503) else None
            body = EVENT_ADAPTER.dump_json(ErrorEvent.from_error(error))
            response = Response(body, error.status, headers, JSON_MEDIA_TYPE)
        if response:
            await response(scope, receive, send)

    def _resolve_handler(self, request: Request) -> Handler:
        """Return the handler for `request`, after checking its host, origin and API key."""
        if not (self._accepts_any_host or is_allowed_host(dict(request.headers.raw).get(b"host"))):
            raise errors.Forbidden(
                "the `Host` header must be a loopback name while the engine has no API key: "
                "set DRAGOMAN_ENGINE_KEY to allow other names"
            )
        handler = self._handlers.get(f"{request.method} {request.scope['path']}")
        if not handler:
            raise errors.NotFound(f"the engine's routes are {', '.join(self._handlers)}")
        # Any web page can make a browser POST to a loopback port, and no page needs the engine.
        if "origin" in request.headers:
            raise errors.Forbidden("the engine rejects browser requests (with an `Origin` header)")
        scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
        client_key = credentials.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        is_public = handler == self._handle_health
        if self._api_key and not is_public and not compare_digest(client_key, self._api_key):
            raise errors.Unauthorized("the engine requires its key, as `Authorization: Bearer KEY`")
        return handler

    async def _handle_generate(self, request: Request, send: Send) -> None:
        body, is_compact = await _read_body(request), "compact" in request.query_params
        stream_task = asyncio.create_task(self._stream_events(body, send, is_compact))
        # The only ASGI message that can follow the body is a disconnect.
        disconnect_task = asyncio.ensure_future(request.receive())
        try:
            await asyncio.wait([stream_task, disconnect_task], return_when=asyncio.FIRST_COMPLETED)
            if stream_task.done():
                stream_task.result()
        finally:
            stream_task.cancel()
            disconnect_task.cancel()

    async def _stream_events(self, body: bytearray, send: Send, is_compact: bool) -> None:
        """Stream the response. An error after the headers are sent becomes the last event."""
        generation = await self._engine.parse_generation(body)
        is_compact &= generation.prompt_logprobs is None
        async with aclosing(self._engine.generate(generation)) as batches:
            first_batch = await anext(batches)
            headers = [(b"content-type", b"application/x-ndjson")]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
            message = {"type": "http.response.body", "more_body": True}
            last_chunk = b""
            try:
                await send(message | {"body": await _encode_first_batch(first_batch, is_compact)})
                async for events in batches:
                    await send(message | {"body": _encode_ndjson(*events)})
            except Exception as exc:
                last_chunk = _encode_ndjson(ErrorEvent.from_error(to_client_error(exc)))
        await send(message | {"body": last_chunk, "more_body": False})

    async def _handle_prompt(self, request: Request, _: Send) -> Response:
        generation = await self._engine.parse_generation(await _read_body(request))
        start_event = await self._engine.render_prompt(generation)
        is_compact = "compact" in request.query_params
        body = await asyncio.to_thread(serialize_prompt_event, start_event, is_compact=is_compact)
        return Response(body, media_type=JSON_MEDIA_TYPE)

    async def _handle_model_card(self, request: Request, _: Send) -> Response:
        body = MODEL_CARD_ADAPTER.dump_json(self._engine.model_card)
        return Response(body, media_type=JSON_MEDIA_TYPE)

    async def _handle_health(self, request: Request, _: Send) -> Response:
        if self._engine.stopped.is_set():
            raise errors.Unavailable("the engine has stopped")
        return Response(b'{"status": "ok"}', media_type=JSON_MEDIA_TYPE)

    async def _handle_metrics(self, request: Request, _: Send) -> Response:
        return Response(generate_latest(self._engine.metrics), media_type=CONTENT_TYPE_LATEST)


async def _read_body(request: Request) -> bytearray:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MAX_BODY_BYTES:
            raise errors.RequestTooLarge(f"the body must be at most {MAX_BODY_BYTES} bytes")
    return body


async def _encode_first_batch(events: list[Event], is_compact: bool) -> bytes:
    """Serialize an echoed prompt in a worker thread, as it may fill the context."""
    match events:
        case [StartEvent(tokens=[_, *_]) as event, *other_events]:
            line = await asyncio.to_thread(serialize_prompt_event, event, is_compact=is_compact)
            return line + b"\n" + _encode_ndjson(*other_events)
    return _encode_ndjson(*events)


def _encode_ndjson(*events: Event | ErrorEvent) -> bytes:
    return b"".join(EVENT_ADAPTER.dump_json(event) + b"\n" for event in events)
