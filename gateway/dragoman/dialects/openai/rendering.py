"""The rendering that chat and completions share: envelope, usage, annotations and token text."""

from abc import abstractmethod
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar

from pydantic_core import to_json

from dragoman import __version__
from dragoman.contract.events import MIN_LOGPROB, Candidate, Delta, FinishEvent, Token
from dragoman.dialects.base import JsonObject, Renderer, encode_sse
from dragoman.dialects.openai.common_fields import OpenAISettings
from dragoman.dialects.response_state import ChoiceState

_FINGERPRINT = f"dragoman-{__version__}"


class ChoicesRenderer(Renderer[OpenAISettings]):
    """Renders a response with a `choices` list. A subclass renders the entries of that list."""

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]
    """The value of `object` in a non-streaming response."""
    chunk_object: ClassVar[str]
    """The value of `object` in a stream chunk."""

    @abstractmethod
    def render_choices(self) -> list[JsonObject]: ...

    @abstractmethod
    def render_chunk_choice(self, delta: Delta) -> JsonObject: ...

    def render_response(self) -> JsonObject:
        body = self._render_envelope(self.response_object)
        body |= {"choices": self.render_choices(), "usage": self._render_usage()}
        if annotations := self._render_annotations():
            body["nvext"] = {"annotations": annotations}
        return body

    def render_prologue(self) -> bytes:
        """Render one Dynamo frame per annotation: an `event:` line, and the value in a comment.

        Dynamo JSON-encodes `token_ids` twice. Other clients discard SSE comments, and some fail
        on a frame without data, so each frame also has a chunk that repeats the value.
        """
        frames = b""
        for name, value in self._render_annotations().items():
            comment = to_json(to_json(value).decode() if name == "token_ids" else value)
            frames += b"event: %b\n: %b\n" % (name.encode(), comment)
            empty_choice = self.render_chunk_choice(Delta())
            frames += self.encode_chunk(empty_choice, nvext={"annotations": {name: value}})
        return frames

    def render_delta(self, delta: Delta) -> bytes:
        if delta.tokens or delta.reasoning or delta.tool_call:
            return self.encode_chunk(self.render_chunk_choice(delta))
        prefix, _, suffix = self._text_chunk_templates[delta.choice_index]
        return prefix + to_json(delta.text) + suffix

    @cached_property
    def _text_chunk_templates(self) -> list[tuple[bytes, bytes, bytes]]:
        """Per choice, an encoded chunk split at its text. Most chunks differ only in the text."""
        placeholders = (Delta(index, "TEXT") for index in range(len(self.response.choices)))
        return [
            self.encode_chunk(self.render_chunk_choice(placeholder)).rpartition(b'"TEXT"')
            for placeholder in placeholders
        ]

    def render_finish(self, finish_event: FinishEvent) -> bytes:
        index = finish_event.choice_index
        finish_fields = render_finish_fields(self.response.choices[index])
        return self.encode_chunk(self.render_chunk_choice(Delta(index)) | finish_fields)

    def render_epilogue(self) -> bytes:
        usage_chunk = b""
        if self.settings.include_usage:
            envelope = self._render_envelope(self.chunk_object)
            usage_chunk = encode_sse(envelope | {"choices": [], "usage": self._render_usage()})
        return usage_chunk + b"data: [DONE]\n\n"

    def encode_chunk(self, choice: JsonObject, **extra_fields: Any) -> bytes:
        """Encode a chunk with one choice. `extra_fields` are added at the chunk's top level."""
        prefix = self._encode_chunk_prefix(**extra_fields) if extra_fields else self._chunk_prefix
        return prefix + to_json(choice) + b"]}\n\n"

    @cached_property
    def _chunk_prefix(self) -> bytes:
        return self._encode_chunk_prefix()

    def _encode_chunk_prefix(self, **extra_fields: Any) -> bytes:
        envelope = self._render_envelope(self.chunk_object) | extra_fields
        if self.settings.include_usage:
            envelope["usage"] = None
        return b"data: " + to_json(envelope)[:-1] + b',"choices":['

    def _render_envelope(self, object_type: str) -> JsonObject:
        return {
            "id": self.id_prefix + self.response.id,
            "object": object_type,
            "created": self.response.created,
            "model": self.response.model,
            "system_fingerprint": _FINGERPRINT,
        }

    def _render_usage(self) -> JsonObject:
        usage = self.response.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }

    def _render_annotations(self) -> JsonObject:
        if not (requested := self.settings.annotations):
            return {}
        first_choice = self.response.choices[0]
        available = {
            "request_id": self.response.id,
            "formatted_prompt": first_choice.prompt,
            "token_ids": get_token_ids(first_choice.start_event.tokens),
        }
        return {name: value for name, value in available.items() if name in requested}

    def render_prompt_details(self, choice: ChoiceState) -> JsonObject:
        """Return vLLM's `prompt_token_ids` and `prompt_logprobs`, if they were requested."""
        details: JsonObject = {}
        tokens = choice.start_event.tokens
        if self.settings.return_token_ids:
            details["prompt_token_ids"] = get_token_ids(tokens)
        if self.settings.return_prompt_logprobs:
            details["prompt_logprobs"] = [_render_prompt_logprobs(token) for token in tokens]
        return details

    def add_token_ids(self, body: JsonObject, tokens: Iterable[Token]) -> JsonObject:
        """Add vLLM's `token_ids` to `body` if they were requested, and return `body`."""
        if self.settings.return_token_ids:
            body["token_ids"] = get_token_ids(tokens)
        return body

    def format_token(self, candidate: Candidate) -> str:
        if self.settings.return_tokens_as_token_ids and candidate.id is not None:
            return f"token_id:{candidate.id}"
        return format_token_text(candidate)


def render_finish_fields(choice: ChoiceState) -> JsonObject:
    return {"finish_reason": choice.finish_reason, "stop_reason": choice.finish_event.stop_reason}


def format_token_text(candidate: Candidate) -> str:
    """Return the token's text, or for incomplete UTF-8 OpenAI's notation `bytes:\\xe2\\x80`."""
    if candidate.partial_bytes:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in candidate.partial_bytes)
    return candidate.text


def get_logprob(candidate: Candidate) -> float:
    return MIN_LOGPROB if candidate.logprob is None else candidate.logprob


def get_token_ids(tokens: Iterable[Token]) -> list[int | None]:
    return [token.id for token in tokens]


def _render_prompt_logprobs(token: Token) -> JsonObject | None:
    if token.logprob is None:
        return None
    entries: JsonObject = {str(token.id): {"logprob": token.logprob, "decoded_token": token.text}}
    for rank, candidate in enumerate(token.top_logprobs, 1):
        entry = {"logprob": candidate.logprob, "rank": rank, "decoded_token": candidate.text}
        entries[str(candidate.id)] = entry
    return entries
