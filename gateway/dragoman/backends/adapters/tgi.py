"""The adapter for TGI's `/generate`. Its chat endpoint uses the OpenAI adapter."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic_core import to_json

from dragoman.backends.adapters.base import (
    ResponseParser,
    UpstreamRequest,
    clamp_logprob,
    get_single_text,
    parse_count,
    parse_json_frame,
    parse_prompt_tokens,
    parse_text,
)
from dragoman.backends.adapters.endpoint import FlatBody, PostJson, unflatten_body
from dragoman.backends.adapters.openai import encode_prompt
from dragoman.contract.errors import UnsupportedParameter
from dragoman.contract.events import (
    Candidate,
    Delta,
    Event,
    FinishEvent,
    FinishReason,
    StartEvent,
    Token,
    Usage,
)
from dragoman.contract.generation import Generation
from dragoman.contract.prompt import ChatPrompt, Prompt

_FINISH_REASONS: dict[str, FinishReason] = {
    "eos_token": "eos",
    "stop_sequence": "stop",
    "length": "length",
}


def encode_request(
    generation: Generation, flat_body: FlatBody, is_streaming: bool
) -> UpstreamRequest:
    parameters = unflatten_body(flat_body) | {"details": True, "return_full_text": False}
    del parameters["model"]
    # TGI samples at any temperature other than 1, and rejects a temperature of 0.
    parameters["do_sample"] = parameters.get("temperature") != 0
    if not parameters["do_sample"]:
        del parameters["temperature"]
        if "typical_p" in parameters:
            raise UnsupportedParameter(
                "makes this backend sample even at temperature 0", field="typical_p"
            )
    body = {"inputs": encode_prompt(generation.prompt)["prompt"], "parameters": parameters}
    create_parser = partial(TgiResponseParser, generation, body["inputs"])
    if is_streaming:
        return UpstreamRequest("/generate_stream", to_json(body), "sse", create_parser)
    return UpstreamRequest("/generate", to_json(body), "json", create_parser)


class TgiResponseParser(ResponseParser):
    """Parses a response of `/generate` or `/generate_stream`."""

    def __init__(self, generation: Generation, prompt: str) -> None:
        self._generation, self._prompt = generation, prompt
        self._prompt_token_count = 0

    def parse_headers(self, headers: Mapping[str, str]) -> None:
        if (count := headers.get("x-prompt-tokens", "")).isdecimal():
            self._prompt_token_count = int(count)

    def parse_frame(self, frame: bytes) -> list[Event]:
        payload = parse_json_frame(frame)
        details = payload.get("details") or {}
        events: list[Event] = []
        if token := payload.get("token"):  # One event of a stream.
            text = "" if token.get("special") else parse_text(token["text"])
            tokens = self._parse_logprobs([token], [payload.get("top_tokens")])
            events.append(Delta(0, text, tokens=tokens))
        else:
            if prefill := details.get("prefill"):
                self._prompt_token_count = len(prefill)
                events.append(StartEvent((), self._prompt, tuple(map(_parse_token, prefill))))
            tokens = self._parse_logprobs(
                details.get("tokens") or [], details.get("top_tokens") or []
            )
            events.append(Delta(0, parse_text(payload["generated_text"]), tokens=tokens))
        if payload.get("generated_text") is not None:
            prompt_tokens = parse_count(details, "input_length") or self._prompt_token_count
            usage = Usage(prompt_tokens, parse_count(details, "generated_tokens"))
            reason = _FINISH_REASONS[details["finish_reason"]]
            seed = details.get("seed")
            events.append(FinishEvent(0, reason, usage, seed=None if seed is None else int(seed)))
        return events

    def _parse_logprobs(self, entries: list[Any], top_tokens: list[Any]) -> tuple[Token, ...]:
        if self._generation.logprobs is None:
            return ()
        tokens = tuple(map(_parse_token, entries))
        for token, top_entries in zip(tokens, top_tokens, strict=False):
            candidates = map(_parse_token, (top_entries or ())[: self._generation.logprobs])
            token.top_logprobs = tuple(
                Candidate(candidate.id, candidate.text, candidate.logprob)
                for candidate in candidates
            )
        return tokens


def _parse_token(entry: Mapping[str, Any]) -> Token:
    logprob = clamp_logprob(entry.get("logprob"))
    is_special = bool(entry.get("special"))
    return Token(int(entry["id"]), parse_text(entry["text"]), logprob, special=is_special)


async def tokenize_prompt(post_json: PostJson, model: str, prompt: Prompt) -> StartEvent:
    """Template and tokenize `prompt` with `/chat_tokenize` or `/tokenize`."""
    if isinstance(prompt, ChatPrompt):
        payload = await post_json("/chat_tokenize", {"model": "tgi"} | encode_prompt(prompt))
        text, entries = parse_text(payload["templated_text"]), payload["tokenize_response"]
    elif (prompt_text := get_single_text(prompt)) is None:
        raise UnsupportedParameter(
            "contains token ids, which this backend does not accept", field="prompt"
        )
    else:
        text, entries = prompt_text, await post_json("/tokenize", {"inputs": prompt_text})
    return StartEvent(prompt=text, tokens=await parse_prompt_tokens(_parse_token, entries))
