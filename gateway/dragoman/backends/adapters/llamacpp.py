"""The adapter for llama.cpp's `/completion`. Its chat endpoint uses the OpenAI adapter."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic_core import to_json

from dragoman.backends.adapters.base import (
    DeltaWithUsage,
    ResponseParser,
    UpstreamRequest,
    get_single_text,
    parse_count,
    parse_json_frame,
    parse_prompt_tokens,
    parse_text,
    parse_token,
)
from dragoman.backends.adapters.endpoint import FlatBody, PostJson, unflatten_body
from dragoman.backends.adapters.openai import TIMINGS_FIELD, encode_prompt
from dragoman.contract.errors import InvalidRequest
from dragoman.contract.events import (
    Delta,
    Event,
    FinishEvent,
    FinishReason,
    Note,
    StartEvent,
    Token,
    Usage,
)
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import ChatPrompt, Prompt

_FINISH_REASONS: dict[str, FinishReason] = {"eos": "eos", "word": "stop", "limit": "length"}


def encode_request(
    generation: Generation, flat_body: FlatBody, is_streaming: bool
) -> UpstreamRequest:
    body = unflatten_body(flat_body) | encode_prompt(generation.prompt) | {"stream": is_streaming}
    create_parser = partial(
        LlamaCppResponseParser, generation.logprobs or 0, TIMINGS_FIELD in flat_body
    )
    return UpstreamRequest(
        "/completion", to_json(body), "sse" if is_streaming else "json", create_parser
    )


class LlamaCppResponseParser(ResponseParser):
    """Parses a streaming or non-streaming response of `/completion`."""

    def __init__(self, top_logprob_count: int, has_stream_usage: bool = False) -> None:
        self._has_stream_usage = has_stream_usage
        self._top_logprob_count = top_logprob_count

    def parse_frame(self, frame: bytes) -> list[Event]:
        payload = parse_json_frame(frame)
        text = parse_text(payload["content"])
        tokens: tuple[Token, ...] = ()
        if entries := payload.get("completion_probabilities"):
            tokens = tuple(parse_token(entry, self._top_logprob_count) for entry in entries)
        events: list[Event] = [Delta(0, text, tokens=tokens)] if text or tokens else []
        if events and self._has_stream_usage and "tokens_predicted" in payload:
            events = [DeltaWithUsage(0, text, tokens=tokens, usage=_parse_usage(payload))]
        if payload.get("stop"):
            if payload["stop_type"] == "none" and not payload["tokens_evaluated"]:
                raise InvalidRequest("received a prompt with no tokens")
            usage = _parse_usage(payload)
            stop_string = parse_text(payload.get("stopping_word")) or None
            events.append(FinishEvent(0, _FINISH_REASONS[payload["stop_type"]], usage, stop_string))
        return events


def _parse_usage(payload: Mapping[str, Any]) -> Usage:
    return Usage(
        parse_count(payload, "tokens_evaluated"),
        parse_count(payload, "tokens_predicted"),
        parse_count(payload.get("timings"), "cache_n"),
    )


async def tokenize_prompt(post_json: PostJson, model: str, prompt: Prompt) -> StartEvent:
    """Template and tokenize `prompt` with `/apply-template` and `/tokenize`."""
    notes: tuple[Note, ...] = ()
    if isinstance(prompt, ChatPrompt):
        if prompt.ending != "continue" and prompt.messages[-1].role == "assistant":
            notes = (Note("prompt", "ends with an assistant message, which the backend continues"),)
        options = {
            "add_generation_prompt": prompt.ending != "none",
            "chat_template_kwargs": prompt.template_options,
        }
        template_body = {"model": model} | encode_prompt(prompt) | options
        text: str | None = parse_text((await post_json("/apply-template", template_body))["prompt"])
        content, add_special = text, True
    else:
        text = get_single_text(prompt)
        content, add_special = encode_prompt(prompt)["prompt"], prompt.add_special_tokens
    body = {"model": model, "content": content, "add_special": add_special, "with_pieces": True}
    tokens = await parse_prompt_tokens(
        _parse_prompt_token, (await post_json("/tokenize", body))["tokens"]
    )
    if text is None:
        text = b"".join(bytes(token.utf8_bytes) for token in tokens).decode(errors="replace")
    return StartEvent(notes, text, tokens)


def _parse_prompt_token(entry: Mapping[str, Any]) -> Token:
    """Parse `{id, piece}`, where `piece` is a list of bytes if it is not valid UTF-8."""
    text_or_bytes = entry["piece"]
    if isinstance(text_or_bytes, str):
        return Token(int(entry["id"]), text_or_bytes)
    text = bytes(text_or_bytes).decode(errors="replace")
    return Token(int(entry["id"]), text, partial_bytes=tuple(text_or_bytes))
