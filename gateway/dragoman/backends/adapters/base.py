"""The upstream request type, the response parser base class, and shared parsing functions."""

import asyncio
import math
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import from_json

from dragoman.backends.http.framing import Framing
from dragoman.contract.errors import (
    BackendFailure,
    BackendTimeout,
    ContextLengthExceeded,
    DragomanError,
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from dragoman.contract.events import MIN_LOGPROB, Candidate, Delta, Event, Token, Usage
from dragoman.contract.prompt import Prompt, TextPrompt

PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, OverflowError)
"""The exceptions that parsing a malformed response can raise."""

_CONTEXT_LENGTH_PHRASES = (
    "context length",
    "context size",
    "context window",
    "must have less than",
)


@dataclass(slots=True)
class DeltaWithUsage(Delta):
    """A Delta with the cumulative usage up to it. The postprocessor converts it to a Delta."""

    usage: Usage = field(kw_only=True)


class ResponseParser:
    """Converts the frames of one backend response to events.

    Unused fields are ignored. A missing or mistyped field raises one of `PARSE_ERRORS`, and an
    error that the backend reports is raised as a DragomanError.
    """

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        pass

    def parse_frame(self, frame: bytes) -> list[Event]:
        raise NotImplementedError

    @staticmethod
    def parse_error_response(status: int, body: bytes) -> DragomanError:
        try:
            return parse_error(from_json(body.removeprefix(BOM_UTF8)), status)
        except ValueError:
            return parse_error(body.decode(errors="replace"), status)


@dataclass(slots=True)
class UpstreamRequest:
    """One POST request to a backend, and how to decode and parse its response."""

    path: str
    body: bytes
    framing: Framing
    create_parser: Callable[[], ResponseParser]
    choice_count: int = 1


def get_single_text(prompt: Prompt) -> str | None:
    """Return the prompt's text if it is one string. Return None for token ids or a chat."""
    if (
        isinstance(prompt, TextPrompt)
        and len(prompt.parts) == 1
        and isinstance(prompt.parts[0], str)
    ):
        return prompt.parts[0]
    return None


def parse_json_frame(frame: bytes) -> dict[str, Any]:
    """Return the frame's JSON object, or raise its error: many servers send one with status 200."""
    payload: dict[str, Any] = from_json(frame, cache_strings="keys")
    if payload.get("error") or payload.get("object") == "error":
        raise parse_error(payload, 200)
    return payload


def parse_error(payload: object, status: int) -> DragomanError:
    """Convert any server's error body (nested or flat, object or string) to an exception.

    The exception's message continues a sentence that starts with the backend's name.
    """
    message = type_and_code = ""
    if isinstance(payload, dict):
        error = payload.get("error") or payload
        if isinstance(error, dict):
            message = str(error.get("message") or error.get("detail") or "")
            type_and_code = f"{error.get('type')} {error.get('code')}"
            body_status = error.get("code") or error.get("http_status_code")
        else:
            message = str(error)
            body_status = {"validation": 422, "overloaded": 429}.get(str(payload.get("error_type")))
        if status == 200 and isinstance(body_status, int):
            status = body_status
    elif isinstance(payload, str) and not payload.lstrip().startswith("<"):  # Not an HTML page.
        message = payload
    detail = f": {message}" if message else ""
    if status in (401, 403):
        return BackendFailure("rejected the gateway's API key")
    if status in (400, 413, 422):
        if "context" in type_and_code or any(
            phrase in message for phrase in _CONTEXT_LENGTH_PHRASES
        ):
            return ContextLengthExceeded(f"rejected the request: context length exceeded{detail}")
        return InvalidRequest(f"rejected the request{detail}")
    if status in (429, 529):
        return Overloaded("is overloaded")
    if status == 503:
        return Unavailable(f"is not ready{detail}")
    if status in (408, 504):
        return BackendTimeout("timed out")
    if status == 200:
        return BackendFailure(f"failed{detail}")
    return BackendFailure(f"returned status {status}{detail}")


def parse_text(value: object) -> str:
    """Return `value`, which must be a string or None. None is the empty string."""
    if value is None:
        return ""
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def parse_count(counts: Mapping[str, Any] | None, key: str) -> int:
    """Return `counts[key]`, or 0 if it is missing or null."""
    if not 0 <= (count := int(counts.get(key) or 0) if counts else 0) < 2**32:
        raise ValueError("expected an unsigned 32-bit integer")
    return count


def clamp_logprob(logprob: float | None) -> float | None:
    """Replace a logprob that is not finite, or is below `MIN_LOGPROB`, with `MIN_LOGPROB`."""
    if logprob is None:
        return None
    return max(float(logprob), MIN_LOGPROB) if math.isfinite(logprob) else MIN_LOGPROB


async def parse_prompt_tokens[Entry](
    parse_entry: Callable[[Entry], Token], entries: Iterable[Entry]
) -> tuple[Token, ...]:
    """Parse in a worker thread, as a prompt may have too many tokens for the event loop."""
    return await asyncio.to_thread(lambda: tuple([parse_entry(entry) for entry in entries]))


def parse_token(entry: Mapping[str, Any], top_logprob_count: int) -> Token:
    """Parse OpenAI's `{token, logprob, bytes, top_logprobs}`, to which llama.cpp adds `id`."""
    top_entries = (entry.get("top_logprobs") or ())[:top_logprob_count]
    return Token(
        *_parse_candidate_fields(entry),
        top_logprobs=tuple(Candidate(*_parse_candidate_fields(top)) for top in top_entries),
    )


def _parse_candidate_fields(
    entry: Mapping[str, Any],
) -> tuple[int | None, str, float | None, tuple[int, ...]]:
    text, token_bytes = parse_text(entry["token"]), bytes(list(entry.get("bytes") or ()))
    partial_bytes: tuple[int, ...] = ()
    if token_bytes and token_bytes != text.encode():
        text = token_bytes.decode(errors="replace")
        partial_bytes = () if token_bytes == text.encode() else tuple(token_bytes)
    token_id = None if entry.get("id") is None else int(entry["id"])
    return token_id, text, clamp_logprob(entry["logprob"]), partial_bytes
