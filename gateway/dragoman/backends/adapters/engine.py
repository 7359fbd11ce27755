"""The adapter for Dragoman's engine, whose native protocol is a Generation in and events out."""

from pydantic import ValidationError
from pydantic_core import from_json

from dragoman.backends.adapters.base import ResponseParser, UpstreamRequest
from dragoman.contract.errors import DragomanError, InvalidRequest
from dragoman.contract.events import EVENT_ADAPTER, ErrorEvent, Event
from dragoman.contract.generation import GENERATION_ADAPTER, Generation
from dragoman.text.prompt_report import COMPACT_EVENT_PREFIX, parse_prompt_event


def encode_request(generation: Generation) -> UpstreamRequest:
    body = GENERATION_ADAPTER.dump_json(generation)
    # The compact form shares one Token among equal ids, so it cannot hold logprobs.
    is_compact = generation.report_prompt and generation.prompt_logprobs is None
    path = "/generate?compact" if is_compact else "/generate"
    return UpstreamRequest(path, body, "ndjson", EngineResponseParser, generation.choices)


class EngineResponseParser(ResponseParser):
    """Parses the engine's NDJSON response, in which each line is one event."""

    def parse_frame(self, frame: bytes) -> list[Event]:
        if frame.startswith(COMPACT_EVENT_PREFIX):
            return [parse_prompt_event(from_json(frame))]
        event = EVENT_ADAPTER.validate_json(frame)
        if isinstance(event, ErrorEvent):
            raise _convert_error(event)
        return [event]

    @staticmethod
    def parse_error_response(status: int, body: bytes) -> DragomanError:
        try:
            event = EVENT_ADAPTER.validate_json(body)
        except ValidationError:
            event = None
        if isinstance(event, ErrorEvent):
            return _convert_error(event)
        return ResponseParser.parse_error_response(status, body)


def _convert_error(event: ErrorEvent) -> DragomanError:
    """Return an InvalidRequest unchanged, and reword any other error to follow a backend's name."""
    error = event.to_error()
    return error if isinstance(error, InvalidRequest) else type(error)(f"failed: {error}")
